"""Read Dask DataFrames, and bring rows to every worker.

Files are read by each worker. Any other rows reach the first one a block at a time, as it asks for
them, and go on from there to the rest. A DataFrame of ids does not pass through the client.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from dask.delayed import delayed
from distributed import Client, Future

from ffm_gpu.dask.worker import JobContext
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import DiskCache, RowSource, collect
from ffm_gpu.data.files import Files, as_files, open_rows
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.state import State

_BLOCK_BYTES = 2**24


def is_frame(data: object) -> bool:
    return is_dask_collection(data) and hasattr(data, "columns")


@dataclass(frozen=True)
class Partitions:
    """A Dask DataFrame, and a function that takes each partition with its name, on a worker."""

    client: Client
    frame: Any
    convert: Callable[[Any, str], Any]
    source: str
    budget: Budget
    column_names: Sequence[str] = ()  # by field, where they hold feature ids

    def compute(self) -> Iterator[Future[Any]]:
        """Compute the partitions. Each is freed after its use, and Dask may spill the others."""
        convert = self.client.scatter([self.convert], hash=False)[0]  # It may hold a large encoder.
        parts = [
            delayed(call)(convert, part, f"{self.source} partition {number}")
            for number, part in enumerate(self.frame.to_delayed())
        ]
        futures = deque(self.client.compute(parts))
        while futures:
            yield futures.popleft()

    def __iter__(self) -> Iterator[Any]:
        return (future.result() for future in self.compute())


@dataclass(frozen=True)
class FrameReader:
    """The arguments of a call that say how to read a DataFrame."""

    client: Client
    label: Any = None
    weight: Any = None
    budget: Budget = field(default_factory=Budget.of)
    offset: Any = None  # for an estimator

    def check_columns(self, frame: Any, source: str) -> None:
        """Check that a frame has the label and the weight, which an `eval_set` may lack."""
        for role, name in (("label", self.label), ("weight", self.weight)):
            if name is not None and not isinstance(name, str | int):
                raise DataError(
                    f"{role} is a {type(name).__name__}; put it in the Dask DataFrame, so that its "
                    "rows stay with the others, and pass the name of that column."
                )
            if name not in (None, *frame.columns) and (role, source) != ("weight", "eval_set"):
                raise DataError(f"{source} has no column {name!r}; name one of {[*frame.columns]}.")

    def match_columns(self, data: Any, state: State | None, grows: bool = False) -> list[str]:
        """Name each field's column: by the names that `state` was trained on, and then in order.

        The names are text, as in a model file, so the column 3 is also the column "3".
        """
        if not is_frame(data):
            if self.label is not None or self.weight is not None:
                raise SettingError(
                    "An FFM takes label and weight only for a Dask DataFrame; a Dataset and libffm "
                    "text hold their own, and a pandas DataFrame needs dask.dataframe.from_pandas."
                )
            return []
        self.check_columns(data, "data")
        names = [str(name) for name in data.columns if name not in (self.label, self.weight)]
        if state is None:
            return names
        known, vocabulary = [str(name) for name in state.column_names], state.vocabulary
        others = [name for name in names if name not in known]
        n_fields = vocabulary.fields.ids[-1] + 1 if vocabulary else state.weights.layout.n_fields
        if len(known) >= n_fields and not grows:
            return known
        names = known + others
        if len(names) < n_fields or (len(names) > n_fields and not grows):
            raise DataError(
                f"data has {len(names)} columns of ids, but the model has {n_fields} fields; pass "
                "one column for each, in their order, and name any label and weight."
            )
        return names

    def read_ids(self, frame: Any, source: str, names: Sequence[str]) -> Any:
        """Give a DataFrame as the `Partitions` of these columns, and other rows as they are."""
        if not is_frame(frame):
            return frame
        self.check_columns(frame, source)
        counts, columns = Counter(map(str, frame.columns)), {str(n): n for n in frame.columns}
        for name in names:
            if name not in columns:
                raise DataError(f"{source} lacks the column {name!r}, a field of the model.")
            if counts[name] > 1:
                raise DataError(f"{source} has {counts[name]} columns named {name!r}; rename some.")
        weight = self.weight if self.weight in list(frame.columns) else None
        convert = partial(_to_dataset, [columns[name] for name in names], self.label, weight)
        return Partitions(self.client, frame, convert, source, self.budget, names)


def _to_dataset(columns: list[Any], label: Any, weight: Any, part: Any, source: str) -> Dataset:
    labels, weights = (None if name is None else part[name].to_numpy() for name in (label, weight))
    try:
        data = Dataset.from_ids(part[columns].to_numpy(), labels, weights)
    except DataError as error:
        raise DataError(
            f"{source}, {error} An FFM takes columns of feature ids; an estimator takes any."
        ) from None
    return replace(data, source=source)


class RowSender:
    """Sends a job's rows: `receiver` goes with the job, and `send_block` answers the workers.

    `data` is whatever an FFM takes, `Partitions`, or an iterator of blocks to go through once.
    """

    def __init__(self, name: str, data: Any, n_jobs: int | None, needs_fields: bool) -> None:
        if not isinstance(data, Partitions | Iterator):
            data = as_files(data) or open_rows(data, n_jobs)
        self._data, self._n_jobs = data, n_jobs
        self.source = getattr(data, "name", None) or getattr(data, "source", name)
        self.receiver = RowReceiver(
            name,
            _resolve_paths(data) if isinstance(data, Files) else None,
            _drop_defaults(data.budget) if hasattr(data, "budget") else None,
            is_cached=isinstance(data, DiskCache),
            needs_fields=needs_fields,
        )
        self._unsent = self._list_unsent()

    def send_block(self) -> Dataset | Future[Any] | None:
        return next(self._unsent, None)

    def close(self) -> None:
        """Have Dask drop any partitions that the workers have not asked for."""
        self._unsent.close()

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.blocks()))

    def blocks(self) -> Iterator[Dataset]:
        """Read the rows on the client."""
        data = self._data
        if isinstance(data, Files):
            return data.scan(self._n_jobs, self.receiver.needs_fields)
        return iter(data if isinstance(data, Partitions | Iterator) else data.blocks())

    def _list_unsent(self) -> Generator[Dataset | Future[Any], None, None]:
        data = self._data
        if isinstance(data, Partitions):
            yield from data.compute()
        elif isinstance(data, Dataset):
            yield from (part.moved(np) for part in [*data.cut(_BLOCK_BYTES)] or [data])
        else:
            yield from self.blocks()


@dataclass(frozen=True)
class RowReceiver:
    """Takes on each worker the rows that a `RowSender` sends, or reads their files."""

    name: str  # of the client's handler
    files: Files | None
    limits: tuple[int | None, str | None] | None  # of a `Budget`; None for rows to hold whole
    is_cached: bool
    needs_fields: bool  # False if the files may be libsvm text

    def open(self, context: JobContext) -> RowSource:
        n_threads = context.backend.n_threads
        if self.limits is None:
            return join(list(self.scan(context)), n_threads)
        budget = self._agree_on_budget(context)
        if self.files:
            return _SharedFiles(self.files, budget, context).parse(n_threads, self.needs_fields)
        if not self.is_cached:
            return collect(self.scan(context), budget, n_threads)
        cache = DiskCache(budget)
        for block in self.scan(context):
            cache.append(block, apart=True)
        return cache

    def scan(self, context: JobContext) -> Iterator[Dataset]:
        if self.files:
            files = _SharedFiles(self.files, self._agree_on_budget(context), context)
            yield from files.scan(context.backend.n_threads, self.needs_fields)
            return
        while (block := context.ask(self.name)) is not None:
            context.check()
            yield block

    def _agree_on_budget(self, context: JobContext) -> Budget:
        """Agree on a budget: by default half the least memory limit, as workers share machines."""
        assert self.limits is not None
        budget, limit = Budget.of(*self.limits), context.actor.worker.memory_manager.memory_limit
        if limit and self.limits[0] is None:
            budget = replace(budget, n_bytes=min(budget.n_bytes, limit // 2))
        return replace(budget, n_bytes=min(context.peers.all_gather(budget.n_bytes)))


class _SharedFiles(Files):
    """Files that every worker reads. Their reading ends with the job."""

    def __init__(self, files: Files, budget: Budget, context: JobContext) -> None:
        super().__init__(files.paths)
        self.budget, self._context = budget, context
        sizes = context.peers.all_gather([Path(path).stat().st_size for path in self.paths])
        if any(each != sizes[0] for each in sizes):
            raise DataError(f"The workers see different files as {self.name}; give all the same.")

    def _read(self, n_jobs: int | None, needs_fields: bool) -> Iterator[Dataset]:
        for block in super()._read(n_jobs, needs_fields):
            self._context.check()
            yield block


def _resolve_paths(files: Files) -> Files:
    """Make the paths absolute, for workers that each have a folder and read the files anew."""
    resolved = copy.copy(files)
    resolved.paths = [str(Path(path).absolute()) for path in files.paths]
    if stream := next((path for path in files.paths if not Path(path).is_file()), None):
        raise DataError(f"{stream} is a pipe or a device, which workers cannot share; name a file.")
    return resolved


def _drop_defaults(budget: Budget) -> tuple[int | None, str | None]:
    """Give a budget's size and folder, with None for the client's defaults."""
    default = Budget.of()
    return (
        None if budget.n_bytes == default.n_bytes else budget.n_bytes,
        None if budget.cache_dir == default.cache_dir else str(Path(budget.cache_dir).absolute()),
    )

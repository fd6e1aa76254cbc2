"""Where rows lie when they do not fit in memory, or on the device.

`collect` keeps a source's blocks in memory while they fit the budget, and else in a `DiskCache`.
`slice_if_needed` passes on in blocks what fits the host but not the device, and `upload_if_room`
puts on a GPU what fits there but not on the host. Every `RowSource` gives its rows as `blocks()`,
so the code above need not know which one it has.
"""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.rows import running_total
from ffm_gpu.data.blocks import PER_ENTRY, Allocate, Schema, join, name_sources, pop_each
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import PER_ROW, Dataset
from ffm_gpu.utils.arrays import Array, fill_on_gpu, import_cupy, on_gpu
from ffm_gpu.utils.threads import run_spans

T = TypeVar("T")

# The rows are renumbered into a copy and get an order; a GPU first needs them as they are.
_NEED_ON_HOST, _NEED_ON_GPU = 1.5, 2.5
_GPU_BYTES_PER_ROW = 48  # for the split and the orders, which outweigh a row of few fields
_FEWEST_BYTES = 2**26  # Asking for the free memory takes longer than a small call.


class _BlockStart(NamedTuple):
    """Where a block starts in the cache, and where its rows came from."""

    start: int
    source: str
    first_row: int


class DiskCache:
    """Rows on disk. It takes host blocks of any layout, and gives back any runs of their rows."""

    def __init__(self, budget: Budget, blocks: Iterable[Dataset] = ()) -> None:
        self.budget = budget
        self.n_rows = self.n_entries = self.n_numbers = 0
        self._arrays: _ArrayFiles | None = None
        self._starts: list[_BlockStart] = []
        self._bytes_before_block = 0
        for block in blocks:
            self.append(block)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def n_bytes(self) -> int:
        return 0 if self._arrays is None else self._arrays.n_bytes

    @property
    def source(self) -> str:
        return name_sources(block.source for block in self._starts)

    def append(self, block: Dataset, apart: bool = False) -> None:
        """Add a block's rows. If they need a wider schema, the cache is rewritten first.

        One that is kept `apart` is neither cut nor joined, as the copy of another cache needs.
        """
        if not len(block):
            return
        if self._arrays is None:
            self._arrays = _ArrayFiles(Schema.of(block), self.budget.cache_dir)
        if (schema := self._arrays.schema.widened(block)) != self._arrays.schema:
            wider = _ArrayFiles(schema, self.budget.cache_dir)
            for earlier in self.blocks():
                wider.append(earlier)
            self._arrays = wider
        for part in [block] if apart else block.cut(self.budget.block_bytes):
            is_full = self._arrays.n_bytes - self._bytes_before_block >= self.budget.block_bytes
            if apart or not self._starts or is_full or part.source != self._starts[-1].source:
                self._starts.append(_BlockStart(self.n_rows, part.source, part.first_row))
                self._bytes_before_block = self._arrays.n_bytes
            self._arrays.append(part)
            self.n_rows += len(part)
        self.n_entries, self.n_numbers = self._arrays.n_entries, self._arrays.n_numbers

    def blocks(self, with_entries: bool = True) -> Iterator[Dataset]:
        """All rows in order. Without their entries, only the arrays of `PER_ROW` are read."""
        bounds = np.array([*(block.start for block in self._starts), self.n_rows])
        for place, (_, source, first_row) in enumerate(self._starts):
            assert self._arrays is not None
            schema = self._arrays.schema
            if not with_entries:
                types = {n: kind for n, kind in schema.types.items() if n in PER_ROW}
                schema = Schema(types | {"features": schema.types["features"]}, width=0, unit=1.0)
            starts, stops = bounds[place : place + 1], bounds[place + 1 : place + 2]
            block = self._arrays.read(schema, starts, stops, np.empty, n_threads=1)
            yield replace(block, source=source, first_row=first_row)

    def read(self, starts: Array, stops: Array, empty: Allocate, n_threads: int) -> Dataset:
        """The rows from each start up to its stop, together in arrays that `empty` gives."""
        assert self._arrays is not None
        return self._arrays.read(self._arrays.schema, starts, stops, empty, n_threads)

    def upload(self) -> Dataset:
        """Put all rows on the current GPU. The host holds only a few small parts at a time."""
        assert self._arrays is not None
        allocate = import_cupy().empty
        whole, arrays = self._arrays.schema.allocate(self.n_rows, self.n_entries, allocate)
        for name, array in arrays.items():
            fill_on_gpu(array, partial(self._arrays.fill, name))
        rows, first_row = whole.rows.with_longest(), self._starts[0].first_row
        return replace(whole, rows=rows, source=self.source, first_row=first_row)


class _ArrayFiles:
    """A file for each array of one schema."""

    def __init__(self, schema: Schema, folder: str) -> None:
        self.schema, self.n_entries, self.n_numbers = schema, 0, 0
        self._files = {name: TempFile(folder) for name in schema.types}

    @property
    def n_bytes(self) -> int:
        return sum(file.n_bytes for file in self._files.values())

    def append(self, block: Dataset) -> None:
        arrays = self.schema.flatten(block, self.n_entries)
        for name, array in arrays.items():
            self._files[name].write(array.astype(self.schema.types[name], copy=False))
            self.n_numbers += len(array)
        self.n_entries += len(arrays["features"])

    def read(
        self, schema: Schema, starts: Array, stops: Array, empty: Allocate, n_threads: int
    ) -> Dataset:
        """Read runs of rows, with those of the arrays that `schema` has."""
        if schema.width is None:
            firsts, lasts = self._find_entries(starts), self._find_entries(stops)
        else:
            firsts, lasts = schema.width * starts, schema.width * stops
        row_places, entry_places = running_total(stops - starts), running_total(lasts - firsts)
        block, arrays = schema.allocate(int(row_places[-1]), int(entry_places[-1]), empty)
        by_row = starts.tolist(), row_places.tolist()
        by_entry = firsts.tolist(), entry_places.tolist()

        def read_runs(first_run: int, last_run: int) -> None:
            for name, array in arrays.items():
                origins, places = by_entry if name in PER_ENTRY else by_row
                for run in range(first_run, last_run):
                    part = array[places[run] : places[run + 1]]
                    self.fill(name, part, origins[run])
                    if name == "ends":
                        part += entry_places[run] - firsts[run]

        run_spans(read_runs, len(starts), n_threads)
        return replace(block, rows=block.rows.with_longest())

    def _find_entries(self, rows: Array) -> Array:
        """How many entries lie before each of these rows."""
        counts = np.zeros(len(rows), dtype=np.int64)
        for place, row in enumerate(rows.tolist()):
            if row:
                self.fill("ends", counts[place : place + 1], row - 1)
        return counts

    def fill(self, name: str, array: Array, first_item: int) -> None:
        """Read into `array` the items of the file `name`, from `first_item` on."""
        self._files[name].read_into(array, first_item * array.itemsize)


@dataclass(frozen=True)
class SlicedDataset:
    """A Dataset that gives its rows in blocks, as a `DiskCache` does."""

    data: Dataset
    budget: Budget

    @property
    def n_rows(self) -> int:
        return self.data.n_rows

    @property
    def source(self) -> str:
        return self.data.source

    def blocks(self, with_entries: bool = True) -> Iterator[Dataset]:
        return self.data.cut(self.budget.block_bytes)


def slice_if_needed(
    data: Dataset, backend: Backend, n_reserved: int = 0
) -> Dataset | SlicedDataset:
    """`data` in blocks if the device lacks room for it, beside `n_reserved` other bytes."""
    if data.n_bytes < _FEWEST_BYTES or on_gpu(data.rows.features):
        return data
    return data if _has_room(backend, data, n_reserved) else SlicedDataset(data, Budget.of())


def upload_if_room(cache: DiskCache, backend: Backend, n_reserved: int) -> Dataset | DiskCache:
    """`cache` as a Dataset on the backend's GPU, if it fits there beside `n_reserved` bytes."""
    if backend.agree(backend.xp is np) or not _has_room(backend, cache, n_reserved):
        return cache
    return cache.upload()


def count_needed_bytes(data: Dataset | DiskCache, backend: Backend) -> float:
    """Count the memory that training on all of `data` at once takes on the backend's device."""
    if backend.xp is np:
        return _NEED_ON_HOST * data.n_bytes
    return _NEED_ON_GPU * data.n_bytes + _GPU_BYTES_PER_ROW * data.n_rows


def _has_room(backend: Backend, data: Dataset | DiskCache, n_reserved: int) -> bool:
    need = count_needed_bytes(data, backend) + n_reserved
    return not backend.agree(need > backend.free_bytes())


RowSource: TypeAlias = Dataset | DiskCache | SlicedDataset
"""Rows that can be gone through any number of times, as `blocks()`."""


def count_entries(rows: RowSource) -> int:
    """Count the entries of all rows, with a grid's padding."""
    if isinstance(rows, DiskCache):
        return rows.n_entries
    return int((rows if isinstance(rows, Dataset) else rows.data).rows.features.size)


def collect(blocks: Iterable[Dataset], budget: Budget, n_threads: int = 1) -> RowSource:
    """One or more host blocks as a Dataset if they fit the budget, or else as a DiskCache."""
    collector = Collector(budget)
    for block in blocks:
        collector.append(block)
    return collector.finish(n_threads)


class Collector:
    """`collect` for blocks that are handed over one by one."""

    def __init__(self, budget: Budget) -> None:
        self._cache, self._n_bytes = DiskCache(budget), 0
        self._held: list[Dataset] = []

    def append(self, block: Dataset) -> None:
        self._held.append(block)
        self._n_bytes += block.n_bytes
        if self._n_bytes > self._cache.budget.resident_bytes:
            for held in pop_each(self._held):
                self._cache.append(held)

    def finish(self, n_threads: int = 1) -> RowSource:
        return join(self._held, n_threads) if self._held else self._cache


class TempFile:
    """Arrays end to end in `file`, which has no name. Any number of threads may read at once.

    No other run can open it, and it ends with its process however that ends. So what it holds is
    never stale, half-written or left behind.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self.n_bytes = folder, 0
        with self._explaining():
            self.file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._position_lock = threading.Lock()

    def write(self, array: Array) -> int:
        """Append `array`, and give the byte at which it starts."""
        rest = np.ascontiguousarray(array).ravel().view(np.uint8)
        with self._position_lock, self._explaining():
            position = self.file.seek(self.n_bytes)
            while len(rest):
                n_written = self.file.write(rest.data)
                rest, self.n_bytes = rest[n_written:], self.n_bytes + n_written
        return position

    def store(self, content: T) -> Callable[[], T]:
        """Append any object, and give the function that reads it again."""
        start = self.write(pickled := np.frombuffer(pickle.dumps(content), np.uint8))
        return partial(self._load, start, len(pickled))

    def _load(self, start: int, size: int) -> Any:
        self.read_into(pickled := np.empty(size, np.uint8), start)
        return pickle.loads(pickled.data)

    def read_into(self, array: Array, position: int) -> None:
        """Fill the flat `array` from the byte `position` on."""
        rest = array.view(np.uint8)
        while len(rest):
            n_read = self._read_some(rest, position)
            if n_read == 0:
                raise OSError(f"The cache in {self._folder} ended early; check that disk.")
            rest, position = rest[n_read:], position + n_read

    def _read_some(self, target: Array, position: int) -> int:
        """Read as many bytes as one call gives. Only without `preadv` do threads take turns."""
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [target], position)
        with self._position_lock:
            self.file.seek(position)
            return self.file.readinto(target) or 0

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"The cache of the rows could not be written in {self._folder} "
                f"({error.strerror}); make room there, or choose another folder with cache_dir "
                "or --cache-dir.",
            ) from None


def allocate(size: int, dtype: type, budget: Budget) -> Array:
    """Zeros in memory if they take little of the budget, and else mapped from a file."""
    if size * np.dtype(dtype).itemsize <= budget.buffer_bytes:
        return np.zeros(size, dtype)
    temporary, step = TempFile(budget.cache_dir), budget.block_bytes // np.dtype(dtype).itemsize
    for start in range(0, size, step):  # A full disk is then an error, not a SIGBUS later.
        temporary.write(np.zeros(min(step, size - start), dtype))
    return np.asarray(np.memmap(temporary.file, dtype, "r+"))

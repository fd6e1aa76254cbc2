"""The rows of `train`, as text or as tables, and how each is fitted and cross-validated.

The code for tables is imported only if needed, so that text starts fast.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import Copies, find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, collect
from ffm_gpu.data.timeline import ROWS, Timeline, number_blocks, select_rows
from ffm_gpu.errors import DataError
from ffm_gpu.metrics import RunningMetrics
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.fit_pipeline import EncodedRows, FitCall, fit_pipeline
from ffm_gpu.pipelines.ordering import check_encoded_time, find_encoded_timeline
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import Purpose, derive_key, mix

if TYPE_CHECKING:
    from ffm_gpu.data.table import Table
    from ffm_gpu.pipelines.source import LabelledTables

Measures = dict[str, float]


@dataclass(frozen=True)
class Folds:
    """The rows to train on and those to score, for each fold. A copy joins its original.

    With a `timeline`, the log is cut into `count + 1` periods. Each but the first is a fold, which
    trains on all before it. Else each run of `count` rows gives one to each fold, at random.
    """

    count: int
    seed: int
    copies: Copies | None
    timeline: Timeline | None  # of all rows, copies included

    def check_size(self, n_rows: int) -> None:
        n_originals = self.copies.n_originals if self.copies else n_rows
        if n_originals < 2 * self.count:
            raise DataError(
                f"--cv is {self.count}, but there are {n_originals} rows; use fewer folds."
            )
        if self.timeline and len({0.0, *self._list_cutoffs(self.timeline)}) <= self.count:
            raise DataError(
                f"--cv is {self.count}, but too many rows share a time to make so many later "
                "periods; use fewer folds, or --time none for random ones."
            )

    def select(self, fold: int, is_held_out: bool, start: int, stop: int) -> Array:
        """Tell which of the rows `start:stop` this fold scores, or else trains on."""
        if self.timeline is None:
            return (self._assign_at_random(start, stop) == fold) == is_held_out
        cutoffs, positions = self._list_cutoffs(self.timeline), self.timeline.positions[start:stop]
        folds = np.searchsorted(cutoffs, positions, side="right") - 1
        return folds == fold if is_held_out else folds < fold

    def _list_cutoffs(self, timeline: Timeline) -> list[float]:
        return [timeline.find_cutoff((fold + 1) / (self.count + 1)) for fold in range(self.count)]

    def _assign_at_random(self, start: int, stop: int) -> Array:
        numbers = self.copies.originals[start:stop] if self.copies else np.arange(start, stop)
        runs, places = np.divmod(numbers.astype(np.uint64), np.uint64(self.count))
        shifts = mix(np.uint64(derive_key(self.seed, Purpose.FOLD)), runs) % np.uint64(self.count)
        return (places + shifts) % np.uint64(self.count)


@dataclass(frozen=True)
class TextRows:
    data: RowSource
    eval_set: RowSource | None
    budget: Budget

    def fit(self, call: FitCall) -> Pipeline:
        return fit_pipeline(partial(EncodedRows, self.data, self.eval_set), call)

    def cross_validate(self, call: FitCall, count: int) -> Iterator[Measures]:
        check_encoded_time(time := call.params.time_name)
        timeline = find_encoded_timeline(self.data, time) if time == ROWS else None
        folds = Folds(count, _get_seed(call), find_encoded_copies(self.data), timeline)
        folds.check_size(self.data.n_rows)

        def select(fold: int, is_held_out: bool) -> Iterator[Dataset]:
            for block, rows in number_blocks(self.data):
                yield select_rows(block, folds.select(fold, is_held_out, rows.start, rows.stop))

        for fold in range(count):
            rest = collect(select(fold, is_held_out=False), self.budget)
            pipeline = replace(self, data=rest).fit(call)
            measures, reader = RunningMetrics(call.loss), call.loss.label_reader()
            for block in filter(len, select(fold, is_held_out=True)):
                measures.add(reader.read(block.labels, block.source), pipeline.predict(block))
            yield measures.measures()


@dataclass(frozen=True)
class FileRows:
    train: "LabelledTables"
    eval_set: "LabelledTables | None"

    def fit(self, call: FitCall) -> Pipeline:
        from ffm_gpu.pipelines.table_rows import TableRows

        return fit_pipeline(partial(TableRows, self.train, self.eval_set), call)

    def cross_validate(self, call: FitCall, count: int) -> Iterator[Measures]:
        from ffm_gpu.pipelines.source import evaluate
        from ffm_gpu.pipelines.table_rows import TableRows

        whole = TableRows(self.train, self.eval_set, call, _get_seed(call))
        folds = Folds(count, _get_seed(call), whole.copies, whole.place_all_rows())
        call = replace(call, classes=whole.classes)
        folds.check_size(whole.n_rows)
        # A fold has been sampled as the other rows have, so it is scored with no correction.
        call = replace(call, params=replace(call.params, negative_sampling_rate=1.0))
        for fold in range(count):
            rest, held_out = (
                replace(self.train, tables=_FoldTables(self.train.tables, folds, fold, is_held_out))
                for is_held_out in (False, True)
            )
            yield evaluate(replace(self, train=rest).fit(call), held_out)


def _get_seed(call: FitCall) -> int:
    return check_integer("--seed", call.params.random_state, least=0)


@dataclass(frozen=True)
class _FoldTables:
    tables: Iterable["Table"]
    folds: Folds
    fold: int
    is_held_out: bool

    def __iter__(self) -> Iterator["Table"]:
        from ffm_gpu.data.table_files import drop_empty_rows

        start = 0
        for table in map(drop_empty_rows, self.tables):
            rows = start, (start := start + table.n_rows)
            yield table.select(self.folds.select(self.fold, self.is_held_out, *rows))

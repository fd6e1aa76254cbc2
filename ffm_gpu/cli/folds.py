"""Cross-validation for `train --cv`. The code for tables is imported only if needed."""

from collections.abc import Callable, Iterator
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
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.fit_pipeline import EncodedRows, fit_pipeline, open_rows
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import Purpose, derive_key, mix

if TYPE_CHECKING:
    from ffm_gpu.pipelines.source import Source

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

    def describe(self) -> str:
        if self.timeline is None:
            return f"{self.count} random folds"
        return f"{self.count} periods of time, each scored by a model of all earlier rows"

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


def cross_validate(
    train: "Source | RowSource",
    valid: "Source | RowSource | None",
    call: FitCall,
    count: int,
    budget: Budget,
) -> tuple[Folds, Iterator[Measures]]:
    """Cut the rows into `count` folds. Each is fitted and measured as the iterator reaches it."""
    seed = check_integer("--seed", call.params.random_state, least=0)
    rows = open_rows(train, valid, call, seed)
    if isinstance(rows, EncodedRows):
        timeline = rows.get_timeline() if call.params.time_name == ROWS else None
        folds = Folds(count, seed, find_encoded_copies(rows.encode()[0]), timeline)
    else:
        folds = Folds(count, seed, rows.copies, rows.place_all_rows())
        # A fold has been sampled as the other rows have, so it is scored with no correction.
        params = replace(call.params, negative_sampling_rate=1.0)
        call = replace(call, params=params, classes=rows.classes)
    folds.check_size(rows.n_rows)

    def measure(fold: int) -> Measures:
        rest, held_out = (partial(folds.select, fold, is_held) for is_held in (False, True))
        if not isinstance(train, RowSource):
            from ffm_gpu.pipelines.source import evaluate

            pipeline = fit_pipeline(replace(train, select=rest), valid, call)
            return evaluate(pipeline, replace(train, select=held_out))
        pipeline = fit_pipeline(collect(_select(train, rest), budget), valid, call)
        measures, reader = RunningMetrics(call.loss), call.loss.label_reader()
        for block in filter(len, _select(train, held_out)):
            measures.add(reader.read(block.labels, block.source), pipeline.predict(block))
        return measures.measures()

    return folds, map(measure, range(count))


def _select(data: RowSource, select: Callable[[int, int], Array]) -> Iterator[Dataset]:
    for block, rows in number_blocks(data):
        yield select_rows(block, select(rows.start, rows.stop))

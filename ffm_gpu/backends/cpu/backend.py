"""`Backend` on the CPU: decide how many threads a call is worth, and run its kernel."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ffm_gpu.backends.base import (
    LINE,
    QUAD,
    HostBackend,
    Layout,
    StepParams,
    Targets,
    Weights,
    require_kernel,
)
from ffm_gpu.backends.cpu import fm, one_hot, preparing, thin, training, views
from ffm_gpu.backends.cpu.optimizers import view_step
from ffm_gpu.backends.cpu.parallel import start_barrier
from ffm_gpu.backends.cpu.scoring import Groups, allocate_groups, score_rows
from ffm_gpu.backends.cpu.training import Batches, LossInputs, TrainingScratch
from ffm_gpu.backends.cpu.views import RowsView, view_model, view_rows
from ffm_gpu.backends.rows import Rows
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import count_half_bits
from ffm_gpu.utils.threads import run_spans, run_threads

T = TypeVar("T")

# Work is counted in the weights that scoring could read meanwhile, some 15 in a nanosecond.
_ITEM_WORK = 16  # to draw a number, or to look at an entry
_ROW_WORK = 256  # for a row, apart from its entries
_WORK_PER_THREAD = 1 << 22  # in a call, to pay for waking a thread
_WORK_PER_CHUNK = 1 << 17  # in a batch, to pay for waiting and merging


class CpuBackend(HostBackend):
    """Computes on up to `n_threads` threads. The same calls and count give the same bits."""

    device = "cpu"
    dtype = np.float32

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        # A call takes its scratch memory from these and puts it back, so no two calls share any.
        self._idle_scoring: dict[Layout, list[tuple[Groups, views.PrefetchScratch]]] = {}
        self._idle_training: list[TrainingScratch] = []
        self._idle_thin: list[thin.ThinScratch] = []
        self._checked_rows: tuple[weakref.ref[Rows], bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the scratch memory, which holds addresses."""
        return type(self), (self.n_threads,)

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        layout, model = weights.layout, view_model(weights)
        draw = partial(preparing.draw_factors, model, layout.n_factors, key, low, high)
        self._spread(draw, layout.n_features, layout.tail * _ITEM_WORK)

    def shuffle(self, n_rows: int, key: int) -> Array:
        order, half_bits = np.empty(n_rows, dtype=np.int64), count_half_bits(n_rows)
        rounds = preparing.tabulate_rounds(key, half_bits)

        def draw(start: int, stop: int) -> None:
            scratch = np.empty(2 * preparing.SHUFFLE_BLOCK, dtype=np.int64)
            preparing.draw_order(order, n_rows, rounds, half_bits, scratch, start, stop)

        self._spread(draw, n_rows, _ROW_WORK)
        return order

    def normalize(self, rows: Rows) -> Array:
        scaled = np.empty(rows.features.shape, dtype=np.float32)
        scale = partial(preparing.scale_rows, view_rows(rows), scaled)
        self._spread(scale, len(rows), _estimate_row(rows, _ITEM_WORK))
        return scaled

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        found = np.zeros(n_features, dtype=bool)
        mark = partial(preparing.mark_features, view_rows(rows), order, found)
        self._spread(mark, len(order), _estimate_row(rows, _ITEM_WORK))
        return found

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        layout, model = weights.layout, view_model(weights)
        scores = np.empty(len(rows if order is None else order), dtype=np.float32)
        if not layout.field_aware:
            score_fm = partial(
                fm.score_rows, model, view_rows(replace(rows, fields=None)), order, scores
            )
            self._spread(score_fm, len(scores), _estimate_row(rows, layout.width))
            return scores
        if n_lanes := one_hot.choose_lanes(layout, rows):
            run = partial(one_hot.score_rows, n_lanes, model, view_rows(rows), order)
        else:
            run = partial(score_rows, *views.choose_variant(model), model, view_rows(rows), order)
        idle = self._idle_scoring.setdefault(layout, [])

        def score_span(start: int, stop: int) -> None:
            scratch = _take(idle) or (allocate_groups(layout), views.allocate_prefetch())
            run(*scratch, scores, start, stop)
            idle.append(scratch)

        self._spread(score_span, len(scores), _estimate_row(rows, layout.width))
        return scores

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, params: StepParams
    ) -> Array:
        batches = Batches(order, len(order), min(params.batch_size, len(order)))
        loss = require_kernel(params.loss, training.FUSED_LOSSES)
        inputs = LossInputs(None, loss, targets.labels, targets.weights)
        if sizes := thin.measure_batches(weights.layout, rows, batches, self.n_threads):
            return self._train_thin(weights, rows, batches, params, inputs, sizes)
        one_hot_lanes = self._choose_one_hot_lanes(weights.layout, rows)
        with self._training(weights, rows, batches, params, one_hot_lanes) as run_stages:
            return run_stages(training.FIND, training.MERGE, inputs)

    def apply_derivatives(
        self,
        weights: Weights,
        rows: Rows,
        order: Array,
        derivatives: Callable[[], Array],
        params: StepParams,
    ) -> None:
        batch = Batches(order, len(order), batch_size=len(order))

        def wait() -> LossInputs:
            return LossInputs(np.ascontiguousarray(derivatives(), dtype=np.float32))

        if sizes := thin.measure_batches(weights.layout, rows, batch, self.n_threads):
            self._train_thin(weights, rows, batch, params, wait(), sizes)
            return
        with self._training(weights, rows, batch, params) as run_stages:
            run_stages(training.FIND, training.ASSIGN, LossInputs())
            run_stages(training.LEARN, training.MERGE, wait())

    def gather_batches(
        self, rows: Rows, order: Array, batch_size: int
    ) -> Iterator[tuple[Rows, Array]]:
        """Give the rows and the order by which to score and apply each batch of `order`.

        To score and then apply reads a batch three times. So a grid's batch is copied, and only
        the copy waits for rows from all over memory. Each copy overwrites the one before, because
        fresh pages would cost as much as it saves.
        """
        parts = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
        if not rows.is_grid or rows.repeats is not None:
            yield from ((rows, part) for part in parts)
            return
        places = np.arange(min(batch_size, len(order)))
        shape = len(places), rows.max_entries
        values = None if rows.values is None else np.empty(shape, np.float32)
        gathered = Rows(np.empty(shape, rows.features.dtype), values, unit=rows.unit)
        for part in parts:
            for grid, copy in zip(rows.arrays.values(), gathered.arrays.values(), strict=True):
                preparing.gather_rows(grid, grid[0].nbytes // 4, part, len(part), copy)
            yield gathered, places[: len(part)]

    def _choose_one_hot_lanes(self, layout: Layout, rows: Rows) -> int | None:
        """The `n_lanes` to train one-hot rows with. The many calls of a fit check them once."""
        n_lanes, checked = one_hot.choose_lanes(layout, rows), self._checked_rows
        if n_lanes is None:
            return None
        if checked is None or checked[0]() is not rows:
            checked = self._checked_rows = weakref.ref(rows), one_hot.can_train(layout, rows)
        return n_lanes if checked[1] else None

    @contextmanager
    def _training(
        self,
        weights: Weights,
        rows: Rows,
        batches: Batches,
        params: StepParams,
        one_hot_lanes: int | None = None,
    ) -> Iterator[Callable[[int, int, LossInputs], Array]]:
        """Lend scratch memory to a function that runs stages of `training.py` and gives the loss.

        After an error the memory is dropped, since its slots may not be zero.
        """
        if not weights.layout.field_aware:  # They would be prefetched.
            rows = replace(rows, fields=None)
        layout, view, step = weights.layout, view_rows(rows), view_step(params, weights)
        model = view_model(weights, weights.list_state(params.optimizer)[0])
        n_lanes, has_groups = views.choose_variant(model)
        lanes = n_lanes if layout.field_aware and not one_hot_lanes else None, one_hot_lanes
        variant = *lanes, has_groups, step.second_state is not None
        row_work = _estimate_row(rows, layout.width)
        n_chunks = self._count_threads(batches.batch_size, row_work, _WORK_PER_CHUNK)
        n_entries = _count_entries(view, batches, n_chunks)
        scratch = _take(self._idle_training)
        if scratch is None or not scratch.fits(layout, n_chunks, n_entries):
            scratch = TrainingScratch(layout, n_chunks, n_entries * 5 // 4)  # Sparse rows vary.
        exchange, losses = scratch.exchange._replace(n_chunks=n_chunks), np.zeros(n_chunks)
        job = *variant, model, view, batches, step
        run = partial(training.train_batches, *job, scratch.chunks, exchange, losses)

        def run_stages(first: int, last: int, inputs: LossInputs) -> Array:
            run_threads(partial(run, inputs, first, last, start_barrier(n_chunks)), n_chunks)
            return losses.sum()

        yield run_stages
        self._idle_training.append(scratch)

    def _train_thin(
        self,
        weights: Weights,
        rows: Rows,
        batches: Batches,
        params: StepParams,
        inputs: LossInputs,
        sizes: thin.Sizes,
    ) -> Array:
        """`_training` for the loop of `thin.py`, which runs all its stages at once."""
        layout, step = weights.layout, view_step(params, weights)
        model = view_model(weights, weights.list_state(params.optimizer)[0])
        n_chunks = self._count_threads(
            sizes.n_entries + sizes.n_vectors, _ROW_WORK, _WORK_PER_CHUNK
        )
        scratch = _take(self._idle_thin)
        if scratch is None or not scratch.fits(layout, n_chunks, sizes):
            scratch = thin.ThinScratch(layout, n_chunks, thin.Sizes(*(n * 5 // 4 for n in sizes)))
        n_lanes, losses = QUAD if layout.stride % LINE else LINE, np.zeros(n_chunks)
        job = n_lanes, step.second_state is not None, model, view_rows(rows), batches, step
        run = partial(thin.train_batches, *job, scratch.saved, scratch.owners, losses, inputs)
        run_threads(partial(run, start_barrier(n_chunks)), n_chunks)
        self._idle_thin.append(scratch)
        return losses.sum()

    def _count_threads(self, n_items: int, item_work: int, work_per_thread: int) -> int:
        return max(1, min(self.n_threads, n_items, n_items * item_work // work_per_thread))

    def _spread(self, task: Callable[[int, int], None], n_items: int, item_work: int) -> None:
        run_spans(task, n_items, self._count_threads(n_items, item_work, _WORK_PER_THREAD))


def _take(idle: list[T]) -> T | None:
    try:
        return idle.pop()
    except IndexError:  # To look first would race with other threads.
        return None


def _estimate_row(rows: Rows, entry_work: int) -> int:
    """The work in an average row."""
    return int(rows.features.size) * entry_work // max(1, len(rows)) + _ROW_WORK


def _count_entries(rows: RowsView, batches: Batches, n_chunks: int) -> int:
    """The most entries in any chunk of any batch."""
    if rows.offsets is None:
        return -(-batches.batch_size // n_chunks) * rows.n_columns
    count = partial(training.count_chunk_entries, rows, batches, n_chunks)
    return max(run_threads(count, n_chunks))

"""The loop over batches. Oracle: `ReferenceBackend.train`.

Each batch is cut into *chunks*, one for each thread, and goes through five stages:

1. Find. Each chunk finds the last use of each of its features, and posts them to their owners.
2. Match. Each owner finds those of its features that several chunks hold.
3. Assign. Each chunk gives its features their slots in its gradient buffer.
4. Learn. Each chunk adds up its rows' gradients, and updates the features that it alone holds.
5. Merge. Each owner sums the slots of its shared features, and updates them.

No weight changes while a row of the batch has yet to read it, so this is the summed step exactly.
A lone chunk has nothing to post, match or merge. The first three stages need only the ids.
"""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.cpu import buffering, fm, native, one_hot, parallel, views
from ffm_gpu.backends.cpu.gradient import GradientScratch, add_row_gradient, allocate_gradient
from ffm_gpu.backends.cpu.intrinsics import keep_rolled, prefetch
from ffm_gpu.backends.cpu.native import Constant, Doubles, Floats, Longs, Single, kernel
from ffm_gpu.backends.cpu.optimizers import Step, fold_optimizer
from ffm_gpu.backends.cpu.scoring import Groups, PooledRow, allocate_groups, pool_row, score_row
from ffm_gpu.backends.cpu.views import ModelView, PrefetchList, PrefetchScratch, RowsView
from ffm_gpu.losses import LOGISTIC, SQUARED
from ffm_gpu.utils.jit import inlined

FIND, MATCH, ASSIGN, LEARN, MERGE = range(5)

FUSED_LOSSES = LOGISTIC.kernel_code, SQUARED.kernel_code
_SQUARED = SQUARED.kernel_code
_ROWS_AHEAD, _FEATURES_AHEAD = 2, 3  # how early the weights of one-hot rows are prefetched


@inlined
def _loss_and_derivative(loss: int, score: float, label: float) -> tuple[float, float]:
    """All that compiled code knows of losses. Each of `FUSED_LOSSES` has a branch here."""
    if loss == _SQUARED:
        error = score - label
        return error * error / 2, error
    odds = math.exp(-abs(score))  # of the less likely class, so that it cannot overflow
    is_positive = score > 0  # No branch could predict this.
    probability = (odds * (not is_positive) + is_positive) / (1 + odds)
    return _log1p(odds) + (is_positive - label) * score, probability - label


@inlined
def _log1p(x: float) -> float:
    """`log(1 + x)` for `x` in [0, 1], to nine digits, without the C library's branches."""
    ratio, series = x / (2 + x), 0.0
    for power in range(17, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return series * ratio


class Batches(NamedTuple):
    """The rows to learn from, `batch_size` at a time."""

    order: Longs
    n_rows: int
    batch_size: int


class LossInputs(NamedTuple):
    """Where loss derivatives come from: they are given, or else computed from each row's score."""

    derivatives: Floats = None  # by place in the order, and already weighted
    loss: int = 0
    labels: Floats = None  # by row
    row_weights: Floats = None


class ChunkScratch(NamedTuple):
    """The memory of one chunk of each batch."""

    groups: Groups
    gradient: GradientScratch
    buffer: buffering.GradientBuffer
    prefetching: PrefetchScratch


ChunkScratches: TypeAlias = Annotated[Any, native.pointer_to(ChunkScratch)]


class TrainingScratch:
    """Memory for `n_chunks` chunks of up to `n_entries` entries each, to keep between calls."""

    def __init__(self, layout: Layout, n_chunks: int, n_entries: int) -> None:
        self._layout, self._n_chunks, self._n_entries = layout, n_chunks, n_entries
        self.chunks = native.pack([_allocate_chunk(layout, n_entries) for _ in range(n_chunks)])
        n_local_ids = buffering.count_local_ids(layout, n_entries)
        self.exchange = parallel.allocate_exchange(n_chunks, n_local_ids)

    def fits(self, layout: Layout, n_chunks: int, n_entries: int) -> bool:
        is_large_enough = n_chunks <= self._n_chunks and n_entries <= self._n_entries
        return is_large_enough and layout == self._layout


def _allocate_chunk(layout: Layout, n_entries: int) -> ChunkScratch:
    return ChunkScratch(
        allocate_groups(layout),
        allocate_gradient(layout, n_entries),
        buffering.allocate_buffer(layout, n_entries),
        views.allocate_prefetch(),
    )


@native.specialized
def train_batches(
    n_lanes: Constant,
    one_hot_lanes: Constant,
    has_groups: Constant,
    takes_any_optimizer: Constant,
    model: ModelView,
    rows: RowsView,
    batches: Batches,
    step: Step,
    scratches: ChunkScratches,
    exchange: parallel.Exchange,
    losses: Doubles,
    inputs: LossInputs,
    first_stage: int,
    last_stage: int,
    barrier: parallel.Barrier,
    thread: int,
) -> None:
    """One thread's part in these stages of every batch. Adds each chunk's loss to `losses`.

    One-hot rows have `one_hot_lanes` in place of `n_lanes`. A plain FM has neither.
    """
    model, step = views.fold_groups(model, has_groups), fold_optimizer(step, takes_any_optimizer)
    phase, is_shared = 0, barrier.n_chunks > 1
    # Where nothing is awaited between them, assigning and learning are one phase, to save a wait.
    is_fused = first_stage <= ASSIGN < last_stage
    for batch in range(0, batches.n_rows, batches.batch_size):
        for stage in range(first_stage, last_stage + 1):
            if stage == ASSIGN and is_fused:
                continue
            task = parallel.claim_task(barrier, phase, thread)
            while task != parallel.NO_TASK:
                chunk, scratch = cut_chunk(batches, batch, task, barrier.n_chunks), scratches[task]
                if stage == FIND:
                    buffering.find_last_uses(model, rows, scratch.buffer, chunk)
                    if is_shared:
                        parallel.post_features(exchange, task, scratch.buffer)
                elif stage == MATCH and is_shared:
                    parallel.match_posts(exchange, task, scratch.buffer.directory)
                elif stage == ASSIGN or (stage == LEARN and is_fused):
                    if is_shared:
                        parallel.hold_shared(exchange, task, scratch.buffer)
                    if one_hot_lanes is None:
                        buffering.assign_slots(rows, scratch.buffer, chunk)
                if stage == LEARN:
                    if one_hot_lanes is not None:
                        loss = _learn_one_hot(
                            model, rows, chunk, inputs, step, scratch, one_hot_lanes
                        )
                    elif n_lanes is not None:
                        loss = _learn(model, rows, chunk, inputs, step, scratch, n_lanes)
                    else:
                        loss = _learn_fm(model, rows, chunk, inputs, step, scratch)
                    losses[task] += loss
                    if is_shared:
                        parallel.post_slots(exchange, task, model, rows, scratch.buffer)
                elif stage == MERGE and is_shared:
                    parallel.merge_posts(exchange, task, model, step)
                task = parallel.next_task(barrier, phase, thread)
            phase += 1


@inlined
def _learn(
    model: ModelView,
    rows: RowsView,
    chunk: buffering.Chunk,
    inputs: LossInputs,
    step: Step,
    scratch: ChunkScratch,
    n_lanes: int,
) -> float:
    """Learn from the rows of a chunk, one by one, and give their weighted loss."""
    groups, gradient, buffer, prefetching = scratch
    assignments = buffer.assignments
    total_loss = total_derivative = 0.0
    for place in range(chunk.start, chunk.stop):
        row = pool_row(model, rows, chunk.order[place], groups, n_lanes)
        opened = buffering.open_row(model, rows, row, buffer, assignments, gradient.slots)
        assignments = assignments + (row.stop - row.start)

        # Scoring prefetches what this row's updates need, and the gradient what the next row needs.
        prefetch_later_row(rows, chunk, inputs, place)
        n_due = buffering.list_accumulators(model, rows, opened, buffer, prefetching.records)
        buffering.prefetch_more_state(model, opened, buffer, step)
        due = PrefetchList(prefetching.records, n_due)
        upcoming = PrefetchList(prefetching.records + n_due, 0)
        if place + 1 < chunk.end:
            next_row = chunk.order[place + 1]
            upcoming = views.list_cold_records(model, rows, next_row, prefetching, upcoming.records)
        if place + 1 < chunk.stop:
            cold = prefetching.cold_entries
            upcoming = buffering.add_cold_slots(model, buffer, assignments, cold, upcoming)
            if inputs.derivatives and model.accumulators:  # No scoring will prefetch them.
                ids = rows.features + views.get_span(rows, chunk.order[place + 1])[0]
                upcoming = buffering.add_cold_accumulators(model, ids, assignments, cold, upcoming)

        if inputs.derivatives:
            derivative = float(inputs.derivatives[place])
        else:
            score = score_row(model, rows, row, due, n_lanes)
            loss, derivative = weigh_loss(inputs, chunk.order[place], score)
            total_loss += loss
        total_derivative += derivative
        derivative32 = np.float32(derivative)
        add_row_gradient(model, rows, row, derivative32, step, gradient, upcoming, n_lanes)
        buffering.apply_due(model, rows, opened, buffer, step)
    buffering.learn_bias(model, buffer, step, total_derivative, chunk.stop - chunk.start)
    return total_loss


@inlined
def _learn_fm(
    model: ModelView,
    rows: RowsView,
    chunk: buffering.Chunk,
    inputs: LossInputs,
    step: Step,
    scratch: ChunkScratch,
) -> float:
    """`_learn` for a model that is not field-aware."""
    groups, gradient, buffer, _ = scratch
    assignments, earlier = buffer.assignments, gradient.earlier
    total_loss = total_derivative = 0.0
    for place in range(chunk.start, chunk.stop):
        prefetch_later_row(rows, chunk, inputs, place)
        fm.prefetch_records(model, rows, chunk.order, place, chunk.end)
        span = start, stop = views.get_span(rows, chunk.order[place])
        row = PooledRow(groups, start, stop, False)
        opened = buffering.open_row(model, rows, row, buffer, assignments, gradient.slots)
        assignments = assignments + (stop - start)
        buffering.prefetch_more_state(model, opened, buffer, step)

        score = fm.score_row(model, rows, start, stop, earlier)
        if inputs.derivatives:
            derivative = float(inputs.derivatives[place])
        else:
            loss, derivative = weigh_loss(inputs, chunk.order[place], score)
            total_loss += loss
        total_derivative += derivative
        derivative32 = np.float32(derivative)
        fm.add_row_gradient(model, rows, span, earlier, derivative32, step, gradient.slots)
        buffering.apply_due(model, rows, opened, buffer, step)
    buffering.learn_bias(model, buffer, step, total_derivative, chunk.stop - chunk.start)
    return total_loss


@inlined
def _learn_one_hot(
    model: ModelView,
    rows: RowsView,
    chunk: buffering.Chunk,
    inputs: LossInputs,
    step: Step,
    scratch: ChunkScratch,
    n_lanes: int,
) -> float:
    """`_learn` for one-hot rows. A feature's slot is its local id, and updates follow all rows."""
    records, slots, buffer = scratch.groups[0].records, scratch.gradient.slots, scratch.buffer
    n_fields, n_ids = model.group_size, buffer.n_local_ids[0]
    one_hot.fill_last_block(model, scratch.groups, n_lanes)
    total_loss = total_derivative = 0.0
    entry, n_seen = 0, buffering.BIAS + 1
    for place in range(chunk.start, chunk.stop):
        _prefetch_label(chunk, inputs, place)
        for field in range(n_fields):
            keep_rolled()
            local_id = buffer.assignments[entry + field]
            records[field] = views.get_record(model, buffer.features[local_id])
            slots[field] = buffering.get_slot(model, buffer, local_id)
        score = one_hot.score_row(model, records, rows.unit, n_lanes)
        loss, derivative = weigh_loss(inputs, chunk.order[place], score)
        total_loss += loss
        total_derivative += derivative

        entry, first = entry + n_fields, n_seen
        while n_seen < n_ids and buffer.first_entries[n_seen] < entry + _ROWS_AHEAD * n_fields:
            n_seen += 1
        new = buffer.features + first, buffering.get_slot(model, buffer, first), n_seen - first
        derivative32 = np.float32(derivative)
        one_hot.add_row_gradient(model, records, slots, derivative32, rows.unit, new, n_lanes)

    for local_id in range(buffering.BIAS + 1, n_ids):
        feature, field = buffer.features[local_id], buffer.first_entries[local_id] % n_fields
        slot, buffer.slot_numbers[local_id] = buffering.get_slot(model, buffer, local_id), local_id
        upcoming = buffer.features[min(local_id + _FEATURES_AHEAD, n_ids - 1)]
        one_hot.finish_slot(model, step, feature, field, slot, upcoming)
        if buffer.last_entries[local_id] != buffering.NEVER:
            buffering.apply_slot(model, step, feature, slot, buffering.FULL_MASK)
    buffering.learn_bias(model, buffer, step, total_derivative, chunk.stop - chunk.start)
    return total_loss


@inlined
def weigh_loss(inputs: LossInputs, row: int, score: Single) -> tuple[float, float]:
    """A row's loss and its derivative, times the row's weight."""
    weight = inputs.row_weights[row] if inputs.row_weights else 1.0
    loss, derivative = _loss_and_derivative(inputs.loss, np.float64(score), inputs.labels[row])
    return weight * loss, weight * derivative


@inlined
def prefetch_later_row(
    rows: RowsView, chunk: buffering.Chunk, inputs: LossInputs, place: int
) -> None:
    views.prefetch_entries(rows, chunk.order, place, chunk.end)
    _prefetch_label(chunk, inputs, place)


@inlined
def _prefetch_label(chunk: buffering.Chunk, inputs: LossInputs, place: int) -> None:
    row = chunk.order[min(place + views.ROWS_AHEAD, chunk.end - 1)]
    if inputs.labels:
        prefetch(inputs.labels + row)
    if inputs.row_weights:
        prefetch(inputs.row_weights + row)


@kernel
def count_chunk_entries(rows: RowsView, batches: Batches, n_chunks: int, index: int) -> int:
    """The most entries that the chunk at `index` has in any batch."""
    most = 0
    for batch in range(0, batches.n_rows, batches.batch_size):
        chunk, n_entries = cut_chunk(batches, batch, index, n_chunks), 0
        for place in range(chunk.start, chunk.stop):
            first, last = views.get_span(rows, chunk.order[place])
            n_entries += last - first
        most = max(most, n_entries)
    return most


@inlined
def cut_chunk(batches: Batches, batch: int, index: int, n_chunks: int) -> buffering.Chunk:
    """One chunk of the batch that starts at the place `batch` of the order."""
    n_rows = min(batches.batch_size, batches.n_rows - batch)
    start, stop = batch + n_rows * index // n_chunks, batch + n_rows * (index + 1) // n_chunks
    return buffering.Chunk(batches.order, start, stop, batches.n_rows)

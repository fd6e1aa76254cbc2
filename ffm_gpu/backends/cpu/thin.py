"""The loop over batches of *thin* rows, which have few entries or few of a model's fields.

Such a row uses only a few vectors of each record. To pool it, and to keep a slot for each feature
as `training.py` does, would cost more than its arithmetic. Here a batch has two stages:

1. Score. Each chunk scores its rows pair by pair, and saves the vectors that each entry met.
2. Update. Each owner sorts the entries of its features. It sums one feature's gradient at a time
   from the saved vectors, and updates the lines that this has reached.

Entries are numbered through the batch. The bits do not depend on the number of threads.
"""

import math
from operator import le
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, Layout
from ffm_gpu.backends.cpu import native, parallel, views
from ffm_gpu.backends.cpu.buffering import Chunk
from ffm_gpu.backends.cpu.intrinsics import add_to, load, prefetch, store, total, zeros
from ffm_gpu.backends.cpu.native import (
    Constant,
    Doubles,
    Flags,
    Floats,
    Ints,
    Longs,
    Single,
    allocate,
)
from ffm_gpu.backends.cpu.optimizers import Step, fold_optimizer, has_more_state, update_columns
from ffm_gpu.backends.cpu.training import (
    Batches,
    LossInputs,
    cut_chunk,
    prefetch_later_row,
    weigh_loss,
)
from ffm_gpu.backends.cpu.views import ModelView, RowsView, get_record, get_span
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.utils.jit import inlined

_SCORE, _UPDATE = range(2)
_ROWS_AHEAD, _ENTRIES_AHEAD = 2, 8  # how early weights are prefetched in each stage
_FEW_ENTRIES, _THIN_SHARE = 4, 0.2  # of the fields; the two loops were as fast at about these
_SMALL_SCRATCH = 2**24  # numbers


class Saved(NamedTuple):
    """What scoring leaves for the updates."""

    # By entry. A row's come first in its span, and then `PADDING` features.
    features: Ints
    columns: Ints  # where the vectors for its field start in a record
    values: Floats
    rows: Ints  # its row in the batch
    # By row of the batch.
    derivatives: Floats
    first_entries: Longs
    n_entries: Ints
    first_vectors: Longs
    # For each entry `a` in turn, `x_b V[j_b, f_a]` for each other entry `b` of its row.
    vectors: Floats


class OwnerScratch(NamedTuple):
    """The memory of one owner of features. The first three are all zeros between uses."""

    directory: Ints  # by feature: its count of entries, and then where they go in `entries`
    slot: Floats  # a record, for the gradient of the feature in hand
    is_listed: Flags  # by line of the slot
    lines: Ints  # the lines of the slot that are in use
    features: Ints  # the distinct ones
    unsorted: Ints  # its entries,
    entries: Ints  # and the same sorted by feature


OwnerScratches: TypeAlias = Annotated[Any, native.pointer_to(OwnerScratch)]


class Sizes(NamedTuple):
    """The most that any batch has."""

    n_rows: int
    n_entries: int
    n_vectors: int


def measure_batches(layout: Layout, rows: Rows, batches: Batches, n_threads: int) -> Sizes | None:
    """The sizes of the memory that this module's loop needs for these batches.

    None unless the rows train faster here, and what is saved stays within bounds.
    """
    order, n_rows, batch_size = batches
    # Between threads, the saved vectors of a narrow model cost more to pass on than they save.
    most = max(_FEW_ENTRIES if n_threads == 1 else 0, layout.n_fields * _THIN_SHARE)
    if (
        layout.whole is not layout
        or not layout.field_aware
        or rows.features.size > most * len(rows)
    ):
        return None
    if rows.offsets is None:
        n_entries = batch_size * rows.max_entries
        n_vectors = n_entries * max(0, rows.max_entries - 1)
    else:
        lengths = rows.offsets[order + 1] - rows.offsets[order]
        counts, starts = (lengths, lengths * (lengths - 1)), np.arange(0, n_rows, batch_size)
        n_entries, n_vectors = (int(np.add.reduceat(each, starts).max()) for each in counts)
    fits = n_vectors * layout.stride <= max(_SMALL_SCRATCH, math.prod(layout.shape))
    is_thin = n_vectors <= n_entries * most  # The mean above would hide a few long rows.
    return Sizes(batch_size, n_entries, n_vectors) if fits and is_thin else None


class ThinScratch:
    """Memory to keep between calls."""

    def __init__(self, layout: Layout, n_chunks: int, sizes: Sizes) -> None:
        self._layout, self._n_chunks, self._sizes = layout, n_chunks, sizes
        n_rows, n_entries, n_vectors = sizes
        self.saved = Saved(
            features=allocate(n_entries, np.int32),
            columns=allocate(n_entries, np.int32),
            values=allocate(n_entries, np.float32),
            rows=allocate(n_entries, np.int32),
            derivatives=allocate(n_rows, np.float32),
            first_entries=allocate(n_rows, np.int64),
            n_entries=allocate(n_rows, np.int32),
            first_vectors=allocate(n_rows, np.int64),
            vectors=allocate(n_vectors * layout.stride, np.float32),
        )
        self.owners = native.pack([_allocate_owner(layout, n_entries) for _ in range(n_chunks)])

    def fits(self, layout: Layout, n_chunks: int, sizes: Sizes) -> bool:
        is_large_enough = n_chunks <= self._n_chunks and all(map(le, sizes, self._sizes))
        return is_large_enough and layout == self._layout


def _allocate_owner(layout: Layout, n_entries: int) -> OwnerScratch:
    return OwnerScratch(
        directory=allocate(layout.n_features, np.int32),
        slot=allocate(layout.width, np.float32),
        is_listed=allocate(layout.width // LINE, np.uint8),
        lines=allocate(layout.width // LINE + 1, np.int32),  # Lists are written one past their end.
        features=allocate(n_entries + 1, np.int32),
        unsorted=allocate(n_entries + 1, np.int32),
        entries=allocate(n_entries, np.int32),
    )


@native.specialized
def train_batches(
    n_lanes: Constant,
    takes_any_optimizer: Constant,
    model: ModelView,
    rows: RowsView,
    batches: Batches,
    step: Step,
    saved: Saved,
    owners: OwnerScratches,
    losses: Doubles,
    inputs: LossInputs,
    barrier: parallel.Barrier,
    thread: int,
) -> None:
    """One thread's part in every batch. `n_lanes` divides `model.stride`."""
    step, phase = fold_optimizer(step, takes_any_optimizer), 0
    for batch in range(0, batches.n_rows, batches.batch_size):
        n_rows = min(batches.batch_size, batches.n_rows - batch)
        for stage in range(_UPDATE + 1):
            task = parallel.claim_task(barrier, phase, thread)
            while task != parallel.NO_TASK:
                if stage == _SCORE:
                    chunk = cut_chunk(batches, batch, task, barrier.n_chunks)
                    losses[task] += _score(model, rows, batch, chunk, inputs, saved, n_lanes)
                else:
                    n_own = _sort_entries(saved, n_rows, owners[task], task, barrier.n_chunks)
                    _update(model, step, saved, owners[task], n_own, n_lanes)
                    if task == 0:
                        _update_bias(model, step, saved, owners[task].slot, n_rows)
                task = parallel.next_task(barrier, phase, thread)
            phase += 1


@inlined
def _score(
    model: ModelView,
    rows: RowsView,
    batch: int,
    chunk: Chunk,
    inputs: LossInputs,
    saved: Saved,
    n_lanes: int,
) -> float:
    """Fill `saved` for the rows of a chunk, and give their weighted loss."""
    first = first_vector = 0
    total_loss = 0.0
    for place in range(batch, chunk.stop):
        start, stop = get_span(rows, chunk.order[place])
        if place >= chunk.start:
            prefetch_later_row(rows, chunk, inputs, place)
            if place + _ROWS_AHEAD < chunk.stop and not views.is_cached(model):
                _prefetch_vectors(model, rows, chunk.order[place + _ROWS_AHEAD])
            row = place - batch
            n_entries = _save_entries(model, rows, (start, stop), saved, row, first)
            saved.first_entries[row], saved.n_entries[row] = first, n_entries
            saved.first_vectors[row] = first_vector
            score = _score_row(model, saved, row, n_lanes)
            if inputs.derivatives:
                saved.derivatives[row] = inputs.derivatives[place]
            else:
                loss, saved.derivatives[row] = weigh_loss(inputs, chunk.order[place], score)
                total_loss += loss
        first += stop - start
        first_vector += (stop - start) * (stop - start - 1)
    return total_loss


@inlined
def _save_entries(
    model: ModelView, rows: RowsView, span: tuple[int, int], saved: Saved, row: int, first: int
) -> int:
    """Copy a row's entries to those from `first` on, and count those that are no padding."""
    start, stop = span
    end = first
    for entry in range(start, stop):
        saved.features[first + entry - start] = PADDING
        saved.features[end], saved.values[end] = rows.features[entry], views.get_value(rows, entry)
        saved.columns[end], saved.rows[end] = _get_field(rows, entry, start) * model.stride, row
        end += rows.features[entry] != PADDING
    return end - first


@inlined
def _get_field(rows: RowsView, entry: int, start: int) -> int:
    return rows.fields[entry] if rows.fields else entry - start


@inlined
def _prefetch_vectors(model: ModelView, rows: RowsView, row: int) -> None:
    start, stop = get_span(rows, row)
    for entry in range(start, stop):
        record = get_record(model, rows.features[entry])
        prefetch(record + model.tail)
        if not rows.fields:
            for column in range(0, model.tail, LINE):
                prefetch(record + column)
            continue
        for lane in range(0, model.stride, LINE):
            for other in range(start, stop):
                if other != entry:
                    prefetch(record + (rows.fields[other] * model.stride + lane))


@inlined
def _score_row(model: ModelView, saved: Saved, row: int, n_lanes: int) -> Single:
    """Compute a row's raw score, and save its vectors meanwhile."""
    first, n_entries = saved.first_entries[row], saved.n_entries[row]
    features, columns, values = saved.features + first, saved.columns + first, saved.values + first
    vectors, length = saved.vectors + saved.first_vectors[row] * model.stride, n_entries - 1
    linear, pairs = get_record(model, model.n_features)[model.tail], zeros(n_lanes)
    for a in range(n_entries):
        linear += get_record(model, features[a])[model.tail] * values[a]
    for lane in range(0, model.stride, n_lanes):
        for a in range(1, n_entries):
            record, column = get_record(model, features[a]) + lane, columns[a] + lane
            for b in range(a):
                own = load(record + columns[b], n_lanes) * values[a]
                mirror = load(get_record(model, features[b]) + column, n_lanes) * values[b]
                store(vectors + ((a * length + b) * model.stride + lane), mirror)
                store(vectors + ((b * length + a - 1) * model.stride + lane), own)
                pairs += own * mirror
    return linear + total(pairs)


@inlined
def _sort_entries(
    saved: Saved, n_rows: int, scratch: OwnerScratch, owner: int, n_owners: int
) -> int:
    """Fill `scratch.entries` by a stable counting sort, and count them."""
    directory, n_own, n_features, end = scratch.directory, 0, 0, 0
    for entry in range(saved.first_entries[n_rows - 1] + saved.n_entries[n_rows - 1]):
        feature, scratch.unsorted[n_own] = saved.features[entry], entry
        n_own += (feature != PADDING) & (parallel.get_owner(feature, n_owners) == owner)
    for index in range(n_own):
        scratch.features[n_features] = feature = saved.features[scratch.unsorted[index]]
        n_features += directory[feature] == 0
        directory[feature] += 1
    for index in range(n_features):
        feature = scratch.features[index]
        directory[feature], end = end, end + directory[feature]
    for index in range(n_own):
        feature = saved.features[scratch.unsorted[index]]
        scratch.entries[directory[feature]] = scratch.unsorted[index]
        directory[feature] += 1
    for index in range(n_features):
        directory[scratch.features[index]] = 0
    return n_own


@inlined
def _update(
    model: ModelView, step: Step, saved: Saved, scratch: OwnerScratch, n_own: int, n_lanes: int
) -> None:
    """Update the features of the sorted entries."""
    slot, index = scratch.slot, 0
    while index < n_own:
        feature = saved.features[scratch.entries[index]]
        record, linear, n_rows, last_row = get_record(model, feature), np.float32(0), 0, -1
        n_lines = _list_line(scratch, model.tail, 0)
        while index < n_own and saved.features[scratch.entries[index]] == feature:
            if index + _ENTRIES_AHEAD < n_own:
                _prefetch_entry(model, step, saved, scratch.entries[index + _ENTRIES_AHEAD])
            entry = scratch.entries[index]
            vectors, columns, n_others, own = _find_partners(model, saved, entry)
            slope = saved.derivatives[saved.rows[entry]] * saved.values[entry]
            for lane in range(0, model.stride, n_lanes):
                for other in range(n_others):
                    column = columns[other + (other >= own)] + lane
                    partner = load(vectors + (other * model.stride + lane), n_lanes)
                    add_to(
                        slot + column, partner * slope + load(record + column, n_lanes) * step.l2
                    )
                    n_lines = _list_line(scratch, column, n_lines)
            linear += slope + step.l2 * record[model.tail]
            n_rows, last_row = n_rows + (saved.rows[entry] != last_row), saved.rows[entry]
            index += 1
        slot[model.tail] = linear if step.is_linear else 0
        for line in range(n_lines):
            start, scratch.is_listed[scratch.lines[line]] = scratch.lines[line] * LINE, 0
            update_columns(model, step, feature, slot, np.float32(n_rows), start, start + LINE)


@inlined
def _list_line(scratch: OwnerScratch, column: int, n_lines: int) -> int:
    """List the line of `column` unless it is listed, and give the new count."""
    scratch.lines[n_lines] = line = column // LINE
    is_new, scratch.is_listed[line] = 1 - scratch.is_listed[line], 1
    return n_lines + bool(is_new)


@inlined
def _find_partners(model: ModelView, saved: Saved, entry: int) -> tuple[Floats, Ints, int, int]:
    """An entry's saved vectors; its row's columns, their count less one, and its place in them."""
    row = saved.rows[entry]
    own, n_others = entry - saved.first_entries[row], saved.n_entries[row] - 1
    vectors = saved.vectors + (saved.first_vectors[row] + own * n_others) * model.stride
    return vectors, saved.columns + saved.first_entries[row], n_others, own


@inlined
def _prefetch_entry(model: ModelView, step: Step, saved: Saved, entry: int) -> None:
    vectors, columns, n_others, own = _find_partners(model, saved, entry)
    for lane in range(0, n_others * model.stride + LINE - 1, LINE):
        prefetch(vectors + lane)
    offset = saved.features[entry] * model.width
    _prefetch_line(model, step, offset + model.tail)
    for lane in range(0, model.stride, LINE):
        for other in range(n_others):
            _prefetch_line(model, step, offset + columns[other + (other >= own)] + lane)


@inlined
def _prefetch_line(model: ModelView, step: Step, offset: int) -> None:
    """Prefetch the line at `offset` in each table. A null table is harmless."""
    prefetch(model.table + offset)
    prefetch(model.accumulators + offset)
    if has_more_state(step):
        prefetch(step.second_state + offset)
        prefetch(step.third_state + offset)


@inlined
def _update_bias(model: ModelView, step: Step, saved: Saved, slot: Floats, n_rows: int) -> None:
    derivative, start = 0.0, model.tail // LINE * LINE
    for row in range(n_rows):
        derivative += saved.derivatives[row]
    slot[model.tail] = derivative if step.is_linear else 0
    update_columns(model, step, model.n_features, slot, np.float32(n_rows), start, start + LINE)

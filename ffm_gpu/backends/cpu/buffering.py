"""The gradient buffer, in which one chunk of a batch sums the gradient of each of its features.

A feature's sum lies in a *slot*, which is laid out like a record. The feature can be updated as
soon as the last row that holds it has added to the slot, while its record is still in the cache.
So two passes over the chunk's ids come before any arithmetic:

1. `find_last_uses` gives each distinct feature a *local id*, and finds its last entry.
2. `assign_slots` gives it a slot from its first entry to its last. Most features occur once, and
   these pass through the same few slots.

A row with few of the fields reaches few lines of a slot. So each slot has a *mask* of the parts in
use, and only those are applied. The other parts, and all of a free slot, are zero.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.base import LINE, Layout
from ffm_gpu.backends.cpu import views
from ffm_gpu.backends.cpu.intrinsics import add_to, load, prefetch, store, zeros
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Ints, Longs, allocate
from ffm_gpu.backends.cpu.optimizers import Step, has_more_state, update_columns
from ffm_gpu.backends.cpu.scoring import PooledRow
from ffm_gpu.backends.cpu.views import ModelView, PrefetchList, RowsView, get_span
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.utils.jit import inlined, trailing_zeros

PADDING_ID, BIAS = 0, 1
"""The two local ids, and slots, that every chunk has. The slot of padding is never applied."""

NEVER = -1
"""The last entry of a feature that its chunk must not update."""

_CACHED_DIRECTORY = 1 << 16  # A directory of so few features needs no prefetching.
_DIRECTORY_AHEAD = 4  # rows

_SHORT_SLOT = 4 * LINE  # up to which masks cost more than they save
_MASK_BITS = 62  # Adding to a mask never reaches the sign of an int64.
FULL_MASK = (1 << _MASK_BITS) - 1


class Chunk(NamedTuple):
    """One thread's part of a batch: the rows at the places `start:stop` of `order`."""

    order: Longs
    start: int
    stop: int
    end: int  # of the order, up to which rows may be prefetched


class GradientBuffer(NamedTuple):
    # By feature, `PADDING` too: its local id during the first pass, and otherwise 0.
    directory: Ints
    # By entry of the chunk: its local id after the first pass. After the second, the number of its
    # slot, followed by one bit that says whether it is the last entry of its feature.
    assignments: Ints
    # By local id.
    features: Ints
    first_entries: Longs
    last_entries: Longs
    slot_numbers: Ints
    n_local_ids: Longs  # one number
    # By slot.
    slots: Floats
    masks: Longs
    # Lists.
    free_slots: Ints  # a stack, so that the slot taken next is in the cache
    due_entries: Ints  # those of the row in hand that are their feature's last


class OpenRow(NamedTuple):
    """The row in hand, as the buffer sees it."""

    features: Ints  # by entry of the row
    assignments: Ints
    mask: int  # the parts of its slots that it adds to
    n_due: int  # the length of `due_entries`


def count_local_ids(layout: Layout, n_entries: int) -> int:
    """The most that a chunk of `n_entries` can need."""
    return min(n_entries, layout.n_features) + 2


def allocate_buffer(layout: Layout, n_entries: int) -> GradientBuffer:
    n_ids = count_local_ids(layout, n_entries) + 1  # Lists are written one past their end.
    return GradientBuffer(
        directory=allocate(layout.n_features + 2, np.int32)[-PADDING:],
        assignments=allocate(n_entries, np.int32),
        features=allocate(n_ids, np.int32),
        first_entries=allocate(n_ids, np.int64),
        last_entries=allocate(n_ids, np.int64),
        slot_numbers=allocate(n_ids, np.int32),
        n_local_ids=allocate(1, np.int64),
        slots=allocate(n_ids * layout.width, np.float32),
        masks=allocate(n_ids, np.int64),
        free_slots=allocate(n_ids, np.int32),
        due_entries=allocate(n_ids, np.int32),
    )


@inlined
def find_last_uses(model: ModelView, rows: RowsView, buffer: GradientBuffer, chunk: Chunk) -> None:
    """Start the buffer afresh, and find each feature's last use in the rows of `chunk`."""
    order, start, stop, end = chunk
    n_entries, n_ids = 0, BIAS + 1
    for place in range(start, stop):
        views.prefetch_entries(rows, order, place, end)
        if model.n_features > _CACHED_DIRECTORY and place + _DIRECTORY_AHEAD < end:
            first, last = get_span(rows, order[place + _DIRECTORY_AHEAD])
            for entry in range(first, last):
                prefetch(buffer.directory + rows.features[entry])
        first, last = get_span(rows, order[place])
        for entry in range(first, last):
            feature = rows.features[entry]
            local_id = buffer.directory[feature]
            is_new = (local_id == 0) & (feature != PADDING)  # No branch could predict this.
            local_id += is_new * n_ids
            buffer.directory[feature] = buffer.assignments[n_entries] = local_id
            # What is written for the next id stays there only if this feature is new.
            buffer.features[n_ids], buffer.first_entries[n_ids] = feature, n_entries
            buffer.last_entries[local_id] = n_entries
            n_ids += is_new
            n_entries += 1
    for local_id in range(BIAS + 1, n_ids):
        buffer.directory[buffer.features[local_id]] = 0
    buffer.features[BIAS], buffer.last_entries[BIAS] = model.n_features, n_entries
    buffer.last_entries[PADDING_ID] = NEVER
    buffer.slot_numbers[PADDING_ID], buffer.slot_numbers[BIAS] = PADDING_ID, BIAS
    buffer.first_entries[n_ids] = n_entries  # beyond every row
    buffer.n_local_ids[0] = n_ids


@inlined
def assign_slots(rows: RowsView, buffer: GradientBuffer, chunk: Chunk) -> None:
    """Turn the local ids in `buffer.assignments` into slots."""
    n_slots = n_ids = BIAS + 1
    n_free = row_stop = 0
    for place in range(chunk.start, chunk.stop):
        first, last = get_span(rows, chunk.order[place])
        row_start, row_stop = row_stop, row_stop + (last - first)
        # Local ids rise in the order of their first entries.
        while buffer.first_entries[n_ids] < row_stop:
            is_reused = n_free > 0
            n_free -= is_reused
            buffer.slot_numbers[n_ids] = buffer.free_slots[n_free] if is_reused else n_slots
            n_slots += not is_reused
            n_ids += 1
        for entry in range(row_start, row_stop):
            local_id = buffer.assignments[entry]
            slot, is_last = buffer.slot_numbers[local_id], buffer.last_entries[local_id] == entry
            buffer.assignments[entry] = (slot << 1) + is_last
            buffer.free_slots[n_free] = slot  # It stays on the stack only after its last entry.
            n_free += is_last


@inlined
def get_slot(model: ModelView, buffer: GradientBuffer, number: int) -> Floats:
    return buffer.slots + number * model.width


@inlined
def open_row(
    model: ModelView,
    rows: RowsView,
    row: PooledRow,
    buffer: GradientBuffer,
    assignments: Ints,
    slots: FloatPointers,
) -> OpenRow:
    """Fill `slots` for the entries of a row, which have these `assignments`."""
    n_entries, n_due, mask = row.stop - row.start, 0, FULL_MASK
    for entry in range(n_entries):
        slots[entry] = get_slot(model, buffer, assignments[entry] >> 1)
        buffer.due_entries[n_due] = entry
        n_due += assignments[entry] & 1
    if _uses_masks(model, rows):
        mask = _mask_column(model.tail, model.width)
        for index in range(model.n_groups):
            for line in range(row.groups[index].counts[0].n_lines):
                mask |= _mask_column(row.groups[index].lines[line], model.width)
        for entry in range(n_entries):
            buffer.masks[assignments[entry] >> 1] |= mask
    return OpenRow(rows.features + row.start, assignments, mask, n_due)


@inlined
def list_accumulators(
    model: ModelView, rows: RowsView, row: OpenRow, buffer: GradientBuffer, records: FloatPointers
) -> int:
    """List the accumulators of the due entries. Prefetches now the parts outside the row's mask."""
    n_records = min(row.n_due, views.MAX_PREFETCHED) if model.accumulators else 0
    for index in range(n_records):
        entry = buffer.due_entries[index]
        offset = row.features[entry] * model.width
        records[index] = model.accumulators + offset
        if _uses_masks(model, rows):
            outside = buffer.masks[row.assignments[entry] >> 1] & ~row.mask
            prefetch_parts(model.accumulators + offset, outside, model.width)
            prefetch_parts(model.table + offset, outside, model.width)
    return n_records


@inlined
def prefetch_more_state(model: ModelView, row: OpenRow, buffer: GradientBuffer, step: Step) -> None:
    """Prefetch the due entries' records in the optimiser's other tables."""
    if has_more_state(step):
        for index in range(row.n_due):
            offset = row.features[buffer.due_entries[index]] * model.width
            prefetch_parts(step.second_state + offset, row.mask, model.width)
            if step.third_state:
                prefetch_parts(step.third_state + offset, row.mask, model.width)


@inlined
def add_cold_slots(
    model: ModelView, buffer: GradientBuffer, assignments: Ints, entries: Ints, cold: PrefetchList
) -> PrefetchList:
    """Add their slots to the records of a row's cold `entries`."""
    slots = cold.records + cold.n_records
    for index in range(cold.n_records):
        slots[index] = get_slot(model, buffer, assignments[entries[index]] >> 1)
    return PrefetchList(cold.records, 2 * cold.n_records)


@inlined
def add_cold_accumulators(
    model: ModelView, features: Ints, assignments: Ints, entries: Ints, cold: PrefetchList
) -> PrefetchList:
    """After `add_cold_slots`, add the accumulators of those entries that will be due."""
    n_records = cold.n_records
    for index in range(cold.n_records // 2):
        cold.records[n_records] = model.accumulators + features[entries[index]] * model.width
        n_records += assignments[entries[index]] & 1
    return PrefetchList(cold.records, n_records)


@inlined
def apply_due(
    model: ModelView, rows: RowsView, row: OpenRow, buffer: GradientBuffer, step: Step
) -> None:
    """Update the features whose last use is this row."""
    for index in range(row.n_due):
        entry = buffer.due_entries[index]
        number = row.assignments[entry] >> 1
        slot, mask = get_slot(model, buffer, number), take_mask(model, rows, buffer, number)
        apply_slot(model, step, row.features[entry], slot, mask)


@inlined
def learn_bias(
    model: ModelView, buffer: GradientBuffer, step: Step, derivative: float, n_rows: int
) -> None:
    """The bias is the linear weight of a feature that every row holds, and has no L2."""
    slot = get_slot(model, buffer, BIAS)
    slot[model.tail] = derivative if step.is_linear else 0
    slot[model.tail + 1] = n_rows if step.counts_rows else 0
    buffer.masks[BIAS] = _mask_column(model.tail, model.width)
    if buffer.last_entries[BIAS] != NEVER:
        apply_slot(model, step, model.n_features, slot, buffer.masks[BIAS])


@inlined
def _uses_masks(model: ModelView, rows: RowsView) -> bool:
    """The rows of a grid use all of every slot, and so do any where a record has one vector."""
    return bool(rows.offsets) and model.width > _SHORT_SLOT and model.group_size > 1


@inlined
def take_mask(model: ModelView, rows: RowsView, buffer: GradientBuffer, number: int) -> int:
    """The mask of a slot that is about to be applied."""
    if not _uses_masks(model, rows):
        return FULL_MASK
    mask: int = buffer.masks[number]
    buffer.masks[number] = 0
    return mask


@inlined
def apply_slot(model: ModelView, step: Step, feature: int, slot: Floats, mask: int) -> None:
    """Update a feature from the parts of its slot that are in `mask`, and clear the slot."""
    n_rows = np.float32(1)
    if step.counts_rows:
        n_rows = slot[model.tail + 1]
        slot[model.tail + 1] = 0
    while mask:
        start, stop, mask = _pop_run(mask, model.width)
        update_columns(model, step, feature, slot, n_rows, start, stop)


@inlined
def move_slot(source: Floats, target: Floats, mask: int, width: int) -> None:
    """Add the parts of `source` that are in `mask` to `target`, and clear them."""
    while mask:
        start, stop, mask = _pop_run(mask, width)
        for column in range(start, stop, LINE):
            add_to(target + column, load(source + column, LINE))
            store(source + column, zeros(LINE))


@inlined
def prefetch_parts(record: Floats, mask: int, width: int) -> None:
    while mask:
        start, stop, mask = _pop_run(mask, width)
        for column in range(start, stop, LINE):
            prefetch(record + column)


@inlined
def _mask_column(column: int, width: int) -> int:
    """The mask of the part that holds `column`."""
    return 1 << (column // _get_part_size(width))


@inlined
def _get_part_size(width: int) -> int:
    """The columns that one bit of a mask stands for."""
    return (width // (LINE * _MASK_BITS) + 1) * LINE


@inlined
def _pop_run(mask: int, width: int) -> tuple[int, int, int]:
    """The columns `start:stop` of the first run of set bits, and the mask without that run."""
    lowest_bit = mask & -mask
    carried = mask + lowest_bit  # The carry clears the run, and sets the bit after it.
    part_size = _get_part_size(width)
    start, stop = trailing_zeros(mask) * part_size, trailing_zeros(carried) * part_size
    return start, min(stop, width), mask & carried

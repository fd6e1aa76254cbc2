"""The score and the gradient of *one-hot* rows, which a table of categories is encoded to.

Such a row has one entry in every field, all with the value `unit`, and no feature is in two fields.
So it needs no pooling, and all its pairs have one multiplier. The L2 of a feature is its weights
times its count of rows, and is added once for a chunk, by `finish_slot`.

A record's vector for the field `g` pairs with its *mirror*: the vector that the row's feature in
`g` has for the record's own field. A line holds the vectors for a *block* of `LINE // n_lanes`
fields, or a part of one vector. Blank records follow those of the row, to fill its last block.
"""

import math
from typing import TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, QUAD, Layout
from ffm_gpu.backends.cpu import intrinsics
from ffm_gpu.backends.cpu.intrinsics import add_to, keep_rolled, load, prefetch, zeros
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Ints, Single, kernel
from ffm_gpu.backends.cpu.optimizers import Step
from ffm_gpu.backends.cpu.views import ModelView, RowsView, get_record, view_rows
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.utils.jit import inlined

# Every feature of a chunk keeps a slot to its end. Beyond this, the slots would leave the cache.
_MOST_WEIGHTS = 2**24

NewFeatures: TypeAlias = tuple[Ints, Floats, int]
"""The features that a later row is the first to hold, the first of their slots, and their count."""


def choose_lanes(layout: Layout, rows: Rows) -> int | None:
    """The `n_lanes` of this module, or None if the model or the rows do not suit it."""
    n_lanes = min(layout.stride, LINE)
    fills_lines = LINE % n_lanes == layout.stride % n_lanes == 0
    is_plain = layout.field_aware and layout.whole is layout
    if not (fills_lines and is_plain and math.prod(layout.shape) <= _MOST_WEIGHTS):
        return None
    if rows.values is not None or rows.max_entries != layout.n_fields:
        return None
    fields = np.full(layout.n_features, PADDING, dtype=np.int32)
    return n_lanes if _are_one_hot(view_rows(rows), len(rows), fields) else None


@kernel
def _are_one_hot(rows: RowsView, n_rows: int, fields: Ints) -> bool:
    """Whether a grid has no padding and no feature in two columns. `fields` starts as `PADDING`."""
    for row in range(n_rows):
        for field in range(rows.n_columns):
            feature = rows.features[row * rows.n_columns + field]
            if feature == PADDING or (fields[feature] != field and fields[feature] != PADDING):
                return False
            fields[feature] = field
    return True


@inlined
def score_row(model: ModelView, records: FloatPointers, unit: Single, n_lanes: int) -> Single:
    """The raw score of the row with these records. Oracle: `reference.score_row`."""
    n_fields, stride = model.group_size, model.stride if n_lanes == LINE else n_lanes
    pairs, linear = zeros(LINE), np.float32(0)
    for block in range(0, n_fields - 1, LINE // n_lanes):
        partners = intrinsics.load_block(records + block, n_lanes)
        for lane in range(0, stride, n_lanes):
            column, sums = block * stride + lane, zeros(LINE)
            for inner in range(1, LINE // n_lanes):  # A field pairs with those before it.
                own = load(records[block + inner] + column, LINE)
                mirrors = intrinsics.load_joined(partners, (block + inner) * stride, n_lanes)
                is_earlier = intrinsics.first_lanes(inner * n_lanes)
                sums += intrinsics.where(is_earlier, own * mirrors, zeros(LINE))
            for field in range(block + LINE // n_lanes, n_fields):
                keep_rolled()
                mirrors = intrinsics.load_joined(partners, field * stride + lane, n_lanes)
                sums += load(records[field] + column, LINE) * mirrors
            pairs += sums
    for field in range(n_fields):
        keep_rolled()
        linear += records[field][model.tail]
    bias = get_record(model, model.n_features)[model.tail]
    return (intrinsics.total(pairs) * unit + linear) * unit + bias


@inlined
def add_row_gradient(
    model: ModelView,
    records: FloatPointers,
    slots: FloatPointers,
    derivative: Single,
    unit: Single,
    upcoming: NewFeatures,
    n_lanes: int,
) -> None:
    """Add the gradient of a row's loss to its slots, and count the row after the linear weight.

    The vector for a feature's own field gets a sum too, which `finish_slot` clears.
    Prefetches `upcoming` meanwhile.
    """
    n_fields, stride = model.group_size, model.stride if n_lanes == LINE else n_lanes
    multiplier = derivative * unit * unit
    for block in range(0, n_fields, LINE // n_lanes):
        partners = intrinsics.load_block(records + block, n_lanes)
        for lane in range(0, stride, n_lanes):
            column = block * stride + lane
            _prefetch_column(model, upcoming, column)
            for field in range(n_fields):
                keep_rolled()
                mirrors = intrinsics.load_joined(partners, field * stride + lane, n_lanes)
                add_to(slots[field] + column, mirrors * multiplier)
    _prefetch_column(model, upcoming, model.tail)
    tail = intrinsics.make_quad(derivative * unit, np.float32(1))
    for field in range(n_fields):
        keep_rolled()
        add_to(slots[field] + model.tail, tail)


@inlined
def _prefetch_column(model: ModelView, upcoming: NewFeatures, column: int) -> None:
    features, slots, n_features = upcoming
    for index in range(n_features):
        prefetch(get_record(model, features[index]) + column)
        prefetch(slots + (index * model.width + column))


@inlined
def finish_slot(
    model: ModelView, step: Step, feature: int, field: int, slot: Floats, upcoming: int
) -> None:
    """Make the sums in a feature's slot its gradient. Prefetches the feature `upcoming`."""
    record, decay = get_record(model, feature), step.l2 * slot[model.tail + 1]
    for column in range(0, model.width, LINE):
        prefetch(model.table + (upcoming * model.width + column))
        prefetch(model.accumulators + (upcoming * model.width + column))
        add_to(slot + column, load(record + column, LINE) * decay)
    for column in range(field * model.stride, (field + 1) * model.stride, QUAD):
        keep_rolled()
        intrinsics.store(slot + column, zeros(QUAD))
    if not step.is_linear:
        slot[model.tail] = 0
    if not step.counts_rows:
        slot[model.tail + 1] = 0

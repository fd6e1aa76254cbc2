"""The score and the gradient of *one-hot* rows, which a table of categories is encoded to.

Such a row has one entry in every field, all with the value `unit`, and no feature is in two fields.
So it needs no pooling, and all its pairs have one multiplier. The L2 of a feature is its weights
times its count of rows, and is added once for a chunk, by `finish_slot`.

A record's vector for the field `g` pairs with its *mirror*: the vector that the row's feature in
`g` has for the record's own field. A line holds the vectors for a *block* of `LINE // n_lanes`
fields, or a part of one vector.
"""

import math
from typing import TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, QUAD, Layout
from ffm_gpu.backends.cpu import intrinsics, native, views
from ffm_gpu.backends.cpu.intrinsics import add_to, keep_rolled, load, prefetch, zeros
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Ints, Longs, Single, kernel
from ffm_gpu.backends.cpu.optimizers import Step
from ffm_gpu.backends.cpu.scoring import Groups
from ffm_gpu.backends.cpu.views import ModelView, RowsView, get_record, view_rows
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.utils.jit import inlined

# Every feature of a chunk keeps a slot to its end. Beyond this, the slots would leave the cache.
_MOST_WEIGHTS = 2**24

NewFeatures: TypeAlias = tuple[Ints, Floats, int]
"""The features that a later row is the first to hold, the first of their slots, and their count."""


def choose_lanes(layout: Layout, rows: Rows) -> int | None:
    """The `n_lanes` to score with, or None if the model or the rows do not suit this module."""
    n_lanes = min(layout.stride, LINE)
    fills_lines = LINE % n_lanes == layout.stride % n_lanes == 0
    is_plain = layout.field_aware and layout.whole is layout
    is_small = math.prod(layout.shape) <= _MOST_WEIGHTS
    has_units = rows.values is None and rows.max_entries == layout.n_fields
    return n_lanes if fills_lines and is_plain and is_small and has_units else None


def can_train(layout: Layout, rows: Rows) -> bool:
    """Whether a grid has no padding and no feature in two fields. Scoring allows both."""
    fields = np.full(layout.n_features, PADDING, dtype=np.int32)
    return _find_fields(view_rows(rows), len(rows), fields)


@kernel
def _find_fields(rows: RowsView, n_rows: int, fields: Ints) -> bool:
    """Note each feature's field over the `PADDING` in `fields`, and say whether all have one."""
    for row in range(n_rows):
        for field in range(rows.n_columns):
            feature = rows.features[row * rows.n_columns + field]
            if feature == PADDING or (fields[feature] != field and fields[feature] != PADDING):
                return False
            fields[feature] = field
    return True


@native.specialized
def score_rows(
    n_lanes: native.Constant,
    model: ModelView,
    rows: RowsView,
    order: Longs,
    groups: Groups,
    scratch: views.PrefetchScratch,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill `scores[start:stop]` for the rows at those places of `order`, or else of `rows`."""
    records, blank, n_fields = groups[0].records, groups[0].blank, model.group_size
    fill_last_block(model, groups, n_lanes)
    for place in range(start, stop):
        if order:
            views.prefetch_entries(rows, order, place, stop)
        if place + 1 < stop:
            next_row = order[place + 1] if order else place + 1
            cold = views.list_cold_records(model, rows, next_row, scratch, scratch.records)
            for index in range(cold.n_records):
                for column in range(0, model.width, LINE):
                    prefetch(cold.records[index] + column)
        features = rows.features + (order[place] if order else place) * n_fields
        for field in range(n_fields):
            keep_rolled()
            record = get_record(model, features[field])
            records[field] = record if features[field] != PADDING else blank
        scores[place] = score_row(model, records, rows.unit, n_lanes)


@inlined
def fill_last_block(model: ModelView, groups: Groups, n_lanes: int) -> None:
    """Put blank records after those of a row."""
    for field in range(LINE // n_lanes):
        groups[0].records[model.group_size + field] = groups[0].blank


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

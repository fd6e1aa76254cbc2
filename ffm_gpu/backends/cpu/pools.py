"""Pool a row by field: `P[f, g] = sum_{a in f} x_a V[j_a, g]`.

The pool of field `f` is `scales[f]` times the record at `records[f]`. A field with one entry
points into the table, so nothing is copied. A *crowded* field, with several, points to their sum.
"""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD, Layout
from ffm_gpu.backends.cpu.native import Floats, Longs, Records, allocate, compiled
from ffm_gpu.backends.cpu.simd import load, store, zeros
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_span, get_value
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.rows import HOLE


class Pools(NamedTuple):
    """One thread's memory for the row in hand."""

    # By field. An absent field that shares a cache line with a present one is blank.
    records: Records
    scales: Floats
    counts: Floats  # of entries
    # Lists, as long as the `Extent` says. Each cost grows with them, not with `n_fields`.
    fields: Longs  # that are present
    lines: Longs  # the first column of each cache line of a record that holds a present field
    crowds: Longs  # the first entry of each crowded field
    sums: Floats  # a record for each crowded field
    blank: Floats  # a record of zeros


class Extent(NamedTuple):
    """A row's entries, and the lengths of its lists in `Pools`."""

    start: int
    stop: int
    n_fields: int
    n_lines: int
    n_crowds: int


def count_places(layout: Layout) -> int:
    """Room for the fields and for the blanks that fill their last block, in each group."""
    return layout.n_fields + LINE * (layout.n_groups if isinstance(layout, ShardLayout) else 1)


def allocate_pools(layout: Layout) -> Pools:
    n_fields = count_places(layout)
    return Pools(
        records=allocate(n_fields, np.uintp),
        scales=allocate(n_fields, np.float32),
        counts=allocate(n_fields, np.float32),
        fields=allocate(n_fields, np.int64),
        lines=allocate(layout.width // LINE, np.int64),
        crowds=allocate(n_fields, np.int64),
        sums=allocate(layout.n_fields * layout.width, np.float32),
        blank=allocate(layout.width, np.float32),
    )


@compiled
def pool_row(model: Model, data: Data, pools: Pools, row: int) -> Extent:
    """Fill `pools` from the entries of one row."""
    start, stop = get_span(data, row)
    if data.offsets:
        return _pool_sparse(model, data, pools, start, stop)
    return _pool_grid(model, data, pools, start, stop)


@compiled
def _pool_grid(model: Model, data: Data, pools: Pools, start: int, stop: int) -> Extent:
    n_fields = 0
    _blank_block(pools, data.n_columns)
    for field in range(data.n_columns):
        feature = data.features[start + field]
        record, value = get_record(model, feature), get_value(data, start + field)
        is_present = feature != HOLE
        pools.records[field] = record if is_present else pools.blank
        pools.scales[field] = value * np.float32(is_present)
        pools.counts[field] = is_present
        pools.fields[n_fields] = field
        n_fields += is_present
    n_lines = (data.n_columns * model.stride + LINE - 1) // LINE
    for line in range(n_lines):
        pools.lines[line] = line * LINE
    return Extent(start, stop, n_fields, n_lines, 0)


@compiled
def _pool_sparse(model: Model, data: Data, pools: Pools, start: int, stop: int) -> Extent:
    n_fields = n_crowds = 0
    previous = -1
    for entry in range(start, stop):
        field = data.fields[entry]
        if field == previous:
            if pools.counts[field] == 1:
                pools.crowds[n_crowds] = entry - 1
                n_crowds += 1
            pools.counts[field] += np.float32(1)
            continue
        if field // QUAD != previous // QUAD:
            _blank_block(pools, field)
        pools.records[field] = get_record(model, data.features[entry])
        pools.scales[field] = data.values[entry]
        pools.counts[field] = 1
        pools.fields[n_fields] = previous = field
        n_fields += 1
    n_lines = _list_lines(pools, n_fields, model.stride)
    for crowd in range(n_crowds):
        _sum_crowd(model, data, pools, crowd, n_lines)
    return Extent(start, stop, n_fields, n_lines, n_crowds)


@compiled
def _blank_block(pools: Pools, field: int) -> None:
    """Make absent the aligned block of four fields around `field`."""
    first = field // QUAD * QUAD
    for neighbour in range(first, first + QUAD):
        pools.records[neighbour] = pools.blank
    store(pools.scales + first, zeros(QUAD))
    store(pools.counts + first, zeros(QUAD))


@compiled
def _list_lines(pools: Pools, n_fields: int, stride: int) -> int:
    n_lines = column = 0
    for index in range(n_fields):
        vector = pools.fields[index] * stride
        column = max(column, vector // LINE * LINE)
        while column < vector + stride:
            pools.lines[n_lines] = column
            n_lines += 1
            column += LINE
    return n_lines


@compiled
def get_crowd(data: Data, pools: Pools, crowd: int) -> tuple[int, int, int]:
    """The field of a crowd, its first entry, and the one after its last."""
    start = pools.crowds[crowd]
    field = data.fields[start]
    return field, start, start + int(pools.counts[field])


@compiled
def _sum_crowd(model: Model, data: Data, pools: Pools, crowd: int, n_lines: int) -> None:
    field, start, stop = get_crowd(data, pools, crowd)
    pools.records[field] = pooled = pools.sums + crowd * model.width
    pools.scales[field] = 1
    for line in range(n_lines):
        column, running = pools.lines[line], zeros(LINE)
        for entry in range(start, stop):
            record = get_record(model, data.features[entry])
            running += load(record + column, LINE) * data.values[entry]
        store(pooled + column, running)

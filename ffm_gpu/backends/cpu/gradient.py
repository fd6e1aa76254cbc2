"""Add one row's gradient, L2 included, to slots. Oracle: `reference.add_gradient`."""

import math
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD, Layout
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_tails
from ffm_gpu.backends.cpu.native import Floats, Records, Single, allocate, compiled
from ffm_gpu.backends.cpu.pairs import scatter_pairs
from ffm_gpu.backends.cpu.pools import Extent, Pools, count_places, get_crowd
from ffm_gpu.backends.cpu.simd import add_to, load, store, zeros
from ffm_gpu.backends.cpu.tiles import scatter_tiles, suits_tiles
from ffm_gpu.backends.cpu.update import Step
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_value


class Routes(NamedTuple):
    """Where the gradient of the row in hand goes."""

    slots: Records  # by entry of the row; the caller sets them
    targets: Records  # by field: the slot of its one entry, or its record in `pulls`
    pulls: Floats  # a record for each crowded field: the gradient of its pool
    decays: Floats  # a record: `l2` times the number of entries in each column's field
    spill: Floats  # a record that takes what absent fields get


def allocate_routes(layout: Layout, n_entries: int) -> Routes:
    return Routes(
        slots=allocate(n_entries + QUAD, np.uintp),
        targets=allocate(count_places(layout), np.uintp),
        pulls=allocate(layout.n_fields * layout.width, np.float32),
        decays=allocate(layout.width, np.float32),
        spill=allocate(layout.width, np.float32),
    )


@compiled
def loss_and_slope(is_logistic: bool, score: float, label: float) -> tuple[float, float]:
    """The loss, and its derivative by the score."""
    if not is_logistic:
        return (score - label) * (score - label) / 2, score - label
    odds = math.exp(-abs(score))
    if score > 0:
        return math.log1p(odds) + (1 - label) * score, 1 / (1 + odds) - label
    return math.log1p(odds) - label * score, odds / (1 + odds) - label


@compiled
def scatter_row(
    model: Model,
    data: Data,
    pools: Pools,
    extent: Extent,
    routes: Routes,
    slope: Single,
    step: Step,
    wanted: Wanted,
) -> None:
    """Add the gradient of the row in `pools`, but for the bias, to `routes.slots`."""
    fetch_tails(wanted, model.tail)
    targets = routes.slots
    if data.offsets:
        _route_sparse(model, data, pools, extent, routes)
        targets = routes.targets
    else:
        for field in range(data.n_columns, data.n_columns + QUAD):
            targets[field] = routes.spill
    # L2 belongs to entries, so it cannot go through the pools of a row with a crowded field.
    l2 = np.float32(0) if extent.n_crowds else step.l2
    if suits_tiles(extent, model.stride):
        scatter_tiles(pools, extent.n_lines, targets, slope, l2, wanted)
    else:
        scatter_pairs(pools, extent.n_fields, model.stride, targets, slope, l2, wanted)
    if extent.n_crowds:
        _scatter_entries(model, data, pools, extent, routes, step.l2)
    for crowd in range(extent.n_crowds):
        slots = routes.slots + (pools.crowds[crowd] - extent.start)
        _scatter_crowd(model, data, pools, crowd, slots, slope)
    scatter_linear(model, data, extent, routes.slots, slope, step)


@compiled
def scatter_linear(
    model: Model, data: Data, extent: Extent, slots: Records, slope: Single, step: Step
) -> None:
    for entry in range(extent.start, extent.stop):
        tail = slots[entry - extent.start] + model.tail
        if step.is_linear:
            # A hole reads any record, since its slot is never used.
            weight = get_record(model, max(data.features[entry], 0))[model.tail]
            tail[0] += slope * get_value(data, entry) + step.l2 * weight
        if not (step.is_adagrad or (data.repeats and data.repeats[entry])):
            tail[1] += np.float32(1)


@compiled
def _route_sparse(model: Model, data: Data, pools: Pools, extent: Extent, routes: Routes) -> None:
    """Set `routes.targets` for each block of four fields that the row reaches."""
    for index in range(extent.n_fields):
        first = pools.fields[index] // QUAD * QUAD
        for field in range(first, first + QUAD):
            routes.targets[field] = routes.spill
    for entry in range(extent.start, extent.stop):
        routes.targets[data.fields[entry]] = routes.slots[entry - extent.start]
    for crowd in range(extent.n_crowds):
        pull = routes.pulls + crowd * model.width
        routes.targets[data.fields[pools.crowds[crowd]]] = pull
        _clear_lines(pull, pools, extent.n_lines)


@compiled
def _scatter_entries(
    model: Model, data: Data, pools: Pools, extent: Extent, routes: Routes, l2: Single
) -> None:
    """Give each entry its L2 and, in a crowded field, its part of the pool's gradient."""
    _clear_lines(routes.decays, pools, extent.n_lines)
    for index in range(extent.n_fields):
        field = pools.fields[index]
        _fill_vector(routes.decays, field, model.stride, l2 * pools.counts[field])
    start = extent.start
    for index in range(extent.n_fields):
        field = pools.fields[index]
        count = pools.counts[field]
        pull = routes.targets[field] if count > 1 else pools.blank
        _fill_vector(routes.decays, field, model.stride, l2 * (count - np.float32(1)))
        for entry in range(start, start + int(count)):
            record, value = get_record(model, data.features[entry]), data.values[entry]
            slot = routes.slots[entry - extent.start]
            for line in range(extent.n_lines):
                column = pools.lines[line]
                decay = load(record + column, LINE) * load(routes.decays + column, LINE)
                add_to(slot + column, load(pull + column, LINE) * value + decay)
        _fill_vector(routes.decays, field, model.stride, l2 * count)
        start += int(count)


@compiled
def _scatter_crowd(
    model: Model, data: Data, pools: Pools, crowd: int, slots: Records, slope: Single
) -> None:
    """The pairs inside one field: each entry with the sums of those before it and after it."""
    field, start, stop = get_crowd(data, pools, crowd)
    for column in range(field * model.stride, (field + 1) * model.stride, QUAD):
        for entry, direction in ((start, 1), (stop - 1, -1)):
            running = zeros(QUAD)
            while start <= entry < stop:
                value = data.values[entry]
                add_to(slots[entry - start] + column, running * (slope * value))
                running += load(get_record(model, data.features[entry]) + column, QUAD) * value
                entry += direction


@compiled
def _clear_lines(record: Floats, pools: Pools, n_lines: int) -> None:
    for line in range(n_lines):
        store(record + pools.lines[line], zeros(LINE))


@compiled
def _fill_vector(record: Floats, field: int, stride: int, number: Single) -> None:
    for column in range(field * stride, (field + 1) * stride, QUAD):
        store(record + column, zeros(QUAD) + number)

"""A shard's gradient for rows whose whole scores are known. Oracle: `reference.add_gradient`."""

import numpy as np

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.gradient import Routes, loss_and_slope, scatter_linear
from ffm_gpu.backends.cpu.learning import Lesson, Share, fetch_lesson, learn_bias
from ffm_gpu.backends.cpu.lookahead import Wanted
from ffm_gpu.backends.cpu.native import Floats, Single, compiled
from ffm_gpu.backends.cpu.pools import Extent, Pools
from ffm_gpu.backends.cpu.shard.bookings import get_slot, settle_row, want_row
from ffm_gpu.backends.cpu.shard.pairs import scatter_pairs
from ffm_gpu.backends.cpu.shard.pools import (
    Shard,
    blank_pools,
    find_own_vector,
    get_crowd,
    pool_row,
)
from ffm_gpu.backends.cpu.shard.tiles import scatter_tiles, suits_tiles
from ffm_gpu.backends.cpu.simd import add_to, load
from ffm_gpu.backends.cpu.slots import WHOLE, clear_slot
from ffm_gpu.backends.cpu.update import Step
from ffm_gpu.backends.cpu.views import Data, Model, get_record


@compiled
def learn_scored_rows(
    shard: Shard,
    scores: Floats,
    model: Model,
    data: Data,
    lesson: Lesson,
    step: Step,
    share: Share,
    start: int,
    stop: int,
) -> float:
    """Like `learning.learn_rows` for booked rows, with a score for each place of the order."""
    pools, routes, ledger, ahead = share
    bookings = ledger.accounts
    total_loss = total_slope = 0.0
    blank_pools(shard, pools)
    for place in range(shard.n_places):
        routes.targets[place] = routes.spill
    for place in range(start, stop):
        row = lesson.order[place]
        extent = pool_row(model, shard, data, pools, row)
        n_entries = extent.stop - extent.start
        for entry in range(n_entries):
            routes.slots[entry] = get_slot(model, ledger, bookings[entry])
        fetch_lesson(data, lesson, place)
        wanted = Wanted(ahead.records, 0)
        if place + 1 < stop:
            next_row = lesson.order[place + 1]
            wanted = want_row(model, data, ledger, ahead, bookings + n_entries, next_row)

        score, label = np.float64(scores[place]), lesson.labels[row]
        loss, slope = loss_and_slope(step.is_logistic, score, label)
        weight = lesson.weights[row] if lesson.weights else 1.0
        total_loss += weight * loss
        total_slope += weight * slope
        pull = np.float32(weight * slope)
        _scatter_row(model, shard, data, pools, extent, routes, pull, step.l2, wanted)
        if step.is_linear or not step.is_adagrad:
            scatter_linear(model, data, extent, routes.slots, pull, step)
        settle_row(model, data.features + extent.start, ledger, bookings, n_entries, step)
        bookings = bookings + n_entries
    learn_bias(model, ledger, total_slope, stop - start, step)
    return total_loss


@compiled
def _scatter_row(
    model: Model,
    shard: Shard,
    data: Data,
    pools: Pools,
    extent: Extent,
    routes: Routes,
    slope: Single,
    l2: Single,
    wanted: Wanted,
) -> None:
    """Add the gradient of the factors of the row in `pools` to `routes.slots`."""
    _route(model, shard, data, pools, extent, routes)
    # L2 belongs to entries, so it cannot go through the pools of a row with a crowded field.
    pooled_l2 = np.float32(0) if extent.n_crowds else l2
    if suits_tiles(model, shard, extent):
        scatter_tiles(model, shard, pools, routes.targets, slope, pooled_l2, wanted)
    else:
        scatter_pairs(
            model, shard, pools, extent.n_fields, routes.targets, slope, pooled_l2, wanted
        )
    if extent.n_crowds:
        _scatter_entries(model, shard, data, pools, extent, routes, l2)
    for crowd in range(extent.n_crowds):
        _scatter_crowd(model, shard, data, pools, extent, routes, crowd, slope)


@compiled
def _route(
    model: Model, shard: Shard, data: Data, pools: Pools, extent: Extent, routes: Routes
) -> None:
    """Set `routes.targets`, by place."""
    if not data.offsets:
        for field in range(shard.n_fields):
            routes.targets[shard.places[field]] = routes.slots[field]
        return
    for place in range(shard.n_places):
        routes.targets[place] = routes.spill
    for entry in range(extent.start, extent.stop):
        routes.targets[shard.places[data.fields[entry]]] = routes.slots[entry - extent.start]
    for crowd in range(extent.n_crowds):
        pull = routes.pulls + crowd * model.width
        routes.targets[get_crowd(shard, data, pools, crowd)[0]] = pull
        clear_slot(pull, WHOLE, model.width)


@compiled
def _scatter_entries(
    model: Model, shard: Shard, data: Data, pools: Pools, extent: Extent, routes: Routes, l2: Single
) -> None:
    """Give each entry its L2 and, in a crowded field, its part of the pool's gradient."""
    start, partner = extent.start, -1
    while start < extent.stop:
        place = shard.places[data.fields[start]]
        if partner != shard.partners[place // shard.span]:
            partner = shard.partners[place // shard.span]
            for member in range(model.tail // model.stride):
                decay = l2 * pools.counts[partner + member]
                _fill_vector(model, routes.decays, member * model.stride, decay)
        count, own_vector = pools.counts[place], find_own_vector(model, shard, place)
        pull = routes.targets[place] if count > 1 else pools.blank
        _fill_vector(model, routes.decays, own_vector, l2 * (count - np.float32(1)))
        for entry in range(start, start + int(count)):
            record, value = get_record(model, data.features[entry]), data.values[entry]
            slot = routes.slots[entry - extent.start]
            for column in range(0, model.tail, LINE):
                decay = load(record + column, LINE) * load(routes.decays + column, LINE)
                add_to(slot + column, load(pull + column, LINE) * value + decay)
        _fill_vector(model, routes.decays, own_vector, l2 * count)
        start += int(count)


@compiled
def _scatter_crowd(
    model: Model,
    shard: Shard,
    data: Data,
    pools: Pools,
    extent: Extent,
    routes: Routes,
    crowd: int,
    slope: Single,
) -> None:
    """The pairs inside one field: each entry with the sums of those before it and after it."""
    place, start, stop = get_crowd(shard, data, pools, crowd)
    first = find_own_vector(model, shard, place)
    for column in range(first, min(first + model.stride, model.tail)):
        for entry, direction in ((start, 1), (stop - 1, -1)):
            running = np.float32(0)
            while start <= entry < stop:
                value = data.values[entry]
                routes.slots[entry - extent.start][column] += running * slope * value
                running += get_record(model, data.features[entry])[column] * value
                entry += direction


@compiled
def _fill_vector(model: Model, record: Floats, first: int, number: Single) -> None:
    for column in range(first, min(first + model.stride, model.tail)):
        record[column] = number

"""The terms between fields, pair by pair, for the rows that do not suit tiles.

A vector is cut into pieces of 16 lanes, then of 4; one that is shorter still goes lane by lane.
"""

from typing import Any

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_records
from ffm_gpu.backends.cpu.native import Records, Single, compiled
from ffm_gpu.backends.cpu.pools import Pools
from ffm_gpu.backends.cpu.shard.pools import Shard, list_fields
from ffm_gpu.backends.cpu.simd import add_to, load, total, zeros
from ffm_gpu.backends.cpu.views import Model


@compiled
def score_pairs(model: Model, shard: Shard, pools: Pools, n_fields: int, wanted: Wanted) -> Single:
    """`sum_{f<g} <P[f, g], P[g, f]>` over this shard's pairs."""
    score, stride = np.float32(0), model.stride
    n_fetched, per_field = 0, wanted.n_records // max(1, n_fields) + 1
    list_fields(shard, pools)
    for index in range(n_fields):
        n_fetched = fetch_records(wanted, n_fetched, per_field, model.width)
        job = _face_partners(shard, pools, pools.fields[index], index, stride)
        for lane in range(0, stride & -LINE, LINE):
            score += _score_piece(pools, job, lane, LINE)
        for lane in range(stride & -LINE, stride & -QUAD, QUAD):
            score += _score_piece(pools, job, lane, QUAD)
        for lane in range(stride & -QUAD, stride):
            score += _score_piece(pools, job, lane, 1)
    return score


@compiled
def _score_piece(pools: Pools, job: Any, lane: int, n_lanes: int) -> Single:
    place, column, partner, start, stop, stride = job
    own, sums = pools.records[place] + lane, zeros(n_lanes)
    for index in range(start, stop):
        other = pools.fields[index]
        facing = load(pools.records[other] + (column + lane), n_lanes) * pools.scales[other]
        sums += facing * load(own + (other - partner) * stride, n_lanes)
    return total(sums) * pools.scales[place]


@compiled
def scatter_pairs(
    model: Model,
    shard: Shard,
    pools: Pools,
    n_fields: int,
    targets: Records,
    slope: Single,
    l2: Single,
    wanted: Wanted,
) -> None:
    """`targets[f][g] += slope scales[f] P[g, f] + l2 counts[g] records[f][g]`, for `f != g`."""
    stride, n_fetched, per_field = model.stride, 0, wanted.n_records // max(1, n_fields) + 1
    list_fields(shard, pools)
    for index in range(n_fields):
        n_fetched = fetch_records(wanted, n_fetched, per_field, model.width)
        job = _face_partners(shard, pools, pools.fields[index], index, stride)
        for lane in range(0, stride & -LINE, LINE):
            _scatter_piece(pools, job, targets, slope, l2, lane, LINE)
        for lane in range(stride & -LINE, stride & -QUAD, QUAD):
            _scatter_piece(pools, job, targets, slope, l2, lane, QUAD)
        for lane in range(stride & -QUAD, stride):
            _scatter_piece(pools, job, targets, slope, l2, lane, 1)


@compiled
def _scatter_piece(
    pools: Pools, job: Any, targets: Records, slope: Single, l2: Single, lane: int, n_lanes: int
) -> None:
    """Both sides of the terms that `_score_piece` sums."""
    place, column, partner, start, stop, stride = job
    record, target = pools.records[place] + lane, targets[place] + lane
    pull, decay = slope * pools.scales[place], l2 * pools.counts[place]
    for index in range(start, stop):
        other = pools.fields[index]
        other_column, both = (other - partner) * stride, pull * pools.scales[other]
        own = load(record + other_column, n_lanes)
        facing = load(pools.records[other] + (column + lane), n_lanes)
        add_to(target + other_column, facing * both + own * (l2 * pools.counts[other]))
        add_to(targets[other] + (column + lane), own * both + facing * decay)


@compiled
def _face_partners(shard: Shard, pools: Pools, place: int, n_earlier: int, stride: int) -> Any:
    """What a field needs to pair with those of the `n_earlier` before it that are its partners.

    That is its place, its column in their records, their group's first place, their run in
    `pools.fields`, and the stride.
    """
    group, member = divmod(place, shard.span)
    partner = shard.partners[group]
    start = _count_below(pools, n_earlier, partner)
    stop = _count_below(pools, n_earlier, partner + shard.span)
    return place, member * stride, partner, start, stop, stride


@compiled
def _count_below(pools: Pools, n_fields: int, place: int) -> int:
    """How many of the first `n_fields` present fields lie before `place`."""
    low, high = 0, n_fields
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if pools.fields[middle] < place else (low, middle)
    return low

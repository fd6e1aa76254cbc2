"""The terms between fields, pair by pair, for the rows that do not suit tiles.

A vector is cut into pieces of 16 lanes, then at most one of 8 and one of 4. The loop over fields
is the inner one, so that it holds no loop of unknown length.
"""

from typing import Any

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_one, fetch_rest
from ffm_gpu.backends.cpu.native import Records, Single, compiled
from ffm_gpu.backends.cpu.pools import Pools
from ffm_gpu.backends.cpu.simd import add_to, load, total, zeros

_HALF_LINE = LINE // 2


@compiled
def score_pairs(pools: Pools, n_fields: int, stride: int, wanted: Wanted) -> Single:
    """`sum_{f<g} <P[f, g], P[g, f]>`."""
    score = np.float32(0)
    for index in range(n_fields):
        for lane in range(0, stride - LINE + 1, LINE):
            score += _score_piece(pools, index, wanted, stride, lane, LINE)
        if stride & _HALF_LINE:
            score += _score_piece(pools, index, wanted, stride, stride & -LINE, _HALF_LINE)
        if stride & QUAD:
            score += _score_piece(pools, index, wanted, stride, stride - QUAD, QUAD)
    return score


@compiled
def _score_piece(
    pools: Pools, index: int, wanted: Wanted, stride: int, lane: int, n_lanes: int
) -> Single:
    """The terms of one present field with those before it, in `n_lanes` factors from `lane`."""
    field = pools.fields[index]
    own, column = pools.records[field] + lane, field * stride + lane
    sums = zeros(n_lanes)
    fetch_rest(wanted, index, column)
    for earlier in range(index):
        fetch_one(wanted, earlier, column)
        other = pools.fields[earlier]
        partner = load(pools.records[other] + column, n_lanes) * pools.scales[other]
        sums += partner * load(own + other * stride, n_lanes)
    return total(sums) * pools.scales[field]


@compiled
def scatter_pairs(
    pools: Pools,
    n_fields: int,
    stride: int,
    targets: Records,
    slope: Single,
    l2: Single,
    wanted: Wanted,
) -> None:
    """`targets[f][g] += slope scales[f] P[g, f] + l2 counts[g] records[f][g]`, for `f != g`."""
    for index in range(n_fields):
        job = pools, n_fields, stride, targets, slope, l2, wanted
        for lane in range(0, stride - LINE + 1, LINE):
            _scatter_piece(job, index, lane, LINE)
        if stride & _HALF_LINE:
            _scatter_piece(job, index, stride & -LINE, _HALF_LINE)
        if stride & QUAD:
            _scatter_piece(job, index, stride - QUAD, QUAD)


@compiled
def _scatter_piece(job: Any, index: int, lane: int, n_lanes: int) -> None:
    """Both sides of the terms that `_score_piece` sums."""
    pools, n_fields, stride, targets, slope, l2, wanted = job
    field = pools.fields[index]
    record, target, column = pools.records[field], targets[field], field * stride + lane
    pull, decay = slope * pools.scales[field], l2 * pools.counts[field]
    fetch_one(wanted, index, column)
    fetch_rest(wanted, n_fields, column)
    for earlier in range(index):
        other = pools.fields[earlier]
        other_column = other * stride + lane
        fetch_one(wanted, earlier, column)
        fetch_one(wanted, index, other_column)
        own = load(record + other_column, n_lanes)
        partner = load(pools.records[other] + column, n_lanes)
        both = pull * pools.scales[other]
        add_to(target + other_column, partner * both + own * (l2 * pools.counts[other]))
        add_to(targets[other] + column, own * both + partner * decay)

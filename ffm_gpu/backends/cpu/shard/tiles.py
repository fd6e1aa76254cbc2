"""The terms between fields, for vectors of 1, 2, 4 or 8 factors.

A cache line then holds a record's vectors for a *block* of `n` fields. The partners of one block's
vectors for another are a tile of the other's records: `n` lines, transposed in registers.
With each line that they read, the loops fetch that line of the wanted record of the same place.
"""

from typing import Any

import numpy as np

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_records
from ffm_gpu.backends.cpu.native import Records, Single, compiled
from ffm_gpu.backends.cpu.pools import Extent, Pools
from ffm_gpu.backends.cpu.shard.pools import Shard
from ffm_gpu.backends.cpu.simd import (
    load,
    load_transposed,
    prefetch_near,
    store,
    total,
    widen,
    zeros,
)
from ffm_gpu.backends.cpu.views import Model


@compiled
def suits_tiles(model: Model, shard: Shard, extent: Extent) -> bool:
    """Whether vectors divide a line, and the row's tiles are full enough to pay."""
    return model.stride <= LINE // 2 and extent.n_fields * LINE >= 2 * model.stride * shard.n_places


@compiled
def score_tiles(model: Model, shard: Shard, pools: Pools, wanted: Wanted) -> Single:
    """`sum_{f<g} <P[f, g], P[g, f]>` over this shard's pairs."""
    job = model, shard, pools, wanted
    if model.stride == 1:
        return _score(job, 16)
    if model.stride == 2:
        return _score(job, 8)
    return _score(job, 4) if model.stride == 4 else _score(job, 2)


@compiled
def _score(job: Any, n: int) -> Single:
    model, shard, pools, wanted = job
    score = zeros(LINE)
    fetch_records(wanted, shard.n_places, wanted.n_records, model.width)
    for group in range(shard.n_groups):
        first, partner = group * shard.span, shard.partners[group]
        for block in range(first, first + shard.span, n):
            own_column = (block - first) * model.stride
            own_wanted = wanted.records + min(block, wanted.n_records)
            for other in range(partner, min(partner + shard.span, block + 1), n):
                column, sums = (other - partner) * model.stride, zeros(LINE)
                partners = load_transposed(pools.records + other, own_column, n)
                scales = widen(load(pools.scales + other, n))
                if other == block:  # It holds each pair twice, and each field with itself.
                    for line in range(n):
                        prefetch_near(own_wanted[line] + column)
                        own = load(pools.records[block + line] + column, LINE)
                        own = own * load(shard.gap + -line * model.stride, LINE)
                        sums += own * partners[line] * pools.scales[block + line]
                    scales = scales * np.float32(0.5)
                else:
                    other_wanted = wanted.records + min(other, wanted.n_records)
                    for line in range(n):
                        prefetch_near(own_wanted[line] + column)
                        prefetch_near(other_wanted[line] + own_column)
                        own = load(pools.records[block + line] + column, LINE)
                        sums += own * partners[line] * pools.scales[block + line]
                score += sums * scales
    return total(score)


@compiled
def scatter_tiles(
    model: Model,
    shard: Shard,
    pools: Pools,
    targets: Records,
    slope: Single,
    l2: Single,
    wanted: Wanted,
) -> None:
    """`targets[f][g] += slope scales[f] P[g, f] + l2 counts[g] records[f][g]`, for `f != g`."""
    job = model, shard, pools, targets, slope, l2, wanted
    if model.stride == 1:
        _scatter(job, 16)
    elif model.stride == 2:
        _scatter(job, 8)
    elif model.stride == 4:
        _scatter(job, 4)
    else:
        _scatter(job, 2)


@compiled
def _scatter(job: Any, n: int) -> None:
    model, shard, pools, targets, slope, l2, wanted = job
    fetch_records(wanted, shard.n_places, wanted.n_records, model.width)
    for group in range(shard.n_groups):
        first, partner = group * shard.span, shard.partners[group]
        # In this order, the wanted records of the first places are fetched all through the row.
        for other in range(partner, partner + shard.span, n):
            for block in range(first, first + shard.span, n):
                own_column = (block - first) * model.stride
                own_wanted = wanted.records + min(block, wanted.n_records)
                column = (other - partner) * model.stride
                partners = load_transposed(pools.records + other, own_column, n)
                pulls = widen(load(pools.scales + other, n)) * slope
                decays = widen(load(pools.counts + other, n)) * l2
                for line in range(n):
                    prefetch_near(own_wanted[line] + column)
                    pull, decay, target = partners[line] * pulls, decays, targets[block + line]
                    if other == block:
                        gap = load(shard.gap + -line * model.stride, LINE)
                        pull, decay = pull * gap, decay * gap
                    own = load(pools.records[block + line] + column, LINE)
                    summed = load(target + column, LINE) + own * decay
                    store(target + column, summed + pull * pools.scales[block + line])

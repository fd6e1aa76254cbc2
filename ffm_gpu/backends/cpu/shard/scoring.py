"""Sum a shard's terms of each row's score. Oracle: `reference.score_row`."""

import numpy as np

from ffm_gpu.backends.cpu.lookahead import Lookahead, fetch_entries, want_next_row
from ffm_gpu.backends.cpu.native import Floats, Longs, Single, compiled, kernel
from ffm_gpu.backends.cpu.pools import Pools
from ffm_gpu.backends.cpu.scoring import score_linear
from ffm_gpu.backends.cpu.shard.pairs import score_pairs
from ffm_gpu.backends.cpu.shard.pools import (
    Shard,
    blank_pools,
    find_own_vector,
    get_crowd,
    pool_row,
)
from ffm_gpu.backends.cpu.shard.tiles import score_tiles, suits_tiles
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_row


@kernel
def score_shard(
    shard: Shard,
    model: Model,
    data: Data,
    order: Longs,
    pools: Pools,
    ahead: Lookahead,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill `scores[start:stop]` for the rows at those places of `order`, or of the data."""
    blank_pools(shard, pools)
    for place in range(start, stop):
        if order:
            fetch_entries(data, order, place, stop)
        next_row = want_next_row(model, data, ahead, order, place, stop)
        extent = pool_row(model, shard, data, pools, get_row(order, place))
        if suits_tiles(model, shard, extent):
            score = score_tiles(model, shard, pools, next_row)
        else:
            score = score_pairs(model, shard, pools, extent.n_fields, next_row)
        for crowd in range(extent.n_crowds):
            score += _score_crowd(model, shard, data, pools, crowd)
        if shard.holds_linear:
            score += score_linear(model, data, extent.start, extent.stop)
        scores[place] = score


@compiled
def _score_crowd(model: Model, shard: Shard, data: Data, pools: Pools, crowd: int) -> Single:
    """The pairs inside one field: each entry with the running sum of those before it."""
    place, start, stop = get_crowd(shard, data, pools, crowd)
    score, first = np.float32(0), find_own_vector(model, shard, place)
    for column in range(first, min(first + model.stride, model.tail)):
        running = np.float32(0)
        for entry in range(start, stop):
            own = get_record(model, data.features[entry])[column] * data.values[entry]
            score += own * running
            running += own
    return score

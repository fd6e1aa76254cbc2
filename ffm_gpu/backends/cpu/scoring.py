"""Score rows. Oracle: `reference.score_row`."""

from ffm_gpu.backends.contract import QUAD
from ffm_gpu.backends.cpu.lookahead import (
    Lookahead,
    Wanted,
    fetch_entries,
    fetch_tails,
    want_next_row,
)
from ffm_gpu.backends.cpu.native import Floats, Longs, Single, compiled, kernel
from ffm_gpu.backends.cpu.pairs import score_pairs
from ffm_gpu.backends.cpu.pools import Extent, Pools, get_crowd, pool_row
from ffm_gpu.backends.cpu.simd import load, total, zeros
from ffm_gpu.backends.cpu.tiles import score_tiles, suits_tiles
from ffm_gpu.backends.cpu.views import (
    Data,
    Model,
    get_record,
    get_row,
    get_value,
)
from ffm_gpu.rows import HOLE


@kernel
def score_rows(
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
    for place in range(start, stop):
        if order:
            fetch_entries(data, order, place, stop)
        next_row = want_next_row(model, data, ahead, order, place, stop)
        extent = pool_row(model, data, pools, get_row(order, place))
        scores[place] = score_row(model, data, pools, extent, next_row)


@compiled
def score_row(model: Model, data: Data, pools: Pools, extent: Extent, wanted: Wanted) -> Single:
    """The raw score of the row in `pools`. Fetches `wanted` meanwhile."""
    fetch_tails(wanted, model.tail)
    if suits_tiles(extent, model.stride):
        score = score_tiles(pools, extent.n_lines, wanted)
    else:
        score = score_pairs(pools, extent.n_fields, model.stride, wanted)
    for crowd in range(extent.n_crowds):
        score += _score_crowd(model, data, pools, crowd)
    return score + score_linear(model, data, extent.start, extent.stop)


@compiled
def score_linear(model: Model, data: Data, start: int, stop: int) -> Single:
    """`bias + sum_a w[j_a] x_a`."""
    score = get_record(model, model.n_features)[model.tail]
    for entry in range(start, stop):
        feature = data.features[entry]
        if feature != HOLE:
            score += get_record(model, feature)[model.tail] * get_value(data, entry)
    return score


@compiled
def _score_crowd(model: Model, data: Data, pools: Pools, crowd: int) -> Single:
    """The pairs inside one field: each entry with the running sum of those before it."""
    field, start, stop = get_crowd(data, pools, crowd)
    sums = zeros(QUAD)
    for column in range(field * model.stride, (field + 1) * model.stride, QUAD):
        running = zeros(QUAD)
        for entry in range(start, stop):
            own = load(get_record(model, data.features[entry]) + column, QUAD) * data.values[entry]
            sums += own * running
            running += own
    return total(sums)

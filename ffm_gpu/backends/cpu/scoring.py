"""Score rows. Oracle: `reference.score_row`."""

from ffm_gpu.backends.contract import QUAD
from ffm_gpu.backends.cpu.native import Floats, Longs, Single, compiled, kernel
from ffm_gpu.backends.cpu.pairs import score_pairs
from ffm_gpu.backends.cpu.pools import Extent, Pools, get_crowd, pool_row
from ffm_gpu.backends.cpu.simd import load, total, zeros
from ffm_gpu.backends.cpu.tiles import score_tiles
from ffm_gpu.backends.cpu.views import (
    Data,
    Model,
    get_record,
    get_span,
    get_value,
    prefetch_entries,
    prefetch_record,
)
from ffm_gpu.rows import HOLE


@kernel
def score_rows(
    model: Model, data: Data, order: Longs, pools: Pools, scores: Floats, start: int, stop: int
) -> None:
    """Fill `scores[start:stop]` for the rows at those places of `order`, or of the data."""
    for place in range(start, stop):
        look_ahead(model, data, order, place, stop)
        first, last = get_span(data, order[place] if order else place)
        scores[place] = score_row(model, data, pools, pool_row(model, data, pools, first, last))


@compiled
def look_ahead(model: Model, data: Data, order: Longs, place: int, stop: int) -> None:
    if order and place + 4 < stop:
        prefetch_entries(data, order[place + 4])
    if place + 1 < stop:
        first, last = get_span(data, order[place + 1] if order else place + 1)
        for entry in range(first, last):
            prefetch_record(get_record(model, data.features[entry]), model.width)


@compiled
def score_row(model: Model, data: Data, pools: Pools, extent: Extent) -> Single:
    """The raw score of the row in `pools`."""
    if model.stride == QUAD:
        score = score_tiles(pools, extent.n_lines)
    else:
        score = score_pairs(pools, extent.n_fields, model.stride)
    for crowd in range(extent.n_crowds):
        score += _score_crowd(model, data, pools, crowd)
    return score + _score_linear(model, data, extent.start, extent.stop)


@compiled
def _score_linear(model: Model, data: Data, start: int, stop: int) -> Single:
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

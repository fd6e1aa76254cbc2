"""Score one request at a time, alone or joined to each of many candidates.

For a context `C` and a candidate `I`, the pairs inside `C` are summed once, and those between the
two are one dot product of records for each entry of `I`:

    sum_{a in I} sum_{b in C} <V[j_a, f_b], V[j_b, f_a]> x_a x_b = sum_{a in I} x_a <V[j_a], Q[f_a]>

where the *partner* `Q[f]` holds the context's pool `P[g, f]` in the place of each field `g`.
"""

import math

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.desk import (
    Desk,
    DeskAddress,
    Request,
    Source,
    take_candidate,
    take_request,
    view_row,
)
from ffm_gpu.backends.cpu.lookahead import Wanted
from ffm_gpu.backends.cpu.native import (
    Floats,
    Records,
    Single,
    compiled,
    kernel,
)
from ffm_gpu.backends.cpu.pools import Extent, pool_row
from ffm_gpu.backends.cpu.scoring import score_linear, score_row
from ffm_gpu.backends.cpu.simd import add_to, load, store, total, zeros
from ffm_gpu.backends.cpu.views import Data, Model, get_record

_FEW_ENTRIES = 12  # More are quicker to pool than to pair.


@kernel
def score_request(source: Source, address: DeskAddress, request: Request) -> float:
    """The request's score; NaN if an id is negative, or out of range with no vocabulary."""
    desk = address[0]
    n_known, _, strays = take_request(source, desk, request)
    if n_known < 0:
        return math.nan
    model, data = view_row(source, desk, n_known)
    extent = pool_row(model, data, desk.pools, 0)
    return float(score_row(model, data, desk.pools, extent, Wanted(desk.records, 0)) + strays)


@kernel
def score_candidates(
    source: Source,
    address: DeskAddress,
    context: Request,
    candidates: Data,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill `scores[start:stop]` for those candidates, each joined to the valid `context`.

    The candidates' ids are the model's own, or `HOLE`. A grid has a field for each column.
    """
    desk = address[0]
    nothing = Wanted(desk.records, 0)
    n_known, context_squares, strays = take_request(source, desk, context)
    model, data = view_row(source, desk, n_known)
    extent = pool_row(model, data, desk.pools, 0)
    linear = score_linear(model, data, 0, n_known)
    pairs = score_row(model, data, desk.pools, extent, nothing) - linear
    linear += strays - score_linear(model, data, 0, 0)
    _make_partners(source, model, data, desk, extent)
    context_length = math.sqrt(context_squares) if source.normalize else 1.0

    for row in range(start, stop):
        n_known, scale, strays = take_candidate(source, desk, candidates, row, context_squares)
        model, data = view_row(source, desk, n_known)
        between = _score_partners(model, data, desk, extent.n_lines)
        if context.n_entries and n_known <= _FEW_ENTRIES:
            own = _score_few(model, data, desk.records)
        else:
            own = score_row(model, data, desk.pools, pool_row(model, data, desk.pools, 0), nothing)
        share = context_length * scale  # what the context's values are multiplied by in this row
        scores[row] = own + strays + share * (linear + between + share * pairs)


@compiled
def _make_partners(source: Source, model: Model, data: Data, desk: Desk, extent: Extent) -> None:
    """Make the partners of the context, which is the row on the desk."""
    for line in range(extent.n_lines):
        desk.lines[line] = desk.pools.lines[line]
    for field in range(source.n_fields):
        partner = desk.partners + field * source.width
        for line in range(extent.n_lines):
            store(partner + desk.lines[line], zeros(LINE))
        for lane in range(0, model.stride, QUAD):
            for entry in range(extent.stop):
                vector = get_record(model, data.features[entry]) + field * model.stride
                target = partner + desk.fields[entry] * model.stride
                add_to(target + lane, load(vector + lane, QUAD) * desk.values[entry])


@compiled
def _score_partners(model: Model, data: Data, desk: Desk, n_lines: int) -> Single:
    """`sum_a x_a <V[j_a], Q[f_a]>`."""
    sums = zeros(LINE)
    for entry in range(data.offsets[1]):
        record, products = get_record(model, data.features[entry]), zeros(LINE)
        partner = desk.partners + data.fields[entry] * model.width
        for line in range(n_lines):
            column = desk.lines[line]
            products += load(record + column, LINE) * load(partner + column, LINE)
        sums += products * data.values[entry]
    return total(sums)


@compiled
def _score_few(model: Model, data: Data, records: Records) -> Single:
    """The score of the row on the desk, pair by pair, which spares a short row its pooling."""
    linear, pairs = get_record(model, model.n_features)[model.tail], zeros(QUAD)
    n_known = data.offsets[1]
    for entry in range(n_known):
        records[entry] = get_record(model, data.features[entry])
        linear += records[entry][model.tail] * data.values[entry]
    for lane in range(0, model.stride, QUAD):
        for entry in range(1, n_known):
            own, column = records[entry] + lane, data.fields[entry] * model.stride + lane
            sums = zeros(QUAD)
            for other in range(entry):
                partner = load(records[other] + column, QUAD) * data.values[other]
                sums += partner * load(own + data.fields[other] * model.stride, QUAD)
            pairs += sums * data.values[entry]
    return linear + total(pairs)

"""Score one request at a time, alone or joined to each of many candidates.

For a context `C` and a candidate `I`, the pairs inside `C` are summed once, and those between the
two are one dot product of records for each entry of `I`:

    sum_{a in I} sum_{b in C} <V[j_a, f_b], V[j_b, f_a]> x_a x_b = sum_{a in I} x_a <V[j_a], Q[f_a]>

where the *partner* `Q[f]` holds the context's pool `P[g, f]` in the place of each field `g`.
"""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.lookahead import Wanted
from ffm_gpu.backends.cpu.native import (
    Flags,
    Floats,
    Ints,
    Longs,
    Pointer,
    Records,
    Shorts,
    Single,
    compiled,
    kernel,
    numba_type,
)
from ffm_gpu.backends.cpu.pools import Extent, Pools, pool_row
from ffm_gpu.backends.cpu.scoring import score_linear, score_row
from ffm_gpu.backends.cpu.simd import add_to, load, load_halves, store, total, zeros
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_span, get_value
from ffm_gpu.rows import HOLE

_FEW_ENTRIES = 12


class Source(NamedTuple):
    """A model as it lies in memory or in its file."""

    table: Floats  # null if there are `halves`
    halves: Shorts  # the factors of a 16-bit export,
    linear: Floats  # and its linear weights and bias
    field_ids: Longs  # both null if there is no vocabulary
    feature_ids: Longs
    n_fields: int
    n_features: int
    stride: int
    width: int
    normalize: bool
    scores_strays: bool


class Desk(NamedTuple):
    """One call's memory."""

    pools: Pools
    # The known entries of the row in hand, as `Data` in the sparse layout.
    features: Ints
    values: Floats
    offsets: Longs
    fields: Ints
    repeats: Flags  # null
    records: Records  # where their weights lie
    widened: Floats  # a table of their records, if the source has `halves`,
    places: Ints  # and their features in it: 0, 1, 2, ...
    # Of the context.
    partners: Floats  # a record for each field
    lines: Longs  # the `Pools.lines`, outside which partners are zero


DeskAddress: TypeAlias = Annotated[Any, Pointer(numba_type(Desk))]


class Request(NamedTuple):
    """Entries with the caller's ids, sorted by field."""

    fields: Longs  # null for 0, 1, 2, ...
    features: Longs
    values: Floats  # null for ones
    n_entries: int


@kernel
def score_request(source: Source, address: DeskAddress, request: Request) -> float:
    """The request's score; NaN if an id is negative, or out of range with no vocabulary."""
    desk = address[0]
    n_known, _, strays = _take_request(source, desk, request)
    if n_known < 0:
        return math.nan
    model, data = _view_row(source, desk, n_known)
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
    n_known, context_squares, strays = _take_request(source, desk, context)
    model, data = _view_row(source, desk, n_known)
    extent = pool_row(model, data, desk.pools, 0)
    linear = score_linear(model, data, 0, n_known)
    pairs = score_row(model, data, desk.pools, extent, nothing) - linear
    linear += strays - score_linear(model, data, 0, 0)
    _make_partners(source, model, data, desk, extent)
    context_length = math.sqrt(context_squares) if source.normalize else 1.0

    for row in range(start, stop):
        n_known, scale, strays = _take_candidate(source, desk, candidates, row, context_squares)
        model, data = _view_row(source, desk, n_known)
        between = _score_partners(model, data, desk, extent.n_lines)
        if context.n_entries and n_known <= _FEW_ENTRIES:
            own = _score_few(model, data, desk.records)
        else:
            own = score_row(model, data, desk.pools, pool_row(model, data, desk.pools, 0), nothing)
        share = context_length * scale  # what the context's values are multiplied by in this row
        scores[row] = own + strays + share * (linear + between + share * pairs)


@compiled
def _take_request(source: Source, desk: Desk, request: Request) -> tuple[int, float, float]:
    """Put the known entries on the desk.

    Gives their count, or -1 for an invalid id; the row's squared length; and its strays' score.
    """
    squares = strays = 0.0
    for entry in range(request.n_entries):
        field = request.fields[entry] if request.fields else entry
        feature = request.features[entry]
        is_beyond = field >= source.n_fields or feature >= source.n_features
        if field < 0 or feature < 0 or (is_beyond and not source.feature_ids):
            return -1, squares, strays
        squares += np.float64(request.values[entry]) ** 2 if request.values else 1.0
    scale, n_known = _find_scale(squares) if source.normalize else 1.0, 0
    _find_places(source.feature_ids, source.n_features, request.features, request, desk.features)
    _find_places(source.field_ids, source.n_fields, request.fields, request, desk.fields)
    for entry in range(request.n_entries):
        value = request.values[entry] * scale if request.values else scale
        strays += _score_stray(source, desk.fields[entry], desk.features[entry], value)
        n_known = _keep(desk, n_known, desk.fields[entry], desk.features[entry], value)
    return n_known, squares, strays


@compiled
def _take_candidate(
    source: Source, desk: Desk, candidates: Data, row: int, squares: float
) -> tuple[int, float, float]:
    """Put a row's known entries on the desk, scaled as beside a context with these `squares`.

    Gives their count, that scale, and the score of the row's strays.
    """
    first, last = get_span(candidates, row)
    if candidates.values:
        for entry in range(first, last):
            squares += np.float64(candidates.values[entry]) ** 2
    else:
        squares += last - first
    scale, n_known, strays = _find_scale(squares) if source.normalize else 1.0, 0, 0.0
    fields = candidates.fields + (0 if candidates.offsets else -first)
    for entry in range(first, last):
        feature, value = candidates.features[entry], get_value(candidates, entry) * scale
        if fields[entry] == HOLE:
            strays += _score_stray(source, HOLE, feature, value)
        n_known = _keep(desk, n_known, fields[entry], feature, value)
    return n_known, scale, strays


@compiled
def _score_stray(source: Source, field: int, feature: int, value: float) -> float:
    """See `inputs.score_strays`."""
    if not (source.scores_strays and field == HOLE and feature != HOLE):
        return 0.0
    tail = source.n_fields * source.stride
    weight = (
        source.linear[feature] if source.halves else source.table[feature * source.width + tail]
    )
    return float(weight * value)


@compiled
def _find_places(ids: Longs, n_ids: int, wanted: Longs, request: Request, places: Ints) -> None:
    """`Numbering.number` with no table to build: a binary search, in step for all entries.

    An id lies at most as far before its own number as there are gaps among the ids. Whatever `ids`
    hold, no place is outside them.
    """
    if not ids:
        for entry in range(request.n_entries):
            places[entry] = wanted[entry] if wanted else entry
        return
    n_gaps = min(max(ids[n_ids - 1], n_ids - 1) - (n_ids - 1), n_ids - 1)
    size = n_gaps + 1
    for entry in range(request.n_entries):
        places[entry] = min(max((wanted[entry] if wanted else entry) - n_gaps, 0), n_ids - size)
    while size > 1:
        half = size // 2
        for entry in range(request.n_entries):
            middle = ids[places[entry] + half]
            places[entry] += half * (middle <= (wanted[entry] if wanted else entry))
        size -= half
    for entry in range(request.n_entries):
        if ids[places[entry]] != (wanted[entry] if wanted else entry):
            places[entry] = HOLE


@compiled
def _find_scale(squares: float) -> float:
    return 1 / math.sqrt(squares) if squares else 1.0


@compiled
def _keep(desk: Desk, n_known: int, field: int, feature: int, value: float) -> int:
    """Put an entry on the desk unless it is unknown, and give the new count."""
    desk.fields[n_known], desk.features[n_known], desk.values[n_known] = field, feature, value
    return n_known + (field != HOLE and feature != HOLE)


@compiled
def _view_row(source: Source, desk: Desk, n_known: int) -> tuple[Model, Data]:
    """The entries on the desk as row 0. With 16-bit factors, they get a table of their own."""
    table, features, n_features = source.table, desk.features, source.n_features
    tail = source.n_fields * source.stride
    if source.halves:
        table, features, n_features = desk.widened, desk.places, n_known
        for entry in range(n_known):
            feature, record = desk.features[entry], table + entry * source.width
            halves, column = source.halves + feature * tail, 0
            while column + LINE <= tail:
                store(record + column, load_halves(halves + column, LINE))
                column += LINE
            while column < tail:
                store(record + column, load_halves(halves + column, QUAD))
                column += QUAD
            record[tail] = source.linear[feature]
        table[n_known * source.width + tail] = source.linear[source.n_features]
    desk.offsets[1] = n_known
    model = Model(table, table, n_features, source.stride, tail, source.width)
    data = Data(features, desk.values, desk.offsets, desk.fields, desk.repeats, np.float32(1), 0)
    return model, data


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

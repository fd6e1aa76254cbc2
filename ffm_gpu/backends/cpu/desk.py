"""Bring one row of a request into the form that the scoring code takes."""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.native import (
    Flags,
    Floats,
    Ints,
    Longs,
    Pointer,
    Records,
    Shorts,
    compiled,
    numba_type,
)
from ffm_gpu.backends.cpu.pools import Pools
from ffm_gpu.backends.cpu.simd import load_halves, store
from ffm_gpu.backends.cpu.views import Data, Model, get_span, get_value
from ffm_gpu.rows import HOLE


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


@compiled
def take_request(source: Source, desk: Desk, request: Request) -> tuple[int, float, float]:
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
def take_candidate(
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
def view_row(source: Source, desk: Desk, n_known: int) -> tuple[Model, Data]:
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

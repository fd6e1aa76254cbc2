"""Score one request at a time, alone or joined to each of many candidates, on any thread.

For a context `C` and a candidate `I`, the pairs inside `C` are summed once, and those between the
two are one dot product of records for each entry of `I`:

    sum_{a in I} sum_{b in C} <V[j_a, f_b], V[j_b, f_a]> x_a x_b = sum_{a in I} x_a <V[j_a], Q[f_a]>

where the *query* `Q[f]` is a record with the context's pool `P[g, f]` as its vector for field `g`.
"""

import math
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, QUAD, Layout, Weights
from ffm_gpu.backends.cpu import native, scoring, views
from ffm_gpu.backends.cpu.intrinsics import add_to, load, load_halves, store, total, zeros
from ffm_gpu.backends.cpu.native import Floats, Ints, Longs, Single, allocate, kernel
from ffm_gpu.backends.cpu.scoring import pool_sparse_row, score_linear, score_row
from ffm_gpu.backends.cpu.views import ModelView, PrefetchList, RowsView, get_record
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import inlined
from ffm_gpu.utils.threads import run_spans

_ENTRIES_PER_THREAD = 1 << 15  # to pay for waking a thread
_FEW_ENTRIES = 12  # More are quicker to pool than to pair.


class ServedModel(NamedTuple):
    """A model as it lies in memory or in its file. An array that it lacks is null."""

    table: Floats  # null if there are `halves`
    halves: native.Shorts  # the factors of a 16-bit export,
    linear: Floats  # and its linear weights and bias
    field_ids: Longs  # both null if there is no vocabulary
    feature_ids: Longs
    n_fields: int
    n_features: int
    group_size: int
    stride: int
    width: int
    field_aware: bool  # Without it, all entries are scored as if they were in the field 0.
    normalize: bool
    scores_unknown_fields: bool
    normalizes_pairs_twice: bool


class ServingScratch(NamedTuple):
    """One call's memory."""

    groups: scoring.Groups
    # The known entries of the row in hand, as `Rows` in the sparse layout.
    features: Ints
    values: Floats
    offsets: Longs
    fields: Ints
    repeats: native.Flags  # null
    records: native.FloatPointers  # where their weights lie
    widened: Floats  # a table of their records, if the model has `halves`,
    widened_features: Ints  # and their features in it: 0, 1, 2, ...
    # Of the context.
    queries: Floats  # a record for each field
    lines: Longs  # its `Group.lines`, outside which queries are zero


ScratchAddress: TypeAlias = Annotated[Any, native.pointer_to(ServingScratch)]


class EncodedRow(NamedTuple):
    """Entries with the caller's ids, sorted by field."""

    fields: Longs  # null for 0, 1, 2, ...
    features: Longs
    values: Floats  # null for ones
    n_entries: int


class Server:
    """Scores requests with a float32 table, or with float16 factors and their `linear` weights.

    `field_ids` and `feature_ids` are the model's vocabulary, if it has one. With
    `scores_unknown_fields`, a known feature in an out-of-vocabulary field keeps its linear term.
    With `normalizes_pairs_twice`, the pairs are divided by the row's squared length once more.
    """

    def __init__(
        self,
        weights: Weights,
        linear: Array | None,
        field_ids: Array | None,
        feature_ids: Array | None,
        *,
        normalize: bool,
        scores_unknown_fields: bool,
        normalizes_pairs_twice: bool,
    ) -> None:
        layout, has_halves = weights.layout, linear is not None
        self._shape = layout, has_halves
        self._idle = _get_idle_scratch(layout, has_halves)
        self._served = ServedModel(
            table=None if has_halves else weights.table.astype(np.float32, copy=False),
            halves=weights.table if has_halves else None,
            linear=linear,
            field_ids=field_ids,
            feature_ids=feature_ids,
            n_fields=layout.n_fields,
            n_features=layout.n_features,
            group_size=layout.group_size,
            stride=layout.stride,
            width=layout.width,
            field_aware=layout.field_aware,
            normalize=normalize,
            scores_unknown_fields=scores_unknown_fields,
            normalizes_pairs_twice=normalizes_pairs_twice,
        )

    def score(self, request: EncodedRow) -> float:
        """One row's score, before the model's `Scale`. It is NaN for an invalid id."""
        capacity, scratch = self._take_scratch(request.n_entries)
        score = _score_request(self._served, scratch, request)
        self._idle.append((capacity, scratch))
        return score

    def score_joined(self, context: EncodedRow, candidates: Rows, n_threads: int = 1) -> Array:
        """A score for each of the `candidates`, which are as `_score_candidates` takes them."""
        rows, scores = views.view_rows(candidates), np.empty(len(candidates), dtype=np.float32)

        def score_span(start: int, stop: int) -> None:
            capacity, scratch = self._take_scratch(max(context.n_entries, candidates.max_entries))
            _score_candidates(self._served, scratch, context, rows, scores, start, stop)
            self._idle.append((capacity, scratch))

        n_threads = min(n_threads, len(scores), 1 + rows.features.size // _ENTRIES_PER_THREAD)
        if n_threads:
            run_spans(score_span, len(scores), n_threads)
        return scores

    def _take_scratch(self, n_entries: int) -> tuple[int, Array]:
        """Take idle scratch memory or allocate some, and give its capacity and the memory.

        The caller puts both back in `_idle`.
        """
        try:
            capacity, scratch = self._idle.pop()
        except IndexError:  # To look first would race with other threads.
            return _allocate_scratch(*self._shape, n_entries)
        if capacity < n_entries:
            return _allocate_scratch(*self._shape, 2 * n_entries)
        return capacity, scratch


@lru_cache(maxsize=8)
def _get_idle_scratch(layout: Layout, has_halves: bool) -> list[tuple[int, Array]]:
    """The scratch memory that no call is using, for models of one shape.

    A call takes its scratch memory from here and puts it back, so no two calls share any.
    """
    return []


def _allocate_scratch(layout: Layout, has_halves: bool, n_entries: int) -> tuple[int, Array]:
    """The most entries that a row may have, and a `ScratchAddress`."""
    capacity = max(n_entries, 2 * layout.n_fields)
    scratch = ServingScratch(
        scoring.allocate_groups(layout),
        features=allocate(capacity, np.int32),
        values=allocate(capacity, np.float32),
        offsets=allocate(2, np.int64),
        fields=allocate(capacity, np.int32),
        repeats=None,
        records=allocate(capacity, np.uintp),
        widened=allocate((capacity + 1) * layout.width, np.float32) if has_halves else None,
        widened_features=np.arange(capacity, dtype=np.int32),
        queries=allocate(layout.group_size * layout.width, np.float32),
        lines=allocate(layout.width // LINE, np.int64),
    )
    return capacity, native.pack([scratch])


@kernel
def _score_request(served: ServedModel, address: ScratchAddress, request: EncodedRow) -> float:
    """The request's score; NaN if an id is negative, or out of range with no vocabulary."""
    scratch = address[0]
    n_known, norm2, oov_score = _take_request(served, scratch, request)
    if n_known < 0:
        return math.nan
    model, rows = _view_row(served, scratch, n_known)
    pooled = pool_sparse_row(model, rows, 0, n_known, scratch.groups, QUAD)
    score = float(
        score_row(model, rows, pooled, PrefetchList(scratch.records, 0), QUAD) + oov_score
    )
    if served.normalizes_pairs_twice:
        linear = score_linear(model, rows, 0, n_known)
        score = linear + (score - linear) * _find_scale(norm2) ** 2
    return float(score)


@kernel
def _score_candidates(
    served: ServedModel,
    address: ScratchAddress,
    context: EncodedRow,
    candidates: RowsView,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill `scores[start:stop]` for those candidates, each joined to the valid `context`.

    The candidates' ids are the model's own, or `PADDING`. A grid has a field for each column.
    """
    scratch = address[0]
    nothing = PrefetchList(scratch.records, 0)
    n_known, context_norm2, oov_score = _take_request(served, scratch, context)
    model, rows = _view_row(served, scratch, n_known)
    linear = score_linear(model, rows, 0, n_known)
    pooled = pool_sparse_row(model, rows, 0, n_known, scratch.groups, QUAD)
    pairs = score_row(model, rows, pooled, nothing, QUAD) - linear
    linear += oov_score - score_linear(model, rows, 0, 0)
    n_lines = _make_queries(model, rows, scratch)
    context_length = math.sqrt(context_norm2) if served.normalize else 1.0

    for row in range(start, stop):
        n_known, scale, oov_score = _take_candidate(served, scratch, candidates, row, context_norm2)
        model, rows = _view_row(served, scratch, n_known)
        between = _score_queries(model, rows, scratch, n_lines)
        if context.n_entries and n_known <= _FEW_ENTRIES:
            own = _score_few(model, rows, scratch.records)
        else:
            pooled = pool_sparse_row(model, rows, 0, n_known, scratch.groups, QUAD)
            own = score_row(model, rows, pooled, nothing, QUAD)
        ratio = context_length * scale  # what the context's values are multiplied by in this row
        scores[row] = own + oov_score + ratio * (linear + between + ratio * pairs)
        if served.normalizes_pairs_twice:
            all_linear = score_linear(model, rows, 0, n_known) + ratio * linear
            scores[row] = all_linear + (scores[row] - all_linear) * scale**2


@inlined
def _make_queries(model: ModelView, rows: RowsView, scratch: ServingScratch) -> int:
    """Make the queries of the context, which has just been pooled. Counts `scratch.lines`."""
    n_lines: int = scratch.groups[0].counts[0].n_lines
    for line in range(n_lines):
        scratch.lines[line] = scratch.groups[0].lines[line]
    for field in range(model.group_size):
        query = scratch.queries + field * model.width
        for line in range(n_lines):
            store(query + scratch.lines[line], zeros(LINE))
        for lane in range(0, model.stride, QUAD):
            for entry in range(rows.offsets[1]):
                vector = get_record(model, rows.features[entry]) + field * model.stride
                target = query + scratch.fields[entry] * model.stride
                add_to(target + lane, load(vector + lane, QUAD) * scratch.values[entry])
    return n_lines


@inlined
def _score_queries(
    model: ModelView, rows: RowsView, scratch: ServingScratch, n_lines: int
) -> Single:
    """`sum_a x_a <V[j_a], Q[f_a]>`."""
    sums = zeros(LINE)
    for entry in range(rows.offsets[1]):
        record, products = get_record(model, rows.features[entry]), zeros(LINE)
        query = scratch.queries + rows.fields[entry] * model.width
        for line in range(n_lines):
            column = scratch.lines[line]
            products += load(record + column, LINE) * load(query + column, LINE)
        sums += products * rows.values[entry]
    return total(sums)


@inlined
def _score_few(model: ModelView, rows: RowsView, records: native.FloatPointers) -> Single:
    """The score of the row in hand, pair by pair, which spares a short row its pooling."""
    linear, pairs = get_record(model, model.n_features)[model.tail], zeros(QUAD)
    n_known = rows.offsets[1]
    for entry in range(n_known):
        records[entry] = get_record(model, rows.features[entry])
        linear += records[entry][model.tail] * rows.values[entry]
    for lane in range(0, model.stride, QUAD):
        for entry in range(1, n_known):
            own, column = records[entry] + lane, rows.fields[entry] * model.stride + lane
            sums = zeros(QUAD)
            for other in range(entry):
                mirror = load(records[other] + column, QUAD) * rows.values[other]
                sums += mirror * load(own + rows.fields[other] * model.stride, QUAD)
            pairs += sums * rows.values[entry]
    return linear + total(pairs)


@inlined
def _take_request(
    served: ServedModel, scratch: ServingScratch, request: EncodedRow
) -> tuple[int, float, float]:
    """Make the request's known entries the row in hand.

    Gives their count, or -1 for an invalid id; the row's squared norm; and the score of its
    entries in out-of-vocabulary fields.
    """
    norm2 = oov_score = 0.0
    for entry in range(request.n_entries):
        field = request.fields[entry] if request.fields else entry
        feature = request.features[entry]
        is_beyond = field >= served.n_fields or feature >= served.n_features
        if field < 0 or feature < 0 or (is_beyond and not served.feature_ids):
            return -1, norm2, oov_score
        norm2 += np.float64(request.values[entry]) ** 2 if request.values else 1.0
    scale, n_known = _find_scale(norm2) if served.normalize else 1.0, 0
    _look_up(served.feature_ids, served.n_features, request.features, request, scratch.features)
    _look_up(served.field_ids, served.n_fields, request.fields, request, scratch.fields)
    for entry in range(request.n_entries):
        value = request.values[entry] * scale if request.values else scale
        oov_score += _score_oov_field(served, scratch.fields[entry], scratch.features[entry], value)
        field = scratch.fields[entry] * served.field_aware
        n_known = _keep(scratch, n_known, field, scratch.features[entry], value)
    return n_known, norm2, oov_score


@inlined
def _take_candidate(
    served: ServedModel,
    scratch: ServingScratch,
    candidates: RowsView,
    row: int,
    norm2: float,
) -> tuple[int, float, float]:
    """Load a candidate's entries, scaled as beside a context with the squared norm `norm2`.

    Gives their count, that scale, and the score of its entries in out-of-vocabulary fields.
    """
    first, last = views.get_span(candidates, row)
    if candidates.values:
        for entry in range(first, last):
            norm2 += np.float64(candidates.values[entry]) ** 2
    else:
        norm2 += last - first
    scale, n_known, oov_score = _find_scale(norm2) if served.normalize else 1.0, 0, 0.0
    fields = candidates.fields + (0 if candidates.offsets else -first)
    for entry in range(first, last):
        feature, value = candidates.features[entry], views.get_value(candidates, entry) * scale
        if fields[entry] == PADDING:
            oov_score += _score_oov_field(served, PADDING, feature, value)
        n_known = _keep(scratch, n_known, fields[entry] * served.field_aware, feature, value)
    return n_known, scale, oov_score


@inlined
def _score_oov_field(served: ServedModel, field: int, feature: int, value: float) -> float:
    """The linear term that xLearn gives a known feature in an out-of-vocabulary field."""
    if not (served.scores_unknown_fields and field == PADDING and feature != PADDING):
        return 0.0
    tail = served.group_size * served.stride
    weight = (
        served.linear[feature] if served.halves else served.table[feature * served.width + tail]
    )
    return float(weight * value)


@inlined
def _look_up(ids: Longs, n_ids: int, given: Longs, request: EncodedRow, numbers: Ints) -> None:
    """`IdIndex.number` with no table to build: a binary search, in step for all entries.

    An id lies at most as far before its own number as there are gaps among the ids. Whatever `ids`
    hold, no number is outside them.
    """
    if not ids:
        for entry in range(request.n_entries):
            numbers[entry] = given[entry] if given else entry
        return
    n_gaps = min(max(ids[n_ids - 1], n_ids - 1) - (n_ids - 1), n_ids - 1)
    size = n_gaps + 1
    for entry in range(request.n_entries):
        numbers[entry] = min(max((given[entry] if given else entry) - n_gaps, 0), n_ids - size)
    while size > 1:
        half = size // 2
        for entry in range(request.n_entries):
            middle = ids[numbers[entry] + half]
            numbers[entry] += half * (middle <= (given[entry] if given else entry))
        size -= half
    for entry in range(request.n_entries):
        if ids[numbers[entry]] != (given[entry] if given else entry):
            numbers[entry] = PADDING


@inlined
def _find_scale(norm2: float) -> float:
    return 1 / math.sqrt(norm2) if norm2 else 1.0


@inlined
def _keep(scratch: ServingScratch, n_known: int, field: int, feature: int, value: float) -> int:
    """Add an entry to the row in hand unless it is unknown, and give the new count."""
    scratch.fields[n_known], scratch.features[n_known] = field, feature
    scratch.values[n_known] = value
    return n_known + (field != PADDING and feature != PADDING)


@inlined
def _view_row(
    served: ServedModel, scratch: ServingScratch, n_known: int
) -> tuple[ModelView, RowsView]:
    """The row in hand as row 0. With 16-bit factors, they get a table of their own."""
    table, features, n_features = served.table, scratch.features, served.n_features
    tail = served.group_size * served.stride
    if served.halves:
        table, features, n_features = scratch.widened, scratch.widened_features, n_known
        for entry in range(n_known):
            feature, record = scratch.features[entry], table + entry * served.width
            halves, column = served.halves + feature * tail, 0
            while column + LINE <= tail:
                store(record + column, load_halves(halves + column, LINE))
                column += LINE
            while column < tail:
                store(record + column, load_halves(halves + column, QUAD))
                column += QUAD
            record[tail] = served.linear[feature]
        table[n_known * served.width + tail] = served.linear[served.n_features]
    scratch.offsets[1] = n_known
    sizes = n_features, served.stride, tail, served.width, served.group_size
    model = ModelView(table, table, *sizes, True, 1, 0)  # whole: one group, with the linear weights
    entries = features, scratch.values, scratch.offsets, scratch.fields, scratch.repeats
    return model, RowsView(*entries, np.float32(1), 0)

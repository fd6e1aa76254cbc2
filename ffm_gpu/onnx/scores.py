"""The scoring formula as an ONNX graph of standard operators. See docs/interchange.md.

`write_onnx` takes entries in any order, and visits every pair of them. `add_scores_by_field` takes
entries whose fields are known when the graph is built, and so can first add up each field's.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Weights
from ffm_gpu.onnx.graph import Graph, Tensor, add_up, concatenate, where
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike

OUTPUTS = ("raw", "prediction")

_OPSET = 17  # Old enough for the runtimes that services have installed.
_INPUTS = {"fields": np.int64, "features": np.int64, "values": np.float32}


class FieldEntries(NamedTuple):
    """The entries of some fields, which broadcast to (n_rows, n_fields, n_entries)."""

    fields: list[int]
    features: Tensor  # int64
    values: Tensor  # float64, with 0 for padding
    is_multi_valued: Sequence[bool]  # by field; if none is, `n_entries` is 1


def write_onnx(
    state: State, path: PathLike, shift: float, field_names: list[str], metadata: dict[str, str]
) -> None:
    """Write an ONNX graph that scores encoded rows.

    `shift` is added to each raw score. Large weights go to `path` + ".data".
    """
    graph = Graph(_OPSET)
    inputs = [graph.add_input(name, t, ["n_rows", "n_entries"]) for name, t in _INPUTS.items()]
    names = dict(zip(state.list_ids()[0].tolist(), field_names, strict=True))
    offset = graph.add_input("offset", np.float64, ["n_rows"]) if state.has_offset else None
    outputs = add_outputs(state, lambda plain: _add_scores(plain, *inputs), shift, offset)
    graph.write(path, outputs, {"field_names": json.dumps(names)} | metadata, state.n_scores)


def add_outputs(
    state: State, add_scores: Callable[[State], Tensor], shift: float, offset: Tensor | None
) -> dict[str, Tensor]:
    """Add the nodes that turn scores into a model's outputs, and give those by name.

    `add_scores` gives a plain model's float64 scores on the backend's scale, less the bias.
    """
    if state.n_scores == 1:
        raw = add_scores(state) * state.scale.spread + (state.bias + shift)
    else:
        weights = Weights(state.weights.layout, move(state.weights.table, np))
        on_host, host = replace(state, weights=weights), open_backend("cpu")
        by_class = (on_host.select_class(number, host) for number in range(state.n_scores))
        raw = concatenate([add_scores(plain).unsqueeze(1) for plain in by_class], axis=1)
        raw += state.class_biases
    if offset is not None:
        raw += offset
    return dict(zip(OUTPUTS, (raw, raw.apply(state.loss.onnx_operator)), strict=True))


def _add_scores(state: State, field_ids: Tensor, feature_ids: Tensor, values: Tensor) -> Tensor:
    layout, table = state.weights.layout, state.weights.table
    known_fields, known_features = state.list_ids()
    fields, has_field = _add_numbering(field_ids, known_fields)
    features, has_feature = _add_numbering(feature_ids, known_features)
    if state.settings.normalize:
        values = values.astype(np.float64)
        lengths = _add_lengths([values], axes=(1,))
        values = (values / lengths).astype(np.float32)
    with_feature = where(has_feature, values, 0)
    if not layout.field_aware:
        tables = (move(part(table), np, np.float32) for part in (layout.linear, layout.factors))
        linear, pairs = _add_fm_terms(tables, [(features, with_feature)], axes=(1,))
        if state.normalizes_pairs_twice:
            pairs = pairs / lengths.sum(1) / lengths.sum(1)  # Its square may be 0.
        return linear + pairs
    with_both = where(has_field, with_feature, 0)

    weights = features.look_up(move(layout.linear(table), np, np.float32))
    linear = weights * (with_feature if state.scores_unknown_fields else with_both)
    pairs = _add_pairs(move(layout.factors(table), np, np.float32), fields, features)
    partners = (pairs * with_both.unsqueeze(1)).sum(2)
    return (linear + partners * with_both).astype(np.float64).sum(1)


def _add_pairs(factors: Array, fields: Tensor, features: Tensor) -> Tensor:
    """`[row, a, b]` is `<V[j_a, f_b], V[j_b, f_a]>` where `a < b`, and 0 elsewhere."""
    _, n_fields, n_factors = factors.shape
    places = (features * n_fields).unsqueeze(2) + fields.unsqueeze(1)
    vectors = fields.graph.constant(factors.reshape(-1, n_factors))
    own = vectors.take(places, axis=0)
    other = vectors.take(places.apply("Transpose", perm=[0, 2, 1]), axis=0)
    return (own * other).sum(3).apply("Trilu", 1)


def _add_fm_terms(
    tables: Iterable[Array], entries: list[tuple[Tensor, Tensor]], axes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Each row's linear terms and its pairs, where a feature has one vector for all fields.

    `tables` are the linear weights and the factors. `entries` are features and values, in which
    a row's lie along `axes`. The pairs are `(|sum x v|^2 - sum |x v|^2) / 2`, in float64, since
    that cancels.
    """
    (linear, factors), graph, last = tables, entries[0][0].graph, len(axes) + 1
    linear_table, vectors = graph.constant(linear), graph.constant(factors[:, 0])
    terms, sums, squares = [], [], []
    for features, values in entries:
        x = values.astype(np.float64)
        own = vectors.take(features, axis=0).astype(np.float64) * x.unsqueeze(last)
        terms.append((linear_table.take(features, axis=0).astype(np.float64) * x).sum(*axes))
        sums.append(own.sum(*axes))
        squares.append((own * own).sum(*axes, last))
    pool = add_up(sums)
    return add_up(terms), ((pool * pool).sum(1) - add_up(squares)) * 0.5


def _add_lengths(values: list[Tensor], axes: tuple[int, ...]) -> Tensor:
    """What normalises each row. In float64, where no float32's square overflows."""
    squares = add_up([(part * part).sum(*axes, keepdims=True) for part in values])
    return squares.apply("Sqrt").maximum(np.finfo(np.float64).tiny)  # Zeros stay zeros.


def _add_numbering(wanted: Tensor, ids: Array) -> tuple[Tensor, Tensor]:
    """For each wanted id, a valid place among the sorted `ids`, and whether the id is there."""
    last = len(ids) - 1
    if ids[-1] == last:
        found = (wanted >= 0) & (wanted <= last)
        return where(found, wanted, 0), found

    # An unrolled binary search needs no operator outside the default domain.
    table, places = wanted.like(ids), wanted.like(0)
    for bit in reversed(range(len(ids).bit_length())):
        ahead = (places + (1 << bit)).minimum(last)
        places = where(table.take(ahead, axis=0) <= wanted, ahead, places)
    return places, table.take(places, axis=0).equals(wanted)


def add_scores_by_field(state: State, groups: list[FieldEntries], starts: Array) -> Tensor:
    """Field `f` owns the features from `starts[f]` to `starts[f + 1]`, and is in one group.

    Let `P[f, g]` sum `x_a V[j_a, g]` over the entries `a` of field `f`. Half the sum of all
    `<P[f, g], P[g, f]>` holds each pair of entries once, and also half of each entry with itself.
    """
    values = [group.values for group in groups]
    if state.settings.normalize:
        lengths = _add_lengths(values, axes=(1, 2))
        values = [part / lengths for part in values]
    if not state.settings.field_aware:
        entries = [(group.features, part) for group, part in zip(groups, values, strict=True)]
        return add_up(_add_fm_terms(_spread_weights(state, starts[-1]), entries, axes=(1, 2)))

    linear, factors, self_terms = _arrange_weights(state, groups, starts)
    n_features, n_factors, n_fields = factors.shape
    graph = groups[0].features.graph
    linear_table, vectors = graph.constant(linear), graph.constant(factors.reshape(n_features, -1))
    self_table = graph.constant(self_terms) if self_terms.any() else None

    pools, terms = [], []
    for group, part in zip(groups, values, strict=True):
        x = part.astype(np.float32)
        own, weights = (table.take(group.features, axis=0) for table in (vectors, linear_table))
        if any(group.is_multi_valued):
            pools.append(x.unsqueeze(2).apply("MatMul", own))
            if self_table:
                weights -= self_table.take(group.features, axis=0) * x
        else:
            pools.append(x.unsqueeze(2) * own)
        terms.append((weights * x).sum(1, 2))
    pooled = concatenate(pools, axis=1).apply("Reshape", [-1, n_fields, n_factors, n_fields])
    # Moving one axis in each of two copies takes half as long as swapping two axes in one.
    by_own, by_other = (pooled.apply("Transpose", perm=p) for p in ([0, 2, 1, 3], [0, 2, 3, 1]))
    pairs = (by_own * by_other).sum(1, 2, 3)
    return add_up([pairs * 0.5, *terms]).astype(np.float64)


def _spread_weights(state: State, n_ids: int) -> Iterator[Array]:
    """The linear weights and the factors by feature id, with zeros where training met none."""
    layout, table = state.weights.layout, state.weights.table
    for part in (layout.linear(table), layout.factors(table)):
        by_id = np.zeros((n_ids, *part.shape[1:]), np.float32)
        by_id[state.list_ids()[1]] = move(part, np)
        yield by_id


def _arrange_weights(
    state: State, groups: list[FieldEntries], starts: Array
) -> tuple[Array, Array, Array]:
    """Gather each feature id's linear weight, its vectors, and its term with itself.

    The vectors are the columns of a matrix, with the fields in the order of the groups.
    An id that training never met has zeros. So has a single-valued field's vector for itself,
    which no pair uses, and which would cost precision to add and to take away again.
    """
    layout, table = state.weights.layout, state.weights.table
    field_ids, feature_ids = state.list_ids()
    order = [field for group in groups for field in group.fields]
    is_multi_valued = [flag for group in groups for flag in group.is_multi_valued]
    n_features, places = starts[-1], np.argsort(order)
    linear, self_terms = np.zeros((2, n_features), np.float32)
    linear[feature_ids] = move(layout.linear(table), np)
    factors = np.zeros((n_features, layout.n_factors, len(order)), np.float32)
    factors[feature_ids[:, None], :, places[field_ids]] = move(layout.factors(table), np)
    for field, place in enumerate(places):
        own = slice(starts[field], starts[field + 1])
        if not is_multi_valued[place]:
            factors[own, :, place] = 0
        self_terms[own] = np.square(factors[own, :, place]).sum(axis=1) / 2
    return linear, factors, self_terms

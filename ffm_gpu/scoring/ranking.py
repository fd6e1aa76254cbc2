"""Read one row of ids, and rank many candidates that are each joined to such a context."""

import math
from array import array
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.classes import score_classes
from ffm_gpu.backends.cpu.serving import EncodedRow, Server
from ffm_gpu.backends.rows import Rows, arrange
from ffm_gpu.data.dataset import Dataset, check_encoder
from ffm_gpu.data.vocabulary import IdIndex
from ffm_gpu.errors import DataError
from ffm_gpu.params import check_integer
from ffm_gpu.scoring.catalogues import Catalogue, Catalogues
from ffm_gpu.scoring.datasets import (
    check_offset,
    check_range,
    find_class,
    score_dataset,
    score_rows,
)
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, as_array, largest, move, namespace, on_gpu

NO_ENTRIES = EncodedRow(None, np.empty(0, dtype=np.int64), None, 0)
_SEQUENCES = (list, tuple)  # A union would be built anew at each call.
_JOINED_ENTRIES = 2**24  # at a time, which bounds the working memory on a GPU


def read_row(row: Any, source: str) -> EncodedRow:
    """Take an id for each field, a list of `(field, feature, value)`, or data of one row.

    The range of the ids is left to `check_ids`.
    """
    if type(row) is np.ndarray and row.ndim == 1 and row.dtype.kind == "i":
        return EncodedRow(None, np.ascontiguousarray(row, np.int64), None, len(row))
    if isinstance(row, _SEQUENCES):
        if row and isinstance(row[0], _SEQUENCES):
            return _read_plain_entries(row) or to_encoded_row(Dataset.from_rows([row]).rows)
        try:
            return EncodedRow(None, array("q", row), None, len(row))
        except (OverflowError, TypeError):
            pass
    if getattr(row, "ndim", None) == 2 and hasattr(row, "dtype") and not hasattr(row, "tocsr"):
        check_one_row(len(row), source)
        row = as_array(row)[0]
    if not isinstance(row, Dataset):
        if getattr(row, "ndim", isinstance(row, list | tuple | range)) != 1:
            raise DataError(
                f"{source} is {_describe(row)}; pass one row, as an id for each field or as a "
                "list of (field, feature, value), or give several to predict_many."
            )
        row = Dataset.from_ids(as_array(row)[None] if hasattr(row, "ndim") else [row])
    check_one_row(row.n_rows, source)
    return to_encoded_row(row.rows)


def check_one_row(n_rows: int, source: str) -> None:
    if n_rows != 1:
        raise DataError(f"{source} has {n_rows:,} rows; pass one, or give them to predict_many.")


def to_encoded_row(rows: Rows) -> EncodedRow:
    """The entries of `rows`, which are one row."""
    _, fields, features, values = rows.moved(np).entries()
    return EncodedRow(fields.astype(np.int64), features.astype(np.int64), values, len(features))


def to_rows(row: EncodedRow) -> Rows:
    """The inverse of `to_encoded_row`."""
    fields, features, values, n_entries = row
    return Rows(
        np.asarray(features),
        np.ones(n_entries, dtype=np.float32) if values is None else np.asarray(values),
        np.array([0, n_entries]),
        np.arange(n_entries) if fields is None else np.asarray(fields),
    )


def check_ids(state: State, row: EncodedRow, source: str) -> None:
    """Raise for the ids that `FFM` would refuse."""
    layout = state.weights.layout
    fields = range(row.n_entries) if row.fields is None else row.fields.tolist()
    for name, ids, n_ids, end in (
        ("field", fields, layout.n_fields, 2**31),
        ("feature", row.features.tolist(), state.n_features, 2**63),
    ):
        least, most = min(ids, default=0), max(ids, default=0)
        if least < 0 or most >= end:
            invalid = least if least < 0 else most
            raise DataError(
                f"{source}: got the {name} {invalid}; use an integer from 0 to {end - 1}."
            )
        if state.vocabulary is None and most >= n_ids:
            check_range(source, Rows(np.array([ids])), name, n_ids, n_threads=1)


def _read_plain_entries(row: Any) -> EncodedRow | None:
    try:
        fields, features, values = zip(*sorted(row, key=itemgetter(0)), strict=True)
        encoded = EncodedRow(array("q", fields), array("q", features), array("f", values), len(row))
    except (IndexError, OverflowError, TypeError, ValueError):
        return None
    return encoded if math.isfinite(sum(encoded.values)) else None


def _describe(row: Any) -> str:
    return f"of the shape {row.shape}" if hasattr(row, "shape") else f"a {type(row).__name__}"


class Ranking(NamedTuple):
    """The best candidates, best first. Of equal ones, the earlier comes first."""

    indices: Array  # their rows among the candidates
    scores: Array  # their probabilities, or regression values


class Candidates(NamedTuple):
    """Rows whose fields count from `first_field`, which is 0 unless they are a grid."""

    data: Dataset
    first_field: int = 0

    @classmethod
    def of(cls, given: Any, context: EncodedRow, source: str = "candidates") -> "Candidates":
        """Take a Dataset, or an array of ids for the fields after the last of the context."""
        if isinstance(given, Dataset):
            return cls(given)
        if hasattr(given, "columns") or isinstance(given, dict):
            raise DataError(
                f"{source} is a table, which only an estimator's Scorer takes, with a dict as "
                "the context; pass a Dataset or an array of ids."
            )
        fields, _, _, n_entries = context
        first_field = int(fields[-1]) + 1 if fields is not None and n_entries else n_entries
        rows = Rows(given) if _are_plain_ids(given) else Dataset.from_ids(given).rows
        return cls(Dataset(rows, source=source), first_field)


def _are_plain_ids(given: Any) -> bool:
    """Whether `Dataset.from_ids`, which takes a while, would keep an array as it is."""
    is_grid = type(given) is np.ndarray and given.ndim == 2 and given.flags.c_contiguous
    return bool(is_grid and given.dtype == np.int32 and given.min(initial=0) >= 0)


def rank(
    state: State,
    backend: Backend,
    context: Any,
    given: Any,
    top_k: int | None,
    offset: Any,
    label: Any,
    catalogues: Catalogues,
) -> Ranking:
    """`FFM.rank`, in the backend's context."""
    for rows in (context, given):
        check_encoder(rows, state.encoder_id)
    context, number = read_row(context, "context"), find_class(state, label)
    candidates = Candidates.of(given, context)
    if backend.device == "cpu":
        server = open_server(state)
        scores = score_on_cpu(state, server, context, candidates, backend.n_threads, catalogues)
    else:
        scores = _score_joined_rows(state, backend, context, candidates)
    scores = add_offset(state, scores, candidates.data.with_offset(offset))
    ranking = find_best(state, scores, top_k, class_number=number)
    return Ranking(*(move(part, namespace(candidates.data.rows.features)) for part in ranking))


def add_offset(state: State, scores: Array, data: Dataset, column: str | None = None) -> Array:
    """Add the offset of `data` to its scores. `column` is where training had the offset."""
    if data.offset is None and not state.has_offset:
        return scores
    check_offset(state, data, column)
    if data.offset is None:  # There are no rows.
        return scores
    return scores + move(data.offset, namespace(scores)) / state.scale.spread


def find_best(
    state: State,
    scores: Array,
    top_k: int | None,
    shift: float = 0.0,
    class_number: int | None = None,
) -> Ranking:
    """Rank by the backend's scores, which still differ where probabilities round to 1."""
    xp, costs = namespace(scores), -scores
    if class_number is not None:
        costs = state.loss.value(scores, xp.full(len(scores), class_number))
    if top_k is not None and check_integer("top_k", top_k) < len(costs):
        indices = xp.flatnonzero(~(costs > xp.sort(costs)[top_k - 1]))
        indices = indices[xp.argsort(costs[indices], kind="stable")[:top_k]]
    else:
        indices = xp.argsort(costs, kind="stable")
    if class_number is not None:
        return Ranking(indices, xp.exp(-costs[indices]))
    return Ranking(indices, to_predictions(state, scores[indices], shift))


def to_predictions(state: State, scores: Array, shift: float) -> Array:
    """Probabilities or regression values in float64, with `shift` added to the raw scores."""
    return state.loss.predict(state.scale.to_raw(scores) + shift)


def open_server(state: State, linear: Array | None = None) -> Server:
    """Open a `Server` on a float32 table, or on float16 factors and their `linear` weights."""
    known = state.vocabulary if state.n_scores == 1 else None  # Several classes come numbered.
    return Server(
        state.weights,
        linear,
        field_ids=known and known.fields.ids,
        feature_ids=known and known.features.ids,
        normalize=state.settings.normalize,
        scores_unknown_fields=state.scores_unknown_fields,
        normalizes_pairs_twice=state.normalizes_pairs_twice,
    )


def score_on_cpu(
    state: State,
    server: Server,
    context: EncodedRow,
    candidates: Candidates,
    n_threads: int = 1,
    catalogues: Catalogues | None = None,
) -> Array:
    """Compute the own pairs of the context and of a catalogue once, unless there are classes."""
    if (n_scores := state.n_scores) > 1 and context.n_entries:
        blocks = map(Candidates, _join_in_blocks(state, np, context, candidates))
        parts = [score_on_cpu(state, server, NO_ENTRIES, block, n_threads) for block in blocks]
        return np.concatenate([np.empty((0, n_scores)), *parts])
    check_ids(state, context, "context")
    is_unusual = state.scores_unknown_fields or state.normalizes_pairs_twice
    if catalogues and context.n_entries and not is_unusual:
        read_records, data = catalogues.read_records, candidates.data

        def prepare() -> Catalogue | None:
            alone = score_on_cpu(state, server, NO_ENTRIES, candidates, n_threads)
            return Catalogue.of(state, read_records, _to_own_ids(state, data.rows), alone)

        if catalogue := catalogues.find(data, prepare):
            scores = catalogue.score(state, read_records, _to_own_ids(state, to_rows(context)))
            if scores is not None:
                return scores

    (data, first_field), layout, known = candidates, state.weights.layout, state.vocabulary
    rows = data.rows.moved(np) if on_gpu(data.rows.features) else data.rows
    features, fields = rows.features, rows.fields
    if fields is None:
        fields = np.arange(first_field, first_field + data.n_fields, dtype=np.int32)
    if known is None:
        check_range(data.source, rows, "feature", state.n_features, n_threads)
        if fields.max(initial=0) >= layout.n_fields:
            place = Rows(fields[None]) if rows.is_grid else Rows(fields, offsets=rows.offsets)
            check_range(data.source, place, "field", layout.n_fields, n_threads)
    else:
        features = _number(known.features, features, n_threads)
        fields = _number(known.fields, fields, n_threads)
    numbered = Rows(features, rows.values, rows.offsets, fields, longest=rows.longest)
    if n_scores == 1:
        return server.score_joined(context, numbered, n_threads)
    score = partial(server.score_joined, NO_ENTRIES, n_threads=n_threads)
    return score_classes(score, numbered, state.class_biases)


def score_row_on_cpu(state: State, server: Server, row: EncodedRow) -> Array:
    """`Server.score` for several classes."""
    check_ids(state, row, "record")
    offsets, fields, features, values = to_rows(row).entries()
    if features.max(initial=0) < 2**31:  # as in a Dataset
        features = features.astype(np.int32)
    rows = Rows(features, values, offsets, fields.astype(np.int32), longest=row.n_entries)
    return score_on_cpu(state, server, NO_ENTRIES, Candidates(Dataset(rows)))[0]


def _to_own_ids(state: State, rows: Rows) -> Rows:
    """In the sparse layout, on the host. A plain FM has all entries in one field."""
    offsets, fields, features, values = rows.moved(np).entries()
    if known := state.vocabulary:
        fields, features = _number(known.fields, fields, 1), _number(known.features, features, 1)
    return Rows(features, values, offsets, fields * state.weights.layout.field_aware)


def _number(index: IdIndex, ids: Array, n_threads: int) -> Array:
    are_own = index.keeps(len(index)) and largest(ids, n_threads) < len(index)
    return ids if are_own else index.number(ids, n_threads)


def _score_joined_rows(
    state: State, backend: Backend, context: EncodedRow, candidates: Candidates
) -> Array:
    """Join on the device, so that only the candidates' own entries travel or stay there.

    A GPU's cache holds the context's weights, and its scoring kernel is a single pass. To take the
    context's pairs out with array operations would move more bytes than it saves.
    """
    xp = backend.xp
    blocks = _join_in_blocks(state, xp, context, candidates)
    parts = [score_dataset(state, backend, joined) for joined in blocks]
    if not parts:
        return score_rows(state, backend, candidates.data.rows)
    return parts[0] if len(parts) == 1 else xp.concatenate(parts)


def _join_in_blocks(
    state: State, xp: Any, context: EncodedRow, candidates: Candidates
) -> Iterator[Dataset]:
    check_ids(state, context, "context")
    data = candidates.data
    shared, rows = to_rows(context), data.rows.moved(xp)
    is_next = rows.is_grid and np.array_equal(shared.entries()[1], range(candidates.first_field))
    if not is_next:
        offsets, fields, features, values = rows.entries()
        rows = Rows(features, values, offsets, fields + candidates.first_field)
    if state.vocabulary is None:  # Here an error names the row among all candidates.
        check_range(data.source, rows, "feature", state.n_features, 1)

    n_entries = context.n_entries * len(rows) + rows.features.size
    size = max(1, _JOINED_ENTRIES * len(rows) // max(1, n_entries))
    join, shared = _join_grid if is_next else _join_sparse, shared.moved(xp)
    for start in range(0, len(rows), size):
        yield Dataset(join(shared, rows, start, start + size), source=data.source)


def _join_grid(context: Rows, candidates: Rows, start: int, stop: int) -> Rows:
    """Put the context's columns before those of the candidates `start:stop`."""
    _, _, shared, shared_values = context.entries()
    xp, own, n_shared = namespace(shared), candidates.features[start:stop], len(shared)
    shape = len(own), n_shared + own.shape[1]
    features = xp.empty(shape, dtype=_choose_id_type(context, candidates))
    features[:, :n_shared], features[:, n_shared:] = shared, own
    if candidates.values is None and (shared_values == 1).all():
        return Rows(features)
    values = xp.empty(shape, dtype=xp.float32)
    values[:, :n_shared] = shared_values
    values[:, n_shared:] = 1 if candidates.values is None else candidates.values[start:stop]
    return Rows(features, values)


def _join_sparse(context: Rows, candidates: Rows, start: int, stop: int) -> Rows:
    """Put the context's entries before those of each of the candidates `start:stop`."""
    xp, bounds = namespace(context.features), candidates.entries()[0][start : stop + 1]
    own, n_shared = slice(int(bounds[0]), int(bounds[-1])), len(context.features)
    offsets = bounds - own.start + n_shared * xp.arange(len(bounds))
    shared = offsets[:-1, None] + xp.arange(n_shared)
    is_own = xp.ones(int(offsets[-1]), dtype=bool)
    is_own[shared] = False

    def join(name: str, dtype: Any) -> Array:
        joined = xp.empty(len(is_own), dtype=dtype)
        joined[shared] = getattr(context, name).astype(dtype)
        joined[is_own] = getattr(candidates, name)[own].astype(dtype)
        return joined

    features = join("features", _choose_id_type(context, candidates))
    return arrange(offsets, join("fields", xp.int32), features, join("values", xp.float32))


def _choose_id_type(context: Rows, candidates: Rows) -> Any:
    """The type of the joined rows' ids: int32 where all fit it, as in a Dataset."""
    fits = candidates.features.dtype == np.int32 and largest(context.features) < 2**31
    return np.int32 if fits else np.int64

"""Score one context joined to each of many candidates, and find the best."""

from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array, largest, move, namespace, on_gpu
from ffm_gpu.backends.contract import Backend
from ffm_gpu.backends.cpu.desk import Request
from ffm_gpu.backends.cpu.server import Server
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.inputs import check_range, prepare_rows, score_strays
from ffm_gpu.objective import sigmoid
from ffm_gpu.rows import Rows, arrange
from ffm_gpu.serving.requests import check_request, read_request, rows_of
from ffm_gpu.settings import check_integer
from ffm_gpu.state import State
from ffm_gpu.vocabulary import Numbering

_JOINED_ENTRIES = 2**24  # at a time, which bounds the working memory on a GPU


class Ranking(NamedTuple):
    """The best candidates, best first. Of equal ones, the earlier comes first."""

    indices: Array  # their rows among the candidates
    scores: Array  # their probabilities, or regression values


class Candidates(NamedTuple):
    """Rows whose fields count from `first_field`, which is 0 unless they are a grid."""

    data: Dataset
    first_field: int = 0

    @classmethod
    def of(cls, given: Any, context: Request, source: str = "candidates") -> "Candidates":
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


def rank(state: State, backend: Backend, context: Any, given: Any, top_k: int | None) -> Ranking:
    """`FFM.rank`, in the backend's context."""
    request = read_request(context, "context")
    candidates = Candidates.of(given, request)
    if backend.device == "cpu":
        scores = score_on_cpu(state, Server(state), request, candidates, backend.n_threads)
    else:
        scores = _score_joined_rows(state, backend, request, candidates)
    ranking = find_best(state, scores, top_k)
    return Ranking(*(move(part, namespace(candidates.data.rows.features)) for part in ranking))


def find_best(state: State, scores: Array, top_k: int | None, shift: float = 0.0) -> Ranking:
    """Rank by the backend's scores, which still differ where probabilities round to 1."""
    xp, costs = namespace(scores), -scores
    if top_k is not None and check_integer("top_k", top_k) < len(costs):
        indices = xp.flatnonzero(~(costs > xp.sort(costs)[top_k - 1]))
        indices = indices[xp.argsort(costs[indices], kind="stable")[:top_k]]
    else:
        indices = xp.argsort(costs, kind="stable")
    return Ranking(indices, to_predictions(state, scores[indices], shift))


def to_predictions(state: State, scores: Array, shift: float) -> Array:
    """Probabilities or regression values in float64, with `shift` added to the raw scores."""
    raw = state.scale.spread * scores.astype(float) + (state.scale.offset + shift)
    return sigmoid(raw) if state.settings.loss == "logistic" else raw


def score_on_cpu(
    state: State, server: Server, context: Request, candidates: Candidates, n_threads: int = 1
) -> Array:
    """Compute the context's own pairs once."""
    check_request(state, context, "context")
    (data, first_field), layout, known = candidates, state.weights.layout, state.vocabulary
    rows = data.rows.moved(np) if on_gpu(data.rows.features) else data.rows
    features, fields = rows.features, rows.fields
    if fields is None:
        fields = np.arange(first_field, first_field + data.n_fields, dtype=np.int32)
    if known is None:
        check_range(data.source, rows, "feature", layout.n_features, n_threads)
        if fields.max(initial=0) >= layout.n_fields:
            place = Rows(fields[None]) if rows.is_grid else Rows(fields, offsets=rows.offsets)
            check_range(data.source, place, "field", layout.n_fields, n_threads)
    else:
        features = _number(known.features, features, n_threads)
        fields = _number(known.fields, fields, n_threads)
    numbered = Rows(features, rows.values, rows.offsets, fields, longest=rows.longest)
    return server.score_joined(context, numbered, n_threads)


def _number(numbering: Numbering, ids: Array, n_threads: int) -> Array:
    are_own = numbering.keeps(len(numbering)) and largest(ids, n_threads) < len(numbering)
    return ids if are_own else numbering.number(ids, n_threads)


def _score_joined_rows(
    state: State, backend: Backend, context: Request, candidates: Candidates
) -> Array:
    """Join on the device, so that only the candidates' own entries travel or stay there.

    A GPU's cache holds the context's records, and its scoring kernel is a single pass. To take the
    context's pairs out with array operations would move more bytes than it saves.
    """
    check_request(state, context, "context")
    xp, data = backend.xp, candidates.data
    shared, rows = rows_of(context), data.rows.moved(xp)
    scores = xp.empty(len(rows), dtype=backend.dtype)
    is_next = rows.is_grid and np.array_equal(shared.entries()[1], range(candidates.first_field))
    if not is_next:
        offsets, fields, features, values = rows.entries()
        rows = Rows(features, values, offsets, fields + candidates.first_field)
    if state.vocabulary is None:  # Here an error names the row among all candidates.
        check_range(data.source, rows, "feature", state.weights.layout.n_features, 1)

    n_entries = context.n_entries * len(rows) + rows.features.size
    size = max(1, _JOINED_ENTRIES * len(rows) // max(1, n_entries))
    join, shared = _join_grid if is_next else _join_sparse, shared.moved(xp)
    for start in range(0, len(rows), size):
        joined = Dataset(join(shared, rows, start, start + size), source=data.source)
        prepared = prepare_rows(state, backend, joined)
        scores[start : start + size] = backend.score(state.weights, prepared)
        if (strays := score_strays(state, backend, joined)) is not None:
            scores[start : start + size] += strays.astype(backend.dtype)
    return scores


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
    """int32 where all ids fit it, as in a Dataset."""
    fits = candidates.features.dtype == np.int32 and largest(context.features) < 2**31
    return np.int32 if fits else np.int64

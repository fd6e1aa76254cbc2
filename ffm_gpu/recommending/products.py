"""Arithmetic on sparse rows: arrange them, sum their vectors, and find the best products."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ffm_gpu.backends.base import Backend, Weights
from ffm_gpu.backends.rows import PADDING, Rows, find_row_numbers, running_total
from ffm_gpu.encoding.lookup import ABSENT
from ffm_gpu.params import check_integer
from ffm_gpu.utils.arrays import Array, move, namespace
from ffm_gpu.utils.jit import compiled
from ffm_gpu.utils.threads import run_spans

_HOST_SCORES, _GPU_SCORES = 2**21, 2**26  # at a time
_FEWEST_QUERIES = 32  # at a time, or reading the items' vectors takes longer than the product
_MOST_PASSES = 64  # On a GPU, so many searches for the largest score take as long as a sort.
_MOST_TO_INSERT = 1000  # On the host, so many insertions take as long as a sort.
_RUN = 64  # scores, which are first tested together

_find_thread_pools = cache(ThreadpoolController)


def make_rows(n_rows: int, owners: Array, features: Array, values: Array) -> Rows:
    """Make sparse rows without fields, from entries in any order. `owners` has the row of each."""
    order = owners.argsort(kind="stable")
    offsets = running_total(np.bincount(owners, minlength=n_rows))
    return Rows(features[order].astype(np.int32), values[order].astype(np.float32), offsets)


def join_rows(parts: Sequence[Rows], starts: Sequence[int] = ()) -> Rows:
    """Put the parts side by side, with the features of each counted from any start."""
    arrays = [
        (find_row_numbers(rows.offsets), rows.features + start, rows.values)
        for rows, start in zip(parts, starts or [0] * len(parts), strict=True)
    ]
    return make_rows(len(parts[0]), *map(np.concatenate, zip(*arrays, strict=True)))


def take_known(rows: Rows, numbers: Array) -> Rows:
    """`rows.take`, with an empty row for `ABSENT`."""
    is_known = numbers != ABSENT
    known = rows.take(numbers[is_known])
    return replace(known, offsets=known.entries()[0][running_total(is_known)])


def renumber(rows: Rows, features: Array) -> Rows:
    """Give the entries these features, and drop those for which that is `ABSENT`."""
    (offsets, *_, values), is_kept = rows.entries(), features != ABSENT
    return Rows(features[is_kept], values[is_kept], running_total(is_kept)[offsets])


def are_listed(owners: Array, features: Array, rows: Rows) -> Array:
    """Tell whether the row of each owner has that feature."""
    listed = np.sort((find_row_numbers(rows.offsets) << 32) + rows.features)
    wanted = (owners << 32) + features
    return listed.searchsorted(wanted) < listed.searchsorted(wanted, side="right")


def limit_blas() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread. On small products more gain little, and lose on busy cores."""
    limit: AbstractContextManager[Any] = _find_thread_pools().limit(limits=1, user_api="blas")
    return limit


def add_rows(target: Array, to: Array, source: Array, of: Array, scales: Array) -> None:
    """`target[to] += scales[:, None] * source[of]`, where `to` may repeat.

    `to`, `of` and `scales` may lie on the host.
    """
    if (xp := namespace(target)) is np:
        _add_rows(target, to, source, of, scales)
        return
    to, of, scales = (move(each, xp) for each in (to, of, scales))
    size = max(1, _GPU_SCORES // source.shape[1])
    for part in (slice(start, start + size) for start in range(0, len(to), size)):
        xp.add.at(target, to[part], scales[part, None] * source[of[part]])


@compiled
def _add_rows(target: Array, to: Array, source: Array, of: Array, scales: Array) -> None:
    for entry in range(len(to)):
        sums, vector, scale = target[to[entry]], source[of[entry]], scales[entry]
        for column in range(len(sums)):
            sums[column] += scale * vector[column]


def select_vectors(weights: Weights, table: Array, field: int) -> Array:
    """A view of each feature's vector toward `field`, in any table that is shaped like theirs."""
    start = field * weights.layout.stride
    return table[:, start : start + weights.layout.n_factors]


def sum_vectors(vectors: Array, rows: Rows) -> Array:
    """For each of the host's `rows`, the sum of its features' vectors times their values."""
    sums = namespace(vectors).zeros((len(rows), vectors.shape[1]), dtype=vectors.dtype)
    add_rows(sums, find_row_numbers(rows.offsets), vectors, rows.features, rows.values)
    return sums


def find_top(
    backend: Backend,
    get_queries: Callable[[int, int], Array],
    items: Array,
    excluded: Rows,
    top_k: int,
) -> tuple[Array, Array]:
    """Find each query's best items and scores, on the host. Of equal ones, the earlier is first.

    `get_queries` gives the vectors from a start to a stop. `excluded` lies on the host, and lists
    as features the items that each query must not get. Where too few are left, `PADDING` and -inf
    fill a row.
    """
    xp, n_queries = backend.xp, len(excluded)
    best = np.full((n_queries, check_integer("top_k", top_k)), PADDING, dtype=np.int64)
    best_scores = np.full(best.shape, -np.inf, dtype=items.dtype)
    size = max(_FEWEST_QUERIES, (_HOST_SCORES if xp is np else _GPU_SCORES) // max(1, len(items)))
    select = _insert_best if xp is np and top_k <= _MOST_TO_INSERT else _select_best

    def search(first: int, last: int) -> None:
        room = xp.empty((min(size, last - first), len(items)), dtype=items.dtype)
        for start in range(first, last, size):
            stop = min(start + size, last)
            scores = backend.matmul(get_queries(start, stop), items.T, out=room[: stop - start])
            cells = excluded.between(start, stop)
            places = find_row_numbers(cells.offsets) * len(items) + cells.features
            scores.ravel()[move(places, xp)] = -np.inf
            select(scores, best[start:stop], best_scores[start:stop])

    if len(items):
        # Selecting takes as long as the product, so our threads do both in place of BLAS's.
        n_blocks = -(-n_queries // size)
        with limit_blas() if n_blocks > 1 else nullcontext():
            run_spans(search, n_queries, max(1, min(backend.n_threads, n_blocks)))
    return best, best_scores


@compiled
def _insert_best(scores: Array, best: Array, best_scores: Array) -> None:
    """Insert each score that beats the last of its row's best. Few runs hold one."""
    last = best.shape[1] - 1
    for row in range(len(scores)):
        items, kept = best[row], best_scores[row]
        for start in range(0, scores.shape[1], _RUN):
            run, least, has_better = scores[row, start : start + _RUN], kept[last], False
            for column in range(len(run)):
                has_better |= run[column] > least
            for column in range(len(run) if has_better else 0):
                score, place = run[column], last
                if score > kept[last]:
                    while place and score > kept[place - 1]:
                        items[place], kept[place] = items[place - 1], kept[place - 1]
                        place -= 1
                    items[place], kept[place] = start + column, score


def _select_best(scores: Array, best: Array, best_scores: Array) -> None:
    xp, top_k = namespace(scores), min(best.shape[1], scores.shape[1])
    rows = xp.arange(len(scores))
    if top_k > _MOST_PASSES:
        items = xp.argsort(-scores, axis=1, kind="stable")[:, :top_k]
        kept = scores[rows[:, None], items]
    else:
        items = xp.empty((len(scores), top_k), dtype=np.int64)
        kept = xp.empty(items.shape, dtype=scores.dtype)
        for place in range(top_k):
            items[:, place] = found = scores.argmax(axis=1)
            kept[:, place] = scores[rows, found]
            scores[rows, found] = -np.inf
    best[:, :top_k] = move(xp.where(kept > -np.inf, items, PADDING), np)
    best_scores[:, :top_k] = move(kept, np)

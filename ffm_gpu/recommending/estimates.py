"""The weights that are not learnt by steps: popularity, a start, and those for new ids."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.linalg import LinearOperator, cg

from ffm_gpu.backends.base import Backend, Weights
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.products import add_rows, select_vectors
from ffm_gpu.recommending.sides import ITEM, QUERY, Side, Sides
from ffm_gpu.utils.arrays import Array, move, namespace

_POWER_ITERATIONS, _REGRESSION_ITERATIONS = 3, 30
_SMOOTHING = 2  # mean counts, added to each count. Else the rarest ids would take all directions.
_MEAN_PRODUCT = 0.5  # of the two vectors of an interaction, at the start
_RIDGE_PENALTY = 1.0
# A guessed vector is shorter than a true one. Whole guesses of popularity would outweigh it.
_GUESSED_POPULARITY = 0.4


def _to_matrix(side: Side, numbers: Array) -> csr_matrix:
    rows, shape = side.entries.take(numbers), (len(numbers), side.columns.n_features)
    return csr_matrix((rows.values, rows.features, rows.offsets), shape)


def fit_popularity(items: Side, popularity: Array) -> Array:
    """The linear weights of the items' features. An item's add up to its log popularity.

    Its columns' weights come from a regression, and its id's is what they leave. So a new item is
    nearly as popular as those like it. Without columns, it comes last.
    """
    taken, n_ids = np.flatnonzero(popularity), 1 + len(items)
    logs, weights = np.log(popularity[taken]), np.zeros(items.n_features)
    logs -= logs.mean()
    if items.columns.names:
        matrix = _to_matrix(items, taken)
        weights[n_ids:] = _GUESSED_POPULARITY * _solve_ridge(matrix, logs[:, None])[:, 0]
        logs -= matrix @ weights[n_ids:]
    else:
        weights[:] = logs.min() - math.log(2)
    weights[1 + taken] = logs
    return weights


def refit_columns(weights: Weights, sides: Sides, users: Array, items: Array) -> None:
    """Make the columns alone give the best guess of a vector, for the sake of new users and items.

    Training leaves most to the ids. So the whole vectors of the trained `users` and `items` are
    regressed on their columns, and their ids keep the residuals. No score of theirs changes.
    """
    xp, starts = namespace(weights.table), (1, sides.first_item_feature + 1)
    parts = zip((sides.users, sides.items), (users, items), starts, (ITEM, QUERY), strict=True)
    for side, numbers, start, toward in parts:
        if side.columns.names:
            vectors = select_vectors(weights, weights.table, toward)
            matrix = _to_matrix(side, numbers)
            of_columns = vectors[start + len(side) :][: matrix.shape[1]]
            ids = move(start + numbers, xp)
            whole = move(vectors[ids], np) + matrix @ move(of_columns, np)
            solution = _solve_ridge(matrix, whole)
            of_columns[...], vectors[ids] = move(solution, xp), move(whole - matrix @ solution, xp)


def _solve_ridge(matrix: csr_matrix, targets: Array) -> Array:
    """Solve a ridge regression by conjugate gradients, for all targets at once."""
    diagonal = np.asarray(matrix.power(2).sum(axis=0)).T + _RIDGE_PENALTY
    wanted = matrix.T @ targets

    def flatten(function: Callable[[Array], Array]) -> LinearOperator:
        shape = wanted.size, wanted.size
        return LinearOperator(
            shape, lambda x: function(x.reshape(wanted.shape)), dtype=wanted.dtype
        )

    normal = flatten(lambda x: matrix.T @ (matrix @ x) + _RIDGE_PENALTY * x)
    scaling = flatten(lambda x: x / diagonal)
    solution, _ = cg(normal, wanted.ravel(), maxiter=_REGRESSION_ITERATIONS, M=scaling)
    return solution.reshape(wanted.shape)


def start_vectors(
    backend: Backend, weights: Weights, sides: Sides, log: Log, values: Array
) -> None:
    """Turn a new model's random table into a start. `values` weigh the rows of the `log`.

    From small random vectors, the first epochs do no more than a power iteration would, and the
    NDCG stays flat for long enough to stop training. So the ids start at the leading singular
    vectors of the interactions, less what popularity explains.
    """
    xp, first_item = backend.xp, sides.first_item_feature
    of_queries, of_items = (select_vectors(weights, weights.table, f) for f in (ITEM, QUERY))
    of_queries[first_item:] = of_items[:first_item] = 0

    # Side 0 is the users, and side 1 the items. Counts scale the matrix from both.
    ids, sizes = (move(log.users, xp), move(log.items, xp)), (len(sides.users), len(sides.items))
    counts = [xp.bincount(ids[s], values, sizes[s]).astype(values.dtype) for s in (0, 1)]
    scales = [(c + _SMOOTHING * len(values) / int((c > 0).sum())) ** -0.5 for c in counts]
    cells = values * scales[0][ids[0]] * scales[1][ids[1]]
    margins = [c * scale / len(values) ** 0.5 for c, scale in zip(counts, scales, strict=True)]

    def multiply(vectors: Array, to: int) -> Array:
        product = -margins[to][:, None] * backend.matmul(margins[1 - to][None], vectors)
        add_rows(product, ids[to], vectors, ids[1 - to], cells)
        return product

    item_ids = slice(first_item + 1, first_item + 1 + sizes[1])
    right = of_items[item_ids].copy()
    for _ in range(_POWER_ITERATIONS):
        right = multiply(multiply(right, 0), 1)
        squares, axes = np.linalg.eigh(move(backend.matmul(right.T, right), np, float))
        if not squares[-1] > 1e-20:  # Popularity explains it all.
            return
        whitening = axes / squares.clip(1e-4 * squares[-1]) ** 0.5
        right = backend.matmul(right, move(whitening, xp, right.dtype))
    left = multiply(right, 0)

    strengths = (left * left).sum(axis=0) ** 0.5
    left, right = left * strengths * scales[0][:, None], right * strengths**2 * scales[1][:, None]
    some = slice(None, None, 1 + len(values) // 10_000)
    mean_product = float(abs((left[ids[0][some]] * right[ids[1][some]]).sum(axis=1)).mean())
    size = (_MEAN_PRODUCT / max(mean_product, 1e-20)) ** 0.5
    of_queries[1 : 1 + sizes[0]] += size * left
    of_items[item_ids] += size * right

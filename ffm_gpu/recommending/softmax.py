"""Train the weights by a sampled softmax, as a loader and a step of the one epoch loop.

An interaction of a query `q` is a choice of its item `i` over all items that its user lacks, with
a probability in proportion to `exp(score(q, i))`. A step has a batch of interactions, in which
those of one query lie together. Its *candidates* are their items and some random ones, so all its
scores are one product of a few queries and those candidates. As a negative, a candidate counts for
the inverse of its chance to be one.

All that follows from the ids alone is found on the host, and sent to the device where a step needs
it. So the host never waits for a GPU to tell it a size, and prepares one step during another.

Some weights are solved for instead: the start, the popularity, and those that serve new ids.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.linalg import LinearOperator, cg

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Backend, StepParams, Targets, Weights
from ffm_gpu.backends.rows import Rows, find_row_numbers
from ffm_gpu.encoding.lookup import ABSENT
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.optimizers import Update
from ffm_gpu.params import Stopping
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.products import (
    add_rows,
    limit_blas,
    renumber,
    select_vectors,
    sum_vectors,
)
from ffm_gpu.recommending.sides import ITEM, QUERY, Side, Sides
from ffm_gpu.state import check_memory
from ffm_gpu.training.callbacks import Callback, CallbackList
from ffm_gpu.training.loaders import ShuffleBuffer
from ffm_gpu.training.loop import Trainer
from ffm_gpu.training.schedule import Schedule, make_step_params
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.hashing import Purpose, derive_key

NDCG = Metric("ndcg", lambda *_: math.nan, greater_is_better=True)  # `Retriever` computes it.

# The constants were chosen on the validation rows of the logs in bench/README.md.
_RATE, _INITIAL_ACCUMULATOR = 0.1, 1.0
_SHARE_WITHOUT_CONTEXT = 0.2  # of the queries, so that the model can do without one
# A step's scores are its queries times its items. This balances them against the updates.
_BATCH_PER_ROOT, _FEWEST_STEPS, _SMALLEST_BATCH = 512, 16, 16
_BATCH_PER_NEGATIVE, _FEWEST_NEGATIVES = 4, 64
_TINY = 1e-20  # keeps odds above 0
_POWER_ITERATIONS, _REGRESSION_ITERATIONS = 3, 30
_SMOOTHING = 2  # mean counts, added to each count. Else the rarest ids would take all directions.
_MEAN_PRODUCT = 0.5  # of the two vectors of an interaction, at the start
_RIDGE_PENALTY = 1.0
# A guessed vector is shorter than a true one. Whole guesses of popularity would outweigh it.
_GUESSED_POPULARITY = 0.4


def _shuffle(n_rows: int, key: int) -> Array:
    """Shuffle on the host, into the order that every backend gives."""
    return open_backend("cpu", n_jobs=1).shuffle(n_rows, key)


class TrainingSet:
    """A log on the host, as the `Loader` of any number of fits.

    `history` has each pair of a user and an item that the model has met, also beyond the log.
    """

    entries_per_row = 2

    def __init__(self, log: Log, history: Log, sides: Sides, recency: float) -> None:
        self.sides, self.log, self.history = sides, log.merge_repeats(), history
        asked = self.log.list_queries()
        self.queries = sides.make_queries(asked.users, asked.context)
        self.items = sides.make_items()
        self.seen, self.users = history.list_seen(len(sides.users)), asked.users
        self.weights = all_weights = history.weigh(recency)
        if log is not history:  # The contexts of a user and an item share the weight of that pair.
            pairs = history.list_pairs().searchsorted(self.log.list_pairs())
            totals = np.bincount(pairs, self.log.weights)
            self.weights = all_weights[pairs] * self.log.weights / totals[pairs]
        self.popularity = np.bincount(history.items, all_weights, minlength=len(self.items))

    def choose_batch_size(self, given: int | Literal["auto"] = "auto") -> int:
        if given != "auto":
            return given
        n_rows = len(self.log)
        size = min(_BATCH_PER_ROOT * (n_rows / len(self.queries)) ** 0.5, n_rows / _FEWEST_STEPS)
        return max(_SMALLEST_BATCH, round(size))

    def count_work(self, n_factors: int) -> float:
        """Count the work of an epoch, in the search's unit."""
        n_scores = len(self.queries) * min(len(self.items), self.choose_batch_size())
        n_entries = len(self.log) * self.items.features.size / len(self.items)
        return float(n_factors * (n_scores + 20 * n_entries))

    def find_features(self, backend: Backend, n_features: int) -> Array:
        is_present = np.zeros(n_features, dtype=bool)
        is_present[self.queries.features] = True
        is_present[self.items.take(np.flatnonzero(self.popularity)).features] = True
        return is_present

    def __len__(self) -> int:
        return len(self.log)

    def total_weight(self) -> float:
        return float(self.weights.sum())

    def buffers(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[ShuffleBuffer, None, None]:
        """Give host rows of a query's and an item's number. Queries are shuffled as wholes."""
        pairs = Rows(np.stack([find_row_numbers(self.log.offsets), self.log.items], axis=1))
        runs = Rows(np.arange(len(self)), offsets=self.log.offsets)
        order = runs.take(_shuffle(len(runs), key or 0)).features
        yield ShuffleBuffer(0, pairs, Targets(None, self.weights.astype(backend.dtype)), order)


@dataclass
class SoftmaxTrainer(Trainer):
    data: TrainingSet = field(kw_only=True)
    measure_ndcg: Callable[[], float] | None = field(kw_only=True)

    def __post_init__(self) -> None:
        data = self.data
        self._columns = np.full(len(data.items), ABSENT)  # of each item among a step's candidates
        self._taken = np.flatnonzero(data.popularity)
        self._item_shares = np.bincount(data.log.items, minlength=len(data.items)) / len(data.log)
        self._log_popularity = np.log(data.popularity.clip(1e-30)).astype(self.backend.dtype)

    def _validate(self, valid: Any) -> tuple[float, float]:
        assert self.measure_ndcg is not None
        ndcg = self.measure_ndcg()
        return 1 - ndcg, ndcg

    def _train_rows(self, weights: Weights, buffer: ShuffleBuffer, params: StepParams) -> Array:
        total_loss = 0.0
        key = derive_key(self.state.seed, Purpose.NEGATIVES, self.state.n_epochs)
        key = derive_key(key, Purpose.NEGATIVES, buffer.first_row)
        all_weights: Array = buffer.targets.weights
        # The steps take turns along one shuffled list of the items.
        shuffled = self._taken[_shuffle(len(self._taken), key)]
        n_negatives = max(_FEWEST_NEGATIVES, params.batch_size // _BATCH_PER_NEGATIVE)
        n_negatives = min(n_negatives, len(shuffled))
        for number, start in enumerate(range(0, len(buffer.order), params.batch_size)):
            batch = buffer.order[start : start + params.batch_size]
            negatives = shuffled[(number * n_negatives + np.arange(n_negatives)) % len(shuffled)]
            pairs, row_weights = buffer.rows.features[batch], all_weights[batch]
            step_key = derive_key(key, Purpose.NEGATIVES, number)
            total_loss += self._step(weights, pairs, row_weights, negatives, params, step_key)
        return total_loss

    def _step(
        self,
        weights: Weights,
        pairs: Array,
        row_weights: Array,
        negatives: Array,
        params: StepParams,
        key: int,
    ) -> Array:
        """Step on a batch whose arrays lie on the host, and give its summed loss before that."""
        xp, dtype, matmul = self.backend.xp, self.backend.dtype, self.backend.matmul
        queries, rows = np.unique(pairs[:, 0], return_inverse=True)
        items, columns = np.unique(np.concatenate([pairs[:, 1], negatives]), return_inverse=True)
        columns = columns[: len(pairs)]
        query_rows, item_rows = self.data.queries.take(queries), self.data.items.take(items)
        if self.data.sides.context.columns:
            self._drop_contexts(query_rows, key)
        query_weights = np.bincount(rows, row_weights)
        item_weights = np.bincount(columns, row_weights, len(items))
        never_drawn = 1 - len(negatives) / len(self._taken)
        log_chances = np.log1p(-never_drawn * np.exp(-len(pairs) * self._item_shares[items]))
        log_chances = log_chances.astype(dtype)

        # The rest runs on the device. A cell is a flat index of the scores.
        own_cells = move(rows * len(items) + columns, xp)
        rows, row_weights = move(rows, xp), move(row_weights, xp)
        query_vectors = sum_vectors(select_vectors(weights, weights.table, ITEM), query_rows)
        item_vectors = sum_vectors(select_vectors(weights, weights.table, QUERY), item_rows)
        scores = matmul(query_vectors, item_vectors.T)
        scores += move(self._log_popularity[items] - log_chances, xp)
        scores -= scores.max(axis=1)[:, None]
        odds = xp.exp(scores, out=scores)
        # An interaction's own item is a candidate for certain. The user's others are no negatives.
        own_odds = odds.ravel()[own_cells] * move(np.exp(log_chances[columns]), xp) + _TINY
        odds.ravel()[move(self._find_seen(queries, items), xp)] = 0
        totals = own_odds + odds.sum(axis=1)[rows]
        query_scales = xp.zeros(len(queries))  # CuPy's `bincount` would wait for the device.
        xp.add.at(query_scales, rows, (row_weights / totals).astype(float))
        derivatives = odds
        derivatives *= query_scales.astype(dtype)[:, None]
        derivatives.ravel()[own_cells] = row_weights * (own_odds / totals - 1)

        query_gradients = matmul(derivatives, item_vectors)
        item_gradients = matmul(derivatives.T, query_vectors)
        self._update(weights, ITEM, query_rows, query_gradients, query_weights, params)
        self._update(weights, QUERY, item_rows, item_gradients, item_weights, params)
        return (row_weights * xp.log(totals / own_odds)).sum(dtype=np.float64)

    def _find_seen(self, queries: Array, items: Array) -> Array:
        """Find the flat indices of the scores whose user has the item, in any context."""
        users, places = np.unique(self.data.users[queries], return_inverse=True)
        self._columns[items] = np.arange(len(items))
        seen = self.data.seen.take(users)
        cells = renumber(seen, self._columns[seen.features]).take(places)
        self._columns[items] = ABSENT
        return find_row_numbers(cells.offsets) * len(items) + cells.features

    def _drop_contexts(self, queries: Rows, key: int) -> None:
        n_dropped = round(_SHARE_WITHOUT_CONTEXT * len(queries))
        is_kept = _shuffle(len(queries), key) >= n_dropped
        offsets, _, features, values = queries.entries()
        values *= is_kept[find_row_numbers(offsets)] | (features < self.data.sides.users.n_features)

    def _update(
        self,
        weights: Weights,
        toward: int,
        rows: Rows,
        gradients: Array,
        row_weights: Array,
        params: StepParams,
    ) -> None:
        """Step the vectors of the features in `rows`, from the gradients of those rows' sums."""
        xp, owners = self.backend.xp, find_row_numbers(rows.offsets)
        features, places = np.unique(rows.features, return_inverse=True)
        uses = np.bincount(places, row_weights[owners] * (rows.values != 0))
        features, uses = move(features, xp), move(uses, xp, self.backend.dtype)
        views = {name: select_vectors(weights, t, toward) for name, t in weights.tables.items()}
        state = {name: view[features] for name, view in views.items()}
        vectors = state["table"]
        gradient = (params.l2 * uses)[:, None] * vectors
        add_rows(gradient, places, gradients, owners, rows.values)
        update = Update(gradient, params.learning_rate, uses, params.factor_accumulator, params.l1)
        params.optimizer.apply(vectors, state, update)
        for name, view in views.items():
            view[features] = state[name]


def train(
    model: FFM,
    data: TrainingSet,
    stopping: Stopping,
    callbacks: Sequence[Callback] = (),
    measure_ndcg: Callable[[], float] | None = None,
) -> None:
    """Train on from the model's weights: for `n_epochs`, or until the NDCG stops rising."""
    state, backend, log = model.state, model.backend, data.log
    weights, settings, xp = state.weights, state.settings, backend.xp
    params = replace(
        make_step_params(settings, len(log)),
        batch_size=data.choose_batch_size(settings.batch_size),
        learning_rate=_RATE * settings.learning_rate_scale,
        factor_accumulator=_INITIAL_ACCUMULATOR,
    )
    schedule = Schedule(params, is_averaged=not state.is_fitted and stopping.n_epochs != 1)
    with backend.activate(), limit_blas():
        missing = [name for name in params.optimizer.state_names if name not in weights.state]
        n_tables = len(missing) + schedule.is_averaged + bool(measure_ndcg)
        check_memory(backend, weights.layout, n_tables, "Training, beside the model,")
        weights.state |= {name: backend.zeros(weights.layout.shape) for name in missing}
        if not state.is_fitted:
            untrained = np.flatnonzero(~data.find_features(backend, state.n_features))
            weights.table[move(untrained, xp)] = 0
            _start_vectors(backend, weights, data.sides, log, move(data.weights, xp, backend.dtype))
            state.is_fitted = True
        linear = move(_fit_popularity(data.sides.items, data.popularity), xp, backend.dtype)
        weights.layout.linear(weights.table)[data.sides.first_item_feature :] = linear

        callback = CallbackList(*callbacks)
        own: dict[str, Any] = {"callback": callback, "data": data, "measure_ndcg": measure_ndcg}
        trainer = SoftmaxTrainer(backend, state, schedule, False, NDCG, **own)
        state.record_rows(len(log), is_counted=False)
        try:
            callback.on_start(state, stopping.n_epochs and stopping.n_epochs * len(log))
            valid, patience = (None, None) if stopping.n_epochs else (data, stopping.patience)
            trainer.fit(data, valid, stopping.n_epochs or stopping.max_epochs, patience)
        finally:
            callback.on_end()
        backend.synchronize()


def _to_matrix(side: Side, numbers: Array) -> csr_matrix:
    rows, shape = side.entries.take(numbers), (len(numbers), side.encoder.n_features)
    return csr_matrix((rows.values, rows.features, rows.offsets), shape)


def _fit_popularity(items: Side, popularity: Array) -> Array:
    """Fit the linear weights of the items' features. An item's add up to its log popularity.

    Its columns' weights come from a regression, and its id's is what they leave. So a new item is
    nearly as popular as those like it. Without columns, it comes last.
    """
    taken, n_ids = np.flatnonzero(popularity), 1 + len(items)
    logs, weights = np.log(popularity[taken]), np.zeros(items.n_features)
    logs -= logs.mean()
    if items.encoder.columns:
        matrix = _to_matrix(items, taken)
        weights[n_ids:] = _GUESSED_POPULARITY * _solve_ridge(matrix, logs[:, None])[:, 0]
        logs -= matrix @ weights[n_ids:]
    else:
        weights[:] = logs.min() - math.log(2)
    weights[1 + taken] = logs
    return weights


def refit_columns(model: FFM, sides: Sides, users: Array, items: Array) -> None:
    """Make the columns alone give the best guess of a vector, for the sake of new users and items.

    Training leaves most to the ids. So the whole vectors of the trained `users` and `items` are
    regressed on their columns, and their ids keep the residuals. No score of theirs changes.
    """
    weights, xp, starts = model.state.weights, model.backend.xp, (1, sides.first_item_feature + 1)
    parts = zip((sides.users, sides.items), (users, items), starts, (ITEM, QUERY), strict=True)
    for side, numbers, start, toward in parts:
        if not side.encoder.columns:
            continue
        with model.backend.activate(), limit_blas():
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


def _start_vectors(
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

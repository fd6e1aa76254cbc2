"""The sampled softmax, as a loader and a step of the one epoch loop.

An interaction of a query `q` is a choice of its item `i` over all items that its user lacks, with
a probability in proportion to `exp(score(q, i))`. A step has a batch of interactions, in which
those of one query lie together. Its *candidates* are their items and some random ones, so all its
scores are one product of a few queries and those candidates. As a negative, a candidate counts for
the inverse of its chance to be one.

All that follows from the ids alone is found on the host, and sent to the device where a step needs
it. So the host never waits for a GPU to tell it a size, and prepares one step during another.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Backend, StepParams, Targets, Weights
from ffm_gpu.backends.rows import Rows, find_row_numbers
from ffm_gpu.encoding.lookup import ABSENT
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.optimizers import Update
from ffm_gpu.recommending.estimates import fit_popularity, start_vectors
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.products import add_rows, limit_blas, select_vectors, sum_vectors
from ffm_gpu.recommending.sides import ITEM, QUERY, Sides, renumber
from ffm_gpu.state import check_memory
from ffm_gpu.training.callbacks import CallbackList
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.training.loaders import InMemoryLoader, ShuffleBuffer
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


def _shuffle(n_rows: int, key: int) -> Array:
    """The order that every backend gives, on the host."""
    return open_backend("cpu", n_jobs=1).shuffle(n_rows, key)


class TrainingSet:
    """A log on the host, ready for any number of fits.

    `history` has each pair of a user and an item that the model has met, also beyond the log.
    """

    def __init__(self, log: Log, history: Log, sides: Sides, recency: float) -> None:
        self.sides, self.log = sides, log.merge_repeats()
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

    def find_features(self) -> Array:
        """Tell for each feature whether it is trained."""
        is_present = np.zeros(self.sides.n_features, dtype=bool)
        is_present[self.queries.features] = True
        is_present[self.items.take(np.flatnonzero(self.popularity)).features] = True
        return is_present


@dataclass(frozen=True)
class QueryLoader(InMemoryLoader):
    """Host rows of a query's and an item's number. It shuffles the queries, each as a whole."""

    runs: Rows = field(kw_only=True)  # each query's rows, as its features

    def buffers(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[ShuffleBuffer, None, None]:
        order = self.runs.take(_shuffle(len(self.runs), key or 0)).features
        yield ShuffleBuffer(0, self.rows, self.targets, order)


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
        if self.data.sides.context.names:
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
        """The flat indices of the scores whose user has the item, in any context."""
        users, places = np.unique(self.data.users[queries], return_inverse=True)
        self._columns[items] = np.arange(len(items))
        cells = renumber(self.data.seen.take(users), self._columns).take(places)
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
    options: FitOptions,
    measure_ndcg: Callable[[], float] | None = None,
) -> None:
    """Train on from the model's weights: for `n_epochs`, or until the NDCG stops rising."""
    state, backend, stopping, log = model.state, model.backend, options.stopping, data.log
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
        row_weights = data.weights.astype(backend.dtype)
        if not state.is_fitted:
            weights.table[move(np.flatnonzero(~data.find_features()), xp)] = 0
            start_vectors(backend, weights, data.sides, log, move(row_weights, xp))
            state.is_fitted = True
        linear = move(fit_popularity(data.sides.items, data.popularity), xp, backend.dtype)
        weights.layout.linear(weights.table)[data.sides.first_item_feature :] = linear

        pairs = np.stack([find_row_numbers(log.offsets), log.items], axis=1)
        runs = Rows(np.arange(len(log)), offsets=log.offsets)
        loader = QueryLoader(Rows(pairs), Targets(None, row_weights), runs=runs)
        callback = CallbackList(*options.callbacks)
        own: dict[str, Any] = {"callback": callback, "data": data, "measure_ndcg": measure_ndcg}
        trainer = SoftmaxTrainer(backend, state, schedule, False, NDCG, **own)
        state.record_rows(len(log), is_counted=False)
        try:
            callback.on_start(state, stopping.n_epochs and stopping.n_epochs * len(log))
            if stopping.n_epochs:
                trainer.fit(loader, None, stopping.n_epochs, None)
            else:
                trainer.fit(loader, loader, stopping.max_epochs, stopping.patience)
        finally:
            callback.on_end()
        backend.synchronize()

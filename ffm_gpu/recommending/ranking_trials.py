"""The recommender's fit, measure and steps for the search. It judges by each query's NDCG."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ffm_gpu.backends.rows import Rows
from ffm_gpu.model import FFM
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.retriever import Retriever
from ffm_gpu.recommending.sides import Sides
from ffm_gpu.recommending.softmax import NDCG, TrainingSet, train
from ffm_gpu.search.trials import Candidate, Fit, Steps, Trial, Trials
from ffm_gpu.training.callbacks import Callback
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.utils.arrays import Array

_TOP_K, _MOST_VALID_QUERIES = 10, 5000
# Each parameter is multiplied by one of these for as long as that helps, up to its limit.
_STEPS = {
    "recency": ((2, 0), 8),
    "l2": ((1.4, 1 / 1.4), 1),
    "n_factors": ((2,), 128),
    "learning_rate_scale": ((0.5, 2), 4),
}


class RankingTrials(Trials):
    """Trains on `rest`, and validates on `held`.

    A sample of the users or items would be another task. So a large log gets fewer trials instead.
    """

    def __init__(
        self,
        make_model: Callable[[Candidate], FFM],
        rest: Log,
        held: Log,
        sides: Sides,
        options: FitOptions,
        free: Collection[str],
        n_trials: int | None,
    ) -> None:
        super().__init__(free, n_trials, NDCG)
        self._make_model, self._sides, self._options = make_model, sides, options
        history, held = rest.to_history(), held.merge_repeats()
        log = rest.merge_repeats() if rest.context else history
        self._get_train = lru_cache(1)(partial(TrainingSet, log, history, sides))
        runs = Rows(np.arange(len(held)), offsets=held.offsets)
        runs = runs.take(np.arange(0, len(runs), math.ceil(len(runs) / _MOST_VALID_QUERIES)))
        self._held = replace(held.take(runs.features), offsets=runs.offsets)
        self._seen = history.list_seen(len(sides.users))

    def find_best_fit(self, defaults: Candidate) -> tuple[Fit, list[Trial]]:
        """Run the whole search, and give its best fit, which has stopped early, and all trials."""
        if self.free and self.n_trials != 1 and self.run(defaults):
            self.take_steps()
            return self.fits[self.choose().number], self.log
        self.train(fit := self.start(defaults))  # If they failed as a trial, this says why.
        return fit, []

    def start(self, candidate: Candidate) -> Fit:
        model = self._make_model(candidate)
        work = self._get_train(candidate["recency"]).count_work(candidate["n_factors"])
        return Fit(candidate, None, model, work, self._options.stopping.max_epochs)

    def train(self, fit: Fit, *callbacks: Callback) -> None:
        options = replace(self._options, callbacks=(*callbacks, *self._options.callbacks))
        data = self._get_train(fit.candidate["recency"])
        train(fit.model, data, options, lambda: float(self._measure(fit.model).mean()))

    def is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        gains = self._measure(fit.model) - self._measure(self.fits[rival.number].model)
        return bool(gains.mean() > n_errors * gains.std() / math.sqrt(len(gains)))

    def list_steps(self) -> Steps:
        return [(name, partial(self.scale, name, *step)) for name, step in _STEPS.items()]

    def _measure(self, model: FFM) -> Array:
        """Measure the NDCG of each held-out query."""
        retriever = Retriever(model.state, model.backend, self._sides, self._seen)
        with model.backend.activate():
            return retriever.measure(self._held, retriever.all_items, _TOP_K)["ndcg"]

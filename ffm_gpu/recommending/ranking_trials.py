"""The search of `ffm_gpu.search`, with trials that are judged by the NDCG of each query."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ffm_gpu.backends.rows import Rows
from ffm_gpu.model import FFM
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.retriever import Retriever
from ffm_gpu.recommending.sides import Sides
from ffm_gpu.recommending.softmax import NDCG, TrainingSet, train
from ffm_gpu.search.samples import Candidate
from ffm_gpu.search.trials import Fit, SearchOptions, Trial, Trials
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.training.schedule import round_to_two_digits
from ffm_gpu.utils.arrays import Array

_TOP_K, _MOST_VALID_QUERIES = 10, 5000
# Each parameter is multiplied by one of these for as long as that helps, up to its limit.
_STEPS = {
    "recency": ((2, 0), 8),
    "l2": ((1.4, 1 / 1.4), 1),
    "n_factors": ((2,), 128),
    "learning_rate_scale": ((0.5, 2), 4),
}


class Split:
    """A log's training and validation parts, in the place of a search's sample.

    Fewer users or items would be another task. So a large log gets fewer trials, or only one.
    """

    share = 1.0

    def __init__(self, rest: Log, held: Log, sides: Sides, options: FitOptions) -> None:
        history, held = rest.to_history(), held.merge_repeats()
        log = rest.merge_repeats() if rest.context else history
        self.get_train = lru_cache(1)(lambda recency: TrainingSet(log, history, sides, recency))
        runs = Rows(np.arange(len(held)), offsets=held.offsets)
        runs = runs.take(np.arange(0, len(runs), math.ceil(len(runs) / _MOST_VALID_QUERIES)))
        self._held = replace(held.take(runs.features), offsets=runs.offsets)
        self._sides, self._seen, self.options = sides, history.list_seen(len(sides.users)), options

    def measure(self, model: FFM) -> Array:
        """The NDCG of each held-out query."""
        retriever = Retriever(model.state, model.backend, self._sides, self._seen)
        with model.backend.activate():
            return retriever.measure(self._held, retriever.all_items, _TOP_K)["ndcg"]

    def train(self, model: FFM, candidate: Candidate, options: FitOptions) -> None:
        data = self.get_train(candidate["recency"])
        train(model, data, options, lambda: float(self.measure(model).mean()))


class _RankingTrials(Trials):
    def __init__(
        self, make_model: Callable[[Candidate], FFM], split: Any, options: SearchOptions
    ) -> None:
        super().__init__(split, options, on_trial=lambda trials: None)
        self._make_model, self._split, self._metric = make_model, split, NDCG

    def _start(self, candidate: Candidate) -> Fit:
        work = self._split.get_train(candidate["recency"]).count_work(candidate["n_factors"])
        most_epochs = self.options.stopping.max_epochs
        return Fit(candidate, self._split, self._make_model(candidate), work, most_epochs)

    def _run_fit(self, fit: Fit, options: FitOptions) -> None:
        callbacks = *options.callbacks, *self._split.options.callbacks
        self._split.train(fit.model, fit.candidate, replace(options, callbacks=callbacks))

    def _is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        gains = self._split.measure(fit.model) - self._split.measure(self.get_fit(rival).model)
        return bool(gains.mean() > n_errors * gains.std() / math.sqrt(len(gains)))

    def scale(self, name: str, factor: float, most: float) -> bool:
        """Multiply it again and again. Gives whether that helped at all."""
        start = self.best
        while True:
            value = self.best.params[name] * factor
            value = value if name == "n_factors" else round_to_two_digits(value)
            if value > most or not self.run(self.best.params | {name: value}):
                return self.best is not start


def search(
    make_model: Callable[[Candidate], FFM],
    split: Split,
    defaults: Candidate,
    free: Collection[str],
    n_trials: int | None,
) -> tuple[FFM, dict[str, Any], list[Trial]]:
    """The best model, which has stopped early, its parameters, and all trials."""
    model, options = make_model(defaults), split.options
    if free and n_trials != 1:
        shared = model.settings, options.stopping, None, model.device_options, model.state.seed
        trials = _RankingTrials(make_model, split, SearchOptions(*shared, n_trials))
        if trials.run(defaults):  # Otherwise the fit below will say why not.
            for name, (factors, most) in _STEPS.items():
                for factor in factors if name in free else ():
                    if trials.scale(name, factor, most):
                        break
            fit = trials.get_fit(trials.choose())
            return fit.model, dict(fit.candidate), trials.log
    split.train(model, defaults, options)
    return model, dict(defaults), []

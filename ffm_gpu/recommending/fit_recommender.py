"""From raw tables to a trained model: read them, search or grow, and train."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ffm_gpu.backends import choose_device
from ffm_gpu.backends.base import Backend, Layout
from ffm_gpu.backends.rows import Rows, find_row_numbers
from ffm_gpu.errors import SettingError
from ffm_gpu.estimator_params import Params, describe_change
from ffm_gpu.model import FFM
from ffm_gpu.params import Settings, Stopping, choose_seed, is_auto
from ffm_gpu.pipelines.pipeline import SearchResult
from ffm_gpu.recommending.log import Log, read_log
from ffm_gpu.recommending.retriever import Retriever
from ffm_gpu.recommending.sides import Side, Sides
from ffm_gpu.recommending.softmax import NDCG, TrainingSet, refit_columns, train
from ffm_gpu.search.trials import Candidate, Fit, Step, Trial, Trials
from ffm_gpu.state import State, check_memory
from ffm_gpu.training.callbacks import Callback, make_callbacks
from ffm_gpu.training.schedule import round_to_two_digits
from ffm_gpu.utils.arrays import Array, move

_DEFAULT_N_FACTORS, _DEFAULT_RECENCY = 64, 2.0
# The penalty is a threshold on the singular values of the scaled interactions. So the default grows
# with the largest one that a random log of the same size would have.
_LEAST_PENALTY, _PENALTY_PER_NOISE, _MOST_PENALTY = 0.06, 0.32, 0.32
_FEWEST_TO_STOP, _FEWEST_TO_SEARCH = 50, 500  # held-out interactions
_EPOCHS_WITHOUT_VALIDATION = 15
_LIKELY_EPOCHS = 30  # of a fit that stops early and of the final one, together
_FEWEST_EPOCHS_TO_UPDATE = 4  # A new user starts from zero, and takes one step an epoch.
_N_TABLES = 4  # in training: the weights, their accumulator, their average and the best
_LAUNCHES_PER_STEP = 150  # Its array operations and uploads, with room for those that launch twice.
_TOP_K, _MOST_VALID_QUERIES = 10, 5000
# Each parameter is multiplied by one of these for as long as that helps, up to its limit.
_STEPS = {
    "recency": ((2, 0), 8),
    "l2": ((1.4, 1 / 1.4), 1),
    "n_factors": ((2,), 128),
    "learning_rate_scale": ((0.5, 2), 4),
}


def fit(params: Params, *tables: Any) -> Retriever:
    """Choose the parameters and the epochs on held-out interactions, and then train on all."""
    stopping, seed = params.stopping, choose_seed(params.random_state)
    log, sides, _ = read_log(params, Sides(Side(params.user), Side(params.item)), 0, *tables)
    history = log.to_history()
    noise = sum((len(ids) / len(history)) ** 0.5 for ids in history.list_ids())
    defaults = {
        "n_factors": _DEFAULT_N_FACTORS,
        "l2": round_to_two_digits(min(_LEAST_PENALTY + _PENALTY_PER_NOISE * noise, _MOST_PENALTY)),
        "learning_rate_scale": 1.0,
        "recency": _DEFAULT_RECENCY if sides.time else 0.0,
    }
    chosen = _override(defaults, params)
    if chosen["recency"] and not sides.time:
        raise SettingError("recency is set, but the interactions have no times; name them in time.")
    get_data = lru_cache(1)(partial(TrainingSet, log if log.context else history, history, sides))
    n_likely = stopping.n_epochs or min(_LIKELY_EPOCHS, 2 * stopping.max_epochs)
    device = _choose_device(params, get_data(chosen["recency"]), chosen["n_factors"], n_likely)

    def make_model(candidate: Candidate) -> FFM:
        """Make an untrained FFM. Under the squared loss, it predicts the plain score."""
        given = params.pick(["batch_size", "n_jobs"])
        given |= {name: value for name, value in candidate.items() if name != "recency"}
        given |= {"normalize": False, "loss": "squared", "random_state": seed, "device": device}
        return FFM(2, sides.n_features, **given)

    n_epochs = stopping.n_epochs or min(_EPOCHS_WITHOUT_VALIDATION, stopping.max_epochs)
    validated, trials = None, list[Trial]()
    if stopping.n_epochs is None:
        rest, held = log.split(stopping.held_out, seed)
        if len(held) >= _FEWEST_TO_STOP:
            best, trials = RankingTrials(params, make_model, sides, rest, held).find_best_fit(
                chosen
            )
            validated, chosen = best.model, dict(best.candidate)
            n_epochs = validated.best_epoch or n_epochs

    search = SearchResult({**chosen, "n_epochs": n_epochs}, trials)
    model, data = make_model(chosen), get_data(chosen["recency"])
    retriever = _train_on_all(params, model, data, n_epochs, search)
    if validated:
        model.state.history, model.state.best_epoch = validated.history, validated.best_epoch
    return retriever


def fit_more(params: Params, old: Retriever, *tables: Any) -> Retriever:
    """Grow a copy of the model, and train it on the new interactions and their users' old ones."""
    used = old.search.best_params | {"user": old.sides.users.name, "item": old.sides.items.name}
    for name, value in params.pick(["user", "item", "n_factors"]).items():
        if value not in ("auto", used[name]):
            raise SettingError(describe_change(name, value, used[name]))
    chosen = _override(old.search.best_params, params)
    n_epochs = params.stopping.n_epochs or max(chosen["n_epochs"], _FEWEST_EPOCHS_TO_UPDATE)
    revised = {name: chosen[name] for name in ("l2", "learning_rate_scale")}
    settings = replace(old.model.settings, **revised, batch_size=params.batch_size)

    log, sides, new_features = read_log(params, old.sides, old.times.max(), *tables)
    past = Log(find_row_numbers(old.seen.offsets), old.seen.features, old.seen.values, old.times)
    whole = past.extend(log)
    log = whole.take(np.flatnonzero(np.isin(whole.users, log.users)))
    data = TrainingSet(log, whole.to_history(), sides, chosen["recency"])
    layout = Layout.checked(2, sides.n_features, used["n_factors"])

    def grow(backend: Backend) -> State:
        """Copy the weights. New features start at zero, and learn as they meet trained vectors."""
        check_memory(backend, layout, len(old.model.state.weights.tables), "The grown model")
        weights = old.model.state.weights.map(lambda _: backend.zeros(layout.shape))
        for name, table in old.model.state.weights.tables.items():
            weights.tables[name][move(new_features, backend.xp)] = move(table[:-1], backend.xp)
        return replace(old.model.state, weights=replace(weights, layout=layout), settings=settings)

    device = old.model.device
    if params.device == "auto":
        device = _choose_device(params, data, layout.n_factors, n_epochs)
    model = FFM.from_state(grow, old.model.device_options._replace(device=device))
    return _train_on_all(params, model, data, n_epochs, old.search)


def _override(values: dict[str, Any], params: Params) -> dict[str, Any]:
    """Replace those of the searchable `values` that `params` set."""
    return values | {n: value for n, value in params.pick(_STEPS).items() if not is_auto(value)}


def _train_on_all(
    params: Params, model: FFM, data: TrainingSet, n_epochs: int, search: SearchResult
) -> Retriever:
    train(model, data, Stopping(n_epochs), make_callbacks(None, params.verbose))
    refit_columns(model, data.sides, *data.history.list_ids())
    return Retriever(model, data.sides, data.seen, data.history.times, search)


def _choose_device(params: Params, data: TrainingSet, n_factors: int, n_epochs: int) -> str:
    """Resolve "auto". A GPU gains only where a step outlasts the launching of its kernels."""
    batch_size = data.choose_batch_size(Settings(batch_size=params.batch_size).batch_size)
    n_launches = _LAUNCHES_PER_STEP * n_epochs * len(data.log) / batch_size
    layout = Layout.checked(2, data.sides.n_features, n_factors)
    work, n_bytes = n_epochs * data.count_work(n_factors), 4 * _N_TABLES * math.prod(layout.shape)
    return choose_device(params.device, work, n_launches=n_launches, n_bytes=n_bytes)


class RankingTrials(Trials):
    """The search's fit, measure and steps. It trains on `rest`, and judges by the NDCG of `held`.

    A sample of the users or items would be another task. So a large log gets fewer trials instead.
    """

    def __init__(
        self,
        params: Params,
        make_model: Callable[[Candidate], FFM],
        sides: Sides,
        rest: Log,
        held: Log,
    ) -> None:
        free = [name for name, value in params.pick(_STEPS).items() if is_auto(value)]
        is_too_small = params.n_trials is None and len(held) < _FEWEST_TO_SEARCH
        super().__init__(free, 1 if is_too_small or not params.search else params.n_trials, NDCG)
        self._params, self._make_model = params, make_model
        history, held = rest.to_history(), held.merge_repeats()
        log = rest.merge_repeats() if rest.context else history
        self._get_train = lru_cache(1)(partial(TrainingSet, log, history, sides))
        runs = Rows(np.arange(len(held)), offsets=held.offsets)
        runs = runs.take(np.arange(0, len(runs), math.ceil(len(runs) / _MOST_VALID_QUERIES)))
        self._held = replace(held.take(runs.features), offsets=runs.offsets)
        seen, search = history.list_seen(len(sides.users)), SearchResult({}, [])
        self._wrap = partial(Retriever, sides=sides, seen=seen, times=history.times, search=search)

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
        return Fit(candidate, None, model, work, self._params.max_epochs)

    def train(self, fit: Fit, *callbacks: Callback) -> None:
        data, stopping = self._get_train(fit.candidate["recency"]), self._params.stopping
        callbacks += tuple(make_callbacks(None, self._params.verbose))
        train(fit.model, data, stopping, callbacks, lambda: float(self._measure(fit.model).mean()))

    def is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        gains = self._measure(fit.model) - self._measure(self.fits[rival.number].model)
        return bool(gains.mean() > n_errors * gains.std() / math.sqrt(len(gains)))

    def list_steps(self) -> list[Step]:
        return [(name, partial(self.scale, name, *step)) for name, step in _STEPS.items()]

    def _measure(self, model: FFM) -> Array:
        """Measure the NDCG of each held-out query."""
        retriever = self._wrap(model)
        with model.backend.activate():
            return retriever.measure(self._held, retriever.all_items, _TOP_K)["ndcg"]

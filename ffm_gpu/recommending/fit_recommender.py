"""From raw tables to a trained model: read them, search, train, and grow for more."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.backends import choose_device
from ffm_gpu.backends.base import Backend, Layout
from ffm_gpu.backends.rows import Rows, find_row_numbers
from ffm_gpu.data.table import Table, describe_absence
from ffm_gpu.data.timeline import NO_TIME, ROWS
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.estimator_params import Params
from ffm_gpu.formats.model_file import place_state
from ffm_gpu.model import FFM
from ffm_gpu.params import Settings, Stopping, check_number, choose_seed
from ffm_gpu.pipelines.pipeline import SearchResult
from ffm_gpu.recommending.estimates import refit_columns
from ffm_gpu.recommending.id_tables import (
    find_separator,
    find_time,
    open_table,
    read_ids,
    read_times,
)
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.products import limit_blas
from ffm_gpu.recommending.retriever import Retriever
from ffm_gpu.recommending.sides import Side, Sides
from ffm_gpu.recommending.softmax import NDCG, TrainingSet, train
from ffm_gpu.search.trials import Candidate, Fit, Steps, Trial, Trials
from ffm_gpu.state import State, check_memory
from ffm_gpu.training.callbacks import Callback, make_callbacks
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.training.growth import Growth, enlarge
from ffm_gpu.training.schedule import round_to_two_digits
from ffm_gpu.utils.arrays import Array

_DEFAULT_N_FACTORS, _DEFAULT_RECENCY = 64, 2.0
# The penalty is a threshold on the singular values of the scaled interactions. So the default grows
# with the largest one that a random log of the same size would have.
_LEAST_PENALTY, _PENALTY_PER_NOISE, _MOST_PENALTY = 0.06, 0.32, 0.32
_MOST_RECENCY = 20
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


@dataclass(eq=False, repr=False)
class RecommenderParams:
    """`FFMRecommender` documents them."""

    user: str = "user_id"
    item: str = "item_id"
    _: KW_ONLY
    time: str | None = None
    weight: str | None = None
    roles: Mapping[str, str] | None = None
    n_factors: int | Literal["auto"] = "auto"
    l2: float | Literal["auto"] = "auto"
    learning_rate_scale: float | Literal["auto"] = "auto"
    recency: float | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    n_epochs: int | None = None
    max_epochs: int = Stopping.max_epochs
    patience: int = 3
    held_out: float = 0.2
    search: bool | int | Literal["auto"] = True
    device: str = "auto"
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = False


def check_params(given: Mapping[str, Any]) -> RecommenderParams:
    """The parameters as plain values. They are read as a classifier's, so None is the default."""
    given = {name: value for name, value in given.items() if value is not None}
    shared = [each.name for each in fields(Params) if each.name in given]
    params = RecommenderParams(**given | Params.of({n: given[n] for n in shared}).pick(shared))
    for name in ("user", "item", "time", "weight"):  # An array's columns go by their numbers.
        if (column := getattr(params, name)) is not None:
            setattr(params, name, str(column).strip())
    if params.user == params.item:
        raise SettingError(f"user and item are both {params.user!r}; name two columns.")
    if not isinstance(params.roles, Mapping | None):
        raise SettingError(f"roles is {params.roles!r:.60}; pass a dict such as {{'zip': 'hash'}}.")
    params.roles = {str(name).strip(): role for name, role in (params.roles or {}).items()}
    return params


class Fitted(NamedTuple):
    """All that a fit leaves."""

    model: FFM
    retriever: Retriever
    times: Array  # of the retriever's `seen`
    search: SearchResult  # Its parameters have the count of epochs too.


def _list_trained(history: Log) -> list[Array]:
    """The users and the items that have an interaction."""
    return [np.flatnonzero(np.bincount(ids)) for ids in (history.users, history.items)]


def _finish(model: FFM, sides: Sides, history: Log, result: SearchResult) -> Fitted:
    weights, recency = model.state.weights, result.best_params["recency"]
    with model.backend.activate(), limit_blas():
        refit_columns(weights, sides, *_list_trained(history))
    retriever = Retriever(
        model.state, model.backend, sides, history.list_seen(len(sides.users)), recency
    )
    return Fitted(model, retriever, history.times, result)


def fit(params: RecommenderParams, interactions: Any, users: Any, items: Any) -> Fitted:
    """Choose the parameters and the epochs on held-out interactions, and then train on all."""
    stopping = Stopping(params.n_epochs, params.max_epochs, params.patience, params.held_out)
    options = FitOptions(stopping, tuple(make_callbacks(None, params.verbose)))
    n_trials = None if params.search is True or params.search == "auto" else params.search or 1
    seed = choose_seed(params.random_state)
    empty = Sides(Side(params.user), Side(params.item))
    sides, log, _ = _read(params, empty, 0, interactions, users, items)

    history = log.to_history()
    noise = sum((len(ids) / len(history)) ** 0.5 for ids in _list_trained(history))
    has_order = bool(sides.time) or params.time == ROWS
    defaults = {
        "n_factors": _DEFAULT_N_FACTORS,
        "l2": round_to_two_digits(min(_LEAST_PENALTY + _PENALTY_PER_NOISE * noise, _MOST_PENALTY)),
        "learning_rate_scale": 1.0,
        "recency": _DEFAULT_RECENCY if has_order else 0.0,
    }
    free = [name for name in defaults if getattr(params, name) == "auto"]
    chosen = _revise(defaults, params)
    if chosen["recency"] and not has_order:
        raise SettingError("recency is set, but the interactions have no times; name them in time.")
    get_data = lru_cache(1)(partial(TrainingSet, log if log.context else history, history, sides))
    device = params.device
    if device == "auto":
        n_likely = stopping.n_epochs or min(_LIKELY_EPOCHS, 2 * stopping.max_epochs)
        device = _choose_device(params, get_data(chosen["recency"]), chosen["n_factors"], n_likely)

    def make_model(candidate: Candidate) -> FFM:
        """Make an untrained FFM. Under the squared loss, it predicts the plain score."""
        given = {name: getattr(params, name) for name in ("batch_size", "n_jobs")}
        given |= {name: value for name, value in candidate.items() if name != "recency"}
        fixed: dict[str, Any] = {"normalize": False, "loss": "squared", "random_state": seed}
        return FFM(2, sides.n_features, device=device, **given, **fixed)

    n_epochs, validated, trials = stopping.n_epochs, None, list[Trial]()
    if n_epochs is None:
        n_epochs = min(_EPOCHS_WITHOUT_VALIDATION, stopping.max_epochs)
        rest, held = log.split(stopping.held_out, seed)
        if len(held) >= _FEWEST_TO_STOP:
            n_trials = 1 if n_trials is None and len(held) < _FEWEST_TO_SEARCH else n_trials
            search = RankingTrials(make_model, rest, held, sides, options, free, n_trials)
            best, trials = search.find_best_fit(chosen)
            validated, chosen = best.model, dict(best.candidate)
            del search  # Its rows and its other model leave their room to the final fit.
            n_epochs = validated.best_epoch

    model = make_model(chosen)
    train(model, get_data(chosen["recency"]), replace(options, stopping=Stopping(n_epochs)))
    if validated:
        model.state.history, model.state.best_epoch = validated.history, validated.best_epoch
    return _finish(model, sides, history, SearchResult({**chosen, "n_epochs": n_epochs}, trials))


def _choose_device(
    params: RecommenderParams, data: TrainingSet, n_factors: int, n_epochs: int
) -> str:
    """Resolve "auto". A GPU gains only where a step outlasts the launching of its kernels."""
    batch_size = data.choose_batch_size(Settings(batch_size=params.batch_size).batch_size)
    n_launches = _LAUNCHES_PER_STEP * n_epochs * len(data.log) / batch_size
    layout = Layout.checked(2, data.sides.n_features, n_factors)
    work, n_bytes = n_epochs * data.count_work(n_factors), 4 * _N_TABLES * math.prod(layout.shape)
    return choose_device("auto", work, n_launches=n_launches, n_bytes=n_bytes)


def _revise(values: dict[str, Any], params: RecommenderParams) -> dict[str, Any]:
    """`values`, with those that `params` set in their place."""
    given = {n: value for n in values if (value := getattr(params, n)) not in ("auto", None)}
    if check_number("recency", given.get("recency", 0), zero_allowed=True) > _MOST_RECENCY:
        raise SettingError(f"recency is {params.recency!r}; use at most {_MOST_RECENCY}.")
    return values | given


def fit_more(
    params: RecommenderParams, earlier: Fitted, interactions: Any, users: Any, items: Any
) -> Fitted:
    """Grow a copy of the model, and train it on the new interactions and their users' old ones."""
    old, backend = earlier.retriever, earlier.model.backend
    used = earlier.search.best_params | {"user": old.sides.users.name, "item": old.sides.items.name}
    for name in ("user", "item", "n_factors"):
        if (value := getattr(params, name)) != "auto" and value != used[name]:
            raise SettingError(
                f"{name} is {value!r}, but the model was made with {used[name]!r}; "
                "set it back, or call fit to start afresh."
            )
    chosen = _revise(earlier.search.best_params, params)
    n_epochs = params.n_epochs or max(chosen["n_epochs"], _FEWEST_EPOCHS_TO_UPDATE)
    stopping = Stopping(n_epochs)
    revised = {name: chosen[name] for name in ("l2", "learning_rate_scale")}
    settings = replace(earlier.model.settings, **revised, batch_size=params.batch_size)
    options = FitOptions(stopping, tuple(make_callbacks(None, params.verbose)))
    sides, log, new_ids = _read(params, old.sides, earlier.times.max(), interactions, users, items)

    # New features start at zero. They meet trained vectors, and so learn all the same.
    layout, none = Layout.checked(2, sides.n_features, used["n_factors"]), np.empty(0, np.int64)
    growth = Growth(layout, None, np.arange(2), new_ids, none, none, none)
    with backend.activate():
        check_memory(backend, layout, len(earlier.model.state.weights.tables), "The grown model")
        weights = enlarge(earlier.model.state, backend, growth)
    state = replace(earlier.model.state, weights=weights, settings=settings)

    seen = old.seen
    past = Log(find_row_numbers(seen.offsets), seen.features, seen.values, earlier.times)
    whole = past.extend(log)
    history, log = whole.to_history(), whole.take(np.flatnonzero(np.isin(whole.users, log.users)))
    data, device = TrainingSet(log, history, sides, chosen["recency"]), backend.device
    if params.device == "auto":
        device = _choose_device(params, data, layout.n_factors, n_epochs)

    def place(new: Backend) -> State:
        return state if new.device == backend.device else place_state(state, new)

    model = FFM.from_state(place, earlier.model.device_options._replace(device=device))
    train(model, data, options)
    return _finish(model, sides, history, earlier.search)


def _read(
    params: RecommenderParams, old: Sides, latest: float, interactions: Any, users: Any, items: Any
) -> tuple[Sides, Log, Array]:
    """`old` with all that is new in the tables; the log; and each old feature's new number.

    Interactions without a time come after the `latest`.
    """
    roles, user, item = params.roles or {}, old.users.name, old.items.name
    named_time = None if params.time in ("auto", NO_TIME, ROWS) else params.time
    own = [name for name in (user, item, named_time, params.weight) if name]
    table = open_table(interactions, "interactions", *own)
    if table.n_rows == 0:
        raise DataError(f"{table.source} has no rows; training needs at least one.")
    table.require(own)
    names, separator = list(table.columns), old.separator
    if not len(old.items) or item in roles:
        separator = find_separator(table, user, item, roles.get(item))
    reading = replace(
        old, time=named_time or old.time, weight=params.weight, separator=separator, roles=roles
    )
    table, weights = reading.select_taken(table)
    if table.n_rows == 0:
        raise DataError(f"{table.source} has only weights of 0 or empty lists; pass taken items.")
    time = reading.time or find_time(table.without(*own), roles)
    times = latest + 1.0 + np.arange(table.n_rows) * (params.time == ROWS)
    if params.time not in (NO_TIME, ROWS) and time and time in table.columns:
        times = read_times(table, time, str(roles.get(time)))

    sides, numbers, column_ids = [], [], []
    for side, given, source in ((old.users, users, "users"), (old.items, items, "items")):
        new_ids, (cells, keys) = np.arange(side.columns.n_features), read_ids(table, side.name)
        if given is not None:
            side_table = open_table(given, source, side.name)
            _check_match(side, side_table, cells, keys)
            side, new_ids = side.add_table(side_table, roles)
            names += side_table.columns
        sides.append(side := side.add_ids(cells, keys))
        numbers.append(side.find(keys))
        column_ids.append(new_ids)
    if not len(old.users) and not set(roles) <= set(names):
        raise DataError(describe_absence("roles names a column, but the input", list(roles), names))

    is_time_context = roles.get(time or "", "ignore") != "ignore"
    rest = table.without(user, item, params.weight)
    rest = rest if is_time_context else rest.without(time)
    context, context_ids = old.context.learn(rest, roles)
    time = None if params.time in (NO_TIME, ROWS) else time
    new = replace(reading, users=sides[0], items=sides[1], context=context, time=time)
    new.check_names()
    first_item = new.first_item_feature
    blocks = [
        np.arange(1 + len(old.users)),
        1 + len(new.users) + column_ids[0],
        new.users.n_features + context_ids,
        first_item + np.arange(1 + len(old.items)),
        first_item + 1 + len(new.items) + column_ids[1],
    ]
    log = Log(numbers[0], numbers[1], weights, times, context.encode(rest))
    return new, log, np.concatenate(blocks)


def _check_match(side: Side, table: Table, log_ids: pa.Array, log_keys: Array) -> None:
    """Refuse a table of users or items from which no interaction could teach anything.

    An update may well list only new ids, alone or with columns that the model has learnt.
    """
    if len(side) and (side.columns.names or len(table.columns) == 1):
        return
    ids, keys = read_ids(table, side.name)
    if not np.isin(keys, np.concatenate([side.keys, log_keys])).any():
        raise DataError(
            f"{table.source} column {side.name!r} has no id of the interactions: it starts with "
            f"{ids[:2].to_pylist()}, and they with {log_ids[:2].to_pylist()}; spell the ids alike."
        )


class RankingTrials(Trials):
    """The search's fit, measure and steps. It trains on `rest`, and judges by the NDCG of `held`.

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

"""The estimators' parameters, their defaults and their checks. Each estimator documents its own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from ffm_gpu.data.timeline import NO_TIME, ROWS
from ffm_gpu.errors import SettingError
from ffm_gpu.losses import LOSSES, Loss
from ffm_gpu.metrics import EvalMetric
from ffm_gpu.optimizers import OptimizerName
from ffm_gpu.params import (
    DEFAULT_N_FACTORS,
    Settings,
    Stopping,
    check_integer,
    check_number,
    is_auto,
)
from ffm_gpu.training.callbacks import EpochFunction

_SEARCHED_FOR_MODEL = ("n_factors", "l2", "learning_rate_scale")
_SEARCHED_FOR_ENCODER = ("min_count", "n_coarse_bins", "n_crosses", "joins")
ENCODER_PARAMS = ("roles", "n_bins", "hash_size", *_SEARCHED_FOR_ENCODER)
DEVICE_PARAMS = ("device", "n_jobs", "deterministic")
_REVISABLE_SETTINGS = (
    "learning_rate",
    "learning_rate_scale",
    "l2",
    "batch_size",
    "forget_after",
    "l1",
)
_FIXED_SETTINGS = ("n_factors", "optimizer", "normalize", "linear", "field_aware")
_UNSAVED_PARAMS = ("fields", "callbacks", *DEVICE_PARAMS)
_MOST_RECENCY = 20


@dataclass(kw_only=True, eq=False, repr=False)
class CommonParams:
    """What the classifier and the regressor share, in the order of their help."""

    time: str = "auto"
    roles: Mapping[Any, str] | None = None
    search: bool | int | Literal["auto"] = "auto"
    device: str = "auto"
    random_state: int | np.random.RandomState | None = None
    n_epochs: int | None = Stopping.n_epochs
    max_epochs: int = Stopping.max_epochs
    patience: int = Stopping.patience
    held_out: float = Stopping.held_out
    eval_metric: EvalMetric = None
    n_factors: int | Literal["auto"] = "auto"
    field_aware: bool = Settings.field_aware
    linear: bool = Settings.linear
    normalize: bool = Settings.normalize
    optimizer: OptimizerName = Settings.optimizer
    learning_rate: float | Literal["auto"] = Settings.learning_rate
    learning_rate_scale: float | Literal["auto"] = "auto"
    l2: float | Literal["auto"] = Settings.l2
    l1: float | Literal["auto"] = Settings.l1
    batch_size: int | Literal["auto"] = Settings.batch_size
    min_count: int | Literal["auto"] = "auto"
    n_bins: int | Literal["auto"] = "auto"
    n_coarse_bins: int | Literal["auto"] = "auto"
    hash_size: int = 2**16
    n_crosses: int | Literal["auto"] = "auto"
    joins: Sequence[Sequence[Any]] | Literal["auto"] = "auto"
    fields: Any = None
    forget_after: int | None = Settings.forget_after
    n_jobs: int | None = None
    deterministic: bool = False
    verbose: bool = False
    callbacks: Sequence[EpochFunction] | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class ClassifierParams(CommonParams):
    pos_label: Any = None
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None
    negative_sampling_rate: float = 1.0


@dataclass(kw_only=True, eq=False, repr=False)
class RegressorParams(CommonParams):
    loss: Literal["squared", "poisson", "tweedie"] = "squared"
    tweedie_power: float = Settings.tweedie_power


@dataclass(eq=False, repr=False)
class RecommenderParams:
    user: str = "user_id"
    item: str = "item_id"
    _: KW_ONLY
    time: str | None = None
    weight: str | None = None
    roles: Mapping[str, str] | None = None
    search: bool | int | Literal["auto"] = True
    n_epochs: int | None = None
    max_epochs: int = Stopping.max_epochs
    patience: int = 3
    held_out: float = 0.2
    n_factors: int | Literal["auto"] = "auto"
    l2: float | Literal["auto"] = "auto"
    learning_rate_scale: float | Literal["auto"] = "auto"
    recency: float | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class Params(ClassifierParams, RegressorParams, RecommenderParams):  # type: ignore[misc]
    """The parameters of one fit, apart from any estimator."""

    @classmethod
    def of_estimator(cls, estimator: Any) -> "Params":
        """Check an estimator's parameters, without any that a user's subclass adds."""
        values = ((each, getattr(estimator, each.name)) for each in fields(estimator))
        return cls.of({each.name: each.default if v is None else v for each, v in values})

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Params":
        """Check the `given` parameters, among which None stands for the default."""
        params = cls(**{name: value for name, value in given.items() if value is not None})
        Settings(forget_after=params.forget_after)  # Only a model that grows would check it.
        if (rate := check_number("negative_sampling_rate", params.negative_sampling_rate)) > 1:
            raise SettingError(
                f"negative_sampling_rate is {rate:g}; use the share of negatives kept, at most 1."
            )
        if isinstance(params.time, bool) or not isinstance(params.time, str | Integral):
            raise SettingError(
                f"time is {params.time!r:.60}; use a column's name, {ROWS!r} if the rows are in "
                f"the order of time, or {NO_TIME!r}."
            )
        if not (is_auto(params.search) or isinstance(params.search, bool | np.bool_)):
            params.search = check_integer("search", params.search, least=0)
        elif isinstance(params.search, np.bool_):
            params.search = bool(params.search)
        if isinstance(params.random_state, np.random.RandomState):
            params.random_state = params.random_state.randint(2**31 - 1)
        if not isinstance(params.roles, Mapping | None):
            raise SettingError(
                f"roles is {params.roles!r:.60}; pass a dict such as {{'zip': 'hash'}}."
            )
        params._check_recommender()
        return params

    def _check_recommender(self) -> None:
        for name, column in self.pick(["user", "item", "weight"]).items():
            if column is not None:  # An array's columns go by their numbers.
                setattr(self, name, str(column).strip())
        if self.user == self.item:
            raise SettingError(f"user and item are both {self.user!r}; name two columns.")
        recency = 0 if is_auto(self.recency) else self.recency
        if check_number("recency", recency, zero_allowed=True) > _MOST_RECENCY:
            raise SettingError(f"recency is {recency!r}; use at most {_MOST_RECENCY}.")

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def list_searchable(self, has_encoder: bool) -> list[str]:
        """List the parameters that a search may choose. A rate that is given is not scaled."""
        names = _SEARCHED_FOR_MODEL + _SEARCHED_FOR_ENCODER * has_encoder
        fixed = () if is_auto(self.learning_rate) else ("learning_rate_scale",)
        return [name for name in names if is_auto(getattr(self, name)) and name not in fixed]

    def list_for_model(self) -> dict[str, Any]:
        """List the arguments of `FFM`, but for the loss and the seed."""
        given = self.pick((*_REVISABLE_SETTINGS, *_FIXED_SETTINGS, *DEVICE_PARAMS))
        unsearched = {"n_factors": DEFAULT_N_FACTORS, "learning_rate_scale": 1.0}
        return given | {name: value for name, value in unsearched.items() if is_auto(given[name])}

    def make_regression_loss(self) -> Loss:
        names = [name for name, loss in LOSSES.items() if not loss.is_classification]
        if self.loss not in names:
            raise SettingError(f"loss is {self.loss!r}; use {' or '.join(map(repr, names))}.")
        return Settings(loss=self.loss, tweedie_power=self.tweedie_power).make_loss()

    def make_settings(self, loss: Loss) -> Settings:
        """Make the settings of a search's trials, which see a sample and so forget nothing."""
        given: dict[str, Any] = asdict(Settings()) | self.list_for_model()
        given |= loss.settings | {"forget_after": None}
        return Settings(**{name: given[name] for name in asdict(Settings())})

    def list_saved(self) -> dict[str, Any]:
        """Give the parameters that belong to the model and differ from their defaults."""
        unsaved = (
            (*_UNSAVED_PARAMS, "eval_metric") if callable(self.eval_metric) else _UNSAVED_PARAMS
        )
        saved = (each for each in fields(self) if each.name not in unsaved)
        return self.pick([each.name for each in saved if getattr(self, each.name) != each.default])

    @property
    def time_name(self) -> str:
        """`time` as text, since an array's column goes by its number."""
        return str(self.time).strip()

    @property
    def named_roles(self) -> dict[str, str]:
        """`roles`, with each column's name as text."""
        return {str(name).strip(): role for name, role in (self.roles or {}).items()}

    @property
    def n_trials(self) -> int | None:
        """The count of trials that `search` allows, or None if it is left to the budget."""
        return None if self.search == "auto" or self.search is True else self.search

    @property
    def stopping(self) -> Stopping:
        return Stopping(**self.pick([*asdict(Stopping())]))

    def revise(
        self,
        settings: Settings,
        earlier: "Params",
        chosen: Mapping[str, Any],
        columns: Collection[str],
    ) -> Settings:
        """Give the settings that a model trains on with, after the `earlier` parameters.

        A parameter that was "auto" may now have the value that was `chosen` for it. Roles are
        fixed only for the `columns` that the model has met.
        """
        for name in (*ENCODER_PARAMS, *_FIXED_SETTINGS, "loss", "tweedie_power"):
            value, old_value = getattr(self, name), getattr(earlier, name)
            if name == "roles":
                value, old_value = (pick_roles(roles, columns) for roles in (value, old_value))
            used = chosen.get(name, getattr(settings, name, old_value))
            if name == "joins":
                value, old_value, used = map(_as_tuples, (value, old_value, used))
            if value not in (old_value, used):
                raise SettingError(describe_change(name, value, used))
        changed = [n for n in _REVISABLE_SETTINGS if getattr(self, n) != getattr(earlier, n)]
        given = self.list_for_model()
        return replace(settings, **{name: given[name] for name in changed})

    def adapt_to_epochs(
        self, settings: Settings, chosen: Mapping[str, Any], n_epochs: int | None
    ) -> Settings:
        """Give the settings of an update on later rows.

        The penalty and the rate that a search has `chosen` keep a model from learning rows by heart
        as it sees them again. A single epoch does better with the automatic ones.
        """
        names = [n for n in ("l2", "learning_rate_scale") if is_auto(getattr(self, n))]
        values = self.list_for_model() | ({} if n_epochs == 1 else dict(chosen))
        return replace(settings, **{name: values[name] for name in names})


def describe_change(name: str, value: Any, used: Any) -> str:
    """Say that an update cannot change a parameter from the value that the model has `used`."""
    return (
        f"{name} is {value!r:.60}, but the model was made with {used!r:.60}; "
        "set it back, or call fit to start afresh."
    )


def _as_tuples(joins: Any) -> Any:
    """Write each join as a tuple, to compare it with one that JSON has made a list."""
    if not isinstance(joins, list | tuple):
        return joins
    return [tuple(join) if isinstance(join, list) else join for join in joins]


def pick_roles(roles: Mapping[Any, str] | None, columns: Collection[str]) -> dict[Any, str] | None:
    """Give the roles of these columns, or None if they have none."""
    return {n: role for n, role in (roles or {}).items() if str(n).strip() in columns} or None

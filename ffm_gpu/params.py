"""Hyperparameters, with their defaults and their ranges."""

import math
import secrets
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from ffm_gpu.errors import SettingError
from ffm_gpu.losses import LOSSES, MAX_CLASSES, Loss, LossName, SoftmaxLoss, TweedieLoss
from ffm_gpu.optimizers import OPTIMIZERS, OptimizerName

MAX_FIELDS = 3000  # A GPU block keeps 12 bytes a field in its 48 KB of shared memory.
MAX_FACTORS = 1024
MAX_FEATURES = 2**31 - 2
DEFAULT_N_FACTORS, LIBFFM_L2 = 4, 2e-5

_AUTO_START = 0.1  # over sqrt(n_factors); a wider start leaves noise in rare features' vectors


@dataclass(frozen=True)
class Settings:
    """Checked hyperparameters, as plain Python values. `FFM` documents them."""

    learning_rate: float | Literal["auto"] = "auto"
    l2: float | Literal["auto"] = "auto"
    optimizer: OptimizerName = "adagrad"
    loss: LossName = "logistic"
    normalize: bool = True
    linear: bool = True
    batch_size: int | Literal["auto"] = "auto"
    learning_rate_scale: float = 1.0
    forget_after: int | None = None
    tweedie_power: float = TweedieLoss.power
    n_classes: int | None = None
    l1: float | Literal["auto"] = "auto"
    field_aware: bool = True

    def __post_init__(self) -> None:
        checked = {
            "learning_rate_scale": check_number("learning_rate_scale", self.learning_rate_scale),
            "optimizer": _check_choice("optimizer", self.optimizer, tuple(OPTIMIZERS)),
            "loss": _check_choice("loss", self.loss, tuple(LOSSES)),
            "normalize": _check_choice("normalize", self.normalize, (True, False)),
            "linear": _check_choice("linear", self.linear, (True, False)),
            "field_aware": _check_choice("field_aware", self.field_aware, (True, False)),
        }
        if self.learning_rate != "auto":
            checked["learning_rate"] = check_number("learning_rate", self.learning_rate)
        if self.l2 != "auto":
            checked["l2"] = check_number("l2", self.l2, zero_allowed=True)
        if self.l1 != "auto":
            checked["l1"] = check_number("l1", self.l1, zero_allowed=True)
            if self.l1 and not OPTIMIZERS[self.optimizer].has_l1:
                raise SettingError(
                    f"l1 is {self.l1!r}, but {self.optimizer!r} has no L1 penalty; "
                    "use optimizer='ftrl' (--optimizer ftrl), or leave l1 out."
                )
        if self.batch_size != "auto":
            checked["batch_size"] = check_integer("batch_size", self.batch_size)
        if self.forget_after is not None:
            checked["forget_after"] = check_integer("forget_after", self.forget_after)
        if self.n_classes is not None:
            checked["n_classes"] = check_integer("n_classes", self.n_classes, 2, MAX_CLASSES)
            if self.loss != SoftmaxLoss.name:
                raise SettingError("n_classes is for loss='softmax'; set that, or leave it out.")
        checked["tweedie_power"] = check_number("tweedie_power", self.tweedie_power)
        if not 1 < self.tweedie_power < 2:
            raise SettingError(
                f"tweedie_power is {self.tweedie_power!r}; use a number between 1 and 2, "
                "or the loss 'poisson' for 1."
            )
        vars(self).update(checked)

    def make_loss(self) -> Loss:
        if self.n_classes:
            return SoftmaxLoss(self.n_classes)
        return TweedieLoss(self.tweedie_power) if self.loss == "tweedie" else LOSSES[self.loss]

    @property
    def is_automatic(self) -> bool:
        """Whether training is ours to plan. SGD and an explicit rate are taken literally."""
        return OPTIMIZERS[self.optimizer].is_adaptive and self.learning_rate == "auto"

    def start_range(self, n_factors: int) -> tuple[float, float]:
        """The interval that the factors start in."""
        bound = n_factors**-0.5
        return (-_AUTO_START * bound, _AUTO_START * bound) if self.is_automatic else (0.0, bound)


@dataclass(frozen=True)
class Stopping:
    """When training ends. `FFM.fit` documents the attributes."""

    n_epochs: int | None = None
    max_epochs: int = 100
    patience: int = 2
    held_out: float = 0.1

    def __post_init__(self) -> None:
        if self.n_epochs is not None:
            check_integer("n_epochs", self.n_epochs)
        check_integer("max_epochs", self.max_epochs)
        check_integer("patience", self.patience)
        if check_number("held_out", self.held_out) > 0.5:
            raise SettingError(f"held_out is {self.held_out!r}; use a share of at most 0.5.")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def check_integer(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        limits = f"from {least} to {most:,}" if most < 2**63 - 1 else f"of {least} or more"
        raise SettingError(f"{name} is {value!r}; use an integer {limits}.")
    return int(value)


def choose_seed(random_state: Any) -> int:
    """Check the given seed, or draw one if it is None."""
    seed = secrets.randbits(63) if random_state is None else random_state
    return check_integer("random_state", seed, least=0)


def check_number(name: str, value: Any, zero_allowed: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number <= float(np.finfo(np.float32).max) or (zero_allowed and number == 0)):
        limits = "of 0 or more" if zero_allowed else "above 0"
        raise SettingError(f"{name} is {value!r}; use a finite number {limits}.")
    return number


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise SettingError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}.")
    return choices[choices.index(value)]

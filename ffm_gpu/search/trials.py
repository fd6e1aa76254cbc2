"""The search: fit candidates and keep the best, one parameter at a time, within a budget of work.

Work is counted, not timed, so that one seed gives one result on each kind of device.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from ffm_gpu.errors import DataError, DivergenceError, OutOfMemoryError
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.state import Epoch
from ffm_gpu.training.callbacks import Callback, OnEpochEnd
from ffm_gpu.training.schedule import round_to_two_digits
from ffm_gpu.utils.arrays import Array

# Unless a count of trials is given, they may together take the work of so many epochs of the
# defaults, and no more than about half a minute, of one core or of a GPU.
_BUDGET_EPOCHS, _MOST_WORK = 600, 1e11
_TRIAL_SHARE = 0.4  # of the budget, that one fit may take
# Beyond that share, and beyond so many weights, a fit on all rows may exceed the defaults' by this.
_MOST_WEIGHTS, _MOST_EXCESS = 2**26, 1.25
_GPU_ROOM = 8  # A GPU's model may have so many times more weights: with its copies, 8 GB.

# A gain must pass this many standard errors to be followed up, and this many to leave the defaults.
_ERRORS_TO_FOLLOW, _ERRORS_TO_LEAVE = 1.0, 2.0

Candidate: TypeAlias = Mapping[str, Any]
"""A value for each parameter that a search may choose."""

Step: TypeAlias = tuple[str, Callable[[], object]]
"""A parameter, with a function that tries other values for it."""


class Trial(NamedTuple):
    """One line of `trials_`."""

    number: int  # from 1, which has the defaults
    params: dict[str, Any]
    # "better" than all before it, "no better", "stopped" because it could not catch up, or "failed"
    outcome: Literal["better", "no better", "stopped", "failed"]
    valid_loss: float | None = None
    valid_metric: float | None = None
    best_epoch: int = 0
    n_epochs: int = 0
    work: float = 0.0  # in updates of one weight
    seconds: float = 0.0


@dataclass
class Fit:
    """A candidate's model, with what it takes to compare it with another."""

    candidate: Candidate
    data: Any  # what `Trials.start` has prepared for `Trials.train`
    model: FFM
    epoch_work: float
    most_epochs: int
    was_stopped: bool = False
    scores: Array | None = None  # of the validation rows, once `is_better` has needed them

    @property
    def best(self) -> Epoch:
        return self.model.history[(self.model.best_epoch or 0) - 1]


class Trials(ABC):
    """Runs and logs the trials of one search, which may change the `free` parameters.

    A subclass gives the fit (`start` and `train`), the measure (`is_better`) and the table of
    steps (`list_steps`). Without `n_trials`, the budget ends the search. `share` is that of all
    rows which trials see, and `speed` that of the device, in CPU cores.
    """

    def __init__(
        self,
        free: Collection[str],
        n_trials: int | None,
        metric: Metric | None,
        share: float = 1.0,
        speed: float = 1.0,
    ) -> None:
        self.free, self.n_trials, self.metric = free, n_trials, metric
        self.share, self.speed = share, speed
        self.on_trial: Callable[[], object] = lambda: None
        self.log: list[Trial] = []
        self.work = 0.0
        self.fits: dict[int, Fit] = {}  # of the defaults and of the best, by the trial's number
        self.most_work = self.most_weights = math.inf  # of a fit on all rows
        self._budget = math.inf
        self._in_training: Fit | None = None

    @abstractmethod
    def start(self, candidate: Candidate) -> Fit | None:
        """Make an untrained model, unless its fit on all rows would be too large or too slow."""

    @abstractmethod
    def train(self, fit: Fit, *callbacks: Callback) -> None:
        """Train the model, and validate it after each epoch."""

    @abstractmethod
    def is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        """Tell whether `fit` beats the `rival` by more than so many standard errors."""

    @abstractmethod
    def list_steps(self) -> Iterable[Step]:
        """List the steps in the order in which they are taken."""

    @property
    def best(self) -> Trial:
        better: list[Trial] = [trial for trial in self.log if trial.outcome == "better"]
        return better[-1]

    @property
    def has_best(self) -> bool:
        return bool(self.log) and self.log[0].outcome == "better"

    @property
    def has_run_out(self) -> bool:
        return self.work >= self._budget or len(self.log) == self.n_trials

    def run(self, candidate: Candidate) -> bool:
        """Try a candidate, and tell whether it is the best so far. None is tried twice."""
        if self.has_run_out or any(trial.params == candidate for trial in self.log):
            return False
        if (trial := self._try(len(self.log) + 1, candidate)) is None:
            return False
        self.log.append(trial)
        self.work += trial.work
        if trial.number == 1 and self.has_best and self.n_trials is None:
            self._set_limits()
        self.on_trial()
        return trial.outcome == "better"

    def take_steps(self) -> None:
        """Go through the table of steps once. Call it after a `run` of the defaults."""
        for name, step in self.list_steps():
            if name in self.free and not self.has_run_out:
                step()

    def change(self, **changes: Any) -> bool:
        """`run` the best candidate with those of the `changes` that are free."""
        allowed = {name: value for name, value in changes.items() if name in self.free}
        return self.run(self.best.params | allowed)

    def scale(self, name: str, factors: Sequence[float], most: float = math.inf) -> None:
        """Multiply a parameter by the first of the `factors` that helps, for as long as it does."""
        start = self.best
        for factor in factors:
            while True:
                value = self.best.params[name] * factor
                value = value if name == "n_factors" else round_to_two_digits(value)
                if value > most or not self.change(**{name: value}):
                    break
            if self.best is not start:
                return

    def choose(self) -> Trial:
        """Give the best trial, or the first if the gain over it may be noise."""
        first, best = self.log[0], self.best
        if best is not first and self.is_better(self.fits[best.number], first, _ERRORS_TO_LEAVE):
            return best
        return first

    def peek(self) -> Fit | None:
        """Give the best fit that is at hand, which may be the first one in mid-training."""
        if self.fits:
            return self.fits[max(self.fits)]
        fit = self._in_training
        return fit if fit and fit.model.state.is_fitted else None

    def get_error(self, trial: Trial) -> float:
        """Give the trial's loss or metric, with the sign by which lower is better."""
        return Epoch(0, 0, trial.valid_loss, 0, trial.valid_metric).error(self.metric)

    def _set_limits(self) -> None:
        first = self.fits[1]
        self._budget = min(_BUDGET_EPOCHS * first.epoch_work, self.speed * _MOST_WORK)
        self.most_work = max(_TRIAL_SHARE * self._budget, _MOST_EXCESS * self.work / self.share)
        n_weights = first.model.state.weights.table.size
        room = _MOST_WEIGHTS * min(self.speed, _GPU_ROOM)
        self.most_weights = max(room, _MOST_EXCESS * n_weights / self.share)

    def _try(self, number: int, candidate: Candidate) -> Trial | None:
        start, rival = time.perf_counter(), self.best if self.log else None
        try:
            if (fit := self.start(candidate)) is None:
                return None
            self._in_training = fit
            self.train(fit, OnEpochEnd(partial(self._cannot_catch_up, fit, rival)))
        except (DataError, DivergenceError, OutOfMemoryError):
            return Trial(number, dict(candidate), "failed")
        outcome: Any = "stopped" if fit.was_stopped else "no better"
        if rival is None or self.is_better(fit, rival, _ERRORS_TO_FOLLOW):
            outcome, self.fits = "better", {1: self.fits.get(1, fit), number: fit}
        best, n_epochs, self._in_training = fit.best, len(fit.model.history), None
        measures = best.valid_loss, best.valid_metric, best.number, n_epochs
        seconds = time.perf_counter() - start
        return Trial(
            number, dict(candidate), outcome, *measures, n_epochs * fit.epoch_work, seconds
        )

    def _cannot_catch_up(self, fit: Fit, rival: Trial | None, epoch: Epoch) -> bool:
        """Stop a fit that would trail its rival even if its latest gain lasted as long again."""
        if rival is None or not max(2, rival.best_epoch) < epoch.number == fit.model.best_epoch:
            return False  # Early epochs tell nothing.
        before, now = (each.error(self.metric) for each in fit.model.history[-2:])
        fit.was_stopped = now - (before - now) * epoch.number > self.get_error(rival)
        return fit.was_stopped

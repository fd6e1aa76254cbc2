"""Fit candidates on a sample and judge them, within a budget of work.

Work is counted, not timed, so that one seed gives one result on each kind of device.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.work import count_row_work
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import DataError, DivergenceError, OutOfMemoryError
from ffm_gpu.metrics import EvalMetric, Metric, has_one_label
from ffm_gpu.model import FFM, DeviceOptions
from ffm_gpu.params import Settings, Stopping
from ffm_gpu.search.samples import Candidate, Encoded, Sample
from ffm_gpu.state import Epoch
from ffm_gpu.training.callbacks import OnEpochEnd
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.utils.arrays import Array, move

# Unless a count of trials is given, they may together take the work of so many epochs of the
# defaults, and no more than about half a minute, of one core or of a GPU.
_BUDGET_EPOCHS, _MOST_WORK = 600, 1e11
_TRIAL_SHARE = 0.4  # of the budget, that one fit may take
# Beyond that share, and beyond so many weights, a fit on all rows may exceed the defaults' by this.
_MOST_WEIGHTS, _MOST_EXCESS = 2**26, 1.25
_GPU_ROOM = 8  # A GPU's model may have so many times more weights: with its copies, 8 GB.
_SCORING_WORK = 0.25  # of training's

# A gain must pass this many standard errors to be followed up, and this many to leave the defaults.
_ERRORS_TO_FOLLOW, _ERRORS_TO_LEAVE = 1.0, 2.0
# It must also be this share of the loss or the metric, and more for each doubling of a row's work,
# which every prediction will pay.
_LEAST_GAIN, _GAIN_PER_DOUBLING = 5e-4, 2e-3
_N_HALVES = 16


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


@dataclass(frozen=True)
class SearchOptions:
    """What all trials share."""

    settings: Settings  # Its `l2` and `learning_rate_scale` are not used.
    stopping: Stopping
    eval_metric: EvalMetric
    device: DeviceOptions
    seed: int
    n_trials: int | None = None  # None leaves it to the budget.
    speed: float = 1.0  # of the device, in CPU cores

    @property
    def metric(self) -> Metric | None:
        return Metric.of(self.eval_metric, self.settings.make_loss())


@dataclass
class Fit:
    """A candidate's model, with what it takes to compare it with another."""

    candidate: Candidate
    sample: Encoded
    model: FFM
    epoch_work: float
    most_epochs: int
    was_stopped: bool = False
    _raw: Array | None = field(default=None, repr=False)

    @property
    def best(self) -> Epoch:
        return self.model.history[(self.model.best_epoch or 0) - 1]

    @property
    def raw(self) -> Array:
        """Of the validation rows."""
        if self._raw is None:
            self._raw = move(self.model.raw(self.sample.valid), np, float)
        return self._raw


class Trials:
    """Runs the trials of one search. Those of an `earlier` run of it need not run again."""

    def __init__(
        self,
        sample: Sample,
        options: SearchOptions,
        on_trial: Callable[["Trials"], object],
        earlier: Sequence[Trial] = (),
    ) -> None:
        self.sample, self.options = sample, options
        self.log: list[Trial] = []
        self.work = 0.0
        self.latest: Fit | None = None  # It may be in training.
        self._on_trial, self._earlier, self._metric = on_trial, list(earlier), options.metric
        self._fits: dict[int, Fit] = {}  # of the defaults and of the best, by number
        self._budget = self._most_work = self._most_weights = math.inf

    @property
    def best(self) -> Trial:
        better: list[Trial] = [trial for trial in self.log if trial.outcome == "better"]
        return better[-1]

    @property
    def has_best(self) -> bool:
        return bool(self.log) and self.log[0].outcome == "better"

    @property
    def is_resuming(self) -> bool:
        return len(self.log) < len(self._earlier)

    @property
    def has_run_out(self) -> bool:
        return self.work >= self._budget or len(self.log) == self.options.n_trials

    def run(self, candidate: Candidate) -> bool:
        """Whether it is the best so far. One that was tried before, or is too costly, is not."""
        if self.has_run_out or any(trial.params == candidate for trial in self.log):
            return False
        number = len(self.log) + 1
        if number <= len(self._earlier) and self._earlier[number - 1].params == candidate:
            self.log.append(self._earlier[number - 1])
        elif trial := self._try(number, candidate):
            self._earlier.clear()
            self.log.append(trial)
        else:
            return False
        self.work += self.log[-1].work
        if number == 1 and self.has_best:
            self._set_limits()
        if not self.is_resuming:
            self._on_trial(self)
        return self.log[-1].outcome == "better"

    def get_fit(self, trial: Trial) -> Fit:
        """Of the first or the best trial. One from an earlier run is fitted again."""
        if trial.number not in self._fits:
            fit = self._start(trial.params)
            assert fit is not None
            self._fits[trial.number] = self._train(fit, rival=None)
        return self._fits[trial.number]

    def peek(self) -> Fit | None:
        """The best fit that is at hand."""
        if self._fits:
            return self._fits[max(self._fits)]
        return self.latest if self.latest and self.latest.model.state.is_fitted else None

    def choose(self) -> Trial:
        """The best trial, unless its gain over the defaults may be noise."""
        first, best = self.log[0], self.best
        if best is not first and self._is_better(self.get_fit(best), first, _ERRORS_TO_LEAVE):
            return best
        return first

    def measure_gain(self, earlier: Trial) -> float:
        """The best trial's, as a share of the `earlier` one's loss or metric."""
        before = self._get_error(earlier)
        return (before - self._get_error(self.best)) / (abs(before) or 1)

    def find_residuals(self) -> list[Array]:
        """The best trial's, times their weights, on the training and on the validation rows."""
        fit, residuals = self.get_fit(self.best), []
        for data in fit.sample[:2]:
            labels, weights = self._read_targets(data)
            raw = move(fit.model.raw(data), np, float)
            loss, scale = fit.model.state.loss, fit.model.state.scale
            derivatives = loss.derivative(raw, labels) * (scale.spread / scale.loss_unit)
            residuals.append(derivatives.T * (1 if weights is None else weights / weights.mean()))
        if residuals[0].ndim == 2:  # Of several classes, the one with the most left to learn.
            number = residuals[1].var(axis=1).argmax()
            return [each[number] for each in residuals]
        return residuals

    def _set_limits(self) -> None:
        if self.options.n_trials is None:
            first, share = self.get_fit(self.log[0]), self.sample.share
            self._budget = min(_BUDGET_EPOCHS * first.epoch_work, self.options.speed * _MOST_WORK)
            self._most_work = max(_TRIAL_SHARE * self._budget, _MOST_EXCESS * self.work / share)
            n_weights = first.model.state.weights.table.size
            room = _MOST_WEIGHTS * min(self.options.speed, _GPU_ROOM)
            self._most_weights = max(room, _MOST_EXCESS * n_weights / share)

    def _try(self, number: int, candidate: Candidate) -> Trial | None:
        start, rival = time.perf_counter(), self.best if self.log else None
        try:
            if (fit := self._start(candidate)) is None:
                return None
            self._train(fit, rival)
        except (DataError, DivergenceError, OutOfMemoryError):
            return Trial(number, dict(candidate), "failed")
        outcome: Any = "stopped" if fit.was_stopped else "no better"
        if rival is None or self._is_better(fit, rival, _ERRORS_TO_FOLLOW):
            outcome, self._fits = "better", {n: f for n, f in self._fits.items() if n == 1}
            self._fits[number] = fit
        best, n_epochs, self.latest = fit.best, len(fit.model.history), None
        measures = best.valid_loss, best.valid_metric, best.number, n_epochs
        seconds = time.perf_counter() - start
        return Trial(
            number, dict(candidate), outcome, *measures, n_epochs * fit.epoch_work, seconds
        )

    def _start(self, candidate: Candidate) -> Fit | None:
        """An untrained model, unless its fit on all rows would be too large or too slow."""
        options, sample = self.options, self.sample.encode(candidate)
        vocabulary = Vocabulary.of_blocks([sample.train], 1)
        n_scores = options.settings.make_loss().n_scores
        n_records = n_scores * len(vocabulary.features)
        sizes = len(vocabulary.fields), n_records, candidate["n_factors"]
        layout = Layout(*sizes, field_aware=options.settings.field_aware)
        n_entries = (
            sample.train.rows.features.size + _SCORING_WORK * sample.valid.rows.features.size
        )
        epoch_work = count_row_work(n_entries, layout, n_scores) + math.prod(layout.shape)
        share, stopping = self.sample.share, options.stopping
        most_epochs = int(min(stopping.max_epochs, self._most_work * share / epoch_work))
        is_too_slow = most_epochs < (self.log[0].n_epochs if self.log else 1)
        if is_too_slow or math.prod(layout.shape) / share > self._most_weights:
            return None

        tuned = {name: candidate[name] for name in ("n_factors", "l2", "learning_rate_scale")}
        params = vars(options.settings) | tuned | options.device._asdict()
        model = FFM.for_data(sample.train, **params, random_state=options.seed)
        with model.backend.activate():
            xp = model.backend.xp
            on_device = sample._replace(train=sample.train.moved(xp), valid=sample.valid.moved(xp))
        return Fit(candidate, on_device, model, epoch_work, most_epochs)

    def _train(self, fit: Fit, rival: Trial | None) -> Fit:
        def cannot_catch_up(epoch: Epoch) -> bool:
            """Not even if its latest gain lasted as long again. Early epochs tell nothing."""
            if rival is None or not max(2, rival.best_epoch) < epoch.number == fit.model.best_epoch:
                return False
            before, now = (each.error(self._metric) for each in fit.model.history[-2:])
            fit.was_stopped = now - (before - now) * epoch.number > self._get_error(rival)
            return fit.was_stopped

        stopping = replace(self.options.stopping, max_epochs=fit.most_epochs)
        options = FitOptions(stopping, (OnEpochEnd(cannot_catch_up),))
        self.latest = fit
        self._run_fit(fit, replace(options, eval_metric=self.options.eval_metric))
        return fit

    def _run_fit(self, fit: Fit, options: FitOptions) -> None:
        """With `_start` and `_is_better`, it is all that another kind of model overrides."""
        fit.model.run_fit(*fit.sample[:2], options)

    def _get_error(self, trial: Trial) -> float:
        return Epoch(0, 0, trial.valid_loss, 0, trial.valid_metric).error(self._metric)

    def _is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        """The gain varies among random halves of the rows as much as it is uncertain on all."""
        to_beat = self._get_error(rival)
        gain = to_beat - fit.best.error(self._metric)
        n_doublings = max(0, math.log2(fit.epoch_work * rival.n_epochs / rival.work))
        if not gain > (_LEAST_GAIN + _GAIN_PER_DOUBLING * n_doublings) * abs(to_beat):
            return False
        labels, weights = self._read_targets(fit.sample.valid)
        if has_one_label(labels, weights):
            return False  # Rare positives have all missed these rows, so predicting none would win.
        loss, scores = fit.model.state.loss, (self.get_fit(rival).raw, fit.raw)

        def measure(raw: Array, half: Array) -> float:
            own_weights = None if weights is None else weights[half]
            if self._metric:
                return self._metric.compute(labels[half], loss.predict(raw[half]), own_weights)
            return float(np.average(loss.value(raw[half], labels[half]), weights=own_weights))

        rng, gains = np.random.default_rng(0), []
        for _ in range(_N_HALVES):
            half = np.flatnonzero(rng.random(len(labels)) < 0.5)
            with suppress(ValueError, ZeroDivisionError):  # A half may lack a class.
                gains.append(measure(scores[0], half) - measure(scores[1], half))
        return len(gains) > 1 and bool(gain > n_errors * np.std(gains, ddof=1))

    def _read_targets(self, data: Dataset) -> tuple[Array, Array | None]:
        """On the host, with classes in [0, 1]."""
        labels = self.options.settings.make_loss().label_reader().read(data.labels, data.source)
        return move(labels, np, float), None if data.weights is None else move(data.weights, np)

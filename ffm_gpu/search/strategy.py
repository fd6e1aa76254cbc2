"""An estimator's search: how it fits on a sample, compares two fits, and which steps it takes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.work import count_row_work
from ffm_gpu.data.blocks import join
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.estimator_params import Params
from ffm_gpu.losses import Loss
from ffm_gpu.metrics import Metric, has_one_label
from ffm_gpu.model import FFM
from ffm_gpu.params import DEFAULT_N_FACTORS, is_auto
from ffm_gpu.search.samples import Encoded, Sample
from ffm_gpu.search.trials import Candidate, Fit, Step, Trial, Trials
from ffm_gpu.training.callbacks import Callback
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.training.schedule import Size, choose_l2, round_to_two_digits
from ffm_gpu.training.targets import Baseline, LabelStats
from ffm_gpu.utils.arrays import Array, move

_L2_STEP, _RATE_STEP, _MIN_COUNT_STEP = 3, 2, 3
_FACTORS = (16, 32, 64)
_N_CROSSES, _N_COARSE_BINS = 16, 16
_GAIN_TO_REPEAT = 0.01
_TRIES_PER_TRIAL = 10  # A random candidate may have been tried before.
_SCORING_WORK = 0.25  # of training's

# A gain must be this share of the loss or the metric, and more for each doubling of a row's work,
# which every prediction will pay.
_LEAST_GAIN, _GAIN_PER_DOUBLING = 5e-4, 2e-3
_N_HALVES = 16


class SampleTrials(Trials):
    """Chooses those of the `free` parameters that suit a `sample` of an estimator's rows."""

    def __init__(
        self, sample: Sample, params: Params, free: list[str], loss: Loss, seed: int
    ) -> None:
        metric = Metric.of(params.eval_metric, loss)
        super().__init__(free, params.n_trials, metric, sample.share, sample.speed)
        self.sample, self.params, self.seed = sample, params, seed
        self.settings, self._loss = params.make_settings(loss), loss
        encoding = sample.list_defaults()
        encoding |= {n: v for n, v in params.pick([*encoding]).items() if not is_auto(v)}
        self._encoding_names, self.default_rows = [*encoding], sample.encode(encoding)
        self.defaults = self._list_model_defaults() | encoding
        self._n_joins_screened = -1

    def find_best_params(self) -> dict[str, Any] | None:
        """Run the whole search. Gives None if not even the defaults could be fitted."""
        if not self.run(self.defaults):
            return None
        while True:
            before = self.get_error(self.best)
            self.take_steps()
            # A large gain may have moved the best values of the parameters that came before it.
            gain = (before - self.get_error(self.best)) / (abs(before) or 1)
            if gain < _GAIN_TO_REPEAT or self._is_done() or self.choose() is not self.best:
                break
        rng = np.random.default_rng(self.seed)
        for _ in range(_TRIES_PER_TRIAL * (self.n_trials or 0)):
            self._change_at_random(rng)

        chosen = self.choose()
        params = dict(chosen.params)
        if chosen.n_epochs == self.fits[chosen.number].most_epochs < self.params.max_epochs:
            params["max_epochs"] = chosen.n_epochs  # The budget ended it.
        if "l2" in self.free and self.share < 1:
            params["l2"] = self._transfer_l2(params["l2"])
        return params

    # The fit.

    def start(self, candidate: Candidate) -> Fit | None:
        rows = self._encode(candidate)
        vocabulary, n_scores = Vocabulary.of_blocks([rows.train], 1), self._loss.n_scores
        sizes = len(vocabulary.fields), n_scores * len(vocabulary.features), candidate["n_factors"]
        layout = Layout(*sizes, field_aware=self.settings.field_aware)
        n_entries = rows.train.rows.features.size + _SCORING_WORK * rows.valid.rows.features.size
        epoch_work = count_row_work(n_entries, layout, n_scores) + math.prod(layout.shape)
        most_epochs = int(min(self.params.max_epochs, self.most_work * self.share / epoch_work))
        is_too_slow = most_epochs < (self.log[0].n_epochs if self.log else 1)
        if is_too_slow or math.prod(layout.shape) / self.share > self.most_weights:
            return None

        tuned = {name: candidate[name] for name in ("n_factors", "l2", "learning_rate_scale")}
        given = vars(self.settings) | tuned | self.params.pick(("n_jobs", "deterministic"))
        model = FFM.for_data(rows.train, **given, device=self.sample.device, random_state=self.seed)
        with model.backend.activate():
            xp = model.backend.xp
            on_device = rows._replace(train=rows.train.moved(xp), valid=rows.valid.moved(xp))
        return Fit(candidate, on_device, model, epoch_work, most_epochs)

    def _encode(self, candidate: Candidate) -> Encoded:
        """Encode the sample, unless the defaults or the best trial have it encoded alike."""
        kept = [(fit.candidate, fit.data) for fit in self.fits.values()]
        for params, rows in kept or [(self.defaults, self.default_rows)]:
            if all(params[name] == candidate[name] for name in self._encoding_names):
                return rows
        return self.sample.encode(candidate)

    def train(self, fit: Fit, *callbacks: Callback) -> None:
        stopping = replace(self.params.stopping, max_epochs=fit.most_epochs)
        options = FitOptions(stopping, callbacks, eval_metric=self.params.eval_metric)
        fit.model.run_fit(fit.data.train, fit.data.valid, options)

    # The measure.

    def is_better(self, fit: Fit, rival: Trial, n_errors: float) -> bool:
        """Take as the standard error how much the gain varies among random halves of the rows."""
        to_beat = self.get_error(rival)
        gain = to_beat - fit.best.error(self.metric)
        n_doublings = max(0, math.log2(fit.epoch_work * rival.n_epochs / rival.work))
        if not gain > (_LEAST_GAIN + _GAIN_PER_DOUBLING * n_doublings) * abs(to_beat):
            return False
        labels, weights = self._read_targets(fit.data.valid)
        if has_one_label(labels, weights):
            return False  # Rare positives have all missed these rows, so predicting none would win.
        loss, old, new = fit.model.state.loss, _score(self.fits[rival.number]), _score(fit)

        def measure(raw: Array, half: Array) -> float:
            own_weights = None if weights is None else weights[half]
            if self.metric:
                return self.metric.compute(labels[half], loss.predict(raw[half]), own_weights)
            return float(np.average(loss.value(raw[half], labels[half]), weights=own_weights))

        rng, gains = np.random.default_rng(0), []
        for _ in range(_N_HALVES):
            half = np.flatnonzero(rng.random(len(labels)) < 0.5)
            with suppress(ValueError, ZeroDivisionError):  # A half may lack a class.
                gains.append(measure(old, half) - measure(new, half))
        return len(gains) > 1 and bool(gain > n_errors * np.std(gains, ddof=1))

    def _read_targets(self, data: Dataset) -> tuple[Array, Array | None]:
        """Give the labels, with classes in [0, 1], and the weights, both on the host."""
        labels = self._loss.label_reader().read(data.labels, data.source)
        return move(labels, np, float), None if data.weights is None else move(data.weights, np)

    # The steps.

    def list_steps(self) -> Iterator[Step]:
        """Give first the steps that gain most on real logs.

        A sample needs more caution than all rows do. So on one, the rate is never lowered, nor
        `min_count` raised.
        """
        yield "min_count", self._lower_min_count
        yield "joins", self._add_joins
        yield "l2", partial(self.scale, "l2", (_L2_STEP, 1 / _L2_STEP))
        if self._is_done():
            return
        rate_factors = (_RATE_STEP, 1 / _RATE_STEP) if self.share == 1 else (_RATE_STEP,)
        yield "n_crosses", partial(self._switch, "n_crosses", _N_CROSSES)
        yield "n_factors", self._add_factors
        yield "learning_rate_scale", partial(self.scale, "learning_rate_scale", rate_factors)
        yield "n_coarse_bins", partial(self._switch, "n_coarse_bins", _N_COARSE_BINS)
        yield "min_count", self._raise_min_count

    def _is_done(self) -> bool:
        """Tell whether the steps after the penalty's would only cost a CPU's time.

        They let the model fit its rows more closely. On later rows that pays only if a lower
        penalty does too.
        """
        may_save_time = self.n_trials is None and self.speed == 1 and "l2" in self.free
        wants_closer_fit = self.best.params["l2"] < self.defaults["l2"]
        return may_save_time and self.sample.validates_later and not wants_closer_fit

    def _lower_min_count(self) -> None:
        self.change(min_count=max(1, self.best.params["min_count"] // _MIN_COUNT_STEP))

    def _raise_min_count(self) -> None:
        if self.share == 1 and (min_count := self.best.params["min_count"]) > 1:
            self.change(min_count=_MIN_COUNT_STEP * min_count)

    def _add_factors(self) -> None:
        for n_factors in _FACTORS:
            if n_factors > self.best.params["n_factors"] and not self.change(n_factors=n_factors):
                return

    def _switch(self, name: str, count: int) -> None:
        self.change(**{name: 0 if self.best.params[name] else count})

    def _add_joins(self) -> None:
        """Try the proposed joins. Their values are rare, so `min_count` is tried with them.

        At 1 it remembers every row. At 2 it also learns what it means that a value is new, which
        rows in the order of time teach already.
        """
        joins = self.best.params["joins"]
        if len(joins) == self._n_joins_screened:
            return
        self._n_joins_screened = len(joins)
        residuals = self._find_residuals()
        proposed, work = self.sample.propose_joins(self.best.params, residuals)
        self.work += work * self.speed  # A GPU does not speed it up.
        proposed = [join for join in proposed if join not in joins]
        if not proposed:
            return
        first_helps = self.change(joins=[*joins, proposed[0]], min_count=1)
        try_all = partial(self.change, joins=[*joins, *proposed])
        if self.sample.validates_later:
            if first_helps:
                try_all(min_count=1)
        elif not try_all(min_count=2):
            try_all(min_count=1)

    def _find_residuals(self) -> list[Array]:
        """Give the best trial's weighted residuals on the training and on the validation rows."""
        fit, residuals = self.fits[self.best.number], []
        for data in (fit.data.train, fit.data.valid):
            labels, weights = self._read_targets(data)
            raw = move(fit.model.raw(data), np, float)
            loss, scale = fit.model.state.loss, fit.model.state.scale
            derivatives = loss.derivative(raw, labels) * (scale.spread / scale.loss_unit)
            residuals.append(derivatives.T * (1 if weights is None else weights / weights.mean()))
        if residuals[0].ndim == 2:  # Of several classes, the one with the most left to learn.
            number = residuals[1].var(axis=1).argmax()
            return [each[number] for each in residuals]
        return residuals

    def _change_at_random(self, rng: np.random.Generator) -> None:
        """Change several numbers at once, which single steps cannot."""
        best, (l2_power, rate_power) = self.best.params, rng.normal(size=2)
        n_factors = best["n_factors"] * rng.choice([0.5, 1, 1, 2])
        self.change(
            l2=round_to_two_digits(best["l2"] * 2**l2_power),
            learning_rate_scale=round_to_two_digits(best["learning_rate_scale"] * 1.5**rate_power),
            n_factors=int(min(max(n_factors, DEFAULT_N_FACTORS), _FACTORS[-1])),
        )

    # What "auto" is, for the sample and for all rows.

    def _list_model_defaults(self) -> dict[str, Any]:
        """List the first model's parameters, which are the given ones unless those are "auto"."""
        l2 = self._choose_l2(self.share)
        defaults = {"n_factors": DEFAULT_N_FACTORS, "l2": l2, "learning_rate_scale": 1.0}
        return defaults | {n: v for n, v in self.params.pick([*defaults]).items() if not is_auto(v)}

    def _choose_l2(self, share: float) -> float:
        """Give the automatic penalty for this `share` of all rows."""
        (train, valid, _), loss = self.default_rows, self._loss
        rows = train if self.sample.has_eval_set else join([train, valid])
        n_rows = round(share * self.sample.n_rows)
        n_fields = len(Vocabulary.of_blocks([train], 1).fields)
        variance = Baseline.of(rows, LabelStats.of(rows, loss), loss).relative_variance
        size = Size(n_rows, n_fields, train.rows.features.size / len(train), variance)
        return choose_l2(replace(self.settings, l2="auto"), size, self.params.n_epochs)

    def _transfer_l2(self, l2: float) -> float:
        """Turn the sample's penalty into one for all rows.

        What the sample needed beyond "auto" was largely for being small.
        """
        multiple = l2 / self.defaults["l2"]
        if multiple > 1:
            multiple = max(1, multiple * self.share**0.25)
        return round_to_two_digits(multiple * self._choose_l2(1))


def _score(fit: Fit) -> Array:
    """Give the raw scores of the validation rows, which are computed once."""
    if fit.scores is None:
        fit.scores = move(fit.model.raw(fit.data.valid), np, float)
    return fit.scores

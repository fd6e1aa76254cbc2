"""Which candidates a search tries: one parameter at a time, for as long as that helps."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffm_gpu.data.blocks import join
from ffm_gpu.params import DEFAULT_N_FACTORS, is_auto
from ffm_gpu.search.samples import Candidate, Sample
from ffm_gpu.search.trials import SearchOptions, Trials
from ffm_gpu.training.schedule import Size, choose_l2, round_to_two_digits
from ffm_gpu.training.targets import Baseline, LabelStats

_L2_STEP, _RATE_STEP, _MIN_COUNT_STEP = 3, 2, 3
_FACTORS = (16, 32, 64)
_N_CROSSES, _N_COARSE_BINS = 16, 16
_GAIN_TO_REPEAT = 0.01
_TRIES_PER_TRIAL = 10  # A random candidate may have been tried before.


def list_defaults(sample: Sample, given: Mapping[str, Any], options: SearchOptions) -> Candidate:
    """The first trial's parameters, which are `given` unless they are "auto"."""
    defaults: dict[str, Any] = {
        "n_factors": DEFAULT_N_FACTORS,
        "l2": None,
        "learning_rate_scale": 1.0,
    }
    defaults |= sample.list_defaults()
    defaults |= {name: given[name] for name in defaults if not is_auto(given[name])}
    if defaults["l2"] is None:
        defaults["l2"] = _choose_l2(sample, defaults, options, sample.share)
    return defaults


def run_search(trials: Trials, defaults: Candidate, free: Collection[str]) -> dict[str, Any] | None:
    """The parameters to fit all rows with, or None if not even the defaults could be fitted."""
    if not trials.run(defaults):
        return None
    steps = _Steps(trials, free)
    while True:
        start = trials.best
        for name, step in steps.list_steps():
            if name in free and not trials.has_run_out:
                step()
        # A large gain may have moved the best values of the parameters that came before it.
        if trials.choose() is not trials.best or trials.measure_gain(start) < _GAIN_TO_REPEAT:
            break
    for _ in range(_TRIES_PER_TRIAL * (trials.options.n_trials or 0)):
        steps.try_at_random()

    chosen = trials.choose()
    params = dict(chosen.params)
    if chosen.n_epochs == trials.get_fit(chosen).most_epochs < trials.options.stopping.max_epochs:
        params["max_epochs"] = chosen.n_epochs  # The budget ended it.
    if "l2" in free and trials.sample.share < 1:
        params["l2"] = _transfer_l2(trials, defaults, params["l2"])
    return params


def _choose_l2(sample: Sample, defaults: Candidate, options: SearchOptions, share: float) -> float:
    """What "auto" is for this `share` of all rows."""
    (train, valid, _), loss = sample.encode(defaults), options.settings.make_loss()
    rows = train if sample.has_eval_set else join([train, valid])
    n_rows, n_fields = round(share * sample.n_rows), len(np.unique(train.rows.entries()[1]))
    variance = Baseline.of(rows, LabelStats.of(rows, loss), loss).relative_variance
    size = Size(n_rows, n_fields, train.rows.features.size / len(train), variance)
    return choose_l2(replace(options.settings, l2="auto"), size, options.stopping.n_epochs)


def _transfer_l2(trials: Trials, defaults: Candidate, l2: float) -> float:
    """From a sample to all rows. What it needed beyond "auto" was largely for being small."""
    multiple = l2 / defaults["l2"]
    if multiple > 1:
        multiple = max(1, multiple * trials.sample.share**0.25)
    return round_to_two_digits(multiple * _choose_l2(trials.sample, defaults, trials.options, 1))


class _Steps:
    """Each tries changes to the best candidate so far."""

    def __init__(self, trials: Trials, free: Collection[str]) -> None:
        self._trials, self._free = trials, free
        self._is_whole = trials.sample.share == 1  # Caution that a sample needs, all rows do not.
        self._n_joins_screened = -1
        self._rng = np.random.default_rng(trials.options.seed)

    @property
    def _best(self) -> Candidate:
        return self._trials.best.params

    def list_steps(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """Those that gain most on real logs come first."""
        yield "min_count", self._lower_min_count
        yield "joins", self._add_joins
        yield "l2", self._change_l2
        yield "n_crosses", partial(self._switch, "n_crosses", _N_CROSSES)
        yield "n_factors", self._add_factors
        yield "learning_rate_scale", self._change_rate
        yield "n_coarse_bins", partial(self._switch, "n_coarse_bins", _N_COARSE_BINS)
        yield "min_count", self._raise_min_count

    def try_at_random(self) -> None:
        """Change several numbers at once, which single steps cannot."""
        best, (l2_power, rate_power) = self._best, self._rng.normal(size=2)
        n_factors = best["n_factors"] * self._rng.choice([0.5, 1, 1, 2])
        self._try(
            l2=round_to_two_digits(best["l2"] * 2**l2_power),
            learning_rate_scale=round_to_two_digits(best["learning_rate_scale"] * 1.5**rate_power),
            n_factors=int(min(max(n_factors, DEFAULT_N_FACTORS), _FACTORS[-1])),
        )

    def _try(self, **changes: Any) -> bool:
        allowed = {name: value for name, value in changes.items() if name in self._free}
        return self._trials.run({**self._best, **allowed})

    def _scale(self, name: str, factor: float) -> bool:
        """Multiply it again and again. Gives whether that helped at all."""
        start = self._best
        while self._try(**{name: round_to_two_digits(self._best[name] * factor)}):
            pass
        return self._best is not start

    def _lower_min_count(self) -> None:
        self._try(min_count=max(1, self._best["min_count"] // _MIN_COUNT_STEP))

    def _raise_min_count(self) -> None:
        if self._is_whole and self._best["min_count"] > 1:
            self._try(min_count=_MIN_COUNT_STEP * self._best["min_count"])

    def _change_l2(self) -> None:
        if not self._scale("l2", _L2_STEP):
            self._scale("l2", 1 / _L2_STEP)

    def _add_factors(self) -> None:
        for n_factors in (each for each in _FACTORS if each > self._best["n_factors"]):
            if not self._try(n_factors=n_factors):
                return

    def _switch(self, name: str, count: int) -> None:
        self._try(**{name: 0 if self._best[name] else count})

    def _change_rate(self) -> None:
        if not self._scale("learning_rate_scale", _RATE_STEP) and self._is_whole:
            self._scale("learning_rate_scale", 1 / _RATE_STEP)

    def _add_joins(self) -> None:
        """A join's values are rare, so `min_count` is tried with it.

        At 1 it remembers every row. At 2 it also learns what it means that a value is new.
        """
        joins = self._best["joins"]
        if len(joins) == self._n_joins_screened:
            return
        self._n_joins_screened = len(joins)
        residuals = self._trials.find_residuals()
        proposed, work = self._trials.sample.propose_joins(self._best, residuals)
        self._trials.work += work * self._trials.options.speed  # A GPU does not speed it up.
        proposed = [join for join in proposed if join not in joins]
        if not proposed:
            return
        self._try(joins=[*joins, proposed[0]], min_count=1)
        if not self._try(joins=[*joins, *proposed], min_count=2):
            self._try(joins=[*joins, *proposed], min_count=1)

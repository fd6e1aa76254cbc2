"""How the automatic rate and batch size change AdaGrad's step during a fit. See docs/training.md.

The constants were chosen on test rows of the tables that docs/quality.md marks as tuned on.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ffm_gpu.backends.contract import Layout, Rule

# At the start every row errs the same way. A large batch would add up those gradients, and their
# square would slow AdaGrad for good; so the first batches are small. libffm's all-positive start
# errs most. The automatic one needs only a few more steps, and none unless its batches are large.
_LITERAL_FIRST_BATCH, _LITERAL_WARM_UP_STEPS = 8, 64
_LEAST_FIRST_BATCH, _FIRST_BATCH_DIVISOR, _WARM_UP_STEPS = 512, 16, 16

# The first epoch's extra L2 is this over n_fields * n_rows^(1/4): unit rows shrink a vector's
# gradient by n_fields, and more rows need less penalty.
_FIRST_PENALTY, _PENALTY_EXPONENT = 0.064, -0.25
_PENALTY_KEPT = 0.5  # per epoch, so that early stopping also picks the strength of the penalty
_PENALTY_LEFT = 0.05  # at the end of a fixed count
# Data that still gains after many epochs has little noise, and bears more: each epoch adds this
# share of the base rate.
_RATE_GROWTH = 0.17

# Few rows overfit within two or three epochs. A lower rate gives early stopping more to choose
# from, and the floors then shift the learning from linear weights to vectors. Each of the three is
# multiplied by a power of the rows' share of `_AMPLE_ROWS`.
_AMPLE_ROWS, _LEAST_SHARE = 200_000, 0.05
_RATE_POWER, _FACTOR_FLOOR_POWER, _LINEAR_FLOOR_POWER = 0.2, 0.7, -0.8

_ONE_EPOCH_RATE = 0.26
# A fixed count divides that rate by a power of the count. Rare features overfit first, so the
# power falls as the entries per feature grow.
_TYPICAL_ENTRIES, _TYPICAL_POWER, _POWER_SLOPE = 500, 0.36, -0.075
_POWERS = (0.22, 0.7)
_FULL_EPOCH_STEPS = 64  # AdaGrad travels as the root of its steps, so fewer need a higher rate.

_LONGEST_PLAIN_ROW = 2  # Unscaled rows up to this length bear the steps of unit rows.

# An average costs a copy of the table and a pass over it each epoch: here 16 MB and a few ms.
# On the larger, sparser tables of click logs it did not lower the loss.
_MOST_WEIGHTS_TO_AVERAGE = 2**22


class WarmUp(NamedTuple):
    """The first epoch starts with `first_batch` rows a step, and doubles them every `n_steps`."""

    first_batch: int
    n_steps: int


@dataclass(frozen=True)
class Course:
    """The step of each epoch of one `fit`. The defaults repeat `base` unchanged."""

    base: Rule
    rate_growth: float = 0.0
    penalty: float = 0.0
    penalty_kept: float = 0.0
    is_averaged: bool = False  # The model gets a running average of the epochs' weights.
    warm_up: WarmUp | None = None

    def rule(self, number: int) -> Rule:
        """The step in the epoch `number`, from 1."""
        return replace(
            self.base,
            learning_rate=self.base.learning_rate * (1 + self.rate_growth * (number - 1)),
            l2=self.base.l2 + self.penalty * self.penalty_kept ** (number - 1),
        )

    def stages(self, number: int, n_rows: int, longest: int) -> Iterator[tuple[slice, Rule]]:
        """The epoch's rows in runs of whole batches, about `longest` at most, with their steps."""
        rule, start = self.rule(number), 0
        warm_up = self.warm_up if number == 1 else None
        batch_size, n_steps = warm_up or (rule.batch_size, 0)
        while start < n_rows:
            length = n_steps * batch_size
            if batch_size >= rule.batch_size:
                batch_size = rule.batch_size
                length = max(1, longest // batch_size) * batch_size
            yield slice(start, start + length), replace(rule, batch_size=batch_size)
            start, batch_size = start + length, 2 * batch_size

    def for_row_length(self, length: float) -> "Course":
        """The like course for rows of this length, which need smaller weights."""
        shrinkage = max(1.0, length / _LONGEST_PLAIN_ROW)
        base = replace(
            self.base,
            learning_rate=self.base.learning_rate / shrinkage,
            factor_floor=self.base.factor_floor * shrinkage**2,
            linear_floor=self.base.linear_floor * shrinkage**2,
        )
        return replace(self, base=base, penalty=self.penalty * shrinkage**2)


def plan_warm_up(base: Rule, is_automatic: bool) -> WarmUp:
    """For a new model under AdaGrad, whose batch size is ours to choose."""
    if not is_automatic:
        return WarmUp(_LITERAL_FIRST_BATCH, _LITERAL_WARM_UP_STEPS)
    first_batch = max(_LEAST_FIRST_BATCH, base.batch_size // _FIRST_BATCH_DIVISOR)
    return WarmUp(first_batch, _WARM_UP_STEPS)


def plan_early_stop(base: Rule, layout: Layout, n_rows: int, is_fresh: bool) -> Course:
    """Go from a cautious fit to a close one, and leave it to validation to stop on the way."""
    share = min(max(n_rows / _AMPLE_ROWS, _LEAST_SHARE), 1) if is_fresh else 1
    base = replace(
        base,
        learning_rate=base.learning_rate * share**_RATE_POWER,
        factor_floor=base.factor_floor * share**_FACTOR_FLOOR_POWER,
        linear_floor=base.linear_floor * share**_LINEAR_FLOOR_POWER,
    )
    growth = _RATE_GROWTH / share**_RATE_POWER  # An epoch adds as much as it would with ample rows.
    penalty = _first_penalty(layout, n_rows) if is_fresh else 0.0
    return Course(base, growth, penalty, _PENALTY_KEPT, _suits_averaging(layout))


def plan_count(
    base: Rule,
    layout: Layout,
    n_rows: int,
    is_fresh: bool,
    n_epochs: int,
    entries_per_feature: float,
) -> Course:
    """Go slowly enough that the last of `n_epochs` is about where early stopping would end."""
    power = _TYPICAL_POWER + _POWER_SLOPE * math.log(entries_per_feature / _TYPICAL_ENTRIES)
    rate = _ONE_EPOCH_RATE / n_epochs ** min(max(power, _POWERS[0]), _POWERS[1])
    n_steps = min(math.ceil(n_rows / base.batch_size), _FULL_EPOCH_STEPS)
    rate = min(_ONE_EPOCH_RATE, rate * math.sqrt(_FULL_EPOCH_STEPS / n_steps))
    kept = _PENALTY_LEFT ** (1 / n_epochs)
    penalty = kept * _first_penalty(layout, n_rows) if is_fresh else 0.0
    is_averaged = n_epochs > 1 and _suits_averaging(layout)
    return Course(replace(base, learning_rate=rate), 0.0, penalty, kept, is_averaged)


def _first_penalty(layout: Layout, n_rows: int) -> float:
    return _FIRST_PENALTY * math.pow(n_rows, _PENALTY_EXPONENT) / layout.n_fields


def _suits_averaging(layout: Layout) -> bool:
    return math.prod(layout.whole.shape) <= _MOST_WEIGHTS_TO_AVERAGE

"""The automatic rate, penalty and batch size, and how the step changes during a fit.

The constants were chosen on the validation rows of the logs in docs/quality.md.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ffm_gpu.backends.base import StepParams
from ffm_gpu.losses import LOSSES
from ffm_gpu.optimizers import OPTIMIZERS
from ffm_gpu.params import LIBFFM_L2, Settings
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array

_STEPS_PER_EPOCH = 128  # More gain little loss, and each costs a GPU 25 microseconds.
_AUTO_BATCH_SIZES = (8, 65536)

# At the start every row errs the same way. A large batch would add up those gradients, and their
# square would slow AdaGrad for good; so the first batches are small. libffm's all-positive start
# errs most. The automatic one needs only a few more steps, and none unless its batches are large.
_LITERAL_FIRST_BATCH, _LITERAL_WARM_UP_STEPS = 8, 64
_LEAST_FIRST_BATCH, _FIRST_BATCH_DIVISOR, _WARM_UP_STEPS = 512, 16, 16

# Rows that are seen again can be learnt by heart, so L2 is then this over n_fields * n_rows^(1/4):
# unit rows shrink a vector's gradient by n_fields, and more rows need less penalty.
_PENALTY, _PENALTY_POWER = 0.05, -0.25
# The penalty guards against noise. A validation loss below this share of a constant's shows that
# there is little, and lowers it. No click log comes near.
_LOW_LOSS_SHARE = 0.25
# About the most that costs no loss. Gradients shrink where positives are rare, and so does this.
_AUTO_L1 = 0.01

# Data that still gains after many epochs has little noise, and bears more: each epoch adds this
# share of the base rate.
_RATE_GROWTH = 0.17
# Few rows overfit within two or three epochs. A lower rate, by a power of their share of
# `_AMPLE_ROWS`, gives early stopping more to choose from.
_AMPLE_ROWS, _LEAST_SHARE, _RATE_POWER = 200_000, 0.05, 0.2

# A fixed count of epochs divides `Optimizer.one_epoch_rate` by a power of the count. Rare features
# overfit first, so the power falls as the entries per feature grow.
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
class Schedule:
    """The step of each epoch of one `fit`. The defaults repeat `base` unchanged."""

    base: StepParams
    rate_growth: float = 0.0
    is_averaged: bool = False  # The model gets a running average of the epochs' weights.
    warm_up: WarmUp | None = None
    low_loss: float = 0.0  # Below it, the penalty falls with the square of the validation loss.

    def get_params(self, number: int, valid_loss: float | None = None) -> StepParams:
        """The step in the epoch `number`, from 1. `valid_loss` is that of the epoch before."""
        rate, l2 = self.base.learning_rate * (1 + self.rate_growth * (number - 1)), self.base.l2
        if valid_loss is not None and valid_loss < self.low_loss:
            l2 *= (valid_loss / self.low_loss) ** 2
        return replace(self.base, learning_rate=rate, l2=l2)

    def stages(
        self, number: int, n_rows: int, longest: int, valid_loss: float | None = None
    ) -> Iterator[tuple[slice, StepParams]]:
        """The epoch's rows in runs of whole batches, about `longest` at most, with their steps."""
        params, start = self.get_params(number, valid_loss), 0
        warm_up = self.warm_up if number == 1 else None
        batch_size, n_steps = warm_up or (params.batch_size, 0)
        while start < n_rows:
            length = n_steps * batch_size
            if batch_size >= params.batch_size:
                batch_size = params.batch_size
                length = max(1, longest // batch_size) * batch_size
            yield slice(start, start + length), replace(params, batch_size=batch_size)
            start, batch_size = start + length, 2 * batch_size


class Size(NamedTuple):
    """What the automatic settings depend on."""

    n_rows: int
    n_fields: int
    entries_per_row: float
    # See `Loss.relative_variance`. Where positives are rare, a row has a small gradient and tells
    # little, so it counts this much, both as a row and as a use of a weight.
    relative_variance: float
    constant_loss: float = 0.0  # See `Loss.constant_loss`.

    def measure_excess_length(self, settings: Settings) -> float:
        """Long rows need smaller weights, by this factor. Their values are taken to be near 1."""
        length = 1 if settings.normalize else math.sqrt(self.entries_per_row)
        return max(1.0, length / _LONGEST_PLAIN_ROW)


def choose_l2(settings: Settings, size: Size, n_epochs: int | None) -> float:
    """Choose the penalty for `n_epochs`, or for stopping early."""
    if settings.l2 != "auto":
        return settings.l2
    if not settings.is_automatic:
        return LIBFFM_L2
    repeated_share = 1 - 1 / (n_epochs or math.inf)
    n_fields = size.n_fields if settings.field_aware else max(1, size.entries_per_row)
    penalty = _PENALTY * math.pow(size.n_rows * size.relative_variance, _PENALTY_POWER) / n_fields
    penalty *= repeated_share * size.measure_excess_length(settings) ** 2
    return round_to_two_digits(size.relative_variance * max(LIBFFM_L2, penalty))


def choose_l1(settings: Settings, relative_variance: float) -> float:
    if settings.l1 != "auto":
        return settings.l1
    has_l1 = OPTIMIZERS[settings.optimizer].has_l1
    return round_to_two_digits(_AUTO_L1 * relative_variance) if has_l1 else 0.0


def round_to_two_digits(number: float) -> float:
    """A number that people can copy, and that no device's rounding changes."""
    return float(f"{number:.2g}")


def make_step_params(settings: Settings, n_rows: int) -> StepParams:
    """The step that `settings` give on `n_rows` training rows, before any schedule."""
    loss, optimizer = LOSSES[settings.loss], OPTIMIZERS[settings.optimizer]
    batch_size, rate = settings.batch_size, settings.learning_rate
    if batch_size == "auto":  # It depends on the rows alone, so all devices take the same steps.
        smallest, largest = _AUTO_BATCH_SIZES
        batch_size = min(largest, max(smallest, 1 << (n_rows // _STEPS_PER_EPOCH).bit_length()))
    if rate == "auto":
        rate = optimizer.default_learning_rate
    rate *= settings.learning_rate_scale
    l2 = LIBFFM_L2 if settings.l2 == "auto" else settings.l2
    initial = optimizer.literal_accumulators
    if settings.is_automatic:
        initial = optimizer.automatic_accumulators
    l1 = choose_l1(settings, relative_variance=1.0)
    return StepParams(loss, optimizer, batch_size, rate, l2, settings.linear, *initial, l1)


def plan_schedule(
    state: State, size: Size, n_epochs: int | None, find_present: Callable[[], Array]
) -> Schedule:
    """Plan `n_epochs`, or a fit that stops early. `find_present` tells which features occur."""
    settings, is_fresh = state.settings, not state.is_fitted
    base, warm_up = make_step_params(settings, size.n_rows), None
    base = replace(base, l1=choose_l1(settings, size.relative_variance))
    if is_fresh and base.optimizer.is_adaptive and settings.batch_size == "auto":
        warm_up = plan_warm_up(base, settings.is_automatic)
    if not settings.is_automatic:
        return Schedule(base, warm_up=warm_up)

    if n_epochs is None:  # Go from a cautious fit to a close one; validation stops on the way.
        share = size.n_rows * size.relative_variance / _AMPLE_ROWS if is_fresh else 1
        caution = min(max(share, _LEAST_SHARE), 1) ** _RATE_POWER
        rate, growth = base.learning_rate * caution, _RATE_GROWTH / caution
        if not base.optimizer.steps_shrink:
            # Its first steps are no longer than its last, so a weight that few rows use gets far
            # enough only at a higher rate.
            rate, growth = base.learning_rate / caution, _RATE_GROWTH
        # The vectors would otherwise take several epochs to leave their start at so low a rate.
        base = replace(base, factor_accumulator=base.factor_accumulator * caution**2)
    else:
        n_features = max(1, int(find_present().sum()))
        rate = _choose_rate(size, base, n_features, n_epochs)
        rate, growth = rate * settings.learning_rate_scale, 0.0
    excess = size.measure_excess_length(settings)
    base = replace(
        base,
        learning_rate=rate / excess,
        l2=choose_l2(settings, size, n_epochs),
        factor_accumulator=base.factor_accumulator * excess**2,
        linear_accumulator=base.linear_accumulator * excess**2,
    )
    is_small = math.prod(state.weights.layout.whole.shape) <= _MOST_WEIGHTS_TO_AVERAGE
    adapts_penalty = settings.l2 == "auto" and n_epochs is None
    low_loss = _LOW_LOSS_SHARE * size.constant_loss if adapts_penalty else 0.0
    return Schedule(base, growth, is_small and n_epochs != 1, warm_up, low_loss)


def plan_warm_up(base: StepParams, is_automatic: bool) -> WarmUp:
    """Plan the warm-up of a new model with an adaptive optimiser and an automatic batch size."""
    if not is_automatic:
        return WarmUp(_LITERAL_FIRST_BATCH, _LITERAL_WARM_UP_STEPS)
    first_batch = max(_LEAST_FIRST_BATCH, base.batch_size // _FIRST_BATCH_DIVISOR)
    return WarmUp(first_batch, _WARM_UP_STEPS)


def _choose_rate(size: Size, base: StepParams, n_features: int, n_epochs: int) -> float:
    """Go slowly enough that the last of `n_epochs` is about where early stopping would end."""
    entries_per_feature = max(1, size.entries_per_row * size.n_rows) / n_features
    power = _TYPICAL_POWER + _POWER_SLOPE * math.log(entries_per_feature / _TYPICAL_ENTRIES)
    highest = base.optimizer.one_epoch_rate
    rate = highest / math.pow(n_epochs, min(max(power, _POWERS[0]), _POWERS[1]))
    n_steps = min(math.ceil(size.n_rows / base.batch_size), _FULL_EPOCH_STEPS)
    return min(highest, rate * math.sqrt(_FULL_EPOCH_STEPS / n_steps))

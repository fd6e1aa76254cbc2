"""What a fit needs to know of all labels, and the scale that regression targets are put on."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from ffm_gpu.backends.base import Backend
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.errors import DataError
from ffm_gpu.losses import Loss, PoissonLoss, SoftmaxLoss
from ffm_gpu.scoring.datasets import score_block
from ffm_gpu.state import Scale, State
from ffm_gpu.utils.arrays import Array, first, move, namespace

_MOST_DRIFT = 10  # AdaGrad's bounded steps follow targets to about so many times their spread.
# A target is absurd if it is among this share of the farthest, beyond a gap of this factor.
_ABSURD_GAP, _MOST_ABSURD_SHARE = 100, 0.01
_FEWEST_ROWS = 50  # that show what the targets are like
_FEWEST_FAR_ROWS = 10  # that are a change of scale, and not just outliers
_SAMPLE_ROWS, _SCORED_ROWS = 2**16, 256
_LARGEST_LOG, _N_BISECTIONS = 70, 30
_LEAST_VARIATION = 1e-4  # Below it, float32 labels differ mostly by their rounding.


@dataclass(frozen=True)
class LabelStats:
    """What training needs to know of all labels before its first step. Classes are in [0, 1]."""

    n_rows: int
    mean: float  # weighted
    lowest: float
    highest: float
    mean_weight: float
    largest_weight: float
    has_offset: bool

    @classmethod
    def of(cls, data: RowSource, loss: Loss) -> "LabelStats":
        """Also checks that the labels and weights can be trained on.

        Under the squared loss, they are the labels less any offset.
        """
        if data.n_rows == 0:
            raise DataError(
                f"{data.source} has no rows; training and validation need at least one."
            )
        reader, lowest, highest = loss.label_reader(), math.inf, -math.inf
        total = total_weight = largest_weight = 0.0
        for block in _subtract_offset(data, loss).blocks(with_entries=False):
            labels, weights = block.labels, block.weights
            if labels is None:
                raise DataError(f"{block.source}: labels are missing; give each row one.")
            labels = reader.read(labels, block.source, block.first_row)
            lowest, highest = min(lowest, float(labels.min())), max(highest, float(labels.max()))
            if loss.has_log_link and block.offset is not None:
                _refuse_absurd_offset(block)
            total += _add_up(labels, weights)
            total_weight += len(block) if weights is None else float(weights.sum())
            largest_weight = max(largest_weight, 1 if weights is None else float(weights.max()))
        if total_weight == 0:
            raise DataError(f"{data.source}: every weight is 0; give some row a weight above zero.")
        weighting = total_weight / data.n_rows, largest_weight
        has_offset = block.offset is not None
        return cls(data.n_rows, total / total_weight, lowest, highest, *weighting, has_offset)

    def reach(self, offset: float) -> float:
        """No label is further than this from `offset`."""
        return max(abs(self.lowest - offset), abs(self.highest - offset))


def _refuse_absurd_offset(block: Dataset) -> None:
    assert block.offset is not None
    if (is_absurd := abs(block.offset) > _LARGEST_LOG).any():
        raise DataError(
            f"{block.source}: got the offset {float(block.offset[first(is_absurd)]):g}, but it is "
            "added to the logarithm of the mean; pass the logarithm of the exposure."
        )


@dataclass(frozen=True)
class _NetTargets:
    """The rows of `data`, with their offset taken off the labels."""

    data: RowSource

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name)

    def blocks(self, with_entries: bool = True) -> Iterator[Dataset]:
        for block in self.data.blocks(with_entries):
            if block.labels is not None and block.offset is not None:
                block = replace(block, labels=block.labels - block.offset, offset=0 * block.offset)
            yield block


def _subtract_offset(data: RowSource, loss: Loss) -> RowSource:
    if not loss.standardizes_targets or (isinstance(data, Dataset) and data.offset is None):
        return data
    return cast(RowSource, _NetTargets(data))


class Baseline(NamedTuple):
    """The best constant score beside any offset, where a model starts, and what it leaves."""

    bias: float
    loss: float  # its mean; 0 where that is unknown
    relative_variance: float  # See `Loss.relative_variance`.
    variation: float = 1.0  # under a log link: the root mean squared error over the mean label
    class_biases: tuple[float, ...] = ()  # in place of `bias`, for several classes

    @classmethod
    def of(cls, data: RowSource, stats: LabelStats, loss: Loss) -> "Baseline":
        if loss.n_scores > 1:
            return cls._of_classes(data, stats, loss.n_scores)
        moments = stats.mean, stats.n_rows
        bias = loss.initial_bias(*moments)
        if stats.has_offset and not loss.standardizes_targets:
            bias = _fit_bias(data, loss, bias)
        elif not loss.has_log_link:
            return cls(bias, loss.constant_loss(*moments), loss.relative_variance(*moments))
        total_loss = total_square = 0.0
        for block in data.blocks(with_entries=False):
            labels = loss.label_reader().read(block.labels, block.source)
            raw = namespace(labels).full(len(block), bias)
            raw += 0 if block.offset is None else block.offset
            errors = (labels - loss.predict(raw)) / (stats.mean or 1)
            total_loss += _add_up(loss.value(raw, labels), block.weights)
            total_square += _add_up(errors**2, block.weights)
        total_weight = stats.mean_weight * stats.n_rows
        if not loss.has_log_link:
            return cls(bias, total_loss / total_weight, loss.relative_variance(*moments))
        variation = math.sqrt(total_square / total_weight)
        if stats.n_rows < _FEWEST_ROWS or stats.lowest == stats.highest:
            variation = max(variation, 1)  # Later rows may vary far more.
        variation = max(variation, _LEAST_VARIATION)
        # An event of the probability p has the variation p^(-1/2), and counts as in a click log.
        return cls(bias, total_loss / total_weight, min(1, 4 / variation**2), variation)

    @classmethod
    def _of_classes(cls, data: RowSource, stats: LabelStats, n_classes: int) -> "Baseline":
        """Half a row is added to each class. Each has the variance that it has against the rest."""
        counts = (
            add_up_classes(data.blocks(with_entries=False), n_classes) / stats.mean_weight + 0.5
        )
        shares = counts / counts.sum()
        logs, variance = np.log(shares), 4 * float(np.mean(shares * (1 - shares)))
        return cls(0.0, -float(shares @ logs), variance, class_biases=tuple(logs.tolist()))


def add_up_classes(blocks: Iterable[Any], n_classes: int) -> Array:
    """The weight of each class, in blocks whose labels are the classes' numbers."""
    totals = np.zeros(n_classes)
    for block in blocks:
        weights = None if block.weights is None else move(block.weights, np)
        totals += np.bincount(move(block.labels, np).astype(int), weights, n_classes)
    return totals


def count_classes(data: RowSource) -> int:
    """Count the classes, where the labels are their numbers."""
    return max(2, int(LabelStats.of(data, SoftmaxLoss()).highest) + 1)


def _fit_bias(data: RowSource, loss: Loss, plain_bias: float) -> float:
    """The one that, beside the offset, predicts on average what `plain_bias` does alone."""
    offset, weights = _sample(data, "offset"), _sample(data, "weights")
    low, high = plain_bias - float(offset.max()), plain_bias - float(offset.min())
    for _ in range(_N_BISECTIONS):
        middle = (low + high) / 2
        mean = np.average(loss.predict(middle + offset), weights=weights if weights.any() else None)
        low, high = (middle, high) if mean < loss.predict_one(plain_bias) else (low, middle)
    return (low + high) / 2


def choose_scale(
    state: State, backend: Backend, data: RowSource, stats: LabelStats, baseline: Baseline
) -> tuple[Scale, bool]:
    """The scale to train on, and whether the weights must be converted to keep their scores."""
    if state.loss.standardizes_targets:
        return _choose_linear_scale(state, backend, _subtract_offset(data, state.loss), stats)
    if state.loss.has_log_link:
        return _choose_log_scale(state, backend, data, stats, baseline)
    if baseline.class_biases and state.settings.linear and not state.is_fitted:
        return Scale(class_biases=baseline.class_biases), False
    return state.scale, False


def _choose_log_scale(
    state: State, backend: Backend, data: RowSource, stats: LabelStats, baseline: Baseline
) -> tuple[Scale, bool]:
    """Choose a scale on which the automatic rate and penalty suit targets of any unit and skew.

    Targets that vary little then train as under the squared loss, and rare events as under the
    logistic loss. A trained model keeps its scale, but for the two cases of the squared loss.
    """
    loss, old = state.loss, state.scale
    assert isinstance(loss, PoissonLoss)
    curvature = loss.curvature(loss.predict_one(loss.initial_bias(stats.mean, stats.n_rows)))
    offset = baseline.bias if state.settings.linear else 0.0
    spread = min(1.0, math.hypot(baseline.variation, baseline.bias - offset))
    new = Scale(offset, spread, curvature * max(baseline.variation, spread) ** 2)
    if not state.is_fitted:
        return new, False
    if data.n_rows < _FEWEST_ROWS:
        return old, False
    block, shift = next(data.blocks()), abs(new.offset - old.offset)
    if shift > math.log(_MOST_DRIFT):
        raw, targets = _score_first_rows(state, backend, block, _SAMPLE_ROWS)
        ratio = targets.sum() / loss.predict(raw).sum()
        has_left = not 1 / _MOST_DRIFT < ratio < _MOST_DRIFT
        if backend.agree(has_left and int(np.count_nonzero(targets)) >= _FEWEST_FAR_ROWS):
            return new, False
    distance = min(1.0, math.hypot(new.spread * (stats.lowest < stats.highest), shift))
    if distance > _MOST_DRIFT * old.spread and state.settings.is_automatic:
        return Scale(old.offset, distance, old.loss_unit * (distance / old.spread) ** 2), True
    return old, False


def _choose_linear_scale(
    state: State, backend: Backend, data: RowSource, stats: LabelStats
) -> tuple[Scale, bool]:
    """Choose a scale on which the targets have the variance 1.

    A trained model keeps its scale, unless the targets have left it:

    - If they have shrunk or moved so far that its errors dwarf their spread, it takes theirs and
      keeps its weights as they are. After a change of units, that is right at once.
    - If they have outgrown it, it takes a wider one and keeps its scores.
    """
    old, sample = state.scale, _sample(data, "labels")
    new = _standardize(data, stats, centre=state.settings.linear)
    _refuse_absurd_targets(data, stats, sample, old.spread * state.is_fitted)
    if not state.is_fitted:
        return new, False
    is_constant = stats.lowest == stats.highest  # `new.spread` then stands for nothing.
    shift = abs(stats.mean - old.offset)
    has_left = new.spread < old.spread / _MOST_DRIFT or shift > _MOST_DRIFT * old.spread
    if has_left and not is_constant and data.n_rows >= _FEWEST_ROWS:
        raw, targets = _score_first_rows(state, backend, next(data.blocks()), _SCORED_ROWS)
        if backend.agree(float(np.median(abs(raw - targets))) > _MOST_DRIFT * new.spread):
            return new, False

    distance = math.hypot(0 if is_constant else new.spread, shift)
    n_far = np.count_nonzero(abs(sample - old.offset) > _MOST_DRIFT * old.spread)
    has_grown = distance > _MOST_DRIFT * old.spread and n_far >= min(
        _FEWEST_FAR_ROWS, len(sample) / 4
    )
    if has_grown and state.settings.is_automatic:
        return replace(old, spread=distance), True
    return old, False


def _sample(data: RowSource, name: str) -> Array:
    """Sample one of the arrays of `PER_ROW`, on the host. Rows that lack it give an empty one."""
    step = math.ceil(data.n_rows / _SAMPLE_ROWS)
    arrays = (block.per_row.get(name, np.empty(0)) for block in data.blocks(with_entries=False))
    return np.concatenate([move(array[::step], np) for array in arrays])


def _refuse_absurd_targets(
    data: RowSource, stats: LabelStats, sample: Array, spread: float
) -> None:
    """A few targets a hundred times as far out as any other would be all that the model fits."""
    centre = float(np.median(sample))
    distances = np.sort(abs(sample[sample != centre] / 2 - centre / 2))  # Halves cannot overflow.
    if len(distances) < _FEWEST_ROWS:
        return
    n_suspects = math.ceil(_MOST_ABSURD_SHARE * len(distances)) + 1
    farthest = np.append(distances[-n_suspects:], stats.reach(centre) / 2).clip(spread / 2)
    if not (is_gap := farthest[1:] / _ABSURD_GAP > farthest[:-1]).any():
        return
    reach = 2 * float(farthest[first(is_gap)])
    for block in data.blocks(with_entries=False):
        assert block.labels is not None
        is_absurd = abs(block.labels - centre) / _ABSURD_GAP > reach
        if block.weights is not None:
            is_absurd &= block.weights > 0
        if is_absurd.any():
            row = first(is_absurd)
            raise DataError(
                f"{block.source}: got the target {float(block.labels[row]):g}, but nearly all "
                f"others lie within {reach:g} of {centre:g}; correct it, drop its row, or train "
                "on the logarithm of the targets."
            )


def _score_first_rows(
    state: State, backend: Backend, block: Dataset, n_rows: int
) -> tuple[Array, Array]:
    """Their raw scores and their targets, on the host."""
    head = block.with_rows(block.rows.between(0, n_rows), lambda column: column[:n_rows])
    return move(score_block(state, backend, head), np), move(head.labels, np)


def _standardize(data: RowSource, stats: LabelStats, centre: bool) -> Scale:
    """The scale on which these regression targets have the variance 1."""
    offset = stats.mean if centre else 0.0
    reach = stats.reach(offset) or 1.0  # Keeps the squares within float64.
    total = 0.0
    for block in data.blocks(with_entries=False):
        assert block.labels is not None
        total += _add_up(((block.labels - offset) / reach) ** 2, block.weights)
    return Scale(offset, reach * math.sqrt(total / stats.mean_weight / stats.n_rows) or 1)


def _add_up(numbers: Array, weights: Array | None) -> float:
    return float((numbers if weights is None else numbers * weights).sum(dtype=float))

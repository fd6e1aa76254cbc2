"""Labels and losses: which labels a loss takes, and the scale that training sees them on."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ffm_gpu.arrays import Array, first, move, namespace
from ffm_gpu.backends.contract import Backend, Loss, Targets, Weights
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.streaming import Source


class _Example(NamedTuple):
    source: str
    row: int
    label: float


class ClassLabels:
    """Reads class labels, a block at a time. They are -1/+1 throughout, or lie in [0, 1]."""

    def __init__(self) -> None:
        self._signed: _Example | None = None
        self._unsigned: _Example | None = None

    def read(self, labels: Array, source: str, first_row: int = 0) -> Array:
        """The labels in [0, 1]."""

        def find(mask: Array) -> _Example:
            row = first(mask)
            return _Example(source, first_row + row, float(labels[row]))

        lowest, highest = float(labels.min()), float(labels.max())
        if lowest >= 0 and highest <= 1:
            if lowest < 1 and self._unsigned is None:
                self._unsigned = find(labels < 1)
        else:
            if (strays := ~((labels == -1) | ((labels >= 0) & (labels <= 1)))).any():
                _, row, label = find(strays)
                raise DataError(
                    f"{source} row {row}: got the label {label:g}; "
                    "use -1/+1 or a number in [0, 1], or the squared loss for regression."
                )
            self._signed = self._signed or find(labels == -1)
            if self._unsigned is None and (abs(labels) != 1).any():
                self._unsigned = find(abs(labels) != 1)
            labels = (labels + 1) / 2
        if (signed := self._signed) and (unsigned := self._unsigned):
            other = "" if signed.source == unsigned.source else f"{signed.source} "
            raise DataError(
                f"{unsigned.source} row {unsigned.row}: got the label {unsigned.label:g}, but "
                f"{other}row {signed.row} has -1; use either -1/+1 or [0, 1] throughout."
            )
        return labels


def to_unit_interval(labels: Array, source: str) -> Array:
    """Class labels, given as -1/+1 or in [0, 1], in [0, 1]."""
    return ClassLabels().read(labels, source)


@dataclass(frozen=True)
class Census:
    """What training needs to know of all labels before its first step. Classes are in [0, 1]."""

    n_rows: int
    mean: float  # weighted
    lowest: float
    highest: float
    mean_weight: float
    largest_weight: float

    @classmethod
    def of(cls, data: Source, loss: Loss) -> "Census":
        """Also checks that the labels and weights can be trained on."""
        if data.n_rows == 0:
            raise DataError(
                f"{data.source} has no rows; training and validation need at least one."
            )
        classes, lowest, highest = ClassLabels(), math.inf, -math.inf
        total = total_weight = largest_weight = 0.0
        for block in data.blocks(with_entries=False):
            labels, weights = block.labels, block.weights
            if labels is None:
                raise DataError(f"{block.source}: labels are missing; give each row one.")
            if loss == "logistic":
                labels = classes.read(labels, block.source, block.first_row)
            lowest, highest = min(lowest, float(labels.min())), max(highest, float(labels.max()))
            total += _add_up(labels, weights)
            total_weight += len(block) if weights is None else float(weights.sum())
            largest_weight = max(largest_weight, 1 if weights is None else float(weights.max()))
        if total_weight == 0:
            raise DataError(f"{data.source}: every weight is 0; give some row a weight above zero.")
        mean_weight = total_weight / data.n_rows
        return cls(data.n_rows, total / total_weight, lowest, highest, mean_weight, largest_weight)

    @property
    def base_logit(self) -> float:
        """The logit of the share of positives, with half a row added to each class."""
        n_positives = self.mean * self.n_rows
        return math.log((n_positives + 0.5) / (self.n_rows - n_positives + 0.5))

    def reach(self, offset: float) -> float:
        """No label is further than this from `offset`."""
        return max(abs(self.lowest - offset), abs(self.highest - offset))


def row_losses(loss: Loss, scores: Array, labels: Array) -> Array:
    """Each row's loss, in float64."""
    xp = namespace(scores)
    scores = scores.astype(xp.float64)
    if loss == "squared":
        return (scores - labels) ** 2 / 2
    return xp.logaddexp(0, scores) - labels * scores


def sigmoid(scores: Array) -> Array:
    xp = namespace(scores)
    small = xp.exp(-abs(scores))
    return xp.where(scores >= 0, 1, small) / (1 + small)


def average(numbers: Array, weights: Array | None) -> float:
    total_weight = len(numbers) if weights is None else float(weights.sum(dtype=float))
    return _add_up(numbers, weights) / total_weight


def _add_up(numbers: Array, weights: Array | None) -> float:
    return float((numbers if weights is None else numbers * weights).sum(dtype=float))


@dataclass(frozen=True)
class Scale:
    """The model's raw score is `offset + spread * s`, where `s` is what the backend computes."""

    offset: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, data: Source, census: Census, centre: bool) -> "Scale":
        """The scale on which these regression targets have the variance 1."""
        offset = census.mean if centre else 0.0
        reach = census.reach(offset) or 1.0  # Keeps the squares within float64.
        total = 0.0
        for block in data.blocks(with_entries=False):
            assert block.labels is not None
            total += _add_up(((block.labels - offset) / reach) ** 2, block.weights)
        return cls(offset, reach * math.sqrt(total / census.mean_weight / census.n_rows) or 1)

    def take_over(self, weights: Weights, old: "Scale") -> None:
        """Change `weights` in place, so that they give on this scale what they gave on `old`."""
        assert self.offset == old.offset
        tail, ratio = weights.layout.tail, old.spread / self.spread
        weights.table[:, :tail] *= ratio**0.5
        weights.table[:, tail:] *= ratio

    def targets(self, block: Dataset, loss: Loss, weight_unit: float, backend: Backend) -> Targets:
        """Of a block that a `Census` has checked, with its weights divided by `weight_unit`."""
        xp, dtype, weights = backend.xp, backend.dtype, block.weights
        labels = move(block.labels, xp)
        if loss == "logistic":
            labels = labels * (labels > 0)
        elif self != Scale():
            labels = (labels - self.offset) / self.spread
        if weights is not None:
            weights = move(move(weights, xp) / weight_unit, xp, dtype)
        return Targets(move(labels, xp, dtype), weights)

"""Labels and losses: which labels a loss takes, and the scale that training sees them on."""

import math
from dataclasses import dataclass

from ffm_gpu.arrays import Array, first, move, namespace
from ffm_gpu.backends.contract import Backend, Loss, Targets
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError


def check_labels(
    data: Dataset, loss: Loss, backend: Backend, mean_weight_one: bool = False
) -> tuple[Array, Array | None]:
    """The labels, with classes in [0, 1], and the sample weights; float64, on the device."""
    if data.n_rows == 0:
        raise DataError(f"{data.source} has no rows; training and validation need at least one.")
    if data.labels is None:
        raise DataError(f"{data.source}: labels are missing; give each row one.")
    labels = move(data.labels, backend.xp)
    weights = None if data.weights is None else move(data.weights, backend.xp)
    if weights is not None and not weights.any():
        raise DataError(f"{data.source}: every weight is 0; give some row a weight above zero.")
    if weights is not None and mean_weight_one:
        weights = weights / weights.mean()
    return to_unit_interval(labels, data.source) if loss == "logistic" else labels, weights


def to_unit_interval(labels: Array, source: str) -> Array:
    """Class labels, given as -1/+1 or in [0, 1], in [0, 1]."""
    if labels.min() >= 0 and labels.max() <= 1:
        return labels
    stray = ~((labels == -1) | ((labels >= 0) & (labels <= 1)))
    if stray.any():
        row = first(stray)
        raise DataError(
            f"{source} row {row}: got the label {float(labels[row]):g}; "
            "use -1/+1 or a number in [0, 1], or the squared loss for regression."
        )
    if (abs(labels) != 1).any():
        row = first(abs(labels) != 1)
        raise DataError(
            f"{source} row {row}: got the label {float(labels[row]):g}, but row "
            f"{first(labels == -1)} has -1; use either -1/+1 or [0, 1] throughout."
        )
    return (labels + 1) / 2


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
    if weights is None:
        return float(numbers.mean(dtype=float))
    return float((numbers * weights).sum(dtype=float) / weights.sum(dtype=float))


def base_logit(labels: Array, weights: Array | None) -> float:
    """The logit of the share of positives, with half a row added to each class."""
    n_positives = average(labels, weights) * len(labels)
    return math.log((n_positives + 0.5) / (len(labels) - n_positives + 0.5))


@dataclass(frozen=True)
class Scale:
    """The model's raw score is `offset + spread * s`, where `s` is what the backend computes."""

    offset: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, labels: Array, weights: Array | None, centre: bool) -> "Scale":
        """The scale on which these regression targets have the variance 1."""
        offset = average(labels, weights) if centre else 0.0
        deviations = labels - offset
        largest = float(abs(deviations).max()) or 1.0  # Keeps the squares within float64.
        return cls(offset, largest * math.sqrt(average((deviations / largest) ** 2, weights)) or 1)

    def targets(self, labels: Array, weights: Array | None, backend: Backend) -> Targets:
        if self != Scale():
            labels = (labels - self.offset) / self.spread
        xp, dtype = backend.xp, backend.dtype
        return Targets(
            move(labels, xp, dtype), None if weights is None else move(weights, xp, dtype)
        )

"""The losses. Everything that depends on which one a model has is asked of its `Loss`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array, first, namespace

LossName = Literal["logistic", "softmax", "squared", "poisson", "tweedie"]

MAX_CLASSES = 100  # Each has weights of its own, and a label with more is usually an id.

_LARGEST_AMOUNT = 1e30  # Labels are trained on in float32.
_LARGEST_EXPONENT = 700.0  # whose power float64 still holds


class LabelReader:
    """Checks labels, a block at a time. Any finite number is a regression target."""

    def read(self, labels: Array, source: str, first_row: int = 0) -> Array:
        """The labels as the loss takes them."""
        return labels


class Loss(ABC):
    """A function of a row's raw score and its label. The arrays are NumPy's or CuPy's."""

    name: ClassVar[str]
    description: ClassVar[str]  # of its mean, for an axis
    onnx_operator: ClassVar[str] = "Identity"  # that does what `predict` does
    is_classification: ClassVar[bool] = False
    standardizes_targets: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    # Its number in the kernels that score and step in one pass. A loss without one trains on every
    # backend too, through `train_unfused`.
    kernel_code: ClassVar[int | None] = None

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters of `FFM` that choose this loss."""
        return {"loss": self.name}

    @property
    def n_scores(self) -> int:
        """The number of scores a row. With several, scores and predictions have a column each."""
        return 1

    def label_reader(self) -> LabelReader:
        return LabelReader()

    @abstractmethod
    def value(self, raw: Array, labels: Array) -> Array:
        """Each row's loss."""

    @abstractmethod
    def derivative(self, raw: Array, labels: Array) -> Array:
        """The derivative of each row's loss by its raw score."""

    def predict(self, raw: Array) -> Array:
        """The inverse of the link function."""
        return raw

    def predict_one(self, raw: float) -> float:
        """`predict` without the cost of an array."""
        return raw

    def initial_bias(self, mean_label: float, n_rows: int) -> float:
        """The raw score that a new model starts from."""
        return 0.0

    def relative_variance(self, mean_label: float, n_rows: int) -> float:
        """The labels' variance, relative to that which the automatic rate and penalty suit."""
        return 1.0

    def constant_loss(self, mean_label: float, n_rows: int) -> float:
        """The mean loss of the best constant. 0 where that is unknown."""
        return 0.0


class _Example(NamedTuple):
    source: str
    row: int
    label: float


class ClassLabelReader(LabelReader):
    """Class labels are -1/+1 throughout, or lie in [0, 1]. They are given back in [0, 1]."""

    def __init__(self) -> None:
        self._signed: _Example | None = None
        self._unsigned: _Example | None = None

    def read(self, labels: Array, source: str, first_row: int = 0) -> Array:
        def find(mask: Array) -> _Example:
            row = first(mask)
            return _Example(source, first_row + row, float(labels[row]))

        lowest, highest = float(labels.min()), float(labels.max())
        if lowest >= 0 and highest <= 1:
            if lowest < 1 and self._unsigned is None:
                self._unsigned = find(labels < 1)
        else:
            if (invalid := ~((labels == -1) | ((labels >= 0) & (labels <= 1)))).any():
                _, row, label = find(invalid)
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


class LogisticLoss(Loss):
    """`ln(1 + exp(raw)) - label * raw`, for labels in [0, 1]."""

    name = "logistic"
    description = "log loss"
    onnx_operator = "Sigmoid"
    is_classification = True
    kernel_code = 0

    def label_reader(self) -> LabelReader:
        return ClassLabelReader()

    def value(self, raw: Array, labels: Array) -> Array:
        xp = namespace(raw)
        return xp.log1p(xp.exp(-abs(raw))) + ((raw > 0) - labels) * raw

    def derivative(self, raw: Array, labels: Array) -> Array:
        return self.predict(raw) - labels

    def predict(self, raw: Array) -> Array:
        xp = namespace(raw)
        small = xp.exp(-abs(raw))
        return xp.where(raw >= 0, 1, small) / (1 + small)

    def predict_one(self, raw: float) -> float:
        small = math.exp(-abs(raw))
        return (1 if raw >= 0 else small) / (1 + small)

    def initial_bias(self, mean_label: float, n_rows: int) -> float:
        """The logit of the share of positives, with half a row added to each class."""
        n_positives = mean_label * n_rows
        return math.log((n_positives + 0.5) / (n_rows - n_positives + 0.5))

    def relative_variance(self, mean_label: float, n_rows: int) -> float:
        share = self.predict_one(self.initial_bias(mean_label, n_rows))
        return 4 * share * (1 - share)

    def constant_loss(self, mean_label: float, n_rows: int) -> float:
        bias = self.initial_bias(mean_label, n_rows)
        return math.log1p(math.exp(bias)) - mean_label * bias


@dataclass(frozen=True)
class ClassNumberReader(LabelReader):
    """Checks the labels of several classes, each of which is its class's number."""

    n_classes: int

    def read(self, labels: Array, source: str, first_row: int = 0) -> Array:
        is_whole = namespace(labels).floor(labels) == labels
        if (invalid := ~(is_whole & (labels >= 0) & (labels < self.n_classes))).any():
            row = first(invalid)
            raise DataError(
                f"{source} row {first_row + row}: got the label {float(labels[row]):g}; "
                f"use the number of a class, from 0 to {self.n_classes - 1}."
            )
        return labels


@dataclass(frozen=True)
class SoftmaxLoss(Loss):
    """`ln(sum_k exp(raw[k])) - raw[label]`."""

    name = "softmax"
    description = "log loss"
    onnx_operator = "Softmax"
    is_classification = True

    n_classes: int = MAX_CLASSES

    @property
    def settings(self) -> dict[str, Any]:
        return {"loss": self.name, "n_classes": self.n_classes}

    @property
    def n_scores(self) -> int:
        return self.n_classes

    def label_reader(self) -> LabelReader:
        return ClassNumberReader(self.n_classes)

    def value(self, raw: Array, labels: Array) -> Array:
        xp, raw = namespace(raw), raw - raw.max(axis=1, keepdims=True)
        return xp.log(xp.exp(raw).sum(axis=1)) - raw[xp.arange(len(raw)), labels.astype(int)]

    def derivative(self, raw: Array, labels: Array) -> Array:
        return self.predict(raw) - (labels[:, None] == namespace(raw).arange(self.n_classes))

    def predict(self, raw: Array) -> Array:
        odds = namespace(raw).exp(raw - raw.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def predict_one(self, raw: Array) -> Array:
        return self.predict(raw)


class SquaredLoss(Loss):
    """`(raw - label)^2 / 2`."""

    name = "squared"
    description = "half the mean squared error"
    standardizes_targets = True
    kernel_code = 1

    def value(self, raw: Array, labels: Array) -> Array:
        return (raw - labels) ** 2 / 2

    def derivative(self, raw: Array, labels: Array) -> Array:
        return raw - labels

    def constant_loss(self, mean_label: float, n_rows: int) -> float:
        return 0.5  # on standardised targets


class AmountReader(LabelReader):
    """Checks labels that are counts or amounts, and so never negative."""

    def read(self, labels: Array, source: str, first_row: int = 0) -> Array:
        if (invalid := (labels < 0) | (labels > _LARGEST_AMOUNT)).any():
            row = first(invalid)
            raise DataError(
                f"{source} row {first_row + row}: got the target {float(labels[row]):g}; "
                f"use a count or an amount from 0 to {_LARGEST_AMOUNT:g}, or the squared loss."
            )
        return labels


class PoissonLoss(Loss):
    """Half the Poisson deviance, `mean - label + label * ln(label / mean)` at `mean = exp(raw)`."""

    name = "poisson"
    description = "half the mean Poisson deviance"
    onnx_operator = "Exp"
    has_log_link = True
    power: float = 1.0  # of the mean, with which the labels' variance grows

    def label_reader(self) -> LabelReader:
        return AmountReader()

    def value(self, raw: Array, labels: Array) -> Array:
        labels = labels.astype(float)
        logs = namespace(raw).log(labels + (labels == 0))
        return self.predict(raw) - labels + labels * (logs - raw)

    def derivative(self, raw: Array, labels: Array) -> Array:
        return self.predict(raw) - labels

    def predict(self, raw: Array) -> Array:
        xp = namespace(raw)
        return xp.exp(xp.minimum(raw, _LARGEST_EXPONENT))

    def predict_one(self, raw: float) -> float:
        return math.exp(min(raw, _LARGEST_EXPONENT))

    def initial_bias(self, mean_label: float, n_rows: int) -> float:
        """The log of the mean label. Where all labels are 0, half a count is added."""
        return math.log(mean_label or 0.5 / n_rows)

    def curvature(self, mean_label: float) -> float:
        """The expected second derivative, for a prediction that is right."""
        return mean_label


@dataclass(frozen=True)
class TweedieLoss(PoissonLoss):
    """Half the Tweedie deviance, for labels whose variance grows as this `power` of their mean."""

    name = "tweedie"
    description = "half the mean Tweedie deviance"

    power: float = 1.5

    @property
    def settings(self) -> dict[str, Any]:
        return {"loss": self.name, "tweedie_power": self.power}

    def value(self, raw: Array, labels: Array) -> Array:
        labels, low, high = labels.astype(float), 1 - self.power, 2 - self.power
        by_mean = self.predict(high * raw) / high - labels * self.predict(low * raw) / low
        return by_mean + labels**high / (low * high)

    def derivative(self, raw: Array, labels: Array) -> Array:
        return self.predict((2 - self.power) * raw) - labels * self.predict((1 - self.power) * raw)

    def curvature(self, mean_label: float) -> float:
        return math.pow(mean_label, 2 - self.power)


@dataclass(frozen=True)
class ScaledLoss(Loss):
    """What a backend minimises in place of `loss`, if its scores are not raw ones. See `Scale`."""

    loss: Loss
    offset: float
    spread: float
    unit: float

    def value(self, raw: Array, labels: Array) -> Array:
        return self.loss.value(self.offset + self.spread * raw, labels) / self.unit

    def derivative(self, raw: Array, labels: Array) -> Array:
        derivatives = self.loss.derivative(self.offset + self.spread * raw, labels)
        return derivatives * (self.spread / self.unit)


LOGISTIC, SQUARED = LogisticLoss(), SquaredLoss()
LOSSES: dict[str, Loss] = {
    loss.name: loss for loss in (LOGISTIC, SoftmaxLoss(), SQUARED, PoissonLoss(), TweedieLoss())
}
"""With their default parameters. `Settings.make_loss` gives a model's own."""

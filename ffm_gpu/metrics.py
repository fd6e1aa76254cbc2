"""Measures of predictions, computed on the host.

Class labels are -1/+1 or lie in [0, 1]. Where predictions have a column for each of several
classes, a label is the number of its column. `weights` say how much each row counts.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.losses import ClassLabelReader, ClassNumberReader, Loss, PoissonLoss, TweedieLoss
from ffm_gpu.utils.arrays import Array, as_array, move

EvalMetric: TypeAlias = str | Callable[..., float] | None

_SMALLEST_PROBABILITY = 1e-15
_N_PROBE_ROWS = 100
_MOST_EXACT_ROWS = 2**17
_BLOCK_ROWS = 2**15
_N_LEVELS, _LAST_LOGIT = 2**18, 20.0


def log_loss(labels: Any, probabilities: Any, weights: Any = None) -> float:
    """The mean negative log likelihood. Probabilities are kept 1e-15 away from 0 and 1."""
    if as_array(probabilities).ndim == 2:
        numbers, probabilities = _check_classes(labels, probabilities)
        own = probabilities[np.arange(len(numbers)), numbers]
        return log_loss(np.ones(len(own)), own, weights)
    labels, probabilities, weights = _check(labels, probabilities, weights)
    labels = ClassLabelReader().read(labels, "labels")
    if probabilities.min() < 0 or probabilities.max() > 1:
        raise DataError("some predictions lie outside [0, 1]; pass probabilities, not logits.")
    probabilities = probabilities.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
    likelihoods = labels * np.log(probabilities) + (1 - labels) * np.log1p(-probabilities)
    return -_average(likelihoods, weights)


def accuracy(labels: Any, probabilities: Any, weights: Any = None) -> float:
    """The share of the rows whose likeliest class is their own."""
    if as_array(probabilities).ndim == 2:
        numbers, probabilities = _check_classes(labels, probabilities)
        return accuracy(probabilities.argmax(axis=1) == numbers, np.ones(len(numbers)), weights)
    labels, probabilities, weights = _check(labels, probabilities, weights)
    labels = ClassLabelReader().read(labels, "labels")
    return _average(np.where(probabilities > 0.5, labels, 1 - labels), weights)


def auc(labels: Any, scores: Any, weights: Any = None) -> float:
    """The chance that a positive row scores above a negative one, with ties counting half."""
    labels, scores, weights = _check(labels, scores, weights)
    labels, weights = ClassLabelReader().read(labels, "labels"), 1 if weights is None else weights
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, part * weights) for part in (labels, 1 - labels))
    if not (positives.any() and negatives.any()):
        raise DataError("the labels are all of one class; AUC needs both.")
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return float(wins / (positives.sum() * negatives.sum()))


def group_auc(labels: Any, scores: Any, groups: Any, weights: Any = None) -> float:
    """The mean AUC within groups, such as users, each weighted by its rows.

    It shows how well one user's items are ranked. Groups with only one class are left out.
    """
    labels, scores, weights = _check(labels, scores, weights)
    labels = ClassLabelReader().read(labels, "labels")
    if np.shape(groups) != labels.shape:
        raise DataError(f"got groups of the shape {np.shape(groups)}; pass one for every row.")
    groups = _number_groups(groups)

    # Whole groups are dealt into blocks that fit the cache, so that the sorts take linear time.
    blocks = (groups % (len(groups) // _BLOCK_ROWS + 1)).astype(np.uint16)
    members = np.split(blocks.argsort(kind="stable"), np.bincount(blocks).cumsum()[:-1])
    rows = np.stack([labels, scores, groups, *([] if weights is None else [weights])], axis=1)
    parts = (_measure_groups(*rows.take(each, axis=0).T.copy()) for each in members)
    areas, sizes = map(np.concatenate, zip(*parts, strict=True))
    if len(areas) == 0:
        raise DataError("no group has both classes; AUC by group needs some that do.")
    return _average(areas, sizes)


def _number_groups(groups: Any) -> Array:
    """The number of each row's group, from 0 up. Hashing finds them sooner than sorting."""
    import pyarrow as pa  # Commands on libffm text start sooner without it.

    with suppress(pa.ArrowException, OverflowError):  # Arrow lacks a type for some objects.
        cells = pa.table({"group": pa.array(np.asarray(groups), from_pandas=True)})["group"]
        return cells.dictionary_encode("encode").combine_chunks().indices.to_numpy()
    return np.unique(groups, return_inverse=True)[1]


def _measure_groups(
    labels: Array, scores: Array, groups: Array, weights: Array | int = 1
) -> tuple[Array, Array]:
    """The AUC and the total weight of each group that has both classes."""
    ranks = np.unique(scores, return_inverse=True)[1]
    # A cell holds the rows of one group that have one score.
    cells, places = np.unique(groups.astype(np.int64) * len(labels) + ranks, return_inverse=True)
    owners = (np.diff(cells // len(labels), prepend=-1) != 0).cumsum() - 1
    positives, negatives = (np.bincount(places, part * weights) for part in (labels, 1 - labels))
    n_positives, n_negatives = np.bincount(owners, positives), np.bincount(owners, negatives)
    in_earlier_groups = (n_negatives.cumsum() - n_negatives)[owners]
    wins = np.bincount(owners, positives * (negatives.cumsum() - in_earlier_groups - negatives / 2))
    n_pairs = n_positives * n_negatives
    has_both = n_pairs > 0
    return wins[has_both] / n_pairs[has_both], (n_positives + n_negatives)[has_both]


def rmse(targets: Any, predictions: Any, weights: Any = None) -> float:
    """The root of the mean squared error."""
    targets, predictions, weights = _check(targets, predictions, weights)
    return math.sqrt(_average((targets - predictions) ** 2, weights))


def deviance(targets: Any, predictions: Any, weights: Any = None, *, power: float = 1.0) -> float:
    """The mean Poisson deviance, or Tweedie's for a `power` between 1 and 2."""
    targets, predictions, weights = _check(targets, predictions, weights)
    if not 1 <= power < 2:
        raise SettingError(f"power is {power!r}; use a number from 1 up to 2, exclusive.")
    if predictions.min() < 0:
        raise DataError("some predictions are negative, and so have no deviance; pass means.")
    loss = PoissonLoss() if power == 1 else TweedieLoss(power)
    targets = loss.label_reader().read(targets, "targets")
    raw = np.log(predictions.clip(np.finfo(float).tiny))
    return 2 * _average(loss.value(raw, targets), weights)


def ratio(actual: Any, predictions: Any, weights: Any = None) -> float:
    """The predicted total over the actual one; 1 is calibrated. Give classes in [0, 1]."""
    actual, predictions, weights = _check(actual, predictions, weights)
    if (mean := _average(actual, weights)) == 0:
        raise DataError("the actual values add up to 0, so no ratio to them exists.")
    return _average(predictions, weights) / mean


def measure(labels: Any, predictions: Any, weights: Any, are_classes: bool) -> dict[str, float]:
    """Every measure that suits these labels, by name. One that they leave undefined is NaN."""
    labels, predictions, weights = _check(labels, predictions, weights)
    if are_classes:
        labels = ClassLabelReader().read(labels, "labels")
    main, *others = (log_loss, auc, ratio) if are_classes else (rmse, ratio)
    results = {main.__name__: main(labels, predictions, weights)}
    for metric in others:
        results[metric.__name__] = or_nan(metric, labels, predictions, weights)
    return results


@dataclass(frozen=True)
class Metric:
    """What `eval_metric` asks for."""

    name: str
    compute: Callable[[Array, Array, Array | None], float]  # of labels, predictions and weights
    greater_is_better: bool = False

    @classmethod
    def of(cls, given: EvalMetric, loss: Loss) -> "Metric | None":
        """The metric that `eval_metric` asks for, or None if that is the loss."""
        if given is None:
            return None
        if callable(given):
            return cls._of_function(given, loss.n_scores)
        functions: tuple[Callable[..., float], ...]
        functions = (log_loss, auc, rmse, accuracy) if loss.is_classification else (rmse,)
        if loss.n_scores > 1:
            functions = log_loss, accuracy
        for function in functions:
            if given == function.__name__:
                return cls(
                    function.__name__, function, greater_is_better=function in (auc, accuracy)
                )
        names = ", ".join(repr(function.__name__) for function in functions)
        raise SettingError(
            f"eval_metric is {given!r}; use {names} or a function of labels and predictions."
        )

    @classmethod
    def _of_function(cls, function: Callable[..., float], n_scores: int) -> "Metric":
        """Wrap a user's function as a metric.

        Right and wrong predictions for a few rows show which way is better.
        """
        name = getattr(function, "__name__", type(function).__name__)
        parameters = inspect.signature(function).parameters
        keyword = next((each for each in ("sample_weight", "weights") if each in parameters), None)

        def compute(labels: Array, predictions: Array, weights: Array | None) -> float:
            extra = {} if weights is None or keyword is None else {keyword: weights}
            return float(function(labels, predictions, **extra))

        labels = np.arange(_N_PROBE_ROWS) % 2.0
        right = abs(labels - np.linspace(0.1, 0.2, _N_PROBE_ROWS))
        wrong = 1 - right
        if n_scores > 1:
            labels = np.arange(_N_PROBE_ROWS) % float(n_scores)
            right = 0.8 * np.eye(n_scores)[labels.astype(int)] + 0.2 / n_scores
            wrong = (1 - right) / (n_scores - 1)
        usage = "pass a function of labels and predictions, such as sklearn's roc_auc_score"
        try:
            gain = compute(labels, right, None) - compute(labels, wrong, None)
        except Exception as error:
            raise SettingError(f"eval_metric {name} failed ({error}); {usage}.") from error
        if not abs(gain) > 0:
            raise SettingError(f"eval_metric {name} scores right and wrong alike; {usage}.")
        return cls(name, compute, greater_is_better=gain > 0)

    def validate(self, labels: Array, predictions: Array, weights: Array | None) -> float:
        """`compute`, on rows to stop on. If it needs labels that differ, they must have some."""
        if not has_one_label(labels, weights):
            return self.compute(labels, predictions, weights)
        with suppress(ValueError):
            if not math.isnan(value := self.compute(labels, predictions, weights)):
                return value
        raise DataError(
            f"the validation rows all have one label, which leaves eval_metric {self.name} "
            "undefined; pass an eval_set (-p) whose labels differ, or stop on the loss."
        )

    def to_error(self, value: float) -> float:
        """A number that is lower for better values."""
        if math.isnan(value):
            return math.inf
        return -value if self.greater_is_better else value


class RunningMetrics:
    """`measure` for rows that come in blocks, in bounded memory. Give classes in [0, 1].

    Beyond the first rows, the AUC takes logits within 0.0002 of each other as ties.
    """

    def __init__(self, loss: Loss) -> None:
        self._are_classes = loss.is_classification
        self._means, self._has_only_means = _list_means(loss), loss.n_scores > 1
        self._mean_totals, self._total_weight = np.zeros(len(self._means)), 0.0
        self._held: list[tuple[Array, Array, Array]] | None = []
        self._n_rows = 0
        self._sums = np.zeros(4)  # of the weights; and, weighted, of losses, labels and predictions
        self._by_level = np.zeros((2, _N_LEVELS))  # the weights, and the weighted labels

    def add(self, labels: Any, predictions: Any, weights: Any = None) -> None:
        if len(labels) == 0 or not (weights is None or np.any(weights)):
            return
        if self._means:
            weight = len(labels) if weights is None else float(np.sum(weights))
            means = [mean(labels, predictions, weights) for mean in self._means.values()]
            self._mean_totals += weight * np.array(means)
            self._total_weight += weight
        if self._has_only_means:
            self._n_rows += len(labels)
            return
        labels, predictions, weights = _check(labels, predictions, weights)
        blocks = [(labels, predictions, np.ones(len(labels)) if weights is None else weights)]
        self._n_rows += len(labels)
        if self._held is not None:
            self._held += blocks
            if self._n_rows <= _MOST_EXACT_ROWS or len(self._held) == 1:
                return
            blocks, self._held = self._held, None
        for block in blocks:
            self._fold(*block)

    def _fold(self, labels: Array, predictions: Array, weights: Array) -> None:
        block = labels, predictions, weights
        loss = log_loss(*block) if self._are_classes else rmse(*block) ** 2
        self._sums += weights.sum(), loss * weights.sum(), labels @ weights, predictions @ weights
        if self._are_classes:
            with np.errstate(divide="ignore"):
                logits = np.log(predictions / (1 - predictions)).clip(-_LAST_LOGIT, _LAST_LOGIT)
            levels = ((logits / _LAST_LOGIT + 1) * (_N_LEVELS - 1) / 2).astype(np.intp)
            for totals, part in zip(self._by_level, (weights, labels * weights), strict=True):
                np.add.at(totals, levels, part)

    def measures(self) -> dict[str, float]:
        if self._n_rows == 0:
            raise DataError("there is nothing to measure; pass rows, some with a weight above 0.")
        means = (self._mean_totals / self._total_weight).tolist()
        return dict(zip(self._means, means, strict=True)) | self._measure_rows()

    def _measure_rows(self) -> dict[str, float]:
        if self._has_only_means:
            return {}
        if self._held is not None:
            labels, predictions, weights = map(np.concatenate, zip(*self._held, strict=True))
            return measure(labels, predictions, weights, self._are_classes)
        loss, actual, predicted = (self._sums[1:] / self._sums[0]).tolist()
        results = {"rmse": math.sqrt(loss)}
        if self._are_classes:
            levels = np.flatnonzero(self._by_level[0])
            weights, positives = self._by_level[:, levels]
            area = or_nan(auc, (positives / weights).clip(0, 1), levels, weights)
            results = {"log_loss": loss, "auc": area}
        return results | {"ratio": or_nan(ratio, [actual], [predicted])}


def _list_means(loss: Loss) -> dict[str, Callable[..., float]]:
    """The measures that only this loss has. Each is a mean over the rows."""
    if loss.n_scores > 1:
        return {"log_loss": log_loss, "accuracy": accuracy}
    if loss.has_log_link:
        return {"deviance": partial(deviance, power=loss.settings.get("tweedie_power", 1))}
    return {}


def has_one_label(labels: Array, weights: Array | None) -> bool:
    """Among the rows that have any weight."""
    counted = labels if weights is None else labels[weights > 0]
    return bool((counted == counted[:1]).all())


def _average(numbers: Array, weights: Array | None) -> float:
    return float(np.average(numbers, weights=weights))


def or_nan(metric: Callable[..., float], *columns: Any) -> float:
    with suppress(DataError):
        return metric(*columns)
    return math.nan


def _check_classes(labels: Any, probabilities: Any) -> tuple[Array, Array]:
    probabilities = move(as_array(probabilities), np, float)
    labels, _, _ = _check(labels, probabilities.sum(axis=1), None)
    if probabilities.shape[1] < 2:
        raise DataError("got predictions with one column; pass them flat, or one for each class.")
    return ClassNumberReader(probabilities.shape[1]).read(labels, "labels").astype(
        int
    ), probabilities


def _check(labels: Any, predictions: Any, weights: Any) -> tuple[Array, Array, Array | None]:
    labels, predictions = (move(as_array(array), np, float) for array in (labels, predictions))
    if labels.ndim != 1 or labels.shape != predictions.shape or not labels.size:
        raise DataError(
            f"got labels of the shape {labels.shape} and predictions of {predictions.shape}; "
            "pass one of each for every row."
        )
    if not (np.isfinite(labels).all() and np.isfinite(predictions).all()):
        raise DataError("some labels or predictions are not finite; drop those rows.")
    if weights is not None:
        weights = move(as_array(weights), np, float)
        if weights.shape != labels.shape or weights.min() < 0 or not 0 < weights.sum() < np.inf:
            raise DataError("give each row a finite weight of 0 or more, and some a positive one.")
    return labels, predictions, weights

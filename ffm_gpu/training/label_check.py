"""Score an update's rows before the model learns from them, and refuse labels that have broken.

Labels that break upstream are all alike, swapped, out of step with their rows, or in another unit.
Then their total is far from the predicted one, or they no longer rise with the predictions. Either
must be beyond both chance and the drift of any healthy day in the logs of docs/quality.md.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.losses import PoissonLoss
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move

# A model of fewer rows is no judge, nor is it of a class of which it has seen fewer.
_FEWEST_EARLIER_ROWS, _FEWEST_OF_A_CLASS = 1000, 20
_STANDARD_ERRORS = 10  # from what the model expects

# Of the labels' total, beside the predicted one. Healthy days reach a factor of 13.
_MOST_FACTOR = 20  # for a class, a count or an amount
_MOST_SHIFT = 3  # in standard deviations of the targets, under the squared loss
_LEAST_AMOUNT = 0.3  # A mean so many of them from 0 is that of amounts, and has a factor too.

# The labels' slope on the predictions is 1 on a usual day, 0 if they are shuffled and -1 if they
# are swapped. A storm takes that of flight delays to 0 too, so only a strong signal shows a
# shuffle.
_WEAK_SIGNAL, _STRONG_SIGNAL = 0.03, 0.2  # A weaker one may be mere noise.
_LEAST_SLOPES = -0.3, 0.15  # for each
_SLOPE_ERRORS = 4  # standard errors beyond that


class Measures(NamedTuple):
    """How a model did on an update's rows before it learnt from them."""

    loss_before: float
    ratio_before: float | None  # of the predicted to the actual total, for a single score


class _Means(NamedTuple):
    """Weighted means over the rows, with an item for each class or else one."""

    predicted: Array
    actual: Array
    predicted_square: Array
    actual_square: Array
    product: Array
    # The variance that the model gives the mean label, and its first two moments of the prediction.
    noise: Array
    noise_by_predicted: Array
    noise_by_square: Array
    inverse_count: Array  # of rows of equal weight that would say as much


def check_update(
    state: State,
    scored: Iterable[tuple[Dataset, Array]],
    refuses: bool,
    classes: Sequence[object] | None = None,
) -> Measures | None:
    """Measure blocks of rows against their raw scores. None if no row has any weight."""
    loss, reader = state.loss, state.loss.label_reader()
    centre = state.scale.offset if loss.standardizes_targets else 0.0
    sums, total_weight, total_loss, source = 0.0, 0.0, 0.0, ""
    for block, scores in scored:
        raw, source = move(scores, np, float), block.source
        labels = reader.read(move(block.labels, np, float), source, block.first_row)
        weights = np.ones(len(block)) if block.weights is None else move(block.weights, np)
        total_weight += weights.sum()
        total_loss += weights @ loss.value(raw, labels)
        sums += _add_up(state, loss.predict(raw) - centre, labels - centre, weights)
    if not total_weight:
        return None
    first, second = np.split(np.asarray(sums) / total_weight, [5])
    means = _Means(*first, *second / total_weight)
    predicted, actual = (float(each[-1]) + centre for each in means[:2])
    has_ratio = loss.n_scores == 1 and not math.isclose(actual - centre, -centre)
    ratio = predicted / actual if has_ratio else None
    measures = Measures(float(total_loss / total_weight), ratio)

    n_earlier = state.training_info.get("n_rows_in_all_fits") or math.inf
    if refuses and n_earlier >= _FEWEST_EARLIER_ROWS:
        fault = _judge_totals(state, means, n_earlier, classes) or _judge_slope(state, means)
        if fault:
            raise DataError(
                f"{source}: the labels look broken, so the model was left as it was. {fault}, and "
                f"its loss on these rows is {measures.loss_before:.4g}. Mend them; or if the "
                "change is real, pass check_labels=False (--no-check-labels)."
            )
    return measures


def _add_up(state: State, predicted: Array, actual: Array, weights: Array) -> Array:
    """Give the sums behind `_Means`, in its order."""
    loss = state.loss
    if loss.n_scores > 1:
        actual = actual[:, None] == np.arange(loss.n_scores)
    elif loss.is_classification:
        predicted, actual = (np.stack([1 - each, each], axis=1) for each in (predicted, actual))
    else:
        predicted, actual = predicted[:, None], actual[:, None]
    variance = np.full(predicted.shape, state.scale.loss_unit)
    if loss.is_classification:
        variance *= predicted * (1 - predicted)
    elif isinstance(loss, PoissonLoss):
        variance *= predicted**loss.power
    # A few errors that the model all but ruled out are still only a few.
    variance = np.maximum(variance, (actual - predicted) ** 2)
    first = np.stack([predicted, actual, predicted**2, actual**2, predicted * actual])
    second = np.stack(
        [variance, variance * predicted, variance * predicted**2, np.ones_like(variance)]
    )
    return np.vstack([weights @ first, weights**2 @ second])


def _judge_totals(
    state: State, means: _Means, n_earlier: float, classes: Sequence[object] | None
) -> str | None:
    """Say how the labels' mean differs from the predicted one, if that is too much."""
    loss, scale, (predicted, actual, *_) = state.loss, state.scale, means
    if loss.standardizes_targets:
        predicted, actual = predicted + scale.offset, actual + scale.offset
        is_far = abs(predicted) > np.maximum(
            _MOST_FACTOR * abs(actual), _LEAST_AMOUNT * scale.spread
        )
        is_far |= abs(actual - predicted) > _MOST_SHIFT * scale.spread
    else:
        is_far = (actual > _MOST_FACTOR * predicted) & (predicted >= _FEWEST_OF_A_CLASS / n_earlier)
        is_far |= predicted > _MOST_FACTOR * actual
    is_far &= (actual - predicted) ** 2 > _STANDARD_ERRORS**2 * means.noise
    if not is_far.any():
        return None
    place, what = -1, "The share of positives" if loss.is_classification else "Their mean"
    if loss.n_scores > 1:
        place = int(is_far.argmax())
        what = f"The share of the class {classes[place] if classes else place!r}"
    return f"{what} is {actual[place]:.4g} where the model predicts {predicted[place]:.4g}"


def _judge_slope(state: State, means: _Means) -> str | None:
    """Say how little or how much the labels rise with the predictions, if that is beyond belief."""
    predicted, actual, *_ = means
    variances = means.predicted_square - predicted**2
    variance, covariance = variances.sum(), (means.product - predicted * actual).sum()
    if (signal := variance / _measure_full_signal(state, predicted)) <= _WEAK_SIGNAL:
        return None
    expected_noise = means.noise_by_square - 2 * predicted * means.noise_by_predicted
    expected_noise += predicted**2 * means.noise
    if (covariance - variance) ** 2 <= _STANDARD_ERRORS**2 * expected_noise.sum():
        return None
    shuffled_noise = variances * (means.actual_square - actual**2) * means.inverse_count
    margin = _SLOPE_ERRORS * math.sqrt(abs(shuffled_noise.sum())) / variance
    slope, least = covariance / variance, _LEAST_SLOPES[int(signal > _STRONG_SIGNAL)]
    if least - margin < slope < _MOST_FACTOR + margin:
        return None
    likeness = "swapped" if slope < _LEAST_SLOPES[0] else "shuffled" if slope < 1 else "rescaled"
    return f"They seem {likeness}: their slope on the model's predictions is {slope:.2f}, not 1"


def _measure_full_signal(state: State, predicted: Array) -> float:
    """Give the variance of predictions that vary as much as the labels, or twice their mean."""
    if state.loss.standardizes_targets:
        return state.scale.loss_unit
    if not state.loss.is_classification:
        return float((2 * state.scale.spread * predicted[0]) ** 2) or math.inf
    return float((4 * (predicted * (1 - predicted)) ** 2).sum()) or math.inf

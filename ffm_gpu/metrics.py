"""Measures of predicted probabilities, computed on the host. Labels are -1/+1 or lie in [0, 1]."""

from typing import Any

import numpy as np

from ffm_gpu.arrays import Array, as_array, move
from ffm_gpu.errors import DataError
from ffm_gpu.objective import to_unit_interval

_SMALLEST_PROBABILITY = 1e-15


def log_loss(labels: Any, probabilities: Any) -> float:
    """The mean negative log likelihood. Probabilities are kept 1e-15 away from 0 and 1."""
    labels, probabilities = _check(labels, probabilities)
    probabilities = probabilities.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
    return float(-(labels * np.log(probabilities) + (1 - labels) * np.log1p(-probabilities)).mean())


def auc(labels: Any, scores: Any) -> float:
    """The chance that a positive row scores above a negative one, with ties counting half."""
    labels, scores = _check(labels, scores)
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, labels), np.bincount(ranks, 1 - labels)
    if not (positives.any() and negatives.any()):
        raise DataError("the labels are all of one class; AUC needs both.")
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return float(wins / (positives.sum() * negatives.sum()))


def _check(labels: Any, predictions: Any) -> tuple[Array, Array]:
    labels, predictions = (move(as_array(array), np, float) for array in (labels, predictions))
    if labels.ndim != 1 or labels.shape != predictions.shape or not labels.size:
        raise DataError(
            f"got labels of the shape {labels.shape} and predictions of {predictions.shape}; "
            "pass one of each for every row."
        )
    return to_unit_interval(labels, "labels"), predictions

"""Tell a measure from an id by its labels: neighbouring measures have like labels, and ids do not.

A measure's bin pools its neighbours' rows, and so learns more than the exact value's few rows can.
"""

import math

import numpy as np

from ffm_gpu.arrays import Array

_LEAST_CORRELATION = 0.2
_STANDARD_ERRORS = 4.0


def count_rows_to_beat_a_bin(means: Array, counts: Array) -> float:
    """How many rows a value needs before they say more about it than its neighbours do.

    The values are in rising order, with their rows' mean labels and counts; the labels have the
    variance 1. The answer is 0 unless neighbours are plainly alike, because an id may matter in
    pairs even if its mean label tells nothing.
    """
    if len(means) <= _STANDARD_ERRORS**2 or np.ptp(means) == 0:
        return 0.0
    deviations = means - means.mean()
    correlation = (deviations[1:] @ deviations[:-1]) / (deviations @ deviations)
    if correlation < max(_LEAST_CORRELATION, _STANDARD_ERRORS / math.sqrt(len(means))):
        return 0.0
    # Two neighbours' squared difference is, on average, twice the variance of a value's own
    # effect, plus 1/count + 1/count'.
    precisions = 1 / (1 / counts[1:] + 1 / counts[:-1])
    own_variance = (precisions * np.diff(means) ** 2 - 1).sum() / (2 * precisions.sum())
    return float(1 / own_variance) if own_variance > 0 else math.inf

import numpy as np
import pytest

from ffm_gpu import DataError
from ffm_gpu.metrics import auc, log_loss


def test_log_loss():
    assert log_loss([1, -1], [0.8, 0.4]) == pytest.approx(-np.log(0.8 * 0.6) / 2)
    assert log_loss([1], [0.0]) == pytest.approx(-np.log(1e-15))


def test_auc_counts_ties_half():
    assert auc([0, 1, 0, 1], [0.1, 0.4, 0.4, 0.9]) == 3.5 / 4


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(DataError, match="one class"):
        auc([1, 1], [0.2, 0.3])
    with pytest.raises(DataError, match="one of each"):
        log_loss([1, 0], [0.5])

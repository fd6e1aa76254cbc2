"""Regression targets that are absurd, or change their scale."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import (
    DataError,
)
from tests.logs import (
    LOGITS,
    X,
    impressions,
    regressor,
)


@pytest.fixture(scope="module")
def fitted_regressor():
    return regressor().fit(X, LOGITS)


@pytest.mark.parametrize("n_absurd", [1, 20])
def test_absurd_targets_are_refused(fitted_regressor, n_absurd):
    model, targets = copy.deepcopy(fitted_regressor), LOGITS.copy()
    targets[5 : 5 + n_absurd] = 999_999
    for learn in (model.fit, model.partial_fit):
        with pytest.raises(DataError, match="got the target 999999, but nearly all others"):
            learn(X, targets)
    assert_array_equal(model.predict(X), fitted_regressor.predict(X))


def test_a_lesser_outlier_is_outlived(fitted_regressor):
    model = copy.deepcopy(fitted_regressor).partial_fit(X[:200], np.append(300, LOGITS[1:200]))
    for day in range(5):
        model.partial_fit(*impressions(4000, day + 1))
    assert model.score(X, LOGITS) > 0.95


@pytest.mark.parametrize("change", [lambda y: 1e4 * y, lambda y: y / 1e4, lambda y: y + 1e6])
def test_a_real_change_of_scale_is_followed(fitted_regressor, change):
    model = copy.deepcopy(fitted_regressor)
    for day in range(5):
        rows, targets = impressions(4000, day + 1)
        model.partial_fit(rows, change(targets), check_labels=False)
    assert model.score(X, change(LOGITS)) > 0.95


def test_long_tails_are_no_fault():
    rng = np.random.default_rng(0)
    for targets in (rng.lognormal(0, 2.5, 4000), rng.lognormal(3, 2, 4000) * (LOGITS > 0.5)):
        assert np.isfinite(regressor(n_epochs=1).fit(X, targets).predict(X)).all()

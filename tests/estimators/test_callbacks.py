"""What a callback sees of its estimator."""

import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import (
    FFM,
    Encoder,
)
from tests.logs import (
    X,
    Y,
    chance,
    classifier,
)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_callback_scores_with_the_model_in_training(is_fitted, method):
    model, seen = classifier().fit(X, Y) if is_fitted else classifier(), []
    later = X.replace("x1", "new")
    model.set_params(n_epochs=2, callbacks=[lambda epoch: seen.append(chance(model, later))])
    getattr(model, method)(later, Y)
    assert_array_equal(seen[1], chance(model, later))
    assert abs(seen[0] - seen[1]).max() > 0


def test_a_failed_fit_leaves_the_earlier_model():
    model = classifier().fit(X, Y)
    before = chance(model, X)
    with pytest.raises(ZeroDivisionError):
        model.set_params(callbacks=[lambda epoch: 1 / 0]).fit(X[["site"]], 1 - Y)
    assert_array_equal(chance(model, X), before)


@pytest.mark.parametrize("name", ["callbacks", "callback"])
def test_an_ffm_takes_callbacks_as_an_estimator_does(name):
    def stop(epoch):
        return epoch.number == 2

    data = Encoder().fit_transform(X, Y)
    model = FFM.for_data(data, device="cpu")
    model.fit(data, n_epochs=5, **{name: [stop] if name == "callbacks" else stop})
    estimator = classifier(n_epochs=5, callbacks=[stop]).fit(X, Y)
    assert len(model.history) == len(estimator.history_) == 2

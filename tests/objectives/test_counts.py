"""The Poisson and the Tweedie loss."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_tweedie_deviance

from ffm_gpu import FFM, DataError, Dataset, FFMRegressor, SettingError, metrics
from ffm_gpu.cli import main
from ffm_gpu.losses import PoissonLoss, ScaledLoss, TweedieLoss
from tests.objectives.cases import draw
from tests.samples import clicks

(X, Y), (TEST, TEST_Y) = draw(4000), draw(2000, seed=1)

regressor = partial(FFMRegressor, device="cpu", random_state=0, search=False, loss="poisson")


@pytest.mark.parametrize("power", [1, 1.2, 1.9])
def test_the_deviance_is_scikit_learns(power):
    columns, weights = (Y["spend"], 900 * Y["mean"]), 1 + X["hour"]
    expected = mean_tweedie_deviance(*columns, sample_weight=weights, power=power)
    assert metrics.deviance(*columns, weights, power=power) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loss", [PoissonLoss(), TweedieLoss(1.7), ScaledLoss(TweedieLoss(), 2.0, 0.3, 5.0)]
)
def test_the_derivative_is_that_of_the_value(loss):
    raw, labels = np.linspace(-3, 3, 7), np.array([0, 2.5, 0, 2, 70, 0, 3])
    slopes = (loss.value(raw + 1e-6, labels) - loss.value(raw - 1e-6, labels)) / 2e-6
    assert_allclose(loss.derivative(raw, labels), slopes, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "label", "power", "unit"),
    [("poisson", "count", 1, 1), ("tweedie", "spend", 1.5, 1000)],
)
def test_comes_close_to_the_true_means(loss, label, power, unit):
    model = regressor(loss=loss).fit(X, Y[label], eval_set=(TEST, TEST_Y[label]))
    measures = model.evaluate(TEST, TEST_Y[label])
    truth = metrics.deviance(TEST_Y[label], unit * TEST_Y["mean"], power=power)
    assert measures["deviance"] < 1.04 * truth
    assert measures["ratio"] == pytest.approx(1, abs=0.08)
    assert 2 * model.history_[model.best_epoch_ - 1].valid_loss == pytest.approx(
        measures["deviance"], rel=1e-5
    )
    assert model.predict(TEST).min() > 0


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_the_unit_of_the_targets_does_not_matter(loss, unit):
    plain, scaled = (regressor(loss=loss, n_epochs=2).fit(X, u * Y["spend"]) for u in (1, unit))
    assert_allclose(scaled.predict(TEST) / unit, plain.predict(TEST), rtol=1e-3)


def test_targets_that_hardly_vary_are_learnt():
    model = regressor().fit(X, 1000 + Y["mean"])
    assert model.score(TEST, 1000 + TEST_Y["mean"]) > 0.95


@pytest.mark.parametrize("first", ["zeros", "another unit", "hardly varying"])
def test_partial_fit_recovers_from_unlike_first_targets(first):
    targets = {"zeros": 0 * Y["count"], "another unit": 1e4 * Y["count"]}
    model = regressor(n_epochs=8).partial_fit(X, targets.get(first, 0.5 + Y["mean"] / 1000))
    truth = metrics.deviance(TEST_Y["count"], TEST_Y["mean"])
    model.partial_fit(X, Y["count"], check_labels=first == "zeros")
    assert model.evaluate(TEST, TEST_Y["count"])["deviance"] < 1.2 * truth


def test_a_metric_sees_the_targets_and_the_means():
    model = regressor(eval_metric="rmse", n_epochs=1)
    model.fit(X, Y["count"], eval_set=(TEST, TEST_Y["count"]))
    expected = model.evaluate(TEST, TEST_Y["count"])["rmse"]
    assert model.history_[0].valid_metric == pytest.approx(expected)


def test_bad_targets_and_parameters_are_refused():
    with pytest.raises(DataError, match="y row 2, column 'y': got -1; the loss 'poisson' takes no"):
        regressor().fit(X[:3], [0, 4, -1])
    with pytest.raises(DataError, match="data row 1: got the target -2; use a count"):
        FFM(3, 12, loss="tweedie", device="cpu").fit(Dataset.from_ids(clicks(2)[0], [1, -2]))
    with pytest.raises(SettingError, match="loss is 'logistic'; use 'squared' or 'poisson'"):
        regressor(loss="logistic").fit(X, Y["count"])
    with pytest.raises(SettingError, match="tweedie_power is 2; use a number between 1 and 2"):
        regressor(loss="tweedie", tweedie_power=2).fit(X, Y["count"])
    model = regressor().partial_fit(X, Y["count"])
    with pytest.raises(SettingError, match="loss is 'squared', but the model was made with"):
        model.set_params(loss="squared").partial_fit(X, Y["count"])


def test_a_placeholder_for_the_label_costs_no_predictions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    regressor(n_epochs=1).fit(X, Y["count"]).save("model")
    TEST.assign(y=-1).to_csv("test.csv", index=False)
    assert main(["predict", "test.csv", "model", "out"]) == 0
    assert "not measured" in capsys.readouterr().err
    assert len(np.loadtxt("out")) == len(TEST)

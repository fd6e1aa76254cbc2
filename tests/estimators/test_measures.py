"""`eval_metric`, the AUC by group and the calibration plot."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

from ffm_gpu import (
    FFM,
    DataError,
    FFMClassifier,
    FFMRegressor,
    Files,
    SettingError,
    load,
    metrics,
    plot_calibration,
)
from tests.samples import click_data


def draw_log(seed, n_rows=1500):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(12, size=(2, n_rows))
    table = pd.DataFrame({"user": [f"u{n}" for n in users], "item": [f"i{n}" for n in items]})
    return table, rng.logistic(size=n_rows) < (users - items) / 4


(TABLE, LABELS), (FRESH, FRESH_LABELS) = draw_log(0), draw_log(1)
WEIGHTS = np.random.default_rng(0).integers(3, size=len(FRESH))
PLAIN = {"search": False, "device": "cpu", "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return FFMClassifier(**PLAIN).fit(TABLE, LABELS)


@pytest.mark.parametrize(
    "metric", ["auc", roc_auc_score, lambda y, p, weights=None: -metrics.auc(y, p, weights)]
)
def test_training_stops_on_the_metric(metric, tmp_path):
    model = FFMClassifier(eval_metric=metric, **PLAIN)
    model.fit(TABLE, LABELS, eval_set=(FRESH, FRESH_LABELS, WEIGHTS))
    areas = [abs(epoch.valid_metric) for epoch in model.history_]
    assert model.best_epoch_ == np.argmax(areas) + 1 == len(areas) - 2
    assert model.evaluate(FRESH, FRESH_LABELS, WEIGHTS)["auc"] == pytest.approx(max(areas))
    model.save(tmp_path / "model")
    assert load(tmp_path / "model", "cpu").history_ == model.history_


@pytest.mark.parametrize("function", [mean_absolute_error, r2_score, metrics.rmse])
def test_a_regressors_metric_is_in_the_targets_units(function):
    model, valid = FFMRegressor(eval_metric=function, **PLAIN), (FRESH, 500 + 30.0 * FRESH_LABELS)
    model.fit(TABLE, 500 + 30.0 * LABELS, eval_set=valid)
    values = [epoch.valid_metric for epoch in model.history_]
    best = max(values) if function is r2_score else min(values)
    assert function(valid[1], model.predict(FRESH)) == pytest.approx(best, rel=1e-4)


def test_every_backend_measures_the_metric(device):
    model, valid = FFM(3, 12, device=device, random_state=0), click_data(40)
    model.fit(click_data(60), 2, valid, eval_metric="auc")
    area = metrics.auc(valid.labels, model.predict(valid))
    assert model.history[-1].valid_metric == pytest.approx(area)


@pytest.mark.parametrize(
    ("kind", "metric", "cause"),
    [
        (FFMClassifier, "f1", "use 'log_loss', 'auc', 'rmse', 'accuracy' or a function"),
        (FFMRegressor, "auc", "use 'rmse' or a function"),
        (FFMClassifier, lambda estimator, X, y: 0, "failed"),
        (FFMClassifier, lambda labels, predictions: 1, "alike"),
    ],
)
def test_a_bad_metric_is_refused(kind, metric, cause):
    with pytest.raises(SettingError, match=cause):
        kind(eval_metric=metric).fit(TABLE, LABELS)


@pytest.mark.parametrize("block_rows", [3, 50, 1000])
@pytest.mark.parametrize("name", [int, str, lambda group: 2**70 + group])
def test_group_auc_is_the_mean_of_the_groups_with_both_classes(name, block_rows, monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_ROWS", block_rows)
    rng = np.random.default_rng(0)
    labels, scores, groups = rng.integers([[2], [5], [40]], size=(3, 200))
    weights = 1 + rng.random(200)
    masks = [groups == group for group in range(40) if len(set(labels[groups == group])) == 2]
    areas = [roc_auc_score(labels[m], scores[m], sample_weight=weights[m]) for m in masks]
    expected = np.average(areas, weights=[weights[mask].sum() for mask in masks])
    assert len(masks) < 40
    groups = [name(group) for group in groups.tolist()]
    assert metrics.group_auc(labels, scores, groups, weights) == pytest.approx(expected)
    with pytest.raises(DataError, match="no group has both"):
        metrics.group_auc(labels, scores, labels)


def test_evaluate_takes_groups_by_name_or_by_row(model, tmp_path):
    expected = metrics.group_auc(FRESH_LABELS, model.predict_proba(FRESH)[:, 1], FRESH.user)
    FRESH.assign(y=FRESH_LABELS, visitor=FRESH.user).to_csv(tmp_path / "log.csv", index=False)
    for found in (
        model.evaluate(FRESH, FRESH_LABELS, groups="user"),
        model.evaluate(FRESH, FRESH_LABELS, groups=FRESH.user.tolist()),
        model.evaluate(Files(tmp_path / "log.csv", max_data_memory="1M"), "y", groups="visitor"),
    ):
        assert found["group_auc"] == pytest.approx(expected)
        assert found["group_auc"] < found["auc"]
    with pytest.raises(DataError, match="no column 'session'"):
        model.evaluate(FRESH, FRESH_LABELS, groups="session")
    with pytest.raises(DataError, match="one for every row"):
        model.evaluate(FRESH, FRESH_LABELS, groups=[1, 2])


def test_the_calibration_plot_has_each_bins_means(model):
    predictions = model.predict_proba(FRESH)[:, 1]
    is_high = predictions > np.median(predictions)
    expected = [
        [predictions[rows].mean(), FRESH_LABELS[rows].mean()] for rows in (~is_high, is_high)
    ]
    data = model.encoder_.transform(FRESH, FRESH_LABELS)
    for source, *rows in ((model, FRESH, FRESH_LABELS), (model.model_, data)):
        ax = plot_calibration(source, *rows, ax=Figure().subplots(), n_bins=2)
        assert_allclose(ax.lines[0].get_xydata(), expected, atol=1e-6)

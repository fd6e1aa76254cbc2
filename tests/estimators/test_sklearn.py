import inspect
import pickle
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from ffm_gpu import (
    FFM,
    DataError,
    Encoder,
    FFMClassifier,
    FFMRecommender,
    FFMRegressor,
    SettingError,
    load,
    plot_learning_curve,
)
from ffm_gpu.utils.arrays import import_cupy
from tests.samples import assert_same_weights, clicks
from tests.tables import visits

X, Y = visits(1000)
TEST, TEST_Y = visits(500, seed=1)

classifier = partial(FFMClassifier, device="cpu", random_state=0)

_RESAMPLING = dict.fromkeys(
    (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")),
    "A repeated row takes more steps than a weighted one.",
)


@parametrize_with_checks(
    [FFMClassifier(device="cpu"), FFMRegressor(device="cpu")],
    expected_failed_checks=lambda estimator: _RESAMPLING,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_learns_a_pair_from_raw_columns():
    names = np.array(["no", "yes"])
    model = classifier().fit(X, names[Y])
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.feature_names_in_.tolist() == list(X)
    assert model.score(TEST, names[TEST_Y]) > 0.9
    assert model.best_epoch_ == min(model.history_, key=lambda epoch: epoch.valid_loss).number


def test_every_device_trains_alike_and_pickles(device):
    model, oracle = (
        classifier(n_epochs=1, device=name, batch_size=64).fit(X[:200], Y[:200])
        for name in (device, "reference")
    )
    expected = oracle.predict_proba(TEST[:20])
    assert_allclose(model.predict_proba(TEST[:20]), expected, atol=1e-4)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(TEST[:20]), expected, atol=1e-4)


def test_takes_arrays_that_lie_on_a_gpu(gpu):
    ids, labels = clicks(60)
    cupy = import_cupy()
    expected = classifier(n_epochs=1).fit(ids, labels).predict_proba(ids)
    model = classifier(n_epochs=1, device=gpu).fit(cupy.asarray(ids), cupy.asarray(labels))
    assert_allclose(model.predict_proba(cupy.asarray(ids)), expected, atol=1e-4)


def test_the_defaults_are_those_of_ffm():
    estimator = classifier(time="none").fit(X, Y)
    data = Encoder().fit_transform(X, Y, random_state=0)
    model = FFM.for_data(data, device="cpu", random_state=0)
    model.fit(data)
    assert_same_weights(estimator.model_.get_weights(), model.get_weights())


def test_works_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(FunctionTransformer(), classifier())
    grid = {"ffmclassifier__roles": [{"site": "ignore"}, None]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X, Y)
    assert search.best_params_ == {"ffmclassifier__roles": None}


@pytest.mark.parametrize("wrap", [tuple, lambda parts: [parts]])
def test_validates_on_a_weighted_eval_set(wrap):
    valid = (TEST, TEST_Y, 1 + np.arange(len(TEST)) % 3)
    model = classifier().fit(X, Y, eval_set=wrap(valid))
    best = model.history_[model.best_epoch_ - 1]
    assert model.evaluate(*valid)["log_loss"] == pytest.approx(best.valid_loss, rel=1e-5)


def test_a_callback_sees_each_epoch_and_can_stop_training():
    seen = []
    model = classifier(n_epochs=9, callbacks=[lambda epoch: epoch.number == 2, seen.append])
    assert model.fit(X, Y).history_ == seen
    assert len(seen) == 2


def test_an_unseen_value_scores_as_an_average_one():
    rng = np.random.default_rng(0)
    shop = rng.choice(["a", "b", "c"], 20_000, p=[0.6, 0.2, 0.2])
    labels = rng.random(len(shop)) < np.where(shop == "a", 0.05, 0.6)
    model = classifier().fit({"shop": shop}, labels)
    assert model.model_.n_features == model.encoder_.n_features
    assert model.predict_proba({"shop": ["new"]})[0, 1] == pytest.approx(labels.mean(), abs=0.08)


GROUPS = {"group": ["a", "b"] * 2000}
HARD = np.tile([1, 1, 0, 1, 0, 1, 0, 0], 500)  # a: 1 in 4, b: 3 in 4
SOFT = np.tile([0.25, 0.75], 2000)


@pytest.mark.parametrize("labels", [HARD, SOFT], ids=["hard", "soft"])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [1 / 4, 3 / 4]),
        ({"class_weight": {1: 3}}, [1 / 2, 9 / 10]),
        ({"negative_sampling_rate": 1 / 3}, [1 / 10, 1 / 2]),
    ],
)
def test_probabilities_follow_labels_weights_and_sampling(labels, params, expected):
    model = classifier(**params).fit(GROUPS, labels, eval_set=(GROUPS, labels))
    assert_allclose(model.predict_proba(GROUPS)[:2, 1], expected, atol=0.02)


def test_sample_weights_count_and_balancing_undoes_them():
    rows, weights = {"same": ["a"] * 4000}, np.where(HARD, 1, 9)
    for class_weight, expected in ((None, 0.1), ("balanced", 0.5)):
        model = classifier(class_weight=class_weight, n_epochs=3).fit(rows, HARD, weights)
        assert model.predict_proba(rows)[0, 1] == pytest.approx(expected, abs=0.02)


def test_regression_at_any_scale():
    targets = 1e6 + 1e4 * (X.site == "news") * X.member
    measures = FFMRegressor(device="cpu", random_state=0).fit(X, targets).evaluate(X, targets)
    assert measures["rmse"] < 0.2 * targets.std()
    assert measures["ratio"] == pytest.approx(1, abs=1e-3)


def test_a_sparse_matrix_with_a_field_map(tmp_path):
    ids, labels = clicks(1000, noise=0)
    matrix = sparse.csr_array((np.ones(ids.size), ids.ravel(), np.arange(0, ids.size + 1, 3)))
    model = classifier(fields=np.arange(12) // 4).fit(matrix, labels)
    assert model.score(matrix.tocoo(), labels) == 1
    model.save(tmp_path / "model")
    assert_array_equal(
        load(tmp_path / "model", "cpu").predict_proba(matrix), model.predict_proba(matrix)
    )
    with pytest.raises(DataError, match="has 5 features, but fields has 12"):
        model.predict(matrix[:, :5])
    with pytest.raises(DataError, match="is sparse; set the estimator's fields"):
        classifier().fit(matrix, labels)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (classifier(class_weight={True: 2}, negative_sampling_rate=0.1), Y.astype(bool)),
        (classifier(roles={"zip": "hash"}, n_factors=np.int64(3)), np.array(["a", "b"])[Y]),
        (FFMRegressor(device="cpu", roles={"price": "value", "day": "ignore"}), 100.0 * Y),
    ],
)
def test_load_gives_back_what_was_saved(model, labels, tmp_path):
    model.fit(X, labels).save(tmp_path / "model")
    loaded = load(tmp_path / "model", "cpu")
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert (loaded.history_, loaded.summary()) == (model.history_, model.summary())
    assert_array_equal(loaded.predict(TEST), model.predict(TEST), strict=True)
    assert loaded.evaluate(X, labels) == model.evaluate(X, labels)


def test_the_summary():
    rows = {"shop": [*"aaabbbcd"], "id": range(8)}
    model = classifier(roles={"id": "ignore"}, n_factors=4).fit(rows, [0, 1] * 4)
    summary = model.summary({"shop": [*"axyz"]})
    assert pd.DataFrame(summary).n_bytes.tolist() == [3 * 2 * 64 + 2 * 8, 0]
    assert str(summary).splitlines() == [
        "column  role      features  memory   rare  unseen",
        "shop    category         3  0.4 kB  25.0%   75.0%",
        "id      ignore",
        "total                    3  0.4 kB",
    ]


def test_the_learning_curve():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    model = classifier(max_epochs=3).fit(X, Y)
    training, validation, kept = plot_learning_curve(model, figure.subplots()).lines
    assert list(training.get_ydata()) == [epoch.train_loss for epoch in model.history_]
    assert list(validation.get_ydata()) == [epoch.valid_loss for epoch in model.history_]
    assert kept.get_xdata()[0] == model.best_epoch_
    with pytest.raises(DataError, match="call fit first"):
        plot_learning_curve(classifier())


@pytest.mark.parametrize(
    ("params", "arguments", "error", "message"),
    [
        ({}, {"y": [0, 1, 2] + [0] * 997}, DataError, "row 2, column 'y': got 2 in this row alone"),
        ({}, {"y": ["a", None] * 500}, DataError, "row 1, column 'y': got None; it is missing"),
        ({}, {"y": np.ones(1000)}, DataError, "the one class is 1.0"),
        ({}, {"y": "members"}, DataError, "no column 'members'; is it 'member'"),
        ({}, {"sample_weight": "age"}, DataError, "pass the labels and the weights themselves"),
        ({}, {"y": Y[:10]}, DataError, "1,000 rows but 10 labels"),
        ({}, {"X": X.assign(clicked=Y), "y": pd.Series(Y, name="clicked")}, DataError, "drop it"),
        ({}, {"sample_weight": -np.ones(1000)}, DataError, "row 0: the weight is -1"),
        ({}, {"eval_set": (TEST, TEST_Y + 1)}, DataError, "eval_set row .* use 0 or 1"),
        ({}, {"eval_set": (TEST[["site"]], TEST_Y)}, DataError, "eval_set has no column 'advert'"),
        ({}, {"eval_set": [(X, Y), (X, Y)]}, DataError, r"one \(X, y\)"),
        ({"class_weight": {2: 1}}, {}, SettingError, "a dict with the keys 0 and 1"),
        ({"negative_sampling_rate": 10}, {}, SettingError, "at most 1"),
        ({"callbacks": print}, {}, SettingError, "a list of functions"),
        ({"n_factors": 0}, {}, SettingError, "n_factors is 0"),
    ],
)
def test_bad_input_is_named(params, arguments, error, message):
    with pytest.raises(error, match=message):
        classifier(**params).fit(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize("kind", [FFMClassifier, FFMRegressor, FFMRecommender])
def test_help_lists_each_parameter_once_in_the_order_of_the_signature(kind):
    section = inspect.getdoc(kind).partition("Parameters\n")[2].partition("Attributes\n")[0]
    titles = re.findall(r"^\w[\w, ]*", section, re.MULTILINE)
    assert " ".join(titles).replace(",", "").split() == list(inspect.signature(kind).parameters)
    assert section.split("\n")[1] == "**Start here**"

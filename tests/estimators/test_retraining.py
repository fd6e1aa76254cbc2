"""An estimator's `partial_fit`, its checkpoints and Ctrl-C."""

import json
import pickle
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from ffm_gpu import (
    DataError,
    FFMClassifier,
    FFMRegressor,
    Files,
    Scorer,
    SettingError,
    explain,
    load,
)
from tests.samples import assert_same_weights, clicks
from tests.tables import visits

X, Y = visits(1000)

classifier = partial(FFMClassifier, device="cpu", random_state=0)


def day(number, n_rows=1500):
    """Each day brings a shop, an item and a tag of its own, which decide its labels."""
    rng = np.random.default_rng(number)
    frame, _ = visits(n_rows, seed=number)
    is_new = rng.random(n_rows) < 0.5
    frame = frame.assign(
        day=frame.day + np.timedelta64(20 * number, "D"),
        shop=np.where(is_new, f"new {number}", rng.choice(["a", "b"], n_rows)),
        item=np.where(is_new, 100 + number, rng.integers(300, size=n_rows)),
        tags=[[f"t{number}", "x"][: 1 + new] for new in is_new],
    )
    return frame, (is_new ^ (rng.random(n_rows) < 0.1)).astype(int) ^ number % 2


def test_growing_changes_no_score_until_training_does():
    model = classifier(roles={"zip": "hash", "price": "value"}, time="none").fit(*day(0))
    rows = pd.concat([day(number, 100)[0] for number in range(3)])
    before, old = model.decision_function(rows), model.summary()
    model.set_params(learning_rate=1e-30).partial_fit(*day(1), check_labels=False)
    growth = {
        a.name: a.n_features - b.n_features for a, b in zip(model.summary(), old, strict=True)
    }
    assert (growth["shop"], growth["tags"], growth["day.day"], growth["site"]) == (1, 1, 20, 0)
    assert growth["item"] > 0
    assert_allclose(model.decision_function(rows), before, atol=1e-6)


def test_new_values_are_learnt_and_the_grown_model_serves(tmp_path):
    model = classifier().fit(*day(0))
    test, labels = day(1, 300)
    frozen = model.evaluate(test, labels)["log_loss"]
    model.set_params(n_epochs=3).partial_fit(*day(1), check_labels=False)
    assert model.evaluate(test, labels)["log_loss"] < 0.5 * frozen
    assert len(model.history_) == 3

    model.save(tmp_path / "model")
    expected = model.predict_proba(test)[:, 1]
    assert_array_equal(load(tmp_path / "model", "cpu").predict_proba(test)[:, 1], expected)
    record = test.to_dict("records")[0]
    assert Scorer(tmp_path / "model").predict(record) == pytest.approx(expected[0], abs=1e-6)
    assert_allclose(explain(model, test[:5]).raw, model.decision_function(test[:5]), atol=1e-5)


def test_a_loaded_model_and_files_carry_on_as_the_original_does(tmp_path):
    model = classifier(class_weight="balanced").partial_fit(X, Y & X.member)
    assert len(model.history_) == 1
    model.save(tmp_path / "model")
    later, labels = visits(500, seed=1)
    later = later.replace("mail", "video")
    later.assign(y=labels).to_csv(tmp_path / "day.csv", index=False)
    loaded = load(tmp_path / "model", "cpu").partial_fit(Files(tmp_path / "day.csv"), "y")
    model.partial_fit(later, labels)
    assert_same_weights(loaded.model_.get_weights(), model.model_.get_weights())
    assert model.pipeline_.class_shares[1] == pytest.approx((Y & X.member).mean())


def test_the_optimisers_state_stays():
    model = classifier().fit(*day(0))
    squares = model.model_.state.weights.state["squares"].sum()
    model.partial_fit(*(part[:50] for part in day(1)), check_labels=False)
    assert squares < model.model_.state.weights.state["squares"].sum() < 1.5 * squares


def test_rows_of_one_class_serve():
    names = np.array(["no", "yes"])
    model = classifier().partial_fit(X[Y == 1], names[Y[Y == 1]], classes=names[::-1])
    assert model.classes_.tolist() == ["no", "yes"]
    before = model.predict_proba(X)[:, 1].mean()
    assert model.partial_fit(X[Y == 0], names[Y[Y == 0]]).predict_proba(X)[:, 1].mean() < before


def test_a_regressor_follows_its_targets():
    model = FFMRegressor(device="cpu", random_state=0).partial_fit(X, 100.0 * Y)
    before = model.predict(X).mean()
    assert model.partial_fit(X, 100.0 * Y + 30).predict(X).mean() > before + 20


def test_a_sparse_matrix_may_gain_columns():
    ids, labels = clicks(1000, noise=0)
    matrix = sparse.csr_array((np.ones(ids.size), ids.ravel(), np.arange(0, ids.size + 1, 3)))
    fields = np.arange(12) // 4
    model = classifier(fields=fields[:6], n_epochs=10).partial_fit(matrix[:, :6], labels)
    assert model.score(matrix[:, :6], labels) < 0.9
    assert model.set_params(fields=fields).partial_fit(matrix, labels).score(matrix, labels) == 1
    with pytest.raises(SettingError, match="add new columns only at the end"):
        model.set_params(fields=fields[::-1]).partial_fit(matrix, labels)


GOLDEN = Path(__file__).parents[1] / "golden"
NEW = X.replace("news", "video")


@pytest.mark.parametrize(
    ("params", "arguments", "error", "message"),
    [
        ({}, {"y": Y + 1}, DataError, "use 0 or 1, as in training"),
        ({}, {"X": NEW.assign(price="free")}, DataError, "column 'price': got 'free'"),
        ({}, {"X": NEW.drop(columns="zip")}, DataError, "no column 'zip'"),
        ({}, {"classes": ["a", "b"]}, SettingError, r"the model has \(0, 1\)"),
        ({}, {"sample_weight": 0 * Y}, DataError, "every weight is 0"),
        ({}, {"eval_set": (NEW, Y, 0 * Y)}, DataError, "every weight is 0"),
        ({"n_factors": 8}, {}, SettingError, "n_factors is 8, but the model was made with 4"),
        ({"n_epochs": 0, "l2": 0.1}, {}, SettingError, "n_epochs is 0"),
    ],
)
def test_bad_input_changes_nothing(params, arguments, error, message):
    model = classifier(n_epochs=1).fit(X, Y)
    before = pickle.dumps(model.pipeline_.encoder), model.model_.settings, model.predict_proba(NEW)
    with pytest.raises(error, match=message):
        model.set_params(**params).partial_fit(**{"X": NEW, "y": Y} | arguments)
    assert (pickle.dumps(model.encoder_), model.model_.settings) == before[:2]
    assert_array_equal(model.predict_proba(NEW), before[2])


def test_a_new_column_without_values_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="column 'extra' is left out"):
        model = classifier().partial_fit(X, Y).partial_fit(X.assign(extra=np.nan), Y)
    assert model.n_features_in_ == X.shape[1]


def press_ctrl_c(epoch):
    if epoch.number == 2:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("n_epochs", [4, None])
def test_an_unseeded_fit_resumes_to_the_same_weights(n_epochs, tmp_path):
    path = tmp_path / "checkpoint"
    broken = classifier(random_state=None, n_epochs=n_epochs, callbacks=[press_ctrl_c])
    with pytest.raises(KeyboardInterrupt):
        broken.fit(X, Y, checkpoint=path)
    assert broken.score(X, Y) > 0.6
    assert_array_equal(load(path, "cpu").predict_proba(X), broken.predict_proba(X))

    epochs = []
    resumed = classifier(random_state=None, n_epochs=n_epochs, callbacks=[epochs.append])
    resumed.fit(X, Y, checkpoint=path)
    whole = classifier(random_state=broken.model_.state.seed, n_epochs=n_epochs).fit(X, Y)
    assert epochs[0].number == 3
    assert_array_equal(resumed.predict_proba(X), whole.predict_proba(X))


@pytest.mark.parametrize("is_restarted", [False, True])
def test_partial_fit_resumes_to_the_same_weights(is_restarted, tmp_path):
    classifier(n_epochs=4).fit(X, Y).save(tmp_path / "model")
    whole, model, restarted = (load(tmp_path / "model", "cpu") for _ in range(3))
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=[press_ctrl_c]).partial_fit(NEW, Y, checkpoint=tmp_path / "c")
    assert model.encoder_.n_features == whole.encoder_.n_features + 1
    epochs = []
    model = (restarted if is_restarted else model).set_params(callbacks=[epochs.append])
    model.partial_fit(NEW, Y, checkpoint=tmp_path / "c")
    assert len(epochs) == 2
    assert_array_equal(model.predict_proba(NEW), whole.partial_fit(NEW, Y).predict_proba(NEW))


@pytest.mark.parametrize("first_prices", [np.zeros(6000), np.linspace(0, 1, 6000)])
def test_numbers_that_leave_their_bins_get_new_ones(first_prices):
    rng = np.random.default_rng(0)
    shops, days = rng.integers(5, size=(2, 6000))
    first = {"price": first_prices, "shop": shops, "day": days}
    later = first | {"price": rng.uniform(10, 20, 6000)}
    model = classifier(n_coarse_bins=0, n_crosses=8)
    model.fit(first, (first_prices > 0.5) ^ (shops > 1) ^ (days > 2))
    before, labels = [model.decision_function(rows) for rows in (first, later)], later["price"] > 15
    model.set_params(learning_rate=1e-30).partial_fit(later, labels, check_labels=False)
    assert_allclose([model.decision_function(rows) for rows in (first, later)], before, atol=1e-5)
    model.set_params(learning_rate=None, n_epochs=5).partial_fit(later, labels, check_labels=False)
    assert model.evaluate(later, labels)["auc"] > 0.95


def test_a_checkpoint_of_an_earlier_release_opens_as_a_model_to_train_on(tmp_path):
    recorded = json.loads((GOLDEN / "estimator_checkpoint_2.json").read_text())
    path = shutil.copy(GOLDEN / "estimator_checkpoint_2.safetensors", tmp_path / "run")
    table, labels = recorded["table"], recorded["labels"]
    saved = load(path, "cpu")
    assert saved.predict_proba(table)[:5, 1] == pytest.approx(recorded["predictions"], abs=1e-6)
    with pytest.raises(SettingError, match="with the release that began it"):
        FFMClassifier(n_factors=1, max_epochs=3, device="cpu").fit(table, labels, checkpoint=path)
    before = saved.evaluate(table, labels)["log_loss"]
    assert saved.partial_fit(table, labels).evaluate(table, labels)["log_loss"] < before
    assert saved.pos_label_ == "no_click"

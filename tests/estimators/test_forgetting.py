"""`forget_after`, and the columns that `partial_fit` adds."""

import pickle
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import DataError, FFMClassifier, FFMRegressor, Files, Scorer, SettingError, load

pytestmark = pytest.mark.filterwarnings("ignore:.*unseen in training")

classifier = partial(FFMClassifier, device="cpu", random_state=0, search=False, n_epochs=1)
FROZEN = {"learning_rate_scale": 1e-12}


def day(number, n_rows=400):
    """Ten ads are live, and five of them are new."""
    rng = np.random.default_rng(number)
    ads, sites = 5 * number + rng.integers(10, size=n_rows), rng.integers(3, size=n_rows)
    table = pd.DataFrame(
        {"ad": [f"ad {n}" for n in ads], "site": [f"s{n}" for n in sites], "x": rng.random(n_rows)}
    )
    return table, ((ads + sites) % 2 == 0) ^ (rng.random(n_rows) < 0.1)


def known(model, column="ad"):
    return set(model.encoder_.get_names(column)["value"].to_pylist())


@pytest.mark.parametrize("combinations", [{}, {"joins": [("ad", "site")], "n_crosses": 3}])
def test_a_forgotten_value_scores_as_unseen_and_the_others_as_before(combinations, tmp_path):
    model, (first, _), (second, _) = classifier(**combinations, forget_after=800), day(0), day(1)
    model.set_params(n_epochs=3).fit(*day(0)).partial_fit(*day(1))
    gone = first[~first.ad.isin(second.ad)]
    before, unseen = (model.decision_function(rows) for rows in (second, gone.assign(ad="?!")))
    assert abs(model.decision_function(gone) - unseen).max() > 0.01
    n_features = model.model_.n_features

    model.set_params(**FROZEN).partial_fit(*day(1))
    assert known(model) == set(second.ad)
    assert model.model_.n_features == n_features - (20 if combinations else 5)
    model.save(tmp_path / "model")
    scorer = Scorer(tmp_path / "model")
    for score in (model.decision_function, load(tmp_path / "model", "cpu").decision_function):
        assert_allclose(score(second), before, atol=1e-5)
        assert_allclose(score(gone), unseen, atol=1e-5)
    assert_allclose(scorer.predict_many(gone), model.predict_proba(gone)[:, 1], atol=1e-5)

    model.set_params(learning_rate_scale=1.0, n_epochs=10).partial_fit(*day(0))
    assert known(model) == set(first.ad) | set(second.ad)
    assert model.evaluate(*day(0))["auc"] > 0.8
    if combinations:
        both = pd.concat([first, second])
        assert known(model, "ad+site") == set(both.ad + " + " + both.site)


@pytest.mark.parametrize(("forget_after", "expected"), [(4, "c"), (5, "bc"), (7, "bc"), (8, "abc")])
@pytest.mark.parametrize("first_call", [10, 6])
def test_the_last_rows_are_counted_exactly(forget_after, expected, first_call):
    cells, labels = [[cell] for cell in "aaabbbcccc"], [0, 1] * 5
    model = classifier(forget_after=forget_after)
    model.partial_fit({"ad": cells[:first_call]}, labels[:first_call])
    if cells[first_call:]:
        model.partial_fit({"ad": cells[first_call:]}, labels[first_call:])
    assert known(model) == set(expected)


def test_the_file_stops_growing_and_a_model_may_start_to_forget(tmp_path):
    model, sizes = classifier(joins=[("ad", "site")]), []
    for number in range(12):
        table, labels = day(number)
        table.loc[:49, "site"] = [f"rare {number:02} {n:02}" for n in range(50)]
        model.set_params(forget_after=800 if number >= 4 else None).partial_fit(table, labels)
        model.save(tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
        model = pickle.loads(pickle.dumps(load(tmp_path / "model", "cpu")))
        assert len(known(model)) == (15 if number > 4 else 10 + 5 * number)
    assert max(sizes[6:]) < min(1.02 * min(sizes[6:]), sizes[3])
    assert model.encoder_.fields[0][1].counts.sum() == 12 * 400


def test_rows_without_forgetting_do_not_count_against_a_value():
    model = classifier(forget_after=500).fit(*day(0)).partial_fit(*day(2))
    model.set_params(forget_after=None).partial_fit(*day(0))
    model.set_params(forget_after=500).partial_fit(*day(2))
    assert known(model) >= set(day(0)[0].ad)


def test_small_calls_keep_their_values_until_the_model_grows(monkeypatch):
    monkeypatch.setattr("ffm_gpu.encoding.growing._FEW_FEATURES", -5000)
    model = classifier(forget_after=300).fit(*day(0)).partial_fit(*day(0))
    for number in (2, 0, 4, 4, 4):  # The fifth call is the first that is worth a copy.
        model.partial_fit(*day(number, 100))
    assert known(model) == {f"ad {n}" for n in range(30)}
    model.partial_fit(*day(4, 500))
    assert known(model) == set(day(4)[0].ad)


def test_the_bins_that_numbers_have_left_behind_are_merged(monkeypatch):
    monkeypatch.setattr("ffm_gpu.encoding.forgetting._FEW_BINS", 30)
    model, n_bins = classifier(forget_after=800, n_crosses=2, joins=[("x", "site")]), []
    for number in range(8):
        table, labels = day(number)
        model.partial_fit(table := table.assign(x=table.x + number), labels)
        n_bins.append(model.encoder_.fields[2][1].n_bins)
    assert n_bins[0] < n_bins[3] == n_bins[-1]
    before = model.decision_function(table)
    model.set_params(**FROZEN).partial_fit(table, labels)
    assert model.encoder_.fields[2][1].n_bins < n_bins[-1]
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(table), before, atol=1e-5)


def test_streamed_rows_forget_as_a_table_does(tmp_path):
    table = pd.concat([rows.assign(y=labels) for rows, labels in map(day, range(6))])
    table.to_csv(tmp_path / "rows.csv", index=False)
    model = classifier(forget_after=700)
    model.fit(Files(tmp_path / "rows.csv", max_data_memory="64K"), "y")
    assert known(model) == set(table.ad[-700:])


def test_an_interrupted_call_counts_its_rows_once(tmp_path):
    def press_ctrl_c(epoch):
        signal.raise_signal(signal.SIGINT)

    whole, broken = (classifier(forget_after=600, n_epochs=2).fit(*day(0)) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        broken.set_params(callbacks=[press_ctrl_c]).partial_fit(*day(1), checkpoint=tmp_path / "c")
    assert known(load(tmp_path / "c", "cpu")) == known(whole.partial_fit(*day(1)))
    broken.set_params(callbacks=None).partial_fit(*day(1), checkpoint=tmp_path / "c")
    assert known(broken) == known(whole)
    assert_array_equal(broken.predict_proba(day(1)[0]), whole.predict_proba(day(1)[0]))


@pytest.mark.parametrize("value", [0, 1.5, "week", True])
def test_forget_after_is_a_count_of_rows(value):
    with pytest.raises(SettingError, match="forget_after is"):
        classifier(forget_after=value).fit(*day(0))


NEW_CELLS = {
    "category": np.array(["p", "q"] * 200),
    "bins": np.where(np.arange(400) % 7, np.arange(400) / 3, np.nan),
    "time": np.datetime64("2024-01-20") + np.arange(400) % 50,
    "list": [["p", "q"], ["q"], [], ["r", "p", "q"]] * 100,
    "hash": np.arange(400) % 9,
    "value": np.arange(400) / 3,
    "vector": np.random.default_rng(0).normal(size=(400, 8)).tolist(),
}


@pytest.mark.parametrize(
    ("role", "params"),
    [
        *((role, {}) for role in NEW_CELLS),
        ("time", {"learning_rate": 0.2, "n_coarse_bins": 0}),
        ("bins", {"n_coarse_bins": 0, "forget_after": 500}),
        ("category", {"normalize": False}),
        ("category", {"joins": [("ad", "site")], "n_crosses": 2}),
    ],
)
def test_a_new_column_changes_no_score_until_it_is_trained(role, params, tmp_path):
    table, labels = day(0)
    model = FFMRegressor(device="cpu", random_state=0, n_epochs=5, **params).fit(table, 9 * labels)
    before, wider = model.predict(table), table.assign(z=NEW_CELLS[role])
    model.set_params(**FROZEN, roles={"z": role}, n_epochs=1).partial_fit(wider, 9 * labels)
    assert model.feature_names_in_.tolist() == list(wider)
    model.save(tmp_path / "model")
    for rows in [table] if role in ("value", "vector") else [table, wider]:  # Their length varies.
        assert_allclose(load(tmp_path / "model", "cpu").predict(rows), before, atol=1e-4)
    scorer, record = Scorer(tmp_path / "model"), table.iloc[0].to_dict()
    assert scorer.predict(record) == pytest.approx(before[0], abs=1e-4)
    ranking = scorer.rank({"x": record["x"]}, table[["ad", "site"]][:1])
    assert ranking.scores[0] == pytest.approx(before[0], abs=1e-4)


def test_each_device_forgets_and_adds_a_column_alike(device):
    (table, labels), scores = day(1, 60), []
    for name in ("cpu", device):
        model = classifier(device=name, forget_after=60).fit(*day(0, 60))
        model.set_params(roles={"z": "category"}).partial_fit(table.assign(z=table.site), labels)
        scores.append(model.decision_function(table.assign(z=table.site)))
    assert known(model) <= set(table.ad)
    assert_allclose(*scores, atol=1e-5)


def test_new_columns_are_learnt_even_as_a_pair():
    (table, labels), rng = day(0, 3000), np.random.default_rng(1)
    model = classifier().fit(table, labels)
    first, second = rng.integers(2, size=(2, 3000))
    wider = table.assign(a=np.array(["p", "q"])[first], b=np.array(["p", "q"])[second])
    with pytest.warns(UserWarning, match="column '[ab]' is new, and joins the model in the role"):
        model.set_params(n_epochs=5).partial_fit(wider, first == second, check_labels=False)
    assert model.evaluate(wider, first == second)["auc"] > 0.99
    assert known(model.partial_fit(table, labels, check_labels=False), "a") == {"p", "q", ""}


def test_rows_that_lack_a_new_column_are_scored_without_a_warning(recwarn):
    table, labels = day(0)
    model = classifier().fit(table, labels).set_params(roles={"z": "category"})
    model.partial_fit(table.assign(z=table.site), labels).predict(table)
    assert not recwarn
    with pytest.warns(UserWarning, match="column 'z': every value is rare or unseen"):
        model.predict(table.assign(z="other"))


def test_the_label_the_weight_and_ignored_columns_are_not_added():
    table, labels = day(0)
    rows = table.assign(click=labels, w=1.0 + labels)
    model = classifier().fit(rows, "click", "w").set_params(roles={"row": "ignore"})
    with pytest.warns(UserWarning, match="column 'click' is left out"):
        model.partial_fit(rows.assign(row=range(400)), labels)
    assert list(model.encoder_.columns) == list(table)


def test_a_new_column_that_gives_the_label_away_is_named():
    table, labels = day(0)
    model = classifier().fit(table, labels).set_params(roles={"paid": "category"})
    with pytest.warns(UserWarning, match="'paid' alone gives the label away"):
        model.partial_fit(table.assign(paid=labels), labels)


@pytest.mark.parametrize(
    ("roles", "error", "message"),
    [
        ({"z": "bins"}, DataError, "column 'z': got 'word'"),
        ({"zz": "bins"}, DataError, "no column 'zz'"),
        ({"ad": "hash"}, SettingError, "roles is"),
    ],
)
def test_a_faulty_new_column_changes_nothing(roles, error, message):
    table, labels = day(0)
    model = classifier().fit(table, labels)
    before = pickle.dumps(model.encoder_), pickle.dumps(model.model_)
    with pytest.raises(error, match=message):
        model.set_params(roles=roles).partial_fit(table.assign(z="word"), labels)
    assert (pickle.dumps(model.encoder_), pickle.dumps(model.model_)) == before

"""Fits of logs that have an order in time."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from ffm_gpu import DataError, Encoder, Files, Scorer, SettingError, load
from ffm_gpu.metrics import log_loss
from ffm_gpu.training import fit as fitting
from tests.logs import chance, classifier, draw_labels, impressions

START = pd.Timestamp("2024-03-01")
BY_WHEN = "the latest 10% of the rows, by 'when'"
AT_RANDOM = "a random 10% of the rows"
BOTH = "the last 5% of the rows and a random 5%"


def clicks(n_rows=2000, n_days=20):
    rows, logits = impressions(n_rows)
    when = START + pd.to_timedelta(np.arange(n_rows) * n_days * 86_400 // n_rows, unit="s")
    return rows.assign(when=when), draw_labels(logits)


def sessions(n_users=6000):
    """Each user has one visit. A row is positive if the visit goes on, so counts tell labels."""
    rng = np.random.default_rng(0)
    is_mobile = rng.random(n_users) < 0.5
    users = np.repeat(np.arange(n_users), rng.geometric(np.where(is_mobile, 0.7, 0.3)))
    when = START + pd.to_timedelta(users, unit="min")
    rows = pd.DataFrame({"when": when, "user": users, "mobile": is_mobile[users]})
    return rows.astype({"user": str}).assign(user=lambda f: "u" + f.user), users


X, Y = clicks()


def fit(rows, labels=Y, **params):
    return classifier(**{"search": False} | params).fit(rows, labels)


def list_fields(model):
    return [name for name, _ in model.encoder_.fields]


def days_from(start, days):
    return pd.Timestamp(start) + pd.to_timedelta(days, unit="D")


DRAWS = np.random.default_rng(0).random(len(X))
OTHER_TIMES = {
    "birth_date": days_from("1990-01-01", (DRAWS * 900).round()),
    "dob": days_from("2024-03-05", (DRAWS * 5).round()),
    "geboren": days_from("1950-01-01", (DRAWS * 20_000).round()),
    "bought": X.when.where(DRAWS < 0.2),
    "exported": START,
    "opens": X.when.dt.time,
}


@pytest.mark.parametrize("name", OTHER_TIMES)
def test_other_times_give_no_order_and_keep_their_parts(name):
    rows = X.assign(**{name: OTHER_TIMES[name]})
    assert fit(rows).training_info_["validated_on"] == BY_WHEN
    alone = rows.drop(columns="when").sample(frac=1, random_state=0)
    model = fit(alone, Y[alone.index])
    assert model.training_info_["validated_on"] == AT_RANDOM
    assert list_fields(model) == [name for name, _ in Encoder().fit(alone, Y).fields]


def test_the_time_that_the_rows_are_sorted_by_is_that_of_the_events():
    rows = X.assign(stored=days_from("2025-01-01", DRAWS * 3))[::-1]
    assert fit(rows, Y[::-1]).training_info_["validated_on"] == BY_WHEN


def test_else_it_is_the_one_with_the_shortest_span():
    rows = X.assign(created=days_from("2023-01-01", DRAWS * 400))[["created", *X]].sample(
        frac=1, random_state=0
    )
    assert fit(rows).training_info_["validated_on"] == BY_WHEN
    assert "'created'" in fit(rows, time="CREATED").training_info_["validated_on"]


@pytest.mark.parametrize(
    ("rows", "params", "expected"),
    [
        (X, {"time": "none"}, AT_RANDOM),
        (X, {"time": "rows"}, "the last 10% of the rows"),
        (X, {"held_out": 0.25}, "the latest 25% of the rows, by 'when'"),
        (X, {"time": "when", "roles": {"when": "ignore"}}, BY_WHEN),
        (X.astype({"when": str}), {"time": "when", "roles": {"when": "category"}}, BY_WHEN),
        (X.assign(when=np.arange(len(X)) // 100), {"time": "when"}, BY_WHEN),
        (
            X.assign(when=START + (X.when - START).dt.floor("4D")),
            {},
            "the latest 20% of the rows, by 'when'",
        ),
        (X.assign(when=X.when.where(DRAWS > 0.05)), {}, BY_WHEN),
        (X.drop(columns="when"), {}, AT_RANDOM),
        (X.assign(when=np.arange(len(X)) // 100), {}, BOTH),
        (X, {"n_epochs": 1}, None),
    ],
)
def test_a_fit_says_what_it_validated_on(rows, params, expected):
    assert fit(rows, **params).training_info_["validated_on"] == expected


def test_rows_that_are_sorted_by_their_label_validate_at_random():
    order = np.argsort(Y, kind="stable")
    for params in ({}, {"time": "rows"}):
        model = fit(X.drop(columns="when").iloc[order], Y[order], **params)
        assert model.training_info_["validated_on"] == AT_RANDOM


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"time": "wen"}, DataError, "no column 'wen'; is it 'when'"),
        ({"time": "site"}, DataError, "column 'site': got 'x"),
        ({"time": "opens"}, DataError, "time is 'opens', which has no dates"),
        ({"time": True}, SettingError, "time is True; use a column's name"),
        ({"roles": {"when.minute": "ignore"}}, SettingError, "only the 'day', .* of a time"),
        ({"roles": {"site.day": "ignore"}}, SettingError, "only a time has parts"),
    ],
)
def test_a_bad_time_is_refused(params, error, message):
    with pytest.raises(error, match=message):
        fit(X.assign(opens=X.when.dt.time), **params)


@pytest.mark.parametrize(
    ("n_days", "params", "parts"),
    [
        (5, {}, ["weekday", "hour"]),
        (90, {}, ["weekday", "hour"]),
        (90, {"time": "rows"}, ["weekday", "hour"]),
        (800, {"roles": {"When.day": "ignore"}}, ["month", "weekday", "hour"]),
        (800, {}, ["month", "weekday", "hour"]),
        (20, {"roles": {"when.hour": "ignore"}}, ["weekday"]),
        (5, {"roles": {"when.day": "ignore"}, "time": "none"}, ["weekday", "hour"]),
        (5, {"joins": [("When.day", "site")]}, ["day", "weekday", "hour", "day+site"]),
    ],
)
def test_only_parts_that_apply_to_later_rows_are_inputs(n_days, params, parts):
    model = fit(*clicks(n_days=n_days), **params)
    assert list_fields(model)[3:] == [f"when.{part}" for part in parts]


def test_a_number_that_is_the_time_is_an_input_only_with_a_role():
    rows = X.assign(when=np.arange(len(X)) // 100)
    assert "when" not in list_fields(fit(rows, time="when"))
    assert "when" in list_fields(fit(rows, time="when", roles={"when": "bins"}))


def test_a_time_that_moves_with_the_event_loses_its_days_too():
    model = fit(X.assign(shipped=X.when + pd.to_timedelta(8 * DRAWS, unit="D")))
    assert not [name for name in list_fields(model) if name.endswith(".day")]


def test_forgetting_goes_by_the_times():
    rows = X.assign(ad=[f"ad {n // 200}" for n in range(len(X))])
    model = fit(rows[::-1], Y[::-1], forget_after=390)
    assert sorted(model.encoder_.get_names("ad")["value"].to_pylist()) == ["ad 8", "ad 9"]


def test_the_search_finds_that_a_pair_recurs_and_its_choice_is_repeated_and_served(tmp_path):
    """A row is likelier to be positive if its user has met its item before."""
    users, items = np.random.default_rng(0).integers(70, size=(2, 6000)).astype(str)
    rows = clicks(6000)[0][["when"]].assign(
        user="u" + pd.Series(users), item="i" + pd.Series(items)
    )
    labels = draw_labels(4.0 * rows.duplicated(["user", "item"]).to_numpy() - 2)
    model = classifier(n_crosses=0, n_factors=4).fit(rows, labels)
    assert ("user", "item") in model.best_params_["joins"]
    later = rows[:200].assign(when=START + pd.Timedelta(days=90))
    assert chance(model, later).mean() > 0.8
    again = classifier(**model.best_params_).fit(rows, labels)
    assert again.trials_ == []
    assert_array_equal(chance(again, later), chance(model, later))
    model.save(tmp_path / "model")
    record = later.to_dict("records")[0]
    assert Scorer(tmp_path / "model").predict(record) == pytest.approx(chance(model, later)[0])
    assert load(tmp_path / "model").partial_fit(later, np.ones(200, int)).pipeline_.time == "when"


def measure_against_constant(model, rows, labels):
    return log_loss(labels, chance(model, rows)) / log_loss(labels, np.full(len(rows), 0.58))


@pytest.mark.parametrize("form", ["sorted", "shuffled", "no time", "serial ids", "streamed"])
def test_a_count_does_not_look_ahead(form, tmp_path):
    rows, users = sessions()
    rows["goes_on"] = np.append(users[1:] == users[:-1], False)
    rows = {"no time": rows.drop(columns="when"), "serial ids": rows.assign(user=users)}.get(
        form, rows
    )
    past, future = rows[users < 5000], rows[users >= 5000]
    past = past.sample(frac=1, random_state=0) if form in ("shuffled", "streamed") else past
    if form == "streamed":
        past.to_parquet(tmp_path / "past.parquet", row_group_size=1000)
        past = Files(tmp_path / "past.parquet", max_data_memory="256K")
    assert measure_against_constant(fit(past, "goes_on"), future, future.goes_on) < 0.96
    if form == "sorted":
        unordered = fit(past, "goes_on", time="none")
        assert measure_against_constant(unordered, future, future.goes_on) > 1.1


def test_a_count_does_not_look_ahead_in_updates():
    rows, users = sessions(9000)
    labels = np.append(users[1:] == users[:-1], False)
    model = fit(rows[users < 2000], labels[users < 2000])
    for start in range(2000, 8000, 1000):
        part = (users >= start) & (users < start + 1000)
        model.partial_fit(rows[part], labels[part])
    assert measure_against_constant(model, rows[users >= 8000], labels[users >= 8000]) < 0.96


@pytest.mark.parametrize("most_rows_to_refit", [10**6, 0])
def test_the_latest_rows_are_learnt_from_but_an_eval_set_is_not(
    most_rows_to_refit, monkeypatch, device
):
    monkeypatch.setattr(fitting, "_MOST_ROWS_TO_REFIT", most_rows_to_refit)
    rows, labels = clicks(300)
    is_new = (np.arange(300) >= 270) & (DRAWS[:300] < 0.9)
    rows, labels = rows.assign(ad=rows.ad.mask(is_new, "new")), np.where(is_new, 1, labels)
    labels[-1] = 0

    def measure_lift(model):
        new, unseen = (chance(model, rows.assign(ad=ad)).mean() for ad in ("new", "unseen"))
        return new - unseen

    params = {"search": False, "max_epochs": 2, "min_count": 1, "device": device}
    assert measure_lift(classifier(**params).fit(rows, labels)) > 0.02
    model = classifier(**params).fit(rows[:270], labels[:270], eval_set=(rows[270:], labels[270:]))
    assert measure_lift(model) == 0
    assert model.training_info_["validated_on"] == "eval_set"


def test_an_eval_set_from_the_same_days_shows_that_the_days_matter():
    is_valid = DRAWS < 0.2
    for valid, has_days in ((is_valid, True), (np.arange(len(X)) >= 1600, False)):
        model = classifier(search=False).fit(X[~valid], Y[~valid], eval_set=(X[valid], Y[valid]))
        assert ("when.day" in list_fields(model)) == has_days


def test_a_sparse_matrix_goes_by_its_rows():
    ids = np.random.default_rng(0).integers(5, size=(len(Y), 2)) + np.array([0, 5])
    matrix = sparse.csr_array((np.ones(ids.size), ids.ravel(), np.arange(0, ids.size + 1, 2)))
    fields = np.arange(10) // 5
    model = fit(matrix, fields=fields, time="rows", search=3)
    assert model.training_info_["validated_on"] == "the last 10% of the rows"
    with pytest.raises(SettingError, match="only a table's columns have names"):
        fit(matrix, fields=fields, time="when")


def test_a_time_is_no_drift():
    model = fit(X, joins=[("when.weekday", "site")])
    drifts = {line.name: line.drift for line in model.summary(X[-100:])}
    assert [name for name, drift in drifts.items() if drift is not None] == ["site", "ad", "slot"]


@pytest.mark.parametrize("given", [{}, {"l2": 0.5}])
def test_a_single_epoch_of_an_update_leaves_the_searched_penalty(given):
    model = fit(X, search=8, min_count=3, joins=[], **given)
    chosen = model.best_params_["l2"]
    assert model.partial_fit(X, Y).model_.settings.l2 == given.get("l2", "auto")
    assert model.set_params(n_epochs=2).partial_fit(X, Y).model_.settings.l2 == chosen


def test_large_amounts_are_not_taken_for_times():
    turnover = (1e9 + 8e7 * DRAWS).astype(np.int64)
    model = fit(pd.DataFrame({"turnover": turnover}), DRAWS > 0.5)
    assert model.training_info_["validated_on"] == AT_RANDOM
    assert model.evaluate(pd.DataFrame({"turnover": turnover}), DRAWS > 0.5)["auc"] > 0.95


@pytest.mark.parametrize(("params", "goes_on"), [({}, False), ({"time": "none"}, True)])
def test_a_search_on_noisy_later_rows_ends_after_the_penalty(params, goes_on):
    trials = fit(X, search="auto", **params).trials_
    assert len({trial.params["l2"] for trial in trials}) > 1
    assert any(trial.params["n_factors"] > 4 for trial in trials) == goes_on


def test_a_search_on_later_rows_goes_on_where_a_lower_penalty_wins():
    first, second = np.random.default_rng(0).random((2, len(X)))
    rows = pd.DataFrame({"when": X.when, "first": first, "second": second})
    trials = fit(rows, first > second, search="auto", max_epochs=10).trials_
    assert any(trial.params["n_factors"] > 4 for trial in trials)

"""Crosses: when they are learnt, what they add to a row, and that every interface adds them."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import (
    Dataset,
    Encoder,
    FFMClassifier,
    FFMRegressor,
    Files,
    Scorer,
    SettingError,
    explain,
    load,
    measure_importance,
)
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.crosses import Crosses
from ffm_gpu.encoding.fields import Field
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.plan import Plan

N_ROWS = 6000


def draw_table(seed, n_rows=N_ROWS):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "site": rng.choice(["news", "shop"], n_rows),
            "price": rng.random(n_rows),
            "age": rng.integers(20, 60, n_rows),
            "advert": rng.choice(list("abcde"), n_rows),
        }
    )


def rule_of_three(table):
    """No sum of pairs can express it."""
    is_dear, is_old = table["price"] > 0.3, table["age"] > 30
    return ((table["site"] == "news") ^ (is_dear & is_old) ^ (table["advert"] == "a")).to_numpy()


TABLE, FRESH = draw_table(0), draw_table(1, 1000)
LABELS = rule_of_three(TABLE)


@pytest.fixture(scope="module")
def model():
    return FFMClassifier(max_epochs=10, joins=[], device="cpu", random_state=0).fit(TABLE, LABELS)


def test_splits_pick_a_feature_with_the_first_as_the_highest_bit():
    splits = [[[0, 1, 2], [1, 5, 5]], [[1, 4, 4], [0, 2, 3]]]
    crosses = Crosses(np.array(splits, dtype=np.int32), entry_value=0.5)
    rows = [[(0, 1, 1), (1, 5, 1)], [(0, 1, 1), (0, 3, 1), (1, 4, 1)], [(0, 2, 1)]]
    columns = {n: Column("hash", {"": Field("hash", hash_size=n)}) for n in (4, 6)}
    given, context = Dataset.from_rows(rows).rows.entries(), (np.array([1]), np.array([5]))
    offsets, *entries = Plan(columns, None, crosses).combine(given, context)
    crossed = Dataset.from_entries(offsets, *entries)
    added = [
        [(2, 13, 0.5), (2, 14, 0.5)],
        [(2, 10, 0.5), (2, 17, 0.5)],
        [(2, 13, 0.5), (2, 15, 0.5)],
    ]
    assert crossed.to_rows() == [row + more for row, more in zip(rows, added, strict=True)]


def test_crosses_learn_what_pairs_cannot(model):
    plain = FFMClassifier(max_epochs=10, n_crosses=0, joins=[], device="cpu", random_state=0)
    losses = [
        fitted.evaluate(FRESH, rule_of_three(FRESH))["log_loss"]
        for fitted in (model, plain.fit(TABLE, LABELS))
    ]
    assert losses[0] < losses[1] / 2
    assert [line.name for line in model.summary(FRESH)] == [*TABLE, "(crosses)"]
    assert [line.name for line in plain.summary()] == [*TABLE]


def test_crosses_serve_regression_at_any_scale():
    targets = 1e9 + 1e6 * LABELS + np.random.default_rng(0).normal(size=N_ROWS)
    errors = [
        FFMRegressor(max_epochs=10, n_crosses=count, joins=[], device="cpu", random_state=0)
        .fit(TABLE, targets)
        .evaluate(FRESH, 1e9 + 1e6 * rule_of_three(FRESH))["rmse"]
        for count in ("auto", 0)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_auto_adds_none_where_they_would_not_pay():
    rng = np.random.default_rng(0)
    pair = 6 * ((TABLE["site"] == "news") ^ (TABLE["advert"] < "c")) - 3
    by_pairs = rng.logistic(size=N_ROWS) < pair + TABLE["price"]
    for labels in (by_pairs, np.random.default_rng(7).integers(2, size=N_ROWS)):
        searched = FFMClassifier(joins=[], device="cpu", random_state=0).fit(TABLE, labels)
        assert any(trial.params["n_crosses"] for trial in searched.trials_)
        assert searched.encoder_.crosses is None
    for labels in (LABELS, np.ones(N_ROWS), None):
        assert Encoder().fit(TABLE, labels).crosses is None
    assert Encoder(n_crosses=3).fit(TABLE[["price"]], LABELS).crosses is None


def test_rows_of_no_weight_have_no_say():
    rng = np.random.default_rng(0)
    counts = rng.integers(2, size=N_ROWS)
    first, second = (
        Encoder({"age": "bins"}, n_crosses=4).fit(TABLE, np.where(counts, LABELS, other), counts)
        for other in (LABELS, ~LABELS)
    )
    assert_array_equal(first.crosses.splits, second.crosses.splits)


def test_blocks_give_the_crosses_of_the_whole_table(monkeypatch):
    monkeypatch.setattr("ffm_gpu.encoding.crosses._MAX_ROWS", 900)
    spans = [slice(start, start + 1000) for start in range(0, N_ROWS, 1000)]
    streamed = Encoder(n_crosses=4)
    streamed.fit_blocks(
        [TableBlock.of(Table.of(TABLE[s]), LABELS[s], None) for s in spans], Budget.of()
    )
    whole = Encoder(n_crosses=4).fit(TABLE, LABELS)
    assert_array_equal(streamed.crosses.splits, whole.crosses.splits)


def test_streamed_files_get_crosses_and_resume_with_them(tmp_path):
    labelled = TABLE.assign(label=np.where(LABELS, "yes", "no")).sort_values("label")
    for number, start in enumerate(range(0, N_ROWS, 2000)):  # The first file has one class.
        labelled[start : start + 2000].to_csv(tmp_path / f"{number}.csv", index=False)
    files = Files(tmp_path / "*.csv", max_data_memory="1M")
    first, resumed = (
        FFMClassifier(max_epochs=4, device="cpu").fit(files, "label", checkpoint=tmp_path / "run")
        for _ in range(2)
    )
    assert first.encoder_.crosses is not None
    assert first.score(FRESH, np.where(rule_of_three(FRESH), "yes", "no")) > 0.9
    assert_array_equal(resumed.predict_proba(FRESH), first.predict_proba(FRESH))


@pytest.mark.parametrize("count", [-1, 2.5, 2000, "many"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(SettingError, match="n_crosses is"):
        Encoder(n_crosses=count)


def test_a_saved_model_scores_alike_by_every_route(model, tmp_path):
    model.save(path := tmp_path / "model")
    table = FRESH[:40].assign(site="shop", age=44)
    table.loc[:5, "price"], table.loc[3:8, "advert"] = None, "unseen"
    scorer, expected = Scorer(path), model.predict_proba(table)[:, 1]
    context, items = {"site": "shop", "age": 44}, table[["advert", "price"]]
    rankings = [
        scorer.rank(context, items),
        scorer.rank(context, scorer.encode(items)),
        scorer.rank(scorer.encode(table[["site", "age"]][:1]), scorer.encode(items)),
        scorer.rank({}, model.encode(table)),
    ]
    for found in (
        load(path, "cpu").predict_proba(table)[:, 1],
        [*map(scorer.predict, table.to_dict("records"))],
        *map(scorer.predict_many, (table, model.encode(table), scorer.encode(table))),
        *(scores[indices.argsort()] for indices, scores in rankings),
    ):
        assert_allclose(found, expected, atol=1e-5)
    assert len(scorer.rank(context, []).indices) == len(scorer.predict_many(table[:0])) == 0


def test_explanations_have_a_line_for_the_crosses(model):
    why = explain(model, FRESH)
    assert why.fields == measure_importance(model).fields == [*TABLE, "(crosses)"]
    assert_allclose(why.raw, model.decision_function(FRESH), atol=1e-4)


def test_new_values_leave_the_crosses_as_they_were(model):
    def find_cross_slots(fitted):
        _, fields, features, _ = fitted.encode(later).rows.entries()
        return features[fields == 4] - fitted.encoder_.starts[4]

    later = FRESH.assign(site=["news", *(f"site {n % 50}" for n in range(999))], age=FRESH.age + 30)
    grown = copy.deepcopy(model).set_params(learning_rate=1e-12)
    grown.partial_fit(later, rule_of_three(later), check_labels=False)
    assert grown.encoder_.n_features >= model.encoder_.n_features + 50
    assert_array_equal(find_cross_slots(grown), find_cross_slots(model))
    assert_allclose(grown.predict_proba(FRESH), model.predict_proba(FRESH), atol=1e-5)

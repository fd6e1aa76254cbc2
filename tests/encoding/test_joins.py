"""Joins: the field that they add, and that every interface adds it alike."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import Encoder, FFMClassifier, Files, Scorer, SettingError, explain, load

JOINS = [("user", "item"), ("item", "price", "seen.weekday")]
LIKES = np.random.default_rng(0).random((40, 40)) < 0.5  # It has no low rank.


def draw_log(seed, n_rows, n_users=30):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(n_users, size=n_rows), rng.integers(30, size=n_rows)
    table = pd.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": items,
            "price": rng.random(n_rows),
            "seen": pd.Timestamp("2024-03-04") + pd.to_timedelta(rng.integers(3, size=n_rows), "D"),
            "tags": [["a", "b"][: 1 + user % 2] for user in users],
        }
    )
    return table, LIKES[users, items] ^ (rng.random(n_rows) < 0.05)


(TABLE, LABELS), (FRESH, FRESH_LABELS) = draw_log(1, 8000), draw_log(2, 500)


def make_model(**params):
    return FFMClassifier(**{"search": False, "device": "cpu", "random_state": 0} | params)


@pytest.fixture(scope="module", params=["grid", "sparse", "crossed"])
def model(request):
    is_grid = request.param == "grid"
    params = {"roles": {"tags": "ignore"}, "n_coarse_bins": 0} if is_grid else {}
    n_crosses = 2 * (request.param == "crossed")
    return make_model(joins=JOINS, n_crosses=n_crosses, max_epochs=8, **params).fit(TABLE, LABELS)


def test_a_join_has_a_feature_for_each_frequent_pair_of_frequent_values():
    table = {"a": list("xxxyyyyzw"), "b": list("ppqppqqpp")}
    encoder = Encoder(min_count=2, joins=[("a", "b")]).fit(table)
    assert [(name, field.n_features) for name, field in encoder.fields][-1] == ("a+b", 4)
    slots = encoder.transform(table).rows.features[:, 2] - encoder.starts[2]
    assert pd.factorize(slots)[0].tolist() == [0, 0, 1, 2, 2, 3, 3, 1, 1]
    assert slots[2] == 0


def test_a_join_learns_what_low_rank_cannot(model):
    plain = make_model(max_epochs=8).fit(TABLE, LABELS)
    losses = [each.evaluate(FRESH, FRESH_LABELS)["log_loss"] for each in (model, plain)]
    assert losses[0] < 0.7 * losses[1]


def test_a_saved_model_scores_alike_by_every_route(model, tmp_path):
    model.save(path := tmp_path / "model")
    model.save(tmp_path / "small", serving="float32")
    table = TABLE[:60].assign(user="u3", price=TABLE.price[0])
    table.loc[3:8, "item"] = 999
    scorer, expected = Scorer(path), model.predict_proba(table)[:, 1]
    context = {"user": "u3", "price": TABLE.price[0]}
    items = table.drop(columns=list(context))
    rankings = scorer.rank(context, items), scorer.rank(context, scorer.encode(items))
    for found in (
        load(path, "cpu").predict_proba(table)[:, 1],
        pickle.loads(pickle.dumps(model)).predict_proba(table)[:, 1],
        [*map(Scorer(tmp_path / "small").predict, table.to_dict("records"))],
        *map(scorer.predict_many, (table, model.encode(table), scorer.encode(table))),
        *(scores[indices.argsort()] for indices, scores in rankings),
    ):
        assert_allclose(found, expected, atol=1e-5)
    assert load(path, "cpu").get_params()["joins"] == JOINS


def test_explanations_and_summaries_name_the_joins(model):
    why = explain(model, FRESH)
    assert_allclose(why.raw, model.decision_function(FRESH), atol=1e-4)
    assert why.fields[abs(why.by_field).mean(axis=0).argmax()] == "user+item"
    joins = [line for line in model.summary(FRESH) if line.role == "join"]
    assert [line.name for line in joins] == ["user+item", "item+price+seen.weekday"]
    assert joins[0].unseen_share < 0.1


def test_growing_keeps_every_score_and_then_learns_the_new_pairs(model):
    later, labels = draw_log(3, 12_000, n_users=40)
    later["price"] /= 50  # The lowest bins are split.
    grown = copy.deepcopy(model).set_params(learning_rate=1e-12).partial_fit(later, labels)
    assert grown.encoder_.joins.fields["user+item"].n_features > 1100
    for table in (FRESH, later[:500]):
        assert_allclose(grown.predict_proba(table), model.predict_proba(table), atol=1e-5)

    trained = copy.deepcopy(model).set_params(n_epochs=3).partial_fit(later, labels)
    fresh, fresh_labels = draw_log(4, 2000, n_users=40)
    is_new = fresh.user.str[1:].astype(int).to_numpy() >= 30
    assert trained.evaluate(fresh[is_new], fresh_labels[is_new])["auc"] > 0.85


def test_streamed_files_get_the_joins_of_the_whole_table(tmp_path):
    table = TABLE.drop(columns=["tags", "price"])
    table.assign(label=LABELS).to_csv(tmp_path / "log.csv", index=False)
    files, params = Files(tmp_path / "log.csv", max_data_memory="1M"), {"joins": JOINS[:1]}
    streamed = make_model(n_epochs=1, **params).fit(files, "label")
    whole = make_model(n_epochs=1, **params).fit(table, LABELS)
    assert_array_equal(*(each.encode(FRESH).rows.features for each in (streamed, whole)))


@pytest.mark.parametrize(
    ("joins", "cause"),
    [
        (("user", "item"), "pass a list such as"),
        ("user,item", "pass a list such as"),
        ([("user",)], "two or three different"),
        ([("user", "user")], "two or three different"),
        ([("user", "item", "price", "seen.day")], "two or three different"),
        ([("user", "item"), ("item", "user")], "twice"),
        ([("user", "tags")], "'tags', but only these .* 'price'"),
        ([("user", "nothing")], "'nothing'"),
    ],
)
def test_bad_joins_are_refused(joins, cause):
    with pytest.raises(SettingError, match=cause):
        make_model(joins=joins).fit(TABLE[:200], LABELS[:200])

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from ffm_gpu import FFM, DataError, FFMRecommender, Scorer, SettingError, load
from tests.recommending.shop import ITEMS, LOG, USERS, draw_log, make, measure_own_shelf

NEW_USERS = pd.DataFrame({"user_id": list("abcd"), "club": USERS["club"][:4]})
NEW_ITEMS = pd.DataFrame({"item_id": np.arange(100, 112), "shelf": ITEMS["shelf"][:12]})


@pytest.fixture(scope="module")
def model():
    return make().fit(LOG, USERS, ITEMS)


def test_the_defaults_learn_from_ids_alone():
    model = FFMRecommender(device="cpu", random_state=0).fit(LOG)
    assert measure_own_shelf(model, USERS["user_id"]) > 0.7
    assert clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        clone(model).recommend()


def test_recommendations_are_the_best_products_of_unseen_items(model):
    scores = model.user_vectors() @ model.item_vectors().T
    assert_allclose(
        model.recommend(exclude_seen=False).scores, -np.sort(-scores)[:, :10], atol=1e-5
    )
    scores[LOG["user_id"].str[1:].astype(int), LOG["item_id"]] = -np.inf
    assert_array_equal(model.recommend().items, np.argsort(-scores)[:, :10])
    top = model.recommend(["u7", "u3"], 4, items=range(40, 5, -1), exclude={7, 11, 999})
    scores[:, [*range(6), 7, 11, *range(41, 60)]] = -np.inf
    assert_array_equal(top.items, np.argsort(-scores)[[7, 3], :4])


def test_a_table_of_pairs_excludes_items_for_their_users_alone(model):
    users = ["u1", "nobody", "u2", "u1"]
    before = model.recommend(users, 4).items
    pairs = {"user_id": ["u1", "nobody", "u9", "u2"], "item_id": [*before[:3, 0], 999]}
    after = model.recommend(users, 3, exclude=pairs).items
    assert_array_equal(after, [before[0, 1:], before[1, 1:], before[2, :3], before[3, 1:]])


def test_users_come_in_any_form(model):
    expected = model.recommend(["u1"]).items
    forms = "u1", np.array("u1"), iter(["u1"]), {"u1"}, pl.Series(["u1"]), USERS[1:2], USERS.iloc[1]
    for users in (
        *forms,
        {"user_id": "u1"},
        {"user_id": ["u1"]},
        pl.LazyFrame({"user_id": ["u1"]}),
    ):
        assert_array_equal(model.recommend(users).items, expected)


def test_too_few_items_leave_a_gap(model):
    had = LOG["item_id"][LOG["user_id"] == "u0"].iloc[0]
    top = model.recommend("u0", 3, items=[had, 500])
    assert (top.items.tolist(), top.scores[0, 1]) == ([[500, None, None]], -np.inf)
    assert model.recommend([], 3).items.shape == (0, 3)
    assert model.recommend(["u0"], 2, items=[]).items.tolist() == [[None, None]]


def test_new_users_and_items_go_by_their_columns_or_else_by_popularity(model):
    assert measure_own_shelf(model, NEW_USERS) == 1
    assert measure_own_shelf(model, items=NEW_ITEMS) > 0.9
    listed = make().fit(LOG, items=pd.concat([ITEMS, NEW_ITEMS]))
    assert measure_own_shelf(listed, USERS["user_id"], items=NEW_ITEMS["item_id"]) > 0.9
    counts = LOG.drop_duplicates()["item_id"].value_counts()
    assert_array_equal(counts[model.recommend("nobody").items[0]], counts[:10])


def test_similar_items_share_a_shelf(model):
    for given, ids in ((range(8), np.arange(8)), (NEW_ITEMS, NEW_ITEMS["item_id"].to_numpy())):
        top = model.similar_items(given, 3)
        assert (top.items % 4 == ids[:, None] % 4).all()
        assert (top.items != ids[:, None]).all()
        assert (top.scores <= 1 + 1e-6).all()
    with pytest.raises(DataError, match="unknown id 999"):
        model.similar_items([1, 999])


def test_a_context_changes_the_recommendations():
    log = LOG.assign(aisle=[f"a{item % 4}" for item in LOG["item_id"]], user_id=LOG.index % 30)
    model = make(n_factors="auto", n_epochs=None, search=False, roles={"aisle": "category"})
    model.fit(log)
    users = pd.DataFrame({"user_id": range(8), "aisle": [f"a{n % 4}" for n in range(8)]})
    assert measure_own_shelf(model, users) > 0.9
    assert measure_own_shelf(model, range(8), context=users[["aisle"]]) > 0.9
    assert (model.recommend(range(8), 3, context={"aisle": "a2"}).items % 4 == 2).mean() > 0.9
    assert measure_own_shelf(model, range(8)) < 0.6
    assert model.evaluate(log, exclude_seen=False)["recall"] > 0.7
    with pytest.raises(DataError, match="context has no column 'aisle'"):
        model.recommend([1], context={"isle": "a2"})
    with pytest.raises(DataError, match="context has 8 rows for 2 users"):
        model.recommend([1, 2], context=users[["aisle"]])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y %H:%M", None])
def test_a_time_is_found_and_is_no_context(form):
    days = pd.date_range("2024-01-01", periods=len(LOG))
    log = LOG.assign(device="phone", when=days.strftime(form) if form else days)
    model, numbered = make().fit(log), make(time="when").fit(log.assign(when=log.index))
    assert (model.context_columns_, model.best_params_["recency"]) == (["device"], 2)
    assert_array_equal(model.item_vectors(), numbered.item_vectors())


def test_the_contexts_of_a_user_and_an_item_share_its_weight():
    once = LOG.drop_duplicates().assign(shop="x")
    often = [once[once["item_id"] == 59].assign(shop=f"s{n}") for n in range(40)]
    model = make().fit(pd.concat([once, *often]))
    assert_allclose(
        model.item_vectors(range(60))[:, -1],
        make().fit(once).item_vectors(range(60))[:, -1],
        atol=1e-5,
    )
    assert measure_own_shelf(model, USERS["user_id"]) > 0.7


def test_weights_count_and_repeats_do_not():
    log = pd.DataFrame({"user_id": [1, 2, 3, 3, 4], "item_id": list("aabbc"), "w": [1, 1, 3, 2, 0]})
    model = make(weight="w").fit(log)
    assert model.item_ids_.tolist() == ["a", "b"]
    assert_allclose(np.exp(np.diff(model.item_vectors()[:, -1])), (1 + np.log(3)) / 2, rtol=1e-5)


def test_the_measures_follow_their_definitions(model):
    first, second = model.recommend(["u0", "nobody"], 3).items
    had = LOG["item_id"][LOG["user_id"] == "u0"].iloc[0]
    items = [first[0], first[2], first[2], 999, had, second[1]]
    test = pd.DataFrame({"user_id": ["u0"] * 5 + ["nobody"], "item_id": items})
    gain = 1 / np.log2(3)
    expected = [2 / 3 + 1, 1.5 / (1.5 + gain) + gain, (1 + 2 / 3) / 3 + 1 / 2]
    measures = model.evaluate(test, 3)
    assert list(measures) == ["recall", "ndcg", "map"]
    assert_allclose(list(measures.values()), np.divide(expected, 2))
    assert model.evaluate(test[:5], 2, items=first[[2, 0]])["ndcg"] == pytest.approx(1)
    with pytest.raises(DataError, match="exclude_seen=False"):
        model.evaluate(LOG)


def test_ids_match_by_value_in_any_table():
    log = {"user_id": ["007", "7", "8", "8"], "item_id": [2**60, 2**60 + 1, 5, 2**60]}
    model = make().fit(pl.DataFrame(log))
    assert model.recommend([7, 8.0], 1).items.tolist() != [[2**60 + 1], [5]]
    assert set(model.recommend("007", 2).items[0]) == {2**60 + 1, 5}
    assert model.partial_fit({"user_id": [7], "item_id": ["6"]}).item_ids_[-2:].tolist() == [5, 6]
    model.partial_fit([{"user_id": 9, "item_id": "x"}])
    assert (model.user_ids_[-1], *model.item_ids_[-2:]) == ("9", "6", "x")


def test_partial_fit_adds_users_items_and_columns_and_keeps_the_rest(model):
    grown = pickle.loads(pickle.dumps(model))
    log = pd.DataFrame({"user_id": "fresh", "item_id": [2, 6, 10, 14, 102]})
    items = NEW_ITEMS.assign(shelf=["other", *NEW_ITEMS["shelf"][1:]], colour="red")
    with pytest.warns(UserWarning, match="'colour' is new"):
        grown.set_params(n_epochs=None).partial_fit(log, NEW_USERS, items)
    top = grown.recommend("fresh", 5).items[0]
    assert (top % 4 == 2).all()
    assert set(top).isdisjoint(log["item_id"])
    assert_allclose(grown.user_vectors(USERS), model.user_vectors(), atol=1e-5)
    assert measure_own_shelf(grown) > 0.9
    assert measure_own_shelf(grown, list("abcd")) > 0.9

    before = grown.item_vectors()
    with pytest.raises(DataError, match="row 12"):
        grown.partial_fit(draw_log(9), items=pd.concat([items, items]))
    with pytest.raises(SettingError, match="n_factors is 9"):
        grown.set_params(n_factors=9).partial_fit(log)
    assert_array_equal(grown.item_vectors(), before)


@pytest.mark.parametrize("serving", [None, "float16"])
def test_a_file_scores_as_a_plain_ffm_and_recommends_alike(model, tmp_path, serving):
    model.save(path := tmp_path / "model", serving=serving)
    loaded, scorer, tolerance = load(path, "cpu"), Scorer(path), 1e-2 if serving else 1e-5
    assert (loaded.get_params(), loaded.history_) == (model.get_params(), model.history_)
    for other in (loaded, scorer):
        assert_allclose(other.recommend(USERS).scores, model.recommend().scores, atol=tolerance)
    scores = model.user_vectors(["u5"])[0] @ model.item_vectors().T
    rows = ITEMS[["item_id"]].assign(user_id="u5")
    assert_allclose(scorer.predict_many(rows), scores, atol=tolerance)
    assert scorer.predict({"user_id": "u5", "item_id": 9}) == pytest.approx(
        scores[9], abs=tolerance
    )
    ranking = scorer.rank({"user_id": "a", "club": "c0"}, scorer.encode(NEW_ITEMS), 3)
    expected = model.recommend(NEW_USERS[:1], 3, items=NEW_ITEMS).scores[0]
    assert_allclose(ranking.scores, expected, atol=tolerance)
    assert measure_own_shelf(loaded.partial_fit(draw_log(50, 1))) > 0.9


def test_only_a_recommenders_file_recommends(tmp_path):
    FFM(2, 2, device="cpu").save(tmp_path / "plain")
    with pytest.raises(DataError, match="not an FFMRecommender's file"):
        Scorer(tmp_path / "plain").recommend([1])


@pytest.mark.parametrize("log", [LOG[:1], LOG.assign(item_id=1), LOG.assign(user_id=1)])
def test_a_log_with_nothing_to_learn_gives_finite_vectors(log):
    users, items = log[["user_id"]][:1].assign(club="c0"), log[["item_id"]][:1].assign(shelf="s0")
    model = FFMRecommender(device="cpu").fit(log, users, items)
    assert np.isfinite(model.user_vectors() @ model.item_vectors().T).all()
    top = model.recommend(history=log.assign(user_id="guest"), top_k=1, exclude_seen=False)
    assert np.isfinite(top.scores).all()


@pytest.mark.parametrize(
    ("params", "tables", "message"),
    [
        ({}, [LOG[:0]], "interactions has no rows"),
        ({}, [[]], "interactions has no rows"),
        ({}, [sparse.eye(3)], "interactions is sparse; pass a table"),
        ({"user": "userid"}, [LOG], "interactions has no column 'userid'; is it 'user_id'"),
        ({}, [LOG, ITEMS], "users has no column 'user_id'"),
        ({}, [LOG, None, ITEMS.iloc[[0, 1, 1]]], "items row 2, column 'item_id': got 1; row 1 has"),
        ({}, [LOG[:2].assign(item_id=[1, None])], "row 1, column 'item_id': .* give every row an"),
        ({}, [LOG.assign(item_id=2.0**60)], "lost the last digits"),
        ({}, [LOG, USERS.assign(shelf="s1"), ITEMS], "have the column 'shelf'"),
        ({"weight": "w"}, [LOG.assign(w=-1)], "row 0, column 'w': got -1"),
        ({"weight": "w"}, [LOG.assign(w=0)], "only weights of 0"),
        ({"time": "t"}, [LOG.assign(t="soon")], "row 0, column 't': got 'soon'"),
        ({"time": "t"}, [LOG[:2].assign(t=["2024-01-01", None])], "give every row a time"),
        ({"roles": {"shelv": "hash"}}, [LOG, None, ITEMS], "'shelv'; is it 'shelf'"),
        ({"item": "user_id"}, [LOG], "user and item are both"),
        ({"recency": 1}, [LOG], "no times"),
        ({}, [LOG, None, ITEMS.assign(item_id=ITEMS.index + 900)], r"starts with \[900, 901\]"),
        (
            {},
            [LOG, USERS.assign(user_id=USERS["user_id"].str.upper())],
            "'user_id' has no known id",
        ),
        ({"search": -1}, [LOG], "search is -1"),
        ({"n_factors": 0}, [LOG], "n_factors is 0"),
    ],
)
def test_bad_input_is_refused(params, tables, message):
    with pytest.raises((DataError, SettingError), match=message):
        make(**params).fit(*tables)


def test_an_update_refuses_first_columns_that_describe_no_known_item():
    model = make().fit(LOG)
    with pytest.raises(DataError, match="'item_id' has no known id"):
        model.partial_fit(LOG[:5], items=NEW_ITEMS)
    assert 100 in model.partial_fit(LOG[:5], items=NEW_ITEMS[["item_id"]]).item_ids_


@pytest.mark.parametrize("column", ["user_id", "item_id"])
def test_a_log_without_a_known_id_is_not_evaluated(model, column):
    with pytest.raises(
        DataError, match=rf"column '{column}' has no known id: it starts with \['x'"
    ):
        model.evaluate(draw_log(50, 1).assign(**{column: "x"}))


def test_columns_of_the_other_side_are_refused_in_a_request(model, tmp_path):
    model.save(tmp_path / "model")
    scorer, pair = Scorer(tmp_path / "model"), {"user_id": "u1", "item_id": 3}
    for call, message in (
        (lambda: model.recommend(pair), "users has the column 'item_id'; .* as history"),
        (lambda: model.user_vectors({"user_id": "u1", "Shelf": "s1"}), "has the column 'shelf'"),
        (lambda: scorer.recommend("u1", context={"item_id": 3}), "context has the column 'item_"),
        (lambda: scorer.recommend("u1", items=pair), "items has the column 'user_id'"),
        (lambda: scorer.rank(pair, [1, 2]), "has the column 'item_id'"),
        (lambda: scorer.rank({"user_id": "u2"}, pair), "candidates has the column 'user_id'"),
    ):
        with pytest.raises(DataError, match=message):
            call()


def test_it_takes_a_classifiers_values_of_parameters(tmp_path):
    given = {"search": "auto", "time": "auto", "l2": None, "patience": None, "device": None}
    make(**given, random_state=np.random.RandomState(0)).fit(LOG).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(clone(loaded).fit(LOG).item_vectors(), loaded.item_vectors())

    dated = LOG.assign(when=pd.date_range("2024", periods=len(LOG)))
    for time, alike in (("rows", dated), ("none", LOG)):
        model = make(time=time).fit(dated)
        assert_array_equal(model.item_vectors(), make().fit(alike).item_vectors())
    assert make(user=0, item=1).fit(LOG.to_numpy()).item_ids_[0] == LOG["item_id"][0]


def test_a_result_is_a_long_table_and_still_a_pair(model):
    had = LOG["item_id"][LOG["user_id"] == "u0"].iloc[0]
    top = pickle.loads(pickle.dumps(model.recommend(["u0", "guest"], 2, items=[had, 500])))
    items, scores = top
    assert items is top.items is top[0]
    assert scores is top.scores is top[1]
    assert pd.DataFrame(top).to_dict("list") == {
        "user_id": ["u0", "guest", "guest"],
        "item_id": [500, *items[1]],
        "rank": [1, 1, 2],
        "score": [scores[0, 0], *scores[1]],
    }
    assert pd.DataFrame(top)["item_id"].dtype == np.int64
    similar = pl.DataFrame(dict(model.similar_items([4, 5], 3)))
    assert similar.columns == ["item_id", "similar_item_id", "rank", "score"]
    assert similar["item_id"].to_list() == [4, 4, 4, 5, 5, 5]


def test_an_export_holds_no_text_of_its_users_and_answers_for_them(tmp_path):
    users = USERS.map("{}@example.org".format)
    log = LOG.assign(user_id=LOG["user_id"] + "@example.org", page="p@example.org", day=LOG.index)
    model = make(time="day").fit(log, users)
    model.save(path := tmp_path / "model", serving="float32")
    assert b"example" not in path.read_bytes()
    assert b"seen.times" not in path.read_bytes()
    loaded = load(path, "cpu")
    for other in (loaded, Scorer(path)):
        assert_array_equal(other.recommend(users).items, model.recommend().items)
        with pytest.raises(DataError, match="export cannot list its users"):
            other.recommend()

    guests = pd.DataFrame({"user_id": ["guest"], "club": ["c1@example.org"]})
    loaded.partial_fit(log[:3].assign(user_id="guest"), guests).save(path)
    assert load(path).user_ids_.tolist() == [None] * len(users) + ["guest"]
    assert measure_own_shelf(load(path), users["user_id"]) > 0.7

"""Encoded rows serve every model that has their encoder, and no other."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import DataError, Dataset, Encoder, Scorer, explain, load, measure_importance
from tests.logs import classifier
from tests.recommending import shop
from tests.tables import visits

TABLE, LABELS = visits(300)
CONTEXT, ITEMS = {"site": "news"}, TABLE.drop(columns="site")[:20]
STALE = "encoded for another model.*encode the table again"


@pytest.fixture(scope="module")
def old():
    params = {"n_epochs": 1, "joins": [("site", "zip")], "n_crosses": 2}
    return classifier(**params).fit(TABLE, LABELS)


@pytest.fixture(scope="module")
def new(old):
    table = TABLE.assign(site=TABLE["site"].replace("mail", "blog"))
    return copy.deepcopy(old).partial_fit(table, LABELS)


def serve(model, path, **options):
    model.save(path, **options)
    return Scorer(path)


CALLS = {
    "predict_proba": lambda model, scorer, data: model.predict_proba(data),
    "explain": lambda model, scorer, data: explain(model, data),
    "importance": lambda model, scorer, data: measure_importance(model.model_, data),
    "raw": lambda model, scorer, data: model.model_.raw(data),
    "predict": lambda model, scorer, data: model.model_.predict(data),
    "rank": lambda model, scorer, data: model.model_.rank([], data),
    "context": lambda model, scorer, data: model.model_.rank(next(data.cut(1)), [[1]]),
    "fit": lambda model, scorer, data: model.model_.fit(data, 1),
    "eval_set": lambda model, scorer, data: model.model_.fit(
        replace(data, encoder_id=None), 1, data
    ),
    "train_step": lambda model, scorer, data: model.model_.train_step(data),
    "pickled": lambda model, scorer, data: pickle.loads(pickle.dumps(model.model_)).raw(data),
    "Scorer.predict": lambda model, scorer, data: scorer.predict(next(data.cut(1))),
    "Scorer.predict_many": lambda model, scorer, data: scorer.predict_many(data),
    "Scorer.rank": lambda model, scorer, data: scorer.rank([], data),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_rows_from_before_an_update_are_refused_everywhere(old, new, path, call):
    scorer, data = serve(new, path), old.encoder_.transform(TABLE, LABELS)
    for model in (new, load(path, "cpu")):
        with pytest.raises(DataError, match=STALE):
            call(model, scorer, data)


def test_candidates_outlive_a_swap_only_if_the_encoder_stays(old, new, path):
    first = serve(old, path)
    candidates, expected = first.encode(ITEMS), first.rank(CONTEXT, ITEMS).scores
    for serving in (None, "float32", "float16"):
        ranking = serve(old, path, serving=serving).rank(CONTEXT, candidates)
        assert_allclose(ranking.scores, expected, atol=1e-3)
    swapped, moved = serve(new, path), pickle.loads(pickle.dumps(candidates.to("cpu")))
    for rows in (candidates, moved, moved.take(np.arange(3)), moved.with_offset(0)):
        with pytest.raises(DataError, match=f"^candidates was {STALE}"):
            swapped.rank(CONTEXT, rows)


def test_rows_stay_valid_through_files_pickles_and_slices(old, path):
    data, expected, scorer = old.encode(TABLE), old.decision_function(TABLE), serve(old, path)
    by_hand = Dataset.from_rows(data.to_rows())
    for rows in (data, data.take(np.arange(7)), pickle.loads(pickle.dumps(data)), by_hand):
        for model in (old, load(path, "cpu"), pickle.loads(pickle.dumps(old))):
            assert_allclose(model.model_.raw(rows), expected[: len(rows)], atol=1e-6)
        assert_allclose(scorer.predict_many(rows), old.predict_proba(rows)[:, 1], atol=1e-6)


def test_an_update_that_adds_no_feature_or_is_refused_keeps_rows_valid():
    table = TABLE[["site", "zip"]]
    model = classifier(n_epochs=1).fit(table, LABELS)
    data = model.encode(table)
    model.partial_fit(table, LABELS)
    with pytest.raises(DataError):
        model.partial_fit(table.assign(site="blog"), LABELS, eval_set=(table[["zip"]], LABELS))
    assert_allclose(model.model_.raw(data), model.decision_function(table))


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.assign(site=table["site"] + "s"),
        lambda table: table.assign(price=table["price"] * 2),
        lambda table: table.rename(columns={"site": "page"}),
    ],
)
def test_encoders_of_one_size_are_told_apart(change):
    one, other = Encoder().fit(TABLE), Encoder().fit(change(TABLE))
    assert one.n_features == other.n_features
    assert other.fingerprint != one.fingerprint == Encoder().fit(TABLE).fingerprint


def test_a_recommenders_candidates_are_refused_once_a_user_is_added(path):
    model = shop.make(n_epochs=1).fit(shop.LOG, items=shop.ITEMS)
    candidates, user = serve(model, path).encode([3, 4, 5]), {"user_id": "u1"}
    again = Scorer(path)
    assert_allclose(again.rank(user, candidates).scores, again.rank(user, [3, 4, 5]).scores)
    model.partial_fit(shop.LOG[:5].assign(user_id="newcomer"))
    with pytest.raises(DataError, match=STALE):
        serve(model, path).rank(user, candidates)

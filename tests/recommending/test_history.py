"""Recommending from what users have just taken, without training."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import DataError, Scorer
from ffm_gpu.recommending import fold_in, products
from tests.recommending.shop import LOG, USERS, draw_log, make, measure_own_shelf

GUESTS = list("abcd")
VISITS = pd.DataFrame({"user_id": GUESTS * 3, "item_id": range(12)})  # each from one shelf


@pytest.fixture(scope="module")
def model():
    return make(n_epochs=8).fit(LOG)


def test_new_users_get_other_items_like_theirs_and_the_model_stays(model, tmp_path):
    before = model.recommend(GUESTS)
    top = model.recommend(history=VISITS)
    assert measure_own_shelf(model, GUESTS, history=VISITS) == 1
    assert top["user_id"][::10].tolist() == GUESTS
    assert pd.DataFrame(top).merge(VISITS).empty
    kept = model.recommend(history=VISITS, exclude_seen=False)
    assert len(pd.DataFrame(kept).merge(VISITS)) == len(VISITS)
    assert_array_equal(model.recommend(GUESTS).scores, before.scores)

    model.save(tmp_path / "model", serving="float16")
    served = Scorer(tmp_path / "model").recommend(history=VISITS)
    assert_allclose(served.scores, top.scores, atol=1e-2)


def test_the_steps_approach_the_least_of_the_loss(model, monkeypatch):
    monkeypatch.setattr(fold_in, "_N_STEPS", 100)
    taken, items = [1, 5, 9], model.item_vectors(range(60)).astype(float)
    history = {"user_id": ["a"] * 3, "item_id": taken}
    top = model.recommend("a", 60, history=history, exclude_seen=False)
    vector = np.linalg.lstsq(items[top.items[0]], top.scores[0])[0]
    odds = np.exp(items @ vector) * ~np.isin(range(60), taken)
    penalty = model.best_params_["l2"] / 2 + 1 / 3
    gradient = odds @ items / odds.sum() - items[taken].mean(axis=0) + penalty * vector
    assert_allclose(gradient[:-1], 0, atol=1e-4)
    assert vector[-1] == pytest.approx(1, abs=1e-4)


def test_a_history_adds_to_a_known_users_past():
    log = draw_log(2000).assign(day=range(2000), page=["p", "q"] * 1000)
    others = (np.arange(len(USERS))[:, None] + 1) % 4 + 4 * np.arange(9, 15)
    changed = pd.DataFrame({"user_id": USERS["user_id"], "item_id": others.tolist()})

    def measure_other_shelf(model, **options):
        items = model.recommend(USERS, 3, exclude_seen=False, **options).items
        return (items % 4 == others[:, :1] % 4).mean()

    flat, recent = (make(time="day", recency=r, n_epochs=8).fit(log) for r in (0, 4))
    assert measure_other_shelf(flat) < measure_other_shelf(flat, history=changed) < 0.5
    assert measure_other_shelf(recent, history=changed, context={"page": "p"}) > 0.5
    assert_array_equal(flat.recommend(USERS, history=log).scores, flat.recommend(USERS).scores)


def test_an_answer_depends_on_no_other_user(model, monkeypatch):
    monkeypatch.setattr(products, "_HOST_SCORES", 1)
    users, history = [*USERS["user_id"][:40], "a", "e", "a"], pd.concat([VISITS, draw_log(50, 1)])
    scores = model.recommend(users, history=pd.concat([history, history])).scores
    alone = model.recommend("a", history=VISITS[VISITS["user_id"] == "a"]).scores[0]
    assert_allclose(scores[-3:], [alone, model.recommend("e").scores[0], alone], atol=1e-5)


def test_an_unknown_item_says_nothing_but_is_left_out(model):
    history = {"user_id": "a", "item_id": 500}
    with pytest.warns(UserWarning, match="no row with both a requested user and a known item"):
        top = model.recommend("a", 2, history=history, items=[500, 501])
    assert top.items.tolist() == [[501, None]]
    for nothing in ([], VISITS[:0]):
        assert_array_equal(model.recommend("a", history=nothing).items, model.recommend("a").items)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (VISITS[["item_id"]], "history has no column 'user_id'"),
        ([1, 5], "history is a list of ids; pass a table with 'user_id' and 'item_id'"),
        (VISITS.assign(liked=VISITS.index % 2), "history column 'liked' says yes or no"),
    ],
)
def test_a_bad_history_is_refused(model, history, message):
    with pytest.raises(DataError, match=message):
        model.recommend("a", history=history)


def test_one_record_may_list_a_users_items(model):
    top = model.recommend("b", history={"user_id": "b", "item_id": [1, 5, 9]})
    assert_array_equal(top.items, model.recommend("b", history=VISITS).items)

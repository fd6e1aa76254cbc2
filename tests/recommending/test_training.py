"""The step, the hold-out, the search, and their agreement across devices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import load
from ffm_gpu.backends import open_backend
from ffm_gpu.backends.rows import Rows
from ffm_gpu.params import Stopping
from ffm_gpu.recommending import products, softmax
from ffm_gpu.recommending.log import Log
from ffm_gpu.utils.arrays import move
from tests.recommending.shop import ITEMS, LOG, USERS, draw_log, make, measure_own_shelf


def test_a_step_follows_the_gradient_of_the_softmax():
    """With one batch, all items are candidates, so nothing is sampled."""
    users, items, weights = np.array([0, 0, 1, 2, 2]), np.array([0, 1, 1, 2, 3]), np.arange(1.0, 6)
    log = pd.DataFrame({"user_id": users, "item_id": items})
    params = {"device": "reference", "n_factors": 2, "l2": 0.1, "batch_size": 5}
    fitted = make(**params).fit(log, items={"item_id": range(4), "kind": list("abab")})
    model, sides = fitted.model_, fitted.retriever_.sides
    table, history = model.state.weights.table, Log(users, items, weights, np.zeros(5)).to_history()
    weights = (1 + np.log(weights)) / (1 + np.log(weights)).mean()
    queries, candidates = sides.make_queries(users, None), sides.make_items()

    def measure_loss(with_penalty):
        left = products.sum_vectors(table[:, 4:6], queries)
        scores = left @ products.sum_vectors(table[:, :2], candidates).T
        scores += np.log(np.bincount(items, weights))
        own, lacks = scores[range(5), items], np.ones((3, 4))
        lacks[users, items] = 0
        losses = np.log(np.exp(own) + (np.exp(scores) * lacks[users]).sum(axis=1)) - own
        for row in range(5 * with_penalty):
            for used in (queries.between(row, row + 1), candidates.take(items[[row]])):
                losses[row] += 0.05 * (table[used.features, :8] ** 2).sum()
        return weights @ losses

    gradient, before, loss = np.zeros((len(table), 8)), table.copy(), measure_loss(False)
    for cell in np.ndindex(gradient.shape):
        for sign in (1, -1):
            table[cell] = before[cell] + sign * 1e-6
            gradient[cell] += sign * measure_loss(True) / 2e-6
        table[cell] = before[cell]
    model.state.weights.state.clear()
    data = softmax.TrainingSet(history, history, sides, 0)
    softmax.train(model, data, Stopping(1))
    assert model.history[0].train_loss == pytest.approx(loss / 5)
    assert abs(gradient).max() > 0.1
    step = softmax._RATE * gradient / np.sqrt(softmax._INITIAL_ACCUMULATOR + gradient**2)
    assert_allclose((before - table)[:, :8], step, atol=1e-7)


def test_sampled_candidates_give_the_loss_of_all_items():
    rng = np.random.default_rng(0)
    log = {"user_id": np.arange(3000), "item_id": (1500 * rng.random(3000) ** 2).astype(int)}
    model = make(n_epochs=1, learning_rate_scale=1e-6, batch_size=200).fit(log)
    scores = model.user_vectors() @ model.item_vectors().T
    own = (model.user_vectors() * model.item_vectors(log["item_id"])).sum(axis=1)
    exact = (np.log(np.exp(scores).sum(axis=1)) - own).mean()
    assert model.history_[0].train_loss == pytest.approx(exact, abs=0.1)


def test_every_device_trains_and_recommends_alike(device, tmp_path):
    log = LOG.assign(rain=np.arange(len(LOG)) % 2, day=np.arange(len(LOG)))
    results = []
    for each in ("cpu", device):
        model = make(device=each, time="day", n_epochs=None, max_epochs=2, search=2, batch_size=200)
        model.set_params(roles={"rain": "category"})
        model.fit(log[:800], USERS, ITEMS).partial_fit(log[800:].assign(user_id="new"))
        model.save(tmp_path / "model")
        model = load(tmp_path / "model", each)
        top = model.recommend(context={"rain": 1}, exclude=[0, 1])
        fresh = model.recommend(["u1", "u2", "guest"], history=draw_log(200, 1))
        results.append([top.scores, model.similar_items().scores, model.item_vectors()[:, -1]])
        results[-1].append(fresh.scores)
    for expected, actual in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("top_k", [3, 70, 200])
def test_the_top_is_that_of_a_stable_sort(device, top_k, monkeypatch):
    for name in ("_HOST_SCORES", "_GPU_SCORES"):
        monkeypatch.setattr(products, name, 1)
    monkeypatch.setattr(products, "_MOST_TO_INSERT", 100)
    backend, rng = open_backend(device, 3), np.random.default_rng(0)
    queries, items = (rng.integers(-3, 4, size=(n, 3)).astype(backend.dtype) for n in (100, 150))
    is_excluded = rng.random((100, 150)) < np.linspace(0, 1, 100)[:, None]
    excluded = Rows(is_excluded.nonzero()[1], offsets=np.append(0, is_excluded.sum(1).cumsum()))
    with backend.activate():
        left, right = move(queries, backend.xp), move(items, backend.xp)
        best, scores = products.find_top(backend, lambda i, j: left[i:j], right, excluded, top_k)
    expected = np.where(is_excluded, -np.inf, queries @ items.T)
    expected = np.pad(expected, ((0, 0), (0, 50)), constant_values=-np.inf)
    order = np.argsort(-expected, kind="stable")[:, :top_k]
    assert_array_equal(scores, np.take_along_axis(expected, order, axis=1))
    assert_array_equal(best, np.where(scores > -np.inf, order, -1))


def test_each_users_latest_items_are_held_out_with_their_repeats():
    users, items = np.array([0, 0, 0, 0, 0, 0, 1]), np.array([3, 0, 1, 2, 3, 0, 5])
    log = Log(users, items, np.ones(7), np.array([8.0, 1, 2, 3, 7, 9, 0]))
    rest, held = log.split(0.25, seed=0)
    assert (held.items.tolist(), rest.items.tolist()) == ([3, 3], [0, 1, 2, 0, 5])


def test_recency_goes_by_the_order_within_each_user():
    log = Log(np.array([0, 0, 1, 1]), np.arange(4), np.ones(4), np.array([9e9, 5, 7, 7]))
    weights = log.weigh(2)
    assert_allclose(weights / weights[2], np.exp([0.5, -0.5, 0, 0]))


def test_a_search_keeps_up_with_changed_tastes_and_can_be_skipped_next_time():
    early, late = draw_log(1200, 1), draw_log(1200, 2)
    early["item_id"] = (early["item_id"] + 1) % len(ITEMS)
    log = pd.concat([early, late]).assign(when=pd.date_range("2024", periods=2400, freq="h"))
    model = make(n_epochs=None, max_epochs=8, search=4).fit(log)
    assert [trial.params["recency"] for trial in model.trials_[:2]] == [2, 4]
    assert {trial.params["l2"] for trial in model.trials_} != {model.trials_[0].params["l2"]}
    assert model.best_params_["recency"] >= 2
    assert model.best_params_["n_epochs"] == np.argmax([e.valid_metric for e in model.history_]) + 1
    assert measure_own_shelf(model) > 0.8 > measure_own_shelf(make(recency=0).fit(log))
    assert_array_equal(make(**model.best_params_).fit(log).item_vectors(), model.item_vectors())


def test_refitting_the_columns_changes_no_trained_vector():
    model = make().fit(LOG, USERS, ITEMS)
    model.model_.state.weights.table[1 : 1 + len(USERS), 8:14] += 1
    before = model.user_vectors()
    softmax.refit_columns(
        model.model_, model.retriever_.sides, np.arange(len(USERS)), np.arange(len(ITEMS))
    )
    assert_allclose(model.user_vectors(), before, atol=1e-5)
    new = model.user_vectors({"user_id": "new", "club": "c1"})[0]
    assert_allclose(new, model.user_vectors()[1::4].mean(axis=0), rtol=0.15)

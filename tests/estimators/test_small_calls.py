"""`partial_fit` carries its counts over from call to call."""

import numpy as np
import pandas as pd
import pytest

from ffm_gpu import (
    DataError,
    FFMClassifier,
    load,
)
from ffm_gpu.metrics import auc
from tests.logs import (
    chance,
    classifier,
    draw_labels,
)


def visits_by_user(n_users, as_text=True):
    rng = np.random.default_rng(0)
    user = rng.integers(n_users, size=24 * n_users)
    rows = pd.DataFrame({"user": user, "slot": rng.integers(3, size=len(user))})
    return rows.astype(str).radd("x") if as_text else rows, draw_labels(
        1.5 * rng.normal(size=n_users)[user]
    )


@pytest.mark.parametrize("as_text", [True, False])
def test_small_calls_learn_the_ids_that_are_frequent_over_all(as_text, tmp_path):
    (rows, labels), model = visits_by_user(500, as_text), classifier()
    for start in range(0, 10_000, 100):
        model.partial_fit(rows[start : start + 100], labels[start : start + 100])
        if start < 1000:
            model.save(tmp_path / "model")
            model = load(tmp_path / "model", "cpu")
    whole = classifier().fit(rows[:10_000], labels[:10_000])
    areas = [auc(labels[10_000:], chance(each, rows[10_000:])) for each in (model, whole)]
    assert areas[0] > areas[1] - 0.02


def test_counts_are_saved_but_not_exported_and_bad_input_adds_none(tmp_path):
    model = classifier().fit({"x": ["a"] * 8 + ["new"]}, [0, 1] * 4 + [1])
    with pytest.raises(DataError):
        model.partial_fit({"x": ["new"] * 9}, [1] * 9, eval_set=({"x": ["a"]}, [7]))
    model.partial_fit({"x": ["new"]}, [1])
    for serving, n_known in ((None, 2), ("float32", 1)):
        model.save(tmp_path / "model", serving=serving)
        later = load(tmp_path / "model", "cpu").partial_fit({"x": ["new"]}, [1])
        assert len(later.encoder_.fields[0][1].known) == n_known


def test_the_counts_of_rare_values_are_bounded(monkeypatch):
    monkeypatch.setattr("ffm_gpu.encoding.field_fitter.MAX_RARE_VALUES", 300)
    model = classifier()
    for call in range(8):
        model.partial_fit({"x": [f"{call} {n}" for n in range(98)] + ["a", "b"]}, [0, 1] * 50)
    ((_, field),) = model.encoder_.fields
    assert (len(field.known), sum(len(part.keys) for part in field.rare_counts)) == (2, 308)


def test_a_large_model_is_copied_only_when_the_rows_are_worth_it():
    model = classifier(n_epochs=1, min_count=1)
    model.fit({"x": np.arange(40_000).astype(str).astype(object) + "u"}, np.arange(40_000) % 2)
    tables = []
    for call in range(40):
        model.partial_fit({"x": [f"new {call} {n}" for n in range(200)]}, [0, 1] * 100)
        tables.append(model.model_.state.weights.table)
    assert len({id(table) for table in tables}) == 2
    assert model.summary({"x": [f"new {call} 0" for call in range(25)]})[0].unseen_share == 0


def test_a_log_in_the_order_of_time_teaches_hours_that_its_first_rows_lack():
    times = np.datetime64("2024-03-04T00:00") + np.arange(0, 14 * 24 * 60, 2)
    table = pd.DataFrame({"time": times.astype("datetime64[s]"), "site": "news"})
    labels = table["time"].dt.hour >= 18
    model = FFMClassifier(device="cpu", random_state=0)
    for rows in np.split(np.arange(len(table)), [20, *range(1000, len(table), 1000)]):
        model.partial_fit(table.iloc[rows], labels.iloc[rows], classes=[False, True])
    later = table.assign(time=table["time"] + pd.Timedelta(days=14))
    assert model.evaluate(later, labels)["auc"] > 0.99

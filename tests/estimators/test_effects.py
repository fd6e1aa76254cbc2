"""`values`: each value of a column, with its count and its effect."""

import pickle
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from ffm_gpu import FFMClassifier, FFMRegressor, SettingError, load
from ffm_gpu.cli import main
from tests.tables import visits

GOLDEN = Path(__file__).parents[1] / "golden"

regressor = partial(FFMRegressor, device="cpu", random_state=0, n_epochs=10)


def by_value(model, column, name="effect"):
    values = model.values(column).to_pydict()
    return dict(zip(values["value"], values[name], strict=True))


@pytest.mark.parametrize("normalize", [True, False])
def test_an_effect_is_the_mean_change_in_the_score(device, normalize):
    """In a table of all combinations, the columns vary on their own."""
    rows = product("aab", "ppqr", range(10))
    table = pd.DataFrame(rows, columns=["x", "y", "n"])
    targets = 50 * (table.x == "a") * (table.y == "p") + 3 * table.n
    model = regressor(device=device, normalize=normalize, n_epochs=3).fit(table, targets)
    predictions = pd.Series(model.predict(table))
    for column in table:
        means = predictions.groupby(table[column].astype(str)).mean() - predictions.mean()
        effects = by_value(model, column)
        assert_allclose([effects[value] for value in means.index], means, atol=1e-3)
        assert means.abs().max() > 1


@pytest.mark.parametrize("params", [{"joins": [("x", "y"), ("n", "x")]}, {"n_crosses": 4}])
def test_a_value_has_its_part_in_joins_and_crosses(params):
    table = pd.DataFrame([*product("aabc", "ppqr", range(10))] * 2, columns=["x", "y", "n"])
    targets = 20 * (table.x == "a") * (table.y == "p") + table.n + np.arange(320) % 7
    model = regressor(**params, n_epochs=1).fit(table, targets)
    factors = 0 * model.model_.get_weights()["factors"]  # Their pairs are only estimated.
    model.model_.set_weights(factors=factors)
    predictions = pd.Series(model.predict(table))
    for column in table:
        means = predictions.groupby(table[column].astype(str)).mean() - predictions.mean()
        effects = by_value(model, column)
        assert_allclose([effects[value] for value in means.index], means, atol=1e-4)


def test_each_role_has_its_values_and_counts(tmp_path):
    table, labels = visits(600)
    table = table.assign(
        tags=[["a", "b"], ["a"], []] * 200,
        size=3 * table.price.fillna(0) + labels,
        code=np.arange(600) % 3,
        vector=[[label + row % 3, row % 7] for row, label in enumerate(labels)],
    )
    roles = {"size": "value", "code": "hash", "vector": "vector", "price": "bins"}
    joins = [("site", "advert"), ("day.weekday", "price")]
    model = FFMClassifier(device="cpu", n_epochs=3, roles=roles, joins=joins, n_bins=2, n_crosses=2)
    model.set_params(time="none").fit(table, labels).save(tmp_path / "model")
    model = pickle.loads(pickle.dumps(load(tmp_path / "model", "cpu")))
    count = partial(by_value, model, name="count")

    assert model.values("site").column_names == ["value", "count", "effect"]
    assert list(count("site").items()) == [*table.site.value_counts().items(), ("(rare)", 0)]
    assert count("tags") == {"a": 400, "b": 200, "(missing)": 200, "(rare)": 0}
    (low, n_low), (high, n_high), *rest = count("price").items()
    assert (low[:2], high[:3]) == ("< ", ">= ")
    edge = float(low[2:])
    assert (n_low, n_high) == ((table.price < edge).sum(), (table.price >= edge).sum())
    assert dict(rest) == {"(missing)": table.price.isna().sum(), "(rare)": 0}
    assert list(count("day.weekday"))[:2] == ["Monday", "Tuesday"]
    assert count("day")["January"] == (table.day.dt.month == 1).sum()
    assert count("day")["2024-01-20"] == (table.day == "2024-01-20").sum()
    pairs = (table.site + " + " + table.advert.astype(str)).value_counts()
    assert count(("site", "advert")) == {**pairs, "(rare)": 0}
    assert f"Monday + {low}" in count("day.weekday+price")
    assert set(count("code").values()) == {None}
    assert len(count("code")) == 3
    assert by_value(model, "vector")["[0]"] > 0 < model.values("size")["effect"][0].as_py()


@pytest.mark.parametrize("name", ["estimator_1", "estimator_2"])
def test_an_older_file_says_that_it_lacks_names(name, capsys):
    path = GOLDEN / f"{name}.safetensors"
    model = load(path, "cpu")
    column = next(name for name, c in model.encoder_.columns.items() if c.role == "category")
    with pytest.warns(UserWarning, match="lacks the names"):
        tables = {name: model.values(name) for name in model.encoder_.columns}
    assert all(np.isfinite(table["effect"]).all() for table in tables.values())
    assert set(tables[column]["count"].to_pylist()) == {None}
    assert main(["info", str(path), "--column", column]) == main(["info", str(path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "lacks the names" in output
    assert "names of values lacking" in output


def test_a_search_and_a_checkpoint_keep_the_names(tmp_path):
    table, labels = visits(200)
    model = FFMClassifier(device="cpu", search=2, max_epochs=2)
    model.fit(table, labels, checkpoint=tmp_path / "run")
    for each in (model, load(tmp_path / "run", "cpu")):
        assert by_value(each, "site", "count") == {**table.site.value_counts(), "(rare)": 0}


def test_a_matrix_has_no_names():
    model = regressor(fields=[0, 1]).fit(sparse.csr_array(np.eye(2)), [0, 1])
    with pytest.raises(SettingError, match="not trained on a table"):
        model.values(0)

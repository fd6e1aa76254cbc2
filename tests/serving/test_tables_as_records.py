"""A table in the place of a record, and containers in the place of a value."""

from collections import deque
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import DataError, FFMRegressor, Scorer

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "site": RNG.choice(["news", "shop"], 200),
        "price": RNG.integers(5, size=200),
        "tags": RNG.choice(list("abc"), (200, 2)).tolist(),
    }
)
FORMS = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "arrow": pa.table,
    "batch": lambda frame: pa.table(frame).to_batches()[0],
    "dicts": lambda frame: frame.to_dict("records"),
    "structured": lambda frame: frame.to_records(index=False),
    "lists": lambda frame: frame.to_dict("list"),
    "series": lambda frame: dict(frame.items()),
}
CONTAINERS = [
    *(["news"], [], ("news",), {"news"}, frozenset(["news"]), {0: "news"}, range(1)),
    *(deque(["news"]), np.array(["news"]), pd.Series(["news"]), pd.Index(["news"])),
    *(pl.Series(["news"]), pa.array(["news"]), {0: "news"}.values()),
]


def serve(table, folder):
    model = FFMRegressor(n_epochs=3, device="cpu", random_state=0)
    model.fit(table, FRAME.price * (FRAME.site == "news")).save(folder / "model")
    return model, Scorer(folder / "model")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return serve(FRAME, tmp_path_factory.mktemp("served"))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_row_is_that_record_and_more_are_refused(served, form):
    model, scorer = served
    expected, items = model.predict(FRAME[:4]), FRAME[["price"]][:4]
    for row in range(4):
        table = FRAME[row : row + 1]
        assert_allclose([scorer.predict(form(table)), scorer.raw(form(table))], expected[row], 1e-5)
        context = table[["site", "tags"]]
        as_dict = scorer.rank(context.iloc[0].to_dict(), items)
        assert_array_equal(scorer.rank(form(context), items), as_dict)
    with pytest.raises(DataError, match=r"record has 2 rows; .* predict_many"):
        scorer.predict(form(FRAME[:2]))
    with pytest.raises(DataError, match=r"context has 2 rows; .* predict_many"):
        scorer.rank(form(FRAME[["site", "tags"]][:2]), items)


def test_a_row_of_a_structured_array_is_a_record(served):
    model, scorer = served
    assert_allclose(scorer.predict(FRAME.to_records()[5]), model.predict(FRAME)[5], 1e-5)


def test_a_list_in_a_list_column_stays_one_cell(served):
    model, scorer = served
    ranking = scorer.rank({"tags": FRAME.tags[0]}, FRAME[["site", "price"]][:1])
    assert_allclose(ranking.scores, model.predict(FRAME[:1]), atol=1e-6)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, pd.DataFrame])
def test_a_model_of_three_unnamed_columns_does_not_take_a_row_for_an_entry(tmp_path, form):
    cells = np.column_stack([FRAME.site == "news", FRAME.price, FRAME.price % 2])
    model, scorer = serve(cells, tmp_path)
    expected = model.predict(cells[:1])
    assert_allclose(scorer.predict(form(cells[:1])), expected, 1e-5)
    assert_allclose(scorer.predict([tuple(cells[0])]), expected, 1e-5)
    assert_allclose(scorer.rank(form(cells[:1, :1]), cells[:1, 1:]).scores, expected, atol=1e-6)
    with pytest.raises(DataError, match="predict_many"):
        scorer.predict(form(cells[:2]))


@pytest.mark.parametrize("cell", CONTAINERS, ids=lambda cell: type(cell).__name__)
def test_a_container_is_never_an_unseen_word(served, cell):
    model, scorer = served
    plain = FRAME.iloc[0].to_dict()
    record = plain | {"site": cell}
    for call in (
        lambda: scorer.predict(record),
        lambda: scorer.rank({"site": cell, "price": 1}, FRAME[["tags"]]),
        lambda: scorer.encode([record]),
        lambda: scorer.predict_many([plain, record]),
        lambda: model.predict([plain, record]),
    ):
        with pytest.raises(DataError, match="column 'site'"):
            call()


def test_the_index_of_a_dict_of_dicts_is_not_scored(served):
    _, scorer = served
    for call in (scorer.predict, scorer.predict_many):
        with pytest.raises(DataError, match="column 'site': it is a dict; pass its values"):
            call(FRAME[:1].to_dict())


def test_an_array_with_no_dimensions_is_refused_by_its_column(served):
    model, scorer = served
    cell = np.array("news")
    for call in (
        lambda: scorer.rank({"site": cell}, FRAME[["price", "tags"]]),
        lambda: scorer.rank({"tags": ["a"], "site": cell}, FRAME[["price"]]),
        lambda: model.predict({"site": cell, "price": [1], "tags": [["a"]]}),
    ):
        with pytest.raises(DataError, match=r"column 'site' is an array with no dim.*item\(\)"):
            call()


@pytest.mark.parametrize("form", [str, datetime.fromisoformat, pd.Timestamp])
@pytest.mark.parametrize(("usual", "odd"), [("Z", ""), ("", "Z")])
def test_of_mixed_zones_the_row_that_differs_from_training_is_named(tmp_path, form, usual, odd):
    times = [f"2024-01-0{1 + row % 9}T10:00{usual}" for row in range(len(FRAME))]
    _, scorer = serve({"seen": times}, tmp_path)
    for row in range(3):
        zones = [odd if place == row else usual for place in range(3)]
        with pytest.raises(DataError, match=f"row {row}, column 'seen'.* time zone"):
            scorer.predict_many([{"seen": form(f"2024-01-02T10:00{zone}")} for zone in zones])

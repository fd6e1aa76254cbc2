"""Labels, weights and offsets are read as other columns are."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import DataError, FFMClassifier, FFMRegressor, Files, load

ROWS = pd.DataFrame({"site": np.resize(["a", "b", "c"], 60)})
NUMBERS = {
    "rate": np.arange(60) / 800,
    "views": 1_234_567 - 20_000 * np.arange(60),
    "base": np.resize([-0.5, 0.25], 60),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(kind=FFMClassifier, **params):
    return kind(**{"n_epochs": 1, "random_state": 0, "device": "cpu"} | params)


def write_report(path, marks=",."):
    spellings = {"rate": "{:.3%}", "views": "{:,}", "base": "${:.2f}"}
    swap = str.maketrans(",.", marks)
    cells = {n: [spellings[n].format(x).translate(swap) for x in NUMBERS[n]] for n in NUMBERS}
    ROWS.assign(**cells).to_csv(path, index=False)


@pytest.mark.parametrize("marks", [",.", ".,"])
@pytest.mark.parametrize("kind", [FFMClassifier, FFMRegressor])
def test_a_reports_numbers_train_as_plain_ones(kind, marks):
    write_report("report.csv", marks)
    spelled, plain = (
        make(kind).fit(rows, "rate", "views", offset="base")
        for rows in ("report.csv", ROWS.assign(**NUMBERS))
    )
    assert_array_equal(*(each.model_.get_weights()["linear"] for each in (spelled, plain)))
    assert spelled.evaluate("report.csv", "rate") == pytest.approx(
        plain.evaluate(ROWS.assign(**NUMBERS), "rate"), nan_ok=True
    )


def test_the_first_file_settles_the_decimal_mark_for_the_next():
    ROWS.assign(y="1,5").to_csv("1.csv", index=False)
    ROWS.assign(y="1,500", other="x").to_csv("2.csv", index=False)
    model = make(FFMRegressor).fit(ROWS, np.full(60, 1.5))
    assert model.evaluate(["1.csv", "2.csv"], "y")["rmse"] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["12", "1,234"], "row 1, column 'y': got '1,234'; no cell shows which mark"),
        (["$1.50", "free"], "row 1, column 'y': got 'free'; use a finite number"),
        (["1,234.5", "2,345.5", "1.234,5"], "row 2, .* write all numbers of the column as 1,234.5"),
    ],
)
def test_an_unclear_number_is_refused(cells, message):
    with pytest.raises(DataError, match=message):
        make(FFMRegressor).fit(ROWS.assign(y=np.resize(cells, 60)), "y")


@pytest.mark.parametrize(
    "classes",
    [("view", "cart", "purchase"), ("None", "Low", "High"), ("1.1", "1.10", "1.2"), ("NA", "EU")],
)
def test_labels_in_memory_keep_their_classes(classes):
    rows = ROWS.assign(
        purchase=np.resize(classes, 60), site=np.resize(list("abc"[: len(classes)]), 60)
    )
    make(n_epochs=30).fit(rows, "purchase").save("model")
    model = load("model", "cpu").partial_fit(rows, "purchase", classes=classes)
    assert model.classes_.tolist() == sorted(classes)
    assert_array_equal(model.predict(rows), rows["purchase"])


@pytest.mark.parametrize("blank", [None, "", " "])
def test_a_blank_label_is_no_class(blank):
    labels = np.resize(np.array(["None", "Low", blank], dtype=object), 60)
    with pytest.raises(DataError, match=r"row 2, .* it is missing"):
        make().fit(ROWS.assign(y=labels), "y")


@pytest.mark.parametrize("source", [partial(Files, header=True), pd.read_csv])
def test_a_class_with_the_columns_name_is_told_from_a_repeated_header(source):
    text = ROWS.assign(y=np.resize(["yes", "no", "y"], 60)).to_csv(index=False)
    Path("log.csv").write_text(text)
    assert make().fit(source("log.csv"), "y").classes_.tolist() == ["no", "y", "yes"]
    Path("log.csv").write_text(9 * ROWS.assign(y=np.resize(["yes", "no"], 60)).to_csv(index=False))
    with pytest.raises(DataError, match="delete the repeated header"):
        make().fit(source("log.csv"), "y")

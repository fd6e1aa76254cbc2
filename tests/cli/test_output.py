"""The tables that `predict` and `recommend` write."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet

from ffm_gpu import FFM, Dataset
from ffm_gpu.cli import main
from tests.logs import classifier
from tests.recommending import shop

PLAIN = ["a\rb", "a\nb", "a\r\n", 'a,"b"', "-5", "+1.5e3", "-", "a=b", "007", "é😀", "'x"]
FORMULAS = ["=1+1", "+a", "-1+1", "@SUM(A1)", "\t=1", "\r-x", "-5\n=1"]
IDS = PLAIN + FORMULAS
SHOWN = PLAIN + [f"'{cell}" for cell in FORMULAS]
TABLE = pa.table({"id": IDS, "site": ["news", "shop", "mail"] * 6})


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet.write_table(TABLE, "test.parquet")
    model = classifier(n_epochs=1).fit(TABLE.drop_columns("id"), [0, 1, 0] * 6)
    model.save("model")
    return model


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main([*command.split(), "--device", "cpu"]) == status
        return capsys.readouterr().err

    return run


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(zip(*csv.reader(file), strict=True))


def test_each_id_has_its_own_row_and_no_formula_is_left(run, model):
    said = run("predict --id id test.parquet model out.csv")
    (_, *ids), (_, *scores) = read_csv("out.csv")
    assert (ids, said.count(".parquet")) == (SHOWN, 1)
    assert_allclose(np.array(scores, float), model.predict_proba(TABLE)[:, 1], rtol=1e-6)
    assert ".parquet" not in run("predict --id site test.parquet model plain.csv")
    assert Path("plain.csv").read_bytes().split(b"\n")[1] == f"news,{scores[0]}".encode()


def test_names_of_classes_are_kept_as_text_too(run):
    classifier(n_epochs=1).fit(TABLE.drop_columns("id"), ["=a", "b", "c"] * 6).save("model")
    for _ in range(2):
        assert ".parquet" in run("predict test.parquet model out.csv")
    assert [column[0] for column in read_csv("out.csv")] == ["'=a", "b", "c"]


def test_parquet_keeps_ids_exactly_and_replaces_only_predictions(run, model):
    for _ in range(2):
        assert "formula" not in run("predict --id id test.parquet model out.parquet")
    ids, scores = parquet.read_table("out.parquet").columns
    assert ids.to_pylist() == IDS
    assert_allclose(scores, model.predict_proba(TABLE)[:, 1], rtol=1e-6)
    pd.read_parquet("out.parquet").to_parquet("truth.parquet")
    assert "does not hold predictions" in run("predict --id id test.parquet model truth.parquet", 1)


def test_parquet_has_one_type_for_the_ids_of_all_files(run):
    parquet.write_table(pa.table({"id": [2**62 + 1], "site": ["news"]}), "number.parquet")
    run("predict --id id test.parquet number.parquet model out.parquet")
    assert parquet.read_table("out.parquet")["id"].to_pylist() == [*IDS, str(2**62 + 1)]
    said = run("predict --id id number.parquet test.parquet model out.parquet", 1)
    assert "column 'id' is int64 in the first rows" in said
    parquet.write_table(TABLE[:0], "empty.parquet")
    run("predict --id id empty.parquet model out.parquet")
    assert parquet.read_table("out.parquet").shape == (0, 2)


def test_libffm_text_is_scored_into_parquet(run):
    Path("rows").write_text("0:1:1 1:2:1\n")
    (model := FFM(2, 3, device="cpu")).save("plain")
    run("predict rows plain out.parquet")
    expected = model.predict(Dataset.from_ids([[1, 2]]))
    assert_allclose(parquet.read_table("out.parquet")["prediction"], expected, rtol=1e-6)


def test_recommendations_are_written_in_the_same_way(run):
    model = shop.make(n_epochs=1).fit({"user_id": IDS * 2, "item_id": np.arange(36) % 7})
    model.save("model")
    top = model.recommend(top_k=1)
    assert run("recommend model top.csv --top 1").count(".parquet") == 1
    assert list(read_csv("top.csv")[0][1:]) == SHOWN
    run("recommend model top.parquet --top 1")
    written = parquet.read_table("top.parquet").to_pydict()
    assert_allclose(written.pop("score"), top.scores[:, 0])
    assert written == {"user_id": IDS, "item_id": top.items[:, 0].tolist(), "rank": [1] * len(IDS)}

import codecs
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import FFMClassifier, FFMRegressor, load
from ffm_gpu.cli import main
from tests.tables import visits

X, Y = visits(400)
FRAME = X.assign(clicked=Y)
TEXT = FRAME.to_csv(index=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text(TEXT, encoding="utf-8")


@pytest.fixture
def run(capsys):
    def run(command):
        assert main([*command.split(), "--device", "cpu"]) == 0
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def estimator():
    return FFMClassifier(n_epochs=3, random_state=0, device="cpu").fit(X, FRAME.clicked)


def write(content):
    return lambda path: Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "save", "flags"),
    [
        ("a.csv", write(TEXT.encode()), ""),
        ("a.CSV", write(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n\r\n").encode()), ""),
        ("a.txt", write(TEXT.replace(",", " , ").strip().encode()), ""),
        ("a.csv", write(TEXT.replace("\n", ",\n").encode()), ""),
        ("a.csv", write(TEXT.replace("\n", "\n  \n").encode()), ""),
        ("a.csv.gz", write(gzip.compress(TEXT.encode())), ""),
        ("a.csv", write(TEXT.encode("utf-16")), "--encoding utf-16"),
        ("a.csv", lambda path: FRAME.to_csv(path, sep=";"), "--delimiter ;"),
        ("a.csv", lambda path: FRAME.to_csv(path, na_rep="N/A", quoting=1), ""),
        ("a.tsv", lambda path: FRAME.astype({"advert": float}).to_csv(path, sep="\t"), ""),
        ("a.parquet", FRAME.set_axis(FRAME.index**2).to_parquet, ""),
    ],
)
def test_any_form_of_a_table_gives_what_python_gives(run, estimator, name, save, flags):
    save(name)
    run(f"train -t 3 --label clicked {flags} {name} model")
    run(f"predict {flags} {name} model out")
    assert_allclose(np.loadtxt("out"), estimator.predict_proba(X)[:, 1], rtol=1e-6)


def test_models_move_between_python_and_the_command_line(run, estimator):
    expected = estimator.predict_proba(X)[:, 1]
    run("train -t 3 --label clicked train.csv model")
    assert_allclose(load("model", "cpu").predict_proba(pd.read_csv("train.csv"))[:, 1], expected)

    estimator.save("model")
    measures = estimator.evaluate(X, Y)
    assert run("predict train.csv model out") == [
        f"logloss = {measures['log_loss']:.5f}",
        f"auc = {measures['auc']:.5f}",
        f"predicted/actual = {measures['ratio']:.5f}",
    ]
    X.iloc[::-1, ::-1].to_csv("test.csv", index=False)
    assert run("predict test.csv model out") == []
    assert_allclose(np.loadtxt("out"), expected[::-1], rtol=1e-6)


@pytest.mark.parametrize(
    ("words", "classes"),
    [(["-1", "+1"], [-1, 1]), (["no", " yes"], ["no", "yes"]), (["0.1", "0.9"], [0, 1])],
)
def test_says_what_it_predicts(run, words, classes):
    X.assign(clicked=np.array(words)[Y]).to_csv("a.csv", index=False)
    lines = run("train --label clicked -p a.csv a.csv model")
    assert lines[0].split() == ["column", "role", "features", "memory", "rare", "unseen"]
    assert f"Predicting the probability that clicked is {classes[1]}." in lines
    assert load("model", "cpu").classes_.tolist() == classes


def test_flags_are_the_estimators_parameters(run):
    weights = 1 + np.arange(len(X)) % 3
    FRAME.assign(n=weights).to_csv("a.csv", index=False)
    flags = "--role zip=hash --role day=ignore --hash-size 9 --min-count 5 --bins 4 --coarse-bins 2"
    flags += " --class-weight balanced --negative-sampling-rate 0.5 --weight n -k 3 -t 2"
    assert run(f"train --quiet --label clicked {flags} a.csv model") == []
    model = load("model", "cpu")
    assert (model.roles, model.n_bins) == ({"zip": "hash", "day": "ignore"}, 4)
    assert_allclose(model.predict_proba(X), model.fit(X, Y, weights).predict_proba(X))


def test_training_skips_a_spreadsheets_empty_rows(run, estimator):
    Path("a.csv").write_text(TEXT.replace("\n", "\n,,,,,,\n", 3), encoding="utf-8")
    run("train -t 3 --label clicked a.csv model")
    assert_allclose(load("model", "cpu").predict_proba(X), estimator.predict_proba(X))


def test_regression(run):
    run("train --label advert --loss squared train.csv model")
    assert run("predict train.csv model out")[0].startswith("rmse = ")
    model = load("model", "cpu")
    assert isinstance(model, FFMRegressor)
    assert_allclose(np.loadtxt("out"), model.predict(FRAME))


def test_every_row_gets_a_prediction(run, capsys):
    FRAME[["site", "clicked"]].to_csv("a.csv", index=False)
    run("train -t 1 --label clicked a.csv model")
    for text, n_rows in (("site\nnews\n\nshop\n", 3), ("site\n", 0), ("site,clicked\na,?\n", 1)):
        Path("test.csv").write_text(text)
        assert main(["predict", "test.csv", "model", "out"]) == 0
        assert len(Path("out").read_text().splitlines()) == n_rows
    assert "not measured. test.csv row 2, column 'clicked'" in capsys.readouterr().err


def test_streams_many_files(run, estimator, monkeypatch):
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_BLOCK", 1)
    FRAME.to_parquet("b.parquet")
    flags = "--max-data-memory 64K"
    run(f"train {flags} --label clicked -p b.parquet train.csv b.parquet model")
    assert load("model", "cpu").score(X, Y) > 0.9
    estimator.save("model")
    assert run(f"predict {flags} b.parquet model out") == run("predict train.csv model whole")
    assert_allclose(np.loadtxt("out"), np.loadtxt("whole"), rtol=1e-6)


def test_trains_on_from_a_model(run, estimator):
    estimator.save("model")
    later = FRAME.replace("news", "video")
    later.to_csv("later.csv", index=False)
    expected = load("model", "cpu").set_params(n_epochs=1).partial_fit(later[X.columns], Y)
    run("train --from model --checkpoint saved later.csv model")
    assert_allclose(load("model", "cpu").predict_proba(later), expected.predict_proba(later))
    assert expected.encoder_.n_features > estimator.encoder_.n_features


@pytest.mark.parametrize(
    ("flags", "delimiter"),
    [
        ("--no-header --label 6", "\t"),
        (f"--columns {','.join(FRAME)} --label clicked --delimiter ~~", "~~"),
    ],
)
def test_a_model_remembers_a_file_without_a_header(run, estimator, flags, delimiter):
    for name, frame in (("train.txt", FRAME), ("test.txt", X)):
        text = frame.to_csv(sep="\t", header=False, index=False)
        Path(name).write_text(text.replace("\t", delimiter), encoding="utf-8")
    run(f"train train.txt -t 3 {flags} model")
    assert run("predict test.txt model out") == []
    assert_allclose(np.loadtxt("out"), estimator.predict_proba(X)[:, 1], rtol=1e-6)
    run("train --from model -p train.txt train.txt model")
    run("convert --to serving model served")
    assert run("predict train.txt --max-data-memory 64K served out")[0].startswith("logloss")
    run("info --rows test.txt model")


def test_writes_ids_beside_the_predictions(run, capsys, estimator, monkeypatch):
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_BLOCK", 1)
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_TEXT_CHUNK", 1000)
    estimator.save("model")
    ids = pd.DataFrame({"id": [f"00{10**19 + n}" for n in range(len(X))], "note": ' a,"b"'})
    X.join(ids).rename(columns=str.upper).to_csv("test.csv", index=False)
    command = "predict --id id --id note --max-data-memory 64K test.csv model"
    for output in ("out.csv", "out.csv", "out.csv.gz"):
        run(f"{command} {output}")
        written = pd.read_csv(output, dtype={"id": str})
        assert_allclose(written.pop("clicked"), estimator.predict_proba(X)[:, 1], rtol=1e-6)
        assert written.equals(ids)
    ids.assign(clicked=Y).to_csv("truth.csv", index=False)
    for other in ("train.csv", "truth.csv"):
        assert main([*command.split(), other]) == 1
        assert "would be overwritten" in capsys.readouterr().err


def test_draws_the_learning_curve(run):
    pytest.importorskip("matplotlib").use("agg")
    run("train -t 2 --label clicked --plot curve.svg train.csv model")
    assert "log loss" in Path("curve.svg").read_text()


@pytest.mark.parametrize(
    ("content", "command", "message"),
    [
        (TEXT, "train bad.csv model", "name the column to predict with --label"),
        (TEXT, "train --bins 4 bad.csv model", "--bins is for tables"),
        (TEXT, "train --label click bad.csv model", "no column 'click'; is it 'clicked'?"),
        (TEXT, "train --label advert --loss logistic bad.csv model", "is for two classes"),
        ("x,y\n1,2.5\n2,3\n3,7\n", "train --label y bad.csv model", "or --loss squared"),
        (TEXT, "train --label y absent.csv model", "absent.csv: No such file"),
        (TEXT, "train --label clicked --weight site bad.csv model", "row 2, column 'site'"),
        ("", "train --label y --role a=b bad.csv model", "The role of 'a' is 'b'"),
        ("", "train --label y --plot curve bad.csv model", "ends in .png"),
        ("", "train --label y bad.csv model", "bad.csv: it has no rows"),
        ("a,y\n", "train --label y bad.csv model", "bad.csv has no rows"),
        ("a y\n1 0\n", "train --label y bad.csv model", "pass their --delimiter"),
        ("a,0\nb,1\nc,0\n", "train --label y bad.csv model", "If it has no header, pass"),
        ("a,0\nb,1\nc,0\n", "train --label 0 bad.csv model", "seems to have no header"),
        ("a,0\n", "train --label y --columns a,b,y bad.csv model", "2 columns, but 3 are named"),
        ("a,0\n", "train --no-header bad.csv model", "--no-header is for tables"),
        ("a,y\nb,0\nc,1\nTotal: 2\n", "train --label y bad.csv model", "row of totals"),
        ("a,y\nkg,0/1\n2,0\n3,1\n", "train --label y bad.csv model", "row of units"),
        ("a,y\n" + "b,0\n" * 9999 + "é,1,1\n", "train --label y bad.csv model", "not utf-8"),
        ('[{"y": 1},\n{"y": 0}]', "train --label y bad.csv model", "JSON object on each line"),
        ("a,y\n1,0\n1,0,2\n", "train --label y bad.csv model", "has 2 cells, but '1,0,2' has 3"),
        ('y,a\n1,b\n0,"c\n1,d\n', "train --label y bad.csv model", "row 3: the quote before"),
        ('y,a\n1,"b\n0,a\n1,12" c\n0,a\n', "train --label y bad.csv model", "row 2: the quote"),
        ('a,y,b\nx,1,"b\nx,0,"c\nx,1,a\n', "train --label y bad.csv model", "row 2: the quote"),
        ("a,a,y\n1,2,0\n", "train --label y bad.csv model", "2 columns named 'a'"),
        ("a,y\n1,0\n2,\n", "train --label y bad.csv model", "row 3, column 'y': got ''"),
        ("a,y\né,0\n", "train --label y bad.csv model", "not utf-8 text; pass its --encoding"),
        ("a,y\n1,0\n", "train --label y bad.parquet model", "bad.parquet: Parquet magic bytes"),
        ("a,y\n1,0\n", "train --label y bad.csv.gz model", "pass a whole file"),
        ("site\nnews\n", "predict bad.csv model out", "bad.csv has no column 'advert'"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_is_one_line(capsys, estimator, content, command, message):
    estimator.save("model")
    for name in ("bad.csv", "bad.parquet", "bad.csv.gz"):
        Path(name).write_bytes(content.encode("utf-8" if content == TEXT else "cp1252"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_imports_only_what_the_input_needs():
    Path("train.ffm").write_text("1 0:1:1\n0 0:2:1\n")
    FRAME.assign(tags=[["a"]] * len(X)).to_parquet("train.parquet")
    script = """if True:
        import sys
        from ffm_gpu.cli import main
        for name, flags in [("ffm", []), *[(n, ["--label=clicked"]) for n in ("csv", "parquet")]]:
            assert main(["train", "--quiet", "-t1", "--device=cpu", *flags, f"train.{name}"]) == 0
            assert main(f"predict --device=cpu train.{name} train.{name}.model out".split()) == 0
            loaded = {"sklearn", "pandas", "matplotlib", "pyarrow"} & set(sys.modules)
            assert loaded == ({"pyarrow"} if flags else set()), (name, loaded)
    """
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": path}
    )

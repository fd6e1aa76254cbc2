import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ffm_gpu import FFM, Dataset, load, read_libffm, write_libffm
from ffm_gpu.cli import main
from ffm_gpu.metrics import log_loss
from tests.samples import assert_same_weights, clicks


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Training rows with scattered ids, and validation rows that contradict them."""
    monkeypatch.chdir(tmp_path)
    ids, labels = clicks(100)
    write_libffm(Dataset.from_ids(ids * 2**36, labels), "train.ffm")
    write_libffm(Dataset.from_ids(ids * 2**36, 1 - labels), "valid.ffm")


@pytest.fixture
def run(capsys):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out.splitlines()

    return run


def test_a_libffm_script_works(run, device):
    flags = f"-l 0.001 -k 3 -t 4 -r 0.1 -s 2 --no-norm --deterministic --device {device}"
    table = run(f"train {flags} -p valid.ffm train.ffm")
    assert table[0] == "iter   tr_logloss   va_logloss      tr_time"
    assert [line.split()[0] for line in table[1:]] == ["1", "2", "3", "4"]

    data = read_libffm("train.ffm")
    settings = {"l2": 0.001, "n_factors": 3, "learning_rate": 0.1, "normalize": False}
    model = FFM.for_data(data, device="reference", random_state=0, **settings)
    model.fit(data, n_epochs=4)
    assert_same_weights(load("train.ffm.model", "cpu").get_weights(), model.get_weights(), 1e-5)

    (summary,) = run(f"predict --device {device} valid.ffm train.ffm.model out")
    np.testing.assert_allclose(np.loadtxt("out"), model.predict(data), rtol=1e-5)
    assert summary == f"logloss = {log_loss(1 - data.labels, np.loadtxt('out')):.5f}"
    assert float(summary.split()[-1]) == pytest.approx(float(table[-1].split()[2]), abs=2e-5)


@pytest.mark.parametrize("flags", ["", "-t 15 --auto-stop"])
def test_stops_early(run, flags):
    table = run(f"train {flags} -p valid.ffm train.ffm model")
    assert len(table) == 5
    assert table[-1] == "Auto-stop. Use model at 1th iteration."


def test_holds_rows_out_without_a_count_or_a_file(run):
    assert "va_logloss" in run("train train.ffm model")[0]
    assert "va_logloss" not in run("train -t 1 train.ffm model")[0]
    assert run("train --quiet train.ffm model") == []


def test_predicts_rows_without_labels_and_with_unknown_ids(run):
    run("train -t 1 train.ffm model")
    Path("test.ffm").write_text("0:77:1 9:0:1\n")
    assert run("predict test.ffm model out") == []
    bias = load("model", "cpu").get_weights()["bias"]
    assert np.loadtxt("out") == pytest.approx(1 / (1 + np.exp(-bias)))


def test_regression(run):
    Path("prices.ffm").write_text("250 0:1:1\n750 0:2:1\n" * 50)
    assert "tr_loss" in run("train --loss squared -t 20 prices.ffm model")[0]
    assert run("predict prices.ffm model out")[0].startswith("rmse = ")
    np.testing.assert_allclose(np.loadtxt("out")[:2], [250, 750], atol=25)


def test_the_demo_beats_a_constant_on_later_flights(run):
    constant, ours = (line.split() for line in run("demo")[-2:])
    assert float(ours[1]) < float(constant[1]) - 0.01  # The weather of later days is unknown.
    assert float(ours[2]) > 0.6


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("", "train absent.ffm model", "absent.ffm: No such file"),
        ("", "train bad.ffm model", "bad.ffm has no rows"),
        ("1\n", "train bad.ffm model", "bad.ffm has no entries"),
        ("0:1:1\n", "train bad.ffm model", "labels are missing"),
        ("1 0:1:1\n1 3:7\n", "train bad.ffm model", "bad.ffm line 2: got '3:7'"),
        ("1 0:1:1\n2 0:1:1\n", "train bad.ffm model", "bad.ffm row 1: got the label 2"),
        ("2 0:1:1\n", "train -p bad.ffm train.ffm model", "bad.ffm row 0: got the label 2"),
        ("bad", "train bad.ffm absent/model", "absent/model: No such file"),
        ("bad", "train bad.ffm absent/", "absent/: Is a directory"),
        ("bad", "train -k 0 bad.ffm model", "n_factors is 0"),
        ("bad", "train -t 0 bad.ffm model", "n_epochs is 0"),
        ("", "train -r 0 train.ffm model", "learning_rate is 0"),
        ("", "train -l -1 train.ffm model", "l2 is -1"),
        ("", "train -r 1e30 train.ffm model", "diverged"),
        ("", "train --device cuda:99 train.ffm model", "cuda"),
        ("", "train train.ffm ./train.ffm", "would be overwritten"),
        ("", "predict train.ffm absent model", "absent: No such file"),
        ("", "predict train.ffm valid.ffm model", "valid.ffm is not a whole model"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(capsys, text, command, message):
    Path("bad.ffm").write_text(text)
    if command.startswith("train"):
        FFM(1, 1, device="reference").save("model")
    else:
        Path("model").write_text("0.5\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_unknown_flag_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--fast", "train.ffm"])
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_runs_without_cupy():
    script = "import sys; sys.modules['cupy'] = None; import ffm_gpu.__main__"
    command = [sys.executable, "-c", script, "train", "-t", "1", "train.ffm"]
    subprocess.run(command, check=True, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    assert load("train.ffm.model", "cpu").n_features == 12


@pytest.mark.parametrize(
    "command",
    ["train train.ffm valid.ffm", "predict train.ffm a b", "predict train.ffm a valid.ffm"],
)
def test_swapped_arguments_overwrite_nothing(run, capsys, command):
    for name in "ab":
        run(f"train -t 1 train.ffm {name}")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    assert "would be overwritten" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_predictions_append_to_a_redirected_descriptor(run):
    run("train -t 1 train.ffm model")
    Path("log").write_text("keep\n")
    with Path("log").open("a") as log:
        for _ in range(2):
            run(f"predict valid.ffm model /dev/fd/{log.fileno()}")
    lines = Path("log").read_text().splitlines()
    assert (lines[0], len(lines)) == ("keep", 201)


def test_rows_of_unknown_ids_get_a_warning(run, capsys):
    run("train -t 1 train.ffm model")
    Path("test.ffm").write_text("".join(f"0:{row + 1}:1\n" for row in range(50)))
    assert main(["predict", "test.ffm", "model", "out"]) == 0
    assert "scores alike" in capsys.readouterr().err

"""The command line on many files, and when it is killed, interrupted or run day after day."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ffm_gpu import FFM, Dataset, load, read_libffm, write_libffm
from ffm_gpu.cli import main, training
from ffm_gpu.metrics import log_loss
from tests import peers
from tests.samples import assert_same_weights, click_data, clicks


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in range(3):
        write_libffm(click_data(1000, seed=day), f"day{day}.ffm")


def run(command):
    return main([*command.split(), "--device", "cpu"])


def test_many_files_train_and_predict_in_order(capsys):
    assert run("train -t 2 --max-data-memory 64K day0.ffm day1.ffm day2.ffm listed") == 0
    assert run("train -t 2 --max-data-memory 64K day?.ffm matched") == 0
    model = load("listed", "cpu")
    assert_same_weights(load("matched", "cpu").get_weights(), model.get_weights())

    assert run("predict --max-data-memory 64K day2.ffm day0.ffm listed out") == 0
    days = [read_libffm(name) for name in ("day2.ffm", "day0.ffm")]
    expected = np.concatenate([model.predict(day) for day in days])
    np.testing.assert_array_equal(np.loadtxt("out", dtype=np.float32), expected)
    loss = log_loss(np.concatenate([day.labels for day in days]), expected)
    assert capsys.readouterr().out.endswith(f"logloss = {loss:.5f}\n")


@pytest.mark.parametrize("names", ["day0.ffm day1.ffm day2.ffm", "--label y part-0 part-1"])
def test_the_last_file_of_a_pattern_is_not_taken_for_the_model(capsys, names):
    for name in ("part-0", "part-1"):
        Path(name).write_text("y,x\n1,a\n0,b\n")
    assert run(f"train {names}") == 1
    assert f"{names.split()[-1]} holds data and would be overwritten" in capsys.readouterr().err


def test_a_killed_run_ends_as_an_unbroken_one():
    flags = "train -t 30 --quiet --max-data-memory 64K day?.ffm"
    command = [sys.executable, "-m", "ffm_gpu", *flags.split(), "model", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    saving = ["--checkpoint", "run", "--checkpoint-every", "0"]
    with subprocess.Popen([*command, *saving], env=environment) as process:
        while process.poll() is None and not Path("run").exists():
            time.sleep(0.001)
        while process.poll() is None and load("run", "cpu")._state.n_epochs < 2:
            time.sleep(0.001)
        process.kill()
    assert not Path("model").exists()
    assert run(f"{flags} model --checkpoint run") == run(f"{flags} unbroken") == 0
    assert Path("model").read_bytes() == Path("unbroken").read_bytes()
    assert sorted(path.name for path in Path().iterdir())[3:] == ["model", "unbroken"]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [("new", "new"), ("old", "old.interrupted"), ("old --checkpoint run", "run")],
)
def test_ctrl_c_leaves_a_model_beside_any_finished_one(capsys, monkeypatch, flags, kept):
    run("train -t 1 day1.ffm old")
    old = Path("old").read_bytes()
    monkeypatch.setattr(
        training, "LossTable", lambda _: lambda _: signal.raise_signal(signal.SIGINT)
    )
    assert run(f"train -t 9 day0.ffm {flags}") == 130
    assert f"ffm-gpu: interrupted; {kept} holds the model so far" in capsys.readouterr().err
    data = read_libffm("day0.ffm")
    assert log_loss(data.labels, load(kept, "cpu").predict(data)) < 0.6
    assert Path("old").read_bytes() == old


def test_a_disk_without_room_for_the_model_is_found_before_training(capsys, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert run("train day0.ffm model") == 1
    assert capsys.readouterr() == (
        "",
        "ffm-gpu: model needs 0.0 MB, but its disk has 0.0 MB free; "
        "make room, or name a file on another disk.\n",
    )


def test_from_grows_yesterdays_model_in_place(capsys):
    ids, labels = clicks(500)
    write_libffm(today := Dataset.from_ids(ids + 6, labels), "today.ffm")
    assert run("train -k 3 -t 2 day0.ffm model") == 0
    expected = load("model", "cpu")
    expected.partial_fit(today)
    assert run("train -k 3 --from model today.ffm model") == 0
    assert_same_weights(load("model", "cpu").get_weights(), expected.get_weights())
    assert expected.n_features == 18

    assert run("train -k 8 --from model today.ffm model") == 1
    assert "-k differs from the setting of model" in capsys.readouterr().err


@pytest.mark.parametrize("name", [peers.LIBFFM, peers.XLEARN])
def test_from_takes_a_peers_model(name):
    write_libffm(Dataset.from_rows([[(0, 10**6, 1.0), (40, 10**7, 1.0)]], [1]), "new.ffm")
    assert run(f"train -r 0.1 --from {peers.model_path(name)} new.ffm model") == 0
    model, old = load("model", "cpu"), peers.load_peer(name)
    assert isinstance(model, FFM)
    assert (model.n_features, model.settings.learning_rate) == (old.n_features + 2, 0.1)

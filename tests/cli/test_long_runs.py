"""The command line on many files, and when it is killed, interrupted or run day after day."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from ffm_gpu import FFM, Dataset, load, read_libffm, write_libffm
from ffm_gpu.cli import main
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


@pytest.mark.parametrize("command", ["train day0.ffm", "predict day0.ffm model", "convert model"])
@pytest.mark.parametrize("name", ["day1.ffm", "clicks.2024-01-03", "t.csv.gz", "t.csv.zst"])
def test_no_data_is_taken_for_an_output(capsys, command, name):
    run("train -t 1 day0.ffm model")
    if name != "day1.ffm":
        with pa.output_stream(name) as file:
            file.write(b"1,2\n0,3\n")
    before = Path(name).read_bytes()
    assert run(f"{command} {name}") == 1
    assert f"{name} does not hold" in capsys.readouterr().err
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "command",
    ["train -t 1 day0.ffm out", "predict day0.ffm model out.gz", "convert --to onnx model out"],
)
def test_an_earlier_output_and_its_drafts_are_replaced(command):
    run("train -t 1 day0.ffm model")
    assert run(command) == 0
    (temporary := Path(f".{command.split()[-1]}.0123abcd.tmp")).write_text("half")
    assert run(command) == 0
    assert not temporary.exists()


def test_measures_stay_out_of_piped_predictions(capfd):
    run("train --quiet -t 1 day0.ffm model")
    assert run("predict day0.ffm model /dev/stdout") == 0
    out, err = capfd.readouterr()
    assert len([float(line) for line in out.splitlines()]) == 1000
    assert err.startswith("logloss = ")


def test_info_measures_on_streamed_rows(capsys):
    run("train --quiet -t 1 day0.ffm model")
    reports = []
    for flags in ("", "--max-data-memory 64K"):
        assert run(f"info --rows day?.ffm {flags} model") == 0
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1]


def test_a_killed_run_ends_as_an_unbroken_one():
    flags = "train -t 30 --quiet --max-data-memory 64K day?.ffm"
    command = [sys.executable, "-m", "ffm_gpu", *flags.split(), "model", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    saving = ["--checkpoint", "run", "--checkpoint-every", "0"]
    with subprocess.Popen([*command, *saving], env=environment) as process:
        while process.poll() is None and not Path("run").exists():
            time.sleep(0.001)
        while process.poll() is None and load("run", "cpu").state.n_epochs < 2:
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
        "ffm_gpu.cli.reports.LossTable", lambda *_: lambda _: signal.raise_signal(signal.SIGINT)
    )
    assert run(f"train -t 9 day0.ffm {flags}") == 130
    assert f"ffm-gpu: interrupted; {kept} holds the model so far" in capsys.readouterr().err
    data = read_libffm("day0.ffm")
    assert log_loss(data.labels, load(kept, "cpu").predict(data)) < 0.6
    assert Path("old").read_bytes() == old


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_cut_the_last_save_short(capsys, monkeypatch, number):
    save = FFM.save
    monkeypatch.setattr(
        FFM, "save", lambda *given, **options: (signal.raise_signal(number), save(*given))
    )
    assert run("train -t 2 day0.ffm model") == 130
    assert "interrupted; model holds the finished model" in capsys.readouterr().err
    assert load("model", "cpu").state.n_epochs == 2
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_from_keeps_the_column_of_weights():
    Path("rows.csv").write_text("y,x,w\n" + "1,a,1\n0,a,9\n" * 200)
    assert run("train -t 3 --label y --weight w rows.csv model") == 0
    assert run("train -t 3 --from model rows.csv model") == 0
    assert load("model", "cpu").predict_proba({"x": ["a"]})[0, 1] == pytest.approx(0.1, abs=0.03)


def test_from_may_start_to_forget(capsys):
    ids, labels = clicks(500)
    write_libffm(Dataset.from_ids(ids + 6, labels), "today.ffm")
    assert run("train -t 1 day0.ffm model") == 0
    assert run("train --forget-after 1000 --from model today.ffm model") == 0
    assert load("model", "cpu").n_features == 18
    assert run("train --from model today.ffm model") == 0
    assert load("model", "cpu").n_features == 12
    assert run("train --forget-after 0 --from model today.ffm model") == 1
    assert "forget_after is 0" in capsys.readouterr().err


def test_from_adds_a_column_in_its_role_and_info_names_its_values(capsys):
    Path("old.csv").write_text("y,x\n" + "1,a\n0,b\n" * 20)
    Path("new.csv").write_text("y,x,z\n" + "1,c,7\n0,b,8\n0,b,8\n" * 20)
    assert run("train -t 1 --label y --role x=category --forget-after 60 old.csv model") == 0
    assert run("train -t 9 --role z=category --from model new.csv model") == 0
    assert run("train --role z=hash --from model new.csv model") == 1
    assert run("predict old.csv model out") == 0
    assert "--role differs" in capsys.readouterr().err
    assert main(["info", "model", "--column", "x"]) == 0
    title, _, *lines = capsys.readouterr().out.splitlines()
    assert title == "The strongest of 3 values of x, by their effect on the logit that y is 1:"
    values, counts, effects = zip(*map(str.split, lines), strict=True)
    assert dict(zip(values, counts, strict=True)) == {"(rare)": "20", "b": "60", "c": "20"}
    assert (np.diff(abs(np.array(effects, dtype=float))) <= 0).all()
    assert main(["info", "model", "--column", "z", "--top", "1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert main(["info", "model", "--column", "w"]) == 1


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
    assert run(f"train -r 0.1 --norm --from {peers.model_path(name)} new.ffm model") == 0
    model, old = load("model", "cpu"), peers.load_peer(name)
    assert isinstance(model, FFM)
    assert (model.n_features, model.settings.learning_rate) == (old.n_features + 2, 0.1)


def test_an_update_reports_its_rows_and_refuses_broken_labels(capsys):
    assert run("train -t 2 day0.ffm model") == 0
    day, before = read_libffm("day1.ffm"), Path("model").read_bytes()
    loss = log_loss(day.labels, load("model", "cpu").predict(day))
    write_libffm(Dataset(day.rows, 0 * day.labels), "broken.ffm")
    assert run("train --from model broken.ffm model") == 1
    assert "broken.ffm: the labels look broken" in capsys.readouterr().err
    assert Path("model").read_bytes() == before
    assert run("train --from model --no-check-labels broken.ffm other") == 0
    assert run("train --from model day1.ffm model") == 0
    assert f"Before training on these rows: loss {loss:.5f}, ratio " in capsys.readouterr().out

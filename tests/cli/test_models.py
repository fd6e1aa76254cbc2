"""`convert` and `info`, and `predict` on other programs' models."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ffm_gpu import load, measure_importance, write_libffm
from ffm_gpu.cli import main
from tests.peers import FOLDER, LIBFFM, NAMES, XLEARN, assert_as_printed, model_path, read_rows
from tests.samples import click_data
from tests.tables import visits


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / "test.ffm", "test.ffm")
    shutil.copy(model_path(LIBFFM), "libffm")
    shutil.copy(model_path(XLEARN), "xlearn")


@pytest.fixture
def run(capsys):
    def run(command):
        assert main(command.split()) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("name", NAMES)
def test_predicts_with_a_peers_model(run, name):
    shutil.copy(model_path(name), "model")
    run(f"predict --raw {'--no-norm' if 'nonorm' in name else '--norm'} test.ffm model out")
    assert_as_printed(name, np.loadtxt("out"))


def test_converts_in_both_directions(run):
    run("convert libffm ours")
    run("convert ours back")
    assert Path("back").read_bytes() == Path("libffm").read_bytes() != Path("ours").read_bytes()


@pytest.mark.parametrize("form", ["ffm-gpu", "serving"])
def test_a_converted_xlearn_model_needs_no_flag(run, form):
    run(f"convert --norm --to {form} xlearn ours")
    assert_as_printed(XLEARN, load("ours", "cpu").raw(read_rows()))
    assert f"optimizer state {'no' if form == 'serving' else 'yes'}" in run("info ours")


@pytest.mark.parametrize("flag", ["--norm", "--no-norm"])
def test_an_xlearn_model_trains_on_as_the_flag_says(run, flag):
    run(f"train {flag} --from xlearn test.ffm ours")
    assert load("ours", "cpu").settings.normalize == (flag == "--norm")


@pytest.mark.parametrize(("form", "error"), [("serving-16", 5e-3), ("libffm-scalar", 0)])
def test_converts_to_the_other_formats(run, form, error):
    run(f"convert --to {form} libffm out")
    assert Path("out").read_bytes() != Path("libffm").read_bytes()
    found, expected = (load(path, "cpu").raw(read_rows()) for path in ("out", "libffm"))
    np.testing.assert_allclose(found, expected, rtol=0, atol=error)


def test_the_suffix_chooses_onnx(run):
    onnx = pytest.importorskip("onnx", reason="needs the extra onnx")
    run("convert libffm model.onnx")
    onnx.checker.check_model("model.onnx")


def test_info_on_a_peers_model(run):
    lines = run("info xlearn")
    expected = {"written by xLearn", "bytes 6,784", "n_params 841", "normalize not recorded"}
    assert expected <= set(lines)
    assert lines[-1].endswith("pass --rows FILE.")
    strongest = measure_importance(load("libffm", "cpu"), read_rows()).strongest(3)
    expected = ["{} {} {:.4g}".format(*pair) for pair in strongest]
    assert run("info --rows test.ffm --top 3 libffm")[-3:] == expected


def test_info_names_the_planted_pair_of_libffm_text(run):
    write_libffm(click_data(400), "train.ffm")
    run("train train.ffm model")
    assert run("info --top 1 model")[-1].startswith("0 1 ")


@pytest.mark.parametrize("flags", ["", "--rows visits.csv --plot map.svg"])
def test_info_names_the_planted_pair_of_a_table(run, flags):
    frame, labels = visits(600)
    frame.assign(click=labels).to_csv("visits.csv", index=False)
    run("train --label click visits.csv model")
    lines = run(f"info --top 1 {flags} model")
    assert "predicts the probability that click is 1" in lines
    assert lines[-1].startswith("site advert ")
    assert Path("map.svg").exists() == bool(flags)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict test.ffm xlearn out", "(--no-norm)"),
        ("predict --no-norm test.ffm libffm out", "records normalize=True"),
        ("predict libffm test.ffm out", "check the order of the files"),
        ("convert --norm --to libffm xlearn out", "bias and linear weights"),
        ("convert libffm ./libffm", "would be overwritten"),
        ("convert absent out", "absent: No such file"),
        ("info --rows test.ffm xlearn", "(--no-norm)"),
        ("train --from xlearn test.ffm out", "(--no-norm)"),
        ("train --no-norm --from libffm test.ffm out", "--no-norm differs"),
        ("info --top 0 libffm", "--top is 0"),
        ("info --plot map.png libffm", "pass --rows FILE"),
        ("info .", "Is a directory"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(capsys, command, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before

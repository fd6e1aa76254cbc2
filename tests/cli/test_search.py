"""`train --search`, `--metric`, `--join` and `--cv`."""

import shlex
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import DataError, Dataset, load, write_libffm
from ffm_gpu.cli import main
from ffm_gpu.cli.folds import Folds
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.timeline import Timeline
from tests.search.test_search import draw_log

TABLE, LABELS = draw_log(0, 3000)
TABLE = TABLE.rename(columns={"user": "user's id"})
DATA = Dataset.from_ids(
    np.stack([40 * n + TABLE[name].factorize()[0] for n, name in enumerate(TABLE)], axis=1), LABELS
)


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(y=LABELS).to_csv("log.csv", index=False)
    write_libffm(DATA, "log.ffm")

    def run(flags, status=0):
        assert main(["train", "--device", "cpu", *shlex.split(flags)]) == status
        return "".join(capsys.readouterr()).splitlines()

    return run


def find_line(lines, start):
    return next(line for line in lines if line.startswith(start))


def test_a_table_is_searched_and_the_printed_flags_repeat_its_model(train):
    flags = find_line(train("--label y log.csv first"), "Chose: ").removeprefix("Chose: ")
    assert "user's id,item" in shlex.split(flags)
    assert not any(line.startswith("trial") for line in train(f"--label y {flags} log.csv second"))
    assert_array_equal(*(load(name).predict_proba(TABLE) for name in ("first", "second")))
    train(f"--from first {flags} log.csv third")


def test_the_printed_flags_can_join_a_name_with_a_comma(train):
    TABLE.assign(y=LABELS).rename(columns={"item": "item, sku"}).to_csv("log.csv", index=False)
    flags = find_line(train("--search 3 --label y log.csv first"), "Chose: ")[7:]
    train(f"--label y {flags} log.csv second")
    assert load("second").joins == [("user's id", "item, sku")]


def test_text_is_searched_only_on_request(train):
    assert train("log.ffm single")[0].startswith("iter")
    lines = train("--search 6 --metric auc log.ffm first")
    assert lines[0].split()[:2] == ["trial", "va_auc"]
    assert (lines[6].split()[0], lines[7]) == ("6", "")
    assert "va_auc" in find_line(lines, "iter")
    train(f"--metric auc {find_line(lines, 'Chose: ')[7:]} log.ffm second")
    assert_array_equal(*(load(name).predict(DATA) for name in ("first", "second")))


@pytest.mark.parametrize("rows", ["--label y log.csv", "--search 9 log.ffm"])
def test_ctrl_c_in_a_search_saves_its_best_model(train, monkeypatch, rows):
    monkeypatch.setattr(
        "ffm_gpu.cli.reports.TrialTable", lambda _: lambda _: signal.raise_signal(signal.SIGINT)
    )
    lines = train(f"--forget-after 999 {rows} model", status=130)
    assert "model holds the model so far" in lines[-1]
    assert getattr(load("model"), "model_", load("model")).forget_after == 999
    assert "repeat the command" in train(f"--checkpoint run {rows} other", status=130)[-1]
    monkeypatch.setattr("ffm_gpu.cli.reports.TrialTable", lambda _: print)
    assert train(f"--checkpoint run {rows} other")[0].startswith("Trial(number=1")
    assert not Path("run").exists()


@pytest.mark.parametrize("rows", ["--no-search --label y log.csv", "log.ffm"])
def test_cross_validation_measures_each_fold_and_then_trains_on_all_rows(train, rows):
    kind, *printed = train(f"--quiet -t 30 -k 16 --cv 3 {rows} model")
    assert kind == "Cross-validating on 3 random folds."
    lines = [line.split() for line in printed]
    assert [line[0] for line in lines] == ["fold", "1", "2", "3", "mean", "std"]
    assert lines[0][1:] == ["log_loss", "auc", "ratio"]
    areas = [float(line[2]) for line in lines[1:]]
    assert areas[3] == pytest.approx(np.mean(areas[:3]), abs=1e-5)
    assert 0.55 < areas[3] < 0.8  # On its training rows, the model has over 0.9.
    train(f"-t 30 -k 16 {rows} plain")
    assert Path("model").stat().st_size == pytest.approx(Path("plain").stat().st_size, abs=200)


def test_copies_stay_in_one_fold(train):
    noise = np.random.default_rng(7).integers(2, size=len(TABLE))
    TABLE.assign(y=noise).iloc[[*range(len(TABLE))] * 2].to_csv("twice.csv", index=False)
    lines = train("--quiet -t 30 -k 16 --cv 2 --label y twice.csv model")
    assert float(find_line(lines, "mean").split()[2]) < 0.55


def test_folds_of_sampled_rows_are_scored_without_the_correction(train):
    flags = "--quiet -t 2 --cv 2 --label y log.csv model"
    assert train(f"--negative-sampling-rate 0.1 {flags}") == train(flags)


def test_folds_are_equal_however_the_rows_are_cut():
    folds = Folds(7, 0, None, None)
    held_out = np.array([folds.select(fold, True, 0, 700) for fold in range(7)])
    assert (held_out.sum(axis=1) == 100).all()
    assert (held_out.sum(axis=0) == 1).all()
    assert_array_equal(held_out[2, 333:], folds.select(2, True, 333, 700))
    assert_array_equal(~held_out[2], folds.select(2, False, 0, 700))


def test_folds_in_time_train_on_their_past():
    days = np.random.default_rng(0).permutation(800) // 100
    folds = Folds(3, 0, None, Timeline.of(800, days, Budget.of()))
    for fold in range(3):
        assert_array_equal(folds.select(fold, False, 0, 800), days // 2 <= fold)
        assert_array_equal(folds.select(fold, True, 0, 800), days // 2 == fold + 1)
    with pytest.raises(DataError, match="too many rows share a time"):
        replace(folds, count=8).check_size(800)


@pytest.mark.parametrize("flags", ["--label y log.csv", "--time rows log.ffm"])
def test_cross_validation_scores_the_future(train, flags):
    """The labels turn over half-way, which only a model of the past does not know."""
    labels = (np.arange(900) >= 450) ^ (np.arange(900) % 20 == 0)
    dates = np.datetime64("2024-01-01") + np.arange(900) // 10
    pd.DataFrame({"date": dates, "site": "a", "y": labels}).to_csv("log.csv", index=False)
    Path("log.ffm").write_text("".join(f"{int(y)} 0:{n // 90}:1\n" for n, y in enumerate(labels)))

    def measure(more):
        lines = train(f"--no-search --cv 2 {flags} model {more}")
        return float(next(line for line in lines if line.startswith("mean")).split()[1]), lines

    loss, lines = measure("")
    assert loss > 2 * measure("--time none")[0]
    assert lines[0].startswith("Cross-validating on 2 periods of time")
    assert any(line.startswith("Validating on the la") for line in lines)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cv 1", "--cv is 1"),
        ("--cv 2000", "fewer folds"),
        ("--search -2", "--search is -2"),
        ("--loss squared --metric auc", "use 'rmse'"),
        ("--join user,item", "is for tables"),
        ("--no-check-labels", "add --from MODEL"),
        ("--from other --search 3", "for a new model"),
    ],
)
def test_bad_flags_are_refused(train, flags, cause):
    assert cause in train(f"{flags} log.ffm model", status=1)[-1]

"""Runs that are stopped at any point, and taken up again."""

import errno
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ffm_gpu import (
    FFM,
    Dataset,
    DivergenceError,
    ModelFileError,
    Scorer,
    SettingError,
    load,
    read_libffm,
)
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import DiskCache
from ffm_gpu.formats import model_file
from ffm_gpu.metrics import log_loss
from ffm_gpu.training.checkpoint import CheckpointFile
from tests.samples import assert_same_weights, click_data, clicks

GOLDEN = Path(__file__).parents[1] / "golden"
DATA, VALID = click_data(120, noise=0.3), click_data(90, seed=1, noise=0.3)
STREAMED = DiskCache(replace(Budget.of(), n_bytes=5000), [DATA])
TARGETS = Dataset.from_ids(clicks(120)[0], 2 + 7 * DATA.labels, 1 + np.arange(120) % 3)


@pytest.fixture(autouse=True)
def _pause_often(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ffm_gpu.training.loop._ROWS_PER_CALL", 20)


def new_model(**settings):
    return FFM(3, 12, **{"device": "cpu", "random_state": 0, "deterministic": True} | settings)


def copy_every_checkpoint(monkeypatch):
    """Gives the list of the copies: all that a killed run can leave."""
    write, copies = CheckpointFile.write, []

    def write_and_copy(file, *arguments):
        write(file, *arguments)
        copies.append(shutil.copy(file.path, f"copy-{len(copies)}"))

    monkeypatch.setattr(CheckpointFile, "write", write_and_copy)
    return copies


def assert_same_run(model, expected):
    assert_same_weights(model.get_weights(), expected.get_weights())
    assert [epoch[:3] for epoch in model.history] == [epoch[:3] for epoch in expected.history]
    assert model.best_epoch == expected.best_epoch
    for each in (
        model := copy(model),
        expected := copy(expected),
    ):  # What is not a weight shows now.
        each.fit(VALID, n_epochs=1)
    assert_same_weights(model.get_weights(), expected.get_weights())


def copy(model):
    model.save("model")
    return load("model", "cpu")


@pytest.mark.parametrize(
    ("settings", "data", "options"),
    [
        ({}, DATA, {"n_epochs": 3}),
        ({}, DATA, {"max_epochs": 3}),
        ({}, STREAMED, {"max_epochs": 3}),
        ({"learning_rate": 2.0}, STREAMED, {"eval_set": VALID, "patience": 1}),
        ({"optimizer": "sgd", "loss": "squared"}, TARGETS, {"n_epochs": 2}),
    ],
    ids=["count", "held out", "streamed", "stops early", "regression"],
)
@pytest.mark.parametrize("is_trained", [False, True])
def test_every_checkpoint_leads_to_the_same_end(settings, data, options, is_trained, monkeypatch):
    def run(checkpoint, **every):
        model = new_model(**settings)
        if is_trained:
            model.fit(VALID, n_epochs=1)
        model.fit(data, **options, checkpoint=checkpoint, **every)
        return model

    expected = run(None)
    with monkeypatch.context() as patch:
        copies = copy_every_checkpoint(patch)
        assert_same_run(run("unbroken", checkpoint_every=0), expected)
    assert len(copies) > 8
    for path in copies:
        assert_same_run(run(path), expected)


def interrupted(model, epoch=2, data=DATA, **options):
    def press_ctrl_c(ended):
        if ended.number == epoch:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        model.fit(data, **{"n_epochs": 3, "checkpoint": "run"} | options, callback=press_ctrl_c)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return model


def test_ctrl_c_saves_the_run_for_any_way_of_going_on(device):
    expected, data = new_model(device=device), click_data(30)
    expected.fit(data, n_epochs=3)
    stopped = interrupted(new_model(device=device), data=data)
    loaded = load("run", device, deterministic=True)
    assert_same_weights(loaded.get_weights(), stopped.get_weights())
    for model in (stopped, loaded, new_model(device=device, random_state=None)):
        seen = []
        model.fit(data, n_epochs=3, checkpoint=shutil.copy("run", "again"), callback=seen.append)
        assert [epoch.number for epoch in seen] == [3]
        assert_same_run(model, expected)


def test_ctrl_c_within_the_first_epoch_keeps_what_was_learned(monkeypatch):
    model, data, n_calls = new_model(), click_data(4000, noise=0), []
    train = type(model.backend).train

    def train_and_press(*arguments):
        n_calls.append(1)
        if len(n_calls) == 60:
            signal.raise_signal(signal.SIGINT)
        return train(*arguments)

    monkeypatch.setattr(type(model.backend), "train", train_and_press)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data)
    assert len(n_calls) == 60
    assert log_loss(data.labels, model.predict(data)) < 0.4


def test_a_checkpoint_serves_the_best_weights_so_far():
    contrary = replace(DATA, labels=1 - DATA.labels)
    model = interrupted(new_model(), n_epochs=None, eval_set=contrary)
    assert model.best_epoch == 1
    assert_same_weights(load("run", "cpu").get_weights(), model.get_weights())
    assert Scorer("run").predict(clicks(120)[0][0]) == pytest.approx(model.predict(DATA)[0])


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"data": replace(DATA, labels=DATA.labels[::-1].copy())}, "training rows"),
        ({}, {"eval_set": VALID}, "validation rows"),
        ({}, {"n_epochs": 4}, "n_epochs"),
        ({"l2": 0.1}, {}, "l2"),
        ({"n_factors": 2}, {}, "n_factors"),
        ({"random_state": 1}, {}, "random_state"),
    ],
)
def test_another_run_is_refused_until_the_first_has_ended(settings, options, cause):
    interrupted(new_model())
    kept, options = Path("run").read_bytes(), {"data": DATA, "n_epochs": 3} | options
    with pytest.raises(SettingError, match=f"run holds an unfinished run.* its {cause}; "):
        new_model(**settings).fit(**options, checkpoint="run")
    assert Path("run").read_bytes() == kept

    new_model().fit(DATA, n_epochs=3, checkpoint="run")
    model, expected = new_model(**settings), new_model(**settings)
    model.fit(**options, checkpoint="run")
    expected.fit(**options)
    assert_same_run(model, expected)


def test_another_starting_model_is_refused():
    first, second = new_model(), new_model()
    first.set_weights(bias=1.0)
    second.set_weights(bias=2.0)
    interrupted(first)
    with pytest.raises(SettingError, match="its starting model"):
        second.fit(DATA, n_epochs=3, checkpoint="run")


def test_fits_in_a_row_can_share_a_checkpoint():
    model, expected = new_model(), new_model()
    for _ in range(2):
        model.fit(DATA, n_epochs=1, checkpoint="run")
        expected.fit(DATA, n_epochs=1)
    assert_same_run(model, expected)


def test_no_other_file_is_overwritten():
    new_model().save("model")
    Path("notes").write_text("keep me")
    with pytest.raises(SettingError, match="model is a model, not a checkpoint"):
        new_model().fit(DATA, checkpoint="model")
    with pytest.raises(ModelFileError, match="notes is not a whole checkpoint"):
        new_model().fit(DATA, checkpoint="notes")
    with pytest.raises(FileNotFoundError, match="absent/run"):
        new_model().fit(DATA, checkpoint="absent/run")
    assert Path("notes").read_text() == "keep me"


def test_the_drafts_of_killed_runs_are_removed():
    for name in (".run.0123abcd.tmp", ".other.0123abcd.tmp"):
        Path(name).write_text("half")
    new_model().fit(DATA, n_epochs=1, checkpoint="run")
    assert sorted(os.listdir()) == [".other.0123abcd.tmp", "run"]  # noqa: PTH208


def test_a_full_disk_loses_nothing(monkeypatch):
    write, n_writes = model_file.write_tensors, []

    def fill_up(tensors, path, metadata):
        write(tensors, path, metadata)
        n_writes.append(1)
        if len(n_writes) == 9:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(model_file, "write_tensors", fill_up)
    model, expected = new_model(), new_model()
    with pytest.raises(OSError, match=r"run could not be written, and is unchanged .No space"):
        model.fit(DATA, n_epochs=3, checkpoint="run", checkpoint_every=0)
    assert [path.name for path in Path().iterdir()] == ["run"]
    model.fit(DATA, n_epochs=3, checkpoint="run")
    expected.fit(DATA, n_epochs=3)
    assert_same_run(model, expected)


def test_diverged_weights_are_never_saved():
    ids, labels = clicks(100)
    data = Dataset.from_ids(ids, labels, values=np.full(ids.shape, 1e6))
    model = new_model(optimizer="sgd", normalize=False, loss="squared")
    with pytest.raises(DivergenceError):
        model.fit(data, n_epochs=2, checkpoint="run", checkpoint_every=0)
    assert_same_weights(load("run", "cpu").get_weights(), model.get_weights())


@pytest.mark.parametrize("name", ["checkpoint_2", "checkpoint_3", "checkpoint_4"])
def test_a_checkpoint_of_a_release_opens_and_resumes_with_its_settings(name):
    data, path = read_libffm(GOLDEN / "peers" / "train.ffm"), GOLDEN / f"{name}.safetensors"
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert load(path, "cpu").predict(data)[:5] == pytest.approx(recorded["predictions"], abs=1e-6)
    l2 = load(path, "cpu").settings.l2  # Its default has changed.
    model, seen = FFM.for_data(data, n_factors=1, l2=l2, device="cpu", random_state=0), []
    model.fit(data, max_epochs=3, checkpoint=shutil.copy(path, "run"), callback=seen.append)
    assert [epoch.number for epoch in seen] == [3]
    assert [epoch.valid_loss for epoch in model.history[:2]] == recorded["valid_losses"]
    assert model.history[2].train_loss < model.history[1].train_loss

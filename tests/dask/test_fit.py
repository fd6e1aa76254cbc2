"""A fit on the workers ends where one on a single device does."""

import pickle
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from numpy.testing import assert_allclose

import ffm_gpu
import ffm_gpu.dask as sharded
from ffm_gpu import FFM, DataError, Dataset, DivergenceError, Files, SettingError, write_libffm
from tests.dask.helpers import (
    N_FEATURES,
    assert_same_model,
    draw_data,
    draw_ids,
    make_model,
)
from tests.samples import assert_same_weights, randomize


@pytest.mark.parametrize(
    ("n_workers", "kind", "settings"),
    [
        (1, "ids", {}),
        (2, "ids", {}),
        (3, "ids", {"linear": False, "learning_rate": 0.2}),
        (3, "shared", {"n_factors": 2}),
        (3, "sparse", {"optimizer": "sgd"}),
        (2, "ids", {"optimizer": "adam", "n_factors": 8, "learning_rate_scale": 0.1}),
        (2, "sparse", {"optimizer": "ftrl", "field_aware": False, "n_factors": 8}),
        (2, "sparse", {"n_factors": 11, "loss": "squared", "normalize": False}),
    ],
)
def test_it_equals_a_fit_on_one_device(client, workers, n_workers, kind, settings):
    data, model, alone = draw_data(kind), make_model(**settings), make_model(**settings)
    for _ in range(2):  # The second starts from trained weights and their optimiser's state.
        assert sharded.fit(client, model, data, n_epochs=2, workers=workers[:n_workers]) is model
        alone.fit(data, n_epochs=2)
        assert_same_model(model, alone)


def test_in_float64_it_is_equal_to_the_last_digits(client):
    data = draw_data("sparse", 40)
    model, alone = (randomize(make_model(device="reference", batch_size=16)) for _ in range(2))
    sharded.fit(client, model, data, n_epochs=1)
    alone.fit(data, n_epochs=1)
    assert_same_model(model, alone, atol=1e-13)


@pytest.mark.parametrize("eval_set", [None, draw_data(seed=5)], ids=["held out", "eval_set"])
def test_it_stops_early_alike(client, eval_set):
    data, model, alone, seen = draw_data(), make_model(l2=2e-5), make_model(l2=2e-5), []
    sharded.fit(client, model, data, eval_set=eval_set, max_epochs=30, callback=seen.append)
    alone.fit(data, eval_set=eval_set, max_epochs=30)
    assert alone.best_epoch < len(alone.history) < 30
    assert_same_model(model, alone)
    assert seen == model.history


@pytest.mark.parametrize("budget", [None, "64K"])
def test_workers_read_files(client, tmp_path, monkeypatch, budget):
    monkeypatch.chdir(tmp_path)  # The workers are elsewhere.
    for seed in range(2):
        write_libffm(draw_data(n_rows=400, seed=seed), f"{seed}.ffm")
    files = Files("*.ffm", max_data_memory=budget)
    model, alone = (FFM.for_data(files, batch_size=128, random_state=0) for _ in range(2))
    sharded.fit(client, model, files, n_epochs=1, eval_set="1.ffm")
    alone.fit(files, n_epochs=1, eval_set="1.ffm")
    assert_same_model(model, alone)
    assert_allclose(sharded.predict(client, model, files), alone.predict(files), atol=1e-6)


def test_a_data_frame_of_ids(client):
    ids, labels = draw_ids()
    weights = np.linspace(0, 2, len(ids))
    frame = dd.from_pandas(pd.DataFrame(ids).assign(click=labels, w=weights), npartitions=4)
    frame = dd.concat([frame, frame[frame.click > 1]])  # with empty partitions
    model, alone, data = make_model(), make_model(), Dataset.from_ids(ids, labels, weights)
    sharded.fit(client, model, frame, n_epochs=2, label="click", weight="w")
    alone.fit(data, n_epochs=2)
    assert_same_model(model, alone)
    scores = sharded.predict(client, model, frame, raw=True, label="click", weight="w")
    assert_allclose(scores, alone.raw(data), atol=1e-5)


def test_later_frames_are_matched_by_name(client):
    ids, labels = draw_ids()
    frame = dd.from_pandas(pd.DataFrame(ids).add_prefix("f").assign(click=labels), npartitions=1)
    mirrored, data = frame[list(frame.columns[::-1])], Dataset.from_ids(ids, labels)
    model, alone = make_model(), make_model()
    with pytest.raises(DataError, match="13 columns of ids"):
        sharded.predict(client, model, frame)
    sharded.fit(client, model, frame, n_epochs=1, eval_set=mirrored, label="click")
    alone.fit(data, n_epochs=1, eval_set=data)
    assert_same_model(model, alone)
    assert_allclose(sharded.predict(client, model, mirrored), alone.predict(data), atol=1e-6)
    with pytest.raises(DataError, match="lacks the column 'f3'"):
        sharded.predict(client, model, frame.drop(columns="f3"))


@pytest.mark.parametrize("prefix", ["f", None], ids=["text", "integers"])
def test_the_names_outlast_files_and_pickles(client, workers, tmp_path, prefix):
    ids, labels = draw_ids(60)
    table = pd.DataFrame(ids).add_prefix(prefix) if prefix else pd.DataFrame(ids)
    frame, mirrored = dd.from_pandas(table.assign(y=labels)), dd.from_pandas(table.iloc[:, ::-1])
    options = {"label": "y", "checkpoint": tmp_path / "c", "gather": False, "workers": workers[:1]}
    handle = sharded.fit(client, make_model(), frame, 1, **options)
    whole = handle.gather()
    handle.save(tmp_path / "model", serving="float32")
    expected = whole.predict(Dataset.from_ids(ids))
    for model in (handle, sharded.load(client, tmp_path / "model", workers=workers[:1])):
        assert_allclose(model.predict(mirrored), expected, atol=1e-6)
    for model in (ffm_gpu.load(tmp_path / "c"), pickle.loads(pickle.dumps(whole))):
        scores = sharded.predict(client, model, mirrored, workers=workers[:1])
        assert_allclose(scores, expected, atol=1e-6)


def test_fields_that_have_no_name_are_not_left_out(client):
    ids, labels = draw_ids(60)
    frame = dd.from_pandas(pd.DataFrame(ids))
    model = FFM.for_data(Dataset.from_ids(ids[:, :2]), random_state=0)
    sharded.fit(client, model, frame[[0, 1]].assign(y=frame[2] % 2), 1, label="y")
    model.partial_fit(data := Dataset.from_ids(ids[:, :3], labels))
    assert_allclose(
        sharded.predict(client, model, frame[[2, 1, 0]]), model.predict(data), atol=1e-6
    )
    with pytest.raises(DataError, match="2 columns of ids, but the model has 3"):
        sharded.predict(client, model, frame[[0, 1]])


@pytest.mark.parametrize("gather", [True, False])
def test_callbacks_score_with_the_model_in_training_and_stop_it(client, monkeypatch, gather):
    def train(fit):
        model, seen = FFM.for_data(draw_data(n_rows=5), batch_size=64, random_state=0), []
        callbacks = [lambda epoch: seen.append(model.predict(data))]
        fit(model, data, 9, callbacks=callbacks, callback=lambda epoch: epoch.number == 2)
        return seen

    data = draw_data("sparse", 100)
    monkeypatch.setattr("ffm_gpu.dask.sharded_ffm._NUMBERS_PER_FETCH", 2**30 if gather else 2**12)
    seen = train(partial(sharded.partial_fit, client, gather=gather))
    assert len(seen) == 2
    assert_allclose(seen, train(FFM.partial_fit), atol=1e-5)


def test_a_callback_that_needs_all_weights_is_refused(client):
    model = make_model()
    with pytest.raises(TypeError, match="lie on workers"):
        sharded.fit(client, model, draw_data(), 3, callback=lambda epoch: model.get_weights())
    assert model.get_weights()["bias"] != 0


def test_a_data_frame_beyond_the_budget_is_streamed(client):
    ids, labels = draw_ids(2000)
    frame = dd.from_pandas(pd.DataFrame(ids).assign(click=labels), npartitions=3)
    model, resident = make_model(batch_size=256), make_model(batch_size=256)
    sharded.fit(client, model, frame, n_epochs=2, label="click", max_data_memory="256K")
    resident.fit(Dataset.from_ids(ids, labels), n_epochs=2)
    streamed_loss, loss = model.history[-1].train_loss, resident.history[-1].train_loss
    assert 1e-6 < abs(streamed_loss - loss) < 0.05  # The order of the rows differs.


def test_each_worker_runs_one_task_for_all_batches(client, workers):
    with get_task_stream(client) as stream:
        sharded.fit(client, make_model(batch_size=16), draw_data(), n_epochs=2)
    jobs = [task["worker"] for task in stream.data if "shard" not in task["key"]]
    assert sorted(jobs) == workers


def test_the_progress_bar_is_the_clients(client, capsys):
    sharded.fit(client, make_model(), draw_data(), n_epochs=2, verbose=True)
    assert "600/600" in capsys.readouterr().err


def test_divergence_leaves_the_last_good_weights(client):
    settings = {"optimizer": "sgd", "learning_rate": 1e4, "loss": "squared", "normalize": False}
    model = randomize(make_model(**settings))
    before = model.get_weights()
    with pytest.raises(DivergenceError, match="lower the rate"):
        sharded.fit(client, model, draw_data(), n_epochs=3)
    assert_same_weights(model.get_weights(), before)


def test_a_callbacks_error_ends_the_fit_at_that_epoch(client):
    def fail(epoch):
        if epoch.number == 2:
            raise LookupError("mine")

    data, model, alone = draw_data(), make_model(), make_model()
    with pytest.raises(LookupError, match="mine"):
        sharded.fit(client, model, data, n_epochs=5, callback=fail)
    with pytest.raises(LookupError, match="mine"):
        alone.fit(data, n_epochs=5, callback=fail)
    assert_same_model(model, alone)


def test_bad_input_is_named_and_changes_nothing(client, tmp_path):
    ids, labels = draw_ids()
    frame = dd.from_pandas(pd.DataFrame(ids).assign(click=labels), npartitions=2)
    too_large = ids.copy()
    too_large[7, 2] = N_FEATURES
    (tmp_path / "bad.ffm").write_text("1 0:1:1\n0 3:7\n")
    cases = [
        (Dataset.from_ids(too_large, labels), {}, DataError, "row 7: got the feature 125"),
        (Dataset.from_ids(ids), {}, DataError, "labels are missing"),
        (Dataset.from_ids(ids[:0], labels[:0]), {}, DataError, "no rows"),
        (tmp_path / "bad.ffm", {}, DataError, "bad.ffm line 2"),
        (tmp_path / "absent.ffm", {}, FileNotFoundError, "absent.ffm"),
        (ids, {}, TypeError, "pass a Dataset"),
        (frame, {}, DataError, "name the column of its labels"),
        (frame, {"label": "y"}, DataError, "no column 'y'"),
        (frame.drop(columns=0).assign(a="a"), {"label": "click"}, DataError, "0.*an estimator"),
        (frame.drop(columns=0), {"label": "click"}, DataError, "11 columns of ids.* 12 fields"),
        (frame, {"label": frame.click}, DataError, "label is a Series; put it in"),
        (frame, {"label": "click", "weight": labels}, DataError, "weight is a ndarray"),
        (draw_data(), {"workers": 2}, SettingError, "list some of the addresses"),
        (draw_data(), {"label": "click"}, SettingError, "only for a Dask DataFrame"),
        (draw_data(), {"workers": ["nobody"]}, SettingError, "list some of the addresses"),
        (draw_data(), {"checkpoint": tmp_path / "no" / "c"}, FileNotFoundError, "no/c"),
    ]
    model = make_model()
    for data, options, error, message in cases:
        with pytest.raises(error, match=message):
            sharded.fit(client, model, data, n_epochs=1, **options)
    assert_same_model(model, make_model(), atol=0)
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        sharded.fit(None, model, draw_data())

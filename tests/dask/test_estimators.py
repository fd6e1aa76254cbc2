"""Estimators on raw tables, with their model on the workers."""

import dask.dataframe as dd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import ffm_gpu
import ffm_gpu.dask as sharded
from ffm_gpu import FFM, DataError, FFMClassifier, FFMRegressor, Files, SettingError
from ffm_gpu.dask import ShardedFFM
from tests.tables import visits

SETTINGS = {"device": "cpu", "batch_size": 128, "random_state": 0}


def to_dask(table, labels):
    return dd.from_pandas(table.assign(click=labels), npartitions=3)


def test_a_classifier_fits_a_frame_as_it_does_a_table(client):
    (table, labels), valid = visits(600), visits(200, seed=1)
    model = FFMClassifier(**SETTINGS, class_weight={1: 2}, negative_sampling_rate=0.5, max_epochs=4)
    alone = clone(model).fit(table, labels, eval_set=valid)
    frame = to_dask(table, labels)
    assert sharded.fit(client, model, frame, eval_set=to_dask(*valid), label="click") is model
    assert type(model.model_) is FFM
    assert (model.best_epoch_, len(model.history_)) == (alone.best_epoch_, len(alone.history_))
    expected = alone.predict_proba(table)
    assert_allclose(model.predict_proba(table), expected, atol=1e-5)
    for rows in (frame, table):
        assert_allclose(sharded.predict(client, model, rows), expected[:, 1], atol=1e-5)


def test_a_frame_beyond_the_budget_is_encoded_by_partition(client):
    table, labels = visits(3000)
    model = FFMClassifier(**SETTINGS, n_epochs=3)
    sharded.fit(client, model, to_dask(table, labels), label="click", max_data_memory="256K")
    expected = clone(model).fit(table, labels).evaluate(table, labels)["log_loss"]
    assert model.evaluate(table, labels)["log_loss"] == pytest.approx(expected, rel=0.05)


def test_a_regressor_streams_files_and_stays_on_the_workers(client, tmp_path):
    table, labels = visits(3000)
    table.assign(spend=100 + 7 * labels).to_csv(tmp_path / "visits.csv", index=False)
    files = Files(tmp_path / "visits.csv", max_data_memory="256K")
    model = FFMRegressor(**SETTINGS)
    alone = clone(model).set_params(max_epochs=1).fit(files, "spend")
    sharded.fit(client, model, files, label="spend", max_epochs=1, gather=False)
    assert isinstance(model.model_, ShardedFFM)
    assert str(model.summary()) == str(alone.summary())
    model.save(tmp_path / "model")
    loaded = sharded.load(client, tmp_path / "model")
    assert isinstance(loaded.model_, ShardedFFM)
    expected = alone.predict(files)
    for each in (model, loaded, ffm_gpu.load(tmp_path / "model")):
        assert_allclose(each.predict(table), expected, atol=1e-4)
    assert_allclose(sharded.predict(client, loaded, files), expected, atol=1e-4)


@pytest.mark.parametrize("gather", [True, False])
def test_a_classifier_carries_on_with_new_values(client, gather):
    (table, labels), (later, later_labels) = visits(400), visits(400, seed=1)
    later["site"] = later["site"].replace("news", "blog")
    model, alone = (FFMClassifier(**SETTINGS).partial_fit(table, labels) for _ in range(2))
    n_features = alone.model_.n_features
    with pytest.raises(DataError, match="click"):
        sharded.partial_fit(client, model, to_dask(later, 7), label="click", gather=gather)
    assert type(model.model_) is FFM
    sharded.partial_fit(client, model, to_dask(later, later_labels), label="click", gather=gather)
    alone.partial_fit(later, later_labels)
    assert isinstance(model.model_, ShardedFFM) != gather
    assert model.model_.n_features == alone.model_.n_features > n_features
    assert_allclose(model.predict_proba(later), alone.predict_proba(later), atol=1e-5)


def test_partial_fit_takes_the_estimators_epochs_and_classes(client):
    model = FFMClassifier(**SETTINGS, n_epochs=3)
    sharded.partial_fit(
        client, model, visits(50)[0].assign(y="no"), label="y", classes=["no", "yes"]
    )
    assert (len(model.history_), list(model.classes_)) == (3, ["no", "yes"])


def test_a_callback_stops_it_and_the_checkpoint_is_an_estimator(client, tmp_path):
    table, labels = visits(300)
    model = FFMClassifier(**SETTINGS, n_epochs=9, callbacks=[lambda epoch: epoch.number == 2])
    sharded.fit(client, model, table.assign(click=labels), label="click", checkpoint=tmp_path / "c")
    assert len(model.history_) == 2
    assert_allclose(ffm_gpu.load(tmp_path / "c").predict_proba(table), model.predict_proba(table))


def test_mistakes_are_named(client):
    frame = to_dask(*visits(30))
    with pytest.raises(DataError, match="name their column"):
        sharded.fit(client, FFMClassifier(), frame)
    with pytest.raises(DataError, match="'y'"):
        sharded.fit(client, FFMClassifier(), frame, label="y")
    with pytest.raises(SettingError, match="l2 is no option"):
        sharded.fit(client, FFMClassifier(), frame, label="click", l2=1)
    with pytest.raises(DataError, match="label is a Series"):
        sharded.fit(client, FFMClassifier(), frame.drop(columns="click"), label=frame.click)
    table, labels = visits(30)
    for arguments in ((frame, labels), (table, frame.click), (table, labels, frame.click)):
        with pytest.raises(DataError, match="is a Dask collection"):
            FFMClassifier().fit(*arguments)
    with pytest.raises(DataError, match="is a Dask collection"):
        FFMClassifier().fit(table, labels).predict(frame)
    with pytest.raises(TypeError, match="pass an FFM"):
        sharded.fit(client, "model", frame, label="click")

"""Estimators on raw tables, with their model on the workers."""

from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import ffm_gpu
import ffm_gpu.dask as sharded
from ffm_gpu import FFM, DataError, FFMClassifier, FFMRegressor, Files, SettingError
from ffm_gpu.dask import ShardedFFM
from ffm_gpu.dask.estimators import _is_printed_object
from tests.objectives.cases import CASES
from tests.tables import visits

SETTINGS = {"device": "cpu", "batch_size": 128, "random_state": 0}


def to_dask(table, labels):
    return dd.from_pandas(table.assign(click=labels), npartitions=3)


@pytest.fixture
def fit(client, workers):
    """On one worker, for what the client does."""
    return partial(sharded.fit, client, label="click", workers=workers[:1])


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


@pytest.mark.parametrize("name", ["poisson", "residual", "poisson-fm-ftrl"])
def test_counts_and_offsets_train_as_they_do_alone(client, name):
    case = CASES[name]
    rows = case.draw(300)
    alone, frame = case.fit(rows, **SETTINGS, n_epochs=2), dd.from_pandas(rows, npartitions=2)
    model = sharded.fit(client, case.make(**SETTINGS), frame, 2, label="y", offset="offset")
    assert_allclose(sharded.predict(client, model, frame), alone.predict(rows), atol=1e-4)


def test_rows_from_before_an_update_are_refused(client, fit):
    table, labels = visits(100)
    model = fit(FFMClassifier(**SETTINGS), table.assign(click=labels), 1)
    stale = model.encode(table)
    fit(model, table.assign(click=labels, site="blog"), 1, grow=True, gather=False)
    with model.model_:
        for each in (model, model.model_):
            with pytest.raises(DataError, match="encoded for another model"):
                sharded.predict(client, each, stale)
        assert len(sharded.predict(client, model, model.encode(table))) == len(table)


def test_several_classes_are_refused(client):
    case = CASES["softmax"]
    rows = case.draw(60)
    frame, fitted = dd.from_pandas(rows, npartitions=2), case.fit(rows, n_epochs=1)
    with pytest.raises(DataError, match=r"column 'y': got .*Dask takes only two classes"):
        sharded.fit(client, case.make(), frame, label="y")
    for call in (partial(sharded.partial_fit, label="y"), sharded.predict):
        with pytest.raises(SettingError, match="has 3 classes; Dask takes only two"):
            call(client, fitted, frame)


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


@pytest.mark.filterwarnings("ignore:.*column")
def test_a_model_on_the_workers_forgets_and_takes_a_new_column(client, tmp_path):
    (table, labels), (later, later_labels) = visits(400), visits(400, seed=1)
    later = later.assign(site=later["site"].replace("news", "blog"), size=later["zip"] + " m")
    settings = SETTINGS | {"forget_after": 400, "joins": [("site", "advert")], "n_crosses": 2}
    model, alone = FFMClassifier(**settings), FFMClassifier(**settings)
    for rows in ((table, labels), (later, later_labels)):
        sharded.partial_fit(client, model, to_dask(*rows), label="click", gather=False)
        alone.partial_fit(*rows)
    assert_allclose(model.predict_proba(later), alone.predict_proba(later), atol=1e-5)
    model.save(tmp_path / "model")
    values = ffm_gpu.load(tmp_path / "model", "cpu").values("site")["value"].to_pylist()
    assert set(values) == {*later["site"], "(rare)"}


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


@pytest.mark.parametrize("gather", [True, False])
def test_callbacks_score_with_the_estimator_in_training(client, gather):
    (table, labels), seen, expected = visits(200), [], []
    frame, later = to_dask(table, labels), table.assign(site="blog")
    model = FFMClassifier(**SETTINGS, n_epochs=2)
    alone = clone(model).set_params(
        callbacks=[lambda _: expected.append(alone.predict_proba(table)[:, 1])]
    )
    options = {"label": "click", "gather": gather}
    sharded.fit(
        client,
        model,
        frame,
        **options,
        callback=lambda _: seen.append(sharded.predict(client, model, frame)),
    )
    sharded.partial_fit(
        client,
        model,
        to_dask(later, labels),
        **options,
        callbacks=[lambda _: seen.append(model.predict_proba(table)[:, 1])],
    )
    alone.fit(table, labels).partial_fit(later, labels)
    assert len(seen) == 4
    assert_allclose(seen, expected, atol=1e-5)


def test_lists_are_read_unless_dask_has_made_text_of_them(client, workers, fit, tmp_path):
    numbers = np.random.default_rng(0).integers(9, size=(90, 3))
    table = pd.DataFrame({"tags": [None, [], *numbers[2:, :2].astype(str).tolist()]})
    table = table.assign(hour=numbers[:, 0], click=numbers[:, 2] % 2)
    table.to_parquet(tmp_path / "lists")
    model = FFMClassifier(**SETTINGS, n_epochs=1, n_crosses=0)
    expected = clone(model).fit(table[["tags", "hour"]], table.click).predict_proba(table)[:, 1]
    predict = partial(sharded.predict, client, model, workers=workers[:1])
    with dask.config.set({"dataframe.convert-string": False}):
        kept = dd.from_pandas(table, 2)
    for frame in (kept, dd.read_parquet(tmp_path / "lists")):
        fit(model, frame)
        assert_allclose(predict(frame), expected, atol=1e-5)

    printed = dd.from_pandas(table, 1)
    for use in (predict, partial(fit, model)):
        for frame in (printed, printed.astype({"tags": "category"})):
            with pytest.raises(DataError, match=r"column 'tags'.*convert-string"):
                use(frame)
    assert "tags" in fit(model, printed.astype({"tags": object})).encoder_.columns
    fit(model.set_params(roles={"tags": "ignore"}), printed)
    assert predict(printed).shape == (90,)


def test_printed_objects_are_told_from_text():
    items = [["a"], [np.str_("a")], [1, 2], [-1.5], [None, "a"], [[1]], [], (1,), ("a", 2), {3}]
    arrays = [np.array([1, 20]), np.array([1.0, -2.0]), np.array(["a", "b"]), np.array([1e-9])]
    for cell in (*items, *arrays, {"a": 1}, {1: 2}, set(), frozenset("a"), object()):
        assert _is_printed_object(str(cell)), cell
    for text in (
        "[18-25]",
        "[18 - 25]",
        "[0, 10)",
        "(none)",
        "(12)",
        "[x]",
        '{"a": 1}',
        "<b>",
        "(",
    ):
        assert not _is_printed_object(text), text


def test_weights_do_not_count_as_rows(fit):
    table, labels = visits(300)
    frame = to_dask(table.assign(w=np.where(labels, 1, 10)), labels)
    whole = fit(FFMClassifier(**SETTINGS), frame, 1, weight="w")
    scaled = fit(FFMClassifier(**SETTINGS), frame.assign(w=frame.w / 7), 1, weight="w")
    assert whole.model_.n_features == scaled.model_.n_features
    assert_allclose(whole.predict_proba(table), scaled.predict_proba(table), atol=1e-5)


@pytest.mark.parametrize("budget", [None, "64K"])
def test_copies_in_other_partitions_train_as_weights_do(fit, budget):
    table, labels = visits(300)
    frame, model = to_dask(table, labels), FFMClassifier(**SETTINGS, max_epochs=2)
    weighted = fit(clone(model), frame.assign(w=2), weight="w", max_data_memory=budget)
    fit(model, dd.concat([frame, frame]), max_data_memory=budget)
    assert_allclose(model.predict_proba(table), weighted.predict_proba(table), atol=1e-5)


@pytest.mark.parametrize(("pos_label", "column"), [(None, 0), ("no_click", 1)])
def test_predict_gives_the_positive_class(client, workers, fit, pos_label, column):
    table, labels = visits(200)
    words = np.where(labels, "click", "no_click")
    model = FFMClassifier(**SETTINGS, n_epochs=1, pos_label=pos_label, negative_sampling_rate=0.5)
    alone, frame = clone(model).fit(table, words), to_dask(table, words)
    assert fit(model, frame).pos_label_ == (pos_label or "click")
    expected = alone.predict_proba(table)[:, column]
    assert_allclose(sharded.predict(client, model, frame, workers=workers[:1]), expected, atol=1e-5)


def test_counts_carry_over_between_calls(client):
    table, labels = pd.DataFrame({"user": [*"aabb"]}), [0, 0, 1, 1]
    model, sizes = FFMClassifier(**SETTINGS, min_count=3), []
    for day in range(2):
        rows = to_dask(table.assign(hour=[f"{day} {n}" for n in range(4)]), labels)
        sizes.append(sharded.partial_fit(client, model, rows, label="click").model_.n_features)
    assert sizes[1] >= sizes[0] + 2
    assert model.predict(table.assign(hour="")).tolist() == labels


def test_a_regressor_refuses_an_absurd_target_and_follows_a_new_scale(client):
    table, labels = visits(200)
    spend = 5 + labels + np.random.default_rng(0).random(200)
    model, alone = (FFMRegressor(**SETTINGS).partial_fit(table, spend) for _ in range(2))
    with pytest.raises(DataError, match=r"got the target 1e\+12"):
        sharded.partial_fit(client, model, to_dask(table, [1e12, *spend[1:]]), label="click")
    for unit in (1000, 0.001):
        sharded.partial_fit(client, model, to_dask(table, unit * spend), label="click")
        alone.partial_fit(table, unit * spend)
        assert model.model_.state.scale == alone.model_.state.scale
        assert_allclose(model.predict(table), alone.predict(table), atol=1e-3 * unit)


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


def test_a_search_runs_on_the_client_and_its_joins_on_the_workers(client, fit, tmp_path):
    table, labels = visits(600)
    model = FFMClassifier(**SETTINGS, search=3, joins=[("site", "advert")], eval_metric="auc")
    alone = clone(model).set_params(max_epochs=3).fit(table, labels)
    fit(model, frame := to_dask(table, labels), max_epochs=3, checkpoint=tmp_path / "run")
    assert model.best_params_ == alone.best_params_
    assert len(model.trials_) == len(ffm_gpu.load(tmp_path / "run").trials_) == 3
    assert model.history_[0].valid_metric == pytest.approx(alone.history_[0].valid_metric)
    expected = alone.predict_proba(table)[:, 1]
    assert_allclose(sharded.predict(client, model, frame), expected, atol=1e-5)


def test_the_latest_rows_validate_and_broken_labels_are_refused(client):
    table, labels = visits(1200)
    frame, model = to_dask(table, labels), FFMClassifier(**SETTINGS, search=False, max_epochs=2)
    alone = clone(model).fit(table, labels)
    sharded.fit(client, model, frame, label="click")
    assert "by 'day'" in model.training_info_["validated_on"]
    assert_allclose(model.predict_proba(table), alone.predict_proba(table), atol=1e-5)

    broken = to_dask(table, 0 * labels)
    with pytest.raises(DataError, match="labels look broken"):
        sharded.partial_fit(client, model, broken, label="click")
    with pytest.raises(DataError, match="labels look broken"):
        sharded.partial_fit(client, model.model_, model.encoder_.transform(table, 0 * labels))
    assert_allclose(model.predict_proba(table), alone.predict_proba(table), atol=1e-5)
    sharded.partial_fit(client, model, broken, label="click", check_labels=False)
    assert model.training_info_["loss_before"] > 0.5

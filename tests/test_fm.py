"""`field_aware=False` through every interface, against its definition and against xLearn."""

import pickle
import re
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ffm_gpu
from ffm_gpu import FFM, DataError, Dataset, FFMClassifier, FFMRegressor, Scorer, SettingError, load
from ffm_gpu.cli import main
from tests.peers import FOLDER, read_rows
from tests.samples import assert_same_weights, click_data, formula, randomize
from tests.tables import visits

PLAIN = {"field_aware": False, "device": "cpu", "random_state": 0}
XLEARN = sorted(path.stem for path in (FOLDER / "fm").glob("*.model"))
ROWS = [
    [(0, 1, 1.0), (1, 5, -2.0), (2, 9, 0.5)],
    [(2, 3, 1.0), (2, 4, 3.0), (0, 3, 1.0), (1, 11, 1.0)],
    [(1, 7, 2.0)],
    [],
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def define(model, rows):
    merged = [[(0, feature, value) for _, feature, value in row] for row in rows]
    return np.array([formula(model.get_weights(), row, normalize=True) for row in merged])


def write_libsvm(data, path):
    ffm_gpu.write_libffm(data, path)
    path.write_text(re.sub(r" \d+:", " ", path.read_text()))
    return path


def assert_every_interface_gives(expected, model, rows):
    data, assert_close = Dataset.from_rows(rows), partial(assert_allclose, rtol=5e-6, atol=1e-5)
    model.save("model")
    for copy in (model, load("model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert_close(copy.raw(data), expected)
    assert_close([Scorer("model").raw(row) for row in rows], expected)
    explained = ffm_gpu.explain(model, data, by_pair=True)
    assert_close(explained.raw, expected)
    by_pair = explained.base + explained.linear.sum(axis=1) + explained.by_pair.sum(axis=1)
    assert_close(by_pair, expected)

    joined = Dataset.from_rows([rows[0] + row for row in rows])
    model.save("half", serving="float16")
    half = load("half", "cpu")
    assert_allclose(half.raw(data), expected, atol=0.05)
    for ranker, whole in ((model, model), (Scorer("model"), model), (Scorer("half"), half)):
        indices, scores = ranker.rank(rows[0], data)
        assert_close(scores, whole.predict(joined)[indices])

    from tests.onnx.test_scores import run  # It skips without the extra.

    ffm_gpu.export_onnx(model, "model.onnx")
    assert_close(run("model.onnx", rows)[0], expected)


def test_every_interface_gives_the_definition(device):
    model = randomize(FFM(3, 12, n_factors=3, **PLAIN | {"device": device}))
    assert model.get_weights()["factors"].shape == (12, 1, 3)
    assert_every_interface_gives(define(model, ROWS), model, ROWS)


@pytest.mark.parametrize("name", XLEARN)
def test_every_interface_gives_xlearns_predictions(name):
    model = load(FOLDER / "fm" / f"{name}.model", "cpu", normalize=name.endswith("_norm"))
    assert model.settings.loss == ("squared" if "reg" in name else "logistic")
    printed = np.loadtxt(FOLDER / "fm" / f"{name}.pred")
    assert_every_interface_gives(printed, model, read_rows().to_rows())


def test_xlearns_fm_trains_on_unless_it_normalises():
    data = read_rows("train")
    plain = load(FOLDER / "fm" / "xlearn_ftrl_k5_nonorm.model", "cpu", normalize=False)
    assert plain.fit(data, 1) > plain.fit(data, 5)
    scaled = load(FOLDER / "fm" / "xlearn_adagrad_k5_norm.model", "cpu", normalize=True)
    before = scaled.raw(data)
    with pytest.raises(SettingError, match="scored but not trained"):
        scaled.partial_fit(data)
    assert_array_equal(scaled.raw(data), before)


def test_a_pair_of_fields_is_explained_by_its_own_entries():
    model = randomize(FFM(3, 12, normalize=False, **PLAIN))
    vectors = model.get_weights()["factors"][:, 0]
    explained = ffm_gpu.explain(model, Dataset.from_rows(ROWS[1:2]), by_pair=True)
    terms = dict(zip(explained.pairs, explained.by_pair[0], strict=True))
    assert terms["0", "1"] == pytest.approx(vectors[3] @ vectors[11], abs=1e-5)
    assert terms["2", "2"] == pytest.approx(3 * vectors[3] @ vectors[4], abs=1e-5)
    assert_allclose(ffm_gpu.find_vectors(model, 2, 4)[0].vectors["1"], vectors[4])


def test_its_size_does_not_grow_with_the_fields():
    narrow, wide = FFM(1, 12, **PLAIN), FFM(3000, 12, **PLAIN)
    assert narrow.n_params == wide.n_params == 1 + 12 * 5
    assert_array_equal(narrow.state.weights.table, wide.state.weights.table)


@pytest.mark.parametrize("memory", [None, "64K"])
def test_libsvm_text_trains_as_its_rows_with_fields_do(memory, tmp_path):
    data, models = click_data(4000), []
    ffm_gpu.write_libffm(data, "rows.ffm")
    for path in ("rows.ffm", write_libsvm(data, tmp_path / "rows.svm")):
        files = ffm_gpu.Files(path, max_data_memory=memory)
        models.append(model := FFM.for_data(files, **PLAIN))
        assert model.fit(files, 5) < 0.45
        assert isinstance(files.parse(1, needs_fields=False), Dataset) == (memory is None)
    if memory is None:  # Streamed rows of another size come in another order.
        assert_allclose(*(model.raw("rows.svm") for model in models), atol=1e-4)
    assert_allclose(models[1].raw("rows.ffm"), models[1].raw("rows.svm"), atol=1e-5)
    with pytest.raises(DataError, match=r"line 1: .*field_aware=False \(--fm\)"):
        FFM.for_data(files)


def test_growing_keeps_old_scores_and_forgetting_drops_features(device):
    old = click_data(60)
    model = FFM.for_data(old, forget_after=100, **PLAIN | {"device": device})
    model.fit(old, 2)
    before = model.raw(old)
    new = Dataset.from_ids(100 + np.arange(120).reshape(30, 4) % 8, np.arange(30) % 2)
    model.partial_fit(new)
    assert (model.n_fields, model.n_features) == (4, 20)
    assert np.ptp(model.raw(old) - before) < 1e-5  # Only the bias has moved.
    for _ in range(3):
        model.partial_fit(new)
    assert model.get_weights()["factors"].shape == (8, 1, 4)


def test_a_checkpoint_resumes_to_the_same_weights():
    def fail(epoch):
        if epoch.number == 3:
            raise KeyboardInterrupt

    data, options = click_data(200), {"checkpoint": "run", "checkpoint_every": 0}
    whole, broken, resumed = (FFM.for_data(data, **PLAIN) for _ in range(3))
    whole.fit(data, 4)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(data, 4, callback=fail, **options)
    with pytest.raises(SettingError, match="differs in its field_aware"):
        FFM.for_data(data, random_state=0).fit(data, 4, **options)
    resumed.fit(data, 4, **options)
    assert_same_weights(resumed.get_weights(), whole.get_weights())


def test_an_estimator_searches_serves_exports_and_takes_a_new_column():
    frame, labels = visits(600)
    model = FFMClassifier(search=3, optimizer="ftrl", **PLAIN).fit(frame, labels)
    assert len(model.trials_) == 3
    assert model.score(*visits(200, seed=1)) > 0.85
    assert ffm_gpu.measure_importance(model).strongest(1)[0][:2] == ("site", "advert")
    with pytest.warns(UserWarning, match="'device' is new"):
        model.partial_fit(frame.assign(device=np.arange(600) % 3), labels)
    frame = frame.assign(device=1)[:20]
    model.save("model")
    assert load("model").get_params()["field_aware"] is False
    served = [Scorer("model").predict(record) for record in frame.to_dict("records")]
    assert_allclose(served, model.predict_proba(frame)[:, 1], atol=1e-5)


def test_an_effect_is_the_mean_change_in_the_score():
    table = pd.DataFrame(product("aab", "ppqr", range(10)), columns=["x", "y", "n"])
    targets = 50 * (table.x == "a") * (table.y == "p") + 3 * table.n
    model = FFMRegressor(n_epochs=3, **PLAIN).fit(table, targets)
    predictions = pd.Series(model.predict(table))
    for column in table:
        means = predictions.groupby(table[column].astype(str)).mean() - predictions.mean()
        effects = model.values(column).to_pandas().set_index("value")["effect"]
        assert_allclose(effects[means.index], means, atol=1e-3)


def test_a_sparse_matrix_needs_no_fields():
    data = click_data(400)
    offsets, _, features, values = data.rows.entries()
    matrix = sparse.csr_matrix((values, features, offsets))
    model = FFMClassifier(n_epochs=10, **PLAIN).fit(matrix, data.labels)
    model.partial_fit(matrix, data.labels).save("model")
    assert load("model").partial_fit(matrix, data.labels).score(matrix, data.labels) > 0.85


def test_the_commands_take_libsvm_text(tmp_path, capsys):
    write_libsvm(click_data(200), tmp_path / "rows")
    for command in (
        "train --fm --optimizer ftrl --l1 0.001 -t 5 -p rows rows first",
        "train --from first rows model",
        "predict rows model out",
        "info model --rows rows",
    ):
        assert main(command.split()) == 0
    assert re.search(r"l1 +0.001\s+field_aware +False", capsys.readouterr().out)
    expected = load("model").predict(ffm_gpu.read_libsvm("rows"))
    assert_allclose(np.loadtxt("out"), expected, atol=1e-5)


def test_libffms_file_is_refused():
    with pytest.raises(SettingError, match="field-aware"):
        ffm_gpu.export_libffm(FFM(3, 12, linear=False, **PLAIN), "out")

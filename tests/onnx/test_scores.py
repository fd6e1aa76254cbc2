import json
import sys

import numpy as np
import pytest

from ffm_gpu import FFM, Dataset, FFMClassifier, FFMRegressor, SettingError, export_onnx
from tests.peers import NAMES, assert_as_printed, load_peer, read_rows
from tests.samples import randomize
from tests.tables import visits

onnx = pytest.importorskip("onnx", reason="needs the extra onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run(path, rows):
    """The outputs `raw` and `prediction` for lists of entries."""
    onnx.checker.check_model(path, full_check=True)
    width = max(map(len, rows))
    padded = [row + [(0, 0, 0.0)] * (width - len(row)) for row in rows]
    types = {"fields": np.int64, "features": np.int64, "values": np.float32}
    inputs = {
        name: np.array([[entry[place] for entry in row] for row in padded], dtype)
        for place, (name, dtype) in enumerate(types.items())
    }
    return onnxruntime.InferenceSession(path).run(["raw", "prediction"], inputs)


@pytest.mark.parametrize("name", NAMES)
def test_reproduces_the_peers_predictions(name, path):
    export_onnx(load_peer(name), path)
    assert_as_printed(name, run(path, read_rows().to_rows())[0])


@pytest.mark.parametrize("n_features", [1, 2, 8, 11])
def test_keeps_scattered_ids_and_ignores_the_others(device, n_features, path):
    rng = np.random.default_rng(n_features)
    fields, features = [2, 5, 2**31 - 1], [5 + j * (2**59 + 2**31) for j in range(n_features)]
    known = Dataset.from_rows([[(f, j, 1.0) for f in fields for j in features]])
    model = randomize(FFM.for_data(known, n_factors=3, device=device))
    export_onnx(model, path)

    fields, features = [*fields, 0, 3], [*features, *features, 0, 6, 2**63 - 1]
    rows = [
        [(rng.choice(fields), rng.choice(features), rng.normal()) for _ in range(length % 9)]
        for length in range(60)
    ]
    rows += [[(2, 5, 0.0), (5, 5, 0.0)], [(2, 5, 1e30), (5, 5, 1e30)]]
    raw, prediction = run(path, rows)
    np.testing.assert_allclose(raw, model.raw(Dataset.from_rows(rows)), atol=1e-5)
    np.testing.assert_allclose(prediction, model.predict(Dataset.from_rows(rows)), atol=1e-5)


def test_ids_out_of_range_and_empty_rows_score_the_bias(path):
    model = randomize(FFM(3, 12, device="cpu"))
    export_onnx(model, path)
    for rows in ([[(-1, 1, 1.0), (3, 2, 1.0), (0, -1, 1.0), (1, 12, 1.0)]], [[], []]):
        assert run(path, rows)[0].tolist() == [model.get_weights()["bias"]] * len(rows)


def test_an_estimator_keeps_its_scale_its_correction_and_its_names(path):
    frame, labels = visits(200)
    settings = {"n_epochs": 3, "device": "cpu", "random_state": 0}
    classifier = FFMClassifier(negative_sampling_rate=0.1, **settings).fit(frame, labels)
    export_onnx(classifier, path)
    _, prediction = run(path, classifier.encode(frame).to_rows())
    np.testing.assert_allclose(prediction, classifier.predict_proba(frame)[:, 1], atol=1e-6)
    (names,) = onnx.load(path).metadata_props
    assert json.loads(names.value)["1"] == "advert"

    regressor = FFMRegressor(**settings).fit(frame, 1e9 + 50 * labels)
    export_onnx(regressor, path)
    _, prediction = run(path, regressor.encode(frame).to_rows())
    np.testing.assert_allclose(prediction, regressor.predict(frame), rtol=0, atol=1e-4)


def test_large_weights_go_to_a_second_file(path, monkeypatch):
    monkeypatch.setattr("ffm_gpu.onnx.graph._MOST_INLINE_BYTES", 1000)
    rows = [[(0, 3 * j, 1.0), (1, 3 * j + 1, 2.0)] for j in range(200)]
    model = randomize(FFM.for_data(Dataset.from_rows(rows), device="cpu"))
    export_onnx(model, path)
    assert path.with_name("model.onnx.data").stat().st_size == 400 * (8 + 4 + 2 * 4 * 4)
    np.testing.assert_allclose(run(path, rows)[0], model.raw(Dataset.from_rows(rows)), atol=1e-5)


def test_says_which_extra_it_needs(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "ffm_gpu.onnx.scores", raising=False)
    monkeypatch.delitem(sys.modules, "ffm_gpu.onnx.graph", raising=False)
    with pytest.raises(SettingError, match="the extra onnx"):
        export_onnx(FFM(3, 12, device="cpu"), path)

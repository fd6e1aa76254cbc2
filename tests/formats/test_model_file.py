import json
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ffm_gpu import FFM, Dataset, Encoder, ModelFileError, load
from ffm_gpu.losses import LOGISTIC
from tests.formats.rewriting import rewrite
from tests.peers import FOLDER, XLEARN, load_peer, read_rows
from tests.samples import assert_same_weights, click_data, clicks

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def saved(tmp_path):
    model = FFM.for_data(click_data(30), device="cpu")
    model.fit(click_data(30), n_epochs=1)
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_a_loaded_model_scores_and_trains_on_alike(device, loss, tmp_path):
    ids, labels = clicks(30)
    data = Dataset.from_ids(ids * 2**33, labels)
    model = FFM.for_data(data, n_factors=3, l2=0.01, loss=loss, device=device, deterministic=True)
    model.fit(data, n_epochs=1)
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model", "cpu").raw(data), model.raw(data), atol=1e-5)

    loaded = load(tmp_path / "model", device, deterministic=True)
    assert loaded.settings == model.settings
    assert loaded.fit(data, n_epochs=1) == model.fit(data, n_epochs=1)
    assert_same_weights(loaded.get_weights(), model.get_weights())


def test_a_pickle_opens_on_whichever_device_there_is(device):
    data = click_data(30)
    model = FFM.for_data(data, device=device)
    model.fit(data, n_epochs=2)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.history == model.history
    assert_allclose(copy.raw(data), model.raw(data), atol=1e-5)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("format_*.safetensors")), ids=lambda p: p.stem)
def test_every_format_version_still_opens(device, path):
    expected = json.loads(path.with_suffix(".json").read_text())
    data = Dataset.from_rows(expected["rows"], expected["labels"])
    model = load(path, device)
    assert_allclose(model.predict(data), expected["predictions"], rtol=1e-5)
    model.train_step(data)
    assert_allclose(model.predict(data), expected["predictions_after_a_step"], rtol=1e-5)


@pytest.mark.parametrize(
    "path", sorted(GOLDEN.glob("estimator_[0-9]*.safetensors")), ids=lambda p: p.stem
)
def test_every_estimator_version_still_opens(device, path):
    expected = json.loads(path.with_suffix(".json").read_text())
    model = load(path, device)
    assert {line.role for line in model.summary()} == set(expected["roles"])
    assert model.classes_.tolist() == expected["classes"]
    for row, entries in zip(
        model.encode(expected["table"]).to_rows(), expected["rows"], strict=True
    ):
        assert_allclose(row, entries, rtol=1e-6)
    assert_allclose(
        model.predict_proba(expected["table"])[:, 1], expected["predictions"], rtol=1e-5
    )


@pytest.fixture(scope="module")
def documented():
    """What the code blocks of the format's page define."""
    page, names = (GOLDEN.parents[1] / "docs" / "model-file.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


@pytest.mark.parametrize(
    "name",
    ["format_1", "format_3", "export_1", "export_3", *(f"estimator_{n}" for n in (1, 2, 3, 4))],
)
def test_the_documented_scorer_is_right(documented, name):
    expected = json.loads((GOLDEN / f"{name}.json").read_text())
    found = [documented["predict"](GOLDEN / f"{name}.safetensors", row) for row in expected["rows"]]
    assert_allclose(found, expected["predictions"], rtol=1e-5)


def test_the_documented_scorer_is_right_for_xlearns_fm(documented, tmp_path):
    path = FOLDER / "fm" / "xlearn_adagrad_k5_norm.model"
    load(path, "cpu", normalize=True).save(tmp_path / "model")
    found = [documented["predict"](tmp_path / "model", row) for row in read_rows().to_rows()]
    assert_allclose(found, LOGISTIC.predict(np.loadtxt(path.with_suffix(".pred"))), atol=1e-5)


@pytest.mark.parametrize("field_aware", [True, False])
@pytest.mark.parametrize("loss", ["tweedie", "softmax"])
def test_the_documented_scorer_is_right_for_other_models(documented, loss, field_aware, tmp_path):
    ids = np.arange(18).reshape(6, 3) % 7 * 5
    data = Dataset.from_ids(ids, np.arange(6) % 4)
    model = FFM.for_data(data, loss=loss, field_aware=field_aware, device="cpu")
    model.fit(data, n_epochs=3)
    model.save(tmp_path / "model")
    found = [documented["predict"](tmp_path / "model", row) for row in data.to_rows()]
    assert_allclose(found, model.predict(data), rtol=1e-5)


def test_the_documented_scorer_is_right_for_a_model_from_xlearn(documented, tmp_path):
    model, data = load_peer(XLEARN), read_rows()
    model.save(tmp_path / "model")
    found = [documented["predict"](tmp_path / "model", row) for row in data.to_rows()]
    assert_allclose(found, model.predict(data), rtol=1e-5)


def test_the_documented_keys_are_right(documented):
    key, fnv_1a = documented["key"], documented["fnv_1a"]
    bits = [fnv_1a("news"), fnv_1a(""), -3, fnv_1a("9" * 20), 0x3FB99999A0000000]
    table = {"x": ["news", None, "-3", "9" * 20, "0.1", "NA"]}
    as_written = [*bits[:-1], fnv_1a("0.1"), fnv_1a("NA")]
    for roles, expected in ((None, bits), ({"x": "category"}, as_written)):
        ((_, field),) = Encoder(roles, min_count=1).fit(table).fields
        assert field.known.keys.tolist() == sorted(map(key, expected))


def test_the_documented_joins_lists_and_vectors_are_right(documented):
    key, fnv_1a, join_key = (documented[name] for name in ("key", "fnv_1a", "join_key"))
    table = {
        "site": ["a", "b", "b"],
        "ad": ["x", "x", "y"],
        "tags": [{"p": 2.0, "q": 6.0}] * 3,
        "vector": [[1.0, 0.0], [2.0, 5.0], [6.0, 1.0]],
    }
    roles = {"tags": "list", "vector": "vector"}
    encoder = Encoder(roles, min_count=1, joins=[("site", "ad")]).fit(table)
    (header, tensors), rows = encoder.pack(), encoder.transform(table).to_rows()
    _, _, tags, vector = header["columns"]
    assert header["joins"]["parts"] == [[0, 1, -1]]

    codes, join_keys = tensors["join_codes"].tolist(), tensors["join_keys"].tolist()
    for (_, site, _), (_, ad, _), *_, (_, joined, _) in rows:
        place = join_keys.index(join_key([codes[site], codes[ad]]))
        assert joined == len(codes) + 1 + place

    assert key(fnv_1a("p")) in tensors["keys"].tolist()
    values = {number: [x for field, _, x in rows[0] if field == number] for number in (2, 3)}
    length = math.sqrt(2 + tags["keeps_whole"])
    assert_allclose(values[2][:2], np.array([2, 6]) / tags["scales"][0] / length, rtol=1e-6)
    standardized = (np.array([1, 0]) - vector["means"]) / vector["scales"]
    assert_allclose(values[3], standardized / 2 ** (1 / 8), rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"n_keys": ', '"n_keys": 9999', "n_keys is 9999"),
        ('"method": "log"', '"method": "spline"', "column 'views' is malformed"),
        ('"hash_size": 8, "centre"', '"hash_size": 0, "centre"', "column 'user' is malformed"),
        ('"classes": ["no", "yes"]', '"classes": null', "not a whole model"),
        ('"params": {', '"params": {"n_layers": 2, ', "n_layers"),
        ('"coarse_size": ', '"coarse_size": -', "is malformed"),
        ('"questions": [[[', '"questions": [[[9', "crosses are malformed"),
    ],
)
def test_an_inconsistent_estimator_is_refused(tmp_path, old, new, message):
    path = GOLDEN / "estimator_2.safetensors"
    with safe_open(path, "numpy") as file:
        header = file.metadata()["ffm_gpu"].replace(old, new)
    save_file(load_file(path), tmp_path / "model", {"ffm_gpu": header})
    with pytest.raises(ModelFileError, match=message):
        load(tmp_path / "model", "cpu")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def fill_the_disk(tensors, file, metadata):
        file.write(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("ffm_gpu.formats.model_file.write_tensors", fill_the_disk)
    with pytest.raises(OSError, match="No space left"):
        FFM(3, 12, device="cpu").save(saved)
    assert [file.read_bytes() for file in saved.parent.iterdir()] == [before]


def test_saving_keeps_links_and_permissions(saved):
    link = saved.with_name("latest")
    link.symlink_to(saved)
    saved.chmod(0o640)
    FFM(2, 7, device="cpu").save(link)
    assert link.is_symlink()
    assert (load(saved, "cpu").n_features, saved.stat().st_mode & 0o777) == (7, 0o640)


def test_missing_paths_are_ordinary_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent", "cpu")
    with pytest.raises(FileNotFoundError, match="absent/model"):
        FFM(3, 12, device="cpu").save(tmp_path / "absent" / "model")
    with pytest.raises(IsADirectoryError):
        FFM(3, 12, device="cpu").save(tmp_path)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(ModelFileError, match="not a whole model"):
        load(saved, "cpu")


@pytest.mark.parametrize(
    ("header", "tensors", "message"),
    [
        ({"format_version": 99}, {}, "version 99, needs an upgrade"),
        ({"n_features": 2**30}, {}, "table does not hold"),
        ({"settings": {}}, {}, "learning_rate"),
        ({"scale": {"offset": 0, "spread": 0}}, {}, "impossible"),
        ({}, {"feature_ids": np.zeros(12, dtype=np.int64)}, "rising ids"),
        ({}, {"table": np.full((13, 16), np.nan, dtype=np.float32)}, "not finite"),
    ],
)
def test_an_inconsistent_file_is_refused(saved, header, tensors, message):
    with safe_open(saved, "numpy") as file:
        header = json.loads(file.metadata()["ffm_gpu"]) | header
    rewrite(saved, saved, lambda _: tensors, {"ffm_gpu": json.dumps(header)})
    with pytest.raises(ModelFileError, match=message):
        load(saved, "cpu")


def test_a_foreign_file_is_refused(tmp_path):
    save_file({"weight": np.ones(3)}, tmp_path / "other")
    with pytest.raises(ModelFileError, match="it has no 'ffm_gpu'"):
        load(tmp_path / "other", "cpu")


def test_the_table_is_laid_out_as_documented(saved):
    table, weights = load_file(saved)["table"], load(saved, "cpu").get_weights()
    assert_array_equal(table[:-1, :12].reshape(12, 3, 4), weights["factors"])
    assert_array_equal(table[:, 12], [*weights["linear"], weights["bias"]])

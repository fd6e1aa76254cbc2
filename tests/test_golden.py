"""Each kind of model that releases 0.3.0 and 0.4.0 saved or pickled opens whole."""

import gzip
import json
import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from ffm_gpu import Dataset, Scorer, load

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture(params=["file", "pickle"])
def read(request):
    """Gives a model, and what was recorded of it."""

    def read_model(name):
        if request.param == "file":
            model = load(GOLDEN / f"{name}.safetensors", "cpu")
        else:
            pickles = GOLDEN / f"pickles_0_{name[-1]}.pkl.gz"
            model = pickle.loads(gzip.decompress(pickles.read_bytes()))[name]
        return model, json.loads((GOLDEN / f"{name}.json").read_text())

    return read_model


@pytest.mark.parametrize("name", ["softmax_3", "tweedie_3", "searched_3"])
def test_an_estimator_predicts_as_recorded(read, name):
    model, recorded = read(name)
    predict = getattr(model, "predict_proba", model.predict)
    assert_allclose(predict(recorded["table"]), recorded["predictions"], rtol=1e-5)
    assert len(model.trials_) == (2 if name == "searched_3" else 0)
    assert model.training_info_["version"] == "0.3.0"
    assert model.model_.state.weights.state


def test_an_estimator_keeps_its_names_and_metadata(read):
    model, recorded = read("estimator_3")
    assert_allclose(
        model.predict_proba(recorded["table"])[:, 1], recorded["predictions"], rtol=1e-5
    )
    assert {"news", "shop"} <= set(model.values("site")["value"].to_pylist())
    assert model.training_info_["metadata"] == {"note": "golden"}


def test_a_pickled_classifier_keeps_its_times_its_join_and_its_search():
    objects = pickle.loads(gzip.decompress((GOLDEN / "classifier_0_3.pkl.gz").read_bytes()))
    model, recorded = (
        objects["classifier"],
        json.loads((GOLDEN / "classifier_0_3.json").read_text()),
    )
    for rows in (recorded["table"], objects["encoded"]):
        assert_allclose(model.predict_proba(rows)[:, 1], recorded["predictions"], rtol=1e-5)
    assert (len(model.trials_), model.best_params_["joins"]) == (3, [("site", "ad")])
    assert model.encoder_.columns["seen"].zone == "UTC"
    assert model.encoder_.fingerprint == "d645d6442615728d"  # Pickled rows hold it.


def test_an_ffm_trains_on_as_recorded(read):
    model, recorded = read("format_3")
    model.train_step(data := Dataset.from_rows(recorded["rows"], recorded["labels"]))
    assert_allclose(model.predict(data), recorded["predictions_after_a_step"], rtol=1e-5)


def test_a_recommender_recommends_as_recorded(read):
    model, recorded = read("recommender_3")
    for source in (model, Scorer(GOLDEN / "recommender_3.safetensors", verify=True)):
        top = source.recommend(recorded["users"], top_k=3, context=recorded["context"])
        assert top.items.tolist() == recorded["items"]
        assert_allclose(top.scores, recorded["scores"], rtol=1e-5)


def test_an_estimator_of_a_log_in_time_keeps_its_order_and_its_readings(read):
    model, recorded = read("estimator_4")
    table = recorded["table"]
    assert_allclose(model.predict_proba(table)[:, 1], recorded["predictions"], rtol=1e-5)
    assert model.training_info_["validated_on"] == recorded["validated_on"]
    assert {"1.1", "1.10", "NA"} <= set(model.values("version")["value"].to_pylist())


def assert_answers_a_history(source, recorded):
    top = source.recommend(recorded["users"], top_k=3, history=recorded["history"])
    assert top.items.tolist() == recorded["items"]
    assert_allclose(top.scores, recorded["scores"], rtol=1e-4)


def test_a_recommender_answers_a_history_as_recorded(read):
    assert_answers_a_history(*read("recommender_4"))


def test_a_recommenders_export_finds_its_users_by_their_hashes():
    path = GOLDEN / "recommender_export_4.safetensors"
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert_answers_a_history(Scorer(path, verify=True), recorded)

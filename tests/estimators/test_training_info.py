"""What a model records of its training, and how it shows itself."""

import json
import pickle
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import ffm_gpu
from ffm_gpu import FFM, FFMClassifier, Scorer, SettingError, load
from ffm_gpu.cli import main
from tests.samples import click_data
from tests.tables import visits

X, Y = visits(600)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(X=X, y=Y, **params):
    return FFMClassifier(search=False, device="cpu", random_state=0, **params).fit(X, y)


def test_it_tells_when_on_what_and_how_well():
    model = fit(pd.concat([X, X]), np.tile(Y, 2), eval_metric="auc")
    info, kept = model.training_info_, model.history_[model.best_epoch_ - 1]
    age = datetime.now(UTC) - datetime.fromisoformat(info.pop("trained_at"))
    assert timedelta(0) <= age < timedelta(minutes=10)
    assert info == {
        "n_rows": 1200,
        "n_rows_in_all_fits": 1200,
        "version": ffm_gpu.__version__,
        "n_epochs": len(model.history_),
        "best_epoch": model.best_epoch_,
        "validated_on": "the latest 11% of the rows, by 'day'",
        "loss_before": None,
        "ratio_before": None,
        **{name: getattr(kept, name) for name in ("train_loss", "valid_loss", "valid_metric")},
    }
    later = model.partial_fit(X[:50], Y[:50]).training_info_
    assert (later["n_rows"], later["n_rows_in_all_fits"], later["valid_loss"]) == (50, 1250, None)


def test_an_interrupted_fit_counts_its_rows_once():
    def interrupt(epoch):
        raise KeyboardInterrupt

    data = click_data(200)
    model = FFM.for_data(data, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, 3, checkpoint="run", checkpoint_every=0, callbacks=[interrupt])
    for resumed in (load("run", "cpu"), model):
        resumed.fit(data, 3, checkpoint="run")
        assert resumed.training_info["n_rows_in_all_fits"] == 200


@pytest.mark.parametrize("serving", [None, "float16"])
def test_it_is_saved_with_the_users_metadata(serving):
    model = fit()
    model.save("model", serving=serving, metadata={"day": date(2027, 1, 2), "auc": np.float32(0.5)})
    expected = model.training_info_ | {"metadata": {"day": "2027-01-02", "auc": 0.5}}
    loaded = load("model", "cpu")
    assert Scorer("model").training_info == loaded.training_info_ == expected
    assert pickle.loads(pickle.dumps(loaded)).training_info_ == expected
    loaded.partial_fit(X, Y).save("next", metadata={"day": "later"})
    assert Scorer("next").training_info["metadata"] == {"day": "later", "auc": 0.5}


@pytest.mark.parametrize("metadata", ["text", {"a": object()}, {"a": float("nan")}])
def test_bad_metadata_is_refused_before_the_file_is_touched(metadata, tmp_path):
    with pytest.raises(SettingError, match="metadata cannot be saved"):
        fit().save("model", metadata=metadata)
    assert not any(tmp_path.iterdir())


def test_the_command_prints_it_as_json(capsys):
    X.assign(click=Y).to_csv("log.csv", index=False)
    ffm_gpu.write_libffm(click_data(600), "log.ffm")
    for rows in ("log.ffm", "--no-search --label click log.csv"):
        assert main(f"train --quiet --metadata run=a=1 {rows} model".split()) == 0
        assert main(f"info --json --rows {rows.split()[-1]} model".split()) == 0
        facts = json.loads(capsys.readouterr().out)
        assert Scorer("model").training_info.items() <= facts.items()
        assert (facts["n_rows"], facts["metadata"]) == (600, {"run": "a=1"})
    assert [(line["name"], line["drift"]) for line in facts["columns"][:1]] == [("site", 0)]


def test_a_notebook_shows_the_summary_with_names_as_text():
    assert "<table><tr><th>column" not in FFMClassifier()._repr_html_()
    model = fit(X.rename(columns={"site": "<b>site"}))
    assert "<td>&lt;b&gt;site</td><td>category</td>" in model._repr_mimebundle_()["text/html"]

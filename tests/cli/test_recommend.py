import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import load
from ffm_gpu.cli import main
from tests.recommending.shop import ITEMS, LOG, USERS, draw_log

TRAIN = "log.csv top.csv --items items.parquet -k 6 -t 3 --save model"


def run(words):
    return main(["recommend", "--device", "cpu", *words.split()])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.to_csv("log.csv", index=False)
    ITEMS.to_parquet("items.parquet")


def test_it_trains_writes_saves_and_updates(capsys):
    draw_log(200, 1).to_csv("later.csv", index=False)
    assert run(f"{TRAIN} --test later.csv") == 0
    model, top = load("model"), pd.read_csv("top.csv")
    assert f"ndcg@10 = {model.evaluate('later.csv')['ndcg']:.5f}" in capsys.readouterr().out
    assert list(top) == ["user_id", "item_id", "rank", "score"]
    assert top["item_id"].tolist() == model.recommend().items.ravel().tolist()

    USERS[:2].to_csv("few.csv", index=False)
    ITEMS[:3].to_csv("some.csv", index=False)
    assert run("model top.csv --requests few.csv --among some.csv --keep-seen") == 0
    top, expected = (
        pd.read_csv("top.csv"),
        model.recommend(USERS[:2], 3, items=[0, 1, 2], exclude_seen=False),
    )
    assert (top["user_id"].tolist(), top["rank"].tolist()) == (
        ["u0"] * 3 + ["u1"] * 3,
        [1, 2, 3] * 2,
    )
    assert_allclose(top["score"], expected.scores.ravel(), atol=1e-5)

    assert run("later.csv top.csv --init model --save model") == 0
    assert pd.read_csv("top.csv").merge(pd.concat([LOG, draw_log(200, 1)])).empty


def test_mistakes_are_named_and_lose_nothing(capsys):
    assert run(TRAIN) == 0
    for words, message in {
        "model log.csv": "does not hold predictions",
        "log.csv log.csv": "is an input",
        "model top.csv -k 3": "is trained already",
        "log.csv new.csv --user userid": "log.csv has no column 'userid'",
    }.items():
        assert run(words) == 1
        assert message in capsys.readouterr().err
    assert main(["predict", "log.csv", "model", "scores.txt"]) == 1
    assert "use ffm-gpu recommend" in capsys.readouterr().err
    assert pd.read_csv("log.csv").equals(LOG)


def test_it_answers_a_history_from_an_export(capsys):
    assert run(TRAIN) == 0
    assert main(["convert", "model", "export", "--to", "serving"]) == 0
    visits = pd.DataFrame({"user_id": "guest", "item_id": [1, 5, 9]})
    visits.to_csv("visits.csv", index=False)
    assert run("export top.parquet --history visits.csv") == 0
    expected = pd.DataFrame(load("model").recommend(history=visits))
    pd.testing.assert_frame_equal(pd.read_parquet("top.parquet"), expected)
    assert run("export top.csv") == 1
    assert "--requests" in capsys.readouterr().err


def test_info_describes_a_recommender(capsys):
    assert run(TRAIN) == 0
    assert main(["info", "model", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    sizes = LOG["user_id"].nunique(), len(ITEMS), len(LOG.drop_duplicates())
    assert (facts["users"], facts["items"], facts["interactions"]) == sizes
    assert (facts["columns_of_items"], facts["n_factors"], facts["n_epochs"]) == (["shelf"], 6, 3)
    assert main(["info", "model"]) == 0
    assert "the best item_id for each user_id" in capsys.readouterr().out
    assert main(["info", "model", "--column", "shelf"]) == 1
    assert "is a recommender; drop" in capsys.readouterr().err

"""Estimators on files, held in memory or streamed."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import dataset

from ffm_gpu import FFM, DataError, FFMClassifier, FFMRegressor, Files, Scorer
from ffm_gpu.data.disk_cache import DiskCache
from ffm_gpu.pipelines.call import Hooks
from ffm_gpu.pipelines.source import Source
from tests.tables import visits

X, Y = visits(4000)
TEST, TEST_Y = visits(1000, seed=1)
WEIGHTS = 1 + np.arange(len(X)) % 3
FRAME = X.assign(clicked=Y)

classifier = partial(FFMClassifier, device="cpu", random_state=0)
streamed = partial(Files, max_data_memory="64K")


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_BLOCK", 2**15)
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_TEXT_CHUNK", 2**12)


def save(frame, name):
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_csv(name, index=False)
    return name


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_files_that_fit_give_the_model_of_their_table(suffix):
    frame = FRAME.assign(n=WEIGHTS)
    save(frame[:1500], f"day_1.{suffix}")
    save(frame.iloc[1500:, ::-1], f"day_2.{suffix}")
    valid = save(TEST.assign(clicked=TEST_Y), f"valid.{suffix}")
    model = classifier(class_weight="balanced").fit(
        f"day_*.{suffix}", "clicked", "n", eval_set=valid
    )
    expected = classifier(class_weight="balanced").fit(X, Y, WEIGHTS, eval_set=(TEST, TEST_Y))
    assert_array_equal(model.predict_proba(valid), expected.predict_proba(TEST))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_streamed_file_sorted_by_label_trains_as_well(suffix):
    frame = FRAME.assign(clicked=np.array(["no", "yes"])[Y]).sort_values("clicked", ascending=False)
    sources = []

    def build(data, **settings):
        sources.append(data)
        return FFM.for_data(data, **settings)

    train = Source.of_files(streamed(save(frame, f"a.{suffix}")), "clicked")
    model, expected = classifier(search=False), classifier(search=False).fit(X, Y)
    model.run_fit(train, None, replace(model.plan_fit(), hooks=Hooks(make_model=build)))
    assert isinstance(sources[0], DiskCache)
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.summary() == expected.summary()
    loss = model.evaluate(TEST, model.classes_[TEST_Y])["log_loss"]
    assert loss == pytest.approx(expected.evaluate(TEST, TEST_Y)["log_loss"], rel=0.05)


def test_files_may_differ_in_format_and_types():
    save(FRAME[:2000].astype({"advert": float}), "1.parquet")
    save(FRAME[2000:].astype({"clicked": bool}), "2.csv")
    model = classifier(n_epochs=1).fit(["1.parquet", "2.csv"], "clicked")
    assert model.summary() == classifier(n_epochs=1).fit(X, Y).summary()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1] * 1000 + [0] * 3000, [0, 1]),
        ([1] * 1000 + [-1] * 3000, [-1, 1]),
        (["b"] * 1000 + ["a"] * 3000, ["a", "b"]),
        ([0] * 2000 + [1] * 500 + [1 / 3] * 1500, [0, 1]),
    ],
)
def test_classes_and_their_balance_come_from_all_blocks(labels, classes):
    files = streamed(save(pd.DataFrame({"same": "a", "y": labels}), "a.csv"))
    model = classifier(class_weight="balanced", n_epochs=3).fit(files, "y")
    assert model.classes_.tolist() == classes
    assert model.pipeline_.class_shares[1] == pytest.approx(0.25)
    assert model.predict_proba({"same": ["a"]})[0, 1] == pytest.approx(0.5, abs=0.03)


def test_scoring_files_gives_what_their_table_gives():
    model = classifier(n_epochs=1).fit(X, Y)
    files = streamed(save(FRAME.assign(n=WEIGHTS), "a.csv"))
    assert_allclose(model.decision_function(files), model.decision_function(X), atol=1e-6)
    assert_array_equal(model.predict(files), model.predict(X))
    assert model.evaluate(files, "clicked", "n") == pytest.approx(model.evaluate(X, Y, WEIGHTS))
    assert model.summary(files) == model.summary(X)
    assert model.predict_proba(save(FRAME[:0], "empty.csv")).shape == (0, 2)


def test_regression_on_a_streamed_file():
    targets = 1e6 + 1e4 * (X.site == "news") * X.member
    files = streamed(save(X.assign(sales=targets).sort_values("sales"), "a.parquet"))
    model = FFMRegressor(device="cpu", random_state=0).fit(files, "sales", eval_set=(X, targets))
    assert model.evaluate(files, "sales")["rmse"] < 0.2 * targets.std()


@pytest.mark.parametrize("read", [Files, streamed])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FRAME.drop(columns="zip"), "2.csv has no column 'zip'"),
        (
            FRAME.assign(clicked=[*Y[:-1], 2]),
            "2.csv row 4001, column 'clicked': got '2' in this row alone",
        ),
        (FRAME.assign(day=[*X.day[:-1].astype(str), "soon"]), "2.csv row 4001, column 'day'"),
    ],
)
def test_a_fault_is_named_by_its_own_file_and_row(read, second, message):
    with pytest.raises(DataError, match=message):
        classifier().fit(read([save(FRAME, "1.csv"), save(second, "2.csv")]), "clicked")


def test_a_column_that_only_later_files_have_is_warned_of():
    paths = [save(FRAME[:99], "1.csv"), save(FRAME[:99].assign(extra=1), "2.csv")]
    with pytest.warns(UserWarning, match="2.csv column 'extra' is left out"):
        classifier(n_epochs=1).fit(paths, "clicked")


def test_files_take_their_labels_by_name():
    with pytest.raises(DataError, match="pass the name of their label column"):
        classifier().fit(save(FRAME, "a.csv"), Y)


@pytest.mark.parametrize("read", [lambda lazy: lazy, streamed], ids=["held", "streamed"])
@pytest.mark.parametrize("scan", [pl.scan_parquet, dataset.dataset])
def test_lazy_tables_are_read_as_files_are(scan, read):
    lazy = read(scan(save(FRAME, "a.parquet")))
    model = classifier(n_epochs=1).fit(lazy, "clicked", eval_set=lazy)
    expected = classifier(n_epochs=1).fit(X, Y, eval_set=(X, Y))
    assert model.summary(lazy) == expected.summary(X)
    assert_allclose(expected.predict_proba(lazy), expected.predict_proba(X), atol=1e-6)
    assert model.evaluate(lazy, "clicked") == pytest.approx(model.evaluate(X, Y))


def test_a_streamed_query_runs_once():
    def count(frame):
        sizes.append(len(frame))
        return frame

    sizes, lazy = [], pl.scan_parquet(save(FRAME, "a.parquet"))
    classifier(n_epochs=1).fit(streamed(lazy.map_batches(count)), "clicked")
    assert sum(sizes) == len(FRAME)


def test_a_table_takes_the_names_of_its_label_and_weight():
    frame, valid = FRAME.assign(n=WEIGHTS), TEST.assign(clicked=TEST_Y)
    model = classifier(n_epochs=2).fit(frame, "clicked", "n", eval_set=valid)
    expected = classifier(n_epochs=2).fit(X, Y, WEIGHTS, eval_set=(TEST, TEST_Y))
    assert model.history_[-1].valid_loss == expected.history_[-1].valid_loss
    model.partial_fit(FRAME, "clicked", sample_weight=WEIGHTS)
    expected.partial_fit(X, Y, sample_weight=WEIGHTS)
    assert model.evaluate(valid, "clicked") == expected.evaluate(TEST, TEST_Y)


def test_files_are_read_as_the_training_files_were():
    FRAME.to_csv("a.txt", header=False, index=False)
    X.to_csv("test.txt", header=False, index=False)
    model = classifier(n_epochs=1).fit(streamed("a.txt", header=False), 6, eval_set="a.txt")
    numbered = X.set_axis(range(6), axis=1)
    assert_allclose(model.predict_proba("test.txt"), model.predict_proba(numbered), atol=1e-6)
    assert model.evaluate("a.txt", "6") == pytest.approx(model.evaluate(numbered, Y))
    assert model.summary("test.txt") == model.summary(numbered)


def test_names_match_in_any_case():
    upper = X.rename(columns=str.upper)
    paths = [save(FRAME[:99], "1.csv"), save(FRAME[99:].rename(columns=str.upper), "2.csv")]
    model = classifier(n_epochs=1, roles={"Zip": "ignore"}).fit(paths, "Clicked")
    assert model.summary() == classifier(n_epochs=1, roles={"Zip": "ignore"}).fit(X, Y).summary()
    assert model.summary()[-1].role == "ignore"
    expected = model.predict_proba(X)[:, 1]
    assert_array_equal(model.predict_proba(upper)[:, 1], expected)
    model.save("model")
    scorer, record = Scorer("model"), upper.iloc[0].to_dict()
    assert scorer.predict(record) == pytest.approx(expected[0], rel=1e-5)
    context = {"SITE": record["SITE"]}
    _, scores = scorer.rank(context, upper[:1].drop(columns="SITE"))
    assert scores[0] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*gives the label away")
def test_half_of_a_character_is_a_value_like_any():
    model = classifier(n_epochs=9).fit({"a": ["x\ud83d", "x\ud83e"] * 50}, [0, 1] * 50)
    model.save("model")
    assert Scorer("model").predict({"a": "x\ud83d"}) < 0.4 < model.predict({"a": ["x\ud83e"]})[0]


def test_a_row_of_totals_that_reads_as_a_target_is_warned_of():
    frame = pd.DataFrame({"site": ["a", "b", "Total"], "sales": [1, 2, 3]})
    with pytest.warns(UserWarning, match="a.csv row 4: That looks like a row of totals"):
        FFMRegressor(device="cpu", n_epochs=1).fit(save(frame, "a.csv"), "sales")

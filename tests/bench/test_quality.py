"""The quality benchmark, on a table small enough to check by hand."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import ffm_gpu
from bench.quality.__main__ import main
from bench.quality.binning import Binning, convert
from bench.quality.entry import Entry, judge_updates
from bench.quality.ours import average_seeds, run_classifier
from bench.quality.record import add_result, read_results
from bench.quality.report import tabulate
from bench.quality.tables import Table, find_logs_in_order, find_tables
from tests.samples import clicks


def test_only_training_rows_decide_the_features():
    frame = pd.DataFrame({"size": [1, 2, 3, 4, 0, 9], "shop_id": [7, 7, 7, 8, 7, 9], "label": 1})
    parts = convert(Table.cut(frame, [4, 5]), Binning(n_bins=2, most_values=1, threshold=2))
    ids = np.concatenate([part.rows.features for part in parts])
    assert ids.T.tolist() == [[1, 1, 2, 2, 1, 2], [4, 4, 4, 3, 4, 3]]


def test_a_run_reports_an_absent_peer(tmp_path, capsys):
    ids, labels = clicks(600, noise=0)
    pd.DataFrame(ids).assign(label=labels).to_csv(tmp_path / "clicks.csv", index=False)
    out = tmp_path / "quality.json"
    options = ["--tables", "clicks", "--contenders", "libffm", "FFM", "FFMClassifier"]
    main([str(tmp_path), *options, "--libffm", str(tmp_path), "--out", str(out)])
    results = json.loads(out.read_text())["tables"]["clicks"]["results"]
    assert {name: each["auc"] for name, each in results.items()} == {"FFM": 1, "FFMClassifier": 1}
    assert "| absent" in capsys.readouterr().out


def test_losses_are_relative_to_libffm():
    def table(loss):
        results = {"libffm": {"loss": 0.5, "seconds": 2}, "FFM": {"loss": loss, "seconds": 1}}
        return {"n_rows": 10, "n_columns": 2, "results": results}

    lines = tabulate({"tables": {"a": table(0.45), "b": table(0.51)}}).splitlines()[4:]
    cells = [line.split("|")[5].strip() for line in lines]
    assert cells == ["-10.0% (1.00 s)", "+2.0% (1.00 s)", "-4.0%", "-4.0%", "+2.0%"]


def write_log(folder):
    ids, labels = clicks(600, noise=0)
    frame = pd.DataFrame(ids).add_prefix("field").astype(str)
    frame["time"] = pd.date_range("2024-01-01", periods=600, freq="h")
    frame = frame.assign(label=labels, split=["train", "train", "valid", "test"] * 150)
    frame.to_parquet(folder / "log.parquet")
    return frame


def test_a_log_keeps_its_split_and_peers_get_its_timestamps_as_numbers(tmp_path):
    frame = write_log(tmp_path)
    table = find_tables([tmp_path])["log"]()
    pd.testing.assert_frame_equal(table.test.frame, frame.iloc[3::4, :-2])
    assert table.valid.labels.tolist() == frame["label"][2::4].tolist()

    expanded = table.expand_timestamps()
    assert expanded.categories == list(frame.filter(like="field"))
    # Row 27 is 27 hours after midnight on a Monday.
    assert expanded.test.frame.filter(like="time").loc[27].tolist() == [27 * 3600, 3, 1]
    assert table.test.frame["time"].dtype.kind == "M"
    plain = convert(table, Binning(4, 4, 1, calendar=False))[0]
    assert plain.rows.features.shape == table.train.frame.shape


@pytest.mark.parametrize("columns", [{"label": 1}, {"label": 1, "split": ["train", "dev", "test"]}])
def test_a_log_needs_its_three_parts(tmp_path, columns):
    pd.DataFrame({"shop": list("abc"), **columns}).to_parquet(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match=r"log\.parquet needs .* 'split'"):
        find_tables([tmp_path])["log"]()


def test_a_run_on_a_log_takes_several_seeds(tmp_path, capsys):
    write_log(tmp_path)
    out = tmp_path / "quality.json"
    options = ["--tables", "log", "--contenders", "FFM", "FFMClassifier", "--seeds", "2"]
    main([str(tmp_path), *options, "--out", str(out)])
    results = json.loads(out.read_text())["tables"]["log"]["results"]
    for name in ("FFM", "FFMClassifier"):
        assert results[name]["loss"] < results[name]["worst"]["loss"] < 0.5
    assert "| real log" in capsys.readouterr().out


def test_a_contender_passes_its_parameters_on(tmp_path):
    write_log(tmp_path)
    entry = Entry(find_tables([tmp_path])["log"](), None, {})
    with pytest.raises(ValueError, match="n_factors"):
        run_classifier(entry, n_factors=-1)


def test_seeds_give_their_mean_and_their_worst():
    figures = average_seeds(lambda seed: {"loss": [2, 6, 1][seed], "seconds": seed}, 3)
    worst = {"loss": 6, "seconds": 1, "seed": 1}
    assert figures == {"loss": 3, "seconds": 1, "n_seeds": 3, "worst": worst}


def read_column(record, contender):
    """The contender's cells by their lines' titles, for each section of the report that has it."""
    columns = []
    for text in tabulate(record).split("\n\n")[1::2]:
        header, _, *lines = (
            [cell.strip(" *") for cell in line.split("|")] for line in text.splitlines()
        )
        if contender in header:
            columns.append({line[1]: line[header.index(contender)] for line in lines})
    return columns


def test_logs_come_first_with_their_own_summaries():
    def table(loss, seconds, is_log=True):
        results = {
            "libffm": {"loss": 0.5, "seconds": 2, "auc": 0.6},
            "FFM": {"loss": loss, "seconds": seconds, "auc": 1 - loss / 2},
            "CatBoost": {"loss": 0.4, "seconds": 8, "auc": 0.9},
        }
        return {"n_rows": 10, "n_columns": 2, "is_log": is_log, "results": results}

    tables = {"a": table(1, 1, False), "b": table(0.3, 1), "c": table(0.44, 2), "d": table(0.6, 4)}
    logs, others = read_column({"tables": tables}, "FFM")
    assert logs == {
        "b": "-40.0%, AUC 0.8500 (1.00 s)",
        "c": "-12.0%, AUC 0.7800 (2.00 s)",
        "d": "+20.0%, AUC 0.7000 (4.00 s)",
        "median of 3": "-12.0%",
        "worst of 3": "+20.0%",
        "libffm is better, out of 3": "1",
        "against CatBoost, median of 3": "+10.0%",
        "time over CatBoost's, median of 3": "0.250",
        "AUC, median of 3": "0.7800",
    }
    assert list(others) == ["a", "mean of 1", "median of 1", "worst of 1"]


N_PAST, N_ROWS = 560, 700


def write_log_in_order(folder):
    """Each row holds its own number, and a quarter of the past is positive."""
    rows = np.arange(N_ROWS)
    splits = np.repeat(["train", "valid", "test"], [490, 70, 140])
    labels = np.where(rows < N_PAST, rows % 4 == 0, rows % 2 == 0).astype(int)
    pd.DataFrame({"row": rows, "label": labels, "split": splits}).to_parquet(folder / "log.parquet")
    return find_logs_in_order(folder)["log"]()


@pytest.fixture
def spies(monkeypatch):
    """Stand-ins for the classifier, which note what they learn, and refuse to score any of it."""
    made = []

    class Spy:
        def __init__(self, **params):
            self.params, self.learnt, self.n_updates = params, [], 0
            made.append(self)

        def fit(self, frame, labels):
            assert list(frame) == ["row"]
            assert frame.index.is_monotonic_increasing
            self.learnt += frame["row"].tolist()

        def partial_fit(self, frame, labels):
            self.fit(frame, labels)
            self.n_updates += 1

        def predict_proba(self, frame):
            assert list(frame) == ["row"]
            assert max(self.learnt) < frame["row"].min()
            return np.full((len(frame), 2), 0.5)

    monkeypatch.setattr(ffm_gpu, "FFMClassifier", Spy)
    monkeypatch.setattr("bench.quality.ours._WARM_UP_ROWS", 10)
    return made


def run_later(folder, *contenders):
    out = folder / "quality.json"
    main(["--later", str(folder), "--out", str(out), "--contenders", *contenders])
    return json.loads(out.read_text())


@pytest.mark.parametrize(
    ("contender", "is_shuffled", "params"),
    [
        ("FFMClassifier", False, {}),
        ("no-search", False, {"search": False}),
        ("shuffled", True, {}),
        ("shuffled-no-search", True, {"search": False}),
    ],
)
def test_we_fit_the_whole_past_and_say_nothing_else(
    tmp_path, spies, contender, is_shuffled, params
):
    write_log_in_order(tmp_path)
    run_later(tmp_path, contender)
    warm_up, model = spies
    assert len(warm_up.learnt) == 40
    assert model.params == {"device": "cpu", "n_jobs": 1, "random_state": 0, **params}
    assert sorted(model.learnt) == list(range(N_PAST))
    assert (model.learnt != sorted(model.learnt)) == is_shuffled


@pytest.mark.parametrize("others", [[], ["FFMClassifier", "no-search", "shuffled"]])
def test_updates_go_on_from_the_one_default_fit(tmp_path, spies, others):
    write_log_in_order(tmp_path)
    run_later(tmp_path, "updated", *others)
    models = [spy for spy in spies if len(spy.learnt) >= N_PAST]
    assert [model.n_updates for model in models] == [19, *[0] * len(others[1:])]
    assert models[0].learnt == list(range(N_ROWS - 7))


def test_a_part_is_scored_before_it_is_learnt(tmp_path):
    table, seen = write_log_in_order(tmp_path), {}

    def predict(frame):
        assert len(seen) == frame["row"].min() - N_PAST
        return np.array([seen.get(row, 0.5) for row in frame["row"]])

    def learn(part):
        seen.update(zip(part.frame["row"], part.labels, strict=True))

    figures = judge_updates(Entry(table, None, {}), table.test, predict, learn)
    assert figures["loss"] == pytest.approx(np.log(2))


def test_later_rows_have_their_own_record_and_come_first(tmp_path, capsys):
    write_log_in_order(tmp_path)
    table = find_tables([tmp_path])["log"]()
    add_result(tmp_path / "quality.json", "log", table, "FFM", {"loss": 1, "auc": 1, "seconds": 1})
    record = run_later(tmp_path, "constant")
    assert next(iter(record)) == "later"
    assert list(record["tables"]["log"]["results"]) == ["FFM"]
    constant = record["later"]["tables"]["log"]["results"]["constant"]
    assert constant["loss"] == pytest.approx(-np.log(0.25 * 0.75) / 2)
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("##")]
    assert [title.split()[1] for title in titles] == ["Later", "Random"]


def test_a_random_split_is_not_taken_for_later_rows(tmp_path):
    write_log(tmp_path)
    with pytest.raises(ValueError, match=r"log\.parquet is not split by time"):
        find_logs_in_order(tmp_path)["log"]()


def test_a_contender_must_suit_the_tables(tmp_path, capsys):
    write_log_in_order(tmp_path)
    with pytest.raises(SystemExit):
        run_later(tmp_path, "FFM")
    assert "found no contender FFM" in capsys.readouterr().err


def test_writers_at_once_keep_each_others_results(tmp_path):
    table, out = write_log_in_order(tmp_path), tmp_path / "quality.json"
    names = list("abcdefgh")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: add_result(out, "log", table, name, {}), names))
    assert sorted(read_results(out, "log", table)) == names


def test_later_rows_are_judged_against_catboost_and_the_better_updated_peer():
    def table(*losses):
        names = ("CatBoost", "constant", "updated-VW", "updated-LightGBM", "updated")
        results = {
            name: {"loss": loss, "seconds": 8 if name == "CatBoost" else 2, "auc": 0.5}
            for name, loss in zip(names, losses, strict=True)
        }
        return {"n_rows": 10, "n_columns": 2, "results": results}

    logs = {
        "a": table(0.5, 0.6, 0.4, 0.5, 0.38),
        "b": table(0.5, 0.6, 0.6, 0.5, 0.45),
        "c": table(0.5, 0.6, 0.7, 0.5, 0.65),
    }
    [cells] = read_column({"later": {"tables": logs}, "tables": {}}, "updated")
    assert cells == {
        "a": "-24.0% (2.00 s)",
        "b": "-10.0% (2.00 s)",
        "c": "+30.0% (2.00 s)",
        "median of 3": "-10.0%",
        "worst of 3": "+30.0%",
        "worse than a constant, out of 3": "1",
        "against the better updated peer, median of 3": "-5.0%",
        "behind the better updated peer, out of 3": "1",
        "time over CatBoost's, median of 3": "0.250",
    }

"""Several classes, by softmax."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as theirs

from ffm_gpu import (
    FFM,
    DataError,
    Dataset,
    Scorer,
    SettingError,
    explain,
    export_libffm,
    find_vectors,
    load,
    measure_importance,
    plot_calibration,
    write_libffm,
)
from ffm_gpu.cli import main
from ffm_gpu.search.samples import EncodedSample
from tests.objectives.cases import ACTIONS, CASES, draw
from tests.samples import assert_same_weights, clicks, formula, randomize

(X, Y), (TEST, TEST_Y) = draw(3000), draw(1000, seed=1)
classifier = CASES["softmax"].make

IDS = clicks(90)[0]
DATA = Dataset.from_ids(IDS, (IDS[:, 0] + IDS[:, 1]) % 3)


@cache
def fit_once():
    return classifier().fit(X, Y["action"])


def test_comes_close_to_the_true_probabilities():
    model, labels = fit_once(), TEST_Y["action"]
    probabilities = model.predict_proba(TEST)
    assert model.classes_.tolist() == ACTIONS.tolist()
    assert model.evaluate(TEST, labels) == pytest.approx(
        {"log_loss": theirs.log_loss(labels, probabilities), "accuracy": model.score(TEST, labels)}
    )
    assert theirs.log_loss(labels, probabilities) < 1.03 * theirs.log_loss(labels, TEST_Y["shares"])


def test_each_class_scores_by_the_formula(device):
    model = randomize(FFM(3, 12, loss="softmax", n_classes=4, device=device))
    weights = model.get_weights()
    assert model.n_params == sum(map(np.size, weights.values())) == 4 * 157
    rows = [[(0, 1, 2.0), (0, 2, 1.0), (2, 9, -1.0)], [(1, 5, 1.0)], []]
    by_class = [
        {name: part[k] if name == "bias" else part[:, k] for name, part in weights.items()}
        for k in range(4)
    ]
    expected = [[formula(own, row, normalize=True) for own in by_class] for row in rows]
    assert_allclose(model.raw(Dataset.from_rows(rows)), expected, atol=1e-5)
    assert model.predict(Dataset.from_rows([])).shape == (0, 4)
    best = model.rank(IDS[0, :1], IDS[:9, 1:], label=2)
    joined = Dataset.from_ids(np.column_stack([np.full(9, IDS[0, 0]), IDS[:9, 1:]]))
    assert_allclose(best.scores, np.sort(model.predict(joined)[:, 2])[::-1], rtol=1e-4)


def test_growing_and_forgetting_keep_the_other_weights(device):
    model = FFM.for_data(DATA, loss="softmax", device=device, forget_after=90, random_state=0)
    model.train_step(DATA)
    before, ids = model.get_weights(), np.column_stack([IDS[:, :2], 100 + IDS[:, 2]])
    model.partial_fit(
        Dataset.from_ids(ids, DATA.labels, 1e-30 * (np.arange(90) == 0)).take(np.arange(1))
    )
    after = model.get_weights()
    untouched = np.setdiff1d(np.arange(12), ids[0])
    assert after["factors"].shape == (13, 3, 3, 4)
    assert_array_equal(after["factors"][untouched], before["factors"][untouched])
    model.partial_fit(Dataset.from_ids(ids, DATA.labels))
    assert model.get_weights()["linear"].shape == (12, 3)


def test_a_scorer_takes_ids_and_ignores_unknown_ones(tmp_path):
    model = randomize(FFM.for_data(DATA, loss="softmax", device="cpu"))
    model.save(tmp_path / "model")
    assert_same_weights(load(tmp_path / "model", "cpu").get_weights(), model.get_weights())
    scorer, ids = Scorer(tmp_path / "model"), np.array([[0, 5, 9], [1, 77, 2**40]])
    expected = model.predict(Dataset.from_ids(ids))
    assert_allclose([scorer.predict(row) for row in ids.tolist()], expected, rtol=1e-5)
    assert_allclose(scorer.predict_many(ids), expected, rtol=1e-5)
    assert len(scorer.rank([0], np.empty((0, 2), int), label=1).indices) == 0
    with pytest.raises(SettingError, match=r"each of 3 classes; choose one of \[0, 1, 2\]"):
        scorer.rank([0], ids[:, 1:])
    with pytest.raises(DataError, match="would add to all 3 classes alike"):
        scorer.predict([0, 5, 9], offset=1)
    with pytest.raises(SettingError, match="libffm has only two classes"):
        export_libffm(model, tmp_path / "other")


def test_the_explanations_of_one_class():
    model = fit_once()
    effects = model.values("site", label="save").to_pandas().set_index("value")["effect"]
    assert effects.idxmax() == "shop"
    assert measure_importance(model, TEST).strongest(1)[0][:2] == ("site", "advert")
    by_field = measure_importance(model, label="leave").by_field
    assert by_field[2] > 2 * by_field[3]
    (feature,) = find_vectors(model, "site", "shop", label="save")
    assert feature.linear > 0
    with pytest.raises(SettingError, match="choose one of"):
        explain(model, TEST)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    for label in (None, "buy"):
        ax = plot_calibration(model, TEST, TEST_Y["action"], label=label, n_bins=3)
        assert_allclose(*ax.lines[0].get_data(), atol=0.06)
        pyplot.close(ax.figure)


def test_class_weights_are_row_weights_and_balanced_ones_last(tmp_path):
    _, numbers, counts = np.unique(Y["action"], return_inverse=True, return_counts=True)
    weighted = classifier(n_epochs=1).fit(X, Y["action"], (1000 / counts)[numbers])
    model = classifier(n_epochs=1, class_weight="balanced").fit(X, Y["action"])
    assert_allclose(model.predict_proba(TEST), weighted.predict_proba(TEST), atol=1e-5)
    model.save(tmp_path / "model")
    later = load(tmp_path / "model", "cpu").partial_fit(X[:9], Y["action"][:9])
    assert_allclose(later.pipeline_.class_shares, counts / 3000)


def test_copies_are_merged_but_never_across_classes():
    table, labels = X[:600].assign(row=[f"r{n}" for n in range(600)]), Y["action"][:600]
    labels = np.concatenate([labels, labels, np.where(np.arange(600) < 9, "save", labels)])
    model = classifier(n_epochs=1, roles={"row": "hash"})
    model.fit(pd.concat([table] * 3), labels)
    n_rows = sum(model.values("site", label="buy")["count"].to_pylist())
    assert n_rows == 600 + np.count_nonzero(labels[:9] != "save")
    shares = np.unique(labels, return_counts=True)[1] / 1800
    assert_allclose(np.exp(model.model_.get_weights()["bias"]), shares, atol=2e-3)


def test_partial_fit_takes_the_classes_that_its_first_rows_lack():
    is_early = Y["action"] != "save"
    model = classifier(n_epochs=3).partial_fit(X[is_early], Y["action"][is_early], ACTIONS)
    assert model.predict_proba(TEST)[:, 2].max() < 0.01
    model.partial_fit(X, Y["action"])
    assert_allclose(
        model.predict_proba(TEST).mean(axis=0), TEST_Y["shares"].mean(axis=0), atol=0.04
    )
    with pytest.raises(DataError, match="got 'sell'; use one of the model's classes, 'buy', "):
        model.partial_fit(X[:1], ["sell"])


@pytest.mark.parametrize("metric", ["accuracy", theirs.log_loss])
def test_a_metric_sees_a_column_for_each_class(metric):
    model = classifier(eval_metric=metric, n_epochs=1)
    model.fit(X, Y["action"], eval_set=(TEST, TEST_Y["action"]))
    expected = model.evaluate(TEST, TEST_Y["action"])[getattr(metric, "__name__", metric)]
    assert model.history_[0].valid_metric == pytest.approx(expected)


def test_a_search_counts_the_work_of_each_class():
    few, many = (
        classifier(search=1, max_epochs=1).fit(X[:1000], np.arange(1000) % n_classes).trials_[0]
        for n_classes in (2, 100)
    )
    assert many.work == pytest.approx(150 * few.work, rel=0.02)
    many, one = (EncodedSample(DATA, None, None, 0, n_scores, "cpu") for n_scores in (100, 1))
    assert many.most_rows < one.most_rows / 9


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        (np.arange(3000), {}, "row 100, column 'y': got 100 after 100 other labels.*column of ids"),
        (np.arange(80), {}, "one of 80 labels in 80 rows.*column of ids"),
        (np.arange(90) % 4 / 2, {}, "for a continuous label outside"),
        (["yes", "no"] * 40 + ["ys"], {}, "row 80, column 'y': got 'ys' in this row alone"),
        (["yes", "no", "Yes"] * 9, {}, "got 'Yes' and also the same word in another case"),
        (Y["action"], {"pos_label": "buy"}, "pos_label .* is for two classes"),
        (Y["action"], {"negative_sampling_rate": 0.5}, "negative_sampling_rate is for two classes"),
    ],
)
def test_labels_that_are_no_classes_are_refused(labels, params, message):
    with pytest.raises(DataError, match=message):
        classifier(**params).fit(X[: len(labels)], labels)


def test_what_suits_only_one_score_is_refused():
    with pytest.raises(DataError, match="would add to all 3 classes alike"):
        classifier().fit(X, Y["action"], offset=Y["offset"])
    with pytest.raises(SettingError, match="eval_metric is 'auc'; use 'log_loss', 'accuracy'"):
        classifier(eval_metric="auc").fit(X, Y["action"])
    with pytest.raises(DataError, match="got the label 2; use the number of a class, from 0 to 1"):
        FFM(3, 12, loss="softmax", n_classes=2, device="cpu").fit(DATA)
    with pytest.raises(SettingError, match="n_classes is not set"):
        FFM(3, 12, loss="softmax")


def test_the_command_line_takes_libffm_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_libffm(DATA, "rows")
    assert main(["train", "--loss", "softmax", "-t", "1", "--cv", "2", "rows", "model"]) == 0
    assert main(["predict", "rows", "model", "out"]) == 0
    written = pd.read_csv("out")
    assert list(written) == ["0", "1", "2"]
    assert_allclose(written, load("model").predict(DATA), rtol=1e-5)

    X[:90].assign(stars=1 + DATA.labels.astype(int)).to_csv("rated.csv", index=False)
    assert main(["train", "--label", "stars", "-t", "1", "rated.csv", "rated.model"]) == 0
    assert "3 classes of stars.\nFor one number" in capsys.readouterr().out

    fit_once().save("table.model")
    assert main(["info", "table.model", "--column", "site"]) == 1
    assert main(["info", "table.model", "--column", "site", "--class", "save"]) == 0
    assert "on the logit that y is save" in capsys.readouterr().out

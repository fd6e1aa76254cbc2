"""The search: what it chooses, what it leaves alone, and that its result can be repeated."""

import json
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from ffm_gpu import DataError, FFMClassifier, FFMRegressor, Files, Scorer, SettingError, load
from ffm_gpu.search import samples, trials
from ffm_gpu.search.strategy import SampleTrials

LIKES = np.random.default_rng(0).random((40, 40)) < 0.5  # It has no low rank.


def draw_log(seed, n_rows):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.integers(40, size=n_rows) for name in ("site", "user", "item")}
    table = pd.DataFrame({name: [f"{name}{n}" for n in each] for name, each in numbers.items()})
    return table, LIKES[numbers["user"], numbers["item"]] ^ (rng.random(n_rows) < 0.1)


(TABLE, LABELS), VALID, FRESH = draw_log(1, 6000), draw_log(2, 1500), draw_log(3, 1500)
NOISE = np.random.default_rng(0).random(len(TABLE)) < 0.3


def make_model(**params):
    return FFMClassifier(**{"device": "cpu", "random_state": 0, "max_epochs": 12} | params)


def assert_same_model(first, second):
    assert_array_equal(first.predict_proba(FRESH[0]), second.predict_proba(FRESH[0]))


def without_times(model):
    return [trial._replace(seconds=0) for trial in model.trials_]


@pytest.fixture(scope="module")
def searched():
    return make_model().fit(TABLE, LABELS, eval_set=VALID)


@pytest.fixture
def interrupt_at(monkeypatch):
    """Press Ctrl-C as this trial starts. Gives the list of the trials that were fitted."""

    def arrange(number):
        monkeypatch.undo()
        fitted, real = [], trials.Trials._try

        def try_or_stop(self, own_number, candidate):
            if own_number == number:
                signal.raise_signal(signal.SIGINT)
            fitted.append(own_number)
            return real(self, own_number, candidate)

        monkeypatch.setattr(trials.Trials, "_try", try_or_stop)
        return fitted

    return arrange


def test_it_finds_the_join_that_a_single_fit_lacks(searched):
    single = make_model(search=False).fit(TABLE, LABELS, eval_set=VALID)
    assert ("user", "item") in searched.best_params_["joins"]
    assert searched.evaluate(*FRESH)["log_loss"] < 0.8 * single.evaluate(*FRESH)["log_loss"]
    assert (single.best_params_, single.trials_) == ({}, [])


def test_the_trials_show_what_it_did(searched):
    table = pd.DataFrame(searched.trials_)
    assert table.number.tolist() == list(range(1, len(table) + 1))
    best = table[table.outcome == "better"].iloc[-1]
    assert best.params == searched.best_params_
    assert best.valid_loss == searched.history_[searched.best_epoch_ - 1].valid_loss
    assert searched.get_params() == make_model().get_params()


@pytest.mark.parametrize("eval_set", [VALID, None], ids=["eval_set", "held out"])
def test_the_best_parameters_repeat_the_model_with_no_search(searched, eval_set):
    first = searched if eval_set else make_model().fit(TABLE, LABELS)
    again = clone(first).set_params(**first.best_params_).fit(TABLE, LABELS, eval_set=eval_set)
    assert again.trials_ == []
    assert_same_model(again, first)


def test_a_seed_gives_one_search_on_any_number_of_threads(searched):
    again = make_model(n_jobs=3).fit(TABLE, LABELS, eval_set=VALID)
    assert without_times(again) == without_times(searched)


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_make_the_model_larger(seed):
    model, single = (make_model(random_state=seed, search=s).fit(TABLE, NOISE) for s in (True, 0))
    assert len(model.trials_) > 5
    assert model.model_.n_params <= single.model_.n_params


@pytest.mark.parametrize("eval_set", [VALID, None], ids=["eval_set", "held out"])
def test_the_first_trial_has_the_settings_of_a_single_fit(eval_set):
    fits = (make_model(search=n).fit(TABLE, LABELS, eval_set=eval_set) for n in (1, False))
    assert_same_model(*fits)


def test_a_gain_that_a_few_rows_show_does_not_leave_the_defaults():
    model = make_model().fit(TABLE, LABELS, eval_set=(VALID[0][:8], VALID[1][:8]))
    assert min(trial.valid_loss for trial in model.trials_) < 0.9 * model.trials_[0].valid_loss
    assert model.best_params_ == model.trials_[0].params


@pytest.mark.parametrize("kind", [FFMClassifier, FFMRegressor])
def test_validation_rows_without_a_positive_choose_nothing(kind):
    is_positive, (table, _) = np.arange(1500) % 300 == 0, FRESH
    model = kind(device="cpu", random_state=0, max_epochs=12)
    model.fit(VALID[0], is_positive, eval_set=(table, np.zeros(len(table), dtype=bool)))
    assert model.best_params_ == model.trials_[0].params


def test_what_the_user_sets_stays_fixed():
    given = {"n_factors": 4, "l2": 1e-4, "joins": [], "min_count": 3}
    model = make_model(learning_rate=0.2, **given).fit(TABLE, LABELS)
    assert len(model.trials_) > 1
    for trial in model.trials_:
        assert trial.params.items() >= (given | {"learning_rate_scale": 1}).items()
    assert (model.model_.settings.l2, model.model_.settings.learning_rate) == (1e-4, 0.2)


@pytest.mark.parametrize(
    ("params", "n_rows", "n_trials"),
    [
        ({"search": 1}, 1000, 1),
        ({"search": 3}, 100, 3),
        ({"search": 25}, 600, 25),
        ({"search": 3, "n_epochs": 2}, 1000, 3),
        ({"search": 0}, 1000, 0),
        ({"n_epochs": 2}, 1000, 0),
        ({}, 499, 0),
        ({"search": 3}, 49, 0),
    ],
)
def test_the_number_of_trials(params, n_rows, n_trials):
    assert len(make_model(**params).fit(TABLE[:n_rows], LABELS[:n_rows]).trials_) == n_trials


@pytest.mark.parametrize("search", [-1, 2.5, "yes"])
def test_a_bad_count_is_refused(search):
    with pytest.raises(SettingError, match="search is"):
        make_model(search=search).fit(TABLE, LABELS)


def test_the_budget_bounds_the_work(monkeypatch, searched):
    budget = 3 * searched.trials_[0].work
    monkeypatch.setattr(trials, "_MOST_WORK", budget)
    model = make_model().fit(TABLE, LABELS, eval_set=VALID)
    assert sum(trial.work for trial in model.trials_[:-1]) < budget
    assert max(trial.work for trial in model.trials_) <= 1.25 * searched.trials_[0].work


def test_a_large_table_is_sampled_and_its_model_stays_small(monkeypatch, tmp_path):
    monkeypatch.setattr(samples, "_MOST_ROWS", 2000)
    monkeypatch.setattr(trials, "_MOST_WEIGHTS", 0)
    TABLE.assign(label=LABELS).to_csv(tmp_path / "log.csv", index=False)
    model = make_model().fit(TABLE, LABELS)
    single = make_model(search=False).fit(TABLE, LABELS)
    assert model.model_.n_params <= 1.25 * single.model_.n_params
    whole = make_model(search=1).fit(TABLE[:2000], LABELS[:2000]).trials_[0]
    first = model.trials_[0]
    assert first.work / first.n_epochs == pytest.approx(whole.work / whole.n_epochs, rel=0.1)
    streamed = make_model().fit(Files(tmp_path / "log.csv", max_data_memory="1M"), "label")
    assert without_times(streamed) == without_times(model)


def test_the_result_is_saved_and_served(searched, tmp_path):
    searched.save(tmp_path / "model")
    for copy in (load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(searched))):
        assert (copy.best_params_, copy.trials_) == (searched.best_params_, searched.trials_)
        assert_same_model(copy, searched)
    record = FRESH[0].iloc[0].to_dict()
    expected = searched.predict_proba(FRESH[0][:1])[0, 1]
    assert_allclose(Scorer(tmp_path / "model").predict(record), expected, atol=1e-5)


def test_partial_fit_carries_on_with_what_was_chosen(searched):
    for params in ({}, searched.best_params_):
        model = pickle.loads(pickle.dumps(searched)).set_params(**params).partial_fit(*VALID)
        assert model.model_.settings == searched.model_.settings
        assert model.best_params_ == searched.best_params_
        assert model.evaluate(*FRESH)["auc"] > searched.evaluate(*FRESH)["auc"]
    assert make_model().partial_fit(TABLE, LABELS).trials_ == []


def test_editing_the_best_parameters_leaves_the_models_record(searched):
    searched.best_params_["joins"].clear()
    assert ("user", "item") in searched.best_params_["joins"]


def test_parameters_that_went_through_json_train_on_after_a_pickle(searched):
    params = json.loads(json.dumps(searched.best_params_))
    repeated = make_model(**params).fit(TABLE, LABELS, eval_set=VALID)
    first, second = (pickle.loads(pickle.dumps(model)) for model in (repeated, searched))
    assert_same_model(first.partial_fit(*VALID), second.set_params(**params).partial_fit(*VALID))


def test_ctrl_c_keeps_the_best_trial(searched, interrupt_at):
    interrupt_at(5)
    with pytest.raises(KeyboardInterrupt):
        (model := make_model()).fit(TABLE, LABELS, eval_set=VALID)
    assert without_times(model) == without_times(searched)[:4]
    best = [trial for trial in model.trials_ if trial.outcome == "better"][-1]
    assert model.evaluate(*VALID)["log_loss"] == pytest.approx(best.valid_loss, abs=1e-6)
    assert model.best_params_ == best.params


def test_ctrl_c_after_the_last_trial_keeps_the_best_one(monkeypatch):
    def search_and_stop(own_trials):
        params = find_best_params(own_trials)
        own_trials.choose = lambda: signal.raise_signal(signal.SIGINT)
        return params

    find_best_params = SampleTrials.find_best_params
    monkeypatch.setattr(SampleTrials, "find_best_params", search_and_stop)
    with pytest.raises(KeyboardInterrupt):
        (model := make_model(search=2)).fit(*VALID)
    assert len(model.trials_) == 2


def test_ctrl_c_early_in_the_final_fit_keeps_the_best_trial_too(searched):
    model = make_model(callbacks=[lambda epoch: signal.raise_signal(signal.SIGINT)])
    with pytest.raises(KeyboardInterrupt):
        model.fit(TABLE, LABELS, eval_set=VALID)
    assert searched.best_epoch_ > 1
    assert_same_model(model, searched)


def test_a_checkpoint_holds_the_best_trial_and_an_unfinished_search_is_repeated(
    searched, interrupt_at, tmp_path
):
    call = {"eval_set": VALID, "checkpoint": tmp_path / "run"}
    interrupt_at(5)
    with pytest.raises(KeyboardInterrupt):
        (stopped := make_model()).fit(TABLE, LABELS, **call)
    assert_same_model(load(tmp_path / "run", "cpu"), stopped)
    for other in (make_model(n_factors=2), make_model(search=False)):
        with pytest.raises(SettingError, match="holds an unfinished run"):
            other.fit(TABLE, LABELS, **call)

    fitted = interrupt_at(None)
    resumed = make_model().fit(TABLE, LABELS, **call)
    assert set(fitted) >= {trial.number for trial in searched.trials_}
    assert without_times(resumed) == without_times(searched)
    assert_same_model(resumed, searched)
    fitted.clear()
    assert_same_model(make_model().fit(TABLE, LABELS, **call), searched)
    assert fitted == []


@pytest.mark.parametrize("metric", ["auc", average_precision_score])
def test_it_searches_on_the_metric(metric):
    model = make_model(eval_metric=metric, search=4).fit(TABLE, LABELS, eval_set=VALID)
    kept = [trial.valid_metric for trial in model.trials_ if trial.outcome == "better"]
    assert len(kept) > 1
    assert kept == sorted(kept)


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("metric", ["auc", roc_auc_score, log_loss])
def test_a_metric_that_the_validation_rows_leave_undefined_is_refused(metric):
    negatives = FRESH[0][~FRESH[1]], FRESH[1][~FRESH[1]]
    with pytest.raises(DataError, match="validation rows all have one label"):
        make_model(eval_metric=metric).fit(*VALID, eval_set=negatives)
    assert make_model(eval_metric="log_loss", search=1).fit(*VALID, eval_set=negatives).trials_


def test_regression_is_searched_alike_at_any_scale():
    noise = np.random.default_rng(0).normal(size=len(TABLE))
    chosen = [
        FFMRegressor(search=4, device="cpu", random_state=0, max_epochs=12)
        .fit(TABLE, offset + scale * (LABELS + noise / 4))
        .best_params_
        for offset, scale in ((0, 1), (1e9, 1e6))
    ]
    assert chosen[0] == chosen[1]
    assert ("user", "item") in chosen[0]["joins"]


def test_a_sparse_matrix_has_only_the_model_to_search(searched):
    ids = make_model(search=False, n_epochs=1).fit(TABLE, LABELS).encode(TABLE).rows.features
    matrix = sparse.csr_matrix((np.ones(ids.size), ids.ravel(), np.arange(0, ids.size + 1, 3)))
    model = make_model(fields=np.arange(matrix.shape[1]) // 41).fit(matrix, LABELS)
    assert set(model.best_params_) == {"n_factors", "l2", "learning_rate_scale"}
    assert model.model_.n_factors == model.best_params_["n_factors"] > 4


def test_verbose_shows_the_trials(capsys):
    make_model(search=2, verbose=True).fit(TABLE[:600], LABELS[:600])
    assert "search: 100%" in capsys.readouterr().err


def test_trials_run_on_every_backend(device):
    model = make_model(device=device, search=3, max_epochs=2).fit(TABLE[:60], LABELS[:60])
    on_cpu = make_model(search=3, max_epochs=2).fit(TABLE[:60], LABELS[:60])
    losses = ([trial.valid_loss for trial in each.trials_] for each in (model, on_cpu))
    assert_allclose(*losses, atol=1e-4)

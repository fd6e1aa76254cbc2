"""An update scores its rows first, and refuses labels that have broken."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import FFM, DataError, Encoder
from tests.logs import classifier, draw_labels, impressions, regressor

X, LOGITS = impressions(8000)
TODAY, TODAYS_LOGITS = impressions(12_000, seed=1)
RNG = np.random.default_rng(0)

TASKS = {
    "clicks": (classifier, lambda logits: draw_labels(1.3 * logits)),
    "classes": (
        classifier,
        lambda logits: draw_labels(2 * logits) + draw_labels(2 * logits + 4, 2),
    ),
    "ratings": (regressor, lambda logits: 5 + logits + RNG.normal(size=len(logits))),
    "counts": (lambda **p: regressor(loss="poisson", **p), lambda x: RNG.poisson(np.exp(x))),
    "spend": (lambda **p: regressor(loss="tweedie", **p), lambda x: 40 * RNG.poisson(np.exp(x))),
}
FAULTS = {
    "zeros": lambda labels: 0 * labels,
    "ones": lambda labels: 0 * labels + 1,
    "swapped": lambda labels: labels.max() - labels,
    "shuffled": lambda labels: RNG.permutation(labels),
}


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    make, draw = TASKS[request.param]
    return make(search=False).fit(X, draw(LOGITS)), draw


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_labels_are_refused_and_change_nothing(task, fault):
    model, draw = copy.deepcopy(task)
    labels, before = FAULTS[fault](draw(TODAYS_LOGITS)), pickle.dumps(model)
    with pytest.raises(DataError, match=r"labels look broken.*\d.*check_labels=False"):
        model.partial_fit(TODAY.replace("x1", "new"), labels)
    assert pickle.dumps(model) == before
    assert model.partial_fit(TODAY, labels, check_labels=False).training_info_["n_rows"] == 12_000


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_drift_passes_and_is_measured(task, shift):
    model, draw = copy.deepcopy(task)
    rows, labels = TODAY.replace("x1", "new"), draw(TODAYS_LOGITS + shift)
    expected = model.evaluate(rows, labels)
    info = model.partial_fit(rows, labels).training_info_
    loss = expected.get("log_loss") or expected.get("deviance", expected.get("rmse", 0) ** 2) / 2
    assert info["loss_before"] == pytest.approx(loss, rel=1e-5)
    assert info["ratio_before"] == pytest.approx(expected.get("ratio"))
    assert model.fit(X[:100], draw(LOGITS[:100])).training_info_["loss_before"] is None


@pytest.mark.parametrize("factor", [0, 0.01, 100])
def test_amounts_in_another_unit_are_refused_however_weak_the_model(factor):
    amounts = RNG.exponential(30, len(X))
    model = regressor(search=False).fit(X, amounts)
    with pytest.raises(DataError, match="Their mean is"):
        model.partial_fit(X, factor * amounts)
    ratio = model.partial_fit(X, factor * amounts, check_labels=False).training_info_[
        "ratio_before"
    ]
    assert ratio == (pytest.approx(1 / factor, rel=0.1) if factor else None)


def test_a_few_rows_may_all_be_negative(task):
    model, _ = copy.deepcopy(task)
    for start in range(0, 50, 10):
        model.partial_fit(TODAY[start : start + 2], np.zeros(2, dtype=int))
    assert model.training_info_["n_rows_in_all_fits"] == len(X) + 10


def test_an_ffm_checks_its_labels_too(device):
    encoder, labels = Encoder(), draw_labels(LOGITS[:1000])
    data = encoder.fit_transform(X[:1000], 2 * labels - 1)
    model = FFM.for_data(data, device=device, random_state=0, batch_size=256)
    model.fit(data, 1)
    before = model.predict(data)
    with pytest.raises(DataError, match="The share of positives is 1 where the model predicts 0"):
        model.partial_fit(encoder.transform(X[:200], np.ones(200)))
    assert_array_equal(model.predict(data), before)
    model.partial_fit(data)
    assert model.training_info["ratio_before"] == pytest.approx(before.mean() / labels.mean())


def test_an_update_uses_the_column_of_weights_again():
    labels = draw_labels(LOGITS)
    log = X.assign(click=labels, n=np.where(labels, 1, 10.0))
    named = classifier(search=False).fit(log, "click", sample_weight="n")
    by_name, by_array, unweighted = (copy.deepcopy(named) for _ in range(3))
    named.partial_fit(log, "click", sample_weight="n")
    by_name.partial_fit(log, "click")
    by_array.partial_fit(log.drop(columns="click"), labels)
    for model in (by_name, by_array):
        assert_array_equal(model.predict_proba(X), named.predict_proba(X))
    unweighted.partial_fit(log.drop(columns="n"), "click")
    assert unweighted.training_info_["ratio_before"] < 0.5

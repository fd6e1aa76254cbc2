"""The first rows bind nothing for good, and no guess loses what the cells hold."""

import pickle
import warnings
from datetime import time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import DataError, Encoder, FFMClassifier, Scorer
from tests.encoding.test_values import features, fit

pytestmark = pytest.mark.filterwarnings("ignore:.*(unseen in training|gives the label away)")

N_ROWS = 400
RNG = np.random.default_rng(0)
SIDES, SITES = RNG.integers(2, size=(2, N_ROWS))
BASE = pd.DataFrame({"site": np.array(["a", "b"])[SITES], "n": RNG.random(N_ROWS)})
MONDAY = pd.Timestamp("2024-05-06") + pd.to_timedelta(200 * np.arange(N_ROWS), unit="s")
COMBINED = {"joins": [("site", "n")], "n_crosses": 2}


def classifier(**params):
    return FFMClassifier(device="cpu", random_state=0, search=False, n_epochs=4, **params)


def with_x(cells):
    return pd.concat([pd.DataFrame({"x": cells}, BASE.index), BASE], axis=1)


def assert_learns(model, rows, folder):
    """The model learns `SIDES` from these rows, and its saved file scores records alike."""
    model.partial_fit(rows, SIDES, check_labels=False).save(folder / "model")
    assert model.evaluate(rows, SIDES)["auc"] > 0.95
    scores = [*map(Scorer(folder / "model").predict, rows[:12].to_dict("records"))]
    assert_allclose(scores, model.predict_proba(rows[:12])[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "given", "role"),
    [
        (SIDES + RNG.random(N_ROWS) / 2, None, "bins"),
        (SIDES + RNG.random(N_ROWS) / 2, "value", "value"),
        (np.array(["p", "q"])[SIDES], None, "category"),
        ([f"{13 + n % 9}/05/2024 {6 + 9 * side}:30" for n, side in enumerate(SIDES)], None, "time"),
        ([["t", f"u{side}"] for side in SIDES], None, "list"),
        (list(SIDES[:, None] + RNG.random((N_ROWS, 3)) / 2), None, "vector"),
    ],
)
def test_a_blank_column_is_read_as_its_first_values_are(cells, given, role, tmp_path):
    model = classifier(roles=given and {"x": given}, **COMBINED).fit(with_x(None), SITES)
    model = pickle.loads(pickle.dumps(model.partial_fit(with_x(""), SITES)))
    before = model.decision_function(with_x(None))
    model.set_params(learning_rate_scale=1e-12).partial_fit(with_x(cells), SITES)
    assert model.encoder_.columns["x"].role == role
    assert_allclose(model.decision_function(with_x(None)), before, atol=1e-3)
    assert_learns(model.set_params(learning_rate_scale=1.0, n_epochs=20), with_x(cells), tmp_path)


@pytest.mark.parametrize("params", [{}, COMBINED | {"forget_after": 2 * N_ROWS}])
def test_a_part_of_a_time_gets_its_field_once_it_varies(params, tmp_path):
    model = classifier(**params).fit(with_x(MONDAY), SITES)
    assert list(model.encoder_.columns["x"].fields) == ["hour"]
    model, before = pickle.loads(pickle.dumps(model)), model.decision_function(with_x(MONDAY))
    later = with_x(MONDAY + pd.to_timedelta(28 + 5 * SIDES, unit="D"))
    model.set_params(learning_rate_scale=1e-12).partial_fit(later, SITES)
    assert list(model.encoder_.columns["x"].fields) == ["weekday", "hour"]
    assert_allclose(model.decision_function(with_x(MONDAY)), before, atol=1e-3)
    assert_learns(model.set_params(learning_rate_scale=1.0, n_epochs=20), later, tmp_path)


def test_an_ignored_part_stays_out_when_it_varies():
    model = classifier(roles={"x.weekday": "ignore"}, time="none").fit(with_x(MONDAY), SITES)
    model.partial_fit(with_x(MONDAY + pd.Timedelta(days=2)), SITES)
    assert list(model.encoder_.columns["x"].fields) == ["day", "hour"]


@pytest.mark.parametrize("base", [2**53, 2**62, 10**25])
def test_ids_may_outgrow_a_float(base, tmp_path):
    model = classifier().fit(with_x(RNG.integers(9, size=N_ROWS)), SITES).set_params(n_epochs=20)
    assert_learns(model, with_x([base + int(side) for side in SIDES]), tmp_path)


@pytest.mark.parametrize("pair", [("2.5", "2.50"), ("7", "007"), ("None", ""), (0.25, 0.5)])
def test_a_given_category_tells_texts_apart_whenever_they_come(pair, tmp_path):
    model = classifier(roles={"x": "category"}).fit(with_x(pair[0]), SITES).set_params(n_epochs=20)
    assert_learns(model, with_x(np.array(pair)[SIDES]), tmp_path)


def test_a_null_among_objects_of_mixed_types_is_missing_under_a_given_category():
    encoder = fit([1, "None", None, np.nan, pd.NA])
    word, *nulls = features(encoder, [1, "None", None, np.nan, pd.NA])[1:]
    assert nulls == features(encoder, [""] * 3)
    assert word not in nulls


def test_a_given_category_matches_typed_numbers_with_their_text():
    for cells in ([0.1, 3.0, np.nan], np.float32([0.1, 3, np.nan]), ["0.1", "3", ""]):
        assert features(fit(["0.1", "3", None]), cells) == features(fit(cells), [0.1, 3, None])
        assert sorted(features(fit(cells), ["0.1", "3.0", None])) == [1, 2, 3]


@pytest.mark.parametrize(
    "spell",
    [
        lambda s: str(timedelta(seconds=s)),
        lambda s: str(pd.Timedelta(seconds=s)),
        lambda s: f"{'-' * (s < 0)}{abs(s) // 3600:02}:{abs(s) // 60 % 60:02}:{abs(s) % 60:02}",
    ],
)
def test_durations_in_text_are_their_seconds(spell):
    seconds = [*range(-100, 200_000, 777)]
    cells, typed = [*map(spell, seconds)], pd.to_timedelta(seconds, unit="s")
    expected = features(fit(seconds, None), seconds)
    assert features(fit(cells, None), cells) == features(fit(cells, None), typed) == expected
    assert features(fit(typed, None), cells) == expected
    with pytest.raises(DataError, match=r"row 1, column 'x': got 'PT5M'; .* h:mm:ss"):
        features(fit(typed, None), [cells[0], "PT5M"])


def test_a_clock_in_text_keeps_its_minutes_and_takes_typed_times():
    encoder = fit(["9:05", "9:30"], None)
    assert features(encoder, [time(9, 5), time(9, 30)]) == features(encoder, ["9:05", "09:30:00"])
    assert len(set(features(encoder, ["9:05", "9:30"]))) == 2


@pytest.mark.parametrize(("winter", "summer"), [("PST", "PDT"), ("CET", "CEST")])
def test_a_zone_that_training_lacked_is_refused(winter, summer):
    encoder = pickle.loads(pickle.dumps(fit([f"{t} {winter}" for t in MONDAY], None)))
    assert len(set(features(encoder, [f"{MONDAY[0]} {zone}" for zone in (winter, summer)]))) == 1
    with pytest.raises(DataError, match=r"row 1, column 'x': .* zone of training"):
        features(encoder, [None, f"{MONDAY[0]} JST"])


@pytest.mark.parametrize("others", [[], ["n.a."], [None, "."]])
def test_digits_whose_order_is_open_ask_for_a_format(others):
    with pytest.raises(DataError, match=r"column 'x': no cell settles .* 'time:%d%m%Y' or"):
        fit(["02052023", "11052023", *others], "time")


def test_sparks_vectors_are_refused_with_a_remedy():
    cells = pa.array([{"type": 1, "size": None, "indices": None, "values": [0.5, 2.0]}] * 3)
    with pytest.raises(DataError, match=r"column 'x': .* pyspark.ml.functions.vector_to_array"):
        fit(cells, None)
    assert fit(cells.field("values"), None).columns["x"].role == "vector"


def test_ordinary_columns_give_no_warning_in_a_split_by_time():
    rows, rng = np.arange(4000), np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "rooms": rng.choice(["1", "2", "3", "4+"], len(rows)),
            "week": rows // 500,
            "session": [f"s{n}" for n in (rows + rng.integers(60, size=len(rows))) // 12],
        }
    )
    with warnings.catch_warnings(action="error"):
        encoder = Encoder().fit(table[:3000], rng.random(3000))
        encoder.transform(table[3100:])
    with pytest.warns(UserWarning, match="column 'rooms': every value is rare or unseen"):
        encoder.transform(table.assign(rooms="many"))

"""The fast path for one record against the encoder, which reads it as a table."""

import json
import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ffm_gpu import DataError, Dataset, Encoder, FFMClassifier, FFMRegressor, Scorer
from ffm_gpu.encoding.records import RecordEncoder
from ffm_gpu.encoding.values import MISSING_WORDS
from ffm_gpu.scoring.ranking import to_rows
from tests.tables import visits

GOLDEN = Path(__file__).parents[1] / "golden"
NUMBERS = [*range(-3, 60), *[7] * 20, None, None]
HOURS = pd.date_range("2024-01-20", periods=90, freq="29h")
COLUMNS = {
    "words": ("category", ["news", "café", "7", "0.5", "1", None, str(UUID(int=5)), "9" * 20]),
    "spellings": ("category", ["7", "07", "007", "1.1", "1.10", "1e3", "1000"]),
    "long ids": ("category", [2**60, 2**60 + 1, -(2**63), 7]),
    "hash": ("hash", ["news", "7"]),
    "hashed spellings": ("hash", ["7", "07"]),
    "integer": ("integer", NUMBERS),
    "integer and words": ("integer", [*map(str, NUMBERS), "news"]),
    "bins": ("bins", NUMBERS),
    "log": ("log", NUMBERS),
    "value": ("value", NUMBERS),
    "list": ("list", ["news|7", "café", "", "0.5|1|1"]),
    "hashed list": ("hash", [[1, 2], [7], []]),
    "time": ("time", list(HOURS)),
    "utc": ("time", list(HOURS.tz_localize("UTC"))),
    "zoned": ("time", list(HOURS.tz_localize("America/New_York"))),
    "offset": ("time", list(HOURS.tz_localize("-03:30"))),
    "seconds": ("time:s", [int(at.timestamp()) for at in HOURS]),
    "digits": ("time:%y%m%d%H", [int(f"{at:%y%m%d%H}") for at in HOURS]),
    "long digits": ("time:%Y%m%d%H%M%S%f", [f"{at:%Y%m%d%H%M%S}250" for at in HOURS]),
    "day first": ("time:%d/%m/%Y %H:%M", [f"{at:%d/%m/%Y %H:%M}" for at in HOURS]),
    "apache": ("time", [f"[{at:%d/%b/%Y:%H:%M:%S} -0700]" for at in HOURS]),
    "points": ("bins:1,234.5", ["$1,234.50", "(7)", "15%", "-", "0.5"]),
    "commas": ("integer:1.234,5", ["1.234", "7,0", "12 €", "-", "news"]),
    "tags": (None, [f"t{n % 11},t{n % 13},7" for n in range(143)]),
    "weights": ("list", [{"news": 2.5, "7": -1}, {"café": 3}, {}, None]),
    "vector": ("vector", [[0.5, 1.0], [2.5, np.nan], [-1.0, 7.0]]),
    "clock": ("time", ["09:30", "17:00"]),
}
ODD_VALUES = [
    *(None, True, False, 0, 7, -3, 1000, 2**53, 2**60 + 1, 2**63, -(2**63), 10**20 - 1, 10**400),
    *(7.0, -0.0, 0.5, 1.1, 2.0**60, 1e300, 5e-324, np.nan, np.inf, -np.inf),
    *(np.int8(7), np.uint64(2**63), np.float32(1.1), np.bool_(True), np.str_("news")),
    *("news", " news\t", "café", "cafe\u0301", "\uff17", "\xa07", "a\0b", "7\0", "\ud800"),
    *("7", "+7", "07", "7.0", "7.", ".5", "1.10", "1e3", "1e999", "1e-999", "\x017.5", "9" * 20),
    *(str(-(2**63)), "true", "-inf", "1,5", "$12", "1_0", *MISSING_WORDS[:4], "?", "NaT"),
    *("news|7", "|", "7||x", "a\uff5cb", [], [None], ["news", None, "0.5"], (1, 7), [1, 0.5]),
    *([1, "a"], [2**64], [True], [[1]], {"a"}, {"a": 1}, np.array([1, 7])),
    *("2024-02-03", "2024-02-30", "2024-03-10T07:30Z", "2024-02-03 23:59:59.5-08:00", "17:30"),
    *("2024-02-03 24:00", "2024-02-03 23:59:60", "2024-02-03T01:00+24:00", "0001-01-01"),
    *(date(1969, 12, 31), datetime(1969, 12, 31, 23, 59, 59, 5), datetime(2090, 7, 1, tzinfo=UTC)),
    *(HOURS[3], HOURS[3].tz_localize("Asia/Tokyo"), pd.NaT, pd.NA, np.datetime64("2024-02-03")),
    *(time(17), timedelta(seconds=7), Decimal("7.0"), UUID(int=5), b"news", 1j, object()),
    *map(Decimal, ("7", "-0.0", "-1.50", "1E+3", "1E-7", "0.000", "NaN", "1.500", "9" * 19)),
    *(b"7", b"07", b" news", b"", b"NA", b"\xff", b"1,5", b"news|7", b"-", [b"news"], "unknown"),
    *(1706745600, "1706745599", 1706745599.5, -1, 24020317, "24020317.0", 24020317.0, 9020317),
    *(24023017, 240203170, 20240203175959999, "2024020317595", "3/2/2024 17:30", "3/2/24", "-"),
    *("30/02/2024 17:30", "3/2/0024 17:30", "[03/Feb/2024:23:30:00 +0100]", "n.a.", "na", "#REF!"),
    *("1.234,5", "1,234.5", "1 234", "(1,5)", "1,5-", "7%", "1,5E+03", "$ -", "t1,t2", "t2, t1,"),
    *("['t1', 't2']", ["t1", " t2", None], {}, {"news": None}, {"7": 2, 7: 0.5}, {"a": np.inf}),
    *({"a": "b"}, {"": 1}, [0.5, 2], [0.5, None], [np.inf, 1.0], [1e-9, 1e30], "0.5,2"),
    *(np.array([0.1, np.nan], np.float32), np.array([[0.5, 1.0]]), [("news", 2.0)]),
]
ZONES = st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin")])
TIMES = st.datetimes(datetime(1960, 1, 1), datetime(2045, 1, 1), timezones=ZONES)
SCALARS = st.one_of(
    st.integers(),
    st.floats(),
    st.floats().map(repr),
    st.text("0179+-.eE |,%("),
    st.text(),
    st.binary(max_size=4),
    st.decimals(),
    TIMES,
    TIMES.map(datetime.isoformat),
)


@pytest.fixture(scope="module")
def encoder():
    table = {name: (cells * 200)[:400] for name, (_, cells) in COLUMNS.items()}
    return Encoder({name: role for name, (role, _) in COLUMNS.items() if role}).fit(table)


@pytest.fixture(scope="module")
def parts(encoder):
    return {name: RecordEncoder(encoder, [name]) for name in COLUMNS}


def outcome(encode):
    try:
        return encode().to_rows()
    except (DataError, UnicodeError, NotImplementedError) as error:
        return type(error)


def assert_encodes_alike(part, record):
    table = {name: [value] for name, value in record.items()}
    expected = outcome(lambda: part.encode_table(table, "record"))
    assert outcome(lambda: Dataset(to_rows(part.encode(record, "record")))) == expected, record


@pytest.mark.parametrize("name", COLUMNS)
def test_odd_values_are_read_as_in_a_table(parts, name):
    for value in ODD_VALUES:
        assert_encodes_alike(parts[name], {name: value})


@settings(max_examples=150)
@given(st.one_of(SCALARS, st.lists(SCALARS, max_size=3)))
def test_any_value_is_read_as_in_a_table(parts, value):
    for name, part in parts.items():
        assert_encodes_alike(part, {name: value})


def test_plain_records_take_the_fast_path(encoder, monkeypatch):
    rng, names = np.random.default_rng(0), [name for name in COLUMNS if name != "clock"]
    choices = {name: [c for c in cells if c != -(2**63)] for name, (_, cells) in COLUMNS.items()}
    records = [
        {name: choices[name][rng.integers(len(choices[name]))] for name in names} for _ in range(40)
    ]
    expected = encoder.transform([record | {"clock": None} for record in records]).to_rows()
    part = RecordEncoder(encoder, names)
    monkeypatch.delattr(Encoder, "transform")
    rows = [part.encode(record, "record") for record in records]
    found = [list(zip(*row[:3], strict=True)) for row in rows]
    assert found == [row[:-1] for row in expected]


@pytest.mark.parametrize("value", [b"news", Decimal("7.50"), "unknown"])
def test_odd_values_among_ids_take_the_fast_path(value, monkeypatch):
    encoder = Encoder({"id": "integer"}).fit({"id": [*range(200)]})
    (expected,) = encoder.transform({"id": [value]}).to_rows()
    monkeypatch.delattr(Encoder, "transform")
    row = RecordEncoder(encoder, ["id"]).encode({"id": value}, "record")
    assert Dataset(to_rows(row)).to_rows() == [expected]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    frame, labels = visits(300)
    model = FFMClassifier(n_epochs=3, negative_sampling_rate=0.25, device="cpu", random_state=0)
    path = tmp_path_factory.mktemp("served") / "model"
    model.fit(frame, labels).save(path, serving="float32")
    return model, Scorer(path), visits(20, seed=1)[0]


def test_a_record_scores_as_in_the_classifier(served):
    model, scorer, frame = served
    records = [{"unused": object()} | record for record in frame.to_dict("records")]
    assert [*map(scorer.raw, records)] == model.decision_function(frame).tolist()
    expected = model.predict_proba(frame)[:, 1]
    assert_allclose([*map(scorer.predict, records)], expected, rtol=1e-14)
    assert_allclose(pickle.loads(pickle.dumps(scorer)).predict_many(frame), expected, rtol=1e-14)


def test_a_record_scores_as_in_a_regressor_of_unnamed_columns(path):
    table = np.random.default_rng(0).integers(5, size=(60, 3))
    model = FFMRegressor(n_epochs=2, device="cpu", random_state=0).fit(table, 1e4 * table[:, 0])
    model.save(path)
    found = [Scorer(path).predict(dict(enumerate(row))) for row in table[:5]]
    assert_allclose(found, model.predict(table[:5]), rtol=1e-6)


@pytest.mark.parametrize("name", ["estimator_1", "estimator_2", "estimator_3", "estimator_4"])
def test_the_golden_estimator_is_served(name):
    expected = json.loads((GOLDEN / f"{name}.json").read_text())
    scorer = Scorer(GOLDEN / f"{name}.safetensors", verify=True)
    assert_allclose([*map(scorer.predict, expected["table"])], expected["predictions"], rtol=1e-5)


@pytest.mark.parametrize("shared", [[], ["site", "price", "member"], ["advert", "day"]])
def test_columns_split_between_context_and_candidates(served, shared):
    model, scorer, frame = served
    context, items = frame[shared].iloc[0].to_dict(), frame.drop(columns=shared)
    expected = model.predict_proba(items.assign(**context))[:, 1]
    for candidates in (items, items.to_dict("records"), scorer.encode(items)):
        indices, scores = scorer.rank(context, candidates, top_k=4)
        assert_allclose(scores, np.sort(expected)[::-1][:4], rtol=1e-5)
        assert_allclose(scores, expected[indices], rtol=1e-5)
    for nothing in (items[:0], []):
        assert len(scorer.rank(context, nothing).indices) == 0


def test_faults_name_their_column(served):
    _, scorer, frame = served
    record, items = frame.iloc[0].to_dict(), frame.drop(columns=["site", "zip"])
    with pytest.raises(DataError, match=r"record row 0, column 'price': got '1,5'"):
        scorer.predict(record | {"price": "1,5"})
    with pytest.raises(DataError, match="record has no column 'site'; is it 'Sites'"):
        scorer.predict({"Sites": record.pop("site"), **record})
    with pytest.raises(DataError, match="both have the column 'day'"):
        scorer.rank({"site": "news", "zip": None, "day": None}, items)
    with pytest.raises(DataError, match=r"Neither .* have the column 'zip'"):
        scorer.rank({"site": "news"}, scorer.encode(items))
    with pytest.raises(DataError, match="candidates has no column 'site'"):
        scorer.encode({"other": [1]})

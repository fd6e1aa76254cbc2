"""Times, numbers and lists as people write them give the rows of their clean columns."""

import json
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import DataError, Encoder, FFMClassifier, Scorer, SettingError, load
from ffm_gpu.cli import main

N_ROWS = 600
RNG = np.random.default_rng(0)
SECONDS = 1_710_115_200 + 60 * np.sort(RNG.integers(14_400, size=N_ROWS))  # from 11 March 2024
TIMES = pd.to_datetime(SECONDS, unit="s")
AMOUNTS = RNG.lognormal(6, 3, N_ROWS).round(2) * RNG.choice([1, 1, -1], N_ROWS)
TAGS = [[f"t{n}" for n in RNG.choice(30, RNG.integers(1, 6), replace=False)] for _ in TIMES]
VECTORS = RNG.normal(5, 2, size=(N_ROWS, 4)).astype(np.float32)
WEIGHTS = [{tag: (1 + row * len(tag) % 97) / 8 for tag in tags} for row, tags in enumerate(TAGS)]


def fit(cells, role=None, name="x", labels=None):
    return Encoder({name: role} if role else None).fit({name: cells}, labels)


def encode(cells, role=None, name="x"):
    return fit(cells, role, name).transform({name: cells}).to_rows()


def write(form, times=TIMES):
    return [form.format(t=t, hour=(t.hour - 1) % 12 + 1) for t in times]


@pytest.mark.parametrize(
    "form",
    [
        *("{t:%y%m%d%H}", "{t:%Y%m%d%H}", "{t:%Y%m%d%H%M}", "{t:%Y%m%d%H%M%S}999"),
        *("{t:%Y%m%dT%H%M%S}", "{t:%Y%m%d %H:%M:%S}.250", "{t:%Y/%m/%d %H:%M}"),
        *("{t:%d/%m/%Y %H:%M}", "{t:%d.%m.%y %H:%M:%S}", "{t:%m-%d-%Y %H:%M}"),
        *("{t.month}/{t.day}/{t:%Y} {hour}:{t:%M:%S %p}", "{t.month}/{t.day}/{t:%y %H:%M}"),
        *("{t:%d-%b-%y %H:%M}", "{t:%A, %B %d, %Y} {hour}:{t:%M}\u202f{t:%p}", "{t:%c}"),
        *("[{t:%d/%b/%Y:%H:%M:%S} +0000]", "{t:%a, %d %b %Y %H:%M:%S} GMT"),
        *("{t:%Y-%m-%d %H:%M:%S} UTC", "{t:%Y-%m-%d} {t.hour}:{t:%M}", "{t:%Y-%m-%d %X},123"),
        *("{t:%Y-%m-%d %H}", "{t:%d.%m.%Y %H.%M.%S}", "{t:%Y%m%d%H%M}59999999"),
        *("{t:%Y}年{t.month}月{t.day}日 {t:%H:%M}", " {t:%Y/%m/%dT%H:%M:%S}+00:00 "),
        *("{t:%Y%m%d_%H}", "{t:%Y%m%d-%H%M%S}", "{t:%Y%m%d-%H:%M:%S}", "{t:%Y-%m-%dT%H%M%S}"),
        *("{t:%d-%b-%y %I.%M.%S.%f %p}", "{t:%m/%d/%Y} {hour} {t:%p}", "{t:%d.%m.%Y %H:%M} Uhr"),
        *("{t:%a %b %d %X} PDT {t:%Y}", "{t:%Y-%m-%d %I:%M %p} CEST", "'{t:%Y-%m-%d %X}'"),
        *("{t:%a %b %d %Y %X} GMT+0000 (Greenwich Mean Time)", "{t:%Y-%m-%dT%X}Z[Europe/London]"),
        "{t:%Y年%m月%d日 %H时%M分}",
    ],
)
def test_a_spelling_of_times_is_found_and_saved(form):
    cells, expected = [*write(form), "-", None], encode([*TIMES, None, None])
    encoder = pickle.loads(pickle.dumps(fit(cells)))
    assert encoder.transform({"x": cells}).to_rows() == expected
    times = TIMES.tz_localize("UTC") if encoder.columns["x"].zone else TIMES
    for twins in (times, times.astype(str)):
        assert encoder.transform({"x": twins}).to_rows() == expected[:-2]


@pytest.mark.parametrize(
    ("cells", "name", "role"),
    [
        (SECONDS, "timestamp", None),
        (SECONDS + 0.25, "clickTime", None),
        (SECONDS + 0.25, "x", None),
        ((1000 * SECONDS + 999).astype(str), "created_at", None),
        (10**9 * SECONDS, "ts", None),
        (SECONDS, "x", "time"),
        (1000 * SECONDS, "user_id", "time:ms"),
        (SECONDS / 86_400 + 25_569, "date", None),
        (TIMES.strftime("%y%m%d%H").astype(float), "x", None),
        (np.array(write("{t:%Y%m%d%H%M%S}999"), dtype=np.int64), "x", None),
        (write("{t:%Hh%M, %j of %Y}"), "x", "time:%Hh%M, %j of %Y"),
    ],
)
def test_numbers_and_given_formats_are_times(cells, name, role):
    assert encode(cells, role, name) == encode(TIMES)


@pytest.mark.parametrize("first_day", ["2021-10-19", "2009-03-01"])
def test_hours_that_pass_for_other_dates_or_lose_a_zero(first_day):
    hours = pd.date_range(first_day, periods=48, freq="h")
    assert encode(hours.strftime("%y%m%d%H").astype(int), name="hour") == encode(hours)


@pytest.mark.parametrize(
    ("cells", "absent"),
    [
        (SECONDS.tolist(), 0),
        ((1000 * SECONDS).tolist(), -1),
        (write("{t:%Y%m%d%H}"), "0"),
        (write("{t}"), "0000-00-00 00:00:00"),
        (write("{t}"), "(not set)"),
    ],
)
def test_a_placeholder_is_a_missing_time(cells, absent):
    assert encode([*cells, absent], name="seen_at") == encode([*TIMES, None])
    first, second = fit(cells, name="seen_at").transform({"seen_at": [absent, None]}).to_rows()
    assert first == second


def test_counts_since_1970_that_hardly_recur_are_times_whatever_their_name():
    evenings = SECONDS - SECONDS % 86_400 + RNG.normal(70_000, 15_000, N_ROWS).astype(int)
    for name in ("x", "date_valid", "time_android"):
        assert fit(evenings, name=name).columns[name].format == "s"
    for absent in ("0", "-"):
        assert fit([*map(str, evenings), absent]).columns["x"].format == "s"
    assert fit(evenings, name="order_id").columns["order_id"].role == "integer"


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        (SECONDS, "account_balance"),
        (RNG.choice(SECONDS[::5] + 1, N_ROWS), "x"),
        (RNG.choice(SECONDS[::5] + 1, N_ROWS), "lifetime_value"),
        (RNG.choice(SECONDS[::5] + 1, N_ROWS), "candidate"),
        *((RNG.choice(SECONDS[::30] + 1, N_ROWS), name) for name in ("updated_by", "time_slot")),
        (RNG.integers(37_000, 50_000, N_ROWS), "dwell_time"),
        (RNG.integers([10, 1, 1, 1], [30, 9, 6, 6], (N_ROWS, 4)) @ [10**6, 10**4, 100, 1], "x"),
        ([f"{2020 + n % 5}.{n % 3 + 1}.{n % 7 + 1}" for n in range(N_ROWS)], "appVersion"),
        (1_700_000_000 + np.arange(50_000), "x"),
        (RNG.integers(10**9, 2 * 10**9, N_ROWS), "x"),
        (10**8 * RNG.integers(7, 20, N_ROWS), "x"),
        (RNG.integers(2**31, size=N_ROWS), "time"),
        (20_240_101 + np.arange(N_ROWS), "x"),
        (20_240_101 + np.arange(N_ROWS) % 20, "customer"),
        (14_102_100 + np.arange(N_ROWS) % 20, "x"),
        ([f"{n % 9 + 1}.{n % 12 + 1}.{n % 7 + 13}" for n in range(N_ROWS)], "x"),
        ([f"{n % 90 + 10}-{n % 83 + 10}-{n % 71 + 10}" for n in range(N_ROWS)], "x"),
        ([f"{n % 20:02}:00-{n % 20 + 1:02}:00" for n in range(N_ROWS)], "x"),
    ],
)
def test_ids_and_amounts_that_look_like_times_stay(cells, name):
    column = fit(cells, name=name).columns[name]
    assert column.role in ("integer", "category")
    assert column.format is None


def test_the_order_of_day_and_month_is_settled_or_asked_for():
    early = pd.date_range("2024-03-01", periods=40, freq="5h")
    cells = write("{t:%d/%m/%Y %H:%M}", early)
    with pytest.raises(DataError, match=r"row 0, .* 'time:%d/%m/%Y %H:%M' or 'time:%m/%d/%Y"):
        fit(cells)
    assert encode(cells, "time:%d/%m/%Y") == encode(early)
    encoder = fit([*cells, "13/3/24"])
    assert encoder.columns["x"].format == "%d/%m/%Y %H:%M"
    with pytest.raises(DataError, match="row 1, column 'x': got '3/13/2024'; write all times"):
        encoder.transform({"x": ["4/3/2024", "3/13/2024"]})
    with pytest.raises(DataError, match=r"'time:%d/%m/%y %H:%M' or 'time:%y/%m/%d %H:%M'"):
        fit(write("{t:%y/%m/%d %H:%M}"))
    with pytest.raises(DataError, match="row 600, column 'x': got 'never'"):
        fit([*write("{t:%d/%m/%Y %H:%M}"), "never"])


def test_dates_and_clocks_alone():
    assert encode(TIMES.strftime("%Y%m%d").astype(int)) == encode(TIMES.date)
    assert encode(write("{hour}:{t:%M %p}")) == encode(write("{t:%b %d %X}")) == encode(TIMES.time)
    assert encode([str(t.hour) for t in TIMES], "time:%H") == encode(TIMES.time)


@pytest.mark.parametrize(
    "spell",
    [
        "{:,.2f}".format,
        lambda x: f"{x:.2f}".replace(".", ","),
        lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,")),
        lambda x: f"{x:,.2f}".translate(str.maketrans(",.-", "\u202f,\u2212")),
        lambda x: f"{x:,.2f}".replace(",", "'"),
        lambda x: f" ${x:,.2f} " if x >= 0 else f" $({-x:,.2f})",
        lambda x: f"{abs(x):.2f}{'-' * int(x < 0)}",
        lambda x: f"{x:.10E}".replace(".", ","),
        "{:.0%}".format,
        "\t￥{:,.2f}\xa0".format,
    ],
)
def test_formatted_numbers_are_their_values(spell):
    cells, expected = [*map(spell, AMOUNTS), "-", "#DIV/0!"], encode([*AMOUNTS, None, None])
    assert encode(cells) == encode(cells, "bins") == expected
    assert fit(cells).transform({"x": AMOUNTS}).to_rows() == expected[:-2]


def test_three_digits_after_a_comma_are_settled_or_asked_for():
    counts = RNG.integers(1000, 90_000, N_ROWS)
    cells = [f"{count:,}" for count in counts]
    with pytest.raises(DataError, match=r"role 'bins:1,234.5' or 'bins:1.234,5'"):
        fit(cells)
    assert encode(cells, "bins:1.234,5") == encode(counts / 1000)
    assert encode([*cells, "15"]) == encode([*counts, 15])
    with_points = [cell.replace(",", ".") for cell in cells]
    assert encode([*with_points, "15"]) == encode([*counts, 15])
    assert encode(with_points) == encode(counts / 1000)
    assert encode([*cells, "0,5"]) == encode([*counts / 1000, 0.5])
    with pytest.raises(DataError, match=r"row 0, column 'x': got '1.5'; write all numbers"):
        fit([*cells, "0,5"]).transform({"x": ["1.5"]})


@pytest.mark.parametrize("word", ["-", "\u2014", "n.a.", ".", "none", "(Not Set)"])
def test_numbers_stay_numbers_among_many_placeholders(word):
    is_absent = np.arange(N_ROWS) % 10 > 0
    with warnings.catch_warnings(action="error"):
        found = encode(np.where(is_absent, word, AMOUNTS.astype(str)))
    assert found == encode(np.where(is_absent, np.nan, AMOUNTS))
    first, second = fit(AMOUNTS).transform({"x": [word, None]}).to_rows()
    assert first == second
    with pytest.warns(UserWarning, match="a few words among its numbers"):
        assert fit(np.where(is_absent, "unknown", AMOUNTS.astype(str))).columns["x"].role == "bins"


@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in ("|", ",", "; ", "^", "  ", "\x02")),
        *(str, json.dumps, lambda tags: str(tuple(tags))),
    ],
)
def test_tags_in_text_are_split(spell):
    cells = [*map(spell, TAGS)]
    assert encode(cells, "list") == encode(TAGS)
    encoder = fit(cells)
    rows = encoder.transform({"x": cells}).to_rows()
    assert [len(row) for row in rows] == [len(tags) + 1 for tags in TAGS]
    assert encoder.transform({"x": TAGS}).to_rows() == rows


def test_a_separator_within_a_few_items_is_not_taken():
    tags = [[tag.replace("t7", "R&amp;B") for tag in row] for row in TAGS]
    cells = [*map(",".join, tags)]
    assert encode(cells, "list") == encode(tags)
    assert fit(cells).columns["x"].format == ","


def test_lists_of_ids_are_no_numbers():
    cells = [",".join(f"1{tag[1:]:0>2}" for tag in tags) for tags in TAGS]
    assert fit(cells).columns["x"].role == "list"


def pick(words):
    return RNG.choice(words.split(), N_ROWS)


NAMES = "Ann Bo Cy Di Ed Flo Gus Hal Ivy Jo", "Kim Lee Moe Ng Orr Poe Qi Roy Sun Tan"


@pytest.mark.parametrize(
    "cells",
    [
        [*map("{} {}".format, *map(pick, NAMES))],
        [*map("{1}, {0}".format, *map(pick, NAMES))],
        [*map("{} {} St, {}".format, RNG.integers(99, size=N_ROWS), *map(pick, NAMES))],
        [" ".join(RNG.choice(" ".join(NAMES).split(), RNG.integers(3, 9))) for _ in range(N_ROWS)],
        ["|".join(TAGS[row % 15]) for row in range(N_ROWS)],
    ],
)
def test_names_addresses_text_and_frequent_cells_are_not_split(cells):
    assert fit(cells).columns["x"].role == "category"


def test_the_role_list_says_when_it_splits_nothing():
    cells = [*map("/".join, TAGS)]
    with pytest.warns(UserWarning, match="name its separator, as in 'list:/'"):
        fit(cells, "list")
    assert encode(cells, "list:/") == encode(TAGS)


ODD_TAGS = [["a, b", "it's"], ["(c)", "d|e", "\\"], ["é😀", "7"], [], ["a, b"]]


@pytest.mark.parametrize(
    ("lists", "write_cell"),
    [
        *((ODD_TAGS, w) for w in (str, json.dumps, lambda tags: str(np.array(tags, dtype=object)))),
        (ODD_TAGS, lambda tags: str(tuple(np.array(tags)))),
        *(([[1, 20], [300], []], w) for w in (str, lambda ids: str(np.array(ids)))),
        ([[1, 20], [300], []], lambda ids: str([*np.array(ids)])),
        *((WEIGHTS[:9], w) for w in (str, json.dumps, lambda cell: str([*cell.items()]))),
        (TAGS[:9], "|".join),
    ],
)
def test_a_model_of_typed_lists_reads_them_printed(lists, write_cell, tmp_path):
    cells = [*lists, None] * 6
    model = FFMClassifier(n_epochs=3, device="cpu").fit({"x": cells}, np.arange(len(cells)) % 2)
    model.save(tmp_path / "model")
    texts = [cell if cell is None else write_cell(cell) for cell in cells]
    pd.DataFrame({"x": texts, "other": 1}).to_csv(tmp_path / "rows.csv", index=False)
    expected, scorer = model.predict_proba({"x": cells}), Scorer(tmp_path / "model")
    assert_allclose(model.predict_proba(tmp_path / "rows.csv"), expected, atol=1e-6)
    assert_allclose([scorer.predict({"x": text}) for text in texts], expected[:, 1], atol=1e-6)


def test_half_an_emoji_in_a_printed_list_is_an_unseen_item():
    rows = fit(TAGS).transform({"x": [r'["t1", "\ud83d"]', '["t1", "other"]']}).to_rows()
    assert rows[0] == rows[1]


def test_items_carry_weights():
    cells = [{"a": 3, "b": -1}, {"b": 1, "c": 3}, {}, None] * 3
    rows = encode(cells)
    assert_allclose([value for *_, value in rows[0]], np.array([3, -1]) / 10**0.5, rtol=1e-6)
    assert rows[2] == rows[3] == [(0, rows[2][0][1], 1)]
    maps = pa.array([None, *cells], pa.map_(pa.string(), pa.int8()))[1:]
    for twins in (maps, maps.to_pandas(), pa.array(cells), pl.from_arrow(maps), pd.Series(cells)):
        assert encode(twins) == rows
    assert encode([dict.fromkeys(tags, 40) for tags in TAGS]) == encode(TAGS)
    with pytest.raises(DataError, match=r"row 1, column 'x': .* a finite weight"):
        fit([{"a": 1}, {"a": np.inf}])


def join_pairs(weights):
    return "|".join(map("{}:{}".format, weights, weights.values()))


@pytest.mark.parametrize("spell", [str, json.dumps, join_pairs])
def test_weights_in_text_are_those_of_dicts(spell):
    cells = [*map(spell, WEIGHTS), "", "{}"]
    expected = encode([*WEIGHTS, None, None])
    assert encode(cells) == encode(cells, "list") == expected
    assert fit(cells).transform({"x": WEIGHTS}).to_rows() == expected[:-2]


def test_whole_numbers_after_colons_are_weights_only_on_request():
    counts = [dict(zip(tags, range(1, 9), strict=False)) for tags in TAGS]
    cells = [*map(join_pairs, counts)]
    assert fit(cells).columns["x"].format == "|"
    assert encode(cells, "list:|:") == encode(counts)


@pytest.mark.parametrize(
    "numbers", [VECTORS > 5, 1 * (VECTORS > 5), (9 * VECTORS - 45).astype("i1")]
)
def test_flags_and_quantised_numbers_are_vectors(numbers):
    assert encode(numbers) == encode(numbers.astype(float))


def test_a_vector_has_an_entry_for_each_number():
    encoder, rows = fit(VECTORS), encode(VECTORS)
    assert [[feature for _, feature, _ in row] for row in rows] == [[0, 1, 2, 3]] * N_ROWS
    expected = (VECTORS - VECTORS.mean(axis=0)) / VECTORS.std(axis=0) * 4**-0.125
    assert_allclose([[value for *_, value in row] for row in rows], expected, atol=1e-5)
    lists = VECTORS.tolist()
    for twins in (list(VECTORS), lists, pl.Series(VECTORS), [*map(str, lists)]):
        assert encode(twins) == rows
    printed = [np.array2string(vector, precision=9) for vector in VECTORS]
    assert encoder.transform({"x": printed}).to_rows() == rows
    assert encode([*map(str, lists), "-"]) == encode([*lists, None])
    assert encoder.transform({"x": [None, []]}).to_rows() == [[(0, 4, 1)]] * 2
    with pytest.raises(DataError, match=r"row 1, column 'x': .* give each row 4 numbers"):
        encoder.transform({"x": [lists[0], [0.5]]})
    ids = RNG.integers(9, size=(N_ROWS, 3))
    assert encode(ids) == encode(ids.tolist(), "list")


@pytest.mark.parametrize("role", ["time:", "time:dmy", "bins:1,5", "hash:,", "tags:,"])
def test_a_bad_format_is_refused(role):
    with pytest.raises(SettingError, match="The role of 'x' is"):
        Encoder({"x": role})


LOG = pd.DataFrame(
    {
        "when": write("{t:%d/%m/%Y %H:%M}"),
        "timestamp": np.where(np.arange(N_ROWS) % 9, SECONDS, 0),
        "price": [f"{x:.2f}".replace(".", ",") for x in AMOUNTS[3:]] + ["-", "none", "unknown"],
        "tags": map(",".join, TAGS),
        "weights": [dict(zip(tags, range(1, 9), strict=False)) for tags in TAGS],
        "vector": list(VECTORS),
        "interests": [*map(json.dumps, WEIGHTS[3:]), "", "t1:2, t2", "t1:1e3,t1:2"],
    }
)
CLICKS = (VECTORS[:, 0] + RNG.normal(size=N_ROWS) > 5).astype(int)


@pytest.mark.filterwarnings("ignore:.*a few words")
def test_listed_roles_make_a_sample_read_alike():
    whole = Encoder({"timestamp": "ignore"}).fit(LOG, CLICKS)
    again = Encoder(whole.list_roles()).fit(LOG, CLICKS)
    assert again.transform(LOG).to_rows() == whole.transform(LOG).to_rows()
    sample = pickle.loads(pickle.dumps(Encoder(whole.list_roles()).fit(LOG[:9], CLICKS[:9])))
    assert [name for name, _ in sample.fields] == [name for name, _ in whole.fields]
    for name, column in sample.columns.items():
        assert replace(column, fields={}) == replace(whole.columns[name], fields={})
    assert len(sample.transform(LOG[-9:])) == 9


@pytest.mark.filterwarnings("ignore:.*a few words")
def test_a_scorer_agrees_with_the_estimator_after_more_rows(tmp_path):
    model = FFMClassifier(n_epochs=2, search=False, device="cpu", random_state=0)
    model.fit(LOG[200:], CLICKS[200:]).partial_fit(LOG[:200], CLICKS[:200]).save(
        path := tmp_path / "m"
    )
    roles = [column.role for column in model.encoder_.columns.values()]
    assert roles == ["time", "time", "bins", "list", "list", "vector", "list"]
    scorer, rows = Scorer(path, verify=True), LOG[-30:]
    expected, records = model.predict_proba(rows)[:, 1], rows.to_dict("records")
    assert_allclose([*map(scorer.predict, records)], expected, rtol=1e-5)
    assert_allclose(scorer.predict_many(records), expected, rtol=1e-5)
    for shared in (["when", "price", "vector"], ["timestamp", "tags", "weights"]):
        context, items = {name: records[0][name] for name in shared}, rows.drop(columns=shared)
        indices, scores = scorer.rank(context, items)
        joined = [item | context for item in items.to_dict("records")]
        assert_allclose(scores, model.predict_proba(joined)[indices, 1], rtol=1e-5)


@pytest.mark.parametrize("n_rows", [40, N_ROWS])
def test_seconds_are_refused_where_training_had_milliseconds(tmp_path, n_rows):
    model = FFMClassifier(n_epochs=1, device="cpu")
    model.fit({"ts": 1000 * SECONDS[:n_rows]}, CLICKS[:n_rows]).save(tmp_path / "m")
    with pytest.raises(DataError, match=r"got 1710115200; count times .* in the unit 'ms'"):
        Scorer(tmp_path / "m").predict({"ts": 1_710_115_200})
    births = 86_400_000 * np.arange(2, 10 * n_rows, 10)
    assert len(fit(births, "time:ms", labels=CLICKS[:n_rows]).transform({"x": births})) == n_rows


def test_the_command_takes_a_role_with_a_format(tmp_path):
    table = pd.DataFrame({"a=b": map("=".join, TAGS), "click": CLICKS})
    table.to_csv(log := tmp_path / "log.csv", index=False)
    flags = ["--quiet", "--label", "click", "--role", "a=b=list:=", "-t", "1"]
    assert not main(["train", *flags, str(log), str(tmp_path / "model")])
    assert load(tmp_path / "model").encoder_.columns["a=b"].format == "="

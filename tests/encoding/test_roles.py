"""What each role makes of a column, and which role a column gets."""

import math
from datetime import date, time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import DataError, Encoder
from ffm_gpu.encoding.field_fitter import quantile_edges
from ffm_gpu.encoding.fields import RARE
from tests.encoding.test_values import features, fit

NUMBERS = [*range(40)]


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        (["a", "b", None], "category"),
        ([1, 2, None], "integer"),
        (["1", "2.0", "NA"], "integer"),
        ([1.5, 2, None], "bins"),
        ([*map(str, NUMBERS), "a", "b", "c", "d"], "category"),
        (["01", "12"], "category"),
        (pd.Categorical([1, 2]), "category"),
        ([f"10.0.0.{n}" for n in NUMBERS], "category"),
        (["$5", "$10"], "integer"),
        (["$5", "$10", "more"], "category"),
        ([None, None], "category"),
        ([date(2024, 1, 1)], "time"),
        (["2024-01-01 10:00", ""], "time"),
        (["9:30", "17:45:10"], "integer"),
        (["9:30 AM", "5:45 PM"], "time"),
        ([["a"], []], "list"),
    ],
)
def test_a_column_gets_the_role_that_suits_it(cells, role):
    assert fit(cells, None).columns["x"].role == role


@pytest.mark.parametrize("form", ["{},5 ₪", "0{} 123", "{} Sept 1999", "13/13/19{:02}"])
def test_text_that_hides_numbers_or_dates_is_refused(form):
    cells = [form.format(n) for n in NUMBERS]
    with pytest.raises(DataError, match=r"row 0, column 'x': got .*; write .* role 'category'"):
        fit(cells, None)
    assert len(set(features(fit(cells), cells))) == len(cells)


def test_a_stray_word_leaves_a_column_of_numbers_binned():
    with pytest.warns(UserWarning, match="column 'x' has a few words among its numbers"):
        encoder = fit(["1.5", "2", "unknown"], None)
    assert features(encoder, [-7, 9, "unknown", "new"]) == [1, 2, 3, RARE]


@pytest.mark.parametrize("cells", [["a", "b", "c"], [["a"], ["b", "b"], ["c"]], [1, 2, 3]])
def test_weights_do_not_count_as_rows(cells):
    for weights in ([500, 1, 0], [500.5, 1, 0]):
        ((_, field),) = Encoder(min_count=3).fit({"x": cells}, weights=weights).fields
        assert len(field.known) == 0


def test_rare_and_unseen_values_share_a_feature_and_missing_has_its_own():
    encoder = Encoder(min_count=2).fit({"x": ["a", "a", "b", None, None]})
    frequent, missing, rare, unseen = features(encoder, ["a", None, "b", "c"])
    assert rare == unseen == RARE
    assert {frequent, missing} == {1, 2}


def test_hashing_has_a_fixed_size_and_needs_no_vocabulary():
    first, second = (Encoder({"x": "hash"}, hash_size=8).fit({"x": [x]}) for x in "ab")
    assert features(first, NUMBERS) == features(second, NUMBERS)
    assert set(features(first, NUMBERS)) == set(range(first.n_features)) == set(range(8))


def test_bins_hold_equal_shares_and_take_any_number():
    numbers = np.random.default_rng(0).lognormal(size=1000)
    encoder = Encoder(n_bins=4).fit({"x": numbers})
    assert np.bincount(features(encoder, numbers)).tolist() == [0, 250, 250, 250, 250]
    assert features(encoder, numbers.astype(np.float32)) == features(encoder, numbers)
    assert features(encoder, [-np.inf, -1, 1e300, np.inf, None]) == [1, 1, 4, 4, RARE]


def test_a_common_number_takes_one_bin_and_leaves_the_others():
    edges = quantile_edges(np.arange(10.0), np.array([1000, *[1] * 9]), n_bins=4)
    assert edges.tolist() == [0.5, 3.5, 6.5]


def test_small_tables_blend_a_number_between_two_coarse_bins():
    encoder = Encoder(n_bins=4, n_coarse_bins=3).fit({"x": np.arange(101) + 0.5})
    assert encoder.fields[0][1].coarse_edges.tolist() == [0.5, 50.5, 100.5]
    rows = encoder.transform({"x": [-np.inf, 13, 50.5, 75.5, 1e300, None]}).to_rows()
    slots = [[feature for _, feature, _ in row] for row in rows]
    assert slots == [[1, 5], [1, 5, 6], [3, 6], [3, 6, 7], [4, 7], [RARE]]
    values = [value for row in rows for *_, value in row]
    quarter, half = np.array([3, 1]) / 10**0.5, [0.5**0.5] * 2
    assert_allclose(values, [0.4, 1, 0.4, *quarter, 0.4, 1, 0.4, *half, 0.4, 1, 1], rtol=1e-6)


def test_blending_takes_the_widest_range_of_numbers():
    numbers = [-np.inf, *np.linspace(-1, 1, 98), np.inf]
    encoder = Encoder(n_coarse_bins=2).fit({"x": numbers})
    (row,) = encoder.transform({"x": [0.0]}).to_rows()
    assert_allclose([value for *_, value in row[1:]], [0.5**0.5] * 2, rtol=1e-6)


@pytest.mark.parametrize(("n_coarse_bins", "expected"), [("auto", [1, 0.5]), (0, [1, 1])])
def test_features_with_few_rows_get_smaller_entries(n_coarse_bins, expected):
    table = {"site": ["a", "b"] * 500, "user": [f"u{row % 79}" for row in range(1000)]}
    row = Encoder(n_coarse_bins=n_coarse_bins).fit(table).transform(table).to_rows()[0]
    assert [value for *_, value in row] == expected


def test_the_labels_decide_between_a_value_and_its_neighbours():
    rng = np.random.default_rng(0)
    age, day, user = rng.integers(100, size=(3, 20_000))
    effects = age / 50 + day / 25 + rng.normal(size=100)[day] / 2 + rng.normal(size=100)[user]
    encoder = Encoder(n_crosses=0).fit(
        {"age": age, "day": day, "user": user}, effects + rng.normal(size=20_000)
    )
    smooth, rough, unordered = (field for _, field in encoder.fields)
    assert smooth.fine_value < smooth.coarse_value / 2
    assert rough.fine_value > rough.coarse_value > 0.5
    assert unordered.fine_value > 4 * unordered.coarse_value


def test_log_bins_are_the_criteo_winners():
    counts = list(range(-2, 3000))
    levels = [math.floor(math.log(n) ** 2) if n > 2 else f"={n}" for n in counts]
    found = features(fit(counts, "log"), counts)
    assert len(set(zip(levels, found, strict=True))) == len(set(levels)) == len(set(found))


def test_a_frequent_integer_is_its_own_feature_and_others_fall_to_their_bin():
    encoder = Encoder(n_bins=2).fit({"x": [*range(100), *[10] * 5, *[11] * 5]})
    ten, eleven, nine, unseen, large = features(encoder, [10, 11, 9, -5, 10**6])
    assert (nine, unseen, large) == (1, 1, 2)
    assert {ten, eleven} == {3, 4}


def test_labels_tell_a_measure_from_an_id():
    rng = np.random.default_rng(0)
    age, user = rng.integers(200, size=(2, 4000))
    labels = age / 100 + rng.normal(size=200)[user] + rng.normal(size=4000)
    encoder = Encoder().fit({"age": age, "user": user}, labels)
    assert [len(field.known) for _, field in encoder.fields] == [0, 200]


def test_values_are_standardised_and_missing_is_a_feature():
    rows = fit([1e6, 3e6, None], "value").transform({"x": [3e6, 0, None]}).to_rows()
    assert rows == [[(0, 1, 1.0)], [(0, 1, -2.0)], [(0, 2, 1.0)]]


def test_a_list_is_one_field_of_unit_length():
    encoder = fit([["a", "b"], ["c"], []], None)
    a, b, missing = features(encoder, ["a", "b", None])
    expected = [[(0, a, 0.5), (0, b, 0.5), (0, RARE, 0.5), (0, a, 0.5)], *[[(0, missing, 1)]] * 2]
    assert encoder.transform({"x": [["a", "b", "z", "a"], [], None]}).to_rows() == expected
    assert encoder.transform({"x": ["a|b| z|a", "", None]}).to_rows() == expected


def test_a_time_gives_the_parts_that_vary():
    stamps = pd.to_datetime(["1969-12-31 23:59", "2024-02-29 07:00", "2024-03-07 07:30"])
    encoder = fit(stamps, None)
    assert [name for name, _ in encoder.fields] == ["x.day", "x.month", "x.weekday", "x.hour"]
    ids = encoder.transform({"x": stamps}).rows.features
    assert (ids[1] == ids[2]).tolist() == [False, False, True, True]
    assert (ids[0] != ids[1]).all()
    for twins in (
        stamps.astype(str),
        stamps.as_unit("ns"),
        [f"{s.isoformat()}.123456789" for s in stamps],
    ):
        assert (encoder.transform({"x": twins}).rows.features == ids).all()

    assert [name for name, _ in fit(stamps.date[1:], None).fields] == ["x.day", "x.month"]
    clock = fit([time(9, 5), time(17), None], None)
    assert features(clock, ["9:59", "17:00:01", ""]) == features(clock, [time(9), time(17), None])


def test_an_instant_is_read_on_the_training_clock():
    local = pd.date_range("2024-03-09 22:00", periods=8, freq="h", tz="America/New_York")
    encoder = fit(local, None)
    expected = encoder.transform({"x": local}).to_rows()
    assert (
        expected
        == fit(local.tz_localize(None), None).transform({"x": local.tz_localize(None)}).to_rows()
    )
    for twins in (local.tz_convert("Asia/Tokyo"), local.astype(str)):
        assert encoder.transform({"x": twins}).to_rows() == expected


@pytest.mark.parametrize(
    ("training", "role", "cells", "message"),
    [
        ([0.5, 1.5], None, ["1", "cheap"], "row 1, column 'x': got 'cheap'; write numbers as"),
        ([1, 2], None, ["x", "1,200"], "row 1, column 'x': got '1,200'; write numbers as"),
        ([1, 2], "value", [np.inf], "got inf; use a finite number"),
        ([1, 2], None, [[1]], "its type is list"),
        (["2024-01-01"], None, ["2024-01-02", "2024-02-30"], "row 1, .* got '2024-02-30'"),
        (["2024-01-01"], None, [20240101], "got 20240101; write times as"),
        (["2024-01-01"], None, ["10:30"], "add the date"),
        (["10:30"], "time", ["10:30", "noon"], "row 1, .* write times of day"),
        (["2024-01-01T10:00Z"], None, ["2024-01-01T10:00"], "add a time zone"),
        (["2024-01-01T10:00"], None, ["2024-01-01T10:00+01:00"], "with no time zone"),
        (["2024-01-01T10:00Z", "2024-01-01T10:00"], None, [], "row 1, .* all with a time zone"),
        (["a"], "bins", [], "got 'a'; write numbers as"),
        ([[1]], "integer", [], "it holds lists"),
        ([[1], "a"], None, [], "lists are mixed with other values"),
        ([{"a": "b"}], None, [], "its type is struct"),
    ],
)
def test_a_cell_that_would_be_misread_is_refused(training, role, cells, message):
    with pytest.raises(DataError, match=message):
        features(fit(training, role), cells)

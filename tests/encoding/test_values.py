"""Cells match by value, whatever their type or spelling."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffm_gpu import DataError, Encoder
from ffm_gpu.data import arrow
from ffm_gpu.data.table import as_cells
from ffm_gpu.encoding.lookup import ABSENT, KeySet
from ffm_gpu.encoding.values import Values


def fit(cells, role="category"):
    """The role "typed" is "category" as a dictionary's type gives it."""
    if role == "typed":
        cells = arrow.whole(as_cells(cells))
        role = "category" if arrow.is_time(cells.type) else None
        cells = pa.DictionaryArray.from_arrays(np.arange(len(cells)), cells)
    return Encoder({"x": role} if role else None, min_count=1).fit({"x": cells})


def features(encoder, cells):
    return [row[0][1] for row in encoder.transform({"x": cells}).to_rows()]


SPELLINGS = [
    [3, -1, None],
    [3.0, -1.0, np.nan],
    ["3", "-1", ""],
    ["3.0", " -1.00 ", "NA"],
    ["+3", "-1e0", "null"],
    ["003", "-01", "?"],
    ["3", -1.0, pd.NA],
    [b"3", b"-1", None],
    [Decimal("3.00"), Decimal("-1.00"), None],
    [timedelta(seconds=3), timedelta(seconds=-1), None],
    np.array([3, -1, np.nan], dtype=np.float16),
    np.array([3, -1, np.nan], dtype=">f8"),
    np.ma.array([3, -1, 7], mask=[False, False, True]),
    pd.array([3, -1, None], dtype="Int8"),
    pd.Categorical([3, -1, None], categories=[9, 3, -1]),
    pa.array(["3", "-1", None], pa.string_view()),
    pa.chunked_array([["3"], [], ["-1", None]]),
    pa.array([9, 9, 3, -1, None])[2:],
    pa.array(["9", "3", "-1", None], pa.large_string())[1:],
]


@pytest.mark.parametrize("role", ["typed", "hash", "integer", "bins", "log", "list"])
def test_types_and_spellings_do_not_matter(role):
    expected = features(fit(SPELLINGS[0], role), SPELLINGS[0])
    assert len(set(expected)) == 3
    for cells in SPELLINGS:
        assert features(fit(SPELLINGS[0], role), cells) == expected, cells
        assert features(fit(cells, role), SPELLINGS[0]) == expected, cells


@pytest.mark.parametrize(
    ("cells", "twins"),
    [
        ([True, False], ["TRUE", "false"]),
        ([True, False], [1, 0]),
        ([0.1, 1e300], ["0.10", "1e300"]),
        ([0.1, 0.7], np.array([0.1, 0.7], dtype=np.float32)),
        ([np.inf, -np.inf], ["inf", "-Infinity"]),
        ([date(2024, 1, 2), date(2024, 1, 3)], ["2024-01-02", "2024-01-03"]),
        ([datetime(2024, 1, 2), datetime(2024, 1, 2, 3)], ["2024-01-02", "2024-01-02 03:00:00"]),
        ([2**63 - 1, 2**63 - 2], [str(2**63 - 1), str(2**63 - 2)]),
        (np.array([2**64 - 1, 5], dtype=np.uint64), [str(2**64 - 1), "5"]),
        ([10**30, 10**30 + 1], [str(10**30), str(10**30 + 1)]),
        (["S\xe3o Paulo", "12"], ["Sa\u0303o\xa0Paulo\xa0", "\uff11\uff12"]),
        ([UUID(int=1), UUID(int=2**127)], [str(UUID(int=1)), str(UUID(int=2**127))]),
        ([b"\x01\0", b"\x02\0"], pa.array([b"\x01\0", b"\x02\0"], pa.binary(2))),
        (pd.cut([1, 3], [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
        (["02134", "00501"], [2134, 501]),
    ],
)
def test_twins_match(cells, twins):
    encoder = fit(cells, "typed")
    assert features(encoder, twins) == features(encoder, cells)
    assert sorted(features(encoder, cells)) == [1, 2]


@pytest.mark.parametrize(
    "cells",
    [
        ["7", "07", "007"],
        ["1.1", "1.10", "1.2.3"],
        ["0e123456", "00000e12", "68fd1e64"],
        ["1234e567", "9876e543", "a"],
        ["a", "A", "a b"],
    ],
)
def test_ids_that_only_their_spelling_tells_apart_stay_apart(cells):
    cells = [*cells, *"wxyz"]
    assert sorted(features(fit(cells, None), cells)) == [1, 2, 3, 4, 5, 6, 7]


def test_long_ids_that_went_through_floats_are_refused():
    ids = [2**60 + 1, 2**60 + 2]
    assert sorted(features(fit(ids, None), ids)) == [1, 2]
    with pytest.raises(DataError, match="row 1, column 'x': floats have lost the last digits"):
        features(fit(ids, None), [np.nan, float(ids[0])])


@given(st.lists(st.text("+-.0123456789eE x", max_size=22), min_size=1))
def test_text_is_read_as_python_reads_it(cells):
    def parse(cell):
        try:
            return float(cell)
        except ValueError:
            return np.nan

    numbers = Values.of(pa.array(cells, pa.large_string())).numbers
    np.testing.assert_array_equal(numbers, [parse(cell) for cell in cells])


@given(*[st.lists(st.integers(0, 2**64 - 1), unique=True)] * 2)
def test_a_key_set_finds_its_keys_and_no_others(keys, others):
    keys.sort()
    places = KeySet(np.array(keys, np.uint64)).find(np.array(keys + others, np.uint64))
    assert places.tolist() == [keys.index(k) if k in keys else ABSENT for k in keys + others]

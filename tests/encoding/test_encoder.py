"""Whole tables: their libraries, their columns' names, and blocks of rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ffm_gpu import DataError, Encoder, SettingError
from ffm_gpu.encoding.fields import RARE
from tests.tables import visits

FRAME = visits(300)[0]


def to_polars(frame):
    polars = pytest.importorskip("polars")
    return polars.from_pandas(frame)


@pytest.mark.parametrize(
    "convert",
    [
        pa.table,
        to_polars,
        pa.record_batch,
        lambda frame: frame.to_records(index=False),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.astype(str),
        lambda frame: frame.astype(object),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"site": "category"}).set_index(frame.index[::-1]),
    ],
)
def test_every_kind_of_table_gives_the_same_rows(convert):
    expected = Encoder().fit(FRAME).transform(FRAME).to_rows()
    assert Encoder().fit(FRAME).transform(convert(FRAME)).to_rows() == expected
    assert Encoder().fit(convert(FRAME)).transform(FRAME).to_rows() == expected


def test_polars_types():
    pl = pytest.importorskip("polars")
    cells = {"kind": ["a", "b", None], "size": ["s", "m", "s"], "tags": [["a"], None, ["a", "b"]]}
    types = {"kind": pl.Categorical, "size": pl.Enum(["m", "s"]), "tags": pl.List(pl.Categorical)}
    encoder = Encoder(min_count=1).fit(cells)
    rows = encoder.transform(pl.DataFrame(cells, types)).to_rows()
    assert rows == encoder.transform(cells).to_rows()
    assert rows == encoder.transform(pl.LazyFrame(cells)).to_rows()


def test_columns_match_by_name_and_the_frame_is_untouched():
    frame = FRAME.copy()
    encoder = Encoder({"zip": "ignore"}).fit(frame)
    other = frame[frame.columns[::-1]].drop(columns="zip").assign(extra=1j)
    assert encoder.transform(other).to_rows() == encoder.transform(frame).to_rows()
    pd.testing.assert_frame_equal(frame, FRAME)


def test_arrays_match_by_position():
    array = FRAME.to_numpy()
    expected = Encoder({"advert": "hash"}).fit(FRAME).transform(FRAME).to_rows()
    encoder = Encoder({1: "hash"}).fit(array)
    assert encoder.transform(array.tolist()).to_rows() == expected
    assert encoder.transform(pd.DataFrame(array).iloc[:, ::-1]).to_rows() == expected
    with pytest.warns(UserWarning, match="matched by position"):
        assert encoder.transform(FRAME).to_rows() == expected


@pytest.mark.parametrize("roles", [{"price": "value"}, {"site": "list"}])
def test_blocks_and_threads_do_not_change_the_rows(roles, monkeypatch):
    expected = Encoder(roles).fit(FRAME).transform(FRAME).to_rows()
    monkeypatch.setattr("ffm_gpu.utils.threads.SPAN_ROWS", 70)
    monkeypatch.setattr("ffm_gpu.utils.threads._MIN_ROWS_FOR_THREADS", 1)
    encoder = Encoder(roles, n_jobs=3).fit(FRAME)
    assert encoder.transform(FRAME).to_rows() == expected
    assert encoder.transform(FRAME[:0]).n_rows == 0
    with pytest.raises(DataError, match="row 299, column 'price'"):
        encoder.transform(FRAME.assign(price=[*["1"] * 299, "free"]))


def test_training_rows_reach_the_features_for_unseen_values():
    table = {"word": ["a", "b"] * 1000, "count": [1, 2] * 1000}
    encoder = Encoder()
    words, counts = (encoder.fit_transform(table).rows.features - encoder.starts[:-1]).T
    assert np.count_nonzero(words == RARE) == 10
    assert set(counts) == set(range(encoder.fields[1][1].n_features))
    assert not encoder.count_values(table)[0].any()


def test_a_column_of_strangers_is_warned_of():
    with pytest.warns(UserWarning, match="column 'site': every value is rare or unseen"):
        Encoder().fit(FRAME).transform(FRAME.assign(site=FRAME.site.str.upper()))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME.drop(columns=["zip", "day"]), "no column 'zip', 'day'; its columns are 'site', "),
        (FRAME.rename(columns={"site": "Sites"}), "no column 'site'; is it 'Sites'"),
        (FRAME.rename(columns={"zip": "site"}), "2 columns named 'site'"),
        (FRAME.to_numpy()[:, :2], "has 2 features, but Encoder is expecting 6"),
        (FRAME.site, r"the shape \(300,\)"),
        ({"site": "news"}, "put one record in a list"),
        ({"site": [1], "zip": [1, 2]}, "columns of 1 and of 2 rows"),
        ("visits.csv", "is a str; pass a data frame"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, message):
    with pytest.raises(DataError, match=message):
        Encoder().fit(FRAME).transform(table)


def test_bad_settings_are_refused():
    with pytest.raises(SettingError, match="role of 'site' is 'text'; use one of category"):
        Encoder({"site": "text"})
    with pytest.raises(SettingError, match="min_count is 0"):
        Encoder(min_count=0)
    with pytest.raises(SettingError, match="not fitted"):
        Encoder().transform(FRAME)
    with pytest.raises(DataError, match="no column 'sight'; is it 'site'"):
        Encoder({"sight": "hash"}).fit(FRAME)
    with pytest.raises(DataError, match="no columns to learn from"):
        Encoder({"site": "ignore"}).fit(FRAME[["site"]])


def test_versions_that_are_one_number_stay_apart():
    table = {"version": ["1.1", "1.10", "1.2"] * 20}
    assert len(np.unique(Encoder().fit(table).transform(table).rows.features)) == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_id", "yes"),
        ("blends", None),
        ("lowest", np.nan),
        ("highest", np.inf),
        ("min_rows", -1),
        ("borderline_share", 2),
        ("rare_share", np.nan),
        ("colour", 1),
    ],
)
def test_a_malformed_field_is_refused(key, value):
    header, tensors = Encoder().fit({"x": [1, 1, 1, 2]}).pack()
    header["columns"][0]["fields"][0][key] = value
    with pytest.raises(ValueError, match=r"column 'x' is malformed|unknown key 'colour'"):
        Encoder.unpack(header, tensors, n_jobs=1)


@pytest.mark.parametrize(
    ("sizes", "count", "message"),
    [([], 1, "n_rare_keys"), ([0], 1, "do not match"), ([1], np.nan, "not all above 0")],
)
def test_malformed_counts_of_rare_values_are_refused(sizes, count, message):
    header, tensors = Encoder().fit({"x": [1, 1, 1, 2]}).pack()
    tensors["rare_counts"][:] = count
    with pytest.raises(ValueError, match=message):
        Encoder.unpack(header | {"n_rare_values": sizes}, tensors, n_jobs=1)

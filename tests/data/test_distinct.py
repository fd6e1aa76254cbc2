"""A column's distinct cells stand for its rows, whatever its type and however it is stored."""

import warnings
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from ffm_gpu import DataError, Encoder, FFMClassifier, Files
from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import FEWEST_ROWS, Distinct
from ffm_gpu.data.table_reader import TableFiles

N_ROWS = 2 * FEWEST_ROWS + 100
RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=N_ROWS)
WORDS = [None, *(f"w{n}" for n in range(300)), "7", "007", " w1"]
COLUMNS = {
    "words": pa.array(WORDS),
    "views": pa.array(WORDS, pa.string_view()),
    "bytes": pa.array(WORDS).cast(pa.binary()),
    "integers": pa.array([None, *range(500)]),
    "numerals": pa.array(["-", *(f"{n * 37:,}" for n in range(500))]),
    "floats": pa.array([None, np.nan, -0.0, *np.arange(300) / 7]),
    "values": pa.array([None, *np.arange(300) / 8]),
    "flags": pa.array([None, True, False]),
    "nothing": pa.nulls(1),
    "decimals": pa.array([None, Decimal("1.50"), Decimal("2.25")]),
    "durations": pa.array([None, *(timedelta(seconds=n) for n in range(50))]),
    "dates": pa.array([None, *(date(2024, 1 + n % 12, 1 + n % 28) for n in range(90))]),
    "clocks": pa.array([None, time(9, 30), time(17)]),
    "times": pa.array([None, *(f"2024-02-{1 + n % 28:02} {n % 24:02}:00" for n in range(99))]),
    "uuids": pa.array([None, b"a" * 16, b"b" * 16], pa.uuid()),
    "tags": pa.array([None, *(f"t{n % 11}|t{n % 13}|t{n % 7}" for n in range(900))]),
    "weights": pa.array([None, *(f"t{n % 11}:0.5|u{n % 13}:{n}.5" for n in range(900))]),
    "vectors": pa.array([None, *(f"{n}.5,0.{n}" for n in range(900))]),
}
ROLES = {"values": "value", "weights": "list", "vectors": "vector"}


def draw(cells):
    cells = arrow.whole(cells).take(RNG.zipf(1.2, N_ROWS) % len(cells)).cast(cells.type)
    return pa.chunked_array([cells[:1000], cells[1000:]])


TABLE = pa.table({name: draw(cells) for name, cells in COLUMNS.items()})


def fit_and_encode(table):
    encoder = Encoder(ROLES, joins=[("words", "times.hour")], n_crosses=2)
    with warnings.catch_warnings(action="ignore"):
        rows = encoder.fit_transform(table, LABELS).rows
    return encoder, rows


def test_hashed_columns_give_the_encoder_and_the_rows_of_plain_ones(monkeypatch):
    assert Distinct.of(TABLE["words"]).ids.places is not None
    encoder, rows = fit_and_encode(TABLE)
    monkeypatch.setattr("ffm_gpu.data.distinct.FEWEST_ROWS", N_ROWS + 1)
    plain, expected = fit_and_encode(TABLE)
    for name, tensor in plain.pack()[1].items():
        assert_array_equal(encoder.pack()[1][name], tensor, name)
    for array, expected_array in zip(rows.entries(), expected.entries(), strict=True):
        np.testing.assert_allclose(array, expected_array, rtol=1e-12, atol=1e-6)


def test_a_dictionary_loses_its_unused_cells_and_takes_the_order_of_the_rows():
    indices = pa.array([2, None, 0, 2] * FEWEST_ROWS, pa.int8())
    distinct = Distinct.of(pa.DictionaryArray.from_arrays(indices, ["a", "unused", "c"]))
    assert distinct.cells.to_pylist() == ["c", None, "a"]
    assert distinct.ids.counts.tolist() == [2 * FEWEST_ROWS, FEWEST_ROWS, FEWEST_ROWS]
    some = distinct.take(np.array([2, 3, 6]))
    assert (some.cells.to_pylist(), some.decode().to_pylist()) == (["a", "c"], ["a", "c", "a"])


@pytest.mark.parametrize("sizes", [[N_ROWS], [N_ROWS - 50, 50]])
def test_parquet_text_is_read_as_dictionaries_but_is_no_category(tmp_path, sizes):
    table = TABLE.select(["words", "numerals", "times", "tags"]).append_column("y", [LABELS])
    for number, (start, size) in enumerate(zip([0, *sizes], sizes, strict=False)):
        part = table.slice(start, size)
        parquet.write_table(part, tmp_path / f"{number}.parquet", row_group_size=FEWEST_ROWS)
    (block,) = TableFiles(Files(tmp_path))
    assert pa.types.is_dictionary(block.columns["words"].chunks[0].type)
    model = FFMClassifier(n_epochs=1, device="cpu", random_state=0)
    expected = model.fit(table, "y").predict_proba(table)
    assert_array_equal(model.fit(tmp_path, "y").predict_proba(tmp_path), expected)


@pytest.mark.parametrize(("name", "cell"), [("x", "free"), ("y", ""), ("w", "-1")])
def test_a_faulty_cell_is_named_by_its_first_row(name, cell):
    table = {"x": ["1", "2"] * FEWEST_ROWS, "y": ["0", "1"] * FEWEST_ROWS}
    table["w"] = ["1"] * (2 * FEWEST_ROWS)
    table[name][5000] = table[name][7000] = cell
    with pytest.raises(DataError, match=f"row 5000, column '{name}'"):
        FFMClassifier(roles={"x": "value"}, n_epochs=1, device="cpu").fit(table, "y", "w")

"""Odd files take time and memory in proportion to the job, or are refused at once."""

import gzip
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from ffm_gpu import DataError, Files
from ffm_gpu.data import budget, table_reader
from ffm_gpu.data.table_reader import TableFiles, read_table
from tests.logs import classifier

MB = 2**20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def capped(n_bytes):
    """The memory that Python and NumPy allocate in the block must stay below the cap."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < n_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("piece", ["a", "1", "a;b|"])
@pytest.mark.parametrize("row", [0, 3])
def test_a_long_cell_near_the_top_costs_a_few_times_its_size(piece, row):
    cells = [piece * (MB // len(piece)) + "x" if place == row else "ok" for place in range(50)]
    Path("a.csv").write_text("y,note\n" + "".join(f"1,{cell}\n" for cell in cells))
    with capped(30 * MB):
        table = read_table("a.csv")
    assert table.cells("note").to_pylist() == cells


def test_a_long_row_of_csv_is_named():
    Path("a.csv").write_text("y,note\n" + "1,ok\n" * 99_998 + "1," + "a" * MB + "\n0,ok\n")
    with pytest.raises(DataError, match=r"a\.csv row 100000: a row is longer than 131,072 bytes"):
        read_table(Files("a.csv", max_data_memory="1M"))


@pytest.mark.parametrize("name", ["rows", "rows.gz"])
@pytest.mark.parametrize(
    ("start", "piece", "end", "count_rows"),
    [
        ('{"y":1}\r\n\n{"a":"', "aaaaaaaa", '"}\n', lambda files: read_table(files).n_rows),
        ("1 0:1:1\r\n\n0", " 0:111:1", "\n", lambda files: files.parse(1).n_rows),
    ],
    ids=["JSON", "libffm"],
)
def test_a_long_line_is_read_within_its_limit_and_else_refused(name, start, piece, end, count_rows):
    def write(n_bytes):
        text = (start + piece * (n_bytes // len(piece)) + end).encode()
        Path(name).write_bytes(gzip.compress(text, 1) if name.endswith(".gz") else text)

    write(5 * MB)
    assert count_rows(Files(name, max_data_memory=64 * 6 * MB)) == 2
    write(30 * MB)
    message = f"{name} line 3: it is longer than 2,097,152 bytes; .* max_data_memory"
    with capped(50 * MB), pytest.raises(DataError, match=message):  # Arenas reserve 32 MB.
        count_rows(Files(name, max_data_memory="64M"))


def test_short_lines_with_many_keys_come_in_blocks_of_the_budget():
    Path("a.jsonl").write_text("".join(f'{{"k{row % 200}":{row}}}\n' for row in range(4000)))
    tables = list(TableFiles(Files("a.jsonl", max_data_memory="1M")))
    assert max(table.n_rows * len(table.columns) for table in tables) < MB // 4
    cells = [cell for table in tables for cell in table.cells("k7").to_pylist()]
    assert cells == [row if row % 200 == 7 else None for row in range(4000)]
    assert tables[-1].locate(tables[-1].n_rows - 1).number == 4000


def test_too_many_columns_are_refused_in_every_format(monkeypatch):
    monkeypatch.setattr(budget, "MAX_COLUMNS", 3)
    Path("a.csv").write_text("a,b,c,d\n1,2,3,4\n")
    Path("a.jsonl").write_text('{"a":1,"b":2}\n{"c":3}\n')
    Path("b.jsonl").write_text('{"d":4}\n')
    Path("c.jsonl").write_text('{"a":1,"b":2,"c":3,"d":4}\n' * 50_000 + "never read")
    parquet.write_table(pa.table({name: [1] for name in "abcd"}), "a.parquet")
    assert list(read_table("a.jsonl").columns) == ["a", "b", "c"]
    for paths in ("a.csv", "c.jsonl", "a.parquet", ["a.jsonl", "b.jsonl"]):
        with pytest.raises(DataError, match=r"has over 3 columns or keys.* drop some"):
            read_table(Files(paths))


def test_training_refuses_more_columns_than_fields_without_reading_all_rows(monkeypatch):
    monkeypatch.setattr(table_reader, "_CELL_BYTES", 2**12)  # So each chunk is a block.
    monkeypatch.setattr(table_reader, "_LARGEST_TEXT_CHUNK", 2**15)
    header = ",".join(f"c{place}" for place in range(3100))
    Path("a.csv").write_text(f"{header}\n" + ("1," * 3099 + "1\n") * 50 + "never,read\n")
    with capped(40 * MB), pytest.raises(DataError, match="has 3,099 columns, but a model has"):
        classifier().fit(Files("a.csv", max_data_memory="64G"), "c0")

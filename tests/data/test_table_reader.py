"""Reading in blocks gives the rows, and the messages, of reading whole."""

import gzip
import os
from pathlib import Path
from threading import Thread

import pyarrow as pa
import pytest
from pyarrow import orc, parquet

from ffm_gpu import DataError, Files
from ffm_gpu.data.dialect import Expected
from ffm_gpu.data.table import CellError
from ffm_gpu.data.table_reader import TableFiles, drop_empty_rows, read_table

N_ROWS = 2000
COLUMNS = {"n": [*map(str, range(N_ROWS))], "note": ["é,\nb", '12" c'] * (N_ROWS // 2)}
LINES = [f'{n},"é,\nb"\n' if n % 2 == 0 else f'{n},12" c\n' for n in range(N_ROWS)]
TEXT = "n,note\n" + "".join(LINES)


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_BLOCK", 1)
    monkeypatch.setattr("ffm_gpu.data.table_reader._SMALLEST_TEXT_CHUNK", 1024)


def stream(paths, **options):
    return TableFiles(Files(paths, max_data_memory="64K", **options))


def gather(tables):
    tables = list(tables)
    return {n: [c for t in tables for c in t.cells(n).to_pylist()] for n in tables[0].columns}


def write(content):
    return lambda path: Path(path).write_bytes(content)


def pipe(path):
    os.mkfifo(path)
    Thread(target=write(TEXT.encode()), args=[path], daemon=True).start()


@pytest.mark.parametrize(
    ("name", "save", "options"),
    [
        ("a.csv", write(TEXT.encode()), {}),
        ("a.csv", write(TEXT.encode("utf-16")), {"encoding": "utf-16"}),
        ("a.csv.gz", write(gzip.compress(TEXT.encode())), {}),
        ("a.csv", pipe, {}),
        ("a.parquet", lambda path: parquet.write_table(pa.table(COLUMNS), path), {}),
    ],
)
def test_blocks_are_small_and_come_again(name, save, options):
    save(name)
    tables = stream(name, **options)
    assert max(table.n_rows for table in tables) < N_ROWS / 4
    assert gather(tables) == gather(tables.scan()) == COLUMNS


def test_files_that_fit_are_one_block_and_are_read_once():
    Path("1.csv").write_text("a,b\n1,2\n")
    Path("2.csv").write_text("b,a\n")
    Path("3.tsv").write_text("b\ta\n4\t3\n")
    tables = TableFiles(Files("*sv"))
    (table,) = tables
    Path("1.csv").unlink()
    assert gather([table]) == gather(tables) == {"a": ["1", "3"], "b": ["2", "4"]}


def test_files_of_other_types_stay_apart():
    parquet.write_table(pa.table({"a": [1]}), "1.parquet")
    parquet.write_table(pa.table({"a": ["x"]}), "2.parquet")
    assert gather(TableFiles(Files("*.parquet"))) == {"a": [1, "x"]}


@pytest.mark.parametrize("size", ["64K", None])
def test_a_row_keeps_its_file_and_its_number(size):
    Path("1.csv").write_text(TEXT, encoding="utf-8")
    Path("2.csv").write_text(TEXT.replace("note\n", "note\n,\n,\n"), encoding="utf-8")
    *_, last = map(drop_empty_rows, TableFiles(Files("*.csv", max_data_memory=size)))
    with pytest.raises(DataError, match=r"2\.csv row 2003, column 'n'"), last.blame("n"):
        raise CellError("it is bad", last.n_rows - 1)


def test_a_blank_line_in_a_lone_column_is_a_row():
    Path("a.csv").write_text("a\n" + "1\n\n" * N_ROWS)
    assert gather(stream("a.csv")) == gather([read_table("a.csv")]) == {"a": ["1", ""] * N_ROWS}


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (b"1,2,3\n", "has 2 cells, but '1,2,3' has 3"),
        (b'1,"a\n2,b\n3,c\n', "a.csv row 2002: the quote before"),
        (b'1,"a\n' + b"2,b\n" * 2000, "a row is longer than 1,024 bytes; close the quote"),
        (b"1,\xe9\n", "not utf-8 text"),
    ],
    ids=["cells", "quote", "long quote", "encoding"],
)
def test_a_fault_in_a_late_block_is_named(end, message):
    Path("a.csv").write_bytes(TEXT.encode() + end)
    with pytest.raises(DataError, match=message):
        list(stream("a.csv"))


def test_passes_over_a_pipe_do_not_disturb_each_other():
    os.mkfifo("pipe")
    Thread(target=Path("pipe").write_text, args=[TEXT], daemon=True).start()
    Path("a.csv").write_text(TEXT)
    tables = stream("pipe")
    firsts, seconds = zip(*zip(tables.scan(), tables.scan(), strict=True), strict=True)
    assert len(firsts) > 1
    assert gather(firsts) == gather(seconds) == gather([read_table("a.csv")])


def read_report(end, n_rows=3, needs_label=True):
    """How many rows are read, and the numbers of those that are left out."""
    Path("a.csv").write_text("shop,day,sales\n" + "north,Mon,1\n" * n_rows + end)
    expected = Expected("sales", needs_label=needs_label)
    tables = TableFiles(Files("a.csv", max_data_memory="64K"), expected)
    return sum(t.n_rows for t in map(drop_empty_rows, tables)), sorted(p[1] for p in tables.totals)


@pytest.mark.parametrize(
    ("end", "numbers"),
    [
        ("Total,all,3", [5]),
        (",Summe,3\n", [5]),
        ("Total: web,--,1\nTotal: shops,--,2\n", [5, 6]),
        ("Subtotal north,,3\n,,\nAccount total,,3\n,,\n", [5, 7]),
    ],
)
def test_totals_are_left_out_of_training_but_not_of_scoring(end, numbers):
    assert read_report(end) == (3, numbers)
    assert read_report(end, needs_label=False) == (3 + len(numbers), [])


def test_totals_are_found_wherever_a_chunk_ends():
    end = "".join(f"Total part {n},,{n}\n" for n in range(9))
    for n_rows in range(160, 180):
        assert read_report(end, n_rows) == (n_rows, [*range(n_rows + 2, n_rows + 11)])


@pytest.mark.parametrize(
    "end",
    [
        "Total Sports,Mon,3\n",
        "south,,1\nTotal Sports,,3\n",
        "Total,Mon,3\nTotal,Tue,3\n",
        "Total,Mon,3\nsouth,Tue,3\n",
        "Summerfield,,3\n",
    ],
)
def test_data_with_such_a_word_stay(end):
    assert read_report(end) == (3 + end.count("\n"), [])


def test_a_stripe_of_orc_is_never_held_whole():
    table = pa.table({"n": pa.chunked_array([pa.repeat(7, 2**20)] * 16)})
    orc.write_table(table, "part-0", compression="zstd")
    assert orc.ORCFile("part-0").nstripes == 1
    before = pa.total_allocated_bytes()
    blocks = [(t.n_rows, pa.total_allocated_bytes() - before) for t in stream("part-0").scan()]
    sizes, held = zip(*blocks, strict=True)
    assert sum(sizes) == len(table)
    assert max(held) < table.nbytes / 4


def test_orc_keeps_its_types_and_may_have_no_rows():
    table = pa.table({"id": [2**62 + 1, None], "tags": [["a"], []], "price": [0.5, 2.0]})
    Path("log").mkdir()
    orc.write_table(table[:0], "log/0.orc")
    orc.write_table(table, "log/1.orc")
    assert gather([read_table("log")]) == table.to_pydict()


def test_text_may_start_as_orc_does():
    Path("a.csv").write_text("ORCID,y\n1,0\n")
    assert gather(stream("a.csv")) == {"ORCID": ["1"], "y": ["0"]}


def test_orc_that_is_cut_short_or_packed_is_refused():
    orc.write_table(pa.table(COLUMNS), "a.orc")
    content = Path("a.orc").read_bytes()
    Path("a.orc").write_bytes(content[:-100])
    Path("a.orc.gz").write_bytes(gzip.compress(content))
    with pytest.raises(DataError, match=r"a\.orc: .*pass a whole file"):
        list(stream("a.orc"))
    with pytest.raises(DataError, match=r"a\.orc\.gz is ORC, packed or in a pipe; pass the"):
        list(stream("a.orc.gz"))


def test_a_truncated_file_is_refused():
    Path("a.csv.gz").write_bytes(gzip.compress(TEXT.encode())[:-100])
    with pytest.raises(DataError, match=r"a\.csv\.gz: .*pass a whole file"):
        list(stream("a.csv.gz"))


def test_a_part_of_no_bytes_has_no_rows(tmp_path):
    (tmp_path / "a.csv").touch()
    (tmp_path / "b.csv").write_text("x,y\n1,2\n")
    assert read_table(tmp_path).n_rows == 1


def test_the_last_of_many_columns_stays_text():
    Path("wide.csv").write_text(",".join(map(str, range(300))) + "\n" + ",".join(["007"] * 300))
    assert read_table("wide.csv").cells("299").to_pylist() == ["007"]

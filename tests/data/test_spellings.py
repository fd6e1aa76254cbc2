"""However a table is saved, reading gives the same cells; or else it names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
from pathlib import Path
from threading import Thread
from zipfile import ZipFile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from ffm_gpu import DataError, Files, SettingError
from ffm_gpu.data.dialect import Expected
from ffm_gpu.data.files import TextFormat
from ffm_gpu.data.table import match_names
from ffm_gpu.data.table_reader import TableFiles

CELLS = {"y": ["1", "0", "0"], "zip": ["007", "", "10000000000000000001"], "site": ["é", "b", "c"]}
BODY = "1,007,é\n0,,b\n0,10000000000000000001,c\n"
TEXT = "y,zip,site\n" + BODY
RECORDS = [dict(zip(CELLS, row, strict=True)) for row in zip(*CELLS.values(), strict=True)]
JSON = "".join(json.dumps(record) + "\n" for record in RECORDS)
TRAINING = {"label": "y", "needs_label": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="a.txt", expected=TRAINING, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    tables = list(TableFiles(Files(name, **options), Expected(**expected)))
    return {n: [c for t in tables for c in t.cells(n).to_pylist()] for n in tables[0].columns}


def to_parquet():
    parquet.write_table(pa.table(CELLS), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


SPELLINGS = {
    **{repr(mark): TEXT.replace(",", mark) for mark in (";", "\t", "|", "::", "\x01")},
    "title": "Report\nfrom May, by day\n\n" + TEXT,
    "padded title": "Report;;\nMetric:;y;\n;;\n" + TEXT.replace(",", ";"),
    "quoted title": '"Report,\nMay"\r\n' + TEXT.replace("\n", "\r\n"),
    "comments": "# by us\n" * 30 + TEXT.replace(",", "\t"),
    "Excel's hint": "\ufeffsep=;\n" + TEXT.replace(",", ";"),
    "other case": TEXT.replace("y,", "Y,"),
    "rows that end in a delimiter": "y,zip,site\n" + BODY.replace("\n", ",\n"),
    "a header that ends in one": "y,zip,site,\n" + BODY,
    "CR": TEXT.replace("\n", "\r"),
    "UTF-16": TEXT.replace(",", "\t").encode("utf-16"),
    "JSON Lines": JSON,
    "JSON Lines from Windows": JSON.replace("\n", "\r\n\r\n").encode("utf-16"),
    "Parquet": to_parquet(),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_a_spelling_needs_no_option(content):
    assert read(content) == CELLS


@pytest.mark.parametrize("content", [TEXT.encode(), JSON.encode(), to_parquet()], ids=range(3))
def test_packed_or_piped(content):
    packed = {"gz": gzip.compress(content), "BZ2": bz2.compress(content)}
    packed |= {"xz": lzma.compress(content), "zst": pa.compress(content, "zstd", asbytes=True)}
    packed["lz4"] = pa.compress(content, "lz4", asbytes=True)
    for suffix, data in packed.items():
        assert read(data, f"a.{suffix}") == CELLS
    with ZipFile("a.zip", "w") as archive:
        for name in ("__MACOSX/logs/._a", "logs/", "logs/a"):
            archive.writestr(name, content if name == "logs/a" else "")
    assert read(None, "a.zip") == CELLS
    os.mkfifo("pipe")
    Thread(target=Path("pipe").write_bytes, args=[content], daemon=True).start()
    assert read(None, "pipe") == CELLS


def test_an_archive_of_several_files_is_refused():
    with ZipFile("a.zip", "w") as archive:
        archive.writestr("train.csv", TEXT)
        archive.writestr("test.csv", TEXT)
    with pytest.raises(DataError, match=r"holds 2 files, \['train.csv', 'test.csv'\]"):
        read(None, "a.zip")


@pytest.mark.parametrize(
    ("delimiter", "cell"),
    [("\t", "1,2,3,4"), ("\t", "['a','b','c']"), (";", "1,5"), (",", "a|b"), (",", "::1")],
)
def test_marks_within_cells_are_no_delimiter(delimiter, cell):
    assert read(f"y{delimiter}x\n" + f"1{delimiter}{cell}\n" * 30)["x"] == [cell] * 30


def test_a_lone_column_has_no_delimiter():
    assert read("tags\na|b\nc|d\n", expected={"columns": ["tags"]}) == {"tags": ["a|b", "c|d"]}


def test_a_long_delimiter_stays_between_quotes():
    assert read('y<>x\n1<>"a<>b"\n', delimiter="<>") == {"y": ["1"], "x": ["a<>b"]}


@given(st.lists(st.text('a",\r\n', max_size=6), min_size=1, max_size=30), st.sampled_from("\n\r"))
def test_chunks_end_between_rows(monkeypatch, cells, line_break):
    monkeypatch.setattr("ffm_gpu.data.table_reader._LARGEST_TEXT_CHUNK", 24)
    lines = ['{},"{}"'.format('1"', cell.replace('"', '""')) for cell in cells]
    assert read(line_break.join(["y,x", *lines]), delimiter=",")["x"] == cells


@given(
    st.lists(st.lists(st.text('a1",;\t\r\n', max_size=8), min_size=3, max_size=3), max_size=5),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_quotes_is_read_back(cells, delimiter):
    rows = [["1", "a", "b"]] * 3 + cells + [["0", f"c{delimiter}d\ne{delimiter}f", "g\nh\n"]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([[*"yxz"], *rows])
    assert [*map(list, zip(*read(text.getvalue()).values(), strict=True))] == rows


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "rows",
    ['1,"a,b\n0,c,d', '1,a,"b\n0,c,d\n', '1,"a,b\n0,12" c,d\n', '1,"a,b\n0,c,"d"\n'],
    ids=["open", "open in the last cell", "closed within a cell", "closed by the next"],
)
def test_a_stray_quote_is_refused_at_its_row(rows, line_break):
    text = 'y,x,z\n0,"two\nlines" ,b\n' + rows
    with pytest.raises(DataError, match=r"a\.txt row 3: the quote before"):
        read(text.replace("\n", line_break), delimiter=",")


def test_each_file_has_its_own_dialect():
    for name, text in enumerate([TEXT, TEXT, "Title\n" + TEXT.replace(",", ";"), JSON]):
        Path(f"{name}.log").write_text(text, encoding="utf-8")
    assert read(None, "*.log") == {name: cells * 4 for name, cells in CELLS.items()}


def test_rows_are_numbered_as_in_a_spreadsheet():
    with pytest.raises(DataError, match=r"a\.txt row 7: each row has 3 cells, but '1,2' has 2"):
        read("Report\n\n" + TEXT + "1,2\n")


@pytest.mark.parametrize(
    ("text", "label"),
    [(BODY, "1"), ("yes,a\nno,a\nyes,c\n", "yes"), ("a,3.5\nb,2\n", "3.5"), ("0,1\n0,2\n1,1", "0")],
)
def test_a_first_row_like_the_others_is_not_taken_for_names(text, label):
    with pytest.raises(DataError, match="seems to have no header"):
        read(text, expected={"label": label})
    assert label in read(text, expected={"label": label}, header=True)


@pytest.mark.parametrize("header", ["0,1,2", "2020,zip,site"])
def test_numbers_may_be_names(header):
    names = header.split(",")
    assert list(read(f"{header}\n{BODY}", expected={"label": names[0]})) == names


def test_a_label_may_be_named_as_its_class():
    assert read(",y,site\n0,y,a\n1,n,b\n") == {"y": ["y", "n"], "site": ["a", "b"]}


def test_names_for_a_file_without_them():
    assert read(BODY, header=False) == dict(zip("012", CELLS.values(), strict=True))
    assert read(BODY, columns=list(CELLS)) == read(TEXT, columns=list(CELLS)) == CELLS
    assert read("a,b,c\n" + BODY, columns=list(CELLS), header=True) == CELLS
    with pytest.raises(DataError, match="seems to start with a header"):
        read("a,b,c\n" + BODY, columns=list(CELLS))


def test_columns_replace_a_header_that_lacks_the_first_name():
    text = "y,zip,site\n" + "".join(f"{n},{row}\n" for n, row in enumerate(BODY.splitlines()))
    with pytest.raises(DataError, match="each row has 3 cells"):
        read(text)
    assert read(text, columns=["", *CELLS], header=True) == CELLS


def test_rows_that_lack_the_label_or_else_the_weight_are_ambiguous():
    model = {"label": "y", "weight": "w", "columns": ["a"], "text_format": TextFormat([*"yaw"])}
    assert read("x\n", expected=model) == {"a": ["x"]}
    assert read("1,x\n", expected=model | TRAINING) == {"y": ["1"], "a": ["x"]}
    with pytest.raises(DataError, match="has 2 columns, but 3 are named"):
        read("1,2\n", expected=model)


def test_json_keeps_values_and_finds_late_keys(monkeypatch):
    monkeypatch.setattr("ffm_gpu.data.table_reader._LARGEST_TEXT_CHUNK", 1)
    text = '{"y":1,"id":10000000000000000001}\n{"y":"no","tags":["a\\ud83d"]}\n'
    cells = {"y": [1, "no"], "id": ["10000000000000000001", None], "tags": [None, ["a\\ud83d"]]}
    assert read(text) == cells
    with pytest.raises(DataError, match=r"a\.txt line 3: got '\{\"y\":'"):
        read(text + '{"y":')


def test_folders_are_columns():
    for name in ("day=3/site=a%2Fb", "day=x/site=__HIVE_DEFAULT_PARTITION__"):
        Path("run=1", name).mkdir(parents=True)
        Path("run=1", name, "part").write_text("y\n1\n")
        Path("run=1", name, "none.gz").write_bytes(gzip.compress(b""))
    cells = {"y": ["1", "1"], "day": [3, "x"], "site": ["a/b", ""]}
    assert read(None, "run=1") == read(None, "run=1/*/*/part") == cells
    assert read(None, "run=1/day=3") == {"y": ["1"], "site": ["a/b"]}
    assert read(None, "run=1/day=3", {"columns": ["y", "DAY"]})["DAY"] == [3]


def test_names_that_differ_by_case_alone_stay_apart():
    names = match_names(["Site", "ID", "id", "AD"], ["site", "Id", "ad", "Ad"])
    assert names == ["site", "ID", "id", "AD"]


@pytest.mark.parametrize(
    "options", [{"header": 0}, {"columns": "a,b"}, {"columns": [1, 1]}, {"encoding": "hex"}]
)
def test_a_bad_option(options):
    with pytest.raises(SettingError, match=next(iter(options))):
        read(TEXT, **options)

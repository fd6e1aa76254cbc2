"""Read CSV, TSV and Parquet files with Arrow."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ffm_gpu.arrays import first
from ffm_gpu.encoding import arrow
from ffm_gpu.encoding.table import Table
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.formats.atomic import PathLike

_PARQUET_SUFFIXES = (".parquet", ".pq")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_MOST_COLUMNS = 10_000
_BLOCK_BYTES = 2**23
_DELIMITERS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}


def read_table(path: PathLike, delimiter: str | None = None, encoding: str = "utf-8") -> Table:
    """Read Parquet, or text with a header, as the name's ending says; CSV by default.

    Text stays text. Inferred types could differ between two files, and would lose leading zeros
    and the last digits of long ids; the encoder reads each cell by its value instead.
    """
    source = os.fspath(path)
    suffixes = [suffix.lower() for suffix in Path(path).suffixes] or [""]
    delimiter = delimiter or ("\t" if ".tsv" in suffixes[-2:] else ",")
    try:
        if suffixes[-1] in _PARQUET_SUFFIXES:
            return _read_parquet(source)
        return _read_text(source, _COMPRESSIONS.get(suffixes[-1]), delimiter, encoding)
    except (pa.ArrowInvalid, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise DataError(f"{source}: {_explain(error, delimiter, encoding)}.") from None


def _read_parquet(source: str) -> Table:
    from pyarrow import parquet

    with pa.input_stream(_open(source), compression=None) as file:
        table = parquet.ParquetFile(file).read()
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    unnamed = [name for name in index if str(name).startswith("__index_level_")]
    return Table.of(table, source).without(*unnamed)


def _read_text(source: str, compression: str | None, delimiter: str, encoding: str) -> Table:
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise SettingError(f"--delimiter is {delimiter!r}; use one ASCII character, or tab.")
    # The header is read as a row, so that one pass serves, and a pipe does too.
    reading = csv.ReadOptions(
        autogenerate_column_names=True, encoding=encoding, block_size=_BLOCK_BYTES
    )
    types = dict.fromkeys((f"f{place}" for place in range(_MOST_COLUMNS)), pa.string())

    content = _open(source)

    def parse(skips_blank_lines: bool) -> pa.Table:
        parsing = csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=skips_blank_lines,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        )
        with pa.input_stream(content, compression) as stream:
            return csv.read_csv(stream, reading, parsing, csv.ConvertOptions(column_types=types))

    table = parse(skips_blank_lines=True)
    _refuse_swallowed_rows(table, source, delimiter)
    names = [str(column[0].as_py()).strip() for column in table.columns]
    if len(names) == 1:
        if flag := _suggest_delimiter(names[0], delimiter):
            raise DataError(f"{source} has the one column {names[0]!r:.60}; pass {flag}.")
        table = parse(skips_blank_lines=False)  # A blank line is a row whose value is missing.
    # A column with no name is a data frame's index, or follows a trailing delimiter.
    named = [place for place, name in enumerate(names) if name]
    table = table.slice(1).select(named).rename_columns([names[place] for place in named])
    return replace(Table.of(table, source), is_text=True)


def _refuse_swallowed_rows(table: pa.Table, source: str, delimiter: str) -> None:
    """A stray quote runs on to the next one or to the end, and makes one cell of many rows."""
    for place, column in enumerate(table.columns):
        buffers = (chunk.buffers()[2] for chunk in column.chunks)
        if not any((np.frombuffer(text, np.uint8) == ord("\n")).any() for text in buffers if text):
            continue
        n_breaks, n_marks = (
            arrow.numbers_of(arrow.whole(pc.count_substring(column, mark)), np.int32)
            for mark in ("\n", delimiter)
        )
        holds_rows = (
            (n_breaks > 0) & (n_marks == n_breaks * (table.num_columns - 1)) & (n_marks != 1)
        )
        if place == table.num_columns - 1 and column[-1].as_py().endswith("\n"):
            holds_rows[-1] |= n_breaks[-1] > 1 and n_marks[-1] > 0
        if holds_rows.any():
            row = first(holds_rows)
            raise DataError(
                f"{source} row {row + 1}: the quote before {column[row].as_py()!r:.40} takes in "
                "the rows after it; close it, or save the table as Parquet if it is one cell."
            )


def _open(source: str) -> str | pa.Buffer:
    """What Arrow can read: a file's name or a pipe's bytes. Raises the usual OSError."""
    with Path(source).open("rb") as file:
        return source if file.seekable() else pa.py_buffer(file.read())


def _suggest_delimiter(line: str, delimiter: str) -> str | None:
    mark = max(_DELIMITERS, key=line.count)
    return f"--delimiter {_DELIMITERS[mark]}" if mark in line and mark != delimiter else None


def _explain(error: Exception, delimiter: str, encoding: str) -> str:
    complaint = str(error).splitlines()[0].removeprefix("CSV parse error: ").rstrip(".")
    if isinstance(error, UnicodeError) or "UTF8" in complaint or "\0" in complaint:
        return f"it is not {encoding} text; pass its --encoding, such as cp1252 or utf-16"
    if complaint.startswith("Empty CSV file"):
        return "it has no rows; give it a header, and rows below that"
    if match := re.search(r"Expected (\d+) columns, got (\d+): (.*)", complaint):
        flag = _suggest_delimiter(match[3], delimiter)
        remedy = f"pass {flag}" if flag else "start with the header, and quote cells that need it"
        return f"the first line has {match[1]} cells, but {match[3]!r:.80} has {match[2]}; {remedy}"
    return f"{complaint:.160}; pass a whole file whose name ends as its format does"


def drop_empty_rows(table: Table) -> Table:
    """Leave out the lines of nothing but delimiters that spreadsheets write."""
    if not table.is_text:
        return table
    is_filled = np.zeros(table.n_rows, dtype=bool)
    for name in table.columns:
        is_filled |= np.diff(arrow.bytes_of(arrow.whole(table.cells(name)))[0]) > 0
        if is_filled.all():
            break
    return table.select(is_filled)

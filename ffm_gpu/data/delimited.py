"""Read CSV and its kin: cut the text into chunks of whole rows, which Arrow parses on all cores.

Text stays text. Inferred types could differ between two files, and would lose leading zeros and
the last digits of long ids; the encoder reads each cell by its value instead.

Arrow's own streaming reader is of no use here. It would call an unpacker from its own threads, and
a process that exits while one of those waits for Python hangs or aborts.
"""

import io
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ffm_gpu.data.dialect import Dialect, to_one_byte
from ffm_gpu.data.table import CellError, Table
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled
from ffm_gpu.utils.threads import map_ahead

_LAST_ROWS = 1000  # among which totals are sought, and with which they are compared
_TAIL = 2**14  # bytes of a chunk, in which its last row is looked for first
_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
_TOTAL_WORD = re.compile(r"\b((grand |sub)?totals?|sum|summe|gesamt)\b", re.IGNORECASE)
_TOTAL = re.compile(rf'\W*{_TOTAL_WORD.pattern}[ "]*($|[\t:;,|])', re.IGNORECASE)


@dataclass(frozen=True)
class DelimitedText:
    """The rows of a file, which `open` gives from its start. There is at least one table."""

    source: str
    open: Callable[[], io.BufferedReader]
    dialect: Dialect
    chunk_bytes: int  # No row may be longer.
    n_threads: int  # Each is one chunk ahead.

    def __iter__(self) -> Iterator[Table]:
        # A column with no name is a data frame's index, or follows a trailing delimiter.
        names = {place: name for place, name in enumerate(self.dialect.names) if name}
        n_rows = 0
        first_number = len(self.dialect.top) + 1  # as a spreadsheet shows it
        try:
            with closing(self._parse_all()) as results:
                for cells in results:
                    rows = cells.select(list(names)).rename_columns(list(names.values()))
                    table = Table.of(rows, self.source).numbered_from(first_number + n_rows)
                    yield replace(table, is_text=True)
                    n_rows += len(cells)
        except CellError as error:
            row = "" if error.row is None else f" row {first_number + n_rows + error.row}"
            raise DataError(f"{self.source}{row}: {error}.") from None

    def _parse_all(self) -> Generator[pa.Table, None, None]:
        """The first chunk is often the only one, and then not worth a thread."""
        with closing(self._cut()) as chunks:
            yield self._parse(next(chunks))
            yield from map_ahead(self._parse, chunks, self.n_threads, n_ahead=self.n_threads)

    @property
    def _mark(self) -> str:
        """The delimiter, as the one byte that it is in a chunk."""
        return to_one_byte(self.dialect.delimiter)

    def _cut(self) -> Generator[memoryview | None, None, None]:
        """Whole rows in UTF-8. A file without any gives one empty chunk.

        None stands for a row that is too long. It waits its turn, so that its number is known.
        """
        delimiter, mark = self.dialect.delimiter.encode(), self._mark.encode()
        with self.open() as file:
            read = _open_utf8(file, self.dialect.encoding)
            may_go_back = file.seekable() and self.dialect.encoding == "utf-8" and delimiter == mark
            n_skipped = len("".join(self.dialect.top).encode())
            text, end = read(n_skipped)[n_skipped:], 0
            while more := read(self.chunk_bytes):
                text += more
                if delimiter != mark:
                    text = text.replace(delimiter, mark)
                if end := _find_end_of_rows(text, mark):
                    yield memoryview(text)[:end]
                elif len(text) > self.chunk_bytes:
                    yield None
                    return
                text = text[end:]
                if end and may_go_back:  # To read the rest again spares a copy of the next chunk.
                    file.seek(-len(text), io.SEEK_CUR)
                    text = b""
            if text or not end:
                yield memoryview(text)

    def _parse(self, chunk: memoryview | None) -> pa.Table:
        if chunk is None:
            raise CellError(
                f"a row is longer than {self.chunk_bytes:,} bytes; close the quote that takes in "
                "the rows after it, or else save the table as Parquet. A row may take a 64th of "
                "max_data_memory, up to 8 MB",
                row=0,
            )
        has_quotes = b'"' in chunk.obj  # type: ignore[operator]
        try:
            cells = self._read_csv(chunk)
        except pa.ArrowInvalid:
            str(chunk, "utf-8")  # Bytes that are no text are the likelier cause, and the first.
            if has_quotes:
                self._refuse_stray_quote(chunk)
            cells = self._read_uneven_rows(chunk)
        if not has_quotes:
            return cells
        if _may_span_lines(cells):
            self._refuse_stray_quote(chunk)
        if self._mark == self.dialect.delimiter:
            return cells
        marks = self._mark, self.dialect.delimiter  # One between quotes was no delimiter.
        return pa.table(
            [pc.replace_substring(c, *marks) for c in cells.columns], cells.schema.names
        )

    def _read_csv(
        self, chunk: memoryview, on_uneven_row: Callable[[csv.InvalidRow], str] | None = None
    ) -> pa.Table:
        types = {str(place): pa.string() for place in range(len(self.dialect.names))}
        if not chunk:
            return pa.table([pa.nulls(0, pa.string())] * len(types), list(types))
        copy = pa.allocate_buffer(len(chunk))  # Arrow's threads can free it without Python.
        memoryview(copy).cast("B")[:] = chunk
        reading = csv.ReadOptions(use_threads=False, block_size=len(chunk) + 1, column_names=types)
        parsing = csv.ParseOptions(
            delimiter=self._mark,
            ignore_empty_lines=len(types) > 1,  # In a lone column, such a row's value is missing.
            invalid_row_handler=on_uneven_row,
        )
        return csv.read_csv(copy, reading, parsing, csv.ConvertOptions(column_types=types))

    def _read_uneven_rows(self, chunk: memoryview) -> pa.Table:
        """Skip lines of spaces, and refuse any other with too few cells or too many."""
        uneven: list[csv.InvalidRow] = []

        def on_uneven_row(row: csv.InvalidRow) -> str:
            uneven.append(row)
            return "error" if row.text.strip(" \t\r\n\x1a") else "skip"

        try:
            return self._read_csv(chunk, on_uneven_row)
        except pa.ArrowInvalid:
            if not uneven:
                raise
        row = uneven[-1]
        text = row.text.replace(self._mark, self.dialect.delimiter)
        remedy = "quote cells that need it, delete the line if it is no row, or pass --delimiter"
        if _TOTAL.match(text):
            remedy = "it looks like a row of totals, so delete it"
        raise CellError(
            f"each row has {row.expected_columns} cells, but {text!r:.80} has "
            f"{row.actual_columns}; {remedy}",
            row.number - len(uneven),
        )

    def _refuse_stray_quote(self, chunk: memoryview) -> None:
        """Refuse a quote that runs over a line's end, unless it closes where a cell ends.

        Arrow would make one cell of all the rows up to the next quote.
        """
        text, mark = bytes(chunk).rstrip(b"\r\n"), ord(self._mark)
        _, stray = _follow_quotes(np.frombuffer(text, np.uint8), mark)
        if stray >= 0:
            row_start, _ = _follow_quotes(np.frombuffer(text, np.uint8)[:stray], mark)
            cell = text[stray + 1 :].decode().replace(self._mark, self.dialect.delimiter)
            raise CellError(
                f"the quote before {cell!r:.40} takes in the rows after it; "
                "close it at the end of its cell, and double any quote within the cell",
                row=len(self._read_uneven_rows(chunk[:row_start])),
            )


def _may_span_lines(cells: pa.Table) -> bool:
    """Whether any cell has a line break or another control character, which is quick to tell."""
    texts = (piece.buffers()[2] for column in cells.columns for piece in column.chunks)
    return any(np.frombuffer(text, np.uint8).min() <= _CR for text in texts if text)


def _open_utf8(file: io.BufferedReader, encoding: str) -> Callable[[int], bytes]:
    """A function that reads so many characters, or bytes if they are UTF-8 already, as UTF-8."""
    if encoding == "utf-8":
        return file.read
    text = io.TextIOWrapper(file, encoding, newline="")
    return lambda size: text.read(size).encode()


def find_totals(table: Table) -> list[int]:
    """The rows of totals at the end of a report, from the last one up.

    Such a row's first filled cell has a word such as "Total", and no other row has that cell. The
    word stands alone or before a colon, or else the row leaves empty a column that the data fill.
    """
    columns, totals = list(table.columns.values()), []
    start = max(0, table.n_rows - _LAST_ROWS)
    for row in reversed(range(start, table.n_rows)):
        column = next((cells for cells in columns if cells[row].as_py()), None)
        if column is None:
            continue
        title = column[row].as_py()
        if not _TOTAL_WORD.search(title):
            break
        titles = column[start:].to_pylist()
        data_rows = [start + n for n, t in enumerate(titles) if t and not _TOTAL_WORD.search(t)]
        gaps = (cells for cells in columns if not cells[row].as_py())
        lacks_a_cell = any(all(cells[n].as_py() for n in data_rows) for cells in gaps)
        if not data_rows or titles.count(title) > 1 or not (_TOTAL.match(title) or lacks_a_cell):
            break
        totals.append(row)
    return totals


def _find_end_of_rows(text: bytes, delimiter: bytes) -> int:
    """The place after the last line break outside quotes, and not within a CRLF; or 0."""
    size = len(text) - text.endswith(b"\r")
    if b'"' not in text:
        return text.rfind(b"\n", 0, size) + 1 or text.rfind(b"\r", 0, size) + 1
    # A quote between a cell's start and a letter can only open, so what precedes it is no matter.
    opening = re.compile(rb'[\n%b]"\w' % re.escape(delimiter)).search(text, max(0, size - _TAIL))
    for start in (opening.start() + 1 if opening else 0, 0):
        end, _ = _follow_quotes(np.frombuffer(text, np.uint8)[start:size], ord(delimiter))
        if end:
            return start + int(end)
    return 0


@compiled
def _follow_quotes(text: Array, delimiter: int) -> tuple[int, int]:
    """Find the end of the last whole row, or 0; and the first stray quote, or -1.

    As for Arrow, a quote opens only at the start of a cell, or right after one has closed. It is
    stray if it spans lines, and then never closes, or closes before the end of its cell.
    """
    end, stray, cell_start = 0, -1, 0
    is_quoted, may_open, spans_lines = False, True, False
    for place in range(len(text)):
        byte = text[place]
        is_break = (byte == _LF) | (byte == _CR)
        if byte == _QUOTE:
            is_quoted, may_open = may_open and not is_quoted, may_open or is_quoted
        elif is_quoted:
            spans_lines |= is_break
        elif is_break | (byte == delimiter):
            cell_start, may_open, spans_lines = place + 1, True, False
            end = place + 1 if is_break else end
        else:
            may_open = False
            if spans_lines and byte != _SPACE and stray < 0:
                stray = cell_start
    if is_quoted and spans_lines and stray < 0:
        stray = cell_start
    return end, stray

"""Find how a text file spells its table: the encoding, the delimiter, the header and the names.

`csv.Sniffer` finds the delimiter. CleverCSV and DuckDB cost 100 ms to import, both may take a
column of "1,2,3" in a TSV file for several, and DuckDB takes all rows above a ragged last one for a
title. None of them knows the names that are sought, which are the best sign of the header.
"""

import csv
import io
import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ffm_gpu.data.compression import NAMING_REMEDY
from ffm_gpu.data.files import Files, TextFormat
from ffm_gpu.data.table import describe_absence, list_names, match_names
from ffm_gpu.errors import DataError

USUAL_DELIMITERS = ("\t", ";", ",", "|", "\x01", "::")  # Of two that fit alike, the first counts.

_SAMPLE_LINES, _SAMPLE_BYTES, _MOST_TITLE_LINES = 200, 2**20, 50
_LONG_CELL, _LONGEST_LINE = 1000, 2**23
_PLACEHOLDER = "\x1f"
_QUOTED = re.compile(r'(?<![^\n\t;,|])"[^"]*(?:""[^"]*)*"|["\']')
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_NO_HEADER = "pass --no-header or --columns (in Python, Files(header=False) or Files(columns=...))"

Row = list[str]


@dataclass
class Expected:
    """What the reader of a table knows before it opens a file."""

    label: str | None = None
    weight: str | None = None
    needs_label: bool = False
    columns: Sequence[str] = ()  # of the model, if there is one yet
    text_format: TextFormat = TextFormat()  # of the training files  # noqa: RUF009
    ids: Sequence[str] = ()  # further columns that are asked for

    @property
    def names(self) -> list[str]:
        label_and_weight = filter(None, (self.label, self.weight))
        return list(dict.fromkeys([*label_and_weight, *self.columns, *self.ids]))

    def without(self, names: Container[str]) -> "Expected":
        """What is expected of a file whose folders give the columns `names`."""
        label, weight = (None if name in names else name for name in (self.label, self.weight))
        columns = [name for name in self.columns if name not in names]
        ids = [name for name in self.ids if name not in names]
        return replace(self, label=label, weight=weight, columns=columns, ids=ids)


class Dialect(NamedTuple):
    encoding: str
    delimiter: str
    names: list[str]  # one for each cell of a row; a column that is left out has ""
    has_header: bool  # whose names these are
    top: list[str]  # the lines above the first row: any title, and the header
    has_units: bool  # The first row has words where the others have numbers.


def find_encoding(head: bytes, given: str | None) -> str:
    """The given encoding, or else UTF-8, UTF-16 or UTF-32, as the first bytes show.

    A UTF-8 byte order mark stays text.
    """
    return (given or json.detect_encoding(head)).removesuffix("-sig")


def sniff(
    file: io.BufferedReader, source: str, files: Files, expected: Expected, last: Dialect | None
) -> Dialect | None:
    """Find a file's dialect from its first lines, or None if it is empty.

    One that starts as the `last` file did gets the same, as sniffing outlasts reading a small file.
    """
    encoding = find_encoding(file.peek(), files.encoding)
    with io.TextIOWrapper(file, encoding, newline="") as text:
        lines = _read_lines(text, len(last.top) or 1) if last else []
        if last and encoding == last.encoding and _starts_alike(lines, last):
            return last._replace(has_units=False)
        lines += _read_lines(text, _SAMPLE_LINES)
    sample = [line.removeprefix("\ufeff") for line in lines]
    if not any(map(str.strip, sample)):
        return None
    if "\0" in sample[0]:
        raise UnicodeError

    delimiter = files.delimiter or _find_delimiter(sample, expected.text_format.delimiter)
    rows, ends = _split(sample, delimiter)
    place, names = _find_header(rows, source, files, expected)
    below = [row for row in rows[0 if place is None else place + 1 :] if any(row)]
    has_header = place is not None and names is None
    if place is not None and has_header:
        names = _fit_header(rows[place], below)
    else:
        names = _name_columns(len(below[0]) if below else None, names or [], source, expected)
    if len(names) == 1 and not files.delimiter:  # What was found lies within the cells.
        delimiter = ","
    top = lines[: 0 if place is None else ends[place]]
    has_units = bool(below) and _has_words_over_numbers(below[0], below[1:])
    return Dialect(encoding, delimiter, names, has_header, top, has_units)


def to_one_byte(delimiter: str) -> str:
    """What takes the place of a delimiter of several bytes, which no parser takes."""
    return delimiter if len(delimiter.encode()) == 1 else _PLACEHOLDER


def explain_encoding(source: str, encoding: str | None) -> DataError:
    return DataError(
        f"{source}: it is not {encoding or 'utf-8'} text; pass its --encoding, such as cp1252, "
        f"save it as CSV if it is a workbook, unpack it if it is a tar archive, "
        f"or {NAMING_REMEDY}."
    )


def _read_lines(text: io.TextIOWrapper, n_lines: int) -> list[str]:
    lines, size = list[str](), 0
    while len(lines) < n_lines and size < _SAMPLE_BYTES and (line := text.readline(_LONGEST_LINE)):
        lines.append(line)
        size += len(line)
    return lines


def _starts_alike(lines: list[str], dialect: Dialect) -> bool:
    if dialect.top:
        return lines == dialect.top
    cells = "".join(lines).strip("\r\n").split(dialect.delimiter)
    return len(cells) == len(dialect.names) and any(map(_NUMBER.fullmatch, cells))


def _find_delimiter(sample: list[str], of_training: str | None) -> str:
    """Find the delimiter with `csv.Sniffer`.

    The sniffer sees no quotes, since it would take the comma in a cell ['a','b'] for one.
    """
    candidates = [of_training, *USUAL_DELIMITERS] if of_training else list(USUAL_DELIMITERS)
    long = next(each for each in candidates if to_one_byte(each) != each)
    text = "\n".join(line.rstrip("\r\n") for line in sample).replace(long, _PLACEHOLDER)
    lines = [line for line in _QUOTED.sub("", text).split("\n") if line.strip(" ")] or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = [_PLACEHOLDER if each == long else each for each in candidates]
    # It wants 19 lines in 20 to agree, so a short table needs more rows to outweigh its title.
    row = max(reversed(lines[-3:]), key=lambda line: sum(map(line.count, sniffer.preferred)))
    marks = "".join(sniffer.preferred)
    *lines, row = _abridge([*lines, row], marks)
    lines += [row] * (20 * _MOST_TITLE_LINES)
    with suppress(csv.Error):  # One column has no delimiter.
        found = sniffer.sniff("\n".join(lines), marks).delimiter
        return long if found == _PLACEHOLDER else found
    return ","


def _abridge(lines: list[str], marks: str) -> list[str]:
    """Short lines that have equal counts of a mark just where `lines` do, as the sniffer asks."""
    short = ["\0"] * len(lines)  # It would skip an empty one.
    for mark in dict.fromkeys(marks):
        counts = [line.count(mark) for line in lines]
        ranks = sorted({0, *counts})
        short = [line + mark * ranks.index(n) for line, n in zip(short, counts, strict=True)]
    return short


def _split(sample: list[str], delimiter: str) -> tuple[list[Row], list[int]]:
    """The rows, and the number of lines up to the end of each."""
    mark = to_one_byte(delimiter)
    inner = f'[^{re.escape(mark)}"\r\n]'
    long_cell = re.compile(f"(?<!{inner}){inner}{{{_LONG_CELL},}}")  # csv would refuse it.
    lines = (line.replace(delimiter, mark) for line in sample)
    shortened = (long_cell.sub("...", line) if len(line) > _LONG_CELL else line for line in lines)
    reader = csv.reader(shortened, delimiter=mark)
    rows, ends = [], []
    with suppress(csv.Error):  # The parser explains a quote that never ends.
        for row in reader:
            rows.append([cell.strip() for cell in row])
            ends.append(reader.line_num)
    return rows or [[]], ends or [0]


def _find_header(
    rows: list[Row], source: str, files: Files, expected: Expected
) -> tuple[int | None, Sequence[str] | None]:
    """The header's place among the rows, if any; and the names to use, unless they are its own.

    No row of data is ever taken for the header. Where that is in doubt, the user has to say.
    """
    known = files.columns or expected.text_format.columns
    if files.header is False:
        return None, known or ()
    sought = [name for name in files.columns or expected.names if name]
    place = _skip_title(rows, sought)
    row, below = rows[place], [row for row in rows[place + 1 :] if any(row)]
    names = match_names(row, sought)
    if known:
        needed = set(files.columns or expected.columns or known) - {expected.label, expected.weight}
        is_named = (needed - {""}) <= set(names)
        if files.header:
            lacks_a_name = bool(below) and len(row) < len(below[0]) == len(known)  # as R's does
            return place, None if is_named and not lacks_a_name else known
        if is_named and not all(name.isdigit() for name in needed):
            return place, None
        if all(row) and _has_words_over_numbers(row, below):
            raise DataError(
                f"{source} seems to start with a header ({list_names(row, 4)}), though its columns "
                "are named by position; pass --header to skip it, or --no-header if it is data."
            )
        return None, known

    required = list(expected.columns) or ([expected.label] if expected.label else [])
    if required and not set(required) & set(names):
        remedy = f"If it has no header, {_NO_HEADER}."
        if len(row) == 1:
            remedy = f"If that is several names, pass their --delimiter. {remedy}"
        raise DataError(f"{describe_absence(source, required, row)} {remedy}")
    is_unproven = files.header is None and not expected.columns and expected.label in names
    if is_unproven and _may_be_data(row, names.index(str(expected.label)), below):
        raise DataError(
            f"{source} seems to have no header, as its first row ({list_names(row, 4)}) is like "
            f"those below; {_NO_HEADER}, or --header if those are the names."
        )
    return place, None


def _skip_title(rows: list[Row], sought: list[str]) -> int:
    """Find the place of the header below any title.

    A header has more cells than each line of the title above it, or follows an empty line.

    It is the first such row with the most names that are sought, and with over half of the cells.
    """
    width, most_filled = max(map(len, rows[-3:])), 0
    merits = {0: (0, False, False)}
    for place, row in enumerate(rows[:_MOST_TITLE_LINES]):
        n_filled = sum(map(bool, row))
        is_fuller, follows_gap = n_filled > most_filled, place > 0 and not any(rows[place - 1])
        if is_fuller or (n_filled and follows_gap):
            n_found = len(set(sought).intersection(match_names(row, sought)))
            merits[place] = n_found, 2 * n_filled > width, n_found > 0 and is_fuller and follows_gap
        most_filled = max(most_filled, n_filled)
    return max(merits, key=merits.__getitem__)


def _may_be_data(row: Row, label: int, below: list[Row]) -> bool:
    """Whether a row whose cell `label` has the label's name could hold that as a value."""
    places = [place for place, cell in enumerate(row) if cell]
    recurring = [p for p in places if any(other[p : p + 1] == [row[p]] for other in below)]
    if [row[place] for place in places] == [*map(str, range(len(places)))]:  # pandas' own names
        return recurring == places
    could_be_values = not any(_is_word_over_numbers(row, place, below) for place in places)
    if _NUMBER.fullmatch(row[label]):
        return could_be_values or label in recurring
    # A column "click" may well hold "click", so other cells must look like values too.
    has_values = len(recurring) > 1 or any(re.search(r"\d", cell) for cell in row)
    return could_be_values and label in recurring and has_values


def _has_words_over_numbers(row: Row, below: list[Row]) -> bool:
    if any(map(_NUMBER.fullmatch, row)):
        return False
    return any(_is_word_over_numbers(row, place, below) for place in range(len(row)))


def _is_word_over_numbers(row: Row, place: int, below: list[Row]) -> bool:
    cells = [other[place] for other in below if place < len(other) and other[place]]
    is_word = row[place] and not _NUMBER.fullmatch(row[place])
    return bool(is_word and cells and all(map(_NUMBER.fullmatch, cells)))


def _fit_header(header: Row, below: list[Row]) -> list[str]:
    """Give the header as many cells as the rows, if only one of them ends in a delimiter."""
    if below and not any(header[len(below[0]) :] + below[0][len(header) :]):
        return (header + [""] * len(below[0]))[: len(below[0])]
    return header


def _name_columns(
    width: int | None, known: Sequence[str], source: str, expected: Expected
) -> list[str]:
    """Names for rows of `width` cells, which may lack the label and the weight."""
    if not known:
        if width in (None, len(expected.columns)):
            return list(expected.columns)
        return [str(place) for place in range(width or 0)]
    label, weight, names = expected.label, expected.weight, match_names(known, expected.names)
    may_lack: list[set[str | None]] = [set(), {weight} if expected.needs_label else {label, weight}]
    places = [place for place, name in enumerate(names) if name in (label, weight)]
    if not expected.needs_label and places and places[-1] - places[0] == 1:
        may_lack.append({label})  # The other columns lie alike, whichever of the two is there.
    for lacking in may_lack:
        kept = [name for name in names if name not in lacking]
        if width in (None, len(kept)):
            return kept
    raise DataError(
        f"{source} has {width} columns, but {len(names)} are named ({list_names(names, 4)}); "
        "name each with --columns (in Python, Files(columns=...)), or pass its --delimiter."
    )

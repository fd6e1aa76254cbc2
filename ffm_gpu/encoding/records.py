"""Encode some or all of an encoder's columns, from one record or from a table.

The encoder spends tens of microseconds on a column, however short. So a record of plain values
takes a fast path, with all its cells in one compiled call. Any other record goes to the encoder, as
a table of one row, and so does every record that ends in an error.
"""

import copy
import math
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow.compute as pc

from ffm_gpu.backends.cpu.serving import EncodedRow
from ffm_gpu.backends.rows import Rows
from ffm_gpu.data import arrow
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import Table, match_names
from ffm_gpu.encoding.columns import Column, Reader
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.fields import (
    MAX_ENTRIES,
    RARE,
    find_slot,
    write_entries,
)
from ffm_gpu.encoding.names import BLANKS
from ffm_gpu.encoding.values import (
    EXACT_FLOAT32S,
    EXACT_FLOATS,
    Kind,
    NotPlain,
    float_key,
    mix,
    scan_cell,
)
from ffm_gpu.scoring.ranking import check_one_row, to_encoded_row
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled, inlined

_END = "\0"  # of each cell's text. Like any blank, it is trimmed.
_END_BYTE, _ZERO_BYTE, _NINE_BYTE = map(ord, (_END, "0", "9"))
_NEEDS_ENCODER = -1  # what `_encode_cells` gives in place of a count

_FLAGS = "verbatim", "as_written", "has_long_ids", "keeps_whole", "takes_words"  # of a `Column`
_FLAG_STRUCT = np.dtype([(name, np.bool_) for name in _FLAGS])
_INT64_MIN = str(-(2**63))  # The one integer whose text has another key.


def _widen(number: np.float32) -> float:
    if abs(number) >= EXACT_FLOAT32S:  # It may be a rounded id.
        raise NotPlain
    return float(number)


def _decode(value: bytes) -> str:
    """Decode bytes that read as their text does: ASCII, with no blanks to trim."""
    text = value.decode("ascii")
    if text != text.strip(BLANKS):
        raise NotPlain
    return text


def _write_decimal(number: Decimal) -> str:
    text = str(number)
    if not _PLAIN_DECIMAL.fullmatch(text):
        raise NotPlain
    return text


_PLAIN_DECIMAL = re.compile(r"(?!-[0.]*$)-?\d{1,19}(\.\d{1,19})?")  # Arrow writes it so too.

_PLAIN_TYPES: dict[type, Callable[[Any], str | float]] = {
    **dict.fromkeys((int, bool, UUID, np.str_, np.bool_, np.int32, np.int64, np.uint64), str),
    **dict.fromkeys((np.int8, np.int16, np.uint8, np.uint16, np.uint32), str),
    **dict.fromkeys((float, np.float64), float),
    np.float32: _widen,
    bytes: _decode,
    Decimal: _write_decimal,
    type(None): lambda _: "",
}
"""The types that the fast path takes, each with a function for a value's text or float."""


class RecordEncoder:
    """Encodes the columns `names`, with the fields and features that they have in `encoder`.

    It adds no joins and no crosses, since those may span other columns.
    """

    def __init__(self, encoder: Encoder, names: Collection[str]) -> None:
        self._encoder = part = copy.copy(encoder)
        part.named = True  # A part of an array goes by its columns' numbers.
        part.joins = part.crosses = None
        part.columns = {name: column for name, column in encoder.columns.items() if name in names}
        self._optional = {name for name, column in part.columns.items() if column.is_optional}
        self._structs = encoder.plan.structs[[name in names for name in encoder.field_columns]]
        flags = [attrgetter(*_FLAGS)(part.columns[name]) for name in part.field_columns]
        self._tables = self._structs, np.array(flags, _FLAG_STRUCT)
        self._places = self._structs[["number", "first_feature"]].tolist()
        self._one_each = np.ones(len(self._structs), dtype=np.int64)
        self._shifts = (self._structs["first_feature"] - part.starts[:-1]).astype(np.int32)

        # The columns whose cells must be split or parsed first, each with its place among the
        # columns and among the fields. The last comes first, so that a split moves no earlier cell.
        self._compound: list[tuple[int, int, Column, Reader]] = []
        field = 0
        for place, column in enumerate(part.columns.values()):
            if type(column.reader) is not Reader or column.format:
                self._compound.insert(0, (place, field, column, column.reader))
            field += len(column.fields)

    def encode(self, record: Mapping[Any, Any], source: str) -> EncodedRow:
        """Try the fast path. What it declines, the encoder takes or refuses with a clear error."""
        if self._optional and not self._optional <= record.keys():
            given = match_names([str(name).strip() for name in record], self._optional)
            record = {**record, **dict.fromkeys(self._optional.difference(given))}
        try:
            return self._encode_plain(record)
        except (NotPlain, KeyError, OverflowError, ValueError):
            pass
        return self.encode_table_row({name: [value] for name, value in record.items()}, source)

    def encode_table_row(self, data: Any, source: str) -> EncodedRow:
        table = Table.of(data, source)
        check_one_row(table.n_rows, source)
        return to_encoded_row(self.encode_table(table, source).rows)

    def encode_table(self, data: Any, source: str) -> Dataset:
        table = Table.of(data, source)
        rows = self._encoder.transform(table).rows
        offsets, fields, features, values = rows.entries()
        numbers = self._structs["number"].astype(np.int32)[fields]
        features = features + self._shifts[fields]
        rows = Rows(features, values, offsets, numbers, longest=rows.max_entries)
        return Dataset(rows, source=table.source)

    def _encode_plain(self, record: Mapping[Any, Any]) -> EncodedRow:
        """The fast path. A type that is not in `_PLAIN_TYPES` leaves it by a KeyError."""
        # Give each item of a list, and each part of a time, a cell of its own.
        cells, n_cells = [record[name] for name in self._encoder.columns], self._one_each
        weighted: list[tuple[int, Column, Array]] = []  # with the values of their entries
        for place, field, column, reader in self._compound:
            items, weights = reader.parse_one(column, cells[place])
            cells[place : place + 1] = items
            if column.is_list:
                n_cells = n_cells.copy()
                n_cells[field] = len(items)
            if weights is not None:
                weighted.append((field, column, weights))

        # Pass them as one text and one array of floats.
        cells = [cell if type(cell) is str else _PLAIN_TYPES[type(cell)](cell) for cell in cells]
        floats = np.array([math.nan if type(cell) is str else cell for cell in cells])
        text = _END.join([cell if type(cell) is str else "" for cell in cells]) + _END
        if not text.isascii():
            text = pc.utf8_normalize(arrow.from_words([text]), "NFKD")[0].as_py()
        if text.count(_END) > len(cells):
            raise NotPlain

        size = MAX_ENTRIES * len(cells)
        ids, values = np.empty((3, size), dtype=np.int64), np.empty(size, dtype=np.float32)
        job = text.encode(), floats, n_cells, *self._tables, ids, values
        n_entries, n_unparsed = _encode_cells(*job)
        if n_unparsed:  # Compiled code cannot parse text such as "0.5".
            numerals, unparsed = text.split(_END), ids[2, :n_unparsed]
            if _INT64_MIN in numerals:
                raise NotPlain
            floats[unparsed] = [float(numerals[cell]) for cell in unparsed.tolist()]
            n_entries, _ = _encode_cells(*job)
        if n_entries == _NEEDS_ENCODER:
            raise NotPlain

        # Give weighted items and vectors their values. `ids` has the fields, then the features.
        ids, values = ids[:2, :n_entries], values[:n_entries]
        for field, column, weights in weighted:
            number, first_feature = self._places[field]
            start = ids[0].searchsorted(number)
            if column.role == "vector":  # So far it has one entry.
                repeats = np.ones(len(values), dtype=np.int64)
                repeats[start] = len(weights)
                ids, values = ids.repeat(repeats, axis=1), values.repeat(repeats)
                ids[1, start : start + len(weights)] = first_feature + np.arange(len(weights))
            values[start : start + len(weights)] = weights
        return EncodedRow(ids[0], ids[1], values, len(values))


@partial(compiled, _nrt=False)
def _encode_cells(
    text: bytes,
    floats: Array,
    n_cells: Array,
    fields: Array,
    all_flags: Array,
    ids: Array,
    values: Array,
) -> tuple[int, int]:
    """Write the entries' fields and features to two rows of `ids`, and their `values`.

    Each of `fields` owns its next `n_cells`. A cell is its part of `text`, or its item of `floats`
    if that part is empty. Floats are NaN otherwise, until the caller has parsed the numerals that
    the third row of `ids` lists. Gives the count of entries, and of those numerals.
    """
    cell = end = stop = n_unparsed = 0
    for place in range(len(fields)):
        field, flags, sum_of_keys = fields[place], all_flags[place], np.uint64(0)
        for item in range(n_cells[place]):
            start, stop = stop, _skip_cell(text, stop)
            kind, key, number, spelling = _read_cell(
                text, start, stop, floats[cell], flags.as_written
            )
            if math.isnan(number) and kind >= Kind.DECIMAL.value:
                ids[2, n_unparsed] = cell
                n_unparsed += 1
            wanted = spelling if flags.verbatim else key
            if flags.keeps_whole and item == n_cells[place] - 1:
                wanted = mix(np.uint64(0), sum_of_keys)
            slot = find_slot(field, wanted, number)
            if _may_be_refused(field, flags, kind, number, slot, text, start, stop):
                return _NEEDS_ENCODER, 0
            end = write_entries(field, slot, number, ids[0], ids[1], values, end)
            if n_cells[place] > 1:
                values[end - 1] = n_cells[place] ** -0.5
            cell, sum_of_keys = cell + 1, sum_of_keys + key
    return end, n_unparsed


@inlined
def _skip_cell(text: bytes, place: int) -> int:
    while text[place] != _END_BYTE:
        place += 1
    return place + 1


@inlined
def _read_cell(
    text: bytes, start: int, stop: int, given: float, as_written: bool
) -> tuple[int, Any, float, Any]:
    """`scan_cell`, and then what it leaves to its caller, if the cell's float is `given`."""
    kind, key, number, spelling = scan_cell(text, start, stop, True, as_written)
    if math.isnan(given):
        return kind, key, number, spelling
    if kind == Kind.MISSING.value:
        return Kind.FLOAT.value, float_key(given), given, float_key(given)
    return kind, key if kind == Kind.LONG.value else float_key(given), given, spelling


@inlined
def _may_be_refused(
    field: Any, flags: Any, kind: int, number: float, slot: int, text: bytes, start: int, stop: int
) -> Any:
    """Whether a cell is among those that `Reader.read` looks into."""
    is_float = kind == Kind.FLOAT.value or kind == Kind.DECIMAL.value
    is_integer = number == np.floor(number) and abs(number) < EXACT_FLOATS
    is_suspect = field.n_bins > 0 and kind == Kind.WORD.value and slot == RARE
    if is_suspect and flags.takes_words:  # It may be a formatted number only if it has a digit.
        is_suspect = False
        for place in range(start, stop):
            is_suspect |= _ZERO_BYTE <= text[place] <= _NINE_BYTE
    return (
        (flags.has_long_ids and is_float and abs(number) >= EXACT_FLOATS)
        or is_suspect
        or (flags.as_written and kind == Kind.FLOAT.value and not is_integer)
        or (field.standardizes and math.isinf(number))
    )

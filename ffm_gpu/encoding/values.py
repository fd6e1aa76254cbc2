"""Read cells by value, so that `3`, `3.0` and `"3"` are one. docs/model-file.md defines keys."""

import math
from dataclasses import dataclass
from datetime import time
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import RowIds
from ffm_gpu.data.table import CellError
from ffm_gpu.encoding.names import BLANKS, GetNames, NameKind, Names
from ffm_gpu.utils import hashing
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled, inlined

NUMBER_TYPES = {int, float, np.int64, np.float64, np.float32}

EXACT_FLOATS, EXACT_FLOAT32S = 2.0**53, 2.0**24
"""The sizes from which a float64 and a float32 each stand for several integers."""

NO_TIME = (0, -1)
"""The numbers that logs write for a date that is missing."""

ROUNDED_IDS = "floats have lost the last digits of these ids; read them as integers or text"

mix = inlined(hashing.mix)
_FNV_START, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _word_key(word: str) -> np.uint64:
    """`_text_key` in plain Python, so that constants need no compiled code."""
    state = int(_FNV_START)
    for byte in word.encode():
        state = (state ^ byte) * int(_FNV_PRIME) % 2**64
    return np.uint64(hashing.mix(np.uint64(0), np.array([state], dtype=np.uint64))[0])


# What pandas reads as missing, and the marks of UCI's data sets and of SQL dumps.
MISSING_WORDS = (
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "NaT", "None", "n/a", "nan", "null", "?", "\\N"),
)
_NUMBER_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), 1.0),
    **dict.fromkeys(("false", "False", "FALSE"), 0.0),
    **dict.fromkeys(("inf", "Inf", "Infinity"), np.inf),
    **dict.fromkeys(("-inf", "-Inf", "-Infinity"), -np.inf),
}
MEANINGS = {**dict.fromkeys(MISSING_WORDS, np.nan), **_NUMBER_WORDS}
MISSING_KEY = _word_key("")
_SPECIAL_KEYS = np.array([_word_key(word) for word in MEANINGS])
_SPECIAL_NUMBERS = np.array(list(MEANINGS.values()))
# One test of a key's low bits rules out nearly all other words.
_MAY_BE_SPECIAL = np.isin(np.arange(4096), _SPECIAL_KEYS % np.uint64(4096))

_SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _SMALL_E, _CAPITAL_E = b" +-.09eE"
_IS_IN_NUMERALS = np.isin(np.arange(256), list(b"+-.0123456789eE"))
_BLANK_BYTES = BLANKS.encode()
_FEW_NUMERALS = 16  # such as "1234e567" among hexadecimal ids; Arrow takes longer to start
_SPARK_VECTOR = {"type", "size", "indices", "values"}  # the fields of its struct
_OWN_CELLS = RowIds()
_INT64_MAX = 2**63 - 1
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class NotPlain(Exception):
    """Reading one value without Arrow does not cover this one, so a table of one row must."""


class Kind(IntEnum):
    """What a cell holds. Those from `INTEGER` on have a number."""

    MISSING = 0
    WORD = 1
    INTEGER = 2  # 7, "-7", "7.0"
    FLOAT = 3  # 7.0 or 0.5 in a column of floats; "true", "inf"
    PADDED = 4  # "007"
    DECIMAL = 5  # "0.50", "1e3"
    LONG = 6  # digits beyond 64 bits


@dataclass
class Values:
    """Arrays with one item for each cell, and the `ids` of the rows that have each."""

    kinds: Array  # of `Kind`
    keys: Array
    numbers: Array  # float64; NaN for words and missing cells
    spellings: Array | None = None  # For text: keys that tell "007" from "7", "1.10" from "1.1".
    get_names: GetNames | None = None  # of the rows for which `has_text` holds
    ids: RowIds = _OWN_CELLS

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def n_rows(self) -> int:
        return len(self) if self.ids.counts is None else int(self.ids.counts.sum())

    @classmethod
    def of(cls, cells: pa.Array, as_written: bool = False) -> "Values":
        """Read cells that `arrow.whole` gave.

        `as_written` makes "NA" and its like words, and spells a typed fraction as text does.
        """
        if as_written and pa.types.is_floating(cells.type):
            cells = _spell_fractions(cells)
        kind = cells.type
        if len(cells) == cells.null_count:
            return cls.of_floats(np.full(len(cells), np.nan))
        if pa.types.is_floating(kind):
            values = cls.of_floats(
                arrow.numbers_of(arrow.cast(cells, pa.float64()), np.float64).copy()
            )
        elif pa.types.is_duration(kind):
            values = cls.of_floats(arrow.numbers_of(cells, np.int64) / TICKS_PER_SECOND[kind.unit])
        elif pa.types.is_boolean(kind) or (pa.types.is_integer(kind) and _fits_int64(cells)):
            values = cls.of_integers(arrow.numbers_of(arrow.cast(cells, pa.int64()), np.int64))
        else:
            values = cls._of_text(_as_text(cells), as_written)
        return values.blank(arrow.nulls_of(cells)) if cells.null_count else values

    @classmethod
    def of_integers(cls, integers: Array) -> "Values":
        kinds = np.full(len(integers), int(Kind.INTEGER), dtype=np.uint8)
        return cls(kinds, integer_keys(integers), integers.astype(np.float64))

    @classmethod
    def of_floats(cls, numbers: Array) -> "Values":
        kinds = np.full(len(numbers), int(Kind.FLOAT), dtype=np.uint8)
        return cls(kinds, _float_keys(numbers), numbers).blank(np.isnan(numbers))

    @classmethod
    def _of_text(cls, cells: pa.Array, as_written: bool) -> "Values":
        get_names = partial(Names.of_cells, cells)
        offsets, text = arrow.bytes_of(cells)
        is_text = arrow.is_text(cells.type)  # or else bytes, of which every one counts
        if is_text and text[offsets[0] : offsets[-1]].max(initial=0) > 127:
            offsets, text = arrow.bytes_of(cells := pc.utf8_normalize(cells, "NFKD"))
        kinds, keys, numbers, spellings = scan_text(offsets, text, is_text, as_written)
        rows = np.flatnonzero(kinds >= int(Kind.DECIMAL))
        if len(rows):
            numbers[rows] = _parse_numerals(cells, rows)
            decimals = rows[kinds[rows] == int(Kind.DECIMAL)]
            keys[decimals] = _float_keys(numbers[decimals])
        return cls(kinds, keys, numbers, spellings, get_names)

    def are(self, kind: Kind) -> Array:
        return self.kinds == int(kind)

    def has_text(self) -> Array:
        """Whether each cell's `verbatim` key is a hash of its text."""
        return (self.kinds == int(Kind.WORD)) | (self.kinds >= int(Kind.PADDED))

    def name_all(self) -> Names:
        names, rows = name_numbers(self.keys), np.flatnonzero(self.has_text())
        return names.put(rows, self.get_names(rows)) if self.get_names else names

    def blank(self, mask: Array) -> "Values":
        """Make these cells missing, in place."""
        rows = np.flatnonzero(mask)
        self.kinds[rows], self.keys[rows], self.numbers[rows] = Kind.MISSING, MISSING_KEY, np.nan
        if self.spellings is not None:
            self.spellings[rows] = MISSING_KEY
        return self

    def with_ids(self, ids: RowIds) -> "Values":
        return Values(self.kinds, self.keys, self.numbers, self.spellings, self.get_names, ids)

    def take(self, rows: Array) -> "Values":
        """These cells, with their counts of rows."""
        ids = self.ids if self.ids.counts is None else RowIds(None, self.ids.counts[rows])
        spellings = None if self.spellings is None else self.spellings[rows]
        get_names = self.get_names and partial(_get_names_among, self.get_names, rows)
        arrays = self.kinds[rows], self.keys[rows], self.numbers[rows]
        return Values(*arrays, spellings, get_names, ids)

    def verbatim(self) -> "Values":
        """These values, with any `spellings` as their keys."""
        if self.spellings is None:
            return self
        keys = self.spellings
        return Values(self.kinds, keys, self.numbers, keys, self.get_names, self.ids)


class ValueStats:
    """The kinds and the range of some values, and whether floats have rounded ids among them."""

    def __init__(self) -> None:
        self.n_by_kind = np.zeros(len(Kind), dtype=np.int64)
        self.bounds = np.array([np.inf, -np.inf])  # the least and the greatest, but for `NO_TIME`
        self.has_fractions = False
        self.has_long_ids = False  # integers with more digits than a float64 holds
        self.has_wide_ids = False  # numbers with more than a float32 holds
        # Of the floats that are too large to tell neighbouring integers apart.
        self._n_rounded, self._has_several_rounded, self._has_spare_digits = 0, False, True

    @property
    def n_words(self) -> int:
        return int(self.n_by_kind[Kind.WORD])

    @property
    def n_numbers(self) -> int:
        return int(self.n_by_kind[Kind.INTEGER :].sum())

    def add(self, values: Values, kind: pa.DataType) -> None:
        n_by_kind = np.bincount(values.kinds, values.ids.counts, len(Kind))
        self.n_by_kind += n_by_kind.astype(np.int64)
        if not n_by_kind[Kind.INTEGER :].any():
            return
        numbers = values.numbers
        self.has_fractions = self.has_fractions or bool((numbers > np.floor(numbers)).any())
        times = np.where((numbers == NO_TIME[0]) | (numbers == NO_TIME[1]), np.nan, numbers)
        lowest = np.fmin.reduce(times, initial=self.bounds[0])
        self.bounds[:] = lowest, np.fmax.reduce(times, initial=self.bounds[1])
        if max(-self.bounds[0], self.bounds[1]) < EXACT_FLOAT32S:
            return
        if not len(large := values.take(np.flatnonzero(abs(numbers) >= EXACT_FLOAT32S))):
            return
        is_integer = large.are(Kind.INTEGER) | large.are(Kind.LONG)
        self.has_long_ids |= bool((abs(large.numbers[is_integer]) >= EXACT_FLOATS).any())
        self.has_wide_ids |= not is_float32(kind)
        rounded = large.numbers[is_rounded := find_rounded(large, kind)]
        self._n_rounded += large.ids.count(is_rounded)
        self._has_several_rounded |= bool((rounded != rounded[:1]).any())
        self._has_spare_digits &= is_float32(kind) and _has_spare_digits(rounded)

    def has_rounded_ids(self, role: str) -> bool:
        """Tell whether the values are whole floats that each stand for several integers."""
        is_placeholder = not self._has_several_rounded and 2 * self._n_rounded <= self.n_numbers
        is_amount = role == "integer" and self._has_spare_digits
        return self._n_rounded > self.n_words and not (is_placeholder or is_amount)


def _has_spare_digits(numbers: Array) -> bool:
    """Tell whether these numbers leave digits of float32 unused, as amounts do and ids do not."""
    distinct = np.unique(numbers).astype(np.float32)
    n_adjacent = np.count_nonzero(np.diff(distinct) <= np.spacing(abs(distinct[1:])))
    return bool(2 * n_adjacent < len(distinct) - 1)


def is_float32(kind: pa.DataType) -> bool:
    return bool((kind.value_type if arrow.is_list(kind) else kind) == pa.float32())


def find_rounded(values: Values, kind: pa.DataType) -> Array:
    """Whether each value is a float that is too large to tell neighbouring integers apart."""
    sizes, limit = abs(values.numbers), EXACT_FLOAT32S if is_float32(kind) else EXACT_FLOATS
    return (values.are(Kind.FLOAT) | values.are(Kind.DECIMAL)) & (sizes >= limit) & (sizes < np.inf)


def name_numbers(keys: Array) -> Names:
    """The names of keys that are no hash of a text."""
    names = Names.full(len(keys), NameKind.NUMBER)
    names.kinds[keys == MISSING_KEY] = NameKind.MISSING
    return names


def _spell_fractions(cells: pa.Array) -> pa.Array:
    """Write floats as their shortest text, unless all are integers. Those lose their point."""
    numbers = Values.of(cells).numbers
    is_whole = (numbers == np.floor(numbers)) & (abs(numbers) < 2.0**63)
    if (is_whole | np.isnan(numbers)).all():
        return cells
    integers = arrow.from_numpy(np.where(is_whole, numbers, 0).astype(np.int64))
    floats = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
    both = pa.concat_arrays([each.cast(pa.large_string()) for each in (floats, integers)])
    sources = np.arange(len(cells)) + len(cells) * is_whole
    return both.take(arrow.with_nulls(sources, np.isnan(numbers)))


def _parse_numerals(cells: pa.Array, rows: Array) -> Any:
    if len(rows) <= _FEW_NUMERALS:
        return [
            float(cells[row].as_buffer().to_pybytes().strip(_BLANK_BYTES)) for row in rows.tolist()
        ]
    numerals = pc.ascii_trim(arrow.take(cells, rows).view(pa.large_string()), BLANKS)
    return arrow.numbers_of(numerals.cast(pa.float64()), np.float64)


def _get_names_among(get_names: GetNames, rows: Array, places: Array) -> Names:
    return get_names(rows[places])


def _fits_int64(cells: pa.Array) -> bool:
    return bool(cells.type != pa.uint64() or pc.max(cells).as_py() < 2**63)


def _as_text(cells: pa.Array) -> pa.Array:
    kind = cells.type
    if kind == pa.large_string():
        return cells
    if kind == pa.uuid():
        return _spell_uuids(cells.storage)
    if isinstance(kind, pa.BaseExtensionType):
        return _as_text(arrow.whole(cells.storage))
    if arrow.is_binary(kind):
        return cells.cast(pa.large_binary())
    if pa.types.is_struct(kind) and {field.name for field in kind} == _SPARK_VECTOR:
        raise CellError(
            "it holds Spark's vectors; turn them into lists with "
            "pyspark.ml.functions.vector_to_array, or give it the role 'ignore'"
        )
    if pa.types.is_nested(kind):
        raise CellError(f"its type is {kind}; give it one plain value a row, or the role 'ignore'")
    if (zone := getattr(kind, "tz", None) or "").startswith(("+", "-")):
        return _spell_with_offset(cells, zone)
    text = cells.cast(pa.large_string())
    if arrow.is_time(kind):  # The zeros that a finer unit adds are no part of the value.
        return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
    return text


def _spell_with_offset(cells: pa.Array, zone: str) -> pa.Array:
    """Write times in a zone such as +02:00, which older releases of Arrow do not know."""
    offset, unit = time.fromisoformat(f"00:00{zone}"), cells.type.unit
    shift = np.timedelta64(offset.utcoffset()).astype(f"timedelta64[{unit}]").view(np.int64)
    local = arrow.from_numpy(arrow.numbers_of(cells, np.int64) + shift).view(pa.timestamp(unit))
    return pc.replace_substring_regex(local.cast(pa.large_string()), r"\d$", rf"\0{offset:%z}")


def _spell_uuids(cells: pa.Array) -> pa.Array:
    digits = np.frombuffer(arrow.numbers_of(cells, "V16").tobytes().hex().encode(), np.uint8)
    text = np.insert(digits.reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)
    return arrow.from_bytes(text.shape[1] * np.arange(len(cells) + 1), text.tobytes())


@inlined
def _integer_key(integer: Any) -> Any:
    return mix(np.uint64(0), np.uint64(integer))


@inlined
def float_key(number: float) -> Any:
    """The key of a float: its integer's if it is whole, and else that of its float32."""
    if number == np.floor(number) and abs(number) < 2.0**63:
        return _integer_key(np.int64(number))
    return _integer_key(np.float64(np.float32(number)).view(np.int64))


@inlined
def _text_key(text: Array, start: int, stop: int) -> Any:
    """The key of the bytes' FNV-1a hash."""
    state = _FNV_START
    for place in range(start, stop):
        state = (state ^ np.uint64(text[np.uint64(place)])) * _FNV_PRIME
    return mix(np.uint64(0), state)


@compiled
def integer_keys(integers: Array) -> Array:
    keys = np.empty(len(integers), dtype=np.uint64)
    for row in range(len(integers)):
        keys[row] = _integer_key(integers[row])
    return keys


@compiled
def _float_keys(numbers: Array) -> Array:
    keys = np.empty(len(numbers), dtype=np.uint64)
    for row in range(len(numbers)):
        keys[row] = float_key(numbers[row])
    return keys


@compiled
def scan_text(
    offsets: Array, text: Array, trims: bool, as_written: bool
) -> tuple[Array, Array, Array, Array]:
    """The arrays of `Values`. The caller parses `DECIMAL` and `LONG` cells, and keys the former."""
    n_rows = len(offsets) - 1
    kinds, numbers = np.empty(n_rows, dtype=np.uint8), np.empty(n_rows, dtype=np.float64)
    keys, spellings = np.empty(n_rows, dtype=np.uint64), np.empty(n_rows, dtype=np.uint64)
    for row in range(n_rows):
        cell = scan_cell(text, offsets[row], offsets[row + 1], trims, as_written)
        kinds[row], keys[row], numbers[row], spellings[row] = cell
    return kinds, keys, numbers, spellings


@inlined
def scan_cell(
    text: Array, start: int, stop: int, trims: bool, as_written: bool
) -> tuple[int, Any, float, Any]:
    """One item of each array of `scan_text`."""
    while trims and start < stop and text[start] <= _SPACE:
        start += 1
    while trims and start < stop and text[stop - 1] <= _SPACE:
        stop -= 1
    key = as_word = _text_key(text, start, stop)
    (kind, integer), number = _read_numeral(text, start, stop), math.nan
    if kind == Kind.INTEGER or kind == Kind.PADDED:
        key, number = _integer_key(integer), np.float64(integer)
    elif kind == Kind.WORD and _MAY_BE_SPECIAL[key % np.uint64(len(_MAY_BE_SPECIAL))]:
        for word in range(len(_SPECIAL_KEYS)):
            is_kept = as_written and start < stop and math.isnan(_SPECIAL_NUMBERS[word])
            if as_word == _SPECIAL_KEYS[word] and not is_kept:
                number = _SPECIAL_NUMBERS[word]
                is_missing = math.isnan(number)
                kind = Kind.MISSING if is_missing else Kind.FLOAT
                key = MISSING_KEY if is_missing else float_key(number)
    return kind.value, key, number, as_word if kind == Kind.PADDED else key


@inlined
def _read_numeral(text: Array, start: int, stop: int) -> tuple[Kind, Any]:
    """Match `[+-] digits [. digits] [e [+-] digits]`, and give an integer's value."""
    may_match = True  # Most words end here, with no branch on their characters.
    for place in range(start, stop):
        may_match &= _IS_IN_NUMERALS[text[np.uint64(place)]]
    if not may_match:
        return Kind.WORD, 0

    first = _skip_sign(text, start, stop)
    point = end = _skip_digits(text, first, stop)
    n_digits, is_whole = point - first, point > first
    if end < stop and text[end] == _POINT:
        end = _skip_digits(text, point + 1, stop)
        n_digits += end - point - 1
        for place in range(point + 1, end):
            is_whole &= text[place] == _ZERO
    if end < stop and (text[end] == _SMALL_E or text[end] == _CAPITAL_E):
        exponent = _skip_sign(text, end + 1, stop)
        if exponent < stop:
            end, is_whole = _skip_digits(text, exponent, stop), False
    if n_digits == 0 or end < stop:
        return Kind.WORD, 0
    if not is_whole:
        return Kind.DECIMAL, 0

    integer = np.int64(0)
    for place in range(first, point):
        digit = np.int64(text[place]) - _ZERO
        if place - first >= 18 and integer > (_INT64_MAX - digit) // 10:
            return Kind.LONG, 0
        integer = 10 * integer + digit
    kind = Kind.PADDED if text[first] == _ZERO and point - first > 1 else Kind.INTEGER
    return kind, -integer if text[start] == _MINUS else integer


@inlined
def _skip_sign(text: Array, place: int, stop: int) -> int:
    return place + 1 if place < stop and (text[place] == _PLUS or text[place] == _MINUS) else place


@inlined
def _skip_digits(text: Array, place: int, stop: int) -> int:
    while place < stop and _ZERO <= text[place] <= _NINE:
        place += 1
    return place

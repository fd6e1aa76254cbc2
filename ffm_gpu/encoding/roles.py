"""Choose a column's role from what it holds, and refuse what would be misread."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError, Table, list_names, match_names
from ffm_gpu.encoding.counting import NO_COUNTS, ValueCounts
from ffm_gpu.encoding.lists import count_items, has_items, may_be_ids
from ffm_gpu.encoding.lookup import group
from ffm_gpu.encoding.numerals import FORMATTED_NUMBER, STYLES
from ffm_gpu.encoding.times import (
    EXCEL,
    ISO_TIME,
    NO_TIME,
    TIME_PARTS,
    UNITS,
    count_digits,
    get_order,
)
from ffm_gpu.encoding.values import EXACT_FLOAT32S, EXACT_FLOATS, Kind, Values
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.utils.arrays import Array, first
from ffm_gpu.utils.jit import compiled

Role = Literal[
    "category", "hash", "integer", "bins", "log", "value", "time", "list", "vector", "ignore"
]
NUMBER_ROLES = ("integer", "bins", "log", "value")

NUMBER_REMEDY = "write numbers as 1234.5"
ROUNDED_IDS = "floats have lost the last digits of these ids; read them as integers or text"

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMATTED_DATE = (
    r"(?i)^\s*(\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d|(19|20)\d\d[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([T, ]+\d\d?:\d\d.*)?\s*$"
)

MAX_WORDS_AMONG_NUMBERS = 3  # such as "unknown"
FEW_VALUES = 12  # So few serve as well as categories, whatever they mean.
_SAMPLE_SIZE = 2048
_MAX_VERSIONS = 200  # Among so few numbers, both 1.1 and 1.10 mark names rather than amounts.
_MAX_SPELLINGS = 4 * _MAX_VERSIONS
_N_KINDS = len(Kind)


class Reading(NamedTuple):
    """How a column's cells are read. A role of None is still to be chosen."""

    role: Role | None = None
    format: str | None = None  # See `Column`, also for `keeps_whole`.
    keeps_whole: bool = False

    def __str__(self) -> str:
        return repr(f"{self.role or 'bins'}:{self.format}")

    @property
    def meaning(self) -> str | None:
        """It is the same for formats that read all cells alike, such as with seconds or without."""
        format = self.format or ""
        return get_order(format) if "%" in format and not count_digits(format) else self.format

    @classmethod
    def parse(cls, name: str, given: Any) -> "Reading":
        """The role that is `given` to the column `name`, as "time" or as "time:%d/%m/%Y"."""
        role, colon, format = str(given).partition(":")
        if role not in get_args(Role):
            raise SettingError(
                f"The role of {name!r} is {given!r}; use one of {', '.join(get_args(Role))}."
            )
        if colon and not (format and takes_format(role, format)):
            raise SettingError(
                f"The role of {name!r} is {given!r}; write a format as in 'time:%d/%m/%Y', "
                "'time:ms', 'list:,', 'bins:1,234.5' or 'bins:1.234,5'."
            )
        return cls(cast(Role, role), format or None)


def find_ignored_parts(roles: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Give the column of each role, such as "date.day", that is for a part of a time alone."""
    parts = {}
    for name, role in roles.items():
        column, _, part = name.rpartition(".")
        if not column or match_names([name], names)[0] in names:
            continue
        if (column := match_names([column], names)[0]) in names:
            if role != "ignore" or part not in TIME_PARTS:
                raise SettingError(
                    f"roles gives {name!r} the role {role!r}; only the {list_names(TIME_PARTS)} "
                    "of a time take one of their own, which must be 'ignore'."
                )
            parts[f"{column}.{part}"] = column
    return parts


def takes_format(role: str, format: str) -> bool:
    if role == "time":
        return format in (*UNITS, EXCEL) or bool(re.search("%[YyFDcxHIRT]", format))
    return role in ("list", "vector") or (role in NUMBER_ROLES and format in STYLES)


class _WordSample(NamedTuple):
    """A few of a block's words, each of which stands for `stride` of them."""

    cells: pa.Array
    text: bytes
    rows: Array
    stride: int
    table: Table  # without its columns


class ColumnStats:
    """What a column's role depends on, gathered from all its blocks."""

    def __init__(self) -> None:
        self.has_lists = self.has_text = self.has_fractions = False
        self.bounds = np.array([np.inf, -np.inf])  # the least and the greatest, but for `NO_TIME`
        self._list_lengths, self._has_float_lists = set[int](), False
        self._item_bounds = set[int]()  # of each block's lists of integers
        self.has_long_ids = False  # integers with more digits than a float64 holds
        self.has_wide_ids = False  # numbers with more than a float32 holds
        self._has_times = self._has_dictionary = False
        self._n_by_kind = np.zeros(_N_KINDS, dtype=np.int64)
        # Of the floats that are too large to tell neighbouring integers apart.
        self._n_rounded, self._has_several_rounded, self._has_spare_digits = 0, False, True
        # The first few distinct ones, which are all of them if there are only a few.
        self._first_values, self._first_words = NO_COUNTS, set[int]()
        self.first_texts: list[pa.Array] = []  # those values' cells, where they are numerals
        self._samples: list[_WordSample] = []

    @property
    def n_words(self) -> int:
        return int(self._n_by_kind[Kind.WORD])

    @property
    def n_numbers(self) -> int:
        return int(self._n_by_kind[Kind.INTEGER :].sum())

    @property
    def first_values(self) -> ValueCounts:
        """The first few hundred distinct values."""
        return self._first_values.by_value()

    def add_type(self, kind: pa.DataType, cells: pa.Array) -> None:
        """`kind` is the type that the cells had before `arrow.whole`."""
        self._has_dictionary |= pa.types.is_dictionary(kind)
        self._has_times |= arrow.is_time(cells.type)
        self.has_text |= arrow.is_text(cells.type)
        self.has_lists |= has_items(cells.type)
        if arrow.is_list(cells.type) and (counts := count_items(cells)).any():
            self._list_lengths |= {counts[counts > 0].min(), counts.max()}
            item_type = cells.type.value_type
            self._has_float_lists |= pa.types.is_floating(item_type)
            is_whole = pa.types.is_integer(item_type) or pa.types.is_boolean(item_type)
            if is_whole and len(self._list_lengths) == 1:
                self._item_bounds |= {*pc.min_max(cells.flatten()).as_py().values()} - {None}

    def add_values(self, values: Values, kind: pa.DataType) -> None:
        """Note what every role needs to know."""
        has_fractions, large_rows = _describe(
            values.kinds, values.numbers, self._n_by_kind, self.bounds
        )
        self.has_fractions |= has_fractions
        if len(large_rows) == 0:
            return
        large = values.take(large_rows)
        is_integer = large.are(Kind.INTEGER) | large.are(Kind.LONG)
        self.has_long_ids |= bool((abs(large.numbers[is_integer]) >= EXACT_FLOATS).any())
        self.has_wide_ids |= not is_float32(kind)
        rounded = large.numbers[find_rounded(large, kind)]
        self._n_rounded += len(rounded)
        self._has_several_rounded |= bool((rounded != rounded[:1]).any())
        self._has_spare_digits &= is_float32(kind) and _has_spare_digits(rounded)

    def add_samples(self, cells: pa.Array, values: Values, table: Table) -> None:
        """Note what decides the role and the format, of cells that `add_values` has just seen."""
        if len(self._first_values) <= _MAX_SPELLINGS:
            firsts, _ = group(values.verbatim().keys, _MAX_SPELLINGS)
            first_values, _ = ValueCounts.of(values.take(firsts), None)
            n_earlier = len(self._first_values)
            self._first_values = ValueCounts.merge([self._first_values, first_values])
            is_new = len(self._first_values) > n_earlier
            if is_new and self.n_numbers > self.n_words and arrow.is_text(cells.type):
                self.first_texts.append(arrow.take(cells, firsts))
        rows = np.flatnonzero(values.are(Kind.WORD))
        if len(rows) and len(self._first_words) <= MAX_WORDS_AMONG_NUMBERS:
            keys = values.keys[rows]
            self._first_words.update(keys[group(keys, MAX_WORDS_AMONG_NUMBERS)[0]].tolist())
        if len(rows) and arrow.is_text(cells.type):
            # The stride grows with the words seen, so the sample grows with their logarithm.
            stride = -(-self.n_words // _SAMPLE_SIZE)
            rows = rows[(len(rows) - self.n_words) % stride :: stride].copy()
            if len(rows):
                words, place = arrow.take(cells, rows), replace(table, columns={})
                text = arrow.bytes_of(words)[1].tobytes()
                self._samples.append(_WordSample(words, text, rows, stride, place))

    @property
    def role_by_type(self) -> Role | None:
        if self._has_times:
            return "time"
        if self.has_lists:
            has_one_length = len(self._list_lengths) == 1 and self._list_lengths != {1}
            has_amounts = self._has_float_lists or not may_be_ids(self._item_bounds)
            return "vector" if has_one_length and has_amounts else "list"
        return "category" if self._has_dictionary else None

    @property
    def has_many_words(self) -> bool:
        """Whether there are more distinct ones than a column of numbers may have."""
        return len(self._first_words) > MAX_WORDS_AMONG_NUMBERS

    def choose_role(self) -> Role:
        if self.role_by_type:
            return self.role_by_type
        if self.n_words > self.n_numbers and self.measure_share(ISO_TIME) > 0.5:
            return "time"
        if self.has_many_words:
            return "category"
        if self.n_words >= self.n_numbers and len(self.first_values) <= FEW_VALUES:
            return "category"
        if self._n_by_kind[Kind.PADDED] or self._n_by_kind[Kind.LONG] or self.has_long_ids:
            return "category"
        values = self._first_values
        if values.spelling_matters() and len(values.by_value()) <= _MAX_VERSIONS:
            return "category"
        return "bins" if self.has_fractions else "integer"

    def refuse_formatted_values(self, name: str) -> None:
        """Raise if the words of the column `name` are numbers or dates that cannot be read."""
        if self.role_by_type or not self.n_words:
            return
        for pattern, remedy in (
            (FORMATTED_NUMBER, NUMBER_REMEDY),
            (_FORMATTED_DATE, "write dates as 2024-01-31, name a format as in 'time:%d.%m.%Y'"),
        ):
            if self.measure_share(pattern) > 0.9 and len(self.first_values) > FEW_VALUES:
                self.refuse(name, pattern, f"{remedy}, or give the column the role 'category'")

    def refuse(self, name: str, pattern: str, remedy: str) -> NoReturn:
        """Blame a word that matches the pattern."""
        sample = next(s for s in self._samples if arrow.match(s.cells, pattern).any())
        place = first(arrow.match(sample.cells, pattern))
        with sample.table.blame(name, int(sample.rows[place]) - place):
            raise CellError.at(sample.cells, place, remedy)

    def refuse_rounded_ids(self, place: str, role: Role) -> None:
        """Raise if the column holds whole floats that each stand for several integers."""
        is_placeholder = not self._has_several_rounded and 2 * self._n_rounded <= self.n_numbers
        is_amount = role == "bins" or (role == "integer" and self._has_spare_digits)
        if self._n_rounded > self.n_words and not (is_placeholder or is_amount):
            raise DataError(f"{place}: {ROUNDED_IDS}. If they are amounts, use the role 'bins'.")

    @property
    def words(self) -> pa.Array:
        """A sample of the words."""
        parts = [sample.cells for sample in self._samples]
        return pa.concat_arrays(parts) if parts else pa.nulls(0, pa.large_string())

    @property
    def word_bytes(self) -> bytes:
        """Those of `words`. A character is quicker to seek in them than a pattern to compile."""
        return b"".join(sample.text for sample in self._samples)

    def measure_share(self, pattern: str) -> float:
        """About what share of the words match the pattern of a time, a date or a number."""
        text = self.word_bytes
        if text.isalnum() or not has_digits(text):
            return 0.0
        matches = arrow.match(self.words, pattern)
        strides = np.concatenate([np.full(len(s.rows), s.stride) for s in self._samples])
        return float(strides[matches].sum() / strides.sum())


def has_digits(text: bytes) -> bool:
    return any(digit in text for digit in b"0123456789")


@compiled
def _describe(kinds: Array, numbers: Array, n_by_kind: Array, bounds: Array) -> tuple[bool, Array]:
    """Update the last two. Gives whether there are fractions, and the rows beyond float32."""
    for kind in range(_N_KINDS):  # A loop that only counts one kind is vectorised.
        n_cells = 0
        for row in range(len(kinds)):
            n_cells += kinds[row] == np.uint8(kind)
        n_by_kind[kind] += n_cells
    has_fractions, large_rows, n_large = False, np.empty(len(numbers), np.int64), 0
    lowest, highest = bounds
    for row, number in enumerate(numbers):
        may_be_time = (number != NO_TIME[0]) & (number != NO_TIME[1])
        lowest = number if may_be_time & (number < lowest) else lowest
        highest = number if may_be_time & (number > highest) else highest
        has_fractions |= number > np.floor(number)
        if abs(number) >= EXACT_FLOAT32S:
            large_rows[n_large] = row
            n_large += 1
    bounds[0], bounds[1] = lowest, highest
    return has_fractions, large_rows[:n_large]


def _has_spare_digits(numbers: Array) -> bool:
    """Amounts beyond 2^24 are common in float32, but only ids use up its digits."""
    distinct = np.unique(numbers).astype(np.float32)
    n_adjacent = np.count_nonzero(np.diff(distinct) <= np.spacing(abs(distinct[1:])))
    return bool(2 * n_adjacent < len(distinct) - 1)


def is_float32(kind: pa.DataType) -> bool:
    return bool((kind.value_type if arrow.is_list(kind) else kind) == pa.float32())


def find_rounded(values: Values, kind: pa.DataType) -> Array:
    """Whether each value is a float that is too large to tell neighbouring integers apart."""
    sizes, limit = abs(values.numbers), EXACT_FLOAT32S if is_float32(kind) else EXACT_FLOATS
    return (values.are(Kind.FLOAT) | values.are(Kind.DECIMAL)) & (sizes >= limit) & (sizes < np.inf)


def refuse_formatted_numbers(cells: pa.Array, mask: Array) -> None:
    """Raise if one of these cells is a number that cannot be read, and so would pass as unseen."""
    if arrow.is_text(cells.type) and mask.any():
        matches = arrow.match(arrow.select(cells, mask), FORMATTED_NUMBER)
        if matches.any():
            raise CellError.at(cells, int(np.flatnonzero(mask)[first(matches)]), NUMBER_REMEDY)

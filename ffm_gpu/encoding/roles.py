"""The roles that a column may have, and the checks that keep ids and numbers from being misread."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError, list_names, match_names
from ffm_gpu.encoding.counting import Method
from ffm_gpu.encoding.numerals import DURATION, FORMATTED_NUMBER, STYLES
from ffm_gpu.encoding.times import EXCEL, NO_TIME, TIME_PARTS, UNITS, count_digits, get_order
from ffm_gpu.encoding.values import EXACT_FLOAT32S, EXACT_FLOATS, Kind, Values
from ffm_gpu.errors import SettingError
from ffm_gpu.utils.arrays import Array, first
from ffm_gpu.utils.jit import compiled

Role = Literal[
    "category", "hash", "integer", "bins", "log", "value", "time", "list", "vector", "ignore"
]


class RoleRule(NamedTuple):
    """What a role makes of a column."""

    methods: dict[str, Method]  # of its fields, by part
    takes_format: Callable[[str], bool] = lambda _: False


def _is_number_format(format: str) -> bool:
    return format in (*STYLES, DURATION)


def _is_time_format(format: str) -> bool:
    return format in (*UNITS, EXCEL) or bool(re.search("%[YyFDcxHIRT]", format))


ROLES: dict[str, RoleRule] = {
    "category": RoleRule({"": "category"}),
    "hash": RoleRule({"": "hash"}),
    "integer": RoleRule({"": "integer"}, _is_number_format),
    "bins": RoleRule({"": "bins"}, _is_number_format),
    "log": RoleRule({"": "log"}, _is_number_format),
    "value": RoleRule({"": "value"}, _is_number_format),
    "time": RoleRule(
        {"day": "integer", "month": "category", "weekday": "category", "hour": "category"},
        _is_time_format,
    ),
    "list": RoleRule({"": "category"}, bool),
    "vector": RoleRule({"": "hash"}, bool),  # Like a hashed field, it has no table of values.
    "ignore": RoleRule({}),
}
NUMBER_ROLES = tuple(role for role in ROLES if ROLES[role].takes_format is _is_number_format)

NUMBER_REMEDY = "write numbers as 1234.5"
ROUNDED_IDS = "floats have lost the last digits of these ids; read them as integers or text"

_N_KINDS = len(Kind)


class Reading(NamedTuple):
    """How a column's cells are read. A role of None is still to be chosen."""

    role: Role | None = None
    format: str | None = None  # `Column` describes this attribute and the next three.
    keeps_whole: bool = False
    is_list: bool = False
    as_written: bool = False

    def __str__(self) -> str:
        return repr(f"{self.role or 'bins'}:{self.format}")

    @property
    def meaning(self) -> str | None:
        """The format, less what changes no reading of a cell, such as whether it has seconds."""
        format = self.format or ""
        return get_order(format) if "%" in format and not count_digits(format) else self.format

    @classmethod
    def parse(cls, name: str, given: Any) -> "Reading":
        """Parse the role that is `given` to a column, such as "time" or "time:%d/%m/%Y"."""
        role, colon, format = str(given).partition(":")
        if role not in ROLES:
            raise SettingError(f"The role of {name!r} is {given!r}; use one of {', '.join(ROLES)}.")
        if colon and not (format and ROLES[role].takes_format(format)):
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


class ValueStats:
    """The kinds and the range of some values, and whether floats have rounded ids among them."""

    def __init__(self) -> None:
        self.n_by_kind = np.zeros(_N_KINDS, dtype=np.int64)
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
        has_fractions, large_rows = _describe(
            values.kinds, values.numbers, self.n_by_kind, self.bounds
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

    def has_rounded_ids(self, role: Role) -> bool:
        """Tell whether the values are whole floats that each stand for several integers."""
        is_placeholder = not self._has_several_rounded and 2 * self._n_rounded <= self.n_numbers
        is_amount = role == "integer" and self._has_spare_digits
        return self._n_rounded > self.n_words and not (is_placeholder or is_amount)


@compiled
def _describe(kinds: Array, numbers: Array, n_by_kind: Array, bounds: Array) -> tuple[bool, Array]:
    """Update the counts and bounds. Give whether there are fractions, and rows beyond float32."""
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


def refuse_formatted_numbers(cells: pa.Array, mask: Array) -> None:
    """Raise if one of these cells is a number that cannot be read, and so would pass as unseen."""
    if arrow.is_text(cells.type) and mask.any():
        matches = arrow.match(arrow.select(cells, mask), FORMATTED_NUMBER)
        if matches.any():
            raise CellError.at(cells, int(np.flatnonzero(mask)[first(matches)]), NUMBER_REMEDY)

"""A fitted column, and the roles that it may have, each with the `Reader` of its cells.

A new role is a line in `ROLES` and its name in `Role`; and a `Reader`, if none suits its cells.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import Distinct, RowIds
from ffm_gpu.data.table import CellError, Table, list_names, match_names
from ffm_gpu.encoding import lists
from ffm_gpu.encoding.counting import Method
from ffm_gpu.encoding.fields import Field, Slots
from ffm_gpu.encoding.lists import (
    MAX_WEIGHT,
    Items,
    hash_vectors,
)
from ffm_gpu.encoding.numerals import (
    DURATION,
    FORMATTED_NUMBER,
    STYLES,
    find_placeholders,
    to_plain_number,
    to_plain_numbers,
)
from ffm_gpu.encoding.times import (
    EXCEL,
    JANUARY_1970,
    SECONDS_PER_DAY,
    TIME_PARTS,
    UNITS,
    Times,
    count_digits,
    get_order,
    read_zone_names,
    split_time,
)
from ffm_gpu.encoding.values import (
    ROUNDED_IDS,
    Kind,
    NotPlain,
    Values,
    find_rounded,
    integer_keys,
    is_float32,
)
from ffm_gpu.errors import SettingError
from ffm_gpu.utils.arrays import Array, first
from ffm_gpu.utils.fingerprints import fingerprint

# Of a vector's length, to scale its entries. At unit length, -0.5, it learns far too slowly.
_VECTOR_POWER = -0.125

_get_reading = attrgetter(
    *("role", "format", "zone", "is_list", "keeps_whole", "as_written"),
    *("has_words", "has_long_ids", "has_wide_ids", "has_typed_lists"),
)


Role = Literal[
    "category", "hash", "integer", "bins", "log", "value", "time", "list", "vector", "ignore"
]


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


class Cells(NamedTuple):
    """A block's distinct cells, as `Column.parse` gives it. Only its role's attributes are set."""

    cells: pa.Array  # with any formatted numbers made plain
    ids: RowIds
    parts: dict[str, Values]  # by field; none for a vector
    times: Times | None = None
    items: Items | None = None
    vectors: tuple[Array, Array] | None = None  # as `read_vectors` gives them

    @property
    def keys(self) -> Array:
        """A key for each cell, which differs where the cells may mean different things."""
        if self.times:
            return integer_keys(self.times.seconds)
        if self.vectors:
            return hash_vectors(*self.vectors)
        return self.items.row_keys if self.items else self.parts[""].verbatim().keys


@dataclasses.dataclass(frozen=True)
class Column:
    """A fitted column. `fields` has the one key "", except that a time has one for each part."""

    role: Role
    fields: dict[str, Field]
    is_list: bool = False
    verbatim: bool = False  # See `Values.verbatim`.
    has_words: bool = False
    has_long_ids: bool = False  # See `ValueStats`.
    zone: str | None = None
    has_wide_ids: bool = False
    format: str | None = None  # that of a time, the separator of a list, or the style of a number
    keeps_whole: bool = False  # See `Items.with_wholes`.
    has_typed_lists: bool = False  # Training had no text, so text may be such a list, printed.
    is_optional: bool = False  # `partial_fit` added it, so rows without it have it missing.
    means: list[float] = dataclasses.field(default_factory=list)  # of each number of a vector
    scales: list[float] = dataclasses.field(default_factory=list)  # of those, or of all weights
    as_written: bool = False  # See `Values.of`. Such a column is `verbatim` too.
    has_text: bool = False  # Training had it as a type, and not only as the lines of a file.
    has_passing_values: bool = False  # Later training rows had other values, as weeks do.
    zone_names: list[str] = dataclasses.field(default_factory=list)  # See `read_zone_names`.
    # The parts of a time that have had this one value so far, and get a field with a second one.
    constant_parts: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def empty(cls, reading: Reading) -> "Column":
        """Make a column that has seen no rows, and whose fields know no value."""
        role = reading.role or "integer"  # Any role of numbers parses a format alike.
        fields = {part: Field(method) for part, method in ROLES[role].methods.items()}
        _, format, keeps_whole, is_list, as_written = reading
        return cls(
            role, fields, is_list, format=format, keeps_whole=keeps_whole, as_written=as_written
        )

    @property
    def is_multi_valued(self) -> bool:
        """Whether a cell may give one field several entries."""
        return self.is_list or any(field.n_coarse_bins for field in self.fields.values())

    @property
    def has_entry_values(self) -> bool:
        """Whether an entry that stands alone may have a value other than 1."""
        return self.role == "value" or any(f.entry_value != 1 for f in self.fields.values())

    @property
    def takes_words(self) -> bool:
        """Whether a word among its numbers is a category, rather than an error."""
        return self.role == "integer" or self.has_words

    @property
    def vector_entry_value(self) -> float:
        """The entry value of a number that lies one standard deviation above its mean."""
        return float(len(self.means) ** _VECTOR_POWER)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides a cell's entries."""
        reading = self.role, self.format or "", self.zone or "", *self.fields
        reading += ("as written",) * self.as_written
        numbers = np.array([self.verbatim, self.keeps_whole, *self.means, *self.scales], float)
        return fingerprint(*reading, numbers, *(f.fingerprint for f in self.fields.values()))

    def find_slots(self, distinct: Distinct) -> list[Slots]:
        """Give the slots of each field."""
        return self.reader.find_slots(self, self.read(distinct))

    def scale_weights(self, weights: Array) -> Array:
        """Scale items' weights by the typical one, which is also that of an item with none."""
        scaled = (weights / (self.scales or [1.0])[0]).clip(-MAX_WEIGHT, MAX_WEIGHT)
        return np.where(np.isnan(weights), 1.0, scaled)

    def scale_vectors(self, vectors: Array) -> Array:
        """Each number standardised, and a little smaller in a long vector. NaN is the mean."""
        means, factors = self.vector_scaling
        scaled = np.minimum(np.maximum((vectors - means) * factors, -MAX_WEIGHT), MAX_WEIGHT)
        scaled[np.isnan(scaled)] = 0
        return scaled

    @cached_property
    def vector_scaling(self) -> tuple[Array, Array]:
        return np.array(self.means), self.vector_entry_value / np.array(self.scales)

    @property
    def reader(self) -> "Reader":
        own = ROLES[self.role].reader
        return _LISTS if self.is_list and own is _VALUES else own

    def parse(self, distinct: Distinct) -> Cells:
        """Read the cells, without comparing them with training's."""
        return self.reader.parse(self, distinct.cells, distinct.ids)

    def read(self, distinct: Distinct) -> Cells:
        """`parse` the cells, and refuse those that are not written as training's were.

        An update reads its cells to count, to check and to encode them, so a short one keeps them.
        """
        kept: dict[Any, Cells] = {} if distinct.parsed is None else distinct.parsed
        key = *_get_reading(self), *self.fields, *self.scales
        if key not in kept:
            kept[key] = self.reader.read(self, distinct.cells, distinct.ids)
        return kept[key]

    @property
    def refuses_january_1970(self) -> bool:
        """Whether times in January 1970 are an error, as today's are in too coarse a unit."""
        day = self.fields.get("day")
        return self.format in UNITS and (day is None or day.lowest * SECONDS_PER_DAY > JANUARY_1970)

    def read_times(self, cells: pa.Array) -> Times:
        """Read the cells of a column of times, and refuse those that differ from training's."""
        try:
            times = Times.of(cells, self.zone, self.format)
        except CellError as error:
            if error.row:  # It may differ only from earlier rows, which differ from training.
                self.read_times(cells[: error.row])
            raise
        if times.missing.all():
            return times
        row = first(~times.missing)
        if not times.has_date and set(self.fields) != {"hour"}:
            raise CellError.at(cells, row, "add the date, as in training")
        if self.zone and not times.zone:
            raise CellError.at(cells, row, f"add a time zone, as training was in {self.zone}")
        if times.zone and not self.zone:
            raise CellError.at(cells, row, "pass local times with no time zone, as in training")
        if self.zone_names:
            names = read_zone_names(cells, self.format)
            if (is_other := ~np.isin(names, ["", *self.zone_names])).any():
                remedy = "convert it to the zone of training, or train on times with offsets"
                raise CellError.at(cells, first(is_other), remedy)
        if self.refuses_january_1970:
            is_early = (times.seconds > SECONDS_PER_DAY) & (times.seconds < JANUARY_1970)
            if is_early.any():
                remedy = f"count times since 1970 in the unit {self.format!r}, as in training"
                raise CellError.at(cells, first(is_early), remedy)
        return times


class Reader:
    """Reads a role's cells: a block of them by `parse`, and a record's one by `parse_one`.

    This class is for plain values and formatted numbers.
    """

    def parse(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        cells = to_plain_numbers(cells, column.format) if column.format else cells
        return Cells(cells, ids, {"": Values.of(cells, column.as_written).with_ids(ids)})

    def parse_one(self, column: Column, value: Any) -> tuple[list[Any], Array | None]:
        """Give a plain value for each field or item, and any values of their entries.

        It raises `NotPlain` or ValueError to leave the record to `parse`. Records skip it for a
        plain column with no format.
        """
        return [to_plain_number(value, column.format) if column.format else value], None

    def read(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        """`parse`, and refuse the cells that would pass as unseen for how they are written.

        Where no word is taken, placeholders become missing.
        """
        parsed = self.parse(column, cells, ids)
        if "" not in parsed.parts:
            return parsed
        cells, values = parsed.cells, parsed.parts[""]
        if column.has_long_ids or (column.has_wide_ids and is_float32(cells.type)):
            # Among words, a numeral such as "1234e56" is a hexadecimal id.
            is_word = column.has_words & values.are(Kind.DECIMAL)
            if (inexact := find_rounded(values, cells.type) & ~is_word).any():
                raise CellError(ROUNDED_IDS, None if column.is_list else first(inexact))
        if column.role not in NUMBER_ROLES:
            return parsed
        has_words = arrow.is_text(cells.type) and (words := values.are(Kind.WORD)).any()
        if not column.takes_words:
            check_numbers(
                cells, values.blank(find_placeholders(cells)) if has_words else values, column.role
            )
        elif has_words:
            (new,) = (words & ~column.fields[""].known.has(values.keys)).nonzero()
            if (is_number := arrow.match(arrow.take(cells, new), FORMATTED_NUMBER)).any():
                raise CellError.at(cells, int(new[first(is_number)]), NUMBER_REMEDY)
        return parsed

    def find_slots(self, column: Column, parsed: Cells) -> list[Slots]:
        parts = parsed.parts
        return [
            field.find_slots(parts[part].verbatim() if column.verbatim else parts[part])
            for part, field in column.fields.items()
        ]


class _TimeReader(Reader):
    def parse(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        times = Times.of(cells, column.zone, column.format)
        return Cells(cells, ids, times.split(column.fields, ids), times)

    def parse_one(self, column: Column, value: Any) -> tuple[list[Any], Array | None]:
        return split_time(value, column.fields, column.zone, column.format), None

    def read(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        times = column.read_times(cells)
        return Cells(cells, ids, times.split(column.fields, ids), times)


class _ListReader(Reader):
    def parse(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        if column.role in NUMBER_ROLES:
            raise CellError(f"it holds lists, which the role {column.role!r} does not take")
        if column.has_typed_lists:
            cells = lists.restore_printed(cells, (column.scales or [1.0])[0])
        items = lists.read_lists(cells, column.format, column.as_written)
        items = items.with_wholes() if column.keeps_whole else items
        counts = None if ids.counts is None else ids.counts.repeat(items.lengths)
        return Cells(cells, ids, {"": items.values.with_ids(RowIds(None, counts))}, items=items)

    def parse_one(self, column: Column, value: Any) -> tuple[list[Any], Array | None]:
        if isinstance(value, str) and column.has_typed_lists:
            value = value if (printed := lists.parse_printed(value)) is None else printed
        items, weights = lists.split_list(value, column.format)
        items += ["whole"] * column.keeps_whole  # Any word holds the place of all items together.
        if weights is None:
            return items, None
        weights = np.append(weights, [np.nan] * (len(items) - len(weights)))
        return items, np.array(len(items)) ** -0.5 * column.scale_weights(weights)

    def find_slots(self, column: Column, parsed: Cells) -> list[Slots]:
        (slots,), items = super().find_slots(column, parsed), parsed.items
        assert items is not None
        # A list adds as much to a row's length as one value does.
        weights = np.repeat(items.lengths**-0.5, items.lengths)
        if items.weights is not None:
            weights *= column.scale_weights(items.weights)
        places, bounds = parsed.ids.places, running_total(items.lengths)
        return [slots._replace(places=places, bounds=bounds, weights=weights.astype(np.float32))]


class _VectorReader(Reader):
    def parse(self, column: Column, cells: pa.Array, ids: RowIds) -> Cells:
        vectors = lists.read_vectors(cells, column.format, len(column.means))
        return Cells(cells, ids, {}, vectors=vectors)

    def parse_one(self, column: Column, value: Any) -> tuple[list[Any], Array | None]:
        if len(numbers := lists.to_numbers(value)) != len(column.means):
            raise NotPlain
        return [None], column.scale_vectors(numbers.astype(np.float32))

    def find_slots(self, column: Column, parsed: Cells) -> list[Slots]:
        """Give each number its own slot, and a missing vector the last."""
        assert parsed.vectors is not None
        (vectors, is_present), length = parsed.vectors, len(column.means)
        lengths = np.where(is_present, length, 1)
        is_number = np.repeat(is_present, lengths)
        slots = np.full(len(is_number), length, dtype=np.int32)
        weights = np.ones(len(is_number), dtype=np.float32)
        slots[is_number] = np.tile(np.arange(length, dtype=np.int32), len(vectors))
        weights[is_number] = column.scale_vectors(vectors).ravel()
        return [Slots(slots, None, parsed.ids.places, running_total(lengths), weights)]


_VALUES, _LISTS = Reader(), _ListReader()


class RoleRule(NamedTuple):
    """What a role makes of a column."""

    methods: dict[str, Method]  # of its fields, by part
    takes_format: Callable[[str], bool] = lambda _: False
    reader: Reader = _VALUES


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
        _TimeReader(),
    ),
    "list": RoleRule({"": "category"}, bool, _LISTS),
    "vector": RoleRule({"": "hash"}, bool, _VectorReader()),  # It has no table of values.
    "ignore": RoleRule({}),
}
NUMBER_ROLES = tuple(role for role in ROLES if ROLES[role].takes_format is _is_number_format)

NUMBER_REMEDY = "write numbers as 1234.5"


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


def name_field(column: str, part: str) -> str:
    """Give a name such as "carrier" or "date.weekday"."""
    return f"{column}.{part}" if part else column


def fill_absent(table: Table, names: Sequence[str]) -> Table:
    """Give `table` those of these columns that it lacks, with every cell missing."""
    absent = {name: pa.nulls(table.n_rows) for name in names if name not in table.columns}
    return dataclasses.replace(table, columns=table.columns | absent) if absent else table


def check_numbers(cells: pa.Array, values: Values, role: Role) -> None:
    if (words := values.are(Kind.WORD)).any():
        raise CellError.at(cells, first(words), f"{NUMBER_REMEDY}, or leave the cell empty")
    if role == "value" and (infinite := np.isinf(values.numbers)).any():
        raise CellError.at(cells, first(infinite), "use a finite number, or the role 'bins'")

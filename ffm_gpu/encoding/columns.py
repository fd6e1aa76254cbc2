"""From a fitted column's cells to the entries of its fields, and from all those to rows."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import Rows, running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError, Table
from ffm_gpu.encoding import roles
from ffm_gpu.encoding.fields import Entries, Field, Masking
from ffm_gpu.encoding.lists import (
    MAX_WEIGHT,
    Items,
    hash_vectors,
    read_lists,
    read_vectors,
    restore_printed,
)
from ffm_gpu.encoding.numerals import find_placeholders, to_plain_numbers
from ffm_gpu.encoding.roles import ROLES, Reading, Role
from ffm_gpu.encoding.times import JANUARY_1970, SECONDS_PER_DAY, UNITS, Times, read_zone_names
from ffm_gpu.encoding.values import Kind, Values, integer_keys
from ffm_gpu.utils.arrays import Array, first
from ffm_gpu.utils.fingerprints import fingerprint
from ffm_gpu.utils.jit import compiled

# Of a vector's length, to scale its entries. At unit length, -0.5, it learns far too slowly.
_VECTOR_POWER = -0.125


class Cells(NamedTuple):
    """A block of a column, as `Column.parse` gives it. Only its role's attributes are set."""

    cells: pa.Array  # with any formatted numbers made plain
    parts: dict[str, Values]  # by field; none for a vector
    times: Times | None = None
    items: Items | None = None
    vectors: tuple[Array, Array] | None = None  # as `read_vectors` gives them

    @property
    def keys(self) -> Array:
        """A key for each row, which differs where the cells may mean different things."""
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

    def encode(
        self, given: pa.Array | pa.ChunkedArray, masking: Masking | None = None
    ) -> list[Entries]:
        """The entries of each field. Training rows come with a `masking`."""
        _, parts, _, items, vectors = self.read(arrow.whole(given))
        if vectors:
            return [self._encode_vectors(*vectors)]
        entries = [
            field.encode(parts[part].verbatim() if self.verbatim else parts[part], masking)
            for part, field in self.fields.items()
        ]
        if not items:
            return entries
        # A list adds as much to a row's length as one value does.
        entry_values = np.repeat(items.lengths**-0.5, items.lengths)
        if items.weights is not None:
            entry_values *= self.scale_weights(items.weights)
        return [entries[0]._replace(values=entry_values, lengths=items.lengths)]

    def _encode_vectors(self, vectors: Array, is_present: Array) -> Entries:
        """Give each number its own slot, and a missing vector the last."""
        length = len(self.means)
        lengths = np.where(is_present, length, 1)
        is_number = np.repeat(is_present, lengths)
        slots = np.full(len(is_number), length, dtype=np.int32)
        values = np.ones(len(is_number), dtype=np.float32)
        slots[is_number] = np.tile(np.arange(length, dtype=np.int32), len(vectors))
        values[is_number] = self.scale_vectors(vectors).ravel()
        return Entries(slots, 0, len(lengths), values, lengths)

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

    def parse(self, cells: pa.Array, times: Times | None = None) -> Cells:
        """Read the cells that `arrow.whole` gave, without comparing them with training's."""
        if self.role == "time":
            times = times or Times.of(cells, self.zone, self.format)
            return Cells(cells, {part: times.part(part) for part in self.fields}, times)
        if self.role == "vector":
            return Cells(cells, {}, vectors=read_vectors(cells, self.format, len(self.means)))
        if self.is_list:
            if self.role in roles.NUMBER_ROLES:
                raise CellError(f"it holds lists, which the role {self.role!r} does not take")
            if self.has_typed_lists:
                cells = restore_printed(cells, (self.scales or [1.0])[0])
            items = read_lists(cells, self.format, self.as_written)
            items = items.with_wholes() if self.keeps_whole else items
            return Cells(cells, {"": items.values}, items=items)
        cells = to_plain_numbers(cells, self.format) if self.format else cells
        return Cells(cells, {"": Values.of(cells, self.as_written)})

    def read(self, cells: pa.Array) -> Cells:
        """`parse` the cells, and refuse those that are not written as training's were."""
        parsed = self.parse(cells, self.read_times(cells) if self.role == "time" else None)
        if "" in parsed.parts:
            self._check(parsed.cells, parsed.parts[""])
        return parsed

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

    def _check(self, cells: pa.Array, values: Values) -> None:
        """Refuse the cells that would pass as unseen only because of how they are written.

        Where no word is taken, placeholders become missing in `values`.
        """
        if self.has_long_ids or (self.has_wide_ids and roles.is_float32(cells.type)):
            # Among words, a numeral such as "1234e56" is a hexadecimal id.
            is_word = self.has_words & values.are(Kind.DECIMAL)
            inexact = roles.find_rounded(values, cells.type) & ~is_word
            if inexact.any():
                raise CellError(roles.ROUNDED_IDS, None if self.is_list else first(inexact))
        if self.is_list or self.role in ("category", "hash"):
            return
        if self.takes_words:
            words = values.are(Kind.WORD)
            if words.any():
                is_new = ~self.fields[""].known.has(values.keys)
                roles.refuse_formatted_numbers(cells, words & is_new)
        else:
            if arrow.is_text(cells.type) and values.are(Kind.WORD).any():
                values.blank(find_placeholders(cells))
            check_numbers(cells, values, self.role)


def name_field(column: str, part: str) -> str:
    """Give a name such as "carrier" or "date.weekday"."""
    return f"{column}.{part}" if part else column


def fill_absent(table: Table, names: Sequence[str]) -> Table:
    """Give `table` those of these columns that it lacks, with every cell missing."""
    absent = {name: pa.nulls(table.n_rows) for name in names if name not in table.columns}
    return dataclasses.replace(table, columns=table.columns | absent) if absent else table


def check_numbers(cells: pa.Array, values: Values, role: Role) -> None:
    if (words := values.are(Kind.WORD)).any():
        raise CellError.at(cells, first(words), f"{roles.NUMBER_REMEDY}, or leave the cell empty")
    if role == "value" and (infinite := np.isinf(values.numbers)).any():
        raise CellError.at(cells, first(infinite), "use a finite number, or the role 'bins'")


class GridBuilder:
    """Builds rows with one entry a field. Threads may add spans of rows at once, in any order."""

    def __init__(self, n_rows: int, starts: Array, has_values: bool) -> None:
        self._starts = starts
        self._features = np.empty((n_rows, len(starts)), dtype=np.int32)
        self._values = np.ones(self._features.shape, dtype=np.float32) if has_values else None

    def add(self, span: slice, entries: Sequence[Entries]) -> None:
        slots = np.stack([field.slots for field in entries])
        _transpose(slots, self._starts, self._features[span])
        for place, field in enumerate(entries):
            if self._values is not None and field.values is not None:
                self._values[span, place] = field.values

    def finish(self) -> Rows:
        return Rows(self._features, self._values)


@compiled
def _transpose(slots: Array, starts: Array, features: Array) -> None:
    """`features[:] = slots.T + starts`, written in order, which NumPy does not do."""
    for row in range(slots.shape[1]):
        for field in range(slots.shape[0]):
            features[row, field] = slots[field, row] + starts[field]


class SparseBuilder:
    """Like `GridBuilder`, for where some field has several entries a row."""

    def __init__(self, starts: Array) -> None:
        self._starts = starts
        self._spans: dict[int, tuple[Array, ...]] = {}

    def add(self, span: slice, entries: Sequence[Entries]) -> None:
        n_rows = next(len(field.lengths) for field in entries if field.lengths is not None)
        bounds = running_total(np.array([len(field.slots) for field in entries]))
        lengths = np.ones((len(entries), n_rows), dtype=np.int32)
        values = np.ones(bounds[-1], dtype=np.float32)
        for place, field in enumerate(entries):
            if field.lengths is not None:
                lengths[place] = field.lengths
            if field.values is not None:
                values[bounds[place] : bounds[place + 1]] = field.values
        slots = np.concatenate([field.slots for field in entries])
        by_row = _interleave(slots, values, lengths, bounds[:-1], self._starts)
        self._spans[span.start] = lengths.sum(axis=0), *by_row

    def finish(self) -> Rows:
        spans = (self._spans[start] for start in sorted(self._spans))
        lengths, features, values, fields = map(np.concatenate, zip(*spans, strict=True))
        return Rows(features, values, running_total(lengths), fields, longest=int(lengths.max()))


@compiled
def _interleave(
    slots: Array, values: Array, lengths: Array, cursors: Array, starts: Array
) -> tuple[Array, Array, Array]:
    """The features, values and fields by row, of entries that lie by field from `cursors` on."""
    features, new_values, fields = np.empty_like(slots), np.empty_like(values), np.empty_like(slots)
    end = 0
    for row in range(lengths.shape[1]):
        for field in range(lengths.shape[0]):
            for entry in range(cursors[field], cursors[field] + lengths[field, row]):
                features[end], new_values[end] = slots[entry] + starts[field], values[entry]
                fields[end] = field
                end += 1
            cursors[field] += lengths[field, row]
    return features, new_values, fields

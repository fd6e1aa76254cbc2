"""One fitted field: from values to its entries."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from ffm_gpu.backends.rows import Rows
from ffm_gpu.encoding.counting import LARGEST, Method
from ffm_gpu.encoding.lookup import ABSENT, KeySet, count_at_most, group, search_key
from ffm_gpu.encoding.names import NO_NAMES, NameKind, Names, read_numbers
from ffm_gpu.encoding.values import EXACT_FLOATS, MISSING_KEY, Values
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.fingerprints import fingerprint
from ffm_gpu.utils.jit import compiled, inlined

RARE = 0
"""The slot of the feature that stands for a field's rare and unseen values."""

LATELY = 2**63 - 1
"""Stands for a value's last row until `forgetting` gives it a number."""

BINNED_SHARE = 0.01
"""The share of training integers that go to their bin even if they have a feature."""

MAX_ENTRIES = 3
"""The most entries that one value gives: its own, and two for coarse bins."""

_ITEMS = [
    *((name, np.int64) for name in ("hash_size", "n_bins", "n_coarse_bins")),
    *((name, np.float64) for name in ("mean", "std", "lowest", "highest")),
    *((name, np.float64) for name in ("entry_value", "fine_value", "coarse_value")),
    *((name, np.bool_) for name in ("standardizes", "is_id", "blends")),
]
_get_items = attrgetter(*(name for name, _ in _ITEMS))
_PLACES = "keys", "edges", "coarse_edges", "n_keys", "n_features", "number", "first_feature"

FIELD = np.dtype([*((name, np.int64) for name in _PLACES), *_ITEMS], align=True)
"""A `Field` as compiled code reads it, with the addresses of its arrays. A `Plan` numbers it."""

_RARE_SHARE, _ENOUGH_RARE_ROWS = 0.005, 1000  # to train the rare feature
MAX_VALUE = 1e30
BLEND_STEPS = 256  # So rounding a number, as to float32, all but never changes its entries.


class Slots(NamedTuple):
    """One field's values in some rows. A row has a cell, and a cell has one value or several."""

    slots: Array  # of each value
    numbers: Array | None = None  # of each value, if the field has bins
    places: Array | None = None  # of each row's cell; None if each row has its own
    bounds: Array | None = None  # of each cell's values; None if each cell has one
    weights: Array | None = None  # of each value's entry, in a list or a vector
    n_rare: int = 0  # of the rows' values

    def between(self, rows: slice) -> "Slots":
        """Give these rows. Of all the spans, the first takes the count of rare values."""
        places = None if self.places is None else self.places[rows]
        return self._replace(places=places, n_rare=0 if rows.start else self.n_rare)

    def count_values(self) -> int:
        if self.places is None:
            return len(self.slots)
        if self.bounds is None:
            return len(self.places)
        return int((self.bounds[self.places + 1] - self.bounds[self.places]).sum())


class Masking(NamedTuple):
    """Treats a few random training cells as unseen, so that the features for unseen ones learn."""

    n_rows: int  # in all blocks
    seed: int
    n_earlier: int = 0  # rows in the blocks before this one


class RareCounts(NamedTuple):
    """Values with no feature of their own, and their rows so far; the latest to occur come last."""

    keys: Array
    counts: Array  # float32
    numbers: Array  # only for the method "integer", and else empty
    names: Names  # unknown for those that must occur again to get a feature
    last_rows: Array | None = None  # See `forgetting`.

    @classmethod
    def concatenate(cls, parts: Sequence["RareCounts"]) -> "RareCounts":
        *arrays, names, _ = zip(*parts, strict=True)
        keys, counts, numbers = map(np.concatenate, arrays)
        last_rows = None
        if any(part.last_rows is not None for part in parts):
            last_rows = np.concatenate([part.get_last_rows() for part in parts])
        return cls(keys, counts, numbers, Names.concatenate(names), last_rows)

    def get_last_rows(self) -> Array:
        return np.full(len(self.keys), LATELY) if self.last_rows is None else self.last_rows

    def take(self, places: Array) -> "RareCounts":
        numbers = self.numbers[places] if len(self.numbers) else self.numbers
        last_rows = None if self.last_rows is None else self.last_rows[places]
        names = self.names.take(places)
        return RareCounts(self.keys[places], self.counts[places], numbers, names, last_rows)


_NO_RARE_COUNTS = RareCounts(np.empty(0, np.uint64), np.empty(0, np.float32), np.empty(0), NO_NAMES)


class SlotCounts(NamedTuple):
    """How many cells or list items of some rows took each of some slots."""

    slots: Array  # They may repeat.
    counts: Array


@dataclasses.dataclass(frozen=True)
class Field:
    """The slots are, in order: `RARE`, the bins, the coarse bins, and one for each known key.

    A value takes its key's slot, or else its number's bin, or else `RARE`. Where there are coarse
    bins, a number also has one or two entries in them. The method "value" has one bin, whose
    entries carry the standardised number. "hash" has only its `hash_size` slots.
    """

    method: Method
    known: KeySet = dataclasses.field(default_factory=lambda: KeySet(np.empty(0, np.uint64)))
    edges: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    coarse_edges: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    hash_size: int = 0
    mean: float = 0.0
    std: float = 1.0
    rare_share: float = 0.0  # of the training values
    entry_value: float = 1.0  # of an entry that stands alone
    fine_value: float = 0.6  # of one that has coarse entries beside it
    coarse_value: float = 0.8  # the joint length of those
    blends: bool = False  # Coarse bin `b` peaks at edge `b`, and fades out at the edges beside it.
    is_id: bool = False  # Neighbouring numbers have no like labels.
    lowest: float = -LARGEST  # of the training numbers
    highest: float = LARGEST
    borderline_share: float = 0.0  # by which `rare_share` is higher in like rows that are new
    min_rows: float = 0.0  # that a number needs for a feature, beside `min_count`
    rare_counts: tuple[RareCounts, ...] = ()  # a part for each fit; they may share values
    names: Names | None = None  # of the known keys; exports and older files have none
    counts: Array | None = None  # of the training values in each slot; NaN or None if unknown
    later_counts: tuple[SlotCounts, ...] = ()  # of the fits since the field last grew
    last_rows: Array | None = None  # of each slot; see `forgetting`

    @property
    def n_bins(self) -> int:
        return 0 if self.method in ("category", "hash") else len(self.edges) + 1

    @property
    def n_coarse_bins(self) -> int:
        return len(self.coarse_edges) and len(self.coarse_edges) + (not self.blends)

    @property
    def n_features(self) -> int:
        return self.hash_size or 1 + self.n_bins + self.n_coarse_bins + len(self.known)

    @property
    def first_known(self) -> int:
        """The slot of the first known key."""
        return self.n_features - len(self.known)

    @property
    def standardizes(self) -> bool:
        return self.method == "value"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides a value's entries. Counts and names have no part in it."""
        numbers = np.array(_get_items(self), float)
        return fingerprint(self.known.fingerprint, self.edges, self.coarse_edges, numbers)

    @cached_property
    def struct(self) -> Array:
        """This field as an array of one `FIELD`, which is valid for as long as it lives."""
        addresses = (each.ctypes.data for each in (self.known.keys, self.edges, self.coarse_edges))
        places = *addresses, len(self.known), self.n_features, 0, 0
        return np.array([(*places, *_get_items(self))], FIELD)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the struct behind, since a copy's arrays have other addresses."""
        return {name: value for name, value in vars(self).items() if name != "struct"}

    def find_slots(self, values: Values) -> Slots:
        """Find the values' slots as `find_slot` does, but through an index of the keys."""
        if self.hash_size:
            slots = (values.keys % np.uint64(self.hash_size)).astype(np.int32)
            return Slots(slots, places=values.ids.places)
        slots = _to_slots(self.struct, self.known.find(values.keys), values.numbers)
        if self.method != "integer":
            is_rare = slots == RARE
        else:  # A binned integer is rare too if its bin says little: an id, or one out of range.
            is_rare, numbers = slots <= self.n_bins, values.numbers
            if not self.is_id:
                is_rare &= (slots == RARE) | (numbers < self.lowest) | (numbers > self.highest)
        n_rare = values.ids.count(is_rare)
        return Slots(
            slots, values.numbers if self.n_bins else None, values.ids.places, n_rare=n_rare
        )

    def count_masked(self, n_values: int, masking: Masking) -> tuple[int, int]:
        """Count the training values that are to go to their bins, and those to `RARE`."""
        n_binned = int(BINNED_SHARE * n_values) if self.method == "integer" else 0
        if self.is_id or self.hash_size:  # Tomorrow's serial ids will all be `RARE`.
            return n_binned, n_binned
        share = min(_RARE_SHARE, _ENOUGH_RARE_ROWS / masking.n_rows) - self.rare_share
        # Where many values will be unseen, a feature of zeros serves them better than one that a
        # few random rows have trained.
        share -= self.borderline_share
        # A block's share may be far below one cell, so it carries on from the earlier ones'.
        carried = (share * masking.n_earlier + 0.5) % 1
        return n_binned, max(0, math.floor(share * n_values + carried))

    def list_numbers(self) -> Array:
        """A number that takes each slot, or NaN. A bin's is its middle, if it has two edges."""
        numbers = np.full(self.n_features, np.nan)
        if self.standardizes:
            numbers[1] = self.mean + self.std
        elif len(self.edges):
            ends = np.concatenate(
                [np.nextafter(self.edges[:1], -LARGEST), self.edges, self.edges[-1:]]
            )
            numbers[1 : self.n_bins + 1] = ends[:-1] / 2 + ends[1:] / 2
        known, names = read_numbers(self.known.keys), self.get_names()
        # Hardly any word's key reads as so small an integer.
        is_number = names.are(NameKind.UNKNOWN) & (abs(known) < EXACT_FLOATS)
        numbers[self.first_known :] = np.where(
            is_number | names.are(NameKind.NUMBER), known, np.nan
        )
        return numbers

    def find_fallbacks(self, numbers: Array) -> Array:
        """The slots of values that have no feature of their own."""
        return _to_slots(self.struct, np.full(len(numbers), ABSENT, np.int32), numbers)

    def merge_rare_counts(self) -> RareCounts:
        """The rare counts in one part, with each value in its latest place."""
        if len(self.rare_counts) <= 1:
            return self.rare_counts[0] if self.rare_counts else _NO_RARE_COUNTS
        whole = RareCounts.concatenate(self.rare_counts)
        places, counts = _add_up_latest(whole.keys, whole.counts)
        return whole.take(places)._replace(counts=counts)

    def merge_counts(self) -> Array:
        """`counts` with the `later_counts`, as a new array."""
        counts = np.full(self.n_features, np.nan) if self.counts is None else self.counts.copy()
        for part in self.later_counts:
            np.add.at(counts, part.slots, part.counts)
        return counts

    def count_if_blank(self) -> int:
        """Count the training cells if all were missing, and else give 0."""
        if len(self.known) > 1 or len(self.edges) or self.counts is None:
            return 0
        rare, counts = self.merge_rare_counts(), self.merge_counts()
        n_missing = rare.counts[rare.keys == MISSING_KEY].sum()
        n_missing += counts[self.first_known :][self.known.keys == MISSING_KEY].sum()
        return int(n_missing) if np.isclose(n_missing, counts.sum(), rtol=0) else 0

    def merge_last_rows(self) -> Array:
        """`last_rows` with the slots of the `later_counts`, as a new array."""
        if self.last_rows is None:
            return np.full(self.n_features, LATELY)
        last_rows = self.last_rows.copy()
        for part in self.later_counts:
            last_rows[part.slots[part.counts > 0]] = LATELY
        return last_rows

    def get_names(self) -> Names:
        return Names.full(len(self.known), NameKind.UNKNOWN) if self.names is None else self.names


def list_features(rows: Rows, lasts: bool = False) -> Array:
    """Give each field's first feature, the finest, or its last, for rows that have every field."""
    if rows.offsets is None or rows.fields is None:
        return rows.features
    is_start = np.ones(len(rows.fields) + 1, dtype=bool)
    is_start[1:-1] = rows.fields[1:] != rows.fields[:-1]
    is_start[rows.offsets] = True
    return rows.features[is_start[1:] if lasts else is_start[:-1]].reshape(len(rows), -1)


@intrinsic
def view(typing_context: Any, address: Any, size: Any, kind: Any) -> Any:
    """The array at `address`. Numba's `carray` needs the counts of references that we leave out."""
    array_type = types.Array(kind.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        array.data, array.nitems = builder.inttoptr(args[0], array.data.type), args[1]
        array.itemsize = args[1].type(array_type.dtype.bitwidth // 8)
        array.shape = builder.insert_value(array.shape, array.nitems, 0)
        array.strides = builder.insert_value(array.strides, array.itemsize, 0)
        return array._getvalue()

    return array_type(types.int64, types.int64, kind), generate


@inlined
def _takes_bin(field: Any, number: float) -> Any:
    """Tell whether a number takes a bin. An id beyond the training range takes none."""
    is_outside = (number < field.lowest) | (number > field.highest)
    return not (math.isnan(number) or (field.is_id and is_outside and number == np.floor(number)))


@inlined
def find_fallback(field: Any, number: float) -> int:
    """Find the slot of a value that has no feature of its own. `field` is a `FIELD`."""
    if not (field.n_bins and _takes_bin(field, number)):
        return RARE
    return 1 + count_at_most(view(field.edges, field.n_bins - 1, np.float64), number)


@inlined
def find_slot(field: Any, key: np.uint64, number: float) -> Any:
    """Find one value's slot by binary search, since an index would have to read all the keys."""
    if field.hash_size:
        return np.int64(key % np.uint64(field.hash_size))
    place = search_key(view(field.keys, field.n_keys, np.uint64), key)
    return _to_slot(field, place, number)


@inlined
def _to_slot(field: Any, place: int, number: float) -> Any:
    if place == ABSENT:
        return find_fallback(field, number)
    return field.n_features - field.n_keys + place


@inlined
def write_entries(
    field: Any, slot: int, number: float, fields: Array, features: Array, values: Array, end: int
) -> int:
    """Write one value's entries from `end` on, and give their end.

    A grid has no `fields`, and no `values` either if all are 1.
    """
    features[end] = field.first_feature + slot
    if len(fields):
        fields[end] = field.number
    if len(values):
        values[end] = field.entry_value
    if field.standardizes and slot == 1:
        values[end] = min(max((number - field.mean) / field.std, -MAX_VALUE), MAX_VALUE)
    if field.n_coarse_bins == 0 or slot == RARE or not _takes_bin(field, number):
        return end + 1

    values[end] = field.fine_value
    edges = view(field.coarse_edges, field.n_coarse_bins - 1 + field.blends, np.float64)
    low, share = count_at_most(edges, number), 0.0
    if field.blends and low > 0:
        low -= 1
        if low + 1 < len(edges):  # Halves keep the differences within float64.
            width = edges[low + 1] / 2 - edges[low] / 2
            share = (number / 2 - edges[low] / 2) / width if width else 0.0
            share = math.floor(share * BLEND_STEPS + 0.5) / BLEND_STEPS
    unit = field.coarse_value / math.sqrt(share**2.0 + (1 - share) ** 2.0)
    for step, part in enumerate((1 - share, share)):
        if part:
            end += 1
            fields[end], values[end] = field.number, unit * part
            features[end] = field.first_feature + field.n_bins + 1 + low + step
    return end + 1


@compiled
def _to_slots(struct: Array, places: Array, numbers: Array) -> Array:
    """Turn the places of values among the known keys into their slots, in place."""
    for value in range(len(places)):
        places[value] = _to_slot(struct[0], places[value], numbers[value])
    return places


@compiled
def _add_up_latest(keys: Array, counts: Array) -> tuple[Array, Array]:
    """The last place of each key, rising, and the sum of its counts."""
    firsts, groups = group(keys, len(keys))
    lasts, totals = np.empty_like(firsts), np.zeros(len(firsts))
    for place in range(len(keys)):
        lasts[groups[place]] = place
        totals[groups[place]] += counts[place]
    places = np.flatnonzero(lasts[groups] == np.arange(len(keys)))
    return places, totals[groups[places]].astype(np.float32)

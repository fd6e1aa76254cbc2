"""One fitted field: from values to its entries."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.encoding.bins import LARGEST, find_bins
from ffm_gpu.encoding.counting import Method
from ffm_gpu.encoding.lookup import ABSENT, KeySet, count_at_most, group
from ffm_gpu.encoding.names import NO_NAMES, NameKind, Names, read_numbers
from ffm_gpu.encoding.values import EXACT_FLOATS, MISSING_KEY, Values, mix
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

FIELD_STRUCT = [
    *((name, np.int64) for name in ("hash_size", "n_bins", "n_coarse_bins")),
    *((name, np.float64) for name in ("mean", "std", "lowest", "highest")),
    *((name, np.float64) for name in ("entry_value", "fine_value", "coarse_value")),
    *((name, np.bool_) for name in ("standardizes", "is_id", "blends")),
]
"""The attributes of a `Field` that compiled code reads."""

_DTYPE = np.dtype(FIELD_STRUCT, align=True)
get_struct_items = attrgetter(*(name for name, _ in FIELD_STRUCT))

_RARE_SHARE, _ENOUGH_RARE_ROWS = 0.005, 1000  # to train the rare feature
MAX_VALUE = 1e30
BLEND_STEPS = 256  # So rounding a number, as to float32, all but never changes its entries.


class Entries(NamedTuple):
    """One field's entries in some rows."""

    slots: Array
    n_rare: int  # of the `n_cells` cells or list items that the entries stand for
    n_cells: int
    values: Array | None = None  # None where all are 1
    lengths: Array | None = None  # how many entries each row has; None for one a row


class Masking(NamedTuple):
    """Treats a few random training cells as unseen, so that the features for unseen ones learn."""

    n_rows: int  # in all blocks
    seed: int
    stream: int = 0  # of random numbers; it differs for each column and block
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
        numbers = np.array(get_struct_items(self), float)
        return fingerprint(self.known.fingerprint, self.edges, self.coarse_edges, numbers)

    def encode(self, values: Values, masking: Masking | None = None) -> Entries:
        """The entries of these values. Training rows come with a `masking`."""
        keys, numbers = values.keys, values.numbers
        if self.method == "hash":
            return Entries((keys % np.uint64(self.hash_size)).astype(np.int32), 0, len(keys))
        places = self.known.find(keys)
        slots = places + self.first_known  # For categories, `ABSENT` is `RARE`.
        if self.n_bins:
            slots = np.where(places == ABSENT, self.find_fallbacks(numbers), slots)
        n_rare = self._count_rare(slots, numbers)
        if masking:
            self._mask(slots, numbers, masking)
        slots, entry_values, lengths = self.expand(slots, numbers)
        return Entries(slots, n_rare, len(keys), entry_values, lengths)

    def expand(self, slots: Array, numbers: Array) -> tuple[Array, Array | None, Array | None]:
        """The slots, values and lengths of the `Entries` of values that took these slots."""
        if self.standardizes or self.n_coarse_bins:
            slots = slots.astype(np.int32, copy=False)
            slots, values, lengths = _expand_slots(self._struct, self.coarse_edges, slots, numbers)
            return slots, values, lengths
        if self.entry_value == 1:
            return slots, None, None
        return slots, np.full(len(slots), self.entry_value, np.float32), None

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
        if not self.n_bins:
            return np.full(len(numbers), RARE, dtype=np.int32)
        return _find_fallbacks(self._struct, self.edges, numbers)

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

    @cached_property
    def _struct(self) -> Array:
        return np.array([get_struct_items(self)], dtype=_DTYPE)

    def _count_rare(self, slots: Array, numbers: Array) -> int:
        """A binned integer counts too if its bin says little: an id, or one out of range."""
        if self.method != "integer":
            return len(slots) - int(np.count_nonzero(slots))
        is_rare = slots <= self.n_bins
        if not self.is_id:
            is_rare &= (slots == RARE) | (numbers < self.lowest) | (numbers > self.highest)
        return int(np.count_nonzero(is_rare))

    def _mask(self, slots: Array, numbers: Array, masking: Masking) -> None:
        """Send a few random cells to their bins, and a few to `RARE`, in place."""
        n_binned = int(BINNED_SHARE * len(slots)) if self.method == "integer" else 0
        if self.is_id:  # Tomorrow's serial ids will all be `RARE`.
            n_rare = n_binned
        else:  # A block's share may be far below one cell, so it carries on from the earlier ones'.
            share = min(_RARE_SHARE, _ENOUGH_RARE_ROWS / masking.n_rows) - self.rare_share
            # Where many values will be unseen, a feature of zeros serves them better than one that
            # a few random rows have trained.
            share -= self.borderline_share
            carried = (share * masking.n_earlier + 0.5) % 1
            n_rare = max(0, math.floor(share * len(slots) + carried))
        rows = _draw_rows(masking.seed, masking.stream, n_binned + n_rare, len(slots))
        if n_binned:
            slots[rows[:n_binned]] = self.find_fallbacks(numbers[rows[:n_binned]])
        slots[rows[n_binned:]] = RARE


@inlined
def takes_bin(field: Any, number: float) -> Any:
    """Tell whether a number takes a bin. An id beyond the training range takes none."""
    is_outside = (number < field.lowest) | (number > field.highest)
    return not (math.isnan(number) or (field.is_id and is_outside and number == np.floor(number)))


@inlined
def write_entries(
    field: Any, coarse_edges: Array, slot: int, number: float, slots: Array, values: Array, end: int
) -> int:
    """Write one value's entries to `slots` and `values` from `end` on, and give their count.

    `field` has the items of `FIELD_STRUCT`.
    """
    slots[end], values[end] = slot, field.entry_value
    if field.standardizes and slot == 1:
        values[end] = min(max((number - field.mean) / field.std, -MAX_VALUE), MAX_VALUE)
    if field.n_coarse_bins == 0 or slot == RARE or not takes_bin(field, number):
        return 1

    values[end] = field.fine_value
    low, share = count_at_most(coarse_edges, number), 0.0
    if field.blends and low > 0:
        low -= 1
        if low + 1 < len(coarse_edges):  # Halves keep the differences within float64.
            width = coarse_edges[low + 1] / 2 - coarse_edges[low] / 2
            share = (number / 2 - coarse_edges[low] / 2) / width if width else 0.0
            share = math.floor(share * BLEND_STEPS + 0.5) / BLEND_STEPS
    unit, n_entries = field.coarse_value / math.sqrt(share**2.0 + (1 - share) ** 2.0), 1
    for step, part in enumerate((1 - share, share)):
        if part:
            slots[end + n_entries] = field.n_bins + 1 + low + step
            values[end + n_entries] = unit * part
            n_entries += 1
    return n_entries


@compiled
def _expand_slots(
    struct: Array, coarse_edges: Array, own_slots: Array, numbers: Array
) -> tuple[Array, Array, Array]:
    """The slots, values and lengths of `Entries`."""
    slots = np.empty(MAX_ENTRIES * len(numbers), np.int32)
    values, lengths, end = np.empty(len(slots), np.float32), np.empty(len(numbers), np.int32), 0
    for row, slot in enumerate(own_slots):
        lengths[row] = write_entries(
            struct[0], coarse_edges, slot, numbers[row], slots, values, end
        )
        end += lengths[row]
    return slots[:end], values[:end], lengths


@compiled
def _find_fallbacks(struct: Array, edges: Array, numbers: Array) -> Array:
    slots = find_bins(edges, numbers)
    if struct[0].is_id:
        for row, number in enumerate(numbers):
            if not takes_bin(struct[0], number):
                slots[row] = RARE
    return slots


@compiled
def _draw_rows(seed: int, stream: int, n_draws: int, n_rows: int) -> Array:
    key, rows = mix(np.uint64(seed), np.uint64(stream)), np.empty(n_draws, np.int64)
    for draw in range(n_draws):
        rows[draw] = mix(key, np.uint64(draw)) % np.uint64(n_rows)
    return rows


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

"""One field: the tables that turn values into its features, and how they are learnt."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.counter import mix
from ffm_gpu.encoding.bins import find_bins, log_edges, quantile_edges
from ffm_gpu.encoding.keys import ABSENT, KeySet, float_keys
from ffm_gpu.encoding.smoothness import count_rows_to_beat_a_bin
from ffm_gpu.encoding.values import EXACT_FLOATS, Values

Method = Literal["category", "hash", "integer", "bins", "log", "value"]

RARE = 0
"""The slot of the rare feature. A slot is a feature's number within its field."""

_RARE_SHARE, _ENOUGH_RARE_ROWS = 0.005, 1000
_BINNED_SHARE = 0.05
_ROWS_PER_BIN = 20


@dataclass(frozen=True)
class Limits:
    """How many features a field gets. `Encoder` documents the attributes."""

    min_count: int
    n_bins: int
    hash_size: int


class Draw(NamedTuple):
    """What `Field.disguise` needs to know of the training rows that it is given a block of."""

    n_rows: int  # in all blocks
    seed: int
    stream: int  # differs for each column and block


@dataclass(frozen=True)
class Field:
    """The slots are, in order: `RARE`, the bins, and one for each key in `known`.

    A value takes its key's slot, or else its number's bin, or else `RARE`. The method "value" has
    one bin, whose entries carry the standardised number. "hash" has only its `hash_size` slots.
    """

    method: Method
    known: KeySet
    edges: Array
    hash_size: int = 0
    centre: float = 0.0
    spread: float = 1.0
    rare_share: float = 0.0  # of the training values

    @classmethod
    def fit(cls, method: Method, values: Values, labels: Array | None, limits: Limits) -> "Field":
        field = cls(method, KeySet(np.empty(0, dtype=np.uint64)), np.empty(0))
        if method == "hash":
            return replace(field, hash_size=limits.hash_size)
        if method == "category":
            known, n_rare = _find_frequent(values.keys, limits.min_count)
            return replace(field, known=KeySet(known), rare_share=n_rare / len(values))

        is_number = ~np.isnan(values.numbers)
        known, n_rare = _find_frequent(values.keys[~is_number], limits.min_count)
        field = replace(field, known=KeySet(known), rare_share=n_rare / len(values))
        numbers = values.numbers[is_number]
        if len(numbers) == 0:
            return field
        if method == "value":
            largest = float(abs(numbers).max()) or 1.0  # Keeps the squares within float64.
            centre, spread = (largest * float(f(numbers / largest)) for f in (np.mean, np.std))
            return replace(field, centre=centre, spread=spread or largest)

        distinct, counts = np.unique(numbers, return_counts=True)
        if method == "log":
            return replace(field, edges=log_edges(distinct, counts, limits.min_count))
        if method == "integer":
            is_own, own_keys = _choose_own_features(values, distinct, counts, labels, limits)
            field = replace(field, known=KeySet(np.sort(np.concatenate([known, own_keys]))))
            counts = np.where(is_own, _BINNED_SHARE * counts, counts)  # the rows that train bins
        n_bins = min(limits.n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))
        return replace(field, edges=quantile_edges(distinct, counts, n_bins))

    @property
    def n_bins(self) -> int:
        return 0 if self.method in ("category", "hash") else len(self.edges) + 1

    @property
    def n_features(self) -> int:
        return self.hash_size or 1 + self.n_bins + len(self.known)

    def find_slots(self, values: Values) -> Array:
        if self.method == "hash":
            return (values.keys % np.uint64(self.hash_size)).astype(np.int32)
        places = self.known.find(values.keys)
        if self.method == "category":
            return places + 1
        bins = find_bins(self.edges, values.numbers)
        return np.where(places == ABSENT, bins, places + (1 + self.n_bins))

    def find_sizes(self, values: Values, slots: Array) -> Array | None:
        """The entries' values, unless all are 1."""
        if self.method != "value":
            return None
        return np.where(slots == 1, (values.numbers - self.centre) / self.spread, 1)

    def disguise(self, values: Values, slots: Array, draw: Draw) -> None:
        """Treat a few random training cells as unseen, so that the slots for unseen ones learn."""
        if self.method == "hash":
            return
        rare_share = min(_RARE_SHARE, _ENOUGH_RARE_ROWS / draw.n_rows) - self.rare_share
        n_rare = max(0, math.floor(rare_share * len(slots) + 0.5))
        n_binned = int(_BINNED_SHARE * len(slots)) if self.method == "integer" else 0
        key = mix(np.uint64(draw.seed), np.array([draw.stream], dtype=np.uint64))
        draws = mix(key, np.arange(n_binned + n_rare, dtype=np.uint64))
        binned, rare = np.split(draws % np.uint64(len(slots)), [n_binned])
        slots[binned] = find_bins(self.edges, values.numbers[binned])
        slots[rare] = RARE


def _find_frequent(keys: Array, min_count: int) -> tuple[Array, int]:
    """The sorted keys that occur `min_count` times, and how often all others occur."""
    keys, counts = np.unique(keys, return_counts=True)
    return keys[counts >= min_count], int(counts[counts < min_count].sum())


def _choose_own_features(
    values: Values, numbers: Array, counts: Array, labels: Array | None, limits: Limits
) -> tuple[Array, Array]:
    """Which of the distinct `numbers` do better alone than in a bin, and their keys."""
    is_own = (counts >= limits.min_count) & (abs(numbers) < EXACT_FLOATS)
    keys = float_keys(numbers[is_own])
    if labels is not None and len(keys) > 0:
        order = np.argsort(keys)
        totals = np.empty(len(keys))
        places = KeySet(keys[order]).find(values.keys)
        totals[order] = np.bincount(places + 1, labels, len(keys) + 1)[1:]
        needed = count_rows_to_beat_a_bin(totals / counts[is_own], counts[is_own])
        # A value that would fill a bin loses nothing by standing alone.
        is_own &= counts >= min(needed, counts.sum() / limits.n_bins)
    return is_own, np.unique(float_keys(numbers[is_own]))

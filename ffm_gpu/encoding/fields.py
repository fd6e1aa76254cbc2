"""One field: the tables that turn values into its features, and how they are learnt."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.counter import mix
from ffm_gpu.encoding.bins import find_bins, log_edges, quantile_edges
from ffm_gpu.encoding.keys import ABSENT, KeySet
from ffm_gpu.encoding.values import Values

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
    def fit(cls, method: Method, values: Values, limits: Limits) -> "Field":
        field = cls(method, KeySet(np.empty(0, dtype=np.uint64)), np.empty(0))
        if method == "hash":
            return replace(field, hash_size=limits.hash_size)

        is_number = ~np.isnan(values.numbers)
        keys = values.keys if method in ("category", "integer") else values.keys[~is_number]
        keys, counts = np.unique(keys, return_counts=True)
        field = replace(field, known=KeySet(keys[counts >= limits.min_count]))
        if method == "category":
            n_rare = counts[counts < limits.min_count].sum()
        else:
            n_rare = np.count_nonzero(field.known.find(values.keys[~is_number]) == ABSENT)
            field = field._fit_numbers(values.numbers[is_number], limits)
        return replace(field, rare_share=float(n_rare / len(values)))

    def _fit_numbers(self, numbers: Array, limits: Limits) -> "Field":
        if len(numbers) == 0:
            return self
        if self.method == "value":
            largest = float(abs(numbers).max()) or 1.0  # Keeps the squares within float64.
            centre, spread = (largest * float(f(numbers / largest)) for f in (np.mean, np.std))
            return replace(self, centre=centre, spread=spread or largest)
        numbers, counts = np.unique(numbers, return_counts=True)
        if self.method == "log":
            return replace(self, edges=log_edges(numbers, counts, limits.min_count))
        if self.method == "integer":  # Bins are sized by the rows that will train them.
            counts = np.where(counts < limits.min_count, counts, _BINNED_SHARE * counts)
        n_bins = min(limits.n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))
        return replace(self, edges=quantile_edges(numbers, counts, n_bins))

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

    def disguise(self, values: Values, slots: Array, n_training_rows: int, key: int) -> None:
        """Treat a few random training cells as unseen, so that the slots for unseen ones learn."""
        if self.method == "hash":
            return
        rare_share = min(_RARE_SHARE, _ENOUGH_RARE_ROWS / n_training_rows) - self.rare_share
        n_rare = max(0, math.floor(rare_share * len(slots) + 0.5))
        n_binned = int(_BINNED_SHARE * len(slots)) if self.method == "integer" else 0
        draws = mix(np.uint64(key), np.arange(n_binned + n_rare, dtype=np.uint64))
        binned, rare = np.split(draws % np.uint64(len(slots)), [n_binned])
        slots[binned] = find_bins(self.edges, values.numbers[binned])
        slots[rare] = RARE

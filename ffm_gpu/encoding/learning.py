"""Learn a field's vocabulary and bins from the counts of its training values."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.bins import find_bins, log_edges, quantile_edges
from ffm_gpu.encoding.fields import BINNED_SHARE, RARE, Field, Method
from ffm_gpu.encoding.keys import ABSENT, KeySet
from ffm_gpu.encoding.records import Records
from ffm_gpu.encoding.smoothness import count_rows_to_beat_a_bin
from ffm_gpu.encoding.tally import Counts
from ffm_gpu.encoding.values import EXACT_FLOATS
from ffm_gpu.settings import MAX_FEATURES, check_integer

_LARGE_TABLE = 100_000  # rows
_AUTO_MIN_COUNTS = {"small": 3, "large": 10}
_AUTO_COARSE_BINS = {"small": 8, "large": 0}
_ROWS_PER_BIN = 20


@dataclass(frozen=True)
class Limits:
    """How many features a field gets. `Encoder` documents the attributes."""

    min_count: int | Literal["auto"]
    n_bins: int
    n_coarse_bins: int | Literal["auto"]
    hash_size: int

    def __post_init__(self) -> None:
        if self.min_count != "auto":
            check_integer("min_count", self.min_count)
        if self.n_coarse_bins != "auto":
            check_integer("n_coarse_bins", self.n_coarse_bins, least=0)
        check_integer("n_bins", self.n_bins, least=2)
        check_integer("hash_size", self.hash_size, most=MAX_FEATURES)


class Learner:
    """Fits the fields of a table of `n_rows` rows, whose labels deviate by `label_spread`."""

    def __init__(self, limits: Limits, n_rows: int, label_spread: float | None) -> None:
        size = "large" if n_rows >= _LARGE_TABLE else "small"
        min_count, n_coarse_bins = limits.min_count, limits.n_coarse_bins
        self.min_count = _AUTO_MIN_COUNTS[size] if min_count == "auto" else min_count
        self._n_coarse_bins = _AUTO_COARSE_BINS[size] if n_coarse_bins == "auto" else n_coarse_bins
        self._n_bins, self._hash_size = limits.n_bins, limits.hash_size
        self._label_spread = label_spread

    def fit(self, method: Method, tally: Counts) -> Field:
        if method == "hash":
            return Field(method, hash_size=self._hash_size)
        distinct, counts, keys, is_own = self._choose_features(method, tally)
        words = tally.frequent.counts[np.isnan(tally.frequent.numbers) | (method == "category")]
        rare_share = float((tally.total - words.sum() - counts.sum()) / (tally.total or 1))
        field = Field(method, KeySet(keys), rare_share=rare_share)
        if len(distinct) == 0:
            return field
        if method == "value":
            _, centre, spread = tally.moments
            return replace(field, centre=centre, spread=spread or abs(centre) or 1.0)
        if method == "log":
            return replace(field, edges=log_edges(distinct, counts, self.min_count))
        if 1 < self._n_coarse_bins < min(len(distinct), self._count_bins(counts)):
            field = replace(
                field, coarse_edges=quantile_edges(distinct, counts, self._n_coarse_bins)
            )
        counts = np.where(is_own, BINNED_SHARE * counts, counts)  # the rows that train the bins
        return replace(field, edges=quantile_edges(distinct, counts, self._count_bins(counts)))

    def grow(self, field: Field, tally: Counts) -> tuple[Field, Array]:
        """`field`, knowing the values that `fit` would; and the slot that each new one had."""
        keys = self._choose_features(field.method, tally)[2]
        keys = keys[field.known.find(keys) == ABSENT]
        numbers = tally.frequent.numbers[tally.frequent.keys.searchsorted(keys)]
        slots = find_bins(field.edges, numbers) if field.n_bins else np.full(len(keys), RARE)
        known = KeySet(np.sort(np.concatenate([field.known.keys, keys])))
        return replace(field, known=known), slots

    def _choose_features(self, method: Method, tally: Counts) -> tuple[Array, Array, Array, Array]:
        """The rising numbers, their counts, the keys that get a feature, and which numbers do."""
        frequent = tally.frequent
        places = np.flatnonzero(~np.isnan(frequent.numbers) & (method == "integer"))
        places = places[np.argsort(frequent.numbers[places])]
        integers, (others, other_counts) = frequent[places], tally.others.read()
        is_kept = np.ones(len(frequent), dtype=bool)
        is_kept[places] = self._choose_integers(integers, other_counts.sum())
        at = others.searchsorted(integers.numbers)
        return (
            np.insert(others, at, integers.numbers),
            np.insert(other_counts.astype(np.float64), at, integers.counts),
            frequent.keys[is_kept],
            np.insert(np.zeros(len(others), dtype=bool), at, is_kept[places]),
        )

    def _choose_integers(self, integers: Records, n_others: float) -> Array:
        """Which of these frequent, rising integers do better alone than in a bin."""
        counts, is_own = integers.counts, abs(integers.numbers) < EXACT_FLOATS
        if self._label_spread is None or not is_own.any():
            return is_own
        means = integers.totals[is_own] / counts[is_own] / self._label_spread
        needed = count_rows_to_beat_a_bin(means, counts[is_own])
        # A value that would fill a bin loses nothing by standing alone.
        return is_own & (counts >= min(needed, (counts.sum() + n_others) / self._n_bins))

    def _count_bins(self, counts: Array) -> int:
        return min(self._n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))

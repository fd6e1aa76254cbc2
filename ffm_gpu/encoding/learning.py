"""Learn a field's vocabulary and bins from its training values."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.bins import log_edges, quantile_edges
from ffm_gpu.encoding.fields import BINNED_SHARE, Field, Method
from ffm_gpu.encoding.keys import KeySet, float_keys
from ffm_gpu.encoding.smoothness import count_rows_to_beat_a_bin
from ffm_gpu.encoding.values import EXACT_FLOATS, Values
from ffm_gpu.settings import MAX_FEATURES, check_integer

_LARGE_TABLE = 250_000  # rows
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
    """Fits the fields of one table. `labels` are standardised, where there are any."""

    def __init__(self, limits: Limits, n_rows: int, labels: Array | None) -> None:
        size = "large" if n_rows >= _LARGE_TABLE else "small"
        min_count, n_coarse_bins = limits.min_count, limits.n_coarse_bins
        self._min_count = _AUTO_MIN_COUNTS[size] if min_count == "auto" else min_count
        self._n_coarse_bins = _AUTO_COARSE_BINS[size] if n_coarse_bins == "auto" else n_coarse_bins
        self._n_bins, self._hash_size, self._labels = limits.n_bins, limits.hash_size, labels

    def fit(self, method: Method, values: Values) -> Field:
        if method == "hash":
            return Field(method, hash_size=self._hash_size)
        if method == "category":
            return self._fit_vocabulary(method, values.keys, len(values))

        is_number = ~np.isnan(values.numbers)
        field = self._fit_vocabulary(method, values.keys[~is_number], len(values))
        numbers = values.numbers[is_number]
        if len(numbers) == 0:
            return field
        if method == "value":
            largest = float(abs(numbers).max()) or 1.0  # Keeps the squares within float64.
            centre, spread = (largest * float(f(numbers / largest)) for f in (np.mean, np.std))
            return replace(field, centre=centre, spread=spread or largest)

        distinct, counts = np.unique(numbers, return_counts=True)
        if method == "log":
            return replace(field, edges=log_edges(distinct, counts, self._min_count))
        if 1 < self._n_coarse_bins < min(len(distinct), self._count_bins(counts)):
            field = replace(
                field, coarse_edges=quantile_edges(distinct, counts, self._n_coarse_bins)
            )
        if method == "integer":
            is_own = self._choose_own_features(values, distinct, counts)
            keys = np.concatenate([field.known.keys, float_keys(distinct[is_own])])
            field = replace(field, known=KeySet(np.unique(keys)))
            counts = np.where(is_own, BINNED_SHARE * counts, counts)  # the rows that train the bins
        return replace(field, edges=quantile_edges(distinct, counts, self._count_bins(counts)))

    def _fit_vocabulary(self, method: Method, keys: Array, n_values: int) -> Field:
        keys, counts = np.unique(keys, return_counts=True)
        is_frequent = counts >= self._min_count
        rare_share = int(counts[~is_frequent].sum()) / n_values
        return Field(method, KeySet(keys[is_frequent]), rare_share=rare_share)

    def _count_bins(self, counts: Array) -> int:
        return min(self._n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))

    def _choose_own_features(self, values: Values, distinct: Array, counts: Array) -> Array:
        """Which of the `distinct` integers do better alone than in a bin."""
        is_own = (counts >= self._min_count) & (abs(distinct) < EXACT_FLOATS)
        if self._labels is None or not is_own.any():
            return is_own
        keys = float_keys(distinct[is_own])
        order, totals = np.argsort(keys), np.empty(len(keys))
        places = KeySet(keys[order]).find(values.keys)
        totals[order] = np.bincount(places + 1, self._labels, len(keys) + 1)[1:]
        needed = count_rows_to_beat_a_bin(totals / counts[is_own], counts[is_own])
        # A value that would fill a bin loses nothing by standing alone.
        return is_own & (counts >= min(needed, counts.sum() / self._n_bins))

"""Learn a field's vocabulary and bins from its training values."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding.bins import log_edges, quantile_edges
from ffm_gpu.encoding.fields import BINNED_SHARE, Field, Method
from ffm_gpu.encoding.keys import KeySet, float_keys
from ffm_gpu.encoding.smoothness import count_rows_to_beat_a_bin, standardize
from ffm_gpu.encoding.values import EXACT_FLOATS, Values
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
    """Fits the fields of one table, of which `data` has the labels and weights, but no entries."""

    def __init__(self, limits: Limits, data: Dataset) -> None:
        size = "large" if data.n_rows >= _LARGE_TABLE else "small"
        min_count, n_coarse_bins = limits.min_count, limits.n_coarse_bins
        self._min_count = _AUTO_MIN_COUNTS[size] if min_count == "auto" else min_count
        self._n_coarse_bins = _AUTO_COARSE_BINS[size] if n_coarse_bins == "auto" else n_coarse_bins
        self._n_bins, self._hash_size = limits.n_bins, limits.hash_size
        self._labels = None if data.labels is None else standardize(data.labels)
        # Whole weights count rows that were merged, such as impressions.
        self._repeats = None
        if data.weights is not None and data.weights.any() and not (data.weights % 1).any():
            self._repeats = data.weights

    def fit(self, method: Method, values: Values, lengths: Array | None = None) -> Field:
        """`lengths` say how many of the values each row has, where they come from lists."""
        repeats = self._repeats
        if repeats is not None and lengths is not None:
            repeats = np.repeat(repeats, lengths)
        total = len(values) if repeats is None else repeats.sum()
        if method == "hash":
            return Field(method, hash_size=self._hash_size)
        if method == "category":
            return self._fit_vocabulary(method, *_tally(values.keys, repeats), total)

        is_number = ~np.isnan(values.numbers)
        field = self._fit_vocabulary(method, *_tally(values.keys, repeats, ~is_number), total)
        distinct, counts = _tally(values.numbers, repeats, is_number)
        if len(distinct) == 0:
            return field
        if method == "value":
            numbers = values.numbers[is_number]
            largest = float(abs(numbers).max()) or 1.0  # Keeps the squares within float64.
            centre, spread = (largest * float(f(numbers / largest)) for f in (np.mean, np.std))
            return replace(field, centre=centre, spread=spread or largest)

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

    def _fit_vocabulary(self, method: Method, keys: Array, counts: Array, total: float) -> Field:
        is_frequent = counts >= self._min_count
        rare_share = float(counts[~is_frequent].sum() / total)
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
        labels = self._labels if self._repeats is None else self._labels * self._repeats
        totals[order] = np.bincount(places + 1, labels, len(keys) + 1)[1:]
        needed = count_rows_to_beat_a_bin(totals / counts[is_own], counts[is_own])
        # A value that would fill a bin loses nothing by standing alone.
        return is_own & (counts >= min(needed, counts.sum() / self._n_bins))


def _tally(items: Array, repeats: Array | None, chosen: Array = ...) -> tuple[Array, Array]:
    """The distinct `chosen` items in rising order, and how many rows hold each."""
    if repeats is None:
        return np.unique(items[chosen], return_counts=True)
    distinct, places = np.unique(items[chosen], return_inverse=True)
    counts = np.bincount(places, repeats[chosen])
    return distinct[counts > 0], counts[counts > 0]

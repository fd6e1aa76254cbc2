"""Learn a field's vocabulary and bins from the counts of its training values."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.bins import find_bins, log_edges, quantile_edges, quantile_peaks
from ffm_gpu.encoding.fields import BINNED_SHARE, RARE, Field, Method
from ffm_gpu.encoding.keys import ABSENT, KeySet
from ffm_gpu.encoding.records import Records
from ffm_gpu.encoding.smoothness import Smoothness
from ffm_gpu.encoding.tally import Counts
from ffm_gpu.encoding.values import EXACT_FLOATS
from ffm_gpu.settings import MAX_FEATURES, check_integer

_LARGE_TABLE = 100_000  # rows
_AUTO_MIN_COUNTS = {"small": 3, "large": 10}
_AUTO_BINS, _AUTO_BINS_BESIDE_COARSE = 32, 64
_AUTO_COARSE_BINS = {"small": 16, "large": 0}
_FEWEST_ROWS_TO_CROSS = 5000
_MOST_CROSSES = 1024
_ROWS_PER_BIN = 20
_CROWDED_SHARE = 0.25  # of new rows in one old bin
_FEW_NUMBERS = 8  # They have rows enough each, and need no coarse bins.
_VALUES_PER_COARSE_BIN = 1.5  # at least; with one each, no value would learn from another

# An entry's size scales how fast its feature learns. Features with few rows overfit first, so
# theirs is smaller, and one early stop then suits all fields.
_ROWS_FOR_FULL_SIZE = 100
_MEASURE_SIZES, _ID_SIZES = (0.4, 1.0), (1.0, 0.35)  # of the fine and of the coarse entries


@dataclass(frozen=True)
class Limits:
    """How many features a field gets. `Encoder` documents the attributes."""

    min_count: int | Literal["auto"]
    n_bins: int | Literal["auto"]
    n_coarse_bins: int | Literal["auto"]
    hash_size: int
    n_crosses: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.min_count != "auto":
            check_integer("min_count", self.min_count)
        if self.n_coarse_bins != "auto":
            check_integer("n_coarse_bins", self.n_coarse_bins, least=0)
        if self.n_crosses != "auto":
            check_integer("n_crosses", self.n_crosses, least=0, most=_MOST_CROSSES)
        if self.n_bins != "auto":
            check_integer("n_bins", self.n_bins, least=2)
        check_integer("hash_size", self.hash_size, most=MAX_FEATURES)

    def seeks_crosses(self, n_rows: int) -> bool:
        if self.n_crosses == "auto":
            return _FEWEST_ROWS_TO_CROSS <= n_rows < _LARGE_TABLE
        return self.n_crosses > 0


class _Choice(NamedTuple):
    """Which of a field's values get a feature of their own."""

    keys: Array
    numbers: Array  # all that are distinct, rising
    counts: Array
    is_own: Array  # for each number
    smoothness: Smoothness
    telling_rows: float  # See `Smoothness.count_telling_rows`.


class Learner:
    """Fits the fields of a table of `n_rows` rows, whose labels deviate by `label_spread`."""

    def __init__(self, limits: Limits, n_rows: int, label_spread: float | None) -> None:
        size = "large" if n_rows >= _LARGE_TABLE else "small"
        min_count, n_coarse_bins = limits.min_count, limits.n_coarse_bins
        self.min_count = _AUTO_MIN_COUNTS[size] if min_count == "auto" else min_count
        self._n_coarse_bins = _AUTO_COARSE_BINS[size] if n_coarse_bins == "auto" else n_coarse_bins
        auto_bins = _AUTO_BINS_BESIDE_COARSE if self._n_coarse_bins else _AUTO_BINS
        self._n_bins = auto_bins if limits.n_bins == "auto" else limits.n_bins
        self._hash_size, self._label_spread = limits.hash_size, label_spread

    def fit(self, method: Method, tally: Counts) -> Field:
        if method == "hash":
            return Field(method, hash_size=self._hash_size)
        choice = self._choose_features(method, tally)
        keys, distinct, counts, is_own, _, _ = choice
        words = tally.frequent.counts[np.isnan(tally.frequent.numbers) | (method == "category")]
        rare_share = float((tally.total - words.sum() - counts.sum()) / (tally.total or 1))
        field = Field(method, KeySet(keys), rare_share=rare_share)
        if self._n_coarse_bins and method in ("category", "integer", "bins"):
            field = self._soften(field, choice, tally.total)
        if len(distinct) == 0:
            return field
        if method == "value":
            _, centre, spread = tally.moments
            return replace(field, centre=centre, spread=spread or abs(centre) or 1.0)
        if method == "log":
            return replace(field, edges=log_edges(distinct, counts, self.min_count))
        counts = np.where(is_own, BINNED_SHARE * counts, counts)  # the rows that train the bins
        return replace(field, edges=quantile_edges(distinct, counts, self._count_bins(counts)))

    def grow(self, field: Field, tally: Counts) -> tuple[Field, Array]:
        """`field`, knowing the values that `fit` would; and the old slot of each of its slots.

        A new slot has that of the feature which stood for its values.
        """
        choice = self._choose_features(field.method, tally)
        keys = choice.keys[field.known.find(choice.keys) == ABSENT]
        numbers = tally.frequent.numbers[tally.frequent.keys.searchsorted(keys)]
        stand_ins = find_bins(field.edges, numbers) if field.n_bins else np.full(len(keys), RARE)
        keys, first_known = (
            np.concatenate([field.known.keys, keys]),
            field.n_features - len(field.known),
        )
        order = keys.argsort()
        of_keys = np.concatenate([np.arange(first_known, field.n_features), stand_ins])[order]

        edges, of_bins = field.edges, np.arange(1, field.n_bins + 1)
        if field.method in ("integer", "bins"):
            edges = self._split_crowded_bins(field.edges, choice)
            of_bins = np.concatenate([[1], find_bins(field.edges, edges)])
        old_slots = np.concatenate(
            [[RARE], of_bins, np.arange(field.n_bins + 1, first_known), of_keys]
        )
        return replace(field, known=KeySet(keys[order]), edges=edges), old_slots

    def _split_crowded_bins(self, edges: Array, choice: _Choice) -> Array:
        """Add edges inside any bin that now takes the place of many, as when numbers drift."""
        numbers, counts = choice.numbers[~choice.is_own], choice.counts[~choice.is_own]
        if counts.sum() < _CROWDED_SHARE * choice.counts.sum() or len(numbers) == 0:
            return edges
        wanted = quantile_edges(numbers, counts, self._count_bins(counts))
        bins = find_bins(edges, wanted)
        is_crowded = np.bincount(bins)[bins] >= max(_FEW_NUMBERS, _CROWDED_SHARE * len(wanted))
        return np.union1d(edges, wanted[is_crowded])

    def _choose_features(self, method: Method, tally: Counts) -> _Choice:
        frequent = tally.frequent
        places = np.flatnonzero(~np.isnan(frequent.numbers) & (method == "integer"))
        places = places[np.argsort(frequent.numbers[places])]
        integers, (others, other_counts) = frequent[places], tally.others.read()
        is_exact = abs(integers.numbers) < EXACT_FLOATS
        smoothness = self._judge(integers[is_exact])
        # A value that would fill a bin loses nothing by standing alone.
        bin_size = (integers.counts.sum() + other_counts.sum()) / self._n_bins
        needed = min(smoothness.rows_to_beat_a_bin, bin_size)
        is_kept = np.ones(len(frequent), dtype=bool)
        is_kept[places] = is_exact & (integers.counts >= needed)
        at = others.searchsorted(integers.numbers)
        return _Choice(
            frequent.keys[is_kept],
            np.insert(others, at, integers.numbers),
            np.insert(other_counts.astype(np.float64), at, integers.counts),
            np.insert(np.zeros(len(others), dtype=bool), at, is_kept[places]),
            smoothness,
            smoothness.count_telling_rows(integers.counts[is_exact]),
        )

    def _judge(self, integers: Records) -> Smoothness:
        if self._label_spread is None:
            return Smoothness()
        return Smoothness.of(
            integers.totals / integers.counts / self._label_spread, integers.counts
        )

    def _soften(self, field: Field, choice: _Choice, total: float) -> Field:
        """Add coarse bins, and give each kind of entry the size that the evidence warrants.

        Sizes are rounded, so that they do not depend on the order in which labels were summed.
        """
        rows_per_feature = max(1.0, float(total) / (len(choice.keys) + 1))
        trust = min(1.0, rows_per_feature / _ROWS_FOR_FULL_SIZE) ** (1 / 3)
        n_peaks = min(
            self._n_coarse_bins,
            self._count_bins(choice.counts) - 1,
            round(len(choice.numbers) / _VALUES_PER_COARSE_BIN),
        )
        if n_peaks < 2 or len(choice.numbers) <= _FEW_NUMBERS:
            return replace(field, size=round(trust, 2))
        # Where most rows have no feature of their own, the bins are all that they can learn from.
        is_id = choice.smoothness.is_id and choice.counts[choice.is_own].sum() > total / 2
        fine, coarse = _ID_SIZES if is_id else _MEASURE_SIZES
        telling_share = choice.telling_rows / float(choice.counts.sum())
        return replace(
            field,
            coarse_edges=quantile_peaks(choice.numbers, choice.counts, n_peaks),
            blends=True,
            fine_size=round(max(fine * trust, telling_share), 2),
            coarse_size=round(coarse * (1 - telling_share / 2), 2),
        )

    def _count_bins(self, counts: Array) -> int:
        return min(self._n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))

"""Bins for numbers, and the summaries of many numbers that their edges come from.

Bin `b` holds the numbers with exactly `b` edges at or below them.
"""

import math
from typing import NamedTuple

import numpy as np

from ffm_gpu.utils.arrays import Array

LARGEST = float(np.finfo(np.float64).max)

_N_GROUPS, _N_TAIL_GROUPS = 2048, 128  # in a thinned level of a `Sketch`
_MAX_PER_LEVEL = 4 * _N_GROUPS
_EMPTY = np.empty(0), np.empty(0)


def quantile_edges(numbers: Array, counts: Array, n_bins: int) -> Array:
    """Up to `n_bins` bins of about equal count, for sorted distinct `numbers`.

    A number that would fill several bins takes one, and leaves the rest to the others. An edge lies
    midway between two numbers, so that rounding either of them does not change its bin.
    """
    firsts = np.arange(1, len(numbers))
    if len(numbers) > n_bins:
        counts, size = _cap_counts(counts, n_bins)
        firsts = (counts.cumsum() - counts / 2).searchsorted(size * np.arange(1, n_bins))
        firsts = firsts[firsts < len(numbers)]
    below, above = (numbers[places].clip(-LARGEST, LARGEST) for places in (firsts - 1, firsts))
    return np.unique(below / 2 + above / 2)


def quantile_peaks(numbers: Array, counts: Array, n_peaks: int) -> Array:
    """Like `quantile_edges`, but up to `n_peaks` of the numbers, from the least to the greatest."""
    counts, _ = _cap_counts(counts, n_peaks)
    ranks = counts.cumsum() - counts / 2
    places = np.interp(np.linspace(ranks[0], ranks[-1], n_peaks), ranks, np.arange(len(ranks)))
    return np.unique(numbers[places.round().astype(int)].clip(-LARGEST, LARGEST))


def _cap_counts(counts: Array, n_bins: int) -> tuple[Array, float]:
    """The counts, cut down so that none exceeds a bin; and the size of a bin."""
    largest = np.sort(counts)[::-1][:n_bins]
    rests = counts.sum() - (largest.cumsum() - largest)
    size = (rests / np.arange(n_bins, 0, -1)).min()
    return np.minimum(counts, size), size


def log_edges(numbers: Array, counts: Array, min_count: int) -> Array:
    """A bin for each floor(ln(x)^2) above 2 and each floor(x) up to it, as won Criteo's contest.

    A bin with fewer than `min_count` rows joins the next.
    """
    numbers = numbers.clip(-LARGEST, LARGEST)
    is_large = numbers > 2
    levels = np.floor(np.where(is_large, np.log(np.maximum(numbers, 2)) ** 2, numbers))
    lasts = np.flatnonzero((np.diff(levels) != 0) | np.diff(is_large))
    ends = np.where(is_large, np.exp(np.sqrt(abs(levels + 1) * is_large)), levels + 1)
    ends[numbers == 2] = np.nextafter(2, 3)
    totals, edges, filled = counts.cumsum(), [], 0
    for last in lasts:
        if min(totals[last] - filled, totals[-1] - totals[last]) >= min_count:
            edges.append(ends[last])
            filled = totals[last]
    return np.array(edges, dtype=np.float64)


class Sketch:
    """A quantile sketch: numbers and their counts, in memory that grows with log(n_rows).

    A level that is full passes a thinned copy up to the next one. Each level moves a number's rank
    by at most 1/2048 of all rows, in whatever order they come, and a billion rows take ten
    levels. The latest numbers are not thinned, so those that come all at once stay exact.
    """

    def __init__(self) -> None:
        self._levels: list[tuple[Array, Array]] = [_EMPTY]
        self._ends: set[float] = set()  # exact, where thinning would lose them

    def add(self, numbers: Array, counts: Array | None = None) -> None:
        levels = self._levels
        for place, level in enumerate(levels):
            if len(level[0]) > _MAX_PER_LEVEL:
                if place + 1 == len(levels):
                    levels.append(_EMPTY)
                levels[place], levels[place + 1] = _EMPTY, _merge(levels[place + 1], _thin(*level))
        if len(numbers):
            levels[0] = _merge(levels[0], _count(numbers, counts))
            self._ends |= {numbers.min(), numbers.max()}

    def find_range(self, others: Array) -> tuple[float, float]:
        """The least and the greatest of the finite numbers, here and among `others`."""
        numbers = np.concatenate([list(self._ends), others])
        numbers = numbers[np.isfinite(numbers)]
        return float(numbers.min(initial=LARGEST)), float(numbers.max(initial=-LARGEST))

    def read(self) -> tuple[Array, Array]:
        """Distinct numbers in rising order, and how many rows each stands for."""
        return _merge(*self._levels)


def _count(numbers: Array, counts: Array | None) -> tuple[Array, Array]:
    if counts is None:
        return np.unique(numbers, return_counts=True)
    distinct, places = np.unique(numbers, return_inverse=True)
    return distinct, np.bincount(places, counts)


def _merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    filled = [part for part in parts if len(part[0])] or [_EMPTY]
    if len(filled) == 1:
        return filled[0]
    numbers, counts = map(np.concatenate, zip(*filled, strict=True))
    order = np.argsort(numbers, kind="stable")  # It merges sorted runs in linear time.
    numbers = numbers[order]
    firsts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
    return numbers[firsts], np.add.reduceat(counts[order], firsts)


def _thin(numbers: Array, counts: Array) -> tuple[Array, Array]:
    """Let the median of each group of neighbours stand for it.

    Groups shrink towards both ends, where the bins of the role "log" hold few rows.
    """
    ranks = counts.cumsum()
    size = ranks[-1] / _N_GROUPS
    tail = np.geomspace(1, 16 * size, _N_TAIL_GROUPS)
    cuts = np.concatenate([size * np.arange(_N_GROUPS), tail, ranks[-1] - tail])
    firsts = np.unique(ranks[:-1].searchsorted(cuts, side="right"))
    sums = np.add.reduceat(counts, firsts)
    return numbers[ranks.searchsorted(sums.cumsum() - sums / 2)], sums


class Moments(NamedTuple):
    """The count, the mean and the standard deviation of some numbers."""

    n_numbers: int = 0
    mean: float = 0.0
    std: float = 0.0

    def including(self, numbers: Array) -> "Moments":
        if len(numbers) == 0:
            return self
        largest = float(abs(numbers).max()) or 1.0  # Keeps the squares within float64.
        scaled = numbers / largest
        mean, std = largest * float(scaled.mean()), largest * float(scaled.std())
        n_numbers = self.n_numbers + len(numbers)
        old, new = self.n_numbers / n_numbers, len(numbers) / n_numbers
        gap = mean - self.mean
        std = math.hypot(old**0.5 * self.std, new**0.5 * std, (old * new) ** 0.5 * gap)
        return Moments(n_numbers, self.mean + new * gap, std)

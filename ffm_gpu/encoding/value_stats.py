"""The kinds and the range of a column's values, and whether floats have rounded ids among them."""

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.encoding.times import NO_TIME
from ffm_gpu.encoding.values import EXACT_FLOAT32S, EXACT_FLOATS, Kind, Values
from ffm_gpu.utils.arrays import Array

ROUNDED_IDS = "floats have lost the last digits of these ids; read them as integers or text"


class ValueStats:
    """What is known of all the values that have been added."""

    def __init__(self) -> None:
        self.n_by_kind = np.zeros(len(Kind), dtype=np.int64)
        self.bounds = np.array([np.inf, -np.inf])  # the least and the greatest, but for `NO_TIME`
        self.has_fractions = False
        self.has_long_ids = False  # integers with more digits than a float64 holds
        self.has_wide_ids = False  # numbers with more than a float32 holds
        # Of the floats that are too large to tell neighbouring integers apart.
        self._n_rounded, self._has_several_rounded, self._has_spare_digits = 0, False, True

    @property
    def n_words(self) -> int:
        return int(self.n_by_kind[Kind.WORD])

    @property
    def n_numbers(self) -> int:
        return int(self.n_by_kind[Kind.INTEGER :].sum())

    def add(self, values: Values, kind: pa.DataType) -> None:
        n_by_kind = np.bincount(values.kinds, values.ids.counts, len(Kind))
        self.n_by_kind += n_by_kind.astype(np.int64)
        if not n_by_kind[Kind.INTEGER :].any():
            return
        numbers = values.numbers
        self.has_fractions = self.has_fractions or bool((numbers > np.floor(numbers)).any())
        times = np.where((numbers == NO_TIME[0]) | (numbers == NO_TIME[1]), np.nan, numbers)
        lowest = np.fmin.reduce(times, initial=self.bounds[0])
        self.bounds[:] = lowest, np.fmax.reduce(times, initial=self.bounds[1])
        if max(-self.bounds[0], self.bounds[1]) < EXACT_FLOAT32S:
            return
        if not len(large := values.take(np.flatnonzero(abs(numbers) >= EXACT_FLOAT32S))):
            return
        is_integer = large.are(Kind.INTEGER) | large.are(Kind.LONG)
        self.has_long_ids |= bool((abs(large.numbers[is_integer]) >= EXACT_FLOATS).any())
        self.has_wide_ids |= not is_float32(kind)
        rounded = large.numbers[is_rounded := find_rounded(large, kind)]
        self._n_rounded += large.ids.count(is_rounded)
        self._has_several_rounded |= bool((rounded != rounded[:1]).any())
        self._has_spare_digits &= is_float32(kind) and _has_spare_digits(rounded)

    def has_rounded_ids(self, role: str) -> bool:
        """Tell whether the values are whole floats that each stand for several integers."""
        is_placeholder = not self._has_several_rounded and 2 * self._n_rounded <= self.n_numbers
        is_amount = role == "integer" and self._has_spare_digits
        return self._n_rounded > self.n_words and not (is_placeholder or is_amount)


def _has_spare_digits(numbers: Array) -> bool:
    """Tell whether these numbers leave digits of float32 unused, as amounts do and ids do not."""
    distinct = np.unique(numbers).astype(np.float32)
    n_adjacent = np.count_nonzero(np.diff(distinct) <= np.spacing(abs(distinct[1:])))
    return bool(2 * n_adjacent < len(distinct) - 1)


def is_float32(kind: pa.DataType) -> bool:
    return bool((kind.value_type if arrow.is_list(kind) else kind) == pa.float32())


def find_rounded(values: Values, kind: pa.DataType) -> Array:
    """Whether each value is a float that is too large to tell neighbouring integers apart."""
    sizes, limit = abs(values.numbers), EXACT_FLOAT32S if is_float32(kind) else EXACT_FLOATS
    return (values.are(Kind.FLOAT) | values.are(Kind.DECIMAL)) & (sizes >= limit) & (sizes < np.inf)

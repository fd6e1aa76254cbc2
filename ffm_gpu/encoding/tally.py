"""Count one field's values, a block of rows at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.fields import Method
from ffm_gpu.encoding.records import NO_RECORDS, Records
from ffm_gpu.encoding.sketch import Moments, Sketch
from ffm_gpu.encoding.spill import Run, Spill
from ffm_gpu.encoding.values import Values

NUMERIC_METHODS = ("bins", "log", "value")
"""These give no number a feature of its own, and so need no exact count of numbers."""


class Votes(NamedTuple):
    """What each row of a block adds to the tally of its values."""

    repeats: Array | None = None  # None where each row counts once
    labels: Array | None = None  # times the repeats

    def for_lists(self, lengths: Array | None) -> "Votes":
        if lengths is None:
            return self
        return Votes(*(None if array is None else np.repeat(array, lengths) for array in self))

    def take(self, rows: Array) -> "Votes":
        return Votes(*(None if array is None else array[rows] for array in self))


class Counts(NamedTuple):
    """What a field is learnt from."""

    frequent: Records  # the values that may get a feature of their own, by rising key
    others: Sketch  # the numbers that may not; empty for categories
    moments: Moments
    total: float
    verbatim: bool  # See `Values.verbatim`.


class Tally:
    """Counts are exact, in whatever order the rows come. Only quantiles are approximate."""

    def __init__(self) -> None:
        self._parts: list[Records] = []
        self._runs: list[Run] = []
        self._sketch, self._moments, self._total = Sketch(), Moments(), 0.0

    def __len__(self) -> int:
        """The records in memory."""
        return sum(map(len, self._parts))

    def add(self, method: Method, values: Values, votes: Votes) -> None:
        self._total += len(values) if votes.repeats is None else votes.repeats.sum()
        if method == "hash":  # It needs to know only whether the spelling of numerals matters.
            is_numeral = ~np.isnan(values.numbers) & (values.spellings is not None)
            values, votes = values.take(np.flatnonzero(is_numeral)), Votes()
        elif method in NUMERIC_METHODS:
            is_number = ~np.isnan(values.numbers)
            numbers = values.numbers[is_number]
            self._sketch.add(numbers, None if votes.repeats is None else votes.repeats[is_number])
            if method == "value":
                self._moments = self._moments.including(numbers)
            rest = np.flatnonzero(~is_number)
            values, votes = values.take(rest), votes.take(rest)
        if len(values):
            self._parts.append(Records.of(values, *votes))
        # Merging only once the newer parts match the first in size keeps the total time linear.
        if len(self._parts) > 1 and len(self) >= 2 * len(self._parts[0]):
            self._parts = [Records.merge(self._parts)]

    def move_to(self, spill: Spill) -> None:
        if self._parts:
            self._runs.append(spill.write([Records.merge(self._parts)]))
            self._parts = []

    def finish(
        self, method: Method, min_count: int, spill: Spill, verbatim: bool | None = None
    ) -> Counts:
        """Keep the values with `min_count` rows. Unless told, find out if spelling matters."""
        takes_numbers = method not in ("category", "hash")
        kept, spelling_matters = [NO_RECORDS], False
        for chunk in self._read(spill):
            if takes_numbers:
                chunk = chunk.by_value()
            spelling_matters = spelling_matters or (not takes_numbers and chunk.spelling_matters())
            is_kept = (chunk.count_rows_by_value() >= min_count) & (method != "hash")
            if takes_numbers:
                is_number = ~np.isnan(chunk.numbers)
                is_kept &= ~is_number | (method == "integer")
                is_other = is_number & ~is_kept
                self._sketch.add(chunk.numbers[is_other], chunk.counts[is_other])
            kept.append(chunk[np.flatnonzero(is_kept)])

        verbatim = spelling_matters if verbatim is None else verbatim
        frequent = Records.join(kept)
        frequent = frequent.by_spelling() if verbatim else frequent.by_value()
        places = np.flatnonzero(frequent.counts >= min_count)
        frequent = frequent[places[np.argsort(frequent.keys[places])]]
        return Counts(frequent, self._sketch, self._moments, self._total, verbatim)

    def _read(self, spill: Spill) -> Iterable[Records]:
        """Give up all records, in chunks that share no value."""
        if self._runs:
            self.move_to(spill)
            return spill.merge(self._runs)
        parts, self._parts = self._parts, []
        return [Records.merge(parts)] if parts else []

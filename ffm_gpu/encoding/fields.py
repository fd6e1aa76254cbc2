"""One field: the tables that turn values into its entries."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.counter import mix
from ffm_gpu.encoding.assembly import Entries
from ffm_gpu.encoding.bins import find_bins
from ffm_gpu.encoding.keys import ABSENT, KeySet
from ffm_gpu.encoding.values import Values

Method = Literal["category", "hash", "integer", "bins", "log", "value"]

RARE = 0
"""The slot of the rare feature. A slot is a feature's number within its field."""

BINNED_SHARE = 0.05
"""The share of training integers that go to their bin even if they have a feature."""

_RARE_SHARE, _ENOUGH_RARE_ROWS = 0.005, 1000
FINE_SIZE, COARSE_SIZE = 0.6, 0.8  # Together they have the length 1.
LARGEST_SIZE = 1e30


class Draw(NamedTuple):
    """What a field needs to know of the training rows that it is given a block of."""

    n_rows: int  # in all blocks
    seed: int
    stream: int = 0  # differs for each column and block
    n_earlier: int = 0  # rows in the tables before this one


@dataclass(frozen=True)
class Field:
    """The slots are, in order: `RARE`, the bins, the coarse bins, and one for each known key.

    A value takes its key's slot, or else its number's bin, or else `RARE`. Where there are coarse
    bins, a number has a second entry in one of them. The method "value" has one bin, whose entries
    carry the standardised number. "hash" has only its `hash_size` slots.
    """

    method: Method
    known: KeySet = field(default_factory=lambda: KeySet(np.empty(0, dtype=np.uint64)))
    edges: Array = field(default_factory=lambda: np.empty(0))
    coarse_edges: Array = field(default_factory=lambda: np.empty(0))
    hash_size: int = 0
    centre: float = 0.0
    spread: float = 1.0
    rare_share: float = 0.0  # of the training values

    @property
    def n_bins(self) -> int:
        return 0 if self.method in ("category", "hash") else len(self.edges) + 1

    @property
    def n_coarse_bins(self) -> int:
        return len(self.coarse_edges) and len(self.coarse_edges) + 1

    @property
    def n_features(self) -> int:
        return self.hash_size or 1 + self.n_bins + self.n_coarse_bins + len(self.known)

    def encode(self, values: Values, draw: Draw | None = None) -> Entries:
        """The entries of these values. Training rows come with a `draw`."""
        if self.method == "hash":
            slots = (values.keys % np.uint64(self.hash_size)).astype(np.int32)
            return Entries(slots, 0, len(values))
        slots = self._find_slots(values)
        n_rare = int(np.count_nonzero(slots == RARE))
        if draw:
            self._disguise(values, slots, draw)
        entries = Entries(slots, n_rare, len(values))
        if self.method == "value":
            with np.errstate(over="ignore"):
                sizes = np.where(slots == 1, (values.numbers - self.centre) / self.spread, 1)
            return entries._replace(sizes=sizes.clip(-LARGEST_SIZE, LARGEST_SIZE))
        return self._add_coarse_bins(values, entries) if self.n_coarse_bins else entries

    def _find_slots(self, values: Values) -> Array:
        places = self.known.find(values.keys)
        if self.method == "category":
            return places + 1
        first_known = self.n_features - len(self.known)
        return np.where(
            places == ABSENT, find_bins(self.edges, values.numbers), places + first_known
        )

    def _disguise(self, values: Values, slots: Array, draw: Draw) -> None:
        """Treat a few random training cells as unseen, so that the slots for unseen ones learn."""
        rare_share = min(_RARE_SHARE, _ENOUGH_RARE_ROWS / draw.n_rows) - self.rare_share
        # A table's share may be far below one cell, so each carries on from the earlier ones'.
        n_rare = max(
            0, math.floor(rare_share * len(slots) + (rare_share * draw.n_earlier + 0.5) % 1)
        )
        n_binned = int(BINNED_SHARE * len(slots)) if self.method == "integer" else 0
        key = mix(np.uint64(draw.seed), np.array([draw.stream], dtype=np.uint64))
        rows = mix(key, np.arange(n_binned + n_rare, dtype=np.uint64)) % np.uint64(len(slots))
        binned, rare = rows[:n_binned], rows[n_binned:]
        slots[binned] = find_bins(self.edges, values.numbers[binned])
        slots[rare] = RARE

    def _add_coarse_bins(self, values: Values, fine: Entries) -> Entries:
        coarse = find_bins(self.coarse_edges, values.numbers)
        has_two = (coarse != RARE) & (fine.slots != RARE)
        lengths = 1 + has_two
        seconds = lengths.cumsum()[has_two] - 1
        slots = np.repeat(fine.slots, lengths)
        sizes = np.ones(len(slots), dtype=np.float32)
        slots[seconds] = coarse[has_two] + self.n_bins
        sizes[seconds - 1], sizes[seconds] = FINE_SIZE, COARSE_SIZE
        return fine._replace(slots=slots, sizes=sizes, lengths=lengths)

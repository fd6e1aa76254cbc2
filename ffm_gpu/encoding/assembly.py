"""Put the fields' entries side by side as rows, a block of rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.keys import compiled
from ffm_gpu.rows import Rows, running_total

_TILE_ROWS = 64


class Entries(NamedTuple):
    """One field's entries in some rows."""

    slots: Array
    n_rare: int  # of the `n_values` cells or list items that the entries stand for
    n_values: int
    sizes: Array | None = None  # the entries' values; None where all are 1
    lengths: Array | None = None  # how many entries each row has; None for one a row


class GridAssembly:
    """For fields with one entry a row. Threads may add blocks at once, in any order."""

    def __init__(self, n_rows: int, starts: Array, has_sizes: bool) -> None:
        self._starts = starts
        self._features = np.empty((n_rows, len(starts)), dtype=np.int32)
        self._sizes = np.ones(self._features.shape, dtype=np.float32) if has_sizes else None

    def add(self, block: slice, entries: Sequence[Entries]) -> None:
        _transpose(
            np.stack([field.slots for field in entries]), self._starts, self._features[block]
        )
        for place, field in enumerate(entries):
            if self._sizes is not None and field.sizes is not None:
                self._sizes[block, place] = field.sizes

    def finish(self) -> Rows:
        return Rows(self._features, self._sizes)


@compiled
def _transpose(slots: Array, starts: Array, features: Array) -> None:
    """`features[:] = slots.T + starts`, in tiles that stay in the cache."""
    n_fields, n_rows = slots.shape
    for tile in range(0, n_rows, _TILE_ROWS):
        for field in range(n_fields):
            for row in range(tile, min(tile + _TILE_ROWS, n_rows)):
                features[row, field] = slots[field, row] + starts[field]


class SparseAssembly:
    """Like `GridAssembly`, for where some field has lists. It needs at least one row."""

    def __init__(self, starts: Array) -> None:
        self._starts = starts
        self._blocks: dict[int, tuple[Array, ...]] = {}

    def add(self, block: slice, entries: Sequence[Entries]) -> None:
        counts: list[Any] = [1 if field.lengths is None else field.lengths for field in entries]
        lengths = sum(counts)
        offsets = running_total(lengths)
        features, fields = (np.empty(offsets[-1], dtype=np.int32) for _ in range(2))
        sizes, next_free = np.ones(offsets[-1], dtype=np.float32), offsets[:-1]
        for number, (field, count) in enumerate(zip(entries, counts, strict=True)):
            places = next_free
            if field.lengths is not None:
                shifts = next_free - running_total(count)[:-1]
                places = np.repeat(shifts, count) + np.arange(len(field.slots))
            features[places], fields[places] = field.slots + self._starts[number], number
            if field.sizes is not None:
                sizes[places] = field.sizes
            next_free = next_free + count
        self._blocks[block.start] = lengths, features, sizes, fields

    def finish(self) -> Rows:
        blocks = (self._blocks[start] for start in sorted(self._blocks))
        lengths, features, sizes, fields = map(np.concatenate, zip(*blocks, strict=True))
        return Rows(features, sizes, running_total(lengths), fields, longest=int(lengths.max()))

"""Number the fields and features that occur, so that a model's size follows their count."""

from typing import Any

import numpy as np

from ffm_gpu.arrays import Array, beside, move, namespace
from ffm_gpu.rows import HOLE, Rows


class Numbering:
    """Maps the ids in the sorted host array `ids` to 0, 1, 2, ... and all others to `HOLE`."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids
        self._end = int(ids[-1]) + 1 if len(ids) else 0
        self._lookup: Array | None = None  # built on the model's device, at the first use

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbering, (self.ids,)

    @classmethod
    def of(cls, occurrences: Array) -> "Numbering":
        with beside(occurrences) as xp:
            end = int(occurrences.max()) + 1 if occurrences.size else 0
            if _suits_a_table(end, occurrences.size // 8):
                seen = xp.zeros(end + 1, dtype=bool)  # HOLE lands in the extra cell.
                seen[occurrences.ravel()] = True
                ids = xp.flatnonzero(seen[:end])
            else:
                ids = xp.unique(occurrences)
                ids = ids[ids != HOLE]
            return cls(move(ids, np, np.int64))

    def keeps(self, n_ids: int) -> bool:
        """Whether the ids are exactly 0 to `n_ids` - 1, and so are their own numbers."""
        return len(self) == self._end == n_ids

    def number(self, ids: Array) -> Array:
        """An int32 array shaped like `ids`."""
        xp = namespace(ids)
        if not _suits_a_table(self._end, len(self)):
            if self._lookup is None:
                self._lookup = move(self.ids, xp)
            places = xp.searchsorted(self._lookup[:-1], ids.astype(xp.int64, copy=False))
            return xp.where(self._lookup[places] == ids, places, HOLE).astype(xp.int32)
        if self._lookup is None:
            self._lookup = xp.full(self._end + 1, HOLE, dtype=xp.int32)
            self._lookup[move(self.ids, xp)] = xp.arange(len(self), dtype=xp.int32)
        if ids.size and int(ids.max()) > self._end:
            ids = xp.minimum(ids, self._end)
        return self._lookup[ids]


def _suits_a_table(end: int, n_ids: int) -> bool:
    """Whether a cell for every id below `end` is little beside the records of `n_ids` ids."""
    return end < min(2**31, 2**24 + 32 * n_ids)


class Vocabulary:
    """The ids that a model knows."""

    def __init__(self, fields: Numbering, features: Numbering) -> None:
        self.fields, self.features = fields, features

    @classmethod
    def of(cls, rows: Rows) -> "Vocabulary":
        fields = rows.fields
        if rows.is_grid:
            with beside(rows.features) as xp:
                fields = xp.arange(rows.features.shape[1])
                if rows.values is not None and len(rows):  # Only such a grid can have holes.
                    fields = fields[rows.features.max(axis=0) != HOLE]
        return cls(Numbering.of(fields), Numbering.of(rows.features))

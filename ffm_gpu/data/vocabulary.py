"""Number the fields and features that occur, so that a model's size follows their count."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.utils.arrays import Array, beside, largest, map_blocks, move, namespace
from ffm_gpu.utils.hashing import Purpose, derive_key

LookUp = Callable[[Array], Array]


class IdIndex:
    """Maps the ids in the sorted host array `ids` to 0, 1, 2, ... and all others to `PADDING`."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids
        self._end = int(ids[-1]) + 1 if len(ids) else 0
        self._look_up: LookUp | None = None  # built on the model's device, at the first use

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdIndex, (self.ids,)

    def __or__(self, other: "IdIndex") -> "IdIndex":
        return IdIndex(_distinct(np.concatenate([self.ids, other.ids])))

    @classmethod
    def of(cls, occurrences: Array, n_threads: int) -> "IdIndex":
        with beside(occurrences) as xp:
            flat, end = occurrences.ravel(), largest(occurrences, n_threads) + 1
            if _suits_a_table(end, flat.size // 8):
                seen = xp.zeros(end + 1, dtype=bool)  # PADDING lands in the extra cell.

                def mark(block: slice) -> None:
                    ids = flat[block]
                    seen[ids[~seen.take(ids)]] = True  # Looking first spares a hot id's line.

                map_blocks(mark, flat, n_threads)
                ids = xp.flatnonzero(seen[:end])
            else:
                parts = map_blocks(lambda block: _distinct(flat[block]), flat, n_threads)
                ids = _distinct(xp.concatenate(parts))
                ids = ids[ids != PADDING]
            return cls(move(ids, np, np.int64))

    def keeps(self, n_ids: int) -> bool:
        """Whether the ids are exactly 0 to `n_ids` - 1, and so are their own numbers."""
        return len(self) == self._end == n_ids

    def number(self, ids: Array, n_threads: int) -> Array:
        """Each id's number, or `PADDING` if it is unknown, as an int32 array shaped like `ids`."""
        xp = namespace(ids)
        if self._look_up is None:
            build = _index_ids if _suits_a_table(self._end, len(self)) else _hash_ids
            self._look_up = build(self.ids, np.arange(len(self), dtype=np.int32), xp)
        look_up, flat, numbers = self._look_up, ids.ravel(), xp.empty(ids.size, dtype=xp.int32)

        def fill(block: slice) -> None:
            numbers[block] = look_up(flat[block])

        map_blocks(fill, flat, n_threads)
        return numbers.reshape(ids.shape)


def _index_ids(ids: Array, numbers: Array, xp: Any) -> LookUp:
    """A table with a cell for every id up to the last, and one for all others."""
    table = np.full(ids[-1] + 2, PADDING, dtype=np.int32)
    table[ids] = numbers
    table = move(table, xp)
    return lambda queries: table.take(xp.minimum(queries, len(table) - 1))


def _hash_ids(ids: Array, numbers: Array, xp: Any, level: int = 0) -> LookUp:
    """A hash table whose collisions go to a smaller one, so that whole arrays probe at once."""
    n_bits = (2 * len(ids)).bit_length()
    multiplier, shift = np.uint64(derive_key(0, Purpose.HASH, level) | 1), np.uint64(64 - n_bits)

    def find_cells(keys: Array) -> Array:
        return ((keys.view(np.uint64) * multiplier) >> shift).view(np.int64)

    cells = find_cells(ids)
    keys, table = np.full(2**n_bits, PADDING), np.full(2**n_bits, PADDING, dtype=np.int32)
    keys[cells] = ids
    won = keys[cells] == ids
    table[cells[won]] = numbers[won]
    overflow = None if won.all() else _hash_ids(ids[~won], numbers[~won], xp, level + 1)
    keys, table = move(keys, xp), move(table, xp)

    def look_up(queries: Array) -> Array:
        queries = queries.astype(np.int64, copy=False)
        cells = find_cells(queries)
        found, missed = table.take(cells), xp.flatnonzero(keys.take(cells) != queries)
        found[missed] = overflow(queries[missed]) if overflow and len(missed) else PADDING
        return found

    return look_up


def _distinct(ids: Array) -> Array:
    """`unique` by sorting, which on integers is several times as fast as NumPy's hashing."""
    xp = namespace(ids)
    ids = xp.sort(ids)
    return xp.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def _suits_a_table(end: int, n_ids: int) -> bool:
    """Whether a cell for every id below `end` is little beside the records of `n_ids` ids."""
    return end < min(2**31 - 1, 2**24 + 32 * n_ids)


class Vocabulary:
    """The ids that a model knows.

    A model that forgets numbers its training rows from 1 to `n_rows_seen`, through all its fits.
    `last_rows` then has the last row in which each feature occurred.
    """

    def __init__(
        self,
        fields: IdIndex,
        features: IdIndex,
        last_rows: Array | None = None,
        n_rows_seen: int = 0,
    ) -> None:
        self.fields, self.features = fields, features
        self.last_rows, self.n_rows_seen = last_rows, n_rows_seen

    def __or__(self, other: "Vocabulary") -> "Vocabulary":
        return Vocabulary(self.fields | other.fields, self.features | other.features)

    @classmethod
    def of_blocks(cls, blocks: Iterable[Dataset], n_threads: int) -> "Vocabulary":
        """Collect the ids that occur in any block.

        Parts of like size are merged, so that the time follows the rows, not rows times ids.
        """
        parts: list[Vocabulary] = []
        for block in blocks:
            parts.append(cls.of(block.rows, n_threads))
            while len(parts) > 1 and len(parts[-2].features) <= 2 * len(parts[-1].features):
                parts.append(parts.pop() | parts.pop())
        return reduce(cls.__or__, parts)

    @classmethod
    def of(cls, rows: Rows, n_threads: int) -> "Vocabulary":
        fields = rows.fields
        if rows.is_grid:
            with beside(rows.features) as xp:
                fields = xp.arange(rows.features.shape[1])
                if rows.values is not None and len(rows):  # Only such a grid can have padding.
                    fields = fields[rows.features.max(axis=0) != PADDING]
        return cls(IdIndex.of(fields, n_threads), IdIndex.of(rows.features, n_threads))

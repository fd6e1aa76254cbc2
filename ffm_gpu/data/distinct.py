"""A column as its distinct cells and an id for each row, so that each cell is read only once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled

FEWEST_ROWS = 4096
"""Fewer rows are read sooner than they are hashed."""

_MOST_DISTINCT_SHARE = 0.75  # of so many first cells; those that hardly recur are not worth a hash
_ALL = slice(None)


class RowIds(NamedTuple):
    """Which of some items each row has. By default, row `r` has item `r`."""

    places: Array | None = None  # int32, for each row
    counts: Array | None = None  # int64, for each item: how many rows have it

    def spread(self, items: Array, rows: slice | Array = _ALL) -> Array:
        """Give the item of each of these rows."""
        return items[rows] if self.places is None else items.take(self.places[rows], mode="clip")

    def count(self, mask: Array) -> int:
        """Count the rows whose item is in the mask."""
        return int(np.count_nonzero(mask) if self.counts is None else self.counts[mask].sum())

    def add_up(self, by_row: Array) -> Array:
        """Give each item's sum over its rows."""
        if self.places is None or self.counts is None:
            return by_row
        return _add_up(self.places, by_row, len(self.counts))

    def find_row(self, item: int) -> int:
        """Find the first row that has this item."""
        return item if self.places is None else int((self.places == item).argmax())

    def through(self, inner: "RowIds") -> "RowIds":
        """Give the rows' ids among further items, of which these items are the `inner` rows."""
        if self.places is None or inner.places is None:
            return inner if self.places is None else self
        counts = np.bincount(inner.places, self.counts).astype(np.int64)
        return RowIds(self.spread(inner.places), counts)


class Distinct(NamedTuple):
    """A column's cells in the order of their first rows. A few may be there twice.

    A column that is short, nested or hardly ever repeats a cell keeps one for each row.
    """

    cells: pa.Array  # as `arrow.whole` gives them
    ids: RowIds
    type: pa.DataType  # that the column has
    parsed: dict[Any, Any] | None = None  # where a reader may keep its results, if they are small

    @classmethod
    def of(cls, cells: pa.Array | pa.ChunkedArray) -> "Distinct":
        chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
        if len(cells) >= FEWEST_ROWS and pa.types.is_dictionary(cells.type):
            return cls.of_chunks(chunks, cells.type)
        if len(cells) >= FEWEST_ROWS and not pa.types.is_timestamp(cells.type):
            with suppress(pa.ArrowNotImplementedError, pa.ArrowCapacityError):
                head = cells[:FEWEST_ROWS]
                if len(head.unique()) <= _MOST_DISTINCT_SHARE * len(head):
                    return cls.of(cells.dictionary_encode())._replace(type=cells.type)
        return cls(arrow.whole(cells), RowIds(), cells.type)

    @classmethod
    def of_chunks(cls, chunks: Sequence[pa.Array], kind: pa.DataType) -> "Distinct":
        """Take the chunks of a column of this type, which may be dictionaries of it."""
        if not any(pa.types.is_dictionary(chunk.type) for chunk in chunks):
            return cls.of(pa.chunked_array(chunks, kind))
        places, start, n_found = np.empty(sum(map(len, chunks)), np.int32), 0, 0
        found, counts = [], []
        for dictionary, run in _group_by_dictionary(chunks):
            new_ids = np.full(len(dictionary) + 1, -1, np.int32)  # The last is that of null.
            sources, own_counts = np.empty_like(new_ids), np.zeros(len(new_ids), np.int64)
            n_own = 0
            for indices in run:
                own = places[start : (start := start + len(indices))]
                n_own = _renumber(indices, new_ids, sources, own_counts, n_own, n_found, own)
            sources, n_found = sources[:n_own], n_found + n_own
            found.append(
                arrow.whole(dictionary).take(arrow.with_nulls(sources, sources == len(dictionary)))
            )
            counts.append(own_counts[sources])
        cells = arrow.whole(pa.chunked_array(found))
        return cls(cells, RowIds(places, np.concatenate(counts)), kind)

    def take(self, rows: Array) -> "Distinct":
        if self.ids.places is None:
            return Distinct(arrow.take(self.cells, rows), self.ids, self.type)
        indices = arrow.from_numpy(self.ids.places[rows])
        return self.of_chunks([pa.DictionaryArray.from_arrays(indices, self.cells)], self.type)

    def decode(self) -> pa.Array:
        """Give a cell for each row."""
        return self.cells if self.ids.places is None else arrow.take(self.cells, self.ids.places)


def _group_by_dictionary(chunks: Sequence[pa.Array]) -> list[tuple[pa.Array, list[Array]]]:
    """Give each dictionary with the indices of the chunks that share it. Null's is its length."""
    groups: list[tuple[pa.Array, list[Array]]] = []
    for chunk in chunks:
        chunk = chunk if pa.types.is_dictionary(chunk.type) else chunk.dictionary_encode()
        dictionary, cells = chunk.dictionary, arrow.cast(chunk.indices, pa.int32())
        indices = arrow.numbers_of(cells, np.int32)
        if cells.null_count:
            indices = np.where(arrow.nulls_of(cells), np.int32(len(dictionary)), indices)
        indices.flags.writeable = False  # Numba would compile for each kind.
        if not (groups and _locate(dictionary) == _locate(groups[-1][0])):
            groups.append((dictionary, []))
        groups[-1][1].append(indices)
    return groups


def _locate(cells: pa.Array) -> object:
    """Give a key that two arrays share if they are the same memory."""
    return cells.offset, len(cells), [buffer and buffer.address for buffer in cells.buffers()]


@compiled
def _renumber(
    indices: Array,
    new_ids: Array,
    sources: Array,
    counts: Array,
    n_found: int,
    first_id: int,
    places: Array,
) -> int:
    """Number the indices as they first occur, count them, and give how many there are by now."""
    last = np.uint32(len(new_ids) - 1)
    for row in range(len(indices)):
        index = min(np.uint32(indices[row]), last)  # A damaged file may have any.
        if new_ids[index] < 0:
            new_ids[index], sources[n_found] = first_id + n_found, index
            n_found += 1
        places[row] = new_ids[index]
        counts[index] += 1
    return n_found


@compiled
def _add_up(places: Array, by_row: Array, n_items: int) -> Array:
    sums = np.zeros(n_items)
    for row in range(len(places)):
        sums[np.uint32(places[row])] += by_row[row]
    return sums

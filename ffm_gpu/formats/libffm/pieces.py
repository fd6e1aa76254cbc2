"""Hold the rows of each block until all are counted, then join them in little more memory."""

import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.rows import Rows, arrange

_SLAB_BYTES = 2**25  # From this size on, malloc always returns freed memory to the system.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Piece:
    """The rows of one block, in the layout that `arrange` gives them."""

    rows: Rows
    labels: Array
    n_entries: int
    n_lines: int


class Slabs:
    """Copies arrays into large allocations, each of which is freed with its last array.

    The heap would keep the memory of small arrays, and so double the peak of a join.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = np.empty(0, dtype=np.uint8)

    def keep(self, array: Array | None, dtype: Any = None) -> Array | None:
        """A copy of `array`, as `dtype` if that is given."""
        if array is None:
            return None
        dtype = np.dtype(dtype or array.dtype)
        size = array.size * dtype.itemsize
        with self._lock:
            if len(self._free) < size:
                self._free = np.empty(max(size, _SLAB_BYTES), dtype=np.uint8)
            room, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        copy = room.view(dtype).reshape(array.shape)
        copy[...] = array
        return copy


def join(pieces: list[Piece], pool: Executor) -> tuple[Rows, Array]:
    """The rows and labels of all `pieces`. Empties that list, to free each piece once it is copied.

    The layout is the one that `arrange` would give the whole. That follows from the pieces' own
    layouts where they agree, so only a file whose blocks differ is arranged again.
    """
    row_shapes = {piece.rows.features.shape[1:] for piece in pieces}
    is_grid = len(row_shapes) == 1 and pieces[0].rows.is_grid
    sizes = [(len(piece.rows), piece.n_entries) for piece in pieces]
    starts = np.cumsum([(0, 0), *sizes], axis=0).tolist()
    n_rows, n_entries = starts.pop()

    labels = np.empty(n_rows, dtype=np.float64)
    id_type = np.result_type(np.int32, *{piece.rows.features.dtype for piece in pieces})
    if is_grid:
        shape = (n_rows, pieces[0].rows.features.shape[1])
        has_values = any(piece.rows.values is not None for piece in pieces)
        whole = Rows(np.empty(shape, id_type), np.empty(shape, np.float32) if has_values else None)
    else:
        whole = Rows(
            features=np.empty(n_entries, dtype=id_type),
            values=np.empty(n_entries, dtype=np.float32),
            offsets=np.zeros(n_rows + 1, dtype=np.int64),
            fields=np.empty(n_entries, dtype=np.int32),
        )

    def place(piece: Piece, start: list[int]) -> None:
        first_row, first_entry = start
        labels[first_row : first_row + len(piece.labels)] = piece.labels
        if is_grid:
            _place_cells(piece.rows, whole, first_row)
        else:
            _place_entries(piece.rows, whole, first_row, first_entry)

    list(pool.map(place, _drain(pieces), starts))
    return arrange(*whole.entries()) if len(row_shapes) > 1 else whole, labels


def _place_cells(part: Rows, whole: Rows, first_row: int) -> None:
    rows = slice(first_row, first_row + len(part))
    whole.features[rows] = part.features
    if whole.values is not None:
        whole.values[rows] = part.unit if part.values is None else part.values


def _place_entries(part: Rows, whole: Any, first_row: int, first_entry: int) -> None:
    offsets, *columns = part.entries()
    whole.offsets[first_row + 1 : first_row + len(offsets)] = first_entry + offsets[1:]
    for target, column in zip((whole.fields, whole.features, whole.values), columns, strict=True):
        target[first_entry : first_entry + len(column)] = column


def _drain(pieces: list[Piece]) -> Iterator[Piece]:
    pieces.reverse()
    while pieces:
        yield pieces.pop()

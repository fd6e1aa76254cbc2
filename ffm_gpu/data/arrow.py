"""Move arrays between Arrow and NumPy through their buffers.

Arrow's own conversions import pandas wherever it is installed, which takes longer than a small fit.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.utils.arrays import Array

_TEXT = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}
_BINARY = {kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))}


def is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXT


def is_binary(kind: pa.DataType) -> bool:
    return kind.id in _BINARY


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind))


def cast(cells: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Cast the cells, unless they have that type: Arrow takes microseconds even then."""
    return cells if cells.type == kind else cells.cast(kind)


def whole(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The cells in one piece, with dictionaries decoded and text as `large_string`."""
    if isinstance(cells, pa.ChunkedArray):
        if cells.num_chunks == 1:
            return whole(cells.chunk(0))
        if is_text(cells.type):  # One call for all chunks, of which a file's block has many.
            cells = cast(cells, pa.large_string())
        pieces = cells.chunks or [pa.nulls(0, cells.type)]
        if pa.types.is_dictionary(cells.type):
            pieces = [whole(piece) for piece in pieces]
        return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)
    if pa.types.is_dictionary(cells.type):
        return whole(cells.dictionary).take(cells.indices)
    return cast(cells, pa.large_string()) if is_text(cells.type) else cells


def numbers_of(cells: pa.Array, dtype: type | str) -> Array:
    """A view of fixed-width cells as `dtype`. It holds anything where they are null."""
    numbers = np.frombuffer(cells.buffers()[1] or b"", dtype, cells.offset + len(cells))
    return numbers[cells.offset :]


def _flags_of(cells: pa.Array) -> Array:
    """Boolean cells, none of them null, as a new array."""
    bits = np.frombuffer(cells.buffers()[1] or b"", np.uint8)
    flags = np.unpackbits(bits, count=cells.offset + len(cells), bitorder="little")
    return flags[cells.offset :].view(bool)


def match(text: pa.Array, pattern: str) -> Array:
    """Whether each cell holds the regular expression."""
    return _flags_of(pc.match_substring_regex(text, pattern))


def nulls_of(cells: pa.Array) -> Array:
    return _flags_of(cells.is_null()) if cells.null_count else np.zeros(len(cells), dtype=bool)


def bytes_of(cells: pa.Array) -> tuple[Array, Array]:
    """`(offsets, text)` of `large_string` or `large_binary` cells."""
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64, cells.offset + len(cells) + 1)[cells.offset :]
    data = np.frombuffer(text or b"", np.uint8)
    bounds.flags.writeable = data.flags.writeable = False  # Numba would compile for each kind.
    return bounds, data


def from_numpy(numbers: Array) -> pa.Array:
    """Integers or floats as Arrow cells."""
    dtype = np.float64 if numbers.itemsize > 8 else numbers.dtype.newbyteorder("=")
    numbers = np.ascontiguousarray(numbers, dtype)
    buffer = pa.py_buffer(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def with_nulls(numbers: Array, is_null: Array) -> pa.Array:
    cells, valid = from_numpy(numbers), pa.py_buffer(np.packbits(~is_null, bitorder="little"))
    return pa.Array.from_buffers(cells.type, len(cells), [valid, cells.buffers()[1]])


def take(cells: pa.Array, rows: Array) -> pa.Array:
    return cells.take(from_numpy(rows))


def select(cells: pa.Array, mask: Array) -> pa.Array:
    return cells if mask.all() else take(cells, np.flatnonzero(mask))


def from_bytes(offsets: Array, text: bytes) -> pa.Array:
    """The inverse of `bytes_of`."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def from_words(words: list[str]) -> pa.Array:
    encoded = [word.encode() for word in words]
    return from_bytes(np.cumsum([0, *map(len, encoded)]), b"".join(encoded))

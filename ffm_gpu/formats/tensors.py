"""The safetensors container, written with aligned tensors and read as a memory map.

The library of that name offers neither: it orders tensors by type, and copies what it reads.
"""

import json
import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64

from ffm_gpu.formats.mapping import MappedFile
from ffm_gpu.params import check_integer
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike

CHECKSUM = "checksum"
"""The last tensor: a digest of the header, then one of every byte before this tensor."""

_DIGEST_BYTES = 8
_DTYPES = {
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "I32": "<i4",
    "I64": "<i8",
    "U64": "<u8",
    "U8": "u1",
}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_PREFIX_BYTES = 8  # They hold the length of the header.
_MOST_HEADER_BYTES = 100_000_000
_CACHE_LINE = 64  # bytes
_BYTES_PER_WRITE = 2**24


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose rows are made as they are read, so that it is never in memory whole."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Any], Array]  # takes a slice within the first axis, or an array of indices

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, slice):
            rows = slice(*rows.indices(self.shape[0]))
        return move(self.read(rows), np, self.dtype)


def write_tensors(tensors: dict[str, Array], file: BinaryIO, metadata: dict[str, str]) -> None:
    """Write tensors and metadata as a safetensors file that ends in a checksum.

    Tensors whose size is a multiple of 64 bytes start on a cache line, others on an item.

    A tensor is read in slices of its first axis, so it may lie on a GPU or be made on demand.
    """
    header: dict[str, Any] = {_METADATA: metadata}
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _CACHE_LINE))
    end = 0
    for name in names:
        tensor = tensors[name]
        span = end, (end := end + tensor.nbytes)
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    size = 2 * _DIGEST_BYTES
    header[CHECKSUM] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_PREFIX_BYTES + len(text)) % _CACHE_LINE)
    text = len(text).to_bytes(_PREFIX_BYTES, "little") + text
    checksum = xxh3_64(text)
    file.write(text)
    for name in names:
        tensor = tensors[name]
        n_rows = tensor.shape[0]
        size = max(1, _BYTES_PER_WRITE * n_rows // max(1, tensor.nbytes))
        for start in range(0, n_rows, size):
            block = move(tensor[start : start + size], np).ravel().data
            checksum.update(block)
            file.write(block)
    file.write(xxh3_64(text).digest() + checksum.digest())


def check_header(contents: MappedFile) -> None:
    """Compare the header with its checksum. Raises ValueError on a fault."""
    digest = xxh3_64(contents[: _find_header_end(contents)]).digest()
    if digest != contents[-2 * _DIGEST_BYTES : -_DIGEST_BYTES]:
        raise ValueError("its header is damaged, and fails its checksum")


def check_bytes(contents: MappedFile) -> None:
    """Compare the whole file with its checksum. Raises ValueError on a fault."""
    checksum, covered = xxh3_64(), np.frombuffer(contents, np.uint8)[: -2 * _DIGEST_BYTES]
    for start in range(0, len(covered), _BYTES_PER_WRITE):
        checksum.update(covered[start : start + _BYTES_PER_WRITE].data)
        release_pages(covered)
    if checksum.digest() != contents[-_DIGEST_BYTES:]:
        raise ValueError("it is damaged, and fails its checksum")


def release_pages(tensor: Array) -> None:
    """Let go of what has been read of a tensor's file, so that a copy of it is not held twice."""
    while isinstance(tensor, np.ndarray):
        tensor = tensor.base
    if isinstance(tensor, memoryview) and hasattr(tensor.obj, "madvise"):
        with suppress(OSError):  # Locked pages stay.
            tensor.obj.madvise(mmap.MADV_DONTNEED)


def map_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str], MappedFile]:
    """Read-only views of the tensors, the metadata, and the map. Only the header is read.

    The views keep the file's contents alive, even if another file takes its name. Call this under
    `refusing_faults`.
    """
    with Path(path).open("rb") as file:
        contents = MappedFile(file)
    start = _find_header_end(contents)
    header = json.loads(contents[_PREFIX_BYTES:start])
    metadata = header.pop(_METADATA, None) or {}

    tensors, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"its tensor {name!r} has the type {entry['dtype']}")
        dtype = np.dtype(_DTYPES[entry["dtype"]])
        shape = [check_integer(f"a size of {name!r}", size, least=0) for size in entry["shape"]]
        span = [end, end := end + math.prod(shape) * dtype.itemsize]
        if entry["data_offsets"] != span or (start + span[0]) % dtype.itemsize:
            raise ValueError(f"its tensor {name!r} is out of place")
        if start + end > len(contents):
            raise ValueError(f"it ends after {len(contents):,} bytes, within the tensor {name!r}")
        flat = np.frombuffer(contents, dtype, math.prod(shape), start + span[0])
        tensors[name] = flat.reshape(shape)
    if start + end < len(contents):
        raise ValueError("it goes on after its last tensor")
    return tensors, metadata, contents


def _find_header_end(contents: MappedFile) -> int:
    end = _PREFIX_BYTES + int.from_bytes(contents[:_PREFIX_BYTES], "little")
    if end > min(len(contents), _MOST_HEADER_BYTES):
        raise ValueError("it has no whole safetensors header")
    return end

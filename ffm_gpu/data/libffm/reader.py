"""Read libffm text into Datasets, on all cores.

A file is cut into *chunks* of whole lines. Threads fetch and parse them in any order, and the rows
of each come back in the file's order, as one block.
"""

import codecs
import io
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.rows import Rows, arrange
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import explain_long_line, find_line_limit
from ffm_gpu.data.compression import UnpackError, is_compressed, open_unpacked
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.libffm.parsing import (
    FIRST_ENTRIES,
    FIRST_TOKEN,
    MARGIN,
    diagnose,
    is_label,
    lacks_fields,
    parse,
)
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import PathLike
from ffm_gpu.utils.threads import count_threads, map_ahead

_ARENA_BYTES = 2**25  # From this size on, malloc always returns freed memory to the system.
_ALIGNMENT = 64
_BYTES_PER_THREAD = 2**25  # of a budget: its scratch arrays, and the chunks that it is ahead by

CHUNK_BYTES = 2**21
"""Large enough to dwarf the Python around a chunk, and small enough to stay in cache."""

# A CR counts only once the next byte is in sight, so that no cut falls inside a CRLF.
_LINE_BREAK = re.compile(rb"\n|\r(?=[^\n])")


class _ChunkError(Exception):
    """A fault in a chunk, after `n_lines` good lines. Only the reader knows where a chunk began."""

    def __init__(self, complaint: str, n_lines: int = 0) -> None:
        super().__init__(complaint)
        self.n_lines = n_lines


class _Chunk(NamedTuple):
    """Whole lines of text. `fetch(buffer)` copies them into an array of `size` bytes."""

    size: int
    fetch: Callable[[Array], None]


def read_libffm(path: PathLike, n_jobs: int | None = None) -> Dataset:
    """Read lines of `label field:feature:value ...`. Either every line has a label or none has.

    Parameters
    ----------
    path : str or path
        A file or a pipe. A name that ends in .gz, .bz2, .xz, .zst, .lz4 or .zip is unpacked, which
        one thread has to do.
    n_jobs : int, optional
        Threads to parse with; all cores by default. The result does not depend on it.

    Raises
    ------
    DataError
        Names the first bad line, what is wrong with it and the remedy.
    """
    n_threads = count_threads(n_jobs)
    return join(list(read_blocks([path], n_threads)), n_threads)


def read_libsvm(path: PathLike, n_jobs: int | None = None) -> Dataset:
    """Read the text of libsvm and libFM, `label feature:value ...`, for `field_aware=False`.

    All entries get the field 0. Otherwise it is like `read_libffm`, whose text it also takes.
    """
    n_threads = count_threads(n_jobs)
    return join(list(read_blocks([path], n_threads, needs_fields=False)), n_threads)


def read_blocks(
    paths: Iterable[PathLike], n_threads: int, n_bytes: int = sys.maxsize, needs_fields: bool = True
) -> Iterator[Dataset]:
    """Each file's rows in one or more blocks, parsed within a budget of `n_bytes`.

    Unless it `needs_fields`, a file may be libsvm text, which its first entries show.
    """
    n_threads = max(1, min(n_threads, n_bytes // _BYTES_PER_THREAD))
    arena, line_limit = _Arena(n_bytes // 16), find_line_limit(n_bytes)
    for path in paths:
        yield from _read_file(os.fspath(path), n_threads, arena, needs_fields, line_limit)


class _Arena:
    """Copies arrays into large allocations, each of which is freed with its last array.

    The heap would copy the memory of small arrays, and so double the peak of a join.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._free = np.empty(0, dtype=np.uint8)

    def copy(self, array: Array | None, dtype: Any = None) -> Array | None:
        """A copy of `array`, as `dtype` if that is given."""
        if array is None:
            return None
        dtype = np.dtype(dtype or array.dtype)
        size = array.size * dtype.itemsize
        with self._lock:
            if len(self._free) < size:
                memory = np.empty(max(size, _ARENA_BYTES), dtype=np.uint8)
                self._free = memory[: max(size, self._most_bytes)]  # Untouched pages cost nothing.
            room, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        result = room.view(dtype).reshape(array.shape)
        result[...] = array
        return result


def _read_file(
    source: str, n_threads: int, arena: _Arena, needs_fields: bool, line_limit: int
) -> Iterator[Dataset]:
    """Parse one file into blocks. They come in order, so an error names the first bad line."""
    line, first_row = 1, 0
    with _open_chunks(source, line_limit) as chunks:
        entries, chunks = (None, chunks) if needs_fields else _find_first(FIRST_ENTRIES, chunks)
        has_fields = not (entries and lacks_fields(entries[0]))
        token, chunks = _find_first(FIRST_TOKEN, chunks)
        labelled = token is not None and is_label(token[1], has_fields)
        parse_chunk = _ChunkParser(labelled, has_fields, arena).parse
        try:
            with closing(map_ahead(parse_chunk, chunks, n_threads)) as results:
                for rows, labels, n_lines in results:
                    if len(rows):
                        yield Dataset(rows, labels, source=source, first_row=first_row)
                    line, first_row = line + n_lines, first_row + len(rows)
        except _ChunkError as error:
            raise DataError(f"{source} line {line + error.n_lines}: {error}") from None
    if first_row == 0:
        yield replace(Dataset.from_rows([]), source=source)


def _find_first(
    pattern: re.Pattern[bytes], chunks: Iterator[_Chunk]
) -> tuple[re.Match[bytes] | None, Iterator[_Chunk]]:
    """The first match, and all the chunks again."""
    seen, match = [], None
    for chunk in chunks:
        seen.append(chunk)
        text = np.empty(chunk.size, dtype=np.uint8)
        try:
            chunk.fetch(text)
        except _ChunkError:
            break  # It fails again when it is parsed, where its line is known.
        if match := pattern.search(text.data):
            break
    return match, chain(seen, chunks)


@contextmanager
def _open_chunks(path: PathLike, line_limit: int) -> Iterator[Iterator[_Chunk]]:
    """Give the chunks of a file, a pipe or a compressed file, without any byte order mark."""
    with open_unpacked(path) as file:
        is_plain = not is_compressed(path) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        cut = _find_ranges if is_plain and hasattr(os, "preadv") else _read_in_order
        yield cut(file, line_limit)


def _find_ranges(file: io.BufferedReader, line_limit: int) -> Iterator[_Chunk]:
    """Cut a file into chunks of whole lines, and leave the reading of each to a thread."""
    size = os.fstat(file.fileno()).st_size
    start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
    while start < size:
        end = file.seek(min(start + CHUNK_BYTES, size))
        if (rest := _rest_of_line(file, line_limit)) is None:
            file.seek(start)
            yield from _refuse_last_line(file.read(end - start), line_limit)
            return
        end += len(rest)
        yield _Chunk(end - start, partial(_fetch_range, file.fileno(), start))
        start = end


def _read_in_order(file: io.BufferedReader, line_limit: int) -> Iterator[_Chunk]:
    """Read chunks one after another, from a file that cannot be read at any place."""
    mark = codecs.BOM_UTF8
    try:
        while start := file.read(CHUNK_BYTES):
            if (rest := _rest_of_line(file, line_limit)) is None:
                yield from _refuse_last_line(start.removeprefix(mark), line_limit)
                return
            text = (start + rest).removeprefix(mark)
            mark = b""
            yield _Chunk(len(text), partial(_fetch_bytes, text))
    except UnpackError as error:
        # The failure waits its turn as a chunk, so that a bad line before it is reported first.
        yield _Chunk(0, partial(_fetch_fault, str(error)))


def _refuse_last_line(text: bytes, line_limit: int) -> Iterator[_Chunk]:
    """The whole lines of `text`, and then a chunk that fails in place of the long one."""
    text = text[: max(text.rfind(b"\n"), text.rfind(b"\r")) + 1]
    yield _Chunk(len(text), partial(_fetch_bytes, text))
    yield _Chunk(0, partial(_fetch_fault, explain_long_line(line_limit)))


def _rest_of_line(file: io.BufferedReader, limit: int) -> bytes | None:
    """Like `readline`, but a lone CR ends a line too. None if it is longer than `limit`."""
    parts, size = [], 0
    while ahead := file.peek(1):
        line_break = _LINE_BREAK.search(ahead)
        parts.append(file.read(line_break.end() if line_break else len(ahead)))
        if (size := size + len(parts[-1])) > limit:
            return None
        if line_break:
            break
    return b"".join(parts)


def _fetch_range(descriptor: int, start: int, buffer: Array) -> None:
    while len(buffer):
        n_read = os.preadv(descriptor, [buffer], start)
        if n_read == 0:
            raise _ChunkError("the file shrank while it was read; read it once it is complete.")
        start, buffer = start + n_read, buffer[n_read:]


def _fetch_bytes(text: bytes, buffer: Array) -> None:
    buffer[:] = np.frombuffer(text, dtype=np.uint8)


def _fetch_fault(complaint: str, buffer: Array) -> None:
    raise _ChunkError(complaint)


class _Scratch(threading.local):
    """Each thread's working arrays. Using them again spares a page fault for every 4 KB."""

    capacity = -1

    def reserve(self, n_bytes: int) -> None:
        """Make room for a text of `n_bytes`, and for the most rows and entries that it can hold."""
        if n_bytes <= self.capacity:
            return
        self.capacity = n_bytes + n_bytes // 8
        max_rows = self.capacity // len("1\n") + 1
        max_entries = self.capacity // len("0:1 ") + 1
        self.text = np.empty(self.capacity + len(MARGIN), dtype=np.uint8)
        self.labels = np.empty(max_rows, dtype=np.float64)
        self.offsets = np.empty(max_rows + 1, dtype=np.int64)
        self.fields = np.empty(max_entries, dtype=np.int32)
        self.features = np.empty(max_entries, dtype=np.int64)
        self.values = np.empty(max_entries, dtype=np.float32)


class _ChunkParser:
    """Turns the chunks of one file into rows, on any number of threads at once."""

    def __init__(self, labelled: bool, has_fields: bool, arena: _Arena) -> None:
        self._labelled, self._has_fields = labelled, has_fields
        self._scratch = _Scratch()
        self._arena = arena

    def parse(self, chunk: _Chunk) -> tuple[Rows, Array | None, int]:
        """The rows, their labels, and the number of lines."""
        text = self._fetch(chunk)
        scratch, copy = self._scratch, self._arena.copy
        columns = (scratch.fields, scratch.features, scratch.values)
        stop, n_lines, n_rows, feature_bits, complete, all_ones = parse(
            text, self._labelled, self._has_fields, scratch.labels, scratch.offsets, *columns
        )
        if stop < len(text):
            complaint = diagnose(text.tobytes(), stop, self._labelled, self._has_fields)
            raise _ChunkError(complaint, n_lines)

        n_entries = int(scratch.offsets[n_rows])
        fields, features, values = (column[:n_entries] for column in columns)
        if complete:
            shape = (n_rows, n_entries // n_rows)
            rows = Rows(features.reshape(shape), None if all_ones else values.reshape(shape))
        else:
            rows = arrange(scratch.offsets[: n_rows + 1], fields, features, values)

        id_type = np.int32 if feature_bits <= np.iinfo(np.int32).max else np.int64
        copied = Rows(
            copy(rows.features, id_type), copy(rows.values), copy(rows.offsets), copy(rows.fields)
        )
        labels = copy(scratch.labels[:n_rows]) if self._labelled else None
        return replace(copied, longest=rows.longest), labels, n_lines

    def _fetch(self, chunk: _Chunk) -> Array:
        """The text of `chunk`, with the margin that the parser needs behind it."""
        self._scratch.reserve(chunk.size)
        buffer = self._scratch.text
        chunk.fetch(buffer[: chunk.size])
        buffer.data[chunk.size : chunk.size + len(MARGIN)] = MARGIN
        return buffer[: chunk.size]

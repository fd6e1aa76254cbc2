"""Cut a file into blocks of whole lines, which threads can fetch in any order."""

import codecs
import gzip
import io
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.formats.atomic import PathLike

BLOCK_BYTES = 2**21
"""Large enough to dwarf the Python around a block, and small enough to stay in cache."""

# A CR counts only once the next byte is in sight, so that no cut falls inside a CRLF.
_LINE_BREAK = re.compile(rb"\n|\r(?=[^\n])")

_File = io.BufferedReader | gzip.GzipFile


class BlockError(Exception):
    """A fault in a block, after `n_lines` good lines. Only the reader knows where a block began."""

    def __init__(self, complaint: str, n_lines: int = 0) -> None:
        super().__init__(complaint)
        self.n_lines = n_lines


class Block(NamedTuple):
    """Whole lines of text. `fetch(buffer)` copies them into an array of `size` bytes."""

    size: int
    fetch: Callable[[Array], None]


def is_gzip(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gz"


@contextmanager
def open_blocks(path: PathLike) -> Iterator[Iterator[Block]]:
    """Give the blocks of a file, a pipe or a gzip file, without any byte order mark."""
    file: _File
    with gzip.open(path) if is_gzip(path) else Path(path).open("rb") as file:
        is_plain = not is_gzip(path) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        yield _ranges(file) if is_plain and hasattr(os, "preadv") else _chunks(file)


def _ranges(file: _File) -> Iterator[Block]:
    """Look only for the cuts, and leave the reading to the threads."""
    size = os.fstat(file.fileno()).st_size
    start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
    while start < size:
        end = file.seek(min(start + BLOCK_BYTES, size)) + len(_rest_of_line(file))
        yield Block(end - start, partial(_fetch_range, file.fileno(), start))
        start = end


def _chunks(file: _File) -> Iterator[Block]:
    """Read in order what can be read in no other way."""
    mark = codecs.BOM_UTF8
    try:
        while chunk := file.read(BLOCK_BYTES):
            text = (chunk + _rest_of_line(file)).removeprefix(mark)
            mark = b""
            yield Block(len(text), partial(_fetch_bytes, text))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        # The failure waits its turn as a block, so that a bad line before it is reported first.
        yield Block(0, partial(_fetch_damaged, error))


def _rest_of_line(file: _File) -> bytes:
    """Like `readline`, but a lone CR ends a line too."""
    parts = []
    while ahead := file.peek(1):
        line_break = _LINE_BREAK.search(ahead)
        parts.append(file.read(line_break.end() if line_break else len(ahead)))
        if line_break:
            break
    return b"".join(parts)


def _fetch_range(descriptor: int, start: int, buffer: Array) -> None:
    while len(buffer):
        n_read = os.preadv(descriptor, [buffer], start)
        if n_read == 0:
            raise BlockError("the file shrank while it was read; read it once it is complete.")
        start, buffer = start + n_read, buffer[n_read:]


def _fetch_bytes(text: bytes, buffer: Array) -> None:
    buffer[:] = np.frombuffer(text, dtype=np.uint8)


def _fetch_damaged(error: Exception, buffer: Array) -> None:
    raise BlockError(
        f"unpacking fails at or after this line ({error}); "
        "get a whole copy, or drop the .gz if it is not a gzip file."
    )

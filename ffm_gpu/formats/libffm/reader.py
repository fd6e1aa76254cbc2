"""Read libffm text into a Dataset."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.libffm.blocks import Block, BlockError, open_blocks
from ffm_gpu.formats.libffm.diagnosis import TOKEN, diagnose
from ffm_gpu.formats.libffm.parsing import PADDING, parse
from ffm_gpu.formats.libffm.slabs import Slabs
from ffm_gpu.rows import Rows, arrange
from ffm_gpu.streaming.joining import join
from ffm_gpu.threads import count_threads, map_ahead

_BYTES_PER_THREAD = 2**25  # of a budget: its scratch arrays, and the blocks that it is ahead by


def read_libffm(path: PathLike, n_jobs: int | None = None) -> Dataset:
    """Read lines of `label field:feature:value ...`. Either every line has a label or none has.

    Parameters
    ----------
    path : str or path
        A file or a pipe. A name that ends in .gz is unpacked, which one thread has to do.
    n_jobs : int, optional
        Threads to parse with; all cores by default. The result does not depend on it.

    Raises
    ------
    DataError
        Names the first bad line, what is wrong with it and the remedy.
    """
    n_threads = count_threads(n_jobs)
    return join(list(read_blocks([path], n_threads)), n_threads)


def read_blocks(
    paths: Iterable[PathLike], n_threads: int, n_bytes: int = sys.maxsize
) -> Iterator[Dataset]:
    """Each file's rows in one or more blocks, parsed within a budget of `n_bytes`."""
    n_threads = max(1, min(n_threads, n_bytes // _BYTES_PER_THREAD))
    slabs = Slabs(n_bytes // 16)
    for path in paths:
        yield from _read_file(os.fspath(path), n_threads, slabs)


def _read_file(source: str, n_threads: int, slabs: Slabs) -> Iterator[Dataset]:
    """Blocks arrive in order, so the first fault is the first bad line."""
    line, first_row = 1, 0
    with open_blocks(source) as texts:
        labelled, texts = _starts_with_label(texts)
        parse_block = _BlockParser(labelled, slabs).parse
        try:
            with closing(map_ahead(parse_block, texts, n_threads)) as results:
                for rows, labels, n_lines in results:
                    if len(rows):
                        yield Dataset(rows, labels, source=source, first_row=first_row)
                    line, first_row = line + n_lines, first_row + len(rows)
        except BlockError as error:
            raise DataError(f"{source} line {line + error.n_lines}: {error}") from None
    if first_row == 0:
        yield replace(Dataset.from_rows([]), source=source)


def _starts_with_label(blocks: Iterator[Block]) -> tuple[bool, Iterator[Block]]:
    """Whether the first token is something other than an entry, and all the blocks again."""
    seen, token = [], None
    for block in blocks:
        seen.append(block)
        text = np.empty(block.size, dtype=np.uint8)
        try:
            block.fetch(text)
        except BlockError:
            break  # It fails again when it is parsed, where its line is known.
        if token := TOKEN.search(text.data):
            break
    return token is not None and b":" not in token.group(), chain(seen, blocks)


class _Scratch(threading.local):
    """Each thread's working arrays. Using them again spares a page fault for every 4 KB."""

    capacity = -1

    def reserve(self, n_bytes: int) -> None:
        """Make room for a text of `n_bytes`, and for the most rows and entries that it can hold."""
        if n_bytes <= self.capacity:
            return
        self.capacity = n_bytes + n_bytes // 8
        max_rows = self.capacity // len("1\n") + 1
        max_entries = self.capacity // len("0:0:1 ") + 1
        self.text = np.empty(self.capacity + len(PADDING), dtype=np.uint8)
        self.labels = np.empty(max_rows, dtype=np.float64)
        self.offsets = np.empty(max_rows + 1, dtype=np.int64)
        self.fields = np.empty(max_entries, dtype=np.int32)
        self.features = np.empty(max_entries, dtype=np.int64)
        self.values = np.empty(max_entries, dtype=np.float32)


class _BlockParser:
    """Turns the blocks of one file into rows, on any number of threads at once."""

    def __init__(self, labelled: bool, slabs: Slabs) -> None:
        self._labelled = labelled
        self._scratch = _Scratch()
        self._slabs = slabs

    def parse(self, block: Block) -> tuple[Rows, Array | None, int]:
        """The rows, their labels, and the number of lines."""
        text = self._fetch(block)
        scratch, keep = self._scratch, self._slabs.keep
        columns = (scratch.fields, scratch.features, scratch.values)
        stop, n_lines, n_rows, feature_bits, complete, all_ones = parse(
            text, self._labelled, scratch.labels, scratch.offsets, *columns
        )
        if stop < len(text):
            raise BlockError(diagnose(text.tobytes(), stop, self._labelled), n_lines)

        n_entries = int(scratch.offsets[n_rows])
        fields, features, values = (column[:n_entries] for column in columns)
        if complete:
            shape = (n_rows, n_entries // n_rows)
            rows = Rows(features.reshape(shape), None if all_ones else values.reshape(shape))
        else:
            rows = arrange(scratch.offsets[: n_rows + 1], fields, features, values)

        id_type = np.int32 if feature_bits <= np.iinfo(np.int32).max else np.int64
        kept = Rows(
            keep(rows.features, id_type), keep(rows.values), keep(rows.offsets), keep(rows.fields)
        )
        labels = keep(scratch.labels[:n_rows]) if self._labelled else None
        return replace(kept, longest=rows.longest), labels, n_lines

    def _fetch(self, block: Block) -> Array:
        """The text of `block`, with the padding that the parser needs behind it."""
        self._scratch.reserve(block.size)
        buffer = self._scratch.text
        block.fetch(buffer[: block.size])
        buffer.data[block.size : block.size + len(PADDING)] = PADDING
        return buffer[: block.size]

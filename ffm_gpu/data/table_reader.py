"""Read files as tables, whole or in blocks of bounded memory."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget, check_width, find_line_limit
from ffm_gpu.data.compression import UnpackError, is_compressed, unpack
from ffm_gpu.data.delimited import DelimitedText, find_totals
from ffm_gpu.data.dialect import (
    USUAL_DELIMITERS,
    Dialect,
    Expected,
    explain_encoding,
    find_encoding,
    sniff,
)
from ffm_gpu.data.disk_cache import TempFile
from ffm_gpu.data.distinct import FEWEST_ROWS
from ffm_gpu.data.files import Files, TextFormat, is_named_parquet
from ffm_gpu.data.json_lines import JsonLines, is_json
from ffm_gpu.data.table import CodedColumn, Place, Table, match_names
from ffm_gpu.errors import DataError
from ffm_gpu.params import MAX_FIELDS
from ffm_gpu.utils.atomic import PathLike
from ffm_gpu.utils.threads import count_threads

_PARQUET_START = b"PAR1\x15"
_ORC_START = re.compile(rb"ORC[^\0]*\0")  # Text may start with these letters, but has no zero.
_Format = Literal["parquet", "packed parquet", "orc", "json", "text"]

_SMALLEST_BLOCK = 2**20  # Each column of a block has a fixed cost in time.
_SMALLEST_ORC_BLOCK = 2**24  # Smaller batches pile up, as Arrow decodes them too quickly.
_CELL_BYTES = 8  # What a cell takes once it is encoded, beside what it takes in Arrow.
_CHUNKS_PER_BUDGET, _SMALLEST_TEXT_CHUNK, _LARGEST_TEXT_CHUNK = 64, 2**17, 2**23
_CHUNKS_PER_THREAD = 32  # A thread's text and cells take a tenth of its share.
_BATCH_CELL_BYTES = 64  # A guess on the safe side; Parquet tells only encoded sizes.
_BLOCK_FOR_THREADS = 2**26  # Each thread that decodes Parquet keeps tens of megabytes.
_BUFFER_BYTES = 2**16
_ROW_GROUPS_PER_BUDGET = 16
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def read_table(path: PathLike | Files, expected: Expected | None = None) -> Table:
    """Read all rows of some files into one table in memory. `TableFiles` says how."""
    files = path if isinstance(path, Files) else Files(path)
    parts = [part.in_arrow() for part in TableFiles(files, expected).scan()]
    head = parts[0]
    for part in parts:
        if set(part.columns) != set(head.columns):
            raise DataError(f"{part.source} and {head.source} differ in columns; name one file.")
    for name in head.columns:
        kind = _find_common_type({part.columns[name].type for part in parts})
        for part in parts:
            try:
                part.columns[name] = arrow.cast(part.columns[name], kind)
            except pa.ArrowException:
                raise DataError(
                    f"{part.source} column {name!r} is {part.columns[name].type}, but other rows "
                    f"have {kind}; give it one type in all rows."
                ) from None
    return Table.join(parts)


def _find_common_type(kinds: set[pa.DataType]) -> pa.DataType:
    """The type for a column whose blocks have these. Text keeps every value, and matches alike."""
    kinds = kinds - {pa.null()} or kinds
    if len(kinds) == 1:
        return kinds.pop()
    if any(map(arrow.is_list, kinds)):
        items = {kind.value_type for kind in kinds if arrow.is_list(kind)}
        return pa.large_list(_find_common_type(items))
    return pa.int64() if all(map(pa.types.is_signed_integer, kinds)) else pa.large_string()


class TableFiles:
    """The rows of Parquet, ORC, JSON Lines or delimited text, as each file's first bytes show.

    Iterating gives them in blocks, any number of times, unless they are needed only `once`. Files
    that fit the budget are read only once, and are one block if their columns agree.

    Attributes
    ----------
    expected : Expected
        What helps to find the header and to name the columns. It may be filled in until reading.
    text_format : TextFormat
        What a model should remember of the files that have been read.
    totals : set of Place
        The rows of totals that were left out, as they are where the label is needed.
    """

    def __init__(self, files: Files, expected: Expected | None = None, once: bool = False) -> None:
        self.expected, self.text_format = expected or Expected(), TextFormat()
        self.totals: set[Place] = set()
        self._files = files
        self._block_bytes = max(4 * files.budget.block_bytes, _SMALLEST_BLOCK)
        chunk_bytes = files.budget.n_bytes // _CHUNKS_PER_BUDGET
        self._chunk_bytes = min(max(chunk_bytes, _SMALLEST_TEXT_CHUNK), _LARGEST_TEXT_CHUNK)
        n_threads = files.budget.n_bytes // (_CHUNKS_PER_THREAD * self._chunk_bytes)
        self._n_threads = max(1, min(n_threads, count_threads(None)))
        self._dialect: Dialect | None = None  # of the last text file
        self._held: Iterable[Table] | None = None
        self._once, self._may_fit = once, not once
        self._pipes: dict[str, TempFile] = {}

    def __iter__(self) -> Iterator[Table]:
        if self._held is None:
            blocks, head, n_bytes = self.scan(), deque[Table](), 0
            while self._may_fit and (block := next(blocks, None)):
                head.append(block)
                n_bytes += _measure(block)
                # Training is likely to refuse so wide a table, and should not wait for all of it.
                is_too_wide = len(block.columns) > MAX_FIELDS
                self._may_fit = n_bytes <= self._files.budget.resident_bytes and not is_too_wide
            block, all_blocks = None, _pop_first(head, blocks)
            if self._may_fit:
                self._held = [table.coded() for table in _regroup(head, n_bytes=np.inf)]
            elif self._files.lazy_table is not None and not self._once:
                # A query may give its rows in another order each time, or other rows.
                self._held = _SavedTables(all_blocks, self._files.budget.cache_dir)
            else:
                yield from all_blocks
                return
        yield from self._held

    def scan(self) -> Iterator[Table]:
        """Read the files once and keep nothing. There is at least one block, maybe of no rows."""
        yield from _regroup(self._read_all(), self._block_bytes)
        pa.default_memory_pool().release_unused()

    def _read_all(self) -> Iterator[Table]:
        """Read each file in turn, with names spelt as expected, or else as in the first file."""
        files, names, empty, n_rows = self._files, self.expected.names, None, 0
        tables: Iterable[Table]
        if files.lazy_table is None:
            tables = (table for path in files.paths for table in self._read(path))
        else:
            tables = _read_lazy_table(files.lazy_table, files.name, self._block_bytes)
        for table in tables:
            table = table.respell(names)
            names = list(dict.fromkeys([*names, *table.columns]))
            if table.n_rows:  # Jobs leave files without rows, or even bytes, for some parts.
                yield table
            else:
                empty = empty or table
            n_rows += table.n_rows
        if not n_rows and empty is None:
            raise DataError(f"{files.name}: it has no rows; give it a header, and rows below that.")
        if not n_rows and empty:
            yield empty

    def _read(self, source: str) -> Iterator[Table]:
        expected, partitions = self.expected, {}
        for name, value, is_inside in self._files.list_partitions(source):
            (name,) = match_names([name], expected.names)
            if is_inside or name in expected.names:
                partitions[name] = value
        with self._explaining(source):
            file_format = self._detect_format(source)
            if file_format.endswith("parquet"):
                tables = self._read_parquet(source, is_packed=file_format != "parquet")
            elif file_format == "orc":
                tables = self._read_orc(source)
            elif file_format == "json":
                tables = self._open_json(source).read(
                    self._json_keys, self._block_bytes // _CELL_BYTES
                )
            else:
                tables = self._read_text(source, expected.without(partitions))
            for table in tables:
                yield _add_partitions(table, partitions)

    def _detect_format(self, source: str) -> _Format:
        """Tell the format by the first bytes, since a part.parquet.gz is often not packed."""
        with self._open(source) as file:
            start = file.peek()
        if start.startswith(_PARQUET_START) or (start and is_named_parquet(source)):
            return "parquet"
        if _ORC_START.match(start) and source not in self._pipes:
            return "orc"
        if is_compressed(source):
            with self._unpack(source) as file:
                start = file.peek()
            if start.startswith(_PARQUET_START):
                return "packed parquet"
        if _ORC_START.match(start):  # Arrow's threads would read it through Python, and may hang.
            raise DataError(f"{source} is ORC, packed or in a pipe; pass the .orc file itself.")
        text = start.decode(find_encoding(start, self._files.encoding), errors="ignore")
        return "json" if is_json(text) else "text"

    def _open_json(self, source: str) -> JsonLines:
        open_file = partial(self._unpack, source)
        line_limit = find_line_limit(self._files.budget.n_bytes)
        return JsonLines(source, open_file, self._files.encoding, self._chunk_bytes, line_limit)

    @cached_property
    def _json_keys(self) -> list[str]:
        keys: dict[str, None] = {}
        for source in self._files.paths:
            with self._explaining(source):
                if self._detect_format(source) == "json":
                    keys |= dict.fromkeys(self._open_json(source).list_keys())
            check_width(self._files.name, len(keys))
        return list(keys)

    def _read_text(self, source: str, expected: Expected) -> Iterator[Table]:
        open_file = partial(self._unpack, source)
        with open_file() as file:
            dialect = sniff(file, source, self._files, expected, self._dialect)
        if dialect is None:
            return
        check_width(source, len(dialect.names))
        self._dialect = dialect
        if self.text_format == TextFormat():
            delimiter = None if dialect.delimiter in USUAL_DELIMITERS else dialect.delimiter
            self.text_format = TextFormat(None if dialect.has_header else dialect.names, delimiter)
        tables = DelimitedText(source, open_file, dialect, self._chunk_bytes, self._n_threads)
        tail = deque[Table]()  # Totals may lie on both sides of the last chunk's start.
        for table in tables:
            if not table.n_rows:
                continue
            if dialect.has_units and not tail:
                table = table.with_note(0, "That looks like a row of units, so delete it.")
            tail.append(table)
            if len(tail) > 2:
                yield tail.popleft()
        yield self._handle_totals(Table.join(tail)) if tail else table

    def _handle_totals(self, table: Table) -> Table:
        """Leave totals out of the rows to train on. Scoring keeps them, to give a line a row."""
        rows = find_totals(table)
        if not self.expected.needs_label:
            for row in rows:
                table = table.with_note(row, "That looks like a row of totals, so delete it.")
            return table
        note = "That looks like a row of totals, so it is left out; if it is data, move it up."
        self.totals.update(table.locate(row)._replace(note=note) for row in rows)
        return table.select(~np.isin(np.arange(table.n_rows), rows)).in_arrow()

    def _read_parquet(self, source: str, is_packed: bool) -> Iterator[Table]:
        from pyarrow import parquet

        stream: Any
        if is_packed:  # It is read from its end, so it is unpacked first.
            with self._unpack(source) as packed:
                stream = io.BufferedReader(_CopyReader(self._copy(packed)))
        else:
            stream = self._open(source) if source in self._pipes else pa.OSFile(os.fsencode(source))
        # Arrow's threads must not wait for Python, or the process may hang when it exits.
        use_threads = isinstance(stream, pa.OSFile) and self._block_bytes >= _BLOCK_FOR_THREADS
        with stream:
            # By default Arrow would hold a whole row group, which may be the whole file.
            open_file = partial(parquet.ParquetFile, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            file = open_file(stream)
            metadata, schema, texts = file.metadata, file.schema_arrow, {}
            check_width(source, metadata.num_columns)
            size = _count_batch_rows(schema, self._block_bytes)
            if n_rows := _count_whole_rows(file, self._files.budget):
                texts = {field.name: field.type for field in schema if arrow.is_text(field.type)}
                file, size = open_file(stream, metadata=metadata, read_dictionary=[*texts]), n_rows
            batches = file.iter_batches(size, use_threads=use_threads)
            for table in _read_batches(batches, schema, source):
                coded = {
                    name: CodedColumn(table.columns[name].chunks, kind)
                    for given, kind in texts.items()
                    if (name := given.strip()) in table.columns
                }
                yield replace(table, columns=table.columns | coded)

    def _read_orc(self, source: str) -> Iterator[Table]:
        from pyarrow import dataset  # `pyarrow.orc` would hold a whole stripe, which may be huge.

        with pa.OSFile(os.fsencode(source)) as stream:
            file = dataset.OrcFileFormat().make_fragment(stream)
            schema = file.physical_schema
            check_width(source, len(schema))
            size = _count_batch_rows(schema, max(self._block_bytes, _SMALLEST_ORC_BLOCK))
            # With threads, Arrow would read ahead without a limit.
            batches = file.to_batches(
                batch_size=size, batch_readahead=1, fragment_readahead=1, use_threads=False
            )
            yield from _read_batches(batches, schema, source)

    def _unpack(self, source: str) -> io.BufferedReader:
        return unpack(self._open(source), source)

    def _open(self, source: str) -> io.BufferedReader:
        """The file from its start, any number of times. A pipe is copied for that."""
        if os.path.isfile(source):  # noqa: PTH113
            return Path(source).open("rb")
        if source not in self._pipes:
            self._files.mark_read(source)
            with Path(source).open("rb") as file:
                self._pipes[source] = self._copy(file)
        return io.BufferedReader(_CopyReader(self._pipes[source]))

    def _copy(self, file: io.BufferedReader) -> TempFile:
        copy = TempFile(self._files.budget.cache_dir)
        while piece := file.read(_BUFFER_BYTES):
            copy.write(np.frombuffer(piece, np.uint8))
        return copy

    @contextmanager
    def _explaining(self, source: str) -> Iterator[None]:
        try:
            yield
        except UnpackError as error:
            raise DataError(f"{source}: {error}") from None
        except UnicodeError:
            raise explain_encoding(source, self._files.encoding) from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            complaint = str(error).partition("\n")[0].rstrip(".")
            raise DataError(
                f"{source}: {complaint:.160}; pass a whole file whose name ends as its format does."
            ) from None


class _SavedTables:
    """Tables in a temporary file, which can be gone through any number of times."""

    def __init__(self, tables: Iterable[Table], folder: str) -> None:
        file = TempFile(folder)
        self._parts = [(replace(table, columns={}), file.store(table.columns)) for table in tables]

    def __iter__(self) -> Iterator[Table]:
        return (replace(table, columns=load()) for table, load in self._parts)


def _pop_first(head: deque[Table], rest: Iterator[Table]) -> Iterator[Table]:
    while head:
        yield head.popleft()
    yield from rest


class _CopyReader(io.RawIOBase):
    """Reads a temporary file, which has no name to open it by, from a position of its own."""

    def __init__(self, copy: TempFile) -> None:
        self._copy, self._position = copy, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._copy.n_bytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = np.frombuffer(buffer, np.uint8)[: max(0, self._copy.n_bytes - self._position)]
        self._copy.read_into(part, self._position)
        self._position += len(part)
        return len(part)


def _read_lazy_table(lazy: Any, source: str, block_bytes: int) -> Iterator[Table]:
    if hasattr(lazy, "collect_batches"):  # Polars
        n_rows, size = 0, _count_batch_rows(lazy.collect_schema(), block_bytes)
        yield Table.of(lazy.clear().collect(), source).in_arrow()
        for frame in lazy.collect_batches(chunk_size=size):
            yield Table.of(frame, source).after(n_rows).in_arrow()
            n_rows += len(frame)
        return
    if hasattr(lazy, "scanner"):  # It is a dataset, and not a scanner yet.
        size = _count_batch_rows(lazy.schema, block_bytes)
        lazy = lazy.scanner(batch_size=size, batch_readahead=1, fragment_readahead=1)
    yield from _read_batches(lazy.to_batches(), lazy.projected_schema, source)


def _count_batch_rows(schema: Any, block_bytes: int) -> int:
    return block_bytes // (_BATCH_CELL_BYTES * max(1, len(schema))) + 1


def _count_whole_rows(file: Any, budget: Budget) -> int:
    """Count the rows of a Parquet file's largest row group, or give 0 unless all are read whole.

    Only then is text read as the dictionaries that it is kept in, since Arrow copies them for each
    batch. Nested and binary cells may take any multiple of their size in the file.
    """
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    kinds, n_rows = file.schema_arrow.types, max((group.num_rows for group in groups), default=0)
    if n_rows < FEWEST_ROWS or any(kind.num_fields or arrow.is_binary(kind) for kind in kinds):
        return 0
    n_bytes = max(group.total_byte_size for group in groups) + _CELL_BYTES * n_rows * len(kinds)
    return n_rows if n_bytes * _ROW_GROUPS_PER_BUDGET < budget.n_bytes else 0


def _read_batches(batches: Iterable[Any], schema: pa.Schema, source: str) -> Iterator[Table]:
    """Turn Arrow's batches into at least one table, less a data frame's unnamed index."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    unnamed, n_rows = [name for name in index if str(name).startswith("__index_level_")], 0
    for batch in batches:
        yield Table.of(batch, source).without(*unnamed).after(n_rows)
        n_rows += len(batch)
    if not n_rows:
        yield Table.of(pa.Table.from_batches([], schema), source).without(*unnamed)


def _add_partitions(table: Table, partitions: dict[str, str]) -> Table:
    """Add the columns that folders such as day=3 give, unless the file has its own.

    Integers are typed, as in Arrow and Spark.
    """
    if not partitions:
        return table
    columns, own = dict(table.columns), {name.casefold() for name in table.columns}
    for name, value in partitions.items():
        if name.casefold() not in own:
            cell = arrow.from_words([value])
            if _INTEGER.fullmatch(value):
                cell = cell.cast(pa.int64())
            cells = cell.take(arrow.from_numpy(np.zeros(table.n_rows, np.int32)))
            columns[name] = pa.chunked_array([cells])
    return replace(table, columns=columns)


def _regroup(tables: Iterable[Table], n_bytes: float) -> Iterator[Table]:
    """Join neighbours whose columns have the same names and types, up to about `n_bytes`."""
    group: list[Table] = []
    size = 0
    for table in tables:
        if group and _describe(table) != _describe(group[0]):
            yield Table.join(group)
            group, size = [], 0
        group.append(table)
        size += _measure(table)
        if size >= n_bytes:
            yield Table.join(group)
            group, size = [], 0
    if group:
        yield Table.join(group)


def _describe(table: Table) -> object:
    return table.is_text, {name: cells.type for name, cells in table.columns.items()}


def _measure(table: Table) -> int:
    sizes = (cells.get_total_buffer_size() for cells in table.columns.values())
    return int(sum(sizes)) + _CELL_BYTES * table.n_rows * len(table.columns)


def drop_empty_rows(table: Table) -> Table:
    """Leave out the lines of nothing but delimiters that spreadsheets write."""
    if not table.is_text:
        return table
    is_filled = np.zeros(table.n_rows, dtype=bool)
    for name in table.columns:
        cells, ids, *_ = table.distinct(name, may_hash=False)
        is_filled |= ids.spread(np.diff(arrow.bytes_of(cells)[0]) > 0)
        if is_filled.all():
            break
    return table.select(is_filled)

"""Files that stand for rows, which are read into memory or streamed as their size requires."""

import codecs
import errno
import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from ffm_gpu.data.blocks import name_sources, regroup
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.compression import is_hidden
from ffm_gpu.data.dataset import Dataset, check_dataset
from ffm_gpu.data.disk_cache import RowSource, collect
from ffm_gpu.data.libffm import read_blocks
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.utils.atomic import PathLike
from ffm_gpu.utils.threads import count_threads

_CLOCK_TICK = 0.02  # Two writes within one tick give a file the same times.
_DELIMITER = re.compile(r'[^"\r\n\0\ud800-\udfff]+')
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class TextFormat(NamedTuple):
    """What a model remembers of its training files, because a file does not show it."""

    columns: Sequence[str] | None = None  # the names, if no header gave them
    delimiter: str | None = None  # if it is an unusual one


class Files:
    """One file or many, whose rows need not fit in memory. See docs/files.md.

    An `FFM` reads them as libffm text, and an estimator as tables: CSV and its kin, JSON Lines,
    Parquet or ORC. A name that ends in .gz, .bz2, .xz, .zst, .lz4 or .zip is unpacked. Rows that
    exceed the budget are parsed once into a temporary binary cache, and trained on from there.

    Parameters
    ----------
    paths : path, list of paths, Arrow dataset or Polars LazyFrame
        Files, folders or patterns such as "day_*.gz". The last two give their files by name,
        less those that start with "." or "_". A folder within them such as "day=3" is a column.
    max_data_memory : int or str, optional
        The memory for rows, in bytes or as in "512M" and "4G". By default, half of the machine's
        or the container's. The model is not counted.
    cache_dir : path, optional
        Where the cache lies; by default $TMPDIR, or else /var/tmp.
    delimiter : str, optional
        One character or several. A comma, a tab, a semicolon, a pipe and "::" are found without it.
    encoding : str, optional
        Such as "cp1252". UTF-8 and UTF-16 need none.
    header : bool, optional
        False if the first row is data. The columns are then named "0", "1", and so on. True is
        needed only where the header looks like data, or where `columns` are to replace it.
    columns : list of str, optional
        The names of the columns of a file that has no header. A model remembers them, and
        `header=False`, also for files that lack the label.

    Attributes
    ----------
    paths : list of str
        The files, in the order of their rows.
    """

    def __init__(
        self,
        paths: Any,
        *,
        max_data_memory: int | str | None = None,
        cache_dir: PathLike | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.budget = Budget.of(max_data_memory, cache_dir)
        self.delimiter, self.encoding = _check_delimiter(delimiter), _check_encoding(encoding)
        self.header, self.columns = _check_header(header), _check_columns(columns)
        self.lazy_table = paths if is_lazy_table(paths) else None
        self.paths: list[str] = []
        self._used_pipes: set[str] = set()
        self._parsed: tuple[list[object], RowSource] | None = None
        if self.lazy_table is not None:
            return
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        self.paths = [path for pattern in given for path in _expand(os.fspath(pattern))]
        if not self.paths:
            raise DataError("The list of files is empty; name at least one.")
        folders = [path for path in given if Path(path).is_dir()]
        folders += {Path(path).parent for path in self.paths}
        self._root = Path(os.path.commonpath([Path(path).absolute() for path in folders]))

    def __repr__(self) -> str:
        return f"Files({self.name!r})"

    @property
    def name(self) -> str:
        """What messages call these files."""
        return name_sources(self.paths or [f"the {type(self.lazy_table).__name__}"])

    def list_partitions(self, path: str) -> Iterator[tuple[str, str, bool]]:
        """The column and the value of each folder such as day=3 on `path`.

        The third item says whether that folder lies within the one that holds all the files.
        """
        for depth, folder in enumerate(Path(path).absolute().parent.parts):
            name, equals, value = folder.partition("=")
            if name and equals:
                value = "" if value == _NULL_PARTITION else unquote(value)
                yield unquote(name), value, depth >= len(self._root.parts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parsed": None}

    def parse(self, n_jobs: int | None, needs_fields: bool = True) -> RowSource:
        """The rows of libffm text, or of libsvm's. They are kept for as long as no file changes."""
        stamps = [*_stamp(self.paths), needs_fields]
        if self._parsed is None or self._parsed[0] != stamps:
            self._parsed = None  # Frees the old rows first.
            rows = collect(self._read(n_jobs, needs_fields), self.budget, count_threads(n_jobs))
            self._parsed = stamps, rows
        return self._parsed[1]

    def scan(self, n_jobs: int | None, needs_fields: bool = True) -> Iterator[Dataset]:
        """Like `parse(n_jobs).blocks()`, for a single pass, which needs no cache."""
        if self._parsed is not None:
            return self.parse(n_jobs, needs_fields).blocks()
        return regroup(self._read(n_jobs, needs_fields), self.budget.block_bytes)

    def mark_read(self, path: str) -> str:
        """Note that `path` is being read, which a pipe can be only once."""
        if path in self._used_pipes:
            raise DataError(f"{path} is a pipe whose rows have been read; save them in a file.")
        if Path(path).is_fifo():
            self._used_pipes.add(path)
        return path

    def _read(self, n_jobs: int | None, needs_fields: bool) -> Iterator[Dataset]:
        if self.lazy_table is not None:
            raise DataError(f"An FFM takes no raw table; pass {self.name} to an FFMClassifier.")
        paths = map(self.mark_read, self.paths)
        return read_blocks(paths, count_threads(n_jobs), self.budget.n_bytes, needs_fields)


Data: TypeAlias = RowSource | Files | PathLike | Sequence[PathLike]
"""Whatever an `FFM` takes rows from."""


def as_files(data: object) -> Files | None:
    """`data` as Files, if it is that, a lazy table, or one or more paths."""
    if isinstance(data, Files):
        return data
    if is_lazy_table(data):
        return Files(data)
    paths: Any = data if isinstance(data, list | tuple) else [data]
    is_paths = len(paths) > 0 and all(isinstance(path, str | os.PathLike) for path in paths)
    return Files(paths) if is_paths else None


def is_named_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def is_lazy_table(data: object) -> bool:
    """Whether it is a Polars LazyFrame, or an Arrow dataset or scanner. It imports neither."""
    module = type(data).__module__
    is_arrow = module.startswith("pyarrow._dataset") and hasattr(data, "to_batches")
    return is_arrow or module.startswith("polars.lazyframe")


def open_rows(data: Data, n_jobs: int | None, needs_fields: bool = True) -> RowSource:
    if files := as_files(data):
        return files.parse(n_jobs, needs_fields)
    return data if isinstance(data, RowSource) else check_dataset(data)


def scan_blocks(data: Data, n_jobs: int | None, needs_fields: bool = True) -> Iterator[Dataset]:
    files = as_files(data)
    return files.scan(n_jobs, needs_fields) if files else open_rows(data, n_jobs).blocks()


def _check_delimiter(delimiter: object) -> str | None:
    if delimiter is None or (isinstance(delimiter, str) and _DELIMITER.fullmatch(delimiter)):
        return delimiter
    raise SettingError(
        f"delimiter is {delimiter!r}; use one character or several, but no quote or line break."
    )


def _check_encoding(encoding: str | None) -> str | None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError, UnicodeError):
        raise SettingError(f"encoding is {encoding!r}; use one such as cp1252.") from None
    return encoding and codecs.lookup(encoding).name


def _check_header(header: object) -> bool | None:
    """Refuse a `header` that is no boolean, since in pandas 0 means that there is one."""
    if header is None or isinstance(header, bool):
        return header
    raise SettingError(f"header is {header!r}; use False if the first row is data, or else True.")


def _check_columns(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str)
    names = [str(name).strip() for name in columns] if is_list else []
    filled = [name for name in names if name]
    if not filled or len(set(filled)) < len(filled):
        raise SettingError(f"columns is {columns!r:.80}; list a different name for each column.")
    return names


def _expand(pattern: str) -> list[str]:
    path = Path(pattern)
    if path.is_dir() and pattern:
        inside = (p for p in path.rglob("*") if p.is_file() and not is_hidden(p.relative_to(path)))
        if found := sorted(map(str, inside)):
            return found
        raise DataError(f"The folder {pattern} has no files; name one that holds the rows.")
    if pattern and path.exists():
        return [pattern]
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (it may be absolute)
    if found := [match for match in matches if not is_hidden(Path(match).name)]:
        return [*dict.fromkeys(name for match in found for name in _expand(match))]
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), pattern)


def _stamp(paths: list[str]) -> list[object]:
    """A value that changes with any of these files. Pipes, which are read once, do not count."""
    stats = [s for s in map(os.stat, paths) if stat.S_ISREG(s.st_mode)]
    age = time.time() - max((s.st_ctime for s in stats), default=0)
    time.sleep(min(max(_CLOCK_TICK - age, 0), _CLOCK_TICK))
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]

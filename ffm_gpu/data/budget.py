"""How much memory rows may take, how it is shared out, and the limits on a file's shape."""

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.params import MAX_FIELDS
from ffm_gpu.utils.atomic import PathLike
from ffm_gpu.utils.limits import total_memory

MAX_COLUMNS = 50_000
"""The most columns of a file. Each takes time in every block, even if it is ignored."""

_LINES_PER_BUDGET = 64  # To parse a line takes ten times its size, and several may be under way.
_SAFE_LINE_BYTES = 2**21
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", re.IGNORECASE)
_SMALLEST = 2**16
_LARGEST_BLOCK, _LARGEST_BUFFER = 2**24, 2**28  # Beyond these, more memory buys no speed.


@dataclass(frozen=True)
class Budget:
    """The memory for rows, and the folder for those beyond it."""

    n_bytes: int
    cache_dir: str

    @classmethod
    def of(cls, size: int | str | None = None, cache_dir: PathLike | None = None) -> "Budget":
        """Make a budget from `max_data_memory` and `cache_dir`, which `Files` documents."""
        if cache_dir is not None and not Path(cache_dir).is_dir():
            raise SettingError(f"cache_dir is {os.fspath(cache_dir)!r}; name a folder that exists.")
        # Not of what is free, so that one machine always streams a file in the same way.
        n_bytes = total_memory() // 2 if size is None else _parse_size(size)
        return cls(n_bytes, os.fspath(cache_dir or _choose_cache_dir()))

    @property
    def resident_bytes(self) -> int:
        """The most that is held whole. Training adds a renumbered copy, and an order."""
        return self.n_bytes // 3

    @property
    def buffer_bytes(self) -> int:
        """The size of a shuffle buffer.

        Training and validation each hold one in use, and one on its way.
        """
        return min(self.n_bytes // 8, _LARGEST_BUFFER)

    @property
    def block_bytes(self) -> int:
        """The size of a block of rows. Preparing one takes several times as much."""
        return min(self.n_bytes // 32, _LARGEST_BLOCK)


def find_line_limit(budget_bytes: int) -> int:
    """The bytes that a line of JSON or of libffm text may take."""
    return max(budget_bytes // _LINES_PER_BUDGET, _SAFE_LINE_BYTES)


def explain_long_line(limit: int) -> str:
    return (
        f"it is longer than {limit:,} bytes; put each row on a line of its own, or raise "
        f"max_data_memory to {_LINES_PER_BUDGET} times the longest line."
    )


def check_width(source: str, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"{source} has over {MAX_COLUMNS:,} columns or keys, and a model has at most "
            f"{MAX_FIELDS:,} fields; drop some, or turn one-hot columns into one of ids."
        )


def _parse_size(size: object) -> int:
    n_bytes = int(size) if isinstance(size, Integral) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        n_bytes = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
    if n_bytes < _SMALLEST:
        raise SettingError(
            f"max_data_memory is {size!r}; use a size such as '512M' or '4G', of 64K or more."
        )
    return n_bytes


def _choose_cache_dir() -> str:
    """Choose $TMPDIR or else /var/tmp, since /tmp often lies in memory."""
    if "TMPDIR" in os.environ or not os.access("/var/tmp", os.W_OK):
        with suppress(FileNotFoundError):  # Rows that fit in memory need no writable folder.
            return tempfile.gettempdir()
    return "/var/tmp"

"""Unpack and pack files as their names say, with each format's own library.

fsspec and smart_open call the same libraries, but take 60 ms or more to import, and xopen lacks lz4
and zip. Arrow lacks xz and zip, and libffm text is read without it.
"""

import gzip
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ffm_gpu.errors import SettingError
from ffm_gpu.utils.atomic import PathLike

_MODULES = {
    ".gz": "isal.igzip",  # It unpacks twice as fast as zlib.
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
    ".lz4": "lz4.frame",
    ".zip": "zipfile",
}
_GZIP_LEVEL = 6  # The gzip program's default. Python's 9 takes far longer for little gain.

NAMING_REMEDY = "end its name in .gz, .bz2, .xz, .zst, .lz4 or .zip if it is compressed"


class UnpackError(Exception):
    """Why a file cannot be unpacked, and the remedy. Its reader adds the place."""


def is_compressed(name: PathLike) -> bool:
    return _get_suffix(name) in _MODULES


def is_hidden(path: PathLike) -> bool:
    """Whether a path is a tool's own, such as _SUCCESS, .part-0.crc or __MACOSX."""
    return any(part.startswith((".", "_")) for part in Path(path).parts)


def open_unpacked(path: PathLike) -> io.BufferedReader:
    return unpack(Path(path).open("rb"), path)


def unpack(file: io.BufferedReader, name: PathLike) -> io.BufferedReader:
    """The contents of a file called `name`. Reads raise `UnpackError`."""
    suffix = _get_suffix(name)
    return io.BufferedReader(_Unpacker(file, suffix)) if suffix in _MODULES else file


def compress(content: Any, name: PathLike) -> Any:
    """Pack `content` as the ending of `name` says. Packed parts may be joined into one file."""
    suffix = _get_suffix(name)
    if suffix == ".zip":
        raise SettingError(f"{os.fspath(name)} would be a zip archive; end its name in .gz.")
    if suffix == ".gz":
        return gzip.compress(content, _GZIP_LEVEL, mtime=0)
    return import_module(_MODULES[suffix]).compress(content) if suffix in _MODULES else content


def _get_suffix(name: PathLike) -> str:
    return Path(name).suffix.lower()


class _Unpacker(io.RawIOBase):
    """Reads a packed file, and turns each library's errors into `UnpackError`."""

    def __init__(self, file: io.BufferedReader, suffix: str) -> None:
        self._file, self._suffix = file, suffix
        self._module = import_module(_MODULES[suffix])
        self._contents: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._explaining():
            if self._contents is None and self._suffix == ".zip":
                archive = self._module.ZipFile(self._file)
                self._contents = archive.open(_find_only_file(archive.namelist()))
            elif self._contents is None:
                self._contents = self._module.open(self._file)
            return int(self._contents.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, UnpackError):
            raise
        except Exception as error:
            raise UnpackError(
                f"unpacking fails ({error}); pass a whole file, "
                f"or drop the {self._suffix} from its name if it is not compressed."
            ) from None


def _find_only_file(members: Iterable[str]) -> str:
    names = [name for name in members if not (name.endswith("/") or is_hidden(name))]
    if len(names) != 1:
        raise UnpackError(
            f"the archive holds {len(names)} files, {names!r:.80}; "
            "unpack it, and name those that hold the rows."
        )
    return names[0]

"""Replace a file in one step, so that a failed or killed write leaves the old one whole.

The new contents go to a temporary file beside it. The writer holds a lock on that, which ends with
the process. So each writer can tell which ones killed writers left in its folder, and deletes them.
"""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Give a file to write to, which takes the place of `path` if the block ends normally.

    A pipe or a device cannot be replaced, and is written directly. So is the file behind a name
    such as /dev/stdout, at the descriptor's own position, as `>>` needs.
    """
    if not is_replaced(path):
        name = path if (descriptor := find_descriptor(path)) is None else os.dup(descriptor)
        with open(name, "wb") as stream:  # noqa: PTH123
            yield stream
        return
    with _open_temporary(path) as file:
        target, temporary = Path(path).resolve(), Path(file.name)
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield file
        with naming_failures(path):
            file.flush()
            os.fsync(file.fileno())
        if sys.platform == "win32":  # It renames no open file.
            file.close()
        temporary.chmod(mode)
        temporary.replace(target)


@contextmanager
def naming_failures(path: PathLike) -> Iterator[None]:
    """Say which file it was that a write failed for, as on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"{path} could not be written, and is unchanged ({error.strerror}); "
            "make room, or name a file on another disk.",
        ) from None


def check_writable(path: PathLike) -> None:
    """Raise now the OSError that `replacing(path)` would raise after long work."""
    if is_replaced(path):
        with _open_temporary(path):
            pass


def check_room(path: PathLike, n_bytes: int) -> None:
    """Raise now if the disk that `path` would be replaced on has less than `n_bytes` free."""
    if not is_replaced(path):
        return
    free = shutil.disk_usage(Path(path).resolve().parent).free
    if n_bytes > free:
        raise OSError(
            errno.ENOSPC,
            f"{path} needs {n_bytes / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB free; "
            "make room, or name a file on another disk.",
        )


def is_replaced(path: PathLike) -> bool:
    """Whether writing to `path` ends what it holds."""
    is_stream = Path(path).is_char_device() or Path(path).is_fifo()
    return not is_stream and find_descriptor(path) is None


def find_descriptor(path: PathLike) -> int | None:
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", os.fspath(path)):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(os.fspath(path))


@contextmanager
def _open_temporary(path: PathLike) -> Iterator[BinaryIO]:
    """A new, locked temporary file, which is deleted afterwards unless it has been renamed."""
    target = Path(path).resolve()
    try:
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        _remove_abandoned(target)
        file = _create_temporary(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield file
    finally:
        with suppress(OSError):  # Closing would only repeat a failure to flush.
            file.close()
        Path(file.name).unlink(missing_ok=True)


def _create_temporary(target: Path) -> BinaryIO:
    while True:
        temporary = target.parent / f".{target.name:.50}.{secrets.token_hex(4)}.ffm_gpu.tmp"
        file = temporary.open("xb")
        with suppress(OSError):  # Where the file system has no locks, none is deleted either.
            _lock(file, waits=True)
        if temporary.exists():  # Until it was locked, another writer could take it for abandoned.
            return file
        file.close()


def _remove_abandoned(target: Path) -> None:
    """Delete the temporary files that killed runs have left beside `target`.

    Release 0.2 marked its own only with their target's name.
    """
    pattern = re.compile(rf"\.(.*\.ffm_gpu|{re.escape(target.name[:100])}\.[0-9a-f]{{8}})\.tmp")
    for temporary in target.parent.glob(".*.tmp"):
        if pattern.fullmatch(temporary.name):
            with suppress(OSError), temporary.open("rb+") as file:
                _lock(file, waits=False)
                temporary.unlink()


def _lock(file: BinaryIO, waits: bool) -> None:
    if sys.platform == "win32":  # It deletes no open file.
        if not waits:
            file.close()
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))

"""Replace a file in one step, so that a failed or killed write leaves the old one whole."""

import errno
import glob
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block ends normally.

    A pipe or a device cannot be replaced, and is given as it is. Nor can the file behind a name
    such as /dev/stdout, which is written at the descriptor's own position, as `>>` needs.
    """
    if _is_stream(Path(path)):
        yield Path(path)
        return
    if (descriptor := find_descriptor(path)) is not None:
        with NamedTemporaryFile() as spool, open(descriptor, "wb", closefd=False) as output:
            yield Path(spool.name)
            shutil.copyfileobj(spool, output)
        return
    target = Path(path).resolve()
    draft = _create_draft(path)
    try:
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with naming_failures(path), draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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
        _create_draft(path).unlink()


def check_room(path: PathLike, n_bytes: int) -> None:
    """Raise now if the disk that `path` would be replaced on has less than `n_bytes` free."""
    if is_replaced(path) and n_bytes > (
        free := shutil.disk_usage(Path(path).resolve().parent).free
    ):
        raise OSError(
            errno.ENOSPC,
            f"{path} needs {n_bytes / 1e6:,.1f} MB, but its disk has {free / 1e6:,.1f} MB free; "
            "make room, or name a file on another disk.",
        )


def remove_drafts(path: PathLike) -> None:
    """Delete what killed writers of `path` left. No other may be writing it."""
    target = Path(path).resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink(missing_ok=True)


def is_replaced(path: PathLike) -> bool:
    """Whether writing to `path` ends what it holds."""
    return not _is_stream(Path(path)) and find_descriptor(path) is None


def find_descriptor(path: PathLike) -> int | None:
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", os.fspath(path)):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(os.fspath(path))


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _create_draft(path: PathLike) -> Path:
    target = Path(path).resolve()
    draft = target.parent / f".{target.name:.100}.{secrets.token_hex(4)}.tmp"
    try:
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    return draft

"""A memory map of a file that another program may write into, as `cp` does.

A map shows such writes at once, so its reader calls `check_unchanged` after reading, and before it
gives out a result. The kernel dates a write before it makes it, so that check comes in time.

To read a map beyond the end of a truncated file raises SIGBUS, which no earlier check can rule out.
Our handler puts zeros in the map's place. The read then goes on, and the check after it fails.
Code that reads a map must therefore stay within its arrays, whatever numbers they hold.
"""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from ffm_gpu.errors import ModelFileError

_LAST_BYTES = slice(-8, None)  # A checksum, which tells files of one size and date apart.
_MAP_FIXED = 0x10


class MappedFile(mmap.mmap):
    """A whole file, read-only. It keeps its contents when it loses its name or its permissions."""

    def __new__(cls, file: BinaryIO) -> Self:
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, file: BinaryIO) -> None:
        self.path, self._descriptor = Path(file.name), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._opened = len(self), *self._stat()[1:]  # The file may have shrunk already.
        self._has_changed = False
        self._faults: dict[int, tuple[int, int, int]] = {}  # `_stat` at each thread's last one
        _watch(self)
        self._stamp = *self._opened[:2], self[_LAST_BYTES]

    def check_unchanged(self) -> None:
        """Raise if anything that has been read so far may not be of the file as it was opened."""
        size, written, _ = self._stat()
        if (size, written, self[_LAST_BYTES]) != self._stamp or self._has_changed:
            self._has_changed = True
            raise ModelFileError(
                f"{self.path} was overwritten while it was in use; open it again. To replace a "
                "model that is in use, save over it or rename a file onto it, as mv does."
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Check the file before and after a block.

        If the file changes, that error takes the place of the block's result or own error.
        """
        self.check_unchanged()
        try:
            yield
        finally:
            self.check_unchanged()

    def _stat(self) -> tuple[int, int, int]:
        """The size, the time of the last write, and that of any change, such as a rename."""
        try:
            status = os.fstat(self._descriptor)
        except OSError:  # A network file system has lost the file.
            return -1, -1, -1
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _recover(self) -> bool:
        """Make the map safe to read, and say whether it may have caused this thread's SIGBUS."""
        now, thread = self._stat(), threading.get_ident()
        before, self._faults[thread] = self._faults.get(thread, self._opened), now
        if now[:2] != self._opened[:2]:
            self._has_changed = True
            start = ctypes.c_void_p(np.frombuffer(self, np.uint8).ctypes.data)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            _libc.mmap(start, ctypes.c_size_t(len(self)), mmap.PROT_READ, flags, -1, None)
        return now != before


_libc = ctypes.CDLL(None if os.name == "posix" else "msvcrt")
_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_earlier_action = ctypes.create_string_buffer(256)  # room for any system's `struct sigaction`
_first_file = threading.Lock()  # It is taken once, and never released.


def _watch(file: MappedFile) -> None:
    """Have the handler of SIGBUS cover `file`, and install it for the first one.

    Windows has no SIGBUS, and lets nobody truncate a mapped file.
    """
    _files.add(file)
    if hasattr(signal, "SIGBUS") and _first_file.acquire(blocking=False):
        _libc.sigaction(signal.SIGBUS, None, _earlier_action)
        _libc.signal(signal.SIGBUS, _handle_bus_error)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _handle_bus_error(number: int) -> None:
    """Recover from a read beyond a truncated model file, and pass any other SIGBUS on.

    It runs on the thread that reads, like a call from that place, and may take the GIL.

    A handler from `signal.signal` would wait for the read to end, which it never does.
    """
    if not sum(file._recover() for file in list(_files)):
        _libc.sigaction(number, _earlier_action, None)
        signal.raise_signal(number)

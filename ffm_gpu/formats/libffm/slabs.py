"""Memory for the rows of many blocks, which goes back to the system when they are joined."""

import threading
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array

_SLAB_BYTES = 2**25  # From this size on, malloc always returns freed memory to the system.
_ALIGNMENT = 64


class Slabs:
    """Copies arrays into large allocations, each of which is freed with its last array.

    The heap would keep the memory of small arrays, and so double the peak of a join.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._free = np.empty(0, dtype=np.uint8)

    def keep(self, array: Array | None, dtype: Any = None) -> Array | None:
        """A copy of `array`, as `dtype` if that is given."""
        if array is None:
            return None
        dtype = np.dtype(dtype or array.dtype)
        size = array.size * dtype.itemsize
        with self._lock:
            if len(self._free) < size:
                slab = np.empty(max(size, _SLAB_BYTES), dtype=np.uint8)
                self._free = slab[: max(size, self._most_bytes)]  # Untouched pages cost nothing.
            room, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        copy = room.view(dtype).reshape(array.shape)
        copy[...] = array
        return copy

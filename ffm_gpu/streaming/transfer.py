"""Bring runs of a spool's rows to a backend's device, from any thread."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend
from ffm_gpu.dataset import Dataset
from ffm_gpu.streaming.spool import Spool
from ffm_gpu.threads import count_threads

_MOST_READERS = 8  # One thread copies from the page cache more slowly than a GPU trains.


def open_loader(spool: Spool, backend: Backend) -> Callable[[Array, Array], Dataset]:
    """A function from the starts and stops of runs to their rows. Call this on the active device.

    For a GPU, the rows are read straight into pinned memory, and sent on a stream of their own,
    beside the kernels. Their device memory belongs to that stream, so let no kernel outlive them.
    """
    if backend.xp is np:
        return partial(spool.read, empty=np.empty, n_threads=1)
    cupy, n_threads = backend.xp, min(_MOST_READERS, count_threads(None))
    index, stream = cupy.cuda.Device().id, _get_copy_stream(backend.xp, backend.device)

    def pin(size: int, dtype: Any) -> Array:
        memory = cupy.cuda.alloc_pinned_memory(max(1, size * np.dtype(dtype).itemsize))
        return np.frombuffer(memory, dtype, size)

    def send(pinned: Array) -> Array:
        resident = cupy.empty(pinned.shape, dtype=pinned.dtype)
        resident.set(pinned, stream)
        return resident

    def load(starts: Array, stops: Array) -> Dataset:
        with cupy.cuda.Device(index), stream:
            on_host = spool.read(starts, stops, pin, n_threads)
            on_device = on_host.converted(send)
            stream.synchronize()
        return on_device

    return load


@cache
def _get_copy_stream(cupy: Any, device: str) -> Any:
    """One for each device, because CuPy keeps freed memory for the stream that it was made on."""
    return cupy.cuda.Stream(non_blocking=True)

"""NumPy and CuPy arrays behind one set of calls, so that code runs where its data lies."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ffm_gpu.errors import DeviceError
from ffm_gpu.utils.threads import count_threads, run_spans

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

T = TypeVar("T")

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UPLOAD_BYTES, _UPLOAD_THREADS = 2**22, 8
_BLOCK_SIZE, _BLOCKS_PER_THREAD = 2**18, 2
_GPU_BLOCK_SIZE = 2**24


def import_cupy() -> Any:
    """Import CuPy, which is optional and slow to import, at its first use."""
    if "cupy" not in sys.modules:
        _check_kernel_cache()
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            "The device 'cuda' needs CuPy, which cannot be imported; "
            "install ffm_gpu with the extra cuda12 or cuda13, whichever matches the CUDA version "
            "that nvidia-smi prints. A card older than the T4 needs cuda12."
        ) from error


def _check_kernel_cache() -> None:
    """Where CuPy's folder cannot be written, have it keep its kernels in memory."""
    try:
        folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # Its import needs a folder that exists, even then.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)


def on_gpu(array: object) -> bool:
    """Whether `array`, from any library, lies in GPU memory."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    try:
        return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    except TypeError:  # Arrow may raise it for what DLPack cannot hold, such as text or nulls.
        return False


def namespace(array: object) -> Any:
    """The module that computes where `array` lies: cupy or numpy."""
    return import_cupy() if on_gpu(array) else np


@contextmanager
def using_gpu(index: int) -> Iterator[None]:
    """Make a GPU current, and then the one before it, unless this thread had used none.

    `cupy.cuda.Device` always goes back, which takes hundreds of MB for a context on the first GPU.
    """
    cuda = import_cupy().cuda
    previous, has_context = cuda.runtime.getDevice(), cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(index)
    try:
        yield
    finally:
        if has_context:
            cuda.runtime.setDevice(previous)


@contextmanager
def beside(array: object) -> Iterator[Any]:
    """Make the device of `array` current, and give its namespace."""
    if on_gpu(array):
        with using_gpu(as_array(array).device.id):
            yield import_cupy()
    else:
        yield np


def as_array(array: object) -> Array:
    """View any array-like as a NumPy or CuPy array, leaving it where it lies."""
    if hasattr(array, "to_arrow") and str(getattr(array, "dtype", "")).endswith("Int128"):
        return np.array(array.to_list())  # type: ignore[attr-defined]  # NumPy lacks Polars' type.
    if not on_gpu(array):
        return np.asarray(array)
    cupy = import_cupy()
    return array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)


def move(array: Array, xp: Any, dtype: Any = None) -> Array:
    """Give `array` as a C-contiguous array of the namespace `xp`, copying only if it must."""
    if xp is np and on_gpu(array):
        array = array.get()
    if xp is not np and isinstance(array, np.ndarray) and array.nbytes > 2 * _UPLOAD_BYTES:
        return _upload(np.ascontiguousarray(array), xp, dtype)
    return xp.asarray(array, dtype=dtype, order="C")


def _upload(array: Array, cupy: Any, dtype: Any) -> Array:
    """Copy in parts. `cupy.asarray` pins room for the whole on the host, and never frees it."""
    resident = cupy.empty(array.shape, dtype=np.dtype(dtype or array.dtype).newbyteorder("="))
    source = array.ravel()

    def read(buffer: Array, start: int) -> None:
        buffer[:] = source[start : start + len(buffer)]

    fill_on_gpu(resident.ravel(), read)
    return resident


def fill_on_gpu(target: Array, read: Callable[[Array, int], None]) -> None:
    """Fill the flat `target` through a few small pinned buffers, each with a thread of its own.

    `read(buffer, start)` puts the elements from `start` on into a buffer.
    """
    cupy, part_size = import_cupy(), _UPLOAD_BYTES // target.itemsize
    cupy.cuda.get_current_stream().synchronize()  # Earlier work may still use this memory.

    def send(start: int, stop: int) -> None:
        with using_gpu(target.device.id):
            pinned = cupy.cuda.alloc_pinned_memory(_UPLOAD_BYTES)
            buffer = np.frombuffer(pinned, target.dtype, part_size)
            stream = cupy.cuda.Stream(non_blocking=True)
            for begin in range(start, stop, part_size):
                size = min(part_size, stop - begin)
                read(buffer[:size], begin)
                target[begin : begin + size].set(buffer[:size], stream)
                stream.synchronize()

    n_parts = max(1, -(-target.size // part_size))
    run_spans(send, target.size, min(_UPLOAD_THREADS, count_threads(None), n_parts))


def map_blocks(function: Callable[[slice], T], array: Array, n_threads: int) -> list[T]:
    """Call `function` on slices that cover the flat `array`, in order.

    On the host they fit the cache, and threads share them. On a GPU they are far larger, and only
    bound the memory of the function's temporaries.
    """
    size = _GPU_BLOCK_SIZE if on_gpu(array) else _BLOCK_SIZE
    if array.size <= size:
        return [function(slice(None))]
    blocks = [slice(start, start + size) for start in range(0, array.size, size)]
    if on_gpu(array):
        return [*map(function, blocks)]
    n_threads = max(1, min(n_threads, len(blocks) // _BLOCKS_PER_THREAD))
    spans = run_spans(
        lambda start, stop: [*map(function, blocks[start:stop])], len(blocks), n_threads
    )
    return [result for span in spans for result in span]


def largest(ids: Array, n_threads: int = 1) -> int:
    """The largest of the contiguous integers `ids`, or -1 if there are none."""
    if ids.size == 0:
        return -1
    with beside(ids):
        flat = ids.ravel()
        return max(map_blocks(lambda block: int(flat[block].max()), flat, n_threads))


def first(mask: Array) -> int:
    """The flat index of the first true element."""
    return int(mask.argmax())

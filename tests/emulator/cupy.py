"""A stand-in for the module `cupy`. `test_emulator.py` compares it with the real one."""

import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy import float32, float64, int32, int64  # noqa: F401

from tests.emulator.arrays import allocate, events, launches, lift, ndarray
from tests.emulator.cards import (
    MEMORY_BYTES,
    Device,
    OutOfMemoryError,
    Pool,
    cards,
    set_device,
    thread,
    use_card,
)
from tests.emulator.compiler import ARCH, compile_kernels

# None of these needs cuBLAS or another library that the extras omit. All that do are left out,
# or raise as they would.
FUNCTIONS = ("abs", "arange", "argsort", "concatenate", "cumsum", "exp", "floor", "full")
FUNCTIONS += ("isfinite", "log", "log1p", "logaddexp", "maximum", "minimum", "ones", "sort")
FUNCTIONS += ("sqrt", "subtract", "tile")
globals().update({name: lift(getattr(np, name)) for name in FUNCTIONS})

# These wait for the device at least so often, mostly to learn the size of their result.
WAITS = {
    "bincount": lambda *args, **kwargs: 2,
    "flatnonzero": lambda a: 1,
    "nonzero": lambda a: 1,
    "repeat": lambda a, repeats, axis=None: int(isinstance(repeats, ndarray)),
    "unique": lambda a, return_index=False, return_inverse=False, return_counts=False: (
        1 + return_index + return_counts
    ),
    "where": lambda condition, *choices: int(not choices),
}
globals().update({name: lift(getattr(np, name), count) for name, count in WAITS.items()})
matmul = ndarray.__matmul__
add = SimpleNamespace(at=lift(np.add.at))

__version__ = "emulated"

pinned_sizes = []
"""The bytes that each request for pinned memory has locked."""


class CompileException(Exception):
    pass


class Stream:
    ptr = 0

    def __init__(self, non_blocking=False):
        """Launches end before they return, so every stream is the same."""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def synchronize(self):
        events["sync"] += 1
        use_card()


class Event:
    def record(self):
        self.seconds = time.perf_counter()


class RawModule:
    def __init__(self, *, code, options=()):
        self._launch, self._names = compile_kernels(code, options)

    def get_function(self, name):
        if name not in self._names:
            raise RuntimeError(f"CUDA_ERROR_NOT_FOUND: {name}")
        return partial(self._call, name)

    def _call(self, name, grid, block, args):
        (n_blocks,), (n_threads,) = grid, block
        launches["kernel"] += 1
        self._launch(name, n_blocks, n_threads, args)


def zeros(shape, dtype=float):
    launches["array"] += 1
    return _allocate_zeros(shape, dtype)


def _allocate_zeros(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > MEMORY_BYTES:
        raise OutOfMemoryError(f"Out of memory allocating {shape}")
    return allocate(np.zeros(shape, dtype))


def empty(shape, dtype=float):
    """Filled with NaN or -1, so that an element that nothing writes shows."""
    array = _allocate_zeros(shape, dtype)
    array.host.reshape(-1).view(np.uint8)[...] = 0xFF
    return array


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        host = np.asarray(a.host, dtype, order)
        if host is a.host and a.card == thread.index:
            return a
        launches["array"] += 1
        return allocate(np.array(host))
    events["upload"] += 1
    return allocate(np.array(a, dtype, order=order))


def copyto(dst, src):
    dst[...] = src


def from_dlpack(array):
    return array.__dlpack__()


def get_default_memory_pool():
    """The current card's."""
    return cards[thread.index].pool


def _pin(size):
    use_card()
    pinned_sizes.append(size)
    return bytearray(size)


def _describe_card(device):
    return {"name": b"Emulator", "major": int(ARCH) // 100, "minor": int(ARCH) % 100 // 10}


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    MemoryPool=Pool,
    Stream=Stream,
    PinnedMemory=_pin,
    PinnedMemoryPointer=lambda mem, offset: memoryview(mem)[offset:],
    alloc_pinned_memory=lambda size: _pin(1 << max(511, size - 1).bit_length()),
    get_allocator=lambda: get_default_memory_pool().malloc,
    get_elapsed_time=lambda start, end: 1e3 * (end.seconds - start.seconds),
    compiler=SimpleNamespace(CompileException=CompileException),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    driver=SimpleNamespace(ctxGetCurrent=lambda: int(thread.has_context)),
    nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
    runtime=SimpleNamespace(
        driverGetVersion=lambda: 0,
        getDevice=lambda: thread.index,
        getDeviceProperties=_describe_card,
        setDevice=set_device,
        streamQuery=lambda stream: 0 if cards[thread.index].is_idle() else 600,  # NotReady
    ),
    get_current_stream=Stream,
)

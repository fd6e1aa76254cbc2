"""A stand-in for the module `cupy`. `test_emulator.py` compares it with the real one."""

import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy import float32, float64, int32, int64  # noqa: F401

from tests.emulator.arrays import events, lift, ndarray
from tests.emulator.compiler import compile_kernels

FUNCTIONS = ("abs", "arange", "argsort", "concatenate", "cumsum", "exp", "flatnonzero", "floor")
FUNCTIONS += ("full", "isfinite", "logaddexp", "minimum", "nonzero", "ones", "repeat")
FUNCTIONS += ("sort", "subtract", "unique", "where")
globals().update({name: lift(getattr(np, name)) for name in FUNCTIONS})

N_DEVICES = 2
MEMORY_BYTES = 2**30


class OutOfMemoryError(MemoryError):
    pass


class CompileException(Exception):
    pass


class Device:
    """All devices share one memory; only which of them is current is tracked."""

    current = 0

    def __init__(self, device=None):
        self.id = Device.current if device is None else device
        self.attributes = {"MultiProcessorCount": 1}
        self.mem_info = (MEMORY_BYTES, MEMORY_BYTES)

    def __enter__(self):
        if self.id >= N_DEVICES:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        self._outer, Device.current = Device.current, self.id
        return self

    def __exit__(self, *error):
        Device.current = self._outer


class Stream:
    def __init__(self, non_blocking=False):
        """Launches end before they return, so every stream is the same."""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def synchronize(self):
        events["sync"] += 1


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
        self._launch(name, n_blocks, n_threads, args)


def zeros(shape, dtype=float):
    if np.prod(shape) * np.dtype(dtype).itemsize > MEMORY_BYTES:
        raise OutOfMemoryError(f"Out of memory allocating {shape}")
    return ndarray(np.zeros(shape, dtype))


def empty(shape, dtype=float):
    """Filled with NaN or -1, so that an element that nothing writes shows."""
    array = zeros(shape, dtype)
    array.host.reshape(-1).view(np.uint8)[...] = 0xFF
    return array


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        host = np.asarray(a.host, dtype, order)
        return a if host is a.host else ndarray(host)
    events["upload"] += 1
    return ndarray(np.array(a, dtype, order=order))


def copyto(dst, src):
    dst[...] = src


def from_dlpack(array):
    return array.__dlpack__()


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    alloc_pinned_memory=bytearray,
    get_elapsed_time=lambda start, end: 1e3 * (end.seconds - start.seconds),
    compiler=SimpleNamespace(CompileException=CompileException),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    get_current_stream=Stream,
)

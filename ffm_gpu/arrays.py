"""NumPy and CuPy arrays behind one set of calls, so that code runs where its data lies."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ffm_gpu.errors import DeviceError

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def import_cupy() -> Any:
    """Import CuPy, which is optional and slow to import, at its first use."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            "The device 'cuda' needs CuPy, which cannot be imported; "
            "install ffm_gpu with the extra cuda12 or cuda13, "
            "whichever matches the CUDA version that nvidia-smi prints."
        ) from error


def on_gpu(array: object) -> bool:
    """Whether `array`, from any library, lies in GPU memory."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES


def namespace(array: object) -> Any:
    """The module that computes where `array` lies: cupy or numpy."""
    return import_cupy() if on_gpu(array) else np


@contextmanager
def beside(array: object) -> Iterator[Any]:
    """Make the device of `array` current, and give its namespace."""
    if on_gpu(array):
        with as_array(array).device:
            yield import_cupy()
    else:
        yield np


def as_array(array: object) -> Array:
    """View any array-like as a NumPy or CuPy array, leaving it where it lies."""
    if not on_gpu(array):
        return np.asarray(array)
    cupy = import_cupy()
    return array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)


def move(array: Array, xp: Any, dtype: Any = None) -> Array:
    """Give `array` as a C-contiguous array of the namespace `xp`, copying only if it must."""
    if xp is np and on_gpu(array):
        array = array.get()
    return xp.asarray(array, dtype=dtype, order="C")


def first(mask: Array) -> int:
    """The flat index of the first true element."""
    return int(mask.argmax())

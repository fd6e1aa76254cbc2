"""Field-aware Factorization Machines on CUDA and on CPUs."""

from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import (
    DataError,
    DeviceError,
    DivergenceError,
    FFMError,
    ModelFileError,
    OutOfMemoryError,
    SettingError,
)
from ffm_gpu.formats.libffm import read_libffm, write_libffm
from ffm_gpu.model import FFM, load
from ffm_gpu.training import Epoch

__version__ = "0.1.0"

__all__ = [
    "FFM",
    "DataError",
    "Dataset",
    "DeviceError",
    "DivergenceError",
    "Epoch",
    "FFMError",
    "ModelFileError",
    "OutOfMemoryError",
    "SettingError",
    "load",
    "read_libffm",
    "write_libffm",
]

"""The model's arithmetic on each device. `open_backend` gives the one that a `device` names.

base        `Backend`, the interface; and the layout of the weights. Start here.
rows        the two layouts of rows
reference   the oracle in plain NumPy, which spells out the score and the step
cpu/        the same in Numba
cuda/       the same in the CUDA C of `kernels/`
classes     several scores a row, from plain ones
shards      the part of a model that one Dask worker holds
work        how much work a fit is, and how fast each kind of device does it
"""

import math
import re
import warnings
from functools import cache
from pathlib import Path
from shutil import which

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.reference import ReferenceBackend
from ffm_gpu.backends.work import is_faster_on_gpu
from ffm_gpu.errors import DeviceError, SettingError
from ffm_gpu.utils.threads import count_threads

_SURE_TO_FIT = 2**26  # Asking for the free memory takes longer than making so small a model.


def open_backend(device: str, n_jobs: int | None = None, deterministic: bool = False) -> Backend:
    """Open "auto", "cuda", "cuda:N", "cpu" or "reference". Only "auto" falls back."""
    n_threads, device = count_threads(n_jobs), choose_device(device)
    # Numba and CuPy are slow to import, so each waits until its device is asked for.
    if device == "reference":
        return ReferenceBackend()
    if device == "cpu":
        from ffm_gpu.backends.cpu import CpuBackend

        return CpuBackend(n_threads)
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        from ffm_gpu.backends.cuda import CudaBackend

        return CudaBackend(int(match[1]) if match[1] else None, deterministic)
    raise SettingError(f"device is {device!r}; use 'auto', 'cuda', 'cuda:N', 'cpu' or 'reference'.")


def choose_device(
    device: str,
    work: float = math.inf,
    *,
    n_shapes: int = 1,
    n_launches: float = 0,
    n_bytes: int = 0,
) -> str:
    """Resolve "auto" to "cuda" if a GPU works and is likely to end sooner, and else to "cpu".

    Any other name is given back. Small `work` (see `work.py`) does not even import CuPy.
    `n_shapes` counts the pairs of a number of fields and of factors, which each compile kernels.
    `n_launches` counts array operations, where they are many enough to set the pace.
    A GPU that has less than `n_bytes` free is passed over, with a warning.
    """
    if device != "auto":
        return device
    if not (is_faster_on_gpu(work, n_shapes, n_launches) and _has_working_gpu()):
        return "cpu"
    if n_bytes > _SURE_TO_FIT and n_bytes > (free := open_backend("cuda").free_bytes()):
        reason = f"Training needs {n_bytes / 1e9:,.2f} GB; the GPU has {free / 1e9:,.2f} GB free."
        warnings.warn(f"Using the CPU. {reason}", RuntimeWarning, stacklevel=2)
        return "cpu"
    return "cuda"


@cache
def _has_working_gpu() -> bool:
    if not _has_nvidia_driver():
        return False
    try:
        open_backend("cuda")
    except DeviceError as error:
        warnings.warn(f"Using the CPU. {error}", RuntimeWarning, stacklevel=2)
        return False
    return True


def _has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or which("nvidia-smi") is not None

"""Install this checkout into .venv, with the CuPy that suits the GPU, and run the demo or tests.

It needs nothing but Python 3.11 or later. Further arguments go to `ffm-gpu demo` or to pytest.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The files of one package then follow each other, and so share its fixtures, such as a cluster.
BY_FILE_IN_ORDER = ["--dist", "loadfile", "--no-loadscope-reorder"]
COMMANDS = {
    "demo": ["ffm_gpu", "demo"],
    "test": ["pytest", "-n", "auto", "--maxprocesses", "8", *BY_FILE_IN_ORDER],
}
OLDEST_FOR_CUDA_13 = 75  # the compute capability; CUDA 12's compiler also takes older cards
MAJOR_CAPABILITY, MINOR_CAPABILITY = 75, 76  # in the driver's CUdevice_attribute


def find_cuda_extra() -> str | None:
    """The extra for the installed NVIDIA driver and cards, if CuPy supports that driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value >= 13000 and all(c >= OLDEST_FOR_CUDA_13 for c in list_capabilities(driver)):
        return "cuda13"
    return "cuda12" if version.value >= 12000 else None


def list_capabilities(driver: ctypes.CDLL) -> list[int]:
    """Each card's compute capability, such as 70 for a V100."""
    count, card, major, minor = (ctypes.c_int() for _ in range(4))
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))  # It stays 0 if the driver does not work.
    capabilities = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), index)
        driver.cuDeviceGetAttribute(ctypes.byref(major), MAJOR_CAPABILITY, card)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), MINOR_CAPABILITY, card)
        capabilities.append(10 * major.value + minor.value)
    return capabilities


def install(command: str) -> None:
    cuda = find_cuda_extra()
    extras = [cuda] if cuda else []
    if command == "test":
        # CuPy's compiler checks the kernels even where there is no GPU to run them.
        extras += ["test", "cuda13"] if sys.platform == "linux" and not cuda else ["test"]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    project = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {project} into .venv", flush=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if status := subprocess.call([*pip, "--editable", project], cwd=ROOT):
        sys.exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    options, others = parser.parse_known_args()
    install(options.command)
    sys.exit(subprocess.call([PYTHON, "-m", *COMMANDS[options.command], *others], cwd=ROOT))

"""Compile the files of `kernels/` to machine code as CuPy does, with no GPU."""

import re
import struct
import subprocess
from functools import cache
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cupy.cuda import nvrtc

from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.cuda.kernels import (
    MATMUL_CONSTANTS,
    Constants,
    Tuning,
    compile_options,
    define_scoring,
    define_training,
)
from ffm_gpu.optimizers import OPTIMIZERS

_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    log: str  # with the assembler's report on each kernel


def compile_variant(
    file: str,
    architecture: int,
    layout: Layout | None = None,
    sparse: bool = False,
    deterministic: bool = False,
    optimizer: str = "adagrad",
) -> Compiled:
    """With the default launch settings. Only `score.cu` and `train.cu` take a `layout`."""
    constants = dict(MATMUL_CONSTANTS) if file == "matmul.cu" else {}
    if file == "score.cu":
        constants = define_scoring(layout, sparse, Tuning())
    if file == "train.cu":
        constants = define_training(
            layout, sparse, deterministic, Tuning(), optimizer=OPTIMIZERS[optimizer]
        )
    return _compile(file, architecture, tuple(constants.items()))


@cache
def _compile(file: str, architecture: int, constants: Constants) -> Compiled:
    options = (*_CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v")
    program = nvrtc.createProgram(f'#include "{file}"', "main.cu", (), ())
    try:
        nvrtc.compileProgram(program, options + compile_options(constants))
        cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as it does from text.
        return Compiled(cubin, nvrtc.getPTX(program), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError:
        raise RuntimeError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def find_version() -> str:
    """Such as "13.0.88". `nvrtc.getVersion` leaves out the last number, which PTX has."""
    return re.findall(rb", V(\d+\.\d+\.\d+)", compile_variant("random.cu", 90).ptx)[0].decode()


def read_machine_code(cubin: bytes) -> dict[str, bytes]:
    """The instructions of each kernel, as the sections of this ELF file hold them."""
    start, size, count, names_index = struct.unpack_from("<Q10x3H", cubin, 40)
    sections = [struct.unpack_from("<I20x2Q", cubin, start + i * size) for i in range(count)]
    names, kernels = cubin[sections[names_index][1] :], {}
    for name_offset, offset, n_bytes in sections:
        if match := re.match(rb"\.text\.(\w+)", names[name_offset:]):
            kernels[match[1].decode()] = cubin[offset : offset + n_bytes]
    return kernels


def disassemble(cubin: bytes) -> dict[str, str]:
    """The instructions of each kernel, as text. It needs the wheel nvidia-cuda-nvdisasm."""
    (program,) = (f.locate() for f in files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cubin")).write_bytes(cubin)
        listing = subprocess.check_output([program, "-c", path], text=True)
    names_and_bodies = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)[1:]
    return dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))

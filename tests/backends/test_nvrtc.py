"""NVRTC, which needs no GPU, compiles every kernel for every chip, and into good machine code."""

import re
import subprocess
from functools import cache
from importlib.metadata import files

import pytest

from ffm_gpu.backends.contract import Layout
from ffm_gpu.backends.cuda.kernels import compile_options
from ffm_gpu.backends.cuda.variants import Tuning, define_scoring, define_training
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.settings import MAX_FACTORS, MAX_FIELDS

nvrtc = pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13").cuda.nvrtc

ARCHITECTURES = [75, 80, 90, 120]
MAIN_SHAPES = [(39, 4), (10, 4), (100, 4), (39, 8), (39, 16), (39, 64)]


@cache
def compile_file(file, architecture, shape=None, sparse=False, deterministic=False, cut=None):
    """The machine code, and the assembler's report on each kernel."""
    constants, layout = {}, shape and Layout(shape[0], 1, shape[1])
    if cut:
        layout = ShardLayout.of(layout, *cut)
    if file == "score.cu":
        constants = define_scoring(layout, sparse, Tuning())
    if file == "train.cu":
        constants = define_training(layout, sparse, deterministic, Tuning())
    # CuPy adds these two to every compilation.
    options = ("-ftz=true", "--device-as-default-execution-space")
    options += (f"-arch=sm_{architecture}", "--ptxas-options=-v")
    program = nvrtc.createProgram(f'#include "{file}"', "main.cu", (), ())
    try:
        nvrtc.compileProgram(program, options + compile_options(tuple(constants.items())))
        log, code = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
    assert "warning" not in log, log
    return code, dict(re.findall(r"Function properties for (\w+)\n(.*)", log))


def disassemble(code, folder):
    """The instructions of each kernel."""
    (program,) = (f.locate() for f in files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    (folder / "kernels.cubin").write_bytes(code + b"\0")
    listing = subprocess.check_output([program, "-c", folder / "kernels.cubin"], text=True)
    names_and_bodies = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)[1:]
    return dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_helper_kernels_compile(architecture):
    assert set(compile_file("random.cu", architecture)[1]) == {"randomize", "shuffle"}
    assert set(compile_file("prepare.cu", architecture)[1]) == {"normalize", "find_features"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_variant_compiles(architecture, sparse, deterministic):
    reports = compile_file("train.cu", architecture, (39, 4), sparse, deterministic)[1]
    assert set(reports) == {"claim", "gradient", "update", "train_in_one_block"}
    assert set(compile_file("score.cu", architecture, (39, 4), sparse)[1]) == {"score"}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (MAX_FIELDS, MAX_FACTORS)])
def test_the_extreme_shapes_compile(shape, sparse):
    assert "gradient" in compile_file("train.cu", 75, shape, sparse)[1]


@pytest.mark.parametrize(
    ("architecture", "shape", "sparse"),
    [(90, shape, False) for shape in MAIN_SHAPES]
    + [(each, (39, 4), sparse) for each in ARCHITECTURES for sparse in (False, True)],
)
def test_no_register_spills(architecture, shape, sparse):
    for file in ("score.cu", "train.cu"):
        for kernel, report in compile_file(file, architecture, shape, sparse, False)[1].items():
            assert re.findall(r"(\d+) bytes", report) == ["0", "0", "0"], f"{kernel}: {report}"


@pytest.mark.parametrize(
    ("architecture", "cut", "sparse"),
    [(90, (8, 1, 3), False), (90, (2, 1, 0), True), (80, (1, 2, 1), False), (120, (1, 4, 0), True)],
)
def test_a_shards_kernels_compile_without_spills(architecture, cut, sparse):
    for file in ("score.cu", "train.cu"):
        reports = compile_file(file, architecture, (39, 4), sparse, False, cut)[1]
        assert {"score", "gradient"} & set(reports)
        for kernel, report in reports.items():
            assert re.findall(r"(\d+) bytes", report) == ["0", "0", "0"], f"{kernel}: {report}"


def test_hopper_gets_16_byte_loads_and_vector_atomics(tmp_path):
    kernels = disassemble(compile_file("train.cu", 90, (39, 4), False, False)[0], tmp_path)
    assert "LDG.E.128" in kernels["gradient"]
    assert re.search(r"RED\S*ADD\.F32x4", kernels["gradient"])
    assert not re.search(r"(RED|ATOM)\S*ADD\.F32\.", kernels["gradient"])
    assert "STG.E.128" in kernels["update"]
    assert not any(re.search(r"\b(LDL|STL)\b", body) for body in kernels.values())

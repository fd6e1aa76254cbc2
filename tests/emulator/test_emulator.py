"""The emulator finds the faults it claims to, and its CuPy is a part of the real one."""

import inspect
import os
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ffm_gpu.backends.cuda.kernels import pack
from tests.emulator import arrays, cards, compiler, cupy

POOL_CALLS = ("_bytes", "_blocks", "_limit", "malloc")
KERNELS = """
struct Pair { float* data; int count; };
extern "C" __global__ void takes(Pair pair, float* data, int count) {}
extern "C" __global__ void reverse(float* data, int wait) {
  __shared__ float stage[64];
  stage[threadIdx.x] = data[threadIdx.x];
  if (wait) __syncthreads();
  data[threadIdx.x] = stage[63 - threadIdx.x];
}
extern "C" __global__ void diverge(float* data) {
  if (threadIdx.x % 2) data[0] = __shfl_xor_sync(~0u, 1.0f, 1);
}
"""


def launch(name, *arguments):
    cupy.RawModule(code=KERNELS).get_function(name)((1,), (64,), arguments)


def run_python(*arguments, sanitize=False, architecture=900):
    compiler.require_compiler()
    environment = os.environ | {"EMULATOR_ARCH": str(architecture)}
    if sanitize:
        runtimes = (f"-print-file-name={name}.so" for name in ("libasan", "libstdc++"))
        paths = [subprocess.check_output(["g++", flag], text=True).strip() for flag in runtimes]
        environment |= {
            "EMULATOR_SANITIZE": "1",
            "LD_PRELOAD": " ".join(paths),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        }
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_a_missing_barrier_changes_the_result():
    for wait, start in ((True, 0), (False, 100)):
        data = cupy.arange(start, start + 64, dtype=np.float32)
        launch("reverse", data, np.int32(wait))
        assert (data.get() == np.arange(start, start + 64)[::-1]).all() == wait


def test_a_divergent_shuffle_is_an_error():
    with pytest.raises(RuntimeError, match="miss a barrier or a shuffle"):
        launch("diverge", cupy.zeros(1, dtype=np.float32))


def test_arguments_are_checked_against_the_signature():
    floats, doubles, count = cupy.zeros(4, np.float32), cupy.zeros(4), np.int32(4)
    pair = pack(data=floats, count=count)
    launch("takes", pair, None, count)
    for arguments in (
        (pair, floats),
        (pair, floats, 4),
        (pair, doubles, count),
        (pair, floats[::2], count),
        (pair, floats.get(), count),
        (pack(count=count, data=floats), floats, count),
        (pack(data=doubles, count=count), floats, count),
    ):
        with pytest.raises(TypeError, match="takes"):
            launch("takes", *arguments)


def test_host_and_device_arrays_do_not_mix():
    for mix in (np.asarray, np.exp, lambda array: array + np.ones(2)):
        with pytest.raises(TypeError):
            mix(cupy.ones(2))


def test_a_product_fails_as_it_would_without_cublas():
    square = cupy.ones((2, 2))
    for multiply in (cupy.matmul, lambda left, right: left @ right):
        with pytest.raises(ImportError, match="cuBLAS"):
            multiply(square, square)


@pytest.mark.parametrize(
    ("work", "n_waits"),
    [
        (lambda ids: (cupy.sort(ids[ids] + 1).max(), cupy.where(ids > 1, ids, 0)), 0),
        (lambda ids: (cupy.repeat(ids, 2), cupy.add.at(ids, ids, 1)), 0),
        (lambda ids: (ids[ids > 1], ids.__setitem__(ids > 1, 0)), 2),
        (lambda ids: (cupy.nonzero(ids), cupy.flatnonzero(ids), cupy.where(ids)), 3),
        (lambda ids: (cupy.unique(ids, return_inverse=True), cupy.repeat(ids, ids)), 2),
        (lambda ids: cupy.unique(ids, return_index=True, return_counts=True), 3),
        (cupy.bincount, 2),
        (lambda ids: (int(ids[0]), bool(ids.any()), ids.get()), 3),
    ],
)
def test_hidden_waits_are_counted(work, n_waits):
    ids = cupy.arange(4)
    arrays.events.clear()
    work(ids)
    assert arrays.events["sync"] == n_waits


def test_temporaries_take_memory_and_views_do_not():
    pool, data = cupy.get_default_memory_pool(), cupy.ones(1000)
    before = pool.used_bytes()
    kept = [data[::2], data.reshape(2, -1).T, data + 1]
    data += 1
    assert pool.used_bytes() - before == kept[-1].nbytes


def test_work_needs_the_card_of_its_arrays():
    with cupy.cuda.Device(1):
        data = cupy.ones(64, np.float32)
    assert data[::2].reshape(2, -1).device.id == 1
    for work in (data.sum, lambda: data + 1, lambda: launch("reverse", data, np.int32(1))):
        with pytest.raises(ValueError, match="different from the current device"):
            work()


def test_the_sanitizers_find_an_overrun():
    script = f"from {__name__} import *; launch('reverse', cupy.ones(63, 'f4'), np.int32(1))"
    assert "heap-buffer-overflow" in run_python("-c", script, sanitize=True).stderr


def test_the_kernels_are_clean_under_the_sanitizers():
    """Built for sm_75, which also runs the scalar atomics."""
    chosen = "emulated and (39-4 or every_worker or extreme or normalizes or finds or one_order"
    chosen += " or (product and shape2))"
    suite = ("tests/backends/test_contract.py", "-k", chosen, "-s", "-p", "no:cacheprovider")
    result = run_python("-m", "pytest", *suite, sanitize=True, architecture=750)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_stand_in_is_part_of_cupy():
    real = pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13")
    names = [
        *cupy.FUNCTIONS,
        *cupy.WAITS,
        "add.at",
        "get_default_memory_pool",
        "RawModule.get_function",
    ]
    names += [f"cuda.{name}" for name in vars(cupy.cuda)]
    for module in ("compiler", "driver", "memory", "nvrtc", "runtime"):
        names += [f"cuda.{module}.{name}" for name in vars(getattr(cupy.cuda, module))]
    names += [f"cuda.MemoryPool.{name}" for name in vars(cards.Pool) if name.endswith(POOL_CALLS)]
    names += ["cuda.Device.attributes", "cuda.Device.mem_info", "cuda.Stream.synchronize"]
    names += [f"ndarray.{name}" for name in vars(arrays.ndarray) if name not in dir(Exception)]
    for name in set(names) - {"ndarray.__module__", "ndarray.__weakref__"}:
        owner, _, member = f"cupy.{name}".rpartition(".")
        assert hasattr(attrgetter(owner)(SimpleNamespace(cupy=real)), member), name

    for name in ("asarray", "copyto", "empty", "zeros"):
        ours, theirs = (inspect.signature(attrgetter(name)(each)) for each in (cupy, real))
        assert list(ours.parameters) == list(theirs.parameters)[: len(ours.parameters)]
    assert issubclass(real.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(real.cuda.memory.OutOfMemoryError, MemoryError)


def test_the_stand_in_offers_nothing_that_needs_a_further_library():
    """CuPy's ufuncs need only NVRTC. Any other function must come from a module that names none."""
    real = pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13")
    libraries = re.compile(r"cublas|cusolver|cusparse|curand|cufft|linalg")

    def may_need_a_library(name):
        if isinstance(function := getattr(real, name), real.ufunc):
            return False
        return not inspect.isfunction(function) or bool(
            libraries.search(inspect.getsource(inspect.getmodule(function)))
        )

    assert all(map(may_need_a_library, ["matmul", "dot", "einsum", "outer", "tensordot"]))
    assert not [name for name in (*cupy.FUNCTIONS, *cupy.WAITS) if may_need_a_library(name)]
    assert not {"dot", "einsum", "fft", "linalg", "random"} & {*dir(cupy), *dir(cupy.ndarray)}

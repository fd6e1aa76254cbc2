"""The cache of compiled code, in processes of their own."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import pytest

import ffm_gpu
from ffm_gpu.data.budget import Budget
from ffm_gpu.encoding.values import integer_keys
from ffm_gpu.utils import jit

PACKAGE = Path(ffm_gpu.__file__).parent
MODULES = {
    "__init__": "",
    "base": "NUMBER = 1",
    "middle": "from toy.base import (\n    NUMBER,\n)\nDOUBLE = 2 * NUMBER",
    "top": "from toy.utils.jit import compiled\nfrom toy import middle\n"
    "@compiled\ndef answer():\n    return middle.DOUBLE",
}


@pytest.fixture
def toy(tmp_path):
    """A package whose compiled function takes a constant from two modules away."""
    (tmp_path / "toy" / "utils").mkdir(parents=True)
    shutil.copy(jit.__file__, tmp_path / "toy" / "utils")
    for name, text in MODULES.items():
        (tmp_path / "toy" / f"{name}.py").write_text(text)
    return tmp_path / "toy"


def python(script, folder):
    """With no home folder to cache anything in."""
    command = [sys.executable, "-B", "-c", script]
    return subprocess.check_output(command, cwd=folder, env={"HOME": os.devnull}, text=True)


def ask(toy, first="pass"):
    """The answer, and whether its code came from the cache."""
    script = f"from toy.top import answer; {first};"
    script += "print((answer(), bool(answer.stats.cache_hits)))"
    return ast.literal_eval(python(script, toy.parent))


def test_the_cache_serves_until_the_package_changes(toy):
    assert ask(toy) == (2, False)
    assert ask(toy) == (2, True)
    old = {*toy.glob("__pycache__/*")}
    (toy / "base.py").write_text("NUMBER = 4")
    assert ask(toy) == (8, False)
    new = {*toy.glob("__pycache__/*")}
    assert (len(new), new & old) == (len(old), set())


def test_a_cache_that_cannot_be_written_is_still_read(toy):
    refuse = (
        "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse"
    )
    (toy / "read_only.py").write_text(refuse)  # Modes do not stop root.
    assert ask(toy) == (2, False)
    script = "import toy.read_only; from toy.top import answer as a; print(a(), a.stats.cache_hits)"
    assert python(script, toy.parent) == "2 Counter({(): 1})\n"


def test_a_cache_folder_may_be_lost_after_the_import(toy):
    lose = "import os; os.rmdir('toy/__pycache__'); open('toy/__pycache__', 'w')"
    assert ask(toy, lose) == (2, False)


CHANGES = """
from numba.core import caching, codegen
del caching.CompileResultCacheImpl
codegen.JITCodeLibrary = type("TakesOtherArguments", (), {})
"""
INLINING = """
from numba import types
from numba.extending import intrinsic
from toy.utils.jit import compiled, inlined

@intrinsic(prefer_literal=True)
def read_constant(typer, n):
    return types.int64(n), lambda context, *_: context.get_constant(types.int64, n.literal_value)

@inlined
def inner(x, n_lanes):
    return x * read_constant(n_lanes)

@inlined
def outer(x):
    return inner(x, 4) + inner(x, 8), 1 / (x - x)

@compiled
def answer():
    return outer(2)[0] + (outer(2.0)[1] != 0)
"""


def test_a_change_to_numbas_private_classes_costs_only_speed(toy):
    (toy / "__init__.py").write_text(CHANGES)
    (toy / "top.py").write_text(INLINING)
    assert [ask(toy), ask(toy)] == [(25, False), (25, True)]


def test_this_numba_takes_the_fast_ways(monkeypatch):
    """If it fails after an update of Numba, all still works, but compiles more slowly."""
    monkeypatch.delattr(jit, "_compile_plainly")
    double = jit.inlined(lambda x: 2 * x)
    assert numba.njit(lambda: double(4))() == 8
    assert isinstance(integer_keys._cache, jit._define_cache())


def test_no_module_turns_on_numbas_own_cache():
    sources = {path for path in PACKAGE.rglob("*.py") if b"cache=True" in path.read_bytes()}
    assert sources <= {PACKAGE / "utils" / "jit.py"}


def test_the_package_works_where_no_cache_can_be_written(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "ffm_gpu", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [*tmp_path.glob("ffm_gpu/**/")]:
        (folder / "__pycache__").touch()
    script = (
        "import ffm_gpu.backends.cpu, ffm_gpu.explaining, ffm_gpu.serving.requests, numpy;"
        "print(ffm_gpu.encoding.values.integer_keys(numpy.zeros(1, int))[0], ffm_gpu.__file__)"
    )
    key, path = python(script, tmp_path).split()
    assert (int(key), Path(path).parents[1]) == (0xE220A8397B1DCDAF, tmp_path)


def test_rows_in_memory_need_no_temporary_folder(tmp_path, monkeypatch):
    def find_none():
        raise FileNotFoundError("No usable temporary directory")

    monkeypatch.setattr(tempfile, "gettempdir", find_none)
    monkeypatch.setenv("TMPDIR", os.devnull)
    (tmp_path / "rows").write_text("1 0:3:1\n0 0:4:1\n")
    assert ffm_gpu.FFM.for_data(ffm_gpu.Files(tmp_path / "rows"), device="cpu").n_features == 2
    assert Budget.of().cache_dir == "/var/tmp"


def test_cupy_imports_where_no_cache_can_be_written():
    pytest.importorskip("cupy")
    script = "from ffm_gpu.utils.arrays import import_cupy; print(import_cupy().__name__)"
    assert python(script, PACKAGE.parent) == "cupy\n"

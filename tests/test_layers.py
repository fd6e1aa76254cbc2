"""Imports point in one direction: each layer uses only those below it."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ffm_gpu

PACKAGE = Path(ffm_gpu.__file__).parent
ROOT = PACKAGE.parent

# From the top. Parts on one line do not import each other.
LAYERS = [
    "__main__",
    "cli",
    "__init__ dask flights",
    "estimators",
    "serving explaining onnx",
    "recommending",
    "pipelines",
    "search",
    "encoding estimator_params",
    "model",
    "training pickles",
    "formats scoring",
    "state",
    "data",
    "backends",
    "params metrics",
    "losses optimizers",
    "utils",
    "errors version",
]
DEPTHS = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in (PACKAGE, ROOT / "bench")
    for path in folder.rglob("*.py")
}
# These do the job of their namesakes, for another device or format.
TWINS = {"backends/cpu/optimizers.py", "encoding/onnx/fields.py", "encoding/onnx/times.py"}


def list_imported_parts(source):
    """Also those inside functions, and those for type checking."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "ffm_gpu":
                yield part if part in DEPTHS else "__init__"


@pytest.mark.parametrize(
    "part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})
)
def test_a_part_imports_only_lower_layers(part):
    own, path = part.removesuffix(".py"), PACKAGE / part
    for source in path.rglob("*.py") if path.is_dir() else [path]:
        for other in set(list_imported_parts(source)) - {own}:
            assert DEPTHS[other] > DEPTHS[own], f"{source.relative_to(PACKAGE)} imports {other}"


def list_imported_modules(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}"
            yield name if name in MODULES else node.module


def test_no_modules_import_each_other_in_a_circle():
    imports = {name: set(list_imported_modules(MODULES[name])) for name in MODULES}
    TopologicalSorter(imports).prepare()  # Its CycleError names the circle.
    assert "ffm_gpu.training.loop" in imports["ffm_gpu.training.fit"]
    assert "ffm_gpu.encoding.encoder" in imports["ffm_gpu.encoding"]


def test_no_two_files_share_a_name():
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("[!_]*.py"))
    counts = Counter(path.name for path in paths if path.as_posix() not in TWINS)
    assert [name for name, count in counts.items() if count > 1] == []

"""NVRTC, which needs no GPU, compiles every kernel for every chip, and into good machine code."""

import json
import re
from dataclasses import replace

import pytest

from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.cuda.kernels import Tuning
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.params import MAX_FACTORS, MAX_FIELDS
from run import OLDEST_FOR_CUDA_13
from tests.caching import cache_on_disk

pytest.importorskip("cupy", reason="needs the extra cuda12 or cuda13")

from bench import instructions, nvrtc

ARCHITECTURES = [75, 80, 90, 120]
MAIN_SHAPES = [(39, 4), (10, 4), (100, 4), (39, 8), (39, 16), (39, 64)]


@pytest.fixture(scope="module", autouse=True)
def _keep_machine_code():
    """Compile each variant again only when the kernels, their options or NVRTC have changed."""
    sources = "kernels/*.cu*", "ffm_gpu/backends/cuda/kernels.py", "bench/nvrtc.py"
    kept = cache_on_disk(nvrtc._compile.__wrapped__, *sources, version=nvrtc.find_version())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "_compile", kept)
        yield


def compile_file(file, architecture, shape=None, sparse=False, deterministic=False, cut=None):
    """The machine code, and the assembler's report on each kernel."""
    layout = shape and Layout(shape[0], 1, shape[1])
    if cut:
        layout = ShardLayout.of(layout, *cut)
    code, _, log = nvrtc.compile_variant(file, architecture, layout, sparse, deterministic)
    assert "warning" not in log, log
    return code, dict(re.findall(r"Function properties for (\w+)\n(.*)", log))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_helper_kernels_compile(architecture):
    assert set(compile_file("random.cu", architecture)[1]) == {"randomize", "shuffle"}
    assert set(compile_file("prepare.cu", architecture)[1]) == {"normalize", "find_features"}
    report = compile_file("matmul.cu", architecture)[1]["matmul"]
    assert re.findall(r"(\d+) bytes", report) == ["0", "0", "0"], report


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


@pytest.mark.parametrize(
    ("file", "architecture", "optimizer", "field_aware"),
    [
        ("train.cu", 75, "ftrl", True),
        ("train.cu", 90, "adam", True),
        ("train.cu", 90, "adagrad", False),
        ("score.cu", 120, "adagrad", False),
    ],
)
def test_the_other_optimizers_and_a_plain_fm_do_not_spill(
    file, architecture, optimizer, field_aware
):
    layout = Layout(39, 1, 4, field_aware=field_aware)
    log = nvrtc.compile_variant(file, architecture, layout, optimizer=optimizer).log
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log


def test_hopper_gets_16_byte_loads_and_vector_atomics():
    kernels = nvrtc.disassemble(compile_file("train.cu", 90, (39, 4), False, False)[0])
    assert "LDG.E.128" in kernels["gradient"]
    assert re.search(r"RED\S*ADD\.F32x4", kernels["gradient"])
    assert not re.search(r"(RED|ATOM)\S*ADD\.F32\.", kernels["gradient"])
    assert "STG.E.128" in kernels["update"]
    assert not any(re.search(r"\b(LDL|STL)\b", body) for body in kernels.values())


def test_only_cuda_12_takes_the_cards_that_run_py_gives_it():
    assert compile_file("random.cu", OLDEST_FOR_CUDA_13)[1]
    if nvrtc.find_version().startswith("12."):
        assert compile_file("random.cu", 70)[1]
    else:
        with pytest.raises(RuntimeError, match="gpu-architecture"):
            compile_file("random.cu", 70)


def test_the_timed_kernels_compile_to_the_instructions_that_were_timed(capsys):
    timed, record = (instructions.RECORD.with_stem(name) for name in ("gpu", "instructions"))
    assert len({json.loads(path.read_text())["kernels_sha256"] for path in (timed, record)}) == 1
    status, said = instructions.main([]), capsys.readouterr().out
    if status == 2:
        pytest.skip(said)
    assert status == 0, said


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Of today's kernels, for one workload."""
    monkeypatch.setattr(instructions, "WORKLOADS", {"ctr-39": instructions.WORKLOADS["rows-1000"]})
    instructions.write_record(tmp_path / "record.json", "abc", 90)
    return ["--record", str(tmp_path / "record.json")]


def test_a_changed_kernel_is_named(record, monkeypatch, capsys):
    assert instructions.main(record) == 0
    tuning = Tuning(score=replace(Tuning().score, kept_pieces=1))
    monkeypatch.setattr(nvrtc, "Tuning", lambda: tuning)
    assert instructions.main(record) == 1
    changed = re.findall("changed: (.*)", capsys.readouterr().out)
    assert changed == ["ctr-39: score", "ctr-39, deterministic: score"]


def test_another_nvrtc_is_added_only_from_the_timed_kernels(record, monkeypatch):
    monkeypatch.setattr(nvrtc, "find_version", lambda: "99.0.0")
    assert instructions.main(record) == 2
    with monkeypatch.context() as patch:
        patch.setattr(instructions, "hash_sources", lambda: "edited")
        assert instructions.main([*record, "--add"]) == 2
    assert instructions.main([*record, "--add"]) == instructions.main(record) == 0

"""`ffm-gpu check` passes a sound device, and fails a wrong one."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from ffm_gpu.backends.cpu import CpuBackend
from ffm_gpu.backends.cuda import CudaBackend
from ffm_gpu.cli import check, main
from ffm_gpu.data.disk_cache import DiskCache
from ffm_gpu.scoring import ranking
from ffm_gpu.training import fit, loop
from ffm_gpu.training.checkpoint import CheckpointFile
from ffm_gpu.utils import arrays
from tests.emulator import cupy as emulated_cupy

MODEL_CASES = ["grid", "sparse", "streamed", "cached", "grown", "resumed", "ftrl", "fm"]
MODEL_CASES += ["classes", "offset", "deterministic"]
CASES = [*MODEL_CASES, "rank", "recommender", "upload", "table"]


def keep_cases(monkeypatch, *names):
    monkeypatch.setattr(check, "_CASES", {name: check._CASES[name] for name in names})


def run_check(capsys, device):
    """The exit status, the cases that failed, and all that was printed."""
    status, said = main(["check", "--device", device]), "".join(capsys.readouterr())
    return status, re.findall(r"(\w+) +FAILED", said), said


def test_a_sound_device_passes(device, capsys, monkeypatch):
    if device == "reference" or sys.modules.get("cupy") is emulated_cupy:
        monkeypatch.setattr(check, "_N_TABLE_ROWS", 60)  # They are too slow for a whole search.
    status, _, said = run_check(capsys, device)
    assert (status, re.findall(r"(\w+) +ok ", said)) == (0, CASES), said
    assert said.endswith("agrees with the oracle.\n")
    assert re.search(r"versions +ffm_gpu \d.*NumPy \d", said)
    assert bool(re.search(r"card .*sm_\d+\ndriver .*\n.*CuPy.*NVRTC", said)) == (device == "cuda")


def test_a_gpu_that_steps_one_percent_too_far_fails(emulated_gpu, monkeypatch, capsys):
    def overshoot(self, weights, rows, targets, order, rule, train=CudaBackend.train):
        rule = replace(rule, learning_rate=1.01 * rule.learning_rate)
        return train(self, weights, rows, targets, order, rule)

    monkeypatch.setattr(CudaBackend, "train", overshoot)
    keep_cases(monkeypatch, "grid")
    status, failed, said = run_check(capsys, emulated_gpu)
    assert (status, failed) == (1, ["grid"])
    assert "cuda:0 fails the check (grid)" in said


def test_scores_that_are_not_numbers_fail(monkeypatch, capsys):
    def score(self, *arguments, score=CpuBackend.score):
        return score(self, *arguments) * np.nan

    monkeypatch.setattr(CpuBackend, "score", score)
    keep_cases(monkeypatch, *MODEL_CASES)
    assert run_check(capsys, "cpu")[:2] == (1, MODEL_CASES)


def test_a_gpu_whose_deterministic_runs_differ_by_rounding_fails(emulated_gpu, monkeypatch, capsys):
    factors = iter([1, 1 + 1e-6])

    def train(self, weights, *arguments, train=CudaBackend.train):
        weights.table *= next(factors)
        return train(self, weights, *arguments)

    monkeypatch.setattr(CudaBackend, "train", train)
    keep_cases(monkeypatch, "deterministic")
    status, failed, said = run_check(capsys, emulated_gpu)
    assert (status, failed) == (1, ["deterministic"])
    assert "two runs with one seed differ" in said


@pytest.mark.parametrize(
    ("case", "owner", "name"),
    [
        ("streamed", DiskCache, "read"),
        ("grown", fit, "enlarge"),
        ("resumed", CheckpointFile, "place"),
        ("cached", DiskCache, "upload"),
        ("classes", loop, "train_classes"),
        ("offset", loop, "train_unfused"),
        ("rank", ranking, "_score_joined_rows"),
        ("recommender", CudaBackend, "matmul"),
        ("upload", arrays, "fill_on_gpu"),
    ],
)
def test_each_case_takes_the_path_that_it_names(
    emulated_gpu, monkeypatch, capsys, case, owner, name
):
    def crash(*arguments, **options):
        raise RuntimeError("an illegal address")

    monkeypatch.setattr(owner, name, crash)
    keep_cases(monkeypatch, case, "ftrl")  # The check goes on, and a sound case still passes.
    status, failed, said = run_check(capsys, emulated_gpu)
    assert (status, failed) == (1, [case])
    assert "RuntimeError: an illegal address" in said

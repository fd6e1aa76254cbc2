"""The fixed speeds follow the records, and "auto" takes a GPU only for work that repays it."""

import json
import statistics
import sys
from pathlib import Path

import pytest

from bench.workloads import WORKLOADS
from ffm_gpu import backends
from ffm_gpu.backends import choose_device
from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.work import CORE_WORK_PER_SECOND, count_row_work, get_relative_speed

RESULTS = Path(__file__).parents[2] / "bench" / "results"
MINUTE = 60 * CORE_WORK_PER_SECOND


def read_speeds():
    """Training rows a second on one core and on the GPU, for each workload that both have run."""
    cpu, gpu = (json.loads((RESULTS / name).read_text()) for name in ("cpu.json", "gpu.json"))
    on_core = {
        line["workload"]: line["train_rows_per_s"]
        for line in cpu["results"]
        if (line["contender"], line.get("stage"), line.get("n_threads")) == ("cpu", "speed", 1)
    }
    return {n: (on_core[n], line["train_rows_per_s"]) for n, line in gpu["workloads"].items()}


@pytest.fixture
def auto_finds_gpu(emulated_gpu, monkeypatch):
    monkeypatch.setattr(backends, "_has_working_gpu", lambda: True)


def test_a_gpu_counts_for_a_little_less_than_its_least_recorded_lead():
    least = min(on_gpu / on_core for on_core, on_gpu in read_speeds().values())
    assert 0.75 * least < get_relative_speed("cuda") == get_relative_speed("cuda:1") <= least
    assert get_relative_speed("cpu") == get_relative_speed("reference") == 1


def test_a_core_does_the_recorded_work():
    rates = []
    for name, (rows_per_s, _) in read_speeds().items():
        data = WORKLOADS[name].split(20)[0]
        layout = Layout(data.n_fields, 1, WORKLOADS[name].n_factors)
        rates.append(rows_per_s * count_row_work(data.rows.features.size / len(data), layout))
    assert statistics.median(rates) == pytest.approx(CORE_WORK_PER_SECOND, rel=0.3)


def test_auto_weighs_the_work_against_compiling_and_launching(auto_finds_gpu):
    assert choose_device("auto") == choose_device("auto", MINUTE, n_shapes=7) == "cuda"
    assert choose_device("auto", MINUTE / 60) == "cpu"
    assert choose_device("auto", MINUTE, n_shapes=100) == "cpu"
    assert choose_device("auto", MINUTE, n_launches=1e7) == "cpu"


def test_a_named_device_is_kept_whatever_the_work(auto_finds_gpu):
    assert [choose_device("cuda:1", 0), choose_device("cpu", 100 * MINUTE)] == ["cuda:1", "cpu"]


def test_small_work_does_not_look_for_a_gpu(monkeypatch):
    """Looking would warn here that CuPy is missing."""
    monkeypatch.setattr(backends, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(backends, "_has_working_gpu", backends._has_working_gpu.__wrapped__)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert choose_device("auto", MINUTE / 60) == "cpu"
    with pytest.warns(RuntimeWarning, match="Using the CPU") as said:
        assert [choose_device("auto", work) for work in (0, MINUTE)] == ["cpu", "cpu"]
    assert len(said) == 1

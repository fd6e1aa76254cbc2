"""The fixed speeds follow the records, and "auto" takes a GPU only for work that repays it."""

import json
import statistics
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from bench.workloads import WORKLOADS
from ffm_gpu import FFM, backends, load
from ffm_gpu.backends import choose_device, work
from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.cuda import CudaBackend
from ffm_gpu.backends.work import CORE_WORK_PER_SECOND, count_row_work, get_relative_speed
from tests.emulator.arrays import launches
from tests.recommending import shop
from tests.samples import assert_same_weights, click_data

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


def test_a_model_for_few_rows_stays_on_the_cpu_until_a_fit_is_large(auto_finds_gpu, monkeypatch):
    monkeypatch.setattr(work, "CORE_WORK_PER_SECOND", 1e4)  # Sixty rows now take a quarter minute.
    few, many = click_data(8), click_data(60)
    launches.clear()
    model, expected = (FFM.for_data(few, device=each, random_state=0) for each in ("auto", "cpu"))
    for each in (model, expected):
        each.fit(few)
        each.partial_fit(many)
    assert (model.device, launches.total()) == ("cpu", 0)
    for each in (model, expected):
        each.partial_fit(many, n_epochs=6)
        each.partial_fit(few)
    assert (model.device, expected.device) == ("cuda:0", "cpu")
    assert_same_weights(model.get_weights(), expected.get_weights(), atol=1e-5)
    assert FFM.for_data(many).device == FFM.for_data(few.to("cuda")).device == "cuda:0"


def test_auto_passes_over_a_gpu_without_room_for_training(auto_finds_gpu, monkeypatch):
    monkeypatch.setattr(backends, "_SURE_TO_FIT", 0)
    monkeypatch.setattr(CudaBackend, "free_bytes", lambda self: 100_000)
    assert FFM(3, 1000, optimizer="sgd").device == "cuda:0"  # Its one table takes 64 kB.
    with pytest.warns(RuntimeWarning, match=r"Using the CPU\. Training needs"):
        assert FFM(3, 1000).device == "cpu"


def test_the_recommender_takes_a_gpu_only_for_long_steps(auto_finds_gpu, monkeypatch, tmp_path):
    def fit(**params):
        return shop.make(device="auto", n_epochs=1, **params).fit(shop.LOG[:200])

    on_cpu = fit(batch_size=200)
    assert on_cpu.model_.device == "cpu"
    with monkeypatch.context() as patch:
        patch.setattr(work, "CORE_WORK_PER_SECOND", 1e3)
        patch.setattr(work, "_SECONDS_PER_LAUNCH", 0.05)
        assert fit(batch_size=200).model_.device == "cuda:0"
        assert fit(batch_size=2).model_.device == "cpu"
        patch.setattr(backends, "_SURE_TO_FIT", 0)
        patch.setattr(CudaBackend, "free_bytes", lambda self: 1000)
        with pytest.warns(RuntimeWarning, match="Training needs"):
            assert fit(batch_size=200).model_.device == "cpu"

    on_cpu.save(tmp_path / "model")
    loaded = load(tmp_path / "model").partial_fit(shop.LOG[200:220])
    assert loaded.model_.device == "cpu"
    assert_allclose(loaded.item_vectors(), on_cpu.partial_fit(shop.LOG[200:220]).item_vectors())

"""What is particular to a GPU. Each test runs on the emulator, on a real card, or on both."""

import sys
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import FFM, Dataset, DeviceError, OutOfMemoryError, backends
from ffm_gpu.backends.base import Layout
from ffm_gpu.flights import load_flights
from ffm_gpu.metrics import log_loss
from ffm_gpu.optimizers import OPTIMIZERS
from ffm_gpu.utils.arrays import import_cupy, move
from tests.backends.cases import KINDS, Problem
from tests.backends.test_contract import ADAGRAD, assert_agrees
from tests.emulator.arrays import events, launches
from tests.recommending import shop
from tests.samples import ROW, click_data, clicks, randomize


def is_real():
    return import_cupy().__name__ == "cupy"


class Foreign:
    """An array of some other library, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["cupy", "dlpack"])
@pytest.mark.parametrize("model_device", ["cuda", "cpu"])
def test_device_input_gives_device_output(gpu, wrap, model_device):
    cupy, (ids, labels) = import_cupy(), clicks(30)
    resident = cupy.asarray(ids, dtype=np.int32)
    data = Dataset.from_ids(wrap(resident), wrap(cupy.asarray(labels)))
    assert data.rows.features.data.ptr == resident.data.ptr

    model = FFM.for_data(data, device=model_device)
    model.fit(data, n_epochs=1)
    on_device, on_host = model.predict(data), model.predict(Dataset.from_ids(ids))
    assert isinstance(on_device, cupy.ndarray)
    assert isinstance(on_host, np.ndarray)
    assert_array_equal(on_device.get(), on_host)


@pytest.mark.parametrize("rows", [[ROW[::-1], ROW[1:], []], [ROW[::-1] * 2, [], ROW[:1]]])
def test_entries_are_arranged_on_the_device(gpu, rows):
    columns = [np.cumsum([0, *map(len, rows)]), *np.array([e for row in rows for e in row]).T]
    data = Dataset.from_entries(*map(import_cupy().asarray, columns))
    assert isinstance(data.rows.features, import_cupy().ndarray)
    assert data.to_rows() == Dataset.from_rows(rows).to_rows()


def test_large_arrays_arrive_whole(gpu):
    host = np.arange(3_000_003, dtype=">i8").reshape(-1, 3)[:, ::2]
    assert_array_equal(move(host, import_cupy(), np.int32).get(), host)
    assert_array_equal(move(host, import_cupy()).get(), host)


def test_cupy_csr_input(real_gpu):
    from cupyx.scipy.sparse import csr_matrix

    matrix = csr_matrix(import_cupy().asarray([[0, 2, 1], [1, 0, 0]], dtype=np.float32))
    data = Dataset.from_csr(matrix, [0, 1, 1])
    assert data.to_rows() == [[(1, 1, 2), (1, 2, 1)], [(0, 0, 1)]]
    assert isinstance(FFM(2, 3, device=real_gpu).raw(data), import_cupy().ndarray)


def test_the_host_neither_waits_nor_sends_inside_an_epoch(emulated_gpu, monkeypatch):
    monkeypatch.setattr("ffm_gpu.training.loop._ROWS_PER_CALL", 10)

    def count_events(n_rows):
        data = click_data(n_rows).to(emulated_gpu)
        model = FFM(3, 12, batch_size=5, device=emulated_gpu)
        events.clear()
        model.fit(data, n_epochs=1)
        return dict(events)

    assert count_events(100) == count_events(5)
    assert "upload" not in count_events(5)


def count_per_step(fit):
    """The waits, uploads, array operations and kernels of a step. `fit` takes a count of steps."""
    counts = []
    for n_steps in (2, 3):
        events.clear()
        launches.clear()
        fit(n_steps)
        counts.append([events["sync"], events["upload"], launches["array"], launches["kernel"]])
    return np.diff(counts, axis=0)[0].tolist()


TEN_CLASSES = {"loss": "softmax", "n_classes": 10}


@pytest.mark.parametrize(
    ("data", "settings", "counts"),
    [
        (click_data(18), {}, [0, 0, 0, 3]),
        (click_data(18), {"loss": "poisson"}, [0, 0, 8, 4]),
        (click_data(18), {"loss": "tweedie"}, [0, 0, 13, 4]),
        (click_data(18).with_offset(0.1), {}, [0, 0, 11, 4]),
        (click_data(18), TEN_CLASSES, [0, 0, 20, 4]),
        (Dataset.from_rows([ROW * 2] * 18, clicks(18)[1]), TEN_CLASSES, [1, 0, 39, 4]),
    ],
    ids=["fused", "poisson", "tweedie", "offset", "classes", "sparse classes"],
)
def test_what_a_step_launches_and_waits_for(emulated_gpu, data, settings, counts):
    def fit(n_steps):
        FFM(3, 12, batch_size=18 // n_steps, device=emulated_gpu, **settings).fit(data, n_epochs=1)

    assert count_per_step(fit) == counts


def test_a_step_of_the_recommender_never_waits(emulated_gpu):
    log = shop.LOG.drop_duplicates()[:60].assign(weather=["sun", "rain"] * 30)

    def fit(n_steps):
        model = shop.make(device=emulated_gpu, n_epochs=1, batch_size=60 // n_steps)
        model.fit(log, items=shop.ITEMS)

    assert count_per_step(fit) == [0, 22, 66, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_runs_agree_bit_for_bit(gpu, kind):
    n_rows = 5000 if is_real() else 300
    problem = Problem.draw(0, Layout(3, 20, 4), kind, n_rows, weighted=True)
    backend = backends.open_backend(gpu, deterministic=True)
    rule = replace(ADAGRAD, batch_size=n_rows // 2)
    for first, second in zip(*(problem.train(backend, rule) for _ in range(2)), strict=True):
        assert_array_equal(first, second)
    assert_agrees(backend, problem, rule, n_epochs=1)


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_a_batch_that_fills_the_device_matches_the_cpu(gpu, optimizer):
    """Only such a batch has hottest features, hot copies and more claims than a block can hold."""
    n_rows, n_fields = (70_000, 39) if is_real() else (7_000, 3)
    problem = Problem.draw(0, Layout(n_fields, n_rows * n_fields // 3, 4), "padded", n_rows)
    rng, features = np.random.default_rng(0), problem.rows.features
    hot = rng.random(features.shape) < 0.3
    features[hot] = (rng.zipf(2, features.shape) % 50 + 10 * np.arange(n_fields))[hot]
    rule = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], batch_size=n_rows - 3)
    on_gpu, on_cpu = (problem.train(backends.open_backend(each), rule, 2) for each in (gpu, "cpu"))
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_work_queues_on_the_callers_stream(real_gpu):
    cupy, ids = import_cupy(), clicks(1000)[0]
    model = randomize(FFM(3, 12, device=real_gpu))
    expected = model.raw(Dataset.from_ids(ids))
    data, ballast = Dataset.from_ids(ids).to(real_gpu), cupy.ones(2**26)
    backend, weights = model.backend, model.state.weights
    rows = replace(data.rows, features=cupy.zeros_like(data.rows.features), unit=3**-0.5)
    with cupy.cuda.Stream(non_blocking=True), backend.activate():
        for _ in range(50):  # A kernel on any other stream would overtake the copy.
            ballast += 1
        rows.features[...] = data.rows.features
        assert_array_equal(backend.score(weights, rows).get(), expected)
        assert model.fit(click_data(1000), n_epochs=10) < model.history[0].train_loss


def test_running_out_of_memory_is_a_clear_error(gpu):
    backend = backends.open_backend(gpu)
    with pytest.raises(OutOfMemoryError, match="GB free"), backend.activate():
        backend.zeros((2**20, 2**20))


def test_free_memory_keeps_to_the_pools_limit(gpu):
    cupy, backend = import_cupy(), backends.open_backend(gpu)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.get_limit()
    pool.set_limit(pool.total_bytes() + 2**20)
    try:
        assert cupy.zeros(backend.free_bytes(), np.uint8).size == 2**20
    finally:
        pool.set_limit(before)


def test_memory_is_flat_over_a_hundred_fits(real_gpu):
    pool, data, used = import_cupy().get_default_memory_pool(), click_data(2000), []
    for _ in range(100):
        FFM(3, 100_000, device=real_gpu).fit(data, max_epochs=2)
        used.append((pool.used_bytes(), pool.total_bytes()))
    assert used[-1] <= used[9]


def test_more_than_2_to_the_32_weights(real_gpu):
    n_features, cupy = 2**32 // (39 * 4) + 100_000, import_cupy()
    if backends.open_backend(real_gpu).free_bytes() < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(2000, size=(200, 39)), rng.integers(2, size=200)
    large = FFM(39, n_features, device=real_gpu, random_state=0)
    small = FFM(39, 2000, device="reference", random_state=0)
    assert large.n_params > 2**32

    def get_last_factors():
        weights = large.state.weights
        return weights.layout.factors(weights.table)[-2000:].get()

    small.set_weights(factors=get_last_factors())
    assert get_last_factors().std() > 0.01
    last, first = Dataset.from_ids(ids + n_features - 2000, labels), Dataset.from_ids(ids, labels)
    for _ in range(2):
        assert large.train_step(last) == pytest.approx(small.train_step(first), 1e-4)
    assert_allclose(large.raw(last), small.raw(first), atol=1e-4)
    assert_allclose(get_last_factors(), small.get_weights()["factors"], atol=1e-4)
    large = None
    cupy.get_default_memory_pool().free_all_blocks()


def test_held_out_loss_equals_the_cpus(real_gpu):
    train, valid, test = load_flights()
    losses = []
    for device in (real_gpu, "cpu"):
        model = FFM.for_data(train, device=device, random_state=0)
        model.fit(train, eval_set=valid)
        losses.append(log_loss(test.labels, model.predict(test)))
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_cuda_never_falls_back(gpu, monkeypatch):
    with pytest.raises(DeviceError, match="'cuda:99' does not work"):
        FFM(3, 12, device="cuda:99")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match="extra cuda12 or cuda13"):
        FFM(3, 12, device="cuda")


@pytest.mark.parametrize(("has_driver", "has_cupy"), [(True, True), (True, False), (False, True)])
def test_auto_says_once_why_it_left_a_gpu_unused(emulated_gpu, monkeypatch, has_driver, has_cupy):
    monkeypatch.setattr(backends, "_has_nvidia_driver", lambda: has_driver)
    monkeypatch.setattr(backends, "_has_working_gpu", cache(backends._has_working_gpu.__wrapped__))
    if not has_cupy:
        monkeypatch.setitem(sys.modules, "cupy", None)
    with warnings.catch_warnings(record=True, action="always") as said:
        devices = {FFM(3, 12).device for _ in range(2)}
    assert devices == {"cuda:0" if has_driver and has_cupy else "cpu"}
    assert ["CuPy" in str(warning.message) for warning in said] == ([] if has_cupy else [True])

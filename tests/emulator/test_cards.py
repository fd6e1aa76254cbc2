"""Which card the package uses and how much of its memory, as only the emulator can show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import FFM, Dataset, Files, OutOfMemoryError, backends, write_libffm
from ffm_gpu.backends.cuda import CudaBackend
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import DiskCache, slice_if_needed
from ffm_gpu.training.fit import FitOptions, grow_state
from ffm_gpu.training.loaders import open_reader
from ffm_gpu.training.training_data import TrainingData
from ffm_gpu.utils.arrays import import_cupy
from tests.emulator import cards
from tests.samples import click_data


@pytest.fixture
def new_cards(emulated_gpu):
    """Emulated cards that nothing has used."""
    cards.reset()
    yield cards.cards
    cards.reset()


def test_the_callers_device_stays_current(new_cards):
    cupy = import_cupy()
    cupy.zeros(1)
    model = FFM(3, 12, device="cuda:1")
    model.fit(click_data(5), n_epochs=1)
    assert (model.device, cupy.cuda.Device().id) == ("cuda:1", 0)
    with cupy.cuda.Device(1):
        assert FFM(3, 12, device="cuda").device == "cuda:1"


def test_a_model_on_one_card_makes_no_context_on_another(new_cards, tmp_path):
    data, model = click_data(2000), FFM(3, 12, batch_size=500, device="cuda:1")
    write_libffm(data, tmp_path / "rows")
    model.fit(Files(tmp_path / "rows", max_data_memory="64K"), n_epochs=1)
    resident = Dataset.from_ids(np.zeros((2**20, 3), np.int32)).to("cuda:1")  # Threads upload it.
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(lambda: resident.n_features).result() == 1
    assert [card.has_context for card in new_cards] == [False, True]


def test_rows_and_model_may_lie_on_a_card_that_is_not_current(new_cards):
    import_cupy().zeros(1)
    data = click_data(30).to("cuda:1")
    model = FFM.for_data(data, device="cuda:1")
    model.fit(data, n_epochs=1, eval_set=data)
    assert (model.predict(data).device.id, import_cupy().cuda.Device().id) == (1, 0)


def test_free_memory_is_what_one_array_can_take(new_cards):
    cupy, backend, size = import_cupy(), backends.open_backend("cuda"), cards.MEMORY_BYTES
    cupy.zeros(size // 2, np.uint8)  # The pool keeps this block,
    assert backend.free_bytes() == size
    cupy.zeros(size // 4, np.uint8)
    _kept = cupy.zeros(1000, np.uint8)  # and cannot release one of which a part is in use.
    assert backend.free_bytes() == size - size // 4
    cupy.get_default_memory_pool().set_limit(size // 2)
    assert cupy.zeros(backend.free_bytes(), np.uint8).size == size // 4


@pytest.mark.parametrize(("reserved", "unused", "expected"), [(0.9, 0.7, 0.7), (0.2, 0.1, 0.8)])
def test_free_memory_counts_the_pool_of_another_allocator(
    new_cards, monkeypatch, reserved, unused, expected
):
    """It has `reserved` a share of the card, as RMM does, and has `unused` left of that."""
    cupy, backend, size = import_cupy(), backends.open_backend("cuda"), cards.MEMORY_BYTES
    _pool, asked = new_cards[0].pool.malloc(int(reserved * size)), []

    def allocate(n_bytes):
        asked.append(n_bytes)
        if n_bytes > unused * size:
            raise MemoryError("std::bad_alloc: out_of_memory: RMM failure")

    monkeypatch.setattr(cupy.cuda, "get_allocator", lambda: allocate)
    assert (expected - 0.01) * size < backend.free_bytes() <= expected * size + 1
    assert min(asked) > cupy.cuda.Device().mem_info[0]  # No request could make its pool grow.
    with pytest.raises(OutOfMemoryError, match="GB free"), backend.activate():
        allocate(size)
    with pytest.raises(MemoryError, match=r"^of the host"), backend.activate():
        raise MemoryError("of the host")


def test_free_memory_keeps_to_the_limit_of_the_users_own_pool(new_cards, monkeypatch):
    (pool := cards.Pool()).set_limit(1000)
    monkeypatch.setattr(import_cupy().cuda, "get_allocator", lambda: pool.malloc)
    assert backends.open_backend("cuda").free_bytes() == 1000


def test_rows_are_sliced_by_the_memory_of_the_models_card(new_cards, monkeypatch):
    monkeypatch.setattr("ffm_gpu.data.disk_cache._FEWEST_BYTES", 0)
    cupy, data = import_cupy(), click_data(100)
    cupy.zeros(2**20)  # Card 0 stays current, and its pool has room.
    backend = backends.open_backend("cuda:1")
    assert slice_if_needed(data, backend) is data
    with cupy.cuda.Device(1):
        _kept = cupy.zeros(cards.MEMORY_BYTES - 1000, np.uint8)
    assert slice_if_needed(data, backend) is not data


@pytest.mark.parametrize(
    ("n_fields", "settings"), [(3, {"loss": "poisson"}), (39, {}), (39, {"optimizer": "sgd"})]
)
def test_rows_are_uploaded_only_where_their_fit_has_room(
    new_cards, monkeypatch, n_fields, settings
):
    """Parts of fixed size shrink with the rows. The kernels, which take no memory, do not run."""
    monkeypatch.setattr("ffm_gpu.utils.arrays._GPU_BLOCK_SIZE", 2000)
    monkeypatch.setattr("ffm_gpu.data.copies._DEVICE_BYTES", 8000)
    monkeypatch.setattr("ffm_gpu.training.loop._ROWS_PER_CALL", 200)
    monkeypatch.setattr("ffm_gpu.training.fit._MOST_ROWS_TO_REFIT", 0)
    monkeypatch.setattr(CudaBackend, "_train", lambda *arguments: None)
    monkeypatch.setattr(
        CudaBackend, "score", lambda self, weights, rows, order: self.xp.zeros(len(order), "f4")
    )
    ids = np.random.default_rng(0).integers(10, size=(2000, n_fields)) * 2
    cache = DiskCache(Budget.of(), [Dataset.from_ids(ids, ids[:, 0] > 9)])
    model, pool = FFM.for_data(cache, device="cuda", **settings), new_cards[0].pool

    def is_uploaded(limit, earlier=None):
        pool.set_limit(limit)
        return TrainingData.of(cache, model.state, model.backend, earlier).buffer_bytes is None

    limit = next(filter(is_uploaded, range(cache.n_bytes, 12 * cache.n_bytes, cache.n_bytes // 4)))
    pool.peak_bytes = 0
    model.fit(cache, max_epochs=1)
    assert 0.65 * limit < pool.peak_bytes <= limit

    pool.set_limit(0)
    first = TrainingData.of(cache, model.state, model.backend)
    limit += pool.used_bytes()
    assert is_uploaded(limit)
    assert not is_uploaded(limit, earlier=first)


def test_streaming_pins_little_more_than_a_shuffle_buffer(emulated_gpu):
    data = Dataset.from_ids(np.zeros((1000, 32), np.int32))  # just under a power of two
    import_cupy().pinned_sizes.clear()
    load = open_reader(DiskCache(Budget.of(), [data]), backends.open_backend(emulated_gpu))
    assert load(np.array([0]), np.array([1000])).n_bytes == data.n_bytes
    assert data.n_bytes <= sum(import_cupy().pinned_sizes) < 1.1 * data.n_bytes


def test_new_fields_take_no_more_memory_than_the_grown_tables(new_cards, monkeypatch):
    monkeypatch.setattr("ffm_gpu.training.growth._VECTORS_PER_COPY", 100)
    model, pool = FFM(11, 1000, device="cuda"), new_cards[0].pool
    old, n_old_bytes = model.get_weights()["factors"], pool.used_bytes()
    pool.peak_bytes = 0
    grown = grow_state(
        model.state, model.backend, Dataset.from_ids([range(12)]), FitOptions(grow=True)
    )
    assert pool.peak_bytes - n_old_bytes < 1.1 * grown.weights.table.nbytes
    assert_array_equal(grown.get_weights()["factors"][:, :11], old)

"""Training and scoring on files that exceed their budget."""

import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import FFM, DataError, Dataset, Files, read_libffm, write_libffm
from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Targets
from ffm_gpu.backends.cuda import CudaBackend
from ffm_gpu.data import disk_cache as slices
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import DiskCache
from ffm_gpu.data.libffm import reader
from ffm_gpu.flights import load_flights
from ffm_gpu.metrics import log_loss
from ffm_gpu.training.loaders import InMemoryLoader, StreamingLoader
from tests.samples import assert_same_weights, click_data, clicks


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cache(data, n_bytes=4000):
    return DiskCache(replace(Budget.of(), n_bytes=n_bytes), [data])


def stream_numbers(n_rows, n_bytes):
    """Rows whose one feature is their number."""
    stream = StreamingLoader(replace(Budget.of(), n_bytes=n_bytes), n_rows, np)
    rows = Dataset.from_ids(np.arange(n_rows)[:, None]).rows
    stream.append(InMemoryLoader(rows, Targets(np.zeros(n_rows, dtype=np.float32))))()
    return stream


def list_buffers(stream, key, n_done=0):
    buffers = stream.buffers(open_backend("cpu"), key, n_done)
    return {b.first_row: b.rows.features[b.order, 0].tolist() for b in buffers}


@pytest.mark.parametrize(("n_rows", "n_bytes"), [(1, 32), (7, 32), (1000, 5000), (20_011, 2**17)])
def test_an_epoch_has_every_row_once(n_rows, n_bytes):
    stream = stream_numbers(n_rows, n_bytes)
    buffers = list_buffers(stream, key=2**64 - 1)
    assert sorted(row for rows in buffers.values() for row in rows) == list(range(n_rows))
    in_order = list_buffers(stream, None).values()
    assert [row for rows in in_order for row in rows] == list(range(n_rows))
    rest = list_buffers(stream, 2**64 - 1, n_done=n_rows // 2)
    assert rest == {row: rows for row, rows in buffers.items() if row + len(rows) > n_rows // 2}


def test_each_buffer_samples_the_whole_file_anew():
    stream = stream_numbers(50_000, 2**18)
    first, second = (list(list_buffers(stream, key).values()) for key in (1, 2))
    assert len(first) > 10
    for rows in first:
        assert_allclose(np.histogram(rows, 4, (0, 50_000))[0] / len(rows), 0.25, atol=0.01)
        assert abs(np.corrcoef(rows, range(len(rows)))[0, 1]) < 0.1
    assert len(set(first[0]) & set(second[0])) < len(first[0]) / 4


def test_a_file_sorted_by_label_trains_as_well_as_a_shuffled_one():
    train, _, test = load_flights()
    write_libffm(train.take(np.argsort(train.labels, kind="stable")), "sorted.ffm")
    files, losses = Files("sorted.ffm", max_data_memory="2M"), []
    assert isinstance(files.parse(None), DiskCache)
    for data in (train, files):
        model = FFM.for_data(data, random_state=0)
        model.fit(data, n_epochs=1)  # Later epochs would hide a poor order.
        losses.append(log_loss(test.labels, model.predict(test)))
    assert losses[1] < 1.005 * losses[0]


def ragged(n_rows):
    """Full rows, then rows with gaps and values, then rows that repeat a field and a feature."""
    ids, labels = clicks(n_rows)
    rows = [[(field, int(id_), 1.0) for field, id_ in enumerate(row)] for row in ids]
    for number in range(n_rows // 3, n_rows):
        first, second, _ = rows[number]
        is_last = number > 2 * n_rows // 3
        rows[number] = [first, (1, second[1], 0.5), *[first] * is_last]
    return [
        Dataset.from_rows(rows[start : start + 10], 3 + labels[start : start + 10], ids[:10, 0])
        for start in range(0, n_rows, 10)
    ]


@pytest.fixture
def _full_gpu(monkeypatch):
    """A GPU with room would take a cache whole."""
    monkeypatch.setattr(CudaBackend, "free_bytes", lambda self: 0)


@pytest.mark.usefixtures("_full_gpu")
@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_one_batch_of_streamed_rows_is_the_step_on_resident_ones(device, optimizer):
    """With a budget that takes one buffer, only the order within the batch differs."""
    parts, models = ragged(60), []
    streamed = DiskCache(replace(Budget.of(), n_bytes=2**16), parts)
    for data in (streamed, join(parts)):
        model = FFM.for_data(data, optimizer=optimizer, batch_size=60, loss="squared", **on(device))
        model.fit(data, n_epochs=2, eval_set=data)
        models.append(model)
    assert_same_weights(*(model.get_weights() for model in models), atol=1e-5)
    assert_allclose(*([epoch[:3] for epoch in model.history] for model in models), rtol=1e-4)


def on(device):
    return {"device": device, "random_state": 0}


@pytest.mark.usefixtures("_full_gpu")
def test_a_streamed_run_is_the_same_on_every_device(device):
    data = cache(click_data(150))
    models = [FFM.for_data(data, **on(each)) for each in (device, "reference")]
    for model in models:
        model.fit(data, max_epochs=2)
    assert_same_weights(*(model.get_weights() for model in models), atol=1e-4)
    assert_allclose(models[0].predict(data), models[1].predict(click_data(150)), atol=1e-4)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_cache_that_fits_the_gpu_trains_as_resident_rows(gpu, is_ragged, monkeypatch):
    parts = ragged(60) if is_ragged else [click_data(60).with_offset(np.arange(60) / 60)]
    cached = DiskCache(replace(Budget.of(), n_bytes=4000), parts)
    monkeypatch.setattr("ffm_gpu.utils.arrays._UPLOAD_BYTES", 128)
    monkeypatch.setattr(slices.TempFile, "read_into", spy(slices.TempFile.read_into, reads := []))
    monkeypatch.delattr(StreamingLoader, "append")
    models = []
    for data, device in ((cached, gpu), (join(parts), "reference")):
        models.append(FFM(3, 12, loss="squared", batch_size=20, **on(device)))
        models[-1].fit(data, max_epochs=2)
    assert_same_weights(*(model.get_weights() for model in models), atol=1e-4)

    # The labels are checked first. Nothing else is read twice, and nothing in large parts.
    sizes = [array.nbytes for _, array, _ in reads]
    assert cached.n_bytes < sum(sizes) < 1.6 * cached.n_bytes
    assert max(sizes) < cached.n_bytes / 8


def test_a_share_of_streamed_rows_is_held_out():
    model = FFM(1, 1000, learning_rate=0.2, **on("cpu"))
    data = Dataset.from_ids(np.arange(1000)[:, None], np.arange(1000) % 2)
    model.fit(cache(data), held_out=0.2)
    held_out = np.flatnonzero(model.get_weights()["linear"] == 0)
    assert len(held_out) == 200
    assert 70 < (held_out % 2).sum() < 130


def test_a_dataset_that_the_device_has_no_room_for_is_streamed(device, monkeypatch):
    data = click_data(100)
    model = FFM(3, 12, **on(device))
    monkeypatch.setattr(slices, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(slices.Budget, "of", lambda: Budget(4000, "."))
    monkeypatch.setattr(type(model.backend), "free_bytes", lambda self: 2000)
    monkeypatch.setattr(StreamingLoader, "buffers", spy(StreamingLoader.buffers, calls := []))
    model.fit(data, n_epochs=2)
    assert len(calls) == 2
    in_blocks = model.predict(data)
    monkeypatch.setattr(slices, "_FEWEST_BYTES", 2**30)
    assert_allclose(in_blocks, model.predict(data), rtol=1e-6)


def spy(function, calls):
    return lambda *arguments: (calls.append(arguments), function(*arguments))[1]


def test_many_files_are_one_run_of_rows(tmp_path):
    ids, labels = clicks(90)
    (tmp_path / "days" / "late").mkdir(parents=True)
    for place, name in enumerate(["days/a.ffm", "days/b.ffm.gz", "days/late/c.ffm"]):
        part = slice(30 * place, 30 * place + 30)
        write_libffm(Dataset.from_ids(ids[part], labels[part]), name)
    (tmp_path / "days" / "_SUCCESS").write_text("done")
    (tmp_path / "days" / "empty.ffm").touch()

    expected = FFM.for_data(whole := Dataset.from_ids(ids, labels), **on("cpu"))
    expected.fit(whole, n_epochs=2)
    listed = ["days/a.ffm", tmp_path / "days/b.ffm.gz", "days/late"]
    for paths in (
        "days",
        "days/*",
        "days/**/*.ffm*",
        listed,
        pickle.loads(pickle.dumps(Files("days"))),
    ):
        model = FFM.for_data(paths, **on("cpu"))
        model.fit(paths, n_epochs=2)
        assert_same_weights(model.get_weights(), expected.get_weights())
        assert_array_equal(model.predict(paths), expected.predict(whole))
    with pytest.raises(FileNotFoundError, match="day_"):
        Files("day_*")


def test_files_are_parsed_once_but_never_stale(monkeypatch):
    monkeypatch.setattr(reader, "_open_chunks", spy(reader._open_chunks, reads := []))
    ids, labels = clicks(3000)
    write_libffm(Dataset.from_ids(ids, labels), "rows.ffm")
    files = Files("rows.ffm", max_data_memory="64K")
    model = FFM.for_data(files, **on("cpu"))
    model.fit(files, n_epochs=2)
    model.predict(files)
    assert len(reads) == 1

    before = os.stat("rows.ffm")  # noqa: PTH116
    with open("rows.ffm", "r+") as file:  # noqa: PTH123
        file.write(str(1 - int(labels[0])))
    os.utime("rows.ffm", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert next(files.parse(None).blocks()).labels[0] == 1 - labels[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0:1:1", "b.ffm row 2500: got the label 2"),
        ("-1 0:1:1", "a.ffm row 0: got the label 0, but b.ffm row 2500 has -1"),
        ("1 0:12:1", "b.ffm row 2500: got the feature 12"),
        ("1 0:1", "b.ffm line 2501: got '0:1'"),
    ],
)
def test_a_late_fault_is_placed_and_changes_nothing(tmp_path, line, message):
    (tmp_path / "a.ffm").write_text("0 0:1:1 1:5:1\n" * 2500)
    (tmp_path / "b.ffm").write_text("1 0:1:1 1:5:1\n" * 2500 + line)
    model = FFM(3, 12, **on("cpu"))
    before = model.get_weights()
    with pytest.raises(DataError, match=message):
        model.fit(Files("?.ffm", max_data_memory="64K"))
    assert_same_weights(model.get_weights(), before)


def test_memory_does_not_follow_the_rows(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(reader, "_ARENA_BYTES", 2**17)

    def measure_peak(n_rows):
        write_libffm(click_data(n_rows), "rows.ffm")
        tracemalloc.start()
        files = Files("rows.ffm", max_data_memory="2M")
        FFM.for_data(files, batch_size=512, **on("cpu")).fit(files, n_epochs=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    _, small, large = map(measure_peak, (60_000, 60_000, 600_000))
    assert large < 1.2 * small < 1.2 * 2**21 < read_libffm("rows.ffm").n_bytes / 4


def test_a_pipe_trains_but_is_not_scored_twice():
    def pipe():
        reading, writing = os.pipe()
        os.write(writing, b"1 0:1:1 1:5:1\n0 0:2:1 1:5:1\n")
        os.close(writing)
        return Files(f"/dev/fd/{reading}")

    model = FFM.for_data(kept := pipe(), **on("cpu"))
    model.fit(kept)
    assert_array_equal(model.predict(scanned := pipe()), model.predict(kept))
    with pytest.raises(DataError, match="is a pipe whose rows have been read"):
        model.predict(scanned)

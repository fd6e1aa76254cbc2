"""Blocks of any layout come back as they went in, from memory and from disk."""

import errno
import io
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffm_gpu import DataError, Dataset, SettingError
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import DiskCache, TempFile, collect

ENTRY = st.tuples(st.integers(0, 2), st.sampled_from([0, 1, 7, 2**40]), st.sampled_from([1.0, 0.5]))
FULL_ROW = st.lists(st.integers(0, 9), min_size=2, max_size=2).map(
    lambda ids: [(field, feature, 1.0) for field, feature in enumerate(ids)]
)
BLOCK = st.lists(FULL_ROW, max_size=5) | st.lists(st.lists(ENTRY, max_size=4), max_size=5)


def number_blocks(lists):
    """Each row's label is its number."""
    ends = np.cumsum([len(rows) for rows in lists])
    return [
        Dataset.from_rows(rows, np.arange(end - len(rows), end), np.full(len(rows), 2.0))
        for rows, end in zip(lists, ends, strict=True)
    ]


@given(st.lists(BLOCK, min_size=1, max_size=5), st.data())
def test_any_runs_of_mixed_blocks_come_back(lists, draw):
    blocks = number_blocks(lists)
    rows = [row for block in blocks for row in block.to_rows()]
    cache = DiskCache(replace(Budget.of(), n_bytes=2000), blocks)
    assert [row for block in cache.blocks() for row in block.to_rows()] == rows
    assert join(list(blocks), n_threads=2).to_rows() == rows
    if rows:
        place = st.integers(0, len(rows))
        runs = draw.draw(st.lists(st.tuples(place, place).map(sorted), min_size=1, max_size=4))
        wanted = [row for start, stop in runs for row in range(start, stop)]
        block = cache.read(*np.array(runs).T, np.empty, n_threads=2)
        assert block.to_rows() == [rows[row] for row in wanted]
        assert (block.labels.tolist(), block.weights.tolist()) == (wanted, [2] * len(wanted))


def test_only_rows_beyond_the_budget_go_to_disk(tmp_path):
    block = Dataset.from_ids(np.ones((1000, 10), dtype=int), np.ones(1000))
    budget = Budget.of("1M", tmp_path)
    assert isinstance(collect([block] * 7, budget), Dataset)
    cache = collect([block] * 8, budget)
    assert (type(cache), cache.n_rows, cache.n_entries) == (DiskCache, 8000, 80_000)
    assert max(part.n_bytes for part in cache.blocks()) <= 2 * budget.block_bytes
    assert not list(tmp_path.iterdir())


def test_blocks_keep_their_file_and_row_numbers():
    data = Dataset.from_ids(np.ones((300, 2), dtype=int), np.arange(300))
    cache = DiskCache(Budget.of("64K"), [replace(data, source=name) for name in "ab"])
    blocks = list(cache.blocks(with_entries=False))
    assert len(blocks) > 2
    assert [block.first_row for block in blocks] == [block.labels[0] for block in blocks]
    assert (blocks[0].source, blocks[-1].source, cache.source) == ("a", "b", "a to b")


def test_rows_with_and_without_labels_do_not_mix():
    blocks = [Dataset.from_ids([[1]], [1]), replace(Dataset.from_ids([[1]]), source="b.ffm")]
    for gather in (join, lambda blocks: DiskCache(Budget.of(), blocks)):
        with pytest.raises(DataError, match=r"b\.ffm lacks labels, unlike the rows before"):
            gather(list(blocks))


@pytest.mark.parametrize("missing", [(), ("pread", "preadv", "pwrite")], ids=["posix", "windows"])
def test_threads_read_while_one_writes(tmp_path, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    file, numbers = TempFile(tmp_path), np.arange(200_000).reshape(200, -1)

    def read(position):
        file.read_into(part := np.empty_like(numbers[0]), position)
        return part

    with ThreadPoolExecutor(4) as threads:
        reads = [threads.submit(read, file.write(part)) for part in numbers]
    assert np.array_equal([each.result() for each in reads], numbers)
    with pytest.raises(OSError, match="ended early"):
        read(file.n_bytes - 8)


def test_a_full_disk_names_the_folder_and_the_remedy(tmp_path, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: FullFile())
    with pytest.raises(OSError, match=f"in {tmp_path} .No space left.*--cache-dir") as caught:
        DiskCache(Budget.of(cache_dir=tmp_path), [Dataset.from_ids([[1]])])
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("size", "n_bytes"),
    [("512M", 2**29), ("512 MB", 2**29), ("1.5g", 3 * 2**29), ("2GiB", 2**31), (10**6, 10**6)],
)
def test_sizes_are_read_as_people_write_them(size, n_bytes):
    assert Budget.of(size).n_bytes == n_bytes


@pytest.mark.parametrize("size", ["512", "lots", "-1G", "", 0, True, 0.5])
def test_a_bad_size_is_refused(size):
    with pytest.raises(SettingError, match=r"max_data_memory .* such as '512M'"):
        Budget.of(size)

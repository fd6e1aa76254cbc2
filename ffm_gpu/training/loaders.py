"""What the epoch loop draws its rows from: memory on the device, or a cache on disk.

Each block is shuffled once, as it is written to disk. The cache is cut into strata of about half a
block, and each stratum into one run for every shuffle buffer. A buffer takes a random run from each
stratum, and is then shuffled. So it samples the whole file, however that is sorted, in long reads.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, cycle
from typing import Any, NamedTuple, Protocol

import numpy as np

from ffm_gpu.backends.base import Backend, Targets
from ffm_gpu.backends.rows import Rows
from ffm_gpu.data.blocks import Allocate
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import DiskCache
from ffm_gpu.utils.arrays import Array, using_gpu
from ffm_gpu.utils.hashing import mix
from ffm_gpu.utils.threads import count_threads, map_ahead


class ShuffleBuffer(NamedTuple):
    """Prepared rows on the device, of which `order` lists those to use."""

    first_row: int  # how many rows the earlier buffers of this pass had
    rows: Rows
    targets: Targets
    order: Array


class Loader(Protocol):
    """Rows to train or to validate on, prepared for one model and one backend."""

    def __len__(self) -> int: ...

    @property
    def entries_per_row(self) -> float:
        """The mean number of entries in a row, with padding counted."""

    def total_weight(self) -> float: ...

    def find_features(self, backend: Backend, n_features: int) -> Array:
        """Whether each feature occurs."""

    def buffers(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[ShuffleBuffer, None, None]:
        """Every row once, shuffled by `key`. Buffers within the first `n_done` may be left out."""


@dataclass(frozen=True)
class InMemoryLoader:
    """Prepared rows on the device: all of them, or those that `members` lists."""

    rows: Rows
    targets: Targets
    members: Array | None = None

    def __len__(self) -> int:
        return len(self.rows if self.members is None else self.members)

    @property
    def entries_per_row(self) -> float:
        return int(self.rows.features.size) / len(self.rows)

    def total_weight(self) -> float:
        if (weights := self.targets.weights) is None:
            return len(self)
        return float((weights if self.members is None else weights[self.members]).sum(dtype=float))

    def find_features(self, backend: Backend, n_features: int) -> Array:
        return backend.find_features(self.rows, self._order(backend, None), n_features)

    def buffers(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[ShuffleBuffer, None, None]:
        yield ShuffleBuffer(0, self.rows, self.targets, self._order(backend, key))

    def _order(self, backend: Backend, key: int | None) -> Array:
        if key is None:
            return backend.xp.arange(len(self)) if self.members is None else self.members
        order = backend.shuffle(len(self), key)
        return order if self.members is None else self.members[order]


Reader = Callable[[Array, Array], Dataset]
"""Gives the rows from each start up to its stop. They last until the next call but one."""

_MOST_READERS = 8  # One thread copies from the page cache more slowly than a GPU trains.


def open_reader(cache: DiskCache, backend: Backend) -> Reader:
    """Make the reader of a cache's rows, while the backend's device is active.

    For a GPU, the rows are read straight into pinned memory, and sent on a stream of their own,
    beside the kernels. Their device memory belongs to that stream, so let no kernel outlive them.
    """
    if backend.xp is np:
        turns = cycle([_ReusedMemory(partial(np.empty, dtype=np.uint8)) for _ in range(2)])
        return lambda starts, stops: cache.read(starts, stops, next(turns).reuse(), n_threads=1)

    cupy, n_threads = backend.xp, min(_MOST_READERS, count_threads(None))
    index, stream = cupy.cuda.Device().id, _get_copy_stream(cupy, backend.device)
    # CuPy's pool of pinned memory would round each size up to a power of two, and keep it.
    pinned = _ReusedMemory(
        lambda size: cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
    )

    def send(array: Array) -> Array:
        resident = cupy.empty(array.shape, dtype=array.dtype)
        resident.set(array, stream)
        return resident

    def read(starts: Array, stops: Array) -> Dataset:
        with using_gpu(index), stream:
            block = cache.read(starts, stops, pinned.reuse(), n_threads).converted(send)
            stream.synchronize()
        return block

    return read


@cache
def _get_copy_stream(cupy: Any, device: str) -> Any:
    """Give a device's one stream for copies. CuPy keeps freed memory for its own stream."""
    return cupy.cuda.Stream(non_blocking=True)


class _ReusedMemory:
    """The arrays of one buffer after another, in the same memory. Fresh ones would scatter it."""

    def __init__(self, allocate_bytes: Callable[[int], Any]) -> None:
        self._allocate_bytes = allocate_bytes
        self._buffers: dict[int, Array] = {}

    def reuse(self) -> Allocate:
        places = count()

        def allocate(size: int, dtype: Any) -> Array:
            place, n_bytes = next(places), size * np.dtype(dtype).itemsize
            if place not in self._buffers or len(self._buffers[place]) < n_bytes:
                room = n_bytes + n_bytes // 32 + 1  # Buffers differ a little.
                self._buffers[place] = np.frombuffer(self._allocate_bytes(room), np.uint8, room)
            return self._buffers[place][:n_bytes].view(dtype)

        return allocate


_FEWEST_STRATA = 256  # In a file sorted by label, a buffer's share of positives is off by 1/256.
_SHORTEST_RUN = 2**15  # bytes; where strata would cut runs shorter, they grow beyond a block
_BYTES_PER_NUMBER = 4  # Taken so for the oracle's float64 too, which then has the same buffers.


class _Runs(NamedTuple):
    """One buffer: its place in the epoch, its rows in the cache, and the key that shuffles them."""

    first_row: int
    end: int
    starts: Array
    stops: Array
    key: int | None


class StreamingLoader:
    """A `Loader` whose rows lie on disk. `append` gives it them, a block at a time."""

    def __init__(self, budget: Budget, n_features: int, xp: Any) -> None:
        self._cache = DiskCache(budget)
        self._present = xp.zeros(n_features + 1, dtype=bool)  # PADDING lands in the extra cell.
        self._total_weight = 0.0
        self._read: Reader | None = None

    def __len__(self) -> int:
        return len(self._cache)

    def append(self, part: InMemoryLoader) -> Callable[[], None]:
        """Take these rows in their order. What it gives writes them, and may run on any thread."""
        targets = part.targets
        block = Dataset(part.rows, targets.labels, targets.weights, offset=targets.offset)
        if part.members is not None:
            block = block.take(part.members)
        self._present[block.rows.features] = True
        self._total_weight += part.total_weight()
        return partial(self._cache.append, block.moved(np))

    @property
    def entries_per_row(self) -> float:
        return self._cache.n_entries / len(self)

    def total_weight(self) -> float:
        return self._total_weight

    def find_features(self, backend: Backend, n_features: int) -> Array:
        return self._present[:n_features]

    def buffers(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[ShuffleBuffer, None, None]:
        """A thread fetches each buffer while the one before it is in use."""
        read = self._read = self._read or open_reader(self._cache, backend)
        wanted = (runs for runs in self._choose_runs(key) if runs.end > max(runs.first_row, n_done))
        loaded = map_ahead(lambda runs: (runs, read(runs.starts, runs.stops)), wanted, 1, n_ahead=1)
        with closing(loaded):
            for runs, block in loaded:
                part = InMemoryLoader(
                    block.rows, Targets(block.labels, block.weights, block.offset)
                )
                try:
                    for buffer in part.buffers(backend, runs.key):
                        yield buffer._replace(first_row=runs.first_row)
                finally:
                    backend.synchronize()  # The reader may now use this buffer's memory again.

    def _choose_runs(self, key: int | None) -> Iterator[_Runs]:
        budget, n_bytes = self._cache.budget, _BYTES_PER_NUMBER * self._cache.n_numbers
        n_buffers = min(len(self), -(-n_bytes // budget.buffer_bytes))
        n_strata, shifts = 1, np.zeros(1, dtype=np.int64)
        turns, keys = np.arange(n_buffers), [None] * n_buffers
        if key is not None:
            n_strata = min(2 * n_bytes // budget.block_bytes, budget.buffer_bytes // _SHORTEST_RUN)
            n_strata = max(n_strata, _FEWEST_STRATA)
            draws = mix(np.uint64(key), np.arange(n_strata + n_buffers, dtype=np.uint64))
            shifts = (draws[:n_strata] % np.uint64(n_buffers)).astype(np.int64)
            turns, keys = draws[n_strata:].argsort(), draws[n_strata:].tolist()

        first_row, rows_per_run = 0, len(self) / (n_strata * n_buffers)
        for turn, own_key in zip(turns, keys, strict=True):
            runs = n_buffers * np.arange(n_strata) + (shifts + turn) % n_buffers
            starts, stops = ((rows_per_run * r).round().astype(np.int64) for r in (runs, runs + 1))
            end = first_row + int((stops - starts).sum())
            yield _Runs(first_row, end, starts[starts < stops], stops[starts < stops], own_key)
            first_row = end

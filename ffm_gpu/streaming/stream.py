"""A feed that reads each epoch from a spool, a window at a time.

Each block is shuffled once, as it is written. The spool is cut into strata of about half a block,
and each stratum into one run for every window. A window takes a random run from each stratum, and
is then shuffled. So it is a sample of the whole file, however that is sorted, read in long runs.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend, Targets
from ffm_gpu.backends.counter import mix
from ffm_gpu.dataset import Dataset
from ffm_gpu.feeds import Split, Window
from ffm_gpu.streaming.budget import Budget
from ffm_gpu.streaming.spool import Spool
from ffm_gpu.streaming.transfer import Loader, open_loader
from ffm_gpu.threads import map_ahead

_FEWEST_STRATA = 256  # In a file sorted by label, a window's share of positives is off by 1/256.
_SHORTEST_RUN = 2**15  # bytes; where strata would cut runs shorter, they grow beyond a block
_BYTES_PER_NUMBER = 4  # Taken so for the oracle's float64 too, which then has the same windows.


class _Runs(NamedTuple):
    """One window: its place in the epoch, its rows in the spool, and the key that shuffles them."""

    first_row: int
    end: int
    starts: Array
    stops: Array
    key: int | None


class Stream:
    """Is a `Feed` of all the prepared rows that it has been given, a block at a time."""

    def __init__(self, budget: Budget, n_features: int, xp: Any) -> None:
        self._spool = Spool(budget)
        self._present = xp.zeros(n_features + 1, dtype=bool)  # HOLE lands in the extra cell.
        self._total_weight = 0.0
        self._load: Loader | None = None

    def __len__(self) -> int:
        return len(self._spool)

    def gather(self, split: Split) -> Callable[[], None]:
        """Take these rows in their order. What it gives writes them, and may run on any thread."""
        block = Dataset(split.rows, split.targets.labels, split.targets.weights)
        if split.members is not None:
            block = block.take(split.members)
        self._present[block.rows.features] = True
        self._total_weight += split.total_weight()
        return partial(self._spool.append, block.moved(np))

    @property
    def entries_per_row(self) -> float:
        return self._spool.n_entries / len(self)

    def total_weight(self) -> float:
        return self._total_weight

    def find_features(self, backend: Backend, n_features: int) -> Array:
        return self._present[:n_features]

    def windows(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[Window, None, None]:
        """A thread fetches each window while the one before it is in use."""
        load = self._load = self._load or open_loader(self._spool, backend)
        wanted = (runs for runs in self._choose_runs(key) if runs.end > max(runs.first_row, n_done))
        loaded = map_ahead(lambda runs: (runs, load(runs.starts, runs.stops)), wanted, 1, n_ahead=1)
        with closing(loaded):
            for runs, block in loaded:
                split = Split(block.rows, Targets(block.labels, block.weights))
                try:
                    for window in split.windows(backend, runs.key):
                        yield window._replace(first_row=runs.first_row)
                finally:
                    backend.synchronize()  # The loader may now use this window's memory again.

    def _choose_runs(self, key: int | None) -> Iterator[_Runs]:
        budget, n_bytes = self._spool.budget, _BYTES_PER_NUMBER * self._spool.n_numbers
        n_windows = min(len(self), -(-n_bytes // budget.window_bytes))
        n_strata, shifts = 1, np.zeros(1, dtype=np.int64)
        turns, keys = np.arange(n_windows), [None] * n_windows
        if key is not None:
            n_strata = min(2 * n_bytes // budget.block_bytes, budget.window_bytes // _SHORTEST_RUN)
            n_strata = max(n_strata, _FEWEST_STRATA)
            draws = mix(np.uint64(key), np.arange(n_strata + n_windows, dtype=np.uint64))
            shifts = (draws[:n_strata] % np.uint64(n_windows)).astype(np.int64)
            turns, keys = draws[n_strata:].argsort(), draws[n_strata:].tolist()

        first_row, rows_per_run = 0, len(self) / (n_strata * n_windows)
        for turn, own_key in zip(turns, keys, strict=True):
            runs = n_windows * np.arange(n_strata) + (shifts + turn) % n_windows
            starts, stops = ((rows_per_run * r).round().astype(np.int64) for r in (runs, runs + 1))
            end = first_row + int((stops - starts).sum())
            yield _Runs(first_row, end, starts[starts < stops], stops[starts < stops], own_key)
            first_row = end

"""A feed that reads each epoch from a spool, a window at a time.

The spool is cut into strata of consecutive rows, and each stratum into one run for every window.
A window takes a random run from each stratum, and is then shuffled. So every window is a sample of
the whole file, however that is sorted, and the disk is still read in long runs.
"""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from ffm_gpu.arrays import Array, move
from ffm_gpu.backends.contract import Backend, Targets
from ffm_gpu.backends.counter import mix
from ffm_gpu.dataset import Dataset
from ffm_gpu.feeds import Split, Window
from ffm_gpu.rows import running_total
from ffm_gpu.streaming.budget import Budget
from ffm_gpu.streaming.spool import Spool
from ffm_gpu.streaming.transfer import open_loader
from ffm_gpu.threads import map_ahead

_N_STRATA = 256  # In a file sorted by label, a window's share of positives is off by 1/256 at most.


class Stream:
    """Takes prepared rows a block at a time, and is then a `Feed` of them all."""

    def __init__(self, budget: Budget, n_features: int) -> None:
        self._spool = Spool(budget)
        self._present = np.zeros(n_features + 1, dtype=bool)  # HOLE lands in the extra cell.
        self._total_weight = 0.0

    def __len__(self) -> int:
        return len(self._spool)

    def append(self, split: Split) -> None:
        if not len(split):
            return
        block = Dataset(split.rows, split.targets.labels, split.targets.weights).moved(np)
        if split.members is not None:
            block = block.take(np.sort(move(split.members, np)))
        self._spool.append(block)
        self._present[block.rows.features] = True
        self._total_weight += split.total_weight()

    @property
    def entries_per_row(self) -> float:
        return self._spool.n_entries / len(self)

    def total_weight(self) -> float:
        return self._total_weight

    def find_features(self, backend: Backend, n_features: int) -> Array:
        return move(self._present[:n_features], backend.xp)

    def windows(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[Window, None, None]:
        """A thread fetches each window while the one before it is in use."""
        load = open_loader(self._spool, backend)
        starts, stops = self._choose_runs(key)
        bounds = running_total((stops - starts).sum(axis=1))
        places = np.flatnonzero(bounds[1:] > np.maximum(bounds[:-1], n_done)).tolist()
        blocks = map_ahead(lambda place: load(starts[place], stops[place]), places, 1, n_ahead=1)
        with closing(blocks):
            for place, block in zip(places, blocks, strict=True):
                split = Split(block.rows, Targets(block.labels, block.weights))
                own_key = None if key is None else int(_draw(key, [_N_STRATA + place])[0])
                try:
                    for window in split.windows(backend, own_key):
                        yield window._replace(first_row=int(bounds[place]))
                finally:
                    backend.synchronize()  # The loader may now use this window's memory again.

    def _choose_runs(self, key: int | None) -> tuple[Array, Array]:
        """The first rows of each window's runs, and the rows after their last."""
        n_windows = min(len(self), -(-self._spool.n_bytes // self._spool.budget.window_bytes))
        runs = np.arange(n_windows * _N_STRATA).reshape(n_windows, _N_STRATA)
        if key is not None:
            draws = _draw(key + 1, runs).argsort(axis=0)
            runs = draws + n_windows * np.arange(_N_STRATA)
        bounds = np.linspace(0, len(self), runs.size + 1).round().astype(np.int64)
        return bounds[runs], bounds[runs + 1]


def _draw(key: int, indices: Array) -> Array:
    return mix(np.uint64(key % 2**64), np.asarray(indices, dtype=np.uint64))

"""Stream a host Dataset that its model's device has no room for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ffm_gpu.arrays import on_gpu
from ffm_gpu.backends.contract import Backend
from ffm_gpu.dataset import Dataset
from ffm_gpu.streaming.budget import Budget

# The rows are renumbered into a copy and get an order; a GPU first needs them as they are.
_NEED_ON_HOST, _NEED_ON_GPU = 1.5, 2.5
_FEWEST_BYTES = 2**26  # Asking for the free memory takes longer than a small call.


@dataclass(frozen=True)
class Slices:
    """A Dataset that gives its rows in blocks, as a `Spool` does."""

    data: Dataset
    budget: Budget

    @property
    def n_rows(self) -> int:
        return self.data.n_rows

    @property
    def source(self) -> str:
        return self.data.source

    def blocks(self, with_entries: bool = True) -> Iterator[Dataset]:
        return self.data.cut(self.budget.block_bytes)


def slice_if_needed(data: Dataset, backend: Backend, n_reserved: int = 0) -> Dataset | Slices:
    """`n_reserved` bytes of the free memory are meant for something else."""
    if data.n_bytes < _FEWEST_BYTES or on_gpu(data.rows.features):
        return data
    need = data.n_bytes * (_NEED_ON_HOST if backend.xp is np else _NEED_ON_GPU)
    is_short = backend.agree(need + n_reserved > backend.free_bytes())
    return Slices(data, Budget.of()) if is_short else data

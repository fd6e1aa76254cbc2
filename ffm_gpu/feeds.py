"""What the epoch loop draws its rows from: a `Split` on the device, or a `Stream` from disk."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend, Targets
from ffm_gpu.rows import Rows


class Window(NamedTuple):
    """Prepared rows on the device, of which `order` lists those to use."""

    first_row: int  # how many rows the earlier windows of this pass had
    rows: Rows
    targets: Targets
    order: Array


class Feed(Protocol):
    def __len__(self) -> int: ...

    @property
    def entries_per_row(self) -> float:
        """On average, with holes counted."""

    def total_weight(self) -> float: ...

    def find_features(self, backend: Backend, n_features: int) -> Array:
        """Whether each feature occurs."""

    def windows(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[Window, None, None]:
        """Every row once, shuffled by `key`. Windows within the first `n_done` may be left out."""


@dataclass(frozen=True)
class Split:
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

    def windows(
        self, backend: Backend, key: int | None, n_done: int = 0
    ) -> Generator[Window, None, None]:
        yield Window(0, self.rows, self.targets, self._order(backend, key))

    def _order(self, backend: Backend, key: int | None) -> Array:
        if key is None:
            return backend.xp.arange(len(self)) if self.members is None else self.members
        order = backend.shuffle(len(self), key)
        return order if self.members is None else self.members[order]

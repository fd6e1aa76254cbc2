"""Where each row of a log lies in time, and which rows are the latest, to validate on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.rows import PADDING
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, allocate
from ffm_gpu.utils.arrays import Array, beside, move
from ffm_gpu.utils.hashing import Purpose, derive_key, uniform
from ffm_gpu.utils.threads import map_spans

ROWS, NO_TIME = "rows", "none"
"""The values of the parameter `time` for rows that are in the order of time, and for no order."""

N_HEAD_ROWS = 2**14
"""How many of the first rows `are_ordered` needs."""

_N_STEPS = 2**12  # of a timeline. The rows of one step count as simultaneous.
_MOST_HELD_OUT = 0.5
_MOST_FIELDS = 256  # Any further ones share their cells with these.
_STANDARD_ERRORS = 5  # Shuffled rows pass for ordered less than once in 10,000 tables.


class HeldOut(NamedTuple):
    """Rows that a fit leaves out until it has stopped early, and then learns from too."""

    mask: Array
    cutoff: float  # the position from which on all rows are held out
    description: str


@dataclass(frozen=True)
class Timeline:
    """The order of a fit's rows in time."""

    positions: Array  # float32: for each row, about the share of the rows that are earlier
    boundaries: Array  # the positions at which a new time starts
    budget: Budget
    column: str | None = None  # that holds the times; None for the rows' own order
    is_guess: bool = False  # The rows have some order, which may not be that of time.

    @classmethod
    def of(
        cls,
        n_rows: int,
        times: Array | None,
        budget: Budget,
        column: str | None = None,
        is_guess: bool = False,
        n_jobs: int | None = 1,
    ) -> "Timeline":
        """Place rows by their `times`, which are any rising numbers, or else by their order.

        A time that many rows share, such as a date, is spread over its steps by the rows' order.
        """
        picks = np.arange(min(n_rows, _N_STEPS)) * n_rows // min(n_rows, _N_STEPS)
        steps = picks if times is None else np.sort(times[picks])
        positions = allocate(n_rows, np.float32, budget)

        def place(rows: slice) -> None:
            numbers = np.arange(rows.start, rows.stop)
            own = numbers if times is None else times[rows]
            last = (steps.searchsorted(own, "right") - 1).clip(0)
            first = np.minimum(steps.searchsorted(own), last)
            positions[rows] = (first + (last + 1 - first) * numbers // n_rows) / len(steps)

        map_spans(place, n_rows, n_jobs)
        boundaries = (np.unique(steps, return_index=True)[1] / len(steps)).astype(np.float32)
        return cls(positions, boundaries, budget, column, is_guess)

    def find_cutoff(self, position: float) -> float:
        """Give the nearest position that parts no rows of one time."""
        return float(self.boundaries[abs(self.boundaries - position).argmin()])

    def hold_out(self, share: float, seed: int) -> HeldOut | None:
        """Choose about this share of the latest rows. None if most rows have the last time.

        Where the order is a guess, half of them are drawn at random instead. A setting must then
        suit both later rows and rows like the others.
        """
        random_share = share / 2 * self.is_guess
        cutoff = self.find_cutoff(1 - share + random_share)
        if cutoff < 1 - _MOST_HELD_OUT:
            return None
        mask = allocate(len(self.positions), bool, self.budget)
        key = np.uint64(derive_key(seed, Purpose.HOLD_OUT))

        def mark(rows: slice) -> None:
            draws = uniform(key, np.arange(rows.start, rows.stop, dtype=np.uint64))
            mask[rows] = (self.positions[rows] >= cutoff) | (draws < random_share)

        map_spans(mark, len(mask), n_jobs=1)
        description = f"the last {1 - cutoff:.0%} of the rows"
        if self.column:
            description = f"the latest {1 - cutoff:.0%} of the rows, by {self.column!r}"
        elif self.is_guess:
            description += f" and a random {random_share:.0%}"
        return HeldOut(mask, cutoff, description)


def number_blocks(data: RowSource, with_entries: bool = True) -> Iterator[tuple[Dataset, slice]]:
    """Give each block with the place of its rows among all."""
    start = 0
    for block in data.blocks(with_entries):
        yield block, slice(start, start := start + len(block))


def select_rows(block: Dataset, mask: Array) -> Dataset:
    """Copy the rows of a host `mask` to the host, wherever `block` lies."""
    if mask.all():
        return block.moved(np)
    with beside(block.rows.features) as xp:
        block = block.with_rows(block.rows, lambda column: move(column, xp))
        return block.take(move(np.flatnonzero(mask), xp)).moved(np)


def are_ordered(blocks: Iterable[Dataset]) -> bool:
    """Tell whether the first rows share a field's values with their neighbours beyond chance.

    Rows that are sorted by their label do, but that is no order of time.
    """
    cells, labels, n_rows = [], [], 0
    for block in blocks:
        if block.labels is None or n_rows == N_HEAD_ROWS:
            break
        head = block.rows.between(0, N_HEAD_ROWS - n_rows).moved(np)
        own = head.features
        if not head.is_grid or own.shape[1] > _MOST_FIELDS:
            offsets, fields, features, _ = head.entries()
            own = np.full((len(head), min(block.n_fields, _MOST_FIELDS)), PADDING, features.dtype)
            own[np.arange(len(head)).repeat(np.diff(offsets)), fields % _MOST_FIELDS] = features
        cells.append(own)
        labels.append(move(block.labels[: len(head)], np))
        n_rows += len(head)
    changes = np.diff(np.concatenate(labels)) if labels else np.empty(0)
    if (changes >= 0).all() or (changes <= 0).all():
        return False
    width = min(own.shape[1] for own in cells)
    grid = np.vstack([own[:, :width] for own in cells])
    shuffled = grid[np.random.default_rng(0).permutation(n_rows)]
    near, far = ((each[1:] == each[:-1]).sum(axis=0) for each in (grid, shuffled))
    return bool((near - far > _STANDARD_ERRORS * np.sqrt(near + far)).any())

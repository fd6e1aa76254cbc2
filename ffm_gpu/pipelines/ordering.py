"""The order of a fit's rows in time: what shows it, and the latest rows, to validate on.

The code for tables is imported only if needed, so that text starts fast.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, allocate, collect
from ffm_gpu.data.timeline import (
    N_HEAD_ROWS,
    NO_TIME,
    ROWS,
    HeldOut,
    Timeline,
    are_ordered,
    number_blocks,
    select_rows,
)
from ffm_gpu.errors import SettingError
from ffm_gpu.params import is_auto
from ffm_gpu.training.fit import FEWEST_ROWS_TO_SPLIT
from ffm_gpu.utils.arrays import Array, move

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder
    from ffm_gpu.encoding.event_time import EventTime
    from ffm_gpu.encoding.new_values import NewValues
    from ffm_gpu.encoding.passes import TableBlock

ReadBlocks = Callable[[], Iterator["TableBlock"]]


@dataclass
class TableOrder:
    """What orders the rows of a table: a column of times, or else the rows' own order."""

    n_rows: int
    budget: Budget
    time: "EventTime | None" = None
    is_guess: bool = False
    passing: Sequence[str] = ()  # the fields that cannot apply to later rows
    _timeline: Timeline | None = field(default=None, init=False)

    @classmethod
    def find(
        cls,
        given: str,
        encoder: "Encoder",
        n_rows: int,
        read_train: ReadBlocks,
        read_valid: ReadBlocks | None,
        budget: Budget,
    ) -> "TableOrder | None":
        """Follow the parameter `time`. An `eval_set` that is not later asks for no order."""
        from ffm_gpu.encoding.event_time import EventTime

        if given == NO_TIME:
            return None
        head = _read_head(encoder, read_train)
        times = EventTime.find_all(encoder, head[0].table)
        if given == ROWS:
            return cls(n_rows, budget, passing=_list_passing_fields(times, encoder))
        if not is_auto(given):
            named = EventTime.named(given, encoder, read_train, budget)
            times = [named, *times] if named.name in (each.name for each in times) else [named]
        elif (
            times
            and read_valid
            and not times[0].is_later_in(_read_head(encoder, read_valid)[0].table)
        ):
            return None
        if times:
            return cls(n_rows, budget, times[0], passing=_list_passing_fields(times, encoder))
        is_ordered = are_ordered(encoder.encode_columns(head))
        return cls(n_rows, budget, is_guess=True) if is_ordered else None

    @property
    def name(self) -> str:
        """The value of the parameter `time` that gives this order."""
        return self.time.name if self.time else ROWS

    def note_times(self, blocks: Iterable["TableBlock"]) -> Iterator["TableBlock"]:
        """Pass on all rows. The first whole pass makes the timeline, which so needs no other."""
        if self._timeline or self.time is None:
            yield from blocks
            return
        times, start = allocate(self.n_rows, np.float64, self.budget), 0
        for block in blocks:
            own = times[start : (start := start + block.table.n_rows)]
            own[:] = self.time.read(block.table)[: len(own)]  # The encoder refuses further rows.
            yield block
        self._timeline = Timeline.of(self.n_rows, times, self.budget, self.time.name)

    def get_timeline(self) -> Timeline:
        """Call it after a pass through `note_times`."""
        if self.time is None and self._timeline is None:
            self._timeline = Timeline.of(self.n_rows, None, self.budget, is_guess=self.is_guess)
        assert self._timeline is not None
        return self._timeline


def _list_passing_fields(times: list["EventTime"], encoder: "Encoder") -> list[str]:
    """A whole column that the user has given a role stays."""
    fields = (name for time in times for name in time.list_passing_fields())
    return [name for name in fields if name not in encoder.roles]


def _read_head(encoder: "Encoder", read_blocks: ReadBlocks) -> list["TableBlock"]:
    """Give the first rows, with the encoder's names for their columns."""
    head, n_left = [], N_HEAD_ROWS
    for block in read_blocks():
        table = encoder.match(block.table)
        head.append(block._replace(table=table).select(np.arange(table.n_rows) < n_left))
        if (n_left := n_left - table.n_rows) <= 0:
            break
    return head


def check_encoded_time(given: str) -> None:
    if given not in ("auto", ROWS, NO_TIME):
        raise SettingError(
            f"time is {given!r}, but only a table's columns have names; use {ROWS!r} if the rows "
            f"are in the order of time, or else {NO_TIME!r}."
        )


def find_encoded_timeline(data: RowSource, given: str) -> Timeline | None:
    """Follow the parameter `time` for rows of entries. A copy has the place of its original."""
    is_guess = is_auto(given)
    if given == NO_TIME or not data.n_rows or (is_guess and not are_ordered(data.blocks())):
        return None
    copies = find_encoded_copies(data)
    if is_guess and copies:  # Their random split keeps them together.
        return None
    times = copies.originals if copies else None
    return Timeline.of(data.n_rows, times, _get_budget(data), is_guess=is_guess)


def hold_out_latest(
    data: RowSource, timeline: Timeline, new_values: "NewValues | None", share: float, seed: int
) -> tuple[RowSource, HeldOut] | None:
    """Give the latest rows as the earlier ones' model would see them, and which rows they are.

    None if either part has only one label, as when the latest conversions have yet to arrive.
    """
    held_out = timeline.hold_out(share, seed) if data.n_rows >= FEWEST_ROWS_TO_SPLIT else None
    if held_out is None or not _have_several_labels(data, held_out.mask):
        return None

    def select(block: Dataset, rows: slice) -> Dataset:
        block = select_rows(block, mask := held_out.mask[rows])
        if new_values is None:
            return block
        is_latest = timeline.positions[rows][mask] >= held_out.cutoff
        return new_values.hide(block, np.where(is_latest, held_out.cutoff, np.inf))

    blocks = (select(*each) for each in number_blocks(data))
    return _collect_like(data, filter(len, blocks)), held_out


def hide_new_values(
    data: RowSource, timeline: Timeline, new_values: "NewValues", seed: int
) -> RowSource:
    """Give the training rows with no value known before its time."""
    blocks = (
        new_values.hide_in_training(block, timeline.positions[rows], rows.start, seed)
        for block, rows in number_blocks(data)
    )
    return _collect_like(data, blocks)


def _have_several_labels(data: RowSource, mask: Array) -> bool:
    """Tell whether the rows in `mask` do, and the others too. Rows of no weight do not count."""
    labels_by_part: dict[bool, set[float]] = {False: set(), True: set()}
    for block, rows in number_blocks(data, with_entries=False):
        if block.labels is None:
            return False
        counts = block.weights is None or move(block.weights, np) > 0
        for is_held, found in labels_by_part.items():
            if len(labels := move(block.labels, np)[(mask[rows] == is_held) & counts]):
                found |= {labels.min(), labels.max()}
    return all(len(found) > 1 for found in labels_by_part.values())


def _get_budget(data: RowSource) -> Budget:
    return Budget.of() if isinstance(data, Dataset) else data.budget


def _collect_like(data: RowSource, blocks: Iterator[Dataset]) -> RowSource:
    return next(blocks) if isinstance(data, Dataset) else collect(blocks, data.budget)

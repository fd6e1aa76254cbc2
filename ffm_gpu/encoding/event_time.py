"""The column that tells when each row happened: find it, read it, and keep the parts that last."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table, match_names
from ffm_gpu.encoding.bins import find_bins, quantile_edges
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.detection import names_an_attribute
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.fields import Field
from ffm_gpu.encoding.fitting import TableBlock
from ffm_gpu.encoding.roles import NUMBER_ROLES
from ffm_gpu.encoding.times import SECONDS_PER_DAY
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array

# The days that a log must span for a part to tell its own effect from that of some particular days.
_DAYS_TO_LEARN = {"hour": 1, "weekday": 14, "month": 730}
_STRAY_SHARE = 0.01  # at either end of the days, which may be mistakes or placeholders
_LEAST_FILLED = 0.9  # The time of a later event, such as a purchase, is missing in most rows.
_LONGEST_LOG_DAYS = 20 * 365  # Dates with no clock that span more are those of births or releases.


@dataclass(frozen=True)
class EventTime:
    """A column of times or of rising numbers, as it was fitted with all its parts."""

    name: str
    column: Column

    @classmethod
    def find(cls, encoder: Encoder, head: Table) -> "EventTime | None":
        """Choose among the columns of times. `head` has the first rows.

        Events fill the days of their log, and other times, such as those of sign-ups, reach beyond
        them. So the column with the shortest span is taken, unless that is a single day.
        """
        times = (cls(n, column) for n, column in encoder.columns.items() if column.role == "time")
        return min(
            (each for each in times if each._may_be_of_events(head)),
            key=lambda each: (each.n_days == 0, each.n_days, "hour" not in each.column.fields),
            default=None,
        )

    @classmethod
    def named(
        cls,
        name: str,
        encoder: Encoder,
        read_blocks: Callable[[], Iterator[TableBlock]],
        budget: Budget,
    ) -> "EventTime":
        """Take the column that the user named, whatever its role in the model."""
        table, (name,) = (
            encoder.match(next(read_blocks()).table),
            match_names([name], encoder.names),
        )
        table.require([name])
        column, others = encoder.columns.get(name), set(encoder.names) - {name}
        for roles in ({}, {name: "time"}):
            if column and column.role in ("time", *NUMBER_ROLES):
                break
            alone = Encoder(dict.fromkeys(others, "ignore") | roles, n_jobs=encoder.n_jobs)
            alone.fit_blocks(_Blocks(read_blocks), budget)
            column = alone.columns[name]
        assert column is not None
        if not (time := cls(name, column))._has_dates(table):
            raise DataError(f"time is {name!r}, which has no dates; name a column that has them.")
        return time

    def read(self, table: Table) -> Array:
        """Give a rising number for each row. A missing time counts as the earliest."""
        table = table.respell([self.name])
        with table.blame(self.name):
            cells = arrow.whole(table.cells(self.name))
            if self.column.role == "time":
                times = self.column.read_times(cells)
                return np.where(times.missing, -np.inf, times.seconds)
            return np.nan_to_num(self.column.read(cells).parts[""].numbers, nan=-np.inf)

    def is_later_in(self, table: Table) -> bool:
        """Tell whether nearly all rows of `table` come after the middle of the training rows."""
        days, counts = _count_days(self.column)
        middle = _find_quantile(days, counts, 0.5) if len(days) else -np.inf
        return bool(np.mean(self.read(table) >= middle * SECONDS_PER_DAY) >= _LEAST_FILLED)

    def keep_lasting_parts(
        self, columns: dict[str, Column], n_periods: int, wanted: Collection[str]
    ) -> dict[str, Column]:
        """Leave of this column the `wanted` fields, and those that apply to later rows.

        Its day has no feature for a later day. But it may be cut into `n_periods`, of which the
        last goes on for ever. A column of numbers goes, unless it is `wanted`.
        """
        if (column := columns.get(self.name)) is None or self.name in wanted:
            return columns
        fields = {}
        for part, field in column.fields.items():
            if f"{self.name}.{part}" in wanted or self.n_days >= _DAYS_TO_LEARN.get(part, np.inf):
                fields[part] = field
            elif part == "day" and n_periods > 1:
                fields[part] = _cut_into_periods(column, n_periods)
        kept = columns | {self.name: replace(column, fields=fields)}
        return {name: each for name, each in kept.items() if each.fields} or columns

    @cached_property
    def n_days(self) -> float:
        """How many days the training rows span."""
        days, counts = _count_days(self.column)
        if not len(days):
            return 0
        first, last = (_find_quantile(days, counts, q) for q in (_STRAY_SHARE, 1 - _STRAY_SHARE))
        return last - first

    def _may_be_of_events(self, head: Table) -> bool:
        fields = self.column.fields
        counts = [field.merge_counts() for field in fields.values()]
        is_filled = all(
            own[~np.isnan(field.list_numbers())].sum() >= _LEAST_FILLED * own.sum()
            for field, own in zip(fields.values(), counts, strict=True)
        )
        times = self.read(head)
        varies = self.n_days > 0 or "hour" in fields or times.min() < times.max()
        is_too_long = self.n_days > _LONGEST_LOG_DAYS and "hour" not in fields
        is_ruled_out = is_too_long or names_an_attribute(self.name)
        return is_filled and varies and self._has_dates(head) and not is_ruled_out

    def _has_dates(self, head: Table) -> bool:
        """A time of day alone orders no rows."""
        if set(self.column.fields) != {"hour"}:
            return True
        return self.column.read_times(arrow.whole(head.cells(self.name))).has_date


@dataclass(frozen=True)
class _Blocks:
    """Blocks that can be gone through any number of times."""

    read: Callable[[], Iterator[TableBlock]]

    def __iter__(self) -> Iterator[TableBlock]:
        return self.read()


def _count_days(column: Column) -> tuple[Array, Array]:
    """Give the days of a column's training rows, rising, and the rows of each."""
    if (field := column.fields.get("day")) is None:
        return np.empty(0), np.empty(0)
    days, counts = field.list_numbers(), field.merge_counts()
    (slots,) = (~np.isnan(days) & (counts > 0)).nonzero()
    days, places = np.unique(days[slots].round(), return_inverse=True)
    return days, np.bincount(places, counts[slots])


def _find_quantile(days: Array, counts: Array, share: float) -> float:
    return float(days[counts.cumsum().searchsorted(share * counts.sum())])


def _cut_into_periods(column: Column, n_periods: int) -> Field:
    """Make a field with a bin for each run of days that have about as many rows."""
    day, (days, counts) = column.fields["day"], _count_days(column)
    edges = quantile_edges(days, counts, n_periods)
    by_period = np.bincount(find_bins(edges, days), counts, minlength=len(edges) + 2)
    return Field("bins", edges=edges, lowest=day.lowest, highest=day.highest, counts=by_period)

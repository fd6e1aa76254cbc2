"""The column that tells when each row happened: find it, read it, and tell which parts last."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table, describe_absence, match_names
from ffm_gpu.data.timeline import NO_TIME, ROWS
from ffm_gpu.encoding.columns import NUMBER_ROLES, Column
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.guessing import names_an_attribute
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.times import SECONDS_PER_DAY
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array

_DAYS_TO_LEARN_MONTHS = 730  # In a shorter log, a month stands for some particular days.
_STRAY_SHARE = 0.05  # at either end of the days, which may be mistakes or placeholders
_LEAST_FILLED = 0.75  # The time of a later event, such as a purchase, is missing in most rows.
_LEAST_LATER = 0.9
_LONGEST_LOG_DAYS = 20 * 365  # Dates with no clock that span more are those of births or releases.


@dataclass(frozen=True)
class EventTime:
    """A column of times or of rising numbers, as it was fitted with all its parts."""

    name: str
    column: Column

    @classmethod
    def find_all(cls, encoder: Encoder, head: Table) -> list["EventTime"]:
        """Give the column of event times, and then those that move with it, such as of deliveries.

        `head` has the first rows. A column that they are sorted by comes first. Else it is the one
        with the shortest span beyond a day, since events fill the days of their log, and other
        times, such as those of sign-ups, reach beyond them.
        """

        def rank(time: EventTime) -> tuple[float, ...]:
            times = time.read(head)
            steps = np.diff(times[np.isfinite(times)])
            is_sorted = (steps > 0).any() != (steps < 0).any()
            return not is_sorted, time.n_days == 0, time.n_days, "hour" not in time.column.fields

        times = (cls(n, column) for n, column in encoder.columns.items() if column.role == "time")
        found = sorted((time for time in times if time._may_be_of_events(head)), key=rank)
        return [time for time in found if time.n_days <= 2 * found[0].n_days]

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
        if name not in table.columns:
            absence = describe_absence(table.source, [name], encoder.names)
            raise DataError(f"time takes a column's name, {ROWS!r} or {NO_TIME!r}, but {absence}")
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
        cells, ids, *_ = distinct = table.distinct(self.name)
        with table.blame(self.name, ids.find_row):
            if self.column.role == "time":
                times = self.column.read_times(cells)
                return ids.spread(np.where(times.missing, -np.inf, times.seconds))
            numbers = self.column.read(distinct).parts[""].numbers
        return ids.spread(np.nan_to_num(numbers, nan=-np.inf))

    def is_later_in(self, table: Table) -> bool:
        """Tell whether nearly all rows of `table` come after the middle of the training rows."""
        days, counts = _count_days(self.column)
        middle = _find_quantile(days, counts, 0.5) if len(days) else -np.inf
        return bool(np.mean(self.read(table) >= middle * SECONDS_PER_DAY) >= _LEAST_LATER)

    def list_passing_fields(self) -> list[str]:
        """Name the fields of this column that cannot apply to later rows."""
        if self.column.role != "time":
            return [self.name]
        parts = ["day"] if self.n_days >= _DAYS_TO_LEARN_MONTHS else ["day", "month"]
        return [f"{self.name}.{part}" for part in parts]

    @cached_property
    def n_days(self) -> float:
        """How many days the training rows span."""
        days, counts = _count_days(self.column)
        if not len(days):
            return 0
        first, last = (_find_quantile(days, counts, q) for q in (_STRAY_SHARE, 1 - _STRAY_SHARE))
        return (last - first) / (1 - 2 * _STRAY_SHARE)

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
        """Tell whether the cells have dates. A time of day alone orders no rows."""
        if set(self.column.fields) != {"hour"}:
            return True
        return self.column.read_times(head.distinct(self.name).cells).has_date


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

"""In an ONNX graph, split a time into the parts that `times.Times` gives."""

import re

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.encoding import times
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.times import (
    EXCEL,
    EXCEL_1970,
    MAX_SECONDS,
    SECONDS_PER_DAY,
    THURSDAY,
    UNITS,
    Times,
)
from ffm_gpu.encoding.values import NO_TIME
from ffm_gpu.onnx.entries import NO_INTEGER
from ffm_gpu.onnx.graph import Tensor, where
from ffm_gpu.utils.arrays import Array

# The calendar repeats every 400 years. These are the first days of its months from 1970 on.
_CYCLE_MONTHS, _CYCLE_DAYS = 4800, 146_097
_MONTH_STARTS = np.arange(_CYCLE_MONTHS + 1).view("datetime64[M]").astype("datetime64[D]").view(int)
_ZONE_YEARS = "1900", "2200"  # Beyond them, a zone keeps its offset.
_RANGES = {
    **{"Y": (1000, 9999), "y": (0, 99), "m": (1, 12), "d": (1, 31)},
    **{"H": (0, 23), "M": (0, 59), "S": (0, 61)},
}
_FIRST_SHORT_YEAR = 1969  # as `strptime` has it
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def describe_time(column: Column) -> str:
    """Say what a time's input holds: the table's number if it had one, and else seconds."""
    format = column.format or ""
    if format == EXCEL:
        return "days since 30 December 1899"
    if times.count_digits(format):
        return f"the digits {format}"
    unit = _UNIT_NAMES.get(format, "seconds")
    return f"{unit} since 1970 {'in UTC' if column.zone else 'on the local clock'}"


def split_time(cells: Tensor, name: str, column: Column) -> tuple[dict[str, Tensor], Tensor]:
    """The int64 parts that the column's fields read, and which cells are missing."""
    format = column.format or ""
    is_missing = cells.apply("IsNaN") if format == EXCEL else cells.equals(NO_INTEGER)
    if (format in (*UNITS, EXCEL) or times.count_digits(format)) and times.includes_date(format):
        for number in NO_TIME:
            is_missing |= cells.equals(number)
    cells = where(is_missing, 0, cells)
    read = _read_digits if times.count_digits(format) else _read_count
    seconds, fits = read(cells, format)
    if column.refuses_january_1970:
        fits &= (seconds <= SECONDS_PER_DAY) | (seconds >= times.JANUARY_1970)
    message = f"column {name!r} has a time out of range; send {describe_time(column)}"
    cells.graph.refuse(~(fits | is_missing), message)
    seconds = where(fits, seconds, 0)
    if column.zone and column.zone != "UTC":
        changes, offsets = _list_offsets(column.zone)
        seconds += (seconds >= changes).astype(np.int64).sum(2, keepdims=True).look_up(offsets)

    days = seconds // SECONDS_PER_DAY
    compute = {
        "day": lambda: days,
        "month": lambda: _count_months(days % _CYCLE_DAYS) % 12 + 1,
        "weekday": lambda: (days + THURSDAY) % 7,
        "hour": lambda: seconds % SECONDS_PER_DAY / 3600,
    }
    return {part: compute[part]() for part in column.fields}, is_missing


def _read_count(cells: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The seconds since 1970, and whether each cell is in range."""
    if format == EXCEL:
        seconds = ((cells - EXCEL_1970) * SECONDS_PER_DAY).apply("Round")
    else:
        seconds = (cells.astype(np.float64) / UNITS.get(format, 1)).apply("Floor")
    return seconds.astype(np.int64), abs(seconds) < MAX_SECONDS


def _read_digits(cells: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Like `_read_count`, for a format such as "%y%m%d%H"."""
    limit = 10 ** times.count_digits(format)
    if "%f" in format:  # Milliseconds are optional. Microseconds would not fit.
        cells = where(cells >= limit, cells / 1000, cells)
    fits = (cells >= 0) & (cells < limit)
    parts = {}
    for code in reversed(re.findall("%([^f])", format)):
        size, (least, most) = 10_000 if code == "Y" else 100, _RANGES[code]
        parts[code], cells = cells % size, cells / size
        fits &= (parts[code] >= least) & (parts[code] <= most)
    if "y" in parts:
        parts["Y"] = (parts["y"] - _FIRST_SHORT_YEAR) % 100 + _FIRST_SHORT_YEAR

    def get(code: str, default: int) -> Tensor:
        return parts[code] if code in parts else cells.like(default)

    months = (get("Y", 1970) - 1970) * 12 + get("m", 1) - 1
    days = months // _CYCLE_MONTHS * _CYCLE_DAYS + (months % _CYCLE_MONTHS).look_up(_MONTH_STARTS)
    hours = (days + get("d", 1) - 1) * 24 + get("H", 0)
    return (hours * 60 + get("M", 0)) * 60 + get("S", 0), fits


def _count_months(days: Tensor) -> Tensor:
    """Count the months before a day of the cycle. The first guess may be one too many."""
    guesses = (days + 15) * _CYCLE_MONTHS / _CYCLE_DAYS
    return guesses - (guesses.look_up(_MONTH_STARTS) > days).astype(np.int64)


def _list_offsets(zone: str) -> tuple[Array, Array]:
    """The moments from which the zone's offset may be another, and the offsets around them."""

    def find_offsets(seconds: Array) -> Array:
        cells = arrow.from_numpy(seconds).view(pa.timestamp("s", "UTC"))
        return Times.of(cells, zone).seconds - seconds

    first, last = np.array(_ZONE_YEARS, "datetime64[s]").view(np.int64)
    days = np.arange(first, last, SECONDS_PER_DAY)
    offsets = find_offsets(days)
    changes = np.append(
        0, np.flatnonzero(np.diff(offsets))
    )  # Day 0 keeps the list from being empty.
    before, after = days[changes], days[changes + 1]
    while (after - before).max() > 1:
        middles = (before + after) // 2
        is_old = find_offsets(middles) == offsets[changes]
        before, after = np.where(is_old, middles, before), np.where(is_old, after, middles)
    return after, np.append(offsets[0], offsets[changes + 1])

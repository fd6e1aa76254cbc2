"""Turn one record's times, lists and formatted numbers into plain cells, without Arrow.

Each function gives what the encoder would read from a table, or raises `NotPlain` or `ValueError`
to leave the record to the encoder.
"""

import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from ffm_gpu.encoding import numerals, times
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.lists import (
    MAX_WEIGHT,
    WEIGHTED_ITEM,
    has_weights,
    parse_printed,
    split_text,
    trim_items,
)
from ffm_gpu.encoding.names import BLANKS
from ffm_gpu.encoding.values import EXACT_FLOAT32S
from ffm_gpu.utils.arrays import Array


class NotPlain(Exception):
    """The fast path does not take this value."""


def _widen(number: np.float32) -> float:
    if abs(number) >= EXACT_FLOAT32S:  # It may be a rounded id.
        raise NotPlain
    return float(number)


def _decode(value: bytes) -> str:
    """Decode bytes that read as their text does: ASCII, with no blanks to trim."""
    text = value.decode("ascii")
    if text != text.strip(BLANKS):
        raise NotPlain
    return text


def _write_decimal(number: Decimal) -> str:
    text = str(number)
    if not _PLAIN_DECIMAL.fullmatch(text):
        raise NotPlain
    return text


_PLAIN_DECIMAL = re.compile(r"(?!-[0.]*$)-?\d{1,19}(\.\d{1,19})?")  # Arrow writes it so too.

PLAIN_TYPES: dict[type, Callable[[Any], str | float]] = {
    **dict.fromkeys((int, bool, UUID, np.str_, np.bool_, np.int32, np.int64, np.uint64), str),
    **dict.fromkeys((np.int8, np.int16, np.uint8, np.uint16, np.uint32), str),
    **dict.fromkeys((float, np.float64), float),
    np.float32: _widen,
    bytes: _decode,
    Decimal: _write_decimal,
    type(None): lambda _: "",
}
"""The types that the fast path takes, each with a function for a value's text or float."""

_NUMBER_TYPES = {int, float, np.int64, np.float64, np.float32}
_PLACEHOLDER = re.compile(numerals.PLACEHOLDER)
_STYLES = {
    name: (re.compile(style.pattern, re.ASCII), [(re.compile(p), r) for p, r in style.steps])
    for name, style in numerals.STYLES.items()
}
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_COMMON_FORMAT = re.compile(r"(%[YymdbHIMSfpz]|[-/.,:_T \[\]])+")  # Python reads it as Arrow does.
_ZONED_YEARS = range(1971, 2037)  # Beyond them, Arrow's time zones and Python's may differ.
_FIRST_DAY = date(1970, 1, 1).toordinal()


def to_plain_number(value: Any, style: str) -> Any:
    if not isinstance(value, str) or (value.isascii() and value.isdigit()) or not value:
        return value
    if style == numerals.DURATION:
        raise NotPlain
    pattern, steps = _STYLES[style]
    if pattern.fullmatch(value):
        for step, replacement in steps:
            value = step.sub(replacement, value) if step.search(value) else value
        return value
    if _PLACEHOLDER.fullmatch(value):
        return None
    if value.isascii() and value.isalnum():
        return value
    raise NotPlain


def split_list(value: Any, column: Column) -> tuple[list[Any], Array | None]:
    """The items, and for a dict the values of their entries. Any word holds the whole's place."""
    weights = None
    if isinstance(value, str) and column.has_typed_lists:
        printed = parse_printed(value)
        value = value if printed is None else printed
    if isinstance(value, str):
        items: list[Any] = split_text(value, column.format)
    elif type(value) is dict:
        items = trim_items([*map(str, value)], column.format)
        weights = _to_numbers(list(value.values()))
        if len(items) < len(weights) or np.isnan(weights).any():
            raise NotPlain
    elif type(value) not in (list, tuple):
        items = [value]
    elif (kinds := set(map(type, value)) - {type(None)}) == {str}:
        items = trim_items([item or "" for item in value], column.format)
    elif kinds <= {int} and all(abs(item or 0) < 2**63 for item in value):
        items = list(value)
    else:
        raise NotPlain
    if weights is None and has_weights(column.format):
        items, weights = _split_weights(items)
    items = (items or [None]) + ["whole"] * column.keeps_whole
    if weights is None:
        return items, None
    weights = np.append(weights, [np.nan] * (len(items) - len(weights)))
    return items, np.array(len(items)) ** -0.5 * column.scale_weights(weights)


def _split_weights(items: list[Any]) -> tuple[list[Any], Array]:
    matches = [match for item in items if (match := WEIGHTED_ITEM.match(str(item)))]
    if len(matches) < len(items):
        raise NotPlain
    return [m["name"] for m in matches], _to_numbers([float(m["weight"]) for m in matches])


def scale_vector(value: Any, column: Column) -> Array:
    """Give the values of a vector's entries."""
    numbers = _to_numbers(value)
    if len(numbers) != len(column.means):
        raise NotPlain
    return column.scale_vectors(numbers.astype(np.float32)).astype(np.float32)


def _to_numbers(value: Any) -> Array:
    if type(value) is list and set(map(type, value)) <= _NUMBER_TYPES:
        value = np.array(value, dtype=np.float64)
    is_flat = type(value) is np.ndarray and value.ndim == 1 and value.dtype.char in "fd"
    if not is_flat or (abs(value) > MAX_WEIGHT).any():
        raise NotPlain
    return np.asarray(value)


def split_time(value: Any, column: Column) -> list[int | None]:
    """The parts that the column's fields read."""
    if isinstance(value, float | datetime) and value != value:  # NaN or NaT
        value = None
    elif column.format and (type(value) is str or type(value) in _NUMBER_TYPES):
        value = _choose_parser(column.format)(value)
    if value is None:
        return [None] * len(column.fields)
    if type(value) is str and _TIME.fullmatch(value):
        value = datetime.fromisoformat(value)
    elif type(value) is date:
        value = datetime(value.year, value.month, value.day)
    if not isinstance(value, datetime) or (value.tzinfo is None) != (column.zone is None):
        raise NotPlain
    if column.zone:
        if value.year not in _ZONED_YEARS:
            raise NotPlain
        value = value.astimezone(times.read_offset(column.zone) or ZoneInfo(column.zone))
    parts = {
        "day": value.toordinal() - _FIRST_DAY,
        "month": value.month,
        "weekday": value.weekday(),
        "hour": value.hour,
    }
    return [parts[part] for part in column.fields]


@cache
def _choose_parser(format: str) -> Callable[[Any], datetime | None]:
    width = times.count_digits(format)
    extra_digits = (3, 6) if "%f" in format else (0,)
    is_common = _COMMON_FORMAT.fullmatch(format) and "%y" in format.lower()

    def parse_count(value: Any) -> datetime | None:
        if type(value) is str and not (value.isascii() and value.isdigit()):
            raise NotPlain
        if float(value) in times.NO_TIME:
            return None
        seconds = float(value) / times.UNITS[format]
        if not times.JANUARY_1970 < seconds < times.MAX_SECONDS:
            raise NotPlain
        return datetime.fromtimestamp(math.floor(seconds), UTC)

    def parse_text(value: Any) -> datetime:
        text = str(value).removesuffix(".0") if width else value
        if not (is_common and type(text) is str and text.isascii()):
            raise NotPlain
        if width and not (text.isdigit() and len(text) - width in extra_digits):
            raise NotPlain
        parsed = datetime.strptime(text, format)
        if parsed.year < 1000:
            raise NotPlain
        return parsed

    return parse_count if format in times.UNITS else parse_text

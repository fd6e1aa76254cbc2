"""Read times: typed ones, ISO 8601 text, and numbers or text in a column's format.

Arrow parses them. This module only works out which `strptime` formats a cell may be written in.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import Distinct, RowIds
from ffm_gpu.data.table import CellError
from ffm_gpu.encoding.numerals import find_placeholders
from ffm_gpu.encoding.values import NO_TIME, NUMBER_TYPES, TICKS_PER_SECOND, Kind, NotPlain, Values
from ffm_gpu.utils.arrays import Array, first

TIME_PARTS = ("day", "month", "weekday", "hour")

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
"""The formats for a count since 1970 in UTC, each with its ticks in a second."""

EXCEL = "excel"
"""The format for a count of days since 30 December 1899, on a local clock."""

MAX_SECONDS = 2.5e11  # The year 9999 ends soon after.
SECONDS_PER_DAY = 86_400
JANUARY_1970 = 31 * SECONDS_PER_DAY  # Today's times fall in it if their unit is taken as too fine.

_MINUTES = r":[0-5]\d(:[0-5]\d(\.\d+)?)?"
_CLOCK = rf"([01]?\d|2[0-3]){_MINUTES}"
_ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
ISO_TIME = rf"^\s*(\d{{4}}-\d\d-\d\d([T ]([01]\d|2[0-3]){_MINUTES}{_ZONE}?)?|{_CLOCK})\s*$"

FRACTION = r"(\d[:.]\d\d[:.]\d\d)[.,]\d+|(\d{14})\d+"
"""The fraction of a second, which `strptime` does not take. The groups hold what precedes it."""

# Such as PST after a time, whose clock is read as it stands; or a note after an offset, as Java and
# JavaScript write. GMT is not among them. The group holds what comes before the name.
_CLOCK_END, _ABBREVIATION = r":\d\d(?:\.\d+)?(?: ?[AP]M)?", "[A-Z]{1,2}[A-LN-Z]T|MSK"
_ZONE_NAME = rf"({_CLOCK_END}) (?:{_ABBREVIATION})\b| \([A-Za-z ]+\)$|\[\w+/[\w/]+\]$"

# In this order, these turn a cell into a format, all but its numbers of one or two digits.
_CODES = [
    (re.compile(pattern, re.IGNORECASE | re.ASCII), code)
    for pattern, code in (
        (r"(?<!\d)\d\d?:\d\d:\d\d(?![\d:])", "%H:%M:%S"),
        (r"^([^%]*?)(?<!\d)\d\d?:\d\d", r"\1%H:%M"),
        (r"(?<= )\d\d\.\d\d\.\d\d(?=\.\d| ?[ap]m)", "%H.%M.%S"),
        (r"(?<= )\d\d?(?= ?[ap]m$)", "%H"),
        (r"^\d{8}(?=[-T _]|$)", "%Y%m%d"),
        (r"((?<=%d[-T _])|(?<=\dT))\d{6}", "%H%M%S"),
        (r"(?<=%d[T _])\d{4}", "%H%M"),
        (r"(?<=%d[T _])\d\d$", "%H"),
        (r"(?<=%M[:.]%S)[.,]\d+", ".%f"),
        (r"%H(\S*\s?)[ap]m\b", r"%I\1%p"),
        (rf"(%[MSfp] ?(?:UTC|GMT)?){_ZONE}", r"\1%z"),
        (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "%a"),
        (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", "%b"),
        (r"\d{4}", "%Y"),
    )
]
_SHORT_NUMBER = re.compile(r"\d\d?", re.ASCII)
_FORMAT = re.compile(
    r"(%[a-zA-Z]|\d|[-/.,:_T' \[\]\xa0\u202f年月日时時分秒년월일]|UTC|GMT|Uhr|at|st|nd|rd|th){1,50}"
)
_VERSION = re.compile(r"\b\d[-.]\d+[-.]\d\d?$|\b\d\d[-.]\d[-.]\d\d?$")  # such as 4.1.10

_PLAIN_ISO_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_COMMON_FORMAT = re.compile(r"(%[YymdbHIMSfpz]|[-/.,:_T \[\]])+")  # Python reads it as Arrow does.
_ZONED_YEARS = range(1971, 2037)  # Beyond them, Arrow's time zones and Python's may differ.
_FIRST_DAY = date(1970, 1, 1).toordinal()

_TIME_REMEDY = "write times as 2024-01-31, 2024-01-31 17:30:00 or 17:30"
_FORMAT_REMEDY = "or train with a role that names their format, such as 'time:%d.%m.%Y'"
THURSDAY, EXCEL_1970 = 3, 25_569
_NO_HOUR = -(2**40)
_YEAR_1000 = np.datetime64("1000-01-01", "s").astype(np.int64)


@dataclass(frozen=True)
class Times:
    """What a wall clock shows, in seconds since 1970, or since midnight if there is no date."""

    seconds: Array
    missing: Array
    has_date: bool
    zone: str | None

    @classmethod
    def of(cls, cells: pa.Array, zone: str | None = None, format: str | None = None) -> "Times":
        """Read cells in `format` or in ISO 8601. Those with a time zone are shown in `zone`."""
        if arrow.is_time(cells.type):
            missing = arrow.nulls_of(cells)
            present = arrow.select(cells, ~missing)
        else:
            values = Values.of(cells)
            if format and includes_date(format):
                values.blank(np.isin(values.numbers, NO_TIME))
            present = _parse_present(cells, values, format)
            missing = values.are(Kind.MISSING)

        has_date = not pa.types.is_time(present.type)
        if pa.types.is_date(present.type):
            present = present.cast(pa.timestamp("s"))
        elif not has_date:
            present = present.cast(pa.time64("ns"))
        zone = getattr(present.type, "tz", None) and (zone or present.type.tz)
        offset = read_offset(zone or "UTC")
        if offset is None:
            present = pc.local_timestamp(present.cast(pa.timestamp(present.type.unit, zone)))
        ticks = arrow.numbers_of(present, np.int64)
        seconds = known = ticks // TICKS_PER_SECOND[present.type.unit]
        if offset:  # Older releases of Arrow know zones only by name.
            known += offset.utcoffset(None) // timedelta(seconds=1)
        if len(known) < len(cells):
            seconds = np.zeros(len(cells), dtype=np.int64)
            seconds[~missing] = known
        return cls(seconds, missing, has_date, zone)

    def split(self, names: Iterable[str], ids: RowIds) -> dict[str, Values]:
        """Give these `TIME_PARTS` of the rows, whose cells have these `ids`.

        Days count from 1970, months from 1, and Monday is weekday 0.
        """
        hours = arrow.from_numpy(np.where(self.missing, _NO_HOUR, self.seconds // 3600))
        cells, own_ids, *_ = Distinct.of(hours)  # A log has far fewer of them than rows.
        hours, ids, parts = arrow.numbers_of(cells, np.int64), ids.through(own_ids), {}
        days, missing = hours // 24, hours == _NO_HOUR
        for name in names:
            numbers = days
            if name == "month":
                months = days.view("datetime64[D]").astype("datetime64[M]")
                numbers = months.view(np.int64) % 12 + 1
            elif name == "weekday":
                numbers = (days + THURSDAY) % 7
            elif name == "hour":
                numbers = hours % 24
            parts[name] = Values.of_integers(numbers).blank(missing).with_ids(ids)
        return parts


def read_offset(zone: str) -> timezone | None:
    """The zone "UTC" or one such as "+02:00". None for one with a name, whose offset may vary."""
    if zone.startswith(("+", "-")):
        return timezone(time.fromisoformat(f"00:00{zone}").utcoffset() or timedelta())
    return UTC if zone == "UTC" else None


def read_zone_names(cells: pa.Array, format: str | None) -> Array:
    """Give each cell's abbreviation of a zone, or "". PST and PDT are one clock, and give PT."""
    if not (format and "%Z" in format and arrow.is_text(cells.type)):
        return np.empty(0, str)
    (names,) = pc.extract_regex(cells, rf"{_CLOCK_END} (?P<name>{_ABBREVIATION})\b").flatten()
    names = pc.replace_substring_regex(names, "[SD]T$", "T")
    return np.array([name or "" for name in names.to_pylist()], str)


def guess_formats(cell: str) -> list[str]:
    """The formats that `cell` may be in, which differ in their order of day, month and year."""
    shape = cell.strip()
    if len(shape) > 80 or "%" in shape or _VERSION.match(shape):
        return []
    shape = re.sub(_ZONE_NAME, r"\1 %Z", shape)
    for pattern, code in _CODES:
        shape = pattern.sub(code, shape, count=1)
    if not _FORMAT.fullmatch(shape):
        return []
    first_text, *texts = _SHORT_NUMBER.split(shape)
    if "%d" in shape or re.fullmatch(r"%[HI]:%M(:%S(\.%f)?)?(\s?%p)?", shape):
        orders = [""]
    elif "%b" in shape:
        lacks_year = "%M" in shape and len(texts) == 1  # as in syslog
        orders = ["d" if "%Y" in shape or lacks_year else "dy"]
    elif "%Y" in shape:
        orders = ["md"] if "%Y" in first_text else ["dm", "md"]
        if "%M" not in shape and "%Y" in first_text + "".join(texts[1:2]):
            orders = [(order + "HMS")[: max(2, len(texts))] for order in orders]
    else:
        orders = ["dmy", "mdy", "ymd"]
    if len(texts) != len(orders[0]) or "" in texts[:-1]:
        return []
    return [first_text + "".join(map("%{}{}".format, order, texts)) for order in orders]


def get_order(format: str) -> str:
    """The order of day, month and year, such as "dmy". A last year may have 2 digits or 4."""
    return re.sub("Y$", "y", "".join(re.findall("%([dmbyY])", format)))


def count_digits(format: str) -> int:
    """Count the digits of a format such as "%y%m%d%H", less its fraction; 0 for any other."""
    if not re.fullmatch("(%[YymdHMS])+(%f)?", format):
        return 0
    return len(format.removesuffix("%f")) + 2 * format.count("%Y")


def parse_format(text: pa.Array, format: str) -> tuple[Array, Array]:
    """The seconds since 1970, and whether each cell is in exactly this format."""
    if "%Z" in format:
        text = pc.replace_substring_regex(text, _ZONE_NAME, r"\1")
    if "%f" in format:
        text = pc.replace_substring_regex(text, FRACTION, r"\1\2")
    if width := count_digits(format):  # An integer has lost any leading zero.
        text = pc.ascii_lpad(text, width, "0")
    times = pc.strptime(text, re.sub("[.,]?%f| ?%Z", "", format), "s", error_is_null=True)
    seconds = arrow.numbers_of(times, np.int64)
    return seconds, ~arrow.nulls_of(times) & (seconds >= _YEAR_1000)  # "%Y" takes 24 as well.


def _parse_present(cells: pa.Array, values: Values, format: str | None) -> pa.Array:
    """Parse the cells that are not missing. If one fails, make placeholders missing too."""
    rows = ~values.are(Kind.MISSING)
    try:
        return _parse(arrow.select(cells, rows), values.numbers[rows], format)
    except CellError as error:
        if arrow.is_text(cells.type) and (is_placeholder := find_placeholders(cells) & rows).any():
            return _parse_present(cells, values.blank(is_placeholder), format)
        raise CellError(str(error), int(np.flatnonzero(rows)[error.row])) from None


def _parse(cells: pa.Array, numbers: Array, format: str | None) -> pa.Array:
    """Cells, none of them missing, as timestamps or as times of day."""
    if len(cells) == 0:
        return pa.nulls(0, pa.timestamp("s"))
    is_text, is_number = arrow.is_text(cells.type), ~np.isnan(numbers)
    if format in (*UNITS, EXCEL):
        if is_number.any():
            return _parse_counts(cells, numbers, format)
    elif format and count_digits(format) and is_number.all():
        if "%f" not in format or pa.types.is_floating(cells.type):
            cells = arrow.from_numpy(numbers.clip(0, 1e18).astype(np.int64))
        return _parse_text(pc.ascii_trim_whitespace(cells.cast(pa.large_string())), format)
    elif format and is_text:
        return _parse_text(pc.ascii_trim_whitespace(cells), format)
    if not is_text:
        raise CellError.at(cells, 0, f"{_TIME_REMEDY}, {_FORMAT_REMEDY}")
    return _parse_iso(pc.ascii_trim_whitespace(cells))


def _parse_counts(cells: pa.Array, numbers: Array, unit: str) -> pa.Array:
    if unit == EXCEL:
        seconds = np.round((numbers.clip(-1e9, 1e9) - EXCEL_1970) * SECONDS_PER_DAY)
    else:
        seconds = np.floor(numbers / UNITS[unit])
    if not (fits := abs(seconds) < MAX_SECONDS).all():
        raise CellError.at(cells, first(~fits), f"write all times as numbers in the unit {unit!r}")
    kind = pa.timestamp("s", None if unit == EXCEL else "UTC")
    return arrow.from_numpy(seconds.astype(np.int64)).view(kind)


def _parse_text(text: pa.Array, format: str) -> pa.Array:
    """Parse text in `format`.

    Writers leave out seconds or midnight at will, so the cells that are left take a format of
    their own, if that has the column's order of day and month or leaves no doubt.
    """
    seconds, fits = parse_format(text, format)
    kind = _find_type(format) if fits.any() else None
    seconds, unread = seconds.copy(), np.flatnonzero(~fits)
    while len(unread):
        guesses = guess_formats(text[int(unread[0])].as_py())
        if len(guesses) > 1:
            guesses = [guess for guess in guesses if get_order(guess) == get_order(format)]
        if guesses:
            kind = kind or _find_type(guesses[0])
            seconds[unread], fits = parse_format(arrow.take(text, unread), guesses[0])
        if not (guesses and fits[0] and kind == _find_type(guesses[0])):
            remedy = "write times of day as 17:30"
            if includes_date(format):
                remedy = f"write all times of the column as {format!r}, or leave the cell empty"
            raise CellError.at(text, int(unread[0]), remedy)
        unread = unread[~fits]
    if pa.types.is_time(kind):
        seconds = (seconds % SECONDS_PER_DAY).astype(np.int32)
    return arrow.from_numpy(seconds).view(kind)


def includes_date(format: str) -> bool:
    return format in (*UNITS, EXCEL) or bool(re.search("%[YyFDcxs]", format))


def _find_type(format: str) -> pa.DataType:
    if not includes_date(format):
        return pa.time32("s")
    return pa.timestamp("s", "UTC" if re.search("%z|UTC|GMT", format) else None)


def _parse_iso(text: pa.Array) -> pa.Array:
    if arrow.match(text[:1], f"^{_CLOCK}$").all():
        return _parse_text(text, "%H:%M:%S")
    has_zone = arrow.match(text[:1], rf":\d\d(\.\d+)?{_ZONE}$").all()
    # Only microseconds span all years, and only nanoseconds take nine decimals.
    kind, short = pa.timestamp("us", "UTC" if has_zone else None), text
    if pc.max(pc.binary_length(text)).as_py() > len("2024-01-31 17:30:00.123456"):
        short = pc.replace_substring_regex(text, r"\.\d+", "")
    try:
        return short.cast(kind)
    except pa.ArrowInvalid:
        remedy = f"{_TIME_REMEDY}, all with a time zone or all without, {_FORMAT_REMEDY}"
        raise CellError.at(text, _find_failure(short, kind), remedy) from None


def _find_failure(text: pa.Array, kind: pa.DataType) -> int:
    """The first cell that cannot be cast, which Arrow's error leaves out."""
    start, stop = 0, len(text)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            text[start:middle].cast(kind)
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start


def split_time(
    value: Any, names: Collection[str], zone: str | None, format: str | None
) -> list[int | None]:
    """Give these parts of one value, as `Times` would."""
    if isinstance(value, float | datetime) and value != value:  # NaN or NaT
        value = None
    elif format and (type(value) is str or type(value) in NUMBER_TYPES):
        value = _choose_parser(format)(value)
    if value is None:
        return [None] * len(names)
    if type(value) is str and _PLAIN_ISO_TIME.fullmatch(value):
        value = datetime.fromisoformat(value)
    elif type(value) is date:
        value = datetime(value.year, value.month, value.day)
    if not isinstance(value, datetime) or (value.tzinfo is None) != (zone is None):
        raise NotPlain
    if zone:
        if value.year not in _ZONED_YEARS:
            raise NotPlain
        value = value.astimezone(read_offset(zone) or ZoneInfo(zone))
    parts = {
        "day": value.toordinal() - _FIRST_DAY,
        "month": value.month,
        "weekday": value.weekday(),
        "hour": value.hour,
    }
    return [parts[part] for part in names]


@cache
def _choose_parser(format: str) -> Callable[[Any], datetime | None]:
    width = count_digits(format)
    extra_digits = (3, 6) if "%f" in format else (0,)
    is_common = _COMMON_FORMAT.fullmatch(format) and "%y" in format.lower()

    def parse_count(value: Any) -> datetime | None:
        if type(value) is str and not (value.isascii() and value.isdigit()):
            raise NotPlain
        if float(value) in NO_TIME:
            return None
        seconds = float(value) / UNITS[format]
        if not JANUARY_1970 < seconds < MAX_SECONDS:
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

    return parse_count if format in UNITS else parse_text

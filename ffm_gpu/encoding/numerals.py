"""Read numbers as spreadsheets show them: 1,234.50, 1.234,50, $12, (300), 15%, and - for none.

A column's *style* says which of the comma and the point sets the decimals apart. The patterns here
mean the same to Arrow and to Python, which reads single records with them.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError
from ffm_gpu.encoding.values import Kind, NotPlain, Values
from ffm_gpu.utils.arrays import Array, first

PLAIN, POINT, COMMA = "1234.5", "1,234.5", "1.234,5"

DURATION = "h:mm:ss"
"""The format of durations, which are read as their seconds. Python's and pandas' days may lead."""

_DURATION = (
    r"^\s*(?:(?P<days>-?\d{1,9}) days?,? ?\+?)?(?:(?P<minus>-?)(?P<hours>\d{1,9}):"
    r"(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?)?\s*$"
)

CURRENCIES = "$€£¥￥₹₩₽₺₫฿₱₴₦"
_SPACES, _APOSTROPHES, _MINUS, _DASHES = " \t\xa0\u202f", "'\u2019", "\u2212", "\u2013\u2014"

# A dash, also in a column of money; an error of Excel's; a word for "none"; or MySQL's zero date.
PLACEHOLDER = (
    rf"[{_SPACES}{CURRENCIES}]*[-.?*_/{_MINUS}{_DASHES}]+[{_SPACES}{CURRENCIES}]*"
    r"|#[A-Z0/]*[!?]|#+"
    r"|\(?(?i:n[./]?a\.?|none|null|nil|undefined|missing|not set)\)?"
    r"|0000-00-00( 00:00:00)?"
)

# Such as 1,5 and 1.234,50 and 1 234 and $12 and 15%, in any style; but not an IP address.
_DIGITS = (
    r"(\d+([.,]\d+)?|\d{1,3}((,\d\d)+,\d{3}|([,'\x{2019} \x{a0}\x{202f}]\d{3})+)([.,]\d+)?"
    r"|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2})([eE][-+]\d+)?"
)
FORMATTED_NUMBER = (
    rf"^\s*[-+(\x{{2212}}]?\p{{Sc}}?\s*[-(]?{_DIGITS}[\s\x{{a0}}\x{{202f}}]?[%\p{{Sc}}]?[-)]?\s*$"
)


class Style:
    """The `pattern` of its numbers, and the `steps` of substitution that make one plain."""

    def __init__(self, thousands: str, point: str) -> None:
        marks = f"{thousands}{_SPACES}{_APOSTROPHES}"
        lakhs = r"(,\d\d)*" if thousands == "," else ""  # India groups digits as 12,34,567.
        whole = rf"\d+|[1-9]\d?\d?{lakhs}([{marks}]\d\d\d)+"
        prefix = rf"[{_SPACES}]*[-+({_MINUS}]?[{CURRENCIES}]?[{_SPACES}]*[-(]?"
        suffix = rf"([eE][-+]?\d+|[{_SPACES}]*[%{CURRENCIES}]?[-)]?)[{_SPACES}]*"
        self.pattern = rf"{prefix}(({whole})([{point}]\d+)?|[{point}]\d+){suffix}"
        self.steps = [
            (rf"[+){CURRENCIES}{marks}]", ""),
            (",", "."),
            (rf"[({_MINUS}]", "-"),
            (r"^(.*)-$", r"-\1"),
            ("%", "e-2"),
        ]


STYLES = {PLAIN: Style("", "."), POINT: Style(",", "."), COMMA: Style(".", ",")}
_PLACEHOLDER = re.compile(PLACEHOLDER)
_STYLES = {
    name: (re.compile(style.pattern, re.ASCII), [(re.compile(p), r) for p, r in style.steps])
    for name, style in STYLES.items()
}


def find_placeholders(text: pa.Array) -> Array:
    return arrow.match(text, f"^({PLACEHOLDER})$")


def find_numbers(text: pa.Array, style: str) -> Array:
    return arrow.match(text, _DURATION if style == DURATION else f"^{STYLES[style].pattern}$")


def to_plain_numbers(cells: pa.Array, style: str) -> pa.Array:
    """The cells with numbers as 1234.5 and placeholders empty. Other words stay as they are."""
    if style == DURATION and pa.types.is_time(cells.type):
        cells = cells.cast(pa.large_string())
    if not arrow.is_text(cells.type):
        return cells
    values = Values.of(cells)
    may_change = values.are(Kind.WORD)
    if style == COMMA:
        may_change |= arrow.match(cells, r"\.") & ~values.are(Kind.MISSING)
    rows = np.flatnonzero(may_change)
    text = arrow.take(cells, rows)
    is_number = find_numbers(text, style)
    numbers, others = arrow.select(text, is_number), arrow.select(text, ~is_number)
    is_placeholder = find_placeholders(others)
    misfit = r"\d" if style == DURATION else FORMATTED_NUMBER
    if (is_misfit := arrow.match(others, misfit) & ~is_placeholder).any():
        row = int(rows[~is_number][first(is_misfit)])
        raise CellError.at(cells, row, f"write all numbers of the column as {style}")
    numbers = _to_seconds(numbers) if style == DURATION else _apply_steps(numbers, STYLES[style])

    sources = np.arange(len(cells))
    sources[rows[is_number]] = len(cells) + np.arange(len(numbers))
    sources[rows[~is_number][is_placeholder]] = len(cells) + len(numbers)
    return arrow.take(pa.concat_arrays([cells, numbers, pa.nulls(1, cells.type)]), sources)


def to_plain_number(value: Any, style: str) -> Any:
    """`to_plain_numbers` for one value."""
    if not isinstance(value, str) or (value.isascii() and value.isdigit()) or not value:
        return value
    if style == DURATION:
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


def _apply_steps(text: pa.Array, style: Style) -> pa.Array:
    for pattern, replacement in style.steps:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _to_seconds(durations: pa.Array) -> pa.Array:
    days, minus, *clock = pc.extract_regex(durations, _DURATION).flatten()
    n_days, hours, minutes, seconds = (np.nan_to_num(Values.of(p).numbers) for p in (days, *clock))
    signs = np.where(arrow.match(minus, "-"), -1, 1)
    totals = 86_400 * n_days + signs * (3600 * hours + 60 * minutes + seconds)
    return arrow.from_numpy(totals).cast(pa.large_string())

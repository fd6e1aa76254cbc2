"""Choose a column's role from what it holds."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.arrays import Array, first
from ffm_gpu.encoding import arrow
from ffm_gpu.encoding.table import CellError
from ffm_gpu.encoding.text import Kind
from ffm_gpu.encoding.times import ISO_TIME
from ffm_gpu.encoding.values import EXACT_FLOATS, Values, count_distinct

Role = Literal["category", "hash", "integer", "bins", "log", "value", "time", "list", "ignore"]

NUMBER_REMEDY = "write numbers as 1234.5"

# Such as 1,5 and 1.234,50 and 1 234 and $12 and 15%; but not an IP address.
_DIGITS = (
    r"(\d+([.,]\d+)?|\d{1,3}([,' \x{a0}\x{202f}]\d{3})+([.,]\d+)?"
    r"|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2})"
)
_FORMATTED_NUMBER = (
    rf"^\s*[-+(\x{{2212}}]?\p{{Sc}}?\s?-?{_DIGITS}[\s\x{{a0}}]?[%\p{{Sc}}]?[-)]?\s*$"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMATTED_DATE = (
    r"(?i)^\s*(\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d|(19|20)\d\d[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([T, ]+\d\d?:\d\d.*)?\s*$"
)

_SAMPLE_SIZE = 256
_MOST_STRAY_WORDS = 3  # such as "unknown" among numbers
_MOST_VERSIONS = 200  # Among so few numbers, both 1.1 and 1.10 mark names rather than amounts.
_FEW_VALUES = 12  # So few serve as well as categories, whatever they mean.


def choose_role(cells: pa.Array, values: Values) -> Role:
    """The role of a column of plain values. Text that hides numbers or dates is refused."""
    words, is_number = values.are(Kind.WORD), ~np.isnan(values.numbers)
    n_words, n_numbers = np.count_nonzero(words), np.count_nonzero(is_number)
    if n_words and arrow.is_text(cells.type):
        rows = np.flatnonzero(words)
        rows = rows[:: -(-len(rows) // _SAMPLE_SIZE)]
        sample = cells.take(arrow.from_numpy(rows))
        if _match(sample, ISO_TIME).mean() > 0.5 and n_words > n_numbers:
            return "time"
        for pattern, remedy in (
            (_FORMATTED_NUMBER, NUMBER_REMEDY),
            (_FORMATTED_DATE, "write dates as 2024-01-31"),
        ):
            matches = _match(sample, pattern)
            if matches.mean() > 0.9 and count_distinct(values.keys) > _FEW_VALUES:
                remedy = f"{remedy}, or give the column the role 'category'"
                raise CellError.at(cells, int(rows[first(matches)]), remedy)

    if n_words >= n_numbers or count_distinct(values.keys[words]) > _MOST_STRAY_WORDS:
        return "category"
    if (values.are(Kind.PADDED) | values.are(Kind.LONG)).any() or has_long_ids(values):
        return "category"
    if values.spelling_matters() and count_distinct(values.keys) <= _MOST_VERSIONS:
        return "category"
    numbers = values.numbers[is_number]
    return "integer" if (numbers == np.floor(numbers)).all() else "bins"


def has_long_ids(values: Values) -> bool:
    """Whether some integers have more digits than a float holds."""
    are_exact = values.are(Kind.INTEGER) | values.are(Kind.LONG)
    return bool((are_exact & (abs(values.numbers) >= EXACT_FLOATS)).any())


def refuse_formatted_numbers(cells: pa.Array, mask: Array) -> None:
    """Raise if one of these cells is a number that cannot be read, and so would pass as unseen."""
    if arrow.is_text(cells.type) and mask.any():
        matches = _match(arrow.select(cells, mask), _FORMATTED_NUMBER)
        if matches.any():
            raise CellError.at(cells, int(np.flatnonzero(mask)[first(matches)]), NUMBER_REMEDY)


def _match(text: pa.Array, pattern: str) -> Array:
    return arrow.flags_of(pc.match_substring_regex(text, pattern))

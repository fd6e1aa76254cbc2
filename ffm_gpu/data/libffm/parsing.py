"""The grammar of libffm text. The compiled `parse` accepts or refuses, and `diagnose` says why.

The text of libsvm and libFM is the same but for its entries, `feature:value`, which get field 0.

`at` is the address of the next byte. Each `_read_*` function gives what it read and the address
after it. None steps over a line break, so the one in `MARGIN` keeps them all in bounds.
"""

import math
import re
from typing import Any

import numpy as np

from ffm_gpu.data.compression import NAMING_REMEDY
from ffm_gpu.data.libffm.primitives import (
    MAX_DIGITS,
    address_of,
    load_byte,
    load_word,
    to_float,
)
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled, inlined, trailing_zeros

MARGIN = b"\n" * 8
"""What must follow the text in memory: it ends the last line, and words are loaded whole."""

MAX_FIELD, MAX_FEATURE = 2**31 - 1, 2**63 - 1

_TAB, _LF, _CR, _SPACE, _COMMA = b"\t\n\r ,"
_PLUS, _MINUS, _POINT, _COLON, _ZERO, _ONE, _LOWER_E, _UPPER_E = b"+-.:01eE"
_HASH, _PERCENT = b"#%"
_QID = int.from_bytes(b"qid:", "little")
_TOKEN_ENDS = sum(1 << byte for byte in b" \t,\r\n#%")  # a bit for each of these bytes
_NO_ID = -1
_FULL_DIGITS = 10 ** (MAX_DIGITS - 1)
_HUGE_EXPONENT = 10**15
_EACH_BYTE = 0x0101010101010101

FIRST_TOKEN = re.compile(rb"(?<![^\r\n])[ \t,]*([^ \t,\r\n#%][^ \t,\r\n]*)")
"""Finds the first token of the first line that is neither blank nor a comment."""

FIRST_ENTRIES = re.compile(rb"(?<![^\r\n])[^\r\n#%]*?\d:[^\r\n#%]*")
"""Finds the first line that has an entry, without any comment."""

_TWO_COLONS = re.compile(rb":[^ \t,:]*:")
_TOKEN = re.compile(rb"[^ \t,\r\n]+")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
_MAX_SHOWN, _MAX_BYTES_SHOWN = 60, 16


@compiled
def parse(
    text: Array,
    labelled: bool,
    has_fields: bool,
    labels: Array,
    offsets: Array,
    fields: Array,
    features: Array,
    values: Array,
) -> tuple[int, int, int, int, bool, bool]:
    """Parse the bytes `text` into the five arrays, which must have room for whatever it can hold.

    Returns
    -------
    stop : the index of the first token refused, or else `len(text)` or more
    n_lines : the line breaks before `stop`
    n_rows : the lines that were neither blank nor comments
    feature_bits : the bitwise or of all features
    complete : whether all rows have the same fields, 0, 1, 2 and so on, in that order
    all_ones : whether every value is 1
    """
    start = at = address_of(text)
    end = start + len(text)
    n_lines = n_rows = n_entries = feature_bits = irregular = 0
    all_ones = True
    offsets[0] = 0
    while at < end:
        at = _skip_separators(at)
        if _is_comment_mark(load_byte(at)):
            at = _skip_line(at)
        if not _is_line_break(load_byte(at)):
            if labelled:
                label, after = _read_number(at)
                if not math.isfinite(label):
                    break
                labels[n_rows] = label
                at = _skip_separators(after)

            row_start = n_entries
            while not _is_line_break(load_byte(at)):
                field, feature, value, after = _read_entry(at, has_fields)
                if not math.isfinite(value):
                    after = _skip_ignored(at)
                    if after == at:
                        return at - start, n_lines, n_rows, feature_bits, False, False
                    at = _skip_separators(after)
                    continue
                entry = np.uint64(n_entries)  # Unsigned, to spare the test for a negative index.
                fields[entry], features[entry], values[entry] = field, feature, value
                feature_bits |= feature
                irregular |= field ^ (n_entries - row_start)
                all_ones &= value == 1
                n_entries += 1
                at = _skip_separators(after)

            n_rows += 1
            offsets[n_rows] = n_entries
            irregular |= (n_entries - row_start) ^ offsets[1]
        at += 2 if load_byte(at) == _CR and load_byte(at + 1) == _LF else 1
        n_lines += 1
    return at - start, n_lines, n_rows, feature_bits, n_entries > 0 and not irregular, all_ones


@inlined
def _read_entry(at: int, has_fields: bool) -> tuple[int, int, np.float32, int]:
    """Read `field:feature:value` or `feature:value`. The value is not finite if any part is bad."""
    field = 0
    if has_fields:
        field, at = _read_id(at)
        if not (0 <= field <= MAX_FIELD and load_byte(at) == _COLON):
            return _NO_ID, _NO_ID, np.float32(math.nan), at
        at += 1
    feature, at = _read_id(at)
    if feature >= 0 and load_byte(at) == _COLON:
        if load_byte(at + 1) == _ONE and _ends_token(load_byte(at + 2)):
            return field, feature, np.float32(1), at + 2
        value, at = _read_number(at + 1)
        return field, feature, np.float32(value), at
    return _NO_ID, _NO_ID, np.float32(math.nan), at


@inlined
def _skip_ignored(at: int) -> int:
    """Step over a comment, a row's `%id` or a `qid:7`, if one starts here."""
    if load_word(at) & np.uint64(0xFFFFFFFF) == _QID:
        number, after = _read_id(at + len("qid:"))
        return after if number != _NO_ID and _ends_token(load_byte(after)) else at
    if load_byte(at) == _PERCENT and not _is_separator(load_byte(at - 1)):
        # Right after a number it may be a per cent sign, unless an id follows and ends the line.
        after = at + 1
        while not (_is_separator(load_byte(after)) or _is_line_break(load_byte(after))):
            after += 1
        is_id = after > at + 1 and _is_line_break(load_byte(_skip_separators(after)))
        return after if is_id else at
    return _skip_line(at) if _is_comment_mark(load_byte(at)) else at


@inlined
def _skip_line(at: int) -> int:
    while not _is_line_break(load_byte(at)):
        at += 1
    return at


@inlined
def _read_id(at: int) -> tuple[int, int]:
    """Read a run of digits. Gives `_NO_ID` if there is none, or if it exceeds an int64."""
    number, n_digits = _leading_digits(load_word(at))
    at += n_digits
    if n_digits == 0:
        return _NO_ID, at
    if n_digits == 8:
        while _is_digit(load_byte(at)):
            digit = load_byte(at) - _ZERO
            if number >= MAX_FEATURE // 10 and number > (MAX_FEATURE - digit) // 10:
                return _NO_ID, at
            number = number * 10 + digit
            at += 1
    return number, at


@inlined
def _leading_digits(word: Any) -> tuple[Any, int]:
    """The number that begins the eight bytes of the uint64 `word`, and its length."""
    # There is no branch, because the lengths of hashed ids cannot be predicted.
    word ^= np.uint64(_ZERO * _EACH_BYTE)
    # A digit is now a byte below 10. Any other has its top bit set, or gets it by adding 118.
    others = (word | (word + np.uint64(118 * _EACH_BYTE))) & np.uint64(0x8080808080808080)
    n_digits = trailing_zeros(others) >> 3
    word <<= np.uint64((64 - 8 * n_digits) & 63)
    # Merge neighbours into numbers of two digits, then four, then eight.
    word = (word * np.uint64(10 << 8 | 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    word = (word * np.uint64(100 << 16 | 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return np.int64(word * np.uint64(10_000 << 32 | 1) >> np.uint64(32)), n_digits


@inlined
def _read_number(at: int) -> tuple[float, int]:
    """Read a decimal number that ends its token. Gives NaN for anything else."""
    sign, at = _read_sign(at)
    start = at
    digits, fraction, place, exponent = 0, 0.0, 1.0, 0
    n_points = 0
    while True:
        byte = load_byte(at)
        if _is_digit(byte):
            if digits < _FULL_DIGITS:
                digits = digits * 10 + (byte - _ZERO)
                exponent -= n_points
            else:
                place *= 0.1
                fraction += (byte - _ZERO) * place
                exponent += 1 - n_points
        elif byte == _POINT and n_points == 0:
            n_points = 1
        else:
            break
        at += 1
    if at - start == n_points:
        return math.nan, at

    if byte == _LOWER_E or byte == _UPPER_E:  # noqa: SIM109 (Numba would loop over a tuple)
        exponent_sign, at = _read_sign(at + 1)
        shift, at = _read_id(at)
        if shift == _NO_ID:
            return math.nan, at
        exponent += exponent_sign * min(shift, _HUGE_EXPONENT)
    if not _ends_token(load_byte(at)):
        return math.nan, at
    return sign * to_float(digits, fraction, exponent), at


@inlined
def _read_sign(at: int) -> tuple[int, int]:
    negative, positive = load_byte(at) == _MINUS, load_byte(at) == _PLUS
    return 1 - 2 * negative, at + (negative | positive)


@inlined
def _skip_separators(at: int) -> int:
    while _is_separator(load_byte(at)):
        at += 1
    return at


@inlined
def _ends_token(byte: int) -> bool:
    return (byte < 64) & ((_TOKEN_ENDS >> (byte & 63)) & 1 == 1)


@inlined
def _is_comment_mark(byte: int) -> bool:
    return (byte == _HASH) | (byte == _PERCENT)


@inlined
def _is_separator(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _COMMA)


@inlined
def _is_line_break(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@inlined
def _is_digit(byte: int) -> bool:
    return (byte >= _ZERO) & (byte < _ZERO + 10)


def lacks_fields(line: bytes) -> bool:
    """Whether the entries of a line are libsvm's."""
    return not _TWO_COLONS.search(line)


def is_label(first_token: bytes, has_fields: bool) -> bool:
    """Whether it is meant as one. With a colon less than an entry, it is refused for its weight."""
    return first_token.count(b":") < 1 + has_fields and not first_token.startswith(b"qid:")


def diagnose(text: bytes, stop: int, labelled: bool, has_fields: bool) -> str:
    """Explain why the token at `text[stop]` is refused, in a file that is `labelled` or not."""
    line_start = max(text.rfind(line_break, 0, stop) for line_break in (b"\n", b"\r")) + 1
    while stop > line_start and _TOKEN.match(text, stop - 1):  # It stops at a % within a token.
        stop -= 1
    earlier = _TOKEN.findall(text, line_start, stop)
    raw = next(_TOKEN.finditer(text, stop)).group()
    token = raw.decode(errors="replace")
    if _NOT_TEXT.search(token):
        return (
            f"got {raw[:_MAX_BYTES_SHOWN]!r}, which is not UTF-8 text; "
            f"save the file as UTF-8, or {NAMING_REMEDY}."
        )

    form = "field:feature:value" if has_fields else "feature:value"
    if not token.isascii():
        remedy = "use only ASCII digits, signs and spaces"
    elif not earlier and labelled:
        remedy = _label_remedy(token, form)
    elif not earlier and _NUMBER.fullmatch(token):
        remedy = "the first row has no label, so label every row or none"
    elif earlier and text[stop - 1 : stop] == b"," and _NUMBER.fullmatch(token):
        token = f"{earlier[-1].decode()},{token}"
        remedy = f"a comma separates entries, so write {form} with a decimal point"
    else:
        remedy = _entry_remedy(token, form)
    line = FIRST_ENTRIES.match(text, line_start)
    if has_fields and line and lacks_fields(line[0]) and line[0].count(b":") > 1:
        remedy = "write field:feature:value, or train on libsvm text with field_aware=False (--fm)"
    shown = token if len(token) <= _MAX_SHOWN else f"{token[:_MAX_SHOWN]}..."
    return f"got {shown!a}; {remedy}."


def _label_remedy(token: str, form: str) -> str:
    if token.count(":") == form.count(":"):
        return "the first row has a label, so label every row or none"
    if token.count(":") == 1 and all(map(_NUMBER.fullmatch, token.split(":"))):
        return (
            "label:weight is not read, so write the label alone and then field:feature:value; "
            "for sample weights, train on a table with --weight"
        )
    if _NUMBER.fullmatch(token) or _NOT_FINITE.fullmatch(token):
        return "use a finite number as the label"
    return "start the line with a number as its label, or with # if it is a header or a comment"


def _entry_remedy(token: str, form: str) -> str:
    parts = token.split(":")
    if token.count(":") != form.count(":") or not all(parts):
        return f"write {form}"
    field, feature, value = ["0", *parts][-3:]
    for name, digits, largest in (("field", field, MAX_FIELD), ("feature", feature, MAX_FEATURE)):
        if not _is_id(digits, largest):
            return f"use an integer from 0 to {largest} as the {name}"
    if _NUMBER.fullmatch(value) or _NOT_FINITE.fullmatch(value):
        return "use a finite number below 3.4e38 as the value, or leave the entry out"
    return "use a number, such as 1 or 0.5, as the value"


def _is_id(digits: str, largest: int) -> bool:
    significant = digits.lstrip("0") or "0"
    # The length comes first because int() refuses thousands of digits.
    return (
        digits.isdigit() and len(significant) <= len(str(largest)) and int(significant) <= largest
    )

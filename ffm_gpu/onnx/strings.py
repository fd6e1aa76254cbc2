"""In an ONNX graph, read strings as `values.Values` does.

ONNX cannot hash a string, so a table gives the ids of the known values' usual spellings. The few
cells that need more, such as " a" or "7.00", take branches that the others do not pay for.

onnxruntime's Java binding passes strings in the JVM's *modified UTF-8*. That has two bytes for NUL,
and three for each half of the UTF-16 pair of a character such as an emoji.
"""

import re
from collections.abc import Callable, Sequence
from unicodedata import normalize

import numpy as np

from ffm_gpu.data import arrow
from ffm_gpu.encoding import numerals
from ffm_gpu.encoding.values import MEANINGS, Values
from ffm_gpu.onnx.entries import UNKNOWN, PlacedField, identify_numbers, to_ids
from ffm_gpu.onnx.graph import STRING, Tensor, where

# ONNX can only cut a string at a fixed text, so each character here takes nodes of its own.
_BLANKS = " \t\r\n\v\f\0"
_VARIANT_RANGES = (
    (0xA0, 0xFF),  # Latin-1
    (0x2000, 0x2089),  # spaces, punctuation, superscripts and subscripts
    (0x2116, 0x2116),  # numero
    (0x2122, 0x2122),  # trade mark
    (0x2460, 0x2473),  # circled numbers
    (0x3000, 0x3000),  # ideographic space
    (0xFB00, 0xFB04),  # ligatures
    (0xFF01, 0xFF9F),  # full-width ASCII and half-width katakana
)
_VARIANTS = {
    character: normalize("NFKC", character)
    for first, last in _VARIANT_RANGES
    for character in map(chr, range(first, last + 1))
    if normalize("NFKC", character) != character
}
_START, _END = "\ufffe", "\uffff"  # Unicode keeps these two out of text.
_JAVA_NUL = b"\xc0\x80"
_PAIR_OR_ESCAPED_HALF = re.compile(r"[\U00010000-\U0010ffff]|\\u(d[89a-f][0-9a-f]{2})")
_SPACE_RUNS = 64, 16, 4  # so that a padded cell takes few rounds

_MAX_DIGITS, _POWERS = 100, (-300, 100)  # Runtimes fail on a numeral beyond float64.
_DIGITS = rf"\d{{1,{_MAX_DIGITS}}}"
_WITH_POINT = rf"({_DIGITS}\.({_DIGITS})?|\.{_DIGITS})"
_EXPONENT = rf"[eE][-+]?{_DIGITS}"
_NUMERAL = rf"[-+]?({_DIGITS}|{_WITH_POINT})({_EXPONENT})?"
_WHOLE = r"[-+]?\d+(\.0*)?"

# The spellings of a number other than an integer's plain one. A verbatim column has fewer.
_RESPELLED = rf"[-+]?({_WITH_POINT}({_EXPONENT})?|{_DIGITS}{_EXPONENT}|0\d+)|\+\d+|-0"
_RESPELLED_VERBATIM = r"[-+]?(0|[1-9]\d*)\.0*|\+(0|[1-9]\d*)|-0"


def _match_up_to(largest: int) -> str:
    """A pattern for the numerals from 0 to `largest`."""
    digits = str(largest)
    smaller = [
        rf"{digits[:place]}[0-{int(digit) - 1}]\d{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return "|".join([rf"\d{{1,{len(digits) - 1}}}", *smaller, digits])


_INT64 = rf"[-+]?0*({_match_up_to(2**63 - 1)})(\.0*)?"


def matches(cells: Tensor, pattern: str) -> Tensor:
    return cells.apply("RegexFullMatch", dtype=bool, pattern=f"(?s){pattern}")


def escape(text: str) -> str:
    """Escape text for RE2, which is the dialect of ONNX's patterns."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def restore_nuls(cells: Tensor) -> Tensor:
    """Turn Java's NULs into plain ones. No pattern matches a cell that has one of Java's."""

    def replace_first(cells: Tensor) -> tuple[Tensor, Tensor]:
        # A further NUL at the end gives every cell one to split at, and is then cut off again.
        marked = _join(cells, _JAVA_NUL)
        before, after = _split(marked, _JAVA_NUL)
        is_found = ~after.equals("")
        marked = where(is_found, _join(before, "\0", after), marked)
        return _split(_join(marked, _END), _JAVA_NUL + _END.encode())[0], is_found.any()

    mask = ~matches(cells, ".*")
    return cells.graph.update(mask, cells, cells, lambda odd: odd.graph.repeat(odd, replace_first))


def clean(cells: Tensor, names: list[str], trimmed: str = "") -> Tensor:
    """Trim blanks and `trimmed` characters off the cells, and replace `_VARIANTS`.

    A variant stays if its replacement is in none of the `names`, as the cell is unknown anyway.
    """
    alphabet = set(normalize("NFKD", "".join([*names, *MEANINGS, " +0123456789"])))
    variants = {c: new for c, new in _VARIANTS.items() if set(normalize("NFKD", c)) <= alphabet}
    ends = "".join(dict.fromkeys(_BLANKS + trimmed))
    has_variant = f".*[{escape(''.join(variants))}].*"
    has_margin = f"[{escape(ends)}].*|.*[{escape(ends)}]"

    def replace_variants(cells: Tensor) -> Tensor:
        """A table spares the names themselves the many nodes that replace."""
        odd = [name for name in dict.fromkeys(names) if not name.isascii()]
        plain = [_to_plain_word(name) for name in odd]
        found = cells.map(np.array(odd, STRING), np.array(plain, STRING), "")
        return cells.graph.update(found.equals(""), found, cells, lambda c: _replace(c, variants))

    def trim(cells: Tensor) -> Tensor:
        pieces = [*(" " * length for length in _SPACE_RUNS), *ends]
        margins = {_START + piece: _START for piece in pieces}
        margins |= {piece + _END: _END for piece in pieces}
        marked = _replace(_join(cells.like(_START), cells, _END), margins)
        return _partition(_partition(marked, _START)[1], _END)[0]

    def replace_and_trim(cells: Tensor) -> Tensor:
        return _change(_change(cells, has_variant, replace_variants), has_margin, trim)

    return _change(cells, f"{has_variant}|{has_margin}", replace_and_trim)


def identify_words(
    cells: Tensor, names: list[str], verbatim: bool, as_written: bool = False
) -> Tensor:
    """The ids of the clean cells that are among the `names` or their usual spellings."""
    spellings = _list_spellings(names)
    values = Values.of(arrow.from_words(spellings), as_written)
    ids = to_ids(values.verbatim().keys if verbatim else values.keys)
    in_java = {
        _to_surrogates(word).encode(errors="surrogatepass"): place
        for place, word in enumerate(spellings)
        if _PAIR_OR_ESCAPED_HALF.search(word)
    }
    ids = np.append(ids, ids[list(in_java.values())])
    return cells.map(np.array([*spellings, *in_java], STRING), ids, UNKNOWN)


def identify_categories(
    cells: Tensor,
    names: list[str],
    verbatim: bool,
    fields: Sequence[PlacedField],
    as_written: bool = False,
) -> Tensor:
    """`identify_words`, and the ids of numerals in any spelling."""

    def identify_decimals(cells: Tensor) -> Tensor:
        return identify_numbers(_parse(cells), fields)

    def identify_numerals(cells: Tensor) -> Tensor:
        fits = matches(cells, _INT64)
        integers = _partition(where(fits, cells, "0"), ".")[0].astype(np.int64)
        ids = where(fits, integers, UNKNOWN)
        if verbatim:
            return ids
        return cells.graph.update(~matches(cells, _WHOLE), ids, cells, identify_decimals)

    ids = identify_words(cells, names, verbatim, as_written)
    is_respelled = matches(cells, _RESPELLED_VERBATIM if verbatim else _RESPELLED)
    return cells.graph.update(ids.equals(UNKNOWN) & is_respelled, ids, cells, identify_numerals)


def read_numbers(cells: Tensor) -> Tensor:
    """The clean cells' numbers, with NaN for words."""
    words, numbers = np.array(list(MEANINGS), STRING), np.array(list(MEANINGS.values()))
    of_words = cells.map(words, numbers, np.nan)
    return cells.graph.update(matches(cells, _NUMERAL), of_words, cells, _parse)


def to_plain_numbers(cells: Tensor, style: str) -> Tensor:
    """`numerals.to_plain_numbers`, without its refusals."""
    replacements = {}
    for mark in sorted(set(numerals.STYLES[style].pattern)):  # It has all that a number may hold.
        plain = mark
        for pattern, replacement in numerals.STYLES[style].steps:
            plain = re.sub(pattern, replacement, plain)
        if plain != mark:
            replacements[mark] = plain

    def convert(cells: Tensor) -> Tensor:
        # Points between thousands must be gone before a comma becomes a point.
        cells = _replace(cells, {old: new for old, new in replacements.items() if not new})
        cells = _replace(cells, {old: new for old, new in replacements.items() if new})
        unsigned = _partition(_join(cells, _END), "-" + _END)[0]
        return where(matches(cells, ".*-"), _join(cells.like("-"), unsigned), cells)

    cells = where(matches(cells, numerals.PLACEHOLDER), "", cells)
    return _change(cells, numerals.STYLES[style].pattern, convert)


def _list_spellings(names: list[str]) -> list[str]:
    """Each name as `clean` leaves it, and in Unicode's normal forms."""
    spellings = [*MEANINGS, *names]
    for name in names:
        if not name.isascii():
            forms = (normalize(form, name) for form in ("NFC", "NFD", "NFKC", "NFKD"))
            spellings += map(_to_plain_word, (name, *forms))
    return list(dict.fromkeys(spellings))


def _to_surrogates(word: str) -> str:
    """`word` as Java holds it. Training has kept a lone half of a pair as its escape."""

    def convert(found: re.Match[str]) -> str:
        digits = found[1] or found[0].encode("utf-16-be").hex(" ", 2)
        return "".join(chr(int(half, 16)) for half in digits.split())

    return _PAIR_OR_ESCAPED_HALF.sub(convert, word)


def _to_plain_word(word: str) -> str:
    return "".join(_VARIANTS.get(character, character) for character in word).strip(_BLANKS)


def _change(cells: Tensor, pattern: str, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `compute` to the cells that match the pattern."""
    return cells.graph.update(matches(cells, pattern), cells, cells, compute)


def _parse(cells: Tensor) -> Tensor:
    """Numerals as float64. The point is taken out, as a runtime may follow the locale's."""
    mantissa, after_capital = _partition(cells, "E")
    mantissa, after_small = _partition(mantissa, "e")
    exponent = _join(after_capital, after_small)
    whole, decimals = _partition(mantissa, ".")
    # 3 and then `n` digits is a number whose logarithm is safely between `n` and `n + 1`.
    logarithms = _join(cells.like("3"), decimals).astype(np.float64).apply("Log") / np.log(10)
    powers = where(exponent.equals(""), "0", exponent).astype(np.float64)
    powers = (powers - logarithms.apply("Floor")).clip(*_POWERS).astype(np.int64)
    return _join(whole, decimals, "e", powers.astype(STRING)).astype(np.float64)


def _join(first: Tensor, *others: Tensor | str | bytes) -> Tensor:
    for other in others:
        first = first.apply("StringConcat", first.like(other))
    return first


def _contain(cells: Tensor, *texts: str) -> Tensor:
    return matches(cells, f".*({'|'.join(map(escape, texts))}).*")


def _split(cells: Tensor, separator: str | bytes) -> tuple[Tensor, Tensor]:
    """What comes before and after the first `separator`, which every cell holds."""
    parts, _ = cells.graph.add_node(
        "StringSplit", [cells], [STRING, np.int64], delimiter=separator, maxsplit=1
    )
    return parts.take(0, axis=1), parts.take(1, axis=1)


def _partition(cells: Tensor, separator: str) -> tuple[Tensor, Tensor]:
    """Like `_split`, but a cell without the `separator` is all before it."""
    return _split(where(_contain(cells, separator), cells, _join(cells, separator)), separator)


def _replace(cells: Tensor, replacements: dict[str, str]) -> Tensor:
    """Replace until none is left."""

    def step(cells: Tensor) -> tuple[Tensor, Tensor]:
        for old, new in replacements.items():
            is_found = _contain(cells, old)
            before, after = _split(where(is_found, cells, old), old)
            cells = where(is_found, _join(before, new, after), cells)
        return cells, _contain(cells, *replacements).any()

    return cells.graph.repeat(cells, step)

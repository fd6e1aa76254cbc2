"""Find the readings that a column's cells may have, beside the plain one.

A sample only proposes formats for times and numbers. Each is then tried on all rows, so that one
cell anywhere can settle the order of day and month.
"""

import re
from collections import Counter, defaultdict
from itertools import chain

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.encoding import numerals
from ffm_gpu.encoding.counting import FieldStats, ValueCounts
from ffm_gpu.encoding.lists import DECIMAL, WEIGHTED_ITEM, may_be_ids, split_text
from ffm_gpu.encoding.numerals import COMMA, FORMATTED_NUMBER, PLAIN, POINT
from ffm_gpu.encoding.roles import (
    FEW_VALUES,
    MAX_WORDS_AMONG_NUMBERS,
    ColumnStats,
    Reading,
    Role,
    has_digits,
)
from ffm_gpu.encoding.times import (
    EXCEL,
    ISO_TIME,
    NO_TIME,
    SECONDS_PER_DAY,
    UNITS,
    get_order,
    guess_formats,
    parse_format,
)
from ffm_gpu.utils.arrays import Array

# Times
_N_PROBES, _MAX_MISFIT_SHARE = 32, 0.1
_DIGIT_FORMATS = {  # by the count of digits
    8: ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d%H"),
    10: ("%Y%m%d%H", "%y%m%d%H%M"),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S"),
    14: ("%Y%m%d%H%M%S",),
    17: ("%Y%m%d%H%M%S%f",),
    20: ("%Y%m%d%H%M%S%f",),
}
_YEARS_1900_TO_2100, _YEARS_1990_TO_2040 = (-2.209e9, 4.102e9), (6.31e8, 2.209e9)  # in seconds
_EXCEL_2000_TO_2040 = 36_526, 51_136
_TIME_WORD = re.compile(
    r"t|ts|dt|tm|at|when|epoch|unix|utc|hour|day|created|updated|modified|.*(time|date|stamp)s?"
)
_DURATION_WORD = re.compile(r"(life|run|up|down|play)time|dwell|watch|duration|elapsed|per|since")
_ATTRIBUTE_WORD = re.compile(
    r"birth.*|born|dob|sign(ed)?(up)?|regist.*|join(ed)?|releas.*|publi[sc].*|expir.*|due|since|first"
    r"|last|(up)?load.*|export.*|ingest.*|etl"
)
_VERSION_WORD = re.compile(r".*(?<!con)version|ver|build")
_OTHER_WORD = re.compile(
    r".*id|key|code|no|nr|num|number|hash|user|item|account|customer|order|phone|sku"
    r"|candidate|mandate|category|class"
    r"|amount|price|cost|revenue|sales|budget|balance|value|total|count|size|bytes|spent"
)
_LOG_SECONDS = 3 * 365 * SECONDS_PER_DAY  # Few logs span more.
_OTHER_PERIODS = (15, 17, 19, 29, 31)  # hours, in which nothing recurs
_MIN_POWER, _POWER_OVER_OTHERS = 15, 8  # Chance gives 1 on average.

# Lists
_MARKS = "\x02|^"  # They occur in no prose. Hive writes the first.
_SEPARATORS = f"{_MARKS};, "  # A later one may be part of the items of an earlier one.
_MIN_SEPARATED_SHARE, _FAR_FEWER, _N_LISTS = 0.01, 0.25, 256
_ROWS_TO_LEARN_A_CELL, _MIN_SPARSE_SHARE = 30, 0.05  # Below that share, real genres gain nothing.
_MIN_RECURRENCE = {"|": 0.2, ";": 0.5, ",": 0.5, " ": 0.97}  # of words
_MIN_MOVING_SHARE = 0.4
_THREE_DIGIT_IDS = r"^[1-9]\d\d([,. ][1-9]\d\d)+$"  # A tenth of a number's groups start with 0.
_DECIMAL = re.compile(f"{DECIMAL}|nan", re.IGNORECASE)


def propose_readings(name: str, role: Role | None, stats: ColumnStats) -> list[Reading]:
    """For a column with this `role` and no format. Several differ in what they make of a cell."""
    if role in ("list", "vector"):
        if not stats.has_text:
            return []
        separator = _find_separator(stats)
        is_weighted = role == "list" and _are_weighted(_list_cells(stats), separator)
        return [Reading(role, separator + ":" * is_weighted)]
    if stats.role_by_type in ("time", "list", "vector") or (stats.role_by_type and not role):
        return []
    words, text = stats.words, stats.word_bytes
    if text.isalnum() and b"T" not in text and (stats.has_many_words or not stats.n_numbers):
        return []
    if role is None and names_a_version(name):
        return []
    if len(words):
        if not (stats.n_numbers or has_digits(text)):
            return []
        words = arrow.select(words, ~numerals.find_placeholders(words))
    formats = []
    if role in (None, "time") and len(words) == 0:
        formats = _find_digit_formats(name, stats, is_time=role == "time")
    elif role in (None, "time") and stats.n_words > stats.n_numbers:
        formats = _find_text_formats(words) if stats.measure_share(ISO_TIME) < 1 else []
    if formats or role == "time":
        return [Reading("time", format) for format in formats]
    if len(words) == 0 and _has_points_for_thousands(stats):
        return [Reading(role, COMMA)]
    if not text:
        return []
    return [Reading(role, style) for style in _find_styles(words, stats, role)]


def narrow_readings(readings: list[Reading], stats: ColumnStats) -> list[Reading]:
    """Of the readings that fit every cell, those that are likely."""
    formats = [reading.format for reading in readings]
    if len(readings) < 2:
        return readings
    if formats[0] == PLAIN or formats[-1] in UNITS or str(formats[0]).startswith("%Y"):
        return readings[:1]
    if formats == [POINT, COMMA]:
        # A writer that gives 1,500 three decimals would not give 15 none.
        numbers = stats.first_values.numbers
        numbers = numbers[~np.isnan(numbers)]
        if np.count_nonzero(numbers) and not stats.has_fractions and abs(numbers).max() < 1000:
            return readings[:1]
    return readings


def propose_from_counts(name: str, stats: ColumnStats, counts: FieldStats) -> Reading | None:
    """For a column without a role, once it has been counted as integers or categories."""
    if stats.role_by_type:
        return None
    if stats.n_words == 0:
        if stats.bounds[0] < _YEARS_1990_TO_2040[0] or _judge_name(name) is False:
            return None
        unit = _find_unit(stats, _YEARS_1990_TO_2040)
        if unit is None or unit == "ns":  # Snowflake ids have as many digits.
            return None
        return Reading("time", unit) if _follows_the_clock(counts.counts, UNITS[unit]) else None
    sizes = counts.counts.counts
    n_sparse = counts.n_values - sizes[sizes >= _ROWS_TO_LEARN_A_CELL].sum()
    if n_sparse < _MIN_SPARSE_SHARE * counts.n_values or not (separator := _find_separator(stats)):
        return None
    cells = _list_cells(stats)
    lists = [items for cell in cells if (items := split_text(cell, separator))]
    if sum(len(items) > 1 for items in lists) <= max(FEW_VALUES, len(lists) / 10):
        return None
    if _are_vectors(lists):
        return Reading("vector", separator)
    if _are_weighted(cells, separator):
        return Reading("list", f"{separator}:")
    is_marked = separator in _MARKS or all(c[0] + c[-1] in ("[]", "{}", "()") for c in cells)
    return Reading("list", separator, True) if _are_tags(lists, separator, is_marked) else None


def names_a_version(name: str) -> bool:
    """Versions such as 2024.3.1 and 10.123.456 only look like dates and numbers."""
    return any(map(_VERSION_WORD.fullmatch, _split_name(name)[-1:]))


def names_an_attribute(name: str) -> bool:
    """Tell whether a time is named as that of a person, a thing or a file, not of an event."""
    return any(map(_ATTRIBUTE_WORD.fullmatch, _split_name(name)))


def _find_text_formats(words: pa.Array) -> list[str]:
    """One for each order of day and month that the most of a few words fit, if nearly all do."""
    probes = arrow.take(words, np.arange(0, len(words), -(-len(words) // _N_PROBES))).to_pylist()
    n_misfits, max_strays = 0, _MAX_MISFIT_SHARE * len(probes)
    sure: list[str] = []  # the formats of the words that have only one
    by_order: dict[str, list[tuple[str, int]]] = defaultdict(list)  # the others', with their times
    for cell in probes:
        guesses, is_stray = guess_formats(cell), True
        for guess in guesses:
            (seconds,), (fits,) = parse_format(arrow.from_words([cell.strip()]), guess)
            if fits and len(guesses) == 1:
                sure.append(guess)
            elif fits:
                by_order[get_order(guess)].append((guess, seconds))
            is_stray &= not fits
        n_misfits += is_stray
        if n_misfits > max_strays:
            return []
    if not by_order:
        return sure[:1]
    n_best = max(map(len, by_order.values()))
    if n_best + len(sure) + max_strays < len(probes):
        return []
    best = {order: found for order, found in by_order.items() if len(found) == n_best}
    # 13/03/24 is also a day of 2013, but then the days of one month would lie decades apart.
    spans = {order: np.ptp([seconds for _, seconds in found]) for order, found in best.items()}
    if spans.get("ymd", 0) > min(spans.values()):
        del best["ymd"]
    return [found[0][0] for found in best.values()]


def _find_digit_formats(name: str, stats: ColumnStats, is_time: bool) -> list[str]:
    """For numbers, which may as well be ids or amounts unless the column `is_time`."""
    lowest, highest = stats.bounds
    first_day, last_day = (1e4, 1e5) if is_time else _EXCEL_2000_TO_2040
    if first_day <= lowest <= highest < last_day:
        return [EXCEL] if is_time or _judge_name(name) else []
    if not 1e6 <= highest < 1e20 or not (is_time or lowest >= 1e6):
        return []
    by_name = is_time or _judge_name(name)
    if by_name is False:
        return []
    formats = [] if stats.has_fractions else _fit_digit_formats(stats, bool(by_name))
    years = (-1e10, 1e11) if is_time else _YEARS_1990_TO_2040
    # No id has a fraction, and no amounts lie so close together.
    is_likely = by_name or (stats.has_fractions and highest - lowest < _LOG_SECONDS)
    unit = _find_unit(stats, years) if is_likely and highest >= 1e8 else None
    return [*formats, unit] if unit else formats


def _fit_digit_formats(stats: ColumnStats, is_named: bool) -> list[str]:
    """Those such as %Y%m%d that the first integers fit. The column may be named as a time is."""
    (lowest, highest), numbers = stats.bounds, stats.first_values.numbers
    numbers = numbers[numbers > 0]
    n_digits = len(f"{highest:.0f}")
    if is_named and n_digits not in _DIGIT_FORMATS:  # A leading zero may be lost.
        n_digits += 1
    digits = (numbers // 10.0 ** max(0, n_digits - 14)).astype(np.int64)
    if n_digits > 14:  # As a float, second 59.999 has become 60.
        digits -= digits % 100 == 60
    # Few ids all pass for dates by chance, unless they are a short run of serial numbers; or codes
    # with two digits for each level, which would span many years.
    are_many = len(numbers) > FEW_VALUES and highest - lowest >= 100
    spans = {}
    for format in _DIGIT_FORMATS.get(n_digits, ()):
        seconds, fits = parse_format(arrow.from_numpy(digits).cast(pa.large_string()), format)
        if not (len(numbers) and fits.all() and _lie_within(seconds, _YEARS_1900_TO_2100)):
            continue
        span = np.ptp(seconds)
        is_likely = are_many and ("%Y" in format or span < _LOG_SECONDS)
        if is_named or is_likely or (format.startswith("%Y") and len(numbers) > 1):
            spans[format] = span
    # 21102009 is an hour of 2021, and also a day of 2009. In one reading, the log spans decades.
    short = [format for format, span in spans.items() if span < _LOG_SECONDS]
    return short if short and not next(iter(spans)).startswith("%Y") else list(spans)


def _find_unit(stats: ColumnStats, years: tuple[float, float]) -> str | None:
    return next((u for u, ticks in UNITS.items() if _lie_within(stats.bounds / ticks, years)), None)


def _lie_within(seconds: Array, years: tuple[float, float]) -> bool:
    return bool(((years[0] <= seconds) & (seconds < years[1])).all())


def _judge_name(name: str) -> bool | None:
    """Whether it is the name of a time, or None if it does not tell."""
    words = _split_name(name)
    if any(map(_TIME_WORD.fullmatch, words)):
        is_duration = any(map(_DURATION_WORD.fullmatch, words))
        return None if is_duration or _OTHER_WORD.fullmatch(words[-1]) else True
    return False if any(map(_OTHER_WORD.fullmatch, words)) else None


def _split_name(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _follows_the_clock(values: ValueCounts, ticks_per_second: float) -> bool:
    """Whether the numbers are whole hours, or they or their labels have a daily rhythm."""
    values = values.select(~np.isnan(values.numbers) & ~np.isin(values.numbers, NO_TIME))
    if len(values) <= FEW_VALUES:
        return False
    seconds, labels = values.numbers / ticks_per_second, values.label_sums / values.counts
    if not (seconds % 3600).any():
        return True
    waves = np.exp(2j * np.pi * seconds / 3600 / np.array([24, *_OTHER_PERIODS])[:, None])
    for weights in (np.ones(len(seconds)), labels - labels.mean()):
        daily, *others = abs(waves @ weights) ** 2 / (weights @ weights or 1)
        if daily > max(_MIN_POWER, _POWER_OVER_OTHERS * max(others)):
            return bool(np.ptp(seconds) > SECONDS_PER_DAY)
    return False


def _has_points_for_thousands(stats: ColumnStats) -> bool:
    """As 12.340 beside 15 has: a writer that keeps the zero of one would not drop the other's."""
    if not (stats.has_fractions and stats.first_texts and abs(stats.bounds).max() < 1000):
        return False
    sizes = abs(stats.first_values.numbers)
    if len(sizes) <= FEW_VALUES or ((sizes > 0) & (sizes < 1)).any():
        return False
    text = pa.concat_arrays(stats.first_texts).drop_null()
    if arrow.match(text, r"\.(\d?\d?|\d{4,})$|\d[eE]").any():
        return False
    return bool(arrow.match(text, r"\.\d\d0$").any() and arrow.match(text, r"^[1-9]\d*$").any())


def _find_styles(words: pa.Array, stats: ColumnStats, role: Role | None) -> list[str]:
    """`words` lack the placeholders."""
    is_formatted = arrow.match(words, FORMATTED_NUMBER)
    if not is_formatted.any():
        has_placeholders = len(words) < len(stats.words)
        is_plain = has_placeholders and stats.n_numbers
        return [PLAIN] if is_plain and len(words.unique()) <= MAX_WORDS_AMONG_NUMBERS else []
    fits = {style: numerals.find_numbers(words, style) for style in numerals.STYLES}
    best = max(fits.values(), key=np.count_nonzero)
    n_others = len(arrow.select(words, ~best).unique())
    text = stats.word_bytes.decode(errors="ignore")
    n_units = sum(unit in text for unit in f"%{numerals.CURRENCIES}")
    if not best.any() or n_others > MAX_WORDS_AMONG_NUMBERS or n_units > 1:
        return []
    if role is None and n_others and len(stats.first_values) <= FEW_VALUES:
        return []
    if role is None and len(words) > 100 and arrow.match(words, _THREE_DIGIT_IDS).all():
        return []
    return [style for style, fit in fits.items() if fit.sum() == best.sum()]


def _find_separator(stats: ColumnStats) -> str:
    """It is empty if no word holds one."""
    text = stats.word_bytes
    if not (separators := [s for s in _SEPARATORS if s.encode() in text]):
        return ""
    shares = {s: arrow.match(stats.words, rf"\S\s*{re.escape(s)}\s*\S").mean() for s in separators}
    least = min(_MIN_SEPARATED_SHARE, max(shares.values()))
    best, *later = (s for s in separators if shares[s] >= least)
    # One that few cells hold may be part of an item, as in "R&amp;B,pop".
    for separator in later:
        if shares[best] < shares[separator] / 2:
            old, new = (_measure_variety(_list_cells(stats), s) for s in (best, separator))
            best = separator if new < _FAR_FEWER * old else best
    return best


def _list_cells(stats: ColumnStats) -> list[str]:
    """The distinct words of the sample, less the placeholders."""
    words = stats.words.unique()
    return list(arrow.select(words, ~numerals.find_placeholders(words)).to_pylist())


def _measure_variety(cells: list[str], separator: str) -> float:
    """The share of the items that are distinct."""
    items = [item for cell in cells[:_N_LISTS] for item in split_text(cell, separator)]
    return len(set(items)) / max(1, len(items))


def _are_weighted(cells: list[str], separator: str) -> bool:
    """Whole numbers after colons may be ids, as in site:7, unless a dict holds them."""
    cells = cells[:_N_PROBES]
    matches = [WEIGHTED_ITEM.match(item) for cell in cells for item in split_text(cell, separator)]
    if not (separator and matches and all(matches)):
        return False
    return any("." in m["weight"] for m in matches if m) or all(cell[0] == "{" for cell in cells)


def _are_vectors(lists: list[list[str]]) -> bool:
    items = list(chain.from_iterable(lists[:_N_PROBES]))
    if len(set(map(len, lists))) > 1 or not all(map(_DECIMAL.fullmatch, items)):
        return False
    return any("." in item for item in items) or not may_be_ids([*map(float, items)])


def _are_tags(lists: list[list[str]], separator: str, is_marked: bool) -> bool:
    """Tell distinct cells of tags from names, addresses and free text.

    Tags recur in other cells, and in any place. The parts of a name or an address each keep to
    their place, and free text has many rare words and repeats its common ones.
    """
    counts = Counter(chain.from_iterable(map(set, lists)))
    recurrence = sum(count for count in counts.values() if count > 1) / counts.total()
    are_ids = all(item[-1].isdigit() for item in counts)
    if recurrence < _MIN_RECURRENCE["|" if is_marked or are_ids else separator]:
        return False
    if is_marked:
        return True
    several = [items for items in lists if len(items) > 1]
    if separator == " " and not are_ids:
        n_repeating = sum(len(set(items)) < len(items) for items in several)
        if n_repeating > len(several) / 100 or all(len(items) == 2 for items in lists):
            return False
    not_first = set(chain.from_iterable(items[1:] for items in several))
    not_last = set(chain.from_iterable(items[:-1] for items in several))
    n_moving_firsts = sum(items[0] in not_first for items in several)
    n_moving_lasts = sum(items[-1] in not_last for items in several)
    return min(n_moving_firsts, n_moving_lasts) > _MIN_MOVING_SHARE * recurrence * len(several)

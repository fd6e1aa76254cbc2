"""Every guess about how a column is to be read. `choose_reading` makes them all, from a sample.

A type or a role that the user gave is trusted. The sample only proposes formats for times and
numbers. Each is then tried on all rows, so that one cell anywhere can settle the order of day and
month.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import RowIds
from ffm_gpu.data.table import CellError, Table
from ffm_gpu.encoding import numerals
from ffm_gpu.encoding.columns import NUMBER_REMEDY, NUMBER_ROLES, Reading, Role
from ffm_gpu.encoding.counting import NO_COUNTS, FieldStats, ValueCounts
from ffm_gpu.encoding.lists import (
    DECIMAL,
    WEIGHTED_ITEM,
    count_items,
    has_items,
    may_be_ids,
    split_text,
)
from ffm_gpu.encoding.lookup import group
from ffm_gpu.encoding.numerals import COMMA, DURATION, FORMATTED_NUMBER, PLAIN, POINT
from ffm_gpu.encoding.times import (
    EXCEL,
    ISO_TIME,
    SECONDS_PER_DAY,
    UNITS,
    get_order,
    guess_formats,
    parse_format,
)
from ffm_gpu.encoding.values import Kind, Values, ValueStats
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array, first

_SAMPLE_SIZE = 2048
_FEW_VALUES = 12  # A column with at most this many values can always be read as categories.
_MAX_WORDS_AMONG_NUMBERS = 3  # such as "unknown"
_MAX_VERSIONS = 200  # Among so few numbers, both 1.1 and 1.10 mark names rather than amounts.
_MAX_SPELLINGS = 4 * _MAX_VERSIONS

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
_UNEVEN_HOURS = 4  # By chance, the variance of the hours' counts is about once their mean.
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
_N_FIRST_NUMBERS, _ROWS_PER_ID, _MAX_RECURRING_SHARE = 2**15, 10, 0.05
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMATTED_DATE = (
    r"(?i)^\s*(\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d|(19|20)\d\d[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([T, ]+\d\d?:\d\d.*)?\s*$"
)

# Lists
_MARKS = "\x02|^"  # They occur in no prose. Hive writes the first.
_SEPARATORS = f"{_MARKS};, "  # A later one may be part of the items of an earlier one.
_MIN_SEPARATED_SHARE, _FAR_FEWER, _N_LISTS = 0.01, 0.25, 256
_ROWS_TO_LEARN_A_CELL, _MIN_SPARSE_SHARE = 30, 0.05  # Below that share, real genres gain nothing.
_MIN_RECURRENCE = {"|": 0.2, ";": 0.5, ",": 0.5, " ": 0.97}  # of words
_MIN_MOVING_SHARE = 0.4
_THREE_DIGIT_IDS = r"^[1-9]\d\d([,. ][1-9]\d\d)+$"  # A tenth of a number's groups start with 0.
_DECIMAL = re.compile(f"{DECIMAL}|nan", re.IGNORECASE)


class _WordSample(NamedTuple):
    """A few of a block's words, each of which stands for `stride` of them."""

    cells: pa.Array
    text: bytes
    rows: Array
    stride: int
    table: Table  # without its columns


@dataclass
class Trial:
    """How the rows have fared in one format."""

    reading: Reading
    sample: "ColumnSample"  # of the cells as plain numbers; empty for times
    error: DataError | None = None  # about the first cell that did not fit
    is_open: bool = True  # It has neither failed nor seen all rows.


class ColumnSample:
    """What a column's reading depends on, gathered from all its blocks in bounded memory."""

    def __init__(self) -> None:
        self.source, self.n_blocks, self.types = "X", 0, list[pa.DataType]()
        self.has_typed_text = False  # A text file has no types.
        self.list_lengths, self.item_bounds = set[int](), set[int]()  # each block's extremes
        self.stats = ValueStats()
        # The first few distinct ones, which are all of them if there are only a few.
        self.first_spellings, self._first_words = NO_COUNTS, set[int]()
        self.first_texts: list[pa.Array] = []  # those values' cells, where they are numerals
        self.first_numbers = np.empty(0)  # of the first rows, if they are large enough for times
        self.trials: dict[str | None, Trial] = {}  # by `Reading.meaning`
        self._samples: list[_WordSample] = []

    @property
    def first_values(self) -> ValueCounts:
        """The first few hundred distinct values."""
        return self.first_spellings.by_value()

    @property
    def has_many_words(self) -> bool:
        """Whether there are more distinct words than a column of numbers may have."""
        return len(self._first_words) > _MAX_WORDS_AMONG_NUMBERS

    @property
    def words(self) -> pa.Array:
        """A sample of the words."""
        parts = [sample.cells for sample in self._samples]
        return pa.concat_arrays(parts) if parts else pa.nulls(0, pa.large_string())

    @property
    def word_bytes(self) -> bytes:
        """The bytes of `words`, in which a character is quicker to seek than a pattern."""
        return b"".join(sample.text for sample in self._samples)

    def measure_share(self, pattern: str) -> float:
        """Estimate what share of the words match the pattern of a time, a date or a number."""
        text = self.word_bytes
        if text.isalnum() or not _has_digits(text):
            return 0.0
        matches = arrow.match(self.words, pattern)
        strides = np.concatenate([np.full(len(s.rows), s.stride) for s in self._samples])
        return float(strides[matches].sum() / strides.sum())

    def add_type(self, kind: pa.DataType, cells: pa.Array, table: Table) -> None:
        """Note a block's type. `kind` is the one that the cells had before `arrow.whole`."""
        self.source, self.n_blocks = table.source, self.n_blocks + 1
        self.types += [each for each in (kind, cells.type) if each not in self.types]
        self.has_typed_text |= arrow.is_text(cells.type) and not table.is_text
        if arrow.is_list(cells.type) and (counts := count_items(cells)).any():
            self.list_lengths |= {counts[counts > 0].min(), counts.max()}
            item_type = cells.type.value_type
            is_whole = pa.types.is_integer(item_type) or pa.types.is_boolean(item_type)
            if is_whole and len(self.list_lengths) == 1:
                self.item_bounds |= {*pc.min_max(cells.flatten()).as_py().values()} - {None}

    def add_values(self, cells: pa.Array, values: Values, table: Table) -> None:
        """Note a block's plain values."""
        self.stats.add(values, cells.type)
        n_words = self.stats.n_words
        n_wanted = _N_FIRST_NUMBERS - len(self.first_numbers)
        if n_wanted and _YEARS_1990_TO_2040[0] <= self.stats.bounds[0] < np.inf:
            self.first_numbers = np.append(
                self.first_numbers, values.ids.spread(values.numbers, slice(n_wanted))
            )
        if len(self.first_spellings) <= _MAX_SPELLINGS:
            firsts, _ = group(values.verbatim().keys, _MAX_SPELLINGS)
            first_values, _ = ValueCounts.of(values.take(firsts), None)
            n_earlier = len(self.first_spellings)
            self.first_spellings = ValueCounts.merge([self.first_spellings, first_values])
            is_new = len(self.first_spellings) > n_earlier
            if is_new and self.stats.n_numbers > n_words and arrow.is_text(cells.type):
                self.first_texts.append(arrow.take(cells, firsts))
        if not (is_word := values.are(Kind.WORD)).any():
            return
        if len(self._first_words) <= _MAX_WORDS_AMONG_NUMBERS:
            keys = values.keys[is_word]
            self._first_words.update(keys[group(keys, _MAX_WORDS_AMONG_NUMBERS)[0]].tolist())
        if arrow.is_text(cells.type):
            # The stride grows with the words seen, so the sample grows with their logarithm.
            stride = -(-n_words // _SAMPLE_SIZE)
            rows = _pick_rows(is_word, values.ids, n_words, stride)
            if len(rows):
                places = rows if values.ids.places is None else values.ids.places[rows]
                words, place = arrow.take(cells, places), replace(table, columns={})
                text = arrow.bytes_of(words)[1].tobytes()
                self._samples.append(_WordSample(words, text, rows, stride, place))

    def blame(self, name: str, pattern: str, remedy: str) -> DataError:
        """Make an error about the first word that matches the pattern, or else about the column."""
        for cells, _, rows, _, table in self._samples:
            if (matches := arrow.match(cells, pattern)).any():
                error = CellError.at(cells, first(matches), remedy)
                return locate(CellError(str(error), int(rows[first(matches)])), table, name)
        return DataError(f"{self.source} column {name!r}: {remedy}.")


def _pick_rows(is_word: Array, ids: RowIds, n_words: int, stride: int) -> Array:
    """Pick every so many of a block's rows that hold words, which are the last of `n_words`."""
    n_own = ids.count(is_word)
    picks = np.arange((n_own - n_words) % stride, n_own, stride)
    if is_word.all():
        return picks
    others = np.flatnonzero(ids.spread(~is_word))  # They are usually the fewer.
    return picks + (others - np.arange(len(others))).searchsorted(picks, side="right")


def locate(error: CellError, table: Table, name: str, ids: RowIds | None = None) -> DataError:
    """Add the row and the column to an error that may be raised later. It holds no block alive."""
    try:
        with table.blame(name, ids.find_row if ids else int):
            raise error
    except DataError as located:
        return DataError(str(located))


class Choice(NamedTuple):
    """The best reading for the rows so far, and what may still change it."""

    reading: Reading
    untried: tuple[Reading, ...] = ()  # formats that must first be tried on all rows
    wants_counts: bool = False  # The counts of the values in this reading may show a better one.
    error: DataError | None = None  # to raise unless later rows change the choice


def needs_values(sample: ColumnSample, given: Reading) -> bool:
    """Tell whether `choose_reading` looks at the cells, or only at their type and the role."""
    is_typed = _find_role_by_type(sample) in ("time", "list", "vector")
    return not (given.format or given.role in ("category", "hash") or is_typed)


def choose_reading(
    name: str, sample: ColumnSample, given: Reading, counts: FieldStats | None = None
) -> Choice:
    """Choose how to read a column, keeping what the user has `given`. It changes nothing."""
    role = given.role or _find_role_by_type(sample)
    is_list = role in ("list", "vector") or (role != "time" and any(map(has_items, sample.types)))
    if not needs_values(sample, given) or role == "category":
        return Choice(Reading(role, given.format, False, is_list, given.role == "category"))
    if is_list:
        return Choice(Reading(role, _find_list_format(sample, role), is_list=True))
    if role != "time" and any(map(pa.types.is_duration, sample.types)):
        return Choice(_add_role(Reading(role, DURATION), sample))

    proposed = _propose_formats(name, role, sample)
    if untried := tuple(each for each in proposed if each.meaning not in sample.trials):
        return Choice(_add_role(Reading(role), sample), untried)
    trials = [sample.trials[each.meaning] for each in proposed]
    fitting = _keep_likely([trial for trial in trials if not trial.error], sample)
    reading, error = Reading(role), None
    if trials and len(fitting) != 1 and not _is_sound_as_it_is(sample, role):
        error = _explain_formats(name, sample, role, fitting or trials)
    if len(fitting) == 1 or (fitting and error):
        reading, sample = fitting[0].reading, fitting[0].sample
    reading = _add_role(reading, sample)
    if role or error or reading.role == "time" or reading.format not in (None, PLAIN):
        return Choice(reading, error=error)

    # These are plain numbers or words, unless their counts show that they are more.
    if counts and (better := _choose_from_counts(name, sample, counts)):
        return Choice(better)
    may_be_lists = any(separator.encode() in sample.word_bytes for separator in _SEPARATORS)
    wants_counts = counts is None and (may_be_lists or len(sample.first_numbers) > 0)
    error = None if reading.format else _find_unreadable_words(name, sample)
    return Choice(reading, wants_counts=wants_counts, error=error)


def _find_role_by_type(sample: ColumnSample) -> Role | None:
    if any(map(arrow.is_time, sample.types)):
        return "time"
    if any(map(has_items, sample.types)):
        has_one_length = len(sample.list_lengths) == 1 and sample.list_lengths != {1}
        item_types = [kind.value_type for kind in sample.types if arrow.is_list(kind)]
        has_floats = any(map(pa.types.is_floating, item_types))
        has_amounts = has_floats or not may_be_ids(sample.item_bounds)
        return "vector" if has_one_length and has_amounts else "list"
    return "category" if any(map(pa.types.is_dictionary, sample.types)) else None


def _add_role(reading: Reading, sample: ColumnSample) -> Reading:
    """Give a reading with no role the one that suits the `sample` of the cells in its format."""
    if reading.role:
        return reading
    stats, n_values = sample.stats, len(sample.first_values)
    role: Role = "bins" if stats.has_fractions else "integer"
    are_words = sample.has_many_words or (
        stats.n_words >= stats.n_numbers and n_values <= _FEW_VALUES
    )
    are_ids = stats.n_by_kind[Kind.PADDED] or stats.n_by_kind[Kind.LONG] or stats.has_long_ids
    are_versions = n_values <= _MAX_VERSIONS and sample.first_spellings.spelling_matters()
    if stats.n_words > stats.n_numbers and sample.measure_share(ISO_TIME) > 0.5:
        role = "time"
    elif (are_words or are_ids or are_versions) and reading.format != DURATION:
        role = "category"
    return reading._replace(role=role)


def _propose_formats(name: str, role: Role | None, sample: ColumnSample) -> list[Reading]:
    """List the formats of times or numbers that the cells may be in."""
    words, text, stats = sample.words, sample.word_bytes, sample.stats
    if text.isalnum() and b"T" not in text and (sample.has_many_words or not stats.n_numbers):
        return []
    if role is None and _names_a_version(name):
        return []
    if len(words):
        if not (stats.n_numbers or _has_digits(text)):
            return []
        words = arrow.select(words, ~numerals.find_placeholders(words))
    if role != "time" and _are_durations(words):
        return [Reading(role, DURATION)]
    formats = []
    if role in (None, "time") and len(words) == 0:
        formats = _find_digit_formats(name, sample, is_time=role == "time")
    elif role in (None, "time") and stats.n_words > stats.n_numbers:
        formats = _find_text_formats(words) if sample.measure_share(ISO_TIME) < 1 else []
    if formats or role == "time":
        return [Reading("time", format) for format in formats]
    if len(words) == 0 and _has_points_for_thousands(sample):
        return [Reading(role, COMMA)]
    return [Reading(role, style) for style in _find_styles(words, sample, role)] if text else []


def _keep_likely(trials: list[Trial], sample: ColumnSample) -> list[Trial]:
    """Narrow down the formats that fit every cell."""
    formats = [trial.reading.format for trial in trials]
    if len(trials) < 2:
        return trials
    if formats[0] == PLAIN or formats[-1] in UNITS or str(formats[0]).startswith("%Y"):
        return trials[:1]
    if formats == [POINT, COMMA] and not sample.stats.has_fractions:
        # A writer that gives 1,500 three decimals would not give 15 none.
        numbers = sample.first_values.numbers
        if 0 < abs(numbers[~np.isnan(numbers)]).max(initial=0) < 1000:
            return trials[:1]
    return trials


def _is_sound_as_it_is(sample: ColumnSample, role: Role | None) -> bool:
    """Tell whether cells can do without a format: numerals can, and so can a few categories."""
    if role is None and len(sample.first_values) <= _FEW_VALUES:
        return True
    return sample.stats.n_words == 0 and role in (None, *NUMBER_ROLES)


def _explain_formats(
    name: str, sample: ColumnSample, role: Role | None, trials: list[Trial]
) -> DataError:
    """Make the error for formats that all fit the cells, or that all fail."""
    if error := trials[-1].error:
        way_out = "" if role else " If it holds codes, give it the role 'category'."
        return DataError(f"{error}{way_out}")
    roles = " or ".join(str(trial.reading) for trial in trials)
    remedy = f"no cell settles the format, so give the column the role {roles}"
    return sample.blame(name, r"\d\D+\d", remedy + ("" if role else ", or else 'category'"))


def _find_unreadable_words(name: str, sample: ColumnSample) -> DataError | None:
    """Make an error if the words are numbers or dates in no format that can be read."""
    if not sample.stats.n_words or len(sample.first_values) <= _FEW_VALUES:
        return None
    for pattern, remedy in (
        (FORMATTED_NUMBER, NUMBER_REMEDY),
        (_FORMATTED_DATE, "write dates as 2024-01-31, name a format as in 'time:%d.%m.%Y'"),
    ):
        if sample.measure_share(pattern) > 0.9 and not _names_a_version(name):
            return sample.blame(name, pattern, f"{remedy}, or give the column the role 'category'")
    return None


def _choose_from_counts(name: str, sample: ColumnSample, counts: FieldStats) -> Reading | None:
    """Read values that are too rare to learn whole as times, lists or vectors, if they are such."""
    if sample.stats.n_words == 0:
        unit = _find_unit(sample, _YEARS_1990_TO_2040)
        # Snowflake ids have as many digits as nanoseconds.
        if unit is None or unit == "ns" or _judge_name(name) is False:
            return None
        steps = np.diff(sample.first_numbers[sample.first_numbers > 0])
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        is_likely = is_sorted or any(map(_TIME_WORD.fullmatch, _split_name(name)))
        return Reading("time", unit) if _are_event_times(counts, UNITS[unit], is_likely) else None
    sizes = counts.counts.counts
    n_sparse = counts.n_values - sizes[sizes >= _ROWS_TO_LEARN_A_CELL].sum()
    if n_sparse < _MIN_SPARSE_SHARE * counts.n_values or not (separator := _find_separator(sample)):
        return None
    cells = _list_cells(sample)
    lists = [items for cell in cells if (items := split_text(cell, separator))]
    if sum(len(items) > 1 for items in lists) <= max(_FEW_VALUES, len(lists) / 10):
        return None
    if _are_vectors(lists):
        return Reading("vector", separator, is_list=True)
    if _are_weighted(cells, separator):
        return Reading("list", f"{separator}:", is_list=True)
    is_marked = separator in _MARKS or all(c[0] + c[-1] in ("[]", "{}", "()") for c in cells)
    if _are_tags(lists, separator, is_marked):
        return Reading("list", separator, keeps_whole=True, is_list=True)
    return None


def _find_list_format(sample: ColumnSample, role: Role | None) -> str | None:
    if not any(map(arrow.is_text, sample.types)):
        return None
    separator = _find_separator(sample)
    return separator + ":" * (role == "list" and _are_weighted(_list_cells(sample), separator))


def _are_durations(words: pa.Array) -> bool:
    """Tell whether the words are like 1:05:30. A time of day loses nothing by being read so too."""
    if len(words) == 0 or not (is_duration := numerals.find_numbers(words, DURATION)).any():
        return False
    others = arrow.select(words, ~is_duration).unique()
    return len(others) <= _MAX_WORDS_AMONG_NUMBERS and not arrow.match(others, r"\d").any()


def _has_digits(text: bytes) -> bool:
    return any(digit in text for digit in b"0123456789")


def _names_a_version(name: str) -> bool:
    """Tell whether a column is named as a version, such as 2024.3.1, that looks like a date."""
    return any(map(_VERSION_WORD.fullmatch, _split_name(name)[-1:]))


def names_an_attribute(name: str) -> bool:
    """Tell whether a time is named as that of a person, a thing or a file, not of an event."""
    return any(map(_ATTRIBUTE_WORD.fullmatch, _split_name(name)))


def _find_text_formats(words: pa.Array) -> list[str]:
    """Find a format for each order of day and month that nearly all of a few words fit."""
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


def _find_digit_formats(name: str, sample: ColumnSample, is_time: bool) -> list[str]:
    """Find the formats in which numbers may be times. Unless `is_time`, they may be ids."""
    lowest, highest = sample.stats.bounds
    first_day, last_day = (1e4, 1e5) if is_time else _EXCEL_2000_TO_2040
    if first_day <= lowest <= highest < last_day:
        return [EXCEL] if is_time or _judge_name(name) else []
    if not 1e6 <= highest < 1e20 or not (is_time or lowest >= 1e6):
        return []
    by_name = is_time or _judge_name(name)
    if by_name is False:
        return []
    formats = [] if sample.stats.has_fractions else _fit_digit_formats(sample, bool(by_name))
    years = (-1e10, 1e11) if is_time else _YEARS_1990_TO_2040
    # No id has a fraction, and no amounts lie so close together.
    is_likely = by_name or (sample.stats.has_fractions and highest - lowest < _LOG_SECONDS)
    unit = _find_unit(sample, years) if is_likely and highest >= 1e8 else None
    if unit and not is_time and _recur_like_ids(sample, UNITS[unit]):
        return formats
    return [*formats, unit] if unit else formats


def _fit_digit_formats(sample: ColumnSample, is_named: bool) -> list[str]:
    """Find the formats, such as %Y%m%d, that the first integers fit."""
    (lowest, highest), numbers = sample.stats.bounds, sample.first_values.numbers
    numbers = numbers[numbers > 0]
    n_digits = len(f"{highest:.0f}")
    if is_named and n_digits not in _DIGIT_FORMATS:  # A leading zero may be lost.
        n_digits += 1
    digits = (numbers // 10.0 ** max(0, n_digits - 14)).astype(np.int64)
    if n_digits > 14:  # As a float, second 59.999 has become 60.
        digits -= digits % 100 == 60
    # Few ids all pass for dates by chance, unless they are a short run of serial numbers; or codes
    # with two digits for each level, which would span many years.
    are_many = len(numbers) > _FEW_VALUES and highest - lowest >= 100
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


def _find_unit(sample: ColumnSample, years: tuple[float, float]) -> str | None:
    bounds = sample.stats.bounds
    return next((unit for unit in UNITS if _lie_within(bounds / UNITS[unit], years)), None)


def _lie_within(seconds: Array, years: tuple[float, float]) -> bool:
    return bool(((years[0] <= seconds) & (seconds < years[1])).all())


def _judge_name(name: str) -> bool | None:
    """Tell whether a name is that of a time, or give None if it says nothing."""
    words = _split_name(name)
    if any(map(_TIME_WORD.fullmatch, words)):
        is_duration = any(map(_DURATION_WORD.fullmatch, words))
        return None if is_duration or _OTHER_WORD.fullmatch(words[-1]) else True
    return False if any(map(_OTHER_WORD.fullmatch, words)) else None


def _split_name(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _recur_like_ids(sample: ColumnSample, ticks_per_second: float) -> bool:
    """Tell whether a few exact numbers each come up in many rows, all over the table.

    The rows of one event share their time too, but they lie together, or the time is rounded.
    """
    numbers = sample.first_numbers[sample.first_numbers > 0]
    n_runs = np.count_nonzero(np.diff(numbers)) + 1
    if n_runs <= _ROWS_PER_ID * len(distinct := np.unique(numbers)):
        return False
    return bool((distinct / ticks_per_second % 60).any())


def _are_event_times(counts: FieldStats, ticks_per_second: float, is_likely: bool) -> bool:
    """Tell whether numbers are times: they are whole hours, or hardly ever recur.

    Large amounts hardly recur either. So unless a time `is_likely` from the column's name or
    order, some hours of the day must also be busier than chance allows.
    """
    values = counts.counts.select(counts.counts.numbers > 0)
    if len(values) <= _FEW_VALUES:
        return False
    seconds, n_recurring = values.numbers / ticks_per_second, values.counts[values.counts > 2].sum()
    if not (seconds % 3600).any():
        return True
    spans_a_log = SECONDS_PER_DAY < np.ptp(seconds) < _LOG_SECONDS
    if not spans_a_log or n_recurring >= _MAX_RECURRING_SHARE * counts.n_values:
        return False
    by_hour = np.bincount((seconds // 3600 % 24).astype(np.int64), minlength=24)
    return is_likely or bool(by_hour.var() > _UNEVEN_HOURS * by_hour.mean())


def _has_points_for_thousands(sample: ColumnSample) -> bool:
    """Tell whether points group thousands, as in 12.340 beside 15.

    A writer of decimals that keeps the zero of the first would not drop those of the second.
    """
    stats = sample.stats
    if not (stats.has_fractions and sample.first_texts and abs(stats.bounds).max() < 1000):
        return False
    sizes = abs(sample.first_values.numbers)
    if len(sizes) <= _FEW_VALUES or ((sizes > 0) & (sizes < 1)).any():
        return False
    text = pa.concat_arrays(sample.first_texts).drop_null()
    if arrow.match(text, r"\.(\d?\d?|\d{4,})$|\d[eE]").any():
        return False
    return bool(arrow.match(text, r"\.\d\d0$").any() and arrow.match(text, r"^[1-9]\d*$").any())


def _find_styles(words: pa.Array, sample: ColumnSample, role: Role | None) -> list[str]:
    """Find the styles of numbers that fit the most `words`, among which is no placeholder."""
    is_formatted = arrow.match(words, FORMATTED_NUMBER)
    if not is_formatted.any():
        has_placeholders = len(words) < len(sample.words)
        is_plain = has_placeholders and sample.stats.n_numbers
        return [PLAIN] if is_plain and len(words.unique()) <= _MAX_WORDS_AMONG_NUMBERS else []
    fits = {style: numerals.find_numbers(words, style) for style in numerals.STYLES}
    best = max(fits.values(), key=np.count_nonzero)
    n_others = len(arrow.select(words, ~best).unique())
    text = sample.word_bytes.decode(errors="ignore")
    n_units = sum(unit in text for unit in f"%{numerals.CURRENCIES}")
    if not best.any() or n_others > _MAX_WORDS_AMONG_NUMBERS or n_units > 1:
        return []
    if role is None and n_others and len(sample.first_values) <= _FEW_VALUES:
        return []
    if role is None and len(words) > 100 and arrow.match(words, _THREE_DIGIT_IDS).all():
        return []
    return [style for style, fit in fits.items() if fit.sum() == best.sum()]


def _find_separator(sample: ColumnSample) -> str:
    """Find the separator of a list column's items, or "" if no cell has one."""
    text = sample.word_bytes
    if not (separators := [s for s in _SEPARATORS if s.encode() in text]):
        return ""
    shares = {s: arrow.match(sample.words, rf"\S\s*{re.escape(s)}\s*\S").mean() for s in separators}
    least = min(_MIN_SEPARATED_SHARE, max(shares.values()))
    best, *later = (s for s in separators if shares[s] >= least)
    # One that few cells hold may be part of an item, as in "R&amp;B,pop".
    for separator in later:
        if shares[best] < shares[separator] / 2:
            old, new = (_measure_variety(_list_cells(sample), s) for s in (best, separator))
            best = separator if new < _FAR_FEWER * old else best
    return best


def _list_cells(sample: ColumnSample) -> list[str]:
    """The distinct words of the sample, less the placeholders."""
    words = sample.words.unique()
    return list(arrow.select(words, ~numerals.find_placeholders(words)).to_pylist())


def _measure_variety(cells: list[str], separator: str) -> float:
    """The share of the items that are distinct."""
    items = [item for cell in cells[:_N_LISTS] for item in split_text(cell, separator)]
    return len(set(items)) / max(1, len(items))


def _are_weighted(cells: list[str], separator: str) -> bool:
    """Tell whether items end in weights. Outside a dict, whole ones such as site:7 are ids."""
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

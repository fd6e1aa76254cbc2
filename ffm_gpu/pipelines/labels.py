"""Read a column of labels, weights or offsets as the numbers that a loss takes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import (
    CellError,
    Table,
    escape_surrogates,
    is_container,
    list_names,
    match_names,
)
from ffm_gpu.encoding.lookup import group
from ffm_gpu.encoding.numerals import COMMA, PLAIN, POINT, find_numbers, to_plain_numbers
from ffm_gpu.encoding.values import Kind, Values
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.losses import MAX_CLASSES, Loss
from ffm_gpu.params import check_number
from ffm_gpu.utils.arrays import Array, first, move, namespace

Classes = tuple[Any, ...]
"""The negative class, then the positive one; or several, sorted."""

_TRUE_WORDS = {"true", "yes", "on", "positive", "pos", "1"}
_FALSE_WORDS = {"false", "no", "off", "negative", "neg", "none", "0"}
_FALSE_AND_TRUE_SIGNS = {("n", "y"), ("f", "t"), ("-", "+")}  # Alone, these may be anything.
_NEGATIONS = ("no", "not", "non")
_FEWEST_ROWS_TO_JUDGE = 50
_REGRESSION = "use FFMRegressor or --loss squared"


@dataclass(frozen=True)
class Labels:
    """The column `name` of `table`, which holds labels, weights or offsets.

    Numbers may be spelled as in any other column. The blocks of one source share `styles`, in
    which the first block that shows a column's decimal mark notes it for the others.
    """

    table: Table
    name: str
    styles: dict[str, str] = field(default_factory=dict)

    def find_classes(self) -> Classes:
        """Give the classes, where the column is a list of them."""
        finder = ClassFinder()
        finder.add(self)
        return finder.list_classes()

    def read(self, classes: Classes | None) -> Array:
        """Give each row's target, its share of the positive class, or its number among several."""
        with self._reading() as (cells, values):
            return values.ids.spread(self._number_cells(cells, values, classes))

    def _number_cells(self, cells: pa.Array, values: Values, classes: Classes | None) -> Array:
        if classes is None:
            _refuse_missing(cells, values)
            numbers = self._read_numbers(cells, values)
            if (faulty := ~np.isfinite(numbers)).any():
                raise CellError.at(cells, first(faulty), "use a finite number, such as 12.5")
            return numbers
        if set(classes) == {0, 1}:
            values = self._read_shares(cells, values)
            if _are_shares(values.numbers):
                return values.numbers if classes[1] == 1 else 1 - values.numbers
        numbers = _number_classes(cells, values, classes)
        if (is_unknown := numbers < 0).any():
            _refuse_missing(cells, values, is_unknown)
            remedy = f"use one of the model's classes, {list_names(classes)}"
            if len(classes) == 2:
                remedy = f"use {classes[0]!r} or {classes[1]!r}, as in training"
            raise CellError.at(cells, first(is_unknown), remedy)
        return numbers.astype(np.float64)

    def read_for(self, classes: Classes | None, loss: Loss) -> Array:
        """`read`, and check the labels while an error can still name their row in a file."""
        labels = self.read(classes)
        if loss.has_log_link and (is_negative := labels < 0).any():
            row = first(is_negative)
            remedy = f"the loss {loss.name!r} takes no negative target, so use 'squared'"
            with self.table.blame(self.name):
                raise CellError(f"got {labels[row]:g}; {remedy}", row)
        return labels

    def read_weights(self) -> Array:
        """Give the column as sample weights."""
        with self._reading() as (cells, values):
            weights = self._read_numbers(cells, values)
            if (faulty := ~((weights >= 0) & (weights < np.inf))).any():
                raise CellError.at(cells, first(faulty), "use a finite weight of 0 or more")
            return values.ids.spread(weights)

    def read_unknown_classes(self) -> tuple[pa.Array, Values]:
        """Give the distinct cells, and values whose keys tell the classes apart.

        A text file has no types, so its cells count by value. Text in any other table is a name.
        """
        with self._reading() as (cells, values):
            read = self._read_shares if self.table.is_text else _as_names
            values = read(cells, values).with_ids(values.ids)
            _refuse_missing(cells, values)
            return cells, values

    @contextmanager
    def _reading(self) -> Iterator[tuple[pa.Array, Values]]:
        """Give the distinct cells and their values, and add the row to an error about one."""
        if self.table.n_rows == 0:
            raise DataError(f"{self.table.source} has no rows; pass at least one.")
        cells, ids, *_ = self.table.distinct(self.name)
        with self.table.blame(self.name, ids.find_row):
            yield cells, Values.of(cells).with_ids(ids)

    def _read_numbers(self, cells: pa.Array, values: Values) -> Array:
        """Give the cells' numbers, also those such as 1,234.5 or 15%, and NaN for any others."""
        if not arrow.is_text(cells.type):
            return values.numbers
        if style := self.styles.get(self.name) or _find_style(cells, values):
            self.styles[self.name] = style
        elif not values.are(Kind.WORD).any():
            return values.numbers
        return Values.of(to_plain_numbers(cells, style or PLAIN)).numbers

    def _read_shares(self, cells: pa.Array, values: Values) -> Values:
        """Read text such as 15% as numbers if all are from 0 to 1. Any other names classes."""
        if not (arrow.is_text(cells.type) and (is_word := values.are(Kind.WORD)).any()):
            return values
        if not any(map(str.isdigit, cells[first(is_word)].as_py())):  # "yes" needs no patterns.
            return values
        with suppress(CellError):
            if _are_shares(numbers := self._read_numbers(cells, values)):
                return Values.of_floats(numbers)
        return values


def _find_style(cells: pa.Array, values: Values) -> str | None:
    """Find the style of the numbers that are not plain, if any cell shows its decimal mark."""
    if not (is_word := values.are(Kind.WORD)).any():
        return None
    n_point, n_comma = (values.ids.count(find_numbers(cells, s) & is_word) for s in (POINT, COMMA))
    if n_point != n_comma:
        return POINT if n_point > n_comma else COMMA
    is_unclear = arrow.match(cells, "[.,]") & is_word & find_numbers(cells, POINT)
    if is_unclear.any():
        remedy = "no cell shows which mark is the decimal one, so write numbers as 1234 or 1.234"
        raise CellError.at(cells, first(is_unclear), remedy)
    return None


def _refuse_missing(cells: pa.Array, values: Values, among: Any = True) -> None:
    if (missing := values.are(Kind.MISSING) & among).any():
        raise CellError.at(cells, first(missing), "it is missing, so fill it in or drop the row")


def _as_names(cells: pa.Array, values: Values) -> Values:
    """Read as words the text whose value would lose its spelling, such as "None" and "1.10"."""
    is_lossy = values.are(Kind.MISSING) | (values.has_text() & ~values.are(Kind.WORD))
    if not (arrow.is_text(cells.type) and is_lossy.any()):
        return values
    words = Values.of(pc.replace_substring_regex(cells, r"^\s*(\S)", r"=\1"))  # No number has "=".
    return Values(
        np.where(is_lossy, words.kinds, values.kinds),
        np.where(is_lossy, words.keys, values.keys),
        np.where(is_lossy, np.nan, values.numbers),
    )


def _number_classes(cells: pa.Array, values: Values, classes: Sequence[Any]) -> Array:
    """Give the place of each cell's class, or -1. A class matches by name, or else by value."""
    known = _spell(classes)
    by_value = Values.of(known)
    numbers = _find_keys(values.keys, by_value.keys)
    numbers[values.are(Kind.MISSING)] = -1
    if (by_name := _as_names(known, by_value)) is not by_value:
        named = _find_keys(_as_names(cells, values).keys, by_name.keys)
        numbers = np.where(named < 0, numbers, named)
    return numbers


def _find_keys(keys: Array, known: Array) -> Array:
    """Give the place of each key among the `known` ones, or -1."""
    order = np.argsort(known, kind="stable")
    places = order[known[order].searchsorted(keys).clip(max=len(known) - 1)]
    return np.where(known[places] == keys, places, -1)


class _FirstRow(NamedTuple):
    """The first row of a label."""

    cell: Any
    number: float
    row: int
    table: Table  # without its columns

    def has_note(self) -> bool:
        return bool(self.table.locate(self.row).note)


class ClassFinder:
    """Finds the classes among labels that come a block at a time, in any order.

    `why_only_two` ends the message that refuses a third one, if there may be none.
    """

    def __init__(self, pos_label: Any = None, why_only_two: str | None = None) -> None:
        self._pos_label, self._why_only_two = pos_label, why_only_two
        self._seen: dict[int, _FirstRow] = {}  # by key; one more than there may be, at most
        self._counts: Counter[int] = Counter()
        self._name, self._are_shares, self._has_fractions = "", True, False
        self._classes: Classes | None = None

    @property
    def has_several(self) -> bool:
        """Whether there are more than two classes so far."""
        return len(self._seen) > 2 and not self._are_shares

    def add(self, labels: Labels, rows: object = None) -> Array:
        """Count the labels of these rows, and give provisional numbers for `translate`."""
        cells, values = labels.read_unknown_classes()
        keys, numbers, self._name = values.keys, values.numbers, labels.name
        are_shares = (numbers >= 0) & (numbers <= 1)
        self._are_shares &= bool(are_shares.all())
        self._has_fractions |= bool(((numbers > 0) & (numbers < 1)).any())
        (firsts, groups), table = group(keys, MAX_CLASSES), labels.table.without(labels.name)
        ids = values.ids
        counts = np.bincount(groups, None if ids.counts is None else ids.counts[: len(groups)])
        for cell, count in zip(firsts.tolist(), counts.astype(int).tolist(), strict=True):
            if (key := int(keys[cell])) not in self._seen and len(self._seen) <= MAX_CLASSES:
                row = ids.find_row(cell)
                self._seen[key] = _FirstRow(cells[cell].as_py(), float(numbers[cell]), row, table)
                if str(self._seen[key].cell).strip() == self._name and _is_header(rows, row):
                    remedy = "again, the column's own name; delete the repeated header"
                    self._refuse(self._seen[key], remedy)
            self._counts[key] += count if key in self._seen else 0
        if self._are_shares:
            return ids.spread(numbers)
        if self.has_several:
            self._check_several()
        places = {key: place for place, key in enumerate(self._seen)}
        own_places = np.array([places[key] for key in keys[firsts].tolist()])
        return ids.spread(np.where(are_shares, numbers, 2.0 + own_places[groups]))

    def _check_several(self) -> None:
        # A row of units comes first, and is to blame though its label is not the third.
        seen = sorted(self._seen.values(), key=_FirstRow.has_note)
        third = seen[-1] if seen[-1].has_note() else seen[2]
        after = "after {!r:.60} and {!r:.60}".format(*_show_classes(seen[:2]))
        if self._why_only_two:
            self._refuse(third, f"{after}; {self._why_only_two}")
        if third.has_note():
            self._refuse(third, f"{after}; label the row as the others, or drop it")
        if any(each.number % 1 > 0 for each in seen):
            remedy = f"for a continuous label outside [0, 1], {_REGRESSION}"
            self._refuse(third, f"{after}. Unknown label type; {remedy}, or write classes as words")
        if len(seen) > MAX_CLASSES:
            cause = f"after {MAX_CLASSES} other labels, the most classes that a model has"
            self._refuse(seen[-1], f"{cause}; if this is no column of ids, {_REGRESSION}")

    def _refuse(self, first_row: _FirstRow, complaint: str) -> NoReturn:
        with first_row.table.blame(self._name):
            raise CellError(f"got {first_row.cell!r:.60} {complaint}", first_row.row)

    def finish(self) -> Classes:
        """The classes, once all labels have been added. Later passes change nothing."""
        if self._classes is None:
            if self.has_several:
                self._refuse_mistakes()
            self._classes = self.list_classes()
        return self._classes

    def _refuse_mistakes(self) -> None:
        """Refuse labels that only look like several classes."""
        n_rows, spellings = self._counts.total(), dict[str, _FirstRow]()
        singles = [each for key, each in self._seen.items() if self._counts[key] == 1]
        for each in self._seen.values():
            spellings.setdefault(str(each.cell).strip().casefold(), each)
        if len(spellings) <= 2:
            twin = next(each for each in self._seen.values() if each not in spellings.values())
            self._refuse(twin, "and also the same word in another case; spell each class one way")
        if n_rows >= _FEWEST_ROWS_TO_JUDGE and len(self._seen) > n_rows / 2:
            cause = f"as one of {len(self._seen)} labels in {n_rows} rows, too many for classes"
            self._refuse(singles[-1], f"{cause}; if this is no column of ids, {_REGRESSION}")
        if n_rows >= _FEWEST_ROWS_TO_JUDGE and len(self._seen) - len(singles) <= 2:
            self._refuse(singles[-1], "in this row alone; correct the label, or drop the row")

    def list_classes(self) -> Classes:
        """List the classes in their order. Those of soft labels are 0 and 1."""
        if self._are_shares and self._has_fractions:
            return order_classes((0, 1), self._pos_label)
        if len(self._seen) == 1:
            (only,) = self._seen.values()
            with only.table.blame(self._name):
                remedy = "training needs two, or FFMRecommender for a log of positives alone"
                raise CellError(f"the one class is {only.cell!r}; {remedy}")
        return order_classes(_show_classes(self._seen.values()), self._pos_label)

    def translate(self, mean: Array) -> Array:
        """The share of the positive class among labels whose provisional numbers have this mean."""
        if self._are_shares:
            return mean if names_the_event(*self.finish()) else 1 - mean
        ends = [
            s.number if 0 <= s.number <= 1 else 2.0 + n for n, s in enumerate(self._seen.values())
        ]
        negative, positive = (
            ends if self.finish() == tuple(_show_classes(self._seen.values())) else ends[::-1]
        )
        return (mean - negative) / (positive - negative)


def _is_header(rows: object, row: int) -> bool:
    """Tell whether most cells of this row hold the name of their own column."""
    if not isinstance(rows, Table):
        return False
    n_names = sum(str(rows.cells(name)[row].as_py()).strip() == name for name in rows.columns)
    return 2 * n_names > len(rows.columns)


def _show_classes(first_rows: Iterable[_FirstRow]) -> list[Any]:
    """The labels as they were given, but a text file's numerals become numbers."""
    seen = list(first_rows)
    are_alike = len({isinstance(first_row.cell, str) for first_row in seen}) == 1
    if are_alike and not any(first_row.table.is_text for first_row in seen):
        return [first_row.cell for first_row in seen]
    if any(math.isnan(first_row.number) for first_row in seen):
        return [str(first_row.cell).strip() for first_row in seen]
    return [int(s.number) if s.number.is_integer() else s.number for s in seen]


def order_classes(labels: Sequence[Any], pos_label: Any = None) -> Classes:
    """Sort several classes, or put the positive one of two last.

    That is `pos_label`, or the one that its name shows, or the later in order.
    """
    if len(labels) > 2:
        return tuple(sorted(labels))
    earlier, later = sorted(labels)
    if pos_label is None:
        return (later, earlier) if names_the_event(later, earlier) else (earlier, later)
    cells = _spell([pos_label])
    (place,) = _number_classes(cells, Values.of(cells), [earlier, later])
    if place < 0:
        raise SettingError(
            f"pos_label is {pos_label!r}; use one of the classes, {earlier!r} or {later!r}."
        )
    return (later, earlier) if place == 0 else (earlier, later)


def names_the_event(negative: Any, positive: Any) -> bool:
    """Whether the labels themselves show that this is their order, as "no" and "Yes" do."""
    low, high = Values.of(_spell([negative, positive])).numbers
    if not (math.isnan(low) or math.isnan(high)):
        return bool(low < high)
    texts = str(negative).strip().casefold(), str(positive).strip().casefold()
    if texts in _FALSE_AND_TRUE_SIGNS:
        return True
    return _rate_truth(texts[0], texts[1]) < _rate_truth(texts[1], texts[0])


def _rate_truth(label: str, other: str) -> int:
    """1 if `label` affirms, -1 if it denies, and else 0."""
    words, other_words = (re.findall(r"[^\W_]+", text) or [""] for text in (label, other))
    negates_other = "".join(words) in [prefix + "".join(other_words) for prefix in _NEGATIONS]
    if label in _FALSE_WORDS or words[0] in _NEGATIONS or negates_other:
        return -1
    return int(label in _TRUE_WORDS)


def _spell(labels: Sequence[Any]) -> pa.Array:
    return arrow.from_words([escape_surrogates(str(label)) for label in labels])


def _are_shares(numbers: Array) -> bool:
    return bool(((numbers >= 0) & (numbers <= 1)).all())


def find_class_weights(class_weight: Any, classes: Classes, shares: Sequence[float]) -> list[float]:
    """The weight of each of the classes, which have these `shares` of the rows."""
    if isinstance(class_weight, Mapping) and set(class_weight) <= set(classes):
        return [
            check_number(f"class_weight[{label!r}]", class_weight.get(label, 1), zero_allowed=True)
            for label in classes
        ]
    if not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise SettingError(
            f"class_weight is {class_weight!r}; use 'balanced', "
            f"or a dict with the keys {list_names(classes[:-1])} and {classes[-1]!r}."
        )
    return [1 / len(classes) / (share or 1) for share in shares]


def weigh_classes(data: Dataset, class_weights: Sequence[float]) -> Dataset:
    """Weigh each class's part of the loss. That also moves a soft label, which holds both."""
    assert data.labels is not None
    if len(class_weights) > 2:
        own = move(np.array(class_weights), namespace(data.labels))[data.labels.astype(int)]
        return replace(data, weights=own * (1 if data.weights is None else data.weights))
    negative, positive = class_weights
    totals = positive * data.labels + negative * (1 - data.labels)
    labels = positive * data.labels / (totals + (totals == 0))
    return replace(
        data, labels=labels, weights=totals * (1 if data.weights is None else data.weights)
    )


def split_offset(rows: Any, given: Any, styles: dict[str, str] | None = None) -> tuple[Any, Any]:
    """Give `rows` without any column that `given` names, and the offset. See `Labels.styles`."""
    if not isinstance(given, str):
        return rows, given
    table = None if hasattr(rows, "tocsr") or isinstance(rows, Dataset) else Table.of(rows)
    if table is None or not table.named:
        raise DataError(
            f"offset is {given!r}, but only a table's columns have names; pass the numbers."
        )
    table = table.respell([name := given.strip()])
    table.require([name])
    column = Labels(table, name, {} if styles is None else styles)
    return table.without(name), column.read(None) if table.n_rows else 0.0


def find_offset(rows: Any, column: str | None, source: str = "X") -> Array | None:
    """Give the offset in this column of a table or of one record, if it has the column."""
    if column is None:
        return None
    if getattr(rows, "ndim", None) == 1 and hasattr(rows, "to_dict"):
        rows = rows.to_dict()
    if isinstance(rows, Mapping):
        names = match_names([str(name).strip() for name in rows], [column])
        cells = dict(zip(names, rows.values(), strict=True))
        if column not in cells:
            return None
        rows = {column: cells[column] if is_container(cells[column]) else [cells[column]]}
    elif isinstance(rows, list | tuple):
        if not (rows and isinstance(rows[0], Mapping)):
            return None
        rows = list(rows)
    elif not (hasattr(rows, "columns") or getattr(getattr(rows, "dtype", None), "names", None)):
        return None
    table = Table.of(rows, source).respell([column])
    return split_offset(table, column)[1] if table.named and column in table.columns else None


def choose_offset(rows: Any, given: Any, column: str | None, source: str = "X") -> Any:
    """Choose the offset of rows to score: the `given` one, or that in the training `column`."""
    return find_offset(rows, column, source) if given is None else split_offset(rows, given)[1]


def check_offset_for_blocks(given: Any) -> None:
    if not (given is None or isinstance(given, str | int | float)):
        raise DataError("The rows come in blocks; pass the name of their offset column, or 0.")

"""A column of labels as the numbers that a loss takes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import CellError, Table, escape_surrogates, list_names
from ffm_gpu.encoding.lookup import group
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
    """The column `name` of `table`. Labels match by value, as cells do."""

    table: Table
    name: str

    def find_classes(self) -> Classes:
        """From a list of them."""
        finder = ClassFinder()
        finder.add(self)
        return finder.list_classes()

    def read(self, classes: Classes | None) -> Array:
        """Each row's share of the positive class, its number among several, or else its target."""
        with self.table.blame(self.name):
            cells, values = self._read()
            if classes is None:
                if (faulty := ~np.isfinite(values.numbers)).any():
                    raise CellError.at(cells, first(faulty), "use a finite number, such as 12.5")
                return values.numbers
            if len(classes) > 2:
                return _number_classes(cells, values.keys, classes)
            if set(classes) == {0, 1} and _are_soft(values.numbers):
                return values.numbers if classes[1] == 1 else 1 - values.numbers
            negative, positive = _read_words(classes).keys
            if (is_unknown := (values.keys != negative) & (values.keys != positive)).any():
                remedy = f"use {classes[0]!r} or {classes[1]!r}, as in training"
                raise CellError.at(cells, first(is_unknown), remedy)
            return (values.keys == positive).astype(np.float64)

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
        """The column as sample weights."""
        with self.table.blame(self.name):
            cells = arrow.whole(self.table.cells(self.name))
            weights = Values.of(cells).numbers
            if (faulty := ~((weights >= 0) & (weights < np.inf))).any():
                raise CellError.at(cells, first(faulty), "use a finite weight of 0 or more")
            return weights

    def _read(self) -> tuple[pa.Array, Values]:
        if self.table.n_rows == 0:
            raise DataError(f"{self.table.source} has no rows; pass at least one.")
        cells = arrow.whole(self.table.cells(self.name))
        values = Values.of(cells)
        if (missing := values.are(Kind.MISSING)).any():
            raise CellError.at(
                cells, first(missing), "it is missing, so fill it in or drop the row"
            )
        return cells, values


def _number_classes(cells: pa.Array, keys: Array, classes: Classes) -> Array:
    known = _read_words(classes).keys
    order = np.argsort(known)
    numbers = order[known[order].searchsorted(keys).clip(max=len(known) - 1)]
    if (is_unknown := known[numbers] != keys).any():
        remedy = f"use one of the model's classes, {list_names(classes)}"
        raise CellError.at(cells, first(is_unknown), remedy)
    return numbers.astype(np.float64)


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
        """More than two."""
        return len(self._seen) > 2 and not self._are_shares

    def add(self, labels: Labels) -> Array:
        """Provisional numbers for these labels. Of two classes, `translate` maps them later."""
        with labels.table.blame(labels.name):
            cells, values = labels._read()
        keys, numbers, self._name = values.keys, values.numbers, labels.name
        are_shares = (numbers >= 0) & (numbers <= 1)
        self._are_shares &= bool(are_shares.all())
        self._has_fractions |= bool(((numbers > 0) & (numbers < 1)).any())
        (firsts, groups), table = group(keys, MAX_CLASSES), labels.table.without(labels.name)
        for row, count in zip(firsts.tolist(), np.bincount(groups).tolist(), strict=True):
            if (key := int(keys[row])) not in self._seen and len(self._seen) <= MAX_CLASSES:
                self._seen[key] = _FirstRow(cells[row].as_py(), float(numbers[row]), row, table)
            self._counts[key] += count if key in self._seen else 0
        if self._are_shares:
            return numbers
        if self.has_several:
            self._check_several()
        places = {key: place for place, key in enumerate(self._seen)}
        own_places = np.array([places[key] for key in keys[firsts].tolist()])
        return np.where(are_shares, numbers, 2.0 + own_places[groups])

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
        """Labels that only look like several classes."""
        n_rows, spellings = self._counts.total(), dict[str, _FirstRow]()
        singles = [each for key, each in self._seen.items() if self._counts[key] == 1]
        for each in self._seen.values():
            if str(each.cell).strip() == self._name and math.isnan(each.number):
                self._refuse(each, "again, the column's own name; delete the repeated header")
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
        """Soft labels have 0 and 1."""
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
    """The positive class is `pos_label`, or the one that its name shows, or the later in order.

    Several classes are sorted.
    """
    if len(labels) > 2:
        return tuple(sorted(labels))
    earlier, later = sorted(labels)
    if pos_label is None:
        return (later, earlier) if names_the_event(later, earlier) else (earlier, later)
    earlier_key, later_key, wanted = _read_words([earlier, later, pos_label]).keys
    if wanted not in (earlier_key, later_key):
        raise SettingError(
            f"pos_label is {pos_label!r}; use one of the classes, {earlier!r} or {later!r}."
        )
    return (later, earlier) if wanted == earlier_key else (earlier, later)


def names_the_event(negative: Any, positive: Any) -> bool:
    """Whether the labels themselves show that this is their order, as "no" and "Yes" do."""
    low, high = _read_words([negative, positive]).numbers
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


def _read_words(labels: Sequence[Any]) -> Values:
    return Values.of(arrow.from_words([escape_surrogates(str(label)) for label in labels]))


def _are_soft(numbers: Array) -> bool:
    return bool(((numbers >= 0) & (numbers <= 1)).all() and ((numbers > 0) & (numbers < 1)).any())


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

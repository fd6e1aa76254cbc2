"""A column of labels as the numbers that a loss takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_gpu.arrays import Array, first
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding import arrow
from ffm_gpu.encoding.table import CellError, Table
from ffm_gpu.encoding.text import Kind
from ffm_gpu.encoding.values import Values
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.objective import average
from ffm_gpu.settings import check_number

Classes = tuple[Any, Any]
"""The negative class, then the positive one."""


@dataclass(frozen=True)
class Labels:
    """The column `name` of `table`. Labels match by value, as cells do."""

    table: Table
    name: str

    def find_classes(self) -> Classes:
        """The two classes in sorted order. Soft labels have 0 and 1."""
        with self.table.blame(self.name):
            cells, values = self._read()
            if _are_soft(values.numbers):
                return 0, 1
            rows = [0, first(values.keys != values.keys[0])]
            if rows[1] == 0:
                raise CellError(f"the one class is {cells[0].as_py()!r}; training needs two")
            classes = [self._show(cells, values, row) for row in rows]
            if (others := ~np.isin(values.keys, values.keys[rows])).any():
                row = first(others)
                raise CellError(
                    f"got {cells[row].as_py()!r:.60} after {classes[0]!r:.60} and "
                    f"{classes[1]!r:.60}. Only binary classification is supported; for a "
                    "continuous label outside [0, 1], use FFMRegressor or --loss squared",
                    row,
                )
            return min(classes), max(classes)

    def _show(self, cells: pa.Array, values: Values, row: int) -> Any:
        """A label as it was given, except that a text file's numerals become numbers."""
        label = cells[row].as_py()
        if not self.table.is_text:
            return label
        if np.isnan(values.numbers).any():
            return label.strip()
        number = float(values.numbers[row])
        return int(number) if number.is_integer() else number

    def read(self, classes: Classes | None) -> Array:
        """Each row's share of the positive class, or its regression target if there are none."""
        with self.table.blame(self.name):
            cells, values = self._read()
            if classes is None:
                if (faulty := ~np.isfinite(values.numbers)).any():
                    raise CellError.at(cells, first(faulty), "use a finite number, such as 12.5")
                return values.numbers
            if classes == (0, 1) and _are_soft(values.numbers):
                return values.numbers
            negative, positive = Values.of(arrow.from_words([str(label) for label in classes])).keys
            if (strangers := (values.keys != negative) & (values.keys != positive)).any():
                remedy = f"use {classes[0]!r} or {classes[1]!r}, as in training"
                raise CellError.at(cells, first(strangers), remedy)
            return (values.keys == positive).astype(np.float64)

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
            raise CellError.at(cells, first(missing), "it is missing, so label the row or drop it")
        return cells, values


def _are_soft(numbers: Array) -> bool:
    return bool(((numbers >= 0) & (numbers <= 1)).all() and ((numbers > 0) & (numbers < 1)).any())


def find_class_weights(
    class_weight: Any, classes: Classes, labels: Array, weights: Array | None
) -> tuple[float, float]:
    """The weights of the negative and of the positive class."""
    if isinstance(class_weight, Mapping) and set(class_weight) <= set(classes):
        negative, positive = (
            check_number(f"class_weight[{label!r}]", class_weight.get(label, 1), zero_allowed=True)
            for label in classes
        )
        return negative, positive
    if not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise SettingError(
            f"class_weight is {class_weight!r}; use 'balanced', "
            f"or a dict with the keys {classes[0]!r} and {classes[1]!r}."
        )
    share = average(labels, weights)
    return 0.5 / ((1 - share) or 1), 0.5 / (share or 1)


def weigh_classes(data: Dataset, negative: float, positive: float) -> Dataset:
    """Weigh each class's part of the loss. That also moves a soft label, which holds both."""
    assert data.labels is not None
    totals = positive * data.labels + negative * (1 - data.labels)
    labels = positive * data.labels / (totals + (totals == 0))
    return replace(
        data, labels=labels, weights=totals * (1 if data.weights is None else data.weights)
    )

"""Bring blocks of host rows into one form, and take them apart into flat arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.rows import HOLE, Rows

Allocate = Callable[[int, Any], Array]
"""Gives a flat array of a size and a type, as `numpy.empty` does."""

PER_ENTRY = ("features", "values", "fields", "repeats")
"""The arrays with an item for each entry or cell. The others have one for each row."""


@dataclass(frozen=True)
class Form:
    """What two blocks must share for their arrays to be put end to end.

    In place of `Rows.offsets`, a sparse form has the array "ends", which lacks the leading 0.
    """

    types: dict[str, np.dtype[Any]]  # of each array that is present
    width: int | None  # of a grid
    unit: float

    @classmethod
    def of(cls, block: Dataset) -> "Form":
        rows = block.rows
        types = {name: array.dtype for name, array in _list_arrays(block).items()}
        return cls(types, rows.features.shape[1] if rows.is_grid else None, rows.unit)

    def widened(self, block: Dataset) -> "Form":
        """The least form that holds both the rows of this form and `block`."""
        other = Form.of(block)
        if other == self:
            return self
        for name in ("labels", "weights"):
            if (name in other.types) != (name in self.types):
                has = "has" if name in other.types else "lacks"
                raise DataError(
                    f"{block.source} {has} {name}, unlike the rows before it; "
                    "give them to all rows or to none."
                )
        types = self.types | other.types
        types |= {name: np.result_type(kind, types[name]) for name, kind in self.types.items()}
        width = self.width if self.width == other.width else None
        if width is None:
            types |= {"fields": np.dtype(np.int32), "ends": np.dtype(np.int64)}
        if width is None or self.unit != other.unit:
            types.setdefault("values", np.dtype(np.float32))
        return Form(types, width, 1.0 if "values" in types else self.unit)

    def count_entries(self, rows: Rows) -> int:
        """How many items `rows` add to each array of `PER_ENTRY`."""
        if rows.is_grid and self.width is None:
            return int(np.count_nonzero(rows.features != HOLE))
        return int(rows.features.size)

    def take_apart(self, block: Dataset, first_entry: int) -> dict[str, Array]:
        """The flat arrays of `block`, to follow `first_entry` entries. Their types may be less."""
        rows = block.rows
        if "repeats" in self.types and rows.repeats is None:
            rows = replace(rows, repeats=np.zeros(rows.features.shape, dtype=bool))
        if "values" in self.types and rows.values is None:
            values = np.full(rows.features.shape, rows.unit, dtype=self.types["values"])
            rows = replace(rows, values=values)
        if self.width is None and rows.is_grid:
            offsets, fields, features, values = rows.entries()
            repeats = None if rows.repeats is None else rows.repeats[rows.features != HOLE]
            rows = Rows(features, values, offsets, fields, repeats=repeats)
        arrays = _list_arrays(replace(block, rows=rows))
        if self.width is None:
            arrays["ends"] = arrays["ends"] + first_entry
        return {name: array.ravel() for name, array in arrays.items()}

    def allocate(
        self, n_rows: int, n_entries: int, empty: Allocate = np.empty
    ) -> tuple[Dataset, dict[str, Array]]:
        """An unfilled block, and flat views of its arrays to fill it through."""
        sizes = dict.fromkeys(PER_ENTRY, n_entries) | {"ends": n_rows + 1}
        flat = {name: empty(sizes.get(name, n_rows), kind) for name, kind in self.types.items()}
        shape = (n_entries,) if self.width is None else (n_rows, self.width)
        cells: dict[str, Any] = {n: flat[n].reshape(shape) for n in PER_ENTRY if n in flat}
        if (offsets := flat.get("ends")) is not None:
            offsets[0], flat["ends"] = 0, offsets[1:]
        rows = Rows(**cells, offsets=offsets, unit=self.unit)
        return Dataset(rows, flat.get("labels"), flat.get("weights")), flat


def _list_arrays(block: Dataset) -> dict[str, Array]:
    rows = block.rows
    arrays = {name: getattr(rows, name) for name in PER_ENTRY}
    arrays |= {"labels": block.labels, "weights": block.weights}
    arrays["ends"] = None if rows.offsets is None else rows.offsets[1:]
    return {name: array for name, array in arrays.items() if array is not None}

"""Rows of `(field, feature, value)` entries, in the two layouts that the backends compute on."""

from dataclasses import dataclass, replace
from typing import Any

from ffm_gpu.utils.arrays import Array, move, namespace

PADDING = -1
"""The feature of a grid cell that holds no entry."""


@dataclass(frozen=True)
class Rows:
    """Entries in C-contiguous arrays that all lie on one device.

    In the **grid** layout a row has at most one entry per field. `features` and `values` have the
    shape (n_rows, n_fields). A cell whose feature is `PADDING` adds nothing to a score or a
    gradient, whatever its value. `values` is None where every value is `unit`.

    In the **sparse** layout row `r` owns the entries `offsets[r]:offsets[r + 1]` of `fields`,
    `features` and `values`, sorted by field. It has no padding and always has `values`.
    """

    features: Array  # int32; a Dataset with larger ids holds int64
    values: Array | None = None  # float32; the oracle normalises into float64
    offsets: Array | None = None  # int64; None in the grid layout
    fields: Array | None = None  # int32; None in the grid layout
    unit: float = 1.0
    repeats: Array | None = None  # See `with_repeats`.
    longest: int | None = None  # The most entries in a sparse row, where known.

    def __len__(self) -> int:
        return len(self.features) if self.offsets is None else len(self.offsets) - 1

    @property
    def is_grid(self) -> bool:
        return self.offsets is None

    @property
    def max_entries(self) -> int:
        """No row has more entries than this."""
        return int(self.features.shape[1] if self.is_grid else self.longest or self.features.size)

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that these rows have, by name."""
        names = ("features", "values", "offsets", "fields", "repeats")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def moved(self, xp: Any) -> "Rows":
        """The same rows in the namespace `xp`."""
        return replace(self, **{name: move(array, xp) for name, array in self.arrays.items()})

    def between(self, start: int, stop: int) -> "Rows":
        """The rows from `start` up to `stop`, sharing these entries."""
        if self.offsets is None:
            return self._pick(slice(start, stop), None)
        offsets = self.offsets[start : stop + 1]
        return self._pick(slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    def take(self, members: Array) -> "Rows":
        """A copy of the rows that `members` lists."""
        if self.offsets is None:
            return self._pick(members, None)
        xp, starts = namespace(members), self.offsets[members]
        lengths = self.offsets[members + 1] - starts
        offsets = running_total(lengths)
        shifts = xp.repeat(starts - offsets[:-1], lengths)
        return self._pick(shifts + xp.arange(len(shifts)), offsets)

    def _pick(self, index: Any, offsets: Array | None) -> "Rows":
        arrays = {name: array[index] for name, array in self.arrays.items() if name != "offsets"}
        return replace(self, **arrays, offsets=offsets)

    def with_longest(self) -> "Rows":
        if self.offsets is None or len(self) == 0:
            return self
        return replace(self, longest=int((self.offsets[1:] - self.offsets[:-1]).max()))

    def entries(self) -> tuple[Array, Array, Array, Array]:
        """`(offsets, fields, features, values)` in the sparse layout, whichever this one is."""
        if not self.is_grid:
            return self.offsets, self.fields, self.features, self.values
        xp = namespace(self.features)
        present = self.features != PADDING
        if present.all():
            n_rows, n_fields = present.shape
            values = xp.full(present.shape, self.unit, "f4") if self.values is None else self.values
            fields = xp.tile(xp.arange(n_fields, dtype=xp.int32), n_rows)
            return n_fields * xp.arange(n_rows + 1), fields, self.features.ravel(), values.ravel()
        features = self.features[present]
        if self.values is None:
            values = xp.full(len(features), self.unit, dtype=xp.float32)
        else:
            values = self.values[present]
        fields = xp.nonzero(present)[1].astype(xp.int32)
        return running_total(present.sum(axis=1)), fields, features, values

    def row_of(self, entry: int) -> int:
        """The row that owns the flat index `entry` of `features`."""
        if self.offsets is None:
            return entry // int(self.features.shape[1])
        return int((self.offsets <= entry).sum()) - 1

    def with_repeats(self) -> "Rows":
        """Mark, in a boolean array shaped like `features`, each later use of a feature in a row.

        SGD divides by the number of *rows* that hold a feature, which is the number of its
        unmarked entries. `repeats` stays None where no row repeats a feature.
        """
        xp = namespace(self.features)
        row_numbers = (
            xp.arange(len(self))[:, None] if self.is_grid else find_row_numbers(self.offsets)
        )
        keys = ((row_numbers << 32) + self.features).ravel()
        order = xp.argsort(keys, kind="stable")
        keys = keys[order]
        repeats = xp.zeros(self.features.shape, dtype=bool)
        repeats.ravel()[order[1:][keys[1:] == keys[:-1]]] = True
        repeats &= self.features != PADDING
        return replace(self, repeats=repeats) if repeats.any() else self


def suits_grid(n_rows: int, n_fields: int, n_entries: int) -> bool:
    """Whether rows without a repeated field are full enough to be cheaper as a grid."""
    return n_rows * n_fields <= 2 * n_entries


def arrange(
    offsets: Array, fields: Array, features: Array, values: Array, n_fields: int | None = None
) -> Rows:
    """Put sparse entries, in any order within their rows, into the layout that suits them.

    A grid gets `n_fields` columns, or as many as the fields need.
    """
    xp = namespace(features)
    if len(features) == 0:
        return Rows(features, values, offsets, fields)
    n_rows, n_fields = len(offsets) - 1, n_fields or int(fields.max()) + 1
    step = _smallest_field_step(offsets, fields)
    if step < 0:
        order = xp.argsort(find_row_numbers(offsets) * n_fields + fields, kind="stable")
        fields, features, values = fields[order], features[order], values[order]
        step = _smallest_field_step(offsets, fields)
    if step == 0 or not suits_grid(n_rows, n_fields, len(features)):
        return Rows(features, values, offsets, fields).with_longest()

    shape = (n_rows, n_fields)
    if n_rows * n_fields == len(features):
        return Rows(features.reshape(shape), None if (values == 1).all() else values.reshape(shape))
    cells = find_row_numbers(offsets) * n_fields + fields
    grid_features = xp.full(shape, PADDING, dtype=features.dtype)
    grid_values = xp.zeros(shape, dtype=values.dtype)
    grid_features.ravel()[cells], grid_values.ravel()[cells] = features, values
    return Rows(grid_features, grid_values)


def running_total(counts: Array) -> Array:
    """`[0, counts[0], counts[0] + counts[1], ...]` as int64."""
    xp = namespace(counts)
    totals = xp.zeros(len(counts) + 1, dtype=xp.int64)
    totals[1:] = xp.cumsum(counts)
    return totals


def find_row_numbers(offsets: Array) -> Array:
    """The row of each entry."""
    xp = namespace(offsets)
    return xp.repeat(xp.arange(len(offsets) - 1), offsets[1:] - offsets[:-1])


def _smallest_field_step(offsets: Array, fields: Array) -> int:
    """Below 0 if some row is out of order, else 0 if some row has a field twice."""
    xp = namespace(fields)
    steps = xp.ones(len(fields) + 1, dtype=fields.dtype)
    xp.subtract(fields[1:], fields[:-1], out=steps[1:-1])
    steps[offsets] = 1
    return int(steps.min())

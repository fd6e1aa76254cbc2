"""Validated rows, with their labels and sample weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.rows import Rows, arrange, running_total
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array, as_array, beside, first, largest, move, namespace
from ffm_gpu.utils.threads import count_threads

Entry = tuple[int, int, float]

_INT32_END, _INT64_END = 2**31, 2**63
_LARGEST_OFFSET = 1e30

PER_ROW = ("labels", "weights", "offset")
"""The arrays of a Dataset that have an item for each row."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Rows of `(field, feature, value)` entries. Build one with a `from_*` method.

    A Dataset lies where its feature ids lay, on the host or on a GPU. It shares memory with the
    arrays that it was built from wherever their type allows, so leave those unchanged.

    Attributes
    ----------
    labels : array of shape (n_rows,), or None
        Classes as -1/+1 or in [0, 1], or regression targets.
    weights : array of shape (n_rows,), or None
        How much each row counts in a loss.
    source : str
        What error messages call these rows, such as a file's name.
    first_row : int
        The number that error messages give the first row.
    offset : array of shape (n_rows,), or None
        What is added to each row's raw score. `with_offset` sets it.
    encoder_id : str or None
        The fingerprint of the encoder that made these rows, if one did. Another encoder's model
        refuses them.
    """

    rows: Rows
    labels: Array | None = None
    weights: Array | None = None
    source: str = "data"
    first_row: int = 0
    offset: Array | None = None
    encoder_id: str | None = None

    @classmethod
    def from_rows(
        cls, rows: Iterable[Iterable[Entry]], labels: Any = None, weights: Any = None
    ) -> "Dataset":
        """Build from lists of `(field, feature, value)`. The other methods are much faster."""
        columns: tuple[list[Any], list[Any], list[Any]] = ([], [], [])
        lengths: list[int] = []
        for row in rows:
            start = len(columns[0])
            try:
                for field, feature, value in row:
                    columns[0].append(field)
                    columns[1].append(feature)
                    columns[2].append(value)
            except (TypeError, ValueError):
                raise DataError(
                    f"row {len(lengths)}: got {row!r:.80}; write a list of (field, feature, value)."
                ) from None
            lengths.append(len(columns[0]) - start)
        offsets = running_total(np.array(lengths, dtype=np.int64))
        return cls.from_entries(offsets, *columns, labels=labels, weights=weights)

    @classmethod
    def from_ids(
        cls, ids: Any, labels: Any = None, weights: Any = None, *, values: Any = None
    ) -> "Dataset":
        """Build from one feature per field: the fastest form.

        `ids` has the shape (n_rows, n_fields) and comes from NumPy, CuPy or any DLPack library.
        Ids are global: two fields that use one id share that feature. `values` has the same
        shape, and defaults to ones.
        """
        ids = _numbers(ids, "ids")
        if ids.ndim != 2:
            raise DataError(f"ids has the shape {ids.shape}; pass (n_rows, n_fields).")
        with beside(ids) as xp:
            place = Rows(ids)
            if values is not None:
                values = _values(_shaped(values, "values", ids.shape, xp), place)
            rows = Rows(_ids(ids, "feature", place, _INT64_END), values)
            return cls._labelled(rows, labels, weights)

    @classmethod
    def from_csr(
        cls, matrix: Any, fields: Any, labels: Any = None, weights: Any = None
    ) -> "Dataset":
        """Build from a SciPy or CuPy sparse matrix. Column `j` is feature `j`, in `fields[j]`."""
        if not hasattr(matrix, "tocsr"):
            raise DataError(f"got a {type(matrix).__name__}; pass a SciPy or CuPy sparse matrix.")
        matrix = matrix.tocsr()
        with beside(matrix.indices) as xp:
            fields = _shaped(fields, "fields", (matrix.shape[1],), xp)
            entries = (matrix.indptr, fields[matrix.indices], matrix.indices, matrix.data)
            return cls.from_entries(*entries, labels=labels, weights=weights)

    @classmethod
    def from_entries(
        cls,
        offsets: Any,
        fields: Any,
        features: Any,
        values: Any,
        labels: Any = None,
        weights: Any = None,
    ) -> "Dataset":
        """Build from flat arrays, of which row `r` owns `offsets[r]:offsets[r + 1]`."""
        features = _numbers(features, "features")
        shape = (features.size,)
        with beside(features) as xp:
            offsets = _offsets(offsets, features.size, xp)
            place = Rows(features, offsets=offsets)
            rows = arrange(
                offsets,
                _ids(_shaped(fields, "fields", shape, xp), "field", place, _INT32_END),
                _ids(_shaped(features, "features", shape, xp), "feature", place, _INT64_END),
                _values(_shaped(values, "values", shape, xp), place),
            )
            return cls._labelled(rows, labels, weights)

    @classmethod
    def _labelled(cls, rows: Rows, labels: Any, weights: Any) -> "Dataset":
        labels, weights = _per_row(labels, "label", rows), _per_row(weights, "weight", rows)
        if weights is not None and (weights < 0).any():
            row = first(weights < 0)
            raise DataError(f"row {row}: the weight is {float(weights[row]):g}; use 0 or more.")
        return cls(rows, labels, weights)

    def with_offset(self, offset: Any) -> "Dataset":
        """These rows with an offset: a number for each, or one for all. None changes nothing."""
        if offset is None:
            return self
        with beside(self.rows.features) as xp:
            offset = _numbers(offset, "offset")
            if offset.ndim == 0:
                offset = xp.full(len(self), float(offset))
            offset = _shaped(offset, "offset", (len(self),), xp).astype(xp.float64, copy=False)
            if (invalid := ~(abs(offset) < _LARGEST_OFFSET)).any():
                row = first(invalid)
                raise DataError(f"row {row}: the offset is {float(offset[row])}; use a finite one.")
        return replace(self, offset=offset)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Dataset(n_rows={self.n_rows}, labelled={self.labels is not None})"

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def per_row(self) -> dict[str, Array]:
        """The arrays of `PER_ROW` that these rows have, by name."""
        return {name: array for name in PER_ROW if (array := getattr(self, name)) is not None}

    @property
    def arrays(self) -> list[Array]:
        return [*self.rows.arrays.values(), *self.per_row.values()]

    @property
    def n_bytes(self) -> int:
        return sum(int(array.nbytes) for array in self.arrays)

    @property
    def n_fields(self) -> int:
        """The largest field plus one."""
        if self.rows.is_grid:
            return int(self.rows.features.shape[1])
        return largest(self.rows.fields) + 1

    @property
    def n_features(self) -> int:
        """The largest feature plus one."""
        return largest(self.rows.features) + 1

    def to(self, device: str) -> "Dataset":
        """These rows on `device`, named as for `FFM`, so that later calls need not copy them."""
        backend = open_backend(device)
        with backend.activate():
            moved = self.moved(backend.xp)
            backend.synchronize()
        return moved

    def moved(self, xp: Any) -> "Dataset":
        return self.converted(lambda array: move(array, xp))

    def converted(self, convert: Callable[[Array], Array]) -> "Dataset":
        """A copy whose arrays have all gone through `convert`."""
        arrays = {name: convert(array) for name, array in self.rows.arrays.items()}
        return self.with_rows(replace(self.rows, **arrays), convert)

    def take(self, members: Array) -> "Dataset":
        """A copy of the rows whose numbers the array `members` lists."""
        return self.with_rows(self.rows.take(members), itemgetter(members))

    def blocks(self, with_entries: bool = True) -> Iterator["Dataset"]:
        """Give this Dataset as one block, so that it can stand in for streamed rows."""
        yield self

    def cut(self, n_bytes: int) -> Iterator["Dataset"]:
        """Views of consecutive rows, with at most about `n_bytes` on average."""
        size = max(1, n_bytes * len(self) // max(1, self.n_bytes))
        for start in range(0, len(self), size):
            rows = self.rows.between(start, start + size)
            part = self.with_rows(rows, itemgetter(slice(start, start + size)))
            yield replace(part, first_row=self.first_row + start)

    def with_rows(self, rows: Rows, convert: Callable[[Array], Array]) -> "Dataset":
        """A copy with `rows`, whose labels, weights and offset have gone through `convert`."""
        return replace(self, rows=rows, **{name: convert(a) for name, a in self.per_row.items()})

    def to_rows(self) -> list[list[Entry]]:
        """The rows as lists of `(field, feature, value)`, each sorted by field."""
        offsets, *columns = (array.tolist() for array in self.rows.moved(np).entries())
        entries = list(zip(*columns, strict=True))
        return [entries[start:end] for start, end in pairwise(offsets)]


def check_dataset(data: object) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(
            f"got a {type(data).__name__}; pass a Dataset, built with Dataset.from_ids, "
            "Dataset.from_csr, Dataset.from_rows or read_libffm."
        )
    return data


def check_encoder(data: object, encoder_id: str | None) -> None:
    """Refuse a Dataset that another encoder made, since its features stand for other values."""
    if encoder_id and isinstance(data, Dataset) and data.encoder_id not in (None, encoder_id):
        raise DataError(
            f"{data.source} was encoded for another model, or for this one before an update "
            "changed its features; encode the table again with this model."
        )


def _numbers(source: Any, name: str) -> Array:
    try:
        array = as_array(source)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} has the type {array.dtype}; encode it as numbers.")
    return array


def _shaped(source: Any, name: str, shape: tuple[int, ...], xp: Any) -> Array:
    array = _numbers(source, name)
    if array.shape != shape:
        raise DataError(f"{name} has the shape {array.shape}; these rows need {shape}.")
    return move(array, xp)


def _offsets(source: Any, n_entries: int, xp: Any) -> Array:
    given = move(_numbers(source, "offsets"), xp)
    if given.dtype.kind in "iu" and given.ndim == 1 and given.size:
        offsets = given.astype(xp.int64)
        if offsets[0] == 0 and offsets[-1] == n_entries and (offsets[1:] >= offsets[:-1]).all():
            return offsets
    raise DataError(f"offsets must be integers that rise from 0 to the {n_entries} entries.")


def _ids(ids: Array, name: str, place: Rows, end: int) -> Array:
    """Check that `ids` are whole numbers in [0, end), and narrow them to int32 if they fit."""
    xp = namespace(ids)
    if ids.size == 0:
        return move(ids, xp, xp.int32)
    ids = move(ids, xp)
    if ids.dtype.kind == "f":
        # Beyond its mantissa, a float may stand for a neighbouring id.
        end = min(end, 2 ** (np.finfo(ids.dtype).nmant + 1))
        top = float(ids.max()) if (xp.floor(xp.abs(ids)) == ids).all() else end
    else:
        # Read as unsigned, a negative id is a huge one, so one pass finds both faults.
        end = min(end, 2 ** (8 * ids.itemsize - (ids.dtype.kind == "i")))
        top = largest(ids.view(ids.dtype.str.replace("i", "u")), count_threads(None))
    if top >= end:
        entry = first((ids < 0) | (ids >= float(end)) | (xp.floor(ids) != ids))
        raise DataError(
            f"row {place.row_of(entry)}: got the {name} {ids.ravel()[entry]}; "
            f"use an integer from 0 to {end - 1}."
        )
    return move(ids, xp, xp.int32 if top < _INT32_END else xp.int64)


def _values(given: Array, place: Rows) -> Array:
    xp = namespace(given)
    with np.errstate(over="ignore"):
        values = move(given, xp, xp.float32)
    finite = xp.isfinite(values)
    if not finite.all():
        entry = first(~finite)
        raise DataError(
            f"row {place.row_of(entry)}: got the value {float(given.ravel()[entry]):g}; "
            "use a finite number below 3.4e38, or leave the entry out."
        )
    return values


def _per_row(source: Any, name: str, rows: Rows) -> Array | None:
    if source is None:
        return None
    xp = namespace(rows.features)
    array = _shaped(source, f"{name}s", (len(rows),), xp).astype(xp.float64, copy=False)
    finite = xp.isfinite(array)
    if not finite.all():
        row = first(~finite)
        raise DataError(f"row {row}: the {name} is {float(array[row])}; use a finite number.")
    return array

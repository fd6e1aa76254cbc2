"""Sparse matrices, whose columns are features already."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.encoding.fields import Masking
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.utils.arrays import as_array, move


class FieldMap:
    """Takes the place of an `Encoder`: column `j` is the feature `j`, in the field `fields[j]`."""

    def __init__(self, fields: Any) -> None:
        given = move(as_array(fields), np)
        if given.ndim != 1 or given.dtype.kind not in "iu" or (given < 0).any():
            raise SettingError(
                f"fields is {fields!r:.60}; pass an integer from 0 for each column of the matrix."
            )
        self.fields = given.astype(np.int64)

    def widen(self, fields: Any) -> "FieldMap":
        """The map for a matrix that may have new columns after the old ones."""
        wider = FieldMap(fields)
        if not np.array_equal(wider.fields[: len(self.fields)], self.fields):
            raise SettingError(
                "fields differs from what the model was made with; "
                "add new columns only at the end, or call fit to start afresh."
            )
        return wider

    def transform(self, matrix: Any, labels: Any = None, weights: Any = None) -> Dataset:
        if not hasattr(matrix, "tocsr"):
            raise DataError(
                "X is not sparse, but this model is for sparse matrices; "
                "pass one of SciPy or CuPy, or fit on a table and leave fields out."
            )
        if matrix.shape[1:] != self.fields.shape:
            raise DataError(
                f"X has {matrix.shape[-1]} features, but fields has {len(self.fields)}; "
                "give one field for each column."
            )
        return replace(Dataset.from_csr(matrix, self.fields, labels, weights), source="X")

    def transform_blocks(
        self, blocks: Iterable[TableBlock], masking: Masking | None = None
    ) -> Iterator[Dataset]:
        """No value is unseen, so training rows are like any others."""
        for block in blocks:
            yield self.transform(block.table, block.labels, block.weights).with_offset(block.offset)

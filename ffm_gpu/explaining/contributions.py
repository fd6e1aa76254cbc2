"""Each row's raw score as an exact sum over fields, or over pairs of fields.

It is computed on the host, a block of rows at a time. A GPU sends the weights that a block uses.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from ffm_gpu.backends.base import QUAD
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.errors import OutOfMemoryError
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.scoring.datasets import (
    check_offset,
    find_pair_scales,
    prepare_rows,
    score_unknown_fields,
)
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.jit import compiled
from ffm_gpu.utils.limits import free_memory
from ffm_gpu.utils.threads import run_spans

_BLOCK_NUMBERS = 2**20  # of the pairs' terms, or of the entries, in a block
_MIN_ROWS_PER_THREAD = 256


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Float64 NumPy arrays on the scale of the raw score, which is both of these sums:

        base + by_field.sum(axis=1)
        base + linear.sum(axis=1) + by_pair.sum(axis=1)

    Attributes
    ----------
    fields : list of str
        The names of a table's columns, or else the fields' ids.
    base : array of shape (n_rows,)
        What belongs to no field: the bias, any offset, and any correction for negative sampling.
    by_field : array of shape (n_rows, n_fields)
        A field's linear term, the pairs inside it, and half of each pair with another field.
    linear : array of shape (n_rows, n_fields)
    by_pair : array of shape (n_rows, n_pairs), or None
        Its columns are named by `pairs`.
    """

    fields: list[str]
    base: Array
    linear: Array
    by_field: Array
    by_pair: Array | None

    def __repr__(self) -> str:
        return f"Explanation(n_rows={len(self.base)}, n_fields={len(self.fields)})"

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The pairs of fields: each with itself, and then with each later field."""
        firsts, seconds = list_pairs(len(self.fields))
        return [(self.fields[f], self.fields[g]) for f, g in zip(firsts, seconds, strict=True)]

    @property
    def raw(self) -> Array:
        """Each row's logit or regression value."""
        return self.base + self.by_field.sum(axis=1)


def explain(
    model: Any, rows: Any, *, by_pair: bool = False, offset: Any = None, label: Any = None
) -> Explanation:
    """Split each row's raw score among its fields, exactly.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    rows : Dataset, or what the estimator predicts on
    by_pair : bool, default=False
        Also keep each pair of fields' term. That takes `4 * n_fields**2` bytes a row.
    offset : optional
        As for `predict`.
    label : optional
        Of several classes, the one whose logit is split.
    """
    pipeline = Pipeline.of(model)
    data, n_fields = pipeline.encode(rows, offset), pipeline.model.n_fields
    check_offset(pipeline.model.state, data, pipeline.offset)
    pipeline = pipeline.select_class(label)
    _check_memory(data.n_rows, n_fields, by_pair)
    explainer, terms = Explainer(pipeline, data), Terms.zeros(data.n_rows, n_fields, by_pair)
    for block in explainer.list_blocks():
        explainer.write_terms(block, Terms(*(part[block] for part in terms)))

    state = pipeline.model.state
    with pipeline.model.backend.activate():
        base = np.full(data.n_rows, state.bias + pipeline.shift)
        base += 0 if data.offset is None else move(data.offset, np)
        if (unknown := score_unknown_fields(state, pipeline.model.backend, data)) is not None:
            base += state.scale.spread * move(unknown, np)
    pairs = terms.by_pair if by_pair else None
    return Explanation(pipeline.name_fields(), base, terms.linear, terms.by_field, pairs)


def _check_memory(n_rows: int, n_fields: int, by_pair: bool) -> None:
    needed = 8 * n_rows * (2 * n_fields + by_pair * _count_pairs(n_fields))
    if needed > 2**26 and needed > (free := free_memory()):
        raise OutOfMemoryError(
            f"Explaining {n_rows:,} rows needs {needed / 1e9:,.2f} GB, but {free / 1e9:,.2f} GB "
            "are free; pass fewer rows at a time, or use measure_importance for a summary."
        )


class Terms(NamedTuple):
    """Float64 arrays with a line for each row. Pairs are in the order of `list_pairs`."""

    linear: Array  # (n_rows, n_fields)
    by_field: Array  # (n_rows, n_fields)
    by_pair: Array  # (n_rows, n_pairs); it has no columns where pairs are not wanted

    @classmethod
    def zeros(cls, n_rows: int, n_fields: int, with_pairs: bool) -> "Terms":
        widths = n_fields, n_fields, _count_pairs(n_fields) if with_pairs else 0
        return cls(*(np.zeros((n_rows, width)) for width in widths))


def _count_pairs(n_fields: int) -> int:
    return n_fields * (n_fields + 1) // 2


def list_pairs(n_fields: int) -> tuple[Array, Array]:
    """The two fields of each pair: (0, 0), (0, 1), ..., (1, 1), (1, 2), ..."""
    return np.triu_indices(n_fields)


class Explainer:
    """Computes the terms of the rows of `data`."""

    def __init__(self, pipeline: Pipeline, data: Dataset) -> None:
        self._state, self._backend = pipeline.model.state, pipeline.model.backend
        with self._backend.activate():
            self._rows = prepare_rows(self._state, self._backend, data).moved(np)
            self._pair_scales = find_pair_scales(self._state, data, np)

    def list_blocks(self) -> Iterator[slice]:
        n_rows, n_fields = len(self._rows), self._state.weights.layout.n_fields
        row_numbers = max(_count_pairs(n_fields), self._rows.features.size // max(1, n_rows))
        size = max(1, _BLOCK_NUMBERS // row_numbers)
        return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))

    def write_terms(self, block: slice, terms: Terms) -> None:
        """Write the terms of one of the blocks into the zeros of `terms`."""
        offsets, fields, features, values = self._rows.between(block.start, block.stop).entries()
        table, features = self._fetch(features)
        entries = offsets, fields, features, values.astype(np.float64)
        layout, spread = self._state.weights.layout, float(self._state.scale.spread)
        geometry = layout.stride, layout.stride if layout.field_aware else 0, spread
        n_rows, max_fields = len(offsets) - 1, min(layout.n_fields, int(np.diff(offsets).max()))

        def write_span(start: int, stop: int) -> None:
            present, inner = np.empty(max_fields, dtype=np.int64), np.empty(max_fields)
            scratch = present, inner, np.empty((max_fields, layout.tail))
            _write_terms(table, *geometry, *entries, *scratch, *terms, start, stop)

        n_threads = max(1, min(self._backend.n_threads, n_rows // _MIN_ROWS_PER_THREAD))
        run_spans(write_span, n_rows, n_threads)
        if self._pair_scales is not None:
            scales = self._pair_scales[block, None]
            terms.by_field[...] = terms.linear + (terms.by_field - terms.linear) * scales
            terms.by_pair[...] *= scales

    def _fetch(self, features: Array) -> tuple[Array, Array]:
        """A host table with these features' weights, and each one's place in it, as int32."""
        table, xp = self._state.weights.table, self._backend.xp
        if xp is not np:
            used, features = np.unique(features, return_inverse=True)
            with self._backend.activate():
                table = move(table[move(used, xp)], np)
        return table, features.astype(np.int32, copy=False)


@partial(compiled, fastmath={"contract", "reassoc"})
def _write_terms(
    table: Array,
    stride: int,
    spacing: int,
    spread: float,
    offsets: Array,
    fields: Array,
    features: Array,
    values: Array,
    present: Array,
    inner: Array,
    pools: Array,
    linear: Array,
    by_field: Array,
    by_pair: Array,
    start: int,
    stop: int,
) -> None:
    """Pool each field's entries, `P[f, g] = sum_{a in f} x_a V[j_a, g]`.

    Two fields then add `<P[f, g], P[g, f]>`, half of it to each. Inside a field, an entry pairs
    with the pool of the entries before it. For each of a row's fields in turn, `present` holds its
    number, `inner` the sum of the pairs inside it, and `pools` its `P[f]`. The vectors for two
    neighbouring fields start `spacing` apart, which is 0 where all fields share one.
    """
    n_fields, tail = linear.shape[1], pools.shape[1]
    for row in range(start, stop):
        last = -1
        for entry in range(offsets[row], offsets[row + 1]):
            field, feature, value = fields[entry], features[entry], values[entry]
            if last < 0 or present[last] != field:
                last += 1
                present[last], inner[last] = field, 0.0
                for column in range(tail):
                    pools[last, column] = value * table[feature, column]
            else:
                for column in range(field * spacing, field * spacing + stride):
                    inner[last] += value * table[feature, column] * pools[last, column]
                for column in range(tail):
                    pools[last, column] += value * table[feature, column]
            linear[row, field] += spread * value * table[feature, tail]

        for a in range(last + 1):
            f = present[a]
            first_pair = f * n_fields - f * (f + 1) // 2  # The pair (f, g) lies `g` further on.
            share = linear[row, f] + spread * inner[a]
            if by_pair.shape[1]:
                by_pair[row, first_pair + f] = spread * inner[a]
            for b in range(a + 1, last + 1):
                g = present[b]
                term = spread * _dot(pools, a, g * spacing, b, f * spacing, stride)
                share += term / 2
                by_field[row, g] += term / 2
                if by_pair.shape[1]:
                    by_pair[row, first_pair + g] = term
            by_field[row, f] += share


@njit(inline="always")
def _dot(pools: Array, a: int, start_a: int, b: int, start_b: int, stride: int) -> float:
    """The inner product of two vectors in `pools`, a quad at a time.

    The columns are unsigned, which spares the test for a negative index.
    """
    total = 0.0
    for quad in range(0, stride, QUAD):
        for lane in range(QUAD):
            left, right = np.uint64(start_a + quad + lane), np.uint64(start_b + quad + lane)
            total += pools[a, left] * pools[b, right]
    return total

"""Rank a catalogue, which is a Dataset that is ranked again and again, by matrix products.

Where no field spans both sides, a score is a term of the context, a term of the candidate, and

    sum_{a in candidate} x_a <V[j_a, context's fields], Q[f_a]>

with `Q[f]` the context's vectors toward the field `f`, summed by their own fields. The candidates'
terms are computed once. A call takes that inner product once for each distinct feature, and so
reads far less than it would with a whole vector for each candidate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_intdigest

from ffm_gpu.backends.rows import Rows, find_row_numbers, running_total
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, on_gpu

ReadRecords = Callable[[Array], Array]
"""Gives the table's rows for some features, of which the last is the bias's."""

_FEWEST_ROWS = 5000  # Of fewer, the calls of NumPy cost more than they save.
_CALLS_TO_WAIT = 8  # To prepare takes about as long as so many plain calls.
_MOST_NUMBERS = 2**26


def _scale(state: State, rows: Rows) -> tuple[Array, Array]:
    """Each row's squared length, and the values as they are in a row that is scored alone."""
    offsets, _, _, values = rows.entries()
    owners, values = find_row_numbers(offsets), values.astype(float)
    squares = np.bincount(owners, values**2, len(rows))
    if state.settings.normalize:
        values /= np.sqrt(np.where(squares > 0, squares, 1))[owners]
    return squares, values.astype(np.float32)


@dataclass(frozen=True)
class Catalogue:
    fields: Array  # those that the candidates have
    others: Array  # those that a context may have
    vectors: list[Array]  # for each of `fields`, its distinct features' vectors toward `others`
    matrix: Any  # sparse: each candidate's values of all those features
    squares: Array  # one for all, if they are alike
    linear: Array  # The terms of each candidate alone.
    pairs: Array

    @classmethod
    def of(
        cls, state: State, read_records: ReadRecords, rows: Rows, scores: Array
    ) -> "Catalogue | None":
        """`rows` are sparse, have the model's own ids or `PADDING`, and alone give these `scores`.

        None if it would take too much memory.
        """
        from scipy.sparse import csr_array  # It is slow to import.

        layout, (squares, values) = state.weights.layout, _scale(state, rows)
        offsets, fields, features, _ = rows.entries()
        is_known = (fields >= 0) & (features >= 0)
        keys = (fields[is_known].astype(np.int64) << 32) + features[is_known]
        keys, places = np.unique(keys, return_inverse=True)
        if not 0 < len(keys) * layout.width <= _MOST_NUMBERS:
            return None
        matrix = csr_array((values[is_known], places, running_total(is_known)[offsets]))

        fields, starts = np.unique(keys >> 32, return_index=True)
        others = np.setdiff1d(np.arange(layout.n_fields), fields) if layout.field_aware else fields
        records = read_records(np.append(keys % 2**32, layout.n_features))
        vectors = replace(layout, n_features=len(keys)).factors(records)[:, others]
        vectors = np.ascontiguousarray(vectors).reshape(len(keys), -1)
        linear = matrix @ records[:-1, layout.tail]
        pairs = scores - records[-1, layout.tail] - linear
        squares = squares[:1] if (squares == squares[0]).all() else squares
        return cls(fields, others, np.split(vectors, starts[1:]), matrix, squares, linear, pairs)

    def score(self, state: State, read_records: ReadRecords, context: Rows) -> Array | None:
        """`context` is one row, as for `of`. None if it has one of the candidates' fields."""
        layout, (squares, values) = state.weights.layout, _scale(state, context)
        _, fields, features, _ = context.entries()
        is_known = (fields >= 0) & (features >= 0)
        fields, values = fields[is_known], values[is_known]
        is_in_field = self.others[:, None] == fields
        if is_in_field.sum() < len(fields):
            return None
        records = read_records(np.append(features[is_known], layout.n_features))
        vectors = replace(layout, n_features=len(fields)).factors(records) * values[:, None, None]
        bias, linear = records[-1, layout.tail], records[:-1, layout.tail] @ values
        toward_each = vectors.take(fields, axis=1)
        products = np.einsum("abk,bak->ab", toward_each, toward_each)
        np.fill_diagonal(products, 0)
        pairs = products.sum() / 2

        queries = is_in_field.astype(np.float32) @ vectors.transpose(1, 0, 2)[self.fields]
        terms = np.concatenate([v @ q.ravel() for v, q in zip(self.vectors, queries, strict=True)])
        between = self.matrix @ terms
        # In a joined row, each side's values shrink by its share of the length.
        own = shared = np.float32(1)
        if state.settings.normalize:
            total = (self.squares + squares).clip(np.finfo(float).tiny)
            own, shared = (np.sqrt(part / total).astype("f4") for part in (self.squares, squares))
        of_context = bias + shared * (linear + shared * pairs)
        return of_context + own * (self.linear + own * self.pairs + shared * between)


class Catalogues:
    """Those of one model, for as long as their Datasets live. Its weights must not change."""

    def __init__(self, read_records: ReadRecords) -> None:
        self.read_records = read_records
        self._kept = WeakKeyDictionary[Dataset, tuple[list[int], Catalogue | int | None]]()

    def find(self, data: Dataset, prepare: Callable[[], Catalogue | None]) -> Catalogue | None:
        """Counts the calls with `data`, until it is worth preparing."""
        if len(data) < _FEWEST_ROWS or on_gpu(data.rows.features):
            return None
        # Its arrays may be the user's, who can write to them.
        digests = [xxh3_64_intdigest(array) for array in data.rows.arrays.values()]
        earlier, kept = self._kept.get(data, (None, 0))
        kept = kept if earlier == digests else 0
        if isinstance(kept, int):
            kept = kept + 1 if kept < _CALLS_TO_WAIT else prepare()
            self._kept[data] = digests, kept
        return None if isinstance(kept, int) else kept

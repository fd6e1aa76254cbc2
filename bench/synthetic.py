"""Click logs with Zipf-distributed ids and labels from a planted FFM.

Every draw is a hash of its row and column, and the planted scores are sums that float32 holds
exactly. So NumPy and CuPy give the same rows, and a short log is the start of a longer one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.rows import running_total
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.utils.arrays import Array, namespace
from ffm_gpu.utils.hashing import derive_key, mix

CTR_39 = (
    *(40, 110, 120, 50, 220, 110, 85, 70, 85, 10, 35, 45, 60),
    *(1458, 555, 193949, 138801, 306, 19, 11970, 634, 4, 42646, 5178, 192773, 3175, 27),
    *(11422, 181075, 11, 4654, 2032, 5, 189657, 18, 16, 59697, 86, 45571),
)
"""How many features each field has: 13 binned counts and 26 categories, as in Criteo's log."""

_ZIPF_EXPONENT = 1.1
_FIELD_GAPS = (1, 3)  # Each field interacts with the fields this far ahead, and behind.
_MEAN_LOGIT, _LOGIT_SPREAD = -1.5, 1.5  # About a quarter of the rows click, as in Criteo's log.
_VALUE_STEPS = 64  # Real values are multiples of 1 / 64, up to 2.
_HOST_CELLS, _DEVICE_CELLS = 2**17, 2**24  # Drawn at a time: a cache's worth, or 2 GB at most.
_RANKS, _ORDER, _VALUES, _PRESENCE, _WEIGHTS, _CLICKS = range(6)


class _Tables(NamedTuple):
    fields: Array  # (n_columns, 1)
    bounds: Array  # (n_features,) field << 32, plus the share of ranks up to here in 32 bits
    features: Array  # (n_features,) the id at each rank
    weights: Array  # (n_terms, n_features) of -1, 0 and 1, by rank


@dataclass(frozen=True)
class ClickLog:
    """An endless log. A row has `entries_per_field` columns for each field."""

    field_sizes: tuple[int, ...]
    entries_per_field: int = 1
    presence: float = 1.0  # The chance that a column holds an entry.
    real_values: bool = False
    fields_per_column: int = 1  # More than 1 deals each column's features out to so many fields.

    def take(self, n_rows: int, xp: Any = np, start: int = 0) -> Dataset:
        """`n_rows` labelled rows from row `start` on, in the namespace `xp`."""
        tables = _Tables(*map(xp.asarray, self._tables))
        shape = (n_rows, len(tables.fields))
        ids, labels = xp.empty(shape, dtype=xp.int32), xp.empty(n_rows)
        values = xp.empty(shape, dtype=xp.float32) if self._has_values else None
        mean, spread = self._moments

        step = (_HOST_CELLS if xp is np else _DEVICE_CELLS) // shape[1]
        for first in range(0, n_rows, step):
            last = min(first + step, n_rows)
            rows = xp.arange(start + first, start + last).astype(xp.uint64)
            ranks, drawn_values, scores = self._draw(tables, rows)
            logits = _MEAN_LOGIT + (scores - mean) * (_LOGIT_SPREAD / spread)
            labels[first:last] = _bits(_CLICKS, rows) < 2.0**32 / (1 + xp.exp(-logits))
            ids[first:last] = tables.features[ranks].T
            if values is not None:
                values[first:last] = drawn_values.T

        if values is None:
            return Dataset.from_ids(ids, labels)
        present = values != 0
        fields = tables.fields.ravel()[xp.nonzero(present)[1]] * self.fields_per_column
        fields += ids[present] % self.fields_per_column
        offsets = running_total(present.sum(axis=1))
        return Dataset.from_entries(offsets, fields, ids[present], values[present], labels)

    @property
    def _has_values(self) -> bool:
        is_grid = self.entries_per_field == self.fields_per_column == 1
        return self.real_values or self.presence < 1 or not is_grid

    def _draw(self, tables: _Tables, rows: Array) -> tuple[Array, Array, Array]:
        """Ranks and values of the shape (n_columns, n_rows), and each row's planted score."""
        xp = namespace(rows)
        n_columns = len(tables.fields)
        cells = rows * xp.uint64(n_columns) + xp.arange(n_columns).astype(xp.uint64)[:, None]
        keys = (tables.fields << 32) + _bits(_RANKS, cells)
        ranks = xp.searchsorted(tables.bounds, keys, side="right")

        values = xp.ones(cells.shape, dtype=xp.float32)
        if self.real_values:
            values[...] = (_bits(_VALUES, cells) % (2 * _VALUE_STEPS) + 1) / _VALUE_STEPS
        if self.presence < 1:
            values *= _bits(_PRESENCE, cells) < self.presence * 2.0**32

        scores, *factors = (weights[ranks] * values for weights in tables.weights)
        for gap, ahead, behind in zip(_FIELD_GAPS, factors[::2], factors[1::2], strict=True):
            scores += 2 * ahead * xp.roll(behind, -gap * self.entries_per_field, axis=0)
        return ranks, values, scores.sum(axis=0).astype(xp.float64)

    @cached_property
    def _tables(self) -> _Tables:
        fields = np.arange(len(self.field_sizes))
        owners = np.repeat(fields, self.field_sizes)
        masses = [np.cumsum(np.arange(1, n + 1) ** -_ZIPF_EXPONENT) for n in self.field_sizes]
        shares = np.concatenate([mass / mass[-1] for mass in masses])
        counter = np.arange((1 + 2 * len(_FIELD_GAPS)) * len(owners), dtype=np.uint64)
        return _Tables(
            fields=np.repeat(fields, self.entries_per_field)[:, None],
            bounds=(owners << 32) + np.rint(shares * 2**32).astype(np.int64),
            features=np.argsort(
                (owners << 32) + _bits(_ORDER, counter[: len(owners)]), kind="stable"
            ).astype(np.int32),
            weights=(_bits(_WEIGHTS, counter) % 3 - 1).astype(np.int8).reshape(-1, len(owners)),
        )

    @cached_property
    def _moments(self) -> tuple[float, float]:
        """The mean and the standard deviation of the planted score."""
        scores = self._draw(self._tables, np.arange(4096, dtype=np.uint64))[2]
        return float(scores.mean()), float(scores.std())


def _bits(purpose: int, index: Array) -> Array:
    """32 random bits, as int64, for each uint64 in `index`."""
    xp = namespace(index)
    key = xp.asarray(np.array(derive_key(0, purpose), dtype=np.uint64))
    return (mix(key, index) >> np.uint64(32)).view(xp.int64)

"""The encoder: fitted on one table, it turns any like table into a Dataset."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar, get_args

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.counter import mix
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding.columns import Column, Entries
from ffm_gpu.encoding.fields import RARE, Field, Limits
from ffm_gpu.encoding.roles import Role
from ffm_gpu.encoding.table import Table
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.rows import Rows, running_total
from ffm_gpu.settings import MAX_FEATURES, check_integer
from ffm_gpu.threads import count_threads

T = TypeVar("T")
U = TypeVar("U")

_BLOCK_ROWS = 2**16  # A block's arrays stay in the cache, and bound the working memory.
_FEWEST_ROWS_FOR_THREADS = 2**14
_FEWEST_ROWS_TO_JUDGE = 50


class Encoder:
    """Turns the columns of a table into fields, and their values into features.

    A table is a pandas, Polars or Arrow table, a dict of columns, a list of dicts or a 2-D array.
    Columns match by name and values by value, so the types and the order of columns may change.

    Parameters
    ----------
    roles : dict, optional
        Maps a column's name, or an array's column number, to its role. The other columns get the
        role that suits what they hold.

        - "category": a feature for each frequent value, and one for all rare and unseen ones.
        - "hash": `hash_size` features, shared by hashing. It bounds the size of the model.
        - "integer": a feature for each frequent value, and bins for the rest. It suits both ids
          and counts.
        - "bins": quantile bins. "log": bins of floor(ln(x)^2), for counts with a long tail.
        - "value": one feature, times the standardised number. It suits a linear effect.
        - "time": a field each for the day, the month, the weekday and the hour.
        - "list": several categories a row, given as lists or as text such as "a|b".
        - "ignore".
    min_count : int, default=10
        A value is frequent if this many training rows hold it. Raise it to shrink the model, or if
        validation loss turns up after one epoch.
    n_bins : int, default=32
        The most quantile bins in a field. Small tables get fewer.
    hash_size : int, default=65536
    n_jobs : int, optional
        Threads; all cores by default. The result does not depend on it.

    Attributes
    ----------
    names : list of str
        All columns of the training table, in order.
    columns : dict
        The fitted form of each column that is not ignored.
    """

    def __init__(
        self,
        roles: Mapping[Any, Role] | None = None,
        min_count: int = 10,
        n_bins: int = 32,
        hash_size: int = 2**16,
        n_jobs: int | None = None,
    ) -> None:
        self.roles = _check_roles({} if roles is None else roles)
        self.limits = Limits(
            check_integer("min_count", min_count),
            check_integer("n_bins", n_bins, least=2),
            check_integer("hash_size", hash_size, most=MAX_FEATURES),
        )
        self.n_jobs = n_jobs
        self.names: list[str] = []
        self.named = True
        self.columns: dict[str, Column] = {}

    def __repr__(self) -> str:
        return f"Encoder(n_fields={len(self.fields)}, n_features={self.n_features})"

    @property
    def fields(self) -> list[tuple[str, Field]]:
        """Each field in order, with a name such as "carrier" or "date.weekday"."""
        return [
            (f"{name}.{part}" if part else name, field)
            for name, column in self.columns.items()
            for part, field in column.fields.items()
        ]

    @property
    def starts(self) -> Array:
        """Field `f` owns the features from `starts[f]` to `starts[f + 1]`, exclusive."""
        return running_total(np.array([field.n_features for _, field in self.fields], np.int64))

    @property
    def n_features(self) -> int:
        return int(self.starts[-1])

    def fit(self, table: Any) -> "Encoder":
        """Learn each column's role, vocabulary and bins, afresh."""
        table = Table.of(table)
        table.require(list(self.roles))
        names = [name for name in table.columns if self.roles.get(name) != "ignore"]
        if not (names and table.n_rows):
            lacking = "rows" if names else "columns to learn from"
            raise DataError(f"{table.source} has no {lacking}; training needs at least one.")

        def fit_column(name: str) -> Column:
            with table.blame(name):
                return Column.fit(table.cells(name), self.roles.get(name), self.limits)

        self.columns = dict(zip(names, self._map(fit_column, names, table), strict=True))
        self.names, self.named = list(table.columns), table.named
        check_integer("n_features", self.n_features, most=MAX_FEATURES)
        return self

    def fit_transform(
        self, table: Any, labels: Any = None, weights: Any = None, random_state: int = 0
    ) -> Dataset:
        """`fit`, and give the rows to train on.

        Unlike `transform`, this passes a few random cells off as unseen, so that the model learns
        what to make of an unseen value even in a column whose training values are all frequent.
        """
        table = Table.of(table)
        seed = check_integer("random_state", random_state, least=0)
        return self.fit(table)._encode(table, labels, weights, seed)

    def transform(self, table: Any, labels: Any = None, weights: Any = None) -> Dataset:
        """The rows to validate on or to score. Columns that training did not use are ignored."""
        table = self.match(table)
        data = self._encode(table, labels, weights, seed=None)
        if table.n_rows >= _FEWEST_ROWS_TO_JUDGE:
            self._warn_of_strangers(data)
        return data

    def match(self, table: Any, owner: str = "Encoder") -> Table:
        """`table`, checked to hold the training columns under their names."""
        if not self.columns:
            raise SettingError("This Encoder is not fitted; call fit first.")
        table = Table.of(table)
        if not (table.named and (self.named or set(self.names) <= set(table.columns))):
            table = replace(table.by_position(self.names, self.named, owner), named=True)
        table.require(list(self.columns))
        return table

    def measure_rare_shares(self, data: Dataset) -> Array:
        """For each field, the share of its entries in `data` that are rare or unseen."""
        rows, rare = data.rows, self.starts[:-1] + RARE
        if rows.is_grid:
            shares = (rows.features == rare).sum(axis=0) / max(1, len(rows))
        else:
            n_rare = np.bincount(rows.fields[rows.features == rare[rows.fields]], None, len(rare))
            shares = n_rare / np.bincount(rows.fields, None, len(rare)).clip(1)
        return shares * [field.method != "hash" for _, field in self.fields]

    def _warn_of_strangers(self, data: Dataset) -> None:
        """A column of nothing but unseen values is more often a mistake than news."""
        fields, starts, rows = self.fields, self.starts, data.rows
        end = None if rows.is_grid else rows.offsets[_FEWEST_ROWS_TO_JUDGE]
        head = rows.features[: end or _FEWEST_ROWS_TO_JUDGE]
        n_rare = np.bincount(starts.searchsorted(head[np.isin(head, starts)]), None, len(fields))
        suspects = [
            place
            for place in np.flatnonzero(n_rare >= _FEWEST_ROWS_TO_JUDGE)
            if fields[place][1].rare_share < 0.5 and "." not in fields[place][0]
        ]
        shares = self.measure_rare_shares(data) if suspects else []
        for place in suspects:
            if shares[place] == 1:
                warnings.warn(
                    f"{data.source} column {fields[place][0]!r}: every value is rare or unseen in "
                    "training; check that they are written as they were there.",
                    stacklevel=3,
                )

    def _encode(self, table: Table, labels: Any, weights: Any, seed: int | None) -> Dataset:
        cells = {name: table.cells(name) for name in self.columns}
        starts = self.starts[:-1].astype(np.int32)
        columns = self.columns.values()
        is_grid = not any(column.is_list for column in columns)
        shape = (table.n_rows if is_grid else 0, len(starts))
        features = np.empty(shape, dtype=np.int32)
        has_sizes = any(column.role == "value" for column in columns)
        sizes = np.ones(shape, dtype=np.float32) if has_sizes else None

        def encode_block(start: int) -> Rows | None:
            block = slice(start, start + _BLOCK_ROWS)
            entries: list[Entries] = []
            keys = mix(np.uint64(seed or 0), np.arange(len(cells), dtype=np.uint64) + (start << 16))
            for (name, column), key in zip(self.columns.items(), keys.tolist(), strict=True):
                training = None if seed is None else (table.n_rows, key)
                with table.blame(name, start):
                    entries += column.encode(cells[name][block], training)
            if not is_grid:
                return _interleave(entries, starts)
            np.add(np.stack([field.slots for field in entries]).T, starts, out=features[block])
            for place, field in enumerate(entries):
                if sizes is not None and field.sizes is not None:
                    sizes[block, place] = field.sizes
            return None

        blocks = self._map(encode_block, range(0, table.n_rows, _BLOCK_ROWS), table)
        pieces = [piece for piece in blocks if piece is not None]
        rows = _join(pieces) if pieces else Rows(features, sizes)
        return replace(Dataset._labelled(rows, labels, weights), source=table.source)

    def _map(self, task: Callable[[T], U], items: Iterable[T], table: Table) -> list[U]:
        if table.n_rows < _FEWEST_ROWS_FOR_THREADS:
            return list(map(task, items))
        with ThreadPoolExecutor(count_threads(self.n_jobs)) as pool:
            return list(pool.map(task, items))


def _interleave(entries: list[Entries], starts: Array) -> Rows:
    """The sparse rows that hold each field's entries in turn."""
    n_singles = sum(field.lengths is None for field in entries)
    lengths = n_singles + np.sum([f.lengths for f in entries if f.lengths is not None], axis=0)
    offsets = running_total(lengths)
    features, fields = (np.empty(offsets[-1], dtype=np.int32) for _ in range(2))
    sizes, ends = np.ones(offsets[-1], dtype=np.float32), offsets[:-1]
    for number, field in enumerate(entries):
        places = ends
        if field.lengths is not None:
            shifts = ends - running_total(field.lengths)[:-1]
            places = np.repeat(shifts, field.lengths) + np.arange(len(field.slots))
        features[places], fields[places] = field.slots + starts[number], number
        if field.sizes is not None:
            sizes[places] = field.sizes
        ends = ends + (1 if field.lengths is None else field.lengths)
    return Rows(features, sizes, offsets, fields)


def _join(pieces: list[Rows]) -> Rows:
    lengths = np.concatenate([np.diff(piece.offsets) for piece in pieces])
    features, sizes, fields = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("features", "values", "fields")
    )
    return Rows(features, sizes, running_total(lengths), fields, longest=int(lengths.max()))


def _check_roles(roles: Mapping[Any, Role]) -> dict[str, Role]:
    if not isinstance(roles, Mapping):
        raise SettingError(f"roles is {roles!r:.60}; pass a dict such as {{'user': 'hash'}}.")
    for name, role in roles.items():
        if role not in get_args(Role):
            raise SettingError(
                f"The role of {name!r} is {role!r}; use one of {', '.join(get_args(Role))}."
            )
    return {str(name).strip(): role for name, role in roles.items()}

"""The encoder: fitted on one table, it turns any like table into a Dataset."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding.assembly import GridAssembly, SparseAssembly
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.fields import Draw, Field
from ffm_gpu.encoding.learning import Learner, Limits
from ffm_gpu.encoding.roles import Role
from ffm_gpu.encoding.table import Table
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.rows import Rows, running_total
from ffm_gpu.settings import MAX_FEATURES, check_integer
from ffm_gpu.threads import count_threads

T = TypeVar("T")
U = TypeVar("U")

_BLOCK_ROWS = 50_000  # A block's arrays stay in the cache, and bound the working memory.
_FEWEST_ROWS_FOR_THREADS = 2**14
_MOST_THREADS = 8  # In `fit`, each holds a whole column's values.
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
    min_count : int or "auto", default="auto"
        A value is frequent if this many training rows hold it. Raise it to shrink the model.
        "auto" is 3, or 10 from 100,000 rows on.
    n_bins : int, default=32
        The most quantile bins in a field. Small tables get fewer.
    n_coarse_bins : int or "auto", default="auto"
        Gives each number a second entry, in one of this many wide bins, so that neighbouring values
        learn from each other. That helps small tables, but slows training; 0 turns it off.
        "auto" is 8, or 0 from 100,000 rows on.
    hash_size : int, default=65536
    n_jobs : int, optional
        Threads; all cores by default, up to 8. The result does not depend on it.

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
        min_count: int | Literal["auto"] = "auto",
        n_bins: int = 32,
        n_coarse_bins: int | Literal["auto"] = "auto",
        hash_size: int = 2**16,
        n_jobs: int | None = None,
    ) -> None:
        self.roles = _check_roles({} if roles is None else roles)
        self.limits = Limits(min_count, n_bins, n_coarse_bins, hash_size)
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

    def fit(self, table: Any, labels: Any = None, weights: Any = None) -> "Encoder":
        """Learn each column's role, vocabulary and bins, afresh.

        `labels` are numbers. They show which integer columns are measures, whose values do better
        in bins than as features of their own. `weights` that are all whole count as repeated rows.
        """
        table = Table.of(table)
        table.require(list(self.roles))
        names = [name for name in table.columns if self.roles.get(name) != "ignore"]
        if not (names and table.n_rows):
            lacking = "rows" if names else "columns to learn from"
            raise DataError(f"{table.source} has no {lacking}; training needs at least one.")
        no_entries = Rows(np.empty((table.n_rows, 0), dtype=np.int32))
        learner = Learner(self.limits, _make_dataset(no_entries, table, labels, weights))

        def fit_column(name: str) -> Column:
            with table.blame(name):
                return Column.fit(table.cells(name), self.roles.get(name), learner)

        self.columns = dict(zip(names, self._map(fit_column, names, table), strict=True))
        self.names, self.named = list(table.columns), table.named
        check_integer("n_features", self.n_features, most=MAX_FEATURES)
        self._warn_of_words(table)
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
        rows, _ = self.fit(table, labels, weights)._encode(table, seed)
        return _make_dataset(rows, table, labels, weights)

    def transform(self, table: Any, labels: Any = None, weights: Any = None) -> Dataset:
        """The rows to validate on or to score. Columns that training did not use are ignored."""
        table = self.match(table)
        rows, rare_shares = self._encode(table)
        if table.n_rows >= _FEWEST_ROWS_TO_JUDGE:
            self._warn_of_strangers(table, rare_shares)
        return _make_dataset(rows, table, labels, weights)

    def match(self, data: Any, owner: str = "Encoder") -> Table:
        """The table `data`, checked to hold the training columns under their names."""
        if not self.columns:
            raise SettingError("This Encoder is not fitted; call fit first.")
        table = Table.of(data)
        if not (table.named and (self.named or set(self.names) <= set(table.columns))):
            table = table.by_position(self.names, self.named, owner)
        table.require(list(self.columns))
        return table

    def measure_rare_shares(self, table: Any) -> Array:
        """For each field, the share of the table's values that were rare or unseen in training."""
        return self._encode(self.match(table))[1]

    def _warn_of_words(self, table: Table) -> None:
        for name, column in self.columns.items():
            if column.has_words and column.role in ("integer", "bins") and name not in self.roles:
                warnings.warn(
                    f"{table.source} column {name!r} has a few words among its numbers, which "
                    "are read as categories; give it the role 'integer' if that is meant, "
                    "or 'category' if the numbers are codes.",
                    stacklevel=3,
                )

    def _warn_of_strangers(self, table: Table, rare_shares: Array) -> None:
        """A column of nothing but unseen values is more often a mistake than news."""
        shares = iter(rare_shares)
        for name, column in self.columns.items():
            are_strange = [next(shares) == 1 and f.rare_share < 0.5 for f in column.fields.values()]
            if all(are_strange):
                warnings.warn(
                    f"{table.source} column {name!r}: every value is rare or unseen in training; "
                    "check that they are written as they were there.",
                    stacklevel=3,
                )

    def _encode(self, table: Table, seed: int | None = None) -> tuple[Rows, Array]:
        """The rows, and each field's share of rare values. Training rows come with a `seed`."""
        cells = {name: table.cells(name) for name in self.columns}
        columns, starts = self.columns.values(), self.starts[:-1].astype(np.int32)
        assembly: GridAssembly | SparseAssembly
        if table.n_rows and any(column.is_multi_valued for column in columns):
            assembly = SparseAssembly(starts)
        else:
            assembly = GridAssembly(table.n_rows, starts, any(c.role == "value" for c in columns))

        def encode_block(start: int) -> Array:
            block, entries = slice(start, start + _BLOCK_ROWS), []
            for number, (name, column) in enumerate(self.columns.items()):
                stream = start * len(cells) + number
                draw = None if seed is None else Draw(table.n_rows, seed, stream)
                with table.blame(name, start):
                    entries += column.encode(cells[name][block], draw)
            assembly.add(block, entries)
            return np.array([(field.n_rare, field.n_values) for field in entries])

        counts = self._map(encode_block, range(0, table.n_rows, _BLOCK_ROWS), table)
        n_rare, n_values = sum(counts, np.zeros((len(starts), 2))).T
        return assembly.finish(), n_rare / n_values.clip(1)

    def _map(self, task: Callable[[T], U], items: Iterable[T], table: Table) -> list[U]:
        if table.n_rows < _FEWEST_ROWS_FOR_THREADS:
            return list(map(task, items))
        with ThreadPoolExecutor(min(count_threads(self.n_jobs), _MOST_THREADS)) as pool:
            return list(pool.map(task, items))


def _make_dataset(rows: Rows, table: Table, labels: Any, weights: Any = None) -> Dataset:
    return replace(Dataset._labelled(rows, labels, weights), source=table.source)


def _check_roles(roles: Mapping[Any, Role]) -> dict[str, Role]:
    if not isinstance(roles, Mapping):
        raise SettingError(f"roles is {roles!r:.60}; pass a dict such as {{'user': 'hash'}}.")
    for name, role in roles.items():
        if role not in get_args(Role):
            raise SettingError(
                f"The role of {name!r} is {role!r}; use one of {', '.join(get_args(Role))}."
            )
    return {str(name).strip(): role for name, role in roles.items()}

"""The ids and the columns of users and items, and the features that they become."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import Rows, find_row_numbers, running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table
from ffm_gpu.encoding import Encoder, growing
from ffm_gpu.encoding.lookup import ABSENT, KeySet, group
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.values import Values
from ffm_gpu.errors import DataError
from ffm_gpu.pipelines.labels import Labels
from ffm_gpu.recommending.id_tables import drop_flags, read_ids, split_lists
from ffm_gpu.utils.arrays import Array

QUERY, ITEM = 0, 1
"""The model's fields."""

_COLUMN_VALUE = 0.5  # beside an id's 1, so that several columns do not outweigh it
_WEIGHT_RANGE = 1e-30, 1e30  # They are kept as float32.


def make_rows(n_rows: int, owners: Array, features: Array, values: Array) -> Rows:
    """Sparse rows without fields, from entries in any order. `owners` has the row of each."""
    order = owners.argsort(kind="stable")
    offsets = running_total(np.bincount(owners, minlength=n_rows))
    return Rows(features[order].astype(np.int32), values[order].astype(np.float32), offsets)


def make_empty_rows(n_rows: int) -> Rows:
    return Rows(np.empty(0, np.int32), np.empty(0, np.float32), np.zeros(n_rows + 1, np.int64))


def stack_rows(parts: Sequence[Rows]) -> Rows:
    """Put the parts one below the other."""
    arrays = [(rows.features, rows.values, np.diff(rows.entries()[0])) for rows in parts]
    features, values, lengths = map(np.concatenate, zip(*arrays, strict=True))
    return Rows(features, values, running_total(lengths))


def join_rows(parts: Sequence[Rows], starts: Sequence[int]) -> Rows:
    """Side by side, with the features of each part counted from its start."""
    arrays = [
        (find_row_numbers(rows.offsets), rows.features + start, rows.values)
        for rows, start in zip(parts, starts, strict=True)
    ]
    return make_rows(len(parts[0]), *map(np.concatenate, zip(*arrays, strict=True)))


@dataclass(frozen=True)
class Columns:
    """An encoder for the columns of one kind of table, if there have been any."""

    encoder: Encoder | None = None

    @property
    def names(self) -> list[str]:
        return list(self.encoder.columns) if self.encoder else []

    @property
    def n_features(self) -> int:
        return self.encoder.n_features if self.encoder else 0

    def encode(self, table: Table, scale: float = 1) -> Rows | None:
        """Encode all columns of `table`, or give None if it has no rows or none of the columns."""
        if self.encoder is None or table.n_rows == 0:
            return None
        if set(self.names).isdisjoint(table.respell(self.names).columns):
            return None
        offsets, _, features, values = self.encoder.transform(table).rows.entries()
        return Rows(features, values * np.float32(scale), offsets)

    def learn(self, table: Table, roles: Mapping[str, str]) -> tuple["Columns", Array]:
        """A copy that knows the values of `table` too, and its number for each old feature."""
        table = table.without(*(name for name, role in roles.items() if role == "ignore"))
        roles = {name: role for name, role in roles.items() if name in table.columns}
        same_ids = np.arange(self.n_features)
        if not (table.columns and table.n_rows):
            return self, same_ids
        if self.encoder is None:
            # Rows that are alike count once, so a value may well be frequent with a count of 1.
            return Columns(Encoder(roles, min_count=1, n_coarse_bins=0).fit(table)), same_ids
        blocks = [TableBlock(table)]
        encoder, _, change = growing.grow(self.encoder, blocks, Budget.of(), None, roles)
        return Columns(encoder), change.new_ids if change else same_ids

    def pack(self, prefix: str, tensors: dict[str, Array], only_scores: bool) -> Any:
        """Gives the header, and adds to `tensors`."""
        header, own = self.encoder.pack(only_scores) if self.encoder else (None, {})
        tensors |= {prefix + name: tensor for name, tensor in own.items()}
        return header

    @classmethod
    def unpack(cls, header: Any, prefix: str, tensors: dict[str, Array]) -> "Columns":
        own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        return cls(header and Encoder.unpack(header, own, n_jobs=None))


@dataclass(frozen=True)
class Side:
    """The users or the items, each with a number: its place in `ids`.

    Its features are one for all unknown ids, one for each id, and then those of its columns.
    """

    name: str  # of the column of ids
    ids: pa.Array = field(default_factory=lambda: pa.nulls(0))  # null where only the key is kept
    keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # See `read_ids`.
    columns: Columns = field(default_factory=Columns)
    entries: Rows = field(default_factory=lambda: make_empty_rows(0))  # of each id's columns

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.columns.names]

    @property
    def n_features(self) -> int:
        return 1 + len(self) + self.columns.n_features

    @cached_property
    def id_array(self) -> Array:
        ids: Array = self.ids.to_numpy(zero_copy_only=False)
        ids.flags.writeable = False
        return ids

    @cached_property
    def _index(self) -> tuple[KeySet, Array]:
        order = self.keys.argsort()
        return KeySet(self.keys[order]), np.append(order, ABSENT)

    def find(self, keys: Array) -> Array:
        """Their numbers, or `ABSENT`."""
        known, numbers = self._index
        return numbers[known.find(keys)]

    def make_rows(self, numbers: Array, table: Table | None = None) -> Rows:
        """Each id's entry, and then those of its columns: from `table`, if that has them."""
        given = table and self.columns.encode(table, _COLUMN_VALUE)
        entries = given or take_known(self.entries, numbers)
        ids = Rows(numbers + 1, np.ones(len(numbers), np.float32), np.arange(len(numbers) + 1))
        return join_rows([ids, entries], [0, 1 + len(self)])

    def refuse_columns(self, table: Table, remedy: str) -> None:
        """Refuse this side's columns in a table of the other side, where none would be read."""
        if strays := [name for name in table.respell(self.names).columns if name in self.names]:
            raise DataError(f"{table.source} has the column {strays[0]!r}; {remedy}.")

    def add_ids(self, cells: pa.Array, keys: Array) -> "Side":
        firsts, _ = group(keys, len(keys))
        firsts = firsts[self.find(keys[firsts]) == ABSENT]
        if not len(firsts):
            return self
        new, keys = arrow.take(cells, firsts), np.concatenate([self.keys, keys[firsts]])
        parts = [pa.nulls(len(self), new.type) if self.ids.type == pa.null() else self.ids, new]
        if parts[0].type != new.type:  # Numbers and their text are the same ids.
            try:
                parts[1] = new.cast(self.ids.type)
                is_exact = parts[1].cast(new.type).equals(new)
            except pa.ArrowException:
                is_exact = False
            parts = parts if is_exact else [p.cast(pa.large_string()) for p in (self.ids, new)]
        entries = stack_rows([self.entries, make_empty_rows(len(new))])
        return replace(self, ids=pa.concat_arrays(parts), keys=keys, entries=entries)

    def add_table(self, table: Table, roles: Mapping[str, str]) -> tuple["Side", Array]:
        """A copy with these ids and their columns, and as `Columns.learn` gives."""
        cells, keys = read_ids(table, self.name, is_unique=True)
        side, table = self.add_ids(cells, keys), table.without(self.name)
        columns, new_ids = self.columns.learn(table, roles)
        entries = replace(side.entries, features=new_ids[side.entries.features].astype(np.int32))
        if given := columns.encode(table, _COLUMN_VALUE):
            sources = np.arange(len(side))
            sources[side.find(keys)] = len(side) + np.arange(len(keys))
            entries = stack_rows([entries, given]).take(sources)
        return replace(side, columns=columns, entries=entries), new_ids

    def pack(self, prefix: str, tensors: dict[str, Array], only_scores: bool) -> dict[str, Any]:
        """Gives the header, and adds to `tensors`."""
        batch, stream = pa.record_batch([self.ids], ["id"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        tensors[f"{prefix}ids"] = np.frombuffer(stream.getvalue(), np.uint8)
        if self.ids.null_count:
            tensors[f"{prefix}keys"] = self.keys
        tensors |= {prefix + name: array for name, array in self.entries.arrays.items()}
        columns = self.columns.pack(f"{prefix}columns.", tensors, only_scores)
        return {"name": self.name, "columns": columns}

    @classmethod
    def unpack(cls, header: dict[str, Any], prefix: str, tensors: dict[str, Array]) -> "Side":
        ids = pa.ipc.open_stream(tensors[f"{prefix}ids"].tobytes()).read_next_batch()[0]
        ids.validate(full=True)
        keys = tensors[f"{prefix}keys"] if ids.null_count else Values.of(ids).verbatim().keys
        if (keys.shape, keys.dtype) != ((len(ids),), np.uint64):
            raise ValueError(f"{prefix}keys does not hold a key for each id")
        columns = Columns.unpack(header["columns"], f"{prefix}columns.", tensors)
        entries = unpack_rows(prefix, tensors, len(ids), columns.n_features)
        return cls(header["name"], ids, keys, columns, entries)


def take_known(rows: Rows, numbers: Array) -> Rows:
    """`rows.take`, with an empty row for `ABSENT`."""
    is_known = numbers != ABSENT
    known = rows.take(numbers[is_known])
    return replace(known, offsets=known.entries()[0][running_total(is_known)])


def renumber(rows: Rows, numbers: Array) -> Rows:
    """Give each feature its new number, and drop those whose number is `ABSENT`."""
    offsets, _, features, values = rows.entries()
    is_kept = numbers[features] != ABSENT
    return Rows(numbers[features[is_kept]], values[is_kept], running_total(is_kept)[offsets])


def are_listed(owners: Array, features: Array, rows: Rows) -> Array:
    """Whether the row of each owner has that feature."""
    listed = np.sort((find_row_numbers(rows.offsets) << 32) + rows.features)
    wanted = (owners << 32) + features
    return listed.searchsorted(wanted) < listed.searchsorted(wanted, side="right")


def unpack_rows(prefix: str, tensors: dict[str, Array], n_rows: int, n_features: int) -> Rows:
    """Compiled code trusts them, so they are checked."""
    features, values, offsets = (tensors[prefix + n] for n in ("features", "values", "offsets"))
    fit = offsets.shape == (n_rows + 1,) and features.shape == values.shape == (offsets[-1],)
    fit = fit and offsets[0] == 0 and (np.diff(offsets) >= 0).all()
    if not (fit and ((features >= 0) & (features < n_features)).all()):
        raise ValueError(f"the tensors {prefix}* do not fit together")
    return Rows(features, values, offsets)


@dataclass(frozen=True)
class Sides:
    """All that turns raw values into rows. Features go by users, context, and items."""

    users: Side
    items: Side
    context: Columns = field(default_factory=Columns)
    # How a log is read: its columns of times and of weights, and what splits its items' text.
    time: str | None = None
    weight: str | None = None
    separator: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The columns that the model has features for."""
        return self.users.names + self.items.names + self.context.names

    @property
    def first_item_feature(self) -> int:
        return self.users.n_features + self.context.n_features

    @property
    def n_features(self) -> int:
        return self.first_item_feature + self.items.n_features

    def select_taken(self, log: Table) -> tuple[Table, Array]:
        """A row for each time that a user took an item, and the weights, which are above 0."""
        log = log.respell([*self.names, self.weight or "", self.time or ""])
        log = split_lists(log, self.items.name, self.separator)
        weights = np.ones(log.n_rows)
        if self.weight and self.weight in log.columns:
            weights = Labels(log, self.weight).read_weights()
            log, weights = log.select(weights > 0), weights[weights > 0].clip(*_WEIGHT_RANGE)
        return drop_flags(log, [*self.names, self.time, self.weight, *self.roles]), weights

    def make_queries(self, users: Array, context: Rows | None, table: Table | None = None) -> Rows:
        rows = self.users.make_rows(users, table)
        return join_rows([rows, context], [0, self.users.n_features]) if context else rows

    def make_items(self, items: Array | None = None, table: Table | None = None) -> Rows:
        rows = self.items.make_rows(np.arange(len(self.items)) if items is None else items, table)
        return replace(rows, features=rows.features + np.int32(self.first_item_feature))

    def check_names(self) -> None:
        """A record for `Scorer` holds all columns together."""
        names = self.names
        if twice := [name for name in names if names.count(name) > 1]:
            raise DataError(
                f"Two of interactions, users and items have the column {twice[0]!r}; "
                "drop it from one of them, or rename it there."
            )

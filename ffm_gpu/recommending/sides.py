"""The ids and the columns of users and items, and the features that they become."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import Rows
from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.files import as_files
from ffm_gpu.data.table import CellError, Table, is_container
from ffm_gpu.encoding import Encoder, growing
from ffm_gpu.encoding.lookup import ABSENT, KeySet, group
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.values import ROUNDED_IDS, Kind, Values, find_rounded
from ffm_gpu.errors import DataError
from ffm_gpu.formats.model_file import Attachment
from ffm_gpu.pipelines.source import read_whole_table
from ffm_gpu.recommending.products import join_rows, take_known
from ffm_gpu.utils.arrays import Array, first, move, on_gpu

QUERY, ITEM = 0, 1
"""The model's fields."""

_NO_ROWS = Rows(np.empty(0, np.int32), np.empty(0, np.float32), np.zeros(1, np.int64))
_COLUMN_VALUE = 0.5  # beside an id's 1, so that several columns do not outweigh it
_READING = "time", "weight", "separator", "roles"  # the attributes that say how a log is read
_WHERE_ITEMS_GO = "drop it, and pass taken items as history, or those to choose among as items"


@dataclass(frozen=True)
class Ids:
    """A column of ids, with the keys by which 7, 7.0 and "7" are one id, and "007" is another."""

    cells: pa.Array = field(default_factory=lambda: pa.nulls(0))  # null where only a key is kept
    keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def read(cls, table: Table, column: str, is_unique: bool = False) -> "Ids":
        with table.blame(column):
            cells = arrow.whole(table.cells(column))
            values = Values.of(cells)
            if (missing := values.are(Kind.MISSING)).any():
                raise CellError.at(cells, first(missing), "give every row an id, or drop the row")
            if not arrow.is_text(cells.type) and (lost := find_rounded(values, cells.type)).any():
                raise CellError(ROUNDED_IDS, first(lost))
            ids = cls(cells, values.verbatim().keys)
            if is_unique and (is_repeat := ids.find(ids) != np.arange(len(ids))).any():
                earlier = table.locate(int(ids.find(ids)[is_repeat][0])).number
                remedy = f"row {earlier} has that id too, so keep one of them"
                raise CellError.at(cells, first(is_repeat), remedy)
        return ids

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def values(self) -> Array:
        values: Array = self.cells.to_numpy(zero_copy_only=False)
        values.flags.writeable = False
        return values

    @cached_property
    def _index(self) -> tuple[KeySet, Array]:
        keys, firsts = np.unique(self.keys, return_index=True)
        return KeySet(keys), np.append(firsts, ABSENT)

    def find(self, wanted: "Ids | Array") -> Array:
        """Find the first place of each of the `wanted` ids or keys, or else `ABSENT`."""
        known, places = self._index
        return places[known.find(wanted.keys if isinstance(wanted, Ids) else wanted)]

    def take(self, places: Array) -> "Ids":
        return Ids(arrow.take(self.cells, places), self.keys[places])

    def union(self, other: "Ids") -> "Ids":
        """Append each id of `other` that is new, once. They become text if their types clash."""
        firsts, _ = group(other.keys, len(other))
        if not len(new := other.take(firsts[self.find(other.keys[firsts]) == ABSENT])):
            return self
        kind = new.cells.type if self.cells.type == pa.null() else self.cells.type
        try:
            is_exact = new.cells.cast(kind).cast(new.cells.type).equals(new.cells)
        except pa.ArrowException:
            is_exact = False
        parts = [ids.cells.cast(kind if is_exact else pa.large_string()) for ids in (self, new)]
        return Ids(pa.concat_arrays(parts), np.concatenate([self.keys, new.keys]))

    def require_any(self, known: "Ids", source: str, column: str) -> None:
        """Refuse a column that has none of the `known` ids, as it must spell them otherwise."""
        if (known.find(self) == ABSENT).all():
            given, wanted = (ids.cells.drop_null()[:2].to_pylist() for ids in (self, known))
            raise DataError(
                f"{source} column {column!r} has no known id: it starts with {given}; "
                f"spell its ids as in the log{f', such as {wanted}' if wanted else ''}."
            )


class Queries(NamedTuple):
    """The users to answer, each in its context."""

    ids: Ids
    numbers: Array  # `ABSENT` for new ones
    rows: Rows


@dataclass(frozen=True)
class Side:
    """The users or the items, each with a number: its place in `ids`.

    Its features are one for all unknown ids, one for each id, and then those of its columns.
    """

    name: str  # of the column of ids
    ids: Ids = field(default_factory=Ids)
    encoder: Encoder = field(default_factory=Encoder)  # of its columns, if it has any
    entries: Rows = _NO_ROWS  # of each id's columns

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.encoder.columns]

    @cached_property
    def n_features(self) -> int:
        return 1 + len(self) + self.encoder.n_features

    def open(self, given: Any, source: str) -> Table:
        """Make a table with the ids' column from a table, one id or several. Text is no path."""
        if hasattr(given, "to_dict") and self.name in getattr(given, "index", ()):
            given = given.to_dict()  # It is a row of a pandas frame.
        has_records = isinstance(given, list) and given and isinstance(given[0], Mapping)
        is_table = isinstance(given, Mapping | Table) or hasattr(type(given), "columns")
        is_files = not isinstance(given, str | list | tuple) and as_files(given)
        if has_records or is_table or is_files:
            return read_whole_table(given, source, self.name)
        if on_gpu(given) or isinstance(given, np.ndarray):
            given = np.atleast_1d(move(given, np))
        if not is_container(given):
            given = [given]
        elif isinstance(given, set | frozenset):
            given = sorted(given, key=str)
        elif not hasattr(given, "__getitem__"):  # such as a generator, or the keys of a dict
            given = list(given)
        return Table.of({self.name: given}, source)

    def make_rows(self, numbers: Array, table: Table | None = None) -> Rows:
        """Give each id's entry, and then those of its columns: from `table`, if that has them."""
        ones, offsets = np.ones(len(numbers), np.float32), np.arange(len(numbers) + 1)
        ids = Rows(numbers.astype(np.int32) + 1, ones, offsets)
        if not self.encoder.columns:
            return ids
        given = table and encode(self.encoder, table, _COLUMN_VALUE)
        return join_rows([ids, given or take_known(self.entries, numbers)], [0, 1 + len(self)])

    def refuse_columns(self, table: Table, remedy: str) -> None:
        """Refuse this side's columns in a table of the other side, where none would be read."""
        if strays := [name for name in table.respell(self.names).columns if name in self.names]:
            raise DataError(f"{table.source} has the column {strays[0]!r}; {remedy}.")

    def grow(self, in_log: Ids, table: Table, roles: Mapping[str, str]) -> tuple["Side", Array]:
        """Add the ids of a log and the rows of a table, and give each old feature's new number."""
        listed = Ids.read(table, self.name, is_unique=True) if table.columns else Ids()
        # An update may well list only new ids, alone or with columns that the model has learnt.
        if table.columns and not (len(self) and (self.encoder.columns or len(table.columns) == 1)):
            listed.require_any(self.ids.union(in_log), table.source, self.name)
        ids, table = self.ids.union(listed).union(in_log), table.without(self.name)
        encoder, moved = grow_encoder(self.encoder, table, roles)

        old = replace(self.entries, features=moved[self.entries.features])
        given = encode(encoder, table, _COLUMN_VALUE)
        places = listed.find(ids) if given else np.full(len(ids), ABSENT)
        kept = np.where(places == ABSENT, self.ids.find(ids), ABSENT)
        entries = join_rows([take_known(old, kept), take_known(given or _NO_ROWS, places)])
        new_features = np.concatenate([np.arange(1 + len(self)), 1 + len(ids) + moved])
        return Side(self.name, ids, encoder, entries), new_features

    def pack(self, only_scores: bool) -> Attachment:
        batch, stream = pa.record_batch([self.ids.cells], ["id"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        tensors = self.entries.arrays | {"ids": np.frombuffer(stream.getvalue(), np.uint8)}
        if self.ids.cells.null_count:
            tensors["keys"] = self.ids.keys
        columns = _pack_encoder(self.encoder, only_scores)
        return Attachment({"name": self.name}, tensors).with_parts(columns=columns)

    @classmethod
    def unpack(cls, packed: Attachment) -> "Side":
        cells = pa.ipc.open_stream(packed.tensors["ids"].tobytes()).read_next_batch()[0]
        cells.validate(full=True)
        keys = packed.tensors["keys"] if cells.null_count else Values.of(cells).verbatim().keys
        if (keys.shape, keys.dtype) != ((len(cells),), np.uint64):
            raise ValueError("it does not hold a key for each id")
        encoder = _unpack_encoder(packed.get_part("columns"))
        entries = unpack_rows(packed, len(cells), encoder.n_features)
        return cls(packed.header["name"], Ids(cells, keys), encoder, entries)


@dataclass(frozen=True)
class Sides:
    """All that turns raw values into rows. Features go by users, context, and items."""

    users: Side
    items: Side
    context: Encoder = field(default_factory=Encoder)
    # How a log is read: its columns of times and of weights, and what splits its items' text.
    time: str | None = None  # or "rows"
    weight: str | None = None
    separator: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The columns that the model has features for."""
        return [*self.users.names, *self.items.names, *self.context.columns]

    @cached_property
    def first_item_feature(self) -> int:
        return self.users.n_features + self.context.n_features

    @property
    def n_features(self) -> int:
        return self.first_item_feature + self.items.n_features

    def read_queries(self, users: Any, context: Any = None) -> Queries:
        """Read some users, by default all. A table of them may hold the context too."""
        if users is None and self.users.ids.cells.null_count:
            raise DataError("A serving export cannot list its users; name them (--requests).")
        table = self.users.open(self.users.ids.cells if users is None else users, "users")
        self.items.refuse_columns(table, _WHERE_ITEMS_GO)
        ids = Ids.read(table, self.users.name)
        is_inside, numbers = context is None, self.users.ids.find(ids)
        entries = (
            encode(self.context, table) if is_inside else self._read_context(context, len(ids))
        )
        return Queries(ids, numbers, self.make_queries(numbers, entries, table))

    def _read_context(self, given: Any, n_users: int) -> Rows | None:
        table, names = read_whole_table(given, "context"), list(self.context.columns)
        self.items.refuse_columns(table, _WHERE_ITEMS_GO)
        if not names:
            raise DataError("The interactions had no further columns, so pass no context.")
        if table.n_rows not in (1, n_users):
            raise DataError(
                f"context has {table.n_rows:,} rows for {n_users:,} users; "
                "pass one dict for all of them, or a row for each."
            )
        table.respell(names).require(names)
        entries = encode(self.context, table)
        return entries and entries.take(np.arange(n_users) % table.n_rows)

    def read_items(self, given: Any, source: str, is_unique: bool = False) -> tuple[Ids, Rows]:
        table = self.items.open(given, source)
        self.users.refuse_columns(table, "that describes a user, so pass it with the user")
        ids = Ids.read(table, self.items.name, is_unique)
        return ids, self.make_items(self.items.ids.find(ids), table)

    def make_queries(self, users: Array, context: Rows | None, table: Table | None = None) -> Rows:
        rows = self.users.make_rows(users, table)
        return join_rows([rows, context], [0, self.users.n_features]) if context else rows

    def make_items(self, items: Array | None = None, table: Table | None = None) -> Rows:
        rows = self.items.make_rows(np.arange(len(self.items)) if items is None else items, table)
        return replace(rows, features=rows.features + np.int32(self.first_item_feature))

    def pack(self, only_scores: bool) -> Attachment:
        users = self.users
        if only_scores:
            users = replace(users, ids=Ids(pa.nulls(len(users)), users.ids.keys))
        return Attachment({name: getattr(self, name) for name in _READING}, {}).with_parts(
            users=users.pack(only_scores),
            items=self.items.pack(only_scores),
            context=_pack_encoder(self.context, only_scores),
        )

    @classmethod
    def unpack(cls, packed: Attachment) -> "Sides":
        users, items = Side.unpack(packed.get_part("users")), Side.unpack(packed.get_part("items"))
        reading = {name: packed.header[name] for name in _READING if packed.header.get(name)}
        return cls(users, items, _unpack_encoder(packed.get_part("context")), **reading)


def encode(encoder: Encoder, table: Table, scale: float = 1) -> Rows | None:
    """Encode `table`, or give None if it has no rows or none of the encoder's columns."""
    if not table.n_rows or encoder.columns.keys().isdisjoint(
        table.respell(encoder.columns).columns
    ):
        return None
    offsets, _, features, values = encoder.transform(table).rows.entries()
    return Rows(features, values * np.float32(scale), offsets)


def grow_encoder(old: Encoder, table: Table, roles: Mapping[str, str]) -> tuple[Encoder, Array]:
    """Give an encoder that knows the values of `table` too, and each old feature's new number."""
    table = table.without(*(name for name, role in roles.items() if role == "ignore"))
    roles = {name: role for name, role in roles.items() if name in table.columns}
    unmoved = np.arange(old.n_features)
    if not (table.columns and table.n_rows):
        return old, unmoved
    if not old.columns:
        # Rows that are alike count once, so a value may well be frequent with a count of 1.
        return Encoder(roles, min_count=1, n_coarse_bins=0).fit(table), unmoved
    encoder, _, change = growing.grow(old, [TableBlock(table)], Budget.of(), roles=roles)
    return encoder, change.new_ids if change else unmoved


def _pack_encoder(encoder: Encoder, only_scores: bool) -> Attachment | None:
    return Attachment(*encoder.pack(only_scores)) if encoder.columns else None


def _unpack_encoder(packed: Attachment) -> Encoder:
    return Encoder.unpack(*packed, n_jobs=None) if packed.header else Encoder()


def unpack_rows(packed: Attachment, n_rows: int, n_features: int) -> Rows:
    """Read saved rows, and check them, since compiled code trusts them."""
    features, values, offsets = (packed.tensors[n] for n in ("features", "values", "offsets"))
    fit = offsets.shape == (n_rows + 1,) and features.shape == values.shape == (offsets[-1],)
    fit = fit and offsets[0] == 0 and (np.diff(offsets) >= 0).all()
    if not (fit and ((features >= 0) & (features < n_features)).all()):
        raise ValueError("the entries of its users or items do not fit together")
    return Rows(features, values, offsets)

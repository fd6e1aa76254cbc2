"""A trained model's vectors, its best items for each query, and measures of those."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.rows import PADDING, Rows, find_row_numbers, running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError, Table
from ffm_gpu.encoding.lookup import ABSENT, group
from ffm_gpu.errors import DataError
from ffm_gpu.formats.model_file import Attachment
from ffm_gpu.recommending.fold_in import FoldIn
from ffm_gpu.recommending.id_tables import open_ids, open_table, read_ids, split_lists
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.products import find_top, select_vectors, sum_vectors
from ffm_gpu.recommending.sides import (
    ITEM,
    QUERY,
    Columns,
    Side,
    Sides,
    are_listed,
    join_rows,
    make_empty_rows,
    make_rows,
    renumber,
    take_known,
    unpack_rows,
)
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move, namespace

_WHERE_ITEMS_GO = "drop it, and pass taken items as history, or those to choose among as items"


class Recommendations(dict[str, Array]):
    """The best `items` and their `scores`, with a row for each request. It unpacks as those two.

    Where too few items are left, None and -inf fill a row. `pandas.DataFrame(top)` and `dict(top)`
    give a long table without those, whose columns are the two ids, "rank" and "score". It is a dict
    of these columns, since pandas takes them from no other class.
    """

    items: Array

    def __init__(self, items: Array, scores: Array, asked: Array, names: tuple[str, str]) -> None:
        self.items, self.scores, self._asked, self._names = items, scores, asked, names
        rows, places = np.nonzero(scores > -np.inf)
        ids = items[rows, places]
        if len(ids) < items.size and not any(isinstance(first, str | bytes) for first in ids[:1]):
            ids = np.array(ids.tolist())  # Without the None, numbers have their type again.
        columns = asked[rows], ids, places + 1, scores[rows, places]
        super().__init__(zip((*names, "rank", "score"), columns, strict=True))

    def __iter__(self) -> Iterator[Array]:
        return iter((self.items, self.scores))

    def __getitem__(self, key: str | int) -> Array:
        return super().__getitem__(key) if isinstance(key, str) else (self.items, self.scores)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.items, self.scores, self._asked, self._names)

    def __repr__(self) -> str:
        return f"Recommendations(items={self.items!r}, scores={self.scores!r})"


class Queries(NamedTuple):
    """The users to answer, each in its context."""

    ids: pa.Array
    numbers: Array  # `ABSENT` for new ones
    keys: Array
    rows: Rows


class Candidates(NamedTuple):
    """The items to choose from."""

    ids: Array
    numbers: Array  # `ABSENT` for new ones
    keys: Array
    vectors: Array

    def without(self, keys: Array) -> "Candidates":
        kept = np.flatnonzero(~np.isin(self.keys, keys))
        return Candidates(*(part[move(kept, namespace(part))] for part in self))

    def name(self, places: Array) -> Array:
        """The ids in these places, with None for `PADDING`."""
        has_gaps = (places == PADDING).any()
        return (np.array([*self.ids.tolist(), None], object) if has_gaps else self.ids)[places]


@dataclass
class Retriever:
    """`FFMRecommender` documents the methods. Call them in the backend's context."""

    state: State
    backend: Backend
    sides: Sides
    seen: Rows  # See `Log.list_seen`.
    recency: float = 0.0

    def recommend(
        self,
        users: Any,
        top_k: int,
        context: Any,
        items: Any,
        exclude: Any,
        exclude_seen: bool,
        history: Any,
    ) -> Recommendations:
        user, item = names = self.sides.users.name, self.sides.items.name
        if history is not None:
            history = self._open_history(history)
        if users is None and history is not None:
            cells, keys = read_ids(history, user)
            users = arrow.take(cells, group(keys, len(keys))[0])
        queries, candidates = self.read_queries(users, context), self.read_items(items)
        unwanted = None if exclude is None else open_ids(exclude, item, "exclude").respell([user])
        unwanted = unwanted and split_lists(unwanted, item, self.sides.separator)
        if unwanted and user not in unwanted.columns:
            candidates = candidates.without(read_ids(unwanted, item)[1])
        excluded, fresh = [self._list_seen(queries.numbers, candidates, exclude_seen)], None
        if unwanted and user in unwanted.columns:
            excluded.append(self._list_pairs(unwanted, queries, candidates))
        if history is not None:
            fresh = self._list_pairs(history, queries, self.all_items)
            if history.n_rows and not len(fresh.features):
                message = "history has no row with both a requested user and a known item."
                warnings.warn(message, stacklevel=3)
            if exclude_seen:
                is_all = candidates is self.all_items
                excluded.append(fresh if is_all else self._list_pairs(history, queries, candidates))

        def embed(start: int, stop: int) -> Array:
            rows = queries.rows.between(start, stop)
            vectors = self.embed_queries(rows)
            if fresh is not None:
                users = queries.numbers[start:stop]
                vectors += self._fold_in(rows, vectors, users, fresh.between(start, stop))
            return vectors

        left_out = join_rows(excluded, [0] * len(excluded))
        places, scores = find_top(self.backend, embed, candidates.vectors, left_out, top_k)
        asked = queries.ids.to_numpy(zero_copy_only=False)
        return Recommendations(candidates.name(places), scores, asked, names)

    def _open_history(self, given: Any) -> Table:
        names = self.sides.users.name, self.sides.items.name
        if isinstance(given, list | tuple) and given and np.isscalar(given[0]):
            raise DataError(
                "history is a list of ids; pass a table with {!r} and {!r}.".format(*names)
            )
        table = open_table(given, "history", *names)
        if not (table.n_rows or table.columns):  # An empty list has no names.
            table = Table.of({name: [] for name in names}, table.source)
        table.require(names)
        return self.sides.select_taken(table)[0]

    def _list_pairs(self, table: Table, queries: Queries, candidates: Candidates) -> Rows:
        """For each query, the places among the candidates of its user's items in `table`."""
        users, items = (read_ids(table, s.name)[1] for s in (self.sides.users, self.sides.items))
        groups, owners = _group_keys(queries.keys, users)
        if candidates is self.all_items:
            places = self.sides.items.find(items)
        else:
            _, places = _group_keys(candidates.keys, items)
        is_kept = (places != ABSENT) & (places < len(candidates.keys))
        pairs = np.unique((owners[is_kept] << 32) + places[is_kept])
        return make_rows(len(groups), *np.divmod(pairs, 2**32), np.ones(len(pairs))).take(groups)

    def _fold_in(self, queries: Rows, vectors: Array, users: Array, fresh: Rows) -> Array:
        """What the `fresh` items add to the `vectors` of some queries. They have no context."""
        if self.sides.context.names:
            is_own = queries.features < self.sides.users.n_features
            vectors = self.embed_queries(replace(queries, values=queries.values * is_own))
        return self._solver.find_shifts(vectors, take_known(self.seen, users), fresh)

    @cached_property
    def _solver(self) -> FoldIn:
        l2 = float(self.state.settings.l2)
        return FoldIn(self.backend, self.all_items.vectors, self.seen, l2, self.recency)

    def find_similar(self, items: Any, top_k: int) -> Recommendations:
        given, known = self.read_items(items, is_unique=False), self.all_items
        vectors = given.vectors[:, :-1], known.vectors[:, :-1]
        queries, units = (v / ((v * v).sum(axis=1)[:, None] + 1e-30) ** 0.5 for v in vectors)
        is_known = given.numbers != ABSENT
        if (is_blank := ~is_known & ~move(queries.any(axis=1), np)).any():
            raise DataError(
                f"items has the unknown id {given.ids[is_blank].tolist()[0]!r}; pass known ones, "
                "or a table with the columns that the model has for items."
            )
        themselves = Rows(given.numbers[is_known], offsets=running_total(is_known))
        best, scores = find_top(self.backend, lambda i, j: queries[i:j], units, themselves, top_k)
        item = self.sides.items.name
        return Recommendations(known.name(best), scores, given.ids, (item, f"similar_{item}"))

    def evaluate(self, log: Any, top_k: int, items: Any, exclude_seen: bool) -> dict[str, float]:
        sides, candidates = self.sides, self.read_items(items)
        table = open_table(log, "interactions", sides.users.name, sides.items.name)
        table, _ = sides.select_taken(table)
        user_keys, item_keys = (read_ids(table, s.name)[1] for s in (sides.users, sides.items))
        _, places = _group_keys(candidates.keys, item_keys)
        firsts, groups = group(user_keys, len(user_keys))  # Unknown users stay apart.
        users = sides.users.find(user_keys[firsts])
        are_known = users != ABSENT, places < len(candidates.keys)
        for side, is_known in zip((sides.users, sides.items), are_known, strict=True):
            if table.n_rows and not is_known.any():
                with table.blame(side.name):
                    remedy = "no id of this column is known, so spell them as in training"
                    raise CellError.at(table.cells(side.name), 0, remedy)

        seen = self._list_seen(users, candidates, exclude_seen)
        is_wanted = ~are_listed(groups, places, seen)
        if items is not None:
            is_wanted &= places < len(candidates.keys)
        if not is_wanted.any():
            raise DataError(
                f"{table.source} has no row with an item that its user could be recommended; "
                "pass interactions that training did not have, or exclude_seen=False."
            )
        ones = np.ones(len(places))
        log = Log(groups, places, ones, ones, sides.context.encode(table))
        log = log.take(np.flatnonzero(is_wanted)).merge_repeats()
        measures = self.measure(
            replace(log, users=users[log.users]), candidates, top_k, exclude_seen
        )
        return {name: float(values.mean()) for name, values in measures.items()}

    def measure(
        self, log: Log, candidates: Candidates, top_k: int, exclude_seen: bool = True
    ) -> dict[str, Array]:
        """Measure each query of a merged log, whose items are places among the candidates."""
        asked, wanted = log.list_queries(), Rows(log.items, offsets=log.offsets)
        queries = self.sides.make_queries(asked.users, asked.context)
        seen = self._list_seen(asked.users, candidates, exclude_seen)

        def embed(start: int, stop: int) -> Array:
            return self.embed_queries(queries.between(start, stop))

        best, _ = find_top(self.backend, embed, candidates.vectors, seen, top_k)
        hits = are_listed(np.arange(len(best))[:, None], best, wanted)
        ranks, n_wanted = 1 + np.arange(top_k), np.bincount(find_row_numbers(log.offsets))
        gains, n_possible = 1 / np.log2(1 + ranks), n_wanted.clip(max=top_k)
        return {
            "recall": hits.sum(axis=1) / n_wanted,
            "ndcg": hits @ gains / gains.cumsum()[n_possible - 1],
            "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / n_possible,
        }

    def read_queries(self, users: Any, context: Any) -> Queries:
        """Read some users, by default all. A table of them may hold the context too."""
        side, columns = self.sides.users, self.sides.context
        if users is None and side.ids.null_count:
            raise DataError("A serving export cannot list its users; name them (--requests).")
        table = open_ids(side.ids if users is None else users, side.name, "users")
        self.sides.items.refuse_columns(table, _WHERE_ITEMS_GO)
        cells, keys = read_ids(table, side.name)
        entries = (
            columns.encode(table) if context is None else self._read_context(context, len(keys))
        )
        numbers = side.find(keys)
        return Queries(cells, numbers, keys, self.sides.make_queries(numbers, entries, table))

    def _read_context(self, context: Any, n_users: int) -> Rows | None:
        given, columns = open_table(context, "context"), self.sides.context
        self.sides.items.refuse_columns(given, _WHERE_ITEMS_GO)
        if not columns.names:
            raise DataError("The interactions had no further columns, so pass no context.")
        if given.n_rows not in (1, n_users):
            raise DataError(
                f"context has {given.n_rows:,} rows for {n_users:,} users; "
                "pass one dict for all of them, or a row for each."
            )
        given.respell(columns.names).require(columns.names)
        entries = columns.encode(given)
        return entries and entries.take(np.arange(n_users) % given.n_rows)

    def read_items(self, items: Any, is_unique: bool = True) -> Candidates:
        if items is None:
            return self.all_items
        side = self.sides.items
        table = open_ids(items, side.name, "items")
        self.sides.users.refuse_columns(table, "all users get the same items, so drop it")
        cells, keys = read_ids(table, side.name, is_unique)
        numbers = side.find(keys)
        vectors = self._embed_items(self.sides.make_items(numbers, table))
        return Candidates(cells.to_numpy(zero_copy_only=False), numbers, keys, vectors)

    @cached_property
    def all_items(self) -> Candidates:
        side, vectors = self.sides.items, self._embed_items(self.sides.make_items())
        return Candidates(side.id_array, np.arange(len(side)), side.keys, vectors)

    def embed_queries(self, rows: Rows) -> Array:
        """Their vectors, which end in a 1. `rows` lie on the host."""
        xp, weights = self.backend.xp, self.state.weights
        sums = sum_vectors(select_vectors(weights, weights.table, ITEM), rows)
        return xp.concatenate([sums, xp.ones((len(rows), 1), dtype=sums.dtype)], axis=1)

    def _embed_items(self, rows: Rows) -> Array:
        """Their vectors, which end in the item's own term."""
        xp, weights = self.backend.xp, self.state.weights
        tail = weights.layout.tail
        parts = select_vectors(weights, weights.table, QUERY), weights.table[:, tail : tail + 1]
        return xp.concatenate([sum_vectors(part, rows) for part in parts], axis=1)

    def _list_seen(self, users: Array, candidates: Candidates, exclude_seen: bool) -> Rows:
        """What each user has, by its places among the candidates."""
        if not exclude_seen:
            return make_empty_rows(len(users))
        seen = take_known(self.seen, users)
        if candidates.keys is self.sides.items.keys:
            return seen
        places = np.full(len(self.sides.items) + 1, ABSENT)
        places[candidates.numbers] = np.arange(len(candidates.numbers))
        return renumber(seen, places)

    def pack(self, only_scores: bool = False) -> Attachment:
        """If it `only_scores`, it lacks the users' ids, the weights and the text of all values."""
        sides, seen = self.sides, self.seen
        if only_scores:
            sides = replace(sides, users=replace(sides.users, ids=pa.nulls(len(sides.users))))
            seen = replace(seen, values=np.ones_like(seen.values))
        tensors = {f"seen.{name}": array for name, array in seen.arrays.items()}
        names = "users", "items", "context"
        header = {n: getattr(sides, n).pack(f"{n}.", tensors, only_scores) for n in names}
        header |= {name: getattr(sides, name) for name in ("time", "weight", "separator", "roles")}
        return Attachment({"recommender": header}, tensors)

    @classmethod
    def unpack(cls, state: State, backend: Backend, attachment: Attachment) -> "Retriever":
        """Rebuild a saved retriever. For a file, call it under `refusing_faults`."""
        (whole, tensors), layout = attachment, state.weights.layout
        header = whole["params"] | whole["recommender"]  # Format 3 has some only as parameters.
        users, items = (Side.unpack(header[n], f"{n}.", tensors) for n in ("users", "items"))
        context = Columns.unpack(header["context"], "context.", tensors)
        reading = header["time"], header["weight"], header.get("separator"), header["roles"] or {}
        sides = Sides(users, items, context, *reading)
        if (layout.n_fields, layout.n_features) != (2, sides.n_features):
            raise ValueError("its users and items do not fit its weights")
        seen = unpack_rows("seen.", tensors, len(users), len(items))
        return cls(state, backend, sides, seen, float(whole["search"]["best_params"]["recency"]))


def _group_keys(known: Array, wanted: Array) -> tuple[Array, Array]:
    """A number for each key of both, in their order. So distinct `known` ones get their places."""
    _, groups = group(np.concatenate([known, wanted]), len(known) + len(wanted))
    return groups[: len(known)], groups[len(known) :]

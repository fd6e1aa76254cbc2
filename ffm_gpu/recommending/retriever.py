"""A trained model's vectors, its best items for each query, and measures of those."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Weights
from ffm_gpu.backends.rows import PADDING, Rows, find_row_numbers, running_total
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.lookup import ABSENT, group
from ffm_gpu.errors import DataError
from ffm_gpu.formats.model_file import Attachment
from ffm_gpu.recommending.inputs import open_ids, open_table, read_ids
from ffm_gpu.recommending.log import Log
from ffm_gpu.recommending.sides import (
    ITEM,
    QUERY,
    Columns,
    Side,
    Sides,
    join_rows,
    make_empty_rows,
    make_rows,
    renumber,
    take_known,
    unpack_rows,
)
from ffm_gpu.recommending.vectors import find_top, select_vectors, sum_vectors
from ffm_gpu.utils.arrays import Array, move, namespace


class Recommendations(NamedTuple):
    """A row for each request, best first. Where too few items are left, None and -inf fill it."""

    items: Array  # their ids
    scores: Array


class Candidates(NamedTuple):
    """The items to choose from."""

    ids: Array
    numbers: Array  # `ABSENT` for new ones
    keys: Array
    vectors: Array

    def without(self, keys: Array) -> "Candidates":
        kept = np.flatnonzero(~np.isin(self.keys, keys))
        return Candidates(*(part[move(kept, namespace(part))] for part in self))

    def name(self, places: Array, scores: Array) -> Recommendations:
        ids = (
            np.array([*self.ids.tolist(), None], object) if (places == PADDING).any() else self.ids
        )
        return Recommendations(ids[places], scores)


@dataclass
class Retriever:
    """`FFMRecommender` documents the methods. Call them in the backend's context."""

    weights: Weights
    backend: Backend
    sides: Sides
    seen: Rows  # See `Log.list_seen`.

    def recommend(
        self, users: Any, top_k: int, context: Any, items: Any, exclude: Any, exclude_seen: bool
    ) -> Recommendations:
        user, item = self.sides.users.name, self.sides.items.name
        (keys, queries), candidates = self.read_queries(users, context), self.read_items(items)
        unwanted = None if exclude is None else open_ids(exclude, item, "exclude").respell([user])
        if unwanted and user not in unwanted.columns:
            candidates = candidates.without(read_ids(unwanted, item)[1])
        excluded = self._list_seen(self.sides.users.find(keys), candidates, exclude_seen)
        if unwanted and user in unwanted.columns:
            groups, owners = _group_keys(keys, read_ids(unwanted, user)[1])
            _, places = _group_keys(candidates.keys, read_ids(unwanted, item)[1])
            owners, places = (each[places < len(candidates.keys)] for each in (owners, places))
            own = make_rows(len(keys), owners, places, np.ones(len(places))).take(groups)
            excluded = join_rows([excluded, own], [0, 0])
        return candidates.name(*self._find_best(queries, candidates, excluded, top_k))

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
        return known.name(
            *find_top(self.backend, lambda i, j: queries[i:j], units, themselves, top_k)
        )

    def evaluate(
        self, table: Table, top_k: int, items: Any, exclude_seen: bool
    ) -> dict[str, float]:
        sides, candidates = self.sides, self.read_items(items)
        table = table.respell([sides.users.name, sides.items.name])
        user_keys, item_keys = (read_ids(table, s.name)[1] for s in (sides.users, sides.items))
        _, places = _group_keys(candidates.keys, item_keys)
        firsts, groups = group(user_keys, len(user_keys))  # Unknown users stay apart.
        users = sides.users.find(user_keys[firsts])

        seen = self._list_seen(users, candidates, exclude_seen)
        is_wanted = ~_are_listed(groups, places, seen)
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
        """For each query of a merged log, whose items are places among the candidates."""
        asked, wanted = log.list_queries(), Rows(log.items, offsets=log.offsets)
        queries = self.sides.make_queries(asked.users, asked.context)
        seen = self._list_seen(asked.users, candidates, exclude_seen)
        best, _ = self._find_best(queries, candidates, seen, top_k)
        hits = _are_listed(np.arange(len(best))[:, None], best, wanted)
        ranks, n_wanted = 1 + np.arange(top_k), np.bincount(find_row_numbers(log.offsets))
        gains, n_possible = 1 / np.log2(1 + ranks), n_wanted.clip(max=top_k)
        return {
            "recall": hits.sum(axis=1) / n_wanted,
            "ndcg": hits @ gains / gains.cumsum()[n_possible - 1],
            "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / n_possible,
        }

    def read_queries(self, users: Any, context: Any) -> tuple[Array, Rows]:
        """The users' keys, and their rows. A table of users may hold the context too."""
        side, columns = self.sides.users, self.sides.context
        table = open_ids(side.ids if users is None else users, side.name, "users")
        _, keys = read_ids(table, side.name)
        if context is None:
            return keys, self.sides.make_queries(side.find(keys), columns.encode(table), table)
        given = open_table(context, "context")
        if not columns.names:
            raise DataError("The interactions had no further columns, so pass no context.")
        if given.n_rows not in (1, len(keys)):
            raise DataError(
                f"context has {given.n_rows:,} rows for {len(keys):,} users; "
                "pass one dict for all of them, or a row for each."
            )
        given.respell(columns.names).require(columns.names)
        entries = columns.encode(given)
        entries = entries and entries.take(np.arange(len(keys)) % given.n_rows)
        return keys, self.sides.make_queries(side.find(keys), entries, table)

    def read_items(self, items: Any, is_unique: bool = True) -> Candidates:
        if items is None:
            return self.all_items
        side = self.sides.items
        table = open_ids(items, side.name, "items")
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
        xp, weights = self.backend.xp, self.weights
        sums = sum_vectors(select_vectors(weights, weights.table, ITEM), rows)
        return xp.concatenate([sums, xp.ones((len(rows), 1), dtype=sums.dtype)], axis=1)

    def _embed_items(self, rows: Rows) -> Array:
        """Their vectors, which end in the item's own term."""
        xp, weights, tail = self.backend.xp, self.weights, self.weights.layout.tail
        parts = select_vectors(weights, weights.table, QUERY), weights.table[:, tail : tail + 1]
        return xp.concatenate([sum_vectors(part, rows) for part in parts], axis=1)

    def _find_best(
        self, queries: Rows, candidates: Candidates, excluded: Rows, top_k: int
    ) -> tuple[Array, Array]:
        def embed(start: int, stop: int) -> Array:
            return self.embed_queries(queries.between(start, stop))

        return find_top(self.backend, embed, candidates.vectors, excluded, top_k)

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

    def pack(self) -> Attachment:
        tensors = {f"seen.{name}": array for name, array in self.seen.arrays.items()}
        names = "users", "items", "context"
        header = {name: getattr(self.sides, name).pack(f"{name}.", tensors) for name in names}
        return Attachment({"recommender": header | {"time": self.sides.time}}, tensors)

    @classmethod
    def unpack(cls, weights: Weights, backend: Backend, attachment: Attachment) -> "Retriever":
        """For a file, call it under `refusing_faults`."""
        header, tensors = attachment.header["recommender"], attachment.tensors
        users, items = (Side.unpack(header[n], f"{n}.", tensors) for n in ("users", "items"))
        context = Columns.unpack(header["context"], "context.", tensors)
        sides = Sides(users, items, context, header["time"])
        if (weights.layout.n_fields, weights.layout.n_features) != (2, sides.n_features):
            raise ValueError("its users and items do not fit its weights")
        return cls(weights, backend, sides, unpack_rows("seen.", tensors, len(users), len(items)))


def _group_keys(known: Array, wanted: Array) -> tuple[Array, Array]:
    """A number for each key of both, in their order. So distinct `known` ones get their places."""
    _, groups = group(np.concatenate([known, wanted]), len(known) + len(wanted))
    return groups[: len(known)], groups[len(known) :]


def _are_listed(owners: Array, features: Array, rows: Rows) -> Array:
    """Whether the row of each owner has that feature."""
    return np.isin(
        (owners << 32) + features, (find_row_numbers(rows.offsets) << 32) + rows.features
    )

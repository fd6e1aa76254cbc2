"""A trained model's vectors, its best items for each query, and measures of those."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.rows import PADDING, Rows, find_row_numbers, running_total
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.lookup import ABSENT
from ffm_gpu.errors import DataError
from ffm_gpu.formats.model_file import Attachment
from ffm_gpu.model import FFM
from ffm_gpu.pipelines.pipeline import SearchResult
from ffm_gpu.pipelines.source import read_whole_table
from ffm_gpu.recommending.fold_in import FoldIn
from ffm_gpu.recommending.log import Log, select_taken, split_lists
from ffm_gpu.recommending.products import (
    are_listed,
    find_top,
    join_rows,
    make_rows,
    renumber,
    select_vectors,
    sum_vectors,
    take_known,
)
from ffm_gpu.recommending.sides import ITEM, QUERY, Ids, Sides, encode, unpack_rows
from ffm_gpu.state import Epoch
from ffm_gpu.utils.arrays import Array, move, namespace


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


class Candidates(NamedTuple):
    """The items to choose from."""

    ids: Ids
    vectors: Array

    def without(self, unwanted: Ids) -> "Candidates":
        kept = np.flatnonzero(unwanted.find(self.ids) == ABSENT)
        return Candidates(self.ids.take(kept), self.vectors[move(kept, namespace(self.vectors))])

    def name(self, places: Array) -> Array:
        """Give the ids in these places, with None for `PADDING`."""
        ids, has_gaps = self.ids.values, (places == PADDING).any()
        return (np.array([*ids.tolist(), None], object) if has_gaps else ids)[places]


@dataclass
class Retriever:
    """All that a fit leaves. `FFMRecommender` documents the methods; call them on its device."""

    model: FFM
    sides: Sides
    seen: Rows  # See `Log.list_seen`.
    times: Array  # of the entries of `seen`
    search: SearchResult  # Its parameters have the count of epochs too.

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
        history = None if history is None else self._open_log(history, "history")
        if users is None and history:
            users = Ids().union(Ids.read(history, user)).cells
        asked, numbers, queries = self.sides.read_queries(users, context)
        candidates, excluded = self.read_items(items), []
        if exclude is not None:
            table = self.sides.items.open(exclude, "exclude").respell([user])
            table = split_lists(table, item, self.sides.separator)
            if user in table.columns:
                excluded.append(self._list_pairs(table, asked, candidates))
            else:
                candidates = candidates.without(Ids.read(table, item))
        excluded.append(self._list_seen(numbers, candidates, exclude_seen))
        fresh = history and self._list_pairs(history, asked, self.all_items)
        if fresh and history.n_rows and not len(fresh.features):
            message = "history has no row with both a requested user and a known item."
            warnings.warn(message, stacklevel=3)
        if fresh and exclude_seen:
            is_all = candidates is self.all_items
            excluded.append(fresh if is_all else self._list_pairs(history, asked, candidates))

        def embed(start: int, stop: int) -> Array:
            vectors = self.embed_queries(rows := queries.between(start, stop))
            if fresh:
                own = fresh.between(start, stop)
                vectors += self._fold_in(rows, vectors, numbers[start:stop], own)
            return vectors

        left_out = join_rows(excluded)
        best, scores = find_top(self.model.backend, embed, candidates.vectors, left_out, top_k)
        return Recommendations(candidates.name(best), scores, asked.values, names)

    def _open_log(self, given: Any, source: str) -> Table:
        """Read the taken items of a log that is not trained on."""
        user, item = names = self.sides.users.name, self.sides.items.name
        if isinstance(given, list | tuple) and given and np.isscalar(given[0]):
            raise DataError(f"{source} is a list of ids; pass a table with {user!r} and {item!r}.")
        table = read_whole_table(given, source, *names)
        if not (table.n_rows or table.columns):  # An empty list has no names.
            table = Table.of({user: [], item: []}, source)
        table.require(names)
        return select_taken(self.sides, table)[0]

    def _list_pairs(self, table: Table, users: Ids, candidates: Candidates) -> Rows:
        """List each user's items in `table`, by their places among the candidates."""
        owners = users.find(Ids.read(table, self.sides.users.name))
        places = candidates.ids.find(Ids.read(table, self.sides.items.name))
        pairs = np.unique(((owners << 32) + places)[(owners != ABSENT) & (places != ABSENT)])
        rows = make_rows(len(users), *np.divmod(pairs, 2**32), np.ones(len(pairs)))
        return rows.take(users.find(users))  # A user may be asked for twice.

    def _list_seen(self, users: Array, candidates: Candidates, exclude_seen: bool) -> Rows:
        """List what each user had in training, by its places among the candidates."""
        seen = take_known(self.seen, users if exclude_seen else np.full_like(users, ABSENT))
        if candidates.ids is self.sides.items.ids:
            return seen
        return renumber(seen, candidates.ids.find(self.sides.items.ids.keys[seen.features]))

    def _fold_in(self, queries: Rows, vectors: Array, users: Array, fresh: Rows) -> Array:
        """Find what the `fresh` items, which have no context, add to some queries' `vectors`."""
        if self.sides.context.columns:
            is_own = queries.features < self.sides.users.n_features
            vectors = self.embed_queries(replace(queries, values=queries.values * is_own))
        return self._solver.find_shifts(vectors, take_known(self.seen, users), fresh)

    @cached_property
    def _solver(self) -> FoldIn:
        l2, recency = float(self.model.settings.l2), float(self.search.best_params["recency"])
        return FoldIn(self.model.backend, self.all_items.vectors, self.seen, l2, recency)

    def find_similar(self, items: Any, top_k: int) -> Recommendations:
        given, known = self.read_items(items, is_unique=False), self.all_items
        vectors = given.vectors[:, :-1], known.vectors[:, :-1]
        queries, units = (v / ((v * v).sum(axis=1)[:, None] + 1e-30) ** 0.5 for v in vectors)
        is_known = (numbers := known.ids.find(given.ids)) != ABSENT
        if (is_blank := ~is_known & ~move(queries.any(axis=1), np)).any():
            raise DataError(
                f"items has the unknown id {given.ids.values[is_blank].tolist()[0]!r}; pass known "
                "ones, or a table with the columns that the model has for items."
            )
        own, item = Rows(numbers[is_known], offsets=running_total(is_known)), self.sides.items.name
        best, scores = find_top(self.model.backend, lambda i, j: queries[i:j], units, own, top_k)
        names = item, f"similar_{item}"
        return Recommendations(known.name(best), scores, given.ids.values, names)

    def evaluate(self, given: Any, top_k: int, items: Any, exclude_seen: bool) -> dict[str, float]:
        sides, candidates = self.sides, self.read_items(items)
        table = self._open_log(given, "interactions")
        users, taken = Ids.read(table, sides.users.name), Ids.read(table, sides.items.name)
        if table.n_rows:
            users.require_any(sides.users.ids, table.source, sides.users.name)
            taken.require_any(sides.items.ids.union(candidates.ids), table.source, sides.items.name)

        # Unknown users stay apart, and so do unknown items.
        asked, places = Ids().union(users), candidates.ids.union(taken).find(taken)
        owners, numbers = asked.find(users), sides.users.ids.find(asked)
        is_wanted = ~are_listed(owners, places, self._list_seen(numbers, candidates, exclude_seen))
        if items is not None:
            is_wanted &= places < len(candidates.ids)
        if not is_wanted.any():
            raise DataError(
                f"{table.source} has no row with an item that its user could be recommended; "
                "pass interactions that training did not have, or exclude_seen=False."
            )
        ones = np.ones(len(places))
        log = Log(owners, places, ones, ones, encode(sides.context, table))
        log = log.take(np.flatnonzero(is_wanted)).merge_repeats()
        log = replace(log, users=numbers[log.users])
        measures = self.measure(log, candidates, top_k, exclude_seen)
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

        best, _ = find_top(self.model.backend, embed, candidates.vectors, seen, top_k)
        hits = are_listed(np.arange(len(best))[:, None], best, wanted)
        ranks, n_wanted = 1 + np.arange(top_k), np.bincount(find_row_numbers(log.offsets))
        gains, n_possible = 1 / np.log2(1 + ranks), n_wanted.clip(max=top_k)
        return {
            "recall": hits.sum(axis=1) / n_wanted,
            "ndcg": hits @ gains / gains.cumsum()[n_possible - 1],
            "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / n_possible,
        }

    def read_items(self, items: Any, is_unique: bool = True) -> Candidates:
        if items is None:
            return self.all_items
        ids, rows = self.sides.read_items(items, "items", is_unique)
        return Candidates(ids, self._embed_items(rows))

    @cached_property
    def all_items(self) -> Candidates:
        return Candidates(self.sides.items.ids, self._embed_items(self.sides.make_items()))

    def embed_queries(self, rows: Rows) -> Array:
        """Sum the vectors of queries, whose `rows` lie on the host. Each ends in a 1."""
        xp, weights = self.model.backend.xp, self.model.state.weights
        sums = sum_vectors(select_vectors(weights, weights.table, ITEM), rows)
        return xp.concatenate([sums, xp.ones((len(rows), 1), dtype=sums.dtype)], axis=1)

    def _embed_items(self, rows: Rows) -> Array:
        """Sum the vectors of items. Each ends in the item's own term."""
        xp, weights = self.model.backend.xp, self.model.state.weights
        tail = weights.layout.tail
        parts = select_vectors(weights, weights.table, QUERY), weights.table[:, tail : tail + 1]
        return xp.concatenate([sum_vectors(part, rows) for part in parts], axis=1)

    def pack(self, params: dict[str, Any], only_scores: bool = False) -> Attachment:
        """Give what a file holds beside the model.

        If it `only_scores`, it lacks the users' ids, the weights, the times and all values' text.
        """
        seen = self.seen.arrays
        if only_scores:
            seen["values"] = np.ones_like(seen["values"])
        elif self.sides.time:
            seen["times"] = self.times
        own = self.sides.pack(only_scores).with_parts(seen=Attachment({}, seen))
        header: dict[str, Any] = {"recommender": own.header, "search": self.search.pack()}
        header |= {"params": params, "best_epoch": self.model.best_epoch}
        header["history"] = [list(epoch) for epoch in self.model.history]
        return Attachment(header, own.tensors)

    @classmethod
    def unpack(cls, model: FFM, attachment: Attachment) -> "Retriever":
        """The inverse of `pack`. For a file, call it under `refusing_faults`."""
        header, tensors = attachment
        # Format 3 has some of how a log is read only as parameters.
        own = Attachment(header["params"] | header["recommender"], tensors)
        sides = Sides.unpack(own)
        if (model.n_fields, model.n_features) != (2, sides.n_features):
            raise ValueError("its users and items do not fit its weights")
        model.state.history = [Epoch(*line) for line in header["history"]]
        model.state.best_epoch = header["best_epoch"]
        seen = unpack_rows(own.get_part("seen"), len(sides.users), len(sides.items))
        times = tensors.get("seen.times", np.zeros(len(seen.features)))
        return cls(model, sides, seen, times, SearchResult.unpack(header["search"]))

"""Joins: fields whose values are those of two or three other fields, taken as one category.

A pair of vectors gives a user and an item a term of low rank. Their join can remember that very
pair. It is made from features, not from cells, so that `rank` can join a context to candidates
that were encoded long before.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import list_names, match_names
from ffm_gpu.encoding.columns import Column, name_field
from ffm_gpu.encoding.counting import FieldStats, SpillFile, ValueCounter, spill_largest
from ffm_gpu.encoding.fields import RARE, Field, Masking
from ffm_gpu.encoding.lookup import search_key
from ffm_gpu.encoding.names import NameKind, Names
from ffm_gpu.encoding.values import Kind, Values, mix
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled

MAX_PARTS = 3

NO_CODE = -1
"""The code of a rare feature. A row with one has no value of the join either."""

_NO_KEY = np.uint64(0)
_FIRST_STREAM = 2**62  # of masking's random numbers, beyond those of any column


@dataclass(frozen=True)
class Joins:
    """The joins' fields, which follow the columns' fields. A row has one entry in each."""

    parts: Array  # int32 (n_joins, MAX_PARTS): the numbers of the joined fields, then `PADDING`
    codes: Array  # int32: for each of the columns' features, what it adds to a key
    fields: dict[str, Field]

    def add_to(
        self, rows: Rows, unmasked: Rows, n_fields: int, masking: Masking | None
    ) -> tuple[Rows, Array]:
        """`rows` of `n_fields` with the joins' entries; and each join's counts of rare and all."""
        keys = hash_joins(list_first_features(unmasked, n_fields), self.parts, self.codes)
        features = np.empty((len(rows), len(self.fields)), dtype=np.int32)
        counts, start = np.empty((len(self.fields), 2)), len(self.codes)
        for place, field in enumerate(self.fields.values()):
            own = masking and masking._replace(
                stream=_FIRST_STREAM + masking.n_earlier * len(keys) + place
            )
            entries = field.encode(_to_values(keys[place]), own)
            features[:, place], counts[place] = start + entries.slots, (entries.n_rare, len(rows))
            start += field.n_features
        return _append(rows, n_fields, features, self.entry_values), counts

    @property
    def entry_values(self) -> Array:
        return np.array([field.entry_value for field in self.fields.values()], dtype=np.float32)

    def renumber(self, origins: Array, children: Array) -> "Joins":
        """Follow the columns' growth. `origins` has the old feature behind each new one.

        A part of a bin keeps the bin's code, so that its rows keep their values of each join.
        A new value takes a code that is free, perhaps that of a forgotten one.
        """
        codes = self.codes[origins]
        admitted = children[codes[children] == NO_CODE]
        is_free = np.ones(len(codes), dtype=bool)
        is_free[codes[(codes != NO_CODE) & (codes < len(codes))]] = False
        codes[admitted] = np.flatnonzero(is_free)[: len(admitted)]
        return replace(self, codes=codes)

    def count(
        self, blocks: Iterable[Rows], n_fields: int, min_count: int, budget: Budget
    ) -> list[FieldStats]:
        """Each join's values in these rows."""
        counters, spill = [ValueCounter() for _ in self.parts], SpillFile(budget.cache_dir)
        for rows in blocks:
            spill_largest(counters, spill, budget)
            features = list_first_features(rows, n_fields)
            keys = hash_joins(features, self.parts, self.codes)
            for counter, own, parts in zip(counters, keys, self.parts, strict=True):
                (places,) = (own != _NO_KEY).nonzero()
                values = _to_values(own[places])
                values.get_names = partial(self._name, features, parts[parts != PADDING], places)
                counter.add("category", values)
        return [
            counter.finish("category", min_count, spill, known=field.known)
            for counter, field in zip(counters, self.fields.values(), strict=True)
        ]

    def read_codes(self, place: int) -> tuple[Array, Array]:
        """The places of a join's known values that have names, and each one's parts' codes."""
        names, n_parts = (
            [*self.fields.values()][place].get_names(),
            (self.parts[place] != PADDING).sum(),
        )
        (named,) = names.are(NameKind.JOIN).nonzero()
        text = names.take(named).to_arrays()[2]
        if len(text) != self.codes.itemsize * n_parts * len(named):
            raise ModelFileError("The names of a join are malformed; train the model again.")
        return named, text.copy().view(np.int32).reshape(len(named), n_parts)

    def _name(self, features: Array, parts: Array, rows: Array, places: Array) -> Names:
        codes = self.codes[features[rows[places, None], parts]]
        offsets = codes.itemsize * len(parts) * np.arange(len(places) + 1)
        return Names.full(len(places), NameKind.JOIN, arrow.from_bytes(offsets, codes.tobytes()))


def check_joins(given: Any) -> tuple[tuple[str, ...], ...]:
    """The parameter `joins`, with its names as text."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return ()
    if not (isinstance(given, list | tuple) and all(isinstance(j, list | tuple) for j in given)):
        raise SettingError(f"joins is {given!r:.60}; pass a list such as [('user', 'item')].")
    joins = tuple(tuple(str(name).strip() for name in join) for join in given)
    for join in joins:
        if not 2 <= len(set(join)) == len(join) <= MAX_PARTS:
            raise SettingError(f"joins has {join!r:.60}; name two or three different columns.")
    if len(set(map(frozenset, joins))) < len(joins):
        raise SettingError("joins has the same columns twice; list each join once.")
    return joins


def find_joinable_fields(columns: dict[str, Column]) -> dict[str, int]:
    """The numbers, by name, of the fields that give each row one category or one bin."""
    fields = [
        (name_field(name, part), column)
        for name, column in columns.items()
        for part in column.fields
    ]
    return {
        name: number
        for number, (name, column) in enumerate(fields)
        if not (column.is_list or column.role == "value")
    }


def plan_joins(joins: Sequence[Sequence[str]], columns: dict[str, Column]) -> Joins:
    """The joins of these names, with fields that know no value yet."""
    numbers = find_joinable_fields(columns)
    parts, fields = np.full((len(joins), MAX_PARTS), PADDING, dtype=np.int32), {}
    for place, given in enumerate(joins):
        names = match_names(given, numbers)
        if unknown := [name for name in names if name not in numbers]:
            raise SettingError(
                f"joins names {unknown[0]!r}, but only these have one category or bin a row: "
                f"{list_names(list(numbers))}; use some of them."
            )
        parts[place, : len(names)] = [numbers[name] for name in names]
        fields["+".join(names)] = Field("category")
    return Joins(parts, list_codes(columns), fields)


def list_codes(columns: dict[str, Column]) -> Array:
    """Give each feature its first code, which is its slot."""
    runs = []
    for field in (field for column in columns.values() for field in column.fields.values()):
        runs.append(np.arange(field.n_features, dtype=np.int32))
        if field.method != "hash":
            runs[-1][RARE] = NO_CODE
    return np.concatenate(runs)


def list_first_features(rows: Rows, n_fields: int) -> Array:
    """For each row and field, the feature of the first entry, which is the finest."""
    if rows.is_grid:
        return rows.features
    return _list_first_features(*rows.entries()[:3], np.full(n_fields, PADDING))


def _to_values(keys: Array) -> Values:
    return Values(np.full(len(keys), int(Kind.WORD), np.uint8), keys, np.full(len(keys), np.nan))


def _append(rows: Rows, n_fields: int, features: Array, entry_values: Array) -> Rows:
    if not rows.is_grid:
        offsets, fields, features, values = _append_entries(
            *rows.entries(), n_fields, features, entry_values
        )
        return Rows(features, values, offsets, fields).with_longest()
    features, values = np.hstack([rows.features, features]), None
    if rows.values is not None or (entry_values != 1).any():
        values = np.empty(features.shape, dtype=np.float32)
        values[:, :n_fields] = 1 if rows.values is None else rows.values
        values[:, n_fields:] = entry_values
    return Rows(features, values)


@compiled
def hash_joins(features: Array, parts: Array, codes: Array) -> Array:
    """The keys, by join and row, from a feature for each row and field."""
    keys = np.empty((len(parts), len(features)), dtype=np.uint64)
    for row in range(len(features)):
        for join in range(len(parts)):
            key = _NO_KEY
            for field in parts[join]:
                if field == PADDING:
                    break
                feature = features[row, field]
                if not 0 <= feature < len(codes) or codes[feature] == NO_CODE:
                    key = _NO_KEY
                    break
                key = mix(key, np.uint64(codes[feature]))
            keys[join, row] = key
    return keys


@compiled
def append_joins(
    offsets: Array,
    fields: Array,
    features: Array,
    values: Array,
    context: Array,
    parts: Array,
    codes: Array,
    all_keys: Array,
    key_starts: Array,
    entry_values: Array,
) -> tuple[Array, Array, Array, Array]:
    """`Joins.add_to` on bare entries, by binary search, since an index would read all the keys.

    `context` has an item for each column's field: the feature for rows that lack it, or `PADDING`.
    """
    keys = hash_joins(_list_first_features(offsets, fields, features, context), parts, codes)
    joined = np.empty((keys.shape[1], len(parts)), dtype=np.int32)
    for join in range(len(parts)):
        known = all_keys[key_starts[join] : key_starts[join + 1]]
        rare = len(codes) + key_starts[join] + join
        for row, key in enumerate(keys[join]):
            joined[row, join] = rare + 1 + search_key(known, key)  # `ABSENT` gives `rare`.
    offsets, fields, features, values = _append_entries(
        offsets, fields, features, values, len(context), joined, entry_values
    )
    return offsets, fields, features, values


@compiled
def _list_first_features(offsets: Array, fields: Array, features: Array, context: Array) -> Array:
    firsts = np.empty((len(offsets) - 1, len(context)), dtype=np.int32)
    for row in range(len(firsts)):
        for field, feature in enumerate(context):
            firsts[row, field] = feature
        for entry in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            firsts[row, fields[entry]] = features[entry]
    return firsts


@compiled
def _append_entries(
    offsets: Array,
    fields: Array,
    features: Array,
    values: Array,
    first_field: int,
    joined: Array,
    entry_values: Array,
) -> tuple[Array, Array, Array, Array]:
    new_offsets = offsets + len(entry_values) * np.arange(len(offsets))
    new_fields = np.empty(new_offsets[-1], dtype=fields.dtype)
    new_features = np.empty(new_offsets[-1], dtype=features.dtype)
    new_values, end = np.empty(new_offsets[-1], dtype=values.dtype), 0
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            new_fields[end], new_features[end] = fields[entry], features[entry]
            new_values[end] = values[entry]
            end += 1
        for join, value in enumerate(entry_values):
            new_fields[end], new_features[end] = first_field + join, joined[row, join]
            new_values[end] = value
            end += 1
    return new_offsets, new_fields, new_features, new_values

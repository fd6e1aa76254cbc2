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
from ffm_gpu.encoding.fields import RARE, Field, list_features
from ffm_gpu.encoding.names import NameKind, Names
from ffm_gpu.encoding.values import Kind, Values, mix
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled, inlined

MAX_PARTS = 3

NO_CODE = -1
"""The code of a rare feature. A row with one has no value of the join either."""

_NO_KEY = np.uint64(0)


@dataclass(frozen=True)
class Joins:
    """The joins' fields, which follow the columns' fields. A row has one entry in each."""

    parts: Array  # int32 (n_joins, MAX_PARTS): the numbers of the joined fields, then `PADDING`
    codes: Array  # int32: for each of the columns' features, what it adds to a key
    fields: dict[str, Field]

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

    def count(self, blocks: Iterable[Rows], min_count: int, budget: Budget) -> list[FieldStats]:
        """Each join's values in these rows."""
        counters, spill = [ValueCounter() for _ in self.parts], SpillFile(budget.cache_dir)
        for rows in blocks:
            spill_largest(counters, spill, budget)
            features = list_features(rows)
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


def _to_values(keys: Array) -> Values:
    return Values(np.full(len(keys), int(Kind.WORD), np.uint8), keys, np.full(len(keys), np.nan))


@inlined
def hash_join(features: Array, parts: Array, codes: Array) -> Any:
    """Give one join's key, from a row's feature in each field."""
    key = _NO_KEY
    for place in range(MAX_PARTS):
        if parts[place] == PADDING:
            break
        feature = features[parts[place]]
        if not 0 <= feature < len(codes) or codes[feature] == NO_CODE:
            return _NO_KEY
        key = mix(key, np.uint64(codes[feature]))
    return key


@compiled
def hash_joins(features: Array, parts: Array, codes: Array) -> Array:
    """The keys, by join and row, from a feature for each row and field."""
    keys = np.empty((len(parts), len(features)), dtype=np.uint64)
    for row in range(len(features)):
        for join in range(len(parts)):
            keys[join, row] = hash_join(features[row], parts[join], codes)
    return keys

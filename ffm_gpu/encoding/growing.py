"""Let a fitted encoder admit the values that are frequent in new rows."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.census import Block, Survey, take_census
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.learning import Learner
from ffm_gpu.encoding.roles import has_long_ids
from ffm_gpu.encoding.spill import Spill
from ffm_gpu.encoding.table import Table
from ffm_gpu.encoding.tally import Tally, Votes
from ffm_gpu.growth import Renumbering
from ffm_gpu.settings import MAX_FEATURES, check_integer
from ffm_gpu.streaming import Budget


def grow(old: Encoder, blocks: Iterable[Block], budget: Budget) -> tuple[Encoder, int, Renumbering]:
    """The grown encoder, the count of rows, and how the features have changed.

    An admitted value's parent is its field's rare feature, or its bin; a new bin's is the bin that
    it was split from. Roles, fields, sizes and crosses stay as they are, and so does `old`.
    """
    surveys: dict[str, _LaterSurvey] = {}

    def plan(table: Table) -> dict[str, Survey]:
        surveys.update((name, _LaterSurvey(name, column)) for name, column in old.columns.items())
        return dict(surveys)

    new = copy.copy(old)
    new.columns, n_rows = take_census(_Matched(old, blocks), plan, old.limits, budget, old.map)
    check_integer("n_features", new.n_features, most=MAX_FEATURES)

    old_slots = [slots for survey in surveys.values() for slots in survey.old_slots]
    if old.crosses:
        old_slots.append(np.arange(old.crosses.n_features))
    origins = np.concatenate(
        [start + s for start, s in zip(old.starts[:-1], old_slots, strict=True)]
    )
    # Bins come before known keys, so a feature's first heir is itself.
    new_ids = np.unique(origins, return_index=True)[1]
    children = np.setdiff1d(np.arange(new.n_features), new_ids, assume_unique=True)
    new.crosses = old.crosses and old.crosses.renumber(origins, new_ids)
    return new, n_rows, Renumbering(new_ids, children, new_ids[origins[children]])


@dataclass(frozen=True)
class _Matched:
    """Blocks whose columns go by the encoder's names."""

    encoder: Encoder
    blocks: Iterable[Block]

    def __iter__(self) -> Iterator[Block]:
        return (block._replace(table=self.encoder.match(block.table)) for block in self.blocks)


class _LaterSurvey:
    """Counts a fitted column's values in new rows."""

    def __init__(self, name: str, column: Column) -> None:
        self.tallies = {part: Tally() for part, f in column.fields.items() if f.method != "hash"}
        self.old_slots: list[Array] = []  # for each field, as `Learner.grow` gives them
        self._name, self._column, self._has_long_ids = name, column, column.has_long_ids

    def add(self, table: Table, votes: Votes) -> None:
        with table.blame(self._name):
            parts, lengths = self._column.read(table.cells(self._name))
        for part, tally in self.tallies.items():
            method = self._column.fields[part].method
            tally.add(method, parts[part], votes.for_lists(lengths))
            self._has_long_ids |= method == "category" and has_long_ids(parts[part])

    def finish(self, learner: Learner, spill: Spill) -> Column:
        column, fields = self._column, dict(self._column.fields)
        for part, field in column.fields.items():
            slots = np.arange(field.n_features)
            if part in self.tallies:
                tally = self.tallies.pop(part)
                counts = tally.finish(field.method, learner.min_count, spill, column.verbatim)
                fields[part], slots = learner.grow(field, counts)
            self.old_slots.append(slots)
        return replace(column, fields=fields, has_long_ids=self._has_long_ids)

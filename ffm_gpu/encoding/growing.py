"""Let a fitted encoder admit the values that are frequent in new rows."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.encoding.census import Block, Survey, take_census
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.keys import ABSENT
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

    An admitted value's parent is its field's rare feature, or its bin. Roles, fields, bins, sizes
    and crosses stay as they are, and so does `old`.
    """
    surveys: dict[str, _LaterSurvey] = {}

    def plan(table: Table) -> dict[str, Survey]:
        surveys.update((name, _LaterSurvey(name, column)) for name, column in old.columns.items())
        return dict(surveys)

    new = copy.copy(old)
    new.columns, n_rows = take_census(_Matched(old, blocks), plan, old.limits, budget, old.map)
    check_integer("n_features", new.n_features, most=MAX_FEATURES)

    former_slots = [slots for survey in surveys.values() for slots in survey.former_slots]
    if old.crosses:
        former_slots.append(np.empty(0, dtype=np.int64))
    is_child, parents = np.zeros(new.n_features, dtype=bool), []
    for (_, before), (_, after), slots, start, stop in zip(
        old.fields, new.fields, former_slots, new.starts[:-1], new.starts[1:], strict=True
    ):
        is_child[stop - len(after.known) : stop] = before.known.find(after.known.keys) == ABSENT
        parents.append(start + slots)  # The slots before the known keys keep their places.
    new_ids, children = np.flatnonzero(~is_child), np.flatnonzero(is_child)
    new.crosses = old.crosses and old.crosses.renumber(new_ids)
    return new, n_rows, Renumbering(new_ids, children, np.concatenate(parents))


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
        self.former_slots: list[Array] = []  # for each field, of its admitted values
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
            slots = np.empty(0, dtype=np.int64)
            if part in self.tallies:
                tally = self.tallies.pop(part)
                counts = tally.finish(field.method, learner.min_count, spill, column.verbatim)
                fields[part], slots = learner.grow(field, counts)
            self.former_slots.append(slots)
        return replace(column, fields=fields, has_long_ids=self._has_long_ids)

"""The pass over all blocks in which an encoder learns, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.learning import Learner, Limits
from ffm_gpu.encoding.records import RECORD_BYTES
from ffm_gpu.encoding.sketch import Moments
from ffm_gpu.encoding.spill import Spill
from ffm_gpu.encoding.table import Table
from ffm_gpu.encoding.tally import Tally, Votes
from ffm_gpu.errors import DataError
from ffm_gpu.rows import Rows
from ffm_gpu.streaming import Budget

_TALLY_SHARE = 0.25  # of the budget


class Block(NamedTuple):
    """Some rows, with float64 labels and weights."""

    table: Table
    labels: Array | None = None
    weights: Array | None = None

    @classmethod
    def of(cls, table: Table, labels: Any, weights: Any) -> "Block":
        """Check the labels and the weights."""
        no_entries = Rows(np.empty((table.n_rows, 0), dtype=np.int32))
        data = Dataset._labelled(no_entries, labels, weights)
        return cls(table, data.labels, data.weights)


class Survey(Protocol):
    """Learns one column."""

    tallies: dict[str, Tally]

    def add(self, table: Table, votes: Votes) -> None: ...

    def finish(self, learner: Learner, spill: Spill) -> "Column | Survey":
        """The column, or a survey that must see all rows again."""


Plan = Callable[[Table], dict[str, Survey]]
"""Gives the surveys by column, from the first block."""

Map = Callable[[Callable[[Any], Any], Iterable[Any], int], list[Any]]
"""As `Encoder.map`."""


def take_census(
    blocks: Iterable[Block], plan: Plan, limits: Limits, budget: Budget, run: Map
) -> tuple[dict[str, Column], int]:
    """The columns, and the count of rows. One pass serves unless the late rows surprise."""
    census = _Census(blocks, limits, budget, run)
    try:
        results = census.take(plan)
    except _LateFraction:
        census.counts_repeats = False
        results = census.take(plan)
    while again := {name: r for name, r in results.items() if not isinstance(r, Column)}:
        results |= census.take(lambda table: again)
    return results, census.n_rows


class _LateFraction(Exception):
    """Whole weights count rows that were merged, such as impressions. These turned out not to."""


@dataclass
class _Census:
    blocks: Iterable[Block]
    limits: Limits
    budget: Budget
    run: Map
    counts_repeats: bool = True
    n_rows: int = 0

    def take(self, plan: Plan) -> dict[str, Any]:
        self.n_rows, self._moments, self._unit = 0, Moments(), 0.0
        surveys: dict[str, Survey] = {}
        spill = Spill(self.budget.cache_dir)
        for block, is_last in _mark_last(self.blocks):
            table = block.table
            if not (surveys := surveys or plan(table)):
                raise DataError(
                    f"{table.source} has no columns to learn from; training needs at least one."
                )
            table.require(list(surveys))
            votes, learner = self._count_votes(block), None
            if is_last:
                spread = None if block.labels is None else self._moments.spread or 1.0
                learner = Learner(self.limits, self.n_rows, spread)
            visit = partial(_visit, table, votes, learner, spill)
            results = self.run(visit, surveys.values(), self.n_rows if is_last else table.n_rows)
            self._make_room(surveys.values(), spill)
        return dict(zip(surveys, results, strict=True))

    def _count_votes(self, block: Block) -> Votes:
        _, labels, weights = block
        if self.counts_repeats and weights is not None and (weights % 1).any():
            if self.n_rows:
                raise _LateFraction
            self.counts_repeats = False
        self.n_rows += block.table.n_rows
        repeats = weights if self.counts_repeats else None
        if labels is None:
            return Votes(repeats)
        self._unit = self._unit or float(abs(labels).max())  # Keeps the sums within float64.
        labels = labels / (self._unit or 1)
        self._moments = self._moments.including(labels)
        return Votes(repeats, labels if repeats is None else labels * repeats)

    def _make_room(self, surveys: Iterable[Survey], spill: Spill) -> None:
        """Move the largest tallies to disk until the others fit."""
        tallies = sorted((t for survey in surveys for t in survey.tallies.values()), key=len)
        size = sum(map(len, tallies))
        while size * RECORD_BYTES > _TALLY_SHARE * self.budget.n_bytes:
            size -= len(tallies[-1])
            tallies.pop().move_to(spill)


def _visit(
    table: Table, votes: Votes, learner: Learner | None, spill: Spill, survey: Survey
) -> Column | Survey | None:
    """A column ends with its last block, so a whole table's tallies are never all in memory."""
    survey.add(table, votes)
    return survey.finish(learner, spill) if learner else None


def _mark_last(blocks: Iterable[Block]) -> Iterator[tuple[Block, bool]]:
    """The blocks that have rows, each with whether it is the last."""
    previous, source = None, "X"
    for block in blocks:
        block = block._replace(table=Table.of(block.table))
        source = block.table.source
        if block.table.n_rows:
            if previous:
                yield previous, False
            previous = block
    if previous is None:
        raise DataError(f"{source} has no rows; training needs at least one.")
    yield previous, True

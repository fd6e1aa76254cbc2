"""Fit all columns in a pass over the blocks, in bounded memory.

Sample weights play no part: they say how much a row matters, not how often its values occur.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.rows import Rows
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import Copies, CopyFinder
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.column_fitter import ColumnFitter
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.counting import Moments, SpillFile, spill_largest
from ffm_gpu.encoding.field_fitter import EncoderParams, FieldFitter
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.threads import map_in_threads

_ID_ROLES = ("category", "integer")


class TableBlock(NamedTuple):
    """Some rows, with float64 labels, weights and offsets."""

    table: Table
    labels: Array | None = None
    weights: Array | None = None
    offset: Array | None = None
    has_class_numbers: bool = False  # Its labels stand for several classes, and have no mean.

    @classmethod
    def of(cls, table: Table, labels: Any, weights: Any, offset: Any = None) -> "TableBlock":
        """Check the labels, the weights and the offset."""
        data = Dataset.from_ids(np.empty((table.n_rows, 0), dtype=np.int32), labels, weights)
        return cls(table, data.labels, data.weights, data.with_offset(offset).offset)

    def select(self, mask: Array) -> "TableBlock":
        return self._with(Table.of(self.table).select(mask), mask)

    def head(self, n_rows: int) -> "TableBlock":
        if self.table.n_rows <= n_rows:
            return self
        return self._with(self.table.take(np.arange(n_rows)), slice(n_rows))

    def _with(self, table: Table, rows: Array | slice) -> "TableBlock":
        given = {"labels": self.labels, "weights": self.weights, "offset": self.offset}
        kept: dict[str, Any] = {
            name: array[rows] for name, array in given.items() if array is not None
        }
        return self._replace(table=table, **kept)

    def to_dataset(self, rows: Rows, source: str = "data") -> Dataset:
        """Make a `Dataset` of the `rows` that the table was encoded as."""
        return Dataset(rows, self.labels, self.weights, source, offset=self.offset)


class FittedColumns(NamedTuple):
    """What the passes have found."""

    columns: dict[str, Column]
    n_rows: int  # copies included
    copies: Copies | None

    @property
    def n_originals(self) -> int:
        return self.copies.n_originals if self.copies else self.n_rows


MakeFitters = Callable[[Table], Mapping[str, ColumnFitter]]
"""Gives the fitters by column, from the first block."""


def fit_columns(
    blocks: Iterable[TableBlock],
    make_fitters: MakeFitters,
    params: EncoderParams,
    budget: Budget,
    n_jobs: int | None,
    expects_more: bool = False,
) -> FittedColumns:
    """Fit all columns in one pass. Copied rows take another, and so does a column that late rows
    show to need another reading.
    """
    run_pass = partial(
        _run_pass, expects_more=expects_more, params=params, budget=budget, n_jobs=n_jobs
    )
    finder = CopyFinder(budget)
    fitters = run_pass(blocks, make_fitters, finder)
    id_columns = [n for n, fitter in enumerate(fitters.values()) if _holds_ids(fitter.fitted)]
    if copies := finder.finish(id_columns):
        fitters = run_pass(merge_copies(blocks, copies), make_fitters, None)
    while again := {name: fitter for name, fitter in fitters.items() if not fitter.fitted}:
        run_pass(merge_copies(blocks, copies), lambda _: again, None)
    columns = {name: fitter.fitted for name, fitter in fitters.items() if fitter.fitted}
    return FittedColumns(columns, finder.n_rows, copies)


def _holds_ids(column: Column | None) -> bool:
    """Whether a value that occurs once tells nothing, as a number would by its size."""
    if column is None or column.role not in _ID_ROLES:
        return False
    return column.role == "category" or column.fields[""].is_id


def _run_pass(
    blocks: Iterable[TableBlock],
    make_fitters: MakeFitters,
    finder: CopyFinder | None,
    *,
    params: EncoderParams,
    budget: Budget,
    n_jobs: int | None,
    expects_more: bool,
) -> Mapping[str, ColumnFitter]:
    """Give every block to each column's fitter, and finish them."""
    fitters: Mapping[str, ColumnFitter] = {}
    spill, n_rows, label_unit, moments = SpillFile(budget.cache_dir), 0, 0.0, Moments()
    for block, is_last in _mark_last(blocks):
        table, labels = block.table, block.labels
        if not (fitters := fitters or make_fitters(table)):
            raise DataError(
                f"{table.source} has no columns to learn from; training needs at least one."
            )
        table = table.respell(fitters)
        table.require(list(fitters))
        n_rows += table.n_rows
        if finder:
            finder.start_block(table.n_rows, len(fitters), labels, block.weights, block.offset)
            finder.keeps_labels = block.has_class_numbers
        label_std = None
        if labels is not None:  # Scaled, so that their sums stay within float64.
            label_unit = label_unit or float(max(labels.max(), -labels.min()))
            labels = labels if label_unit in (0, 1) else labels / label_unit
            moments = moments.including(labels)
            label_std = moments.std or 1.0
        field_fitter = FieldFitter(params, n_rows, label_std, expects_more) if is_last else None
        task = partial(_add_block, table, labels, finder, field_fitter, spill)
        n_task_rows = n_rows if is_last else table.n_rows
        map_in_threads(task, enumerate(fitters.values()), n_task_rows, n_jobs)
        spill_largest((c for f in fitters.values() for c in f.counters.values()), spill, budget)
    return fitters


def _add_block(
    table: Table,
    labels: Array | None,
    finder: CopyFinder | None,
    field_fitter: FieldFitter | None,
    spill: SpillFile,
    column: tuple[int, ColumnFitter],
) -> None:
    """A column ends with its last block, so a whole table's counts are never all in memory."""
    number, fitter = column
    keys, ids = fitter.add(table, labels)
    if finder:
        finder.add_column(number, keys, ids, fitter.column.role in _ID_ROLES)
    if field_fitter:
        fitter.finish(field_fitter, spill)


def _mark_last(blocks: Iterable[TableBlock]) -> Iterator[tuple[TableBlock, bool]]:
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


def merge_copies(blocks: Iterable[TableBlock], copies: Copies | None) -> Iterator[TableBlock]:
    """Each original with the weights and the labels of its copies, which are left out."""
    if copies is None:
        yield from blocks
        return
    start = 0
    for block in blocks:
        block = block._replace(table=Table.of(block.table))
        rows = slice(start, start + block.table.n_rows)
        start = rows.stop
        if rows.stop > len(copies.originals):
            check_unchanged(len(copies.originals), rows.stop)
        is_kept = block.labels is None or block.has_class_numbers
        labels = block.labels if is_kept else copies.labels[rows]
        merged = block._replace(labels=labels, weights=copies.weights[rows])
        yield merged.select(copies.find_originals(rows.start, rows.stop))


def check_unchanged(n_rows: int, n_rows_again: int) -> None:
    if n_rows_again != n_rows:
        raise DataError(
            f"The training data had {n_rows:,} rows, and {n_rows_again:,} when it was read "
            "again; leave it unchanged while training starts."
        )

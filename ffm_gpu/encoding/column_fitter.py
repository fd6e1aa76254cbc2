"""Fit one column in three steps: choose its reading, count its values, and grow its fields.

`ColumnFitter` takes the last two. `NewColumnFitter` adds the first, and starts from `Column.empty`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ffm_gpu.data.distinct import Distinct, RowIds
from ffm_gpu.data.table import CellError, Table
from ffm_gpu.encoding.columns import NUMBER_ROLES, ROLES, Cells, Column, Reading, check_numbers
from ffm_gpu.encoding.counting import NUMERIC_METHODS, FieldStats, Moments, SpillFile, ValueCounter
from ffm_gpu.encoding.faults import TableEnds
from ffm_gpu.encoding.field_fitter import FieldFitter, add_counts, grow_field
from ffm_gpu.encoding.fields import Field
from ffm_gpu.encoding.guessing import (
    Choice,
    ColumnSample,
    Trial,
    choose_reading,
    locate,
    needs_values,
)
from ffm_gpu.encoding.lists import has_items
from ffm_gpu.encoding.times import TIME_PARTS, read_zone_names
from ffm_gpu.encoding.values import ROUNDED_IDS, Values, ValueStats
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array

_VECTOR_ROWS = 2**14  # at a time, so that their columns are read from the cache
_PLAIN = Reading()


def make_fitter(name: str, role: str | Column | None, n_missing: int = 0) -> "ColumnFitter":
    """Make a fitter that gives a column new fields. A fitted column as `role` keeps its reading."""
    if isinstance(role, Column):
        return ColumnFitter(name, role)
    return NewColumnFitter(name, _PLAIN if role is None else Reading.parse(name, role), n_missing)


class ColumnFitter:
    """Counts the blocks of a column in its reading, and sets `fitted` after the last.

    Its fields are fitted afresh, unless `is_due` is given. They then grow if that holds for the
    count of rows, and else only note the counts.
    """

    def __init__(
        self, name: str, column: Column, is_due: Callable[[int], bool] | None = None
    ) -> None:
        self.fitted: Column | None = None
        self.origins: dict[str, Array] = {}  # by part, for the fields that `grow_field` has grown
        self._name, self._is_due, self._source = name, is_due, "X"
        self._start(column)

    def _start(self, column: Column) -> None:
        self.column, self._stats = column, ValueStats()
        self.counters: dict[str, ValueCounter] = defaultdict(ValueCounter)
        # Up to two values of each part of a time. A part gets a field once it has two.
        self._seen = defaultdict(set, {part: {n} for part, n in column.constant_parts.items()})

    def add(self, table: Table, labels: Array | None) -> tuple[Array, RowIds]:
        """Count a block's cells, and give a key for each, and the rows' ids among them."""
        column, self._source, distinct = self.column, table.source, table.distinct(self._name)
        with table.blame(self._name, distinct.ids.find_row):
            parsed = column.read(distinct)
        if column.role != "hash":
            self._count(parsed.parts, None if self._is_due else labels)
        if "" in parsed.parts and column.role not in NUMERIC_METHODS:
            self._stats.add(parsed.parts[""], parsed.cells.type)
        if column.constant_parts and parsed.times and parsed.times.has_date:
            parts = parsed.times.split(column.constant_parts, parsed.ids)
            self._count({part: parts[part] for part in self._find_varying(parts)}, labels)
        return parsed.keys, parsed.ids

    def finish(self, fitter: FieldFitter, spill: SpillFile) -> None:
        """End a pass. If `fitted` is still None, the column needs another."""
        if self.column.role != "integer":  # A few rows cannot tell its ids from large amounts.
            self._refuse_rounded_ids()
        self.fitted = self._grow(self._add_up(fitter, spill, self.column.verbatim), fitter)

    def _count(self, parts: dict[str, Values], labels: Array | None) -> None:
        methods, labels = ROLES[self.column.role].methods, None if self.column.is_list else labels
        for part, values in parts.items():
            self.counters[part].add(methods[part], values, labels)

    def _find_varying(self, parts: dict[str, Values]) -> list[str]:
        """Note the values of a time's parts, and list the parts that have had several."""
        for part, values in parts.items():
            if len(self._seen[part]) < 2 and not (is_missing := np.isnan(values.numbers)).all():
                numbers = values.numbers[~is_missing]
                self._seen[part] |= {int(numbers.min()), int(numbers.max())}
        return [part for part in parts if len(self._seen[part]) > 1]

    def _refuse_rounded_ids(self) -> None:
        if self._stats.has_rounded_ids(self.column.role):
            place = f"{self._source} column {self._name!r}"
            raise DataError(f"{place}: {ROUNDED_IDS}. If they are amounts, use the role 'bins'.")

    def _add_up(
        self, fitter: FieldFitter, spill: SpillFile, verbatim: bool | None
    ) -> dict[str, FieldStats]:
        """Use up the counters, and give the counts of each part that has one."""
        old, counts = self.column.fields if self._is_due else {}, {}
        for part, method in ROLES[self.column.role].methods.items():
            if part in self.counters:
                counter, known = self.counters.pop(part), old[part].known if part in old else None
                counts[part] = counter.finish(method, fitter.min_count, spill, verbatim, known)
        return counts

    def _grow(self, counts: dict[str, FieldStats], fitter: FieldFitter) -> Column:
        """Give the column with a field for each of the `counts`."""
        column, fields = self.column, {}
        for part, own in counts.items():
            if self._is_due is None or part not in column.fields:
                field = fitter.fit(ROLES[column.role].methods[part], own)
                fields[part] = replace(field, entry_value=1.0) if column.is_list else field
            elif self._is_due(fitter.n_rows):
                fields[part], self.origins[part] = grow_field(column.fields[part], own, fitter)
            else:
                fields[part] = add_counts(column.fields[part], own)
        fields = fields or column.fields  # Vectors and hashed values have no table to grow.
        holds_ids = all(f.method in ("category", "hash") or f.is_id for f in fields.values())
        return replace(
            column,
            fields=fields,
            constant_parts={
                p: min(own) for p, own in self._seen.items() if own and p not in fields
            },
            has_long_ids=column.has_long_ids or self._stats.has_long_ids,
            has_wide_ids=column.has_wide_ids or (holds_ids and self._stats.has_wide_ids),
        )


class NewColumnFitter(ColumnFitter):
    """Chooses a reading at the first block of a pass, and again after the last.

    The column is counted again only if its counts do not serve the later choice. `n_missing` is the
    count of the cells that an earlier fit had, if all were missing.
    """

    def __init__(self, name: str, given: Reading, n_missing: int) -> None:
        super().__init__(name, Column.empty(given))
        self._given, self._n_missing, self._sample = given, n_missing, ColumnSample()
        self._choice, self._is_first_pass, self._is_final = Choice(given), True, False

    def _start(self, column: Column) -> None:
        super()._start(column)
        self._error: DataError | None = None  # about the first cell that could not be counted
        self._moments: list[Moments] = []  # of each number of the vectors, or of the weights
        self._zone_names, self._ends = set[str](), TableEnds()
        self._has_date: bool | None = None  # as the first times have

    def add(self, table: Table, labels: Array | None) -> tuple[Array, RowIds]:
        self._source, distinct = table.source, table.distinct(self._name)
        with table.blame(self._name, distinct.ids.find_row):
            tried = self._add_to_sample(distinct, table)
        reading = self._choice.reading
        parsed = tried.get(_name_parser(reading))
        try:
            if not self._error:
                self._count_new(parsed := parsed or self.column.parse(distinct), labels)
        except CellError as error:  # Later rows may show that the cell needs another reading.
            self._error = locate(error, table, self._name, distinct.ids)
        if reading.format or not parsed:  # A format may drop what tells rows apart.
            parsed = tried.get(_name_parser(_PLAIN), parsed)
        return parsed.keys if parsed else np.zeros(len(distinct.cells), np.uint64), distinct.ids

    def _add_to_sample(self, distinct: Distinct, table: Table) -> dict[Hashable, Cells]:
        """Show a block to the sample and its trials, and give it in each format that has fitted."""
        (cells, ids, kind, _), sample, tried = distinct, self._sample, dict[Hashable, Cells]()
        if self._is_first_pass:
            sample.add_type(kind, cells, table)
            if needs_values(sample, self._given):
                plain = tried[_name_parser(_PLAIN)] = Column.empty(_PLAIN).parse(distinct)
                sample.add_values(cells, plain.parts[""], table)
            if sample.n_blocks == 1:
                self._choose()
        untried = self._choice.untried
        sample.trials |= {reading.meaning: Trial(reading, ColumnSample()) for reading in untried}
        for trial in (trial for trial in sample.trials.values() if trial.is_open):
            try:
                own = tried[_name_parser(trial.reading)] = Column.empty(trial.reading).parse(
                    distinct
                )
                if not own.times:
                    trial.sample.add_values(own.cells, own.parts[""], table)
            except CellError as error:
                trial.error, trial.is_open = locate(error, table, self._name, ids), False
        if untried:
            self._choose()
        if untried or (self._is_first_pass and sample.n_blocks == 1):
            self._start(Column.empty(self._choice.reading))
            if (
                self._is_first_pass
                and tried
                and _name_parser(self._choice.reading) == _name_parser(_PLAIN)
            ):
                self._stats = sample.stats  # It describes the same values.
        return tried

    def _choose(self, counts: FieldStats | None = None) -> None:
        self._choice = choose_reading(self._name, self._sample, self._given, counts)

    def _count_new(self, parsed: Cells, labels: Array | None) -> None:
        """Count a block, and note what only a column's first fit learns of its cells."""
        column, times = self.column, parsed.times
        if self._given.role in NUMERIC_METHODS:
            check_numbers(parsed.cells, parsed.parts[""], column.role)
        self._count(parsed.parts, labels)
        if "" in parsed.parts:
            if self._stats is not self._sample.stats:
                self._stats.add(parsed.parts[""], parsed.cells.type)
            self._ends.add(parsed.parts[""])
        if times and not times.missing.all():
            if self._has_date is None:
                self._has_date, self.column = times.has_date, replace(column, zone=times.zone)
            self._zone_names |= set(read_zone_names(parsed.cells, column.format).tolist()) - {""}
            self._find_varying(parsed.parts if times.has_date else {})
        if parsed.items and parsed.items.weights is not None:
            self._add_moments(parsed.items.weights[:, None], parsed.parts[""].ids.counts)
        if parsed.vectors:
            (vectors, is_present), counts = parsed.vectors, parsed.ids.counts
            self._add_moments(vectors, None if counts is None else counts[is_present])
            self.column = replace(column, means=[_round(each.mean) for each in self._moments])

    def _add_moments(self, rows: Array, counts: Array | None) -> None:
        rows = rows if counts is None else rows.repeat(counts, axis=0)
        self._moments = self._moments or [Moments()] * rows.shape[1]
        for start in range(0, len(rows), _VECTOR_ROWS):
            columns = rows[start : start + _VECTOR_ROWS].T.astype(np.float64, order="C")
            self._moments = [
                moments.including(numbers[~np.isnan(numbers)])
                for moments, numbers in zip(self._moments, columns, strict=True)
            ]

    def finish(self, fitter: FieldFitter, spill: SpillFile) -> None:
        counted, self._is_first_pass = self._choice.reading, False
        for trial in self._sample.trials.values():
            trial.is_open = False
        if self._sample.n_blocks > 1 and not self._is_final:
            self._choose()
        reading, untried, wants_counts, error = self._choice
        if error and not wants_counts:
            raise error
        if untried or not _counts_serve(counted, reading):
            self._start(Column.empty(reading))
            return
        if self._error:
            raise self._error
        self.column = replace(self.column, role=reading.role or self.column.role)
        if reading.role == "vector":
            self.fitted = self._finish_vectors()
            return
        counts = self._add_up_new(fitter, spill)
        if wants_counts:
            self._choose(counts[""])
            if self._choice.error:
                raise self._choice.error
            if self._choice.reading != reading:
                self._is_final = True
                self._start(Column.empty(self._choice.reading))
                return
        self.fitted = self._describe(self._grow(counts, fitter), counts)

    def _add_up_new(self, fitter: FieldFitter, spill: SpillFile) -> dict[str, FieldStats]:
        if self._given.role not in NUMERIC_METHODS and self.column.role != "bins":
            self._refuse_rounded_ids()
        if self.column.role == "time":
            self.counters = {part: self.counters[part] for part in self._choose_time_parts(fitter)}
        if n_missing := min(self._n_missing, fitter.min_count):  # They keep any feature they had.
            self._count(dict.fromkeys(self.counters, Values.of(pa.nulls(n_missing))), None)
        return self._add_up(fitter, spill, self.column.as_written or None)

    def _choose_time_parts(self, fitter: FieldFitter) -> list[str]:
        """Choose the parts that tell some rows apart, or are expected to in later rows."""
        if self._has_date is False:
            return ["hour"]
        useful = {part for part in TIME_PARTS if len(self._seen[part]) > 1}
        if fitter.expects_more:  # Several days with a single hour show that there is no clock.
            useful |= set(TIME_PARTS) - ({"hour"} if "day" in useful else set())
        return list(useful) or ["day"]

    def _describe(self, column: Column, counts: dict[str, FieldStats]) -> Column:
        """Add to a column what the rows have shown of its cells."""
        if column.role == "time":
            return replace(column, zone_names=sorted(self._zone_names))
        return replace(
            column,
            verbatim=counts[""].verbatim,
            has_words=self._stats.n_words > 0,
            has_long_ids=column.has_long_ids and column.role not in NUMERIC_METHODS,
            has_text=self._sample.has_typed_text,
            has_typed_lists=any(map(has_items, self._sample.types)) and not column.format,
            has_passing_values=not column.is_list and self._ends.have_other_values(),
            scales=[_round(math.hypot(m.mean, m.std)) or 1.0 for m in self._moments],
        )

    def _finish_vectors(self) -> Column:
        if not self._moments:
            place = f"{self._source} column {self._name!r}"
            raise DataError(f"{place} holds no vector; give it the role 'ignore'.")
        return replace(
            self.column,
            fields={"": Field("hash", hash_size=len(self._moments) + 1)},
            scales=[_round(m.std) or abs(_round(m.mean)) or 1.0 for m in self._moments],
        )


def _name_parser(reading: Reading) -> Hashable:
    """Give a key that two readings share if they parse cells alike."""
    return reading.format, reading.is_list, reading.role == "time"


def _counts_serve(counted: Reading, wanted: Reading) -> bool:
    """Tell whether the counts in one reading hold all that the other needs, as exact ones do."""
    if counted.role in ("category", "integer") and wanted.role in ("category", *NUMBER_ROLES):
        return counted == wanted._replace(role=counted.role)
    return counted == wanted


def _round(number: float) -> float:
    """Round a mean or a scale, so that it does not depend on how the rows were cut into blocks."""
    return float(f"{number:.7g}")

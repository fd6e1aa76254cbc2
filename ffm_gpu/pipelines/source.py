"""The one source of labelled rows, which frames, matrices, files, Dask and folds all become."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.dialect import Expected
from ffm_gpu.data.disk_cache import RowSource, collect
from ffm_gpu.data.files import Files, TextFormat, as_files
from ffm_gpu.data.table import Table, is_container, refuse_dask
from ffm_gpu.data.table_reader import TableFiles, drop_empty_rows, read_table
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.values import Values
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.losses import LOGISTIC
from ffm_gpu.metrics import RunningMetrics, group_auc, or_nan
from ffm_gpu.pipelines.labels import Classes, Labels, check_offset_for_blocks, split_offset
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.utils.arrays import Array, as_array, move


@dataclass(frozen=True)
class Source:
    """Labelled rows, which can be gone through any number of times, a block at a time.

    `label`, `weight` and an `offset` that is text name columns. `split` takes those off each table.
    """

    tables: Iterable[Any]  # of `Table`; in memory, one table or one sparse matrix
    label: str
    weight: str | None = None
    budget: Budget = field(default_factory=Budget.of)
    offset: Any = None  # or else a number, or in memory an array
    may_lack_weights: bool = False
    in_memory: bool = False  # The rows are one block, which never goes to disk.
    # In memory, these may be given apart from the rows.
    labels: Labels | None = None
    weights: Any = None
    # Which of the rows from a start up to a stop count, for a fold of files.
    select: Callable[[int, int], Array] | None = None
    styles: dict[str, str] = field(default_factory=dict)  # See `Labels`.

    @classmethod
    def of_files(
        cls, files: Files, label: str, weight: str | None = None, *, once: bool = False
    ) -> "Source":
        """Open files. Rows that are needed only `once` are not kept, however few they are."""
        label, weight = label.strip(), weight and weight.strip()
        tables = TableFiles(files, Expected(label, weight, needs_label=True), once)
        return cls(tables, label, weight, files.budget)

    @property
    def first(self) -> Any:
        """The one table or matrix of rows in memory, and None for any others."""
        return next(iter(self.tables)) if self.in_memory else None

    @property
    def text_format(self) -> TextFormat | None:
        """What is worth remembering of files, once they have been read."""
        files = self.tables
        return (
            files.text_format if isinstance(files, TableFiles) and any(files.text_format) else None
        )

    def with_offset(self, offset: Any) -> "Source":
        """Give these rows with this offset, unless they have one."""
        if offset is None or self.offset is not None:
            return self
        refuse_dask(offset, "offset")
        if not self.in_memory:
            check_offset_for_blocks(offset)
        if isinstance(offset, str):
            offset = offset.strip()
            if offset == self.label:
                raise DataError(f"offset is the label {offset!r} itself; name another column.")
            if isinstance(self.tables, TableFiles):
                self.tables.expected.ids = [offset]
        return replace(self, offset=offset)

    def with_defaults(self, pipeline: Pipeline) -> "Source":
        """Give these rows with the weight and offset of training, unless they have their own."""
        self.expect(pipeline.encoder, pipeline.text_format, pipeline.weight)
        source = self.with_offset(pipeline.offset)
        if self.weight or self.weights is not None:
            return source
        return replace(source, weight=pipeline.weight, may_lack_weights=True)

    def expect(self, encoder: object, text_format: TextFormat, weight: str | None = None) -> None:
        """Tell files what the training rows had, before they are read."""
        if isinstance(self.tables, TableFiles):
            expected = self.tables.expected
            expected.text_format, expected.weight = text_format, expected.weight or weight
            expected.columns = encoder.names if isinstance(encoder, Encoder) else ()

    def read(self, classes: Classes | None) -> Iterator[TableBlock]:
        """Give the blocks, with their labels as numbers."""
        for block, labels in self.split():
            yield block._replace(
                labels=labels.read(classes), has_class_numbers=len(classes or ()) > 2
            )

    def split(self) -> Iterable[tuple[TableBlock, Labels]]:
        """Give each block, with its weights and its offset, and beside it its column of labels."""
        return self._held if self.in_memory else map(self._split, self._read_tables())

    def collect(self, blocks: Iterator[Dataset]) -> RowSource:
        """Gather these rows' encoded blocks, on disk if they exceed the budget."""
        if not self.in_memory:
            return collect(blocks, self.budget)
        (data,) = blocks  # It may lie on a GPU.
        return data

    @cached_property
    def _held(self) -> list[tuple[TableBlock, Labels]]:
        rows = self.first
        return [self._split(rows.coded() if isinstance(rows, Table) else rows)]

    def _read_tables(self) -> Iterator[Table]:
        """Give the tables that have any rows, less those outside the selection."""
        source, n_rows = "X", 0
        for table in map(drop_empty_rows, self.tables):
            source, start, n_rows = table.source, n_rows, n_rows + table.n_rows
            if self.select:
                table = table.select(self.select(start, n_rows))
            if table.n_rows:
                yield table
        if not n_rows:
            raise DataError(f"{source} has no rows; pass at least one.")
        for place in sorted(self.tables.totals) if isinstance(self.tables, TableFiles) else ():
            warnings.warn(f"{place.source} row {place.number}: {place.note}", stacklevel=1)

    def _split(self, rows: Any) -> tuple[TableBlock, Labels]:
        labels, weights = self.labels, self.weights
        if labels is None:
            rows = rows.respell([self.label])
            rows.require([self.label])
            labels = Labels(
                rows.without(*set(rows.columns) - {self.label}), self.label, self.styles
            )
        if labels.table.n_rows == 0:
            raise DataError(f"{labels.table.source} has no rows; pass at least one.")
        if self.weight and isinstance(rows, Table):
            rows = rows.respell([self.weight])
            if self.weight in rows.columns or not self.may_lack_weights:
                weights = Labels(rows, self.weight, self.styles).read_weights()
                rows = rows.without(self.weight)
        rows = rows if self.labels else rows.without(self.label)
        rows, offset = split_offset(rows, self.offset, self.styles)
        return TableBlock.of(labels.table, None, weights, offset)._replace(table=rows), labels


def read_rows(
    X: Any, y: Any, weights: Any = None, *, source: str = "X", once: bool = False
) -> Source:
    """Take an estimator's `X`, `y` and `sample_weight`, in any of their forms."""
    if y is None:
        raise DataError("An FFM requires y to be passed, but the target y is None.")
    if files := as_files(X):
        y, weights = (str(name) if type(name) is int else name for name in (y, weights))
        if not (isinstance(y, str) and isinstance(weights, str | None)):
            raise DataError(
                f"{source} names files; pass the name of their label column as y, "
                "and that of any weight column as sample_weight."
            )
        return Source.of_files(files, y, weights, once=once)
    if isinstance(y, str) and not hasattr(X, "tocsr"):
        named = Source([Table.of(X, source)], y.strip(), in_memory=True)
        if isinstance(weights, str):
            return replace(named, weight=weights.strip())
        return replace(named, weights=weights)
    if isinstance(y, str) or isinstance(weights, str):
        raise DataError(
            "Only a table's columns have names, and sample_weight may be one only if y is; "
            "pass the labels and the weights themselves."
        )
    for part, place in ((X, source), (y, "y"), (weights, "sample_weight")):
        refuse_dask(part, place)
    name = getattr(y, "name", None)
    name = name if name and isinstance(name, str) else "y"
    labels = _flatten(move(as_array(y), np))
    rows = X if hasattr(X, "tocsr") else Table.of(X, source)
    n_rows = rows.n_rows if isinstance(rows, Table) else rows.shape[0]
    if len(labels) != n_rows:
        raise DataError(
            f"{source} has {n_rows:,} rows but {len(labels):,} labels; give each row one."
        )
    table = Table({name: labels}, n_rows, "y" if source == "X" else source).coded()
    return Source([rows], name, in_memory=True, labels=Labels(table, name), weights=weights)


def read_whole_table(data: Any, source: str, *names: str | None) -> Table:
    """Take rows with no label as one table: one in memory, a dict that is a row, or some files.

    Any of the columns `names` that it has are spelt as they are there.
    """
    if hasattr(data, "tocoo"):
        raise DataError(f"{source} is sparse; pass a table, as of the row and col of its tocoo().")
    if isinstance(data, list) and not data:
        return Table({}, 0, source)
    if isinstance(data, Mapping) and not all(map(is_container, data.values())):
        data = [data]
    files, wanted = as_files(data), [name for name in names if name]
    if files:
        return drop_empty_rows(read_table(files, Expected(ids=wanted)))
    return Table.of(data, source).respell(wanted)


def read_training_rows(X: Any, y: Any, weights: Any, roles: Any, offset: Any = None) -> Source:
    """`read_rows`, and refuse a label that is also an input, which would validate perfectly."""
    train = read_rows(X, y, weights).with_offset(offset)
    if train.labels:
        rows, labels, name = train.first, train.labels.table, train.label
        is_input = isinstance(rows, Table) and name in rows.columns and name not in (roles or ())
        if is_input and arrow.whole(rows.cells(name)).equals(arrow.whole(labels.cells(name))):
            raise DataError(f"X column {name!r} is the label itself; drop it from X.")
    return train


def read_eval_set(eval_set: Any, train: Source) -> Source | None:
    """Take an estimator's `eval_set`, in any of its forms.

    Files or a table alone have the label of `train`, and its weight if they have that column. The
    offset is that of `train`, unless it is given.
    """
    if eval_set is None:
        return None
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as XGBoost takes it
        eval_set = eval_set[0]
    is_files = not isinstance(eval_set, tuple) and as_files(eval_set)
    if isinstance(eval_set, Source):
        valid = replace(eval_set, may_lack_weights=True)
    elif is_files or hasattr(eval_set, "columns") or isinstance(eval_set, Mapping):
        valid = read_rows(eval_set, train.label, train.weight, source="eval_set")
        valid = replace(valid, may_lack_weights=True)
    else:
        is_sound = isinstance(eval_set, tuple | list) and len(eval_set) in (2, 3, 4)
        if not is_sound or isinstance(eval_set[0], tuple):
            raise DataError(
                "eval_set must be one (X, y) or one (X, y, sample_weight), "
                "with any offset after that."
            )
        X, y, weights, offset = [*eval_set, None, None][:4]
        valid = read_rows(X, y, weights, source="eval_set").with_offset(offset)
    valid = valid.with_offset(train.offset if isinstance(train.offset, str | int | float) else None)
    if train.offset is not None and valid.offset is None:
        raise DataError("eval_set has no offset; pass it as (X, y, sample_weight or None, offset).")
    return valid


def read_classes(given: Any, is_classifier: bool, known: Classes | None) -> Classes | None:
    """Take the `classes` of `partial_fit`, which must agree with any that are `known`."""
    if given is None:
        return None
    if not is_classifier:
        raise SettingError("A regressor has no classes; pass any sample_weight by its name.")
    cells = _flatten(given)
    classes = Labels(Table({"classes": cells}, len(cells), "classes"), "classes").find_classes()
    if known and set(classes) != set(known):
        raise SettingError(f"classes is {classes}, but the model has {known}; leave it out.")
    return classes


def _flatten(labels: Any) -> Array:
    from sklearn.utils.validation import column_or_1d  # The command line does without it.

    return column_or_1d(labels, warn=True)


def evaluate(pipeline: Pipeline, source: Source, groups: Any = None) -> dict[str, float]:
    """Measure a pipeline on labelled rows. Only `groups` make it keep numbers for every row."""
    if groups is not None and pipeline.model.state.loss is not LOGISTIC:
        raise SettingError("groups are for the AUC of a classifier of two classes; leave them out.")
    measures, keys, kept = RunningMetrics(pipeline.model.state.loss), [], []

    def note_groups(block: TableBlock) -> TableBlock:
        keys.append(_read_groups(groups, block, is_whole=source.in_memory))
        return block

    for part in predict_blocks(pipeline, source, None if groups is None else note_groups):
        measures.add(*part)
        kept += [part] * (groups is not None)
    results = measures.measures()
    if kept:
        labels, predictions, weights = map(np.concatenate, zip(*kept, strict=True))
        results["group_auc"] = or_nan(group_auc, labels, predictions, np.concatenate(keys), weights)
    return results


def predict_blocks(
    pipeline: Pipeline, source: Source, visit: Callable[[TableBlock], TableBlock] | None = None
) -> Iterator[tuple[Array, Array, Array]]:
    """Give each block's labels, predictions and weights, on the host."""
    encoder = pipeline.encoder or pipeline.field_map
    assert encoder is not None
    source.expect(encoder, pipeline.text_format, pipeline.weight)
    blocks = source.with_offset(pipeline.offset).read(pipeline.classes)
    for data in encoder.transform_blocks(map(visit, blocks) if visit else blocks):
        weights = np.ones(len(data)) if data.weights is None else move(data.weights, np)
        yield move(data.labels, np), pipeline.predict(data), weights


def _read_groups(groups: Any, block: TableBlock, is_whole: bool) -> Array:
    """Give a key for each row's group."""
    table, name = block.table, str(groups).strip() if isinstance(groups, str | int) else None
    if name is None and is_whole:
        table, name = Table.of({"groups": groups}, "groups"), "groups"
    if name is None or not isinstance(table, Table):
        raise DataError("Pass groups as a column's name for files, and as an array for a matrix.")
    assert block.labels is not None
    if table.n_rows != len(block.labels):
        raise DataError(f"got {table.n_rows:,} groups; pass one for every row.")
    table = table.respell([name])
    table.require([name])
    with table.blame(name):
        return Values.of(arrow.whole(table.cells(name))).verbatim().keys

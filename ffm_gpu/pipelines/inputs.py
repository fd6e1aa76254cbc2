"""An estimator's `X`, `y`, `sample_weight` and `eval_set`, as labelled blocks of rows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ffm_gpu.data import arrow
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import Copies
from ffm_gpu.data.dialect import Expected
from ffm_gpu.data.files import Files, TextFormat, as_files
from ffm_gpu.data.table import Table, refuse_dask
from ffm_gpu.data.table_files import TableFiles, drop_empty_rows
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.passes import FittedColumns, TableBlock, merge_copies
from ffm_gpu.encoding.values import Values
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.losses import LOGISTIC, Loss
from ffm_gpu.metrics import RunningMetrics, group_auc, or_nan
from ffm_gpu.pipelines.labels import ClassFinder, Labels
from ffm_gpu.pipelines.offsets import check_for_files, split_offset
from ffm_gpu.pipelines.pipeline import Classes, Pipeline
from ffm_gpu.training.targets import add_up_classes
from ffm_gpu.utils.arrays import Array, as_array, move


@dataclass(frozen=True)
class LabelledRows:
    """A `Table` or a sparse matrix, with its labels and sample weights. It is its own one block."""

    rows: Any
    labels: Labels
    weights: Any = None
    weight: str | None = None  # the column that they were in, if any
    offset: Any = None  # as `split_offset` takes it

    def __iter__(self) -> Iterator["LabelledRows"]:
        yield self

    @property
    def label(self) -> str:
        return self.labels.name

    @property
    def budget(self) -> Budget:
        return Budget.of()

    def to_block(self, labels: Any) -> TableBlock:
        rows, offset = split_offset(self.rows, self.offset)
        return TableBlock.of(self.labels.table, labels, self.weights, offset)._replace(table=rows)


@dataclass(frozen=True)
class LabelledTables:
    """Tables that hold their labels, and perhaps their weights, among their columns."""

    tables: Iterable[Table]  # Training goes through them twice or more, and scoring once.
    label: str
    weight: str | None
    budget: Budget
    may_lack_weights: bool = False
    offset: str | float | None = None

    @classmethod
    def of(
        cls, files: Files, label: str, weight: str | None = None, *, once: bool = False
    ) -> "LabelledTables":
        """Rows that are needed only `once` are not kept, however few they are."""
        label, weight = label.strip(), weight and weight.strip()
        tables = TableFiles(files, Expected(label, weight, needs_label=True), once)
        return cls(tables, label, weight, files.budget)

    def __iter__(self) -> Iterator[LabelledRows]:
        source, n_rows = "X", 0
        for table in map(drop_empty_rows, self.tables):
            rows = _split_labels(table, self.label, self.weight, self.may_lack_weights)
            source, n_rows = table.source, n_rows + table.n_rows
            if table.n_rows:
                yield replace(rows, offset=self.offset)
        if not n_rows:
            raise DataError(f"{source} has no rows; pass at least one.")
        for place in sorted(self.tables.totals) if isinstance(self.tables, TableFiles) else ():
            warnings.warn(f"{place.source} row {place.number}: {place.note}", stacklevel=1)


def _split_labels(
    table: Table, label: str, weight: str | None, may_lack_weights: bool = False
) -> LabelledRows:
    table, weights = table.respell(filter(None, (label, weight))), None
    table.require([label])
    if weight and (weight in table.columns or not may_lack_weights):
        weights = Labels(table, weight).read_weights()
    labels = Labels(table.without(*set(table.columns) - {label}), label)
    return LabelledRows(table.without(label, weight), labels, weights, weight)


Samples: TypeAlias = LabelledRows | LabelledTables
"""Labelled rows, in memory or in files. Iterating gives them in blocks."""

S = TypeVar("S", bound=Samples)


def with_offset(samples: S, offset: Any) -> S:
    """`samples` with this offset, unless they have one."""
    if offset is None or samples.offset is not None:
        return samples
    refuse_dask(offset, "offset")
    if isinstance(offset, str):
        offset = offset.strip()
        if offset == samples.label:
            raise DataError(f"offset is the label {offset!r} itself; name another column.")
    if isinstance(samples, LabelledTables):
        check_for_files(offset)
        if isinstance(samples.tables, TableFiles) and isinstance(offset, str):
            samples.tables.expected.ids = [offset]
    return replace(samples, offset=offset)


def get_offset_column(samples: Samples) -> str | None:
    return samples.offset if isinstance(samples.offset, str) else None


def expect_like(samples: Samples, pipeline: Pipeline) -> Samples:
    """`samples`, to be read as the training rows were, with their weight and offset by default."""
    samples = with_offset(samples, pipeline.offset)
    if isinstance(samples, LabelledRows):
        return _with_weight(samples, pipeline.weight)
    if not samples.weight:
        samples = replace(samples, weight=pipeline.weight, may_lack_weights=True)
    expect_columns(samples, pipeline.encoder, pipeline.text_format)
    return samples


def _with_weight(samples: LabelledRows, column: str | None) -> LabelledRows:
    """`samples` with the weights in this column, if they have it and no others."""
    if not (column and samples.weights is None and isinstance(samples.rows, Table)):
        return samples
    if column not in (table := samples.rows.respell([column])).columns:
        return samples
    weights = Labels(table, column).read_weights()
    return replace(samples, rows=table.without(column), weights=weights, weight=column)


def expect_columns(samples: Samples, encoder: object, text_format: TextFormat) -> None:
    """Tell files what the training rows had, before they are read."""
    if isinstance(samples, LabelledTables) and isinstance(samples.tables, TableFiles):
        expected = samples.tables.expected
        expected.text_format, expected.weight = text_format, expected.weight or samples.weight
        expected.columns = encoder.names if isinstance(encoder, Encoder) else ()


def get_text_format(samples: Samples) -> TextFormat | None:
    """What is worth remembering of files, once they have been read."""
    tables = samples.tables if isinstance(samples, LabelledTables) else None
    return (
        tables.text_format if isinstance(tables, TableFiles) and any(tables.text_format) else None
    )


def read_blocks(samples: Samples, classes: Classes | None) -> Iterator[TableBlock]:
    for part in samples:
        block = part.to_block(part.labels.read(classes))
        yield block._replace(has_class_numbers=len(classes or ()) > 2)


def evaluate(pipeline: Pipeline, samples: Samples, groups: Any = None) -> dict[str, float]:
    """Only `groups` make it keep numbers for every row."""
    if groups is not None and pipeline.model.state.loss is not LOGISTIC:
        raise SettingError("groups are for the AUC of a classifier of two classes; leave them out.")
    measures, keys, kept = RunningMetrics(pipeline.model.state.loss), [], []

    def note_groups(block: TableBlock) -> TableBlock:
        keys.append(_read_groups(groups, block, is_whole=isinstance(samples, LabelledRows)))
        return block

    for part in predict_blocks(pipeline, samples, None if groups is None else note_groups):
        measures.add(*part)
        kept += [part] * (groups is not None)
    results = measures.measures()
    if kept:
        labels, predictions, weights = map(np.concatenate, zip(*kept, strict=True))
        results["group_auc"] = or_nan(group_auc, labels, predictions, np.concatenate(keys), weights)
    return results


def predict_blocks(
    pipeline: Pipeline, samples: Samples, visit: Callable[[TableBlock], TableBlock] | None = None
) -> Iterator[tuple[Array, Array, Array]]:
    """Each block's labels, predictions and weights, on the host."""
    encoder = pipeline.encoder or pipeline.field_map
    assert encoder is not None
    if isinstance(samples, LabelledTables):
        expect_like(samples, pipeline)  # Its weights count only if they are asked for.
    samples = with_offset(samples, pipeline.offset)
    blocks = read_blocks(samples, pipeline.classes)
    for data in encoder.transform_blocks(map(visit, blocks) if visit else blocks):
        weights = np.ones(len(data)) if data.weights is None else move(data.weights, np)
        yield move(data.labels, np), pipeline.predict(data), weights


def _read_groups(groups: Any, block: TableBlock, is_whole: bool) -> Array:
    """A key for each row."""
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


class TrainingBlocks:
    """The blocks that an encoder learns from. A pass over them also learns about the labels.

    Where the classes are not known yet, the blocks have provisional labels.
    """

    def __init__(
        self,
        samples: Samples,
        loss: Loss,
        classes: Classes | None,
        finder: ClassFinder | None = None,
    ) -> None:
        self._loss = loss
        self._samples, self._classes, self._finder = samples, classes, finder

    def __iter__(self) -> Iterator[TableBlock]:
        self._label_total = self._weight_total = 0.0
        for part in self._samples:
            finder, labels = self._finder, part.labels
            numbers = finder.add(labels) if finder else labels.read_for(self._classes, self._loss)
            block = part.to_block(numbers)
            assert block.labels is not None
            if finder or self._classes:
                weights = block.weights
                self._label_total += (block.labels * (1 if weights is None else weights)).sum()
                self._weight_total += len(block.labels) if weights is None else weights.sum()
            has_several = finder.has_several if finder else len(self._classes or ()) > 2
            yield block._replace(has_class_numbers=has_several)
        if self._finder:
            self._finder.finish()

    def count_rows(self) -> FittedColumns:
        """Make the pass where no encoder does."""
        return FittedColumns(
            {}, sum(len(block.labels) for block in self if block.labels is not None), None
        )

    def merge(self, copies: Copies | None) -> Iterator[TableBlock] | None:
        """The originals among the rows, with their final labels."""
        if copies is None:
            return None
        translate = (
            self._finder.translate if self._finder and not self._finder.has_several else np.asarray
        )
        blocks = merge_copies(read_blocks(self._samples, self.classes), copies)
        return (block._replace(labels=translate(block.labels)) for block in blocks)

    @property
    def classes(self) -> Classes | None:
        return self._finder.finish() if self._finder else self._classes

    def measure_class_shares(self) -> list[float]:
        """By weight. Several classes take a pass of their own."""
        classes = self.classes or ()
        if len(classes) > 2:
            totals = add_up_classes(read_blocks(self._samples, classes), len(classes))
            return list(totals / (totals.sum() or 1))
        mean = float(self._label_total / (self._weight_total or 1))
        share = float(self._finder.translate(mean)) if self._finder else mean
        return [1 - share, share]


def read_rows(
    X: Any, y: Any, weights: Any = None, *, source: str = "X", once: bool = False
) -> Samples:
    if y is None:
        raise DataError("An FFM requires y to be passed, but the target y is None.")
    if files := as_files(X):
        y, weights = (str(name) if type(name) is int else name for name in (y, weights))
        if not (isinstance(y, str) and isinstance(weights, str | None)):
            raise DataError(
                f"{source} names files; pass the name of their label column as y, "
                "and that of any weight column as sample_weight."
            )
        return LabelledTables.of(files, y, weights, once=once)
    if isinstance(y, str) and not hasattr(X, "tocsr"):
        if isinstance(weights, str):
            return _split_labels(Table.of(X, source), y.strip(), weights.strip())
        return replace(_split_labels(Table.of(X, source), y.strip(), None), weights=weights)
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
    table = Table({name: labels}, n_rows, "y" if source == "X" else source)
    return LabelledRows(rows, Labels(table, name), weights)


def read_training_rows(X: Any, y: Any, weights: Any, roles: Any, offset: Any = None) -> Samples:
    """A model that was given its label as a column validates perfectly, and predicts nothing."""
    train = with_offset(read_rows(X, y, weights), offset)
    if isinstance(train, LabelledRows):
        rows, labels, name = train.rows, train.labels.table, train.label
        is_input = isinstance(rows, Table) and name in rows.columns and name not in (roles or ())
        if is_input and arrow.whole(rows.cells(name)).equals(arrow.whole(labels.cells(name))):
            raise DataError(f"X column {name!r} is the label itself; drop it from X.")
    return train


def read_eval_set(eval_set: Any, train: Samples) -> Samples:
    """Its offset lies in the same column as that of `train`, unless it is given."""
    valid = _read_eval_rows(eval_set, train)
    valid = with_offset(
        valid, train.offset if isinstance(train.offset, str | int | float) else None
    )
    if train.offset is not None and valid.offset is None:
        raise DataError("eval_set has no offset; pass it as (X, y, sample_weight or None, offset).")
    return valid


def _read_eval_rows(eval_set: Any, train: Samples) -> Samples:
    """Files or a table alone have the label of `train`, and its weight if they have that column."""
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as XGBoost takes it
        eval_set = eval_set[0]
    if not isinstance(eval_set, tuple) and (files := as_files(eval_set)):
        valid = LabelledTables.of(files, train.label, train.weight)
        return replace(valid, may_lack_weights=True)
    if hasattr(eval_set, "columns") or isinstance(eval_set, Mapping):
        table = Table.of(eval_set, "eval_set")
        return _split_labels(table, train.label, train.weight, may_lack_weights=True)
    is_sound = isinstance(eval_set, tuple | list) and len(eval_set) in (2, 3, 4)
    if not is_sound or isinstance(eval_set[0], tuple):
        raise DataError(
            "eval_set must be one (X, y) or one (X, y, sample_weight), with any offset after that."
        )
    X, y, weights, offset = [*eval_set, None, None][:4]
    return with_offset(read_rows(X, y, weights, source="eval_set"), offset)


def read_classes(given: Any, is_classifier: bool, known: Classes | None) -> Classes | None:
    """The `classes` of `partial_fit`, which must agree with any that are `known`."""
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

"""Write one prediction a line, in the order of the rows, or a table with --id.

Several classes always give a table, with a column for each.
The code for tables is imported only if needed, so that text starts fast.
"""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ffm_gpu.cli import flags
from ffm_gpu.cli.output import claim_output, writing_table
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.files import Files, is_named_parquet
from ffm_gpu.data.libffm import writing_numbers
from ffm_gpu.errors import DataError, FFMError, SettingError
from ffm_gpu.estimators.loading import read_model, require_pipeline
from ffm_gpu.metrics import RunningMetrics
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import find_descriptor

_FEWEST_ROWS_TO_JUDGE = 50
_MEASURES = {
    "log_loss": "logloss = {:.5f}",
    "rmse": "rmse = {:.6g}",
    "deviance": "deviance = {:.6g}",
    "auc": "auc = {:.5f}",
    "accuracy": "accuracy = {:.5f}",
    "ratio": "predicted/actual = {:.5f}",
}


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("test", metavar="TEST", nargs="+", help="files, folders or patterns")
    for name in ("model", "output"):
        command.add_argument(name, metavar=name.upper())
    flags.add_memory_flag(command)
    command.add_argument("--raw", action="store_true", help="write logits, as xLearn does")
    flags.add_norm_flag(command)
    tables = flags.add_table_group(command)
    tables.add_argument("--label", metavar="COLUMN", help="to measure on (default: as in training)")
    either = tables.add_mutually_exclusive_group()
    either.add_argument("--offset", metavar="COLUMN", help="to add (default: as in training)")
    purpose = "predict as if every row's offset were 0"
    either.add_argument("--no-offset", dest="offset", action="store_const", const=0.0, help=purpose)
    purpose = "write this column beside the prediction, as CSV or Parquet; repeatable"
    repeated: dict[str, Any] = {"action": "append", "default": [], "type": str.strip}
    tables.add_argument("--id", dest="ids", metavar="COLUMN", help=purpose, **repeated)


def run(options: Namespace) -> None:
    files, devices = flags.open_files(options.test, options), flags.get_device_options(options)
    inputs = *files.paths, options.model
    try:
        model = read_model(options.model, devices, only_scores=True, normalize=options.norm)
        pipeline = require_pipeline(model, options.model)
    except (FFMError, OSError):
        if not options.ids:  # Swapped arguments should be named as that, and not as a bad model.
            claim_output(options.output, *inputs, is_model=False)
        raise
    ids: list[Any] = []  # the cells of the columns of --id, in the block that is being scored
    if not pipeline.encoder and (options.ids or isinstance(options.offset, str)):
        flag = "--id" if options.ids else "--offset"
        raise SettingError(f"{flag} is for tables, but {options.model} was not trained on one.")
    if options.ids or pipeline.model.state.n_scores > 1 or is_named_parquet(options.output):
        names = [*options.ids, *_name_predictions(pipeline, options)]
        claim_output(options.output, *inputs, is_model=False, names=names)
        output = _writing_beside(ids, options.output, names)
    else:
        claim_output(options.output, *inputs, is_model=False)
        output = writing_numbers(options.output, options.n_jobs)
    with output as write:
        if pipeline.encoder:
            blocks = _read_table(pipeline, files, options, ids)
            measures = _write_scores(pipeline, blocks, options, write)
        else:  # One measure, as libffm prints.
            with flags.expecting_text(files.paths, options.model):
                blocks = files.scan(options.n_jobs, pipeline.model.settings.field_aware)
                blocks = (data.with_offset(options.offset) for data in blocks)
                measures = _write_scores(pipeline, blocks, options, write)
            measures = dict(list(measures.items())[:1])
    if pipeline.classes or (options.raw and pipeline.model.state.loss.has_log_link):
        print(f"Wrote {pipeline.describe_output(options.raw)}.", file=sys.stderr)
    report = sys.stderr if find_descriptor(options.output) == 1 else sys.stdout
    for name, value in measures.items():
        print(_MEASURES[name].format(value), file=report)


def _write_scores(
    pipeline: Pipeline,
    blocks: Iterator[Dataset],
    options: Namespace,
    write: Callable[[Array], None],
) -> dict[str, float]:
    """Write the scores of all blocks, and give their measures if all rows have labels."""
    loss = pipeline.model.state.loss
    measures, labels = RunningMetrics(loss), loss.label_reader()
    n_rows, n_labelled, extremes, source = 0, 0, set[float](), ""
    for block in filter(len, blocks):
        raw = pipeline.raw(block)
        predictions = loss.predict(raw)
        if block.labels is not None:
            measures.add(labels.read(block.labels, block.source, block.first_row), predictions)
            n_labelled += len(block)
        write(
            (raw if options.raw else predictions).astype("f4" if loss.is_classification else "f8")
        )
        n_rows, source = n_rows + len(block), block.source
        if len(extremes) < 2:
            firsts = raw.reshape(len(raw), -1)[:, 0]  # of the first class, if there are several
            extremes |= {firsts.min(), firsts.max()}

    # An encoder names the columns at fault itself.
    if n_rows >= _FEWEST_ROWS_TO_JUDGE and len(extremes) == 1 and not pipeline.encoder:
        message = f"every row of {source} scores alike; check that its ids are training's."
        warnings.warn(message, stacklevel=1)
    return measures.measures() if 0 < n_rows == n_labelled else {}


def _name_predictions(pipeline: Pipeline, options: Namespace) -> list[str]:
    """Name the output's columns as the label or its classes, which is what Kaggle asks for."""
    if (n_scores := pipeline.model.state.n_scores) > 1:
        return [str(name) for name in pipeline.classes or range(n_scores)]
    if options.raw and pipeline.classes:
        return ["logit"]
    label = options.label or pipeline.label
    is_named = pipeline.encoder and not label.isdigit() and label not in options.ids
    return [label if is_named else "prediction"]


@contextmanager
def _writing_beside(
    ids: list[Any], path: str, names: list[str]
) -> Iterator[Callable[[Array], None]]:
    """Give a function that writes predictions, beside the columns that `ids` holds by then."""
    with writing_table(path, names) as write:
        yield partial(write, ids)


def _read_table(
    pipeline: Pipeline, files: Files, options: Namespace, ids: list[Any]
) -> Iterator[Dataset]:
    """Read and encode a table's blocks, and put each one's columns of `--id` into `ids`.

    Once some rows lack their labels, no later block has any.
    """
    from ffm_gpu.data import arrow
    from ffm_gpu.encoding.passes import TableBlock
    from ffm_gpu.pipelines.labels import Labels

    assert pipeline.encoder is not None
    label = options.label or pipeline.label
    is_input = label in pipeline.encoder.columns
    loss = pipeline.model.state.loss

    def read_blocks() -> Iterator[TableBlock]:
        has_labels = None
        for table in pipeline.scan_tables(files, options.label, options.ids):
            ids[:] = [arrow.whole(table.respell([name]).cells(name)) for name in options.ids]
            if options.label:
                table.require([label])
            if has_labels is None:
                has_labels = label in table.columns and not is_input
            labels = None
            if has_labels and table.n_rows:
                try:
                    labels = Labels(table, label).read_for(pipeline.classes, loss)
                except DataError as error:  # Test rows often hold a placeholder for the label.
                    warnings.warn(f"The predictions are not measured. {error}", stacklevel=1)
                    has_labels = False
            offset = pipeline.choose_offset(table, options.offset)
            yield TableBlock.of(table if is_input else table.without(label), labels, None, offset)

    return pipeline.encoder.transform_blocks(read_blocks())

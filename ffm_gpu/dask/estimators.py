"""Fit and score estimators with their model on the workers.

The client runs `fit_pipeline` just as it does alone, so it fits the encoder and encodes the
training rows, a block at a time. Only the model is a `ShardedFFM`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from threading import Event
from typing import Any

from dask.dataframe.dispatch import concat
from dask.sizeof import sizeof
from distributed import Client

from ffm_gpu.dask.partitions import FrameReader, Partitions, is_frame
from ffm_gpu.dask.sharded_ffm import ONLY_TWO_CLASSES, ShardedFFM, mirroring, shard_model
from ffm_gpu.data.blocks import pop_each
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.files import as_files
from ffm_gpu.data.table import Table
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.sparse import FieldMap
from ffm_gpu.errors import DataError, SettingError, WorkerError
from ffm_gpu.estimators.sklearn import FFMEstimator
from ffm_gpu.model import FFM
from ffm_gpu.pipelines.call import FitCall, Hooks
from ffm_gpu.pipelines.labels import check_offset_for_blocks, choose_offset
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.pipelines.source import Source, read_eval_set, read_training_rows
from ffm_gpu.training.callbacks import deferring_interrupts, make_callbacks
from ffm_gpu.training.checkpoint import make_checkpoint_file

_OPTIONS = ("n_epochs", "max_epochs", "patience", "held_out", "eval_metric", "verbose")

# How Python and NumPy print the first item of a container, and how they print other objects.
_FIRST_ITEM = re.compile(
    r"\s*(b?'|[\w.]*[\[({<]|(-?[\d.]+(e[-+]\d+)?|None|nan|True|False)(, |,\)|: |\s+-?\w|\s*[\]}]))"
)
_OTHER_OBJECT = re.compile(
    r"(set|frozenset|range|array|deque|Counter|OrderedDict|defaultdict)\(.*\)|<.* at 0x\w+>", re.S
)
_N_CHECKED_CELLS = 256


def fit(
    reader: FrameReader,
    workers: Sequence[str] | None,
    estimator: Any,
    data: Any,
    eval_set: Any,
    gather: bool,
    options: dict[str, Any],
) -> None:
    call = _plan(_check_estimator(estimator), options)
    train, valid = _read_sources(reader, data, eval_set, call)
    before, own_model = dict(vars(estimator)), call.earlier.model if call.earlier else None
    try:
        with ExitStack() as stack:
            if call.earlier:
                sharded = shard_model(reader.client, workers, call.earlier.model, gather)
                stack.enter_context(mirroring(call.earlier.model, sharded))
                call = replace(call, earlier=replace(call.earlier, model=sharded))
            make_model = partial(ShardedFFM.for_data, client=reader.client, workers=workers)
            device = _choose_own_device(call.params.device)  # A search runs on the client.
            call = replace(call, hooks=Hooks(make_model=make_model, trial_device=device))
            estimator.run_fit(train, valid, call)
    finally:  # Ctrl-C leaves it fitted too.
        has_new_pipeline = vars(estimator).get("pipeline_") is not before.get("pipeline_")
        if gather and has_new_pipeline and not isinstance(own_model, ShardedFFM):
            try:
                _gather(estimator.pipeline_, own_model)
            except WorkerError:
                estimator.__dict__ = before
                raise


def encode(client: Client, estimator: Any, data: Any, offset: Any) -> Any:
    """Encode rows for the estimator's model. The workers encode a DataFrame."""
    pipeline = _check_estimator(estimator).get_pipeline()
    if is_frame(data):
        check_offset_for_blocks(offset)
        convert = partial(_encode_partition, estimator.encoder_, offset, pipeline.offset)
        return Partitions(client, data, convert, "data", Budget.of())
    if as_files(data):
        return iter(pipeline.encode_blocks(data, offset))
    return pipeline.encode(data, offset, owner=type(estimator).__name__)


def _check_estimator(model: Any) -> FFMEstimator:
    if not isinstance(model, FFMEstimator):
        raise TypeError(
            f"model is a {type(model).__name__}; pass an FFM, an FFMClassifier or an FFMRegressor."
        )
    return model


def _plan(estimator: FFMEstimator, options: dict[str, Any]) -> FitCall:
    """Plan the fit. `options` replace the estimator's parameters, but add to its callbacks."""
    if options.pop("grow", False):
        call = estimator.plan_partial_fit(options.pop("classes", None))
        call = replace(call, check_labels=options.pop("check_labels", True))
    else:
        call = estimator.plan_fit()
    if options["n_epochs"] is None:
        call = replace(call, default_epochs=None)
    elif options["n_epochs"] == "own":
        del options["n_epochs"]
    path, every = options.pop("checkpoint", None), options.pop("checkpoint_every", None)
    callback, callbacks = options.pop("callback", None), options.pop("callbacks", None)
    if unknown := set(options) - set(_OPTIONS):
        raise SettingError(f"{min(unknown)} is no option of a fit; set it on the estimator.")

    changes = {name: value for name, value in options.items() if value is not None}
    changes["callbacks"] = []
    for functions in (call.params.callbacks, callbacks, callback and [callback]):
        make_callbacks(functions, verbose=False)  # It checks them.
        changes["callbacks"] += functions or []
    file = make_checkpoint_file(path, every)
    call = replace(call, why_only_two=ONLY_TWO_CLASSES)
    return replace(call, params=replace(call.params, **changes), checkpoint=file)


def _gather(pipeline: Pipeline, own_model: FFM | None) -> None:
    """Bring the model to the client, into any `own_model`. Without room it stays sharded."""
    sharded = pipeline.model
    if not isinstance(sharded, ShardedFFM):  # Ctrl-C has left a trial's model.
        return
    with deferring_interrupts(Event()):
        if own_model:
            own_model.state = sharded.gather(own_model.device).state
        pipeline.model = own_model or sharded.gather(_choose_own_device(sharded.device))
        sharded.close()


def _choose_own_device(of_workers: str) -> str:
    """Choose the client's device. It need not have the workers' GPUs."""
    return "auto" if "cuda" in of_workers else of_workers


def _read_sources(
    reader: FrameReader, data: Any, eval_set: Any, call: FitCall
) -> tuple[Source, Source | None]:
    if reader.label is None:
        raise DataError("An estimator needs labels; name their column, as in label='click'.")
    roles = call.params.named_roles
    if (train := _read_table(reader, data, "data", roles)) is None:
        if call.earlier and call.earlier.encoder and not as_files(data):
            data = call.earlier.encoder.match(data, owner="the estimator")
        train = read_training_rows(data, reader.label, reader.weight, roles)
    train = train.with_offset(reader.offset)
    if eval_set is not None:
        eval_set = _read_table(reader, eval_set, "eval_set", roles) or eval_set
    return train, read_eval_set(eval_set, train)


def _read_table(reader: FrameReader, data: Any, name: str, roles: dict[str, str]) -> Source | None:
    """Take a table that holds its labels, on the cluster or in memory. Other forms give None."""
    label, weight, budget = reader.label, reader.weight, reader.budget
    if is_frame(data):
        reader.check_columns(data, name)
        ignored = {column for column, role in roles.items() if role == "ignore"}
        check = partial(_refuse_printed_objects, ignored)
        tables = _FrameTables(Partitions(reader.client, data, check, name, budget))
        return Source(tables, str(label), None if weight is None else str(weight), budget)
    if not isinstance(label, str) or as_files(data) or isinstance(data, tuple | list):
        return None
    if not isinstance(weight, str | None):
        raise DataError("label names a column, but weight does not; put the weights in one too.")
    return Source([Table.of(data, name)], label, weight, budget)


class _FrameTables:
    """Gives a DataFrame as one table if it fits its budget, and else a table a partition."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions
        self._whole: Table | None = None

    def __iter__(self) -> Iterator[Table]:
        source, budget = self._partitions.source, self._partitions.budget
        if self._whole is None:
            parts, held, n_bytes = iter(self._partitions), [], 0
            for part in parts:
                held.append(part)
                if (n_bytes := n_bytes + sizeof(part)) > budget.resident_bytes:
                    for number, each in enumerate(chain(pop_each(held), parts)):
                        yield Table.of(each, f"{source} partition {number}")
                    return
            self._whole = Table.of(concat(held), source)
        yield self._whole


def _encode_partition(
    encoder: Encoder | FieldMap, offset: Any, column: str | None, part: Any, source: str
) -> Dataset:
    table = Table.of(part, source)
    used = set(encoder.columns) if isinstance(encoder, Encoder) else set()
    unused = set(table.columns) - used if used <= set(table.columns) else set()
    _refuse_printed_objects(unused, part, source)
    return encoder.transform(table).with_offset(choose_offset(table, offset, column, source))


def _refuse_printed_objects(ignored: set[str], part: Any, source: str) -> Any:
    """Refuse Python objects that Dask has turned into text, where a list would be one category."""
    for name, column in part.items():
        if str(name).strip() in ignored or str(column.dtype) not in ("string", "category"):
            continue
        cells = column.dropna().head(_N_CHECKED_CELLS).tolist()
        texts = [cell for cell in cells if cell and isinstance(cell, str)]
        printed = [text for text in texts if _is_printed_object(text)]
        if 2 * len(printed) > len(texts):
            raise DataError(
                f"{source}, column {name!r}: got the text {printed[0]!r:.60}, which is what Dask "
                "makes of lists and other objects; call dask.config.set({'dataframe.convert-string'"
                ": False}) before you make the DataFrame, or read it from Parquet. If it is meant "
                f"as text, pass frame.astype({{{name!r}: object}})."
            )
    return part


def _is_printed_object(text: str) -> bool:
    if text[0] + text[-1] in ("[]", "()", "{}"):
        return len(text) == 2 or bool(_FIRST_ITEM.match(text, 1))
    return bool(_OTHER_OBJECT.fullmatch(text))

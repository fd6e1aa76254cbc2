"""The public functions, which take an `FFM` or an estimator, on the client or on the workers."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Event
from typing import Any, Literal

import numpy as np
from distributed import Client

from ffm_gpu.dask.group import WorkerGroup
from ffm_gpu.dask.partitions import FrameReader, is_frame
from ffm_gpu.dask.sharded_ffm import ShardedFFM, mirroring, shard_model
from ffm_gpu.dask.sharding import view_weights
from ffm_gpu.data.budget import Budget
from ffm_gpu.errors import DataError, ModelFileError, SettingError
from ffm_gpu.estimators.loading import as_public
from ffm_gpu.formats.model_file import map_model, refusing_faults
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.formats.tensors import release_pages
from ffm_gpu.model import FFM, DeviceOptions
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.training.callbacks import deferring_interrupts
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import PathLike


def fit(
    client: Client,
    model: Any,
    data: Any,
    n_epochs: int | None = None,
    eval_set: Any = None,
    *,
    label: Any = None,
    weight: Any = None,
    offset: str | None = None,
    gather: bool = True,
    workers: Sequence[str] | None = None,
    max_data_memory: int | str | None = None,
    cache_dir: PathLike | None = None,
    **options: Any,
) -> Any:
    """Train `model` on all workers, to the weights that its own `fit` would give, and return it.

    Parameters
    ----------
    **Start here**

    model : FFM, ShardedFFM, FFMClassifier or FFMRegressor
        An FFM trains on from its weights, and an estimator starts afresh. Its `device` and
        `n_jobs` are those of each worker, where the latter is the worker's threads by default.
    data, eval_set : Dask DataFrame, or whatever the model's `fit` takes
        An FFM reads the columns of a DataFrame as fields of feature ids: in their order at first,
        and from then on by name. Every worker must see the files of an FFM under the same paths.
    label, weight : str, optional
        The columns of a table that hold the labels and any sample weights.
    n_epochs : int, optional
        By default, training stops early.
    offset : str, optional
        The column of an estimator's offset. For an FFM, pass `Dataset.with_offset`.

    **The cluster**

    gather : bool, default=True
        False leaves the weights on the workers. An FFM then stays as it was, and a `ShardedFFM` is
        returned; an estimator gets one as its `model_`. A `ShardedFFM` is never gathered.
    workers : list of str, optional
        The addresses of the workers to use; by default, all.
    max_data_memory, cache_dir : optional
        As for `Files`, for a DataFrame. The default is half of a worker's memory limit.
    **options
        Those of `FFM.fit`, such as `callbacks`, which run on the client, and `checkpoint`, whose
        folder every worker must see.

    Raises
    ------
    WorkerError
        If a worker is lost. A model on the client is then as it was before the call.
    """
    reader = FrameReader(client, label, weight, Budget.of(max_data_memory, cache_dir), offset)
    if not isinstance(model, FFM):
        from ffm_gpu.dask import estimators  # scikit-learn is slow to import.

        options["n_epochs"] = n_epochs
        estimators.fit(reader, workers, model, data, eval_set, gather, options)
        return model

    _refuse_offset(offset)
    if label is None and is_frame(data):
        raise DataError("data is a DataFrame; name the column of its labels, as in label='click'.")
    if is_frame(eval_set) and not is_frame(data):
        raise DataError("eval_set is a Dask DataFrame, but data is not; give both one form.")
    names = reader.match_columns(data, model.state, options.get("grow", False))
    data = reader.read_ids(data, "data", names)
    eval_set = reader.read_ids(eval_set, "eval_set", names)

    sharded = shard_model(client, workers, model, will_gather=gather)
    try:
        with mirroring(model, sharded):
            sharded.fit(data, n_epochs, eval_set, **options)
    finally:  # As on one device, Ctrl-C and divergence leave the last good weights.
        if gather and sharded is not model:
            with sharded, deferring_interrupts(Event()):
                if sharded.group.holds_only_copy:
                    model.state = sharded.gather(model.device).state
    return model if gather else sharded


def partial_fit(
    client: Client,
    model: Any,
    data: Any,
    n_epochs: int | Literal["own"] | None = "own",
    eval_set: Any = None,
    **options: Any,
) -> Any:
    """Like `fit`, but as the model's `partial_fit`: it grows by what is new in `data`.

    It runs one epoch, or an estimator's own `n_epochs`. A classifier also takes `classes`.
    """
    options["n_epochs"] = 1 if n_epochs == "own" and isinstance(model, FFM) else n_epochs
    return fit(client, model, data, eval_set=eval_set, grow=True, **options)


def predict(
    client: Client,
    model: Any,
    data: Any,
    *,
    raw: bool = False,
    label: str | None = None,
    weight: str | None = None,
    offset: str | float | None = None,
    workers: Sequence[str] | None = None,
) -> Array:
    """Each row's probability of the positive class, or its regression value, as a NumPy array.

    `raw` gives logits in place of probabilities. `label` and `weight` name columns of a DataFrame
    that an FFM must not read as fields. An estimator's `offset` is a column or one number; by
    default, the column that it was trained with. The rest is as for `fit`.
    """
    if isinstance(model, FFM):
        _refuse_offset(offset)
        pipeline = Pipeline(model)
        names = FrameReader(client, label, weight).match_columns(data, model.state)
        data = FrameReader(client).read_ids(data, "data", names)
    else:
        from ffm_gpu.dask import estimators

        data, pipeline = estimators.encode(client, model, data, offset), model.get_pipeline()
    sharded = shard_model(client, workers, pipeline.model)
    try:
        copy = replace(pipeline, model=sharded)
        return copy.raw(data) if raw else copy.predict(data)
    finally:
        if sharded is not pipeline.model:
            sharded.close()


def _refuse_offset(offset: Any) -> None:
    if offset is not None:
        raise SettingError("On Dask, an FFM takes an offset only as in Dataset.with_offset.")


def load(
    client: Client,
    path: PathLike,
    device: str = "auto",
    n_jobs: int | None = None,
    *,
    deterministic: bool = False,
    workers: Sequence[str] | None = None,
) -> Any:
    """Open a saved model as a `ShardedFFM`, or as an estimator that has one as its `model_`.

    The client reads the file, a block at a time. The other parameters are those of `ffm_gpu.load`.
    """
    if (writer := detect_writer(path)) != "ffm_gpu":
        raise ModelFileError(f"{path} is {writer}'s; open it with ffm_gpu.load, and save it anew.")
    mapped = map_model(path)
    kept = mapped.state.weights

    def read(name: str, rows: Any) -> Array:
        """Copy the records, as the file may change while a view is on its way to the workers."""
        table = kept.tables[name]
        with mapped.reading():
            release_pages(table)
            return np.array(mapped.read_records(rows) if name == "table" else table[rows])

    mapped.check_bytes()
    vocabulary, largest = mapped.copy_vocabulary(), mapped.check_weights()
    dtype = np.result_type(kept.table.dtype, np.float32)
    weights = view_weights(kept.layout, kept.tables, dtype, read)
    state = replace(mapped.state, weights=weights, vocabulary=vocabulary, largest_given=largest)
    options = DeviceOptions(device, n_jobs, deterministic)
    model = ShardedFFM.on_group(state, WorkerGroup(client, workers, options))
    attachment = mapped.copy_attachment()
    with refusing_faults(path):
        return as_public(Pipeline.unpack(model, attachment))

"""What the workers do together. Each runs the same job, on the same rows, with its own shard."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Layout, Weights
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.dask.partitions import RowReceiver
from ffm_gpu.dask.sharding import Shard, draw_weights, join_records, list_layouts, view_weights
from ffm_gpu.dask.worker import Job, JobContext, strip_state
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.model_file import Attachment, cut_into_blocks, write_state
from ffm_gpu.formats.tensors import release_pages
from ffm_gpu.scoring.datasets import prepare_rows, score_block
from ffm_gpu.state import Epoch, State, check_memory
from ffm_gpu.training.callbacks import Callback, OnStart
from ffm_gpu.training.checkpoint import CheckpointFile
from ffm_gpu.training.fit import FitOptions, fit
from ffm_gpu.utils.arrays import Array, move

_BYTES_PER_SCAN = 2**20


def score(rows: RowReceiver, context: JobContext, state: State) -> None:
    for block in rows.scan(context):
        placed = place_shard(context, state, [block], seeks_best=False)
        context.ask("scores", move(score_block(placed, context.backend, block), np))


def make_fit_job(train: RowReceiver, valid: RowReceiver | None, options: FitOptions) -> Job:
    """Make the job that runs a fit, from as much of its `options` as can leave the client."""
    file = options.checkpoint
    checkpoint = (Path(file.path).absolute(), file.every, file.search) if file else None
    waits = not all(isinstance(each, OnStart) for each in options.callbacks)
    sent = replace(options, callbacks=(), checkpoint=None, grow=False)
    return partial(_fit, train, valid, sent, checkpoint, waits)


def _fit(
    train_rows: RowReceiver,
    valid_rows: RowReceiver | None,
    options: FitOptions,
    checkpoint: tuple[Path, float | None, dict[str, Any] | None] | None,
    waits_for_callbacks: bool,
    context: JobContext,
    state: State,
) -> None:
    train, valid = train_rows.open(context), valid_rows.open(context) if valid_rows else None
    sources = [train] if valid is None else [train, valid]
    blocks = (block for rows in sources for block in rows.blocks())
    state = place_shard(context, state, blocks, seeks_best=True)
    shard = context.actor.shard
    assert shard is not None
    options = replace(
        options,
        callbacks=(_ReportToClient(context, shard, waits_for_callbacks),),
        checkpoint=_ShardedCheckpoint(*checkpoint, context, shard) if checkpoint else None,
        interrupt=context.interrupt,
    )
    fit(state, context.backend, train, valid, options)
    context.backend.synchronize()


class _ReportToClient(Callback):
    """Keeps the client's state current. The user's callbacks run there."""

    def __init__(self, context: JobContext, shard: Shard, waits_for_callbacks: bool) -> None:
        self._context, self._shard, self._waits_for_callbacks = context, shard, waits_for_callbacks

    def on_start(self, state: State, n_rows: int | None) -> None:
        self._state = state
        self._context.tell("on_start", strip_state(state), n_rows)

    def on_rows(self, n_rows: int) -> None:
        if self._waits_for_callbacks:
            self._context.tell("on_rows", n_rows)

    def on_epoch_end(self, epoch: Epoch) -> bool:
        if not self._waits_for_callbacks:
            self._context.tell("on_epoch_end", strip_state(self._state))
            return False
        self._context.backend.synchronize()
        self._context.peers.all_gather(None)  # Every shard is now at rest, for callbacks to read.
        return bool(self._context.ask("on_epoch_end", strip_state(self._state)))

    def on_end(self) -> None:
        self._shard.weights = self._state.weights  # A refit makes new tables.
        self._context.tell("on_end", strip_state(self._state))


class _ShardedCheckpoint(CheckpointFile):
    """A checkpoint in the one file of a whole model, which any number of workers can resume.

    The first worker writes it while the others send it their records.
    """

    def __init__(
        self,
        path: Path,
        every: float | None,
        search: dict[str, Any] | None,
        context: JobContext,
        shard: Shard,
    ) -> None:
        super().__init__(path, every)
        self.search = search
        self._context, self._peers, self._shard = context, context.peers, shard

    def prepare(self, n_bytes: int) -> None:
        self._run_on_first(partial(super().prepare, n_bytes), {})
        path = Path(self.path)
        probe = path.with_name(f".{self._peers.broadcast(secrets.token_hex(8))}.probe")
        try:
            self._run_on_first(probe.touch, {})
            is_shared = all(self._peers.all_gather(probe.exists()))
        finally:
            probe.unlink(missing_ok=True)
        if not is_shared:
            raise SettingError(
                f"Not all workers see the same folder {path.parent}; "
                "name a checkpoint on a file system that they share."
            )

    def write(self, state: State, progress: Attachment) -> None:
        attachment, layout = self._context.ask("attachment"), state.weights.layout.whole
        tables = state.weights.tables | progress.tensors

        def fetch(name: str, rows: slice) -> Array:
            self._peers.broadcast((name, rows))
            return join_records(self._peers.gather(self._shard.read(tables[name], rows)))

        whole = view_weights(layout, tables, state.weights.table.dtype, fetch).tables
        progress = progress._replace(tensors={name: whole.pop(name) for name in progress.tensors})
        state = replace(state, weights=Weights.of(layout, whole))
        write = partial(write_state, state, self.path, attachment, checkpoint=progress)
        self._run_on_first(write, tables)

    def place(self, mapped: Array, target: Array) -> Array:
        if mapped.shape != (shape := self._shard.weights.layout.whole.shape):
            raise ValueError(f"a table has the shape {mapped.shape}, not {shape}")
        for rows in cut_into_blocks(shape):
            self._shard.write(target, rows, move(mapped[rows], np, target.dtype))
            release_pages(mapped)
        return target

    def _run_on_first(self, action: Callable[[], object], tables: dict[str, Array]) -> None:
        """Run `action` on the first worker, while all serve it `tables`. All raise its OSError."""
        message: Any = None
        if self._peers.rank == 0:
            try:
                action()
            except OSError as error:
                message = error
            self._peers.broadcast(message)
        else:
            while isinstance(message := self._peers.broadcast(None), tuple):
                name, rows = message
                self._peers.gather(self._shard.read(tables[name], rows))
        if message is not None:
            raise message


class FieldRanges(NamedTuple):
    """The features of some rows, and the first and the last field that each occurs in."""

    features: Array
    first_fields: Array
    last_fields: Array

    def suit(self, layout: ShardLayout) -> bool:
        size = layout.group_size
        return bool((self.first_fields // size == self.last_fields // size).all())


def place_shard(
    context: JobContext, state: State, blocks: Iterable[Dataset], seeks_best: bool
) -> State:
    """Give `state` with this worker's shard, made or changed to suit the rows of `blocks`.

    Groups of fields need every feature to keep to one group, which only the rows can tell. So
    weights are placed once the first rows are at hand, and moved if later rows have a feature
    elsewhere. Unless it `seeks_best`, the layout changes only if it must.
    """
    old, peers, whole = context.actor.shard, context.peers, state.weights.layout
    find_ranges = cache(partial(_find_field_ranges, context, state, blocks))
    layouts = list_layouts(whole, peers.rank, peers.size, context.backend.uses_gpus)
    if old and not seeks_best:
        layouts.insert(0, old.weights.layout)
    layout = next(each for each in layouts if not _has_groups(each) or find_ranges().suit(each))

    features = groups = np.empty(0, dtype=np.int64)
    if _has_groups(layout):
        features, groups = find_ranges().features, find_ranges().first_fields // layout.group_size
    if old and old.weights.layout == layout:
        is_elsewhere = old.field_groups[features] != groups
        _move_features(context, old, features[is_elsewhere], groups[is_elsewhere])
        return replace(state, weights=old.weights)

    field_groups = np.zeros(whole.n_features + 1, dtype=np.int16)
    field_groups[features] = groups
    new = _build_shard(context, layout, field_groups, _open_source(context, state))
    peers.all_gather(None)  # The old shard stays until every worker has its new one.
    context.actor.shard = new
    context.actor.n_moves += 1
    return replace(state, weights=new.weights)


def _has_groups(layout: Layout) -> bool:
    return isinstance(layout, ShardLayout) and layout.n_groups > 1


def _find_field_ranges(context: JobContext, state: State, blocks: Iterable[Dataset]) -> FieldRanges:
    """Find each feature's first and last field, in a time that follows the rows, not the model."""
    layout = state.weights.layout
    state = replace(state, settings=replace(state.settings, normalize=False))
    # Fields count from 1, from either end, so that 0 stands for none. Padding gets the last cell.
    from_start, from_end = np.zeros((2, layout.n_features + 1), dtype=np.int16)
    found = [np.empty(0, dtype=np.int32)]
    for part in chain.from_iterable(block.cut(_BYTES_PER_SCAN) for block in blocks):
        context.check()
        rows = prepare_rows(state, context.backend, part).moved(np)
        fields = np.arange(layout.n_fields) if rows.fields is None else rows.fields
        fields = np.broadcast_to(fields.astype(np.int16) + 1, rows.features.shape)
        is_new = from_start.take(rows.features) != fields
        features, fields = rows.features[is_new], fields[is_new]
        found.append(np.unique(features[from_start[features] == 0]))
        np.maximum.at(from_start, features, fields)
        np.maximum.at(from_end, features, layout.n_fields + 1 - fields)
    features = np.concatenate(found)
    features = np.sort(features[features != PADDING])
    return FieldRanges(features, layout.n_fields - from_end[features], from_start[features] - 1)


def _open_source(context: JobContext, state: State) -> Weights:
    """View the whole model, on the shards or else the client. All workers read it together."""
    shard, weights, dtype = context.actor.shard, state.weights, context.backend.dtype
    if shard:
        read = partial(_all_gather_records, context, shard)
        return view_weights(weights.layout, shard.weights.tables, dtype, read)
    if context.ask("is_random"):
        return draw_weights(state, context.backend)
    return view_weights(weights.layout, weights.tables, dtype, partial(context.ask, "records"))


def _all_gather_records(context: JobContext, shard: Shard, name: str, rows: Any) -> Array:
    return join_records(context.peers.all_gather(shard.read(shard.weights.tables[name], rows)))


def _build_shard(
    context: JobContext, layout: Layout, field_groups: Array, source: Weights
) -> Shard:
    check_memory(context.backend, layout, len(source.tables), "Each worker's part of the model")
    tables = {name: context.backend.zeros(layout.shape) for name in source.tables}
    shard = Shard(Weights.of(layout, tables), field_groups)
    for rows in cut_into_blocks(source.layout.shape):
        context.check()
        for name, table in tables.items():
            shard.write(table, rows, source.tables[name][rows])
    return shard


def _move_features(context: JobContext, shard: Shard, features: Array, groups: Array) -> None:
    """Put `features` in other groups of fields, in place."""
    tables = shard.weights.tables
    for part in cut_into_blocks((len(features), shard.weights.layout.whole.width)):
        rows = features[part]
        records = {name: _all_gather_records(context, shard, name, rows) for name in tables}
        shard.field_groups[rows] = groups[part]
        for name, table in tables.items():
            shard.write(table, rows, records[name])
        context.actor.n_moves += 1

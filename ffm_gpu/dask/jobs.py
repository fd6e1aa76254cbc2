"""What the workers do together. Each runs the same job, on the same rows, with its own shard."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ffm_gpu.backends.base import Weights
from ffm_gpu.dask.data import RowReceiver
from ffm_gpu.dask.sharding import Shard, join_records, place_shard, view_weights
from ffm_gpu.dask.worker import JobContext, strip_state
from ffm_gpu.data.timeline import HeldOut
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.model_file import Attachment, cut_into_blocks, write_state
from ffm_gpu.formats.tensors import release_pages
from ffm_gpu.metrics import EvalMetric
from ffm_gpu.params import Settings, Stopping
from ffm_gpu.scoring.datasets import score_block
from ffm_gpu.state import Epoch, State
from ffm_gpu.training.callbacks import Callback, OnStart
from ffm_gpu.training.checkpoint import CheckpointFile
from ffm_gpu.training.fit import FitOptions, fit
from ffm_gpu.training.label_check import Measures
from ffm_gpu.utils.arrays import Array, move


def score(rows: RowReceiver, context: JobContext, state: State) -> None:
    for block in rows.scan(context):
        placed = place_shard(context, state, [block], seeks_best=False)
        context.ask("scores", move(score_block(placed, context.backend, block), np))


@dataclass(frozen=True)
class FitJob:
    """The rows of a fit, and as much of its `FitOptions` as can leave the client."""

    train: RowReceiver
    valid: RowReceiver | None
    stopping: Stopping
    settings: Settings | None
    seeks_copies: bool
    n_given_rows: int | None
    held_out: HeldOut | None
    check_labels: bool | None
    measures: Measures | None
    eval_metric: EvalMetric
    checkpoint: tuple[Path, float | None, dict[str, Any] | None] | None
    waits_for_callbacks: bool

    @classmethod
    def of(cls, train: RowReceiver, valid: RowReceiver | None, options: FitOptions) -> "FitJob":
        file = options.checkpoint
        return cls(
            train,
            valid,
            options.stopping,
            options.settings,
            options.seeks_copies,
            options.n_given_rows,
            options.held_out,
            options.check_labels,
            options.measures,
            options.eval_metric,
            checkpoint=(Path(file.path).absolute(), file.every, file.search) if file else None,
            waits_for_callbacks=not all(isinstance(each, OnStart) for each in options.callbacks),
        )

    def __call__(self, context: JobContext, state: State) -> None:
        train, valid = self.train.open(context), self.valid.open(context) if self.valid else None
        sources = [train] if valid is None else [train, valid]
        blocks = (block for rows in sources for block in rows.blocks())
        state = place_shard(context, state, blocks, seeks_best=True)
        shard = context.actor.shard
        assert shard is not None
        options = FitOptions(
            self.stopping,
            (_ReportToClient(context, shard, self.waits_for_callbacks),),
            _ShardedCheckpoint(*self.checkpoint, context, shard) if self.checkpoint else None,
            settings=self.settings,
            eval_metric=self.eval_metric,
            seeks_copies=self.seeks_copies,
            n_given_rows=self.n_given_rows,
            held_out=self.held_out,
            check_labels=self.check_labels,
            measures=self.measures,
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
    """The same one file as a whole model's, so a run resumes on any number of workers, or on none.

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
        """The other workers serve it their `tables` meanwhile. All raise what the disk does."""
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

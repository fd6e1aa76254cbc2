"""The epoch loop: shuffling, averaging, validation, early stopping and recovery from divergence."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from threading import Event

import numpy as np

from ffm_gpu.backends.base import Backend, StepParams, Weights, copy_table, train_unfused
from ffm_gpu.backends.classes import list_records, train_classes
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.errors import DivergenceError
from ffm_gpu.metrics import Metric
from ffm_gpu.scoring.datasets import score_rows
from ffm_gpu.state import Epoch, State
from ffm_gpu.training.callbacks import Callback
from ffm_gpu.training.checkpoint import BEST, UNAVERAGED, Checkpointer, Progress
from ffm_gpu.training.loaders import InMemoryLoader, Loader, ShuffleBuffer
from ffm_gpu.training.schedule import Schedule
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.hashing import Purpose, derive_key

# Between two calls of the backend, the progress bar moves, Ctrl-C gets through and a checkpoint
# can be written. A call has so many rows, or fewer where they would read more weights than this.
_ROWS_PER_CALL, _WEIGHTS_PER_CALL = 2**18, 2**31
_SCORING_SPEED = 4  # Scoring is about so many times as fast, and so takes more rows a call.
_LARGEST_LOSS = 3e38  # What float32 holds, so that the oracle gives up where the others do.
_LARGEST_WEIGHT = 1e12  # Beyond it, a product of two weights and two values soon overflows.
_RECENCY = 3  # Epoch t weighs t(t + 1) in the average, so the early ones soon fade.
_ALL_RECORDS = slice(None)
_MOST_ROWS_FOR_METRIC = 2**22  # They lie in memory together, so more are thinned out.


@dataclass
class Trainer:
    """Trains `state` in place: its weights, its count of epochs and its history."""

    backend: Backend
    state: State
    schedule: Schedule
    may_diverge: bool  # Only then is a copy of the weights worth its time and memory.
    metric: Metric | None = None  # to stop on, in place of the validation loss
    progress: Progress = field(default_factory=Progress)
    callback: Callback = field(default_factory=Callback)
    checkpointer: Checkpointer | None = None
    interrupt: Event = field(default_factory=Event)  # Once it is set, the run ends as by Ctrl-C.
    repeats: list[Epoch] | None = None  # The history of a run whose steps this one takes again.

    def fit(self, train: Loader, valid: Loader | None, n_epochs: int, patience: int | None) -> bool:
        """Go on from `progress` until `n_epochs` have run. Gives False if a callback stopped it.

        Given `patience`, stop after that many epochs in a row without a new best validation loss,
        and go back to the best weights, as also when an error or Ctrl-C ends the run.
        """
        progress, table = self.progress, self.state.weights.table
        if self.schedule.is_averaged and UNAVERAGED not in progress.tables:
            progress.tables[UNAVERAGED] = copy_table(self.backend, table)
        try:
            while len(progress.history) < n_epochs and not progress.is_out_of_patience(patience):
                if not progress.is_validating:
                    self._train_epoch(train)
                valid_loss, valid_metric = (None, None) if valid is None else self._validate(valid)
                self._end_epoch(train, valid_loss, valid_metric, stops_early=patience is not None)
                if self.callback.on_epoch_end(self.state.history[-1]):
                    return False
        finally:
            if BEST in progress.tables:
                table[...] = progress.tables[BEST]
        return True

    def step(self, train: InMemoryLoader) -> float:
        """One step on all rows. Returns their mean loss before it."""
        xp, weights = self.backend.xp, self.state.weights
        touched = None
        if self.may_diverge:  # The last record, which padding also names, holds the bias.
            records = list_records(xp.unique(train.rows.features), self.state.n_scores)
            touched = xp.concatenate([records, xp.full(1, PADDING)])
        with _undoing_divergence(weights, touched):
            batch = ShuffleBuffer(0, train.rows, train.targets, xp.arange(len(train)))
            total_loss = self._train_rows(weights, batch, self.schedule.base)
            return self._check(total_loss, weights, touched) / train.total_weight()

    def _train_epoch(self, train: Loader) -> None:
        """Train on the rows that this epoch has left.

        The host waits for the device only at the end of a shuffle buffer, and for a pause.
        Where the schedule averages, a second table takes the steps and the model's follows it.
        """
        progress, table = self.progress, self.state.weights.table
        number, is_averaged = len(progress.history) + 1, self.schedule.is_averaged
        weights = replace(self.state.weights, table=progress.tables.get(UNAVERAGED, table))
        checked_records = _ALL_RECORDS if self.may_diverge else None
        valid_loss = (
            (self.repeats or progress.history)[number - 2].valid_loss if number > 1 else None
        )
        longest = self._count_rows_per_call(train)
        stages = self.schedule.stages(number, len(train), longest, valid_loss)
        key = derive_key(self.state.seed, Purpose.ORDER, self.state.n_epochs)
        buffers = train.buffers(self.backend, key, progress.n_rows)

        start = time.perf_counter() - progress.seconds
        with closing(buffers), _undoing_divergence(weights, checked_records):
            for part, params in _cut_into_calls(buffers, stages, progress.n_rows):
                if self._wants_pause():
                    progress.loss = self._check(progress.loss, weights, checked_records)
                    progress.seconds = time.perf_counter() - start
                    if is_averaged and number == 1:  # There is no average yet.
                        table[...] = weights.table
                    self._pause()
                    start = time.perf_counter() - progress.seconds
                progress.loss += self._train_rows(weights, part, params)
                progress.n_rows += len(part.order)
                self.callback.on_rows(len(part.order))
            progress.loss = self._check(progress.loss, weights, checked_records)
        if is_averaged:  # Move the average towards the new weights, with no temporary table.
            table -= weights.table
            table *= (number - 1) / (number - 1 + _RECENCY)
            table += weights.table
        progress.seconds, progress.is_validating = time.perf_counter() - start, True

    def _train_rows(self, weights: Weights, buffer: ShuffleBuffer, params: StepParams) -> Array:
        """Step through the batches of `buffer.order`, and give the summed loss."""
        _, rows, targets, order = buffer
        if self.state.n_scores > 1:
            biases = move(self.state.class_biases, self.backend.xp)
            return train_classes(self.backend, weights, rows, targets, order, params, biases)
        if targets.offset is not None and params.loss.standardizes_targets:
            targets = replace(targets, offset=None)  # It has been taken off the labels.
        if params.loss.kernel_code is None or targets.offset is not None:
            return train_unfused(self.backend, weights, rows, targets, order, params)
        return self.backend.train(weights, rows, targets, order, params)

    def _validate(self, valid: Loader) -> tuple[float, float | None]:
        """The mean loss, and the metric's value."""
        total, n_rows = 0.0, _SCORING_SPEED * self._count_rows_per_call(valid)
        step, kept = math.ceil(len(valid) * self.state.n_scores / _MOST_ROWS_FOR_METRIC), []
        with closing(valid.buffers(self.backend, None)) as buffers:
            for first_row, rows, targets, order in buffers:
                for start in range(0, len(order), n_rows):
                    if first_row + start and self._wants_pause():
                        self._pause()
                    part = order[start : start + n_rows]
                    scores = score_rows(self.state, self.backend, rows, part).astype(float)
                    labels = targets.labels[part]
                    if targets.offset is not None:
                        scores += targets.offset[part]
                        if self.state.loss.standardizes_targets:
                            labels = labels.astype(float) + targets.offset[part]
                    columns = [scores, labels]
                    losses = self.schedule.base.loss.value(*columns)
                    if targets.weights is not None:
                        columns.append(targets.weights[part])
                        losses *= columns[-1]
                    total += losses.sum()
                    if self.metric:
                        kept.append([move(each[::step], np, float) for each in columns])
        loss = float(total) / (valid.total_weight() or 1)
        if self.metric is None:
            return loss, None
        scores, labels, *weights = map(np.concatenate, zip(*kept, strict=True))
        to_raw = self.state.scale.to_raw
        predictions = self.state.loss.predict(to_raw(scores))
        if self.state.loss.standardizes_targets:
            labels = to_raw(labels)
        return loss, self.metric.validate(labels, predictions, next(iter(weights), None))

    def _end_epoch(
        self, train: Loader, valid_loss: float | None, valid_metric: float | None, stops_early: bool
    ) -> None:
        """Add the epoch to the history, and copy its weights if they are the best so far."""
        progress, number = self.progress, len(self.progress.history) + 1
        train_loss = progress.loss / (train.total_weight() or 1)
        epoch = Epoch(number, train_loss, valid_loss, progress.seconds, valid_metric)
        best = progress.history[progress.best_epoch - 1] if progress.best_epoch else None
        if not stops_early or valid_loss is None:
            progress.best_epoch = number
        elif self.backend.agree(not best or epoch.error(self.metric) < best.error(self.metric)):
            progress.best_epoch, old_best = number, progress.tables.get(BEST)
            progress.tables[BEST] = copy_table(self.backend, self.state.weights.table, old_best)
        progress.history.append(epoch)
        progress.n_rows, progress.loss, progress.seconds = 0, 0.0, 0.0
        progress.is_validating = False
        self.state.n_epochs += 1
        self.state.record_history(progress.history, progress.best_epoch)

    def _wants_pause(self) -> bool:
        """Whether a checkpoint is due, or Ctrl-C has come."""
        is_due = self.checkpointer is not None and self.checkpointer.file.is_due()
        return self.backend.agree(is_due or self.interrupt.is_set())

    def _pause(self) -> None:
        """The weights are sound and at rest, so they can be saved and the run can end."""
        if self.checkpointer:
            self.checkpointer.save(self.state, self.progress)
        if self.backend.agree(self.interrupt.is_set()):
            raise KeyboardInterrupt

    def _count_rows_per_call(self, loader: Loader) -> int:
        weights_per_row = max(1, loader.entries_per_row) * self.state.weights.layout.whole.width
        n_rows = min(_ROWS_PER_CALL, _WEIGHTS_PER_CALL / weights_per_row)
        return math.ceil(n_rows / self.state.n_scores)

    def _check(self, total_loss: Array, weights: Weights, records: Array | None) -> float:
        """The loss on the host, unless it or the table at the index `records` overflowed."""
        loss = float(total_loss)
        is_sound = loss < _LARGEST_LOSS
        if records is not None:
            after = weights.table[records]
            is_sound &= bool(after.min() > -_LARGEST_WEIGHT and after.max() < _LARGEST_WEIGHT)
        if self.backend.agree(not is_sound):
            rate = self.schedule.base.learning_rate
            raise DivergenceError(
                f"Training diverged at learning_rate={rate:g}; the model keeps its last good "
                "weights. The likely cause is too high a rate or large values in the rows: lower "
                "the rate, normalise the rows, or bin large numbers."
            )
        return loss


@contextmanager
def _undoing_divergence(weights: Weights, records: Array | None) -> Iterator[None]:
    """Put `records` back as they were if the block overflows."""
    tables = [] if records is None else weights.tables.values()
    backups = [(table, table[records].copy()) for table in tables]
    try:
        yield
    except DivergenceError:
        for table, backup in backups:
            table[records] = backup
        raise


def _cut_into_calls(
    buffers: Iterator[ShuffleBuffer], stages: Iterator[tuple[slice, StepParams]], n_done: int
) -> Iterator[tuple[ShuffleBuffer, StepParams]]:
    """The rows after the first `n_done`, in runs that each lie in one buffer and one stage."""
    stage, params = next(stages)
    for buffer in buffers:
        end = buffer.first_row + len(buffer.order)
        while n_done < end:
            while stage.stop <= n_done:
                stage, params = next(stages)
            start, n_done = n_done, min(stage.stop, end)
            order = buffer.order[start - buffer.first_row : n_done - buffer.first_row]
            yield buffer._replace(first_row=start, order=order), params

"""The epoch loop: shuffling, averaging, validation, early stopping and recovery from divergence."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend, Rule, Weights
from ffm_gpu.course import Course
from ffm_gpu.errors import DivergenceError
from ffm_gpu.feeds import Feed, Split, Window
from ffm_gpu.objective import row_losses
from ffm_gpu.rows import HOLE

# Between two calls of the backend, the progress bar moves, Ctrl-C gets through and a checkpoint
# can be written. A call has so many rows, or fewer where they would read more weights than this.
_ROWS_PER_CALL, _WEIGHTS_PER_CALL = 2**18, 2**31
_SCORING_SPEED = 4  # over training's
_LARGEST_LOSS = 3e38  # What float32 holds, so that the oracle gives up where the others do.
_LARGEST_WEIGHT = 1e12  # Beyond it, a product of two weights and two values soon overflows.
_AVERAGE_BIAS = 3  # Epoch t weighs t(t + 1) in the average, so the early ones soon fade.


class Epoch(NamedTuple):
    """One line of `FFM.history`."""

    number: int  # from 1
    train_loss: float  # the mean over the rows, each taken before its own step
    valid_loss: float | None
    seconds: float  # of training, without validation

    def scaled(self, loss_unit: float) -> "Epoch":
        valid_loss = None if self.valid_loss is None else self.valid_loss * loss_unit
        return self._replace(train_loss=self.train_loss * loss_unit, valid_loss=valid_loss)

    def __str__(self) -> str:
        valid = "" if self.valid_loss is None else f", validation {self.valid_loss:.5f}"
        return f"epoch {self.number}: loss {self.train_loss:.5f}{valid}"


class Stop(Exception):
    """A callback raises it to end a fit normally, with the best weights so far."""


@dataclass
class Progress:
    """How far a run has come. With the weights, it is all that the run needs to go on."""

    history: list[Epoch] = field(default_factory=list)
    best_number: int = 0  # of the epoch to keep
    # Of the epoch in hand:
    n_rows: int = 0
    loss: Array = 0.0  # their sum, which stays on the device until it is needed
    seconds: float = 0.0
    is_validating: bool = False
    # "leader" takes the steps where the course is averaged; "best" is early stopping's copy.
    tables: dict[str, Array] = field(default_factory=dict)

    def has_run_out(self, patience: int | None) -> bool:
        return patience is not None and len(self.history) - self.best_number >= patience

    def is_best(self, valid_loss: float) -> bool:
        best = self.history[self.best_number - 1].valid_loss if self.best_number else None
        return best is None or valid_loss < best


class Supervisor(Protocol):
    """What the loop reports to."""

    def advance(self, n_rows: int) -> None: ...

    def end_epoch(self, progress: Progress) -> None: ...

    def wants_pause(self) -> bool: ...

    def pause(self, progress: Progress) -> None:
        """The weights are sound and at rest: it may save them, and end the run by raising."""


def copy_table(backend: Backend, table: Array, target: Array | None = None) -> Array:
    """A copy, in `target` if given. Unlike `table.copy()`, it is aligned as backends need."""
    if target is None:
        target = backend.zeros(table.shape)
    target[...] = table
    return target


@dataclass(frozen=True)
class Trainer:
    """Trains `weights` in place."""

    backend: Backend
    weights: Weights
    course: Course
    may_diverge: bool  # Only then is a copy of the weights worth its time and memory.

    def step(self, train: Split) -> float:
        """One step on all rows. Returns their mean loss before it."""
        xp, rule = self.backend.xp, self.course.base
        touched = None
        if self.may_diverge:  # The last record, which holes also name, holds the bias.
            touched = xp.concatenate([xp.unique(train.rows.features), xp.full(1, HOLE)])
        with self._undoing_divergence(touched):
            order = xp.arange(len(train))
            total = self.backend.train(self.weights, train.rows, train.targets, order, rule)
            return self._check(total, touched) / train.total_weight()

    def fit(
        self,
        train: Feed,
        valid: Feed | None,
        n_epochs: int,
        patience: int | None,
        derive_key: Callable[[int], int],
        progress: Progress,
        supervisor: Supervisor,
    ) -> None:
        """Go on from `progress` until `n_epochs` have run, each shuffled by its number's key.

        Given `patience`, stop after that many epochs in a row without a new best validation loss,
        and go back to the best weights, as also when an error or Ctrl-C ends the run.
        """
        table, tables = self.weights.table, progress.tables
        if self.course.is_averaged and "leader" not in tables:
            tables["leader"] = copy_table(self.backend, table)
        try:
            while len(progress.history) < n_epochs and not progress.has_run_out(patience):
                number = len(progress.history) + 1
                if not progress.is_validating:
                    self._train_epoch(train, derive_key(number), progress, supervisor)
                valid_loss = None if valid is None else self._validate(valid, progress, supervisor)
                if patience is None or valid_loss is None:
                    progress.best_number = number
                elif self.backend.agree(progress.is_best(valid_loss)):
                    progress.best_number = number
                    tables["best"] = copy_table(self.backend, table, tables.get("best"))
                loss = progress.loss / (train.total_weight() or 1)
                progress.history.append(Epoch(number, loss, valid_loss, progress.seconds))
                progress.n_rows, progress.loss, progress.seconds = 0, 0.0, 0.0
                progress.is_validating = False
                supervisor.end_epoch(progress)
        finally:
            if "best" in tables:
                table[...] = tables["best"]

    def _train_epoch(
        self, train: Feed, key: int, progress: Progress, supervisor: Supervisor
    ) -> None:
        """The host waits for the device only at a window's end, and for a pause.

        Where the course is averaged, the leader takes the steps, and `weights` follow it.
        """
        number, table = len(progress.history) + 1, self.weights.table
        leader = replace(self.weights, table=progress.tables.get("leader", table))
        stepper, records = replace(self, weights=leader), ... if self.may_diverge else None
        stages = self.course.stages(number, len(train), self._count_rows_per_call(train))
        windows = train.windows(self.backend, key, progress.n_rows)
        start = time.perf_counter() - progress.seconds
        with closing(windows), stepper._undoing_divergence(records):
            for window, order, rule in _cut_into_calls(windows, stages, progress.n_rows):
                if supervisor.wants_pause():
                    progress.loss = stepper._check(progress.loss, records)
                    progress.seconds = time.perf_counter() - start
                    if number == 1 and leader.table is not table:  # There is no average yet.
                        table[...] = leader.table
                    supervisor.pause(progress)
                    start = time.perf_counter() - progress.seconds
                progress.loss += self.backend.train(
                    leader, window.rows, window.targets, order, rule
                )
                progress.n_rows += len(order)
                supervisor.advance(len(order))
            progress.loss = stepper._check(progress.loss, records)
        if leader.table is not table:
            table -= leader.table
            table *= (number - 1) / (number - 1 + _AVERAGE_BIAS)
            table += leader.table
        progress.seconds, progress.is_validating = time.perf_counter() - start, True

    def _validate(self, valid: Feed, progress: Progress, supervisor: Supervisor) -> float:
        total, n_rows = 0.0, _SCORING_SPEED * self._count_rows_per_call(valid)
        with closing(valid.windows(self.backend, None)) as windows:
            for first_row, rows, targets, order in windows:
                for start in range(0, len(order), n_rows):
                    if first_row + start and supervisor.wants_pause():
                        supervisor.pause(progress)
                    part = order[start : start + n_rows]
                    scores = self.backend.score(self.weights, rows, part)
                    losses = row_losses(self.course.base.loss, scores, targets.labels[part])
                    if targets.weights is not None:
                        losses *= targets.weights[part]
                    total += losses.sum()
        return float(total) / (valid.total_weight() or 1)

    def _count_rows_per_call(self, feed: Feed) -> int:
        weights_per_row = max(1, feed.entries_per_row) * self.weights.layout.whole.width
        return min(_ROWS_PER_CALL, math.ceil(_WEIGHTS_PER_CALL / weights_per_row))

    def _check(self, total_loss: Array, records: Array | None) -> float:
        """The loss on the host, unless it or the table at the index `records` overflowed."""
        loss = float(total_loss)
        is_sound = loss < _LARGEST_LOSS
        if records is not None:
            after = self.weights.table[records]
            is_sound &= bool(after.min() > -_LARGEST_WEIGHT and after.max() < _LARGEST_WEIGHT)
        if self.backend.agree(not is_sound):
            raise DivergenceError(
                f"Training diverged at learning_rate={self.course.base.learning_rate:g}; the model "
                "keeps its last good weights. The likely cause is too high a rate or large values "
                "in the rows: lower the rate, normalise the rows, or bin large numbers."
            )
        return loss

    @contextmanager
    def _undoing_divergence(self, records: Array | None) -> Iterator[None]:
        """Put `records` back as they were if the block overflows."""
        tables = [t for t in (self.weights.table, self.weights.squares) if t is not None]
        backups = [] if records is None else [(table, table[records].copy()) for table in tables]
        try:
            yield
        except DivergenceError:
            for table, copy in backups:
                table[records] = copy
            raise


def _cut_into_calls(
    windows: Iterator[Window], stages: Iterator[tuple[slice, Rule]], n_done: int
) -> Iterator[tuple[Window, Array, Rule]]:
    """The rows after the first `n_done`, in runs that each lie in one window and one stage."""
    stage, rule = next(stages)
    for window in windows:
        end = window.first_row + len(window.order)
        while n_done < end:
            while stage.stop <= n_done:
                stage, rule = next(stages)
            start, n_done = n_done, min(stage.stop, end)
            yield window, window.order[start - window.first_row : n_done - window.first_row], rule

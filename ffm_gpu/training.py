"""The epoch loop: shuffling, averaging, validation, early stopping and recovery from divergence."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend, Targets, Weights
from ffm_gpu.backends.counter import Purpose, derive_key
from ffm_gpu.course import Course
from ffm_gpu.errors import DivergenceError
from ffm_gpu.objective import row_losses
from ffm_gpu.rows import HOLE, Rows

_ROWS_PER_CALL = 2**18  # Between two calls, the progress bar moves and Ctrl-C gets through.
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


@dataclass(frozen=True)
class Split:
    """Prepared rows on the device: all of them, or those that `members` lists."""

    rows: Rows
    targets: Targets
    members: Array | None = None

    def __len__(self) -> int:
        return len(self.rows if self.members is None else self.members)

    def select(self, column: Array) -> Array:
        return column if self.members is None else column[self.members]

    def total_weight(self) -> float:
        if self.targets.weights is None:
            return len(self)
        return float(self.select(self.targets.weights).sum(dtype=float)) or 1.0

    def hold_out(self, n_rows: int, backend: Backend, seed: int) -> tuple["Split", "Split"]:
        """The rest, and `n_rows` rows that one seed always draws alike."""
        order = backend.shuffle(len(self), derive_key(seed, Purpose.HOLD_OUT))
        return replace(self, members=order[n_rows:]), replace(self, members=order[:n_rows])


def copy_table(backend: Backend, table: Array, target: Array | None = None) -> Array:
    """A copy, in `target` if given. Unlike `table.copy()`, it is aligned as backends need."""
    if target is None:
        target = backend.zeros(table.shape)
    target[...] = table
    return target


def _ignore(*arguments: object) -> None:
    pass


@dataclass(frozen=True)
class Trainer:
    """Trains `weights` in place."""

    backend: Backend
    weights: Weights
    course: Course
    may_diverge: bool  # Only then is a copy of the weights worth its time and memory.

    def step(self, train: Split) -> float:
        """One step on all rows. Returns their mean loss before it."""
        xp = self.backend.xp
        touched = None
        if self.may_diverge:  # The last record, which holes also name, holds the bias.
            touched = xp.concatenate([xp.unique(train.rows.features), xp.full(1, HOLE)])
        return self._run(train, xp.arange(len(train)), 1, touched, _ignore)

    def fit(
        self,
        train: Split,
        valid: Split | None,
        keys: Iterable[int],
        patience: int | None,
        report: Callable[[Epoch, int], object] = _ignore,
        advance: Callable[[int], object] = _ignore,
    ) -> int:
        """Run an epoch for each shuffling key, and `report` it with the number of the one to keep.

        Given `patience`, stop after that many epochs in a row without a new best validation loss,
        and go back to the best weights, as also when an error or Ctrl-C ends the run.
        Returns the number of the epoch that is kept.
        """
        table, best_table = self.weights.table, None
        best_loss, best_number = math.inf, 0
        try:
            for epoch in self._run_epochs(train, keys, advance):
                valid_loss = None if valid is None else self._evaluate(valid)
                if patience is None or valid_loss is None:
                    best_number = epoch.number
                elif valid_loss < best_loss or best_table is None:
                    best_loss, best_number = valid_loss, epoch.number
                    best_table = copy_table(self.backend, table, best_table)
                report(epoch._replace(valid_loss=valid_loss), best_number)
                if patience is not None and epoch.number - best_number >= patience:
                    break
        finally:
            if best_table is not None:
                table[...] = best_table
        return best_number

    def _run_epochs(
        self, train: Split, keys: Iterable[int], advance: Callable[[int], object]
    ) -> Iterator[Epoch]:
        """Where the course is averaged, a copy takes the steps, and `weights` follow it."""
        table, leader = self.weights.table, self
        if self.course.is_averaged:
            weights = replace(self.weights, table=copy_table(self.backend, table))
            leader = replace(self, weights=weights)
        backed_up = ... if self.may_diverge else None
        for number, key in enumerate(keys, start=1):
            start = time.perf_counter()
            order = self.backend.shuffle(len(train), key)
            if train.members is not None:
                order = train.members[order]
            loss = leader._run(train, order, number, backed_up, advance)
            if leader is not self:
                table -= leader.weights.table
                table *= (number - 1) / (number - 1 + _AVERAGE_BIAS)
                table += leader.weights.table
            yield Epoch(number, loss, None, time.perf_counter() - start)

    def _run(
        self,
        train: Split,
        order: Array,
        number: int,
        backed_up: Array | None,
        advance: Callable[[int], object],
    ) -> float:
        """The mean loss of the epoch `number`. The host waits for the device only at its end."""
        with self._undoing_divergence(backed_up):
            total = 0.0
            for span, rule in self.course.stages(number, len(order), _ROWS_PER_CALL):
                part = order[span]
                total += self.backend.train(self.weights, train.rows, train.targets, part, rule)
                advance(len(part))
            loss = float(total) / train.total_weight()
            if not loss < _LARGEST_LOSS:
                raise self._divergence()
        return loss

    def _evaluate(self, valid: Split) -> float:
        scores = self.backend.score(self.weights, valid.rows, valid.members)
        losses = row_losses(self.course.base.loss, scores, valid.select(valid.targets.labels))
        if valid.targets.weights is not None:
            losses *= valid.select(valid.targets.weights)
        return float(losses.sum()) / valid.total_weight()

    @contextmanager
    def _undoing_divergence(self, records: Array | None) -> Iterator[None]:
        """Put `records` (an index into the tables) back as they were if the block overflows."""
        if records is None:
            yield
            return
        tables = [t for t in (self.weights.table, self.weights.squares) if t is not None]
        copies = [table[records].copy() for table in tables]
        try:
            yield
            after = self.weights.table[records]
            if not (after.min() > -_LARGEST_WEIGHT and after.max() < _LARGEST_WEIGHT):
                raise self._divergence()
        except DivergenceError:
            for table, copy in zip(tables, copies, strict=True):
                table[records] = copy
            raise

    def _divergence(self) -> DivergenceError:
        return DivergenceError(
            f"Training diverged at learning_rate={self.course.base.learning_rate:g}; the model "
            "keeps its last good weights. The likely cause is too high a rate or large values in "
            "the rows: lower the rate, normalise the rows, or bin large numbers."
        )

"""How a caller follows a fit, and stops it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ffm_gpu.backends.contract import Backend
from ffm_gpu.resuming import Journal
from ffm_gpu.state import State
from ffm_gpu.training import Epoch, Progress


def _ignore(*arguments: object) -> None:
    pass


@dataclass(frozen=True)
class Watcher:
    """`record` gets all epochs so far, resumed ones too, and the number of the one to keep."""

    record: Callable[[list[Epoch], int], object] = _ignore
    end_epoch: Callable[[Epoch], object] = _ignore
    advance: Callable[[int], object] = _ignore  # with each count of rows done
    interrupt: threading.Event = field(default_factory=threading.Event)  # acts as Ctrl-C does


@dataclass(frozen=True)
class Overseer:
    """The epoch loop's `Supervisor`: counts epochs, informs the watcher and keeps the journal."""

    state: State
    backend: Backend
    watcher: Watcher
    journal: Journal | None = None

    def recall(self, progress: Progress, n_rows_per_epoch: int) -> None:
        """Account for what was done before a checkpoint."""
        self.state.n_epochs += len(progress.history)
        self._record(progress)
        self.advance(n_rows_per_epoch * len(progress.history) + progress.n_rows)

    def advance(self, n_rows: int) -> None:
        self.watcher.advance(n_rows)

    def end_epoch(self, progress: Progress) -> None:
        self.state.n_epochs += 1
        self.watcher.end_epoch(self._record(progress)[-1])

    def muted(self) -> "Overseer":
        """For epochs that are neither counted, reported nor saved, but can be interrupted."""
        return Overseer(
            replace(self.state), self.backend, Watcher(interrupt=self.watcher.interrupt)
        )

    def wants_pause(self) -> bool:
        is_due = self.journal is not None and self.journal.checkpoint.is_due()
        return self.backend.agree(is_due or self.watcher.interrupt.is_set())

    def pause(self, progress: Progress) -> None:
        if self.journal:
            self.journal.record(self.state, progress)
        if self.backend.agree(self.watcher.interrupt.is_set()):
            raise KeyboardInterrupt

    def _record(self, progress: Progress) -> list[Epoch]:
        history = [epoch.scaled(self.state.scale.spread**2) for epoch in progress.history]
        self.watcher.record(history, progress.best_number)
        return history


@contextmanager
def showing_progress(watcher: Watcher, n_rows: int | None) -> Iterator[Watcher]:
    """`watcher` with a progress bar, which is full at `n_rows`."""
    from tqdm.auto import tqdm  # Its import takes as long as a small fit.

    def end_epoch(epoch: Epoch) -> None:
        bar.set_postfix_str(str(epoch))
        watcher.end_epoch(epoch)

    with tqdm(total=n_rows, unit=" rows", unit_scale=True) as bar:
        yield replace(watcher, end_epoch=end_epoch, advance=bar.update)


@contextmanager
def deferring_interrupts(interrupt: threading.Event) -> Iterator[None]:
    """Let a first Ctrl-C only set `interrupt`, so that no change of the weights is cut short.

    A second one raises at once. SIGTERM is treated alike if it too has Python's handler for Ctrl-C.
    """
    usual, caught = signal.default_int_handler, []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is usual]

    def defer(number: int, frame: object) -> None:
        signal.signal(number, usual)
        caught.append(number)
        interrupt.set()

    with handling(numbers, defer):
        yield
    if caught:  # It came after the last look.
        raise KeyboardInterrupt


@contextmanager
def handling(
    numbers: list[signal.Signals], handler: Callable[[int, Any], object]
) -> Iterator[None]:
    """Give these signals a handler for a while. Only the main thread can, or needs to."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)

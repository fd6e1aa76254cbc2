"""How a caller follows a fit, and stops it."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ffm_gpu.errors import SettingError
from ffm_gpu.state import Epoch, State

EpochFunction: TypeAlias = Callable[[Epoch], object]
"""A user's callback. It stops training by returning True."""


class Callback:
    """What a fit reports to. Subclasses override what they need."""

    def on_start(self, state: State, n_rows: int | None) -> None:
        """All input has passed its checks, and `state` is the model from now on.

        `n_rows` are those of all epochs together, where that is known.
        """

    def on_rows(self, n_rows: int) -> None:
        """So many more rows have been trained on."""

    def on_epoch_end(self, epoch: Epoch) -> bool:
        """Follow an epoch, and return True to stop training."""
        return False

    def on_undo(self) -> None:
        """The new weights were lost with a worker, so the model is as before `on_start`."""

    def on_end(self) -> None:
        """A fit that has started has ended, however that came about."""


class OnStart(Callback):
    """How the owner of a model adopts the fit's new state, and gives it up again."""

    def __init__(
        self, function: Callable[[State], object], undo: Callable[[], object] = lambda: None
    ) -> None:
        self._function, self._undo = function, undo

    def on_start(self, state: State, n_rows: int | None) -> None:
        self._function(state)

    def on_undo(self) -> None:
        self._undo()


class OnEpochEnd(Callback):
    """Calls one of a user's `callbacks` after each epoch."""

    def __init__(self, function: EpochFunction) -> None:
        self._function = function

    def on_epoch_end(self, epoch: Epoch) -> bool:
        answer = self._function(epoch)
        return answer is True or answer is np.True_


class ProgressBar(Callback):
    def on_start(self, state: State, n_rows: int | None) -> None:
        from tqdm.auto import tqdm  # Its import takes as long as a small fit.

        self._bar = tqdm(total=n_rows, unit=" rows", unit_scale=True)

    def on_rows(self, n_rows: int) -> None:
        self._bar.update(n_rows)

    def on_epoch_end(self, epoch: Epoch) -> bool:
        self._bar.set_postfix_str(str(epoch))
        return False

    def on_end(self) -> None:
        self._bar.close()


class CallbackList(Callback):
    """Calls each of some callbacks, in their order."""

    def __init__(self, *callbacks: Callback) -> None:
        self.callbacks = callbacks
        self._started: list[Callback] = []

    def on_start(self, state: State, n_rows: int | None) -> None:
        for callback in self.callbacks:
            callback.on_start(state, n_rows)
            self._started.append(callback)

    def on_rows(self, n_rows: int) -> None:
        for callback in self.callbacks:
            callback.on_rows(n_rows)

    def on_epoch_end(self, epoch: Epoch) -> bool:
        answers = [callback.on_epoch_end(epoch) for callback in self.callbacks]
        return any(answers)

    def on_undo(self) -> None:
        for callback in self._started:
            callback.on_undo()

    def on_end(self) -> None:
        while self._started:
            self._started.pop().on_end()


def make_callbacks(functions: Sequence[EpochFunction] | None, verbose: bool) -> list[Callback]:
    """Make what the parameters `callbacks` and `verbose` ask for."""
    functions = () if functions is None else functions
    if not (isinstance(functions, Sequence) and all(map(callable, functions))):
        raise SettingError(f"callbacks is {functions!r:.60}; pass a list of functions.")
    callbacks: list[Callback] = [ProgressBar()] if verbose else []
    return [*callbacks, *map(OnEpochEnd, functions)]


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
    if caught:  # It came after the loop last checked `interrupt`.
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

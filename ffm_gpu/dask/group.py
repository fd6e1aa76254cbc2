"""The workers that hold one model, as the client sees them."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from distributed import Actor, Client, Future

from ffm_gpu.dask.communicator import PeerError
from ffm_gpu.dask.sharding import RandomTable, join_records, read_records
from ffm_gpu.dask.worker import (
    Job,
    JobResult,
    Message,
    ShardActor,
    pass_answer,
    run_job,
    strip_state,
)
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import OutOfMemoryError, SettingError, WorkerError
from ffm_gpu.model import DeviceOptions
from ffm_gpu.state import State
from ffm_gpu.training.callbacks import deferring_interrupts
from ffm_gpu.utils.arrays import Array

Handlers = Mapping[str, Callable[..., Any]]
"""What the client does for each message of a job."""

_POLL_SECONDS = 0.1
_SECONDS_TO_FETCH = 5.0  # a result that is ready, before the next poll
_SECONDS_TO_BEGIN = 5.0  # before a job is suspected of waiting for a paused worker


class _CancelledError(Exception):
    """Ends a job on the workers, in the place of what a handler raised on the client."""


class WorkerGroup:
    """The workers that hold one model's shards, and run its jobs.

    It starts at its first job, and stops when a worker is lost or a job is abandoned.
    The next job starts it anew, from the weights on the client, unless it held the only copy.
    """

    def __init__(
        self, client: Client, workers: Sequence[str] | None, options: DeviceOptions
    ) -> None:
        self.client, self.workers, self.options = client, workers, options
        self.is_running = self.holds_only_copy = self.is_training = False
        self._lock = threading.Lock()  # A job may move weights, until it starts to train.
        self._n_jobs = 0
        self._sent_vocabulary: Vocabulary | None = None

    def run(self, job: Job, state: State, handlers: Handlers) -> None:
        """Run `job` on every worker, and answer its messages until it ends.

        Ctrl-C ends it at its next safe point. What a handler raises is raised once it has ended.
        """
        with self._lock:
            if not (self.is_running or self.holds_only_copy):
                self._start()
            self._require_running()
            self._refuse_paused_workers()
            self._n_jobs += 1
            vocabulary, interrupt = state.vocabulary, threading.Event()
            arguments = job, strip_state(state), vocabulary is not self._sent_vocabulary
            self._sent_vocabulary = None  # A failure leaves it unknown which one the workers have.
            handlers = {
                "begin": lambda: None,
                "vocabulary": lambda: vocabulary,
                "is_random": lambda: isinstance(state.weights.table, RandomTable),
                "records": lambda name, rows: read_records(state.weights.tables[name], rows),
                **handlers,
            }
            with deferring_interrupts(interrupt):
                tasks = [
                    self._submit(rank, "job", run_job, self._name, rank, self._n_jobs, *arguments)
                    for rank in range(len(self._addresses))
                ]
                try:
                    handler_error = self._serve(handlers, interrupt, tasks)
                    results = [self._fetch(task) for task in tasks]
                except BaseException:
                    self._stop()
                    raise
                finally:
                    self.is_training = False
                    _cancel(self.client, tasks)
                self._raise_failure(results, handler_error)
            self._sent_vocabulary = vocabulary

    def read(self, name: str, rows: Any) -> Array:
        """Read whole records of one table, as the workers hold them now."""
        with nullcontext() if self.is_training else self._lock:
            self._require_running()
            self._check_workers()
            calls = [self._call(rank, "read", name, rows) for rank in range(len(self._addresses))]
            return join_records([self._fetch(call) for call in calls])

    def close(self) -> None:
        """Stop for good."""
        self.holds_only_copy = True
        self._stop()

    def _start(self) -> None:
        self._addresses = addresses = _choose_workers(self.client, self.workers)
        self._name = name = f"ffm_gpu-{secrets.token_hex(8)}"
        self._sent_vocabulary = None
        self._actors: list[Actor] = []
        self._actor_tasks = [
            self._submit(rank, "shard", ShardActor, name, addresses, rank, self.options, actor=True)
            for rank in range(len(addresses))
        ]
        self._release = weakref.finalize(self, _cancel, self.client, self._actor_tasks)
        self.is_running = True
        try:
            for task in self._actor_tasks:
                self._wait(task)
        except BaseException:
            self._stop()
            raise
        with self.client.as_current():
            for address, task in zip(addresses, self._actor_tasks, strict=True):
                self._actors.append(Actor(ShardActor, address, task.key))

    def _stop(self) -> None:
        """Have Dask free the actors. A job that finds its actor freed ends."""
        if self.is_running:
            self.is_running = False
            self._release()

    def _serve(
        self, handlers: Handlers, interrupt: threading.Event, tasks: list[Future[Any]]
    ) -> BaseException | None:
        """Answer a job's messages until it ends, and give the first error of a handler."""
        number, start = self._n_jobs, time.monotonic()
        answers: list[object] = []
        error, has_begun, has_interrupted = None, False, False

        def poll() -> None:
            nonlocal has_interrupted
            if (interrupt.is_set() or error) and not has_interrupted:
                self._call(0, "interrupt", number)
                has_interrupted = True
            for task in tasks:
                if task.status == "error":  # A job returns its own errors, so this one never ran.
                    task.result()
            if not has_begun and time.monotonic() - start > _SECONDS_TO_BEGIN:
                self._refuse_paused_workers()

        while message := self._fetch(self._call(0, "listen", number, *answers), poll):
            has_begun = True
            try:
                answers = self._answer(message, handlers, interrupt)
            except BaseException as failure:
                if not self.is_running:
                    raise
                error = error or failure
                answers = [_CancelledError()] if message.awaits_answer else []
        return error

    def _answer(
        self, message: Message, handlers: Handlers, interrupt: threading.Event
    ) -> list[Any]:
        """Call a message's handler, and list its answer, unless none is due or a task brings it."""
        answer = handlers[message.name](*message.arguments)
        if not isinstance(answer, Future):
            return [answer] if message.awaits_answer else []

        def poll() -> None:
            if interrupt.is_set():
                raise KeyboardInterrupt

        self._wait(answer, poll)
        self._wait(self._submit(0, "rows", pass_answer, self._name, self._n_jobs, answer))
        return []

    def _raise_failure(self, results: list[JobResult], handler_error: BaseException | None) -> None:
        if len({result.n_moves for result in results}) > 1:
            self._stop()
        errors = [handler_error, *(result.error for result in results)]
        for error in errors:
            if error is not None and not isinstance(error, PeerError):
                raise error
        if any(errors):
            raise self._lose("The workers lost their connections to each other")

    def _submit(
        self, rank: int, purpose: str, function: Any, *arguments: object, **options: Any
    ) -> Future[Any]:
        """Submit a task that is bound to its worker, and so cannot run again elsewhere."""
        key, workers = f"ffm_gpu-{purpose}-{secrets.token_hex(16)}", [self._addresses[rank]]
        return self.client.submit(function, *arguments, key=key, workers=workers, **options)

    def _call(self, rank: int, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._actors[rank], method)(*arguments)
        except RuntimeError:
            raise self._lose(f"The worker {self._addresses[rank]} was lost") from None

    def _wait(self, future: Future[Any], poll: Callable[[], None] = lambda: None) -> None:
        """Wait for a task to end, unless a worker is lost first. Its result stays where it is."""
        while not future.done():
            self._check_workers()
            poll()
            with _ignoring_timeouts():
                future.exception(_POLL_SECONDS)
        if future.status != "finished":
            self._check_workers()
            future.result()

    def _fetch(self, call: Any, poll: Callable[[], None] = lambda: None) -> Any:
        """Wait for the result of a task or an actor's method, unless a worker is lost first."""
        while True:
            self._check_workers()
            poll()
            try:
                with _ignoring_timeouts():
                    return call.result(_SECONDS_TO_FETCH if call.done() else _POLL_SECONDS)
            except OSError:
                time.sleep(_POLL_SECONDS)  # The scheduler may learn who it was.
                self._check_workers()
                raise self._lose("A worker cannot be reached") from None

    def _require_running(self) -> None:
        if not self.is_running:
            raise WorkerError(
                "This model's weights are gone, because it was closed or a worker was lost; "
                "load it from its last save or checkpoint."
            )

    def _check_workers(self) -> None:
        if self.client.status != "running":
            raise self._lose("The client was closed")
        if self._actors:
            alive = [task.status == "finished" for task in self._actor_tasks]
        else:
            known = self.client.nthreads()
            alive = [address in known for address in self._addresses]
        if not all(alive):
            raise self._lose(f"The worker {self._addresses[alive.index(False)]} was lost")

    def _refuse_paused_workers(self) -> None:
        """Refuse paused workers, which start no task. A short pause to spill is waited out."""
        deadline = time.monotonic() + _SECONDS_TO_BEGIN
        while paused := sorted(_list_workers(self.client, "paused") & set(self._addresses)):
            if time.monotonic() > deadline:
                raise OutOfMemoryError(
                    f"Dask has paused the worker {paused[0]}, which is near its memory limit; "
                    "free some of its memory, or raise memory_limit."
                )
            time.sleep(_POLL_SECONDS)

    def _lose(self, cause: str) -> WorkerError:
        self._stop()
        return WorkerError(
            f"{cause}, and with that a part of the model. Make the same call again to resume a fit "
            "from its checkpoint. If Dask ended the worker for its memory, use more workers."
        )


def _cancel(client: Client, futures: list[Future[Any]]) -> None:
    """Cancel tasks, whatever refers to them. It does not wait, as any thread may call it."""
    if client.loop and client.status == "running":
        client.loop.add_callback(client.cancel, futures, asynchronous=True)


@contextmanager
def _ignoring_timeouts() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        error.__traceback__ = None  # Dask has it in a cycle, which would keep the caller's model.


def _list_workers(client: Client, status: str) -> set[str]:
    if client.status != "running":
        raise WorkerError("The client is closed; connect a new one, and load the model with it.")
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {address for address, info in workers.items() if info["status"] == status}


def _choose_workers(client: Client, wanted: Sequence[str] | None) -> list[str]:
    if not isinstance(client, Client) or client.asynchronous:
        raise TypeError(f"client is {client!r:.60}; pass a synchronous distributed.Client.")
    running = sorted(_list_workers(client, "running"))
    is_sound = isinstance(wanted, list | tuple) and wanted and all(w in running for w in wanted)
    if wanted is not None and not is_sound:
        raise SettingError(f"workers is {wanted!r}; list some of the addresses {running}.")
    if not running:
        raise WorkerError("The cluster has no running workers; call client.wait_for_workers first.")
    return running if wanted is None else sorted(set(wanted))

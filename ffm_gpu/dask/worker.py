"""What runs on each worker: an actor that holds its shard, and one task for each job.

Dask never copies or spills an actor, nor makes it again elsewhere, and frees it when its client
drops it or dies. Only the first worker talks to the client.
"""

import asyncio
import gc
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, reduce
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import psutil
from distributed import Worker, get_worker, secede
from distributed.comm.core import Comm

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import StepParams, Targets, Weights, train_unfused
from ffm_gpu.backends.cuda import nccl
from ffm_gpu.backends.rows import Rows
from ffm_gpu.dask.communicator import Communicator
from ffm_gpu.dask.sharding import Shard, ShardRecords
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import DeviceError, FFMError
from ffm_gpu.model import DeviceOptions
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move

_HANDLER = "ffm_gpu_connect"

ACTORS: weakref.WeakValueDictionary[tuple[str, int], "ShardActor"] = weakref.WeakValueDictionary()
"""The actors of this process, by their group's name and their rank."""

Job = Callable[["JobContext", State], None]
"""What all workers run together. Its state has no weights until it calls `place_shard`."""


class Message(NamedTuple):
    """A call of one of the client's handlers."""

    name: str
    arguments: tuple[Any, ...]
    awaits_answer: bool


class JobResult(NamedTuple):
    error: BaseException | None
    n_moves: int


class ShardActor:
    """What a worker keeps from one job to the next."""

    def __init__(self, name: str, addresses: list[str], rank: int, options: DeviceOptions) -> None:
        """`addresses` are the scheduler's names for the workers, which may differ from theirs."""
        self.worker, self._name, self._addresses, self._rank = get_worker(), name, addresses, rank
        n_jobs = self.worker.state.nthreads if options.n_jobs is None else options.n_jobs
        self.backend = open_backend(options.device, n_jobs, options.deterministic)
        self.shard: Shard | None = None
        self.vocabulary: Vocabulary | None = None
        self.nccl: nccl.Communicator | None = None
        self.n_moves = 0  # of weights. Workers whose counts differ no longer hold one model.
        self._context: JobContext | None = None
        self._lock = threading.Lock()
        ACTORS[name, rank] = self
        self.worker.handlers[_HANDLER] = _accept_connection
        # Cycles of frames may hold the shard, and an idle worker would not collect it.
        weakref.finalize(self, self.worker.loop.add_callback, gc.collect).atexit = False

    def get_context(self, number: int) -> "JobContext":
        """Give a job's context. Whichever asks first makes it: its task, a peer or the client."""
        with self._lock:
            if self._context and self._context.number == number:
                return self._context
            actor = weakref.proxy(self)  # A cycle would keep the shard until the next collection.
            handshake = {"op": _HANDLER, "reply": False, "name": self._name, "number": number}
            is_orphaned = partial(_is_orphaned, self.worker, weakref.ref(self))
            peers = Communicator(self.worker, self._addresses, self._rank, handshake, is_orphaned)
            context = JobContext(number, actor, peers)
            if not self._context or self._context.number < number:
                self._context = context
            return context

    # For the client.

    def read(self, name: str, rows: Any) -> ShardRecords:
        assert self.shard is not None
        with self.backend.activate():
            return self.shard.read(self.shard.weights.tables[name], rows)

    async def listen(self, number: int, *answer: object) -> Message | None:
        """Pass on any answer to the last message, and give the next; None once the job is over."""
        context = self.get_context(number)
        for item in answer:
            context.answers.put(item)
        return await context.messages.get()

    async def interrupt(self, number: int) -> None:
        self.get_context(number).interrupt.set()


class JobContext:
    """How one job reaches its shard, the other workers and the client."""

    backend: "DistributedBackend"  # once the job has begun

    def __init__(self, number: int, actor: ShardActor, peers: Communicator) -> None:
        self.number, self.actor, self.peers = number, actor, peers
        self.interrupt = threading.Event()
        self.messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self.answers: SimpleQueue[Any] = SimpleQueue()

    def tell(self, name: str, *arguments: object) -> None:
        self.post(Message(name, arguments, awaits_answer=False))

    def ask(self, name: str, *arguments: object) -> Any:
        """Ask the client, on all workers together. All get the answer, or raise its error."""
        self.post(Message(name, arguments, awaits_answer=True))
        answer = self.peers.broadcast(None if self.peers.rank else self.peers.take(self.answers))
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def post(self, message: Message | None) -> None:
        if self.peers.rank == 0:
            self.actor.worker.loop.add_callback(self.messages.put_nowait, message)

    def check(self) -> None:
        """Raise if the job should end. For long work before the first epoch."""
        self.peers.check()
        if self.interrupt.is_set():
            raise KeyboardInterrupt


class DistributedBackend:
    """A worker's backend, whose scores and steps are those of all shards together.

    All workers make theirs together, and call the methods below together, in the same order.
    """

    def __init__(self, actor: ShardActor, peers: Communicator) -> None:
        self._local, self._actor, self._peers = actor.backend, actor, peers
        self._gpus = peers.all_gather(None if self._local.xp is np else nccl.identify_gpu())
        self.uses_gpus = any(self._gpus)

    def __getattr__(self, name: str) -> Any:
        """Leave all else to the local backend, as it needs no other worker."""
        return getattr(self._local, name)

    def agree(self, flag: bool) -> bool:
        self._peers.check()
        return any(self._peers.all_gather(bool(flag)))

    def free_bytes(self) -> int:
        """Give the least free memory of any worker, below the limit at which Dask pauses it."""
        free, manager = self._local.free_bytes(), self._actor.worker.memory_manager
        if self._local.xp is np and manager.memory_limit:
            limit = int(manager.memory_limit * (manager.memory_pause_fraction or 1))
            free = max(0, min(free, limit - psutil.Process().memory_info().rss))
        return min(self._peers.all_gather(free))

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        scores = self._local.score(weights, rows, order)
        return scores if self._peers.size == 1 else self._all_reduce(scores)()

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, params: StepParams
    ) -> Array:
        if self._peers.size == 1:  # A lone worker has the whole model, and so the faster step.
            return self._local.train(weights, rows, targets, order, params)
        return train_unfused(self._local, weights, rows, targets, order, params, self._all_reduce)

    def _all_reduce(self, scores: Array) -> Callable[[], Array]:
        """Sum the shards' scores. On the host that goes by rank, so that all get the same bits."""
        if self._nccl:
            self._nccl.all_reduce(scores, self._peers.check)
            return lambda: scores
        wait = self._peers.start_all_gather(move(scores, np).tobytes())

        def finish() -> Array:
            parts = (np.frombuffer(part, scores.dtype) for part in wait())
            return move(reduce(np.add, parts), self._local.xp)

        return finish

    @cached_property
    def _nccl(self) -> nccl.Communicator | None:
        """The NCCL communicator, if each worker has its own GPU. The actor keeps it for reuse."""
        if not all(self._gpus) or len(set(self._gpus)) < len(self._gpus):
            return None
        peers, kept = self._peers, self._actor.nccl
        if not all(peers.all_gather(kept is not None and kept.is_open)):
            if kept:
                kept.abort()
            self._actor.nccl = nccl.Communicator(peers.rank, peers.all_gather, peers.check)
        return self._actor.nccl


def run_job(
    name: str, rank: int, number: int, job: Job, state: State, has_new_vocabulary: bool
) -> JobResult:
    """Run a job, as its one task on this worker. Any error is returned, lest Dask retry it."""
    secede()  # Jobs that each held some workers' only threads would wait for each other for ever.
    actor = ACTORS[name, rank]
    context, failure = actor.get_context(number), None
    context.peers.open()
    try:
        with actor.backend.activate():
            context.backend = DistributedBackend(context.actor, context.peers)
            context.tell("begin")
            if has_new_vocabulary:
                actor.vocabulary = context.ask("vocabulary")
            job(context, replace(state, vocabulary=actor.vocabulary))
    except BaseException as error:
        if type(error).__module__.startswith("cupy"):  # The client may be unable to import it.
            error = DeviceError(
                f"The GPU of the worker {actor.worker.address} failed ({error}); run ffm-gpu "
                "check there, and for an error of NCCL's, start the workers with NCCL_DEBUG=INFO."
            )
        elif not isinstance(error, FFMError | OSError | KeyboardInterrupt):
            error.add_note(f"On the worker {actor.worker.address}:\n{traceback.format_exc()}")
        failure = error
        error.__traceback__ = error.__context__ = error.__cause__ = None
    context.peers.close(has_succeeded=failure is None)
    context.post(None)
    result = JobResult(failure, actor.n_moves)
    del actor  # This frame may live on in a cycle, as Numba's loading of a kernel makes.
    return result


def strip_state(state: State) -> State:
    """Make `state` small enough for a message: drop its vocabulary and its tables' numbers."""
    weights = replace(state.weights.map(lambda table: None), layout=state.weights.layout.whole)
    return replace(state, weights=weights, vocabulary=None)


def pass_answer(name: str, number: int, answer: object) -> None:
    """Answer a message with the result of another task, which Dask brings to this one."""
    ACTORS[name, 0].get_context(number).answers.put(answer)


def _is_orphaned(worker: Worker, actor: Callable[[], ShardActor | None]) -> bool:
    return actor() not in [*worker.state.actors.values()]


async def _accept_connection(
    comm: Comm, name: str, number: int, receiver: int, sender: int
) -> None:
    if (name, receiver) in ACTORS:
        await ACTORS[name, receiver].get_context(number).peers.receive_from(sender, comm)
    await comm.close()

"""Messages between the workers of one job, over Dask's own connections.

Each worker keeps a connection open to every other. The job's thread hands what it sends to the
worker's event loop, and waits on a queue for what it receives. A peer that fails or dies closes its
connections, which ends that wait.
"""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from distributed import Worker
from distributed.comm.core import Comm, connect
from distributed.protocol.serialize import to_serialize

T = TypeVar("T")

_DONE = "done"  # the last message of a worker whose job has succeeded
_POLL_SECONDS = 0.5


class PeerError(Exception):
    """The job has failed elsewhere, and the cause is reported from there."""


class Communicator:
    """One worker's connections. The `handshake` makes a peer pass one to its `receive_from`."""

    def __init__(
        self,
        worker: Worker,
        addresses: list[str],
        rank: int,
        handshake: dict[str, Any],
        is_orphaned: Callable[[], bool],
    ) -> None:
        self.rank, self.size = rank, len(addresses)
        self._has_failed = False
        self._worker, self._addresses, self._handshake = worker, addresses, handshake
        self._is_orphaned = is_orphaned
        peers = [peer for peer in range(self.size) if peer != rank]
        self._inboxes: dict[int, SimpleQueue[Any]] = {peer: SimpleQueue() for peer in peers}
        self._outboxes: dict[int, asyncio.Queue[Any]] = {peer: asyncio.Queue() for peer in peers}

    # From the job's thread.

    def open(self) -> None:
        for peer in self._outboxes:
            self._worker.loop.add_callback(self._send_to, peer)

    def close(self, has_succeeded: bool) -> None:
        """Close the connections, once all that has been sent has arrived."""
        self._worker.loop.add_callback(self._close, has_succeeded)

    def all_gather(self, item: T) -> list[T]:
        """Give every worker's `item`, in the order of the ranks."""
        return self.start_all_gather(item)()

    def start_all_gather(self, item: T) -> Callable[[], list[T]]:
        """Send now, and wait for the others when the result is called."""
        self._send(item, list(self._outboxes))
        return lambda: [item if r == self.rank else self._receive(r) for r in range(self.size)]

    def gather(self, item: T) -> list[T]:
        """Like `all_gather` for the first worker. The others get nothing."""
        if self.rank == 0:
            return [item, *map(self._receive, self._inboxes)]
        self._send(item, [0])
        return []

    def broadcast(self, item: T) -> T:
        """Give the first worker's `item`. It waits for the others, so as not to swamp them."""
        return self.all_gather(item if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def take(self, queue: SimpleQueue[T]) -> T:
        """Wait for an item, for as long as anyone waits for this job."""
        while not self._is_orphaned():
            with suppress(Empty):
                return queue.get(timeout=_POLL_SECONDS)
        raise PeerError

    def check(self) -> None:
        """Raise if a peer has failed. Long work that waits for no peer calls it."""
        if self._has_failed or self._is_orphaned():
            raise PeerError

    def _send(self, item: object, peers: list[int]) -> None:
        """Send `item`. Its arrays are not copied, so must not change until the peers answer."""
        if peers:
            buffers: list[pickle.PickleBuffer] = []
            text = pickle.dumps(item, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
            frames = [to_serialize(buffer.raw()) for buffer in buffers]
            self._worker.loop.add_callback(self._post, [text, *frames], peers)

    def _receive(self, peer: int) -> Any:
        if (message := self.take(self._inboxes[peer])) is None:
            self._inboxes[peer].put(None)
            raise PeerError
        return pickle.loads(message[0], buffers=message[1:])

    # On the event loop.

    async def receive_from(self, peer: int, comm: Comm) -> None:
        try:
            while (message := (await comm.read())["item"]) != _DONE:
                self._inboxes[peer].put(message)
        except OSError:
            self._lose(peer)
        self._inboxes[peer].put(None)

    def _close(self, has_succeeded: bool) -> None:
        if has_succeeded:
            self._post(_DONE, list(self._outboxes))
        self._post(None, list(self._outboxes))

    def _post(self, message: object, peers: list[int]) -> None:
        for peer in peers:
            self._outboxes[peer].put_nowait(message)

    async def _send_to(self, peer: int) -> None:
        try:
            comm = await connect(self._addresses[peer], **self._worker.connection_args)
            await comm.write(self._handshake | {"receiver": peer, "sender": self.rank})
            while (message := await self._outboxes[peer].get()) is not None:
                await comm.write({"item": message})
            await comm.close()
        except OSError:
            self._lose(peer)

    def _lose(self, peer: int) -> None:
        self._has_failed = True
        self._inboxes[peer].put(None)

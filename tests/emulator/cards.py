"""Two emulated cards. Each has its own context, memory pool and queue of unfinished work."""

import threading
import time
import weakref
from types import SimpleNamespace

MEMORY_BYTES = 2**30


class OutOfMemoryError(MemoryError):
    pass


class _Memory:
    """An allocation, which lasts as long as this object."""


class Pool:
    """Like CuPy's, it keeps freed blocks, splits them, and can release only wholly free ones."""

    def __init__(self):
        self._blocks, self._limit, self._lock = [], 0, threading.RLock()
        self.peak_bytes = 0

    def allocate(self, size, owner):
        """The memory is in use for as long as `owner` lives."""
        with self._lock:
            block = min(
                (each for each in self._blocks if each.size - each.used >= size),
                key=lambda each: each.size - each.used,
                default=None,
            )
            block = block or self._add_block(size)
            block.used += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes())
        weakref.finalize(owner, self._free, block, size)

    def malloc(self, size):
        memory = _Memory()
        self.allocate(size, memory)
        return memory

    def _add_block(self, size):
        capacity = self._limit or MEMORY_BYTES
        if self.total_bytes() + size > capacity:
            self.free_all_blocks()
        if self.total_bytes() + size > capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        self._blocks.append(SimpleNamespace(size=size, used=0))
        return self._blocks[-1]

    def _free(self, block, size):
        with self._lock:
            block.used -= size

    def free_all_blocks(self):
        with self._lock:
            self._blocks = [block for block in self._blocks if block.used]

    def total_bytes(self):
        return sum(block.size for block in self._blocks)

    def used_bytes(self):
        return sum(block.used for block in self._blocks)

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def get_limit(self):
        return self._limit

    def set_limit(self, size):
        self._limit = size


class Card:
    def __init__(self):
        self.has_context, self.pool = False, Pool()
        self.pending = []  # Functions that say whether their work has ended. Only NCCL's waits.

    def is_idle(self):
        self.pending = [has_ended for has_ended in self.pending if not has_ended()]
        return not self.pending


class _Thread(threading.local):
    """Each thread starts on card 0, with no context."""

    context = None  # the card that it last used

    @property
    def has_context(self):
        return self.context in cards

    @property
    def index(self):
        return cards.index(self.context) if self.has_context else 0


cards, thread = [Card(), Card()], _Thread()


def reset():
    """Make the cards, and so every thread, as they are in a new process."""
    cards[:] = Card(), Card()


def set_device(index):
    """From CUDA 12 on, this makes a context, which takes hundreds of MB of the card."""
    if not 0 <= index < len(cards):
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    thread.context, cards[index].has_context = cards[index], True


def use_card(*arrays):
    """The current card, once its earlier work has ended. `arrays` must lie on it."""
    set_device(thread.index)
    if any(array.card != thread.index for array in arrays):
        raise ValueError("The device where the array resides is different from the current device.")
    while not cards[thread.index].is_idle():
        time.sleep(0.001)
    return cards[thread.index]


class Device:
    def __init__(self, device=None):
        self.id = thread.index if device is None else device

    def __enter__(self):
        self._outer = thread.index
        set_device(self.id)
        return self

    def __exit__(self, *error):
        set_device(self._outer)

    @property
    def attributes(self):
        return {"MultiProcessorCount": 1}

    @property
    def mem_info(self):
        with Device(self.id):
            return MEMORY_BYTES - cards[self.id].pool.total_bytes(), MEMORY_BYTES

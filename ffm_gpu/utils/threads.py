"""How many threads to use, and how to run work on them."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from numbers import Integral
from typing import TypeVar

from ffm_gpu.errors import SettingError
from ffm_gpu.utils.limits import count_cpus

T = TypeVar("T")
U = TypeVar("U")

SPAN_ROWS = 50_000
"""So many rows' arrays stay in the cache, and bound the working memory."""

_MAX_POOL_SIZE = 1024  # The pool starts a thread only when none is idle.
_MIN_ROWS_FOR_THREADS = 2**14


def count_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs` as scikit-learn does (-1 is all cores, -2 all but one); None is all."""
    n_cores = count_cpus()
    if n_jobs is None:
        return n_cores
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise SettingError(f"n_jobs is {n_jobs!r}; use a number of threads, or -1 for all cores.")
    return n_jobs if n_jobs > 0 else max(1, n_cores + 1 + n_jobs)


def run_threads(task: Callable[[int], T], n_threads: int) -> list[T]:
    """`[task(0), ..., task(n_threads - 1)]`, side by side if `task` releases the GIL.

    The caller runs the first itself. If one raises, the others still end before this does.
    """
    if n_threads == 1:
        return [task(0)]
    pool = _get_pool(os.getpid())
    others = [pool.submit(task, thread) for thread in range(1, n_threads)]
    try:
        return [task(0), *(other.result() for other in others)]
    finally:
        wait(others)


def run_spans(task: Callable[[int, int], T], size: int, n_threads: int) -> list[T]:
    """Cut [0, size) into one span for each thread, and run `task(start, stop)` on each."""
    return run_threads(
        lambda thread: task(size * thread // n_threads, size * (thread + 1) // n_threads), n_threads
    )


def map_in_threads(
    task: Callable[[T], U], items: Iterable[T], n_rows: int, n_jobs: int | None
) -> list[U]:
    """Run `task` on each item, in threads if `n_rows` are enough to pay for them."""
    if n_rows < _MIN_ROWS_FOR_THREADS or (n_threads := count_threads(n_jobs)) == 1:
        return list(map(task, items))
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(task, items))


def map_spans(task: Callable[[slice], U], n_rows: int, n_jobs: int | None) -> list[U]:
    """`map_in_threads` on spans of rows. They are the same for any `n_jobs`."""
    spans = (slice(start, min(start + SPAN_ROWS, n_rows)) for start in range(0, n_rows, SPAN_ROWS))
    return map_in_threads(task, spans, n_rows, n_jobs if n_rows > SPAN_ROWS else 1)


def map_ahead(
    task: Callable[[T], U], items: Iterable[T], n_threads: int, n_ahead: int | None = None
) -> Generator[U, None, None]:
    """`map` on threads of its own, which stay at most `n_ahead` items ahead to bound memory."""
    n_ahead = 2 * n_threads if n_ahead is None else n_ahead
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(n_threads)
    try:
        for item in items:
            pending.append(pool.submit(task, item))
            if len(pending) > n_ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _get_pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(_MAX_POOL_SIZE, thread_name_prefix=f"ffm_gpu-{process}")

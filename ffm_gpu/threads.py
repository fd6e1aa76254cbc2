"""How many threads to use."""

import os


def count_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs` as scikit-learn does (-1 is all cores, -2 all but one); None is all."""
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    n_cores = n_cores or 1
    if n_jobs is None:
        return n_cores
    return n_jobs if n_jobs > 0 else max(1, n_cores + 1 + n_jobs)

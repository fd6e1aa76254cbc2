"""The CPUs and the memory that this process may use, within a container's or a job's limits.

`proclimits` finds the tightest limit among nested cgroups, of either version. It is imported at
its first use, which spares `import ffm_gpu` some 10 ms.
"""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def count_cpus() -> int:
    n_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(n_cpus or 1, _get_cpu_limit() or math.inf))


@cache
def total_memory() -> int:
    """The machine's or the container's. It is kept, as reading it slows a small call."""
    import proclimits

    budget = proclimits.get_memory_budget()
    return budget.limit if budget else psutil.virtual_memory().total


def free_memory() -> int:
    import proclimits

    free, found = psutil.virtual_memory().available, proclimits.describe()
    if not (budget := found.memory_budget):
        return free
    # Files that were read twice count as used there, but the kernel drops them before it kills.
    cached = 0
    with suppress(OSError, ValueError):
        counts = Path(f"{found.memory_limit_level}/memory.stat").read_text()
        cached = max(map(int, re.findall(r"^(?:total_)?active_file (\d+)", counts, re.MULTILINE)))
    return min(free, budget.limit, budget.available + cached)


@cache
def _get_cpu_limit() -> float | None:
    """The container's CPU quota. It is kept, as reading it outlasts a small model's call."""
    import proclimits

    return proclimits.get_cpu_limit()

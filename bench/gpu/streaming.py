"""An epoch from the cache on disk, against one on the same rows in device memory."""

from dataclasses import replace

import numpy as np

from bench.gpu.tools import REHEARSAL, on_device
from bench.streaming import compare_epochs
from bench.workloads import WORKLOADS
from ffm_gpu.streaming import Budget

_N_ROWS = 20_000_000


def measure() -> dict[str, float]:
    train = on_device(WORKLOADS["rows-1000" if REHEARSAL else "ctr-39"], _N_ROWS, 1)[0].moved(np)
    budget = replace(Budget.of(), n_bytes=2**14) if REHEARSAL else Budget.of("2G")
    speeds = compare_epochs(train, budget, device="cuda")
    return {"n_rows": len(train)} | {f"{name}_rows_per_s": n for name, n in speeds.items()}

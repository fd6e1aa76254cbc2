"""An epoch from the cache on disk, against one on the same rows in device memory."""

from dataclasses import replace

import numpy as np

from bench.gpu.tools import REHEARSAL, on_device, rows_per_s
from bench.workloads import WORKLOADS
from ffm_gpu import FFM
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import SlicedDataset

_N_ROWS = 20_000_000


def measure() -> dict[str, float]:
    train = on_device(WORKLOADS["rows-1000" if REHEARSAL else "ctr-39"], _N_ROWS, 1)[0].moved(np)
    budget = replace(Budget.of(), n_bytes=2**14) if REHEARSAL else Budget.of("2G")
    model, figures = FFM.for_data(train, device="cuda", random_state=0), {"n_rows": len(train)}
    # Slices go through the cache on disk even where the card has room for them all.
    for name, source in {"resident": train, "streamed": SlicedDataset(train, budget)}.items():
        model.fit(source, n_epochs=3)  # The first also pins the loader's memory.
        figures[f"{name}_rows_per_s"] = rows_per_s(model, train)
    return figures

"""Launch the kernels for a tool to watch: on `small` cases, or on one full `batch` of ctr-39."""

import sys
from dataclasses import replace

from bench.gpu.tools import REHEARSAL, on_device
from bench.workloads import WORKLOADS
from ffm_gpu import FFM
from ffm_gpu.backends import open_backend
from ffm_gpu.utils.arrays import import_cupy


def run_small_cases() -> None:
    """Both layouts, a plain FM and every optimiser, in one block and in many, with hot features."""
    if not REHEARSAL:
        import_cupy().cuda.set_allocator(None)  # The pool would hide an overrun.
    grid = WORKLOADS["rows-1000"]
    sparse = replace(grid, log=replace(grid.log, field_sizes=(2, 9, 900), entries_per_field=14))
    padded = replace(grid, log=replace(grid.log, presence=0.7, real_values=True))
    steps = ("adagrad", 150, 200), ("sgd", 2, 6), ("ftrl", 20, 40), ("adam", 20, 40)
    cases = (grid, False, True), (padded, True, True), (sparse, False, True), (padded, False, False)
    for workload, deterministic, field_aware in cases:
        for optimizer, batch_size, n_rows in steps:
            data = workload.split(n_rows)[0]
            settings = {
                "optimizer": optimizer,
                "batch_size": batch_size,
                "field_aware": field_aware,
            }
            model = FFM.for_data(data, device="cuda", deterministic=deterministic, **settings)
            model.fit(data, n_epochs=1, eval_set=data)
    backend = open_backend("cuda")
    for shape in (70, 17), (3, 600):  # A product of several tiles, and one of several runs.
        matrix = backend.xp.ones(shape, dtype=backend.dtype)
        backend.matmul(matrix, matrix.T)
        backend.matmul(matrix.T, matrix)


def run_one_batch() -> None:
    data = on_device(WORKLOADS["ctr-39"], 2**16)[0]
    model = FFM.for_data(data, device="cuda")
    model.train_step(data)
    model.raw(data)


if __name__ == "__main__":
    {"small": run_small_cases, "batch": run_one_batch}[sys.argv[1]]()
    print("exercised")

"""The `cpu` backend: the arithmetic of `reference.py`, vectorised and threaded with Numba.

From the bottom up:

    native, simd, team    the dialect: pointers, vectors, and threads that work in phases
    views                 the model and the rows as compiled code sees them
    pools, tiles, pairs   one row: its entries summed by field, and the terms between fields
    scoring, gradient     one row's score, and its gradient
    update                the optimisers
    ledger, exchange      a batch's gradients: within one thread's share, and between shares
    training              the loop over batches
    preparing             start values, row order and row scaling
    backend               the contract
"""

from ffm_gpu.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]

"""The `cpu` backend: the arithmetic of `reference.py`, vectorised and threaded with Numba.

From the bottom up:

    native, simd, team    the dialect: pointers, vectors, and threads that work in phases
    views, lookahead      the model and the rows as compiled code sees them, and prefetch
    pools, tiles, pairs   a row's entries summed by field, and the terms between fields
    scoring, gradient     a row's score, and its gradient
    slots, update         a feature's summed gradient, and the optimisers that apply it
    ledger, learning      one thread's share of a batch
    shard/                the same for one worker's part of a model
    exchange, training    the sums between shares, and the loop over batches
    preparing             start values, row order and row scaling
    backend               the contract
    desk, requests        one request at a time, alone or against many candidates
    server                their scratch memory and threads
"""

from ffm_gpu.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]

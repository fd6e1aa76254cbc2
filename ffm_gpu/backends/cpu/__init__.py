"""The `cpu` backend: the arithmetic of `reference.py`, vectorised and threaded with Numba.

One set of kernels serves whole models and shards: a whole model is one group of fields.
A training step goes down through these files:

    backend       chooses the number of threads, and lends them scratch memory
    training      cuts each batch into a chunk for each thread, and has the fused losses
    buffering     gives each feature of a chunk a slot, in which its gradient is summed
    scoring       pools a row by field, and scores it (unless its loss derivative is given)
    gradient      adds the row's gradient to its slots
    fm            does both for a plain factorization machine
    one_hot       does both for rows with one feature of each field's own
    optimizers    updates a feature from its slot, right after its last row
    parallel      keeps the threads in step, and merges the slots of features that they share

Beside them:

    thin          takes the same steps on rows with few entries, one feature at a time
    preparing     start values, row order, scaled rows and gathered batches
    serving       one request at a time, alone or against many candidates

And below all:

    views         the weights and rows as compiled code sees them, and what to prefetch
    intrinsics    SIMD vectors, prefetch and atomics
    native        pointers, structs, and the decorators that compile

A *record* is a feature's row of the table (see `base.Layout`), a *line* the 16 numbers of one
cache line, an *entry* a row's `(field, feature, value)`, and a *place* an index into an order.
"""

from ffm_gpu.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]

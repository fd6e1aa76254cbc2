"""Several classes on any backend: each has an FFM of its own, and all share one table.

With `K` classes, the record `K * j + k` is that of the feature `j` in the class `k`. So a row's
score for a class is the plain score of a copy of the row, whose features are renumbered. The
table's one bias stays 0, and the classes' own are added here.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ffm_gpu.backends.base import Backend, BatchedLoss, StepParams, Targets, Weights
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.utils.arrays import Array, move, namespace, on_gpu

# The copies for one call of a backend have about so many entries, unless one class needs more.
# A GPU takes as many as a large plain batch has, or its launches would outlast their work.
_ENTRIES_PER_CALL, _GPU_ENTRIES_PER_CALL = 2**20, 2**22

Copies = Iterable[tuple[slice, Rows]]
"""Runs of classes, each with all rows for its first class, then all for its second, and so on."""


def list_records(features: Array, n_classes: int) -> Array:
    """The records of all classes, for each of the flat `features`. PADDING stays PADDING."""
    xp = namespace(features)
    return xp.maximum(features[:, None] * n_classes + xp.arange(n_classes), PADDING).ravel()


def score_classes(score: Callable[[Rows], Array], rows: Rows, biases: Array) -> Array:
    """Float64 scores of the shape (n_rows, n_classes), by a function that gives plain ones."""
    return _score_copies(score, _copy_for_classes(rows, len(biases)), len(rows), biases)


def _score_copies(
    score: Callable[[Rows], Array], runs: Copies, n_rows: int, biases: Array
) -> Array:
    scores = namespace(biases).empty((n_rows, len(biases)), dtype=np.float64)
    for classes, copies in runs:
        scores[:, classes] = score(copies).reshape(classes.stop - classes.start, n_rows).T
    scores += biases
    return scores


@np.errstate(over="ignore", invalid="ignore")  # The epoch loop reports divergence.
def train_classes(
    backend: Backend,
    weights: Weights,
    rows: Rows,
    targets: Targets,
    order: Array,
    params: StepParams,
    biases: Array,
) -> Array:
    """`train_unfused` for a loss of several scores a row."""
    xp, score = backend.xp, partial(backend.score, weights)
    loss = BatchedLoss(backend, params.loss, targets, order)
    for start in range(0, len(order), params.batch_size):
        batch = rows.take(order[start : start + params.batch_size])
        # Copies that take one call serve twice. More would take too much memory together.
        to_score: Copies = _copy_for_classes(batch, len(biases))
        to_step: Copies = _copy_for_classes(batch, len(biases))
        if _count_classes_per_call(batch) >= len(biases):
            to_score = to_step = list(to_score)
        derivatives = loss.differentiate(_score_copies(score, to_score, len(batch), biases))
        for classes, copies in to_step:
            given = move(derivatives[:, classes].T, xp).ravel  # CuPy's ravel may keep strides.
            backend.apply_derivatives(weights, copies, xp.arange(len(copies)), given, params)
        weights.layout.bias(weights.table)[...] = 0
    return loss.sum()


def _count_classes_per_call(rows: Rows) -> int:
    most = _GPU_ENTRIES_PER_CALL if on_gpu(rows.features) else _ENTRIES_PER_CALL
    return max(1, most // max(1, int(rows.features.size)))


def _copy_for_classes(rows: Rows, n_classes: int) -> Copies:
    xp, n_entries = namespace(rows.features), int(rows.features.size)
    step, firsts = _count_classes_per_call(rows), rows.features.ravel() * n_classes

    def repeat(array: Array | None, n_times: int) -> Array | None:
        return None if array is None else xp.concatenate([array] * n_times)

    for start in range(0, n_classes, step):
        classes = xp.arange(start, min(start + step, n_classes), dtype=np.int32)[:, None]
        n_copies, features = len(classes), xp.maximum(firsts + classes, PADDING)
        copies = replace(
            rows, values=repeat(rows.values, n_copies), repeats=repeat(rows.repeats, n_copies)
        )
        if rows.offsets is None:
            features = features.reshape(n_copies * len(rows), rows.features.shape[1])
        else:
            ends = rows.offsets[1:] + n_entries * xp.arange(n_copies)[:, None]
            offsets = xp.concatenate([rows.offsets[:1], ends.ravel()])
            features = features.ravel()
            copies = replace(copies, offsets=offsets, fields=repeat(rows.fields, n_copies))
        yield slice(start, start + n_copies), replace(copies, features=features)

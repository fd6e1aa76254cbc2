"""Random problems, and the means to put one on any backend."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Layout, Targets, Weights, train_unfused
from ffm_gpu.backends.rows import PADDING, Rows, running_total
from ffm_gpu.utils.arrays import move
from tests.caching import cache_on_disk

KINDS = ("ids", "values", "padded", "sparse")

_MANY_ROWS = 500  # For fewer, the oracle is quicker than a look at the disk.
_ORACLE_SOURCES = (
    "ffm_gpu/backends/*.py",
    "ffm_gpu/losses.py",
    "ffm_gpu/optimizers.py",
    "ffm_gpu/utils/*.py",
    "tests/backends/cases.py",
)


def random_rows(rng, kind, n_rows, layout, max_entries=12):
    """Rows of one of the `KINDS`. Features repeat, in a row and across fields."""
    if kind == "sparse":
        lengths = rng.integers(max_entries + 1, size=n_rows)
        fields = np.concatenate([np.sort(rng.integers(layout.n_fields, size=n)) for n in lengths])
        features = rng.integers(layout.n_features, size=len(fields), dtype=np.int32)
        values = _random_values(rng, features.shape) / np.float32(np.sqrt(max_entries))
        return Rows(features, values, running_total(lengths), fields.astype(np.int32))
    features = rng.integers(layout.n_features, size=(n_rows, layout.n_fields), dtype=np.int32)
    unit = layout.n_fields**-0.5
    if kind == "padded":
        features[rng.random(features.shape) < 0.3] = PADDING
    if kind == "ids" or (kind == "padded" and rng.random() < 0.5):
        return Rows(features, unit=unit)
    return Rows(features, _random_values(rng, features.shape) * np.float32(unit))


def _random_values(rng, shape):
    return (rng.normal(size=shape) * (rng.random(shape) > 0.1)).astype(np.float32)


def allocate_weights(backend, layout, state_names=("squares",)):
    state = {name: backend.zeros(layout.shape) for name in state_names}
    return Weights(layout, backend.zeros(layout.shape), state)


@dataclass
class Problem:
    layout: Layout
    table: np.ndarray
    rows: Rows
    labels: np.ndarray
    sample_weights: np.ndarray | None
    offset: np.ndarray | None = None

    @classmethod
    def draw(cls, seed, layout, kind, n_rows, weighted=False, max_entries=12):
        rng = np.random.default_rng(seed)
        table = np.zeros(layout.shape, dtype=np.float32)
        for view in (layout.factors(table), layout.linear(table), layout.bias(table)):
            view[...] = rng.normal(scale=0.5 / layout.n_factors**0.25, size=view.shape)
        rows = random_rows(rng, kind, n_rows, layout, max_entries)
        labels = rng.choice([0.0, 1.0, 0.25], size=n_rows)
        weights = rng.choice([0.0, 0.5, 1.0, 2.0], size=n_rows) if weighted else None
        return cls(layout, table, rows, labels, weights)

    def place(self, backend, state_names=("squares",)):
        weights = allocate_weights(backend, self.layout, state_names)
        weights.table[...] = move(self.table, backend.xp)
        columns = (self.labels, self.sample_weights, self.offset)
        targets = Targets(
            *(a if a is None else move(a, backend.xp, backend.dtype) for a in columns)
        )
        return weights, self.rows.moved(backend.xp).with_repeats(), targets

    def score(self, backend, order=None):
        weights, rows, _ = self.place(backend)
        order = None if order is None else move(order, backend.xp, np.int64)
        return move(backend.score(weights, rows, order), np)

    def train(self, backend, params, n_epochs=1, is_fused=True):
        """The losses, the table and the optimiser's tables after shuffled epochs."""
        weights, rows, targets = self.place(backend, params.optimizer.state_names)
        is_fused &= params.loss.kernel_code is not None and self.offset is None
        train = backend.train if is_fused else partial(train_unfused, backend)
        orders = [backend.shuffle(len(rows), key) for key in range(n_epochs)]
        losses = [float(train(weights, rows, targets, order, params)) for order in orders]
        return np.array(losses), *(move(table, np) for table in weights.tables.values())

    def solve(self, params, n_epochs=1, is_fused=True):
        """The oracle's scores, and then what it gives for `train`. All devices share them."""
        solve = _solve_once if len(self.rows) >= _MANY_ROWS else _solve
        return solve(self, params, n_epochs, is_fused)


def _solve(problem, params, n_epochs, is_fused):
    oracle = open_backend("reference")
    return problem.score(oracle), *problem.train(oracle, params, n_epochs, is_fused)


_solve_once = cache_on_disk(_solve, *_ORACLE_SOURCES, version=np.__version__)

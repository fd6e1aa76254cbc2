"""What a backend computes. Everything else is written once, above the backends.

Backends trust their arguments: ids are in range, numbers are finite, and every array is
C-contiguous and lies on the backend's device. Only `synchronize` waits for the device.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from ffm_gpu.backends.rows import Rows
from ffm_gpu.losses import Loss
from ffm_gpu.optimizers import Optimizer
from ffm_gpu.params import MAX_FACTORS, MAX_FEATURES, MAX_FIELDS, check_integer
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.limits import free_memory

AllReduce = Callable[[Array], Callable[[], Array]]
"""Starts to add up the shards' scores for a batch. What it gives waits for the sums."""

QUAD = 4
"""Numbers in one 16-byte access. Each vector is padded with zeros to a multiple of it."""

LINE = 16
"""Numbers in one 64-byte cache line. Each record is padded with zeros to a multiple of it."""

MAX_STATE_TABLES = 3
"""The most tables that the kernels take from an optimiser."""


@dataclass(frozen=True)
class Layout:
    """Where weights lie in a table of the shape (n_features + 1, width).

    Row `j` is the *record* of feature `j`: its `n_fields` vectors, each `stride` long, then its
    linear weight at column `tail`, then zeros. The last record holds only the bias, at `tail`.

    Unless it is `field_aware`, a record has one vector, which serves for all fields.
    """

    n_fields: int
    n_features: int
    n_factors: int
    field_aware: bool = field(default=True, kw_only=True)

    @staticmethod
    def checked(
        n_fields: Any, n_features: Any, n_factors: Any, field_aware: bool = True
    ) -> "Layout":
        return Layout(
            check_integer("n_fields", n_fields, most=MAX_FIELDS),
            check_integer("n_features", n_features, most=MAX_FEATURES),
            check_integer("n_factors", n_factors, most=MAX_FACTORS),
            field_aware=field_aware,
        )

    @property
    def stride(self) -> int:
        return -(-self.n_factors // QUAD) * QUAD

    @property
    def tail(self) -> int:
        return self.group_size * self.stride

    @property
    def width(self) -> int:
        return -(-(self.tail + QUAD) // LINE) * LINE

    @property
    def shape(self) -> tuple[int, int]:
        return (self.n_features + 1, self.width)

    @property
    def group_size(self) -> int:
        """How many vectors a record has."""
        return self.n_fields if self.field_aware else 1

    @property
    def holds_linear(self) -> bool:
        """Whether the linear weights and the bias are here. Of a model's shards, one has them."""
        return True

    @property
    def whole(self) -> "Layout":
        """The layout of the whole model, also for a shard. Files and plans of training use it."""
        return self

    def factors(self, table: Array) -> Array:
        """A view of the shape (n_features, group_size, n_factors)."""
        vectors = table[:-1, : self.tail].reshape(self.n_features, self.group_size, self.stride)
        return vectors[:, :, : self.n_factors]

    def linear(self, table: Array) -> Array:
        """A view of the shape (n_features,)."""
        return table[:-1, self.tail]

    def bias(self, table: Array) -> Array:
        """A view of the shape (1,)."""
        return table[-1:, self.tail]


@dataclass
class Weights:
    """A model's numbers, in tables from `Backend.zeros`."""

    layout: Layout
    table: Array
    state: dict[str, Array] = field(default_factory=dict)  # the optimiser's, once it has run

    @classmethod
    def of(cls, layout: Layout, tables: Mapping[str, Array]) -> "Weights":
        """The inverse of `tables`."""
        state = dict(tables)
        return cls(layout, state.pop("table"), state)

    @property
    def tables(self) -> dict[str, Array]:
        """The weights and the optimiser's tables, by their names in a model file."""
        return {"table": self.table, **self.state}

    def list_state(self, optimizer: Optimizer) -> list[Array | None]:
        """The optimiser's tables in its own order, filled up with None to `MAX_STATE_TABLES`."""
        tables = [self.state[name] for name in optimizer.state_names]
        return tables + [None] * (MAX_STATE_TABLES - len(tables))

    def map(self, convert: Callable[[Array], Array]) -> "Weights":
        """A copy whose tables have gone through `convert`."""
        return Weights.of(self.layout, {name: convert(t) for name, t in self.tables.items()})


@dataclass(frozen=True)
class Targets:
    """What each row should score, and how much it counts; all in the backend's `dtype`."""

    labels: Array  # in [0, 1] for the logistic loss
    weights: Array | None = None
    offset: Array | None = None  # added to the scores, which only `train_unfused` does


@dataclass(frozen=True)
class StepParams:
    """The settings of a training step; `reference.py` spells the step out."""

    loss: Loss
    optimizer: Optimizer
    batch_size: int
    learning_rate: float
    l2: float
    linear: bool  # False leaves the bias and the linear weights as they are.
    factor_accumulator: float = 1.0  # AdaGrad's initial accumulator value for the factors,
    linear_accumulator: float = 1.0  # and for the linear weights and the bias
    l1: float = 0.0  # for an optimiser that `has_l1`

    def list_initial_accumulators(self, layout: Layout) -> Array:
        """The accumulator's start value for each column of a record."""
        is_factor = np.arange(layout.width) < layout.tail
        return np.where(is_factor, self.factor_accumulator, self.linear_accumulator)


def require_kernel(part: Loss | Optimizer, known_codes: Collection[int | None]) -> int:
    """The `kernel_code` of a loss or an optimiser. One that the kernels lack is refused."""
    if part.kernel_code is None or part.kernel_code not in known_codes:
        raise NotImplementedError(
            f"This backend has no kernel for {part.name!r}, whose kernel_code is "
            f"{part.kernel_code}; add one, or use the device 'reference'."
        )
    return part.kernel_code


class Backend(Protocol):
    """Arithmetic on one device. An `order` is a non-empty int64 array of row numbers."""

    device: str
    xp: Any  # the namespace of its arrays: NumPy or CuPy
    dtype: Any
    n_threads: int  # for work on `xp` arrays

    def activate(self) -> AbstractContextManager[object]:
        """The context that every other call, and all work on `xp` arrays, runs in."""

    def synchronize(self) -> None:
        """Wait for the work that was started."""

    def agree(self, flag: bool) -> bool:
        """Whether `flag` is true on any worker that holds a part of the model. Alone, it is `flag`.

        All workers must take the same path through training, so a decision that rests on what
        only one can see (its weights, its clock, a signal) passes through here.
        """
        return flag

    def free_bytes(self) -> int:
        """How much more memory can be allocated."""

    def zeros(self, shape: tuple[int, int]) -> Array:
        """A table of zeros that starts on a 64-byte boundary."""

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        """Set the factor at logical flat index `i` to `low + (high - low) * uniform(key, i)`."""

    def shuffle(self, n_rows: int, key: int) -> Array:
        """The order that `hashing.permute` gives."""

    def normalize(self, rows: Rows) -> Array:
        """New `rows.values` with each row at unit length. Padding counts; zero rows stay zero."""

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        """A boolean for each feature: whether one of the rows in `order` holds it."""

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        """The raw score of each row in `order`, or of all rows, of which there is at least one.

        Where `weights` are a shard (see `shards.py`), it is the sum of that shard's terms.
        """

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, params: StepParams
    ) -> Array:
        """Take one step on each run of `params.batch_size` rows in `order`; the last may be short.

        It scores and steps in one pass, and so needs a whole model and a loss with a `kernel_code`.
        Returns a float64 scalar on the device: the sum of the rows' weighted losses, each taken
        before its own step. An optimiser that `counts_rows` needs `rows.with_repeats()`.
        """

    def apply_derivatives(
        self,
        weights: Weights,
        rows: Rows,
        order: Array,
        derivatives: Callable[[], Array],
        params: StepParams,
    ) -> None:
        """Take one step on all rows in `order`, whatever the loss and the batch size of `params`.

        `derivatives()` gives, by place in `order` and in the backend's `dtype`, the derivative of
        each row's weighted loss by its score. It is called once, after any work that needs only
        the ids, so it may wait for other workers' scores at no cost.
        """

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        """The product of two non-empty matrices, which need not be contiguous.

        Use it in place of `@`, for which CuPy needs cuBLAS. The extras do not bring that.
        """

    def gather_batches(
        self, rows: Rows, order: Array, batch_size: int
    ) -> Iterator[tuple[Rows, Array]]:
        """Give the rows and the order to pass for each batch of `order`."""
        for start in range(0, len(order), batch_size):
            yield rows, order[start : start + batch_size]


class BatchedLoss:
    """The loss of the rows in `order`, whose scores come a batch at a time.

    All that a step need not wait for is done once for all rows, which spares a GPU most launches.
    """

    def __init__(self, backend: Backend, loss: Loss, targets: Targets, order: Array) -> None:
        self._loss, self._dtype, self._n_done = loss, backend.dtype, 0
        self._labels = targets.labels[order]
        self._weights = None if targets.weights is None else targets.weights[order]
        self._offset = None if targets.offset is None else targets.offset[order]
        shape = (len(order),) if loss.n_scores == 1 else (len(order), loss.n_scores)
        self._scores = backend.xp.empty(shape, dtype=np.float64)

    def differentiate(self, scores: Array) -> Array:
        """Take the next batch's scores, and give the derivatives of its weighted losses by them."""
        batch = slice(self._n_done, self._n_done + len(scores))
        self._scores[batch] = scores
        raw, self._n_done = self._scores[batch], batch.stop
        if self._offset is not None:
            raw += self._offset[batch]
        derivatives = self._loss.derivative(raw, self._labels[batch])
        if self._weights is not None:
            derivatives = (derivatives.T * self._weights[batch]).T
        return derivatives.astype(self._dtype)

    def sum(self) -> Array:
        """Add up the weighted losses, once all batches have come."""
        losses = self._loss.value(self._scores, self._labels)
        return (losses if self._weights is None else self._weights * losses).sum()


@np.errstate(over="ignore", invalid="ignore")  # The epoch loop reports divergence.
def train_unfused(
    backend: Backend,
    weights: Weights,
    rows: Rows,
    targets: Targets,
    order: Array,
    params: StepParams,
    all_reduce: AllReduce = lambda scores: lambda: scores,
) -> Array:
    """`Backend.train` for any loss, and for shards: score a batch, then apply its derivatives."""
    params = replace(params, linear=params.linear and weights.layout.holds_linear)
    loss = BatchedLoss(backend, params.loss, targets, order)

    def differentiate(wait_for_scores: Callable[[], Array]) -> Array:
        return loss.differentiate(wait_for_scores())

    for batch, batch_order in backend.gather_batches(rows, order, params.batch_size):
        derivatives = partial(differentiate, all_reduce(backend.score(weights, batch, batch_order)))
        backend.apply_derivatives(weights, batch, batch_order, derivatives, params)
    return loss.sum()


def copy_table(backend: Backend, table: Array, target: Array | None = None) -> Array:
    """A copy, in `target` if given. Unlike `table.copy()`, it is aligned as backends need."""
    if target is None:
        target = backend.zeros(table.shape)
    target[...] = table
    return target


class HostBackend(Backend):
    """What the backends that compute in host memory share."""

    xp: Any = np
    n_threads = 1
    dtype: Any

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def synchronize(self) -> None:
        """Do nothing, since host arithmetic has ended by the time its call returns."""

    def free_bytes(self) -> int:
        return free_memory()

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        return np.matmul(left, right, out=out)

    def zeros(self, shape: tuple[int, int]) -> Array:
        size = shape[0] * shape[1]
        block = np.zeros(size + LINE, dtype=self.dtype)
        start = -block.ctypes.data % 64 // block.itemsize
        return block[start : start + size].reshape(shape)

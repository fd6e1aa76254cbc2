"""The `cuda` backend: launches the CUDA C of `kernels/` through CuPy, on the current stream.

    kernels     compiles that code for a model's shape, and packs a launch's arguments
    workspace   the device memory of a training step
    nccl        sums over several GPUs, for Dask

To read the CUDA C, start at `common.cuh` for its terms, and at `step.cuh` for a training step.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, StepParams, Targets, Weights, require_kernel
from ffm_gpu.backends.cuda.kernels import (
    FLAT_THREADS,
    MATMUL_CONSTANTS,
    PRODUCT_RUN,
    PRODUCT_TILE,
    WARP,
    Tuning,
    ceil_div,
    count_quads,
    define_scoring,
    define_training,
    load_kernel,
    pack_rows,
    pack_vectors,
)
from ffm_gpu.backends.cuda.workspace import FUSED_LOSSES, Workspace, count_slots
from ffm_gpu.backends.rows import Rows
from ffm_gpu.errors import DeviceError, OutOfMemoryError
from ffm_gpu.utils.arrays import Array, import_cupy, using_gpu
from ffm_gpu.utils.hashing import count_half_bits

_N_BISECTIONS = 8  # Of 80 GB, they miss 0.3 GB at most.


def _find_largest_block(allocate: Callable[[int], object], free: int, total: int) -> int:
    """Find by trial what an allocator such as RMM's can give, whose pool the driver counts as used.

    It asks only for more than the driver has `free`, so that no trial makes the pool grow.
    """
    low, high = free, total
    for _ in range(_N_BISECTIONS):
        middle = (low + high) // 2
        try:
            allocate(middle)
            low = middle
        except (MemoryError, RuntimeError):  # Without any pool, CuPy raises the second.
            high = middle
    return low


class CudaBackend(Backend):
    dtype: Any = np.float32
    n_threads = 1

    def __init__(
        self, index: int | None = None, deterministic: bool = False, tuning: Tuning | None = None
    ) -> None:
        self.xp = import_cupy()
        self._deterministic, self._tuning = deterministic, tuning or Tuning()
        self._workspace: Workspace | None = None
        try:
            device = self.xp.cuda.Device(index)
            self._index = device.id
            with using_gpu(self._index):
                self._n_sms = device.attributes["MultiProcessorCount"]
                self.shuffle(1, 0)  # Proves the driver and the compiler.
        except (RuntimeError, self.xp.cuda.compiler.CompileException) as error:
            name = "cuda" if index is None else f"cuda:{index}"
            cause = str(error).strip().partition("\n")[0]
            raise DeviceError(
                f"The device {name!r} does not work ({cause}); check nvidia-smi and that CuPy "
                "matches its CUDA version (12 for a card older than the T4), "
                "or use the device 'cpu'."
            ) from error
        self.device = f"cuda:{self._index}"

    @contextmanager
    def activate(self) -> Iterator[None]:
        with using_gpu(self._index):
            try:
                yield
            except BaseException as error:
                self._workspace = None  # An interrupted step may have left it uncleared.
                if not self._is_out_of_memory(error):
                    raise
                raise OutOfMemoryError(
                    f"{self.device} has {self.free_bytes() / 1e9:.3g} GB free ({error}); "
                    "use fewer rows at a time, a smaller batch_size or the device 'cpu'."
                ) from error

    def _is_out_of_memory(self, error: BaseException) -> bool:
        """Tell the card's lack of memory from the host's. RMM has no class of error for it."""
        is_of_rmm = type(error) is MemoryError and "out_of_memory" in str(error)
        return is_of_rmm or isinstance(error, self.xp.cuda.memory.OutOfMemoryError)

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def free_bytes(self) -> int:
        with using_gpu(self._index):
            allocate = self.xp.cuda.get_allocator()
            pool = getattr(allocate, "__self__", None)
            if not isinstance(pool, self.xp.cuda.MemoryPool):
                return _find_largest_block(allocate, *self.xp.cuda.Device().mem_info)
            pool.free_all_blocks()  # What stays unused lies between arrays, and cannot be joined.
            free, limit = self.xp.cuda.Device().mem_info[0], pool.get_limit()
            return int(max(0, min(free, limit - pool.total_bytes())) if limit else free)

    def zeros(self, shape: tuple[int, int]) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype)

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        layout = weights.layout
        sizes = map(np.int32, (layout.group_size, layout.n_factors, layout.stride, layout.width))
        draws = (np.uint64(key), np.float32(low), np.float32(high))
        launch = self._flat(layout.n_features * WARP)
        arguments = (weights.table, layout.n_features, *sizes, *draws)
        load_kernel(self.xp, "random.cu", "randomize")(*launch, arguments)

    def shuffle(self, n_rows: int, key: int) -> Array:
        order = self.xp.empty(n_rows, dtype=np.int64)
        arguments = (order, n_rows, np.uint64(key), np.int32(count_half_bits(n_rows)))
        load_kernel(self.xp, "random.cu", "shuffle")(*self._flat(n_rows), arguments)
        return order

    def normalize(self, rows: Rows) -> Array:
        values = self.xp.empty(rows.features.shape, dtype=self.dtype)
        arguments = (pack_rows(rows), len(rows), values)
        load_kernel(self.xp, "prepare.cu", "normalize")(*self._flat(len(rows) * WARP), arguments)
        return values

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        found = self.xp.zeros(n_features, dtype=bool)
        arguments = (pack_rows(rows, order), len(order), found)
        load_kernel(self.xp, "prepare.cu", "find_features")(
            *self._per_entry(rows, len(order)), arguments
        )
        return found

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        layout, n_rows = weights.layout, len(rows if order is None else order)
        constants = define_scoring(layout, not rows.is_grid, self._tuning)
        scores = self.xp.empty(n_rows, dtype=self.dtype)
        kernel = load_kernel(self.xp, "score.cu", "score", tuple(constants.items()))
        n_threads = constants["THREADS_PER_ROW"]
        n_blocks = min(n_rows, self._tuning.score.count_blocks(self._n_sms, n_threads))
        n_features = np.int32(layout.n_features)
        arguments = (pack_rows(rows, order), n_rows, weights.table, n_features, scores)
        kernel((n_blocks,), (n_threads,), arguments)
        return scores

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, params: StepParams
    ) -> Array:
        require_kernel(params.loss, FUSED_LOSSES)
        loss = self.xp.zeros((), dtype=np.float64)
        self._train(weights, rows, order, params, targets, loss)
        return loss

    def apply_derivatives(
        self,
        weights: Weights,
        rows: Rows,
        order: Array,
        derivatives: Callable[[], Array],
        params: StepParams,
    ) -> None:
        params = replace(params, batch_size=len(order))
        self._train(weights, rows, order, params, Targets(None), None, derivatives())

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        rows, columns = (
            each if each.flags.c_contiguous or each.flags.f_contiguous else each.copy()
            for each in (left, right.T)
        )
        length = rows.shape[1]
        if out is None:
            out = self.xp.empty((len(rows), len(columns)), dtype=self.dtype)
        if (n_runs := ceil_div(length, PRODUCT_RUN)) > 1:
            out[...] = 0
        n_tiles = ceil_div(len(rows), PRODUCT_TILE) * ceil_div(len(columns), PRODUCT_TILE)
        kernel = load_kernel(self.xp, "matmul.cu", "matmul", MATMUL_CONSTANTS)
        arguments = (pack_vectors(rows), pack_vectors(columns), length, out)
        kernel((n_runs * n_tiles,), (FLAT_THREADS,), arguments)
        return out

    def _train(
        self,
        weights: Weights,
        rows: Rows,
        order: Array,
        params: StepParams,
        targets: Targets,
        loss: Array | None,
        *derivatives: Array,
    ) -> None:
        """Given the `derivatives` of one batch, the kernels neither score it nor read `targets`."""
        layout, n_rows = weights.layout, len(order)
        batch_size = min(params.batch_size, n_rows)
        variant = not rows.is_grid, self._deterministic, self._tuning
        constants = define_training(layout, *variant, not derivatives, params.optimizer)
        load = partial(load_kernel, self.xp, "train.cu", constants=tuple(constants.items()))
        n_slots = count_slots(layout, rows, batch_size)
        step = self._reserve(layout, n_slots).pack_step(weights, rows, targets, params, loss)
        packed_rows, row_threads = pack_rows(rows, order), (constants["THREADS_PER_ROW"],)

        if not derivatives and batch_size <= self._tuning.max_one_block_batch:
            load("train_in_one_block")((1,), row_threads, (packed_rows, step, n_rows, batch_size))
            return
        claim, gradient, update = map(load, ("claim", "gradient", "update"))
        claiming = self._per_entry(rows, batch_size)
        updating = self._flat(n_slots * count_quads(layout))
        n_blocks = min(batch_size, self._tuning.train.count_blocks(self._n_sms, *row_threads))
        n_partials = np.int32(n_blocks)
        for first in range(0, n_rows, batch_size):
            n_batch_rows = min(batch_size, n_rows - first)
            batch = packed_rows, step, first, n_batch_rows
            claim(*claiming, batch)
            gradient((n_blocks,), row_threads, (*batch, *derivatives))
            update(*updating, (step, n_partials, n_batch_rows))

    def _reserve(self, layout: Layout, n_slots: int) -> Workspace:
        kept = self._workspace
        if kept is not None and kept.layout == layout and kept.n_slots >= n_slots:
            return kept
        kept = self._workspace = None  # Frees the old one first.
        max_blocks = self._tuning.train.count_blocks(self._n_sms)
        self._workspace = Workspace(
            self.xp, layout, n_slots, max_blocks, self._deterministic, self._tuning
        )
        return self._workspace

    def _per_entry(self, rows: Rows, n_rows: int) -> tuple[tuple[int], tuple[int]]:
        """The launch that suits `for_each_entry`."""
        return self._flat(n_rows * (rows.max_entries if rows.is_grid else WARP))

    def _flat(self, n_threads: int) -> tuple[tuple[int], tuple[int]]:
        """Blocks and threads for a kernel that strides over `n_threads` items."""
        most = self._n_sms * self._tuning.flat_blocks_per_sm
        return (max(1, min(most, ceil_div(n_threads, FLAT_THREADS))),), (FLAT_THREADS,)

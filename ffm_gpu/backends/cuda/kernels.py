"""From a model's shape to a kernel that is ready to launch.

The files of `kernels/` are compiled for each shape, with its sizes and the launch settings as
macros, so that their loops unroll. The `define_` functions give the macros, `load_kernel` compiles,
and `pack` builds the structs that a kernel takes.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ffm_gpu.backends.base import QUAD, Layout, require_kernel
from ffm_gpu.backends.rows import Rows
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.optimizers import FTRL, OPTIMIZERS, SGD, AdaGrad, Adam, Optimizer
from ffm_gpu.utils.arrays import Array

SOURCES = Path(__file__).parents[2] / "kernels"

Constants = tuple[tuple[str, int], ...]

_MAX_SM_BLOCKS = 32
# `OPTIMIZER` of step.cuh, by `kernel_code`. SGD and AdaGrad share their kernels.
_OPTIMIZER_VARIANTS = {each.kernel_code: each.kernel_code for each in (AdaGrad, FTRL, Adam)}
_OPTIMIZER_VARIANTS[SGD.kernel_code] = AdaGrad.kernel_code

WARP = 32
FLAT_THREADS = 256
"""The block size of the kernels that do not take a row per block."""

PRODUCT_TILE = 64
# The longest vectors take two runs, whose sums add alike in either order. So equal items tie.
PRODUCT_RUN = 528
MATMUL_CONSTANTS = (
    ("PRODUCT_TILE", PRODUCT_TILE),
    ("PRODUCT_RUN", PRODUCT_RUN),
    ("FLAT_THREADS", FLAT_THREADS),
)
"""The macros that `matmul.cu` needs."""


@dataclass(frozen=True)
class RowTuning:
    """How a block's threads share a row."""

    kept_pieces: int  # whose loads a thread issues together, and holds in registers
    max_threads: int
    threads_per_sm: int  # bounds a thread's registers, to 65,536 over this
    n_waves: int  # of as many blocks as fit on the device

    def count_blocks(self, n_sms: int, threads_per_row: int = WARP) -> int:
        """The most blocks to launch."""
        return n_sms * self.n_waves * min(_MAX_SM_BLOCKS, self.threads_per_sm // threads_per_row)


@dataclass(frozen=True)
class Tuning:
    """Launch settings. They change speed alone; `python -m bench.gpu` sweeps them."""

    score: RowTuning = RowTuning(2, 64, 1280, 8)
    train: RowTuning = RowTuning(4, 256, 896, 2)
    flat_blocks_per_sm: int = 4  # launched by the kernels that are not one block per row
    hottest_bytes: int = 26_000  # of shared memory, for a block's sums of the hottest features
    hot_copies: int = 8
    hot_bytes: int = 4 << 20  # for all hot features' copies, which must stay in the L2 cache
    sample_rows: int = 2048  # of a batch, in which hot features are looked for
    max_one_block_batch: int = 4  # the largest batch that trains in a single block


def define_scoring(layout: Layout, sparse: bool, tuning: Tuning) -> dict[str, int]:
    """The macros that `score.cu` needs."""
    return _define(layout, sparse, False, tuning, tuning.score) | {"OPTIMIZER": AdaGrad.kernel_code}


def define_training(
    layout: Layout,
    sparse: bool,
    deterministic: bool,
    tuning: Tuning,
    is_fused: bool = True,
    optimizer: Optimizer = OPTIMIZERS[AdaGrad.name],
) -> dict[str, int]:
    """The macros that `train.cu` needs. A shard's kernels cannot be fused."""
    is_fused = is_fused and not isinstance(layout, ShardLayout)
    variant = _OPTIMIZER_VARIANTS[require_kernel(optimizer, _OPTIMIZER_VARIANTS)]
    macros = _define(layout, sparse, deterministic, tuning, tuning.train)
    if len(optimizer.state_names) > 1:  # More state needs more registers.
        macros["THREADS_PER_SM"] = macros["THREADS_PER_SM"] * 2 // 3
    return macros | {"FUSED": int(is_fused), "OPTIMIZER": variant}


def _define(
    layout: Layout, sparse: bool, deterministic: bool, tuning: Tuning, row: RowTuning
) -> dict[str, int]:
    if not layout.field_aware:  # One warp takes a row of either layout, whatever its fields.
        one_field = replace(layout, n_fields=1, field_aware=True)
        macros = _define(one_field, True, deterministic, tuning, row)
        return macros | {"FIELD_AWARE": 0, "THREADS_PER_ROW": WARP}
    shard = layout if isinstance(layout, ShardLayout) else ShardLayout.of(layout, 1, 1)
    vector_quads = ceil_div(layout.stride, QUAD)
    # A sparse row's pieces number the fields that it has, and so cannot go by groups.
    n_groups, n_fields = (1, layout.n_fields) if sparse else (shard.n_groups, shard.group_size)
    # A tile's side should be 64 bytes, but with few fields large tiles would be mostly empty.
    tile = 4 if vector_quads == 1 and n_fields > 12 else 2 if vector_quads < 4 else 1
    tile_rows = ceil_div(n_fields, tile)
    n_own_partners = sum(2 * group % n_groups == shard.turn % n_groups for group in range(n_groups))
    n_tiles = (n_groups * tile_rows + n_own_partners) * tile_rows // 2
    n_pieces = n_tiles * tile * tile * vector_quads
    # A sparse piece loops over entries, which gives it loads enough in flight.
    most_kept = 1 if sparse else row.kept_pieces
    threads = min(ceil_div(n_pieces, most_kept * WARP) * WARP, row.max_threads)
    # Which feature counts as the hottest is a race, and so is the rounding that follows from it.
    hottest_fit = 4 * QUAD * layout.n_fields * count_quads(layout) <= tuning.hottest_bytes
    return {
        "FIELD_AWARE": 1,
        "N_FIELDS": layout.n_fields,
        "VECTOR_QUADS": vector_quads,
        "RECORD_QUADS": count_quads(layout),
        "STORED_LANES": min(layout.stride, QUAD),
        "N_GROUPS": shard.n_groups,
        "TURN": shard.turn,
        "HOLDS_LINEAR": int(shard.holds_linear),
        "TILE": tile,
        "SPARSE": int(sparse),
        "DETERMINISTIC": int(deterministic),
        "THREADS_PER_ROW": threads,
        "KEPT_PIECES": min(ceil_div(n_pieces, threads), most_kept),
        "THREADS_PER_SM": row.threads_per_sm,
        "SUMS_HOTTEST": int(hottest_fit and not (sparse or deterministic)),
        "STAGED_ROWS": 1 if sparse else max(1, threads // layout.n_fields),
        "HOT_COPIES": tuning.hot_copies,
        "SAMPLE_ROWS": tuning.sample_rows,
        "FLAT_THREADS": FLAT_THREADS,
    }


def count_quads(layout: Layout) -> int:
    """Count the quads in a record. A shard's vector that is shorter counts as one."""
    return layout.width // min(layout.stride, QUAD)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


@cache
def hash_sources() -> str:
    """The SHA-256 of all of `kernels/`, joined in the order of the names."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCES.iterdir())))).hexdigest()


def compile_options(constants: Constants) -> tuple[str, ...]:
    # CuPy's disk cache is keyed by the options, but does not notice an edited header.
    fixed = ("--std=c++17", f"-I{SOURCES}", f"-DSOURCES_HASH=h{hash_sources()}")
    return (*fixed, *(f"-D{name}={value}" for name, value in constants))


@cache
def load_kernel(cupy: Any, file: str, name: str, constants: Constants = ()) -> Any:
    """The kernel `name`, ready to be called as `kernel((blocks,), (threads,), arguments)`."""
    return _load_module(cupy, file, constants).get_function(name)


@cache
def _load_module(cupy: Any, file: str, constants: Constants) -> Any:
    return cupy.RawModule(code=f'#include "{file}"', options=compile_options(constants))


def pack(**members: Any) -> Array:
    """A C struct with these members, in this order, which CuPy passes by value.

    NumPy scalars keep their type. Device arrays and None become pointers, so the caller must
    keep the arrays alive until the launch.
    """
    values = tuple(
        member
        if isinstance(member, np.generic)
        else np.uintp(0 if member is None else member.data.ptr)
        for member in members.values()
    )
    struct = np.array([values], dtype=_struct_type(tuple(members), tuple(map(type, values))))
    # CuPy would describe every member anew at each launch, which triples the launch's cost.
    return struct.view((np.void, struct.itemsize))


@cache
def _struct_type(names: tuple[str, ...], types: tuple[type, ...]) -> Any:
    return np.dtype(list(zip(names, types, strict=True)), align=True)


def pack_rows(rows: Rows, order: Array | None = None) -> Array:
    """The `Rows` of `rows.cuh`. Only `normalize`, which reads no ids, meets ids of 64 bits."""
    return pack(
        features=rows.features if rows.features.dtype == np.int32 else None,
        values=rows.values,
        offsets=rows.offsets,
        fields=rows.fields,
        order=order,
        n_columns=np.int32(rows.features.shape[1] if rows.is_grid else 0),
        unit=np.float32(rows.unit),
    )


def pack_vectors(matrix: Array) -> Array:
    """The `Vectors` of `matmul.cu`, for the rows of a matrix that is contiguous in either order."""
    count, length = matrix.shape
    strides = (length, 1) if matrix.flags.c_contiguous else (1, count)
    return pack(
        numbers=matrix,
        count=np.int64(count),
        vector_stride=np.int64(strides[0]),
        number_stride=np.int64(strides[1]),
    )

"""The compile-time constants that specialise the kernels for a model's shape."""

from dataclasses import dataclass

from ffm_gpu.backends.contract import QUAD, Layout

WARP = 32
FLAT_THREADS = 256
"""The block size of the kernels that do not take a row per block."""


@dataclass(frozen=True)
class RowTuning:
    """How a block's threads share a row."""

    kept_pieces: int  # whose loads a thread issues together, and holds in registers
    max_threads: int
    threads_per_sm: int  # bounds a thread's registers, to 65,536 over this
    blocks_per_sm: int  # launched; several waves of them share the rows


@dataclass(frozen=True)
class Tuning:
    """Launch settings. They change speed alone; `python -m bench.gpu` sweeps them."""

    score: RowTuning = RowTuning(1, 64, 1536, 256)
    train: RowTuning = RowTuning(4, 256, 896, 32)
    flat_blocks_per_sm: int = 4  # launched by the kernels that are not one block per row
    hot_copies: int = 8
    hot_bytes: int = 4 << 20  # for all hot features' copies, which must stay in the L2 cache
    sample_rows: int = 2048  # of a batch, in which hot features are looked for
    max_one_block_batch: int = 4  # the largest batch that trains in a single block


def define_scoring(layout: Layout, sparse: bool, tuning: Tuning) -> dict[str, int]:
    """The macros that `score.cu` needs."""
    return _define(layout, sparse, False, tuning, tuning.score)


def define_training(
    layout: Layout, sparse: bool, deterministic: bool, tuning: Tuning
) -> dict[str, int]:
    """The macros that `train.cu` needs."""
    return _define(layout, sparse, deterministic, tuning, tuning.train)


def _define(
    layout: Layout, sparse: bool, deterministic: bool, tuning: Tuning, row: RowTuning
) -> dict[str, int]:
    vector_quads = layout.stride // QUAD
    # A tile's side should be 64 bytes, but with few fields large tiles would be mostly empty.
    tile = 4 if vector_quads == 1 and layout.n_fields > 12 else 2 if vector_quads < 4 else 1
    tile_rows = ceil_div(layout.n_fields, tile)
    n_pieces = tile_rows * (tile_rows + 1) // 2 * tile * tile * vector_quads
    # A sparse piece loops over entries, which gives it loads enough in flight.
    most_kept = 1 if sparse else row.kept_pieces
    threads = min(ceil_div(n_pieces, most_kept * WARP) * WARP, row.max_threads)
    return {
        "N_FIELDS": layout.n_fields,
        "VECTOR_QUADS": vector_quads,
        "RECORD_QUADS": layout.width // QUAD,
        "TILE": tile,
        "SPARSE": int(sparse),
        "DETERMINISTIC": int(deterministic),
        "THREADS_PER_ROW": threads,
        "KEPT_PIECES": min(ceil_div(n_pieces, threads), most_kept),
        "THREADS_PER_SM": row.threads_per_sm,
        "HOT_COPIES": tuning.hot_copies,
        "SAMPLE_ROWS": tuning.sample_rows,
        "FLAT_THREADS": FLAT_THREADS,
    }


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)

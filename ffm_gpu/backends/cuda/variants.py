"""The compile-time constants that specialise the kernels for a model's shape."""

from dataclasses import dataclass

from ffm_gpu.backends.contract import QUAD, Layout

WARP = 32


@dataclass(frozen=True)
class Tuning:
    """Launch settings. They change speed alone; `python -m bench.gpu` sweeps them."""

    kept_pieces: int = 4  # that a thread holds in registers between score and gradient
    max_threads_per_row: int = 256
    threads_per_sm: int = 896  # bounds the registers of a gradient thread: 65,536 over this
    row_blocks_per_sm: int = 32  # launched, of which several waves share the rows
    flat_blocks_per_sm: int = 8  # launched by the kernels that are not one block per row
    hot_copies: int = 8
    hot_bytes: int = 2 << 20  # for all hot features' copies, which must stay in the L2 cache
    sample_rows: int = 4096  # of a batch, in which hot features are looked for
    quads_per_turn: int = 512  # that a block of the update takes at a time
    max_one_block_batch: int = 4  # the largest batch that trains in a single block
    stale: int = 0
    prefetch: int = 0
    score_threads_per_sm: int = 896


def define_constants(
    layout: Layout, sparse: bool, deterministic: bool, tuning: Tuning
) -> dict[str, int]:
    """The macros that `score.cu` and `train.cu` need."""
    vector_quads = layout.stride // QUAD
    tile = {1: 4, 2: 2, 3: 2}.get(vector_quads, 1)  # Makes a tile's side 64 bytes or more.
    tile_rows = ceil_div(layout.n_fields, tile)
    n_pieces = tile_rows * (tile_rows + 1) // 2 * tile * tile * vector_quads
    # A sparse piece loops over entries, which gives it loads enough in flight.
    most_kept = 1 if sparse else tuning.kept_pieces
    threads = min(ceil_div(n_pieces, most_kept * WARP) * WARP, tuning.max_threads_per_row)
    return {
        "N_FIELDS": layout.n_fields,
        "VECTOR_QUADS": vector_quads,
        "RECORD_QUADS": layout.width // QUAD,
        "TILE": tile,
        "SPARSE": int(sparse),
        "DETERMINISTIC": int(deterministic),
        "THREADS_PER_ROW": threads,
        "KEPT_PIECES": min(ceil_div(n_pieces, threads), most_kept),
        "BLOCKS_PER_SM": min(16, max(1, tuning.threads_per_sm // threads)),
        "HOT_COPIES": tuning.hot_copies,
        "SAMPLE_ROWS": tuning.sample_rows,
        "SLOTS_PER_TURN": max(1, tuning.quads_per_turn * QUAD // layout.width),
        "PREFETCH": tuning.prefetch,
        "SCORE_BLOCKS_PER_SM": min(16, max(1, tuning.score_threads_per_sm // threads)),
        "STALE": tuning.stale,
    }


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)

"""The kernels that prepare training: start values, row order, scaled rows and gathered batches."""

import math

import numpy as np
from numba.extending import register_jitable

from ffm_gpu.backends.base import LINE
from ffm_gpu.backends.cpu.intrinsics import prefetch
from ffm_gpu.backends.cpu.native import Flags, Floats, Ints, Longs, Single, Unsigned, kernel
from ffm_gpu.backends.cpu.views import ModelView, RowsView, get_record, get_span, prefetch_entries
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import FEISTEL_ROUNDS, mix, uniform

SHUFFLE_BLOCK = 1024
_GATHER_AHEAD = 16  # rows

for _function in (mix, uniform):
    register_jitable(_function)


@kernel
def draw_factors(
    model: ModelView,
    n_factors: int,
    key: Unsigned,
    low: Single,
    high: Single,
    start: int,
    stop: int,
) -> None:
    """Draw the vectors of the features `start:stop`."""
    n_fields = model.tail // model.stride
    # Vectors without padding make one long run, which the compiler vectorises.
    n_runs, length = (1, model.tail) if n_factors == model.stride else (n_fields, n_factors)
    for feature in range(start, stop):
        for run in range(n_runs):
            factors = get_record(model, feature) + run * model.stride
            first = (feature * n_runs + run) * length
            for index in range(length):
                factors[index] = low + (high - low) * uniform(key, np.uint64(first + index))


def tabulate_rounds(key: int, half_bits: int) -> Array:
    """All that the rounds of `hashing.permute` can mix in, at `(right << 3) + round`."""
    mixed = mix(np.uint64(key), np.arange(8 << half_bits, dtype=np.uint64))
    return (mixed % np.uint64(1 << half_bits)).astype(np.int32)


@kernel
def draw_order(
    order: Longs, n_rows: int, rounds: Ints, half_bits: int, scratch: Longs, start: int, stop: int
) -> None:
    """Permute each place until it is below `n_rows`. Oracle: `ReferenceBackend.shuffle`.

    One walk is a chain of look-ups that ends unpredictably. So the places of a block take their
    steps together, and those that have arrived drop out. `scratch` holds two blocks.
    """
    places, rows = scratch, scratch + SHUFFLE_BLOCK
    for block in range(start, stop, SHUFFLE_BLOCK):
        n_walking = min(SHUFFLE_BLOCK, stop - block)
        for index in range(n_walking):
            places[index] = rows[index] = block + index
        while n_walking:
            n_outside = 0
            for index in range(n_walking):
                left, right = rows[index] >> half_bits, rows[index] & ((1 << half_bits) - 1)
                for turn in range(FEISTEL_ROUNDS):
                    left, right = right, left ^ rounds[(right << 3) + turn]
                place, row = places[index], (left << half_bits) | right
                order[place], places[n_outside], rows[n_outside] = row, place, row
                n_outside += row >= n_rows
            n_walking = n_outside


@kernel
def scale_rows(rows: RowsView, scaled: Floats, start: int, stop: int) -> None:
    """Bring rows to unit length, in float64, where no square of a float32 overflows."""
    for row in range(start, stop):
        first, last = get_span(rows, row)
        squared_length = 0.0
        for entry in range(first, last):
            squared_length += np.float64(rows.values[entry]) * rows.values[entry]
        scale = 1 / math.sqrt(squared_length) if squared_length else 1.0
        for entry in range(first, last):
            scaled[entry] = rows.values[entry] * scale


@kernel
def mark_features(rows: RowsView, order: Longs, found: Flags, start: int, stop: int) -> None:
    """Flag in `found` the features of the rows `order[start:stop]`.

    Threads share `found`. They write a flag only if it is unset, so hot lines stay clean.
    """
    for place in range(start, stop):
        prefetch_entries(rows, order, place, stop)
        first, last = get_span(rows, order[place])
        for entry in range(first, last):
            feature = rows.features[entry]
            if feature != PADDING and not found[feature]:
                found[feature] = True


@kernel
def gather_rows(grid: Ints, n_columns: int, order: Longs, n_rows: int, gathered: Ints) -> None:
    """`gathered[:n_rows] = grid[order]`. Columns count words of four bytes, whatever the type."""
    for place in range(n_rows):
        later = grid + order[min(place + _GATHER_AHEAD, n_rows - 1)] * n_columns
        for column in range(0, n_columns, LINE):
            prefetch(later + column)
        prefetch(later + (n_columns - 1))
        row = grid + order[place] * n_columns
        for column in range(n_columns):
            gathered[place * n_columns + column] = row[column]

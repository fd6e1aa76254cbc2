"""Cut an order into the batches of a shard, which reads each of them three times."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import LINE, Targets
from ffm_gpu.backends.cpu.native import Ints, Longs, kernel
from ffm_gpu.backends.cpu.simd import prefetch
from ffm_gpu.rows import Rows

_ROWS_AHEAD = 16


def cut_batches(
    rows: Rows, targets: Targets, order: Array, batch_size: int
) -> Iterator[tuple[Rows, Targets, Array]]:
    """A grid's batch is copied, so that only the copy waits for rows from all over memory.

    Each takes the place of the last, because fresh pages would cost as much as that saves.
    """
    batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    if not rows.is_grid or rows.repeats is not None:
        yield from ((rows, targets, members) for members in batches)
        return
    places = np.arange(min(batch_size, len(order)))
    sources = rows.features, rows.values, targets.labels, targets.weights
    copies = [None if source is None else source[: len(places)].copy() for source in sources]
    batch = replace(rows, features=copies[0], values=copies[1]), Targets(*copies[2:])
    for members in batches:
        for source, copy in zip(sources, copies, strict=True):
            if source is not None:
                _copy_rows(source, source[0].nbytes // 4, members, len(members), copy)
        yield *batch, places[: len(members)]


@kernel
def _copy_rows(source: Ints, width: int, members: Longs, n_members: int, target: Ints) -> None:
    """`width` counts words of four bytes, whatever the type."""
    for place in range(n_members):
        later = source + members[min(place + _ROWS_AHEAD, n_members - 1)] * width
        for column in range(0, width, LINE):
            prefetch(later + column)
        prefetch(later + (width - 1))
        row = source + members[place] * width
        for column in range(width):
            target[place * width + column] = row[column]

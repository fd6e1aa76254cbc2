"""A slot sums the gradient of one feature over a batch.

It is laid out like a record, and the column after the linear weight counts the rows that added to
it, which SGD divides by. A row with few of the fields reaches few of its cache lines, so each slot
has a *mask* of the parts in use. Only those are cleared, merged and applied; the rest hold junk.
"""

from numba.cpython.unsafe.numbers import trailing_zeros

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.native import Floats, compiled
from ffm_gpu.backends.cpu.simd import add_to, load, prefetch, store, zeros

_MASK_BITS = 62  # Adding to a mask never reaches the sign of an int64.

WHOLE = (1 << _MASK_BITS) - 1
"""The mask of a whole slot."""


@compiled
def _get_part_size(width: int) -> int:
    """The columns that one bit of a mask stands for."""
    return (width // (LINE * _MASK_BITS) + 1) * LINE


@compiled
def mask_column(column: int, width: int) -> int:
    """The mask of the part that holds `column`."""
    return 1 << (column // _get_part_size(width))


@compiled
def pop_run(mask: int, width: int) -> tuple[int, int, int]:
    """The columns `start:stop` of the first run of set bits, and the mask without that run."""
    carried, part_size = mask + (mask & -mask), _get_part_size(width)
    start, stop = trailing_zeros(mask) * part_size, trailing_zeros(carried) * part_size
    return start, min(stop, width), mask & carried


@compiled
def clear_slot(slot: Floats, mask: int, width: int) -> None:
    while mask:
        start, stop, mask = pop_run(mask, width)
        for column in range(start, stop, LINE):
            store(slot + column, zeros(LINE))


@compiled
def add_slot(target: Floats, slot: Floats, mask: int, width: int) -> None:
    while mask:
        start, stop, mask = pop_run(mask, width)
        for column in range(start, stop, LINE):
            add_to(target + column, load(slot + column, LINE))


@compiled
def fetch_parts(record: Floats, mask: int, width: int) -> None:
    while mask:
        start, stop, mask = pop_run(mask, width)
        for column in range(start, stop, LINE):
            prefetch(record + column)

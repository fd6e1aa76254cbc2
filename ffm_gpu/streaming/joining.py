"""Join blocks in little more memory than they take."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from ffm_gpu.dataset import Dataset
from ffm_gpu.rows import arrange
from ffm_gpu.streaming.forms import PER_ENTRY, Form
from ffm_gpu.threads import map_ahead


def join(blocks: list[Dataset], n_threads: int = 1) -> Dataset:
    """The rows of all `blocks`. Empties that list, to free each block once it is copied.

    The layout is the one that `arrange` would give the whole. That follows from the blocks' own
    layouts where they agree, so only blocks that differ are arranged again.
    """
    source = name_sources(block.source for block in blocks)
    blocks[:] = [block for block in blocks if len(block)] or blocks[:1]
    if len(blocks) == 1:
        return blocks.pop()
    form = reduce(Form.widened, blocks, Form.of(blocks[0]))
    are_alike = len({block.rows.features.shape[1:] for block in blocks}) == 1
    sizes = [(len(block), form.count_entries(block.rows)) for block in blocks]
    starts = np.cumsum([(0, 0), *sizes], axis=0).tolist()
    whole, targets = form.allocate(*starts.pop())
    whole = replace(whole, source=source, first_row=blocks[0].first_row)

    def place(item: tuple[Dataset, list[int]]) -> None:
        block, (first_row, first_entry) = item
        for name, array in form.take_apart(block, first_entry).items():
            start = first_entry if name in PER_ENTRY else first_row
            targets[name][start : start + len(array)] = array

    list(map_ahead(place, zip(drain(blocks), starts, strict=True), n_threads))
    rows = whole.rows.with_longest() if are_alike else arrange(*whole.rows.entries())
    return replace(whole, rows=rows)


def regroup(blocks: Iterable[Dataset], n_bytes: int) -> Iterator[Dataset]:
    """Join the neighbouring blocks of each source until they have about `n_bytes`."""
    group: list[Dataset] = []
    size = 0
    for block in blocks:
        if group and (size >= n_bytes or block.source != group[0].source):
            size = 0
            yield join(group)
        group.append(block)
        size += block.n_bytes
    if group:
        yield join(group)


def name_sources(sources: Iterable[str]) -> str:
    first, *others = dict.fromkeys(sources)
    return f"{first} to {others[-1]}" if others else first


def drain(blocks: list[Dataset]) -> Iterator[Dataset]:
    blocks.reverse()
    while blocks:
        yield blocks.pop()

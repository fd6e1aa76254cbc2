"""Pool a row by field, as `cpu/pools.py` does for a whole model.

`Pools` are indexed by *place*. Each group of fields starts at a multiple of `span`, so that no tile
reaches into the next one, and the places between groups stay blank.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE
from ffm_gpu.backends.cpu.native import Floats, Ints, compiled
from ffm_gpu.backends.cpu.pools import Extent, Pools
from ffm_gpu.backends.cpu.simd import load, store, zeros
from ffm_gpu.backends.cpu.views import Data, Model, get_record, get_span, get_value
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.rows import HOLE


class Shard(NamedTuple):
    """A `ShardLayout`."""

    places: Ints  # by field
    partners: Ints  # by group: the first place of its partner
    gap: Floats  # a vector of zeros, with a line of ones on either side
    n_fields: int
    n_groups: int
    group_size: int
    n_places: int
    span: int
    holds_linear: bool


@cache
def view_shard(layout: ShardLayout) -> Shard:
    per_line = max(1, LINE // layout.stride)
    span = -(-layout.group_size // per_line) * per_line
    groups, members = np.divmod(np.arange(layout.n_fields, dtype=np.int32), layout.group_size)
    partners = (layout.turn - np.arange(layout.n_groups, dtype=np.int32)) % layout.n_groups
    gap = np.ones(2 * LINE + layout.stride, dtype=np.float32)[LINE:]
    gap[: layout.stride] = 0
    sizes = layout.n_fields, layout.n_groups, layout.group_size, layout.n_groups * span, span
    return Shard(groups * span + members, partners * span, gap, *sizes, layout.holds_linear)


@compiled
def pool_row(model: Model, shard: Shard, data: Data, pools: Pools, row: int) -> Extent:
    """Fill `pools` from the entries of one row. `pools.fields` waits for `list_fields`."""
    start, stop = get_span(data, row)
    if data.offsets:
        return _pool_sparse(model, shard, data, pools, start, stop)
    n_fields, group_size = 0, shard.group_size
    for first in range(0, shard.n_fields, group_size):
        place, size = shard.places[first], min(group_size, shard.n_fields - first)
        features = data.features + (start + first)
        records, scales, counts = pools.records + place, pools.scales + place, pools.counts + place
        # Each has a loop of its own, which the compiler vectorises. A hole reads any record.
        for member in range(size):
            records[member] = get_record(model, max(features[member], 0))
        for member in range(size):
            counts[member] = features[member] != HOLE
            n_fields += features[member] != HOLE
        for member in range(size):
            scales[member] = counts[member] * get_value(data, start + first + member)
    return Extent(start, stop, n_fields, model.width // LINE, 0)


@compiled
def list_fields(shard: Shard, pools: Pools) -> None:
    """Put the places of the present fields in `pools.fields`."""
    n_fields = 0
    for place in range(shard.n_places):
        pools.fields[n_fields] = place
        n_fields += pools.counts[place] != 0


@compiled
def blank_pools(shard: Shard, pools: Pools) -> None:
    """Make every field absent. Do so before the first row."""
    for place in range(shard.n_places):
        pools.records[place], pools.scales[place], pools.counts[place] = pools.blank, 0, 0


@compiled
def _pool_sparse(
    model: Model, shard: Shard, data: Data, pools: Pools, start: int, stop: int
) -> Extent:
    blank_pools(shard, pools)
    n_fields = n_crowds = 0
    for entry in range(start, stop):
        place = shard.places[data.fields[entry]]
        if pools.counts[place] == 0:
            pools.records[place] = get_record(model, data.features[entry])
            pools.scales[place] = data.values[entry]
            n_fields += 1
        elif pools.counts[place] == 1:
            pools.crowds[n_crowds] = entry - 1
            n_crowds += 1
        pools.counts[place] += np.float32(1)
    for crowd in range(n_crowds):
        place, first, last = get_crowd(shard, data, pools, crowd)
        pools.records[place] = pooled = pools.sums + crowd * model.width
        pools.scales[place] = 1
        for column in range(0, model.tail, LINE):
            running = zeros(LINE)
            for entry in range(first, last):
                record = get_record(model, data.features[entry])
                running += load(record + column, LINE) * data.values[entry]
            store(pooled + column, running)
    return Extent(start, stop, n_fields, model.width // LINE, n_crowds)


@compiled
def get_crowd(shard: Shard, data: Data, pools: Pools, crowd: int) -> tuple[int, int, int]:
    """The place of a crowd, its first entry, and the one after its last."""
    start = pools.crowds[crowd]
    place = shard.places[data.fields[start]]
    return place, start, start + int(pools.counts[place])


@compiled
def find_own_vector(model: Model, shard: Shard, place: int) -> int:
    """The column of a record's vector for its own field, or `width` if another shard has it."""
    group, member = divmod(place, shard.span)
    return member * model.stride if shard.partners[group] == place - member else model.width

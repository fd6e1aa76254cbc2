"""The terms between fields, for vectors of one quad (up to four factors).

A cache line then holds a record's vectors for a *block* of four fields. The records of block `A`,
each at the line of block `B`, form a tile: 4 x 4 vectors in four registers. The vectors that they
pair with are the transpose of the tile (`B`, `A`), so 16 pairs take 8 loads and 8 shuffles.
A block goes by the column that its line starts at.
"""

from typing import Any, TypeAlias

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_one, fetch_rest
from ffm_gpu.backends.cpu.native import Floats, Records, Single, compiled
from ffm_gpu.backends.cpu.pools import Extent, Pools
from ffm_gpu.backends.cpu.simd import (
    Vector,
    add_to,
    drop_diagonal,
    load,
    total,
    transpose,
    widen,
    zeros,
)

Tile: TypeAlias = tuple[Vector, Vector, Vector, Vector]


@compiled
def suits_tiles(extent: Extent, stride: int) -> bool:
    """Whether a row's vectors are one quad long, and its tiles full enough to pay."""
    return stride == QUAD and extent.n_fields >= 2 * extent.n_lines


@compiled
def score_tiles(pools: Pools, n_lines: int, wanted: Wanted) -> Single:
    """`sum_{f<g} <P[f, g], P[g, f]>`."""
    score = zeros(LINE)
    for line in range(n_lines):
        block = pools.lines[line]
        fetch_rest(wanted, line, block)
        records = _get_block(pools.records, block)
        # The tile on the diagonal holds each pair twice.
        tile = drop_diagonal(_load_tile(records, block))
        halves = _load_by_field(pools.scales, block) * 0.5
        sums = _multiply(tile, _scale(transpose(tile), halves))
        for earlier in range(line):
            fetch_one(wanted, earlier, block)
            other = pools.lines[earlier]
            partners = transpose(_load_tile(_get_block(pools.records, other), block))
            partners = _scale(partners, _load_by_field(pools.scales, other))
            sums = _add(sums, _multiply(_load_tile(records, other), partners))
        terms = _multiply(sums, _get_block(pools.scales, block))
        score += (terms[0] + terms[1]) + (terms[2] + terms[3])
    return total(score)


@compiled
def scatter_tiles(
    pools: Pools, n_lines: int, targets: Records, slope: Single, l2: Single, wanted: Wanted
) -> None:
    """`targets[f][g] += slope scales[f] P[g, f] + l2 counts[g] records[f][g]`, for `f != g`."""
    for line in range(n_lines):
        block = pools.lines[line]
        fetch_rest(wanted, 2 * n_lines, block)
        _fetch_two(wanted, line, block)
        records, slots = _get_block(pools.records, block), _get_block(targets, block)
        pulls, decay = _weigh_block(pools, block, slope, l2)
        values = _get_block(pools.scales, block)
        tile = drop_diagonal(_load_tile(records, block))
        _add_tile(slots, block, _differentiate(tile, tile, values, pulls, decay))
        for earlier in range(line):
            other = pools.lines[earlier]
            _fetch_two(wanted, earlier, block)
            _fetch_two(wanted, line, other)
            tile = _load_tile(records, other)
            mirror = _load_tile(_get_block(pools.records, other), block)
            other_pulls, other_decay = _weigh_block(pools, other, slope, l2)
            _add_tile(slots, other, _differentiate(tile, mirror, values, other_pulls, other_decay))
            gradient = _differentiate(mirror, tile, _get_block(pools.scales, other), pulls, decay)
            _add_tile(_get_block(targets, other), block, gradient)


@compiled
def _weigh_block(pools: Pools, block: int, slope: Single, l2: Single) -> tuple[Vector, Vector]:
    """`slope scales[g]` and `l2 counts[g]`, for the field `g` of each lane."""
    return _load_by_field(pools.scales, block) * slope, _load_by_field(pools.counts, block) * l2


@compiled
def _differentiate(tile: Tile, mirror: Tile, values: Any, pulls: Vector, decay: Vector) -> Tile:
    """The gradient of `tile`, whose records have the scales `values`."""
    return _add(_multiply(_scale(transpose(mirror), pulls), values), _scale(tile, decay))


@compiled
def _fetch_two(wanted: Wanted, line: int, column: int) -> None:
    fetch_one(wanted, 2 * line, column)
    fetch_one(wanted, 2 * line + 1, column)


@compiled
def _get_block(by_field: Any, block: int) -> tuple[Any, Any, Any, Any]:
    items = by_field + block // QUAD
    return items[0], items[1], items[2], items[3]


@compiled
def _load_by_field(by_field: Floats, block: int) -> Vector:
    """For each lane of a block's line, the number of the field that it belongs to."""
    return widen(load(by_field + block // QUAD, QUAD))


@compiled
def _load_tile(records: Any, block: int) -> Tile:
    return (
        load(records[0] + block, LINE),
        load(records[1] + block, LINE),
        load(records[2] + block, LINE),
        load(records[3] + block, LINE),
    )


@compiled
def _add_tile(records: Any, block: int, tile: Tile) -> None:
    add_to(records[0] + block, tile[0])
    add_to(records[1] + block, tile[1])
    add_to(records[2] + block, tile[2])
    add_to(records[3] + block, tile[3])


@compiled
def _add(left: Tile, right: Tile) -> Tile:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@compiled
def _multiply(tile: Tile, by_line: Any) -> Tile:
    """Multiply each line by its own vector or number."""
    return tile[0] * by_line[0], tile[1] * by_line[1], tile[2] * by_line[2], tile[3] * by_line[3]


@compiled
def _scale(tile: Tile, by_lane: Vector) -> Tile:
    """Multiply all lines by one vector."""
    return tile[0] * by_lane, tile[1] * by_lane, tile[2] * by_lane, tile[3] * by_lane

"""The terms between fields, for vectors of one quad (up to four factors).

A cache line then holds a record's vectors for a *block* of four fields. The pools of block `A`,
each at the line of block `B`, form a tile: 4 x 4 vectors in four registers. The vectors that they
pair with are the transpose of the tile (`B`, `A`), so 16 pairs take 8 loads and 8 shuffles.
"""

from typing import Any

from ffm_gpu.backends.contract import LINE, QUAD
from ffm_gpu.backends.cpu.lookahead import Wanted, fetch_one, fetch_rest
from ffm_gpu.backends.cpu.native import Floats, Records, Single, compiled
from ffm_gpu.backends.cpu.pools import Pools
from ffm_gpu.backends.cpu.simd import (
    Vector,
    load,
    store,
    total,
    transpose,
    widen,
    without_each_quad,
    zeros,
)


@compiled
def score_tiles(pools: Pools, n_lines: int, wanted: Wanted) -> Any:
    """`sum_{f<g} <P[f, g], P[g, f]>`."""
    score = zeros(LINE)
    for line in range(n_lines):
        column = pools.lines[line]
        fetch_rest(wanted, 0, column)
        own = _get_block(pools.records, column)
        # The tile on the diagonal holds each pair twice, and each field with itself.
        halves = without_each_quad(_load_by_field(pools.scales, column) * 0.5)
        partners = _load_partners(pools.records, column, column)
        sum0 = partners[0] * halves[0] * load(own[0] + column, LINE)
        sum1 = partners[1] * halves[1] * load(own[1] + column, LINE)
        sum2 = partners[2] * halves[2] * load(own[2] + column, LINE)
        sum3 = partners[3] * halves[3] * load(own[3] + column, LINE)
        for earlier in range(line):
            other = pools.lines[earlier]
            scales = _load_by_field(pools.scales, other)
            partners = _load_partners(pools.records, other, column)
            sum0 += partners[0] * scales * load(own[0] + other, LINE)
            sum1 += partners[1] * scales * load(own[1] + other, LINE)
            sum2 += partners[2] * scales * load(own[2] + other, LINE)
            sum3 += partners[3] * scales * load(own[3] + other, LINE)
        values = _get_block(pools.scales, column)
        score += sum0 * values[0] + sum1 * values[1] + (sum2 * values[2] + sum3 * values[3])
    return total(score)


@compiled
def scatter_tiles(
    pools: Pools,
    n_lines: int,
    targets: Records,
    decaying: Records,
    slope: Single,
    l2: Single,
    wanted: Wanted,
) -> None:
    """`targets[f][g] += slope scales[f] P[g, f] + l2 counts[g] decaying[f][g]`, for `f != g`."""
    for line in range(n_lines):
        column = pools.lines[line]
        fetch_rest(wanted, 2 * n_lines, column)
        into, own = _get_block(targets, column), _get_block(decaying, column)
        values = _get_block(pools.scales, column)
        pulls = values[0] * slope, values[1] * slope, values[2] * slope, values[3] * slope
        for each in range(n_lines):
            fetch_one(wanted, 2 * each, column)
            fetch_one(wanted, 2 * each + 1, column)
            other = pools.lines[each]
            scale = _load_by_field(pools.scales, other)
            decay = _load_by_field(pools.counts, other) * l2
            scales, decays = (scale, scale, scale, scale), (decay, decay, decay, decay)
            if each == line:
                scales, decays = without_each_quad(scale), without_each_quad(decay)
            partners = _load_partners(pools.records, other, column)
            _add_line(into[0] + other, partners[0] * scales[0], pulls[0], own[0] + other, decays[0])
            _add_line(into[1] + other, partners[1] * scales[1], pulls[1], own[1] + other, decays[1])
            _add_line(into[2] + other, partners[2] * scales[2], pulls[2], own[2] + other, decays[2])
            _add_line(into[3] + other, partners[3] * scales[3], pulls[3], own[3] + other, decays[3])


@compiled
def _add_line(target: Floats, partners: Vector, pull: Single, own: Floats, decay: Vector) -> None:
    store(target, load(target, LINE) + partners * pull + load(own, LINE) * decay)


@compiled
def _get_block(by_field: Any, column: int) -> tuple[Any, Any, Any, Any]:
    """The items of the four fields whose vectors lie in the line at `column`."""
    block = by_field + column // QUAD
    return block[0], block[1], block[2], block[3]


@compiled
def _load_by_field(by_field: Floats, column: int) -> Vector:
    """For each lane of the line at `column`, the number of the field that it belongs to."""
    return widen(load(by_field + column // QUAD, QUAD))


@compiled
def _load_partners(records: Records, block: int, column: int) -> Any:
    """The transposed tile of the fields at the column `block`, each at the line at `column`."""
    first, second, third, fourth = _get_block(records, block)
    return transpose(
        load(first + column, LINE),
        load(second + column, LINE),
        load(third + column, LINE),
        load(fourth + column, LINE),
    )

"""Add one pooled row's gradient, L2 included, to its slots. Oracle: `reference.add_gradient`.

With `d` for the loss derivative, the terms between the fields `f` and `g` give

    gradient[f][g] += d scales[f] P[g, f] + l2 n_entries[g] records[f][g]

which is computed by tiles or pair by pair, as in `scoring.py`.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, Layout
from ffm_gpu.backends.cpu import intrinsics, scoring, views
from ffm_gpu.backends.cpu.intrinsics import HALF_LINE, add_to, load, store, zeros
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Single, allocate
from ffm_gpu.backends.cpu.optimizers import Step
from ffm_gpu.backends.cpu.scoring import Group, Groups, Pairing, PooledRow, count_earlier
from ffm_gpu.backends.cpu.views import ModelView, PrefetchList, RowsView, get_record
from ffm_gpu.utils.jit import inlined


class GradientScratch(NamedTuple):
    """Where the gradient of the row in hand goes."""

    slots: FloatPointers  # by entry of the row; the caller sets them
    pool_gradients: Floats  # a record for each multi-valued field
    decays: Floats  # a record: `l2` times the number of entries in each column's field
    discard: Floats  # a record that takes what absent fields get
    earlier: Floats  # for `fm.py`: a record for each entry of the row


Terms: TypeAlias = tuple[Single, Single]
"""`d` and `l2` of the formula above."""


def allocate_gradient(layout: Layout, n_entries: int) -> GradientScratch:
    return GradientScratch(
        slots=allocate(n_entries, np.uintp),
        pool_gradients=allocate(layout.n_fields * layout.width, np.float32),
        decays=allocate(layout.width, np.float32),
        discard=allocate(layout.width, np.float32),
        earlier=None if layout.field_aware else allocate(n_entries * layout.width, np.float32),
    )


@inlined
def add_row_gradient(
    model: ModelView,
    rows: RowsView,
    row: PooledRow,
    derivative: Single,
    step: Step,
    scratch: GradientScratch,
    upcoming: PrefetchList,
    n_lanes: int,
) -> None:
    """Add all but the bias's gradient to `scratch.slots`. Prefetches `upcoming` meanwhile."""
    views.prefetch_tails(upcoming, model.tail)
    slots = scratch.slots + -row.start  # indexed like `rows.features`
    n_multi_valued = 0
    if rows.offsets:
        n_multi_valued = _route_sparse(model, row.groups, scratch, slots, n_lanes)
    else:
        _route_grid(model, rows, row.groups, scratch, n_lanes)
    # L2 belongs to entries, so it cannot go through the pools of a row with a multi-valued field.
    terms = derivative, np.float32(0) if n_multi_valued else step.l2
    for index in range(model.n_groups):
        pairing = scoring.pair_groups(model, row.groups, index, upcoming)
        if row.uses_tiles:
            _add_tiles(pairing, terms, n_lanes)
        else:
            _add_pairs(pairing, terms, model.stride, n_lanes)
    if n_multi_valued:
        for index in range(model.n_groups):
            pairing = scoring.pair_groups(model, row.groups, index, upcoming)
            _add_entries(model, rows, pairing, slots, scratch.decays, step.l2, n_lanes)
            if pairing.lead == 0:
                _add_within_fields(model, rows, pairing.group, slots, derivative, n_lanes)
    if step.is_linear or step.counts_rows:
        _add_linear(model, rows, row, slots, derivative, step)


@inlined
def _route_grid(
    model: ModelView, rows: RowsView, groups: Groups, scratch: GradientScratch, n_lanes: int
) -> None:
    """Make each field's output the slot of its entry."""
    for index in range(model.n_groups):
        outputs, first = groups[index].outputs, index * model.group_size
        n_columns = max(0, min(model.group_size, rows.n_columns - first))
        for field in range(n_columns):
            outputs[field] = scratch.slots[first + field]
        for field in range(LINE // n_lanes):
            outputs[n_columns + field] = scratch.discard


@inlined
def _route_sparse(
    model: ModelView, groups: Groups, scratch: GradientScratch, slots: FloatPointers, n_lanes: int
) -> int:
    """Point each field of a sparse row at the place for its gradient.

    A multi-valued field gets one of the `pool_gradients`. Returns the number of such fields.
    """
    n_multi_valued = 0
    for index in range(model.n_groups):
        group, counts = groups[index], groups[index].counts[0]
        if model.stride == n_lanes:  # Tiles write to whole blocks.
            for line in range(counts.n_lines):
                for field in range(LINE // n_lanes):
                    group.outputs[group.lines[line] // n_lanes + field] = scratch.discard
        for present in range(counts.n_fields):
            field = group.fields[present]
            group.outputs[field] = slots[group.first_entries[field]]
        for multi_valued in range(counts.n_multi_valued):
            pool_gradient = scratch.pool_gradients + n_multi_valued * model.width
            _clear_lines(pool_gradient, groups[views.get_partner(model, index)])
            group.outputs[group.multi_valued[multi_valued]] = pool_gradient
            n_multi_valued += 1
    return n_multi_valued


@inlined
def _add_tiles(pairing: Pairing, terms: Terms, n_lanes: int) -> None:
    """The gradient of both sides of the tiles that `scoring._score_tiles` sums."""
    group, partner, lead, upcoming, partner_upcoming = pairing
    n_lines, n_partner_lines = group.counts[0].n_lines, partner.counts[0].n_lines
    for index in range(n_lines):
        column = group.lines[index]
        if lead == 0:
            views.prefetch_dealt(upcoming, index, n_lines, column, n_lanes)
            _add_tile((group, column), (group, column), terms, True, n_lanes)
        for earlier in range(count_earlier(index, n_partner_lines, lead)):
            other_column = partner.lines[earlier]
            views.prefetch_dealt(upcoming, index, n_lines, other_column, n_lanes)
            _add_tile((group, column), (partner, other_column), terms, False, n_lanes)
            views.prefetch_dealt(partner_upcoming, earlier, n_partner_lines, column, n_lanes)
            _add_tile((partner, other_column), (group, column), terms, False, n_lanes)


@inlined
def _add_tile(
    side: tuple[Group, int], other: tuple[Group, int], terms: Terms, is_diagonal: bool, n_lanes: int
) -> None:
    """The gradient of the vectors that the block `side` has for the block `other`."""
    (group, column), (partner, other_column) = side, other
    derivative, l2 = terms
    block, other_block = column // n_lanes, other_column // n_lanes
    multipliers = intrinsics.load_repeated(partner.scales + other_block, n_lanes) * derivative
    decays = intrinsics.load_repeated(partner.n_entries + other_block, n_lanes) * l2
    mirror = intrinsics.load_transposed(partner.records + other_block, column, n_lanes)
    for line in range(LINE // n_lanes):
        own = load(group.records[block + line] + other_column, LINE)
        partners = mirror[line] * multipliers
        if is_diagonal:  # A field has no pair with itself.
            own = intrinsics.zero_lanes(own, line, n_lanes)
            partners = intrinsics.zero_lanes(partners, line, n_lanes)
        output = group.outputs[block + line] + other_column
        store(output, load(output, LINE) + own * decays + partners * group.scales[block + line])


@inlined
def _add_pairs(pairing: Pairing, terms: Terms, stride: int, n_lanes: int) -> None:
    """The gradient of both sides of the pairs that `scoring._score_pairs` sums."""
    for index in range(pairing.group.counts[0].n_fields):
        for lane in range(0, stride - LINE + 1, LINE):
            _add_piece(pairing, terms, index, stride, lane, LINE)
        if stride & HALF_LINE:
            _add_piece(pairing, terms, index, stride, stride // LINE * LINE, HALF_LINE)
        if stride & n_lanes & ~HALF_LINE:
            _add_piece(pairing, terms, index, stride, stride - n_lanes, n_lanes)


@inlined
def _add_piece(
    pairing: Pairing, terms: Terms, index: int, stride: int, lane: int, n_lanes: int
) -> None:
    """Add the gradient of one field's pairs with earlier ones, in `n_lanes` from `lane`."""
    group, partner, lead, upcoming, _ = pairing
    derivative, l2 = terms
    field, n_earlier = group.fields[index], count_earlier(index, partner.counts[0].n_fields, lead)
    record, output, column = group.records[field], group.outputs[field], field * stride + lane
    multiplier, decay = derivative * group.scales[field], l2 * group.n_entries[field]
    views.prefetch_one(upcoming, index, column)
    views.prefetch_rest(upcoming, group.counts[0].n_fields, column)
    for earlier in range(n_earlier):
        other = partner.fields[earlier]
        other_column = other * stride + lane
        views.prefetch_one(upcoming, earlier, column)
        views.prefetch_one(upcoming, index, other_column)
        own = load(record + other_column, n_lanes)
        mirror = load(partner.records[other] + column, n_lanes)
        both = multiplier * partner.scales[other]
        add_to(output + other_column, mirror * both + own * (l2 * partner.n_entries[other]))
        add_to(partner.outputs[other] + column, own * both + mirror * decay)


@inlined
def _add_entries(
    model: ModelView,
    rows: RowsView,
    pairing: Pairing,
    slots: FloatPointers,
    decays: Floats,
    l2: Single,
    n_lanes: int,
) -> None:
    """Give each entry its L2 and, in a multi-valued field, its part of the pool's gradient."""
    group, partner, is_own_partner = pairing.group, pairing.partner, pairing.lead == 0
    n_partners, n_lines, _ = partner.counts[0]
    _clear_lines(decays, partner)
    for index in range(n_partners):
        other = partner.fields[index]
        _fill_vector(decays, other, model.stride, l2 * partner.n_entries[other], n_lanes)
    for index in range(group.counts[0].n_fields):
        field = group.fields[index]
        n_entries = group.n_entries[field]
        pool_gradient = group.outputs[field] if n_entries > 1 else group.blank
        if is_own_partner:  # An entry has no pair with itself.
            _fill_vector(decays, field, model.stride, l2 * (n_entries - np.float32(1)), n_lanes)
        start, stop = scoring.get_entries(group, field)
        for entry in range(start, stop):
            record, value = get_record(model, rows.features[entry]), rows.values[entry]
            slot = slots[entry]
            for line in range(n_lines):
                column = partner.lines[line]
                penalty = load(record + column, LINE) * load(decays + column, LINE)
                add_to(slot + column, load(pool_gradient + column, LINE) * value + penalty)
        if is_own_partner:
            _fill_vector(decays, field, model.stride, l2 * n_entries, n_lanes)


@inlined
def _add_within_fields(
    model: ModelView,
    rows: RowsView,
    group: Group,
    slots: FloatPointers,
    derivative: Single,
    n_lanes: int,
) -> None:
    """The pairs inside multi-valued fields: each entry with the sums before it and after it."""
    for index in range(group.counts[0].n_multi_valued):
        field = group.multi_valued[index]
        start, stop = scoring.get_entries(group, field)
        for column in range(field * model.stride, (field + 1) * model.stride, n_lanes):
            for entry, direction in ((start, 1), (stop - 1, -1)):
                running = zeros(n_lanes)
                while start <= entry < stop:
                    record, value = get_record(model, rows.features[entry]), rows.values[entry]
                    add_to(slots[entry] + column, running * (derivative * value))
                    running += load(record + column, n_lanes) * value
                    entry += direction


@inlined
def _add_linear(
    model: ModelView,
    rows: RowsView,
    row: PooledRow,
    slots: FloatPointers,
    derivative: Single,
    step: Step,
) -> None:
    """The linear weights' gradient, and in the column after it the count of each feature's rows."""
    for entry in range(row.start, row.stop):
        tail = slots[entry] + model.tail
        if step.is_linear:
            # Padding reads any record, since its slot is never applied.
            weight = get_record(model, max(rows.features[entry], 0))[model.tail]
            tail[0] += derivative * views.get_value(rows, entry) + step.l2 * weight
        if step.counts_rows and not (rows.repeats and rows.repeats[entry]):
            tail[1] += np.float32(1)


@inlined
def _clear_lines(record: Floats, partner: Group) -> None:
    """Clear the lines of a record that have a vector for a present field of `partner`."""
    for line in range(partner.counts[0].n_lines):
        store(record + partner.lines[line], zeros(LINE))


@inlined
def _fill_vector(record: Floats, field: int, stride: int, number: Single, n_lanes: int) -> None:
    for column in range(field * stride, (field + 1) * stride, n_lanes):
        store(record + column, zeros(n_lanes) + number)

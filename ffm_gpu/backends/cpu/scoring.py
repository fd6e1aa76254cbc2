"""Score rows. Oracle: `reference.score_row`.

A row is first *pooled* by field, `P[f, g] = sum_{a in f} x_a V[j_a, g]`, after which

    score = bias + sum_a w[j_a] x_a + sum_{f<g} <P[f, g], P[g, f]> + the pairs inside each field.

The sum over `f < g` takes most of the time, and is done in one of two ways:

- By *tiles*, for vectors of up to eight factors. A cache line then holds a record's vectors for a
  *block* of `n` fields. The records of block A, each at the line of block B, form a tile of n x n
  vectors, and the vectors that they pair with are the transpose of the tile (B, A). For four
  factors, 16 pairs take 8 loads and 8 shuffles.
- *Pair by pair*, for longer vectors and for rows that would leave their tiles half empty.

A shard pairs each group of fields with its partner group. A whole model is its own partner.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.base import LINE, Layout
from ffm_gpu.backends.cpu import intrinsics, native, views
from ffm_gpu.backends.cpu.intrinsics import HALF_LINE, load, store, total, zeros
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Longs, Single, allocate
from ffm_gpu.backends.cpu.views import ModelView, PrefetchList, RowsView, get_record
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.utils.jit import inlined


class Counts(NamedTuple):
    """How long the lists of a `Group` are."""

    n_fields: int
    n_lines: int
    n_multi_valued: int


CountsPointer: TypeAlias = Annotated[Any, native.pointer_to(Counts)]


class Group(NamedTuple):
    """The row in hand, pooled, in one group of fields. Fields count from the group's first.

    The pool of field `f` is `scales[f]` times the record at `records[f]`. For a field with one
    entry that lies in the table, so nothing is copied. For a multi-valued field it lies in `sums`.
    """

    # By field. An absent field in the same block as a present one has zeros.
    records: FloatPointers
    scales: Floats
    n_entries: Floats
    first_entries: Longs  # of sparse rows only
    outputs: FloatPointers  # in training: where the gradient of the pool goes
    # Lists, so that each cost grows with the fields of the row, not with those of the model.
    fields: Longs  # those that are present
    lines: Longs  # the first column of each line of a record that has a vector for one of them
    multi_valued: Longs  # those with several entries
    counts: CountsPointer
    sums: Floats  # a record for each multi-valued field
    blank: Floats  # a record of zeros


Groups: TypeAlias = Annotated[Any, native.pointer_to(Group)]


class PooledRow(NamedTuple):
    groups: Groups
    start: int  # its first entry
    stop: int
    uses_tiles: bool


class Pairing(NamedTuple):
    """A group and its partner, each with its part of the records to prefetch."""

    group: Group
    partner: Group
    lead: int  # the group's number less its partner's; 0 if it is its own partner
    upcoming: PrefetchList
    partner_upcoming: PrefetchList


def allocate_groups(layout: Layout) -> Groups:
    n_fields = layout.group_size + LINE  # with room to fill the last block
    groups = [
        Group(
            records=allocate(n_fields, np.uintp),
            scales=allocate(n_fields, np.float32),
            n_entries=allocate(n_fields, np.float32),
            first_entries=allocate(n_fields, np.int64),
            outputs=allocate(n_fields, np.uintp),
            fields=allocate(n_fields, np.int64),
            lines=allocate(layout.width // LINE, np.int64),
            multi_valued=allocate(n_fields, np.int64),
            counts=allocate(len(Counts._fields), np.int64),
            sums=allocate(layout.group_size * layout.width, np.float32),
            blank=allocate(layout.width, np.float32),
        )
        for _ in range(views.as_shard(layout).n_groups)
    ]
    return native.pack(groups)


@native.specialized
def score_rows(
    n_lanes: native.Constant,
    has_groups: native.Constant,
    model: ModelView,
    rows: RowsView,
    order: Longs,
    groups: Groups,
    scratch: views.PrefetchScratch,
    scores: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill `scores[start:stop]` for the rows at those places of `order`, or else of `rows`."""
    model = views.fold_groups(model, has_groups)
    for place in range(start, stop):
        if order:
            views.prefetch_entries(rows, order, place, stop)
        upcoming = PrefetchList(scratch.records, 0)
        if place + 1 < stop:
            next_row = order[place + 1] if order else place + 1
            upcoming = views.list_cold_records(model, rows, next_row, scratch, scratch.records)
        row = pool_row(model, rows, order[place] if order else place, groups, n_lanes)
        scores[place] = score_row(model, rows, row, upcoming, n_lanes)


@inlined
def pool_row(model: ModelView, rows: RowsView, row: int, groups: Groups, n_lanes: int) -> PooledRow:
    """Fill `groups` from the entries of one row."""
    start, stop = views.get_span(rows, row)
    if rows.offsets:
        return pool_sparse_row(model, rows, start, stop, groups, n_lanes)
    entry = start
    for index in range(model.n_groups):
        entry = _pool_grid(model, rows, entry, stop, groups[index], n_lanes)
    uses_tiles = _suits_tiles(model, groups, n_lanes)
    if not uses_tiles:
        for index in range(model.n_groups):
            _list_fields(groups[index])
    return PooledRow(groups, start, stop, uses_tiles)


@inlined
def pool_sparse_row(
    model: ModelView, rows: RowsView, start: int, stop: int, groups: Groups, n_lanes: int
) -> PooledRow:
    entry = start
    for index in range(model.n_groups):
        entry = _pool_sparse(model, rows, entry, stop, groups, index, n_lanes)
    for index in range(model.n_groups):
        _sum_multi_valued(model, rows, groups[index], groups[views.get_partner(model, index)])
    return PooledRow(groups, start, stop, _suits_tiles(model, groups, n_lanes))


@inlined
def _suits_tiles(model: ModelView, groups: Groups, n_lanes: int) -> bool:
    """Whether vectors are short, and the row has two fields for each line, or nearly so."""
    surplus = 0
    for index in range(model.n_groups):
        n_fields, n_lines, _ = groups[index].counts[0]
        surplus += 2 * n_fields - (3 if n_lanes == HALF_LINE else 4) * n_lines
    return model.stride == n_lanes and surplus >= 0


@inlined
def _pool_grid(
    model: ModelView, rows: RowsView, start: int, stop: int, group: Group, n_lanes: int
) -> int:
    """Pool the group's cells among `start:stop`, which come first, and give the one after them."""
    n_columns, n_fields = min(model.group_size, stop - start), 0
    _blank_block(group, n_columns, n_lanes)
    features = rows.features + start
    # Each array has a loop of its own, which the compiler vectorises.
    for field in range(n_columns):
        record = get_record(model, features[field])
        group.records[field] = record if features[field] != PADDING else group.blank
    for field in range(n_columns):
        group.n_entries[field] = features[field] != PADDING
        n_fields += features[field] != PADDING
    for field in range(n_columns):
        group.scales[field] = group.n_entries[field] * views.get_value(rows, start + field)
    n_lines = (n_columns * model.stride + LINE - 1) // LINE
    for line in range(n_lines):
        group.lines[line] = line * LINE
    group.counts[0] = Counts(n_fields, n_lines, 0)
    return start + n_columns


@inlined
def _pool_sparse(
    model: ModelView, rows: RowsView, entry: int, stop: int, groups: Groups, own: int, n_lanes: int
) -> int:
    """Like `_pool_grid`, but the pools of multi-valued fields wait for `_sum_multi_valued`."""
    group, first_field = groups[own], own * model.group_size
    n_fields = n_multi_valued = 0
    previous, block_size = -1, LINE // n_lanes
    while entry < stop and rows.fields[entry] < first_field + model.group_size:
        field = rows.fields[entry] - first_field
        if field == previous:
            if group.n_entries[field] == 1:
                group.multi_valued[n_multi_valued] = field
                n_multi_valued += 1
            group.n_entries[field] += np.float32(1)
        else:
            if field // block_size != previous // block_size:
                _blank_block(group, field, n_lanes)
            group.records[field] = get_record(model, rows.features[entry])
            group.scales[field] = rows.values[entry]
            group.n_entries[field] = 1
            group.first_entries[field] = entry
            group.fields[n_fields] = previous = field
            n_fields += 1
        entry += 1
    group.counts[0] = Counts(n_fields, _list_lines(group, n_fields, model.stride), n_multi_valued)
    return entry


@inlined
def _blank_block(group: Group, field: int, n_lanes: int) -> None:
    """Make absent all the fields in the block of `field`."""
    block_size = LINE // n_lanes
    first = field // block_size * block_size
    # A loop for each array becomes one wide store.
    for neighbour in range(block_size):
        group.records[first + neighbour] = group.blank
    for neighbour in range(block_size):
        group.scales[first + neighbour] = 0
    for neighbour in range(block_size):
        group.n_entries[first + neighbour] = 0


@inlined
def _list_fields(group: Group) -> None:
    """List the fields that a grid's row has, which only scoring pair by pair needs."""
    field = n_listed = 0
    while n_listed < group.counts[0].n_fields:
        group.fields[n_listed] = field
        n_listed += group.n_entries[field] != 0
        field += 1


@inlined
def _list_lines(group: Group, n_fields: int, stride: int) -> int:
    n_lines = column = 0
    for index in range(n_fields):
        vector = group.fields[index] * stride
        column = max(column, vector // LINE * LINE)
        while column < vector + stride:
            group.lines[n_lines] = column
            n_lines += 1
            column += LINE
    return n_lines


@inlined
def get_entries(group: Group, field: int) -> tuple[int, int]:
    """The first entry of a field in a sparse row, and the one after its last."""
    start = group.first_entries[field]
    return start, start + int(group.n_entries[field])


@inlined
def _sum_multi_valued(model: ModelView, rows: RowsView, group: Group, partner: Group) -> None:
    _, n_lines, _ = partner.counts[0]
    for index in range(group.counts[0].n_multi_valued):
        field = group.multi_valued[index]
        start, stop = get_entries(group, field)
        group.records[field] = pool = group.sums + index * model.width
        group.scales[field] = 1
        for line in range(n_lines):
            column, running = partner.lines[line], zeros(LINE)
            for entry in range(start, stop):
                record = get_record(model, rows.features[entry])
                running += load(record + column, LINE) * rows.values[entry]
            store(pool + column, running)


@inlined
def pair_groups(model: ModelView, groups: Groups, index: int, upcoming: PrefetchList) -> Pairing:
    other = views.get_partner(model, index)
    own_part = views.divide_list(upcoming, index, model.n_groups)
    other_part = views.divide_list(upcoming, other, model.n_groups)
    return Pairing(groups[index], groups[other], index - other, own_part, other_part)


@inlined
def count_earlier(index: int, n_partners: int, lead: int) -> int:
    """How many items of the partner's list the item at `index` of a group's list is paired with.

    Each takes those before it, so that every pair comes once. Two groups also have pairs of equal
    indices, which go to the later group.
    """
    return min(index + (lead > 0), n_partners)


@inlined
def score_row(
    model: ModelView, rows: RowsView, row: PooledRow, upcoming: PrefetchList, n_lanes: int
) -> Single:
    """The row's raw score, or a shard's terms of it. Prefetches `upcoming` meanwhile."""
    views.prefetch_tails(upcoming, model.tail)
    score = np.float32(0)
    for index in range(model.n_groups):
        pairing = pair_groups(model, row.groups, index, upcoming)
        if row.uses_tiles:
            score += _score_tiles(pairing, n_lanes)
        else:
            score += _score_pairs(pairing, model.stride, n_lanes)
        if pairing.lead == 0:
            score += _score_within_fields(model, rows, pairing.group, n_lanes)
    if model.holds_linear:
        score += score_linear(model, rows, row.start, row.stop)
    return score


@inlined
def _score_tiles(pairing: Pairing, n_lanes: int) -> Single:
    """`sum <P[f, g], P[g, f]>`, by tiles."""
    group, partner, lead, upcoming, partner_upcoming = pairing
    n_lines, n_partner_lines = group.counts[0].n_lines, partner.counts[0].n_lines
    score = zeros(LINE)
    for index in range(n_lines):
        column = group.lines[index]
        if lead == 0:  # The tile on the diagonal holds each pair twice.
            views.prefetch_dealt(upcoming, index, n_lines, column, n_lanes)
            score += _score_tile(group, column, group, column, True, n_lanes) * 0.5
        for earlier in range(count_earlier(index, n_partner_lines, lead)):
            other_column = partner.lines[earlier]
            views.prefetch_dealt(upcoming, index, n_lines, other_column, n_lanes)
            views.prefetch_dealt(partner_upcoming, earlier, n_partner_lines, column, n_lanes)
            score += _score_tile(group, column, partner, other_column, False, n_lanes)
    return total(score)


@inlined
def _score_tile(
    group: Group, column: int, partner: Group, other_column: int, is_diagonal: bool, n_lanes: int
) -> intrinsics.Vector:
    """The terms between two blocks, each named by the column at which its fields' vectors start."""
    block, other_block = column // n_lanes, other_column // n_lanes
    mirror, sums = (
        intrinsics.load_transposed(partner.records + other_block, column, n_lanes),
        zeros(LINE),
    )
    for line in range(LINE // n_lanes):
        own = load(group.records[block + line] + other_column, LINE)
        if is_diagonal:  # A field has no pair with itself.
            own = intrinsics.zero_lanes(own, line, n_lanes)
        sums += own * mirror[line] * group.scales[block + line]
    return sums * intrinsics.load_repeated(partner.scales + other_block, n_lanes)


@inlined
def _score_pairs(pairing: Pairing, stride: int, n_lanes: int) -> Single:
    """`sum <P[f, g], P[g, f]>`, pair by pair.

    A vector is cut into pieces of 16 lanes, then at most one of 8 and one of `n_lanes`. The loop
    over fields is the inner one, so that it holds no loop of unknown length.
    """
    score = np.float32(0)
    for index in range(pairing.group.counts[0].n_fields):
        for lane in range(0, stride - LINE + 1, LINE):
            score += _score_piece(pairing, index, stride, lane, LINE)
        if stride & HALF_LINE:
            score += _score_piece(pairing, index, stride, stride // LINE * LINE, HALF_LINE)
        if stride & n_lanes & ~HALF_LINE:
            score += _score_piece(pairing, index, stride, stride - n_lanes, n_lanes)
    return score


@inlined
def _score_piece(pairing: Pairing, index: int, stride: int, lane: int, n_lanes: int) -> Single:
    """The terms of one field with the earlier ones, in `n_lanes` factors from `lane`."""
    group, partner, lead, upcoming, _ = pairing
    field, n_earlier = group.fields[index], count_earlier(index, partner.counts[0].n_fields, lead)
    record, column = group.records[field] + lane, field * stride + lane
    sums = zeros(n_lanes)
    views.prefetch_rest(upcoming, n_earlier, column)
    for earlier in range(n_earlier):
        views.prefetch_one(upcoming, earlier, column)
        other = partner.fields[earlier]
        mirror = load(partner.records[other] + column, n_lanes) * partner.scales[other]
        sums += mirror * load(record + other * stride, n_lanes)
    return total(sums) * group.scales[field]


@inlined
def _score_within_fields(model: ModelView, rows: RowsView, group: Group, n_lanes: int) -> Single:
    """The pairs inside multi-valued fields: each entry with the sum of those before it."""
    sums = zeros(n_lanes)
    for index in range(group.counts[0].n_multi_valued):
        field = group.multi_valued[index]
        start, stop = get_entries(group, field)
        for column in range(field * model.stride, (field + 1) * model.stride, n_lanes):
            running = zeros(n_lanes)
            for entry in range(start, stop):
                record = get_record(model, rows.features[entry])
                own = load(record + column, n_lanes) * rows.values[entry]
                sums += own * running
                running += own
    return total(sums)


@inlined
def score_linear(model: ModelView, rows: RowsView, start: int, stop: int) -> Single:
    """`bias + sum_a w[j_a] x_a`, over the entries `start:stop`."""
    score = get_record(model, model.n_features)[model.tail]
    for entry in range(start, stop):
        feature = rows.features[entry]
        if feature != PADDING:
            score += get_record(model, feature)[model.tail] * views.get_value(rows, entry)
    return score

"""Take the features away from values that have not occurred in the last training rows.

Training rows are numbered from 1, through all fits that have `forget_after`. Each slot notes the
last row that took it. So does each rare value, though only by the end of its fit.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.fields import RARE, Field
from ffm_gpu.encoding.lookup import KeySet
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.plan import Plan
from ffm_gpu.training.growth import note_last_rows
from ffm_gpu.utils.arrays import Array

_FEW_BINS = 256  # Only numbers that drift leave more, and those never come back to the old ones.


def forget(
    old: Encoder,
    blocks: Iterable[TableBlock],
    n_rows: int,
    forget_after: int,
    ranks: Array | None = None,
) -> tuple[Encoder, Array]:
    """The encoder after these `n_rows` more rows, and the features of `old` that it keeps.

    `ranks` has each row's place in time, if that is not its place among the rows.
    """
    starts, end = old.starts, old.n_rows_seen + n_rows
    last_rows = _find_last_rows(old, blocks, n_rows - forget_after, ranks)
    is_kept = np.ones(starts[-1], dtype=bool)

    def forget_values(number: int, field: Field) -> Field:
        own = slice(starts[number], starts[number + 1])
        field = replace(field, last_rows=last_rows[own])
        is_kept[own] = _find_kept_slots(field, last_rows[own] > end - forget_after)
        return _forget_rare_values(_keep_slots(field, is_kept[own]), end, forget_after)

    new, kept = _map_fields(old, forget_values), np.flatnonzero(is_kept)
    new.n_rows_seen = end
    if new.joins:
        new.joins = replace(new.joins, codes=new.joins.codes[is_kept[: len(new.joins.codes)]])
    new.crosses = new.crosses and new.crosses.keep(kept)
    return new, kept


def stop_forgetting(old: Encoder) -> Encoder:
    """Drop the last rows, which would count against each value if forgetting started again."""

    def drop_last_rows(number: int, field: Field) -> Field:
        rare_counts = tuple(part._replace(last_rows=None) for part in field.rare_counts)
        return replace(field, last_rows=None, rare_counts=rare_counts)

    new = _map_fields(old, drop_last_rows)
    new.n_rows_seen = 0
    return new


def _map_fields(old: Encoder, change: Callable[[int, Field], Field]) -> Encoder:
    """Apply `change` to each field and its number. Hashed fields have no values, and stay."""
    fields = (
        field if field.method == "hash" else change(number, field)
        for number, (_, field) in enumerate(old.fields)
    )
    new = copy.copy(old)
    new.columns = {
        name: replace(column, fields={part: next(fields) for part in column.fields})
        for name, column in old.columns.items()
    }
    if old.joins:
        new.joins = replace(old.joins, fields={name: next(fields) for name in old.joins.fields})
    return new


def _find_last_rows(
    encoder: Encoder, blocks: Iterable[TableBlock], n_skipped: int, ranks: Array | None
) -> Array:
    """Find each feature's last row. Where that is unknown, give the last before these blocks."""
    last_rows = np.concatenate([field.merge_last_rows() for _, field in encoder.fields])
    last_rows, start = np.minimum(last_rows, encoder.n_rows_seen), 0
    plan = Plan(encoder.columns, encoder.joins)
    for block in blocks:
        table = encoder.match(block.table)
        span = slice(start, start := start + table.n_rows)
        places = np.r_[span] if ranks is None else ranks[span]
        if (is_recent := places >= n_skipped).any():
            rows, _ = plan.encode(table.select(is_recent), None, encoder.n_jobs)
            note_last_rows(last_rows, rows, encoder.n_rows_seen + 1 + places[is_recent])
    return last_rows


def _find_kept_slots(field: Field, is_recent: Array) -> Array:
    """Mark the slots that stay. Of neighbouring bins with no recent row, the highest does."""
    is_kept = is_recent.copy()
    is_kept[: field.first_known] = True
    if field.n_bins > _FEW_BINS and field.method != "log":
        is_kept[1 : field.n_bins] = is_recent[1 : field.n_bins] | is_recent[2 : field.n_bins + 1]
    return is_kept


def _keep_slots(field: Field, is_kept: Array) -> Field:
    """Drop the other slots, and add their counts to those that now stand for their values."""
    if is_kept.all():
        return field
    names, counts = field.get_names(), field.merge_counts()
    is_kept_key, (slots,) = is_kept[field.first_known :], is_kept.nonzero()
    gone, places = field.first_known + np.flatnonzero(~is_kept_key), np.flatnonzero(is_kept_key)
    heirs = np.arange(field.n_features)
    heirs[gone] = field.find_fallbacks(field.list_numbers()[gone]) if field.n_bins else RARE
    assert field.last_rows is not None
    return replace(
        field,
        known=KeySet(field.known.keys[places]),
        edges=field.edges[is_kept[RARE + 1 :][: len(field.edges)]],
        names=names.take(places),
        counts=np.bincount(slots.searchsorted(heirs), counts, len(slots)),
        later_counts=(),
        last_rows=field.last_rows[slots],
    )


def _forget_rare_values(field: Field, end: int, forget_after: int) -> Field:
    rare = field.merge_rare_counts()
    last_rows = np.minimum(rare.get_last_rows(), end)
    rare = rare._replace(last_rows=last_rows).take(np.flatnonzero(last_rows > end - forget_after))
    return replace(field, rare_counts=(rare,))

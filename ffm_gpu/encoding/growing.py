"""Grow a fitted encoder by the values, the columns and the parts of times that new rows bring."""

import copy
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import PADDING
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table, match_names
from ffm_gpu.encoding.column_fitter import ColumnFitter, make_fitter
from ffm_gpu.encoding.columns import Column, fill_absent, name_field
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.faults import find_doubtful_columns
from ffm_gpu.encoding.field_fitter import FieldFitter, add_counts, grow_field
from ffm_gpu.encoding.fields import RARE, Field
from ffm_gpu.encoding.forgetting import stop_forgetting
from ffm_gpu.encoding.joins import list_codes
from ffm_gpu.encoding.passes import FittedColumns, TableBlock, fit_columns, merge_copies
from ffm_gpu.encoding.values import Kind, Values
from ffm_gpu.params import MAX_FEATURES, check_integer
from ffm_gpu.training.growth import Renumbering
from ffm_gpu.utils.arrays import Array

_FEW_FEATURES, _FEATURES_PER_ENTRY = 2**14, 4  # Copying so many takes about as long as training.


def grow(
    old: Encoder,
    blocks: Iterable[TableBlock],
    budget: Budget,
    forgets: bool = False,
    roles: Mapping[Any, str] | None = None,
    unused: Collection[str | None] = (),
) -> tuple[Encoder, FittedColumns, Renumbering | None]:
    """The grown encoder, what the rows were like, and how the features have changed, if at all.

    A new value's parent is its field's rare feature, or its bin; a new bin's is the bin that it was
    split from. New columns are added in their `roles`, except for the `unused` ones. A column that
    has had no value gets its reading now, and the others keep theirs. `old` does not change.

    Growing copies the model. So after it has grown, a large one only counts the values of small
    calls, until their rows together are worth the copy. A caller that `forgets` does so
    only after a growth.
    """
    old = stop_forgetting(old) if old.n_rows_seen and not forgets else old
    old_starts, fitters = old.starts, dict[str, ColumnFitter]()
    matched, blank = _MatchedBlocks(old, blocks, roles, unused), old.find_blank_columns()

    def is_due(n_rows: int) -> bool:
        n_entries = (old.n_rows_since_growth + n_rows) * (len(old_starts) - 1)
        is_worth_it = _FEATURES_PER_ENTRY * n_entries >= old_starts[-1] - _FEW_FEATURES
        return bool(is_worth_it or matched.new_names)

    def make_fitters(table: Table) -> dict[str, ColumnFitter]:
        for name, column in old.columns.items():
            if name in blank:
                fitters[name] = make_fitter(name, old.roles.get(name), blank[name])
            else:
                fitters[name] = ColumnFitter(name, column, is_due)
        for name in matched.new_names:
            if (role := matched.roles.get(name)) != "ignore":
                fitters[name] = make_fitter(name, role)
        return fitters

    fitted = fit_columns(matched, make_fitters, old.params, budget, old.n_jobs, expects_more=True)
    columns = _adapt_new_fields(old, fitted.columns, blank)
    is_filled = any(columns[name] is not old.columns[name] for name in blank)
    n_fields = sum(len(column.fields) for column in columns.values())
    has_new_fields = is_filled or n_fields > len(old.field_columns)
    grows = has_new_fields or is_due(fitted.n_originals)

    # First grow the fields that there were, with their joins and crosses. Then add the others.
    new, old_slots = copy.copy(old), list[Array]()
    new.columns, new.n_rows_since_growth = {}, 0
    for name, before in old.columns.items():
        column, origins = columns[name], fitters[name].origins
        if name in blank:
            origins = _trace_blank(before, column)
        parts = origins if name in blank else before.fields
        if len(parts) < len(column.fields):
            column = replace(column, fields={part: column.fields[part] for part in parts})
        new.columns[name] = column
        if grows:
            old_slots += [origins.get(p, np.arange(column.fields[p].n_features)) for p in parts]
    if joins := old.joins:
        if grows:
            sources, _, children = _trace(old_starts, old_slots)
            joins = joins.renumber(sources, children)
        rows = (data.rows for data in new.encode_columns(merge_copies(blocks, fitted.copies)))
        fitter, fields = FieldFitter(old.params, fitted.n_originals, None), dict(joins.fields)
        counted = joins.count(rows, fitter.min_count, budget)
        for name, stats in zip(joins.fields, counted, strict=True):
            if grows:
                fields[name], slots = grow_field(fields[name], stats, fitter)
                old_slots.append(slots)
            else:
                fields[name] = add_counts(fields[name], stats)
        new.joins = replace(joins, fields=fields)
    if not grows:
        new.n_rows_since_growth = old.n_rows_since_growth + fitted.n_originals
        new.n_rows_seen += fitted.n_rows if forgets else 0
        return new, fitted, None

    if old.crosses:
        old_slots.append(np.arange(old.crosses.n_features))
    sources, new_ids, children = _trace(old_starts, old_slots)
    new.crosses = old.crosses and old.crosses.renumber(sources, new_ids)
    renumbering = Renumbering(new_ids, children, new_ids[sources[children]])
    if matched.new_names:
        new.names, new.roles = old.names + matched.new_names, matched.roles
    if has_new_fields:
        _warn_of_new_columns(new, columns, matched.source)
        new, renumbering = _add_fields(new, columns, renumbering)
    check_integer("n_features", new.n_features, most=MAX_FEATURES)
    return new, fitted, renumbering


def _trace(old_starts: Array, old_slots: list[Array]) -> tuple[Array, Array, Array]:
    """Give each feature's origin, each old feature's new id, and the added features."""
    origins = np.concatenate([start + s for start, s in zip(old_starts, old_slots, strict=False)])
    # Bins come before known keys, so of the features with one origin the first is the old one.
    features = np.arange(len(origins))
    new_ids = np.full(old_starts[len(old_slots)], len(origins))
    np.minimum.at(new_ids, origins, features)
    return origins, new_ids, np.flatnonzero(new_ids[origins] != features)


class _MatchedBlocks:
    """Blocks whose columns go by the encoder's names. The first tells which columns are new.

    A column that has no value there waits for a later fit, as nothing shows its role.
    """

    def __init__(
        self,
        encoder: Encoder,
        blocks: Iterable[TableBlock],
        roles: Mapping[Any, str] | None,
        unused: Collection[str | None],
    ) -> None:
        self.roles = encoder.roles | Encoder(roles).roles
        self.new_names: list[str] = []
        self.source = ""
        self._encoder, self._blocks, self._unused = encoder, blocks, list(filter(None, unused))

    def __iter__(self) -> Iterator[TableBlock]:
        for block in self._blocks:
            table = self._encoder.match(block.table)
            if table.n_rows and not self.source:
                self.new_names, self.source = self._find_new_names(table), table.source
            if self.new_names:
                table = fill_absent(table.respell(self.new_names), self.new_names)
            yield block._replace(table=table)

    def _find_new_names(self, table: Table) -> list[str]:
        table = table.respell(self.roles)
        table.require([name for name in self.roles if name not in self._encoder.roles])
        old_names = {*self._encoder.names, *match_names(self._unused, table.columns)}
        names = [name for name in table.columns if name not in old_names]
        return [n for n in names if self.roles.get(n) == "ignore" or _has_values(table, n)]


def _has_values(table: Table, name: str) -> bool:
    cells, ids, *_ = table.distinct(name)
    with table.blame(name, ids.find_row):
        if cells.null_count == len(cells) or pa.types.is_nested(cells.type):
            return bool(cells.null_count < len(cells))
        return not Values.of(cells).are(Kind.MISSING).all()


def _trace_blank(old: Column, new: Column) -> dict[str, Array]:
    """Give the origins of the slots of the field that takes the place of a blank column's.

    Missing cells keep their feature. Any value was unseen, and so starts as the rare one.
    """
    (before,), (part, field) = old.fields.values(), next(iter(new.fields.items()))
    if new is old:
        return {part: np.arange(field.n_features)}
    origins = np.full(field.n_features, RARE)
    origins[1 : before.first_known] = np.arange(1, before.first_known)
    if len(before.known):  # A vector's missing cells have its last slot.
        place = field.known.find(before.known.keys)[0]
        origins[field.first_known + place] = before.first_known
    return {part: origins}


def _adapt_new_fields(
    old: Encoder, fitted: dict[str, Column], blank: Collection[str]
) -> dict[str, Column]:
    """Give the columns with each new field made to suit the model. Blank ones stay as they were."""
    columns = {}
    for name, column in fitted.items():
        before = old.columns.get(name)
        old_parts = before.fields if before and name not in blank else {}
        if name in blank and next(iter(column.fields.values())).count_if_blank():
            column = old.columns[name]
        elif len(column.fields) > len(old_parts):
            is_plain = not any(f.n_coarse_bins or f.entry_value != 1 for _, f in old.fields)
            fields = {
                part: field if part in old_parts else _adapt_field(field, is_plain)
                for part, field in column.fields.items()
                if not part or old.roles.get(name_field(name, part)) != "ignore"
            }
            column = replace(column, fields=fields, is_optional=not before or before.is_optional)
        columns[name] = column
    return columns


def _adapt_field(field: Field, is_plain: bool) -> Field:
    """Make a missing cell as long as a number, so that one factor makes up for it in every row.

    A plain encoder stays so, since the rows of one fit are no guide to how many the model has had.
    """
    if is_plain:
        coarse_slots = slice(field.n_bins + 1, field.first_known)
        counts = None if field.counts is None else np.delete(field.counts, coarse_slots)
        return replace(field, coarse_edges=np.empty(0), entry_value=1.0, counts=counts)
    if not field.n_coarse_bins:
        return field
    length = math.hypot(field.fine_value, field.coarse_value)
    fine, coarse = field.fine_value / length, field.coarse_value / length
    return replace(field, entry_value=1.0, fine_value=fine, coarse_value=coarse)


def _add_fields(
    old: Encoder, columns: dict[str, Column], renumbering: Renumbering
) -> tuple[Encoder, Renumbering]:
    """Give the encoder `columns`, which have its fields and more. New features start at zero."""
    new = copy.copy(old)
    new.columns = columns
    is_old = [
        name in old.columns and part in old.columns[name].fields
        for name, column in columns.items()
        for part in column.fields
    ]
    is_old += [True] * (len(new.fields) - len(is_old))
    fields, features = (
        np.flatnonzero(is_old),
        np.flatnonzero(np.repeat(is_old, np.diff(new.starts))),
    )
    if joins := old.joins:
        parts = np.where(joins.parts == PADDING, PADDING, fields[joins.parts]).astype(np.int32)
        codes = list_codes(columns)
        codes[features[: len(joins.codes)]] = joins.codes
        new.joins = replace(joins, parts=parts, codes=codes)
    new.crosses = old.crosses and old.crosses.move(fields, features)
    new_ids, children, parents = (features[ids] for ids in renumbering[:3])
    squares = sum(
        f.entry_value**2 for (_, f), was in zip(new.fields, is_old, strict=True) if not was
    )
    return new, Renumbering(new_ids, children, parents, fields, squares)


def _warn_of_new_columns(encoder: Encoder, columns: dict[str, Column], source: str) -> None:
    """Name each new column, since it may come from a change in the log that nobody meant."""
    added = {name: column for name, column in columns.items() if name not in encoder.columns}
    for name, column in added.items():
        if name not in encoder.roles:
            message = (
                f"{source} column {name!r} is new, and joins the model in the role "
                f"{column.role!r}; give it that role if this is meant, or else the role 'ignore'."
            )
            warnings.warn(message, stacklevel=2)
    for message in find_doubtful_columns(added, encoder.roles):
        warnings.warn(f"{source} {message}", stacklevel=2)

"""The plan of a fitted encoder: an array of structs, by which compiled code writes all entries.

A table and a single record differ only in how their cells become slots. Both then go through
`write_entries`, and through `_append_combinations` for their joins and crosses.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ffm_gpu.backends.rows import PADDING, Rows, running_total
from ffm_gpu.data.distinct import Distinct
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.crosses import Crosses
from ffm_gpu.encoding.fields import (
    FIELD,
    MAX_ENTRIES,
    RARE,
    Field,
    Masking,
    Slots,
    find_fallback,
    find_slot,
    list_features,
    view,
    write_entries,
)
from ffm_gpu.encoding.joins import MAX_PARTS, Joins, hash_join, hash_joins
from ffm_gpu.encoding.values import mix
from ffm_gpu.utils import threads
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled, inlined

Entries = tuple[Array, Array, Array, Array]
"""Rows as offsets, fields, features and values. A grid has no fields, and may have no values."""

_TILE_ROWS = 128  # of a grid, which are written a field at a time
_FIRST_JOIN_STREAM = 2**62  # of masking's random numbers, beyond those of any column
_TO_BIN, _TO_RARE = 1, 2  # what a mask does to a cell
_SLOT_TYPES = {
    "slots": np.int32,
    "numbers": np.float64,
    "places": np.int32,
    "bounds": np.int64,
    "weights": np.float32,
}
_ADDRESSES = np.dtype([(name, np.int64) for name in (*_SLOT_TYPES, "first_mask")])
_NO_INTS, _NO_VALUES, _NO_MASKS = (np.empty(0, kind) for kind in (np.int32, np.float32, np.uint8))
_NO_SLOTS = np.empty((0, 0), np.int32)


class Plan:
    """Encodes these columns, and adds these joins and crosses, which are their *combinations*.

    `structs` has a `FIELD` for each of the columns' fields. Making it reads no key.
    """

    def __init__(
        self, columns: dict[str, Column], joins: Joins | None = None, crosses: Crosses | None = None
    ) -> None:
        self.columns, self._joins, self._crosses = columns, joins, crosses
        self._fields = [field for column in columns.values() for field in column.fields.values()]
        self._joined = list(joins.fields.values()) if joins else []
        structs, n_features = _list_structs(self._fields + self._joined)
        self.structs, join_structs = structs[: len(self._fields)], structs[len(self._fields) :]
        self.has_combinations = bool(joins or crosses)
        self._n_added = len(self._joined) + (len(crosses.splits) if crosses else 0)
        self._no_context = np.full(len(self._fields), PADDING, np.int32)
        self._combinations = (
            join_structs,
            *((joins.parts, joins.codes) if joins else (_NO_INTS.reshape(0, MAX_PARTS), _NO_INTS)),
            crosses.splits if crosses else _NO_INTS.reshape(0, 0, 3),
            n_features,
            crosses.entry_value if crosses else 1.0,
        )

    def encode(
        self, table: Table, masking: Masking | None = None, n_jobs: int | None = None
    ) -> tuple[Rows, Array]:
        """Give the rows, and for each of the columns' fields its counts of rare values and of all.

        Training rows come with a `masking`.
        """
        n_rows, names, columns = table.n_rows, list(self.columns), self.columns.values()

        def read(name: str, distinct: Distinct, start: int = 0) -> list[Slots]:
            with table.blame(name, lambda cell: start + distinct.ids.find_row(cell)):
                return self.columns[name].find_slots(distinct)

        def read_distinct(name: str) -> list[Slots] | Distinct:
            """Read a column whole, unless it has many cells, which then wait for their span."""
            distinct = table.distinct(name)
            is_long = distinct.ids.places is None and n_rows > threads.SPAN_ROWS
            return distinct if is_long else read(name, distinct)

        by_column = threads.map_in_threads(read_distinct, names, n_rows, n_jobs) if n_rows else []
        is_grid = not (n_rows and any(column.is_multi_valued for column in columns))
        has_values = any(column.has_entry_values for column in columns)
        results = [
            _Result(self.structs, n_rows, is_grid, has_values)
            for _ in range(2 if masking and self._joined else 1)
        ]

        def encode_span(span: slice) -> Array:
            parts = [
                read(name, Distinct(own.cells[span], own.ids, own.type), span.start)
                if isinstance(own, Distinct)
                else [each.between(span) for each in own]
                for name, own in zip(names, by_column, strict=True)
            ]
            slots = list(chain(*parts))
            sizes, masks = [each.count_values() for each in slots], _NO_MASKS
            if masking:
                first = (masking.n_earlier + span.start) * len(names)
                streams = [first + number for number, part in enumerate(parts) for _ in part]
                masks = _draw_masks(self._fields, sizes, streams, masking)
            for result, own_masks in zip(results, (masks, _NO_MASKS), strict=False):
                result.write(span, slots, sizes, own_masks)
            return np.array([[each.n_rare for each in slots], sizes]).T

        counts = threads.map_spans(encode_span, n_rows, n_jobs)
        finished = [result.finish() for result in results]
        rows = self.add_combinations(finished[0], finished[-1], masking, n_jobs)
        return rows, sum(counts, np.zeros((len(self._fields), 2)))

    def add_combinations(
        self, rows: Rows, unmasked: Rows, masking: Masking | None = None, n_jobs: int | None = None
    ) -> Rows:
        """Give rows of the columns' fields with those of the combinations.

        Joins are made from the `unmasked` rows, or masked cells would train their rare features.
        """
        if not self.has_combinations:
            return rows
        n_rows, n_fields, n_joins = len(rows), len(self._fields), len(self._joined)
        masks = np.zeros(n_joins * n_rows, np.uint8)
        if n_joins and masking:
            first = _FIRST_JOIN_STREAM + masking.n_earlier * n_joins
            streams = range(first, first + n_joins)
            masks = _draw_masks(self._joined, [n_rows] * n_joins, streams, masking)
        given = list_entries(rows)
        is_grid = rows.is_grid and not self._crosses
        is_plain = is_grid and rows.values is None and all(f.entry_value == 1 for f in self._joined)
        offsets, fields, features, values = added = self._allocate(given, is_grid, is_plain)

        def append_span(span: slice) -> None:
            slots = _NO_SLOTS
            if joins := self._joins:
                firsts = list_features(unmasked.between(span.start, span.stop))
                pairs = zip(self._joined, hash_joins(firsts, joins.parts, joins.codes), strict=True)
                slots = np.stack([field.first_known + field.known.find(k) for field, k in pairs])
                slots[masks.reshape(n_joins, n_rows)[:, span] > 0] = RARE  # as `ABSENT` has become
            tables = self._no_context, self._no_context, slots, *self._combinations
            _append_combinations(span.start, span.stop, given, added, *tables)

        threads.map_spans(append_span, n_rows, n_jobs)
        if not is_grid:
            return Rows(features, values, offsets, fields).with_longest()
        shape = n_rows, n_fields + n_joins
        return Rows(features.reshape(shape), None if is_plain else values.reshape(shape))

    def combine(self, given: Entries, context: Sequence[Array] | None = None) -> Entries:
        """Give a request's entries with the combinations.

        `context` has the fields and the features that stand in for those that the rows lack.
        """
        firsts = lasts = self._no_context
        if context:
            (fields, features), firsts, lasts = context, firsts.copy(), lasts.copy()
            firsts[fields[::-1]], lasts[fields] = features[::-1], features
        added, tables = self._allocate(given), (_NO_SLOTS, *self._combinations)
        _append_combinations(0, len(given[0]) - 1, given, added, firsts, lasts, *tables)
        return added

    def _allocate(self, given: Entries, is_grid: bool = False, is_plain: bool = False) -> Entries:
        """Make room for the `given` entries with the combinations."""
        offsets, fields, features, _ = given
        size = len(features) + self._n_added * (len(offsets) - 1)
        return (
            np.empty(len(offsets), np.int64) if len(offsets) > 1 else offsets,
            np.empty(0 if is_grid else size, fields.dtype),
            np.empty(size, features.dtype),
            np.empty(0 if is_plain else size, np.float32),
        )


def expand(field: Field, slots: Array, numbers: Array) -> Rows:
    """Give a sparse row of one field's entries for each value that has taken one of these slots."""
    result = _Result(_list_structs([field])[0], len(slots), is_grid=False, has_values=True)
    result.write(slice(0, len(slots)), [Slots(slots, numbers)], [len(slots)], _NO_MASKS)
    return result.finish()


def _list_structs(fields: list[Field]) -> tuple[Array, int]:
    """Give the structs of these fields, numbered in turn, and the count of their features."""
    structs = np.frombuffer(bytearray().join(field.struct.tobytes() for field in fields), FIELD)
    starts = running_total(structs["n_features"])
    structs["number"], structs["first_feature"] = np.arange(len(fields)), starts[:-1]
    return structs, int(starts[-1])


def list_entries(rows: Rows) -> Entries:
    """Give views of an encoder's rows, which have no padding."""
    if rows.offsets is not None:
        return rows.entries()
    offsets = rows.features.shape[1] * np.arange(len(rows) + 1)
    values = _NO_VALUES if rows.values is None else rows.values.ravel()
    return offsets, _NO_INTS, rows.features.ravel(), values


class _Result:
    """Rows in the making. Threads may write spans of them at once, in any order."""

    def __init__(self, structs: Array, n_rows: int, is_grid: bool, has_values: bool) -> None:
        self._structs, self._is_grid, self._has_values = structs, is_grid, has_values
        self._features = np.empty((n_rows * is_grid, len(structs)), np.int32)
        self._values = np.empty((n_rows * is_grid * has_values, len(structs)), np.float32)
        self._spans: dict[int, Entries] = {}

    def write(self, span: slice, slots: list[Slots], sizes: list[int], masks: Array) -> None:
        n_rows, first_mask, kept, addresses = span.stop - span.start, 0, [], []
        for own, size in zip(slots, sizes, strict=True):
            for array, kind in zip(own, _SLOT_TYPES.values(), strict=False):
                if array is not None:
                    kept.append(np.ascontiguousarray(array, kind))
                addresses.append(0 if array is None else kept[-1].ctypes.data)
            addresses.append(first_mask)
            first_mask += size
        if self._is_grid:
            fields, features, values = _NO_INTS, self._features[span], self._values[span]
        else:
            size = int(np.where(self._structs["n_coarse_bins"], MAX_ENTRIES, 1) @ sizes)
            fields, features, values = (np.empty(size, kind) for kind in ("i4", "i4", "f4"))
        entries = np.empty(n_rows, np.int64), fields, features.ravel(), values.ravel()
        end = _write_rows(self._structs, np.array(addresses).view(_ADDRESSES), masks, *entries)
        if not self._is_grid:
            self._spans[span.start] = entries[0], fields[:end], features[:end], values[:end]

    def finish(self) -> Rows:
        if self._is_grid:
            return Rows(self._features, self._values if self._has_values else None)
        spans = (self._spans[start] for start in sorted(self._spans))
        lengths, fields, features, values = map(np.concatenate, zip(*spans, strict=True))
        return Rows(features, values, running_total(lengths), fields, longest=int(lengths.max()))


def _draw_masks(
    fields: list[Field], sizes: list[int], streams: Sequence[int], masking: Masking
) -> Array:
    """Give a mask for each of each field's values, of which a few random ones are not 0."""
    counts = [field.count_masked(size, masking) for field, size in zip(fields, sizes, strict=True)]
    masks = np.zeros(sum(sizes), np.uint8)
    _mark_masked(masks, masking.seed, np.column_stack([sizes, streams, counts]))
    return masks


@compiled
def _mark_masked(masks: Array, seed: int, draws: Array) -> None:
    """`draws` has each field's count of values, its stream, and what `count_masked` gives."""
    start = 0
    for field in range(len(draws)):
        size, n_binned, n_rare = draws[field, 0], draws[field, 2], draws[field, 3]
        key = mix(np.uint64(seed), np.uint64(draws[field, 1]))
        for draw in range(n_binned + n_rare):
            place = np.int64(mix(key, np.uint64(draw)) % np.uint64(size))
            masks[start + place] = _TO_BIN if draw < n_binned else _TO_RARE
        start += size


@inlined
def _load(address: int, index: Any, kind: Any) -> Any:
    return view(address, index + 1, kind)[np.uint64(index)]


@compiled
def _write_rows(
    structs: Array,
    inputs: Array,
    masks: Array,
    lengths: Array,
    fields: Array,
    features: Array,
    values: Array,
) -> int:
    """Write the entries of some rows, and count them. `inputs` has each field's `Slots`."""
    n_rows, n_fields, is_grid, end = len(lengths), len(structs), len(fields) == 0, 0
    step = _TILE_ROWS if is_grid else 1
    for start in range(0, n_rows, step):
        stop, earlier = min(start + step, n_rows), end
        for place in range(n_fields):
            field, own = structs[place], inputs[place]
            if not len(values):  # Most large tables are such, and only masked cells need more.
                _copy_slots(own, field.first_feature, start, stop, features[place:], n_fields)
                if not len(masks):
                    continue
            for row in range(start, stop):
                if not (len(values) or masks[np.uint64(own.first_mask + row)]):
                    continue
                end = row * n_fields + place if is_grid else end
                first = np.int64(_load(own.places, row, np.int32)) if own.places else row
                last = first + 1
                if own.bounds:
                    first = _load(own.bounds, first, np.int64)
                    last = _load(own.bounds, last, np.int64)
                for value in range(first, last):
                    slot = _load(own.slots, value, np.int32)
                    number = _load(own.numbers, value, np.float64) if field.n_bins else np.nan
                    mask = masks[own.first_mask + row + value - first] if len(masks) else 0
                    if mask:
                        slot = find_fallback(field, number) if mask == _TO_BIN else RARE
                    end = write_entries(field, slot, number, fields, features, values, end)
                    if own.weights:
                        values[end - 1] = _load(own.weights, value, np.float32)
                own.first_mask += last - first - 1  # A list has a mask for each item.
        lengths[start] = end - earlier  # A grid has no use for it.
    return end


@inlined
def _copy_slots(own: Any, first_feature: int, start: int, stop: int, out: Array, step: int) -> None:
    """Write the features of one field's rows to every `step`th place of `out`."""
    slots, places = own.slots, own.places
    for row in range(start, stop):
        value = np.int64(_load(places, row, np.int32)) if places else row
        out[np.uint64(row * step)] = first_feature + _load(slots, value, np.int32)


@compiled
def _append_combinations(
    start: int,
    stop: int,
    given: Entries,
    added: Entries,
    context_firsts: Array,
    context_lasts: Array,
    join_slots: Array,
    joins: Array,
    parts: Array,
    codes: Array,
    splits: Array,
    first_cross: int,
    cross_value: float,
) -> None:
    """Copy the `given` rows from `start` to `stop` to `added`, each with its combinations.

    Joins take each field's first feature, which is the finest, and crosses its last. Without
    `join_slots`, by join and row, it finds them itself.
    """
    (offsets, fields, features, values), (ends, new_fields, new_features, new_values) = given, added
    firsts, lasts = np.empty(len(context_firsts), np.int32), np.empty(len(context_lasts), np.int32)
    end = offsets[start] + (len(joins) + len(splits)) * start
    for row in range(start, stop):
        ends[row], previous = end, PADDING
        for field in range(len(firsts)):
            firsts[field], lasts[field] = context_firsts[field], context_lasts[field]
        for entry in range(offsets[row], offsets[row + 1]):
            field = fields[entry] if len(fields) else entry - offsets[row]
            new_features[end] = lasts[field] = features[entry]
            if field != previous:
                firsts[field] = lasts[field]
            if len(new_fields):
                new_fields[end] = field
            if len(new_values):
                new_values[end] = values[entry] if len(values) else 1
            previous, end = field, end + 1
        for join in range(len(joins)):
            if join_slots.size:
                slot = join_slots[join, row - start]
            else:
                slot = find_slot(joins[join], hash_join(firsts, parts[join], codes), np.nan)
            end = write_entries(
                joins[join], slot, np.nan, new_fields, new_features, new_values, end
            )
        for cross in range(len(splits)):
            leaf = cross
            for level in range(splits.shape[1]):
                feature = lasts[splits[cross, level, 0]]
                first, last = splits[cross, level, 1], splits[cross, level, 2]
                leaf = 2 * leaf + ((first <= feature) & (feature <= last))
            new_fields[end], new_features[end] = len(firsts) + len(joins), first_cross + leaf
            new_values[end], end = cross_value, end + 1
        ends[row + 1] = end

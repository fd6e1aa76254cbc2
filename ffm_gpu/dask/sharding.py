"""Choose how to shard a model for the rows in hand, and bring each weight to its worker.

Groups of fields need every feature to keep to one group, which only the rows can tell. So weights
are placed once the first rows are at hand, and moved if later rows have a feature elsewhere.
No process holds a whole table: it is a `LazyTensor`, and is read a block of records at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.backends.cuda.kernels import count_quads
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.formats.model_file import cut_into_blocks
from ffm_gpu.formats.tensors import LazyTensor
from ffm_gpu.scoring.datasets import prepare_rows
from ffm_gpu.state import State, check_memory
from ffm_gpu.utils.arrays import Array, move, namespace
from ffm_gpu.utils.hashing import Purpose, derive_key, skip

if TYPE_CHECKING:
    from ffm_gpu.dask.worker import JobContext

_BYTES_PER_SCAN = 2**20


class ShardRecords(NamedTuple):
    """One shard's part of some records of a table, on the host."""

    layout: Layout
    field_groups: Array
    records: Array


@dataclass
class Shard:
    """One worker's weights. A lone worker's have the whole model's layout."""

    weights: Weights
    field_groups: Array  # for each record, the group of fields that its feature keeps to

    def read(self, table: Array, rows: Any) -> ShardRecords:
        return ShardRecords(self.weights.layout, self.field_groups[rows], read_records(table, rows))

    def write(self, table: Array, rows: Any, records: Array) -> None:
        """Keep this shard's part of whole `records`."""
        if isinstance(self.weights.layout, ShardLayout):
            records = self.weights.layout.cut(records, self.field_groups[rows])
        table[_move_index(rows, table)] = move(records, namespace(table))


def join_records(parts: list[ShardRecords]) -> Array:
    """The whole records, from the parts of all shards."""
    layout, _, first = parts[0]
    if not isinstance(layout, ShardLayout):
        return first
    whole = np.zeros((len(first), layout.whole.width), dtype=first.dtype)
    for layout, field_groups, records in parts:
        assert isinstance(layout, ShardLayout)
        layout.paste(records, whole, field_groups)
    return whole


def read_records(table: Array, rows: Any) -> Array:
    """A slice or an array of rows, from a table on any device, on the host."""
    return move(table[_move_index(rows, table)], np)


def _move_index(rows: Any, table: Array) -> Any:
    return rows if isinstance(rows, slice) else move(rows, namespace(table))


def view_weights(
    layout: Layout, names: Iterable[str], dtype: Any, read: Callable[[str, Any], Array]
) -> Weights:
    """Whole tables whose records `read(name, rows)` gives as they are needed."""
    tables = {
        name: LazyTensor(layout.shape, np.dtype(dtype), partial(read, name)) for name in names
    }
    return Weights.of(layout, tables)


class RandomTable(LazyTensor):
    """The start values that a model has on one device. Workers draw them for themselves."""


def draw_weights(state: State, backend: Backend) -> Weights:
    layout, key = state.weights.layout, derive_key(state.seed, Purpose.START)
    low, high = state.settings.start_range(layout.n_factors)

    def draw(rows: Any) -> Array:
        if not isinstance(rows, slice):  # They rise, and end with the bias, which is 0.
            features, start = rows[:-1], int(rows[0])
            run = draw(slice(start, int(features.max(initial=start)) + 1))
            return np.concatenate([run[features - start], np.zeros_like(run[:1])])
        part = replace(layout, n_features=min(rows.stop, layout.n_features) - rows.start)
        weights = Weights(part, backend.zeros(part.shape))
        n_earlier = rows.start * layout.group_size * layout.n_factors
        backend.randomize(weights, skip(key, n_earlier), low, high)
        return weights.table[: rows.stop - rows.start]

    return Weights(layout, RandomTable(layout.shape, np.dtype(backend.dtype), draw))


class FieldRanges(NamedTuple):
    """The features of some rows, and the first and the last field that each occurs in."""

    features: Array
    first_fields: Array
    last_fields: Array

    def suit(self, layout: ShardLayout) -> bool:
        size = layout.group_size
        return bool((self.first_fields // size == self.last_fields // size).all())


def place_shard(
    context: "JobContext", state: State, blocks: Iterable[Dataset], seeks_best: bool
) -> State:
    """`state` with this worker's shard, which is made or changed to suit the rows of `blocks`.

    Unless it `seeks_best`, the layout changes only if it must.
    """
    old, peers, whole = context.actor.shard, context.peers, state.weights.layout
    find_ranges = cache(partial(_find_field_ranges, context, state, blocks))
    layouts = list_layouts(whole, peers.rank, peers.size, context.backend.uses_gpus)
    if old and not seeks_best:
        layouts.insert(0, old.weights.layout)
    layout = next(each for each in layouts if not _has_groups(each) or find_ranges().suit(each))

    features = groups = np.empty(0, dtype=np.int64)
    if _has_groups(layout):
        features, groups = find_ranges().features, find_ranges().first_fields // layout.group_size
    if old and old.weights.layout == layout:
        is_elsewhere = old.field_groups[features] != groups
        _move_features(context, old, features[is_elsewhere], groups[is_elsewhere])
        return replace(state, weights=old.weights)

    field_groups = np.zeros(whole.n_features + 1, dtype=np.int16)
    field_groups[features] = groups
    new = _build_shard(context, layout, field_groups, _open_source(context, state))
    peers.all_gather(None)  # The old shard stays until every worker has its new one.
    context.actor.shard = new
    context.actor.n_moves += 1
    return replace(state, weights=new.weights)


def list_layouts(whole: Layout, rank: int, n_workers: int, on_gpus: bool) -> list[Any]:
    """Every way to shard a model, from the best. Slices win a tie, since they suit all rows."""
    if n_workers == 1:
        return [whole]
    most_groups = n_workers if whole.field_aware else 1
    counts = (n_groups for n_groups in range(1, most_groups + 1) if n_workers % n_groups == 0)
    layouts = [ShardLayout.of(whole, n_groups, n_workers // n_groups, rank) for n_groups in counts]
    # A GPU takes as long for a vector of one factor as for one of four.
    return sorted(layouts, key=lambda layout: count_quads(layout) if on_gpus else layout.width)


def _has_groups(layout: Layout) -> bool:
    return isinstance(layout, ShardLayout) and layout.n_groups > 1


def _find_field_ranges(
    context: "JobContext", state: State, blocks: Iterable[Dataset]
) -> FieldRanges:
    """The time follows the rows, not the model: zeros that are never touched cost nothing."""
    layout = state.weights.layout
    state = replace(state, settings=replace(state.settings, normalize=False))
    # Fields count from 1, from either end, so that 0 stands for none. Padding gets the last cell.
    from_start, from_end = np.zeros((2, layout.n_features + 1), dtype=np.int16)
    found = [np.empty(0, dtype=np.int32)]
    for part in chain.from_iterable(block.cut(_BYTES_PER_SCAN) for block in blocks):
        context.check()
        rows = prepare_rows(state, context.backend, part).moved(np)
        fields = np.arange(layout.n_fields) if rows.fields is None else rows.fields
        fields = np.broadcast_to(fields.astype(np.int16) + 1, rows.features.shape)
        is_new = from_start.take(rows.features) != fields
        features, fields = rows.features[is_new], fields[is_new]
        found.append(np.unique(features[from_start[features] == 0]))
        np.maximum.at(from_start, features, fields)
        np.maximum.at(from_end, features, layout.n_fields + 1 - fields)
    features = np.concatenate(found)
    features = np.sort(features[features != PADDING])
    return FieldRanges(features, layout.n_fields - from_end[features], from_start[features] - 1)


def _open_source(context: "JobContext", state: State) -> Weights:
    """The whole model, from the shards or else the client. All workers read it together."""
    shard, weights, dtype = context.actor.shard, state.weights, context.backend.dtype
    if shard:
        read = partial(_all_gather_records, context, shard)
        return view_weights(weights.layout, shard.weights.tables, dtype, read)
    if context.ask("is_random"):
        return draw_weights(state, context.backend)
    return view_weights(weights.layout, weights.tables, dtype, partial(context.ask, "records"))


def _all_gather_records(context: "JobContext", shard: Shard, name: str, rows: Any) -> Array:
    return join_records(context.peers.all_gather(shard.read(shard.weights.tables[name], rows)))


def _build_shard(
    context: "JobContext", layout: Layout, field_groups: Array, source: Weights
) -> Shard:
    check_memory(context.backend, layout, len(source.tables), "Each worker's part of the model")
    tables = {name: context.backend.zeros(layout.shape) for name in source.tables}
    shard = Shard(Weights.of(layout, tables), field_groups)
    for rows in cut_into_blocks(source.layout.shape):
        context.check()
        for name, table in tables.items():
            shard.write(table, rows, source.tables[name][rows])
    return shard


def _move_features(context: "JobContext", shard: Shard, features: Array, groups: Array) -> None:
    """Put `features` in other groups of fields, in place."""
    tables = shard.weights.tables
    for part in cut_into_blocks((len(features), shard.weights.layout.whole.width)):
        rows = features[part]
        records = {name: _all_gather_records(context, shard, name, rows) for name in tables}
        shard.field_groups[rows] = groups[part]
        for name, table in tables.items():
            shard.write(table, rows, records[name])
        context.actor.n_moves += 1

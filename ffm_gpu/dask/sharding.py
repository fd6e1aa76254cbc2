"""A worker's shard of the weights, the ways to shard a model, and views of the whole.

No process holds a whole table: it is a `LazyTensor`, and is read a block of records at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.backends.cuda.kernels import count_quads
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.formats.tensors import LazyTensor
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move, namespace
from ffm_gpu.utils.hashing import Purpose, derive_key, skip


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
    """Join the parts of all shards into whole records."""
    layout, _, first = parts[0]
    if not isinstance(layout, ShardLayout):
        return first
    whole = np.zeros((len(first), layout.whole.width), dtype=first.dtype)
    for layout, field_groups, records in parts:
        assert isinstance(layout, ShardLayout)
        layout.paste(records, whole, field_groups)
    return whole


def read_records(table: Array, rows: Any) -> Array:
    """Read a slice or an array of rows to the host, from a table on any device."""
    return move(table[_move_index(rows, table)], np)


def _move_index(rows: Any, table: Array) -> Any:
    return rows if isinstance(rows, slice) else move(rows, namespace(table))


def view_weights(
    layout: Layout, names: Iterable[str], dtype: Any, read: Callable[[str, Any], Array]
) -> Weights:
    """View whole tables, whose records `read(name, rows)` gives as they are needed."""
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


def list_layouts(whole: Layout, rank: int, n_workers: int, on_gpus: bool) -> list[Any]:
    """List the ways to shard a model, the best first. Slices suit all rows, and so win a tie."""
    if n_workers == 1:
        return [whole]
    most_groups = n_workers if whole.field_aware else 1
    counts = (n_groups for n_groups in range(1, most_groups + 1) if n_workers % n_groups == 0)
    layouts = [ShardLayout.of(whole, n_groups, n_workers // n_groups, rank) for n_groups in counts]
    # A GPU takes as long for a vector of one factor as for one of four.
    return sorted(layouts, key=lambda layout: count_quads(layout) if on_gpus else layout.width)

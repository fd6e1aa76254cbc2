"""The oracle: the model and its training step in plain float64 NumPy, one row at a time.

    raw = bias + sum_a w[j_a] x_a + sum_{a<b} <V[j_a, f_b], V[j_b, f_a]> x_a x_b

for a row whose entry `a` has the field `f_a`, the feature `j_a` and the value `x_a`.
A model that is not field-aware computes the same, as if all entries were in the field 0.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.base import HostBackend, Layout, StepParams, Targets, Weights, train_unfused
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.optimizers import Update
from ffm_gpu.utils import hashing
from ffm_gpu.utils.arrays import Array


class Row(NamedTuple):
    fields: Array
    features: Array
    values: Array


def get_row(rows: Rows, index: int) -> Row:
    if rows.offsets is not None:
        span = slice(rows.offsets[index], rows.offsets[index + 1])
        return Row(*(array[span] for array in rows.entries()[1:]))
    fields = np.flatnonzero(rows.features[index] != PADDING)
    values = np.full(len(fields), rows.unit) if rows.values is None else rows.values[index, fields]
    return Row(fields, rows.features[index, fields], values)


def merge_fields(layout: Layout, row: Row) -> Row:
    """The row with the fields that choose its vectors."""
    return row if layout.field_aware else row._replace(fields=np.zeros_like(row.fields))


def pool_partners(factors: Array, row: Row) -> Array:
    """`[a, g]` sums `x_b V[j_b, f_a]` over the entries `b` of field `g` other than `a`."""
    scaled = factors[row.features] * row.values[:, None, None]
    pools = np.zeros((factors.shape[1], *factors.shape[1:]))
    np.add.at(pools, row.fields, scaled)
    partners = pools.transpose(1, 0, 2)[row.fields]
    own = np.arange(len(row.fields)), row.fields
    partners[own] -= scaled[own]
    return partners


def score_row(weights: Weights, row: Row) -> float:
    layout, table, row = weights.layout, weights.table, merge_fields(weights.layout, row)
    if isinstance(layout, ShardLayout):
        return score_row(*widen(weights, layout, row))
    factors = layout.factors(table)
    pairs = (factors[row.features] * pool_partners(factors, row)).sum(axis=(1, 2)) / 2
    return float(layout.bias(table)[0] + row.values @ (layout.linear(table)[row.features] + pairs))


def widen(shard: Weights, layout: ShardLayout, row: Row) -> tuple[Weights, Row]:
    """A whole model with a feature for each entry of `row`, and zeros for other shards' weights."""
    whole = replace(layout.whole, n_features=len(row.features))
    table = np.zeros(whole.shape)
    layout.paste(shard.table[[*row.features, -1]], table, find_homes(layout, row))
    return Weights(whole, table), row._replace(features=np.arange(whole.n_features))


def find_homes(layout: ShardLayout, row: Row) -> Array:
    """The group of fields that holds each entry of `row`, and then the bias."""
    return np.append(row.fields // layout.group_size, 0)


def add_gradient(
    gradient: Array, weights: Weights, row: Row, derivative: float, params: StepParams
) -> None:
    """Add one row's share, L2 included, to a table laid out like the weights."""
    layout, table, row = weights.layout, weights.table, merge_fields(weights.layout, row)
    if isinstance(layout, ShardLayout):
        wide, wide_row = widen(weights, layout, row)
        share = np.zeros_like(wide.table)
        add_gradient(share, wide, wide_row, derivative, params)
        np.add.at(gradient, [*row.features, -1], layout.cut(share, find_homes(layout, row)))
        return
    factors = layout.factors(table)
    in_field = np.eye(layout.group_size)[row.fields]
    n_uses = in_field.sum(axis=0) - in_field
    by_loss = derivative * row.values[:, None, None] * pool_partners(factors, row)
    penalty = params.l2 * n_uses[:, :, None] * factors[row.features]
    np.add.at(layout.factors(gradient), row.features, by_loss + penalty)
    if params.linear:
        penalty = params.l2 * layout.linear(table)[row.features]
        np.add.at(
            layout.linear(gradient), row.features, derivative * row.values.astype(float) + penalty
        )
        layout.bias(gradient)[0] += derivative


def apply_gradient(weights: Weights, gradient: Array, batch: list[Row], params: StepParams) -> None:
    n_rows_holding = np.zeros(len(gradient))
    for row in batch:
        n_rows_holding[np.unique(row.features)] += 1
    n_rows_holding[-1] = len(batch)
    initial = params.list_initial_accumulators(weights.layout)
    l1 = np.append(np.full(weights.layout.n_features, params.l1), 0)
    update = Update(gradient, params.learning_rate, n_rows_holding[:, None], initial, l1[:, None])
    params.optimizer.apply(weights.table, weights.state, update)


class ReferenceBackend(HostBackend):
    device = "reference"
    dtype = np.float64

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        factors = weights.layout.factors(weights.table)
        draws = hashing.uniform(np.uint64(key), np.arange(factors.size, dtype=np.uint64))
        factors[...] = low + (high - low) * draws.astype(float).reshape(factors.shape)

    def shuffle(self, n_rows: int, key: int) -> Array:
        half_bits = np.uint64(hashing.count_half_bits(n_rows))
        order, outside = np.arange(n_rows, dtype=np.uint64), np.ones(n_rows, dtype=bool)
        while outside.any():
            order[outside] = hashing.permute(np.uint64(key), order[outside], half_bits)
            outside = order >= n_rows
        return order.astype(np.int64)

    def normalize(self, rows: Rows) -> Array:
        values = np.array(rows.values, dtype=float)
        for row in values if rows.offsets is None else np.split(values, rows.offsets[1:-1]):
            row /= np.linalg.norm(row) or 1
        return values

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        found = np.zeros(n_features, dtype=bool)
        for index in order:
            found[get_row(rows, index).features] = True
        return found

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        indices = range(len(rows)) if order is None else order
        return np.array([score_row(weights, get_row(rows, index)) for index in indices])

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, params: StepParams
    ) -> Array:
        return train_unfused(self, weights, rows, targets, order, params)

    def apply_derivatives(
        self,
        weights: Weights,
        rows: Rows,
        order: Array,
        derivatives: Callable[[], Array],
        params: StepParams,
    ) -> None:
        batch, gradient = [get_row(rows, index) for index in order], np.zeros_like(weights.table)
        for row, derivative in zip(batch, derivatives(), strict=True):
            add_gradient(gradient, weights, row, derivative, params)
        apply_gradient(weights, gradient, batch, params)

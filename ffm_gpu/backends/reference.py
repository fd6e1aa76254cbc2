"""The oracle: the model and its training step in plain float64 NumPy, one row at a time.

    raw = bias + sum_a w[j_a] x_a + sum_{a<b} <V[j_a, f_b], V[j_b, f_a]> x_a x_b

for a row whose entry `a` has the field `f_a`, the feature `j_a` and the value `x_a`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends import counter
from ffm_gpu.backends.contract import AddUp, HostBackend, Loss, Rule, Targets, Weights
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.rows import HOLE, Rows


class Row(NamedTuple):
    fields: Array
    features: Array
    values: Array


def get_row(rows: Rows, index: int) -> Row:
    if rows.offsets is not None:
        span = slice(rows.offsets[index], rows.offsets[index + 1])
        return Row(*(array[span] for array in rows.entries()[1:]))
    fields = np.flatnonzero(rows.features[index] != HOLE)
    values = np.full(len(fields), rows.unit) if rows.values is None else rows.values[index, fields]
    return Row(fields, rows.features[index, fields], values)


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
    layout, table = weights.layout, weights.table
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
    """For the entries of `row`, and then for the bias."""
    return np.append(row.fields // layout.group_size, 0)


def loss_and_slope(loss: Loss, score: float, label: float) -> tuple[float, float]:
    """The loss, and its derivative by the score."""
    if loss == "squared":
        return (score - label) * (score - label) / 2, score - label
    return np.logaddexp(0, score) - label * score, np.exp(-np.logaddexp(0, -score)) - label


def add_gradient(gradient: Array, weights: Weights, row: Row, slope: float, rule: Rule) -> None:
    """Add one row's share, L2 included, to a table laid out like the weights."""
    layout, table = weights.layout, weights.table
    if isinstance(layout, ShardLayout):
        wide, wide_row = widen(weights, layout, row)
        share = np.zeros_like(wide.table)
        add_gradient(share, wide, wide_row, slope, rule)
        np.add.at(gradient, [*row.features, -1], layout.cut(share, find_homes(layout, row)))
        return
    factors = layout.factors(table)
    in_field = np.eye(layout.n_fields)[row.fields]
    n_uses = in_field.sum(axis=0) - in_field
    pull = slope * row.values[:, None, None] * pool_partners(factors, row)
    penalty = rule.l2 * n_uses[:, :, None] * factors[row.features]
    np.add.at(layout.factors(gradient), row.features, pull + penalty)
    if rule.linear:
        penalty = rule.l2 * layout.linear(table)[row.features]
        np.add.at(layout.linear(gradient), row.features, slope * row.values.astype(float) + penalty)
        layout.bias(gradient)[0] += slope


def apply_gradient(weights: Weights, gradient: Array, batch: list[Row], rule: Rule) -> None:
    if rule.optimizer == "sgd":
        n_rows_holding = np.zeros(len(gradient))
        for row in batch:
            n_rows_holding[np.unique(row.features)] += 1
        n_rows_holding[-1] = len(batch)
        divisor = np.maximum(n_rows_holding, 1)[:, None]
    else:
        weights.squares += gradient * gradient
        is_factor = np.arange(weights.layout.width) < weights.layout.tail
        floor = np.where(is_factor, rule.factor_floor, rule.linear_floor)
        divisor = np.sqrt(floor + weights.squares)
    weights.table -= rule.learning_rate * gradient / divisor


class ReferenceBackend(HostBackend):
    device = "reference"
    dtype = np.float64

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        factors = weights.layout.factors(weights.table)
        draws = counter.uniform(np.uint64(key), np.arange(factors.size, dtype=np.uint64))
        factors[...] = low + (high - low) * draws.astype(float).reshape(factors.shape)

    def shuffle(self, n_rows: int, key: int) -> Array:
        half_bits = np.uint64(counter.count_half_bits(n_rows))
        order, outside = np.arange(n_rows, dtype=np.uint64), np.ones(n_rows, dtype=bool)
        while outside.any():
            order[outside] = counter.permute(np.uint64(key), order[outside], half_bits)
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
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, rule: Rule
    ) -> Array:
        return self.train_shard(weights, rows, targets, order, rule, lambda scores: lambda: scores)

    @np.errstate(over="ignore", invalid="ignore")  # The epoch loop reports divergence.
    def train_shard(
        self,
        shard: Weights,
        rows: Rows,
        targets: Targets,
        order: Array,
        rule: Rule,
        add_up: AddUp,
    ) -> Array:
        total = np.float64(0)
        for indices in np.split(order, range(rule.batch_size, len(order), rule.batch_size)):
            batch = [get_row(rows, index) for index in indices]
            scores = add_up(np.array([score_row(shard, row) for row in batch]))()
            gradient = np.zeros_like(shard.table)
            for index, row, score in zip(indices, batch, scores, strict=True):
                loss, slope = loss_and_slope(rule.loss, score, targets.labels[index])
                weight = 1.0 if targets.weights is None else targets.weights[index]
                total += weight * loss
                add_gradient(gradient, shard, row, weight * slope, rule)
            apply_gradient(shard, gradient, batch, rule)
        return total

"""Crosses: one more field, whose features each stand for a combination of several columns.

A pairwise model cannot say "this and that and a third". A cross is an oblivious decision tree, with
one split for all nodes of a level, and a feature for each leaf. The trees are grown by gradient
boosting on the squared error. Only the splits are kept: the model learns what the leaves are worth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.encoding.fields import Field, list_features
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled

NAME = "(crosses)"
"""What summaries and explanations call the field."""

MAX_DEPTH = 8
NO_FEATURES = 1, 0

_LENGTH = 1.25  # of all the crosses' entries together
_MAX_ROWS, _MAX_CELLS = 2**15, 2**19  # of the sample
_ROWS_PER_LEAF = 20
_MAX_THRESHOLDS, _MAX_CATEGORIES = 31, 10  # that one field may be split at
_LEARNING_RATE, _L2 = 0.3, 10.0  # A leaf's step is its residuals' sum over its rows plus `_L2`.


@dataclass(frozen=True)
class Crosses:
    """A split `(field, first, last)` tests the feature of a row's last entry in `field`.

    It gives the bit 1 if that lies from `first` to `last`, inclusive. A tree's bits are its leaf.
    A split at a value that has been forgotten has the empty range `NO_FEATURES`.
    """

    splits: Array  # int32, of the shape (n_crosses, depth, 3)
    entry_value: float

    @property
    def n_features(self) -> int:
        n_crosses, depth, _ = self.splits.shape
        return int(n_crosses << depth)

    def renumber(self, origins: Array, new_ids: Array) -> "Crosses":
        """Follow an encoder's growth. `origins` has the old feature behind each new one.

        A range keeps all parts of its last bin.
        """
        run_ends = np.flatnonzero(np.diff(origins, append=-1))
        splits = self.splits.copy()
        splits[..., 1:] = new_ids[splits[..., 1:]]
        splits[..., 2] = run_ends[run_ends.searchsorted(splits[..., 2])]
        return self._with_splits(splits)

    def move(self, fields: Array, features: Array) -> "Crosses":
        """Follow an encoder that has gained fields. The arrays have each old number's new one."""
        splits = self.splits.copy()
        splits[..., 0], splits[..., 1:] = fields[splits[..., 0]], features[splits[..., 1:]]
        return self._with_splits(splits)

    def keep(self, kept: Array) -> "Crosses":
        """Narrow each range, for an encoder that has only the features `kept`."""
        splits = self.splits.copy()
        splits[..., 1] = kept.searchsorted(splits[..., 1])
        splits[..., 2] = kept.searchsorted(splits[..., 2], side="right") - 1
        return self._with_splits(splits)

    def _with_splits(self, splits: Array) -> "Crosses":
        is_empty = (splits[..., 1] > splits[..., 2]) | (self.splits[..., 1] > self.splits[..., 2])
        splits[is_empty, 1:] = NO_FEATURES
        return replace(self, splits=splits)

    def find_bits(self, cross: int, field: int, features: Array) -> tuple[Array, int]:
        """What each of a field's features adds to a leaf's number, and the mask of those bits."""
        bits, mask = np.zeros(len(features), dtype=np.uint8), 0
        for shift, (owner, first, last) in enumerate(self.splits[cross, ::-1].tolist()):
            if owner == field:
                bits[(first <= features) & (features <= last)] |= 1 << shift
                mask |= 1 << shift
        return bits, mask


class _FieldSplits(NamedTuple):
    """The candidate splits of one field, and on which side of them the sample's rows lie."""

    splits: Array  # (n_splits, 3), as in `Crosses`
    codes: Array  # A row passes the split `code - 1`,
    is_ordered: bool  # and then also all earlier ones.


def count_sample_rows(n_fields: int) -> int:
    return max(1, min(_MAX_ROWS, _MAX_CELLS // n_fields))


def fit_crosses(
    sample: Dataset, fields: Sequence[Field | None], starts: Array, n_crosses: int
) -> Crosses | None:
    """None if there is nothing to split or to learn. A field that is None is never split."""
    labels = scale_labels(sample.labels)
    weights = np.ones(len(labels)) if sample.weights is None else sample.weights
    candidates = _list_splits(sample, fields, starts) if len(fields) > 1 else []
    if not (len(candidates) > 1 and labels.any() and weights.any()):
        return None
    booster = _Booster(candidates, weights / weights.mean())
    splits = booster.grow(labels - np.average(labels, weights=weights), n_crosses)
    return Crosses(splits, _LENGTH / math.sqrt(n_crosses))


def scale_labels(labels: Array) -> Array:
    """Onto [0, 1]."""
    labels = labels / 2 - labels.min() / 2  # Halves keep the difference within float64.
    return labels / (labels.max() or 1)


def _list_splits(
    sample: Dataset, fields: Sequence[Field | None], starts: Array
) -> list[_FieldSplits]:
    lasts = list_features(sample.rows, lasts=True).T
    candidates = (
        _list_field_splits(number, field, int(starts[number]), lasts[number])
        for number, field in enumerate(fields)
        if field is not None
    )
    return [found for found in candidates if len(found.splits)]


def _list_field_splits(number: int, field: Field, start: int, features: Array) -> _FieldSplits:
    """Thresholds among a number's bins, or else the most common values.

    No split is at a feature that `partial_fit` may take values out of.
    """
    slots, code_of = features - start, np.zeros(field.n_features, dtype=np.uint8)
    is_ordered = bool(field.n_coarse_bins) or field.method in ("bins", "log")
    if is_ordered:
        last = field.n_bins + field.n_coarse_bins
        bins = np.arange(last - (field.n_coarse_bins or field.n_bins) + 1, last + 1)
        step = math.ceil(len(bins) / (_MAX_THRESHOLDS + 1))
        firsts, code_of[bins] = bins[step::step], np.arange(len(bins)) // step
        lasts = np.full(len(firsts), last)
    else:
        counts = np.bincount(slots, minlength=field.n_features)
        counts[: field.n_features - len(field.known)] = 0
        commonest = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
        firsts = lasts = commonest[counts[commonest] > 0]
        code_of[firsts] = 1 + np.arange(len(firsts))
    splits = np.stack([np.full(len(firsts), number), start + firsts, start + lasts], axis=1)
    return _FieldSplits(splits, code_of[slots], is_ordered)


class _Booster:
    """Grows trees on the sample's rows."""

    def __init__(self, fields: list[_FieldSplits], weights: Array) -> None:
        self.weights, self._fields = weights, fields
        self._codes = np.stack([field.codes for field in fields])
        self._are_ordered = np.array([field.is_ordered for field in fields])
        counts = np.array([len(field.splits) for field in fields])
        self._exists = np.arange(counts.max()) < counts[:, None]
        depth = (len(weights) // _ROWS_PER_LEAF).bit_length() - 1
        self._depth = min(max(2, depth), MAX_DEPTH, counts.sum())
        self._rng = np.random.default_rng(1)

    def grow(self, residuals: Array, n_trees: int) -> Array:
        """Each tree's splits."""
        trees = []
        for _ in range(n_trees):
            gradients = self.weights * residuals
            splits, leaves = self._grow_tree(gradients)
            steps = np.bincount(leaves, gradients) / (np.bincount(leaves, self.weights) + _L2)
            residuals = residuals - _LEARNING_RATE * steps[leaves]
            trees.append(splits)
        return np.array(trees, dtype=np.int32)

    def _grow_tree(self, gradients: Array) -> tuple[list[Array], Array]:
        """Half of the rows, and at each level half of the fields, make the trees differ."""
        rows = np.flatnonzero((self._rng.random(len(gradients)) < 0.5) & (self.weights > 0))
        nodes, is_unused, splits = np.zeros(len(gradients), np.uint8), self._exists.copy(), []
        for level in range(self._depth):
            chosen = self._rng.permutation(np.flatnonzero(is_unused.any(axis=1)))
            chosen = chosen[: math.ceil(len(chosen) / 2)]
            fields = self._codes, self._are_ordered, chosen
            shape = 2**level, is_unused.shape[1]
            gains = _measure_gains(*fields, rows, nodes, gradients, self.weights, *shape)
            place, split = divmod(int(np.where(is_unused[chosen], gains, -1).argmax()), shape[1])
            is_unused[chosen[place], split] = False
            field = self._fields[chosen[place]]
            passes = field.codes > split if field.is_ordered else field.codes == split + 1
            nodes = 2 * nodes + passes
            splits.append(field.splits[split])
        return splits, nodes


@compiled
def _measure_gains(
    codes: Array,
    are_ordered: Array,
    chosen: Array,
    rows: Array,
    nodes: Array,
    gradients: Array,
    weights: Array,
    n_nodes: int,
    n_splits: int,
) -> Array:
    """For each split of each `chosen` field, the sum of gradient^2 / weight over the new nodes."""
    gains = np.zeros((len(chosen), n_splits))
    for place, field in enumerate(chosen):
        sums = np.zeros((n_nodes, n_splits + 1, 2))
        for row in rows:
            sums[nodes[row], codes[field, row], 0] += gradients[row]
            sums[nodes[row], codes[field, row], 1] += weights[row]
        for node in range(n_nodes):
            all_gradient, all_weight = sums[node, :, 0].sum(), sums[node, :, 1].sum()
            gradient = weight = 0.0
            for split in range(n_splits - 1, -1, -1):
                gradient = are_ordered[field] * gradient + sums[node, split + 1, 0]
                weight = are_ordered[field] * weight + sums[node, split + 1, 1]
                gains[place, split] += gradient**2 / (weight + _L2)
                gains[place, split] += (all_gradient - gradient) ** 2 / (all_weight - weight + _L2)
    return gains

"""Propose the joins that are worth a trial, of the hundreds that some fields have.

A join promises a gain if a model errs alike on rows that share its value, or on those whose value
is new. So each validation row gets two terms: the mean residual of the training rows with its
value, and whether there are any. A score test asks whether they predict its own residual. Joins are
picked one by one, each for what the earlier ones leave.
"""

import math
from itertools import combinations

import numpy as np

from ffm_gpu.backends.rows import PADDING
from ffm_gpu.encoding.fields import list_features
from ffm_gpu.encoding.joins import (
    MAX_PARTS,
    find_joinable_fields,
    hash_joins,
    list_codes,
)
from ffm_gpu.encoding.lookup import group
from ffm_gpu.search.samples import Encoded
from ffm_gpu.utils.arrays import Array

_MOST_JOINS = 4
_MOST_FIELDS = 40  # Of more, only those with the most features are paired.
_N_PAIRS_KEPT, _N_PAIRS_EXTENDED = 16, 4
_PRIOR_ROWS = 2  # of the residual 0, in each value's mean
_LATER_SCORE = 2  # Where one join is beyond chance, others are likely to be real too.
_THIRD_PART_GAIN = 1.25  # A column that the other two determine changes a score only by chance.
_TINY = 1e-300
_WORK_PER_ROW = 60  # of one test

Parts = tuple[int, ...]


def propose_joins(sample: Encoded, residuals: list[Array]) -> tuple[list[tuple[str, ...]], float]:
    """The joins by name, the best first, and the work that it took to find them.

    `sample` has only the columns' fields. `residuals` are of its training and validation rows.
    """
    assert sample.encoder is not None
    names = {n: name for name, n in find_joinable_fields(sample.encoder.columns).items()}
    sizes = np.diff(sample.encoder.starts)
    fields = sorted(sorted(names, key=lambda field: -sizes[field])[:_MOST_FIELDS])
    test = _ScoreTest(sample, *residuals)
    for field in fields:  # What one field explains is no reason for a join.
        test.remove((field,))

    pairs = sorted(combinations(fields, 2), key=test.score, reverse=True)[:_N_PAIRS_KEPT]
    triples = {tuple(sorted({*pair, f})) for pair in pairs[:_N_PAIRS_EXTENDED] for f in fields}
    triples -= set(combinations(fields, 2))
    joins = [*pairs, *sorted(sorted(triples), key=test.score, reverse=True)[:_N_PAIRS_KEPT]]
    by_chance = math.sqrt(2 * math.log(test.n_tests + 1))  # the highest of so many null scores

    picked: list[Parts] = []
    while joins and len(picked) < _MOST_JOINS:
        scores = [test.score(join) / _THIRD_PART_GAIN ** (len(join) - 2) for join in joins]
        if max(scores) <= (_LATER_SCORE if picked else by_chance):
            break
        picked.append(joins.pop(int(np.argmax(scores))))
        test.remove(picked[-1])
    work = test.n_tests * (len(sample.train) + len(sample.valid)) * _WORK_PER_ROW
    return [tuple(names[field] for field in join) for join in picked], work


class _ScoreTest:
    def __init__(self, sample: Encoded, train_residuals: Array, valid_residuals: Array) -> None:
        assert sample.encoder is not None
        self._codes = list_codes(sample.encoder.columns)
        self._features = np.vstack([list_features(d.rows) for d in sample[:2]])
        self._train, self._valid = train_residuals, valid_residuals - valid_residuals.mean()
        self._kept: dict[Parts, Array] = {}
        self.n_tests = 0

    def score(self, join: Parts) -> float:
        """Give the join's score in standard errors. A mean residual counts only with its sign."""
        products = self._list_terms(join) * self._valid
        by_mean, by_novelty = (
            each.sum() / math.sqrt(_dot(each, each) + _TINY) for each in products
        )
        return math.hypot(max(by_mean, 0), by_novelty)

    def remove(self, join: Parts) -> None:
        """Leave of the validation residuals what `join` does not predict."""
        for term in self._list_terms(join):
            self._valid = self._valid - term * (
                _dot(term, self._valid) / (_dot(term, term) + _TINY)
            )

    def _list_terms(self, join: Parts) -> Array:
        """Give both terms, in the shape (2, n_valid), each with the mean 0."""
        if join not in self._kept:
            if len(self._kept) > 2 * _N_PAIRS_KEPT:
                self._kept.clear()
            self.n_tests += 1
            parts = np.array([join + (PADDING,) * (MAX_PARTS - len(join))], dtype=np.int32)
            (keys,) = hash_joins(self._features, parts, self._codes)
            firsts, values = group(keys, len(keys))
            in_train, in_valid = np.split(values, [len(self._train)])
            sums, counts = (np.bincount(in_train, w, len(firsts)) for w in (self._train, None))
            terms = np.stack([sums / (counts + _PRIOR_ROWS), counts == 0]).take(in_valid, axis=1)
            self._kept[join] = terms - terms.mean(axis=1, keepdims=True)
        return self._kept[join]


def _dot(first: Array, second: Array) -> float:
    """Give the dot product without BLAS, whose sums depend on its number of threads."""
    return float(np.einsum("i,i", first, second))

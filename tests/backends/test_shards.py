"""On every backend, the shards of a model together compute what the oracle does with it whole."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu.arrays import move
from ffm_gpu.backends import open_backend
from ffm_gpu.backends.contract import Layout, Rule, Weights
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.rows import HOLE
from tests.backends.cases import KINDS, Problem

ORACLE = open_backend("reference")
ADAGRAD = Rule("logistic", "adagrad", 5, 0.1, 0.01, linear=True, factor_floor=0.1)
SGD = Rule("squared", "sgd", 5, 0.05, 0.05, linear=True)

# (n_fields, n_factors, n_groups, n_slices): every length of vector, and groups or slices that are
# short or empty.
CUTS = [(19, 4, 1, 2), (18, 3, 1, 4), (14, 4, 3, 1), (5, 7, 4, 1), (7, 4, 2, 2), (5, 40, 2, 2)]


@pytest.fixture
def backend(device):
    backend = open_backend(device, n_jobs=2)
    with backend.activate():
        yield backend


def draw(cut, kind, n_rows, n_features=24, max_entries=25):
    """A problem whose features keep to one group each, its shards' layouts, and the homes."""
    n_fields, n_factors, n_groups, n_slices = cut
    whole = Layout(n_fields, n_features, n_factors)
    layouts = [ShardLayout.of(whole, n_groups, n_slices, r) for r in range(n_groups * n_slices)]
    problem = Problem.draw(1, whole, kind, n_rows, weighted=True, max_entries=max_entries)
    rows = problem.rows
    groups = (np.arange(n_fields) if rows.is_grid else rows.fields) // layouts[0].group_size
    at_home = rows.features // n_groups * n_groups + groups
    rows.features[...] = np.where(rows.features == HOLE, HOLE, at_home)
    return problem, layouts, np.arange(n_features + 1) % n_groups


def train_shards(backend, problem, layouts, homes, rule):
    """The first scores, then what `Problem.train` gives for one epoch."""
    _, rows, targets = problem.place(backend)
    shards = [Weights(each, *(backend.zeros(each.shape) for _ in range(2))) for each in layouts]
    for shard in shards:
        shard.table[...] = move(shard.layout.cut(problem.table, homes), backend.xp)
    first_scores = move(sum(backend.score(shard, rows) for shard in shards), np)

    order, losses = backend.shuffle(len(rows), 0), np.zeros(len(shards))
    for start in range(0, len(rows), rule.batch_size):
        batch = order[start : start + rule.batch_size]
        scores = sum(backend.score(shard, rows, batch) for shard in shards)
        for rank, shard in enumerate(shards):
            own = replace(rule, linear=rule.linear and rank == 0)
            add_up = partial(_swap_in, scores, backend.score(shard, rows, batch))
            losses[rank] += float(backend.train_shard(shard, rows, targets, batch, own, add_up))
    table, squares = np.zeros((2, *problem.layout.shape), dtype=backend.dtype)
    for shard in shards:
        shard.layout.paste(move(shard.table, np), table, homes)
        shard.layout.paste(move(shard.squares, np), squares, homes)
    return first_scores, losses, table, squares


def _swap_in(whole_scores, expected, partial_scores):
    assert_array_equal(move(partial_scores, np), move(expected, np))
    return lambda: whole_scores


def assert_agrees(backend, problem, layouts, homes, rule):
    expected = problem.score(ORACLE), *problem.train(ORACLE, rule)
    results = train_shards(backend, problem, layouts, homes, rule)
    for actual, wanted in zip(results, expected, strict=True):
        assert_allclose(actual, np.broadcast_to(wanted, actual.shape), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_shards_score_and_train_as_the_whole_model(backend, cut, kind):
    for rule in (ADAGRAD, SGD):
        assert_agrees(backend, *draw(cut, kind, 12), rule)


@pytest.mark.parametrize("kind", ["holes", "sparse"])
def test_batches_large_enough_for_every_thread(backend, kind):
    case = draw(CUTS[4], kind, 1000, n_features=900, max_entries=12)
    assert_agrees(backend, *case, replace(SGD, batch_size=900))


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_each_weight_lies_in_one_shard(cut):
    problem, layouts, homes = draw(cut, "ids", 1)
    parts = [layout.cut(problem.table, homes) for layout in layouts]
    assert sum(map(np.count_nonzero, parts)) == np.count_nonzero(problem.table)
    table = np.zeros_like(problem.table)
    for layout, part in zip(layouts, parts, strict=True):
        layout.paste(part, table, homes)
    assert_array_equal(table, problem.table)

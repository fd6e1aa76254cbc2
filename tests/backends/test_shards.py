"""On every backend, the shards of a model together compute what the oracle does with it whole."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu.backends import open_backend, reference
from ffm_gpu.backends.base import Layout, StepParams, train_unfused
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.losses import LOSSES
from ffm_gpu.optimizers import OPTIMIZERS
from ffm_gpu.utils.arrays import move
from tests.backends.cases import KINDS, Problem, allocate_weights

ORACLE = open_backend("reference")
ADAGRAD = StepParams(
    LOSSES["logistic"], OPTIMIZERS["adagrad"], 5, 0.1, 0.01, linear=True, factor_accumulator=0.1
)
SGD = StepParams(LOSSES["squared"], OPTIMIZERS["sgd"], 5, 0.05, 0.05, linear=True)

# (n_fields, n_factors, n_groups, n_slices): every length of vector, and groups or slices that are
# short or empty.
CUTS = [(19, 4, 1, 2), (18, 3, 1, 4), (14, 4, 3, 1), (5, 7, 4, 1), (7, 4, 2, 2), (5, 40, 2, 2)]
# Groups of several tiles each, which sparse rows leave mostly empty.
WIDE_CUTS = [(70, 2, 2, 2), (90, 4, 3, 2), (150, 4, 2, 1)]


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
    rows.features[...] = np.where(rows.features == PADDING, PADDING, at_home)
    return problem, layouts, np.arange(n_features + 1) % n_groups


def cut_shards(backend, problem, layouts, homes, params):
    shards = [allocate_weights(backend, each, params.optimizer.state_names) for each in layouts]
    for shard in shards:
        shard.table[...] = move(shard.layout.cut(problem.table, homes), backend.xp)
    return shards


def join_shards(shards, homes):
    """The whole table, and those of the optimiser."""
    first = shards[0]
    tables = np.zeros((len(first.tables), *first.layout.whole.shape), dtype=first.table.dtype)
    for shard in shards:
        for part, whole in zip(shard.tables.values(), tables, strict=True):
            shard.layout.paste(move(part, np), whole, homes)
    return tables


def apply_by_oracle(problem, steps, params):
    """The whole model's weights after a step for each order and its loss derivatives."""
    weights, rows, _ = problem.place(ORACLE, params.optimizer.state_names)
    for order, derivatives in steps:
        batch = [reference.get_row(rows, index) for index in order]
        gradient = np.zeros_like(weights.table)
        for row, derivative in zip(batch, derivatives, strict=True):
            reference.add_gradient(gradient, weights, row, float(derivative), params)
        reference.apply_gradient(weights, gradient, batch, params)
    return weights


def train_shards(backend, problem, layouts, homes, params):
    """The first scores, then what `Problem.train` gives for one epoch."""
    _, rows, targets = problem.place(backend)
    shards = cut_shards(backend, problem, layouts, homes, params)
    first_scores = move(sum(backend.score(shard, rows) for shard in shards), np)

    order, losses = backend.shuffle(len(rows), 0), np.zeros(len(shards))
    for start in range(0, len(rows), params.batch_size):
        batch = order[start : start + params.batch_size]
        scores = sum(backend.score(shard, rows, batch) for shard in shards)
        for rank, shard in enumerate(shards):
            own = replace(params, linear=params.linear and rank == 0)
            all_reduce = partial(_swap_in, scores, backend.score(shard, rows, batch))
            losses[rank] += float(
                train_unfused(backend, shard, rows, targets, batch, own, all_reduce)
            )
    return first_scores, losses, *join_shards(shards, homes)


def _swap_in(whole_scores, expected, partial_scores):
    assert_array_equal(move(partial_scores, np), move(expected, np))
    return lambda: whole_scores


def assert_agrees(backend, problem, layouts, homes, params):
    expected = problem.solve(params)
    results = train_shards(backend, problem, layouts, homes, params)
    for actual, wanted in zip(results, expected, strict=True):
        assert_allclose(actual, np.broadcast_to(wanted, actual.shape), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_shards_score_and_train_as_the_whole_model(backend, cut, kind):
    for params in (ADAGRAD, SGD):
        assert_agrees(backend, *draw(cut, kind, 12), params)


@pytest.mark.parametrize("optimizer", ["ftrl", "adam"])
def test_shards_carry_every_table_of_the_optimizer(backend, optimizer):
    params = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], l1=0.3)
    assert_agrees(backend, *draw((3, 4, 1, 2), "padded", 12), params)


@pytest.mark.parametrize("kind", ["padded", "sparse"])
def test_a_plain_fm_is_sharded_by_its_factors(backend, kind):
    whole = Layout(5, 24, 3, field_aware=False)
    layouts = [ShardLayout.of(whole, 1, 2, rank) for rank in range(2)]
    assert_agrees(backend, Problem.draw(1, whole, kind, 12), layouts, np.zeros(25), SGD)


@pytest.mark.parametrize("kind", ["padded", "sparse"])
def test_batches_large_enough_for_every_thread(backend, kind):
    case = draw(CUTS[4], kind, 1000, n_features=900, max_entries=12)
    assert_agrees(backend, *case, replace(SGD, batch_size=900))


@pytest.mark.parametrize("params", [ADAGRAD, SGD], ids=["adagrad", "sgd"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", CUTS + WIDE_CUTS, ids=str)
def test_cpu_shards_apply_given_derivatives_as_the_whole_model(cut, kind, params):
    backend, rng = open_backend("cpu", n_jobs=2), np.random.default_rng(0)
    problem, layouts, homes = draw(cut, kind, 12)
    steps = [(rng.integers(12, size=n), rng.normal(size=n).astype(np.float32)) for n in (9, 1, 4)]
    rows, shards = problem.rows.with_repeats(), cut_shards(backend, problem, layouts, homes, params)
    scores = sum(backend.score(shard, rows) for shard in shards)
    assert_allclose(scores, problem.score(ORACLE), rtol=2e-4, atol=2e-5)
    for shard in shards:
        own = replace(params, linear=shard.layout.holds_linear)
        for order, derivatives in steps:
            backend.apply_derivatives(shard, rows, order, derivatives.copy, own)
    expected = apply_by_oracle(problem, steps, params)
    assert_allclose(join_shards(shards, homes), [*expected.tables.values()], rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_each_weight_lies_in_one_shard(cut):
    problem, layouts, homes = draw(cut, "ids", 1)
    parts = [layout.cut(problem.table, homes) for layout in layouts]
    assert sum(map(np.count_nonzero, parts)) == np.count_nonzero(problem.table)
    table = np.zeros_like(problem.table)
    for layout, part in zip(layouts, parts, strict=True):
        layout.paste(part, table, homes)
    assert_array_equal(table, problem.table)

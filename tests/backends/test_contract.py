"""Every backend computes what the oracle does."""

from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu.backends import classes, open_backend
from ffm_gpu.backends.base import Layout, StepParams, Weights
from ffm_gpu.backends.rows import Rows
from ffm_gpu.losses import LOSSES, SoftmaxLoss
from ffm_gpu.optimizers import OPTIMIZERS
from ffm_gpu.utils.arrays import move
from tests.backends.cases import KINDS, Problem

ORACLE = open_backend("reference")
ADAGRAD = StepParams(
    LOSSES["logistic"], OPTIMIZERS["adagrad"], 8, 0.1, 0.01, linear=True, factor_accumulator=0.1
)

# Few shapes, because each one compiles kernels; between them they pad every way.
layouts = st.builds(
    lambda shape, n_features: Layout(shape[0], n_features, shape[1]),
    st.sampled_from([(1, 1), (3, 4), (4, 3), (5, 6), (9, 16)]),
    st.sampled_from([1, 7, 200]),
)
ONE_SHAPE = st.builds(Layout, st.just(3), st.sampled_from([1, 7, 200]), st.just(4))
problems = st.builds(
    Problem.draw,
    st.integers(0, 2**32),
    layouts,
    st.sampled_from(KINDS),
    st.integers(1, 30),
    st.booleans(),
)
fm_problems = st.builds(
    Problem.draw,
    st.integers(0, 2**32),
    st.builds(
        partial(Layout, field_aware=False),
        st.sampled_from([1, 5]),
        st.sampled_from([1, 7, 200]),
        st.sampled_from([3, 18]),
    ),
    st.sampled_from(KINDS),
    st.integers(1, 12),
    st.booleans(),
)
rules = st.builds(
    StepParams,
    loss=st.sampled_from([loss for loss in LOSSES.values() if loss.n_scores == 1]),
    optimizer=st.sampled_from([OPTIMIZERS["adagrad"], OPTIMIZERS["sgd"]]),
    batch_size=st.sampled_from([1, 2, 7, 64]),
    learning_rate=st.sampled_from([0.01, 0.05]),
    l2=st.sampled_from([0.0, 0.05]),
    linear=st.booleans(),
    factor_accumulator=st.sampled_from([0.01, 1.0]),
    linear_accumulator=st.sampled_from([0.5, 1.0]),
)


@pytest.fixture
def backend(device):
    backend = open_backend(device, n_jobs=2)
    with backend.activate():
        yield backend


def assert_agrees(backend, problem, params, n_epochs=2, is_fused=True):
    scores, *trained = problem.solve(params, n_epochs, is_fused)
    assert_allclose(problem.score(backend), scores, rtol=2e-5, atol=2e-5)
    results = problem.train(backend, params, n_epochs, is_fused)
    for actual, expected in zip(results, trained, strict=True):
        assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


@given(problems, rules)
def test_scores_and_training_match_the_oracle(backend, problem, params):
    assert_agrees(backend, problem, params)


@given(
    st.builds(Problem.draw, st.integers(0, 2**32), ONE_SHAPE, st.sampled_from(KINDS), st.just(9)),
    rules,
    st.sampled_from(list(OPTIMIZERS.values())),
    st.sampled_from([0.0, 0.3, 3.0]),
)
def test_every_optimizer_matches_the_oracle(backend, problem, params, optimizer, l1):
    assert_agrees(backend, problem, replace(params, optimizer=optimizer, l1=l1))


@given(fm_problems, rules)
def test_a_plain_fm_matches_the_oracle(backend, problem, params):
    assert_agrees(backend, problem, params)


@pytest.mark.parametrize(
    ("n_factors", "kind", "optimizer", "is_fused"),
    [
        (3, "padded", "adam", False),
        (3, "sparse", "ftrl", True),
        (3, "sparse", "sgd", False),
        (140, "padded", "sgd", True),
    ],
)
def test_a_plain_fm_with_long_rows(backend, n_factors, kind, optimizer, is_fused):
    layout = Layout(70, 150, n_factors, field_aware=False)
    problem = Problem.draw(1, layout, kind, 6, max_entries=140)
    params = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], batch_size=5, l1=0.1, l2=1e-3)
    assert_agrees(backend, problem, params, 1, is_fused)


def test_a_plain_fm_in_batches_large_enough_for_every_worker(backend):
    problem = Problem.draw(2, Layout(9, 5000, 3, field_aware=False), "padded", 1000, weighted=True)
    problem.rows.features[::2, 0] = 5
    assert_agrees(backend, problem, replace(ADAGRAD, batch_size=900), n_epochs=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_given_derivatives_change_only_the_features_of_the_batch(backend, optimizer):
    params = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], l1=0.5)
    problem = Problem.draw(9, Layout(3, 200, 4), "padded", 30)
    assert_agrees(backend, problem, params, is_fused=False)

    _, table, *state = problem.train(backend, params, is_fused=False)
    is_absent = ~np.isin(np.arange(201), [*problem.rows.features.ravel(), 200])
    assert_array_equal(table[is_absent], problem.table[is_absent])
    assert not any(each[is_absent].any() for each in state)


def test_ftrl_gives_the_oracles_exact_zeros(backend):
    params = replace(ADAGRAD, optimizer=OPTIMIZERS["ftrl"], l1=1.0)
    problem = Problem.draw(10, Layout(3, 40, 4), "values", 60)
    actual, expected = (problem.train(each, params, 2)[1] == 0 for each in (backend, ORACLE))
    assert_array_equal(actual, expected)
    assert 0.1 < problem.layout.factors(actual).mean() < 0.9


@pytest.mark.parametrize("n_steps", [0, 30, 700, 5000, 2**24])
def test_adam_corrects_its_moments_at_any_count_of_steps(backend, n_steps):
    params = replace(ADAGRAD, optimizer=OPTIMIZERS["adam"], factor_accumulator=1e-16)
    problem, changes = Problem.draw(12, Layout(3, 7, 4), "ids", 8), []
    for each in (backend, ORACLE):
        weights, rows, targets = problem.place(each, params.optimizer.state_names)
        weights.state["steps"][...] = n_steps
        each.train(weights, rows, targets, each.xp.arange(8), params)
        changes.append(move(weights.table, np) - problem.table)
    assert_allclose(*changes, rtol=2e-5, atol=2e-7)


@pytest.mark.parametrize("part", ["loss", "optimizer"])
def test_kernels_refuse_a_code_that_they_do_not_know(backend, part):
    unknown = copy(getattr(ADAGRAD, part))
    unknown.kernel_code = 99
    problem = Problem.draw(0, Layout(3, 7, 4), "ids", 8)
    is_oracle = backend.device == "reference"
    with nullcontext() if is_oracle else pytest.raises(NotImplementedError, match="is 99"):
        assert_agrees(backend, problem, replace(ADAGRAD, **{part: unknown}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("n_fields", "n_factors"), [(39, 4), (40, 2), (10, 5), (39, 16), (7, 70), (130, 4)]
)
def test_wide_shapes(backend, kind, n_fields, n_factors):
    problem = Problem.draw(1, Layout(n_fields, 150, n_factors), kind, 6, max_entries=2 * n_fields)
    assert_agrees(backend, problem, replace(ADAGRAD, batch_size=4), n_epochs=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["ids", "sparse"])
def test_batches_large_enough_for_every_worker(backend, kind, optimizer):
    problem = Problem.draw(2, Layout(3, 900, 4), kind, 2500, weighted=True)
    assert_agrees(
        backend, problem, replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], batch_size=1100), 1
    )


@pytest.mark.parametrize(
    ("loss", "optimizer", "field_aware"),
    [("logistic", "adagrad", True), ("poisson", "ftrl", True), ("tweedie", "adam", False)],
)
def test_an_offset_counts_as_the_bias_does(backend, loss, optimizer, field_aware):
    problem = Problem.draw(9, Layout(3, 7, 4, field_aware=field_aware), "ids", 20, weighted=True)
    params = replace(ADAGRAD, loss=LOSSES[loss], optimizer=OPTIMIZERS[optimizer], linear=False)
    assert_agrees(backend, replace(problem, offset=np.linspace(-2, 1, 20)), params)
    losses, table, *_ = replace(problem, offset=np.full(20, 0.5)).train(backend, params)
    problem.layout.bias(problem.table)[:] += 0.5
    expected_losses, expected, *_ = problem.train(ORACLE, params)
    assert_allclose(losses, expected_losses, rtol=2e-4)
    assert_allclose(table[:-1], expected[:-1], atol=2e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("kind", "n_entries", "field_aware"),
    [("padded", 2**20, True), ("sparse", 70, True), ("sparse", 70, False)],
)
def test_classes_step_as_plain_models_of_their_own(
    backend, kind, n_entries, field_aware, optimizer, monkeypatch
):
    for name in ("_ENTRIES_PER_CALL", "_GPU_ENTRIES_PER_CALL"):
        monkeypatch.setattr(classes, name, n_entries)
    params = replace(ADAGRAD, loss=SoftmaxLoss(3), optimizer=OPTIMIZERS[optimizer], l1=0.3)
    layout, names = Layout(3, 7, 4, field_aware=field_aware), params.optimizer.state_names
    problems = [Problem.draw(seed, layout, kind, 8, weighted=True) for seed in range(3)]
    plain = replace(problems[0], labels=np.arange(8.0) % 3)
    biases, order, tables = np.array([0.5, 0, -1]), np.arange(8), [p.table for p in problems]
    table = np.vstack(
        [np.stack([t[:-1] for t in tables], axis=1).reshape(21, -1), 0 * tables[0][-1]]
    )
    joint = replace(plain, layout=replace(layout, n_features=21), table=table)
    weights, rows, targets = joint.place(backend, names)
    given = move(order, backend.xp), params, move(biases, backend.xp)
    loss = classes.train_classes(backend, weights, rows, targets, *given)

    for own, bias in zip(tables, biases, strict=True):
        plain.layout.bias(own)[:] = bias
    odds = np.exp([replace(plain, table=own).score(ORACLE) for own in tables])
    shares, is_own = odds / odds.sum(axis=0), plain.labels == np.arange(3)[:, None]
    assert float(loss) == pytest.approx(-(np.log(shares) * is_own * plain.sample_weights).sum())
    for number, derivatives in enumerate((shares - is_own) * plain.sample_weights):
        own, own_rows, _ = replace(plain, table=tables[number]).place(ORACLE, names)
        ORACLE.apply_derivatives(own, own_rows, order, derivatives.copy, params)
        assert_allclose(move(weights.table, np)[number:-1:3], own.table[:-1], atol=2e-5)


def test_a_row_of_ten_thousand_entries(backend):
    problem = Problem.draw(11, Layout(3, 3000, 4), "sparse", 2, max_entries=20_000)
    assert np.diff(problem.rows.offsets).max() > 10_000
    assert_agrees(
        backend, problem, replace(ADAGRAD, optimizer=OPTIMIZERS["sgd"], l2=1e-5), n_epochs=1
    )


@pytest.mark.parametrize("field_aware", [True, False])
def test_a_large_value_does_not_cancel_its_own_field(backend, field_aware):
    rows = Rows(
        features=np.array([0, 1, 2], dtype=np.int32),
        values=np.array([1e-4, 1e4, 2e-4], dtype=np.float32),
        offsets=np.array([0, 3]),
        fields=np.zeros(3, dtype=np.int32),
    )
    layout = Layout(3, 3, 4, field_aware=field_aware)
    problem = replace(Problem.draw(3, layout, "sparse", 1), rows=rows)
    problem.layout.linear(problem.table)[:] = 0
    assert_agrees(
        backend, problem, replace(ADAGRAD, optimizer=OPTIMIZERS["sgd"], linear=False), n_epochs=1
    )


@pytest.mark.parametrize("bias", [-200.0, 200.0])
def test_extreme_scores_have_finite_losses(backend, bias):
    problem = Problem.draw(4, Layout(3, 7, 4), "ids", 8)
    problem.layout.bias(problem.table)[:] = bias
    assert_agrees(backend, problem, ADAGRAD, n_epochs=1)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_follow_the_order(backend, kind):
    problem = Problem.draw(5, Layout(3, 7, 4), kind, 9)
    assert_array_equal(problem.score(backend, [8, 0, 3, 3]), problem.score(backend)[[8, 0, 3, 3]])


@pytest.mark.parametrize("kind", KINDS)
def test_finds_the_features_of_the_chosen_rows(backend, kind):
    rows, order = Problem.draw(6, Layout(3, 40, 4), kind, 9).rows, np.array([7, 1, 2])
    found = backend.find_features(rows.moved(backend.xp), move(order, backend.xp), 40)
    assert_array_equal(move(found, np), ORACLE.find_features(rows, order, 40))


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("kind", ["values", "sparse"])
def test_normalizes_at_any_scale(backend, kind, scale):
    rows = Problem.draw(7, Layout(40, 7, 4), kind, 30, max_entries=70).rows
    rows.values.ravel()[:100] = 0
    scaled = replace(rows, values=rows.values * np.float32(scale)).moved(backend.xp)
    assert_allclose(move(backend.normalize(scaled), np), ORACLE.normalize(rows), rtol=1e-6)


@pytest.mark.parametrize("n_rows", [1, 2, 16, 17, 5000])
def test_a_key_gives_one_order_everywhere(backend, n_rows):
    order = move(backend.shuffle(n_rows, 2**64 - 5), np)
    assert_array_equal(np.sort(order), np.arange(n_rows))
    assert_array_equal(order, ORACLE.shuffle(n_rows, 2**64 - 5))


@given(layouts)
@example(Layout(5, 7, 3, field_aware=False))
def test_a_key_gives_one_start_everywhere(backend, layout):
    tables = []
    for each in (backend, ORACLE):
        weights = Weights(layout, each.zeros(layout.shape))
        each.randomize(weights, 2**63 + 9, -0.2, 0.3)
        tables.append(move(weights.table, np))
    assert_allclose(*tables, atol=1e-7)


def test_one_feature_leads_several_fields(backend):
    problem = Problem.draw(8, Layout(3, 40, 4), "padded", 900)
    problem.rows.features[::2] = 5
    assert_agrees(backend, problem, replace(ADAGRAD, batch_size=850), n_epochs=2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (70, 17, 130), (3, 1100, 65), (1, 600, 2)])
def test_a_product_is_that_of_numpy_however_its_matrices_lie(backend, shape):
    """Small integers multiply exactly. The shapes end within tiles, and within runs."""
    rng, xp = np.random.default_rng(0), backend.xp
    left, right = (rng.integers(-9, 10, size) for size in (shape[:2], shape[1:]))
    layouts = (
        lambda matrix: move(matrix, xp, backend.dtype),
        lambda matrix: move(matrix.T, xp, backend.dtype).T,
        lambda matrix: move(matrix.repeat(2, axis=1), xp, backend.dtype)[:, ::2],
    )
    out = xp.ones((len(left), right.shape[1]), dtype=backend.dtype)
    for number, place in enumerate(layouts):
        assert_array_equal(move(backend.matmul(place(left), place(right)), np), left @ right)
        backend.matmul(place(left), layouts[number - 1](right), out=out)
        assert_array_equal(move(out, np), left @ right)

"""What the CPU backend promises beyond `test_contract.py`."""

import copy
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu.backends.base import Layout, Weights, train_unfused
from ffm_gpu.backends.cpu import CpuBackend, one_hot, thin
from ffm_gpu.backends.cpu import backend as module
from ffm_gpu.backends.cpu.training import Batches
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.losses import LOSSES
from ffm_gpu.optimizers import OPTIMIZERS
from tests.backends.cases import KINDS, Problem
from tests.backends.test_contract import ADAGRAD, ORACLE, assert_agrees
from tests.backends.test_shards import apply_by_oracle

SGD = replace(ADAGRAD, optimizer=OPTIMIZERS["sgd"])


@pytest.fixture(autouse=True)
def _use_every_thread(monkeypatch):
    """Small problems would otherwise run on one."""
    monkeypatch.setattr(module, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(module, "_WORK_PER_CHUNK", 1)


def assert_same_bits(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_array_equal(actual, wanted)


@pytest.mark.parametrize("params", [ADAGRAD, SGD], ids=["adagrad", "sgd"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_threads", [1, 3, 16])
def test_any_number_of_chunks_matches_the_oracle(n_threads, kind, params):
    # The last batch has fewer rows than there are chunks.
    problem = Problem.draw(1, Layout(9, 120, 4), kind, 82, weighted=True)
    assert_agrees(CpuBackend(n_threads), problem, replace(params, batch_size=40), n_epochs=1)


@pytest.mark.parametrize("params", [ADAGRAD, SGD], ids=["adagrad", "sgd"])
@pytest.mark.parametrize(("n_fields", "n_factors"), [(64, 4), (300, 3), (40, 28)])
def test_slots_take_rows_with_few_of_many_fields(n_fields, n_factors, params, monkeypatch):
    monkeypatch.setattr(thin, "measure_batches", lambda *_: None)
    problem = Problem.draw(2, Layout(n_fields, 20, n_factors), "sparse", 20, max_entries=8)
    assert_agrees(CpuBackend(3), problem, params, n_epochs=1)


@pytest.mark.parametrize(("kind", "max_entries"), [("padded", 0), ("sparse", 4), ("sparse", 1500)])
def test_a_model_large_enough_to_be_prefetched(kind, max_entries):
    problem = Problem.draw(15, Layout(17, 70_000, 4), kind, 24, max_entries=max_entries)
    assert_agrees(CpuBackend(2), problem, replace(ADAGRAD, batch_size=12), n_epochs=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("kind", "n_fields", "n_factors"),
    [("ids", 1, 4), ("ids", 2, 16), ("padded", 4, 5), ("sparse", 90, 3), ("sparse", 60, 32)],
)
def test_thin_rows_match_the_oracle_with_the_same_bits_on_any_threads(
    kind, n_fields, n_factors, optimizer, monkeypatch
):
    monkeypatch.setattr(thin, "_THIN_SHARE", 1)
    problem = Problem.draw(5, Layout(n_fields, 25, n_factors), kind, 45, True, max_entries=9)
    params = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], batch_size=20)
    assert_agrees(backend := CpuBackend(3), problem, params, n_epochs=2)
    assert (len(backend._idle_thin), len(backend._idle_training)) == (1, 0)
    assert_same_bits(problem.train(backend, params)[1:], problem.train(CpuBackend(1), params)[1:])


def draw_one_hot(n_fields, n_factors, n_rows=45):
    """A problem in which the feature `j` lies in the field `j % n_fields`."""
    problem = Problem.draw(6, Layout(n_fields, 7 * n_fields, n_factors), "ids", n_rows, True)
    features = problem.rows.features
    features += np.arange(n_fields) - features % n_fields
    return problem


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize(
    ("n_fields", "n_factors", "optimizer"),
    [
        *((n_fields, 3, "adagrad") for n_fields in (5, 6, 7, 8)),
        *((9, 4, optimizer) for optimizer in OPTIMIZERS),
        (5, 8, "adagrad"),
        (6, 7, "sgd"),
        (5, 16, "adagrad"),
        (6, 30, "sgd"),
    ],
)
def test_one_hot_rows_match_the_oracle(n_fields, n_factors, optimizer, n_threads):
    problem, backend = draw_one_hot(n_fields, n_factors), CpuBackend(n_threads)
    assert backend._choose_one_hot_lanes(problem.layout, problem.rows)
    params = replace(ADAGRAD, optimizer=OPTIMIZERS[optimizer], batch_size=20)
    assert_agrees(backend, problem, params, n_epochs=2)
    assert_agrees(backend, problem, replace(params, linear=False, loss=LOSSES["squared"]))


@pytest.mark.parametrize("last_feature", [PADDING, 0], ids=["padding", "of another field"])
def test_one_backend_tells_one_hot_rows_from_those_that_nearly_are(last_feature):
    backend, problem = CpuBackend(1), draw_one_hot(5, 4)
    assert_agrees(backend, problem, ADAGRAD)
    problem.rows.features[0, 0], problem.rows.features[-1, -1] = 0, last_feature
    assert_agrees(backend, problem, ADAGRAD)


def test_a_long_row_among_thin_ones_is_not_saved_pair_by_pair():
    offsets = np.append(np.arange(1000), 3000)
    zeros = np.zeros(3000, np.int32)
    rows = Rows(zeros, np.ones(3000, np.float32), offsets, zeros)
    layout, order = Layout(500, 9, 4), np.arange(1000)
    assert thin.measure_batches(layout, rows, Batches(order[:-1], 999, 100), 1) == (100, 100, 0)
    assert thin.measure_batches(layout, rows, Batches(order, 1000, 100), 1) is None


def test_one_backend_serves_problems_of_changing_shape():
    backend, layout = CpuBackend(4), Layout(9, 50, 4)
    for kind, batch_size in [("ids", 2), ("sparse", 30), ("padded", 3), ("sparse", 1)]:
        problem = Problem.draw(3, layout, kind, 30)
        assert_agrees(backend, problem, replace(ADAGRAD, batch_size=batch_size), n_epochs=1)
    narrow = Rows(np.arange(18, dtype=np.int32).reshape(3, 6), unit=0.4)
    assert_agrees(backend, replace(Problem.draw(3, layout, "ids", 3), rows=narrow), ADAGRAD)
    assert_agrees(backend, Problem.draw(3, Layout(4, 90, 8), "ids", 9), ADAGRAD)


@pytest.mark.parametrize("kind", ["ids", "sparse"])
def test_the_bits_do_not_depend_on_which_threads_turn_up(monkeypatch, kind):
    problem = Problem.draw(4, Layout(9, 2000, 4), kind, 3000)
    params = replace(ADAGRAD, batch_size=200)
    expected = problem.train(CpuBackend(5), params, 2)
    assert_same_bits(problem.train(CpuBackend(5), params, 2), expected)

    monkeypatch.setattr(module, "run_threads", lambda task, n: [task(each) for each in range(n)])
    assert_same_bits(problem.train(CpuBackend(5), params, 2), expected)


@pytest.mark.parametrize("params", [ADAGRAD, SGD], ids=["adagrad", "sgd"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_fields", "n_factors"), [(9, 4), (5, 28), (70, 3)])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_given_derivatives_match_the_oracle(n_threads, n_fields, n_factors, kind, params):
    # One step takes more rows than `params.batch_size`, and some of them twice.
    backend = CpuBackend(n_threads)
    problem = Problem.draw(11, Layout(n_fields, 60, n_factors), kind, 20)
    rng = np.random.default_rng(0)
    steps = [(rng.integers(20, size=n), rng.normal(size=n).astype(np.float32)) for n in (25, 1, 2)]
    weights, rows, _ = problem.place(backend, params.optimizer.state_names)
    for order, derivatives in steps:
        backend.apply_derivatives(weights, rows, order, derivatives.copy, params)
    expected = apply_by_oracle(problem, steps, params)
    for name, table in expected.tables.items():
        assert_allclose(weights.tables[name], table, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_to_score_and_then_apply_is_the_fused_step(loss, kind):
    backend, params = CpuBackend(2), replace(ADAGRAD, loss=LOSSES[loss])
    problem = Problem.draw(12, Layout(9, 60, 4), kind, 30, weighted=True)
    weights, rows, targets = problem.place(backend)
    order = backend.shuffle(30, 0)
    total = train_unfused(
        backend, weights, rows, targets, order, params, lambda scores: scores.copy
    )
    results = total, *weights.tables.values()
    for actual, expected in zip(results, problem.train(backend, params), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_failure_to_give_derivatives_changes_nothing():
    backend, problem = CpuBackend(3), Problem.draw(13, Layout(9, 30, 4), "sparse", 20)
    weights, rows, _ = problem.place(backend)

    def fail():
        raise ConnectionError

    with pytest.raises(ConnectionError):
        backend.apply_derivatives(weights, rows, np.arange(20), fail, ADAGRAD)
    assert_array_equal(weights.table, problem.table)
    assert_agrees(backend, problem, ADAGRAD)


@pytest.mark.parametrize("kind", KINDS)
def test_gathered_batches_hold_the_rows_of_the_order(kind):
    backend, rows = CpuBackend(1), Problem.draw(14, Layout(19, 500, 4), kind, 23).rows
    order = backend.shuffle(23, 0)
    batches = backend.gather_batches(rows, order, 10)
    for part, (batch, batch_order) in zip(np.split(order, [10, 20]), batches, strict=True):
        assert_same_bits(batch.take(batch_order).entries(), rows.take(part).entries())


def test_preparing_on_threads_matches_the_oracle():
    backend, layout = CpuBackend(5), Layout(3, 23, 4)
    rows, order = Problem.draw(5, layout, "sparse", 23).rows, np.array([9, 2, 17, 4, 11, 0])
    assert_array_equal(backend.shuffle(23, 7), ORACLE.shuffle(23, 7))
    assert_allclose(backend.normalize(rows), ORACLE.normalize(rows), rtol=1e-6)
    assert_array_equal(*(each.find_features(rows, order, 23) for each in (backend, ORACLE)))
    tables = [each.zeros(layout.shape) for each in (backend, ORACLE)]
    for each, table in zip((backend, ORACLE), tables, strict=True):
        each.randomize(Weights(layout, table), 7, -1.0, 1.0)
    assert_allclose(*tables, atol=1e-7)


def test_many_callers_score_at_once():
    backend = CpuBackend(2)
    problems = [Problem.draw(seed, Layout(9, 99, 4), "sparse", 2000) for seed in range(4)] * 5
    expected = [problem.score(CpuBackend(1)) for problem in problems]
    with ThreadPoolExecutor(4) as callers:
        assert_same_bits(callers.map(lambda problem: problem.score(backend), problems), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_scores_and_trains():
    backend, problem = CpuBackend(3), Problem.draw(6, Layout(3, 7, 4), "ids", 9)
    assert_agrees(backend, problem, ADAGRAD)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=assert_agrees, args=(backend, problem, ADAGRAD), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_copy_shares_no_scratch_memory():
    backend, problem = CpuBackend(2), Problem.draw(7, Layout(3, 7, 4), "ids", 9)
    expected = problem.train(backend, ADAGRAD)
    backend = copy.deepcopy(backend)
    assert_same_bits(problem.train(backend, ADAGRAD), expected)


def test_scores_from_a_read_only_unaligned_file(tmp_path):
    backend, problem = CpuBackend(1), Problem.draw(8, Layout(9, 30, 4), "values", 9)
    (tmp_path / "table").write_bytes(bytes(8) + problem.table.tobytes())
    table = np.memmap(tmp_path / "table", np.float32, "r", offset=8, shape=problem.table.shape)
    problem.rows.features.flags.writeable = problem.rows.values.flags.writeable = False
    scores = backend.score(Weights(problem.layout, table), problem.rows)
    assert_array_equal(scores, problem.score(backend))


def test_offsets_pass_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(one_hot, "_MOST_WEIGHTS", 0)  # The small model takes the large one's path.
    small, large = Layout(3, 3, 4), Layout(3, 2**28 + 3, 4)
    problem = Problem.draw(9, small, "ids", 5)
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=large.shape)  # A sparse file.
    (tmp_path / "table").unlink()
    table[-4:] = problem.table
    weights, rows, targets = problem.place(CpuBackend(2))
    far = Weights(large, table), replace(rows, features=rows.features + 2**28)
    assert_array_equal(CpuBackend(2).score(*far), CpuBackend(2).score(weights, rows))
    for model in (far, (weights, rows)):
        CpuBackend(2).train(*model, targets, np.arange(5), SGD)
    assert_array_equal(table[-4:], weights.table)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("params", [ADAGRAD, SGD], ids=["adagrad", "sgd"])
def test_overflow_shows_in_the_loss(params, loss):
    problem = Problem.draw(10, Layout(9, 30, 4), "values", 40)
    problem.rows.values[...] *= 1e30
    losses, *_ = problem.train(CpuBackend(2), replace(params, loss=LOSSES[loss]))
    assert not np.isfinite(losses[0])


@pytest.mark.skipif(not get_host_cpu_features().get("avx512f"), reason="has no wider vectors")
def test_avx2_matches_the_oracle():
    script = """
from tests.backends.test_cpu import *
for n_factors in (4, 28):
    for kind in KINDS:
        assert_agrees(CpuBackend(1), Problem.draw(1, Layout(9, 30, n_factors), kind, 9), ADAGRAD)
assert_agrees(CpuBackend(1), draw_one_hot(9, 4), ADAGRAD)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)

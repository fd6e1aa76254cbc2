import gc
from importlib import import_module

import pytest
from distributed import Client

from ffm_gpu import FFM
from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Layout, StepParams, Weights, train_unfused
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.losses import SQUARED
from ffm_gpu.optimizers import OPTIMIZERS
from tests.backends.cases import Problem
from tests.dask.helpers import list_leftovers, start_cluster, wait_until


def _freeze_modules():
    """Keep a worker's modules out of the full collection that follows each of its shards."""
    import_module("dask.dataframe")
    import_module("ffm_gpu.dask")
    FFM(1, 1, device="cpu")  # Numba imports most of its own at the first call.
    gc.freeze()


@pytest.fixture(scope="package")
def cluster():
    """Three worker processes on loopback. They find their kernels compiled, once, on disk."""
    backend, problem = open_backend("cpu"), Problem.draw(0, Layout(2, 2, 4), "ids", 1)
    _, rows, targets = problem.place(backend)
    layout = ShardLayout.of(problem.layout, 1, 1)
    shard, rule = (
        Weights(layout, backend.zeros(layout.shape)),
        StepParams(SQUARED, OPTIMIZERS["sgd"], 1, 1, 0, True),
    )
    train_unfused(backend, shard, rows, targets, backend.shuffle(1, 0), rule)
    FFM(1, 1, device="cpu")
    with start_cluster(3) as cluster:
        with Client(cluster, set_as_default=False) as client:
            client.run(_freeze_modules)
        yield cluster


@pytest.fixture
def client(cluster):
    """Whatever a test does, the workers must be rid of it once its client has gone."""
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(3)
        yield client
    with Client(cluster, set_as_default=False) as other:
        wait_until(lambda: not list_leftovers(other))


@pytest.fixture
def workers(client):
    return sorted(client.nthreads())

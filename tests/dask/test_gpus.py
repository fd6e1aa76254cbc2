"""Workers with GPUs: emulated ones, joined by a stand-in for NCCL, and any real ones."""

import os
import signal

import pytest
from distributed import Client

from ffm_gpu import DeviceError, WorkerError
from ffm_gpu.dask import ShardedFFM
from tests.dask import nccl
from tests.dask.helpers import assert_same_model, draw_data, make_model
from tests.emulator.compiler import require_compiler

DATA = draw_data(n_rows=40)


@pytest.fixture
def make_gpu_model(client, workers, tmp_path):
    require_compiler()

    def make(**options):
        client.run(nccl.install, tmp_path, **options)
        return make_model(
            ShardedFFM, client=client, workers=workers[:2], device="cuda", batch_size=16
        )

    yield make
    client.run(nccl.uninstall, on_error="ignore")


def assert_trains_as_one_device(model):
    alone = make_model(batch_size=16)
    for each in (model, alone):
        each.fit(DATA, n_epochs=1)
    assert_same_model(model.gather("cpu"), alone)
    assert model.raw(DATA) == pytest.approx(alone.raw(DATA), abs=1e-5)


@pytest.mark.parametrize(("shares_a_gpu", "sums"), [(False, [16, 16, 8, 40]), (True, [])])
def test_nccl_adds_one_number_a_row(client, workers, make_gpu_model, shares_a_gpu, sums):
    assert_trains_as_one_device(make_gpu_model(shares_a_gpu=shares_a_gpu))
    assert client.run(lambda: nccl.sums)[workers[1]] == sums


def test_a_sum_that_waits_for_a_dead_worker_is_aborted(client, workers, make_gpu_model):
    def die_in_the_sum():
        nccl.NcclCommunicator.allReduce = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)

    model = make_gpu_model()
    client.run(die_in_the_sum, workers=[workers[1]])
    with pytest.raises(WorkerError):
        model.fit(DATA, n_epochs=1)  # The fixture `client` checks that the other has stopped.


def test_a_missing_nccl_is_named(client, make_gpu_model):
    model = make_gpu_model()
    client.run(lambda: nccl._patch.setattr(nccl, "available", False))
    with pytest.raises(DeviceError, match="dask-cuda13"):
        model.fit(DATA, n_epochs=1)


def test_one_worker_for_each_real_gpu(real_gpu):
    dask_cuda = pytest.importorskip("dask_cuda", reason="needs the extra dask-cuda12 or 13")
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with dask_cuda.LocalCUDACluster(**options) as cluster, Client(cluster) as client:
        assert_trains_as_one_device(
            make_model(ShardedFFM, client=client, device=real_gpu, batch_size=16)
        )

"""Time one and two one-thread Dask workers on ctr-39: `python -m bench.dask`. See docs/speed.md."""

import json
import os
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import psutil
from distributed import Client, LocalCluster

import ffm_gpu.dask
from bench.report import describe_hardware
from bench.synthetic import CTR_39
from bench.workloads import WORKLOADS
from ffm_gpu import FFM, Dataset, WorkerError
from ffm_gpu.dask import ShardedFFM

RESULTS = Path(__file__).parent / "results" / "dask.json"

_SIZES = len(CTR_39), sum(CTR_39)
_SETTINGS = {"device": "cpu", "n_jobs": 1, "random_state": 0}
_N_EPOCHS, _N_ROUNDS = 5, 5
_BATCH_SIZES = "auto", 65_536  # The first is 8,192 here, and the second from 4.2M rows on.


def start_cluster(n_workers: int) -> LocalCluster:
    return LocalCluster(
        n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )


def time_fit(model: FFM, train: Dataset, valid: Dataset, client: Client | None) -> dict[str, float]:
    """The first epoch also maps the optimiser's memory, and so is left out of the rate."""
    start = time.perf_counter()
    if client:
        ffm_gpu.dask.fit(client, model, train, _N_EPOCHS)
    else:
        model.fit(train, _N_EPOCHS)
    seconds = time.perf_counter() - start
    epoch_seconds = statistics.median(epoch.seconds for epoch in model.history[1:])
    logits = model.raw(valid).astype(float)
    loss = float(np.mean(np.logaddexp(0, logits) - valid.labels * logits))
    return {"rows_per_s": len(train) / epoch_seconds, "seconds": seconds, "valid_loss": loss}


def measure_round(train: Dataset, valid: Dataset) -> dict[str, dict[str, float]]:
    """Each contender once, so that a change in the machine's speed meets them all."""
    results = {"no Dask": time_fit(FFM(*_SIZES, **_SETTINGS), train, valid, None)}
    for n_workers in (1, 2):
        with start_cluster(n_workers) as cluster, Client(cluster) as client:
            ShardedFFM(1, 1, client=client, **_SETTINGS).fit(Dataset.from_ids([[0]], [1]), 1)
            idle_bytes = _measure_memory(client)
            for batch_size in _BATCH_SIZES:
                with ShardedFFM(
                    *_SIZES, client=client, batch_size=batch_size, **_SETTINGS
                ) as model:
                    figures = time_fit(model, train, valid, client)
                    figures["worker_bytes"] = _measure_memory(client) - idle_bytes
                    start = time.perf_counter()
                    model.gather("cpu")
                    figures["gather_seconds"] = time.perf_counter() - start
                results[f"{n_workers} workers, batch {batch_size}"] = figures
    return results


def measure_speed(train: Dataset, valid: Dataset) -> dict[str, Any]:
    rounds = [measure_round(train, valid) for _ in range(_N_ROUNDS)]
    medians = {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in figures}
        for name, figures in rounds[0].items()
    }

    def compare(results: dict[str, dict[str, float]], batch_size: object) -> float:
        one, two = (results[f"{n} workers, batch {batch_size}"]["rows_per_s"] for n in (1, 2))
        return round(two / one, 3)

    speedups = {size: sorted(compare(each, size) for each in rounds) for size in _BATCH_SIZES}
    return {"medians": medians, "speedups_by_batch": speedups}


def _measure_memory(client: Client) -> int:
    """The largest worker's resident bytes."""
    return max(client.run(lambda: psutil.Process().memory_info().rss).values())


def time_failure(train: Dataset) -> float:
    """From a worker's death after the first epoch to the error on the client."""
    with start_cluster(2) as cluster, Client(cluster) as client:
        victim, deaths = max(client.run(os.getpid).values()), []

        def kill(epoch: object) -> None:
            os.kill(victim, signal.SIGKILL)
            deaths.append(time.perf_counter())

        try:
            ShardedFFM(*_SIZES, client=client, **_SETTINGS).fit(train, _N_EPOCHS, callback=kill)
        except WorkerError:
            seconds = time.perf_counter() - deaths[0]
        client.wait_for_workers(2)
    return seconds


def main() -> None:
    train, valid = WORKLOADS["ctr-39"].split()
    record = {
        "hardware": describe_hardware(),
        "distributed": distributed.__version__,
        "n_rows": len(train),
        "n_epochs": _N_EPOCHS,
        **measure_speed(train, valid),
        "seconds_from_kill_to_error": time_failure(train),
    }
    text = json.dumps(record, indent=1)
    RESULTS.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()

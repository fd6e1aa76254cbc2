"""Time one and two one-thread Dask workers on ctr-39: `python -m bench.dask`. See docs/dask.md."""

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
from bench.workloads import CTR_39, WORKLOADS
from ffm_gpu import FFM, Dataset, WorkerError
from ffm_gpu.dask import ShardedFFM

RESULTS = Path(__file__).parent / "results" / "dask.json"

_SIZES = len(CTR_39), sum(CTR_39)
_SETTINGS = {"device": "cpu", "n_jobs": 1, "random_state": 0}
_N_EPOCHS, _N_ROUNDS = 4, 5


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


def measure_speed(train: Dataset, valid: Dataset) -> dict[str, Any]:
    """The contenders take turns, so that a change in the machine's speed meets them all."""
    rounds: dict[str, list[dict[str, float]]] = {}
    for _ in range(_N_ROUNDS):
        alone = time_fit(FFM(*_SIZES, **_SETTINGS), train, valid, None)
        rounds.setdefault("no Dask", []).append(alone)
        for n_workers in (1, 2):
            with start_cluster(n_workers) as cluster, Client(cluster) as client:
                idle = _measure_memory(client, train)
                with ShardedFFM(*_SIZES, client=client, **_SETTINGS) as model:
                    figures = time_fit(model, train, valid, client)
                    figures["worker_bytes"] = _measure_memory(client, train) - idle
                gathered = time_fit(FFM(*_SIZES, **_SETTINGS), train, valid, client)
            figures["seconds_with_gathering"] = gathered["seconds"]
            rounds.setdefault(f"{n_workers} of Dask's workers", []).append(figures)
    one, two = (rounds[f"{n} of Dask's workers"] for n in (1, 2))
    speedups = [b["rows_per_s"] / a["rows_per_s"] for a, b in zip(one, two, strict=True)]
    medians = {
        name: {key: statistics.median(each[key] for each in figures) for key in figures[0]}
        for name, figures in rounds.items()
    }
    return {"medians": medians, "speedup": statistics.median(speedups), "speedups": speedups}


def _measure_memory(client: Client, rows: Dataset) -> int:
    """The largest worker's resident bytes, once it has loaded its kernels."""
    small = Dataset.from_ids(rows.rows.features[:100] % 10, rows.labels[:100])
    ffm_gpu.dask.fit(client, FFM(_SIZES[0], 10, **_SETTINGS), small, 1)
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

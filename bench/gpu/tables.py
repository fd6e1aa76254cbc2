"""A default estimator on raw tables: a Criteo-sized log in Parquet files, and the flights."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from bench.gpu.tools import REHEARSAL, median_seconds, on_device
from bench.workloads import CRITEO_ROWS, WORKLOADS
from ffm_gpu import FFM, Dataset, Encoder, FFMClassifier, flights

_WORKLOAD = WORKLOADS["rows-1000" if REHEARSAL else "ctr-39"]
_N_COUNTS = 13  # The first columns of Criteo's log hold integers, and the rest hashes as text.
_ROWS_PER_FILE = 10 if REHEARSAL else 1_000_000
_WARM_UP_ROWS = 10 if REHEARSAL else 100_000
_LATE_MINUTES = 15

_new_classifier = partial(FFMClassifier, random_state=0, n_epochs=1 if REHEARSAL else None)


def measure_parquet() -> dict[str, Any]:
    """Seconds from files in the page cache to a saved estimator, in all and stage by stage."""
    with TemporaryDirectory() as folder:
        data = on_device(_WORKLOAD, CRITEO_ROWS)[0].to("cpu")
        paths, n_rows, saved = write_parquet(data, Path(folder)), len(data), Path(folder, "model")
        del data
        few = parquet.read_table(paths[0]).slice(0, _WARM_UP_ROWS)
        _new_classifier(device="cuda").fit(few.drop_columns("click"), few["click"])

        classifier, seconds = _new_classifier(device="cuda"), {}
        with _timing(seconds, "total"):
            with (
                _timing_method(seconds, "learn_encoder", Encoder, "fit_columns"),
                _timing_method(seconds, "train", FFM, "run_fit"),
            ):
                classifier.fit(paths, "click")
            with _timing(seconds, "save"):
                classifier.save(saved)
        total = seconds.pop("total")
        seconds["encode_and_build_model"] = total - sum(seconds.values())
        seconds["epochs"] = sum(epoch.seconds for epoch in classifier.history_)
        seconds["upload_and_validate"] = seconds.pop("train") - seconds["epochs"]
        return {
            "n_rows": n_rows,
            "parquet_gb": sum(path.stat().st_size for path in paths) / 1e9,
            "model_gb": saved.stat().st_size / 1e9,
            "n_fields": classifier.model_.n_fields,
            "validation_losses": [epoch.valid_loss for epoch in classifier.history_],
            "total_seconds": total,
            "seconds": seconds,
        }


def write_parquet(data: Dataset, folder: Path) -> list[Path]:
    """The raw table that these ids stand for, with its labels in the column "click"."""
    ids, n_features = data.rows.features, data.n_features
    hashes = pa.array([f"{feature * 2654435761 % 2**32:08x}" for feature in range(n_features)])

    def write(start: int) -> Path:
        rows, path = slice(start, start + _ROWS_PER_FILE), folder / f"{start:09}.parquet"
        columns = {"click": data.labels[rows].astype(np.int8)}
        for field, column in enumerate(ids[rows].T):
            columns[f"c{field}"] = column if field < _N_COUNTS else hashes.take(column)
        parquet.write_table(pa.table(columns), path)
        return path

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(write, range(0, len(data), _ROWS_PER_FILE)))


def measure_flights() -> dict[str, Any]:
    """Warm seconds on each device, from the raw table. Every tenth row is kept to test on."""
    table = csv.read_csv(flights.PATH).slice(0, 100 if REHEARSAL else None)
    labels = table["arr_delay"].to_numpy() > _LATE_MINUTES
    table, is_test = table.drop_columns("arr_delay"), np.arange(len(table)) % 10 == 0
    train, test = ((table.filter(part), labels[part]) for part in (~is_test, is_test))
    figures: dict[str, Any] = {"n_rows": len(train[0])}
    for device in ("cuda", "cpu"):
        classifier = _new_classifier(device=device)
        seconds = median_seconds(partial(classifier.fit, *train), n_runs=3)
        figures[device] = {"fit_seconds": seconds, **classifier.evaluate(*test)}
    return figures


@contextmanager
def _timing(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start


def _timing_method(seconds: dict[str, float], stage: str, owner: type, name: str) -> Any:
    """A context that times the method's last call. The encoder may fit small models first."""
    return patch.object(owner, name, _timing(seconds, stage)(getattr(owner, name)))

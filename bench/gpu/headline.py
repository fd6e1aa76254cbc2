"""The public calls on a Criteo-sized log, on the other workloads, and on small data."""

import time
from functools import partial
from typing import Any

import numpy as np

from bench.gpu.libffm_losses import N_VALID_ROWS
from bench.gpu.tools import REHEARSAL, median_seconds, on_device, rows_per_s
from bench.workloads import CRITEO_ROWS, WORKLOADS, Workload
from ffm_gpu import FFM, Dataset
from ffm_gpu.training.schedule import make_step_params
from ffm_gpu.utils.arrays import move

_CTR_39 = WORKLOADS["rows-1000" if REHEARSAL else "ctr-39"]
_HOST_ROWS = 10_000_000
_WORKLOAD_BYTES = 2**37  # of factors read in an epoch, which then takes about 0.1 s
_MAX_WORKLOAD_ROWS = 2**23  # enough for the largest automatic batch


def measure_criteo() -> dict[str, Any]:
    """ctr-39 at Criteo's size, with the default settings."""
    train, valid = on_device(_CTR_39, CRITEO_ROWS, N_VALID_ROWS)
    new_model = partial(FFM, train.n_fields, train.n_features, device="cuda", random_state=0)
    new_model().fit(valid, n_epochs=1, eval_set=valid)  # Compiles the kernels.

    model = new_model()
    start = time.perf_counter()
    model.fit(train, eval_set=valid, max_epochs=2 if REHEARSAL else 20)
    figures = {
        "n_rows": len(train),
        "batch_size": make_step_params(model.settings, len(train)).batch_size,
        "fit_seconds": time.perf_counter() - start,
        "epoch_seconds": [epoch.seconds for epoch in model.history],
        "train_rows_per_s": rows_per_s(model, train),
        "predict_rows_per_s": len(train) / median_seconds(partial(model.predict, train)),
        "validation_loss": model.history[model.best_epoch - 1].valid_loss,
        "validation_losses": [epoch.valid_loss for epoch in model.history],
    }

    ids, labels = (move(array[:_HOST_ROWS], np) for array in (train.rows.features, train.labels))
    seconds = median_seconds(lambda: model.predict(Dataset.from_ids(ids)), n_runs=3)
    figures["numpy_predict_rows_per_s"] = len(ids) / seconds
    seconds = median_seconds(lambda: model.fit(Dataset.from_ids(ids, labels), 1), n_runs=1)
    figures["numpy_one_epoch_rows_per_s"] = len(ids) / seconds

    figures["one_epoch_fit_seconds"] = median_seconds(lambda: new_model().fit(train, 1), n_runs=1)
    model = new_model(deterministic=True)
    model.fit(train, n_epochs=2)
    figures["deterministic_train_rows_per_s"] = rows_per_s(model, train)
    return figures


def measure_workloads() -> dict[str, Any]:
    """Rows, and useful bytes of factors, a second."""
    names = ["real-missing"] if REHEARSAL else [n for n, w in WORKLOADS.items() if w.n_rows > 10**4]
    return {name: _measure_workload(WORKLOADS[name]) for name in names if WORKLOADS[name].log}


def measure_variants() -> dict[str, Any]:
    """The other optimisers and a plain FM, beside the default, on ctr-39."""
    variants = {name: {"optimizer": name} for name in ("adagrad", "ftrl", "adam")}
    variants["fm"] = {"field_aware": False}
    data, figures = on_device(_CTR_39, _MAX_WORKLOAD_ROWS)[0], {}
    for name, settings in variants.items():
        model = FFM(data.n_fields, data.n_features, device="cuda", random_state=0, **settings)
        loss = model.fit(data, n_epochs=3)
        figures[name] = {
            "train_loss": loss,
            "train_rows_per_s": rows_per_s(model, data),
            "predict_rows_per_s": len(data) / median_seconds(partial(model.predict, data)),
        }
    return figures


def _measure_workload(workload: Workload) -> dict[str, float]:
    n_bytes = workload.bytes_per_row
    data = on_device(workload, min(_MAX_WORKLOAD_ROWS, int(_WORKLOAD_BYTES / n_bytes)), 1)[0]
    sizes = (data.n_fields, data.n_features, workload.n_factors)
    model = FFM(*sizes, device="cuda", random_state=0)
    model.fit(data, n_epochs=3)
    train_rate = rows_per_s(model, data)
    predict_rate = len(data) / median_seconds(partial(model.predict, data), n_runs=3)
    return {
        "n_rows": len(data),
        "train_rows_per_s": train_rate,
        "predict_rows_per_s": predict_rate,
        "train_gb_per_s": train_rate * n_bytes / 1e9,
        "predict_gb_per_s": predict_rate * n_bytes / 1e9,
    }


def measure_small_data() -> dict[str, Any]:
    """Warm seconds to build and fit a model, and to predict, from host memory."""
    cases = {"ctr-39": 100_000, "fields-10": 100_000, "flights": None, "rows-1000": 1_000}
    figures = {}
    for name, n_rows in ({"rows-1000": 20} if REHEARSAL else cases).items():
        data = WORKLOADS[name].split(n_rows)[0]
        figures[name] = {each: _time_small_fit(data, each) for each in ("auto", "cuda", "cpu")}
    return figures


def _time_small_fit(data: Dataset, device: str) -> dict[str, float]:
    def fit() -> FFM:
        model = FFM.for_data(data, device=device, random_state=0)
        model.fit(data)
        return model

    return {"fit": median_seconds(fit), "predict": median_seconds(partial(fit().predict, data))}

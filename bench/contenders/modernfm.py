"""modern-fm, through its scikit-learn estimator."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from modern_fm import FFMClassifier
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from bench.trial import Figures, Trial, time_call
from ffm_gpu import Dataset
from ffm_gpu.metrics import log_loss

_BACKENDS = {"cpu": "rust_cpu", "cuda": "cuda"}
_BATCH_SIZES = {"cpu": (256, 4_096), "cuda": (2_048, 16_384)}
_LEARNING_RATE = 0.05


def measure(device: str, trial: Trial) -> Iterator[Figures]:
    """Each batch size. `fit` reports no epochs, so the time of a fit to two rows is taken off."""
    train, valid = trial.datasets()
    # Only the features in use get a column, which keeps modern-fm's float64 tables small.
    field_of = np.full(max(train.n_features, valid.n_features), -1)
    for _, fields, features, _ in (train.rows.entries(), valid.rows.entries()):
        field_of[features] = fields
    field_ids = field_of[field_of >= 0]
    matrix, valid_matrix = (_matrix(data, field_of >= 0) for data in (train, valid))

    def time_fit(model: FFMClassifier, rows: csr_matrix, labels: Any) -> float:
        start = time.perf_counter()
        model.fit(rows, labels, field_ids=field_ids)
        return time.perf_counter() - start

    for batch_size in _BATCH_SIZES[device]:
        model = FFMClassifier(
            n_factors=trial.workload.n_factors,
            learning_rate=_LEARNING_RATE,
            max_iter=trial.n_epochs,
            batch_size=batch_size,
            dtype="float64",  # What it computes in: float32 would be converted at each call.
            backend=_BACKENDS[device],
            n_jobs=trial.n_threads,
            random_state=0,
        )
        setup = min(time_fit(model, matrix[:2], [False, True]) for _ in range(2))
        seconds = time_fit(model, matrix, train.labels > 0) - setup
        scoring = time_call(lambda model=model: model.decision_function(valid_matrix))
        yield Figures(
            setting=f"batch {batch_size}",
            train_rows_per_s=len(train) * trial.n_epochs / seconds,
            score_rows_per_s=len(valid) / scoring,
            loss=log_loss(valid.labels, model.predict_proba(valid_matrix)[:, 1]),
        )


def _matrix(data: Dataset, seen: np.ndarray) -> csr_matrix:
    """Rows of unit length, as the other contenders make them."""
    offsets, _, features, values = data.rows.entries()
    matrix = csr_matrix((values.astype(np.float64), features, offsets), (len(data), len(seen)))
    matrix = normalize(matrix)[:, seen]
    matrix.sum_duplicates()
    return matrix

"""Compile the CPU code now and keep it on disk, as a step in building an image.

It does each usual job once, on a few made-up rows. See docs/serving.md.
"""

import time
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ffm_gpu
from ffm_gpu.data.libffm.writer import writing_numbers
from ffm_gpu.utils.jit import get_processor

_N_ROWS, _N_IDS = 600, 100


def add_arguments(command: ArgumentParser) -> None:
    """Add none: this command has only the flags that all share."""


def run(options: Namespace) -> None:
    start = time.perf_counter()
    ids = np.random.default_rng(0).integers(_N_IDS, size=(_N_ROWS, 6))
    labels = (ids[:, 0] > ids[:, 1]).astype(int)
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        _use_ids(ids, labels, Path(folder))
        _use_table(ids, labels, Path(folder))
        _use_log(ids, Path(folder))
        _use_csv(Path(folder))
    print(f"Compiled for the processor {get_processor()} in {time.perf_counter() - start:.0f} s.")


def _use_ids(ids: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    one_hot = ids + _N_IDS * np.arange(ids.shape[1])
    kinds = (one_hot, 1, (4, 8, 16)), (ids, ids / 7, (4, 8)), (ids[:, :2], 1, (4, 16))
    for features, values, factor_counts in kinds:  # Each kind and count has its own loop.
        data = ffm_gpu.Dataset.from_ids(features, labels, values=values * np.ones(features.shape))
        ffm_gpu.write_libffm(data, folder / "rows")
        rows = ffm_gpu.Files(folder / "rows")
        for n_factors in factor_counts:
            model = ffm_gpu.FFM.for_data(rows, n_factors=n_factors, device="cpu", n_jobs=1)
            model.fit(rows, n_epochs=1)
            model.predict(rows)


def _use_table(ids: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    import pyarrow as pa  # The other commands start sooner without it.

    columns = {
        "count": ids[:, 0],
        "rank": np.frombuffer(ids[:, 5].tobytes(), ids.dtype),  # read-only, as in pandas
        "price": ids[:, 1] / 7,
        "site": [f"s{number % 9}" for number in ids[:, 2]],
        "tags": [["a", f"t{number % 9}"] for number in ids[:, 3]],
        "time": ids[:, 4].astype("datetime64[D]"),
    }
    table, path = pa.table(columns), folder / "model"
    searched = ffm_gpu.FFMClassifier(device="cpu", random_state=0, search=30, max_epochs=2)
    searched.fit(table, labels).partial_fit(table, labels).partial_fit(table, labels)
    # Rows of plain categories take other code than those of the whole table.
    for rows in (table, pa.table({"site": columns["site"], "count": columns["site"]})):
        for n_crosses in (0, 1):
            model = ffm_gpu.FFMClassifier(
                joins=[("site", "count")], n_crosses=n_crosses, n_epochs=1, device="cpu"
            )
            model.fit(rows, labels).save(path)
            ffm_gpu.explain(model, rows)
            scorer, (record,) = ffm_gpu.Scorer(path), rows[:1].to_pylist()
            scorer.predict(record)
            scorer.rank({"site": record["site"]}, rows.drop_columns("site"))
            scorer.predict_many(rows)
            scorer.predict_many(rows.to_pylist())


def _use_csv(folder: Path) -> None:
    """Quoted cells, so many that they are hashed, and predictions as `predict` writes them."""
    (path := folder / "rows.csv").write_text("site,y\n" + '"1",0\n"2",1\n' * 2500)
    model = ffm_gpu.FFMRegressor(n_epochs=1, device="cpu").fit(path, "y")
    with writing_numbers(folder / "predictions") as write:
        write(model.predict(path))


def _use_log(ids: np.ndarray, folder: Path) -> None:
    model = ffm_gpu.FFMRecommender(max_epochs=1, device="cpu")
    model.fit({"user_id": ids[:, 0], "item_id": ids[:, 1]}).save(folder / "model")
    ffm_gpu.Scorer(folder / "model").recommend([0])

"""Time the way from raw rows to a model and to predictions: `python -m bench.raw_rows`.

Each ratio has the CPU seconds of one thread, in the best of a few rounds that take all measures
in turn. The scaling, the command line and the peers have the seconds of the clock.
"""

import json
import math
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from bench import process
from bench.report import describe_hardware
from bench.workloads import CTR_39, WORKLOADS
from ffm_gpu import FFMClassifier
from ffm_gpu.utils.threads import count_threads

RESULTS = Path(__file__).parent / "results" / "raw_rows.json"

_LABEL = "label"
_N_ROUNDS, _N_UPDATES = 2, 30
_MANY_THREADS = 16  # The main thread then does next to none of the shared work.
_PEER_ROWS, _N_TREES = 200_000, 100


def make_ctr_39(n_rows: int) -> pa.Table:
    """Give ctr-39's rows with each id as eight hexadecimal digits."""
    data, _ = WORKLOADS["ctr-39"].split(n_rows)
    words = pa.array([f"{id * 2654435761 % 2**32:08x}" for id in range(sum(CTR_39))])
    columns = {f"C{n}": words.take(ids.copy()) for n, ids in enumerate(data.rows.features.T)}
    return pa.table(columns | {_LABEL: data.labels.astype(np.int8)})


def seconds(call: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    call()
    return clock() - start


def make_model(n_jobs: int = 1, **params: Any) -> FFMClassifier:
    pa.set_cpu_count(n_jobs)
    return FFMClassifier(n_jobs=n_jobs, device="cpu", random_state=0, **params)


def time_fit(rows: Any, n_jobs: int = 1) -> tuple[FFMClassifier, np.ndarray, np.ndarray]:
    """Fit two epochs. Give the model, the second epoch's seconds, and those outside both.

    Seconds are those of the process, of the main thread, and of the clock.
    """
    moments = []

    def note(*_: object) -> None:
        moments.append([time.process_time(), time.thread_time(), time.perf_counter()])

    model = make_model(n_jobs, n_epochs=2, callbacks=[note])
    note()
    model.fit(rows, _LABEL)
    note()
    start, first, second, end = np.array(moments)
    return model, second - first, end - start - 2 * (second - first)


def time_round(table: pa.Table, folder: Path) -> dict[str, float]:
    frame, path, text = table.to_pandas(), folder / "rows.parquet", folder / "rows.csv"
    model, epoch, outside = time_fit(path)
    encoded = model.encode(table)
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(table.column_names, pa.string()))
    return {
        "epoch": epoch[0],
        "fit_from_parquet": outside[0],
        "fit_from_csv": time_fit(text)[2][0],
        "fit_from_frame": time_fit(frame)[2][0],
        "arrow_reads_csv": seconds(lambda: csv.read_csv(text, convert_options=as_text)),
        "score_encoded": seconds(lambda: model.model_.predict(encoded)),
        "predict_from_parquet": seconds(lambda: model.predict_proba(path)),
        "predict_from_frame": seconds(lambda: model.predict_proba(frame)),
    }


def time_threads(path: Path) -> dict[str, Any]:
    """Time a fit outside its epochs on more threads, and find the share of the main thread."""
    counts = sorted({1, 2, count_threads(None)})
    by_count = {n: min(time_fit(path, n)[2][2] for _ in range(_N_ROUNDS)) for n in counts}
    total, main, _ = time_fit(path, _MANY_THREADS)[2]
    return {
        "seconds": by_count,
        "two_over_one": by_count[1] / by_count[2],
        "serial_share": main / total,
    }


def time_commands(folder: Path) -> dict[str, float]:
    commands = {
        "train": ["train", "--label", _LABEL, "-t", 1, "rows.parquet", "model"],
        "predict": ["predict", "rows.parquet", "model", "predictions"],
    }
    return {
        name: process.run([sys.executable, "-m", "ffm_gpu", *words], folder, math.inf)
        .checked()
        .seconds
        for name, words in commands.items()
    }


def time_updates(table: pa.Table) -> dict[int, float]:
    """Give the median milliseconds of a `partial_fit` of 10 rows and of 1,000."""
    n_first = min(len(table) // 2, 100_000)
    model, later = make_model(n_epochs=1).fit(table[:n_first], _LABEL), table[n_first:]

    def time_update(start: int, size: int) -> float:
        return seconds(lambda: model.partial_fit(later[start : start + size], _LABEL))

    return {
        size: 1e3
        * np.median([time_update(n, size) for n in range(0, len(later), size)[:_N_UPDATES]])
        for size in (10, 1000)
    }


def time_peers(table: pa.Table, path: Path) -> dict[str, float]:
    """Time each library from a Parquet file to a model, on one thread, with no search.

    Ours stops early. The boosters grow LightGBM's default count of trees, a tenth of CatBoost's.
    """
    parquet.write_table(table[:_PEER_ROWS], path)

    def read(kind: str) -> tuple[Any, Any, list[str]]:
        frame = parquet.read_table(path).to_pandas()
        labels, texts = frame.pop(_LABEL), list(frame.select_dtypes(["object", "string"]))
        times = dict.fromkeys(frame.select_dtypes("datetime"), "int64")
        frame = frame.fillna(dict.fromkeys(texts, ""))
        return frame.astype(dict.fromkeys(texts, kind) | times), labels, texts

    def fit_lightgbm() -> None:
        import lightgbm

        options = {"objective": "binary", "num_threads": 1, "verbose": -1}
        lightgbm.train(options, lightgbm.Dataset(*read("category")[:2]), _N_TREES)

    def fit_catboost() -> None:
        import catboost

        model = catboost.CatBoostClassifier(_N_TREES, thread_count=1, allow_writing_files=False)
        model.fit(*read("category"), verbose=False)

    fits = {
        "ffm_gpu": lambda: make_model(search=False).fit(path, _LABEL),
        "LightGBM": fit_lightgbm,
        "CatBoost": fit_catboost,
    }
    return {"n_rows": min(len(table), _PEER_ROWS)} | {
        name: seconds(fit, time.perf_counter) for name, fit in fits.items()
    }


def measure(table: pa.Table, folder: Path, only_ratios: bool = False) -> dict[str, Any]:
    parquet.write_table(table, folder / "rows.parquet")
    try:
        csv.write_csv(table, folder / "rows.csv", csv.WriteOptions(quoting_style="none"))
    except pa.ArrowInvalid:  # Arrow quotes all text or none.
        csv.write_csv(table, folder / "rows.csv")
    time_fit(table[:60_000])[0].predict_proba(table[:60_000])  # It loads the compiled code.
    rounds = [time_round(table, folder) for _ in range(_N_ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in rounds[0]}
    ratios = {
        "fit_from_parquet": best["fit_from_parquet"] / best["epoch"],
        "fit_from_csv": (best["fit_from_csv"] - best["arrow_reads_csv"]) / best["epoch"],
        "fit_from_frame": best["fit_from_frame"] / best["epoch"],
        "predict_from_parquet": best["predict_from_parquet"] / best["score_encoded"],
        "predict_from_frame": best["predict_from_frame"] / best["score_encoded"],
    }
    record = {"shape": table.shape, "cpu_seconds": best, "ratios": ratios}
    if only_ratios:
        return record
    return record | {
        "threads": time_threads(folder / "rows.parquet"),
        "command_seconds": time_commands(folder),
        "update_ms": time_updates(table),
        "file_to_model_seconds": time_peers(table, folder / "head.parquet"),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, help=f"Parquet files with a {_LABEL!r}")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of ctr-39; 0 for none")
    parser.add_argument("--only-ratios", action="store_true")
    parser.add_argument("--output", type=Path, default=RESULTS)
    options, record = parser.parse_args(), {"hardware": describe_hardware()}
    for log in [None] * bool(options.rows) + options.logs:
        table = parquet.read_table(log) if log else make_ctr_39(options.rows)
        table = table.select([name for name in table.column_names if name != "split"])
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            record[log.stem if log else "ctr-39"] = measure(
                table, Path(folder), options.only_ratios
            )
    rounded = json.loads(json.dumps(record), parse_float=lambda text: round(float(text), 3))
    options.output.write_text(text := json.dumps(rounded, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main()

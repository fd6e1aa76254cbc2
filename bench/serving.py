"""Time `Scorer`, and measure the exports: `python -m bench.serving`. See docs/speed.md."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from bench import process
from bench.report import describe_hardware
from bench.synthetic import CTR_39
from bench.workloads import WORKLOADS
from ffm_gpu import FFM, Dataset, FFMClassifier, Scorer, load, metrics
from ffm_gpu.flights import split_flights

RESULTS = Path(__file__).parent / "results" / "serving.json"

_N_ROWS, _N_REQUESTS, _N_CALLS = 300_000, 5_000, 1_000_000
_N_COUNTS = 13  # ctr-39's first fields
_N_CANDIDATES, _N_CONTEXT_FIELDS, _TOP_K = 1_000, 30, 10
_N_CATALOGUE, _GIGABYTE_FEATURES = 1_000_000, 1_600_000
_SECONDS_PER_FIGURE = 0.3
_PRECISIONS = ("float32", "float16")


def microseconds(call: Callable[[Any], object], arguments: Sequence[Any]) -> float:
    """The mean time of a call, in the best of several passes over `arguments`."""
    passes: list[float] = []
    while len(passes) < 3 or sum(passes) < _SECONDS_PER_FIGURE:
        start = time.perf_counter()
        for argument in arguments:
            call(argument)
        passes.append(time.perf_counter() - start)
    return round(min(passes) / len(arguments) * 1e6, 1)


def as_table(ids: np.ndarray) -> pa.Table:
    """ctr-39's rows as Criteo's log spells them: integer counts, then hexadecimal categories."""
    words = np.array([f"{id * 2654435761 % 2**32:08x}" for id in range(sum(CTR_39))], dtype=object)
    counts = {f"I{field}": ids[:, field] for field in range(_N_COUNTS)}
    categories = {f"C{field}": words[ids[:, field]] for field in range(_N_COUNTS, len(CTR_39))}
    return pa.table(counts | categories)


def time_opening(folder: Path) -> dict[str, float]:
    """A 1 GB estimator, with a vocabulary and a key for each feature."""
    ids = np.arange(_GIGABYTE_FEATURES // len(CTR_39))
    table = {f"C{field}": ids for field in range(len(CTR_39))}
    roles = dict.fromkeys(table, "category")
    model = FFMClassifier(roles=roles, min_count=1, n_epochs=1, optimizer="sgd", device="cpu")
    model.fit(table, ids % 2).save(path := folder / "gigabyte", serving="float32")
    return {
        "megabytes": round(path.stat().st_size / 1e6),
        "open_us": microseconds(Scorer, [path]),
        "open_and_verify_us": microseconds(lambda path: Scorer(path, verify=True), [path]),
    }


def time_ids(path: Path, ids: np.ndarray) -> dict[str, float]:
    scorer, model = Scorer(path), load(path, "cpu", n_jobs=1)
    requests = []
    for rows in np.split(ids[: 20 * _N_CANDIDATES], 20):
        context, items = rows[0, :_N_CONTEXT_FIELDS], rows[:, _N_CONTEXT_FIELDS:].copy()
        joined = np.hstack([np.tile(context, (len(items), 1)), items])
        requests.append((context, items, joined))

    def score_joined(request: Any) -> Any:
        return model.predict(Dataset.from_ids(request[2]))

    best, scores = scorer.rank(*requests[0][:2])
    return {
        "predict_us": microseconds(scorer.predict, ids[:_N_REQUESTS].tolist()),
        "rank_us": microseconds(lambda request: scorer.rank(*request[:2], _TOP_K), requests),
        "model_rank_us": microseconds(lambda request: model.rank(*request[:2], _TOP_K), requests),
        "joined_us": microseconds(lambda request: scorer.predict_many(request[2]), requests),
        "model_joined_us": microseconds(score_joined, requests),
        "largest_difference": float(abs(scores - score_joined(requests[0])[best]).max()),
    }


def time_records(path: Path, table: pa.Table) -> dict[str, float]:
    scorer, records = Scorer(path), table[:_N_REQUESTS].to_pylist()
    shared = table.column_names[:_N_CONTEXT_FIELDS]
    contexts, items = table.select(shared)[:20].to_pylist(), table[:_N_CANDIDATES].drop(shared)
    encoded = scorer.encode(items)
    odd = [record | {"C20": b"bytes", "I1": Decimal(7), "I2": "unknown"} for record in records]
    return {
        "predict_us": microseconds(scorer.predict, records),
        "predict_odd_value_us": microseconds(scorer.predict, odd),
        "rank_table_us": microseconds(lambda c: scorer.rank(c, items, _TOP_K), contexts),
        "rank_encoded_us": microseconds(lambda c: scorer.rank(c, encoded, _TOP_K), contexts),
    }


def measure_growth(path: Path, records: list[dict[str, Any]]) -> dict[str, int]:
    """The process's own resident memory, which leaves out the mapped file, over a million calls."""
    scorer = Scorer(path)

    def serve(n_calls: int) -> int:
        for call in range(n_calls):
            scorer.predict(records[call % len(records)])
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    before = serve(1_000)
    return {"n_calls": _N_CALLS, "growth_bytes": serve(_N_CALLS) - before}


def run_afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, whose memory owes nothing to training."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_first_answer(path: Path, record: dict[str, Any]) -> dict[str, float]:
    """A new process, to its first answer and its end: with no compiled code, and then with it."""
    command = (
        sys.executable,
        "-c",
        f"import ffm_gpu; ffm_gpu.Scorer({str(path)!r}).predict({record})",
    )
    cache = {"NUMBA_CACHE_DIR": str(path.with_suffix(".cache"))}
    runs = (process.run(command, path.parent, math.inf, cache).checked() for _ in range(2))
    return {state: round(run.seconds, 2) for state, run in zip(("cold", "warm"), runs, strict=True)}


def time_threads(path: Path, ids: np.ndarray, n_threads: int) -> float:
    """Twelve calls of `predict_many`, shared between threads."""
    scorer = Scorer(path)
    with ThreadPoolExecutor(n_threads) as pool:
        batches = np.array_split(ids, 12)
        return microseconds(lambda batches: [*pool.map(scorer.predict_many, batches)], [batches])


def time_catalogue(path: Path, ids: np.ndarray) -> dict[str, Any]:
    """`FFM.rank` on a million candidates that lie on its device, a GPU if there is one."""
    model, items = load(path), np.resize(ids, (_N_CATALOGUE, ids.shape[1]))[:, _N_CONTEXT_FIELDS:]
    items = Dataset.from_ids(items).to(model.device).rows.features

    def rank(context: np.ndarray) -> list[int]:
        return model.rank(context, items, _TOP_K).indices.tolist()

    return {"device": model.device, "rank_us": microseconds(rank, ids[:1, :_N_CONTEXT_FIELDS])}


def measure_exports(model: Any, rows: Any, labels: Any, stem: Path) -> dict[str, Any]:
    """Save `model` as `stem.float32` and `stem.float16`, and score held-out rows with each."""
    sizes = getattr(model, "model_", model)
    record: dict[str, Any] = {
        "libffm_bytes": 8 * sizes.n_features * sizes.n_fields * sizes.n_factors
    }
    predictions = []
    for precision in _PRECISIONS:
        model.save(path := stem.with_suffix(f".{precision}"), serving=precision)
        predictions.append(Scorer(path).predict_many(rows))
        loss = metrics.measure(labels, predictions[-1], None, True)["log_loss"]
        record[precision] = {"bytes": path.stat().st_size, "log_loss": loss}
    return record | {"largest_difference": float(np.ptp(predictions, axis=0).max())}


def measure(folder: Path) -> dict[str, Any]:
    train, valid = WORKLOADS["ctr-39"].split(_N_ROWS)
    ids, table = valid.rows.features, as_table(valid.rows.features)
    model = FFM(len(CTR_39), sum(CTR_39), device="cpu", random_state=0)
    model.fit(train, n_epochs=2)
    exports = {"ctr-39": measure_exports(model, valid, valid.labels, folder / "ids")}

    estimator = FFMClassifier(n_epochs=1, min_count=2, device="cpu", random_state=0)
    estimator.fit(as_table(train.rows.features), train.labels)
    exports["ctr-39 as a table"] = measure_exports(estimator, table, valid.labels, folder / "raw")

    joins = [("C20", "C21"), ("C22", "C23"), ("C24", "I1"), ("C25", "C26", "I2")]
    estimator.set_params(joins=joins, n_crosses=16, n_factors=16)
    estimator.fit(as_table(train.rows.features[:50_000]), train.labels[:50_000])
    estimator.save(folder / "searched", serving="float32")

    train, valid, test = split_flights()
    estimator = FFMClassifier(search=False, device="cpu", random_state=0).fit(
        *train, eval_set=valid
    )
    exports["flights"] = measure_exports(estimator, *test, folder / "flights")
    return {
        "hardware": describe_hardware(),
        "exports": exports,
        "ids": {name: time_ids(folder / f"ids.{name}", ids) for name in _PRECISIONS},
        "records": {name: time_records(folder / f"raw.{name}", table) for name in _PRECISIONS},
        "records_with_joins_and_crosses": time_records(folder / "searched", table),
        "catalogue": time_catalogue(folder / "ids.float32", ids),
        "threads_us": {n: time_threads(folder / "ids.float32", ids, n) for n in (1, 2)},
        "memory": run_afresh(measure_growth, folder / "raw.float32", table[:100].to_pylist()),
        "opening": time_opening(folder),
        "first_answer_s": time_first_answer(folder / "raw.float32", table[:1].to_pylist()[0]),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps(measure(Path(folder)), indent=1)
    RESULTS.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()

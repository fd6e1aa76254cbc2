"""Compare `FFMRecommender` with implicit's ALS and LightFM's WARP, on one thread.

It needs `pip install implicit lightfm-next`, and a folder with the logs as Parquet files. The peers
are tuned on the validation rows, unless the record has their parameters already. Then all train on
the training and validation rows, and are measured on the test rows. Times are CPU seconds. The
peers take no times, so only "ours_with_time" gets them. The part "weights" runs on a log with a
column "weight", such as lastfm's counts of plays.
"""

import argparse
import json
import pickle
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from bench.recommend import peers
from bench.recommend.logs import COLUMNS, LISTS, TOP_K, Task, read_tasks
from bench.report import describe_hardware
from ffm_gpu import FFMRecommender

_RECORD = Path(__file__).parents[1] / "results" / "recommend.json"
_MOST_EPOCHS = 12  # to reach WARP's best in
_N_DRAWS = 5  # of the items that a new user brings


def fit_ours(task: Task, uses_columns: bool, uses_time: bool = False, **params: Any) -> Any:
    tables = (task.users, task.items) if uses_columns else ()
    names = {name for table in tables for name in table.columns} - {"user", "item"}
    roles = {name: "list: " if name in LISTS else "category" for name in names}
    model = FFMRecommender("user", "item", roles=roles, device="cpu", n_jobs=1, random_state=0)
    log = task.train[["user", "item", *["time"] * uses_time, *["weight"] * ("weight" in params)]]
    return model.set_params(**params).fit(log, *tables)


def run_ours(task: Task, *options: bool, **params: Any) -> dict[str, Any]:
    """The seconds are those of the whole `fit`, from the raw tables."""
    start = process_time()
    model = fit_ours(task, *options, **params)
    seconds = process_time() - start
    ndcg = task.measure(model.user_vectors(task.users), model.item_vectors(task.items))
    return {"ndcg": ndcg, "seconds": seconds, "params": model.best_params_}


def race(task: Task, uses_columns: bool, trace: list[dict[str, float]]) -> dict[str, Any] | None:
    """Our shortest fit, with the default parameters, that reaches the best NDCG in `trace`."""
    goal = max(point["ndcg"] for point in trace)
    runs = (run_ours(task, uses_columns, n_epochs=n) for n in range(1, _MOST_EPOCHS + 1))
    return next((run for run in runs if run["ndcg"] >= goal), None)


def time_top(task: Task) -> dict[str, float]:
    """The least of some runs in turn. Both have vectors of 64 numbers, and leave out seen items."""
    ours = fit_ours(task, False, n_factors=63, n_epochs=1)
    known = ours.user_ids_
    matrix = task.to_matrix(task.train)[known][:, ours.item_ids_]
    als = peers.AlternatingLeastSquares(64, num_threads=1)
    als.user_factors, als.item_factors = ours.user_vectors(), ours.item_vectors()
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: ours.recommend(known, TOP_K),
        "implicit": lambda: als.recommend(np.arange(len(known)), matrix, TOP_K),
    }
    seconds = dict.fromkeys(calls, np.inf)
    for name, call in [*calls.items()] * 3:
        start = process_time()
        call()
        seconds[name] = min(seconds[name], process_time() - start)
    return seconds


def compare_ids(task: Task, tuned: dict[str, Any]) -> dict[str, Any]:
    start = process_time()
    als = peers.fit_als(task, **tuned["als"])
    seconds = process_time() - start
    trace = list(peers.trace_warp(task, False, **tuned["ids"]))
    return {
        "als": {"ndcg": task.measure(als.user_factors, als.item_factors), "seconds": seconds},
        "warp": trace,
        "ours": run_ours(task, False),
        "ours_with_time": run_ours(task, False, True) if "time" in task.train else None,
        "ours_to_reach_warp": race(task, False, trace),
        "top_10_seconds": time_top(task),
    }


def compare_features(task: Task, tuned: dict[str, Any]) -> dict[str, Any]:
    trace = list(peers.trace_warp(task, True, **tuned["features"]))
    ours = run_ours(task, True)
    return {"warp": trace, "ours": ours, "ours_to_reach_warp": race(task, True, trace)}


def compare_new_items(task: Task, tuned: dict[str, Any]) -> dict[str, Any]:
    task = task.hide_items(0)
    trace = list(peers.trace_warp(task, True, **tuned["new_items"]))
    return {"warp": trace, "ours": run_ours(task, True)}


def compare_history(task: Task, tuned: dict[str, Any]) -> dict[str, Any]:
    """Users whom training never met. Tenth 0 is the test; the constants were chosen on tenth 1."""
    rest, _ = task.hide_users(0, seed=0)
    ours, als = fit_ours(rest, False, **tuned["ours"]), peers.fit_als(rest, **tuned["als"])
    draws = [measure_new_users(task.hide_users(0, seed)[1], ours, als) for seed in range(_N_DRAWS)]
    return pd.DataFrame(draws).mean().to_dict()


def measure_new_users(task: Task, ours: Any, als: Any) -> dict[str, float]:
    given, users = task.to_matrix(task.train), np.arange(len(task.users))
    updated = pickle.loads(pickle.dumps(ours)).partial_fit(task.train)

    def score(part: np.ndarray) -> np.ndarray:
        top = ours.recommend(part, TOP_K, history=task.train)
        scores = np.full((len(part), len(task.items)), -np.inf)
        np.put_along_axis(scores, top.items, top.scores, axis=1)
        return scores

    return {
        "als": task.measure(als.recalculate_user(users, given), als.item_factors),
        "partial_fit": task.measure(updated.user_vectors(users), updated.item_vectors(task.items)),
        "ours": task.measure_scores(score),
    }


def compare_weights(task: Task, tuned: dict[str, Any]) -> dict[str, Any] | None:
    if "weight" not in task.train:
        return None
    runs = {"without": tuned["ours"], "with": tuned["ours"] | {"weight": "weight"}}
    return {name: run_ours(task, False, **params)["ndcg"] for name, params in runs.items()}


def time_request(n_items: int = 10_000, n_taken: int = 20) -> dict[str, float]:
    """The median milliseconds of one new user's top 10, with the default 64 factors."""
    users = np.random.default_rng(0).integers(2000, size=10 * n_items)
    model = FFMRecommender(n_epochs=1, device="cpu", n_jobs=1)
    model.fit({"user_id": users, "item_id": np.arange(len(users)) % n_items})
    history, times = {"user_id": ["new"] * n_taken, "item_id": list(range(n_taken))}, {}
    for name, given in {"without_history": None, "with_history": history}.items():
        seconds = []
        for _ in range(1000):
            start = perf_counter()
            model.recommend("new", TOP_K, history=given)
            seconds.append(perf_counter() - start)
        times[name] = 1000 * float(np.median(seconds))
    return times


def tune_peers(task: Task) -> dict[str, Any]:
    return {
        "als": peers.tune_als(task),
        "ids": peers.tune_warp(task, False),
        "features": peers.tune_warp(task, True),
        "new_items": peers.tune_warp(task.hide_items(1), True),
    }


PARTS = {
    "ids": compare_ids,
    "features": compare_features,
    "new_items": compare_new_items,
    "history": compare_history,
    "weights": compare_weights,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.recommend", description=__doc__)
    parser.add_argument("logs", type=Path, help="the folder of ml1m.parquet and the others")
    parser.add_argument("--sets", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=_RECORD)
    options = parser.parse_args()

    def read() -> dict[str, Any]:
        return json.loads(options.out.read_text()) if options.out.exists() else {}

    for name in options.sets:
        valid, test = read_tasks(options.logs, name)
        tuned = read().get(name, {}).get("peer_params") or tune_peers(valid)
        run_ours(test, True, n_epochs=1)  # It loads the compiled code.
        for part in options.parts:
            # Ours keeps what its search chose from the ids, in the parts that do not measure it.
            chosen = read().get(name, {}).get("ids", {}).get("ours", {}).get("params", {})
            result, record = PARTS[part](test, tuned | {"ours": chosen}), read()
            if result is None:
                continue
            record["versions"] = {each: version(each) for each in ("implicit", "lightfm-next")}
            record["hardware"] = describe_hardware()
            record.setdefault(name, {}).update({"peer_params": tuned, part: result})
            options.out.write_text(json.dumps(record, indent=1) + "\n")
            print(
                name, part, {k: v[-1] if k == "warp" else v for k, v in result.items()}, flush=True
            )
    if "history" in options.parts:
        record = read() | {"request_milliseconds": time_request()}
        options.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()

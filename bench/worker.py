"""Measure in a fresh interpreter, so that no contender's threads, memory or crash reach another."""

import importlib
import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

from bench import process
from bench.trial import Figures, Trial

_MARK = "figures: "


def in_worker(function: str, device: str, trial: Trial) -> Iterator[Figures]:
    """What the `module:function` yields for `(device, trial)`, up to any failure.

    Training runs are given the whole worker's peak memory, which covers all their settings.
    """
    job = trial.folder / "job.pickle"
    job.write_bytes(pickle.dumps((function, device, trial)))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(trial.n_threads))
    command = [sys.executable, "-m", __name__, job]
    transcript = process.run(command, trial.folder, trial.deadline, threads)
    for _, match in transcript.matches(f"{_MARK}(.*)"):
        figures = json.loads(match[1])
        if "train_rows_per_s" in figures:
            figures["peak_mb"] = transcript.peak_mb
        yield figures
    transcript.checked()


def _work(job: Path) -> None:
    function, device, trial = pickle.loads(job.read_bytes())
    module, name = function.split(":")
    for figures in getattr(importlib.import_module(module), name)(device, trial):
        print(_MARK + json.dumps(figures), flush=True)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))

"""What a contender is given, and how it is timed and judged."""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd

from bench.quality.tables import Part, Table
from ffm_gpu.metrics import auc, log_loss

Figures = dict[str, Any]

N_PARTS = 20
"""An updated contender gets the test rows in this many parts."""


class AbsentError(Exception):
    """The contender cannot run here."""


@dataclass(frozen=True)
class Entry:
    """A table, where to look for libffm, and what the contenders that ran before have left."""

    table: Table
    search_path: str | None
    earlier: dict[str, Figures]
    n_seeds: int = 1
    models: dict[Hashable, Any] = field(default_factory=dict)  # An updated contender takes one.

    def judge(self, probabilities: np.ndarray) -> Figures:
        labels = self.table.test.labels
        return {"loss": log_loss(labels, probabilities), "auc": auc(labels, probabilities)}


def judge_updates(
    entry: Entry,
    future: Part,
    predict: Callable[[pd.DataFrame], np.ndarray],
    learn: Callable[[Part], object],
) -> Figures:
    """Score `future` in parts, learning each before the next. The time is that of one update.

    `future` holds the test rows of `entry`, in the form that the contender reads.
    """
    n_rows = len(future.labels)
    parts = [future.take(rows) for rows in np.array_split(range(n_rows), min(N_PARTS, n_rows))]
    probabilities, seconds = [], []
    for part in parts:
        probabilities.append(predict(part.frame))
        if part is not parts[-1]:  # Nothing is left to score after the last.
            with timing() as update:
                learn(part)
            seconds.append(update["seconds"])
    return {"seconds": mean(seconds)} | entry.judge(np.concatenate(probabilities))


@contextmanager
def timing() -> Iterator[Figures]:
    """Count CPU seconds, child processes included: other work on the machine hardly alters them."""

    def read_clock() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    figures, start = {}, read_clock()
    yield figures
    figures["seconds"] = read_clock() - start

"""What a contender is given, and what it hands back."""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TypedDict

from bench.workloads import WORKLOADS, Workload
from ffm_gpu import Dataset, write_libffm


class Figures(TypedDict, total=False):
    """One measurement. Each stage fills in the figures that it takes."""

    setting: str  # Tells apart the measurements of one trial.
    train_rows_per_s: float  # In the median epoch, shuffling included.
    score_rows_per_s: float  # Validation rows that are already in memory.
    parse_mb_per_s: float
    seconds: float
    peak_mb: float  # Resident host memory.
    loss: float  # Log loss on the validation rows.
    curve: list[tuple[float, float]]  # (seconds since the process began, loss) for each epoch
    problem: str  # Why there are no figures.


class Result(Figures):
    """Figures, and the trial that they come from."""

    workload: str
    contender: str
    stage: str
    n_threads: int
    n_rows: int


@dataclass(frozen=True)
class Trial:
    """One workload at one size and thread count. Trials share their data through `folder`."""

    workload_name: str
    n_rows: int
    n_epochs: int
    n_threads: int
    folder: Path
    search_path: str  # Where to look for the peers' programs, in the form of PATH.
    deadline: float  # On the clock of `time.time`.

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    def datasets(self) -> tuple[Dataset, Dataset]:
        """The training and the validation rows, on the host."""
        path = self.folder / f"{self.n_rows}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps(self.workload.split(self.n_rows)))
        with path.open("rb") as file:
            return pickle.load(file)

    def text_files(self) -> tuple[Path, Path]:
        """The same rows in libffm's format."""
        train, valid = (self.folder / f"{self.n_rows}-{part}.ffm" for part in ("train", "valid"))
        if not valid.exists():
            for data, path in zip(self.datasets(), (train, valid), strict=True):
                write_libffm(data, path)
        return train, valid


Measure = Callable[[Trial], Iterable[Figures]]


def median_gap(moments: Sequence[float]) -> float:
    """The median time from one moment to the next."""
    return median(end - start for start, end in pairwise(moments))


def timed_enough(moments: Sequence[float]) -> bool:
    """Whether repeats that ended at these moments are enough to take their median."""
    return len(moments) > 3 and moments[-1] - moments[0] > 0.2


def time_call(call: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    """The median seconds of a warm `call`, each time followed by `wait` for its device."""
    moments: list[float] = []
    while not timed_enough(moments):
        call()
        wait()
        moments.append(time.perf_counter())
    return median_gap(moments)

"""Raw tables with a binary label, each cut into training, validation and test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bench.synthetic import CTR_39, ClickLog

LABEL = "label"
ID_SUFFIX = "_id"
"""Marks an integer column as a category. The peers are told so; ffm_gpu has to find out."""
TIME_PARTS = ("seconds", "hour", "weekday")

_SPLITS = ("train", "valid", "test")
_SHARES = (0.7, 0.1, 0.2)
_CLICK_LOGS = {"ctr-39-200k": 200_000, "ctr-39-1m": 1_000_000}


class Part(NamedTuple):
    frame: pd.DataFrame
    labels: np.ndarray

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "Part":
        return cls(rows.drop(columns=LABEL), rows[LABEL].to_numpy(dtype=int))

    def take(self, positions: np.ndarray) -> "Part":
        """The rows at `positions`, numbered anew so that the index tells nothing of their order."""
        return Part(self.frame.iloc[positions].reset_index(drop=True), self.labels[positions])

    def shuffle(self, seed: int) -> "Part":
        return self.take(np.random.default_rng(seed).permutation(len(self.labels)))

    def join(self, later: "Part") -> "Part":
        frame = pd.concat([self.frame, later.frame], ignore_index=True)
        return Part(frame, np.concatenate([self.labels, later.labels]))


@dataclass(frozen=True)
class Table:
    train: Part
    valid: Part
    test: Part
    is_log: bool = False  # A real log, with a split of its own.
    is_in_order: bool = False  # The rows are in the order of time, so the test rows are later.

    @classmethod
    def cut(cls, frame: pd.DataFrame, ends: list[int]) -> "Table":
        pieces = (frame.iloc[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True))
        return cls(*map(Part.of, pieces))

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.train, self.valid, self.test

    @property
    def past(self) -> Part:
        return self.train.join(self.valid)

    @property
    def categories(self) -> list[str]:
        types = self.train.frame.dtypes.items()
        return [name for name, of in types if of.kind not in "iuf" or name.endswith(ID_SUFFIX)]

    def with_parts(self, train: Part, valid: Part, test: Part) -> "Table":
        return replace(self, train=train, valid=valid, test=test)

    def with_whole_past(self) -> "Table":
        """Add the validation rows to the training rows, for a last fit."""
        return replace(self, train=self.past)

    def shrink(self, n_rows: int) -> "Table":
        """Keep the first `n_rows` of each label in each part."""
        ranks = (pd.Series(labels).groupby(labels).cumcount() for _, labels in self.parts)
        kept = (np.flatnonzero(rank < n_rows) for rank in ranks)
        return self.with_parts(*map(Part.take, self.parts, kept))

    def expand_timestamps(self, time_parts: Sequence[str] = TIME_PARTS) -> "Table":
        """Replace each timestamp by numbers, its `time_parts`, since the peers take no other."""
        parts = [Part(frame.copy(), labels) for frame, labels in self.parts]
        for frame, _ in parts:
            for name, times in frame.select_dtypes(["datetime", "datetimetz"]).items():
                frame[name] = (times - self.train.frame[name].min()).dt.total_seconds()
                if "hour" in time_parts:
                    frame[f"{name}_hour"] = times.dt.hour
                if "weekday" in time_parts:
                    frame[f"{name}_weekday"] = times.dt.day_of_week
                if "seconds" not in time_parts:
                    del frame[name]
        return self.with_parts(*parts)


def find_tables(folders: list[Path]) -> dict[str, Callable[[], Table]]:
    """A loader for each Parquet and CSV file in `folders`, and for the synthetic click logs."""
    files = {
        path.name.partition(".")[0]: partial(read, path)
        for pattern, read in (("*.parquet", read_log), ("*.csv*", _read_csv))
        for path in sorted(path for folder in folders for path in folder.glob(pattern))
    }
    return files | {name: partial(_draw_clicks, n_rows) for name, n_rows in _CLICK_LOGS.items()}


def find_logs_in_order(folder: Path) -> dict[str, Callable[[], Table]]:
    """A loader for each Parquet file in `folder`, whose rows are in the order of time."""
    paths = sorted(folder.glob("*.parquet"))
    return {path.stem: partial(read_log, path, is_in_order=True) for path in paths}


def read_log(path: Path, is_in_order: bool = False) -> Table:
    frame = pd.read_parquet(path)
    if LABEL not in frame or set(frame.get("split", ())) != set(_SPLITS):
        raise ValueError(f"{path} needs a column {LABEL!r} of 0 and 1, and 'split' of {_SPLITS}.")
    splits = frame.pop("split")
    if is_in_order and not splits.astype(str).map(_SPLITS.index).is_monotonic_increasing:
        raise ValueError(f"{path} is not split by time: its rows must run {', '.join(_SPLITS)}.")
    parts = (Part.of(frame[splits == name]) for name in _SPLITS)
    return Table(*parts, is_log=True, is_in_order=is_in_order)


def _read_csv(path: Path) -> Table:
    frame = pd.read_csv(path)
    if LABEL not in frame:
        recipe = _RECIPES.get(path.name.partition(".")[0])
        if recipe is None:
            raise ValueError(f"{path} has no column {LABEL!r}; add one that holds 0 and 1.")
        frame = recipe(frame)
    ends = [int(share * len(frame)) for share in np.cumsum(_SHARES[:2])]
    return Table.cut(frame.iloc[np.random.default_rng(0).permutation(len(frame))], ends)


def _draw_clicks(n_rows: int) -> Table:
    """`n_rows` rows to train on, a tenth as many to validate on, and a fifth to test on."""
    data = ClickLog(CTR_39).take(n_rows * 13 // 10)
    frame = pd.DataFrame(data.rows.features).add_prefix("field").add_suffix(ID_SUFFIX)
    return Table.cut(frame.assign(label=data.labels), [n_rows, n_rows * 11 // 10])


def _flights(frame: pd.DataFrame) -> pd.DataFrame:
    """Only what is known before the flight leaves."""
    frame = frame.dropna(subset="arr_delay")
    known = ["month", "day", "hour", "sched_arr_time", "distance"]
    return frame[[*known, "carrier", "tailnum", "origin", "dest"]].assign(
        flight_id=frame["flight"],
        date_id=100 * frame["month"] + frame["day"],
        label=frame["arr_delay"] > 15,
    )


def _adult(frame: pd.DataFrame) -> pd.DataFrame:
    labels = frame["income"].astype(str).str.contains(">|1")
    return frame.drop(columns=["income", "split"]).assign(label=labels)


def _phishing(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns="Result").assign(label=frame["Result"] == 1)


def _open_bandit(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns="timestamp").rename(columns={"click": LABEL})


# Published files that are recognised by name, and so need no label column.
_RECIPES = {
    "flights": _flights,
    "adult": _adult,
    "phishing": _phishing,
    "open_bandit": _open_bandit,
}

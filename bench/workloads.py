"""The data and the model sizes that the contenders are timed on."""

from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench.synthetic import CTR_39, ClickLog
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.flights import load_flights

CRITEO_ROWS = 45_840_617

LOGS = Path(__file__).parents[1] / "build" / "logs"
"""Where real logs lie, in the form that bench/README.md gives. Their terms keep them out of git."""

_VALID_START = 2**40  # Validation rows lie beyond any training rows of the log.


@dataclass(frozen=True)
class Workload:
    """Rows to learn from, and the length of the vectors to learn."""

    name: str
    log: ClickLog | None  # None for a real one, which has one size: the flights, or a file in LOGS.
    n_rows: int  # Training rows in a full run.
    n_factors: int = 4

    def split(
        self, n_rows: int | None = None, xp: Any = np, n_valid_rows: int | None = None
    ) -> tuple[Dataset, Dataset]:
        """Training and validation rows in the namespace `xp`. Five to one by default."""
        if self.log is None:
            parts = load_flights() if self.name == "flights" else _read_log(self.path)
            train, valid, _ = (data.to("cpu" if xp is np else "cuda") for data in parts)
            return train, valid
        n_rows = n_rows or self.n_rows
        return self.log.take(n_rows, xp), self.log.take(
            n_valid_rows or -(-n_rows // 5), xp, _VALID_START
        )

    @property
    def path(self) -> Path:
        return LOGS / f"{self.name}.parquet"

    @property
    def is_absent(self) -> bool:
        return self.log is None and self.name != "flights" and not self.path.exists()

    @property
    def bytes_per_row(self) -> float:
        """The float32 factors that scoring a mean row must read. Training writes as many.

        Each entry needs its vector for every field that holds another entry of the row.
        """
        offsets, fields, _, _ = self.split(2_000)[0].rows.between(0, 2_000).entries()
        lengths = np.diff(offsets)
        counts = np.zeros((len(lengths), fields.max() + 1), dtype=np.int64)
        np.add.at(counts, (np.repeat(np.arange(len(lengths)), lengths), fields), 1)
        n_vectors = lengths * (counts > 0).sum(axis=1) - (counts == 1).sum(axis=1)
        return float(n_vectors.mean()) * self.n_factors * 4


@cache
def _read_log(path: Path) -> list[Dataset]:
    """With a feature for each column, as a user of libffm would convert it."""
    from bench.quality import binning, tables  # They need pandas.

    return binning.convert(tables.read_log(path), binning.BINNINGS[-1])


def _sizes(n_fields: int, largest: int = 2_000) -> tuple[int, ...]:
    """ctr-39's fields, cut down so that wide models fit in every contender's memory."""
    return tuple(min(size, largest) for size in islice(cycle(reversed(CTR_39)), n_fields))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("ctr-39", ClickLog(CTR_39), 1_000_000),
        Workload("fields-10", ClickLog(CTR_39[-10:]), 1_000_000),
        Workload("fields-100", ClickLog(_sizes(100)), 50_000),
        Workload("k-2", ClickLog(_sizes(39)), 200_000, n_factors=2),
        Workload("k-5", ClickLog(_sizes(39)), 200_000, n_factors=5),
        Workload("k-16", ClickLog(_sizes(39)), 100_000, n_factors=16),
        Workload("k-64", ClickLog(_sizes(39)), 30_000, n_factors=64),
        Workload("real-missing", ClickLog(_sizes(39), presence=0.7, real_values=True), 200_000),
        Workload("entries-300", ClickLog(_sizes(20), entries_per_field=15), 20_000),
        Workload("thin", ClickLog((5_000,) * 12, fields_per_column=42), 200_000),
        Workload("flights", None, 63_860),
        Workload("journey", None, 280_000),
        Workload("ml1m", None, 517_308, n_factors=16),
        Workload("rows-1000", ClickLog(_sizes(39, largest=100)), 1_000),
    )
}

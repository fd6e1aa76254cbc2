"""The bundled sample of real data: flights from New York in 2013. See data/README.md."""

from pathlib import Path

import numpy as np

from ffm_gpu.backends.counter import mix
from ffm_gpu.dataset import Dataset

_TABLE = Path(__file__).parent / "data" / "flights.csv.gz"
_LATE_MINUTES = 15


def load_flights() -> tuple[Dataset, Dataset, Dataset]:
    """Training, validation and test rows, about 8:1:1, labelled 1 if over 15 minutes late.

    The fields are the date, month, weekday, hours of departure and arrival, carrier, origin and
    destination: all known before the flight leaves.
    """
    table = np.loadtxt(_TABLE, delimiter=",", dtype="U14")
    column = dict(zip(table[0], table[1:].T, strict=True))
    dates = column["date"].astype("datetime64[D]")
    fields = [
        dates,
        dates.astype("datetime64[M]"),
        dates.astype(int) % 7,
        *(column[name].astype(int) // 100 for name in ("sched_dep_time", "sched_arr_time")),
        *(column[name] for name in ("carrier", "origin", "dest")),
    ]
    codes = np.stack([np.unique(field, return_inverse=True)[1] for field in fields], axis=1)
    sizes = codes.max(axis=0) + 1
    ids = codes + (sizes.cumsum() - sizes)
    labels = column["arr_delay"].astype(int) > _LATE_MINUTES

    tenth = mix(np.uint64(0), np.arange(len(ids), dtype=np.uint64)) % 10
    train, valid, test = (
        Dataset.from_ids(ids[part], labels[part]) for part in (tenth < 8, tenth == 8, tenth == 9)
    )
    return train, valid, test

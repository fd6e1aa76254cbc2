"""The bundled sample of real data: flights from New York in 2013. See README.md here."""

from pathlib import Path

import numpy as np

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import Table
from ffm_gpu.data.table_reader import read_table
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.columns import Role
from ffm_gpu.pipelines.labels import Labels
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import mix

PATH = Path(__file__).parent / "flights.csv.gz"
"""The raw table. All columns but `arr_delay`, in minutes, are known before a flight leaves."""

_LATE_MINUTES = 15


def read_flights() -> tuple[Table, Array]:
    """The raw rows in the order of their dates, and 1 for each that is over 15 minutes late."""
    flights = read_table(PATH)
    delays = Labels(flights, "arr_delay").read(classes=None)
    return flights.without("arr_delay"), (delays > _LATE_MINUTES).astype(int)


def split_flights() -> list[tuple[Table, Array]]:
    """Training, validation and test rows with their labels, drawn at random, about 8:1:1."""
    flights, late = read_flights()
    tenth = mix(np.uint64(0), np.arange(flights.n_rows, dtype=np.uint64)) % 10
    return [(flights.select(part), late[part]) for part in (tenth < 8, tenth == 8, tenth == 9)]


def load_flights() -> tuple[Dataset, Dataset, Dataset]:
    """The rows of `split_flights`, encoded into eight small fields.

    They are the day, month, weekday, times of departure and arrival, carrier, origin and
    destination.
    """
    train, valid, test = split_flights()
    roles: dict[str, Role] = {
        **dict.fromkeys(("sched_dep_time", "sched_arr_time"), "bins"),
        **dict.fromkeys(("flight", "tailnum", "distance"), "ignore"),
    }
    encoder = Encoder(roles, n_bins=20, n_coarse_bins=0, n_crosses=0)
    return encoder.fit_transform(*train), encoder.transform(*valid), encoder.transform(*test)

"""The converter that a careful user of libffm writes: bin numbers, and pool rare values."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bench.quality.tables import TIME_PARTS, Part, Table
from ffm_gpu import Dataset


class Binning(NamedTuple):
    n_bins: int  # quantiles of a numeric column
    most_values: int  # A numeric column with no more values than this is not binned.
    threshold: int  # Values seen less often share one feature of their field.
    calendar: bool = True  # A timestamp also gives its hour and weekday as fields.


BINNINGS = (
    Binning(10, 16, 10),
    Binning(32, 32, 4),
    Binning(32, 256, 10),
    Binning(32, 32, 4, False),
)
"""libffm gets whichever of these gives it the lowest validation loss."""


def bin_numbers(table: Table, binning: Binning) -> Table:
    """Replace numbers and timestamps by their bins, which are quantiles of the training rows."""
    table = table.expand_timestamps(TIME_PARTS if binning.calendar else ["seconds"])
    parts = [Part(frame.copy(), labels) for frame, labels in table.parts]
    for name, values in table.train.frame.drop(columns=table.categories).items():
        if values.nunique() > binning.most_values:
            edges = values.quantile(np.arange(1, binning.n_bins) / binning.n_bins).unique()
            for frame, _ in parts:
                frame[name] = pd.cut(frame[name], [-np.inf, *edges, np.inf], labels=False)
    return table.with_parts(*parts)


def convert(table: Table, binning: Binning) -> list[Dataset]:
    """The three parts with one feature a field. Only the training rows decide the features."""
    table = bin_numbers(table, binning)
    columns, n_features = [], 0
    for name in table.train.frame:
        values = [part.frame[name] for part in table.parts]
        counts = values[0].value_counts(dropna=False)
        kept = counts.index[counts >= binning.threshold]
        columns.append([n_features + 1 + kept.get_indexer(each) for each in values])
        n_features += 1 + len(kept)
    return [
        Dataset.from_ids(np.stack(ids, axis=1), part.labels)
        for part, *ids in zip(table.parts, *columns, strict=True)
    ]

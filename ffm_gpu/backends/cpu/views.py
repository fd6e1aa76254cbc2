"""The model and the rows as compiled code sees them."""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import Weights
from ffm_gpu.backends.cpu.native import Flags, Floats, Ints, Longs, Single, compiled
from ffm_gpu.rows import Rows


class Model(NamedTuple):
    """`Weights` and their `Layout`."""

    table: Floats
    squares: Floats
    n_features: int
    stride: int
    tail: int
    width: int


class Data(NamedTuple):
    """`Rows`. An array that they lack is null."""

    features: Ints
    values: Floats
    offsets: Longs
    fields: Ints
    repeats: Flags
    unit: Single
    n_columns: int  # of the grid layout


def view_model(weights: Weights) -> Model:
    layout = weights.layout
    sizes = layout.n_features, layout.stride, layout.tail, layout.width
    return Model(weights.table, weights.squares, *sizes)


def view_data(rows: Rows) -> Data:
    features = np.ascontiguousarray(rows.features, dtype=np.int32)
    n_columns = features.shape[1] if rows.is_grid else 0
    return Data(
        features, rows.values, rows.offsets, rows.fields, rows.repeats, rows.unit, n_columns
    )


@compiled
def get_row(order: Longs, place: int) -> int:
    """The row at a place of `order`, where null stands for all rows in turn."""
    return order[place] if order else place


@compiled
def get_span(data: Data, row: int) -> tuple[int, int]:
    """The first entry of a row, and the one after its last."""
    if data.offsets:
        return data.offsets[row], data.offsets[row + 1]
    return row * data.n_columns, (row + 1) * data.n_columns


@compiled
def get_value(data: Data, entry: int) -> Single:
    return data.values[entry] if data.values else data.unit


@compiled
def get_record(model: Model, feature: int) -> Floats:
    return model.table + feature * model.width

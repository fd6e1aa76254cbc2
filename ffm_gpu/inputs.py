"""Turn a Dataset's rows into the rows that one model's backend computes on."""

from dataclasses import replace

from ffm_gpu.arrays import first, largest
from ffm_gpu.backends.contract import Backend
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError
from ffm_gpu.rows import HOLE, Rows, arrange, running_total
from ffm_gpu.state import State


def prepare_rows(state: State, backend: Backend, data: Dataset) -> Rows:
    """Move the rows to the device, scale them, and put their ids in the model's range.

    With a vocabulary, unknown entries are left out, after they have counted in the row's length.
    Without one, they are an error.
    """
    layout, vocabulary, n_threads = state.weights.layout, state.vocabulary, backend.n_threads
    rows = data.rows.moved(backend.xp)
    if state.settings.normalize and rows.features.size:
        if rows.values is None:
            rows = replace(rows, unit=rows.features.shape[1] ** -0.5)
        else:
            rows = replace(rows, values=backend.normalize(rows))

    if vocabulary is None:
        _check_range(data.source, rows, "feature", layout.n_features, n_threads)
        if rows.is_grid and rows.features.shape[1] == layout.n_fields:
            return rows
        offsets, fields, features, values = rows.entries()
        _check_range(
            data.source, Rows(fields, offsets=offsets), "field", layout.n_fields, n_threads
        )
        return arrange(offsets, fields, features, values, layout.n_fields) if rows.is_grid else rows

    rows = replace(rows, features=vocabulary.features.number(rows.features, n_threads))
    if rows.is_grid and vocabulary.fields.keeps(rows.features.shape[1]):
        return rows
    offsets, fields, features, values = rows.entries()
    fields = vocabulary.fields.number(fields, n_threads)
    known = (fields != HOLE) & (features != HOLE)
    if not known.all():
        offsets = running_total(known)[offsets]
        fields, features, values = fields[known], features[known], values[known]
    return arrange(offsets, fields, features, values, layout.n_fields)


def _check_range(source: str, rows: Rows, name: str, end: int, n_threads: int) -> None:
    ids = rows.features
    if largest(ids, n_threads) >= end:
        entry = first(ids >= end)
        raise DataError(
            f"{source} row {rows.row_of(entry)}: got the {name} {int(ids.ravel()[entry])}, but "
            f"n_{name}s is {end}; enlarge the model, or let FFM.for_data size it."
        )

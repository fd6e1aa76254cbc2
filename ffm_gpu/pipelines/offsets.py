"""A row's offset, which is given as a number, an array or the name of a column."""

from collections.abc import Mapping
from typing import Any

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.table import Table, is_container, match_names
from ffm_gpu.errors import DataError
from ffm_gpu.pipelines.labels import Labels
from ffm_gpu.utils.arrays import Array


def split_offset(rows: Any, given: Any, styles: dict[str, str] | None = None) -> tuple[Any, Any]:
    """Give `rows` without any column that `given` names, and the offset. See `Labels.styles`."""
    if not isinstance(given, str):
        return rows, given
    table = None if hasattr(rows, "tocsr") or isinstance(rows, Dataset) else Table.of(rows)
    if table is None or not table.named:
        raise DataError(
            f"offset is {given!r}, but only a table's columns have names; pass the numbers."
        )
    table = table.respell([name := given.strip()])
    table.require([name])
    column = Labels(table, name, {} if styles is None else styles)
    return table.without(name), column.read(None) if table.n_rows else 0.0


def find_offset(rows: Any, column: str | None, source: str = "X") -> Array | None:
    """The numbers in this column of a table or of one record, if it has the column."""
    if column is None:
        return None
    if getattr(rows, "ndim", None) == 1 and hasattr(rows, "to_dict"):
        rows = rows.to_dict()
    if isinstance(rows, Mapping):
        names = match_names([str(name).strip() for name in rows], [column])
        cells = dict(zip(names, rows.values(), strict=True))
        if column not in cells:
            return None
        rows = {column: cells[column] if is_container(cells[column]) else [cells[column]]}
    elif isinstance(rows, list | tuple):
        if not (rows and isinstance(rows[0], Mapping)):
            return None
        rows = list(rows)
    elif not (hasattr(rows, "columns") or getattr(getattr(rows, "dtype", None), "names", None)):
        return None
    table = Table.of(rows, source).respell([column])
    return split_offset(table, column)[1] if table.named and column in table.columns else None


def choose_offset(rows: Any, given: Any, column: str | None, source: str = "X") -> Any:
    """The offset of rows to score: the `given` one, or else that in the training `column`."""
    return find_offset(rows, column, source) if given is None else split_offset(rows, given)[1]


def check_for_files(given: Any) -> None:
    if not (given is None or isinstance(given, str | int | float)):
        raise DataError("The rows come in blocks; pass the name of their offset column, or 0.")

"""Open tables and lists of ids in any form, and read their ids, weights and times."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.data.dialect import Expected
from ffm_gpu.data.files import as_files
from ffm_gpu.data.table import CellError, Table, is_container, list_names
from ffm_gpu.data.table_reader import drop_empty_rows, read_table
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.lists import count_items, flatten_items, restore_printed
from ffm_gpu.encoding.lookup import group
from ffm_gpu.encoding.times import Times
from ffm_gpu.encoding.value_stats import ROUNDED_IDS, find_rounded
from ffm_gpu.encoding.values import Kind, Values
from ffm_gpu.errors import DataError
from ffm_gpu.pipelines.labels import names_the_event
from ffm_gpu.utils.arrays import Array, first, move, on_gpu

_SAMPLE_ROWS = 10_000
_PRINTED_LIST = r"(?s)^\[.*\]$"


def open_table(data: Any, source: str, *names: str | None) -> Table:
    """A table in memory, a dict that is one row, or all rows of some files.

    Any of the columns `names` that it has are spelt as they are there.
    """
    if hasattr(data, "tocoo"):
        raise DataError(f"{source} is sparse; pass a table, as of the row and col of its tocoo().")
    if isinstance(data, list) and not data:
        return Table({}, 0, source)
    if isinstance(data, Mapping) and not all(map(is_container, data.values())):
        data = [data]
    files, wanted = as_files(data), [name for name in names if name]
    if files:
        return drop_empty_rows(read_table(files, Expected(ids=wanted)))
    return Table.of(data, source).respell(wanted)


def open_ids(given: Any, column: str, source: str) -> Table:
    """A table with that column, from a table, one id or several. Text is an id, not a path."""
    if hasattr(given, "to_dict") and column in getattr(given, "index", ()):
        given = given.to_dict()  # It is a row of a pandas frame.
    has_records = isinstance(given, list) and given and isinstance(given[0], Mapping)
    is_table = isinstance(given, Mapping | Table) or hasattr(type(given), "columns")
    is_files = not isinstance(given, str | list | tuple) and as_files(given)
    if has_records or is_table or is_files:
        return open_table(given, source, column)
    if on_gpu(given) or isinstance(given, np.ndarray):
        given = np.atleast_1d(move(given, np))
    if not is_container(given):
        given = [given]
    elif isinstance(given, set | frozenset):
        given = sorted(given, key=str)
    elif not hasattr(given, "__getitem__"):  # such as a generator, or the keys of a dict
        given = list(given)
    return Table.of({column: given}, source)


def read_ids(table: Table, column: str, is_unique: bool = False) -> tuple[pa.Array, Array]:
    """The cells and their keys, by which 7, 7.0 and "7" are one id, and "007" is another."""
    with table.blame(column):
        cells = arrow.whole(table.cells(column))
        values = Values.of(cells)
        if (missing := values.are(Kind.MISSING)).any():
            raise CellError.at(cells, first(missing), "give every row an id, or drop the row")
        if not arrow.is_text(cells.type) and (rounded := find_rounded(values, cells.type)).any():
            raise CellError(ROUNDED_IDS, first(rounded))
        keys = values.verbatim().keys
        if is_unique:
            firsts, groups = group(keys, len(keys))
            if len(firsts) < len(keys):
                row = first(firsts[groups] != np.arange(len(keys)))
                earlier = table.locate(int(firsts[groups[row]])).number
                raise CellError.at(
                    cells, row, f"row {earlier} has that id too, so keep one of them"
                )
    return cells, keys


def _read_item_cells(table: Table, item: str) -> pa.Array:
    """The column of items. Lists that were printed, as for a CSV file, are lists again."""
    cells = arrow.whole(table.cells(item))
    if not (arrow.is_text(cells.type) and (is_printed := arrow.match(cells, _PRINTED_LIST)).any()):
        return cells
    if not (is_printed | Values.of(cells).are(Kind.MISSING)).all():
        return cells
    cells = cells.take(arrow.with_nulls(np.arange(len(cells)), ~is_printed))
    if (is_cut := arrow.match(cells, r"\s\.\.\.\s") & is_printed).any():
        with table.blame(item):
            remedy = "NumPy has printed '...' for most of its items, so save the log as Parquet"
            raise CellError.at(cells, first(is_cut), remedy)
    return restore_printed(cells, typical_weight=1)


def find_separator(table: Table, user: str, item: str, role: str | None) -> str | None:
    """The separator of the items, if the log's column holds lists of them as text."""
    cells = _read_item_cells(table, item)
    if not arrow.is_text(cells.type) or (role and not str(role).startswith("list")):
        return None
    column = _fit_columns(replace(table, columns={item: cells}), {item: role} if role else {})[item]
    if column.role != "list" or role:
        return column.format if column.role == "list" else None
    # An id may have parts too, as "shirt|red" has. But many users take one id, and few one list.
    is_long = flatten_items(cells, column.format)[1] > 1
    keys, users = Values.of(cells).verbatim().keys[is_long], read_ids(table, user)[1][is_long]
    firsts, groups = group(keys, len(keys))
    is_shared = np.bincount(groups, users != users[firsts][groups]) > 0
    return column.format if is_shared[groups].sum() < len(keys) / 2 else None


def split_lists(table: Table, item: str, separator: str | None) -> Table:
    """A row for each item, where the column holds lists of them.

    Other lists with a value for each item, such as its time, are split alongside.
    """
    cells = _read_item_cells(table, item)
    if not (arrow.is_list(cells.type) or (separator and arrow.is_text(cells.type))):
        return replace(table, columns=table.columns | {item: cells})  # converted only once
    with table.blame(item):
        items, counts, weights = flatten_items(cells, separator)
        are_marked = arrow.is_text(items.type) and arrow.match(items, r".-[01]$").all()
        if len(items) and (weights is not None or are_marked):
            remedy = "list the bare ids of the items that were taken, without labels or weights"
            raise CellError.at(cells, first(counts > 0), remedy)
    split = {item: items}
    for name in table.without(item).columns:
        other = arrow.whole(table.cells(name))
        if arrow.is_list(other.type) and np.array_equal(count_items(other), counts):
            split[name] = other.flatten()
    rows = table.without(*split).repeat(counts)
    return replace(rows, columns=rows.columns | split)


def drop_flags(table: Table, settled: Collection[str | None]) -> Table:
    """Refuse a column of yes and no, which may mark skipped items, and drop one of only yes.

    The `settled` columns have a known meaning, and stay.
    """
    flags = []
    for name in table.without(*settled).columns:
        cells = arrow.whole(table.cells(name))
        if pa.types.is_nested(cells.type):
            continue
        values = Values.of(cells)
        firsts, _ = group(values.keys, 3)
        present = firsts[~values.take(firsts).are(Kind.MISSING)]
        numbers, words = set(values.numbers[present]), arrow.take(cells, present).to_pylist()
        if len(firsts) == 1 and numbers == {1}:
            table = table.without(name)
        elif numbers in ({1}, {0, 1}, {-1, 1}) or _are_yes_and_no(words, numbers):
            flags.append(name)
    if flags:
        raise DataError(
            f"{table.source} column {list_names(flags)} says yes or no, but every row counts as "
            "taken. If it marks the items that were taken, keep only their rows, or name it as "
            "the weight. Otherwise drop it, or give it the role 'category' in training."
        )
    return table


def _are_yes_and_no(words: list[Any], numbers: set[float]) -> bool:
    are_words = len(words) == 2 and np.isnan(list(numbers)).all()
    return bool(are_words and (names_the_event(*words) or names_the_event(*words[::-1])))


def _fit_columns(table: Table, roles: Mapping[str, str]) -> dict[str, Column]:
    """How the encoder would read them, to judge by some rows from all over the table."""
    sample = table.select(np.arange(table.n_rows) % (1 + table.n_rows // _SAMPLE_ROWS) == 0)
    own_roles = {name: role for name, role in roles.items() if name in table.columns}
    with warnings.catch_warnings(action="ignore"):
        return Encoder(own_roles).fit(sample).columns


def find_time(table: Table, roles: Mapping[str, str]) -> str | None:
    """The first column with dates, unless its role says otherwise."""
    table = table.without(*(name for name in roles if not str(roles[name]).startswith("time")))
    for name, column in _fit_columns(table, roles).items() if table.columns else ():
        if column.role == "time" and set(column.fields) != {"hour"}:
            return name
    return None


def read_times(table: Table, column: str, role: str) -> Array:
    """Numbers that rise with time. `role` may hold their format."""
    with table.blame(column):
        cells = arrow.whole(table.cells(column))
        values = None if arrow.is_time(cells.type) else Values.of(cells)
        if values is None or values.are(Kind.WORD).any():
            roles = {column: role if role.startswith("time") else "time"}
            fitted = _fit_columns(replace(table, columns={column: cells}), roles)[column]
            times = Times.of(cells, "UTC", fitted.format)
            numbers, missing = times.seconds, times.missing
        else:
            numbers, missing = values.numbers, ~np.isfinite(values.numbers)
        if missing.any():
            raise CellError.at(cells, first(missing), "give every row a time, or drop the row")
    return numbers.astype(float)

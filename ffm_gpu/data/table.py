"""Any library's table as named Arrow columns."""

import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.dtypes import ObjectDType

from ffm_gpu.data import arrow
from ffm_gpu.data.distinct import FEWEST_ROWS, Distinct, RowIds
from ffm_gpu.data.files import is_lazy_table
from ffm_gpu.errors import DataError
from ffm_gpu.utils.arrays import Array, as_array, move

_SCALARS = (str, bytes, bytearray, memoryview, Enum)  # though they can be iterated


class Place(NamedTuple):
    """Where a row comes from, as messages say it."""

    source: str
    number: int
    note: str = ""  # why the row may be no data at all


Origin = Callable[[int], Place]


class CellError(Exception):
    """A fault in a column, at `row` if one row is to blame. `Table.blame` adds the place."""

    def __init__(self, complaint: str, row: int | None = None) -> None:
        super().__init__(complaint)
        self.row = row

    @classmethod
    def at(cls, cells: pa.Array, row: int, remedy: str) -> "CellError":
        return cls(f"got {cells[row].as_py()!r:.60}; {remedy}", row)


class CodedColumn:
    """A column that finds its `Distinct` form when that is first needed, and then keeps only that.

    With a `kind`, it is given as a list of chunks of that type or of dictionaries of it.
    """

    def __init__(self, given: Any, kind: pa.DataType | None = None) -> None:
        self.chunks, self.type = given, kind
        self.distinct = given if isinstance(given, Distinct) else None

    def get_distinct(self) -> Distinct:
        if self.distinct is None:
            if self.type is None:
                distinct = Distinct.of(as_cells(self.chunks))
            else:
                distinct = Distinct.of_chunks(self.chunks, self.type)
            is_short = distinct.ids.places is None and len(distinct.cells) < FEWEST_ROWS
            self.distinct, self.chunks = distinct._replace(parsed={} if is_short else None), []
        return self.distinct

    def decode(self) -> pa.Array | pa.ChunkedArray:
        if self.type is None and self.distinct is None:
            return as_cells(self.chunks)
        return self.get_distinct().decode()

    def get_total_buffer_size(self) -> int:
        return sum(chunk.get_total_buffer_size() for chunk in self.chunks)


@dataclass(frozen=True)
class Table:
    """Columns of one length. An array's columns are not `named`, and go by "0", "1", ..."""

    columns: dict[str, Any]  # Arrow arrays, or what `as_cells` converts once a column is needed
    n_rows: int
    source: str
    named: bool = True
    is_text: bool = False  # It comes from a text file, and has no types.
    origin: Origin | None = None  # for rows that are not all of `source`, in its order

    @classmethod
    def of(cls, data: Any, source: str = "X") -> "Table":
        """Take a data frame, an Arrow table, a dict of columns, a list of dicts or a 2-D array."""
        if isinstance(data, Table):
            return data
        if isinstance(data, pa.Table):
            return cls._of_columns([*zip(data.column_names, data.columns, strict=True)], source)
        refuse_dask(data, source)
        if is_lazy_table(data):
            data = data.collect() if hasattr(data, "collect") else data.to_table()
        if hasattr(data, "tocsr"):
            raise DataError(
                f"{source} is sparse; set the estimator's fields to each column's field, "
                "or pass a table of raw columns."
            )
        if isinstance(data, list) and data and isinstance(data[0], Mapping):
            names = {name: None for record in data for name in record}
            data = {name: [record.get(name) for record in data] for name in names}
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        if isinstance(data, Mapping) or (hasattr(data, "items") and hasattr(data, "columns")):
            # Arrow would convert a pandas frame whole, and fail on any column of mixed objects.
            return cls._of_columns(list(data.items()), source)
        if hasattr(data, "get_columns"):  # Polars has types that Arrow lacks.
            return cls._of_columns([(column.name, column) for column in data.get_columns()], source)
        if hasattr(data, "__arrow_c_stream__") and len(getattr(data, "shape", "..")) == 2:
            try:
                table = pa.RecordBatchReader.from_stream(data).read_all()
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"{source} has a type that Arrow lacks ({error}); cast that column to text."
                ) from None
            return cls.of(table, source)
        return cls._of_array(data, source)

    @classmethod
    def _of_columns(cls, pairs: list[tuple[Any, Any]], source: str) -> "Table":
        columns = {str(name).strip(): column for name, column in pairs}
        if len(columns) < len(pairs):
            ((name, count),) = Counter(str(name).strip() for name, _ in pairs).most_common(1)
            raise DataError(f"{source} has {count} columns named {name!r}; rename or drop some.")
        lengths = set()
        for name, column in columns.items():
            refuse_dask(column, f"{source} column {name!r}")
            if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
                raise DataError(
                    f"{source} column {name!r} is a single value; put one record in a list."
                )
            if getattr(column, "ndim", 1) == 0:
                raise DataError(
                    f"{source} column {name!r} is an array with no dimensions; pass its item() "
                    "in a record, or a list of values in a table."
                )
            lengths.add(len(column))
        if len(lengths) > 1:
            raise DataError(
                f"{source} has columns of {min(lengths)} and of {max(lengths)} rows; "
                "give them one length."
            )
        return cls(columns, max(lengths, default=0), source)

    @classmethod
    def _of_array(cls, data: Any, source: str) -> "Table":
        # Left to itself, NumPy would round the integers of rows that also hold floats.
        array = np.array(data, dtype=object) if isinstance(data, list) else as_array(data)
        if array.ndim == 0:
            raise DataError(
                f"{source} is a {type(data).__name__}; pass a data frame or an array in memory."
            )
        if array.ndim != 2:
            raise DataError(
                f"{source} has the shape {array.shape}. Reshape your data to (n_rows, n_columns)."
            )
        if array.shape[1] == 0:
            raise DataError(
                f"{source} has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
            )
        if np.ma.isMaskedArray(data):
            array = array.astype(object)
            array[np.ma.getmaskarray(data)] = None
        columns = {str(place): column for place, column in enumerate(move(array, np).T)}
        return cls(columns, len(array), source, named=False)

    def cells(self, name: str) -> pa.Array | pa.ChunkedArray:
        self.require([name])
        with self.blame(name):
            return as_cells(self.columns[name])

    def distinct(self, name: str, may_hash: bool = True) -> Distinct:
        column = self.columns.get(name)
        if not (isinstance(column, CodedColumn) and (may_hash or column.distinct)):
            cells = self.cells(name)
            return (
                Distinct.of(cells)
                if may_hash
                else Distinct(arrow.whole(cells), RowIds(), cells.type)
            )
        with self.blame(name):
            return column.get_distinct()

    def coded(self) -> "Table":
        """This table for several passes, which then convert and hash each column only once."""
        columns = {
            name: column if isinstance(column, CodedColumn) else CodedColumn(column)
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)

    def in_arrow(self) -> "Table":
        """This table with all its columns converted to Arrow, as `join` needs them."""
        return replace(self, columns={n: _chunk(self.cells(n)) for n in self.columns})

    def without(self, *names: str | None) -> "Table":
        dropped = set(names)
        return replace(self, columns={n: c for n, c in self.columns.items() if n not in dropped})

    def select(self, mask: Array) -> "Table":
        """The rows of `mask`, which keep their numbers in messages."""
        if mask.all():
            return self
        kept = self.take(np.flatnonzero(mask))
        if 2 * kept.n_rows < len(mask):  # The origin holds whichever rows are fewer.
            return kept
        dropped, origin = np.flatnonzero(~mask), self._trace()
        kept_before = dropped - np.arange(len(dropped))
        return replace(
            kept,
            origin=lambda row: origin(row + int(kept_before.searchsorted(row, side="right"))),
        )

    def repeat(self, counts: Array) -> "Table":
        """Each row as often as its count says. The copies keep its number in messages."""
        return self.take(np.repeat(np.arange(self.n_rows), counts))

    def take(self, rows: Array) -> "Table":
        """These rows, which keep their numbers in messages."""
        origin, columns = self._trace(), {}
        for name, column in self.columns.items():
            if isinstance(column, CodedColumn):
                columns[name] = CodedColumn(self.distinct(name).take(rows))
            else:
                columns[name] = arrow.take(self.cells(name), rows)
        return replace(
            self, columns=columns, n_rows=len(rows), origin=lambda row: origin(int(rows[row]))
        )

    def after(self, n_rows: int) -> "Table":
        """This table as the part of its source that follows `n_rows` rows."""
        origin = self._trace()
        return replace(self, origin=lambda row: origin(n_rows + row))

    def numbered_from(self, first: int) -> "Table":
        source = self.source
        return replace(self, origin=lambda row: Place(source, first + row))

    def with_note(self, noted: int, note: str) -> "Table":
        """This table, in which an error in the row `noted` ends with `note`."""
        origin, place = self._trace(), self.locate(noted)._replace(note=note)
        return replace(self, origin=lambda row: place if row == noted else origin(row))

    def locate(self, row: int) -> Place:
        return self._trace()(row)

    @staticmethod
    def join(parts: Sequence["Table"]) -> "Table":
        """The rows of tables whose columns are chunked Arrow arrays of the same names and types."""
        if len(parts) == 1:
            return parts[0]
        columns = {}
        for name, cells in parts[0].columns.items():
            pieces = [part.columns[name] for part in parts]
            is_coded = any(isinstance(piece, CodedColumn) for piece in pieces)
            chunks = [chunk for piece in pieces for chunk in piece.chunks]
            columns[name] = (CodedColumn if is_coded else pa.chunked_array)(chunks, cells.type)
        *starts, n_rows = accumulate((part.n_rows for part in parts), initial=0)
        origins = [part._trace() for part in parts]

        def origin(row: int) -> Place:
            place = bisect_right(starts, row) - 1
            return origins[place](row - starts[place])

        return replace(parts[0], columns=columns, n_rows=n_rows, origin=origin)

    def _trace(self) -> Origin:
        """The origin of the rows, which holds on to none of them."""
        source = self.source
        return self.origin or (lambda row: Place(source, row))

    def respell(self, names: Iterable[str]) -> "Table":
        """This table, in which a column that has one of `names` in another case has it exactly."""
        spellings = match_names(list(self.columns), names)
        if spellings == list(self.columns):
            return self
        return replace(self, columns=dict(zip(spellings, self.columns.values(), strict=True)))

    def require(self, names: Sequence[str]) -> None:
        if any(name not in self.columns for name in names):
            raise DataError(describe_absence(self.source, names, list(self.columns)))

    def by_position(self, names: Sequence[str], were_named: bool, owner: str) -> "Table":
        """This table under the training columns' `names`, where one side or both have none."""
        if len(self.columns) != len(names):
            raise DataError(
                f"{self.source} has {len(self.columns)} features, but {owner} is expecting "
                f"{len(names)} features as input; without names, columns match by position."
            )
        if were_named or self.named:
            lacking = self.source if were_named else "the training data"
            message = f"Columns are matched by position, as there are no names in {lacking}."
            warnings.warn(message, stacklevel=2)
        columns = dict(zip(names, self.columns.values(), strict=True))
        return replace(self, columns=columns, named=True)

    @contextmanager
    def blame(self, name: str, find_row: Callable[[int], int] = int) -> Iterator[None]:
        """Turn a `CellError` into a `DataError`. `find_row` gives the row of the error's cell."""
        try:
            yield
        except CellError as error:
            source, number, note = self.locate(find_row(error.row or 0))
            row = "" if error.row is None else f" row {number},"
            note = f" {note}" if row and note else ""
            raise DataError(f"{source}{row} column {name!r}: {error}.{note}") from None


def match_names(given: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """`given`, spelt as in `wanted`. Names that differ by case alone, in either, stay apart."""
    wanted = set(wanted)
    unmatched = {name.casefold() for name in given if name not in wanted}
    if not unmatched or unmatched.isdisjoint(map(str.casefold, wanted.difference(given))):
        return list(given)
    n_given, n_wanted = (Counter(map(str.casefold, names)) for names in (given, wanted))
    spellings = {
        name.casefold(): name
        for name in wanted
        if n_given[name.casefold()] == n_wanted[name.casefold()] == 1
    }
    return [spellings.get(name.casefold(), name) for name in given]


def describe_absence(source: str, wanted: Sequence[str], given: Sequence[str]) -> str:
    absent = [name for name in wanted if name not in given]
    others = {name.lower(): name for name in given if name not in wanted}
    if similar := get_close_matches(absent[0].lower(), others, n=1):
        return f"{source} has no column {list_names(absent)}; is it {others[similar[0]]!r}?"
    return f"{source} has no column {list_names(absent)}; its columns are {list_names(given)}."


def as_cells(column: Any) -> pa.Array | pa.ChunkedArray:
    """One column in Arrow. Objects of mixed types become text, which matches by value as well."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, CodedColumn):
        return column.decode()
    if type(column) is np.ndarray and column.ndim == 1 and column.dtype.kind in "iuf":
        return arrow.from_numpy(column)
    if isinstance(column, np.ndarray) and column.ndim == 2 and column.shape[1]:
        items = arrow.whole(as_cells(np.asanyarray(column).reshape(-1)))
        return pa.FixedSizeListArray.from_arrays(items, column.shape[1])
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "kind", None) == "c":
        raise CellError("Complex data not supported; split it into two columns")
    if isinstance(column, Mapping | Set):
        raise CellError(f"it is a {type(column).__name__}; pass its values as a list")
    if type(column).__module__.startswith("polars."):
        if str(column.dtype) == "Object":  # Arrow would get their addresses.
            return as_cells(column.to_list())
        if "Int128" in str(column.dtype):
            return _read_long_integers(column)
    if has_objects := isinstance(column, list | tuple) or isinstance(dtype, ObjectDType):
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            if _holds_pairs(column):
                return _read_pairs(column)
    try:
        cells = (
            column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column, from_pandas=True)
        )
        if pa.types.is_list(cells.type):  # Arrow lets any bytes into a list that starts with text.
            cells.validate(full=True)
    except UnicodeEncodeError:
        return as_cells([escape_surrogates(cell) for cell in column])
    except (pa.ArrowException, OverflowError, TypeError):
        objects = np.fromiter(column, dtype=object)
        if any(map(is_container, {type(cell): cell for cell in objects}.values())):
            raise CellError(
                "lists are mixed with other values, or a cell is another container; give every "
                "row one plain value, or every row a list of one type, or None"
            ) from None
        texts = (None if _is_null(cell) else escape_surrogates(str(cell)) for cell in objects)
        return pa.array(texts, pa.large_string())
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if getattr(kind, "extension_name", "").startswith("pandas."):  # intervals and periods
        return as_cells(column.astype(str))
    if has_objects and pa.types.is_timestamp(kind) and _mixes_zones(column):
        return as_cells([*map(str, column)])
    return cells


def _is_null(cell: object) -> bool:
    """Tell None, NaN, NaT and pandas' NA from text that spells them."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "NaT", "<NA>")


def _mixes_zones(column: Iterable[Any]) -> bool:
    """Whether only some times have a zone. Arrow would read them all as it does the first."""
    times = (cell for cell in column if isinstance(cell, datetime) and cell == cell)  # not NaT
    return len({time.tzinfo is None for time in times}) > 1


def _holds_pairs(column: Iterable[Any]) -> bool:
    """Whether the first cell is a dict, or a list of pairs, as pandas reads a map."""
    for cell in column:
        if type(cell) is list and cell:
            return type(cell[0]) is tuple
        if not (cell is None or isinstance(cell, float | list)):
            return isinstance(cell, Mapping)
    return False


def _read_pairs(column: Iterable[Any]) -> pa.Array:
    """Left to itself, Arrow would make a column for every key."""
    cells = [
        [(escape_surrogates(str(key)), weight) for key, weight in dict(cell).items()]
        if is_container(cell)
        else cell
        for cell in column
    ]
    return pa.array(cells, pa.map_(pa.large_string(), pa.float64()), from_pandas=True)


def _chunk(cells: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def escape_surrogates(cell: Any) -> Any:
    """Escape half characters, as of an emoji that was cut short, which UTF-8 cannot hold."""
    if isinstance(cell, str):
        return cell.encode(errors="backslashreplace").decode()
    if isinstance(cell, Mapping):
        return dict(map(escape_surrogates, cell.items()))
    return [*map(escape_surrogates, cell)] if is_container(cell) else cell


def is_container(cell: object) -> bool:
    return isinstance(cell, Iterable) and not isinstance(cell, _SCALARS)


def _read_long_integers(column: Any) -> pa.Array:
    """Polars' integers of 128 bits as int64 where they all fit, and otherwise as their digits."""
    import polars as pl

    is_list = column.dtype.is_nested()
    try:
        digits = column.cast(pl.List(pl.String) if is_list else pl.String).to_arrow()
    except pl.exceptions.PolarsError:
        raise CellError(f"its type is {column.dtype}; give it one plain value a row") from None
    with suppress(pa.ArrowInvalid):
        return digits.cast(pa.large_list(pa.int64()) if is_list else pa.int64())
    return digits


def list_names(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.60}" for name in names[:most]) + more


def refuse_dask(data: object, name: str) -> None:
    """Raise for a Dask collection.

    Its columns would be computed one by one, and after a shuffle their rows would not match.
    """
    if hasattr(type(data), "__dask_graph__"):
        raise DataError(
            f"{name} is a Dask collection; compute the whole table first, or pass a DataFrame that "
            "holds its labels to ffm_gpu.dask.fit or ffm_gpu.dask.predict."
        )

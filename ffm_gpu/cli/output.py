"""A command's output files: check that they replace nothing else, and write tables and plots."""

import csv
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

from ffm_gpu.data.compression import UnpackError, compress, open_unpacked
from ffm_gpu.data.files import is_named_parquet
from ffm_gpu.errors import DataError, ModelFileError, SettingError
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import check_writable, is_replaced, naming_failures, replacing

Write = Callable[[Sequence[Any], Array], None]
"""Writes some rows, given as a NumPy or an Arrow array for each column of ids, and the scores."""

_NUMBER = r"[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*\Z"
_FORMULA = re.compile(rf"\s*(?!{_NUMBER})[-+=@]\s*\S")
_ROWS_PER_PRINT = 2**14  # As Python objects, rows take ten times their size.
_WITHOUT_CRLF = itemgetter(slice(-2))
_PARQUET_MARK = b"ffm_gpu.predictions"  # a key of the file's metadata
_SNIFFED_BYTES, _SNIFFED_CSV_BYTES = 256, 2**12
_NUMBERS = re.compile(rb"[-+.\deE\r\n]*")
_LONG_LAST_NUMBER = re.compile(rb"\.\d{6,}(e[-+]\d+)?\n")
_ONNX = re.compile(rb"\x08.[\x12\x3a]", re.DOTALL)  # a version, then a producer or a graph


def claim_output(path: str, *inputs: str | None, is_model: bool, names: Sequence[str] = ()) -> None:
    """Refuse to replace an input, or a file of another kind. `names` are the output's columns.

    Arguments get swapped, and a pattern leaves its last file where the output was forgotten.
    """
    check_writable(path)
    if not is_replaced(path):
        return
    if Path(path).resolve() in [Path(name).resolve() for name in inputs if name]:
        raise SettingError(f"{path} is an input and would be overwritten; name another output.")
    is_filled = Path(path).is_file() and Path(path).stat().st_size > 0
    if is_filled and not (_holds_model(path) if is_model else _holds_predictions(path, names)):
        raise SettingError(
            f"{path} does not hold {'a model' if is_model else 'predictions'}, and would be "
            "overwritten; check the order of the arguments, or delete it first."
        )


def _holds_model(path: str) -> bool:
    with suppress(ModelFileError):
        return bool(detect_writer(path))
    with Path(path).open("rb") as file:
        return bool(_ONNX.match(file.read(_SNIFFED_BYTES)))


def _holds_predictions(path: str, names: Sequence[str]) -> bool:
    """Tell an earlier output from true labels or Kaggle's sample, by its long numbers."""
    if is_named_parquet(path) and _is_own_parquet(path):
        return True
    header = _print_header(names)
    with suppress(OSError, UnpackError), open_unpacked(path) as file:
        start = file.read(_SNIFFED_CSV_BYTES + len(header))
        if names and start.startswith(header):
            return start == header or bool(_LONG_LAST_NUMBER.search(start))
        return bool(_NUMBERS.fullmatch(start[:_SNIFFED_BYTES]))
    return False


def check_plot(path: str, model_path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or path == model_path:
        raise SettingError(f"--plot is {path!r}; name a new file that ends in .png, .svg or .pdf.")
    check_writable(path)
    from ffm_gpu.explaining.plots import import_pyplot

    import_pyplot()


def save_plot(ax: Any, path: str) -> None:
    from matplotlib import pyplot

    ax.figure.savefig(path)
    pyplot.close(ax.figure)


@contextmanager
def writing_table(path: str, names: list[str], decimals: int | None = None) -> Iterator[Write]:
    """Write a table, as Parquet if its name says so, that replaces `path` once the block ends.

    In CSV, the scores get so many `decimals`, or all.
    """
    with replacing(path) as file:
        if is_named_parquet(path):
            writing = _writing_parquet(file, path, names)
        else:
            writing = _writing_csv(file, path, names, decimals)
        with writing as write:
            yield naming_failures(path)(write)


def _print_header(names: Sequence[str]) -> bytes:
    """The first line of a CSV file with these columns."""
    return _print_rows([_keep_as_text(names)])


def _is_own_parquet(path: str) -> bool:
    """Whether `writing_table` wrote this file as Parquet."""
    import pyarrow as pa
    from pyarrow import parquet

    with suppress(pa.ArrowException, OSError), pa.OSFile(os.fsencode(path)) as file:
        return _PARQUET_MARK in (parquet.read_schema(file).metadata or {})
    return False


@contextmanager
def _writing_csv(
    file: BinaryIO, path: str, names: list[str], decimals: int | None
) -> Iterator[Write]:
    has_formulas = _keep_as_text(names) != names

    def write(ids: Sequence[Any], scores: Array) -> None:
        for start in range(0, len(scores), _ROWS_PER_PRINT):
            rows = slice(start, start + _ROWS_PER_PRINT)
            file.write(compress(print_part([column[rows] for column in ids], scores[rows]), path))

    def print_part(ids: Sequence[Any], scores: Array) -> bytes:
        nonlocal has_formulas
        exact = [column.tolist() for column in ids]
        shown = [*map(_keep_as_text, exact)]
        has_formulas |= shown != exact
        if decimals is None:
            numbers = _split(scores).astype(str).tolist()
        else:
            numbers = [map(f"{{:.{decimals}f}}".format, each) for each in _split(scores).tolist()]
        return _print_rows(zip(*shown, *numbers, strict=True))

    file.write(compress(_print_header(names), path))
    yield write
    if has_formulas:
        message = (
            f"In {path}, cells that a spreadsheet would run as formulas have got a ' before them; "
            "for exact ids, name an output that ends in .parquet."
        )
        warnings.warn(message, stacklevel=1)


def _split(scores: Array) -> Array:
    """Split scores into columns, of which several classes have one each."""
    return scores.reshape(len(scores), -1).T


def _keep_as_text(cells: Sequence[Any]) -> list[Any]:
    """Put an apostrophe before each cell that a spreadsheet would take for a formula."""
    return [f"'{cell}" if type(cell) is str and _FORMULA.match(cell) else cell for cell in cells]


def _print_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """Print rows as CSV with LF. The writer uses CRLF, as only then does it quote a lone CR."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return "\n".join([*map(_WITHOUT_CRLF, lines), ""]).encode(errors="backslashreplace")


@contextmanager
def _writing_parquet(file: BinaryIO, path: str, names: list[str]) -> Iterator[Write]:
    """Write Parquet, whose columns have the types of the first rows."""
    import pyarrow as pa
    from pyarrow import parquet

    from ffm_gpu.data import arrow
    from ffm_gpu.data.table import as_cells

    writer: Any = None

    def convert(cells: pa.Array, field: pa.Field) -> pa.Array:
        if arrow.is_text(field.type) or not arrow.is_text(cells.type):  # "007" is not 7.
            with suppress(pa.ArrowException):
                return cells.cast(field.type)
        raise DataError(
            f"{path} column {field.name!r} is {field.type} in the first rows, and {cells.type} in "
            "later ones; give it one type in all rows, or name an output that ends in .csv."
        )

    def write(columns: Sequence[Any]) -> None:
        nonlocal writer
        cells = [arrow.whole(as_cells(column)) for column in columns]
        if writer is None:
            types = [pa.large_string() if pa.types.is_null(c.type) else c.type for c in cells]
            schema = pa.schema(zip(names, types, strict=True), {_PARQUET_MARK: b""})
            writer = stack.enter_context(parquet.ParquetWriter(file, schema))
        writer.write_table(pa.table([*map(convert, cells, writer.schema)], schema=writer.schema))

    with ExitStack() as stack:
        yield lambda ids, scores: write([*ids, *_split(scores)])
        if writer is None:
            write([pa.nulls(0)] * len(names))

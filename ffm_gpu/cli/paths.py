"""The files that several commands read and write."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ffm_gpu.cli.output import is_own_parquet, print_header
from ffm_gpu.data.compression import UnpackError, open_unpacked
from ffm_gpu.data.files import Files, is_named_parquet
from ffm_gpu.errors import DataError, ModelFileError, SettingError
from ffm_gpu.formats.detection import detect_writer
from ffm_gpu.formats.model_file import map_model
from ffm_gpu.utils.atomic import check_writable, is_replaced

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq", ".orc", ".json", ".jsonl", ".ndjson"}
_SNIFFED_BYTES, _SNIFFED_CSV_BYTES = 256, 2**12
_NUMBERS = re.compile(rb"[-+.\deE\r\n]*")
_LONG_LAST_NUMBER = re.compile(rb"\.\d{6,}(e[-+]\d+)?\n")
_ONNX = re.compile(rb"\x08.[\x12\x3a]", re.DOTALL)  # a version, then a producer or a graph


def open_files(paths: list[str], options: Namespace) -> Files:
    names = ("max_data_memory", "cache_dir", "delimiter", "encoding", "header", "columns")
    return Files(paths, **{name: value for name, value in vars(options).items() if name in names})


@contextmanager
def expecting_text(paths: list[str], remedy_for_a_table: str) -> Iterator[None]:
    """Where a table is read as libffm text, say so in place of blaming its first line."""
    try:
        yield
    except DataError as error:
        for path in paths:
            if _is_table(path) and str(error).startswith(f"{path} line "):
                raise DataError(f"{path} is not libffm text; {remedy_for_a_table}.") from None
            if str(error).startswith(f"{path} line 1: "):
                raise DataError(f"{error} Otherwise, {remedy_for_a_table}.") from None
        raise


def expecting_text_to_score(paths: list[str], options: Namespace) -> AbstractContextManager[None]:
    return expecting_text(paths, f"{options.model} was not trained on a table, so pass libffm text")


def _is_table(path: str) -> bool:
    return not _TABLE_SUFFIXES.isdisjoint(Path(path.lower()).suffixes[-2:])


def claim_output(path: str, *inputs: str | None, is_model: bool, names: Sequence[str] = ()) -> None:
    """Refuse to replace an input, or a file of another kind. Predictions may have these columns.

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
    """True labels or Kaggle's sample may have our header too, but not such long numbers."""
    if is_named_parquet(path) and is_own_parquet(path):
        return True
    header = print_header(names)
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


def is_recommender(path: str) -> bool:
    """Whether this model file is an `FFMRecommender`'s. Only its header is read."""
    attachment = map_model(path).attachment if detect_writer(path) == "ffm_gpu" else None
    return attachment is not None and attachment.is_recommender

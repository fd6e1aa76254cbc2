"""The files that several commands read and write."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ffm_gpu.errors import DataError, ModelFileError, SettingError
from ffm_gpu.files import Files
from ffm_gpu.formats.atomic import check_writable, is_replaced
from ffm_gpu.formats.detection import detect_writer
from ffm_gpu.plots import import_pyplot

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}
_ENTRY, _SNIFFED_BYTES = re.compile(rb"\d:\d+:"), 256


def open_files(paths: list[str], options: Namespace) -> Files:
    names = ("max_data_memory", "cache_dir", "delimiter", "encoding")
    return Files(paths, **{name: value for name, value in vars(options).items() if name in names})


@contextmanager
def expecting_text(paths: list[str], remedy_for_a_table: str) -> Iterator[None]:
    """Where a table is read as libffm text, say so in place of blaming its first line."""
    try:
        yield
    except DataError as error:
        for path in filter(_is_table, paths):
            if str(error).startswith(f"{path} line "):
                raise DataError(f"{path} is not libffm text; {remedy_for_a_table}.") from None
        raise


def expecting_text_to_score(paths: list[str], options: Namespace) -> AbstractContextManager[None]:
    return expecting_text(paths, f"{options.model} was not trained on a table, so pass libffm text")


def _is_table(path: str) -> bool:
    return not _TABLE_SUFFIXES.isdisjoint(Path(path.lower()).suffixes[-2:])


def check_output(path: str, *inputs: str | None, is_model: bool) -> None:
    """Refuse to replace an input, or a file of another kind, as when arguments are swapped."""
    check_writable(path)
    if not (is_replaced(path) and Path(path).is_file()):
        return
    if Path(path).resolve() in [Path(name).resolve() for name in inputs if name]:
        raise SettingError(f"{path} is an input and would be overwritten; name another output.")
    with Path(path).open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    is_binary = b"\0" in start and not path.endswith(".gz")
    holds_rows = bool(_ENTRY.search(start)) and not is_binary
    if is_model:
        holds_rows |= path.endswith(".gz") or Path(path.lower()).suffix in _TABLE_SUFFIXES
        # A pattern that the shell has expanded leaves its last file in the place of the output.
        is_alike = any(Path(name).suffix == Path(path).suffix for name in inputs if name)
        holds_rows |= is_alike and bool(start) and not _is_model(path)
    if holds_rows or (is_binary and not is_model):
        raise SettingError(
            f"{path} holds {'data' if holds_rows else 'a model or other binary data'} and would be "
            "overwritten; check the order of the arguments, or delete it first."
        )


def _is_model(path: str) -> bool:
    try:
        return bool(detect_writer(path))
    except ModelFileError:
        return False


def check_plot(path: str, model_path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or path == model_path:
        raise SettingError(f"--plot is {path!r}; name a new file that ends in .png, .svg or .pdf.")
    check_writable(path)
    import_pyplot()


def save_plot(ax: Any, path: str) -> None:
    ax.figure.savefig(path)
    import_pyplot().close(ax.figure)

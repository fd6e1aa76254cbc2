"""The files that several commands read and write."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.formats.atomic import check_writable, is_replaced
from ffm_gpu.formats.libffm import read_libffm
from ffm_gpu.plots import import_pyplot

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}
_ENTRY, _SNIFFED_BYTES = re.compile(rb"\d:\d+:"), 256


def read_text(path: str, n_jobs: int | None, remedy_for_a_table: str) -> Dataset:
    try:
        return read_libffm(path, n_jobs)
    except DataError:
        if _TABLE_SUFFIXES.isdisjoint(Path(path.lower()).suffixes[-2:]):
            raise
        raise DataError(f"{path} is not libffm text; {remedy_for_a_table}.") from None


def read_text_to_score(path: str, options: Namespace) -> Dataset:
    remedy = f"{options.model} was not trained on a table, so pass libffm text"
    return read_text(path, options.n_jobs, remedy)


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
    if holds_rows or (is_binary and not is_model):
        raise SettingError(
            f"{path} holds {'data' if holds_rows else 'a model or other binary data'} and would be "
            "overwritten; check the order of the arguments, or delete it first."
        )


def check_plot(path: str, model_path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or path == model_path:
        raise SettingError(f"--plot is {path!r}; name a new file that ends in .png, .svg or .pdf.")
    check_writable(path)
    import_pyplot()


def save_plot(ax: Any, path: str) -> None:
    ax.figure.savefig(path)
    import_pyplot().close(ax.figure)

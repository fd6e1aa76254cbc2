"""The files that several commands read and write."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.formats.atomic import check_writable
from ffm_gpu.formats.libffm import read_libffm
from ffm_gpu.plots import import_pyplot

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}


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


def check_output(path: str, *inputs: str | None) -> None:
    check_writable(path)
    if Path(path).is_file() and Path(path).resolve() in [Path(i).resolve() for i in inputs if i]:
        raise SettingError(f"{path} is an input and would be overwritten; name another output.")


def check_plot(path: str, model_path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or path == model_path:
        raise SettingError(f"--plot is {path!r}; name a new file that ends in .png, .svg or .pdf.")
    check_writable(path)
    import_pyplot()


def save_plot(ax: Any, path: str) -> None:
    ax.figure.savefig(path)
    import_pyplot().close(ax.figure)

"""The flags that set a parameter or that commands share, and the input files that they describe.

A parameter whose flag is not given keeps the default of the Python interface.
"""

import csv
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ffm_gpu.data.files import Files
from ffm_gpu.errors import DataError
from ffm_gpu.losses import LOSSES
from ffm_gpu.model import DeviceOptions
from ffm_gpu.optimizers import OPTIMIZERS

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq", ".orc", ".json", ".jsonl", ".ndjson"}


class Flag:
    """A flag's word and its help, with any further arguments of `add_argument`."""

    def __init__(self, word: str, purpose: str, **details: Any) -> None:
        self.word, self.details = word, {"help": purpose, "default": SUPPRESS, **details}


def _parse_role(text: str) -> tuple[str, str]:
    """Split COLUMN=ROLE, where both the name and a format may hold an equals sign."""
    if not (found := re.fullmatch(r"(.*?)=([^=:]*(?::.*)?)", text, re.DOTALL)):
        raise ArgumentTypeError(f"got {text!r}; write COLUMN=ROLE")
    return found[1], found[2]


def _parse_join(text: str) -> tuple[str, ...]:
    return tuple(next(csv.reader([text])))


MODEL_FLAGS = {
    "n_factors": Flag("-k", "length of each latent vector", type=int),
    "learning_rate": Flag("-r", "on libffm's scale (default: automatic)", type=float),
    "learning_rate_scale": Flag("--rate-scale", "multiplies the rate", type=float, metavar="X"),
    "l2": Flag("-l", "L2 penalty (default: automatic)", type=float),
    "l1": Flag("--l1", "L1 penalty, for ftrl (default: automatic)", type=float),
    "normalize": Flag(
        "--norm",
        "scale rows to length 1 (the default; say which for --from an xLearn model)",
        action=BooleanOptionalAction,
    ),
    "linear": Flag("--no-linear", "no bias and no linear weights", action="store_false"),
    "field_aware": Flag("--fm", "a plain FM; reads libsvm text too", action="store_false"),
    "optimizer": Flag("--optimizer", "(default adagrad)", choices=OPTIMIZERS),
    "loss": Flag("--loss", "(default: logistic, or softmax for several classes)", choices=LOSSES),
    "tweedie_power": Flag("--tweedie-power", "from 1 to 2 (default 1.5)", type=float, metavar="X"),
    "batch_size": Flag("--batch-size", "rows a step (default: automatic)", type=int, metavar="N"),
    "forget_after": Flag(
        "--forget-after", "drop values that the last N rows lack", type=int, metavar="N"
    ),
    "time": Flag(
        "--time", "the column of event times, rows or none (default: found)", metavar="COLUMN"
    ),
    "random_state": Flag("--seed", "(default 0)", type=int, metavar="N"),
    "deterministic": Flag("--deterministic", "repeatable on a GPU", action="store_true"),
}
TABLE_FLAGS = {
    "weight": Flag("--weight", "how much each row counts", metavar="COLUMN"),
    "offset": Flag("--offset", "added to each row's raw score", metavar="COLUMN"),
    "roles": Flag(
        "--role",
        "category, hash, integer, bins, log, value, time, list, vector or ignore, "
        "with any format as in time:%%d/%%m/%%Y, list:/ or bins:1.234,5; repeatable",
        type=_parse_role,
        action="append",
        metavar="COLUMN=ROLE",
    ),
    "min_count": Flag("--min-count", "rows a value needs for its own feature", type=int),
    "n_bins": Flag("--bins", "the most bins in a column of numbers", type=int),
    "n_coarse_bins": Flag("--coarse-bins", "wide bins beside those; 0 for none", type=int),
    "hash_size": Flag("--hash-size", "features of a hashed column", type=int),
    "n_crosses": Flag("--crosses", "combinations of columns; 0 for none", type=int),
    "joins": Flag(
        "--join",
        "add two or three columns together as one more category; repeatable",
        type=_parse_join,
        action="append",
        metavar="A,B",
    ),
    "pos_label": Flag("--positive", "the class to predict, as in click", metavar="LABEL"),
    "class_weight": Flag("--class-weight", "weigh classes alike", choices=["balanced"]),
    "negative_sampling_rate": Flag(
        "--negative-sampling-rate", "the share of negatives kept", type=float, metavar="RATE"
    ),
}
FLAGS = MODEL_FLAGS | TABLE_FLAGS


def add_flags(group: Any, *names: str, flags: dict[str, Flag] = FLAGS) -> None:
    for name in names:
        group.add_argument(flags[name].word, dest=name, **flags[name].details)


def pick(options: Namespace, flags: dict[str, Flag] = FLAGS) -> dict[str, Any]:
    """Give the parameters that those of the `flags` set which were given."""
    given = {name: value for name, value in vars(options).items() if name in flags}
    return given | ({"roles": dict(given["roles"])} if "roles" in given else {})


def get_device_options(options: Namespace) -> DeviceOptions:
    return DeviceOptions(options.device, options.n_jobs, getattr(options, "deterministic", False))


def add_memory_flag(group: Any) -> None:
    purpose = "the memory for rows, such as 512M; more are streamed (default: half of all)"
    group.add_argument("--max-data-memory", metavar="SIZE", help=purpose)


def add_norm_flag(command: ArgumentParser) -> None:
    purpose = "whether an xLearn model scales rows to length 1, which its file does not record"
    command.add_argument("--norm", action=BooleanOptionalAction, help=purpose)


def add_table_group(command: ArgumentParser) -> Any:
    group = command.add_argument_group("tables: CSV and its kin, JSON Lines and Parquet")
    purpose = "any characters, or tab (default: found, if it is , ; | :: or a tab)"
    group.add_argument("--delimiter", type=_parse_delimiter, help=purpose)
    group.add_argument("--encoding", help="such as cp1252 (default: UTF-8 or UTF-16)")
    purpose = "whether the first row holds names; without them, the columns are 0, 1, ..."
    group.add_argument("--header", action=BooleanOptionalAction, help=purpose)
    purpose = "the names of the columns of a file that has no header"
    group.add_argument("--columns", metavar="A,B,C", type=lambda s: s.split(","), help=purpose)
    return group


def _parse_delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def open_files(paths: list[str], options: Namespace) -> Files:
    names = ("max_data_memory", "cache_dir", "delimiter", "encoding", "header", "columns")
    return Files(paths, **{name: value for name, value in vars(options).items() if name in names})


@contextmanager
def expecting_text(paths: list[str], model: str | None = None) -> Iterator[None]:
    """Say so where a table is read as libffm text: to train on, or else for a `model` to score."""
    remedy = "for a table, name the column to predict with --label"
    remedy = f"{model} was not trained on a table, so pass libffm text" if model else remedy
    try:
        yield
    except DataError as error:
        for path in paths:
            is_table = not _TABLE_SUFFIXES.isdisjoint(Path(path.lower()).suffixes[-2:])
            if is_table and str(error).startswith(f"{path} line "):
                raise DataError(f"{path} is not libffm text; {remedy}.") from None
            if str(error).startswith(f"{path} line 1: "):
                raise DataError(f"{error} Otherwise, {remedy}.") from None
        raise

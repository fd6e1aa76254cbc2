"""The flags that set a parameter, by the parameter's name, and those that commands share.

A parameter whose flag is not given keeps the default of the Python interface.
"""

import argparse
import csv
import re
from typing import Any

from ffm_gpu.losses import LOSSES
from ffm_gpu.model import DeviceOptions
from ffm_gpu.optimizers import OPTIMIZERS

Flags = dict[str, tuple[str, dict[str, Any]]]


def _parse_role(text: str) -> tuple[str, str]:
    """Both a column's name and a format may hold an equals sign."""
    if not (found := re.fullmatch(r"(.*?)=([^=:]*(?::.*)?)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"got {text!r}; write COLUMN=ROLE")
    return found[1], found[2]


MODEL_FLAGS: Flags = {
    "n_factors": ("-k", {"type": int, "help": "length of each latent vector"}),
    "learning_rate": ("-r", {"type": float, "help": "on libffm's scale (default: automatic)"}),
    "learning_rate_scale": ("--rate-scale", {"type": float, "help": "multiplies the rate"}),
    "l2": ("-l", {"type": float, "help": "L2 penalty (default: automatic)"}),
    "l1": ("--l1", {"type": float, "help": "L1 penalty, for ftrl (default: automatic)"}),
    "normalize": (
        "--norm",
        {
            "action": argparse.BooleanOptionalAction,
            "help": "scale rows to length 1 (the default; say which for --from an xLearn model)",
        },
    ),
    "linear": ("--no-linear", {"action": "store_false", "help": "no bias and no linear weights"}),
    "field_aware": ("--fm", {"action": "store_false", "help": "a plain FM; reads libsvm text too"}),
    "optimizer": ("--optimizer", {"choices": list(OPTIMIZERS), "help": "(default adagrad)"}),
    "loss": (
        "--loss",
        {
            "choices": list(LOSSES),
            "help": "(default: logistic, or softmax for a table with several classes)",
        },
    ),
    "tweedie_power": ("--tweedie-power", {"type": float, "help": "from 1 to 2 (default 1.5)"}),
    "batch_size": ("--batch-size", {"type": int, "help": "rows a step (default: automatic)"}),
    "forget_after": (
        "--forget-after",
        {"type": int, "metavar": "N", "help": "drop values that the last N training rows lack"},
    ),
    "time": (
        "--time",
        {
            "metavar": "COLUMN",
            "help": "the column of event times; rows if their own order is that of time; or none "
            "(default: found)",
        },
    ),
    "random_state": ("--seed", {"type": int, "help": "(default 0)"}),
    "deterministic": ("--deterministic", {"action": "store_true", "help": "repeatable on a GPU"}),
}

TABLE_FLAGS: Flags = {
    "weight": ("--weight", {"metavar": "COLUMN", "help": "how much each row counts"}),
    "offset": ("--offset", {"metavar": "COLUMN", "help": "added to each row's raw score"}),
    "roles": (
        "--role",
        {
            "type": _parse_role,
            "action": "append",
            "metavar": "COLUMN=ROLE",
            "help": "category, hash, integer, bins, log, value, time, list, vector or ignore, "
            "with any format as in time:%%d/%%m/%%Y, list:/ or bins:1.234,5; repeatable",
        },
    ),
    "min_count": ("--min-count", {"type": int, "help": "rows a value needs for its own feature"}),
    "n_bins": ("--bins", {"type": int, "help": "the most bins in a column of numbers"}),
    "n_coarse_bins": ("--coarse-bins", {"type": int, "help": "wide bins beside those; 0 for none"}),
    "hash_size": ("--hash-size", {"type": int, "help": "features of a hashed column"}),
    "n_crosses": ("--crosses", {"type": int, "help": "combinations of columns; 0 for none"}),
    "joins": (
        "--join",
        {
            "type": lambda text: tuple(next(csv.reader([text]))),
            "action": "append",
            "metavar": "A,B",
            "help": "add two or three columns together as one more category; repeatable",
        },
    ),
    "pos_label": ("--positive", {"metavar": "LABEL", "help": "the class to predict, as in click"}),
    "class_weight": ("--class-weight", {"choices": ["balanced"], "help": "weigh classes alike"}),
    "negative_sampling_rate": (
        "--negative-sampling-rate",
        {"type": float, "metavar": "RATE", "help": "the share of negative rows that was kept"},
    ),
}


def pick(options: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """The values of those `flags` that were given."""
    return {name: value for name, value in vars(options).items() if name in flags}


def get_device_options(options: argparse.Namespace) -> DeviceOptions:
    return DeviceOptions(options.device, options.n_jobs, getattr(options, "deterministic", False))


def add_flags(group: Any, flags: Flags) -> None:
    for name, (flag, details) in flags.items():
        group.add_argument(flag, dest=name, **{"default": argparse.SUPPRESS, **details})


def add_memory_flag(group: Any) -> None:
    purpose = "the memory for rows, such as 512M; more are streamed (default: half of all)"
    group.add_argument("--max-data-memory", metavar="SIZE", help=purpose)


def add_norm_flag(command: argparse.ArgumentParser) -> None:
    purpose = "whether an xLearn model scales rows to length 1, which its file does not record"
    command.add_argument("--norm", action=argparse.BooleanOptionalAction, help=purpose)


def add_table_group(command: argparse.ArgumentParser) -> Any:
    group = command.add_argument_group("tables: CSV and its kin, JSON Lines and Parquet")
    purpose = "any characters, or tab (default: found, if it is , ; | :: or a tab)"
    group.add_argument("--delimiter", type=_parse_delimiter, help=purpose)
    group.add_argument("--encoding", help="such as cp1252 (default: UTF-8 or UTF-16)")
    purpose = "whether the first row holds names; without them, the columns are 0, 1, ..."
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help=purpose)
    purpose = "the names of the columns of a file that has no header"
    group.add_argument(
        "--columns", metavar="A,B,C", type=lambda text: text.split(","), help=purpose
    )
    return group


def _parse_delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text

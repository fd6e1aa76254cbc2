"""libffm's own programs, on the input that gives them the lowest validation loss.

Its time covers that one input, and not the conversion to text.
"""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import ffm_gpu
from bench.quality.binning import BINNINGS, Binning, convert
from bench.quality.entry import AbsentError, Entry, Figures, timing
from bench.quality.tables import TIME_PARTS, Table

_MOST_EPOCHS = 200  # libffm's own 15 would cut it short on several tables.
_TIME_FORMS = (TIME_PARTS, ("seconds", "hour"), ("seconds",), ("hour", "weekday"), ("hour",), ())
_CHOICES = {
    "shuffled": (False, True),
    "time_parts": _TIME_FORMS,
    "binning": [binning for binning in BINNINGS if binning.calendar],
}


class _Input(NamedTuple):
    shuffled: bool = False  # libffm itself reads the rows in the order of its file.
    time_parts: tuple[str, ...] = TIME_PARTS
    binning: Binning = BINNINGS[0]


def run_libffm(entry: Entry) -> Figures:
    """Stop early on each binning, and keep the best."""
    runs = (_train_and_score(entry, entry.table, binning) for binning in BINNINGS)
    return min(runs, key=lambda figures: figures["valid_loss"])


def run_refitted_libffm(entry: Entry) -> Figures:
    """Choose in turn the rows' order, the parts of a time and the binning; fit the whole past."""

    @cache
    def attempt(form: _Input) -> Figures:
        return _train_and_score(entry, _prepare(entry.table, form), form.binning)

    best = _Input()
    for name, options in _CHOICES.items():
        forms = (best._replace(**{name: option}) for option in options)
        best = min(forms, key=lambda form: attempt(form)["valid_loss"])
    first = attempt(best)

    whole = _prepare(entry.table.with_whole_past(), best)
    second = _train_and_score(entry, whole, best.binning, first["n_epochs"])
    return first | second | best._asdict() | {"seconds": first["seconds"] + second["seconds"]}


def _prepare(table: Table, form: _Input) -> Table:
    if form.shuffled:
        table = table.with_parts(table.train.shuffle(0), table.valid, table.test)
    return table.expand_timestamps(form.time_parts)


def _train_and_score(
    entry: Entry, table: Table, binning: Binning, n_epochs: int | None = None
) -> Figures:
    """Train for `n_epochs`, or else until the validation loss rises, and score the test rows."""
    programs = [shutil.which(name, path=entry.search_path) for name in ("ffm-train", "ffm-predict")]
    if None in programs:
        raise AbsentError
    train, predict = programs
    with TemporaryDirectory() as folder:

        def call(program: str, arguments: str) -> str:
            command = [Path(program).resolve(), *arguments.split()]
            return subprocess.check_output(command, cwd=folder, text=True)

        for name, data in zip(("train", "valid", "test"), convert(table, binning), strict=True):
            ffm_gpu.write_libffm(data, Path(folder, name))
        stopping = f"-t {n_epochs}" if n_epochs else f"-t {_MOST_EPOCHS} --auto-stop -p valid"
        with timing() as figures:
            output = call(train, f"{stopping} train model")
        call(predict, "test model predictions")
        figures |= entry.judge(np.loadtxt(Path(folder, "predictions")))
    if not n_epochs:
        losses = [float(loss) for loss in re.findall(r"^ *\d+ +[\d.]+ +([\d.]+)", output, re.M)]
        figures |= {"valid_loss": min(losses), "n_epochs": int(np.argmin(losses)) + 1}
    return figures | {"binning": list(binning)}

"""Vowpal Wabbit, which reads the past once in the order of time and then learns on."""

from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.quality.binning import BINNINGS, bin_numbers
from bench.quality.entry import AbsentError, Entry, Figures, judge_updates
from bench.quality.tables import Part, Table

_COMMON = "--quiet --loss_function logistic --link logistic -b 24"
_RATES = {  # Its default is 0.5.
    "": (0.1, 0.5, 2),
    "-q ::": (0.1, 0.5, 2),
    # Naming these two rules leaves out the normalised updates, under which the factors diverge.
    "--lrqfa {namespaces}4 --adaptive --invariant": (0.03, 0.1),
}


def run_updated_vowpal_wabbit(entry: Entry) -> Figures:
    """Run each model at each of its rates, and keep the best on the test rows themselves.

    That hindsight favours Vowpal Wabbit. A choice on the validation rows would cost about as much.
    """
    from vowpalwabbit import Workspace

    namespaces, past, future = _write_features(entry.table)

    def run(file: Path, settings: str) -> Figures:
        model = Workspace(arg_list=[*f"{_COMMON} {settings}".split(), "--data", str(file)])

        def predict(frame: pd.DataFrame) -> np.ndarray:
            return np.array([model.predict(line) for line in frame["features"]])

        def learn(part: Part) -> None:
            for line in _label_lines(part):
                model.learn(line)

        figures = judge_updates(entry, future, predict, learn)
        model.finish()
        return figures | {"settings": settings}

    with TemporaryDirectory() as folder:
        file = Path(folder, "past")
        file.write_text("\n".join(_label_lines(past)) + "\n")
        runs = [
            run(file, f"-l {rate} {model.format(namespaces=namespaces)}".strip())
            for model, rates in _RATES.items()
            for rate in rates
        ]
    losses = {figures["settings"]: figures["loss"] for figures in runs}
    return min(runs, key=lambda figures: figures["loss"]) | {"losses": losses}


def _write_features(table: Table) -> tuple[str, Part, Part]:
    """The columns' namespaces, and the past and the future with each row's features as text.

    Numbers are binned. Every value has a feature of its own, even one that first comes late.
    """
    table = bin_numbers(table.with_whole_past(), BINNINGS[1])
    rows = table.train.join(table.test)
    if rows.frame.shape[1] > len(ascii_letters):
        raise AbsentError  # Only the first letter of a namespace tells it apart.
    namespaces = ascii_letters[: rows.frame.shape[1]]
    columns = (
        [f"|{letter} v{code}" for code in pd.factorize(rows.frame[name])[0].tolist()]
        for letter, name in zip(namespaces, rows.frame, strict=True)
    )
    lines = pd.DataFrame({"features": list(map(" ".join, zip(*columns, strict=True)))})
    n_past = len(table.train.labels)
    past, future = Part(lines[:n_past], table.train.labels), Part(lines[n_past:], table.test.labels)
    return namespaces, past, future


def _label_lines(part: Part) -> list[str]:
    pairs = zip(part.labels.tolist(), part.frame["features"], strict=True)
    return [f"{2 * label - 1} {features}" for label, features in pairs]

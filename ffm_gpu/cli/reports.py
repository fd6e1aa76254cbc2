"""What `train` and `demo` print as they go."""

import csv
import io
import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ffm_gpu.cli.flags import FLAGS
from ffm_gpu.errors import make_printable
from ffm_gpu.losses import Loss
from ffm_gpu.model import FFM
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.search.trials import Trial
from ffm_gpu.state import Epoch


def add_reports(call: FitCall, valid: Any = None) -> FitCall:
    """Make a fit print its trials, its choice, its columns and its epochs."""

    def on_start(pipeline: Pipeline) -> None:
        call.hooks.on_start(pipeline)
        if pipeline.search and not call.earlier:
            print(f"\nChose: --no-search {_write_flags(pipeline.search.best_params)}\n")
        if pipeline.encoder:
            _print_columns(pipeline, valid and (block.table for block, _ in valid.split()))
        _print_start(pipeline)

    metric = str(call.params.eval_metric or "")
    params = replace(call.params, callbacks=[LossTable(call.loss, metric)])
    hooks = call.hooks._replace(on_start=on_start, on_trial=TrialTable(metric))
    return replace(call, params=params, hooks=hooks)


class LossTable:
    """Prints each epoch as a line of libffm's table, whose times are cumulative."""

    def __init__(self, loss: Loss, metric: str) -> None:
        self._loss, self._metric = "logloss" if loss.is_classification else "loss", metric
        self._seconds, self._has_header = 0.0, False

    def __call__(self, epoch: Epoch) -> None:
        self._seconds += epoch.seconds
        measures = {
            f"tr_{self._loss}": epoch.train_loss,
            f"va_{self._loss}": epoch.valid_loss,
            f"va_{self._metric}": epoch.valid_metric,
        }
        cells = {title: f"{value:.5f}" for title, value in measures.items() if value is not None}
        cells["tr_time"] = f"{self._seconds:.1f}"
        if not self._has_header:
            self._has_header = True
            print("iter" + "".join(f" {title:>12}" for title in cells))
        print(f"{epoch.number:4}" + "".join(f" {cell:>12}" for cell in cells.values()), flush=True)


class TrialTable:
    """Prints each trial with the flags in which it differs from the best one before it."""

    def __init__(self, metric: str) -> None:
        self._metric = metric or "loss"
        self._best: dict[str, Any] | None = None

    def __call__(self, trial: Trial) -> None:
        if self._best is None:
            print(f"trial {'va_' + self._metric:>11}  {'outcome':9}  change")
        best = self._best or {}
        changes = {name: value for name, value in trial.params.items() if value != best.get(name)}
        value = trial.valid_loss if trial.valid_metric is None else trial.valid_metric
        shown = "" if value is None else f"{value:.5f}"
        flags = _write_flags(changes) or "no joins"
        print(f"{trial.number:5} {shown:>11}  {trial.outcome:9}  {flags}", flush=True)
        self._best = trial.params if trial.outcome == "better" else best


def _write_flags(params: dict[str, Any]) -> str:
    """Write the flags that set these parameters of a search."""
    words = []
    for name, value in params.items():
        if name == "joins":
            words += [word for join in value for word in ("--join", _write_join(join))]
        elif name == "max_epochs":
            words += ["-t", str(value), "--auto-stop"]
        else:
            words += [FLAGS[name].word, f"{value:g}"]
    return make_printable(shlex.join(words))


def _write_join(names: Iterable[str]) -> str:
    """Write a join as a line of CSV, since a name may hold a comma."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(names)
    return line.getvalue()


def _print_columns(pipeline: Pipeline, tables: Any) -> None:
    summary = pipeline.summarize(tables)
    summary[:] = [line._replace(drift=None) for line in summary]  # `info --rows` shows it.
    print(summary)
    print(f"\nPredicting {pipeline.describe_output()}.")
    classes = pipeline.classes or ()
    if len(classes) > 2 and all(str(each).lstrip("-").isdigit() for each in classes):
        print("For one number, such as a rating or a count, pass --loss squared or --loss poisson.")


def _print_start(pipeline: Pipeline) -> None:
    """Say how the model did on an update's rows, and which rows the fit has held out."""
    info = pipeline.model.state.training_info
    if (loss := info["loss_before"]) is not None:
        ratio = "" if info["ratio_before"] is None else f", ratio {info['ratio_before']:.3f}"
        print(f"Before training on these rows: loss {loss:.5f}{ratio}.")
    rows = info["validated_on"] or "eval_set"
    # Random rows of libffm text go without saying, so that the output starts as libffm's does.
    if rows != "eval_set" and (pipeline.encoder or not rows.startswith("a random")):
        print(f"Validating on {rows}.")


def print_stop(model: FFM) -> None:
    if model.best_epoch != len(model.history):
        print(f"Auto-stop. Use model at {model.best_epoch}th iteration.")


def print_folds(folds: Iterable[dict[str, float]]) -> None:
    """Print a line for each fold as it ends, and then their means and standard deviations."""

    def print_line(title: object, cells: Iterable[str]) -> None:
        print(f"{title:>4}" + "".join(f" {cell:>12}" for cell in cells), flush=True)

    lines = []
    for number, measures in enumerate(folds, 1):
        if number == 1:
            print_line("fold", measures)
        lines.append(list(measures.values()))
        print_line(number, (f"{value:.5f}" for value in lines[-1]))
    print_line("mean", (f"{value:.5f}" for value in np.mean(lines, axis=0)))
    print_line("std", (f"{value:.5f}" for value in np.std(lines, axis=0, ddof=1)))

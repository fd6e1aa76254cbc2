"""The `ffm-gpu` program. `train` and `predict` take libffm's flags and print what it prints."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ffm_gpu import FFM, Dataset, Epoch, FFMError, SettingError, __version__, load, read_libffm
from ffm_gpu.backends import open_backend
from ffm_gpu.flights import load_flights
from ffm_gpu.formats.atomic import check_writable
from ffm_gpu.formats.libffm import write_numbers
from ffm_gpu.metrics import auc, log_loss
from ffm_gpu.objective import to_unit_interval
from ffm_gpu.settings import check_integer


def main(arguments: Sequence[str] | None = None) -> int:
    options = _make_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(message)
            options.device = open_backend(options.device, options.n_jobs).device
        options.run(options)
    except OSError as error:
        _complain(f"{error.filename}: {error.strerror}." if error.filename else error)
        return 1
    except (FFMError, MemoryError) as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _complain(message: object) -> None:
    print(f"ffm-gpu: {message}", file=sys.stderr)


def train(options: argparse.Namespace) -> None:
    model_path = options.model or f"{Path(options.train).name}.model"
    _check_output(model_path, options.train, options.valid)
    settings = {name: value for name, value in vars(options).items() if name in _MODEL_OPTIONS}
    # Bad flags should not wait for a long read.
    FFM(1, 1, device="reference", **settings)
    if options.n_epochs is not None:
        check_integer("n_epochs", options.n_epochs)

    data = _read(options.train, options)
    valid = _read(options.valid, options) if options.valid else None
    model = FFM.for_data(data, device=options.device, n_jobs=options.n_jobs, **settings)
    stops_early = options.auto_stop or options.n_epochs is None
    schedule: dict[str, Any] = {}
    if options.n_epochs is not None:
        schedule["max_epochs" if stops_early else "n_epochs"] = options.n_epochs
    table = None if options.quiet else _LossTable(model)
    model.fit(data, eval_set=valid, callback=table, **schedule)
    if table and model.best_epoch != len(model.history):
        print(f"Auto-stop. Use model at {model.best_epoch}th iteration.")
    model.save(model_path)


def predict(options: argparse.Namespace) -> None:
    _check_output(options.output, options.test, options.model)
    model = load(options.model, options.device, options.n_jobs)
    data = read_libffm(options.test, options.n_jobs)
    predictions = model.predict(data)
    summary = None
    if data.labels is not None and model.settings.loss == "logistic":
        summary = (
            f"logloss = {log_loss(to_unit_interval(data.labels, data.source), predictions):.5f}"
        )
    elif data.labels is not None:
        summary = f"rmse = {np.sqrt(np.mean((data.labels - predictions) ** 2)):.6g}"
    write_numbers(predictions, options.output, options.n_jobs)
    if summary:
        print(summary)


def demo(options: argparse.Namespace) -> None:
    data, valid, test = load_flights()
    model = FFM.for_data(data, device=options.device, n_jobs=options.n_jobs, random_state=0)
    print(f"Will a flight from New York land over 15 minutes late? (nycflights13, CC0)\n{model}")
    model.fit(data, eval_set=valid, callback=_LossTable(model))
    print(f"\nOn {test.n_rows:,} held-out flights:\n{'':10}{'log loss':>10}{'AUC':>8}")
    constant = np.full(test.n_rows, np.mean(np.asarray(data.labels)))
    for name, predictions in (("constant", constant), ("FFM", model.predict(test))):
        loss, area = log_loss(test.labels, predictions), auc(test.labels, predictions)
        print(f"{name:10}{loss:10.4f}{area:8.4f}")


def _read(path: str, options: argparse.Namespace) -> Dataset:
    return read_libffm(path, options.n_jobs).to(options.device)


def _check_output(path: str, *inputs: str | None) -> None:
    check_writable(path)
    if Path(path).is_file() and Path(path).resolve() in [Path(i).resolve() for i in inputs if i]:
        raise SettingError(f"{path} is an input and would be overwritten; name another output.")


class _LossTable:
    """Prints each epoch as a line of libffm's table, whose times are cumulative."""

    def __init__(self, model: FFM) -> None:
        self._loss = "logloss" if model.settings.loss == "logistic" else "loss"
        self._seconds = 0.0

    def __call__(self, epoch: Epoch) -> None:
        self._seconds += epoch.seconds
        losses = {"tr": epoch.train_loss, "va": epoch.valid_loss}
        cells = {f"{n}_{self._loss}": f"{x:.5f}" for n, x in losses.items() if x is not None}
        cells["tr_time"] = f"{self._seconds:.1f}"
        if epoch.number == 1:
            print("iter" + "".join(f" {title:>12}" for title in cells))
        print(f"{epoch.number:4}" + "".join(f" {cell:>12}" for cell in cells.values()), flush=True)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help.\n")


# Flags that go to FFM under these names. One that is not given keeps FFM's default.
_MODEL_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "n_factors": ("-k", {"type": int, "help": "latent factors (default 4)"}),
    "learning_rate": ("-r", {"type": float, "help": "on libffm's scale (default: automatic)"}),
    "l2": ("-l", {"type": float, "help": "L2 penalty (default 0.00002)"}),
    "normalize": ("--no-norm", {"action": "store_false", "help": "do not scale rows to length 1"}),
    "linear": ("--no-linear", {"action": "store_false", "help": "no bias and no linear weights"}),
    "optimizer": ("--optimizer", {"choices": ["adagrad", "sgd"], "help": "(default adagrad)"}),
    "loss": ("--loss", {"choices": ["logistic", "squared"], "help": "(default logistic)"}),
    "batch_size": ("--batch-size", {"type": int, "help": "rows a step (default: automatic)"}),
    "random_state": ("--seed", {"type": int, "default": 0, "help": "(default 0)"}),
    "deterministic": ("--deterministic", {"action": "store_true", "help": "repeatable on a GPU"}),
}


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ffm-gpu", description="Field-aware Factorization Machines.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Any, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=purpose, description=purpose)
        command.set_defaults(run=run)
        command.add_argument("--device", default="auto", help="auto, cuda, cuda:N or cpu")
        command.add_argument("-s", dest="n_jobs", type=int, help="threads (default: all cores)")
        return command

    command = add_command(train, "train a model on libffm text")
    command.add_argument("train", metavar="TRAIN", help="rows of 'label field:feature:value ...'")
    command.add_argument("model", metavar="MODEL", nargs="?", help="(default ./TRAIN.model)")
    command.add_argument("-t", dest="n_epochs", type=int, help="epochs (default: stop early)")
    command.add_argument("-p", dest="valid", metavar="FILE", help="rows to validate on")
    command.add_argument("--auto-stop", action="store_true", help="stop early, by epoch -t at most")
    command.add_argument("--quiet", action="store_true", help="print no table")
    for name, (flag, details) in _MODEL_OPTIONS.items():
        command.add_argument(flag, dest=name, **{"default": argparse.SUPPRESS, **details})

    command = add_command(predict, "write one prediction a line")
    for name in ("test", "model", "output"):
        command.add_argument(name, metavar=name.upper())
    add_command(demo, "train and score on a bundled sample of flights")
    return parser

"""The `ffm-gpu` program. See docs/command-line.md.

Each command is a module with `run` and any `add_arguments`. Its docstring's first line is its help.
"""

import argparse
import io
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ffm_gpu import __version__
from ffm_gpu.backends import open_backend
from ffm_gpu.cli import check, compile, convert, demo, info, predict, recommend, train
from ffm_gpu.errors import FFMError
from ffm_gpu.training.callbacks import handling

_COMMANDS = (train, predict, recommend, convert, info, check, compile, demo)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help.\n")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="ffm-gpu", description="Field-aware Factorization Machines.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        purpose = (module.__doc__ or "").partition("\n")[0]
        command = subparsers.add_parser(name, help=purpose, description=purpose)
        command.add_argument("--device", default="auto", help="auto, cuda, cuda:N or cpu")
        command.add_argument("-s", dest="n_jobs", type=int, help="threads (default: all cores)")
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        if arguments and arguments[0] == name:  # Only this way may flags stand between the files.
            return command.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack a letter of a column's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Schedulers send SIGTERM before they kill, which leaves time to save the model.
        with warnings.catch_warnings(), handling([signal.SIGTERM], signal.default_int_handler):
            warnings.showwarning = lambda message, *_: _complain(message)
            if options.device != "auto":  # That one waits until the work is known.
                options.device = open_backend(options.device, options.n_jobs).device
            options.run(options)
    except OSError as error:
        cause = error.strerror or error
        _complain(f"{error.filename}: {cause}." if error.filename else cause)
        return 1
    except (FFMError, MemoryError) as error:
        _complain(error)
        return 1
    except KeyboardInterrupt as interrupt:
        _complain("; ".join(["interrupted", *map(str, interrupt.args)]) + ".")
        return 130
    return 0


def _complain(message: object) -> None:
    print(f"ffm-gpu: {message}", file=sys.stderr)

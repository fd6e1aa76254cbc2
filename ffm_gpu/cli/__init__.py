"""The `ffm-gpu` program. See docs/command-line.md."""

import signal
import sys
import warnings
from collections.abc import Sequence

from ffm_gpu.backends import open_backend
from ffm_gpu.cli.parser import make_parser
from ffm_gpu.errors import FFMError
from ffm_gpu.watching import handling


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        # Schedulers send SIGTERM before they kill, which leaves time to save the model.
        with warnings.catch_warnings(), handling([signal.SIGTERM], signal.default_int_handler):
            warnings.showwarning = lambda message, *_: _complain(message)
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

"""Run a program, noting when each line of its output appears and how much memory it holds.

The peers' own timers are coarse and cover different things, so one outside clock times them all.
Programs write to a pseudo-terminal, because they hold lines back from a pipe.
"""

import os
import pty
import re
import select
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_ROOT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.02
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass
class Transcript:
    """What a program printed, by the seconds since it began."""

    lines: list[tuple[float, str]] = field(default_factory=list)
    seconds: float = 0.0
    peak_mb: float = 0.0
    problem: str | None = None

    def matches(self, pattern: str) -> list[tuple[float, re.Match[str]]]:
        found = ((moment, re.search(pattern, line)) for moment, line in self.lines)
        return [(moment, match) for moment, match in found if match]

    def moments(self, pattern: str) -> list[float]:
        return [moment for moment, _ in self.matches(pattern)]

    def checked(self) -> "Transcript":
        if self.problem:
            raise RuntimeError(self.problem)
        return self


def run(
    command: Sequence[object],
    folder: Path,
    deadline: float,
    environment: Mapping[str, str] | None = None,
    until: Callable[[Transcript], bool] = lambda _: False,
) -> Transcript:
    """Run `command` in `folder` to its end, the `deadline`, or the line that `until` accepts."""
    python_path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
    # xLearn aborts without USER.
    variables = {"USER": "bench", **os.environ, "PYTHONPATH": python_path, **(environment or {})}
    reader, writer = pty.openpty()
    with os.fdopen(reader, "rb", buffering=0) as terminal:
        start = time.perf_counter()
        with os.fdopen(writer, "wb") as output:
            child = psutil.Popen(
                [str(word) for word in command],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            return _follow(child, terminal.fileno(), start, deadline, until)
        finally:
            if child.poll() is None:
                child.kill()
            child.wait()


def _follow(
    child: psutil.Popen,
    terminal: int,
    start: float,
    deadline: float,
    until: Callable[[Transcript], bool],
) -> Transcript:
    transcript, unfinished = Transcript(), ""
    while time.time() < deadline:
        # Sampled, since the kernel's own peak for a child starts at its parent's.
        with suppress(psutil.NoSuchProcess):
            transcript.peak_mb = max(transcript.peak_mb, child.memory_info().rss / 1e6)
        text = _read(terminal)
        transcript.seconds = time.perf_counter() - start
        if text is None or (not text and child.poll() is not None):
            if status := child.wait():
                last = transcript.lines[-1][1] if transcript.lines else ""
                transcript.problem = f"exit status {int(status)}: {last:.200}"
            return transcript
        *lines, unfinished = (unfinished + text).split("\r\n")
        for line in lines:
            # A carriage return starts its line afresh, as it does on screen.
            shown = _COLOUR.sub("", line).rpartition("\r")[2]
            transcript.lines.append((transcript.seconds, shown))
        if lines and until(transcript):
            return transcript
    transcript.problem = "out of time"
    return transcript


def _read(terminal: int) -> str | None:
    """What appears on the terminal within a moment, or None once it has closed."""
    if not select.select([terminal], [], [], _POLL_SECONDS)[0]:
        return ""
    with suppress(OSError):
        return os.read(terminal, 2**16).decode(errors="replace") or None
    return None

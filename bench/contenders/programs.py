"""Contenders that are programs, timed from outside: libffm, xLearn and our command line."""

import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any

import numpy as np

from bench import process
from bench.process import Transcript
from bench.trial import Figures, Trial, median_gap, timed_enough
from ffm_gpu import Dataset, write_libffm
from ffm_gpu.metrics import log_loss

_MODEL, _PREDICTIONS = "model", "predictions"
_RACE_EPOCHS, _MANY_EPOCHS = 30, 100_000

Command = list[object]


class Program(ABC):
    """A pair of commands. Every run has a new folder, so that it finds no cache of its data."""

    epoch_line = r"^ *\d+ +[\d.]+ +(?P<loss>[\d.]+)"
    """Matches the line that ends an epoch. With a validation file, `loss` is its loss."""

    environment: Mapping[str, str] | None = None

    @abstractmethod
    def train(self, trial: Trial, data: Path, n_epochs: int, valid: Path | None = None) -> Command:
        """Train with the default settings, and save the model."""

    @abstractmethod
    def predict(self, trial: Trial, data: Path) -> Command:
        """Write the saved model's probabilities."""

    def process(self, trial: Trial) -> Iterator[Figures]:
        """From a text file to a saved model."""
        transcript, loss = _train_and_predict(self, trial)
        yield Figures(seconds=transcript.seconds, peak_mb=transcript.peak_mb, loss=loss)

    def race(self, trial: Trial) -> Iterator[Figures]:
        """From a text file to each epoch's validation loss, until that rises."""

        def curve(transcript: Transcript) -> list[tuple[float, float]]:
            return [(at, float(match["loss"])) for at, match in transcript.matches(self.epoch_line)]

        def rose(transcript: Transcript) -> bool:
            losses = [loss for _, loss in curve(transcript)]
            return bool(losses) and losses[-1] > min(losses)

        train, valid = trial.text_files()
        command = self.train(trial, train, _RACE_EPOCHS, valid)
        points = curve(_run(self, command, trial, until=rose))
        yield Figures(curve=points, loss=min(loss for _, loss in points))


class Peer(Program):
    """A program whose phases can be timed only by the lines that it prints."""

    parse_lines: tuple[str, str]
    """Match the lines before and after the training file is parsed."""

    # NumPy asks for huge pages, and with this a peer's malloc does too. They save it up to 15%.
    environment = MappingProxyType({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})

    def speed(self, trial: Trial) -> Iterator[Figures]:
        transcript, loss = _train_and_predict(self, trial)
        train, valid = trial.datasets()
        start, end = (transcript.moments(line)[0] for line in self.parse_lines)
        figures = Figures(
            train_rows_per_s=len(train) / median_gap(transcript.moments(self.epoch_line)),
            score_rows_per_s=len(valid) / self._time_validation(trial, train),
            peak_mb=transcript.peak_mb,
            loss=loss,
        )
        if end > start:  # For a tiny file, both lines may arrive at once.
            figures["parse_mb_per_s"] = trial.text_files()[0].stat().st_size / 1e6 / (end - start)
        yield figures

    def _time_validation(self, trial: Trial, train: Dataset) -> float:
        """Train on one row that sizes the model, so that an epoch is all validation.

        That is a peer's fastest way to score: its predicting program also reads and writes text.
        """
        stub = trial.folder / "stub.ffm"
        stub.write_text(f"1 0:0:1 {train.n_fields - 1}:{train.n_features - 1}:1\n" * 2)
        command = self.train(trial, stub, _MANY_EPOCHS, trial.text_files()[1])
        passes = _run(
            self, command, trial, until=lambda seen: timed_enough(seen.moments(self.epoch_line))
        )
        return median_gap(passes.moments(self.epoch_line))


class Libffm(Peer):
    parse_lines = ("First check", "Convert text file")

    def train(self, trial: Trial, data: Path, n_epochs: int, valid: Path | None = None) -> Command:
        settings = ["-k", trial.workload.n_factors, "-t", n_epochs, "-s", trial.n_threads]
        validation = ["-p", valid] if valid else []
        return [_find("ffm-train", trial), *settings, *validation, data, _MODEL]

    def predict(self, trial: Trial, data: Path) -> Command:
        return [_find("ffm-predict", trial), data, _MODEL, _PREDICTIONS]


class XLearn(Peer):
    epoch_line = r"% +\] +\d+ +[\d.]+ +(?P<loss>[\d.]+)"
    parse_lines = ("Read Problem", "Number of Feature")

    def train(self, trial: Trial, data: Path, n_epochs: int, valid: Path | None = None) -> Command:
        settings = ["-s", 2, "-k", trial.workload.n_factors, "-e", n_epochs, "-m", _MODEL]
        # Early stopping would copy the model at each epoch, and the cache costs time to write.
        options = ["-nthread", trial.n_threads, "-l", "log", "--dis-es", "--no-bin"]
        validation = ["-v", valid] if valid else []
        return [_find("xlearn_train", trial), data, *settings, *options, *validation]

    def predict(self, trial: Trial, data: Path) -> Command:
        options = ["-o", _PREDICTIONS, "-l", "log", "--sigmoid"]
        return [_find("xlearn_predict", trial), data, _MODEL, *options]


@dataclass(frozen=True)
class CommandLine(Program):
    """`ffm-gpu` on one device, once its code is compiled."""

    device: str

    def train(self, trial: Trial, data: Path, n_epochs: int, valid: Path | None = None) -> Command:
        settings = ["-k", trial.workload.n_factors, "-t", n_epochs]
        validation = ["-p", valid, "--auto-stop"] if valid else []
        return [*self._start("train", trial), *settings, *validation, data, _MODEL]

    def predict(self, trial: Trial, data: Path) -> Command:
        return [*self._start("predict", trial), data, _MODEL, _PREDICTIONS]

    def _start(self, verb: str, trial: Trial) -> Command:
        options = ["--device", self.device, "-s", trial.n_threads]
        return [sys.executable, "-m", "ffm_gpu", verb, *options]

    def process(self, trial: Trial) -> Iterator[Figures]:
        _warm_up(self, trial)
        return super().process(trial)

    def race(self, trial: Trial) -> Iterator[Figures]:
        _warm_up(self, trial)
        return super().race(trial)

    def startup(self, trial: Trial) -> Iterator[Figures]:
        """Both commands with empty caches of compiled code, and then again."""
        train, valid = trial.text_files()
        commands = {
            "ffm-gpu train": self.train(trial, train, trial.n_epochs),
            "ffm-gpu predict": self.predict(trial, valid),
        }
        with TemporaryDirectory(dir=trial.folder) as folder:
            caches = dict.fromkeys(("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"), folder)
            for name, command in commands.items():
                for state in ("cold", "warm"):
                    ran = process.run(command, Path(folder), trial.deadline, caches).checked()
                    yield Figures(setting=f"{name}, {state}", seconds=ran.seconds)


def _find(name: str, trial: Trial) -> str | None:
    return shutil.which(name, path=trial.search_path)


def _run(program: Program, command: Command, trial: Trial, **options: Any) -> Transcript:
    with TemporaryDirectory(dir=trial.folder) as folder:
        ran = process.run(command, Path(folder), trial.deadline, program.environment, **options)
        return ran.checked()


@cache
def _train_and_predict(program: Program, trial: Trial) -> tuple[Transcript, float]:
    """The transcript of training without validation, and the saved model's validation loss."""
    train, valid = trial.text_files()
    commands = (program.train(trial, train, trial.n_epochs), program.predict(trial, valid))
    with TemporaryDirectory(dir=trial.folder) as name:
        folder = Path(name)
        run = partial(process.run, folder=folder, deadline=trial.deadline)
        training, _ = (run(each, environment=program.environment).checked() for each in commands)
        probabilities = np.loadtxt(folder / _PREDICTIONS, ndmin=1)
    return training, log_loss(trial.datasets()[1].labels, probabilities)


@cache
def _warm_up(program: Program, trial: Trial) -> None:
    sample = trial.folder / "sample.ffm"
    write_libffm(trial.workload.split(1_000)[0], sample)
    _run(program, program.train(trial, sample, 1, sample), trial)

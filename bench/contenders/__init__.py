"""Who takes part, in which stages, and what each needs of the machine."""

import ctypes
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from bench.contenders.programs import CommandLine, Libffm, Peer, XLearn
from bench.trial import Measure
from bench.worker import in_worker


@dataclass(frozen=True)
class Contender:
    stages: Mapping[str, Measure]
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    on_gpu: bool = False
    threaded: bool = True
    slowdown: int = 1  # It takes this many times fewer rows of a large workload.

    def lacks(self, search_path: str) -> list[str]:
        """What this machine does not have."""
        return [
            *(name for name in self.modules if not find_spec(name)),
            *(name for name in self.programs if not shutil.which(name, path=search_path)),
            *(["GPU"] if self.on_gpu and not _has_gpu() else []),
        ]

    def thread_counts(self, offered: tuple[int, ...]) -> tuple[int, ...]:
        if self.on_gpu:
            return (max(offered),)
        return offered if self.threaded else (1,)


def _has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _library(module: str, device: str) -> dict[str, Measure]:
    return {"speed": partial(in_worker, f"{__name__}.{module}:measure", device)}


def _program(peer: Peer) -> dict[str, Measure]:
    return {"speed": peer.speed, "process": peer.process, "race": peer.race}


def _ours(device: str) -> dict[str, Measure]:
    command_line = CommandLine(device)
    return {
        **_library("ours", device),
        "process": command_line.process,
        "race": command_line.race,
        "calls": partial(in_worker, f"{__name__}.ours:time_calls", device),
        "startup": command_line.startup,
    }


CONTENDERS = {
    "cuda": Contender(_ours("cuda"), ("cupy",), on_gpu=True),
    "cpu": Contender(_ours("cpu")),
    "libffm": Contender(_program(Libffm()), programs=("ffm-train", "ffm-predict")),
    "xlearn": Contender(_program(XLearn()), programs=("xlearn_train", "xlearn_predict")),
    "modern-fm-cuda": Contender(
        _library("modernfm", "cuda"), ("modern_fm",), on_gpu=True, slowdown=10
    ),
    "pytorch-cuda": Contender(_library("pytorch", "cuda"), ("torch",), on_gpu=True),
    "modern-fm-cpu": Contender(_library("modernfm", "cpu"), ("modern_fm",), slowdown=30),
    "pytorch-cpu": Contender(_library("pytorch", "cpu"), ("torch",), slowdown=30),
    "reference": Contender(_library("ours", "reference"), threaded=False, slowdown=500),
}

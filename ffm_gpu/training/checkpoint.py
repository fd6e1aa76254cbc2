"""Save a run in a checkpoint, and resume it when the same call is made again.

A checkpoint is a model file that also holds how far its fit has come. See docs/retraining.md.
"""

import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ffm_gpu.backends.base import Backend
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.formats.model_file import (
    Attachment,
    MappedModel,
    map_model,
    place_table,
    read_origin,
    refusing_faults,
    write_origin,
    write_state,
)
from ffm_gpu.params import check_integer, check_number
from ffm_gpu.scoring.datasets import prepare_rows, score_rows
from ffm_gpu.state import Epoch, Origin, State
from ffm_gpu.training.training_data import TrainingData
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike, check_room, check_writable, is_replaced

_SHORTEST_WAIT = 1.0  # seconds
_WAIT_PER_WRITE = 20  # Writing takes a twentieth of the time at most.
_TYPICAL_DISK = 1e9  # bytes a second, until a write has been timed

# A starting model is known by its scores of a few rows, which devices round differently.
_N_PROBED_ROWS, _PROBE_TOLERANCE = 16, 1e-4
_BYTES_PER_DOWNLOAD = 2**24

# The names of a run's own tables, in memory and in the file.
BEST = "best"  # early stopping's copy
UNAVERAGED = "leader"  # takes the steps where the model's table holds an average


def name_refit_table(name: str) -> str:
    """Name the copy of one of the model's tables from which the refit will start."""
    return "start" if name == "table" else f"start_{name}"


@dataclass
class Progress:
    """How far a run has come. With the weights, it is all that the run needs to go on."""

    history: list[Epoch] = field(default_factory=list)  # with losses on the backend's scale
    best_epoch: int = 0  # the one to keep
    # Of the epoch in hand:
    n_rows: int = 0
    loss: Array = 0.0  # their sum, which stays on the device until it is needed
    seconds: float = 0.0
    is_validating: bool = False
    # The run's own copies of the weights, by the names above.
    tables: dict[str, Array] = field(default_factory=dict)

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and len(self.history) - self.best_epoch >= patience


class CheckpointFile:
    """The file, and when it is written. `FFM.fit` documents `path` and `every`.

    An estimator sets `attachment` to give what it saves beside its model, so that the file loads
    as one. A search leaves its record in `search`, so that it need not run again.
    """

    def __init__(self, path: PathLike, every: float | None = None) -> None:
        self.path = path
        self.attachment: Callable[[], Attachment] | None = None
        self.search: dict[str, Any] | None = None
        self.every = every if every is None else check_number("checkpoint_every", every, True)
        self._due = 0.0

    def open(self, n_bytes: int) -> MappedModel | None:
        """What an earlier run left, if anything. Fails now if `n_bytes` cannot be written."""
        saved = read_checkpoint(self.path)
        self.prepare(n_bytes)
        self._wait(n_bytes / _TYPICAL_DISK)
        return saved

    def prepare(self, n_bytes: int) -> None:
        check_writable(self.path)
        check_room(self.path, n_bytes)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, state: State, progress: Attachment) -> None:
        start = time.monotonic()
        self.write(state, progress)
        self._wait(time.monotonic() - start)

    def write(self, state: State, progress: Attachment) -> None:
        """Write the file. Every tensor of `progress` is shaped like the state's table."""
        attachment = self.attachment() if self.attachment else None
        write_state(state, self.path, attachment, checkpoint=progress)

    def place(self, mapped: Array, target: Array) -> Array:
        """Copy one of the file's tables into `target`, and give that."""
        return place_table(mapped, target)

    def _wait(self, write_seconds: float) -> None:
        automatic = max(_SHORTEST_WAIT, _WAIT_PER_WRITE * write_seconds)
        self._due = time.monotonic() + (automatic if self.every is None else self.every)


def make_checkpoint_file(path: PathLike | None, every: float | None) -> CheckpointFile | None:
    """What the parameters `checkpoint` and `checkpoint_every` ask for."""
    if path is None and every is not None:
        raise SettingError("checkpoint_every is set, but checkpoint is not; name its file.")
    return None if path is None else CheckpointFile(path, every)


def read_checkpoint(path: PathLike) -> MappedModel | None:
    """Map a checkpoint, or give None if there is no file yet. Any other file is refused."""
    if not is_replaced(path):
        raise SettingError(f"checkpoint is {path}, a pipe or a device; name a file.")
    if not Path(path).is_file() or Path(path).stat().st_size == 0:
        return None
    remedy = "delete it, or name another file as the checkpoint"
    try:
        saved = map_model(path)
        saved.check_bytes()
    except ModelFileError:
        raise ModelFileError(f"{path} is not a whole checkpoint; {remedy}.") from None
    if saved.checkpoint is None:
        raise SettingError(f"{path} is a model, not a checkpoint, and would be lost; {remedy}.")
    return saved


def read_seed(path: PathLike) -> int | None:
    """The seed of the run that wrote this checkpoint, if there is one."""
    saved = read_checkpoint(path)
    return None if saved is None else saved.state.seed


@dataclass
class Checkpointer:
    """One run's use of a checkpoint."""

    file: CheckpointFile
    call: dict[str, Any]  # all that decides the result but the origin, named for error messages
    origin: Origin
    saved: MappedModel | None = None  # if it is of this run, until it is restored
    has_ended: bool = False

    @classmethod
    def open(
        cls,
        checkpoint: CheckpointFile,
        state: State,
        backend: Backend,
        rows: tuple[TrainingData, TrainingData | None],
        stopping: dict[str, Any],
    ) -> "Checkpointer":
        """Open the file for this run. Another run's checkpoint is refused, unless it has ended."""
        layout, table = state.weights.layout.whole, state.weights.table
        saved = checkpoint.open(2 * layout.shape[0] * layout.width * table.itemsize)
        train, valid = rows
        call = {
            "training rows": _checksum_rows(train),
            "validation rows": valid and _checksum_rows(valid),
            **asdict(layout),
            "ids": checksum(state.list_ids()) if state.vocabulary else None,
            **asdict(state.settings),
            **stopping,
            "max_data_memory": train.buffer_bytes,
        }
        origin = _find_origin(state, backend, train)
        header = saved.checkpoint.header if saved and saved.checkpoint else {}
        if saved is None or ("call" not in header and checkpoint.search):  # The search wrote it.
            return cls(checkpoint, call, origin)
        if "call" not in header:
            raise refuse_other_run(checkpoint.path, "search")
        with refusing_faults(checkpoint.path):
            theirs = read_origin(header["origin"])
            changes = [name for name, value in header["call"].items() if call.get(name) != value]
            if state.origin != theirs:
                changes += _compare_origins(origin, theirs, state.is_seeded)
        if not changes:
            return cls(checkpoint, call, theirs, saved, header["has_ended"])
        if header["has_ended"]:
            return cls(checkpoint, call, origin)
        raise refuse_other_run(checkpoint.path, changes[0])

    def rewind(self, state: State) -> State:
        """`state` as it was when the run began, in all but its weights."""
        origin, scale = self.origin, (self.saved.state if self.saved else state).scale
        start = replace(state, seed=origin.seed, n_epochs=origin.n_epochs, scale=scale)
        return replace(start, is_fitted=origin.is_fitted, origin=origin)

    def restore(self, state: State, backend: Backend) -> Progress:
        """Put the saved weights in the place of the state's, and give the rest."""
        assert self.saved is not None
        assert self.saved.checkpoint is not None
        (header, tensors), kept = self.saved.checkpoint, self.saved.state.weights
        weights, place = state.weights, self.file.place
        mapped = tensors | ({BEST: kept.table} if "latest" in tensors else {"latest": kept.table})
        self.saved.check_weights()
        with self.saved.reading():
            progress = Progress(
                [Epoch(*line) for line in header["history"]],
                check_integer("best_epoch", header["best_epoch"], 0, len(header["history"])),
                check_integer("n_rows", header["n_rows"], least=0),
                float(header["loss"]),
                float(header["seconds"]),
                header["is_validating"] is True,
            )
            latest = mapped.pop("latest")
            for name, table in mapped.items():
                progress.tables[name] = place(table, backend.zeros(weights.layout.shape))
            place(latest, weights.table)
            for name, table in kept.state.items():
                place(table, weights.state[name])
        self.saved = None  # The map would hold on to the file's disk space.
        return progress

    def save(self, state: State, progress: Progress, has_ended: bool = False) -> None:
        """Save the run. The file's own table is the one that the model would keep if it stopped."""
        tables = {} if has_ended else dict(progress.tables)
        if BEST in tables:
            tables["latest"] = state.weights.table
            state = replace(state, weights=replace(state.weights, table=tables.pop(BEST)))
        header = {
            "call": self.call,
            "origin": write_origin(self.origin),
            "has_ended": has_ended,
            "search": self.file.search,
            "history": progress.history,
            "best_epoch": progress.best_epoch,
            "n_rows": progress.n_rows,
            "loss": progress.loss,
            "seconds": progress.seconds,
            "is_validating": progress.is_validating,
        }
        self.file.save(state, Attachment(header, tables))


def refuse_other_run(path: PathLike, difference: str) -> SettingError:
    return SettingError(
        f"{path} holds an unfinished run, from which this one differs in its {difference}; "
        "repeat that run's call, with the release that began it, or delete the file to start anew."
    )


def _find_origin(state: State, backend: Backend, train: TrainingData) -> Origin:
    scores = []
    if state.is_fitted:
        block = next(train.rows.blocks())
        probe = Dataset(block.rows.between(0, _N_PROBED_ROWS), source=block.source)
        rows = prepare_rows(state, backend, probe)
        scores = move(score_rows(state, backend, rows), np).ravel().tolist()
    return Origin(state.seed, state.n_epochs, state.is_fitted, scores)


def _compare_origins(ours: Origin, theirs: Origin, is_seeded: bool) -> list[str]:
    is_same_start = (
        (ours.n_epochs, ours.is_fitted) == (theirs.n_epochs, theirs.is_fitted)
        and len(ours.scores) == len(theirs.scores)
        and np.allclose(ours.scores, theirs.scores, _PROBE_TOLERANCE, _PROBE_TOLERANCE)
    )
    if not is_same_start:
        return ["starting model"]
    return ["random_state"] if is_seeded and ours.seed != theirs.seed else []


def _checksum_rows(data: TrainingData) -> list[int]:
    arrays = (array for block in data.rows.blocks() for array in block.arrays)
    return [data.rows.n_rows, checksum(arrays)]


def checksum(arrays: Iterable[Array]) -> int:
    total = 0
    for array in arrays:
        flat, size = array.ravel(), _BYTES_PER_DOWNLOAD // array.itemsize
        for start in range(0, len(flat), size):
            total = zlib.crc32(move(flat[start : start + size], np), total)
    return total

"""A fit's rows: checked, prepared once for the backend, and split for validation."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import call

import numpy as np

from ffm_gpu.backends.base import Backend, Targets
from ffm_gpu.data.copies import find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import (
    DiskCache,
    RowSource,
    count_entries,
    count_needed_bytes,
    slice_if_needed,
    upload_if_room,
)
from ffm_gpu.errors import SettingError
from ffm_gpu.scoring.datasets import prepare_rows
from ffm_gpu.state import State
from ffm_gpu.training.loaders import InMemoryLoader, Loader, StreamingLoader
from ffm_gpu.training.targets import LabelStats
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.hashing import Purpose, derive_key
from ffm_gpu.utils.threads import map_ahead

# For `warn_of_long_fields`.
_FEWEST_ROWS_TO_JUDGE, _JUDGED_ROWS = 50, 512
_DOMINANT_SHARE = 0.9


@dataclass(frozen=True)
class TrainingData:
    """Labelled rows that have been checked. `load` and `split` make loaders of them."""

    rows: RowSource
    labels: LabelStats
    weight_unit: float  # what the sample weights are divided by

    @classmethod
    def of(
        cls, rows: RowSource, state: State, backend: Backend, earlier: "TrainingData | None" = None
    ) -> "TrainingData":
        """Check a fit's rows, and scale their weights to the mean 1.

        They stay on the device if they fit beside those of an `earlier` call, once prepared.
        """
        # The optimiser's state and early stopping's copy need room too.
        n_tables = 1 + max(1, len(state.optimizer.state_names))
        n_reserved = n_tables * int(state.weights.table.nbytes)
        if state.optimizer.counts_rows:  # `Rows.with_repeats` sorts three int64 for each entry.
            n_reserved += 3 * 8 * count_entries(rows)
        if earlier and isinstance(earlier.rows, Dataset):
            n_reserved += int(count_needed_bytes(earlier.rows, backend))
        if isinstance(rows, Dataset):
            rows = slice_if_needed(rows, backend, n_reserved)
        if isinstance(rows, Dataset):
            rows = rows.with_rows(rows.rows, lambda column: move(column, backend.xp))
        labels = LabelStats.of(rows, state.loss)  # A cache can still name the file of a bad one.
        if isinstance(rows, DiskCache):
            rows = upload_if_room(rows, backend, n_reserved)
        return cls(rows, labels, labels.mean_weight)

    @property
    def buffer_bytes(self) -> int | None:
        """What decides the order of streamed rows, beside the seed. None for resident ones."""
        return None if isinstance(self.rows, Dataset) else self.rows.budget.buffer_bytes

    def load(self, state: State, backend: Backend, trains: bool) -> Loader:
        """All rows, to train or to validate on."""
        return self._divide(state, backend, trains, share=0.0, is_held=None)[0]

    def split(
        self, state: State, backend: Backend, share: float, seeks_copies: bool
    ) -> tuple[Loader, Loader]:
        """The rows to train on, and a `share` to hold out, which one seed always draws alike.

        If it `seeks_copies`, those of one row all go the same way.
        """
        copies = find_encoded_copies(self.rows) if seeks_copies else None
        key = derive_key(state.seed, Purpose.HOLD_OUT)
        is_held = partial(copies.draw, share, key) if copies else None
        return self._divide(state, backend, True, share, is_held)

    def split_at(self, state: State, backend: Backend, mask: Array) -> tuple[Loader, Loader]:
        """The rows outside a host `mask`, and those in it."""
        return self._divide(state, backend, True, 0.0, lambda start, stop: mask[start:stop])

    def prepare(
        self, block: Dataset, state: State, backend: Backend, trains: bool
    ) -> InMemoryLoader:
        """One block on the device, as the backend takes it."""
        xp, dtype, scale = backend.xp, backend.dtype, state.scale
        if state.normalizes_pairs_twice:
            raise SettingError(
                "This FM of xLearn's scales its pairs in a way that can be scored but not trained "
                "on; train a new model with field_aware=False (--fm)."
            )
        rows = prepare_rows(state, backend, block)
        if trains and state.optimizer.counts_rows:
            rows = rows.with_repeats()
        labels = state.loss.label_reader().read(move(block.labels, xp), block.source)
        offset = None if block.offset is None else move(block.offset, xp)
        if state.loss.standardizes_targets:
            labels = labels if offset is None else labels - offset
            labels = (labels - scale.offset) / scale.spread
        weights = block.weights
        if weights is not None:
            weights = move(move(weights, xp) / self.weight_unit, xp, dtype)
        if offset is not None:
            offset = move(offset / scale.spread, xp, dtype)
        return InMemoryLoader(rows, Targets(move(labels, xp, dtype), weights, offset))

    def _divide(
        self,
        state: State,
        backend: Backend,
        trains: bool,
        share: float,
        is_held: Callable[[int, int], Array] | None,
    ) -> tuple[Loader, Loader]:
        """The kept rows and the held-out `share`: on the device for a Dataset, else on disk.

        `is_held` marks those from a start up to a stop. Without it, they are drawn at random.
        """

        def divide_block(block: Dataset, number: int, start: int) -> list[InMemoryLoader]:
            whole, stop = self.prepare(block, state, backend, trains), start + len(block)
            n_held = math.ceil(share * stop) - math.ceil(share * start)
            if not (n_held or is_held) and (block is self.rows or not trains):
                return [whole, replace(whole, members=backend.xp.arange(0))]
            # The disk cache keeps this order, which takes apart the neighbours in a sorted file.
            order = backend.shuffle(len(block), derive_key(state.seed, Purpose.HOLD_OUT, number))
            parts = order[n_held:], order[:n_held]
            if is_held:
                mask = move(is_held(start, stop), backend.xp)[order]
                parts = order[~mask], order[mask]
            return [replace(whole, members=members) for members in parts]

        if isinstance(self.rows, Dataset):
            rest, held = divide_block(self.rows, 0, 0)
            return rest, held
        n_features = state.n_features
        streams = [StreamingLoader(self.rows.budget, n_features, backend.xp) for _ in range(2)]

        def list_writes() -> Iterator[Callable[[], None]]:
            start = 0
            for number, block in enumerate(self.rows.blocks()):
                for stream, part in zip(streams, divide_block(block, number, start), strict=True):
                    if len(part):
                        yield stream.append(part)
                start += len(block)

        # A thread writes each block while the next one is prepared.
        for _ in map_ahead(call, list_writes(), n_threads=1, n_ahead=1):
            pass
        return streams[0], streams[1]


def warn_of_long_fields(data: Dataset) -> None:
    """Warn of a field whose large values leave the others nothing in a row of unit length."""
    if data.rows.values is None or len(data) < _FEWEST_ROWS_TO_JUDGE:
        return
    offsets, fields, _, values = data.rows.between(0, _JUDGED_ROWS).moved(np).entries()
    squares, owners = (
        values.astype(float) ** 2,
        np.arange(len(offsets) - 1).repeat(np.diff(offsets)),
    )
    shares = squares / np.bincount(owners, squares)[owners].clip(np.finfo(float).tiny)
    is_beside_others = np.diff(offsets)[owners] > 1
    ids, places = np.unique(fields, return_inverse=True)
    totals = np.bincount(places, shares * is_beside_others) / (len(offsets) - 1)
    if len(ids) > 1 and totals.max() > _DOMINANT_SHARE:
        warnings.warn(
            f"{data.source} field {ids[totals.argmax()]} makes up {totals.max():.0%} of each row's "
            "squared length, so scaling the rows drowns the other fields; put its values in bins, "
            "or divide them down to about 1.",
            stacklevel=2,
        )

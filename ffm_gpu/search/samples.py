"""The rows that trials train and validate on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_gpu.backends import choose_device
from ffm_gpu.backends.base import Layout
from ffm_gpu.backends.work import count_row_work, get_relative_speed
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.timeline import Timeline, number_blocks, select_rows
from ffm_gpu.params import DEFAULT_N_FACTORS
from ffm_gpu.search.trials import Candidate
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import Purpose, derive_key, uniform

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder

_MOST_EPOCH_WORK, _MOST_ROWS = 1.3e9, 2**20  # The work is that of 150,000 rows of 39 fields.
_LIKELY_EPOCHS, _LIKELY_SHAPES = 100, 7  # in all trials; a GPU compiles kernels for each shape
_BYTES_PER_CELL = 32  # of the raw sample and its encodings together
_VALID_SHARE = 0.2  # More than early stopping needs, because a search makes many more choices.


class Encoded(NamedTuple):
    """A sample as one candidate takes it."""

    train: Dataset
    valid: Dataset
    encoder: "Encoder | None" = None


class Sample(ABC):
    """Draws from `n_rows` rows, by their numbers, so that it does not matter how blocks are cut."""

    def __init__(
        self,
        n_rows: int,
        n_fields: int,
        has_eval_set: bool,
        seed: int,
        budget: Budget,
        n_scores: int,
        device: str,
    ):
        row_work = count_row_work(n_fields, Layout(n_fields, 1, DEFAULT_N_FACTORS), n_scores)
        n_affordable = budget.n_bytes / (_BYTES_PER_CELL * n_fields)
        work = _LIKELY_EPOCHS * row_work * min(n_rows, _MOST_ROWS)
        self.device = choose_device(device, work, n_shapes=_LIKELY_SHAPES)  # of the trials
        self.speed = get_relative_speed(self.device)
        n_in_time = self.speed * _MOST_EPOCH_WORK / row_work
        self.most_rows = math.ceil(min(n_in_time, _MOST_ROWS, n_affordable))
        self.n_rows, self.share = n_rows, min(1.0, self.most_rows / n_rows)
        self.has_eval_set = has_eval_set
        self.validates_later = False  # The validation rows come after those of training.
        self._seed, self._key = seed, np.uint64(derive_key(seed, Purpose.SEARCH))

    def list_defaults(self) -> dict[str, Any]:
        """Give the values that "auto" has for the parameters of the encoding, if there are any."""
        return {}

    @abstractmethod
    def encode(self, candidate: Candidate) -> Encoded:
        """The sample's rows, on the host."""

    def propose_joins(
        self, candidate: Candidate, residuals: list[Array]
    ) -> tuple[list[Any], float]:
        """See `join_proposals.propose_joins`."""
        return [], 0

    def _draw(self, numbers: Array) -> Array:
        """Tell which of the rows with these numbers are in the sample."""
        return uniform(self._key, numbers.astype(np.uint64)) < self.share

    def _choose_valid(self, timeline: Timeline | None) -> Callable[[Array], Array]:
        """Give a function that tells, by their numbers, which of the drawn rows validate."""
        self.validates_later = timeline is not None and not timeline.is_guess
        if self.has_eval_set:
            return lambda numbers: np.zeros(len(numbers), dtype=bool)
        if timeline and (latest := timeline.hold_out(_VALID_SHARE, self._seed)):
            return lambda numbers: latest.mask[numbers]
        limit = _VALID_SHARE * self.share
        return lambda numbers: uniform(self._key, numbers.astype(np.uint64)) < limit

    def _thin(self, numbers: Array, n_rows: int) -> Array:
        """Tell which of these rows of an `eval_set` validate."""
        return uniform(self._key, numbers.astype(np.uint64)) < self.most_rows / n_rows


class EncodedSample(Sample):
    """A sample of rows that are encoded already, and so are the same for every candidate."""

    def __init__(
        self,
        data: RowSource,
        eval_set: RowSource | None,
        timeline: Timeline | None,
        seed: int,
        n_scores: int,
        device: str,
    ) -> None:
        budget = Budget.of() if isinstance(data, Dataset) else data.budget
        n_fields = max(1, min(next(data.blocks()).n_fields, _count_entries(data)))
        super().__init__(
            data.n_rows, n_fields, eval_set is not None, seed, budget, n_scores, device
        )
        copies = None if eval_set else find_encoded_copies(data)
        train, valid, find_valid = [], [], self._choose_valid(timeline)
        for block, rows in number_blocks(data):
            numbers = copies.originals[rows] if copies and not timeline else np.r_[rows]
            is_drawn, is_valid = self._draw(numbers), find_valid(numbers)
            train.append(select_rows(block, is_drawn & ~is_valid))
            valid.append(select_rows(block, is_drawn & is_valid))
        if eval_set is not None:
            thin = partial(self._thin, n_rows=eval_set.n_rows)
            valid = [
                select_rows(block, thin(np.r_[rows])) for block, rows in number_blocks(eval_set)
            ]
        self._encoded = Encoded(join(train), join(valid))

    def encode(self, candidate: Candidate) -> Encoded:
        return self._encoded


def _count_entries(data: RowSource) -> int:
    """Count the entries that a row of the first block has on average."""
    block = next(data.blocks())
    return round(int(block.rows.features.size) / max(1, len(block)))

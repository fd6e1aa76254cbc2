"""A sample of raw rows, which is encoded as each candidate asks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.timeline import Timeline
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.fields import Masking
from ffm_gpu.encoding.new_values import NewValues
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.search.join_proposals import propose_joins
from ffm_gpu.search.samples import Encoded, Sample
from ffm_gpu.search.trials import Candidate
from ffm_gpu.utils.arrays import Array

ReadBlocks = Callable[[], Iterable[TableBlock]]


class TableSample(Sample):
    """Raw rows, whose columns are encoded once for each `min_count` and `n_coarse_bins`.

    Joins and crosses are added to those rows. Validation rows shape no encoder.
    """

    def __init__(
        self,
        encoder: Encoder,
        n_rows: int,
        read_train: ReadBlocks,
        read_valid: ReadBlocks | None,
        get_timeline: Callable[[], Timeline | None],
        finish: Callable[[Dataset], Dataset],
        budget: Budget,
        seed: int,
        n_scores: int,
        device: str,
    ) -> None:
        """`encoder` was fitted on all `n_rows`. Each encoded part goes through `finish`."""
        n_fields = len(encoder.fields)
        super().__init__(n_rows, n_fields, read_valid is not None, seed, budget, n_scores, device)
        self._encoder, self._finish, self._budget = encoder, finish, budget
        self._by_columns: dict[tuple[int, int], tuple[Encoded, Dataset]] = {}
        self._train: list[TableBlock] = []
        self._valid: list[TableBlock] = []
        drawn = []
        for block, numbers in _number_blocks(read_train()):
            is_drawn = self._draw(numbers)
            drawn += [(part, numbers[is_drawn]) for part in _select(block, is_drawn)]
        timeline, train_numbers = get_timeline(), []
        find_valid = self._choose_valid(timeline)
        for block, numbers in drawn:
            is_valid = find_valid(numbers)
            self._train += _select(block, ~is_valid)
            self._valid += _select(block, is_valid)
            train_numbers.append(numbers[~is_valid])
        self._positions = timeline and timeline.positions[np.concatenate(train_numbers)]
        if read_valid:
            n_valid = sum(block.table.n_rows for block in read_valid())
            for block, numbers in _number_blocks(read_valid()):
                self._valid += _select(block, self._thin(numbers, n_valid))

    def list_defaults(self) -> dict[str, Any]:
        params = self._encoder.params
        return {
            "min_count": params.choose_min_count(self.n_rows),
            "n_coarse_bins": params.choose_n_coarse_bins(self.n_rows),
            "n_crosses": 0,
            "joins": [],
        }

    def encode(self, candidate: Candidate) -> Encoded:
        (unmasked, valid, encoder), train = self._encode_columns(candidate)
        assert encoder is not None
        encoder = encoder.with_combinations(candidate["joins"], candidate["n_crosses"], unmasked)
        masking, plan = Masking(len(train), self._seed), encoder.plan
        train = replace(train, rows=plan.add_combinations(train.rows, unmasked.rows, masking))
        valid = replace(valid, rows=plan.add_combinations(valid.rows, valid.rows))
        if self._positions is not None:
            new_values = NewValues.of(encoder, train, self._positions, candidate["min_count"])
            train = new_values.hide_in_training(train, self._positions, 0, self._seed)
        return Encoded(self._finish(train), self._finish(valid), encoder)

    def propose_joins(
        self, candidate: Candidate, residuals: list[Array]
    ) -> tuple[list[Any], float]:
        return propose_joins(self._encode_columns(candidate)[0], residuals)

    def _encode_columns(self, candidate: Candidate) -> tuple[Encoded, Dataset]:
        """The rows with the columns' fields alone; and the training rows again, but masked."""
        key = min_count, n_coarse_bins = candidate["min_count"], candidate["n_coarse_bins"]
        if key not in self._by_columns:
            encoder = self._fit_columns(min_count, n_coarse_bins)
            train, valid = (join([*encoder.encode_columns(b)]) for b in (self._train, self._valid))
            masked = encoder.transform_blocks(self._train, Masking(len(train), self._seed))
            self._by_columns[key] = Encoded(train, valid, encoder), join([*masked])
        return self._by_columns[key]

    def _fit_columns(self, min_count: int, n_coarse_bins: int) -> Encoder:
        whole, defaults = self._encoder, self.list_defaults()
        is_default = min_count == defaults["min_count"]
        is_default &= n_coarse_bins == defaults["n_coarse_bins"]
        if is_default and self.has_eval_set and self.share == 1:
            return whole.with_combinations((), 0, Dataset.from_rows([]))
        params = replace(
            whole.params, min_count=min_count, n_coarse_bins=n_coarse_bins, n_crosses=0
        )
        encoder = Encoder(whole.list_roles(), **asdict(params), n_jobs=whole.n_jobs)
        encoder.fit_blocks(self._train, self._budget)
        return encoder


def _number_blocks(blocks: Iterable[TableBlock]) -> Iterator[tuple[TableBlock, Array]]:
    start = 0
    for block in blocks:
        yield block, np.arange(start, start := start + block.table.n_rows)


def _select(block: TableBlock, mask: Array) -> list[TableBlock]:
    """Give the rows of `mask` as a list of one block, or of none if there are no such rows."""
    return [block.select(mask)] if mask.any() else []

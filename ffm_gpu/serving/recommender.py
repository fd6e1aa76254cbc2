"""Encode the raw inputs of a `Scorer` on a recommender's file, as `InputEncoder` does on others."""

from functools import cached_property
from typing import Any

import numpy as np

from ffm_gpu.backends.cpu.serving import EncodedRow
from ffm_gpu.backends.rows import Rows
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.pipelines.source import read_whole_table
from ffm_gpu.recommending.products import join_rows
from ffm_gpu.recommending.sides import Sides
from ffm_gpu.scoring.ranking import Candidates, check_one_row, to_encoded_row
from ffm_gpu.utils.fingerprints import fingerprint


class RecommenderInputs:
    """Encodes raw rows for the file of an `FFMRecommender`.

    Ids are enough, since the file holds their columns. Columns that are given replace those.
    """

    has_combinations = False

    def __init__(self, sides: Sides) -> None:
        self._sides = sides

    @cached_property
    def encoder_id(self) -> str:
        """A digest of all that decides an item's entries."""
        items = self._sides.items
        columns = items.encoder.fingerprint if items.encoder.columns else ""
        entries = items.entries.arrays.values()
        return fingerprint([self._sides.first_item_feature], items.ids.keys, *entries, columns)

    def encode_row(self, row: Any) -> EncodedRow:
        data = self.encode_rows(read_whole_table(row, "record"))
        check_one_row(data.n_rows, "record")
        return to_encoded_row(data.rows)

    def encode_rows(self, data: Any) -> Dataset:
        sides = self._sides
        table = read_whole_table(data, "rows", *sides.names)
        queries = sides.read_queries(table.without(*sides.items.names)).rows
        items = self.encode_candidates(table.without(*sides.users.names)).rows
        return self._add_fields(join_rows([queries, items]))

    def encode_candidates(self, data: Any) -> Dataset:
        return self._add_fields(self._sides.read_items(data, "candidates")[1])

    def encode_for_ranking(self, context: Any, given: Any) -> tuple[EncodedRow, Dataset]:
        query = self._sides.read_queries(context).rows
        check_one_row(len(query), "context")
        candidates = given if isinstance(given, Dataset) else self.encode_candidates(given)
        return to_encoded_row(self._add_fields(query).rows), candidates

    def add_combinations(self, context: EncodedRow, candidates: Candidates) -> Candidates:
        """Give the candidates as they are, since a recommender has no joins and no crosses."""
        return candidates

    def _add_fields(self, rows: Rows) -> Dataset:
        fields = (rows.features >= self._sides.first_item_feature).astype(np.int32)
        return Dataset(Rows(rows.features, rows.values, rows.offsets, fields).with_longest())

"""Encode the raw inputs of a `Scorer`: a row in any form, or a context and its candidates."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from ffm_gpu.backends.cpu.serving import EncodedRow
from ffm_gpu.backends.rows import Rows
from ffm_gpu.data.dataset import Dataset, check_encoder
from ffm_gpu.data.table import Table, is_container, match_names
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.records import RecordEncoder
from ffm_gpu.errors import DataError
from ffm_gpu.scoring.ranking import NO_ENTRIES, Candidates, check_one_row, read_row, to_rows

_MAX_COLUMN_SETS = 64  # whose `RecordEncoder` is kept


class InputEncoder:
    """Encodes raw rows for the file of an estimator that was fitted on a table or an array.

    A `RecordEncoder` encodes the columns. This class then adds the *combinations*, which are the
    joins and the crosses, since in ranking they span the context and the candidates.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._plan, self._names = encoder, encoder.plan, frozenset(encoder.columns)
        self._for_columns = lru_cache(_MAX_COLUMN_SETS)(partial(RecordEncoder, encoder))
        self._for_all_columns = self._for_columns(self._names)
        self._field_columns = encoder.field_columns
        self.has_combinations = self._plan.has_combinations

    @cached_property
    def encoder_id(self) -> str:
        return self.encoder.fingerprint

    def encode_row(self, row: Any) -> EncodedRow:
        """Take any form of a whole row. Entries stay as they are."""
        if type(row) is not dict:
            row = self._to_record(row, "record", is_whole=True)
            if not isinstance(row, Mapping | Table):
                return read_row(row, "record")
        encoded = _encode_record(self._for_all_columns, row, "record")
        if not self.has_combinations:
            return encoded
        entries = np.array([0, encoded.n_entries]), encoded.fields, encoded.features, encoded.values
        _, fields, features, values = self._plan.combine(entries)
        return EncodedRow(fields, features, values, len(features))

    def encode_rows(self, data: Any) -> Dataset:
        return self.encoder.transform(data)

    def encode_candidates(self, data: Any) -> Dataset:
        """The entries of those of the model's columns that a table has."""
        if isinstance(data, list) and not data:  # No record is there to name the columns.
            return Dataset.from_rows([])
        table = Table.of(data, "candidates").respell(self.encoder.names)
        if not (table.named or self.encoder.named):
            last = self.encoder.names[-len(table.columns) :]  # They follow the context's columns.
            table = table.by_position(last, were_named=False, owner="Scorer")
        if not (names := self._names.intersection(table.columns)):
            table.require(list(self.encoder.columns))
        return self._for_columns(names).encode_table(table, "candidates")

    def encode_for_ranking(self, context: Any, given: Any) -> tuple[EncodedRow, Any]:
        """Encode a context and its candidates. Raw ones must hold each column once between them."""
        context = self._to_record(context, "context", is_whole=False)
        if not isinstance(context, Mapping | Table):
            return read_row(context, "context"), given
        names = context.columns if isinstance(context, Table) else context
        shared = self._names.intersection(match_names([str(n).strip() for n in names], self._names))
        data = given if isinstance(given, Dataset) else self.encode_candidates(given)
        if data.n_rows:
            own = self._find_columns(data)
            if twice := shared & own:
                raise DataError(
                    f"The context and the candidates both have the column {min(twice)!r}; "
                    "leave it out of one."
                )
            shared |= {n for n in self._names - own if self.encoder.columns[n].is_optional}
            if absent := self._names - shared - own:
                raise DataError(
                    f"Neither the context nor the candidates have the column {min(absent)!r}; "
                    "add it to one, with None for a missing value."
                )
        if not shared:
            return NO_ENTRIES, data
        return _encode_record(self._for_columns(shared), context, "context"), data

    def add_combinations(self, context: EncodedRow, candidates: Candidates) -> Candidates:
        """Give the candidates their joins and crosses with the context, unless either has some."""
        data, first_field = candidates
        _, context_fields, context_features, _ = to_rows(context).entries()
        offsets, fields, features, values = data.rows.moved(np).entries()
        fields = fields + np.int32(first_field)
        if max(fields.max(initial=0), context_fields.max(initial=0)) >= len(self._field_columns):
            return candidates
        offsets, fields, features, values = self._plan.combine(
            (offsets, fields, features, values), (context_fields, context_features)
        )
        rows = Rows(features, values, offsets, fields).with_longest()
        return Candidates(Dataset(rows, source=data.source))

    def _to_record(self, row: Any, source: str, is_whole: bool) -> Any:
        """A row of raw values as a dict, or as a table of one row. Entries stay as they are.

        Ids would look just like a flat row, so a file with an encoder takes none.
        """
        if isinstance(row, Dataset):
            check_encoder(row, self.encoder_id)
            return row
        if isinstance(row, Mapping) or self._are_entries(row, is_whole):
            return row
        if isinstance(row, np.void) and row.dtype.names:
            row = np.atleast_1d(row)
        if _is_table(row):
            table = Table.of(list(row) if isinstance(row, tuple) else row, source)
            check_one_row(table.n_rows, source)
            if is_whole:
                return self.encoder.match(table, "Scorer")
            if table.named:
                return table
            row = [column[0] for column in table.columns.values()]
        elif hasattr(row, "to_dict"):
            return row.to_dict()
        elif getattr(row, "ndim", isinstance(row, list | tuple | range)) != 1:
            return row
        names = self.encoder.names
        if self.encoder.named:
            raise DataError(
                f"{source} has no column names, but the model was fitted on a table; "
                "pass one dict of raw values, or several to predict_many."
            )
        if len(row) > len(names) or (is_whole and len(row) < len(names)):
            raise DataError(f"{source} has {len(row)} values; the model has {len(names)} columns.")
        return dict(zip(names, row, strict=False))

    def _are_entries(self, row: Any, is_whole: bool) -> bool:
        """Whether `row` is a list of triples, unless it could be one row of three columns."""
        if not isinstance(row, list | tuple):
            return False
        could_be_table = is_whole and len(row) == 1 and len(self.encoder.names) == 3
        return all(type(entry) is tuple and len(entry) == 3 for entry in row) and not could_be_table

    def _find_columns(self, data: Dataset) -> set[str]:
        """The columns of encoded rows. Each gives an entry to every row, so the first tells."""
        offsets, fields, _, _ = data.rows.entries()
        names = self._field_columns
        return {names[field] for field in fields[: int(offsets[1])].tolist() if field < len(names)}


def _is_table(row: Any) -> bool:
    if isinstance(row, list | tuple):
        return all(map(is_container, row))
    is_structured = isinstance(row, np.ndarray) and row.dtype.names
    return bool(is_structured or len(getattr(row, "shape", ())) == 2)


def _encode_record(
    encoder: RecordEncoder, row: Mapping[Any, Any] | Table, source: str
) -> EncodedRow:
    """Encode one row, given as a record or as a table.

    A dict is a table of columns only where it cannot be a record, whose cells may be lists.
    """
    if not isinstance(row, Table):
        try:
            return encoder.encode(row, source)
        except DataError:
            if not (row and all(map(is_container, row.values()))):
                raise
    return encoder.encode_table_row(row, source)

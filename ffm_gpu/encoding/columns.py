"""One column: from its cells to the entries of its fields."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.arrays import Array, first
from ffm_gpu.encoding import arrow
from ffm_gpu.encoding.assembly import Entries
from ffm_gpu.encoding.fields import Draw, Field, Method
from ffm_gpu.encoding.keys import ABSENT
from ffm_gpu.encoding.learning import Learner
from ffm_gpu.encoding.roles import (
    NUMBER_REMEDY,
    Role,
    choose_role,
    has_long_ids,
    refuse_formatted_numbers,
)
from ffm_gpu.encoding.table import CellError
from ffm_gpu.encoding.text import Kind
from ffm_gpu.encoding.times import Times
from ffm_gpu.encoding.values import EXACT_FLOATS, Values
from ffm_gpu.rows import running_total

LIST_SEPARATOR = "|"


@dataclass(frozen=True)
class Column:
    """A fitted column. `fields` has the one key "", except that a time has one for each part."""

    role: Role
    fields: dict[str, Field]
    is_list: bool = False
    verbatim: bool = False  # See `Values.verbatim`.
    has_words: bool = False
    has_long_ids: bool = False
    zone: str | None = None

    @property
    def is_multi_valued(self) -> bool:
        """Whether a cell may give one field several entries."""
        return self.is_list or any(field.n_coarse_bins for field in self.fields.values())

    @classmethod
    def fit(
        cls, given: pa.Array | pa.ChunkedArray, role: Role | None, learner: Learner
    ) -> "Column":
        cells = arrow.whole(given)
        if role == "time" or (role is None and arrow.is_time(cells.type)):
            return cls._fit_times(Times.of(cells), learner)
        is_list = role == "list" or arrow.is_list(cells.type)
        values, lengths = _read_lists(cells) if is_list else (Values.of(cells), None)
        if role is None and is_list:
            role = "list"
        elif role is None and pa.types.is_dictionary(given.type):
            role = "category"
        elif role is None:
            role = choose_role(cells, values)
            if role == "time":
                return cls._fit_times(Times.of(cells), learner)
        elif is_list and role not in ("list", "category", "hash"):
            raise CellError(f"it holds lists, which the role {role!r} does not take")
        elif role in ("bins", "log", "value"):
            _check_numbers(cells, values, role)

        method = cast(Method, "category" if role == "list" else role)
        column = cls(
            role,
            {},
            is_list,
            verbatim=method in ("category", "hash") and values.spelling_matters(),
            has_words=bool(values.are(Kind.WORD).any()),
            has_long_ids=method in ("category", "hash", "integer") and has_long_ids(values),
        )
        field = learner.fit(method, values.verbatim() if column.verbatim else values, lengths)
        return replace(column, fields={"": field})

    @classmethod
    def _fit_times(cls, times: Times, learner: Learner) -> "Column":
        fields = {
            part: learner.fit("integer" if part == "day" else "category", times.part(part))
            for part in times.varied_parts()
        }
        return cls("time", fields, zone=times.zone)

    def encode(self, given: pa.Array | pa.ChunkedArray, draw: Draw | None = None) -> list[Entries]:
        """The entries of each field. Training rows come with a `draw`."""
        cells = arrow.whole(given)
        if self.role == "time":
            times = self._read_times(cells)
            return [field.encode(times.part(part), draw) for part, field in self.fields.items()]
        values, lengths = _read_lists(cells) if self.is_list else (Values.of(cells), None)
        self._check(cells, values)
        entries = self.fields[""].encode(values.verbatim() if self.verbatim else values, draw)
        if lengths is not None:  # A list adds as much to a row's length as one value does.
            entries = entries._replace(sizes=np.repeat(lengths**-0.5, lengths), lengths=lengths)
        return [entries]

    def _read_times(self, cells: pa.Array) -> Times:
        times = Times.of(cells, self.zone)
        if times.missing.all():
            return times
        row = first(~times.missing)
        if not times.has_date and set(self.fields) != {"hour"}:
            raise CellError.at(cells, row, "add the date, as in training")
        if self.zone and not times.zone:
            raise CellError.at(cells, row, f"add a time zone, as training was in {self.zone}")
        if times.zone and not self.zone:
            raise CellError.at(cells, row, "pass local times with no time zone, as in training")
        return times

    def _check(self, cells: pa.Array, values: Values) -> None:
        """Refuse the cells that would pass as unseen only because of how they are written."""
        if self.has_long_ids:
            inexact = values.are(Kind.FLOAT) & (abs(values.numbers) >= EXACT_FLOATS)
            if inexact.any():
                raise CellError(
                    "floats have lost the last digits of these ids; read them as integers or text",
                    None if self.is_list else first(inexact),
                )
        if self.is_list or self.role in ("category", "hash"):
            return
        if self.role == "integer" or self.has_words:
            strangers = values.are(Kind.WORD)
            if strangers.any():
                is_new = self.fields[""].known.find(values.keys) == ABSENT
                refuse_formatted_numbers(cells, strangers & is_new)
        else:
            _check_numbers(cells, values, self.role)


def _check_numbers(cells: pa.Array, values: Values, role: Role) -> None:
    if (words := values.are(Kind.WORD)).any():
        raise CellError.at(cells, first(words), f"{NUMBER_REMEDY}, or leave the cell empty")
    if role == "value" and (infinite := np.isinf(values.numbers)).any():
        raise CellError.at(cells, first(infinite), "use a finite number, or the role 'bins'")


def _read_lists(cells: pa.Array) -> tuple[Values, Array]:
    """All items, and how many each row has. An empty or missing list has one missing item."""
    if arrow.is_text(cells.type):
        cells = pc.split_pattern(cells, LIST_SEPARATOR)
    if not arrow.is_list(cells.type):
        return Values.of(cells), np.ones(len(cells), dtype=np.int64)
    counts = arrow.numbers_of(pc.list_value_length(cells).cast(pa.int64()), np.int64)
    counts = np.where(arrow.nulls_of(cells), 0, counts)
    items = arrow.whole(cells.flatten())
    lengths = np.maximum(counts, 1)
    if not counts.all():
        sources = np.full(lengths.sum(), len(items))
        is_item = np.ones(len(sources), dtype=bool)
        is_item[running_total(lengths)[:-1][counts == 0]] = False
        sources[is_item] = np.arange(len(items))
        items = pa.concat_arrays([items, pa.nulls(1, items.type)]).take(arrow.from_numpy(sources))
    return Values.of(items), lengths

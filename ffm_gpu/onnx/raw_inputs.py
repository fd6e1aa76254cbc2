"""Choose an input for each column, and write the graph from those inputs to the scores."""

import json
from collections import defaultdict
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ffm_gpu.data.table import list_names
from ffm_gpu.encoding import numerals
from ffm_gpu.encoding.columns import NUMBER_REMEDY, Column
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.lists import MAX_WEIGHT, TRIMMED
from ffm_gpu.encoding.times import EXCEL
from ffm_gpu.errors import SettingError
from ffm_gpu.onnx import entries, strings
from ffm_gpu.onnx.dates import describe_time, split_time
from ffm_gpu.onnx.entries import MISSING, NO_INTEGER, UNKNOWN, PlacedField, identify_numbers
from ffm_gpu.onnx.graph import STRING, Graph, Tensor, concatenate, where
from ffm_gpu.onnx.scores import OUTPUTS, FieldEntries, add_outputs, add_scores_by_field
from ffm_gpu.state import State
from ffm_gpu.utils.atomic import PathLike

_OPSET = 20  # the first with operators on strings
_ID_ROLES = "category", "integer"
_OTHERWISE = "or export without the encoder"


class _Kind(Enum):
    CATEGORY = auto()
    LONG_ID = auto()
    NUMBER = auto()
    NUMBER_OR_WORD = auto()
    TIME = auto()
    LIST = auto()
    VECTOR = auto()


_NAMED_KINDS = _Kind.CATEGORY, _Kind.LONG_ID, _Kind.NUMBER_OR_WORD, _Kind.LIST


class _Source(NamedTuple):
    """A column, with what the graph needs to know of it."""

    name: str
    column: Column
    kind: _Kind
    fields: list[PlacedField]
    names: list[str]  # of its known values, if they come as strings


class _Values(NamedTuple):
    """The values of some fields, in the shape (n_rows, n_fields, 1)."""

    fields: list[PlacedField]
    ids: Tensor
    numbers: Tensor | None = None  # for fields with bins


def write_raw_onnx(
    state: State,
    encoder: Encoder,
    path: PathLike,
    shift: float,
    offset_column: str | None,
    metadata: dict[str, str],
) -> None:
    """Like `formats.onnx.write_onnx`, but the graph takes the columns of a table."""
    starts = encoder.starts
    placed = [PlacedField(n, int(starts[n]), field) for n, (_, field) in enumerate(encoder.fields)]
    reader = _Reader(Graph(_OPSET), _list_sources(encoder, placed))
    values, groups = reader.read()

    encoded = []
    if categories := [part for part in values if part.numbers is None]:
        encoded.append(entries.encode_categories(*_merge(categories)))
    if with_bins := [part for part in values if part.numbers]:
        numbers = concatenate([part.numbers for part in values if part.numbers], axis=1)
        encoded.append(entries.encode_numbers(*_merge(with_bins), numbers, bool(encoder.crosses)))
    groups += [group.entries for group in encoded]
    if encoder.joins:
        own = placed[len(encoder.field_columns) :][: len(encoder.joins.fields)]
        groups.append(entries.encode_joins(own, encoder.joins, encoded).entries)
    if encoder.crosses:
        groups.append(entries.encode_crosses(placed[-1], encoder.crosses, encoded))

    offset = reader.read_offset(offset_column) if state.has_offset else None
    outputs = add_outputs(
        state, lambda plain: add_scores_by_field(plain, groups, starts), shift, offset
    )
    reader.graph.write(
        path, outputs, {"inputs": json.dumps(reader.descriptions)} | metadata, state.n_scores
    )


def _list_sources(encoder: Encoder, placed: list[PlacedField]) -> list[_Source]:
    """Refuse the columns that a graph cannot read, and describe the others."""
    by_column: dict[str, list[PlacedField]] = defaultdict(list)
    for name, field in zip(encoder.field_columns, placed, strict=False):
        by_column[name].append(field)
    sources, refused = [], defaultdict(list)
    for name, column in encoder.columns.items():
        known = encoder.get_names(name)
        kinds = known["kind"].unique().to_pylist()
        kind, names = _choose_kind(column, knows_words="word" in kinds), []
        if column.role == "hash":
            refused["hash"].append(name)
        elif kind in _NAMED_KINDS:
            for cause in sorted({"bytes", "unknown"}.intersection(kinds)):
                refused[cause].append(name)
            names = known.filter(pc.field("kind") != "list")["value"].to_pylist()
        sources.append(_Source(name, column, kind, by_column[name], names))
    if refused:
        raise SettingError(" ".join(_explain(cause, names) for cause, names in refused.items()))
    return sources


def _explain(cause: str, names: list[str]) -> str:
    columns = f"column{'s' * (len(names) > 1)} {list_names(names)}"
    if cause == "hash":
        return f"ONNX cannot hash the {columns}; train with the role 'category', {_OTHERWISE}."
    if cause == "bytes":
        return f"ONNX cannot read the binary {columns}; train on text, {_OTHERWISE}."
    return (
        f"The model lacks the names of the values in the {columns}, as do serving exports and "
        "models of release 0.2.0 or earlier; export from the full model file, or fit afresh."
    )


def _choose_kind(column: Column, knows_words: bool) -> _Kind:
    """Choose a column's input. Text that may gain words in `partial_fit` is always a string.

    A column that `knows_words` has gained some, or has numerals beyond 64 bits.
    """
    has_words = column.has_words or knows_words or (column.has_text and column.role in _ID_ROLES)
    if column.format == numerals.DURATION:
        return _Kind.NUMBER
    if column.role in ("time", "vector"):
        return _Kind[column.role.upper()]
    if column.is_list:
        return _Kind.LIST
    if column.role == "category":
        is_id = column.has_long_ids and not (has_words or column.verbatim)
        return _Kind.LONG_ID if is_id else _Kind.CATEGORY
    if has_words:
        return _Kind.NUMBER_OR_WORD
    return _Kind.LONG_ID if column.has_long_ids else _Kind.NUMBER


def _merge(parts: list[_Values]) -> tuple[list[PlacedField], Tensor]:
    ids = concatenate([part.ids for part in parts], axis=1)
    return [field for part in parts for field in part.fields], ids


class _Reader:
    """Adds the inputs to a graph, and the nodes that read them."""

    def __init__(self, graph: Graph, sources: list[_Source]) -> None:
        self.graph, self._sources = graph, sources
        self.descriptions: dict[str, dict[str, str]] = {}  # by input
        self._taken, self._columns = {"", *OUTPUTS}, {source.name for source in sources}
        self._cells, self._weights = dict[str, Tensor](), dict[str, Tensor]()
        for source in sources:
            self._add_inputs(source)

    def read(self) -> tuple[list[_Values], list[FieldEntries]]:
        """The values of the fields that have one a row, and the entries of the others."""
        values, entries, alike = [], [], defaultdict(list)
        for source in self._sources:
            column = source.column
            if source.kind == _Kind.TIME:
                values += self._read_time(source)
            elif source.kind == _Kind.LIST:
                entries.append(self._read_list(source))
            elif source.kind == _Kind.VECTOR:
                entries.append(self._read_vector(source))
            else:
                style = column.format if self._cells[source.name].dtype == STRING else None
                spelling = column.verbatim, column.as_written, style
                alike[source.kind, column.role == "category", spelling].append(source)
        return values + [self._read_alike(sources) for sources in alike.values()], entries

    def read_offset(self, column: str | None) -> Tensor:
        """Add the input for the offset, and give it in the shape (n_rows,)."""
        cells = self._add_input(column or "offset", column or "", float, [], "the row's offset")
        is_bad = cells.apply("IsNaN") | cells.apply("IsInf")
        self.graph.refuse(is_bad, "an offset is not finite; send 0 to do without")
        return cells.sum(1, 2)

    def _add_inputs(self, source: _Source) -> None:
        name, column, kind, *_ = source
        dtype, meaning = {
            _Kind.CATEGORY: (STRING, "a category"),
            _Kind.LONG_ID: (np.int64, "an id"),
            _Kind.NUMBER: (np.float64, "a number"),
            _Kind.NUMBER_OR_WORD: (STRING, "a number or a word"),
            _Kind.TIME: (np.float64 if column.format == EXCEL else np.int64, describe_time(column)),
            _Kind.LIST: (STRING, "the items of a list"),
            _Kind.VECTOR: (np.float64, f"a vector of {len(column.means)} numbers"),
        }[kind]
        width = [len(column.means) or f"n_items of {name}"] if column.is_list else []
        self._cells[name] = self._add_input(name, name, dtype, width, meaning)
        if kind == _Kind.LIST and column.scales:
            meaning = "the weight of each item"
            self._weights[name] = self._add_input(f"{name}.weights", name, float, width, meaning)

    def _add_input(
        self, name: str, column: str, dtype: Any, width: list[Any], meaning: str
    ) -> Tensor:
        """Add an input, and give it as (n_rows, 1, 1 or width). A name in use gets a "_"."""
        while name in self._taken or (name != column and name in self._columns):
            name += "_"
        self._taken.add(name)
        kind = "string" if dtype == STRING else np.dtype(dtype).name
        self.descriptions[name] = {"column": column, "type": kind, "meaning": meaning}
        cells = self.graph.add_input(name, dtype, ["n_rows", *width], meaning)
        return cells.unsqueeze(1) if width else cells.unsqueeze(1, 2)

    def _read_alike(self, sources: list[_Source]) -> _Values:
        """Columns of one kind that read their cells in the same way."""
        _, column, kind, *_ = sources[0]
        own = [source.fields[0] for source in sources]
        cells = concatenate([self._cells[source.name] for source in sources], axis=1)
        if kind == _Kind.LONG_ID:
            is_missing = cells.equals(NO_INTEGER)
            ids = where(is_missing, MISSING, cells)
            if column.role == "category":
                return _Values(own, ids)
            return _Values(own, ids, where(is_missing, np.nan, cells.astype(np.float64)))
        if kind == _Kind.NUMBER:
            self._refuse_infinite(sources, cells)
            return _Values(own, identify_numbers(cells, own), cells)

        names = [name for source in sources for name in source.names]
        cells = strings.restore_nuls(cells)
        if column.format:
            if column.format == numerals.COMMA:
                is_misfit = ~strings.matches(cells, numerals.STYLES[column.format].pattern)
                self._refuse_formatted(
                    sources, cells, is_misfit & strings.matches(cells, r".*\..*")
                )
            cells = strings.to_plain_numbers(cells, column.format)
        cells = strings.clean(cells, names)
        if kind == _Kind.CATEGORY:
            ids = strings.identify_categories(cells, names, column.verbatim, own, column.as_written)
            return _Values(own, ids)
        numbers, word_ids = strings.read_numbers(cells), strings.identify_words(cells, names, False)
        is_word = numbers.apply("IsNaN")
        self._refuse_formatted(sources, cells, is_word & word_ids.equals(UNKNOWN))
        self._refuse_infinite(sources, numbers)
        is_word |= ~word_ids.equals(UNKNOWN)  # Long integers are exact only as words.
        return _Values(own, where(is_word, word_ids, identify_numbers(numbers, own)), numbers)

    def _read_time(self, source: _Source) -> list[_Values]:
        parts, is_missing = split_time(self._cells[source.name], source.name, source.column)
        values = []
        for placed, part in zip(source.fields, parts.values(), strict=True):
            has_bins = placed.field.n_bins > 0
            numbers = where(is_missing, np.nan, part.astype(np.float64)) if has_bins else None
            values.append(_Values([placed], where(is_missing, MISSING, part), numbers))
        return values

    def _read_list(self, source: _Source) -> FieldEntries:
        name, column, _, own, names = source
        cells, weights = strings.restore_nuls(self._cells[name]), self._weights.get(name)
        trimmed = TRIMMED if column.format else ""
        is_item = strings.matches(cells, f".*[^{strings.escape(trimmed)}].*" if trimmed else ".+")
        if weights is not None:
            is_item &= ~weights.apply("IsNaN")
            message = f"column {name!r} has a weight that is not finite"
            self.graph.refuse(is_item & (abs(weights) > MAX_WEIGHT), message)
        cells = strings.clean(cells, names, trimmed)
        ids = value_ids = strings.identify_categories(
            cells, names, column.verbatim, own, column.as_written
        )
        if column.verbatim and column.keeps_whole:
            value_ids = strings.identify_categories(cells, names, False, own)
        return entries.encode_list(own[0], column, ids, value_ids, is_item, weights)

    def _read_vector(self, source: _Source) -> FieldEntries:
        vectors = self._cells[source.name]
        message = f"column {source.name!r} has a number that is not finite"
        self.graph.refuse(abs(vectors) > MAX_WEIGHT, message)
        return entries.encode_vector(source.fields[0], source.column, vectors)

    def _refuse_infinite(self, sources: list[_Source], numbers: Tensor) -> None:
        if any(is_value := [source.column.role == "value" for source in sources]):
            place = _name_place([source for source in sources if source.column.role == "value"])
            is_bad = numbers.apply("IsInf") & np.reshape(is_value, (-1, 1))
            self.graph.refuse(is_bad, f"{place} has an infinite number; send a finite one, or NaN")

    def _refuse_formatted(self, sources: list[_Source], cells: Tensor, mask: Tensor) -> None:
        """Refuse numbers in another format, which would pass as unseen words."""
        style = sources[0].column.format
        remedy = f"write numbers as {style}" if style else NUMBER_REMEDY
        message = f"{_name_place(sources)} has a number in another format; {remedy}"
        self.graph.refuse(mask & strings.matches(cells, numerals.FORMATTED_NUMBER), message)


def _name_place(sources: list[_Source]) -> str:
    names = list_names([source.name for source in sources], most=len(sources))
    return f"column {names}" if len(sources) == 1 else f"one of the columns {names}"

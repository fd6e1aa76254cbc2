"""Read cells that hold several values: lists, items with weights, and vectors."""

import json
import re
from ast import literal_eval
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.backends.rows import running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError
from ffm_gpu.encoding.names import NameKind, Names, join_texts
from ffm_gpu.encoding.numerals import find_placeholders
from ffm_gpu.encoding.values import NUMBER_TYPES, Kind, NotPlain, Values, integer_keys
from ffm_gpu.utils.arrays import Array, first

DEFAULT_SEPARATOR = "|"
"""The separator in a column that has none of its own. Its items are not trimmed."""

TRIMMED = "()[]{}'\" \t\r\n"
"""What an item loses at its ends, so that a list reads as Python, JSON or SQL wrote it."""

MAX_WEIGHT = 1e30

DECIMAL = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"

_EDGE = r"][(){}'\" \t\r\n"  # `TRIMMED`, as Arrow and Python both take it in a set
WEIGHTED_ITEM = re.compile(rf"^(?P<name>.*[^{_EDGE}])[{_EDGE}]*: *(?P<weight>{DECIMAL})$")
"""An item with its weight: a:0.5, or what is left of {"a": 0.5} once it is trimmed."""

# An item as Python, NumPy or JSON prints it. Only NumPy leaves out the commas.
_PRINTED_ITEM = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|"""
    rf"(?<![\w.])(?:{DECIMAL}|None|null|nan|NaN|[Tt]rue|[Ff]alse)(?![\w.])"
)
_PRINTED_START = r"^([\[({]|set\(\)$)"
_PRINTED_MARKS = re.compile(r"([][(){},:\s]|np\.\w+\(|set\()*")


class Items(NamedTuple):
    """The items of all rows. An empty or missing list has one, which is missing."""

    values: Values
    lengths: Array
    weights: Array | None = None  # NaN for an item that has none

    @property
    def row_keys(self) -> Array:
        """A key for each row, whatever the order of its items."""
        keys = self.values.keys
        if self.weights is not None:
            keys = integer_keys(keys.view(np.int64) ^ self.weights.view(np.int64))
        return np.add.reduceat(keys, running_total(self.lengths)[:-1])

    def with_wholes(self) -> "Items":
        """After each row's items, one more that stands for just these items together."""
        values, bounds = self.values, running_total(self.lengths)
        keys = integer_keys(np.add.reduceat(values.keys, bounds[:-1]).view(np.int64))

        def extend(array: Array, wholes: Array | float) -> Array:
            return np.insert(array, bounds[1:], wholes)

        values = Values(
            extend(values.kinds, Kind.WORD),
            extend(values.keys, keys),
            extend(values.numbers, np.nan),
            None if values.spellings is None else extend(values.spellings, keys),
            self._name_with_wholes,
        )
        weights = None if self.weights is None else extend(self.weights, np.nan)
        return Items(values, self.lengths + 1, weights)

    def _name_with_wholes(self, places: Array) -> Names:
        """The names in these places of what `with_wholes` gives."""
        wholes = (self.lengths + 1).cumsum() - 1
        rows = wholes.searchsorted(places)
        is_whole = wholes[rows] == places
        lengths = np.where(is_whole, self.lengths[rows], 1)
        bounds = running_total(lengths)
        firsts = places - rows - is_whole * lengths
        items = self.values.take(np.repeat(firsts - bounds[:-1], lengths) + np.arange(bounds[-1]))
        names = items.name_all()
        texts = join_texts(names.to_text(items.keys), lengths, DEFAULT_SEPARATOR)
        lists = Names.full(len(places), NameKind.LIST, texts).take(np.flatnonzero(is_whole))
        return names.take(bounds[:-1]).put(np.flatnonzero(is_whole), lists)


def has_items(kind: pa.DataType) -> bool:
    """Tell whether a type is a list, a map, or a struct of numbers, as dicts often become."""
    if pa.types.is_struct(kind):
        return all(_is_weight(field.type) for field in kind)
    return arrow.is_list(kind) or pa.types.is_map(kind)


def _is_weight(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests)


def may_be_ids(integers: Collection[float]) -> bool:
    """Tell ids from flags of 0 and 1, and from the signed bytes of a quantised embedding."""
    return not integers or not (max(integers) <= 1 or -128 <= min(integers) < -1)


def has_weights(format: str | None) -> bool:
    """Tell whether a list's format ends in the colon that says its items have weights."""
    return format is not None and format.endswith(":") and format[-2:-1] not in ("", ":")


def _get_separator(format: str | None) -> str:
    if not format:
        return DEFAULT_SEPARATOR
    return format[:-1] if has_weights(format) else format


def split_text(cell: str, format: str | None) -> list[str]:
    """The items of one cell, as `read_lists` finds them. They still end in any weights."""
    return trim_items(cell.split(_get_separator(format)), format)


def trim_items(items: list[str], format: str | None) -> list[str]:
    return list(filter(None, [item.strip(TRIMMED) for item in items])) if format else items


def parse_printed(cell: str) -> list[str] | dict[str, float] | None:
    """The list or the dict that was printed as `cell`, as in a CSV file, or None if none was."""
    if not (re.match(_PRINTED_START, cell) and cell[-1] in "])}"):
        return None
    marks = _PRINTED_ITEM.split(cell)
    if not all(map(_PRINTED_MARKS.fullmatch, marks)):
        return None
    items = [_unquote(item) for item in _PRINTED_ITEM.findall(cell)]
    if not (items and (":" in marks[1] or marks[0] == "[(")):  # pandas prints a map as its pairs.
        return items
    with suppress(ValueError):
        pairs = zip(items[::2], items[1::2], strict=True)
        return {name: float(weight) for name, weight in pairs if weight not in ("None", "null")}
    return None


def _unquote(item: str) -> str:
    if item[0] not in "'\"":
        return item
    if "\\" in item:
        for parse in (json.loads, literal_eval):  # JSON first: it writes an emoji as two escapes.
            with suppress(ValueError, SyntaxError):
                return str(parse(item)).encode(errors="replace").decode()
    return item[1:-1]


def restore_printed(cells: pa.Array, typical_weight: float) -> pa.Array:
    """Text as typed lists or maps, if any of it was printed from them."""
    if not (arrow.is_text(cells.type) and arrow.match(cells, _PRINTED_START).any()):
        return cells
    texts, lists = cells.dictionary_encode(), []
    for text in texts.dictionary.to_pylist():
        printed = parse_printed(text)
        lists.append(split_text(text, None) if printed is None else printed)
    if not any(isinstance(each, dict) for each in lists):
        return pa.array(lists, pa.large_list(pa.large_string())).take(texts.indices)
    maps = [e if isinstance(e, dict) else dict.fromkeys(e, typical_weight) for e in lists]
    return pa.array(maps, pa.map_(pa.large_string(), pa.float64())).take(texts.indices)


def read_lists(cells: pa.Array, format: str | None = None, as_written: bool = False) -> Items:
    items, counts, weights = flatten_items(cells, format)
    if has_weights(format) and weights is None and arrow.is_text(items.type):
        names, amounts = pc.extract_regex(items, WEIGHTED_ITEM.pattern).flatten()
        items, weights = pc.coalesce(names, items), Values.of(amounts).numbers
    if weights is not None and (is_huge := abs(weights) > MAX_WEIGHT).any():
        raise CellError.at(cells, _find_row(counts, is_huge), "give each item a finite weight")
    lengths = np.maximum(counts, 1)
    if not counts.all():
        sources = np.full(lengths.sum(), len(items))
        sources[np.repeat(counts > 0, lengths)] = np.arange(len(items))
        items = arrow.take(pa.concat_arrays([items, pa.nulls(1, items.type)]), sources)
        weights = None if weights is None else np.append(weights, np.nan)[sources]
    return Items(Values.of(items, as_written), lengths, weights)


def read_vectors(cells: pa.Array, separator: str | None, length: int) -> tuple[Array, Array]:
    """A row of float32 for each cell that is not empty, and which cells those are.

    A `length` of 0 takes that of the first vector.
    """
    if arrow.is_text(cells.type):
        is_missing = Values.of(cells).blank(find_placeholders(cells)).are(Kind.MISSING)
        rows = np.where(is_missing, len(cells), np.arange(len(cells)))
        cells = arrow.take(pa.concat_arrays([cells, pa.nulls(1, cells.type)]), rows)
        if not separator:  # Training had no text, so any writer may have made this.
            cells = pc.replace_substring_regex(cells, r"[\s|;]+", ",")
    elif not arrow.is_list(cells.type) and Values.of(cells).are(Kind.MISSING).all():
        cells = pa.nulls(len(cells), pa.large_list(pa.float32()))
    items, counts, weights = flatten_items(cells, separator or ",")
    is_present = counts > 0
    length = length or int(counts[is_present][:1].sum())
    is_wrong = is_present & ((counts != length) | (weights is not None))
    if is_wrong.any():
        raise CellError.at(cells, first(is_wrong), f"give each row {length} numbers, or none")
    if items.type == pa.float32() and not items.null_count:
        numbers = arrow.numbers_of(items, np.float32)
    else:
        values = Values.of(items)
        numbers = np.where(values.are(Kind.WORD), np.inf, values.numbers)
    if (is_unfit := abs(numbers) > MAX_WEIGHT).any():
        raise CellError.at(cells, _find_row(counts, is_unfit), "put only finite numbers in it")
    return numbers.astype(np.float32, copy=False).reshape(is_present.sum(), length), is_present


def hash_vectors(vectors: Array, is_present: Array) -> Array:
    """One key for each row."""
    sums = np.zeros(len(is_present), dtype=np.int64)
    multipliers = integer_keys(np.arange(vectors.shape[1])).view(np.int64)
    sums[is_present] = np.einsum("ij,j->i", vectors.view(np.int32), multipliers)
    return integer_keys(sums)


def count_items(cells: pa.Array) -> Array:
    counts = arrow.numbers_of(pc.list_value_length(cells).cast(pa.int64()), np.int64)
    return np.where(arrow.nulls_of(cells), 0, counts)


def flatten_items(cells: pa.Array, format: str | None) -> tuple[pa.Array, Array, Array | None]:
    """All items, how many each row has, and any weights."""
    if arrow.is_text(cells.type):
        cells = pc.split_pattern(cells, _get_separator(format))
    if not has_items(cells.type):
        return cells, np.ones(len(cells), dtype=np.int64), None
    if pa.types.is_struct(cells.type):
        items, counts, weights = _flatten_struct(cells)
    else:
        if pa.types.is_map(cells.type):
            cells = cells.view(pa.list_(cells.type.field(0)))
        items, counts, weights = arrow.whole(cells.flatten()), count_items(cells), None
        kind = items.type
        if pa.types.is_struct(kind) and len(kind) == 2 and _is_weight(kind[1].type):
            items, amounts = map(arrow.whole, items.flatten())
            weights = Values.of(amounts).numbers

    is_kept = np.ones(len(items), dtype=bool) if weights is None else ~np.isnan(weights)
    if format and arrow.is_text(items.type):
        items = pc.ascii_trim(items, TRIMMED)
        is_kept &= (np.diff(arrow.bytes_of(items)[0]) > 0) & ~arrow.nulls_of(items)
    if is_kept.all():
        return items, counts, weights
    counts = np.diff(running_total(is_kept.astype(np.int64))[running_total(counts)])
    return arrow.select(items, is_kept), counts, None if weights is None else weights[is_kept]


def _flatten_struct(cells: pa.Array) -> tuple[pa.Array, Array, Array]:
    """Make an item of each field that is not null."""
    rows, places, weights = [np.empty(0, np.int64)], [np.empty(0, np.int64)], [np.empty(0)]
    for place, field in enumerate(cells.flatten()):
        rows.append(np.flatnonzero(~arrow.nulls_of(field)))
        places.append(np.full(len(rows[-1]), place))
        weights.append(Values.of(arrow.take(field, rows[-1])).numbers)
    owners = np.concatenate(rows)
    order = owners.argsort(kind="stable")
    names = arrow.from_words([field.name for field in cells.type])
    items = arrow.take(names, np.concatenate(places)[order])
    return items, np.bincount(owners, minlength=len(cells)), np.concatenate(weights)[order]


def _find_row(counts: Array, is_item: Array) -> int:
    return int(counts.cumsum().searchsorted(first(is_item), side="right"))


def split_list(value: Any, format: str | None) -> tuple[list[Any], Array | None]:
    """Give the items of one value and any weights, as `read_lists` would."""
    weights = None
    if isinstance(value, str):
        items: list[Any] = split_text(value, format)
    elif type(value) is dict:
        items = trim_items([*map(str, value)], format)
        weights = to_numbers(list(value.values()))
        if len(items) < len(weights) or np.isnan(weights).any():
            raise NotPlain
    elif type(value) not in (list, tuple):
        items = [value]
    elif (kinds := set(map(type, value)) - {type(None)}) == {str}:
        items = trim_items([item or "" for item in value], format)
    elif kinds <= {int} and all(abs(item or 0) < 2**63 for item in value):
        items = list(value)
    else:
        raise NotPlain
    if weights is None and has_weights(format):
        items, weights = _split_weights(items)
    return items or [None], weights


def _split_weights(items: list[Any]) -> tuple[list[Any], Array]:
    matches = [match for item in items if (match := WEIGHTED_ITEM.match(str(item)))]
    if len(matches) < len(items):
        raise NotPlain
    return [m["name"] for m in matches], to_numbers([float(m["weight"]) for m in matches])


def to_numbers(value: Any) -> Array:
    """Read one vector, or the weights of one list."""
    if type(value) is list and set(map(type, value)) <= NUMBER_TYPES:
        value = np.array(value, dtype=np.float64)
    is_flat = type(value) is np.ndarray and value.ndim == 1 and value.dtype.char in "fd"
    if not is_flat or (abs(value) > MAX_WEIGHT).any():
        raise NotPlain
    return np.asarray(value)

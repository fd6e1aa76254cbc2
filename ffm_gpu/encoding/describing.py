"""Say in words what a fitted encoder's features stand for."""

import calendar
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.data import arrow, table
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.crosses import Crosses
from ffm_gpu.encoding.fields import Field
from ffm_gpu.encoding.joins import Joins
from ffm_gpu.encoding.names import NameKind, Names, join_texts, read_numbers
from ffm_gpu.errors import SettingError
from ffm_gpu.utils.arrays import Array

RARE_NAME, MISSING_NAME = "(rare)", "(missing)"

_BETWEEN_PARTS = " + "


class Fitted(Protocol):
    """What this module reads of an `Encoder`."""

    names: list[str]
    columns: dict[str, Column]
    joins: Joins | None
    crosses: Crosses | None

    @property
    def fields(self) -> list[tuple[str, Field]]: ...
    @property
    def field_columns(self) -> list[str]: ...
    @property
    def starts(self) -> Array: ...


def find_fields(encoder: Fitted, column: Any) -> list[int]:
    """The numbers of the fields of a column, or that of a time's part or of a join."""
    if not encoder.columns:
        raise SettingError("This Encoder is not fitted; call fit first.")
    n_fields = len(encoder.fields) - bool(encoder.crosses)
    numbers = {name: [number] for number, (name, _) in enumerate(encoder.fields[:n_fields])}
    for name in encoder.columns:
        numbers[name] = [n for n, owner in enumerate(encoder.field_columns) if owner == name]
    given = "+".join(map(str, column)) if isinstance(column, tuple | list) else str(column).strip()
    (name,) = table.match_names([given], numbers)
    if name not in numbers:
        cause = "which the model ignores" if name in encoder.names else "which the model lacks"
        choices = table.list_names(list(numbers))
        raise SettingError(f"column is {name!r}, {cause}; use one of {choices}.")
    return numbers[name]


def find_part(encoder: Fitted, number: int) -> str:
    """The part of a time that a field is for, if any."""
    parts = [part for column in encoder.columns.values() for part in column.fields]
    return parts[number] if number < len(parts) else ""


def lacks_names(encoder: Fitted) -> bool:
    return any(field.get_names().are(NameKind.UNKNOWN).any() for _, field in encoder.fields)


def list_names(encoder: Fitted, column: Any) -> pa.Table:
    """See `Encoder.get_names`."""
    kinds, tables = arrow.from_words([kind.name.lower() for kind in NameKind]), []
    for number in find_fields(encoder, column):
        name, field = encoder.fields[number]
        names, first = field.get_names(), encoder.starts[number] + field.first_known
        is_join = number >= len(encoder.field_columns)
        columns = {
            "field": pa.repeat(arrow.from_words([name])[0], len(names)),
            "feature": arrow.from_numpy(np.arange(first, first + len(names), dtype=np.int32)),
            "kind": arrow.take(kinds, names.kinds),
            "value": _name_joins(encoder, number) if is_join else names.to_text(field.known.keys),
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def describe_slots(encoder: Fitted, number: int, slots: Array) -> pa.Array:
    """Text for people to read, for some slots of a field. It is null where a name is unknown."""
    field, columns = encoder.fields[number][1], encoder.field_columns
    if field.method == "hash":
        return _describe_hashed(field, slots, encoder.columns[columns[number]].role == "vector")
    is_known = slots >= field.first_known
    places = slots[is_known] - field.first_known
    if number >= len(columns):
        others, known = [RARE_NAME], arrow.take(_name_joins(encoder, number), places)
    else:
        part = find_part(encoder, number)
        others = [f"(rare {part})" if part else RARE_NAME, *_describe_bins(field, part)]
        known = _describe_known(field.get_names().take(places), field.known.keys[places], part)
    sources = np.where(is_known, len(others) + is_known.cumsum() - 1, slots)
    return arrow.take(pa.concat_arrays([arrow.from_words(others), known]), sources)


def _describe_hashed(field: Field, slots: Array, is_vector: bool) -> pa.Array:
    numbers = arrow.from_numpy(slots).cast(pa.large_string())
    pattern = r"[\0]" if is_vector else r"(hash \0)"
    text = pc.replace_substring_regex(numbers, r"\d+", pattern)
    return _overwrite(text, is_vector & (slots == field.hash_size - 1), [MISSING_NAME])


def _describe_known(names: Names, keys: Array, part: str) -> pa.Array:
    text, is_number = names.to_text(keys), names.are(NameKind.NUMBER)
    if part:
        numbers = read_numbers(keys[is_number]).tolist()
        text = _overwrite(text, is_number, [_write(number, part) for number in numbers])
    (lists,) = names.are(NameKind.LIST).nonzero()
    wholes = [f"(just {items or 'nothing'})" for items in arrow.take(text, lists).to_pylist()]
    text = _overwrite(text, names.are(NameKind.LIST), wholes)
    missing = f"(missing {part})" if part else MISSING_NAME
    return _overwrite(text, names.are(NameKind.MISSING), [missing])


def _overwrite(text: pa.Array, mask: Array, words: list[str]) -> pa.Array:
    """Put `words` in the places of the mask: one in each, or the same in all."""
    if not mask.any():
        return text
    sources = np.arange(len(text))
    sources[mask] = len(text) + np.arange(len(words))
    return arrow.take(pa.concat_arrays([text, arrow.from_words(words)]), sources)


def _describe_bins(field: Field, part: str) -> list[str]:
    if field.standardizes:
        return [f"(each {field.std:.4g} above {field.mean:.4g})"]
    if field.n_bins <= 1:
        return ["(other numbers)"] * field.n_bins
    if part:  # Days are whole, so a bin starts with the first day at or above its edge.
        edges = [_write(edge, part) for edge in np.ceil(field.edges).tolist()]
    else:
        edges = _write_apart(field.edges.tolist())
    between = [f"[{low}, {high})" for low, high in pairwise(edges)]
    return [f"< {edges[0]}", *between, f">= {edges[-1]}"]


def _write_apart(edges: list[float]) -> list[str]:
    """Write edges with the fewest digits, from 6 on, that tell them apart."""
    for n_digits in range(6, 18):
        texts = [f"{edge:.{n_digits}g}" for edge in edges]
        if len(set(texts)) == len(texts):
            break
    return texts


def _write(number: float, part: str) -> str:
    """Write a part of a time."""
    if part == "day":
        return str(np.datetime64(int(number), "D"))
    if part == "hour":
        return f"{int(number):02}:00"
    return (calendar.month_name if part == "month" else calendar.day_name)[int(number)]


def _name_joins(encoder: Fitted, number: int) -> pa.Array:
    """The name of each known value of a join."""
    assert encoder.joins is not None
    place = number - len(encoder.field_columns)
    named, codes = encoder.joins.read_codes(place)
    parts = encoder.joins.parts[place, : codes.shape[1]]
    by_part = [_describe_codes(encoder, part, codes[:, n]) for n, part in enumerate(parts)]
    by_value = np.arange(codes.size).reshape(codes.T.shape).T.ravel()
    texts = arrow.take(pa.concat_arrays(by_part), by_value)
    joined = join_texts(texts, np.full(len(named), len(parts)), _BETWEEN_PARTS)
    sources = np.zeros(len(encoder.fields[number][1].known), dtype=np.int64)
    sources[named] = 1 + np.arange(len(named))
    return arrow.take(pa.concat_arrays([pa.nulls(1, joined.type), joined]), sources)


def _describe_codes(encoder: Fitted, number: int, codes: Array) -> pa.Array:
    """Describe a join's part by its codes. A bin that has been split goes by its first piece."""
    assert encoder.joins is not None
    own = encoder.joins.codes[encoder.starts[number] : encoder.starts[number + 1]]
    order = own.argsort(kind="stable")
    slots = order[own[order].searchsorted(codes).clip(max=len(own) - 1)]
    used, places = np.unique(slots, return_inverse=True)
    return arrow.take(describe_slots(encoder, number, used), places)

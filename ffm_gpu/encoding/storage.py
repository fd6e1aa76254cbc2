"""An encoder's columns, joins and crosses as JSON and flat arrays. See docs/model-file.md."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ffm_gpu.backends.rows import PADDING
from ffm_gpu.encoding.columns import ROLES, Column
from ffm_gpu.encoding.counting import Method
from ffm_gpu.encoding.crosses import MAX_DEPTH, NO_FEATURES, Crosses
from ffm_gpu.encoding.fields import Field, RareCounts
from ffm_gpu.encoding.joins import MAX_PARTS, Joins
from ffm_gpu.encoding.lookup import KeySet
from ffm_gpu.encoding.names import NameKind, Names
from ffm_gpu.params import check_integer, check_number
from ffm_gpu.utils.arrays import Array

Header = dict[str, Any]

# The file's keys, each with the attribute that it holds. One that an older file lacks has its
# attribute's default.
PARAM_KEYS = {
    key: key for key in ("min_count", "n_bins", "n_coarse_bins", "hash_size", "n_crosses")
}
_COLUMN_FLAGS = (
    *("is_list", "verbatim", "has_words", "has_long_ids", "has_wide_ids"),
    *("keeps_whole", "has_typed_lists", "is_optional"),
    *("as_written", "has_text", "has_passing_values"),
)
_COLUMN_ITEMS = "role", "zone", "zone_names", "constant_parts", "format", "means", "scales"
_COLUMN_KEYS = {key: key for key in (*_COLUMN_ITEMS, *_COLUMN_FLAGS)}
_FIELD_KEYS = {
    "method": "method",
    "hash_size": "hash_size",
    "centre": "mean",
    "spread": "std",
    "rare_share": "rare_share",
    "size": "entry_value",
    "fine_size": "fine_value",
    "coarse_size": "coarse_value",
    **{
        key: key for key in ("blends", "is_id", "lowest", "highest", "borderline_share", "min_rows")
    },
}
_JOIN = "join_"  # starts the names of the joins' tensors
_RARE_TENSORS = {"rare_keys": np.uint64, "rare_counts": np.float32, "rare_numbers": np.float64}
_NAME_TENSORS = {"name_kinds": np.uint8, "name_offsets": np.int64, "name_text": np.uint8}


def to_keys(source: object, keys: dict[str, str]) -> Header:
    return {key: getattr(source, attribute) for key, attribute in keys.items()}


def to_attributes(saved: Header, keys: dict[str, str]) -> dict[str, Any]:
    if unknown := saved.keys() - keys.keys():
        raise ValueError(f"its encoder has the unknown key {min(unknown)!r}")
    return {keys[key]: value for key, value in saved.items()}


def pack_columns(columns: dict[str, Column], only_scores: bool) -> tuple[Header, dict[str, Array]]:
    """Pack the columns. If the encoder `only_scores`, leave out names and counts."""
    header: Header = {"columns": [_pack_column(*item) for item in columns.items()]}
    fields = [field for column in columns.values() for field in column.fields.values()]
    fields = fields or [Field("category")]  # An unfitted encoder's tensors need their types too.
    tensors = {
        "keys": np.concatenate([field.known.keys for field in fields]),
        "edges": np.concatenate([run for f in fields for run in (f.edges, f.coarse_edges)]),
    }
    if not only_scores:
        rare = [field.merge_rare_counts() for field in fields]
        pairs = zip(fields, rare, strict=True)
        names = [n.to_arrays() for field, own in pairs for n in (field.get_names(), own.names)]
        header["n_rare_values"] = [len(counts.keys) for counts in rare]
        header["n_name_bytes"] = [len(text) for _, _, text in names]
        tensors |= _concatenate(_RARE_TENSORS, [(r.keys, r.counts, r.numbers) for r in rare])
        tensors |= _concatenate(_NAME_TENSORS, names)
        counted = [field for field in fields if field.method != "hash"]
        tensors["counts"] = np.concatenate([np.empty(0), *(f.merge_counts() for f in counted)])
        if any(field.last_rows is not None for field in fields):
            tensors["last_rows"] = np.concatenate([f.merge_last_rows() for f in counted])
            tensors["rare_last_rows"] = np.concatenate([own.get_last_rows() for own in rare])
    return header, tensors


def _concatenate(names: Iterable[str], runs: list[tuple[Array, ...]]) -> dict[str, Array]:
    """Make the tensors of these names from a tuple of runs for each field."""
    return dict(zip(names, map(np.concatenate, zip(*runs, strict=True)), strict=True))


def _pack_column(name: str, column: Column) -> Header:
    fields = [
        {
            "part": part,
            "n_keys": len(field.known),
            "n_edges": len(field.edges),
            "n_coarse_edges": len(field.coarse_edges),
            **to_keys(field, _FIELD_KEYS),
        }
        for part, field in column.fields.items()
    ]
    return {"name": name, **to_keys(column, _COLUMN_KEYS), "fields": fields}


def unpack_columns(header: Header, tensors: dict[str, Array], verify: bool) -> dict[str, Column]:
    """The inverse of `pack_columns`, with views of `tensors`. Raises ValueError if malformed.

    Without `verify`, no key, name or count is read. No search leaves the keys, in any order.
    """
    keys, edges = _Runs(tensors, "keys", np.uint64), _Runs(tensors, "edges", np.float64)
    columns, training = {}, _TrainingTables(header, tensors, verify)
    for column in map(dict, header["columns"]):
        name, fields = column.pop("name"), {}
        for field in map(dict, column.pop("fields")):
            part = field.pop("part")
            fields[part] = Field(
                known=KeySet(keys.take(field.pop("n_keys"), must_rise=verify)),
                edges=edges.take(field.pop("n_edges"), must_rise=True),
                coarse_edges=edges.take(field.pop("n_coarse_edges"), must_rise=True),
                **to_attributes(field, _FIELD_KEYS),
            )
        columns[name] = Column(fields=fields, **to_attributes(column, _COLUMN_KEYS))
        if not _is_sound_column(columns[name]):
            raise ValueError(f"its encoder's column {name!r} is malformed")
        fields.update({part: training.add_to(field) for part, field in fields.items()})
    if columns and any(runs.n_left for runs in (keys, edges, *training.runs.values())):
        raise ValueError("its encoder's columns do not match their tables")
    return columns


class _TrainingTables:
    """Hands out, field by field, what only the full file holds. Older files lack some or all."""

    def __init__(self, header: Header, tensors: dict[str, Array], verify: bool) -> None:
        types: dict[str, type] = {}
        if "n_rare_values" in header:
            types |= _RARE_TENSORS
        if "n_name_bytes" in header:
            types |= _NAME_TENSORS | {"counts": np.float64}
        if "last_rows" in tensors:
            types |= {"last_rows": np.int64, "rare_last_rows": np.int64}
        self.runs = {name: _Runs(tensors, name, dtype) for name, dtype in types.items()}
        self._rare_sizes = iter(header.get("n_rare_values", ()))
        self._text_sizes, self._verify = iter(header.get("n_name_bytes", ())), verify

    def add_to(self, field: Field) -> Field:
        changes: dict[str, Any] = {}
        if "counts" in self.runs:
            changes["names"] = self._take_names(len(field.known))
        for name in ("counts", "last_rows"):
            if name in self.runs and field.method != "hash":
                changes[name] = self.runs[name].take(field.n_features)
        if "rare_keys" in self.runs:
            changes["rare_counts"] = (self._take_rare(field.method),)
        return replace(field, **changes)

    def _take_rare(self, method: str) -> RareCounts:
        size = next(self._rare_sizes, -1)
        keys, counts = self.runs["rare_keys"].take(size), self.runs["rare_counts"].take(size)
        if self._verify and not (counts > 0).all():
            raise ValueError("a field's rare_counts are not all above 0")
        numbers = self.runs["rare_numbers"].take(size * (method == "integer"))
        last_rows = self.runs["rare_last_rows"].take(size) if "last_rows" in self.runs else None
        return RareCounts(keys, counts, numbers, self._take_names(size), last_rows)

    def _take_names(self, size: int) -> Names:
        if "name_kinds" not in self.runs:
            return Names.full(size, NameKind.UNKNOWN)
        kinds = self.runs["name_kinds"].take(size)
        text = self.runs["name_text"].take(next(self._text_sizes, -1))
        offsets = self.runs["name_offsets"].take(size + 1 if len(text) else 0)
        if not self._verify:  # Arrow would trust the offsets.
            return Names(np.broadcast_to(np.uint8(NameKind.UNKNOWN), size))
        spans_text = len(text) == 0 or (offsets[0], offsets[-1]) == (0, len(text))
        is_sound = spans_text and (offsets[1:] >= offsets[:-1]).all()
        if not (is_sound and kinds.max(initial=0) <= max(NameKind)):
            raise ValueError("a field's names are malformed")
        return Names.of_arrays(kinds, offsets, text)


def _is_sound_column(column: Column) -> bool:
    if column.role not in ROLES:
        return False
    parts = ROLES[column.role].methods
    return (
        all(part in parts and type(n) is int for part, n in dict(column.constant_parts).items())
        and all(isinstance(name, str) for name in column.zone_names)
        and all(getattr(column, flag) in (False, True) for flag in _COLUMN_FLAGS)
        and len(column.fields) > 0
        and (column.format is None or _is_sound_format(column))
        and all(map(math.isfinite, column.means))
        and all(0 < scale < math.inf for scale in column.scales)
        and (column.role != "vector" or _is_sound_vector(column))
        and all(part in parts and _is_sound_field(f) for part, f in column.fields.items())
    )


def _is_sound_format(column: Column) -> bool:
    role = "bins" if column.role == "category" else column.role  # Ids may have placeholders too.
    return isinstance(column.format, str) and ROLES[role].takes_format(column.format)


def _is_sound_vector(column: Column) -> bool:
    (field, *_), length = column.fields.values(), len(column.means)
    return column.is_list and 0 < length == len(column.scales) == field.hash_size - 1


def _is_sound_field(field: Field) -> bool:
    return (
        field.method in get_args(Method)
        and bool(check_integer("hash_size", field.hash_size, 0)) == (field.method == "hash")
        and all(flag in (False, True) for flag in (field.blends, field.is_id))
        and all(map(math.isfinite, (field.mean, field.lowest, field.highest, field.rare_share)))
        and all(0 < x <= 1 for x in (field.entry_value, field.fine_value, field.coarse_value))
        and 0 < field.std < math.inf
        and 0 <= field.min_rows < math.inf
        and 0 <= field.borderline_share <= 1
    )


def pack_joins(joins: Joins, only_scores: bool) -> tuple[Header, dict[str, Array]]:
    """Pack the joins' fields as columns of categories, in tensors of their own."""
    columns = {name: Column("category", {"": field}) for name, field in joins.fields.items()}
    header, tensors = pack_columns(columns, only_scores)
    tensors["codes"] = joins.codes
    return header | {"parts": joins.parts.tolist()}, {_JOIN + n: t for n, t in tensors.items()}


def unpack_joins(saved: Header, tensors: dict[str, Array], starts: Array, verify: bool) -> Joins:
    """Unpack the joins, and check them against the `starts` of the columns' fields."""
    own = {n.removeprefix(_JOIN): t for n, t in tensors.items() if n.startswith(_JOIN)}
    fields = {name: c.fields[""] for name, c in unpack_columns(saved, own, verify).items()}
    parts, codes = np.array(saved["parts"]), own["codes"]
    is_sound = (
        (parts.shape, parts.dtype.kind) == ((len(fields), MAX_PARTS), "i")
        and PADDING <= parts.min() <= parts.max() < len(starts) - 1
        and (codes.shape, codes.dtype) == ((starts[-1],), np.int32)
        and all(f.method == "category" and not f.n_coarse_bins for f in fields.values())
    )
    if not is_sound:
        raise ValueError("its encoder's joins are malformed")
    return Joins(parts.astype(np.int32), codes, fields)


def pack_crosses(crosses: Crosses) -> Header:
    return {"questions": crosses.splits.tolist(), "size": crosses.entry_value}


def unpack_crosses(saved: Header, starts: Array) -> Crosses:
    """Unpack the crosses, and check them against the `starts` of the columns' fields."""
    splits = np.array(saved["questions"])
    has_shape = splits.ndim == 3 and splits.shape[1] <= MAX_DEPTH and splits.shape[2] == 3
    if has_shape and splits.dtype.kind == "i":
        fields, owners = splits[..., :1], starts.searchsorted(splits[..., 1:], side="right") - 1
        is_empty = (splits[..., 1:] == NO_FEATURES).all(axis=-1, keepdims=True)
        if (((owners == fields) | is_empty) & (fields >= 0) & (fields < len(starts) - 1)).all():
            return Crosses(splits.astype(np.int32), check_number("size", saved["size"]))
    raise ValueError("its encoder's crosses are malformed")


class _Runs:
    """Hands out a tensor's consecutive runs."""

    def __init__(self, tensors: dict[str, Array], name: str, dtype: type) -> None:
        self._name, self._rest = name, tensors[name]
        if self._rest.dtype != dtype or self._rest.ndim != 1:
            raise ValueError(f"{name} is not a list of {np.dtype(dtype)}")

    @property
    def n_left(self) -> int:
        return len(self._rest)

    def take(self, size: int, must_rise: bool = False) -> Array:
        size = check_integer(f"n_{self._name}", size, least=0, most=self.n_left)
        run, self._rest = self._rest[:size], self._rest[size:]
        if must_rise and not (run[1:] > run[:-1]).all():
            raise ValueError(f"a field's {self._name} do not rise")
        return run

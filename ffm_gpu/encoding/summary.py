"""The summary of an encoder's columns: what became of each, and how far a table has drifted."""

import html
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.field_fitter import EncoderParams
from ffm_gpu.encoding.fields import RARE, Field
from ffm_gpu.utils.arrays import Array

_FEWEST_ROWS = 20
_ROWS_PER_GROUP, _GROUP_COUNTS = 50, (4, 1000)


class FieldSummary(NamedTuple):
    """One line of a `Summary`."""

    name: str  # of the column; with a part, such as "date.weekday", for a time
    role: str
    n_features: int
    n_bytes: int  # of the weights, the optimiser's state and the encoder's tables
    rare_share: float  # of the training values
    unseen_share: float | None  # of another table's values, with those that were rare in training
    drift: float | None = None  # of that table from training, from 0 to 1


class Summary(list[FieldSummary]):
    """A line for each field and each ignored column. It prints as a table.

    `pandas.DataFrame(summary)` gives it as a frame.
    """

    def __repr__(self) -> str:
        rows = self._list_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{'<' if n < 2 else '>'}{width}}}" for n, width in enumerate(widths)]
        return "\n".join("  ".join(formats).format(*row).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def write(cells: list[str], tag: str = "td") -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *rows = self._list_cells()
        return f"<table>{write(head, 'th')}{''.join(map(write, rows))}</table>"

    def _list_cells(self) -> list[list[str]]:
        rows = [["column", "role", "features", "memory", "rare", "unseen", "drift"]]
        for line in self:
            shares = (line.rare_share, line.unseen_share, line.drift)
            sizes = [f"{line.n_features:,}", _format_bytes(line.n_bytes)]
            sizes += ["" if share is None else f"{share:.1%}" for share in shares]
            rows.append([line.name, line.role, *(sizes if line.n_features else [""] * 5)])
        n_features, n_bytes = sum(x.n_features for x in self), sum(x.n_bytes for x in self)
        rows.append(["total", "", f"{n_features:,}", _format_bytes(n_bytes), "", "", ""])
        filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return [list(row) for row in zip(*filled, strict=True)]


def summarize(encoder: Encoder, bytes_per_feature: int, table: Any = None) -> Summary:
    changes: Iterable[tuple[Any, Any]] = [(None, None)] * len(encoder.fields)
    if table is not None:
        unseen, counts = encoder.count_values(table)
        fields = (field for _, field in encoder.fields)
        pairs = zip(fields, np.split(counts, encoder.starts[1:-1]), strict=True)
        drifts = [_measure_drift(field, own, encoder.params) for field, own in pairs]
        for number in _find_time_fields(encoder):  # Time moves on in every healthy log.
            drifts[number] = None
        changes = zip(unseen.tolist(), drifts, strict=True)
    roles: list[str] = [encoder.columns[name].role for name in encoder.field_columns]
    roles += ["join"] * len(encoder.joins.fields if encoder.joins else ())
    roles += ["crosses"] * bool(encoder.crosses)
    summary = Summary()
    for (name, field), role, change in zip(encoder.fields, roles, changes, strict=True):
        n_bytes = field.n_features * bytes_per_feature
        n_bytes += field.known.keys.nbytes + field.edges.nbytes
        summary.append(
            FieldSummary(name, role, field.n_features, n_bytes, field.rare_share, *change)
        )
    ignored = (name for name in encoder.names if name not in encoder.columns)
    summary.extend(FieldSummary(name, "ignore", 0, 0, 0.0, None) for name in ignored)
    return summary


def _find_time_fields(encoder: Encoder) -> list[int]:
    """Give the numbers of the fields that are parts of a time, and of the joins that have one."""
    names = encoder.field_columns
    parts = [n for n, name in enumerate(names) if encoder.columns[name].role == "time"]
    joins = encoder.joins.parts.tolist() if encoder.joins else ()
    return parts + [n for n, join in enumerate(joins, len(names)) if set(join) & set(parts)]


def _format_bytes(n_bytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes / 1e3:.1f} kB"


def _measure_drift(field: Field, new_counts: Array, params: EncoderParams) -> float | None:
    """Measure the total variation distance from training to a table with `new_counts` by slot.

    Values are pooled until each group has enough rows, and what chance alone would give is taken
    off, so like rows get about 0 however few they are. Gives None where either count is lacking.
    """
    counts, new_counts = field.merge_counts(), new_counts.astype(float)
    if field.n_bins:  # A number's coarse entries only repeat its own.
        coarse = slice(field.n_bins + 1, field.first_known)
        counts[coarse] = new_counts[coarse] = 0
    n_old, n_new = counts.sum(), new_counts.sum()
    if field.standardizes or not (n_old >= _FEWEST_ROWS and n_new >= _FEWEST_ROWS):
        return None

    shares, numbers = counts / n_old, field.list_numbers()
    is_unknown = np.arange(len(shares)) == RARE
    if field.is_id or not field.n_bins:  # Then neither order nor bins tell values apart.
        numbers[:] = np.nan
        is_unknown[: field.first_known] = True
        # The field's own `borderline_share` is only that of the last call's rows.
        is_borderline = ~is_unknown & (counts == params.choose_min_count(int(n_old)))
        _expect_unseen_values(shares, is_unknown, shares[is_borderline].sum())
    n_groups = int(np.clip(min(n_old, n_new) / _ROWS_PER_GROUP, *_GROUP_COUNTS))
    groups = _pool(shares, numbers, is_unknown, n_groups)
    old, new = np.bincount(groups, shares), np.bincount(groups, new_counts / n_new)

    variances = old.clip(0, 1) * (1 - old).clip(0) * (1 / n_old + 1 / n_new)
    by_chance = min(0.5, np.sqrt(variances * 2 / math.pi).sum() / 2)
    return float(np.clip((abs(old - new).sum() / 2 - by_chance) / (1 - by_chance), 0, 1))


def _expect_unseen_values(shares: Array, is_unknown: Array, unseen_share: float) -> None:
    """Move this share from the known values to the rare one, as it will be in new rows."""
    if n_known := np.count_nonzero(shares[~is_unknown]):
        losses = np.minimum(shares, unseen_share / n_known) * ~is_unknown
        shares -= losses
        shares[RARE] += losses.sum()


def _pool(shares: Array, numbers: Array, is_unknown: Array, n_groups: int) -> Array:
    """Each slot's group: numbers with their neighbours, and others with those as common."""
    groups, has_number = np.zeros(len(shares), dtype=np.int64), ~np.isnan(numbers)
    for mask, keys in ((has_number, numbers), (~has_number, -shares)):
        slots = np.flatnonzero(mask & ~is_unknown)
        slots = slots[np.argsort(keys[slots], kind="stable")]
        middles = shares[slots].cumsum() - shares[slots] / 2
        groups[slots] = groups.max() + 1 + (middles * n_groups).astype(np.int64)
    return groups

"""Tell the user about the columns: what became of each, and which are likely to be mistakes."""

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_gpu.data.blocks import join
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.encoding.crosses import scale_labels
from ffm_gpu.encoding.drift import measure_drift
from ffm_gpu.encoding.fields import Field
from ffm_gpu.encoding.lookup import group
from ffm_gpu.metrics import auc
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder

_SAMPLE_ROWS = 2**11
_MIN_ROWS, _MIN_IN_A_CLASS = 1000, 20
_NEARLY_ALL = 0.99
_SEEN_SHARE = 0.3  # of what training led one to expect; ids may turn over fast, but hardly faster
_LEAKING_AUC, _LEAKING_R2 = 0.99, 0.98  # The best single column of a real log reaches 0.95.


class FieldSummary(NamedTuple):
    """One line of a `Summary`."""

    name: str  # of the column; with a part, such as "date.weekday", for a time
    role: str
    n_features: int
    n_bytes: int  # of the weights, the optimiser's state and the encoder's tables
    rare_share: float  # of the training values
    unseen_share: float | None  # of another table's values, with those that were rare in training
    drift: float | None = None  # of that table from training, from 0 to 1; see `drift.py`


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


def summarize(encoder: "Encoder", bytes_per_feature: int, table: Any = None) -> Summary:
    changes: Iterable[tuple[Any, Any]] = [(None, None)] * len(encoder.fields)
    if table is not None:
        unseen, counts = encoder.count_values(table)
        fields = (field for _, field in encoder.fields)
        pairs = zip(fields, np.split(counts, encoder.starts[1:-1]), strict=True)
        drifts = [measure_drift(field, own, encoder.params) for field, own in pairs]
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


def _find_time_fields(encoder: "Encoder") -> list[int]:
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


def find_doubtful_columns(encoder: "Encoder") -> Iterator[str]:
    """A message for each column of numbers that has words too, and of text that is not split."""
    for name, column in encoder.columns.items():
        if column.format == "" and column.has_words and encoder.roles.get(name) == "list":
            yield (
                f"column {name!r} has the role 'list', but no cell holds | ^ ; , or a space; "
                "name its separator, as in 'list:/', or give it the role 'category'."
            )
        if column.has_words and column.role in ("integer", "bins") and name not in encoder.roles:
            yield (
                f"column {name!r} has a few words among its numbers, which are read as categories; "
                "give it the role 'integer' if that is meant, or 'category' if the numbers are "
                "codes."
            )


def find_suspect_columns(
    encoder: "Encoder", data: RowSource, names: Iterable[str]
) -> Iterator[str]:
    """A message for each column of the encoded rows that gives the label away, or is useless."""
    leaks, min_count = _find_leaks(encoder.field_columns, data), encoder.params.min_count
    for name in names:
        column = encoder.columns[name]
        is_all_rare = all(_is_all_rare(f, min_count == 1) for f in column.fields.values())
        if name in leaks:
            yield (
                f"column {name!r} alone gives the label away; if it is filled in only after the "
                "event, drop it or give it the role 'ignore'."
            )
        elif data.n_rows >= _MIN_ROWS and is_all_rare:
            yield (
                f"column {name!r}: nearly all its values are rare, so it teaches nothing; give it "
                "the role 'ignore' if it is a row's id or free text"
                + ("." if min_count == 1 else ", or else lower min_count.")
            )


def find_unseen_columns(encoder: "Encoder", rare_shares: Array) -> Iterator[tuple[str, str]]:
    """Each column with far more unseen values than training led one to expect, and a message."""
    shares = iter(rare_shares.tolist())
    for name, column in encoder.columns.items():
        pairs = [(next(shares), f.rare_share + f.borderline_share) for f in column.fields.values()]
        # The days and months of a time are new by nature, so all its parts must be.
        if all(_is_mostly_unseen(*pair) for pair in pairs):
            share, expected = min(pairs)
            extent = "every value is" if share == 1 else f"{min(share, 0.99):.0%} of the values are"
            message = (
                f"column {name!r}: {extent} rare or unseen in training, against {expected:.0%} "
                "there; check that they are written as they were, or train on newer rows."
            )
            yield name, message


def _is_mostly_unseen(rare_share: float, expected: float) -> bool:
    return expected < 0.5 and 1 - rare_share < _SEEN_SHARE * (1 - expected)


def _is_all_rare(field: Field, knows_every_value: bool) -> bool:
    """Bins may still teach in pairs, unless they hold one row for each of a run of integers."""
    if knows_every_value and not len(field.edges):  # Then those of a single row are the rare ones.
        return field.borderline_share >= _NEARLY_ALL
    if field.method == "integer" and len(field.edges) > 1:
        widths = np.diff(field.edges)
        return field.rare_share == 1 and bool(np.ptp(widths) < widths.mean())
    return field.method == "category" and field.rare_share >= _NEARLY_ALL


def _find_leaks(field_columns: list[str], data: RowSource) -> set[str]:
    """The columns of which one field's features, learnt on half of a sample, predict the rest."""
    sample = _sample_rows(data)
    if sample.labels is None or len(sample) < 4 * _MIN_IN_A_CLASS:
        return set()
    labels, leaks = scale_labels(sample.labels), set()
    actual = labels[1::2]
    for grid in _list_feature_grids(sample):
        predictions = _predict_by_feature(grid, labels)
        errors = ((predictions - actual) ** 2).mean(axis=1)
        for field in np.flatnonzero(errors[: len(field_columns)] < 0.5 * actual.var()):
            if _is_nearly_perfect(predictions[field], errors[field], actual):
                leaks.add(field_columns[field])
    return leaks


def _sample_rows(data: RowSource) -> Dataset:
    """In random order. Rows with the label 1 may be few, and so are drawn apart from the others."""
    blocks = data.blocks(with_entries=False)
    n_ones = sum(int(np.count_nonzero(block.labels == 1)) for block in blocks)
    rates = _SAMPLE_ROWS / np.array([data.n_rows - n_ones, n_ones]).clip(1)
    rng, parts = np.random.default_rng(0), []
    for block in data.blocks():
        is_drawn = rng.random(len(block)) < np.where(block.labels == 1, rates[1], rates[0])
        parts.append(block.take(rng.permutation(np.flatnonzero(is_drawn))))
    return join(parts)


def _list_feature_grids(sample: Dataset) -> list[Array]:
    """A feature for each row and field: its first, the finest, and then its last, the coarsest."""
    rows = sample.rows
    if rows.fields is None or rows.offsets is None:
        return [rows.features]
    is_first = np.diff(rows.fields, prepend=-1) != 0
    is_first[rows.offsets[:-1]] = True
    is_last = np.append(is_first[1:], True)
    return [rows.features[mask].reshape(len(sample), -1) for mask in (is_first, is_last)]


@compiled
def _predict_by_feature(grid: Array, labels: Array) -> Array:
    """For each field and odd row, the mean label of the even rows with the same feature."""
    predictions = np.full((grid.shape[1], len(labels) // 2), labels.mean())
    for field in range(grid.shape[1]):
        firsts, groups = group(grid[:, field].astype(np.uint64), len(labels))
        sums, counts = np.zeros(len(firsts)), np.zeros(len(firsts))
        for row in range(0, len(labels), 2):
            sums[groups[row]] += labels[row]
            counts[groups[row]] += 1
        for row in range(1, len(labels), 2):
            if counts[groups[row]]:
                predictions[field, row // 2] = sums[groups[row]] / counts[groups[row]]
    return predictions


def _is_nearly_perfect(predictions: Array, squared_error: float, labels: Array) -> bool:
    """`labels` lie in [0, 1]."""
    if (labels % 1).any():
        return bool(squared_error < (1 - _LEAKING_R2) * labels.var())
    has_both_classes = min(labels.sum(), (1 - labels).sum()) >= _MIN_IN_A_CLASS
    return bool(has_both_classes and auc(labels, predictions) >= _LEAKING_AUC)

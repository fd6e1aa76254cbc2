"""Find the columns that are likely to be mistakes, and word a warning for each."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ffm_gpu.data.blocks import join
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.crosses import scale_labels
from ffm_gpu.encoding.fields import Field, list_features
from ffm_gpu.encoding.lookup import group
from ffm_gpu.encoding.values import Values
from ffm_gpu.metrics import auc
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.jit import compiled

_SAMPLE_ROWS = 2**11
_MIN_ROWS, _MIN_IN_A_CLASS = 1000, 20
_END_ROWS, _MIN_RECURRING_ROWS = 1024, 10
_NEARLY_ALL = 0.99
_SEEN_SHARE = 0.3  # of what training led one to expect; ids may turn over fast, but hardly faster
_LEAKING_AUC, _LEAKING_R2 = 0.99, 0.98  # The best single column of a real log reaches 0.95.


class TableEnds:
    """The keys of a column's first and last cells, which show whether its values pass with time."""

    def __init__(self) -> None:
        self._first = self._last = np.empty(0, np.uint64)

    def add(self, values: Values) -> None:
        ends = slice(4 * _END_ROWS - len(self._first)), slice(-_END_ROWS, None)
        first, last = (values.ids.spread(values.keys, rows) for rows in ends)
        self._first = np.append(self._first, first)
        self._last = np.append(self._last, last)[-_END_ROWS:]

    def have_other_values(self) -> bool:
        """Tell whether the values of the last rows recur there, but not in the first rows."""
        n_rows = len(self._first) // 4
        early, late = self._first[:n_rows], self._last[len(self._last) - n_rows :]
        n_near, n_far = (_count_among(late[::2], others) for others in (late[1::2], early))
        return n_near >= _MIN_RECURRING_ROWS and n_far < n_near / 10


def _count_among(keys: Array, others: Array) -> int:
    firsts, groups = group(np.append(others, keys), len(others) + len(keys))
    return int(np.count_nonzero(firsts[groups[len(others) :]] < len(others)))


def find_doubtful_columns(columns: dict[str, Column], roles: Mapping[str, Any]) -> Iterator[str]:
    """A message for each column of fractions that has words too, and of text that is not split."""
    for name, column in columns.items():
        if column.format == "" and column.has_words and roles.get(name) == "list":
            yield (
                f"column {name!r} has the role 'list', but no cell holds | ^ ; , or a space; "
                "name its separator, as in 'list:/', or give it the role 'category'."
            )
        if column.has_words and column.role == "bins" and name not in roles:
            yield (
                f"column {name!r} has a few words among its numbers, which are read as categories; "
                "give it the role 'integer' if that is meant, or 'category' if the numbers are "
                "codes."
            )


def find_suspect_columns(
    columns: dict[str, Column], data: RowSource, names: Iterable[str], min_count: int | str
) -> Iterator[str]:
    """A message for each column of the encoded rows that gives the label away, or is useless."""
    leaks = _find_leaks([name for name in columns for _ in columns[name].fields], data)
    for name in names:
        column = columns[name]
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


def find_unseen_columns(
    columns: dict[str, Column], rare_shares: Array
) -> Iterator[tuple[str, str]]:
    """Each column with far more unseen values than training led one to expect, and a message."""
    shares = iter(rare_shares.tolist())
    for name, column in columns.items():
        pairs = [(next(shares), f.rare_share + f.borderline_share) for f in column.fields.values()]
        # The days and months of a time are new by nature, so all its parts must be.
        if not column.has_passing_values and all(_is_mostly_unseen(*pair) for pair in pairs):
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
    """Tell whether a field teaches nothing. Bins do, unless they hold a run of row numbers."""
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
    for lasts in {False, not sample.rows.is_grid}:
        predictions = _predict_by_feature(list_features(sample.rows, lasts), labels)
        errors = ((predictions - actual) ** 2).mean(axis=1)
        for field in np.flatnonzero(errors[: len(field_columns)] < 0.5 * actual.var()):
            if _is_nearly_perfect(predictions[field], errors[field], actual):
                leaks.add(field_columns[field])
    return leaks


def _sample_rows(data: RowSource) -> Dataset:
    """Draw rows in random order. Those with the label 1 may be few, and so are drawn apart."""
    blocks = data.blocks(with_entries=False)
    n_ones = sum(int(np.count_nonzero(block.labels == 1)) for block in blocks)
    rates = _SAMPLE_ROWS / np.array([data.n_rows - n_ones, n_ones]).clip(1)
    rng, parts = np.random.default_rng(0), []
    for block in data.blocks():
        is_drawn = rng.random(len(block)) < np.where(block.labels == 1, rates[1], rates[0])
        parts.append(block.take(rng.permutation(np.flatnonzero(is_drawn))))
    return join(parts)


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
    """Tell whether the predictions all but equal the labels, which lie in [0, 1]."""
    if (labels % 1).any():
        return bool(squared_error < (1 - _LEAKING_R2) * labels.var())
    has_both_classes = min(labels.sum(), (1 - labels).sum()) >= _MIN_IN_A_CLASS
    return bool(has_both_classes and auc(labels, predictions) >= _LEAKING_AUC)

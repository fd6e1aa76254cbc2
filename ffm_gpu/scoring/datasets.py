"""Turn a Dataset's rows into those that one model's backend computes on, and score them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.classes import score_classes
from ffm_gpu.backends.rows import PADDING, Rows, arrange, running_total
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, first, largest, move, namespace


def score_block(state: State, backend: Backend, data: Dataset) -> Array:
    """The raw scores of `data`, on the backend's device, which is active."""
    check_offset(state, data)
    scores = score_dataset(state, backend, data)
    raw = scores if state.loss.is_classification else state.scale.to_raw(scores)
    return raw if data.offset is None else raw + move(data.offset, backend.xp)


def score_dataset(state: State, backend: Backend, data: Dataset) -> Array:
    """The scores of `data` on the backend's scale, without any offset."""
    rows = prepare_rows(state, backend, data)
    scores = score_rows(state, backend, rows)
    if len(rows) == 0:
        return scores
    if (extra := score_unknown_fields(state, backend, data)) is not None:
        scores = (scores + extra).astype(backend.dtype)
    if (scales := find_pair_scales(state, data, backend.xp)) is not None:
        # To negate the values negates the linear terms, and leaves the pairs and the bias.
        negated, bias = (backend.score(state.weights, _multiply(rows, by)) for by in (-1, 0))
        pairs = (scores.astype(float) + negated) / 2 - bias
        scores = (scores + (scales - 1) * pairs).astype(backend.dtype)
    return scores


def score_rows(state: State, backend: Backend, rows: Rows, order: Array | None = None) -> Array:
    """`Backend.score` for any model, and for no rows too."""
    xp, is_plain = backend.xp, state.n_scores == 1
    if len(rows) == 0:
        return xp.empty(0 if is_plain else (0, state.n_scores), dtype=backend.dtype)
    if is_plain:
        return backend.score(state.weights, rows, order)
    rows, biases = rows if order is None else rows.take(order), move(state.class_biases, xp)
    return score_classes(partial(backend.score, state.weights), rows, biases)


def check_offset(state: State, data: Dataset, column: str | None = None) -> None:
    """Refuse an offset that the model cannot use, and the lack of one that it needs.

    To take a missing one for 0 would give a rate where a count is wanted, unnoticed.
    """
    if data.offset is not None and state.n_scores > 1:
        raise DataError(
            f"{data.source} has an offset, which would add to all {state.n_scores} classes alike "
            "and so change nothing; leave it out, or for a count use the loss 'poisson'."
        )
    if state.has_offset and data.offset is None and len(data):
        remedy = f"add the column {column!r}" if column else "give each row its own"
        raise DataError(
            f"{data.source} has no offset, but the model is trained with one; {remedy}, "
            "or pass offset=0 (--no-offset) to do without."
        )


def find_class(state: State, label: Any, classes: Sequence[Any] | None = None) -> int | None:
    """The number of one of several classes, which go by their numbers unless they are named."""
    if state.n_scores == 1:
        if label is not None:
            raise SettingError(f"label is {label!r}, but the model has one score; leave it out.")
        return None
    classes = list(classes or range(state.n_scores))
    for names, wanted in ((classes, label), ([*map(str, classes)], str(label))):
        if label is not None and wanted in names:
            return names.index(wanted)
    raise SettingError(
        f"label is {label!r}, but the model has a score for each of {len(classes)} classes; "
        f"choose one of {classes!r:.200}."
    )


def _multiply(rows: Rows, factor: int) -> Rows:
    values = None if rows.values is None else rows.values * factor
    return replace(rows, values=values, unit=rows.unit * factor)


def find_pair_scales(state: State, data: Dataset, xp: Any) -> Array | None:
    """What each row's pairs are multiplied by, in the namespace `xp`; None stands for 1.

    For its pairs, xLearn's FM divides each value by the row's squared length, not by its length.
    """
    if not state.normalizes_pairs_twice:
        return None
    rows = data.rows.moved(xp)
    offsets, _, _, values = rows.entries()
    squared_lengths = _sum_runs(values.astype(float) ** 2, offsets)
    return 1 / xp.where(squared_lengths > 0, squared_lengths, 1)


def prepare_rows(state: State, backend: Backend, data: Dataset) -> Rows:
    """Move the rows to the device, scale them, and put their ids in the model's range.

    With a vocabulary, unknown entries are left out, after they have counted in the row's length.
    Without one, they are an error. A plain FM takes an unknown field for its first.
    """
    layout, vocabulary, n_threads = state.weights.layout, state.vocabulary, backend.n_threads
    rows = _scale_rows(state, backend, data)
    if vocabulary is None:
        check_range(data.source, rows, "feature", state.n_features, n_threads, data.first_row)
        if rows.is_grid and rows.features.shape[1] == layout.n_fields:
            return rows
        offsets, fields, features, values = rows.entries()
        place = Rows(fields, offsets=offsets)
        check_range(data.source, place, "field", layout.n_fields, n_threads, data.first_row)
        return arrange(offsets, fields, features, values, layout.n_fields) if rows.is_grid else rows

    rows = replace(rows, features=vocabulary.features.number(rows.features, n_threads))
    if rows.is_grid and vocabulary.fields.keeps(rows.features.shape[1]):
        return rows
    offsets, fields, features, values = rows.entries()
    fields = vocabulary.fields.number(fields, n_threads)
    if not layout.field_aware:
        fields = backend.xp.where(fields == PADDING, 0, fields)
    known = (fields != PADDING) & (features != PADDING)
    if not known.all():
        offsets = running_total(known)[offsets]
        fields, features, values = fields[known], features[known], values[known]
    return arrange(offsets, fields, features, values, layout.n_fields)


def score_unknown_fields(state: State, backend: Backend, data: Dataset) -> Array | None:
    """What each row's known features in unknown fields add, in float64; None stands for nothing.

    `prepare_rows` leaves such an entry out, but in a model from xLearn it keeps its linear term.
    Such a model knows the fields from 0 up.
    """
    layout, vocabulary = state.weights.layout, state.vocabulary
    if not (state.scores_unknown_fields and vocabulary and data.n_fields > layout.n_fields):
        return None
    offsets, fields, features, values = _scale_rows(state, backend, data).entries()
    features = vocabulary.features.number(features, backend.n_threads)
    is_outside = (fields >= layout.n_fields) & (features != PADDING)
    terms = (
        layout.linear(state.weights.table)[features[is_outside]].astype(float) * values[is_outside]
    )
    return _sum_runs(terms, running_total(is_outside)[offsets])


def _scale_rows(state: State, backend: Backend, data: Dataset) -> Rows:
    rows = data.rows.moved(backend.xp)
    if not (state.settings.normalize and rows.features.size):
        return rows
    if rows.values is None:
        return replace(rows, unit=rows.features.shape[1] ** -0.5)
    return replace(rows, values=backend.normalize(rows))


def _sum_runs(terms: Array, offsets: Array) -> Array:
    """The sums of `terms[offsets[r]:offsets[r + 1]]`, each untouched by the size of the others."""
    xp = namespace(terms)
    sums, ends = xp.zeros(len(offsets) - 1), offsets[1:]
    runs = xp.flatnonzero(offsets[:-1] < ends)
    places = offsets[runs]
    while len(runs):
        sums[runs] += terms[places]
        goes_on = places + 1 < ends[runs]
        runs, places = runs[goes_on], places[goes_on] + 1
    return sums


def check_range(
    source: str, rows: Rows, name: str, end: int, n_threads: int, first_row: int = 0
) -> None:
    ids = rows.features
    if largest(ids, n_threads) >= end:
        entry = first(ids >= end)
        row = first_row + rows.row_of(entry)
        raise DataError(
            f"{source} row {row}: got the {name} {int(ids.ravel()[entry])}, but "
            f"n_{name}s is {end}; enlarge the model, or let FFM.for_data size it."
        )

"""The score and the gradient of a plain factorization machine, whose rows need no pooling by field.

An entry's partners are the sum of the entries before it and of those after it. The usual "all
less itself" would cancel where one value dwarfs the rest. Whole lines of a record are computed
with, so the linear weight, which follows the factors, rides along in its lane.
"""

import numpy as np

from ffm_gpu.backends.base import LINE
from ffm_gpu.backends.cpu import views
from ffm_gpu.backends.cpu.intrinsics import (
    add_to,
    first_lanes,
    load,
    prefetch,
    store,
    total,
    where,
    zeros,
)
from ffm_gpu.backends.cpu.native import FloatPointers, Floats, Longs, Single, kernel
from ffm_gpu.backends.cpu.optimizers import Step
from ffm_gpu.backends.cpu.views import ModelView, RowsView, get_record
from ffm_gpu.backends.rows import PADDING
from ffm_gpu.utils.jit import inlined

_RECORDS_AHEAD = 2  # rows


@kernel
def score_rows(
    model: ModelView, rows: RowsView, order: Longs, scores: Floats, start: int, stop: int
) -> None:
    """Fill `scores[start:stop]` for the rows at those places of `order`, or else of `rows`."""
    for place in range(start, stop):
        if order:
            views.prefetch_entries(rows, order, place, stop)
        prefetch_records(model, rows, order, place, stop)
        first, last = views.get_span(rows, order[place] if order else place)
        scores[place] = score_row(model, rows, first, last, model.accumulators)  # which is null


@inlined
def prefetch_records(model: ModelView, rows: RowsView, order: Longs, place: int, stop: int) -> None:
    """Prefetch the records and any accumulators of a row a little after `place`."""
    later = place + _RECORDS_AHEAD
    if later >= stop or views.is_cached(model):
        return
    first, last = views.get_span(rows, order[later] if order else later)
    for column in range(0, model.width, LINE):
        for entry in range(first, min(last, first + views.MAX_PREFETCHED)):
            offset = rows.features[entry] * model.width + column
            prefetch(model.table + offset)
            if model.accumulators:
                prefetch(model.accumulators + offset)


@inlined
def _read_entry(model: ModelView, rows: RowsView, entry: int) -> tuple[Floats, Single]:
    """An entry's record and its value. Padding gets any record and 0, to save a branch."""
    feature, value = rows.features[entry], views.get_value(rows, entry)
    return get_record(model, max(feature, 0)), value if feature != PADDING else np.float32(0)


@inlined
def score_row(model: ModelView, rows: RowsView, start: int, stop: int, earlier: Floats) -> Single:
    """The raw score of the entries `start:stop`. Oracle: `reference.score_row`.

    Unless `earlier` is null, it gets a record for each entry: the sum of those before it.
    """
    terms = zeros(LINE)
    for column in range(0, model.width, LINE):
        running = pairs = zeros(LINE)
        for entry in range(start, stop):
            record, value = _read_entry(model, rows, entry)
            if earlier:
                store(earlier + ((entry - start) * model.width + column), running)
            own = load(record + column, LINE) * value
            pairs += own * running
            running += own
        terms += where(first_lanes(model.tail - column), pairs, running)
    return total(terms) + get_record(model, model.n_features)[model.tail]


@inlined
def add_row_gradient(
    model: ModelView,
    rows: RowsView,
    span: tuple[int, int],
    earlier: Floats,
    derivative: Single,
    step: Step,
    slots: FloatPointers,
) -> None:
    """After `score_row`, add all but the bias's gradient. Oracle: `reference.add_gradient`."""
    start, stop = span
    n_entries = stop - start
    if not rows.offsets:
        for entry in range(start, stop):
            n_entries -= rows.features[entry] == PADDING
    for column in range(0, model.width, LINE):
        is_factor = first_lanes(model.tail - column)
        is_linear = (first_lanes(model.tail + 1 - column) - is_factor) * np.int64(step.is_linear)
        decays = (is_factor * (n_entries - 1) + is_linear) * step.l2
        later = zeros(LINE)
        for index in range(stop - start - 1, -1, -1):
            record, value = _read_entry(model, rows, start + index)
            own, before = load(record + column, LINE), earlier + (index * model.width + column)
            partners = where(is_factor, load(before, LINE) + later, is_linear)
            add_to(slots[index] + column, partners * (derivative * value) + own * decays)
            later += own * value
    if step.counts_rows:  # in the column after the linear weight
        for entry in range(start, stop):
            if not (rows.repeats and rows.repeats[entry]):
                slots[entry - start][model.tail + 1] += np.float32(1)

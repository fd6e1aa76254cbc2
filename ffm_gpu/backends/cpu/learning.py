"""Learn from the rows of one share of a batch."""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import Layout
from ffm_gpu.backends.cpu.gradient import Routes, allocate_routes, loss_and_slope, scatter_row
from ffm_gpu.backends.cpu.ledger import (
    BIAS,
    Ledger,
    allocate_ledger,
    book_row,
    reach_slot,
    settle,
    want_slots,
    want_squares,
)
from ffm_gpu.backends.cpu.lookahead import (
    ROWS_AHEAD,
    Lookahead,
    allocate_lookahead,
    fetch_entries,
    want_next_row,
)
from ffm_gpu.backends.cpu.native import Floats, Longs, compiled
from ffm_gpu.backends.cpu.pools import Extent, Pools, allocate_pools, pool_row
from ffm_gpu.backends.cpu.scoring import score_row
from ffm_gpu.backends.cpu.simd import prefetch
from ffm_gpu.backends.cpu.slots import WHOLE, mask_column
from ffm_gpu.backends.cpu.update import Step
from ffm_gpu.backends.cpu.views import Data, Model


class Lesson(NamedTuple):
    """The rows to learn from, and their `Targets`."""

    order: Longs
    n_rows: int
    labels: Floats
    weights: Floats


class Share(NamedTuple):
    """The memory of one share of each batch."""

    pools: Pools
    routes: Routes
    ledger: Ledger
    ahead: Lookahead


def allocate_share(layout: Layout, n_entries: int) -> Share:
    return Share(
        allocate_pools(layout),
        allocate_routes(layout, n_entries),
        allocate_ledger(layout, n_entries),
        allocate_lookahead(),
    )


@compiled
def learn_rows(
    model: Model, data: Data, lesson: Lesson, step: Step, share: Share, start: int, stop: int
) -> float:
    """Learn from the rows at `start:stop` of the order, and return their weighted loss.

    Their accounts are open. The slots of those that do not fall due are left for the caller.
    """
    pools, routes, ledger, ahead = share
    accounts = ledger.accounts
    total_loss = total_slope = 0.0
    for place in range(start, stop):
        row = lesson.order[place]
        extent = pool_row(model, data, pools, row)
        mask, n_entries = _mask_row(model, data, pools, extent), extent.stop - extent.start
        n_due = book_row(ledger, accounts, n_entries, mask, model.width, routes.slots)
        accounts = accounts + n_entries

        fetch_lesson(data, lesson, place)
        next_row = want_next_row(model, data, ahead, lesson.order, place, lesson.n_rows)
        if place + 1 < stop:
            next_row = want_slots(ledger, accounts, ahead, next_row)
        squares = want_squares(model, ledger, n_due, mask, next_row.records + next_row.n_records)

        score = score_row(model, data, pools, extent, squares)
        loss, slope = loss_and_slope(step.is_logistic, np.float64(score), lesson.labels[row])
        weight = lesson.weights[row] if lesson.weights else 1.0
        total_loss += weight * loss
        total_slope += weight * slope
        scatter_row(model, data, pools, extent, routes, np.float32(weight * slope), step, next_row)
        for index in range(n_due):
            settle(model, ledger, ledger.due[index], step)
    learn_bias(model, ledger, total_slope, stop - start, step)
    return total_loss


@compiled
def _mask_row(model: Model, data: Data, pools: Pools, extent: Extent) -> int:
    """The parts of its slots that a row adds to."""
    if not data.offsets:
        return WHOLE
    mask = mask_column(model.tail, model.width)
    for line in range(extent.n_lines):
        mask |= mask_column(pools.lines[line], model.width)
    return mask


@compiled
def learn_bias(model: Model, ledger: Ledger, slope: float, n_rows: int, step: Step) -> None:
    """The bias is the linear weight of a feature that every row holds, and has no L2."""
    mask = mask_column(model.tail, model.width)
    tail = reach_slot(ledger, BIAS, mask, model.width) + model.tail
    tail[0] = slope if step.is_linear else 0
    tail[1] = 0 if step.is_adagrad else n_rows
    if ledger.n_uses[BIAS] == 0:
        settle(model, ledger, BIAS, step)


@compiled
def fetch_lesson(data: Data, lesson: Lesson, place: int) -> None:
    fetch_entries(data, lesson.order, place, lesson.n_rows)
    row = lesson.order[min(place + ROWS_AHEAD, lesson.n_rows - 1)]
    prefetch(lesson.labels + row)
    if lesson.weights:
        prefetch(lesson.weights + row)

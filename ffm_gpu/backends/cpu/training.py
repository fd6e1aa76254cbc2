"""The loop over batches. Oracle: `ReferenceBackend.train`.

Each batch is cut into shares, one for each thread, and goes through four phases:

1. Count. Each share counts the uses of its features, and posts the features to their owners.
2. Match. Each owner finds those of its features that several shares hold.
3. Learn. Each share scores and scatters its rows, and updates the features that it alone holds.
4. Merge. Each owner sums the slots of its shared features, and updates them.

No weight changes while a row of the batch has yet to read it, so this is the summed step exactly.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ffm_gpu.backends.contract import QUAD, Layout
from ffm_gpu.backends.cpu import exchange as posts
from ffm_gpu.backends.cpu.exchange import Exchange, allocate_exchange
from ffm_gpu.backends.cpu.gradient import Routes, allocate_routes, loss_and_slope, scatter_row
from ffm_gpu.backends.cpu.ledger import (
    BIAS,
    Ledger,
    allocate_ledger,
    book_row,
    count_accounts,
    count_uses,
    get_slot,
    open_slot,
    settle,
)
from ffm_gpu.backends.cpu.native import (
    Doubles,
    Floats,
    Longs,
    Pointer,
    compiled,
    kernel,
    numba_type,
    pack,
)
from ffm_gpu.backends.cpu.pools import Pools, allocate_pools, pool_row
from ffm_gpu.backends.cpu.scoring import look_ahead, score_row
from ffm_gpu.backends.cpu.simd import prefetch
from ffm_gpu.backends.cpu.team import NO_TASK, Team, claim_task, finish_task
from ffm_gpu.backends.cpu.update import Step
from ffm_gpu.backends.cpu.views import Data, Model, get_span

_COUNT, _MATCH, _LEARN, _MERGE = range(4)
_N_PHASES = 4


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


Shares: TypeAlias = Annotated[Any, Pointer(numba_type(Share))]


class Workspace:
    """Memory for `n_shares` shares of up to `n_entries` entries each, to keep between calls."""

    def __init__(self, layout: Layout, n_shares: int, n_entries: int) -> None:
        self._layout, self._n_entries = layout, n_entries
        self._shares = [
            Share(
                allocate_pools(layout),
                allocate_routes(layout, n_entries + QUAD),
                allocate_ledger(layout, n_entries),
            )
            for _ in range(n_shares)
        ]
        self.shares = pack(self._shares)
        self.exchange = allocate_exchange(n_shares, count_accounts(layout, n_entries))

    def fits(self, layout: Layout, n_shares: int, n_entries: int) -> bool:
        is_large = n_shares <= len(self._shares) and n_entries <= self._n_entries
        return is_large and layout == self._layout


@kernel
def measure_shares(data: Data, lesson: Lesson, batch_size: int, n_shares: int, share: int) -> int:
    """The most entries that `share` has in any batch."""
    most = 0
    for batch in range(0, lesson.n_rows, batch_size):
        start, stop = _cut_share(batch, min(batch_size, lesson.n_rows - batch), share, n_shares)
        n_entries = 0
        for place in range(start, stop):
            first, last = get_span(data, lesson.order[place])
            n_entries += last - first
        most = max(most, n_entries)
    return most


@compiled
def _cut_share(batch: int, n_rows: int, share: int, n_shares: int) -> tuple[int, int]:
    return batch + n_rows * share // n_shares, batch + n_rows * (share + 1) // n_shares


@kernel
def train_batches(
    model: Model,
    data: Data,
    lesson: Lesson,
    step: Step,
    shares: Shares,
    exchange: Exchange,
    team: Team,
    losses: Doubles,
    thread: int,
) -> None:
    """One thread's part in all the steps. Adds each share's weighted loss to `losses`."""
    is_alone = team.n_shares == 1
    phase = 0
    for batch in range(0, lesson.n_rows, step.batch_size):
        n_rows = min(step.batch_size, lesson.n_rows - batch)
        for task in range(_N_PHASES):
            share = thread if is_alone else claim_task(team, phase, thread)
            while share != NO_TASK:
                start, stop = _cut_share(batch, n_rows, share, team.n_shares)
                ledger = shares[share].ledger
                if task == _COUNT:
                    count_uses(model, data, ledger, lesson.order + start, stop - start)
                    if not is_alone:
                        posts.post_accounts(exchange, share, ledger)
                elif task == _LEARN:
                    if not is_alone:
                        posts.hold_shared(exchange, share, ledger)
                    losses[share] += _learn(model, data, lesson, step, shares[share], start, stop)
                    if not is_alone:
                        posts.post_slots(exchange, share, ledger, model.width)
                if is_alone:
                    break
                if task == _MATCH:
                    posts.match_posts(exchange, share, ledger.directory)
                elif task == _MERGE:
                    posts.merge_posts(exchange, share, model, step)
                finish_task(team)
                share = claim_task(team, phase, thread)
            phase += 1


@compiled
def _learn(
    model: Model, data: Data, lesson: Lesson, step: Step, share: Share, start: int, stop: int
) -> float:
    """Learn from the rows at `start:stop` of the order, and return their weighted loss."""
    pools, routes, ledger = share
    accounts = ledger.accounts
    total_loss = total_slope = 0.0
    for place in range(start, stop):
        look_ahead(model, data, lesson.order, place, lesson.n_rows)
        row = lesson.order[place]
        prefetch(lesson.labels + row)
        first, last = get_span(data, row)
        n_due = book_row(model, ledger, accounts, last - first, routes.slots)
        accounts = accounts + (last - first)
        extent = pool_row(model, data, pools, first, last)
        score = score_row(model, data, pools, extent)
        loss, slope = loss_and_slope(step.is_logistic, np.float64(score), lesson.labels[row])
        weight = lesson.weights[row] if lesson.weights else 1.0
        total_loss += weight * loss
        total_slope += weight * slope
        scatter_row(model, data, pools, extent, routes, np.float32(weight * slope), step)
        for index in range(n_due):
            settle(model, ledger, ledger.due[index], step)
    open_slot(ledger, np.int32(BIAS), model.width)
    tail = get_slot(ledger, np.int32(BIAS), model.width) + model.tail
    tail[0] = total_slope if step.is_linear else 0
    tail[1] = 0 if step.is_adagrad else stop - start
    if ledger.n_uses[BIAS] == 0:
        settle(model, ledger, np.int32(BIAS), step)
    return total_loss

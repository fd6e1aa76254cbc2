"""The loop over batches. Oracle: `ReferenceBackend.train`.

Each batch is cut into shares, one for each thread, and goes through four stages:

1. Count. Each share counts the uses of its features, and posts the features to their owners.
2. Match. Each owner finds those of its features that several shares hold.
3. Learn. Each share scores and scatters its rows, and updates the features that it alone holds.
4. Merge. Each owner sums the slots of its shared features, and updates them.

No weight changes while a row of the batch has yet to read it, so this is the summed step exactly.
A lone share has nothing to post, match or merge.
"""

from typing import Annotated, Any, TypeAlias

from ffm_gpu.backends.contract import Layout
from ffm_gpu.backends.cpu.exchange import (
    Exchange,
    allocate_exchange,
    hold_shared,
    match_posts,
    merge_posts,
    post_accounts,
    post_slots,
)
from ffm_gpu.backends.cpu.learning import Lesson, Share, allocate_share, learn_rows
from ffm_gpu.backends.cpu.ledger import count_accounts, open_accounts
from ffm_gpu.backends.cpu.native import Doubles, Floats, Pointer, compiled, kernel, numba_type, pack
from ffm_gpu.backends.cpu.shard.bookings import book_share
from ffm_gpu.backends.cpu.shard.learning import learn_scored_rows
from ffm_gpu.backends.cpu.shard.pools import Shard
from ffm_gpu.backends.cpu.team import NO_TASK, Team, claim_task, next_task
from ffm_gpu.backends.cpu.update import Step
from ffm_gpu.backends.cpu.views import Data, Model, get_span

Shares: TypeAlias = Annotated[Any, Pointer(numba_type(Share))]

_COUNT, _MATCH, _LEARN, _MERGE = range(4)


class Workspace:
    """Memory for `n_shares` shares of up to `n_entries` entries each, to keep between calls."""

    def __init__(self, layout: Layout, n_shares: int, n_entries: int) -> None:
        self._layout, self._n_entries = layout, n_entries
        self._shares = [allocate_share(layout, n_entries) for _ in range(n_shares)]
        self.shares = pack(self._shares)
        self.exchange = allocate_exchange(n_shares, count_accounts(layout, n_entries))

    def fits(self, layout: Layout, n_shares: int, n_entries: int) -> bool:
        is_large_enough = n_shares <= len(self._shares) and n_entries <= self._n_entries
        return is_large_enough and layout == self._layout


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
    phase = 0
    stages_apart = 1 if team.n_shares > 1 else _LEARN - _COUNT
    for batch in range(0, lesson.n_rows, step.batch_size):
        for stage in range(_COUNT, _MERGE + 1, stages_apart):
            share = claim_task(team, phase, thread)
            while share != NO_TASK:
                start, stop = _cut_share(lesson, batch, step.batch_size, share, team.n_shares)
                if stage == _LEARN:
                    hold_shared(exchange, share, shares[share].ledger)
                    losses[share] += learn_rows(
                        model, data, lesson, step, shares[share], start, stop
                    )
                _keep_books(model, data, lesson, step, shares, exchange, stage, share, start, stop)
                share = next_task(team, phase, thread)
            phase += 1


@kernel
def train_scored_batch(
    shard: Shard,
    scores: Floats,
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
    """Like `train_batches`, for a shard's one step, in two calls.

    The first has no `scores` and does all that needs none, while other workers send theirs.
    """
    stages = range(_LEARN, _MERGE + 1) if scores else range(_COUNT, _LEARN + 1)
    for phase, stage in enumerate(stages):
        share = claim_task(team, phase, thread)
        while share != NO_TASK:
            start, stop = _cut_share(lesson, 0, lesson.n_rows, share, team.n_shares)
            if stage == _LEARN and not scores:
                hold_shared(exchange, share, shares[share].ledger)
                book_share(model, data, shares[share].ledger, lesson.order, start, stop)
            else:
                if stage == _LEARN:
                    losses[share] += learn_scored_rows(
                        shard, scores, model, data, lesson, step, shares[share], start, stop
                    )
                _keep_books(model, data, lesson, step, shares, exchange, stage, share, start, stop)
            share = next_task(team, phase, thread)


@compiled
def _keep_books(
    model: Model,
    data: Data,
    lesson: Lesson,
    step: Step,
    shares: Shares,
    exchange: Exchange,
    stage: int,
    share: int,
    start: int,
    stop: int,
) -> None:
    """All of a stage for one share, or what follows its learning."""
    ledger = shares[share].ledger
    if stage == _COUNT:
        open_accounts(model, data, ledger, lesson.order, start, stop, lesson.n_rows)
        post_accounts(exchange, share, ledger)
    elif stage == _MATCH:
        match_posts(exchange, share, ledger.directory)
    elif stage == _LEARN:
        post_slots(exchange, share, ledger)
    else:
        merge_posts(exchange, share, model, step)


@kernel
def measure_share(data: Data, lesson: Lesson, batch_size: int, n_shares: int, share: int) -> int:
    """The most entries that `share` has in any batch."""
    most = 0
    for batch in range(0, lesson.n_rows, batch_size):
        start, stop = _cut_share(lesson, batch, batch_size, share, n_shares)
        n_entries = 0
        for place in range(start, stop):
            first, last = get_span(data, lesson.order[place])
            n_entries += last - first
        most = max(most, n_entries)
    return most


@compiled
def _cut_share(
    lesson: Lesson, batch: int, batch_size: int, share: int, n_shares: int
) -> tuple[int, int]:
    """The places in the order of one share of the batch that starts at `batch`."""
    n_rows = min(batch_size, lesson.n_rows - batch)
    return batch + n_rows * share // n_shares, batch + n_rows * (share + 1) // n_shares

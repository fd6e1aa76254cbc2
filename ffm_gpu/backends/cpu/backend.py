"""The contract on the CPU: decide how many threads a call is worth, and run its kernel."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import AddUp, HostBackend, Layout, Rule, Targets, Weights
from ffm_gpu.backends.counter import count_half_bits
from ffm_gpu.backends.cpu.learning import Lesson
from ffm_gpu.backends.cpu.lookahead import Lookahead, allocate_lookahead
from ffm_gpu.backends.cpu.pools import Pools, allocate_pools
from ffm_gpu.backends.cpu.preparing import (
    SHUFFLE_BLOCK,
    draw_factors,
    draw_order,
    mark_features,
    scale_rows,
)
from ffm_gpu.backends.cpu.scoring import score_rows
from ffm_gpu.backends.cpu.shard.batches import cut_batches
from ffm_gpu.backends.cpu.shard.pools import view_shard
from ffm_gpu.backends.cpu.shard.scoring import score_shard
from ffm_gpu.backends.cpu.team import start_team
from ffm_gpu.backends.cpu.training import (
    Workspace,
    measure_share,
    train_batches,
    train_scored_batch,
)
from ffm_gpu.backends.cpu.update import view_step
from ffm_gpu.backends.cpu.views import Data, view_data, view_model
from ffm_gpu.backends.shards import ShardLayout
from ffm_gpu.rows import Rows
from ffm_gpu.threads import run_spans, run_threads

T = TypeVar("T")

# Work is counted in the weights that scoring could read meanwhile, some 15 in a nanosecond.
_ITEM_WORK = 16  # to draw a number, or to look at an entry
_ROW_WORK = 256  # for a row, apart from its entries
_WORK_PER_THREAD = 1 << 22  # in a call, to pay for waking a thread
_WORK_PER_SHARE = 1 << 17  # in a batch, to pay for waiting and merging


class CpuBackend(HostBackend):
    """Computes on up to `n_threads` threads. The same calls and count give the same bits."""

    device = "cpu"
    dtype = np.float32

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        # A call takes its scratch memory from these and puts it back, so no two calls share any.
        self._idle_scorers: dict[Layout, list[tuple[Pools, Lookahead]]] = {}
        self._idle_workspaces: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without scratch memory, which holds addresses."""
        return type(self), (self.n_threads,)

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        layout = weights.layout
        draw = partial(draw_factors, view_model(weights), layout.n_factors, key, low, high)
        self._spread(draw, layout.n_features, layout.tail * _ITEM_WORK)

    def shuffle(self, n_rows: int, key: int) -> Array:
        order = np.empty(n_rows, dtype=np.int64)

        def draw(start: int, stop: int) -> None:
            scratch = np.empty(2 * SHUFFLE_BLOCK, dtype=np.int64)
            draw_order(order, n_rows, key, count_half_bits(n_rows), scratch, start, stop)

        self._spread(draw, n_rows, _ROW_WORK)
        return order

    def normalize(self, rows: Rows) -> Array:
        scaled = np.empty(rows.features.shape, dtype=np.float32)
        scale = partial(scale_rows, view_data(rows), scaled)
        self._spread(scale, len(rows), _estimate_row(rows, _ITEM_WORK))
        return scaled

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        found = np.zeros(n_features, dtype=bool)
        mark = partial(mark_features, view_data(rows), order, found)
        self._spread(mark, len(order), _estimate_row(rows, _ITEM_WORK))
        return found

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        layout, model, data = weights.layout, view_model(weights), view_data(rows)
        scores = np.empty(len(rows if order is None else order), dtype=np.float32)
        idle = self._idle_scorers.setdefault(layout, [])
        run: Callable[..., None] = score_rows
        if isinstance(layout, ShardLayout):
            run = partial(score_shard, view_shard(layout))

        def score_span(start: int, stop: int) -> None:
            pools, ahead = _take(idle) or (allocate_pools(layout), allocate_lookahead())
            run(model, data, order, pools, ahead, scores, start, stop)
            idle.append((pools, ahead))

        self._spread(score_span, len(scores), _estimate_row(rows, layout.width))
        return scores

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, rule: Rule
    ) -> Array:
        return self._train([train_batches], weights, rows, targets, order, rule)

    def train_shard(
        self,
        shard: Weights,
        rows: Rows,
        targets: Targets,
        order: Array,
        rule: Rule,
        add_up: AddUp,
    ) -> Array:
        assert isinstance(shard.layout, ShardLayout)
        total, geometry = np.float64(0), view_shard(shard.layout)
        for batch in cut_batches(rows, targets, order, rule.batch_size):
            wait = add_up(self.score(shard, batch[0], batch[2]))
            halves = (partial(train_scored_batch, geometry, get()) for get in (lambda: None, wait))
            total += self._train(halves, shard, *batch, rule)
        return total

    def _train(
        self,
        kernels: Iterable[Callable[..., None]],
        weights: Weights,
        rows: Rows,
        targets: Targets,
        order: Array,
        rule: Rule,
    ) -> Array:
        layout, data = weights.layout, view_data(rows)
        lesson = Lesson(order, len(order), targets.labels, targets.weights)
        step = view_step(rule, layout, len(order))
        row_work = _estimate_row(rows, layout.width)
        n_shares = self._count_threads(step.batch_size, row_work, _WORK_PER_SHARE)
        n_entries = _count_share_entries(data, lesson, step.batch_size, n_shares)

        workspace = _take(self._idle_workspaces)
        if workspace is None or not workspace.fits(layout, n_shares, n_entries):
            workspace = Workspace(layout, n_shares, n_entries * 5 // 4)  # Sparse shares vary.
        scratch = workspace.shares, workspace.exchange._replace(n_shares=n_shares)
        job = view_model(weights), data, lesson, step
        losses = np.zeros(n_shares)
        for run in kernels:
            run_threads(partial(run, *job, *scratch, start_team(n_shares), losses), n_shares)
        self._idle_workspaces.append(workspace)
        return losses.sum()

    def _count_threads(self, n_items: int, item_work: int, work_per_thread: int) -> int:
        return max(1, min(self.n_threads, n_items, n_items * item_work // work_per_thread))

    def _spread(self, task: Callable[[int, int], None], n_items: int, item_work: int) -> None:
        run_spans(task, n_items, self._count_threads(n_items, item_work, _WORK_PER_THREAD))


def _take(idle: list[T]) -> T | None:
    try:
        return idle.pop()
    except IndexError:  # To look first would race with other threads.
        return None


def _estimate_row(rows: Rows, entry_work: int) -> int:
    """The work in an average row."""
    return int(rows.features.size) * entry_work // max(1, len(rows)) + _ROW_WORK


def _count_share_entries(data: Data, lesson: Lesson, batch_size: int, n_shares: int) -> int:
    """The most entries in any share of any batch."""
    if data.offsets is None:
        return -(-batch_size // n_shares) * data.n_columns
    return max(run_threads(partial(measure_share, data, lesson, batch_size, n_shares), n_shares))

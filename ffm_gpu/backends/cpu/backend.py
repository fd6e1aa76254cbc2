"""The contract on the CPU: decide how many threads a call is worth, and run its kernel."""

from functools import partial
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import HostBackend, Layout, Rule, Targets, Weights
from ffm_gpu.backends.counter import count_half_bits
from ffm_gpu.backends.cpu import preparing
from ffm_gpu.backends.cpu.learning import Lesson
from ffm_gpu.backends.cpu.lookahead import allocate_lookahead
from ffm_gpu.backends.cpu.pools import Pools, allocate_pools
from ffm_gpu.backends.cpu.scoring import score_rows
from ffm_gpu.backends.cpu.team import start_team
from ffm_gpu.backends.cpu.training import Workspace, measure_share, train_batches
from ffm_gpu.backends.cpu.update import view_step
from ffm_gpu.backends.cpu.views import Data, view_data, view_model
from ffm_gpu.rows import Rows
from ffm_gpu.threads import run_spans, run_threads

# The least work that pays for one more thread.
_ITEMS_PER_THREAD = 1 << 17  # draws or entries, where each takes about a nanosecond
_WEIGHTS_PER_THREAD = 1 << 21  # weights that a call reads
_WEIGHTS_PER_SHARE = 1 << 17  # weights that a batch reads
_ROW_OVERHEAD = 256  # what a row costs beyond its entries, in weights


class CpuBackend(HostBackend):
    device = "cpu"
    dtype = np.float32

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        # A call takes its memory from these and puts it back, so no two calls share any.
        self._idle_pools: dict[Layout, list[Pools]] = {}
        self._idle_workspaces: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without scratch memory, which holds addresses."""
        return type(self), (self.n_threads,)

    def randomize(self, weights: Weights, key: int, low: float, high: float) -> None:
        layout = weights.layout
        draw = partial(
            preparing.draw_factors, view_model(weights), layout.n_factors, key, low, high
        )
        run_spans(draw, layout.n_features, self._count_threads(weights.table.size))

    def shuffle(self, n_rows: int, key: int) -> Array:
        order = np.empty(n_rows, dtype=np.int64)
        draw = partial(preparing.draw_order, order, n_rows, key, count_half_bits(n_rows))
        run_spans(draw, n_rows, self._count_threads(8 * n_rows))
        return order

    def normalize(self, rows: Rows) -> Array:
        scaled = np.empty(rows.features.shape, dtype=np.float32)
        scale = partial(preparing.scale_rows, view_data(rows), scaled)
        run_spans(scale, len(rows), self._count_threads(scaled.size))
        return scaled

    def find_features(self, rows: Rows, order: Array, n_features: int) -> Array:
        found = np.zeros(n_features, dtype=bool)
        mark = partial(preparing.mark_features, view_data(rows), order, found)
        run_spans(mark, len(order), self._count_threads(len(order) * _count_entries(rows)))
        return found

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        layout, model, data = weights.layout, view_model(weights), view_data(rows)
        scores = np.empty(len(rows if order is None else order), dtype=np.float32)
        idle = self._idle_pools.setdefault(layout, [])

        def score_span(start: int, stop: int) -> None:
            try:
                pools = idle.pop()
            except IndexError:
                pools = allocate_pools(layout), allocate_lookahead()
            score_rows(model, data, order, *pools, scores, start, stop)
            idle.append(pools)

        work = len(scores) * _count_weights(rows, layout)
        run_spans(score_span, len(scores), self._count_threads(work, _WEIGHTS_PER_THREAD))
        return scores

    def train(
        self, weights: Weights, rows: Rows, targets: Targets, order: Array, rule: Rule
    ) -> Array:
        layout, data = weights.layout, view_data(rows)
        lesson = Lesson(order, len(order), targets.labels, targets.weights)
        batch_size = min(rule.batch_size, len(order))
        work = batch_size * _count_weights(rows, layout)
        n_shares = min(self._count_threads(work, _WEIGHTS_PER_SHARE), batch_size)
        workspace = self._take_workspace(
            layout, n_shares, _measure_share(data, lesson, batch_size, n_shares)
        )
        losses = np.zeros(n_shares)
        job = view_model(weights), data, lesson, view_step(rule, layout)
        crew = (
            workspace.shares,
            workspace.exchange._replace(n_shares=n_shares),
            start_team(n_shares),
        )
        run_threads(partial(train_batches, *job, *crew, losses), n_shares)
        self._idle_workspaces.append(workspace)
        return losses.sum()

    def _count_threads(self, work: int, work_per_thread: int = _ITEMS_PER_THREAD) -> int:
        return max(1, min(self.n_threads, work // work_per_thread))

    def _take_workspace(self, layout: Layout, n_shares: int, n_entries: int) -> Workspace:
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            pass
        else:
            if workspace.fits(layout, n_shares, n_entries):
                return workspace
        return Workspace(layout, n_shares, n_entries + n_entries // 4)  # Sparse shares vary.


def _count_entries(rows: Rows) -> int:
    """The entries of an average row."""
    return int(rows.features.size) // len(rows)


def _count_weights(rows: Rows, layout: Layout) -> int:
    """The cost of an average row, as the weights that it reads."""
    return _count_entries(rows) * layout.width + _ROW_OVERHEAD


def _measure_share(data: Data, lesson: Lesson, batch_size: int, n_shares: int) -> int:
    """The most entries in any share of any batch."""
    if data.offsets is None:
        return -(-batch_size // n_shares) * data.n_columns
    return max(run_threads(partial(measure_share, data, lesson, batch_size, n_shares), n_shares))

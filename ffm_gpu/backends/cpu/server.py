"""Run the kernels of `requests.py`, from any number of threads at once."""

from functools import lru_cache

import numpy as np

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import LINE, Layout
from ffm_gpu.backends.cpu.desk import Desk, Request, Source
from ffm_gpu.backends.cpu.native import allocate, pack
from ffm_gpu.backends.cpu.pools import allocate_pools
from ffm_gpu.backends.cpu.requests import score_candidates, score_request
from ffm_gpu.backends.cpu.views import view_data
from ffm_gpu.rows import Rows
from ffm_gpu.state import State
from ffm_gpu.threads import run_spans

_ENTRIES_PER_THREAD = 1 << 15  # to pay for waking a thread


class _Scratch:
    """A `Desk` for rows of up to `n_entries`."""

    def __init__(self, layout: Layout, has_halves: bool, n_entries: int) -> None:
        self.n_entries = n_entries = max(n_entries, 2 * layout.n_fields)
        self.desk = Desk(
            allocate_pools(layout),
            features=allocate(n_entries, np.int32),
            values=allocate(n_entries, np.float32),
            offsets=allocate(2, np.int64),
            fields=allocate(n_entries, np.int32),
            repeats=None,
            records=allocate(n_entries, np.uintp),
            widened=allocate((n_entries + 1) * layout.width, np.float32) if has_halves else None,
            places=np.arange(n_entries, dtype=np.int32),
            partners=allocate(layout.n_fields * layout.width, np.float32),
            lines=allocate(layout.width // LINE, np.int64),
        )
        self.address = pack([self.desk])


@lru_cache(maxsize=8)
def _get_idle_scratch(layout: Layout, has_halves: bool) -> list[_Scratch]:
    """A call takes its scratch memory from here and puts it back, so no two calls share any."""
    return []


class Server:
    """Scores requests with a float32 table, or with float16 factors and their `linear` weights."""

    def __init__(self, state: State, linear: Array | None = None) -> None:
        layout, table, known = state.weights.layout, state.weights.table, state.vocabulary
        self._shape = layout, linear is not None
        self._idle = _get_idle_scratch(*self._shape)
        self._source = Source(
            table=table.astype(np.float32, copy=False) if linear is None else None,
            halves=None if linear is None else table,
            linear=linear,
            field_ids=known and known.fields.ids,
            feature_ids=known and known.features.ids,
            n_fields=layout.n_fields,
            n_features=layout.n_features,
            stride=layout.stride,
            width=layout.width,
            normalize=state.settings.normalize,
            scores_strays=state.scores_strays,
        )

    def score(self, request: Request) -> float:
        scratch = self._take_scratch(request.n_entries)
        score = score_request(self._source, scratch.address, request)
        self._idle.append(scratch)
        return score

    def score_joined(self, context: Request, candidates: Rows, n_threads: int = 1) -> Array:
        """A score for each of the `candidates`, which are as `score_candidates` takes them."""
        data, scores = view_data(candidates), np.empty(len(candidates), dtype=np.float32)

        def score_span(start: int, stop: int) -> None:
            scratch = self._take_scratch(max(context.n_entries, candidates.max_entries))
            score_candidates(self._source, scratch.address, context, data, scores, start, stop)
            self._idle.append(scratch)

        n_threads = min(n_threads, len(scores), 1 + data.features.size // _ENTRIES_PER_THREAD)
        if n_threads:
            run_spans(score_span, len(scores), n_threads)
        return scores

    def _take_scratch(self, n_entries: int) -> _Scratch:
        try:
            scratch = self._idle.pop()
        except IndexError:  # To look first would race with other threads.
            return _Scratch(*self._shape, n_entries)
        return scratch if scratch.n_entries >= n_entries else _Scratch(*self._shape, 2 * n_entries)

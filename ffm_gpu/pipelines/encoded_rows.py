"""A fit's rows that are entries already: libffm text, or a sparse matrix. It needs no Arrow."""

from collections.abc import Callable
from functools import cache, partial

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.timeline import NO_TIME, ROWS, Timeline, are_ordered
from ffm_gpu.errors import SettingError
from ffm_gpu.model import FFM
from ffm_gpu.params import is_auto
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.search.samples import EncodedSample, Sample


class EncodedRows:
    """Stands in for `TableRows` where no encoder is fitted. `wrap` makes a model's pipeline."""

    copies = None  # Training itself keeps them together.

    def __init__(
        self,
        data: RowSource,
        eval_set: RowSource | None,
        call: FitCall,
        seed: int,
        wrap: Callable[[FFM], Pipeline] = Pipeline,
    ) -> None:
        if (time := call.params.time_name) not in ("auto", ROWS, NO_TIME):
            raise SettingError(
                f"time is {time!r}, but only a table's columns have names; use {ROWS!r} if the "
                f"rows are in the order of time, or else {NO_TIME!r}."
            )
        self.n_rows, self.loss, self.growth = data.n_rows, call.loss, call.earlier is not None
        self._parts, self._seed, self._wrap = (data, eval_set), seed, wrap
        self.get_timeline = cache(partial(_find_timeline, data, time))

    def draw_sample(self, device: str) -> Sample:
        timeline = self.get_timeline()
        return EncodedSample(*self._parts, timeline, self._seed, self.loss.n_scores, device)

    def encode(self) -> tuple[RowSource, RowSource | None]:
        return self._parts

    def make_pipeline(self, model: FFM, trial_encoder: object = None) -> Pipeline:
        return self._wrap(model)


def _find_timeline(data: RowSource, given: str) -> Timeline | None:
    """Follow the parameter `time` for rows of entries. A copy has the place of its original."""
    is_guess = is_auto(given)
    if given == NO_TIME or not data.n_rows or (is_guess and not are_ordered(data.blocks())):
        return None
    copies = find_encoded_copies(data)
    if is_guess and copies:  # Their random split keeps them together.
        return None
    times = copies.originals if copies else None
    budget = Budget.of() if isinstance(data, Dataset) else data.budget
    return Timeline.of(data.n_rows, times, budget, is_guess=is_guess)

"""A search within a fit: whether it runs, its progress, its checkpoint and its best model."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from ffm_gpu.errors import DataError
from ffm_gpu.estimator_params import Params
from ffm_gpu.formats.model_file import Attachment, refusing_faults
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.pipeline import Pipeline, SearchResult
from ffm_gpu.search.samples import Sample
from ffm_gpu.search.strategy import SampleTrials
from ffm_gpu.search.trials import Fit, Trials
from ffm_gpu.training.checkpoint import CheckpointFile, checksum, read_checkpoint, refuse_other_run

_FEWEST_ROWS = 50  # that can be split
_FEWEST_ROWS_BY_DEFAULT = 500  # On a hundred validation rows, few gains can be told from noise.


class Search:
    """Chooses the parameters that are "auto", and holds a model to fall back on until the end.

    `make_pipeline` takes a trial's model and its encoder.
    """

    def __init__(self, call: FitCall, seed: int, make_pipeline: Callable[..., Pipeline]) -> None:
        self._call, self._seed, self._make_pipeline = call, seed, make_pipeline
        self._fallback: Pipeline | None = None
        self._is_fallback_whole = False  # It has been trained on the rows of the final fit.

    def run(
        self, draw_sample: Callable[[str], Sample], n_rows: int, has_encoder: bool
    ) -> SearchResult | None:
        """Search if the parameters ask for it, unless the checkpoint holds the result.

        It also gives None if the defaults cannot be fitted. The fit on all rows will then say why.
        """
        params, checkpoint = self._call.params, self._call.checkpoint
        free = params.list_searchable(has_encoder)
        if not (free and _is_asked_for(params, n_rows)):
            return None
        saved = _read_record(checkpoint)
        if saved is not None and "trials" not in saved and not saved["has_ended"]:
            return None  # An unfinished run had no search, and this may be its resumption.
        try:
            sample = draw_sample(self._call.hooks.trial_device or params.device)
            trials = SampleTrials(sample, params, free, self._call.loss, self._seed)
        except DataError:
            return None
        if checkpoint is None:
            return self._run_trials(trials, identity=0)

        identity, result = _identify(trials), None
        if saved and saved.get("call") == identity:
            with refusing_faults(checkpoint.path):
                result = SearchResult.unpack(saved)
        elif saved and not saved["has_ended"]:
            raise refuse_other_run(checkpoint.path, "rows or parameters")
        if not (result and result.best_params):  # An unfinished search repeats itself exactly.
            result = self._run_trials(trials, identity)
        if result:  # The checkpoints of the final fit tell how the search ended.
            checkpoint.search = result.pack() | {"call": identity}
        return result

    @contextmanager
    def keeping_best(self, started: list[Pipeline]) -> Iterator[None]:
        """Let Ctrl-C leave the best trial's model until the one that has `started` catches up.

        That one is left at once if a checkpoint holds it, so that the two agree.
        """
        try:
            yield
        except KeyboardInterrupt:
            if fallback := self._fallback:
                must_catch_up = self._is_fallback_whole and not self._call.checkpoint
                n_needed = (fallback.model.best_epoch or 0) if must_catch_up else 1
                if not started or len(started[0].model.history) < n_needed:
                    self._call.hooks.on_interrupt(fallback.bind_encoder())
            raise

    def _run_trials(self, trials: SampleTrials, identity: int) -> SearchResult | None:
        hooks, checkpoint = self._call.hooks, self._call.checkpoint
        with _showing_progress(trials, self._call.params.verbose) as show_progress:

            def on_trial() -> None:
                hooks.on_trial(trials.log[-1])
                show_progress()
                if checkpoint and checkpoint.is_due():
                    self._save_best(trials, checkpoint, identity)

            trials.on_trial = on_trial
            try:
                if (best_params := trials.find_best_params()) is None:
                    return None
                self._fallback = self._to_pipeline(trials.fits[trials.choose().number], trials)
            except KeyboardInterrupt:
                if checkpoint:
                    self._save_best(trials, checkpoint, identity)
                if fit := trials.peek():
                    hooks.on_interrupt(self._to_pipeline(fit, trials).bind_encoder())
                raise
            finally:
                trials.on_trial = lambda: None  # A cycle would keep the sample in memory.
        self._is_fallback_whole = trials.share == 1
        return SearchResult(best_params, trials.log)

    def _to_pipeline(self, fit: Fit, trials: Trials) -> Pipeline:
        fit.model.forget_after = self._call.params.forget_after  # for training on, after Ctrl-C
        result = SearchResult(dict(fit.candidate), list(trials.log))
        return replace(self._make_pipeline(fit.model, fit.data.encoder), search=result)

    def _save_best(self, trials: Trials, checkpoint: CheckpointFile, identity: int) -> None:
        """Write the best trial so far, if there is one, so that the checkpoint opens as a model."""
        if not (trials.has_best and (fit := trials.peek())):
            return
        pipeline = self._to_pipeline(fit, trials)
        record = SearchResult({}, trials.log).pack() | {"call": identity}
        checkpoint.attachment = pipeline.pack if pipeline.is_estimator else None
        with pipeline.model.backend.activate():
            header = {"has_ended": False, "search": record}
            checkpoint.save(pipeline.model.state, Attachment(header, {}))


def _is_asked_for(params: Params, n_rows: int) -> bool:
    if params.search == "auto":
        return params.n_epochs is None and n_rows >= _FEWEST_ROWS_BY_DEFAULT
    return bool(params.search) and n_rows >= _FEWEST_ROWS


def _read_record(checkpoint: CheckpointFile | None) -> dict[str, Any] | None:
    """Read what the checkpoint says of a search, if anything, and whether its run has ended."""
    saved = read_checkpoint(checkpoint.path) if checkpoint else None
    if saved is None or saved.checkpoint is None:
        return None
    header = saved.checkpoint.header
    with saved.reading():
        return {**(header.get("search") or {}), "has_ended": header["has_ended"]}


def _identify(trials: SampleTrials) -> int:
    """Compute a checksum of all that decides a search's result."""
    metric, (train, valid, _) = trials.metric, trials.default_rows
    rows = trials.sample.n_rows, checksum([*train.arrays, *valid.arrays])
    fixed = asdict(trials.settings), asdict(trials.params.stopping), metric and metric.name
    call = rows, fixed, trials.defaults, trials.free, trials.seed, trials.n_trials
    return zlib.crc32(json.dumps(call, default=str).encode())


@contextmanager
def _showing_progress(trials: Trials, verbose: bool) -> Iterator[Callable[[], None]]:
    """Give the function that updates a progress bar after a trial."""
    if not verbose:
        yield lambda: None
        return
    from tqdm.auto import tqdm  # Its import takes as long as a small fit.

    with tqdm(desc="search", total=trials.n_trials, unit=" trials") as bar:

        def show_progress() -> None:
            bar.update()
            if trials.has_best:
                best = trials.best
                value = best.valid_loss if best.valid_metric is None else best.valid_metric
                bar.set_postfix_str(f"best {value:.5f}, in trial {best.number}")

        yield show_progress

"""A search within a fit: whether it runs, its progress, its checkpoint and its best model."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ffm_gpu.errors import DataError
from ffm_gpu.formats.model_file import Attachment, refusing_faults
from ffm_gpu.model import DeviceOptions
from ffm_gpu.pipelines.pipeline import Pipeline, SearchResult
from ffm_gpu.search.samples import Sample
from ffm_gpu.search.strategy import list_defaults, run_search
from ffm_gpu.search.trials import Fit, SearchOptions, Trials
from ffm_gpu.training.checkpoint import checksum, read_checkpoint, refuse_other_run

if TYPE_CHECKING:
    from ffm_gpu.pipelines.fit_pipeline import FitCall, FitRows

_FEWEST_ROWS = 50  # that can be split
_FEWEST_ROWS_BY_DEFAULT = 500  # On a hundred validation rows, few gains can be told from noise.


class Search:
    """Chooses the parameters that are "auto", and holds a model to fall back on until the end."""

    def __init__(self, call: "FitCall", rows: "FitRows", seed: int) -> None:
        self.params, self.checkpoint = call.params, call.checkpoint
        self._call, self._rows, self._seed = call, rows, seed
        self._free = call.params.list_searchable(rows.searches_encoding)
        self._fallback: Pipeline | None = None
        self._is_fallback_whole = False  # It has been trained on the rows of the final fit.

    def is_wanted(self) -> bool:
        params, n_rows = self.params, self._rows.n_rows
        if params.search == "auto":
            is_asked = params.n_epochs is None and n_rows >= _FEWEST_ROWS_BY_DEFAULT
        else:
            is_asked = bool(params.search) and n_rows >= _FEWEST_ROWS
        return is_asked and bool(self._free)

    def run(self) -> SearchResult | None:
        """None if the defaults cannot be fitted. The fit on all rows will then say why."""
        params, saved = self.params, self._read_checkpoint()
        if saved is not None and "trials" not in saved and not saved["has_ended"]:
            return None  # An unfinished run had no search, and this may be its resumption.
        n_trials = None if params.search == "auto" or params.search is True else params.search
        settings = params.make_settings(self._call.loss)
        try:
            sample = self._rows.draw_sample(self._call.trial_device or params.device)
            device = DeviceOptions(sample.device, params.n_jobs, params.deterministic)
            shared = settings, params.stopping, params.eval_metric, device, self._seed
            options = SearchOptions(*shared, n_trials, sample.speed)
            defaults = list_defaults(sample, vars(params), options)
        except DataError:
            return None
        call = _describe_call(sample, defaults, self._free, options) if self.checkpoint else 0
        earlier = self._resume(saved, call)
        if earlier and earlier.best_params:
            return self._note(earlier, call)

        with ExitStack() as stack:
            report = stack.enter_context(_showing_progress(n_trials)) if params.verbose else None

            def on_trial(trials: Trials) -> None:
                self._call.on_trial(trials.log[-1])
                if report:
                    report(trials)
                if self.checkpoint and self.checkpoint.is_due() and trials.has_best:
                    self._save(trials, call)

            trials = Trials(sample, options, on_trial, earlier.trials if earlier else ())
            try:
                if (best_params := run_search(trials, defaults, self._free)) is None:
                    return None
                self._fallback = self._to_pipeline(trials.get_fit(trials.choose()), trials)
            except KeyboardInterrupt:
                if self.checkpoint and trials.has_best and not trials.is_resuming:
                    self._save(trials, call)
                if fit := trials.peek():
                    self._call.on_interrupt(self._to_pipeline(fit, trials).bind_encoder())
                raise
        self._is_fallback_whole = sample.share == 1
        return self._note(SearchResult(best_params, trials.log), call)

    @contextmanager
    def keeping_best(self, started: list[Pipeline]) -> Iterator[None]:
        """Ctrl-C leaves the best trial's model until the one that has `started` has caught up.

        That one is left at once if a checkpoint holds it, so that the two agree.
        """
        try:
            yield
        except KeyboardInterrupt:
            if fallback := self._fallback:
                must_catch_up = self._is_fallback_whole and not self.checkpoint
                n_needed = (fallback.model.best_epoch or 0) if must_catch_up else 1
                if not started or len(started[0].model.history) < n_needed:
                    self._call.on_interrupt(fallback.bind_encoder())
            raise

    def _to_pipeline(self, fit: Fit, trials: Trials) -> Pipeline:
        fit.model.forget_after = self.params.forget_after  # for training on, after Ctrl-C
        result = SearchResult(dict(fit.candidate), list(trials.log))
        return replace(self._rows.make_pipeline(fit.model, fit.sample.encoder), search=result)

    def _note(self, result: SearchResult, call: int) -> SearchResult:
        """Let the checkpoints of the final fit tell how the search ended."""
        if self.checkpoint:
            self.checkpoint.search = result.pack() | {"call": call}
        return result

    def _save(self, trials: Trials, call: int) -> None:
        assert self.checkpoint is not None
        pipeline = self._to_pipeline(trials.get_fit(trials.best), trials)
        record = SearchResult({}, trials.log).pack() | {"call": call}
        self.checkpoint.attachment = pipeline.pack if pipeline.is_estimator else None
        with pipeline.model.backend.activate():
            header = {"has_ended": False, "search": record}
            self.checkpoint.save(pipeline.model.state, Attachment(header, {}))

    def _read_checkpoint(self) -> dict[str, Any] | None:
        """Its record of a search, if it has one, and whether its run has ended."""
        saved = read_checkpoint(self.checkpoint.path) if self.checkpoint else None
        if saved is None or saved.checkpoint is None:
            return None
        header = saved.checkpoint.header
        with saved.reading():
            return {**(header.get("search") or {}), "has_ended": header["has_ended"]}

    def _resume(self, saved: dict[str, Any] | None, call: int) -> SearchResult | None:
        if saved is None or self.checkpoint is None:
            return None
        if saved.get("call") == call:
            with refusing_faults(self.checkpoint.path):
                return SearchResult.unpack(saved)
        if saved["has_ended"]:
            return None
        raise refuse_other_run(self.checkpoint.path, "rows or parameters")


def _describe_call(sample: Sample, defaults: Any, free: list[str], options: SearchOptions) -> int:
    """A checksum of all that decides the result."""
    metric, (train, valid, _) = options.metric, sample.encode(defaults)
    rows = sample.n_rows, checksum([*train.arrays, *valid.arrays])
    fixed = asdict(options.settings), asdict(options.stopping), metric and metric.name
    call = rows, fixed, defaults, free, options.seed, options.n_trials
    return zlib.crc32(json.dumps(call, default=str).encode())


@contextmanager
def _showing_progress(n_trials: int | None) -> Iterator[Callable[[Trials], None]]:
    from tqdm.auto import tqdm  # Its import takes as long as a small fit.

    with tqdm(desc="search", total=n_trials, unit=" trials") as bar:

        def report(trials: Trials) -> None:
            bar.update(len(trials.log) - bar.n)
            if trials.has_best:
                best = trials.best
                value = best.valid_loss if best.valid_metric is None else best.valid_metric
                bar.set_postfix_str(f"best {value:.5f}, in trial {best.number}")

        yield report

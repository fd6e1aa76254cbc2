"""From labelled rows to a trained pipeline. The estimators, the commands and Dask all call it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from ffm_gpu.data.copies import Copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.timeline import Timeline
from ffm_gpu.estimator_params import Params
from ffm_gpu.losses import Loss
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.ordering import (
    check_encoded_time,
    find_encoded_timeline,
    hide_new_values,
    hold_out_latest,
)
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.pipelines.searching import Search
from ffm_gpu.search.samples import EncodedSample, Sample
from ffm_gpu.search.trials import Trial
from ffm_gpu.state import State
from ffm_gpu.training.callbacks import OnStart, make_callbacks
from ffm_gpu.training.checkpoint import CheckpointFile, read_seed
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.training.growth import Renumbering
from ffm_gpu.training.label_check import check_update
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import check_writable

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder
    from ffm_gpu.encoding.new_values import NewValues
    from ffm_gpu.pipelines.labels import Classes


@dataclass(frozen=True)
class FitCall:
    """One call of `fit` or `partial_fit`, apart from its rows."""

    params: Params
    loss: Loss
    earlier: Pipeline | None = None  # to train on from
    default_epochs: int | None = None  # where `params` have no count; None stops early
    check_labels: bool = True  # against the predictions of any earlier model
    classes: "Classes | None" = None  # for a first call whose rows may lack one
    checkpoint: CheckpointFile | None = None
    on_start: Callable[[Pipeline], object] = lambda pipeline: None  # once all input is checked
    on_undo: Callable[[], object] = lambda: None  # See `Callback.on_undo`.
    on_trial: Callable[[Trial], object] = lambda trial: None
    on_interrupt: Callable[[Pipeline], object] = lambda pipeline: None  # gets a search's best
    trial_device: str | None = None  # if not that of `params`
    why_only_two: str | None = None  # See `ClassFinder`.
    make_model: Callable[..., FFM] = FFM.for_data


class FitRows(ABC):
    """The rows of one fit, to train and to validate on."""

    n_rows: int  # of training, without copies
    loss: Loss  # that of the call, or the softmax for a classifier that has several classes
    copies: Copies | None = None  # that have been merged
    growth: Renumbering | bool = False  # of an earlier model

    @property
    def searches_encoding(self) -> bool:
        return False

    @abstractmethod
    def draw_sample(self, device: str) -> Sample: ...

    @abstractmethod
    def get_timeline(self) -> Timeline | None:
        """The order of the training rows in time, if any. Call it after a pass over them."""

    def find_new_values(self, data: RowSource) -> "NewValues | None":
        """When each value of the encoded rows became known, where an encoder has counted them."""
        return None

    def refit_encoder(self, params: Params) -> None:  # noqa: B027
        """As if `params` had been given at first."""

    @abstractmethod
    def encode(self) -> tuple[RowSource, RowSource | None]:
        """Both parts as a model takes them."""

    def score_with(self, earlier: Pipeline) -> Iterator[tuple[Dataset, Array]] | None:
        """The rows and their raw scores. None where training takes them just as `earlier` does."""
        return None

    def warn_of_faults(self, data: RowSource) -> None:  # noqa: B027
        """Name the columns of the encoded rows that are likely to be there by mistake."""

    @abstractmethod
    def make_pipeline(self, model: FFM, trial_encoder: "Encoder | None" = None) -> Pipeline: ...


class EncodedRows(FitRows):
    """Entries, as from libffm text. Their pipeline is a plain `FFM`."""

    def __init__(
        self, data: RowSource, eval_set: RowSource | None, call: FitCall, seed: int
    ) -> None:
        self.n_rows, self.growth = data.n_rows, call.earlier is not None
        self._parts, self._seed, self.loss = (data, eval_set), seed, call.loss
        check_encoded_time(time := call.params.time_name)
        self._find_timeline = cache(partial(find_encoded_timeline, data, time))

    def draw_sample(self, device: str) -> Sample:
        return EncodedSample(
            *self._parts, self.get_timeline(), self._seed, self.loss.n_scores, device
        )

    def get_timeline(self) -> Timeline | None:
        return self._find_timeline()

    def encode(self) -> tuple[RowSource, RowSource | None]:
        return self._parts

    def make_pipeline(self, model: FFM, trial_encoder: "Encoder | None" = None) -> Pipeline:
        return Pipeline(model)


def fit_pipeline(open_rows: Callable[[FitCall, int], FitRows], call: FitCall) -> Pipeline:
    """Read the rows, search for parameters, encode the rows, and train.

    `open_rows` is also given the seed. Bad input changes nothing. The result is a new pipeline,
    which shares the model of any earlier one.
    """
    # Refuse what should not wait for a long read.
    params, earlier, settings = call.params, call.earlier, None
    callbacks = make_callbacks(params.callbacks, params.verbose)
    if not (callable(params.eval_metric) and call.loss.is_classification):  # It needs the classes.
        Metric.of(params.eval_metric, call.loss)
    stopping = replace(params.stopping, n_epochs=params.n_epochs or call.default_epochs)
    if call.checkpoint:
        check_writable(call.checkpoint.path)
    if earlier:
        chosen, columns = earlier.chosen_params, earlier.encoder.names if earlier.encoder else ()
        settings = params.revise(earlier.model.settings, earlier.params, chosen, columns)
        if earlier.time:
            settings = params.adapt_to_epochs(settings, chosen, stopping.n_epochs)
    seed = earlier.model.state.seed if earlier else _choose_seed(call)

    rows, result = open_rows(call, seed), earlier.search if earlier else None
    call = replace(call, loss=rows.loss)
    Metric.of(params.eval_metric, call.loss)
    search = Search(call, rows, seed)
    is_whole_fit = not (earlier or call.default_epochs)  # Else more rows are to come.
    if is_whole_fit and search.is_wanted():
        result = search.run()

    started: list[Pipeline] = []
    with search.keeping_best(started):
        if result and not earlier:
            params = replace(params, **result.best_params)
            stopping = params.stopping
            rows.refit_encoder(params)
        data, eval_set = rows.encode()
        if is_whole_fit or earlier:
            rows.warn_of_faults(data)
        scored, measures = rows.score_with(earlier) if earlier else None, None
        if earlier and scored:
            measures = check_update(earlier.model.state, scored, call.check_labels, earlier.classes)
        held_out, new_values = None, rows.find_new_values(data)
        if eval_set is None and stopping.n_epochs is None and (timeline := rows.get_timeline()):
            latest = hold_out_latest(data, timeline, new_values, stopping.held_out, seed)
            eval_set, held_out = latest or (None, None)
        if new_values and (timeline := rows.get_timeline()):
            data = hide_new_values(data, timeline, new_values, seed)

        model_params = params.list_for_model() | call.loss.settings | {"random_state": seed}
        model = earlier.model if earlier else call.make_model(data, **model_params)
        pipeline = replace(rows.make_pipeline(model), search=result)
        if call.checkpoint and pipeline.is_estimator:
            call.checkpoint.attachment = pipeline.pack

        def on_start(state: State) -> None:
            started.append(pipeline)
            pipeline.bind_encoder()
            call.on_start(pipeline)

        options = FitOptions(
            stopping,
            (OnStart(on_start, call.on_undo), *callbacks),
            call.checkpoint,
            rows.growth,
            settings,
            params.eval_metric,
            seeks_copies=not pipeline.encoder,
            forgets=not pipeline.encoder,
            n_given_rows=len(rows.copies.originals) if rows.copies else None,
            held_out=held_out,
            check_labels=call.check_labels if earlier and not scored else None,
            measures=measures,
        )
        model.run_fit(data, eval_set, options)
    return pipeline


def _choose_seed(call: FitCall) -> int:
    """The seed shapes the encoded rows, so an unseeded run resumes with its earlier one."""
    seed = call.params.random_state
    if seed is None and call.checkpoint:
        seed = read_seed(call.checkpoint.path)
    return check_integer("random_state", secrets.randbits(63) if seed is None else seed, least=0)

"""From labelled rows to a trained pipeline. The estimators, the commands and Dask all call it."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import find_encoded_copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, collect
from ffm_gpu.data.timeline import (
    NO_TIME,
    ROWS,
    HeldOut,
    Timeline,
    are_ordered,
    number_blocks,
    select_rows,
)
from ffm_gpu.errors import SettingError
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.params import Settings, choose_seed, is_auto
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.pipelines.searching import Search
from ffm_gpu.search.samples import EncodedSample, Sample
from ffm_gpu.state import State
from ffm_gpu.training.callbacks import OnStart, make_callbacks
from ffm_gpu.training.checkpoint import read_seed
from ffm_gpu.training.fit import FEWEST_ROWS_TO_SPLIT, FitOptions
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import check_writable

if TYPE_CHECKING:
    from ffm_gpu.encoding.new_values import NewValues
    from ffm_gpu.pipelines.source import Source
    from ffm_gpu.pipelines.table_rows import TableRows


def fit_pipeline(
    train: "Source | RowSource", valid: "Source | RowSource | None", call: FitCall
) -> Pipeline:
    """Read the rows, search for parameters, encode the rows, and train.

    Bad input changes nothing. The result is a new pipeline, which shares the model of any earlier
    one.
    """
    # Refuse what should not wait for a long read.
    params, earlier, hooks = call.params, call.earlier, call.hooks
    callbacks = make_callbacks(params.callbacks, params.verbose)
    if not (callable(params.eval_metric) and call.loss.is_classification):  # It needs the classes.
        Metric.of(params.eval_metric, call.loss)
    stopping = replace(params.stopping, n_epochs=params.n_epochs or call.default_epochs)
    if call.checkpoint:
        check_writable(call.checkpoint.path)
    settings = _revise_settings(earlier, call, stopping.n_epochs) if earlier else None
    seed = earlier.model.state.seed if earlier else params.random_state
    if seed is None and call.checkpoint:  # It shapes the encoded rows, so a run must keep its own.
        seed = read_seed(call.checkpoint.path)
    seed = choose_seed(seed)

    # Find the classes and fit the encoder, in a first pass.
    rows = open_rows(train, valid, call, seed)
    tables = None if isinstance(rows, EncodedRows) else rows
    call = replace(call, loss=rows.loss)
    Metric.of(params.eval_metric, call.loss)

    # Search, unless more rows are to come.
    search, result = Search(call, seed, rows.make_pipeline), earlier.search if earlier else None
    if not (earlier or call.default_epochs):
        result = search.run(rows.draw_sample, rows.n_rows, has_encoder=bool(tables))

    started: list[Pipeline] = []
    with search.keeping_best(started):
        # Encode the rows, and hold out the latest if they have an order in time.
        if result and not earlier:
            params = replace(params, **result.best_params)
            stopping = params.stopping
            if tables:
                tables.refit_encoder(params)
        data, eval_set = rows.encode()
        measures = tables.check_update() if tables else None
        held_out, new_values = None, tables.find_new_values(data) if tables else None
        if eval_set is None and stopping.n_epochs is None and (timeline := rows.get_timeline()):
            latest = _hold_out_latest(data, timeline, new_values, stopping.held_out, seed)
            eval_set, held_out = latest or (None, None)
        if new_values and (timeline := rows.get_timeline()):
            data = _hide_new_values(data, timeline, new_values, seed)

        # Train.
        model_params = params.list_for_model() | call.loss.settings | {"random_state": seed}
        model = earlier.model if earlier else hooks.make_model(data, **model_params)
        pipeline = replace(rows.make_pipeline(model), search=result)
        if call.checkpoint and pipeline.is_estimator:
            call.checkpoint.attachment = pipeline.pack

        def on_start(state: State) -> None:
            started.append(pipeline)
            pipeline.bind_encoder()
            hooks.on_start(pipeline)

        options = FitOptions(
            stopping,
            (OnStart(on_start, hooks.on_undo), *callbacks),
            call.checkpoint,
            rows.growth,
            settings,
            params.eval_metric,
            has_encoder=bool(tables),
            n_given_rows=len(rows.copies.originals) if rows.copies else None,
            held_out=held_out,
            check_labels=call.check_labels if earlier and not tables else None,
            measures=measures,
        )
        model.run_fit(data, eval_set, options)
    return pipeline


def open_rows(train: Any, valid: Any, call: FitCall, seed: int) -> "TableRows | EncodedRows":
    """Make the first pass over a `Source`, or take rows that are encoded already as they are."""
    if isinstance(train, RowSource):
        return EncodedRows(train, valid, call, seed)
    from ffm_gpu.pipelines.table_rows import TableRows, TrainingBlocks  # Text needs no Arrow.

    blocks = TrainingBlocks(train, valid, call)
    if (field_map := blocks.make_field_map()) is None:
        return TableRows(blocks, call, seed)
    deque(blocks, maxlen=0)  # A sparse matrix has only its classes to find, and is then encoded.
    blocks.finish(field_map)
    data, eval_set = blocks.encode(field_map, blocks.read())
    wrap = partial(blocks.make_pipeline, encoder=field_map)
    return EncodedRows(data, eval_set, replace(call, loss=blocks.loss), seed, wrap)


class EncodedRows:
    """A fit's rows where no encoder is fitted. `wrap` makes the pipeline of their model."""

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


def _revise_settings(earlier: Pipeline, call: FitCall, n_epochs: int | None) -> Settings:
    """Give the settings that an earlier model trains on with."""
    params, chosen = call.params, earlier.chosen_params
    columns = earlier.encoder.names if earlier.encoder else ()
    settings = params.revise(earlier.model.settings, earlier.params, chosen, columns)
    return params.adapt_to_epochs(settings, chosen, n_epochs) if earlier.time else settings


def _hold_out_latest(
    data: RowSource, timeline: Timeline, new_values: "NewValues | None", share: float, seed: int
) -> tuple[RowSource, HeldOut] | None:
    """Give the latest rows as the earlier ones' model would see them, and which rows they are.

    None if either part has only one label, as when the latest conversions have yet to arrive.
    """
    held_out = timeline.hold_out(share, seed) if data.n_rows >= FEWEST_ROWS_TO_SPLIT else None
    if held_out is None or not _have_several_labels(data, held_out.mask):
        return None

    def select(block: Dataset, rows: slice) -> Dataset:
        block = select_rows(block, mask := held_out.mask[rows])
        if new_values is None:
            return block
        is_latest = timeline.positions[rows][mask] >= held_out.cutoff
        return new_values.hide(block, np.where(is_latest, held_out.cutoff, np.inf))

    blocks = (select(*each) for each in number_blocks(data))
    return _collect_like(data, filter(len, blocks)), held_out


def _hide_new_values(
    data: RowSource, timeline: Timeline, new_values: "NewValues", seed: int
) -> RowSource:
    """Give the training rows with no value known before its time."""
    blocks = (
        new_values.hide_in_training(block, timeline.positions[rows], rows.start, seed)
        for block, rows in number_blocks(data)
    )
    return _collect_like(data, blocks)


def _have_several_labels(data: RowSource, mask: Array) -> bool:
    """Tell whether the rows in `mask` and the others both have several labels of some weight."""
    labels_by_part: dict[bool, set[float]] = {False: set(), True: set()}
    for block, rows in number_blocks(data, with_entries=False):
        if block.labels is None:
            return False
        counts = block.weights is None or move(block.weights, np) > 0
        for is_held, found in labels_by_part.items():
            if len(labels := move(block.labels, np)[(mask[rows] == is_held) & counts]):
                found |= {labels.min(), labels.max()}
    return all(len(found) > 1 for found in labels_by_part.values())


def _collect_like(data: RowSource, blocks: Iterator[Dataset]) -> RowSource:
    return next(blocks) if isinstance(data, Dataset) else collect(blocks, data.budget)

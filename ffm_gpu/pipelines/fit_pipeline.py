"""From labelled rows to a trained pipeline. The estimators, the commands and Dask all call it."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.metrics import Metric
from ffm_gpu.params import Settings, check_integer
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.encoded_rows import EncodedRows
from ffm_gpu.pipelines.ordering import hide_new_values, hold_out_latest
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.pipelines.searching import Search
from ffm_gpu.state import State
from ffm_gpu.training.callbacks import OnStart, make_callbacks
from ffm_gpu.training.checkpoint import read_seed
from ffm_gpu.training.fit import FitOptions
from ffm_gpu.utils.atomic import check_writable

if TYPE_CHECKING:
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
    seed = earlier.model.state.seed if earlier else _choose_seed(call)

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
            latest = hold_out_latest(data, timeline, new_values, stopping.held_out, seed)
            eval_set, held_out = latest or (None, None)
        if new_values and (timeline := rows.get_timeline()):
            data = hide_new_values(data, timeline, new_values, seed)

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
    from ffm_gpu.pipelines.table_rows import open_source  # libffm text starts without Arrow.

    return open_source(train, valid, call, seed)


def _revise_settings(earlier: Pipeline, call: FitCall, n_epochs: int | None) -> Settings:
    """Give the settings that an earlier model trains on with."""
    params, chosen = call.params, earlier.chosen_params
    columns = earlier.encoder.names if earlier.encoder else ()
    settings = params.revise(earlier.model.settings, earlier.params, chosen, columns)
    return params.adapt_to_epochs(settings, chosen, n_epochs) if earlier.time else settings


def _choose_seed(call: FitCall) -> int:
    """Choose the seed. It shapes the encoded rows, so an unseeded run takes its checkpoint's."""
    seed = call.params.random_state
    if seed is None and call.checkpoint:
        seed = read_seed(call.checkpoint.path)
    return check_integer("random_state", secrets.randbits(63) if seed is None else seed, least=0)

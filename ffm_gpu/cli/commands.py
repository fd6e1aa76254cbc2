"""The commands that train and score. Tables are imported only if needed, so text starts fast."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from ffm_gpu import metrics
from ffm_gpu.arrays import Array
from ffm_gpu.cli.files import check_output, check_plot, read_text, read_text_to_score, save_plot
from ffm_gpu.cli.flags import MODEL_FLAGS, TABLE_FLAGS, pick
from ffm_gpu.cli.reports import LossTable, print_measures, print_stop
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.libffm import write_numbers
from ffm_gpu.loading import read_saved
from ffm_gpu.model import FFM
from ffm_gpu.objective import sigmoid, to_unit_interval
from ffm_gpu.plots import plot_learning_curve
from ffm_gpu.settings import check_integer

_FEWEST_ROWS_TO_JUDGE = 50


def train(options: Namespace) -> None:
    model_path = options.model or f"{Path(options.train).name}.model"
    check_output(model_path, options.train, options.valid, is_model=True)
    settings = pick(options, MODEL_FLAGS)
    # Bad flags should not wait for a long read.
    FFM(1, 1, device="reference", **settings)
    schedule = _plan_epochs(options)
    if options.plot:
        check_plot(options.plot, model_path)
    settings |= {"device": options.device, "n_jobs": options.n_jobs}

    if options.label is None:
        model = _train_on_text(options, settings, schedule)
        model.save(model_path)
    else:
        from ffm_gpu.cli.tables import train_on_table

        predictor = train_on_table(options, settings | schedule)
        predictor.save(model_path)
        model = predictor.model
    if not options.quiet:
        print_stop(model)
    if options.plot:
        save_plot(plot_learning_curve(model), options.plot)


def _plan_epochs(options: Namespace) -> dict[str, Any]:
    if options.n_epochs is None:
        return {}
    n_epochs = check_integer("n_epochs", options.n_epochs)
    return {"max_epochs" if options.auto_stop else "n_epochs": n_epochs}


def _train_on_text(options: Namespace, settings: dict[str, Any], schedule: dict[str, Any]) -> FFM:
    if misplaced := [TABLE_FLAGS[name][0] for name in pick(options, TABLE_FLAGS)]:
        raise SettingError(f"{misplaced[0]} is for tables; pass --label COLUMN too.")

    def read(path: str) -> Dataset:
        remedy = "for a table, name the column to predict with --label"
        return read_text(path, options.n_jobs, remedy).to(options.device)

    data, valid = read(options.train), read(options.valid) if options.valid else None
    model = FFM.for_data(data, **settings)
    table = None if options.quiet else LossTable(model.settings.loss == "logistic")
    model.fit(data, eval_set=valid, callback=table, **schedule)
    return model


def predict(options: Namespace) -> None:
    check_output(options.output, options.test, options.model, is_model=False)
    saved = read_saved(options.model, options.device, options.n_jobs, normalize=options.norm)
    if isinstance(saved, FFM) or saved.takes_matrices:
        data = read_text_to_score(options.test, options)
        model, raw = saved if isinstance(saved, FFM) else saved.model, saved.raw(data)
        predictions = sigmoid(raw) if model.settings.loss == "logistic" else raw
        measures = _measure_text(data, predictions, model)
        if len(raw) >= _FEWEST_ROWS_TO_JUDGE and raw.min() == raw.max():
            message = (
                f"every row of {options.test} scores alike; check that its ids are training's."
            )
            warnings.warn(message, stacklevel=1)
    else:
        from ffm_gpu.cli.tables import predict_table

        raw, predictions, measures = predict_table(saved, options)
    write_numbers(raw if options.raw else predictions, options.output, options.n_jobs)
    print_measures(measures)


def _measure_text(data: Dataset, predictions: Array, model: FFM) -> dict[str, float]:
    """One line, as libffm prints."""
    if data.labels is None:
        return {}
    if model.settings.loss == "squared":
        return {"rmse": metrics.rmse(data.labels, predictions)}
    return {"log_loss": metrics.log_loss(to_unit_interval(data.labels, data.source), predictions)}


def demo(options: Namespace) -> None:
    from ffm_gpu.cli.tables import run_demo

    run_demo(options)

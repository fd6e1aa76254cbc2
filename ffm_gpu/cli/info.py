"""Print a model's sizes, its settings and its strongest pairs; or a column's strongest values."""

import json
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ffm_gpu.cli import flags
from ffm_gpu.cli.output import check_plot, save_plot
from ffm_gpu.data.files import Files
from ffm_gpu.errors import DataError, SettingError, make_printable
from ffm_gpu.estimators.loading import read_model
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.pipeline import Pipeline

_OF_SOME_LOSSES = ("tweedie_power", "n_classes")


def add_arguments(command: ArgumentParser) -> None:
    command.set_defaults(device="cpu")
    command.add_argument("model", metavar="MODEL")
    command.add_argument("--rows", metavar="FILE", help="to measure on (default: an estimate)")
    flags.add_memory_flag(command)
    command.add_argument("--top", type=int, default=10, help="lines to print (default 10)")
    command.add_argument("--column", metavar="NAME", help="print its strongest values instead")
    command.add_argument("--class", dest="label", help="of several, the one to explain")
    command.add_argument("--json", action="store_true", help="print the model's facts as JSON")
    command.add_argument("--plot", metavar="FILE", help="draw the heat map, as PNG or SVG")
    flags.add_norm_flag(command)
    flags.add_table_group(command)


def run(options: Namespace) -> None:
    check_integer("--top", options.top)
    if options.column is not None and (options.rows or options.plot):
        raise SettingError("--rows and --plot are for pairs of fields; drop them or --column.")
    if options.json and (options.column is not None or options.plot):
        raise SettingError("--json is for the model as a whole; drop it, or --column and --plot.")
    if options.plot:
        check_plot(options.plot, options.model)
    writer = detect_writer(options.model)
    facts: dict[str, Any] = {"written by": writer, "bytes": Path(options.model).stat().st_size}
    # Without rows, normalising scales every pair alike, so xLearn's file need not come with it.
    is_guessed = writer == "xLearn" and options.norm is None and not options.rows
    normalize = True if is_guessed else options.norm
    pipeline = read_model(options.model, flags.get_device_options(options), normalize=normalize)
    if not isinstance(pipeline, Pipeline):
        _print_facts(facts | dict(_list_recommender_facts(pipeline, options)), options.json)
        return
    selected = pipeline if options.label is None else pipeline.select_class(options.label)
    if options.column is not None:
        if selected.model.state.n_scores > 1:
            raise SettingError("The model has several classes; choose one with --class.")
        _report_values(selected, options.column, options.top)
        return

    facts |= _list_facts(pipeline)
    if writer != "ffm_gpu":
        unrecorded = ["learning_rate", "l2", "batch_size", *["normalize"] * is_guessed]
        facts |= dict.fromkeys(unrecorded, None if options.json else "not recorded")
    rows = flags.open_files([options.rows], options) if options.rows else None
    summary = pipeline.summarize(rows) if pipeline.encoder else []
    if options.json:
        _print_facts(facts | {"columns": [line._asdict() for line in summary]}, as_json=True)
        return
    _print_facts(facts, as_json=False)
    if pipeline.encoder:
        print("", *map(make_printable, str(summary).split("\n")), sep="\n")
    _report_importance(selected, rows, options)


def _list_facts(pipeline: Pipeline) -> Iterator[tuple[str, Any]]:
    model = pipeline.model
    for name in ("n_fields", "n_features", "n_factors", "n_params"):
        yield name, getattr(model, name)
    for name, value in asdict(model.settings).items():
        if name not in _OF_SOME_LOSSES or name in model.state.loss.settings:
            yield name, value
    yield "optimizer state", "yes" if model.state.weights.state else "no"
    yield "unknown ids", "ignored" if model.state.vocabulary else "refused"
    if model.state.n_epochs:
        yield "epochs run", model.state.n_epochs
    if model.state.has_offset:
        yield "offset", f"column {pipeline.offset}" if pipeline.offset else "needed"
    yield from model.training_info.items()
    if pipeline.is_estimator:
        yield "predicts", pipeline.describe_output()
        if pipeline.classes and model.state.n_scores > 1:
            yield "classes", list(pipeline.classes)
        if pipeline.encoder:
            from ffm_gpu.encoding.describing import lacks_names  # An FFM alone needs no Arrow.

            yield "names of values", "lacking" if lacks_names(pipeline.encoder) else "yes"
        if pipeline.shift:
            yield "negative_sampling_rate", pipeline.params.negative_sampling_rate


def _list_recommender_facts(recommender: Any, options: Namespace) -> Iterator[tuple[str, Any]]:
    if options.rows or options.plot or options.column is not None or options.label is not None:
        raise SettingError(
            f"{options.model} is a recommender; drop --rows, --plot, --column and --class."
        )
    model, retriever = recommender.model_, recommender.retriever_
    sides = retriever.sides
    yield "predicts", f"the best {sides.items.name} for each {sides.users.name}"
    yield "users", len(sides.users)
    yield "items", len(sides.items)
    yield "interactions", len(retriever.seen.features)
    yield "ids of users", "hashed" if sides.users.ids.cells.null_count else "yes"
    yield "columns of users", [*sides.users.encoder.columns] or None
    yield "columns of items", [*sides.items.encoder.columns] or None
    yield "context", [*sides.context.columns] or None
    yield "time", sides.time
    yield "weight", sides.weight
    yield "n_params", model.n_params
    yield from recommender.best_params_.items()
    if model.best_epoch:
        yield "validation ndcg@10", model.history[model.best_epoch - 1].valid_metric
    yield from model.training_info.items()


def _print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps({name.replace(" ", "_"): x for name, x in facts.items()}, indent=2))
    else:
        _print_table([_describe_fact(name, x) for name, x in facts.items() if x is not None])


def _describe_fact(name: str, value: Any) -> tuple[str, str]:
    if type(value) is int:
        return name, f"{value:,}"
    return name, f"{value:.6g}" if isinstance(value, float) else str(value)


def _report_values(pipeline: Pipeline, column: str, n_lines: int) -> None:
    from ffm_gpu.data import arrow
    from ffm_gpu.pipelines.effects import NO_NAMES, list_values

    with warnings.catch_warnings(action="ignore"):
        values = list_values(pipeline, column)
    sizes = abs(arrow.numbers_of(arrow.whole(values["effect"]), np.float64))
    strongest = np.argpartition(-sizes, min(n_lines, len(sizes)) - 1)[:n_lines]
    lines: list[tuple[str, ...]] = [("value", "count", "effect")]
    for row in arrow.take(values, strongest[np.argsort(-sizes[strongest])]).to_pylist():
        value, count, effect = row.values()
        lines.append((value or "?", "?" if count is None else f"{count:,}", f"{effect:+.4g}"))
    title = f"The strongest of {len(values):,} values of {column}"
    print(make_printable(f"{title}, by their effect on {pipeline.describe_output(raw=True)}:"))
    _print_table(lines)
    if values["value"].null_count:
        print(f"\n{NO_NAMES}")


def _report_importance(pipeline: Pipeline, rows: Files | None, options: Namespace) -> None:
    from ffm_gpu.explaining import measure_importance, plot_importance

    try:
        with flags.expecting_text(rows.paths if rows else [], options.model):
            importance = measure_importance(pipeline, rows)
    except DataError:
        if options.rows:
            raise
        advice = "This model alone does not show its strongest pairs; pass --rows FILE."
        if options.plot:
            raise DataError(advice) from None
        print(f"\n{advice}")
        return

    basis = f"on {options.rows}" if options.rows else "estimated from the model; --rows measures it"
    print(f"\nStrongest pairs of fields, by the standard deviation of their term ({basis}):")
    strongest = importance.strongest(options.top)
    _print_table([(first, second, f"{size:.4g}") for first, second, size in strongest])
    if options.plot:
        save_plot(plot_importance(importance), options.plot)


def _print_table(lines: list[tuple[str, ...]]) -> None:
    cells = [[make_printable(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())

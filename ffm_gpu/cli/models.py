"""The commands that take a model file as it is: `convert` and `info`."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ffm_gpu.cli.files import (
    check_plot,
    claim_output,
    expecting_text_to_score,
    open_files,
    save_plot,
)
from ffm_gpu.errors import DataError
from ffm_gpu.exporting import export_libffm, export_onnx
from ffm_gpu.fitted import Fitted
from ffm_gpu.formats.detection import detect_writer
from ffm_gpu.loading import read_saved
from ffm_gpu.plots import make_printable, plot_importance
from ffm_gpu.settings import check_integer

_OWN_FORMATS = {"ffm-gpu": None, "serving": "float32", "serving-16": "float16"}
_EXPORTS: dict[str, Callable[[Any, str], None]] = {
    "libffm": export_libffm,
    "libffm-scalar": partial(export_libffm, scalar=True),
    "onnx": export_onnx,
}
_FORMATS_BY_SUFFIX = {".onnx": "onnx", ".safetensors": "ffm-gpu"}

FORMATS = [*_OWN_FORMATS, *_EXPORTS]


def convert(options: Namespace) -> None:
    claim_output(options.output, options.model, is_model=True)
    counterpart = "libffm" if detect_writer(options.model) == "ffm_gpu" else "ffm-gpu"
    form = options.to or _FORMATS_BY_SUFFIX.get(Path(options.output).suffix.lower(), counterpart)
    saved: Any = read_saved(options.model, options.device, options.n_jobs, normalize=options.norm)
    if form in _OWN_FORMATS:
        saved.save(options.output, serving=_OWN_FORMATS[form])
        return
    _EXPORTS[form](saved, options.output)
    if Fitted.of(saved).encoder:
        warnings.warn(
            f"{options.output} takes encoded rows, not the table's columns; "
            f"get them from ffm_gpu.load({options.model!r}).encode(table).",
            stacklevel=1,
        )


def info(options: Namespace) -> None:
    check_integer("--top", options.top)
    if options.plot:
        check_plot(options.plot, options.model)
    writer = detect_writer(options.model)
    # Without rows, normalising scales every pair alike, so xLearn's file need not come with it.
    is_guessed = writer == "xLearn" and options.norm is None and not options.rows
    normalize = True if is_guessed else options.norm
    saved = read_saved(options.model, options.device, options.n_jobs, normalize=normalize)
    fitted = Fitted.of(saved)

    facts = {"written by": writer, "bytes": f"{Path(options.model).stat().st_size:,}"}
    facts |= _list_facts(fitted)
    if writer != "ffm_gpu":
        for name in ("learning_rate", "l2", "batch_size", *["normalize"] * is_guessed):
            facts[name] = "not recorded"
    _print_table(list(facts.items()))
    if fitted.predictor and fitted.encoder:
        print("", *map(make_printable, str(fitted.predictor.summarize()).split("\n")), sep="\n")
    _report_importance(saved, options)


def _list_facts(fitted: Fitted) -> Iterator[tuple[str, str]]:
    model, predictor = fitted.model, fitted.predictor
    for name in ("n_fields", "n_features", "n_factors", "n_params"):
        yield name, f"{getattr(model, name):,}"
    for name, value in asdict(model.settings).items():
        yield name, str(value)
    yield "optimizer state", "no" if fitted.state.weights.squares is None else "yes"
    yield "unknown ids", "ignored" if fitted.state.vocabulary else "refused"
    if fitted.state.n_epochs:
        yield "epochs run", str(fitted.state.n_epochs)
    if predictor:
        yield "predicts", predictor.goal
        if fitted.shift:
            yield "negative_sampling_rate", str(predictor.params["negative_sampling_rate"])


def _report_importance(saved: Any, options: Namespace) -> None:
    from ffm_gpu.explaining import measure_importance

    rows = open_files([options.rows], options) if options.rows else None
    try:
        with expecting_text_to_score(rows.paths if rows else [], options):
            importance = measure_importance(saved, rows)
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

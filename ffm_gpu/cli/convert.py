"""Write a model of ours, libffm's or xLearn's in another format."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ffm_gpu.cli import flags
from ffm_gpu.cli.output import claim_output
from ffm_gpu.estimators.loading import export_libffm, export_onnx, read_model, require_pipeline
from ffm_gpu.formats.model_file import Precision
from ffm_gpu.formats.peers import detect_writer

_OWN_FORMATS: dict[str, Precision | None] = {
    "ffm-gpu": None,
    "serving": "float32",
    "serving-16": "float16",
}
_EXPORTS: dict[str, Callable[[Any, str], None]] = {
    "libffm": export_libffm,
    "libffm-scalar": partial(export_libffm, scalar=True),
    "onnx": export_onnx,
    "onnx-raw": partial(export_onnx, raw=True),
}
_FORMATS_BY_SUFFIX = {".onnx": "onnx", ".safetensors": "ffm-gpu"}


def add_arguments(command: ArgumentParser) -> None:
    command.set_defaults(device="cpu")
    for name in ("model", "output"):
        command.add_argument(name, metavar=name.upper())
    command.add_argument(
        "--to",
        choices=[*_OWN_FORMATS, *_EXPORTS],
        help="(default: by OUTPUT's suffix; else ours becomes libffm's, and theirs ours)",
    )
    flags.add_norm_flag(command)


def run(options: Namespace) -> None:
    claim_output(options.output, options.model, is_model=True)
    counterpart = "libffm" if detect_writer(options.model) == "ffm_gpu" else "ffm-gpu"
    by_suffix = _FORMATS_BY_SUFFIX.get(Path(options.output).suffix.lower())
    format_name = options.to or by_suffix or counterpart
    model = read_model(options.model, flags.get_device_options(options), normalize=options.norm)
    if format_name in _OWN_FORMATS:
        model.save(options.output, serving=_OWN_FORMATS[format_name])
        return
    pipeline = require_pipeline(model, options.model)
    _EXPORTS[format_name](pipeline, options.output)
    if pipeline.encoder and format_name != "onnx-raw":
        otherwise = "pass --to onnx-raw, or " if format_name == "onnx" else ""
        warnings.warn(
            f"{options.output} takes encoded rows, not the table's columns; {otherwise}"
            f"get them from ffm_gpu.load({options.model!r}).encode(table).",
            stacklevel=1,
        )

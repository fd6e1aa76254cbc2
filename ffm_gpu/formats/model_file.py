"""Our model file: safetensors, with the settings as JSON metadata. See docs/model-file.md."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ffm_gpu.arrays import Array, move
from ffm_gpu.backends.contract import Backend, Layout, Weights
from ffm_gpu.errors import ModelFileError
from ffm_gpu.formats.atomic import PathLike, replacing
from ffm_gpu.objective import Scale
from ffm_gpu.settings import Settings, check_integer, check_layout
from ffm_gpu.state import State, check_memory
from ffm_gpu.vocabulary import Numbering, Vocabulary

FORMAT_VERSION = 1

_METADATA_KEY = "ffm_gpu"
_NUMBERS_PER_READ = 2**21
_ATTACHMENT = "estimator"  # Its key in the header, and the prefix of its tensors.


class Attachment(NamedTuple):
    """What an estimator keeps beside its model."""

    header: dict[str, Any]
    tensors: dict[str, Array]


def write_state(state: State, path: PathLike, attachment: Attachment | None = None) -> None:
    weights = state.weights
    tensors = {"table": weights.table}
    if weights.squares is not None:
        tensors["squares"] = weights.squares
    if state.vocabulary is not None:
        tensors["field_ids"] = state.vocabulary.fields.ids
        tensors["feature_ids"] = state.vocabulary.features.ids
    header = {
        "format_version": FORMAT_VERSION,
        **asdict(weights.layout),
        "settings": asdict(state.settings),
        "scale": asdict(state.scale),
        "seed": state.seed,
        "n_epochs": state.n_epochs,
    }
    if attachment:
        header[_ATTACHMENT] = attachment.header
        tensors |= {f"{_ATTACHMENT}.{name}": part for name, part in attachment.tensors.items()}
    metadata = {_METADATA_KEY: json.dumps(header, default=_to_plain)}
    tensors = {name: move(tensor, np) for name, tensor in tensors.items()}
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from None


def _to_plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def read_state(path: PathLike, backend: Backend) -> tuple[State, Attachment | None]:
    Path(path).open("rb").close()  # Raises the usual OSError, which safetensors does not.
    with refusing_faults(path), safe_open(path, framework="numpy") as file:
        header = json.loads((file.metadata() or {})[_METADATA_KEY])
        return _read_state(file, header, backend), _read_attachment(file, header)


@contextmanager
def refusing_faults(path: PathLike) -> Iterator[None]:
    """Turn what malformed contents raise into a `ModelFileError`."""
    try:
        yield
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(
            f"{path} is not a whole model that this release of ffm_gpu can read ({cause}); "
            "pass a file that save or ffm-gpu train wrote."
        ) from None


def _read_attachment(file: Any, header: dict[str, Any]) -> Attachment | None:
    if _ATTACHMENT not in header:
        return None
    prefix, names = f"{_ATTACHMENT}.", file.keys()
    tensors = {n.removeprefix(prefix): file.get_tensor(n) for n in names if n.startswith(prefix)}
    return Attachment(header[_ATTACHMENT], tensors)


def _read_state(file: Any, header: dict[str, Any], backend: Backend) -> State:
    if check_integer("format_version", header["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"its format, version {header['format_version']}, needs an upgrade")
    layout = check_layout(header["n_fields"], header["n_features"], header["n_factors"])
    scale = Scale(float(header["scale"]["offset"]), float(header["scale"]["spread"]))
    if not (np.isfinite(scale.offset) and 0 < scale.spread < np.inf):
        raise ValueError(f"it holds the impossible {scale}")

    names = set(file.keys())
    tables = ["table", "squares"] if "squares" in names else ["table"]
    for name in tables:
        part = file.get_slice(name)
        if tuple(part.get_shape()) != layout.shape or part.get_dtype() not in ("F32", "F64"):
            raise ValueError(f"{name} does not hold floats in the shape {layout.shape}")
    check_memory(backend, layout, len(tables), "The model")
    weights = Weights(layout, *(_read_table(file, name, layout, backend) for name in tables))
    largest = max(float(weights.table.max()), -float(weights.table.min()))
    if not np.isfinite(largest):
        raise ValueError("some weights are not finite")

    vocabulary = None
    if "feature_ids" in names:
        vocabulary = Vocabulary(
            _read_numbering(file, "field_ids", layout.n_fields),
            _read_numbering(file, "feature_ids", layout.n_features),
        )
    return State(
        weights,
        Settings(**header["settings"]),
        check_integer("seed", header["seed"], least=0),
        vocabulary,
        scale,
        check_integer("n_epochs", header["n_epochs"], least=0),
        untouched=False,
        largest_given=largest,
    )


def _read_table(file: Any, name: str, layout: Layout, backend: Backend) -> Array:
    """Copy in parts, so that the table is never in memory twice."""
    table, source = backend.zeros(layout.shape), file.get_slice(name)
    n_records = max(1, _NUMBERS_PER_READ // layout.width)
    for start in range(0, len(table), n_records):
        stop = min(start + n_records, len(table))
        table[start:stop] = move(source[start:stop], backend.xp)
    return table


def _read_numbering(file: Any, name: str, n_ids: int) -> Numbering:
    ids = file.get_tensor(name)
    if ids.dtype != np.int64 or ids.shape != (n_ids,) or ids[0] < 0 or (ids[1:] <= ids[:-1]).any():
        raise ValueError(f"{name} does not hold {n_ids} rising ids")
    return Numbering(ids)

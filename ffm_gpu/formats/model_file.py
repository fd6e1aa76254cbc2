"""Our model file: safetensors, with the settings as JSON metadata. See docs/model-file.md."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.data.vocabulary import IdIndex, Vocabulary
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.formats.mapping import MappedFile
from ffm_gpu.formats.tensors import (
    CHECKSUM,
    LazyTensor,
    check_bytes,
    check_header,
    map_tensors,
    release_pages,
    write_tensors,
)
from ffm_gpu.optimizers import OPTIMIZERS
from ffm_gpu.params import Settings, check_integer
from ffm_gpu.state import Origin, Scale, State, check_memory
from ffm_gpu.utils.arrays import Array, move, namespace
from ffm_gpu.utils.atomic import PathLike, naming_failures, replacing

FORMAT_VERSION = 4

Precision = Literal["float32", "float16"]
"""The type of the factors in a serving export."""

_METADATA_KEY = "ffm_gpu"
_FIRST_VERSION_WITH_CHECKSUM = 3
_NUMBERS_PER_BLOCK = 2**21
# The attachments' keys in the header, and the prefixes of their tensors.
_ESTIMATOR, _CHECKPOINT = "estimator", "checkpoint"
_LARGEST_HALF = float(np.finfo(np.float16).max)
# The settings that format 2 lacks, with the values that its models had.
_LATER_SETTINGS = {
    "learning_rate_scale": 1.0,
    "forget_after": None,
    "tweedie_power": 1.5,
    "n_classes": None,
    "l1": "auto",
    "field_aware": True,
}
_FAULTS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


class Attachment(NamedTuple):
    """What an estimator, or a fit that is under way, keeps beside the model."""

    header: dict[str, Any]
    tensors: dict[str, Array]

    @property
    def is_recommender(self) -> bool:
        return "recommender" in self.header

    def with_parts(self, **parts: "Attachment | None") -> "Attachment":
        """Add each part under its key, which also goes before the names of its tensors."""
        header, tensors = dict(self.header), dict(self.tensors)
        for key, part in parts.items():
            if part:
                header[key] = part.header
                tensors |= {f"{key}.{name}": tensor for name, tensor in part.tensors.items()}
        return Attachment(header, tensors)

    def get_part(self, key: str) -> "Attachment":
        """The inverse of `with_parts`. A part that is absent has an empty header."""
        own = {n.partition(".")[2]: t for n, t in self.tensors.items() if n.startswith(f"{key}.")}
        return Attachment(self.header.get(key) or {}, own)


@dataclass(frozen=True)
class MappedModel:
    """A model whose arrays are views of its file. Their shapes are checked, their numbers not.

    In a 16-bit export the state's table holds just the factors, and `linear` the column after them.
    Another program may write into the file, so read the arrays under `reading`.
    """

    state: State
    linear: Array | None
    attachment: Attachment | None
    checkpoint: Attachment | None
    file: MappedFile
    has_checksum: bool

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Refuse malformed contents, and a file that has changed since it was opened."""
        with self.file.reading(), refusing_faults(self.file.path):
            yield

    def check_bytes(self) -> None:
        """Read the whole file, and compare it with its checksum."""
        if self.has_checksum:
            with self.reading():
                check_bytes(self.file)

    def check_weights(self) -> float:
        """Read the weights, and give the largest size among them."""
        largest = 0.0
        with self.reading():
            for block in cut_into_blocks(self.state.weights.layout.shape):
                largest = max(largest, _find_largest(self.read_records(block)))
                release_pages(self.state.weights.table)
        return largest

    def copy_vocabulary(self) -> Vocabulary | None:
        """Check the vocabulary, and copy it so that it does not depend on the file."""
        if self.state.vocabulary is None:
            return None
        with self.reading():
            vocabulary = copy.deepcopy(self.state.vocabulary)
            for name in ("fields", "features"):
                ids = getattr(vocabulary, name).ids
                if ids[0] < 0 or (ids[1:] <= ids[:-1]).any():
                    raise ValueError(f"its {name} do not have rising ids")
        return vocabulary

    def copy_attachment(self) -> Attachment | None:
        if self.attachment is None:
            return None
        header, tensors = self.attachment
        with self.reading():
            return Attachment(header, {name: tensor.copy() for name, tensor in tensors.items()})

    def read_records(self, block: Any) -> Array:
        """Read records as backends hold them: a slice, or some rows with the bias last."""
        weights = self.state.weights
        if self.linear is None:
            return weights.table[block]
        linear, n_features = self.linear[block], weights.layout.n_features
        records = np.zeros((len(linear), weights.layout.width), dtype=np.float32)
        factors = weights.table[block if isinstance(block, slice) else block[block < n_features]]
        records[: len(factors), : weights.layout.tail] = factors
        records[:, weights.layout.tail] = linear
        return records


def write_state(
    state: State,
    path: PathLike,
    attachment: Attachment | None = None,
    serving: Precision | None = None,
    checkpoint: Attachment | None = None,
) -> None:
    header, tensors = pack_state(state, serving)
    if not attachment and (time := state.training_info.get("trained_at")):
        # The day alone, so that a run that is repeated or resumed gives the same bytes. An
        # estimator's file differs anyway, by the seconds in its history.
        header["training_info"] = state.training_info | {"trained_at": time.partition("T")[0]}
    parts = {_ESTIMATOR: attachment, _CHECKPOINT: checkpoint}
    header, tensors = Attachment(header, tensors).with_parts(**parts)
    metadata = {_METADATA_KEY: json.dumps(header, default=_to_plain)}
    with replacing(path) as file, naming_failures(path):
        write_tensors(tensors, file, metadata)


def pack_state(
    state: State, serving: Precision | None = None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the tensors of a model's file, and of its pickle."""
    layout, tensors = state.weights.layout, _export_weights(state.weights, serving)
    if state.vocabulary is not None:
        tensors["field_ids"] = state.vocabulary.fields.ids
        tensors["feature_ids"] = state.vocabulary.features.ids
    header = {
        "format_version": FORMAT_VERSION,
        "n_fields": layout.n_fields,
        "n_features": layout.n_features,
        "n_factors": layout.n_factors,
        "settings": asdict(state.settings),
        "scale": {"offset": state.scale.offset, "spread": state.scale.spread},
        "seed": state.seed,
        "n_epochs": state.n_epochs,
    }
    if state.vocabulary is not None and state.vocabulary.last_rows is not None and not serving:
        tensors["last_rows"] = state.vocabulary.last_rows
        header["n_rows_seen"] = state.vocabulary.n_rows_seen
    if state.scale.unit:
        header["loss_unit"] = state.scale.unit
    if state.n_scores > 1:
        header["class_biases"] = state.class_biases.tolist()
    if state.has_offset:
        header["has_offset"] = True
    if state.scores_unknown_fields:
        header["scores_strays"] = True
    if state.normalizes_pairs_twice:
        header["normalizes_pairs_twice"] = True
    if state.column_names:
        header["column_names"] = list(state.column_names)
    if state.training_info:
        header["training_info"] = state.training_info
    return header, tensors


def unpack_state(header: dict[str, Any], tensors: dict[str, Array]) -> State:
    """The inverse of `pack_state`, with views of `tensors`. Call it under `refusing_faults`."""
    if (version := check_integer("format_version", header["format_version"])) > FORMAT_VERSION:
        raise ValueError(f"its format, version {version}, needs an upgrade")
    scale = _read_scale(header)
    saved = _LATER_SETTINGS | header["settings"]
    settings = Settings(**{name: saved[name] for name in asdict(Settings())})
    sizes = header["n_fields"], header["n_features"], header["n_factors"]
    layout = Layout.checked(*sizes, settings.field_aware)
    n_features, remainder = divmod(layout.n_features, settings.n_classes or 1)
    n_scores = settings.make_loss().n_scores
    if remainder or len(scale.class_biases) != (n_scores if n_scores > 1 else 0):
        raise ValueError("its weights do not suit its number of classes")
    return State(
        _find_weights(tensors, layout, OPTIMIZERS[settings.optimizer].state_names),
        settings,
        check_integer("seed", header["seed"], least=0),
        _find_vocabulary(header, tensors, replace(layout, n_features=n_features)),
        scale,
        check_integer("n_epochs", header["n_epochs"], least=0),
        is_fitted=True,
        scores_unknown_fields=header.get("scores_strays") is True,
        has_offset=header.get("has_offset") is True,
        normalizes_pairs_twice=header.get("normalizes_pairs_twice") is True,
        column_names=list(header.get("column_names", ())),
        training_info=dict(header.get("training_info", {})),
    )


def _read_scale(header: dict[str, Any]) -> Scale:
    scale = Scale(float(header["scale"]["offset"]), float(header["scale"]["spread"]))
    if "loss_unit" in header:
        scale = replace(scale, unit=float(header["loss_unit"]))
    scale = replace(scale, class_biases=tuple(map(float, header.get("class_biases", ()))))
    is_finite = np.isfinite([scale.offset, *scale.class_biases]).all()
    if not (is_finite and 0 < scale.spread < np.inf and (scale.unit or 1) > 0):
        raise ValueError(f"it holds the impossible {scale}")
    return scale


def write_origin(origin: Origin) -> dict[str, Any]:
    seed, n_epochs, is_fitted, scores = astuple(origin)
    return {"seed": seed, "n_epochs": n_epochs, "untouched": not is_fitted, "scores": scores}


def read_origin(header: dict[str, Any]) -> Origin:
    return Origin(header["seed"], header["n_epochs"], not header["untouched"], header["scores"])


def _export_weights(weights: Weights, serving: Precision | None) -> dict[str, Array]:
    table, tail = weights.table, weights.layout.tail
    if serving is None:
        return weights.tables
    single, n_rows = np.dtype(np.float32), table.shape[0]
    if serving == "float32":
        return {"table": LazyTensor(table.shape, single, table.__getitem__)}
    if serving != "float16":
        raise SettingError(f"serving is {serving!r}; use 'float32', 'float16' or None.")

    def read_factors(rows: slice) -> Array:
        factors = table[rows][:, :tail]
        if (largest := _find_largest(factors)) > _LARGEST_HALF:
            raise SettingError(
                f"serving is 'float16', which cannot hold a factor of {largest:g}; use 'float32'."
            )
        return factors

    linear = [move(table[rows][:, tail], np, single) for rows in cut_into_blocks(table.shape)]
    factors = LazyTensor((n_rows - 1, tail), np.dtype(np.float16), read_factors)
    return {"factors": factors, "linear": np.concatenate(linear)}


def _to_plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def read_state(
    path: PathLike, backend: Backend, only_scores: bool = False
) -> tuple[State, Attachment | None]:
    """Check a file, and copy its contents to the backend's device.

    A model that `only_scores` is spared the optimiser's state.
    """
    mapped = map_model(path)
    kept = mapped.state.weights
    layout, optimizer_state = kept.layout, {} if only_scores else kept.state
    check_memory(backend, layout, 1 + len(optimizer_state), "The model")
    mapped.check_bytes()
    weights = Weights(layout, backend.zeros(layout.shape))
    with mapped.reading():
        for name, table in optimizer_state.items():
            weights.state[name] = place_table(table, backend.zeros(layout.shape))
        for block in cut_into_blocks(layout.shape):
            weights.table[block] = move(mapped.read_records(block), backend.xp)
            release_pages(kept.table)
        state = replace(mapped.state, weights=weights, largest_given=_find_largest(weights.table))
    state.vocabulary = mapped.copy_vocabulary()
    return state, mapped.copy_attachment()


def place_state(state: State, backend: Backend) -> State:
    """Copy a state, whose tables may lie anywhere, to the backend's device."""
    weights = state.weights
    check_memory(backend, weights.layout, len(weights.tables), "The whole model")
    weights = weights.map(lambda table: place_table(table, backend.zeros(table.shape)))
    return replace(state, weights=weights, vocabulary=copy.deepcopy(state.vocabulary))


def place_table(mapped: Array, target: Array) -> Array:
    """Copy a table from its file into `target`, on any device, and give that."""
    if mapped.shape != target.shape:
        raise ValueError(f"a table has the shape {mapped.shape}, not {target.shape}")
    for block in cut_into_blocks(target.shape):
        target[block] = move(mapped[block], namespace(target))
        release_pages(mapped)
    return target


def map_model(path: PathLike) -> MappedModel:
    """Open a file in a time that does not depend on the size of its tensors."""
    with refusing_faults(path):
        tensors, metadata, file = map_tensors(path)
        header = json.loads(metadata[_METADATA_KEY])
        state, linear = unpack_state(header, tensors), None
        if "factors" in tensors:
            linear = _find_tensor(tensors, "linear", state.weights.layout.shape[:1], "float32")
        attachment, checkpoint = (
            Attachment(header, tensors).get_part(key) if key in header else None
            for key in (_ESTIMATOR, _CHECKPOINT)
        )
        if checkpoint and "call" in checkpoint.header and not checkpoint.header["has_ended"]:
            state.origin = read_origin(checkpoint.header["origin"])
        # Either sign is enough, so that damage to one of them does not turn the checks off.
        version = header["format_version"]
        if has_checksum := version >= _FIRST_VERSION_WITH_CHECKSUM or CHECKSUM in tensors:
            check_header(file)
        return MappedModel(state, linear, attachment, checkpoint, file, has_checksum)


@contextmanager
def refusing_faults(path: PathLike) -> Iterator[None]:
    """Turn what malformed contents raise into a `ModelFileError`."""
    try:
        yield
    except _FAULTS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(
            f"{path} is not a whole model that this release of ffm_gpu can read ({cause}); "
            "pass a file that save or ffm-gpu train wrote."
        ) from None


def _find_weights(
    tensors: dict[str, Array], layout: Layout, state_names: tuple[str, ...]
) -> Weights:
    if "factors" in tensors:
        shape = layout.n_features, layout.tail
        return Weights(layout, _find_tensor(tensors, "factors", shape, "float16"))
    names = ["table", *(name for name in state_names if name in tensors)]
    tables = {n: _find_tensor(tensors, n, layout.shape, "float32", "float64") for n in names}
    return Weights.of(layout, tables)


def _find_vocabulary(
    header: dict[str, Any], tensors: dict[str, Array], layout: Layout
) -> Vocabulary | None:
    if "feature_ids" not in tensors:
        return None
    vocabulary = Vocabulary(
        IdIndex(_find_tensor(tensors, "field_ids", (layout.n_fields,), "int64")),
        IdIndex(_find_tensor(tensors, "feature_ids", (layout.n_features,), "int64")),
    )
    if "last_rows" in tensors:
        vocabulary.last_rows = _find_tensor(tensors, "last_rows", (layout.n_features,), "int64")
        vocabulary.n_rows_seen = check_integer("n_rows_seen", header["n_rows_seen"], least=0)
    return vocabulary


def _find_tensor(
    tensors: dict[str, Array], name: str, shape: tuple[int, ...], *types: str
) -> Array:
    if tensors[name].shape != shape or tensors[name].dtype.name not in types:
        raise ValueError(f"{name} does not hold {types[0]} in the shape {shape}")
    return tensors[name]


def _find_largest(weights: Array) -> float:
    largest = max(float(weights.max()), -float(weights.min()))
    if not np.isfinite(largest):
        raise ValueError("some weights are not finite")
    return largest


def cut_into_blocks(shape: tuple[int, int]) -> list[slice]:
    """Cut a table into runs of records, so that a conversion never holds a second table."""
    size = max(1, _NUMBERS_PER_BLOCK // shape[1])
    return [slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size)]

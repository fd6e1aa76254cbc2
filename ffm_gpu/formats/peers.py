"""Read the binary models of libffm and xLearn, and write libffm's. See docs/model-file.md.

libffm's file has its sizes and its normalisation flag, then a body of vectors. It has no magic
number, and does not say whether the SSE or the scalar build wrote it. xLearn's has two names, six
sizes, the linear weights and the bias, then such a body. That of its FM has one vector for each
feature, whose slots are not interleaved within the vector.

Both programs interleave each weight with its optimiser's state. Slot 0 holds the weight, and slot
1, where there is one, AdaGrad's sum of squared gradients. That sum starts from 1, and ours from 0.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ffm_gpu.backends.base import QUAD, Backend, Layout, Weights
from ffm_gpu.data.vocabulary import IdIndex, Vocabulary
from ffm_gpu.errors import SettingError
from ffm_gpu.losses import LOGISTIC, LossName
from ffm_gpu.optimizers import OPTIMIZERS, AdaGrad
from ffm_gpu.params import Settings
from ffm_gpu.state import State, check_memory
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike, replacing
from ffm_gpu.utils.threads import run_spans

_FLOAT = np.dtype("<f4")
_WEIGHT, _ACCUMULATOR = 0, 1
_SLOT_STARTS = (0.0, 1.0)
"""What each slot holds in a padding lane, and where our tables hold 0."""

_PEERS_DEFAULTS = {"learning_rate": 0.2, "l2": 2e-5}
_BLOCK_BYTES = 2**19  # A block stays in the cache from its read to its last check.

# libffm
_LIBFFM_HEADER = struct.Struct("<iiiB")  # n_features, n_fields, n_factors, normalize
_LARGEST_ID = 2**31 - 2
_MOST_FILLER_BYTES = 8 * 10**9

# xLearn
_LENGTH = struct.Struct("<Q")  # of the name that follows
_XLEARN_SIZES = struct.Struct(
    "<6I"
)  # n_features, n_fields, n_factors, n_slots, then two counts of floats
_KINDS = ("ffm", "fm", "linear")
_LOSSES: dict[str, LossName] = {"cross-entropy": "logistic", "squared": "squared"}
_LONGEST_NAME = 32
_FTRL_SLOTS = 3  # SGD has one slot, and AdaGrad two.


class FormatError(Exception):
    """What is wrong with a file, and what to do about it."""

    def __init__(self, cause: str, remedy: str = "copy it again, or train it again") -> None:
        self.cause, self.remedy = cause, remedy


@dataclass(frozen=True)
class _Body:
    """Floats in the shape (n_features, n_fields, n_groups, n_slots, n_lanes), from byte `start`."""

    layout: Layout
    n_slots: int
    n_lanes: int
    start: int

    @property
    def record_shape(self) -> tuple[int, int, int, int]:
        n_groups = -(-self.layout.n_factors // self.n_lanes)
        return self.layout.group_size, n_groups, self.n_slots, self.n_lanes

    @property
    def record_bytes(self) -> int:
        return math.prod(self.record_shape) * _FLOAT.itemsize

    @property
    def end(self) -> int:
        return self.start + self.layout.n_features * self.record_bytes

    @property
    def block_size(self) -> int:
        return min(self.layout.n_features, max(1, _BLOCK_BYTES // self.record_bytes))

    def cut(self, start: int, stop: int) -> Iterator[slice]:
        """The features from `start` to `stop`, a block at a time."""
        for first in range(start, stop, self.block_size):
            yield slice(first, min(first + self.block_size, stop))

    def read_blocks(self, path: PathLike, start: int, stop: int) -> Iterator[tuple[slice, Array]]:
        """The blocks of `cut` with their floats. Each overwrites the one before."""
        buffer = np.empty((self.block_size, *self.record_shape), dtype=_FLOAT)
        with Path(path).open("rb") as file:
            file.seek(self.start + start * self.record_bytes)
            for span in self.cut(start, stop):
                block = buffer[: span.stop - span.start]
                if file.readinto(block.data) != block.nbytes:
                    raise FormatError("it shrank while it was read")
                yield span, block

    def unpack(self, block: Array, slot: int, records: Array) -> None:
        """Copy one slot of `block` into the vectors of `records`, which are rows of our table."""
        theirs, ours = self._align(block, slot, records)
        ours[...] = theirs

    def pack(self, records: Array, slot: int, block: Array) -> None:
        """The inverse of `unpack`."""
        theirs, ours = self._align(block, slot, records)
        theirs[...] = ours

    def _align(self, block: Array, slot: int, records: Array) -> tuple[Array, Array]:
        """Two views of one shape, whose items are groups: NumPy copies those faster than lanes."""
        n_records, n_fields, n_groups = block.shape[:3]
        group, stride = f"V{self.n_lanes * _FLOAT.itemsize}", self.layout.stride
        vectors = records[:, : n_fields * stride].reshape(n_records, n_fields, stride)
        return block.view(group)[:, :, :, slot, 0], vectors.view(group)[:, :, :n_groups]


def is_libffm(head: bytes) -> bool:
    if len(head) < _LIBFFM_HEADER.size:
        return False
    n_features, n_fields, n_factors, normalize = _LIBFFM_HEADER.unpack_from(head)
    return bool(n_features > 0 and 0 < n_fields < 2**16 and 0 < n_factors < 2**16 and normalize < 2)


def read_libffm_model(path: PathLike, backend: Backend, stated: Mapping[str, Any]) -> State:
    with Path(path).open("rb") as file:
        n_features, n_fields, n_factors, normalize = _LIBFFM_HEADER.unpack(
            file.read(_LIBFFM_HEADER.size)
        )
    body = _tell_builds_apart(path, _check_sizes(n_fields, n_features, n_factors))
    settings = _choose_settings(body, "logistic", False, {**stated, "normalize": bool(normalize)})
    return _read_vectors(path, body, settings, backend)


def _lay_out_libffm(layout: Layout, scalar: bool) -> _Body:
    return _Body(layout, len(_SLOT_STARTS), 1 if scalar else QUAD, _LIBFFM_HEADER.size)


def _tell_builds_apart(path: PathLike, layout: Layout) -> _Body:
    """Find whether libffm's SSE build or its scalar one wrote a file, and so its layout.

    The length tells, or else where the accumulators lie, as they are never below 1.
    """
    n_bytes = Path(path).stat().st_size
    sse, scalar = _lay_out_libffm(layout, scalar=False), _lay_out_libffm(layout, scalar=True)
    if sse.end != scalar.end and n_bytes == scalar.end:
        return scalar
    _check_length(sse, n_bytes)
    if sse.end == scalar.end:
        for _, block in sse.read_blocks(path, 0, layout.n_features):
            for body, other in ((scalar, sse), (sse, scalar)):
                if (block.reshape(-1, body.n_slots, body.n_lanes)[:, _ACCUMULATOR] < 1).any():
                    return other
    return sse


def write_libffm_model(state: State, path: PathLike, scalar: bool) -> None:
    """Put each vector at its original ids. The ids in between get zeros, and so add nothing."""
    _check_libffm_can_hold(state)
    field_ids, feature_ids = state.list_ids()
    layout = state.weights.layout
    spread_out = Layout(int(field_ids[-1]) + 1, int(feature_ids[-1]) + 1, layout.n_factors)
    body = _lay_out_libffm(spread_out, scalar)
    _refuse_filler(body, _lay_out_libffm(layout, scalar))

    sizes = spread_out.n_features, spread_out.n_fields, spread_out.n_factors
    with replacing(path) as file:
        file.write(_LIBFFM_HEADER.pack(*sizes, state.settings.normalize))
        for span in body.cut(0, spread_out.n_features):
            known = slice(*feature_ids.searchsorted([span.start, span.stop]).tolist())
            block = _pack(state, known, body)
            shape = (span.stop - span.start, *body.record_shape)
            if block.shape != shape:
                packed, block = block, np.empty(shape, dtype=_FLOAT)
                block[...] = np.array(_SLOT_STARTS)[:, None]
                block[np.ix_(feature_ids[known] - span.start, field_ids)] = packed
            file.write(block.data)


def _pack(state: State, features: slice, body: _Body) -> Array:
    """These features' records, shaped as in `body`, but with the model's own fields alone."""
    weights, layout = state.weights, state.weights.layout
    shape = (features.stop - features.start, layout.n_fields, *body.record_shape[1:])
    block = np.empty(shape, dtype=_FLOAT)
    for slot, table in enumerate((weights.table, weights.state.get(AdaGrad.ACCUMULATOR))):
        if table is None:
            records = np.zeros((len(block), layout.width), dtype=_FLOAT)
        else:
            records = move(table[features], np, _FLOAT)
        body.pack(records + _SLOT_STARTS[slot] if _SLOT_STARTS[slot] else records, slot, block)
    return block


def _check_libffm_can_hold(state: State) -> None:
    if state.n_scores > 1:
        raise SettingError("libffm has only two classes; export this model to ONNX.")
    if state.loss is not LOGISTIC:
        raise SettingError(
            "libffm has no regression, and would put this model's values through a sigmoid; "
            "export it to ONNX."
        )
    layout, table = state.weights.layout, state.weights.table
    if not layout.field_aware:
        raise SettingError("libffm's file is for field-aware models; export a plain FM to ONNX.")
    if layout.bias(table).any() or layout.linear(table).any():
        raise SettingError(
            "libffm's file has no place for this model's bias and linear weights, so predictions "
            "would change; train with linear=False (--no-linear), or export to ONNX."
        )


def _refuse_filler(body: _Body, compact: _Body) -> None:
    n_features, n_fields = body.layout.n_features, body.layout.n_fields
    remedy = "number the ids from 0 and train again, or export to ONNX"
    if max(n_features, n_fields) - 1 > _LARGEST_ID:
        raise SettingError(
            f"This model has the id {max(n_features, n_fields) - 1:,}, but libffm's end at "
            f"{_LARGEST_ID:,}; {remedy}."
        )
    if body.end - compact.end > _MOST_FILLER_BYTES:
        raise SettingError(
            f"libffm's file has room for every id up to the largest, here feature "
            f"{n_features - 1:,} and field {n_fields - 1:,}, so it would take "
            f"{body.end / 1e9:,.0f} GB for {compact.end / 1e6:,.1f} MB of weights; {remedy}."
        )


def is_xlearn(head: bytes) -> bool:
    return head.startswith(tuple(_LENGTH.pack(len(kind)) + kind.encode() for kind in _KINDS))


def read_xlearn_model(path: PathLike, backend: Backend, stated: Mapping[str, Any]) -> State:
    with Path(path).open("rb") as file:
        loss, body = _read_xlearn_header(file)
        _check_length(body, Path(path).stat().st_size)
        if "normalize" not in stated:
            raise SettingError(
                f"{path} is xLearn's, and does not record whether rows are normalised; pass "
                "normalize=True (--norm), or normalize=False (--no-norm) if it was trained so."
            )
        state = _read_vectors(path, body, _choose_settings(body, loss, True, stated), backend)
        # The bias follows the linear weights, as it does in the last column of our table.
        linear = np.frombuffer(file.read(body.start - file.tell()), _FLOAT).reshape(
            -1, body.n_slots
        )

    for slot, table in enumerate(state.weights.tables.values()):
        size = _check_slot(linear[:, slot], slot)
        table[:, body.layout.tail] = move(linear[:, slot] - _SLOT_STARTS[slot], backend.xp)
        if slot == _WEIGHT:
            state.largest_given = max(state.largest_given, size)
    if body.layout.field_aware:
        return replace(state, scores_unknown_fields=True)
    return replace(state, normalizes_pairs_twice=state.settings.normalize)


def _read_xlearn_header(file: BinaryIO) -> tuple[LossName, _Body]:
    if (kind := _read_name(file)) not in ("ffm", "fm"):
        remedy = "train it with -s 1, 2, 4 or 5"
        raise FormatError(f"it is of the kind {kind!r}, not an FFM or an FM", remedy)
    if (loss := _read_name(file)) not in _LOSSES:
        raise FormatError(f"it names the unknown loss {loss!r}")
    n_features, n_fields, n_factors, n_slots, *counts = _unpack(file, _XLEARN_SIZES)
    is_ffm = kind == "ffm"
    layout = _check_sizes(n_fields if is_ffm else 1, n_features, n_factors)
    layout = replace(layout, field_aware=is_ffm)
    expected = [n_features * n_slots, n_features * layout.tail * n_slots]
    if not 1 <= n_slots <= _FTRL_SLOTS or counts != expected:
        raise FormatError("the sizes in its header contradict each other")
    if n_slots == _FTRL_SLOTS:  # FTRL moves the padding lanes too, and they count in its scores.
        layout = replace(layout, n_factors=layout.stride)
    start = file.tell() + (n_features + 1) * n_slots * _FLOAT.itemsize
    return _LOSSES[loss], _Body(layout, n_slots, QUAD if is_ffm else layout.stride, start)


def _read_name(file: BinaryIO) -> str:
    (length,) = _unpack(file, _LENGTH)
    (name,) = _unpack(file, struct.Struct(f"{min(length, _LONGEST_NAME)}s"))
    return str(name, "latin-1")


def _unpack(file: BinaryIO, layout: struct.Struct) -> tuple[Any, ...]:
    if len(content := file.read(layout.size)) < layout.size:
        raise FormatError("it ends inside its header")
    return layout.unpack(content)


def _check_sizes(n_fields: int, n_features: int, n_factors: int) -> Layout:
    try:
        return Layout.checked(n_fields, n_features, n_factors)
    except SettingError:
        sizes = f"{n_features:,} features, {n_fields:,} fields and {n_factors:,} factors"
        remedy = "pass a model within the limits of FFM"
        raise FormatError(f"its header claims {sizes}", remedy) from None


def _check_length(body: _Body, n_bytes: int) -> None:
    if n_bytes != body.end:
        raise FormatError(f"it has {n_bytes:,} bytes, but its header calls for {body.end:,}")


def _check_slot(numbers: Array, slot: int) -> float:
    """Refuse what no training leaves in this slot, and return the largest magnitude."""
    low, high = float(numbers.min()), float(numbers.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise FormatError("some of its numbers are not finite", "train it again, as it diverged")
    if slot == _ACCUMULATOR and low < _SLOT_STARTS[slot]:
        raise FormatError(f"an AdaGrad accumulator is {low:g}, though they start at 1")
    return max(high, -low)


def _choose_settings(
    body: _Body, loss: LossName, linear: bool, stated: Mapping[str, Any]
) -> Settings:
    """The peer's own step. An explicit rate brings back their initial accumulator of 1."""
    return Settings(
        optimizer="adagrad" if body.n_slots > _ACCUMULATOR else "sgd",
        loss=loss,
        linear=linear,
        batch_size="auto",
        field_aware=body.layout.field_aware,
        **{**_PEERS_DEFAULTS, **stated},
    )


def _read_vectors(path: PathLike, body: _Body, settings: Settings, backend: Backend) -> State:
    """A model with these vectors, which ignores the ids beyond them."""
    layout, slots = body.layout, _SLOT_STARTS[: body.n_slots]
    check_memory(backend, layout, len(slots), "The model")
    tables = [backend.zeros(layout.shape) for _ in slots]

    def read_span(start: int, stop: int) -> float:
        shape, largest = (body.block_size, layout.width), 0.0
        buffers = [np.full(shape, slot_start, dtype=_FLOAT) for slot_start in slots]
        for span, block in body.read_blocks(path, start, stop):
            for slot, (table, buffer) in enumerate(zip(tables, buffers, strict=True)):
                records = buffer[: len(block)]
                body.unpack(block, slot, records)
                size = _check_slot(records, slot)
                if slot == _WEIGHT:
                    _check_padding(records, layout)
                    largest = max(largest, size)
                table[span] = move(records - slots[slot] if slots[slot] else records, backend.xp)
        return largest

    n_threads = min(backend.n_threads, layout.n_features // body.block_size)
    largest = max(run_spans(read_span, layout.n_features, n_threads))
    fields, features = (
        IdIndex(np.arange(n, dtype=np.int64)) for n in (layout.n_fields, layout.n_features)
    )
    names = "table", *OPTIMIZERS[settings.optimizer].state_names
    weights = Weights.of(layout, dict(zip(names, tables, strict=True)))
    vocabulary = Vocabulary(fields, features)
    return State(weights, settings, 0, vocabulary, is_fitted=True, largest_given=largest)


def _check_padding(records: Array, layout: Layout) -> None:
    vectors = records[:, : layout.tail].reshape(len(records), layout.n_fields, layout.stride)
    if any(vectors[:, :, lane].any() for lane in range(layout.n_factors, layout.stride)):
        raise FormatError(
            f"its vectors hold more than the {layout.n_factors} factors in its header"
        )

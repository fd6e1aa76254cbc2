"""Build an ONNX graph from expressions that read like NumPy's, and write it to a file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ffm_gpu.errors import SettingError
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import PathLike, replacing

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise SettingError("ONNX export needs onnx; install ffm_gpu with the extra onnx.") from error

STRING = np.dtype(object)

_MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's limit
_MOST_INLINE_BYTES = 10**9
_SMALLEST_EXTERNAL_BYTES = 1024  # Shape inference must be able to read axes and shapes.
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 4
_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}


def _binary(operator: str) -> Callable[["Tensor", Any], "Tensor"]:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        return self.apply(operator, self.like(other))

    return apply


class Tensor:
    """A value in a graph. An operand that is no `Tensor` becomes a constant of the same type."""

    __array_ufunc__ = None

    def __init__(self, graph: "Graph", name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    __add__, __sub__, __mul__ = _binary("Add"), _binary("Sub"), _binary("Mul")
    __truediv__ = _binary("Div")  # Integers are rounded toward zero.
    __mod__ = _binary("Mod")  # of integers, with the divisor's sign
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")
    equals, minimum, maximum = _binary("Equal"), _binary("Min"), _binary("Max")

    def __floordiv__(self, divisor: int) -> "Tensor":
        return (self - self % divisor) / divisor

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def apply(self, operator: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> "Tensor":
        """The output of `operator` on this tensor and `inputs`, by default of this one's type."""
        dtype = dtype or (bool if operator in _TESTS else self.dtype)
        return self.graph.add_node(operator, [self, *inputs], [dtype], **attributes)[0]

    def like(self, other: Any) -> "Tensor":
        if isinstance(other, Tensor):
            return other
        return self.graph.constant(np.asarray(other, self.dtype))

    def astype(self, dtype: Any) -> "Tensor":
        return self.apply("Cast", dtype=dtype, to=_to_onnx_type(dtype))

    def clip(self, lowest: float, highest: float) -> "Tensor":
        return self.apply("Clip", self.like(lowest), self.like(highest))

    def sum(self, *axes: int, keepdims: bool = False) -> "Tensor":
        return self.apply("ReduceSum", axes, keepdims=int(keepdims))

    def count(self) -> "Tensor":
        """Count the items that are true."""
        return self.astype(np.int64).apply("ReduceSum", keepdims=0)

    def any(self) -> "Tensor":
        return self.count().astype(bool)  # ReduceMax fails where there are no items.

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self.apply("Unsqueeze", axes)

    def take(self, places: Any, axis: int) -> "Tensor":
        return self.apply("Gather", places, axis=axis)

    def look_up(self, table: Array) -> "Tensor":
        """`table[self]`."""
        return self.graph.constant(table).take(self, axis=0)

    def map(self, keys: Array, values: Array, default: Any) -> "Tensor":
        """Each item's value in a hash table. The keys are distinct, and one may be NaN."""
        if len(keys) == 0:  # Runtimes refuse an empty table.
            keys = np.full(1, "" if keys.dtype == STRING else 0, keys.dtype)
            values = np.full(1, default, values.dtype)
        return self.apply(
            "LabelEncoder",
            dtype=values.dtype,
            domain=_ML_DOMAIN,
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(values),
            default_tensor=numpy_helper.from_array(np.full(1, default, values.dtype)),
        )


def where(mask: Tensor, chosen: Any, other: Any) -> Tensor:
    """`numpy.where` in a graph. At least one of `chosen` and `other` is a `Tensor`."""
    typed = chosen if isinstance(chosen, Tensor) else other
    return mask.apply("Where", typed.like(chosen), typed.like(other), dtype=typed.dtype)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = tensors
    return first.apply("Concat", *rest, axis=axis) if rest else first


def add_up(tensors: Sequence[Tensor]) -> Tensor:
    first, *rest = tensors
    return sum(rest, first)


class Graph:
    """Collects inputs, nodes and constants."""

    def __init__(self, opset: int) -> None:
        self._opsets = {"": opset}
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []  # These two are those of the subgraph that is being built.
        self._constants: dict[str, Array] = {}
        self._checks: list[Tensor] = []
        self._numbers = count()

    def add_input(self, name: str, dtype: Any, shape: Sequence[Any], meaning: str = "") -> Tensor:
        info = helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape, meaning)
        self._inputs.append(info)
        return Tensor(self, name, dtype)

    def constant(self, array: Array) -> Tensor:
        tensor = self._make_tensor("constant", array.dtype)
        self._constants[tensor.name] = array
        return tensor

    def add_node(
        self, operator: str, inputs: Sequence[Any], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        """Add a node, and give its outputs.

        An input is a `Tensor`, the value of a constant, or None to leave it out.
        """
        outputs = [self._make_tensor(operator, dtype) for dtype in dtypes]
        names = [self._name_input(item) for item in inputs]
        node = helper.make_node(operator, names, [out.name for out in outputs], **attributes)
        if node.domain == _ML_DOMAIN:
            self._opsets[_ML_DOMAIN] = _ML_OPSET
        self._nodes.append(node)
        return outputs

    def refuse(self, is_bad: Tensor, message: str) -> None:
        """Make a run fail if any item `is_bad`.

        ONNX has no assertion. But a runtime's error names the node whose index is out of range.
        """
        name = f"check {len(self._checks) + 1}: {message}"
        self._checks.append(self.constant(np.zeros(1)).apply("Gather", is_bad.count(), name=name))

    def update(
        self, mask: Tensor, old: Tensor, cells: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`old`, but `compute(cells[mask])` where `mask` holds. It runs only if there are any."""
        with self._entering_subgraph():
            places = mask.apply("NonZero", dtype=np.int64).apply("Transpose")
            new = old.apply("ScatterND", places, compute(cells.apply("GatherND", places)))
            then_branch = self._make_subgraph([], [new])
        with self._entering_subgraph():
            else_branch = self._make_subgraph([], [old.apply("Identity")])
        branches: dict[str, Any] = {"then_branch": then_branch, "else_branch": else_branch}
        return mask.any().apply("If", dtype=old.dtype, **branches)

    def repeat(self, start: Tensor, step: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """Apply `step`, which gives the next value and whether to go on, at least once."""
        with self._entering_subgraph():
            inputs = [self._make_tensor("loop", dtype) for dtype in (np.int64, bool, start.dtype)]
            value, goes_on = step(inputs[-1])
            body = self._make_subgraph(inputs, [goes_on, value])
        return self.add_node("Loop", [None, True, start], [start.dtype], body=body)[0]

    def write(
        self, path: PathLike, outputs: dict[str, Tensor], metadata: dict[str, str], width: int = 1
    ) -> None:
        """Write the graph as an ONNX file.

        Each output has `width` items for each row. Large constants go to `path` + ".data".
        """
        shape: list[str | int] = ["n_rows"] if width == 1 else ["n_rows", width]
        infos = []
        for name, tensor in outputs.items():
            checked = add_up([tensor, *self._checks])  # A runtime may skip nodes that feed nothing.
            self._nodes.append(helper.make_node("Identity", [checked.name], [name]))
            kind = _to_onnx_type(tensor.dtype)
            infos.append(helper.make_tensor_value_info(name, kind, shape))
        n_node_bytes = sum(node.ByteSize() for node in self._nodes)
        if n_node_bytes > _MAX_MESSAGE_BYTES:
            raise SettingError(
                f"The model's values take {n_node_bytes / 1e9:.1f} GB, but an ONNX file ends at "
                "2 GB; train with a higher min_count, or export with raw=False."
            )
        opsets = [helper.make_opsetid(*item) for item in self._opsets.items()]
        model = helper.make_model(
            helper.make_graph(self._nodes, "ffm", self._inputs, infos),
            producer_name="ffm_gpu",
            ir_version=helper.find_min_ir_version_for(opsets),
            opset_imports=opsets,
        )
        helper.set_model_props(model, metadata)

        with ExitStack() as files:
            file, beside = files.enter_context(replacing(path)), Path(f"{path}.data")
            n_bytes = n_node_bytes + sum(array.nbytes for array in self._constants.values())
            data = files.enter_context(replacing(beside)) if n_bytes > _MOST_INLINE_BYTES else None
            for name, array in self._constants.items():
                if data and array.nbytes >= _SMALLEST_EXTERNAL_BYTES:
                    model.graph.initializer.append(_store_beside(array, name, data, beside.name))
                else:
                    model.graph.initializer.append(numpy_helper.from_array(array, name))
            file.write(model.SerializeToString())

    def _make_tensor(self, kind: str, dtype: Any) -> Tensor:
        return Tensor(self, f"/ffm/{kind}_{next(self._numbers)}", dtype)

    def _name_input(self, item: Any) -> str:
        if item is None:
            return ""
        return (item if isinstance(item, Tensor) else self.constant(np.asarray(item))).name

    @contextmanager
    def _entering_subgraph(self) -> Iterator[None]:
        """Collect a subgraph's nodes and constants apart from this graph's.

        A subgraph has its own constants, since a run pays for each value from outside.
        """
        outer = self._nodes, self._constants
        self._nodes, self._constants = [], {}
        yield
        self._nodes, self._constants = outer

    def _make_subgraph(self, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        """Make a subgraph of the nodes that have been collected.

        A loop's first two inputs, its count and its condition, must be declared as scalars.
        """

        def describe(tensor: Tensor) -> Any:
            shape: list[int] | None = [] if tensor in inputs[:2] else None
            return helper.make_tensor_value_info(tensor.name, _to_onnx_type(tensor.dtype), shape)

        infos = [list(map(describe, tensors)) for tensors in (inputs, outputs)]
        constants = [numpy_helper.from_array(a, name) for name, a in self._constants.items()]
        return helper.make_graph(self._nodes, outputs[-1].name, infos[0], infos[1], constants)


def _to_onnx_type(dtype: Any) -> Any:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _store_beside(array: Array, name: str, file: BinaryIO, location: str) -> Any:
    kind = _to_onnx_type(array.dtype)
    tensor = TensorProto(
        name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL
    )
    place = {"location": location, "offset": file.tell(), "length": array.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return tensor

"""Vectors of float32 for compiled code, and prefetch.

A vector takes `+`, `-` and `*`, with another of its length or with a number on the right. All of
it is generic LLVM IR: a vector of 16 lanes becomes one AVX-512 register, two of AVX2 or four of
NEON. A number of lanes must be a compile-time constant. A quad is four adjacent lanes.
"""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ffm_gpu.backends.contract import LINE, QUAD

Vector: TypeAlias = Any

_INT = ir.IntType(32)
_FLOAT = ir.FloatType()


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, n_lanes: int) -> None:
        self.n_lanes = n_lanes
        super().__init__(f"Vector({n_lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.n_lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """The chosen lanes of `first` and `second` laid end to end."""
    mask = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(mask))(mask))


def _shuffle_quads(builder: Any, first: Any, second: Any, quads: Iterable[int]) -> Any:
    lanes = (QUAD * quad + lane for quad in quads for lane in range(QUAD))
    return _shuffle(builder, first, second, lanes)


def _broadcast(builder: Any, number: Any, n_lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), number, _INT(0))
    return _shuffle(builder, single, single, [0] * n_lanes)


def _call(builder: Any, name: str, result: Any, args: list[Any], flags: Iterable[str] = ()) -> Any:
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, prototype, name)
    return builder.call(function, args, fastmath=tuple(flags))


def _define_operator(functions: list[Any], instruction: str) -> None:
    def infer(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, VectorType) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        if not isinstance(signature.args[1], VectorType):
            number = context.cast(builder, right, signature.args[1], types.float32)
            right = _broadcast(builder, number, left.type.count)
        return getattr(builder, instruction)(left, right, flags=["contract"])

    for function in functions:
        type_callable(function)(infer)
        lower_builtin(function, VectorType, VectorType)(emit)
        lower_builtin(function, VectorType, types.Number)(emit)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub], "fsub")
_define_operator([operator.mul], "fmul")


@intrinsic(prefer_literal=True)
def zeros(typer: Any, n_lanes: Any) -> Any:
    """A vector of zeros."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant_null(signature.return_type)

    return VectorType(n_lanes.literal_value)(n_lanes), emit


@intrinsic(prefer_literal=True)
def load(typer: Any, pointer: Any, n_lanes: Any) -> Any:
    """The vector at `pointer`, which need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(args[0], vector.as_pointer()), align=4)

    return VectorType(n_lanes.literal_value)(pointer, n_lanes), emit


@intrinsic(prefer_literal=True)
def load_halves(typer: Any, pointer: Any, n_lanes: Any) -> Any:
    """The vector of float16 at `pointer`, widened. What is not finite stays so."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = context.get_value_type(signature.return_type)
        ints, shorts = (ir.VectorType(ir.IntType(size), floats.count) for size in (32, 16))
        bits = builder.load(builder.bitcast(args[0], shorts.as_pointer()), align=2)
        triple, _, features = context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), floats.count))
            return builder.fpext(halves, floats)
        # Without the instruction, LLVM would call a library that may be absent.
        bits = builder.zext(bits, ints)
        size, sign = builder.and_(bits, ints(0x7FFF)), builder.and_(bits, ints(0x8000))
        normal = builder.add(builder.shl(size, ints(23 - 10)), ints((127 - 15) << 23))
        tiny = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), ints)
        wide = builder.select(builder.icmp_signed("<", size, ints(0x0400)), tiny, normal)
        wide = builder.select(builder.icmp_signed("<", size, ints(0x7C00)), wide, ints(0x7FC00000))
        return builder.bitcast(builder.or_(wide, builder.shl(sign, ints(16))), floats)

    return VectorType(n_lanes.literal_value)(pointer, n_lanes), emit


@intrinsic
def store(typer: Any, pointer: Any, vector: Any) -> Any:
    """Write `vector` at `pointer`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=4)

    return types.void(pointer, vector), emit


@intrinsic
def add_to(typer: Any, pointer: Any, vector: Any) -> Any:
    """Add `vector` to the one at `pointer`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.bitcast(args[0], args[1].type.as_pointer())
        result = builder.fadd(builder.load(target, align=4), args[1], flags=["contract"])
        builder.store(result, target, align=4)

    return types.void(pointer, vector), emit


@intrinsic
def total(typer: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves, so that every processor adds them in one order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        while half := sums.type.count // 2:
            low = _shuffle(builder, sums, sums, range(half))
            sums = builder.fadd(low, _shuffle(builder, sums, sums, range(half, 2 * half)))
        return builder.extract_element(sums, _INT(0))

    return types.float32(vector), emit


@intrinsic
def inverse_sqrt(typer: Any, vector: Any) -> Any:
    """`1 / sqrt(vector)`, to within a few units in the last place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = ["afn", "arcp", "contract"]
        root = _call(builder, f"llvm.sqrt.v{vector.n_lanes}f32", args[0].type, [args[0]], flags)
        return builder.fdiv(_broadcast(builder, _FLOAT(1), vector.n_lanes), root, flags=flags)

    return vector(vector), emit


@intrinsic
def transpose(typer: Any, tile: Any) -> Any:
    """Transpose a tuple of four lines, as a 4 x 4 matrix of quads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines, transposed = cgutils.unpack_tuple(builder, args[0]), []
        for halves in ([0, 1, 4, 5], [2, 3, 6, 7]):
            top = _shuffle_quads(builder, lines[0], lines[1], halves)
            bottom = _shuffle_quads(builder, lines[2], lines[3], halves)
            transposed += [_shuffle_quads(builder, top, bottom, range(odd, 8, 2)) for odd in (0, 1)]
        return context.make_tuple(builder, tile, transposed)

    return tile(tile), emit


@intrinsic(prefer_literal=True)
def load_transposed(typer: Any, records: Any, column: Any, n_lines: Any) -> Any:
    """The lines at `column` of `n_lines` records, transposed as a square of equal runs of lanes."""
    n = n_lines.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line_type = ir.VectorType(_FLOAT, LINE).as_pointer()
        starts = (builder.load(builder.gep(args[0], [_INT(index)])) for index in range(n))
        addresses = (builder.bitcast(builder.gep(start, [args[1]]), line_type) for start in starts)
        lines = [builder.load(address, align=4) for address in addresses]
        for stage in range(1, n.bit_length()):  # Each swaps two quarters of every smaller square.
            gap, run = n >> stage, LINE >> stage
            upper = [lane + (LINE - run if lane & run else 0) for lane in range(LINE)]
            for top in (index for index in range(n) if not index & gap):
                pair = lines[top], lines[top + gap]
                lines[top] = _shuffle(builder, *pair, upper)
                lines[top + gap] = _shuffle(builder, *pair, (lane + run for lane in upper))
        return context.make_tuple(builder, signature.return_type, lines)

    return types.UniTuple(VectorType(LINE), n)(records, column, n_lines), emit


@intrinsic
def drop_diagonal(typer: Any, tile: Any) -> Any:
    """Zero quad `i` of line `i`, in a tuple of four lines."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = []
        for gap, line in enumerate(cgutils.unpack_tuple(builder, args[0])):
            quads = [4 if quad == gap else quad for quad in range(4)]
            lines.append(_shuffle_quads(builder, line, line.type(None), quads))
        return context.make_tuple(builder, tile, lines)

    return tile(tile), emit


@intrinsic
def widen(typer: Any, vector: Any) -> Any:
    """A line that holds each lane of a shorter vector several times in a row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = (lane * vector.n_lanes // LINE for lane in range(LINE))
        return _shuffle(builder, args[0], args[0], lanes)

    return VectorType(LINE)(vector), emit


def _define_prefetch(locality: int) -> Any:
    def fetch(typer: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            for_reading, as_data = _INT(0), _INT(1)
            address = builder.bitcast(args[0], cgutils.voidptr_t)
            hints = [address, for_reading, _INT(locality), as_data]
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), hints)

        return types.void(pointer), emit

    return intrinsic(fetch)


prefetch = _define_prefetch(2)
"""Start to fetch the line at a pointer into the second level of cache. Any address is safe."""

prefetch_near = _define_prefetch(3)
"""The same into the first level, which has room for two rows of a shard."""

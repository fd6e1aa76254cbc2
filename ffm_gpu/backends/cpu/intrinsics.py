"""The instructions that Numba lacks: SIMD vectors of float32, prefetch and atomics.

A vector takes `+`, `-`, `*` and `/`, with another of its length or a number on the right. All of
it is generic LLVM IR: a vector of 16 lanes becomes one AVX-512 register, two of AVX2 or four of
NEON. A number of lanes must be a compile-time constant, which `module.NAME` is not.
"""

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ffm_gpu.backends.base import LINE, QUAD

Vector: TypeAlias = Any

HALF_LINE = LINE // 2

_INT = ir.IntType(32)
_LONG = ir.IntType(64)
_FLOAT = ir.FloatType()
# LLVM does not unroll the loop around such a call. A short one would only take longer to compile.
_NO_UNROLLING = "convergent"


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


def _broadcast(builder: Any, number: Any, n_lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, 1)(None), number, _INT(0))
    return _shuffle(builder, single, single, [0] * n_lanes)


def _load(builder: Any, pointer: Any, element: Any, n_lanes: int) -> Any:
    vector = ir.VectorType(element, n_lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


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
_define_operator([operator.truediv], "fdiv")


def _instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Let compiled code call a function that writes LLVM IR with its first argument, a builder.

    `result` is the Numba type that it gives, or a function from the arguments' types to that.
    An argument named `n_lanes` must be a constant, and arrives in both as a Python integer.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        _, *names = inspect.signature(emit).parameters

        @wraps(emit)
        def infer(typer: Any, *kinds: Any) -> Any:
            def with_constants(args: Sequence[Any]) -> list[Any]:
                named = zip(names, kinds, args, strict=True)
                return [
                    kind.literal_value if name == "n_lanes" else arg for name, kind, arg in named
                ]

            def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                return emit(builder, *with_constants(args))

            kind = result if isinstance(result, types.Type) else result(*with_constants(kinds))
            return kind(*kinds), lower

        return intrinsic(prefer_literal=True)(infer)

    return decorate


@_instruction(VectorType)
def zeros(builder: Any, n_lanes: int) -> Any:
    return ir.VectorType(_FLOAT, n_lanes)(None)


@_instruction(lambda pointer, n_lanes: VectorType(n_lanes))
def load(builder: Any, pointer: Any, n_lanes: int) -> Any:
    """The vector at `pointer`, which need not be aligned."""
    return _load(builder, pointer, _FLOAT, n_lanes)


@intrinsic(prefer_literal=True)
def load_halves(typer: Any, pointer: Any, n_lanes: Any) -> Any:
    """The vector of float16 at `pointer`, widened. What is not finite stays so."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = context.get_value_type(signature.return_type)
        ints = ir.VectorType(_INT, floats.count)
        bits = _load(builder, args[0], ir.IntType(16), floats.count)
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


@_instruction(VectorType(LINE))
def load_repeated(builder: Any, pointer: Any, n_lanes: int) -> Any:
    """A line that holds each of the next `LINE // n_lanes` numbers `n_lanes` times in a row."""
    numbers = _load(builder, pointer, _FLOAT, LINE // n_lanes)
    return _shuffle(builder, numbers, numbers, (lane // n_lanes for lane in range(LINE)))


@_instruction(lambda records, column, n_lanes: types.UniTuple(VectorType(LINE), LINE // n_lanes))
def load_transposed(builder: Any, records: Any, column: Any, n_lanes: int) -> Any:
    """The lines at `column` of `LINE // n_lanes` records, transposed as a square of vectors."""
    n_lines, lines = LINE // n_lanes, []
    for index in range(n_lines):
        record = builder.load(builder.gep(records, [_INT(index)]))
        lines.append(_load(builder, builder.gep(record, [column]), _FLOAT, LINE))
    # Each stage swaps the two quarters off the diagonal, in squares of half the last size.
    for stage in range(1, n_lines.bit_length()):
        gap, run = n_lines >> stage, LINE >> stage
        upper = [lane + (LINE - run if lane & run else 0) for lane in range(LINE)]
        lower = [lane + run for lane in upper]
        for top in (index for index in range(n_lines) if not index & gap):
            pair = lines[top], lines[top + gap]
            lines[top] = _shuffle(builder, *pair, upper)
            lines[top + gap] = _shuffle(builder, *pair, lower)
    return cgutils.pack_array(builder, lines)


@_instruction(lambda records, n_lanes: types.UniTuple(records.dtype, LINE // n_lanes))
def load_block(builder: Any, records: Any, n_lanes: int) -> Any:
    """The next `LINE // n_lanes` pointers, as a tuple, which can stay in registers."""
    places = (builder.gep(records, [_INT(index)]) for index in range(LINE // n_lanes))
    return cgutils.pack_array(builder, [builder.load(place) for place in places])


@_instruction(VectorType(LINE))
def load_joined(builder: Any, block: Any, column: Any, n_lanes: int) -> Any:
    """The `n_lanes` numbers at `column` of each record from `load_block`, laid end to end."""
    records = cgutils.unpack_tuple(builder, block)
    parts = [_load(builder, builder.gep(record, [column]), _FLOAT, n_lanes) for record in records]
    while len(parts) > 1:
        pairs, lanes = zip(parts[::2], parts[1::2], strict=True), range(2 * parts[0].type.count)
        parts = [_shuffle(builder, *pair, lanes) for pair in pairs]
    return parts[0]


@_instruction(VectorType(QUAD))
def make_quad(builder: Any, first: Any, second: Any) -> Any:
    """Two numbers, and two zeros."""
    quad = builder.insert_element(ir.VectorType(_FLOAT, QUAD)(None), first, _INT(0))
    return builder.insert_element(quad, second, _INT(1))


@_instruction(types.void)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


@_instruction(types.void)
def add_to(builder: Any, pointer: Any, vector: Any) -> None:
    target = builder.bitcast(pointer, vector.type.as_pointer())
    result = builder.fadd(builder.load(target, align=4), vector, flags=["contract"])
    builder.store(result, target, align=4)


@_instruction(VectorType(LINE))
def zero_lanes(builder: Any, line: Any, index: Any, n_lanes: int) -> Any:
    """`line`, with zeros in the `n_lanes` lanes from `index * n_lanes`."""
    chosen = _broadcast(builder, builder.trunc(index, _INT), LINE)
    indices = chosen.type([lane // n_lanes for lane in range(LINE)])
    return builder.select(builder.icmp_signed("==", indices, chosen), line.type(None), line)


@_instruction(VectorType(LINE))
def first_lanes(builder: Any, count: Any) -> Any:
    """A line with 1 in the lanes below `count`, which may be any number, and 0 in the others."""
    counts, line = (
        _broadcast(builder, builder.trunc(count, _INT), LINE),
        ir.VectorType(_FLOAT, LINE),
    )
    is_below = builder.icmp_signed("<", counts.type(list(range(LINE))), counts)
    return builder.select(is_below, line(1.0), line(None))


@_instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves, so that every processor adds them in one order."""
    while half := vector.type.count // 2:
        low = _shuffle(builder, vector, vector, range(half))
        vector = builder.fadd(low, _shuffle(builder, vector, vector, range(half, 2 * half)))
    return builder.extract_element(vector, _INT(0))


@_instruction(VectorType(LINE))
def inverse_sqrt(builder: Any, line: Any) -> Any:
    """`1 / sqrt(line)`, to within a few units in the last place."""
    flags = ["afn", "arcp", "contract"]
    root = _call(builder, f"llvm.sqrt.v{LINE}f32", line.type, [line], flags)
    return builder.fdiv(line.type(1.0), root, flags=flags)


@_instruction(VectorType(LINE))
def sqrt(builder: Any, line: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LINE}f32", line.type, [line])


@_instruction(VectorType(LINE))
def clip(builder: Any, line: Any, low: Any, high: Any) -> Any:
    """`line`, brought between two others. NaN stays."""
    line = builder.select(builder.fcmp_ordered("<", line, low), low, line)
    return builder.select(builder.fcmp_ordered(">", line, high), high, line)


@_instruction(VectorType(LINE))
def where(builder: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `condition` is not 0, and `other` in the rest."""
    is_chosen = builder.fcmp_unordered("!=", condition, condition.type(None))
    return builder.select(is_chosen, chosen, other)


@_instruction(types.void)
def prefetch(builder: Any, pointer: Any) -> None:
    """Start to fetch the line at a pointer into the second level of cache. Any address is safe."""
    _prefetch(builder, pointer, locality=2)


@_instruction(types.void)
def prefetch_near(builder: Any, pointer: Any) -> None:
    """Start to fetch the line at a pointer into the first level of cache."""
    _prefetch(builder, pointer, locality=3)


def _prefetch(builder: Any, pointer: Any, locality: int) -> None:
    for_reading, as_data = _INT(0), _INT(1)
    args = [builder.bitcast(pointer, cgutils.voidptr_t), for_reading, _INT(locality), as_data]
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), args).attributes.add(_NO_UNROLLING)


@_instruction(types.void)
def keep_rolled(builder: Any) -> None:
    """Keep the loop around this from being unrolled, as `prefetch` does. It emits no code."""
    _call(builder, "llvm.sideeffect", ir.VoidType(), []).attributes.add(_NO_UNROLLING)


@_instruction(types.int64)
def atomic_read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", align=8)


@_instruction(types.void)
def atomic_increment(builder: Any, counter: Any) -> None:
    builder.atomic_rmw("add", counter, _LONG(1), "acq_rel")


@_instruction(types.boolean)
def atomic_advance(builder: Any, counter: Any, expected: Any) -> Any:
    """Add 1 to the counter if it holds `expected`, and say whether it did."""
    following = builder.add(expected, _LONG(1))
    outcome = builder.cmpxchg(counter, expected, following, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@_instruction(types.void)
def pause(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if builder.module.triple.startswith("x86"):
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])


@_instruction(types.void)
def yield_core(builder: Any) -> None:
    """Let the operating system run another thread."""
    _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _INT, [])

"""Machine instructions that Numba has no name for. They can be called from compiled code only.

Text is reached by address, which spares each byte an index check for negative numbers and each
call a reference count. Nothing checks bounds, so the owner of a buffer must leave room.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)

Function = TypeVar("Function", bound=Callable[..., Any])


def inlined(function: Function) -> Function:
    """Let compiled code call `function`, which becomes part of its caller."""
    return cast(Function, register_jitable(forceinline=True)(function))


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    """Where `array` begins. It is signed, so that sums with other integers stay integers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, _WORD)

    return types.int64(array), generate


@intrinsic
def load_byte(typing_context: Any, address: Any) -> Any:
    """The byte at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(args[0], _BYTE.as_pointer())), _WORD)

    return types.int64(types.int64), generate


@intrinsic
def load_word(typing_context: Any, address: Any) -> Any:
    """The eight bytes from `address`, the first lowest: Numba's platforms are little-endian."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _WORD.as_pointer()), align=1)

    return types.uint64(types.int64), generate


@intrinsic
def store_byte(typing_context: Any, address: Any, byte: Any) -> Any:
    """Put `byte` at `address`, and give the next address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[1], builder.inttoptr(args[0], _BYTE.as_pointer()))
        return builder.add(args[0], _WORD(1))

    return types.int64(types.int64, types.uint8), generate


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    """The number of zero bits below the lowest one bit; 64 for zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), generate

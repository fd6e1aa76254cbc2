"""What the parser and the printer are built from. It can be called from compiled code only.

The intrinsics are machine instructions that Numba has no name for. Text is reached by address,
which spares each byte an index check for negative numbers and each call a reference count. Nothing
checks bounds, so the owner of a buffer must leave room.

`to_float` and `to_decimal` convert between floats and decimals, `digits * 10**exponent`. Both
multiply by `10**e = 5**e * 2**e`. The power of two is exact. The power of five and the product are
each held as a sum of two floats, which is good to about 31 digits.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ffm_gpu.utils.jit import inlined

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)

MAX_DIGITS = 18
"""How many decimal digits always fit in an int64."""

_MAX_EXPONENT = 350  # Beyond it, any number of up to MAX_DIGITS digits is zero or infinite.
_SMALLEST_NORMAL = 2.0**-1022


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
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), generate


def _factors_of_power(exponent: int) -> tuple[float, float, float]:
    """`(high, low, two)` such that `10**exponent` is `(high + low) * two`."""
    numerator, denominator = 5 ** max(exponent, 0), 5 ** max(-exponent, 0)
    high = numerator / denominator
    top, bottom = high.as_integer_ratio()
    return high, (numerator * bottom - top * denominator) / (denominator * bottom), 2.0**exponent


_POWERS = np.array([_factors_of_power(e) for e in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])


@inlined
def to_float(digits: int, fraction: float, exponent: int) -> float:
    """The float64 nearest to `(digits + fraction) * 10**exponent`."""
    power = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT) + _MAX_EXPONENT
    high = float(digits)
    high, low = _times_five(high, (digits - int(high)) + fraction, power)
    two = float(_POWERS[power, 2])
    number = (high + low) * two
    if 0 < number <= _SMALLEST_NORMAL:  # Only here does `two` round, so add back what was lost.
        number += ((high - number / two) + low) * two
    return number


@inlined
def to_decimal(number: float, single: bool) -> tuple[int, int]:
    """A short `(digits, exponent)` that reads back as the finite, positive `number`.

    With `single`, `number` is a float32 and need only read back as one.
    """
    # Every decimal of up to 6 (or 15) digits survives a trip through a float32 (or float64), so
    # anything shorter shows up as trailing zeros. 9 (or 17) digits always suffice.
    exponent = math.floor(math.log10(number)) - (5 if single else 14)
    while True:
        power = _MAX_EXPONENT - exponent
        high, low = _times_five(number * _POWERS[power, 2], 0.0, power)
        digits = int(high)
        digits += math.floor((high - digits) + low + 0.5)
        read_back = to_float(digits, 0.0, exponent)
        if (np.float32(read_back) if single else read_back) == number:
            break
        exponent -= 1
    while digits % 10 == 0:
        digits //= 10
        exponent += 1
    return digits, exponent


@inlined
def _times_five(high: float, low: float, power: int) -> tuple[float, float]:
    """`high + low` times the power of five in row `power` of the table, again as a sum."""
    five_high, five_low = _POWERS[power, 0], _POWERS[power, 1]
    product = high * five_high
    rounding_error = multiply_add(high, five_high, -product)
    return product, rounding_error + (high * five_low + low * five_high)

"""Conversions between floats and decimals, `digits * 10**exponent`, for compiled code.

Both directions multiply by `10**e = 5**e * 2**e`. The power of two is exact. The power of five and
the product are each held as a sum of two floats, which is good to about 31 digits.
"""

import math

import numpy as np

from ffm_gpu.formats.libffm.intrinsics import inlined, multiply_add

MAX_DIGITS = 18
"""How many decimal digits always fit in an int64."""

_MAX_EXPONENT = 350  # Beyond it, any number of up to MAX_DIGITS digits is zero or infinite.
_SMALLEST_NORMAL = 2.0**-1022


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

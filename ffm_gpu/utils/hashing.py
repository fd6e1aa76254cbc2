"""Random numbers as a hash of a key and an index, so that every device draws the same ones.

The arguments are uint64. `mix`, `uniform` and `permute` are plain arithmetic: they take NumPy
arrays, and Numba compiles them for scalars. `kernels/random.cu` is their twin in CUDA C.
"""

from enum import IntEnum
from typing import Any

import numpy as np

GAMMA = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
FEISTEL_ROUNDS = 6


def mix(key: Any, index: Any) -> Any:
    """Output number `index` of the generator SplitMix64, seeded with `key`."""
    bits = key + (index + np.uint64(1)) * GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))


def unmix(outputs: Any) -> Any:
    """The `index` for which `mix(0, index)` gives each item of an array."""
    bits = _undo_shift(outputs, 31) * _invert(MULTIPLIERS[1])
    bits = _undo_shift(bits, 27) * _invert(MULTIPLIERS[0])
    return _undo_shift(bits, 30) * _invert(GAMMA) - np.uint64(1)


def _undo_shift(bits: Any, shift: int) -> Any:
    return bits ^ (bits >> np.uint64(shift)) ^ (bits >> np.uint64(2 * shift))


def _invert(multiplier: np.uint64) -> np.uint64:
    return np.uint64(pow(int(multiplier), -1, 2**64))


def skip(key: int, n_outputs: int) -> int:
    """The key whose outputs are those of `key`, less the first `n_outputs`."""
    return (key + n_outputs * int(GAMMA)) % 2**64


def uniform(key: Any, index: Any) -> Any:
    """A number in [0, 1) with 24 random bits, which float32 holds exactly."""
    return np.float32(np.int32(mix(key, index) >> np.uint64(40))) * np.float32(2.0**-24)


def permute(key: Any, index: Any, half_bits: Any) -> Any:
    """Shuffle [0, 4**half_bits) with a Feistel network.

    To shuffle [0, n), take `count_half_bits(n)` and apply this until the result is below n.
    """
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = index >> half_bits, index & mask
    for i in range(FEISTEL_ROUNDS):
        left, right = right, left ^ (mix(key, (right << np.uint64(3)) + np.uint64(i)) & mask)
    return (left << half_bits) | right


def count_half_bits(n: int) -> int:
    """The least `half_bits` for which `permute` covers [0, n)."""
    return max(1, ((n - 1).bit_length() + 1) // 2)


class Purpose(IntEnum):
    START = 0
    ORDER = 1
    HOLD_OUT = 2
    HASH = 3
    SEARCH = 4
    FOLD = 5
    NEGATIVES = 6
    LAG = 7


def derive_key(seed: int, purpose: Purpose, index: int = 0) -> int:
    """An independent key for each purpose and index under one seed."""
    with np.errstate(over="ignore"):
        return int(mix(mix(np.uint64(seed), np.uint64(purpose)), np.uint64(index)))

"""Find and group keys."""

from functools import cached_property
from typing import Any

import numpy as np

from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.fingerprints import fingerprint
from ffm_gpu.utils.jit import compiled, inlined

ABSENT = -1

_N_GUESSES, _NEAR = 4, 8  # So many guesses come so near to nearly any of ten million keys.


class KeySet:
    """Finds keys in the sorted array `keys`."""

    def __init__(self, keys: Array) -> None:
        self.keys = np.ascontiguousarray(keys, np.uint64)  # Compiled code takes their address.

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, wanted: Array) -> Array:
        """The place of each key, or `ABSENT`, as int32."""
        return _find_keys(self.keys, wanted)

    def has(self, wanted: Array) -> Array:
        return self.find(wanted) != ABSENT

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.keys)


@compiled
def _find_keys(keys: Array, wanted: Array) -> Array:
    places = np.empty(len(wanted), dtype=np.int32)
    for row in range(len(wanted)):
        places[row] = search_key(keys, wanted[row])
    return places


@inlined
def count_at_most(items: Array, limit: Any) -> int:
    """`np.searchsorted(items, limit, "right")`, which takes far longer to compile."""
    count, size = 0, len(items) + 1
    while size > 1:
        half = size // 2
        count += half * (items[np.uint64(count + half - 1)] <= limit)
        size -= half
    return count


@inlined
def search_key(keys: Array, key: np.uint64) -> int:
    """Find one key's place, or give `ABSENT`. An index would have to read all the keys.

    Keys are uniform, so a few steps of interpolation lead close to it.
    """
    low, high = 0, len(keys)
    if high > 4 * _NEAR:
        last, scale, place = high - 1, high / 2.0**63, 0
        for _ in range(_N_GUESSES):
            gap = np.int64(key >> np.uint64(1)) - np.int64(keys[np.uint64(place)] >> np.uint64(1))
            place = min(max(place + int(gap * scale), _NEAR), last - _NEAR)
        if (keys[place - _NEAR] <= key) & (key < keys[place + _NEAR]):
            low, high = place - _NEAR, place + _NEAR
    place = low + count_at_most(keys[low:high], key) - 1
    return place if place >= 0 and keys[place] == key else ABSENT


@compiled
def group(keys: Array, limit: int) -> tuple[Array, Array]:
    """The first place of each distinct key, and for each place the number of its key.

    The search ends at the first key beyond the `limit` distinct ones. Keys are uniform, so their
    low bits serve as the hash of a table that is kept at most half full.
    """
    firsts, groups = np.empty(len(keys), dtype=np.int64), np.empty(len(keys), dtype=np.int64)
    distinct = np.empty(len(keys), dtype=np.uint64)
    table = np.empty(0, dtype=np.int32)
    n_groups = row = 0
    while row < len(keys) and n_groups <= limit:
        table = np.full(max(1024, min(8 * len(table), _round_up(2 * len(keys)))), -1, np.int32)
        for number in range(n_groups):
            table[_probe(table, distinct, distinct[number])] = number
        room = min(len(table) // 2, limit + 1)
        while row < len(keys) and n_groups < room:
            bucket = _probe(table, distinct, keys[row])
            if table[bucket] < 0:
                table[bucket], distinct[n_groups], firsts[n_groups] = n_groups, keys[row], row
                n_groups += 1
            groups[row] = table[bucket]
            row += 1
    return firsts[:n_groups], groups[:row]


@inlined
def _probe(table: Array, distinct: Array, key: np.uint64) -> np.uint64:
    """The bucket that holds the number of `key`, or the free one that it belongs in."""
    mask = np.uint64(len(table) - 1)
    bucket = key & mask
    while table[bucket] >= 0 and distinct[np.uint32(table[bucket])] != key:
        bucket = (bucket + np.uint64(1)) & mask
    return bucket


@inlined
def _round_up(size: int) -> int:
    power = 1
    while power < size:
        power *= 2
    return power

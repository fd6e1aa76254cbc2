"""Find and group keys."""

from functools import cached_property
from typing import Any

import numpy as np

from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.fingerprints import fingerprint
from ffm_gpu.utils.jit import compiled, inlined

ABSENT = -1


class KeySet:
    """Finds keys in the sorted array `keys`."""

    def __init__(self, keys: Array) -> None:
        self.keys = np.ascontiguousarray(keys, np.uint64)  # Compiled code takes their address.

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, wanted: Array) -> Array:
        """The place of each key, or `ABSENT`, as int32."""
        if not len(self):
            return np.full(len(wanted), ABSENT, dtype=np.int32)
        return _find_keys(self.keys, *self._index, wanted)

    def has(self, wanted: Array) -> Array:
        return self.find(wanted) != ABSENT

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.keys)

    @cached_property
    def _index(self) -> tuple[Array, np.uint64]:
        """Where the keys with each prefix start. Keys are uniform, so few share a prefix."""
        n_bits = len(self).bit_length() + 1
        shift = np.uint64(64 - n_bits)
        starts = np.zeros(2**n_bits + 1, dtype=np.int32)
        prefixes = (self.keys >> shift).view(np.int64)
        np.bincount(prefixes, minlength=2**n_bits).cumsum(out=starts[1:])
        return starts, shift


@compiled
def _find_keys(keys: Array, starts: Array, shift: np.uint64, wanted: Array) -> Array:
    """Few prefixes have more than two keys. Those two take no branch, which would be random."""
    places, last = np.empty(len(wanted), dtype=np.int32), np.uint32(len(keys) - 1)
    for row in range(len(wanted)):
        key = wanted[row]
        place = np.uint32(starts[key >> shift])
        place = np.uint32(place + (keys[place if place < last else last] < key))
        place = np.uint32(place + (keys[place if place < last else last] < key))
        place = place if place < last else last
        while (keys[place] < key) & (place < last):
            place = np.uint32(place + 1)
        places[row] = (np.int64(place) + 1) * (keys[place] == key) + ABSENT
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
    """`KeySet.find` for one key, with no index, which would read all the keys."""
    place = count_at_most(keys, key) - 1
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

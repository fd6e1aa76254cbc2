"""Find the rows of a table that are copies of others, as a double export or oversampling leaves.

A copy is no new evidence. Counted, it makes a rare value look frequent; held out, it rewards the
model for learning its original by heart. But in a table of a few small columns, equal rows are
separate events. Two signs tell these apart, and copying changes neither:

- Rows that are equal by nature often differ in their labels, and copies never do.
- The columns may have so few combinations that rows must meet by chance.

If these explain the repeats, a row counts as a copy only where every row of its class occurs a
whole multiple of times.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ffm_gpu.backends.rows import Rows, running_total
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import Collector, RowSource, allocate, collect
from ffm_gpu.utils.arrays import Array, beside, move, on_gpu
from ffm_gpu.utils.hashing import mix

if TYPE_CHECKING:  # Encoded rows need no Arrow.
    from ffm_gpu.data.distinct import RowIds

_SAMPLE_ROWS = 2**18  # to judge the repeats on
_SAMPLE_CELLS = 2**11  # of a column, to see how often two of them match
_FEWEST_DISTINCT_ROWS, _FEWEST_IN_A_CLASS = 100, 20  # Fewer show no pattern.
_HARMLESS_SHARE = 0.01
_FEW_VALUES_CHANCE = 0.1
_MOST_BY_NATURE = 2  # times the repeats that the two signs lead to expect; real logs reach 1.3
_BYTES_PER_SORTED_ROW = 128
_HOST_BYTES, _DEVICE_BYTES = 2**18, 2**27  # of rows that are hashed at once
_CACHED_ROWS = 2**16  # Their hashes stay in the cache.
_MOST_FIELDS = 256  # Any further ones share a sample of cells with these.


@dataclass(frozen=True)
class Copies:
    """Arrays with an item for each row. They lie on disk if they exceed the budget."""

    originals: Array  # the number of the row that it is a copy of, or else its own
    labels: Array  # of an original: the weighted mean over it and its copies
    weights: Array  # of an original: their sum
    n_originals: int

    def find_originals(self, start: int, stop: int) -> Array:
        """Whether each of the rows `start:stop` is no copy."""
        return self.originals[start:stop] == np.arange(start, stop)

    def draw(self, share: float, key: int, start: int, stop: int) -> Array:
        """Whether each of the rows `start:stop` is in a random `share` of the groups of copies."""
        groups = np.unique(self.originals[:: math.ceil(len(self.originals) / _SAMPLE_ROWS)])
        limit = np.sort(mix(np.uint64(key), groups.view(np.uint64)))[int(share * (len(groups) - 1))]
        return mix(np.uint64(key), self.originals[start:stop].view(np.uint64)) <= limit


class CopyFinder:
    """Finds the copies among a table's rows, from the 64-bit keys of its cells.

    Call `start_block` for each block, and then `add_column`, from any threads, for its columns.
    Copies may differ in a row id. So a column that starts with distinct cells is hashed apart,
    until `finish` is told whether it holds ids.
    """

    def __init__(self, budget: Budget) -> None:
        self.n_rows, self._budget, self._lock = 0, budget, Lock()
        self._hashed = Collector(replace(budget, n_bytes=budget.n_bytes // 4))
        self.keeps_labels = False  # Only rows with the same label are then merged.
        self._n_matches = 0.0  # the earlier blocks' rows, each times its chance to equal another
        self._first_keys: dict[int, Array] = {}  # of the columns that are hashed apart

    def start_block(
        self,
        n_rows: int,
        n_columns: int,
        labels: Array | None,
        weights: Array | None,
        offset: Array | None = None,
    ) -> None:
        """Rows with different offsets are no copies."""
        if self.n_rows:
            self._append_block()
            self._n_matches += self._count_matches()
        self.n_rows += n_rows
        self._hashes, self._apart = np.zeros(n_rows, dtype=np.int64), dict[int, Array]()
        if offset is not None:
            self._hashes += mix(np.uint64(0), (offset + 0.0).view(np.uint64)).view(np.int64)
        self._labels = labels
        self._weights = np.broadcast_to(1.0, n_rows) if weights is None else weights
        self._multipliers = _draw_multipliers(np.arange(n_columns))
        self._sample_rows = _draw_rows(n_rows)
        self._sample = np.zeros((n_columns, len(self._sample_rows)), dtype=np.uint64)

    def add_column(self, column: int, keys: Array, ids: "RowIds", may_hold_ids: bool) -> None:
        """Add a column whose rows have these `ids` among the `keys`."""
        is_first = len(self._hashes) == self.n_rows
        if may_hold_ids and is_first and _are_distinct(ids.spread(keys, slice(_SAMPLE_CELLS))):
            self._first_keys[column] = ids.spread(keys)
        terms = keys.view(np.int64) * self._multipliers[column]
        if column in self._first_keys:
            self._apart[column] = ids.spread(terms)
            return
        self._sample[column] = ids.spread(keys, self._sample_rows)
        for start in range(0, len(self._hashes), _CACHED_ROWS):
            own = ids.spread(terms, rows := slice(start, start + _CACHED_ROWS))
            with self._lock:
                self._hashes[rows] += own

    def finish(self, id_columns: Collection[int]) -> Copies | None:
        """Those of the `id_columns` that have a value for each row are left out."""
        is_kept = [
            not (column in id_columns and _are_distinct(keys))
            for column, keys in sorted(self._first_keys.items())
        ]

        def measure_match_chance() -> float:
            return 0.0 if any(is_kept) else (self._n_matches + self._count_matches()) / self.n_rows

        def add_up(block: Dataset) -> Dataset:
            hashes = block.rows.features[:, [True, *is_kept]].sum(axis=1, keepdims=True)
            return replace(block, rows=Rows(hashes))

        self._append_block()
        hashed = self._hashed.finish()
        if is_kept:
            hashed = collect(map(add_up, hashed.blocks()), self._budget)
        return _find_copies(hashed, measure_match_chance, self._budget, self.keeps_labels)

    def _append_block(self) -> None:
        apart = (terms for _, terms in sorted(self._apart.items()))
        rows = Rows(np.column_stack([self._hashes, *apart]))
        self._hashed.append(Dataset(rows, self._labels, self._weights))

    def _count_matches(self) -> float:
        return len(self._hashes) * _measure_match_chance(self._sample)


def _are_distinct(keys: Array) -> bool:
    keys = np.sort(keys)
    return len(keys) >= _FEWEST_DISTINCT_ROWS and bool((keys[1:] != keys[:-1]).all())


def _find_copies(
    hashed: RowSource, match_chance: Callable[[], float], budget: Budget, keeps_labels: bool = False
) -> Copies | None:
    """`hashed` has each row's hash as its one feature. None stands for no copies worth merging."""
    n_samples = math.ceil(hashed.n_rows / _SAMPLE_ROWS)
    sample = _select(hashed, 0, n_samples)
    hashes = np.sort(sample.hashes)
    if not (hashes[1:] == hashes[:-1]).any():
        return None
    sizes = _choose_group_sizes(sample, n_samples * match_chance())
    if sizes is not None and set(sizes.values()) <= {1}:
        return None

    originals, n_originals = allocate(hashed.n_rows, np.int64, budget), 0
    labels, weights = (allocate(hashed.n_rows, np.float64, budget) for _ in range(2))
    n_parts = math.ceil(hashed.n_rows * _BYTES_PER_SORTED_ROW / budget.n_bytes)
    for number in range(n_parts):
        part = _select(hashed, number, n_parts)
        if keeps_labels:
            part = part._replace(hashes=part.hash_with_labels())
        firsts, groups = _group(part, sizes)
        rows, totals = part.rows[firsts], np.bincount(groups, part.weights)
        offsets = np.bincount(groups, part.weights * (part.labels - part.labels[firsts][groups]))
        originals[part.rows], n_originals = rows[groups], n_originals + len(rows)
        labels[rows] = part.labels[firsts] + offsets / np.where(totals, totals, 1)
        weights[rows] = totals
    return Copies(originals, labels, weights, n_originals)


def find_encoded_copies(data: RowSource) -> Copies | None:
    """The copies among labelled rows of entries, on any device."""
    budget = Budget.of() if isinstance(data, Dataset) else data.budget
    hashed = collect(_hash_blocks(data), budget)
    return _find_copies(hashed, lambda: _measure_rows_match_chance(next(data.blocks())), budget)


class _Part(NamedTuple):
    """Some rows of a table, in their order, with all the rows that equal them."""

    rows: Array
    hashes: Array
    labels: Array
    weights: Array

    def hash_with_labels(self) -> Array:
        return mix(self.hashes.view(np.uint64), (self.labels + 0.0).view(np.uint64))


def _select(hashed: RowSource, number: int, n_parts: int) -> _Part:
    pieces, start = [], 0
    for block in hashed.blocks():
        hashes = block.rows.features[:, 0]
        places = np.flatnonzero((hashes >> 32 & 2**31 - 1) * n_parts >> 31 == number)
        labels = np.zeros(len(places)) if block.labels is None else block.labels[places]
        weights = np.ones(len(places)) if block.weights is None else block.weights[places]
        pieces.append((start + places, hashes[places], labels, weights))
        start += len(block)
    return _Part(*map(np.concatenate, zip(*pieces, strict=True)))


def _choose_group_sizes(sample: _Part, match_chance: float) -> dict[float, int] | None:
    """By label, how many equal rows stand for one; None if any number do.

    Labels that are not two classes go by NaN. `match_chance` is scaled up as the sample is down.
    """
    _, firsts, counts = np.unique(sample.hash_with_labels(), return_index=True, return_counts=True)
    if len(firsts) < _FEWEST_DISTINCT_ROWS:
        return {}
    labels, groups = sample.labels[firsts], np.unique(sample.hashes[firsts], return_inverse=True)[1]
    has_twin = np.bincount(groups)[groups] > 1  # an equal row with another label
    distinct = np.unique(labels).tolist()
    classes = {label: labels == label for label in distinct} if len(distinct) <= 2 else {}
    members = classes or {math.nan: np.ones(len(labels), dtype=bool)}

    repeated = max((counts[mask] > 1).mean() for mask in members.values())
    rarest = has_twin[min(members.values(), key=np.count_nonzero)]
    # A class of few rows, or of none, gets the benefit of the doubt.
    by_labels = (rarest.sum() + 2) / (len(rarest) + 2) if len(distinct) > 1 else 1.0
    by_chance = len(labels) * match_chance
    if repeated > max(_HARMLESS_SHARE, _MOST_BY_NATURE * max(by_labels, by_chance)):
        return None
    if classes and rarest.sum() >= _FEWEST_IN_A_CLASS and by_labels > 10 * repeated:
        return None  # Each event has been split into a row for its clicks and one for the rest.
    if by_chance > 0.75 and not has_twin.any():
        return {}  # Every combination has its one label, so there is no noise to learn by heart.
    return {
        label: int(np.gcd.reduce(counts[mask]))
        for label, mask in members.items()
        if mask.sum() >= _FEWEST_IN_A_CLASS
    }


def _group(part: _Part, sizes: dict[float, int] | None) -> tuple[Array, Array]:
    """The first place of each group of copies, and the group of each place."""
    keys = part.hashes
    if sizes is not None:
        keys, own_sizes = part.hash_with_labels(), np.ones(len(keys), dtype=np.int64)
        for label, size in sizes.items():
            own_sizes[(part.labels == label) | math.isnan(label)] = size
        order = np.argsort(keys, kind="stable")
        ranks = np.empty_like(order)  # among the equal rows
        ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
        keys = mix(keys, (ranks // own_sizes).view(np.uint64))
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts, groups


def _hash_blocks(data: RowSource) -> Iterator[Dataset]:
    for block in data.blocks():
        features = block.rows.features
        with beside(features) as xp:
            parts = block.cut(_DEVICE_BYTES if on_gpu(features) else _HOST_BYTES)
            hashes = xp.concatenate([_hash_rows(part.rows, xp) for part in parts])
            hashed = replace(block, rows=Rows(hashes.reshape(-1, 1))).moved(np)
        yield hashed


def _hash_rows(rows: Rows, xp: object) -> Array:
    terms = _hash_entries(rows, xp)
    if rows.offsets is None:
        return terms.sum(axis=1)
    totals = running_total(terms)[rows.offsets]
    return totals[1:] - totals[:-1]


def _hash_entries(rows: Rows, xp: object) -> Array:
    keys = rows.features
    by_value, by_feature, by_field = _draw_multipliers(np.arange(-3, 0))
    if rows.values is not None:
        keys = keys + rows.values.view(np.int32) * by_value
    if rows.fields is None:
        return keys * move(_draw_multipliers(np.arange(keys.shape[1])), xp)
    keys = keys * by_feature + rows.fields * by_field
    return keys * (keys >> 32)  # Or else the features 1 and 4 would add up as 2 and 3 do.


def _measure_rows_match_chance(block: Dataset) -> float:
    with beside(block.rows.features) as xp:
        sample = block.rows.take(move(_draw_rows(len(block)), xp)).moved(np)
    offsets, fields, features, values = sample.entries()
    cells = np.zeros((_MOST_FIELDS, len(sample)), dtype=np.int64)
    owners = np.repeat(np.arange(len(sample)), np.diff(offsets))
    terms = _hash_entries(Rows(features, values, offsets, fields), np)
    np.add.at(cells, (fields % len(cells), owners), terms)
    return _measure_match_chance(cells[cells.any(axis=1)])


def _measure_match_chance(columns: Array) -> float:
    """That two rows are equal by nature, from a sample of each column's keys."""
    chances, n_pairs = [], max(1, columns.shape[1] * (columns.shape[1] - 1))
    for keys in columns:
        counts = np.unique(keys, return_counts=True)[1]
        chances.append(float(counts @ (counts - 1)) / n_pairs)
    # Columns of a few values each go together so often that any two rows may well be equal.
    return 1.0 if min(chances, default=1) >= _FEW_VALUES_CHANCE else math.prod(sorted(chances))


def _draw_multipliers(numbers: Array) -> Array:
    return mix(np.uint64(1), numbers.view(np.uint64)).view(np.int64) | 1


def _draw_rows(n_rows: int) -> Array:
    if n_rows <= _SAMPLE_CELLS:
        return np.arange(n_rows)
    return np.random.default_rng(0).choice(n_rows, _SAMPLE_CELLS, replace=False)

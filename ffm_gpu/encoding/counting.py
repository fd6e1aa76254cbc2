"""Count a field's values exactly, a block of rows at a time, and on disk if they outgrow memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import call
from threading import Lock
from typing import Literal, NamedTuple

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import TempFile
from ffm_gpu.encoding.lookup import ABSENT, KeySet, group
from ffm_gpu.encoding.names import GetNames, NameKind, Names
from ffm_gpu.encoding.values import Values, name_numbers
from ffm_gpu.utils.arrays import Array

Method = Literal["category", "hash", "integer", "bins", "log", "value"]
"""How one field encodes. It is the column's role, except in lists and times."""

NUMERIC_METHODS = ("bins", "log", "value")
"""These give no number a feature of its own, and so need no exact count of numbers."""

MAX_RARE_VALUES = 2**15
"""How many of a field's rare values keep their counts, for `partial_fit` to add to."""

LARGEST = float(np.finfo(np.float64).max)

_N_GROUPS, _N_TAIL_GROUPS = 2048, 128  # in a thinned level of a `Sketch`
_MAX_PER_LEVEL = 4 * _N_GROUPS
_EMPTY = np.empty(0), np.empty(0)

BYTES_PER_COUNT = 40
_TYPES = (np.uint64, np.uint64, np.float64, np.float64, np.float64)  # of `ValueCounts`
_CHUNK_SIZE = 2**15  # counts in memory at a time, for each thread that merges runs
_COUNTS_SHARE = 0.25  # of the budget
_MAX_RUNS = 128  # in one merge, so that each read stays long


@dataclass
class ValueCounts:
    """Arrays with one item for each distinct value, and in text for each way of spelling it."""

    keys: Array
    spellings: Array  # as in `Values`; 0 for cells that are not text
    numbers: Array
    counts: Array
    label_sums: Array

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: slice | Array) -> "ValueCounts":
        return ValueCounts(*[array[index] for array in vars(self).values()])

    @classmethod
    def of(cls, values: Values, labels: Array | None) -> tuple["ValueCounts", Values]:
        """The counts, and the first cell of each. `labels` has one for each row."""
        firsts, groups = group(values.verbatim().keys, len(values))
        counts = np.bincount(groups, values.ids.counts).astype(np.float64)
        sums: Array = np.zeros(len(firsts))
        if labels is not None and not np.isnan(values.numbers).all():  # Only numbers need them.
            sums = np.bincount(groups, values.ids.add_up(labels))
        distinct = values.take(firsts)
        spellings = distinct.spellings
        if spellings is None:
            spellings = np.zeros(len(firsts), dtype=np.uint64)
        return cls(distinct.keys, spellings, distinct.numbers, counts, sums), distinct

    @classmethod
    def concatenate(cls, parts: Sequence["ValueCounts"]) -> "ValueCounts":
        parts = [part for part in parts if len(part)] or [NO_COUNTS]
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    @classmethod
    def merge(cls, parts: Sequence["ValueCounts"]) -> "ValueCounts":
        """The parts' counts, added up."""
        whole = cls.concatenate(parts)
        if any(whole is part for part in parts):
            return whole
        return whole._add_up(whole.keys + 2 * whole.spellings)

    def select(self, mask: Array) -> "ValueCounts":
        (places,) = mask.nonzero()
        return self if len(places) == len(self) else self[places]

    def by_value(self) -> "ValueCounts":
        """One item for each value, however it is spelled."""
        return self._add_up(self.keys) if self._may_repeat_values() else self

    def get_keys(self, verbatim: bool) -> Array:
        return np.where(self.spellings, self.spellings, self.keys) if verbatim else self.keys

    def by_spelling(self) -> "ValueCounts":
        """These counts under the keys that `Values.verbatim` gives."""
        keys = self.get_keys(verbatim=True)
        return ValueCounts(keys, keys, self.numbers, self.counts, self.label_sums)._add_up(keys)

    def count_all_spellings(self) -> Array:
        """For each item, the count of its value."""
        if not self._may_repeat_values():
            return self.counts
        _, groups = group(self.keys, len(self))
        return np.bincount(groups, self.counts)[groups]

    def spelling_matters(self) -> bool:
        """Whether text spells one value in ways that `Values.verbatim` tells apart."""
        if not self._may_repeat_values():
            return False
        keys = self.keys[(self.spellings != 0) & ~np.isnan(self.numbers)]
        return len(group(keys, len(keys))[0]) < len(keys)

    def _may_repeat_values(self) -> bool:
        return bool(np.count_nonzero(self.spellings) and (self.spellings != self.keys).any())

    def _add_up(self, ids: Array) -> "ValueCounts":
        firsts, groups = group(ids, len(ids))
        if len(firsts) == len(ids):
            return self
        sums = np.bincount(groups, self.counts), np.bincount(groups, self.label_sums)
        return ValueCounts(self.keys[firsts], self.spellings[firsts], self.numbers[firsts], *sums)


NO_COUNTS = ValueCounts(*(np.empty(0, dtype) for dtype in _TYPES))


class Sketch:
    """A quantile sketch: numbers and their counts, in memory that grows with log(n_rows).

    A level that is full passes a thinned copy up to the next one. Each level moves a number's rank
    by at most 1/2048 of all rows, in whatever order they come, and a billion rows take ten
    levels. The latest numbers are not thinned, so those that come all at once stay exact.
    """

    def __init__(self) -> None:
        self._levels: list[tuple[Array, Array]] = [_EMPTY]
        self._ends: set[float] = set()  # exact, where thinning would lose them

    def add(self, numbers: Array, counts: Array | None = None) -> None:
        levels = self._levels
        for place, level in enumerate(levels):
            if len(level[0]) > _MAX_PER_LEVEL:
                if place + 1 == len(levels):
                    levels.append(_EMPTY)
                levels[place], levels[place + 1] = _EMPTY, _merge(levels[place + 1], _thin(*level))
        if len(numbers):
            levels[0] = _merge(levels[0], _count(numbers, counts))
            self._ends |= {numbers.min(), numbers.max()}

    def find_range(self, others: Array) -> tuple[float, float]:
        """The least and the greatest of the finite numbers, here and among `others`."""
        numbers = np.concatenate([list(self._ends), others])
        numbers = numbers[np.isfinite(numbers)]
        return float(numbers.min(initial=LARGEST)), float(numbers.max(initial=-LARGEST))

    def read(self) -> tuple[Array, Array]:
        """Distinct numbers in rising order, and how many rows each stands for."""
        return _merge(*self._levels)


def _count(numbers: Array, counts: Array | None) -> tuple[Array, Array]:
    if counts is None:
        return np.unique(numbers, return_counts=True)
    distinct, places = np.unique(numbers, return_inverse=True)
    return distinct, np.bincount(places, counts)


def _merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    filled = [part for part in parts if len(part[0])] or [_EMPTY]
    if len(filled) == 1:
        return filled[0]
    numbers, counts = map(np.concatenate, zip(*filled, strict=True))
    order = np.argsort(numbers, kind="stable")  # It merges sorted runs in linear time.
    numbers = numbers[order]
    firsts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
    return numbers[firsts], np.add.reduceat(counts[order], firsts)


def _thin(numbers: Array, counts: Array) -> tuple[Array, Array]:
    """Let the median of each group of neighbours stand for it.

    Groups shrink towards both ends, where the bins of the role "log" hold few rows.
    """
    ranks = counts.cumsum()
    size = ranks[-1] / _N_GROUPS
    tail = np.geomspace(1, 16 * size, _N_TAIL_GROUPS)
    cuts = np.concatenate([size * np.arange(_N_GROUPS), tail, ranks[-1] - tail])
    firsts = np.unique(ranks[:-1].searchsorted(cuts, side="right"))
    sums = np.add.reduceat(counts, firsts)
    return numbers[ranks.searchsorted(sums.cumsum() - sums / 2)], sums


class Moments(NamedTuple):
    """The count, the mean and the standard deviation of some numbers."""

    n_numbers: int = 0
    mean: float = 0.0
    std: float = 0.0

    def including(self, numbers: Array) -> "Moments":
        if len(numbers) == 0:
            return self
        largest = float(max(numbers.max(), -numbers.min())) or 1.0
        scaled = numbers if largest == 1 else numbers / largest  # Keeps the squares within float64.
        mean, std = largest * float(scaled.mean()), largest * float(scaled.std())
        n_numbers = self.n_numbers + len(numbers)
        old, new = self.n_numbers / n_numbers, len(numbers) / n_numbers
        gap = mean - self.mean
        std = math.hypot(old**0.5 * self.std, new**0.5 * std, (old * new) ** 0.5 * gap)
        return Moments(n_numbers, self.mean + new * gap, std)


class NameCollector:
    """Keeps the text of the first cell with each key, until it is known which get a feature.

    The text of the last block is not copied, so a table in memory costs next to nothing.
    """

    def __init__(self) -> None:
        # From the oldest to the newest. A key may be in several parts.
        self._on_disk: list[Callable[[], list[tuple[Array, Names]]]] = []
        self._in_memory: list[tuple[Array, Names]] = []
        self._in_block: list[tuple[Array, GetNames]] = []

    def add(self, distinct: Values) -> None:
        if distinct.get_names is None:
            return
        (rows,) = distinct.has_text().nonzero()
        if len(rows):
            words = distinct if len(rows) == len(distinct) else distinct.take(rows)
            assert words.get_names is not None
            self._in_block.append((words.verbatim().keys, words.get_names))

    def end_block(self) -> int:
        """Copy the names out of the block's cells, and give the bytes that are held in memory."""
        parts = self._in_memory
        parts += [(keys, get_names(np.arange(len(keys)))) for keys, get_names in self._in_block]
        self._in_block = []
        # Merging only once the newer parts match the first in size keeps the total time linear.
        if len(parts) > 1 and sum(len(keys) for keys, _ in parts) >= 2 * len(parts[0][0]):
            keys = np.concatenate([keys for keys, _ in parts])
            firsts, _ = group(keys, len(keys))
            parts[:] = [(keys[firsts], Names.concatenate([n for _, n in parts]).take(firsts))]
        return sum(keys.nbytes + names.n_bytes for keys, names in parts)

    def move_to(self, file: TempFile) -> None:
        self._on_disk.append(file.store(self._in_memory))
        self._in_memory = []

    def find(self, wanted: KeySet) -> Names:
        """The names of keys that have been counted. Those without text are numbers, or missing."""
        found: list[Names] = []
        places, is_open = [], np.ones(len(wanted), dtype=bool)
        for keys, get_names in self._read_parts() if len(wanted) else ():
            matches = wanted.find(keys)
            (rows,) = (matches != ABSENT).nonzero()
            if len(rows) == len(wanted) and not found:  # One part has all, so copy them just once.
                sources = np.empty(len(rows), dtype=np.int64)
                sources[matches[rows]] = rows
                return get_names(sources)
            rows = rows[is_open[matches[rows]]]
            if len(rows):
                is_open[matches[rows]] = False
                found.append(get_names(rows))
                places.append(matches[rows])
        names = name_numbers(wanted.keys)
        return names.put(np.concatenate(places), Names.concatenate(found)) if found else names

    def find_some(self, keys: Array, is_wanted: Array) -> Names:
        """The names of keys in any order. Those that are not wanted are unknown."""
        names, (places,) = Names.full(len(keys), NameKind.UNKNOWN), is_wanted.nonzero()
        if len(places) == 0:
            return names
        places = places[keys[places].argsort()]
        return names.put(places, self.find(KeySet(keys[places])))

    def _read_parts(self) -> Iterator[tuple[Array, GetNames]]:
        for parts in chain(map(call, self._on_disk), [self._in_memory]):
            yield from ((keys, names.take) for keys, names in parts)
        yield from self._in_block


class FieldStats(NamedTuple):
    """What a field is fitted to. Both kinds of counts hold only values that may get a feature."""

    counts: ValueCounts  # the most common or known rare values by rising count, then `frequent`
    frequent: ValueCounts  # those in `min_count` rows or more, by rising key
    other_numbers: Sketch  # the numbers that are not frequent; empty for categories
    moments: Moments  # of all numbers, for the method "value"
    n_values: int  # cells or list items
    n_borderline: int  # those whose value would be rare with one row less
    verbatim: bool  # See `Values.verbatim`.
    names: NameCollector


class ValueCounter:
    """Counts are exact, in whatever order the rows come. Only quantiles are approximate."""

    def __init__(self) -> None:
        self._parts: list[ValueCounts] = []
        self._runs: list[Run] = []
        self._sketch, self._moments, self._n_values = Sketch(), Moments(), 0
        self._names = NameCollector()

    def __len__(self) -> int:
        """The counts in memory."""
        return sum(map(len, self._parts))

    def end_block(self) -> int:
        """Let go of the block's cells, and give the bytes that are held in memory."""
        return len(self) * BYTES_PER_COUNT + self._names.end_block()

    def add(self, method: Method, values: Values, labels: Array | None = None) -> None:
        self._n_values += values.n_rows
        if method == "hash":  # It needs to know only whether the spelling of numerals matters.
            is_numeral = ~np.isnan(values.numbers) & (values.spellings is not None)
            values, labels = values.take(np.flatnonzero(is_numeral)), None
        elif method in NUMERIC_METHODS:
            is_number = ~np.isnan(values.numbers)
            counts = values.ids.counts
            self._sketch.add(
                values.numbers[is_number], None if counts is None else counts[is_number]
            )
            if method == "value":
                numbers = values.ids.spread(values.numbers)
                self._moments = self._moments.including(numbers[~np.isnan(numbers)])
            values, labels = values.take(np.flatnonzero(~is_number)), None
        if len(values):
            part, distinct = ValueCounts.of(values, labels)
            self._parts.append(part)
            if method != "hash":
                self._names.add(distinct)
        # Merging only once the newer parts match the first in size keeps the total time linear.
        if len(self._parts) > 1 and len(self) >= 2 * len(self._parts[0]):
            self._parts = [ValueCounts.merge(self._parts)]

    def move_to(self, spill: "SpillFile") -> None:
        self._move_counts_to(spill)
        self._names.move_to(spill.file)

    def _move_counts_to(self, spill: "SpillFile") -> None:
        if self._parts:
            self._runs.append(spill.write([ValueCounts.merge(self._parts)]))
            self._parts = []

    def finish(
        self,
        method: Method,
        min_count: int,
        spill: "SpillFile",
        verbatim: bool | None = None,
        known: KeySet | None = None,
    ) -> FieldStats:
        """Add up all counts. The `known` values keep theirs, however rare they are.

        Unless `verbatim` is given, it is whether spelling matters in these rows.
        """
        parts, rare, spelling_matters = [], NO_COUNTS, False
        for chunk in self._drain(spill):
            if method in ("category", "hash"):
                spelling_matters = spelling_matters or chunk.spelling_matters()
            else:
                chunk = self._sketch_numbers(chunk.by_value(), method, min_count)
            if method == "hash":
                continue
            if not self._runs and len(chunk) <= MAX_RARE_VALUES:  # All that there is can stay.
                parts.append(chunk)
                continue
            is_kept = chunk.count_all_spellings() >= min_count
            if known:
                is_kept |= known.has(chunk.get_keys(bool(verbatim)))
            parts.append(chunk.select(is_kept))
            rare = ValueCounts.concatenate([rare, _keep_most_common(chunk, ~is_kept)])
            if len(rare) > 2 * MAX_RARE_VALUES:
                rare = _keep_most_common(rare)

        verbatim = spelling_matters if verbatim is None else verbatim
        kept = ValueCounts.concatenate([*parts, _keep_most_common(rare)])
        kept = kept.by_spelling() if verbatim else kept.by_value()
        kept, frequent = _sort_counts(kept, min_count)
        n_borderline = min_count * int(np.count_nonzero(frequent.counts == min_count))
        totals = self._moments, self._n_values, n_borderline
        return FieldStats(kept, frequent, self._sketch, *totals, verbatim, self._names)

    def _drain(self, spill: "SpillFile") -> Iterable[ValueCounts]:
        """Give up all counts, in chunks that share no value."""
        if self._runs:
            self._move_counts_to(spill)
            return spill.merge(self._runs)
        parts, self._parts = self._parts, []
        return [ValueCounts.merge(parts)] if parts else []

    def _sketch_numbers(self, chunk: ValueCounts, method: Method, min_count: int) -> ValueCounts:
        """Add the numbers that get no feature to the sketch. Gives the values that may get one."""
        is_number = ~np.isnan(chunk.numbers)
        is_binned = is_number & (chunk.counts < min_count) if method == "integer" else is_number
        self._sketch.add(chunk.numbers[is_binned], chunk.counts[is_binned])
        return chunk if method == "integer" else chunk.select(~is_number)


def _keep_most_common(counts: ValueCounts, mask: Array | None = None) -> ValueCounts:
    if mask is None and len(counts) <= MAX_RARE_VALUES:
        return counts
    places = np.arange(len(counts)) if mask is None else np.flatnonzero(mask)
    if len(places) > MAX_RARE_VALUES:
        places = places[_rank(counts, places).argpartition(-MAX_RARE_VALUES)[-MAX_RARE_VALUES:]]
    return counts[places]


def _sort_counts(counts: ValueCounts, min_count: int) -> tuple[ValueCounts, ValueCounts]:
    """Give `FieldStats.counts` and `FieldStats.frequent`."""
    is_frequent = counts.counts >= min_count
    (rare,), (frequent,) = (~is_frequent).nonzero(), is_frequent.nonzero()
    rare, frequent = rare[_rank(counts, rare).argsort()], frequent[counts.keys[frequent].argsort()]
    counts = counts[np.concatenate([rare, frequent])]
    return counts, counts[len(rare) :]


def _rank(counts: ValueCounts, places: Array) -> Array:
    """Rank values by count and then by key, so that the order of the rows does not matter."""
    return counts.counts[places] + counts.keys[places] / 2.0**64


@dataclass
class Run:
    """The counts from the byte `start` up to `stop` in a `SpillFile`, by rising key."""

    start: int
    stop: int

    def __len__(self) -> int:
        return (self.stop - self.start) // BYTES_PER_COUNT


class SpillFile:
    """A temporary file of names and sorted runs, made once it is needed. Threads may share it."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lock = folder, Lock()

    @cached_property
    def file(self) -> TempFile:
        return TempFile(self._folder)

    def write(self, chunks: Iterable[ValueCounts]) -> Run:
        """One run of all `chunks`, each of whose keys lie above the earlier ones'."""
        with self._lock:
            start = self.file.n_bytes
            for counts in chunks:
                packed = np.stack([a.view(np.uint64) for a in vars(counts).values()], axis=1)
                self.file.write(packed.take(np.argsort(counts.keys), axis=0))
            return Run(start, self.file.n_bytes)

    def merge(self, runs: list[Run]) -> Iterator[ValueCounts]:
        """Use up the runs, and give their sums in chunks. No value is in two chunks."""
        while len(runs) > _MAX_RUNS:
            runs = [*runs[_MAX_RUNS:], self.write(self.merge(runs[:_MAX_RUNS]))]
        # Keys are uniform, so equal ranges of them hold about equal shares of every run.
        n_chunks = sum(map(len, runs)) // _CHUNK_SIZE + 1
        for n_left in range(n_chunks, 0, -1):
            last_key = np.uint64(2**64 * (n_chunks - n_left + 1) // n_chunks - 1)
            parts = [part for run in runs for part in self._take(run, last_key, len(run) // n_left)]
            if parts:
                yield ValueCounts.merge(parts)

    def _take(self, run: Run, last_key: np.uint64, expected: int) -> Iterator[ValueCounts]:
        """Take the counts up to `last_key` off the front of `run`."""
        while len(run):
            size = min(len(run), expected + expected // 8 + 16)
            packed = np.empty(size * BYTES_PER_COUNT, dtype=np.uint8)
            self.file.read_into(packed, run.start)
            columns = packed.view(np.uint64).reshape(size, len(_TYPES)).T.copy()
            counts = ValueCounts(*(c.view(dtype) for c, dtype in zip(columns, _TYPES, strict=True)))
            n_taken = int(counts.keys.searchsorted(last_key, side="right"))
            run.start += n_taken * BYTES_PER_COUNT
            yield counts[:n_taken]
            if n_taken < size:
                return


def spill_largest(counters: Iterable[ValueCounter], spill: SpillFile, budget: Budget) -> None:
    """End a block, and move the largest counters to disk until the others fit."""
    sizes = {counter: counter.end_block() for counter in counters}
    counters, n_bytes = sorted(sizes, key=sizes.__getitem__), sum(sizes.values())
    while n_bytes > _COUNTS_SHARE * budget.n_bytes:
        n_bytes -= sizes[counters[-1]]
        counters.pop().move_to(spill)

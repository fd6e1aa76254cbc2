"""The interactions, by the numbers of their users and items."""

from dataclasses import dataclass, replace

import numpy as np

from ffm_gpu.backends.rows import Rows, running_total
from ffm_gpu.encoding.lookup import group
from ffm_gpu.recommending.sides import make_empty_rows, stack_rows
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import Purpose, derive_key, mix, uniform


def _group_pairs(left: Array, right: Array) -> tuple[Array, Array]:
    """The first place of each distinct pair of integers, and each place's number among them."""
    keys = mix(mix(np.uint64(0), left.astype(np.uint64)), right.astype(np.uint64))
    firsts, groups = group(keys, len(keys))
    return firsts, groups


@dataclass(frozen=True)
class Log:
    """Arrays on the host, with an element for each interaction."""

    users: Array
    items: Array
    weights: Array
    times: Array  # float64; all alike where the table has none
    context: Rows | None = None
    offsets: Array | None = None  # where each query's rows start, after `merge_repeats`

    def __len__(self) -> int:
        return len(self.users)

    def extend(self, later: "Log") -> "Log":
        names = "users", "items", "weights", "times"
        arrays = {n: np.concatenate([getattr(self, n), getattr(later, n)]) for n in names}
        context = later.context and stack_rows([make_empty_rows(len(self)), later.context])
        return Log(**arrays, context=context)

    def take(self, rows: Array) -> "Log":
        context = self.context and self.context.take(rows)
        return Log(
            self.users[rows], self.items[rows], self.weights[rows], self.times[rows], context
        )

    def merge_repeats(self) -> "Log":
        """One row for each query and item, with its largest weight and its first time.

        The rows are sorted by query. Without a context, that is by user.
        """
        if self.offsets is not None:
            return self
        queries = self.users
        if self.context:
            offsets, _, features, values = self.context.entries()
            keys = mix(values.view(np.uint32).astype(np.uint64), features.astype(np.uint64))
            sums = np.append(np.uint64(0), keys.cumsum())[offsets]
            _, queries = _group_pairs(self.users, np.diff(sums))
        pairs = (queries.astype(np.int64) << 32) + self.items
        order = pairs.argsort()
        starts = np.flatnonzero(np.diff(pairs[order], prepend=-1))
        return replace(
            self.take(order[starts]),
            weights=np.maximum.reduceat(self.weights[order], starts),
            times=np.minimum.reduceat(self.times[order], starts),
            offsets=np.flatnonzero(np.diff(queries[order[starts]], prepend=-1, append=-1)),
        )

    def to_history(self) -> "Log":
        """One row for each user and item, sorted by user."""
        return replace(self, context=None, offsets=None).merge_repeats()

    def list_pairs(self) -> Array:
        """A number for each row's user and item. In a history they rise."""
        return (self.users << 32) + self.items

    def list_queries(self) -> "Log":
        """Give the first row of each query of a merged log."""
        assert self.offsets is not None
        return self.take(self.offsets[:-1])

    def list_seen(self, n_users: int) -> Rows:
        """Turn a history into a row for each user, with the items as features and their weights."""
        offsets = running_total(np.bincount(self.users, minlength=n_users))
        return Rows(self.items.astype(np.int32), self.weights.astype(np.float32), offsets)

    def weigh(self, recency: float) -> Array:
        """The weights, with a mean of 1. A user's latest gains `exp(recency)` on the earliest.

        Counts and amounts have long tails, and their few largest would take over the training. So
        a weight counts by its logarithm, from 1 for the smallest, whatever their unit.
        """
        weights = 1 + np.log(self.weights.astype(float) / self.weights.min())
        if recency:
            moments = (self.times - self.times.min()) / (np.ptp(self.times) or 1)
            keys = (self.users << 32) + (moments * (2**32 - 1)).astype(np.int64)
            _, places, n_tied = np.unique(keys, return_inverse=True, return_counts=True)
            ranks, counts = (n_tied.cumsum() - n_tied / 2)[places], np.bincount(self.users)
            weights *= np.exp(recency * (ranks - counts.cumsum()[self.users]) / counts[self.users])
        return weights / weights.mean()

    def split(self, share: float, seed: int) -> tuple["Log", "Log"]:
        """Hold out a `share` of each user's items, but never all: the latest, or random ones.

        An item is as late as the user's first interaction with it, and its repeats go with it.
        """
        firsts, pairs = _group_pairs(self.users, self.items)
        users, key = self.users[firsts], np.uint64(derive_key(seed, Purpose.HOLD_OUT))
        times = np.full(len(firsts), np.inf)
        np.minimum.at(times, pairs, self.times)
        order = np.lexsort((mix(key, np.arange(len(firsts), dtype=np.uint64)), times, users))

        counts = np.bincount(users)
        draws = uniform(~key, np.arange(len(counts), dtype=np.uint64))
        n_held = np.minimum(np.floor(share * counts + draws), counts - 1)
        is_held = np.empty(len(firsts), dtype=bool)
        is_held[order] = np.arange(len(order)) >= (counts.cumsum() - n_held)[users[order]]
        return self.take(np.flatnonzero(~is_held[pairs])), self.take(np.flatnonzero(is_held[pairs]))

"""Let the rows of a log see only the values that earlier rows had made known.

An encoder gives a value a feature for its count in the whole log. A training row would then know
whether its id comes again, and the rare feature would learn about ids that end, where later rows
need it for ids that begin. So training rows are encoded again as of their own time, and some of
them as of an earlier one, as a model that has been in use for a while would see them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.timeline import number_blocks
from ffm_gpu.encoding.encoder import Encoder
from ffm_gpu.encoding.fields import RARE
from ffm_gpu.encoding.plan import list_entries
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import Purpose, derive_key, uniform
from ffm_gpu.utils.jit import compiled
from ffm_gpu.utils.threads import count_threads, map_in_threads, map_spans

# This share of the rows is seen as of an earlier time, by up to this share of the log. They teach
# new values' own features nothing, so more of them cost more than they bring. Joins are seen so in
# all rows, since their chief lesson is whether a combination has occurred before.
_LAGGING_SHARE, _LONGEST_LAG = 0.2, 0.25
_MOST_EARLIER_ROWS = 64  # A larger count says next to nothing of a row's future.
_ALWAYS = -np.inf


@dataclass(frozen=True)
class NewValues:
    """For each feature: when it became known, and what stands for it until then.

    Times are positions on a `Timeline`.
    """

    known_since: Array
    fallbacks: Array  # its bin, or its field's rare feature
    # An id beyond all earlier ones takes no bin.
    in_range_since: Array
    rare_features: Array
    first_join: int  # the first feature of the joins
    needs_earlier_rows: bool  # A value's first rows are too few for a feature.
    n_jobs: int | None
    longest_lag: float = _LONGEST_LAG

    @classmethod
    def of(cls, encoder: Encoder, data: RowSource, positions: Array, min_count: int) -> "NewValues":
        """Go through the training rows, which lie on the host and at these `positions`."""
        n_earlier = min(max(1, min_count - 1), _MOST_EARLIER_ROWS)
        earliest = np.full((encoder.n_features, n_earlier), np.inf, dtype=np.float32)
        for block, rows in number_blocks(data):
            # No two columns of a grid share a feature, so threads may take some each.
            width = block.rows.max_entries
            n_parts = min(width, count_threads(encoder.n_jobs)) if block.rows.is_grid else 1
            parts = pairwise(width * part // n_parts for part in range(n_parts + 1))
            offsets, _, features, _ = list_entries(block.rows)
            note = partial(_note_earliest, earliest, offsets, features, positions[rows])
            map_in_threads(note, parts, len(block), encoder.n_jobs)
        known_since, starts = earliest[:, -1].copy(), encoder.starts
        fallbacks = np.arange(encoder.n_features, dtype=np.int32)
        rare_features = (starts[:-1] + RARE).repeat(np.diff(starts)).astype(np.int32)
        in_range_since = np.full(encoder.n_features, _ALWAYS, dtype=np.float32)
        for (_, field), start in zip(encoder.fields, starts.tolist(), strict=False):
            own = slice(start, start + field.n_features)
            numbers = field.list_numbers() if field.n_bins else np.full(field.n_features, np.nan)
            slots = field.find_fallbacks(numbers[field.first_known :])
            fallbacks[own][field.first_known :] = start + slots
            if field.is_id:
                # A frequent id must fare as a rare one does, of which only the bin is known.
                places = fallbacks[own] - start if field.n_bins > 1 else numbers
                is_id = ~np.isnan(numbers)
                in_range_since[own][is_id] = _find_range(places[is_id], known_since[own][is_id])
                bins = slice(RARE + 1, field.n_bins + 1)
                known_since[own][bins] = in_range_since[own][bins]
        first_join = int(starts[len(encoder.field_columns)])
        tables = known_since, fallbacks, in_range_since, rare_features
        return cls(*tables, first_join, min_count > 1, encoder.n_jobs)

    def for_update(self, encoder: Encoder, data: RowSource, min_count: int) -> "NewValues":
        """Take as known all values that had rows enough before these. No row lags in an update."""
        n_earlier = np.concatenate([field.merge_counts() for _, field in encoder.fields])
        for block in data.blocks():
            n_earlier -= np.bincount(block.rows.features.ravel(), minlength=len(n_earlier))
        is_new = n_earlier < min_count - 1
        return replace(self, known_since=np.where(is_new, self.known_since, _ALWAYS), longest_lag=0)

    def hide_in_training(
        self, block: Dataset, positions: Array, first_row: int, seed: int
    ) -> Dataset:
        """Give the rows as of their own time, or of a random earlier one."""
        keys = [np.uint64(derive_key(seed, Purpose.LAG, index)) for index in range(2)]

        def find_cutoffs(rows: slice) -> tuple[Array, Array]:
            now = positions[rows]
            own = now if self.needs_earlier_rows else np.full(len(now), np.inf)
            if not self.longest_lag:
                return own, own
            numbers = np.arange(first_row + rows.start, first_row + rows.stop, dtype=np.uint64)
            lags, draws = (uniform(key, numbers) for key in keys)
            earlier = now - np.float32(self.longest_lag) * lags
            return np.where((draws < _LAGGING_SHARE) & (earlier >= 0), earlier, own), earlier

        return self._hide(block, find_cutoffs)

    def hide(self, block: Dataset, cutoffs: Array) -> Dataset:
        """Give each row with only those values known that were so before its cutoff."""
        return self._hide(block, lambda rows: (cutoffs[rows], cutoffs[rows]))

    def _hide(
        self, block: Dataset, find_cutoffs: Callable[[slice], tuple[Array, Array]]
    ) -> Dataset:
        """`find_cutoffs` gives those of some rows, for their columns and for their joins."""
        tables = self.known_since, self.fallbacks, self.in_range_since, self.rare_features
        (offsets, _, features, _), shape = list_entries(block.rows), block.rows.features.shape
        seen = np.empty_like(features)

        def hide_span(rows: slice) -> None:
            cutoffs = np.array(find_cutoffs(rows), dtype=np.float32)
            _hide(offsets[rows.start :], features, seen, cutoffs, self.first_join, *tables)

        map_spans(hide_span, len(block), self.n_jobs)
        return replace(block, rows=replace(block.rows, features=seen.reshape(shape)))


def _find_range(places: Array, known_since: Array) -> Array:
    """Give for each id the time when both a lower and a higher place had a known one.

    The two places at the ends need only be known themselves.
    """
    distinct, ranks = np.unique(places, return_inverse=True)
    since = np.full(len(distinct), np.inf, dtype=np.float32)
    np.minimum.at(since, ranks, known_since)
    lower, higher = np.minimum.accumulate(since), np.minimum.accumulate(since[::-1])[::-1]
    return np.maximum(np.append(lower[:1], lower[:-1]), np.append(higher[1:], higher[-1:]))[ranks]


@compiled
def _note_earliest(
    earliest: Array, offsets: Array, features: Array, positions: Array, part: tuple[int, int]
) -> None:
    """Keep each feature's lowest positions, rising, from this `part` of each row's entries."""
    last = earliest.shape[1] - 1
    for row, position in enumerate(positions):
        for entry in range(offsets[row] + part[0], min(offsets[row] + part[1], offsets[row + 1])):
            feature, place = np.uint32(features[np.uint64(entry)]), last
            if position < earliest[feature, np.uint32(last)]:
                while place and position < earliest[feature, place - 1]:
                    earliest[feature, place] = earliest[feature, place - 1]
                    place -= 1
                earliest[feature, place] = position


@compiled
def _hide(
    offsets: Array,
    features: Array,
    seen: Array,
    cutoffs: Array,
    first_join: int,
    known_since: Array,
    fallbacks: Array,
    in_range_since: Array,
    rare_features: Array,
) -> None:
    """Write to `seen` the features of some rows as of their `cutoffs`."""
    for row in range(cutoffs.shape[1]):
        of_columns, of_joins = cutoffs[0, row], cutoffs[1, row]
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            seen[entry] = feature = np.uint32(features[entry])
            cutoff = of_joins if feature >= first_join else of_columns
            if known_since[feature] >= cutoff:
                is_outside = in_range_since[feature] >= cutoff
                seen[entry] = rare_features[feature] if is_outside else fallbacks[feature]

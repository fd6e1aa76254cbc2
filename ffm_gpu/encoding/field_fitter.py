"""Choose and grow a field's features, its vocabulary and its bins, from its values' counts."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ffm_gpu.encoding.counting import LARGEST, MAX_RARE_VALUES, FieldStats, Method, ValueCounts
from ffm_gpu.encoding.fields import BINNED_SHARE, RARE, Field, RareCounts, SlotCounts
from ffm_gpu.encoding.lookup import ABSENT, KeySet
from ffm_gpu.encoding.names import NameKind, Names
from ffm_gpu.encoding.values import EXACT_FLOATS
from ffm_gpu.params import MAX_FEATURES, check_integer
from ffm_gpu.utils.arrays import Array

_AUTO_MIN_COUNTS = 3, 10  # below and from `_HUGE_TABLE`, where rare values make a model too large
_LARGE_TABLE, _HUGE_TABLE = 100_000, 1_000_000  # rows
_AUTO_BINS, _AUTO_BINS_BESIDE_COARSE = 32, 64
_AUTO_COARSE_BINS = 16, 0  # below and from `_LARGE_TABLE`
_MAX_CROSSES = 1024
_ROWS_PER_BIN = 20
_SHARE_TO_TRAIN_BINS = 0.1
_FEW_NUMBERS = 8  # They have rows enough each, and need no coarse bins.
_VALUES_PER_COARSE_BIN = 1.5  # at least; with one each, no value would learn from another

# An entry's value scales how fast its feature learns. Features with few rows overfit first, so
# theirs is smaller, and one early stop then suits all fields.
_ROWS_FOR_FULL_VALUE = 100
_MEASURE_VALUES, _ID_VALUES = (0.4, 1.0), (1.0, 0.35)  # of the fine and of the coarse entries

# To tell a measure from an id.
_MIN_CORRELATION, _STANDARD_ERRORS = 0.2, 4.0
_FEW_VALUES = 16  # So few tell nothing of how neighbours go together.
_TREND_GROUPS, _MIN_TREND = 32, 0.35
_MIN_TO_ORDER, _ORDER_ERRORS = 5, 2.5  # Ids then pass for a measure less than once in 100.
_DISCOUNT = 2.0  # standard errors, off the evidence for the values' own effects

# To grow a field.
_RARE_PER_KNOWN = 4  # A count takes a tenth of the memory of the smallest feature.
_SHARE_TO_SPLIT, _MIN_EDGES_TO_SPLIT = 0.25, 8  # of the new rows' edges, that fall in one old bin


@dataclass(frozen=True)
class EncoderParams:
    """How many features a field gets. `Encoder` documents the attributes."""

    min_count: int | Literal["auto"]
    n_bins: int | Literal["auto"]
    n_coarse_bins: int | Literal["auto"]
    hash_size: int
    n_crosses: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.min_count != "auto":
            check_integer("min_count", self.min_count)
        if self.n_coarse_bins != "auto":
            check_integer("n_coarse_bins", self.n_coarse_bins, least=0)
        if self.n_crosses != "auto":
            check_integer("n_crosses", self.n_crosses, least=0, most=_MAX_CROSSES)
        if self.n_bins != "auto":
            check_integer("n_bins", self.n_bins, least=2)
        check_integer("hash_size", self.hash_size, most=MAX_FEATURES)

    def choose_min_count(self, n_rows: int) -> int:
        return (
            _AUTO_MIN_COUNTS[n_rows >= _HUGE_TABLE] if self.min_count == "auto" else self.min_count
        )

    def choose_n_coarse_bins(self, n_rows: int) -> int:
        automatic = _AUTO_COARSE_BINS[n_rows >= _LARGE_TABLE]
        return automatic if self.n_coarse_bins == "auto" else self.n_coarse_bins


class Smoothness(NamedTuple):
    """What the labels say of a field's frequent integers. The defaults say nothing.

    Neighbouring measures, such as ages, have like labels, and ids do not. A measure's bin pools its
    neighbours' rows, and so learns more than the exact value's few rows can.
    """

    rows_to_beat_a_bin: float = 0.0  # that a value needs to say more than its neighbours do
    is_id: bool = False  # Not even wide runs of values are like the next.
    own_variance: float = 0.0  # of the values' own effects, as far as it is certain

    @classmethod
    def of(cls, means: Array, counts: Array) -> "Smoothness":
        """Judge values in rising order by their mean labels, which are scaled to variance 1.

        A value needs no rows to beat its bin unless neighbours are plainly alike, because an id may
        matter in pairs even if its mean label tells nothing.
        """
        if len(means) <= _FEW_VALUES or np.ptp(means) == 0:
            return cls()
        # Two neighbours' squared difference is, on average, twice the variance of a value's own
        # effect, plus 1/count + 1/count'.
        precisions = 1 / (1 / counts[1:] + 1 / counts[:-1])
        excess, scale = (precisions * np.diff(means) ** 2 - 1).sum(), 2 * precisions.sum()
        own_variance = float(max(0, excess - _DISCOUNT * math.sqrt(3 * len(precisions))) / scale)
        if _autocorrelate(means) >= max(_MIN_CORRELATION, _STANDARD_ERRORS / math.sqrt(len(means))):
            return cls(float(scale / excess) if excess > 0 else math.inf, False, own_variance)
        groups = np.arange(len(means)) * min(_TREND_GROUPS, len(means)) // len(means)
        trend = np.bincount(groups, means * counts) / np.bincount(groups, counts)
        return cls(0.0, _autocorrelate(trend) < _MIN_TREND, own_variance)

    def count_informative_rows(self, counts: Array) -> float:
        """The values' rows, each times the share of its value's mean label that is not noise."""
        signals = counts * self.own_variance
        return float((counts * signals / (signals + 1)).sum())


def _follows_order(label_sums: Array, counts: Array) -> bool:
    """Whether values in rising order, with these label sums, plainly predict their neighbours."""
    if len(counts) < _MIN_TO_ORDER:
        return False
    # The roots give the groups of a long tail more values than those of its head.
    ranks = np.sqrt(counts).cumsum()
    groups = (_TREND_GROUPS * ranks / (ranks[-1] + 1)).astype(int)
    sizes = np.bincount(groups, counts)
    means = np.bincount(groups, label_sums)[sizes > 0] / sizes[sizes > 0]
    if (n_groups := len(means)) < _MIN_TO_ORDER or np.ptp(means) < 1e-9:
        return False
    xs, ys = np.arange(n_groups) - (n_groups - 1) / 2, means - means.mean()
    r2 = (xs @ ys) ** 2 / ((xs @ xs) * (ys @ ys))  # of a straight line
    is_sloped = r2 * (n_groups - 2) >= _STANDARD_ERRORS**2 * (1 - r2)
    return bool(is_sloped or _autocorrelate(means) * math.sqrt(n_groups) >= _ORDER_ERRORS)


def _autocorrelate(series: Array) -> float:
    """The correlation of each item with the next."""
    deviations = series - series.mean()
    return float((deviations[1:] @ deviations[:-1]) / (deviations @ deviations or 1))


class _Numbers(NamedTuple):
    """A field's distinct numbers, rising, and what the labels say of them."""

    numbers: Array
    counts: Array
    has_feature: Array  # of its own
    smoothness: Smoothness = Smoothness()
    n_informative_rows: float = 0.0
    min_rows: float = 0.0  # that a number needs for a feature


class FieldFitter:
    """Fits the fields of a table of `n_rows` rows. Without labels, `label_std` is None.

    It `expects_more` rows in `partial_fit`.
    """

    def __init__(
        self,
        params: EncoderParams,
        n_rows: int,
        label_std: float | None,
        expects_more: bool = False,
    ) -> None:
        self.n_rows, self.expects_more = n_rows, expects_more
        self.min_count = params.choose_min_count(n_rows)
        self.least_min_count = params.choose_min_count(0)  # that a later fit may have
        self._n_coarse_bins = params.choose_n_coarse_bins(n_rows)
        auto_bins = _AUTO_BINS_BESIDE_COARSE if self._n_coarse_bins else _AUTO_BINS
        self._n_bins = auto_bins if params.n_bins == "auto" else params.n_bins
        self._hash_size, self._label_std = params.hash_size, label_std

    def fit(self, method: Method, stats: FieldStats) -> Field:
        if method == "hash":
            return Field(method, hash_size=self._hash_size)
        field = self._choose_features(method, stats)
        counts = np.bincount(*_count_slots(field, stats), minlength=field.n_features)
        return replace(field, names=stats.names.find(field.known), counts=counts.clip(0.0))

    def _choose_features(self, method: Method, stats: FieldStats) -> Field:
        keys, found = self._choose_vocabulary(method, stats)
        field = Field(method, KeySet(keys.copy()), min_rows=round(found.min_rows, 2))
        if method == "integer" and self._label_std is not None:
            field = _detect_ids(field, stats, found.smoothness)
        field = _measure_rare_shares(_add_rare_counts(field, stats, self.least_min_count), stats)
        if self._n_coarse_bins and method in ("category", "integer", "bins"):
            field = self._regularize(field, found, stats.n_values)
        if len(found.numbers) == 0:
            return field
        if method == "value":
            _, mean, std = stats.moments
            return replace(field, mean=mean, std=std or abs(mean) or 1.0)
        if method == "log":
            return replace(field, edges=log_edges(found.numbers, found.counts, self.min_count))
        # A bin that many rare ids train predicts an average id. One of a few known ids does not.
        if field.is_id and field.rare_share < _SHARE_TO_TRAIN_BINS:
            return field
        in_bins = np.where(found.has_feature, BINNED_SHARE * found.counts, found.counts)
        return replace(field, edges=self.choose_edges(found.numbers, in_bins))

    def choose_edges(self, numbers: Array, counts: Array) -> Array:
        return quantile_edges(numbers, counts, self._count_bins(counts))

    def _count_bins(self, counts: Array) -> int:
        return min(self._n_bins, max(2, int(counts.sum() // _ROWS_PER_BIN)))

    def _choose_vocabulary(self, method: Method, stats: FieldStats) -> tuple[Array, _Numbers]:
        """Every frequent value gets a feature, except for integers that do better in a bin."""
        frequent, (others, other_counts) = stats.frequent, stats.other_numbers.read()
        if method != "integer":
            has_feature = np.zeros(len(others), dtype=bool)
            return frequent.keys, _Numbers(others, other_counts.astype(np.float64), has_feature)

        places = _order_numbers(frequent)
        integers = frequent[places]
        is_exact = abs(integers.numbers) < EXACT_FLOATS
        exact, smoothness = integers.select(is_exact), Smoothness()
        if self._label_std is not None:
            means = exact.label_sums / exact.counts / self._label_std
            smoothness = Smoothness.of(means, exact.counts)
        # A value that would fill a bin loses nothing by standing alone.
        bin_size = (integers.counts.sum() + other_counts.sum()) / self._n_bins
        min_rows = float(min(smoothness.rows_to_beat_a_bin, bin_size))
        is_kept = np.ones(len(frequent), dtype=bool)
        is_kept[places] = is_exact & (integers.counts >= min_rows)

        numbers = np.concatenate([integers.numbers, others])
        order = numbers.argsort(kind="stable")
        counts = np.concatenate([integers.counts, other_counts])[order]
        has_feature = np.concatenate([is_kept[places], np.zeros(len(others), dtype=bool)])[order]
        n_informative = smoothness.count_informative_rows(exact.counts)
        found = _Numbers(numbers[order], counts, has_feature, smoothness, n_informative, min_rows)
        return frequent.keys[is_kept], found

    def _regularize(self, field: Field, found: _Numbers, n_values: int) -> Field:
        """Add coarse bins, and scale down the entries of features that have few rows.

        The values are rounded, so that they do not depend on the order in which labels were summed.
        """
        rows_per_feature = max(1.0, n_values / (len(field.known) + 1))
        scale = min(1.0, rows_per_feature / _ROWS_FOR_FULL_VALUE) ** (1 / 3)
        n_peaks = min(
            self._n_coarse_bins,
            self._count_bins(found.counts) - 1,
            round(len(found.numbers) / _VALUES_PER_COARSE_BIN),
        )
        if n_peaks < 2 or len(found.numbers) <= _FEW_NUMBERS:
            return replace(field, entry_value=round(scale, 2))
        # Where most rows have no feature of their own, the bins are all that they can learn from.
        is_id = found.smoothness.is_id and found.counts[found.has_feature].sum() > n_values / 2
        fine, coarse = _ID_VALUES if is_id else _MEASURE_VALUES
        informative_share = found.n_informative_rows / float(found.counts.sum())
        return replace(
            field,
            coarse_edges=quantile_peaks(found.numbers, found.counts, n_peaks),
            blends=True,
            fine_value=round(max(fine * scale, informative_share), 2),
            coarse_value=round(coarse * (1 - informative_share / 2), 2),
        )


def quantile_edges(numbers: Array, counts: Array, n_bins: int) -> Array:
    """Up to `n_bins` bins of about equal count, for sorted distinct `numbers`.

    Bin `b` holds the numbers with exactly `b` edges at or below them.
    A number that would fill several bins takes one, and leaves the rest to the others. An edge lies
    midway between two numbers, so that rounding either of them does not change its bin.
    """
    firsts = np.arange(1, len(numbers))
    if len(numbers) > n_bins:
        counts, size = _cap_counts(counts, n_bins)
        firsts = (counts.cumsum() - counts / 2).searchsorted(size * np.arange(1, n_bins))
        firsts = firsts[firsts < len(numbers)]
    below, above = (numbers[places].clip(-LARGEST, LARGEST) for places in (firsts - 1, firsts))
    return np.unique(below / 2 + above / 2)


def quantile_peaks(numbers: Array, counts: Array, n_peaks: int) -> Array:
    """Like `quantile_edges`, but up to `n_peaks` of the numbers, from the least to the greatest."""
    counts, _ = _cap_counts(counts, n_peaks)
    ranks = counts.cumsum() - counts / 2
    places = np.interp(np.linspace(ranks[0], ranks[-1], n_peaks), ranks, np.arange(len(ranks)))
    return np.unique(numbers[places.round().astype(int)].clip(-LARGEST, LARGEST))


def _cap_counts(counts: Array, n_bins: int) -> tuple[Array, float]:
    """The counts, cut down so that none exceeds a bin; and the size of a bin."""
    largest = np.sort(counts)[::-1][:n_bins]
    rests = counts.sum() - (largest.cumsum() - largest)
    size = (rests / np.arange(n_bins, 0, -1)).min()
    return np.minimum(counts, size), size


def log_edges(numbers: Array, counts: Array, min_count: int) -> Array:
    """A bin for each floor(ln(x)^2) above 2 and each floor(x) up to it, as won Criteo's contest.

    A bin with fewer than `min_count` rows joins the next.
    """
    numbers = numbers.clip(-LARGEST, LARGEST)
    is_large = numbers > 2
    levels = np.floor(np.where(is_large, np.log(np.maximum(numbers, 2)) ** 2, numbers))
    lasts = np.flatnonzero((np.diff(levels) != 0) | np.diff(is_large))
    ends = np.where(is_large, np.exp(np.sqrt(abs(levels + 1) * is_large)), levels + 1)
    ends[numbers == 2] = np.nextafter(2, 3)
    totals, edges, filled = counts.cumsum(), [], 0
    for last in lasts:
        if min(totals[last] - filled, totals[-1] - totals[last]) >= min_count:
            edges.append(ends[last])
            filled = totals[last]
    return np.array(edges, dtype=np.float64)


def _order_numbers(counts: ValueCounts) -> Array:
    """The places of the values that are numbers, from the least."""
    places = np.flatnonzero(~np.isnan(counts.numbers))
    return places[counts.numbers[places].argsort()]


def _detect_ids(field: Field, stats: FieldStats, smoothness: Smoothness) -> Field:
    """Tell ids from measures, and note the range in which bins are trained."""
    lowest, highest = stats.other_numbers.find_range(stats.counts.numbers)
    is_id = False
    if smoothness.rows_to_beat_a_bin == 0:
        places = _order_numbers(stats.counts)
        is_id = not _follows_order(stats.counts.label_sums[places], stats.counts.counts[places])
    return replace(field, is_id=is_id, lowest=lowest, highest=highest)


def _add_rare_counts(field: Field, stats: FieldStats, rows_for_a_name: int = 1) -> Field:
    """Keep the counts of the values that `field` does not know, so that later rows add to them."""
    counts = stats.counts
    (unknown,) = (field.known.find(counts.keys) == ABSENT).nonzero()
    numbers = counts.numbers[unknown] if field.method == "integer" else np.empty(0)
    keys, n_rows = counts.keys[unknown], counts.counts[unknown].astype(np.float32)
    names = stats.names.find_some(keys, n_rows >= rows_for_a_name)
    return replace(
        field, rare_counts=(*field.rare_counts, RareCounts(keys, n_rows, numbers, names))
    )


def _count_slots(field: Field, stats: FieldStats) -> SlotCounts:
    """Count these rows' values by slot. The counts of bins are as exact as the sketch."""
    kept, places = stats.counts, field.known.find(stats.counts.keys)
    is_known = places != ABSENT
    slots, counts = [field.first_known + places[is_known]], [kept.counts[is_known]]
    if field.n_bins:
        # The sketch holds all numbers that are not frequent, even those that are known.
        is_frequent = np.arange(len(kept)) >= len(kept) - len(stats.frequent)
        (wrong,) = (is_known != is_frequent).nonzero()
        numbers, n_rows = stats.other_numbers.read()
        numbers = np.concatenate([numbers, kept.numbers[wrong]])
        n_rows = np.concatenate([n_rows, np.where(is_known[wrong], -1, 1) * kept.counts[wrong]])
        slots.append(np.arange(1, field.n_bins + 1))
        counts.append(np.bincount(field.find_fallbacks(numbers), n_rows, field.n_bins + 1)[1:])
    n_rare = stats.n_values - sum(part.sum() for part in counts)
    return SlotCounts(np.concatenate([*slots, [RARE]]), np.concatenate([*counts, [n_rare]]))


def _measure_rare_shares(field: Field, stats: FieldStats) -> Field:
    """Note how many of these rows' values are rare in `field`."""
    if not stats.n_values:
        return replace(field, rare_share=0.0, borderline_share=0.0)
    counts, frequent = stats.counts, stats.frequent
    is_known = field.known.find(counts.keys) != ABSENT
    if field.n_bins and not field.is_id:  # No measure is rare, as its bin stands for it well.
        n_served = frequent.counts[~np.isnan(frequent.numbers)].sum()
        n_served += stats.other_numbers.read()[1].sum()
        n_served += counts.counts[is_known & np.isnan(counts.numbers)].sum()
        n_borderline = 0
    else:
        n_served, n_borderline = counts.counts[is_known].sum(), stats.n_borderline
    rare_share = float(1 - n_served / stats.n_values)
    return replace(field, rare_share=rare_share, borderline_share=n_borderline / stats.n_values)


def add_counts(field: Field, stats: FieldStats) -> Field:
    """Note more rows' counts, in a time that does not depend on the size of the field."""
    later_counts = *field.later_counts, _count_slots(field, stats)
    return replace(_add_rare_counts(field, stats), later_counts=later_counts)


def grow_field(field: Field, stats: FieldStats, fitter: FieldFitter) -> tuple[Field, Array]:
    """Give features to the values that have rows enough by now.

    Also gives the origin of each slot: the old one that stood for its values.
    """
    rare = _add_rare_counts(field, stats).merge_rare_counts()
    is_new = rare.counts >= np.float64(fitter.min_count)
    if field.method == "integer":
        is_word, has_rows = np.isnan(rare.numbers), rare.counts >= np.float64(field.min_rows)
        is_new &= is_word | (has_rows & ~np.isinf(rare.numbers))

    known, old_slots, first_known = field.known, np.arange(field.n_features), field.first_known
    names, new = _fill_names(field, stats), rare.take(np.flatnonzero(is_new))
    if is_new.any():
        numbers = new.numbers if field.method == "integer" else np.full(len(new.keys), np.nan)
        keys = np.concatenate([known.keys, new.keys])
        order = keys.argsort()
        of_keys = np.concatenate([old_slots[first_known:], field.find_fallbacks(numbers)])[order]
        known, old_slots = KeySet(keys[order]), np.concatenate([old_slots[:first_known], of_keys])
        names = Names.concatenate([names, new.names]).take(order)
    latest = np.flatnonzero(~is_new)[-(MAX_RARE_VALUES + _RARE_PER_KNOWN * len(known)) :]
    rare = rare.take(latest)
    rare = rare._replace(names=rare.names.keep(rare.counts >= fitter.least_min_count))
    grown = replace(field, known=known, names=names, rare_counts=(rare,))

    if field.method in ("integer", "bins"):
        grown = _follow_drift(grown, stats, fitter)
        # Each edge starts a bin. Before those come `RARE` and the first bin.
        of_bins = 1 + field.edges.searchsorted(grown.edges, "right")
        old_slots = np.concatenate([old_slots[:2], of_bins, old_slots[field.n_bins + 1 :]])
    new_slots = grown.first_known + known.find(new.keys)
    if field.last_rows is not None:
        last_rows = field.merge_last_rows()[old_slots]
        last_rows[new_slots] = new.get_last_rows()
        grown = replace(grown, last_rows=last_rows)
    counts = _move_counts(field, grown, old_slots, new_slots, new.counts, stats)
    return replace(_measure_rare_shares(grown, stats), counts=counts, later_counts=()), old_slots


def _fill_names(field: Field, stats: FieldStats) -> Names:
    """Name the values that came from a file without names, and have now occurred again."""
    names = field.get_names()
    if not (is_unknown := names.are(NameKind.UNKNOWN)).any():
        return names
    places = field.known.find(stats.counts.keys)
    places = places[places != ABSENT]
    places = np.sort(places[is_unknown[places]])
    return names.put(places, stats.names.find(KeySet(field.known.keys[places])))


def _move_counts(
    old: Field, grown: Field, old_slots: Array, new_slots: Array, totals: Array, stats: FieldStats
) -> Array:
    """The counts of `grown`. Each new value takes its earlier rows out of its old slot's count.

    The earlier rows of a bin that is split stay with the part that is nearest to the middle.
    """
    added = np.bincount(*_count_slots(grown, stats), minlength=grown.n_features)
    if grown.n_features == old.n_features:
        return (added + old.merge_counts()).clip(0)
    earlier = (totals - added[new_slots]).clip(0)
    old_counts = old.merge_counts()
    np.subtract.at(old_counts, old_slots[new_slots], earlier)

    is_old = np.ones(grown.n_features, dtype=bool)
    is_old[new_slots] = False
    (slots,) = is_old.nonzero()
    heirs = old_slots[slots].searchsorted(np.arange(old.n_features))
    if old.n_bins > 1:
        heirs[1] = heirs[2] - 1
    added[slots[heirs]] += old_counts
    added[new_slots] += earlier
    return added.clip(0)


def _follow_drift(field: Field, stats: FieldStats, fitter: FieldFitter) -> Field:
    """Widen the range of a measure, and split any bin that now takes the place of many."""
    frequent = stats.frequent
    if not field.is_id:
        lowest, highest = stats.other_numbers.find_range(frequent.numbers)
        field = replace(
            field, lowest=min(field.lowest, lowest), highest=max(field.highest, highest)
        )

    numbers, counts = stats.other_numbers.read()
    is_unknown = field.known.find(frequent.keys) == ABSENT
    numbers = np.concatenate([numbers, frequent.numbers[is_unknown]])
    counts = np.concatenate([counts, frequent.counts[is_unknown]])
    binned = np.flatnonzero(field.find_fallbacks(numbers) != RARE)
    if counts[binned].sum() < max(_SHARE_TO_SPLIT * stats.n_values, 1):
        return field

    binned = binned[numbers[binned].argsort()]
    wanted = fitter.choose_edges(numbers[binned], counts[binned])
    bins = field.edges.searchsorted(wanted, "right")
    is_added = np.bincount(bins)[bins] >= max(_MIN_EDGES_TO_SPLIT, _SHARE_TO_SPLIT * len(wanted))
    return replace(field, edges=np.union1d(field.edges, wanted[is_added]))

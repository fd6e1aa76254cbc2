"""In an ONNX graph, turn ids and numbers into each field's entries, as the encoder's plan does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.rows import PADDING, running_total
from ffm_gpu.encoding.columns import Column
from ffm_gpu.encoding.crosses import Crosses
from ffm_gpu.encoding.fields import BLEND_STEPS, MAX_VALUE, RARE, Field
from ffm_gpu.encoding.joins import Joins
from ffm_gpu.encoding.lists import MAX_WEIGHT
from ffm_gpu.encoding.values import Values, integer_keys
from ffm_gpu.onnx.graph import Tensor, concatenate, where
from ffm_gpu.onnx.scores import FieldEntries
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import GAMMA, MULTIPLIERS, unmix


def to_ids(keys: Array) -> Array:
    return np.asarray(unmix(keys).view(np.int64))


MISSING = int(to_ids(Values.of_floats(np.full(1, np.nan)).keys)[0])

UNKNOWN = 0x5A17_C3E9_7B04_D861
"""The id of every word that no field knows. Any number will do that is unlikely to be a value."""

NO_INTEGER = -(2**63)
"""A missing cell in an int64 input, as in NumPy's times."""


class PlacedField(NamedTuple):
    """A field with its place in the encoder."""

    number: int
    start: int  # its first feature
    field: Field


def by_field(items: Sequence[float] | Array) -> Array:
    """An item for each field, to broadcast to (n_rows, n_fields, 1)."""
    return np.reshape(items, (1, -1, 1))


class Encoded(NamedTuple):
    """Fields with one value a row, and the features that joins and crosses read."""

    entries: FieldEntries
    firsts: Tensor
    lasts: Tensor | None = None  # None where they are the `firsts`, or no cross reads them


class _Intervals(NamedTuple):
    """What a number's place among all the edges of its field, fine and coarse, tells.

    A field's first interval is for NaN and for ids that take no bin.
    """

    fallbacks: Array  # the feature for a number that has none of its own
    own_values: Array
    coarse_features: Array  # (n_intervals, 2)
    coarse_values: Array  # the joint length of those two entries; 0 if there are none
    half_starts: Array  # of the blend. Halves keep the differences within float64.
    half_widths: Array  # 0 where there is no blend


def identify_numbers(numbers: Tensor, fields: Sequence[PlacedField]) -> Tensor:
    """`values.float_key`. ONNX cannot read a float's bits, so a table has the known fractions."""
    ids = to_ids(np.concatenate([placed.field.known.keys for placed in fields]))
    with np.errstate(all="ignore"):
        floats = ids.view(np.float64).astype(np.float32)
    is_fraction = floats == ids.view(np.float64)
    fractions, places = np.unique(floats[is_fraction], return_index=True)
    keys = np.append(fractions, np.float32("nan"))
    values = np.append(ids[is_fraction][places], MISSING)
    integers = numbers.astype(np.int64)
    others = numbers.astype(np.float32).map(keys, values, UNKNOWN)
    return where(integers.astype(np.float64).equals(numbers), integers, others)


def find_features(ids: Tensor, fields: Sequence[PlacedField], fallbacks: Tensor | Array) -> Tensor:
    """Each id's own feature, or else its fallback, which is an earlier feature of its field.

    One table serves all the fields, because each adds a random number of its own to its ids.
    """
    offsets = integer_keys(np.array([placed.number for placed in fields])).view(np.int64)
    keys, features = [], []
    for offset, (_, start, field) in zip(offsets, fields, strict=True):
        keys.append(to_ids(field.known.keys) + offset)
        features.append(start + np.arange(field.first_known, field.n_features))
    shifted: Tensor = ids + by_field(offsets)
    found = shifted.map(np.concatenate(keys), np.concatenate(features), -1)
    return found.maximum(fallbacks)


def to_keys(ids: Tensor) -> Tensor:
    """`hashing.mix(0, ids)`. In int64, because older runtimes cannot multiply uint64."""

    def mix_high_bits(bits: Tensor, shift: int) -> Tensor:
        high = bits.astype(np.uint64).apply("BitShift", np.uint64(shift), direction="RIGHT")
        return bits.apply("BitwiseXor", high.astype(np.int64))

    bits = (ids + 1) * GAMMA.view(np.int64)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        bits = mix_high_bits(bits, shift) * multiplier.view(np.int64)
    return mix_high_bits(bits, 31)


def chain_ids(first: Tensor, second: Tensor) -> Tensor:
    """The id of the key `mix(mix(0, first), second)`."""
    inverse = np.uint64(pow(int(GAMMA), -1, 2**64))
    return to_keys(first) * int(inverse.view(np.int64)) + second


def encode_categories(fields: Sequence[PlacedField], ids: Tensor) -> Encoded:
    features = find_features(ids, fields, by_field([placed.start + RARE for placed in fields]))
    values = ids.graph.constant(by_field([float(placed.field.entry_value) for placed in fields]))
    return Encoded(_make_entries(fields, features, values), features)


def encode_numbers(
    fields: Sequence[PlacedField], ids: Tensor, numbers: Tensor, wants_lasts: bool
) -> Encoded:
    """Give fields with bins their entries, as `write_entries` does."""
    edges, parts = zip(*map(_list_intervals, fields), strict=True)
    intervals = _Intervals(*map(np.concatenate, zip(*parts, strict=True)))
    counts = _count_edges(fields, numbers, edges)
    places = counts + by_field(running_total(np.array([len(own) + 1 for own in edges]))[:-1])
    features = find_features(ids, fields, places.look_up(intervals.fallbacks))
    values = places.look_up(intervals.own_values)
    if any(standardizes := [placed.field.standardizes for placed in fields]):
        centred = numbers - by_field([placed.field.mean for placed in fields])
        scaled = centred / by_field([placed.field.std for placed in fields])
        is_scaled = (counts > 0) & by_field(standardizes)
        values = where(is_scaled, scaled.clip(-MAX_VALUE, MAX_VALUE), values)
    if not intervals.coarse_values.any():
        return Encoded(_make_entries(fields, features, values), features)

    widths = places.look_up(intervals.half_widths)
    shares = (numbers / 2 - places.look_up(intervals.half_starts)) / widths
    steps = where(widths > 0, shares * BLEND_STEPS + 0.5, 0).astype(np.int64)
    lengths = places.look_up(intervals.coarse_values)
    coarse_features = _look_up_pairs(intervals.coarse_features, places)
    coarse_values = _look_up_pairs(_list_blends(), steps) * lengths
    entries = FieldEntries(
        [placed.number for placed in fields],
        concatenate([features, coarse_features], axis=2),
        concatenate([values, coarse_values], axis=2),
        [placed.field.n_coarse_bins > 0 for placed in fields],
    )
    if not wants_lasts:
        return Encoded(entries, features)
    last_coarse = coarse_features.apply("GatherElements", steps.minimum(1), axis=2)
    return Encoded(entries, features, where(lengths > 0, last_coarse, features))


def _list_intervals(placed: PlacedField) -> tuple[Array, _Intervals]:
    """The field's edges, from -inf on, and its intervals."""
    _, start, field = placed
    edges = np.append(-np.inf, np.union1d(field.edges, field.coarse_edges))
    bins = 1 + field.edges.searchsorted(edges, side="right")
    lows = field.coarse_edges.searchsorted(edges, side="right")
    starts, widths = np.zeros((2, len(edges)))
    if field.blends:
        is_between = (lows > 0) & (lows < len(field.coarse_edges))
        lows = np.maximum(lows - 1, 0)
        starts[is_between] = field.coarse_edges[lows[is_between]] / 2
        widths[is_between] = field.coarse_edges[lows[is_between] + 1] / 2 - starts[is_between]
    coarse_slots = field.n_bins + 1 + np.stack([lows, lows + (widths > 0)], axis=1)
    has_coarse = np.append(False, np.full(len(edges), field.n_coarse_bins > 0))
    return edges, _Intervals(
        start + np.append(RARE, bins),
        np.where(has_coarse, field.fine_value, float(field.entry_value)),
        start + np.where(has_coarse[:, None], np.vstack([[RARE, RARE], coarse_slots]), RARE),
        np.where(has_coarse, field.coarse_value, 0.0),
        np.append(0, starts),
        np.append(0, widths),
    )


def _count_edges(fields: Sequence[PlacedField], numbers: Tensor, edges: Sequence[Array]) -> Tensor:
    """Count the edges at or below each number; or give 0 where it takes no bin."""
    padded = np.full((len(edges), max(map(len, edges))), np.nan)
    for row, own in zip(padded, edges, strict=True):
        row[: len(own)] = own
    counts = (numbers >= padded).astype(np.float32).sum(2, keepdims=True).astype(np.int64)
    if not any(placed.field.is_id for placed in fields):
        return counts
    lowest = by_field([f.lowest if f.is_id else -np.inf for *_, f in fields])
    highest = by_field([f.highest if f.is_id else np.inf for *_, f in fields])
    is_outside = (numbers < lowest) | (numbers > highest)
    return where(is_outside & numbers.apply("Floor").equals(numbers), 0, counts)


def _list_blends() -> Array:
    """For each step from one coarse bin to the next, the two values, of the joint length 1."""
    shares = np.linspace(0, 1, BLEND_STEPS + 1)
    return np.stack([1 - shares, shares], axis=1) / np.hypot(1 - shares, shares)[:, None]


def _look_up_pairs(table: Array, places: Tensor) -> Tensor:
    return places.graph.constant(table).apply("GatherND", places)


def encode_list(
    placed: PlacedField,
    column: Column,
    ids: Tensor,
    value_ids: Tensor,
    is_item: Tensor,
    weights: Tensor | None,
) -> FieldEntries:
    """Give a list its entries, from tensors of the shape (n_rows, 1, n_items).

    A whole is made of the `value_ids`, which differ from the `ids` only in a verbatim column.
    """
    # One more item, which is missing, counts where a row has no other.
    presence = is_item.astype(np.float64)
    is_empty = presence.sum(2, keepdims=True).equals(0)
    presence = concatenate([presence, is_empty.astype(np.float64)], axis=2)
    missing_ids = is_empty.astype(np.int64) * MISSING
    ids = concatenate([ids, missing_ids], axis=2)
    ones = presence.like(1).apply("Expand", missing_ids.apply("Shape"))
    if column.keeps_whole:
        keys = to_keys(concatenate([value_ids, missing_ids], axis=2))
        sums = (keys * presence.astype(np.int64)).apply("CumSum", 2)  # ReduceSum may saturate.
        ids = concatenate([ids, sums.take([-1], axis=2)], axis=2)
        presence = concatenate([presence, ones], axis=2)
    values = presence / presence.sum(2, keepdims=True).apply("Sqrt")
    if weights is not None:
        scaled = where(is_item, (weights / column.scales[0]).clip(-MAX_WEIGHT, MAX_WEIGHT), 0)
        values *= concatenate([scaled, *[ones] * (1 + column.keeps_whole)], axis=2)
    features = find_features(ids, [placed], np.array(placed.start + RARE))
    return FieldEntries([placed.number], features, values, [True])


def encode_vector(placed: PlacedField, column: Column, vectors: Tensor) -> FieldEntries:
    """Give vectors of the shape (n_rows, 1, length) their entries. One of only NaN is missing."""
    means, factors = column.vector_scaling
    is_gap = vectors.apply("IsNaN")
    scaled = (vectors.astype(np.float32).astype(np.float64) - means) * factors
    scaled = where(is_gap, 0, scaled.clip(-MAX_WEIGHT, MAX_WEIGHT))
    is_missing = is_gap.astype(np.float64).apply("ReduceMin", [2])
    features = placed.start + np.arange(placed.field.n_features)
    values = concatenate([scaled, is_missing], axis=2)
    return FieldEntries([placed.number], vectors.graph.constant(features), values, [True])


def encode_joins(
    fields: Sequence[PlacedField], joins: Joins, encoded: Sequence[Encoded]
) -> Encoded:
    """Give joins their entries, as `hash_joins` does.

    No known key has a rare part, so those need no test.
    """
    firsts = concatenate([group.firsts for group in encoded], axis=1)
    codes, places = firsts.look_up(joins.codes.astype(np.int64)), _place_fields(encoded)
    ids = codes.take(places[joins.parts[:, 0]], axis=1)
    for parts in joins.parts.T[1:]:
        if (has_part := parts != PADDING).any():
            longer = chain_ids(ids, codes.take(places[np.where(has_part, parts, 0)], axis=1))
            ids = where(ids.graph.constant(by_field(has_part)), longer, ids)
    return encode_categories(fields, ids)


def encode_crosses(
    placed: PlacedField, crosses: Crosses, encoded: Sequence[Encoded]
) -> FieldEntries:
    """Give crosses their entries, as `Plan.add_combinations` does."""
    n_crosses, depth, _ = crosses.splits.shape
    fields, firsts, lasts = crosses.splits.transpose(2, 0, 1)
    features = concatenate([group.lasts or group.firsts for group in encoded], axis=1)
    tested = features.apply("Transpose", perm=[0, 2, 1]).take(_place_fields(encoded)[fields], 2)
    bits = ((tested >= firsts) & (tested <= lasts)).astype(np.int64)
    leaves = (bits * 2 ** np.arange(depth)[::-1]).sum(3)
    features = leaves + (placed.start + (np.arange(n_crosses) << depth))
    value = features.graph.constant(np.array(crosses.entry_value))
    values = value.apply("Expand", features.apply("Shape"))
    return FieldEntries([placed.number], features, values, [True])


def _place_fields(encoded: Sequence[Encoded]) -> Array:
    """For each field's number, its place among these groups' fields."""
    numbers = [number for group in encoded for number in group.entries.fields]
    places = np.zeros(max(numbers) + 1, dtype=np.int64)
    places[numbers] = np.arange(len(numbers))
    return places


def _make_entries(fields: Sequence[PlacedField], features: Tensor, values: Tensor) -> FieldEntries:
    numbers = [placed.number for placed in fields]
    return FieldEntries(numbers, features, values, [False] * len(fields))

"""How far each value of a column moves the score. See docs/explaining.md.

A score is linear in the entries of any one field. So its mean over the other fields, each drawn as
often as in training, follows from their mean vectors alone, and needs no rows. A value also has a
part in the joins and the crosses that it helps to choose, whose mean effect is added to its own.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_gpu.data import arrow
from ffm_gpu.encoding import Encoder, describing
from ffm_gpu.encoding.fields import RARE, Field
from ffm_gpu.encoding.plan import expand
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.model_file import cut_into_blocks
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array, move

NO_NAMES = (
    "This model lacks the names of some values, as serving exports and the files of releases up to "
    "0.2.0 do; open the full file, or train on, which names each value that occurs again."
)


class _FieldEntries(NamedTuple):
    """The entries that each value of a field gives, and how common it is."""

    slots: Array  # one for each value; all but those of the coarse bins
    counts: Array  # NaN if unknown
    shares: Array  # how many times a row has each value, on average
    owners: Array  # of each entry: its value's place in `slots`
    entry_slots: Array
    entry_values: Array
    is_standardized: Array  # Such a value's entry is 1 in size, and 0 on average.

    @property
    def squared_length(self) -> float:
        return float(self.shares[self.owners] @ self.entry_values**2)

    def average(self, n_features: int) -> Array:
        """Each slot's mean entry in a row."""
        weights = (self.shares * ~self.is_standardized)[self.owners] * self.entry_values
        return np.bincount(self.entry_slots, weights, n_features)


def list_values(pipeline: Pipeline, column: Any) -> pa.Table:
    """Make the table that `FFMClassifier.values` documents."""
    encoder, state = pipeline.encoder, pipeline.model.state
    if encoder is None:
        raise SettingError("This model was not trained on a table, so its features have no names.")
    pipeline.model.require_weights()
    numbers, tables = describing.find_fields(encoder, column), []
    with pipeline.model.backend.activate():
        mean_row = _MeanRow(encoder, state)
        all_effects = [mean_row.find_whole_effects(number) for number in numbers]
    for number, effects in zip(numbers, all_effects, strict=True):
        own = mean_row.fields[number]
        places = _choose_rows(encoder, number, own)
        counts = own.counts[places]
        columns = {
            "value": describing.describe_slots(encoder, number, own.slots[places]),
            "count": arrow.with_nulls(np.nan_to_num(counts).astype(np.int64), np.isnan(counts)),
            "effect": arrow.from_numpy(effects[places]),
        }
        tables.append(pa.table(columns))
    table = pa.concat_tables(tables)
    if table["value"].null_count:
        warnings.warn(NO_NAMES, stacklevel=3)
    return table


def _choose_rows(encoder: Encoder, number: int, own: _FieldEntries) -> Array:
    """Order the values: numbers and times as they rise, and all else from the most common."""
    field = encoder.fields[number][1]
    (places,) = ((own.shares > 0) | ((own.slots == RARE) & (field.method != "hash"))).nonzero()
    if field.n_bins or describing.find_part(encoder, number):
        order = np.argsort(field.list_numbers()[own.slots[places]], kind="stable")
    else:
        order = np.argsort(-own.shares[places], kind="stable")
    return places[order]


def _list_entries(encoder: Encoder, ids: Array) -> Iterator[_FieldEntries]:
    """List the entries of each field. `ids` are the features that the model has."""
    is_trained, starts = np.zeros(encoder.n_features, dtype=bool), encoder.starts
    is_trained[ids] = True
    columns = [encoder.columns[name] for name in encoder.field_columns]
    counts = [field.merge_counts() for _, field in encoder.fields]
    totals = [own.sum() for own, c in zip(counts, columns, strict=False) if not c.is_list]
    n_rows = max((total for total in totals if total > 0), default=np.inf)
    for number, (_, field) in enumerate(encoder.fields):
        column = columns[number] if number < len(columns) else None
        entries = _count_entries(field, counts[number], is_trained[starts[number] :])
        if column and column.role == "vector":
            is_number = entries.slots < len(column.means)
            values = np.where(is_number, column.vector_entry_value, 1.0)
            yield entries._replace(
                shares=1.0 * is_number, entry_values=values, is_standardized=is_number
            )
        elif column and column.is_list:
            n_items = float(np.fmax(counts[number].sum() / n_rows, 1))
            yield _repeat(entries, n_items, n_items**-0.5)
        elif encoder.crosses and number == len(counts) - 1:
            yield _repeat(entries, len(encoder.crosses.splits), encoder.crosses.entry_value)
        else:
            yield entries


def _count_entries(field: Field, counts: Array, is_trained: Array) -> _FieldEntries:
    """Count the entries of a field with one value a row. Without counts, all are as common."""
    slots = np.arange(field.n_features)
    numbers = np.full(len(slots), np.nan)
    if field.n_bins:
        slots = np.delete(slots, slice(field.n_bins + 1, field.first_known))
        numbers = field.list_numbers()[slots]
    offsets, _, entry_slots, values = expand(field, slots, numbers).entries()
    owners = np.repeat(np.arange(len(slots)), np.diff(offsets))
    counts = counts[slots].round()
    shares = counts if counts.sum() > 0 else is_trained[slots] + 0.0
    shares = shares / shares.sum() if shares.any() else np.full(len(slots), 1 / len(slots))
    is_standardized = (slots == 1) & field.standardizes
    return _FieldEntries(slots, counts, shares, owners, entry_slots, values, is_standardized)


def _repeat(entries: _FieldEntries, n_entries: float, entry_value: float) -> _FieldEntries:
    values = np.full(len(entries.owners), entry_value)
    return entries._replace(shares=n_entries * entries.shares, entry_values=values)


class _FieldWeights:
    """Reads what bears on one field from the model, a block of features at a time."""

    def __init__(self, state: State, starts: Array, number: int) -> None:
        self._starts, self._number = starts, number
        self._layout = layout = state.weights.layout
        self._factors = layout.factors(state.weights.table)
        self._linear = layout.linear(state.weights.table)
        self._field_ids, self._ids = state.list_ids()
        self._place = int(self._field_ids.searchsorted(number)) if layout.field_aware else 0
        self._n_slots = starts[number + 1] - starts[number]

    def sum_partners(self, means: Array, n_own: float) -> Array:
        """For each field, the sum of its mean entries times their vectors toward this one.

        A row has `n_own` values in this field, of which none is its own partner.
        """
        partners = np.zeros(self._factors.shape[1:])
        for place, field in enumerate(self._field_ids):
            for block in self._list_blocks(field):
                vectors = move(self._factors[block, self._place], np)
                share = 1 - 1 / n_own if field == self._number else 1
                partners[place * self._layout.field_aware] += (
                    share * means[self._ids[block]] @ vectors
                )
        return partners

    def find_slopes(self, partners: Array) -> Array:
        """What each slot adds for each unit of its entry."""
        slopes = np.zeros(self._n_slots)
        for block in self._list_blocks(self._number):
            pairs = np.tensordot(move(self._factors[block], np), partners)
            slopes[self._get_slots(block)] = move(self._linear[block], np) + pairs
        return slopes

    def read_own_vectors(self) -> Array:
        """Each slot's vector toward its own field."""
        vectors = np.zeros((self._n_slots, self._layout.n_factors), dtype=np.float32)
        for block in self._list_blocks(self._number):
            vectors[self._get_slots(block)] = move(self._factors[block, self._place], np)
        return vectors

    def _list_blocks(self, field: int) -> Iterator[slice]:
        first, end = self._ids.searchsorted(self._starts[field : field + 2]).tolist()
        for block in cut_into_blocks((end - first, self._layout.width)):
            yield slice(first + block.start, first + block.stop)

    def _get_slots(self, block: slice) -> Array:
        return self._ids[block] - self._starts[self._number]


class _MeanRow:
    """A model, and what a row holds on average."""

    def __init__(self, encoder: Encoder, state: State) -> None:
        self._encoder, self._state, self._starts = encoder, state, encoder.starts
        self.fields = fields = list(_list_entries(encoder, state.list_ids()[1]))
        if crosses := encoder.crosses:
            shares = [self._find_leaf_shares(cross) for cross in range(len(crosses.splits))]
            fields[-1] = fields[-1]._replace(shares=np.concatenate(shares))
        sizes = zip(fields, np.diff(self._starts), strict=True)
        self._means = np.concatenate([field.average(size) for field, size in sizes])
        self._length = 1.0  # by which each entry is divided
        if state.settings.normalize:
            self._length = sum(field.squared_length for field in fields) ** 0.5

    def find_whole_effects(self, number: int) -> Array:
        """Find the effect of each value of a field, over that of its average value."""
        own, effects = self.fields[number], self._find_effects(number)
        joins = self._encoder.joins
        for join, part in np.argwhere(joins.parts == number) if joins else ():
            effects += self._share_out_join(join, part, number)
        if (crosses := self._encoder.crosses) and (crosses.splits[..., 0] == number).any():
            effects += self._share_out_crosses(number)
        mean = np.average(effects * ~own.is_standardized, weights=own.shares)
        return self._state.scale.spread * (effects - mean * ~own.is_standardized)

    def _find_effects(self, number: int) -> Array:
        """What each value's own entries add to the backend's score."""
        own, weights = self.fields[number], _FieldWeights(self._state, self._starts, number)
        partners = weights.sum_partners(self._means, own.shares.sum()) / self._length
        values = own.entry_values / self._length
        effects = np.bincount(own.owners, weights.find_slopes(partners)[own.entry_slots] * values)
        if len(own.owners) > len(own.slots):  # A number's fine and coarse entries are pairs too.
            vectors = weights.read_own_vectors()[own.entry_slots] * values[:, None]
            for factor in vectors.T:
                sums, squares = np.bincount(own.owners, factor), np.bincount(own.owners, factor**2)
                effects += (sums**2 - squares) / 2
        return effects

    def _share_out_join(self, join: int, part: int, number: int) -> Array:
        """For each value, the mean effect of the join in the training rows that held it."""
        joins, own = self._encoder.joins, self.fields[number]
        assert joins is not None
        joined = len(self._encoder.field_columns) + join
        effects, (named, codes) = self._find_effects(joined), joins.read_codes(join)
        gains = (self.fields[joined].shares * (effects - effects[RARE]))[RARE + 1 + named]
        codes = np.append(joins.codes[self._starts[number] + own.slots], codes[:, part])
        distinct, groups = np.unique(codes, return_inverse=True)
        own_groups, joined_groups = np.split(groups, [len(own.slots)])
        totals = np.bincount(joined_groups, gains, len(distinct))[own_groups]
        shares = np.bincount(own_groups, own.shares)[own_groups]
        return totals / np.where(shares > 0, shares, np.inf)

    def _share_out_crosses(self, number: int) -> Array:
        crosses, total = self._encoder.crosses, np.zeros(len(self.fields[number].slots))
        assert crosses is not None
        by_leaf = self._find_effects(len(self.fields) - 1).reshape(len(crosses.splits), -1)
        for cross in np.flatnonzero((crosses.splits[..., 0] == number).any(axis=1)).tolist():
            bits, mask = crosses.find_bits(cross, number, self._list_last_features(number))
            weighted = by_leaf[cross] * self._find_leaf_shares(cross, given=number)
            total += np.bincount(np.arange(len(weighted)) & mask, weighted)[bits]
        return total

    def _find_leaf_shares(self, cross: int, given: int | None = None) -> Array:
        """How often each leaf is reached by rows that take its side of the field `given`."""
        crosses = self._encoder.crosses
        assert crosses is not None
        leaves = np.arange(2 ** crosses.splits.shape[1])
        shares = np.ones(len(leaves))
        for number in set(crosses.splits[cross, :, 0].tolist()) - {given}:
            bits, mask = crosses.find_bits(cross, number, self._list_last_features(number))
            shares *= np.bincount(bits, self.fields[number].shares, len(leaves))[leaves & mask]
        return shares

    def _list_last_features(self, number: int) -> Array:
        """List the last feature of each value's entries, at which the crosses split."""
        own = self.fields[number]
        return self._starts[number] + own.entry_slots[np.diff(own.owners, append=-1) != 0]

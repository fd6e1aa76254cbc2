"""Make room in a model for new fields and features, and drop the features that it forgets.

Growing changes no old row's score.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.backends.classes import list_records
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.vocabulary import IdIndex, Vocabulary
from ffm_gpu.params import MAX_FEATURES, check_integer
from ffm_gpu.state import State
from ffm_gpu.training.checkpoint import CheckpointFile, read_checkpoint
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.hashing import Purpose, derive_key, skip

_VECTORS_PER_COPY = 2**20  # CuPy builds an index of 8 bytes for each.
_ROWS_PER_STEP = 2**16  # whose last rows are noted at once
_N_MEASURED_ROWS = 2**12
# Two vectors of zeros would never learn. The product of two of this size changes no score.
_FAINT_START = 1e-3


@dataclass(frozen=True)
class Growth:
    """Where things lie in a grown model. The arrays hold its numbers, on the host."""

    layout: Layout
    vocabulary: Vocabulary | None
    old_fields: Array
    old_features: Array
    present: Array  # the features of the new rows
    children: Array  # new features that start as copies,
    parents: Array  # of these old ones, or as zeros where that is PADDING
    kept: Array | None = None  # the old model's numbers for `old_features`, unless they are all
    multiplier: float = 1.0  # of the weights, for rows that a new column makes longer

    def for_classes(self, n_classes: int) -> "Growth":
        """The same for a table that has a record for each feature and class."""
        n_records = self.layout.n_features * n_classes
        check_integer("n_features times n_classes", n_records, most=MAX_FEATURES)
        names = "old_features", "present", "children", "parents", "kept"
        arrays = {name: array for name in names if (array := getattr(self, name)) is not None}
        arrays = {name: list_records(array, n_classes) for name, array in arrays.items()}
        return replace(self, layout=replace(self.layout, n_features=n_records), **arrays)


class Renumbering(NamedTuple):
    """How an encoder has changed. Each child stands for values that its parent stood for."""

    new_ids: Array  # of each of its old features, rising; PADDING for one that is forgotten
    children: Array
    parents: Array
    new_fields: Array | None = None  # the id of each of its old fields, if it has added columns
    added_squares: float = 0.0  # what those add to an old row's squared length, as missing cells

    def keep(self, kept: Array) -> "Renumbering":
        """This change, after which only the features `kept` stay, numbered afresh.

        A parent that goes is a bin, which the next one that stays takes in.
        """
        places = np.full(max(self.new_ids[-1], self.children.max(initial=0), kept[-1]) + 1, PADDING)
        places[kept] = np.arange(len(kept))
        stays = places[self.children] != PADDING
        children, parents = places[self.children[stays]], kept.searchsorted(self.parents[stays])
        return self._replace(new_ids=places[self.new_ids], children=children, parents=parents)


def has_grown_for(state: State, checkpoint: CheckpointFile | None) -> bool:
    """Whether the model is in the midst of this checkpoint's run, whose rows it has counted."""
    saved = read_checkpoint(checkpoint.path) if checkpoint and state.origin else None
    return saved is not None and saved.state.origin == state.origin


def plan_growth(
    state: State,
    data: RowSource,
    n_threads: int,
    renumbering: Renumbering | None,
    forget_after: int | None,
) -> Growth:
    """A model of explicit sizes grows to the largest ids, unless it forgets."""
    layout, seen = state.weights.layout.whole, Vocabulary.of_blocks(data.blocks(), n_threads)
    has_vocabulary = bool(state.vocabulary or renumbering or forget_after)
    old_fields, old_features = state.list_ids()
    children = parents = np.empty(0, dtype=np.int64)
    is_kept, multiplier = None, 1.0
    if renumbering:
        old_features = renumbering.new_ids[old_features]
        is_kept = old_features != PADDING
        old_features = old_features[is_kept]
        # An id that is no child stood for itself, and so far has added nothing.
        unused = np.concatenate([old_features, renumbering.children])
        unused = np.setdiff1d(seen.features.ids, unused, assume_unique=True)
        children, parents = (
            np.append(renumbering.children, unused),
            np.append(renumbering.parents, unused),
        )
        if renumbering.new_fields is not None:
            old_fields = renumbering.new_fields[old_fields]
            if state.settings.normalize:
                squared_length = _measure_squared_length(next(data.blocks()).rows, old_fields)
                multiplier = (1 + renumbering.added_squares / squared_length) ** 0.5

    fields = IdIndex(old_fields) | seen.fields
    if state.vocabulary is None or state.scores_unknown_fields:
        fields = IdIndex(np.arange(fields.ids[-1] + 1))
    features = IdIndex(old_features) | seen.features | IdIndex(children)
    vocabulary, present = Vocabulary(fields, features), seen.features.ids
    if forget_after:
        vocabulary = _forget(state, vocabulary, data, forget_after, n_threads)
        features = vocabulary.features
        is_kept = np.isin(old_features, features.ids, assume_unique=True)
        old_features, present = old_features[is_kept], present[np.isin(present, features.ids, True)]

    def number(ids: Array) -> Array:
        return features.ids.searchsorted(ids) if has_vocabulary else ids

    is_new = ~np.isin(children, old_features)
    children, parents = children[is_new], parents[is_new]
    n_features = len(features) if has_vocabulary else int(features.ids[-1]) + 1
    return Growth(
        Layout.checked(len(fields), n_features, layout.n_factors, layout.field_aware),
        vocabulary if has_vocabulary else None,
        fields.ids.searchsorted(old_fields),
        number(old_features),
        number(present),
        number(children),
        np.where(np.isin(parents, old_features), number(parents), PADDING),
        None if is_kept is None or is_kept.all() else np.flatnonzero(is_kept),
        multiplier,
    )


def _measure_squared_length(rows: Rows, wanted_fields: Array) -> float:
    """The median over the first rows, of their entries in these fields. It is above 0."""
    offsets, fields, _, values = rows.between(0, _N_MEASURED_ROWS).moved(np).entries()
    squares = values.astype(float) ** 2 * np.isin(fields, wanted_fields)
    lengths = np.sort(np.add.reduceat(squares, offsets[:-1]))
    return float(lengths[len(lengths) // 2]) or 1.0


def _forget(
    state: State, wider: Vocabulary, data: RowSource, forget_after: int, n_threads: int
) -> Vocabulary:
    """What is left of `wider`, which has the ids of the model and of `data`, after those rows."""
    known, ids = state.vocabulary, wider.features.ids
    n_rows = known.n_rows_seen if known else 0
    last_rows = np.full(len(ids), n_rows, dtype=np.int64)
    if known and known.last_rows is not None:
        last_rows[ids.searchsorted(known.features.ids)] = known.last_rows
    index = IdIndex(ids)  # The model's own is for its device.
    for block in data.blocks():
        rows = block.rows.moved(np)
        rows = replace(rows, features=index.number(rows.features, n_threads))
        note_last_rows(last_rows, rows, n_rows + 1 + np.arange(len(rows)))
        n_rows += len(rows)
    # Where the last rows have no entries at all, the latest features stay, as a model needs one.
    is_recent = last_rows >= min(n_rows - forget_after + 1, last_rows.max())
    return Vocabulary(wider.fields, IdIndex(ids[is_recent]), last_rows[is_recent], n_rows)


def note_last_rows(last_rows: Array, rows: Rows, row_numbers: Array) -> None:
    """Write the number of each host row into its features' places, unless they have a later one."""
    for start in range(0, len(rows), _ROWS_PER_STEP):
        part = rows.between(start, start + _ROWS_PER_STEP)
        lengths = part.features.shape[1] if part.offsets is None else np.diff(part.offsets)
        numbers = np.repeat(row_numbers[start : start + len(part)], lengths)
        features = part.features.ravel()
        is_entry = features != PADDING
        np.maximum.at(last_rows, features[is_entry], numbers[is_entry])


def note_step(state: State, data: Dataset) -> None:
    """Count the rows of a step toward `forget_after`, in a time that follows only their number."""
    known = state.vocabulary
    if known and known.last_rows is not None:
        rows, ids = data.rows.moved(np), known.features.ids
        places = ids.searchsorted(rows.features).clip(max=len(ids) - 1)
        numbers = np.where(ids[places] == rows.features, places, PADDING)
        row_numbers = known.n_rows_seen + 1 + np.arange(len(rows))
        note_last_rows(known.last_rows, replace(rows, features=numbers), row_numbers)
        known.n_rows_seen += len(rows)


def enlarge(state: State, backend: Backend, growth: Growth, first_feature: int = 0) -> Weights:
    """The grown weights. They may be a run of a larger model's, from its `first_feature` on."""
    old, layout, xp = state.weights, growth.layout, backend.xp
    new = Weights(layout, backend.zeros(layout.shape))
    key = derive_key(state.seed, Purpose.START, state.n_epochs + 1)
    key = skip(key, first_feature * layout.group_size * layout.n_factors)
    low, high = state.settings.start_range(layout.n_factors)
    backend.randomize(new, key, low, high)

    # A vector that these rows will not train must not keep its random start.
    is_absent = np.ones(layout.n_features, dtype=bool)
    is_absent[growth.present] = False
    new.table[move(np.flatnonzero(is_absent), xp)] = 0
    _copy_records(old.layout, old.table, new.table, growth, backend)

    is_new_field = np.ones(layout.n_fields, dtype=bool)
    is_new_field[growth.old_fields] = False
    is_new_column = np.zeros(layout.width, dtype=bool)
    if layout.field_aware:
        is_new_column[: layout.tail] = is_new_field.repeat(layout.stride)
    is_new_column, has_parent = move(is_new_column, xp), growth.parents != PADDING
    heirs, sources = move(growth.children[has_parent], xp), move(growth.parents[has_parent], xp)
    new.table[heirs] = xp.where(is_new_column, new.table[heirs], new.table[sources])
    # A child with no parent adds nothing. Toward a new field, its partner may be such a child too.
    others = move(growth.children[~has_parent], xp)
    new.table[others] = xp.where(is_new_column, new.table[others] * (_FAINT_START / high), 0)
    if growth.multiplier != 1:  # Each entry of a normalised row shrinks by as much.
        new.table[:-1] *= growth.multiplier
    for name, table in old.state.items():
        new.state[name] = backend.zeros(layout.shape)
        _copy_records(old.layout, table, new.state[name], growth, backend)
    return new


def _copy_records(layout: Layout, old: Array, new: Array, growth: Growth, backend: Backend) -> None:
    fields, features = (move(ids, backend.xp) for ids in (growth.old_fields, growth.old_features))
    kept = None if growth.kept is None else move(growth.kept, backend.xp)
    size = max(1, _VECTORS_PER_COPY // layout.group_size)
    for start in range(0, len(features), size):
        part = slice(start, min(start + size, len(features)))
        sources = part if kept is None else kept[part]
        if growth.layout.group_size == layout.group_size:
            new[features[part]] = old[sources]
        else:
            growth.layout.factors(new)[features[part, None], fields] = layout.factors(old)[sources]
            growth.layout.linear(new)[features[part]] = layout.linear(old)[sources]
    growth.layout.bias(new)[...] = layout.bias(old)

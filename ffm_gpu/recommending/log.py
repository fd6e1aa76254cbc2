"""A log of interactions: read its tables, and hold it as the numbers of its users and items."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_gpu.backends.rows import Rows, running_total
from ffm_gpu.data import arrow
from ffm_gpu.data.table import CellError, Table, describe_absence, list_names
from ffm_gpu.data.timeline import NO_TIME, ROWS
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.event_time import EventTime
from ffm_gpu.encoding.lists import count_items, flatten_items, restore_printed
from ffm_gpu.encoding.lookup import ABSENT, group
from ffm_gpu.encoding.values import Kind, Values
from ffm_gpu.errors import DataError
from ffm_gpu.estimator_params import Params
from ffm_gpu.pipelines.labels import Labels, names_the_event
from ffm_gpu.pipelines.source import read_whole_table
from ffm_gpu.recommending.products import take_known
from ffm_gpu.recommending.sides import Ids, Sides, encode, grow_encoder
from ffm_gpu.utils.arrays import Array, first
from ffm_gpu.utils.hashing import Purpose, derive_key, mix, uniform

_SAMPLE_ROWS = 10_000
_PRINTED_LIST = r"(?s)^\[.*\]$"
_WEIGHT_RANGE = 1e-30, 1e30  # They are kept as float32.
_MOST_CHANGES = 0.05  # of an item's own column among its rows, over those among all rows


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
        rows = np.arange(-len(self), len(later)).clip(ABSENT)  # The past has no context.
        return Log(**arrays, context=later.context and take_known(later.context, rows))

    def take(self, rows: Array) -> "Log":
        context = self.context and self.context.take(rows)
        return Log(
            self.users[rows], self.items[rows], self.weights[rows], self.times[rows], context
        )

    def merge_repeats(self) -> "Log":
        """Keep one row for each query and item, with its largest weight and its first time.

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
        """Keep one row for each user and item, sorted by user."""
        return replace(self, context=None, offsets=None).merge_repeats()

    def list_ids(self) -> list[Array]:
        """List the users and the items that have an interaction."""
        return [np.flatnonzero(np.bincount(ids)) for ids in (self.users, self.items)]

    def list_pairs(self) -> Array:
        """Give a number for each row's user and item. In a history they rise."""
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
        """Scale the weights to a mean of 1. A user's latest gains `exp(recency)` on the earliest.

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


def _group_pairs(left: Array, right: Array) -> tuple[Array, Array]:
    """Give the first place of each distinct pair, and each place's number among those."""
    keys = mix(mix(np.uint64(0), left.astype(np.uint64)), right.astype(np.uint64))
    firsts, groups = group(keys, len(keys))
    return firsts, groups


def read_log(
    params: Params, old: Sides, latest: float, interactions: Any, users: Any, items: Any
) -> tuple[Log, Sides, Array]:
    """Read the tables of a fit, and grow the `old` sides by all that is new in them.

    The array has each old feature's new number. Interactions without a time follow the `latest`.
    """
    roles, user, item = params.named_roles, old.users.name, old.items.name
    named_time = None if params.time_name in ("auto", NO_TIME, ROWS) else params.time_name
    own = [name for name in (user, item, named_time, params.weight) if name]
    table = read_whole_table(interactions, "interactions", *own)
    if table.n_rows == 0:
        raise DataError(f"{table.source} has no rows; training needs at least one.")
    table.require(own)
    of_users, of_items = (
        read_whole_table([] if given is None else given, source, name)
        for given, source, name in ((users, "users", user), (items, "items", item))
    )
    names = [*table.columns, *of_users.columns, *of_items.columns]
    if not len(old.users) and not set(roles) <= set(names):
        raise DataError(describe_absence("roles names a column, but the input", list(roles), names))

    # Settle how this log and later ones are read.
    time = old.time if params.time_name == "auto" else params.time_name
    sides = replace(old, time=time, weight=params.weight, roles=roles)
    if not len(old.items) or item in roles:
        sides = replace(sides, separator=_find_separator(table, user, item, roles))
    table, weights = select_taken(sides, table)
    if table.n_rows == 0:
        raise DataError(f"{table.source} has only weights of 0 or empty lists; pass taken items.")
    rest = table.without(user, item, params.weight)
    dated = _find_time(rest, roles) if time in (None, NO_TIME, ROWS) else time
    time = None if time == NO_TIME else time or dated
    times = latest + 1.0 + np.arange(table.n_rows) * (time == ROWS)
    if time and time == dated and time in table.columns:
        times = _read_times(table, time, roles)
    if dated not in roles:
        rest = rest.without(dated)

    user_ids, item_ids = Ids.read(table, user), Ids.read(table, item)
    user_side, user_features = old.users.grow(user_ids, of_users, roles)
    item_side, item_features = old.items.grow(item_ids, of_items, roles)
    rest = rest.without(*user_side.names, *item_side.names)  # A log may be joined to their tables.
    _refuse_item_columns(rest.without(*old.context.columns, *roles), item_ids)
    context, context_features = grow_encoder(old.context, rest, roles)
    sides = replace(sides, users=user_side, items=item_side, context=context, time=time)
    if twice := [name for name in sides.names if sides.names.count(name) > 1]:
        raise DataError(  # A record for `Scorer` holds all columns together.
            f"Two of interactions, users and items have the column {twice[0]!r}; "
            "drop it from one of them, or rename it there."
        )
    later = context_features + user_side.n_features, item_features + sides.first_item_feature
    numbers = user_side.ids.find(user_ids), item_side.ids.find(item_ids)
    log = Log(*numbers, weights, times, encode(context, rest))
    return log, sides, np.concatenate([user_features, *later])


def select_taken(sides: Sides, table: Table) -> tuple[Table, Array]:
    """Give a row for each time that a user took an item, and the weights, which are above 0."""
    settled = [*sides.names, sides.weight or "", sides.time or ""]
    table = split_lists(table.respell(settled), sides.items.name, sides.separator)
    weights = np.ones(table.n_rows)
    if sides.weight and sides.weight in table.columns:
        weights = Labels(table, sides.weight).read_weights()
        table, weights = table.select(weights > 0), weights[weights > 0].clip(*_WEIGHT_RANGE)
    return _drop_flags(table, [*settled, *sides.roles]), weights


def _read_item_cells(table: Table, item: str) -> pa.Array:
    """Read the column of items. Lists that were printed, as for a CSV file, are lists again."""
    cells = arrow.whole(table.cells(item))
    if not (arrow.is_text(cells.type) and (is_printed := arrow.match(cells, _PRINTED_LIST)).any()):
        return cells
    if not (is_printed | Values.of(cells).are(Kind.MISSING)).all():
        return cells
    cells = cells.take(arrow.with_nulls(np.arange(len(cells)), ~is_printed))
    if (is_cut := arrow.match(cells, r"\s\.\.\.\s") & is_printed).any():
        with table.blame(item):
            remedy = "NumPy has printed '...' for most of its items, so save the log as Parquet"
            raise CellError.at(cells, first(is_cut), remedy)
    return restore_printed(cells, typical_weight=1)


def _find_separator(table: Table, user: str, item: str, roles: Mapping[str, str]) -> str | None:
    """Find the separator of the items, if the log's column holds lists of them as text."""
    cells, role = _read_item_cells(table, item), roles.get(item)
    if not arrow.is_text(cells.type) or (role and not str(role).startswith("list")):
        return None
    column = _fit_sample(replace(table, columns={item: cells}), roles)[0].columns[item]
    if column.role != "list" or role:
        return column.format if column.role == "list" else None
    # An id may have parts too, as "shirt|red" has. But many users take one id, and few one list.
    is_long = flatten_items(cells, column.format)[1] > 1
    keys, users = Values.of(cells).verbatim().keys[is_long], Ids.read(table, user).keys[is_long]
    firsts, groups = group(keys, len(keys))
    is_shared = np.bincount(groups, users != users[firsts][groups]) > 0
    return column.format if is_shared[groups].sum() < len(keys) / 2 else None


def split_lists(table: Table, item: str, separator: str | None) -> Table:
    """Make a row for each item, where the column holds lists of them.

    Other lists with a value for each item, such as its time, are split alongside.
    """
    cells = _read_item_cells(table, item)
    if not (arrow.is_list(cells.type) or (separator and arrow.is_text(cells.type))):
        return replace(table, columns=table.columns | {item: cells})  # converted only once
    with table.blame(item):
        items, counts, weights = flatten_items(cells, separator)
        are_marked = arrow.is_text(items.type) and arrow.match(items, r".-[01]$").all()
        if len(items) and (weights is not None or are_marked):
            remedy = "list the bare ids of the items that were taken, without labels or weights"
            raise CellError.at(cells, first(counts > 0), remedy)
    split = {item: items}
    for name in table.without(item).columns:
        other = arrow.whole(table.cells(name))
        if arrow.is_list(other.type) and np.array_equal(count_items(other), counts):
            split[name] = other.flatten()
    rows = table.without(*split).repeat(counts)
    return replace(rows, columns=rows.columns | split)


def _drop_flags(table: Table, settled: Collection[str | None]) -> Table:
    """Refuse a column of yes and no, which may mark skipped items, and drop one of only yes.

    The `settled` columns have a known meaning, and stay.
    """
    flags = []
    for name in table.without(*settled).columns:
        cells = arrow.whole(table.cells(name))
        if pa.types.is_nested(cells.type):
            continue
        values = Values.of(cells)
        firsts, _ = group(values.keys, 3)
        present = firsts[~values.take(firsts).are(Kind.MISSING)]
        numbers, words = set(values.numbers[present]), arrow.take(cells, present).to_pylist()
        if len(firsts) == 1 and numbers == {1}:
            table = table.without(name)
        elif numbers in ({1}, {0, 1}, {-1, 1}) or _are_yes_and_no(words, numbers):
            flags.append(name)
    if flags:
        raise DataError(
            f"{table.source} column {list_names(flags)} says yes or no, but every row counts as "
            "taken. If it marks the items that were taken, keep only their rows, or name it as "
            "the weight. Otherwise drop it, or give it the role 'category' in training."
        )
    return table


def _are_yes_and_no(words: list[Any], numbers: set[float]) -> bool:
    are_words = len(words) == 2 and np.isnan(list(numbers)).all()
    return bool(are_words and (names_the_event(*words) or names_the_event(*words[::-1])))


def _refuse_item_columns(context: Table, items: Ids) -> None:
    """Refuse a context that follows from the item, as a title does, and so gives the answer."""
    rows = np.arange(0, len(items), 1 + len(items) // _SAMPLE_ROWS)
    firsts = items.take(rows).find(items.keys[rows])
    repeats, strays = np.flatnonzero(firsts != np.arange(len(rows))), []
    for name in context.columns:
        texts = [*map(str, arrow.take(context.cells(name), rows).to_pylist())]
        cells = np.array(texts, dtype=object)
        own, others = cells[firsts[repeats]], np.random.default_rng(0).permutation(cells[repeats])
        if (cells[repeats] != own).sum() + 1 < _MOST_CHANGES * (cells[repeats] != others).sum():
            strays.append(name)
    if strays:
        raise DataError(
            f"{context.source} column {list_names(strays)} follows from the item, so as a context "
            "it would give the answer away. Pass it in a table of items too, or give it the role "
            "'ignore'. If it is known before the user chooses, give it the role 'category'."
        )


def _fit_sample(table: Table, roles: Mapping[str, str]) -> tuple[Encoder, Table]:
    """Fit an encoder, to learn how it reads the columns, on some rows from all over the table."""
    sample = table.select(np.arange(table.n_rows) % (1 + table.n_rows // _SAMPLE_ROWS) == 0)
    own_roles = {name: role for name, role in roles.items() if name in table.columns}
    with warnings.catch_warnings(action="ignore"):
        return Encoder(own_roles).fit(sample), sample


def _find_time(table: Table, roles: Mapping[str, str]) -> str | None:
    """Find the column of event times, as the estimators do. A log of one day has one too."""
    table = table.without(*(name for name in roles if not str(roles[name]).startswith("time")))
    if not table.columns:
        return None
    encoder, sample = _fit_sample(table, roles)
    dated = [n for n, c in encoder.columns.items() if c.role == "time" and {*c.fields} != {"hour"}]
    return next(iter([time.name for time in EventTime.find_all(encoder, sample)] + dated), None)


def _read_times(table: Table, name: str, roles: Mapping[str, str]) -> Array:
    """Read a rising number for each row. Numbers stay as they are, whatever their unit."""
    with table.blame(name):
        cells, role = arrow.whole(table.cells(name)), str(roles.get(name))
        if arrow.is_time(cells.type) or (values := Values.of(cells)).are(Kind.WORD).any():
            roles = {name: role if role.startswith("time") else "time"}
            encoder, _ = _fit_sample(replace(table, columns={name: cells}), roles)
            times = EventTime(name, encoder.columns[name]).read(table)
        else:
            times = values.numbers
        if (missing := ~np.isfinite(times)).any():
            raise CellError.at(cells, first(missing), "give every row a time, or drop the row")
    return times.astype(float)

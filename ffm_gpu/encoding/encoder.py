"""The encoder: fitted on one table, it turns any like table into a Dataset."""

import copy
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ffm_gpu import pickles
from ffm_gpu.backends.rows import Rows, running_total
from ffm_gpu.data.blocks import join
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.table import Table, match_names
from ffm_gpu.encoding import crosses, describing, faults, passes, storage
from ffm_gpu.encoding.column_fitter import ColumnFitter, make_fitter
from ffm_gpu.encoding.columns import (
    Column,
    Reading,
    fill_absent,
    find_ignored_parts,
    name_field,
)
from ffm_gpu.encoding.crosses import Crosses
from ffm_gpu.encoding.field_fitter import EncoderParams, FieldFitter
from ffm_gpu.encoding.fields import RARE, Field, Masking
from ffm_gpu.encoding.joins import Joins, check_joins, plan_joins
from ffm_gpu.encoding.passes import FittedColumns, TableBlock
from ffm_gpu.encoding.plan import Plan
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.params import MAX_FEATURES, MAX_FIELDS, check_integer
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.fingerprints import fingerprint

_MIN_ROWS_TO_WARN = 50


class Encoder:
    """Turns the columns of a table into fields, and their values into features.

    A table is a pandas, Polars or Arrow table, a dict of columns, a list of dicts or a 2-D array.
    Columns match by name and values by value, so the types and the order of columns may change.

    Parameters
    ----------
    roles : dict, optional
        Maps a column's name, or an array's column number, to its role. The other columns get the
        role that suits what they hold.

        - "category": a feature for each frequent value, and one for all rare and unseen ones.
          Where it is given, "007", "1.10" and "NA" are values of their own.
        - "hash": `hash_size` features, shared by hashing. It bounds the size of the model.
        - "integer": a feature for each frequent value, and bins for the rest. It suits both ids
          and counts.
        - "bins": quantile bins. "log": bins of floor(ln(x)^2), for counts with a long tail.
        - "value": one feature, times the standardised number. It suits a linear effect.
        - "time": a field each for the day, the month, the weekday and the hour.
        - "list": several categories a row, as lists, as text such as "a|b", or as dicts of weights.
        - "vector": lists of numbers of one length, such as embeddings.
        - "ignore". It may also be given to one part of a time, as in `{"date.day": "ignore"}`.

        Where the cells leave their format open, add it after a colon: "time:%d/%m/%Y", "time:ms",
        "list:/", "bins:1,234.5", "bins:1.234,5" or "bins:h:mm:ss".
    min_count : int or "auto", default="auto"
        A value is frequent if this many training rows hold it. Raise it to shrink the model.
        "auto" is 3, or 10 from 1,000,000 rows on.
    n_bins : int or "auto", default="auto"
        The most quantile bins in a field. "auto" is 64 beside coarse bins, and else 32.
    n_coarse_bins : int or "auto", default="auto"
        Also blends each number between two of this many wide bins, so that neighbouring values
        learn from each other, and scales down the fields whose features have few rows.
        That helps small tables, but slows training; 0 turns both off.
        "auto" is 16, or 0 from 100,000 rows on.
    hash_size : int, default=65536
    n_jobs : int, optional
        Threads; all cores by default, up to 8. The result does not depend on it.
    n_crosses : int or "auto", default="auto"
        Adds a last field with this many entries, each for a learnt combination of several columns.
        They need labels. "auto" is 0 here; an estimator's search tries 16.
    joins : list of tuples, optional
        Adds a field for each tuple of two or three columns, such as `("user", "item")`, whose
        values together are one category. A number takes part by its bin, and a time by a part
        such as "date.hour".

    Attributes
    ----------
    names : list of str
        All columns of the training table, in order.
    columns : dict
        The fitted form of each column that is not ignored.
    """

    __module__ = "ffm_gpu"  # The name that pickles hold.

    joins: Joins | None = None
    crosses: Crosses | None = None
    n_rows_since_growth: float = math.inf  # See `growing.grow`.
    n_rows_seen = 0  # See `forgetting`.
    _warned: frozenset[str] = frozenset()  # the columns that have been found unlike training's

    def __init__(
        self,
        roles: Mapping[Any, str | Column] | None = None,
        min_count: int | Literal["auto"] = "auto",
        n_bins: int | Literal["auto"] = "auto",
        n_coarse_bins: int | Literal["auto"] = "auto",
        hash_size: int = 2**16,
        n_jobs: int | None = None,
        n_crosses: int | Literal["auto"] = "auto",
        joins: Sequence[Sequence[Any]] | Literal["auto"] | None = None,
    ) -> None:
        self.joined_names = check_joins(joins)
        self.roles = _check_roles({} if roles is None else roles)
        self.params = EncoderParams(min_count, n_bins, n_coarse_bins, hash_size, n_crosses)
        self.n_jobs = n_jobs
        self.names: list[str] = []
        self.named = True
        self.columns: dict[str, Column] = {}

    def __getstate__(self) -> dict[str, Any]:
        header, tensors = self.pack()
        return {"header": header, "tensors": tensors, "n_jobs": self.n_jobs}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "header" not in pickled:
            pickled = pickles.upgrade_encoder(pickled)
        vars(self).update(vars(Encoder.unpack(**pickled, may_be_unfitted=True)))

    def __copy__(self) -> "Encoder":
        twin = Encoder.__new__(Encoder)
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"Encoder(n_fields={len(self.fields)}, n_features={self.n_features})"

    @property
    def fields(self) -> list[tuple[str, Field]]:
        """Each field in order, with a name such as "carrier" or "date.weekday"."""
        fields = [
            (name_field(name, part), field)
            for name, column in self.columns.items()
            for part, field in column.fields.items()
        ]
        fields += self.joins.fields.items() if self.joins else ()
        if self.crosses:  # Like a hashed field, theirs has no rare feature and no tables.
            fields.append((crosses.NAME, Field("hash", hash_size=self.crosses.n_features)))
        return fields

    @property
    def field_columns(self) -> list[str]:
        """The column that each field comes from. Those of joins and crosses have none."""
        return [name for name, column in self.columns.items() for _ in column.fields]

    @property
    def starts(self) -> Array:
        """Field `f` owns the features from `starts[f]` to `starts[f + 1]`, exclusive."""
        return running_total(np.array([field.n_features for _, field in self.fields], np.int64))

    @property
    def n_features(self) -> int:
        return int(self.starts[-1])

    @property
    def plan(self) -> Plan:
        """What encodes tables and records, for as long as the fields stay as they are."""
        return Plan(self.columns, self.joins, self.crosses)

    @property
    def fingerprint(self) -> str:
        """A digest that two encoders share if they give every row the same entries."""
        parts: list[Any] = [name + column.fingerprint for name, column in self.columns.items()]
        if self.joins:
            parts += self.joins.parts, *(f.fingerprint for f in self.joins.fields.values())
        if self.crosses:
            parts.append(self.crosses.splits)
        return fingerprint(*parts)

    def list_roles(self) -> dict[str, str | Column]:
        """The `roles` with which another `Encoder` reads every cell as this one does.

        They are the fitted columns, so it has the same fields, with features of its own.
        """
        return {name: self.columns.get(name, "ignore") for name in self.names}

    def find_blank_columns(self) -> dict[str, int]:
        """Find the columns that have had only missing cells, and count those.

        A part of a join is left out, since it must keep a reading that can be joined.
        """
        joined, blank = self.joins.parts.ravel().tolist() if self.joins else [], {}
        for number, name in enumerate(self.field_columns):
            field, *others = self.columns[name].fields.values()
            if not others and number not in joined and (n_cells := field.count_if_blank()):
                blank[name] = n_cells
        return blank

    def get_names(self, column: Any) -> pa.Table:
        """A row for each value, or list item, that has a feature of its own in this column.

        `column` may also be a part of a time, such as "date.hour", or a join, such as "user+item".
        Bins and the rare feature have no row, and so a hashed column or a vector has none at all.
        The rows are in the order of the features, which is that of each field's `known.keys`.

        Returns
        -------
        An Arrow table with these columns:

        field : str
            Its name in `fields`.
        feature : int32
            The id that `transform` gives the value.
        kind : str
            - "word": text, as the first training cell that held it spelled it, less any blanks at
              its ends. Text with the same NFKD form has the same feature. Numerals are words too
              if they exceed 64 bits, and so are "007" and "1.10" if the column is `verbatim`.
            - "number": written as "7" or, at float32's precision, as "0.5". All its types and
              spellings share the feature, as 7.0 and "7" do; true and false are 1 and 0. A time's
              day counts from 1970, its month from 1, and Monday is weekday 0.
            - "missing": an empty cell, null, NaN or a word such as "NA". Its value is "".
            - "bytes": a binary cell. A byte that is not UTF-8 is written with a backslash.
            - "list": no item, but just these items together in any order, with "|" between them.
              Only a column that `keeps_whole` has these.
            - "join": the values or the bins of a join's parts, with " + " between them.
            - "unknown": its value is null. The encoder came from a serving export or from a file
              of release 0.2.0 or earlier, and the value has not been trained on since.
        value : str
        """
        return describing.list_names(self, column)

    def fit(self, table: Any, labels: Any = None, weights: Any = None) -> "Encoder":
        """Learn each column's role, vocabulary and bins, afresh.

        `labels` are numbers. They show which integer columns are measures, whose values do better
        in bins than as features of their own. Neither `weights` nor the copies of a row add to a
        value's count.
        """
        self.fit_blocks([TableBlock.of(Table.of(table), labels, weights)], Budget.of())
        return self

    def fit_transform(
        self, table: Any, labels: Any = None, weights: Any = None, random_state: int = 0
    ) -> Dataset:
        """`fit`, and give the rows to train on.

        Unlike `transform`, this treats a few random cells as unseen, so that the model learns
        what to make of an unseen value even in a column whose training values are all frequent.
        """
        seed = check_integer("random_state", random_state, least=0)
        blocks = [TableBlock.of(Table.of(table), labels, weights)]
        fitted = self.fit_blocks(blocks, Budget.of())
        (data,) = self.transform_blocks(blocks, Masking(fitted.n_rows, seed))
        self.warn_of_faults(data)
        # Copies must stay alike, so that the model can keep them on one side of its hold-out.
        if fitted.copies:
            return replace(data, rows=data.rows.take(fitted.copies.originals))
        return data

    def transform(self, table: Any, labels: Any = None, weights: Any = None) -> Dataset:
        """The rows to validate on or to score. Columns that training did not use are ignored."""
        (data,) = self.transform_blocks([TableBlock.of(self.match(table), labels, weights)])
        return data

    def fit_blocks(self, blocks: Iterable[TableBlock], budget: Budget) -> FittedColumns:
        """`fit` on all rows of `blocks`, which may be read more than once."""
        fitted = self.fit_columns(blocks, budget)
        self.drop_fields()
        originals = passes.merge_copies(blocks, fitted.copies)
        self.fit_combinations(self.encode_columns(originals), fitted.n_originals, budget)
        return fitted

    def fit_columns(
        self, blocks: Iterable[TableBlock], budget: Budget, expects_more: bool = False
    ) -> FittedColumns:
        """Take the first step of `fit_blocks`. It `expects_more` rows in a first `partial_fit`."""
        head = Table({}, 0, "X")

        def make_fitters(table: Table) -> dict[str, ColumnFitter]:
            nonlocal head
            parts = find_ignored_parts(self.roles, table.columns)
            wanted = [name for name in match_names(list(self.roles), parts) if name not in parts]
            table = table.respell(wanted)
            head = replace(table, columns=dict.fromkeys(table.columns))
            table.require(wanted)
            names = [name for name in table.columns if self.roles.get(name) != "ignore"]
            if len(names) > MAX_FIELDS:
                raise DataError(
                    f"{table.source} has {len(names):,} columns, but a model has at most "
                    f"{MAX_FIELDS:,} fields; drop some, or turn one-hot columns into one of ids."
                )
            return {name: make_fitter(name, self.roles.get(name)) for name in names}

        fitted = passes.fit_columns(
            blocks, make_fitters, self.params, budget, self.n_jobs, expects_more
        )
        self.columns, self.names, self.named = fitted.columns, list(head.columns), head.named
        self._warned, self.n_rows_seen = frozenset(), 0
        self.joins = self.crosses = None
        check_integer("n_features", self.n_features, most=MAX_FEATURES)
        for message in faults.find_doubtful_columns(self.columns, self.roles):
            warnings.warn(f"{head.source} {message}", stacklevel=3)
        return fitted

    def drop_fields(self, passing: Iterable[str] = ()) -> None:
        """Drop the parts that `roles` ignores, and the `passing` fields that no join names.

        A model that has no other fields keeps the latter.
        """
        ignored = find_ignored_parts(self.roles, self.names)
        for part, name in ignored.items():
            if (column := self.columns.get(name)) and column.role != "time":
                raise SettingError(
                    f"roles names {part!r}, but {name!r} has the role {column.role!r}, and only a "
                    "time has parts; give it the role 'time'."
                )
        kept = {name for name, _ in self.fields} - set(ignored)
        if not kept:
            raise SettingError("roles ignores every column and part; training needs at least one.")
        joined = match_names(list({name for join in self.joined_names for name in join}), kept)
        dropped = {*ignored, *passing} - set(joined)
        kept = kept - dropped or kept
        columns = {}
        for name, column in self.columns.items():
            if fields := {p: f for p, f in column.fields.items() if name_field(name, p) in kept}:
                constants = column.constant_parts.items()
                waiting = {
                    p: number for p, number in constants if name_field(name, p) not in dropped
                }
                columns[name] = replace(column, fields=fields, constant_parts=waiting)
        self.columns = columns

    def fit_combinations(self, blocks: Iterable[Dataset], n_rows: int, budget: Budget) -> None:
        """Fit the joins and the crosses, in one pass over rows that have the columns' fields alone.

        The crosses learn from rows at even steps, which are the same however the blocks are cut.
        """
        self.joins = self.crosses = None
        n_crosses = 0 if self.params.n_crosses == "auto" else self.params.n_crosses
        n_fields, sample = len(self.field_columns), []
        step = math.ceil(n_rows / crosses.count_sample_rows(n_fields))

        def read_rows() -> Iterator[Rows]:
            n_earlier = 0
            for data in blocks:
                if n_crosses and data.labels is not None:
                    sample.append(data.take(np.arange(-n_earlier % step, len(data), step)))
                n_earlier += len(data)
                yield data.rows

        if self.joined_names:
            joins = plan_joins(self.joined_names, self.columns)
            fitter = FieldFitter(self.params, n_rows, None)
            counted = joins.count(read_rows(), fitter.min_count, budget)
            fields = (fitter.fit("category", stats) for stats in counted)
            self.joins = replace(joins, fields=dict(zip(joins.fields, fields, strict=True)))
        elif n_crosses:
            deque(read_rows(), maxlen=0)
        if sample:
            columns = self.columns.values()
            splittable = [None if c.is_list else f for c in columns for f in c.fields.values()]
            self.crosses = crosses.fit_crosses(join(sample, 1), splittable, self.starts, n_crosses)

    def with_combinations(
        self, joins: Sequence[Sequence[Any]], n_crosses: int, data: Dataset
    ) -> "Encoder":
        """A copy with these joins and crosses, fitted on rows that have the columns' fields."""
        twin = copy.copy(self)
        twin.joined_names = check_joins(joins)
        twin.params = replace(self.params, n_crosses=n_crosses)
        twin.fit_combinations([data], len(data), Budget.of())
        return twin

    def encode_columns(self, blocks: Iterable[TableBlock]) -> Iterator[Dataset]:
        """The rows with the columns' fields alone."""
        plan = Plan(self.columns)
        for block in blocks:
            yield block.to_dataset(plan.encode(self.match(block.table), None, self.n_jobs)[0])

    def encode_blocks(self, blocks: Iterable[TableBlock]) -> Iterator[Dataset]:
        """Encode rows that it is about to grow by. A blank column stays so, and nothing warns."""
        blank = list(self.find_blank_columns())
        for block in blocks:
            table = fill_absent(self.match(block.table).without(*blank), blank)
            yield block.to_dataset(self.plan.encode(table, None, self.n_jobs)[0], table.source)

    def add_combinations(
        self, rows: Rows, unmasked: Rows, masking: Masking | None = None
    ) -> tuple[Rows]:
        """See `Plan.add_combinations`."""
        return (self.plan.add_combinations(rows, unmasked, masking, self.n_jobs),)

    def transform_blocks(
        self, blocks: Iterable[TableBlock], masking: Masking | None = None
    ) -> Iterator[Dataset]:
        """`transform` each block. Training rows come with a `masking`, as in `fit_transform`."""
        counts, n_rows, source = np.zeros((len(self.field_columns), 2)), 0, ""
        plan, encoder_id = self.plan, self.fingerprint
        seen, absent = set(self.names), {n for n, c in self.columns.items() if c.is_optional}
        for block in blocks:
            table = self.match(block.table)
            absent = {name for name in absent if pa.types.is_null(table.distinct(name).type)}
            if masking and (extra := [name for name in table.columns if name not in seen]):
                seen.update(extra)
                message = (
                    f"{table.source} column {extra[0]!r} is left out; a new column joins the model "
                    "if it has a value in the first rows, and was not the label or the weight."
                )
                warnings.warn(message, stacklevel=3)
            own_masking = masking and masking._replace(n_earlier=n_rows)
            rows, block_counts = plan.encode(table, own_masking, self.n_jobs)
            counts, n_rows, source = counts + block_counts, n_rows + len(rows), table.source
            yield replace(block.to_dataset(rows, source), encoder_id=encoder_id)
        if masking:
            passes.check_unchanged(masking.n_rows, n_rows)
        elif n_rows >= _MIN_ROWS_TO_WARN:
            for name, message in faults.find_unseen_columns(self.columns, _to_shares(counts)):
                if name not in self._warned | absent:
                    self._warned |= {name}
                    warnings.warn(f"{source} {message}", stacklevel=3)

    def match(self, data: Any, owner: str = "Encoder") -> Table:
        """The table `data`, checked to hold the training columns under their names."""
        if not self.columns:
            raise SettingError("This Encoder is not fitted; call fit first.")
        table = Table.of(data).respell(self.names)
        if not (table.named and (self.named or set(self.names) <= set(table.columns))):
            table = table.by_position(self.names, self.named, owner)
        table = fill_absent(table, [name for name, c in self.columns.items() if c.is_optional])
        table.require(list(self.columns))
        return table

    def warn_of_faults(self, data: RowSource, names: Iterable[str] | None = None) -> None:
        """Name the columns of these training rows that are likely to be there by mistake."""
        names, min_count = names or self.columns, self.params.min_count
        for message in faults.find_suspect_columns(self.columns, data, names, min_count):
            warnings.warn(f"{data.source} {message}", stacklevel=3)

    def count_values(self, table: Any) -> tuple[Array, Array]:
        """Each field's share of rare or unseen values in a table, and each feature's entries.

        `table` may also be an iterator of tables.
        """
        plan, n_rows = self.plan, 0
        by_field, by_feature = np.zeros((len(plan.structs), 2)), np.zeros(self.n_features, np.int64)
        for part in table if isinstance(table, Iterator) else [table]:
            rows, counts = plan.encode(self.match(part), None, self.n_jobs)
            by_field, n_rows = by_field + counts, n_rows + len(rows)
            np.add.at(by_feature, rows.features.ravel(), 1)
        n_joins = len(self.joins.parts) if self.joins else 0
        of_joins = by_feature[self.starts[len(by_field) :][:n_joins] + RARE]
        shares = _to_shares(by_field), np.divide(of_joins, n_rows or 1), [0] * bool(self.crosses)
        return np.concatenate(shares), by_feature

    def pack(self, only_scores: bool = False) -> tuple[dict[str, Any], dict[str, Array]]:
        """What a model file holds of it. If it `only_scores`, it has no names and no counts."""
        header, tensors = storage.pack_columns(self.columns, only_scores)
        roles = {name: getattr(given, "role", given) for name, given in self.roles.items()}
        header |= {"roles": roles, "names": self.names, "named": self.named}
        header["limits"] = storage.to_keys(self.params, storage.PARAM_KEYS)
        if self.n_rows_seen and not only_scores:
            header["n_rows_seen"] = self.n_rows_seen
        if self.joined_names:
            header["joined_names"] = self.joined_names
        if self.joins:
            header["joins"], join_tensors = storage.pack_joins(self.joins, only_scores)
            tensors |= join_tensors
        if self.crosses:
            header["crosses"] = storage.pack_crosses(self.crosses)
        return header, tensors

    @classmethod
    def unpack(
        cls,
        header: dict[str, Any],
        tensors: dict[str, Array],
        n_jobs: int | None,
        verify: bool = True,
        may_be_unfitted: bool = False,
    ) -> "Encoder":
        """The inverse of `pack`. See `storage.unpack_columns`."""
        params = storage.to_attributes(header["limits"], storage.PARAM_KEYS)
        encoder = cls(header["roles"], **params, n_jobs=n_jobs, joins=header.get("joined_names"))
        encoder.names, encoder.named = list(header["names"]), header["named"]
        encoder.n_rows_seen = check_integer("n_rows_seen", header.get("n_rows_seen", 0), least=0)
        encoder.columns = storage.unpack_columns(header, tensors, verify)
        if not (encoder.columns or may_be_unfitted):
            raise ValueError("its encoder has no columns")
        starts = encoder.starts
        if "joins" in header:
            encoder.joins = storage.unpack_joins(header["joins"], tensors, starts, verify)
        if "crosses" in header:
            encoder.crosses = storage.unpack_crosses(header["crosses"], starts)
        return encoder


def _to_shares(counts: Array) -> Array:
    return counts[:, 0] / counts[:, 1].clip(1)


def _check_roles(roles: Mapping[Any, str | Column]) -> dict[str, str | Column]:
    if not isinstance(roles, Mapping):
        raise SettingError(f"roles is {roles!r:.60}; pass a dict such as {{'user': 'hash'}}.")
    for name, role in roles.items():
        if not isinstance(role, Column):
            Reading.parse(name, role)
    return {str(name).strip(): role for name, role in roles.items()}

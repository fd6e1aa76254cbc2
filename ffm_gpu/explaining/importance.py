"""How far each pair of fields moves the raw score, on given rows or on synthetic ones."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ffm_gpu.backends.rows import PADDING
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.files import as_files
from ffm_gpu.errors import DataError
from ffm_gpu.explaining.contributions import Explainer, Terms, list_pairs
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.utils.arrays import Array, move

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder

_N_ROWS = 4096  # of synthetic rows
_BLOCK_NUMBERS = 2**20
_NO_FIELD = -1


@dataclass(frozen=True, eq=False, repr=False)
class Importance:
    """Standard deviations, over rows, of the terms that `explain` gives.

    Attributes
    ----------
    fields : list of str
        The names of a table's columns, or else the fields' ids.
    matrix : array of shape (n_fields, n_fields)
        Symmetric: that of each pair's term. The diagonal is for the pairs inside one field.
    by_field, linear : array of shape (n_fields,)
        Those of each field's whole contribution, and of its linear term.
    """

    fields: list[str]
    matrix: Array
    by_field: Array
    linear: Array

    def __repr__(self) -> str:
        return f"Importance(n_fields={len(self.fields)}, strongest={self.strongest(1)})"

    def strongest(self, n_pairs: int = 10) -> list[tuple[str, str, float]]:
        """Up to `n_pairs` of `(field, field, importance)`, from the top, without the zeros."""
        firsts, seconds = list_pairs(len(self.fields))
        stds = self.matrix[firsts, seconds]
        top = np.argsort(-stds, kind="stable")[: check_integer("n_pairs", n_pairs)]
        names = self.fields
        return [(names[firsts[p]], names[seconds[p]], float(stds[p])) for p in top if stds[p]]


def measure_importance(model: Any, rows: Any = None, *, label: Any = None) -> Importance:
    """Measure how much each field and each pair of fields makes the raw score vary.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    rows : Dataset, Files, or what the estimator predicts on; optional
        A Dataset's sample weights count. Without rows, the result is an estimate from the model
        alone, which takes the fields to be independent.
    label : optional
        Of several classes, the one to measure. By default, the root mean square over all.
    """
    pipeline = Pipeline.of(model)
    n_scores = pipeline.model.state.n_scores
    if n_scores == 1 or label is not None:
        return _measure(pipeline.select_class(label), rows)
    if not (rows is None or as_files(rows)):
        rows = pipeline.encode(rows)
    parts = [_measure(pipeline.select_class(c), rows) for c in pipeline.classes or range(n_scores)]
    by_kind = zip(*((part.matrix, part.by_field, part.linear) for part in parts), strict=True)
    return Importance(parts[0].fields, *(np.sqrt(np.square(stds).mean(axis=0)) for stds in by_kind))


def share_among_columns(pipeline: Pipeline, encoder: "Encoder") -> Array:
    """For each column of the training table, its share of the fields' estimated importance."""
    by_field = np.zeros(len(encoder.fields))
    by_field[pipeline.model.state.list_ids()[0]] = measure_importance(pipeline).by_field
    # The fields that make each join and the crosses, each as often as it takes part.
    makers = [parts[parts != PADDING] for parts in encoder.joins.parts] if encoder.joins else []
    makers += [encoder.crosses.splits[..., 0].ravel()] if encoder.crosses else []
    places = {name: place for place, name in enumerate(encoder.names)}
    columns = np.array([places[name] for name in encoder.field_columns])
    totals = np.bincount(columns, by_field[: len(columns)], len(places))
    for fields, importance in zip(makers, by_field[len(columns) :], strict=True):
        np.add.at(totals, columns[fields], importance / len(fields))
    return totals / (totals.sum() or 1)


def _measure(pipeline: Pipeline, rows: Any) -> Importance:
    n_fields, total_weight, source = pipeline.model.n_fields, 0.0, "data"
    stds = [_RunningStd() for _ in Terms._fields]
    for data in [_draw_synthetic_rows(pipeline)] if rows is None else pipeline.encode_blocks(rows):
        weights = np.ones(data.n_rows) if data.weights is None else move(data.weights, np)
        total_weight, source = total_weight + weights.sum(), data.source
        if not weights.any():
            continue
        explainer = Explainer(pipeline, data)
        for block in explainer.list_blocks():
            terms = Terms.zeros(block.stop - block.start, n_fields, with_pairs=True)
            explainer.write_terms(block, terms)
            for std, part in zip(stds, terms, strict=True):
                std.add(part, weights[block])
    if not total_weight:
        raise DataError(f"{source} has no rows that count; importance needs at least one.")

    linear, by_field, by_pair = (std.measure(total_weight) for std in stds)
    matrix, (firsts, seconds) = np.empty((n_fields, n_fields)), list_pairs(n_fields)
    matrix[firsts, seconds] = matrix[seconds, firsts] = by_pair
    return Importance(pipeline.name_fields(), matrix, by_field, linear)


class _RunningStd:
    """The standard deviation of each column, from blocks of rows.

    The sums are taken around the first row, so that a large mean does not cancel.
    """

    def __init__(self) -> None:
        self._origin: Array = None
        self._sums: Array = 0.0
        self._squares: Array = 0.0

    def add(self, block: Array, weights: Array) -> None:
        """Overwrites `block`."""
        if self._origin is None:
            self._origin = block[0].copy()
        block -= self._origin
        self._sums += np.einsum("r,rc->c", weights, block)
        self._squares += np.einsum("r,rc->c", weights, np.square(block, out=block))

    def measure(self, total_weight: float) -> Array:
        variances = self._squares / total_weight - (self._sums / total_weight) ** 2
        return np.sqrt(variances.clip(0))


def _draw_synthetic_rows(pipeline: Pipeline) -> Dataset:
    """Rows with one feature from each field, each drawn about as often as it was trained.

    AdaGrad's accumulator shows how often each feature was used. It also shows its field: in rows
    with one entry a field, only a feature's vector for its own field never has a gradient.
    """
    field_ids, feature_ids = pipeline.model.state.list_ids()
    usage, idle_fields = _read_accumulator(pipeline)
    if pipeline.encoder:
        owners = pipeline.encoder.starts.searchsorted(feature_ids, side="right") - 1
        _restore_rare_shares(usage, owners, feature_ids, pipeline.encoder)
        usage[np.bincount(owners, usage)[owners] == 0] = 1  # in a field that no step has reached
    elif pipeline.field_map:
        owners = pipeline.field_map.fields[feature_ids]
    else:
        owners = np.where(idle_fields == _NO_FIELD, _NO_FIELD, field_ids[idle_fields])

    rng, columns = np.random.default_rng(0), []
    for field in field_ids:
        members = np.flatnonzero((owners == field) & (usage > 0))
        if len(members) == 0:
            raise DataError(
                f"This model does not show which features belong to field {field}; "
                "pass rows to measure importance on."
            )
        columns.append(rng.choice(members, _N_ROWS, p=usage[members] / usage[members].sum()))
    fields, features = np.tile(field_ids, _N_ROWS), feature_ids[np.stack(columns, axis=1)].ravel()
    offsets = len(field_ids) * np.arange(_N_ROWS + 1)
    values = np.ones((_N_ROWS, len(field_ids)))
    if pipeline.encoder:  # A standardised number is one feature, whose value varies.
        kinds = pipeline.encoder.fields
        numbers = [place for place, field in enumerate(field_ids) if kinds[field][1].standardizes]
        values[:, numbers] = rng.normal(size=(_N_ROWS, len(numbers)))
    return Dataset.from_entries(offsets, fields, features, values.ravel())


def _restore_rare_shares(usage: Array, owners: Array, ids: Array, encoder: "Encoder") -> None:
    """Correct the `usage` of each field's rare feature, in place.

    A rare feature stands for unlike values, so its gradients overstate how often it occurs.
    """
    from ffm_gpu.encoding.fields import RARE  # An FFM alone needs no Arrow.

    fields, is_rare = encoder.fields, ids == encoder.starts[owners] + RARE
    others = np.bincount(owners, usage * ~is_rare)
    for place in np.flatnonzero(is_rare):
        field, total = fields[owners[place]][1], others[owners[place]]
        if field.method != "hash" and field.rare_share < 1 and total:
            usage[place] = total * field.rare_share / (1 - field.rare_share)


def _read_accumulator(pipeline: Pipeline) -> tuple[Array, Array]:
    """Each feature's sum in the first state table, and the one field that has no share in it."""
    weights, names = pipeline.model.state.weights, pipeline.model.state.optimizer.state_names
    layout, accumulator = weights.layout, weights.state.get(names[0]) if names else None
    usage, idle_fields = np.ones(layout.n_features), np.full(layout.n_features, _NO_FIELD)
    if accumulator is None:
        return usage, idle_fields
    size = max(1, _BLOCK_NUMBERS // layout.width)
    for start in range(0, layout.n_features, size):
        block = slice(start, min(start + size, layout.n_features))
        with pipeline.model.backend.activate():
            sums = move(accumulator[block], np)
        vectors = sums[:, : layout.tail].reshape(-1, layout.group_size, layout.stride)
        is_idle = np.einsum("jfk->jf", vectors) == 0
        usage[block] = sums.sum(axis=1)
        idle_fields[block] = np.where(is_idle.sum(axis=1) == 1, is_idle.argmax(axis=1), _NO_FIELD)
    return usage, idle_fields

"""The weights behind one value of one column."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_gpu.errors import DataError
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.utils.arrays import Array, move

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder


class Feature(NamedTuple):
    """One entry that a cell becomes, with its weights on the scale of the raw score."""

    field: str
    id: int
    value: float  # of the entry, before the row is scaled to unit length
    is_rare: bool  # The cell is rare or unseen, and shares its weights with all such cells.
    linear: float
    vectors: dict[str, Array]  # by the name of the other field in a pair


def find_vectors(model: Any, column: Any, value: Any, *, label: Any = None) -> list[Feature]:
    """The features that `value` has in `column`.

    A category has one. A time has one for each part, a list one for each item, and a number may
    have one or two coarse bins beside its fine one.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    column, value
        A column's name and a raw value. If the model was not trained on a table, a field's id and
        a feature's id.
    label : optional
        Of several classes, the one whose weights are wanted.
    """
    pipeline = Pipeline.of(model).select_class(label)
    field_ids, feature_ids = pipeline.model.state.list_ids()
    if pipeline.encoder is None:
        _require(field_ids, "field", column)
        _require(feature_ids, "feature", value)
        entries = [(str(column), int(value), 1.0, False)]
    else:
        entries = list(_encode_cell(pipeline.encoder, str(column).strip(), value))
    return [
        Feature(field, feature, x, is_rare, *_read_weights(pipeline, feature_ids == feature))
        for field, feature, x, is_rare in entries
    ]


def _require(ids: Array, name: str, wanted: Any) -> None:
    if check_integer(f"The {name}", wanted, least=0) not in ids:
        raise DataError(f"This model has no {name} {wanted}; pass an id that it was trained on.")


def _encode_cell(
    encoder: "Encoder", name: str, value: Any
) -> Iterator[tuple[str, int, float, bool]]:
    """The first four items of each `Feature`."""
    from ffm_gpu.data.table import Table, match_names
    from ffm_gpu.encoding.fields import RARE  # An FFM alone needs no Arrow.
    from ffm_gpu.encoding.plan import Plan

    (name,) = match_names([name], encoder.names)
    if name not in encoder.columns:
        known = ", ".join(map(repr, encoder.columns))
        raise DataError(f"This model does not use a column {name!r}; use one of {known:.200}.")
    rows, _ = Plan({name: encoder.columns[name]}).encode(Table.of({name: [value]}, source="value"))
    fields, starts, first = encoder.fields, encoder.starts, encoder.field_columns.index(name)
    for place, feature, entry_value in zip(*(a.tolist() for a in rows.entries()[1:]), strict=True):
        (field_name, field), feature = fields[first + place], feature + int(starts[first])
        is_rare = feature == starts[first + place] + RARE and field.method != "hash"
        yield field_name, feature, entry_value, bool(is_rare)


def _read_weights(pipeline: Pipeline, is_wanted: Array) -> tuple[float, dict[str, Array]]:
    """Read one feature's linear weight and its vectors by field.

    Zeros for a feature that training never met, as the model ignores it.
    """
    state, layout = pipeline.model.state, pipeline.model.state.weights.layout
    weights = np.zeros(layout.width)
    if is_wanted.any():
        with pipeline.model.backend.activate():
            weights[:] = move(state.weights.table[int(is_wanted.argmax())], np)
    vectors = weights[: layout.tail].reshape(layout.group_size, -1)[:, : layout.n_factors]
    vectors = np.broadcast_to(vectors, (layout.n_fields, layout.n_factors))
    by_name = zip(pipeline.name_fields(), vectors * state.units["factors"], strict=True)
    return float(weights[layout.tail]) * state.units["linear"], dict(by_name)

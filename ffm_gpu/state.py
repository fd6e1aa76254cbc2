"""Everything that makes a model what it is, on whichever device it lies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import DataError, OutOfMemoryError, SettingError
from ffm_gpu.losses import Loss, ScaledLoss
from ffm_gpu.metrics import Metric
from ffm_gpu.optimizers import OPTIMIZERS, Optimizer
from ffm_gpu.params import Settings
from ffm_gpu.utils.arrays import Array, as_array, move
from ffm_gpu.version import __version__


class Epoch(NamedTuple):
    """One line of `FFM.history`."""

    number: int  # from 1
    train_loss: float  # the mean over the rows, each taken before its own step
    valid_loss: float | None
    seconds: float  # of training, without validation
    valid_metric: float | None = None  # if `eval_metric` is set

    def error(self, metric: Metric | None) -> float:
        """What early stopping and the search minimise. The epoch must have been validated."""
        value = self.valid_metric if metric else self.valid_loss
        assert value is not None
        return metric.to_error(value) if metric else value

    def __str__(self) -> str:
        valid = "" if self.valid_loss is None else f", validation {self.valid_loss:.5f}"
        metric = "" if self.valid_metric is None else f", metric {self.valid_metric:.5f}"
        return f"epoch {self.number}: loss {self.train_loss:.5f}{valid}{metric}"


@dataclass(frozen=True)
class Scale:
    """The model's raw score is `offset + spread * s`, where `s` is what the backend computes."""

    offset: float = 0.0
    spread: float = 1.0
    unit: float | None = None  # of the backend's loss, if that is not the square of `spread`
    class_biases: tuple[float, ...] = ()  # of several classes. Training leaves them as they are.

    @property
    def loss_unit(self) -> float:
        return self.unit or self.spread**2

    def to_raw(self, scores: Array) -> Array:
        """Turn the backend's scores into raw scores, in float64."""
        return self.offset + self.spread * scores.astype(float)

    def convert(self, weights: Weights, old: "Scale") -> None:
        """Change `weights` in place, so that they give on this scale what they gave on `old`."""
        assert self.offset == old.offset
        tail, ratio = weights.layout.tail, old.spread / self.spread
        weights.table[:, :tail] *= ratio**0.5
        weights.table[:, tail:] *= ratio


@dataclass(frozen=True)
class Origin:
    """What a model was like when a fit began, short of its weights."""

    seed: int
    n_epochs: int
    is_fitted: bool
    scores: list[float]  # of a few training rows; they tell two trained models apart


@dataclass
class State:
    weights: Weights
    settings: Settings
    seed: int
    vocabulary: Vocabulary | None = None
    scale: Scale = Scale()
    n_epochs: int = 0  # run so far; each has its own order of rows
    is_fitted: bool = False  # whether a step has been taken, or weights have been set or loaded
    largest_given: float = 0.0  # the largest weight that came from outside
    scores_unknown_fields: bool = False  # See `inputs.score_unknown_fields`.
    has_offset: bool = False  # It was trained with one, so every row needs one.
    normalizes_pairs_twice: bool = False  # See `inputs.find_pair_scales`.
    is_seeded: bool = True  # False where the seed was drawn, so that a checkpoint's may replace it
    origin: Origin | None = None  # of the fit with a checkpoint that has yet to end
    column_names: Sequence[str | int] = ()  # by field, of a Dask DataFrame that it was trained on
    encoder_id: str | None = None  # of an estimator's encoder; see `Dataset.encoder_id`
    history: list[Epoch] = field(default_factory=list)  # of the last fit
    best_epoch: int | None = None
    training_info: dict[str, Any] = field(default_factory=dict)  # See `FFM.training_info`.

    @property
    def loss(self) -> Loss:
        return self.settings.make_loss()

    @property
    def backend_loss(self) -> Loss:
        """The loss as a function of the backend's scores.

        The squared loss gets scaled labels instead.
        """
        loss, scale = self.loss, self.scale
        if loss.has_log_link:
            return ScaledLoss(loss, scale.offset, scale.spread, scale.loss_unit)
        return loss

    @property
    def n_scores(self) -> int:
        """The number of scores a row, and so of records a feature. See `backends/classes.py`."""
        return self.settings.n_classes or 1

    @property
    def n_features(self) -> int:
        return self.weights.layout.n_features // self.n_scores

    @property
    def class_layout(self) -> Layout:
        """What one class's weights would have alone."""
        layout = self.weights.layout
        return layout if self.n_scores == 1 else replace(layout, n_features=self.n_features)

    @property
    def class_biases(self) -> Array:
        return np.array(self.scale.class_biases or [0.0] * self.n_scores)

    def select_class(self, number: int, backend: Backend) -> "State":
        """A plain model whose raw score is that of one of several classes. It is a copy."""
        layout = self.class_layout

        def select(table: Array) -> Array:
            own = backend.zeros(layout.shape)
            own[:-1] = table[number : -1 : self.n_scores]
            return own

        weights = replace(self.weights.map(select), layout=layout)
        layout.bias(weights.table)[...] = float(self.class_biases[number])
        settings = replace(self.settings, loss="logistic", n_classes=None)
        return replace(self, weights=weights, settings=settings, scale=Scale())

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.settings.optimizer]

    @property
    def n_training_bytes(self) -> int:
        """The size of the weights and of the optimiser's state, whether that exists yet or not."""
        return (1 + len(self.optimizer.state_names)) * int(self.weights.table.nbytes)

    @property
    def bias(self) -> float:
        """The bias, on the scale of the raw score."""
        weights = self.weights
        return self.scale.offset + self.units["bias"] * float(weights.layout.bias(weights.table)[0])

    @property
    def units(self) -> dict[str, float]:
        """What each part of the table is multiplied by to be on the scale of the raw score."""
        spread = self.scale.spread
        return {"bias": spread, "linear": spread, "factors": spread**0.5}

    def list_ids(self) -> tuple[Array, Array]:
        """The id that each field and each feature has in the input, as rising host arrays."""
        if self.vocabulary is not None:
            return self.vocabulary.fields.ids, self.vocabulary.features.ids
        return np.arange(self.weights.layout.n_fields), np.arange(self.n_features)

    def record_history(self, epochs: list[Epoch], best_epoch: int) -> None:
        """Take epochs whose losses are on the backend's scale."""
        unit = self.scale.loss_unit
        self.history = [
            epoch._replace(
                train_loss=unit * epoch.train_loss,
                valid_loss=epoch.valid_loss and unit * epoch.valid_loss,
            )
            for epoch in epochs
        ]
        self.best_epoch = best_epoch or None
        kept = self.history[best_epoch - 1]._asdict() if best_epoch else {}
        self.training_info = self.training_info | {
            "trained_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "version": __version__,
            "n_epochs": len(epochs),
            "best_epoch": self.best_epoch,
            **{name: kept.get(name) for name in ("train_loss", "valid_loss", "valid_metric")},
        }

    def record_rows(self, n_rows: int, is_counted: bool) -> None:
        """Note the number of rows of a fit that is about to start.

        Those of an interrupted fit are counted already.
        """
        n_earlier = self.training_info.get("n_rows_in_all_fits", None if self.n_epochs else 0)
        total = None if n_earlier is None else n_earlier + n_rows * (not is_counted)
        self.training_info = self.training_info | {"n_rows": n_rows, "n_rows_in_all_fits": total}

    def with_metadata(self, metadata: Mapping[str, Any] | None) -> "State":
        """The same weights, with the user's items added to any earlier ones."""
        if metadata is None:
            return self
        try:
            given = json.loads(json.dumps({**metadata}, default=_to_json, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"metadata cannot be saved ({error}); pass a dict of text, finite numbers, dates, "
                "and lists and dicts of them."
            ) from None
        merged = self.training_info.get("metadata", {}) | given
        return replace(self, training_info=self.training_info | {"metadata": merged})

    def get_weights(self) -> dict[str, Any]:
        """Host copies in logical shape, on the scale of the raw score."""
        views = self._view_weights()
        parts = {name: move(view * self.units[name], np) for name, view in views.items()}
        return {"bias": self.bias if self.n_scores == 1 else self.class_biases, **parts}

    def _view_weights(self) -> dict[str, Array]:
        """Views of the linear weights and the factors. Classes have an axis after the features."""
        layout, table = self.weights.layout, self.weights.table
        views = {"linear": layout.linear(table), "factors": layout.factors(table)}
        if self.n_scores == 1:
            return views
        return {
            n: v.reshape(self.n_features, self.n_scores, *v.shape[1:]) for n, v in views.items()
        }

    def set_weights(self, given: dict[str, Any], backend: Backend) -> None:
        """The inverse of `get_weights`. Checks all parts before it changes any."""
        bias = self.weights.layout.bias(self.weights.table).reshape(())
        if self.n_scores > 1:
            bias = move(self.class_biases, backend.xp)
        views = {"bias": bias, **self._view_weights()}
        parts, largest = {}, self.largest_given
        for name, source in given.items():
            part = _check_part(name, source, views[name].shape, backend)
            if name == "bias":
                part = part.astype(np.float64) - self.scale.offset
            parts[name] = part = part / self.units[name]
            size = float(abs(part).max())
            if not size < 3e38:
                raise DataError(f"{name} holds {size:g}; use finite numbers below 3e38.")
            if size and name != "factors" and not self.settings.linear:
                raise DataError(f"{name} is not zero, but this model has linear=False.")
            largest = max(largest, size)
        for name, part in parts.items():
            views[name][...] = part
        if self.n_scores > 1:
            self.scale = Scale(class_biases=tuple(move(bias, np).tolist()))
        self.is_fitted, self.largest_given = self.is_fitted or bool(parts), largest


def _to_json(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_part(name: str, source: Any, shape: tuple[int, ...], backend: Backend) -> Array:
    part = as_array(source)
    if part.dtype.kind not in "iuf" or part.shape != shape:
        raise DataError(
            f"{name} is {part.dtype} of the shape {part.shape}; pass numbers in {shape}."
        )
    return move(part, backend.xp)


def check_memory(backend: Backend, layout: Layout, n_tables: int, purpose: str) -> None:
    """Refuse, before any of them is allocated, tables that the device cannot hold."""
    needed = n_tables * layout.shape[0] * layout.shape[1] * np.dtype(backend.dtype).itemsize
    # Asking for the free memory takes longer than a small model's whole call.
    if needed > 2**26 and needed > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"{purpose} needs {needed / 1e9:,.2f} GB, but {backend.device} has "
            f"{free / 1e9:,.2f} GB free; use fewer features, fields or factors, or another device."
        )

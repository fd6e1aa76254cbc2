"""Plots. They need matplotlib, which the extra `plot` installs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ffm_gpu.data.dataset import Dataset, check_dataset
from ffm_gpu.errors import DataError, SettingError, make_printable
from ffm_gpu.explaining.importance import Importance
from ffm_gpu.params import check_integer
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.scoring.datasets import find_class
from ffm_gpu.state import Epoch
from ffm_gpu.utils.arrays import Array

_LONGEST_LABEL = 28
_INCHES_PER_FIELD, _MARGIN_INCHES = 0.19, 3.5


def plot_learning_curve(model: Any, ax: Any = None) -> Any:
    """Draw each epoch's training and validation loss, and mark the epoch that the model kept.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    ax : matplotlib.axes.Axes, optional
        Where to draw; a new figure by default. It is also what is returned.
    """
    model = getattr(model, "model_", model)
    history: Sequence[Epoch] = getattr(model, "history", ())
    if not history:
        raise DataError("This model has no history to plot; call fit first.")
    if ax is None:
        ax = import_pyplot().subplots(layout="constrained")[1]

    numbers = [epoch.number for epoch in history]
    ax.plot(numbers, [epoch.train_loss for epoch in history], marker=".", label="training")
    if history[0].valid_loss is not None:
        ax.plot(numbers, [epoch.valid_loss for epoch in history], marker=".", label="validation")
        ax.axvline(model.best_epoch, color="gray", linestyle=":", label="epoch kept")
    ax.set(xlabel="epoch", ylabel=model.state.loss.description)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend()
    return ax


def plot_calibration(
    model: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    ax: Any = None,
    *,
    n_bins: int = 10,
    offset: Any = None,
    label: Any = None,
) -> Any:
    """Draw the mean label against the mean prediction, for bins of rows from low to high.

    A calibrated model lies on the diagonal. The bars reach two standard errors each way.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    X, y, sample_weight
        Rows that the model was not trained on, as `evaluate` takes them; or a labelled Dataset.
    ax : matplotlib.axes.Axes, optional
        Where to draw; a new figure by default. It is also what is returned.
    n_bins : int, default=10
        They hold equal numbers of rows.
    offset : optional
        As for `predict`.
    label : optional
        Of several classes, the one to draw. By default, all are pooled.
    """
    pipeline, n_bins = Pipeline.of(model), check_integer("n_bins", n_bins)
    labels, predictions, weights = _predict_labelled(pipeline, X, y, sample_weight, offset)
    if label is not None or predictions.ndim == 2:
        state = pipeline.model.state
        chosen: Any = slice(None) if label is None else [find_class(state, label, pipeline.classes)]
        is_own = labels[:, None] == np.arange(state.n_scores)[chosen]
        labels, predictions = 1.0 * is_own.ravel(), predictions[:, chosen].ravel()
        weights = weights.repeat(is_own.shape[1])
    edges = np.quantile(predictions, np.arange(1, n_bins) / n_bins)
    bins = np.unique(edges.searchsorted(predictions), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    predicted, actual = (np.bincount(bins, weights * x) / totals for x in (predictions, labels))
    errors = np.sqrt(np.bincount(bins, (weights * (labels - actual[bins])) ** 2)) / totals

    if ax is None:
        ax = import_pyplot().subplots(layout="constrained")[1]
    ax.errorbar(predicted, actual, 2 * errors, marker="o", label="model")
    ax.plot(predicted[[0, -1]], predicted[[0, -1]], color="gray", linestyle=":", label="calibrated")
    is_classifier = pipeline.model.state.loss.is_classification
    ax.set(
        xlabel="mean prediction", ylabel="share of positives" if is_classifier else "mean target"
    )
    ax.legend()
    return ax


def _predict_labelled(pipeline: Pipeline, X: Any, y: Any, weights: Any, offset: Any) -> list[Array]:
    """The labels, predictions and weights of the rows that have a weight."""
    if pipeline.is_estimator and not isinstance(X, Dataset):
        from ffm_gpu.pipelines import source  # An FFM alone needs no Arrow.

        samples = source.read_rows(X, y, weights, once=True).with_offset(offset)
        blocks = source.predict_blocks(pipeline, samples)
        columns = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
    else:
        data = check_dataset(X).with_offset(offset).moved(np)
        if data.labels is None or y is not None or weights is not None:
            raise DataError("Give the Dataset its labels and weights, and pass it alone.")
        labels = pipeline.model.state.loss.label_reader().read(data.labels, data.source)
        weights = np.ones(len(data)) if data.weights is None else data.weights
        columns = [labels, pipeline.predict(data), weights]
    if not columns[2].any():
        raise DataError("There is nothing to plot; pass rows, some with a weight above 0.")
    return [column[columns[2] > 0] for column in columns]


def plot_importance(importance: Importance, ax: Any = None, *, max_fields: int = 40) -> Any:
    """Draw the importance of each pair of fields as a heat map.

    Parameters
    ----------
    importance : Importance
        What `measure_importance` returned.
    ax : matplotlib.axes.Axes, optional
        Where to draw; a new figure by default. It is also what is returned.
    max_fields : int, default=40
        Of more fields than this, those with the strongest pairs are shown.
    """
    if not hasattr(importance, "matrix"):
        raise TypeError(f"got a {type(importance).__name__}; pass what measure_importance returns.")
    n_fields = len(importance.fields)
    ranking = np.argsort(-importance.matrix.max(axis=1), kind="stable")
    shown = np.sort(ranking[: check_integer("max_fields", max_fields)])
    if ax is None:
        side = _MARGIN_INCHES + _INCHES_PER_FIELD * len(shown)
        ax = import_pyplot().subplots(figsize=(side + 1, side), layout="compressed")[1]

    matrix = importance.matrix[np.ix_(shown, shown)]
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=matrix.max() or 1, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="standard deviation of the pair's term")
    labels = [_shorten(importance.fields[field]) for field in shown]
    as_text = {"parse_math": False, "usetex": False, "fontsize": "small"}
    ax.set_xticks(range(len(shown)), labels, rotation=90, **as_text)
    ax.set_yticks(range(len(shown)), labels, **as_text)
    part = f" ({len(shown)} of {n_fields:,} fields)" if len(shown) < n_fields else ""
    ax.set_title(f"Importance of field pairs{part}")
    return ax


def _shorten(name: str) -> str:
    """One printable line. Names that are alike tend to differ at an end, so both ends stay."""
    name, kept = make_printable(name), _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: kept - 1]}…{name[-kept:]}"


def import_pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise SettingError("Plots need matplotlib; install ffm_gpu with the extra plot.") from error
    return pyplot

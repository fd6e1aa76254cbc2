"""Plots. They need matplotlib, which the extra `plot` installs."""

from collections.abc import Sequence
from typing import Any

from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.training import Epoch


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
    is_logistic = model.settings.loss == "logistic"
    ax.set(xlabel="epoch", ylabel="log loss" if is_logistic else "half the mean squared error")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend()
    return ax


def import_pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise SettingError("Plots need matplotlib; install ffm_gpu with the extra plot.") from error
    return pyplot

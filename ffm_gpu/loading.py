"""Open a model file as whatever was saved in it."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.detection import read_any_state
from ffm_gpu.formats.model_file import refusing_faults
from ffm_gpu.model import FFM, read_model

if TYPE_CHECKING:
    from ffm_gpu.predictor import Predictor


def load(
    path: PathLike,
    device: str = "auto",
    n_jobs: int | None = None,
    *,
    deterministic: bool = False,
    normalize: bool | None = None,
    learning_rate: float | None = None,
    l2: float | None = None,
) -> Any:
    """Read an `FFM`, an `FFMClassifier` or an `FFMRegressor`, onto any device.

    It is the one that was saved; `ffm-gpu train` saves an estimator if it was given a table. A
    binary model of libffm's or xLearn's gives an `FFM` that ignores unknown ids, as they do.
    Loading runs no code from the file.

    Parameters
    ----------
    device, n_jobs, deterministic
        As for `FFM`.
    normalize : bool, optional
        xLearn's file does not record it, and so needs it: True, unless trained with `--no-norm`.
    learning_rate, l2 : float, optional
        To train on from libffm's or xLearn's model with other than their defaults, 0.2 and 2e-5.
    """
    stated: dict[str, Any] = {"normalize": normalize, "learning_rate": learning_rate, "l2": l2}
    saved = read_saved(path, device, n_jobs, deterministic, **stated)
    if isinstance(saved, FFM):
        return saved
    from ffm_gpu.estimators import restore_estimator  # scikit-learn is slow to import.

    with refusing_faults(path):
        return restore_estimator(saved, device=device, n_jobs=n_jobs, deterministic=deterministic)


def read_saved(
    path: PathLike,
    device: str,
    n_jobs: int | None,
    deterministic: bool = False,
    *,
    only_scores: bool = False,
    **stated: Any,
) -> "FFM | Predictor":
    """Like `load`, but with no estimator around a predictor."""
    stated = {name: value for name, value in stated.items() if value is not None}
    read = partial(read_any_state, path, stated=stated, only_scores=only_scores)
    model, attachment = read_model(read, device, n_jobs, deterministic)
    if attachment is None:
        return model
    from ffm_gpu.predictor import Predictor  # An FFM alone needs no Arrow.

    with refusing_faults(path):
        return Predictor.restore(model, attachment, n_jobs)

"""Open a model file as whatever was saved in it."""

from typing import TYPE_CHECKING, Any

from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.model_file import refusing_faults
from ffm_gpu.model import FFM, read_model

if TYPE_CHECKING:
    from ffm_gpu.predictor import Predictor


def load(
    path: PathLike, device: str = "auto", n_jobs: int | None = None, *, deterministic: bool = False
) -> Any:
    """Read an `FFM`, an `FFMClassifier` or an `FFMRegressor`, onto any device.

    It is the one that was saved; `ffm-gpu train` saves an estimator if it was given a table. The
    options are those of `FFM`. Loading runs no code from the file.
    """
    saved = read_saved(path, device, n_jobs, deterministic)
    if isinstance(saved, FFM):
        return saved
    from ffm_gpu.estimators import restore_estimator  # scikit-learn is slow to import.

    with refusing_faults(path):
        return restore_estimator(saved, device=device, n_jobs=n_jobs, deterministic=deterministic)


def read_saved(
    path: PathLike, device: str, n_jobs: int | None, deterministic: bool = False
) -> "FFM | Predictor":
    """Like `load`, but with no estimator around a predictor."""
    model, attachment = read_model(path, device, n_jobs, deterministic)
    if attachment is None:
        return model
    from ffm_gpu.predictor import Predictor  # An FFM alone needs no Arrow.

    with refusing_faults(path):
        return Predictor.restore(model, attachment, n_jobs)

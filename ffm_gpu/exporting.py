"""Write a model for other programs to score. See docs/interchange.md."""

from typing import Any

from ffm_gpu.errors import SettingError
from ffm_gpu.fitted import Fitted
from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.peers import libffm


def export_libffm(model: Any, path: PathLike, *, scalar: bool = False) -> None:
    """Write a binary model that libffm's `ffm-predict` scores alike, on the same ids.

    It is refused where libffm's model would differ: with a bias, linear weights or regression.

    Parameters
    ----------
    model : FFM or FFMClassifier
        Train it with `linear=False`. A classifier's file takes the rows that its `encode` gives.
    scalar : bool, default=False
        Write for a libffm that was built without SSE. Each build misreads the other's files.
    """
    fitted = Fitted.of(model)
    if fitted.shift:
        raise SettingError(
            "libffm's file has no bias to hold the correction for negative_sampling_rate; "
            "export to ONNX, or export the estimator's model_ and correct its predictions."
        )
    with fitted.backend.activate():
        libffm.write(fitted.state, path, scalar)


def export_onnx(model: Any, path: PathLike) -> None:
    """Write an ONNX graph that scores encoded rows. It needs the extra `onnx`.

    Its inputs are `fields`, `features` (int64) and `values` (float32), each of the shape
    (n_rows, n_entries); pad a short row with the value 0. Unknown ids are ignored. Its outputs are
    `raw` and `prediction`. Weights beyond 1 GB go to a second file, `path` + ".data".

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
        An estimator's graph takes the rows that its `encode` gives.
    """
    from ffm_gpu.formats.onnx_file import write_onnx  # onnx is optional, and slow to import.

    fitted = Fitted.of(model)
    with fitted.backend.activate():
        write_onnx(fitted.state, path, fitted.shift, fitted.name_fields())

"""Open a model file as whatever was saved in it, and write models for other programs."""

import json
from typing import TYPE_CHECKING, Any

from ffm_gpu.backends.base import Backend
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.model_file import read_state, refusing_faults
from ffm_gpu.formats.peers import detect_writer, read_peer_model, write_libffm_model
from ffm_gpu.model import FFM, DeviceOptions
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.state import State
from ffm_gpu.utils.atomic import PathLike

if TYPE_CHECKING:
    from ffm_gpu.recommending.estimator import FFMRecommender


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
    """Read an `FFM`, an estimator or an `FFMRecommender`, onto any device.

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
    options = DeviceOptions(device, n_jobs, deterministic)
    model = read_model(path, options, normalize=normalize, learning_rate=learning_rate, l2=l2)
    return as_public(model) if isinstance(model, Pipeline) else model


def read_model(
    path: PathLike, options: DeviceOptions, only_scores: bool = False, **stated: Any
) -> "Pipeline | FFMRecommender":
    """Read a model file of any program. `stated` has settings that a peer's file lacks, or None."""
    stated, attachment = {name: value for name, value in stated.items() if value is not None}, None

    def read(backend: Backend) -> State:
        nonlocal attachment
        if (writer := detect_writer(path)) != "ffm_gpu":
            return read_peer_model(path, writer, backend, stated)
        state, attachment = read_state(path, backend, only_scores)
        return state

    model = FFM.from_state(read, options)
    for name, value in stated.items():
        if value != (recorded := getattr(model.settings, name)):
            raise SettingError(f"{path} records {name}={recorded!r}, not {value!r}; leave it out.")
    with refusing_faults(path):
        if attachment and attachment.is_recommender:
            from ffm_gpu.recommending.estimator import FFMRecommender

            return FFMRecommender.unpack(model, attachment)
        return Pipeline.unpack(model, attachment)


def require_pipeline(model: "Pipeline | FFMRecommender", path: PathLike) -> Pipeline:
    """Refuse a recommender, for a command that takes only the other models."""
    if not isinstance(model, Pipeline):
        remedy = "use ffm-gpu recommend, or export it with convert --to serving"
        raise SettingError(f"{path} is a recommender; {remedy}.")
    return model


def as_public(pipeline: Pipeline) -> Any:
    """Give the `FFM` or the estimator that a user holds in place of a pipeline."""
    if not pipeline.is_estimator:
        return pipeline.model
    from ffm_gpu.estimators.sklearn import make_estimator  # scikit-learn is slow to import.

    return make_estimator(pipeline)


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
    pipeline = Pipeline.of(model)
    if pipeline.model.state.has_offset:
        raise SettingError("libffm cannot add the offset that this model needs; export to ONNX.")
    if pipeline.shift:
        raise SettingError(
            "libffm's file has no bias to hold the correction for negative_sampling_rate; "
            "export to ONNX, or export the estimator's model_ and correct its predictions."
        )
    with pipeline.model.backend.activate():
        write_libffm_model(pipeline.model.state, path, scalar)


def export_onnx(model: Any, path: PathLike, *, raw: bool = False) -> None:
    """Write an ONNX graph, for a service in any language. It needs the extra `onnx`.

    Its outputs are `raw`, the logit or the regression value, and `prediction`. Weights beyond 1 GB
    go to a second file, `path` + ".data". docs/interchange.md has the details.

    A model that was trained with an offset has a further float64 input for it. Several classes
    have a column each in both outputs, in the order of `classes_`.

    Parameters
    ----------
    model : FFM, FFMClassifier or FFMRegressor
    raw : bool, default=False
        If True, the graph holds the estimator's encoder, and has an input for each column, under
        the column's name: strings for categories, float64 for numbers, and int64 for times.

        If False, it takes encoded rows, such as an estimator's `encode` gives: `fields`, `features`
        (int64) and `values` (float32), each of the shape (n_rows, n_entries). Pad a short row with
        the value 0. Unknown ids are ignored.
    """
    from ffm_gpu.onnx.scores import write_onnx

    pipeline = Pipeline.of(model)
    state, metadata = pipeline.model.state, {}
    if pipeline.classes and state.n_scores > 1:
        metadata["classes"] = json.dumps(pipeline.classes, default=str)
    with pipeline.model.backend.activate():
        if not raw:
            write_onnx(state, path, pipeline.shift, pipeline.name_fields(), metadata)
        elif pipeline.encoder:
            from ffm_gpu.onnx.raw_inputs import write_raw_onnx

            write_raw_onnx(state, pipeline.encoder, path, pipeline.shift, pipeline.offset, metadata)
        else:
            raise SettingError(
                "This model was trained on ids, and so has no columns for a graph of raw values; "
                "export it with raw=False or --to onnx, or train an estimator on a table."
            )

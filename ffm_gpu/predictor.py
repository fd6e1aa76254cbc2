"""A model with its encoder and its classes: what the estimators and the command line share.

Nothing here imports scikit-learn, which takes longer than training on a small table.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ffm_gpu import metrics
from ffm_gpu.arrays import Array, move
from ffm_gpu.dataset import Dataset
from ffm_gpu.encoding import Encoder, storage
from ffm_gpu.encoding.sparse import FieldMap
from ffm_gpu.encoding.summary import Summary, summarize
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.model_file import Attachment, Precision, write_state
from ffm_gpu.labels import Classes, Labels, find_class_weights, weigh_classes
from ffm_gpu.model import FFM
from ffm_gpu.objective import sigmoid
from ffm_gpu.settings import check_integer, check_sampling_rate
from ffm_gpu.training import Epoch

_ENCODER_PARAMS = ("roles", "min_count", "n_bins", "n_coarse_bins", "hash_size", "n_jobs")
_FIT_PARAMS = ("n_epochs", "max_epochs", "patience", "held_out", "verbose")
_OWN_PARAMS = ("fields", "class_weight", "negative_sampling_rate", "callbacks")
_UNSAVED_PARAMS = ("fields", "callbacks", "device", "n_jobs", "deterministic")


class Sample(NamedTuple):
    """A `Table` or a sparse matrix, with its labels and sample weights."""

    rows: Any
    labels: Labels
    weights: Any = None


class _Stop(Exception):
    """Ends training at a callback's request."""


@dataclass
class Predictor:
    """Scores raw rows. `params` are the estimator's parameters that differ from None."""

    encoder: Encoder | FieldMap
    model: FFM
    classes: Classes | None  # None for regression
    label: str
    params: dict[str, Any]

    @classmethod
    def fit(
        cls,
        train: Sample,
        valid: Sample | None,
        params: Mapping[str, Any],
        is_classifier: bool,
        on_start: Callable[["Predictor"], object] = lambda predictor: None,
    ) -> "Predictor":
        """Train afresh. `on_start` sees the predictor before its first epoch."""
        params = {name: value for name, value in params.items() if value is not None}
        check_sampling_rate(params)
        seed = check_integer("random_state", params.get("random_state", secrets.randbits(63)), 0)
        classes = train.labels.find_classes() if is_classifier else None
        encoder, data = _fit_encoder(train, classes, params, seed)

        others = (*_ENCODER_PARAMS, *_FIT_PARAMS, *_OWN_PARAMS)
        settings = {name: value for name, value in params.items() if name not in others}
        settings |= {"random_state": seed, "n_jobs": params.get("n_jobs")}
        model = FFM.for_data(data, loss="logistic" if is_classifier else "squared", **settings)
        predictor = cls(encoder, model, classes, train.labels.name, params)
        predictor._train(data, valid and predictor._encode(valid), on_start)
        return predictor

    def _train(
        self, data: Dataset, valid: Dataset | None, on_start: Callable[["Predictor"], object]
    ) -> None:
        if self.classes and "class_weight" in self.params:
            given = self.params["class_weight"]
            weights = find_class_weights(given, self.classes, data.labels, data.weights)
            data = weigh_classes(data, *weights)
            valid = None if valid is None else weigh_classes(valid, *weights)
        callbacks = self.params.get("callbacks", ())
        if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
            raise SettingError(f"callbacks is {callbacks!r:.60}; pass a list of functions.")

        def end_epoch(epoch: Epoch) -> None:
            answers = [callback(epoch) for callback in callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                raise _Stop

        on_start(self)
        with suppress(_Stop):
            schedule = _pick(self.params, _FIT_PARAMS)
            self.model.fit(data, eval_set=valid, callback=end_epoch, **schedule)

    @property
    def takes_matrices(self) -> bool:
        return isinstance(self.encoder, FieldMap)

    @property
    def goal(self) -> str:
        """What `predict` gives, in words."""
        if self.classes is None:
            return self.label
        return f"the probability that {self.label} is {self.classes[1]}"

    def _encode(self, sample: Sample) -> Dataset:
        return self.encoder.transform(sample.rows, sample.labels.read(self.classes), sample.weights)

    @property
    def shift(self) -> float:
        """What corrects a logit for negative sampling."""
        return math.log(check_sampling_rate(self.params))

    def raw(self, data: Dataset) -> Array:
        """Logits, corrected for negative sampling, or regression values; float64, on the host."""
        return move(self.model.raw(data), np, float) + self.shift

    def predict(self, data: Dataset) -> Array:
        """The positive class's probabilities, or regression values."""
        return sigmoid(self.raw(data)) if self.classes else self.raw(data)

    def evaluate(self, sample: Sample) -> dict[str, float]:
        data = self._encode(sample)
        return metrics.measure(data.labels, self.predict(data), data.weights, bool(self.classes))

    def summarize(self, table: Any = None) -> Summary:
        if isinstance(self.encoder, FieldMap):
            raise SettingError("A sparse matrix is not encoded, so it has no summary of columns.")
        weights = self.model._state.weights
        n_tables = 2 if self.model.settings.optimizer == "adagrad" else 1
        bytes_per_feature = n_tables * weights.layout.width * weights.table.itemsize
        return summarize(self.encoder, bytes_per_feature, table)

    def save(self, path: PathLike, *, serving: Precision | None = None) -> None:
        params = {name: value for name, value in self.params.items() if name not in _UNSAVED_PARAMS}
        for name, value in params.items():
            if isinstance(value, Mapping):  # JSON would turn the keys into text.
                params[name] = list(value.items())
        header: dict[str, Any] = {
            "classes": self.classes,
            "label": self.label,
            "params": params,
            "history": self.model.history,
            "best_epoch": self.model.best_epoch,
        }
        if isinstance(self.encoder, FieldMap):
            tensors = {"column_fields": self.encoder.fields}
        else:
            header["encoder"], tensors = storage.pack(self.encoder)
        with self.model._backend.activate():
            write_state(self.model._state, path, Attachment(header, tensors), serving)

    @classmethod
    def restore(cls, model: FFM, attachment: Attachment, n_jobs: int | None) -> "Predictor":
        """The inverse of `save`. Call it under `refusing_faults`."""
        header, tensors = attachment
        params = {n: dict(v) if isinstance(v, list) else v for n, v in header["params"].items()}
        check_sampling_rate(params)
        encoder: Encoder | FieldMap
        if "encoder" in header:
            encoder = storage.unpack(header["encoder"], tensors, n_jobs)
        else:
            encoder = FieldMap(tensors["column_fields"])
            params["fields"] = encoder.fields
        classes = None
        if model.settings.loss == "logistic":
            negative, positive = header["classes"]
            classes = negative, positive
        model.history = [Epoch(*line) for line in header["history"]]
        model.best_epoch = header["best_epoch"]
        return cls(encoder, model, classes, header["label"], params)


def _fit_encoder(
    train: Sample, classes: Classes | None, params: dict[str, Any], seed: int
) -> tuple[Encoder | FieldMap, Dataset]:
    labels = train.labels.read(classes)
    if "fields" in params:
        field_map = FieldMap(params["fields"])
        return field_map, field_map.transform(train.rows, labels, train.weights)
    encoder = Encoder(**_pick(params, _ENCODER_PARAMS))
    return encoder, encoder.fit_transform(train.rows, labels, train.weights, seed)


def _pick(params: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: params[name] for name in names if name in params}

"""A model with its encoder and its classes: what the estimators and the command line hold.

A plain `FFM` is a pipeline with no encoder. It needs no Arrow, so that is imported only for tables.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffm_gpu.data.dataset import Dataset, check_dataset, check_encoder
from ffm_gpu.data.files import Files, TextFormat, as_files
from ffm_gpu.errors import SettingError
from ffm_gpu.estimator_params import Params
from ffm_gpu.formats.model_file import Attachment, Precision, write_state
from ffm_gpu.model import FFM
from ffm_gpu.scoring.datasets import check_offset, find_class
from ffm_gpu.search.trials import Trial
from ffm_gpu.state import Epoch
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike

if TYPE_CHECKING:
    from ffm_gpu.data.table import Table
    from ffm_gpu.encoding import Encoder
    from ffm_gpu.encoding.sparse import FieldMap
    from ffm_gpu.encoding.summary import Summary
    from ffm_gpu.pipelines.labels import Classes


class SearchResult(NamedTuple):
    best_params: dict[str, Any]  # empty until the search has ended
    trials: list[Trial]

    def pack(self) -> dict[str, Any]:
        return {"best_params": self.best_params, "trials": [t._asdict() for t in self.trials]}

    @classmethod
    def unpack(cls, saved: dict[str, Any]) -> "SearchResult":
        trials = [Trial(**t | {"params": _unpack_params(t["params"])}) for t in saved["trials"]]
        return cls(_unpack_params(saved["best_params"]), trials)


def _unpack_params(saved: dict[str, Any]) -> dict[str, Any]:
    """Restore the joins, which JSON has made lists, and the dicts, which were saved as items."""
    params = dict(saved)
    for name, value in params.items():
        if isinstance(value, list):
            params[name] = [tuple(join) for join in value] if name == "joins" else dict(value)
    return params


@dataclass
class Pipeline:
    model: FFM
    encoder: "Encoder | None" = None  # if it takes tables
    field_map: "FieldMap | None" = None  # if it takes sparse matrices
    classes: "Classes | None" = None
    label: str = "the label"
    params: Params = field(default_factory=Params)
    class_shares: Sequence[float] = ()  # of the rows that "balanced" class weights came from
    weight: str | None = None  # the column that training files had their weights in
    text_format: TextFormat = field(default_factory=TextFormat)
    search: SearchResult | None = None  # It chose the values of those `params` that are "auto".
    offset: str | None = None  # the column that training had its offset in
    time: str | None = None  # the column that ordered the training rows, or "rows"

    @classmethod
    def of(cls, source: Any) -> "Pipeline":
        """Give the pipeline of an `FFM` or a fitted estimator, whose weights must be at hand."""
        if hasattr(source, "get_pipeline"):
            source = source.get_pipeline()
        pipeline = cls(source) if isinstance(source, FFM) else source
        if not isinstance(pipeline, Pipeline):
            raise TypeError(
                f"got a {type(source).__name__}; pass an FFM, an FFMClassifier or an "
                "FFMRegressor, which ffm_gpu.load reads from a file."
            )
        pipeline.model.require_weights()
        return pipeline

    @property
    def is_estimator(self) -> bool:
        return bool(self.encoder or self.field_map)

    @property
    def chosen_params(self) -> dict[str, Any]:
        """What became of the parameters that were "auto", as far as that is recorded."""
        return {"n_factors": self.model.n_factors} | (
            self.search.best_params if self.search else {}
        )

    @property
    def shift(self) -> float:
        """What corrects a logit for negative sampling."""
        return math.log(self.params.negative_sampling_rate)

    def bind_encoder(self) -> "Pipeline":
        """Make the model refuse any other encoder's rows. Call it once its features are these."""
        self.model.state.encoder_id = self.encoder.fingerprint if self.encoder else None
        return self

    def describe_output(self, raw: bool = False) -> str:
        label = f"column {self.label}" if self.label.isdigit() else self.label
        if self.classes is None:
            return f"the log of {label}" if raw and self.model.state.loss.has_log_link else label
        kind = "logit" if raw else "probability"
        if len(self.classes) > 2:
            return f"the {kind} of each of the {len(self.classes)} classes of {label}"
        return f"the {kind} that {label} is {self.classes[1]}"

    def select_class(self, label: Any) -> "Pipeline":
        """Give a pipeline, for explaining, whose raw score is the logit of one class of several."""
        model = self.model
        if (number := find_class(model.state, label, self.classes)) is None:
            return self
        options = model.device_options._replace(device=model.device)
        model = FFM.from_state(partial(model.state.select_class, number), options)
        return replace(self, model=model, classes=self.classes and (None, self.classes[number]))

    def name_fields(self) -> list[str]:
        """The model's fields in order: the names of a table's columns, or else their ids."""
        ids = self.model.state.list_ids()[0].tolist()
        if self.encoder is None:
            return [str(field) for field in ids]
        fields = self.encoder.fields
        return [fields[field][0] for field in ids]

    def encode(self, rows: Any, offset: Any = None, owner: str = "Encoder") -> Dataset:
        """Encode rows in memory. A Dataset is only checked.

        The `offset` is by default that of the Dataset, or of the table's column.
        """
        encoder = self.encoder or self.field_map
        if encoder is None or isinstance(rows, Dataset):
            check_encoder(rows, self.model.state.encoder_id)
            return check_dataset(rows).with_offset(offset)
        offset = self.choose_offset(rows, offset)
        table = self.encoder.match(rows, owner) if self.encoder else rows
        return encoder.transform(table).with_offset(offset)

    def choose_offset(self, rows: Any, given: Any) -> Any:
        if given is None and self.offset is None:
            return None
        from ffm_gpu.pipelines.labels import choose_offset

        return choose_offset(rows, given, self.offset)

    def encode_blocks(self, rows: Any, offset: Any = None) -> Iterable[Dataset]:
        """Like `encode`, but files are taken too, and read a block at a time."""
        if (files := as_files(rows)) is None:
            return [self.encode(rows, offset)]
        if self.encoder is None:
            blocks = files.scan(self.model.backend.n_threads, self.model.settings.field_aware)
            return (data.with_offset(offset) for data in blocks)
        from ffm_gpu.encoding.passes import TableBlock
        from ffm_gpu.pipelines.labels import check_offset_for_blocks

        check_offset_for_blocks(offset)
        tables = self.scan_tables(files, ids=[offset] if isinstance(offset, str) else ())
        return self.encoder.transform_blocks(
            TableBlock.of(t, None, None, self.choose_offset(t, offset)) for t in tables
        )

    def scan_tables(
        self, files: Files, label: str | None = None, ids: Sequence[str] = ()
    ) -> Iterator["Table"]:
        """Give blocks to score, read as the training files were. They may lack the label."""
        from ffm_gpu.data.dialect import Expected
        from ffm_gpu.data.table_reader import TableFiles

        columns = self.encoder.names if self.encoder else ()
        ids = [*ids, self.offset] if self.offset else ids
        expected = Expected(label or self.label, self.weight, False, columns, self.text_format, ids)
        return TableFiles(files, expected).scan()

    def raw(self, data: Dataset) -> Array:
        """Logits, corrected for negative sampling, or regression values, on the host.

        An estimator's are float64.
        """
        if isinstance(data, Dataset):  # Dask passes its partitions.
            check_offset(self.model.state, data, self.offset)
        raw = move(self.model.raw(data), np)
        return raw.astype(float) + self.shift if self.is_estimator else raw

    def predict(self, data: Dataset) -> Array:
        """The probabilities of the positive class or of each of several, or regression values."""
        return self.model.state.loss.predict(self.raw(data))

    def summarize(self, tables: Any = None) -> "Summary":
        """The encoder's `Summary`, with the unseen shares of files or of one or more tables."""
        from ffm_gpu.encoding.summary import summarize

        if self.encoder is None:
            raise SettingError("A sparse matrix is not encoded, so it has no summary of columns.")
        if files := as_files(tables):
            tables = self.scan_tables(files)
        state = self.model.state
        bytes_per_feature = state.n_training_bytes // state.weights.layout.shape[0] * state.n_scores
        return summarize(self.encoder, bytes_per_feature, tables)

    def save(
        self,
        path: PathLike,
        *,
        serving: Precision | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not self.is_estimator:
            self.model.save(path, serving=serving, metadata=metadata)
            return
        with self.model.backend.activate():
            write_state(
                self.model.state.with_metadata(metadata),
                path,
                self.pack(only_scores=bool(serving)),
                serving,
            )

    def pack(self, only_scores: bool = False) -> Attachment:
        """What an estimator's file and its pickle hold beside the model."""
        params = self.params.list_saved()
        for name, value in params.items():
            if isinstance(value, Mapping):  # JSON would turn the keys into text.
                params[name] = list(value.items())
        header: dict[str, Any] = {
            "classes": self.classes,
            "label": self.label,
            "params": params,
            "history": [list(epoch) for epoch in self.model.history],
            "best_epoch": self.model.best_epoch,
        }
        if len(self.class_shares) == 2:
            header["positive_share"] = self.class_shares[1]
        elif self.class_shares:
            header["class_shares"] = self.class_shares
        if self.weight:
            header["weight"] = self.weight
        if self.offset:
            header["offset"] = self.offset
        if self.time:
            header["time"] = self.time
        if self.search:
            header["search"] = self.search.pack()
        if any(self.text_format):
            header["text_format"] = self.text_format._asdict()
        if self.field_map:
            return Attachment(header, {"column_fields": self.field_map.fields})
        assert self.encoder is not None
        header["encoder"], tensors = self.encoder.pack(only_scores)
        return Attachment(header, tensors)

    @classmethod
    def unpack(cls, model: FFM, attachment: Attachment | None, verify: bool = True) -> "Pipeline":
        """The inverse of `pack`. For a file, call it under `refusing_faults`.

        Without `verify` the encoder's keys stay unread, so the model is not bound to the encoder.
        """
        if attachment is None:
            return cls(model)
        from ffm_gpu.encoding import Encoder, sparse

        header, tensors = attachment
        saved = _unpack_params(header["params"])
        pipeline = cls(model, label=header["label"], weight=header.get("weight"))
        pipeline.offset, pipeline.time = header.get("offset"), header.get("time")
        pipeline.text_format = TextFormat(**header.get("text_format", {}))
        if "encoder" in header:
            n_jobs = model.device_options.n_jobs
            pipeline.encoder = Encoder.unpack(header["encoder"], tensors, n_jobs, verify)
            if verify:
                pipeline.bind_encoder()
        else:
            pipeline.field_map = sparse.FieldMap(tensors["column_fields"])
            saved["fields"] = pipeline.field_map.fields
        pipeline.params = Params.of(saved | model.device_options._asdict())
        if model.state.loss.is_classification:
            pipeline.classes = tuple(header["classes"])
            if len(pipeline.classes) != max(2, model.state.n_scores):
                raise ValueError("its classes are not as many as its model's")
        if "search" in header:
            pipeline.search = SearchResult.unpack(header["search"])
        if share := header.get("positive_share"):
            pipeline.class_shares = [1 - float(share), float(share)]
        elif "class_shares" in header:
            pipeline.class_shares = [float(share) for share in header["class_shares"]]
        model.state.history = [Epoch(*line) for line in header["history"]]
        model.state.best_epoch = header["best_epoch"]
        return pipeline

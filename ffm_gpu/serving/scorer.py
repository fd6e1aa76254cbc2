"""Serve a saved model from its file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ffm_gpu.backends.cpu.serving import EncodedRow
from ffm_gpu.data.dataset import Dataset, check_encoder
from ffm_gpu.errors import DataError, ModelFileError
from ffm_gpu.formats.model_file import Attachment, map_model
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.losses import LOGISTIC
from ffm_gpu.model import FFM, DeviceOptions
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.scoring.catalogues import Catalogues
from ffm_gpu.scoring.datasets import check_offset, find_class
from ffm_gpu.scoring.ranking import (
    NO_ENTRIES,
    Candidates,
    Ranking,
    add_offset,
    check_ids,
    find_best,
    open_server,
    read_row,
    score_on_cpu,
    score_row_on_cpu,
    to_predictions,
    to_rows,
)
from ffm_gpu.state import State
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import PathLike

if TYPE_CHECKING:
    from ffm_gpu.encoding.sparse import FieldMap
    from ffm_gpu.recommending.retriever import Recommendations, Retriever
    from ffm_gpu.serving.recommender import RecommenderInputs
    from ffm_gpu.serving.requests import InputEncoder


class Scorer:
    """Scores rows on the CPU, with a model file that it maps into memory.

    Opening reads only the header, and all processes that open one file share one copy. Any number
    of threads may call one scorer, which releases the GIL while it scores. It keeps its model when
    `save` or a rename replaces the file. After a write into the file itself, as by `cp`, every call
    raises `ModelFileError`.

    Parameters
    ----------
    path : str or path
        A file that an `FFM`, an estimator or `ffm-gpu train` saved, or a serving export.
    verify : bool, default=False
        Read the whole file now and check its checksum and its numbers, as `load` does. That also
        spares the first calls a wait for the disk.

    Attributes
    ----------
    pos_label : label or None
        The class whose probability it gives: 1 for an `FFM`, and None for regression.
    classes : list or None
        Of several classes, those whose probabilities it gives, in their order.
    training_info : dict
        As `FFM.training_info`. It tells a service which model it has.
    """

    __module__ = "ffm_gpu"  # The name that pickles hold.

    def __init__(self, path: PathLike, *, verify: bool = False) -> None:
        if (writer := detect_writer(path)) != "ffm_gpu":
            raise ModelFileError(
                f"{path} is a model of {writer}'s, which cannot be mapped; "
                "convert it once, with ffm-gpu convert --to serving."
            )
        self.path, self._model = Path(path).absolute(), map_model(path)
        self._state, attachment = self._model.state, self._model.attachment
        self._file, self._loss = self._model.file, self._state.loss
        self._inputs: InputEncoder | RecommenderInputs | None = None  # if it takes raw values
        self._retriever: Retriever | None = None  # if it is a recommender's
        self._field_map: FieldMap | None = None  # if it takes sparse matrices
        self._shift = 0.0  # corrects logits for negative sampling
        self._has_sound_weights = False
        self._catalogues = Catalogues(self._model.read_records)
        self._has_offset = self._state.has_offset
        self._offset_column: str | None = None
        self.training_info = self._state.training_info
        self.pos_label: Any = 1 if self._loss is LOGISTIC else None
        n_scores = self._state.n_scores
        self.classes: list[Any] | None = list(range(n_scores)) if n_scores > 1 else None
        if verify:
            self._model.check_bytes()
            self._model.copy_vocabulary()
            self._check_weights()
        with self._model.reading():
            self._server = open_server(self._state, self._model.linear)
            if attachment and attachment.is_recommender:
                self._open_recommender()
            elif attachment:
                self._open_estimator(attachment, verify)

    def _open_estimator(self, attachment: Attachment, verify: bool) -> None:
        from ffm_gpu.serving.requests import InputEncoder  # An FFM alone needs no Arrow.

        model = FFM.from_state(lambda _: self._state, DeviceOptions("cpu", 1, False))
        pipeline = Pipeline.unpack(model, attachment, verify)
        self._shift, self._offset_column = pipeline.shift, pipeline.offset
        self._field_map = pipeline.field_map
        if pipeline.encoder:
            self._inputs = InputEncoder(pipeline.encoder)
        if pipeline.classes and self.classes:
            self.classes = list(pipeline.classes)
        elif pipeline.classes:
            self.pos_label = pipeline.classes[1]

    def _open_recommender(self) -> None:
        from ffm_gpu.recommending.retriever import Retriever
        from ffm_gpu.serving.recommender import RecommenderInputs

        weights, attachment = self._state.weights, self._model.copy_attachment()
        assert attachment is not None
        if self._model.linear is not None:  # A matrix product takes no 16-bit factors.
            weights = replace(weights, table=self._model.read_records(slice(None)))
        state, options = replace(self._state, weights=weights), DeviceOptions("cpu", 1, False)
        self._retriever = Retriever.unpack(FFM.from_state(lambda _: state, options), attachment)
        self._inputs = RecommenderInputs(self._retriever.sides)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the path, so that a worker process shares the file too."""
        return Scorer, (self.path,)

    def __repr__(self) -> str:
        return f"Scorer({str(self.path)!r})"

    def predict(self, record: Any, offset: float | None = None) -> float | Array:
        """One row's probability of the positive class, or its regression value.

        Several `classes` give an array, with the probability of each.

        For a file with an encoder, `record` is a dict of raw values, or a row of the array that
        the estimator was fitted on. For any other it is a list or an array with an id for each
        field. Every file takes a list of `(field, feature, value)`. A table of one row is that row.

        `offset` is added to the raw score. A model that was trained with one needs it, unless the
        record has it in the same column as the training rows.
        """
        return self._loss.predict_one(self.raw(record, offset))

    def raw(self, record: Any, offset: float | None = None) -> float | Array:
        """Like `predict`, but with a logit in place of a probability."""
        try:
            inputs = self._inputs
            row = inputs.encode_row(record) if inputs else self._read_ids(record, "record")
            if self.classes:
                return self._score_classes(row, offset)
            score = self._server.score(row)
        finally:  # `with self._file.reading()` would do this, but takes as long as the score.
            self._file.check_unchanged()
        if not math.isfinite(score):  # Find the cause: a bad id, or a damaged file.
            check_ids(self._state, row, "record")
            self._check_weights()
        scale = self._state.scale  # It undoes the standardising of regression targets.
        raw = scale.spread * score + (scale.offset + self._shift)
        if offset is None and not self._has_offset:
            return raw
        return raw + self._read_one_offset(record, offset)

    def predict_many(self, rows: Any, offset: Any = None) -> Array:
        """`predict` for each row of a Dataset, or of what the saved estimator takes.

        An FFM's file also takes an array of ids, of the shape (n_rows, n_fields).
        """
        offset = self._choose_offset(offset, rows, "rows")
        with self._file.reading():
            self._check_encoder(rows)
            if self._inputs and not isinstance(rows, Dataset):
                rows = self._inputs.encode_rows(rows)
            candidates = self._read_candidates(rows, NO_ENTRIES, "rows")
            scores = self._score(NO_ENTRIES, candidates, offset)
        return to_predictions(self._state, scores, self._shift)

    def rank(
        self,
        context: Any,
        candidates: Any,
        top_k: int | None = None,
        *,
        offset: Any = None,
        label: Any = None,
    ) -> Ranking:
        """Score one context joined to each candidate, and give the best `top_k`, or all in order.

        Parameters
        ----------
        context : dict, table of one row, ids or entries
            What the rows share, in a form that `predict` takes.
        candidates : table, Dataset or array of shape (n_candidates, n_item_fields)
            With a raw context: a table of the other columns, or what `encode` made of it.
            Otherwise a Dataset, or ids for the fields that follow the context's last one.
        offset : float or array of shape (n_candidates,), optional
            By default, that in its column of the context or of the candidates.
        label : optional
            Of several classes, the one by whose probability to rank.
        """
        number = None
        if self.classes or label is not None:
            number = find_class(self._state, label, self.classes)
        if offset is None and self._offset_column:
            shared = self._choose_offset(None, context, "context")
            offset = None if shared is None else shared[0]
        if offset is not None or self._offset_column:
            offset = self._choose_offset(offset, candidates, "candidates")
        with self._file.reading():
            self._check_encoder(candidates)
            if self._inputs:
                context, candidates = self._inputs.encode_for_ranking(context, candidates)
            else:
                context = self._read_ids(context, "context")
            candidates = self._read_candidates(candidates, context, "candidates")
            scores = self._score(context, candidates, offset)
        return find_best(self._state, scores, top_k, self._shift, number)

    def recommend(
        self,
        users: Any = None,
        top_k: int = 10,
        *,
        history: Any = None,
        context: Any = None,
        items: Any = None,
        exclude: Any = None,
        exclude_seen: bool = True,
    ) -> "Recommendations":
        """`FFMRecommender.recommend`, for a file that one has saved."""
        if self._retriever is None:
            raise DataError(f"{self.path.name} is not an FFMRecommender's file; use rank.")
        with self._file.reading():
            return self._retriever.recommend(
                users, top_k, context, items, exclude, exclude_seen, history
            )

    def encode(self, candidates: Any) -> Dataset:
        """Encode a table with some of the model's columns once, for many calls of `rank`.

        A model with another encoder, as after an update, refuses the result.
        """
        with self._file.reading():
            inputs = self._inputs or self._refuse_raw_values("candidates")
            data = replace(inputs.encode_candidates(candidates), encoder_id=inputs.encoder_id)
        return data.with_offset(self._choose_offset(None, candidates, "candidates"))

    def _check_encoder(self, rows: Any) -> None:
        if self._inputs and isinstance(rows, Dataset):  # Only then need the keys be read.
            check_encoder(rows, self._inputs.encoder_id)

    def _score_classes(self, row: EncodedRow, offset: float | None) -> Array:
        if offset is not None:
            self._read_one_offset(None, [offset])  # It is refused.
        scores = score_row_on_cpu(self._state_with_own_ids, self._server, row)
        if not np.isfinite(scores).all():
            self._check_weights()
        return scores

    def _choose_offset(self, given: Any, rows: Any, source: str) -> Any:
        if not (isinstance(given, str) or self._offset_column):
            return given
        from ffm_gpu.pipelines.labels import choose_offset

        return choose_offset(rows, given, self._offset_column, source)

    def _read_one_offset(self, record: Any, given: Any) -> float:
        plain = record.get(self._offset_column) if given is None and type(record) is dict else given
        if isinstance(plain, float | int) and math.isfinite(plain):  # The usual case is quick.
            return plain
        row = Dataset(to_rows(NO_ENTRIES), source="record")
        row = row.with_offset(self._choose_offset(given, record, "record"))
        check_offset(self._state, row, self._offset_column)
        return float(row.per_row["offset"][0])

    def _read_ids(self, row: Any, source: str) -> EncodedRow:
        """Read a row for a file with no encoder. `source` is what error messages call it."""
        if type(row) is not list:  # The usual row skips these tests.
            if isinstance(row, Mapping) or hasattr(row, "columns"):
                self._refuse_raw_values(source)
            if self._field_map and hasattr(row, "tocsr"):
                row = self._field_map.transform(row.reshape(-1, row.shape[-1]))
        return read_row(row, source)

    def _refuse_raw_values(self, source: str) -> NoReturn:
        raise DataError(
            f"{source} holds raw values, but {self.path.name} has no encoder; "
            "pass encoded ids, or save an estimator that was fitted on a table."
        )

    def _read_candidates(self, given: Any, context: EncodedRow, source: str) -> Candidates:
        if self._field_map and hasattr(given, "tocsr"):
            given = self._field_map.transform(given)
        return Candidates.of(given, context, source)

    def _score(self, context: EncodedRow, candidates: Candidates, offset: Any) -> Array:
        data = candidates.data if offset is None else candidates.data.with_offset(offset)
        if self._inputs and self._inputs.has_combinations:
            check_ids(self._state, context, "context")
            candidates = self._inputs.add_combinations(context, candidates)
        state = self._state_with_own_ids
        scores = score_on_cpu(state, self._server, context, candidates, catalogues=self._catalogues)
        if not np.isfinite(scores).all():
            self._check_weights()
        return add_offset(self._state, scores, data, self._offset_column)

    @cached_property
    def _state_with_own_ids(self) -> State:
        """The state with a checked copy of the vocabulary.

        For many rows, a table is built from the ids, which must be sound and stay so.
        """
        return replace(self._state, vocabulary=self._model.copy_vocabulary())

    def _check_weights(self) -> None:
        """Raise if the file has weights that are not finite. Huge values also give such scores."""
        if not self._has_sound_weights:
            self._model.check_weights()
            self._has_sound_weights = True

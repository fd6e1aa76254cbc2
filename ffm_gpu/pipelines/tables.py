"""A fit's raw rows: fit or grow their encoder, find their classes, and encode them."""

import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, collect
from ffm_gpu.data.files import TextFormat
from ffm_gpu.data.timeline import NO_TIME, Timeline
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.event_time import EventTime
from ffm_gpu.encoding.fields import Masking
from ffm_gpu.encoding.forgetting import forget
from ffm_gpu.encoding.growing import grow
from ffm_gpu.encoding.new_values import NewValues
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.encoding.sparse import FieldMap
from ffm_gpu.errors import SettingError
from ffm_gpu.formats.model_file import Attachment
from ffm_gpu.losses import LOGISTIC, SoftmaxLoss
from ffm_gpu.model import FFM
from ffm_gpu.pipelines.fitting import FitCall, FitRows
from ffm_gpu.pipelines.inputs import (
    LabelledRows,
    Samples,
    TrainingBlocks,
    expect_columns,
    expect_like,
    get_offset_column,
    get_text_format,
    read_blocks,
)
from ffm_gpu.pipelines.labels import (
    ClassFinder,
    find_class_weights,
    names_the_event,
    order_classes,
    weigh_classes,
)
from ffm_gpu.pipelines.ordering import TableOrder, check_encoded_time, find_encoded_timeline
from ffm_gpu.pipelines.params import ENCODER_PARAMS, Params
from ffm_gpu.pipelines.pipeline import Classes, Pipeline
from ffm_gpu.search.samples import EncodedSample, Sample
from ffm_gpu.search.tables import TableSample
from ffm_gpu.training.checkpoint import read_checkpoint
from ffm_gpu.training.growth import has_grown_for
from ffm_gpu.utils.arrays import Array


class TableRows(FitRows):
    """Tables or sparse matrices, with the encoder and the classes that a first pass gives."""

    encoder: Encoder | FieldMap
    order: TableOrder | None = None
    _is_resumed_update = False

    def __init__(self, train: Samples, valid: Samples | None, call: FitCall, seed: int) -> None:
        params, earlier = call.params, call.earlier
        if earlier:
            train, valid = expect_like(train, earlier), valid and expect_like(valid, earlier)
        self._train, self._valid, self._call, self._seed = train, valid, call, seed
        resumed = None if earlier else _read_format_2_run(call)
        self._blocks = blocks = _open_blocks(train, call, resumed and resumed.header["classes"])
        fields = params.fields
        matrix: Any = train.rows if isinstance(train, LabelledRows) else None
        if fields is None and not params.field_aware and hasattr(matrix, "tocsr"):
            fields = [0] * matrix.shape[-1]
        if fields is not None or (earlier and earlier.field_map):
            check_encoded_time(params.time_name)
            old_map = earlier and earlier.field_map
            self.encoder = old_map.widen(fields) if old_map else FieldMap(fields)
            fitted, self.growth = blocks.count_rows(), earlier is not None
        elif earlier and earlier.encoder:
            changes = (
                params.forget_after,
                params.roles,
                (earlier.label, earlier.weight, earlier.offset),
            )
            self.encoder, fitted, renumbering = grow(
                earlier.encoder, blocks, train.budget, *changes
            )
            self.growth = renumbering or False
            if has_grown_for(earlier.model.state, call.checkpoint):
                self.encoder, self.growth, self._is_resumed_update = earlier.encoder, False, True
        elif resumed:
            self.encoder = Encoder.unpack(resumed.header["encoder"], resumed.tensors, params.n_jobs)
            fitted = blocks.count_rows()
        else:
            self.encoder = Encoder(**params.pick((*ENCODER_PARAMS, "n_jobs")))
            fitted = self.encoder.fit_columns(blocks, train.budget, bool(call.default_epochs))
        self.n_rows, self.copies, self.classes = fitted.n_originals, fitted.copies, blocks.classes
        self._n_rows_with_copies = fitted.n_rows
        _check_classes(self.classes, call)
        self.loss, n_classes = call.loss, len(self.classes or ())
        if self.classes:
            self.loss = SoftmaxLoss(n_classes) if n_classes > 2 else LOGISTIC
        self._text_format = get_text_format(train) or (
            earlier.text_format if earlier else TextFormat()
        )
        if valid:
            expect_columns(valid, self.encoder, self._text_format)
        self._read_valid = partial(read_blocks, valid, self.classes) if valid else None
        if earlier and earlier.encoder:
            self.order = self._find_update_order(earlier)
        elif isinstance(self.encoder, Encoder) and not resumed:
            rows = self.n_rows, self._read_originals, self._read_valid
            self.order = TableOrder.find(params.time_name, self.encoder, *rows, train.budget)
            self._finish_encoder(self.encoder)
        self._class_weights, self._class_shares = None, list[float]()
        if self.classes and params.class_weight is not None:
            shares = (earlier and earlier.class_shares) or blocks.measure_class_shares()
            self._class_weights = find_class_weights(params.class_weight, self.classes, shares)
            # Balanced weights must last, or each day's rows would lean the probabilities anew.
            if params.class_weight == "balanced" and all(shares):
                self._class_shares = list(shares)

    @property
    def searches_encoding(self) -> bool:
        return isinstance(self.encoder, Encoder)

    def draw_sample(self, device: str) -> Sample:
        shared = self._seed, self.loss.n_scores, device
        if not isinstance(self.encoder, Encoder):
            data, eval_set = self.encode()
            return EncodedSample(data, eval_set, self.get_timeline(), *shared)
        rows = self.n_rows, self._read_in_order, self._read_valid, self.get_timeline
        return TableSample(self.encoder, *rows, self._weigh, self._train.budget, *shared)

    def get_timeline(self) -> Timeline | None:
        if isinstance(self.encoder, FieldMap):
            return self._matrix_timeline
        return self.order.get_timeline() if self.order else None

    def place_all_rows(self) -> Timeline | None:
        """Make a timeline that has the copies too, unless the order is a guess."""
        if self.order is None or self.order.is_guess:
            return None
        if self.order.time is None:
            originals = self.copies.originals if self.copies else None
            return Timeline.of(self._n_rows_with_copies, originals, self._train.budget)
        order = replace(self.order, n_rows=self._n_rows_with_copies)
        deque(order.note_times(read_blocks(self._train, self.classes)), maxlen=0)
        return order.get_timeline()

    def find_new_values(self, data: RowSource) -> NewValues | None:
        if not (isinstance(encoder := self.encoder, Encoder) and self.order):
            return None
        min_count = encoder.params.choose_min_count(self.n_rows)
        find = partial(NewValues.of, encoder, data, self.order.get_timeline().positions, min_count)
        if self._call.earlier is None:
            return find()
        # Only values that these rows have made frequent can have looked ahead.
        has_grown = encoder.n_rows_since_growth == 0 or self._is_resumed_update
        return find().for_update(encoder, data, min_count) if has_grown and min_count > 1 else None

    def refit_encoder(self, params: Params) -> None:
        """It reads the rows only for what has changed."""
        if not isinstance(old := self.encoder, Encoder):
            return
        new = Encoder(**params.pick((*ENCODER_PARAMS, "n_jobs")))
        sizes = [
            (p.choose_min_count(self.n_rows), p.choose_n_coarse_bins(self.n_rows))
            for p in (old.params, new.params)
        ]
        if sizes[0] == sizes[1]:
            old.joined_names, old.params = new.joined_names, new.params
            self._finish_encoder(old)
            return
        with warnings.catch_warnings(action="ignore"):  # The first fit has given them.
            new.fit_columns(self._blocks, self._train.budget)
        self._finish_encoder(new)

    def _finish_encoder(self, encoder: Encoder) -> None:
        """Choose among the fields of its columns, and fit its joins and crosses on them."""
        self.encoder = encoder
        encoder.drop_fields(self.order.passing if self.order else ())
        rows = encoder.encode_columns(self._read_originals())  # It is lazy.
        encoder.fit_combinations(rows, self.n_rows, self._train.budget)

    def _find_update_order(self, earlier: Pipeline) -> TableOrder | None:
        """An update goes by the model's column of times if it reads that, and else by its rows."""
        given = self._call.params.time_name
        if (name := (earlier.time or NO_TIME) if given == "auto" else given) == NO_TIME:
            return None
        column = earlier.encoder and earlier.encoder.columns.get(name)
        time = EventTime(name, column) if column and not column.is_optional else None
        return TableOrder(self.n_rows, self._train.budget, time)

    @cached_property
    def _matrix_timeline(self) -> Timeline | None:
        return find_encoded_timeline(self.encode()[0], self._call.params.time_name)

    def encode(self) -> tuple[RowSource, RowSource | None]:
        forget_after = self._call.params.forget_after
        if forget_after and isinstance(self.encoder, Encoder) and not self._call.earlier:
            rows = read_blocks(self._train, self.classes), self._n_rows_with_copies
            timeline = self.place_all_rows() if self.order and self.order.time else None
            ranks = timeline.positions.argsort(kind="stable").argsort() if timeline else None
            self.encoder, _ = forget(self.encoder, *rows, forget_after, ranks)
        blocks = self.encoder.transform_blocks(
            self._read_in_order(), Masking(self.n_rows, self._seed)
        )
        data = _collect(map(self._weigh, blocks), self._train)
        if self._valid is None:
            return data, None
        blocks = self.encoder.transform_blocks(read_blocks(self._valid, self.classes))
        return data, _collect(map(self._weigh, blocks), self._valid)

    def score_with(self, earlier: Pipeline) -> Iterator[tuple[Dataset, Array]] | None:
        if earlier.encoder is None:
            return None
        blocks = earlier.encoder.encode_blocks(self._read_originals())
        return ((self._weigh(block), earlier.model.raw(block)) for block in blocks)

    def warn_of_faults(self, data: RowSource) -> None:
        if isinstance(self.encoder, Encoder):
            old = self._call.earlier and self._call.earlier.encoder
            if names := [
                name for name in self.encoder.columns if not old or name not in old.columns
            ]:
                self.encoder.warn_of_faults(data, names)

    def make_pipeline(self, model: FFM, trial_encoder: Encoder | None = None) -> Pipeline:
        encoder = trial_encoder or self.encoder
        params, earlier = self._call.params, self._call.earlier
        return Pipeline(
            model,
            encoder if isinstance(encoder, Encoder) else None,
            encoder if isinstance(encoder, FieldMap) else None,
            self.classes,
            earlier.label if earlier else self._train.label,
            params,
            self._class_shares,
            self._train.weight or (earlier.weight if earlier else None),
            self._text_format,
            offset=get_offset_column(self._train) or (earlier.offset if earlier else None),
            time=earlier.time if earlier else self.order.name if self.order else None,
        )

    def _read_originals(self) -> Iterator[TableBlock]:
        return self._blocks.merge(self.copies) or read_blocks(self._train, self.classes)

    def _read_in_order(self) -> Iterator[TableBlock]:
        """`_read_originals`, for a pass that also notes their times."""
        blocks = self._read_originals()
        return self.order.note_times(blocks) if self.order else blocks

    def _weigh(self, data: Dataset) -> Dataset:
        return weigh_classes(data, self._class_weights) if self._class_weights else data


def _collect(blocks: Iterator[Dataset], samples: Samples) -> RowSource:
    """On disk if they exceed their budget."""
    if isinstance(samples, LabelledRows):  # They lie in memory already, perhaps a GPU's.
        (data,) = blocks
        return data
    return collect(blocks, samples.budget)


def _read_format_2_run(call: FitCall) -> Attachment | None:
    """That of an unfinished checkpoint of release 0.2.0, whose encoder no fit would make again."""
    saved = read_checkpoint(call.checkpoint.path) if call.checkpoint else None
    if not (saved and saved.checkpoint) or saved.has_checksum:
        return None
    return None if saved.checkpoint.header["has_ended"] else saved.copy_attachment()


def _open_blocks(train: Samples, call: FitCall, saved_classes: Any) -> TrainingBlocks:
    if saved_classes:
        return TrainingBlocks(train, call.loss, tuple(saved_classes))
    if call.earlier:
        return TrainingBlocks(train, call.loss, call.earlier.classes)
    if call.classes:
        return TrainingBlocks(train, call.loss, order_classes(call.classes, call.params.pos_label))
    if not call.loss.is_classification:
        return TrainingBlocks(train, call.loss, None)
    finder = ClassFinder(call.params.pos_label, _why_only_two(call))
    return TrainingBlocks(train, call.loss, None, finder)


def _why_only_two(call: FitCall) -> str | None:
    if call.params.pos_label is not None:
        return "pos_label (--positive) is for two classes, so drop it if there are more"
    if call.params.negative_sampling_rate != 1:
        return "negative_sampling_rate is for two classes, so drop it if there are more"
    return call.why_only_two


def _check_classes(classes: Classes | None, call: FitCall) -> None:
    """A correction for sampling has the wrong sign unless the positive class is the event."""
    params, earlier = call.params, call.earlier
    if classes is None:
        return
    if len(classes) > 2:
        if cause := _why_only_two(call):
            raise SettingError(f"There are {len(classes)} classes; {cause}.")
        return
    negative, positive = classes
    if params.pos_label is not None:
        if order_classes(classes, params.pos_label) != classes:
            raise SettingError(
                f"pos_label is {negative!r}, but the model was made with {positive!r}; "
                "set it back, or call fit to start afresh."
            )
        return
    old_rate = earlier.params.negative_sampling_rate if earlier else 1
    is_new_rate = params.negative_sampling_rate not in (1, old_rate)
    if is_new_rate and not names_the_event(negative, positive):
        raise SettingError(
            f"negative_sampling_rate is set, but it is unclear which of {negative!r} and "
            f"{positive!r} is the negative class; name the other with pos_label or --positive."
        )

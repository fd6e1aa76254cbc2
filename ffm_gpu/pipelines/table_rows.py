"""A fit's raw rows: find their classes, their encoder and their order in time; encode them."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ffm_gpu.data.budget import Budget
from ffm_gpu.data.copies import Copies
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource, allocate
from ffm_gpu.data.files import TextFormat
from ffm_gpu.data.timeline import (
    N_HEAD_ROWS,
    NO_TIME,
    ROWS,
    Timeline,
    are_ordered,
)
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.event_time import EventTime
from ffm_gpu.encoding.fields import Masking
from ffm_gpu.encoding.forgetting import forget
from ffm_gpu.encoding.growing import grow
from ffm_gpu.encoding.new_values import NewValues
from ffm_gpu.encoding.passes import TableBlock, merge_copies
from ffm_gpu.encoding.sparse import FieldMap
from ffm_gpu.errors import SettingError
from ffm_gpu.estimator_params import ENCODER_PARAMS, Params
from ffm_gpu.losses import LOGISTIC, SoftmaxLoss
from ffm_gpu.model import FFM
from ffm_gpu.params import is_auto
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.labels import (
    Classes,
    ClassFinder,
    find_class_weights,
    names_the_event,
    order_classes,
    weigh_classes,
)
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.pipelines.source import Source
from ffm_gpu.search.samples import Sample
from ffm_gpu.search.table_sample import TableSample
from ffm_gpu.training.growth import Renumbering, has_grown_for
from ffm_gpu.training.label_check import Measures, check_update
from ffm_gpu.training.targets import add_up_classes

ReadBlocks = Callable[[], Iterator[TableBlock]]


class TrainingBlocks:
    """A fit's rows and what their labels tell: the classes, the loss and the classes' weights.

    Iterating is the first pass, in which an encoder learns too. Until it has ended, the classes may
    be unknown, and the blocks then have provisional labels. Call `finish` after it.
    """

    def __init__(self, train: Source, valid: Source | None, call: FitCall) -> None:
        if earlier := call.earlier:
            train, valid = train.with_defaults(earlier), valid and valid.with_defaults(earlier)
        self.train, self.valid, self._call, self.loss = train, valid, call, call.loss
        self.classes, self._finder = earlier.classes if earlier else None, None
        if call.classes and not earlier:
            self.classes = order_classes(call.classes, call.params.pos_label)
        elif call.loss.is_classification and not earlier:
            self._finder = ClassFinder(call.params.pos_label, _why_only_two(call))
        self._class_weights, self._class_shares = list[float](), list[float]()

    def __iter__(self) -> Iterator[TableBlock]:
        self._label_total = self._weight_total = 0.0
        for block, labels in self.train.split():
            finder, weights = self._finder, block.weights
            if finder:
                numbers = finder.add(labels, block.table)
            else:
                numbers = labels.read_for(self.classes, self.loss)
            if self.loss.is_classification:
                self._label_total += (numbers if weights is None else numbers * weights).sum()
                self._weight_total += len(numbers) if weights is None else weights.sum()
            has_several = finder.has_several if finder else len(self.classes or ()) > 2
            yield block._replace(labels=numbers, has_class_numbers=has_several)
        if self._finder:
            self.classes = self._finder.finish()

    def finish(self, encoder: Encoder | FieldMap) -> None:
        """Settle the loss and the classes' weights, and tell the validation files what to hold."""
        params, earlier, classes = self._call.params, self._call.earlier, self.classes
        _check_classes(classes, self._call)
        if classes:
            self.loss = SoftmaxLoss(len(classes)) if len(classes) > 2 else LOGISTIC
        if self.valid:
            self.valid.expect(encoder, self._text_format, self.valid.weight)
        if classes and params.class_weight is not None:
            shares = (earlier and earlier.class_shares) or self._measure_class_shares(classes)
            self._class_weights = find_class_weights(params.class_weight, classes, shares)
            # Balanced weights must last, or each day's rows would lean the probabilities anew.
            if params.class_weight == "balanced" and all(shares):
                self._class_shares = list(shares)

    def read(self, copies: Copies | None = None) -> Iterator[TableBlock]:
        """Give the training rows with their final labels, and with any `copies` merged."""
        blocks = self.train.read(self.classes)
        if copies is None:
            return blocks
        finder = self._finder
        translate = finder.translate if finder and not finder.has_several else np.asarray
        return (b._replace(labels=translate(b.labels)) for b in merge_copies(blocks, copies))

    def weigh(self, data: Dataset) -> Dataset:
        return weigh_classes(data, self._class_weights) if self._class_weights else data

    def encode(
        self,
        encoder: Encoder | FieldMap,
        blocks: Iterator[TableBlock],
        masking: Masking | None = None,
    ) -> tuple[RowSource, RowSource | None]:
        """Encode these training `blocks`, and then the validation rows."""
        data = self.train.collect(map(self.weigh, encoder.transform_blocks(blocks, masking)))
        if self.valid is None:
            return data, None
        encoded = encoder.transform_blocks(self.valid.read(self.classes))
        return data, self.valid.collect(map(self.weigh, encoded))

    def make_field_map(self) -> FieldMap | None:
        """Give the fields of a sparse matrix's columns, or None for tables."""
        params, earlier, rows = self._call.params, self._call.earlier, self.train.first
        fields = params.fields
        if fields is None and not params.field_aware and hasattr(rows, "tocsr"):
            fields = [0] * rows.shape[-1]
        if earlier and earlier.field_map:
            return earlier.field_map.widen(fields)
        return None if fields is None else FieldMap(fields)

    def make_pipeline(
        self, model: FFM, encoder: Encoder | FieldMap, time: str | None = None
    ) -> Pipeline:
        """Make the pipeline of these rows. An update keeps what it does not name anew."""
        train, earlier = self.train, self._call.earlier
        offset = train.offset if isinstance(train.offset, str) else None
        return Pipeline(
            model,
            encoder if isinstance(encoder, Encoder) else None,
            encoder if isinstance(encoder, FieldMap) else None,
            self.classes,
            earlier.label if earlier else train.label,
            self._call.params,
            self._class_shares,
            train.weight or (earlier.weight if earlier else None),
            self._text_format,
            offset=offset or (earlier.offset if earlier else None),
            time=earlier.time if earlier else time,
        )

    @property
    def _text_format(self) -> TextFormat:
        earlier = self._call.earlier
        return self.train.text_format or (earlier.text_format if earlier else TextFormat())

    def _measure_class_shares(self, classes: Classes) -> list[float]:
        """Measure each class's share of the weight. Several classes take a pass of their own."""
        if len(classes) > 2:
            totals = add_up_classes(self.read(), len(classes))
            return list(totals / (totals.sum() or 1))
        mean = float(self._label_total / (self._weight_total or 1))
        share = float(self._finder.translate(mean)) if self._finder else mean
        return [1 - share, share]


class TableRows:
    """A fit's tables, with the encoder that a first pass over them has fitted or grown."""

    growth: Renumbering | bool = False  # of an earlier model
    _is_resumed_update = False

    def __init__(self, blocks: TrainingBlocks, call: FitCall, seed: int) -> None:
        params, earlier, budget = call.params, call.earlier, blocks.train.budget
        self._blocks, self._call, self._seed, self._budget = blocks, call, seed, budget
        if earlier and earlier.encoder:
            not_inputs = earlier.label, earlier.weight, earlier.offset
            self.encoder, fitted, renumbering = grow(
                earlier.encoder, blocks, budget, bool(params.forget_after), params.roles, not_inputs
            )
            self.growth = renumbering or False
            if has_grown_for(earlier.model.state, call.checkpoint):
                self.encoder, self.growth, self._is_resumed_update = earlier.encoder, False, True
        else:
            self.encoder = Encoder(**params.pick((*ENCODER_PARAMS, "n_jobs")))
            fitted = self.encoder.fit_columns(blocks, budget, bool(call.default_epochs))
        self.n_rows, self.copies = fitted.n_originals, fitted.copies
        self._n_rows_with_copies = fitted.n_rows
        blocks.finish(self.encoder)
        self.loss, self.classes = blocks.loss, blocks.classes

        self._read_originals = partial(blocks.read, self.copies)
        self._read_valid = partial(blocks.valid.read, self.classes) if blocks.valid else None
        if earlier:
            self._order = self._find_update_order(earlier)
        else:
            rows = self.n_rows, self._read_originals, self._read_valid
            self._order = TableOrder.find(params.time_name, self.encoder, *rows, budget)
            self._finish_encoder(self.encoder)
        if self._order:
            self._order.n_jobs = self.encoder.n_jobs

    def draw_sample(self, device: str) -> Sample:
        rows = self.n_rows, self._read_in_order, self._read_valid, self.get_timeline
        shared = self._budget, self._seed, self.loss.n_scores, device
        return TableSample(self.encoder, *rows, self._blocks.weigh, *shared)

    def get_timeline(self) -> Timeline | None:
        """Give the order of the training rows in time, if any. Call it after a pass over them."""
        return self._order.get_timeline() if self._order else None

    def place_all_rows(self) -> Timeline | None:
        """Make a timeline that has the copies too, unless the order is a guess."""
        if self._order is None or self._order.is_guess:
            return None
        if self._order.time is None:
            originals = self.copies.originals if self.copies else None
            return Timeline.of(self._n_rows_with_copies, originals, self._budget)
        order = replace(self._order, n_rows=self._n_rows_with_copies)
        deque(order.note_times(self._blocks.read()), maxlen=0)
        return order.get_timeline()

    def refit_encoder(self, params: Params) -> None:
        """Fit the encoder as if `params` had been given at first. It reads only what it must."""
        old, new = self.encoder, Encoder(**params.pick((*ENCODER_PARAMS, "n_jobs")))
        sizes = [
            (p.choose_min_count(self.n_rows), p.choose_n_coarse_bins(self.n_rows))
            for p in (old.params, new.params)
        ]
        if sizes[0] == sizes[1]:
            is_same = old.joined_names == new.joined_names and not old.crosses
            old.joined_names, old.params = new.joined_names, new.params
            if not is_same or new.params.n_crosses:
                self._finish_encoder(old)
            return
        with warnings.catch_warnings(action="ignore"):  # The first fit has given them.
            new.fit_columns(self._blocks, self._budget)
        self._finish_encoder(new)

    def encode(self) -> tuple[RowSource, RowSource | None]:
        """Give the training and the validation rows as a model takes them."""
        call = self._call
        if call.params.forget_after and (self.growth or not call.earlier):
            self._forget(call.params.forget_after)
        masking = Masking(self.n_rows, self._seed)
        data, eval_set = self._blocks.encode(self.encoder, self._read_in_order(), masking)

        # Name the columns that are likely to be there by mistake, once there are enough rows.
        old = call.earlier and call.earlier.encoder
        names = [name for name in self.encoder.columns if not old or name not in old.columns]
        if names and (call.earlier or not call.default_epochs):
            self.encoder.warn_of_faults(data, names)
        return data, eval_set

    def check_update(self) -> Measures | None:
        """Score an update's rows as the earlier pipeline sees them, and refuse broken labels."""
        if not ((earlier := self._call.earlier) and earlier.encoder):
            return None
        blocks = earlier.encoder.encode_blocks(self._read_originals())
        scored = ((self._blocks.weigh(block), earlier.model.raw(block)) for block in blocks)
        return check_update(earlier.model.state, scored, self._call.check_labels, earlier.classes)

    def find_new_values(self, data: RowSource) -> NewValues | None:
        """Find when each value of the encoded rows became known, if they have an order."""
        if (timeline := self.get_timeline()) is None:
            return None
        encoder, min_count = self.encoder, self.encoder.params.choose_min_count(self.n_rows)
        find = partial(NewValues.of, encoder, data, timeline.positions, min_count)
        if self._call.earlier is None:
            return find()
        # Only values that these rows have made frequent can have looked ahead.
        has_grown = encoder.n_rows_since_growth == 0 or self._is_resumed_update
        return find().for_update(encoder, data, min_count) if has_grown and min_count > 1 else None

    def make_pipeline(self, model: FFM, trial_encoder: Encoder | None = None) -> Pipeline:
        time = self._order.name if self._order else None
        return self._blocks.make_pipeline(model, trial_encoder or self.encoder, time)

    def _forget(self, forget_after: int) -> None:
        """Drop the values that the latest rows lack."""
        rows = self._blocks.read(), self._n_rows_with_copies
        timeline = self.place_all_rows() if self._order and self._order.time else None
        ranks = timeline.positions.argsort(kind="stable").argsort() if timeline else None
        self.encoder, kept = forget(self.encoder, *rows, forget_after, ranks)
        if isinstance(self.growth, Renumbering):
            self.growth = self.growth.keep(kept)

    def _finish_encoder(self, encoder: Encoder) -> None:
        """Choose among the fields of its columns, and fit its joins and crosses on them."""
        self.encoder = encoder
        encoder.drop_fields(self._order.passing if self._order else ())
        rows = encoder.encode_columns(self._read_originals())  # It is lazy.
        encoder.fit_combinations(rows, self.n_rows, self._budget)

    def _find_update_order(self, earlier: Pipeline) -> "TableOrder | None":
        """Order an update by the model's column of times if it reads that, and else by its rows."""
        given = self._call.params.time_name
        if (name := (earlier.time or NO_TIME) if given == "auto" else given) == NO_TIME:
            return None
        column = earlier.encoder and earlier.encoder.columns.get(name)
        time = EventTime(name, column) if column and not column.is_optional else None
        return TableOrder(self.n_rows, self._budget, time)

    def _read_in_order(self) -> Iterator[TableBlock]:
        """Give the rows without copies, in a pass that also notes their times."""
        blocks = self._read_originals()
        return self._order.note_times(blocks) if self._order else blocks


@dataclass
class TableOrder:
    """What orders the rows of a table: a column of times, or else the rows' own order."""

    n_rows: int
    budget: Budget
    time: EventTime | None = None
    is_guess: bool = False
    passing: Sequence[str] = ()  # the fields that cannot apply to later rows
    n_jobs: int | None = 1
    _timeline: Timeline | None = field(default=None, init=False)

    @classmethod
    def find(
        cls,
        given: str,
        encoder: Encoder,
        n_rows: int,
        read_train: ReadBlocks,
        read_valid: ReadBlocks | None,
        budget: Budget,
    ) -> "TableOrder | None":
        """Follow the parameter `time`. An `eval_set` that is not later asks for no order."""
        if given == NO_TIME:
            return None
        head = _read_head(encoder, read_train)
        times = EventTime.find_all(encoder, head[0].table)
        if given == ROWS:
            return cls(n_rows, budget, passing=_list_passing_fields(times, encoder))
        if not is_auto(given):
            named = EventTime.named(given, encoder, read_train, budget)
            times = [named, *times] if named.name in (each.name for each in times) else [named]
        elif (
            times
            and read_valid
            and not times[0].is_later_in(_read_head(encoder, read_valid)[0].table)
        ):
            return None
        if times:
            return cls(n_rows, budget, times[0], passing=_list_passing_fields(times, encoder))
        is_ordered = are_ordered(encoder.encode_columns(head))
        return cls(n_rows, budget, is_guess=True) if is_ordered else None

    @property
    def name(self) -> str:
        """The value of the parameter `time` that gives this order."""
        return self.time.name if self.time else ROWS

    def note_times(self, blocks: Iterable[TableBlock]) -> Iterator[TableBlock]:
        """Pass on all rows. The first whole pass makes the timeline, which so needs no other."""
        if self._timeline or self.time is None:
            yield from blocks
            return
        times, start = allocate(self.n_rows, np.float64, self.budget), 0
        for block in blocks:
            own = times[start : (start := start + block.table.n_rows)]
            own[:] = self.time.read(block.table)[: len(own)]  # The encoder refuses further rows.
            yield block
        self._timeline = Timeline.of(
            self.n_rows, times, self.budget, self.time.name, n_jobs=self.n_jobs
        )

    def get_timeline(self) -> Timeline:
        """Give each row's place in time. Call it after a pass through `note_times`."""
        if self.time is None and self._timeline is None:
            self._timeline = Timeline.of(
                self.n_rows, None, self.budget, is_guess=self.is_guess, n_jobs=self.n_jobs
            )
        assert self._timeline is not None
        return self._timeline


def _list_passing_fields(times: list[EventTime], encoder: Encoder) -> list[str]:
    """List the fields that cannot apply to later rows, less those that were given a role."""
    fields = (name for time in times for name in time.list_passing_fields())
    return [name for name in fields if name not in encoder.roles]


def _read_head(encoder: Encoder, read_blocks: ReadBlocks) -> list[TableBlock]:
    """Give the first rows, with the encoder's names for their columns."""
    head, n_left = [], N_HEAD_ROWS
    for block in read_blocks():
        table = encoder.match(block.table)
        head.append(block._replace(table=table).head(n_left))
        if (n_left := n_left - table.n_rows) <= 0:
            break
    return head


def _why_only_two(call: FitCall) -> str | None:
    if call.params.pos_label is not None:
        return "pos_label (--positive) is for two classes, so drop it if there are more"
    if call.params.negative_sampling_rate != 1:
        return "negative_sampling_rate is for two classes, so drop it if there are more"
    return call.why_only_two


def _check_classes(classes: Classes | None, call: FitCall) -> None:
    """Refuse parameters that do not suit the classes.

    A correction for sampling has the wrong sign unless the positive class is the event.
    """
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

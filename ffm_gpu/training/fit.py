"""One fit from start to end. `fit` is the place to start reading."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from threading import Event
from typing import NamedTuple

from ffm_gpu.backends.base import Backend, Weights, copy_table
from ffm_gpu.backends.classes import list_records
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.timeline import HeldOut
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import DataError
from ffm_gpu.losses import ScaledLoss
from ffm_gpu.metrics import EvalMetric, Metric
from ffm_gpu.params import Settings, Stopping
from ffm_gpu.scoring.datasets import check_offset, score_block
from ffm_gpu.state import State, check_memory
from ffm_gpu.training.callbacks import Callback, CallbackList, deferring_interrupts
from ffm_gpu.training.checkpoint import Checkpointer, CheckpointFile, Progress, name_refit_table
from ffm_gpu.training.growth import Growth, Renumbering, enlarge, has_grown_for, plan_growth
from ffm_gpu.training.label_check import Measures, check_update
from ffm_gpu.training.loaders import Loader
from ffm_gpu.training.loop import Trainer
from ffm_gpu.training.schedule import Schedule, Size, make_step_params, plan_schedule
from ffm_gpu.training.targets import Baseline, LabelStats, choose_scale
from ffm_gpu.training.training_data import TrainingData, warn_of_long_fields
from ffm_gpu.utils.arrays import Array

FEWEST_ROWS_TO_SPLIT = 50  # Of fewer, a tenth says nothing about when to stop.
_SURE_COUNT = 100  # Rows that should hold so many of a class do hold some.
_EPOCHS_WITHOUT_VALIDATION = 15  # libffm's default
_MOST_ROWS_TO_REFIT = 500_000  # Beyond it, a tenth more rows is not worth half as much time again.
_MODERATE = 1e3  # No sum of products of a few numbers this large overflows float32.


@dataclass(frozen=True)
class FitOptions:
    """All that a fit takes beside the model and the rows. `FFM.fit` documents most of it."""

    stopping: Stopping = field(default_factory=Stopping)
    callbacks: tuple[Callback, ...] = ()
    checkpoint: CheckpointFile | None = None
    grow: bool | Renumbering = False  # The model does this before it calls `fit`.
    settings: Settings | None = None  # in place of the model's, from this fit on
    eval_metric: EvalMetric = None
    has_encoder: bool = False  # It has merged copies of rows, and it forgets for the model.
    n_given_rows: int | None = None  # if that was more than `data` has, before copies were merged
    held_out: HeldOut | None = None  # the rows of `data` that `eval_set` was made from
    check_labels: bool | None = None  # of an update, whose rows are scored first; else None
    measures: Measures | None = None  # of an update whose caller has scored its rows
    interrupt: Event | None = None  # Setting it acts as Ctrl-C does.


class _Split(NamedTuple):
    """A fit's rows, by their use."""

    train: Loader
    n_epochs: int | None  # None to stop early
    valid: Loader | None = None
    validated_on: str | None = None
    latest: Loader | None = None  # the rows of `FitOptions.held_out`, as training takes them


def fit(
    state: State, backend: Backend, data: RowSource, eval_set: RowSource | None, options: FitOptions
) -> None:
    """Train the tables of `state` in place.

    All else that changes goes into a new `State`, which the callbacks get in `on_start`; that is
    how an `FFM` adopts it. Bad input is refused before then, and changes nothing.
    """
    # Check the rows, and find the state that the run starts from.
    state = replace(state, settings=options.settings or state.settings)
    metric = Metric.of(options.eval_metric, state.loss)
    train_data = TrainingData.of(data, state, backend)
    valid_data = None if eval_set is None else TrainingData.of(eval_set, state, backend, train_data)
    state.has_offset = _check_offsets(state, train_data, valid_data)
    initial, checkpointer = replace(state, origin=None), None
    if options.checkpoint:
        rows = train_data, valid_data
        stopping = asdict(options.stopping) | {"eval_metric": metric and metric.name}
        checkpointer = Checkpointer.open(options.checkpoint, state, backend, rows, stopping)
        initial = checkpointer.rewind(state)
    resumes = checkpointer is not None and checkpointer.saved is not None
    measures = options.measures
    if options.check_labels is not None and state.is_fitted and not resumes:
        scored = ((block, score_block(state, backend, block)) for block in train_data.rows.blocks())
        measures = check_update(state, scored, options.check_labels)
    baseline, rescales_weights = Baseline.of(train_data.rows, train_data.labels, state.loss), False
    if not resumes:
        initial.scale, rescales_weights = choose_scale(
            initial, backend, train_data.rows, train_data.labels, baseline
        )
    if initial.settings.normalize and not initial.is_fitted:
        warn_of_long_fields(next(train_data.rows.blocks()))

    # Split the rows, and plan the epochs.
    split = _split(initial, backend, train_data, valid_data, options)
    train, n_epochs, valid, validated_on, latest = split
    patience = None if n_epochs else options.stopping.patience
    find_present = cache(partial(train.find_features, backend, initial.n_features))
    size = Size(
        data.n_rows,
        initial.weights.layout.n_fields,
        train.entries_per_row,
        baseline.relative_variance,
        baseline.loss / (initial.scale.unit or 1),
    )
    one_class = replace(initial, weights=replace(initial.weights, layout=initial.class_layout))
    schedule = plan_schedule(one_class, size, n_epochs, find_present)
    has_random_rows = valid is not None and valid_data is None
    refits = latest is not None or (has_random_rows and schedule.is_averaged)
    refits &= data.n_rows <= _MOST_ROWS_TO_REFIT
    n_copies = schedule.is_averaged + (patience is not None)  # the unaveraged and the best weights
    n_copies += refits * (1 + len(initial.optimizer.state_names))
    trainer = _make_trainer(initial, backend, train_data, schedule, n_copies)
    present = None if initial.is_fitted else find_present()

    # From here on the weights change.
    with deferring_interrupts(interrupt := options.interrupt or Event()):
        progress = Progress()
        if checkpointer and resumes:
            progress = checkpointer.restore(initial, backend)
        else:
            if rescales_weights:
                initial.scale.convert(initial.weights, state.scale)
            if refits:  # It will start from these tables again.
                tables = initial.weights.tables.items()
                progress.tables = {
                    name_refit_table(name): copy_table(backend, t) for name, t in tables
                }
            _initialize(initial, backend, baseline, present)

        # `trainer` keeps the initial state, for the refit. `run` trains the model's new one.
        is_counted = resumes and state.origin is not None
        state = replace(initial, is_fitted=True)
        state.record_rows(options.n_given_rows or data.n_rows, is_counted)
        state.training_info["validated_on"] = validated_on
        state.training_info |= dict(zip(Measures._fields, measures or (None, None), strict=True))
        state.n_epochs += len(progress.history)
        state.record_history(progress.history, progress.best_epoch)
        callback = CallbackList(*options.callbacks)
        trainer = replace(trainer, metric=metric, interrupt=interrupt)
        run = replace(
            trainer, state=state, progress=progress, callback=callback, checkpointer=checkpointer
        )
        try:
            callback.on_start(state, n_epochs and n_epochs * len(train))
            callback.on_rows(len(train) * len(progress.history) + progress.n_rows)
            if not (checkpointer and checkpointer.has_ended):
                is_complete = run.fit(
                    train, valid, n_epochs or options.stopping.max_epochs, patience
                )
                if is_complete and refits:
                    state.weights = _refit(trainer, train_data, baseline, progress)
                elif is_complete and latest is not None:
                    _train_on_latest(replace(trainer, state=replace(state)), latest, progress)
                if checkpointer:
                    checkpointer.save(state, progress, has_ended=True)
            state.origin = None
        finally:
            callback.on_end()


def grow_state(state: State, backend: Backend, data: RowSource, options: FitOptions) -> State:
    """Give the state that a fit on `data` starts from: a copy, if features come or go."""
    state, growth = plan_tables(state, data, backend.n_threads, options)
    if growth is None:
        return state
    check_memory(backend, growth.layout, len(state.weights.tables), "The grown model")
    return replace(state, weights=enlarge(state, backend, growth), vocabulary=growth.vocabulary)


def plan_tables(
    state: State, data: RowSource, n_threads: int, options: FitOptions
) -> tuple[State, Growth | None]:
    """Give the state to start from, and how its tables must grow, or None if they can stay.

    A new feature starts at random, as in a new model. One of an encoder starts as its parent, or
    else at zero. Either way its optimiser state is new.
    """
    forget_after = (
        None if options.has_encoder else (options.settings or state.settings).forget_after
    )
    known = state.vocabulary
    if known and known.last_rows is not None and not forget_after:
        state = replace(state, vocabulary=Vocabulary(known.fields, known.features))
    if not (options.grow or forget_after) or has_grown_for(state, options.checkpoint):
        return state, None
    renumbering = options.grow if isinstance(options.grow, Renumbering) else None
    growth = plan_growth(state, data, n_threads, renumbering, forget_after)
    if state.n_scores > 1:
        growth = growth.for_classes(state.n_scores)
    if growth.kept is None and growth.layout == state.weights.layout.whole:
        return replace(state, vocabulary=growth.vocabulary), None
    return state, growth


def take_step(state: State, backend: Backend, data: Dataset) -> float:
    """One step on all of `data`, with its weights as they are. Returns the mean loss before it."""
    train_data = TrainingData(data, LabelStats.of(data, state.loss), weight_unit=1.0)
    has_offset = _check_offsets(state, train_data, None)
    train = train_data.prepare(data, state, backend, trains=True)
    params = replace(make_step_params(state.settings, len(train)), batch_size=len(train))
    loss = _make_trainer(state, backend, train_data, Schedule(params), n_copies=0).step(train)
    state.is_fitted, state.origin, state.has_offset = True, None, has_offset
    return loss * state.scale.loss_unit


def _check_offsets(state: State, train: TrainingData, valid: TrainingData | None) -> bool:
    """Whether the model has an offset from now on."""
    has_offset = state.has_offset or train.labels.has_offset
    for data in filter(None, (train, valid)):
        if has_offset != data.labels.has_offset or (has_offset and state.n_scores > 1):
            check_offset(replace(state, has_offset=has_offset), next(data.rows.blocks()))
            raise DataError("eval_set has an offset, but the training rows do not; give both one.")
    return has_offset


def _split(
    state: State,
    backend: Backend,
    train_data: TrainingData,
    valid_data: TrainingData | None,
    options: FitOptions,
) -> _Split:
    """Load the rows to train on and any to validate on."""
    stopping, n_epochs = options.stopping, options.stopping.n_epochs
    if valid_data:
        valid = valid_data.load(state, backend, trains=False)
        if options.held_out:
            train, latest = train_data.split_at(state, backend, options.held_out.mask)
            return _Split(train, None, valid, options.held_out.description, latest)
        return _Split(train_data.load(state, backend, trains=True), n_epochs, valid, "eval_set")
    if n_epochs is None:
        if train_data.rows.n_rows >= FEWEST_ROWS_TO_SPLIT:
            train, held = train_data.split(
                state, backend, stopping.held_out, not options.has_encoder
            )
            if not _lacks_a_class(held, train_data.labels, state, backend):
                return _Split(train, None, held, f"a random {stopping.held_out:.0%} of the rows")
        n_epochs = min(_EPOCHS_WITHOUT_VALIDATION, stopping.max_epochs)
    return _Split(train_data.load(state, backend, trains=True), n_epochs)


def _lacks_a_class(held: Loader, labels: LabelStats, state: State, backend: Backend) -> bool:
    """Tell whether the held-out rows lack a class, and so would reward never predicting it."""
    n_expected = len(held) * min(labels.mean, 1 - labels.mean)
    if not state.loss.is_classification or not 0 < n_expected < _SURE_COUNT:
        return False
    parts = [part.targets.labels[part.order] for part in held.buffers(backend, None)]
    own = backend.xp.concatenate(parts)
    return bool(own.max() == 0 or own.min() == 1)


def _make_trainer(
    state: State, backend: Backend, data: TrainingData, schedule: Schedule, n_copies: int
) -> Trainer:
    """Allocate the optimiser's state, if it fits beside `n_copies` more of the weights."""
    if (loss := state.backend_loss) is not schedule.base.loss:
        schedule = replace(schedule, base=replace(schedule.base, loss=loss))
    weights, params, labels = state.weights, schedule.base, data.labels
    missing = [name for name in params.optimizer.state_names if name not in weights.state]
    check_memory(backend, weights.layout, n_copies + len(missing), "Training, beside the model,")
    weights.state |= {name: backend.zeros(weights.layout.shape) for name in missing}

    # With bounded steps, on unit rows, and with every other number moderate, nothing can overflow.
    sizes = [params.learning_rate, params.l2, state.largest_given]
    sizes.append(labels.largest_weight / data.weight_unit)
    sizes.append(labels.reach(state.scale.offset) / state.scale.spread)
    sizes.append(math.inf if isinstance(loss, ScaledLoss) else 0)  # exp has no bound.
    is_safe = params.optimizer.is_adaptive and state.settings.normalize and max(sizes) <= _MODERATE
    return Trainer(backend, state, schedule, may_diverge=backend.agree(not is_safe))


def _initialize(state: State, backend: Backend, baseline: Baseline, present: Array | None) -> None:
    """Start a new model at the base rate, and let no absent feature keep its random vectors.

    `present` says which features occur. It is None for a trained model, which is left as it is.
    """
    if present is None:
        return
    weights = state.weights
    weights.table[list_records(backend.xp.flatnonzero(~present), state.n_scores)] = 0
    if state.settings.linear:  # That of regression lies in its scale.
        bias = baseline.bias if state.loss.is_classification else 0.0
        weights.layout.bias(weights.table)[...] = bias


def _refit(first: Trainer, data: TrainingData, baseline: Baseline, progress: Progress) -> Weights:
    """Repeat the epochs that early stopping kept, from the same start, with the held-out rows too.

    `first` has the state as it was before the run. These epochs are neither reported nor saved.
    """
    backend, old = first.backend, first.state.weights
    tables = {name: progress.tables[name_refit_table(name)] for name in old.tables}
    state = replace(first.state, weights=Weights.of(old.layout, tables))
    train = data.load(state, backend, trains=True)
    present = None if state.is_fitted else train.find_features(backend, state.n_features)
    _initialize(state, backend, baseline, present)
    trainer = replace(first, state=state, repeats=progress.history)
    trainer.fit(train, None, progress.best_epoch, patience=None)
    return state.weights


def _train_on_latest(trainer: Trainer, latest: Loader, progress: Progress) -> None:
    """Go on from the best epoch with one more, on the rows that were held out.

    Like a refit, it is neither reported nor saved.
    """
    schedule = Schedule(trainer.schedule.get_params(progress.best_epoch + 1))
    replace(trainer, schedule=schedule, progress=Progress()).fit(latest, None, 1, patience=None)

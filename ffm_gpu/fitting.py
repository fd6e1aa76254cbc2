"""What comes before the epoch loop: checks, the held-out share, and an untouched model's start."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ffm_gpu.arrays import Array
from ffm_gpu.backends.contract import Backend
from ffm_gpu.backends.counter import Purpose, derive_key
from ffm_gpu.course import Course, plan_count, plan_early_stop
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import SettingError
from ffm_gpu.inputs import prepare_rows
from ffm_gpu.objective import Scale, base_logit, check_labels
from ffm_gpu.rows import Rows
from ffm_gpu.settings import check_integer, check_number
from ffm_gpu.state import State, check_memory
from ffm_gpu.training import Epoch, Split, Trainer, copy_table

_FEWEST_ROWS_TO_SPLIT = 50
_EPOCHS_WITHOUT_VALIDATION = 15
_MOST_ROWS_TO_REFIT = 500_000  # Beyond it, a tenth more rows is not worth half as much time again.
_MODERATE = 1e3


@dataclass(frozen=True)
class Schedule:
    """When training ends. `FFM.fit` documents the fields."""

    n_epochs: int | None
    max_epochs: int
    patience: int
    held_out: float

    def __post_init__(self) -> None:
        if self.n_epochs is not None:
            check_integer("n_epochs", self.n_epochs)
        check_integer("max_epochs", self.max_epochs)
        check_integer("patience", self.patience)
        if check_number("held_out", self.held_out) > 0.5:
            raise SettingError(f"held_out is {self.held_out!r}; use a share of at most 0.5.")


def take_step(state: State, backend: Backend, data: Dataset) -> float:
    """One step on all of `data`. Returns the mean loss before it."""
    labels, weights = check_labels(data, state.settings.loss, backend)
    targets = state.scale.targets(labels, weights, backend)
    train = Split(_prepare_training_rows(state, backend, data), targets)
    rule = replace(state.settings.rule(len(train)), batch_size=len(train))
    loss = _make_trainer(state, backend, train, Course(rule), n_copies=0).step(train)
    state.untouched = False
    return loss * state.scale.spread**2


def fit(
    state: State,
    backend: Backend,
    data: Dataset,
    eval_set: Dataset | None,
    schedule: Schedule,
    report: Callable[[Epoch, int], object],
    verbose: bool,
) -> None:
    """Train until `schedule` ends, and `report` each epoch with the number of the best so far."""
    settings = state.settings
    labels, weights = check_labels(data, settings.loss, backend, mean_weight_one=True)
    scale = state.scale
    if state.untouched and settings.loss == "squared":
        scale = Scale.of(labels, weights, centre=settings.linear)
    rows = _prepare_training_rows(state, backend, data)
    whole = Split(rows, scale.targets(labels, weights, backend))
    train, valid = whole, None

    n_epochs = schedule.n_epochs
    if eval_set is not None:
        columns = check_labels(eval_set, settings.loss, backend, mean_weight_one=True)
        valid = Split(prepare_rows(state, backend, eval_set), scale.targets(*columns, backend))
    elif n_epochs is None and len(train) >= _FEWEST_ROWS_TO_SPLIT:
        n_held_out = math.ceil(schedule.held_out * len(train))
        train, valid = train.hold_out(n_held_out, backend, state.seed)
    elif n_epochs is None:
        n_epochs = min(_EPOCHS_WITHOUT_VALIDATION, schedule.max_epochs)
    patience = None if n_epochs else schedule.patience
    present = _find_features(state, backend, train) if state.untouched else None
    course = _plan_course(state, backend, train, n_epochs, present)
    n_copies = course.is_averaged + (patience is not None)
    trainer = _make_trainer(state, backend, train, course, n_copies)

    # Nothing above has changed the model, so bad input leaves it as it was.
    second_start = None
    if train is not whole and course.is_averaged and len(whole) <= _MOST_ROWS_TO_REFIT:
        second_start = state.with_tables(partial(copy_table, backend))
    if state.untouched:
        state.scale, state.untouched = scale, False
        _start_from_data(state, backend, train, present)
    keys = _derive_order_keys(state, n_epochs or schedule.max_epochs)
    with _progress_bar(verbose, len(train) * n_epochs if n_epochs else None) as (advance, show):

        def end_epoch(epoch: Epoch, best_number: int) -> None:
            state.n_epochs += 1
            epoch = epoch.scaled(scale.spread**2)
            show(epoch)
            report(epoch, best_number)

        best_number = trainer.fit(train, valid, keys, patience, end_epoch, advance)
    if second_start:
        _refit(second_start, trainer, whole, best_number)
        state.weights = second_start.weights


def _refit(state: State, trainer: Trainer, whole: Split, n_epochs: int) -> None:
    """Repeat the epochs that early stopping kept, now with the held-out rows among them."""
    backend = trainer.backend
    if state.untouched:
        _start_from_data(state, backend, whole, _find_features(state, backend, whole))
    trainer = replace(trainer, weights=state.weights)
    trainer.fit(whole, None, _derive_order_keys(state, n_epochs), patience=None)


def _derive_order_keys(state: State, n_epochs: int) -> Iterator[int]:
    epochs = range(state.n_epochs, state.n_epochs + n_epochs)
    return (derive_key(state.seed, Purpose.ORDER, epoch) for epoch in epochs)


def _plan_course(
    state: State, backend: Backend, train: Split, n_epochs: int | None, present: Array | None
) -> Course:
    """`present` is the result of `_find_features`, where it is at hand."""
    settings, layout = state.settings, state.weights.layout
    rule = settings.rule(len(train))
    if not settings.is_automatic:
        is_free = settings.optimizer == "adagrad" and settings.batch_size == "auto"
        return Course(rule, warms_up=is_free and state.untouched)
    n_entries = max(1, train.rows.features.size)
    if n_epochs is None:
        course = plan_early_stop(rule, layout, len(train), state.untouched)
    else:
        present = _find_features(state, backend, train) if present is None else present
        per_feature = n_entries / max(1, int(present.sum()))
        course = plan_count(rule, layout, len(train), state.untouched, n_epochs, per_feature)
    if settings.normalize:
        return course
    return course.for_row_length(math.sqrt(n_entries / len(train.rows)))  # if values are near 1


def _prepare_training_rows(state: State, backend: Backend, data: Dataset) -> Rows:
    rows = prepare_rows(state, backend, data)
    return rows.with_repeats() if state.settings.optimizer == "sgd" else rows


def _find_features(state: State, backend: Backend, train: Split) -> Array:
    """Whether each feature occurs in `train`."""
    members = backend.xp.arange(len(train)) if train.members is None else train.members
    return backend.find_features(train.rows, members, state.weights.layout.n_features)


def _start_from_data(state: State, backend: Backend, train: Split, present: Array) -> None:
    """Start at the base rate, and let no random vector of an absent feature enter a score."""
    layout, table = state.weights.layout, state.weights.table
    table[backend.xp.flatnonzero(~present)] = 0
    if state.settings.linear and state.settings.loss == "logistic":
        layout.bias(table)[...] = base_logit(train.targets.labels, train.targets.weights)


def _make_trainer(
    state: State, backend: Backend, train: Split, course: Course, n_copies: int
) -> Trainer:
    """Allocate the optimiser's state, if it fits beside `n_copies` more of the weights."""
    weights, rule, sample_weights = state.weights, course.base, train.targets.weights
    needs_squares = rule.optimizer == "adagrad" and weights.squares is None
    check_memory(backend, weights.layout, n_copies + needs_squares, "Training, beside the model,")
    if needs_squares:
        weights.squares = backend.zeros(weights.layout.shape)

    # AdaGrad moves a weight by at most the rate in a step. On unit rows, and with every other
    # number moderate, nothing can then overflow.
    sizes = [rule.learning_rate, rule.l2, state.largest_given]
    if rule.loss == "squared":
        sizes.append(float(abs(train.targets.labels).max()))
    if sample_weights is not None:
        sizes.append(float(sample_weights.max()))
    is_safe = rule.optimizer == "adagrad" and state.settings.normalize and max(sizes) <= _MODERATE
    return Trainer(backend, weights, course, may_diverge=not is_safe)


@contextmanager
def _progress_bar(
    visible: bool, n_rows: int | None
) -> Iterator[tuple[Callable[[int], object], Callable[[Epoch], object]]]:
    """Give one function to call with each count of rows done, and one for each epoch."""
    if not visible:
        yield lambda n_done: None, lambda epoch: None
        return
    from tqdm.auto import tqdm  # Its import takes as long as a small fit.

    with tqdm(total=n_rows, unit=" rows", unit_scale=True) as bar:
        yield bar.update, lambda epoch: bar.set_postfix_str(str(epoch))

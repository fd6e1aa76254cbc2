"""What comes before the epoch loop: checks, the held-out share, and an untouched model's start."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ffm_gpu.backends.contract import Backend, Rule
from ffm_gpu.backends.counter import Purpose, derive_key
from ffm_gpu.dataset import Dataset
from ffm_gpu.errors import SettingError
from ffm_gpu.inputs import prepare_rows
from ffm_gpu.objective import Scale, base_logit, check_labels
from ffm_gpu.rows import Rows
from ffm_gpu.settings import check_integer, check_number
from ffm_gpu.state import State, check_memory
from ffm_gpu.training import Epoch, Split, Trainer

_FEWEST_ROWS_TO_SPLIT = 50
_EPOCHS_WITHOUT_VALIDATION = 15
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
    loss = _make_trainer(state, backend, train, rule, n_copies=0).step(train)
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
    train, valid = Split(rows, scale.targets(labels, weights, backend)), None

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
    rule = settings.rule(len(train), n_epochs)
    trainer = _make_trainer(state, backend, train, rule, n_copies=0 if n_epochs else 1)

    # Nothing above has changed the model, so bad input leaves it as it was.
    if state.untouched:
        state.scale, state.untouched = scale, False
        _start_from_data(state, backend, train)
    epochs = range(state.n_epochs, state.n_epochs + (n_epochs or schedule.max_epochs))
    keys = (derive_key(state.seed, Purpose.ORDER, epoch) for epoch in epochs)
    with _progress_bar(verbose, len(train) * n_epochs if n_epochs else None) as (advance, show):

        def end_epoch(epoch: Epoch, best_number: int) -> None:
            state.n_epochs += 1
            epoch = epoch.scaled(scale.spread**2)
            show(epoch)
            report(epoch, best_number)

        trainer.fit(train, valid, keys, patience, end_epoch, advance)


def _prepare_training_rows(state: State, backend: Backend, data: Dataset) -> Rows:
    rows = prepare_rows(state, backend, data)
    return rows.with_repeats() if state.settings.optimizer == "sgd" else rows


def _start_from_data(state: State, backend: Backend, train: Split) -> None:
    """Start at the base rate, and let no random vector of an absent feature enter a score."""
    xp, layout, table = backend.xp, state.weights.layout, state.weights.table
    members = xp.arange(len(train)) if train.members is None else train.members
    table[xp.flatnonzero(~backend.find_features(train.rows, members, layout.n_features))] = 0
    if state.settings.linear and state.settings.loss == "logistic":
        layout.bias(table)[...] = base_logit(train.targets.labels, train.targets.weights)


def _make_trainer(
    state: State, backend: Backend, train: Split, rule: Rule, n_copies: int
) -> Trainer:
    """Allocate the optimiser's state, if it fits beside `n_copies` more of the weights."""
    weights, sample_weights = state.weights, train.targets.weights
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
    return Trainer(backend, weights, rule, may_diverge=not is_safe)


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

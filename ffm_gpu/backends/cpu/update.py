"""Update one record from its summed gradient. Oracle: `reference.apply_gradient`."""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE, Layout, Rule
from ffm_gpu.backends.cpu.native import Floats, Single, compiled
from ffm_gpu.backends.cpu.simd import inverse_sqrt, load, store
from ffm_gpu.backends.cpu.views import Model, get_record


class Step(NamedTuple):
    """A `Rule`."""

    is_logistic: bool
    is_adagrad: bool
    is_linear: bool
    batch_size: int
    learning_rate: Single
    l2: Single
    floors: Floats  # a record


def view_step(rule: Rule, layout: Layout) -> Step:
    floors = np.full(layout.width, rule.factor_floor, dtype=np.float32)
    floors[layout.tail :] = rule.linear_floor
    switches = rule.loss == "logistic", rule.optimizer == "adagrad", rule.linear
    return Step(*switches, rule.batch_size, rule.learning_rate, rule.l2, floors)


@compiled
def update_record(model: Model, feature: int, slot: Floats, step: Step) -> None:
    record = get_record(model, feature)
    if step.is_adagrad:
        _adagrad(record, model.squares + feature * model.width, slot, model.width, step)
    else:
        n_rows, slot[model.tail + 1] = slot[model.tail + 1], 0
        _descend(record, slot, model.width, step.learning_rate / n_rows)


@compiled
def _adagrad(record: Floats, squares: Floats, slot: Floats, width: int, step: Step) -> None:
    """`squares += g * g; weight -= learning_rate * g / sqrt(floor + squares)`."""
    for column in range(0, width, LINE):
        gradient = load(slot + column, LINE)
        summed = load(squares + column, LINE) + gradient * gradient
        store(squares + column, summed)
        rates = inverse_sqrt(summed + load(step.floors + column, LINE)) * step.learning_rate
        store(record + column, load(record + column, LINE) - gradient * rates)


@compiled
def _descend(record: Floats, slot: Floats, width: int, rate: Single) -> None:
    """`weight -= rate * g`."""
    for column in range(0, width, LINE):
        store(record + column, load(record + column, LINE) - load(slot + column, LINE) * rate)

"""Update one record from its summed gradient. Oracle: `reference.apply_gradient`."""

from typing import NamedTuple

import numpy as np

from ffm_gpu.backends.contract import LINE, Layout, Rule
from ffm_gpu.backends.cpu.native import Floats, Single, compiled
from ffm_gpu.backends.cpu.simd import Vector, inverse_sqrt, load, store
from ffm_gpu.backends.cpu.slots import pop_run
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


def view_step(rule: Rule, layout: Layout, n_rows: int) -> Step:
    floors = np.full(layout.width, rule.factor_floor, dtype=np.float32)
    floors[layout.tail :] = rule.linear_floor
    switches = rule.loss == "logistic", rule.optimizer == "adagrad", rule.linear
    return Step(*switches, min(rule.batch_size, n_rows), rule.learning_rate, rule.l2, floors)


@compiled
def update_record(model: Model, feature: int, slot: Floats, mask: int, step: Step) -> None:
    """Apply the parts of `slot` that are in `mask`."""
    record, squares = get_record(model, feature), model.squares + feature * model.width
    rate = step.learning_rate
    if not step.is_adagrad:
        rate /= slot[model.tail + 1]
        slot[model.tail + 1] = 0
    while mask:
        start, stop, mask = pop_run(mask, model.width)
        for column in range(start, stop, LINE):
            move = load(slot + column, LINE)
            if step.is_adagrad:
                move = _adapt(move, squares + column, step.floors + column)
            store(record + column, load(record + column, LINE) - move * rate)


@compiled
def _adapt(gradient: Vector, squares: Floats, floors: Floats) -> Vector:
    """AdaGrad: add `g * g` to `squares`, and give `g / sqrt(floors + squares)`."""
    summed = load(squares, LINE) + gradient * gradient
    store(squares, summed)
    return gradient * inverse_sqrt(summed + load(floors, LINE))

"""The device memory that a training step works in. `kernels/step.cuh` explains its parts."""

from typing import Any

import numpy as np

from ffm_gpu.backends.base import QUAD, Layout, StepParams, Targets, Weights
from ffm_gpu.backends.cuda.kernels import Tuning, count_quads, pack
from ffm_gpu.backends.rows import Rows
from ffm_gpu.losses import LOGISTIC, SQUARED
from ffm_gpu.utils.arrays import Array

FUSED_LOSSES = LOGISTIC.kernel_code, SQUARED.kernel_code
"""Those that `gradient.cu` tells apart, by `Step.squared_loss`."""

_FEWEST_HOT_USES = 32


def count_slots(layout: Layout, rows: Rows, n_batch_rows: int) -> int:
    """The most features that one batch can use twice."""
    n_entries = min(n_batch_rows * rows.max_entries, rows.features.size)
    return max(1, min(layout.n_features, n_entries // 2))


class Workspace:
    """The device memory that a training step works in.

    Every step leaves it cleared, so one serves all steps that need no more slots.
    """

    def __init__(
        self,
        xp: Any,
        layout: Layout,
        n_slots: int,
        n_blocks: int,
        deterministic: bool,
        tuning: Tuning,
    ) -> None:
        self.layout, self.n_slots, self._sample_rows = layout, n_slots, tuning.sample_rows
        sum_type = np.dtype(np.float64 if deterministic else np.float32)
        width = QUAD * count_quads(layout)
        hot_feature_bytes = tuning.hot_copies * width * sum_type.itemsize
        self._max_hot = tuning.hot_bytes // hot_feature_bytes
        n_copies = self._max_hot * tuning.hot_copies
        self._slots = xp.zeros((n_slots + n_copies, width), dtype=sum_type)
        self._owners = xp.empty(n_slots, dtype=np.int32)
        self._claims = xp.zeros((layout.n_features, 4), dtype=np.int32)
        self._counters = xp.zeros(3, dtype=np.int32)
        self._candidates = xp.zeros(layout.n_fields, dtype=np.uint64)
        self._partials = xp.empty((n_blocks, 2), dtype=np.float64)
        self._unread_loss = xp.zeros((), dtype=np.float64)

    def pack_step(
        self, weights: Weights, rows: Rows, targets: Targets, params: StepParams, loss: Array | None
    ) -> Array:
        """The `Step` of `step.cuh`."""
        # Copies go to whichever features get there first. Ids are skewed, so with this many uses
        # there are enough for all that do, and the hottest cannot miss out.
        n_sampled = min(params.batch_size, self._sample_rows) * rows.features.size // len(rows)
        hot_uses = max(_FEWEST_HOT_USES, n_sampled // (3 * self._max_hot + 1))
        first, second, third = weights.list_state(params.optimizer)
        more = {"l1": np.float32(params.l1), "second_state": second, "third_state": third}
        return pack(
            labels=targets.labels,
            sample_weights=targets.weights,
            repeats=rows.repeats,
            table=weights.table,
            accumulator=first,
            claims=self._claims,
            owners=self._owners,
            slots=self._slots,
            counters=self._counters,
            candidates=self._candidates,
            partials=self._partials,
            loss=self._unread_loss if loss is None else loss,
            n_features=np.int32(self.layout.n_features),
            first_copy=np.int32(self.n_slots),
            max_hot=np.int32(self._max_hot),
            hot_uses=np.int32(hot_uses),
            learning_rate=np.float32(params.learning_rate),
            l2=np.float32(params.l2),
            factor_accumulator=np.float32(params.factor_accumulator),
            linear_accumulator=np.float32(params.linear_accumulator),
            squared_loss=np.bool_(params.loss.kernel_code == SQUARED.kernel_code),
            linear=np.bool_(params.linear),
            **({} if second is None else more),
        )

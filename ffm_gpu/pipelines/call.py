"""What a caller tells `fit_pipeline` beside the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ffm_gpu.estimator_params import Params
from ffm_gpu.losses import Loss
from ffm_gpu.model import FFM
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.search.trials import Trial
from ffm_gpu.training.checkpoint import CheckpointFile

if TYPE_CHECKING:
    from ffm_gpu.pipelines.labels import Classes


class Hooks(NamedTuple):
    """How an estimator, a command or Dask follows a fit, and where Dask puts its models."""

    on_start: Callable[[Pipeline], object] = lambda pipeline: None  # once all input is checked
    on_undo: Callable[[], object] = lambda: None  # See `Callback.on_undo`.
    on_trial: Callable[[Trial], object] = lambda trial: None
    on_interrupt: Callable[[Pipeline], object] = lambda pipeline: None  # gets a search's best
    make_model: Callable[..., FFM] = FFM.for_data
    trial_device: str | None = None  # if not that of the parameters


@dataclass(frozen=True)
class FitCall:
    """The arguments of one call of `fit` or `partial_fit`."""

    params: Params
    loss: Loss
    earlier: Pipeline | None = None  # to train on from
    default_epochs: int | None = None  # where `params` have no count; None stops early
    check_labels: bool = True  # against the predictions of any earlier model
    classes: "Classes | None" = None  # for a first call whose rows may lack one
    why_only_two: str | None = None  # See `ClassFinder`.
    checkpoint: CheckpointFile | None = None
    hooks: Hooks = Hooks()  # noqa: RUF009

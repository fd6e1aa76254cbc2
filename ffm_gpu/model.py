"""The model class, whose weights stay on their device."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self
from weakref import ref

import numpy as np

from ffm_gpu import pickles
from ffm_gpu.backends import choose_device, open_backend
from ffm_gpu.backends.base import Backend, Layout, Weights
from ffm_gpu.backends.work import count_row_work
from ffm_gpu.data.dataset import Dataset, check_dataset, check_encoder
from ffm_gpu.data.disk_cache import RowSource, count_entries, slice_if_needed
from ffm_gpu.data.files import Data, open_rows, scan_blocks
from ffm_gpu.data.vocabulary import Vocabulary
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.formats import model_file
from ffm_gpu.formats.tensors import LazyTensor
from ffm_gpu.losses import LossName, SoftmaxLoss
from ffm_gpu.metrics import EvalMetric
from ffm_gpu.optimizers import OptimizerName
from ffm_gpu.params import (
    DEFAULT_N_FACTORS,
    MAX_FEATURES,
    Settings,
    Stopping,
    check_integer,
    choose_seed,
)
from ffm_gpu.scoring.catalogues import Catalogues
from ffm_gpu.scoring.datasets import score_block
from ffm_gpu.state import Epoch, State, check_memory
from ffm_gpu.training import growth
from ffm_gpu.training.callbacks import EpochFunction, OnStart, make_callbacks
from ffm_gpu.training.checkpoint import make_checkpoint_file
from ffm_gpu.training.fit import FitOptions, fit, grow_state, take_step
from ffm_gpu.training.targets import count_classes
from ffm_gpu.utils.arrays import Array, move, namespace, on_gpu
from ffm_gpu.utils.atomic import PathLike
from ffm_gpu.utils.hashing import Purpose, derive_key
from ffm_gpu.utils.threads import count_threads

if TYPE_CHECKING:
    from ffm_gpu.scoring.ranking import Ranking

_LIKELY_EPOCHS = 10  # of a fit that stops early


class DeviceOptions(NamedTuple):
    """The arguments of `open_backend`."""

    device: str
    n_jobs: int | None
    deterministic: bool


class FFM:
    """A Field-aware Factorization Machine.

    For a row whose entry `a` has the field `f_a`, the feature `j_a` and the value `x_a`,

        raw = bias + sum_a w[j_a] x_a + sum_{a<b} <V[j_a, f_b], V[j_b, f_a]> x_a x_b

    Parameters
    ----------
    n_fields, n_features : int
        Ids run from 0 to these, exclusive; any other is an error. `FFM.for_data` finds the sizes.
    n_factors : int, default=4
        Length of each latent vector. Memory and time grow in proportion.
    learning_rate : float or "auto", default="auto"
        "auto" is 0.1 for SGD. For AdaGrad it suits the rows and the epochs, and also averages
        small models; see docs/training.md. A number for AdaGrad is on libffm's scale.
    l2 : float or "auto", default="auto"
        Penalty on each use of a weight. Raise it if validation loss turns up after one epoch.
        "auto" suits the rows under AdaGrad's automatic rate, and is otherwise 2e-5.
    optimizer : {"adagrad", "sgd", "ftrl", "adam"}, default="adagrad"
        "ftrl" is AdaGrad with `l1`. docs/models.md says when to choose which.
    normalize : bool, default=True
        Scale each row to unit length.
    linear : bool, default=True
        False drops the bias and the linear weights, which leaves libffm's model.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" grows with the data, up to 65,536; a GPU needs thousands.
    device : {"auto", "cuda", "cuda:N", "cpu", "reference"}, default="auto"
        "auto" takes a GPU that works and has room, or else the CPU. With `for_data` it stays on the
        CPU until a fit is large enough to gain. "reference" is the slow float64 oracle.
    n_jobs : int, optional
        CPU threads; all cores by default.
    random_state : int, optional
        Fixes the start values and the order of rows, alike on every device.
    loss : {"logistic", "softmax", "squared", "poisson", "tweedie"}, default="logistic"
        For two classes, several classes, any number, counts, or amounts that are often 0. The
        regression losses are half the squared error or the deviance. See docs/models.md.
    n_classes : int, optional
        For the softmax loss, up to 100. Labels are then 0, 1, 2, ..., and scores have a column for
        each class. `FFM.for_data` finds it. Memory and time grow in proportion.
    tweedie_power : float, default=1.5
        Between 1, where the Tweedie loss is Poisson's, and 2, where only relative errors count.
    deterministic : bool, default=False
        Makes GPU runs with one seed agree bit for bit, at some cost in speed. CPU runs always do.
    learning_rate_scale : float, default=1.0
        Multiplies the rate. With it, "auto" can be made faster or slower and keep its schedule.
    forget_after : int, optional
        A feature that has not occurred in the last so many training rows is dropped, and from
        then on ignored like any unknown id. Each fit then also adds the ids that are new, or have
        come back. Pass the rows in the order of time; a row counts once, whatever the epochs.
    l1 : float or "auto", default="auto"
        For "ftrl": a weight is exactly 0 until its summed gradient passes this. "auto" is mild.
    field_aware : bool, default=True
        False gives a plain factorization machine, with one vector for each feature, so that memory
        and time do not grow with the fields. It also reads libsvm text. See docs/models.md.

    Attributes
    ----------
    history : list of Epoch
        The losses and times of the last `fit`.
    best_epoch : int or None
        The epoch of the last `fit` whose weights the model holds.
    """

    __module__ = "ffm_gpu"  # The name that pickles hold.

    state: State
    backend: Backend
    device_options: DeviceOptions
    # What `rank` has prepared, with the state and the epoch that it holds for.
    _prepared: tuple[Catalogues, "ref[State]", int] | None = None

    def __init__(
        self,
        n_fields: int,
        n_features: int,
        n_factors: int = 4,
        learning_rate: float | Literal["auto"] = "auto",
        l2: float | Literal["auto"] = "auto",
        optimizer: OptimizerName = "adagrad",
        normalize: bool = True,
        linear: bool = True,
        batch_size: int | Literal["auto"] = "auto",
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: int | None = None,
        *,
        loss: LossName = "logistic",
        n_classes: int | None = None,
        tweedie_power: float = Settings.tweedie_power,
        deterministic: bool = False,
        learning_rate_scale: float = 1.0,
        forget_after: int | None = None,
        l1: float | Literal["auto"] = "auto",
        field_aware: bool = True,
    ) -> None:
        settings = Settings(
            learning_rate, l2, optimizer, loss, normalize, linear, batch_size, learning_rate_scale
        )
        settings = replace(settings, forget_after=forget_after, l1=l1, field_aware=field_aware)
        layout = Layout.checked(n_fields, n_features, n_factors, settings.field_aware)
        settings = replace(settings, tweedie_power=tweedie_power, n_classes=n_classes)
        if settings.n_classes:
            n_records = layout.n_features * settings.n_classes
            check_integer("n_features times n_classes", n_records, most=MAX_FEATURES)
            layout = replace(layout, n_features=n_records)
        elif loss == SoftmaxLoss.name:
            raise SettingError("loss is 'softmax', but n_classes is not set; pass their number.")
        seed = choose_seed(random_state)
        self.state = State(
            Weights(layout, None), settings, seed, is_seeded=random_state is not None
        )
        self.device_options = DeviceOptions(device, n_jobs, deterministic)
        self._create_weights()

    def _create_weights(self) -> None:
        options = self.device_options._replace(device=self._choose_device())
        self.backend = backend = open_backend(*options)
        weights, key = self.state.weights, derive_key(self.state.seed, Purpose.START)
        with backend.activate():
            check_memory(backend, weights.layout, 1, "The model")
            weights.table = backend.zeros(weights.layout.shape)
            backend.randomize(weights, key, *self.settings.start_range(self.n_factors))
            backend.synchronize()

    def _choose_device(self, work: float = math.inf, stops_early: bool = False) -> str:
        """Resolve "auto" for training, which keeps a copy of the best weights if it stops early."""
        n_tables = 1 + len(self.state.optimizer.state_names) + stops_early
        n_bytes = 4 * n_tables * math.prod(self.state.weights.layout.shape)
        return choose_device(self.device_options.device, work, n_bytes=n_bytes)

    def _move_to_gpu_if_faster(self, rows: RowSource, n_epochs: int | None) -> None:
        """Under "auto", leave the CPU for good once a fit is large enough."""
        if self.device_options.device == "auto" and self.backend.device == "cpu":
            work = _count_work(rows, self.state.weights.layout, self.state.n_scores, n_epochs)
            if self._choose_device(work, stops_early=n_epochs is None) != "cpu":
                place = partial(model_file.place_state, self.state)
                vars(self).update(vars(FFM.from_state(place, self.device_options)))

    @classmethod
    def for_data(cls, data: Data, **settings: Any) -> "FFM":
        """A model with room for exactly the ids in `data`, however large or scattered they are.

        It ignores entries with any other id. `settings` are the other parameters of `FFM`.
        """
        rows = open_rows(data, settings.get("n_jobs"), settings.get("field_aware", True))
        is_auto = settings.get("device", "auto") == "auto"
        return cls._for_rows(rows, settings, may_start_on_cpu=is_auto)

    @classmethod
    def _for_rows(
        cls, data: RowSource, settings: dict[str, Any], may_start_on_cpu: bool = False
    ) -> Self:
        vocabulary = Vocabulary.of_blocks(data.blocks(), count_threads(settings.get("n_jobs")))
        if len(vocabulary.features) == 0:
            missing = "entries" if data.n_rows else "rows"
            raise DataError(f"{data.source} has no {missing}; training needs at least one.")
        if settings.get("loss") == SoftmaxLoss.name and settings.get("n_classes") is None:
            settings = settings | {"n_classes": count_classes(data)}
        sizes = len(vocabulary.fields), len(vocabulary.features)
        if may_start_on_cpu:
            n_factors = settings.get("n_factors", DEFAULT_N_FACTORS)
            layout = Layout.checked(*sizes, n_factors, settings.get("field_aware", True))
            if choose_device("auto", _count_work(data, layout)) == "cpu":
                settings = settings | {"device": "cpu"}
        model = cls(*sizes, **settings)
        model.state.vocabulary = vocabulary
        if may_start_on_cpu:  # A later fit may be larger.
            model.device_options = model.device_options._replace(device="auto")
        return model

    @staticmethod
    def from_state(read: Callable[[Backend], State], options: DeviceOptions) -> "FFM":
        """The model whose state `read` puts on the backend that `options` name."""
        model = FFM.__new__(FFM)
        model.backend, model.device_options = open_backend(*options), options
        with model.backend.activate():
            model.state = read(model.backend)
            model.backend.synchronize()
        return model

    def require_weights(self) -> None:
        """Raise unless the tables are arrays at hand. On Dask workers, they are not."""
        if isinstance(self.state.weights.table, LazyTensor):
            raise TypeError(
                "The weights of this model lie on workers; of a ShardedFFM use the copy from its "
                "gather(), and of any other wait for ffm_gpu.dask.fit to end."
            )

    def __getstate__(self) -> dict[str, Any]:
        """The model file's content, on the host, and what a file does not keep."""
        self.require_weights()
        state, (header, tensors) = self.state, model_file.pack_state(self.state)
        with self.backend.activate():
            tensors = {name: move(tensor, np) for name, tensor in tensors.items()}
        device = self.device if self.backend.xp is np else "auto"  # It opens without a GPU too.
        return {
            "header": header,
            "tensors": tensors,
            "device_options": tuple(self.device_options._replace(device=device)),
            "is_fitted": state.is_fitted,
            "is_seeded": state.is_seeded,
            "largest_given": state.largest_given,
            "origin": state.origin and model_file.write_origin(state.origin),
            "history": [tuple(epoch) for epoch in state.history],
            "best_epoch": state.best_epoch,
            "encoder_id": state.encoder_id,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "header" not in pickled:
            pickled = pickles.upgrade_model(pickled)
        kept = ("is_fitted", "is_seeded", "largest_given", "best_epoch")
        state = replace(
            model_file.unpack_state(pickled["header"], pickled["tensors"]),
            history=[Epoch(*line) for line in pickled["history"]],
            origin=pickled["origin"] and model_file.read_origin(pickled["origin"]),
            encoder_id=pickled.get("encoder_id"),
            **{name: pickled[name] for name in kept},
        )
        options = DeviceOptions(*pickled["device_options"])
        vars(self).update(vars(FFM.from_state(partial(model_file.place_state, state), options)))

    def __repr__(self) -> str:
        sizes = f"n_fields={self.n_fields}, n_features={self.n_features}"
        kind = "" if self.settings.field_aware else ", field_aware=False"
        return f"FFM({sizes}, n_factors={self.n_factors}{kind}, device={self.device!r})"

    @property
    def n_fields(self) -> int:
        return self.state.weights.layout.n_fields

    @property
    def n_features(self) -> int:
        return self.state.n_features

    @property
    def n_factors(self) -> int:
        return self.state.weights.layout.n_factors

    @property
    def n_params(self) -> int:
        """The factors, plus the linear weights and the bias unless `linear` is False."""
        n_linear = 1 + self.n_features if self.settings.linear else 0
        n_vectors = self.n_features * self.state.weights.layout.group_size
        return self.state.n_scores * (n_linear + n_vectors * self.n_factors)

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def forget_after(self) -> int | None:
        """The count of rows after which an absent feature is dropped.

        It may be set on a trained model, whose features then all count as just seen.
        """
        return self.settings.forget_after

    @forget_after.setter
    def forget_after(self, n_rows: int | None) -> None:
        self.state.settings = replace(self.settings, forget_after=n_rows)

    @property
    def history(self) -> list[Epoch]:
        return self.state.history

    @property
    def best_epoch(self) -> int | None:
        return self.state.best_epoch

    @property
    def training_info(self) -> dict[str, Any]:
        """When, by which version and on how many rows it was last trained, and with what losses.

        It is saved with the model, beside any "metadata" that `save` was given.
        """
        return copy.deepcopy(self.state.training_info)

    @property
    def device(self) -> str:
        """Where the weights lie: "cuda:N", "cpu" or "reference"."""
        return self.backend.device

    def raw(self, data: Data, *, offset: Any = None) -> Array:
        """Each row's logit, regression value or log of the mean, as an array where `data` lies.

        It includes a Dataset's offset, or the `offset` that is given in its place.
        """
        return self._score(self._check_rows(data, offset), lambda raw: raw)

    def predict(self, data: Data, *, offset: Any = None) -> Array:
        """Like `raw`, but with probabilities in place of logits, and means in place of logs."""
        return self._score(self._check_rows(data, offset), self.state.loss.predict)

    def rank(
        self,
        context: Any,
        candidates: Any,
        top_k: int | None = None,
        *,
        offset: Any = None,
        label: int | None = None,
    ) -> "Ranking":
        """Predict for one context joined to each candidate, and give the best `top_k`.

        `context` is an id for each of the first fields, or a list of `(field, feature, value)`.
        `candidates` is a Dataset, or an array of ids for the fields after the context's last.
        Of several classes, `label` is the one whose probability counts.
        """
        from ffm_gpu.scoring.ranking import rank  # The CPU kernels are slow to import.

        self.require_weights()
        state, kept = self.state, self._prepared
        if kept is None or kept[1]() is not state or kept[2] != state.n_epochs:
            catalogues = Catalogues(state.weights.table.__getitem__)
            kept = self._prepared = catalogues, ref(state), state.n_epochs
        with self.backend.activate():
            return rank(state, self.backend, context, candidates, top_k, offset, label, kept[0])

    def train_step(self, data: Dataset) -> float:
        """Take one step on all these rows, and return their mean loss before it.

        It adds and drops no feature, but its rows count toward `forget_after`.
        """
        self.require_weights()
        with self.backend.activate():
            self._prepared = None
            loss = take_step(self.state, self.backend, check_dataset(self._check_rows(data)))
            growth.note_step(self.state, data)
            return loss

    def fit(
        self,
        data: Data,
        n_epochs: int | None = None,
        eval_set: Data | None = None,
        *,
        max_epochs: int = 100,
        patience: int = 2,
        held_out: float = 0.1,
        eval_metric: EvalMetric = None,
        verbose: bool = False,
        callbacks: Sequence[EpochFunction] | None = None,
        callback: EpochFunction | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float | None = None,
        grow: bool = False,
        check_labels: bool = True,
    ) -> float:
        """Train on from the current weights, and return the last epoch's mean loss.

        Parameters
        ----------
        data : Dataset, Files or paths
            Files of libffm text are streamed if they are too large to hold. A model that is
            trained on `data.with_offset(...)` needs an offset for all rows from then on.
        n_epochs : int, optional
            Run exactly this many epochs, on all rows. By default, training stops early and goes
            back to the weights that had the lowest validation loss.
        eval_set : Dataset, Files or paths, optional
            Rows to measure the validation loss on after each epoch.
        max_epochs, patience : int
            Early stopping ends after `max_epochs`, or `patience` epochs without a new best.
        held_out : float, default=0.1
            The share of `data` that early stopping sets aside if there is no `eval_set`.
            With the automatic rate, a small fit then repeats its kept epochs on all rows.
            Fewer than 50 rows are not split, and train for 15 epochs.
        eval_metric : {"log_loss", "auc", "rmse", "accuracy"} or callable, optional
            Stop early on this in place of the loss. `history` shows it as `valid_metric`.
            A function takes the labels and the predictions, as scikit-learn's metrics do.
        verbose : bool, default=False
            Show a progress bar.
        callbacks : list of callable, optional
            Each is called with an `Epoch` as it ends. One that returns True stops training.
        callback : callable, optional
            The short form of `callbacks=[callback]`.
        checkpoint : path, optional
            A file to save the run in as it goes. The same call resumes from it, and ends with the
            same weights as an unbroken run. `load` opens it as a model.
        checkpoint_every : float, optional
            Seconds between two checkpoints. By default, writing takes a twentieth of the time.
        grow : bool, default=False
            First make room for the fields and features that are new in `data`, and score its rows.
            `training_info` then has their "loss_before" and "ratio_before".
        check_labels : bool, default=True
            With `grow`, refuse labels that are far from all that the model predicts.

        Ctrl-C raises KeyboardInterrupt as usual, and leaves the best weights so far in the model.
        """
        stopping = Stopping(n_epochs, max_epochs, patience, held_out)
        reports = make_callbacks(callbacks, verbose)
        if callback is not None:
            reports += make_callbacks([callback], verbose=False)
        file = make_checkpoint_file(checkpoint, checkpoint_every)
        options = FitOptions(stopping, tuple(reports), file, grow, eval_metric=eval_metric)
        options = replace(options, check_labels=bool(check_labels) if grow else None)
        check_encoder(eval_set, self.state.encoder_id)
        self.run_fit(self._check_rows(data), eval_set, options)
        return self.history[-1].train_loss

    def run_fit(self, data: Data, eval_set: Data | None, options: FitOptions) -> None:
        """`fit`, for callers inside the package."""
        self.require_weights()
        reading = self.device_options.n_jobs, self.settings.field_aware
        train, valid = (
            open_rows(data, *reading),
            None if eval_set is None else open_rows(eval_set, *reading),
        )
        self._move_to_gpu_if_faster(train, options.stopping.n_epochs)
        adopt = OnStart(partial(setattr, self, "state"))
        options = replace(options, callbacks=(adopt, *options.callbacks))
        with self.backend.activate():
            state = grow_state(self.state, self.backend, train, options)
            try:
                fit(state, self.backend, train, valid, options)
            finally:
                self._prepared = None  # A callback may have ranked with other weights.
            self.backend.synchronize()

    def partial_fit(
        self, data: Data, n_epochs: int | None = 1, eval_set: Data | None = None, **options: Any
    ) -> float:
        """Grow the model by the fields and features that are new in `data`, and `fit` on it.

        The old weights and the optimiser's state stay, so growing changes no old row's score.
        Only `forget_after` takes features away. Labels that look broken are refused.
        `n_epochs=None` stops early, and `options` are the other parameters of `fit`.
        """
        return self.fit(data, n_epochs, eval_set, grow=True, **options)

    def get_weights(self) -> dict[str, Any]:
        """The float "bias", and NumPy copies of "linear" and "factors".

        Their shapes are (n_features,) and (n_features, n_fields, n_factors). Where the model is not
        `field_aware`, 1 takes the place of `n_fields`.
        Several classes add an axis after that of the features, and have a bias each.
        """
        self.require_weights()
        with self.backend.activate():
            return self.state.get_weights()

    def set_weights(self, bias: Any = None, linear: Any = None, factors: Any = None) -> None:
        """Replace any of the weights, shaped as `get_weights` gives them."""
        self.require_weights()
        parts = {"bias": bias, "linear": linear, "factors": factors}
        with self.backend.activate():
            given = {name: part for name, part in parts.items() if part is not None}
            self._prepared = None
            self.state.set_weights(given, self.backend)
            self.backend.synchronize()

    def save(
        self,
        path: PathLike,
        *,
        serving: model_file.Precision | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model and its optimiser state. A failed save leaves the old file whole.

        `serving="float32"` leaves the optimiser state out, and "float16" halves the factors too.
        `metadata` is added to that of the file's `training_info`; the model itself is unchanged.
        """
        with self.backend.activate():
            model_file.write_state(self.state.with_metadata(metadata), path, serving=serving)

    def _score(self, data: Data, finish: Callable[[Array], Array]) -> Array:
        """`finish` of each block's raw scores, where the block lies."""
        if isinstance(data, Dataset):
            blocks = slice_if_needed(data, self.backend).blocks()
        else:
            blocks = scan_blocks(data, self.device_options.n_jobs, self.settings.field_aware)
        parts = []
        for block in blocks:
            with self.backend.activate():
                scores = finish(score_block(self.state, self.backend, block))
                parts.append(move(scores, namespace(block.rows.features)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _check_rows(self, data: Data, offset: Any = None) -> Data:
        """The user's rows with any offset, unless another encoder than the model's made them."""
        check_encoder(data, self.state.encoder_id)
        return data if offset is None else check_dataset(data).with_offset(offset)


def _count_work(
    rows: RowSource, layout: Layout, n_scores: int = 1, n_epochs: int | None = None
) -> float:
    """Count the work of a fit. Rows that lie on a GPU count as endless, so that they stay there."""
    if isinstance(rows, Dataset) and on_gpu(rows.rows.features):
        return math.inf
    return (n_epochs or _LIKELY_EPOCHS) * count_row_work(count_entries(rows), layout, n_scores)

"""The model class, whose weights stay on their device."""

import secrets
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from ffm_gpu import fitting, growth
from ffm_gpu.arrays import Array, move, namespace
from ffm_gpu.backends import open_backend
from ffm_gpu.backends.contract import Backend, Loss, Optimizer, Weights
from ffm_gpu.backends.counter import Purpose, derive_key
from ffm_gpu.checkpoints import Checkpoint, as_checkpoint
from ffm_gpu.dataset import Dataset, check_dataset
from ffm_gpu.errors import DataError
from ffm_gpu.files import Data, open_source, scan_blocks
from ffm_gpu.formats.atomic import PathLike
from ffm_gpu.formats.model_file import Attachment, Precision, write_state
from ffm_gpu.inputs import prepare_rows, score_strays
from ffm_gpu.objective import sigmoid
from ffm_gpu.settings import Settings, check_integer, check_layout
from ffm_gpu.state import State, check_memory
from ffm_gpu.streaming import Source
from ffm_gpu.streaming.slices import slice_if_needed
from ffm_gpu.threads import count_threads
from ffm_gpu.training import Epoch
from ffm_gpu.vocabulary import Vocabulary
from ffm_gpu.watching import Watcher, showing_progress

if TYPE_CHECKING:
    from ffm_gpu.serving.ranking import Ranking


class Options(NamedTuple):
    device: str
    n_jobs: int | None
    deterministic: bool


_Options = Options  # Its name in pickled models.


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
        "auto" is 0.1 for SGD; for AdaGrad it suits the number of epochs that `fit` is given,
        and also adds a fading L2 and averages small models; see docs/training.md.
        A number for AdaGrad is on libffm's scale, and adds neither.
    l2 : float, default=2e-5
        Penalty on each use of a weight. Raise it if validation loss turns up after one epoch.
    optimizer : {"adagrad", "sgd"}, default="adagrad"
    normalize : bool, default=True
        Scale each row to unit length.
    linear : bool, default=True
        False drops the bias and the linear weights, which leaves libffm's model.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" grows with the data, up to 65,536; a GPU needs thousands.
    device : {"auto", "cuda", "cuda:N", "cpu", "reference"}, default="auto"
        "auto" takes a GPU that works, or else the CPU. "reference" is the slow float64 oracle.
    n_jobs : int, optional
        CPU threads; all cores by default.
    random_state : int, optional
        Fixes the start values and the order of rows, alike on every device.
    loss : {"logistic", "squared"}, default="logistic"
        For classes, or for regression. The squared loss is half the squared error.
    deterministic : bool, default=False
        Makes GPU runs with one seed agree bit for bit, at some cost in speed. CPU runs always do.

    Attributes
    ----------
    history : list of Epoch
        The losses and times of the last `fit`.
    best_epoch : int or None
        The epoch of the last `fit` whose weights the model holds.
    """

    _field_names: Sequence[Hashable] = ()  # the columns of a Dask DataFrame that it has learnt from

    def __init__(
        self,
        n_fields: int,
        n_features: int,
        n_factors: int = 4,
        learning_rate: float | Literal["auto"] = "auto",
        l2: float = 2e-5,
        optimizer: Optimizer = "adagrad",
        normalize: bool = True,
        linear: bool = True,
        batch_size: int | Literal["auto"] = "auto",
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: int | None = None,
        *,
        loss: Loss = "logistic",
        deterministic: bool = False,
    ) -> None:
        layout = check_layout(n_fields, n_features, n_factors)
        settings = Settings(learning_rate, l2, optimizer, loss, normalize, linear, batch_size)
        seed = secrets.randbits(63) if random_state is None else random_state
        seed = check_integer("random_state", seed, least=0)
        state = State(Weights(layout, None), settings, seed, is_seeded=random_state is not None)
        self._start(state, Options(device, n_jobs, deterministic))

    def _start(self, state: State, options: Options) -> None:
        """Give `state` its table of start values, and adopt it."""
        backend, weights = open_backend(*options), state.weights
        with backend.activate():
            check_memory(backend, weights.layout, 1, "The model")
            weights.table = backend.zeros(weights.layout.shape)
            key = derive_key(state.seed, Purpose.START)
            backend.randomize(weights, key, *state.settings.start_range(weights.layout.n_factors))
            backend.synchronize()
        self._adopt(state, backend, options)

    @classmethod
    def for_data(cls, data: Data, **settings: Any) -> "FFM":
        """A model with room for exactly the ids in `data`, however large or scattered they are.

        It ignores entries with any other id. `settings` are the other parameters of `FFM`.
        """
        return cls._for_source(open_source(data, settings.get("n_jobs")), settings)

    @classmethod
    def _for_source(cls, data: Source, settings: dict[str, Any]) -> Self:
        vocabulary = Vocabulary.of_blocks(data.blocks(), count_threads(settings.get("n_jobs")))
        if len(vocabulary.features) == 0:
            missing = "entries" if data.n_rows else "rows"
            raise DataError(f"{data.source} has no {missing}; training needs at least one.")
        model = cls(len(vocabulary.fields), len(vocabulary.features), **settings)
        model._state.vocabulary = vocabulary
        return model

    def _adopt(self, state: State, backend: Backend, options: Options) -> None:
        self._state, self._backend, self._options = state, backend, options
        self.history: list[Epoch] = []
        self.best_epoch: int | None = None

    def _require_weights(self) -> None:
        """Raise unless the tables are arrays at hand. Those of a `ShardedFFM` are not."""

    def __getstate__(self) -> dict[str, Any]:
        """Host copies only, so that a model from a GPU unpickles on a machine without one."""
        with self._backend.activate():
            state = self._state.with_tables(lambda table: move(table, np))
        device = "auto" if self._backend.xp is not np else self.device
        options = self._options._replace(device=device)
        return {**vars(self), "_state": state, "_backend": None, "_options": options}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._backend = backend = open_backend(*self._options)

        def place(source: Array) -> Array:
            table = backend.zeros(source.shape)
            table[...] = move(source, backend.xp)
            return table

        with backend.activate():
            self._state = self._state.with_tables(place)
            backend.synchronize()

    def __repr__(self) -> str:
        sizes = f"n_fields={self.n_fields}, n_features={self.n_features}"
        return f"FFM({sizes}, n_factors={self.n_factors}, device={self.device!r})"

    @property
    def n_fields(self) -> int:
        return self._state.weights.layout.n_fields

    @property
    def n_features(self) -> int:
        return self._state.weights.layout.n_features

    @property
    def n_factors(self) -> int:
        return self._state.weights.layout.n_factors

    @property
    def n_params(self) -> int:
        """The factors, plus the linear weights and the bias unless `linear` is False."""
        n_linear = 1 + self.n_features if self.settings.linear else 0
        return n_linear + self.n_features * self.n_fields * self.n_factors

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def device(self) -> str:
        """Where the weights lie: "cuda:N", "cpu" or "reference"."""
        return self._backend.device

    def raw(self, data: Data) -> Array:
        """Each row's logit or regression value, where `data` lies: a NumPy or a CuPy array."""
        return self._score(data, gives_probabilities=False)

    def predict(self, data: Data) -> Array:
        """Like `raw`, but with probabilities in place of logits."""
        return self._score(data, gives_probabilities=self.settings.loss == "logistic")

    def rank(self, context: Any, candidates: Any, top_k: int | None = None) -> "Ranking":
        """Predict for one context joined to each candidate, and give the best `top_k`.

        `context` is an id for each of the first fields, or a list of `(field, feature, value)`.
        `candidates` is a Dataset, or an array of ids for the fields after the context's last.
        """
        from ffm_gpu.serving.ranking import rank  # Numba is slow to import.

        with self._backend.activate():
            return rank(self._state, self._backend, context, candidates, top_k)

    def train_step(self, data: Dataset) -> float:
        """Take one step on all these rows, and return their mean loss before it."""
        with self._backend.activate():
            return fitting.take_step(self._state, self._backend, check_dataset(data))

    def fit(
        self,
        data: Data,
        n_epochs: int | None = None,
        eval_set: Data | None = None,
        *,
        max_epochs: int = 100,
        patience: int = 2,
        held_out: float = 0.1,
        verbose: bool = False,
        callback: Callable[[Epoch], object] | None = None,
        checkpoint: PathLike | Checkpoint | None = None,
        checkpoint_every: float | None = None,
        grow: bool | growth.Renumbering = False,
    ) -> float:
        """Train on from the current weights, and return the last epoch's mean loss.

        Parameters
        ----------
        data : Dataset, Files or paths
            Files of libffm text are streamed if they are too large to hold.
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
        verbose : bool, default=False
            Show a progress bar.
        callback : callable, optional
            Called with each `Epoch` as it ends.
        checkpoint : path, optional
            A file to save the run in as it goes. The same call resumes from it, and ends with the
            same weights as an unbroken run. `load` opens it as a model.
        checkpoint_every : float, optional
            Seconds between two checkpoints. By default, writing takes a twentieth of the time.
        grow : bool, default=False
            First make room for the fields and features that are new in `data`.

        Ctrl-C raises KeyboardInterrupt as usual, and leaves the best weights so far in the model.
        """
        schedule = fitting.Schedule(n_epochs, max_epochs, patience, held_out)
        checkpoint = as_checkpoint(checkpoint, checkpoint_every)
        self._fit(data, eval_set, schedule, checkpoint, callback, verbose, grow)
        return self.history[-1].train_loss

    def _fit(
        self,
        data: Data,
        eval_set: Data | None,
        schedule: fitting.Schedule,
        checkpoint: Checkpoint | None,
        callback: Callable[[Epoch], object] | None,
        verbose: bool,
        grow: bool | growth.Renumbering,
    ) -> None:
        train = open_source(data, self._options.n_jobs)
        valid = None if eval_set is None else open_source(eval_set, self._options.n_jobs)

        def record(history: list[Epoch], best_epoch: int) -> None:
            """Its first call comes once all input has passed its checks."""
            self._state, self.history, self.best_epoch = state, history, best_epoch or None

        silent = Watcher(record, callback) if callback else Watcher(record)
        n_rows = schedule.n_epochs and schedule.n_epochs * train.n_rows
        watching = showing_progress(silent, n_rows) if verbose else nullcontext(silent)
        with watching as watcher, self._backend.activate():
            state = growth.grow(self._state, self._backend, train, grow)
            fitting.fit(state, self._backend, train, valid, schedule, watcher, checkpoint)
            self._backend.synchronize()

    def partial_fit(
        self, data: Data, n_epochs: int | None = 1, eval_set: Data | None = None, **options: Any
    ) -> float:
        """Grow the model by the fields and features that are new in `data`, and `fit` on it.

        The old weights and the optimiser's state stay, so growing changes no old row's score.
        `n_epochs=None` stops early, and `options` are the other parameters of `fit`.
        """
        return self.fit(data, n_epochs, eval_set, grow=True, **options)

    def get_weights(self) -> dict[str, Any]:
        """The float "bias", and NumPy copies of "linear" and "factors".

        Their shapes are (n_features,) and (n_features, n_fields, n_factors).
        """
        with self._backend.activate():
            return self._state.get_weights()

    def set_weights(self, bias: Any = None, linear: Any = None, factors: Any = None) -> None:
        """Replace any of the weights, shaped as `get_weights` gives them."""
        parts = {"bias": bias, "linear": linear, "factors": factors}
        with self._backend.activate():
            given = {name: part for name, part in parts.items() if part is not None}
            self._state.set_weights(given, self._backend)
            self._backend.synchronize()

    def save(self, path: PathLike, *, serving: Precision | None = None) -> None:
        """Write the model and its optimiser state. A failed save leaves the old file whole.

        `serving="float32"` leaves the optimiser state out, and "float16" halves the factors too.
        """
        with self._backend.activate():
            write_state(self._state, path, serving=serving)

    def _score(self, data: Data, gives_probabilities: bool) -> Array:
        if isinstance(data, Dataset):
            blocks = slice_if_needed(data, self._backend).blocks()
        else:
            blocks = scan_blocks(data, self._options.n_jobs)
        state, backend = self._state, self._backend
        scores = [score_block(state, backend, block, gives_probabilities) for block in blocks]
        return scores[0] if len(scores) == 1 else np.concatenate(scores)


def score_block(state: State, backend: Backend, data: Dataset, gives_probabilities: bool) -> Array:
    """The scores of `data`, where it lies."""
    with backend.activate():
        rows = prepare_rows(state, backend, data)
        if len(rows) == 0:
            scores = backend.xp.empty(0, dtype=backend.dtype)
        else:
            scores = backend.score(state.weights, rows)
        if (strays := score_strays(state, backend, data)) is not None:
            scores = (scores + strays).astype(backend.dtype)
        if state.settings.loss == "squared":
            scores = state.scale.offset + state.scale.spread * scores.astype(float)
        scores = sigmoid(scores) if gives_probabilities else scores
        return move(scores, namespace(data.rows.features))


def read_model(
    read: Callable[[Backend], tuple[State, Attachment | None]],
    device: str,
    n_jobs: int | None,
    deterministic: bool,
) -> tuple[FFM, Attachment | None]:
    """The model that `read` puts on a backend, and whatever an estimator saved beside it."""
    options = Options(device, n_jobs, deterministic)
    backend = open_backend(*options)
    model = FFM.__new__(FFM)
    with backend.activate():
        state, attachment = read(backend)
        model._adopt(state, backend, options)
        backend.synchronize()
    return model, attachment

"""An FFM whose weights lie on the workers of a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Self, cast

import numpy as np
from distributed import Client

from ffm_gpu.backends import open_backend
from ffm_gpu.backends.base import Backend, Weights, copy_table
from ffm_gpu.backends.rows import PADDING, Rows
from ffm_gpu.dask import jobs
from ffm_gpu.dask.group import Handlers, WorkerGroup
from ffm_gpu.dask.partitions import FrameReader, Partitions, RowSender, is_frame
from ffm_gpu.dask.sharding import draw_weights, read_records, view_weights
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.errors import DataError, SettingError
from ffm_gpu.formats.model_file import place_state
from ffm_gpu.losses import SoftmaxLoss
from ffm_gpu.model import FFM
from ffm_gpu.state import State, check_memory
from ffm_gpu.training import growth
from ffm_gpu.training.callbacks import CallbackList
from ffm_gpu.training.fit import FitOptions, plan_tables
from ffm_gpu.utils.arrays import Array

_NUMBERS_PER_FETCH = 2**25
ONLY_TWO_CLASSES = "Dask takes only two classes, so train and score this model on one machine"


class ShardedFFM(FFM):
    """An `FFM` of which each of P workers holds about 1/P, and the client nothing.

    It has the parameters of `FFM`, where `device` and `n_jobs` are each worker's, and its `fit`,
    `partial_fit`, `predict`, `raw` and `save`. For anything else, `gather` it. The workers free
    their parts when it is closed or no longer referred to.

    Parameters
    ----------
    client : distributed.Client
    workers : list of str, optional
        The addresses of the workers to use; by default, all that run when it is first used.
    """

    # The tables of `state` are those that the workers start from until a fit has changed them, and
    # from then on views of the workers' own. It is changed in place, so that `mirroring` holds.

    def __init__(
        self, *sizes: Any, client: Client, workers: Sequence[str] | None = None, **settings: Any
    ) -> None:
        self._client, self._workers = client, workers
        super().__init__(*sizes, **settings)

    def _create_weights(self) -> None:
        self._attach(self.state, WorkerGroup(self._client, self._workers, self.device_options))

    def _attach(self, state: State, group: WorkerGroup) -> None:
        if state.n_scores > 1:
            raise SettingError(f"The model has {state.n_scores} classes; {ONLY_TWO_CLASSES}.")
        self.state, self.group, self.device_options = replace(state), group, group.options
        self.backend = _ClientBackend(group.options.device)
        if not state.is_fitted:
            self.state.weights = draw_weights(state, self.backend)

    @classmethod
    def on_group(cls, state: State, group: WorkerGroup) -> Self:
        """Copy a model of the client's to a group, which reads its tables at the first use."""
        model = cls.__new__(cls)
        model._attach(state, group)
        return model

    @classmethod
    def for_data(  # type: ignore[override]
        cls,
        data: Any,
        *,
        client: Client,
        label: str | None = None,
        weight: str | None = None,
        **settings: Any,
    ) -> Self:
        """Make a model as `FFM.for_data` does. Name a DataFrame's columns that are no fields."""
        if settings.get("loss") == SoftmaxLoss.name:
            raise SettingError(f"loss is 'softmax'; {ONLY_TWO_CLASSES}.")
        reader = FrameReader(client, label, weight)
        names = reader.match_columns(data, None)
        reading = settings.get("n_jobs"), settings.get("field_aware", True)
        rows = RowSender("data", reader.read_ids(data, "data", names), *reading)
        model = cls._for_rows(cast(RowSource, rows), settings | {"client": client})
        model.state.column_names = names
        return model

    def __repr__(self) -> str:
        return f"Sharded{super().__repr__()}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def device(self) -> str:
        """The device that each worker was asked to use."""
        return self.device_options.device

    def close(self) -> None:
        """Free the weights. The model cannot be used afterwards."""
        self.group.close()
        self._update_state(self.state)

    def gather(self, device: str = "auto") -> FFM:
        """A copy of the whole model on the client's `device`."""
        options = self.device_options._replace(device=device)
        return FFM.from_state(partial(place_state, self.state), options)

    def run_fit(self, data: Any, eval_set: Any, options: FitOptions) -> None:
        if self.group.is_training:
            raise SettingError("A callback cannot use fit on the model in training; gather() it.")
        if is_frame(data) or is_frame(eval_set):
            raise DataError("A Dask DataFrame needs its label named; pass it to ffm_gpu.dask.fit.")
        train = self._open_rows("data", data)
        valid = None if eval_set is None else self._open_rows("eval_set", eval_set)
        job = jobs.make_fit_job(train.receiver, valid.receiver if valid else None, options)
        old_state, old_group = replace(self.state), self.group
        state, group = self._grow(train, options)
        if isinstance(data, Partitions):
            state.column_names = data.column_names
        callbacks, held_only_copy = CallbackList(*options.callbacks), group.holds_only_copy

        def on_start(report: State, n_rows: int | None) -> None:
            self.group, self.state.vocabulary = group, state.vocabulary
            self._update_state(report)
            group.holds_only_copy = group.is_training = True
            callbacks.on_start(self.state, n_rows)

        def on_epoch_end(report: State) -> bool:
            self._update_state(report)
            return callbacks.on_epoch_end(self.history[-1])

        pack = options.checkpoint.attachment if options.checkpoint else None
        handlers: Handlers = {
            "data": train.send_block,
            "eval_set": lambda: valid and valid.send_block(),
            "attachment": lambda: pack and pack(),
            "on_start": on_start,
            "on_rows": callbacks.on_rows,
            "on_epoch_end": on_epoch_end,
            "on_end": self._update_state,
        }
        with ExitStack() as stack:
            stack.callback(callbacks.on_end)
            for sender in filter(None, (train, valid)):
                stack.callback(sender.close)
            try:
                group.run(job, state, handlers)
            finally:
                if not group.is_running:  # Whatever the workers had trained is lost.
                    vars(self.state).update(vars(old_state))
                    self.group, group.holds_only_copy = old_group, held_only_copy
                    callbacks.on_undo()
                for unused in {group, old_group} - {self.group}:
                    unused.close()

    def _open_rows(self, name: str, data: Any) -> RowSender:
        return RowSender(name, data, self.device_options.n_jobs, self.settings.field_aware)

    def _update_state(self, report: State) -> None:
        """Take what the workers report, with views of their tables."""
        layout, names = report.weights.layout, report.weights.tables
        weights = view_weights(layout, names, self.backend.dtype, self.group.read)
        own = {"vocabulary": self.state.vocabulary, "encoder_id": self.state.encoder_id}
        vars(self.state).update(vars(report), weights=weights, **own)

    def _grow(self, data: RowSender, options: FitOptions) -> tuple[State, WorkerGroup]:
        """Grow the model for `data`, in a new group, so that bad input leaves this one whole."""
        rows, group = cast(RowSource, data), self.group
        state, plan = plan_tables(replace(self.state), rows, self.backend.n_threads, options)
        if plan is None:
            return state, group
        weights = _view_grown(state, plan, self.backend)
        grown = replace(state, weights=weights, vocabulary=plan.vocabulary)
        return grown, WorkerGroup(group.client, group.workers, group.options)

    def _score(self, data: Any, finish: Callable[[Array], Array]) -> Array:
        reader = FrameReader(self.group.client)
        data = reader.read_ids(data, "data", reader.match_columns(data, self.state))
        parts: list[Array] = []
        with closing(self._open_rows("data", data)) as rows:
            if self.group.is_training:  # The workers are busy, so `_ClientBackend` scores.
                for block in rows.blocks():
                    parts.append(super()._score(block.moved(np), lambda raw: raw))
            else:
                handlers: Handlers = {"data": rows.send_block, "scores": parts.append}
                self.group.run(partial(jobs.score, rows.receiver), self.state, handlers)
        return finish(np.concatenate(parts))


def shard_model(
    client: Client, workers: Sequence[str] | None, model: FFM, will_gather: bool = False
) -> ShardedFFM:
    """Give `model` itself if it lies on workers, and else a copy that does."""
    if isinstance(model, ShardedFFM):
        if workers is not None or client is not model.group.client:
            raise SettingError(
                "This model has its workers already; pass the client that made it, and no workers."
            )
        return model
    if will_gather:  # It would be too late to learn afterwards.
        layout, n_tables = model.state.weights.layout, 1 + len(model.state.optimizer.state_names)
        with model.backend.activate():
            check_memory(model.backend, layout, n_tables, "Gathering the trained model")
    return ShardedFFM.on_group(model.state, WorkerGroup(client, workers, model.device_options))


@contextmanager
def mirroring(model: FFM, sharded: ShardedFFM) -> Iterator[None]:
    """Let `model` show the state of its copy for a while, so that callbacks can score with it."""
    own = model.state, model.backend
    model.state, model.backend = sharded.state, sharded.backend
    try:
        yield
    finally:
        model.state, model.backend = own


class _ClientBackend:
    """The client's CPU. To score, it fetches just the records that the rows use."""

    def __init__(self, device: str) -> None:
        self._local = open_backend("reference" if device == "reference" else "cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    def score(self, weights: Weights, rows: Rows, order: Array | None = None) -> Array:
        layout, scores = weights.layout, []
        rows = (rows if order is None else rows.take(order)).with_longest()
        n_records = _NUMBERS_PER_FETCH // layout.width
        step = max(1, n_records // max(1, rows.max_entries))
        if layout.n_features <= n_records:
            step = len(rows)
        for start in range(0, len(rows), step):
            part = rows.between(start, start + step)
            is_entry, numbers = part.features != PADDING, np.full_like(part.features, PADDING)
            features, numbers[is_entry] = np.unique(part.features[is_entry], return_inverse=True)
            records = read_records(weights.table, np.append(features, layout.n_features))
            few = Weights(replace(layout, n_features=len(features)), copy_table(self, records))
            scores.append(self._local.score(few, replace(part, features=numbers)))
        return np.concatenate(scores)


def _view_grown(state: State, plan: growth.Growth, backend: Backend) -> Weights:
    """View the result of `growth.enlarge`, which is made in slices as the new shards ask."""
    old, layout = state.weights, plan.layout
    has_parent = plan.parents != PADDING
    old_parents = np.where(has_parent, plan.old_features.searchsorted(plan.parents), PADDING)

    @lru_cache(maxsize=1)
    def enlarge(start: int, stop: int) -> Weights:
        """Grow a small model of the features `start:stop`, followed by their parents."""
        olds = np.arange(*plan.old_features.searchsorted([start, stop]))
        present = slice(*plan.present.searchsorted([start, stop]))
        is_inside = (plan.children >= start) & (plan.children < stop)
        parents = old_parents[is_inside & has_parent]
        parent_places = stop - start + np.arange(len(parents))
        sources = np.full(is_inside.sum(), PADDING)
        sources[has_parent[is_inside]] = parent_places
        part = replace(
            plan,
            layout=replace(layout, n_features=stop - start + len(parents)),
            old_features=np.concatenate([plan.old_features[olds] - start, parent_places]),
            present=plan.present[present] - start,
            children=plan.children[is_inside] - start,
            parents=sources,
            kept=None,
        )
        rows = np.concatenate([olds, parents])
        rows = np.append(rows if plan.kept is None else plan.kept[rows], old.layout.n_features)
        few = old.map(lambda table: read_records(table, rows))
        few.layout = replace(old.layout, n_features=len(rows) - 1)
        return growth.enlarge(replace(state, weights=few), backend, part, start)

    def read(name: str, rows: slice) -> Array:
        stop = min(rows.stop, layout.n_features)
        table = enlarge(rows.start, stop).tables[name]
        return np.concatenate([table[: stop - rows.start], table[-1:][: rows.stop - stop]])

    return view_weights(layout, old.tables, backend.dtype, read)

"""Everything that makes a model what it is, on whichever device it lies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffm_gpu.arrays import Array, as_array, move
from ffm_gpu.backends.contract import Backend, Layout, Weights
from ffm_gpu.errors import DataError, OutOfMemoryError
from ffm_gpu.objective import Scale
from ffm_gpu.settings import Settings
from ffm_gpu.vocabulary import Vocabulary


@dataclass(frozen=True)
class Origin:
    """What a model was like when a fit began, short of its weights."""

    seed: int
    n_epochs: int
    untouched: bool
    scores: list[float]  # of a few training rows; they tell two trained models apart


@dataclass
class State:
    weights: Weights
    settings: Settings
    seed: int
    vocabulary: Vocabulary | None = None
    scale: Scale = Scale()  # noqa: RUF009 (frozen)
    n_epochs: int = 0  # run so far; each has its own order of rows
    untouched: bool = True  # no step taken, and no weights set or loaded
    largest_given: float = 0.0  # the largest weight that came from outside
    scores_strays: bool = False  # See `inputs.score_strays`.
    is_seeded: bool = True  # False where the seed was drawn, so that a checkpoint's may replace it
    origin: Origin | None = None  # of the fit with a checkpoint that has yet to end

    @property
    def bias(self) -> float:
        """On the scale of the raw score."""
        weights = self.weights
        return self.scale.offset + self.units["bias"] * float(weights.layout.bias(weights.table)[0])

    @property
    def units(self) -> dict[str, float]:
        """What each part of the table is multiplied by to be on the scale of the raw score."""
        spread = self.scale.spread
        return {"bias": spread, "linear": spread, "factors": spread**0.5}

    def list_ids(self) -> tuple[Array, Array]:
        """The id that each field and each feature has in the input, as rising host arrays."""
        if self.vocabulary is not None:
            return self.vocabulary.fields.ids, self.vocabulary.features.ids
        layout = self.weights.layout
        return np.arange(layout.n_fields), np.arange(layout.n_features)

    def with_tables(self, convert: Callable[[Array], Array]) -> "State":
        """A copy whose tables have gone through `convert`."""
        layout, table, squares = self.weights.layout, self.weights.table, self.weights.squares
        weights = Weights(layout, convert(table), None if squares is None else convert(squares))
        return replace(self, weights=weights)

    def get_weights(self) -> dict[str, Any]:
        """Host copies in logical shape, on the scale of the raw score."""
        layout, table = self.weights.layout, self.weights.table
        return {
            "bias": self.bias,
            "linear": move(layout.linear(table) * self.units["linear"], np),
            "factors": move(layout.factors(table) * self.units["factors"], np),
        }

    def set_weights(self, given: dict[str, Any], backend: Backend) -> None:
        """The inverse of `get_weights`. Checks all parts before it changes any."""
        layout, table = self.weights.layout, self.weights.table
        views = {
            "bias": layout.bias(table).reshape(()),
            "linear": layout.linear(table),
            "factors": layout.factors(table),
        }
        parts, largest = {}, self.largest_given
        for name, source in given.items():
            part = _check_part(name, source, views[name].shape, backend)
            if name == "bias":
                part = part.astype(np.float64) - self.scale.offset
            parts[name] = part = part / self.units[name]
            size = float(abs(part).max())
            if not size < 3e38:
                raise DataError(f"{name} holds {size:g}; use finite numbers below 3e38.")
            if size and name != "factors" and not self.settings.linear:
                raise DataError(f"{name} is not zero, but this model has linear=False.")
            largest = max(largest, size)
        for name, part in parts.items():
            views[name][...] = part
        self.untouched, self.largest_given = self.untouched and not parts, largest


def _check_part(name: str, source: Any, shape: tuple[int, ...], backend: Backend) -> Array:
    part = as_array(source)
    if part.dtype.kind not in "iuf" or part.shape != shape:
        raise DataError(
            f"{name} is {part.dtype} of the shape {part.shape}; pass numbers in {shape}."
        )
    return move(part, backend.xp)


def check_memory(backend: Backend, layout: Layout, n_tables: int, purpose: str) -> None:
    """Refuse, before any of them is allocated, tables that the device cannot hold."""
    needed = n_tables * layout.shape[0] * layout.shape[1] * np.dtype(backend.dtype).itemsize
    # Asking for the free memory takes longer than a small model's whole call.
    if needed > 2**26 and needed > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"{purpose} needs {needed / 1e9:,.2f} GB, but {backend.device} has "
            f"{free / 1e9:,.2f} GB free; use fewer features, fields or factors, or another device."
        )

"""One view of an `FFM` or a fitted estimator, for the code that explains or exports either."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ffm_gpu.backends.contract import Backend
from ffm_gpu.dataset import Dataset, check_dataset
from ffm_gpu.files import as_files
from ffm_gpu.model import FFM
from ffm_gpu.state import State

if TYPE_CHECKING:
    from ffm_gpu.encoding import Encoder
    from ffm_gpu.predictor import Predictor


@dataclass(frozen=True)
class Fitted:
    model: FFM
    predictor: "Predictor | None" = None

    def __post_init__(self) -> None:
        self.model._require_weights()

    @classmethod
    def of(cls, source: Any) -> "Fitted":
        """Take an `FFM`, an estimator, or the `Predictor` inside one."""
        if isinstance(source, FFM):
            return cls(source)
        from ffm_gpu.predictor import Predictor  # An FFM alone needs no Arrow.

        predictor = source._get_predictor() if hasattr(source, "_get_predictor") else source
        if not isinstance(predictor, Predictor):
            raise TypeError(
                f"got a {type(source).__name__}; pass an FFM, an FFMClassifier or an "
                "FFMRegressor, which ffm_gpu.load reads from a file."
            )
        return cls(predictor.model, predictor)

    @property
    def state(self) -> State:
        return self.model._state

    @property
    def backend(self) -> Backend:
        return self.model._backend

    @property
    def shift(self) -> float:
        """What an estimator adds to its model's raw score."""
        return self.predictor.shift if self.predictor else 0.0

    @property
    def encoder(self) -> "Encoder | None":
        """The encoder of a model that was trained on a table."""
        if self.predictor is None:
            return None
        from ffm_gpu.encoding import Encoder

        return self.predictor.encoder if isinstance(self.predictor.encoder, Encoder) else None

    def name_fields(self) -> list[str]:
        """The model's fields in order: the names of a table's columns, or else their ids."""
        ids = self.state.list_ids()[0].tolist()
        if self.encoder is None:
            return [str(field) for field in ids]
        fields = self.encoder.fields
        return [fields[field][0] for field in ids]

    def encode(self, rows: Any) -> Dataset:
        """A Dataset as it is, or whatever else the estimator predicts on."""
        if self.predictor is None or isinstance(rows, Dataset):
            return check_dataset(rows)
        return self.predictor.encoder.transform(rows)

    def encode_blocks(self, rows: Any) -> Iterable[Dataset]:
        """Like `encode`, but files are taken too, and read a block at a time."""
        if (files := as_files(rows)) is None:
            return [self.encode(rows)]
        if self.encoder is None:
            return files.scan(self.backend.n_threads)
        from ffm_gpu.encoding.census import Block
        from ffm_gpu.formats.tables import TableFiles

        return self.encoder.transform_blocks(map(Block, TableFiles(files).scan()))

"""The text behind keys, so that a model can say which value each feature stands for.

A number needs no text, because its key can be turned back into it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_gpu.backends.rows import running_total
from ffm_gpu.data import arrow
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.hashing import unmix

BLANKS = "".join(map(chr, range(33)))
"""What a cell's text loses at its ends."""


class NameKind(IntEnum):
    """These numbers are in the model file. The kinds from `WORD` on have text."""

    UNKNOWN = 0
    MISSING = 1
    NUMBER = 2
    WORD = 3  # as the first cell that held it spelled it, blanks included
    BYTES = 4
    LIST = 5  # a list's items together; see `Items.with_wholes`
    JOIN = 6  # The text is an int32 code for each part; see `Joins`.


@dataclass(frozen=True)
class Names:
    """A name for each of some keys."""

    kinds: Array  # uint8, of `NameKind`
    texts: pa.Array | None = None  # large_binary; None where all are empty

    def __len__(self) -> int:
        return len(self.kinds)

    @classmethod
    def full(cls, n_names: int, kind: NameKind, texts: pa.Array | None = None) -> "Names":
        if texts is not None:
            texts = texts.view(pa.large_binary())
        return cls(np.full(n_names, int(kind), dtype=np.uint8), texts)

    @classmethod
    def of_cells(cls, cells: pa.Array, rows: Array) -> "Names":
        """Make the names of some `large_string` or `large_binary` cells."""
        kind = NameKind.WORD if arrow.is_text(cells.type) else NameKind.BYTES
        return cls.full(len(rows), kind, arrow.take(cells, rows))

    @classmethod
    def of_arrays(cls, kinds: Array, offsets: Array, text: Array) -> "Names":
        """The inverse of `to_arrays`. It neither reads nor copies them."""
        if len(text) == 0:
            return cls(kinds)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        return cls(kinds, pa.Array.from_buffers(pa.large_binary(), len(kinds), buffers))

    @classmethod
    def concatenate(cls, parts: Sequence["Names"]) -> "Names":
        parts = [part for part in parts if len(part)] or [NO_NAMES]
        if len(parts) == 1:
            return parts[0]
        kinds = np.concatenate([part.kinds for part in parts])
        if all(part.texts is None for part in parts):
            return cls(kinds)
        return cls(kinds, pa.concat_arrays([part.get_texts() for part in parts]))

    @property
    def n_bytes(self) -> int:
        return len(self) + (0 if self.texts is None else int(self.texts.nbytes))

    def are(self, kind: NameKind) -> Array:
        return self.kinds == int(kind)

    def get_texts(self) -> pa.Array:
        if self.texts is None:
            return arrow.from_bytes(np.zeros(len(self) + 1), b"").view(pa.large_binary())
        return self.texts

    def to_arrays(self) -> tuple[Array, Array, Array]:
        """The kinds, the offsets from 0, and the text. Without text there are no offsets."""
        if self.texts is not None:
            offsets, text = arrow.bytes_of(self.texts)
            if offsets[-1] > offsets[0]:
                return self.kinds, offsets - offsets[0], text[offsets[0] : offsets[-1]]
        return self.kinds, np.empty(0, np.int64), np.empty(0, np.uint8)

    def take(self, places: Array) -> "Names":
        if self.texts is None or len(places) == 0:
            return Names(self.kinds[places])
        return Names(self.kinds[places], arrow.take(self.texts, places))

    def put(self, places: Array, others: "Names") -> "Names":
        """A copy with `others` in these places."""
        if len(places) == 0:
            return self
        if self.texts is None and others.texts is None:
            kinds = self.kinds.copy()
            kinds[places] = others.kinds
            return Names(kinds)
        sources = np.arange(len(self))
        sources[places] = len(self) + np.arange(len(places))
        return Names.concatenate([self, others]).take(sources)

    def keep(self, mask: Array) -> "Names":
        """Keep the names in the mask, and make the others unknown."""
        (places,) = mask.nonzero()
        return Names.full(len(self), NameKind.UNKNOWN).put(places, self.take(places))

    def to_text(self, keys: Array) -> pa.Array:
        """Write the names as `large_string`. Unknown ones are null, and those of joins empty."""
        pieces, places = [pa.nulls(1, pa.large_string())], np.zeros(len(self), dtype=np.int64)
        for kind in map(NameKind, np.flatnonzero(np.bincount(self.kinds)).tolist()):
            if kind != NameKind.UNKNOWN:
                rows = np.flatnonzero(self.are(kind))
                places[rows] = sum(map(len, pieces)) + np.arange(len(rows))
                pieces.append(self.take(rows)._write(kind, keys[rows]))
        return arrow.take(pa.concat_arrays(pieces), places)

    def _write(self, kind: NameKind, keys: Array) -> pa.Array:
        if kind == NameKind.NUMBER:
            return _write_numbers(keys)
        if kind in (NameKind.MISSING, NameKind.JOIN):
            return Names(self.kinds).get_texts().view(pa.large_string())
        try:
            text = self.get_texts().cast(pa.large_string())
        except pa.ArrowInvalid:
            cells = self.get_texts().to_pylist()
            text = arrow.from_words([cell.decode(errors="backslashreplace") for cell in cells])
        return pc.ascii_trim(text, BLANKS) if kind == NameKind.WORD else text


NO_NAMES = Names(np.empty(0, np.uint8))

GetNames = Callable[[Array], Names]
"""Gives the names in some places. Most are never asked for, and so are never made."""


def read_numbers(keys: Array) -> Array:
    """The numbers, as float64, that have these keys."""
    integers, floats, is_float = _undo_keys(keys)
    return np.where(is_float, floats, integers)


def _undo_keys(keys: Array) -> tuple[Array, Array, Array]:
    """Each key's bits as an integer and as a float32, and whether they stand for the latter."""
    bits = unmix(keys)
    doubles = bits.view(np.float64)
    with np.errstate(all="ignore"):
        floats = doubles.astype(np.float32)
        is_float = (floats == doubles) & ((floats != np.floor(floats)) | (abs(floats) >= 2.0**63))
    return bits.view(np.int64), floats, is_float


def _write_numbers(keys: Array) -> pa.Array:
    integers, floats, is_float = _undo_keys(keys)
    text = arrow.from_numpy(integers).cast(pa.large_string())
    if not is_float.any():
        return text
    both = pa.concat_arrays([text, arrow.from_numpy(floats).cast(pa.large_string())])
    return arrow.take(both, np.arange(len(keys)) + len(keys) * is_float)


def join_texts(texts: pa.Array, lengths: Array, separator: str) -> pa.Array:
    """One text for each run of `large_string` cells."""
    lists = pa.LargeListArray.from_arrays(arrow.from_numpy(running_total(lengths)), texts)
    return pc.binary_join(lists, arrow.from_words([separator])[0])

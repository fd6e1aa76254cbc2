"""The part of a model that one of several workers holds.

A score is a sum of terms, one for each pair of entries and each factor, so it can be cut two ways:

- Into *slices* of the factors. That suits all rows, but gives at most `n_factors` parts.
- By *groups* of neighbouring fields. The pairs between the groups `a` and `b` go to the shard whose
  *turn* is `(a + b) % n_groups`. So in each shard a group has one *partner*, and a feature keeps
  only its vectors for the partner of its own group, its *home*. That needs rows in which no
  feature occurs in two groups, and a model that is field-aware.

Either way each weight lies in one shard, and the shards' scores add up to the model's. The first
shard holds the linear weights and the bias, which are zero in the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ffm_gpu.backends.base import LINE, QUAD, Layout
from ffm_gpu.utils.arrays import Array


@dataclass(frozen=True)
class ShardLayout(Layout):
    """The sizes are the whole model's, but a record has only `group_size` vectors of one slice."""

    n_groups: int
    n_slices: int
    rank: int

    @classmethod
    def of(cls, whole: Layout, n_groups: int, n_slices: int, rank: int = 0) -> "ShardLayout":
        sizes = whole.n_fields, whole.n_features, whole.n_factors
        return cls(*sizes, n_groups, n_slices, rank, field_aware=whole.field_aware)

    @property
    def whole(self) -> Layout:
        return Layout(self.n_fields, self.n_features, self.n_factors, field_aware=self.field_aware)

    @property
    def group_size(self) -> int:
        return -(-super().group_size // self.n_groups)

    @property
    def slice_size(self) -> int:
        return -(-self.n_factors // self.n_slices)

    @property
    def turn(self) -> int:
        return self.rank % self.n_groups

    @property
    def own_factors(self) -> range:
        """The factors that this shard holds. With more slices than needed, the last have none."""
        start = self.rank // self.n_groups * self.slice_size
        return range(self.n_factors)[start : start + self.slice_size]

    @property
    def holds_linear(self) -> bool:
        return self.rank == 0

    @property
    def stride(self) -> int:
        """The columns that a vector takes.

        Vectors of one or two factors are not padded, or to slice four would save nothing.
        """
        return self.slice_size if self.slice_size <= 2 else -(-self.slice_size // QUAD) * QUAD

    @property
    def width(self) -> int:
        """The columns of a record, with one after the linear weight that backends use."""
        return -(-(self.tail + 2) // LINE) * LINE

    def list_partners(self, group: int) -> range:
        """The fields for which the features of `group` have their vectors here."""
        start = (self.turn - group) % self.n_groups * self.group_size
        return range(self.n_fields)[start : start + self.group_size]

    def factors(self, table: Array) -> Array:
        raise TypeError("A shard has no view of the model's factors.")

    def bias(self, table: Array) -> Array:
        """A view of the bias, which is empty in all shards but the first."""
        return super().bias(table)[: int(self.holds_linear)]

    def cut(self, records: Array, homes: Array) -> Array:
        """This shard's part of some rows of a whole table. All three are host arrays."""
        part = np.zeros((len(records), self.width), dtype=records.dtype)
        for own, whole, members in self._pair_views(part, records, homes):
            own[members] = whole[members]
        return part

    def paste(self, part: Array, records: Array, homes: Array) -> None:
        """The inverse of `cut`: write `part` into `records`."""
        for own, whole, members in self._pair_views(part, records, homes):
            whole[members] = own[members]

    def _pair_views(
        self, part: Array, records: Array, homes: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Views of `part` and of `records` that hold the same weights in the rows `members`."""
        if self.holds_linear:
            yield part[:, self.tail], records[:, self.whole.tail], ...
        factors = self.own_factors
        own, whole = _view_vectors(part, self), _view_vectors(records, self.whole)
        own, whole = own[:, :, : len(factors)], whole[:, :, factors.start : factors.stop]
        for group in range(self.n_groups):
            if factors and (fields := self.list_partners(group)):
                members = ... if self.n_groups == 1 else homes == group
                facing = own[:, : len(fields)], whole[:, fields.start : fields.stop]
                yield _fuse(facing[0]), _fuse(facing[1]), members


def _view_vectors(records: Array, layout: Layout) -> Array:
    return records[:, : layout.tail].reshape(len(records), -1, layout.stride)


def _fuse(vectors: Array) -> Array:
    """Make each vector one item, since NumPy copies along a short axis slowly."""
    return vectors.view((np.void, vectors.shape[-1] * vectors.itemsize))[..., 0]

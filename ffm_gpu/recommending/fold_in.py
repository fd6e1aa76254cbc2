"""Fit users' vectors to items that they have just taken, while the items' vectors stay fixed.

The loss is that of training: a softmax of each taken item against those that the user lacks, with
a penalty. It is lowest where the mean vector of the taken items equals the mean that the softmax
expects, plus the penalty's gradient. A trained vector meets that condition for the user's past, so
the past's mean follows from the vector itself, with whatever weights and times training gave it.
"""

import math

import numpy as np

from ffm_gpu.backends.base import Backend
from ffm_gpu.backends.rows import Rows, find_row_numbers
from ffm_gpu.recommending.products import add_rows, are_listed
from ffm_gpu.utils.arrays import Array, move

# The constants were chosen on the validation users of `bench.recommend`.
_N_STEPS, _STEP_SIZE = 3, 0.5  # Each step reads the items' vectors twice.
_SHARE_OF_L2 = 0.5
_PRIOR = 1.0  # A penalty on the shift that does not grow with the items, so that few say little.
_NEVER = -1e30  # a score; -inf would give NaN for a user who has every item


class FoldIn:
    """Takes Newton's steps for all users with one Hessian: of a user who goes by popularity.

    The vectors of `items` end in their log popularity, and those of users in a 1.
    """

    def __init__(
        self, backend: Backend, items: Array, seen: Rows, l2: float, recency: float
    ) -> None:
        self._backend, self._items = backend, items
        self._l2, self._recency = _SHARE_OF_L2 * l2, recency
        on_host = move(items, np)
        # As in training, an item that nobody took is no negative.
        is_taken = np.bincount(seen.features, minlength=len(items)) > 0
        self._untaken = move(np.flatnonzero(~is_taken), backend.xp)
        vectors, logs = on_host[is_taken, :-1], on_host[is_taken, -1]
        covariance = np.cov(vectors.T, aweights=np.exp(logs - logs.max()), bias=True)
        variances, axes = np.linalg.eigh(np.atleast_2d(covariance))
        self._variances = variances.clip(0)
        self._axes = move(np.pad(axes, ((0, 1), (0, 0))), backend.xp, items.dtype)  # The 1 stays.

    def find_shifts(self, users: Array, past: Rows, fresh: Rows) -> Array:
        """Find what the `fresh` items add to the vectors of `users`, who had the `past` ones."""
        xp, matmul, items = self._backend.xp, self._backend.matmul, self._items
        owners = find_row_numbers(fresh.offsets)
        is_new = ~are_listed(owners, fresh.features, past)  # As in training, a repeat counts once.
        owners, new_items = owners[is_new], fresh.features[is_new]
        n_new = np.bincount(owners, minlength=len(users))
        n_all = (n_new + np.diff(past.entries()[0])).clip(1)
        shares = n_new / n_all  # of the user's weight, of which the latest items have the most
        if self._recency:
            shares = np.expm1(-self._recency * shares) / math.expm1(-self._recency)
        means = xp.zeros(users.shape, dtype=users.dtype)
        add_rows(means, owners, items, new_items, (1 / n_new[owners]).astype(np.float32))

        penalties = (self._l2 + _PRIOR / n_all)[:, None]
        shares, penalties, curvatures = (
            move(each, xp, users.dtype)
            for each in (shares[:, None], penalties, self._variances + penalties)
        )
        past_cells = find_row_numbers(past.offsets) * len(items) + past.features
        had = move(np.concatenate([past_cells, owners * len(items) + new_items]), xp)
        shifts, wanted = xp.zeros(users.shape, dtype=users.dtype), None
        for _ in range(_N_STEPS):
            expected = self._expect(users + shifts, had)
            if wanted is None:
                wanted = expected + shares * (means - expected - self._l2 * users)
            descent = matmul(wanted - expected - penalties * shifts, self._axes)
            shifts += _STEP_SIZE * matmul(descent / curvatures, self._axes.T)
        return shifts

    def _expect(self, users: Array, had: Array) -> Array:
        """Each user's mean item vector under the softmax, without the flat cells that it `had`."""
        scores = self._backend.matmul(users, self._items.T)
        scores.ravel()[had] = scores[:, self._untaken] = _NEVER
        scores -= scores.max(axis=1)[:, None]
        odds = self._backend.xp.exp(scores, out=scores)
        return self._backend.matmul(odds, self._items) / odds.sum(axis=1)[:, None]

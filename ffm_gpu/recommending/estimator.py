"""`FFMRecommender`, and its part of the model file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ffm_gpu.estimator_params import DEVICE_PARAMS, Params, RecommenderParams
from ffm_gpu.formats.model_file import Attachment, Precision, write_state
from ffm_gpu.model import FFM
from ffm_gpu.recommending.fit_recommender import fit, fit_more
from ffm_gpu.recommending.retriever import Recommendations, Retriever
from ffm_gpu.utils.arrays import Array, move
from ffm_gpu.utils.atomic import PathLike


class FFMRecommender(RecommenderParams, BaseEstimator):  # type: ignore[misc]
    """Recommends items to users, from a log of who took what. See docs/recommending.md.

    It holds out some of each user's items, stops early on their NDCG at 10, searches for the
    parameters that are "auto", and then trains on all interactions.

    Parameters
    ----------
    **Start here**

    user, item : str, default="user_id" and "item_id"
        The columns of the ids, in every table.
    time : str, optional
        The column by which each user's latest items are held out. By default it is found, as by
        `FFMClassifier`. Without one, or with "none", random items are. "rows" is the rows' order.
    weight : str, optional
        The column that says how much each interaction counts: `1 + log(weight / smallest)`. Rows
        with 0 are dropped. A user's repeats of an item count once, with their largest weight.
    roles : dict, optional
        Overrides how columns are read, as in `{"genres": "list", "rating": "ignore"}`.
        `help(Encoder)` lists the roles. The time is context too only if it has the role "time".
        A column of yes and no, or one that follows from the item, is context only if it has a role.
        For text in `item`, "list" splits it into ids, and "category" does not.

    **Searching and stopping**

    search : bool, int or "auto", default=True
        True or "auto" runs trials within a budget of work, a number allows that many, False none.
    n_epochs : int, optional
        Run exactly this many epochs, with no hold-out and no search.
    max_epochs, patience : int, default=100 and 3
        Early stopping ends after `max_epochs`, or `patience` epochs without a new best.
    held_out : float, default=0.2
        The share of each user's items to validate on.

    **The model and its steps**

    n_factors : int or "auto", default="auto"
        Length of each latent vector. Memory and time grow in proportion. Unsearched, it is 64.
    l2 : float or "auto", default="auto"
        Penalty on each use of a vector, commonly from 0.02 to 0.5. At 1, only popularity is left.
    learning_rate_scale : float or "auto", default="auto"
        Multiplies the rate. Unsearched, it is 1.
    recency : float or "auto", default="auto"
        A user's latest item counts `exp(recency)` times as much as the first. Unsearched, it is 2
        where there is a time.
    batch_size : int or "auto", default="auto"
        Interactions per step. Their items, and a quarter as many random ones, are the negatives.
    device, n_jobs, random_state, verbose
        As for `FFMClassifier`.

    Attributes
    ----------
    user_ids_, item_ids_ : array
        All that the model knows, in the order of `user_vectors()` and `item_vectors()`. A serving
        export has None for each user.
    context_columns_ : list of str
    best_params_ : dict
        What the final fit used. Pass them to another recommender to skip the search.
    trials_ : list of Trial
    history_ : list of Epoch
        Of the fit that stopped early: `valid_metric` is the NDCG, and `valid_loss` 1 less that.
    """

    __module__ = "ffm_gpu"  # The name that pickles hold.

    retriever_: Retriever

    def fit(self, interactions: Any, users: Any = None, items: Any = None) -> Self:
        """Learn afresh. Each argument is a table in memory, or the path of files that fit in it.

        Parameters
        ----------
        interactions : table
            A row for each time that a user took an item, or a list of them. Any further columns
            are its context, unless `users` or `items` have them too.
        users, items : table, optional
            A row for each id, with columns that describe it. They may lack ids of the log, and
            may have others: such an item can be recommended too.
        """
        return self._adopt(fit(Params.of_estimator(self), interactions, users, items))

    def partial_fit(self, interactions: Any, users: Any = None, items: Any = None) -> Self:
        """Take in new interactions, users and items; a row of a known id replaces its old one.

        It trains on these interactions and on their users' earlier ones, for `n_epochs`, or else
        as many as `fit` chose and at least 4. A first call is `fit`. An error or Ctrl-C leaves the
        model as it was.
        """
        if not hasattr(self, "retriever_"):
            return self.fit(interactions, users, items)
        params = Params.of_estimator(self)
        return self._adopt(fit_more(params, self.retriever_, interactions, users, items))

    def recommend(
        self,
        users: Any = None,
        top_k: int = 10,
        *,
        history: Any = None,
        context: Any = None,
        items: Any = None,
        exclude: Any = None,
        exclude_seen: bool = True,
    ) -> Recommendations:
        """The best `items` and their `scores`, each of the shape (n_users, top_k).

        `pandas.DataFrame` makes a long table of the result.

        Parameters
        ----------
        users : ids or table, optional
            By default those of `history`, or else all of `user_ids_`. A table may also have the
            users' columns, by which new ones are scored, and the context's. A new user with neither
            columns nor a history gets the most popular.
        history : table, optional
            What users have taken since training, in the columns of both ids. It serves new users,
            and adds to the past of known ones, for this call alone.
        context : dict or table, optional
            One for all users, or a row for each. It may be left out.
        items : ids or table, optional
            Choose among these alone. A table may also have the items' columns, as for new ones.
        exclude : ids or table, optional
            Items that nobody is to get; or pairs, in a table with the columns of both ids.
        exclude_seen : bool, default=True
            Leave out the items that each user had in training or in `history`.
        """
        with self._retrieving() as retriever:
            return retriever.recommend(users, top_k, context, items, exclude, exclude_seen, history)

    def similar_items(self, items: Any = None, top_k: int = 10) -> Recommendations:
        """For each of some ids or rows of a table, the other items, by their vectors' cosine."""
        with self._retrieving() as retriever:
            return retriever.find_similar(items, top_k)

    def evaluate(
        self, interactions: Any, top_k: int = 10, *, items: Any = None, exclude_seen: bool = True
    ) -> dict[str, float]:
        """The "recall", "ndcg" and "map" at `top_k`, averaged over each user in each context.

        Rows that `items` or `exclude_seen` rule out are left out. An unknown item is a miss.
        """
        with self._retrieving() as retriever:
            return retriever.evaluate(interactions, top_k, items, exclude_seen)

    def score(self, interactions: Any, y: None = None) -> float:
        """The NDCG at 10, for scikit-learn's searches."""
        return self.evaluate(interactions)["ndcg"]

    def user_vectors(self, users: Any = None, *, context: Any = None) -> Array:
        """A row for each user, whose product with one of `item_vectors` is the score."""
        with self._retrieving() as retriever:
            queries = retriever.sides.read_queries(users, context)
            return move(retriever.embed_queries(queries.rows), np)

    def item_vectors(self, items: Any = None) -> Array:
        """A row of `n_factors + 1` numbers for each item. The last is its log popularity."""
        with self._retrieving() as retriever:
            return move(retriever.read_items(items, is_unique=False).vectors, np).copy()

    def save(
        self,
        path: PathLike,
        *,
        serving: Precision | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write it for `ffm_gpu.load` or `Scorer`, as `FFM.save` does, with what each user has.

        A `serving` export keeps only hashes of the users' ids and of the columns' values.
        """
        with self._retrieving():
            state = self.model_.state.with_metadata(metadata)
            write_state(state, path, self._pack(only_scores=bool(serving)), serving)

    def _adopt(self, retriever: Retriever) -> Self:
        self.retriever_, self.model_, sides = retriever, retriever.model, retriever.sides
        self.user_ids_, self.item_ids_ = sides.users.ids.values, sides.items.ids.values
        self.context_columns_, self.history_ = list(sides.context.columns), self.model_.history
        self.best_params_, self.trials_ = (
            dict(retriever.search.best_params),
            retriever.search.trials,
        )
        return self

    @contextmanager
    def _retrieving(self) -> Iterator[Retriever]:
        check_is_fitted(self)
        with self.model_.backend.activate():
            yield self.retriever_

    def _pack(self, only_scores: bool = False) -> Attachment:
        params = {n: v for n, v in self.get_params().items() if n not in DEVICE_PARAMS}
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = self.model_.state.seed
        return self.retriever_.pack(params, only_scores)

    @classmethod
    def unpack(cls, model: FFM, attachment: Attachment) -> Self:
        """Rebuild a saved recommender. For a file, call it under `refusing_faults`."""
        device, n_jobs, _ = model.device_options
        estimator = cls(**attachment.header["params"], device=device, n_jobs=n_jobs)
        return estimator._adopt(Retriever.unpack(model, attachment))

    def __getstate__(self) -> dict[str, Any]:
        """Give the parameters, and the model file's content."""
        packed = {"fitted_": (self.model_, *self._pack())} if hasattr(self, "retriever_") else {}
        return dict(self.get_params()) | packed

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self.__dict__.update(pickled)
        if "fitted_" in pickled:
            model, header, tensors = self.__dict__.pop("fitted_")
            self._adopt(Retriever.unpack(model, Attachment(header, tensors)))

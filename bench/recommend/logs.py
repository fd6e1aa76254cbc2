"""The logs as positives alone, their splits, and one measure for all contenders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

TOP_K = 10
# The columns of the user and of the item, each with its id first, and that of the time.
COLUMNS = {
    "ml1m": ("user_id age gender occupation", "item_id release_year genre", "timestamp"),
    "yelp": ("user", "business city category", None),
    "journey": (
        "household_id age income home_ownership marital_status household_size kids_count",
        "product_id manufacturer_id department brand product_category product_type",
        "transaction_timestamp",
    ),
    "lastfm": ("userID", "artistID artist_tag1 artist_tag2 artist_tag3", None),
}
LISTS = ("genre", "category")  # of words, with spaces between them
_RATED = ("ml1m", "yelp")  # Only their good ratings count. In the others every row does.


@dataclass(frozen=True)
class Task:
    """Users and items are numbered by their rows in `users` and `items`."""

    train: pd.DataFrame  # with the columns user and item, and perhaps time and weight
    test: pd.DataFrame
    users: pd.DataFrame
    items: pd.DataFrame
    candidates: np.ndarray  # the items to rank

    def to_matrix(self, log: pd.DataFrame) -> sparse.csr_matrix:
        pairs = log.drop_duplicates(["user", "item"])
        cells = np.ones(len(pairs), np.float32), (pairs["user"], pairs["item"])
        return sparse.csr_matrix(cells, shape=(len(self.users), len(self.items)))

    def measure(self, user_vectors: np.ndarray, item_vectors: np.ndarray) -> float:
        """NDCG at 10 of the items that are new to each user of the training rows."""
        item_vectors = item_vectors[self.candidates]
        return self.measure_scores(lambda users: user_vectors[users] @ item_vectors.T)

    def measure_scores(self, score: Callable[[np.ndarray], np.ndarray]) -> float:
        """`measure`, where `score` gives some users' scores of all candidates."""
        seen = self.to_matrix(self.train)
        users = np.flatnonzero(seen.getnnz(axis=1))
        seen, wanted = seen[:, self.candidates], self.to_matrix(self.test)[:, self.candidates]
        wanted = wanted > seen
        users = users[wanted.getnnz(axis=1)[users] > 0]
        gains, total = 1 / np.log2(2 + np.arange(TOP_K)), 0
        for part in np.array_split(users, len(users) // 256 + 1):
            scores, truth = score(part), wanted[part].toarray()
            scores[seen[part].nonzero()] = -np.inf
            rows, hits = np.arange(len(part)), np.empty((len(part), TOP_K))
            for place in range(TOP_K):
                best = scores.argmax(axis=1)
                hits[:, place], scores[rows, best] = truth[rows, best], -np.inf
            total += (hits @ gains / gains.cumsum()[truth.sum(axis=1).clip(max=TOP_K) - 1]).sum()
        return float(total / len(users))

    def hide_items(self, tenth: int) -> "Task":
        """A tenth of the items leave the training rows, and are ranked among themselves."""
        hidden = np.random.default_rng(0).permutation(len(self.items))[tenth::10]
        is_hidden = self.train["item"].isin(hidden)
        return replace(
            self, train=self.train[~is_hidden], test=self.train[is_hidden], candidates=hidden
        )

    def hide_users(self, tenth: int, seed: int) -> tuple["Task", "Task"]:
        """A task without a tenth of the users, and one that gives a random 80% of their items."""
        hidden = np.random.default_rng(0).permutation(len(self.users))[tenth::10]
        log = pd.concat([self.train, self.test]).drop_duplicates(["user", "item"])[["user", "item"]]
        is_hidden = log["user"].isin(hidden)
        own = log[is_hidden].sample(frac=1, random_state=seed)
        by_user = own.groupby("user")["item"]
        is_given = by_user.cumcount() < 0.8 * by_user.transform("size")
        rest = replace(self, train=log[~is_hidden], test=log[:0])
        return rest, replace(self, train=own[is_given], test=own[~is_given])


def read_tasks(folder: Path, name: str) -> tuple[Task, Task]:
    """The task to tune on, and that to report, which trains on the validation rows too.

    ml1m holds out each user's latest fifth. The others keep their splits: journey's is by time.
    """
    frame = pd.read_parquet(folder / f"{name}.parquet")
    frame = frame[frame["label"] == 1] if name in _RATED else frame
    *sides, time = COLUMNS[name]
    log, tables = pd.DataFrame(index=frame.index), []
    for side, columns in zip(("user", "item"), sides, strict=True):
        key, *others = columns.split()
        log[side] = pd.factorize(frame[key])[0]
        table = frame.drop_duplicates(key)[others].reset_index(drop=True)
        tables.append(table.assign(**{side: table.index}))
    split = frame["split"]
    if time:
        log["time"] = frame[time]
    if "weight" in frame:  # lastfm's counts of plays
        log["weight"] = frame["weight"]
    if name == "ml1m":
        age = log.groupby("user")["time"].rank(method="first", pct=True)
        split = pd.cut(age, [0, 0.7, 0.8, 1], labels=["train", "valid", "test"])
    rest = *tables, np.arange(len(tables[1]))
    return (
        Task(log[split == "train"], log[split == "valid"], *rest),
        Task(log[split != "test"], log[split == "test"], *rest),
    )

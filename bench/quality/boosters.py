"""LightGBM and CatBoost at their defaults, told which columns are ids.

Both stop early on the validation rows. On a log in the order of time, they then grow that many
trees again on the whole past.
"""

from typing import Any

import numpy as np
import pandas as pd

from bench.quality.entry import Entry, Figures, judge_updates, timing
from bench.quality.tables import Part

_MOST_TREES = 1000  # CatBoost's default.
_PATIENCE_IN_TREES = 50


class _LightGBM:
    """A booster that knows the rows it was fitted on, and so their categories."""

    def __init__(self, categories: list[str]) -> None:
        self.categories = categories
        self.n_trees = _MOST_TREES

    def fit(self, train: Part, valid: Part | None = None) -> None:
        """Grow `n_trees` anew, or let `valid` choose a lower count and keep to that afterwards."""
        import lightgbm

        self.rows = train
        self.values = {
            name: pd.Index(train.frame[name].dropna().unique()) for name in self.categories
        }
        stopping = {}
        if valid is not None:
            stopping = {
                "valid_sets": [lightgbm.Dataset(self._categorize(valid.frame), valid.labels)],
                "callbacks": [lightgbm.early_stopping(_PATIENCE_IN_TREES, verbose=False)],
            }
        self.booster = lightgbm.train(
            {"objective": "binary", "num_threads": 1, "verbose": -1},
            lightgbm.Dataset(self._categorize(train.frame), train.labels),
            self.n_trees,
            **stopping,
        )
        self.n_trees = self.booster.best_iteration or self.n_trees

    def learn(self, part: Part) -> None:
        self.fit(self.rows.join(part))

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        return self.booster.predict(self._categorize(frame), num_threads=1)

    def _categorize(self, frame: pd.DataFrame) -> pd.DataFrame:
        columns = {
            name: pd.Categorical.from_codes(values.get_indexer(frame[name]), values)
            for name, values in self.values.items()
        }
        return frame.assign(**columns)


def run_lightgbm(entry: Entry) -> Figures:
    import lightgbm  # noqa: F401  (Its import is no part of the time.)

    table = entry.table.expand_timestamps()
    model = _LightGBM(table.categories)
    with timing() as figures:
        model.fit(table.train, table.valid)
        if table.is_in_order:
            model.learn(table.valid)
    entry.models["LightGBM"] = model
    return figures | entry.judge(model.predict(table.test.frame)) | {"n_trees": model.n_trees}


def run_updated_lightgbm(entry: Entry) -> Figures:
    """Fit LightGBM anew on all rows so far after each part, with its first count of trees."""
    if "LightGBM" not in entry.models:
        run_lightgbm(entry)
    model = entry.models.pop("LightGBM")
    return judge_updates(entry, entry.table.expand_timestamps().test, model.predict, model.learn)


class _StopAfter:
    """A callback that ends CatBoost's fit. Asking for few trees would weaken its other defaults."""

    def __init__(self, n_trees: int) -> None:
        self.n_trees = n_trees

    def after_iteration(self, info: Any) -> bool:
        return info.iteration < self.n_trees


def run_catboost(entry: Entry) -> Figures:
    import catboost

    table = entry.table.expand_timestamps()
    names = table.categories
    train, valid, test, past = (
        catboost.Pool(frame.assign(**frame[names].astype(str).fillna("")), labels, names)
        for frame, labels in (*table.parts, table.past)
    )
    settings = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
    with timing() as figures:
        model = catboost.CatBoostClassifier(**settings)
        model.fit(train, eval_set=valid, early_stopping_rounds=_PATIENCE_IN_TREES)
        if table.is_in_order:
            # The count suits the first fit's rate. With no eval_set, CatBoost would choose another.
            stop = _StopAfter(model.tree_count_)
            model = catboost.CatBoostClassifier(**settings, learning_rate=model.learning_rate_)
            model.fit(past, callbacks=[stop])
    probabilities = model.predict_proba(test, thread_count=1)[:, 1]
    return figures | entry.judge(probabilities) | {"n_trees": model.tree_count_}

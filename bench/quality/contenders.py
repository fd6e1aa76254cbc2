"""The contenders by name, in the order in which they run. Each has one thread."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bench.quality.boosters import run_catboost, run_lightgbm, run_updated_lightgbm
from bench.quality.entry import Entry, Figures, timing
from bench.quality.libffm import run_libffm, run_refitted_libffm
from bench.quality.ours import run_classifier, run_ffm, run_updated_classifier
from bench.quality.vowpal import run_updated_vowpal_wabbit

Contenders = dict[str, Callable[[Entry], Figures]]


def run_constant(entry: Entry) -> Figures:
    """Give every row the past's share of positives."""
    labels = entry.table.past.labels
    with timing() as figures:
        share = labels.mean()
    return figures | entry.judge(np.full(len(entry.table.test.labels), share))


FITTED_ONCE: Contenders = {
    "CatBoost": run_catboost,
    "constant": run_constant,
    "LightGBM": run_lightgbm,
    "libffm": run_refitted_libffm,
    "FFMClassifier": run_classifier,
    "no-search": partial(run_classifier, search=False),
    "shuffled": partial(run_classifier, shuffled=True),
    "shuffled-no-search": partial(run_classifier, shuffled=True, search=False),
}
UPDATED_PEERS: Contenders = {
    "updated-VW": run_updated_vowpal_wabbit,
    "updated-LightGBM": run_updated_lightgbm,
}
UPDATED: Contenders = UPDATED_PEERS | {
    "updated": run_updated_classifier,
    "updated-shuffled": partial(run_updated_classifier, shuffled=True),
}
ON_LATER_ROWS = FITTED_ONCE | UPDATED
ON_RANDOM_ROWS: Contenders = {
    "libffm": run_libffm,
    "FFM": run_ffm,
    "no-search": partial(run_classifier, search=False),
    "FFMClassifier": run_classifier,
    "LightGBM": run_lightgbm,
    "CatBoost": run_catboost,
}

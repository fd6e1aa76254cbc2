"""ffm_gpu at its defaults, as a mean over seeds."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from statistics import mean
from typing import Any

import ffm_gpu
from bench.quality.binning import BINNINGS, Binning, convert
from bench.quality.entry import Entry, Figures, judge_updates, timing

_WARM_UP_ROWS = 250  # of each label


def average_seeds(run: Callable[[int], Figures], n_seeds: int) -> Figures:
    """The mean of each figure, and under "worst" the figures of the seed with the highest loss."""
    runs = [run(seed) for seed in range(n_seeds)]
    worst = max(range(n_seeds), key=lambda seed: runs[seed]["loss"])
    means = {name: mean(figures[name] for figures in runs) for name in runs[0]}
    return means | {"n_seeds": n_seeds, "worst": runs[worst] | {"seed": worst}}


def _over_seeds(run: Callable[..., Figures]) -> Callable[..., Figures]:
    """Make a contender of `run(entry, seed)`. A run on a few rows first loads the compiled code."""

    @wraps(run)
    def contend(entry: Entry, **options: Any) -> Figures:
        run(replace(entry, table=entry.table.shrink(_WARM_UP_ROWS), models={}), 0, **options)
        return average_seeds(lambda seed: run(entry, seed, **options), entry.n_seeds)

    return contend


@_over_seeds
def run_ffm(entry: Entry, seed: int) -> Figures:
    """Fit `FFM` on the very input that libffm had, which sets training apart from encoding."""
    binning = Binning(*entry.earlier.get("libffm", {}).get("binning", BINNINGS[1]))
    train, valid, test = convert(entry.table, binning)
    with timing() as figures:
        model = ffm_gpu.FFM.for_data(train, device="cpu", n_jobs=1, random_state=seed)
        model.fit(train, eval_set=valid)
    return figures | entry.judge(model.predict(test))


@_over_seeds
def run_classifier(entry: Entry, seed: int, shuffled: bool = False, **params: Any) -> Figures:
    """Fit `FFMClassifier` on the raw columns, with no hint of their roles."""
    model, figures = _fit_classifier(entry, seed, shuffled, **params)
    if not params:
        entry.models[seed, shuffled] = model
    return figures | entry.judge(model.predict_proba(entry.table.test.frame)[:, 1])


@_over_seeds
def run_updated_classifier(entry: Entry, seed: int, shuffled: bool = False) -> Figures:
    """Go on from the default fit by `partial_fit`, which gets each part once it is scored."""
    model = entry.models.pop((seed, shuffled), None)
    if model is None:
        model, _ = _fit_classifier(entry, seed, shuffled)
    return judge_updates(
        entry,
        entry.table.test,
        lambda frame: model.predict_proba(frame)[:, 1],
        lambda part: model.partial_fit(*part),
    )


def _fit_classifier(
    entry: Entry, seed: int, shuffled: bool, **params: Any
) -> tuple[ffm_gpu.FFMClassifier, Figures]:
    """Fit the whole past of a log in order, or else the training rows with an `eval_set`."""
    table = entry.table
    if table.is_in_order:
        rows, options = table.past, {}
    else:
        rows, options = table.train, {"eval_set": tuple(table.valid)}
    if shuffled:
        rows = rows.shuffle(seed)
    with timing() as figures:
        model = ffm_gpu.FFMClassifier(device="cpu", n_jobs=1, random_state=seed, **params)
        model.fit(*rows, **options)
    return model, figures

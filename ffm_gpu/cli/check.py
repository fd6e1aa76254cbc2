"""Train and score small cases on a device, and compare them with the oracle."""

import platform
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import ffm_gpu
from ffm_gpu import FFM, Dataset, DeviceError, Epoch, Files, __version__, load, write_libffm
from ffm_gpu.backends import open_backend
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.disk_cache import SlicedDataset
from ffm_gpu.utils.arrays import Array, import_cupy

_N_ROWS, _N_FIELDS, _FEW_FIELDS, _N_FEATURES = 400, 14, 3, 2000
_N_TABLE_ROWS = 600  # enough for a default fit to search
_N_UPLOADED_IDS = 3_000_000  # enough to go in parts, on several threads
_TOLERANCE = 1e-4  # float32 against the oracle's float64


class _Setup(NamedTuple):
    """Where a case runs, and a folder of its own."""

    device: str
    n_jobs: int | None
    folder: Path

    @property
    def params(self) -> dict[str, Any]:
        return {"device": self.device, "n_jobs": self.n_jobs, "random_state": 0}

    def new_model(self, n_fields: int = _N_FIELDS, **settings: Any) -> FFM:
        defaults: dict[str, Any] = {"n_features": _N_FEATURES, "batch_size": 256}
        return FFM(n_fields, **defaults | self.params | settings)


_Case = Callable[[_Setup, _Setup], tuple[Array, Array]]
"""Takes the device and the oracle, and gives the numbers of each."""


def run(options: Namespace) -> None:
    device = open_backend(options.device, options.n_jobs).device
    for name, text in _describe(device).items():
        print(f"{name:<15}{text}", flush=True)
    failed = []
    for name, case in _CASES.items():
        try:
            difference = _measure_difference(case, device, options.n_jobs)
            has_passed, detail = difference <= _TOLERANCE, f"differs by {difference:.0e} at most"
        except Exception as error:  # The other cases help to find the cause.
            has_passed, detail = False, f"{type(error).__name__}: {error}"
        print(f"{name:<15}{'ok' if has_passed else 'FAILED':<8}{detail}", flush=True)
        if not has_passed:
            failed.append(name)
    if failed:
        raise DeviceError(
            f"{device} fails the check ({', '.join(failed)}); "
            "use another device, and report the lines above."
        )
    print(f"{device} agrees with the oracle.")


def _describe(device: str) -> dict[str, str]:
    lines = {"device": device, "system": platform.platform()}
    versions = {"ffm_gpu": __version__, "Python": platform.python_version()}
    versions |= {name: version(name) for name in ("NumPy", "Numba")}
    if device.startswith("cuda:"):
        cupy = import_cupy()
        card = cupy.cuda.runtime.getDeviceProperties(int(device.removeprefix("cuda:")))
        driver = cupy.cuda.runtime.driverGetVersion()
        lines["card"] = f"{card['name'].decode()}, sm_{card['major']}{card['minor']}"
        lines["driver"] = f"for CUDA {driver // 1000}.{driver % 1000 // 10}"
        versions["CuPy"] = cupy.__version__
        versions["NVRTC"] = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    return lines | {"versions": ", ".join(map(" ".join, versions.items()))}


def _measure_difference(case: _Case, device: str, n_jobs: int | None) -> float:
    with TemporaryDirectory() as ours, TemporaryDirectory() as oracles:
        setups = _Setup(device, n_jobs, Path(ours)), _Setup("reference", n_jobs, Path(oracles))
        actual, expected = case(*setups)
        return float(np.abs(actual - expected).max())


def _compare(compute: Callable[[_Setup], Array]) -> _Case:
    """Make the case that computes the same on the device and on the oracle."""
    return lambda setup, oracle: (compute(setup), compute(oracle))


def _compare_models(train: Callable[[_Setup], FFM]) -> _Case:
    """Make the case that trains on both. It compares losses, and the saved weights and scores."""

    def compute(setup: _Setup) -> Array:
        trained = train(setup)
        trained.save(setup.folder / "model")
        model = load(setup.folder / "model", setup.device, setup.n_jobs)
        losses = [epoch.train_loss for epoch in trained.history]
        offset = 0.5 if model.state.has_offset else None
        tests = _draw_grid(50, model.n_fields), _draw_sparse(50, model.n_fields)
        scores = [model.raw(rows, offset=offset) for rows in tests]
        return np.concatenate([losses, *model.get_weights().values(), *scores], axis=None)

    return _compare(compute)


def _draw_grid(n_rows: int = _N_ROWS, n_fields: int = _N_FIELDS, n_labels: int = 2) -> Dataset:
    """Skewed ids, since the kernels treat frequent and rare features in different ways."""
    rng = np.random.default_rng(n_rows)
    ids = (rng.zipf(1.5, (n_rows, n_fields)) + 100 * np.arange(n_fields)) % _N_FEATURES
    return Dataset.from_ids(ids, rng.integers(n_labels, size=n_rows))


def _draw_sparse(n_rows: int = _N_ROWS, n_fields: int = _N_FIELDS) -> Dataset:
    """Real values and row weights, with missing and multi-valued fields."""
    rng = np.random.default_rng(n_rows)
    offsets = np.append(0, rng.integers(20, size=n_rows).cumsum())
    fields, values = rng.integers(n_fields, size=offsets[-1]), rng.normal(size=offsets[-1])
    features = rng.zipf(1.5, offsets[-1]) % _N_FEATURES
    labels, weights = rng.integers(2, size=n_rows), rng.random(n_rows)
    return Dataset.from_entries(offsets, fields, features, values, labels, weights)


def _train_grid(setup: _Setup) -> FFM:
    model = setup.new_model()
    model.fit(_draw_grid().to(model.device), n_epochs=2)
    return model


def _train_sparse(setup: _Setup) -> FFM:
    model = setup.new_model(optimizer="sgd", loss="squared")
    model.fit(_draw_sparse(), n_epochs=2)
    return model


def _train_streamed(setup: _Setup) -> FFM:
    """Slices are streamed even where the device has room for them all."""
    model = setup.new_model()
    model.fit(SlicedDataset(_draw_grid(), Budget.of("64K", setup.folder)), n_epochs=1)
    return model


def _train_cached(setup: _Setup) -> FFM:
    """A GPU takes these rows from the cache on disk, and a host holds them in memory."""
    write_libffm(_draw_grid(), path := setup.folder / "rows")
    model, budget = setup.new_model(), "64K" if setup.device.startswith("cuda") else None
    model.fit(Files(path, max_data_memory=budget, cache_dir=setup.folder), n_epochs=1)
    return model


def _train_grown(setup: _Setup) -> FFM:
    model = setup.new_model(_FEW_FIELDS, n_features=1)
    model.partial_fit(_draw_grid(n_fields=_FEW_FIELDS))
    model.partial_fit(_draw_grid())
    return model


def _train_resumed(setup: _Setup) -> FFM:
    def interrupt(epoch: Epoch) -> None:
        if epoch.number == 2:
            raise InterruptedError

    fit = partial(FFM.fit, data=_draw_grid(), n_epochs=2, checkpoint=setup.folder / "checkpoint")
    with suppress(InterruptedError):
        fit(setup.new_model(), checkpoint_every=0, callback=interrupt)
    fit(model := setup.new_model())
    return model


def _train_with(setup: _Setup, n_fields: int = _N_FIELDS, **settings: Any) -> FFM:
    model = setup.new_model(n_fields, **settings)
    model.fit(_draw_grid(_N_ROWS, n_fields, settings.get("n_classes", 2)), n_epochs=1)
    return model


def _train_with_offset(setup: _Setup) -> FFM:
    model = setup.new_model(_FEW_FIELDS, loss="poisson")
    counts = _draw_grid(n_fields=_FEW_FIELDS, n_labels=5)
    model.fit(counts.with_offset(np.linspace(-1, 1, _N_ROWS)), n_epochs=1)
    return model


def _train_deterministic(setup: _Setup) -> FFM:
    first, second = (_train_with(setup, _FEW_FIELDS, deterministic=True) for _ in range(2))
    if not all(map(np.array_equal, first.get_weights().values(), second.get_weights().values())):
        raise DeviceError("two runs with one seed differ")
    return first


def _rank(setup: _Setup) -> Array:
    """Give the ten best scores, and each as `predict` gives it for the candidate that is named."""
    model, ids = _train_with(setup, _FEW_FIELDS), _draw_grid(100, _FEW_FIELDS).rows.features
    ids[:, 0] = 1
    indices, scores = model.rank([1], ids[:, 1:], top_k=10)
    return np.concatenate([scores, model.predict(Dataset.from_ids(ids[indices]))])


def _recommend(setup: _Setup) -> Array:
    rng = np.random.default_rng(0)
    users = rng.integers(40, size=_N_ROWS)
    log = {"user_id": users, "item_id": 4 * rng.integers(20, size=_N_ROWS) + users % 4}
    model = ffm_gpu.FFMRecommender(n_factors=4, batch_size=200, n_epochs=2, **setup.params).fit(log)
    losses = [epoch.train_loss for epoch in model.history_]
    tops = model.recommend(top_k=5), model.similar_items(top_k=5)
    return np.concatenate([losses, *(top.scores for top in tops)], axis=None)


def _upload(setup: _Setup, oracle: _Setup) -> tuple[Array, Array]:
    ids = np.arange(_N_UPLOADED_IDS, dtype=np.int32).reshape(-1, _FEW_FIELDS)
    return Dataset.from_ids(ids).to(setup.device).to(oracle.device).rows.features, ids


def _fit_table(setup: _Setup, oracle: _Setup) -> tuple[Array, Array]:
    """Search on the device alone. The oracle repeats the fit that was chosen."""
    rng = np.random.default_rng(0)
    sites, ads = rng.integers(4, size=(2, _N_TABLE_ROWS))
    table = {"site": sites.astype(str), "ad": ads.astype(str), "price": rng.random(_N_TABLE_ROWS)}
    labels = (sites == ads) ^ (rng.random(_N_TABLE_ROWS) < 0.2)
    model = ffm_gpu.FFMClassifier(**setup.params).fit(table, labels)
    repeated = ffm_gpu.FFMClassifier(search=False, **model.best_params_, **oracle.params)
    return model.predict_proba(table), repeated.fit(table, labels).predict_proba(table)


_CASES: dict[str, _Case] = {
    "grid": _compare_models(_train_grid),
    "sparse": _compare_models(_train_sparse),
    "streamed": _compare_models(_train_streamed),
    "cached": _compare_models(_train_cached),
    "grown": _compare_models(_train_grown),
    "resumed": _compare_models(_train_resumed),
    "ftrl": _compare_models(partial(_train_with, optimizer="ftrl")),
    "fm": _compare_models(partial(_train_with, field_aware=False, optimizer="adam")),
    "classes": _compare_models(
        partial(_train_with, n_fields=_FEW_FIELDS, loss="softmax", n_classes=3)
    ),
    "offset": _compare_models(_train_with_offset),
    "deterministic": _compare_models(_train_deterministic),
    "rank": _compare(_rank),
    "recommender": _compare(_recommend),
    "upload": _upload,
    "table": _fit_table,
}

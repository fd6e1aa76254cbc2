"""Open the pickles of releases 0.1.0 and 0.2.0.

Today's pickles hold a model file's header and tensors, and name only public classes. The older ones
name internal classes, in modules of which many are gone. Each such name gives an `_Old` object,
which only keeps what was pickled. The public class around it then calls an `upgrade_` function.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from ffm_gpu.backends.rows import Rows
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.state import Epoch

_OLD_FORMAT = 2


class _Old:
    """An instance of any old class: its attributes, or else the arguments that it was made from."""

    args: tuple[Any, ...]

    def __new__(cls, *args: Any) -> "_Old":
        old = super().__new__(cls)
        if args:
            old.args = args
        return old

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def _get_estimator(name: str) -> Any:
    if name not in ("FFMClassifier", "FFMRegressor"):
        raise AttributeError(name)
    return getattr(sys.modules["ffm_gpu"], name)


# What old pickles ask for, and today's modules do not have.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "backends.contract": {"Layout": _Old, "Weights": _Old},
    "dataset": {"Dataset": Dataset},
    "encoding.keys": {"KeySet": _Old},
    "encoding.learning": {"Limits": _Old},
    "estimators": {"__getattr__": _get_estimator},
    "model": {"Options": _Old, "_Options": _Old},
    "objective": {"Scale": _Old},
    "predictor": {"Predictor": _Old},
    "rows": {"Rows": Rows},
    "settings": {"Settings": _Old},
    "training": {"Epoch": Epoch},
    "vocabulary": {"Numbering": _Old, "Vocabulary": _Old},
}


def install_old_names() -> None:
    """Make the old names importable. Call it once today's modules have been imported."""
    for name, members in _OLD_NAMES.items():
        module = sys.modules.setdefault(f"ffm_gpu.{name}", ModuleType(f"ffm_gpu.{name}"))
        vars(module).update(members)


def upgrade_model(attributes: dict[str, Any]) -> dict[str, Any]:
    """Convert an old FFM's attributes to what `FFM.__getstate__` gives."""
    state = vars(attributes["_state"])
    weights, vocabulary = state["weights"], state["vocabulary"]
    header = {"format_version": _OLD_FORMAT, **vars(weights.layout)}
    header |= {name: vars(state[name]) for name in ("settings", "scale")}
    header |= {name: state[name] for name in ("seed", "n_epochs", "scores_strays")}
    header["column_names"] = attributes.get("_field_names", ())
    tensors = {name: table for name, table in vars(weights).items() if hasattr(table, "dtype")}
    if vocabulary:
        (tensors["field_ids"],), (tensors["feature_ids"],) = (
            index.args for index in (vocabulary.fields, vocabulary.features)
        )
    origin = state.get("origin")
    return {
        "header": header,
        "tensors": tensors,
        "device_options": attributes["_options"].args,
        "is_fitted": not state["untouched"],
        "is_seeded": state.get("is_seeded", True),
        "largest_given": state["largest_given"],
        "origin": origin and vars(origin),
        "history": attributes["history"],
        "best_epoch": attributes["best_epoch"],
    }


def upgrade_encoder(attributes: dict[str, Any]) -> dict[str, Any]:
    """Convert an old encoder's attributes to what `Encoder.__getstate__` gives."""
    header = {name: attributes[name] for name in ("roles", "names", "named")}
    header |= {"limits": vars(attributes["limits"]), "columns": []}
    keys, edges = [np.empty(0, np.uint64)], [np.empty(0)]
    for name, column in attributes["columns"].items():
        header["columns"].append({"name": name, **vars(column), "fields": (fields := [])})
        for part, old in column.fields.items():
            field = {"part": part, **vars(old)}
            known = field.pop("known")
            runs = {"keys": known.args[0] if isinstance(known, _Old) else known.keys}
            runs |= {kind: field.pop(kind) for kind in ("edges", "coarse_edges")}
            fields.append(field | {f"n_{kind}": len(run) for kind, run in runs.items()})
            keys.append(runs["keys"])
            edges += runs["edges"], runs["coarse_edges"]
    if crosses := attributes.get("crosses"):
        header["crosses"] = vars(crosses)
    tensors = {"keys": np.concatenate(keys), "edges": np.concatenate(edges)}
    return {"header": header, "tensors": tensors, "n_jobs": attributes["n_jobs"]}


def upgrade_estimator(attributes: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Convert an old estimator's attributes, whose parameters were None by default."""
    derived = ("model_", "encoder_", "history_", "best_epoch_", "classes_", "n_features_in_")
    dropped = (*derived, "feature_names_in_", "_predictor")
    upgraded = {name: value for name, value in attributes.items() if name not in dropped}
    upgraded |= {name: value for name, value in defaults.items() if upgraded.get(name) is None}
    if "_predictor" not in attributes:
        return upgraded
    old = vars(attributes["_predictor"])
    model, encoder = old["model"], old["encoder"]
    header = {name: old.get(name) for name in ("classes", "label", "positive_share", "weight")}
    header |= {"history": model.history, "best_epoch": model.best_epoch, "params": {}}
    for name, value in old["params"].items():
        if name not in ("fields", "callbacks"):
            header["params"][name] = list(value.items()) if isinstance(value, dict) else value
    if hasattr(encoder, "columns"):
        packed = encoder.__getstate__()
        header["encoder"], tensors = packed["header"], packed["tensors"]
    else:
        tensors = {"column_fields": encoder.fields}
    return upgraded | {"pipeline_": (model, header, tensors)}

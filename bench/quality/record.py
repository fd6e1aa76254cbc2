"""The JSON file of results, which several processes may add to at once.

It holds "tables", with the "hardware" and "versions" of their last run. The logs in the order of
time may share names with those, so they have a record of the same form under "later".
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from bench.quality.entry import Figures
from bench.quality.tables import Table
from bench.report import describe_hardware

LATER = "later"
_PACKAGES = ("ffm_gpu", "lightgbm", "catboost", "vowpalwabbit")


def read_record(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {"tables": {}}


def read_results(path: Path, name: str, table: Table) -> dict[str, Figures]:
    """The figures of each contender that has run on the table."""
    return _select(read_record(path), table)["tables"].get(name, {}).get("results", {})


def add_result(path: Path, name: str, table: Table, contender: str, figures: Figures) -> None:
    """Write one contender's figures, and keep all else that the file holds by now."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent):
        record = read_record(path)
        section = _select(record, table)
        section["hardware"] = describe_hardware()
        section["versions"] = section.get("versions", {}) | _find_versions()
        line = section["tables"].setdefault(name, {"results": {}})
        line["results"][contender] = figures
        rows = table.past if table.is_in_order else table.train
        line["n_rows"], line["n_columns"] = rows.frame.shape
        line["is_log"] = table.is_log

        draft = path.with_name(f"{path.name}.new")  # A reader never meets half a file.
        later_first = dict(sorted(record.items(), key=lambda item: item[0] != LATER))
        draft.write_text(json.dumps(later_first, indent=1) + "\n")
        draft.replace(path)


def _select(record: dict, table: Table) -> dict:
    return record.setdefault(LATER, {"tables": {}}) if table.is_in_order else record


def _find_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock on `folder`. One on the file would be lost when the file is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

"""Keep slow, deterministic results in build/, for other tests, other processes and later runs."""

from pathlib import Path

import joblib

ROOT = Path(__file__).parents[1]


def cache_on_disk(function, *patterns, version):
    """`function`, whose results are kept until `version` or a file of these patterns changes."""
    sources = [path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    folder = ROOT / "build" / "results" / joblib.hash((sources, version))
    return joblib.Memory(folder, verbose=0).cache(function)

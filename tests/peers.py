"""The models that libffm and xLearn trained, in tests/golden/peers."""

from pathlib import Path

import numpy as np

from ffm_gpu import load, read_libffm

FOLDER = Path(__file__).parent / "golden" / "peers"
NAMES = sorted(path.stem for path in FOLDER.glob("*.model"))
LIBFFM, XLEARN = "libffm_k4_norm", "xlearn_adagrad_k4_norm"


def model_path(name):
    return FOLDER / f"{name}.model"


def load_peer(name, device="cpu", **stated):
    if name.startswith("xlearn"):
        stated = {"normalize": name.endswith("_norm"), **stated}
    return load(model_path(name), device, **stated)


def read_rows(name="test"):
    return read_libffm(FOLDER / f"{name}.ffm")


def assert_as_printed(name, raw):
    """To half a unit of the sixth digit, and the rounding of both programs' float32 sums."""
    printed, raw = np.loadtxt(FOLDER / f"{name}.pred"), np.asarray(raw, dtype=float)
    ours = raw if name.startswith("xlearn") else 1 / (1 + np.exp(-raw))
    unit = 10 ** (np.floor(np.log10(abs(printed))) - 5)
    np.testing.assert_array_less(abs(ours - printed), unit / 2 + 5e-7 * np.maximum(abs(ours), 1))

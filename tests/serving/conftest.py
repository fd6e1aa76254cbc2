import numpy as np
import pytest

from ffm_gpu import FFM, Dataset
from tests.samples import randomize

N_FIELDS, N_FEATURES = 11, 40


def draw_rows(seed, n_rows, most_entries, n_fields=N_FIELDS, n_features=N_FEATURES, gap=1):
    """Rows with absent, repeated and unsorted fields, and with zeros among their values."""
    rng = np.random.default_rng(seed)
    return [
        [
            (int(rng.integers(n_fields)), gap * int(rng.integers(n_features)), float(value))
            for value in rng.choice([0, 1, 1, -0.5, 1.75], rng.integers(most_entries + 1))
        ]
        for _ in range(n_rows)
    ]


def make_model(device="cpu", gap=None, **settings):
    """Random weights. With a `gap`, it knows some multiples of it, in all fields but one."""
    if gap is None:
        return randomize(FFM(N_FIELDS, N_FEATURES, device=device, **settings))
    known = [(j % N_FIELDS, gap * j, 1) for j in range(N_FEATURES) if j % N_FIELDS != 2]
    return randomize(FFM.for_data(Dataset.from_rows([known]), device=device, **settings))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"

"""Small invented tables for the tests of the encoder and of what builds on it."""

import numpy as np
import pandas as pd


def visits(n_rows, seed=0):
    """A raw table, and labels that mostly follow from the pair of its first two columns."""
    rng = np.random.default_rng(seed)
    site, advert = rng.integers(4, size=(2, n_rows))
    frame = pd.DataFrame(
        {
            "site": np.array(["news", "shop", "mail", "café"])[site],
            "advert": 1000 + 37 * advert,
            "zip": rng.choice(["02134", "10001", "00501"], n_rows),
            "price": np.where(rng.random(n_rows) < 0.1, np.nan, rng.random(n_rows).round(3)),
            "day": np.datetime64("2024-01-20") + rng.integers(20, size=n_rows),
            "member": rng.random(n_rows) < 0.5,
        }
    )
    return frame, ((site % 2 == advert % 2) ^ (rng.random(n_rows) < 0.05)).astype(int)

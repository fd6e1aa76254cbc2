"""Small invented data for the tests above the backends."""

import numpy as np

from ffm_gpu import Dataset

N_FIELDS, N_FEATURES = 3, 12
ROW = [(0, 1, 1.0), (1, 5, 1.0), (2, 9, 1.0)]


def clicks(n_rows, seed=0, noise=0.1):
    """Ids, and labels that only the pair of the first two fields predicts."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(4, size=(n_rows, N_FIELDS)) + 4 * np.arange(N_FIELDS)
    labels = (ids[:, 0] % 2 == ids[:, 1] % 2) ^ (rng.random(n_rows) < noise)
    return ids, labels.astype(float)


def click_data(n_rows, seed=0, noise=0.1):
    return Dataset.from_ids(*clicks(n_rows, seed, noise))


def formula(weights, row, normalize=False):
    """The score as its definition reads: a sum over all pairs of entries."""
    length = np.sqrt(sum(value**2 for *_, value in row)) if normalize else 1
    row = [(field, feature, value / (length or 1)) for field, feature, value in row]
    factors = weights["factors"].astype(float)
    score = weights["bias"] + sum(weights["linear"][feature] * value for _, feature, value in row)
    for a, (field_a, feature_a, value_a) in enumerate(row):
        for field_b, feature_b, value_b in row[:a]:
            score += factors[feature_a, field_b] @ factors[feature_b, field_a] * value_a * value_b
    return score


def randomize(model, seed=0):
    rng = np.random.default_rng(seed)
    model.set_weights(**{k: rng.normal(size=np.shape(v)) for k, v in model.get_weights().items()})
    return model


def assert_same_weights(actual, expected, atol=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=atol, err_msg=name)

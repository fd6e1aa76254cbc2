"""Converted models of libffm's and xLearn's keep their predictions when served."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import Dataset, Scorer, load
from tests.peers import NAMES, XLEARN, assert_as_printed, load_peer, read_rows


@pytest.mark.parametrize("name", NAMES)
def test_a_scorer_reproduces_the_peers_predictions(name, tmp_path):
    load_peer(name).save(tmp_path / "model")
    scorer = Scorer(tmp_path / "model")
    assert_as_printed(name, [scorer.raw(row) for row in read_rows().to_rows()])


def test_a_16_bit_export_keeps_the_linear_terms_of_unknown_fields(tmp_path):
    load_peer(XLEARN).save(tmp_path / "model", serving="float16")
    expected = load(tmp_path / "model", "cpu").predict(read_rows())
    assert_allclose(Scorer(tmp_path / "model").predict_many(read_rows()), expected, atol=1e-6)


@pytest.mark.parametrize("context", [[(0, 3, 1.0)], [(0, 3, 1.0), (8, 12, 2.0)]])
def test_ranking_keeps_the_linear_terms_of_unknown_fields(device, context):
    model, data = load_peer(XLEARN, device), read_rows()
    expected = model.predict(Dataset.from_rows([context + row for row in data.to_rows()]))
    indices, scores = model.rank(context, data)
    assert_allclose(scores, expected[indices], atol=1e-6)

    ids = np.array([[3, 12, 20, 28, 36, 7, 9]])
    scores = model.rank(ids[0, :4], ids[:, 4:]).scores
    assert_allclose(scores, model.predict(Dataset.from_ids(ids)), atol=1e-6)

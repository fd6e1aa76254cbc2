import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import FFM, DataError, Dataset, Scorer, SettingError, load
from ffm_gpu.utils.arrays import move, on_gpu
from tests.samples import randomize
from tests.serving.conftest import N_FEATURES, N_FIELDS, draw_rows, make_model

IDS = np.random.default_rng(0).integers(N_FEATURES, size=(12, N_FIELDS))
CONTEXT, ITEMS = IDS[0, :7], IDS[:, 7:]


def assert_ranks(ranking, model, joined, top_k=None):
    expected = model.predict(Dataset.from_rows(joined))
    assert_allclose(ranking.scores, np.sort(expected)[::-1][:top_k], rtol=2e-5, atol=2e-5)
    assert_allclose(ranking.scores, expected[ranking.indices], rtol=2e-5, atol=2e-5)
    assert len(set(ranking.indices)) == len(ranking.indices)


@pytest.mark.parametrize("gap", [None, 2**40])
def test_ranking_scores_the_joined_rows(device, gap, monkeypatch):
    monkeypatch.setattr("ffm_gpu.scoring.ranking._JOINED_ENTRIES", 50)
    model, gap = make_model(device, gap), gap or 1
    items = [[(7 + f, gap * int(j), 1) for f, j in enumerate(row)] for row in ITEMS]
    dense = [(f, gap * int(j), 1) for f, j in enumerate(CONTEXT)]
    assert_ranks(model.rank(gap * CONTEXT, gap * ITEMS, 5), model, [dense + i for i in items], 5)

    for context in ([(f, j, 0.5) for f, j, _ in dense], [(6, gap, 2), (0, 0, 1), (0, gap, -1)]):
        assert_ranks(model.rank(context, gap * ITEMS), model, [context + i for i in items])
        for rows in (items, draw_rows(0, 9, 6, gap=gap)):
            ranking = model.rank(context, Dataset.from_rows(rows))
            assert_ranks(ranking, model, [context + row for row in rows])


@pytest.mark.parametrize("serving", [None, "float16"])
@pytest.mark.parametrize("gap", [None, 3])
@pytest.mark.parametrize(("n_factors", "normalize"), [(4, True), (2, False), (9, True)])
def test_a_scorer_ranks_rows_that_share_fields(path, serving, gap, n_factors, normalize):
    model = make_model(gap=gap, n_factors=n_factors, normalize=normalize, loss="squared")
    model.save(path, serving=serving)
    model, scorer = load(path, "reference"), Scorer(path)
    rows = draw_rows(2, 20, 20, gap=gap or 1)
    for context in [[], [(0, 0, 0.0)], *draw_rows(3, 5, 15, gap=gap or 1)]:
        ranking = scorer.rank(context, Dataset.from_rows(rows))
        assert_ranks(ranking, model, [context + row for row in rows])


@pytest.mark.parametrize("serving", ["float32", "float16"])
def test_a_model_from_xlearn_scores_features_in_unknown_fields(device, path, serving):
    model = FFM.for_data(Dataset.from_ids([[0, 1], [2, 3]]), device="cpu")
    randomize(model).state.scores_unknown_fields = True
    model.save(path, serving=serving)
    model, scorer = load(path, device), Scorer(path)
    context, rows = [(0, 1, 1.0), (5, 2, 2.0)], draw_rows(0, 9, 6, n_fields=4, n_features=6)
    for ranker in (model, scorer):
        ranking = ranker.rank(context, Dataset.from_rows(rows))
        assert_ranks(ranking, model, [context + row for row in rows])
    assert_allclose([*map(scorer.raw, rows)], model.raw(Dataset.from_rows(rows)), atol=1e-5)


def test_huge_values_are_scaled_before_they_multiply():
    model, context = make_model(), [(0, 1, 1e30), (1, 2, 2e30)]
    rows = [[(2, 3, 3e30)], [(2, 3, 1.0)], [(2, 3, 3e38)]]
    assert_ranks(model.rank(context, Dataset.from_rows(rows)), model, [context + r for r in rows])


def test_threads_do_not_change_a_ranking():
    items = np.random.default_rng(0).integers(N_FEATURES, size=(20_000, 4))
    assert_array_equal(*(make_model(n_jobs=n_jobs).rank(CONTEXT, items) for n_jobs in (1, 3)))


def test_equal_candidates_keep_their_order(device):
    model = make_model(device)
    best = model.rank(CONTEXT, ITEMS[:2], 1).indices[0]
    items = np.tile(ITEMS[:2], (4, 1))
    assert model.rank(CONTEXT, items, 3).indices.tolist() == [best, best + 2, best + 4]
    assert len(model.rank(CONTEXT, items, 100).indices) == 8
    assert [len(part) for part in model.rank(CONTEXT, ITEMS[:0], 3)] == [0, 0]


def test_a_catalogue_on_the_gpu_is_ranked_there(gpu):
    model = make_model(gpu)
    ranking = model.rank(CONTEXT, Dataset.from_ids(ITEMS).to(gpu).rows.features, 3)
    assert all(map(on_gpu, ranking))
    assert_array_equal(move(ranking.indices, np), make_model().rank(CONTEXT, ITEMS, 3).indices)


@pytest.mark.parametrize(
    ("context", "candidates", "message"),
    [
        ([-1], ITEMS, "context: got the feature -1"),
        ([N_FEATURES], ITEMS, "context row 0: got the feature 40"),
        (CONTEXT, [[0], [N_FEATURES]], "candidates row 1: got the feature 40"),
        (CONTEXT, np.int32([[0], [-1]]), "row 1: got the feature -1"),
        (CONTEXT, IDS[:, :5], "candidates row 0: got the field 11"),
        (CONTEXT, [1, 2], r"the shape \(2,\)"),
        (CONTEXT, {"item": [1]}, "candidates is a table"),
    ],
)
def test_bad_rows_are_refused(device, context, candidates, message):
    with pytest.raises(DataError, match=message):
        make_model(device).rank(context, candidates)


def test_a_bad_top_k_is_refused():
    with pytest.raises(SettingError, match="top_k is 0"):
        make_model().rank(CONTEXT, ITEMS, 0)

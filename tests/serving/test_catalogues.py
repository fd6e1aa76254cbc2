"""Candidates that are ranked again and again score as they did at first."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ffm_gpu import FFM, Dataset, Scorer, load
from ffm_gpu.scoring import catalogues
from tests.serving.conftest import N_FEATURES, N_FIELDS, make_model

IDS = np.random.default_rng(0).integers(N_FEATURES, size=(30, N_FIELDS))
CONTEXT = [(0, 1, 1.0), (1, 2, 0.5), (1, 3, -2.0), (4, 5, 1.0)]


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch):
    """Whether each call of `Catalogue.score` has given scores."""
    calls, score = [], catalogues.Catalogue.score

    def record(*arguments):
        calls.append((scores := score(*arguments)) is not None)
        return scores

    monkeypatch.setattr(catalogues.Catalogue, "score", record)
    monkeypatch.setattr(catalogues, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(catalogues, "_CALLS_TO_WAIT", 1)
    return calls


def draw_items(gap=1):
    """Of several lengths, with a field that has several entries."""
    fields, values = [7, 8, 8, 9], [1.0, 0.3, 2.0, -1.0]
    rows = [list(zip(fields, (gap * ids).tolist(), values, strict=False)) for ids in IDS]
    return [row[: 2 + number % 3] for number, row in enumerate(rows)]


def assert_scores(ranker, model, context, rows, data):
    ranking = ranker.rank(context, data)
    expected = model.predict(Dataset.from_rows([context + row for row in rows]))
    assert_allclose(ranking.scores, expected[ranking.indices], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("serving", [None, "float16"])
@pytest.mark.parametrize(("gap", "normalize"), [(None, True), (3, True), (3, False)])
def test_the_shortcut_scores_the_joined_rows(path, serving, gap, normalize, shortcuts):
    make_model(gap=gap, normalize=normalize, n_factors=3, loss="squared").save(
        path, serving=serving
    )
    model, rows = load(path, "cpu"), draw_items(gap or 1)
    context = [(field, feature * (gap or 1), value) for field, feature, value in CONTEXT]
    if gap:  # Unknown ids count only in a row's length.
        rows[0], context = [(7, 1, 5.0), (50, 3, 1.0)], [*context, (5, 1, 1.0)]
    data = Dataset.from_rows(rows)
    for ranker in (model, Scorer(path)):
        for each in (context, context, context[:1], [*context, (8, 3, 1.0)]):
            assert_scores(ranker, model, each, rows, data)
    assert shortcuts == [True, True, False] * 2


@pytest.mark.parametrize("gap", [None, 3])
def test_a_plain_fm_takes_it_whatever_the_fields(path, gap, shortcuts):
    make_model(gap=gap, field_aware=False).save(path)
    model, rows = load(path, "cpu"), draw_items(gap or 1)
    context = [(0, 3, 1.0), (2, 9, 0.5), (8, 12, -2.0)]  # With a gap, the field 2 is unknown.
    data = Dataset.from_rows(rows)
    for ranker in (model, model, Scorer(path)):
        for _ in range(2):
            assert_scores(ranker, model, context, rows, data)
    assert shortcuts == [True] * 4


def test_offsets_and_classes_rank_as_at_first(shortcuts):
    data, offset = Dataset.from_rows(draw_items()), np.linspace(-3, 3, len(IDS))
    for settings, options in (
        ({"loss": "poisson"}, {"offset": offset}),
        ({"loss": "softmax", "n_classes": 3}, {"label": 2}),
    ):
        model = FFM(N_FIELDS, N_FEATURES, device="cpu", random_state=0, **settings)
        first, second = (model.rank(CONTEXT, data, **options) for _ in range(2))
        assert_allclose(second, first, rtol=1e-4)
    assert shortcuts == [True]


def test_it_follows_a_write_to_the_ids(shortcuts):
    model, ids = make_model(), IDS[:, :3].astype(np.int32)
    data, context = Dataset.from_ids(ids), [(5, 1, 1.0)]
    for _ in range(2):
        for _ in range(2):
            rows = [
                [(field, feature, 1.0) for field, feature in enumerate(row)] for row in ids.tolist()
            ]
            assert_scores(model, model, context, rows, data)
        ids[0] = ids[1]
    assert shortcuts == [True, True]


def test_it_follows_every_change_of_the_weights(shortcuts):
    model, rows = make_model(learning_rate=1.0), draw_items()
    data, train = Dataset.from_rows(rows), Dataset.from_ids(IDS, np.arange(30) % 2)

    def check(epoch=None):
        for _ in range(2):
            assert_scores(model, model, CONTEXT, rows, data)
        assert shortcuts.pop()

    check()
    model.train_step(train)
    check()
    model.set_weights(linear=np.linspace(-1, 1, N_FEATURES))
    check()
    model.fit(train, eval_set=Dataset.from_ids(IDS, 1 - train.labels), callback=check)
    assert model.best_epoch < len(model.history)
    check()

"""`partial_fit`: new ids join a model, and what it knew stays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import FFM, DataError, Dataset, SettingError, load, write_libffm
from ffm_gpu.metrics import auc
from ffm_gpu.params import Stopping
from ffm_gpu.training.fit import FitOptions, grow_state
from ffm_gpu.training.growth import Renumbering
from tests.samples import assert_same_weights, click_data, clicks


def day(n_rows, offset, fields=(1, 3, 5), seed=0):
    """The clicks, with ids 10 apart from `offset` on."""
    ids, labels = clicks(n_rows, seed, noise=0)
    rows = [[(f, 10 * int(j) + offset, 1.0) for f, j in zip(fields, r, strict=True)] for r in ids]
    return Dataset.from_rows(rows, labels)


@pytest.mark.parametrize("is_sized", [False, True])
@pytest.mark.parametrize("fields", [(1, 3, 5), (0, 2, 9)])
def test_old_rows_score_as_before_and_new_ones_are_learned(device, is_sized, fields):
    old, new = day(60, 0), day(150, 205 if is_sized else 5, fields)
    settings = {"device": device, "random_state": 0, "linear": False}
    model = FFM(6, 111, **settings) if is_sized else FFM.for_data(old, **settings)
    model.fit(old, n_epochs=2)
    before = model.raw(old)
    model.partial_fit(new, n_epochs=4)
    assert model.n_features == (316 if is_sized else 24)
    assert_allclose(model.raw(old), before, atol=1e-6)
    assert auc(new.labels, model.predict(new)) == 1


def test_the_optimiser_goes_on_as_if_the_room_had_been_there(device):
    old, more = click_data(40), Dataset.from_rows([[(0, 20, 1.0)], [(3, 21, 1.0)]], [1, 0])
    grown, plain = (FFM(3, 12, learning_rate=0.2, device=device, random_state=0) for _ in range(2))
    for model in (grown, plain):
        model.fit(old, n_epochs=1)
    grown.state = grow_state(grown.state, grown.backend, more, FitOptions(grow=True))
    for model in (grown, plain):
        model.fit(old, n_epochs=1)
    assert (grown.n_fields, grown.n_features) == (4, 22)
    assert_allclose(grown.raw(old), plain.raw(old), atol=1e-5)


def test_no_random_start_is_left_where_the_new_rows_do_not_train():
    model = FFM(3, 12, device="cpu", random_state=0)
    model.fit(click_data(40), n_epochs=1)
    model.partial_fit(Dataset.from_rows([[(0, 1, 1.0), (3, 15, 1.0)]], [1]))
    factors = model.get_weights()["factors"]
    assert np.flatnonzero(factors[:, 3].any(axis=1)).tolist() == [1, 15]
    assert not factors[12:15].any()


def test_a_child_starts_as_its_parent(device):
    model = FFM.for_data(data := click_data(40), device=device, random_state=0)
    model.fit(data, n_epochs=1)
    before = model.raw(Dataset.from_ids([[1, 5, 9], [99, 5, 9]]))
    options = FitOptions(grow=Renumbering(2 * np.arange(12), np.array([3, 5]), np.array([2, 99])))
    model.state = grow_state(model.state, model.backend, Dataset.from_ids([[5, 10, 18]]), options)
    assert_allclose(model.raw(Dataset.from_ids([[3, 10, 18], [5, 10, 18]])), before, atol=1e-6)


def test_days_in_files_survive_saving(tmp_path):
    model = FFM.for_data(first := day(200, 0), device="cpu", random_state=0)
    model.partial_fit(first)
    model.save(tmp_path / "model")
    write_libffm(second := day(200, 2**40), tmp_path / "second.ffm")
    loaded = load(tmp_path / "model", "cpu")
    loaded.partial_fit(tmp_path / "second.ffm")
    model.partial_fit(second)
    assert_same_weights(loaded.get_weights(), model.get_weights())
    loaded.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model", "cpu").raw(second), model.raw(second))


@pytest.mark.parametrize(
    ("row", "label", "error"), [((0, 50, 1.0), 2, DataError), ((0, 2**40, 1.0), 1, SettingError)]
)
def test_bad_rows_leave_the_model_ungrown(row, label, error):
    model = FFM(3, 12, device="cpu")
    before = model.get_weights()
    with pytest.raises(error):
        model.partial_fit(Dataset.from_rows([[row]], [label]))
    assert_same_weights(model.get_weights(), before)


@pytest.mark.parametrize("first_unit", [0, 1])
def test_regression_follows_targets_that_outgrow_their_scale(device, first_unit, monkeypatch):
    ids, labels = clicks(150, noise=0)
    model = FFM(3, 12, loss="squared", device=device, random_state=0)
    model.partial_fit(Dataset.from_ids(ids, first_unit * labels))
    later = Dataset.from_ids(ids, 1e4 * labels)
    error = np.mean((model.predict(later) - later.labels) ** 2) / 2
    with monkeypatch.context() as patch:  # The change of scale alone moves no score.
        patch.setattr("ffm_gpu.training.loop.Trainer.fit", lambda *arguments: None)
        before = model.predict(later)
        model.run_fit(later, None, FitOptions(Stopping(n_epochs=1)))
        assert_allclose(model.predict(later), before, atol=1e-5)
    assert model.partial_fit(later, n_epochs=8) < error / 20


@pytest.mark.parametrize("is_sized", [False, True])
def test_forgotten_ids_are_ignored_and_may_come_back(device, is_sized, tmp_path):
    old, kept, new = day(60, 0), day(60, 200), day(60, 400, fields=(1, 3, 7))
    settings = {"device": device, "random_state": 0, "forget_after": 120}
    model = FFM(6, 111, **settings) if is_sized else FFM.for_data(old, **settings)
    model.fit(old, n_epochs=2)
    model.fit(kept, n_epochs=2)
    model.save(tmp_path / "model")
    model, before = load(tmp_path / "model", device), model.raw(kept)
    assert model.n_features == 24

    model.state = grow_state(model.state, model.backend, new, FitOptions())
    assert model.n_features == 24
    assert_allclose(model.raw(kept), before, atol=1e-6)
    assert_allclose(model.raw(old), model.get_weights()["bias"], atol=1e-6)
    model.partial_fit(old, n_epochs=20)
    assert auc(old.labels, model.raw(old)) > 0.8


def test_the_last_rows_are_counted_exactly_and_steps_count_too(tmp_path):
    rows = Dataset.from_ids([[n] for n in range(10)], [0, 1] * 5)
    model = FFM.for_data(rows, device="cpu")
    model.fit(rows, n_epochs=1)
    model.forget_after = 4
    write_libffm(rows, tmp_path / "rows.ffm")
    model.partial_fit(tmp_path / "rows.ffm", n_epochs=3)
    assert model.state.list_ids()[1].tolist() == [6, 7, 8, 9]
    model.train_step(Dataset.from_ids([[6], [99]], [0, 1]))
    model.partial_fit(Dataset.from_ids([[0]], [1]))
    assert model.state.list_ids()[1].tolist() == [0, 6, 9]
    model.partial_fit(Dataset.from_rows([[]] * 5, [1] * 5))
    assert model.state.list_ids()[1].tolist() == [0]

"""An encoder learns from blocks what it learns from the whole table, in whatever order."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import DataError, Encoder
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.counting import Sketch, ValueCounter
from ffm_gpu.encoding.field_fitter import log_edges, quantile_edges
from ffm_gpu.encoding.fields import RARE, Masking
from ffm_gpu.encoding.passes import TableBlock

N_ROWS = 3000
RNG = np.random.default_rng(0)
LABELS = np.sort(RNG.integers(2, size=N_ROWS)).astype(float)
IDS = RNG.integers(900, size=N_ROWS)
WORDS = [f"u{n}" for n in IDS]
FRACTIONS = RNG.normal(size=N_ROWS).round(3)
DAYS = (np.datetime64("2024-01-01T00") + np.sort(IDS) * 3).astype("datetime64[s]").astype(str)


class Blocks:
    """Counts the passes over some rows."""

    def __init__(self, columns, labels=LABELS, weights=None, size=250):
        self.columns, self.labels, self.weights, self.size = columns, labels, weights, size
        self.n_passes = 0

    def __iter__(self):
        self.n_passes += 1
        for start in range(0, len(self.labels), self.size):
            rows = slice(start, start + self.size)
            table = Table.of({name: cells[rows] for name, cells in self.columns.items()})
            weights = None if self.weights is None else self.weights[rows]
            yield TableBlock(table.after(start), self.labels[rows], weights)


@pytest.fixture(autouse=True)
def small_merges(monkeypatch):
    monkeypatch.setattr("ffm_gpu.encoding.counting._CHUNK_SIZE", 200)
    monkeypatch.setattr("ffm_gpu.encoding.counting._MAX_RUNS", 3)


def fit(blocks, roles=None):
    encoder = Encoder(roles)
    encoder.fit_blocks(blocks, Budget.of("64K"))
    return encoder


def assert_fits_as_the_whole(blocks, roles=None):
    with warnings.catch_warnings(action="ignore"):
        header, tensors = fit(blocks, roles).pack()
        whole = Encoder(roles).fit(blocks.columns, blocks.labels, blocks.weights)
    expected_header, expected = whole.pack()
    assert header == expected_header
    assert_array_equal(tensors["keys"], expected["keys"])
    assert_allclose(tensors["edges"], expected["edges"], rtol=1e-12)
    return whole.columns["x"]


def late(cells, *last):
    return [*map(str, cells[: N_ROWS - len(last)]), *last]


@pytest.mark.parametrize(
    ("cells", "role", "n_passes"),
    [
        (WORDS, "category", 1),
        (IDS, "integer", 1),
        (IDS // 9 + 20 * LABELS, "integer", 1),
        (np.sort(FRACTIONS), "bins", 1),
        (DAYS, "time", 1),
        ([[word, "a"][: len(word) - 2] for word in WORDS], "list", 1),
        (late(IDS, "0.5"), "bins", 1),
        (late(IDS, "", "NA", "?"), "integer", 1),
        (late(IDS, "unknown"), "integer", 1),
        (late(IDS, *"abcd"), "category", 1),
        (late(IDS, "007"), "category", 1),
        (late(IDS, str(2**60)), "category", 1),
        ([None] * 2000 + [*FRACTIONS[2000:]], "bins", 1),
        (late(FRACTIONS, *"abcd"), "category", 2),
        (late(["1.1", "1.2"] * N_ROWS, "1.10"), "category", 2),
        ([""] * 2000 + [*DAYS[2000:]], "time", 2),
        ([*DAYS[:700], *WORDS[700:]], "category", 2),
        ([None] * 2000 + [[word] for word in WORDS[2000:]], "list", 2),
        ([f"{1 + n // 100}/3/2024" for n in np.sort(IDS)[:-1]] + ["13/3/2024"], "time", 2),
        ([""] * 2000 + [f"{n % 28 + 1}/3/2024" for n in range(1000)], "time", 2),
        (14_102_100 + np.sort(IDS) // 100 * 100 + IDS % 24, "time", 2),
        (late(14_102_100 + IDS // 100 * 100 + IDS % 24, "14102199"), "integer", 2),
        (late(IDS, "1,5"), "bins", 2),
        ([f"{n // 8 + 1},{n % 1000:03}" for n in range(N_ROWS - 1)] + ["1,234.5"], "bins", 1),
        (late(IDS, "1,234.5"), "bins", 2),
        (late(FRACTIONS, "-"), "bins", 2),
        ([f"t{n % 30};t{n // 30}" for n in IDS], "list", 2),
        ([{word: 2.0, "a": 0.5} for word in WORDS], "list", 1),
        (np.column_stack([FRACTIONS, IDS]), "vector", 1),
        ([[x, 0.5] for x in FRACTIONS[1:]] + [[0.5]], "list", 2),
    ],
)
def test_late_rows_count_as_much_as_early_ones(cells, role, n_passes):
    blocks = Blocks({"x": cells})
    assert assert_fits_as_the_whole(blocks).role == role
    assert blocks.n_passes == n_passes


@pytest.mark.parametrize("role", ["category", "hash", "integer", "bins", "log", "list"])
def test_a_given_role(role):
    assert_fits_as_the_whole(Blocks({"x": late(IDS, "007", "")}), {"x": role})


def test_values_are_standardised_over_all_rows():
    numbers = 1e200 * np.sort(FRACTIONS)
    ((_, field),) = fit(Blocks({"x": numbers}), {"x": "value"}).fields
    assert field.mean == pytest.approx(1e200 * FRACTIONS.mean())
    assert field.std == pytest.approx(1e200 * FRACTIONS.std())


@pytest.mark.parametrize("last", [2, 0.5])
def test_weighted_blocks(last):
    weights = np.append(np.arange(N_ROWS - 1) % 3, last).astype(float)
    assert_fits_as_the_whole(Blocks({"x": WORDS, "y": IDS, "z": FRACTIONS}, weights=weights))


def test_a_number_is_one_value_in_text_and_in_a_typed_block():
    numbers = np.resize([0.5, 1.25], 50)
    blocks = [TableBlock(Table.of({"x": cells})) for cells in (numbers, numbers.astype(str))]
    assert fit(blocks).columns["x"].role == "bins"
    assert len(fit(blocks, {"x": "category"}).fields[0][1].known) == 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*map(str, IDS[:2900]), *["0.5", "1,5"] * 50], "row 2900, column 'x': got '0.5'"),
        (late(DAYS, "2024-02-30T00:00"), "row 2999, column 'x': got '2024-02-30"),
    ],
)
def test_a_late_fault_is_named_by_its_own_row(cells, message):
    with pytest.raises(DataError, match=message):
        fit(Blocks({"x": cells}))


def test_distinct_values_do_not_pile_up(monkeypatch):
    sizes, add = [], ValueCounter.add
    monkeypatch.setattr(
        ValueCounter, "add", lambda self, *rest: (sizes.append(len(self)), add(self, *rest))
    )
    cells = pa.array([f"u{n}" for n in range(N_ROWS)])
    assert fit(Blocks({"x": cells})).n_features == 1
    assert max(sizes) < 500


@pytest.mark.parametrize("arrange", [np.sort, np.asarray])
def test_the_sketch_keeps_quantiles_and_tails(arrange):
    numbers = arrange(np.random.default_rng(0).lognormal(3, 2, size=400_000))
    sketch = Sketch()
    for part in np.split(numbers, 100):
        sketch.add(part)
    distinct, counts = sketch.read()
    assert len(distinct) < 20_000
    shares = np.sort(numbers).searchsorted(quantile_edges(distinct, counts, 32)) / len(numbers)
    assert_allclose(shares, np.arange(1, 32) / 32, atol=1e-3)
    exact = log_edges(*np.unique(numbers, return_counts=True), 10)
    assert len(log_edges(distinct, counts, 10)) == pytest.approx(len(exact), rel=0.1)


def test_blocks_too_small_for_one_masked_cell_share_them():
    blocks = Blocks({"x": ["a", "b"] * (N_ROWS // 2)}, size=50)
    parts = fit(blocks).transform_blocks(blocks, Masking(N_ROWS, seed=0))
    assert sum(np.count_nonzero(data.rows.features == RARE) for data in parts) == 15


def test_unseen_values_are_judged_over_all_blocks():
    encoder = Encoder().fit(pd.DataFrame({"x": ["a"] * 9}))
    with warnings.catch_warnings(action="error"):
        parts = list(encoder.transform_blocks(Blocks({"x": ["b"] * 2000 + ["a"] * 1000})))
    assert len(parts) == 12


def test_rows_that_change_between_two_passes_are_refused():
    blocks = Blocks({"x": WORDS})
    with pytest.raises(DataError, match="had 3,001 rows, and 3,000 when it was read again"):
        list(fit(blocks).transform_blocks(blocks, Masking(N_ROWS + 1, seed=0)))

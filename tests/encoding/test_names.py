"""The names and the counts of a field's values."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from ffm_gpu import Encoder
from ffm_gpu.data.budget import Budget
from ffm_gpu.data.table import Table
from ffm_gpu.encoding.growing import grow
from ffm_gpu.encoding.passes import TableBlock
from ffm_gpu.errors import SettingError

pytestmark = pytest.mark.filterwarnings("ignore:.*column")


def named(encoder, column="x"):
    names = encoder.get_names(column).to_pydict()
    return set(zip(names["kind"], names["value"], strict=True))


def counted(encoder, column="x"):
    names = encoder.get_names(column).to_pydict()
    counts = np.concatenate([field.merge_counts() for _, field in encoder.fields])
    return dict(zip(names["value"], counts[names["feature"]], strict=True))


def cut(columns, size):
    table = pa.table(columns)
    return [TableBlock(Table.of(table[n : n + size])) for n in range(0, len(table), size)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" a ", "é", "NA", "7"], {"word": ["a", "é"], "missing": [""], "number": ["7"]}),
        (["007", "7", "1.10", "1.1"], {"word": ["007", "1.10", "1.1"], "number": ["7"]}),
        (["007", "0.50", "9" * 25], {"number": ["7", "0.5"], "word": ["9" * 25]}),
        ([0, -(2**29), 2**63 - 1], {"number": ["0", str(-(2**29)), str(2**63 - 1)]}),
        ([0.1, -2.0, 1e30, np.inf], {"number": ["0.1", "-2", "1e+30", "inf"]}),
        ([True, False, None], {"number": ["1", "0"], "missing": [""]}),
        ([b" a", b"\xff"], {"bytes": [" a", "\\xff"]}),
        ([["a", "b"], [], ["3"]], {"word": ["a", "b"], "missing": [""], "number": ["3"]}),
    ],
)
def test_each_kind_of_value_has_its_name(cells, expected):
    typed = pa.DictionaryArray.from_arrays(np.arange(len(cells)), pa.array(cells))
    encoder = Encoder(min_count=1).fit({"x": typed})
    assert named(encoder) == {(kind, v) for kind, values in expected.items() for v in values}
    assert named(pickle.loads(pickle.dumps(encoder))) == named(encoder)
    if "bytes" not in expected:
        names = encoder.get_names("x")
        features = encoder.transform({"x": names["value"]}).rows.entries()[2]
        assert_array_equal(features, names["feature"])


def test_a_list_that_counts_as_a_whole_is_named_by_its_items():
    pairs = [f"{first}|{second}" for first in "abcdefghij" for second in "klmnopqrst"]
    encoder = Encoder().fit({"x": ["red|green", "green|red", "red", "blue|7"] * 5 + pairs})
    assert encoder.columns["x"].keeps_whole
    wholes = {value for kind, value in named(encoder) if kind == "list"}
    assert wholes == {"red|green", "red", "blue|7"}
    assert counted(encoder)["red|green"] == 10
    assert ("word", "blue") in named(encoder)


@pytest.mark.parametrize("memory", ["64K", "1G"])
def test_blocks_give_the_names_and_the_counts_of_the_whole(memory):
    draws = np.random.default_rng(0).integers(0, [1500, 3], (3000, 2))
    columns = {"x": [f"ad {n}" for n in draws[:, 0]], "y": [f"s{n}" for n in draws[:, 1]]}
    encoder = Encoder(joins=[("x", "y")])
    encoder.fit_blocks(cut(columns, 200), Budget.of(memory))
    pairs = map(" + ".join, zip(*columns.values(), strict=True))
    for name, cells in (("x", columns["x"]), ("x+y", pairs)):
        assert counted(encoder, name) == {v: n for v, n in Counter(cells).items() if n >= 3}


@pytest.mark.parametrize("few_features", [2**14, -2000])
def test_later_rows_add_names_and_counts(monkeypatch, few_features):
    monkeypatch.setattr("ffm_gpu.encoding.growing._FEW_FEATURES", few_features)
    monkeypatch.setattr("ffm_gpu.encoding.counting.MAX_RARE_VALUES", 60)
    draws = np.random.default_rng(0).integers(0, 100, 1100) + np.arange(1100) // 10
    columns = {"x": [f"ad {n}" for n in draws], "n": draws}
    first, *later = cut(columns, 50)
    encoder = Encoder({"n": "integer"}).fit(first.table)
    for block in later:
        encoder = grow(encoder, [block], Budget.of())[0]
    for name, cells in columns.items():
        truth, counts = Counter(map(str, cells)), counted(encoder, name)
        assert len(counts) > 100
        assert counts == {value: truth[value] for value in counts}
    assert [field.merge_counts().sum() for _, field in encoder.fields] == [1100, 1100]


def test_an_export_has_no_names_until_its_values_occur_again():
    header, tensors = Encoder().fit({"x": ["secret", "b"] * 3}).pack(only_scores=True)
    assert set(tensors) == {"keys", "edges"}
    encoder = Encoder.unpack(header, tensors, n_jobs=1)
    assert named(encoder) == {("unknown", None)}
    encoder = grow(encoder, cut({"x": ["b", "c", "c", "c"]}, 4), Budget.of())[0]
    encoder = pickle.loads(pickle.dumps(encoder))
    assert named(encoder) == {("unknown", None), ("word", "b"), ("word", "c")}
    assert np.isnan(counted(encoder)["b"])
    assert counted(encoder)["c"] == 3


def test_the_text_of_rare_values_is_not_kept():
    encoder = Encoder().fit({"x": ["a"] * 3 + ["secret"]})
    encoder = grow(encoder, cut({"x": ["secret", "other secret"]}, 2), Budget.of())[0]
    assert b"secret" not in pickle.dumps(encoder)


@pytest.mark.parametrize(("tensor", "number"), [("name_offsets", 99), ("name_kinds", 9)])
def test_malformed_names_are_refused(tensor, number):
    header, tensors = Encoder().fit({"x": ["a", "b"] * 3}).pack()
    tensors[tensor][1] = number
    with pytest.raises(ValueError, match="names are malformed"):
        Encoder.unpack(header, tensors, n_jobs=1)


def test_a_column_that_has_no_field_is_refused():
    encoder = Encoder({"id": "ignore"}).fit({"x": [1, 2], "id": [1, 2]})
    for column, cause in (("id", "ignores"), ("z", "lacks")):
        with pytest.raises(SettingError, match=f"model {cause}; use one of 'x'"):
            encoder.get_names(column)

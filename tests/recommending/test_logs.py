"""Logs as people keep them: with counts, skipped items, lists, and in untidy files."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ffm_gpu import DataError, load
from tests.recommending.shop import ITEMS, LOG, USERS, draw_log, make, measure_own_shelf

SORTED = LOG.sort_values("user_id", kind="stable", ignore_index=True)
LISTS = SORTED.groupby("user_id", as_index=False)["item_id"].agg(list)
SKIPPED = LOG.assign(item_id=(LOG["item_id"] + 1) % 60)
SHOWN = pd.concat([SORTED.assign(took=1), SKIPPED.assign(took=0)], ignore_index=True)


@pytest.fixture(scope="module")
def model():
    return make().fit(SORTED)


def test_long_tailed_weights_do_no_harm_in_any_unit(model):
    amounts = np.random.default_rng(0).lognormal(0, 3, len(LOG))
    weighted = [make(weight="w").fit(SORTED.assign(w=unit * amounts)) for unit in (1, 1e-9)]
    users = USERS["user_id"]
    assert measure_own_shelf(weighted[0], users) > measure_own_shelf(model, users) - 0.05
    assert_allclose(weighted[0].item_vectors(), weighted[1].item_vectors(), atol=1e-4)


@pytest.mark.parametrize(
    ("no", "yes"), [(0, 1), (False, True), (-1, 1), ("N", "Y"), ("no", "yes"), (None, 1)]
)
def test_a_column_of_yes_and_no_needs_a_meaning(model, no, yes):
    log = SHOWN.assign(took=[yes if took else no for took in SHOWN["took"]])
    for call in (make().fit, model.partial_fit, model.evaluate):
        with pytest.raises(DataError, match="column 'took' says yes or no"):
            call(log)
    assert make(roles={"took": "category"}, n_epochs=1).fit(log).context_columns_ == ["took"]


def test_a_flag_as_the_weight_drops_skipped_items_everywhere(model, tmp_path):
    make(weight="took").fit(SHOWN).save(tmp_path / "model")
    flagged, later = load(tmp_path / "model", "cpu"), draw_log(200, 1)
    assert_array_equal(flagged.item_vectors(), model.item_vectors())
    shown = pd.concat([later.assign(took=1), SKIPPED.assign(took=0)])
    assert flagged.evaluate(shown) == model.evaluate(later)
    top, expected = flagged.recommend(USERS, history=shown), model.recommend(USERS, history=later)
    assert_array_equal(top.items, expected.items)


def test_a_column_of_only_yes_is_no_context_and_is_watched_later():
    model = make().fit(LOG.assign(took=1))
    assert model.context_columns_ == []
    with pytest.raises(DataError, match="says yes or no"):
        model.partial_fit(SHOWN)


@pytest.mark.parametrize("spell", [str, list])
def test_the_columns_of_items_in_a_joined_log_are_no_context(spell):
    items = ITEMS.assign(shelf=ITEMS["shelf"].map(spell))
    joined = LOG.assign(page=LOG.index % 3).merge(USERS).merge(items)
    with pytest.raises(DataError, match="column 'shelf' follows from the item"):
        make().fit(joined)
    model = make().fit(joined, USERS, items)
    assert model.partial_fit(joined[:50]).context_columns_ == ["page"]


def test_the_time_is_that_of_the_events_and_may_be_one_day():
    days = pd.date_range("2024", periods=len(LOG), freq="h")
    joined = pd.Timestamp("2020") + pd.to_timedelta(7 * LOG["user_id"].str[1:].astype(int), "D")
    assert make(n_epochs=1).fit(LOG.assign(joined=joined, at=days)).context_columns_ == ["joined"]
    assert make(n_epochs=1).fit(LOG.assign(day="2024-05-01")).context_columns_ == []


@pytest.mark.parametrize(
    "spell",
    [list, str, lambda items: " ".join(map(str, items)), lambda items: "|".join(map(str, items))],
)
def test_a_list_of_items_is_a_row_for_each(model, spell, tmp_path):
    lists = LISTS.assign(item_id=LISTS["item_id"].map(spell))
    make().fit(lists).save(tmp_path / "model")
    listed = load(tmp_path / "model", "cpu")
    assert_array_equal(listed.item_vectors(), model.item_vectors())
    assert listed.evaluate(lists[:3], exclude_seen=False)["recall"] > 0.5
    assert len(listed.partial_fit(lists[:3]).item_ids_) == 60


def test_lists_beside_the_items_are_split_too_and_errors_name_the_row():
    log = SORTED.assign(when=pd.date_range("2024", periods=len(LOG)), secs=1 + SORTED.index % 7)
    lists = log.groupby("user_id", as_index=False).agg(list)
    models = [make(weight="secs").fit(each) for each in (log, lists)]
    assert_array_equal(*(each.item_vectors() for each in models))
    with pytest.raises(DataError, match="row 2, column 'item_id': got None"):
        make().fit({"user_id": [1, 2, 3], "item_id": [[1, 2, 3], [], [4, None]]})
    with pytest.raises(DataError, match="got 'N1-1 N2-0'; list the bare ids"):
        make(roles={"item_id": "list"}).fit({"user_id": [1], "item_id": ["N1-1 N2-0"]})


def test_printed_lists_are_lists_however_short_and_are_refused_if_cut():
    log = {"user_id": range(5), "item_id": ["['a b']", "[]", None, "['c' 'a b']", '["c", "d"]']}
    assert make(n_epochs=1).fit(log).item_ids_.tolist() == ["a b", "c", "d"]
    log = {"user_id": [1, 2], "item_id": ["[REC]", "Up"]}
    assert make(n_epochs=1).fit(log).item_ids_.tolist() == log["item_id"]
    with pytest.raises(DataError, match=r"row 1, .* save the log as Parquet"):
        make().fit(log | {"item_id": ["[1]", str(np.arange(2000))]})


def test_an_id_of_several_parts_is_one_item():
    log = LOG.assign(item_id=[f"model{n // 6}|size{n % 6}" for n in LOG["item_id"]])
    assert len(make(n_epochs=1).fit(log).item_ids_) == 60
    assert len(make(n_epochs=1, roles={"item_id": "list"}).fit(log).item_ids_) == 16


def test_files_may_differ_in_types_and_have_titles_and_empty_rows(model, tmp_path):
    for name in ("json", "parquet"):
        (tmp_path / name).mkdir()
    for number, part in enumerate((SORTED[:400], SORTED[400:].astype({"item_id": str}))):
        part.to_parquet(tmp_path / "parquet" / f"{number}.parquet")
        records = part.to_dict("records")
        records[0] |= {"coupon": "c1"} if number else {}
        (tmp_path / "json" / f"{number}.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "log.csv").write_text(f"Sales,\n{SORTED.to_csv(index=False)},\n,\n")
    for name in ("json", "parquet", "log.csv"):
        read = make(roles={"coupon": "ignore"} if name == "json" else None).fit(tmp_path / name)
        assert_array_equal(read.item_vectors(), model.item_vectors())

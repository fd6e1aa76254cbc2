"""The ONNX graph of raw values, against the estimator that it came from."""

import json
import unicodedata
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ffm_gpu import FFM, Encoder, FFMClassifier, FFMRegressor, SettingError, export_onnx, load
from ffm_gpu.cli import main
from ffm_gpu.encoding.values import MISSING_WORDS
from ffm_gpu.pipelines.pipeline import Pipeline
from tests.samples import randomize
from tests.tables import visits

onnx = pytest.importorskip("onnx", reason="needs the extra onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore:.* column ")

GOLDEN = Path(__file__).parents[1] / "golden"
SETTINGS = {"search": False, "n_epochs": 1, "device": "cpu", "random_state": 0}
NO_INTEGER = -(2**63)
PATH = "model.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(table, labels=None, estimator=FFMClassifier, **params):
    """With random weights, so that any wrong feature shows in the score."""
    if labels is None:
        labels = np.random.default_rng(0).integers(2, size=len(pd.DataFrame(table)))
    model = estimator(**SETTINGS | params).fit(table, labels)
    randomize(model.model_)
    return model


def fit_column(cells, role=None, **params):
    """Each of the cells is frequent."""
    table = pa.table({"x": pa.concat_arrays([pa.array(cells)] * 6)})
    labels = np.arange(len(table)) % 2
    table = table.append_column("other", pa.array(np.arange(len(table)) // len(cells) + 0.5))
    return fit(table, labels, roles={"other": "bins"} | ({"x": role} if role else {}), **params)


class JavaStrings(list):
    """The bytes that JNI's GetStringUTFChars gives onnxruntime for some strings."""

    def __init__(self, cells):
        super().__init__(np.vectorize(self.encode, [object])(np.array(cells, object)).tolist())

    @staticmethod
    def encode(cell):
        halves = np.frombuffer(cell.encode("utf-16-le", "surrogatepass"), "<u2")
        text = "".join(map(chr, halves)).encode(errors="surrogatepass")
        return text.replace(b"\0", b"\xc0\x80")


class Exported:
    def __init__(self, model):
        export_onnx(model, PATH, raw=True)
        onnx.checker.check_model(PATH, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.model, self.session = model, onnxruntime.InferenceSession(PATH, options)
        self.inputs = json.loads(self.session.get_modelmeta().custom_metadata_map["inputs"])

    def run(self, inputs):
        types = {name: about["type"].replace("string", "O") for name, about in self.inputs.items()}
        types |= {name: "S99" for name in types if isinstance(inputs[name], JavaStrings)}
        arrays = {name: np.array(inputs[name], kind) for name, kind in types.items()}
        return self.session.run(["raw", "prediction"], arrays)

    def assert_agrees(self, table, **sent):
        """`sent` has the inputs that differ from the table's columns."""
        raw, prediction = self.run({name: table[name] for name in table} | sent)
        pipeline = self.model.get_pipeline()
        data, atol = pipeline.encode(table), 1e-5 * pipeline.model.state.scale.spread
        np.testing.assert_allclose(raw, pipeline.raw(data), rtol=2e-6, atol=atol)
        np.testing.assert_allclose(prediction, pipeline.predict(data), rtol=2e-6, atol=atol)

    def assert_column_agrees(self, cells, sent=None, **more):
        table = {"x": cells, "other": np.full(len(cells), 1.5)}
        self.assert_agrees(table, x=cells if sent is None else sent, **more)

    def assert_refuses(self, cells, message, **more):
        with pytest.raises(Exception, match=message):
            self.run({"x": cells, "other": [1.5] * len(cells)} | more)


def pad(lists, filler=""):
    width = max(len(items or ()) for items in lists)
    return [[*(items or ()), *[filler] * (width - len(items or ()))] for items in lists]


def to_seconds(times):
    return np.asarray(times, "datetime64[s]").view(np.int64)


def assert_agrees_on_visits(model, frame):
    frame = frame.copy()
    frame.loc[::7, "site"], frame.loc[::11, "site"] = "blog", ""
    frame.loc[::5, "advert"], frame.loc[::13, "day"] = 5, pd.NaT
    graph = Exported(model)
    graph.assert_agrees(frame, day=to_seconds(frame["day"]))
    return graph


@pytest.mark.parametrize(
    "params",
    [
        {"negative_sampling_rate": 0.1},
        {"field_aware": False, "n_crosses": 3, "joins": [("site", "zip")]},
        {"field_aware": False, "n_coarse_bins": 0, "roles": {"price": "value"}},
        {"normalize": False, "n_coarse_bins": 0, "n_factors": 3, "n_crosses": 3},
        {"joins": [("site", "price"), ("advert", "zip", "day.weekday")], "n_crosses": 8},
        {"estimator": FFMRegressor, "roles": {"price": "value", "member": "ignore"}},
    ],
)
def test_scores_a_table_as_its_estimator_does(params):
    frame, labels = visits(800)
    model = fit(frame, 1000 + 50 * labels, **params)
    assert bool(model.encoder_.crosses) == ("n_crosses" in params)
    graph = assert_agrees_on_visits(model, visits(300, seed=1)[0])
    types = [about["type"] for about in graph.inputs.values()]
    assert types[:5] == ["string", "float64", "string", "float64", "int64"]
    assert [len(output) for output in graph.run(dict.fromkeys(frame, ()))] == [0, 0]


def test_exports_from_a_gpu(gpu):
    frame, labels = visits(50)
    fit(frame, labels).save("model")
    assert_agrees_on_visits(load("model", gpu), frame)


def test_follows_a_model_that_has_grown():
    frame, labels = visits(600)
    model = fit(frame, labels, joins=[("site", "price")], n_crosses=4)
    later, labels = visits(600, seed=1)
    later["price"] += 0.9
    later["site"] = later["site"].replace("news", "blog")
    later["advert"] = later["advert"].astype(str).replace("1000", "house")
    randomize(model.partial_fit(later, labels).model_)
    Exported(model).assert_agrees(later, day=to_seconds(later["day"]))


def test_follows_a_model_whose_columns_have_gained_a_role_a_part_and_long_ids():
    rows = np.arange(300)
    times = np.datetime64("2024-05-06", "s") + 3600 * (rows % 24)
    first = {"blank": [None] * 300, "at": times, "id": rows % 7, "n": rows % 31 / 4, "k": rows % 5}
    model = fit(first, joins=[("n", "k")], n_crosses=2)
    later = first | {"blank": rows / 8, "at": times + 86_400 * (rows % 3), "id": 2**60 + rows % 7}
    randomize(model.partial_fit(later, rows % 2).model_)
    assert {"at.weekday", "n+k"} <= {name for name, _ in model.encoder_.fields}
    Exported(model).assert_agrees(later, at=to_seconds(later["at"]))


WORDS = ["a", "New York", "café", "한글", "Acme™", "10\xa0kg", "\uff21\uff22", "e", "-", "1e", "."]
WORDS += ["ガス", "5 m2", "½ off", "①a", "㎏"]
NUMERALS = ["7", "-7", "0", "1", "1000", "0.5", "0.1", "-2.5e-3", "1e30", "inf"]
LONG_IDS = [str(n) for n in (2**53 + 1, 2**63 - 1, -(2**63) + 1, 2**63, 10**30)]
SPELLINGS = [
    *(*WORDS, *NUMERALS, *LONG_IDS, *MISSING_WORDS, "true", "FALSE", "-inf", "Infinity"),
    *("+7", "7.", "7.0", "7.000", "007", "-007.0", "07", "7e0", "0.7E+1", "70e-1", "1e3", "1E3"),
    *("-0", "+0", "0.0", "00", "0e999", ".5", "+.50", "5e-1", "0.10000000149", "0.1000001", "1.10"),
    *("-0.0025", "1234e567", "1e-999", "1e39", "8", "08", "8.5", "7 7", "7.0.0", "7e+", "1.1"),
    *(f"{n}{end}" for n in LONG_IDS for end in (".0", "0")),
    *(f"0{n}" for n in LONG_IDS),
    *(str(2**53), "9" * 90, "A", "New  York", "New\xa0York", "AcmeTM", "10 kg", "AB", "unseen"),
    *("\uff17", "\uff10.\uff15", "\uff2e\uff21", "\uff41\u3000", "ｶﾞｽ", "5 m²", "1\u20442 off"),
    *(unicodedata.normalize("NFD", word) for word in WORDS),
]
MARGINS = [("", ""), (" ", ""), ("", "\r\n"), ("\t ", " " * 37), ("\xa0", "\0\0")]


@pytest.mark.parametrize(("verbatim", "role"), [(False, None), (True, None), (True, "category")])
def test_reads_every_spelling_of_a_category(verbatim, role):
    twins = ["007", "1.10", "1.1", "1234e567"] if verbatim else []
    model = fit_column([*WORDS, *NUMERALS, *LONG_IDS, *twins, "NA", None], role)
    assert model.encoder_.columns["x"].verbatim == verbatim
    cells = [f"{left}{cell}{right}" for cell, (left, right) in product(SPELLINGS, MARGINS)]
    rng = np.random.default_rng(0)
    cells += ["".join(rng.choice([*"0017..eE+- a"], length % 7)) for length in range(5000)]
    Exported(model).assert_column_agrees([*cells, "9" * 400, "\ufffe a \uffff "])


@pytest.mark.parametrize("cells", [[7, 1000, 0], [7.0, 0.1, None], [True, False], ["07", "1e3"]])
def test_a_category_of_any_type_takes_strings(cells):
    Exported(fit_column(cells, "category")).assert_column_agrees(SPELLINGS)


@pytest.mark.parametrize("role", [None, "integer"])
def test_long_ids_take_integers(role):
    graph = Exported(fit_column([2**62, 2**62 + 1, -5, None], role))
    ids = [2**62, 2**62 + 1, 2**62 + 2, -5, 0]
    graph.assert_column_agrees(pa.array([*ids, None]), [*ids, NO_INTEGER])


@pytest.mark.parametrize("n_coarse_bins", [0, 5])
def test_reads_numbers_in_every_role(n_coarse_bins):
    rng = np.random.default_rng(0)
    counts = np.floor(rng.lognormal(2, 1.5, 3000))
    frame = pd.DataFrame(
        {
            "serial": 100 + rng.zipf(1.2, 3000) % 5000,
            "count": counts,
            "halves": rng.integers(30, size=3000) / 2,
            "bins": np.where(rng.random(3000) < 0.1, np.nan, rng.normal(size=3000)),
            "log": counts,
            "value": np.where(rng.random(3000) < 0.1, np.nan, rng.normal(5, 3, 3000)),
        }
    )
    roles = {"halves": "integer", "log": "log", "value": "value"}
    labels = rng.random(3000) < counts / (counts + 8)
    model = fit(frame, labels, roles=roles, n_coarse_bins=n_coarse_bins, n_crosses=8)
    fields = dict(model.encoder_.fields)
    assert fields["serial"].is_id
    assert not fields["count"].is_id

    edges = np.concatenate([[*field.edges, *field.coarse_edges] for field in fields.values()])
    odd = [np.nan, 0, -0.0, -1, 5100, 1e6, 1e6 + 0.5, 2.0**52, 1e-320, 0.5 + 1e-12, 7 + 1e-12]
    numbers = np.concatenate([edges, np.nextafter(edges[edges != 0], -np.inf), odd])
    graph = Exported(model)
    graph.assert_agrees(pd.concat([frame, pd.DataFrame(dict.fromkeys(frame, numbers))]))
    huge = dict.fromkeys(frame, (1e300, -1e300, np.inf, -np.inf))
    graph.assert_agrees(pd.DataFrame(huge | {"value": (1e300, -1e300, 1e20, 0)}))
    with pytest.raises(Exception, match="column 'value' has an infinite number"):
        graph.run(huge)


def test_reads_the_coarse_bins_of_older_models_which_do_not_blend():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["a", "b"])
    encoder = Encoder().fit(frame)
    column = encoder.columns["a"]
    encoder.columns["a"] = replace(column, fields={"": replace(column.fields[""], blends=False)})
    model = randomize(FFM(2, encoder.n_features, device="cpu"))
    export_onnx(Pipeline(model, encoder), PATH, raw=True)
    inputs = {name: frame[name].to_numpy() for name in frame}
    (raw,) = onnxruntime.InferenceSession(PATH).run(["raw"], inputs)
    np.testing.assert_allclose(raw, model.raw(encoder.transform(frame)), atol=1e-5)


@pytest.mark.parametrize("step", [1, 0.25])
def test_numbers_among_words_take_strings(step):
    graph = Exported(fit_column([*(str(n * step) for n in range(40)), "unknown", "NA"]))
    assert graph.inputs["x"]["meaning"] == "a number or a word"
    graph.assert_column_agrees([*SPELLINGS, "unknown", " unknown ", " 12.75\n", "12.3"])
    graph.assert_refuses(["1", "1,5"], "column 'x' has a number in another format")


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_reads_formatted_numbers(marks):
    def write(cells):
        return [cell.translate(str.maketrans(",.", marks)) for cell in cells]

    amounts = write(f"${400.25 * n:,.2f}" for n in range(-5, 35))
    Exported(fit_column(amounts)).assert_column_agrees(write(["$1,200.50"]), [1200.5])

    graph = Exported(fit_column([*amounts, "ask us", "-"]))
    odd = ["(800.5)", "800.5-", "1 234.5 €", "\u2212900", "50000%", "1,234", "12", "#N/A", "n.a."]
    graph.assert_column_agrees([*amounts, *write(odd), "ask us", "-", "", "other", "1e3"])
    graph.assert_refuses([f"1{marks[1]}234{marks[0]}5"], "write numbers as 1")
    graph.assert_refuses([f"1{marks[0]}5"], "write numbers as 1")


TRAINING_TIMES = np.datetime64("2023-01-01T00:00:00") + np.arange(150) * 211_111
OTHER_TIMES = np.datetime64("1969-01-01T00:00:00") + np.arange(3000) * 1_000_003
MONTHS = np.arange("1899-01", "2402-01", dtype="datetime64[M]").astype("datetime64[s]")


@pytest.mark.parametrize("zone", [None, "UTC", "-03:30", "America/New_York", "Australia/Lord_Howe"])
def test_splits_times_in_their_zone(zone):
    def to_cells(times):
        return pa.array(times).view(pa.timestamp("s", zone))

    graph = Exported(fit_column(to_cells(TRAINING_TIMES)))
    changes = np.array(["2023-03-12T07", "2023-11-05T06", "2023-04-01T15"], "datetime64[s]")
    months = MONTHS[24:3600] if zone else MONTHS
    times = [TRAINING_TIMES, OTHER_TIMES, months, months - 1, changes, changes - 1]
    times = np.append(np.concatenate(times), np.datetime64("NaT", "s"))
    graph.assert_column_agrees(to_cells(times), to_seconds(times))
    graph.assert_refuses([1_700_000_000_000], "column 'x' has a time out of range; send seconds")


@pytest.mark.parametrize(
    "format", ["s", "ms", "ns", "excel", "%y%m%d%H", "%d%m%Y", "%Y%m%d%H%M%S%f", "%H%M"]
)
def test_a_time_that_was_a_number_stays_that_number(format):
    def write(times):
        if "%" in format:
            return [int(time.strftime(format.replace("%f", "123"))) for time in times.tolist()]
        if format == "excel":
            return list(to_seconds(times) / 86_400 + 25_569)
        return times.astype(f"datetime64[{format}]").view(np.int64).tolist()

    graph = Exported(fit_column(write(TRAINING_TIMES), f"time:{format}"))
    is_early = OTHER_TIMES.astype("datetime64[M]") == np.datetime64("1970-01")
    numbers = [*write(np.append(TRAINING_TIMES, OTHER_TIMES[~is_early])), 0]
    numbers += [] if format == "%H%M" else [-1]
    if format in ("s", "ms", "us", "ns"):  # So early a time shows a count in too coarse a unit.
        graph.assert_refuses(write(OTHER_TIMES[is_early]), "out of range")
    missing = np.nan if format == "excel" else NO_INTEGER
    graph.assert_column_agrees(pa.array([*numbers, None]), [*numbers, missing])
    if format != "ns":
        graph.assert_refuses([10**18 - 1], "out of range")


@pytest.mark.parametrize(("format", "role"), [("%d.%m.%Y %H:%M", None), ("%H:%M", "time")])
def test_a_time_that_was_text_takes_seconds(format, role):
    cells = [time.strftime(format) for time in TRAINING_TIMES.tolist()]
    Exported(fit_column(cells, role)).assert_column_agrees(cells, to_seconds(TRAINING_TIMES))


def test_a_duration_takes_seconds():
    cells = ["0:00:07", "0:20:00", "31:00:00.5", "-"]
    graph = Exported(fit_column(cells))
    graph.assert_column_agrees(cells, [7, 1200, 111_600.5, np.nan])


def test_numerals_in_a_column_of_text_take_strings_before_any_word_comes():
    graph = Exported(fit_column(["11", "12", "13"]))
    assert graph.inputs["x"]["type"] == "string"
    graph.assert_column_agrees(["11", "13.0", "99", "", "house"])


def test_reads_lists():
    graph = Exported(fit_column([["a", "b"], ["7"], [], ["a", "c", "d"]]))
    lists = [["b", "a"], ["7.0", " a", "new"], [], None, ["a", "a"], ["NA", "c"], [*"abcd"] * 50]
    graph.assert_column_agrees(lists, pad(lists))
    graph.assert_column_agrees([[], None], np.empty((2, 0)))


@pytest.mark.parametrize("tags", [["a", "b", "c", "7", "08"], ["a", "b", "c", "7", "007"]])
def test_reads_lists_that_were_text_and_their_wholes(tags):
    cells = ["|".join(items) for items in product(tags, repeat=2)] + ["a", "a|b|c", ""]
    model = fit_column(cells)
    assert model.encoder_.columns["x"].keeps_whole
    assert model.encoder_.columns["x"].verbatim == ("007" in tags)
    cells += ["c|b|a", "['a'| \"b\" ]", "a||b", "a|new", "7.0|8", "[]", "a|b|c|7"]
    Exported(model).assert_column_agrees(cells, pad([cell.split("|") for cell in cells]))


def test_reads_lists_with_weights():
    kind = pa.map_(pa.string(), pa.float64())
    graph = Exported(fit_column(pa.array([{"a": 2, "b": 30}, {"c": -1}, {}], kind)))
    dicts = [{"b": 1.5, "a": -4, "new": 9}, {"c": 0}, {}, {"a": np.nan, "c": 3}, {"a": 1e25}]
    items, weights = pad(dicts), pad([d.values() for d in dicts], np.inf)
    graph.assert_column_agrees(pa.array(dicts, kind), items, **{"x.weights": weights})
    graph.assert_refuses([["a"]], "'x' has a weight that is not", **{"x.weights": [[np.inf]]})


def test_reads_vectors():
    vectors = np.random.default_rng(0).normal(100, 3, (20, 5)).tolist()
    graph = Exported(fit_column([*vectors, None]))
    vectors.append([np.nan, 1e20, 0, np.nan, 100])
    graph.assert_column_agrees([*vectors, None], [*vectors, [np.nan] * 5])
    assert len(graph.run({"x": np.empty((0, 5)), "other": []})[0]) == 0
    graph.assert_refuses([[np.inf] * 5], "column 'x' has a number that is not finite")
    graph.assert_refuses([[1.0] * 4], "invalid dimensions")


def test_an_input_makes_way_for_an_output_or_another_column():
    cells = ["a", "b"] * 10
    table = {"raw": cells, "raw_": cells[::-1], "prediction": np.arange(20) % 3}
    graph = Exported(fit(table))
    assert list(graph.inputs) == ["raw__", "raw_", "prediction_"]
    graph.assert_agrees(table, raw__=table["raw"], prediction_=table["prediction"])


def test_columns_of_different_lengths_are_refused():
    graph = Exported(fit_column(["a", "b"]))
    graph.assert_refuses(["a", "b"], "Concat|shape|dimension", other=[1.5])


def test_refuses_by_column_what_it_cannot_express():
    table = {"user": ["a", "b"] * 9, "ad": [1, 2, 3] * 6, "blob": [b"\xff", b"x"] * 9}
    model = fit(table, roles={"user": "hash", "ad": "hash"}, hash_size=8)
    message = r"hash the columns 'user', 'ad'; train with the role 'category'.* column 'blob'"
    with pytest.raises(SettingError, match=message):
        export_onnx(model, PATH, raw=True)
    with pytest.raises(SettingError, match="trained on ids"):
        export_onnx(FFM(3, 12, device="cpu"), PATH, raw=True)
    assert not Path(PATH).exists()


def test_refuses_a_model_without_names():
    fit(*visits(200)).save("serving", serving="float32")
    for path in ("serving", GOLDEN / "estimator_2.safetensors"):
        with pytest.raises(SettingError, match=r"lacks the names .* column.* full model file"):
            export_onnx(load(path, "cpu"), PATH, raw=True)


def test_large_weights_go_to_a_second_file(monkeypatch):
    monkeypatch.setattr("ffm_gpu.onnx.graph._MOST_INLINE_BYTES", 1000)
    frame, labels = visits(200)
    assert_agrees_on_visits(fit(frame, labels, n_crosses=2), frame)
    assert Path(f"{PATH}.data").exists()


def test_the_command_line_writes_the_same_graph(capsys):
    model = fit(*visits(200))
    model.save("model")
    export_onnx(model, PATH, raw=True)
    for _ in range(2):  # It may overwrite its own output.
        assert main(["convert", "--to", "onnx-raw", "model", "converted"]) == 0
    assert Path("converted").read_bytes() == Path(PATH).read_bytes()
    assert capsys.readouterr().err == ""


def test_a_model_that_has_forgotten_values_and_gained_a_column():
    table, labels = visits(400)
    table = table[["site", "advert", "price"]]
    settings = {"joins": [("site", "advert")], "n_crosses": 3, "forget_after": 400}
    model = FFMClassifier(**SETTINGS, **settings).fit(table, labels)
    later = table.assign(site=table.site.replace(["news", "shop"], "blog"), size=np.arange(400) / 7)
    randomize(model.partial_fit(later, labels).model_)
    splits = model.encoder_.crosses.splits
    assert (splits[..., 1] > splits[..., 2]).any()
    Exported(model).assert_agrees(pd.concat([later, table.assign(size=np.nan)]))


JAVA_WORDS = ["😀", "a😀", "𠮷田", "\U0001d400b", "é😀", "a\0b", "\0😀\0\0x", "cut\\ud83d", "plain"]
JAVA_CELLS = [
    *JAVA_WORDS,
    *("😀\0", " 𠮷田\t", "e\u0301😀", "\uff41😀", "plain\0\0", "\0", "7\0", "cut\ud83d"),
    *("😁", "a\0c", ""),
]


@pytest.mark.parametrize(
    ("more", "role"), [([], "category"), ([str(n) for n in range(30)], "integer")]
)
def test_strings_from_java_score_as_in_python(more, role):
    assert JavaStrings(["\0😀"]) == [bytes.fromhex("c080 eda0bd edb880")]
    graph = Exported(fit_column([*JAVA_WORDS, "7", *more] * 20, role))
    graph.assert_column_agrees(JAVA_CELLS, JavaStrings(JAVA_CELLS))


def test_list_items_from_java_score_as_in_python():
    graph = Exported(fit_column([[word, "plain"] for word in JAVA_WORDS], "list"))
    lists = [[cell, "𠮷田"] for cell in JAVA_CELLS if cell]
    graph.assert_column_agrees(lists, JavaStrings(lists))

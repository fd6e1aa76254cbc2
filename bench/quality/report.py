"""The results as Markdown tables, later rows first, with each loss relative to a baseline's."""

from collections.abc import Callable, Collection
from statistics import mean, median
from typing import NamedTuple

from bench.quality.contenders import FITTED_ONCE, ON_RANDOM_ROWS, UPDATED, UPDATED_PEERS
from bench.quality.entry import N_PARTS, Figures
from bench.quality.record import LATER
from bench.report import format_table


class _Summary(NamedTuple):
    title: str
    describe: Callable[[list[float]], str]  # Gets the figure of each table.
    rivals: Collection[str]  # The lowest of their figures divides the contender's.
    figure: str = "loss"


class _Section(NamedTuple):
    title: str
    noun: str
    baseline: str
    contenders: Collection[str]
    summaries: tuple[_Summary, ...]
    shows_auc: bool = False


def _mean(ratios: list[float]) -> str:
    return f"{mean(ratios) - 1:+.1%}"


def _median(ratios: list[float]) -> str:
    return f"{median(ratios) - 1:+.1%}"


def _worst(ratios: list[float]) -> str:
    return f"{max(ratios) - 1:+.1%}"


def _count_behind(ratios: list[float]) -> str:
    return str(sum(ratio > 1 for ratio in ratios))


_TIME = _Summary(
    "time over CatBoost's, median", lambda ratios: f"{median(ratios):.3f}", ["CatBoost"], "seconds"
)
_AUC = _Summary("AUC, median", lambda aucs: f"{median(aucs):.4f}", [], "auc")
_ON_THE_FUTURE = (
    _Summary("median", _median, ["CatBoost"]),
    _Summary("worst", _worst, ["CatBoost"]),
    _Summary("worse than a constant, out", _count_behind, ["constant"]),
)
_AGAINST_LIBFFM = (_Summary("median", _median, ["libffm"]), _Summary("worst", _worst, ["libffm"]))

_FITTED_ONCE = _Section(
    "Later test rows: fitted once on the past",
    "log",
    "CatBoost",
    FITTED_ONCE,
    (*_ON_THE_FUTURE, _TIME, _AUC),
)
_UPDATED = _Section(
    f"Later test rows: in {N_PARTS} parts, each scored and then learnt, with an update's time",
    "log",
    "CatBoost",
    ["CatBoost", *UPDATED],
    (
        *_ON_THE_FUTURE,
        _Summary("against the better updated peer, median", _median, UPDATED_PEERS),
        _Summary("behind the better updated peer, out", _count_behind, UPDATED_PEERS),
        _TIME,
    ),
)
_LOGS = _Section(
    "Random test rows, unless a log's own split is by time: real logs",
    "real log",
    "libffm",
    ON_RANDOM_ROWS,
    (
        *_AGAINST_LIBFFM,
        _Summary("libffm is better, out", _count_behind, ["libffm"]),
        _Summary("against CatBoost, median", _median, ["CatBoost"]),
        _TIME,
        _AUC,
    ),
    shows_auc=True,
)
_TABLES = _Section(
    "Random test rows: other tables",
    "table",
    "libffm",
    ON_RANDOM_ROWS,
    (_Summary("mean", _mean, ["libffm"]), *_AGAINST_LIBFFM),
)


def tabulate(record: dict) -> str:
    later = dict(sorted(record.get(LATER, {}).get("tables", {}).items()))
    updated = {name: table for name, table in later.items() if table["results"].keys() & UPDATED}
    logs = {name: table for name, table in record["tables"].items() if table.get("is_log")}
    others = {name: table for name, table in record["tables"].items() if name not in logs}
    sections = ((_FITTED_ONCE, later), (_UPDATED, updated), (_LOGS, logs), (_TABLES, others))
    return "\n\n".join(_format(section, tables) for section, tables in sections if tables)


def _format(section: _Section, tables: dict[str, dict]) -> str:
    header = (section.noun, "training rows", "columns", *section.contenders)
    lines = []
    for name, table in tables.items():
        cells = [_cell(section, table["results"], contender) for contender in section.contenders]
        lines.append([name, f"{table['n_rows']:,}", str(table["n_columns"]), *cells])
    lines += _summarise(section, [table["results"] for table in tables.values()])
    return f"## {section.title}\n\n{format_table(header, lines)}"


def _summarise(section: _Section, tables: list[dict[str, Figures]]) -> list[list[str]]:
    """A line for each summary, over the tables that its rivals and all those present have run."""
    present = {name for results in tables for name in results if name in section.contenders}
    lines = []
    for title, describe, rivals, figure in section.summaries:
        complete = [results for results in tables if results.keys() >= {*present, *rivals}]
        if not complete:
            continue
        cells = [
            describe([_relative(results, contender, figure, rivals) for results in complete])
            if contender in present and [contender] != list(rivals)
            else ""
            for contender in section.contenders
        ]
        lines.append([f"**{title} of {len(complete)}**", "", "", *cells])
    return lines


def _relative(
    results: dict[str, Figures], name: str, figure: str, rivals: Collection[str]
) -> float:
    return results[name][figure] / min((results[rival][figure] for rival in rivals), default=1)


def _cell(section: _Section, results: dict[str, Figures], contender: str) -> str:
    if contender not in results:
        return "absent"
    figures = results[contender]
    text = f"{figures['loss']:#.4g}"
    if contender != section.baseline and section.baseline in results:
        text = f"{_relative(results, contender, 'loss', [section.baseline]) - 1:+.1%}"
    if section.shows_auc:
        text += f", AUC {figures['auc']:.4f}"
    return f"{text} ({figures['seconds']:.2f} s)"

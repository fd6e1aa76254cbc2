"""The results as a Markdown table, with each loss relative to libffm's."""

from contextlib import suppress
from importlib import metadata
from statistics import mean, median

from bench.quality.contenders import CONTENDERS, Figures
from bench.report import describe_hardware, format_table

_BASELINE = "libffm"
_PACKAGES = ("ffm_gpu", "lightgbm", "catboost")
_SUMMARIES = {"mean": mean, "median": median, "worst": max}


def describe_run() -> dict:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {"hardware": describe_hardware(), "versions": versions}


def tabulate(record: dict) -> str:
    """A line for each table, and summaries over those that every contender present has run."""
    lines, tables = [], [table["results"] for table in record["tables"].values()]
    for name, table in record["tables"].items():
        cells = [_cell(table["results"], contender) for contender in CONTENDERS]
        lines.append([name, f"{table['n_rows']:,}", str(table["n_columns"]), *cells])

    present = {contender for results in tables for contender in results}
    complete = [results for results in tables if set(results) == present]
    for title, summarise in _SUMMARIES.items() if complete and _BASELINE in present else ():
        cells = [
            f"{summarise(_gap(results, contender) for results in complete):+.1%}"
            if contender in present - {_BASELINE}
            else ""
            for contender in CONTENDERS
        ]
        lines.append([f"**{title} of {len(complete)}**", "", "", *cells])
    return format_table(("table", "training rows", "columns", *CONTENDERS), lines)


def _gap(results: dict[str, Figures], contender: str) -> float:
    return results[contender]["loss"] / results[_BASELINE]["loss"] - 1


def _cell(results: dict[str, Figures], contender: str) -> str:
    if contender not in results:
        return "absent"
    figures = results[contender]
    is_relative = contender != _BASELINE and _BASELINE in results
    loss = f"{_gap(results, contender):+.1%}" if is_relative else f"{figures['loss']:.4f}"
    return f"{loss} ({figures['seconds']:.2f} s)"

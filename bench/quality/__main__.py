"""Compare test log loss and training time at the defaults with the peers, later rows first."""

import argparse
import os
import sys
from pathlib import Path

from bench.quality.contenders import ON_LATER_ROWS, ON_RANDOM_ROWS
from bench.quality.entry import AbsentError, Entry
from bench.quality.record import add_result, read_record, read_results
from bench.quality.report import tabulate
from bench.quality.tables import Table, find_logs_in_order, find_tables


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error(f"--seeds is {options.seeds}; give 1 or more.")

    loaders, contenders = [], {}
    if options.later:
        loaders += find_logs_in_order(options.later).items()
        contenders |= ON_LATER_ROWS
        if not loaders:
            parser.error(f"found no Parquet file in {options.later}.")
    if options.folders or not options.later:
        loaders += find_tables(options.folders).items()
        contenders |= ON_RANDOM_ROWS
    for kind, asked, known in (
        ("table", options.tables, dict(loaders)),
        ("contender", options.contenders, contenders),
    ):
        if unknown := set(asked or ()) - set(known):
            parser.error(f"found no {kind} {min(unknown)}; choose from {', '.join(known)}.")

    for name, load in loaders:
        if not options.tables or name in options.tables:
            _measure(name, load(), options)
    print(tabulate(read_record(options.out)))


def _measure(name: str, table: Table, options: argparse.Namespace) -> None:
    """Run the chosen contenders on one table, and record each result as it comes."""
    search_path = options.libffm and os.fspath(options.libffm)
    entry = Entry(table, search_path, read_results(options.out, name, table), options.seeds)
    for contender, run in (ON_LATER_ROWS if table.is_in_order else ON_RANDOM_ROWS).items():
        if options.contenders and contender not in options.contenders:
            continue
        try:
            figures = entry.earlier[contender] = run(entry)
        except (AbsentError, ModuleNotFoundError):
            print(f"{name}: {contender} is absent", file=sys.stderr)
            continue
        print(f"{name}: {contender} {figures}", file=sys.stderr)
        add_result(options.out, name, table, contender, figures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    add = parser.add_argument
    add(
        "folders",
        nargs="*",
        type=Path,
        metavar="FOLDER",
        help="CSV files with a 0/1 'label', and real logs: Parquet files that also have 'split'",
    )
    add(
        "--later",
        type=Path,
        metavar="FOLDER",
        help="real logs in the order of time: 'train' and 'valid' are the past, 'test' the future",
    )
    add(
        "--tables",
        nargs="+",
        metavar="NAME",
        help="default: every file, and ctr-39 unless --later gives the only folder",
    )
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"with --later: {', '.join(ON_LATER_ROWS)}; otherwise: {', '.join(ON_RANDOM_ROWS)}",
    )
    add("--seeds", type=int, default=1, metavar="N", help="report our mean over N seeds")
    add("--libffm", type=Path, metavar="DIR", help="its programs' folder, if they are not on PATH")
    add(
        "--out",
        type=Path,
        default=Path("build/bench/quality.json"),
        help="results in it are kept unless measured again; default: %(default)s",
    )
    return parser


if __name__ == "__main__":
    main()

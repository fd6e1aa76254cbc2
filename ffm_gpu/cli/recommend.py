"""Write each user's best items, from a log of who took what or from a saved recommender."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from ffm_gpu.cli import flags
from ffm_gpu.cli.flags import Flag, open_files
from ffm_gpu.cli.output import claim_output, writing_table
from ffm_gpu.errors import ModelFileError, SettingError
from ffm_gpu.estimators.loading import load
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.params import check_integer

_SHARED = "weight time roles n_factors l2 learning_rate_scale batch_size random_state"
_TRAINING_FLAGS = {
    "user": Flag("--user", "of the users' ids (default user_id)", metavar="COLUMN"),
    "item": Flag("--item", "of the items' ids (default item_id)", metavar="COLUMN"),
    **{name: flags.FLAGS[name] for name in _SHARED.split()},
    "recency": Flag("--recency", "how much more late items count", type=float),
    "n_epochs": Flag("-t", "epochs (default: stop early)", type=int),
    "search": Flag("--no-search", "try only the defaults", action="store_false"),
}
_FILE_FLAGS = {
    "users": "a table of the users' ids and their columns",
    "items": "the same for the items",
    "init": "a saved recommender to update with the log",
    "save": "write the recommender here",
    "requests": "a table of the users to write for, with any context (default: all users)",
    "history": "a table of what users have taken since training; by default, write for these",
    "among": "a table of the items to choose from",
    "exclude": "a table of items that nobody is to get, or of pairs of a user and an item",
    "test": "a later log, to print the recall, NDCG and MAP on",
}


def add_arguments(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [FLAGS] SOURCE [SOURCE ...] OUTPUT"
    purpose = "the log's files, folders or patterns; or a saved recommender"
    command.add_argument("source", metavar="SOURCE", nargs="+", help=purpose)
    command.add_argument("output", metavar="OUTPUT")
    names = list(_TRAINING_FLAGS)
    for title, own in ("start here", names[:5]), ("training", names[5:]):
        flags.add_flags(command.add_argument_group(title), *own, flags=_TRAINING_FLAGS)
    group = command.add_argument_group("other files, and what to write")
    group.add_argument("--top", type=int, default=10, help="items for each user (default 10)")
    group.add_argument("--keep-seen", action="store_true", help="also items that a user has")
    for name, purpose in _FILE_FLAGS.items():
        group.add_argument(f"--{name}", metavar="FILE", help=purpose)
    flags.add_table_group(command)


def run(options: Namespace) -> None:
    from ffm_gpu.pipelines.source import read_whole_table
    from ffm_gpu.recommending.estimator import FFMRecommender  # scikit-learn is slow to import.

    # Refuse what should not wait for training.
    check_integer("--top", options.top)
    params, log = flags.pick(options, _TRAINING_FLAGS), open_files(options.source, options)
    is_saved = False
    with suppress(ModelFileError):
        is_saved = len(log.paths) == 1 and bool(detect_writer(log.paths[0]))
    if is_saved and (params or options.users or options.items or options.init):
        raise SettingError(
            f"{log.paths[0]} is trained already; drop the flags for training, or pass a log in "
            "its place and name it with --init."
        )
    path = log.paths[0] if is_saved else options.init
    if path is None:
        model = FFMRecommender(device=options.device, n_jobs=options.n_jobs, random_state=0)
    elif not isinstance(model := load(path, options.device, options.n_jobs), FFMRecommender):
        raise SettingError(f"{path} is not a recommender; use ffm-gpu predict, or pass a log.")
    model.set_params(**params)

    paths = {name: getattr(options, name) for name in _FILE_FLAGS if name not in ("init", "save")}
    inputs = *log.paths, *paths.values()
    columns = [model.user, model.item, "rank", "score"]
    claim_output(options.output, *inputs, options.init, options.save, is_model=False, names=columns)
    if options.save:
        claim_output(options.save, *inputs, is_model=True)
    tables: dict[str, Any] = {
        name: path and read_whole_table(open_files([path], options), name, model.user, model.item)
        for name, path in paths.items()
    }

    if not is_saved:
        model.partial_fit(log, tables["users"], tables["items"])
        chosen = ", ".join(f"{name}={value}" for name, value in model.best_params_.items())
        sizes = f"{len(model.user_ids_):,} users and {len(model.item_ids_):,} items"
        print(f"Trained for {sizes}, with {chosen}.", file=sys.stderr)
        if names := ", ".join(model.context_columns_):
            print(f"The context is {names}; --role COLUMN=ignore drops one.", file=sys.stderr)
    if options.save:
        model.save(options.save)
    limits: dict[str, Any] = {"items": tables["among"], "exclude_seen": not options.keep_seen}
    pairs = {name: tables[name] for name in ("history", "exclude")}
    *ids, scores = model.recommend(tables["requests"], options.top, **pairs, **limits).values()
    with writing_table(options.output, columns, decimals=6) as write:
        if len(scores):  # No rows would tell nothing of the ids' types.
            write(ids, scores)
    if options.test:
        for name, value in model.evaluate(tables["test"], options.top, **limits).items():
            print(f"{name}@{options.top} = {value:.5f}")

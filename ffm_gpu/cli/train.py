"""Train a model on a table or on libffm text.

The code for tables is imported only if needed, so that text starts fast.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from ffm_gpu.cli import flags
from ffm_gpu.cli.flags import MODEL_FLAGS, TABLE_FLAGS, pick
from ffm_gpu.cli.folds import cross_validate
from ffm_gpu.cli.paths import check_plot, claim_output, expecting_text, open_files, save_plot
from ffm_gpu.cli.reports import (
    LossTable,
    TrialTable,
    print_choice,
    print_columns,
    print_folds,
    print_start,
    print_stop,
)
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.files import Files
from ffm_gpu.errors import SettingError
from ffm_gpu.estimator_params import Params, pick_roles
from ffm_gpu.estimators.loading import read_pipeline
from ffm_gpu.formats.detection import detect_writer
from ffm_gpu.losses import LOGISTIC, SoftmaxLoss
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.params import Settings, Stopping, check_integer, is_auto
from ffm_gpu.pipelines.call import FitCall, Hooks
from ffm_gpu.pipelines.fit_pipeline import fit_pipeline
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.training.callbacks import deferring_interrupts
from ffm_gpu.training.checkpoint import CheckpointFile, make_checkpoint_file, read_checkpoint
from ffm_gpu.training.targets import count_classes
from ffm_gpu.utils.atomic import check_room, is_replaced

if TYPE_CHECKING:
    from ffm_gpu.pipelines.source import Source

_FREE_WITH_FROM = ("weight", "offset", "time", "random_state", "deterministic", "forget_after")


def add_arguments(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [FLAGS] TRAIN [TRAIN ...] [MODEL]"
    purpose = "files, folders or patterns of libffm text, or of tables with --label; "
    purpose += "the last of several is MODEL (default ./TRAIN.model)"
    command.add_argument("paths", metavar="TRAIN", nargs="+", help=purpose)
    command.add_argument("-t", dest="n_epochs", type=int, help="epochs (default: stop early)")
    command.add_argument("-p", dest="valid", metavar="FILE", help="rows to validate on")
    command.add_argument("--auto-stop", action="store_true", help="stop early, by epoch -t at most")
    command.add_argument("--quiet", action="store_true", help="print nothing")
    command.add_argument("--plot", metavar="FILE", help="draw the learning curve, as PNG or SVG")
    purpose = "a note to save in MODEL, for info to print; repeatable"
    command.add_argument("--metadata", metavar="KEY=VALUE", action="append", help=purpose)
    flags.add_flags(command, MODEL_FLAGS)
    group = command.add_argument_group("choosing and measuring a model")
    either = group.add_mutually_exclusive_group()
    purpose = "try up to N settings (default: some for a table, none for libffm text)"
    either.add_argument("--search", metavar="N", type=int, help=purpose)
    either.add_argument(
        "--no-search", dest="search", action="store_const", const=0, help="fit once"
    )
    purpose = "what to stop and to search on (default: the loss)"
    group.add_argument("--metric", choices=["log_loss", "auc", "rmse", "accuracy"], help=purpose)
    group.add_argument("--cv", metavar="N", type=int, help="first cross-validate on N folds")
    group = command.add_argument_group("large data and long runs")
    flags.add_memory_flag(group)
    group.add_argument("--cache-dir", metavar="FOLDER", help="for streamed rows (default /var/tmp)")
    group.add_argument("--checkpoint", metavar="FILE", help="save the run here, and resume from it")
    group.add_argument("--checkpoint-every", metavar="SECONDS", type=float)
    group.add_argument("--from", dest="start", metavar="MODEL", help="grow it, and train it on")
    purpose = "with --from, train on labels that look broken, after a real change"
    group.add_argument("--no-check-labels", dest="check_labels", action="store_false", help=purpose)
    tables = flags.add_table_group(command)
    tables.add_argument("--label", metavar="COLUMN", help="what to predict; makes TRAIN a table")
    flags.add_flags(tables, TABLE_FLAGS)


def run(options: Namespace) -> None:
    paths = options.paths
    *inputs, model_path = paths if len(paths) > 1 else [*paths, _name_model(paths[0])]
    # Bad flags should not wait for a long read.
    given = pick(options, MODEL_FLAGS)
    given.pop("loss", None)  # The parser has checked it, and only the rows tell the classes.
    given.pop("time", None)
    FFM(1, 1, device="reference", **given)
    if options.plot:
        check_plot(options.plot, model_path)
    _check_checkpoint(options, model_path)
    _check_flags(options)
    metadata = _read_metadata(options.metadata)
    started: list[Pipeline] = []

    def on_start(pipeline: Pipeline) -> None:
        check_room(model_path, pipeline.model.state.n_training_bytes)
        started.append(pipeline)

    try:
        pipeline = _fit(options, inputs, model_path, Hooks(on_start, on_interrupt=started.append))
    except KeyboardInterrupt:
        if not started:
            raise
        raise KeyboardInterrupt(_rescue(started[-1], model_path, options.checkpoint)) from None
    _finish(pipeline, model_path, options.checkpoint, metadata)
    if not options.quiet:
        print_stop(pipeline.model)
    if options.plot:
        from ffm_gpu.explaining import plot_learning_curve

        save_plot(plot_learning_curve(pipeline.model), options.plot)


def _name_model(path: str) -> str:
    if not Path(path).exists() and any(mark in path for mark in "*?["):
        raise SettingError(f"{path} is a pattern, which gives no name; add MODEL after it.")
    return f"{Path(path).name or Path(path).resolve().name}.model"


def _check_checkpoint(options: Namespace, model_path: str) -> None:
    if _open_checkpoint(options) is None:
        return
    others = (Path(path).resolve() for path in (model_path, options.start) if path)
    if Path(options.checkpoint).resolve() in others:
        raise SettingError(
            f"--checkpoint is {options.checkpoint}, as is a model; name a file of its own."
        )
    read_checkpoint(options.checkpoint)


def _check_flags(options: Namespace) -> None:
    if options.search is not None:
        check_integer("--search", options.search, least=0)
    if options.cv is not None:
        check_integer("--cv", options.cv, least=2)
    if options.start and (options.search or options.cv):
        flag = "--search" if options.search else "--cv"
        raise SettingError(f"{flag} is for a new model; drop it or --from.")
    if not (options.check_labels or options.start):
        raise SettingError("--no-check-labels is for an update; add --from MODEL, or drop it.")


def _read_metadata(items: list[str] | None) -> dict[str, str] | None:
    if bad := [item for item in items or () if "=" not in item[1:]]:
        raise SettingError(f"--metadata is {bad[0]!r}; write KEY=VALUE, as in day=2027-01-31.")
    return dict(item.split("=", 1) for item in items) if items else None


def _finish(
    pipeline: Pipeline, model_path: str, checkpoint: str | None, metadata: dict[str, str] | None
) -> None:
    with deferring_interrupts(interrupt := Event()):
        pipeline.save(model_path, metadata=metadata)
        if checkpoint:
            Path(checkpoint).unlink(missing_ok=True)
        if interrupt.is_set():
            raise KeyboardInterrupt(f"{model_path} holds the finished model")


def _rescue(pipeline: Pipeline, model_path: str, checkpoint: str | None) -> str:
    """Save an interrupted run's model, but not in the place of a finished one, and say where."""
    if checkpoint and read_checkpoint(checkpoint):
        return f"{checkpoint} holds the model so far; repeat the command to resume"
    if Path(model_path).exists() and is_replaced(model_path):
        model_path += ".interrupted"
    pipeline.save(model_path)
    return f"{model_path} holds the model so far"


def _fit(options: Namespace, inputs: list[str], model_path: str, hooks: Hooks) -> Pipeline:
    """Open the rows and train. Their cache ends with this call, and leaves room for the model."""
    files = open_files(inputs, options)
    valid_files = open_files([options.valid], options) if options.valid else None
    claim_output(
        model_path, *files.paths, *(valid_files.paths if valid_files else ()), is_model=True
    )
    stopping = _plan_epochs(options)
    earlier = _read_earlier(options) if options.start else None
    call = _plan_fit(options, stopping, earlier)
    is_table = options.label or (earlier and earlier.encoder)
    train, valid = (_open_table if is_table else _open_text)(options, files, valid_files, earlier)
    if isinstance(train, RowSource) and call.loss.n_scores > 1 and not earlier:
        call = replace(call, loss=SoftmaxLoss(count_classes(train)))
    if options.cv:
        folds, measures = cross_validate(train, valid, call, options.cv, files.budget)
        print(f"Cross-validating on {folds.describe()}.")
        print_folds(measures)

    def introduce(pipeline: Pipeline) -> None:
        hooks.on_start(pipeline)
        if not (options.quiet or earlier):
            print_choice(pipeline)
        if not options.quiet and is_table and not isinstance(valid, RowSource):
            print_columns(pipeline, valid and (block.table for block, _ in valid.split()))
        if not options.quiet:
            print_start(pipeline)

    own_hooks = hooks._replace(on_start=introduce)
    if not options.quiet:
        metric = options.metric or str(call.params.eval_metric or "")
        params = replace(call.params, callbacks=[LossTable(call.loss, metric)])
        call = replace(call, params=params)
        own_hooks = own_hooks._replace(on_trial=TrialTable(metric))
    call = replace(call, checkpoint=_open_checkpoint(options), hooks=own_hooks)
    return fit_pipeline(train, valid, call)


def _plan_epochs(options: Namespace) -> Stopping:
    if options.n_epochs is None:
        return Stopping(n_epochs=1 if options.start and not options.auto_stop else None)
    n_epochs = check_integer("n_epochs", options.n_epochs)
    return Stopping(max_epochs=n_epochs) if options.auto_stop else Stopping(n_epochs)


def _read_earlier(options: Namespace) -> Pipeline:
    """Read the model of `--from`. Flags may repeat its settings, so one script serves all days."""
    given, stated = _list_flags(options), dict[str, Any]()
    if (writer := detect_writer(options.start)) != "ffm_gpu":  # A peer's file lacks these.
        stated = {name: given.get(name) for name in ("learning_rate", "l2")}
        stated |= {"normalize": given.get("normalize")} if writer == "xLearn" else {}
    earlier = read_pipeline(options.start, flags.get_device_options(options), **stated)
    if earlier.field_map:
        raise SettingError(f"{options.start} takes sparse matrices; train it on in Python.")
    if options.label and not earlier.encoder:
        raise SettingError(f"{options.start} was not trained on a table; pass libffm text.")

    model = earlier.model
    kept = vars(earlier.params) | asdict(model.settings)
    kept |= {n: v for n, v in earlier.chosen_params.items() if is_auto(getattr(earlier.params, n))}
    if "pos_label" in given and earlier.classes:  # The flag is text, and the class may not be.
        from ffm_gpu.pipelines.labels import order_classes

        given["pos_label"] = order_classes(earlier.classes, given["pos_label"])
        kept["pos_label"] = earlier.classes
    if "roles" in given and earlier.encoder:  # Those of new columns are added.
        given["roles"] = pick_roles(_merge_roles(earlier, options), earlier.encoder.names)
        kept["roles"] = pick_roles(kept["roles"], earlier.encoder.names)
    model.forget_after = given.get("forget_after", model.forget_after)
    for name, value in given.items():
        if name not in _FREE_WITH_FROM and value != kept[name]:
            flag = (MODEL_FLAGS | TABLE_FLAGS)[name][0]
            flag = "--no-norm" if (flag, value) == ("--norm", False) else flag
            raise SettingError(f"{flag} differs from the setting of {options.start}; leave it out.")
    return earlier


def _merge_roles(earlier: Pipeline, options: Namespace) -> dict[Any, str] | None:
    return {**(earlier.params.roles or {}), **_list_flags(options).get("roles", {})} or None


def _list_flags(options: Namespace) -> dict[str, Any]:
    given = pick(options, MODEL_FLAGS | TABLE_FLAGS)
    return given | ({"roles": dict(given["roles"])} if "roles" in given else {})


def _plan_fit(options: Namespace, stopping: Stopping, earlier: Pipeline | None) -> FitCall:
    given: dict[str, Any] = {"random_state": 0, "device": options.device, "n_jobs": options.n_jobs}
    given |= _list_flags(options)
    given.pop("weight", None)
    given.pop("offset", None)
    loss = Settings(**{n: given[n] for n in ("loss", "tweedie_power") if n in given}).make_loss()
    if loss.is_classification:  # The parameter `loss` is a regressor's.
        given.pop("loss", None)
    if earlier:  # Its own parameters stand for the flags, and `-t` holds for this call alone.
        loss, given = earlier.model.state.loss, vars(earlier.params) | {"n_epochs": None}
        given |= {
            "roles": _merge_roles(earlier, options),
            "forget_after": earlier.model.forget_after,
            "time": getattr(options, "time", earlier.params.time),
        }
    else:
        for name in ("class_weight", "pos_label", "negative_sampling_rate"):
            if name in given and options.label and not loss.is_classification:
                flag = TABLE_FLAGS[name][0]
                raise SettingError(f"{flag} is for classes; drop it or --loss {loss.name}.")
        if "tweedie_power" in given and "tweedie_power" not in loss.settings:
            raise SettingError("--tweedie-power is for --loss tweedie; add that, or drop it.")
        is_text_default = options.search is None and not options.label
        given |= {
            "n_epochs": stopping.n_epochs,
            "search": False if is_text_default else options.search,
        }
    if options.auto_stop and options.n_epochs:
        given["max_epochs"] = stopping.max_epochs
    if options.metric:
        given["eval_metric"] = options.metric
    params = Params.of(given | {"verbose": False, "callbacks": None})
    Metric.of(params.eval_metric, loss)
    call = FitCall(
        params, loss, earlier, stopping.n_epochs if earlier else None, options.check_labels
    )
    if getattr(options, "loss", None) == LOGISTIC.name:
        return replace(call, why_only_two="--loss logistic is for two classes, so drop it for more")
    return call


def _open_checkpoint(options: Namespace) -> CheckpointFile | None:
    return make_checkpoint_file(options.checkpoint, options.checkpoint_every)


def _open_text(
    options: Namespace, train: Files, valid: Files | None, earlier: Pipeline | None
) -> tuple[RowSource, RowSource | None]:
    misplaced = [TABLE_FLAGS[name][0] for name in pick(options, TABLE_FLAGS)]
    misplaced += ["--no-header"] * (options.header is False) + ["--columns"] * bool(options.columns)
    if misplaced:
        raise SettingError(f"{misplaced[0]} is for tables; pass --label COLUMN too.")

    needs_fields = getattr(earlier.model.settings if earlier else options, "field_aware", True)

    def read(files: Files) -> RowSource:
        with expecting_text(files.paths, "for a table, name the column to predict with --label"):
            return files.parse(options.n_jobs, needs_fields)

    return read(train), read(valid) if valid else None


def _open_table(
    options: Namespace, train: Files, valid: Files | None, earlier: Pipeline | None
) -> tuple["Source", "Source | None"]:
    from ffm_gpu.pipelines.source import Source, read_eval_set

    label = earlier.label if earlier and not options.label else options.label
    source = Source.of_files(train, label, getattr(options, "weight", None))
    source = source.with_offset(getattr(options, "offset", None))
    return source, read_eval_set(valid, source)

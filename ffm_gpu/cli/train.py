"""Train a model on a table or on libffm text.

The code for tables is imported only if needed, so that text starts fast.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from ffm_gpu.cli import flags
from ffm_gpu.cli.flags import FLAGS, MODEL_FLAGS, TABLE_FLAGS, add_flags, open_files, pick
from ffm_gpu.cli.folds import cross_validate
from ffm_gpu.cli.output import check_plot, claim_output, save_plot
from ffm_gpu.cli.reports import add_reports, print_folds, print_stop
from ffm_gpu.data.disk_cache import RowSource
from ffm_gpu.data.files import Files
from ffm_gpu.errors import SettingError
from ffm_gpu.estimator_params import Params, pick_roles
from ffm_gpu.estimators.loading import read_model, require_pipeline
from ffm_gpu.formats.peers import detect_writer
from ffm_gpu.losses import LOGISTIC, SoftmaxLoss
from ffm_gpu.metrics import Metric
from ffm_gpu.model import FFM
from ffm_gpu.params import Settings, check_integer, is_auto
from ffm_gpu.pipelines.call import FitCall, Hooks
from ffm_gpu.pipelines.fit_pipeline import fit_pipeline
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.training.callbacks import deferring_interrupts
from ffm_gpu.training.checkpoint import make_checkpoint_file, read_checkpoint
from ffm_gpu.training.targets import count_classes
from ffm_gpu.utils.atomic import check_room, is_replaced

if TYPE_CHECKING:
    from ffm_gpu.pipelines.source import Source

_FREE_WITH_FROM = ("weight", "offset", "time", "random_state", "deterministic", "forget_after")
_GROUPS = {
    "the model": "n_factors field_aware linear normalize",
    "the optimiser": "optimizer learning_rate learning_rate_scale l2 l1 batch_size",
    "encoding a table": "min_count n_bins n_coarse_bins hash_size n_crosses joins",
    "labels": "loss tweedie_power weight offset pos_label class_weight negative_sampling_rate",
}


def add_arguments(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [FLAGS] TRAIN [TRAIN ...] [MODEL]"
    purpose = "files, folders or patterns of libffm text, or of tables with --label; "
    purpose += "the last of several is MODEL (default ./TRAIN.model)"
    command.add_argument("paths", metavar="TRAIN", nargs="+", help=purpose)

    group = command.add_argument_group("start here")
    group.add_argument("--label", metavar="COLUMN", help="what to predict; makes TRAIN a table")
    add_flags(group, "time", "roles")
    either = group.add_mutually_exclusive_group()
    purpose = "try up to N settings (default: some for a table, none for libffm text)"
    either.add_argument("--search", metavar="N", type=int, help=purpose)
    either.add_argument(
        "--no-search", dest="search", action="store_const", const=0, help="fit once"
    )
    add_flags(group, "random_state")

    group = command.add_argument_group("stopping and measuring")
    group.add_argument("-t", dest="n_epochs", type=int, help="epochs (default: stop early)")
    group.add_argument("-p", dest="valid", metavar="FILE", help="rows to validate on")
    group.add_argument("--auto-stop", action="store_true", help="stop early, by epoch -t at most")
    purpose = "what to stop and to search on (default: the loss)"
    group.add_argument("--metric", choices=["log_loss", "auc", "rmse", "accuracy"], help=purpose)
    group.add_argument("--cv", metavar="N", type=int, help="first cross-validate on N folds")
    for title, names in _GROUPS.items():
        add_flags(command.add_argument_group(title), *names.split())
    flags.add_table_group(command)

    group = command.add_argument_group("large data and long runs")
    flags.add_memory_flag(group)
    group.add_argument("--cache-dir", metavar="FOLDER", help="for streamed rows (default /var/tmp)")
    group.add_argument("--checkpoint", metavar="FILE", help="save the run here, and resume from it")
    group.add_argument("--checkpoint-every", metavar="SECONDS", type=float)
    group.add_argument("--from", dest="start", metavar="MODEL", help="grow it, and train it on")
    purpose = "with --from, train on labels that look broken, after a real change"
    group.add_argument("--no-check-labels", dest="check_labels", action="store_false", help=purpose)
    add_flags(group, "forget_after", "deterministic")

    group = command.add_argument_group("output")
    group.add_argument("--quiet", action="store_true", help="print nothing")
    group.add_argument("--plot", metavar="FILE", help="draw the learning curve, as PNG or SVG")
    purpose = "a note to save in MODEL, for info to print; repeatable"
    group.add_argument("--metadata", metavar="KEY=VALUE", action="append", help=purpose)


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
    _check_flags(options, model_path)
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


def _check_flags(options: Namespace, model_path: str) -> None:
    if make_checkpoint_file(options.checkpoint, options.checkpoint_every):
        models = (Path(path).resolve() for path in (model_path, options.start) if path)
        if Path(options.checkpoint).resolve() in models:
            raise SettingError(
                f"--checkpoint is {options.checkpoint}, as is a model; name a file of its own."
            )
        read_checkpoint(options.checkpoint)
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
    valid_paths = valid_files.paths if valid_files else []
    claim_output(model_path, *files.paths, *valid_paths, is_model=True)
    earlier = _read_earlier(options) if options.start else None
    call = _plan_fit(options, earlier)
    is_table = options.label or (earlier and earlier.encoder)
    train, valid = (_open_table if is_table else _open_text)(options, files, valid_files, earlier)
    if isinstance(train, RowSource) and call.loss.n_scores > 1 and not earlier:
        call = replace(call, loss=SoftmaxLoss(count_classes(train)))
    if options.cv:
        folds, measures = cross_validate(train, valid, call, options.cv, files.budget)
        print(f"Cross-validating on {folds.describe()}.")
        print_folds(measures)
    checkpoint = make_checkpoint_file(options.checkpoint, options.checkpoint_every)
    call = replace(call, checkpoint=checkpoint, hooks=hooks)
    return fit_pipeline(train, valid, call if options.quiet else add_reports(call, valid))


def _read_earlier(options: Namespace) -> Pipeline:
    """Read the model of `--from`. Flags may repeat its settings, so one script serves all days."""
    given, stated = pick(options), dict[str, Any]()
    if (writer := detect_writer(options.start)) != "ffm_gpu":  # A peer's file lacks these.
        stated = {name: given.get(name) for name in ("learning_rate", "l2")}
        stated |= {"normalize": given.get("normalize")} if writer == "xLearn" else {}
    saved = read_model(options.start, flags.get_device_options(options), **stated)
    earlier = require_pipeline(saved, options.start)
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
            flag = "--no-norm" if (name, value) == ("normalize", False) else FLAGS[name].word
            raise SettingError(f"{flag} differs from the setting of {options.start}; leave it out.")
    return earlier


def _merge_roles(earlier: Pipeline, options: Namespace) -> dict[Any, str] | None:
    return {**(earlier.params.roles or {}), **pick(options).get("roles", {})} or None


def _plan_fit(options: Namespace, earlier: Pipeline | None) -> FitCall:
    """Turn the flags into parameters. With `--from`, the model's own stand for most of them."""
    given = {"random_state": 0, "device": options.device, "n_jobs": options.n_jobs} | pick(options)
    loss = Settings(**{n: given[n] for n in ("loss", "tweedie_power") if n in given}).make_loss()
    n_epochs = None if options.n_epochs is None else check_integer("n_epochs", options.n_epochs)
    if earlier:
        loss, time = earlier.model.state.loss, given.get("time", earlier.params.time)
        given = vars(earlier.params) | {"n_epochs": None, "time": time}
        given["roles"] = _merge_roles(earlier, options)
        given["forget_after"] = earlier.model.forget_after
    else:
        for name in ("class_weight", "pos_label", "negative_sampling_rate"):
            if name in given and options.label and not loss.is_classification:
                flag = FLAGS[name].word
                raise SettingError(f"{flag} is for classes; drop it or --loss {loss.name}.")
        if "tweedie_power" in given and "tweedie_power" not in loss.settings:
            raise SettingError("--tweedie-power is for --loss tweedie; add that, or drop it.")
        # The rows have the weight and the offset, and the parameter `loss` is a regressor's.
        for name in ("weight", "offset", *["loss"] * loss.is_classification):
            given.pop(name, None)
        given["search"] = False if options.search is None and not options.label else options.search
        given["n_epochs"] = None if options.auto_stop else n_epochs
    if options.auto_stop and n_epochs:
        given["max_epochs"] = n_epochs
    if options.metric:
        given["eval_metric"] = options.metric
    params = Params.of(given | {"verbose": False, "callbacks": None})
    Metric.of(params.eval_metric, loss)
    # In an update, `-t` holds for this call alone, and so is no parameter.
    own_epochs = (n_epochs or 1) if earlier and not options.auto_stop else None
    call = FitCall(params, loss, earlier, own_epochs, options.check_labels)
    if getattr(options, "loss", None) == LOGISTIC.name:
        return replace(call, why_only_two="--loss logistic is for two classes, so drop it for more")
    return call


def _open_text(
    options: Namespace, train: Files, valid: Files | None, earlier: Pipeline | None
) -> tuple[RowSource, RowSource | None]:
    misplaced = [FLAGS[name].word for name in pick(options, TABLE_FLAGS)]
    misplaced += ["--no-header"] * (options.header is False) + ["--columns"] * bool(options.columns)
    if misplaced:
        raise SettingError(f"{misplaced[0]} is for tables; pass --label COLUMN too.")

    needs_fields = getattr(earlier.model.settings if earlier else options, "field_aware", True)

    def read(files: Files) -> RowSource:
        with flags.expecting_text(files.paths):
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

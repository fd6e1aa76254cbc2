"""The scikit-learn estimators, which take raw tables. See docs/tables.md."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from ffm_gpu import pickles
from ffm_gpu.data.dataset import Dataset
from ffm_gpu.data.files import as_files
from ffm_gpu.encoding import Encoder
from ffm_gpu.encoding.sparse import FieldMap
from ffm_gpu.encoding.summary import Summary
from ffm_gpu.estimator_params import ClassifierParams, CommonParams, Params, RegressorParams
from ffm_gpu.explaining.importance import share_among_columns
from ffm_gpu.formats.model_file import FORMAT_VERSION, Attachment, Precision
from ffm_gpu.losses import LOGISTIC
from ffm_gpu.model import FFM
from ffm_gpu.pipelines import effects, source
from ffm_gpu.pipelines.call import FitCall
from ffm_gpu.pipelines.fit_pipeline import fit_pipeline
from ffm_gpu.pipelines.pipeline import Pipeline
from ffm_gpu.search.trials import Trial
from ffm_gpu.state import Epoch
from ffm_gpu.training.checkpoint import make_checkpoint_file
from ffm_gpu.utils.arrays import Array
from ffm_gpu.utils.atomic import PathLike


class FFMEstimator(CommonParams, BaseEstimator):  # type: ignore[misc]
    """What the classifier and the regressor share. `FFMClassifier` documents it."""

    pipeline_: Pipeline  # All other fitted attributes are read from it.

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        eval_set: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float | None = None,
    ) -> Self:
        """Fit the encoder and train a new model.

        Parameters
        ----------
        X : table, sparse matrix or files
            A pandas, Polars or Arrow table of raw columns, a dict of columns, a list of dicts or a
            2-D array; or a SciPy or CuPy sparse matrix, if `fields` is set. It is left unchanged.
            Or else, of any size: CSV, JSON Lines or Parquet files, as `Files` or as paths; an Arrow
            dataset; or a Polars LazyFrame.
        y : array of shape (n_rows,), or str
            From 2 to 100 classes, soft labels in [0, 1], or regression targets. Or the name of the
            column that holds them, which files need.
        sample_weight : array of shape (n_rows,), or str, optional
            The name of a column, if `y` is one.
        offset : array of shape (n_rows,), or str, optional
            What is added to each row's raw score, such as the log of its exposure or another
            model's logit; or the column that holds it, which is then no input of the model.
            Rows to score need an offset too: that column, or else the argument `offset`.
        eval_set : tuple, optional
            `(X, y)`, `(X, y, sample_weight)` or `(X, y, sample_weight, offset)` to stop early on.
            It is never trained on. By default, the latest training rows are held out, or random
            ones if there is no order of `time`, and the model then learns from them too.
            Files or a table alone serve if they have the label as a column of the same name.
        checkpoint, checkpoint_every : optional
            A file to save the run in as it goes, and the seconds between two saves, as for
            `FFM.fit`. The same call resumes from it, and `ffm_gpu.load` opens it as an estimator.

        Ctrl-C during an epoch leaves the estimator fitted, with the best weights so far.
        """
        train = source.read_training_rows(X, y, sample_weight, self.roles, offset)
        valid = source.read_eval_set(eval_set, train)
        file = make_checkpoint_file(checkpoint, checkpoint_every)
        return self.run_fit(train, valid, replace(self.plan_fit(), checkpoint=file))

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        eval_set: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float | None = None,
        check_labels: bool = True,
    ) -> Self:
        """Train on from the current model, for one epoch unless `n_epochs` is set.

        The rows are scored first, for the "loss_before" and "ratio_before" in `training_info_`.

        Values that are frequent in these rows get features of their own, which start as copies of
        those that stood for them. Roles, bins and the optimiser's state stay. The first call makes
        the model, and so its rows decide the roles and the bins. Bad input changes nothing.

        A new column joins the model, unless `roles` ignores it. Rows that lack it can still be
        scored, as if it were missing in them.

        Parameters
        ----------
        classes : array of shape (n_classes,), optional
            Needed only in a classifier's first call, if its rows lack one of the classes.
        check_labels : bool, default=True
            Refuse labels that are far from all that the model predicts. False is for a real change.
        X, y, sample_weight, offset, eval_set, checkpoint, checkpoint_every
            As for `fit`. A column of weights that an earlier call named is used again.
        """
        call = self.plan_partial_fit(classes)
        if call.earlier and call.earlier.encoder and not as_files(X):
            X = call.earlier.encoder.match(X, owner=type(self).__name__)
        train = source.read_training_rows(X, y, sample_weight, self.roles, offset)
        valid = source.read_eval_set(eval_set, train)
        file = make_checkpoint_file(checkpoint, checkpoint_every)
        return self.run_fit(train, valid, replace(call, checkpoint=file, check_labels=check_labels))

    def plan_fit(self) -> FitCall:
        """The call of `fit_pipeline` that `fit` makes. Dask changes it before `run_fit`."""
        params = Params.of(self._list_params())
        is_classifier = isinstance(self, ClassifierMixin)
        return FitCall(params, LOGISTIC if is_classifier else params.make_regression_loss())

    def plan_partial_fit(self, classes: Any = None) -> FitCall:
        earlier: Pipeline | None = getattr(self, "pipeline_", None)
        known = earlier.classes if earlier else None
        call = self.plan_fit()
        classes = source.read_classes(classes, call.loss.is_classification, known)
        return replace(call, earlier=earlier, default_epochs=1, classes=classes)

    def run_fit(self, train: source.Source, valid: source.Source | None, call: FitCall) -> Self:
        """Run `fit_pipeline`, and hold its pipeline from the first step on, for the callbacks."""
        undo = partial(setattr, self, "__dict__", dict(vars(self)))
        adopt = partial(setattr, self, "pipeline_")
        hooks = call.hooks._replace(on_start=adopt, on_interrupt=adopt, on_undo=undo)
        try:
            fit_pipeline(train, valid, replace(call, hooks=hooks))
        except Exception:
            if call.earlier is None:  # Otherwise the earlier model itself has been trained on.
                undo()
            raise
        return self

    def encode(self, X: Any) -> Dataset:
        """The rows as `model_` takes them."""
        return self.get_pipeline().encode(X, owner=type(self).__name__)

    def evaluate(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> dict[str, float]:
        """The "log_loss" and "auc", or the "rmse"; and the "ratio" of predicted to actual.

        The Poisson and the Tweedie loss add their mean "deviance". Several classes have the
        "log_loss" and the "accuracy".

        `groups` is a column's name, or an id for each row, such as its user's. It adds the
        "group_auc": the mean AUC within the groups, each weighted by its rows.
        """
        rows = source.read_rows(X, y, sample_weight, once=True).with_offset(offset)
        return source.evaluate(self.get_pipeline(), rows, groups)

    def summary(self, X: Any = None) -> Summary:
        """Each column's role, size and memory; and, given a table, its unseen values and drift."""
        return self.get_pipeline().summarize(X)

    def values(self, column: Any, *, label: Any = None) -> pa.Table:
        """What the model has learnt of each value of a column, as an Arrow table.

        `column` may also be a part of a time, such as "date.hour", or a join, such as "user+item".
        Numbers and times come in their order, and other values from the most common.
        Of several classes, `label` chooses the one whose logit the effects are on.

        Returns
        -------
        value : str
            A category, a list's item, a bin such as "[10, 20)", "(missing)", or "(rare)" for all
            that are rare or unseen. It is null where the model's file had no names.
        count : int
            The training rows that held it, through all fits; copies of a row count once. It is
            null for a hashed column and a vector, and where the model's file had no counts.
        effect : float
            What it adds to the positive class's logit, or to the regression value, over the
            column's average value. The other fields vary on their own, as they did in training.
            It includes the value's mean part in any joins and crosses.
        """
        return effects.list_values(self.get_pipeline().select_class(label), column)

    def save(
        self,
        path: PathLike,
        *,
        serving: Precision | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model and its encoder for `ffm_gpu.load` or `Scorer`, as `FFM.save` does."""
        self.get_pipeline().save(path, serving=serving, metadata=metadata)

    def get_pipeline(self) -> Pipeline:
        check_is_fitted(self)
        return self.pipeline_

    @property
    def model_(self) -> FFM:
        return self.get_pipeline().model

    @property
    def encoder_(self) -> Encoder | FieldMap:
        encoder = self.get_pipeline().encoder or self.pipeline_.field_map
        assert encoder is not None
        return encoder

    @property
    def history_(self) -> list[Epoch]:
        return self.model_.history

    @property
    def best_epoch_(self) -> int | None:
        return self.model_.best_epoch

    @property
    def best_params_(self) -> dict[str, Any]:
        search = self.get_pipeline().search
        return deepcopy(search.best_params) if search else {}

    @property
    def trials_(self) -> list[Trial]:
        search = self.get_pipeline().search
        return list(search.trials) if search else []

    @property
    def training_info_(self) -> dict[str, Any]:
        return self.model_.training_info

    @property
    def feature_importances_(self) -> Array:
        if (encoder := self.get_pipeline().encoder) is None:
            raise AttributeError("A sparse matrix has no raw columns; use measure_importance.")
        return share_among_columns(self.pipeline_, encoder)

    @property
    def n_features_in_(self) -> int:
        encoder = self.encoder_
        return len(encoder.names if isinstance(encoder, Encoder) else encoder.fields)

    @property
    def feature_names_in_(self) -> Array:
        if not ((encoder := self.get_pipeline().encoder) and encoder.named):
            raise AttributeError("The training columns had no names.")
        return np.array(encoder.names, dtype=object)

    def _list_params(self) -> dict[str, Any]:
        """Give the parameters of this library, without any that a subclass adds."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _score(self, X: Any, offset: Any) -> Array:
        pipeline = self.get_pipeline()
        if as_files(X):
            return np.concatenate([*map(pipeline.raw, pipeline.encode_blocks(X, offset))])
        return pipeline.raw(pipeline.encode(X, offset, owner=type(self).__name__))

    def _repr_html_(self) -> str:
        """For notebooks: scikit-learn's view of the parameters, and then the summary."""
        pipeline = getattr(self, "pipeline_", None)
        columns = pipeline.summarize()._repr_html_() if pipeline and pipeline.encoder else ""
        return f"{estimator_html_repr(self)}{columns}"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        return {
            kind: self._repr_html_() if kind == "text/html" else x for kind, x in bundle.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """The parameters, and the model file's content."""
        pickled: dict[str, Any] = vars(self) | {"format_version": FORMAT_VERSION}
        if pipeline := pickled.get("pipeline_"):
            pickled["pipeline_"] = pipeline.model, *pipeline.pack()
        return pickled

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = dict(pickled)
        if pickled.pop("format_version", None) is None:
            pickled = pickles.upgrade_estimator(pickled, {f.name: f.default for f in fields(self)})
        if "pipeline_" in pickled:
            model, header, tensors = pickled["pipeline_"]
            pickled["pipeline_"] = Pipeline.unpack(model, Attachment(header, tensors))
        self.__dict__.update(pickled)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = self.fields is None
        tags.input_tags.sparse = self.fields is not None or self.field_aware is False
        return tags


class FFMClassifier(ClassifierMixin, ClassifierParams, FFMEstimator):  # type: ignore[misc]
    """A Field-aware Factorization Machine for 2 to 100 classes, fitted on a raw table.

    Each column becomes a field, and training stops early. A search chooses `n_factors`, `l2`,
    `learning_rate_scale`, `min_count`, `n_coarse_bins`, `n_crosses` and `joins`, except for those
    that you set. None stands for a parameter's default.

    Three classes or more are fitted together, by softmax. They share the encoder, and each has
    weights of its own, so memory and time grow in proportion.

    Parameters
    ----------
    search : bool, int or "auto", default="auto"
        True runs trials within a budget of work, and a number allows that many. False fits once.
        "auto" is True, unless `n_epochs` is set or there are fewer than 500 rows.
    eval_metric : {"log_loss", "auc", "rmse", "accuracy"} or callable, optional
        What to stop and to search on, in place of the loss. `history_` shows it as `valid_metric`.
        A function takes the labels and the predictions, as scikit-learn's metrics do.
        Of several classes, it gets their numbers in `classes_`, and a column for each.
    n_factors : int or "auto", default="auto"
        Length of each latent vector. Memory and time grow in proportion. Unsearched, it is 4.
    learning_rate : float or "auto", default="auto"
        "auto" suits the rate to the rows and the epochs. A number is on libffm's scale.
    learning_rate_scale : float or "auto", default="auto"
        Multiplies the rate. Unsearched, it is 1.
    l2 : float or "auto", default="auto"
        Penalty on each use of a weight. Unsearched, it suits the number of rows and of positives.
    l1 : float or "auto", default="auto"
        For "ftrl": a weight is exactly 0 until its summed gradient passes this. "auto" is mild.
    optimizer : {"adagrad", "sgd", "ftrl", "adam"}, default="adagrad"
        "ftrl" is AdaGrad with `l1`. docs/models.md says when to choose which.
    normalize : bool, default=True
        Scale each row to unit length.
    linear : bool, default=True
        False drops the bias and the linear weights, which leaves libffm's model.
    field_aware : bool, default=True
        False gives a plain factorization machine, with one vector for each feature, so that memory
        and time do not grow with the fields. See docs/models.md.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" grows with the data, up to 65,536; a GPU needs thousands.
    n_epochs : int, optional
        Run exactly this many epochs, on all rows, in place of stopping early.
    max_epochs : int, default=100
        The most that early stopping runs.
    patience : int, default=2
        Epochs without a lower validation loss, after which training stops.
    held_out : float, default=0.1
        The share of the rows to validate on, if there is no `eval_set`.
    time : str, default="auto"
        The column of event times, by which the latest rows validate; "rows" if the rows' own order
        is that of time; or "none" to validate on random rows. "auto" looks for the column.
        `training_info_["validated_on"]` tells the outcome. See docs/training.md.
    roles : dict, optional
        Overrides how columns are read, as in `{"user": "hash", "date.hour": "ignore"}`.
        `help(Encoder)` lists the roles.
    min_count : int or "auto", default="auto"
        Rows that a value needs for a feature of its own. Unsearched, it is 3, or 10 from
        1,000,000 rows on.
    n_bins : int or "auto", default="auto"
        The most quantile bins in a column of numbers. "auto" is 32 or 64.
    n_coarse_bins : int or "auto", default="auto"
        Wide bins beside those, through which neighbouring numbers learn from each other.
        Unsearched, it is 16, or 0 from 100,000 rows on.
    hash_size : int, default=65536
        Features of a column with the role "hash".
    n_crosses : int or "auto", default="auto"
        Learnt combinations of several columns. A search tries 16. Unsearched, it is 0.
    joins : list of tuples, or "auto", default="auto"
        Each, such as `("user", "item")`, adds two or three columns together as one more category.
        Unsearched, there are none.
    forget_after : int, optional
        A value that has not occurred in the last so many training rows, through all calls of
        `partial_fit`, loses its feature and scores as unseen. It may earn a new one. That bounds
        a model whose ids come and go. Without a column of times, pass the rows in their order.
    fields : array of shape (n_columns,), optional
        For a sparse matrix, the field of each column. Its values are used as they are.
        With `field_aware=False`, a sparse matrix needs none.
    device : {"auto", "cuda", "cuda:N", "cpu"}, default="auto"
        "auto" takes a GPU that works, unless the fit is so small that the CPU ends sooner.
    n_jobs : int, optional
        CPU threads; all cores by default.
    random_state : int or RandomState, optional
        Fixes the start values and the order of rows, alike on every device.
    deterministic : bool, default=False
        Makes GPU runs with one seed agree bit for bit, at some cost in speed. CPU runs always do.
    verbose : bool, default=False
        Show progress bars.
    callbacks : list of callable, optional
        Each is called with an `Epoch` of the final fit as it ends. Returning True stops it.
    class_weight : dict or "balanced", optional
        Weighs the classes in the training and the validation loss. Probabilities lean the same way.
    pos_label : optional
        The class that is the event, such as a click. By default its name shows it, as in "yes"
        beside "no", "click" beside "no_click" or 1 beside 0; or else it is the later in order.
    negative_sampling_rate : float, default=1.0
        The share of negative rows that was kept, in the training and the validation rows alike.
        Predictions are corrected for it, so that they hold for rows that were not sampled.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        In sorted order, as the columns of `predict_proba` are. Soft labels give 0 and 1.
    pos_label_ : one of `classes_`
        The positive class, which `evaluate`, `explain`, `Scorer` and the exports are about.
        It is None where there are several.
    best_params_ : dict
        What the search chose; empty if there was none. Given as parameters, with the same
        `random_state`, they repeat the model with no search.
    trials_ : list of Trial
        Each with its `params`, `valid_loss` and `outcome`. `pandas.DataFrame` takes the list.
    history_ : list of Epoch
    best_epoch_ : int
        The epoch, from 1, whose weights the model holds.
    training_info_ : dict
        When, by which version and on how many rows it was trained, as `FFM.training_info`.
    feature_importances_ : array of shape (n_features_in_,)
        Each column's share in how much the score varies, estimated from the model alone.
    model_ : FFM
    encoder_ : Encoder
    n_features_in_ : int
    feature_names_in_ : array of str
        Only where the training columns had names.
    """

    __module__ = "ffm_gpu"  # The name that pickles hold.

    @property
    def classes_(self) -> Array:
        return np.array(sorted(self.get_pipeline().classes or ()))

    @property
    def pos_label_(self) -> Any:
        classes = self.get_pipeline().classes
        return classes[1] if classes and len(classes) == 2 else None

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Each row's logit of the class `classes_[1]`; or, of several classes, a column for each.

        `offset` is as in `fit`, or one number for all rows. It is added to `pos_label_`'s logit.
        """
        logits = self._score(X, offset)
        return logits if logits.ndim == 2 or self.pos_label_ == self.classes_[1] else -logits

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """The probabilities of `classes_`, in the shape (n_rows, n_classes)."""
        logits = self.decision_function(X, offset=offset)
        if logits.ndim == 2:
            return self.model_.state.loss.predict(logits)
        return np.stack([LOGISTIC.predict(-logits), LOGISTIC.predict(logits)], axis=1)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Each row's likeliest class."""
        logits = self.decision_function(X, offset=offset)
        return self.classes_[logits.argmax(axis=1) if logits.ndim == 2 else 1 * (logits > 0)]


class FFMRegressor(RegressorMixin, RegressorParams, FFMEstimator):  # type: ignore[misc]
    """A Field-aware Factorization Machine for numbers, fitted on a raw table.

    Targets may have any scale. The other parameters and the attributes are those of
    `FFMClassifier`, less those about classes and their sampling.

    Parameters
    ----------
    loss : {"squared", "poisson", "tweedie"}, default="squared"
        "poisson" suits counts, and "tweedie" amounts that are often 0, such as spend. Neither
        takes or predicts a negative number. The losses in `history_` are half the mean squared
        error, or half the mean deviance.
    tweedie_power : float, default=1.5
        Between 1, where the Tweedie loss is Poisson's, and 2, where only relative errors count.
    """

    __module__ = "ffm_gpu"

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Each row's predicted value. `offset` is as in `fit`, or one number for all rows."""
        return self.model_.state.loss.predict(self._score(X, offset))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "tweedie")
        return tags


def make_estimator(pipeline: Pipeline) -> FFMEstimator:
    """The estimator that holds a loaded pipeline, and has its parameters."""
    kind = FFMClassifier if pipeline.model.state.loss.is_classification else FFMRegressor
    estimator = kind(**pipeline.params.pick([each.name for each in fields(kind)]))
    estimator.pipeline_ = pipeline
    return estimator

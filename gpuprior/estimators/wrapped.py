"""What the two wrappers share: folds of the caller's own X, and another library's probabilities."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.utils import _safe_indexing, get_tags

from gpuprior.data.frames import as_table, library_of
from gpuprior.data.table import Table
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Labelled, ScoredOnHost, seed_of
from gpuprior.preparation import GROUP, TARGET, WEIGHT, group_keys
from gpuprior.runtime.device import move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import folds
from gpuprior.stages.rows import Rows


def indexable(X: Any) -> Any:
    """Frames and arrays as they are, and lists as arrays."""
    return X if hasattr(X, "shape") else as_table(X).columns.T


def rows_of(X: Any, mask: np.ndarray) -> Any:
    at = np.flatnonzero(mask)
    return (
        X.iloc[at]
        if hasattr(X, "iloc")
        else X.take(at)
        if library_of(X) == "pyarrow"
        else _safe_indexing(X, at)
    )


class Wrapper(ScoredOnHost, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    estimator: Any
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags

    def _labels(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[Table, Rows]:
        """X as a table, and featureless rows that hold the class numbers and the weights."""
        if library_of(X) == "dask":
            raise InputError(f"{type(self).__name__} fits in memory, as its estimator does. Compute X first.")
        if not hasattr(self.estimator, "predict_proba"):
            raise InputError(f"{type(self.estimator).__name__} has no predict_proba.")
        data = Labelled.of(X, y, sample_weight, groups)
        tables = data.tables(data.header.names)
        ((table,),) = tables.items
        self.target_ = learn_classes(tables, TARGET, None).in_sorted_order()
        self.classes_, self.n_features_in_ = np.array(self.target_.classes), len(data.header.names)
        if data.header.named:
            self.feature_names_in_ = np.array(data.header.names, object)
        weight = to_host(table.weights(None if sample_weight is None else WEIGHT))
        if not weight.any():
            raise InputError("The weights are all zero.")
        key = None if groups is None else to_host(group_keys(table, GROUP))
        return data.header, Rows(
            np.empty((0, len(table))),
            target=to_host(self.target_.encode(table, TARGET)),
            weight=weight,
            key=key,
        )

    def _held_out_masks(self, rows: Rows, count: int) -> list[np.ndarray]:
        """The folds whose other rows hold more than one class, so that an estimator can fit."""
        parts, seed = Partitions[Rows]([rows]), seed_of(self.random_state)
        dealt = (
            folds.by_position(parts, count, len(self.classes_), seed)
            if rows.key is None
            else folds.by_group(parts, count, seed)
        )
        masks = [dealt.items[0].fold == number for number in range(count)]
        masks = [mask for mask in masks if mask.any() and len(np.unique(rows.target[~mask])) > 1]
        if not masks:
            raise InputError(f"{len(rows)} samples are too few to hold any out.")
        return masks

    def _fit_clone(self, X: Any, rows: Rows, mask: np.ndarray, weighted: bool) -> Any:
        options = {"sample_weight": rows.weight[mask]} if weighted else {}
        return clone(self.estimator).fit(
            X if mask.all() else rows_of(X, mask), self.classes_[rows.target[mask].astype(int)], **options
        )

    def _probabilities(self, estimator: Any, X: Any) -> np.ndarray:
        """Classes by rows, with zeros for a class that this estimator never met."""
        given = move(estimator.predict_proba(X), "cpu")
        found = np.zeros((len(self.classes_), len(given)))
        found[
            [self.target_.index(label, "the estimator's classes") for label in to_host(estimator.classes_)]
        ] = given.T
        return found

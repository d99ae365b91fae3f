"""What the two wrappers share: folds of the caller's own X, and another library's probabilities."""

from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.utils import _safe_indexing, get_tags

from gpuprior.data.dataset import TARGET
from gpuprior.data.frames import as_table, collected, library_of
from gpuprior.data.schema import Schema
from gpuprior.data.table import Table
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Arguments, ScoredOnHost, on_host, seed_of
from gpuprior.method.rows import LabelledRows
from gpuprior.model.labelled import group_hashes
from gpuprior.runtime.device import device_of, move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import copies, folds


def indexable(X: Any) -> Any:
    """Frames as they are, and all else as a host array, which any estimator takes."""
    if hasattr(X := collected(X), "columns"):
        return X
    return to_host(X) if device_of(X) == "cuda" else X if hasattr(X, "shape") else as_table(X).columns.T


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
    schema_: Schema  # of the columns that the estimator sees

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags

    def _labels(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[Table, LabelledRows]:
        """X as a table, and featureless rows that hold the class numbers and the weights."""
        if library_of(X) == "dask":
            raise InputError(f"{type(self).__name__} fits in memory, as its estimator does. Compute X first.")
        if not hasattr(self.estimator, "predict_proba"):
            raise InputError(f"{type(self.estimator).__name__} has no predict_proba.")
        data = Arguments.of(indexable(X), *map(on_host, (y, sample_weight, groups)))
        tables = data.resident()
        (table,) = tables.sum(list)
        self.target_ = learn_classes(tables, TARGET, None).in_sorted_order()
        self.classes_, self.n_features_in_ = np.array(self.target_.classes), len(data.header.names)
        if data.header.named:
            self.feature_names_in_ = np.array(data.header.names, object)
        weight = to_host(table.weights(data.labelling.weight))
        if not weight.any():
            raise InputError("The weights are all zero.")
        target, group = self.target_.encode(table, TARGET), group_hashes(table, data.labelling.group)
        return data.header, LabelledRows.of(
            np.empty((0, len(table))), to_host(target), weight, to_host(group)
        )

    def _aligned(self, X: Any, more: tuple[str, ...] = ()) -> tuple[Any, Table]:
        """What the estimator sees of X, in training's order; and X as a table under our names."""
        X = indexable(X)
        table, schema = as_table(X), self.schema_
        table = table.renamed(schema.align(table.names, table.named, schema.names + more, "X"))
        places = [table.names.index(name) for name in schema.names]
        if places == list(range(len(table.names))):
            return X, table
        return nw.from_native(X)[:, places].to_native() if hasattr(X, "columns") else X[:, places], table

    def _held_out_masks(self, X: Any, rows: LabelledRows, count: int) -> list[np.ndarray]:
        """The folds whose other rows hold more than one class, so that an estimator can fit."""
        table = as_table(X)
        codes = np.array([to_host(table.distinct(name)[1]) for name in table.names], np.float32)
        together = copies.grouped(Partitions([replace(rows, matrix=codes)]), np.argsort(table.names))
        dealt = folds.deal(together, count, len(self.classes_), seed_of(self.random_state))
        (fold,) = dealt.results(lambda own: own.fold)
        masks = [fold == number for number in range(count)]
        masks = [mask for mask in masks if mask.any() and len(np.unique(rows.target[~mask])) > 1]
        if not masks:
            raise InputError(f"{len(rows)} samples are too few to hold any out.")
        return masks

    def _fit_clone(self, X: Any, rows: LabelledRows, mask: np.ndarray, weighted: bool) -> Any:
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

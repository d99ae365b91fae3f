"""`DensityFeatures`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpuprior.data.dataset import TARGET
from gpuprior.data.frames import as_table, collected
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.table import Table
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Arguments, column_names, lazy_or_now, names_out
from gpuprior.method import densities
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, arrays_on


def _matrix(table: Table, names: Sequence[str]) -> Array:
    return arrays_on(table.device).stack([table.numbers(name).astype(np.float64) for name in names])


class DensityFeatures(TransformerMixin, BaseEstimator):
    """The density of each value under each class: one output column per input column and class.

    Parameters
    ----------
    families : str, list or dict, default "normal"
        "normal", "poisson", "lognormal", "exponential", "bernoulli" or "auto"; or a list with one for
        each column; or a dict of them for only some columns.

    Attributes
    ----------
    classes_ : ndarray
    families_ : dict
        The family that each column got.

    Examples
    --------
    >>> DensityFeatures("bernoulli").fit([[0], [1], [1], [1]], list("aabb")).transform([[1]]).tolist()
    [[0.5, 1.0]]
    """

    def __init__(self, families: str | Sequence[str] | Mapping[Any, str] = "normal") -> None:
        self.families = families

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

    def _by_column(self, header: Table) -> dict[str, str]:
        if isinstance(self.families, Mapping):
            return dict(
                zip(column_names(self.families, header, "families"), self.families.values(), strict=True)
            )
        families = [self.families] * len(header.names) if isinstance(self.families, str) else self.families
        if len(families) != len(header.names):
            raise InputError(f"There are {len(families)} families for {len(header.names)} columns.")
        return dict(zip(header.names, families, strict=True))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each column's family to each class, by weighted moments.

        Parameters
        ----------
        X : array, frame or Dask collection
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional

        Returns
        -------
        self
        """
        data = Arguments.of(X, y, sample_weight)
        with data.using("cpu"):
            return self._fit(data)

    def _fit(self, data: Arguments) -> Self:
        header, families = data.header, self._by_column(data.header)
        tables, weight = data.resident(), data.labelling.weight
        target = learn_classes(tables, TARGET, None).in_sorted_order()

        def encoded(own: list[Table]) -> LabelledRows:
            (table,) = own
            matrix = _matrix(table, list(families))
            return LabelledRows.of(matrix, target.encode(table, TARGET), table.weights(weight))

        rows = tables.map(encoded)
        rows = rows.only(list(rows.results(len)))
        if not rows.sum(lambda own: float(own.weight.sum())):
            raise InputError("The weights are all zero.")
        self.densities_ = [
            densities.fit(rows, at, name, family, len(target.classes))
            for at, (name, family) in enumerate(families.items())
        ]
        self.families_ = {name: own.family for name, own in zip(families, self.densities_, strict=True)}
        self.schema_ = Schema(tuple(map(Feature, families)), header.names, header.named)
        self.classes_, self.n_features_in_ = np.array(target.classes), len(header.names)
        if header.named:
            self.feature_names_in_ = np.array(header.names, object)
        return self

    def fit_transform(self, X: Any, y: Any, **options: Any) -> Any:
        """Fit, and transform the same rows.

        Parameters
        ----------
        X, y, **options
            As for `fit`.

        Returns
        -------
        array
        """
        X = collected(X)
        return self.fit(X, y, **options).transform(X)

    def transform(self, X: Any) -> Any:
        """Each value's density under each class.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows, columns × classes)
        """
        check_is_fitted(self)
        schema, fitted = self.schema_, self.densities_

        def transformed(block: Any) -> Array:
            table = as_table(block)
            table = table.renamed(schema.align(table.names, table.named, schema.names, "X"))
            return densities.features(fitted, _matrix(table, schema.names)).T

        return lazy_or_now(X, transformed)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The output columns, each named `COLUMN_density_CLASS`.

        Parameters
        ----------
        input_features : list of str, optional
            Names for the input columns.

        Returns
        -------
        ndarray of str
        """
        check_is_fitted(self)
        names = names_out(self.schema_, input_features)
        return np.array([f"{name}_density_{label}" for name in names for label in self.classes_], object)

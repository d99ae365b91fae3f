"""`DensityFeatures`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpuprior.data.frames import as_table
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.table import Table
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Labelled, column_names, lazy_or_now
from gpuprior.preparation import TARGET, WEIGHT
from gpuprior.runtime.device import Array, arrays_on
from gpuprior.stages import densities
from gpuprior.stages.rows import Rows


def _matrix(table: Table, names: Sequence[str]) -> Array:
    return arrays_on(table.device).stack([table.numbers(name).astype(np.float64) for name in names])


class DensityFeatures(TransformerMixin, BaseEstimator):
    """The density of each value under each class: one output column per input column and class.

    `families` is "normal", "poisson", "lognormal", "exponential", "bernoulli" or "auto"; or a list
    with one for each column; or a dict of them for only some columns.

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
        data = Labelled.of(X, y, sample_weight)
        header, families = data.header, self._by_column(data.header)
        tables = data.tables(header.names)
        target = learn_classes(tables, TARGET, None).in_sorted_order()

        def encoded(own: list[Table]) -> Rows:
            (table,) = own
            weight = table.weights(WEIGHT if WEIGHT in table.names else None)
            return Rows(_matrix(table, list(families)), target=target.encode(table, TARGET), weight=weight)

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

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        schema, fitted = self.schema_, self.densities_

        def transformed(block: Any) -> Array:
            table = as_table(block)
            table = table.renamed(schema.align(table.names, table.named, schema.names, "X"))
            return densities.features(fitted, _matrix(table, schema.names)).T

        return lazy_or_now(X, transformed)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        inputs = self.schema_.inputs
        spelt = dict(zip(inputs, inputs if input_features is None else input_features, strict=True))
        return np.array(
            [f"{spelt[name]}_density_{label}" for name in self.schema_.names for label in self.classes_],
            object,
        )

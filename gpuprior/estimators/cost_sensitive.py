"""`CostSensitiveClassifier`: the main model's variants and decisions, for any classifier."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuprior import preparation
from gpuprior.data.frames import as_table, frame_like, labels_like
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.table import Table
from gpuprior.estimators.arguments import column_names, lazy_or_now, seed_of
from gpuprior.estimators.wrapped import Wrapper, indexable, rows_of
from gpuprior.runtime.device import device_of, move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import costs as cost_tables
from gpuprior.stages import variants as nearby
from gpuprior.stages.costs import Costs, as_costs, likeliest
from gpuprior.stages.losses import Loss
from gpuprior.stages.rows import Rows
from gpuprior.stages.settings import Settings
from gpuprior.stages.variants import Variants

SCALES = (*nearby.SCALES, 0.5, 1.0)  # an overconfident model gains from wider ones than a forest


class CostSensitiveClassifier(Wrapper):
    """Average any classifier's probabilities over variants, and choose the least costly action.

    Columns that the costs name are kept from the estimator. Numeric columns are moved, but for
    those listed as `categorical`. `variant_scale="auto"` is chosen by cross-validated log loss.
    """

    def __init__(
        self,
        estimator: Any,
        costs: Costs | Mapping[Any, Any],
        variants: int | str = 10,
        variant_scale: float | str = "auto",
        *,
        categorical: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator, self.costs, self.variants, self.variant_scale = (
            estimator,
            costs,
            variants,
            variant_scale,
        )
        self.categorical, self.random_state = categorical, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        settings = Settings.checked(
            {"variants": self.variants, "variant_scale": self.variant_scale}, type(self).__name__
        )
        table, rows = self._labels(X, y, sample_weight, groups)
        self.costs_ = cost_tables.resolve(as_costs(self.costs) or Costs({}), self.target_)
        self.costs_.read(table)
        seen = [name for name in table.names if name not in self.costs_.needs]
        fixed = column_names(self.categorical or (), table, "categorical")
        self.schema_ = Schema(tuple(map(Feature, seen)), table.names, table.named)
        self.moved_ = [name for name in seen if name not in fixed and table.storage(name) == "number"]
        X, table = self._aligned(X)
        self.estimator_ = self._fit_clone(X, rows, np.ones(len(rows), bool), sample_weight is not None)
        self.variants_ = None
        if self.moved_ and settings.variants:
            matrix = self._matrix(table)
            self.profiles_ = preparation.profiles(
                Partitions([Rows(matrix)]), np.zeros(len(matrix)), [False] * len(matrix)
            )
            self.variants_ = self._choose_variants(
                X, replace(rows, matrix=matrix), settings, sample_weight is not None
            )
        self.variant_scale_ = self.variants_.scale if self.variants_ else 0.0
        return self

    def _choose_variants(self, X: Any, rows: Rows, settings: Settings, weighted: bool) -> Variants | None:
        count = nearby.DEFAULT_COUNT if settings.variants == "auto" else settings.variants
        scales = SCALES if settings.variant_scale == "auto" else [settings.variant_scale]
        candidates = [
            Variants.draw(count, scale, len(self.moved_), seed_of(self.random_state)) for scale in scales
        ]
        if len(candidates) == 1 and settings.variants != "auto":
            return candidates[0]
        sums = np.zeros((len(candidates), 4))
        for mask in self._held_out_masks(rows, 5):
            estimator, held, own = (
                self._fit_clone(X, rows, ~mask, weighted),
                rows.where(mask),
                rows_of(X, mask),
            )
            responses = (self._averaged(estimator, own, held.matrix, each) for each in (None, *candidates))
            plain, *tried = (Loss("classification").of_rows(response, held.target) for response in responses)
            sums += nearby.compare(plain, tried, held.weight)
        return nearby.choose(candidates, sums, optional=settings.variants == "auto")

    def _aligned(self, X: Any, more: tuple[str, ...] = ()) -> tuple[Any, Table]:
        """What the estimator sees of X, in training's order; and X as a table under our names."""
        X, table, schema = indexable(X), as_table(X), self.schema_
        table = table.renamed(schema.align(table.names, table.named, schema.names + more, "X"))
        places = [table.names.index(name) for name in schema.names]
        if places == list(range(len(table.names))):
            return X, table
        return nw.from_native(X)[:, places].to_native() if hasattr(X, "columns") else X[:, places], table

    def _matrix(self, table: Table) -> np.ndarray:
        return np.array([to_host(table.numbers(name)) for name in self.moved_], float)

    def _averaged(self, estimator: Any, X: Any, matrix: np.ndarray, variants: Variants | None) -> np.ndarray:
        if variants is None:
            return self._probabilities(estimator, X)
        places = [self.schema_.names.index(name) for name in self.moved_]

        def with_values(values: np.ndarray) -> Any:
            if hasattr(X, "columns"):
                frame = nw.from_native(X, eager_only=True)
                backend = nw.get_native_namespace(frame)
                return frame.with_columns(
                    nw.new_series(frame.columns[at], own, backend=backend)
                    for at, own in zip(places, values, strict=True)
                ).to_native()
            copy = X.astype(object if X.dtype == object else float)
            copy[:, places] = move(values.T, device_of(X))
            return copy

        return nearby.average(
            lambda values: self._probabilities(estimator, with_values(values)),
            matrix,
            variants.moves(self.profiles_),
        )

    def _response(self, X: Any) -> np.ndarray:
        X, table = self._aligned(X)
        return (
            self._averaged(self.estimator_, X, self._matrix(table), self.variants_)
            if len(table)
            else np.empty((len(self.classes_), 0))
        )

    def _decided(self, X: Any) -> dict[str, Any]:
        response, table = self._response(X), self._aligned(X, self.costs_.needs)[1]
        response = move(response, table.device)
        decision, expected_cost = self.costs_.decide(response, self.costs_.read(table))
        probabilities = {f"p_{label}": own for label, own in zip(self.target_.classes, response, strict=True)}
        return probabilities | {
            "prediction": likeliest(response),
            "decision": decision,
            "expected_cost": expected_cost,
        }

    def predict_proba(self, X: Any) -> Any:
        check_is_fitted(self)
        return lazy_or_now(X, lambda block: move(self._response(block).T, device_of(block)))

    def predict(self, X: Any) -> Any:
        """The action of least expected cost."""
        check_is_fitted(self)
        return lazy_or_now(
            X, lambda block: labels_like(block, self.costs_.actions, self._decided(block)["decision"])
        )

    def decide(self, X: Any) -> Any:
        """The same table as `PriorClassifier.decide`."""
        check_is_fitted(self)
        labels = {"prediction": self.target_.classes, "decision": self.costs_.actions}
        return lazy_or_now(X, lambda block: frame_like(block, self._decided(block), labels))

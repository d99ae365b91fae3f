"""`CostSensitiveClassifier`: the main model's variants and decisions, for any classifier."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuprior.data.dataset import TARGET
from gpuprior.data.frames import collected, frame_like, labels_like
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.table import Table
from gpuprior.estimators.arguments import Arguments, column_names, lazy_or_now, on_host, seed_of
from gpuprior.estimators.wrapped import Wrapper, indexable, rows_of
from gpuprior.method import costs as cost_tables
from gpuprior.method import variants as nearby
from gpuprior.method.costs import Costs, as_costs
from gpuprior.method.decisions import Decisions
from gpuprior.method.losses import Loss
from gpuprior.method.rows import LabelledRows
from gpuprior.method.variants import Variants
from gpuprior.runtime.device import Device, device_of, move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import preparation, smoothing
from gpuprior.train.settings import Settings
from gpuprior.train.smoothing import HeldOut

SCALES = (*smoothing.SCALES, 0.5, 1.0)  # an overconfident model gains from wider ones than a forest


class CostSensitiveClassifier(Wrapper):
    """Average any classifier's probabilities over variants, and choose the least costly action.

    Parameters
    ----------
    estimator : classifier
        It needs `predict_proba`.
    costs : Costs or dict
        Columns that they name are kept from the estimator.
    variants : int or "auto", default 10
        Nearby rows to average over. "auto" keeps 10 only if they gain.
    variant_scale : float or "auto", default "auto"
        How near they are, in each column's robust standard deviations. "auto" is chosen by
        cross-validated log loss.
    categorical : list of str or int, optional
        Numeric columns that are not to be moved.
    random_state : int, RandomState or None, default 0

    Attributes
    ----------
    classes_ : ndarray
    estimator_ : classifier
    variant_scale_ : float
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
        """Fit a clone of the estimator, and choose the variants.

        Parameters
        ----------
        X : array or frame
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional
        groups : array of shape (rows,), optional
            Rows with the same value stay in one fold.

        Returns
        -------
        self
        """
        given = {"variants": self.variants, "variant_scale": self.variant_scale}
        settings = Settings.checked(given | {"random_state": seed_of(self.random_state)}, type(self).__name__)
        table, rows = self._labels(X := collected(X), y, sample_weight, groups)
        self.costs_ = cost_tables.resolve(as_costs(self.costs) or Costs({}), self.target_).among(table.names)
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
            parts = Partitions[LabelledRows]([replace(rows, matrix=matrix)])
            self.profiles_ = preparation.profiles(parts, np.zeros(len(matrix)), [False] * len(matrix))
            held_out = partial(self._held_out, X, sample_weight is not None)
            self.variants_ = smoothing.choose_variants(
                settings,
                np.argsort(self.moved_).tolist(),
                parts,
                held_out,
                SCALES,
            )
        self.variant_scale_ = self.variants_.scale if self.variants_ else 0.0
        return self

    def _held_out(self, X: Any, weighted: bool, rows: LabelledRows) -> Iterator[HeldOut]:
        def losses(estimator: Any, own: Any, held: LabelledRows, variants: Variants | None) -> np.ndarray:
            return Loss("classification").of_rows(
                self._averaged(estimator, own, held.matrix, variants), held.target
            )

        for mask in self._held_out_masks(X, rows, 5):
            estimator, held = self._fit_clone(X, rows, ~mask, weighted), rows.where(mask)
            yield HeldOut(partial(losses, estimator, rows_of(X, mask), held), held.weight)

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
            copy[:, places] = values.T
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
        side: Device = "cuda" if "cuda" in (table.device, device_of(X)) else "cpu"
        return Decisions(self.target_, self.costs_).of(
            move(response, side), move(self.costs_.read(table), side)
        )

    def predict_proba(self, X: Any) -> Any:
        """The estimator's probabilities, averaged over the variants.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows, classes)
        """
        check_is_fitted(self)
        return lazy_or_now(X, lambda block: move(self._response(block).T, device_of(block)))

    def predict(self, X: Any) -> Any:
        """The action of least expected cost.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,)
        """
        check_is_fitted(self)
        return lazy_or_now(
            X, lambda block: labels_like(block, self.costs_.actions, self._decided(block)["decision"])
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean cost of its decisions, negated so that higher is better.

        Parameters
        ----------
        X : array or frame
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional

        Returns
        -------
        float
        """
        check_is_fitted(self)
        labelled = Arguments.of(indexable(X), on_host(y), on_host(sample_weight))
        (table,) = labelled.resident().sum(list)
        actual, chosen = to_host(self.target_.encode(table, TARGET)), to_host(self._decided(X)["decision"])
        columns = to_host(self.costs_.read(self._aligned(X, self.costs_.needs)[1]))
        costs = self.costs_.realised(np.arange(len(self.classes_))[:, None] == actual, columns)
        return -float(
            np.average(
                costs[chosen, np.arange(len(chosen))],
                weights=to_host(table.weights(labelled.labelling.weight)),
            )
        )

    def decide(self, X: Any) -> Any:
        """The same table as `PriorClassifier.decide`.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        frame
        """
        check_is_fitted(self)
        labels = Decisions(self.target_, self.costs_).labels
        return lazy_or_now(X, lambda block: frame_like(block, self._decided(block), labels))

"""What a fitted `PriorClassifier` or `PriorRegressor` can do."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from gpuprior.data.frames import as_table, collected, frame_like, library_of
from gpuprior.estimators.arguments import (
    AGAINST,
    Arguments,
    ScoredOnHost,
    column_names,
    lazy_or_now,
    names_in,
    names_out,
)
from gpuprior.estimators.explanation import Explanation
from gpuprior.evaluate.evaluation import Evaluation
from gpuprior.evaluate.pipeline import evaluate
from gpuprior.evaluate.rival import Rival
from gpuprior.exchange import xgboost_out
from gpuprior.files.location import Location
from gpuprior.method.costs import Costs, Limit, as_costs, as_limits
from gpuprior.method.reasons import Reasons
from gpuprior.method.rows import Rows
from gpuprior.model import archive
from gpuprior.model.description import describe
from gpuprior.model.explainer import Explainer
from gpuprior.model.fitted import Model
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, choose, namespace, using
from gpuprior.score.memory import Results, encoded, score
from gpuprior.score.output import Output


class Fitted(ScoredOnHost, TransformerMixin, BaseEstimator):
    device: str
    n_jobs: int | None

    def _holding(self, model: Model) -> Self:
        self.model_, self.n_features_in_ = model, len(model.schema.inputs)
        self.feature_importances_, self.tuning_ = model.importance_by_input(), list(model.history.tuning)
        self.__dict__.pop("feature_names_in_", None)
        if model.schema.named:
            self.feature_names_in_ = np.array(model.schema.inputs, object)
        if model.target.classes:
            self.classes_ = np.array(model.target.sorted_classes)
        return self

    @property
    def _model(self) -> Model:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.model_

    def _score(
        self,
        X: Any,
        work: Callable[[Rows], Results],
        finish: Callable[[Any, Results], Any],
        model: Model | None = None,
        **options: Any,
    ) -> Any:
        own, device, n_jobs = model or self._model, self.device, self.n_jobs

        def scored(block: Any) -> Any:
            table, chosen = as_table(block), choose(device)
            with threads.limit(n_jobs), table.using(chosen):
                return finish(block, score(own, table, chosen, work, **options))

        return lazy_or_now(X, scored)

    def _by_rows(
        self, X: Any, work: Callable[[Rows], Array], *, flat: bool = False, whole: bool = False
    ) -> Any:
        return self._score(
            X,
            lambda rows: {"": work(rows)},
            lambda _, found: found[""][0] if flat else found[""].T,
            whole=whole,
        )

    def predict_margin(self, X: Any) -> Any:
        """Prior plus trees on the link scale, without variants.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,), or (rows, classes) for more than two
            With two classes, the positive one's log-odds.
        """
        return self._by_rows(X, self._model.margin, flat=self._model.loss.outputs == 1)

    def base_margin(self, X: Any) -> Any:
        """The prior's margin, to give the booster of `to_xgboost`.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,), or (rows, classes) for more than two
        """
        return self._by_rows(X, self._model.prior.full_margin, flat=self._model.loss.outputs == 1)

    def transform(self, X: Any) -> Any:
        """What the trees see: the features, with categories as codes, and then any densities.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        float32 array of shape (rows, features)
        """
        model = self._model
        return self._by_rows(X, lambda rows: model.features(rows.matrix).copy())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns of `transform`.

        Parameters
        ----------
        input_features : list of str, optional
            Names for the input columns.

        Returns
        -------
        ndarray of str
        """
        model = self._model
        return np.array(model.names_of_features(names_out(model.schema, input_features)), object)

    def apply(self, X: Any) -> Any:
        """Each row's leaf, as the library that grew the trees numbers it.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        int32 array of shape (rows, trees)
        """
        return self._by_rows(X, self._model.leaves, whole=True)

    def decide(
        self,
        X: Any,
        costs: Costs | None = None,
        *,
        limits: Sequence[Limit] | None = None,
        all_costs: bool = False,
        reasons: Reasons | int | None = None,
        contributions: bool = False,
        reference: Any = None,
    ) -> Any:
        """Probabilities, the prediction and, with costs, the action of least expected cost.

        Parameters
        ----------
        X : array, frame or Dask collection
            It also holds any columns that the costs and the limits name.
        costs : Costs, optional
            In place of the model's own.
        limits : list of Limit, optional
            In place of the model's own; `[]` for none. They hold over all of X, so under limits a
            row's decision depends on the other rows.
        all_costs : bool, default False
            Adds `cost_<action>` for each action.
        reasons : int or Reasons, optional
            Adds `reason_1`, … and `reason_1_effect`, … A count keeps the model's own groups; 0 is none.
        contributions : bool, default False
            Adds `contribution_<name>` and `contribution_base`.
        reference : array or frame, optional
            As for `explain`.

        Returns
        -------
        frame
            Of X's kind, with `p_<class>`, `prediction`, `decision` and `expected_cost`.
        """
        X = collected(X)
        model = self._deciding(costs, limits).with_costs_among(lambda: names_in(X)).with_reasons(reasons)
        output = Output(model, all_costs, contributions, self._reference(reference))
        labels = output.labels
        if model.limited:
            return self._decided_together(X, output)
        return self._score(
            X,
            lambda rows: output.of(rows, model.respond(rows)),
            lambda block, found: frame_like(block, found, labels),
            model,
            costs=True,
            row_bytes=output.row_bytes,
        )

    def _deciding(self, costs: Costs | None, limits: Sequence[Limit] | None) -> Model:
        return self._model.with_costs(as_costs(costs), None if limits is None else as_limits(limits))

    def _reference(self, rows: Any) -> Rows | None:
        if rows is None:
            return None
        table = as_table(rows.compute() if library_of(rows) == "dask" else rows, "The reference")
        with threads.limit(self.n_jobs), table.using("cpu"):
            return encoded(self._model, table)

    def _decided_together(self, X: Any, output: Output) -> Any:
        from gpuprior.score import together

        device, n_jobs = self.device, self.n_jobs

        def begin(block: Any) -> tuple[Any, Any]:
            table, chosen = as_table(block), choose(device)
            with threads.limit(n_jobs), table.using(chosen):
                walked, claims = together.walk(output, table, chosen)
            return (block.iloc[:, :0].copy() if hasattr(block, "iloc") else block, walked), claims

        def settle(claims: list[Any]) -> list[Any]:
            with threads.limit(n_jobs):
                return together.allocate(output, claims)

        def finish(begun: Any, actions: np.ndarray) -> Any:
            (block, walked), chosen = begun, choose(device)
            with threads.limit(n_jobs), using(chosen, walked.response):
                return frame_like(block, together.finish(output, walked, actions, chosen), output.labels)

        if library_of(X) == "dask":
            from gpuprior.data import collections

            return collections.jointly(X, begin, settle, finish)
        begun, claims = begin(X)
        return finish(begun, settle([claims])[0])

    def explain(self, X: Any, reference: Any = None) -> Explanation:
        """Exact SHAP contributions, which add up to the link of what is scored.

        Parameters
        ----------
        X : array, frame or Dask collection
        reference : array or frame, optional
            The rows to compare with, in place of training's. A path through a tree may then test up
            to 16 distinct columns.

        Returns
        -------
        Explanation
            With `names`, `values`, `base` and `plot(row)`.
        """
        X, model = collected(X), self._model
        explainer, single = Explainer(model, self._reference(reference)), model.loss.outputs == 1
        with threads.limit(self.n_jobs):
            base = explainer.base
        values = self._score(
            X,
            lambda rows: {"": explainer.terms(rows)},
            lambda _, found: (found[""][0] if single else found[""]).T,
            row_bytes=model.row_bytes + explainer.row_bytes,
        )
        start = float(base[0]) if single else namespace(values).asarray(base)
        return Explanation(list(model.contributors), values, start, model, X)

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        costs: Costs | None = None,
        *,
        limits: Sequence[Limit] | None = None,
        by: Sequence[str | int] = (),
        against: Any = None,
        sampled: bool | None = None,
    ) -> Evaluation:
        """Measure the model on labelled rows.

        Parameters
        ----------
        X : array, frame or Dask collection
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional
        costs : Costs, optional
            In place of the model's own.
        limits : list of Limit, optional
            Likewise.
        by : list of str or int, optional
            Columns of X by which to measure too: a date by month, a number of many values by decile.
        against : estimator, str or array of shape (rows,), optional
            The incumbent: a fitted gpuprior model, or its probabilities of the positive class or
            expected values, as a column of X or on their own.
        sampled : bool, optional
            For a model with a `negative_rate`: whether these rows, too, kept only that share of the
            negatives. Unsaid, it is inferred if their share of positives leaves no doubt.

        Returns
        -------
        dict
            The metrics by name. It also has `figures()` and `report(path)`.
        """
        rival, scores = None, None
        if isinstance(against, Fitted):
            rival = Rival("the incumbent", against._model)
        elif isinstance(against, str | int):
            rival = Rival(f'the column "{against}"', str(against).strip())
        elif against is not None:
            rival, scores = Rival("the incumbent", AGAINST), against
        data = Arguments.of(X, y, sample_weight, against=scores)
        model, device = self._deciding(costs, limits), data.runner.device(self.device)
        by = column_names([by] if isinstance(by, str) else by or (), data.header, "by")
        with threads.limit(self.n_jobs), data.using(device):
            return evaluate(model, replace(data, sampled=sampled), device, by, rival)

    def inspect(self) -> dict[str, Any]:
        """What the model needs and what it learnt.

        Returns
        -------
        dict
            As `gpuprior inspect --json` prints it.
        """
        return describe(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, which `gpuprior.load` and the command line both read.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL.
        """
        archive.save(self._model, Location.of(path))

    def to_xgboost(self, *, feature_names: bool = False) -> Any:
        """The trees, with the calibration folded in and no variants. See `transform` and `base_margin`.

        For another version of XGBoost than the one installed, use `export`.

        Parameters
        ----------
        feature_names : bool, default False
            Whether the booster has its columns' names. XGBoost then wants them in a `DMatrix` too.

        Returns
        -------
        xgboost.Booster
        """
        return xgboost_out.to_booster(self._model, named=feature_names)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a model for any XGBoost from 1.7 on, with its vocabulary and prior beside it.

        Parameters
        ----------
        path : str or path
            Ending in .ubj or .json.
        """
        xgboost_out.export(self._model, Location.of(path))

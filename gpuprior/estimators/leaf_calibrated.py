"""`LeafCalibratedClassifier`: the main model's calibration, for other libraries' trees."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuprior.data.frames import collected, labels_like
from gpuprior.data.schema import Feature, Schema
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import lazy_or_now
from gpuprior.estimators.wrapped import Wrapper, indexable, rows_of
from gpuprior.method.costs import likeliest
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import choose, device_of, move, to_host
from gpuprior.train import ensembles, solvers
from gpuprior.train.calibration import Sides
from gpuprior.train.ensembles import Answers, Ensemble
from gpuprior.train.settings import Settings


class LeafCalibratedClassifier(Wrapper):
    """Calibrate any tree ensemble that gives leaves: ExtraTrees, a random forest, LightGBM.

    Parameters
    ----------
    estimator : classifier
        It needs `predict_proba`, and `apply` or LightGBM's `pred_leaf`.
    folds : int, default 5
        A clone is fitted to each, and their calibrated margins are averaged.
    solver : {"native", "cuml", "sklearn"}, default "native"
        What fits the leaf weights. The last two are for two classes only.
    device : {"auto", "cpu", "cuda"}, default "auto"
        Where the leaf weights are fitted.
    random_state : int, RandomState or None, default 0
        Seeds the folds.

    Attributes
    ----------
    classes_ : ndarray
    estimators_ : list
        Each fold's fitted clone.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        folds: int = 5,
        solver: str = "native",
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.estimator, self.folds, self.solver = estimator, folds, solver
        self.device, self.random_state = device, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit a clone to each fold, then calibrate their leaves.

        Parameters
        ----------
        X : array or frame
            As the estimator takes it, in memory.
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional
        groups : array of shape (rows,), optional
            Rows with the same value stay in one fold.

        Returns
        -------
        self
        """
        Settings.checked({"folds": self.folds, "solver": self.solver}, type(self).__name__)
        header, rows = self._labels(X := collected(X), y, sample_weight, groups)
        self.schema_ = Schema(tuple(map(Feature, header.names)), header.names, header.named)
        X, device, weight = indexable(X), choose(self.device), rows.weight / rows.weight.mean()
        loss = Loss("classification", len(self.classes_) if len(self.classes_) > 2 else 1)
        solvers.check(self.solver, loss, device)
        self.estimators_, self.ensembles_, folds = [], [], []
        for held_out in self._held_out_masks(X, rows, self.folds if self.folds > 1 else 5)[: self.folds]:
            estimator, masks = (
                self._fit_clone(X, rows, ~held_out, sample_weight is not None),
                (~held_out, held_out),
            )
            answers = [self._answers(estimator, rows_of(X, mask)) for mask in masks]
            boosted = hasattr(estimator, "learning_rate")
            ensemble = Ensemble.of(loss, answers[0], boosted=boosted, classes=len(estimator.classes_))
            training, held = (
                partial(ensemble.walked, own, rows.target[at], weight[at], device)
                for own, at in zip(answers, masks, strict=True)
            )
            folds.append(Sides(training, held()))
            self.estimators_.append(estimator)
            self.ensembles_.append(ensemble)
        self.calibration_ = ensembles.calibrate(folds, loss, self.solver)
        return self

    def _answers(self, estimator: Any, X: Any) -> Answers:
        if hasattr(estimator, "apply"):
            leaves = to_host(estimator.apply(X))
        elif hasattr(estimator, "booster_"):  # LightGBM
            leaves = estimator.predict(X, pred_leaf=True)
        else:
            raise InputError(
                f"{type(estimator).__name__} gives no leaves: it needs `apply`, or LightGBM's `pred_leaf`."
            )
        return Answers(leaves.reshape(len(leaves), -1).T.astype(np.int64), self._probabilities(estimator, X))

    def _response(self, X: Any) -> np.ndarray:
        X, table = self._aligned(X)
        if not len(table):
            return np.empty((len(self.classes_), 0))
        answers = (self._answers(estimator, X) for estimator in self.estimators_)
        return ensembles.respond(self.ensembles_, answers, self.calibration_)

    def predict_proba(self, X: Any) -> Any:
        """The calibrated probabilities.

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
        """The most probable class.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,)
        """
        check_is_fitted(self)
        return lazy_or_now(
            X,
            lambda block: labels_like(
                block, self.classes_, move(likeliest(self._response(block)), device_of(block))
            ),
        )

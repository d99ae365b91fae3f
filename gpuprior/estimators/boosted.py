"""`PriorClassifier` and `PriorRegressor`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import cleandoc
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin

from gpuprior.data.frames import labels_like
from gpuprior.estimators.trainable import SHARED_PARAMETERS, Trainable
from gpuprior.method.costs import Costs, Limit, likeliest


def _documenting_shared_parameters[T: type](estimator: T) -> T:
    estimator.__doc__ = cleandoc(estimator.__doc__ or "").replace("{shared}", SHARED_PARAMETERS)
    return estimator


@_documenting_shared_parameters
@dataclass(kw_only=True, repr=False, eq=False)
class PriorClassifier(ClassifierMixin, Trainable):
    """XGBoost on top of a prior, calibrated on its leaves, with least-cost decisions.

    Parameters
    ----------
    costs : Costs, optional
        What `decide` minimises.
    limits : list of Limit, optional
        What `decide` keeps within.
    positive : label, optional
        With two classes, the one that a prior speaks of.
    densities : dict, optional
        A family for each column whose density under each class is to be a feature.
    task : "classification"
    {shared}

    Attributes
    ----------
    classes_ : ndarray
    feature_importances_ : ndarray
    tuning_ : list of dict
        The table that `tune` left.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> PriorClassifier().fit(X, X[:, 0] > 0).predict([[2, 0], [-2, 0]]).tolist()
    [True, False]
    """

    costs: Costs | None = None
    limits: Sequence[Limit] | None = None
    positive: Any = None
    densities: Mapping[str | int, str] | None = None
    score = Trainable.score

    def predict_proba(self, X: Any) -> Any:
        """The calibrated probabilities, averaged over the variants if there are any.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows, classes)
            In the order of `classes_`.
        """
        model = self._model
        return self._by_rows(X, lambda rows: model.respond(rows)[model.target.sorted_order])

    def predict(self, X: Any) -> Any:
        """The most probable class. For the least costly action, see `decide`.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,)
        """
        model, classes = self._model, self.classes_
        return self._score(
            X,
            lambda rows: {"": likeliest(model.respond(rows)[model.target.sorted_order])},
            lambda block, found: labels_like(block, classes, found[""]),
        )


@_documenting_shared_parameters
@dataclass(kw_only=True, repr=False, eq=False)
class PriorRegressor(RegressorMixin, Trainable):
    """XGBoost on top of a prior, calibrated on its leaves, for an expected value.

    Parameters
    ----------
    task : {"regression", "count", "gamma", "tweedie"}, default "regression"
        Squared error, or a Poisson, gamma or Tweedie deviance with a log link.
    {shared}

    Attributes
    ----------
    feature_importances_ : ndarray
    tuning_ : list of dict
        The table that `tune` left.
    """

    task: str = "regression"
    score = Trainable.score

    def predict(self, X: Any) -> Any:
        """The expected value, averaged over the variants if there are any.

        Parameters
        ----------
        X : array, frame or Dask collection

        Returns
        -------
        array of shape (rows,)
        """
        return self._by_rows(X, self._model.respond, flat=True)

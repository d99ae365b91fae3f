"""The ways to get an estimator ready-fitted."""

import os
from collections.abc import Sequence
from typing import Any

from gpuprior.estimators.boosted import PriorClassifier, PriorRegressor
from gpuprior.exchange import boosters
from gpuprior.files.location import Location
from gpuprior.method.costs import Costs, as_costs
from gpuprior.method.priors import Prior
from gpuprior.model import archive
from gpuprior.model.fitted import Model
from gpuprior.train.settings import Settings


def _estimator(model: Model, **options: Any) -> PriorClassifier | PriorRegressor:
    """The fitted estimator, with parameters from which a clone would train the same model."""
    schema, classes = model.schema, model.target.classes
    options |= {key: value for key, value in model.history.settings.items() if key in Settings.model_fields}
    options |= {
        "task": model.loss.task,
        "prior": model.prior.as_given(classes),
        "features": list(schema.names),
        "categorical": [
            name for name, label in zip(schema.names, model.forest.categorical, strict=False) if label
        ],
    }
    if not classes:
        return PriorRegressor(**options)._holding(model)
    return PriorClassifier(
        **options,
        costs=model.costs.as_given(classes) if model.costs else None,
        positive=classes[1] if len(classes) == 2 and classes != (0, 1) else None,
        densities={schema.names[own.feature]: own.family for own in model.densities},
    )._holding(model)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> PriorClassifier | PriorRegressor:
    """Open a model file, whether Python or the command line saved it.

    Parameters
    ----------
    path : str or path
        A local path or an fsspec URL.
    device : {"auto", "cpu", "cuda"}, default "auto"

    Returns
    -------
    PriorClassifier or PriorRegressor
    """
    return _estimator(archive.load(Location.of(path)), device=device)


def from_xgboost(
    booster: Any,
    prior: Prior | None = None,
    *,
    classes: Sequence[Any] | None = None,
    costs: Costs | None = None,
    device: str = "auto",
) -> PriorClassifier | PriorRegressor:
    """Score as an XGBoost model does, through our kernels.

    Parameters
    ----------
    booster : xgboost.Booster or one of XGBoost's estimators
    prior : Prior, optional
        The margin that it was trained with, if any.
    classes : list, optional
        The names of its classes 0, 1, and so on.
    costs : Costs, optional
    device : {"auto", "cpu", "cuda"}, default "auto"

    Returns
    -------
    PriorClassifier or PriorRegressor
    """
    return _estimator(
        boosters.from_booster(booster, prior, classes).with_costs(as_costs(costs)), device=device
    )

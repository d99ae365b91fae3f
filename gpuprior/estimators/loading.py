"""The ways to get an estimator ready-fitted."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from gpuprior.estimators.boosted import PriorClassifier, PriorRegressor
from gpuprior.exchange import lightgbm_in, model_files, xgboost_in
from gpuprior.exchange.foreign import Told
from gpuprior.files.location import Location
from gpuprior.method.costs import Costs, Limit, as_costs, as_limits
from gpuprior.method.priors import Prior
from gpuprior.method.reasons import Reasons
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
        "reasons": model.reasons,
        "categorical": [
            name for name, label in zip(schema.names, model.forest.categorical, strict=False) if label
        ],
    }
    if not classes:
        return PriorRegressor(**options)._holding(model)
    return PriorClassifier(
        **options,
        costs=model.costs.as_given(classes) if model.costs else None,
        limits=list(model.costs.limits) if model.costs and model.limited else None,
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
    limits: Sequence[Limit] | None = None,
    reasons: Reasons | None = None,
    rounds: int | str | None = None,
    missing: float | None = None,
    categories: Any = None,
    trained_on: str | None = None,
    device: str = "auto",
) -> PriorClassifier | PriorRegressor:
    """Score as an XGBoost model does, through our kernels.

    Parameters
    ----------
    booster : xgboost.Booster, one of XGBoost's estimators, or the path of a saved model
    prior : Prior, optional
        The margin that it was trained with, if any.
    classes : list, optional
        The names of its classes 0, 1, and so on. Of two, the second is the positive one.
    costs : Costs, optional
    limits : list of Limit, optional
    reasons : Reasons, optional
    rounds : int or "all", optional
        How many to use. By default, up to the best one if it stopped early.
    missing : float, optional
        The number that stands for a missing value, where the model does not record it. For a
        booster that was trained on sparse rows, 0.
    categories : frame or dict, optional
        Where the model lacks its categories' names: the training frame, or each column's levels in
        the order of their codes.
    trained_on : {"rates", "totals"}, optional
        With `Prior(exposure=)`: rates weighted by the exposure, or totals with its log as the margin.
    device : {"auto", "cpu", "cuda"}, default "auto"

    Returns
    -------
    PriorClassifier or PriorRegressor
    """
    told = Told(prior, classes, rounds, missing, categories, trained_on)
    return _deciding(
        _imported(booster, "xgboost", xgboost_in.from_object, told), costs, limits, reasons, device
    )


def from_lightgbm(
    booster: Any,
    prior: Prior | None = None,
    *,
    classes: Sequence[Any] | None = None,
    costs: Costs | None = None,
    limits: Sequence[Limit] | None = None,
    reasons: Reasons | None = None,
    rounds: int | str | None = None,
    missing: float | None = None,
    categories: Any = None,
    trained_on: str | None = None,
    device: str = "auto",
) -> PriorClassifier | PriorRegressor:
    """Score as a LightGBM model does, through our kernels. A file needs no LightGBM.

    Parameters
    ----------
    booster : lightgbm.Booster, one of LightGBM's estimators, or the path of a saved model
    prior : Prior, optional
        The `init_score` that it was trained with, if any.
    classes, costs, limits, reasons, rounds, missing, categories, device
        As for `from_xgboost`.
    trained_on : {"rates", "totals"}, optional
        It makes no difference here, since LightGBM keeps its base rate in its trees.

    Returns
    -------
    PriorClassifier or PriorRegressor
    """
    told = Told(prior, classes, rounds, missing, categories, trained_on)
    return _deciding(
        _imported(booster, "lightgbm", lightgbm_in.from_object, told), costs, limits, reasons, device
    )


def from_sklearn(
    estimator: Any,
    prior: Prior | None = None,
    *,
    classes: Sequence[Any] | None = None,
    costs: Costs | None = None,
    limits: Sequence[Limit] | None = None,
    reasons: Reasons | None = None,
    rounds: int | str | None = None,
    device: str = "auto",
) -> PriorClassifier | PriorRegressor:
    """Score as scikit-learn's gradient boosting does, histogram or classic, through our kernels.

    Parameters
    ----------
    estimator : a fitted HistGradientBoosting or GradientBoosting classifier or regressor
    prior : Prior, optional
        `Prior(exposure=)` for a model that was trained on rates.
    classes, costs, limits, reasons, rounds, device
        As for `from_xgboost`.

    Returns
    -------
    PriorClassifier or PriorRegressor
    """
    from gpuprior.exchange import sklearn_in

    model = sklearn_in.from_object(estimator, Told(prior, classes, rounds))
    return _deciding(model, costs, limits, reasons, device)


def _imported(given: Any, library: str, from_object: Callable[[Any, Told], Model], told: Told) -> Model:
    is_path = isinstance(given, str | os.PathLike)
    return model_files.import_file(Location.of(given), told, library) if is_path else from_object(given, told)


def _deciding(
    model: Model, costs: Costs | None, limits: Sequence[Limit] | None, reasons: Reasons | None, device: str
) -> PriorClassifier | PriorRegressor:
    return _estimator(
        model.with_costs(as_costs(costs), as_limits(limits or ())).with_reasons(reasons), device=device
    )

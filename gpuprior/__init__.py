"""XGBoost on top of a prior, calibrated on its leaves, with least-cost decisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuprior.errors import CheckError, InputError, ResourceError

if TYPE_CHECKING:
    from gpuprior.estimators.boosted import PriorClassifier, PriorRegressor
    from gpuprior.estimators.cost_sensitive import CostSensitiveClassifier
    from gpuprior.estimators.density import DensityFeatures
    from gpuprior.estimators.leaf_calibrated import LeafCalibratedClassifier
    from gpuprior.estimators.loading import from_lightgbm, from_sklearn, from_xgboost, load
    from gpuprior.method.costs import Costs, Limit
    from gpuprior.method.priors import Prior
    from gpuprior.method.reasons import Reasons
    from gpuprior.method.rules import Rule

__version__ = "0.2.0"
__all__ = [
    "CheckError",
    "CostSensitiveClassifier",
    "Costs",
    "DensityFeatures",
    "InputError",
    "LeafCalibratedClassifier",
    "Limit",
    "Prior",
    "PriorClassifier",
    "PriorRegressor",
    "Reasons",
    "ResourceError",
    "Rule",
    "from_lightgbm",
    "from_sklearn",
    "from_xgboost",
    "load",
]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    **dict.fromkeys(["PriorClassifier", "PriorRegressor"], "estimators.boosted"),
    **dict.fromkeys(["from_lightgbm", "from_sklearn", "from_xgboost", "load"], "estimators.loading"),
    "CostSensitiveClassifier": "estimators.cost_sensitive",
    "DensityFeatures": "estimators.density",
    "LeafCalibratedClassifier": "estimators.leaf_calibrated",
    **dict.fromkeys(["Costs", "Limit"], "method.costs"),
    "Reasons": "method.reasons",
    "Prior": "method.priors",
    "Rule": "method.rules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuprior' has no attribute {name!r}")
    return getattr(import_module(f"gpuprior.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""XGBoost's parameters: our defaults, the user's changes, and those that would do harm."""

import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xgboost

from gpuprior.errors import InputError, nearest
from gpuprior.forest.xgb import first_line
from gpuprior.method.losses import Loss
from gpuprior.runtime import threads
from gpuprior.train.settings import Settings

_DEFAULTS = {
    "tree_method": "hist",
    "subsample": 0.8,
    "colsample_bynode": 0.5,
    "max_bin": 254,
    "max_cat_to_onehot": 2**31 - 1,  # one category a split, which only XGBoost 3.5 does unasked
}
_ALIASES = {
    "eta": "learning_rate",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
    "random_state": "seed",
}
_REFUSED = {
    "scale_pos_weight": "it distorts the probabilities, and so every expected cost. Costs do its job",
    "objective": "set task instead",
    "num_class": "it comes from the target",
    "base_score": "the prior takes its place",
    "device": "set device itself",
    "n_estimators": "set n_estimators itself",
    "early_stopping_rounds": "set early_stopping itself",
    "nthread": "set n_jobs, or OMP_NUM_THREADS",
    "n_jobs": "set n_jobs itself, or OMP_NUM_THREADS",
    "multi_strategy": "vector leaves are not supported",
}
_FOR_CLASSES = ("auc", "aucpr", "error", "logloss")  # XGBoost computes these of any target
_ONLY = {"tree_method": ("hist", "gpu_hist", "auto"), "booster": ("gbtree", "dart")}


def asked_device(settings: Settings, device: str) -> str:
    """`gpu_hist` is the old spelling of `hist` on a GPU."""
    return "cuda" if device == "auto" and settings.xgb_params.get("tree_method") == "gpu_hist" else device


def tweedie_power(settings: Settings) -> float:
    power = settings.xgb_params.get("tweedie_variance_power", 1.5)
    if not isinstance(power, float) or not 1 < power < 2:
        raise InputError(f"tweedie_variance_power is {power!r}, but must lie between 1 and 2.")
    return power


def parameters(settings: Settings, loss: Loss, features: Sequence[str]) -> dict[str, Any]:
    """`features` are in XGBoost's order, and the settings' constraints go by their names."""
    given = {_ALIASES.get(key, key): value for key, value in settings.xgb_params.items()}
    for key, value in given.items():
        if key in _REFUSED:
            raise InputError(f'xgb_params cannot hold "{key}": {_REFUSED[key]}.')
        if value not in _ONLY.get(key, [value]):
            raise InputError(f'xgb_params has {key} = "{value}", but only "{_ONLY[key][0]}" is supported.')
    given.pop("tree_method", None)
    for metric in np.atleast_1d(given.get("eval_metric", [])).tolist():
        if loss.task != "classification" and str(metric).partition("@")[0] in _FOR_CLASSES:
            raise InputError(f'The eval_metric "{metric}" is for classification.')
    settings = settings.changed(
        {key: given.pop(key) for key in ("learning_rate", "max_depth") if key in given}, "xgb_params"
    )
    if signs := given.pop("monotone_constraints", None):
        given["monotone_constraints"] = f"({','.join(str(signs.get(name, 0)) for name in features)})"
    if groups := given.pop("interaction_constraints", None):
        given["interaction_constraints"] = json.dumps([list(map(features.index, group)) for group in groups])
    ours = {
        "max_depth": settings.max_depth,
        "learning_rate": settings.learning_rate,
        "seed": settings.random_state,
    }
    given.pop("tweedie_variance_power", None)  # the loss holds it
    params = _DEFAULTS | ours | given
    if given:
        threads.afresh(lambda: _try_out(params, loss, list(given), len(features)))
    return params


def _try_out(params: dict[str, Any], loss: Loss, given: list[str], features: int) -> None:
    """Train one round on a few rows, since XGBoost itself only warns of a misspelt parameter."""
    target = np.arange(max(2, loss.outputs)) + (loss.task != "classification")
    rows = xgboost.QuantileDMatrix(np.zeros((len(target), features)), target, max_bin=_DEFAULTS["max_bin"])
    quietly = loss.objective | {
        "base_score": 0.5,
        "max_bin": _DEFAULTS["max_bin"],
        "sampling_method": "uniform",
        "validate_parameters": False,
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            booster = xgboost.train(params | quietly, rows, 1, evals=[(rows, "rows")], verbose_eval=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"XGBoost refuses xgb_params: {first_line(error)}") from None
    known = [*_keys(json.loads(booster.save_config())), *xgboost.get_config(), "eval_metric"]
    for key in given:
        if key not in known:
            raise InputError(f'Unknown XGBoost parameter "{key}". {nearest(key, known)}')
    if not isinstance(params["max_bin"], int) or params["max_bin"] < 2:
        raise InputError(
            f"xgb_params has max_bin = {params['max_bin']!r}, but it must be a whole number from 2."
        )


def _keys(config: Any) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from [key] if isinstance(value, str) else _keys(value)

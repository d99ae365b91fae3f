"""Models to and from stock XGBoost boosters."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xgboost

from gpuprior.data import spelling
from gpuprior.data.dataset import TARGET
from gpuprior.data.frames import positional_names
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.target import Target
from gpuprior.errors import MOST_CLASSES, MOST_COLUMNS, InputError, quoted
from gpuprior.files.location import Location
from gpuprior.forest.nodes import Forest
from gpuprior.forest.xgb import first_line, learner_of, read_forest, write_booster
from gpuprior.method import priors
from gpuprior.method.losses import OBJECTIVES, Loss, Task
from gpuprior.method.priors import Prior
from gpuprior.model.fitted import History, Model

SPLITS_BEYOND_CHANCE = 10
_TASKS: dict[str, Task] = {
    **dict.fromkeys(("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"), "classification"),
    **{objective: task for task, objective in OBJECTIVES.items()},
}


def read_booster(where: Location) -> xgboost.Booster:
    try:
        return xgboost.Booster(model_file=bytearray(where.read() or b" "))
    except xgboost.core.XGBoostError as error:
        raise InputError(f"{where} is not an XGBoost model: {first_line(error)}") from None


def from_booster(booster: Any, prior: Prior | None = None, classes: Sequence[Any] | None = None) -> Model:
    """A model that scores as the booster does. A prior takes the place of its `base_score`."""
    if isinstance(booster, xgboost.XGBModel):
        if booster.missing is not None and not np.isnan(booster.missing):
            raise InputError(
                f"This model takes {booster.missing} as missing. Pass its get_booster(), and NaN in the data."
            )
        booster = booster.get_booster()
    if not isinstance(booster, xgboost.Booster):
        raise InputError(f"Expected an XGBoost Booster or estimator, not {type(booster).__name__}.")
    learner = learner_of(booster)
    if int(learner["learner_model_param"].get("num_target", 1)) > 1:
        raise InputError("This booster has several targets. Only one is supported.")
    forest, objective = read_forest(learner), learner["objective"]
    if objective["name"] not in _TASKS:
        raise InputError(
            f'The objective "{objective["name"]}" is not supported. These are: {quoted(_TASKS)}.'
        )
    if len(forest.categorical) > MOST_COLUMNS or forest.outputs > MOST_CLASSES:
        raise InputError(
            f"The booster is past the limit of {MOST_COLUMNS:,} columns or {MOST_CLASSES:,} classes."
        )
    base = np.atleast_1d(
        np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32)
    ).astype(float)
    if forest.outputs == 2:  # a softmax over two classes is a logit of their difference
        signs = np.repeat(2 * forest.output - 1, np.diff(forest.order.leaf_starts))
        forest = replace(
            forest.with_leaf_values(signs * forest.leaf_values), output=0 * forest.output, outputs=1
        )
        base = base[-1:] - base[:1]
    power = float(objective.get("tweedie_regression_param", {}).get("tweedie_variance_power", 1.5))
    loss = Loss(_TASKS[objective["name"]], forest.outputs, power)
    base = np.broadcast_to(base, loss.outputs) if objective["name"].startswith("multi") else loss.margin(base)

    labels: tuple[Any, ...] = tuple(range(max(2, loss.outputs))) if loss.task == "classification" else ()
    if classes is not None:
        if len(set(classes)) != len(labels):
            raise InputError(f"The booster has {len(labels)} classes, but {len(set(classes))} were named.")
        labels = tuple(np.array(classes).tolist())
    target, schema = Target(TARGET, labels), _schema(booster, prior)
    fitted = priors.resolve(prior, schema, target, loss)
    fitted = replace(fitted, base=fitted.base if fitted.exposure else tuple(base.tolist())).with_rules_moved(
        loss
    )
    if fitted.negative_rate < 1:
        raise InputError(
            "An imported booster cannot take negative_rate. Calibrate it on rows of the whole population."
        )
    monotone = {
        name: int(sign) for name, sign in zip(schema.names, _monotone(booster, forest), strict=False) if sign
    }
    settings = {"xgb_params": {"monotone_constraints": monotone}} if monotone else {}
    history = History(rounds=(forest.trees // forest.outputs,), settings=settings)
    return Model(schema, target, loss, fitted, forest, history=history)


def _monotone(booster: xgboost.Booster, forest: Forest) -> Sequence[int]:
    """Its monotone constraints. A model file does not record them, but its trees show them."""
    if forest.outputs > 1:
        return ()
    trees = json.loads(booster.save_config())["learner"]["gradient_booster"]
    stated = trees.get("gbtree", trees).get("tree_train_param", {}).get("monotone_constraints", "")
    return list(map(int, re.findall(r"-?\d+", stated))) or forest.directions(SPLITS_BEYOND_CHANCE).tolist()


def _schema(booster: xgboost.Booster, prior: Prior | None) -> Schema:
    prior, count = prior or Prior(), booster.num_features()
    extra = prior.value_columns()
    if booster.feature_names:
        names = [name.strip() for name in booster.feature_names]
        inputs = tuple(dict.fromkeys([*names, *extra, *prior.tested_columns()]))
    else:  # a prior given by position lies among the features; one given by name is found by name
        placed = [name for name in extra if name.isdigit()]
        inputs = positional_names(count + len(placed))
        names = [name for name in inputs if name not in placed]
        if len(names) != count:
            raise InputError(
                f"The prior's positions {quoted(placed)} are not among the first {len(inputs)} columns."
            )
    stored = booster.get_categories(export_to_arrow=True)
    levels = [own for _, own in stored.to_arrow()] if not stored.empty() else [None] * count
    features = [
        Feature(name) if own is None else Feature(name, "category", tuple(_spelt(own)))
        for name, own in zip(names, levels, strict=True)
    ]
    return Schema(tuple(features), inputs, named=bool(booster.feature_names))


def _spelt(levels: Any) -> list[str]:
    spelt = [label or "" for label in spelling.spelt(levels).to_pylist()]
    if len(set(spelt)) < len(spelt):
        raise InputError(
            "The booster has categories that differ only in the spaces round them: "
            f"{quoted(levels.to_pylist())}."
        )
    return spelt


def to_booster(model: Model) -> xgboost.Booster:
    """The forest as a stock booster. Its `base_score` is the base rate; a margin replaces that."""
    return write_booster(model.forest, model.loss.objective, model.loss.base_score(model.prior.base))


def companion(model: Model) -> dict[str, Any]:
    """What someone who has only the booster needs to build its matrix and its margin."""
    return {
        "classes": list(model.target.classes),
        "columns": list(model.feature_names),
        "features": [asdict(feature) for feature in model.schema.features],
        "densities": [asdict(density) for density in model.densities],
        "needs_base_margin": bool(model.prior.needs),
        "prior": json.loads(json.dumps(asdict(model.prior)), parse_constant=str),
    }

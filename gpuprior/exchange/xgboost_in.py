"""XGBoost's models, as objects or as files."""

import json
import logging
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpuprior.data.conventions import Convention
from gpuprior.data.frames import positional_names
from gpuprior.data.schema import Feature
from gpuprior.errors import InputError, quoted
from gpuprior.exchange.foreign import Foreign, Told, assemble, category
from gpuprior.forest import xgb
from gpuprior.forest.nodes import Forest
from gpuprior.method.losses import OBJECTIVES, Loss, Task
from gpuprior.model.fitted import Imported, Model

log = logging.getLogger(__name__)

SPLITS_BEYOND_CHANCE = 10
_UNSIGNED = {12: np.uint16, 14: np.uint32}  # types of category that UBJSON holds as signed
_TASKS: dict[str, Task] = {
    **dict.fromkeys(("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"), "classification"),
    **{objective: task for task, objective in OBJECTIVES.items()},
}


def from_object(given: Any, told: Told) -> Model:
    import xgboost

    if isinstance(given, xgboost.XGBModel) and given.__sklearn_is_fitted__():
        told = replace(told, missing=given.missing) if told.missing is None else told
        given = given.get_booster()
    if not isinstance(given, xgboost.Booster):
        raise InputError(f"Expected an XGBoost Booster or a fitted estimator, not {type(given).__name__}.")
    trees = json.loads(given.save_config())["learner"]["gradient_booster"]
    stated = trees.get("gbtree", trees).get("tree_train_param", {}).get("monotone_constraints", "")
    saved = bytes(given.save_raw("ubj"))
    return _model(xgb.learner_in(saved), saved, told, list(map(int, re.findall(r"-?\d+", stated))))


def from_bytes(content: bytes, told: Told) -> Model:
    try:
        return _model(xgb.learner_in(content), content, told)
    except (
        LookupError,
        AttributeError,
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as fault:
        if isinstance(fault, InputError):
            raise
        raise InputError("This is not a whole model from XGBoost's or LightGBM's save_model.") from None


def _model(learner: dict[str, Any], saved: bytes, told: Told, monotone: Sequence[int] = ()) -> Model:
    shape, objective, attributes = (
        learner[key] for key in ("learner_model_param", "objective", "attributes")
    )
    if xgb.ENCODED in attributes:
        raise InputError(
            "gpuprior exported this booster, which needs its rows encoded or its prior as a margin. "
            "Use the gpuprior model that it came from."
        )
    if objective["name"] == "reg:logistic":
        log.warning('"reg:logistic" is read as two classes. Its prediction is the probability of class 1.')
    if int(shape.get("num_target", 1)) > 1:
        raise InputError("This booster has several targets. Only one is supported.")
    forest = xgb.read_forest(learner).checked()
    if objective["name"] not in _TASKS:
        raise InputError(
            f'The objective "{objective["name"]}" is not supported. These are: {quoted(_TASKS)}.'
        )
    trees = xgb.trees_in(learner)
    each_round = forest.outputs * int(trees["gbtree_model_param"].get("num_parallel_tree", 1))
    all_rounds, names = (
        forest.trees // each_round,
        [name.strip() for name in learner.get("feature_names", ())],
    )
    if forest.trees % each_round or len(names) not in (0, len(forest.categorical)):
        raise InputError("The model's trees cannot be used: its counts of trees or of features disagree.")
    rounds = told.rounds_of(all_rounds, int(attributes.get("best_iteration", -1)) + 1)
    forest = forest.prefix(rounds * each_round)

    base = np.atleast_1d(np.array(json.loads(shape["base_score"]), np.float32)).astype(float)
    if forest.outputs == 2:
        forest, base = forest.as_difference(), base[-1:] - base[:1]
    power = float(objective.get("tweedie_regression_param", {}).get("tweedie_variance_power", 1.5))
    loss = Loss(_TASKS[objective["name"]], forest.outputs, power)
    base = np.broadcast_to(base, loss.outputs) if objective["name"].startswith("multi") else loss.margin(base)

    estimator = json.loads(attributes.get("scikit_learn", "{}"))  # before 2.1 this holds its parameters
    told = replace(told, missing=estimator.get("missing")) if told.missing is None else told
    stored = trees.get("cats", {}).get("enc", ())
    features = _features(
        names or positional_names(len(forest.categorical)), bool(names), forest, stored, saved, told
    )
    reweighted = float(objective.get("reg_loss_param", {}).get("scale_pos_weight", 1)) != 1
    foreign = Foreign(
        Imported(
            "XGBoost",
            all_rounds,
            "scale_pos_weight" if reweighted and loss.task == "classification" else None,
        ),
        forest,
        loss,
        base,
        features,
        bool(names),
        rounds,
        monotone or forest.directions(SPLITS_BEYOND_CHANCE).tolist(),  # a file does not record them
        estimator.get("classes_") if loss.task == "classification" else None,
        base_gives_way=True,
    )
    return assemble(foreign, told)


def _features(
    names: Sequence[str],
    named: bool,
    forest: Forest,
    stored: Sequence[dict[str, Any]],
    saved: bytes,
    told: Told,
) -> list[Feature]:
    levels, greatest = told.levels(names), np.zeros(len(names), int)
    np.maximum.at(greatest, np.repeat(forest.feature, forest.code_counts), forest.codes)

    def feature(at: int, name: str) -> Feature:
        if not forest.categorical[at]:
            return Feature(name)
        if own := levels.get(at) or (stored and _levels(name, stored[at], saved)):
            if len(own) <= greatest[at]:
                raise InputError(
                    f'Column "{name}" is given {len(own)} categories, '
                    f"but the trees have the code {greatest[at]}."
                )
            return category(name, own, coded=True)
        if named:
            log.warning(
                'The model has no names for the categories of "%s". '
                "A frame's own codes must be training's, or else pass categories.",
                name,
            )
        # Without names it was trained on an array, which could only hold the codes themselves.
        return Feature(
            name,
            convention=Convention("unnamed", least_levels=max(2, int(greatest[at]) + 1)) if named else None,
        )

    return [feature(*own) for own in enumerate(names)]


def _levels(name: str, stored: dict[str, Any], saved: bytes) -> list[Any]:
    if "offsets" not in stored:
        return np.asarray(stored["values"]).astype(_UNSIGNED.get(stored.get("type", 0), object)).tolist()
    text = np.array(stored.get("utf8_bytes", stored.get("values"))).astype(np.uint8).tobytes()
    levels = [text[start:stop].decode(errors="replace") for start, stop in pairwise(stored["offsets"])]
    if not text.isascii() and (b"utf8_bytes" not in saved or any("\ufffd" in own for own in levels)):
        raise InputError(
            f'Column "{name}" has categories that are not ASCII, and the XGBoost that trained this model '
            "stored their names cut short. Import it with categories= or --categories."
        )
    return levels

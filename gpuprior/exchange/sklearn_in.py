"""scikit-learn's gradient boosting. The histogram kind has no public way to its trees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.utils import get_tags

from gpuprior.data.conventions import Convention
from gpuprior.data.frames import positional_names
from gpuprior.data.schema import Feature
from gpuprior.errors import InputError, quoted
from gpuprior.exchange import wide_trees
from gpuprior.exchange.foreign import Foreign, Told, assemble, category
from gpuprior.exchange.wide_trees import WideTree, set_bits
from gpuprior.method.losses import Loss, Task
from gpuprior.model.fitted import Imported, Model

_HISTOGRAM = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
_CLASSIC = ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor
_TASKS: dict[str, Task] = {
    "log_loss": "classification",
    "squared_error": "regression",
    "poisson": "count",
    "gamma": "gamma",
}

_NO_CODE = 255  # it allows that many categories
_Parts = tuple[list[list[WideTree]], list[Feature], np.ndarray]  # the trees by round, the features, the base


def from_object(estimator: Any, told: Told) -> Model:
    if not isinstance(estimator, _HISTOGRAM + _CLASSIC):
        kinds = ", ".join(kind.__name__ for kind in _HISTOGRAM + _CLASSIC)
        raise InputError(f"{type(estimator).__name__} is not supported. These are: {kinds}.")
    if not hasattr(estimator, "n_trees_per_iteration_"):
        raise InputError(f"This {type(estimator).__name__} is not fitted yet.")
    if estimator.loss not in _TASKS:
        raise InputError(f'The loss "{estimator.loss}" is not supported. These are: {quoted(_TASKS)}.')
    outputs, named = estimator.n_trees_per_iteration_, hasattr(estimator, "feature_names_in_")
    names = (
        [name.strip() for name in estimator.feature_names_in_]
        if named
        else positional_names(estimator.n_features_in_)
    )
    loss = Loss(_TASKS[estimator.loss], outputs)
    by_round, features, start = (
        _histogram(estimator, names)
        if isinstance(estimator, _HISTOGRAM)
        else _classic(estimator, names, loss)
    )
    rounds = told.rounds_of(len(by_round), None)
    forest, features, base = wide_trees.narrowed(
        [tree for own in by_round[:rounds] for tree in own], features, outputs
    )
    stated = getattr(estimator, "monotonic_cst", None)
    monotone = (
        [stated.get(name, 0) for name in estimator.feature_names_in_] if isinstance(stated, dict) else stated
    )
    imported = Imported(
        "scikit-learn", len(by_round), "class_weight" if getattr(estimator, "class_weight", None) else None
    )
    foreign = Foreign(
        imported, forest, loss, start + base, features, named, rounds, () if monotone is None else monotone
    )
    return assemble(replace(foreign, classes=getattr(estimator, "classes_", None)), told)


def _histogram(estimator: Any, names: Sequence[str]) -> _Parts:
    features, order = [Feature(name) for name in names], np.arange(len(names))
    if estimator.is_categorical_ is not None:  # its trees see the categories first
        order = np.argsort(~estimator.is_categorical_, kind="stable")
        for at, levels in zip(
            order.tolist(), estimator._preprocessor.named_transformers_["encoder"].categories_, strict=False
        ):
            features[at] = category(names[at], [own for own in levels if own == own], coded=False)

    def tree(predictor: Any) -> WideTree:
        nodes = predictor.nodes
        split = nodes["is_leaf"] == 0
        listed = {
            node: _codes(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in np.flatnonzero(split & (nodes["is_categorical"] > 0)).tolist()
        }
        left, right = (np.where(split, nodes[side].astype(int), -1) for side in ("left", "right"))
        rest = (nodes[name] for name in ("num_threshold", "value", "missing_go_to_left", "gain", "count"))
        return WideTree._make([left, right, order[nodes["feature_idx"]], *rest, listed])

    return (
        [list(map(tree, own)) for own in estimator._predictors],
        features,
        estimator._baseline_prediction.ravel(),
    )


def _codes(bitset: np.ndarray) -> np.ndarray:
    """A split of the missing from the rest lists nothing, which XGBoost's format cannot say."""
    return set_bits(bitset) if bitset.any() else np.array([_NO_CODE])


def _classic(estimator: Any, names: Sequence[str], loss: Loss) -> _Parts:
    if estimator.init not in (None, "zero"):
        raise InputError(
            f'init={type(estimator.init).__name__} is not supported: only the default, or "zero".'
        )

    def tree(regressor: Any) -> WideTree:
        nodes = regressor.tree_
        left, right, cover = nodes.children_left, nodes.children_right, nodes.weighted_n_node_samples
        squares = nodes.impurity * cover
        return WideTree(
            left,
            right,
            nodes.feature,
            _greatest_that_rounds_within(nodes.threshold),
            nodes.value.ravel() * estimator.learning_rate,
            nodes.missing_go_to_left,
            squares - squares[left] - squares[right],
            cover,
            {},
        )

    start = np.zeros(loss.outputs)
    if estimator.init is None and loss.task == "regression":
        start = estimator.init_.constant_.ravel()
    elif estimator.init is None:
        logs = np.log(estimator.init_.class_prior_.clip(np.finfo(float).eps))
        start = logs - logs.mean() if loss.outputs > 1 else logs[1:] - logs[0]
    convention = Convention(required=not get_tags(estimator).input_tags.allow_nan)
    return (
        [list(map(tree, own)) for own in estimator.estimators_],
        [Feature(name, convention=convention) for name in names],
        start,
    )


def _greatest_that_rounds_within(cuts: np.ndarray) -> np.ndarray:
    """These trees round a value to float32 before they compare it."""
    with np.errstate(over="ignore"):
        below = cuts.astype(np.float32)
        below = np.where(below > cuts, np.nextafter(below, np.float32(-np.inf)), below)
        halfway = (below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(halfway.astype(np.float32) == below, halfway, np.nextafter(halfway, -np.inf))

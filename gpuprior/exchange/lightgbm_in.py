"""LightGBM's models, read from its text format without LightGBM."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuprior.data.conventions import Convention
from gpuprior.data.frames import positional_names
from gpuprior.data.schema import Feature
from gpuprior.errors import InputError, quoted
from gpuprior.exchange import wide_trees
from gpuprior.exchange.foreign import Foreign, Told, assemble, category
from gpuprior.exchange.wide_trees import WideTree, set_bits
from gpuprior.method.losses import Loss, Task
from gpuprior.model.fitted import Imported, Model

log = logging.getLogger(__name__)

ZERO = float(np.float32(1e-35))  # LightGBM reads anything no larger as 0
_CATEGORICAL, _DEFAULT_LEFT = 1, 2  # bits of a decision type; the two above them say what is missing
_NOTHING_MISSING, _ZERO_MISSING = 0, 1
_TASKS: dict[str, Task] = {
    "binary": "classification",
    "multiclass": "classification",
    "regression": "regression",
    "poisson": "count",
    "gamma": "gamma",
    "tweedie": "tweedie",
}


def from_object(given: Any, told: Told) -> Model:
    try:
        booster = given if hasattr(given, "model_to_string") else given.booster_
    except AttributeError:
        raise InputError(
            f"Expected a LightGBM Booster or a fitted estimator, not {type(given).__name__}."
        ) from None
    foreign = _read(booster.model_to_string(num_iteration=-1), told, max(0, booster.best_iteration))
    if getattr(given, "class_weight", None) and foreign.loss.task == "classification":
        foreign = replace(foreign, imported=replace(foreign.imported, reweighted_by="class_weight"))
    classes = getattr(given, "classes_", None) if foreign.loss.task == "classification" else None
    return assemble(replace(foreign, classes=classes), told)


def from_bytes(content: bytes, told: Told) -> Model:
    try:
        foreign = _read(content.decode("utf-8-sig").replace("\r\n", "\n"), told, None)
    except (KeyError, IndexError, ValueError, TypeError, OverflowError) as fault:
        if isinstance(fault, InputError):
            raise
        raise InputError("This LightGBM model is truncated or damaged.") from None
    return assemble(foreign, told)


def _entries(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read(text: str, told: Told, best_round: int | None) -> Foreign:
    body, rest = text.split("\nend of trees\n")
    recorded, tail = rest.split("\nend of parameters")
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", recorded, re.MULTILINE))
    header, *blocks = map(_entries, re.split(r"\nTree=\d+\n", body))
    outputs, (loss, scale) = int(header["num_tree_per_iteration"]), _loss(header, parameters)
    if any(block.get("is_linear") == "1" for block in blocks):
        raise InputError("This model has linear leaves (linear_tree). Only constant ones are supported.")
    if len(blocks) != len(header.get("tree_sizes", "").split() or blocks) or len(blocks) % outputs:
        raise ValueError
    if told.prior and told.prior.value_columns() and scale != 1:
        raise InputError(f"A prior is not supported for a model with sigmoid = {scale:g}.")
    saved = len(blocks) // outputs
    rounds = told.rounds_of(saved, best_round)
    blocks = blocks[: rounds * outputs]
    trees = [_tree(block, scale) for block in blocks]

    names = header["feature_names"].split(" ")
    named = names != [f"Column_{at}" for at in range(len(names))]
    stored = json.loads(tail.partition("pandas_categorical:")[2] or "null") or []
    features = _features(
        names if named else positional_names(len(names)), header["feature_infos"].split(" "), stored, told
    )
    forest, features, base = wide_trees.narrowed(trees, _with_zeros_missing(features, blocks), outputs)
    if not told.prior and _built_on_init_score(blocks[0], parameters):
        log.warning(
            "This model looks trained on an init_score, which its file does not hold. If so, "
            "import it with prior= or --margin."
        )
    if outputs == 2:
        forest, base = forest.as_difference(), base[1:] - base[:1]
    monotone = list(map(int, header.get("monotone_constraints", "").split()))
    imported = Imported("LightGBM", saved, _reweighted_by(header["objective"], parameters))
    return Foreign(imported, forest, loss, base, features, named, rounds, monotone)


def _loss(header: dict[str, str], parameters: dict[str, str]) -> tuple[Loss, float]:
    """And the factor by which the objective scales a raw score."""
    if "average_output" in header:
        raise InputError('This model is a random forest (boosting "rf"). Only boosted trees are supported.')
    objective, *settings = header.get("objective", "custom").split()
    if objective not in _TASKS or "sqrt" in settings:
        name = "reg_sqrt" if objective in _TASKS else objective
        raise InputError(f'The objective "{name}" is not supported. These are: {quoted(_TASKS)}.')
    classes, power = (
        int(header["num_tree_per_iteration"]),
        float(parameters.get("tweedie_variance_power", 1.5)),
    )
    scale = next((float(own.partition(":")[2]) for own in settings if own.startswith("sigmoid:")), 1.0)
    return Loss(_TASKS[objective], classes if classes > 2 else 1, power), scale


def _reweighted_by(objective: str, parameters: dict[str, str]) -> str | None:
    def setting(name: str, default: float = 1.0) -> float:
        return float(parameters.get(name, default))

    causes = {
        "scale_pos_weight": setting("scale_pos_weight") != 1,
        "is_unbalance": setting("is_unbalance", 0),
        "neg_bagging_fraction": setting("bagging_freq", 0)
        and setting("neg_bagging_fraction") != setting("pos_bagging_fraction"),
    }
    return next((name for name, used in causes.items() if used and objective.startswith("binary")), None)


def _built_on_init_score(first: dict[str, str], parameters: dict[str, str]) -> bool:
    """LightGBM puts the mean into its first tree, and marks that by a shrinkage of 1, unless it had one."""
    if parameters.get("boost_from_average") != "1" or parameters.get("boosting") == "dart":
        return False
    return first["shrinkage"] != "1" and abs(float(first["internal_value"].partition(" ")[0] or 0)) > 1e-6


def _numbers(block: dict[str, str], key: str, kind: type = float) -> np.ndarray:
    return np.array(block.get(key, "").split(), kind)


def _tree(block: dict[str, str], scale: float) -> WideTree:
    """Its splits come first, and then its leaves, each in LightGBM's order."""
    leaves = int(block["num_leaves"])
    kinds, cuts = _numbers(block, "decision_type", int), _numbers(block, "threshold")
    on_categories = kinds & _CATEGORICAL > 0
    bounds, words = _numbers(block, "cat_boundaries", int), _numbers(block, "cat_threshold", int)
    listed = {
        node: set_bits(words[bounds[int(cuts[node])] : bounds[int(cuts[node]) + 1]])
        for node in np.flatnonzero(on_categories).tolist()
    }
    missing_left = (
        np.where(kinds >> 2 == _NOTHING_MISSING, cuts >= 0, kinds & _DEFAULT_LEFT > 0) & ~on_categories
    )
    cuts = np.where(abs(cuts) <= ZERO, np.where(cuts < 0, np.nextafter(-ZERO, -1), ZERO), cuts)

    def by_node(of_splits: np.ndarray, of_leaves: Any = 0) -> np.ndarray:
        return np.concatenate([of_splits.reshape(leaves - 1), np.broadcast_to(of_leaves, leaves)])

    left, right = (_numbers(block, side, int) for side in ("left_child", "right_child"))
    return WideTree(
        by_node(np.where(left < 0, leaves - 1 + ~left, left), -1),
        by_node(np.where(right < 0, leaves - 1 + ~right, right), -1),
        by_node(_numbers(block, "split_feature", int)),
        by_node(cuts),
        by_node(np.zeros(leaves - 1), _numbers(block, "leaf_value").reshape(leaves) * scale),
        by_node(missing_left),
        by_node(_numbers(block, "split_gain")),
        by_node(_numbers(block, "internal_count"), _numbers(block, "leaf_count") if leaves > 1 else 1),
        listed,
    )


def _with_zeros_missing(features: list[Feature], blocks: list[dict[str, str]]) -> list[Feature]:
    """A split for which nothing is missing reads NaN as 0, so it does not mind the reverse either."""
    tested, kinds = (
        np.concatenate([_numbers(own, key, int) for own in blocks])
        for key in ("split_feature", "decision_type")
    )
    missing = np.where(kinds & _CATEGORICAL, _NOTHING_MISSING, kinds >> 2)
    zeros = set(tested[missing == _ZERO_MISSING].tolist())
    if mixed := zeros & set(tested[missing > _ZERO_MISSING].tolist()):
        raise InputError(
            f'Only some trees have zero_as_missing for column "{features[mixed.pop()].name}", '
            "which is not supported."
        )
    return [
        replace(own, convention=replace(own.convention or Convention(), missing=(-ZERO, ZERO)))
        if at in zeros
        else own
        for at, own in enumerate(features)
    ]


def _features(names: Sequence[str], infos: list[str], stored: list[list[Any]], told: Told) -> list[Feature]:
    """A column's info is "none" if it was constant, "[least:greatest]" for numbers, or else its codes."""
    levels = told.levels(names)
    if len(levels) < len(stored):
        levels = _placed(stored, infos, levels) | levels
    return [
        Feature(name, convention=Convention("anything"))
        if info == "none"
        else category(name, levels[at], coded=True)
        if at in levels
        else Feature(name, convention=Convention("numbers" if info.startswith("[") else "codes"))
        for at, (name, info) in enumerate(zip(names, infos, strict=True))
    ]


def _placed(stored: list[list[Any]], infos: list[str], told: dict[int, list[Any]]) -> dict[int, list[Any]]:
    """The file lists the levels of each pandas category in order, but not whose they are.

    An ordered category was trained on as numbers, and a categorical feature may have been plain
    integers. The lists go where they fit best, if that is one way.
    """
    ranges = [np.array(own.strip("[]").replace("none", "0").split(":"), float) for own in infos]
    ways: dict[int, tuple[int, set[tuple[tuple[int, int], ...]]]] = {0: (0, {()})}  # by the lists placed
    for column, (info, seen) in enumerate(zip(infos, ranges, strict=True)):
        as_numbers = info.startswith("[")
        if (seen != np.floor(seen)).any() or seen.min() < (0 if as_numbers else -1):
            continue
        later = {} if column in told else dict(ways)
        for done, (merit, placings) in ways.items():
            if done == len(stored) or seen.max() >= max(1, len(stored[done])):
                continue
            harmless = info == "none" or stored[done] == list(range(len(stored[done])))
            merit += 0 if info == "none" else _merit(stored[done], seen, as_numbers=as_numbers)
            placings = {own if harmless else (*own, (column, done)) for own in placings}
            best, rivals = later.get(done + 1, (-1, set()))
            if merit >= best:
                later[done + 1] = merit, set(sorted(placings | rivals if merit == best else placings)[:2])
        ways = later
    placings = ways.get(len(stored), (0, set()))[1]
    if len(placings) != 1:
        raise InputError(
            "The model lists the levels of its pandas categories, but not which column each list is for: "
            f"{'; '.join(quoted(own, 3) for own in stored[:5])}. Import it with categories= or --categories."
        )
    return {column: stored[at] for column, at in placings.pop()}


def _merit(levels: list[Any], seen: np.ndarray, *, as_numbers: bool) -> int:
    """A categorical feature comes first, if its own codes could not pass for these levels unnoticed."""
    if as_numbers:
        return int(seen.max() + 1 == len(levels))
    return 1 if set(levels) & set(seen.tolist()) else 2

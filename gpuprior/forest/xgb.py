"""All that we read of XGBoost's own: its JSON model format, and the text of its errors."""

import codecs
import re
import warnings
from itertools import chain
from typing import Any

import numpy as np
from pydantic_core import from_json  # twice as fast as the standard library's

from gpuprior.errors import InputError
from gpuprior.forest.nodes import NODE_ARRAYS, Forest, starts_of

ENCODED = "gpuprior_encoded"  # the attribute of an export that cannot be given raw columns
KEYS = {
    "left": "left_children",
    "right": "right_children",
    "feature": "split_indices",
    "value": "split_conditions",  # holds a leaf's value too; `base_weights` does not
    "default_left": "default_left",
    "gain": "loss_changes",
    "cover": "sum_hessian",
}


def first_line(error: Exception) -> str:
    """XGBoost's message, without its clock, source file and stack."""
    return re.sub(r"^\[[\d:]+\] \S+: ", "", str(error).strip().split("\n")[0])


def is_out_of_memory(error: Exception) -> bool:
    """XGBoost has one type for all its errors, so only their text can tell."""
    return isinstance(error, MemoryError) or bool(
        re.search("bad_alloc|out of memory|Memory allocation error", str(error))
    )


def device_used(booster: Any) -> str:
    return from_json(booster.save_config())["learner"]["generic_param"]["device"]


def learner_in(saved: bytes) -> dict[str, Any]:
    """A saved booster's content. Only the binary form, UBJSON, needs XGBoost to read it."""
    if not saved.startswith(b"{L"):
        return from_json(saved.removeprefix(codecs.BOM_UTF8))["learner"]
    import xgboost

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the file is old
            return learner_in(bytes(xgboost.Booster(model_file=bytearray(saved)).save_raw("json")))
    except xgboost.core.XGBoostError as error:
        raise InputError(
            f"XGBoost {xgboost.__version__} cannot read this model: {first_line(error)}"
        ) from None


def trees_in(learner: dict[str, Any]) -> dict[str, Any]:
    booster = learner["gradient_booster"]
    return booster.get("gbtree", booster)["model"]


def read_forest(learner: dict[str, Any]) -> Forest:
    booster, shape = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] == "gblinear":
        raise InputError("This booster is linear (gblinear). Only trees are supported.")
    model = trees_in(learner)
    trees = model["trees"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        raise InputError('Vector leaves (multi_strategy="multi_output_tree") are not supported.')

    def joined(key: str, dtype: Any) -> np.ndarray:
        return np.fromiter(chain.from_iterable(tree[key] for tree in trees), dtype)

    nodes = {name: joined(key, NODE_ARRAYS[name]) for name, key in KEYS.items()}
    sizes = np.array([len(tree["left_children"]) for tree in trees], np.int32)
    code_counts, codes = np.zeros(sizes.sum(), np.int32), []
    for start, tree in zip(starts_of(sizes), trees, strict=False):
        listed = zip(
            tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
        )
        for node, first, count in sorted(listed):
            code_counts[start + node] = count
            codes += tree["categories"][first : first + count]
    categorical = np.zeros(int(shape["num_feature"]), bool)
    categorical[[at for at, kind in enumerate(learner.get("feature_types", [])) if kind == "c"]] = True
    categorical[nodes["feature"][(code_counts > 0) & (nodes["left"] >= 0)]] = True
    if dropped := booster.get("weight_drop") or model.get("weight_drop"):  # DART
        scale = np.repeat(np.array(dropped, np.float32), sizes)
        nodes["value"] = np.where(nodes["left"] < 0, nodes["value"] * scale, nodes["value"])
    return Forest(
        **nodes,
        code_counts=code_counts,
        sizes=sizes,
        output=np.array(model["tree_info"], np.int32),
        codes=np.array(codes, np.int32),
        categorical=categorical,
        outputs=max(int(shape.get("num_target", 1)), int(shape["num_class"])),
    ).checked()

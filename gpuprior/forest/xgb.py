"""All that we read of XGBoost's own: its model format, and the text of its errors."""

import codecs
import re
from typing import Any

import numpy as np
from pydantic_core import from_json  # twice as fast as the standard library's

from gpuprior.errors import InputError
from gpuprior.forest import ubjson
from gpuprior.forest.nodes import NODE_ARRAYS, Forest, ranges, starts_of

ENCODED = "gpuprior_encoded"  # the attribute of an export that cannot be given raw columns
_DELETED = 2**31 - 1  # in place of the feature of a node that was pruned away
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
    """A saved booster's content, from JSON or UBJSON."""
    load = ubjson.loads if saved.startswith(b"{L") else from_json
    return load(saved.removeprefix(codecs.BOM_UTF8))["learner"]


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

    def joined(key: str, dtype: Any = np.int32) -> np.ndarray:
        return np.concatenate([tree[key] for tree in trees] or [[]], dtype=dtype, casting="unsafe")

    def counts(key: str) -> np.ndarray:
        return np.array([len(tree[key]) for tree in trees], np.int32)

    def places(key: str, among: str) -> np.ndarray:
        """Places within each tree, as places in the forest."""
        return joined(key) + np.repeat(starts_of(counts(among))[:-1], counts(key))

    nodes = {name: joined(key, NODE_ARRAYS[name]) for name, key in KEYS.items()}
    sizes = counts("left_children")
    listing, listed = places("categories_nodes", "left_children"), joined("categories")
    code_counts, turn = np.zeros(sizes.sum(), np.int32), listing.argsort()
    code_counts[listing] = joined("categories_sizes")
    firsts = places("categories_segments", "categories")
    if not np.array_equal(starts_of(code_counts[listing]), np.append(firsts, len(listed))):
        raise InputError("The model's trees cannot be used: categories are missing.")
    code_counts[(nodes["left"] < 0) | (nodes["feature"] == _DELETED)] = 0  # pruning leaves their codes behind
    codes = listed[ranges(firsts[turn], code_counts[listing[turn]])]
    categorical = np.zeros(int(shape["num_feature"]), bool)
    categorical[[at for at, kind in enumerate(learner.get("feature_types", [])) if kind == "c"]] = True
    categorical[nodes["feature"][code_counts > 0]] = True
    if len(dropped := booster.get("weight_drop", model.get("weight_drop", ()))):  # DART
        scale = np.repeat(np.array(dropped, np.float32), sizes)
        nodes["value"] = np.where(nodes["left"] < 0, nodes["value"] * scale, nodes["value"])
    return Forest(
        **nodes,
        code_counts=code_counts,
        sizes=sizes,
        output=np.array(model["tree_info"], np.int32),
        codes=codes,
        categorical=categorical,
        outputs=max(int(shape.get("num_target", 1)), int(shape["num_class"])),
    )

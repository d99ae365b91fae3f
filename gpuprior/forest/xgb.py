"""All that we read of XGBoost's own: its JSON model format, and the text of its errors."""

import codecs
import json
import re
import struct
import warnings
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from pydantic_core import from_json  # twice as fast as the standard library's

from gpuprior.errors import InputError
from gpuprior.forest.nodes import NODE_ARRAYS, Forest, starts_of

_KEYS = {
    "left": "left_children",
    "right": "right_children",
    "feature": "split_indices",
    "value": "split_conditions",  # holds a leaf's value too; `base_weights` does not
    "default_left": "default_left",
    "gain": "loss_changes",
    "cover": "sum_hessian",
}
_NO_PARENT = 2**31 - 1


def first_line(error: Exception) -> str:
    """XGBoost's message, without its clock, source file and stack."""
    return re.sub(r"^\[[\d:]+\] \S+: ", "", str(error).strip().split("\n")[0])


def is_out_of_memory(error: Exception) -> bool:
    """XGBoost has one type for all its errors, so only their text can tell."""
    return isinstance(error, MemoryError) or bool(
        re.search("bad_alloc|out of memory|Memory allocation error", str(error))
    )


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

    nodes = {name: joined(key, NODE_ARRAYS[name]) for name, key in _KEYS.items()}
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


def write_booster(
    forest: Forest, objective: dict[str, Any], base_score: list[float], names: list[str] | None
) -> Any:
    """A stock booster with these trees. `objective` holds XGBoost's training parameters for it."""
    import xgboost

    forest = _with_children_paired(forest)
    types = ["c" if categorical else "q" for categorical in forest.categorical]
    empty = xgboost.DMatrix(
        np.zeros((1, len(types))), [1], feature_names=names, feature_types=types, enable_categorical=True
    )
    saved = json.loads(xgboost.train({**objective, "base_score": 0.5}, empty, 1).save_raw("json"))
    saved["learner"]["learner_model_param"]["base_score"] = json.dumps(base_score, separators=(",", ":"))
    code_starts = starts_of(forest.code_counts)
    model = saved["learner"]["gradient_booster"]["model"]
    model["trees"] = [_tree(forest, tree, code_starts) for tree in range(forest.trees)]
    model["tree_info"] = forest.output.tolist()
    model["iteration_indptr"] = list(range(0, forest.trees + 1, forest.outputs))
    model["gbtree_model_param"]["num_trees"] = str(forest.trees)
    return xgboost.Booster(model_file=bytearray(json.dumps(saved).encode()))


def with_one_base_score(saved: bytes) -> bytes:
    """A saved booster with the first of its `base_score` list in place of the list."""
    found = re.search(
        rb'(?s)base_score(":"|SL.{8})\[([^,\]]+)[^\]]*\]',
        saved[(start := saved.rindex(b"learner_model_param")) :],
    )
    assert found
    opening = found[1] if found[1] == b'":"' else b"SL" + struct.pack(">q", len(found[2]))
    return saved[: start + found.start(1)] + opening + found[2] + saved[start + found.end() :]


def _with_children_paired(forest: Forest) -> Forest:
    """XGBoost takes it that a right child comes just after its left one, as in its own trees."""
    order, splits, root = forest.order, forest.order.splits, forest.root
    if (forest.right[splits] == forest.left[splits] + 1).all():
        return forest
    sizes = 2 * np.diff(order.leaf_starts) - 1
    tree = np.repeat(np.arange(forest.trees), sizes // 2)
    left = 1 + 2 * (np.arange(len(splits)) - starts_of(sizes // 2)[tree])
    source = np.repeat(forest.starts[:-1], sizes)  # per new node, the old one
    for side, child in enumerate((forest.left, forest.right)):
        source[starts_of(sizes)[tree] + left + side] = root[splits] + child[splits]
    new_left = np.full(len(root), -1, np.int32)
    new_left[splits] = left
    nodes = {name: getattr(forest, name)[source] for name in NODE_ARRAYS}
    nodes |= {"left": new_left[source], "right": new_left[source] + (new_left[source] > 0)}
    return replace(forest, **nodes, sizes=sizes.astype(np.int32), codes=forest.codes_of(source))


def _tree(forest: Forest, tree: int, code_starts: np.ndarray) -> dict[str, Any]:
    start, stop = forest.starts[tree : tree + 2]
    nodes = {key: getattr(forest, name)[start:stop] for name, key in _KEYS.items()}
    dead = forest.order.depth[start:stop] < 0
    splits = np.flatnonzero((nodes["left_children"] >= 0) & ~dead)
    parents = np.where(np.arange(stop - start) == 0, _NO_PARENT, 0)
    parents[nodes["left_children"][splits]] = parents[nodes["right_children"][splits]] = splits
    counts = forest.code_counts[start:stop]
    listing = np.flatnonzero(counts)
    arrays = nodes | {
        "default_left": nodes["default_left"].astype(int),
        "base_weights": np.where(nodes["left_children"] < 0, nodes["split_conditions"], 0),
        "parents": parents,
        "split_type": (counts > 0).astype(int),
        "categories": forest.codes[code_starts[start] : code_starts[stop]],
        "categories_nodes": listing,
        "categories_segments": code_starts[start + listing] - code_starts[start],
        "categories_sizes": counts[listing],
    }
    shape = {
        "num_deleted": dead.sum(),
        "num_feature": len(forest.categorical),
        "num_nodes": stop - start,
        "size_leaf_vector": 1,
    }
    return {key: array.tolist() for key, array in arrays.items()} | {
        "id": tree,
        "tree_param": {key: str(number) for key, number in shape.items()},
    }

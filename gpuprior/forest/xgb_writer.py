"""A forest in XGBoost's model format, as every version from 1.7 on reads it."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from gpuprior.forest import ubjson
from gpuprior.forest.nodes import NODE_ARRAYS, Forest, starts_of
from gpuprior.forest.xgb import KEYS

_NO_PARENT = 2**31 - 1


def saved(
    forest: Forest,
    objective: dict[str, Any],
    base_score: list[float],
    names: list[str] | None,
    form: str = "ubj",
    attributes: dict[str, str] | None = None,
) -> bytes:
    """`objective` holds XGBoost's training parameters for it. Before 3.1, `base_score` is one number."""
    forest = _with_children_paired(forest)
    code_starts = starts_of(forest.code_counts)
    trees = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(forest.trees)},
        "iteration_indptr": list(range(0, forest.trees + 1, forest.outputs)),
        "tree_info": forest.output.tolist(),
        "trees": [_tree(forest, tree, code_starts) for tree in range(forest.trees)],
    }
    spelt = [f"{np.float32(own):.8E}" for own in base_score]  # with more digits, older versions read 0.5
    classes = str(objective.get("num_class", 0))
    learner = {
        "attributes": attributes or {},
        "feature_names": names or [],
        "feature_types": ["c" if categorical else "q" for categorical in forest.categorical],
        "gradient_booster": {"model": trees, "name": "gbtree"},
        "learner_model_param": {
            "base_score": f"[{','.join(spelt)}]" if len(set(spelt)) > 1 else spelt[0],
            "boost_from_average": "0",
            "num_class": classes,
            "num_feature": str(len(forest.categorical)),
            "num_target": "1",
        },
        # Each version looks for its objective's own table, and not all for the same one.
        "objective": {
            "name": objective.get("objective", "reg:squarederror"),
            "reg_loss_param": {"scale_pos_weight": "1"},
            "poisson_regression_param": {"max_delta_step": "0.7"},
            "softmax_multiclass_param": {"num_class": classes},
            "tweedie_regression_param": {
                "tweedie_variance_power": str(objective.get("tweedie_variance_power", 1.5))
            },
        },
    }
    document = {"learner": learner, "version": [2, 1, 0]}
    if form == "json":
        return json.dumps(document, default=np.ndarray.tolist).encode()
    return ubjson.dumps(document)


def write_booster(
    forest: Forest, objective: dict[str, Any], base_score: list[float], names: list[str] | None
) -> Any:
    import xgboost

    return xgboost.Booster(model_file=bytearray(saved(forest, objective, base_score, names)))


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
    nodes = {key: getattr(forest, name)[start:stop] for name, key in KEYS.items()}
    dead = forest.order.depth[start:stop] < 0
    splits = np.flatnonzero((nodes["left_children"] >= 0) & ~dead)
    parents = np.where(np.arange(stop - start) == 0, _NO_PARENT, 0)
    parents[nodes["left_children"][splits]] = parents[nodes["right_children"][splits]] = splits
    counts = forest.code_counts[start:stop]
    listing = np.flatnonzero(counts)
    arrays = nodes | {
        "default_left": nodes["default_left"].astype(np.uint8),
        "base_weights": np.where(nodes["left_children"] < 0, nodes["split_conditions"], 0),
        "parents": parents.astype(np.int32),
        "split_type": (counts > 0).astype(np.uint8),
        "categories": forest.codes[code_starts[start] : code_starts[stop]],
        "categories_nodes": listing.astype(np.int32),
        "categories_segments": code_starts[start + listing] - code_starts[start],
        "categories_sizes": counts[listing].astype(np.int64),
    }
    shape = {
        "num_deleted": dead.sum(),
        "num_feature": len(forest.categorical),
        "num_nodes": stop - start,
        "size_leaf_vector": 1,
    }
    return arrays | {
        "id": tree,
        "tree_param": {key: str(number) for key, number in shape.items()},
    }

"""Trees that compare in float64 and send `x <= cut` left, as LightGBM's and scikit-learn's do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuprior.data.conventions import Convention
from gpuprior.data.schema import Feature
from gpuprior.errors import InputError
from gpuprior.forest.nodes import ARRAYS, Forest


class WideTree(NamedTuple):
    """By node, with the root first."""

    left: np.ndarray  # below 0 at a leaf
    right: np.ndarray
    feature: np.ndarray
    cut: np.ndarray
    value: np.ndarray  # of a leaf
    missing_left: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    listed: dict[int, np.ndarray]  # for each split on categories, in the nodes' order, the codes that go left


def set_bits(words: np.ndarray) -> np.ndarray:
    """The members of a bitset of 32-bit words.

    >>> set_bits(np.array([5, 1])).tolist()
    [0, 2, 32]
    """
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def narrowed(
    trees: Sequence[WideTree], features: Sequence[Feature], outputs: int
) -> tuple[Forest, list[Feature], np.ndarray]:
    """Our forest, its features with their cuts, and a base. The trees take turns at the outputs.

    The base is the mean of each output's first tree. Left in, it could swamp float32 sums.
    """
    if not trees:
        raise InputError("The model has no trees.")
    leaves = [tree.left < 0 for tree in trees[:outputs]]
    base = np.array(
        [
            np.average(tree.value[at], weights=tree.cover[at] + 1e-9)
            for tree, at in zip(trees, leaves, strict=False)
        ]
    )
    trees = [
        *(tree._replace(value=tree.value - own) for tree, own in zip(trees, base, strict=False)),
        *trees[outputs:],
    ]
    columns: list[Any] = [np.concatenate(own) for own in list(zip(*trees, strict=True))[:-1]]
    nodes = WideTree._make([*columns, {}])
    sizes = [len(tree.left) for tree in trees]
    starts = np.cumsum([0, *sizes])
    listed = {
        start + node: codes
        for start, tree in zip(starts, trees, strict=False)
        for node, codes in tree.listed.items()
    }
    split, swapped, code_counts = nodes.left >= 0, np.zeros(len(nodes.left), bool), np.zeros(len(nodes.left))
    swapped[list(listed)], code_counts[list(listed)] = True, list(map(len, listed.values()))  # ours go right

    features, value = list(features), np.where(split, 0, nodes.value).astype(np.float32)
    numeric = np.flatnonzero(split & ~swapped)
    numeric = numeric[np.argsort(nodes.feature[numeric], kind="stable")]
    tested, firsts = np.unique(nodes.feature[numeric], return_index=True)
    for at, own in zip(tested, np.split(numeric, firsts[1:]), strict=False):
        cuts, which = np.unique(nodes.cut[own], return_inverse=True)
        convention = replace(features[at].convention or Convention(), cuts=tuple(cuts.tolist()))
        features[at], value[own] = (
            replace(features[at], convention=convention),
            convention.narrowing.thresholds[which],
        )

    categorical = np.isin(np.arange(len(features)), nodes.feature[swapped])
    categorical |= [own.kind == "category" and at not in tested for at, own in enumerate(features)]
    arrays: dict[str, Any] = {
        "left": np.where(split, np.where(swapped, nodes.right, nodes.left), -1),
        "right": np.where(split, np.where(swapped, nodes.left, nodes.right), -1),
        "feature": nodes.feature * split,
        "value": value,
        "default_left": nodes.missing_left.astype(bool) ^ swapped,
        "code_counts": code_counts,
        "gain": (nodes.gain * split).clip(0, 1e38),
        "cover": nodes.cover,
        "sizes": sizes,
        "output": np.arange(len(trees)) % outputs,
        "codes": np.concatenate([[], *listed.values()]),
        "categorical": categorical,
    }
    forest = Forest(
        **{name: np.asarray(arrays[name]).astype(kind) for name, kind in ARRAYS.items()}, outputs=outputs
    )
    return forest.checked(), features, base

"""Random forests, and rows that sit on every awkward edge of them: for `doctor` and for the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuprior.forest.nodes import ARRAYS, Forest

_MAGNITUDES = np.array(
    [0, 1e-45, 1e-40, np.finfo(np.float32).tiny, 1e-30, 0.1, 1, 1.5, 3e38, np.inf], np.float32
)
THRESHOLDS = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
CODES = np.array([0, 1, 2, 30, 31, 32, 33, 63, 64, 255, 256, 1000])


def _children(rng: np.random.Generator, splits: int, depth: int, chain: bool) -> np.ndarray:
    """Each node's left child, or -1. The right one comes next."""
    left, open_ = [-1], [(0, 0)]
    while open_ and len(left) <= 2 * splits:
        node, level = open_.pop(-rng.integers(1, 3) if chain and len(open_) > 1 else rng.integers(len(open_)))
        left[node] = len(left)
        open_ += [(len(left), level + 1), (len(left) + 1, level + 1)] * (level + 1 < depth)
        left += [-1, -1]
    return np.array(left)


def _covers(rng: np.random.Generator, left: np.ndarray) -> np.ndarray:
    cover = np.rint(np.exp(rng.uniform(0, 4, len(left))))
    for node in np.argsort(-left)[: len(left) // 2]:  # children before their parents
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    return cover


def random_forest(
    seed: int,
    *,
    trees: int = 12,
    leaves: int = 20,
    depth: int = 100,
    features: int = 6,
    outputs: int = 1,
    chain: bool = False,
    cuts: np.ndarray = THRESHOLDS,
    categories: Sequence[int] = (1, 1, 2, 7),
) -> Forest:
    """Every third feature is categorical, if `categories` gives how many a split on it may list.

    With `chain`, each tree is one long branch. The second tree is a single leaf.
    """
    rng = np.random.default_rng(seed)
    categorical = (np.arange(features) % 3 == 2) & bool(categories)
    lefts = [
        _children(rng, 0 if tree == 1 else int(rng.integers(leaves // 2, leaves)), depth, chain)
        for tree in range(trees * outputs)
    ]
    left = np.concatenate(lefts)
    split, nodes = left >= 0, len(left)
    feature = rng.integers(features, size=nodes) * split
    counts = rng.choice(categories or [0], nodes) * (split & categorical[feature])
    arrays: dict[str, Any] = {
        "left": left,
        "right": left + split,
        "feature": feature,
        "value": np.where(split, rng.choice(cuts, nodes), rng.normal(0, 0.3, nodes).round(1)),
        "default_left": rng.random(nodes) < 0.5,
        "code_counts": counts,
        "codes": [code for count in counts[counts > 0] for code in rng.choice(CODES, count, replace=False)],
        "gain": np.ones(nodes),
        "cover": np.concatenate([_covers(np.random.default_rng(seed), own) for own in lefts]),
        "sizes": list(map(len, lefts)),
        "output": rng.integers(outputs, size=len(lefts)),
        "categorical": categorical,
    }
    forest = Forest(**{name: np.array(arrays[name], ARRAYS[name]) for name in ARRAYS}, outputs=outputs)
    forest.check()
    return forest


def random_rows(
    seed: int, forest: Forest, rows: int, *, cuts: np.ndarray = THRESHOLDS, infinite: bool = True
) -> np.ndarray:
    """Rows by features: thresholds, their neighbours, NaN, and codes both listed and unseen."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        numbers = np.concatenate(
            [cuts, np.nextafter(cuts, np.float32(9)), np.nextafter(cuts, np.float32(-9))]
        )
    numbers = numbers[infinite | np.isfinite(numbers)]
    codes = np.concatenate([CODES, [3, 34, 5000, 2**24, -1, -0.0, -1e-40, 1e-40, 31.5]])
    X = np.column_stack([rng.choice(codes if kind else numbers, rows) for kind in forest.categorical])
    X[rng.random(X.shape) < 0.1] = np.nan
    return X.astype(np.float32)

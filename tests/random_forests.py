"""Random forests and rows that sit on every awkward edge."""

import numpy as np

from gpuprior.forest.nodes import ARRAYS, Forest

THRESHOLDS = np.array([-np.inf, -3e38, -2, -0.5, -1e-30, 0, 1e-30, 0.1, 1, 1.5, 3e38, np.inf], np.float32)
CODES = np.array([0, 1, 2, 30, 31, 32, 33, 63, 64, 255, 256, 1000])


def random_forest(seed, *, trees=12, leaves=20, features=6, outputs=1, chain=False, cuts=THRESHOLDS):
    """Every third feature is categorical. With `chain`, each tree is one long branch."""
    rng = np.random.default_rng(seed)
    categorical = np.arange(features) % 3 == 2
    arrays = {name: [] for name in ARRAYS}
    for tree in range(trees * outputs):
        left, right, open_ = [-1], [-1], [0]
        for _ in range(0 if tree == 1 else rng.integers(leaves // 2, leaves)):
            node = open_.pop(-rng.integers(1, 3) if chain and len(open_) > 1 else rng.integers(len(open_)))
            left[node], right[node] = len(left), len(left) + 1
            open_ += [len(left), len(left) + 1]
            left, right = [*left, -1, -1], [*right, -1, -1]
        for child in left:
            feature = rng.integers(features)
            count = rng.choice([1, 1, 2, 7]) if child >= 0 and categorical[feature] else 0
            arrays["codes"] += sorted(rng.choice(CODES, count, replace=False))
            arrays["code_counts"].append(count)
            arrays["feature"].append(feature if child >= 0 else 0)
            arrays["value"].append(rng.choice(cuts) if child >= 0 else rng.normal(0, 0.3))
        arrays["left"] += left
        arrays["right"] += right
        arrays["default_left"] += list(rng.random(len(left)) < 0.5)
        arrays["sizes"].append(len(left))
        arrays["output"].append(rng.integers(outputs))
    arrays |= {
        "categorical": categorical,
        "gain": np.ones(len(arrays["left"])),
        "cover": np.ones(len(arrays["left"])),
    }
    forest = Forest(**{name: np.array(arrays[name], ARRAYS[name]) for name in ARRAYS}, outputs=outputs)
    forest.check()
    return forest


def random_rows(seed, forest, rows, *, cuts=THRESHOLDS, infinite=True):
    """Rows by features: thresholds, their neighbours, NaN, and codes both listed and unseen."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        numbers = np.concatenate(
            [cuts, np.nextafter(cuts, np.float32(9)), np.nextafter(cuts, np.float32(-9))]
        )
    numbers = numbers[infinite | np.isfinite(numbers)]
    codes = np.concatenate([CODES, [3, 34, 5000, 2**24, -1, 31.5]])
    X = np.column_stack([rng.choice(codes if kind else numbers, rows) for kind in forest.categorical])
    X[rng.random(X.shape) < 0.1] = np.nan
    return X.astype(np.float32)

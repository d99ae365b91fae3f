"""Training rows that make awkward trees, and rows that sit on those trees' every edge."""

import numpy as np
import pandas as pd

LEVELS = ["", " a", "NA", "Zürich", "a", "b c", "yes", "Yes"]


def training_rows(seed, rows=600):
    """Float32 cannot tell the times apart, nor most of the tiny numbers from zero."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "plain number": rng.normal(size=rows),
            "gaps": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
            "zeros": rng.normal(size=rows) * (rng.random(rows) < 0.5),
            "time": 1.7e9 + rng.integers(200, size=rows),
            "count": rng.integers(-2, 4, rows).astype(float),
            "tiny": rng.choice([-1e-30, -1e-40, 0, 1e-50, 1e-36, 1e-30, 1e30], rows),
            "constant": 1.0,
            "text": pd.Categorical(rng.choice(LEVELS, rows)),
            "grade": pd.Categorical(rng.choice([3, 10, 20, 70], rows)),
        }
    )
    ranks = X.apply(lambda own: own.factorize(sort=True)[0] / own.nunique())
    waves = np.sin(ranks * rng.uniform(2, 9, X.shape[1])).sum(axis=1)
    return X, (waves + 2 * X.gaps.isna() + 2 * (X.text.cat.codes % 3 == 0)).to_numpy()


def target_of(signal, objective):
    cut = {"binary": [0.7], "several": [0.2, 0.7]}.get(objective)
    return np.digitize(signal, np.quantile(signal, cut)) if cut else np.exp(signal / 3)


def edge_rows(seed, X, cuts, *, missing=True, rows=1200):
    """`cuts` gives a column's thresholds. Half the cells are training's own."""
    rng, found = np.random.default_rng(seed), {}
    for name, own in X.items():
        if own.dtype == "category":
            levels = [*own.cat.categories, "unseen" if isinstance(own.cat.categories[0], str) else 4]
            found[name] = pd.Categorical.from_codes(rng.integers(-1, len(levels), rows), levels)
            continue
        with np.errstate(over="ignore"):
            at = np.array([*cuts(name), 0.0, -0.0, np.float32(1e-35), np.float32(-1e-35), -0.5, 2.5])
            at = np.concatenate([at, at.astype(np.float32)])
        edges = np.concatenate([at, np.nextafter(at, np.inf), np.nextafter(at, -np.inf)])
        edges = np.append(edges, [np.nan, np.inf, -np.inf, 1e301] * 5) if missing else edges
        found[name] = np.where(rng.random(rows) < 0.5, rng.choice(own, rows), rng.choice(edges, rows))
    return pd.DataFrame(found)


def scores(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)

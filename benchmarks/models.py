"""The forests and the data that the benchmarks share."""

from dataclasses import dataclass
from importlib import resources

import numpy as np
import pandas as pd
import xgboost

# columns, trees, depth
SYNTHETIC = {
    "100 × depth 6": (28, 100, 6),
    "500 × depth 6": (28, 500, 6),
    "500 × depth 8": (28, 500, 8),
    "300 × depth 12": (28, 300, 12),
    "500 × depth 6, 200 columns": (200, 500, 6),
}
# file, rounds, parameters
REAL = {
    "adult, categorical": ("adult", 400, {}),
    "covertype, 7 classes": ("covertype_sample", 100, {}),
    "letter, 26 classes": ("letter", 50, {}),
    "credit, unbalanced trees": (
        "credit_gmsc",
        300,
        {"grow_policy": "lossguide", "max_leaves": 127, "max_depth": 0},
    ),
}
# target, columns to drop
PUBLIC = {
    "german_credit": ("class", []),
    "bank_marketing": ("y", ["duration"]),
    "adult": ("income", []),
    "credit_gmsc": ("SeriousDlqin2yrs", ["id"]),
    "covertype_sample": ("Cover_Type", []),
    "letter": ("lettr", []),
}
COST_COLUMNS = ["C_FP", "C_FN"]


def public(setup, name):
    """X with its text as categories, and y as class numbers. None where the file is not at hand."""
    folder = resources.files("gpuprior") / "demo" if name == "bank_marketing" else setup.data
    if folder is None or not (path := folder / f"{name}.csv.gz").is_file():
        return None
    target, drop = PUBLIC[name]
    X = pd.read_csv(path).drop(columns=drop)
    y = np.unique(X.pop(target).to_numpy(str), return_inverse=True)[1]
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), y


def synthetic(xp, rows, columns, seed, missing=0.02):
    """Rows whose label depends on every column, so that trees grow full."""
    fixed = np.random.default_rng(1)
    weight, partner = fixed.normal(size=columns), fixed.permutation(columns)
    rng = xp.random.default_rng(seed)
    X = rng.standard_normal((rows, columns), dtype=xp.float32)
    signal = sum(
        float(weight[j]) * (xp.sin(2 * X[:, j]) + 0.7 * X[:, j] * X[:, int(partner[j])])
        for j in range(columns)
    )
    y = rng.random(rows, dtype=xp.float32) < 1 / (1 + xp.exp(-2.5 * signal / columns**0.5))
    X[rng.random((rows, columns), dtype=xp.float32) < missing] = xp.nan
    return X, y.astype(xp.float32)


@dataclass
class Case:
    name: str
    booster: xgboost.Booster
    sample: np.ndarray | None = None  # real rows, as float32 with categories as codes

    def rows(self, xp, count, missing=0.02):
        if self.sample is None:
            return synthetic(xp, count, self.booster.num_features(), 1, missing)[0]
        return xp.asarray(self.sample)[
            xp.asarray(np.random.default_rng(0).integers(len(self.sample), size=count))
        ]


def cached(setup, name, params, matrix, rounds):
    path = setup.out / "forests" / f"{name} on {setup.device}.ubj"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        xgboost.train(
            {"eta": 0.1, "max_bin": 254, "device": setup.device} | params, matrix(), rounds
        ).save_model(path)
    booster = xgboost.Booster(model_file=path)
    booster.set_param({"nthread": setup.threads, "device": setup.device})
    return booster


def synthetic_case(setup, name):
    columns, trees, depth = SYNTHETIC[name]
    rows = (200_000 if depth > 8 else 1_000_000) if setup.gpu else 50_000
    params = {"objective": "binary:logistic", "base_score": 0.5, "max_depth": depth}
    return Case(
        name,
        cached(
            setup,
            name,
            params,
            lambda: xgboost.QuantileDMatrix(*synthetic(np, rows, columns, 0), max_bin=254),
            trees,
        ),
    )


def real_case(setup, name):
    file, rounds, params = REAL[name]
    if not (found := public(setup, file)):
        return None
    X, y = found[0].drop(columns=COST_COLUMNS, errors="ignore"), found[1]
    types = ["c" if X[column].dtype == "category" else "q" for column in X]
    codes = np.column_stack(
        [
            X[column].cat.codes.replace(-1, np.nan) if kind == "c" else X[column]
            for column, kind in zip(X, types, strict=True)
        ]
    ).astype(np.float32)
    objective = (
        {"objective": "multi:softprob", "num_class": y.max() + 1}
        if y.max() > 1
        else {"objective": "binary:logistic"}
    )
    layout = {"feature_types": types, "enable_categorical": True, "max_bin": 254}
    return Case(
        name,
        cached(setup, name, objective | params, lambda: xgboost.QuantileDMatrix(codes, y, **layout), rounds),
        codes,
    )


def cases(setup):
    yield from (synthetic_case(setup, name) for name in SYNTHETIC)
    yield from filter(None, (real_case(setup, name) for name in REAL))

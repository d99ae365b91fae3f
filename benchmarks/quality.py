"""Log loss, calibration error and realised cost on public data, as means over random splits."""

from itertools import product

import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.model_selection import train_test_split

import gpuprior
from benchmarks import models
from benchmarks.fitting import SAME_TREES, booster, early_stopped, logistic_regression, one_hot
from gpuprior.forest.walk import Leaves

SPLITS = 5
POWERS = {"count": 1, "tweedie": 1.5}
# exposure, each task's target, other columns that tell the outcome
POLICIES = {
    "datacar": ("exposure", {"count": "numclaims", "tweedie": "claimcst0"}, ["clm"]),
    "ohlsson_motorcycle": ("duration", {"count": "antskad", "tweedie": "skadkost"}, []),
}


def mistakes(name, X):
    """The cost of a wrong answer when the truth is class 0, and when it is class 1; else 1."""
    if name == "credit_gmsc":
        return X.C_FP.to_numpy(), X.C_FN.to_numpy()
    if name == "bank_marketing":  # a subscriber who is called still costs the call
        return 1, np.maximum(X.balance.to_numpy() * 0.25 * 0.02463, 1) - 1
    return (5, 1) if name == "german_credit" else (1, 1)


def judged(name, X, y, p):
    said, happened = (p[:, 1], y) if p.shape[1] == 2 else (p.max(axis=1), p.argmax(axis=1) == y)
    cost = p.argmax(axis=1) != y
    if p.shape[1] == 2:
        if_0, if_1 = mistakes(name, X)
        cost = np.where(p[:, 1] * if_1 > p[:, 0] * if_0, (y == 0) * if_0, (y == 1) * if_1)
    return {
        "log loss": log_loss(y, p / p.sum(axis=1, keepdims=True), labels=range(p.shape[1])),
        "calibration error": np.abs(np.bincount((said * 10).astype(int).clip(0, 9), said - happened)).sum()
        / len(y),
        "cost a row": cost.mean(),
    }


def textbook(fitted, X, y, new):
    """`LogisticRegression(C=1)` on the one-hot leaves of the training rows."""
    model = gpuprior.from_xgboost(fitted, device="cpu")
    old, new = (
        one_hot(Leaves.of(model.model_.forest, model.transform(rows).T), scipy.sparse, np)
        for rows in (X, new)
    )
    return logistic_regression(1, max_iter=300).fit(old, y).predict_proba(new)


def contestants(setup, X, y, new):
    ours = gpuprior.PriorClassifier(device=setup.device, n_jobs=setup.threads).fit(X, y)
    plain, same = early_stopped(setup, X, y, learning_rate=0.1), early_stopped(setup, X, y, **SAME_TREES)
    folded = CalibratedClassifierCV(
        booster(setup, n_estimators=round(np.mean(ours.inspect()["rounds"])), **SAME_TREES), cv=5
    )
    return {
        "gpuprior": ours.predict_proba(new),
        "XGBoost, rate 0.1": plain.predict_proba(new),
        "XGBoost, our settings": same.predict_proba(new),
        "CalibratedClassifierCV": folded.fit(X, y).predict_proba(new),
        "textbook leaf regression": textbook(plain, X, y, new),
    }


def table(setup):
    rows = []
    for name in [name for name in models.PUBLIC if name != "letter"]:
        found = models.public(setup, name)
        for seed in range(SPLITS if found else 0):
            X, new, y, new_y = train_test_split(*found, test_size=0.25, random_state=seed, stratify=found[1])
            features = [column for column in X if column not in models.COST_COLUMNS]
            for model, p in contestants(setup, X[features], y, new[features]).items():
                rows.append({"data": name, "model": model, **judged(name, new, new_y, p.astype(float))})
    return pd.DataFrame(rows).groupby(["data", "model"], sort=False).mean().reset_index()


def insurance(setup):
    """Tweedie and Poisson deviance for each unit of exposure, and the observed total over the expected."""
    rows = []
    for (name, (exposure, targets, drop)), task in product(POLICIES.items(), ("count", "tweedie")):
        if setup.data is None or not (path := setup.data / f"{name}.csv.gz").is_file():
            continue
        table = pd.read_csv(path).query(f"{exposure} > 0")
        X, y = table.drop(columns=[*targets.values(), *drop]), table[targets[task]]
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        for seed in range(SPLITS):
            old, new, old_y, new_y = train_test_split(X, y, test_size=0.25, random_state=seed)
            for model, rate in premiums(setup, task, exposure, old, old_y, new).items():
                years = new[exposure]
                deviance = mean_tweedie_deviance(new_y / years, rate, sample_weight=years, power=POWERS[task])
                found = {"deviance": deviance, "observed over expected": new_y.sum() / (rate @ years)}
                rows.append({"data": name, "task": task, "model": model, **found})
    if not rows:
        return pd.DataFrame(columns=["data"])
    return pd.DataFrame(rows).groupby(["data", "task", "model"], sort=False).mean().reset_index()


def premiums(setup, task, exposure, X, y, new):
    """Each contestant's rate. XGBoost fits it as actuaries do, with the exposure as the weight."""
    prior = gpuprior.Prior(exposure=exposure)
    ours = gpuprior.PriorRegressor(task=task, prior=prior, device=setup.device, n_jobs=setup.threads)
    rows, held, rate, held_rate = train_test_split(X, y / X[exposure], test_size=0.2, random_state=0)
    years, held_years, overall = rows.pop(exposure), held.pop(exposure), y.sum() / X[exposure].sum()
    objective = {"objective": "count:poisson" if task == "count" else "reg:tweedie", "base_score": overall}
    theirs = xgboost.XGBRegressor(
        n_estimators=10_000, early_stopping_rounds=30, enable_categorical=True, **objective, **SAME_TREES
    ).fit(
        rows,
        rate,
        sample_weight=years,
        eval_set=[(held, held_rate)],
        sample_weight_eval_set=[held_years],
        verbose=False,
    )
    return {
        "gpuprior": ours.fit(X, y).predict(new) / new[exposure].to_numpy(),
        "XGBoost, our settings": theirs.predict(new.drop(columns=exposure)),
        "one rate for all": np.full(len(new), overall),
    }

"""Training: the calibration solver, a whole default fit, and scoring with what it gives."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np
import scipy.optimize
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import gpuprior
from benchmarks import models
from benchmarks.timing import Result, race
from gpuprior.forest.walk import Leaves
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import arrays_on, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import solvers

SAME_TREES = {
    "learning_rate": 0.05,
    "subsample": 0.8,
    "colsample_bynode": 0.5,
    "max_bin": 254,
    "max_cat_to_onehot": 2**31 - 1,
}


def booster(setup, **params):
    return xgboost.XGBClassifier(enable_categorical=True, n_jobs=setup.threads, device=setup.device, **params)


def early_stopped(setup, X, y, **params):
    """One XGBoost, stopped on a fifth of the rows."""
    X, held, y, held_y = train_test_split(X, y, test_size=0.2, random_state=0, stratify=y)
    return booster(setup, n_estimators=10_000, early_stopping_rounds=30, **params).fit(
        X, y, eval_set=[(held, held_y)], verbose=False
    )


def one_hot(leaves, sparse, xp):
    trees, rows = leaves.ranks.shape
    columns = (leaves.ranks.T + xp.asarray(leaves.starts[:-1].astype(np.int32))).ravel()
    parts = xp.ones(len(columns), np.float32), columns, xp.arange(rows + 1, dtype=np.int32) * trees
    return sparse.csr_matrix(parts, shape=(rows, int(leaves.starts[-1])))


def calibration(setup):
    """Both start from the leaf numbers. The rival stops at the first iteration that is as good."""
    xp, loss = arrays_on(setup.device), Loss("classification")
    sparse = import_module("cupyx.scipy.sparse" if setup.gpu else "scipy.sparse")
    for name in ("100 × depth 6", "500 × depth 6", "500 × depth 8"):
        forest = gpuprior.from_xgboost(models.synthetic_case(setup, name).booster).model_.forest
        X, y = models.synthetic(xp, min(setup.rows // 5, 4_000_000), 28, seed=2)
        leaves, penalty = Leaves.of(forest, X.T), forest.trees / 0.8**2
        design = solvers.Design(leaves, xp.zeros((1, len(y))), y[None], xp.ones(len(y)))

        def ours(design=design, forest=forest):
            return next(solvers.native(Partitions([[design]]), loss, [forest.trees], [0.8], tolerance=1e-4))

        def objective(weights, matrix, design=design, penalty=penalty):
            value, residual = loss.with_gradient(
                (matrix @ xp.asarray(weights, np.float32))[None], design.target, design.weight
            )
            return float(value) + penalty * weights @ weights / 2, to_host(
                matrix.T @ residual[0].astype(np.float32)
            ) + penalty * weights

        def theirs(iterations, leaves=leaves, y=y, penalty=penalty, objective=objective):
            matrix = one_hot(leaves, sparse, xp)
            if setup.gpu:
                return scipy.optimize.minimize(
                    objective,
                    np.zeros(matrix.shape[1]),
                    (matrix,),
                    "L-BFGS-B",
                    True,
                    options={"maxiter": iterations},
                ).x
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                return (
                    LogisticRegression(alpha=penalty, fit_intercept=False, max_iter=iterations, tol=0)
                    .fit(matrix, y)
                    .coef_[0]
                    .astype(float)
                )

        matrix = one_hot(leaves, sparse, xp)
        goal, low, high = objective(ours(), matrix)[0], 0, 8
        while objective(theirs(high), matrix)[0] > goal:
            low, high = high, 2 * high
        while high - low > max(1, high // 16):
            middle = (low + high) // 2
            low, high = (middle, high) if objective(theirs(middle), matrix)[0] > goal else (low, middle)
        times, _ = race(setup, ours, partial(theirs, high), least=2)
        yield Result(
            "Calibration fit, to the same loss",
            name,
            len(y),
            "CuPy CSR and L-BFGS" if setup.gpu else "scikit-learn",
            *times,
            10 if setup.gpu else 5,
        )


def default_fit(setup):
    for name in ("german_credit", "bank_marketing", "adult", "credit_gmsc", "covertype_sample"):
        if not (found := models.public(setup, name)):
            continue
        X, y = found[0].drop(columns=models.COST_COLUMNS, errors="ignore")[:100_000], found[1][:100_000]
        model = gpuprior.PriorClassifier(device=setup.device, n_jobs=setup.threads).fit(X, y)
        rounds = round(np.mean(model.inspect()["rounds"]))
        rival = CalibratedClassifierCV(booster(setup, n_estimators=rounds, **SAME_TREES), cv=5)
        times, _ = race(setup, partial(model.fit, X, y), partial(rival.fit, X, y), least=2)
        yield Result(
            "Whole default fit", name, len(X), "CalibratedClassifierCV", *times, 1.5 if setup.gpu else 1
        )

        many, single = (
            X.sample(min(setup.rows // 2, 10_000_000), replace=True, random_state=0),
            early_stopped(setup, X, y, **SAME_TREES),
        )
        for folds, target in ((5, 1), (1, 4)):
            model.set_params(folds=folds).fit(X, y)
            times, _ = race(
                setup,
                partial(model.predict_proba, many),
                partial(single.predict_proba, many),
                seconds=1,
                least=2,
            )
            yield Result(
                "Default model, from pandas",
                f"{name}, {folds} fold{'s' * (folds > 1)}",
                len(many),
                "early-stopped XGBoost",
                *times,
                target,
            )

"""Other libraries' models, scored there and here from a float64 frame."""

from functools import partial

import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

import gpuprior
from benchmarks import models
from benchmarks.timing import Result, agree, race

WORK = "Imported models, from a float64 frame"


def _tables(setup):
    X, y = models.synthetic(np, 50_000, 28, seed=0)
    noise = np.random.default_rng(0).normal(0, 1e-9, X.shape)  # so that float32 cannot hold them
    yield "synthetic", pd.DataFrame(X + noise).add_prefix("x"), y
    for name in ("adult", "credit_gmsc"):
        if found := models.public(setup, name):
            yield name, found[0].drop(columns=models.COST_COLUMNS, errors="ignore"), found[1]


def libraries(setup):
    import lightgbm

    for name, X, y in _tables(setup):
        many = X.sample(min(setup.rows // 5, 2_000_000), replace=True, random_state=0)
        rivals = (
            (
                "LightGBM",
                lightgbm.LGBMClassifier(num_leaves=63, n_estimators=500, verbose=-1, n_jobs=setup.threads),
                gpuprior.from_lightgbm,
                36,
            ),
            (
                "scikit-learn",
                HistGradientBoostingClassifier(max_leaf_nodes=63, max_iter=500, early_stopping=False),
                gpuprior.from_sklearn,
                10,
            ),
        )
        for rival, theirs, importer, target in rivals:
            with threadpool_limits(setup.threads):
                ours = importer(theirs.fit(X, y), device=setup.device).set_params(n_jobs=setup.threads)
                for rows in (many, many[:1]):
                    times, answers = race(
                        setup, partial(ours.predict_proba, rows), partial(theirs.predict_proba, rows), least=2
                    )
                    agree(*answers)
                    yield Result(
                        WORK,
                        f"{name}, 500 × 63 leaves",
                        len(rows),
                        rival,
                        *times,
                        target if len(rows) > 1 else 1,
                    )


def huge_trees(setup):
    for leaves in (6000, 20_000, 60_000):
        params = {
            "objective": "binary:logistic",
            "max_depth": 0,
            "max_leaves": leaves,
            "min_child_weight": 0,
            "lambda": 0.01,
            "eta": 0.02,
        }
        booster = models.cached(
            setup,
            f"{leaves} leaves",
            params,
            lambda: xgboost.QuantileDMatrix(*models.synthetic(np, 400_000, 28, 0), max_bin=254),
            10,
        )
        X = pd.DataFrame(models.synthetic(np, setup.rows // 2, 28, 1, missing=0)[0].astype(float))
        ours = gpuprior.from_xgboost(booster, device=setup.device).set_params(n_jobs=setup.threads)
        times, answers = race(
            setup,
            partial(ours.predict_proba, X),
            partial(booster.inplace_predict, X, validate_features=False),
        )
        agree(*answers)
        yield Result(
            WORK,
            f"10 × {ours.inspect()['leaves'] // 10:,} leaves",
            len(X),
            "XGBoost",
            *times,
            1.5 if leaves >= 20_000 else None,
        )

"""Contributions, beside XGBoost's `pred_contribs` and WOODELF."""

import io
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import xgboost

from benchmarks import models
from benchmarks.scoring import imported
from benchmarks.timing import Result, race

CASES = {
    "100 × depth 6": 40,
    "500 × depth 6": 40,
    "adult, categorical": 40,
    "covertype, 7 classes": 40,
    "500 × depth 8": 10,
    "300 × depth 12": 10,
    "credit, unbalanced trees": 10,
}
RIVAL_ROWS = 2000  # XGBoost's time is proportional to the rows, and would run to hours


def _once(call):
    began = time.perf_counter()
    answer = call()
    return time.perf_counter() - began, answer


def _woodelf(booster, X):
    from woodelf.explainer import WoodelfExplainer

    frame = pd.DataFrame(X).add_prefix("f")
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return WoodelfExplainer(booster).shap_values(frame)


def contributions(setup):
    for name, target in CASES.items():
        if not (
            case := (models.synthetic_case if name in models.SYNTHETIC else models.real_case)(setup, name)
        ):
            continue
        X = case.rows(np, setup.rows // (5 if target > 10 else 25))
        few = X[:RIVAL_ROWS]

        def theirs(rows, booster=case.booster):
            return booster.predict(
                xgboost.DMatrix(rows, nthread=setup.threads), pred_contribs=True, strict_shape=True
            )

        imported(setup, case).explain(few[:9])  # loads the kernels
        model = imported(setup, case)
        first, _ = _once(partial(model.explain, X[:5000]))
        (seconds, found), (rival, expected) = _once(partial(model.explain, X)), _once(partial(theirs, few))
        values = found.values[: len(few)].reshape(len(few), X.shape[1], -1)
        np.testing.assert_allclose(values.swapaxes(1, 2), expected[..., :-1], atol=1e-4)
        yield Result("Contributions", name, len(X), "XGBoost", seconds, rival * len(X) / len(few), target)
        if name in models.SYNTHETIC and target > 10 and find_spec("woodelf"):
            theirs_seconds, answer = _once(partial(_woodelf, case.booster, X))
            # It differs in a few rows in 100,000, so XGBoost judges those.
            disputed = np.flatnonzero(abs(found.values - answer).max(axis=1) > 1e-4)
            assert len(disputed) < len(X) / 1000
            np.testing.assert_allclose(found.values[disputed], theirs(X[disputed])[:, 0, :-1], atol=1e-4)
            yield Result("Contributions", name, len(X), "WOODELF", seconds, theirs_seconds, 10)
        yield Result("Contributions, a first call", name, 5000, "XGBoost", first, rival * 5000 / len(few), 1)
        times, _ = race(setup, partial(model.explain, X[:1]), partial(theirs, X[:1]), seconds=0.5)
        yield Result("Contributions, one row", name, 1, "XGBoost", *times, None)

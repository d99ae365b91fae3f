"""Each way to hand XGBoost a margin grows the trees that `base_margin` does."""

import numpy as np
import pytest
import xgboost

from gpuprior.method.losses import Loss
from gpuprior.train import handover

CASES = [
    (Loss("classification"), handover.as_objective),
    (Loss("classification", 3), handover.as_objective),
    (Loss("classification"), handover.as_base_score),
    (Loss("classification", 3), handover.as_base_score),
    (Loss("regression"), handover.as_residuals),
    (Loss("count"), handover.as_ratios),
    (Loss("gamma"), handover.as_ratios),
    (Loss("tweedie", tweedie_power=1.2), handover.as_ratios),
    (Loss("tweedie", tweedie_power=1.8), handover.as_ratios),
]


@pytest.mark.parametrize(
    ("loss", "way"), CASES, ids=[f"{own.task} {own.outputs} {way.__name__}" for own, way in CASES]
)
def test_it_grows_the_same_trees_as_base_margin(loss, way):
    rng, rows = np.random.default_rng(0), 2000
    X, weight = rng.normal(size=(rows, 4)).astype(np.float32), rng.uniform(0.2, 3, rows)
    margin = rng.normal(size=(loss.outputs, 1 if way is handover.as_base_score else rows))
    mean = np.exp(margin[0] + 0.7 * X[:, 0] - 1)
    target = {
        "classification": np.digitize(
            X[:, 0] + rng.logistic(size=rows), [0, 1.5][: max(1, loss.outputs - 1)]
        ),
        "regression": rng.normal(mean),
        "count": rng.poisson(mean),
        "gamma": rng.gamma(2, mean / 2),
        "tweedie": rng.gamma(rng.poisson(mean), 300),
    }[loss.task].astype(float)

    def grown(handed):
        matrix = xgboost.QuantileDMatrix(X, max_bin=32)
        matrix.set_info(**handed.fields)
        booster = xgboost.train(
            handed.params | {"max_depth": 3, "max_bin": 32}, matrix, 8, obj=handed.objective
        )
        trees = booster.inplace_predict(X, predict_type="margin", base_margin=np.zeros((rows, loss.outputs)))
        return booster.predict(xgboost.DMatrix(X), pred_leaf=True), trees

    every_row = np.broadcast_to(margin, (loss.outputs, rows)).T.squeeze()
    plain = handover.Handed({"label": target, "weight": weight, "base_margin": every_row}, loss.objective)
    (leaves, sums), (expected_leaves, expected_sums) = grown(way(loss, margin, target, weight)), grown(plain)
    np.testing.assert_array_equal(leaves, expected_leaves)
    np.testing.assert_allclose(sums, expected_sums, atol=1e-4)
    np.testing.assert_array_equal(
        grown(handover.as_base_margin(loss, margin, target, weight))[1], expected_sums
    )

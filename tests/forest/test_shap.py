"""Contributions on both devices, against XGBoost and against the definition."""

import math
from itertools import product

import numpy as np
import pytest
import xgboost

from gpuprior import InputError
from gpuprior.forest import walk
from gpuprior.forest.samples import random_forest, random_rows
from gpuprior.forest.shap import plan
from gpuprior.forest.shap.plan import Plan
from gpuprior.forest.shap.tables import Tables
from gpuprior.forest.xgb_writer import write_booster
from gpuprior.runtime import threads
from gpuprior.runtime.device import move, to_host

FORESTS = {
    "shallow": {"depth": 6, "leaves": 60, "features": 9},
    "both methods": {"leaves": 24, "features": 12, "trees": 20},
    "classes": {"outputs": 3, "trees": 3, "features": 12},
    "single leaves": {"leaves": 1},
    "stumps": {"leaves": 2},
    "chains on few columns": {"leaves": 60, "chain": True, "trees": 4, "features": 4},
    "chains": {"leaves": 24, "chain": True, "trees": 4, "features": 14},
    "large": {"leaves": 1500, "trees": 4, "features": 8},
}


def booster_of(forest):
    objective = {"objective": "multi:softprob", "num_class": forest.outputs} if forest.outputs > 1 else {}
    return write_booster(forest, objective, [0.0] * forest.outputs, None)


def explained(planned, X, device):
    """Rows by outputs by features."""
    return to_host(planned.contributions(move(X, device).T)).transpose(2, 0, 1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", FORESTS)
def test_contributions_equal_xgboosts(device, kind, seed):
    forest = random_forest(seed, **FORESTS[kind])
    X, planned = random_rows(seed, forest, 600 if device == "cpu" else 40, infinite=False), Plan.of(forest)
    expected = booster_of(forest).predict(xgboost.DMatrix(X), pred_contribs=True, strict_shape=True)
    np.testing.assert_allclose(explained(planned, X, device), expected[..., :-1], atol=1e-5)
    np.testing.assert_allclose(planned.base, expected[0, :, -1], atol=1e-5)


def by_definition(forest, X, reference):
    """Shapley's sum over every subset of the columns, with XGBoost scoring the mixed rows."""
    booster, columns = booster_of(forest), X.shape[1]
    subsets = np.array(list(product([False, True], repeat=columns)))
    mixed = np.where(subsets[:, None, None], X[:, None], reference).reshape(-1, columns)
    margins = booster.inplace_predict(mixed, predict_type="margin").astype(float)
    worth = margins.reshape(len(subsets), len(X), len(reference), -1).mean(axis=2)
    weight = np.array(
        [1 / columns / math.comb(columns - 1, min(own, columns - 1)) for own in subsets.sum(axis=1)]
    )
    gains = [np.tensordot(weight[~own], worth[own] - worth[~own], 1) for own in subsets.T]
    return np.stack(gains, axis=-1), worth[0, 0]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", FORESTS)
def test_with_a_reference_they_equal_the_sum_over_subsets(device, kind, seed):
    forest = random_forest(seed, **FORESTS[kind])
    many = len(forest.categorical) < 8
    X, reference = random_rows(seed, forest, 20 if many else 5), random_rows(9, forest, 700 if many else 3)
    planned, (expected, base) = Plan.of(forest, reference.T), by_definition(forest, X, reference)
    np.testing.assert_allclose(explained(planned, X, device), expected, atol=1e-5)
    np.testing.assert_allclose(planned.base, base, atol=1e-5)


def test_a_path_of_any_length_adds_up_but_takes_no_reference(device):
    forest = random_forest(0, leaves=300, chain=True, trees=3, features=100)
    X, planned = random_rows(0, forest, 20), Plan.of(forest)
    total = explained(planned, X, device).sum(axis=2) + planned.base
    np.testing.assert_allclose(total, walk.sums(forest, X.T).T, atol=1e-5)
    with pytest.raises(InputError, match="up to 16 distinct columns"):
        Plan.of(forest, X.T)


@pytest.mark.parametrize("referred", [False, True])
def test_a_rows_result_is_the_same_to_the_bit_in_any_company(device, referred):
    forest = random_forest(3, **FORESTS["both methods"] | {"trees": 250 if device == "cpu" else 20})
    X = random_rows(3, forest, 1300 if device == "cpu" else 450)
    planned = Plan.of(forest, X[:50].T if referred else None)
    assert referred or len({isinstance(own.steps, Tables) for own in planned.kept}) == 2
    whole, order = explained(planned, X, device), np.random.default_rng(0).permutation(len(X))
    np.testing.assert_array_equal(explained(planned, np.asfortranarray(X[order]), device), whole[order])
    for size in (0, 1, 3, 30):
        np.testing.assert_array_equal(explained(planned, X[5 : 5 + size], device), whole[5 : 5 + size])
    with threads.limit(3):
        np.testing.assert_array_equal(explained(planned, X, device), whole)


@pytest.mark.parametrize("referred", [False, True])
def test_a_plan_past_its_memory_is_built_a_part_at_a_time(device, referred, monkeypatch):
    def planned():
        return Plan.of(random_forest(0, **FORESTS["both methods"]), X.T if referred else None)

    X = random_rows(0, random_forest(0, **FORESTS["both methods"]), 20)
    expected = explained(planned(), X, device)
    monkeypatch.setattr(plan, "PART_BYTES", 5000)
    monkeypatch.setattr(plan, "KEPT_BYTES", 20_000)
    small = planned()
    assert small.others
    assert 0 < sum(array.nbytes for own in small.kept for array in own.steps) < 25_000
    np.testing.assert_allclose(explained(small, X, device), expected, atol=1e-6)

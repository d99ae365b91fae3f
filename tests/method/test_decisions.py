"""Costs and variants."""

from dataclasses import replace

import numpy as np
import pytest
from loans import COSTS, QUICK, loans, split

from gpuprior import Costs, InputError, Prior, PriorClassifier

X, y = split(loans())


def fit(**options):
    return PriorClassifier(
        **{"prior": Prior(column="last_year"), "positive": "bad", "costs": COSTS, **QUICK} | options
    ).fit(X, y)


def test_the_decision_is_the_action_of_least_expected_cost():
    decided = fit().decide(X)
    bad, good = decided.p_bad, decided.p_good
    expected = np.array([bad * X.amount - 20 * good, 0 * bad, 5 * bad - 8 * good])
    np.testing.assert_allclose(decided.expected_cost, expected.min(axis=0), atol=1e-12)
    np.testing.assert_array_equal(decided.decision, np.array(list(COSTS))[expected.argmin(axis=0)])
    assert set(decided.decision) == set(COSTS)
    np.testing.assert_array_equal(decided.prediction, np.where(bad > good, "bad", "good"))


def test_the_first_action_listed_wins_a_tie():
    assert set(fit().decide(X, Costs({"worse": {"bad": 2}, "z": {"bad": 1}, "a": {"bad": 1}})).decision) == {
        "z"
    }


def test_only_decisions_need_the_cost_columns():
    model = fit()
    assert "amount" not in model.inspect()["importance"]
    np.testing.assert_array_equal(model.predict_proba(X.drop(columns="amount")), model.predict_proba(X))
    with pytest.raises(InputError, match='missing the column "amount"'):
        model.decide(X.drop(columns="amount"))
    with pytest.raises(InputError, match='row 3: cost column "amount" is missing'):
        model.decide(X.assign(amount=X.amount.mask(X.index == 2)))


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"approve": {"bda": 1}}, 'Unknown class "bda" in the costs of "approve". Did you mean "bad"'),
        ({"approve": {"bad": np.inf}}, "Give a finite number"),
        ({"approve": 3}, "must be a table by class"),
        ({"approve": {"bad": 1, "BAD": 2}}, "one class twice"),
        ({}, "at least one action"),
    ],
)
def test_bad_costs_are_explained(costs, message):
    with pytest.raises(InputError, match=message):
        fit(costs=costs)


@pytest.mark.parametrize("densities", [None, {"income": "normal"}])
def test_variants_average_the_model_over_nearby_rows(densities):
    model = fit(variants=6, variant_scale=0.5, densities=densities)
    noise = np.array(model.model_.variants.noise)
    np.testing.assert_array_equal(noise[::2], -noise[1::2])
    averaged = model.predict_proba(X)
    model.model_ = replace(model.model_, variants=None)

    def moved(column, step):
        unit = min(column.std(ddof=0), (column.quantile(0.75) - column.quantile(0.25)) / 1.349)
        step = 0.5 * unit * step
        return (column + (round(step) if column.dtype == int else step)).clip(column.min(), column.max())

    copies = [X, *(X.assign(income=moved(X.income, row[0]), age=moved(X.age, row[1])) for row in noise)]
    expected = np.mean([model.predict_proba(copy) for copy in copies], axis=0)
    assert (np.abs(averaged - expected) < 1e-6).mean() > 0.995  # a moved value may round across a cut
    assert np.abs(averaged - model.predict_proba(X)).mean() > 0.005


def test_automatic_variants_are_kept_only_where_they_win():
    over_fit = {
        "n_estimators": 25,
        "learning_rate": 0.4,
        "max_depth": 6,
        "early_stopping": False,
        "calibration": "none",
        "costs": COSTS,
    }
    validation = split(loans(seed=1))
    model = PriorClassifier(**QUICK | over_fit).fit(X, y, validation=validation)
    losses = model.inspect()["held_out_loss"]
    assert model.inspect()["variants"]["count"] == 10
    assert losses["variants"] < 0.995 * losses["trees"]
    assert model.set_params(costs=None).fit(X, y, validation=validation).inspect()["variants"]["count"] == 0
    assert fit(variant_scale=0.001).inspect()["variants"]["count"] == 0

import numpy as np
import pandas as pd
import pytest
from loans import QUICK
from sklearn.metrics import mean_tweedie_deviance, root_mean_squared_error

from gpuprior import InputError, Prior, PriorRegressor, Rule

POWERS = {"regression": 0, "count": 1, "tweedie": 1.5, "gamma": 2}


def policies(task, rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"x": rng.normal(size=rows), "years": rng.uniform(0.1, 3, rows), "guess": rng.lognormal(0, 0.5, rows)}
    )
    mean = np.exp(0.5 * X.x) * X.guess * X.years
    draws = {
        "regression": lambda: rng.normal(mean, 0.5),
        "count": lambda: rng.poisson(mean),
        "tweedie": lambda: rng.gamma(rng.poisson(mean) * 2, 0.5),
        "gamma": lambda: rng.gamma(3, mean / 3),
    }
    return X, draws[task](), mean


@pytest.mark.parametrize("task", POWERS)
def test_each_task_learns_its_mean_and_reports_scikit_learns_deviance(task):
    (X, y, _), (new, new_y, mean) = policies(task), policies(task, seed=1)
    model = PriorRegressor(task=task, prior=Prior(column="guess"), **QUICK | {"n_estimators": 60}).fit(X, y)
    predicted, weight = model.predict(new), 1 + np.arange(len(new)) % 4
    assert np.corrcoef(predicted, mean)[0, 1] > 0.9
    assert predicted.mean() == pytest.approx(mean.mean(), rel=0.05)
    found = model.evaluate(new, new_y, sample_weight=weight)
    assert found["deviance"] == pytest.approx(
        mean_tweedie_deviance(new_y, predicted, sample_weight=weight, power=POWERS[task])
    )
    assert found["rmse"] == pytest.approx(root_mean_squared_error(new_y, predicted, sample_weight=weight))


@pytest.mark.parametrize("task", ["count", "gamma", "tweedie"])
def test_doubling_exposure_doubles_the_prediction(task):
    X, y, _ = policies(task)
    model = PriorRegressor(task=task, prior=Prior(exposure="years"), **QUICK).fit(X, y)
    np.testing.assert_allclose(model.predict(X.assign(years=2 * X.years)), 2 * model.predict(X))
    assert not model.predict(X.assign(years=0.0)).any()


def test_rows_of_no_exposure_and_no_events_add_nothing():
    X, y, _ = policies("count")
    idle = np.arange(len(X)) % 7 == 0
    X.loc[idle, "years"], y[idle] = 0.0, 0
    model = PriorRegressor(task="count", prior=Prior(exposure="years"), **QUICK)
    expected = model.fit(X[~idle], y[~idle]).predict(X)
    np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    assert model.evaluate(X, y)["deviance"] == pytest.approx(model.evaluate(X[~idle], y[~idle])["deviance"])
    y[[0, 7, 14]] = 1
    for call in (model.evaluate, model.fit):
        with pytest.raises(InputError, match='3 rows have events but zero exposure in column "years"'):
            call(X, y)


def test_a_rule_is_a_rate_per_unit_of_exposure():
    X, y, _ = policies("count")
    prior = Prior(
        exposure="years", rules=[Rule({"x": {"above": 1}}, 5.0, strength=0), Rule({"x": {"max": -9}}, 0.25)]
    )
    model = PriorRegressor(task="count", prior=prior, early_stopping=False, calibration="none", **QUICK).fit(
        X, y
    )
    high = X.x > 1
    np.testing.assert_allclose(
        np.exp(model.base_margin(X[high])) / X.years[high], y[high].sum() / X.years[high].sum()
    )
    np.testing.assert_allclose(np.exp(model.base_margin(X.assign(x=-10))) / X.years, 0.25)


@pytest.mark.parametrize(("unit", "origin"), [(1e-7, 0), (1e9, 0), (1, 1e10)])
def test_the_targets_unit_and_origin_do_not_matter(unit, origin):
    X, y, mean = policies("regression")
    plain = PriorRegressor(**QUICK).fit(X, y).predict(X)
    scaled = (PriorRegressor(**QUICK).fit(X, y * unit + origin).predict(X) - origin) / unit
    assert np.abs(scaled - mean).mean() == pytest.approx(np.abs(plain - mean).mean(), rel=0.03)


@pytest.mark.parametrize("task", ["gamma", "tweedie"])
def test_a_log_link_learns_a_target_in_tiny_units(task):
    X, y, mean = policies(task)
    assert np.corrcoef(PriorRegressor(task=task, **QUICK).fit(X, y * 1e-9).predict(X), mean)[0, 1] > 0.85


@pytest.mark.parametrize(
    ("task", "value", "message"),
    [
        ("count", -1, "needs values from 0 up"),
        ("gamma", 0, "needs values above 0"),
        ("regression", np.nan, "needs a finite number"),
    ],
)
def test_a_target_outside_the_tasks_range_names_its_row(task, value, message):
    X, y, _ = policies("gamma", 100)
    y[41] = value
    with pytest.raises(InputError, match=f"row 42: .*{message}"):
        PriorRegressor(task=task, **QUICK).fit(X, y)

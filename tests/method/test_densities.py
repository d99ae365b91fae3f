import numpy as np
import pandas as pd
import pytest
from loans import QUICK, loans, split
from scipy import stats

from gpuprior import DensityFeatures, InputError, PriorClassifier

DRAWS = {
    "normal": lambda rng, k: rng.normal(k - 1.0, 1 + k),
    "poisson": lambda rng, k: rng.poisson(2 + 3 * k),
    "lognormal": lambda rng, k: rng.lognormal(k, 0.7),
    "exponential": lambda rng, k: rng.exponential(1 + k),
    "bernoulli": lambda rng, k: rng.binomial(1, 0.2 + 0.3 * k),
}
SCIPY = {
    "normal": lambda x: stats.norm(x.mean(), x.std()).pdf,
    "poisson": lambda x: stats.poisson(x.mean()).pmf,
    "lognormal": lambda x: stats.lognorm(np.log(x).std(), scale=np.exp(np.log(x).mean())).pdf,
    "exponential": lambda x: stats.expon(scale=x.mean()).pdf,
    "bernoulli": lambda x: stats.bernoulli(x.mean()).pmf,
}
LABELS = np.arange(3000) % 3


@pytest.mark.parametrize("family", DRAWS)
def test_values_match_scipy_inside_and_outside_the_support(family):
    x, probes = DRAWS[family](np.random.default_rng(0), LABELS), np.array([-1, 0, 0.5, 1, 4, 30, np.nan])
    weight = 1 + np.arange(len(x)) % 2
    found = DensityFeatures(family).fit(x[:, None], LABELS, sample_weight=weight).transform(probes[:, None])
    expected = [SCIPY[family](np.repeat(x, weight * (k == LABELS)))(probes) for k in range(3)]
    np.testing.assert_allclose(found.T, expected, rtol=1e-9)


def test_auto_finds_each_family():
    rng = np.random.default_rng(0)
    fitted = DensityFeatures("auto").fit(
        pd.DataFrame({family: draw(rng, LABELS) for family, draw in DRAWS.items()}), LABELS
    )
    assert fitted.families_ == {family: family for family in DRAWS}
    assert fitted.get_feature_names_out()[:2].tolist() == ["normal_density_0", "normal_density_1"]


def test_a_constant_column_has_a_finite_density():
    assert np.isfinite(DensityFeatures().fit(np.ones((9, 1)), LABELS[:9]).transform([[1], [2]])).all()


def test_an_infinite_value_does_not_move_a_density():
    X, y = split(loans())
    holed, infinite = (X.assign(income=X.income.mask(X.index == 3, value)) for value in (np.nan, np.inf))
    model = PriorClassifier(densities={"income": "normal"}, **QUICK)
    assert model.fit(infinite, y).model_.densities == model.fit(holed, y).model_.densities


def test_a_models_matrix_ends_with_its_densities():
    X, y = split(loans())
    model = PriorClassifier(densities={"age": "poisson"}, **QUICK).fit(X, y)
    np.testing.assert_allclose(
        model.transform(X)[:, -2:], DensityFeatures({"age": "poisson"}).fit(X, y).transform(X), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("densities", "message"),
    [
        ({"area": "normal"}, "needs a numeric feature"),
        ({"age": "gauss"}, "Unknown density"),
        ({"age": "bernoulli"}, "which is for 0 and 1"),
    ],
)
def test_a_density_that_cannot_fit_is_explained(densities, message):
    with pytest.raises(InputError, match=message):
        PriorClassifier(densities=densities, **QUICK).fit(*split(loans()))

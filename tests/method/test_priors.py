import numpy as np
import pandas as pd
import pytest
from loans import QUICK, loans, split
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from gpuprior import InputError, Prior, PriorClassifier, Rule
from gpuprior.train import handover as margins

X, y = split(loans(3000))
NEW, NEW_Y = split(loans(3000, seed=1))
UNCALIBRATED = {"early_stopping": False, "calibration": "none"}


def fit(prior, rows=X, target=y, **options):
    return PriorClassifier(prior=prior, **{"positive": "bad", **QUICK} | options).fit(rows, target)


def test_the_slope_says_how_far_the_data_trusts_a_prior():
    junk = np.random.default_rng(0).uniform(0.001, 0.999, len(X))
    good, misled = fit(Prior(column="last_year")), fit(Prior(column="last_year"), X.assign(last_year=junk))
    assert 0.6 < good.inspect()["prior"]["slope"] < 1.1
    assert abs(misled.inspect()["prior"]["slope"]) < 0.1
    without = log_loss(NEW_Y, fit(None, drop=["last_year"]).predict_proba(NEW))
    assert log_loss(NEW_Y, good.predict_proba(NEW)) < without - 0.03
    assert log_loss(NEW_Y, misled.predict_proba(NEW.assign(last_year=junk))) < without + 0.005


def test_a_margin_is_taken_exactly_as_given():
    model = fit(Prior(margin="last_year"))
    np.testing.assert_array_equal(model.base_margin(NEW), NEW.last_year)
    np.testing.assert_allclose(
        model.predict_margin(NEW.assign(last_year=NEW.last_year + 1)), model.predict_margin(NEW) + 1
    )
    np.testing.assert_allclose(model.predict_proba(NEW)[:, 0], expit(model.predict_margin(NEW)))


def test_a_column_may_name_the_class_that_it_speaks_of():
    flipped = fit(
        Prior(column={"bad": "last_year"}), positive=None, n_estimators=1, learning_rate=1e-9, **UNCALIBRATED
    )
    plain = fit(Prior(column="last_year"), n_estimators=1, learning_rate=1e-9, **UNCALIBRATED)
    np.testing.assert_allclose(flipped.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-4)


def test_a_missing_probability_means_the_base_rate():
    base = fit(Prior(column="last_year")).base_margin(NEW.assign(last_year=np.nan))
    np.testing.assert_allclose(expit(base), (y == "bad").mean(), atol=1e-3)


def test_certainty_in_a_prior_stays_finite():
    rows = X.assign(last_year=(X.last_year > 0.4).astype(float))
    assert log_loss(y, fit(Prior(column="last_year"), rows).predict_proba(rows)) < 0.6


def test_the_first_rule_that_matches_is_blended_with_its_evidence():
    rules = [
        Rule({"area": ["na", "north"], "age": {"min": 18, "below": 25}}, {"bad": 0.9}, strength=100),
        Rule({"area": "NA"}, {"good": 0.8}, strength=np.inf),
    ]
    margin = expit(fit(Prior(rules=rules), **UNCALIBRATED).base_margin(X))
    first = X.area.isin(["NA", "north"]) & (X.age < 25)
    second = (X.area == "NA") & ~first
    np.testing.assert_allclose(margin[first], ((y[first] == "bad").sum() + 100 * 0.9) / (first.sum() + 100))
    np.testing.assert_allclose(margin[second], 0.2)
    np.testing.assert_allclose(margin[~first & ~second], (y == "bad").mean())


def test_negative_rate_restores_the_populations_probabilities():
    rows, target = split(loans(20_000))
    kept = (target == "bad") | (np.random.default_rng(0).random(len(rows)) < 0.2)
    for prior in ({}, {"column": "last_year"}):
        model = fit(Prior(negative_rate=0.2, **prior), rows[kept], target[kept])
        assert model.evaluate(NEW, NEW_Y)["observed_over_expected"] == pytest.approx(1, abs=0.05)
    ruled = fit(
        Prior(negative_rate=0.2, rules=[Rule({"area": "west"}, 0.9, np.inf)]), rows[kept], target[kept]
    )
    np.testing.assert_allclose(expit(ruled.base_margin(NEW.assign(area="west"))), 0.9)
    for held in (np.ones(len(NEW), bool), (NEW_Y == "bad") | (np.arange(len(NEW)) % 5 == 0)):
        model = PriorClassifier(prior=Prior(negative_rate=0.2), positive="bad", **QUICK)
        model.fit(rows[kept], target[kept], validation=(NEW[held], NEW_Y[held]))
        assert model.evaluate(NEW, NEW_Y)["observed_over_expected"] == pytest.approx(1, abs=0.05)


def three_classes(rows):
    rng = np.random.default_rng(0)
    known, x = rng.normal(0, 1.5, (rows, 3)), rng.normal(size=rows)
    labels = (known + np.outer(x, [1, 0, -1]) + rng.gumbel(size=(rows, 3))).argmax(axis=1)
    return pd.DataFrame(softmax(known, axis=1), columns=["pa", "pb", "pc"]).assign(x=x), np.array(
        list("abc")
    )[labels]


def test_several_classes_take_a_column_each_or_a_rule():
    rows, labels = three_classes(3000)
    model = fit(Prior(column={"c": "pc", "a": "pa", "b": "pb"}), rows, labels, positive=None)
    assert log_loss(labels, model.predict_proba(rows)) < log_loss(labels, rows[["pa", "pb", "pc"]]) - 0.05
    ruled = fit(
        Prior(rules=[Rule({"x": {"above": 9}}, {"b": 0.6})]), rows, labels, positive=None, **UNCALIBRATED
    )
    believed = softmax(ruled.base_margin(rows.assign(x=10))[0])
    assert believed[1] == pytest.approx(0.6)
    assert believed[0] / believed[2] == pytest.approx((labels == "a").sum() / (labels == "c").sum())


@pytest.mark.parametrize("classes", [2, 3])
def test_our_objective_grows_the_trees_that_base_margin_does(monkeypatch, classes):
    rows, labels = three_classes(800)
    prior = Prior(margin={"a": "pa", "b": "pb", "c": "pc"} if classes == 3 else "pa")
    found = []
    for forgets in (False, True):
        monkeypatch.setattr(margins, "_FROM_3_5", forgets)
        model = PriorClassifier(
            prior=prior, **QUICK, **UNCALIBRATED, xgb_params={"subsample": 1, "colsample_bynode": 1}
        )
        model.fit(rows, labels if classes == 3 else labels == "a", sample_weight=1 + np.arange(800) % 3)
        found.append(model.predict_proba(rows))
    assert np.abs(found[0] - found[1]).mean() < (1e-4 if classes == 2 else 0.02)


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("no", "Yes"), ("0.0", "1.0")])
def test_a_plainly_positive_class_need_not_be_named(labels):
    model = fit(Prior(column="last_year"), target=np.array(labels)[(y == "bad").to_numpy(int)], positive=None)
    assert model.inspect()["positive"] == labels[1]
    assert model.inspect()["prior"]["slope"] > 0.5


@pytest.mark.parametrize(
    "prior",
    [
        Prior(column="last_year"),
        Prior(margin="last_year"),
        Prior(negative_rate=0.5),
        Prior(rules=[Rule({"area": "NA"}, 0.9)]),
    ],
)
def test_the_positive_class_is_never_guessed(prior):
    with pytest.raises(InputError, match="Set positive"):
        fit(prior, positive=None)


@pytest.mark.parametrize(
    ("prior", "value", "message"),
    [
        (
            Prior(column="last_year"),
            1.7,
            r'row 5: prior column "last_year" is 1\.7, but a probability lies between 0 and 1',
        ),
        (Prior(margin="last_year"), np.nan, r'row 5: prior margin "last_year" is missing \(NaN\)'),
        (Prior(margin="last_year"), np.inf, 'prior margin "last_year" is inf'),
    ],
)
def test_a_bad_prior_value_is_an_error_in_training_and_in_scoring(prior, value, message):
    spoilt = X.assign(last_year=X.last_year.mask(X.index == 4, value))
    with pytest.raises(InputError, match=message):
        fit(prior, spoilt)
    with pytest.raises(InputError, match=message):
        fit(prior).predict_proba(spoilt)
    with pytest.raises(InputError, match='missing the column "last_year"'):
        fit(prior).predict_proba(X.drop(columns="last_year"))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (Prior(rules=[Rule({"aera": "NA"}, 0.5)]), 'which a prior rule tests. Did you mean "area"'),
        (Prior(rules=[Rule({"age": {"under": 3}}, 0.5)]), 'unknown bound "under"'),
        (Prior(rules=[Rule({"age": 30}, {"ugly": 0.5})]), 'Unknown class "ugly"'),
        (Prior(rules=[Rule({"age": 30}, {"bad": 0.7, "good": 0.7})]), "add up to 1.4"),
        (Prior(rules=[Rule({"age": 30}, 0.5, strength=-1)]), "strength -1"),
        (Prior(column="last_year", margin="age"), "cannot have both column and margin"),
        (Prior(exposure="age"), "needs a log-link task"),
        (Prior(negative_rate=0), "a share lies above 0"),
    ],
)
def test_a_prior_that_makes_no_sense_is_explained(prior, message):
    with pytest.raises(InputError, match=message):
        fit(prior)


def test_early_stopping_watches_the_loss_with_the_prior_in_it():
    """The trees must undo the margin here, which looks like harm to a watcher that leaves it out."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    rows, target = pd.DataFrame({"x": x, "margin": 2 * x}), rng.random(3000) < 0.5
    model = fit(Prior(margin="margin"), rows, target, positive=None, n_estimators=200, calibration="none")
    assert log_loss(target, model.predict_proba(rows)) < 0.72

"""The verdicts' error rates, in seeded simulation."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from loans import QUICK
from scipy.optimize import brentq
from scipy.special import expit, logit, softmax

from gpuprior import PriorClassifier, PriorRegressor
from gpuprior.evaluate import metrics, sums, verdicts
from gpuprior.method.rows import LabelledRows


def model_for(task, classes=2):
    X = np.random.default_rng(0).random((60, 1))
    options = QUICK | {"n_estimators": 1, "calibration": "none", "early_stopping": False}
    if task == "classification":
        return PriorClassifier(**options).fit(X, np.arange(60) % classes).model_
    return PriorRegressor(task=task, **options).fit(X, np.random.default_rng(1).exponential(1, 60)).model_


BINARY = model_for("classification")


def tally(model, response, target, weight=None, base=None):
    rows = LabelledRows.of(
        np.empty((0, len(target))), target.astype(float), np.ones(len(target)) if weight is None else weight
    )
    base = response.mean(axis=1, keepdims=True) + 0 * response if base is None else base
    return sums.of(model, rows, {"base rate": base, "model": response}, sums.SEGMENT)


def both(p):
    return np.stack([1 - p, p])


def scores(rate, events, spread=1.0, kinds=300):
    """So that a rate of 0.01% needs no five million rows: probabilities, and the rows that have each."""
    margin = spread * np.random.default_rng(0).normal(size=kinds)
    return expit(margin + brentq(lambda own: expit(margin + own).mean() - rate, -30, 30)), round(
        events / rate / kinds
    ) or 1


def drawn(rng, said, truth, rows):
    """The sums of `rows` rows at each probability. Equal rows add up as weights do, but for the squares."""
    events = rng.binomial(rows, truth)
    counts = np.concatenate([rows - events, events]).astype(float)
    response, target = both(np.tile(said, 2)), np.repeat([0, 1], len(said))
    first, second = (tally(BINARY, response, target, weight) for weight in (counts, np.sqrt(counts)))
    for name in ("observed", "expected", "residuals"):
        first[name][1:] = second[name][1:]
    first["curve after"][3:5] = second["curve after"][3:5]
    return first | {"weighed": counts.sum(), "weight squares": counts.sum()}


def outcomes(rate, events, distort=lambda p: p, runs=200):
    rng, (truth, rows) = np.random.default_rng(1), scores(rate, events)
    return Counter(
        verdicts.calibration(drawn(rng, distort(truth), truth, rows), BINARY)["good"] for _ in range(runs)
    )


@pytest.mark.parametrize("rate", [0.5, 0.05, 0.005, 0.0001])
def test_true_probabilities_seldom_fail_and_pass_only_on_enough_events(rate):
    found = {events: outcomes(rate, events, runs=150) for events in (3, 30, 500) if events >= 300 * rate / 2}
    assert sum(own[False] for own in found.values()) < 0.02 * 150 * len(found)
    assert found[500][True] > 0.9 * 150
    assert not any(own[True] for events, own in found.items() if events < 100)


def with_slope(slope):
    """Probabilities on which the truth has that slope, and which have the right total."""

    def distort(p):
        return expit(
            logit(p) / slope + brentq(lambda own: expit(logit(p) / slope + own).mean() - p.mean(), -30, 30)
        )

    return distort


def with_total(factor):
    return lambda p: expit(
        logit(p) + brentq(lambda own: expit(logit(p) + own).mean() - factor * p.mean(), -9, 9)
    )


@pytest.mark.parametrize("rate", [0.5, 0.005, 0.0001])
@pytest.mark.parametrize(
    "distort",
    [with_slope(0.6), with_slope(1.6), with_total(1.3), with_total(0.7)],
    ids=["0.6", "1.6", "+30%", "-30%"],
)
def test_a_wrong_slope_or_total_is_caught_on_500_events(rate, distort):
    assert outcomes(rate, 500, distort, runs=60)[False] >= 0.95 * 60


def test_a_small_error_passes_however_sure_it_is():
    assert outcomes(0.05, 10**6, with_total(1.04), runs=3) == {True: 3}


@pytest.mark.parametrize(("events", "good"), [(8, False), (0, None), (1, None)])
def test_a_few_events_where_a_fifth_of_one_was_expected(events, good):
    found = tally(BINARY, both(np.full(2000, 1e-4)), np.arange(2000) < events)
    assert verdicts.calibration(found, BINARY)["good"] is good
    assert verdicts.skill(found, BINARY)["good"] is None


@pytest.mark.parametrize("task", ["weighted", "classes", "regression", "count", "gamma", "tweedie"])
def test_the_truth_seldom_fails_and_a_wrong_total_does_in_any_task(task):
    model = (
        BINARY
        if task == "weighted"
        else model_for("classification", 4)
        if task == "classes"
        else model_for(task)
    )
    rng, found = np.random.default_rng(0), {1: Counter(), 1.6: Counter()}
    for _ in range(100):
        signal, weight = rng.normal(size=6000), rng.lognormal(0, 1.2, 6000) if task == "weighted" else None
        mean, chances = (
            np.exp(0.6 * signal - 2),
            softmax(np.outer(range(4), signal / 2) - np.arange(4)[:, None], axis=0),
        )
        target = {
            "weighted": lambda: rng.random(6000) < expit(signal - 2),  # noqa: B023
            "classes": lambda: (np.log(chances) + rng.gumbel(size=chances.shape)).argmax(axis=0),  # noqa: B023
            "regression": lambda: mean + rng.normal(0, 0.2, 6000),  # noqa: B023
            "count": lambda: rng.poisson(mean),  # noqa: B023
            "gamma": lambda: rng.gamma(0.5, 2 * mean),  # noqa: B023
            "tweedie": lambda: rng.poisson(mean) * rng.lognormal(-0.5, 1, 6000),  # noqa: B023
        }[task]()
        for factor, counted in found.items():
            response = mean[None] * factor
            if task in ("weighted", "classes"):
                response = (both(expit(signal - 2)) if task == "weighted" else chances).copy()
                response[1] *= factor**1.5
                response /= response.sum(axis=0)
            judged = (
                replace(model, loss=replace(model.loss, dispersion=target.var()))
                if task == "regression"
                else model
            )
            counted[verdicts.calibration(tally(model, response, target, weight), judged)["good"]] += 1
    assert (found[1][False] <= 2, found[1.6][False] >= 90) == (True, True), found


@pytest.mark.parametrize(
    ("rows", "spread", "good"), [(400_000, 0.02, False), (4000, 1.0, True), (200, 0.2, None)]
)
def test_skill_must_be_real_and_large_enough_to_matter(rows, spread, good):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-1, spread, rows))
    assert verdicts.skill(tally(BINARY, both(p), rng.random(rows) < p), BINARY)["good"] is good


def test_intervals_cover_the_populations_value_about_95_times_in_100():
    rng = np.random.default_rng(0)

    def measured(rows):
        p, weight = expit(rng.normal(-1.5, 1, rows)), rng.uniform(0.2, 2, rows)
        return metrics.finish(tally(BINARY, both(p), rng.random(rows) < p, weight) | {"rows": rows}, BINARY)

    truth, runs = measured(1_000_000), [measured(1500)["intervals"] for _ in range(200)]
    covered = {key: np.mean([own[key][0] <= truth[key] <= own[key][1] for own in runs]) for key in runs[0]}
    assert len(covered) == 7
    assert all(0.89 < share <= 0.995 for share in covered.values()), covered

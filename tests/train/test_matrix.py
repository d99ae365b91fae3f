"""Every pair of training's features together, on rows whose truth is known.

The rows are like real ones: events are sparse, amounts are skewed, and many exposures are short.
"""

import random
from contextlib import nullcontext
from itertools import combinations, product
from typing import NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax, xlogy
from sklearn.metrics import mean_tweedie_deviance

import gpuprior
from gpuprior import Prior, PriorClassifier, PriorRegressor, Rule
from gpuprior.runtime.cluster import connect

POWERS = {"regression": 0, "count": 1, "tweedie": 1.5, "gamma": 2}
NEGATIVE_RATE = 0.1
LEVELS = {
    "task": ["binary", "classes", *POWERS],
    "prior": ["none", "column", "margin", "rules", "exposure", "negative_rate"],
    "weights": ["none", "mild", "heavy", "copies"],
    "calibration": ["leaves", "none", "again"],
    "folds": [1, 3],
    "validation": [False, True],
    "cluster": [False, True],
}


class Cell(NamedTuple):
    task: str
    prior: str
    weights: str  # "copies" has each row three times, as a weight in all but name
    calibration: str  # "again" is `calibrate`, on later rows of the whole population
    folds: int
    validation: bool
    cluster: bool

    def __str__(self):
        return "-".join(
            own
            for key, value in self._asdict().items()
            if (own := key if value is True else str(value or ""))
        )

    @property
    def possible(self):
        needs = {"exposure": ("count", "tweedie", "gamma"), "negative_rate": ("binary",)}
        return self.task in needs.get(self.prior, LEVELS["task"])

    @property
    def pairs(self):
        return set(combinations(enumerate(self), 2))


EVERY = [cell for cell in map(Cell._make, product(*LEVELS.values())) if cell.possible]


def covering_every_pair():
    """Greedily, from the combinations in which faults have been found."""
    chosen = [
        Cell("tweedie", "exposure", "none", "leaves", 3, False, False),
        Cell("binary", "none", "copies", "leaves", 3, False, False),
        Cell("binary", "none", "heavy", "leaves", 3, False, False),
        Cell("binary", "negative_rate", "none", "again", 3, False, False),
    ]
    pairs = {cell: cell.pairs for cell in random.Random(0).sample(EVERY, len(EVERY))}
    wanted = set().union(*pairs.values()) - set().union(*(cell.pairs for cell in chosen))
    while wanted:
        chosen.append(max(pairs, key=lambda cell: len(pairs[cell] & wanted)))
        wanted -= pairs[chosen[-1]]
    return chosen


def population(cell, rows, seed):
    """X, y, and the true response, rows by outputs."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["a", "b", "noise", "known"])
    X["amount"], X["area"] = (
        rng.lognormal(0, 1.5, rows),
        rng.choice(list("wxyz"), rows, p=[0.6, 0.25, 0.1, 0.05]),
    )
    X["years"] = rng.beta(0.6, 0.9, rows).clip(0.003) if cell.prior == "exposure" else 1.0
    known = 0.5 * X.known.to_numpy() * (cell.prior in ("column", "margin"))
    signal = known + (0.6 * X.a + 0.4 * (X.b > 0.5) + 0.3 * (X.area == "x")).to_numpy()
    if cell.task == "classes":
        margins, believed = (np.column_stack([0 * own, own - 1.5, -own - 3]) for own in (signal, known))
        truth, y = softmax(margins, axis=1), (margins + rng.gumbel(size=margins.shape)).argmax(axis=1)
        X[["margin0", "margin1", "margin2"]], X[["column0", "column1", "column2"]] = (
            believed,
            softmax(believed, axis=1),
        )
        return X.drop(columns="known"), y, truth
    start = {"binary": -2.8, "regression": 10, "count": -1.8, "tweedie": 5.5, "gamma": 7}[cell.task]
    inverse = {"binary": expit, "regression": np.array}.get(cell.task, np.exp)
    X["margin"], X["column"], mean = (
        start + known,
        inverse(start + known),
        inverse(start + signal) * X.years.to_numpy(),
    )
    y = {
        "binary": lambda: (rng.random(rows) < mean).astype(int),
        "regression": lambda: mean + rng.exponential(1, rows) - 1,
        "count": lambda: rng.poisson(mean),
        "tweedie": lambda: rng.gamma(rng.poisson(mean / 1500) * 1.5, 1000),
        "gamma": lambda: rng.gamma(0.5 + X.years, mean / (0.5 + X.years)),
    }[cell.task]()
    return (
        X.drop(columns="known"),
        y,
        np.column_stack([1 - mean, mean]) if cell.task == "binary" else mean[:, None],
    )


def arguments(cell, rows, seed, *, as_trained):
    """X, y and the weights, as a user would pass them."""
    sampled = as_trained and cell.prior == "negative_rate"
    (X, y, _), rng = population(cell, rows * (4 if sampled else 1), seed), np.random.default_rng(seed + 100)
    table = X.assign(
        y=y, weight=np.exp({"mild": 0.7, "heavy": 2.5}.get(cell.weights, 0) * rng.normal(size=len(y)))
    )
    table = table[(y == 1) | (rng.random(len(y)) < NEGATIVE_RATE)] if sampled else table
    table = pd.concat([table] * (3 if cell.weights == "copies" else 1), ignore_index=True)
    table = dd.from_pandas(table, 3) if cell.cluster else table
    return table[list(X)], table.y, table.weight if cell.weights in ("mild", "heavy") else None


def estimator(cell):
    classes = cell.task == "classes"
    value = {
        "binary": 0.1,
        "classes": {1: 0.2},
        "regression": 10,
        "count": 0.2,
        "tweedie": 300,
        "gamma": 1000,
    }[cell.task]
    prior = {
        "none": None,
        "column": Prior(column={k: f"column{k}" for k in range(3)} if classes else "column"),
        "margin": Prior(margin={k: f"margin{k}" for k in range(3)} if classes else "margin"),
        "rules": Prior(rules=[Rule({"area": ["x", "z"]}, value)]),
        "exposure": Prior(exposure="years"),
        "negative_rate": Prior(negative_rate=NEGATIVE_RATE),
    }[cell.prior]
    options = {
        "prior": prior,
        "features": ["a", "b", "noise", "amount", "area"],
        "calibration": "none" if cell.calibration == "none" else "leaves",
        "folds": cell.folds,
        "learning_rate": 0.15,
        "n_estimators": 60,
        "device": "cpu",
    }
    return PriorRegressor(task=cell.task, **options) if cell.task in POWERS else PriorClassifier(**options)


def response_of(model, X):
    return model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)[:, None]


def regret(cell, truth, response, weight):
    """The loss beyond that of the truth, free of the noise in any one draw of y."""
    if cell.task in POWERS:
        return mean_tweedie_deviance(
            truth[:, 0], response[:, 0], sample_weight=weight, power=POWERS[cell.task]
        )
    return xlogy(truth, truth / response).sum(axis=1).mean()


@pytest.fixture(scope="module")
def client():
    with connect("local", 2, 60) as cluster:
        yield cluster.client


CELLS = covering_every_pair()


def test_the_cells_cover_every_pair():
    assert set().union(*(cell.pairs for cell in CELLS)) == set().union(*(cell.pairs for cell in EVERY))


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[pytest.mark.xdist_group("matrix")] * cell.cluster) for cell in CELLS],
    ids=str,
)
def test_the_model_is_sound(cell, request, tmp_path):
    with request.getfixturevalue("client").as_current() if cell.cluster else nullcontext():
        validation = arguments(cell, 6000, 1, as_trained=True) if cell.validation else None
        unclear = (
            cell.prior == "negative_rate" and cell.weights == "heavy"
        )  # too few effective rows to infer from
        said = {"validation_sampled": True} if unclear else {}
        model = estimator(cell).fit(*arguments(cell, 8000, 0, as_trained=True), validation=validation, **said)
        if cell.calibration == "again":
            model.calibrate(
                *arguments(cell, 8000, 2, as_trained=False), **{"sampled": False} if unclear else {}
            )
    X, y, truth = population(cell, 60_000, 3)
    found, margin = response_of(model, X), model.base_margin(X).reshape(len(X), -1)
    two = np.column_stack([0 * margin, margin]) if cell.task == "binary" else margin
    prior = (
        softmax(two, axis=1) if cell.task not in POWERS else np.exp(margin) if POWERS[cell.task] else margin
    )
    # Heavy weights leave a few dozen effective rows, and one fold holds out only a fifth of them.
    slack = 4 if cell.weights == "heavy" else 1

    weight, fresh = X.years ** (POWERS.get(cell.task, 1) - 1), model.evaluate(X, y)
    loss = fresh.get("log_loss") or fresh["deviance"]
    before = regret(cell, truth, prior, weight)
    assert regret(cell, truth, found, weight) < (before + 0.03 * loss if slack > 1 else 0.9 * before)
    if (cell.weights, cell.calibration, cell.validation) == ("heavy", "leaves", False):
        local = cell._replace(calibration="none", cluster=False)
        plain = response_of(estimator(local).fit(*arguments(local, 8000, 0, as_trained=True)), X)
        assert regret(cell, truth, found, weight) < 1.1 * regret(cell, truth, plain, weight)
    # Only calibration sets the totals. Without it, XGBoost 3.5 gives a rare class too little.
    off = 0.15 * slack * (2 if (cell.task, cell.calibration) == ("classes", "none") else 1)
    if cell.weights == "heavy" and cell.task in POWERS:  # one row can take their own mean further off
        _, seen, heavy = arguments(cell._replace(cluster=False), 8000, 0, as_trained=True)
        off = max(off, 1.1 * abs(np.average(seen, weights=heavy) / truth.mean() - 1))
    assert found.sum(axis=0) == pytest.approx(truth.sum(axis=0), rel=off)

    told = model.inspect()
    claim = list(
        (told.get("recalibrations") or [{"held_out": told["held_out_loss"]}])[-1]["held_out"].values()
    )[-1]
    assert claim == pytest.approx(loss, rel=0.15 * slack)

    model.save(tmp_path / "model")
    np.testing.assert_array_equal(response_of(gpuprior.load(tmp_path / "model", device="cpu"), X), found)

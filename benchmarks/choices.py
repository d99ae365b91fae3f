"""What each choice in the method is worth: test loss with it and without it."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import log_loss

from benchmarks import models
from gpuprior import LeafCalibratedClassifier, Prior, PriorClassifier, PriorRegressor, Rule
from gpuprior.method.losses import Loss
from gpuprior.method.variants import Variants


def compared(choice, data, X, y, rows, splits, ours, other):
    """`ours` and `other` each take the training rows and the test rows, and give a loss."""
    losses = []
    for seed in range(splits):
        train, test = np.split(np.random.default_rng(seed).permutation(len(X))[: rows + 50_000], [rows])
        losses.append([loss(X.iloc[train], y[train], X.iloc[test], y[test]) for loss in (ours, other)])
    mine, theirs = np.array(losses).T
    change = 100 * (mine / theirs - 1)
    summary = f"{change.mean():+.2f}% ± {change.std(ddof=1) / splits**0.5:.2f}"
    return {
        "choice": choice,
        "data": data,
        "rows": f"{rows:,}",
        "splits": splits,
        "change in test loss": summary,
    }


def loss_of(model):
    def loss(X, y, new, new_y):
        model.fit(X, y)
        if isinstance(model, PriorRegressor):
            return model.evaluate(new, new_y)["deviance"]
        return log_loss(new_y, model.predict_proba(new))

    return loss


def ruled(value, strength):
    return loss_of(PriorClassifier(prior=Prior(rules=[Rule({"poutcome": "success"}, value, strength)])))


def unsmoothed(*data):
    dense = Loss.dense
    with mock.patch.object(Loss, "dense", lambda loss, target, counts=None: dense(loss, target)):
        return loss_of(PriorClassifier())(*data)


def with_noise_tables(count):
    """An over-fit forest whose test rows are dealt among that many tables of noise."""

    def loss(X, y, new, new_y):
        model = PriorClassifier(
            n_estimators=200, learning_rate=0.3, early_stopping=False, calibration="none"
        ).fit(X, y)
        p = np.empty((len(new), 2))
        for table in range(count):
            model.model_ = replace(model.model_, variants=Variants.draw(10, 0.2, X.shape[1], y.sum() + table))
            p[table::count] = model.predict_proba(new[table::count])
        return log_loss(new_y, p)

    return loss


def table(setup):
    bank, default = ("bank_marketing", *models.public(setup, "bank_marketing")), loss_of(PriorClassifier())
    coded = bank[0], pd.get_dummies(bank[1]), bank[2]
    X, y = models.synthetic(np, 350_000, 12, seed=0)
    synthetic, wage = (
        ("synthetic", pd.DataFrame(X), y),
        pd.read_csv(Path(__file__).parents[1] / "jobs/data/wage.csv.gz"),
    )
    wage = "wage", wage.drop(columns=["wage", "logwage"]), wage.wage.to_numpy()
    trees, few = (
        ExtraTreesClassifier(100, max_depth=8, random_state=0),
        {"n_estimators": 15, "early_stopping": False},
    )
    folds = [loss_of(PriorClassifier(folds=count, learning_rate=0.1)) for count in (5, 1)]
    trials = [
        (
            "A right rule, blended at strength 20 rather than fixed",
            *bank,
            500,
            10,
            ruled(0.65, 20),
            ruled(0.65, np.inf),
        ),
        ("A wrong rule, likewise", *bank, 500, 10, ruled(0.05, 20), ruled(0.05, np.inf)),
        ("Smoothed targets", *bank, 200, 10, default, unsmoothed),
        ("Smoothed targets", *bank, 5000, 5, default, unsmoothed),
        *(("Five folds rather than one", *synthetic, rows, 2, *folds) for rows in (10_000, 100_000, 300_000)),
        *(("Five folds rather than one", *bank, rows, 5, *folds) for rows in (1000, 30_000)),
        ("Calibration", *bank, 5000, 5, default, loss_of(PriorClassifier(calibration="none"))),
        (
            "Calibration, regression",
            *wage,
            2000,
            10,
            loss_of(PriorRegressor()),
            loss_of(PriorRegressor(calibration="none")),
        ),
        (
            "The same with only 15 rounds",
            *wage,
            2000,
            10,
            loss_of(PriorRegressor(**few)),
            loss_of(PriorRegressor(**few, calibration="none")),
        ),
        (
            "Calibration, ExtraTrees of depth 8",
            *coded,
            5000,
            3,
            loss_of(LeafCalibratedClassifier(trees)),
            loss_of(trees),
        ),
        ("One table of noise rather than 100", *bank, 2000, 8, with_noise_tables(1), with_noise_tables(100)),
    ]
    return pd.DataFrame([compared(*trial) for trial in trials])

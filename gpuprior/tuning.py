"""Tuning: a grid of settings, each judged on the rows that its resamples left out."""

import logging
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gpuprior import preparation, training
from gpuprior.errors import InputError
from gpuprior.stages import folds
from gpuprior.stages.folds import Bootstrap, Fold, Split
from gpuprior.stages.rows import Rows
from gpuprior.stages.settings import Settings, Tuning
from gpuprior.training import Prepared, Trained

log = logging.getLogger(__name__)

TUNABLE = ("n_estimators", "max_depth", "learning_rate")


def tune(data: Prepared, settings: Settings, tuning: Tuning) -> Trained:
    """Resample the grid, then train its best cell on all the rows."""
    table = resample(data, settings, tuning)
    best = next(row for row in table if row["best"])
    trained = training.train(data, settings.changed(best["settings"], "tune.grid"))
    history = replace(trained.model.history, tuning=tuple(table))
    return replace(trained, model=replace(trained.model, history=history))


def resample(data: Prepared, settings: Settings, tuning: Tuning) -> list[dict[str, Any]]:
    """Each cell's mean loss before calibration, and its standard error."""
    model, grid = data.model, dict(tuning.grid)
    for key in grid:
        if (key in Settings.model_fields and key not in TUNABLE) or "tweedie_variance_power" in key:
            raise InputError(
                f'tune.grid cannot vary "{key}". '
                f"It takes {', '.join(TUNABLE)} and XGBoost's tree parameters."
            )
    counts = [
        settings.changed({"n_estimators": count}, "tune.grid").rounds
        for count in grid.pop("n_estimators", [])
    ]
    cells = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    # The largest tree count is grown once, and the others are its prefixes.
    grown = {"n_estimators": max(counts), "early_stopping": False} if counts else {}
    boostings = [training.boosting_for(data, settings.changed(cell | grown, "tune.grid")) for cell in cells]

    bootstrap = tuning.resampling == "bootstrap"
    repeats = tuning.repeats or (25 if bootstrap else training.FOLDS)
    rows = preparation.in_folds(data.rows, model, data.roles, repeats, settings.random_state)
    rows = training.with_features(rows, model)
    splits = folds.usable(
        rows, [Bootstrap(number) if bootstrap else Fold(number) for number in range(repeats)]
    )
    if len(splits) < 2:
        raise InputError("There are too few rows or groups to resample.")
    log.info("Tuning %d cells on %d resamples.", len(cells) * max(1, len(counts)), len(splits))
    metric = {"classification": "log_loss", "regression": "rmse"}.get(model.loss.task, "deviance")

    def judge(task: tuple[Any, Split]) -> np.ndarray:
        boosting, split = task
        fitted = replace(training.grow(model, rows, split, boosting).model, densities=())
        per_round = fitted.forest.trees // boosting.rounds
        prefixes = [replace(fitted, forest=fitted.forest.prefix(count * per_round)) for count in counts] or [
            fitted
        ]

        def losses(own: Rows) -> tuple[np.ndarray, float]:
            held = split.held_out(own)
            by_row = (
                model.loss.of_rows(prefix.respond(held, variants=False), held.target) for prefix in prefixes
            )
            return np.array([float((each * held.weight).sum()) for each in by_row]), float(held.weight.sum())

        total, weight = rows.sum(losses)
        return np.sqrt(total / weight) if metric == "rmse" else total / weight

    found = np.array(boostings[0].side_by_side(rows, judge, list(product(boostings, splits))))
    found = found.reshape(len(cells), len(splits), -1).swapaxes(1, 2).reshape(-1, len(splits))
    means, errors = found.mean(axis=1), found.std(axis=1, ddof=1) / np.sqrt(len(splits))
    tried = [cell | size for cell in cells for size in [{"n_estimators": count} for count in counts] or [{}]]
    return [
        {
            "settings": cell,
            "metric": metric,
            "mean": float(means[at]),
            "standard_error": float(errors[at]),
            "best": at == int(means.argmin()),
        }
        for at, cell in enumerate(tried)
    ]

"""Tuning: a grid of settings, each judged on the validation rows or on what its resamples left out."""

import logging
import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from gpuprior.errors import MOST_GRID_CELLS, InputError
from gpuprior.method.rows import FoldedRows
from gpuprior.train import folds, members
from gpuprior.train.boosting import Boosting
from gpuprior.train.folds import Bootstrap, Fold, Split
from gpuprior.train.members import Folded, Trained
from gpuprior.train.preparation import Prepared
from gpuprior.train.settings import Settings, Tuning
from gpuprior.train.stopping import reweighs

log = logging.getLogger(__name__)

TUNABLE = ("n_estimators", "max_depth", "learning_rate")


def tune(data: Prepared, settings: Settings, tuning: Tuning) -> Trained:
    """Resample the grid, then train its best cell on all the rows."""
    table = resample(data, settings, tuning)
    best = next(row for row in table if row["best"])
    trained = members.train(data, settings.changed(best["settings"], "tune.grid"))
    history = replace(trained.model.history, tuning=tuple(table))
    return replace(trained, model=replace(trained.model, history=history))


def _check(grid: dict[str, list[Any]]) -> None:
    for key in grid:
        if (key in Settings.model_fields and key not in TUNABLE) or "tweedie_variance_power" in key:
            raise InputError(
                f'tune.grid cannot vary "{key}". '
                f"It takes {', '.join(TUNABLE)} and XGBoost's tree parameters."
            )
    if (cells := math.prod(map(len, grid.values()))) > MOST_GRID_CELLS:
        raise InputError(f"tune.grid has {cells:,} cells. The limit is {MOST_GRID_CELLS:,}.")


def _resamples(data: Prepared, tuning: Tuning, seed: int) -> tuple[Folded, list[Split]]:
    bootstrap = tuning.resampling == "bootstrap"
    repeats = tuning.repeats or (25 if bootstrap else members.FOLDS)
    rows = members.with_features(members.in_folds(data, repeats, seed), data.model)
    if data.validation:
        return rows, [Fold(0)]
    splits = folds.usable(
        rows, [Bootstrap(number) if bootstrap else Fold(number) for number in range(repeats)]
    )
    if len(splits) < 2:
        raise InputError("There are too few rows or groups to resample.")
    return rows, splits


def resample(data: Prepared, settings: Settings, tuning: Tuning) -> list[dict[str, Any]]:
    """Each cell's mean loss before calibration, and its standard error."""
    model, grid = data.model, dict(tuning.grid)
    _check(grid)
    counts = [
        settings.changed({"n_estimators": count}, "tune.grid").rounds
        for count in grid.pop("n_estimators", [])
    ]
    cells = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    fixed = {"early_stopping": False} if counts else {}

    def boosting(cell: dict[str, Any]) -> Boosting:
        return members.boosting_for(data, settings.changed(cell | fixed, "tune.grid"))

    # The largest tree count is grown once, and the others are its prefixes, where trees stay as they were.
    boostings = [boosting(cell | ({"n_estimators": max(counts)} if counts else {})) for cell in cells]
    if counts and any(reweighs(own.params) for own in boostings):
        cells, counts = [cell | {"n_estimators": count} for cell in cells for count in counts], []
        boostings = list(map(boosting, cells))
    rows, splits = _resamples(data, tuning, settings.random_state)
    where = "the validation rows" if data.validation else f"{len(splits)} resamples"
    log.info("Tuning %d cells on %s.", len(cells) * max(1, len(counts)), where)
    metric = {"classification": "log_loss", "regression": "rmse"}.get(model.loss.task, "deviance")

    def judge(task: tuple[Boosting, Split]) -> np.ndarray:
        """For each prefix, its mean loss and the standard error of that over the rows."""
        boosting, split = task
        fitted = replace(members.grow(model, rows, split, boosting).model, densities=())
        per_round = fitted.forest.trees // boosting.rounds
        forests = [fitted.forest.prefix(count * per_round) for count in counts] or [fitted.forest]

        def moments(own: FoldedRows) -> np.ndarray:
            held = split.held_out(own)
            losses = (
                model.loss.of_rows(replace(fitted, forest=each).respond(held), held.target)
                for each in forests
            )
            terms = ((1, 0), (1, 1), (2, 0), (2, 1), (2, 2))
            return np.array([[float((held.weight**a * each**b).sum()) for a, b in terms] for each in losses])

        weight, total, squared, crossed, squares = rows.sum(moments).T
        mean = total / weight
        error = np.sqrt((squares - 2 * mean * crossed + mean**2 * squared).clip(0)) / weight
        return np.stack(
            [np.sqrt(mean), error / (2 * np.sqrt(mean)).clip(1e-300)] if metric == "rmse" else [mean, error],
            1,
        )

    found = np.array(boostings[0].side_by_side(rows, judge, list(product(boostings, splits))))
    found = found.reshape(len(cells), len(splits), -1, 2).swapaxes(1, 2).reshape(-1, len(splits), 2)
    means = found[..., 0].mean(axis=1)
    errors = found[:, 0, 1] if len(splits) == 1 else found[..., 0].std(axis=1, ddof=1) / np.sqrt(len(splits))
    tried = [cell | size for cell in cells for size in [{"n_estimators": count} for count in counts] or [{}]]
    best = int(np.nan_to_num(means, nan=np.inf).argmin())
    return [
        {
            "settings": cell,
            "metric": metric,
            "mean": float(means[at]),
            "standard_error": float(errors[at]),
            "best": at == best,
        }
        for at, cell in enumerate(tried)
    ]

"""Labelled rows for a model with a `negative_rate`: a sample like its training rows, or the population."""

import logging
import math
from dataclasses import replace

import numpy as np

from gpuprior.errors import InputError
from gpuprior.method.priors import FittedPrior
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, histogram, to_host

log = logging.getLogger(__name__)


DRIFT = 3.0  # the factor by which the odds of an event might honestly have moved since training


def evidence(target: Array, weight: Array) -> np.ndarray:
    """For each of the two classes, the sum of its weights and of their squares."""
    return to_host(histogram(target.astype(np.int64), [weight, weight**2], 2))


def log_odds(sums: np.ndarray) -> tuple[float, float]:
    """Of the positive class, and its standard error. Each class gets half a row more."""
    row = sums[1].sum() / sums[0].sum() if sums.any() else 1.0
    weights, squares = sums[0] + row / 2, sums[1] + row**2 / 2
    return math.log(weights[1] / weights[0]), math.sqrt((squares / weights**2).sum())


def infer(sums: np.ndarray, prior: FittedPrior, source: str) -> bool:
    """Whether the rows are a sample, if their share of positives leaves no doubt."""
    (observed, error), population = log_odds(sums), prior.base[0]
    off = {
        False: abs(observed - population),
        True: abs(observed - population + math.log(prior.negative_rate)),
    }
    sampled = off[True] < off[False]
    if off[not sampled] < max(math.log(DRIFT) + 2 * error, 2 * off[sampled]):
        raise InputError(
            f"The model has negative_rate = {prior.negative_rate:g}, and the share of positives in {source} "
            "does not show whether those rows, too, kept only that share of the negatives. Say which: "
            "sampled= or validation_sampled= in Python, --sampled or --not-sampled on the command line, "
            "or data.test_sampled or data.validation_sampled in a job."
        )
    kept = "negative_rate of the negatives" if sampled else "all the negatives"
    log.warning("Going by their share of positives, the rows of %s kept %s.", source, kept)
    return sampled


def as_sample[R: LabelledRows](rows: R, prior: FittedPrior) -> R:
    """For fitting, in which each kept row counts once and the margin makes up for the others."""
    return replace(rows, sampling_offset=-math.log(prior.negative_rate))


def as_population[R: LabelledRows](rows: R) -> R:
    """For measuring, in which each kept negative stands for those that were dropped."""
    if not rows.sampling_offset:
        return rows
    weight = rows.weight * rows.xp.exp(rows.sampling_offset * (rows.target == 0))
    return replace(rows, sampling_offset=0.0, weight=weight)

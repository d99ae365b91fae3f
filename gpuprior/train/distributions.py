"""Recording what the training rows were like, for later rows to be compared with."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuprior.method import sampling
from gpuprior.method.drift import Distribution
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.model.watch import Watch
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import folds


def recorded(model: Model, parts: Partitions[LabelledRows]) -> Model:
    """A column that already has a distribution keeps it, but for the score, which has just changed."""
    sample, watch = folds.sample(parts), Watch(model)
    response = model.respond(replace(sample, sampling_offset=0.0))
    values = watch.values(sample, response)
    kept: dict[tuple[str, str], Distribution] = {
        (own.name, own.role): own for own in model.distributions if own.role != "score"
    }
    bins = [
        Distribution.binning(name, role, own, categories)
        for (name, role, categories), own in zip(watch.columns, values, strict=True)
    ]
    observed = Watch(replace(model, distributions=tuple(bins))).observe(sample, response, np.zeros(0))
    filled = (
        replace(own, shares=tuple((seen.counts / seen.counts.sum()).tolist()), rows=len(sample))
        for own, seen in zip(bins, observed.columns, strict=True)
    )
    population = sampling.as_population(sample)
    return replace(
        model,
        distributions=tuple(kept.get((own.name, own.role), own) for own in filled),
        mean_prior=model.mean_prior
        or (model.prior.mean(population, population.weight) if model.prior.needs else ()),
    )


def broken(model: Model, parts: Partitions[Any]) -> list[tuple[str, str]]:
    """The columns of later rows that have all but stopped carrying information, and how."""
    sample, watch = replace(folds.sample(parts), sampling_offset=0.0), Watch(model)
    return list(watch.broken(watch.observe(sample, model.respond(sample), np.zeros(0))))

"""From a dataset to encoded rows, and all of a model that comes before its prior and its trees."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa

from gpuprior.data import profile
from gpuprior.data.dataset import GROUP, WEIGHT, Dataset, Labelling, Tables
from gpuprior.data.profile import Profile
from gpuprior.data.schema import HUGE, Schema
from gpuprior.data.survey import learn_features
from gpuprior.data.table import Table, match_names, require
from gpuprior.data.target import Target, learn_classes
from gpuprior.errors import MOST_COLUMNS, InputError, nearest, quoted
from gpuprior.forest.nodes import Forest
from gpuprior.method import densities, priors, sampling
from gpuprior.method.losses import Loss
from gpuprior.method.rows import LabelledRows, gathered
from gpuprior.model import labelled
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, Device
from gpuprior.runtime.partitions import Partitions, merge
from gpuprior.runtime.tally import Tally
from gpuprior.train import directions, folds, parameters
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Settings

log = logging.getLogger(__name__)

MOST_COUNT = 1e4
Labelled = Partitions[LabelledRows]


@dataclass(frozen=True)
class Prepared:
    """Encoded rows, and the model that encodes them."""

    model: Model
    roles: Roles
    device: Device
    rows: Labelled
    validation: Labelled | None = None


def read(data: Dataset, columns: tuple[str, ...]) -> Tables:
    """These columns, which each file may spell in its own letter case."""

    def respelt(names: tuple[str, ...], source: str) -> tuple[str, ...]:
        names = match_names(names, columns)
        require(names, columns, source)
        return names

    return data.resident(respelt, columns)


def untrained(data: Dataset, roles: Roles, settings: Settings) -> tuple[Model, Tables]:
    """A model that can encode rows but has learnt nothing from their targets; and those rows."""
    names, labelling, task = match_names(data.names, roles.mentioned), roles.labelling, settings.task
    candidates, apart = roles.candidates(names, data.name), (labelling.target, WEIGHT, GROUP)
    tables = read(data, tuple(dict.fromkeys([*candidates, *roles.reserved, *roles.tested])))
    if not tables.sum(lambda own: sum(map(len, own))):
        raise InputError(f"{data.name} has no rows to train on (0 samples).")
    if roles.features is None and (
        reserved := [name for name in roles.reserved if name not in (*apart, *roles.include)]
    ):
        log.info("Left out of the features, as weight, group, prior or cost: %s.", quoted(reserved))
    if task != "classification" and roles.positive is not None:
        raise InputError(f'positive is for classification, but the task is "{task}".')
    target = Target(labelling.target)
    if task == "classification":
        target = learn_classes(tables, labelling.target, roles.positive)
    insisted = (
        candidates
        if roles.features is not None or not data.named
        else [*roles.densities, *roles.tested, *roles.include]
    )
    features = learn_features(
        tables, candidates, categorical=roles.categorical, insisted=insisted, source=data.name
    )
    if not features:
        raise InputError(f"{data.name} has no column left to learn from.")
    classes = len(target.classes)
    loss = Loss(task, classes if classes > 2 else 1, parameters.tweedie_power(settings))
    schema = Schema(features, tuple(name for name in names if name not in apart), data.named)
    forest = Forest.empty([feature.kind == "category" for feature in features], loss.outputs)
    prior = priors.resolve(roles.prior, schema, target, loss)
    model = Model(schema, target, loss, prior, forest, weight=labelling.weight).with_costs(
        roles.costs, roles.limits
    )
    return model.with_costs_among(lambda: names).with_reasons(roles.reasons), tables


def prepare(model: Model, tables: Tables, roles: Roles, device: Device) -> Prepared:
    """For growing trees."""
    rows, unseen = _encode(model, tables, roles.labelling, device)
    rows = rows.map(lambda own: sampling.as_sample(own, model.prior))
    base = priors.fit(model.prior.base_alone, rows.map(lambda own: own.featureless), model.loss)
    model = _with_profiles(replace(model, prior=replace(model.prior, base=base.base)), rows, unseen)
    directions.check(model, rows)
    return Prepared(
        _with_densities(_with_dispersion(model, rows), rows, roles.densities), roles, device, rows
    )


def for_calibration(model: Model, data: Dataset, roles: Roles, device: Device) -> Prepared:
    """An imported model learns its columns here. A trained one keeps what it knew."""
    model = labelled.named_after(model.with_costs_among(lambda: data.names), data)
    rows, unseen = _new_rows(model, data, device)
    model = model if model.profiles else _with_base_rate(_with_profiles(model, rows, unseen), rows)
    return Prepared(_with_dispersion(model, rows), roles, device, rows)


def _with_base_rate(model: Model, parts: Labelled) -> Model:
    """An imported model may start from any number. Its trees make up the difference."""
    prior = model.prior
    if prior.beliefs:
        return model
    base = priors.fit(prior.base_alone, parts.map(lambda own: own.featureless), model.loss).base
    forest = model.forest if prior.informs else model.forest.raised_by(np.subtract(prior.base, base))
    return replace(model, prior=replace(prior, base=base, base_known=True), forest=forest)


def with_validation(data: Prepared, validation: Dataset) -> Prepared:
    rows, _ = _new_rows(data.model, validation, data.device)
    return replace(data, validation=rows.map(lambda own: replace(own, matrix=own.matrix.clip(-HUGE, HUGE))))


def _new_rows(model: Model, data: Dataset, device: Device) -> tuple[Labelled, np.ndarray]:
    rows, unseen = _encode(model, data.resident(*labelled.columns_for(model, data)), data.labelling, device)
    if labelled.is_sample(model, data, labelled.columns_for(model, data)[0]):
        rows = rows.map(lambda own: sampling.as_sample(own, model.prior))
    return rows, unseen


def _encode(
    model: Model, tables: Tables, labelling: Labelling, device: Device
) -> tuple[Labelled, np.ndarray]:
    """Each partition's rows, and the unseen labels. Weights allow for exposure, and have a mean of 1.

    This uses the tables up, so that they and the rows are never both whole in memory.
    """

    def encoded(own: list[Table]) -> tuple[LabelledRows, np.ndarray, Tally]:
        counts = []

        def in_turn() -> Iterator[LabelledRows]:
            while own:
                found = labelled.encode(model, own.pop(0), labelling, device)
                pa.default_memory_pool().release_unused()
                counts.append((found.unseen, found.sizes))
                yield found.rows

        return gathered(in_turn(), sum(map(len, own))), *reduce(merge, counts)

    def weights(rows: LabelledRows) -> Array:
        return rows.weight * model.loss.precision(rows.log_exposure)

    parts = tables.map(encoded)
    sizes, weight, unseen, found = parts.sum(
        lambda own: ([len(own[0])], float(weights(own[0]).sum()), *own[1:])
    )
    labelled.check_sizes(found, model, labelling)
    if not sum(sizes):
        raise InputError("There are no rows to learn from, or their weights or exposures are all zero.")
    scale = sum(sizes) / weight
    return parts.only(sizes).map(lambda own: replace(own[0], weight=weights(own[0]) * scale)), unseen


def profiles(parts: Labelled, unseen: np.ndarray, fixed: Sequence[bool]) -> tuple[Profile, ...]:
    """Each feature's profile. Variants will leave the `fixed` ones alone."""
    return profile.profiles(
        parts.sum(lambda rows: profile.summarise(rows.matrix)), folds.sample(parts).matrix, unseen, fixed
    )


def _with_profiles(model: Model, parts: Labelled, unseen: np.ndarray) -> Model:
    values = (*model.prior.columns, *model.prior.margins, model.prior.exposure)
    fixed = [
        bool(label) or own.name in values
        for own, label in zip(model.schema.features, model.forest.categorical, strict=False)
    ]
    return replace(model, profiles=profiles(parts, unseen, fixed))


def _with_dispersion(model: Model, parts: Labelled) -> Model:
    """Measure the noise about the base rate."""
    loss = model.loss
    if loss.task == "classification":
        return model
    if loss.task == "count":  # Poisson's is 1, unless the counts are in some other unit
        total, events = parts.sum(
            lambda rows: (
                float((rows.weight * rows.target).sum()),
                float((rows.weight * (rows.target > 0)).sum()),
            )
        )
        typical = total / events if events else 1.0
        return replace(model, loss=replace(loss, dispersion=typical / min(max(typical, 1.0), MOST_COUNT)))
    base = priors.fit(model.prior.base_alone, parts.map(lambda rows: rows.featureless), loss)

    def pearson(rows: LabelledRows) -> tuple[float, int]:
        mean = loss.mean(base.margin(rows))
        return float((rows.weight * (rows.target - mean) ** 2 / mean**loss.power).sum()), len(rows)

    total, count = parts.sum(pearson)
    return replace(model, loss=replace(loss, dispersion=total / count or 1.0))


def _with_densities(model: Model, parts: Labelled, families: Mapping[str, str]) -> Model:
    if not families:
        return model
    classes, features, fitted = len(model.target.classes), model.schema.features, []
    if not classes:
        raise InputError("Densities are by class, so a regression task cannot have them.")
    numeric = {feature.name: at for at, feature in enumerate(features) if feature.kind != "category"}
    for name, family in families.items():
        if name not in numeric:
            raise InputError(
                f'A density needs a numeric feature, which "{name}" is not. {nearest(name, numeric)}'
            )
        fitted.append(
            densities.fit(parts, numeric[name], name, family, classes, features[numeric[name]].origin)
        )
    categorical = [*model.forest.categorical, *[False] * (classes * len(fitted))]
    if len(categorical) > MOST_COLUMNS:
        raise InputError(
            f"With their densities there are {len(categorical):,} features. The limit is {MOST_COLUMNS:,}."
        )
    return replace(model, densities=tuple(fitted), forest=Forest.empty(categorical, model.loss.outputs))

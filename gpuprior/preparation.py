"""From tables to encoded rows: what training, tuning, calibration and evaluation start with."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from gpuprior.data import profile, spelling
from gpuprior.data.profile import Profile
from gpuprior.data.schema import Schema
from gpuprior.data.survey import learn_features
from gpuprior.data.table import Table, require, spread
from gpuprior.data.target import Target, learn_classes
from gpuprior.errors import MOST_COLUMNS, InputError, nearest, quoted
from gpuprior.forest.nodes import Forest
from gpuprior.model import Model
from gpuprior.runtime.device import Array, Device, histogram, move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import densities, folds, priors
from gpuprior.stages.costs import Costs
from gpuprior.stages.losses import Loss, Task
from gpuprior.stages.priors import Prior
from gpuprior.stages.rows import Rows, concatenate

log = logging.getLogger(__name__)

Tables = Partitions[list[Table]]
# Python callers pass these apart from X. They join its table under names that it will not have.
TARGET, WEIGHT, GROUP = "(y)", "(sample_weight)", "(groups)"


@dataclass(frozen=True)
class Roles:
    """What each column of the training data is for."""

    target: str
    positive: Any = None
    weight: str | None = None
    group: str | None = None
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    prior: Prior | None = None
    costs: Costs | None = None
    densities: Mapping[str, str] = field(default_factory=dict)

    @property
    def labelling(self) -> list[str]:
        """The columns that only training and evaluation have."""
        return [name for name in (self.target, self.weight, self.group) if name is not None]

    @property
    def reserved(self) -> list[str]:
        own = [
            *(self.prior.value_columns() if self.prior else []),
            *(self.costs.columns() if self.costs else []),
        ]
        return list(dict.fromkeys([*self.labelling, *own]))

    @property
    def tested(self) -> list[str]:
        return [
            str(name)
            for rule in (self.prior.rules if self.prior else ())
            if isinstance(rule.when, Mapping)
            for name in rule.when
        ]

    @property
    def mentioned(self) -> list[str]:
        return [
            *self.reserved,
            *(self.features or ()),
            *self.drop,
            *self.categorical,
            *self.densities,
            *self.tested,
        ]

    def candidates(self, names: Sequence[str], source: str) -> list[str]:
        """The columns that may become features."""
        require(names, [self.target], source, ", which is the target")
        require(names, self.tested, source, ", which a prior rule tests")
        require(names, self.mentioned, source)
        if self.features is None:
            return [name for name in names if name not in self.reserved and name not in self.drop]
        if self.drop:
            raise InputError("Give either features or drop, not both.")
        if self.target in self.features:
            raise InputError(f'The target "{self.target}" cannot also be a feature.')
        return list(dict.fromkeys(self.features))


def sketch(
    tables: Tables, names: Sequence[str], roles: Roles, task: Task, power: float, source: str, named: bool
) -> Model:
    """A model that can encode rows, but has learnt nothing from their targets."""
    candidates, apart = roles.candidates(names, source), (roles.target, WEIGHT, GROUP)
    if not tables.sum(lambda own: sum(map(len, own))):
        raise InputError(f"{source} has no rows to train on (0 samples).")
    if roles.features is None and (reserved := [name for name in roles.reserved if name not in apart]):
        log.info("Left out of the features, as weight, group, prior or cost: %s.", quoted(reserved))
    if task != "classification" and roles.positive is not None:
        raise InputError(f'positive is for classification, but the task is "{task}".')
    target = (
        learn_classes(tables, roles.target, roles.positive)
        if task == "classification"
        else Target(roles.target)
    )
    insisted = candidates if roles.features is not None or not named else [*roles.densities, *roles.tested]
    features = learn_features(
        tables, candidates, categorical=roles.categorical, insisted=insisted, source=source
    )
    if not features:
        raise InputError(f"{source} has no column left to learn from.")
    classes = len(target.classes)
    loss = Loss(task, classes if classes > 2 else 1, power)
    schema = Schema(features, tuple(name for name in names if name not in apart), named)
    forest = Forest.empty([feature.kind == "category" for feature in features], loss.outputs)
    prior = priors.resolve(roles.prior, schema, target, loss)
    return Model(schema, target, loss, prior, forest, weight=roles.weight).with_costs(roles.costs)


def labelled(model: Model, table: Table, roles: Roles, device: Device) -> tuple[Rows, np.ndarray, int]:
    """Rows with their targets; the unseen labels; and how many rows have events but no exposure.

    Rows of no weight or no exposure are dropped, since they add nothing.
    """
    rows, unseen = model.encode(table, device, costs=True)
    xp, target = rows.xp, model.target.encode(table, roles.target)
    if model.loss.power and (bad := target <= 0 if model.loss.task == "gamma" else target < 0).any():
        allowed = "above 0" if model.loss.task == "gamma" else "from 0 up"
        table.refuse(bad, roles.target, "target", f'but the task "{model.loss.task}" needs values {allowed}.')
    weight = move(table.weights(roles.weight), device)
    key = move(group_keys(table, roles.group), device) if roles.group else None
    rows = replace(rows, target=move(target, device), weight=weight, key=key)
    exposed = rows.offset[0] > -np.inf if model.prior.exposure else xp.ones(len(table), bool)
    return (
        rows.where(exposed & (weight > 0)),
        unseen,
        int((~exposed & (rows.target > 0) & (weight > 0)).sum()),
    )


def refuse_unexposed(count: int, model: Model) -> None:
    if count:
        raise InputError(
            f"{count:,} row{'s have' if count > 1 else ' has'} events but zero exposure in column "
            f'"{model.prior.exposure}", '
            "which no rate can explain. Remove such rows, or give them an exposure."
        )


def group_keys(table: Table, name: str) -> Array:
    text, places = table.labels(name)
    if (bad := spread(spelling.nulls(text), places, True)).any():
        table.refuse(bad, name, "group", "but every row needs a group.")
    hashes = b"".join(
        blake2b(spelling.whole(label or "").encode(), digest_size=8).digest() for label in text.to_pylist()
    )
    return spread(np.frombuffer(hashes, "<u8"), places, 0)


def encode(model: Model, tables: Tables, roles: Roles, device: Device) -> tuple[Partitions[Rows], np.ndarray]:
    """Each partition's rows, with weights rescaled to a mean of 1, and the unseen labels."""

    def encoded(own: list[Table]) -> tuple[Rows, np.ndarray, int]:
        rows, unseen, unexposed = zip(*(labelled(model, table, roles, device) for table in own), strict=True)
        return concatenate(rows), np.sum(unseen, axis=0), sum(unexposed)

    parts = tables.map(encoded)
    sizes, weight, unseen, unexposed = parts.sum(
        lambda own: ([len(own[0])], float(own[0].weight.sum()), own[1], own[2])
    )
    refuse_unexposed(unexposed, model)
    if not sum(sizes):
        raise InputError("There are no rows to learn from, or their weights or exposures are all zero.")
    scale = sum(sizes) / weight
    return parts.only(sizes).map(lambda own: replace(own[0], weight=own[0].weight * scale)), unseen


def shifted(parts: Partitions[Rows], model: Model) -> Partitions[Rows]:
    """Mark rows as a sample that kept only some of the negatives."""
    shift = -math.log(model.prior.negative_rate)
    return parts.map(lambda rows: replace(rows, shift=shift)) if shift else parts


def profiles(parts: Partitions[Rows], unseen: np.ndarray, fixed: Sequence[bool]) -> tuple[Profile, ...]:
    """Each feature's profile. Variants will leave the `fixed` ones alone."""
    sizes = list(parts.results(len))
    share = profile.sample_share(sum(sizes), len(unseen))

    def summarise(rows: Rows, first: int) -> tuple[Any, ...]:
        return profile.summarise(
            rows.matrix, rows.xp.flatnonzero(folds.uniform(first + rows.xp.arange(len(rows)), 0) < share)
        )

    summary = parts.map(summarise, (np.cumsum(sizes) - sizes).tolist()).sum(lambda own: own)
    return profile.profiles(summary, unseen, sum(sizes), fixed)


def with_profiles(model: Model, parts: Partitions[Rows], unseen: np.ndarray) -> Model:
    values = (*model.prior.columns, *model.prior.margins, model.prior.exposure)
    fixed = [
        bool(label) or own.name in values
        for own, label in zip(model.schema.features, model.forest.categorical, strict=False)
    ]
    return replace(model, profiles=profiles(parts, unseen, fixed))


def with_dispersion(model: Model, parts: Partitions[Rows]) -> Model:
    """Measure the noise about the base rate. Counts and classes have theirs fixed."""
    loss = model.loss
    if loss.task in ("classification", "count"):
        return model
    base = priors.fit(model.prior.base_alone, parts.map(lambda rows: rows.featureless), loss)

    def pearson(rows: Rows) -> tuple[float, int]:
        mean = loss.mean(base.margin(rows))
        return float((rows.weight * (rows.target - mean) ** 2 / mean**loss.power).sum()), len(rows)

    total, count = parts.sum(pearson)
    return replace(model, loss=replace(loss, dispersion=total / count or 1.0))


def with_densities(model: Model, parts: Partitions[Rows], families: Mapping[str, str]) -> Model:
    if not families:
        return model
    classes, fitted = len(model.target.classes), []
    if not classes:
        raise InputError("Densities are by class, so a regression task cannot have them.")
    numeric = {
        feature.name: at for at, feature in enumerate(model.schema.features) if feature.kind != "category"
    }
    for name, family in families.items():
        if name not in numeric:
            raise InputError(
                f'A density needs a numeric feature, which "{name}" is not. {nearest(name, numeric)}'
            )
        fitted.append(
            densities.fit(
                parts, numeric[name], name, family, classes, model.schema.features[numeric[name]].origin
            )
        )
    categorical = [*model.forest.categorical, *[False] * (classes * len(fitted))]
    if len(categorical) > MOST_COLUMNS:
        raise InputError(
            f"With their densities there are {len(categorical):,} features. The limit is {MOST_COLUMNS:,}."
        )
    return replace(model, densities=tuple(fitted), forest=Forest.empty(categorical, model.loss.outputs))


def in_folds(parts: Partitions[Rows], model: Model, roles: Roles, count: int, seed: int) -> Partitions[Rows]:
    if roles.group:
        return folds.by_group(parts, count, seed)
    return folds.by_position(parts, count, max(1, len(model.target.classes)), seed)


def with_validation(parts: Partitions[Rows], validation: Partitions[Rows], model: Model) -> Partitions[Rows]:
    """The training rows, and after them the user's own held-out rows as fold 0."""
    if (rate := model.prior.negative_rate) < 1:
        training, held_out = (
            own.sum(lambda rows: to_host(histogram(rows.target.astype(np.int64), rows.weight[None], 2))[0])
            + 0.5
            for own in (parts, validation)
        )
        # Either is common, and the wrong one would move every calibrated margin by log(rate).
        sampled = held_out[1] / held_out[0] > math.sqrt(rate) * training[1] / training[0]
        log.warning(
            "Going by their share of positives, the validation rows kept %s.",
            "negative_rate of the negatives" if sampled else "all the negatives",
        )
        validation = shifted(validation, model) if sampled else validation

    def numbered(own: Partitions[Rows], fold: int) -> Partitions[Rows]:
        return own.map(lambda rows: replace(rows, fold=rows.xp.full(len(rows), fold, np.int16), key=None))

    return numbered(parts, folds.NEVER_HELD_OUT).joined(numbered(validation, 0))

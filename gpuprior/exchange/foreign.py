"""What every library's model comes to, and how that becomes one of ours."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data import spelling
from gpuprior.data.conventions import Convention
from gpuprior.data.dataset import TARGET
from gpuprior.data.frames import positional_names
from gpuprior.data.schema import FLAG, Feature, Schema
from gpuprior.data.table import check_names, match_names, require
from gpuprior.data.target import Target
from gpuprior.errors import MOST_CLASSES, InputError, quoted
from gpuprior.forest.nodes import Forest
from gpuprior.method import priors
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior, Prior
from gpuprior.model.fitted import History, Imported, Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Told:
    """What the user says of a model, where its file is silent."""

    prior: Prior | None = None
    classes: Sequence[Any] | None = None
    rounds: int | str | None = None
    missing: float | None = None
    categories: Any = None  # levels by column, or a frame whose category types hold them
    trained_on: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior | None):
            raise InputError(f"prior must be a gpuprior.Prior, not {type(self.prior).__name__}.")
        if not isinstance(self.missing, Real | None):
            raise InputError(f"missing is the number that stands for a missing value, not {self.missing!r}.")
        if self.trained_on not in (None, "rates", "totals"):
            raise InputError(f'trained_on is "rates" or "totals", not {self.trained_on!r}.')

    def levels(self, names: Sequence[str]) -> dict[int, list[Any]]:
        """By each column's place among the model's `names`."""
        given = {} if self.categories is None else self.categories
        if hasattr(given, "iloc"):
            typed = {name: own for name, own in given.items() if str(own.dtype) == "category"}
            given = {name: own.cat.categories.to_numpy() for name, own in typed.items()}
        elif not isinstance(given, Mapping) or not all(np.ndim(own) == 1 for own in given.values()):
            raise InputError("categories is the training frame, or a list of levels for each column.")
        spelt = match_names(tuple(str(name).strip() for name in given), tuple(names))
        if given is self.categories:
            require(names, spelt, "The model", ", which categories names")
        places = {name: at for at, name in enumerate(names)}
        return {
            places[name]: list(own) for name, own in zip(spelt, given.values(), strict=True) if name in places
        }

    def rounds_of(self, saved: int, best: int | None) -> int:
        """How many of the saved rounds to use."""
        if self.rounds is None:
            if best and best < saved:
                log.warning(
                    "Using %d of the model's %d rounds, since early stopping marked that one as the best. "
                    "If it "
                    'was trained on afterwards the mark is stale: import it with rounds="all" or --rounds '
                    "all.",
                    best,
                    saved,
                )
            return min(best or saved, saved)
        if self.rounds != "all" and not (isinstance(self.rounds, Integral) and 0 < int(self.rounds) <= saved):
            raise InputError(
                f'rounds is "all" or a number from 1 to the model\'s {saved}, not {self.rounds!r}.'
            )
        return saved if self.rounds == "all" else int(self.rounds)


@dataclass(frozen=True)
class Foreign:
    imported: Imported
    forest: Forest
    loss: Loss
    base: np.ndarray  # the margin to which the trees add
    features: Sequence[Feature]
    named: bool
    rounds: int
    monotone: Sequence[int] = ()
    classes: Sequence[Any] | None = None
    base_gives_way: bool = False  # to a margin of the user's, which otherwise adds to it


def category(name: str, levels: Sequence[Any], *, coded: bool) -> Feature:
    """A column whose codes are places among these levels."""
    if any(isinstance(own, np.datetime64 | np.timedelta64 | date | timedelta) for own in levels):
        raise InputError(f'The categories of column "{name}" are dates or times, which is not supported.')
    plain = [own.item() if isinstance(own, np.generic) else own for own in levels]
    if (
        plain
        and all(isinstance(own, Real) for own in plain)
        and len({type(own) is bool for own in plain}) == 1
    ):
        spelt, holds = spelling.spelt(pa.array(plain)).to_pylist(), Convention("values", coded=coded)
    else:
        spelt, holds = list(map(str, plain)), Convention("text", coded=coded)
    if None in spelt or len(set(spelt)) < len(spelt):
        raise InputError(f'The categories of column "{name}" must differ from each other: {quoted(plain)}.')
    return Feature(name, "category", tuple(spelt), convention=holds)


def with_sentinel(feature: Feature, sentinel: float) -> Feature:
    """A number stands for missing if it rounds to the same float32 as the sentinel."""
    convention = feature.convention or Convention()
    if sentinel != sentinel or (feature.kind == "category" and sentinel not in range(len(feature.levels))):
        return feature
    if feature.kind == "category" or convention.missing:
        raise InputError(
            f'missing cannot be {sentinel:g}, which clashes with how column "{feature.name}" is coded.'
        )
    exact = np.float32(sentinel)
    halfway = (
        (float(np.nextafter(exact, end)) + float(exact)) / 2
        for end in np.array([-np.inf, np.inf], np.float32)
    )
    low, high = (
        own if np.float32(own) == exact else float(np.nextafter(own, float(exact))) for own in halfway
    )
    return replace(feature, convention=replace(convention, missing=(low, high)))


def assemble(foreign: Foreign, told: Told) -> Model:
    loss, features = foreign.loss, list(foreign.features)
    if loss.outputs > MOST_CLASSES:
        raise InputError(f"The model has more than {MOST_CLASSES:,} classes, which is the limit.")
    if told.missing is not None:
        features = [with_sentinel(own, float(told.missing)) for own in features]
    features = _with_flags(features, foreign.forest)
    schema, target = _schema(features, foreign.named, told.prior or Prior()), _target(foreign, told)
    prior, forest = _prior(
        foreign, told, priors.resolve(told.prior, schema, replace(target, positive_known=True), loss)
    )
    monotone = {name: int(sign) for name, sign in zip(schema.names, foreign.monotone, strict=False) if sign}
    settings = {"xgb_params": {"monotone_constraints": monotone}} if monotone and loss.outputs == 1 else {}
    if cause := foreign.imported.reweighted_by:
        log.warning(
            "The model was trained with %s, so its scores are not probabilities until it is calibrated.",
            cause,
        )
    history = History(rounds=(foreign.rounds,), settings=settings)
    return Model(schema, target, loss, prior, forest, history=history, imported=foreign.imported)


def _with_flags(features: list[Feature], forest: Forest) -> list[Feature]:
    """A column that the trees cut no more often than one of 0, 1 and missing may come as truth values."""
    splits = forest.order.splits
    cuts = np.unique(forest.feature[splits].astype(np.int64) << 32 | forest.value[splits].view(np.uint32))
    flags = np.bincount(cuts >> 32, minlength=len(features)) <= 3
    flags[np.repeat(forest.feature, forest.code_counts)[forest.codes > 1]] = False
    return [
        replace(own, levels=FLAG) if flag and own.kind == "number" else own
        for own, flag in zip(features, flags, strict=True)
    ]


def _target(foreign: Foreign, told: Told) -> Target:
    count = max(2, foreign.loss.outputs) if foreign.loss.task == "classification" else 0
    if told.classes is not None:
        if not len(told.classes) == len(set(told.classes)) == count:
            raise InputError(f"The model has {count} classes, but {len(set(told.classes))} were named.")
        return Target(TARGET, tuple(np.array(told.classes).tolist()))
    labels = list(range(count)) if foreign.classes is None else np.array(foreign.classes).tolist()
    plainly_positive = str(labels[-1]).lower() in ("1", "1.0", "true", "yes") if count == 2 else True
    return Target(TARGET, tuple(labels), plainly_positive)


def _schema(features: list[Feature], named: bool, prior: Prior) -> Schema:
    extra = prior.value_columns()
    if named:
        names = tuple(own.name for own in features)
        check_names(names, "The model")
        return Schema(tuple(features), tuple(dict.fromkeys([*names, *extra, *prior.tested_columns()])))
    # A prior given by position lies among the features; one given by name is found by name.
    placed = [name for name in extra if name.isdigit()]
    inputs = positional_names(len(features) + len(placed))
    check_names(inputs, "The model")
    names = tuple(name for name in inputs if name not in placed)
    if len(names) != len(features):
        raise InputError(
            f"The prior's positions {quoted(placed)} are not among the first {len(inputs)} columns."
        )
    return Schema(
        tuple(replace(own, name=name) for own, name in zip(features, names, strict=True)), inputs, False
    )


def _prior(foreign: Foreign, told: Told, prior: FittedPrior) -> tuple[FittedPrior, Forest]:
    forest, base = foreign.forest, foreign.base
    if prior.negative_rate < 1:
        raise InputError(
            "An imported model cannot take negative_rate. Calibrate it on rows of the whole population."
        )
    if prior.informs and not foreign.base_gives_way:
        if prior.beliefs:
            raise InputError(
                f"A {foreign.imported.library} model keeps no base rate for rows that meet no rule. "
                "Give its margin as a column."
            )
        return replace(prior, base_known=False), forest.raised_by(base)
    if prior.exposure and foreign.base_gives_way and not prior.columns and base.any():
        if told.trained_on is None:
            raise InputError(
                f"The booster's base_score of {np.exp(base[0]):.4g} counts if it was trained on rates, "
                "with the "
                "exposure as the weight. It does not if it was trained on totals, with log(exposure) as "
                'base_margin. Its file does not say which: pass trained_on="rates" or "totals", '
                "or --trained-on."
            )
        base = base * (told.trained_on == "rates")
    return replace(prior, base=tuple(base.tolist())).with_rules_moved(foreign.loss), forest

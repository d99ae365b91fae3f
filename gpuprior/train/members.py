"""Each fold's own prior, trees and calibration, and the one model that averages them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuprior.errors import CheckError, InputError
from gpuprior.forest.nodes import Forest, join
from gpuprior.forest.walk import Leaves, leaf_ranks
from gpuprior.method import priors
from gpuprior.method.rows import FoldedRows
from gpuprior.method.variants import Variants
from gpuprior.model.fitted import History, Model, Recalibration
from gpuprior.runtime.device import Array, release_memory, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import calibration, constraints, copies, folds, parameters
from gpuprior.train.balance import balanced, unweighted
from gpuprior.train.boosting import Boosting
from gpuprior.train.calibration import Calibration, Sides, Walked
from gpuprior.train.folds import Fold, Split
from gpuprior.train.held_out import Member, by_fold, checked_losses
from gpuprior.train.matrices import Binning
from gpuprior.train.picked import Pick, Picked
from gpuprior.train.preparation import Prepared
from gpuprior.train.settings import Settings
from gpuprior.train.smoothing import HeldOut, choose_variants

log = logging.getLogger(__name__)

FOLDS = 5
LARGE = 100_000  # rows; above this, averaging folds gains too little for five times the trees
NO_HOLD_OUT = Fold(-2)

Folded = Partitions[FoldedRows]


@dataclass(frozen=True)
class Trained:
    model: Model
    members: list[Member]  # none, where no rows were held out
    rows: Folded


def train(data: Prepared, settings: Settings) -> Trained:
    settings, size = constraints.by_name(settings, data.model, data.roles), data.rows.sum(len)
    rows, splits = _split(data, settings, hold_out=settings.early_stopping or settings.calibration != "none")
    log.info(
        "Boosting %s on %s rows.", f"{len(splits)} folds" if len(splits) > 1 else "one forest", f"{size:,}"
    )
    members = _grow_all(data, rows, splits, settings)
    rounds = tuple(_rounds(member.model.forest) for member in members)
    if settings.early_stopping and settings.rounds in rounds:
        log.info("The trees were still improving at round %d. Raise n_estimators for more.", settings.rounds)
    history = History(size, rounds, rule_rows=_rule_rows(data), settings=settings.recorded())
    if settings.calibration == "leaves":
        members, found = _calibrate(rows, members, settings, constraints.is_monotone(history.settings))
        history = replace(history, calibration_strength=found.strength, calibration_slope=found.slope)
    model = replace(_averaged([member.model for member in members]), history=history)
    if settings.calibration == "leaves":
        model, members = balanced(model, members, data.validation or data.rows)
    return _finished(Trained(model, [] if splits == [NO_HOLD_OUT] else members, rows), settings)


def recalibrate(data: Prepared, settings: Settings) -> Trained:
    """Calibrate a finished forest on rows that it has not seen, cross-validated within them."""
    model, before = data.model, data.model.history
    rows, splits = _split(data, settings, hold_out=True)
    monotone = any(map(constraints.is_monotone, (settings.recorded(), before.settings)))
    start = replace(model, variants=None, forest=unweighted(model, data.rows))
    members, found = _calibrate(rows, [Member(split, start) for split in splits], settings, monotone)
    members = [Member(own.split, replace(own.model, raw_values=model.forest.leaf_values)) for own in members]
    if model.imported and found.slope < 0:
        raise CheckError(
            "The imported model's scores run against these labels, so its classes are probably named in the "
            "wrong order. Name them as it numbers them, with --classes, classes= or booster.classes."
        )
    trained = _finished(Trained(*balanced(_with_mean_leaves(members), members, data.rows), rows), settings)
    record = Recalibration(data.rows.sum(len), trained.model.history.held_out, found.strength, found.slope)
    if not before.rows:  # an imported model's history starts here
        recorded = settings.recorded() | before.settings
        before = replace(
            before, rows=record.rows, held_out=record.held_out, rule_rows=_rule_rows(data), settings=recorded
        )
    history = replace(
        before,
        calibration_strength=found.strength,
        calibration_slope=found.slope,
        recalibrations=(*before.recalibrations, record),
    )
    raw_values = model.forest.leaf_values if model.raw_values is None else model.raw_values
    imported = model.imported and replace(model.imported, reweighted_by=None)
    return replace(
        trained, model=replace(trained.model, history=history, raw_values=raw_values, imported=imported)
    )


def boosting_for(data: Prepared, settings: Settings) -> Boosting:
    model, order = data.model, data.model.canonical_order
    named = constraints.by_name(settings, model, data.roles)
    params = parameters.parameters(named, model.loss, [model.feature_names[at] for at in order])
    ends = np.full((len(order), 2), np.nan, np.float32)
    ends[: len(model.profiles)] = [(own.low, own.high) for own in model.profiles]
    ends[np.isinf(ends)] = np.nan  # of an empty column
    binning = Binning(
        order, model.forest.categorical, ends, params["max_bin"], data.rows.sum(len), data.device
    )
    return Boosting(model.loss, params, settings.rounds, settings.early_stopping, binning)


def with_features(rows: Folded, model: Model) -> Folded:
    return rows.map(lambda own: replace(own, matrix=model.features(own.matrix)))


def _grow_all(data: Prepared, rows: Folded, splits: list[Split], settings: Settings) -> list[Member]:
    featured, boosting = with_features(rows, data.model), boosting_for(data, settings)
    if len(splits) > 1:
        boosting = boosting.sharing_cuts(featured)
    return boosting.side_by_side(rows, lambda split: grow(data.model, featured, split, boosting), splits)


def grow(model: Model, featured: Folded, split: Split, boosting: Boosting) -> Member:
    """Fit the prior, then the trees, on a split's training rows."""
    release_memory(boosting.device)  # or what this fold keeps would pin the blocks that the last one freed
    prior = priors.fit(model.prior, featured.map(lambda rows: split.training(rows.featureless)), model.loss)
    return Member(split, replace(model, prior=prior, forest=boosting.grow(featured, split, prior)))


def _feature_order(model: Model) -> np.ndarray:
    return model.canonical_order[: len(model.schema.features)]


def in_folds(data: Prepared, count: int, seed: int) -> Folded:
    """The rows in that many folds; or with the user's own held-out rows after them, as fold 0."""
    if data.validation:
        return folds.all_in(data.rows, folds.NEVER_HELD_OUT).joined(folds.all_in(data.validation, 0))
    rows = copies.grouped(data.rows, _feature_order(data.model))
    return folds.deal(rows, count, len(data.model.target.classes), seed)


def _split(data: Prepared, settings: Settings, *, hold_out: bool) -> tuple[Folded, list[Split]]:
    if not hold_out and not data.validation:
        return folds.all_in(data.rows, folds.NEVER_HELD_OUT), [NO_HOLD_OUT]
    size = data.rows.sum(len)
    count = settings.folds if settings.folds != "auto" else FOLDS if size <= LARGE else 1
    shares = count if count > 1 else FOLDS if size < 10_000 else min(100, max(10, size // LARGE))
    rows = in_folds(data, shares, settings.random_state)
    splits = folds.usable(rows, [Fold(number) for number in range(shares)])[:count]
    if not splits:
        raise InputError(f"{size} sample is too few to hold any out.")
    return rows, splits


def _rule_rows(data: Prepared) -> tuple[int, ...]:
    beliefs = data.model.prior.beliefs
    if not beliefs:
        return ()
    matched = data.rows.sum(lambda own: np.bincount(to_host(own.prior[0]), minlength=len(beliefs) + 1))[:-1]
    for at in np.flatnonzero(matched == 0):
        log.warning("No training row matches the prior rule: %s. It holds as stated.", beliefs[at])
    return tuple(matched.tolist())


def _rounds(forest: Forest) -> int:
    return max(1, forest.trees // forest.outputs)


def _sides(member: Member, rows: FoldedRows) -> Sides:
    model = member.model

    def walked(pick: Pick) -> Walked:
        picked = Picked([rows], pick)
        ranks = picked.map(lambda block: leaf_ranks(model.forest, model.features(block)))
        leaves, own = Leaves.ranked(model.forest, ranks), picked.featureless
        score = leaves.gather(model.forest.leaf_values)
        return Walked(leaves, model.prior.full_margin(own), score, own.target, own.weight)

    return Sides(partial(walked, member.split.training), walked(member.split.held_out))


def _calibrate(
    rows: Folded, members: list[Member], settings: Settings, monotone: bool
) -> tuple[list[Member], Calibration]:
    forests = [member.model.forest for member in members]
    if monotone:
        log.info(
            "Leaf weights would break the monotone constraints, "
            "so only a slope and an intercept are calibrated."
        )
    found = calibration.calibrate(
        rows.map(lambda own: [_sides(member, own) for member in members]),
        members[0].model.loss,
        [len(forest.order.leaves) for forest in forests],
        [_rounds(forest) for forest in forests],
        settings.solver,
        monotone=monotone,
    )
    return [
        Member(
            member.split,
            replace(member.model, forest=found.fold_into(forest, weights), raw_values=forest.leaf_values),
        )
        for member, forest, weights in zip(members, forests, found.weights, strict=True)
    ], found


def _with_mean_leaves(members: list[Member]) -> Model:
    """One model whose margin is the mean of those of members that have the same trees."""
    model, values = members[0].model, np.array([own.model.forest.leaf_values for own in members], np.float64)
    return replace(model, forest=model.forest.with_leaf_values(values.mean(axis=0)))


def _averaged(models: list[Model]) -> Model:
    """One model whose margin is the mean of theirs."""
    share = np.float32(1 / len(models))
    forest = join([own.forest.with_leaf_values(own.forest.leaf_values * share) for own in models])
    raw = [own.raw_values * share for own in models if own.raw_values is not None]
    return replace(
        models[0],
        prior=priors.average([own.prior for own in models]),
        forest=forest,
        raw_values=np.concatenate(raw) if raw else None,
    )


def _finished(trained: Trained, settings: Settings) -> Trained:
    """With its variants and its held-out losses, once those show that it is worth keeping."""
    model, members, chosen = trained.model, trained.members, None

    def losses(own: Model, held: FoldedRows, variants: Variants | None) -> Array:
        return own.loss.of_rows(replace(own, variants=variants).respond(held), held.target)

    def held_out(rows: FoldedRows) -> Iterator[HeldOut]:
        return (HeldOut(partial(losses, own, held), held.weight) for own, held in by_fold(members, rows))

    if settings.variants != "auto" or model.costs:
        chosen = choose_variants(
            settings, _feature_order(model).tolist(), trained.rows, held_out if members else None
        )
    smoothed = [Member(own.split, replace(own.model, variants=chosen)) for own in members]
    history = replace(model.history, held_out=checked_losses(smoothed, trained.rows) if members else {})
    return Trained(replace(model, variants=chosen, history=history), smoothed, trained.rows)

"""The training pipeline: prior, trees, calibration, variants."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from gpuprior import preparation
from gpuprior.data.schema import HUGE
from gpuprior.errors import InputError, ResourceError
from gpuprior.forest.nodes import Forest, join
from gpuprior.model import History, Model
from gpuprior.preparation import Roles, Tables
from gpuprior.report.metrics import Tally
from gpuprior.runtime.device import Device, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import calibration, folds, parameters, priors, solvers, variants
from gpuprior.stages.boosting import Boosting
from gpuprior.stages.calibration import Sides, Walked
from gpuprior.stages.folds import Fold, Split
from gpuprior.stages.rows import Rows
from gpuprior.stages.settings import Settings
from gpuprior.stages.variants import Variants

log = logging.getLogger(__name__)

FOLDS = 5
LARGE = 100_000  # rows; above this, averaging folds gains too little for five times the trees
NO_HOLD_OUT = Fold(-2)


@dataclass(frozen=True)
class Prepared:
    """Encoded rows, and the model that encodes them."""

    model: Model
    roles: Roles
    device: Device
    rows: Partitions[Rows]
    validation: Partitions[Rows] | None = None


@dataclass(frozen=True)
class Member:
    """One fold's own model, which has not seen that fold's held-out rows."""

    split: Split
    model: Model

    def sides(self, rows: Rows) -> Sides:
        model = self.model

        def walked(own: Rows) -> Walked:
            return Walked.through(
                model.forest, replace(own, matrix=model.features(own.matrix)), model.prior.full_margin(own)
            )

        return Sides(walked(self.split.training(rows)), walked(self.split.held_out(rows)))


@dataclass(frozen=True)
class Trained:
    model: Model
    members: list[Member]  # none, where no rows were held out
    rows: Partitions[Rows]


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError) as error:  # XGBoost's own error is a ValueError
        if not isinstance(error, MemoryError) and not re.search(
            "bad_alloc|out of memory|Memory allocation error", str(error)
        ):
            raise
        raise ResourceError(
            "Training ran out of memory. Spread it over more GPUs or workers with --cluster, set folds = 1, "
            'lower n_estimators or max_depth, or set calibration = "none", '
            "which spares a byte for each row and tree."
        ) from None


def prepare(model: Model, tables: Tables, roles: Roles, device: Device) -> Prepared:
    rows, unseen = preparation.encode(model, tables, roles, device)
    rows = preparation.shifted(rows, model)
    model = preparation.with_profiles(model, rows, unseen)
    model = preparation.with_densities(preparation.with_dispersion(model, rows), rows, roles.densities)
    return Prepared(model, roles, device, rows)


def with_validation(data: Prepared, tables: Tables, roles: Roles) -> Prepared:
    rows, _ = preparation.encode(data.model, tables, roles, data.device)
    return replace(data, validation=rows.map(lambda own: replace(own, matrix=own.matrix.clip(-HUGE, HUGE))))


def train(data: Prepared, settings: Settings) -> Trained:
    solvers.check(settings.solver, data.model.loss, data.device)
    rows, splits = _split(data, settings, hold_out=settings.early_stopping or settings.calibration != "none")
    log.info(
        "Boosting %s on %s rows.",
        f"{len(splits)} folds" if len(splits) > 1 else "one forest",
        f"{data.rows.sum(len):,}",
    )
    members = _grow_all(data, rows, splits, settings)
    history = _history(data, settings, rows, members)
    if settings.calibration == "leaves":
        members, history = _calibrate(rows, members, settings, history)
    models = [member.model for member in members]
    model = replace(_averaged(models), history=history)
    return _with_variants(Trained(model, [] if splits == [NO_HOLD_OUT] else members, rows), settings)


def recalibrate(data: Prepared, settings: Settings) -> Trained:
    """Calibrate a finished forest on rows that it has not seen, cross-validated within them."""
    solvers.check(settings.solver, data.model.loss, data.device)
    rows, splits = _split(data, settings, hold_out=True)
    model = replace(data.model, variants=None, raw_values=None)
    members = [Member(split, model) for split in splits]
    history = replace(_history(data, settings, rows, members), rounds=model.history.rounds)
    members, history = _calibrate(rows, members, settings, history)
    values = np.array([member.model.forest.leaf_values for member in members], np.float64).mean(axis=0)
    model = replace(members[0].model, forest=model.forest.with_leaf_values(values), history=history)
    return _with_variants(Trained(model, members, rows), settings)


def boosting_for(data: Prepared, settings: Settings) -> Boosting:
    model = data.model
    params = parameters.parameters(settings, model.loss, model.feature_names)
    return Boosting(
        model.loss,
        params,
        settings.rounds,
        settings.early_stopping,
        model.forest.categorical.tolist(),
        data.device,
    )


def with_features(rows: Partitions[Rows], model: Model) -> Partitions[Rows]:
    return rows.map(lambda own: replace(own, matrix=model.features(own.matrix)))


def _grow_all(
    data: Prepared, rows: Partitions[Rows], splits: list[Split], settings: Settings
) -> list[Member]:
    featured, boosting = with_features(rows, data.model), boosting_for(data, settings)
    if len(splits) > 1:
        boosting = boosting.sharing_cuts(featured)
    return boosting.side_by_side(rows, lambda split: grow(data.model, featured, split, boosting), splits)


def grow(model: Model, featured: Partitions[Rows], split: Split, boosting: Boosting) -> Member:
    """Fit the prior, then the trees, on a split's training rows."""
    prior = priors.fit(model.prior, featured.map(lambda rows: split.training(rows.featureless)), model.loss)
    return Member(split, replace(model, prior=prior, forest=boosting.grow(featured, split, prior)))


def _split(data: Prepared, settings: Settings, *, hold_out: bool) -> tuple[Partitions[Rows], list[Split]]:
    if data.validation:
        return preparation.with_validation(data.rows, data.validation, data.model), [Fold(0)]
    if not hold_out:
        return data.rows.map(lambda rows: replace(rows, fold=rows.xp.zeros(len(rows), np.int16))), [
            NO_HOLD_OUT
        ]
    size = data.rows.sum(len)
    count = settings.folds if settings.folds != "auto" else FOLDS if size <= LARGE else 1
    shares = count if count > 1 else FOLDS if size < 10_000 else min(100, max(10, size // LARGE))
    rows = preparation.in_folds(data.rows, data.model, data.roles, shares, settings.random_state)
    splits = folds.usable(rows, [Fold(number) for number in range(shares)])[:count]
    if not splits:
        raise InputError(f"{size} sample is too few to hold any out.")
    return rows, splits


def held_out(members: Sequence[Member], rows: Rows) -> Iterator[tuple[Model, Rows]]:
    return ((member.model, member.split.held_out(rows)) for member in members)


def _history(data: Prepared, settings: Settings, rows: Partitions[Rows], members: list[Member]) -> History:
    def losses(own: Rows) -> Tally:
        sums = Tally()
        for model, held in held_out(members, own):
            by_row = {
                stage: model.loss.of_rows(response, held.target)
                for stage, response in model.stages(held).items()
            }
            sums += Tally(
                {name: float((each * held.weight).sum()) for name, each in (by_row | {"weight": 1}).items()}
            )
        return sums

    sums = rows.sum(losses)
    weight = sums.pop("weight")
    rounds = tuple(_rounds(member.model.forest) for member in members)
    if settings.early_stopping and settings.rounds in rounds:
        log.info("The trees were still improving at round %d. Raise n_estimators for more.", settings.rounds)
    return History(
        rows=data.rows.sum(len),
        rounds=rounds,
        held_out={stage: total / weight for stage, total in sums.items() if weight},
        rule_rows=_rule_rows(data),
        settings=settings.model_dump(include=set(Settings.model_fields)),
    )


def _rule_rows(data: Prepared) -> tuple[int, ...]:
    beliefs = data.model.prior.beliefs
    if not beliefs:
        return ()
    matched = data.rows.sum(lambda own: np.bincount(to_host(own.rule), minlength=len(beliefs) + 1))[:-1]
    for at in np.flatnonzero(matched == 0):
        log.warning("No training row matches the prior rule: %s. It holds as stated.", beliefs[at])
    return tuple(matched.tolist())


def _rounds(forest: Forest) -> int:
    return max(1, forest.trees // forest.outputs)


def _calibrate(
    rows: Partitions[Rows], members: list[Member], settings: Settings, history: History
) -> tuple[list[Member], History]:
    forests = [member.model.forest for member in members]
    monotone = parameters.is_monotone(settings)
    if monotone:
        log.info(
            "Leaf weights would break the monotone constraints, "
            "so only a slope and an intercept are calibrated."
        )
    found = calibration.calibrate(
        rows.map(lambda own: [member.sides(own) for member in members]),
        members[0].model.loss,
        [len(forest.order.leaves) for forest in forests],
        [_rounds(forest) for forest in forests],
        settings.solver,
        () if monotone else calibration.STRENGTHS,
    )
    if monotone:
        found = replace(found, slope=max(found.slope, 0.0))
    calibrated = [
        Member(
            member.split,
            replace(member.model, forest=found.fold_into(forest, weights), raw_values=forest.leaf_values),
        )
        for member, forest, weights in zip(members, forests, found.weights, strict=True)
    ]
    stages = history.held_out | {"calibrated": found.loss}
    return calibrated, replace(
        history, held_out=stages, calibration_strength=found.strength, calibration_slope=found.slope
    )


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


def _with_variants(trained: Trained, settings: Settings) -> Trained:
    model, members, optional = trained.model, trained.members, settings.variants == "auto"
    if settings.variants == 0 or (optional and not (model.costs and members)):
        return trained
    count = variants.DEFAULT_COUNT if settings.variants == "auto" else settings.variants
    scales = (
        [settings.variant_scale]
        if settings.variant_scale != "auto"
        else variants.SCALES
        if members
        else [variants.DEFAULT_SCALE]
    )
    candidates = [Variants.draw(count, scale, len(model.profiles), settings.random_state) for scale in scales]

    def compared(rows: Rows) -> np.ndarray:
        sums = np.zeros((len(candidates), 4))
        for own, held in held_out(members, rows):
            plain, *tried = (
                own.loss.of_rows(replace(own, variants=each).respond(held), held.target)
                for each in (None, *candidates)
            )
            sums += variants.compare(plain, tried, held.weight)
        return sums

    sums = trained.rows.sum(compared)
    chosen = variants.choose(candidates, sums, optional=optional)
    if chosen and members:
        weight, plain, gain, _ = sums[candidates.index(chosen)].tolist()
        model = replace(
            model,
            history=replace(
                model.history, held_out=model.history.held_out | {"variants": (plain - gain) / weight}
            ),
        )
    members = [Member(member.split, replace(member.model, variants=chosen)) for member in members]
    return Trained(replace(model, variants=chosen), members, trained.rows)

"""Training and evaluating from files: what the commands do once their options are read."""

import logging
from dataclasses import dataclass, replace

from gpuprior import archive, batch, evaluating, exchange, preparation, scoring, training, tuning
from gpuprior.data.files import Location, protect
from gpuprior.data.sources import Source, batch_rows, read_all
from gpuprior.data.spelling import Dialect
from gpuprior.data.table import match_names, require
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.job import Job
from gpuprior.model import Model
from gpuprior.preparation import TARGET, Roles, Tables
from gpuprior.report.evaluation import Evaluation, check_report_path
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Runner
from gpuprior.stages import parameters
from gpuprior.training import Trained

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """A job's data, opened, so that a wrong path shows before the training and not after it."""

    train: Source
    validation: Source | None
    test: Source | None
    score: Source | None


def open_inputs(
    job: Job, job_file: Location, dialect: Dialect, *, whole: bool, overwrite: bool = False
) -> Inputs:
    """`whole` is for a run that goes on to test and score."""
    data, output = job.data, job.output
    paths = (data.validation, *((data.test, data.score) if whole else (None, None)))
    inputs = Inputs(
        Source.open(data.train, dialect), *(Source.open(path, dialect) if path else None for path in paths)
    )
    taken = [job_file, *(piece.file for source in vars(inputs).values() if source for piece in source.files)]
    taken += [Location.of(path) for path in (data.test, data.score, job.model.booster) if path]
    for path in (job.model.path, output.report, output.scores):
        if path:
            protect(Location.of(path), taken)
            taken.append(Location.of(path))
    if output.report:
        check_report_path(Location.of(output.report))
    if inputs.test:
        require(
            match_names(inputs.test.names, (data.target,)),
            [data.target],
            str(inputs.test.where),
            ", which is the target",
        )
    if inputs.score:
        if not output.scores:
            raise InputError(f"{job_file}: data.score needs output.scores, the place to write to.")
        require(
            match_names(inputs.score.names, tuple(output.keep)),
            output.keep,
            str(inputs.score.where),
            ", which is to be kept",
        )
        batch.check_output(
            Location.of(output.scores), inputs.score, overwrite=overwrite or replaces_own_scores(job)
        )
    return inputs


def replaces_own_scores(job: Job) -> bool:
    """A job that is run again replaces the scores that gpuprior left, as it does its model."""
    return job.output.scores is not None and batch.summary_of(Location.of(job.output.scores)).exists()


def _resident(source: Source, columns: tuple[str, ...], runner: Runner) -> Tables:
    def respelt(names: tuple[str, ...], file: str) -> tuple[str, ...]:
        names = match_names(names, columns)
        require(names, columns, file)
        return names

    partitions = source.renamed(respelt).partitions(wanted=2 * runner.workers if runner.remote else 1)
    return runner.spread(partitions, resident=True).map(lambda pieces: list(read_all(pieces, columns)))


def _for_model(model: Model, source: Source, roles: Roles) -> tuple[Source, tuple[str, ...]]:
    """Labelled files under the model's names, and the columns to read from them."""
    columns = (*model.needs, *scoring.cost_columns(model), *roles.labelling)
    return source.renamed(lambda names, file: model.schema.align(names, True, columns, file)), columns


def _imported(path: str, roles: Roles, source: Source, runner: Runner) -> tuple[Model, Tables]:
    """A booster's classes are numbered in the sorted order of the labels, with `positive` as 1."""
    booster = exchange.read_booster(Location.of(path))
    classes = None
    if exchange.from_booster(booster).target.classes:
        target = learn_classes(_resident(source, (roles.target,), runner), roles.target, roles.positive)
        if len(target.classes) == 2:
            target.require_positive("A booster's margin")
        classes = target.classes
    model = exchange.from_booster(booster, roles.prior, classes).with_costs(roles.costs)
    model = replace(model, target=replace(model.target, column=roles.target), weight=roles.weight)
    return model, _resident(*_for_model(model, source, roles), runner)


def train(job: Job, inputs: Inputs, runner: Runner, device: Device, *, tune: bool = False) -> Trained:
    roles, settings, source = job.roles, job.model, inputs.train
    if tune and (job.tune is None or settings.booster):
        raise InputError("Tuning needs a [tune] table with a grid, and no model.booster.")

    def attempt() -> Trained:
        if settings.booster:
            model, tables = _imported(settings.booster, roles, source, runner)
        else:
            names = match_names(source.names, tuple(roles.mentioned))
            columns = tuple(
                dict.fromkeys([*roles.candidates(names, str(source.where)), *roles.reserved, *roles.tested])
            )
            tables = _resident(source, columns, runner)
            model = preparation.sketch(
                tables,
                names,
                roles,
                settings.task,
                parameters.tweedie_power(settings),
                str(source.where),
                named=True,
            )
        data = training.prepare(model, tables, roles, device)
        del tables
        if inputs.validation:
            ungrouped = replace(roles, group=None)
            data = training.with_validation(
                data, _resident(*_for_model(model, inputs.validation, ungrouped), runner), ungrouped
            )
        if tune and job.tune:
            return tuning.tune(data, settings, job.tune)
        return (training.recalibrate if settings.booster else training.train)(data, settings)

    with training.explaining_memory():
        trained = runner.retrying(attempt)
    archive.save(trained.model, Location.of(settings.path))
    return trained


def evaluate(
    model: Model,
    source: Source,
    runner: Runner,
    device: Device,
    target: str | None = None,
    weight: str | None = None,
) -> Evaluation:
    target = target or model.target.column
    if target == TARGET:
        raise InputError("This model was trained on a target without a name. Name the column with --target.")
    if not weight and model.weight:
        weight = model.weight if model.weight in match_names(source.names, (model.weight,)) else None
        if not weight:
            log.warning(
                '%s lacks the weight column "%s", so every row counts the same.', source.where, model.weight
            )
    roles = Roles(target, weight=weight)
    source, columns = _for_model(model, source, roles)
    parts = runner.spread(source.partitions(wanted=4 * runner.workers if runner.remote else 1))
    size = batch_rows(len(columns)) * (scoring.GPU_BATCHES if device == "cuda" else 1)
    return evaluating.evaluate(
        model, parts, lambda pieces: read_all(pieces, columns, device, size), roles, device, str(source.where)
    )


def out_of_fold(trained: Trained) -> Evaluation:
    members = trained.members
    if not members:
        raise InputError(
            "A report needs rows that the trees have not seen. Give data.test, "
            "or turn early stopping or calibration on."
        )
    return evaluating.out_of_fold(trained.model, trained.rows, lambda rows: training.held_out(members, rows))

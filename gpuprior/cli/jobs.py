"""Carrying out a job file."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuprior.cli import models, terminal
from gpuprior.cli.job_file import Job, read_job
from gpuprior.cli.options import Shared
from gpuprior.data.dataset import Dataset
from gpuprior.data.spelling import Dialect
from gpuprior.data.table import match_names, require
from gpuprior.data.target import learn_classes
from gpuprior.errors import InputError
from gpuprior.evaluate.evaluation import Evaluation, check_report_path
from gpuprior.evaluate.pipeline import evaluate, out_of_fold
from gpuprior.evaluate.verdicts import NAMES
from gpuprior.exchange.foreign import Told
from gpuprior.exchange.model_files import import_file
from gpuprior.files.dataset import FileDataset
from gpuprior.files.location import Location, protect
from gpuprior.files.sources import Source
from gpuprior.model import archive
from gpuprior.model.description import describe
from gpuprior.model.fitted import Model
from gpuprior.model.labelled import named_after
from gpuprior.model.watch import refuse_broken
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Partitions, Runner
from gpuprior.score import run
from gpuprior.train import distributions, pipeline, preparation
from gpuprior.train.held_out import as_evaluated, by_fold
from gpuprior.train.members import Trained
from gpuprior.train.parameters import asked_device
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Settings


@dataclass(frozen=True)
class Inputs:
    """A job's data, opened, so that a wrong path shows before the training and not after it."""

    train: Source
    validation: Source | None
    test: Source | None
    score: Source | None
    reference: Source | None


def _open_inputs(job: Job, job_file: Location, dialect: Dialect, *, whole: bool, overwrite: bool) -> Inputs:
    data, output = job.data, job.output
    paths = (data.validation, *((data.test, data.score, data.reference) if whole else (None,) * 3))
    inputs = Inputs(
        Source.open(data.train, dialect), *(Source.open(path, dialect) if path else None for path in paths)
    )
    taken = [job_file, *(piece.file for source in vars(inputs).values() if source for piece in source.files)]
    taken += [
        Location.of(path) for path in (data.test, data.score, data.reference, job.model.booster) if path
    ]
    for path in (job.model.path, output.report, output.scores):
        if path:
            protect(Location.of(path), taken)
            taken.append(Location.of(path))
    if output.report:
        check_report_path(Location.of(output.report))

    def holds(source: Source, columns: list[str], purpose: str) -> None:
        require(match_names(source.names, tuple(columns)), columns, str(source.where), purpose)

    if inputs.test:
        holds(inputs.test, [data.target], ", which is the target")
        holds(inputs.test, output.by, ", which output.by names")
    if (output.by or output.against) and not data.test:
        raise InputError(f"{job_file}: output.by and output.against need data.test, the rows to measure.")
    models.check_fail_on(output.fail_on, NAMES)
    if inputs.score:
        if not output.scores:
            raise InputError(f"{job_file}: data.score needs output.scores, the place to write to.")
        holds(inputs.score, output.keep, ", which is to be kept")
        holds(inputs.score, [own.per for own in job.limits or () if own.per], ", which a limit is per")
        run.check_output(Location.of(output.scores), inputs.score, overwrite=overwrite)
    return inputs


def _imported(job: Job, path: str, data: Dataset) -> Model:
    """A booster's classes are numbered in the sorted order of the labels, with `positive` as 1."""
    roles, labelling, classes = job.roles, job.roles.labelling, job.booster.classes
    told = Told(**dict(job.booster))
    with terminal.quietly():
        classifies = import_file(Location.of(path), told).target.classes
    if classifies and not classes:
        target = learn_classes(preparation.read(data, (labelling.target,)), labelling.target, roles.positive)
        if len(target.classes) == 2:
            target.require_positive("A booster's margin")
        classes = list(target.classes)
        if target.classes != target.sorted_classes:
            terminal.warning(
                f'The booster\'s class 1 is taken to be "{classes[1]}". If it is not, set booster.classes.'
            )
    model = import_file(Location.of(path), replace(told, prior=roles.prior, classes=classes))
    model = replace(model, target=replace(model.target, column=labelling.target), weight=labelling.weight)
    return job.given_to(named_after(model, data)).with_costs_among(lambda: data.names)


def _train(job: Job, inputs: Inputs, runner: Runner, device: Device, *, tune: bool) -> Trained:
    roles, settings = job.roles, job.model
    if tune and (job.tune is None or settings.booster):
        raise InputError("Tuning needs a [tune] table with a grid, and no model.booster.")
    data = FileDataset(inputs.train, roles.labelling, runner)
    start = _imported(job, settings.booster, data) if settings.booster else None
    if start and settings.calibration == "none":
        return Trained(start, [], Partitions([]))
    ungrouped = roles.labelling._replace(group=None)
    return pipeline.train(
        data,
        roles,
        settings,
        runner,
        device,
        validation=FileDataset(inputs.validation, ungrouped, runner, job.data.validation_sampled)
        if inputs.validation
        else None,
        grid=job.tune if tune else None,
        start=start,
    )


def _out_of_fold(trained: Trained) -> Evaluation:
    members = trained.members
    if not members:
        raise InputError(
            "A report needs rows that the trees have not seen. Give data.test, "
            "or turn early stopping or calibration on."
        )
    return out_of_fold(
        trained.model,
        members[0].model,
        trained.rows,
        lambda rows: ((own, as_evaluated(own, held)) for own, held in by_fold(members, rows)),
    )


def carry_out(
    path: str,
    changes: list[str] | None,
    shared: Shared,
    *,
    tune: bool = False,
    whole: bool = False,
    allow: Sequence[str] = (),
    overwrite: bool = False,
) -> Job:
    """Train, and if `whole` go on to test, score and report."""
    where = Location.of(path)
    job = read_job(where, changes or ())
    output, model_file = job.output, Location.of(job.model.path)
    # A job that is run again replaces the scores that gpuprior left, as it does its model.
    overwrite |= output.scores is not None and run.summary_of(Location.of(output.scores)).exists()
    inputs = _open_inputs(job, where, job.dialect(shared.dialect), whole=whole, overwrite=overwrite)
    # It is read before the training, which may replace its file.
    rival = (
        models.rival(output.against, inputs.test, where.parent) if output.against and inputs.test else None
    )
    with shared.runner() as runner:
        device = models.device_for(runner, shared, asked_device(job.model, shared.device))
        began = time.perf_counter()
        trained = _train(job, inputs, runner, device, tune=tune)
        model, result = trained.model, None
        archive.save(model, model_file)
        terminal.say(terminal.training(describe(model), time.perf_counter() - began, model_file))
        if inputs.test:
            test = models.labelled(model, inputs.test, runner, sampled=job.data.test_sampled)
            result = evaluate(model, test, device, output.by, rival)
            terminal.say("\n" + terminal.evaluation(result))
        elif (output.report or set(output.fail_on) - {"shift"}) and (whole or not job.data.test):
            result = _out_of_fold(trained)
        del trained
        if result and output.report:
            result.report(output.report)
            terminal.say(f"\nReport: {Location.of(output.report)}")
        if result:  # a model that has failed scores nothing
            models.fail_on(
                [name for name in output.fail_on if inputs.test or name != "shift"], result["verdicts"]
            )
        if inputs.score and output.scores:
            terminal.say("")
            asked = models.output_of(model, output.all_costs, output.contributions, inputs.reference)
            allow = [*output.allow, *allow]
            summary = models.score(
                asked, inputs.score, output.scores, runner, device, output.keep, allow, overwrite
            )
            models.fail_on(output.fail_on, summary["verdicts"])
    return job


def calibrate(
    path: str,
    rows: str,
    out: str,
    shared: Shared,
    labelling: tuple[str | None, str | None, bool | None],
    group: str | None,
    allow: Sequence[str],
    overwrite: bool,
) -> None:
    """With the settings that trained it. `labelling` is the target, the weight, and whether sampled."""
    model, source, where = models.load(path), Source.open(rows, shared.dialect), Location.of(out)
    protect(where, [Location.of(path), *(piece.file for piece in source.files)])
    if where.exists() and not overwrite:
        raise InputError(f"{where} exists already. Pass --overwrite to replace it.")
    # Its solver may need a GPU that is not here.
    recorded = {
        key: own
        for key, own in model.history.settings.items()
        if key in Settings.model_fields and key != "solver"
    }
    with shared.runner() as runner:
        data, began = models.labelled(model, source, runner, *labelling, group), time.perf_counter()
        settings, device = Settings.checked(recorded, path), models.device_for(runner, shared)
        trained = pipeline.train(data, Roles(data.labelling), settings, runner, device, start=model)
        allowed = match_names(tuple(allow), model.needs_to_decide)
        require(model.needs_to_decide, allowed, "The model", ", which is to be allowed")
        refuse_broken(distributions.broken(model, trained.rows), allowed, source.where, "no model is saved")
    archive.save(trained.model, where)
    terminal.say(terminal.recalibration(describe(trained.model), time.perf_counter() - began, where))

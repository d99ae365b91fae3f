"""Carrying out a job file."""

import time

from gpuprior import runs
from gpuprior.cli import models, terminal
from gpuprior.cli.options import Shared
from gpuprior.data.files import Location
from gpuprior.description import describe
from gpuprior.job import read_job
from gpuprior.stages.parameters import asked_device


def carry_out(
    path: str,
    changes: list[str] | None,
    shared: Shared,
    *,
    tune: bool = False,
    whole: bool = False,
    overwrite: bool = False,
) -> None:
    """Train, and if `whole` go on to test, score and report."""
    where = Location.of(path)
    job = read_job(where, changes or ())
    inputs = runs.open_inputs(job, where, job.dialect(shared.dialect), whole=whole, overwrite=overwrite)
    with shared.runner() as runner:
        device, began = (
            models.device_for(runner, shared, asked_device(job.model, shared.device)),
            time.perf_counter(),
        )
        trained = runs.train(job, inputs, runner, device, tune=tune)
        model = trained.model
        terminal.say(
            terminal.training(describe(model), time.perf_counter() - began, Location.of(job.model.path))
        )
        result = None
        if inputs.test:
            result = runs.evaluate(model, inputs.test, runner, device)
            terminal.say("\n" + terminal.evaluation(result))
        elif job.output.report and (whole or not job.data.test):
            result = runs.out_of_fold(trained)
        del trained
        if result and job.output.report:
            result.report(job.output.report)
        if inputs.score and job.output.scores:
            terminal.say("")
            models.score(
                model,
                inputs.score,
                job.output.scores,
                runner,
                device,
                job.output.keep,
                overwrite or runs.replaces_own_scores(job),
            )
    if result and job.output.report:
        terminal.say(f"\nReport: {Location.of(job.output.report)}")

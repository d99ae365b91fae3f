"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from typing import Annotated

import typer

import gpuprior
from gpuprior.cli import terminal
from gpuprior.cli.options import (
    Allow,
    Changes,
    CostsFile,
    FailOn,
    Input,
    JobFile,
    Json,
    ModelFile,
    Overwrite,
    Sampled,
    Shared,
    TargetColumn,
    WeightColumn,
    with_shared,
)
from gpuprior.errors import CheckError, InputError, ResourceError

app = typer.Typer(
    help=gpuprior.__doc__,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        terminal.say(gpuprior.__version__)
        raise typer.Exit


@app.command()
@with_shared
def demo(
    shared: Shared,
    folder: Annotated[str, typer.Argument(metavar="DIR")] = "gpuprior-demo",
    changes: Changes = None,
) -> None:
    """Copy the bundled job and data to DIR, and run it."""
    from gpuprior.cli import jobs
    from gpuprior.cli.demo import lay_out, some_reasons

    scores = jobs.carry_out(lay_out(folder), changes, shared, whole=True).output.scores
    if scores and (rows := some_reasons(scores)):
        terminal.say(f"\nThe most promising calls, and why\n{terminal.table(rows, '  ')}")


@app.command()
@with_shared
def run(
    shared: Shared, job: JobFile, changes: Changes = None, allow: Allow = None, overwrite: Overwrite = False
) -> None:
    """Train; then evaluate data.test and score data.score, where given."""
    from gpuprior.cli import jobs

    jobs.carry_out(job, changes, shared, whole=True, allow=allow or (), overwrite=overwrite)


@app.command()
@with_shared
def train(shared: Shared, job: JobFile, changes: Changes = None) -> None:
    """Fit a model and write it to model.path."""
    from gpuprior.cli import jobs

    jobs.carry_out(job, changes, shared)


@app.command()
@with_shared
def tune(shared: Shared, job: JobFile, changes: Changes = None) -> None:
    """Resample the [tune] grid, print it, and train the best cell."""
    from gpuprior.cli import jobs

    jobs.carry_out(job, changes, shared, tune=True)


@app.command()
@with_shared
def score(
    shared: Shared,
    model: ModelFile,
    source: Input,
    out: Annotated[
        str, typer.Option(metavar="PATH", help="A .parquet or .csv file, or a folder of Parquet parts.")
    ],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column to the output.")
    ] = None,
    costs: CostsFile = None,
    variants: Annotated[int | None, typer.Option(help="Average over this many variants; 0 for none.")] = None,
    all_costs: Annotated[bool, typer.Option("--all-costs", help="Add each action's expected cost.")] = False,
    reasons: Annotated[
        int | None, typer.Option(metavar="N", help="Add this many reasons; 0 for none.")
    ] = None,
    contributions: Annotated[
        bool, typer.Option("--contributions", help="Add each input's SHAP contribution.")
    ] = False,
    reference: Annotated[
        str | None, typer.Option(metavar="INPUT", help="Explain against these rows, not training's.")
    ] = None,
    allow: Allow = None,
    fail_on: FailOn = None,
    overwrite: Overwrite = False,
) -> None:
    """Write probabilities and decisions for every row."""
    from gpuprior.cli import models
    from gpuprior.files.location import Location, protect
    from gpuprior.files.sources import Source

    models.check_fail_on(fail_on or (), ["shift"])
    compared = Source.open(reference, shared.dialect) if reference else None
    read = [
        *(Location.of(path) for path in (model, costs) if path),
        *(own.file for own in (compared.files if compared else ())),
    ]
    protect(Location.of(out), read)
    fitted, rows = (
        models.load(model, costs).with_variants(variants).with_reasons(reasons),
        Source.open(source, shared.dialect),
    )
    with shared.runner() as runner:
        device, output = (
            models.device_for(runner, shared),
            models.output_of(fitted, all_costs, contributions, compared),
        )
        summary = models.score(output, rows, out, runner, device, keep or (), allow or (), overwrite)
    models.fail_on(fail_on or (), summary["verdicts"])


@app.command()
@with_shared
def evaluate(
    shared: Shared,
    model: ModelFile,
    source: Input,
    costs: CostsFile = None,
    report: Annotated[str | None, typer.Option(metavar="FILE.html", help="Write the report here.")] = None,
    as_json: Json = False,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also measure each segment of this column.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL_OR_COLUMN", help="The incumbent: a model file, or a column of its scores."
        ),
    ] = None,
    fail_on: FailOn = None,
    target: TargetColumn = None,
    weight: WeightColumn = None,
    sampled: Sampled = None,
) -> None:
    """Measure a model on labelled rows."""
    from gpuprior.cli import models
    from gpuprior.evaluate import pipeline
    from gpuprior.evaluate.evaluation import check_report_path
    from gpuprior.evaluate.verdicts import NAMES
    from gpuprior.files.location import Location, protect
    from gpuprior.files.sources import Source

    fitted, rows = models.load(model, costs), Source.open(source, shared.dialect)
    rival = models.rival(against, rows) if against else None
    models.check_fail_on(fail_on or (), NAMES)
    if report:
        read = [Location.of(path) for path in (model, costs, against) if path]
        protect(check_report_path(Location.of(report)), [*read, *(piece.file for piece in rows.files)])
    with shared.runner() as runner:
        data = models.labelled(fitted, rows, runner, target, weight, sampled)
        result = pipeline.evaluate(fitted, data, models.device_for(runner, shared), by or (), rival)
    terminal.say(json.dumps(result, indent=2) if as_json else terminal.evaluation(result))
    if report:
        result.report(report)
        (terminal.notice if as_json else terminal.say)(f"Report: {Location.of(report)}")
    models.fail_on(fail_on or (), result["verdicts"])


@app.command()
@with_shared
def calibrate(
    shared: Shared,
    model: ModelFile,
    source: Input,
    out: Annotated[str, typer.Option(metavar="NEW_MODEL", help="Where to write the new model.")],
    target: TargetColumn = None,
    weight: WeightColumn = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Rows with one value stay in one fold.")
    ] = None,
    sampled: Sampled = None,
    allow: Allow = None,
    overwrite: Overwrite = False,
) -> None:
    """Refit a model's leaf values on later labelled rows, into a new file."""
    from gpuprior.cli import jobs

    jobs.calibrate(model, source, out, shared, (target, weight, sampled), group, allow or (), overwrite)


@app.command()
def inspect(model: ModelFile, as_json: Json = False) -> None:
    """Tell what a model needs and what it learnt."""
    from gpuprior.cli import models
    from gpuprior.model.description import describe

    described = describe(models.load(model))
    terminal.say(json.dumps(described, indent=2) if as_json else terminal.description(described))


@app.command("import")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An XGBoost or LightGBM model file.")],
    out: Annotated[str, typer.Option(metavar="MODEL", help="Where to write the gpuprior model.")],
    classes: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="The names of classes 0, 1, …; of two, the positive one last."),
    ] = None,
    costs: CostsFile = None,
    margin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Its base_margin or init_score. With several classes, one for each."
        ),
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Predictions are proportional to it.")
    ] = None,
    trained_on: Annotated[
        str | None, typer.Option(metavar="rates|totals", help="How XGBoost was given the exposure.")
    ] = None,
    rounds: Annotated[str | None, typer.Option(metavar="N|all", help="The rounds to use.")] = None,
    missing: Annotated[
        float | None, typer.Option(help="The number that stands for missing; 0 after sparse rows.")
    ] = None,
    categories: Annotated[
        str | None,
        typer.Option(metavar="FILE.json", help="Each column's levels, in the order of their codes."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The target, for evaluate to find.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn another library's model into a gpuprior model, with what its file does not record."""
    from gpuprior.cli import exchange

    told = exchange.told(classes, margin, exposure, rounds, missing, categories, trained_on)
    exchange.import_(file, out, told, costs, target, overwrite)


@app.command()
def export(
    model: ModelFile,
    out: Annotated[str, typer.Option(metavar="FILE.ubj", help="Where to write it: .ubj or .json.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a stock XGBoost model, with its vocabulary and prior beside it."""
    from gpuprior.cli import exchange

    exchange.export(model, out, overwrite)


@app.command()
def doctor() -> None:
    """Show versions and GPUs, and check each GPU's kernels against the CPU's."""
    from gpuprior.cli.doctor import check_kernels, findings

    terminal.say(terminal.table(findings()))
    for line in check_kernels():
        terminal.say(line)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would only spin
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # nor need they be collected on the way out
    sys.stderr = terminal.WithoutSecrets(sys.stderr)
    terminal.show_notices()
    try:
        app(prog_name="gpuprior")
    except (InputError, ResourceError) as fault:
        terminal.notice(f"Error: {fault}", logging.ERROR)
        sys.exit(3 if isinstance(fault, CheckError) else 2 if isinstance(fault, InputError) else 1)
    except SystemExit as leaving:
        if leaving.code == 130:  # Typer's word for an interrupt
            terminal.warning(
                "Stopped. Scoring into a folder goes on from here if you run the same command again."
            )
            sys.exit(1)
        raise

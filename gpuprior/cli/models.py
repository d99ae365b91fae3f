"""What commands do with a model file: open it, score with it, evaluate it, export it."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from gpuprior.cli import terminal
from gpuprior.cli.options import Shared
from gpuprior.data.dataset import TARGET, Labelling
from gpuprior.data.table import match_names
from gpuprior.errors import CheckError, InputError, nearest, quoted
from gpuprior.evaluate.rival import Rival
from gpuprior.exchange.model_files import open_model
from gpuprior.files.dataset import FileDataset
from gpuprior.files.location import Location
from gpuprior.files.sources import Source
from gpuprior.model.fitted import Model
from gpuprior.model.watch import NOT_CHECKED, shift_notices
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Runner
from gpuprior.score import run
from gpuprior.score.output import Output
from gpuprior.score.scorer import reference_rows

log = logging.getLogger(__name__)


def load(path: str, costs: str | None = None) -> Model:
    return with_costs_from(open_model(Location.of(path)), costs)


def with_costs_from(model: Model, costs: str | None) -> Model:
    if not costs:
        return model
    from gpuprior.cli.job_file import read_policy

    return read_policy(Location.of(costs)).given_to(model)


def device_for(runner: Runner, shared: Shared, asked: str | None = None) -> Device:
    asked = "cuda" if (shared.cluster, shared.device) == ("cuda", "auto") else asked or shared.device
    device = runner.device(asked)
    why = " No GPU is usable here: `gpuprior doctor` says why." * ((asked, device) == ("auto", "cpu"))
    terminal.notice(f"Device: {device}, {runner}.{why}")
    return device


def output_of(model: Model, all_costs: bool, contributions: bool, reference: Source | None) -> Output:
    return Output(model, all_costs, contributions, reference_rows(model, reference) if reference else None)


def score(
    output: Output,
    source: Source,
    out: str,
    runner: Runner,
    device: Device,
    keep: Sequence[str],
    allow: Sequence[str],
    overwrite: bool,
) -> dict[str, Any]:
    model, where = output.model, Location.of(out)
    if not model.schema.named and source.names != model.schema.inputs:
        terminal.warning(f"This model has no column names, so those of {source.where} go by position.")
    with terminal.progress(source.rows) as advance:
        summary = run.score(
            output,
            source,
            where,
            runner,
            device,
            keep=keep,
            allow=allow,
            overwrite=overwrite,
            advance=advance,
        )
    for line in shift_notices(summary["columns"]):
        terminal.warning(line)
    if not model.distributions:
        terminal.notice(NOT_CHECKED)
    if unseen := {
        name: round(own["unseen"] * summary["rows"])
        for name, own in summary["columns"].items()
        if own["unseen"]
    }:
        terminal.warning(f"{sum(unseen.values()):,} unseen categories count as missing, in {quoted(unseen)}.")
    if count := summary["rows_without_prior"]:
        terminal.warning(f"{count:,} rows have a missing prior, and start from the base rate.")
    if count := summary["cells_escaped"]:
        terminal.warning(
            f"{count:,} cells that a spreadsheet would run as formulas were escaped with a leading "
            "apostrophe."
        )
    terminal.say(terminal.scoring(summary, where, run.summary_of(where)))
    return summary


def check_fail_on(names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f'There is no verdict "{name}" to fail on here. {nearest(name, known)}')


def fail_on(names: Sequence[str], verdicts: dict[str, Any]) -> None:
    asked = {name: verdicts[name] for name in names if name in verdicts}
    for name, own in asked.items():
        if own["good"] is None:
            terminal.warning(f'The check "{name}" neither passed nor failed. {own["text"]}')
    if failed := [
        f'The check "{name}" failed. {own["text"]}' for name, own in asked.items() if own["good"] is False
    ]:
        raise CheckError(" ".join(failed))


def rival(given: str, source: Source, folder: Location | None = None) -> Rival:
    """A column of the rows, or else a model file. A job's paths are from its `folder`."""
    if given in match_names(source.names, (given,)):
        return Rival(f'the column "{given}"', given)
    where = folder / os.path.expanduser(given) if folder and "://" not in given else Location.of(given)
    if not where.exists():
        raise InputError(
            f'"{given}" is neither a model file nor a column of {source.where}. '
            f"{nearest(given, source.names)}"
        )
    return Rival(str(where), open_model(where))


def labelled(
    model: Model,
    source: Source,
    runner: Runner,
    target: str | None = None,
    weight: str | None = None,
    sampled: bool | None = None,
    group: str | None = None,
) -> FileDataset:
    """Rows whose target and weights go by training's names, unless these are given."""
    target = target or model.target.column
    if target == TARGET:
        raise InputError("This model does not record its target's name. Name the column with --target.")
    if not weight and model.weight:
        weight = model.weight if model.weight in match_names(source.names, (model.weight,)) else None
        if not weight:
            log.warning(
                '%s lacks the weight column "%s", so every row counts the same.', source.where, model.weight
            )
    return FileDataset(source, Labelling(target, weight, group), runner, sampled)

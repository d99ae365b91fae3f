"""What commands do with a model file: open it, score with it, evaluate it, export it."""

import json
import logging
from collections.abc import Sequence

from gpuprior.cli import terminal
from gpuprior.cli.options import Shared
from gpuprior.data.dataset import TARGET, Labelling
from gpuprior.data.profile import shift_notices
from gpuprior.data.table import match_names
from gpuprior.errors import InputError, quoted
from gpuprior.evaluate import pipeline
from gpuprior.evaluate.evaluation import Evaluation
from gpuprior.files.dataset import FileDataset
from gpuprior.files.location import Location, protect
from gpuprior.files.sources import Source
from gpuprior.model import archive
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Device, gpu_fault
from gpuprior.runtime.partitions import Runner
from gpuprior.score import run

log = logging.getLogger(__name__)


def load(path: str, costs: str | None = None) -> Model:
    model = archive.load(Location.of(path))
    if not costs:
        return model
    from gpuprior.cli.job_file import read_costs

    return model.with_costs(read_costs(Location.of(costs)))


def device_for(runner: Runner, shared: Shared, asked: str | None = None) -> Device:
    asked = "cuda" if (shared.cluster, shared.device) == ("cuda", "auto") else asked or shared.device
    device = runner.device(asked)
    why = (
        f" No GPU is used: {gpu_fault()}." if (asked, device) == ("auto", "cpu") and not runner.remote else ""
    )
    terminal.notice(f"Device: {device}, {runner}.{why}")
    return device


def score(
    model: Model,
    source: Source,
    out: str,
    runner: Runner,
    device: Device,
    keep: Sequence[str],
    overwrite: bool,
) -> None:
    where = Location.of(out)
    with terminal.progress(source.rows) as advance:
        summary = run.score(
            model, source, where, runner, device, keep=keep, overwrite=overwrite, advance=advance
        )
    for line in shift_notices(summary["columns"]):
        terminal.notice(line)
    if unseen := {
        name: round(own["unseen"] * summary["rows"])
        for name, own in summary["columns"].items()
        if own["unseen"]
    }:
        terminal.notice(f"{sum(unseen.values()):,} unseen categories count as missing, in {quoted(unseen)}.")
    if count := summary["rows_without_prior"]:
        terminal.notice(f"{count:,} rows have a missing prior, and start from the base rate.")
    if count := summary["cells_escaped"]:
        terminal.notice(
            f"{count:,} cells that a spreadsheet would run as formulas were escaped with a leading "
            "apostrophe."
        )
    terminal.say(terminal.scoring(summary, where, run.summary_of(where)))


def evaluate(
    model: Model,
    source: Source,
    runner: Runner,
    device: Device,
    target: str | None = None,
    weight: str | None = None,
    sampled: bool | None = None,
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
    return pipeline.evaluate(model, FileDataset(source, Labelling(target, weight), runner, sampled), device)


def export(path: str, out: str, overwrite: bool) -> None:
    from gpuprior.exchange import boosters

    model, where = load(path), Location.of(out)
    stem, _, form = where.name.rpartition(".")
    if form not in ("ubj", "json"):
        raise InputError(f"XGBoost reads a model from a .ubj or .json file, which {where} is not.")
    beside = where.parent / f"{stem}.gpuprior.json"
    protect(where, [Location.of(path)])
    if where.exists() and not overwrite:
        raise InputError(f"{where} exists already. Pass --overwrite to replace it.")
    beside.write(json.dumps(boosters.companion(model), indent=2).encode())
    where.write(bytes(boosters.to_booster(model).save_raw(form)))
    if model.prior.needs:
        terminal.notice(
            "This model has a prior. Without it as base_margin, XGBoost predicts wrongly and does not warn."
        )
    if model.variants:
        terminal.notice("Variants are not exported, so XGBoost's probabilities will differ a little.")
    terminal.say(f"XGBoost model: {where}\nVocabulary and prior: {beside}")

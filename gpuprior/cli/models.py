"""What commands do with a model file: open it, score with it, export it."""

import json
from collections.abc import Sequence

from gpuprior import archive, batch
from gpuprior.cli import terminal
from gpuprior.cli.options import Shared
from gpuprior.data.files import Location, protect
from gpuprior.data.profile import shift_notices
from gpuprior.data.sources import Source
from gpuprior.errors import InputError, quoted
from gpuprior.model import Model
from gpuprior.runtime.device import Device, gpu_fault
from gpuprior.runtime.partitions import Runner


def load(path: str, costs: str | None = None) -> Model:
    model = archive.load(Location.of(path))
    if not costs:
        return model
    from gpuprior.job import read_costs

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
        summary = batch.score(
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
    terminal.say(terminal.scoring(summary, where, batch.summary_of(where)))


def export(path: str, out: str, overwrite: bool) -> None:
    from gpuprior import exchange

    model, where = load(path), Location.of(out)
    stem, _, form = where.name.rpartition(".")
    if form not in ("ubj", "json"):
        raise InputError(f"XGBoost reads a model from a .ubj or .json file, which {where} is not.")
    beside = where.parent / f"{stem}.gpuprior.json"
    protect(where, [Location.of(path)])
    if where.exists() and not overwrite:
        raise InputError(f"{where} exists already. Pass --overwrite to replace it.")
    beside.write(json.dumps(exchange.companion(model), indent=2).encode())
    where.write(bytes(exchange.to_booster(model).save_raw(form)))
    if model.prior.needs:
        terminal.notice(
            "This model has a prior. Without it as base_margin, XGBoost predicts wrongly and does not warn."
        )
    if model.variants:
        terminal.notice("Variants are not exported, so XGBoost's probabilities will differ a little.")
    terminal.say(f"XGBoost model: {where}\nVocabulary and prior: {beside}")

"""The commands that bring a model from another library, and take one to XGBoost."""

import json
import re
import time
from dataclasses import replace
from typing import Any

from gpuprior.cli import models, terminal
from gpuprior.data.spelling import INTEGER
from gpuprior.errors import InputError
from gpuprior.exchange import xgboost_out
from gpuprior.exchange.foreign import Told
from gpuprior.exchange.model_files import import_file
from gpuprior.files.location import Location, protect
from gpuprior.method.priors import Prior
from gpuprior.model import archive
from gpuprior.model.description import describe


def told(
    classes: str | None,
    margins: list[str] | None,
    exposure: str | None,
    rounds: str | None,
    missing: float | None,
    categories: str | None,
    trained_on: str | None,
) -> Told:
    labels: list[Any] | None = [label.strip() for label in classes.split(",")] if classes else None
    if labels and all(re.fullmatch(INTEGER, label) for label in labels):
        labels = list(map(int, labels))
    margin: Any = margins[0] if margins else None
    if margins and len(margins) > 1:
        margin = dict(zip(labels or range(len(margins)), margins, strict=False))
    return Told(
        Prior(margin=margin, exposure=exposure) if margins or exposure else None,
        labels,
        int(rounds) if rounds and rounds.isdecimal() else rounds,
        missing,
        _read_json(Location.of(categories)) if categories else None,
        trained_on,
    )


def _read_json(where: Location) -> Any:
    content = where.read()
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f'{where} is not JSON such as {{"grade": ["A", "B"]}}: {error}') from None


def _vacant(out: str, reads: list[str | None], overwrite: bool) -> Location:
    where = Location.of(out)
    protect(where, [Location.of(path) for path in reads if path])
    if where.exists() and not overwrite:
        raise InputError(f"{where} exists already. Pass --overwrite to replace it.")
    return where


def import_(path: str, out: str, told: Told, costs: str | None, target: str | None, overwrite: bool) -> None:
    began, where = time.perf_counter(), _vacant(out, [path, costs], overwrite)
    model = models.with_costs_from(import_file(Location.of(path), told), costs)
    model = replace(model, target=replace(model.target, column=target)) if target else model
    archive.save(model, where)
    terminal.say(terminal.training(describe(model), time.perf_counter() - began, where))


def export(path: str, out: str, overwrite: bool) -> None:
    model, where = models.load(path), _vacant(out, [path], overwrite)
    xgboost_out.export(model, where)
    if model.prior.needs:
        terminal.warning(
            "This model has a prior. Without it as base_margin, XGBoost predicts wrongly and does not warn."
        )
    if model.variants:
        terminal.warning("Variants are not exported, so XGBoost's probabilities will differ a little.")
    terminal.say(f"XGBoost model: {where}\nVocabulary and prior: {xgboost_out.companion_of(where)}")

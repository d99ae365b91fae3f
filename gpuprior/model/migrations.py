"""From each released format's document to the next one's. Plain data in, plain data out."""

from collections.abc import Callable
from typing import Any

from gpuprior.method.formulas import naming

Plain = dict[str, Any]


def _renamed(table: Plain, **new_names: str) -> Plain:
    return {new_names.get(key, key): value for key, value in dict(table).items()}


def _with_columns_named(costs: Plain) -> Plain:
    """Text was always a column's name, even if it now reads as a formula."""
    cells = [[naming(own) if isinstance(own, str) else own for own in row] for row in costs["cells"]]
    return costs | {"cells": cells, "limits": []}


def _from_1(document: Plain) -> Plain:
    profiles = [_renamed(own, spread="robust_sd") for own in document["profiles"]]
    history: Plain = _renamed(document["history"]) | {"recalibrations": []}
    columns: Plain = _renamed(document["schema"])
    columns["features"] = [_renamed(own) | {"zoned": None, "convention": None} for own in columns["features"]]
    return _renamed(document, schema="columns") | {
        "columns": columns,
        "profiles": profiles,
        "history": history,
        "distributions": [],
        "prior": _renamed(document["prior"]) | {"base_known": True},
        "imported": None,
        "reasons": None,
        "mean_prior": [],
        "costs": document["costs"] and _with_columns_named(_renamed(document["costs"])),
    }


STEPS: dict[int, Callable[[Plain], Plain]] = {1: _from_1}
FORMAT = len(STEPS) + 1


def up_to_date(document: Plain, version: int) -> Plain:
    for step in range(version, FORMAT):
        document = STEPS[step](document)
    return document

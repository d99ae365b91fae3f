"""Our models as stock XGBoost boosters."""

import json
import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.forest import xgb_writer
from gpuprior.model.fitted import Model


def column_names(model: Model) -> list[str]:
    """The matrix's columns, without the marks that XGBoost refuses in a name."""
    names = [re.sub(r"[\[\]<]", "_", name) for name in model.feature_names]
    return names if len(set(names)) == len(names) else [f"{name}_{at}" for at, name in enumerate(names)]


def to_booster(model: Model, *, named: bool) -> Any:
    """Its `base_score` is the base rate; a margin replaces that."""
    names = column_names(model) if named else None
    return xgb_writer.write_booster(
        model.forest, model.loss.objective, model.loss.base_score(model.prior.base), names
    )


def companion_of(where: Location) -> Location:
    return where.parent / f"{where.name.rpartition('.')[0]}.gpuprior.json"


def export(model: Model, where: Location) -> None:
    """A file that every XGBoost from 1.7 on reads alike, and its companion.

    Before 3.1 a `base_score` is one bare number, and a list is taken for 0.5. So several classes'
    base rates go into the trees, unless a margin is to replace them anyway.
    """
    form = where.name.rpartition(".")[2]
    if form not in ("ubj", "json"):
        raise InputError(f"XGBoost reads a model from a .ubj or .json file, which {where} is not.")
    if model.loss.outputs > 1 and not model.prior.needs:
        forest, zeros = model.forest.raised_by(np.array(model.prior.base)), (0.0,) * model.loss.outputs
        model = replace(model, forest=forest, prior=replace(model.prior, base=zeros))
    loss, names = model.loss, column_names(model) if model.schema.named else None
    base_score = loss.base_score(model.prior.base)[:1]
    companion_of(where).write(json.dumps(_companion(model), indent=2).encode())
    where.write(xgb_writer.saved(model.forest, loss.objective, base_score, names, form))


def _companion(model: Model) -> dict[str, Any]:
    """What someone who has only the booster needs to build its matrix and its margin."""
    found = {
        "classes": list(model.target.classes),
        "columns": list(model.feature_names),
        "feature_names": column_names(model) if model.schema.named else None,
        "features": [asdict(feature) for feature in model.schema.features],
        "densities": [asdict(density) for density in model.densities],
        "needs_base_margin": bool(model.prior.needs),
        "prior": asdict(model.prior),
    }
    return json.loads(json.dumps(found), parse_constant=str)

"""Our models as stock XGBoost boosters."""

import json
import logging
import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gpuprior.errors import InputError, quoted
from gpuprior.files.location import Location
from gpuprior.forest import xgb, xgb_writer
from gpuprior.model.fitted import Model

log = logging.getLogger(__name__)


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
    features = model.schema.features
    if crowded := [own.name for own in features if own.convention and own.convention.narrowing.crowded]:
        log.warning(
            "XGBoost's float32 cannot tell apart the cuts of %s. Give it the rows of transform().",
            quoted(crowded),
        )
    encoded = any(
        own.kind != "number" or own.origin or (own.convention and own.convention.missing) for own in features
    )
    encoded = encoded or bool(crowded or model.densities or model.prior.needs)
    companion_of(where).write(json.dumps(_companion(model), indent=2).encode())
    where.write(
        xgb_writer.saved(
            model.forest, loss.objective, base_score, names, form, {xgb.ENCODED: "1"} if encoded else {}
        )
    )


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

"""Monotone and interaction constraints: which features they mean, and whether they can hold."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gpuprior.errors import InputError, nearest
from gpuprior.model.fitted import Model
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Settings

MONOTONE, INTERACTION = "monotone_constraints", "interaction_constraints"


def is_monotone(settings: Mapping[str, Any]) -> bool:
    """Of settings as a model's history keeps them."""
    given = dict(settings.get("xgb_params") or {}).get(MONOTONE)
    return "1" in str(list(given.values()) if isinstance(given, Mapping) else given)


def by_name(settings: Settings, model: Model, roles: Roles) -> Settings:
    """The same settings, with each constraint checked and naming its feature."""
    given = settings.xgb_params
    changes: dict[str, Any] = {}
    inputs = list(model.schema.inputs)
    offered = roles.candidates([*inputs, *(set(roles.labelling.names) - set(inputs))], "The data")

    def name_of(column: Any) -> str:
        name = str(column)
        if isinstance(column, int) and name not in inputs:
            readings = {
                own[column] for own in (offered, inputs)[: 1 if roles.features else 2] if column < len(own)
            }
            if len(readings) > 1:
                raise InputError(
                    f"A constraint's position {column} is {' or '.join(sorted(readings))}, "
                    "depending on whether columns that are not features count. Give its name."
                )
            name = next(iter(readings), name)
        if name not in model.feature_names:
            raise InputError(
                f'A constraint in xgb_params names "{name}", which is not a feature. '
                f"{nearest(name, model.feature_names)}"
            )
        return name

    if signs := _parsed(given, MONOTONE):
        if not isinstance(signs, Mapping):
            signs = dict(zip(_listed(signs, offered, inputs), signs, strict=True))
        if odd := [sign for sign in signs.values() if sign not in (-1, 0, 1)]:
            raise InputError(f"{MONOTONE} holds {odd[0]!r}, but a direction is 1, -1 or 0.")
        signs = {name_of(column): int(sign) for column, sign in signs.items() if sign}
        for name in signs:
            _check_monotone(name, model)
        changes[MONOTONE] = signs
    if groups := _parsed(given, INTERACTION):
        if isinstance(groups, Mapping) or not all(isinstance(group, list | tuple) for group in groups):
            raise InputError(
                f'{INTERACTION} is a list of lists of columns, as in [["age", "income"], ["area"]].'
            )
        changes[INTERACTION] = [list(map(name_of, group)) for group in groups]
    others = {key: value for key, value in given.items() if key not in (MONOTONE, INTERACTION)}
    return settings.model_copy(update={"xgb_params": others | changes})


def _parsed(params: Mapping[str, Any], key: str) -> Any:
    """XGBoost also takes these as text, such as "(1,0,-1)"."""
    value = params.get(key)
    try:
        value = (
            json.loads(value.replace("(", "[").replace(")", "]").replace(",]", "]"))
            if isinstance(value, str)
            else value
        )
        return value if value is None or isinstance(value, Mapping) else list(value)
    except ValueError, TypeError:
        raise InputError(
            f"xgb_params has {key} = {params[key]!r}, which is neither a table nor a list."
        ) from None


def _listed(signs: Sequence[int], offered: list[str], inputs: list[str]) -> list[str]:
    for columns in (offered, inputs):
        if len(columns) == len(signs):
            return columns
    raise InputError(
        f"{MONOTONE} lists {len(signs)} directions, but {len(offered)} columns may be features. "
        f'Give one for each, or give them by name, as in {{"{offered[0]}": 1}}.'
    )


def _check_monotone(name: str, model: Model) -> None:
    """The trees can keep a constraint only where nothing else reads the column."""
    if len(model.target.classes) > 2:
        raise InputError(
            f"{MONOTONE} cannot hold for the probabilities of more than two classes. Remove them."
        )
    if model.target.classes:
        model.target.require_positive("A monotone constraint")
    obstacles = {
        "is categorical": model.forest.categorical[model.feature_names.index(name)],
        "has a density, through which the trees could go either way": any(
            model.schema.names[own.feature] == name for own in model.densities
        ),
        "is read by the prior, which could go either way": name in model.prior.needs,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise InputError(f'Column "{name}" cannot have a monotone constraint, since it {obstacle}.')

"""The keys of a job's [model] table, which are also the estimators' parameters."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gpuprior.errors import MOST_VARIANTS, InputError, nearest
from gpuprior.method.losses import Task


class Section(BaseModel):
    """A table of settings, in which an unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise InputError(f'unknown key "{key}". {nearest(key, cls.model_fields)}')
        return {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}

    @classmethod
    def checked[S: Section](cls: type[S], given: Mapping[str, Any], source: str) -> S:
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            raise InputError(f"{source}: {_explain(invalid.errors())}") from None


def _explain(faults: list[Any]) -> str:
    def place(fault: Any) -> str:  # pydantic also lists the branch of a union that it tried
        keys = [str(key) for key in fault["loc"]]
        return ".".join(
            key
            for key in keys
            if "[" not in key and "-" not in key and key not in ("int", "float", "str", "bool")
        )

    first = faults[0]
    if first["type"] == "missing":
        return f"{place(first)} is required."
    if first["type"] == "value_error":
        return f"{place(first)}: {first['ctx']['error']}".removeprefix(": ")
    wishes = dict.fromkeys(
        fault["msg"].removeprefix("Input should be ") for fault in faults if place(fault) == place(first)
    )
    return f"{place(first)} is {first['input']!r}, but should be {' or '.join(wishes)}."


class Settings(Section):
    task: Task = "classification"
    n_estimators: Annotated[int, Field(ge=1)] | None = None
    max_depth: Annotated[int, Field(ge=0)] = 6
    learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.05
    early_stopping: bool = True
    folds: Literal["auto"] | Annotated[int, Field(ge=1, le=100)] = "auto"
    calibration: Literal["leaves", "none"] = "leaves"
    solver: Literal["native", "cuml", "sklearn"] = "native"
    variants: Literal["auto"] | Annotated[int, Field(ge=0, le=MOST_VARIANTS)] = "auto"
    variant_scale: Literal["auto"] | Annotated[float, Field(ge=0, allow_inf_nan=False)] = "auto"
    random_state: Annotated[int, Field(ge=0, lt=2**32)] = 0
    xgb_params: dict[str, Any] = Field(default_factory=dict)

    @property
    def rounds(self) -> int:
        return self.n_estimators or (10_000 if self.early_stopping else 500)

    def recorded(self) -> dict[str, Any]:
        """As a model's history keeps them."""
        return self.model_dump(include=set(Settings.model_fields))

    def changed(self, changes: Mapping[str, Any], source: str) -> Settings:
        """With these values. A key that is not one of ours is XGBoost's."""
        own = {key: value for key, value in changes.items() if key in Settings.model_fields}
        theirs = {key.removeprefix("xgb_params."): value for key, value in changes.items() if key not in own}
        kept = {key: value for key, value in self.xgb_params.items() if key not in own}
        return Settings.checked(self.recorded() | own | {"xgb_params": kept | theirs}, source)


class Tuning(Section):
    grid: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    resampling: Literal["bootstrap", "kfold"] = "bootstrap"
    repeats: Annotated[int, Field(ge=2, le=1000)] | None = None  # 25 bootstraps, or 5 folds

"""Format 2 of `model.json`, key by key. A change to a released key here needs a migration.

These classes are the format. The model's own classes may change freely, as long as `write` and
`read` still lead from one to the other.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gpuprior.data.conventions import Convention
from gpuprior.data.profile import Profile
from gpuprior.data.schema import Feature, Schema
from gpuprior.data.target import Target
from gpuprior.method.costs import CostTable, Limit
from gpuprior.method.densities import Density
from gpuprior.method.drift import Distribution
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.method.reasons import Reasons
from gpuprior.method.rules import Belief, Condition
from gpuprior.method.variants import Variants
from gpuprior.model.fitted import History, Imported, Model, Recalibration

_Label = bool | int | float | str
_Numbers = tuple[float, ...]
_Names = tuple[str, ...]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", from_attributes=True, defer_build=True)


class _Convention(_Part):
    holds: Literal["numbers", "codes", "text", "values", "unnamed", "anything"]
    cuts: _Numbers
    missing: tuple[float, float] | None
    required: bool
    least_levels: int
    coded: bool


class _Feature(_Part):
    name: str
    kind: Literal["number", "category", "time"]
    levels: _Names
    origin: float
    capped: bool
    date_format: str | None
    zoned: bool | None
    convention: _Convention | None


class _Columns(_Part):
    features: tuple[_Feature, ...]
    inputs: _Names
    named: bool


class _Target(_Part):
    column: str
    classes: tuple[_Label, ...]
    positive_known: bool


class _Loss(_Part):
    task: Literal["classification", "regression", "count", "gamma", "tweedie"]
    outputs: int
    tweedie_power: float
    dispersion: float


class _Condition(_Part):
    column: str
    bounds: dict[Literal["min", "max", "above", "below"], float]
    among: _Names
    others: _Names


class _Belief(_Part):
    conditions: tuple[_Condition, ...]
    stated: tuple[float | None, ...]
    strength: float


class _Prior(_Part):
    base: _Numbers
    intercept: _Numbers
    slope: float
    columns: _Names
    margins: _Names
    sign: float
    exposure: str | None
    negative_rate: float
    beliefs: tuple[_Belief, ...]
    rule_margins: tuple[_Numbers, ...]
    base_known: bool


class _Density(_Part):
    feature: int
    family: Literal["normal", "poisson", "lognormal", "exponential", "bernoulli"]
    means: _Numbers
    variances: _Numbers
    origin: float


class _Profile(_Part):
    missing: float
    unseen: float
    low: float
    high: float
    robust_sd: float
    whole: bool


class _Distribution(_Part):
    name: str
    role: Literal["feature", "prior", "exposure", "cost", "score"]
    cuts: _Numbers | None
    shares: Annotated[tuple[Annotated[float, Field(ge=0, le=1)], ...], Field(min_length=1)]
    rows: Annotated[int, Field(ge=1)]
    commonest: Annotated[float, Field(gt=0, le=1)]


class _Variants(_Part):
    scale: float
    noise: tuple[_Numbers, ...]


class _Limit(_Part):
    action: _Label
    max_share: float | None
    max_rows: int | None
    budget: float | None
    spend: float | str | None
    per: str | None


class _Reasons(_Part):
    count: int
    groups: dict[str, tuple[_Label, ...]] | None
    only: tuple[_Label, ...] | None
    positive: _Label | None


class _Costs(_Part):
    actions: tuple[_Label, ...]
    cells: tuple[tuple[float | str, ...], ...]
    limits: tuple[_Limit, ...]


class _Recalibration(_Part):
    rows: int
    held_out: dict[str, float]
    strength: float
    slope: float


class _History(_Part):
    rows: int
    rounds: tuple[int, ...]
    held_out: dict[str, float]
    calibration_strength: float | None
    calibration_slope: float | None
    rule_rows: tuple[int, ...]
    settings: dict[str, Any]
    tuning: tuple[dict[str, Any], ...]
    recalibrations: tuple[_Recalibration, ...]


class _Imported(_Part):
    library: str
    saved_rounds: int
    reweighted_by: str | None


class Document(_Part):
    columns: _Columns
    target: _Target
    loss: _Loss
    prior: _Prior
    densities: tuple[_Density, ...]
    profiles: tuple[_Profile, ...]
    distributions: tuple[_Distribution, ...]
    variants: _Variants | None
    costs: _Costs | None
    weight: str | None
    history: _History
    imported: _Imported | None
    reasons: _Reasons | None
    mean_prior: _Numbers


_CLASSES: dict[type, Any] = {
    _Convention: Convention,
    _Feature: Feature,
    _Columns: Schema,
    _Target: Target,
    _Loss: Loss,
    _Condition: Condition,
    _Belief: Belief,
    _Prior: FittedPrior,
    _Density: Density,
    _Profile: Profile,
    _Distribution: Distribution,
    _Variants: Variants,
    _Limit: Limit,
    _Reasons: Reasons,
    _Costs: CostTable,
    _Recalibration: Recalibration,
    _History: History,
    _Imported: Imported,
}


def write(model: Model) -> dict[str, Any]:
    parts = {key: getattr(model, "schema" if key == "columns" else key) for key in Document.model_fields}
    return Document(**parts).model_dump()


def _built(value: Any) -> Any:
    if isinstance(value, _Part):
        return _CLASSES[type(value)](**{key: _built(own) for key, own in value})
    return tuple(map(_built, value)) if isinstance(value, tuple) else value


def read(document: dict[str, Any]) -> dict[str, Any]:
    """The model's parts, but for its arrays. A document of another shape is a `ValueError`."""
    return {"schema" if key == "columns" else key: _built(own) for key, own in Document(**document)}

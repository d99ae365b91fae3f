"""The job file: its sections, and reading it."""

import os
import tomllib
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from gpuprior.data.dataset import Labelling
from gpuprior.data.spelling import Dialect
from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.method.costs import Costs, Limit
from gpuprior.method.priors import Prior
from gpuprior.method.reasons import Reasons
from gpuprior.method.rules import Rule
from gpuprior.model.fitted import Model
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Section, Settings, Tuning


class DataSection(Section):
    train: str
    target: str
    test: str | None = None
    score: str | None = None
    validation: str | None = None
    reference: str | None = None
    validation_sampled: bool | None = None
    test_sampled: bool | None = None
    positive: bool | int | float | str | None = None
    features: list[str] | None = None
    drop: list[str] = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)
    categorical: list[str] = Field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    header: bool | None = None
    quotes: bool | None = None


class ModelSection(Settings):
    path: str
    booster: str | None = None  # an XGBoost or LightGBM model to calibrate, in place of growing trees


class BoosterSection(Section):
    classes: list[bool | int | float | str] | None = None
    rounds: int | str | None = None
    missing: float | None = None
    categories: dict[str, list[Any]] | None = None
    trained_on: str | None = None


class RuleSection(Section):
    when: dict[str, Any]
    value: float | dict[str, float]
    strength: float = Rule.strength


class PriorSection(Section):
    column: str | dict[str, str] | None = None
    margin: str | dict[str, str] | None = None
    exposure: str | None = None
    negative_rate: float | None = None
    rules: list[RuleSection] = Field(default_factory=list)


class OutputSection(Section):
    scores: str | None = None
    report: str | None = None
    keep: list[str] = Field(default_factory=list)
    by: list[str] = Field(default_factory=list)
    against: str | None = None
    fail_on: list[str] = Field(default_factory=list)
    allow: list[str] = Field(default_factory=list)
    all_costs: bool = False
    contributions: bool = False


class LimitSection(Section):
    action: str
    max_share: float | None = None
    max_rows: int | None = None
    budget: float | None = None
    spend: float | str | None = None
    per: str | None = None


class ReasonsSection(Section):
    count: int = Reasons.count
    groups: dict[str, list[str]] | None = None
    only: list[bool | int | str] | None = None
    positive: bool | int | float | str | None = None


class Policy(Section):
    """How rows are decided and explained. A --costs file holds just this."""

    costs: dict[str, dict[str, Any]] | None = None
    limits: list[LimitSection] | None = None
    reasons: ReasonsSection | None = None

    @property
    def parts(self) -> tuple[Costs | None, list[Limit] | None, Reasons | None]:
        return (
            None if self.costs is None else Costs(self.costs),
            None if self.limits is None else [Limit(**dict(own)) for own in self.limits],
            None if self.reasons is None else Reasons(**dict(self.reasons)),
        )

    def given_to(self, model: Model) -> Model:
        costs, limits, reasons = self.parts
        return model.with_costs(costs, limits).with_reasons(reasons)


class Job(Policy):
    data: DataSection
    model: ModelSection
    booster: BoosterSection = BoosterSection()
    prior: PriorSection | None = None
    densities: dict[str, str] = Field(default_factory=dict)
    tune: Tuning | None = None
    output: OutputSection = OutputSection()

    @property
    def roles(self) -> Roles:
        data, prior = self.data, None
        if self.prior:
            rules = [Rule(**dict(rule)) for rule in self.prior.rules]
            prior = Prior(**self.prior.model_dump(exclude={"rules"}), rules=rules)
        costs, limits, reasons = self.parts
        return Roles(
            Labelling(data.target, data.weight, data.group),
            data.positive,
            data.features,
            data.drop,
            data.categorical,
            prior,
            costs,
            self.densities,
            limits or (),
            reasons,
            data.include,
        )

    def dialect(self, flags: Dialect) -> Dialect:
        """The command line's options, and the job's where those are silent."""
        return Dialect(
            **{key: getattr(self.data, key) if value is None else value for key, value in vars(flags).items()}
        )


_PATHS = {
    "data": ("train", "test", "score", "validation", "reference"),
    "model": ("path", "booster"),
    "output": ("scores", "report"),
}


def _read_toml(where: Location) -> dict[str, Any]:
    try:
        return tomllib.loads(where.read().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{where} is not valid TOML: {error}") from None


def read_policy(where: Location) -> Policy:
    document = _read_toml(where)
    if not document.keys() & Policy.model_fields:
        raise InputError(f"{where} has no [costs.ACTION], [[limits]] or [reasons].")
    others = Job.model_fields.keys() - Policy.model_fields  # a whole job file will do
    return Policy.checked({key: value for key, value in document.items() if key not in others}, str(where))


def read_job(where: Location, changes: Sequence[str] = ()) -> Job:
    """`changes` are `section.key=value`. Paths come back resolved against the job file's folder."""
    document = _read_toml(where)
    for change in changes:
        _apply(document, change)
    for section, keys in _PATHS.items():
        table = document.get(section)
        for key in keys:
            if isinstance(table, dict) and isinstance(path := table.get(key), str):
                if not path.strip():
                    raise InputError(f"{where}: {section}.{key} is empty.")
                table[key] = path if "://" in path else (where.parent / os.path.expanduser(path)).url
    return Job.checked(document, str(where))


def _apply(document: dict[str, Any], change: str) -> None:
    name, equals, text = change.partition("=")
    *sections, key = name.strip().split(".")
    if not equals or not sections:
        raise InputError(f'--set takes section.key=value, as in model.max_depth=4, not "{change}".')
    table = document
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f'--set {name}: "{section}" is not a table.')
    try:
        table[key] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has taken the quotes off a string
        table[key] = text

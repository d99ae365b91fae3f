"""The fitted model: everything that takes a table to a response."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuprior.data.profile import Profile
from gpuprior.data.schema import Schema
from gpuprior.data.table import Table
from gpuprior.data.target import Target
from gpuprior.errors import InputError
from gpuprior.forest import walk
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.method import costs as cost_tables
from gpuprior.method import densities as density_features
from gpuprior.method import variants as nearby
from gpuprior.method.costs import Costs, CostTable, Limit
from gpuprior.method.decisions import Decisions
from gpuprior.method.densities import Density
from gpuprior.method.drift import Distribution
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.method.reasons import Reasons, Wording
from gpuprior.method.rows import Rows
from gpuprior.method.variants import Variants
from gpuprior.runtime.device import Array, Device, move


@dataclass(frozen=True)
class Recalibration:
    """What one call of `calibrate` found."""

    rows: int
    held_out: dict[str, float]
    strength: float
    slope: float


@dataclass(frozen=True)
class History:
    """What training found. Scoring uses none of it."""

    rows: int = 0
    rounds: tuple[int, ...] = ()  # of each fold
    held_out: dict[str, float] = field(default_factory=dict)  # the loss after each stage
    calibration_strength: float | None = None
    calibration_slope: float | None = None
    rule_rows: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    tuning: tuple[dict[str, Any], ...] = ()
    recalibrations: tuple[Recalibration, ...] = ()


@dataclass(frozen=True)
class Imported:
    """Where a model came from, if another library trained it."""

    library: str
    saved_rounds: int  # of which `History.rounds` are used
    reweighted_by: str | None = None  # a setting that distorts its probabilities, until it is calibrated


@dataclass(frozen=True, eq=False)
class Model:
    schema: Schema
    target: Target
    loss: Loss
    prior: FittedPrior
    forest: Forest
    raw_values: np.ndarray | None = None  # the leaf values before calibration
    densities: tuple[Density, ...] = ()
    profiles: tuple[Profile, ...] = ()
    distributions: tuple[Distribution, ...] = ()
    variants: Variants | None = None
    costs: CostTable | None = None
    weight: str | None = None
    history: History = field(default_factory=History)
    imported: Imported | None = None
    reasons: Reasons | None = None
    mean_prior: tuple[float, ...] = ()  # the prior's mean margin in training, where that is known

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """The columns without which there is no prediction."""
        return tuple(dict.fromkeys((*self.schema.names, *self.prior.needs)))

    @cached_property
    def needs_to_decide(self) -> tuple[str, ...]:
        costs = self.costs or CostTable((), ())
        return tuple(dict.fromkeys((*self.needs, *costs.needs, *filter(None, [costs.per]))))

    @property
    def limited(self) -> bool:
        """Whether a row's decision depends on the other rows."""
        return bool(self.costs and self.costs.limits)

    @cached_property
    def contributors(self) -> tuple[str, ...]:
        """What its score is shared among."""
        others = ["prior"] * bool(self.prior.needs) + ["variants"] * bool(self.variants)
        return *self.schema.names, *(f"({name})" if name in self.schema.names else name for name in others)

    @cached_property
    def wording(self) -> Wording:
        names = self.contributors[: -1 if self.variants else None]
        return Wording.of(
            self.reasons or Reasons(), names, self.target, Decisions(self.target, self.costs).outcomes
        )

    @property
    def decisions(self) -> Decisions:
        if self.costs and self.imported and (cause := self.imported.reweighted_by):
            raise InputError(
                f"This model was trained with {cause}, so its scores are not probabilities, and costs would "
                "decide wrongly. Calibrate it first, on labelled rows that it has not seen."
            )
        return Decisions(self.target, self.costs)

    @property
    def response_bytes(self) -> int:
        return 8 * max(1, len(self.target.classes))

    @cached_property
    def row_bytes(self) -> int:
        """About what scoring makes of a row: what the trees see, its prior, and its results twice over."""
        return 4 * len(self.forest.categorical) + 4 * self.response_bytes

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the matrix's rows: the features, then their densities."""
        return self.names_of_features(self.schema.names)

    def names_of_features(self, names: Sequence[str]) -> tuple[str, ...]:
        densities = (
            f"{names[own.feature]}_density_{label}" for own in self.densities for label in self.target.classes
        )
        return *names, *densities

    def importance_by_input(self) -> np.ndarray:
        """Each input column's share of the gain, with that of its densities. Other columns have none."""
        schema, classes = self.schema, len(self.target.classes)
        place = {name: at for at, name in enumerate(schema.inputs)}
        sources = [
            *schema.names,
            *(schema.names[own.feature] for own in self.densities for _ in range(classes)),
        ]
        return np.bincount([place[name] for name in sources], self.forest.importance(), len(place))

    @cached_property
    def canonical_order(self) -> np.ndarray:
        """The matrix's rows in an order that does not depend on that of the table's columns."""
        names, classes = self.schema.names, len(self.target.classes)
        by_content = sorted(range(len(names)), key=lambda at: (astuple(self.profiles[at]), names[at]))
        densities = sorted(
            range(len(self.densities)), key=lambda at: by_content.index(self.densities[at].feature)
        )
        return np.array(
            [*by_content, *(len(names) + at * classes + k for at in densities for k in range(classes))]
        )

    @cached_property
    def moves(self) -> Moves:
        return self.variants.moves(self.profiles) if self.variants else Moves.none(len(self.schema.features))

    @cached_property
    def uncalibrated(self) -> Model:
        forest = self.forest if self.raw_values is None else self.forest.with_leaf_values(self.raw_values)
        return replace(self, forest=forest, raw_values=None, variants=None)

    def with_names(self, new: Mapping[str, str]) -> Model:
        """A model that went by position, with the names of a table's columns."""
        features = tuple(replace(own, name=new[own.name]) for own in self.schema.features)
        settings, listed = dict(self.history.settings), (self.reasons and self.reasons.groups) or {}
        groups = {label: [new.get(str(name), name) for name in own] for label, own in listed.items()}
        if signs := (settings.get("xgb_params") or {}).get("monotone_constraints"):
            settings["xgb_params"] = {
                "monotone_constraints": {new[name]: sign for name, sign in signs.items()}
            }
        return replace(
            self,
            schema=Schema(features, tuple(new[name] for name in self.schema.inputs)),
            prior=self.prior.with_names(new),
            costs=self.costs and self.costs.with_names(new),
            distributions=tuple(replace(own, name=new.get(own.name, own.name)) for own in self.distributions),
            history=replace(self.history, settings=settings),
            reasons=self.reasons and replace(self.reasons, groups=groups),
        )

    def with_costs(self, costs: Costs | None, limits: Sequence[Limit] | None = None) -> Model:
        """Either takes the place of the model's own, and leaves the other as it is."""
        table = self.costs if costs is None else cost_tables.resolve(costs, self.target)
        if table is None and limits:
            raise InputError("Limits are on the actions of costs, but this model has none. Give it costs.")
        if table is None or (costs is None and limits is None):
            return self
        kept = self.costs.limits if self.costs else ()
        return replace(self, costs=table.with_limits(kept if limits is None else limits))

    def with_costs_among(self, names: Callable[[], Sequence[str]]) -> Model:
        """For a table whose `names` may include one that looks like a cost's formula."""
        costs = self.costs.among(names()) if self.costs and self.costs.has_formulas else self.costs
        return self if costs == self.costs else replace(self, costs=costs)

    def with_reasons(self, reasons: Reasons | int | None) -> Model:
        """A count alone keeps the model's own groups. They are checked at once."""
        if reasons is None:
            return self
        model = replace(
            self,
            reasons=reasons
            if isinstance(reasons, Reasons)
            else replace(self.reasons or Reasons(), count=reasons),
        )
        if model.reasons and model.reasons.count:
            _ = model.wording
        return model

    def with_variants(self, count: int | None) -> Model:
        if count is None or count == (len(self.variants.noise) if self.variants else 0):
            return self
        if not self.profiles:
            raise InputError(
                "Variants need each column's scale, which an imported model learns from calibrate()."
            )
        scale, seed = (
            self.variants.scale if self.variants else nearby.DEFAULT_SCALE,
            self.history.settings.get("random_state", 0),
        )
        return replace(
            self, variants=Variants.draw(count, scale, len(self.profiles), seed) if count else None
        )

    def encode(self, table: Table, device: Device, *, costs: bool = False) -> tuple[Rows, np.ndarray]:
        """An aligned table's rows on the device, and each feature's count of unseen labels."""
        matrix, unseen = self.schema.encode(table, device)
        read = *self.prior.read(table, self.loss), self.costs.read(table) if costs and self.costs else None
        unused = matrix[:0].copy()
        prior, log_exposure, cost_columns = (unused if own is None else move(own, device) for own in read)
        return Rows(matrix, prior, log_exposure, cost_columns, 0.0), unseen

    def features(self, matrix: Array) -> Array:
        """What the trees see."""
        return density_features.extend(self.densities, matrix)

    def margin(self, rows: Rows) -> Array:
        return walk.respond(self.forest, self.features(rows.matrix), self.prior.margin(rows), Link.IDENTITY)

    def leaves(self, rows: Rows) -> Array:
        """Each row's leaf, trees by rows, as the library that grew the trees numbers it."""
        nodes = walk.leaf_numbers(self.forest, self.features(rows.matrix))
        if self.imported and self.imported.library == "LightGBM":  # it counts leaves apart from splits
            nodes -= rows.xp.asarray(self.forest.sizes[:, None] // 2)
        return nodes

    def respond(self, rows: Rows, *, variants: bool = True) -> Array:
        """Every class's probability, or the expected value, by rows."""
        prior, link = self.prior.margin(rows), self.loss.link
        if not self.densities:
            return walk.respond(self.forest, rows.matrix, prior, link, self.moves if variants else None)

        def once(matrix: Array) -> Array:  # densities follow the moved values
            return walk.respond(self.forest, self.features(matrix), prior, link)

        return (
            nearby.average(once, rows.matrix, self.moves) if variants and self.variants else once(rows.matrix)
        )

    def stages(self, rows: Rows, base: FittedPrior | None = None) -> dict[str, Array]:
        """The response as each stage joins the ones before it, from its own `base` rate or another."""
        found = {"base rate": self.loss.response((base or self.prior.base_alone).full_margin(rows))}
        if self.prior.informs:
            found["prior"] = self.loss.response(self.prior.full_margin(rows))
        forests = {"trees": self.uncalibrated.forest}
        if self.raw_values is not None:
            forests["calibrated"] = self.forest
        matrix, prior = self.features(rows.matrix), self.prior.margin(rows)
        found.update(
            zip(forests, walk.respond_alike([*forests.values()], matrix, prior, self.loss.link), strict=True)
        )
        if self.variants:
            found["variants"] = self.respond(rows)
        return found

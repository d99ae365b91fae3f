"""The fitted model: everything that takes a table to a response."""

from dataclasses import dataclass, field, replace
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
from gpuprior.runtime.device import Array, Device, move
from gpuprior.stages import costs as cost_tables
from gpuprior.stages import densities as density_features
from gpuprior.stages import variants as nearby
from gpuprior.stages.costs import Costs, CostTable
from gpuprior.stages.densities import Density
from gpuprior.stages.losses import Loss
from gpuprior.stages.priors import FittedPrior
from gpuprior.stages.rows import Rows
from gpuprior.stages.variants import Variants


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
    variants: Variants | None = None
    costs: CostTable | None = None
    weight: str | None = None
    history: History = field(default_factory=History)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """The columns without which there is no prediction. Decisions may need more."""
        return tuple(dict.fromkeys((*self.schema.names, *self.prior.needs)))

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the matrix's rows: the features, then their densities."""
        names = self.schema.names
        return (
            *names,
            *(
                f"{names[own.feature]}_density_{label}"
                for own in self.densities
                for label in self.target.classes
            ),
        )

    @cached_property
    def moves(self) -> Moves:
        return self.variants.moves(self.profiles) if self.variants else Moves.none(len(self.schema.features))

    @cached_property
    def uncalibrated(self) -> "Model":
        forest = self.forest if self.raw_values is None else self.forest.with_leaf_values(self.raw_values)
        return replace(self, forest=forest, raw_values=None, variants=None)

    def with_costs(self, costs: Costs | None) -> "Model":
        return self if costs is None else replace(self, costs=cost_tables.resolve(costs, self.target))

    def with_variants(self, count: int | None) -> "Model":
        if count is None or count == (len(self.variants.noise) if self.variants else 0):
            return self
        if not self.profiles:
            raise InputError(
                "Variants need each column's spread, which an imported model learns from calibrate()."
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
        fields = self.prior.read(table, self.loss)
        if costs and self.costs and self.costs.needs:
            fields["costs"] = self.costs.read(table)
        return Rows(matrix, **{name: move(array, device) for name, array in fields.items()}), unseen

    def features(self, matrix: Array) -> Array:
        """What the trees see."""
        return density_features.extend(self.densities, matrix)

    def margin(self, rows: Rows) -> Array:
        return walk.respond(self.forest, self.features(rows.matrix), self.prior.margin(rows), Link.IDENTITY)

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

    def stages(self, rows: Rows) -> dict[str, Array]:
        """The response as each stage joins the ones before it."""
        found = {"base rate": self.loss.response(self.prior.base_alone.full_margin(rows))}
        if self.prior.informs:
            found["prior"] = self.loss.response(self.prior.full_margin(rows))
        found["trees"] = self.uncalibrated.respond(rows)
        if self.raw_values is not None:
            found["calibrated"] = self.respond(rows, variants=False)
        if self.variants:
            found["variants"] = self.respond(rows)
        return found

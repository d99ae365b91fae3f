"""What each column of the training data is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuprior.data.dataset import Labelling
from gpuprior.data.table import require
from gpuprior.errors import InputError
from gpuprior.method.costs import Costs, Limit, columns_of
from gpuprior.method.priors import Prior
from gpuprior.method.reasons import Reasons


@dataclass(frozen=True)
class Roles:
    labelling: Labelling
    positive: Any = None
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    prior: Prior | None = None
    costs: Costs | None = None
    densities: Mapping[str, str] = field(default_factory=dict)
    limits: Sequence[Limit] = ()
    reasons: Reasons | int | None = None
    include: Sequence[str] = ()
    names: Sequence[str] = ()  # of the data, which settle whether a cost is a column or a formula

    @property
    def reserved(self) -> list[str]:
        """The columns that are features only if listed as such."""
        own = [
            *(self.prior.value_columns() if self.prior else []),
            *columns_of(self.costs, self.limits, self.names),
        ]
        return list(dict.fromkeys([*self.labelling.names, *own]))

    @property
    def tested(self) -> list[str]:
        return self.prior.tested_columns() if self.prior else []

    @property
    def mentioned(self) -> tuple[str, ...]:
        listed = *(self.features or ()), *self.drop, *self.categorical, *self.densities, *self.include
        return *self.reserved, *listed, *self.tested

    def candidates(self, names: Sequence[str], source: str) -> list[str]:
        """The columns that may become features."""
        target = self.labelling.target
        require(names, [target], source, ", which is the target")
        require(names, self.tested, source, ", which a prior rule tests")
        require(names, self.mentioned, source)
        if clash := [name for name in self.include if name in (target, *self.drop)]:
            raise InputError(
                f'"{clash[0]}" cannot be included as a feature, since it is the target or is dropped.'
            )
        if self.features is None:
            left_out = {*self.reserved, *self.drop} - set(self.include)
            return [name for name in names if name not in left_out]
        if self.drop:
            raise InputError("Give either features or drop, not both.")
        if target in self.features:
            raise InputError(f'The target "{target}" cannot also be a feature.')
        return list(dict.fromkeys([*self.features, *self.include]))

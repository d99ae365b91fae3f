"""The columns of scored rows: the decisions, then any costs, reasons and contributions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuprior.errors import InputError
from gpuprior.method.rows import Rows
from gpuprior.model.explainer import Explainer
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array

LEAST_EFFECT = 1e-6  # of a large step in the margin; rounding can leave less where there is none


@dataclass(frozen=True, eq=False)
class Output:
    model: Model
    all_costs: bool = False
    contributions: bool = False
    reference: Rows | None = None

    def __post_init__(self) -> None:
        if self.all_costs and not self.model.costs:
            raise InputError("All the costs were asked for, but this model has none. Give it costs.")
        if self.reference is not None and not self.explains:
            raise InputError("Reference rows are for reasons or contributions. Ask for one of those.")

    @property
    def _count(self) -> int:
        return self.model.reasons.count if self.model.reasons else 0

    @property
    def explains(self) -> bool:
        return bool(self._count or self.contributions)

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self.model, self.reference)

    @cached_property
    def _reasons(self) -> list[str]:
        return [f"reason_{rank + 1}" for rank in range(self._count)]

    @cached_property
    def labels(self) -> dict[str, tuple[Any, ...]]:
        """The columns that hold places among labels, and those labels."""
        reasons = (*self.model.wording.labels, None) if self._count else ()
        return self.model.decisions.labels | dict.fromkeys(self._reasons, reasons)

    @cached_property
    def _added(self) -> list[str]:
        model, terms = self.model, self.model.contributors if self.contributions else ()
        base = "(base)" if "base" in terms else "base"
        return [
            *(f"cost_{action}" for action in (model.costs.actions if model.costs and self.all_costs else ())),
            *self._reasons,
            *(f"{name}_effect" for name in self._reasons),
            *(f"contribution_{name}" for name in ((*terms, base) if terms else ())),
        ]

    @property
    def names(self) -> list[str]:
        return [*self.model.decisions.names, *self._added]

    @property
    def row_bytes(self) -> int:
        return (
            self.model.row_bytes + 16 * len(self._added) + (self.explainer.row_bytes if self.explains else 0)
        )

    def of(self, rows: Rows, response: Array, chosen: Array = None) -> dict[str, Array]:
        """`chosen` is each row's action, where limits have settled that."""
        costs, found = self.model.costs, self.model.decisions.of(response, rows.costs, chosen)
        added = list(costs.expected(response, rows.costs)) if costs and self.all_costs else []
        if self.explains:
            added += self._explained(rows, response, found)
        return found | dict(zip(self._added, added, strict=True))

    def _explained(self, rows: Rows, response: Array, found: dict[str, Array]) -> list[Array]:
        model, xp = self.model, rows.xp
        outputs = found["prediction"] if model.loss.outputs > 1 else xp.zeros(len(rows), np.int32)

        def terms(at: Array) -> Array:
            """With several classes, those of the predicted one."""
            each = self.explainer.terms(rows if len(at) == len(rows) else rows.at(at), response[:, at])
            return each[0] if len(each) == 1 else each[outputs[at], :, xp.arange(len(at))].T

        everyone = xp.arange(len(rows))
        whole = terms(everyone) if self.contributions else None
        columns = [] if whole is None else [*whole, xp.asarray(self.explainer.base)[outputs]]
        if not self._count:
            return columns
        only = model.wording.only
        at = everyone if only is None else xp.flatnonzero(xp.asarray(only)[found[model.decisions.outcome]])
        places = xp.full((self._count, len(rows)), len(model.wording.labels), np.int32)
        effects = xp.full(places.shape, np.nan)
        pushes = model.wording.sign * (terms(at) if whole is None else whole[:, at])
        places[:, at], effects[:, at] = model.wording.top(pushes, self._count, LEAST_EFFECT * model.loss.unit)
        return [*places, *effects, *columns]

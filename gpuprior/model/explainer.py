"""Contributions that add up to what a model scored: its features', its prior's and its variants'."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuprior.errors import InputError
from gpuprior.forest.moves import Link
from gpuprior.method.rows import Rows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, namespace

if TYPE_CHECKING:
    from gpuprior.forest.shap.plan import Plan

_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Explainer:
    model: Model
    reference: Rows | None = None  # on the host

    def __post_init__(self) -> None:
        if self.reference is not None and not len(self.reference):
            raise InputError("The reference has no rows.")

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "reference": self.reference}

    @cached_property
    def _plan(self) -> Plan:
        from gpuprior.forest.shap.plan import Plan  # most runs explain nothing

        reference = None if self.reference is None else self.model.features(self.reference.matrix)
        return Plan.of(self.model.forest, reference)

    @cached_property
    def _usual_prior(self) -> np.ndarray:
        model = self.model
        return np.array(
            model.mean_prior or model.prior.base
            if self.reference is None
            else model.prior.mean(self.reference)
        )

    @property
    def base(self) -> np.ndarray:
        """By output: the mean margin of the rows that are compared with."""
        return self._plan.base + self._usual_prior

    @property
    def row_bytes(self) -> int:
        return 3 * 8 * self.model.loss.outputs * (len(self.model.forest.categorical) + 2)

    def terms(self, rows: Rows, response: Array = None) -> Array:
        """Outputs by the model's `contributors` by rows. `response` is the rows' own, if it is at hand."""
        model, xp = self.model, rows.xp
        features, classes = len(model.schema.features), len(model.target.classes)
        found = self._plan.contributions(model.features(rows.matrix))
        for at in range(features, found.shape[1]):
            found[:, model.densities[(at - features) // classes].feature] += found[:, at]
        others = (
            [model.prior.full_margin(rows) - xp.asarray(self._usual_prior[:, None])]
            if model.prior.needs
            else []
        )
        if model.variants:
            moved = self._link(model.respond(rows) if response is None else response)
            others.append(moved - self._link(model.respond(rows, variants=False)))
        return (
            xp.concatenate([found[:, :features], xp.stack(others, axis=1)], axis=1)
            if others
            else found[:, :features]
        )

    def _link(self, response: Array) -> Array:
        if self.model.loss.link == Link.IDENTITY:
            return response
        logs = namespace(response).log(response + _TINY)
        return logs[1:] - logs[:1] if self.model.loss.link == Link.LOGIT else logs

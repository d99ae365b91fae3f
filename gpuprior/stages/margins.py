"""The ways to hand XGBoost a prior's margin. Each gives a matrix's fields and training options.

`base_margin` is the plain way. But from XGBoost 3.5 a matrix that has one is predicted afresh,
through every tree so far, in each round, which made 200 rounds 30 times slower. So it is used
only where nothing else will do.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost

from gpuprior.forest.moves import Link
from gpuprior.runtime.device import Array, Device
from gpuprior.stages.losses import Loss
from gpuprior.stages.priors import FittedPrior

_FORGETS_MARGINS = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 5)


def _by_rows(margin: Array) -> Array:
    return margin.T if len(margin) > 1 else margin[0]


@dataclass(frozen=True)
class AsBaseMargin:
    loss: Loss

    def fields(self, margin: Array, target: Array) -> dict[str, Array]:
        return {"label": target, "base_margin": _by_rows(margin)}

    def params(self) -> dict[str, Any]:
        # The margin replaces `base_score`; setting it only spares XGBoost the estimate.
        return self.loss.objective | {"base_score": 0.5}

    def hooks(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class AsBaseScore(AsBaseMargin):
    """Every row has the same margin."""

    base: tuple[float, ...]

    def fields(self, margin: Array, target: Array) -> dict[str, Array]:
        return {"label": target}

    def params(self) -> dict[str, Any]:
        return self.loss.objective | {"base_score": self.loss.base_score(self.base)}


@dataclass(frozen=True)
class AsResiduals(AsBaseMargin):
    """Squared error fits what the prior leaves, which also loses least to float32."""

    scale: float

    def fields(self, margin: Array, target: Array) -> dict[str, Array]:
        return {"label": (target - margin[0]) * self.scale}

    def params(self) -> dict[str, Any]:
        return self.loss.objective | {"base_score": 0.0}


@dataclass(frozen=True)
class AsObjective(AsBaseMargin):
    """Our own loss adds the margin. It travels as the label, the one field with several columns."""

    def fields(self, margin: Array, target: Array) -> dict[str, Array]:
        return {"label": _by_rows(margin), "label_lower_bound": target}

    def params(self) -> dict[str, Any]:
        gentle = {"max_delta_step": 0.7} if self.loss.task == "count" else {}
        return {"base_score": 0.0, "disable_default_eval_metric": True, **gentle}

    def hooks(self) -> dict[str, Any]:
        return {"obj": self._derivatives, "custom_metric": self._total}

    def _rows(self, trees: np.ndarray, matrix: Any) -> tuple[np.ndarray, ...]:
        shape = -1, self.loss.outputs
        if not hasattr(matrix, "unpacked"):
            weight = matrix.get_weight() * self.loss.dispersion
            target = self.loss.dense(matrix.get_float_info("label_lower_bound")).astype(np.float32)
            matrix.unpacked = (
                matrix.get_label().reshape(shape).T.copy(),
                target,
                weight if len(weight) else np.float32(self.loss.dispersion),
            )
        prior, target, weight = matrix.unpacked
        return prior + trees.reshape(shape).T, target, weight

    def _derivatives(self, trees: np.ndarray, matrix: Any) -> tuple[np.ndarray, np.ndarray]:
        margin, target, weight = self._rows(trees, matrix)
        caution = (
            2 if self.loss.link == Link.SOFTMAX or self.loss.task == "count" else 1
        )  # as in XGBoost's own
        curvature = (caution * self.loss.curvature(margin, weight)).clip(1e-16)
        return self.loss.with_gradient(margin, target, weight)[1].T, curvature.T

    def _total(self, trees: np.ndarray, matrix: Any) -> tuple[str, float]:
        return "loss", float(self.loss.with_gradient(*self._rows(trees, matrix))[0])


def choose(
    prior: FittedPrior, loss: Loss, params: dict[str, Any], device: Device, scale: float
) -> AsBaseMargin:
    if loss.link == Link.IDENTITY:
        return AsResiduals(loss, scale)
    if not prior.needs and prior.negative_rate == 1:
        return AsBaseScore(loss, prior.base)
    # On a GPU our loss would fetch the margins to the host, and XGBoost's metrics would miss them.
    return (
        AsObjective(loss)
        if _FORGETS_MARGINS and device == "cpu" and "eval_metric" not in params
        else AsBaseMargin(loss)
    )

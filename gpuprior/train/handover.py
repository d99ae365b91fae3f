"""The ways to hand XGBoost a prior's margin. All grow the same trees.

`base_margin` is the plain way. But from XGBoost 3.5 a matrix that has one is predicted afresh,
through every tree so far, in each round, which made 200 rounds 30 times slower. So it is used
only where nothing else will do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import xgboost

from gpuprior.forest.moves import Link
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.runtime.device import Array, Device, namespace

_FROM_3_5 = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 5)


class Handed(NamedTuple):
    fields: dict[str, Array]  # of the matrix
    params: dict[str, Any]
    objective: Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]] | None = None


class Handover(Protocol):
    def __call__(self, loss: Loss, margin: Array, target: Array, weight: Array) -> Handed: ...


def _by_rows(margin: Array) -> Array:
    return margin.T if len(margin) > 1 else margin[0]


def as_base_margin(loss: Loss, margin: Array, target: Array, weight: Array) -> Handed:
    every_row = margin + namespace(target).zeros(len(target))
    # The margin replaces `base_score`; setting it only spares XGBoost the estimate.
    params = loss.objective | {"base_score": 0.5}
    return Handed({"label": target, "weight": weight, "base_margin": _by_rows(every_row)}, params)


def as_base_score(loss: Loss, margin: Array, target: Array, weight: Array) -> Handed:
    """Every row has the same margin, which is given once."""
    params = loss.objective | {"base_score": loss.base_score(margin[:, 0].tolist())}
    return Handed({"label": target, "weight": weight}, params)


def as_residuals(loss: Loss, margin: Array, target: Array, weight: Array) -> Handed:
    """Squared error fits what the prior leaves, which also loses least to float32."""
    return Handed({"label": target - margin[0], "weight": weight}, loss.objective | {"base_score": 0.0})


def as_ratios(loss: Loss, margin: Array, target: Array, weight: Array) -> Handed:
    """Under a log link, `target / mean` at the weight `mean ** (2 - power)` has the same derivatives."""
    mean = loss.mean(margin[0])
    fields = {"label": target / mean, "weight": weight * mean ** (2 - loss.power)}
    return Handed(fields, loss.objective | {"base_score": 1.0})


def as_objective(loss: Loss, margin: Array, target: Array, weight: Array) -> Handed:
    """For classes, our own objective adds the margin. Its Hessian is XGBoost's."""
    prior, dense, weight = (own.astype(np.float32) for own in (margin, loss.dense(target), weight))

    def derivatives(trees: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        probability = loss.mean(prior + trees.reshape(-1, loss.outputs).T)
        gradient, hessian = probability - dense, probability * (1 - probability)
        if loss.link == Link.SOFTMAX:
            hessian = abs(gradient) if _FROM_3_5 else 2 * hessian
        return (gradient * weight).T, (hessian * weight).clip(1e-16).T

    return Handed(
        {"label": _by_rows(dense)}, {"base_score": 0.0, "disable_default_eval_metric": True}, derivatives
    )


def choose(prior: FittedPrior, loss: Loss, params: dict[str, Any], device: Device) -> Handover:
    if "eval_metric" in params:  # it must see the target itself, and the whole margin
        return as_base_margin
    if loss.task != "classification":
        return as_residuals if loss.link == Link.IDENTITY else as_ratios
    if not prior.needs and prior.negative_rate == 1:
        return as_base_score
    # On a GPU our objective would fetch the margins to the host.
    return as_objective if _FROM_3_5 and device == "cpu" else as_base_margin

"""Each task's link and loss. Margins are outputs by rows; two classes have one output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpuprior.forest.moves import Link
from gpuprior.runtime.device import Array, fused, namespace

type Task = Literal["classification", "regression", "count", "gamma", "tweedie"]

CLIP = 1e-6  # a probability keeps this far from 0 and 1 when it becomes a margin
OBJECTIVES: dict[Task, str] = {
    "regression": "reg:squarederror",
    "count": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
}
_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Loss:
    task: Task
    outputs: int = 1
    tweedie_power: float = 1.5
    dispersion: float = 1.0  # the noise's variance, which makes a fit blind to the target's unit

    def precision(self, log_exposure: Array) -> Array:
        """A row's weight in a fit, by its exposure. With it, an offset gives the model of the rate."""
        return namespace(log_exposure).exp((self.power - 1) * log_exposure.sum(axis=0))

    @property
    def link(self) -> Link:
        if self.task == "classification":
            return Link.SOFTMAX if self.outputs > 1 else Link.LOGIT
        return Link.IDENTITY if self.task == "regression" else Link.LOG

    @property
    def power(self) -> float:
        """A regression task's variance goes as its mean to this power."""
        return {"count": 1.0, "gamma": 2.0, "tweedie": self.tweedie_power}.get(self.task, 0.0)

    @property
    def unit(self) -> float:
        """A large step on the margin's scale."""
        return self.dispersion**0.5 if self.task == "regression" else 1.0

    @property
    def objective(self) -> dict[str, Any]:
        """XGBoost's parameters for this loss."""
        if self.link == Link.SOFTMAX:
            return {"objective": "multi:softprob", "num_class": self.outputs}
        power = {"tweedie_variance_power": self.power} if self.task == "tweedie" else {}
        return {"objective": OBJECTIVES.get(self.task, "binary:logistic"), **power}

    def base_score(self, margin: Sequence[float]) -> list[float]:
        """A margin as XGBoost's `base_score`, which is on the response's scale but for softmax."""
        return list(margin) if self.link == Link.SOFTMAX else self.mean(np.array(margin)).tolist()

    def margin(self, mean: Array) -> Array:
        """The link: the margin of a probability or an expected value."""
        xp = namespace(mean)
        if self.task == "classification":
            mean = mean.clip(CLIP, 1 - CLIP)
            return xp.log(mean / (1 - mean) if self.outputs == 1 else mean)
        return mean if self.task == "regression" else xp.log(xp.maximum(mean, CLIP**2))

    def mean(self, margin: Array) -> Array:
        """The inverse link."""
        xp = namespace(margin)
        if self.link == Link.SOFTMAX:
            odds = xp.exp(margin - margin.max(axis=0))
            return odds / sum(odds)  # class by class: NumPy's order would depend on the row count
        if self.link == Link.LOGIT:
            return 1 / (1 + xp.exp(xp.minimum(-margin, 700 if margin.itemsize > 4 else 80)))
        return xp.exp(margin) if self.link == Link.LOG else margin

    def response(self, margin: Array) -> Array:
        """What the kernels give: every class's probability, or the expected value."""
        both = namespace(margin).concatenate([-margin, margin]) if self.link == Link.LOGIT else margin
        return self.mean(both)

    def dense(self, target: Array, counts: np.ndarray | None = None) -> Array:
        """The target as outputs by rows. Given each class's count, with Platt's smoothing."""
        if self.task != "classification":
            return target[None]
        xp, classes = namespace(target), max(2, self.outputs)
        own = xp.arange(classes - self.outputs, classes)[:, None] == target
        smoothing = 0.0 if counts is None else xp.asarray(1 / (counts + 2))[target.astype(np.int64)]
        return xp.where(own, 1 - smoothing, smoothing / (classes - 1))

    def with_gradient(self, margin: Array, target: Array, weight: Array) -> tuple[Array, Array]:
        """The negative log-likelihood of a dense target, up to a constant, and its gradient."""
        if self.link == Link.SOFTMAX:
            margin = margin - margin.max(axis=0)
            odds = namespace(margin).exp(margin)
            value, gradient = _softmax_with_gradient(margin, odds, odds.sum(axis=0), target, weight)
        else:
            value, gradient = _with_gradient(
                margin, target, weight, self.dispersion, link=self.link, power=self.power
            )
        return value.sum(), gradient

    def curvature(self, margin: Array, weight: Array) -> Array:
        """The diagonal of the loss's expected Hessian."""
        mean = self.mean(margin)
        variance = (
            mean * (1 - mean)
            if self.task == "classification"
            else mean ** (2 - self.power if self.power else 0)
        )
        return variance * (weight / self.dispersion)

    def of_rows(self, response: Array, target: Array) -> Array:
        """Each row's log loss, or for regression its deviance."""
        if self.task != "classification":
            return _deviance(response[0], target, power=self.power)
        if len(response) == 2:
            return _log_loss(response[1], response[0], target)
        own = response[target.astype(np.int64), namespace(response).arange(len(target))]
        return _log_loss(own, own, target)


@fused
def _with_gradient(
    xp: Any, margin: Array, target: Array, weight: Array, dispersion: float, *, link: Link, power: float
) -> tuple[Array, Array]:
    if link == Link.LOGIT:
        odds = xp.exp(-xp.abs(margin))
        value = xp.log1p(odds) + xp.maximum(margin, 0) - target * margin
        gradient = xp.where(margin >= 0, 1, odds) / (1 + odds) - target
    elif link == Link.IDENTITY:
        gradient = margin - target
        value = gradient**2 / 2
    else:
        margin = xp.clip(margin, -80, 80)  # a line search may overshoot
        up, down = xp.exp((2 - power) * margin), target * xp.exp((1 - power) * margin)
        value = (margin if power == 2 else up / (2 - power)) - (
            target * margin if power == 1 else down / (1 - power)
        )
        gradient = up - down
    weight = weight / dispersion
    return value * weight, gradient * weight


@fused
def _softmax_with_gradient(
    xp: Any, margin: Array, odds: Array, mass: Array, target: Array, weight: Array
) -> tuple[Array, Array]:
    return target * (xp.log(mass) - margin) * weight, (odds / mass - target) * weight


@fused
def _log_loss(xp: Any, positive: Array, negative: Array, target: Array) -> Array:
    return -xp.log(xp.maximum(xp.where(target > 0, positive, negative), _EPSILON))


@fused
def _deviance(xp: Any, mean: Array, y: Array, *, power: float) -> Array:
    if power == 0:
        return (y - mean) ** 2
    if power == 1:
        return 2 * (y * xp.log(xp.where(y > 0, y, mean) / mean) - y + mean)
    if power == 2:
        return 2 * (xp.log(mean / y) + y / mean - 1)
    return 2 * (
        y ** (2 - power) / ((1 - power) * (2 - power))
        - y * mean ** (1 - power) / (1 - power)
        + mean ** (2 - power) / (2 - power)
    )

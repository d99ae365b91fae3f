"""A few slopes and an intercept on the link scale, fitted over partitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuprior.method.descent import minimise
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions

SLOPE_SD = 0.5  # the standard deviation with which a slope is drawn towards 1


class Points(NamedTuple):
    """Rows to fit. All but the weight are outputs by rows."""

    offset: Array
    signals: Sequence[Array]
    target: Array
    weight: Array


@dataclass(frozen=True, eq=False)
class Line:
    slopes: np.ndarray  # one per signal, shared by the outputs
    intercept: np.ndarray  # one per output

    def margin(self, offset: Array, signals: Sequence[Array]) -> Array:
        margin = offset + namespace(offset).asarray(self.intercept[:, None])
        for slope, signal in zip(self.slopes.tolist(), signals, strict=True):
            margin = margin + slope * signal
        return margin


def effective_share(weights: Partitions[Array]) -> float:
    """What to multiply weights by, so that they add up to the rows that they are worth as evidence (Kish)."""
    total, squares = weights.sum(lambda own: (float(own.sum()), float((own**2).sum())))
    return total / squares if squares else 1.0


def fit_line(parts: Partitions[Points], loss: Loss, signals: int, intercept_sd: float) -> Line:
    """Minimise the loss of `offset + slopes · signals + intercept`, drawn towards 1 and 0."""
    rest = np.concatenate([np.ones(signals), np.zeros(loss.outputs)])
    pull = (
        np.concatenate([np.full(signals, SLOPE_SD), np.full(loss.outputs, intercept_sd * loss.unit)]) ** -2.0
    )

    def moments(points: Points) -> np.ndarray:
        margin = Line(rest[:signals], rest[signals:]).margin(points.offset, points.signals)
        curvature = loss.curvature(margin, points.weight)
        sums = [[(curvature * signal**power).sum(axis=1) for signal in points.signals] for power in range(3)]
        return np.array([[to_host(own) for own in row] for row in sums])

    # Centred and scaled by the curvature, the parameters are nearly independent: a few steps do.
    mass, first, second = parts.sum(moments)
    centre = first / (mass + pull[signals:])
    diagonal = np.concatenate([(second - centre * first).clip(0).sum(axis=1), mass[0]]) + pull

    def line_of(centred: np.ndarray) -> Line:
        return Line(centred[:signals], centred[signals:] - (centred[:signals] - 1) @ centre)

    def objective(centred: np.ndarray) -> tuple[float, np.ndarray]:
        line = line_of(centred)

        def share(points: Points) -> tuple[float, np.ndarray]:
            value, residual = loss.with_gradient(
                line.margin(points.offset, points.signals), points.target, points.weight
            )
            slopes = [float((residual * signal).sum()) for signal in points.signals]
            return float(value), np.concatenate([slopes, to_host(residual.sum(axis=1))])

        value, gradient = parts.sum(share)
        away = np.concatenate([line.slopes, line.intercept]) - rest
        gradient = gradient + pull * away
        gradient[:signals] -= centre @ gradient[signals:]
        return value + pull @ away**2 / 2, gradient

    return line_of(minimise(objective, rest, diagonal, tolerance=1e-3))

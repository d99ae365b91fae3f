"""Leaf calibration: new leaf values, from a ridge regression whose strength held-out rows choose.

With `o` the prior's margin and `s` the trees' sum, the calibrated margin is
`o + a·s + b + Σ w[leaf]`. Every step pools the folds, and is kept only as far as their
held-out rows bear it out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuprior.forest.nodes import Forest, starts_of
from gpuprior.forest.walk import Leaves
from gpuprior.method.lines import Line, Points, effective_share, fit_line
from gpuprior.method.losses import Loss
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import solvers
from gpuprior.train.solvers import Design

STRENGTHS = (1.6, 6.4)  # weaker ones add little that a slope on these does not
LEAST_GAIN = 5e-4  # of the held-out loss; the search ends at a strength that gains less
INTERCEPT_SD = 1.0
CHANCE = 2.0  # a step whose gain is z standard errors is scaled by 1 − CHANCE / z²


@dataclass(frozen=True, eq=False)
class Walked:
    """LabelledRows as one fold's trees see them."""

    leaves: Leaves
    prior: Array
    score: Array
    target: Array
    weight: Array

    @classmethod
    def through(cls, forest: Forest, rows: LabelledRows, prior: Array) -> "Walked":
        leaves = Leaves.of(forest, rows.matrix)
        return cls(leaves, prior, leaves.gather(forest.leaf_values), rows.target, rows.weight)

    def __sizeof__(self) -> int:
        return self.leaves.ranks.nbytes


class Sides(NamedTuple):
    training: Walked
    held_out: Walked


@dataclass(frozen=True, eq=False)
class Calibration:
    slope: float
    intercept: np.ndarray
    weights: list[np.ndarray]  # per fold
    strength: float

    def towards(self, other: "Calibration", share: float) -> "Calibration":
        def between(mine: Any, theirs: Any) -> Any:
            return mine + share * (theirs - mine)

        weights = list(map(between, self.weights, other.weights))
        strength = other.strength if share else self.strength
        return Calibration(
            between(self.slope, other.slope), between(self.intercept, other.intercept), weights, strength
        )

    def fold_into(self, forest: Forest, weights: np.ndarray) -> Forest:
        values = self.slope * forest.leaf_values.astype(np.float64) + weights
        return forest.with_leaf_values(values).raised_by(self.intercept)


def _pooled(folds: list[Sides], name: str) -> Array:
    arrays = [getattr(fold.held_out, name) for fold in folds]
    return namespace(arrays[0]).concatenate(arrays, axis=-1)


class _Fit(NamedTuple):
    """A calibration, and each held-out row's weighted loss under it."""

    calibration: Calibration
    losses: Partitions[Array]
    total: float


def _borne_out(before: Partitions[Array], after: Partitions[Array]) -> float:
    """How much of a step to keep. A gain that rests on a row or two is one standard error, so none."""
    gains = before.paired(after).map(lambda pair: pair[0] - pair[1])
    gain, squares = gains.sum(lambda own: (float(own.sum()), float((own**2).sum())))
    return max(0.0, 1 - CHANCE * squares / gain**2) if gain > 0 and gain**2 else 0.0


def calibrate(
    parts: Partitions[list[Sides]],
    loss: Loss,
    sizes: Sequence[int],
    rounds: Sequence[float],
    solver: str = "native",
    *,
    monotone: bool = False,
) -> Calibration:
    """`sizes` counts each fold's leaves, and `rounds` its trees per output."""
    counts, classes, cuts = None, max(2, loss.outputs), starts_of(sizes)[1:-1]
    effective = effective_share(parts.map(lambda folds: _pooled(folds, "weight")))
    if loss.task == "classification":
        counts = parts.sum(
            lambda folds: np.bincount(to_host(_pooled(folds, "target")).astype(int), minlength=classes)
        )

    def scored(folds: list[Sides]) -> tuple[Points, Array]:
        prior, score, target, weight = (
            _pooled(folds, name) for name in ("prior", "score", "target", "weight")
        )
        return Points(prior, [score], loss.dense(target, counts), weight * effective), target

    def judged(calibration: Calibration, held_out: Partitions[tuple[Points, Array]], line: Line) -> _Fit:
        def losses(own: tuple[Points, Array]) -> Array:
            points, target = own
            response = loss.response(line.margin(points.offset, points.signals))
            return loss.of_rows(response, target) * (points.weight / loss.dispersion)

        found = held_out.map(losses)
        return _Fit(calibration, found, found.sum(lambda own: float(own.sum())))

    plain, no_weights = parts.map(scored), np.split(np.zeros(sum(sizes)), cuts)

    def scaled(calibration: Calibration) -> _Fit:
        return judged(calibration, plain, Line(np.array([calibration.slope]), calibration.intercept))

    none = scaled(Calibration(1.0, np.zeros(loss.outputs), no_weights, 0.0))
    line = fit_line(plain.map(lambda own: own[0]), loss, 1, INTERCEPT_SD)
    fitted = scaled(Calibration(float(line.slopes[0]), line.intercept, no_weights, 0.0))
    share = _borne_out(none.losses, fitted.losses)
    if monotone and fitted.calibration.slope < 0:  # that would turn every constraint round
        share = min(share, 1 / (1 - fitted.calibration.slope))
    best = platt = scaled(none.calibration.towards(fitted.calibration, share))
    if monotone:
        return replace(platt.calibration, slope=max(platt.calibration.slope, 0.0))
    start = Line(np.array([platt.calibration.slope]), platt.calibration.intercept)

    def design(walked: Walked) -> Design:
        margin = start.margin(walked.prior, [walked.score])
        return Design(walked.leaves, margin, loss.dense(walked.target), walked.weight * effective)

    designs = parts.map(lambda folds: [design(fold.training) for fold in folds])
    path = (
        solvers.native(designs, loss, rounds, STRENGTHS)
        if solver == "native"
        else solvers.external(solver, designs, rounds, STRENGTHS)
    )
    least = min(platt.total, fitted.total)
    for strength, joined in zip(STRENGTHS, path, strict=False):
        weights = np.split(joined, cuts)

        def corrected(folds: list[Sides], weights: list[np.ndarray] = weights) -> tuple[Points, Array]:
            points, target = scored(folds)
            sums = [fold.held_out.leaves.gather(own) for fold, own in zip(folds, weights, strict=True)]
            trees = start.margin(namespace(target).zeros((1, 1)), points.signals)
            return points._replace(signals=[trees, namespace(target).concatenate(sums, axis=1)]), target

        held_out = parts.map(corrected)
        line = fit_line(held_out.map(lambda own: own[0]), loss, 2, INTERCEPT_SD)
        trees, leaves = line.slopes.tolist()
        slope, intercept = trees * platt.calibration.slope, trees * start.intercept + line.intercept
        found = judged(
            Calibration(slope, intercept, [leaves * own for own in weights], strength), held_out, line
        )
        gained = found.total < least * (1 - LEAST_GAIN)
        if found.total < least:
            best, least = found, found.total
        if not gained:
            break
    return platt.calibration.towards(best.calibration, _borne_out(platt.losses, best.losses))

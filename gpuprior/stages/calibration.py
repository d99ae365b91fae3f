"""Leaf calibration: new leaf values, from a ridge regression whose strength held-out rows choose.

With `o` the prior's margin and `s` the trees' sum, the calibrated margin is
`o + a·s + b + Σ w[leaf]`. Every step pools the folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuprior.forest.nodes import Forest, starts_of
from gpuprior.forest.walk import Leaves
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import solvers
from gpuprior.stages.lines import Line, Points, fit_line
from gpuprior.stages.losses import Loss
from gpuprior.stages.rows import Rows
from gpuprior.stages.solvers import Design

STRENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
PATIENCE = 2
LEAST_GAIN = 5e-4  # of the held-out loss; the search ends after PATIENCE strengths that gain less
INTERCEPT_DOUBT = 1.0


@dataclass(frozen=True, eq=False)
class Walked:
    """Rows as one fold's trees see them."""

    leaves: Leaves
    prior: Array
    score: Array
    target: Array
    weight: Array

    @classmethod
    def through(cls, forest: Forest, rows: Rows, prior: Array) -> "Walked":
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
    loss: float  # on the held-out rows

    def fold_into(self, forest: Forest, weights: np.ndarray) -> Forest:
        values, starts = (
            self.slope * forest.leaf_values.astype(np.float64) + weights,
            forest.order.leaf_starts,
        )
        for output, tree in zip(*np.unique(forest.output, return_index=True), strict=True):
            values[starts[tree] : starts[tree + 1]] += self.intercept[output]
        return forest.with_leaf_values(values)


def _pooled(folds: list[Sides], name: str) -> Array:
    arrays = [getattr(fold.held_out, name) for fold in folds]
    return namespace(arrays[0]).concatenate(arrays, axis=-1)


def _held_out_loss(parts: Partitions[tuple[Points, Array]], line: Line, loss: Loss) -> float:
    def share(held_out: tuple[Points, Array]) -> tuple[float, float]:
        points, target = held_out
        losses = loss.of_rows(loss.response(line.margin(points.offset, points.signals)), target)
        return float((losses * points.weight).sum()), float(points.weight.sum())

    total, weight = parts.sum(share)
    return total / weight


def calibrate(
    parts: Partitions[list[Sides]],
    loss: Loss,
    sizes: Sequence[int],
    rounds: Sequence[float],
    solver: str = "native",
    strengths: Sequence[float] = STRENGTHS,
) -> Calibration:
    """`sizes` counts each fold's leaves, and `rounds` its trees per output."""
    counts, classes = None, max(2, loss.outputs)
    if loss.task == "classification":
        counts = parts.sum(
            lambda folds: np.bincount(to_host(_pooled(folds, "target")).astype(int), minlength=classes)
        )
    cuts = starts_of(sizes)[1:-1]

    def scored(folds: list[Sides]) -> tuple[Points, Array]:
        prior, score, target, weight = (
            _pooled(folds, name) for name in ("prior", "score", "target", "weight")
        )
        return Points(prior, [score], loss.dense(target, counts), weight), target

    def fitted(held_out: Partitions[tuple[Points, Array]], signals: int) -> tuple[Line, float]:
        line = fit_line(held_out.map(lambda own: own[0]), loss, signals, INTERCEPT_DOUBT)
        return line, _held_out_loss(held_out, line, loss)

    platt, value = fitted(parts.map(scored), 1)
    best = Calibration(
        float(platt.slopes[0]), platt.intercept, np.split(np.zeros(sum(sizes)), cuts), 0.0, value
    )

    def design(walked: Walked) -> Design:
        return Design(
            walked.leaves,
            platt.margin(walked.prior, [walked.score]),
            loss.dense(walked.target),
            walked.weight,
        )

    designs = parts.map(lambda folds: [design(fold.training) for fold in folds])
    path = (
        solvers.native(designs, loss, rounds, strengths)
        if solver == "native"
        else solvers.external(solver, designs, rounds, strengths)
    )
    idle = 0
    for strength, joined in zip(strengths, path, strict=False):
        weights = np.split(joined, cuts)

        def corrected(folds: list[Sides], weights: list[np.ndarray] = weights) -> tuple[Points, Array]:
            points, target = scored(folds)
            sums = [fold.held_out.leaves.gather(own) for fold, own in zip(folds, weights, strict=True)]
            scaled = platt.margin(namespace(target).zeros((1, 1)), points.signals)
            return points._replace(signals=[scaled, namespace(target).concatenate(sums, axis=1)]), target

        line, value = fitted(parts.map(corrected), 2)
        trees, leaves = line.slopes.tolist()
        idle = 0 if value < best.loss * (1 - LEAST_GAIN) else idle + 1
        if value < best.loss:
            intercept = trees * platt.intercept + line.intercept
            best = Calibration(
                trees * float(platt.slopes[0]), intercept, [leaves * own for own in weights], strength, value
            )
        if idle == PATIENCE:
            break
    return best

"""Leaf calibration: new leaf values, from a ridge regression whose strength held-out rows choose.

With `o` the prior's margin and `s` the trees' sum, the calibrated margin is
`o + a·s + b + Σ w[leaf]`. Every step pools the folds, and is kept only as far as their
held-out rows bear it out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpuprior.forest.nodes import Forest, starts_of
from gpuprior.forest.walk import Leaves
from gpuprior.method.lines import Line, Points, effective_share, fit_line
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import solvers
from gpuprior.train.solvers import Design

STRENGTHS = (1.6, 6.4)  # weaker ones add little that a slope on these does not
LEAST_GAIN = 5e-4  # of the held-out loss; the search ends at a strength that gains less
LEAST_TRIAL = 2000.0  # a fold with this much held-out loss seldom misses a gain of five times that
INTERCEPT_SD = 1.0
CHANCE = 2.0  # a step whose gain is z standard errors is scaled by 1 − CHANCE / z²


@dataclass(frozen=True, eq=False)
class Walked:
    """Rows as one fold's trees see them."""

    leaves: Leaves
    prior: Array
    score: Array
    target: Array
    weight: Array

    def __sizeof__(self) -> int:
        return self.leaves.ranks.nbytes


class Sides(NamedTuple):
    training: Callable[[], Walked]  # most of the rows, so they are walked only if they are needed
    held_out: Walked


@dataclass(frozen=True, eq=False)
class Calibration:
    slope: float
    intercept: np.ndarray
    weights: list[np.ndarray]  # per fold
    strength: float

    def towards(self, other: Calibration, share: float) -> Calibration:
        def between(mine: Any, theirs: Any) -> Any:
            return mine + share * (theirs - mine)

        weights = list(map(between, self.weights, other.weights, strict=True))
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


class _HeldOut(NamedTuple):
    points: Points  # with smoothed targets
    target: Array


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


@dataclass(frozen=True, eq=False)
class _Folds:
    """The fits that can be made of some folds, each judged on their pooled held-out rows."""

    parts: Partitions[list[Sides]]
    loss: Loss
    sizes: Sequence[int]
    rounds: Sequence[float]
    effective: float  # what a weight of 1 is worth as evidence
    counts: np.ndarray | None  # of each class

    @property
    def first(self) -> _Folds:
        alone = self.parts.map(lambda folds: folds[:1])
        return replace(self, parts=alone, sizes=self.sizes[:1], rounds=self.rounds[:1])

    def _by_fold(self, weights: np.ndarray) -> list[np.ndarray]:
        return np.split(weights, starts_of(self.sizes)[1:-1])

    @cached_property
    def _plain(self) -> Partitions[_HeldOut]:
        loss, effective, counts = self.loss, self.effective, self.counts

        def scored(folds: list[Sides]) -> _HeldOut:
            prior, score, target, weight = (
                _pooled(folds, name) for name in ("prior", "score", "target", "weight")
            )
            return _HeldOut(Points(prior, [score], loss.dense(target, counts), weight * effective), target)

        return self.parts.map(scored)

    def _judged(self, calibration: Calibration, held_out: Partitions[_HeldOut], line: Line) -> _Fit:
        loss = self.loss

        def losses(own: _HeldOut) -> Array:
            response = loss.response(line.margin(own.points.offset, own.points.signals))
            return loss.of_rows(response, own.target) * (own.points.weight / loss.dispersion)

        found = held_out.map(losses)
        return _Fit(calibration, found, found.sum(lambda own: float(own.sum())))

    def scaled(self, slope: float, intercept: np.ndarray) -> _Fit:
        calibration = Calibration(slope, intercept, self._by_fold(np.zeros(sum(self.sizes))), 0.0)
        return self._judged(calibration, self._plain, Line(np.array([slope]), intercept))

    def best_scaled(self) -> _Fit:
        line = fit_line(self._plain.map(lambda own: own.points), self.loss, 1, INTERCEPT_SD)
        return self.scaled(float(line.slopes[0]), line.intercept)

    def weighted(self, start: Calibration, solver: str) -> Iterator[_Fit]:
        """With leaf weights on top of `start`, at each strength in turn."""
        loss, effective, scaling = self.loss, self.effective, Line(np.array([start.slope]), start.intercept)

        def design(walked: Walked) -> Design:
            margin = scaling.margin(walked.prior, [walked.score])
            return Design(walked.leaves, margin, loss.dense(walked.target), walked.weight * effective)

        designs = self.parts.map(lambda folds: [design(fold.training()) for fold in folds])
        path = (
            solvers.native(designs, loss, self.rounds, STRENGTHS)
            if solver == "native"
            else solvers.external(solver, designs, self.rounds, STRENGTHS)
        )
        for strength, weights in zip(STRENGTHS, map(self._by_fold, path), strict=True):
            held_out = self.parts.paired(self._plain).map(partial(_corrected, scaling, weights))
            line = fit_line(held_out.map(lambda own: own.points), loss, 2, INTERCEPT_SD)
            trees, leaves = line.slopes.tolist()
            slope, intercept = trees * start.slope, trees * start.intercept + line.intercept
            found = Calibration(slope, intercept, [leaves * own for own in weights], strength)
            yield self._judged(found, held_out, line)


def _corrected(scaling: Line, weights: list[np.ndarray], part: tuple[list[Sides], _HeldOut]) -> _HeldOut:
    """The rows with two signals: the scaled trees, and the sum of their leaves' weights."""
    folds, (points, target) = part
    xp = namespace(target)
    sums = [fold.held_out.leaves.gather(own) for fold, own in zip(folds, weights, strict=True)]
    signals = [scaling.margin(xp.zeros((1, 1)), points.signals), xp.concatenate(sums, axis=1)]
    return _HeldOut(points._replace(signals=signals), target)


def _gains_nothing(trial: _Folds, start: Calibration, solver: str) -> bool:
    """Whether one fold is enough to show that leaf weights are not worth fitting in the rest."""
    plain = trial.best_scaled().total
    return plain >= LEAST_TRIAL and all(
        found.total >= plain * (1 - LEAST_GAIN) for found in islice(trial.weighted(start, solver), 1)
    )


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
    counts, classes = None, max(2, loss.outputs)
    if loss.task == "classification":
        counts = parts.sum(
            lambda folds: np.bincount(to_host(_pooled(folds, "target")).astype(int), minlength=classes)
        )
    effective = effective_share(parts.map(lambda folds: _pooled(folds, "weight")))
    folds = _Folds(parts, loss, sizes, rounds, effective, counts)
    none, fitted = folds.scaled(1.0, np.zeros(loss.outputs)), folds.best_scaled()
    share = _borne_out(none.losses, fitted.losses)
    if monotone and fitted.calibration.slope < 0:  # that would turn every constraint round
        share = min(share, 1 / (1 - fitted.calibration.slope))
    start = none.calibration.towards(fitted.calibration, share)
    if monotone:
        return replace(start, slope=max(start.slope, 0.0))
    if len(sizes) > 1 and _gains_nothing(folds.first, start, solver):
        return start
    best = platt = folds.scaled(start.slope, start.intercept)
    least = min(platt.total, fitted.total)
    for found in folds.weighted(start, solver):
        gained = found.total < least * (1 - LEAST_GAIN)
        if found.total < least:
            best, least = found, found.total
        if not gained:
            break
    return start.towards(best.calibration, _borne_out(platt.losses, best.losses))

"""Leaf calibration for other libraries' ensembles, which give only leaf numbers and probabilities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuprior.forest.nodes import starts_of
from gpuprior.forest.walk import Leaves, rank_type
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import Device, move
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import calibration
from gpuprior.train.calibration import Calibration, Sides, Walked


class Answers(NamedTuple):
    """What an ensemble says of some rows."""

    leaves: np.ndarray  # trees by rows
    probabilities: np.ndarray  # classes by rows


@dataclass(frozen=True, eq=False)
class Ensemble:
    loss: Loss
    sizes: np.ndarray  # per tree; its last leaf stands for any that training did not reach
    boosted: bool
    every_class: bool  # its training rows held them all

    @classmethod
    def of(cls, loss: Loss, training: Answers, *, boosted: bool, classes: int) -> Ensemble:
        return cls(loss, training.leaves.max(axis=1) + 2, boosted, classes == max(2, loss.outputs))

    def leaves(self, answers: Answers, device: Device) -> Leaves:
        """A boosted tree corrects its own class, and a forest's tree all of them."""
        trees, outputs = np.arange(len(self.sizes)), self.loss.outputs
        output = trees % outputs
        if not (self.boosted and self.every_class):
            trees, output = np.tile(trees, outputs), np.repeat(np.arange(outputs), len(trees))
        starts = starts_of(self.sizes[trees])
        ranks = np.minimum(answers.leaves, self.sizes[:, None] - 1).astype(rank_type(starts))
        return Leaves(
            move(np.ascontiguousarray(ranks[trees]), device), starts, output.astype(np.int32), outputs
        )

    def margin(self, answers: Answers) -> np.ndarray:
        probabilities, trees = answers.probabilities, len(self.sizes)
        if not self.boosted:  # half a vote for each class, since no finite forest is certain
            probabilities = (probabilities * trees + 0.5) / (trees + 0.5 * len(probabilities))
        return self.loss.margin(probabilities[-self.loss.outputs :])

    def walked(self, answers: Answers, target: np.ndarray, weight: np.ndarray, device: Device) -> Walked:
        margin = self.margin(answers)
        arrays = (move(own, device) for own in (np.zeros_like(margin), margin, target, weight))
        return Walked(self.leaves(answers, device), *arrays)


def calibrate(folds: list[Sides], loss: Loss, solver: str) -> Calibration:
    leaves = [fold.held_out.leaves for fold in folds]
    sizes, rounds = (
        [int(own.starts[-1]) for own in leaves],
        [len(own.output) / loss.outputs for own in leaves],
    )
    return calibration.calibrate(Partitions([folds]), loss, sizes, rounds, solver)


def respond(ensembles: Sequence[Ensemble], answers: Iterable[Answers], found: Calibration) -> np.ndarray:
    """The response to the mean of the ensembles' calibrated margins."""
    margin = sum(
        ensemble.leaves(own, "cpu").gather(weights, found.slope * ensemble.margin(own))
        for ensemble, own, weights in zip(ensembles, answers, found.weights, strict=True)
    )
    return ensembles[0].loss.response(margin / len(ensembles) + found.intercept[:, None])

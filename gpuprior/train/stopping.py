"""When boosting ends. These run wherever the trees grow."""

import json
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import xgboost

from gpuprior.errors import InputError
from gpuprior.forest.nodes import Forest, join
from gpuprior.forest.walk import Leaves
from gpuprior.method.losses import Loss
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, namespace, to_host


def patience(params: dict[str, Any]) -> int:
    """The rounds to wait for a better one."""
    return min(100, max(10, round(1.5 / params["learning_rate"])))


class Watch(xgboost.callback.TrainingCallback):
    """Ends boosting that nobody waits for, or that fell back to the CPU, of which XGBoost only warns."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if (
            not epoch
            and self.device not in json.loads(model.save_config())["learner"]["generic_param"]["device"]
        ):
            raise InputError("XGBoost could not use the GPU. Check its CUDA version, or use the CPU.")
        return threads.abandoned()


class _Best(NamedTuple):
    loss: float
    rounds: int
    forests: list[Forest]  # as they stood then
    trees: int


class EarlyStopping(xgboost.callback.TrainingCallback):
    """Keeps the rounds that leave the held-out rows the least loss, summed over a cluster's workers.

    Nothing can stop before its patience has run out, so only then does it read the new trees, and
    walk them all at once. XGBoost's own predicts in each round, which costs a third of the boosting.
    """

    def __init__(
        self,
        loss: Loss,
        params: dict[str, Any],
        rounds: int,
        read: Callable[[Any], Forest],
        matrix: Array,
        margin: Array,
        target: Array,
        weight: Array,
    ) -> None:
        super().__init__()
        self.loss, self.read, self.rounds, self.patience = loss, read, rounds, patience(params)
        self.matrix, self.target, self.weight = matrix, loss.dense(target), weight
        self.prior = self.margin = margin
        self.stride = max(1, self.patience // 6)  # between the rounds at which it may end
        self.reweighs = params.get("booster") == "dart" or any(
            params.get(key) for key in ("rate_drop", "one_drop")
        )
        self.grown: list[Forest] = []
        self.counted, self.best = 0, _Best(math.inf, 1, [], 0)

    @property
    def forest(self) -> Forest:
        return join(self.best.forests).prefix(self.best.trees)

    def _look(self, booster: Any, ends: list[int]) -> None:
        if self.reweighs:  # DART has changed the earlier trees
            self.grown, self.counted, self.margin = [], 0, self.prior
        forest = self.read(booster[self.counted : ends[-1]])
        leaves, values = Leaves.of(forest, self.matrix), forest.leaf_values
        per_round, losses = forest.trees // (ends[-1] - self.counted), []
        for first, stop in pairwise(per_round * (end - self.counted) for end in (self.counted, *ends)):
            own = values[leaves.starts[first] : leaves.starts[stop]]
            self.margin = leaves.of_trees(first, stop).gather(own, self.margin)
            losses.append(self.loss.with_gradient(self.margin, self.target, self.weight)[0])
        totals = xgboost.collective.allreduce(
            to_host(namespace(self.margin).stack(losses)), xgboost.collective.Op.SUM
        )
        self.grown, self.counted = [*self.grown, forest], ends[-1]
        for end, total in zip(ends, totals.tolist(), strict=True):
            if total < self.best.loss or not self.best.forests:
                self.best = _Best(total, end, self.grown, end * per_round)

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        rounds = epoch + 1
        if self.reweighs or rounds in (self.best.rounds + self.patience, self.rounds):
            later = range(rounds if self.reweighs else self.counted + 1, rounds + 1)
            if ends := [end for end in later if (end - 1) % self.stride == 0 or end == self.rounds]:
                self._look(model, ends)
        return rounds - self.best.rounds >= self.patience

"""When boosting ends. These run wherever the trees grow."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import xgboost

from gpuprior.forest.nodes import Forest, join
from gpuprior.forest.walk import Leaves
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import Array, namespace, to_host


def patience(params: dict[str, Any]) -> int:
    """The rounds to wait for a better one."""
    return min(100, max(10, round(1.5 / params["learning_rate"])))


def reweighs(params: dict[str, Any]) -> bool:
    """Whether a round changes the earlier trees, as DART's do."""
    return params.get("booster") == "dart" or any(params.get(key) for key in ("rate_drop", "one_drop"))


class Stopping:
    """Never ends early."""

    def __init__(self, read: Callable[[Any], Forest]) -> None:
        self.read = read

    def is_over(self, booster: Any, rounds: int) -> bool:
        return False

    def forest(self, booster: Any) -> Forest:
        return self.read(booster)


class ByMetric(Stopping):
    """XGBoost's own, by the user's `eval_metric`."""

    def __init__(self, read: Callable[[Any], Forest], params: dict[str, Any], held_out: Any) -> None:
        super().__init__(read)
        self.held_out = held_out
        self.own = xgboost.callback.CallbackContainer(
            [xgboost.callback.EarlyStopping(rounds=patience(params))]
        )

    def is_over(self, booster: Any, rounds: int) -> bool:
        return self.own.after_iteration(booster, rounds - 1, self.held_out, [(self.held_out, "held_out")])

    def forest(self, booster: Any) -> Forest:
        return self.read(booster[: booster.best_iteration + 1])


class _Best(NamedTuple):
    loss: float
    rounds: int
    forests: list[Forest]  # as they stood then
    trees: int


class ByLoss(Stopping):
    """Keeps the rounds that leave the held-out rows the least loss, summed over a cluster's workers.

    Nothing can stop before its patience has run out, so only then does it read the new trees, and
    walk them all at once. XGBoost's own predicts in each round, which costs a third of the boosting.
    """

    def __init__(
        self,
        read: Callable[[Any], Forest],
        params: dict[str, Any],
        rounds: int,
        loss: Loss,
        matrix: Array,
        margin: Array,
        target: Array,
        weight: Array,
    ) -> None:
        super().__init__(read)
        self.loss, self.rounds, self.patience = loss, rounds, patience(params)
        self.matrix, self.target, self.weight = matrix, loss.dense(target), weight
        self.prior = self.margin = margin
        self.stride = max(1, self.patience // 6)  # between the rounds at which it may end
        self.reweighs = reweighs(params)
        self.grown: list[Forest] = []
        self.counted, self.best = 0, _Best(math.inf, 1, [], 0)

    def forest(self, booster: Any) -> Forest:
        return join(self.best.forests).prefix(self.best.trees)

    def _look(self, booster: Any, ends: list[int]) -> None:
        if self.reweighs:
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

    def is_over(self, booster: Any, rounds: int) -> bool:
        if self.reweighs or rounds in (self.best.rounds + self.patience, self.rounds):
            later = range(rounds if self.reweighs else self.counted + 1, rounds + 1)
            if ends := [end for end in later if (end - 1) % self.stride == 0 or end == self.rounds]:
                self._look(booster, ends)
        return rounds - self.best.rounds >= self.patience

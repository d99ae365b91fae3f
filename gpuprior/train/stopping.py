"""When boosting ends. These run wherever the trees grow."""

import json
import math
from typing import Any

import numpy as np
import xgboost

from gpuprior.errors import InputError
from gpuprior.method.losses import Loss
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, namespace
from gpuprior.train.handover import by_rows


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


class EarlyStopping(xgboost.callback.TrainingCallback):
    """Keeps the rounds that leave the held-out rows the least loss, summed over a cluster's workers.

    It looks every few rounds. XGBoost's own looks in each, which costs a third of the boosting.
    """

    def __init__(
        self,
        loss: Loss,
        params: dict[str, Any],
        rounds: int,
        features: Array,
        margin: Array,
        target: Array,
        weight: Array,
    ) -> None:
        super().__init__()
        xp = namespace(features)
        self.loss, self.margin, self.target, self.weight = loss, margin, loss.dense(target), weight
        self.rows = features
        self.patience, self.rounds = patience(params), rounds
        self.reweighs = params.get("booster") == "dart" or any(
            params.get(key) for key in ("rate_drop", "one_drop")
        )
        self.trees = self.no_trees = xp.ascontiguousarray(
            by_rows(xp.zeros((loss.outputs, len(target)), np.float32))
        )
        self.counted, self.best_rounds, self.best = 0, 1, math.inf

    def _held_out_loss(self, booster: Any, rounds: int) -> float:
        if not len(self.rows):
            return 0.0
        start, before = (0, self.no_trees) if self.reweighs else (self.counted, self.trees)
        self.counted = rounds
        self.trees = booster.inplace_predict(
            self.rows, iteration_range=(start, rounds), predict_type="margin", base_margin=before
        )
        margin = self.margin + self.trees.reshape(len(self.rows), -1).T
        return float(self.loss.with_gradient(margin, self.target, self.weight)[0])

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        rounds = epoch + 1
        if epoch % max(1, self.patience // 6) == 0 or rounds == self.rounds:
            own = np.array([self._held_out_loss(model, rounds)])
            (total,) = xgboost.collective.allreduce(own, xgboost.collective.Op.SUM)
            if total < self.best:
                self.best, self.best_rounds = total, rounds
        return rounds - self.best_rounds >= self.patience

    def after_training(self, model: Any) -> Any:
        return model[: self.best_rounds]

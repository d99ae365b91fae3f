"""Growing trees on top of a prior. On a cluster each worker does this with its own rows, in step."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from gpuprior.errors import InputError
from gpuprior.forest.nodes import Forest
from gpuprior.forest.xgb import device_used, learner_in, read_forest
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.method.rows import FoldedRows
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, current_gpu, release_memory
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import handover
from gpuprior.train.folds import Split
from gpuprior.train.handover import Handed
from gpuprior.train.matrices import Binning
from gpuprior.train.picked import Picked
from gpuprior.train.stopping import ByLoss, ByMetric, Stopping


class _Booster(xgboost.Booster):
    """Without the names that XGBoost fetches and compares in each round, letting other folds cut in."""

    feature_names = feature_types = None  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Boosting:
    loss: Loss
    params: dict[str, Any]
    rounds: int
    early_stopping: bool
    binning: Binning
    cuts: Any = None  # a matrix whose bins every fold shares

    def __post_init__(self) -> None:
        if self.device == "cuda" and not xgboost.build_info()["USE_CUDA"]:
            raise InputError(
                "This XGBoost is built for the CPU only. Install its CUDA build, or use the CPU."
            )
        if "eval_metric" in self.params and self._target_scale != 1:
            raise InputError("A target on so extreme a scale cannot have an eval_metric.")

    @property
    def device(self) -> Device:
        return self.binning.device

    @property
    def _target_scale(self) -> float:
        """XGBoost makes no split that gains under 1e-6, and holds gains in float32."""
        return 1.0 if 0.01 <= self.loss.unit <= 1e9 else 2.0 ** -round(math.log2(self.loss.unit))

    def _weight_scale(self, parts: Partitions[FoldedRows], prior: FittedPrior) -> float:
        """`min_child_weight` and `lambda` count Hessians, which under a log link have the target's units."""
        loss = self.loss
        if loss.task != "tweedie":
            return 1 / loss.dispersion if loss.task == "count" else 1.0

        def sums(rows: FoldedRows) -> tuple[float, float]:
            hessian = loss.mean(prior.margin(rows)) ** (2 - loss.power)
            return float((rows.target > 0).sum()), float((rows.weight * hessian).sum())

        events, hessian = parts.sum(sums)
        return (events or 1) / hessian  # as for counts, an event is worth about 1

    def sharing_cuts(self, parts: Partitions[FoldedRows]) -> Boosting:
        if parts.remote:  # a matrix cannot leave the process that made it
            return self
        return replace(self, cuts=parts.in_step(self.binning.cuts))

    def side_by_side[T, R](
        self, parts: Partitions[Any], work: Callable[[T], R], items: Sequence[T]
    ) -> list[R]:
        """Several fits. On small data a core each beats all cores in turn; a cluster or GPU is full."""
        if parts.remote or self.device == "cuda" or len(items) == 1:
            return [work(item) for item in items]
        return threads.together(work, items)

    def grow(self, parts: Partitions[FoldedRows], split: Split, prior: FittedPrior) -> Forest:
        # A worker with no training rows can hang XGBoost on a GPU.
        anchors = list(parts.results(lambda rows: len(split.training(rows.featureless))))
        weight_scale = self._weight_scale(parts, prior)
        return parts.in_step(lambda own: self._grow_here(own, split, prior, weight_scale), anchors)

    def _grow_here(
        self, parts: list[FoldedRows], split: Split, prior: FittedPrior, weight_scale: float
    ) -> Forest:
        loss, params, scale = self.loss, self.params, self._target_scale
        hand = handover.choose(prior, loss, params, self.device)

        def labels(picked: Picked) -> tuple[Array, Array, Array]:
            rows = picked.featureless
            return prior.margin(rows) * scale, rows.target * scale, rows.weight * weight_scale

        def handed(picked: Picked, cuts: Any) -> tuple[Any, Handed]:
            made, xp = hand(loss, *labels(picked)), parts[0].xp
            fields = {name: xp.ascontiguousarray(own, np.float32) for name, own in made.fields.items()}
            made = made._replace(fields={})
            return self.binning.matrix(picked, cuts, fields), made

        unshared = self.cuts is None and self.binning.sampled
        matrix, made = handed(
            Picked(parts, split.training), self.binning.cuts(parts) if unshared else self.cuts
        )
        held, watched, stopping = Picked(parts, split.held_out), [], Stopping(self._read)
        if self.early_stopping and "eval_metric" in params:
            watched = [handed(held, matrix)[0]]
            stopping = ByMetric(self._read, params, *watched)
        elif self.early_stopping:
            stopping = ByLoss(self._read, params, self.rounds, loss, held.map(lambda own: own), *labels(held))
        del held
        forest = self._boost(made, [matrix, *watched], stopping).checked()
        return forest if scale == 1 else forest.with_leaf_values(forest.leaf_values / scale)

    def _boost(self, made: Handed, matrices: list[Any], stopping: Stopping) -> Forest:
        """`xgboost.train` would also evaluate in every round, whether or not there is anything to."""
        release_memory(self.device)
        device = "cpu" if self.device == "cpu" else f"cuda:{current_gpu()}"
        booster = _Booster(
            made.params | self.params | {"device": device, "nthread": threads.count()}, matrices
        )
        for done in range(self.rounds):
            booster.update(matrices[0], done, fobj=made.objective)
            if not done and self.device not in device_used(booster):  # of which XGBoost only warns
                raise InputError("XGBoost could not use the GPU. Check its CUDA version, or use the CPU.")
            if threads.abandoned():
                raise CancelledError
            if stopping.is_over(booster, done + 1):
                break
        return stopping.forest(booster)

    def _read(self, booster: Any) -> Forest:
        """Its trees, on the features in our order."""
        forest, order = read_forest(learner_in(bytes(booster.save_raw("ubj")))), self.binning.order
        feature = np.where(forest.left < 0, 0, order[forest.feature.clip(0, len(order) - 1)])
        return replace(forest, feature=feature.astype(np.int32), categorical=self.binning.categorical)

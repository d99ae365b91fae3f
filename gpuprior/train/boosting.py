"""Growing trees on top of a prior. On a cluster each worker does this with its own rows, in step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xgboost

from gpuprior.errors import InputError
from gpuprior.forest.nodes import Forest
from gpuprior.forest.xgb import learner_in, read_forest
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.method.rows import FoldedRows, concatenate
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, current_gpu, namespace, release_memory
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import handover, stopping
from gpuprior.train.folds import Split
from gpuprior.train.handover import Handed

T = TypeVar("T")
R = TypeVar("R")
Pick = Callable[[FoldedRows], FoldedRows]  # gives the training rows, or the held-out ones


BLOCK_CELLS = 1 << 21


class _Matrix(xgboost.QuantileDMatrix):
    """XGBoost reads a matrix's types back in every round, a tenth of a small fit, only to label its dumps."""

    feature_types = xgboost.QuantileDMatrix.feature_types.getter(lambda self: None)  # type: ignore[attr-defined]


class Side(NamedTuple):
    """The training rows or the held-out ones, as XGBoost is to see them."""

    features: Array  # rows by features
    margin: Array
    target: Array
    weight: Array


@dataclass(frozen=True, eq=False)
class Boosting:
    loss: Loss
    params: dict[str, Any]
    rounds: int
    early_stopping: bool
    categorical: np.ndarray
    order: np.ndarray  # in which XGBoost gets the features
    device: Device
    cuts: Any = None  # a matrix whose bins every fold shares

    def __post_init__(self) -> None:
        if self.device == "cuda" and not xgboost.build_info()["USE_CUDA"]:
            raise InputError(
                "This XGBoost is built for the CPU only. Install its CUDA build, or use the CPU."
            )
        if "eval_metric" in self.params and self._target_scale != 1:
            raise InputError("A target on so extreme a scale cannot have an eval_metric.")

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

    def _picked(self, parts: list[FoldedRows], pick: Pick) -> tuple[Array, FoldedRows]:
        """Some rows' features, copied a block at a time so that only one copy is ever whole; and the rest."""
        xp, block = parts[0].xp, max(1, BLOCK_CELLS // len(self.order))
        picked = [pick(replace(rows, matrix=xp.arange(len(rows))[None])) for rows in parts]
        rest, order, done = concatenate(picked).featureless, xp.asarray(self.order), 0
        release_memory(self.device)
        features = xp.empty((len(rest), len(order)), np.float32)
        for rows, own in zip(parts, picked, strict=True):
            for start in range(0, len(own), block):
                at = own.matrix[0, start : start + block]
                features[done : done + len(at)] = rows.matrix.T[at][:, order]
                done += len(at)
        release_memory(self.device)
        return features, rest

    def _quantised(self, features: Array, cuts: Any, **fields: Array) -> Any:
        xp = namespace(features)
        matrix = _Matrix(
            features,
            ref=cuts,
            feature_types=["c" if categorical else "q" for categorical in self.categorical[self.order]],
            enable_categorical=True,
            max_bin=self.params["max_bin"],
            nthread=threads.count(),
        )
        # Set afterwards, weights do not move the bins, which are then the same under every handover.
        needed = {name: own for name, own in fields.items() if name != "weight" or not (own == 1).all()}
        matrix.set_info(**{name: xp.ascontiguousarray(own, np.float32) for name, own in needed.items()})
        return matrix

    def sharing_cuts(self, parts: Partitions[FoldedRows]) -> "Boosting":
        if parts.remote:  # a matrix cannot leave the process that made it
            return self
        cuts = parts.in_step(lambda own: self._quantised(self._picked(own, lambda rows: rows)[0], None))
        return replace(self, cuts=cuts)

    def side_by_side(self, parts: Partitions[Any], work: Callable[[T], R], items: Sequence[T]) -> list[R]:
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

        def side(pick: Pick) -> Side:
            features, rows = self._picked(parts, pick)
            return Side(features, prior.margin(rows) * scale, rows.target * scale, rows.weight * weight_scale)

        def handed(own: Side, cuts: Any) -> tuple[Any, Handed]:
            made = hand(loss, own.margin, own.target, own.weight)
            return self._quantised(own.features, cuts, **made.fields), made._replace(fields={})

        matrix, made = handed(side(split.training), self.cuts)
        release_memory(self.device)
        callbacks, evals = [stopping.Watch(self.device)], []
        if self.early_stopping and "eval_metric" in params:
            evals.append((handed(side(split.held_out), matrix)[0], "held_out"))
            callbacks.append(xgboost.callback.EarlyStopping(rounds=stopping.patience(params), save_best=True))
        elif self.early_stopping:
            callbacks.append(stopping.EarlyStopping(loss, params, self.rounds, *side(split.held_out)))
        release_memory(self.device)
        device = "cpu" if self.device == "cpu" else f"cuda:{current_gpu()}"
        booster = xgboost.train(
            made.params | params | {"device": device, "nthread": threads.count()},
            matrix,
            self.rounds,
            evals=evals,
            obj=made.objective,
            callbacks=callbacks,
            verbose_eval=False,
        )
        forest = read_forest(learner_in(bytes(booster.save_raw("json"))))
        feature = np.where(forest.left < 0, 0, self.order[forest.feature.clip(0, len(self.order) - 1)])
        forest = replace(forest, feature=feature.astype(np.int32), categorical=self.categorical)
        return forest if scale == 1 else forest.with_leaf_values(forest.leaf_values / scale)

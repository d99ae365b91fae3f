"""Growing trees on top of a prior. The call into XGBoost is all that differs on a cluster."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import xgboost

from gpuprior.errors import InputError
from gpuprior.forest.nodes import Forest
from gpuprior.forest.xgb import learner_of, read_forest
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, current_gpu, release_memory
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import margins
from gpuprior.stages.folds import Split
from gpuprior.stages.losses import Loss
from gpuprior.stages.priors import FittedPrior
from gpuprior.stages.rows import Rows, concatenate

T = TypeVar("T")
R = TypeVar("R")
Side = Callable[[Rows], Rows]  # picks the training rows, or the held-out ones
Fields = Callable[[Rows], dict[str, Array]]


class _Watch(xgboost.callback.TrainingCallback):
    """Runs where the trees grow. XGBoost falls back to the CPU with a warning that only a worker sees."""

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


class _EarlyStopping(xgboost.callback.EarlyStopping):
    """Looks at the held-out rows every few rounds. Looking in each costs a third of the boosting."""

    def __init__(self, learning_rate: float, most: int) -> None:
        patience = min(100, max(10, round(1.5 / learning_rate)))
        super().__init__(rounds=patience)
        self.stride, self.last = max(1, patience // 6), most - 1

    def before_training(self, model: Any) -> Any:
        evaluate, latest = model.eval_set, ""

        def now_and_then(evals: Any, iteration: int, *rest: Any) -> str:
            nonlocal latest
            if iteration % self.stride == 0 or iteration == self.last:
                latest = evaluate(evals, iteration, *rest)
            return latest

        model.eval_set = now_and_then
        return super().before_training(model)

    def after_training(self, model: Any) -> Any:
        del model.eval_set
        return super().after_training(model)


@dataclass(frozen=True)
class Boosting:
    loss: Loss
    params: dict[str, Any]
    rounds: int
    early_stopping: bool
    categorical: Sequence[bool]
    device: Device
    cuts: Any = None  # a matrix whose bins every fold shares

    def __post_init__(self) -> None:
        if self.device == "cuda" and not xgboost.build_info()["USE_CUDA"]:
            raise InputError(
                "This XGBoost is built for the CPU only. Install its CUDA build, or use the CPU."
            )

    @property
    def _layout(self) -> dict[str, Any]:
        types = ["c" if categorical else "q" for categorical in self.categorical]
        return {"feature_types": types, "enable_categorical": True, "max_bin": self.params["max_bin"]}

    def sharing_cuts(self, parts: Partitions[Rows]) -> "Boosting":
        if parts.cluster:  # `xgboost.dask` takes cuts only from the matrix that it is training on
            return self
        release_memory(self.device)
        return replace(
            self,
            cuts=xgboost.QuantileDMatrix(
                concatenate(parts.items).matrix.T, nthread=threads.count(), **self._layout
            ),
        )

    def side_by_side(self, parts: Partitions[Rows], work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Several fits. On small data a core each beats all cores in turn; a cluster or GPU is full."""
        if parts.cluster or self.device == "cuda" or len(items) == 1:
            return [work(item) for item in items]
        return threads.together(work, items)

    def grow(self, parts: Partitions[Rows], split: Split, prior: FittedPrior) -> Forest:
        # XGBoost makes no split that gains under 1e-6, so a tiny target is scaled up for it.
        scale = 2.0 ** -round(math.log2(self.loss.unit)) if self.loss.unit < 0.01 else 1.0
        # Tweedie's curvature is in the target's units, and a tiny one never reaches min_child_weight.
        heft = (
            1 / self.loss.dispersion if self.loss.task == "tweedie" and self.loss.dispersion < 0.01 else 1.0
        )
        handover = margins.choose(prior, self.loss, self.params, self.device, scale)

        def fields(rows: Rows) -> dict[str, Array]:
            arrays = {
                "data": rows.matrix.T,
                "weight": rows.weight * heft,
                **handover.fields(prior.full_margin(rows), rows.target),
            }
            return {name: rows.xp.ascontiguousarray(array, np.float32) for name, array in arrays.items()}

        stopping = [_EarlyStopping(self.params["learning_rate"], self.rounds)] if self.early_stopping else []
        options = {
            "num_boost_round": self.rounds,
            "verbose_eval": False,
            "callbacks": [*stopping, _Watch(self.device)],
            **handover.hooks(),
        }
        params = handover.params() | self.params | {"device": self.device}
        sides: list[Side] = [split.training, split.held_out] if self.early_stopping else [split.training]
        booster = (self._on_cluster if parts.cluster else self._here)(parts, sides, fields, params, options)
        forest = read_forest(learner_of(booster))
        return forest if scale == 1 else forest.with_leaf_values(forest.leaf_values / scale)

    def _here(
        self,
        parts: Partitions[Rows],
        sides: list[Side],
        fields: Fields,
        params: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        matrices: list[Any] = []
        for side in sides:
            arrays = fields(concatenate([side(rows) for rows in parts.items]))
            if (arrays["weight"] == 1).all():
                del arrays["weight"]
            cuts = matrices[0] if matrices else self.cuts
            release_memory(self.device)
            matrices.append(
                xgboost.QuantileDMatrix(
                    arrays.pop("data"), ref=cuts, nthread=threads.count(), **arrays, **self._layout
                )
            )
        del arrays
        release_memory(self.device)
        evals = [(matrix, "held_out") for matrix in matrices[1:]]
        device = "cpu" if self.device == "cpu" else f"cuda:{current_gpu()}"
        return xgboost.train(
            params | {"nthread": threads.count(), "device": device}, matrices[0], evals=evals, **options
        )

    def _on_cluster(
        self,
        parts: Partitions[Rows],
        sides: list[Side],
        fields: Fields,
        params: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        from xgboost import dask as on_dask

        cluster = parts.cluster
        collective = xgboost.collective.Config(
            timeout=math.ceil(cluster.timeout), tracker_host_ip=cluster.tracker_host
        )

        def collections(side: Side) -> Any:
            own = parts.map(lambda rows: fields(side(rows)))
            # An empty partition can hang XGBoost on a GPU.
            return own.only(list(own.results(lambda arrays: len(arrays["label"])))).as_arrays()  # type: ignore[attr-defined]

        def train() -> Any:
            matrices: list[Any] = []
            for own in arrays:
                matrices.append(
                    on_dask.DaskQuantileDMatrix(
                        cluster.client, **own, ref=matrices[0] if matrices else None, **self._layout
                    )
                )
            evals = [(matrix, "held_out") for matrix in matrices[1:]]
            return on_dask.train(
                cluster.client, params, matrices[0], evals=evals, coll_cfg=collective, **options
            )["booster"]

        arrays = [collections(side) for side in sides]
        device = self.device
        list(parts.results(lambda _: release_memory(device)))
        return cluster.watched(train, parts.homes, must_end=True)

"""`LeafCalibratedClassifier`: the main model's calibration, for other libraries' trees."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuprior.errors import InputError
from gpuprior.estimators.arguments import lazy_or_now
from gpuprior.estimators.wrapped import Wrapper, indexable, rows_of
from gpuprior.forest.nodes import starts_of
from gpuprior.forest.walk import Leaves, rank_type
from gpuprior.runtime.device import Array, Device, choose, move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages import calibration, solvers
from gpuprior.stages.calibration import Sides, Walked
from gpuprior.stages.costs import likeliest
from gpuprior.stages.losses import Loss
from gpuprior.stages.settings import Settings


def _leaf_numbers(estimator: Any, X: Any) -> np.ndarray:
    """Trees by rows."""
    if hasattr(estimator, "apply"):
        found = to_host(estimator.apply(X))
    elif hasattr(estimator, "booster_"):  # LightGBM
        found = estimator.predict(X, pred_leaf=True)
    else:
        raise InputError(
            f"{type(estimator).__name__} gives no leaves: it needs `apply`, or LightGBM's `pred_leaf`."
        )
    return found.reshape(len(found), -1).T.astype(np.int64)


@dataclass(frozen=True, eq=False)
class _Member:
    """One fold's ensemble."""

    estimator: Any
    sizes: np.ndarray  # per tree; its last leaf stands for any that training did not reach

    @property
    def boosted(self) -> bool:
        return hasattr(self.estimator, "learning_rate")

    def layout(self, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Which tree corrects which class: a boosted tree its own, a forest's tree all of them."""
        trees = np.arange(len(self.sizes))
        if self.boosted and len(self.estimator.classes_) == max(2, outputs):
            return trees, (trees % outputs).astype(np.int32)
        return np.tile(trees, outputs), np.repeat(np.arange(outputs, dtype=np.int32), len(trees))

    def leaves(self, X: Any, outputs: int, device: Device) -> Leaves:
        trees, output = self.layout(outputs)
        starts = starts_of(self.sizes[trees])
        ranks = np.minimum(_leaf_numbers(self.estimator, X), self.sizes[:, None] - 1).astype(
            rank_type(starts)
        )
        return Leaves(move(np.ascontiguousarray(ranks[trees]), device), starts, output, outputs)


class LeafCalibratedClassifier(Wrapper):
    """Calibrate any tree ensemble that gives leaves: ExtraTrees, a random forest, LightGBM.

    A clone is fitted to each of `folds` folds, and their calibrated margins are averaged.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        folds: int = 5,
        solver: str = "native",
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.estimator, self.folds, self.solver = estimator, folds, solver
        self.device, self.random_state = device, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        Settings.checked({"folds": self.folds, "solver": self.solver}, type(self).__name__)
        _, rows = self._labels(X, y, sample_weight, groups)
        X, device, weight = indexable(X), choose(self.device), rows.weight / rows.weight.mean()
        self.loss_ = loss = Loss("classification", len(self.classes_) if len(self.classes_) > 2 else 1)
        solvers.check(self.solver, loss, device)

        def walked(member: _Member, mask: np.ndarray) -> Walked:
            own = rows_of(X, mask)
            arrays = (
                np.zeros((loss.outputs, mask.sum())),
                self._score(member, own),
                rows.target[mask],
                weight[mask],
            )
            return Walked(
                member.leaves(own, loss.outputs, device), *(move(array, device) for array in arrays)
            )

        self.members_, sides = [], []
        for held_out in self._held_out_masks(rows, self.folds if self.folds > 1 else 5)[: self.folds]:
            estimator = self._fit_clone(X, rows, ~held_out, sample_weight is not None)
            member = _Member(estimator, _leaf_numbers(estimator, rows_of(X, ~held_out)).max(axis=1) + 2)
            self.members_.append(member)
            sides.append(Sides(walked(member, ~held_out), walked(member, held_out)))
        layouts = [own.training.leaves for own in sides]
        sizes, rounds = (
            [int(own.starts[-1]) for own in layouts],
            [len(own.output) / loss.outputs for own in layouts],
        )
        self.calibration_ = calibration.calibrate(Partitions([sides]), loss, sizes, rounds, self.solver)
        self.estimators_ = [member.estimator for member in self.members_]
        return self

    def _score(self, member: _Member, X: Any) -> np.ndarray:
        probabilities = self._probabilities(member.estimator, X)
        if not member.boosted:  # half a vote for each class, since no finite forest is certain
            trees = len(member.sizes)
            probabilities = (probabilities * trees + 0.5) / (trees + 0.5 * len(probabilities))
        return self.loss_.margin(probabilities[-self.loss_.outputs :])

    def _response(self, X: Any) -> Array:
        X, found = indexable(X), self.calibration_
        if not len(X):
            return np.empty((len(self.classes_), 0))
        margin = sum(
            found.slope * self._score(member, X) + member.leaves(X, self.loss_.outputs, "cpu").gather(weights)
            for member, weights in zip(self.members_, found.weights, strict=True)
        )
        return self.loss_.response(margin / len(self.members_) + found.intercept[:, None])

    def predict_proba(self, X: Any) -> Any:
        check_is_fitted(self)
        return lazy_or_now(X, lambda block: self._response(block).T)

    def predict(self, X: Any) -> Any:
        check_is_fitted(self)
        return lazy_or_now(X, lambda block: self.classes_[likeliest(self._response(block))])

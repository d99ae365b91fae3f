"""Walking a forest, on whichever device holds the rows.

A `matrix` is float32, features by rows, in either memory order. Margins and responses are
outputs by rows.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.runtime.device import Array, device_of, namespace

FIXED_POINT = 1 << 22


def _kernels(array: Array) -> Any:
    return import_module(f"gpuprior.forest.{device_of(array)}")


def _checked(forest: Forest, matrix: Array) -> Any:
    if len(matrix) != len(forest.categorical) or matrix.dtype != np.float32:
        raise ValueError(
            f"Expected {len(forest.categorical)} float32 features, got {len(matrix)} of {matrix.dtype}."
        )
    return _kernels(matrix)


def respond(forest: Forest, matrix: Array, prior: Array, link: Link, moves: Moves | None = None) -> Array:
    """The inverse link of prior plus trees, averaged over each row's variants.

    `prior` is outputs by rows, or outputs by 1 where all rows share it.
    """
    prior = namespace(matrix).ascontiguousarray(prior, np.float64)
    if prior.shape not in ((forest.outputs, 1), (forest.outputs, matrix.shape[1])):
        raise ValueError(f"The prior's shape {prior.shape} does not fit the forest and the rows.")
    return _checked(forest, matrix).respond(forest, matrix, prior, link, moves or Moves.none(len(matrix)))


def sums(forest: Forest, matrix: Array) -> Array:
    """The trees' share of the margin."""
    return respond(forest, matrix, namespace(matrix).zeros((forest.outputs, 1)), Link.IDENTITY)


def leaf_numbers(forest: Forest, matrix: Array) -> Array:
    """XGBoost's node number of each row's leaf, trees by rows."""
    leaves = forest.order.leaves
    return _checked(forest, matrix).label(forest, matrix, (leaves - forest.root[leaves]).astype(np.int32))


def rank_type(starts: np.ndarray) -> np.dtype:
    """The narrowest type that numbers the leaves of every tree."""
    return np.min_scalar_type(np.diff(starts).max(initial=1) - 1)


@dataclass(frozen=True, eq=False)
class Leaves:
    """The one-hot matrix of rows by leaves, held as each row's leaf in each tree."""

    ranks: Array  # trees by rows
    starts: np.ndarray  # each tree's stretch of the leaves
    output: np.ndarray  # per tree
    outputs: int

    @classmethod
    def of(cls, forest: Forest, matrix: Array) -> "Leaves":
        order = forest.order
        ranks = order.first[order.leaves].astype(rank_type(order.leaf_starts))
        found = _checked(forest, matrix).label(forest, matrix, ranks)
        return cls(found, order.leaf_starts, forest.output, forest.outputs)

    def gather(self, weights: np.ndarray) -> Array:
        """The matrix times a weight per leaf: outputs by rows."""
        return _kernels(self.ranks).gather(self.ranks, self.starts, self.output, weights, self.outputs)

    def scatter(self, residuals: Array) -> np.ndarray:
        """The transpose times `residuals`, outputs by rows: a sum per leaf, on the host."""
        xp = namespace(residuals)
        largest = float(xp.abs(residuals).max()) if self.ranks.size else 0.0
        if not largest:
            return np.zeros(self.starts[-1])
        # In fixed point a sum is the same in any order, and so under any threads or atomics.
        scale = FIXED_POINT / largest
        whole = xp.ascontiguousarray(xp.rint(residuals * scale), np.int32)
        return _kernels(self.ranks).scatter(self.ranks, self.starts, self.output, whole) / scale

"""Walking a forest, on whichever device holds the rows.

A `matrix` is float32, features by rows, in either memory order. Margins and responses are
outputs by rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np

from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.runtime.device import Array, Device, device_of, fused, namespace, using

FIXED_POINT = 1 << 22  # the largest residual, in the units in which they are summed


@cache
def _kernels_of(device: Device) -> Any:
    return import_module(f"gpuprior.forest.{device}")


def _kernels(array: Array) -> Any:
    return _kernels_of(device_of(array))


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
    return respond_alike([forest], matrix, prior, link, moves)[0]


def respond_alike(
    forests: Sequence[Forest], matrix: Array, prior: Array, link: Link, moves: Moves | None = None
) -> list[Array]:
    """For forests that differ only in their leaves' values. A CPU walks their trees once."""
    forest = forests[0]
    if prior.shape not in ((forest.outputs, 1), (forest.outputs, matrix.shape[1])):
        raise ValueError(f"The prior's shape {prior.shape} does not fit the forest and the rows.")
    with using("cpu", matrix):
        prior = namespace(matrix).ascontiguousarray(prior, np.float64)
        return _checked(forest, matrix).respond(
            forests, matrix, prior, link, moves or Moves.none(len(matrix))
        )


def _label(forest: Forest, matrix: Array, labels: np.ndarray) -> Array:
    with using("cpu", matrix):
        return _checked(forest, matrix).label(forest, matrix, labels)


def sums(forest: Forest, matrix: Array) -> Array:
    """The trees' share of the margin."""
    return respond(forest, matrix, namespace(matrix).zeros((forest.outputs, 1)), Link.IDENTITY)


def leaf_numbers(forest: Forest, matrix: Array) -> Array:
    """XGBoost's node number of each row's leaf, trees by rows."""
    leaves = forest.order.leaves
    return _label(forest, matrix, (leaves - forest.root[leaves]).astype(np.int32))


def rank_type(starts: np.ndarray) -> np.dtype:
    """The narrowest type that numbers the leaves of every tree."""
    return np.min_scalar_type(np.diff(starts).max(initial=1) - 1)


def leaf_ranks(forest: Forest, matrix: Array) -> Array:
    """Each row's leaf, counted from the left, trees by rows."""
    order = forest.order
    return _label(forest, matrix, order.first[order.leaves].astype(rank_type(order.leaf_starts)))


@dataclass(frozen=True, eq=False)
class Leaves:
    """The one-hot matrix of rows by leaves, held as each row's leaf in each tree."""

    ranks: Array  # trees by rows
    starts: np.ndarray  # each tree's stretch of the leaves
    output: np.ndarray  # per tree
    outputs: int

    @classmethod
    def of(cls, forest: Forest, matrix: Array) -> Leaves:
        return cls.ranked(forest, leaf_ranks(forest, matrix))

    @classmethod
    def ranked(cls, forest: Forest, ranks: Array) -> Leaves:
        return cls(ranks, forest.order.leaf_starts, forest.output, forest.outputs)

    def of_trees(self, first: int, stop: int) -> Leaves:
        starts = self.starts[first : stop + 1]
        return Leaves(self.ranks[first:stop], starts - starts[0], self.output[first:stop], self.outputs)

    @cached_property
    def layouts(self) -> dict[Any, Any]:
        """Where a device keeps its own copy of `starts` and `output`."""
        return {}

    def gather(self, weights: Array, onto: Array = None) -> Array:
        """The matrix times a weight per leaf, added `onto` margins if given. Both are outputs by rows."""
        with using("cpu", self.ranks):
            return _kernels(self.ranks).gather(self, weights, onto)

    def scatter(self, residuals: Array) -> Array:
        """The transpose times `residuals`, outputs by rows: a sum per leaf."""
        xp = namespace(residuals)
        with using("cpu", self.ranks):
            if not self.ranks.size:
                return xp.zeros(int(self.starts[-1]))
            # In fixed point a sum is the same in any order, and so under any threads or atomics.
            largest = xp.abs(residuals).max()
            whole = xp.ascontiguousarray(_to_fixed_point(residuals, largest))
            return _from_fixed_point(_kernels(self.ranks).scatter(self, whole), largest)


@fused
def _to_fixed_point(xp: Any, values: Array, largest: Array) -> Array:
    return xp.rint(values * (FIXED_POINT / xp.maximum(largest, np.float64(1e-300)))).astype(np.int32)


@fused
def _from_fixed_point(xp: Any, sums: Array, largest: Array) -> Array:
    return sums * (largest / FIXED_POINT)

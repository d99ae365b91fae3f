"""A forest's splits in depth-first order, each with what its path has already asked."""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpuprior.forest.compiled import kernel
from gpuprior.forest.nodes import Forest

LEFT, RIGHT = 0, 1


class Splits(NamedTuple):
    """Trees come output by output."""

    number: np.ndarray  # among the forest's `order.splits`
    level: np.ndarray
    side: np.ndarray  # of its parent
    column: np.ndarray  # among the features that the forest tests
    output: np.ndarray
    up: np.ndarray  # how far back its parent lies
    earlier: np.ndarray  # the level of its path's last test of the same column, or -1
    earlier_side: np.ndarray  # which its path took there
    slot: np.ndarray  # its column's place among its path's distinct ones
    distinct: np.ndarray  # its path's columns, its own included
    passing: np.ndarray  # the share of cover that passes the earlier tests of its column
    shares: np.ndarray  # by side, of its cover
    is_leaf: np.ndarray  # by side
    values: np.ndarray  # by side, or 0

    def at(self, places: np.ndarray | slice) -> Splits:
        """Some whole trees, or the start of one."""
        return Splits(*(own[places] for own in self))

    @property
    def roots(self) -> np.ndarray:
        return np.flatnonzero(self.level == 0)

    @property
    def parents(self) -> np.ndarray:
        """A root is its own."""
        return np.arange(len(self.up)) - self.up


@cache
def quadrature(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre's points and weights, from 0 to 1."""
    places, weights = np.polynomial.legendre.leggauss(points)
    return (places + 1) / 2, weights / 2


def of(forest: Forest) -> tuple[Splits, np.ndarray]:
    """And each output's mean, going by the covers."""
    order, nodes = forest.order, forest.order.splits
    tree = np.searchsorted(forest.starts, nodes, "right") - 1
    number = np.lexsort([order.depth[nodes], order.first[nodes], tree, forest.output[tree]])
    nodes, output = nodes[number], forest.output[tree[number]]
    children = forest.root[nodes, None] + np.stack([forest.left[nodes], forest.right[nodes]], 1)
    covers, is_leaf = forest.cover[children].clip(1e-30).astype(np.float64), forest.left[children] < 0
    side = np.zeros(len(forest.left), np.int32)
    side[children[:, RIGHT]] = RIGHT
    column = np.unique(forest.feature[nodes], return_inverse=True)[1]
    known = (number, order.depth[nodes], side[nodes], column, output, *np.zeros((5, len(nodes))))
    splits = Splits._make(
        [
            *(own.astype(np.int32) for own in known),
            np.ones(len(nodes)),
            covers / covers.sum(axis=1, keepdims=True),
            is_leaf,
            np.where(is_leaf, forest.value[children], 0).astype(np.float64),
        ]
    )
    reach = np.ones(len(nodes))
    _trace(splits, np.zeros(splits.level.max(initial=0) + 1, np.int64), reach)
    stumps = forest.left[forest.starts[:-1]] < 0
    means = (
        np.bincount(output, reach * (splits.shares * splits.values).sum(axis=1), forest.outputs),
        np.bincount(forest.output[stumps], forest.value[forest.starts[:-1][stumps]], forest.outputs),
    )
    return splits, means[0] + means[1]


@kernel
def _trace(splits: Splits, path: np.ndarray, reach: np.ndarray) -> None:
    """Fill in what depends on a split's path. `reach` is the share of its tree's cover that gets there."""
    for at in range(len(reach)):
        level = splits.level[at]
        path[level], parent = at, path[level - 1] if level else at
        known = splits.distinct[parent] if level else 0
        splits.up[at], splits.earlier[at], splits.slot[at], splits.distinct[at] = (
            at - parent,
            -1,
            known,
            known + 1,
        )
        if level:
            reach[at] = reach[parent] * splits.shares[parent, splits.side[at]]
        for above in range(level - 1, -1, -1):
            other, side = path[above], splits.side[path[above + 1]]
            if splits.column[other] == splits.column[at]:
                splits.earlier[at], splits.earlier_side[at] = above, side
                splits.slot[at], splits.distinct[at] = splits.slot[other], known
                splits.passing[at] = splits.passing[other] * splits.shares[other, side]
                break

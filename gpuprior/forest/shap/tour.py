"""Contributions by a tour of each tree, for paths of any length.

On the way down, a row carries the path's product at each of the quadrature's points. On the way up,
it carries the sum of the leaves below. An edge multiplies the first by a *factor*, and turns the
second into a contribution by a *credit*. Both depend only on the row's *state* at the edge's split:
it goes LEFT, it goes RIGHT, or it has already failed a test of that column.
"""

from typing import NamedTuple

import numpy as np

from gpuprior.forest.shap.splits import LEFT, RIGHT, Splits, quadrature

FAILED = 2
# A split's constants at one point, each by state. A row that has FAILED earns no credit.
FACTOR, LEAF_FACTOR, CREDIT, LEAF_CREDIT, CONSTANTS = 0, 3, 6, 8, 10


class Tour(NamedTuple):
    """By split. Its constants are for the edge that leads to it, and for those to its leaves together."""

    number: np.ndarray
    level: np.ndarray
    output: np.ndarray
    column: np.ndarray
    earlier: np.ndarray
    earlier_side: np.ndarray
    constants: np.ndarray  # flat, of splits by points by CONSTANTS


def _edges(splits: Splits, at: np.ndarray, side: np.ndarray, points: int) -> tuple[np.ndarray, np.ndarray]:
    """The factors and the credits of one side of these splits: splits by points by states."""
    (t, weight), right = quadrature(points), (side == RIGHT)[:, None, None]
    share, before = splits.shares[at, side][:, None], splits.passing[at][:, None]
    after = before * share
    was, now = before * (1 - t) + t, after * (1 - t) + t
    factors = np.stack([now / was, after * (1 - t) / was, share + 0 * t], axis=-1)
    credits = np.stack([(1 - after) / now, -1 / (1 - t) + 0 * now], axis=-1) - ((1 - before) / was)[..., None]
    credits *= weight[:, None]
    return np.where(right, factors[..., [RIGHT, LEFT, FAILED]], factors), np.where(
        right, credits[..., ::-1], credits
    )


def build(splits: Splits, points: int) -> Tour:
    constants = np.zeros((len(splits.level), points, CONSTANTS), np.float32)
    constants[..., FACTOR:LEAF_FACTOR], constants[..., CREDIT:LEAF_CREDIT] = _edges(
        splits, splits.parents, splits.side, points
    )
    constants[splits.roots, :, FACTOR:LEAF_FACTOR] = 1
    for side in (LEFT, RIGHT):
        at = np.flatnonzero(splits.is_leaf[:, side])
        factors, credits = _edges(splits, at, np.full(len(at), side), points)
        factors *= splits.values[at, side, None, None]
        constants[at, :, LEAF_FACTOR:CREDIT] += factors
        constants[at, :, LEAF_CREDIT:] += factors[..., :FAILED] * credits
    kept = (getattr(splits, name) for name in Tour._fields[:-1])
    return Tour._make([*kept, constants.ravel()])

"""Cutting planes: the next prices to try, given what each of the earlier ones led to.

Each trial gives an allocation, with its cost and its excess over each limit. The cheapest mixture of
those that has no excess is a small linear programme, whose dual values are the next prices. It may
also buy capacity at a `high` price, or sell it at a `low` one, which keeps the prices between those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuprior.forest.compiled import inline, kernel

MOST_TRIALS = 600
_PIVOTS = 200
_SMALL = 1e-11


class Cuts(NamedTuple):
    """The columns are a sale for each limit, a purchase for each, and then the trials."""

    columns: np.ndarray  # each has its excess for each limit, and then 1 if it is a trial
    costs: np.ndarray
    basis: np.ndarray  # the columns in the mixture
    inverse: np.ndarray  # of the basis, beside the room in which to find it
    duals: np.ndarray  # the prices, negated, and then the mixture's cost

    @classmethod
    def empty(cls, limits: int) -> Cuts:
        size, count = limits + 1, 2 * limits + MOST_TRIALS
        columns = np.zeros((count, size))
        columns[: 2 * limits, :limits] = np.vstack([np.eye(limits), -np.eye(limits)])
        columns[2 * limits :, limits] = 1
        return cls(
            columns, np.zeros(count), np.zeros(size, np.int64), np.zeros((size, 2 * size)), np.zeros(size)
        )


@inline
def _invert(cuts: Cuts) -> None:
    """From the basis afresh, so that no error builds up. The last column is the mixture's weights."""
    size, work = len(cuts.basis), cuts.inverse
    for i in range(size):
        for j in range(size):
            work[i, j], work[i, size + j] = cuts.columns[cuts.basis[j], i], i == j
    for j in range(size):
        pivot = j
        for i in range(j + 1, size):
            pivot = i if abs(work[i, j]) > abs(work[pivot, j]) else pivot
        scale = 1 / work[pivot, j]
        for k in range(2 * size):
            work[pivot, k], work[j, k] = work[j, k], work[pivot, k] * scale
        for i in range(size):
            factor = work[i, j] * (i != j)
            for k in range(2 * size):
                work[i, k] -= factor * work[j, k]
    for i in range(size):
        cuts.duals[i] = 0
        for j in range(size):
            cuts.duals[i] += cuts.costs[cuts.basis[j]] * work[j, size + i]


@kernel
def remix(cuts: Cuts, trials: int, tolerance: float) -> bool:
    """By the simplex method. Returns whether the last trial has made the mixture cheaper."""
    size = len(cuts.basis)
    limits = size - 1
    if trials == 1:
        for limit in range(limits):
            cuts.basis[limit] = limit + limits * (cuts.columns[2 * limits, limit] > 0)
        cuts.basis[limits] = 2 * limits
        _invert(cuts)
    for pivots in range(_PIVOTS):
        entering, steepest = -1, -tolerance
        for column in range(2 * limits + trials):
            reduced = cuts.costs[column]
            for i in range(size):
                reduced -= cuts.duals[i] * cuts.columns[column, i]
            if reduced < steepest:
                entering, steepest = column, reduced
        leaving, nearest = -1, np.inf
        for j in range(size if entering >= 0 else 0):
            rate = 0.0
            for i in range(size):
                rate += cuts.inverse[j, size + i] * cuts.columns[entering, i]
            if rate > _SMALL and max(cuts.inverse[j, -1], 0.0) < nearest * rate:
                leaving, nearest = j, max(cuts.inverse[j, -1], 0.0) / rate
        if leaving < 0 or cuts.basis[leaving] == entering:
            return pivots > 0 or trials == 1
        cuts.basis[leaving] = entering
        _invert(cuts)
    return False


def cheapest_mixture[T](
    trial: Callable[[np.ndarray], tuple[float, np.ndarray, T]],
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    tolerance: float,
) -> tuple[list[tuple[T, float]], T]:
    """`trial` takes prices to a cost, the excesses and an allocation.

    Returns the mixture's allocations with their weights, and the one whose prices prove the most.
    """
    cuts, first, prices = Cuts.empty(len(start)), 2 * len(start), start
    cuts.costs[:first] = np.concatenate([-low, high])
    found, proven = [], []
    for at in range(first, first + MOST_TRIALS):
        cuts.costs[at], cuts.columns[at, :-1], allocation = trial(prices)
        found.append(allocation)
        proven.append(cuts.costs[at] + prices @ cuts.columns[at, :-1])
        if not remix(cuts, len(found), tolerance) or not first:
            break
        prices = (-cuts.duals[:-1]).clip(low, high)
    mixed = zip(cuts.basis, cuts.inverse[:, -1], strict=True)
    return [(found[at - first], weight) for at, weight in mixed if at >= first], found[np.argmax(proven)]

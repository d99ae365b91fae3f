"""An allocation problem as arrays, and the passes over all its rows."""

from typing import Any, NamedTuple

import numpy as np

from gpuprior.forest.compiled import inline, kernel
from gpuprior.runtime import threads

_LEAST_ROWS = 1 << 15  # fewer do not repay waking a thread


class Problem(NamedTuple):
    """Anything by groups and limits keeps a limit of the whole input in the first group's place."""

    cost: np.ndarray  # actions by rows
    spends: np.ndarray  # any number by rows
    group: np.ndarray  # int32 by rows, or empty where no limit is per group
    action: np.ndarray  # by limit
    spend: np.ndarray  # by limit: its place in `spends`, or -1 where each row uses 1
    per: np.ndarray  # by limit
    allowed: np.ndarray  # groups by limits

    @property
    def rows(self) -> int:
        return self.cost.shape[1]

    def groups(self, rows: np.ndarray) -> np.ndarray:
        return self.group[rows] if len(self.group) else np.zeros(len(rows), np.int32)

    def uses(self, limit: int, rows: np.ndarray) -> np.ndarray:
        return self.spends[self.spend[limit], rows] if self.spend[limit] >= 0 else np.ones(len(rows))

    def sizes(self) -> np.ndarray:
        """The rows that each limit covers in each group."""
        sizes = np.zeros(self.allowed.shape)
        sizes[0] = self.rows
        sizes[:, self.per] = np.bincount(self.group, minlength=len(sizes))[:, None]
        return sizes

    def of(self, rows: np.ndarray, allowed: np.ndarray) -> Problem:
        group = self.group[rows] if len(self.group) else self.group
        return self._replace(
            cost=self.cost.take(rows, 1), spends=self.spends.take(rows, 1), group=group, allowed=allowed
        )

    def sample(self, rows: np.ndarray) -> Problem:
        """Those rows, with their share of each limit."""
        few = self.of(rows, self.allowed)
        return few._replace(allowed=self.allowed * few.sizes() / self.sizes().clip(1))

    def pooled(self) -> Problem:
        """With each limit's groups as one."""
        return self._replace(
            group=self.group[:0], per=self.per & False, allowed=self.allowed.sum(0, keepdims=True)
        )

    def undecided(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's action at the `high` prices, and whether any prices down to `low` would change it."""
        chosen, open_ = np.empty(self.rows, np.int16), np.empty(self.rows, bool)
        spans = threads.spans(self.rows, least=_LEAST_ROWS)
        threads.each(lambda span: _choose(self, span.start, span.stop, low, high, chosen, open_), spans)
        return chosen, open_

    def totals(self, chosen: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost, and each limit's use. A row whose action is -1 is left out."""
        used = np.zeros(self.allowed.shape)
        return _add_up(self, chosen, used), used


@inline
def use(problem: Problem, limit: int, row: int) -> float:
    spend = problem.spend[limit]
    return problem.spends[np.uint64(spend), np.uint64(row)] if spend >= 0 else 1.0


@inline
def group_of(problem: Problem, row: int) -> Any:
    return np.int64(problem.group[np.uint64(row)]) if len(problem.group) else 0


@inline
def priced(problem: Problem, prices: np.ndarray, action: int, row: int) -> float:
    cost = problem.cost[np.uint64(action), np.uint64(row)]
    for limit in range(len(prices)):
        if problem.action[limit] == action:
            cost += prices[limit] * use(problem, limit, row)
    return cost


@inline
def cheapest(problem: Problem, prices: np.ndarray, row: int) -> tuple[int, float]:
    """The first wins a tie."""
    best, least = 0, np.inf
    for action in range(len(problem.cost)):
        cost = priced(problem, prices, action, row)
        best += (action - best) * (cost < least)
        least = min(least, cost)
    return best, least


@kernel
def _choose(
    problem: Problem,
    start: int,
    stop: int,
    low: np.ndarray,
    high: np.ndarray,
    chosen: np.ndarray,
    open_: np.ndarray,
) -> None:
    for row in range(start, stop):
        group, rivalled = group_of(problem, row), False
        best, dearest = cheapest(problem, high[group], row)
        for action in range(len(problem.cost)):
            rivalled |= (action != best) & (priced(problem, low[group], action, row) <= dearest)
        chosen[row], open_[row] = best, rivalled


@kernel
def _add_up(problem: Problem, chosen: np.ndarray, used: np.ndarray) -> float:
    total = 0.0
    for row in range(len(chosen)):
        if chosen[row] >= 0:
            total += problem.cost[np.uint64(chosen[row]), row]
            for limit in range(len(problem.action)):
                taken = use(problem, limit, row) * (problem.action[limit] == chosen[row])
                used[group_of(problem, row) * problem.per[limit], limit] += taken
    return total

"""From shared rows to one action each, within every limit."""

from collections.abc import Iterator

import numpy as np

from gpuprior.forest.compiled import kernel
from gpuprior.method.allocation.prices import Mixture
from gpuprior.method.allocation.problem import Problem, cheapest, group_of, use

_FIRST_TRIED = 0.03  # of the moves that could mend a limit; sorting them all is seldom needed


def follow(problem: Problem, mixture: Mixture, unit: np.ndarray) -> np.ndarray:
    """Give each shared row the action that keeps every limit's use nearest to the mixture's."""
    chosen = np.empty(problem.rows, np.int16)
    _follow(problem, mixture, unit, np.zeros(problem.allowed.shape), np.empty(len(problem.cost)), chosen)
    return chosen


@kernel
def _follow(
    problem: Problem,
    mixture: Mixture,
    unit: np.ndarray,
    owed: np.ndarray,
    shares: np.ndarray,
    chosen: np.ndarray,
) -> None:
    for row in range(len(chosen)):
        group, best, nearest = group_of(problem, row), 0, -np.inf
        for action in range(len(shares)):
            shares[action] = 0
        for at, weight in enumerate(mixture.weights[group]):
            if weight > 0:
                shares[cheapest(problem, mixture.prices[group, at], row)[0]] += weight
        for limit, action in enumerate(problem.action):
            owed[group * problem.per[limit], limit] += shares[action] * use(problem, limit, row) / unit[limit]
        for action in range(len(shares)):
            gain = 0.0 if shares[action] else -np.inf
            for limit in range(len(unit)):
                taken = use(problem, limit, row) / unit[limit] * (problem.action[limit] == action)
                gain += taken * (2 * owed[group * problem.per[limit], limit] - taken)
            if gain > nearest:
                best, nearest = action, gain
        chosen[row] = best
        for limit, action in enumerate(problem.action):
            owed[group * problem.per[limit], limit] -= (
                use(problem, limit, row) / unit[limit] * (action == best)
            )


def room_of(problem: Problem, chosen: np.ndarray) -> np.ndarray:
    return problem.allowed - problem.totals(chosen)[1]


def move(
    problem: Problem, chosen: np.ndarray, rows: np.ndarray, actions: np.ndarray, *, mending: bool = False
) -> None:
    """Make these moves in turn: each that fits, if it saves, or else if it is `mending` a limit."""
    _move(problem, rows, actions.astype(np.int64), mending, chosen, room_of(problem, chosen))


@kernel
def _move(
    problem: Problem,
    rows: np.ndarray,
    actions: np.ndarray,
    mending: bool,
    chosen: np.ndarray,
    room: np.ndarray,
) -> None:
    for at, row in enumerate(rows):
        old, new, group = chosen[row], actions[at], group_of(problem, row)
        fits, wanted = old != new, not mending and problem.cost[new, row] < problem.cost[old, row]
        for limit, action in enumerate(problem.action):
            left, used = room[group * problem.per[limit], limit], use(problem, limit, row)
            fits &= action != new or used <= max(left, 0.0)
            wanted |= mending and action == old and left < 0 < used
        if fits and wanted:
            chosen[row] = new
            for limit, action in enumerate(problem.action):
                room[group * problem.per[limit], limit] += use(problem, limit, row) * (
                    (action == old) - 1.0 * (action == new)
                )


def priced(problem: Problem, prices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    costs = problem.cost.take(rows, 1)
    for limit, action in enumerate(problem.action):
        costs[action] += prices[problem.groups(rows), limit] * problem.uses(limit, rows)
    return costs


def mend(problem: Problem, chosen: np.ndarray, prices: np.ndarray) -> bool:
    """Take rows off each exceeded limit, those that mind least first. Returns whether all now hold."""
    for limit, action in enumerate(problem.action):
        for share in (_FIRST_TRIED, 1):
            over = room_of(problem, chosen)[:, limit] < 0
            if not over.any():
                break
            rows = np.flatnonzero(chosen == action)[::-1]
            rows = rows[over[problem.groups(rows) * problem.per[limit]] & (problem.uses(limit, rows) > 0)]
            costs = priced(problem, prices, rows)
            regret = np.delete((costs - costs[action]) / problem.uses(limit, rows), action, 0).T.ravel()
            if not len(regret):
                return False
            tried = np.flatnonzero(regret <= np.quantile(regret, share, method="higher"))
            places, others = np.divmod(tried[np.argsort(regret[tried], kind="stable")], len(costs) - 1)
            move(problem, chosen, rows[places], others + (others >= action), mending=True)
    return bool((room_of(problem, chosen) >= 0).all())


def fill(problem: Problem, chosen: np.ndarray, prices: np.ndarray) -> None:
    """Use what is left of the limits, on the moves that save most for its price. Earlier rows win ties."""

    def savings() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        room, paid = room_of(problem, chosen), np.take_along_axis(problem.cost, chosen[None], 0)[0]
        for action, cost in enumerate(problem.cost):
            rows = np.flatnonzero(cost < paid)
            limits = np.flatnonzero(problem.action == action).tolist()
            for limit in limits:
                rows = rows[
                    problem.uses(limit, rows) <= room[problem.groups(rows) * problem.per[limit], limit]
                ]
            charge = sum(
                (prices[problem.groups(rows), limit] + 1e-100) * problem.uses(limit, rows) for limit in limits
            )
            yield rows, np.full(len(rows), action), charge / (paid[rows] - cost[rows])

    for _ in range(len(problem.action) + 1):  # a move may leave room behind it
        rows, actions, dearness = map(np.concatenate, zip(*savings(), strict=True))
        if not len(rows):
            return
        order = np.argsort(dearness, kind="stable")
        move(problem, chosen, rows[order], actions[order])

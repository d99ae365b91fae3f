"""Branch and bound within each group. Where a few rows share a budget, rounding alone leaves much unsaved."""

from typing import NamedTuple

import numpy as np

from gpuprior.forest.compiled import inline, kernel
from gpuprior.method.allocation.cuts import cheapest_mixture
from gpuprior.method.allocation.prices import Scale, by_group
from gpuprior.method.allocation.problem import Problem, cheapest, priced, use
from gpuprior.runtime import threads

CORE = 20  # a group's rows that are nearest to a tie; its others keep their actions
LEAST_NODES, NODES_A_ROW = 3000, 2  # of one group's search
_TOLERANCE = 1e-5


class _Searched(NamedTuple):
    chosen: np.ndarray
    charges: np.ndarray
    bound: float


class _Work(NamedTuple):
    """By the core's rows, but for the last."""

    rows: np.ndarray
    margins: np.ndarray  # between a row's two best actions
    regrets: np.ndarray  # by action: its priced cost beyond the best one's
    ranked: np.ndarray  # the actions, by regret
    turns: np.ndarray  # the rank being tried
    rooms: np.ndarray  # by limit: what the rows before it leave
    spent: np.ndarray  # the regret of the rows before it

    @classmethod
    def empty(cls, problem: Problem) -> _Work:
        size, actions = CORE + 1, len(problem.cost)
        integers = (np.empty(shape, np.int64) for shape in (size, (size, actions), size))
        rows, ranked, turns = integers
        return cls(
            rows,
            np.empty(size),
            np.empty((size, actions)),
            ranked,
            turns,
            np.empty((size, len(problem.action))),
            np.empty(size),
        )


def improved(
    problem: Problem, chosen: np.ndarray, prices: np.ndarray, stated: np.ndarray, margin: float
) -> tuple[np.ndarray, float]:
    """Actions that keep each group's limits if these did, and a bound on the cost under the `stated` limits.

    Limits of the whole input are charged for, at prices that leave about `margin` rows of room.
    """
    own, groups, scale = problem.per | ~problem.per.any(), len(problem.allowed), Scale.of(problem)
    everyone, outer = problem.groups(np.arange(problem.rows)), np.flatnonzero(~own)
    order, starts = by_group(everyone), np.append(0, np.bincount(everyone, minlength=groups).cumsum())
    unit = scale.unit[outer]

    def trial(charges: np.ndarray, given: Problem = problem) -> tuple[float, np.ndarray, _Searched]:
        found, charged = chosen.copy(), prices.copy()
        charged[:, outer] = charges / unit

        def run(span: slice) -> bool:
            return _search(
                given, order, starts, span.start, span.stop, own, charged, _Work.empty(given), found
            )

        exhaustive = all(threads.each(run, threads.spans(groups, least=256)))
        cost, used = given.totals(found)
        excess = (used - given.allowed)[0, outer] / unit
        return (
            cost,
            excess + margin,
            _Searched(found, charges, cost + charges @ excess if exhaustive else -np.inf),
        )

    start, tolerance = prices[0, outer] * unit, _TOLERANCE * scale.stake * problem.rows
    mixed, best = cheapest_mixture(trial, start, 0 * start, 4 * start + 64 * scale.stake, tolerance)
    if best.bound > -np.inf and not np.array_equal(stated, problem.allowed):
        best = trial(best.charges, problem._replace(allowed=stated))[2]
    # Each allocation of the mixture takes its share of the groups.
    which = np.searchsorted(np.cumsum([weight for _, weight in mixed])[:-1], (everyone + 0.5) / groups)
    return np.choose(which, [found.chosen for found, _ in mixed]), best.bound


@inline
def _find_core(problem: Problem, rows: np.ndarray, prices: np.ndarray, work: _Work) -> int:
    """Rank each one's actions too. Returns how many rows it has."""
    size, actions = 0, len(problem.cost)
    for row in rows:
        (best, least), margin = cheapest(problem, prices, row), np.inf
        for action in range(actions):
            margin = min(margin, priced(problem, prices, action, row) - least) if action != best else margin
        at = size
        while at and work.margins[at - 1] > margin:
            work.rows[at], work.margins[at] = work.rows[at - 1], work.margins[at - 1]
            at -= 1
        work.rows[at], work.margins[at], size = row, margin, min(size + 1, CORE)
    for at in range(size // 2):  # the surest first, so that the search varies the nearest ties most
        work.rows[at], work.rows[size - 1 - at] = work.rows[size - 1 - at], work.rows[at]
    for at in range(size):
        least = cheapest(problem, prices, work.rows[at])[1]
        for action in range(actions):
            work.regrets[at, action], rank = priced(problem, prices, action, work.rows[at]) - least, action
            while rank and work.regrets[at, work.ranked[at, rank - 1]] > work.regrets[at, action]:
                work.ranked[at, rank] = work.ranked[at, rank - 1]
                rank -= 1
            work.ranked[at, rank] = action
    return size


@inline
def _take(
    problem: Problem,
    own: np.ndarray,
    row: int,
    action: int,
    sign: float,
    before: np.ndarray,
    after: np.ndarray,
) -> bool:
    """Returns whether the group's limits still hold."""
    holds = True
    for limit in range(len(own)):
        after[limit] = before[limit] - sign * use(problem, limit, row) * (
            own[limit] & (problem.action[limit] == action)
        )
        holds &= after[limit] >= 0
    return holds


@inline
def _waste(prices: np.ndarray, room: np.ndarray) -> float:
    total = 0.0
    for limit in range(len(room)):
        total += prices[limit] * room[limit] if room[limit] >= 0 else np.inf
    return total


@kernel
def _search(
    problem: Problem,
    order: np.ndarray,
    starts: np.ndarray,
    first_group: int,
    last_group: int,
    own: np.ndarray,
    prices: np.ndarray,
    work: _Work,
    chosen: np.ndarray,
) -> bool:
    """A group's cost is a constant, plus its rows' regrets, plus the price of the room that it leaves.

    Returns whether every group's best was proved.
    """
    exhaustive, room = True, work.rooms[0]
    for group in range(first_group, last_group):
        rows = order[starts[group] : starts[group + 1]]
        size = _find_core(problem, rows, prices[group], work)
        for limit in range(len(own)):
            room[limit] = problem.allowed[group, limit] * own[limit]
        for row in rows:
            _take(problem, own, row, chosen[row], 1.0, room, room)
        best = _waste(prices[group], room)
        for at in range(size):
            best += work.regrets[at, chosen[work.rows[at]]]
            _take(problem, own, work.rows[at], chosen[work.rows[at]], -1.0, room, room)

        at, nodes = 0, LEAST_NODES + NODES_A_ROW * len(rows)
        work.turns[0], work.spent[0] = -1, 0.0
        while at >= 0 and size and nodes:
            work.turns[at], nodes = work.turns[at] + 1, nodes - 1
            action = work.ranked[at, min(work.turns[at], len(problem.cost) - 1)]
            spent = work.spent[at] + work.regrets[at, action]
            if work.turns[at] == len(problem.cost) or spent >= best:
                at -= 1
            elif not _take(problem, own, work.rows[at], action, 1.0, work.rooms[at], work.rooms[at + 1]):
                continue
            elif at + 1 < size:
                at += 1
                work.turns[at], work.spent[at] = -1, spent
            elif spent + _waste(prices[group], work.rooms[size]) < best * (1 - 1e-12):
                best = spent + _waste(prices[group], work.rooms[size])
                for each in range(size):
                    chosen[work.rows[each]] = work.ranked[each, work.turns[each]]
        exhaustive &= size == len(rows) and nodes > 0 and best < np.inf
    return exhaustive

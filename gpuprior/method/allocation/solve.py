"""An allocation, with its prices and how far it can be from the best."""

from typing import NamedTuple

import numpy as np

from gpuprior.method.allocation import rounding, search
from gpuprior.method.allocation.prices import Infeasible, Mixture, Scale, bound, relax
from gpuprior.method.allocation.problem import Problem
from gpuprior.runtime.partitions import merge

SPARE = 1e-11  # of a budget, so that fractions keep within it in whatever order they are added
SEARCHED_ROWS, SEARCHED_NODES = 2000, 20_000
MARGINS = (0, 4, 32, 256)  # rows of room to aim for, where less could not be mended
CURVE_ROWS = 1 << 14
MULTIPLES = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 4.0)


class NotFound(Exception):
    """Shared rows could keep the limits, but no way was found for whole ones."""


class Solution(NamedTuple):
    chosen: np.ndarray
    cost: float
    gap: float  # no allocation saves more than this
    used: np.ndarray  # groups by limits
    prices: np.ndarray  # likewise


def solve(problem: Problem) -> Solution:
    whole = [at < 0 or _is_whole(problem.spends[at]) for at in problem.spend]
    within, stated = (
        np.where(whole, np.floor(problem.allowed), problem.allowed * (1 + own)) for own in (-SPARE, SPARE)
    )
    if not problem.rows:
        return Solution(np.empty(0, np.int16), 0.0, 0.0, 0 * problem.allowed, 0 * problem.allowed)
    problem = problem._replace(allowed=within)
    chosen, rows, rest, mixture, (cost, used) = relax(problem)
    prices, least = mixture.best, cost + bound(rest._replace(allowed=stated - used), mixture.best)
    chosen[rows] = own = _rounded(rest, mixture, Scale.of(problem).unit)
    cost, used = merge((cost, used), rest.totals(own))
    if _worth_searching(problem) or (used > within).any():
        chosen, proven = _searched(problem, chosen, prices, stated)
        (cost, used), least = problem.totals(chosen), max(least, proven)
    return Solution(chosen, cost, cost - least if cost - least > 1e-13 * abs(cost) else 0.0, used, prices)


def _is_whole(values: np.ndarray) -> bool:
    blocks = np.array_split(values, 1 + len(values) // CURVE_ROWS)
    return all(np.array_equal(own, np.floor(own)) for own in blocks)


def fallbacks(problem: Problem) -> np.ndarray | None:
    """Each row's best action among those that have no limit, if any has none."""
    free = np.setdiff1d(np.arange(len(problem.cost)), problem.action).astype(np.int16)
    return free[problem.cost[free].argmin(axis=0)] if len(free) else None


def _rounded(problem: Problem, mixture: Mixture, unit: np.ndarray) -> np.ndarray:
    chosen = fallbacks(problem) if len(problem.action) == 1 else None  # for one limit, filling is ranking
    if chosen is None:
        chosen = rounding.follow(problem, mixture, unit)
        rounding.mend(problem, chosen, mixture.best)
    rounding.fill(problem, chosen, mixture.best)
    return chosen


def _worth_searching(problem: Problem) -> bool:
    """Whether few rows may share a budget."""
    spent = problem.spend >= 0
    return bool(
        (spent & problem.per).any() if problem.per.any() else spent.any()
    ) and problem.rows <= SEARCHED_ROWS * len(problem.allowed)


def _searched(
    problem: Problem, chosen: np.ndarray, prices: np.ndarray, stated: np.ndarray
) -> tuple[np.ndarray, float]:
    """Actions that keep every limit, and a bound on the cost under the `stated` limits if one was proved."""
    proven, kept = -np.inf, [chosen] if _mended(problem, chosen, prices) else []
    if _worth_searching(problem):
        for margin in MARGINS:
            searched, least = search.improved(problem, chosen, prices, stated, margin)
            rounding.fill(problem, searched, prices)
            proven = max(proven, least)
            if _mended(problem, searched, prices):
                kept.append(searched)
                break
    kept = kept or [_by_milp(problem, chosen, prices)]
    return min(kept, key=lambda own: problem.totals(own)[0]) if len(kept) > 1 else kept[0], proven


def _mended(problem: Problem, chosen: np.ndarray, prices: np.ndarray) -> bool:
    if (rounding.room_of(problem, chosen) >= 0).all():
        return True
    if holds := rounding.mend(problem, chosen, prices):
        rounding.fill(problem, chosen, prices)
    return holds


def _by_milp(problem: Problem, chosen: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Where every action has a limit, it may take a chain of moves to keep them all."""
    from scipy import optimize, sparse

    over = np.logical_or.reduce(rounding.room_of(problem, chosen)[:, problem.per] < 0, axis=1)
    everyone = np.arange(problem.rows)
    costs = np.sort(rounding.priced(problem, prices, everyone), axis=0)
    rows = np.lexsort([costs[:2][-1] - costs[0], ~over[problem.groups(everyone)]])[:SEARCHED_ROWS]
    chosen[rows] = -1
    rest, (actions, count) = (
        problem.of(rows, rounding.room_of(problem, chosen)),
        (len(problem.cost), len(rows)),
    )
    places = np.arange(count)
    limits = [
        optimize.LinearConstraint(
            sparse.coo_array(
                (rest.uses(limit, places), (rest.groups(places) * rest.per[limit], action * count + places)),
                (len(rest.allowed), actions * count),
            ),
            ub=rest.allowed[:, limit],
        )
        for limit, action in enumerate(rest.action)
    ]
    one_each = optimize.LinearConstraint(sparse.hstack([sparse.eye_array(count)] * actions), 1, 1)
    found = optimize.milp(
        rest.cost.ravel(),
        integrality=1,
        constraints=[one_each, *limits],
        options={"node_limit": SEARCHED_NODES, "mip_rel_gap": 1e-3},
    )
    if found.x is not None:
        chosen[rows] = found.x.reshape(actions, count).argmax(axis=0)
    if found.status == 2 and count == problem.rows:
        raise Infeasible(np.ones(prices.shape))
    if found.x is None or (rounding.room_of(problem, chosen) < 0).any():
        raise NotFound
    return chosen


def by_rank(problem: Problem, ranks: dict[int, np.ndarray]) -> np.ndarray | None:
    """The usual way: each limited action goes to the rows that would gain by it, highest rank first."""
    if (chosen := fallbacks(problem)) is not None:
        for action, rank in ranks.items():
            rows = np.argsort(-rank, kind="stable")
            rounding.move(problem, chosen, rows, np.full(len(rows), action))
    return chosen


def curves(problem: Problem, cost: float) -> list[dict[float, float]]:
    """For each limit, the least cost at some multiples of it. Many rows are judged by a sample."""
    rows = np.arange(problem.rows)
    if problem.rows > CURVE_ROWS and len(problem.group):  # whole groups, as far as they fit
        stride = max(1, min(problem.rows // CURVE_ROWS, len(problem.allowed) // 4))
        rows = rows[problem.group % stride == 0]
    few = problem.sample(rows[:: len(rows) // CURVE_ROWS | 1])
    whole = few.rows == len(rows)  # a share of a limit is a fraction, and so suits only shared rows

    def least(limit: int, multiple: float) -> float | None:
        scaled = few._replace(
            allowed=few.allowed * np.where(np.arange(len(few.action)) == limit, multiple, 1)
        )
        try:
            found = solve(scaled).cost if whole else bound(scaled, relax(scaled).mixture.best)
            return found * problem.rows / few.rows
        except Infeasible, NotFound:
            return None

    if not few.rows or (here := least(0, 1.0)) is None:
        return [{1.0: cost} for _ in problem.action]
    found = (
        {own: here if own == 1 else least(limit, own) for own in MULTIPLES}
        for limit in range(len(few.action))
    )
    return [
        {multiple: cost + (value - here) for multiple, value in own.items() if value is not None}
        for own in found
    ]

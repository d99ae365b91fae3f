"""The limits' prices, and the mixture of allocations that is best if rows may be shared."""

from typing import NamedTuple

import numpy as np

from gpuprior.forest.compiled import kernel
from gpuprior.method.allocation.cuts import MOST_TRIALS, Cuts, cheapest_mixture, remix
from gpuprior.method.allocation.problem import Problem, cheapest, use
from gpuprior.runtime import threads

SAMPLE = 1 << 12  # rows, from which the first prices are guessed
NUDGE = 1e-3  # of a row's use, added to each limit so that its price is that of one row more, not less
_ROUNDS = 24
_TOLERANCE, _OUTER_TOLERANCE = 1e-11, 1e-8  # of what is at stake in the rows


class Infeasible(Exception):
    """It holds the prices that prove it, each for a typical row's use."""


class Mixture(NamedTuple):
    """For each group, a few sets of prices. A row takes the action that each gives it, by its weight."""

    prices: np.ndarray  # groups by sets by limits
    weights: np.ndarray  # groups by sets
    used: np.ndarray  # groups by limits
    best: np.ndarray  # groups by limits: the prices that prove the most


class Relaxed(NamedTuple):
    chosen: np.ndarray  # each row's action, where no price nearby would change it
    open_rows: np.ndarray  # the others, group by group
    open_problem: Problem  # theirs, with what the settled rows leave of each limit
    mixture: Mixture
    settled: tuple[float, np.ndarray]  # the cost and the uses of the rows that are not open


class Scale(NamedTuple):
    """By limit."""

    unit: np.ndarray  # a typical row's use
    price: np.ndarray  # a typical row's stake, for each unit of its use
    stake: float  # how far apart a typical row's costs are

    @classmethod
    def of(cls, problem: Problem) -> Scale:
        stake = float(np.ptp(problem.cost[:, :: 1 + problem.rows // SAMPLE], axis=0).mean()) or 1.0
        unit = np.array([(problem.spends[at].mean() or 1.0) if at >= 0 else 1.0 for at in problem.spend])
        return cls(unit, stake / unit, stake)


def bound(problem: Problem, prices: np.ndarray) -> float:
    """No allocation that keeps the limits costs less."""
    cost, used = problem.totals(problem.undecided(prices, prices)[0])
    return cost + float((prices * (used - problem.allowed)).sum())


def relax(problem: Problem, *, guess: bool = True) -> Relaxed:
    """Look near a guess, where most rows have one action at every price. Widen where that is too narrow."""
    scale, error = Scale.of(problem), min(0.1, 100 * (len(problem.allowed) / (1 + problem.rows)) ** 0.5)
    centre = _guess(problem, scale) if guess and problem.rows > 2 * SAMPLE else None
    radius = (
        64 * scale.price + 0 * problem.allowed if centre is None else error * (centre + 0.03 * scale.price)
    )
    centre = np.zeros(problem.allowed.shape) if centre is None else centre
    for _ in range(_ROUNDS):
        low, high = (centre - radius).clip(0), centre + radius
        chosen, is_open = problem.undecided(low, high)
        rows = np.flatnonzero(is_open)
        rows, chosen[rows] = rows[by_group(problem.groups(rows))], -1
        settled = problem.totals(chosen)
        rest = problem.of(rows, problem.allowed - settled[1])
        mixture = _mix(rest, low, high, centre, scale)
        excess = (mixture.used - rest.allowed) / scale.unit - NUDGE
        excess = np.where(problem.per, excess, excess[0])
        narrow = (excess > NUDGE / 2) | ((excess < -NUDGE / 2) & (low > 0))
        if not narrow.any():
            break
        centre, radius = np.where(narrow, mixture.best, centre), np.where(narrow, 6 * radius, radius)
        if (high > 64 * scale.price).any() and bound(problem, mixture.best) > problem.cost.max(
            axis=0
        ).sum() + scale.stake:
            raise Infeasible(mixture.best / scale.price)
    return Relaxed(chosen, rows, rest, mixture, settled)


def by_group(groups: np.ndarray) -> np.ndarray:
    return np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")


def _guess(problem: Problem, scale: Scale) -> np.ndarray | None:
    """From a sample of the rows as one group, and then from each group's own."""

    def thinned(rows: int) -> Problem:
        stride = problem.rows // rows
        return problem.sample(np.arange(0, problem.rows, stride - 1 | 1)) if stride > 3 else problem

    try:
        pooled = problem.pooled()
        few = pooled.sample(np.arange(0, problem.rows, min(problem.rows // SAMPLE, 64) - 1 | 1))
        prices = np.tile(relax(few, guess=few.rows < problem.rows).mixture.best, (len(problem.allowed), 1))
    except Infeasible:
        return None
    if len(prices) == 1:
        return prices
    high = 8 * prices + 64 * scale.price
    return _in_groups(
        few := thinned(4 * SAMPLE * len(prices)), by_group(few.group), 0 * high, high, prices, scale
    )[0].best


def _mix(problem: Problem, low: np.ndarray, high: np.ndarray, start: np.ndarray, scale: Scale) -> Mixture:
    """Limits of the whole input tie the groups together. So their prices are sought in an outer loop."""
    order, outer = np.arange(problem.rows), np.flatnonzero(~problem.per & problem.per.any())
    if not len(outer):
        return _in_groups(problem, order, low, high, start, scale)[0]
    unit, prices = scale.unit[outer], start.copy()

    def trial(charges: np.ndarray) -> tuple[float, np.ndarray, Mixture]:
        prices[:, outer] = charges / unit
        mixture, cost = _in_groups(problem, order, low, high, prices, scale)
        prices[:], used = mixture.best, mixture.used[0, outer]
        return cost - prices[0, outer] @ used, (used - problem.allowed[0, outer]) / unit - NUDGE, mixture

    first, least, most = (own[0, outer] * unit for own in (start, low, high))
    mixed, best = cheapest_mixture(trial, first, least, most, _OUTER_TOLERANCE * scale.stake * problem.rows)
    return Mixture(
        np.concatenate([own.prices for own, _ in mixed], axis=1),
        np.concatenate([own.weights * weight for own, weight in mixed], axis=1),
        np.sum([own.used * weight for own, weight in mixed], axis=0),
        best.best,
    )


def _in_groups(
    problem: Problem, order: np.ndarray, low: np.ndarray, high: np.ndarray, start: np.ndarray, scale: Scale
) -> tuple[Mixture, float]:
    """Each group's own prices, with the others as in `start`; and the cost, with those others paid."""
    free, (groups, limits) = np.flatnonzero(problem.per | ~problem.per.any()), problem.allowed.shape
    sizes = np.bincount(problem.group, minlength=groups) if problem.per.any() else [problem.rows]
    starts, sets, costs = np.append(0, np.cumsum(sizes)), len(free) + 1, np.zeros(groups)
    mixture = Mixture(
        np.zeros((groups, sets, limits)), np.zeros((groups, sets)), np.zeros((groups, limits)), start.copy()
    )

    def run(span: slice) -> None:
        work = Cuts.empty(len(free)), *np.empty((2, MOST_TRIALS + 1, limits))
        _price_groups(
            problem, order, starts, span.start, span.stop, free, low, high, scale, *work, mixture, costs
        )

    threads.each(run, threads.spans(groups, least=1 + groups * SAMPLE // (1 + problem.rows)))
    whole = mixture.used[:, ~problem.per].sum(axis=0)
    mixture.used[:, ~problem.per] = 0
    mixture.used[0, ~problem.per] = whole
    return mixture, float(costs.sum())


@kernel
def _price_groups(
    problem: Problem,
    order: np.ndarray,
    starts: np.ndarray,
    first_group: int,
    last_group: int,
    free: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    scale: Scale,
    cuts: Cuts,
    tried: np.ndarray,
    uses: np.ndarray,
    out: Mixture,
    costs: np.ndarray,
) -> None:
    limits, first = len(problem.action), 2 * len(free)
    for group in range(first_group, last_group):
        rows, proven = order[starts[group] : starts[group + 1]], -np.inf
        for at, limit in enumerate(free):
            cuts.costs[at] = -low[group, limit] * scale.unit[limit]
            cuts.costs[len(free) + at] = high[group, limit] * scale.unit[limit]
        for limit in range(limits):
            tried[0, limit] = out.best[group, limit]

        for trial in range(MOST_TRIALS):
            prices, used, total = tried[trial], uses[trial], 0.0
            for limit in range(limits):
                used[limit], tried[trial + 1, limit] = 0, prices[limit]
            for row in rows:
                action, cost = cheapest(problem, prices, row)
                total += cost - problem.cost[0, np.uint64(row)]
                for limit in range(limits):
                    used[limit] += use(problem, limit, row) * (problem.action[limit] == action)
            cuts.costs[first + trial] = total
            for at, limit in enumerate(free):
                allowed = problem.allowed[group, limit] + NUDGE * scale.unit[limit]
                cuts.columns[first + trial, at] = (used[limit] - allowed) / scale.unit[limit]
                cuts.costs[first + trial] -= prices[limit] * used[limit]
                total -= prices[limit] * allowed
            if total > proven:
                proven = total
                for limit in free:
                    out.best[group, limit] = prices[limit]
            if not remix(cuts, trial + 1, _TOLERANCE * scale.stake * (1 + len(rows))):
                break
            for at, limit in enumerate(free):
                price = -cuts.duals[at] / scale.unit[limit]
                tried[trial + 1, limit] = min(max(price, low[group, limit]), high[group, limit])

        costs[group] = cuts.duals[-1]
        for at, column in enumerate(cuts.basis):
            if column >= first:
                out.weights[group, at] = cuts.inverse[at, -1]
                for limit in range(limits):
                    out.prices[group, at, limit] = tried[column - first, limit]
                    out.used[group, limit] += cuts.inverse[at, -1] * uses[column - first, limit]

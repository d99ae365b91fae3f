"""Allocations, against SciPy's solvers."""

import numpy as np
import pytest
from scipy import optimize, sparse

from gpuprior.method.allocation.prices import Infeasible
from gpuprior.method.allocation.problem import Problem
from gpuprior.method.allocation.solve import curves, solve


def random_problem(seed, rows, limits=None, groups=None, spare_action=True):
    """A few kinds of row make many ties. Some costs are gains, and some spends are 0."""
    rng = np.random.default_rng(seed)
    actions, limits = rng.integers(2, 5), limits or rng.integers(1, 9)
    groups, kinds = groups or rng.choice([1, 1, 3, 1 + rows // 8]), rng.choice([1, 3, 10, rows, rows])
    kind = rng.integers(kinds, size=rows)
    cost = rng.normal(0, 10, (actions, kinds)).round(rng.choice([0, 9]))[:, kind] * 10.0 ** rng.integers(
        -4, 5
    )
    spends = (rng.lognormal(3, 1, (2, rows)) * (rng.random((2, rows)) < 0.8)).round(rng.choice([0, 2]))
    per, spend = (rng.random(limits) < 0.6) & (groups > 1), rng.integers(-1, 2, limits)
    group = rng.integers(groups, size=rows * per.any(), dtype=np.int32)
    problem = Problem(
        np.ascontiguousarray(cost),
        spends,
        group,
        rng.integers(actions - spare_action, size=limits),
        spend,
        per,
        np.zeros((groups if per.any() else 1, limits)),
    )
    shares = rng.choice([0, 0.05, 0.2, 0.4, 2] if spare_action else [0.3, 0.5, 0.7], limits)
    return problem._replace(
        allowed=np.floor(problem.sizes() * shares * np.where(spend < 0, 1, spends.mean()))
    )


def usage(problem):
    """A row for each limit in each group, and a column for each action of each row."""
    rows, shape = np.arange(problem.rows), (len(problem.allowed), problem.cost.size)
    return sparse.vstack(
        [
            sparse.coo_array(
                (problem.uses(at, rows), (problem.groups(rows) * per, action * problem.rows + rows)), shape
            )
            for at, (action, per) in enumerate(zip(problem.action, problem.per, strict=True))
        ]
    ).tocsr()


def by_scipy(problem, *, whole):
    each = sparse.hstack([sparse.eye_array(problem.rows)] * len(problem.cost))
    limits = optimize.LinearConstraint(usage(problem), ub=problem.allowed.T.ravel())
    scale, constraints = abs(problem.cost).max() or 1, [limits, optimize.LinearConstraint(each, 1, 1)]
    found = optimize.milp(
        problem.cost.ravel() / scale, integrality=whole, constraints=constraints, options={"mip_rel_gap": 0}
    )
    return None if found.x is None else found.fun * scale


def checked(problem):
    found = solve(problem)
    taken = (np.arange(len(problem.cost))[:, None] == found.chosen).ravel()
    assert taken.sum() == problem.rows
    assert (usage(problem) @ taken <= problem.allowed.T.ravel()).all()
    assert found.cost == pytest.approx(problem.cost.ravel() @ taken)
    return found, 1e-6 * abs(problem.cost).max()


@pytest.mark.parametrize("seed", range(60))
def test_every_limit_is_kept_within_the_stated_gap_of_the_best(seed):
    problem = random_problem(seed, 24)
    (found, slack), best = checked(problem), by_scipy(problem, whole=True)
    assert best - slack <= found.cost <= best + found.gap + slack


@pytest.mark.parametrize("seed", range(24))
def test_the_bound_is_that_of_shared_rows_and_few_rows_lie_between(seed):
    problem = random_problem(seed, 9000 if seed % 4 == 0 else 800, groups=1 + seed % 3)
    (found, _), stake = checked(problem), np.ptp(problem.cost, axis=0).max()
    assert found.cost - found.gap == pytest.approx(by_scipy(problem, whole=False), abs=0.02 * stake)
    assert found.gap <= 2 * stake * problem.sizes().clip(0, 1).sum()


def test_where_every_action_is_limited_a_way_is_found_if_there_is_one():
    outcomes = []
    for seed in range(60):
        problem = random_problem(seed, 16, limits=6, groups=1 + seed % 2, spare_action=False)
        outcomes.append(by_scipy(problem, whole=True) is not None)
        if outcomes[-1]:
            checked(problem)
        else:
            with pytest.raises(Infeasible):
                solve(problem)
    assert 10 < sum(outcomes) < 50


@pytest.mark.parametrize("seed", range(12))
def test_one_limit_on_a_count_takes_the_greatest_gains_and_the_first_of_equals(seed):
    problem = random_problem(seed, 60_000 if seed % 2 else 300, limits=1)
    problem = problem._replace(spend=np.array([-1]), allowed=np.floor(problem.sizes() * 0.05))
    found, limited = checked(problem)[0], problem.action[0]
    gain = np.delete(problem.cost, limited, 0).min(axis=0) - problem.cost[limited]
    groups = problem.groups(np.arange(problem.rows))
    for group in np.unique(groups)[:30]:
        rows, allowed = np.flatnonzero((groups == group) & (gain > 0)), int(problem.allowed[group, 0])
        rows = rows[np.argsort(-gain[rows], kind="stable")]
        taken = np.flatnonzero((groups == group) & (gain != 0) & (found.chosen == limited))
        np.testing.assert_array_equal(taken, np.sort(rows[:allowed]))
        assert found.prices[group, 0] == pytest.approx(
            np.append(gain[rows], [0] * (allowed + 1))[allowed], rel=1e-3
        )


def test_the_curve_is_the_least_cost_at_each_capacity():
    problem = small_groups(2000).pooled()
    here = by_scipy(problem, whole=False)
    for multiple, cost in curves(problem, here)[1].items():
        expected = by_scipy(problem._replace(allowed=problem.allowed * [1, multiple]), whole=False)
        assert cost == pytest.approx(expected, abs=2 * np.ptp(problem.cost, axis=0).max())


def small_groups(rows, most_declined=None):
    """Loans of five to a customer, who has a budget for approvals. A fifteenth may be reviewed."""
    rng = np.random.default_rng(0)
    amount, p = rng.lognormal(6, 0.6, rows).round(), rng.beta(1, 8, rows)
    cost = np.stack([amount * (p - 0.3), 0 * p, 20 + amount * (0.2 * p - 0.25)])
    allowed = np.zeros((rows // 5, 2 + bool(most_declined)))
    allowed[:, 0], allowed[0, 1:] = 1200, [rows // 15, most_declined][: allowed.shape[1] - 1]
    limits = (np.array(own[: allowed.shape[1]]) for own in ([0, 2, 1], [0, -1, -1], [True, False, False]))
    return Problem(cost, amount[None], np.arange(rows, dtype=np.int32) // 5, *limits, allowed)


def test_a_budget_for_each_few_rows_is_spent_nearly_as_well_as_can_be():
    problem = small_groups(150)
    (found, _), best = checked(problem), by_scipy(problem, whole=True)
    assert found.cost - found.gap <= best + 1e-6 <= found.cost + 2e-6
    assert found.gap < 0.01 * abs(best)
    without_reviews = by_scipy(problem._replace(allowed=problem.allowed * [1, 0]), whole=True)
    assert curves(problem, found.cost)[1][0] == pytest.approx(without_reviews, rel=0.002)


def test_limits_that_only_the_smallest_loans_can_keep_are_kept():
    found, _ = checked(small_groups(8000, most_declined=2700))
    assert found.used[0, 2] == pytest.approx(2700, abs=10)

"""Deciding within limits: beside HiGHS, and with many values of `per` beside one."""

import time
from functools import partial

import numpy as np
from scipy import optimize, sparse

import gpuprior
from benchmarks import models
from benchmarks.timing import Result, race
from gpuprior.method.allocation.problem import Problem
from gpuprior.method.allocation.solve import solve

COSTS = {
    "approve": {1: "C_FN"},
    "decline": {0: "C_FP"},
    "review": {0: "60 + 0.1 * C_FP", 1: "60 + 0.2 * C_FN"},
}


def _limits(rows, per=None):
    return [
        gpuprior.Limit("review", max_share=0.02, per=per),
        gpuprior.Limit("approve", budget=0.6 * float(rows.C_FN.sum()), spend="C_FN"),
    ]


def _highs(problem):
    """The relaxation, which is easier than whole decisions."""
    rows, everyone = problem.rows, np.arange(problem.rows)
    uses = [
        sparse.coo_array(
            (problem.uses(at, everyone), (0 * everyone, action * rows + everyone)), (1, problem.cost.size)
        )
        for at, action in enumerate(problem.action)
    ]
    each = sparse.hstack([sparse.eye_array(rows)] * len(problem.cost))
    return optimize.linprog(
        problem.cost.ravel(), sparse.vstack(uses), problem.allowed[0], each, np.ones(rows), method="highs-ipm"
    ).fun


def allocations(setup):
    if not (found := models.public(setup, "credit_gmsc")):
        return
    X, y = found
    model = gpuprior.PriorClassifier(costs=COSTS, variants=0, device=setup.device, n_jobs=setup.threads).fit(
        X, y
    )

    rows = X[:100_000]
    costs = model.decide(rows, all_costs=True).filter(like="cost_").to_numpy().T.copy()
    allowed = np.array([[2000, _limits(rows)[1].budget]])
    problem = Problem(
        costs,
        rows.C_FN.to_numpy(copy=True)[None],
        np.empty(0, np.int32),
        np.array([2, 0]),
        np.array([-1, 0]),
        np.zeros(2, bool),
        allowed,
    )
    (seconds,), (ours,) = race(setup, partial(solve, problem))
    began, least = time.perf_counter(), _highs(problem)
    np.testing.assert_allclose(ours.cost, least, rtol=1e-4)
    yield Result(
        "Limits",
        "finding the allocation, two limits",
        len(rows),
        "HiGHS",
        seconds,
        time.perf_counter() - began,
        50,
    )

    rows = X.sample(setup.rows, replace=True, random_state=0).assign(
        one=0, many=np.arange(setup.rows) % 10_000
    )
    for name, count in (("one limit", 1), ("and a budget for all", 2)):
        times, _ = race(
            setup,
            *(partial(model.decide, rows, limits=_limits(rows, per)[:count]) for per in ("many", "one")),
        )
        yield Result("Limits", f"decide, 10,000 values of per, {name}", len(rows), "one value", *times, 0.5)
    times, _ = race(setup, partial(model.decide, rows, limits=_limits(rows)), partial(model.decide, rows))
    yield Result("Limits", "decide, two limits", len(rows), "no limits", *times, None)

"""Deciding many rows together: what each claims of the limits, their allocation, and the account of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gpuprior.errors import MOST_SEGMENTS, InputError
from gpuprior.method.allocation import solve
from gpuprior.method.allocation.prices import Infeasible
from gpuprior.method.allocation.problem import Problem
from gpuprior.method.costs import CostTable, Limit
from gpuprior.method.groups import Groups, renumber
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, to_host


class Claims(NamedTuple):
    """Some rows, on the host, as an allocation needs them."""

    expected: np.ndarray  # actions by rows
    spends: np.ndarray  # by rows, for each limit whose rows do not all use 1
    groups: Groups
    weight: np.ndarray | None = None  # the rows that each stands for

    @classmethod
    def of(
        cls,
        costs: CostTable,
        response: Array,
        columns: Array,
        groups: Groups,
        weight: np.ndarray | None = None,
    ) -> Claims:
        spent = [own.spend for own in costs.limits if own.spend is not None or weight is not None]
        spends = np.empty((len(spent), response.shape[1]))
        for at, cell in enumerate(spent):
            spends[at] = 1 if cell is None else to_host(costs.value(cell, columns))
        expected = to_host(costs.realised(response, columns))
        return (
            cls(expected, spends, groups)
            if weight is None
            else cls(expected * weight, spends * weight, groups, weight)
        )


@dataclass(frozen=True, eq=False)
class Allocation:
    costs: CostTable
    problem: Problem
    labels: list[str]  # of the groups

    @classmethod
    def of(cls, costs: CostTable, batches: Iterable[Claims], rows: int) -> Allocation:
        """The batches come in the input's order, and hold that many rows between them."""
        limits, first = costs.limits, next(batches := iter(batches))
        cost, spends = np.empty((len(costs.actions), rows)), np.empty((len(first.spends), rows))
        group, labels, weights = np.empty(rows * bool(costs.per), np.int32), [], []

        def placed() -> Iterator[tuple[Claims, slice, int]]:
            start = known = 0
            for own in chain([first], batches):
                yield own, slice(start, start := start + own.expected.shape[1]), known
                known += len(own.groups.labels)

        def copy(entry: tuple[Claims, slice, int]) -> Claims:
            own, span, known = entry
            cost[:, span], spends[:, span], group[span] = own.expected, own.spends, own.groups.places
            group[span] += known
            return own

        for own in threads.stream(copy, placed()):
            labels.append(own.groups._replace(places=group[:0]))
            weights += [] if own.weight is None else [own.weight]
        names = renumber(group, labels, costs.per) if costs.per and rows else [""]

        weight = np.concatenate(weights) if weights else None
        sizes = np.bincount(group, weight if len(group) else None, len(names))
        total = rows if weight is None else weight.sum()
        allowed = np.zeros((len(names), len(limits)))
        for at, limit in enumerate(limits):
            allowed[: None if limit.per else 1, at] = _most(limit, sizes if limit.per else total)
        spent = np.array([own.spend is not None or bool(weights) for own in limits])
        actions = np.array([costs.actions.index(own.action) for own in limits])
        per = np.array([bool(own.per and rows) for own in limits])
        return cls(
            costs,
            Problem(cost, spends, group, actions, np.where(spent, spent.cumsum() - 1, -1), per, allowed),
            names,
        )

    @cached_property
    def _solved(self) -> solve.Solution:
        try:
            return solve.solve(self.problem)
        except Infeasible as proof:
            prices = proof.args[0]
            group = int(prices[:, self.problem.per].sum(axis=1).argmax())
            blamed = [
                own
                for own, price in zip(self.costs.limits, prices[group], strict=True)
                if price > 1e-3 * prices.max()
            ]
            where = (
                f' where "{self.costs.per}" is {self.labels[group]}' if any(own.per for own in blamed) else ""
            )
            cause = f"These limits cannot all be kept{where}: {'; '.join(map(str, blamed))}"
        except solve.NotFound:
            cause = f"No way was found to keep all these limits: {'; '.join(map(str, self.costs.limits))}"
        raise InputError(
            f"{cause}. Every row needs an action, so raise a limit, or leave one action without any."
        )

    @property
    def chosen(self) -> np.ndarray:
        return self._solved.chosen

    def account(self) -> dict[str, Any]:
        """Each limit's use, price and curve, and how much any other allocation could save."""
        found, problem = self._solved, self.problem

        def entry(at: int, limit: Limit, curve: dict[float, float]) -> dict[str, Any]:
            kind = float if limit.budget is not None or problem.spend[at] >= 0 else int
            allowed, used, prices = problem.allowed[:, at], found.used[:, at], found.prices[:, at]

            def figures(groups: Any) -> dict[str, Any]:
                return {
                    "allowed": kind(allowed[groups].sum()),
                    "used": kind(used[groups].sum()),
                    "price": float(prices[groups].mean()),
                }

            points = [
                {"allowed": multiple * float(allowed.sum()), "expected_cost": cost}
                for multiple, cost in curve.items()
            ]
            listed = limit.per and len(self.labels) <= MOST_SEGMENTS
            by = (
                {"by": {label: figures([group]) for group, label in enumerate(self.labels)}} if listed else {}
            )
            return {
                "limit": str(limit),
                "action": limit.action,
                "per": limit.per,
                **figures(slice(None)),
                "curve": points,
                **by,
            }

        curves = solve.curves(problem, found.cost)
        entries = [entry(at, *own) for at, own in enumerate(zip(self.costs.limits, curves, strict=True))]
        return {"limits": entries, "expected_cost": found.cost, "gap": found.gap}

    def by_probability(self, response: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Each limited action goes to the rows likeliest to be of the class for which it saves most."""
        if (fallback := solve.fallbacks(self.problem)) is None:
            return None
        everyone, ranks = np.arange(len(fallback)), {}
        certain = (np.broadcast_to(own[:, None], response.shape) for own in np.eye(len(response)))
        by_class = (self.costs.realised(own, columns) for own in certain)
        savings = np.array([(own[fallback, everyone] - own).mean(axis=1) for own in by_class])
        for action in self.problem.action.tolist():
            ranks[action] = response[savings[:, action].argmax()]
        return solve.by_rank(self.problem, ranks)


def _most(limit: Limit, rows: Any) -> Any:
    if limit.max_share is None:
        return limit.budget if limit.max_rows is None else limit.max_rows
    return np.floor(limit.max_share * rows * (1 + 1e-14))  # 0.29 × 100 falls just short of 29

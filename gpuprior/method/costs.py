"""Costs by action and class, and the action of least expected cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from gpuprior.data.table import Table
from gpuprior.data.target import Label, Target
from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, arrays_on, fused, namespace


@dataclass(frozen=True)
class Costs:
    """For each action, its cost under each true class.

    Parameters
    ----------
    actions : dict
        `{action: {class: cost}}`. A class that is left out costs 0. A cost is a number, negative for
        a gain, or the name of a column that holds each row's own. In a bare array a column's name is
        its position as text, such as "3".

    Examples
    --------
    >>> costs = Costs({"approve": {"bad": "loan_amount", "good": -20}, "reject": {}})
    >>> costs.columns()
    ['loan_amount']
    """

    actions: Mapping[Any, Mapping[Any, float | str]]

    def __post_init__(self) -> None:
        if not isinstance(self.actions, Mapping) or not self.actions:
            raise InputError(
                'Costs need at least one action, as in {"approve": {"bad": 5}, "reject": {"good": 1}}.'
            )
        for action, by_class in self.actions.items():
            if not isinstance(by_class, Mapping):
                raise InputError(f'The costs of "{action}" must be a table by class, not {by_class!r}.')
            for label, cost in by_class.items():
                if not isinstance(cost, str) and (
                    isinstance(cost, bool) or not isinstance(cost, Real) or not math.isfinite(cost)
                ):
                    raise InputError(
                        f'The cost of "{action}" for "{label}" is {cost!r}. Give a finite number or a column.'
                    )

    def columns(self) -> list[str]:
        """The columns that the costs name."""
        return [
            cost for by_class in self.actions.values() for cost in by_class.values() if isinstance(cost, str)
        ]


@dataclass(frozen=True)
class CostTable:
    """Costs, checked against a model's classes."""

    actions: tuple[Label, ...]
    cells: tuple[tuple[float | str, ...], ...]  # actions by classes

    @cached_property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(cell for row in self.cells for cell in row if isinstance(cell, str)))

    def as_given(self, classes: Sequence[Label]) -> Costs:
        by_class = (dict(zip(classes, row, strict=True)) for row in self.cells)
        return Costs(dict(zip(self.actions, by_class, strict=True)))

    def with_names(self, new: Mapping[str, str]) -> "CostTable":
        cells = (
            tuple(new.get(own, own) if isinstance(own, str) else own for own in row) for row in self.cells
        )
        return CostTable(self.actions, tuple(cells))

    def read(self, table: Table) -> Array:
        columns = [table.finite(name, "cost column") for name in self.needs]
        return arrays_on(table.device).stack(columns) if columns else np.empty((0, len(table)))

    def expected(self, response: Array, columns: Array) -> Iterator[Array]:
        """Each action's expected cost. Summed class by class, so no row depends on its batch."""
        for row in self.cells:
            total = namespace(response).zeros(response.shape[1])
            for probability, cell in zip(response, row, strict=True):
                if cell != 0:
                    total += probability * (
                        columns[self.needs.index(cell)] if isinstance(cell, str) else cell
                    )
            yield total

    def realised(self, truth: Array, columns: Array) -> Array:
        """What each action costs, by rows. `truth` is 1 at each row's class."""
        return namespace(truth).stack(list(self.expected(truth, columns)))

    def decide(self, response: Array, columns: Array) -> tuple[Array, Array]:
        """Each row's action, as its place in `actions`, and that action's expected cost."""
        return least(self.expected(response, columns))


def least(candidates: Iterator[Array]) -> tuple[Array, Array]:
    """For each row, which candidate is smallest, and its value. The first wins a tie."""
    best = next(candidates)
    chosen = namespace(best).zeros(len(best), np.int32)
    for at, candidate in enumerate(candidates, 1):
        chosen, best = _lesser(chosen, best, np.int32(at), candidate)
    return chosen, best


@fused
def _lesser(xp: Any, chosen: Array, best: Array, at: np.int32, candidate: Array) -> tuple[Array, Array]:
    return xp.maximum(chosen, (candidate < best) * at), xp.minimum(best, candidate)


def likeliest(response: Array) -> Array:
    """Each row's most probable class."""
    return least(-probability for probability in response)[0]


def as_costs(given: Costs | Mapping[Any, Any] | None) -> Costs | None:
    return given if given is None or isinstance(given, Costs) else Costs(given)


def resolve(costs: Costs, target: Target) -> CostTable:
    if not target.classes:
        raise InputError("Costs are by class, so a regression task cannot have them.")
    cells = []
    for action, by_class in costs.actions.items():
        row = {target.index(label, f'the costs of "{action}"'): cost for label, cost in by_class.items()}
        if len(row) < len(by_class):
            raise InputError(f'The costs of "{action}" name one class twice.')
        cells.append(
            tuple(
                cost if isinstance(cost := row.get(at, 0.0), str) else float(cost)
                for at in range(len(target.classes))
            )
        )
    actions = [action.item() if isinstance(action, np.generic) else action for action in costs.actions]
    uniform = len({type(action) for action in actions}) == 1 and isinstance(actions[0], Label)
    return CostTable(tuple(actions if uniform else map(str, actions)), tuple(cells))

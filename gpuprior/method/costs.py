"""Costs by action and class, the limits on those actions, and the action of least expected cost."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from gpuprior.data.table import Table
from gpuprior.data.target import Label, Target
from gpuprior.errors import MOST_LIMITS, InputError, nearest, quoted
from gpuprior.method import formulas
from gpuprior.runtime.device import Array, arrays_on, fused, namespace


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _columns_in(cells: Sequence[Any]) -> list[str]:
    return [
        name for own in cells if isinstance(own, str) for name in formulas.columns_in(formulas.parse(own))
    ]


@dataclass(frozen=True)
class Costs:
    """For each action, its cost under each true class.

    Parameters
    ----------
    actions : dict
        `{action: {class: cost}}`. A class that is left out costs 0. A cost is a number, negative for
        a gain; or the name of a column that holds each row's own; or sums and products of those. In a
        bare array a column's name is its position as text: "3", or in a formula "`3`".

    Examples
    --------
    >>> costs = Costs({"approve": {"bad": "0.6 * loan_amount + 25", "good": -20}, "reject": {}})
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
                if not isinstance(cost, str) and not _is_number(cost):
                    raise InputError(
                        f'The cost of "{action}" for "{label}" is {cost!r}. Give a finite number or a column.'
                    )

    @property
    def _cells(self) -> list[float | str]:
        return [cost for by_class in self.actions.values() for cost in by_class.values()]

    def columns(self) -> list[str]:
        """The columns that the costs name."""
        return _columns_in(self._cells)


@dataclass(frozen=True)
class Limit:
    """The most that one action may be taken, over all the rows that are decided together.

    Parameters
    ----------
    action : label
        One of the costs' actions.
    max_share : float, optional
        Of the rows, rounded down.
    max_rows : int, optional
    budget : float, optional
        The most that the rows which take the action may `spend` between them.
    spend : str or float, optional
        Each row's use of the budget, written as a cost is. It cannot be negative.
    per : str, optional
        A column within each of whose values the limit holds.

    Examples
    --------
    >>> limits = [Limit("review", max_share=0.02, per="day"), Limit("approve", budget=5e6, spend="amount")]
    """

    action: Any
    max_share: float | None = None
    max_rows: int | None = None
    budget: float | None = None
    spend: float | str | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        what = f'The limit on "{self.action}"'
        given = {
            key: own for key in ("max_share", "max_rows", "budget") if (own := getattr(self, key)) is not None
        }
        if len(given) != 1:
            raise InputError(f"{what} needs one of max_share, max_rows and budget. Give a limit for each.")
        ((key, most),) = given.items()
        allowed = {
            "max_share": "from 0 to 1",
            "max_rows": "a whole number from 0",
            "budget": "a number from 0",
        }
        if (
            not _is_number(most)
            or most < 0
            or (key == "max_share" and most > 1)
            or (key == "max_rows" and most % 1)
        ):
            raise InputError(f"{what} has {key} = {most!r}, but that is {allowed[key]}.")
        if (self.budget is None) != (self.spend is None):
            raise InputError(f'{what} needs budget and spend together, as in budget = 5e6, spend = "amount".')
        if not isinstance(self.spend, str | None) and not (_is_number(self.spend) and self.spend >= 0):  # type: ignore[operator]
            raise InputError(f"{what} has spend = {self.spend!r}. Give a column, or a number from 0.")

    def __str__(self) -> str:
        most = (
            f"{100 * self.max_share:g}% of the rows"
            if self.max_share is not None
            else f"{self.max_rows:,.0f} rows"
            if self.max_rows is not None
            else f"{self.budget:,.15g} of {self.spend}"
        )
        return f"{self.action}: at most {most}" + (f" per {self.per}" if self.per else "")


def columns_of(costs: Costs | None, limits: Sequence[Limit], names: Sequence[str]) -> list[str]:
    """What the costs and the spends read, in a table of these `names`."""
    cells = [*(costs._cells if costs else ()), *(own.spend for own in limits)]
    return _columns_in([formulas.among(own, names) for own in cells if isinstance(own, str)])


@dataclass(frozen=True)
class CostTable:
    """Costs and limits, checked against a model's classes."""

    actions: tuple[Label, ...]
    cells: tuple[tuple[float | str, ...], ...]  # actions by classes
    limits: tuple[Limit, ...] = ()

    @cached_property
    def _texts(self) -> list[str]:
        cells = [*(own for row in self.cells for own in row), *(own.spend for own in self.limits)]
        return list(dict.fromkeys(own for own in cells if isinstance(own, str)))

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """The columns of numbers."""
        return tuple(dict.fromkeys(_columns_in(self._texts)))

    @property
    def has_formulas(self) -> bool:
        return any(formulas.parse(text) != text for text in self._texts)

    @property
    def per(self) -> str | None:
        return next((own.per for own in self.limits if own.per), None)

    def as_given(self, classes: Sequence[Label]) -> Costs:
        by_class = (dict(zip(classes, row, strict=True)) for row in self.cells)
        return Costs(dict(zip(self.actions, by_class, strict=True)))

    def _rewritten(self, rewrite: Callable[[str], str]) -> CostTable:
        def cell(own: Any) -> Any:
            return rewrite(own) if isinstance(own, str) else own

        limits = tuple(replace(own, spend=cell(own.spend)) for own in self.limits)
        return CostTable(self.actions, tuple(tuple(map(cell, row)) for row in self.cells), limits)

    def among(self, names: Sequence[str]) -> CostTable:
        """For a table of these columns, one of which may be named like a formula."""
        return self._rewritten(lambda text: formulas.among(text, names))

    def with_names(self, new: Mapping[str, str]) -> CostTable:
        table = self._rewritten(lambda text: formulas.renamed(text, new))
        return replace(
            table,
            limits=tuple(replace(own, per=own.per and new.get(own.per, own.per)) for own in table.limits),
        )

    def with_limits(self, limits: Sequence[Limit]) -> CostTable:
        if len(limits) > MOST_LIMITS:
            raise InputError(f"There are {len(limits)} limits, but {MOST_LIMITS} is the most.")
        named, checked = {str(own): own for own in self.actions}, []
        for own in limits:
            if str(own.action) not in named:
                raise InputError(
                    f'There is a limit on "{own.action}", but no such action. {nearest(own.action, named)}'
                )
            checked.append(
                replace(
                    own, action=named[str(own.action)], per=None if own.per is None else str(own.per).strip()
                )
            )
        if len(columns := {own.per for own in checked if own.per}) > 1:
            raise InputError(
                f"Limits are per {quoted(sorted(columns))}, but all that have per must share one column."
            )
        return replace(self, limits=tuple(checked))

    def read(self, table: Table) -> Array:
        found = [table.finite(name, "cost column") for name in self.needs]
        columns = arrays_on(table.device).stack(found) if found else np.empty((0, len(table)))
        spends = {own.spend for own in self.limits}
        for text in (own for own in self._texts if own in spends or formulas.parse(own) != own):
            value = self.value(text, columns)
            if np.any(bad := ~namespace(value).isfinite(value) | ((value < 0) & (text in spends))):
                why = f'but "{text}" must be finite' + ", and as a spend cannot be negative" * (
                    text in spends
                )
                for name in _columns_in([text])[-1:]:
                    table.refuse(bad, name, "column", f"{why}.")
                raise InputError(f"{why[4:]}.")
        return columns

    def value(self, cell: float | str, columns: Array) -> Any:
        """A cost or a spend: a number, or one for each row."""
        if not isinstance(cell, str):
            return cell
        try:
            with np.errstate(all="ignore"):
                return formulas.evaluate(formulas.parse(cell), dict(zip(self.needs, columns, strict=True)))
        except ZeroDivisionError:
            raise InputError(f'"{cell}" divides by zero.') from None

    def expected(self, response: Array, columns: Array) -> Iterator[Array]:
        """Each action's expected cost. Summed class by class, so no row depends on its batch."""
        for row in self.cells:
            total = namespace(response).zeros(response.shape[1])
            for probability, cell in zip(response, row, strict=True):
                if cell != 0:
                    total += probability * self.value(cell, columns)
            yield total

    def realised(self, truth: Array, columns: Array) -> Array:
        """What each action costs, by rows. `truth` is 1 at each row's class, or else its probabilities."""
        return namespace(truth).stack(list(self.expected(truth, columns)))

    def decide(self, response: Array, columns: Array) -> tuple[Array, Array]:
        """Each row's action with no limits, as its place in `actions`, and that action's expected cost."""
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


def as_limits(given: Any) -> tuple[Limit, ...]:
    limits = (
        (given,)
        if isinstance(given, Limit)
        else tuple(given)
        if isinstance(given, list | tuple)
        else (given,)
    )
    if not all(isinstance(own, Limit) for own in limits):
        raise InputError('limits is a list of gpuprior.Limit, as in [Limit("review", max_share=0.02)].')
    return limits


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
    uniform = len({type(action) for action in actions}) == 1 and isinstance(actions[0], Label.__value__)
    return CostTable(tuple(actions if uniform else map(str, actions)), tuple(cells))

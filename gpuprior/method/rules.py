"""Prior rules: which rows each one holds for, and what it believes of them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from numbers import Real
from typing import Any

import numpy as np

from gpuprior.data.schema import Schema
from gpuprior.data.table import Table, per_row
from gpuprior.data.target import Target
from gpuprior.data.vocabulary import UNSEEN, Vocabulary
from gpuprior.errors import InputError, nearest
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import Array, arrays_on

BOUNDS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass(frozen=True)
class Rule:
    """A belief about the rows that meet every condition in `when`.

    Parameters
    ----------
    when : dict
        For each column a value, a list of values, or bounds from `min`, `max`, `above` and `below`.
    value : float or dict
        A probability by class, or an expected value.
    strength : float, default 20
        It is worth this many rows: n matching rows of mean m move it to
        `(n·m + strength·value) / (n + strength)`.

    Examples
    --------
    >>> rule = Rule(when={"age": {"min": 18, "below": 25}, "area": ["A", "B"]}, value={"bad": 0.2})
    """

    when: Mapping[Any, Any]
    value: float | Mapping[Any, float]
    strength: float = 20.0


@dataclass(frozen=True)
class Condition:
    column: str
    bounds: dict[str, float]
    among: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # known labels that a looser match could mistake for those

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.among + self.others)

    def holds(self, table: Table) -> Array:
        if self.bounds:
            numbers = table.numbers(self.column, "rule column")
            return reduce(
                operator.and_, (BOUNDS[name](numbers, bound) for name, bound in self.bounds.items())
            )
        text, places = table.labels(self.column)
        codes = self._vocabulary.find(text, table.dialect.decimal)
        return per_row((codes >= 0) & (codes < len(self.among)), places, False)

    def __str__(self) -> str:
        signs = {"min": ">=", "max": "<=", "above": ">", "below": "<"}
        bounds = " and ".join(f"{signs[name]} {bound:g}" for name, bound in self.bounds.items())
        return f"{self.column} {bounds or 'is ' + ' or '.join(self.among)}"


@dataclass(frozen=True)
class Belief:
    """A rule, checked against the data's columns and classes."""

    conditions: tuple[Condition, ...]
    stated: tuple[float | None, ...]  # by class, or the one expected value
    strength: float

    def values(self, base: np.ndarray) -> np.ndarray:
        """Classes that the rule leaves out share the rest, in proportion to their base rates."""
        stated = np.array(self.stated, float)
        unstated = np.isnan(stated)
        stated[unstated] = (1 - np.nansum(stated)) * base[unstated] / base[unstated].sum()
        return stated

    def as_given(self, classes: Sequence[Any]) -> Rule:
        by_class = {label: own for label, own in zip(classes, self.stated, strict=False) if own is not None}
        value: Any = by_class or self.stated[0]
        return Rule(
            {own.column: own.bounds or list(own.among) for own in self.conditions},
            value,
            self.strength,
        )

    def __str__(self) -> str:
        return ", ".join(map(str, self.conditions))


def first_that_holds(beliefs: Sequence[Belief], table: Table) -> Array:
    xp = arrays_on(table.device)
    found = xp.full(len(table), len(beliefs), np.int32)
    for at, belief in reversed(list(enumerate(beliefs))):
        found[reduce(operator.and_, (condition.holds(table) for condition in belief.conditions))] = at
    return found


def resolve(rule: Rule, name: str, schema: Schema, target: Target, loss: Loss) -> Belief:
    if not isinstance(rule.when, Mapping) or not rule.when:
        raise InputError(f'{name} needs a condition, as in when = {{ odor = "musty" }}.')
    if not isinstance(rule.strength, Real) or not float(rule.strength) >= 0:
        raise InputError(f"{name} has strength {rule.strength!r}. Give a number of rows, or inf.")
    conditions = tuple(_condition(str(column), test, name, schema) for column, test in rule.when.items())
    return Belief(conditions, _stated(rule.value, name, target, loss), float(rule.strength))


def _condition(column: str, test: Any, name: str, schema: Schema) -> Condition:
    if column not in schema.inputs:
        raise InputError(f'{name} tests the unknown column "{column}". {nearest(column, schema.inputs)}')
    if isinstance(test, Mapping):
        for key, bound in test.items():
            if key not in BOUNDS:
                raise InputError(f'{name} has the unknown bound "{key}". {nearest(key, BOUNDS)}')
            if not isinstance(bound, Real):
                raise InputError(f'{name} has {key} = {bound!r} for "{column}", but a bound is a number.')
        condition = Condition(column, {key: float(bound) for key, bound in test.items()})
    else:
        levels = schema.levels_of(column)
        known = Vocabulary(levels)
        listed = test if isinstance(test, list | tuple | set) else [test]
        among = sorted(
            {
                str(label).strip() if (code := known.code(label)) == UNSEEN else levels[code]
                for label in listed
            }
        )
        condition = Condition(
            column, {}, tuple(among), tuple(level for level in levels if level not in among)
        )
    if not condition.bounds and not condition.among:
        raise InputError(f'{name} has an empty condition on "{column}".')
    return condition


def _stated(value: Any, name: str, target: Target, loss: Loss) -> tuple[float | None, ...]:
    if not target.classes:
        if not isinstance(value, Real) or not np.isfinite(float(value)) or (loss.power and value <= 0):
            raise InputError(
                f"{name} has value {value!r}, but needs a {'positive ' * bool(loss.power)}number."
            )
        return (float(value),)
    if not isinstance(value, Mapping):
        target.require_positive(f"{name}'s value")
        value = {target.classes[1]: value}
    stated: list[float | None] = [None] * len(target.classes)
    for label, share in value.items():
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise InputError(f'{name} gives "{label}" {share!r}, but a probability lies between 0 and 1.')
        stated[target.index(label, name)] = float(share)
    total = sum(value.values())
    if not value or total > 1 + 1e-6 or (None not in stated and total < 1 - 1e-6):
        raise InputError(f"{name}'s probabilities add up to {total:g}, not 1.")
    return tuple(stated)

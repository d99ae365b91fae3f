"""Sums and products of numbers and columns, as costs and spends are written. They are never executed."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from gpuprior.data.table import match_names

type Formula = float | str | tuple[Callable[[Any, Any], Any], Formula, Formula]  # text is a column

MOST_TOKENS = 200
_TOKEN = re.compile(
    r"\s*(?:(?P<mark>[-+*/()])|`(?P<quoted>(?:[^`]|``)+)`"
    r"|(?P<number>(?:\d[\d_]*(?<!_)\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?=[-+*/)]|$)|(?P<name>[^-+*/()`\s][^-+*/()`]*))"
)
_SUMS, _PRODUCTS = {"+": operator.add, "-": operator.sub}, {"*": operator.mul, "/": operator.truediv}


@lru_cache(1024)
def parse(text: str) -> Formula:
    """Text that is no formula, or is only a number, is taken for a column's name.

    >>> evaluate(parse("-(0.5 * loan amount + 25) / 2"), {"loan amount": 100})
    -37.5
    >>> parse("3"), parse("`net-loss`"), parse("loss (EUR)")
    ('3', 'net-loss', 'loss (EUR)')
    """
    tokens = list(_TOKEN.finditer(text))[::-1]

    def marked(marks: Any) -> str | None:
        return tokens.pop()["mark"] if tokens and tokens[-1]["mark"] in marks else None

    def chain(operators: dict[str, Any], part: Callable[[], Formula]) -> Formula:
        found = part()
        while mark := marked(operators):
            found = operators[mark], found, part()
        return found

    def total() -> Formula:
        return chain(_SUMS, lambda: chain(_PRODUCTS, factor))

    def factor() -> Formula:
        if sign := marked(_SUMS):
            return _SUMS[sign], 0.0, factor()
        if marked(["("]):
            inner = total()
            if not marked([")"]):
                raise ValueError
            return inner
        _, quoted, number, name = (token := tokens.pop()).groups()
        if token["mark"]:
            raise ValueError
        return float(number) if number else quoted.replace("``", "`") if quoted else name.strip()

    if len(tokens) > MOST_TOKENS or sum(len(own[0]) for own in tokens) != len(text.rstrip()):
        return text
    try:
        found = total()
    except ValueError, IndexError:
        return text
    return text if tokens or isinstance(found, float) else found


def columns_in(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return columns_in(formula[1]) + columns_in(formula[2])
    return [formula] if isinstance(formula, str) else []


def evaluate(formula: Formula, columns: Mapping[str, Any]) -> Any:
    if isinstance(formula, tuple):
        return formula[0](evaluate(formula[1], columns), evaluate(formula[2], columns))
    return columns[formula] if isinstance(formula, str) else formula


def naming(column: str) -> str:
    """The formula that is just this column."""
    return column if parse(column) == column else f"`{column.replace('`', '``')}`"


def among(text: str, names: Sequence[str]) -> str:
    """A column of that very name wins over a formula."""
    return naming(text) if parse(text) != text and text in match_names(tuple(names), (text,)) else text


def renamed(text: str, new: Mapping[str, str]) -> str:
    def respelt(token: re.Match[str]) -> str:
        name = (token["quoted"] or token["name"] or "").strip()
        return f"`{new[name].replace('`', '``')}`" if name in new else token[0]

    return naming(new.get(text, text)) if parse(text) == text else _TOKEN.sub(respelt, text)

"""The prior: a recipe over columns that gives every row the margin on which the trees build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from gpuprior.data.schema import Schema
from gpuprior.data.table import Table
from gpuprior.data.target import Target
from gpuprior.errors import InputError, quoted
from gpuprior.forest.moves import Link
from gpuprior.method import rules as rule_book
from gpuprior.method.lines import Points, effective_share, fit_line
from gpuprior.method.losses import CLIP, Loss
from gpuprior.method.rows import LabelledRows, Rows
from gpuprior.method.rules import Belief, Rule
from gpuprior.runtime.device import Array, arrays_on, histogram, to_host
from gpuprior.runtime.partitions import Partitions

_FREE = 10.0  # a standard deviation so wide that it only keeps the intercept finite


@dataclass(frozen=True)
class Prior:
    """What is believed before the trees. Columns go by name, or by position in a bare array.

    Parameters
    ----------
    column : str, int or dict, optional
        A probability or an expected value, whose slope and intercept are fitted. With several
        classes, a column for each class.
    margin : str, int or dict, optional
        In place of `column`: the same on the link scale, taken exactly as given.
    exposure : str or int, optional
        A column to which a log-link prediction is proportional.
    negative_rate : float, optional
        The share of the negatives that the training rows kept.
    rules : list of Rule, optional
        In place of `column`: beliefs about some rows. The first that matches holds.
    """

    column: str | int | Mapping[Any, str | int] | None = None
    margin: str | int | Mapping[Any, str | int] | None = None
    exposure: str | int | None = None
    negative_rate: float | None = None
    rules: Sequence[Rule] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.rules, Sequence) or not all(isinstance(rule, Rule) for rule in self.rules):
            raise InputError("A prior's rules are a list of gpuprior.Rule.")

    def value_columns(self) -> list[str]:
        """The columns that hold the prior's numbers, and so are not features."""
        given = [part for part in (self.column, self.margin, self.exposure) if part is not None]
        return [
            str(name) for part in given for name in (part.values() if isinstance(part, Mapping) else [part])
        ]

    def tested_columns(self) -> list[str]:
        """The columns that its rules test."""
        return [str(name) for rule in self.rules if isinstance(rule.when, Mapping) for name in rule.when]


@dataclass(frozen=True)
class FittedPrior:
    """Every parameter is on the link scale and describes the population, so folds can be averaged."""

    base: tuple[float, ...]  # per output: the margin of a row of which nothing is known
    intercept: tuple[float, ...]
    slope: float = 1.0
    columns: tuple[str, ...] = ()
    margins: tuple[str, ...] = ()
    sign: float = 1.0  # -1 where a lone column speaks of the negative class
    exposure: str | None = None
    negative_rate: float = 1.0
    beliefs: tuple[Belief, ...] = ()
    rule_margins: tuple[tuple[float, ...], ...] = ()
    base_known: bool = True  # an imported model may have no base rate for a row whose column is missing

    @property
    def needs(self) -> tuple[str, ...]:
        tested = [condition.column for belief in self.beliefs for condition in belief.conditions]
        return (*self.columns, *self.margins, *filter(None, [self.exposure]), *tested)

    @property
    def informs(self) -> bool:
        """Whether it says more than the base rate does."""
        return bool(self.columns or self.margins or self.beliefs)

    def as_given(self, classes: Sequence[Any]) -> Prior:
        """The recipe from which this was fitted."""

        def by_class(names: tuple[str, ...]) -> Any:
            spoken_of = classes if len(names) > 1 else classes[self.sign > 0 :]
            return (dict(zip(spoken_of, names, strict=False)) if classes else names[0]) if names else None

        rate = self.negative_rate if self.negative_rate < 1 else None
        return Prior(
            by_class(self.columns),
            by_class(self.margins),
            self.exposure,
            rate,
            [own.as_given(classes) for own in self.beliefs],
        )

    def with_names(self, new: Mapping[str, str]) -> FittedPrior:
        def renamed(belief: Belief) -> Belief:
            conditions = (replace(own, column=new.get(own.column, own.column)) for own in belief.conditions)
            return replace(belief, conditions=tuple(conditions))

        return replace(
            self,
            columns=tuple(new.get(name, name) for name in self.columns),
            margins=tuple(new.get(name, name) for name in self.margins),
            exposure=self.exposure and new.get(self.exposure, self.exposure),
            beliefs=tuple(map(renamed, self.beliefs)),
        )

    def read(self, table: Table, loss: Loss) -> tuple[Array, Array]:
        """The `prior` and the `log_exposure` of `Rows`, checked. Either may be None."""
        xp, own, log_exposure = arrays_on(table.device), None, None
        if self.columns:
            for name in () if self.base_known else self.columns:
                table.finite(name, "prior column")
            own = self.sign * loss.margin(_read_means(table, self.columns, loss))
        elif self.margins:
            own = self.sign * xp.stack([table.finite(name, "prior margin") for name in self.margins])
        elif self.beliefs:
            own = rule_book.first_that_holds(self.beliefs, table)[None]
        if self.exposure:
            with np.errstate(divide="ignore"):
                log_exposure = xp.log(table.finite(self.exposure, "exposure", least=0))[None]
        return own, log_exposure

    def margin(self, rows: Rows) -> Array:
        """Outputs by rows, or outputs by 1 where every row has the same."""
        xp = rows.xp
        margin = xp.asarray(np.array([*self.rule_margins, self.base]).T)
        if self.margins:
            margin = rows.prior
        elif self.columns:
            known = xp.asarray(np.array(self.intercept)[:, None]) + self.slope * rows.prior
            margin = xp.where(xp.isnan(known), margin, known)
        elif self.beliefs:
            margin = margin.take(rows.prior[0], axis=1)
        if self.exposure:
            margin = margin + rows.log_exposure
        return margin + rows.sampling_offset if rows.sampling_offset else margin

    def full_margin(self, rows: Rows) -> Array:
        return self.margin(rows) + rows.xp.zeros(len(rows))

    def mean(self, rows: Rows, weight: np.ndarray | None = None) -> tuple[float, ...]:
        """The mean margin of some rows on the host, leaving out any of no exposure."""
        margin = self.full_margin(rows)
        weight = np.isfinite(margin[0]) * (1.0 if weight is None else weight)
        return (
            tuple(np.average(np.nan_to_num(margin, neginf=0), 1, weight).tolist())
            if weight.any()
            else self.base
        )

    @property
    def base_alone(self) -> FittedPrior:
        """The base rate, per unit of exposure where there is one."""
        return FittedPrior(self.base, self.intercept, exposure=self.exposure)

    def with_rules_moved(
        self, loss: Loss, evidence: np.ndarray | None = None, means: np.ndarray | None = None
    ) -> FittedPrior:
        """Blend each rule with that many rows of that mean response; by default, with none."""
        base, margins = loss.response(np.array(self.base)[:, None])[:, 0], []
        for at, belief in enumerate(self.beliefs):
            value = belief.values(base)
            if evidence is not None and means is not None and evidence[at]:
                value += (means[at] - value) * evidence[at] / (evidence[at] + belief.strength)
            margins.append(tuple(loss.margin(value[-loss.outputs :]).tolist()))
        return replace(self, rule_margins=tuple(margins))


def _read_means(table: Table, names: Sequence[str], loss: Loss) -> Array:
    xp = arrays_on(table.device)
    means = xp.stack([table.numbers(name, "prior column").astype(np.float64) for name in names])
    for name, mean in zip(names, means, strict=True):
        if loss.task == "classification":
            bad, why = (
                (mean < 0) | (mean > 1),
                "but a probability lies between 0 and 1. If these are log-odds, use prior.margin.",
            )
        elif loss.link == Link.LOG:
            bad, why = (
                (mean < 0) | xp.isinf(mean),
                "but an expected value is finite and not negative. If these are logs, use prior.margin.",
            )
        else:
            bad, why = xp.isinf(mean), "but an expected value is finite."
        if bad.any():
            table.refuse(bad, name, "prior column", why)
    if len(names) > 1:
        total = sum(means)
        if (bad := xp.abs(total - 1) > 0.02 + 0.005 * len(names)).any():
            table.refuse(
                bad, names[0], "prior column", f"and the probabilities in {quoted(names)} do not add up to 1."
            )
        means = means / total
    return means


def resolve(prior: Prior | None, schema: Schema, target: Target, loss: Loss) -> FittedPrior:
    """Check a prior against the data's columns and classes. Its parameters are not yet fitted."""
    prior, zeros = prior or Prior(), (0.0,) * loss.outputs
    given = [name for name in ("column", "margin") if getattr(prior, name) is not None] + ["rules"] * bool(
        prior.rules
    )
    if len(given) > 1 or (prior.margin is not None and prior.exposure is not None):
        raise InputError(f"A prior cannot have both {' and '.join([*given, 'exposure'][:2])}. Choose one.")
    if prior.exposure is not None and loss.link != Link.LOG:
        raise InputError('prior.exposure needs a log-link task: "count", "gamma" or "tweedie".')
    rate: Any = prior.negative_rate
    if rate is not None:
        target.require_positive("prior.negative_rate")
        if not isinstance(rate, Real) or not 0 < float(rate) <= 1:
            raise InputError(f"prior.negative_rate is {rate!r}, but a share lies above 0 and at most 1.")
    columns, sign = _by_output(prior.column, "prior.column", target)
    margins, margin_sign = _by_output(prior.margin, "prior.margin", target)
    beliefs = tuple(
        rule_book.resolve(rule, f"Prior rule {at + 1}", schema, target, loss)
        for at, rule in enumerate(prior.rules)
    )
    exposure = None if prior.exposure is None else str(prior.exposure)
    return FittedPrior(
        zeros, zeros, 1.0, columns, margins, sign * margin_sign, exposure, float(rate or 1), beliefs
    )


def _by_output(given: Any, what: str, target: Target) -> tuple[tuple[str, ...], float]:
    if given is None:
        return (), 1.0
    if not isinstance(given, Mapping):
        if target.classes:
            target.require_positive(what)
        return (str(given),), 1.0
    if not target.classes:
        raise InputError(f"{what} is one column in a regression task, not a table by class.")
    columns = {target.index(label, what): str(name) for label, name in given.items()}
    if len(target.classes) == 2 and columns:
        if len(columns) == 2 and what == "prior.margin":
            raise InputError("With two classes, prior.margin is one column: the log-odds of one of them.")
        return ((columns[1],), 1.0) if 1 in columns else ((columns[0],), -1.0)
    if absent := [label for at, label in enumerate(target.classes) if at not in columns]:
        raise InputError(f"{what} names no column for the classes {quoted(absent)}.")
    return tuple(columns[at] for at in range(len(target.classes))), 1.0


def totals_by_rule(prior: FittedPrior, rows: LabelledRows, values: Array) -> np.ndarray:
    """Weighted sums of `values`, any number by rows, for each rule and then for the other rows."""
    rules = len(prior.beliefs)
    if not rules or not len(rows):
        return np.vstack([np.zeros((rules, len(values))), to_host((values * rows.weight).sum(axis=1))])
    return to_host(histogram(rows.prior[0], values * rows.weight, rules + 1)).T


def observed(rows: LabelledRows, loss: Loss) -> Array:
    """The target in the shape of a response."""
    dense = loss.dense(rows.target)
    return rows.xp.concatenate([1 - dense, dense]) if loss.link == Link.LOGIT else dense


def fit(prior: FittedPrior, parts: Partitions[LabelledRows], loss: Loss) -> FittedPrior:
    """Fit the base rate, then the column's line or the rules' blends."""

    def sums(rows: LabelledRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        xp, ones = rows.xp, rows.xp.ones((1, len(rows)))
        events, extent = observed(rows, loss), ones
        if prior.exposure:
            events, extent = (
                events * xp.exp((1 - loss.power) * rows.log_exposure),
                xp.exp((2 - loss.power) * rows.log_exposure),
            )
        if rows.sampling_offset:  # each kept negative stands for those that were dropped
            extent = xp.where(rows.target == 0, np.exp(rows.sampling_offset), ones)
            events = events * extent
        return (
            totals_by_rule(prior, rows, events),
            totals_by_rule(prior, rows, extent),
            totals_by_rule(prior, rows, ones),
        )

    events, extent, evidence = parts.sum(sums)
    rate = events.sum(axis=0) / extent.sum()
    if loss.task == "classification":  # a class that this fold lacks gets half a row
        rate = np.where(rate > 0, rate, 0.5 / evidence.sum())
        rate /= rate.sum()
    base = np.log(rate) if loss.link == Link.LOG and rate[0] else loss.margin(rate[-loss.outputs :])
    prior = replace(prior, base=tuple(base.tolist()))
    if not prior.columns:
        return prior.with_rules_moved(loss, evidence[:, 0], events / np.maximum(extent, CLIP**2))

    effective = effective_share(parts.map(lambda rows: rows.weight))

    def points(rows: LabelledRows) -> Points:
        rows = rows.where(~rows.xp.isnan(rows.prior[0]))
        offset = rows.log_exposure if prior.exposure else rows.xp.full((1, 1), rows.sampling_offset)
        return Points(offset, [rows.prior], loss.dense(rows.target), rows.weight * effective)

    line = fit_line(parts.map(points), loss, 1, _FREE * (1 + abs(prior.base[0]) / loss.unit))
    return replace(prior, slope=float(line.slopes[0]), intercept=tuple(line.intercept.tolist()))


def average(priors: Sequence[FittedPrior]) -> FittedPrior:
    def mean(name: str) -> Any:
        return np.mean([getattr(prior, name) for prior in priors], axis=0).tolist()

    return replace(
        priors[0],
        base=tuple(mean("base")),
        intercept=tuple(mean("intercept")),
        slope=mean("slope"),
        rule_margins=tuple(map(tuple, mean("rule_margins"))),
    )

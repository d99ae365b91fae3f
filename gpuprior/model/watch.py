"""Watching the columns that a model reads: for drift, and for a feed that has broken."""

import logging
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuprior.errors import CheckError
from gpuprior.method import drift
from gpuprior.method.drift import LARGE_PSI, Distribution, Role, Seen
from gpuprior.method.rows import LabelledRows, Rows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, cast

log = logging.getLogger(__name__)

SCORE = "(score)"
NOT_CHECKED = (
    "Drift is not checked: this model has no record of its columns' distributions. "
    "Training or calibrating it makes one."
)
LARGE_SHIFT = 0.05  # of the rows that are missing, unseen or out of range; it must also be beyond chance
ALMOST_ALL = 0.95
LEFT = 0.2  # a broken column has at most this share of the values that it had in training
SPARSE = 0.9  # a column that was missing this often in training cannot be said to break
LONGEST_QUOTE = 60  # times training's top decile of exposure: a year in weeks, but not in days
GLANCE = 64  # rows
LEAST_ROWS = 20  # fewer may be one case and its what-ifs
NO_CHANCE = math.log(1e6)


class Watched(NamedTuple):
    name: str
    role: Role
    categories: int | None


@dataclass(frozen=True, eq=False)
class Observed:
    """What some rows held in every watched column. Batches' add up."""

    rows: int
    columns: list[Seen]
    unseen: np.ndarray  # for each feature

    def __add__(self, other: Observed) -> Observed:
        columns = [mine + theirs for mine, theirs in zip(self.columns, other.columns, strict=True)]
        return Observed(self.rows + other.rows, columns, self.unseen + other.unseen)

    def to_json(self) -> list[Any]:
        return [self.rows, [own.to_json() for own in self.columns], self.unseen.tolist()]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Observed:
        return cls(saved[0], list(map(Seen.from_json, saved[1])), np.array(saved[2]))


@dataclass(frozen=True, eq=False)
class Watch:
    model: Model
    costs: bool = True  # whether the rows hold the costs' columns

    @cached_property
    def columns(self) -> list[Watched]:
        """The features, the prior's columns, the costs', and last the score."""
        model, prior = self.model, self.model.prior
        found = [
            Watched(own.name, "feature", len(own.levels) if own.kind == "category" else None)
            for own in model.schema.features
        ]
        found += [Watched(name, "prior", None) for name in (*prior.columns, *prior.margins)]
        if self._unwatched_tests:  # which rule holds stands for them
            found.append(Watched(self._unwatched_tests[0], "prior", len(prior.beliefs) + 1))
        found += [Watched(prior.exposure, "exposure", None)] if prior.exposure else []
        found += [
            Watched(name, "cost", None) for name in (model.costs.needs if model.costs and self.costs else ())
        ]
        return [*found, Watched(SCORE, "score", None)]

    @cached_property
    def _unwatched_tests(self) -> list[str]:
        tested = (own.column for belief in self.model.prior.beliefs for own in belief.conditions)
        return [name for name in tested if name not in self.model.schema.names]

    @cached_property
    def bins(self) -> list[Distribution]:
        """Training's, or for a column of which it kept none, a single bin."""
        kept = {(own.name, own.role): own for own in self.model.distributions}
        return [
            kept.get((name, role)) or Distribution(name, role, (), (0.0, 0.0), 0, 1.0)
            for name, role, _ in self.columns
        ]

    def values(self, rows: Rows, response: Array) -> list[Array]:
        """Each watched column, as float32."""
        model = self.model
        score = response.max(axis=0) if len(response) > 2 else response[-1]
        with np.errstate(all="ignore"):
            score = score / rows.xp.exp(rows.log_exposure[0]) if model.prior.exposure else score
            prior = rows.prior if self._unwatched_tests or not model.prior.beliefs else ()
            others = [cast(own, np.float32) for own in (*prior, *rows.log_exposure, *rows.costs, score)]
        return [*rows.matrix[: len(model.schema.features)], *others]

    def observe(self, rows: Rows, response: Array, unseen: np.ndarray) -> Observed:
        ranges = [(own.low, own.high) for own in self.model.profiles]
        ranges += [(-math.inf, math.inf)] * (len(self.bins) - len(ranges))
        values = self.values(rows, response)

        def seen(at: Any) -> list[Seen]:
            return drift.see([(own[at], *rest) for own, *rest in zip(values, self.bins, ranges, strict=True)])  # type: ignore[misc]

        if not (rows.sampling_offset and isinstance(rows, LabelledRows)):
            return Observed(len(rows), seen(slice(None)), unseen)
        stands_for, negative = math.exp(rows.sampling_offset), rows.target == 0
        columns = [
            kept * stands_for + rest for kept, rest in zip(seen(negative), seen(~negative), strict=True)
        ]
        return Observed(len(rows), columns, unseen)

    def suspects(self, rows: Rows) -> bool:
        """A quick look at a few of the rows, which nearly always shows that nothing is broken."""
        if not len(rows):
            return False
        xp, few = rows.xp, slice(None, None, 1 + len(rows) // GLANCE)
        sparse = xp.asarray([own.missing + own.unseen >= SPARSE for own in self.model.profiles])
        absent = xp.isnan(rows.matrix[:, few]) & ~sparse[:, None]
        others = xp.concatenate([rows.prior[:, few], rows.costs[:, few]])
        unknown = others != others
        alike = unknown | (others == xp.where(unknown, np.inf, others).min(axis=1, keepdims=True))
        return bool(xp.concatenate([absent, alike]).sum(axis=1).max() > 0.75 * absent.shape[1])

    def describe(self, observed: Observed) -> dict[str, dict[str, Any]]:
        """Each column's shares beside training's, its PSI, and in which of these it has shifted far."""
        described: dict[str, dict[str, Any]] = {}
        for at, (column, bins, seen) in enumerate(
            zip(self.columns, self.bins, observed.columns, strict=True)
        ):
            now, then = self._shares(at, observed)
            margins = {
                kind: 3 * math.sqrt(max(own * (1 - own), 0.01) / max(1, observed.rows))
                for kind, own in then.items()
            }
            shifted = [
                kind for kind, share in then.items() if abs(now[kind] - share) > LARGE_SHIFT + margins[kind]
            ]
            psi, by_chance = (
                bins.psi(seen.counts, observed.rows) if bins.rows and observed.rows else (None, 0.0)
            )
            shifted += ["psi"] if psi is not None and psi > max(LARGE_PSI, by_chance) else []
            if self._moves_by_nature(at, seen):
                shifted = [kind for kind in shifted if kind in ("missing", "unseen")]
            own = {"role": column.role, **now, "psi": psi, "training": then, "shifted": shifted}
            unranged = {} if column.role == "feature" else {"out_of_range": None}
            described.setdefault(column.name, own | unranged)
        return described

    def _shares(self, at: int, observed: Observed) -> tuple[dict[str, float], dict[str, float]]:
        """Now, and in training if that is known."""
        seen, bins, profiles = observed.columns[at], self.bins[at], self.model.profiles
        total = float(seen.counts.sum()) or 1.0
        absent = float(seen.counts[-1]) / total
        unseen = (
            min(absent, float(observed.unseen[at]) / max(1, observed.rows))
            if at < len(observed.unseen)
            else 0.0
        )
        now = {
            "missing": absent - unseen,
            "unseen": unseen,
            "out_of_range": (seen.below + seen.above) / total,
        }
        if at < len(profiles):
            rare = profiles[at].unseen
            missing = max(0.0, bins.shares[-1] - rare) if bins.rows else profiles[at].missing
            return now, {"missing": missing, "unseen": rare, "out_of_range": 0.0}
        return now, {"missing": bins.shares[-1]} if bins.rows else {}

    def _moves_by_nature(self, at: int, seen: Seen) -> bool:
        """A date goes forward, and a price is quoted for one exposure."""
        features, bins = self.model.schema.features, self.bins[at]
        if at < len(features) and features[at].kind == "time":
            return bins.rose(seen.counts) if bins.rows else seen.above >= seen.below
        if bins.role != "exposure" or seen.least != seen.most:
            return False
        return bool(-math.inf < seen.most < max(bins.cuts or (), default=math.inf) + math.log(LONGEST_QUOTE))

    @cached_property
    def _unused(self) -> set[int]:
        """The features on which no result depends."""
        model, features = self.model, len(self.model.schema.features)
        split_on = set(model.forest.feature[model.forest.order.splits].tolist())
        through = {
            model.densities[(at - features) // len(model.target.classes)].feature
            for at in split_on
            if at >= features
        }
        return {
            at
            for at in set(range(features)) - split_on - through
            if model.schema.names[at] not in model.prior.needs
        }

    def broken(self, observed: Observed) -> Iterator[tuple[str, str]]:
        """Each column that has all but stopped carrying information, and how."""
        rows = observed.rows
        for at, (column, bins, seen) in enumerate(
            zip(self.columns, self.bins, observed.columns, strict=True)
        ):
            if rows < LEAST_ROWS or column.role in ("score", "exposure") or at in self._unused:
                continue
            now, then = self._shares(at, observed)
            absent, before = (own["missing"] + own.get("unseen", 0) if own else 1.0 for own in (now, then))
            if not then and now["unseen"] >= ALMOST_ALL:  # an imported model has no record to compare with
                yield column.name, f"is {now['unseen']:.0%} categories that the model has not seen"
            elif _has_emptied(absent, before, rows):
                how = (
                    "missing" if now["missing"] >= now["unseen"] else "categories that the model has not seen"
                )
                yield column.name, f"is {absent:.0%} {how}, against {before:.0%} in training"
            elif (
                seen.least == seen.most
                and bins.commonest < 0.99
                and (1 - rows) * math.log(bins.commonest) > NO_CHANCE
            ):
                what = "meets the same prior rule, or none," if column.categories else "has one value"
                yield column.name, f"{what} in all {rows:,} rows, which was not so in training"


def _has_emptied(absent: float, before: float, rows: int) -> bool:
    far = before < SPARSE and absent >= max(ALMOST_ALL, 1 - LEFT * (1 - before))
    return far and _surprise(absent, before) * rows > NO_CHANCE


def _surprise(share: float, expected: float) -> float:
    """For each row, minus the log of the chance of so high a share."""
    pairs = (share, max(expected, 1e-3)), (1 - share, 1 - expected)
    return sum(found * math.log(found / usual) for found, usual in pairs if found > 0)


def refuse_broken(faults: Iterable[tuple[str, str]], allowed: Sequence[str], source: object, so: str) -> None:
    if broken := {name: how for name, how in faults if name not in allowed}:
        raise CheckError(
            f"{source} looks like a broken feed, so {so}. "
            + " ".join(f'Column "{name}" {how}.' for name, how in list(broken.items())[:5])
            + f" If that is right, pass {' '.join(f'--allow {shlex.quote(name)}' for name in broken)}."
        )


def warn_of_broken(faults: Iterable[tuple[str, str]]) -> None:
    for name, how in faults:
        log.warning('This looks like a broken feed: column "%s" %s.', name, how)


def shift_notices(columns: dict[str, dict[str, Any]]) -> list[str]:
    def how(shares: dict[str, Any], kind: str) -> str:
        if kind == "psi":
            return f"its PSI is {shares['psi']:.2f} (the limit is {LARGE_PSI})"
        return (
            f"{shares[kind]:.1%} {kind.replace('_', ' ')}, against {shares['training'][kind]:.1%} in training"
        )

    def subject(name: str) -> str:
        return "The score" if name == SCORE else f'Column "{name}"'

    return [
        f"{subject(name)} has shifted: {'; '.join(how(shares, kind) for kind in shares['shifted'])}."
        for name, shares in sorted(columns.items(), key=lambda pair: -(pair[1]["psi"] or 0))
        if shares["shifted"]
    ]


def shift_verdict(model: Model, observed: Observed, columns: dict[str, dict[str, Any]]) -> dict[str, Any]:
    broken = [f'Column "{name}" {how}.' for name, how in Watch(model).broken(observed)]
    if found := broken + shift_notices(columns):
        more = [f"The report and the summary list {len(found) - 3} more."] if len(found) > 3 else []
        return {"good": False, "text": " ".join(found[:3] + more)}
    if not model.distributions:
        return {"good": None, "text": NOT_CHECKED}
    if observed.rows < 10 * drift.BINS:
        return {
            "good": None,
            "text": f"{observed.rows} rows are too few to tell whether any column has shifted.",
        }
    dates = (
        " Dates that only move forward do not count."
        if any(own.kind == "time" for own in model.schema.features)
        else ""
    )
    return {"good": True, "text": f"No column has shifted far from the training data, beyond chance.{dates}"}

"""Each column's distribution in training, and how far later rows lie from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpuprior.forest.compiled import kernel
from gpuprior.runtime.device import Array, all_to_host, device_of, histogram, namespace

type Role = Literal["feature", "prior", "exposure", "cost", "score"]

BINS = 10
LEAST_SHARE = 0.01  # categories that were rarer in training are compared as one
FEW_CATEGORIES = 24  # a vector pass for each is quicker than one pass a row at a time
LARGE_PSI = 0.25


@dataclass(frozen=True)
class Distribution:
    name: str
    role: Role
    cuts: tuple[float, ...] | None  # the greatest number in each bin but the last. A category is a bin
    shares: tuple[float, ...]  # of each bin, and last of the missing
    rows: int
    commonest: float  # the share of its most common value

    @classmethod
    def binning(cls, name: str, role: Role, sample: np.ndarray, categories: int | None) -> Distribution:
        """Bins for a column, with no rows in them yet: its categories, or else the deciles of a sample."""
        known = sample[sample == sample]
        values, counts = np.unique(known, return_counts=True)
        commonest = float(counts.max() / len(known)) if len(known) else 1.0
        if categories is not None:
            return cls(name, role, None, (0.0,) * (categories + 1), 0, commonest)
        passed = np.searchsorted(counts.cumsum(), np.arange(1, BINS) * len(known) / BINS)
        alone = np.flatnonzero(counts > 2 * len(known) / BINS)  # so common a value has a bin of its own
        rest = np.where(counts > len(known) / 2, 0, counts)  # beside a value that fills most deciles
        quartiles = np.searchsorted(rest.cumsum(), np.arange(1, 4) * rest.sum() / 4)
        ends = np.unique(
            np.concatenate([passed, alone - 1, quartiles if rest.sum() < len(known) else passed])
        )
        cuts = values[ends[(ends >= 0) & (ends < len(values) - 1)]]
        return cls(name, role, tuple(cuts.tolist()), (0.0,) * (len(cuts) + 2), 0, commonest)

    def psi(self, counts: np.ndarray, rows: int) -> tuple[float, float]:
        """The population stability index of later rows, and the most that chance would give."""
        then, now = np.array(self.shares), counts / (counts.sum() or 1)
        if self.cuts is None:
            pooled = np.append(then[:-1] < LEAST_SHARE, False)
            then, now = (np.append(own[~pooled], own[pooled].sum()) for own in (then, now))
        used = (then > 0) | (now > 0)
        # An empty bin gets half a row, of the smaller table.
        then, now = (np.maximum(own[used], 0.5 / max(1, min(rows, self.rows))) for own in (then, now))
        freedom = max(1, len(then) - 1)
        by_chance = (freedom + 5 * math.sqrt(2 * freedom)) * (1 / max(1, rows) + 1 / self.rows)
        return float((now - then) @ np.log(now / then)), by_chance

    def rose(self, counts: np.ndarray) -> bool:
        """Whether the values that are there tend to be higher than in training."""
        bins, then = np.arange(len(counts) - 1), np.array(self.shares[:-1])
        return bool(bins @ counts[:-1] * then.sum() >= bins @ then * counts[:-1].sum())


@kernel
def _count_at_most(values: np.ndarray, bounds: np.ndarray, counts: np.ndarray) -> None:
    for start in range(0, len(values), 4096):  # a block stays in the first cache for all the bounds
        block = values[start : start + 4096]
        for at in range(len(bounds)):
            bound, count = bounds[at], np.int32(0)
            for row in range(len(block)):
                count = np.int32(count + (block[row] <= bound))
            counts[at] += count


@kernel
def _count_codes(values: np.ndarray, counts: np.ndarray) -> None:
    for value in values:
        counts[np.uint32(value) if 0 <= value < len(counts) - 1 else np.uint32(len(counts) - 1)] += 1


def at_most(values: Array, bounds: Sequence[float] | np.ndarray) -> Array:
    """How many float32 values are at most each bound. Missing ones never are."""
    xp, limits = namespace(values), np.array(bounds, np.float32)
    if device_of(values) == "cuda":
        return xp.count_nonzero(values <= xp.asarray(limits)[:, None], axis=1)
    _count_at_most(np.ascontiguousarray(values), limits, counts := np.zeros(len(limits), np.int64))
    return counts


def by_code(values: Array, categories: int) -> Array:
    """How many float32 values hold each code, and last how many are missing."""
    if device_of(values) == "cuda":
        xp = namespace(values)
        codes = xp.where((values >= 0) & (values < categories), values, categories).astype(np.int32)
        return histogram(codes, xp.ones((1, len(values))), categories + 1)[0].round().astype(np.int64)
    if categories <= FEW_CATEGORIES:
        under = at_most(values, np.arange(categories + 1) - 1e-5)
        return np.append(np.diff(under), len(values) - under[-1] + under[0])
    _count_codes(np.ascontiguousarray(values), counts := np.zeros(categories + 1, np.int64))
    return counts


@dataclass(frozen=True, eq=False)
class Seen:
    """What some rows held in one column."""

    counts: np.ndarray  # in each of training's bins, and last the missing
    below: float  # training's least value
    above: float
    least: float = math.inf  # this and the next only of a prior, an exposure or a cost
    most: float = -math.inf

    def __add__(self, other: Seen) -> Seen:
        sums = self.counts + other.counts, self.below + other.below, self.above + other.above
        return Seen(*sums, min(self.least, other.least), max(self.most, other.most))

    def __mul__(self, weight: float) -> Seen:
        return Seen(self.counts * weight, self.below * weight, self.above * weight, self.least, self.most)

    def to_json(self) -> list[Any]:
        return [self.counts.tolist(), self.below, self.above, self.least, self.most]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Seen:
        return cls(np.array(saved[0]), *saved[1:])


def see(columns: Sequence[tuple[Array, Distribution, tuple[float, float]]]) -> list[Seen]:
    """Each column is its values, its bins, and its range in training."""
    asked: dict[tuple[int, str], Array] = {}
    for at, (values, bins, (low, high)) in enumerate(columns):
        if bins.cuts is None:
            asked[at, "counts"] = by_code(values, len(bins.shares) - 1)
        else:
            # The float just under 0 is subnormal, and so 0 again on a GPU.
            under = np.nextafter(np.float32(low), np.float32(-np.inf)) if low else -np.finfo(np.float32).tiny
            asked[at, "counts"] = at_most(
                values, [float(under) if np.isfinite(low) else np.nan, high, *bins.cuts, np.inf]
            )
        if bins.role not in ("feature", "score") and len(values):
            xp = namespace(values)
            known = values == values
            asked[at, "least"] = xp.where(known, values, np.inf).min()
            asked[at, "most"] = xp.where(known, values, -np.inf).max()
    found = all_to_host(asked)

    def seen(at: int, rows: int, bins: Distribution) -> Seen:
        counts, ends = (
            found[at, "counts"],
            (found.get((at, "least"), np.inf), found.get((at, "most"), -np.inf)),
        )
        if bins.cuts is None:
            return Seen(counts, 0, 0, *map(float, ends))
        below, not_above, *_, known = counts.tolist()
        return Seen(np.diff(counts[2:], prepend=0, append=rows), below, known - not_above, *map(float, ends))

    return [seen(at, len(values), bins) for at, (values, bins, _) in enumerate(columns)]

"""Refusing weights and exposures that can only be marks for a missing value, such as 999999.

A heavy tail thins out by degrees. Marks stand apart, above a gap in which no row lies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuprior.errors import InputError
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, all_to_host, histogram, namespace
from gpuprior.runtime.tally import Tally

OCTAVES = 256  # from 2 ** -128 up, which is all that float32 holds
GAP = 100.0  # times the next size down
WIDE_GAP = 2000.0  # more than a few rows may be meant to weigh a thousand times the rest, but not this
FEW = 30
LEAST_EVENTS = 30  # that the large exposures would have had, at the other rows' rate


def _octaves(sizes: Array) -> Array:
    return (namespace(sizes).log2(sizes) + OCTAVES / 2).clip(0, OCTAVES - 1).astype(np.int32)


def counted(model: Model, rows: LabelledRows, *, weighted: bool) -> Tally:
    """By octave: the rows, their total size, and then the rows of each class or the targets and events."""
    if not len(rows) or not (weighted or model.prior.exposure):
        return Tally()
    found, xp, ones, classes = {}, rows.xp, rows.xp.ones(len(rows)), len(model.target.classes)
    if weighted:
        octave = _octaves(rows.weight)
        cell = octave + OCTAVES * rows.target.astype(np.int32) if classes else octave
        by_class = histogram(cell, [ones], OCTAVES * max(1, classes)).reshape(-1, OCTAVES)
        found["weight"] = xp.concatenate([histogram(octave, [ones, rows.weight], OCTAVES), by_class])
    if model.prior.exposure:
        exposure = xp.exp(rows.log_exposure[0])
        terms = [ones, exposure, rows.target, ones * (rows.target > 0)]
        found["exposure"] = histogram(_octaves(exposure), terms, OCTAVES)
    return Tally(all_to_host(found))


class _Gap(NamedTuple):
    below: np.ndarray  # the sums of `counted`, on each side
    above: np.ndarray
    before: float  # the sizes next to it
    after: float

    @property
    def share(self) -> float:
        return float(self.above[1] / (self.above[1] + self.below[1]))

    def error(self, role: str, column: str | None, why: str) -> InputError:
        return InputError(
            f'In {self.above[0]:,.0f} of the {self.above[0] + self.below[0]:,.0f} rows, "{column}" is about '
            f"{self.after:,.6g} or more, and in the rest about {self.before:,.3g} or less. That is "
            f"{self.share:.1%} of all the {role}, {why}. If it marks a missing value, mend it or leave "
            "those rows out."
        )


def _gaps(sums: np.ndarray | None) -> Iterator[_Gap]:
    if sums is not None:
        sums = sums[:, sums[0] > 0]
        sizes = sums[1] / sums[0]
        for at in np.flatnonzero(sizes[1:] > GAP * sizes[:-1]) + 1:
            yield _Gap(sums[:, :at].sum(axis=1), sums[:, at:].sum(axis=1), sizes[at - 1], sizes[at])


def check(found: Tally, model: Model, weight: str | None) -> None:
    """Weights that go by class are meant, and so are large exposures with events to match."""
    for gap in _gaps(found.get("weight")):
        apart = gap.above[0] <= FEW + 0.5 or gap.after > WIDE_GAP * gap.before
        by_class = not (gap.above[2:] * gap.below[2:]).any()
        if apart and not by_class and gap.share > 0.5 and gap.above[0] < gap.below[0] / 10:
            raise gap.error("weight", weight, "so the rest would count for little")
    for gap in _gaps(found.get("exposure")):
        expected, events = gap.below[2:] * (gap.above[1] / gap.below[1])
        if gap.above[0] < gap.below[0] and events >= LEAST_EVENTS and gap.above[2] < expected / 10:
            raise gap.error("exposure", model.prior.exposure, "at under a tenth of the other rows' rate")
